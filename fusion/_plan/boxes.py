"""Reads an array that is put together from pieces, as by `roll`, `pad` or `concatenate`, without storing it.

Elementwise work on such an array is cut into boxes, each of which lies within one piece of every such operand. A box
then reads the piece's own source. A periodic stencil becomes its interior, its edges and its corners.

So does a new array to which shifted slices are added one after another, which is then written once.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from fusion._plan.pieces import Box, box_of, is_blank, replaces_most, users_of
from fusion.core import graph
from fusion.core.dtypes import Shape
from fusion.core.graph import UPDATED, Node
from fusion.core.layout import Layout, contiguous, reshaped
from fusion.core.operations import PRIMITIVES, Op
from fusion.core.rewrite import Copies, rewrite
from fusion.core.sizes import Keys, same

# Enough for a periodic stencil in three dimensions.
_MOST_BOXES = 27
# How many pieces and operations may lie between a value and the start of a join. Each is a level of recursion.
_MOST_LEVELS = 64
_LEAST_SWEEPS = 3  # after the first, that repay the kernels of the edges


class _Straddles(Exception):
    """A box must be cut across `axis`, after `length` elements."""

    def __init__(self, axis: int, length: int) -> None:
        self.axis, self.length = axis, length


def in_boxes(outputs: Sequence[Node], least: int) -> list[Node]:
    """Equal outputs that store fewer joined arrays of `least` elements or more."""
    if not any(output.flags & UPDATED for output in outputs):
        return list(outputs)
    cutter = _Cutter(graph.ancestors(outputs), set(outputs), least)
    return rewrite(outputs, cutter.visit) if cutter.joins else list(outputs)


def in_one_sweep(outputs: Sequence[Node], least: int) -> list[Node]:
    """Equal outputs that do not pass again and again over a new array of `least` elements or more."""
    if not any(output.flags & UPDATED for output in outputs):
        return list(outputs)
    nodes = graph.ancestors(outputs)
    cutter, chains = _Cutter(nodes, set(outputs)), dict[Node, list[Node]]()
    for node in nodes:
        if node.op == Op.UPDATE and (node.args[0] in chains or node.args[0].op in PRIMITIVES):
            between = cutter.between(node)
            if between is not None:
                chains[node] = [*chains.pop(node.args[0], ()), *between, node]
    swept = {}
    for last, chain in chains.items():
        updates = [node for node in chain if node.op == Op.UPDATE]
        if len(updates) < _LEAST_SWEEPS or len(chain) > _MOST_LEVELS or last.size < least:
            continue
        is_repeated = sum(map(replaces_most, updates)) >= _LEAST_SWEEPS
        if is_repeated and all(box_of(node.attribute, node.shape) for node in updates):
            swept[last] = chain

    def visit(node: Node, copies: Copies) -> Node | None:
        if node not in swept:
            return None
        cutter.open = dict.fromkeys(swept[node], (0, frozenset()))
        cutter.parts.clear()
        return cutter.cut(node, copies, min(_MOST_BOXES, max(9, node.size // least)))

    return rewrite(outputs, visit) if swept else list(outputs)


class _Cutter:
    def __init__(self, nodes: list[Node], outputs: set[Node], least: int | None = None) -> None:
        self.outputs = outputs
        self.users = users_of(nodes)
        self.joins = set[Node]() if least is None else self._find_joins(nodes, least)
        # The nodes that can be cut into boxes: how far each is from the start of a join, and the joins that it reads.
        self.open: dict[Node, tuple[int, frozenset[Node]]] = {}
        self.parts: defaultdict[Node, dict[Hashable, Node]] = defaultdict(dict)
        self.key = Keys()

    def _find_joins(self, nodes: list[Node], least: int) -> set[Node]:
        """The updates of a new array that is not kept, and that nothing needs in memory."""
        starts: dict[Node, Node] = {}  # of the chain that each update belongs to
        for node in nodes:
            if node.op == Op.UPDATE and (node.args[0] in starts or is_blank(node.args[0])):
                starts[node] = starts.get(node.args[0], node.args[0])
        # Sizes are looked at last, since each look at one that varies narrows what the record serves.
        hopeful = {starts[node] for node in self._unneeded(list(starts))}
        joins: dict[Node, None] = {}
        for node, start in starts.items():
            follows = node.args[0] is start or node.args[0] in joins
            if start in hopeful and follows and box_of(node.attribute, node.shape) and node.size >= least:
                joins[node] = None
        return self._unneeded(list(joins))

    def between(self, update: Node) -> list[Node] | None:
        """The nodes by which an update's value comes from the elements that it replaces. None if others use those."""
        base, found = update.args[0], list[Node]()
        readers = [user for user in self.users[base] if user is not update]
        if base in self.outputs or (
            readers and not (readers[0].op == Op.VIEW and same(readers[0].attribute, update.attribute))
        ):
            return None
        while len(readers) == 1 and readers[0] not in self.outputs and (not found or readers[0].op in PRIMITIVES):
            found += readers
            readers = self.users[readers[0]]
        return found if readers == [update] * bool(found) else None

    def _unneeded(self, updates: list[Node]) -> set[Node]:
        joins = set(updates)
        for node in reversed(updates):
            is_free = (user in joins or user.op == Op.VIEW or user.op in PRIMITIVES for user in self.users[node])
            if node in self.outputs or not all(is_free):
                joins.remove(node)
        return joins

    def visit(self, node: Node, copies: Copies) -> Node | None:
        beneath = [self.open[arg] for arg in node.args if arg in self.open]
        if node not in self.joins and not (beneath and node.size > 1 and (node.op == Op.VIEW or node.op in PRIMITIVES)):
            return None
        level = 1 + max((level for level, _ in beneath), default=0)
        joins = frozenset({node} if node in self.joins else ()).union(*(joins for _, joins in beneath))
        if level > _MOST_LEVELS:
            return None
        self.open[node] = level, joins.difference(node.args[:1] if node in self.joins else ())
        ends_here = node in self.outputs or any(user.op not in PRIMITIVES for user in self.users[node])
        if node.op not in PRIMITIVES or not ends_here:
            return None
        # Its boxes are stored, which is a cost of their own unless it is a result.
        pays = node in self.outputs or sum(join.nbytes for join in self.open[node][1]) > node.nbytes
        boxed = self.cut(node, copies, _MOST_BOXES) if pays else None
        del self.open[node]
        self.parts.pop(node, None)  # its users read the stored boxes
        return boxed

    def cut(self, node: Node, copies: Copies, most: int) -> Node | None:
        whole = graph.empty(node.shape, node.dtype)
        boxes, count = [contiguous(node.shape)], 1
        while boxes:
            layout = boxes.pop()
            try:
                whole = graph.update(whole, self._part(node, layout, copies), layout)
            except _Straddles as cut:
                if (count := count + 1) > most:
                    return None
                boxes += reversed(_halves(layout, cut.axis, cut.length))
        return whole if count > 1 else None

    def _part(self, node: Node, layout: Layout, copies: Copies) -> Node:
        """Those elements of the node."""
        if (key := self.key(layout, node)) not in self.parts[node]:
            part = self._through(node, layout, copies) if node in self.open else None
            self.parts[node][key] = part or graph.view(copies[node], layout)
        return self.parts[node][key]

    def _through(self, node: Node, layout: Layout, copies: Copies) -> Node | None:
        if node.op in PRIMITIVES:
            args = tuple([self._part(arg, layout, copies) for arg in node.args])
            return Node(node.op, args, layout.shape, node.dtype, node.attribute)
        if (box := box_of(layout, node.shape)) is None:
            return None
        if node.op == Op.VIEW:
            return self._part(node.args[0], _picked(node.attribute, box, layout.shape), copies)
        piece = box_of(node.attribute, node.shape)
        assert piece is not None
        starts = tuple(own - other for own, other in zip(box.starts, piece.starts, strict=True))
        sides = list(zip(starts, box.extents, piece.extents, box.axes, strict=True))
        if any(start >= length or start + extent <= 0 for start, extent, length, _ in sides):
            return self._part(node.args[0], layout, copies)
        for start, extent, length, axis in sides:
            if axis is not None and (start < 0 or start + extent > length):
                raise _Straddles(axis, -start if start < 0 else length - start)
        within = _picked(contiguous(piece.extents), box._replace(starts=starts), layout.shape)
        return self._part(node.args[1], within, copies)


def _picked(layout: Layout, box: Box, shape: Shape) -> Layout:
    """A box of the layout's elements, in a shape that differs from the box's only by axes of one element."""
    offset = layout.offset + sum(start * stride for start, stride in zip(box.starts, layout.strides, strict=True))
    picked = reshaped(Layout(box.extents, layout.strides, offset), shape)
    assert picked is not None
    return picked


def _halves(layout: Layout, axis: int, length: int) -> list[Layout]:
    before, after = layout.shape[:axis], layout.shape[axis + 1 :]
    second = Layout((*before, layout.shape[axis] - length, *after), layout.strides)
    return [
        layout._replace(shape=(*before, length, *after)),
        second._replace(offset=layout.offset + length * layout.strides[axis]),
    ]
