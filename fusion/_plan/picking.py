"""Turns a join into one elementwise value, in which each element picks its piece by its position.

Pieces of different shapes are otherwise a launch each, and on a GPU a launch costs as much as copying megabytes.
"""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fusion._plan.pieces import Box, box_of, is_blank
from fusion.core import graph
from fusion.core.dtypes import INT32, Shape
from fusion.core.graph import UPDATED, Node
from fusion.core.layout import Layout, contiguous, reshaped
from fusion.core.primitives import PRIMITIVES

# Every element tests for every piece, and reads every source. Nine pieces are an image and its margins.
_MOST_PIECES = 9
_MOST_SOURCES = 4


class _Piece(NamedTuple):
    """The elements of `source` at `layout` fill `box`. Unless `is_view`, the source is stored just for this."""

    box: Box
    source: Node
    layout: Layout
    is_view: bool


def by_position(outputs: Sequence[Node], small: int, limit: int) -> list[Node]:
    """Equal outputs in fewer launches, for joins of under `limit` elements from sources as small.

    Those of `small` elements or more are taken only if that leaves none of them to be stored.
    """
    if not any(output.flags & UPDATED for output in outputs):
        return list(outputs)
    nodes = graph.ancestors(outputs)
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    joins: dict[Node, tuple[Node, list[_Piece]]] = {}
    for node in nodes:
        if node.op == "update" and node.size < limit and (piece := _piece_of(node)) and piece.source.size < limit:
            base = node.args[0]
            if is_blank(base):
                joins[node] = base, [piece]
            elif base in joins and uses[base] == 1:
                joins[node] = joins.pop(base)
                joins[node][1].append(piece)
    joins = {node: join for node, join in joins.items() if _saves_launches(*join)}
    large = {node: pieces for node, (_, pieces) in joins.items() if node.size >= small}
    operands = {arg for node in nodes if node.op in PRIMITIVES for arg in node.args}
    if not all(uses[node] == 1 and node in operands and _is_one_read(pieces) for node, pieces in large.items()):
        joins = {node: join for node, join in joins.items() if node not in large}
    if not joins:
        return list(outputs)
    copies: dict[Node, Node] = {}
    positions = functools.cache(_Positions)
    for node in nodes:
        if node in joins:
            blank, pieces = joins[node]
            pieces = [piece._replace(source=copies[piece.source]) for piece in pieces]
            copies[node] = _picked(positions(node.shape), copies[blank], pieces)
        else:
            copies[node] = graph.remade(node, copies)
    return [copies[output] for output in outputs]


def _piece_of(update: Node) -> _Piece | None:
    box, value = box_of(update.attribute, update.shape), update.args[1]
    if box is None or update.attribute.size in (0, update.size):
        return None
    if value.op == "view" and (layout := reshaped(value.attribute, box.extents)):
        return _Piece(box, value.args[0], layout, True)
    return _Piece(box, value, contiguous(box.extents), value.size == 1 or value.op == "buffer")


def _saves_launches(blank: Node, pieces: list[_Piece]) -> bool:
    if len(pieces) > _MOST_PIECES or len({piece.source for piece in pieces if piece.source.size > 1}) > _MOST_SOURCES:
        return False
    before = len({piece.box.extents for piece in pieces}) + (blank.op != "empty")
    return before > 1 + len({piece.box.extents for piece in pieces if not piece.is_view})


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
        self.dot = functools.cache(self._dot)

    def inside(self, box: Box) -> Node:
        tests = []
        for axis, position in self.along.items():
            start, stop = box.starts[axis], box.starts[axis] + box.extents[axis]
            if start > 0:
                tests.append(position >= _number(start))
            if stop < self.shape[axis]:
                tests.append(position < _number(stop))
        return functools.reduce(operator.and_, tests)

    def address(self, piece: _Piece) -> Node:
        """Where each element of the piece lies in its source. Elsewhere this means nothing, and may wrap."""
        layout = piece.layout
        strides = tuple(
            stride if extent > 1 else 0 for stride, extent in zip(layout.strides, layout.shape, strict=True)
        )
        shift = layout.offset - sum(map(operator.mul, piece.box.starts, strides))
        return functools.reduce(operator.add, self.dot(strides), _number(shift))

    def _dot(self, strides: tuple[int, ...]) -> list[Node]:
        steps = [(position, strides[axis]) for axis, position in self.along.items() if strides[axis]]
        return [position if stride == 1 else position * _number(stride) for position, stride in steps]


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
    result = values[0] if blank.op == "empty" else blank.args[0]
    for value, inside in zip(values, tests, strict=True):
        if value is not result:
            result = graph.where(inside, value, result)
    return graph.filled(result, shape)


def _number(value: int) -> Node:
    return graph.scalar((value + 2**31) % 2**32 - 2**31, INT32)
