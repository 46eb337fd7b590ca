"""Cuts a long reduction with few results into two launches: one over parts of it, and one over the parts' results."""

import dataclasses
import functools
import math
from collections.abc import Callable

from fusion._plan.assembler import Assembler
from fusion.core.dtypes import DType, Shape
from fusion.core.kernel import ACCESSES, WRITES, Access, Instruction, Kernel, Launch, needed_for
from fusion.core.layout import contiguous
from fusion.core.operations import LoopReduction, Op
from fusion.core.reducers import EXTREME_OF, Reducer

SHARED = "a long reduction is shared among all threads"
_WHOLE_VECTORS = 256  # parts start on a multiple of this, so that none but the last has a ragged end
_FEW_RESULTS = 16


def can_split(launch: Launch) -> bool:
    """Whether the kernel makes one pass over one loop in any order, and writes nothing but the results."""
    instructions = launch.kernel.instructions
    if launch.kernel.parents.count(0) != 1 or 1 in launch.kernel.ordered_loops or launch.kernel.scans:
        return False
    after: set[int] = set()
    for n, instruction in enumerate(instructions):
        late = bool(after.intersection(instruction.args))
        is_result = instruction.op in (Op.STORE, Op.PLACE)
        if (instruction.loop and (late or is_result)) or (instruction.op == Op.REDUCE and late):
            return False
        if late or _is_outer_reduction(instruction):
            after.add(n)
    return bool(after)


def split(launch: Launch, parts: int, allocate: Callable[[Shape, DType], int]) -> tuple[Launch, Launch]:
    """`allocate` gives a buffer for partial results."""
    outer, (length, *inner) = launch.extents[:2]
    step = -(-length // parts)
    if not inner and step > _WHOLE_VECTORS:
        step += -step % _WHOLE_VECTORS
    parts = -(-length // step)
    rank = 0 if outer == (1,) else len(outer)
    partial_strides = contiguous((parts, *outer[:rank])).strides

    first = Excerpt(launch, functools.partial(in_parts, step, rank))
    second = Excerpt(launch, lambda access: access._replace(strides=(access.strides[0], (0,))))
    spare_sums = launch.kernel.spare_sums
    partials: dict[int, int] = {}
    for n, instruction in enumerate(launch.kernel.instructions):
        if _is_outer_reduction(instruction):
            reducer = instruction.attribute.reducer
            args = tuple(first.copy(arg) for arg in instruction.args)
            states = [(reducer, instruction.dtype, args)]
            if reducer in EXTREME_OF:
                states.insert(0, (EXTREME_OF[reducer], launch.kernel.instructions[instruction.args[0]].dtype, args[:1]))
            loaded = []
            for name, dtype, operands in states:
                buffer = allocate((parts, math.prod(outer)), dtype)
                idle = tuple((0,) * len(extents) for extents in launch.extents[1:])
                partial = partials[n] = first.assembler.add(Op.REDUCE, dtype, operands, LoopReduction(name, 1))
                if n in spare_sums:
                    # A part whose own sum is finite has no spare one, yet the whole may need it.
                    reducer, partial = Reducer.SUM, first.assembler.scaled_sum(partials[spare_sums[n]], partial)
                first.access(Op.STORE, dtype, (partial,), Access(buffer, 0, (partial_strides, *idle)))
                access = Access(buffer, 0, (partial_strides[1:] or (0,), partial_strides[:1]))
                loaded.append(second.access(Op.LOAD, dtype, (), access, loop=1))
            second.copies[n] = second.assembler.add(
                Op.REDUCE, instruction.dtype, tuple(loaded), LoopReduction(reducer, 1)
            )
        elif instruction.op in WRITES:
            (first if instruction.loop else second).copy(n)
    extents = ((parts, *outer[:rank]), (step, *inner), *launch.extents[2:])
    return (
        dataclasses.replace(first.launch(launch.kernel.parents, extents), last_extent=length - (parts - 1) * step),
        dataclasses.replace(second.launch((-1, 0), (outer, (parts,))), is_edge=math.prod(outer) <= _FEW_RESULTS),
    )


def in_parts(step: int, rank: int, access: Access) -> Access:
    """With a first axis of loop 0 that counts parts, each of `step` positions of axis 0 of loop 1."""
    own, swept, *deeper = access.strides
    return access._replace(strides=((swept[0] * step, *own[:rank]), swept, *deeper))


def _is_outer_reduction(instruction: Instruction) -> bool:
    return instruction.op == Op.REDUCE and instruction.loop == 0


class Excerpt:
    """A kernel that is put together from instructions of the original and new ones."""

    def __init__(self, original: Launch, adapt: Callable[[Access], Access]) -> None:
        self.original = original
        self.adapt = adapt
        self.assembler = Assembler()
        self.accesses: list[Access] = []
        self.scalars: list[int] = []
        self.copies: dict[int, int] = {}

    def access(self, op: Op, dtype: DType, args: tuple[int, ...], access: Access, loop: int = 0) -> int:
        self.accesses.append(access)
        return self.assembler.add(op, dtype, args, len(self.accesses) - 1, loop)

    def copy(self, wanted: int) -> int:
        """The original's instruction, with all that it needs."""
        instructions = self.original.kernel.instructions
        for n in needed_for(instructions, [wanted], self.copies):
            if n in self.copies:
                continue
            op, dtype, args, attribute, loop = instructions[n]
            args = tuple(self.copies[arg] for arg in args)
            if op in ACCESSES:
                self.copies[n] = self.access(op, dtype, args, self.adapt(self.original.accesses[attribute]), loop)
                continue
            if op == Op.SCALAR:
                self.scalars.append(self.original.scalars[attribute])
                attribute = len(self.scalars) - 1
            self.copies[n] = self.assembler.add(op, dtype, args, attribute, loop)
        return self.copies[wanted]

    def launch(self, parents: tuple[int, ...], extents: tuple[tuple[int, ...], ...]) -> Launch:
        return Launch(Kernel(self.assembler.finish(), parents), extents, tuple(self.accesses), tuple(self.scalars))
