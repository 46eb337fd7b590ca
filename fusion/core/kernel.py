"""What a back end is asked to run: a size-free `Kernel`, and a `Launch` that gives it sizes and operands.

A kernel is a list of instructions in SSA form over a tree of loops. Loop 0 is the parallel iteration space; every
other loop is one that reductions or scans run over. A loop may have several axes. Beside the primitives there are:

op        args           attribute        meaning
constant  -              bit pattern      a literal
scalar    -              n                the launch's n-th run-time scalar
load      -              n                the element that access n addresses
index     -              n                the element offset of access n itself, which has no buffer (int32 or int64)
gather    offset         n                the element at access n plus `offset` (int32 or int64; always in bounds)
lookup    code           n                entry `code` (uint8 or uint16) of the full table at access n; strides are 0
reduce    value[, pos]   LoopReduction    the reduction of its arguments over that loop
scan      value          LoopReduction    the reduction of its argument over that loop's iterations so far
product   [zero points]  ProductKind      the sum of a matmul or a convolution here: see `products`
store     value          n                writes access n; no two iterations write one element
place     offset, keep, value  n          as a store at access n plus `offset`, but only if `keep` holds
scatter   value, offset  n                writes access n plus `offset`, as the launch's `scattering` says
sort      load           gives positions  loop 1 in order; beside its load and its store the kernel has nothing
fft       load           is inverse       the Fourier transform over the axes of loop 1; likewise alone
check     value          n                writes `value` (int64) to access n if it is not 0; any one writer may win

float16 is only a storage type here: it is loaded, stored, gathered, looked up, selected by `where`, bit-cast, and
cast to and from float32. bool is one byte in memory, 0 or 1 when stored and true if not 0 when loaded. A complex
number is a storage type too: it is loaded, stored, gathered, looked up and reduced (but for a sum) whole, and all else
is done to its parts.

A kernel with a scan has one loop inside loop 0, whose axes are in the scan's order. A scan takes no bool. It multiplies
floats in order. It may add them in any order in which a term of 0 leaves the sum as it is, and no other term moves it
against that term's sign.

The position of an argmin or an argmax, if it is an `index`, never falls along an axis.

A store may address the very elements that a load of the same launch addresses (an update in place), so an element
is never computed twice, and a scope's stores come after its loads. Accesses overlap a store in no other way.

A kernel with a scatter has no other, and no inner loop. Nothing else in it addresses the scatter's buffer.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from fusion.core.dtypes import DType
from fusion.core.operations import Op, Scattering
from fusion.core.pipelines import Pipeline
from fusion.core.products import Product, ProductKind
from fusion.core.reducers import ORDERED, Reducer
from fusion.core.tiling import Tiling

READS = (Op.LOAD, Op.GATHER, Op.LOOKUP)
WRITES = (Op.STORE, Op.PLACE, Op.CHECK, Op.SCATTER)
MOVES = (Op.LOAD, Op.STORE)
ACCESSES = (*READS, *WRITES, Op.INDEX)


class Instruction(NamedTuple):
    """One value. `args` are the positions of earlier instructions; `loop` is the innermost loop it varies in."""

    op: Op
    dtype: DType
    args: tuple[int, ...] = ()
    attribute: Any = None
    loop: int = 0


class Kernel(NamedTuple):
    """`parents[n]` is the loop that encloses loop n; `parents[0]` is -1, and a parent precedes its children."""

    instructions: tuple[Instruction, ...]
    parents: tuple[int, ...] = (-1,)

    @property
    def kind(self) -> str:
        """The name that `explain` gives to this sort of kernel."""
        for instruction in self.instructions:
            if instruction.op == Op.PRODUCT:
                return "conv" if instruction.attribute == ProductKind.DEPTHWISE else str(instruction.attribute)
            if instruction.op in (Op.SCATTER, Op.SORT, Op.FFT):
                return str(instruction.op)
        if len(self.parents) > 1:
            return "scan" if self.scans else "reduce"
        return "table" if any(instruction.op == Op.LOOKUP for instruction in self.instructions) else "map"

    @property
    def scans(self) -> list[int]:
        """The position of each scan."""
        return [n for n, step in enumerate(self.instructions) if step.op == Op.SCAN]

    @property
    def ordered_loops(self) -> set[int]:
        """The loops whose iterations a reduction must take one after another."""
        reductions = [step.attribute for step in self.instructions if step.op == Op.REDUCE]
        return {loop for reducer, loop in reductions if reducer in ORDERED}

    @property
    def spare_sums(self) -> dict[int, int]:
        """The position of each spare_sum, and of the sum that it stands beside."""
        steps = self.instructions
        found = {(step.attribute, step.args): n for n, step in enumerate(steps) if step.op == Op.REDUCE}
        return {
            n: found[(Reducer.SUM, loop), steps[args[0]].args[:1]]
            for ((name, loop), args), n in found.items()
            if name == Reducer.SPARE_SUM
        }

    @property
    def product_position(self) -> int:
        """Where the `product` instruction is, in a kernel that has one."""
        return next(n for n, instruction in enumerate(self.instructions) if instruction.op == Op.PRODUCT)

    @property
    def has_right_zero(self) -> bool:
        """Whether the right operand of the product has a zero point that may not be 0."""
        zero_points = [self.instructions[n] for n in self.instructions[self.product_position].args[1:]]
        return any((each.op, each.attribute) != (Op.CONSTANT, 0) for each in zero_points)


def needed_for(instructions: Sequence[Instruction], wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
    """The positions `wanted` and all that they depend on, in order. What is `known` needs nothing more."""
    needed: set[int] = set()
    stack = list(wanted)
    while stack:
        n = stack.pop()
        if n not in needed:
            needed.add(n)
            if n not in known:
                stack += instructions[n].args
    return sorted(needed)


class Access(NamedTuple):
    """An affine address in elements: `offset + sum(strides[loop][axis] * position[loop][axis])`.

    `buffer` is a position among the buffers handed to the runner, or -1 for an `index`. Strides may be zero or
    negative. Each access belongs to one instruction, whose dtype is that of the elements.
    """

    buffer: int
    offset: int
    strides: tuple[tuple[int, ...], ...]


class Weighting(StrEnum):
    """The forms of a softmax, which differ only in rows that are out of the ordinary."""

    SHIFTED = auto()  # NaN in a row that has a NaN or +inf, or only -inf
    CLEARED = auto()  # 0 in such a row
    UNSHIFTED = auto()  # also NaN where an exponential overflows or all vanish, and 0 where only their total overflows


class Attention(NamedTuple):
    """Stands for the left operand of a matmul, which is then in no buffer: it is the softmax of each row of `scores`.

    That is the launch of another matmul of floats, with as many matrices and rows. Its one write is its last
    instruction, a store without a buffer, in the dtype in which the second product is summed.

    With a `diagonal`, a score is -inf if its column is greater than its row plus that. A weight of 0 times an infinite
    value is still NaN.
    """

    scores: "Launch"
    weighting: Weighting
    diagonal: int | None


@dataclass(frozen=True, slots=True)
class Launch:
    """One run of a kernel.

    `extents[loop]` has at least one axis, and no extent is 0. Axes of extent 1 are dropped (but for a loop's only
    axis), neighbours are merged where every access allows, and the last axis of a loop is the densest.

    `scalars[n]` is the 8-byte cell of the runner's scalar block whose leading bytes hold scalar n.

    `last_extent` is set in the first half of a split reduction: at the last position of axis 0 of loop 0, axis 0
    of loop 1 has this extent (at least 1) instead of its own.
    """

    kernel: Kernel
    extents: tuple[tuple[int, ...], ...]
    accesses: tuple[Access, ...]
    scalars: tuple[int, ...] = ()
    last_extent: int | None = None
    product: Product | None = None
    scattering: Scattering | None = None  # its layout is that of the graph; the scatter's access stands for it
    attention: Attention | None = None
    tiling: Tiling | None = None
    pipeline: Pipeline | None = None
    is_edge: bool = False  # a thin box, or the total of a few parts: its code should be small sooner than quick
    may_exchange: bool = False  # a copy of one whole buffer to another, after which nothing needs the first

    @property
    def parts(self) -> tuple["Launch", ...]:
        """The launch itself, and that of its scores if it has any."""
        return (self,) if self.attention is None else (self, self.attention.scores)

    def iterations(self, loop: int) -> int:
        """How often the body of `loop` runs in the whole launch."""
        parent = self.kernel.parents[loop]
        return math.prod(self.extents[loop]) * (self.iterations(parent) if parent >= 0 else 1)
