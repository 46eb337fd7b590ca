"""Joins the short rows of a map into long ones, when only broadcast rows keep its last two axes apart.

Each such row is first repeated in scratch memory. The long rows then run on the kernel that the short ones would.
"""

import dataclasses
from typing import NamedTuple

from fusion.core.kernel import ACCESSES, Access, Launch
from fusion.core.operations import Op
from fusion.cpu_kernels.layout import SHORT
from fusion.cpu_kernels.runtime import Repetition
from fusion.cpu_kernels.variant import MOST_LANES

# So many rows of any length make a whole number of the widest steps.
_JOINED_ROWS = MOST_LANES
# Joining float32 rows of 5 was 3 to 6 times as fast, and of 40 no faster.
_LONGEST_JOINED = 31
_LEAST_ROWS = 8 * _JOINED_ROWS


class Joined(NamedTuple):
    repetitions: list[Repetition]
    launches: list[Launch]
    scratch_bytes: int


def join_rows(launch: Launch, scratch: int) -> Joined | None:
    """None if that is impossible or would not pay. `scratch` is the number of the scratch buffer."""
    if len(launch.extents) > 1 or len(launch.extents[0]) < 2:
        return None
    *outer, rows, length = launch.extents[0]
    if not SHORT < length <= _LONGEST_JOINED or rows < _LEAST_ROWS:
        return None
    accesses, repetitions, used = list(launch.accesses), [], 0
    for step in launch.kernel.instructions:
        if step.op in ACCESSES:
            buffer, offset, ((*others, down, along),) = accesses[step.attribute]
            if down == along * length:
                continue
            if step.op != Op.LOAD or along != 1 or down or any(others):
                return None
            size = step.dtype.itemsize
            repetitions.append(Repetition(buffer, offset * size, scratch, used, length * size, _JOINED_ROWS))
            accesses[step.attribute] = accesses[step.attribute]._replace(buffer=scratch, offset=used // size)
            used += length * size * _JOINED_ROWS

    def part(first: int, count: int, joined: int) -> Launch:
        moved = []
        for buffer, offset, ((*others, down, along),) in accesses:
            moved.append(Access(buffer, offset + first * down, ((*others, down * joined, along),)))
        return dataclasses.replace(launch, extents=((*outer, count, length * joined),), accesses=tuple(moved))

    whole, rest = divmod(rows, _JOINED_ROWS)
    last = [part(rows - rest, 1, rest)] if rest else []
    return Joined(repetitions, [part(0, whole, _JOINED_ROWS), *last], used)
