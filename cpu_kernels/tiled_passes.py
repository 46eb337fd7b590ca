"""Runs the launches of a pass tile by tile, with their ordinary kernels. See `core/tiling.py`.

Each axis of the grid is cut into *shares*. In a share each launch keeps its margin away from both cuts, so shares need
nothing of each other, and threads take them side by side. A second job then fills the *seams* around the cuts.
Within a share or a seam the tiles go in order, each launch lagging by its margins.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.core.tiling import GridAxis, Placing
from fusion.cpu_kernels import compiler, pool
from fusion.cpu_kernels.code import VOID, WORD, WORD_BYTES, Code, Word
from fusion.cpu_kernels.layout import choose_layout
from fusion.cpu_kernels.runtime import Task
from fusion.cpu_kernels.stages import AnyVariant, Stage, ordinary_stage
from fusion.cpu_kernels.target import host_target
from fusion.cpu_kernels.variant import ALIGNS, EXCEEDS_CACHE, EXTENTS, STREAMS, Variant, axis_order

# What the tiles of one thread may take of its second cache. With 1 MiB of that, half as much was a tenth slower.
TILE_BYTES = 800 << 10
_SHARES_PER_THREAD = 4
# Aligning the stores of rows of 2,000 float32 gained 12%, and of rows of 80 to 130 lost 30%.
_ALIGNED_ROW = 256
_SHARE_IN_MARGINS = 8  # then seams, which fetch their rows again, are at most an eighth of the work
_NEVER = 1 << 60


class _Stretch(NamedTuple):
    """Of one axis: a launch with margin `m` has the positions from `low + slope * m` up to `high - slope * m`.

    Those from `period` on go round to 0. Tiles of side `tile` begin at `low`, and before `end`.
    """

    low: int
    high: int
    slope: int
    end: int
    tile: int
    period: int


class _Along(NamedTuple):
    """A launch on one axis. `axis` is its variant's, of which an item of work takes `per_item` positions."""

    origin: int
    step: int
    extent: int
    margin: int
    axis: int
    per_item: int


class _Member(NamedTuple):
    """Then come its two `_Along`, and the kernel's own words. `items` are those of the axes that are not cut."""

    address: int
    words: int
    items: int
    first_access: int
    access_words: int
    after_accesses: int


class TiledPass:
    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.stages = [ordinary_stage(launch, host_target()) for launch in launches]

    def tasks(self, address_of: Callable[[AnyVariant], int]) -> list[Task]:
        """The shares, and then the seams across each axis and where those meet."""
        tiling, (address,) = self.launches[0].tiling, compiler.load(PASS_UNIT)
        assert tiling is not None
        table: list[int] = []
        for launch, stage in zip(self.launches, self.stages, strict=True):
            table += _member(launch, stage, address_of(stage.variant), _only_writer(launch, self.launches))
        tasks, cycles = [], sum(stage.cycles for stage in self.stages)
        for kinds in itertools.product(*map(_stretches, tiling.grid, _share_counts(tiling.grid))):
            if boxes := list(itertools.product(*kinds)):
                stretches = [word for box in boxes for stretch in box for word in stretch]
                tasks.append(Task(address, (len(self.launches), len(table), *table, *stretches), len(boxes), cycles))
        return tasks


def _share_counts(grid: Sequence[GridAxis]) -> list[int]:
    """The second axis is cut only if the first has too few shares for the threads."""
    threads, (first, second) = pool.get_num_threads(), grid
    if threads == 1:
        return [1, 1]
    roomy, most = (first.extent // max(1, first.tile, n * first.margin) for n in (_SHARE_IN_MARGINS, 2))
    down = max(1, min(roomy // threads, _SHARES_PER_THREAD) * threads or min(threads, most))
    return [down, max(1, min(-(-threads // down), second.extent // max(1, 2 * second.margin)))]


def _stretches(axis: GridAxis, count: int) -> list[list[_Stretch]]:
    """The shares, and the seams."""
    extent, wraps, margin, tile = axis
    cuts, period = [extent * n // count for n in range(count + 1)], extent if wraps else _NEVER
    if not wraps:
        cuts[0], cuts[-1] = -margin, extent + margin
    shares = [_Stretch(low, high, 1, high, tile, period) for low, high in itertools.pairwise(cuts)]
    seams = [_Stretch(cut, cut, -1, cut + 2 * margin, tile, period) for cut in cuts[1 : count + wraps] if margin]
    return [shares, seams]


def _only_writer(launch: Launch, launches: Sequence[Launch]) -> bool:
    """Whether no other launch touches what this one stores, which may then pass the cache by."""
    stored = {launch.accesses[step.attribute].buffer for step in launch.kernel.instructions if step.op == Op.STORE}
    return not any(access.buffer in stored for other in launches if other is not launch for access in other.accesses)


def _member(launch: Launch, stage: Stage, address: int, may_stream: bool) -> list[int]:
    assert launch.tiling is not None
    variant, parameters = stage.variant, list(stage.parameters)
    assert isinstance(variant, Variant)
    order = axis_order(launch, choose_layout(launch, host_target()))
    if not may_stream:
        parameters[EXCEEDS_CACHE] = parameters[STREAMS] = 0
        parameters[ALIGNS] = int(
            variant.loops[0].vector and not variant.staged and launch.extents[0][order[-1]] >= _ALIGNED_ROW
        )

    def along(placing: Placing) -> _Along:
        if placing.axis is None:  # its extent goes into the word before the others, which only a split reduction reads
            return _Along(placing.origin, 1, 1, placing.margin, -1, 1)
        axis, extent = order.index(placing.axis), launch.extents[0][placing.axis]
        return _Along(placing.origin, placing.step, extent, placing.margin, axis, variant.item_extents[axis])

    alongs = [*map(along, launch.tiling.placings)]
    items = stage.items // math.prod(-(-each.extent // each.per_item) for each in alongs)
    first, second, end = map(variant.access_word, (0, 1, len(launch.accesses)))
    member = _Member(address, len(parameters), items, first, second - first, end)
    return [*member, *itertools.chain(*alongs), *parameters]


def _read(code: Code, kind: type[tuple[int, ...]], address: Word) -> tuple[list[Word], Word]:
    """The fields of a record, and the address after it."""
    count = len(kind._fields)  # type: ignore[attr-defined]
    return [code.cell(address, field).get() for field in range(count)], address + count * WORD_BYTES


def build_pass() -> ir.Module:
    """A kernel whose items are boxes of two stretches. Its words are the number of members and of their words, the
    members, and the boxes."""
    module = ir.Module()
    code = Code(module, "kernel", VOID, [WORD] * 5)
    parameters, buffers, scalars, begin, end = code.arguments
    members, length = (code.cell(parameters, n).get() for n in (0, 1))
    table = parameters + 2 * WORD_BYTES
    words = code.address(code.builder.alloca(WORD, length.value))
    with code.loop(begin, end) as item:
        down, following = _read(code, _Stretch, table + (length + item * (2 * len(_Stretch._fields))) * WORD_BYTES)
        across, _ = _read(code, _Stretch, following)
        with code.loop(across[0], across[3], across[4]) as left, code.loop(down[0], down[3], down[4]) as top:
            cursor = code.variable(table)
            with code.loop(0, members):
                (kernel, count, items, first, stride, last), following = _read(code, _Member, cursor.get())
                rows, following = _read(code, _Along, following)
                columns, own = _read(code, _Along, following)
                cursor.set(own + count * WORD_BYTES)
                with _ranges(code, down, top, rows) as height, _ranges(code, across, left, columns) as width:
                    code.call("memcpy", WORD, words, own, count * WORD_BYTES)
                    for (start, extent), (*_, axis, per_item) in ((height, rows), (width, columns)):
                        code.cell(words, axis + EXTENTS).set(extent)
                        items *= extent.divided_up(per_item)
                        with code.loop(first, last, stride) as access:
                            offset = code.cell(words, access + 1)
                            offset.set(offset.get() + start * code.cell(words, access + 2 + axis).get())
                    code.call(kernel, VOID, words, buffers, scalars, 0, items)
    code.finish()
    return module


@contextmanager
def _ranges(code: Code, stretch: list[Word], corner: Word, along: list[Word]) -> Iterator[tuple[Word, Word]]:
    """The first position and the extent of what a launch has in a tile: none, one range, or two around the ends."""
    (low, high, slope, _, tile, period), (origin, step, extent, margin, _, _) = stretch, along

    def at_least(value: Word, other: Word | int) -> Word:
        return code.select(value > other, value, other)

    start = at_least(corner - margin, low + slope * margin)
    stop = (corner + tile - margin).at_most(high - slope * margin)
    with code.loop(0, stop, period) as turn:
        first, end = (at_least(each - turn - origin, 0).divided_up(step).at_most(extent) for each in (start, stop))
        with code.when(first < end):
            yield first, end - first


PASS_UNIT = compiler.Unit("tiled pass", build_pass, ["kernel"], counted=False)
