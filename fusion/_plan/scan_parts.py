"""Cuts the long lines of a scan into parts, with three launches: for the total of each part, for the running totals,
and for the scan of each part from the total before it."""

import dataclasses
import functools
import math
from collections.abc import Callable

from fusion._plan.splitting import Excerpt, in_parts
from fusion.core.dtypes import BOOL, DType, Shape, to_bits
from fusion.core.kernel import WRITES, Access, Launch, needed_for
from fusion.core.layout import contiguous
from fusion.core.operations import COMBINED_BY, LoopReduction, Op
from fusion.core.reducers import Reducer, is_rounded, scan_identity

_WHOLE_ROUNDS = 2048  # long parts are a multiple of this, so that none but the last has a ragged end


def can_cut(launch: Launch) -> bool:
    """Whether the kernel has scans that may be regrouped and do not wait for each other, and only writes along them."""
    steps, scans = launch.kernel.instructions, launch.kernel.scans
    beneath = needed_for(steps, [steps[n].args[0] for n in scans])
    if not scans or any(steps[n].op == Op.SCAN for n in beneath):
        return False
    if any(steps[n].attribute.reducer == Reducer.PROD and steps[n].dtype.kind == "f" for n in scans):
        return False
    return not any(step.op == Op.REDUCE or (step.op in (Op.STORE, Op.PLACE) and not step.loop) for step in steps)


def cut_scans(launch: Launch, parts: int, allocate: Callable[[Shape, DType], int]) -> tuple[Launch, Launch, Launch]:
    """`allocate` gives a buffer for the totals."""
    outer, (length, *inner) = launch.extents
    step = -(-length // parts)
    if not inner and step > _WHOLE_ROUNDS // 2:
        step += -step % _WHOLE_ROUNDS
    parts = -(-length // step)
    rank = 0 if outer == (1,) else len(outer)
    lines = contiguous((*outer, parts + 1)).strides[:-1]
    # The accesses to a line's totals, from the launches over parts and from the one along them.
    of_part, along_parts = ((1, *lines[:rank]), (0,) * (1 + len(inner))), (lines if rank else (0,), (1,))

    first, second, third = (Excerpt(launch, functools.partial(in_parts, step, rank)) for _ in range(3))
    for n in launch.kernel.scans:
        _, dtype, (term,), (reducer, _), _ = launch.kernel.instructions[n]
        totals, running = (allocate((math.prod(outer), parts + 1), dtype) for _ in range(2))
        # A running sum of floats ends exactly on the total that the next part is told of.
        operand, how = (first.copy(n), Reducer.LAST) if is_rounded(reducer, dtype) else (first.copy(term), reducer)
        total = first.assembler.add(Op.REDUCE, dtype, (operand,), LoopReduction(how, 1))
        first.access(Op.STORE, dtype, (total,), Access(totals, 0, of_part))

        total = second.access(Op.LOAD, dtype, (), Access(totals, 0, along_parts), loop=1)
        so_far = second.assembler.add(Op.SCAN, dtype, (total,), LoopReduction(reducer, 1), 1)
        second.access(Op.STORE, dtype, (so_far,), Access(running, 1, along_parts), loop=1)
        nothing = second.assembler.add(Op.CONSTANT, dtype, (), to_bits(scan_identity(reducer, dtype), dtype))
        second.access(Op.STORE, dtype, (nothing,), Access(running, 0, (along_parts[0], (0,))))

        before, own = third.access(Op.LOAD, dtype, (), Access(running, 0, of_part)), third.copy(n)
        value = third.assembler.add(COMBINED_BY[reducer.plain], dtype, (before, own))
        if reducer == Reducer.SUM and is_rounded(reducer, dtype):
            total = third.access(Op.LOAD, dtype, (), Access(totals, 0, of_part))
            after = third.access(Op.LOAD, dtype, (), Access(running, 1, of_part))
            value = _in_line_with(third, dtype, value, own, total, after)
        third.copies[n] = value
    for n, instruction in enumerate(launch.kernel.instructions):
        if instruction.op in WRITES:
            third.copy(n)
    extents, last_extent = ((parts, *outer[:rank]), (step, *inner)), length - (parts - 1) * step
    start, end = (
        dataclasses.replace(each.launch((-1, 0), extents), last_extent=last_extent) for each in (first, third)
    )
    return start, second.launch((-1, 0), (outer, (parts,))), end


def _in_line_with(excerpt: Excerpt, dtype: DType, value: int, own: int, total: int, after: int) -> int:
    """The next part starts from `after`, which is rounded otherwise than `value` is where this part's `own` sum reaches
    its `total`. So `value` is kept on that side of `after` on which `own` is of `total`."""

    def both(first: tuple[int, int], second: tuple[int, int]) -> int:
        add = excerpt.assembler.add
        return add(Op.BITWISE_AND, BOOL, (add(Op.LESS_EQUAL, BOOL, first), add(Op.LESS, BOOL, second)))

    sides = both((own, total), (after, value)), both((total, own), (value, after))
    return excerpt.assembler.add(Op.WHERE, dtype, (excerpt.assembler.add(Op.BITWISE_OR, BOOL, sides), after, value))
