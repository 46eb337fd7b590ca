"""Chooses among the layouts, and lays out the reductions that do not run along rows."""

import math
from dataclasses import replace

from fusion.core.kernel import Launch
from fusion.gpu_kernels.layouts.base import (
    BUSY_ITEMS,
    SHORT_AXIS,
    GroupLayout,
    Tile,
    ceiling_power,
    children,
    floor_power,
    most_lanes,
    to_end,
)
from fusion.gpu_kernels.layouts.maps import map_layout
from fusion.gpu_kernels.layouts.rows import row_layout
from fusion.gpu_kernels.layouts.scans import scan_layout, scan_parts
from fusion.gpu_kernels.layouts.streams import Stream, streams_of, vector_width

# Column sums: 70 us when an item takes 2 or 8 rows at a time, 68 with 4.
_FOLD_LANES = 4
_COLUMN_LANES = 4
# Tiles across a group's strip of columns: a warp's width, or one 128-byte line.
_WIDE_STRIP, _NARROW_STRIP = 32, 8
# Running totals in the first half of a split reduction. A sum of two arrays' squared differences: 145 us with 2**17,
# 132 with 2**20. Column sums, which have more partial results: 68 us with 2**19, 72 with 2**21.
_ROW_SPLIT_TOTALS, _COLUMN_SPLIT_TOTALS = 1 << 20, 1 << 19
_ELEMENTS_PER_TOTAL = 32
# A loop this short is folded by a single item.
_SERIAL_LOOP = 8


def choose_layout(launch: Launch, group_size: int, is_cpu: bool = False, growth: int = 1) -> GroupLayout:
    """The layout depends on sizes only through a few classes, so that new sizes reuse compiled kernels.

    Groups have at most `group_size` items, but for very long rows, which may have `growth` times as many.
    """
    most = most_lanes(launch, is_cpu)
    if len(launch.extents) == 1:
        return map_layout(launch, group_size, most)
    parents = launch.kernel.parents
    main = max(children(launch, 0), key=lambda loop: math.prod(launch.extents[loop]))
    order = tuple(range(len(launch.extents[0])))
    serial = GroupLayout(((), *(_fold_tiles(launch, loop, most) for loop in range(1, len(parents)))), order, group_size)
    if launch.kernel.ordered_loops.intersection(children(launch, 0)):
        return serial
    if launch.kernel.scans:
        return scan_layout(launch, group_size, most, is_cpu)
    streams = [s for s in streams_of(launch, range(len(parents))) if any(s.access.strides[main])]
    is_busy = launch.iterations(0) >= BUSY_ITEMS // 8
    if is_busy and not any(any(s.access.strides[0]) for s in streams):
        return serial  # all items read the same elements at the same time
    is_short = math.prod(launch.extents[main]) <= _SERIAL_LOOP
    column = _column_axis(launch, streams, main)
    if column is None:
        return serial if is_short else row_layout(launch, serial, main, most, growth)
    vector = min(vector_width(launch, streams, 0, column), _COLUMN_LANES, max(1, most // _FOLD_LANES))
    serial = replace(serial, tiles=((Tile(column, vector),), *serial.tiles[1:]), order=to_end(order, column))
    return serial if is_short else _column_layout(launch, serial, main, group_size)


def reduction_parts(launch: Launch, group_size: int) -> int:
    """Enough parts to fill a large GPU several times over, each still long enough to pay for combining its team."""
    layout = choose_layout(launch, group_size)
    if launch.kernel.scans:
        return scan_parts(launch, layout)
    outputs, team, wanted = launch.iterations(0), layout.team, _ROW_SPLIT_TOTALS
    if layout.sharing == "columns":
        # Once split there are enough groups for the wide strips, whose teams are smaller.
        across = -(-launch.extents[0][layout.order[-1]] // layout.tiles[0][0].vector)
        team = min(team, max(1, group_size // min(_WIDE_STRIP, ceiling_power(across))))
        wanted = _COLUMN_SPLIT_TOTALS
    totals = outputs * team
    work = max(launch.iterations(loop) for loop in range(len(launch.extents)))
    parts = min(wanted // totals, work // (totals * _ELEMENTS_PER_TOTAL), launch.extents[1][0])
    # A second launch costs more than two or three parts save.
    return floor_power(parts) if parts >= 4 else 1


def _column_layout(launch: Launch, serial: GroupLayout, main: int, group_size: int) -> GroupLayout:
    (tile,) = serial.tiles[0]
    across = -(-launch.extents[0][tile.axis] // tile.vector)
    count = across * launch.iterations(0) // launch.extents[0][tile.axis]
    # Narrower strips give more groups, which matters more than whole lines while the device is mostly idle.
    gap = min(_WIDE_STRIP if count >= BUSY_ITEMS // 64 else _NARROW_STRIP, ceiling_power(across), group_size)
    team = min(group_size // gap, floor_power(math.prod(launch.extents[main]) // (2 * _FOLD_LANES)))
    if team == 1:
        return serial
    tiles = list(serial.tiles)
    for loop in children(launch, 0):
        tiles[loop] = tuple(tile for tile in tiles[loop] if not tile.whole)  # the members divide these loops
    return replace(serial, tiles=tuple(tiles), sharing="columns", team=team)


def _column_axis(launch: Launch, streams: list[Stream], main: int) -> int | None:
    """The axis of loop 0 along which the data lies more densely than along `main`, if any."""
    if not streams:
        return None
    strides = streams[0].access.strides
    first = 0 if launch.last_extent is None else 1  # parts differ in length, so an item takes only one
    steps = [(abs(strides[0][axis]), axis) for axis in range(first, len(strides[0])) if launch.extents[0][axis] > 1]
    step, axis = min(((step, axis) for step, axis in steps if step), default=(math.inf, None))
    return axis if step < min(abs(stride) for stride in strides[main] if stride) else None


def _fold_tiles(launch: Launch, loop: int, most: int) -> tuple[Tile, ...]:
    """The tiles of a loop that an item walks by itself."""
    extents = launch.extents[loop]
    if children(launch, loop) or most < _FOLD_LANES:
        return ()
    last = len(extents) - 1
    if extents[last] <= SHORT_AXIS and not (loop == 1 and launch.last_extent is not None):
        return (Tile(last, extents[last], whole=True),)
    return (Tile(last, _FOLD_LANES) if loop in launch.kernel.ordered_loops else Tile(last, repeat=_FOLD_LANES),)
