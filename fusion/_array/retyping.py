"""Reads and writes memory as another dtype than its own.

Elements are taken apart and put together, so that a view such as `z.real` or `x.view("int32")` fuses like any other
work. Where they have many pieces it is quicker to load the same bytes anew.
A write is always in the memory's own dtype. Each layout here counts in the last dtype of its `route`.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from fusion._array.trace import Unfused
from fusion.core import graph
from fusion.core.dtypes import BOOL, DType, part_of, unsigned_like
from fusion.core.graph import Node
from fusion.core.layout import Layout, contiguous, merged
from fusion.core.operations import IN_MEMORY, Op

# Adding 1 to the bytes of 2**18 int64 took 1,000 us in pieces, and 70 us loaded anew.
_MOST_PIECES = 2


class Retyped:
    """The memory of `node`. `read` gives its own elements, and `whole` all of them for a gather."""

    def __init__(self, node: Node, read: Callable[[Layout], Node], whole: Callable[[DType], Node]) -> None:
        self._node, self._read, self._whole = node, read, whole

    def read(self, layout: Layout, dtype: DType) -> Node:
        own = self._node.dtype
        count = own.itemsize // dtype.itemsize
        is_many = count > _MOST_PIECES and not _takes_one_piece(layout, count)
        may_hold_any_byte = own == BOOL and self._node.op in IN_MEMORY  # which a load of bools would read as 1
        if is_many or may_hold_any_byte or dtype.itemsize > _MOST_PIECES * own.itemsize:
            return graph.reinterpreted(self._whole(own), layout, dtype)
        return self._elements(layout, self._route(dtype))

    def stored(self, layout: Layout, value: Node) -> tuple[Layout, Node]:
        """The same write in the memory's own dtype."""
        route = self._route(value.dtype)
        while len(route) > 1:
            *route, dtype = route
            if dtype.itemsize >= route[-1].itemsize:
                count = dtype.itemsize // route[-1].itemsize
                value = _in_turn(value, layout.size, route[-1])
                shape, strides, offset = finer(layout, count)
                layout = Layout((*shape, count), (*strides, 1), offset)
            else:
                layout, value = self._widened(layout, value, route)
        return layout, value

    def _route(self, dtype: DType) -> list[DType]:
        """From the memory's dtype to this one. Only a complex number's own parts lead to it and from it."""
        own = self._node.dtype
        return list(dict.fromkeys([own, part_of(own), part_of(dtype), dtype]))

    def _elements(self, layout: Layout, route: Sequence[DType]) -> Node:
        *below, dtype = route
        if not below:
            return self._read(layout)
        if dtype.itemsize >= below[-1].itemsize:
            count = dtype.itemsize // below[-1].itemsize
            return _joined([self._elements(finer(layout, count, n), below) for n in range(count)], dtype)
        count = below[-1].itemsize // dtype.itemsize
        if _takes_one_piece(layout, count):
            return _pieces(self._elements(coarser(layout, count), below), dtype)[int(layout.offset % count)]
        if (wholes := _of_whole_elements(layout, count)) is not None:
            return _in_turn(self._elements(wholes, below), wholes.size, dtype)
        size = self._node.nbytes // below[-1].itemsize
        return graph.view(_in_turn(self._elements(contiguous((size,)), below), size, dtype), layout)

    def _widened(self, layout: Layout, value: Node, route: Sequence[DType]) -> tuple[Layout, Node]:
        count = route[-1].itemsize // value.dtype.itemsize
        if _takes_one_piece(layout, count):
            pieces = _pieces(self._elements(coarser(layout, count), route), value.dtype)
            pieces[int(layout.offset % count)] = value
            return coarser(layout, count), _joined(pieces, route[-1])
        if (wholes := _of_whole_elements(layout, count)) is None:
            raise Unfused(f"parts of some {route[-1]} elements are written through a view of another dtype")
        if count > _MOST_PIECES and value.size > 1:
            return wholes, graph.reinterpreted(value, contiguous(wholes.shape), route[-1])
        pieces = [graph.view(value, Layout((wholes.size,), (count,), n)) for n in range(count)]
        return wholes, _joined(pieces, route[-1])


def finer(layout: Layout, count: int, piece: int = 0) -> Layout:
    """Where one of the `count` pieces of each element lies."""
    return Layout(layout.shape, tuple(stride * count for stride in layout.strides), layout.offset * count + piece)


def coarser(layout: Layout, count: int) -> Layout:
    return Layout(layout.shape, tuple(stride // count for stride in layout.strides), layout.offset // count)


def _takes_one_piece(layout: Layout, count: int) -> bool:
    """Whether each element is the same piece of a wider one."""
    return not any(stride % count for stride in merged(layout).strides)


def _of_whole_elements(layout: Layout, count: int) -> Layout | None:
    """The wider elements, if the layout takes all the pieces of each in turn."""
    (*outer, length), (*strides, step), offset = merged(layout)
    if step != 1 or any(each % count for each in (length, offset, *strides)):
        return None
    return coarser(Layout((*outer, length // count), (*strides, count), offset), count)


def _in_turn(value: Node, size: int, dtype: DType) -> Node:
    """The pieces of each of `size` elements, one after another."""
    count = value.dtype.itemsize // dtype.itemsize
    if count > _MOST_PIECES:
        return graph.reinterpreted(value, Layout((size, count), (count if value.size > 1 else 0, 1)), dtype)
    result, *others = _pieces(graph.view(value, Layout((size, count), (1, 0))), dtype)
    position = graph.view(graph.iota(count), Layout((size, count), (0, 1)))
    for n, piece in enumerate(others, 1):
        result = graph.where(graph.apply(Op.EQUAL, position, n), piece, result)
    return result


def _pieces(value: Node, dtype: DType) -> list[Node]:
    if value.dtype.kind == "c":
        return list(graph.parts(value))
    bits = _same_width(value, unsigned_like(value.dtype))
    shifted = [bits >> 8 * start if start else bits for start in range(0, value.dtype.itemsize, dtype.itemsize)]
    return [_same_width(graph.cast(each, unsigned_like(dtype)), dtype) for each in shifted]


def _joined(pieces: Sequence[Node], dtype: DType) -> Node:
    if dtype.kind == "c":
        return graph.pair(*pieces)
    width = pieces[0].dtype.itemsize
    bits = [graph.cast(_same_width(each, unsigned_like(each.dtype)), unsigned_like(dtype)) for each in pieces]
    shifted = [each << 8 * width * n if n else each for n, each in enumerate(bits)]
    return _same_width(functools.reduce(operator.or_, shifted), dtype)


def _same_width(value: Node, dtype: DType) -> Node:
    return graph.cast(value, dtype) if BOOL in (value.dtype, dtype) else graph.bitcast(value, dtype)
