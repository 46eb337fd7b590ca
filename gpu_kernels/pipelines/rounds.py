"""Writes a pipeline as OpenCL C, in the rounds that `timing.py` lays out."""

import math
from collections.abc import Iterable

from fusion.core.dtypes import BOOL
from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.core.pipelines import Point, Sheet, Zone, hull
from fusion.core.sizes import varies
from fusion.gpu_kernels.generate import needs_wide_offsets
from fusion.gpu_kernels.lanes import Lane, Scope, either, lanes_of, when
from fusion.gpu_kernels.layouts.base import GroupLayout, Tile
from fusion.gpu_kernels.pipelines.timing import Cell, Fit, Holding, Timing, padding
from fusion.gpu_kernels.render import Renderer
from fusion.gpu_kernels.source import Call, Source, c_type

_UNROLLED_ROUNDS = 2
_AXES = (0, 1, 2)


def generate_pipeline(launch: Launch, fit: Fit, growth: int, group_size: int) -> Call:
    rows, columns = fit.patch
    while math.prod(fit.tile) > rows * columns * group_size * growth:
        rows, columns = (2 * rows, columns) if rows < fit.tile[0] else (rows, 2 * columns)
    return _Rounds(launch, fit, (rows, columns)).call()


def _cell(lane: Lane) -> Cell:
    steps = {direction.axis: count for direction, count in lane}
    return steps.get(1, 0), steps.get(2, 0)


def _name(sheet: int, cell: Cell, age: int | str) -> str:
    return f"sheet{sheet}_{cell[0]}_{cell[1]}_{age}".replace("-", "m")


def _all(conditions: Iterable[str]) -> str:
    return " && ".join(dict.fromkeys(filter(None, conditions)))


class _Rounds(Renderer):
    """The kernel has the variables `y` and `x`, where an item's patch starts, and `t`, the round."""

    def __init__(self, launch: Launch, fit: Fit, patch: Point) -> None:
        assert launch.pipeline is not None
        self.pipeline, self.fit, self.timing = launch.pipeline, fit, Timing(launch.pipeline)
        self.holding = Holding(self.timing, patch)
        self.across = fit.tile[1] // patch[1]
        self.items = fit.tile[0] // patch[0] * self.across
        self._numbers: dict[int, str] = {}
        corners = hull(station.zone for station in self.pipeline.stations)
        sides = [max(-start, stop) + more for start, stop, more in zip(*corners, (64, *fit.tile), strict=True)]
        reaches = [
            abs(each.offset) + sum(abs(stride) * side for stride, side in zip(each.strides[0], sides, strict=True))
            for each in launch.accesses
        ]
        layout = GroupLayout(((Tile(1, patch[0]), Tile(2, patch[1])),), (), self.items)
        super().__init__(launch, layout, Source(needs_wide_offsets(launch, *reaches)))
        self.lanes = lanes_of(self.unrolled[0])

    def call(self) -> Call:
        source, holding, timing, sheets = self.source, self.holding, self.timing, self.pipeline.sheets
        self.enter()
        for sheet, cell in holding.oldest:
            spare = ["outside"] * (sheets[sheet].outside is not None and cell in holding.cells)
            for age in (*holding.ages(sheet, cell), *spare):
                source.line(f"{c_type(sheets[sheet].dtype)} {_name(sheet, cell, age)} = 0;")
        source.line(f"#pragma unroll {_UNROLLED_ROUNDS}")
        with source.block(f"for (offset t = top + {timing.first}; t < bottom + {timing.last}; t++)"):
            stations = sorted(timing.reads)
            loading = sum(self.pipeline.stations[n].is_source for n in stations)
            for n in stations[:loading]:
                self.station(n)
            shared = self.offer()
            for n in stations[loading:]:
                for sheet in {tap.sheet: 0 for tap in timing.reads[n]}:
                    for line in shared.pop(sheet, ()):
                        source.line(line)
                self.station(n)
            for sheet, cell in holding.oldest:
                for age in reversed(holding.ages(sheet, cell)[1:]):
                    source.line(f"{_name(sheet, cell, age)} = {_name(sheet, cell, age - 1)};")
        return source.finish(self.launch.scalars, math.prod(self.fit.counts), self.items)

    def enter(self) -> None:
        """Find the item's place. The group's results are in the planes from `top` up to `bottom`."""
        source, fit, zone = self.source, self.fit, self.pipeline.zone
        source.line("const int item = get_local_id(0);")
        rest, across = source.divide("(offset)get_group_id(0)", "across", fit.counts[2])
        plane, down = source.divide(rest, "down", fit.counts[1])
        depth, start, stop = map(self.number, (fit.depth, zone.starts[0], zone.stops[0]))
        source.line(f"const offset top = {start} + {plane} * {depth}, bottom = min(top + {depth}, {stop});")
        for axis, name, tile, own in (1, "y", down, f"/ {self.across}"), (2, "x", across, f"% {self.across}"):
            within = f"item {own} * {self.holding.patch[axis - 1]} + {self.timing.rim.starts[axis]}"
            corner = f"{self.number(zone.starts[axis])} + {tile} * {fit.owns[axis - 1]}"
            source.line(f"const offset {name}_within = {within}, {name} = {corner} + {name}_within;")

    def offer(self) -> dict[int, list[str]]:
        """Put planes into local memory. Gives, by sheet, the lines that fetch the neighbours' cells."""
        source, holding, sheets = self.source, self.holding, self.pipeline.sheets
        spare, places = padding(self.timing, self.fit.tile), dict[tuple[int, Cell], str]()
        if holding.offered and self.fit.banks == 1:
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
        for kind in dict.fromkeys(c_type(sheets[sheet].dtype) for sheet, _ in holding.offered):
            offered = [(sheet, cell) for sheet, cell in holding.offered if c_type(sheets[sheet].dtype) == kind]
            bank = len(offered) * self.items
            planes = source.local_array(f"planes_{kind}", kind, self.fit.banks * bank + 2 * spare)
            turn = f" + ((t - top) & 1) * {bank}" if self.fit.banks == 2 else ""
            own = source.let(f"__local {kind} *", f"{planes} + {spare} + item{turn}", "own")
            for n, (sheet, cell) in enumerate(offered):
                places[sheet, cell] = f"{own}[{n * self.items} + %d]"
                source.line(f"{places[sheet, cell] % 0} = {_name(sheet, cell, holding.shared[sheet])};")
        if holding.offered:
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
        lines: dict[int, list[str]] = {}
        for sheet, cell in holding.foreign:
            apart = cell[0] // holding.patch[0] * self.across + cell[1] // holding.patch[1]
            place = places[sheet, holding.home(cell)] % apart
            lines.setdefault(sheet, []).append(f"{_name(sheet, cell, holding.shared[sheet])} = {place};")
        return lines

    def station(self, number: int) -> None:
        station, plane = self.pipeline.stations[number], f"t - {self.timing.lags[number]}"
        taps = {tap.instruction: tap for tap in station.taps}
        for n in station.instructions:
            step, lanes = self.instructions[n], lanes_of(self.directions[n])
            if tap := taps.get(n):
                (_, down, across), age = tap.shift, self.timing.age(number, tap)
                cells = {lane: (_cell(lane)[0] + down, _cell(lane)[1] + across) for lane in lanes}
                self.values[n] = {lane: _name(tap.sheet, cell, age) for lane, cell in cells.items()}
            elif step.op in (Op.LOAD, Op.INDEX):
                texts = (self.load(n, station.zone, plane, _cell(lane)) for lane in lanes)
                self.values[n] = dict(
                    zip(lanes, [self.source.let(c_type(step.dtype), it) for it in texts], strict=True)
                )
            elif step.op != Op.STORE:
                self.values[n] = self.compute(Scope({}, {}, {}), n)
        for n, sheet in enumerate(self.pipeline.sheets):
            if sheet.station == number and n in self.timing.reaches:
                self.fill(n, sheet, station.zone, plane)

    def load(self, n: int, zone: Zone, plane: str, cell: Cell) -> str:
        op, dtype, _, access, _ = self.instructions[n]
        if op == Op.INDEX:
            return self.offset(access, plane, cell)
        axes = [axis for axis in _AXES if self.launch.accesses[access].strides[0][axis]]
        element = self.element(access, c_type(dtype), plane, cell)
        return either(self.inside(zone, plane, cell, axes), f"({element} != 0)" if dtype == BOOL else element, "0")

    def fill(self, n: int, sheet: Sheet, zone: Zone, plane: str) -> None:
        source, kind, cells = self.source, c_type(sheet.dtype), self.holding.cells
        for lane in self.lanes:
            source.line(f"{_name(n, _cell(lane), 0)} = {self.value(sheet.value, lane)};")
        if sheet.store is not None:
            with source.block(f"if ({plane} >= top && {plane} < bottom)"):
                for cell in cells:
                    sides = zip("yx", cell, self.fit.owns, strict=True)
                    owned = [f"(uint)({name}_within + {step}) < {side}" for name, step, side in sides]
                    shown = [f"!({self.inside(each, plane, cell)})" for each in sheet.hidden]
                    element = self.element(self.instructions[sheet.store].attribute, kind, plane, cell)
                    condition = _all([*owned, self.inside(zone, plane, cell), *shown])
                    source.line(when(condition, f"{element} = {_name(n, cell, 0)};"))
        if sheet.beneath is not None:
            age = self.timing.lags[sheet.station] - self.timing.lags[self.pipeline.sheets[sheet.beneath].station]
            for cell in cells:
                beneath = _name(sheet.beneath, cell, age)
                source.line(f"if (!({self.inside(zone, plane, cell)})) {_name(n, cell, 0)} = {beneath};")
        elif sheet.outside is not None and sheet.bounds is not None:
            following = f"{plane} + 1"
            usual = _all([self.inside(zone, plane, cells[0]), self.inside(zone, following, cells[-1])])
            with source.block(f"if (!({usual}))"):
                for cell in cells:
                    outside, element = _name(n, cell, "outside"), self.element(sheet.outside, kind, following, cell)
                    source.line(f"if (!({self.inside(zone, plane, cell)})) {_name(n, cell, 0)} = {outside};")
                    wanted = f"!({self.inside(zone, following, cell)}) && {self.inside(sheet.bounds, following, cell)}"
                    source.line(f"if ({wanted}) {outside} = {element}{' != 0' * (sheet.dtype == BOOL)};")

    def inside(self, zone: Zone, plane: str, cell: Cell, axes: Iterable[int] = _AXES) -> str:
        place, unsigned = (plane, f"y + {cell[0]}", f"x + {cell[1]}"), "u" + c_type(self.source.offset_dtype)
        return _all(
            f"({unsigned})({place[axis]} - {self.number(zone.starts[axis])}) < {self.number(zone.extents[axis])}"
            for axis in axes
        )

    def offset(self, access: int, plane: str, cell: Cell) -> str:
        _, start, (strides,) = self.launch.accesses[access]
        first = self.source.size(f"offset{access}", start) if varies(start) else self.number(start)
        place = f"({plane})", f"(y + {cell[0]})", f"(x + {cell[1]})"
        terms = [f"{at} * {1 if n == 1 else self.number(n)}" for at, n in zip(place, strides, strict=True) if n]
        return " + ".join([first, *terms])

    def element(self, access: int, kind: str, plane: str, cell: Cell) -> str:
        buffer = self.source.buffer(self.launch.accesses[access].buffer)
        return f"((__global {kind} *){buffer})[{self.offset(access, plane, cell)}]"

    def number(self, value: int) -> str:
        """A run-time size. Equal ones are one, so that the compiler finds the tests that stations have in common."""
        return self.source.size(self._numbers.setdefault(value, f"n{len(self._numbers)}"), value)
