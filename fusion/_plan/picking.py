"""Turns a join into one elementwise value, in which each element picks its piece by its position.

Pieces of different shapes are otherwise a launch each, and on a GPU a launch costs as much as copying megabytes.
"""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fusion._plan.pieces import Box, box_of, is_blank
from fusion.core import graph
from fusion.core.dtypes import INT32, Shape
from fusion.core.graph import UPDATED, Node
from fusion.core.layout import Layout, contiguous, reshaped
from fusion.core.operations import OVERWRITING, PRIMITIVES, Op
from fusion.core.rewrite import Copies, rewrite
from fusion.core.sizes import Keys, distinct, spelling

# Every element tests for every piece, and reads every source. Nine pieces are an image and its margins.
_MOST_PIECES = 9
_MOST_SOURCES = 4
# A source to pick from is computed whole, or copied whole if it is overwritten first. Unless it just lies in memory, it
# may be only this many times the size of what is taken from it.
_MOST_EXCESS = 2


class _Piece(NamedTuple):
    """The elements of `source` at `layout` fill `box`. Unless `is_view`, the source is stored just for this."""

    box: Box
    source: Node
    layout: Layout
    is_view: bool


def by_position(outputs: Sequence[Node], small: int, limit: int) -> list[Node]:
    """Equal outputs that are likely to take fewer launches, for joins of under `limit` elements.

    Those of `small` elements or more are taken only if that leaves none of them to be stored.
    """
    if not any(output.flags & UPDATED for output in outputs):
        return list(outputs)
    nodes = graph.ancestors(outputs)
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    chains: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op == Op.UPDATE and node.size < limit and _fills_a_box(node):
            base = node.args[0]
            if is_blank(base) or (base in chains and uses[base] == 1):
                chains[node] = chains.pop(base, [])
                chains[node].append(node)
    overwritten = {node.args[0] for node in nodes if node.op in OVERWRITING}
    lying = {node for node in nodes if node.op in (Op.BUFFER, *OVERWRITING) and node.size < limit} - overwritten
    joins = {
        node: (chain[0].args[0], _pieces_of(chain, lying))
        for node, chain in chains.items()
        if len(chain) <= _MOST_PIECES
    }
    joins = {node: join for node, join in joins.items() if _saves_launches(*join)}
    large = {node: pieces for node, (_, pieces) in joins.items() if node.size >= small}
    operands = {arg for node in nodes if node.op in PRIMITIVES for arg in node.args}
    if not all(uses[node] == 1 and node in operands and _is_one_read(pieces) for node, pieces in large.items()):
        joins = {node: join for node, join in joins.items() if node not in large}
    if not joins:
        return list(outputs)
    key, positions = Keys(), dict[Hashable, _Positions]()

    def pick(node: Node, copies: Copies) -> Node | None:
        if node not in joins:
            return None
        blank, pieces = joins[node]
        pieces = [piece._replace(source=copies[piece.source]) for piece in pieces]
        if (shape := key(node.shape)) not in positions:
            positions[shape] = _Positions(node.shape)
        return _picked(positions[shape], copies[blank], pieces)

    return rewrite(outputs, pick)


def _fills_a_box(update: Node) -> bool:
    return 0 < update.attribute.size < update.size and box_of(update.attribute, update.shape) is not None


def _pieces_of(updates: list[Node], lying: set[Node]) -> list[_Piece]:
    values = [update.args[1] for update in updates]
    pieces = []
    for update, value in zip(updates, values, strict=True):
        box = box_of(update.attribute, update.shape)
        assert box is not None
        piece = _Piece(box, value, contiguous(box.extents), value.size == 1 or value.op == Op.BUFFER)
        if value.op == Op.VIEW and value.size > 1 and (layout := reshaped(value.attribute, box.extents)):
            (source,) = value.args
            taken = sum(other.size for other in values if other.op == Op.VIEW and other.args[0] is source)
            if source in lying or source.size <= _MOST_EXCESS * taken:
                piece = _Piece(box, source, layout, True)
        pieces.append(piece)
    return pieces


def _saves_launches(blank: Node, pieces: list[_Piece]) -> bool:
    if len({piece.source for piece in pieces if piece.source.size > 1}) > _MOST_SOURCES:
        return False
    before = distinct([piece.box.extents for piece in pieces]) + (blank.op != Op.EMPTY)
    return before > 1 + distinct([piece.box.extents for piece in pieces if not piece.is_view])


def _is_one_read(pieces: list[_Piece]) -> bool:
    """Whether picking loads one element for each, and one wide enough to keep up with the memory."""
    source, *others = {piece.source for piece in pieces if piece.source.size > 1} or {pieces[0].source}
    return not others and source.dtype.itemsize >= 4 and all(piece.is_view for piece in pieces)


class _Positions:
    """Values that tell the elements of a shape apart. Sizes are scalars, so that other sizes reuse the kernel."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.along = {
            axis: graph.view(graph.iota(extent), Layout(shape, tuple(int(n == axis) for n in range(len(shape)))))
            for axis, extent in enumerate(shape)
            if extent > 1
        }
        self.numbers: dict[Hashable, Node] = {}

    def number(self, role: Hashable, value: int) -> Node:
        """Joins share these, of which a kernel may have only so many. Shared arithmetic would be stored."""
        if (key := spelling((role, value))) not in self.numbers:
            self.numbers[key] = graph.scalar((value + 2**31) % 2**32 - 2**31, INT32)
        return self.numbers[key]

    def inside(self, box: Box) -> Node:
        edges = []  # a position, a bound, and whether the box lies below it
        for axis, position in self.along.items():
            start, stop = box.starts[axis], box.starts[axis] + box.extents[axis]
            if start > 0:
                edges.append((position, self.number(("edge", axis), start), False))
            if stop < self.shape[axis]:
                edges.append((position, self.number(("edge", axis), stop), True))
        if len(edges) == 1:
            position, bound, below = edges[0]
            return position < bound if below else position >= bound
        # One test of the sign bits. With AVX-512, PoCL's LLVM 15 aborts on conjunctions of many comparisons.
        margins = [~(position - bound) if below else position - bound for position, bound, below in edges]
        return functools.reduce(operator.or_, margins) >= 0

    def address(self, piece: _Piece) -> Node:
        """Where each element of the piece lies in its source. Elsewhere this means nothing, and may wrap."""
        steps, shift = [], piece.layout.offset
        for axis, position in self.along.items():
            if (stride := piece.layout.strides[axis]) and piece.box.extents[axis] > 1:
                steps.append(position if stride == 1 else position * self.number(("stride", axis), stride))
                shift -= piece.box.starts[axis] * stride
        return functools.reduce(operator.add, [*steps, self.number(piece.box, shift)])


def _picked(positions: _Positions, blank: Node, pieces: list[_Piece]) -> Node:
    shape, tests = positions.shape, [positions.inside(piece.box) for piece in pieces]
    read = {}
    for source in dict.fromkeys(piece.source for piece in pieces if piece.source.size > 1):
        offsets = graph.constant(0, INT32)
        for piece, inside in zip(pieces, tests, strict=True):
            if piece.source is source:
                offsets = graph.where(inside, positions.address(piece), offsets)
        read[source] = graph.gather(source, offsets, Layout(shape, (0,) * len(shape)))
    values = [read.get(piece.source, piece.source) for piece in pieces]
    result = values[0] if blank.op == Op.EMPTY else blank.args[0]
    for value, inside in zip(values, tests, strict=True):
        if value is not result:
            result = graph.where(inside, value, result)
    return graph.filled(result, shape)
