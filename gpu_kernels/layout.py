"""Decides how a launch's iterations are dealt to work-items. Map, row and column kernels differ only in this."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fusion.core.kernel import ACCESSES, Access, Launch
from fusion.core.primitives import PRIMITIVES
from fusion.core.schedule import worth_keeping

VECTOR_BYTES = 16

# Times are for 2**26 float32 elements on an H200, where a copy takes 131 us.
# What one item of a map loads. GELU: 135 us at 16 bytes, 132 at 32, 138 at 128.
_LOADED_BYTES = 32
_MOST_REPEATS = 4
# A shifted copy takes 129 us with 4. A stencil takes twice as many: 148 us, against 153.
_UNALIGNED_LANES = 4
# In tiles, where the stores are wide and where they are not. A transpose: 140 us at 4 and 150 at 16; one with odd
# sides: 190 us at 32 and 205 at 16.
_BLOCK_WIDTHS = (4, 32)
# From this many elements a reduction outlasts its launch, and its kernel is fitted to the length of its rows. On an
# H100, where a copy takes 182 us, softmax over rows of 21 then takes 183 against 418, and layer norm over 769 183
# against 211.
_FITTED_ELEMENTS = 1 << 21
# An item's share of a row, unless it is fitted.
_ROW_LANES = 16
# A fitted team grows to a warp, whose members may exchange registers, while they have this few lanes each, and
# further only to spare them this many.
_WARP, _FEW_LANES, _MANY_LANES = 32, 8, 28
_MOST_LANES = 64
# Small teams wait less in small groups. Layer norm over 769, in float16 on an H100: 119 us, and 147 in groups of 256.
_ROW_GROUP = 128
# Larger groups have fewer rows under way, which then stay in the cache between passes. Softmax over 50,257 on an
# H100: 281 us in groups of 1,024, 456 in groups of 256.
_VERY_LONG_ROW = 1 << 15
# Tiles for each member when there are many rows. Row sums: 77 us with 1, 75 with 2 or 4.
_ROW_ROUNDS = 2
# Column sums: 70 us when an item takes 2 or 8 rows at a time, 68 with 4.
_FOLD_LANES = 4
_COLUMN_LANES = 4
# Tiles across a group's strip of columns: a warp's width, or one 128-byte line.
_WIDE_STRIP, _NARROW_STRIP = 32, 8
# About as many items as the largest GPUs hold at once.
_BUSY_ITEMS = 1 << 18
# Running totals in the first half of a split reduction. A sum of two arrays' squared differences: 145 us with 2**17,
# 132 with 2**20. Column sums, which have more partial results: 68 us with 2**19, 72 with 2**21.
_ROW_SPLIT_TOTALS, _COLUMN_SPLIT_TOTALS = 1 << 20, 1 << 19
_ELEMENTS_PER_TOTAL = 32
# Image channels and coordinates: an axis this short is unrolled, and its extent becomes part of the variant.
_SHORT_AXIS = 4
# Under this length neighbouring items would not fill a 128-byte line between them, were each to take several steps.
_LONG_AXIS = 128
# A loop this short is folded by a single item.
_SERIAL_LOOP = 8
# Bounds on what one item unrolls, in the cost units of `PRIMITIVES` and in bytes of registers.
_UNROLLED_COST = 4096
# A CPU hides no latency by unrolling, and its compiler takes far longer over each copy.
_CPU_UNROLLED_COST = 256
_ACCESS_COST = 4
_HELD_BYTES = 256
# A stride beyond any real one.
_FAR = 1 << 62


class Tile(NamedTuple):
    """What one item takes of an axis at a time: `repeat` evenly spaced runs of `vector` neighbours.

    If `whole`, the axis has exactly `vector` elements.
    """

    axis: int
    vector: int = 1
    repeat: int = 1
    whole: bool = False


@dataclass(frozen=True, slots=True)
class Layout:
    """`tiles[loop]` are unrolled in each item, and `order` lists the axes of loop 0, the densest last.

    With `sharing`, a team of `team` items works on each tile of loop 0 and divides the loops directly inside it.
    Its members are neighbours for "rows", and as far apart as the group allows for "columns". The team's size is a
    run-time value, unless it is `fitted`. If `held`, one tile for each member covers those loops, and the values
    `kept` stay in registers.

    With `block_width`, a group takes a rectangle of the last two axes of `order`, this many tiles wide.
    """

    tiles: tuple[tuple[Tile, ...], ...]
    order: tuple[int, ...]
    group_size: int
    sharing: Literal["rows", "columns"] | None = None
    team: int = 1
    fitted: bool = False
    held: bool = False
    kept: tuple[int, ...] = ()
    block_width: int = 0


class _Stream(NamedTuple):
    access: Access
    itemsize: int
    stores: bool


def choose_layout(launch: Launch, group_size: int, is_cpu: bool = False, growth: int = 1) -> Layout:
    """The layout depends on sizes only through a few classes, so that new sizes reuse compiled kernels.

    Groups have at most `group_size` items, but for very long rows, which may have `growth` times as many.
    """
    most = most_lanes(launch, is_cpu)
    if len(launch.extents) == 1:
        return _map_layout(launch, group_size, most)
    parents = launch.kernel.parents
    main = max(_children(launch, 0), key=lambda loop: math.prod(launch.extents[loop]))
    order = tuple(range(len(launch.extents[0])))
    folds = (_fold_tiles(launch, loop, most) for loop in range(1, len(parents)))
    serial = Layout(((), *folds), order, group_size, fitted=launch.iterations(main) >= _FITTED_ELEMENTS)
    streams = [s for s in _streams(launch, range(len(parents))) if any(s.access.strides[main])]
    is_busy = launch.iterations(0) >= _BUSY_ITEMS // 8
    if is_busy and not any(any(s.access.strides[0]) for s in streams):
        return serial  # all items read the same elements at the same time
    is_short = math.prod(launch.extents[main]) <= _SERIAL_LOOP
    column = _column_axis(launch, streams, main)
    if column is None:
        return serial if is_short else _row_layout(launch, serial, main, most, growth)
    vector = min(_vector(launch, streams, 0, column), _COLUMN_LANES, max(1, most // _FOLD_LANES))
    serial = replace(serial, tiles=((Tile(column, vector),), *serial.tiles[1:]), order=_to_end(order, column))
    return serial if is_short else _column_layout(launch, serial, main, group_size)


def reduction_parts(launch: Launch, group_size: int) -> int:
    """Enough parts to fill a large GPU several times over, each still long enough to pay for combining its team."""
    layout = choose_layout(launch, group_size)
    outputs, team, wanted = launch.iterations(0), layout.team, _ROW_SPLIT_TOTALS
    if layout.sharing == "columns":
        # Once split there are enough groups for the wide strips, whose teams are smaller.
        across = -(-launch.extents[0][layout.order[-1]] // layout.tiles[0][0].vector)
        team = min(team, max(1, group_size // min(_WIDE_STRIP, _ceiling_power(across))))
        wanted = _COLUMN_SPLIT_TOTALS
    totals = outputs * team
    work = max(launch.iterations(loop) for loop in range(len(launch.extents)))
    parts = min(wanted // totals, work // (totals * _ELEMENTS_PER_TOTAL), launch.extents[1][0])
    # A second launch costs more than two or three parts save.
    return floor_power(parts) if parts >= 4 else 1


def is_aligned(launch: Launch, access: Access, width: int, within: set[tuple[int, int]]) -> bool:
    """Whether every step along an axis not `within` (loop, axis) leaves the address a multiple of `width`."""
    return access.offset % width == 0 and all(
        stride % width == 0 or launch.extents[loop][axis] == 1 or (loop, axis) in within
        for loop, strides in enumerate(access.strides)
        for axis, stride in enumerate(strides)
    )


def _map_layout(launch: Launch, group_size: int, most: int) -> Layout:
    extents, streams = launch.extents[0], _streams(launch, range(1))
    order = tuple(range(len(extents)))
    last = order[-1]
    dense = [axis for axis in reversed(order) if any(s.access.strides[0][axis] == 1 for s in streams)]
    widest = min(most, VECTOR_BYTES // max((s.itemsize for s in streams), default=4))

    short = next((axis for axis in dense if extents[axis] <= min(_SHORT_AXIS, most)), None)
    if short is not None and len(order) > 1:
        order = (short, *(axis for axis in order if axis != short))
        pixels = _pixel_tile(streams, short, order[-1], min(widest, floor_power(most // extents[short])))
        return Layout(((Tile(short, extents[short], whole=True), pixels),), order, group_size)

    across = next((axis for axis in dense if axis != last), None)
    if across is not None:
        # A transpose: each item turns a square over in its registers, and a group covers whole lines both ways.
        side = min(max(widest, 4), 8, floor_power(math.isqrt(most)))
        along = Tile(last, min(side, _vector(launch, streams, 0, last)))
        width = min(_BLOCK_WIDTHS[along.vector == 1], group_size)
        return Layout(
            ((Tile(across, side), along),), _to_end(_to_end(order, across), last), group_size, block_width=width
        )

    vector = min(_vector(launch, streams, 0, last), most)
    if vector > 1:
        return Layout((_aligned_tiles(launch, streams, vector, most),), order, group_size)
    return Layout((_unaligned_tiles(launch, streams, widest, most),), order, group_size)


def _pixel_tile(streams: list[_Stream], channel_axis: int, axis: int, lanes: int) -> Tile:
    interleaved = [s.itemsize for s in streams if s.stores and s.access.strides[0][channel_axis] == 1]
    if not interleaved:
        return Tile(axis, lanes)
    # Wide stores that lie pixels apart each fill part of a sector: 138 us for 2**24 RGB pixels, against 103.
    vector = min(lanes, floor_power(4 // max(interleaved)))
    return Tile(axis, vector) if vector > 1 else Tile(axis, repeat=min(2, lanes))


def _aligned_tiles(launch: Launch, streams: list[_Stream], vector: int, most: int) -> tuple[Tile, ...]:
    last = len(launch.extents[0]) - 1
    loaded = sum({s.access.buffer: s.itemsize for s in streams if not s.stores}.values()) or _LOADED_BYTES
    repeat = min(floor_power(_LOADED_BYTES // (vector * loaded)), _MOST_REPEATS, most // vector)
    if last == 0 or launch.extents[0][last] >= _LONG_AXIS:
        return (Tile(last, vector, repeat),)
    return Tile(last - 1, repeat=repeat), Tile(last, vector)


def _unaligned_tiles(launch: Launch, streams: list[_Stream], widest: int, most: int) -> tuple[Tile, ...]:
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


def _row_layout(launch: Launch, serial: Layout, main: int, most: int, growth: int) -> Layout:
    kept = worth_keeping(launch.kernel, loads=True)
    layout = _held_rows(launch, serial, main, most, kept) or _swept_rows(
        launch, serial, main, most, growth if kept else 1
    )
    return replace(layout, group_size=max(layout.team, min(serial.group_size, _ROW_GROUP)))


def _held_rows(launch: Launch, serial: Layout, main: int, most: int, kept: tuple[int, ...]) -> Layout | None:
    """A row in the registers of its team, if it fits."""
    shared = _children(launch, 0)
    is_flat = len(shared) == len(launch.extents) - 1 and all(len(launch.extents[loop]) == 1 for loop in shared)
    if not is_flat or launch.last_extent is not None or not (kept or serial.fitted):
        return None
    (length,) = launch.extents[main]
    kept_bytes = sum(launch.kernel.instructions[n].dtype.itemsize for n in kept)
    room = min(most, _MOST_LANES, floor_power(_HELD_BYTES // max(kept_bytes, 1)))
    vectors = {loop: _row_tile(launch, loop, room).vector for loop in shared}
    if serial.fitted:
        team = min(_WARP, _ceiling_power(-(-length // max(_FEW_LANES, 2 * vectors[main]))))
        team = min(max(team, _ceiling_power(-(-length // min(room, _MANY_LANES)))), serial.group_size)
        runs = {loop: -(-launch.extents[loop][0] // (team * vector)) for loop, vector in vectors.items()}
        runs = {loop: count + -count % run_step(count) for loop, count in runs.items()}
    else:
        lanes = max(min(_ROW_LANES, room), _ceiling_power(-(-length // serial.group_size)))
        team = _ceiling_power(-(-length // lanes))
        runs = {loop: -(-lanes // vector) for loop, vector in vectors.items()}
    if runs[main] * vectors[main] > room:
        return None
    tiles = ((), *((Tile(0, vectors[loop], runs[loop]),) for loop in shared))
    return replace(serial, tiles=tiles, sharing="rows", team=team, held=True, kept=kept)


def _swept_rows(launch: Launch, serial: Layout, main: int, most: int, growth: int) -> Layout:
    length, lanes, largest = math.prod(launch.extents[main]), _ROW_LANES, serial.group_size
    if length >= _VERY_LONG_ROW and growth > 1:
        lanes, largest = _FEW_LANES, largest * growth
    tiles = list(serial.tiles)
    for loop in _children(launch, 0):
        tiles[loop] = () if _children(launch, loop) else (_row_tile(launch, loop, min(lanes, most)),)
    taken = math.prod(tile.vector * tile.repeat for tile in tiles[main])
    # With few rows every item helps; with many, a smaller team spends less on combining its results.
    rounds = _ROW_ROUNDS if launch.iterations(main) >= _BUSY_ITEMS * taken else 1
    team = min(largest, _ceiling_power(-(-length // (taken * rounds))))
    return replace(serial, tiles=tuple(tiles), sharing="rows", team=team)


def _row_tile(launch: Launch, loop: int, lanes: int) -> Tile:
    extents = launch.extents[loop]
    last = len(extents) - 1
    vector = min(_vector(launch, _streams(launch, range(loop, loop + 1)), loop, last), lanes)
    is_long = last == 0 or extents[last] >= _LONG_AXIS
    return Tile(last, vector, lanes // vector if is_long else 1)


def _column_layout(launch: Launch, serial: Layout, main: int, group_size: int) -> Layout:
    (tile,) = serial.tiles[0]
    across = -(-launch.extents[0][tile.axis] // tile.vector)
    count = across * launch.iterations(0) // launch.extents[0][tile.axis]
    # Narrower strips give more groups, which matters more than whole lines while the device is mostly idle.
    gap = min(_WIDE_STRIP if count >= _BUSY_ITEMS // 64 else _NARROW_STRIP, _ceiling_power(across), group_size)
    team = min(group_size // gap, floor_power(math.prod(launch.extents[main]) // (2 * _FOLD_LANES)))
    if team == 1:
        return serial
    tiles = list(serial.tiles)
    for loop in _children(launch, 0):
        tiles[loop] = tuple(tile for tile in tiles[loop] if not tile.whole)  # the members divide these loops
    return replace(serial, tiles=tuple(tiles), sharing="columns", team=team)


def _column_axis(launch: Launch, streams: list[_Stream], main: int) -> int | None:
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
    if _children(launch, loop) or most < _FOLD_LANES:
        return ()
    last = len(extents) - 1
    if extents[last] <= _SHORT_AXIS and not (loop == 1 and launch.last_extent is not None):
        return (Tile(last, extents[last], whole=True),)
    return (Tile(last, repeat=_FOLD_LANES),)


def _streams(launch: Launch, loops: range) -> list[_Stream]:
    """The loads, gathers and stores of these loops that touch the most elements, and so decide the speed."""
    found: list[tuple[int, _Stream]] = []
    varies: list[set[tuple[int, int]]] = []
    for instruction in launch.kernel.instructions:
        inherited = set[tuple[int, int]]().union(*(varies[arg] for arg in instruction.args))
        if instruction.op == "reduce":
            inherited = {(loop, axis) for loop, axis in inherited if loop != instruction.attribute[1]}
        own = launch.accesses[instruction.attribute].strides if instruction.op in ACCESSES else ()
        varies.append(inherited | {(loop, axis) for loop, row in enumerate(own) for axis, n in enumerate(row) if n})
        if instruction.op in ("load", "gather", "store") and instruction.loop in loops:
            access = launch.accesses[instruction.attribute]
            if instruction.op == "gather":
                access = _scattered(access, inherited)
            axes = zip(sum(launch.extents, ()), sum(access.strides, ()), strict=True)
            touched = math.prod(extent for extent, stride in axes if stride)
            found.append((touched, _Stream(access, instruction.dtype.itemsize, instruction.op == "store")))
    most = max((touched for touched, _ in found), default=0)
    return [stream for touched, stream in found if touched == most]


def _scattered(access: Access, axes: set[tuple[int, int]]) -> Access:
    """A gather as the layout sees it: along the axes on which its offset varies, its elements lie far apart."""
    strides = tuple(
        tuple(_FAR if (loop, axis) in axes else stride for axis, stride in enumerate(own))
        for loop, own in enumerate(access.strides)
    )
    return access._replace(strides=strides)


def _vector(launch: Launch, streams: list[_Stream], loop: int, axis: int) -> int:
    """How many neighbours along an axis fill the widest load, or 1 unless all that is dense along it is aligned."""
    dense = [s for s in streams if s.access.strides[loop][axis] == 1]
    if not dense:
        return 1
    width = VECTOR_BYTES // max(s.itemsize for s in dense)
    return width if all(is_aligned(launch, s.access, width, {(loop, axis)}) for s in dense) else 1


def most_lanes(launch: Launch, is_cpu: bool) -> int:
    """How many copies of the kernel's body an item may hold."""
    ops = [instruction.op for instruction in launch.kernel.instructions if instruction.op != "constant"]
    cost = sum(PRIMITIVES[op].cost if op in PRIMITIVES else _ACCESS_COST for op in ops)
    return floor_power((_CPU_UNROLLED_COST if is_cpu else _UNROLLED_COST) // cost)


def _children(launch: Launch, loop: int) -> list[int]:
    return [child for child, parent in enumerate(launch.kernel.parents) if parent == loop]


def _to_end(order: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*(other for other in order if other != axis), axis)


def run_step(runs: int) -> int:
    """Fitted rows take a multiple of this many runs, which makes four sizes between one power of two and the next."""
    return max(1, _ceiling_power(runs) // 8)


def floor_power(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _ceiling_power(n: int) -> int:
    return 1 << (n - 1).bit_length()
