"""A graph as a hashable value, with its data taken out. Plans are cached by it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsBytes

from fusion.core.dtypes import DType, Shape
from fusion.core.graph import Node, ancestors
from fusion.core.operations import PRIMITIVES, Op


class ProgramEntry(NamedTuple):
    """A node. `args` are earlier entries; the attribute of a buffer or a scalar is its position among those."""

    op: Op
    args: tuple[int, ...]
    shape: Shape
    dtype: DType
    attribute: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Program(NamedTuple):
    """`lasting` are the buffers, of those that a product takes on its right, whose packed forms could be kept."""

    entries: tuple[ProgramEntry, ...]
    outputs: tuple[int, ...]
    lasting: frozenset[int] = frozenset()

    def only_shape(self) -> Shape | None:
        """The shape of all the arrays, if the program is plain arithmetic on those and on single values."""
        shapes = {entry.shape for entry in self.entries}
        arrays = [shape for shape in shapes if math.prod(shape) != 1]
        plain = all(entry.op in PRIMITIVES or entry.op in (Op.BUFFER, Op.SCALAR, Op.CONSTANT) for entry in self.entries)
        return arrays[0] if plain and len(arrays) == 1 and 0 not in arrays[0] else None

    def reshaped(self, old: Shape, new: Shape) -> "Program":
        entries = [
            ProgramEntry(op, args, new if shape == old else shape, dtype, attribute)
            for op, args, shape, dtype, attribute in self.entries
        ]
        return Program(tuple(entries), self.outputs)


def linearise(outputs: Sequence[Node]) -> tuple[Program, list[Node], tuple[SupportsBytes, ...]]:
    """The program that computes `outputs`, the buffer nodes that it reads, and the cells of its block of scalars."""
    positions: dict[Node, int] = {}
    entries: list[ProgramEntry] = []
    buffers: list[Node] = []
    scalars: list[SupportsBytes] = []
    lasting: set[int] = set()
    buffer, scalar, product = Op.BUFFER, Op.SCALAR, Op.PRODUCT  # slow to look up in Python 3.11
    for node in ancestors(outputs):
        attribute = node.attribute
        if node.op == buffer:
            attribute = len(buffers)
            buffers.append(node)
        elif node.op == scalar:
            attribute = len(scalars)
            scalars.append(node.attribute)
        elif node.op == product and (weights := node.args[1]).op == buffer and not weights.attribute.shared:
            lasting.add(entries[positions[weights]].attribute)
        positions[node] = len(entries)
        entries.append(
            ProgramEntry(node.op, tuple([positions[arg] for arg in node.args]), node.shape, node.dtype, attribute)
        )
    program = Program(tuple(entries), tuple(positions[node] for node in outputs), frozenset(lasting))
    return program, buffers, tuple(scalars)
