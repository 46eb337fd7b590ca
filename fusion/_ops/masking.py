"""`x[mask]`, whose length depends on the data. While it only meets its like, the work is done on whole arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.calls import call_as
from fusion._array.fallback import read_value
from fusion._array.operands import as_array, broadcast_shapes, copy_of, is_constant, is_number, read, reading, result
from fusion._array.trace import active
from fusion._array.trimming import trimmed_array
from fusion.core import graph
from fusion.core.graph import Node
from fusion.core.layout import Layout, by_stride, contiguous, in_order
from fusion.core.operations import OVERWRITING, Op
from fusion.core.reducers import Reducer
from fusion.core.sizes import most

_MOST_COMPARED = 200
_MOST_GROWTH, _SMALL = 8, 1 << 16
# The room for a selection may take one part in this many of a device's memory.
_SHARE_OF_MEMORY = 4
# The means of 50 classes among rows of 8 took as long as in NumPy, and among rows of 30 six times as long.
_WIDEST_UNPICKED = 16


class Origin(NamedTuple):
    """A view of a selection is `taking(base)`."""

    base: "Selection"
    taking: Callable[[Any], Any]


class Selection(Array):
    """What `mask` selects of `whole`, along the axes that come before its last `trailing` ones.

    Both are private copies. The elements are *picked* once anything asks for the storage or the layout, and `whole` is
    None from then on. That takes their count, so a region ends before whatever asks.
    """

    __slots__ = ("_whole", "coordinate", "mask", "origin", "trailing")

    def __init__(self, whole: Array, mask: Array, trailing: int = 0, origin: Origin | None = None) -> None:
        self._whole: Array | None = whole
        self.mask: Array = mask
        self.trailing, self.origin = trailing, origin
        self.coordinate: tuple[int, Node] | None = None  # the axis of the mask that it counts along, while in this node
        self._role, self._dtype = max(whole._role, mask._role), whole.dtype
        self._writeable, self._is_view, self._is_scalar = True, origin is not None, False

    @property
    def whole(self) -> Array | None:
        return None if self.origin is not None and self.origin.base.whole is None else self._whole

    @property
    def ndim(self) -> int:
        return len(self._layout.shape) if self._whole is None else self._whole.ndim - self.mask.ndim + 1

    @property
    def selected_axis(self) -> int:
        return self.ndim - self.trailing - 1

    def __getattr__(self, name: str) -> Any:
        if name not in ("_storage", "_layout"):
            return super().__getattr__(name)
        if self.origin is None:
            picked = _picked(self)
        else:
            self.origin.base._storage  # noqa: B018
            picked = self.origin.taking(self.origin.base)
        self._storage, self._layout, self._whole, self.origin = picked._storage, picked._layout, None, None
        del self.mask
        return getattr(self, name)


def select(array: Array, mask: Array, trailing: int = 0) -> Selection:
    order = by_stride(array._layout)
    return Selection(copy_of(array, order=order), copy_of(mask), trailing)


def whole_of(value: Any) -> Array | None:
    """That of any selection that is still unpicked."""
    return value.whole if type(value) is Selection else None


def unpicked(value: Any) -> tuple[Array, Array] | None:
    """The whole array and the mask, of one shape, of a selection of single elements that is still unpicked."""
    whole = whole_of(value)
    return (whole, value.mask) if whole is not None and whole.ndim == value.mask.ndim else None


def spread(mask: Array, trailing: int) -> Array:
    """So that it broadcasts against the whole array."""
    layout = mask._layout
    return mask._view(layout._replace(shape=layout.shape + (1,) * trailing, strides=layout.strides + (0,) * trailing))


def running_count(mask: Array) -> Node:
    """For each element of the mask, how many hold up to there."""
    terms = graph.cast(read(mask), graph.index_dtype(mask.size))
    return graph.scan(Reducer.SUM, terms, mask.shape, range(mask.ndim))


@reading
def counted(mask: Array) -> Array:
    """How many elements hold, as the kernel that picks them finds it."""
    rank = running_count(mask)
    is_last = graph.iota(mask.size) >= graph.scalar(mask.size - 1, rank.dtype)
    count = graph.place(graph.constant(0, rank.dtype), is_last, rank, Layout(mask.shape, (0,) * mask.ndim), ())
    return result(count, contiguous(()), [mask])


@reading
def packed(selection: Selection) -> Array:
    """An array with room for all that could be selected, whose memory begins with what is."""
    whole, mask, axis = selection.whole, selection.mask, selection.selected_axis
    assert whole is not None
    selected = range(axis, axis + mask.ndim)
    others = [each for each in by_stride(whole._layout) if each not in selected]
    row = tuple(whole.shape[each] for each in others)
    rank, keep, width = running_count(mask), read(mask), math.prod(row)
    if width != 1:
        each_row = Layout((*mask.shape, *row), (*contiguous(mask.shape).strides, *(0,) * len(row)))
        dtype = graph.index_dtype(whole.size + width)
        rank, keep = graph.view(rank, each_row), graph.view(keep, each_row)
        rank = graph.cast(rank, dtype) * graph.scalar(width, dtype)
    places = Layout((*mask.shape, *row), (*(0,) * mask.ndim, *contiguous(row).strides), -width)
    room = graph.place(rank, keep, read(whole, order=[*selected, *others]), places, (mask.size, *row))
    shape = (*whole.shape[:axis], mask.size, *whole.shape[selected.stop :])
    order = [axis, *(each if each < axis else each - mask.ndim + 1 for each in others)]
    return result(room, in_order(shape, order), [whole, mask])


def has_room(value: Any) -> bool:
    """Whether this is an unpicked selection for whose whole there is memory to spare. It may lie in a file."""
    whole = whole_of(value)
    return whole is not None and whole.nbytes * _SHARE_OF_MEMORY <= whole._placement.backend.info.memory


def _picked(selection: Selection) -> Array:
    recorder, axis = active.get(), selection.selected_axis
    if not has_room(selection):
        index = (*(slice(None),) * axis, selection.mask)
        return call_as(None, operator.getitem, (selection.whole, index), {})  # type: ignore[no-any-return]
    if recorder is not None and not is_constant(selection.mask):
        recorder.give_up("the length of a selection is needed, and depends on the data")
    room = packed(selection)
    if recorder is None:
        return trimmed_array(room, counted(selection.mask), axis)
    length = int(np.count_nonzero(read_value(selection.mask, "")))
    front = room._view(room._layout._replace(shape=(*room.shape[:axis], length, *room.shape[axis + 1 :])))
    return copy_of(front, order=by_stride(room._layout))


def same_mask(first: Array, second: Array) -> bool:
    """Whether two masks are computed alike from the same data, as in `x[x > 0] = 2 * x[x > 0]`."""
    pairs = [(read(first), read(second))]
    for _ in range(_MOST_COMPARED):
        if not pairs:
            return first.shape == second.shape
        a, b = map(_without_copies, pairs.pop())
        if a is not b:
            alike = (a.op, a.size, a.dtype, a.attribute) == (b.op, b.size, b.dtype, b.attribute)
            if not alike or a.op in (Op.EMPTY, *OVERWRITING):
                return False
            pairs += zip(a.args, b.args, strict=True)
    return False


def _without_copies(node: Node) -> Node:
    while node.op == Op.COPY and node.args[0].size == node.size:
        node = node.args[0]
    return node


def is_single(value: Any) -> bool:
    """Whether this is one number, without picking a selection to find out."""
    return not value.ndim if isinstance(value, Array) else is_number(value)


def beside(value: Any, mask: Array, trailing: int) -> Any:
    """What stands for an operand that meets a selection, in work on the whole array. None if nothing can."""
    if (whole := whole_of(value)) is not None:
        return whole if value.trailing == trailing and same_mask(value.mask, mask) else None
    if is_single(value):
        return value
    array = as_array(value)
    if array.ndim <= trailing:
        return array
    axis = array.ndim - trailing - 1
    return array[(slice(None),) * axis + (None,) * (mask.ndim - 1)] if array.shape[axis] == 1 else None


def on_wholes(function: Callable[..., Any], operands: Sequence[Any]) -> Selection | None:
    """An elementwise function that cannot fail, on selections by one mask and on what broadcasts along them.

    None for any other operands.
    """
    first = next((each for each in operands if whole_of(each) is not None), None)
    if first is None:
        return None
    mask, trailing = first.mask, first.trailing  # the function may pick it, if it is given it in another place too
    wholes = [each if each is None else beside(each, mask, trailing) for each in operands]
    if any(whole is None and each is not None for whole, each in zip(wholes, operands, strict=True)):
        return None
    try:
        size = math.prod(broadcast_shapes(*(each.shape for each in wholes if isinstance(each, Array))))
    except ValueError:
        return None  # the message should name the selection's own shape
    if outgrows(size, most(*(each.whole.size for each in operands if whole_of(each) is not None)), mask):
        return None
    outcome = function(*wholes)
    return next((each for each in operands if whole_of(each) is outcome), Selection(outcome, mask, trailing))


def outgrows(size: int, source: int, mask: Array) -> bool:
    """Whether a whole array of this size would be too much larger than its source, were only few rows selected."""
    return size > source and size > _MOST_GROWTH * mask.size and size > _SMALL


def _cannot_fail(base: Any, exponent: Any) -> bool:
    """Only integers to a negative integer power are an error."""
    kinds = [np.result_type(each).kind for each in (base, exponent) if isinstance(each, Array) or is_number(each)]
    return "f" in kinds or "c" in kinds or (is_number(exponent) and exponent >= 0)


def on_selections(ufunc: np.ufunc, apply: Callable[..., Any], inputs: Sequence[Any], out: Any) -> Any:
    """The ufunc by `on_wholes`, or None."""
    if (ufunc is np.power and not _cannot_fail(*inputs)) or (out is not None and whole_of(out) is None):
        return None
    return on_wholes(lambda *wholes: apply(ufunc, *wholes[:-1], out=wholes[-1]), [*inputs, out])


def is_better_picked(selection: Selection) -> bool:
    """Whether to pick its rows before reducing them: a reduction does not skip rows, and the CPU loses by wide ones."""
    whole = selection.whole
    return whole is not None and whole._placement.home is None and whole.size > _WIDEST_UNPICKED * selection.mask.size


def reduced_whole(value: Any, axis: Any, keepdims: bool) -> tuple[Array, tuple[int, ...], Array] | None:
    """For a reduction over the selected axis of an unpicked selection: the whole, its axes, and where they count."""
    whole = whole_of(value)
    if whole is None or (keepdims and value.mask.ndim > 1) or is_better_picked(value):
        return None
    axes = range(value.ndim) if axis is None else axis if type(axis) is tuple else (axis,)
    if not all(type(each) is int and -value.ndim <= each < value.ndim for each in axes):
        return None
    own, selected, more = sorted(each % value.ndim for each in axes), value.selected_axis, value.mask.ndim - 1
    if selected not in own or len(set(own)) < len(own):
        return None
    moved = [each + more * (each > selected) for each in own]
    return whole, tuple(sorted({*moved, *range(selected, selected + more + 1)})), spread(value.mask, value.trailing)
