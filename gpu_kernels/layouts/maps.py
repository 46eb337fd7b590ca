"""Layouts of elementwise kernels: plain runs, pixels and transposes."""

import math

from fusion.core.kernel import Launch
from fusion.gpu_kernels.layouts.base import (
    LONG_AXIS,
    SHORT_AXIS,
    VECTOR_BYTES,
    GroupLayout,
    Tile,
    floor_power,
    to_end,
)
from fusion.gpu_kernels.layouts.streams import Stream, is_aligned, streams_of, vector_width

# What one item of a map loads. GELU: 135 us at 16 bytes, 132 at 32, 138 at 128.
_LOADED_BYTES = 32
_MOST_REPEATS = 4
# A shifted copy takes 129 us with 4. A stencil takes twice as many: 148 us, against 153.
_UNALIGNED_LANES = 4
# In tiles, where the stores are wide and where they are not. A transpose: 140 us at 4 and 150 at 16; one with odd
# sides: 190 us at 32 and 205 at 16.
_BLOCK_WIDTHS = (4, 32)


def map_layout(launch: Launch, group_size: int, most: int) -> GroupLayout:
    extents, streams = launch.extents[0], streams_of(launch, range(1))
    order = tuple(range(len(extents)))
    last = order[-1]
    dense = [axis for axis in reversed(order) if any(s.access.strides[0][axis] == 1 for s in streams)]
    widest = min(most, VECTOR_BYTES // max((s.itemsize for s in streams), default=4))

    short = next((axis for axis in dense if extents[axis] <= min(SHORT_AXIS, most)), None)
    if short is not None and len(order) > 1:
        order = (short, *(axis for axis in order if axis != short))
        pixels = _pixel_tile(streams, short, order[-1], min(widest, floor_power(most // extents[short])))
        return GroupLayout(((Tile(short, extents[short], whole=True), pixels),), order, group_size)

    across = next((axis for axis in dense if axis != last), None)
    if across is not None:
        # A transpose: each item turns a square over in its registers, and a group covers whole lines both ways.
        side = min(max(widest, 4), 8, floor_power(math.isqrt(most)))
        along = Tile(last, min(side, vector_width(launch, streams, 0, last)))
        width = min(_BLOCK_WIDTHS[along.vector == 1], group_size)
        return GroupLayout(
            ((Tile(across, side), along),), to_end(to_end(order, across), last), group_size, block_width=width
        )

    vector = min(vector_width(launch, streams, 0, last), most)
    if vector > 1:
        return GroupLayout((_aligned_tiles(launch, streams, vector, most),), order, group_size)
    return GroupLayout((_unaligned_tiles(launch, streams, widest, most),), order, group_size)


def _pixel_tile(streams: list[Stream], channel_axis: int, axis: int, lanes: int) -> Tile:
    interleaved = [s.itemsize for s in streams if s.stores and s.access.strides[0][channel_axis] == 1]
    if not interleaved:
        return Tile(axis, lanes)
    # Wide stores that lie pixels apart each fill part of a sector: 138 us for 2**24 RGB pixels, against 103.
    vector = min(lanes, floor_power(4 // max(interleaved)))
    return Tile(axis, vector) if vector > 1 else Tile(axis, repeat=min(2, lanes))


def _aligned_tiles(launch: Launch, streams: list[Stream], vector: int, most: int) -> tuple[Tile, ...]:
    last = len(launch.extents[0]) - 1
    loaded = sum({s.access.buffer: s.itemsize for s in streams if not s.stores}.values()) or _LOADED_BYTES
    repeat = min(floor_power(_LOADED_BYTES // (vector * loaded)), _MOST_REPEATS, most // vector)
    if last == 0 or launch.extents[0][last] >= LONG_AXIS:
        return (Tile(last, vector, repeat),)
    return Tile(last - 1, repeat=repeat), Tile(last, vector)


def _unaligned_tiles(launch: Launch, streams: list[Stream], widest: int, most: int) -> tuple[Tile, ...]:
    """Some loads go element by element, but the stores may still be wide."""
    last = len(launch.extents[0]) - 1
    vector = min(widest, _UNALIGNED_LANES)
    for access in (s.access for s in streams if s.stores):
        while vector > 1 and not (access.strides[0][last] == 1 and is_aligned(launch, access, vector, {(0, last)})):
            vector //= 2
    if last == 0:
        return (Tile(last, vector, min(_UNALIGNED_LANES, most) // vector),)
    # Neighbouring rows, which a stencil finds in the cache.
    return Tile(last - 1, min(2 * _UNALIGNED_LANES, most) // vector), Tile(last, vector)
