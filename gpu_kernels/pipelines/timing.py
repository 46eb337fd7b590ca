"""Fits a pipeline to a group, which takes a tile of the last two axes down the first, a plane in each round.

Each station lags behind those that it reads. An item holds the latest planes of its patch of each sheet in registers,
and gets its neighbours' through local memory. The tile's rim computes what belongs to other tiles.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fusion.core.kernel import Launch
from fusion.core.operations import PRIMITIVES, Op
from fusion.core.pipelines import Pipeline, Point, Tap, Zone, hull
from fusion.gpu_kernels.products.tilings import Limits

# The figures are those of float32 stencils on an H200.
_ROW_TILES = [((1, 512), (1, 4)), ((1, 256), (1, 2))]  # each with an item's patch
_PLANE_TILES = [((32, 64), (4, 2)), ((32, 32), (4, 2)), ((16, 32), (2, 2))]
_WORDS_PER_ITEM, _WORDS_PER_GROUP = 128, 32 << 10  # of registers that hold planes, so that two groups share a unit
_AHEAD = 1  # rounds that a load from memory is given to arrive
_GROUPS_PER_UNIT = 12
_ROUNDS_PER_IDLE_ROUND = 8
_BUSY_CELLS = 2048  # of a unit
_INSTRUCTIONS_PER_BYTE = 6.5  # that run while memory moves one
_LOAD_COST, _SHARING_COST = 4, 2
_LEAST_SHARE = 0.4  # of a tile that is its own

Cell = tuple[int, int]  # of a plane, from the start of an item's patch
_ONE = Zone((0, 0, 0), (1, 1, 1))


class Timing:
    """In round `t` station `n` computes plane `t - lags[n]`. The age of a plane is the rounds since it was computed.

    `reaches` has, for each sheet that is needed, the positions on which position 0 of the results depends.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        stations, sheets = pipeline.stations, pipeline.sheets
        reads = [[*station.taps] for station in stations]
        for sheet in sheets:
            reads[sheet.station] += [] if sheet.beneath is None else [Tap(-1, sheet.beneath, _ONE.starts)]
        self.lags = [0] * len(stations)
        for n, taps in enumerate(reads):
            self.lags[n] = max((self.lags[sheets[tap.sheet].station] + self._delay(tap) for tap in taps), default=0)
        self.reaches = {n: _ONE for n, sheet in enumerate(sheets) if sheet.store is not None}
        self.reads: dict[int, list[Tap]] = {}  # of each station that is needed
        latest: dict[int, int] = {}
        for n in reversed(range(len(stations))):
            if own := [reach for sheet, reach in self.reaches.items() if sheets[sheet].station == n]:
                self.lags[n], self.reads[n] = latest.get(n, self.lags[n]), reads[n]
                for tap in reads[n]:
                    reach, lag = hull(own).moved(tap.shift), self.lags[n] - self._delay(tap)
                    self.reaches[tap.sheet] = hull([reach, self.reaches.get(tap.sheet, reach)])
                    latest[sheets[tap.sheet].station] = min(lag, latest.get(sheets[tap.sheet].station, lag))
        self.rim = hull(self.reaches.values())
        # From the first plane of a group's results, and from the last.
        self.first = min(reach.starts[0] + self.lags[sheets[n].station] for n, reach in self.reaches.items())
        self.last = max(self.lags[sheet.station] for sheet in sheets if sheet.store is not None)

    def _delay(self, tap: Tap) -> int:
        is_loaded = self.pipeline.stations[self.pipeline.sheets[tap.sheet].station].is_source
        return tap.shift[0] + (_AHEAD if is_loaded else any(tap.shift[1:]))

    def age(self, station: int, tap: Tap) -> int:
        return self.lags[station] - self.lags[self.pipeline.sheets[tap.sheet].station] - tap.shift[0]


class Holding:
    """What an item keeps of its `patch`, and of cells around it.

    `oldest` is by sheet and cell. A sheet's cells outside the patch arrive at the age `shared`, from the `offered`.
    """

    def __init__(self, timing: Timing, patch: Point) -> None:
        self.patch = patch
        self.cells: list[Cell] = [*itertools.product(range(patch[0]), range(patch[1]))]
        self.oldest = {(sheet, cell): 0 for sheet in sorted(timing.reaches) for cell in self.cells}
        self.shared: dict[int, int] = {}
        for station, taps in timing.reads.items():
            for tap, (row, column) in itertools.product(taps, self.cells):
                age, cell = timing.age(station, tap), (row + tap.shift[1], column + tap.shift[2])
                self.oldest[tap.sheet, cell] = max(age, self.oldest.get((tap.sheet, cell), 0))
                if cell not in self.cells:
                    self.shared[tap.sheet] = min(age, self.shared.get(tap.sheet, age))
        self.foreign = [(sheet, cell) for sheet, cell in self.oldest if cell not in self.cells]
        self.offered = sorted({(sheet, self.home(cell)) for sheet, cell in self.foreign})
        for sheet, cell in self.offered:
            self.oldest[sheet, cell] = max(self.oldest[sheet, cell], self.shared[sheet])

    def home(self, cell: Cell) -> Cell:
        return cell[0] % self.patch[0], cell[1] % self.patch[1]

    def ages(self, sheet: int, cell: Cell) -> range:
        return range(0 if cell in self.cells else self.shared[sheet], self.oldest[sheet, cell] + 1)


class Fit(NamedTuple):
    """A group's `tile`, of which it `owns` so much, down `depth` planes. `counts` has the groups along each axis."""

    tile: Point
    patch: Point
    owns: Point
    depth: int
    counts: Point
    banks: int  # with two of local memory, a round needs one barrier and not two
    cost: float  # its time, in bytes that memory would move meanwhile


def best_fit(launch: Launch, limits: Limits) -> Fit | None:
    assert launch.pipeline is not None
    return min(_fits(launch, Timing(launch.pipeline), limits), key=lambda fit: fit.cost, default=None)


def _fits(launch: Launch, timing: Timing, limits: Limits) -> Iterator[Fit]:
    sheets, (planes, *sides), rim = timing.pipeline.sheets, launch.extents[0], timing.rim.extents[1:]
    words = [-(-sheet.dtype.itemsize // 4) for sheet in sheets]
    for tile, patch in _ROW_TILES if sides[0] == rim[0] == 1 else _PLANE_TILES:
        owns, cells = tuple(side - more + 1 for side, more in zip(tile, rim, strict=True)), math.prod(tile)
        if min(owns) < 1 or math.prod(owns) < _LEAST_SHARE * cells:
            continue
        holding, items = Holding(timing, patch), cells // math.prod(patch)
        held = sum(
            words[sheet] * (len(holding.ages(sheet, cell)) - (cell not in holding.cells))
            for sheet, cell in holding.oldest
        )
        # Fewer items may be allowed, but their larger patches offer no more.
        local = items * sum(sheets[sheet].dtype.itemsize for sheet, _ in holding.offered)
        spare = 2 * padding(timing, tile) * sum(dtype.itemsize for dtype in {sheets[n].dtype for n in holding.shared})
        if held > min(_WORDS_PER_ITEM, _WORDS_PER_GROUP // items) or local + spare > limits.local_bytes:
            continue
        counts, idle = [-(-side // own) for side, own in zip(sides, owns, strict=True)], timing.last - timing.first
        wanted = -(-_GROUPS_PER_UNIT * limits.units * _BUSY_CELLS // (cells * math.prod(counts)))
        depth = -(-planes // max(1, min(wanted, planes // (_ROUNDS_PER_IDLE_ROUND * idle))))
        counts.insert(0, -(-planes // depth))
        computed = max(math.prod(counts) * cells, limits.units * _BUSY_CELLS) * (depth + idle)
        work = _instructions(launch, timing) + _SHARING_COST * len(holding.foreign + holding.offered) * items / cells
        times = computed * work / _INSTRUCTIONS_PER_BYTE, _traffic(launch, timing, computed)
        banks = 1 + (2 * local + spare <= limits.local_bytes)
        yield Fit(tile, patch, owns, depth, (*counts,), banks, max(times) + min(times) / 4)


def padding(timing: Timing, tile: Point) -> int:
    """How far beyond either end of the shared planes the items at a tile's edge may read, in vain."""
    shifts = [tap.shift for taps in timing.reads.values() for tap in taps]
    return max((abs(down) * tile[1] + abs(across) for _, down, across in shifts), default=0)


def _instructions(launch: Launch, timing: Timing) -> float:
    """For each position."""
    total = len(timing.reaches)
    for n in timing.reads:
        station = timing.pipeline.stations[n]
        for step in (launch.kernel.instructions[m] for m in station.instructions):
            total += PRIMITIVES[step.op].cost * -(-step.dtype.itemsize // 4) if step.op in PRIMITIVES else 0
            total += _LOAD_COST * (step.op in (Op.LOAD, Op.STORE) and launch.accesses[step.attribute].buffer >= 0)
    return total


def _traffic(launch: Launch, timing: Timing, computed: int) -> float:
    """In bytes. About half of what tiles read twice comes from the cache."""
    total = 0.0
    for n in timing.reaches:
        sheet = timing.pipeline.sheets[n]
        station = timing.pipeline.stations[sheet.station]
        again = (1 + computed / launch.iterations(0)) / 2
        loaded = max(0, station.zone.size - (station.hole.size if station.hole else 0)) * station.is_source
        total += sheet.dtype.itemsize * (again * loaded + station.zone.size * (sheet.store is not None))
    return total
