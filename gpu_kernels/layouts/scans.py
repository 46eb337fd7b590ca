"""Layouts of scans: a team of neighbouring items walks each row, or each item walks a column.

The order in which floats are added depends only on the extents, and on the dtypes and the reads of the scans' terms.
So the first and the last launch of a scan that is cut into parts agree in it.
"""

import math

from fusion.core.kernel import ACCESSES, Launch, needed_for
from fusion.core.operations import Op
from fusion.gpu_kernels.layouts.base import (
    BUSY_ITEMS,
    VECTOR_BYTES,
    GroupLayout,
    Tile,
    ceiling_power,
    floor_power,
    to_end,
)

# Four warps pass their totals through local memory in one step.
_TEAM = 128
_NEIGHBOURS, _RUNS = 4, 4
# A line this short is walked by a single item.
_SERIAL_LINE = 8
# With fewer columns, neighbouring items would be in different parts, far from each other.
_LEAST_COLUMNS = 16
# The groups of a scan that is cut, and the least that a part of a row and of a column has.
_GROUPS, _LEAST_ROW_PART, _LEAST_COLUMN_PART = 8192, 2048, 32


def scan_layout(launch: Launch, group_size: int, most: int, is_cpu: bool) -> GroupLayout:
    outer, extents = launch.extents
    order, last = tuple(range(len(outer))), len(extents) - 1
    is_cut, length = launch.last_extent is not None, math.prod(extents)
    column = _column_axis(launch)
    # A CPU gains nothing by teams, and PoCL took minutes to compile some of their loops with barriers.
    if column is not None or length <= _SERIAL_LINE or is_cpu:
        tiles = ((), (Tile(last, min(most, _NEIGHBOURS)),))
        return GroupLayout(tiles, order if column is None else to_end(order, column), group_size)
    widest = max(launch.kernel.instructions[n].dtype.itemsize for n in launch.kernel.scans)
    vector = min(_NEIGHBOURS, VECTOR_BYTES // widest)
    group_size = min(group_size, _TEAM)
    is_long = not last and length >= group_size * vector * _RUNS
    repeat = _RUNS if is_long and (is_cut or most >= vector * _RUNS) else 1
    team = min(group_size, ceiling_power(-(-length // vector)))
    tiles = ((), (Tile(last, vector, repeat),))
    return GroupLayout(tiles, order, group_size, "rows", team, fitted=repeat > 1)


def scan_parts(launch: Launch, layout: GroupLayout) -> int:
    lines, length = launch.iterations(0), math.prod(launch.extents[1])
    if layout.sharing is None:
        parts = min(BUSY_ITEMS // lines, length // _LEAST_COLUMN_PART)
    else:
        parts = min(_GROUPS // lines, length // _LEAST_ROW_PART) if lines < _GROUPS // 16 else 1
    parts = min(parts, launch.extents[1][0])
    # Two more launches and a second reading cost more than a few parts save.
    return floor_power(parts) if parts >= 8 else 1


def _column_axis(launch: Launch) -> int | None:
    """The axis of loop 0 along which the terms lie more densely than along the scan, if there are many columns."""
    steps = launch.kernel.instructions
    beneath = (steps[n] for n in needed_for(steps, launch.kernel.scans))
    reads = (launch.accesses[step.attribute].strides for step in beneath if step.op in ACCESSES and step.op != Op.INDEX)
    axes = range(launch.last_extent is not None, len(launch.extents[0]))  # the first may count parts
    for outer, inner in reads:
        moving = [
            (abs(outer[axis]), axis) for axis in axes if outer[axis] and launch.extents[0][axis] >= _LEAST_COLUMNS
        ]
        if any(inner) and moving:
            step, axis = min(moving)
            return axis if step < min(abs(stride) for stride in inner if stride) else None
    return None
