"""Splits a launch into the part that is compiled, a `Variant`, and the words that are passed at run time."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion.core.kernel import MOVES, READS, Kernel, Launch
from fusion.core.operations import Op
from fusion.core.schedule import worth_keeping
from fusion.core.sizes import most
from fusion.cpu_kernels.code import CACHE_LINE
from fusion.cpu_kernels.gates import idle_stores
from fusion.cpu_kernels.layout import (
    LONGEST_STAGED_ROW,
    Arrangement,
    LaneLayout,
    can_stage_rows,
    register_lanes,
    short_limit,
)
from fusion.cpu_kernels.target import Target

MOST_LANES = 64
# Each kind of scratch space on the stack: kept rows, tiles of accumulators, and transposed tiles.
SCRATCH_BYTES = 64 << 10
# A transposed tile, in positions of the axis that is dense in the source and of the axis that has the lanes.
# Transposing 4096 x 4096 float32 took 8.8 ms with 32 rows, 5.5 with 64, 4.8 with 128 and 4.6 with 256.
STAGED_ROWS, STAGED_COLUMNS = 128, 64
# Below this extent the blocks that are transposed in registers would be mostly empty.
_LEAST_STAGED = 16
# A page of float32 from each row keeps the prefetcher going, and its accumulators stay in L1.
_WIDEST_TILE = 1024
# Fewer rows than this are followed by the prefetcher all at once, without a tile.
_LEAST_TILED_ROWS = 17
# The results of a launch that moves this much leave the cache unread, so fetching their lines first is wasted. With
# 32 MiB of L3, streaming was 1.3 times slower at 32 MiB moved and 1.3 times faster at 128 MiB.
_STREAMED_BYTES = 40 << 20
# Rows this long repay a partial step that aligns their stores for streaming. In the cache, aligning gained nothing.
_ALIGNED_ROW = 512
# A load that is at most this many rows behind another finds its lines in the cache.
_NEIGHBOURING_ROWS = 8

# A task's words: these, then every axis's extent, then each access's buffer, offset and strides, then scalar cells.
EXCEEDS_CACHE, STREAMS, ALIGNS, LAST_EXTENT, EXTENTS = range(5)


class Loop(NamedTuple):
    """Axes are numbered through the whole kernel. `short` has the fixed extent `unroll`, and lies inside `axes`."""

    axes: tuple[int, ...]
    short: int | None
    unroll: int
    vector: bool


class Variant(NamedTuple):
    """All that the code of a kernel depends on.

    `strides[access][axis]` is None where it is known only at run time. `ragged` names the axis that counts the parts
    of a split reduction and the axis whose last part is shorter. With a `tile`, passes sweep that many columns at a
    time and keep their accumulators in memory. `staged` accesses pass through transposed tiles. `kept` is
    as for `schedule`. `trailing` accesses read what another has just read, as in a stencil. `idle` is as for `Gates`.
    Only a variant that `exceeds_cache` has code that streams stores and prefetches for them, a third of a small kernel.
    One that `is_edge` has no wide steps.
    """

    kernel: Kernel
    loops: tuple[Loop, ...]
    strides: tuple[tuple[int | None, ...], ...]
    ragged: tuple[int, int] | None = None
    tile: int = 0
    staged: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    trailing: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()
    exceeds_cache: bool = False
    is_edge: bool = False

    @property
    def axis_count(self) -> int:
        return sum(len(loop.axes) + (loop.short is not None) for loop in self.loops)

    @property
    def item_extents(self) -> tuple[int, ...]:
        """How many positions of each of loop 0's axes make one item of work."""
        sizes = [1] * len(self.loops[0].axes)
        if self.staged and len(self.loops) == 1:
            sizes[-2:] = STAGED_ROWS, STAGED_COLUMNS
        elif self.loops[0].vector:
            sizes[-1] = self.tile or MOST_LANES
        return tuple(sizes)

    @property
    def kept_capacity(self) -> int:
        """The elements that the scratch row of each kept value holds."""
        return SCRATCH_BYTES // sum(self.kernel.instructions[n].dtype.itemsize for n in self.kept)

    def access_word(self, access: int) -> int:
        """Where an access's words begin; for one past the last access, where the scalar cells begin."""
        return EXTENTS + self.axis_count + access * (2 + self.axis_count)


class ScatterVariant(NamedTuple):
    """That of a kernel that writes at indices. Its last word, at `share_word`, is 0 if each item is a position of the
    first axis. Otherwise that axis has one position, and each item is a range of so many offsets."""

    variant: Variant
    combiner: Op | None
    share_word: int


class Specialised(NamedTuple):
    """A variant with the words and the number of items of one launch."""

    variant: Variant
    parameters: tuple[int, ...]
    items: int


def specialise(launch: Launch, layout: LaneLayout, target: Target) -> Specialised:
    """The variant that runs `launch` in this layout."""
    arrangements = [layout.loops[loop] for loop in range(len(launch.extents))]
    staged, arrangements[0] = _stage_transposes(launch, arrangements[0])
    exceeds_cache = bytes_moved(launch, Op.LOAD) + bytes_moved(launch, Op.STORE) >= _STREAMED_BYTES
    tile = _tile(launch, arrangements[0], target, exceeds_cache)
    if len(arrangements) > 1 and not tile:
        staged = _stage_rows(launch, arrangements[0])
    places: list[tuple[int, int]] = []
    loops = []
    for number, (order, short, vector) in enumerate(arrangements):
        axes = tuple(range(len(places), len(places) + len(order)))
        places += [(number, axis) for axis in order]
        if short is None:
            loops.append(Loop(axes, None, 1, vector))
        else:
            loops.append(Loop(axes, len(places), int(launch.extents[number][short]), vector))
            places.append((number, short))
    extents = [launch.extents[loop][axis] for loop, axis in places]
    strides = [[access.strides[loop][axis] for loop, axis in places] for access in launch.accesses]
    _ignore_single_positions(launch.kernel, loops, extents, strides)

    limit, is_general = short_limit(launch), launch.is_edge and len(loops) == 1 and not loops[0].vector
    variant = Variant(
        launch.kernel,
        tuple(loops),
        tuple((None,) * len(row) if is_general else stride_classes(loops, row, limit) for row in strides),
        None if launch.last_extent is None else (places.index((0, 0)), places.index((1, 0))),
        tile,
        staged,
    )
    variant = variant._replace(
        kept=_kept(launch, variant),
        trailing=_trailing(launch) if exceeds_cache or len(loops) > 1 else (),  # only prefetching asks
        idle=idle_stores(launch),
        exceeds_cache=exceeds_cache,
        is_edge=launch.is_edge,
    )
    streams = exceeds_cache and _streams(launch)
    aligns = streams and not staged and any(loop.vector and extents[loop.axes[-1]] >= _ALIGNED_ROW for loop in loops)
    words = task_words(launch, extents, strides, exceeds_cache, streams, aligns)
    items = math.prod(-(-extents[axis] // size) for axis, size in enumerate(variant.item_extents))
    return Specialised(variant, words, items)


def axis_order(launch: Launch, layout: LaneLayout) -> tuple[int, ...]:
    """For each of the variant's axes of loop 0, that of the launch."""
    return _stage_transposes(launch, layout.loops[0])[1].order


def task_words(
    launch: Launch,
    extents: Sequence[int],
    strides: Sequence[Sequence[int]],
    exceeds_cache: bool = False,
    streams: bool = False,
    aligns: bool = False,
) -> tuple[int, ...]:
    """The parameters of a kernel whose axes have these extents, and whose accesses have these strides."""
    words = [exceeds_cache, streams, aligns, launch.last_extent or 0, *extents]
    for access, row in zip(launch.accesses, strides, strict=True):
        words += [max(access.buffer, 0), access.offset, *row]
    return (*words, *launch.scalars)


def bytes_moved(launch: Launch, op: Op) -> int:
    """The bytes that the loads, or the stores, address. What is broadcast, or read at several offsets, counts once."""
    sizes: dict[int, int] = {}
    for step in launch.kernel.instructions:
        if step.op == op:
            access = launch.accesses[step.attribute]
            axes = zip(itertools.chain(*launch.extents), itertools.chain(*access.strides), strict=True)
            size = step.dtype.itemsize * math.prod(extent for extent, stride in axes if stride)
            sizes[access.buffer] = most(size, sizes.get(access.buffer, 0))
    return sum(sizes.values())


def _ignore_single_positions(kernel: Kernel, loops: list[Loop], extents: list[int], strides: list[list[int]]) -> None:
    """Any stride serves an axis of one position, so give it that of the contiguous variant."""
    for number, loop in enumerate(loops):
        if loop.vector and extents[loop.axes[-1]] == 1:
            for step in kernel.instructions:
                if step.op in (Op.LOAD, Op.STORE, Op.INDEX) and step.loop == number:
                    strides[step.attribute][loop.axes[-1]] = 1


def stride_classes(loops: list[Loop], strides: list[int], limit: int) -> tuple[int | None, ...]:
    """Only the strides that change the code are fixed: those of lanes, and those that let a value be hoisted."""
    classes: list[int | None] = []
    for loop in loops:
        moves = any(strides[axis] for axis in loop.axes)
        classes += [None if moves else 0] * len(loop.axes)
        if loop.vector:
            stride = strides[loop.axes[-1]]
            classes[-1] = int(stride) if -1 <= stride <= limit else None
        if loop.short is not None:
            classes.append(int(strides[loop.short]) if strides[loop.short] in (0, 1) else None)
    return tuple(classes)


def _stage_transposes(launch: Launch, outer: Arrangement) -> tuple[tuple[int, ...], Arrangement]:
    """The loads that are dense along another axis than the lanes', with that axis moved next to the lanes'."""
    extents = launch.extents[0]
    if (
        not outer.vector
        or len(launch.extents) > 1
        or outer.short is not None
        or extents[outer.order[-1]] < _LEAST_STAGED
    ):
        return (), outer
    if any(step.op == Op.PLACE for step in launch.kernel.instructions):
        return (), outer  # most of a tile may not be selected
    lane_axis = outer.order[-1]
    for axis in reversed(outer.order[:-1]):
        staged, room = [], SCRATCH_BYTES
        for step in launch.kernel.instructions:
            if step.op == Op.LOAD and extents[axis] >= _LEAST_STAGED:
                strides = launch.accesses[step.attribute].strides[0]
                size = STAGED_ROWS * STAGED_COLUMNS * step.dtype.itemsize
                if strides[axis] == 1 and abs(strides[lane_axis]) > short_limit(launch) and size <= room:
                    staged.append(step.attribute)
                    room -= size
        if staged:
            order = (*(other for other in outer.order[:-1] if other != axis), axis, lane_axis)
            return tuple(staged), outer._replace(order=order)
    return (), outer


def _stage_rows(launch: Launch, outer: Arrangement) -> tuple[int, ...]:
    """The loads and stores of short rows, of which each lane takes one."""
    staged, room = [], SCRATCH_BYTES
    for step in launch.kernel.instructions if outer.vector and outer.short is None else ():
        size = LONGEST_STAGED_ROW * STAGED_COLUMNS * step.dtype.itemsize
        if can_stage_rows(launch, step, outer.order[-1]) and size <= room:
            staged.append(step.attribute)
            room -= size
    return tuple(staged)


def _tile(launch: Launch, outer: Arrangement, target: Target, exceeds_cache: bool) -> int:
    """Columns are tiled when a fold in registers would take only a little from each of many distant rows."""
    kernel, lane_axis = launch.kernel, outer.order[-1]
    if len(kernel.parents) == 1 or not outer.vector or outer.short is not None:
        return 0
    # From memory, a fold for each masked register of a row took twice as long as a tile.
    if launch.extents[0][lane_axis] <= (1 if exceeds_cache else 4) * register_lanes(kernel, target):
        return 0
    for step in kernel.instructions:
        if step.op in MOVES and kernel.parents[step.loop] == 0:
            strides = launch.accesses[step.attribute].strides
            distant = any(abs(stride) * step.dtype.itemsize > CACHE_LINE for stride in strides[step.loop])
            if strides[0][lane_axis] and distant and math.prod(launch.extents[step.loop]) >= _LEAST_TILED_ROWS:
                break
    else:
        return 0
    # An accumulator has at most three parts, each of at most 8 bytes.
    bytes_per_column = 24 * sum(step.op == Op.REDUCE and step.loop == 0 for step in kernel.instructions)
    bytes_per_column += 8 * len(kernel.scans)
    tile = _WIDEST_TILE
    while tile * bytes_per_column > SCRATCH_BYTES:
        tile //= 2
    return tile if tile >= MOST_LANES else 0


def _kept(launch: Launch, variant: Variant) -> tuple[int, ...]:
    if len(variant.loops) == 1 or variant.tile or variant.loops[0].short is not None:
        return ()
    loop_of = {n: launch.kernel.instructions[n].loop for n in worth_keeping(launch.kernel)}
    # The values of a loop that is wholly unrolled stay in registers anyway.
    kept = tuple(n for n, loop in loop_of.items() if variant.loops[loop].short is None)
    if not kept:
        return ()
    longest = most(*(math.prod(launch.extents[loop_of[n]]) for n in kept))
    needed = longest * MOST_LANES if variant.loops[0].vector else longest
    return kept if needed <= variant._replace(kept=kept).kept_capacity else ()


def _trailing(launch: Launch) -> tuple[int, ...]:
    loads = {step.attribute: step.loop for step in launch.kernel.instructions if step.op == Op.LOAD}
    accesses = [launch.accesses[n] for n in loads]

    def trails(n: int) -> bool:
        buffer, offset, strides = launch.accesses[n]
        reach = _NEIGHBOURING_ROWS * sum(strides[loads[n]][-2:])
        ahead = (other.offset for other in accesses if (other.buffer, other.strides) == (buffer, strides))
        return any(0 < other - offset <= reach for other in ahead)

    return tuple(filter(trails, loads))


def _streams(launch: Launch) -> bool:
    # Results that are small beside what is read, such as a reduction's, are better left in the cache.
    if bytes_moved(launch, Op.STORE) < _STREAMED_BYTES // 4:
        return False
    steps = launch.kernel.instructions
    # An update in place finds its lines in the cache already.
    read = {launch.accesses[step.attribute].buffer for step in steps if step.op in READS}
    return not any(launch.accesses[step.attribute].buffer in read for step in steps if step.op == Op.STORE)
