"""Runs the launches of a pass tile by tile, with their ordinary kernels. See `core/tiling.py`.

Each axis of the grid is cut into *shares*. In a share each launch keeps its margin away from both cuts, so shares need
nothing of each other, and threads take them side by side. A second job then fills the *seams* around the cuts.
Within a share or a seam the tiles go in order, each launch lagging by its margins.
"""

import itertools
import math
from collections.abc import Sequence

from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.core.tiling import GridAxis, Placing
from fusion.cpu_kernels import pool
from fusion.cpu_kernels.layout import choose_layout
from fusion.cpu_kernels.stages import Stage, ordinary_stage
from fusion.cpu_kernels.target import host_target
from fusion.cpu_kernels.tile_walk import Along, PassMember, Stretch, TileWalk
from fusion.cpu_kernels.variant import ALIGNS, EXCEEDS_CACHE, STREAMS, Variant, axis_order

# What the tiles of one thread may take of its second cache. With 1 MiB of that, half as much was a tenth slower.
TILE_BYTES = 800 << 10
_SHARES_PER_THREAD = 4
# Aligning the stores of rows of 2,000 float32 gained 12%, and of rows of 80 to 130 lost 30%.
_ALIGNED_ROW = 256
_SHARE_IN_MARGINS = 8  # then seams, which fetch their rows again, are at most an eighth of the work
_NEVER = 1 << 60


def pass_stages(launches: Sequence[Launch]) -> list[Stage]:
    """The shares, and then the seams across each axis and where those meet."""
    tiling, members = launches[0].tiling, [ordinary_stage(launch, host_target()) for launch in launches]
    assert tiling is not None
    table: list[int] = []
    for launch, member in zip(launches, members, strict=True):
        table += _member(launch, member, _only_writer(launch, launches))
    stages, cycles, callees = [], sum(each.cycles for each in members), tuple(each.variant for each in members)
    for kinds in itertools.product(*map(_stretches, tiling.grid, _share_counts(tiling.grid))):
        if boxes := list(itertools.product(*kinds)):
            stretches = [word for box in boxes for stretch in box for word in stretch]
            words = len(launches), len(table), len(boxes), *table, *stretches
            stages.append(Stage(TileWalk(), words, len(boxes), cycles, callees=callees))
    return stages


def _share_counts(grid: Sequence[GridAxis]) -> list[int]:
    """The second axis is cut only if the first has too few shares for the threads."""
    threads, (first, second) = pool.get_num_threads(), grid
    if threads == 1:
        return [1, 1]
    roomy, most = (first.extent // max(1, first.tile, n * first.margin) for n in (_SHARE_IN_MARGINS, 2))
    down = max(1, min(roomy // threads, _SHARES_PER_THREAD) * threads or min(threads, most))
    return [down, max(1, min(-(-threads // down), second.extent // max(1, 2 * second.margin)))]


def _stretches(axis: GridAxis, count: int) -> list[list[Stretch]]:
    """The shares, and the seams."""
    extent, wraps, margin, tile = axis
    cuts, period = [extent * n // count for n in range(count + 1)], extent if wraps else _NEVER
    if not wraps:
        cuts[0], cuts[-1] = -margin, extent + margin
    shares = [Stretch(low, high, 1, high, tile, period) for low, high in itertools.pairwise(cuts)]
    seams = [Stretch(cut, cut, -1, cut + 2 * margin, tile, period) for cut in cuts[1 : count + wraps] if margin]
    return [shares, seams]


def _only_writer(launch: Launch, launches: Sequence[Launch]) -> bool:
    """Whether no other launch touches what this one stores, which may then pass the cache by."""
    stored = {launch.accesses[step.attribute].buffer for step in launch.kernel.instructions if step.op == Op.STORE}
    return not any(access.buffer in stored for other in launches if other is not launch for access in other.accesses)


def _member(launch: Launch, stage: Stage, may_stream: bool) -> list[int]:
    assert launch.tiling is not None
    variant, parameters = stage.variant, list(stage.parameters)
    assert isinstance(variant, Variant)
    order = axis_order(launch, choose_layout(launch, host_target()))
    if not may_stream:
        parameters[EXCEEDS_CACHE] = parameters[STREAMS] = 0
        parameters[ALIGNS] = int(
            variant.loops[0].vector and not variant.staged and launch.extents[0][order[-1]] >= _ALIGNED_ROW
        )

    def along(placing: Placing) -> Along:
        if placing.axis is None:  # its extent goes into the word before the others, which only a split reduction reads
            return Along(placing.origin, 1, 1, placing.margin, -1, 1)
        axis, extent = order.index(placing.axis), launch.extents[0][placing.axis]
        return Along(placing.origin, placing.step, extent, placing.margin, axis, variant.item_extents[axis])

    alongs = [*map(along, launch.tiling.placings)]
    items = stage.items // math.prod(-(-each.extent // each.per_item) for each in alongs)
    first, second, end = map(variant.access_word, (0, 1, len(launch.accesses)))
    member = PassMember(len(parameters), items, first, second - first, end)
    return [*member, *itertools.chain(*alongs), *parameters]
