"""Layouts of reductions along rows, each of which a team of neighbouring items shares."""

import math
from dataclasses import replace

from fusion.core.kernel import Launch
from fusion.core.schedule import worth_keeping
from fusion.gpu_kernels.layouts.base import (
    BUSY_ITEMS,
    LONG_AXIS,
    GroupLayout,
    Tile,
    ceiling_power,
    children,
    floor_power,
    run_step,
)
from fusion.gpu_kernels.layouts.streams import streams_of, vector_width

# From this many elements a reduction far outlasts its launch, and its kernel is fitted to the length of its rows. On an
# H100, softmax over rows of 21 then takes 183 us against 418, and layer norm over 769 takes 183 against 211.
_FITTED_ELEMENTS = 1 << 23
# An item's share of a row, unless it is fitted.
_LANES = 16
# A fitted team grows to a warp, whose members may exchange registers, until each has this few bytes and runs of the
# row, and further only to spare them this many lanes. Softmax over 21 on an H100: 183 us at 32 bytes, 489 at 64.
_WARP, _FEW_BYTES, _FEW_RUNS, _MANY_LANES = 32, 32, 8, 28
# What a member may hold of a row. In a grown group it has fewer registers.
_HELD_BYTES, _HELD_LANES, _GROWN_HELD_LANES = 256, 64, 32
# Small teams wait less in small groups. Layer norm over 769, in float16 on an H100: 119 us, and 147 in groups of 256.
_GROUP = 128
# Tiles for each member when there are many rows. Row sums: 77 us with 1, 75 with 2 or 4.
_ROUNDS = 2
# Grown groups have fewer rows under way, which then stay in the cache between passes. Softmax over 50,257 on an
# H100: 281 us in groups of 1,024, 456 in groups of 256.
_GROWN_FROM, _GROWN_LANES = 1 << 13, 8


def row_layout(launch: Launch, serial: GroupLayout, main: int, most: int, growth: int) -> GroupLayout:
    """`serial` is the layout without teams, and `main` the longest of the loops directly inside loop 0."""
    serial = replace(serial, sharing="rows", fitted=launch.iterations(main) >= _FITTED_ELEMENTS)
    kept, largest = worth_keeping(launch.kernel, loads=True), serial.group_size
    layout = _held(launch, serial, main, kept, min(most, _HELD_LANES), largest)
    if layout is None and kept and growth > 1 and math.prod(launch.extents[main]) >= _GROWN_FROM:
        largest *= growth
        layout = _held(launch, serial, main, kept, min(most, _GROWN_HELD_LANES), largest)
        layout = layout or _swept(launch, serial, main, min(most, _GROWN_LANES), largest)
    layout = layout or _swept(launch, serial, main, min(most, _LANES), largest)
    return replace(layout, group_size=max(layout.team, min(serial.group_size, _GROUP)))


def _held(
    launch: Launch, serial: GroupLayout, main: int, kept: tuple[int, ...], most: int, largest: int
) -> GroupLayout | None:
    """A row in the registers of a team of at most `largest`, if it fits."""
    shared = children(launch, 0)
    is_flat = len(shared) == len(launch.extents) - 1 and all(len(launch.extents[loop]) == 1 for loop in shared)
    if not is_flat or launch.last_extent is not None or not (kept or serial.fitted):
        return None
    (length,) = launch.extents[main]
    kept_bytes = sum(launch.kernel.instructions[n].dtype.itemsize for n in kept)
    most = min(most, floor_power(_HELD_BYTES // max(kept_bytes, 1)))
    vectors = {loop: _vector_in(launch, loop, most, serial.fitted) for loop in shared}
    if serial.fitted:
        itemsize = max((s.itemsize for s in streams_of(launch, range(main, main + 1))), default=4)
        few = min(_FEW_BYTES // itemsize, _FEW_RUNS * vectors[main])
        team = min(_WARP, ceiling_power(-(-length // few)))
        team = min(max(team, ceiling_power(-(-length // min(most, _MANY_LANES)))), largest)
        runs = {loop: -(-launch.extents[loop][0] // (team * vector)) for loop, vector in vectors.items()}
        runs = {loop: count + -count % run_step(count) for loop, count in runs.items()}
    else:
        lanes = max(min(_LANES, most), ceiling_power(-(-length // largest)))
        team = ceiling_power(-(-length // lanes))
        runs = {loop: lanes // vector for loop, vector in vectors.items()}
    if runs[main] * vectors[main] > most:
        return None
    tiles = ((), *((Tile(0, vectors[loop], runs[loop]),) for loop in shared))
    return replace(serial, tiles=tiles, team=team, held=True, kept=kept)


def _swept(launch: Launch, serial: GroupLayout, main: int, lanes: int, largest: int) -> GroupLayout:
    """The team passes over the row in a loop."""
    tiles = list(serial.tiles)
    for loop in children(launch, 0):
        extents, vector = launch.extents[loop], _vector_in(launch, loop, lanes, serial.fitted)
        repeat = lanes // vector if len(extents) == 1 or extents[-1] >= LONG_AXIS else 1
        tiles[loop] = () if children(launch, loop) else (Tile(len(extents) - 1, vector, repeat),)
    taken = math.prod(tile.vector * tile.repeat for tile in tiles[main])
    # With few rows every item helps; with many, a smaller team spends less on combining its results.
    rounds = _ROUNDS if launch.iterations(main) >= BUSY_ITEMS * taken else 1
    team = min(largest, ceiling_power(-(-math.prod(launch.extents[main]) // (taken * rounds))))
    return replace(serial, tiles=tuple(tiles), team=team)


def _vector_in(launch: Launch, loop: int, lanes: int, fitted: bool) -> int:
    streams = streams_of(launch, range(loop, loop + 1))
    return min(vector_width(launch, streams, loop, len(launch.extents[loop]) - 1, narrower=fitted), lanes)
