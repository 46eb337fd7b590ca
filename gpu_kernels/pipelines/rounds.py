"""Writes a pipeline as OpenCL C, in the rounds that `timing.py` lays out."""

import math

from fusion.core.dtypes import BOOL, DType
from fusion.core.errors import DeviceError
from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.core.pipelines import Point, Sheet, Zone, hull
from fusion.core.sizes import varies
from fusion.gpu_kernels.generate import needs_wide_offsets
from fusion.gpu_kernels.lanes import Lane, Scope, lanes_of
from fusion.gpu_kernels.layouts.base import GroupLayout, Tile
from fusion.gpu_kernels.pipelines.timing import Cell, Fit, Holding, Timing, padding
from fusion.gpu_kernels.render import Renderer
from fusion.gpu_kernels.source import Call, Source, c_type

_MOST_CELLS = 64  # bits of a mask


def generate_pipeline(launch: Launch, fit: Fit, growth: int, group_size: int) -> Call:
    rows, columns = fit.patch
    while math.prod(fit.tile) > rows * columns * group_size * growth:
        rows, columns = (2 * rows, columns) if rows < fit.tile[0] else (rows, 2 * columns)
    if rows * columns > _MOST_CELLS:
        raise DeviceError(f"the device allows groups of only {group_size} items for the steps of a stencil")
    return _Rounds(launch, fit, (rows, columns)).call()


def _cell(lane: Lane) -> Cell:
    steps = {direction.axis: count for direction, count in lane}
    return steps.get(1, 0), steps.get(2, 0)


def _name(sheet: int, cell: Cell, age: int) -> str:
    return f"sheet{sheet}_{cell[0]}_{cell[1]}_{age}".replace("-", "m")


class _Rounds(Renderer):
    """The kernel has the variables `y` and `x`, where an item's patch starts, and `t`, the round.

    A mask has a bit for each cell of the patch. Comparing positions in each round would take longer than the stencil.
    """

    def __init__(self, launch: Launch, fit: Fit, patch: Point) -> None:
        assert launch.pipeline is not None
        self.pipeline, self.fit, self.timing = launch.pipeline, fit, Timing(launch.pipeline)
        self.holding = Holding(self.timing, patch)
        self.across = fit.tile[1] // patch[1]
        self.items = fit.tile[0] // patch[0] * self.across
        self.mask_type, suffix = ("uint", "u") if math.prod(patch) <= 32 else ("ulong", "ul")
        self.bits = {cell: f"{1 << n}{suffix}" for n, cell in enumerate(self.holding.cells)}
        self._numbers: dict[int, str] = {}
        self._masks: dict[tuple[Point, ...], str] = {}
        corners = hull(station.zone for station in self.pipeline.stations)
        beyond = self.timing.last - self.timing.first, *fit.tile
        sides = [max(-start, stop) + more for start, stop, more in zip(*corners, beyond, strict=True)]
        reaches = [
            abs(each.offset) + sum(abs(stride) * side for stride, side in zip(each.strides[0], sides, strict=True))
            for each in launch.accesses
        ]
        layout = GroupLayout(((Tile(1, patch[0]), Tile(2, patch[1])),), (), self.items)
        super().__init__(launch, layout, Source(needs_wide_offsets(launch, *reaches)))

    def call(self) -> Call:
        source, holding, timing, sheets = self.source, self.holding, self.timing, self.pipeline.sheets
        self.enter()
        for sheet, cell in holding.oldest:
            for age in holding.ages(sheet, cell):
                source.line(f"{c_type(sheets[sheet].dtype)} {_name(sheet, cell, age)} = 0;")
        source.line("#pragma unroll 1")  # unrolled rounds move no registers, but were no quicker
        with source.block(f"for (offset t = top + {timing.first}; t < bottom + {timing.last}; t++)"):
            self.round()
        return source.finish(self.launch.scalars, math.prod(self.fit.counts), self.items)

    def enter(self) -> None:
        """Find the item's place and its masks. The group's results are in the planes from `top` up to `bottom`."""
        source, fit, zone = self.source, self.fit, self.pipeline.zone
        source.line("const int item = get_local_id(0);")
        rest, across = source.divide("(offset)get_group_id(0)", "across", fit.counts[2])
        plane, down = source.divide(rest, "down", fit.counts[1])
        depth, start, stop = source.size("depth", fit.depth), self.number(zone.starts[0]), self.number(zone.stops[0])
        source.line(f"const offset top = {start} + {plane} * {depth}, bottom = min(top + {depth}, {stop});")
        for axis, name, tile, own in (1, "y", down, f"/ {self.across}"), (2, "x", across, f"% {self.across}"):
            within = f"item {own} * {self.holding.patch[axis - 1]} + {self.timing.rim.starts[axis]}"
            corner = f"{self.number(zone.starts[axis])} + {tile} * {fit.owns[axis - 1]}"
            source.line(f"const offset {name}_within = {within}, {name} = {corner} + {name}_within;")
        source.line(f"const {self.mask_type} owned = {self.cells_in('y_within', 'x_within', *map(str, fit.owns))};")
        zones = [each for station in self.pipeline.stations for each in (station.zone, station.hole) if each]
        zones += [each for sheet in self.pipeline.sheets for each in sheet.hidden]
        for key in dict.fromkeys((each.starts[1:], each.extents[1:]) for each in zones):
            (top, left), sides = (map(self.number, pair) for pair in key)
            self._masks[key] = source.let(self.mask_type, self.cells_in(f"y - {top}", f"x - {left}", *sides), "cells")

    def cells_in(self, y: str, x: str, height: str, width: str) -> str:
        """The mask of a rectangle, in which the patch starts at `y` and `x`."""
        masks = []
        for axis, (start, side) in enumerate(((y, height), (x, width))):
            lines = []
            for n in range(self.holding.patch[axis]):
                bits = " | ".join(bit for cell, bit in self.bits.items() if cell[axis] == n)
                lines.append(f"({self.within(f'{start} + {n}', side)} ? {bits} : 0)")
            masks.append(f"({' | '.join(lines)})")
        return " & ".join(masks)

    def round(self) -> None:
        source, holding, reads = self.source, self.holding, self.timing.reads
        stations = sorted(reads)
        loading = sum(self.pipeline.stations[n].is_source for n in stations)
        for n in stations[:loading]:
            self.station(n)
        shared = self.offer()
        for n in stations[loading:]:
            for line in (line for tap in reads[n] for line in shared.pop(tap.sheet, ())):
                source.line(line)
            self.station(n)
        for sheet, cell in holding.oldest:
            for age in reversed(holding.ages(sheet, cell)[1:]):
                source.line(f"{_name(sheet, cell, age)} = {_name(sheet, cell, age - 1)};")

    def offer(self) -> dict[int, list[str]]:
        """Put planes into local memory. Gives, by sheet, the lines that fetch the neighbours' cells."""
        source, holding, sheets = self.source, self.holding, self.pipeline.sheets
        spare, places = padding(self.timing, self.fit.tile), dict[tuple[int, Cell], tuple[str, int]]()
        if holding.offered and self.fit.banks == 1:
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
        for kind in dict.fromkeys(c_type(sheets[sheet].dtype) for sheet, _ in holding.offered):
            offered = [(sheet, cell) for sheet, cell in holding.offered if c_type(sheets[sheet].dtype) == kind]
            bank = len(offered) * self.items
            planes = source.local_array(f"planes_{kind}", kind, self.fit.banks * bank + 2 * spare)
            turn = f" + (t & 1) * {bank}" if self.fit.banks == 2 else ""
            own = source.let(f"__local {kind} *", f"{planes} + {spare} + item{turn}", "own")
            for n, (sheet, cell) in enumerate(offered):
                places[sheet, cell] = own, n * self.items
                source.line(f"{own}[{n * self.items}] = {_name(sheet, cell, holding.shared[sheet])};")
        if holding.offered:
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
        lines: dict[int, list[str]] = {}
        for sheet, cell in holding.foreign:
            own, place = places[sheet, holding.home(cell)]
            place += cell[0] // holding.patch[0] * self.across + cell[1] // holding.patch[1]
            lines.setdefault(sheet, []).append(f"{_name(sheet, cell, holding.shared[sheet])} = {own}[{place}];")
        return lines

    def station(self, number: int) -> None:
        source, station = self.source, self.pipeline.stations[number]
        plane = source.let("offset", f"t - {self.timing.lags[number]}", "plane")
        hole = f" & ~{self.mask(station.hole, plane)}" if station.hole else ""
        inside = source.let(self.mask_type, self.mask(station.zone, plane) + hole, "inside")
        taps = {tap.instruction: tap for tap in station.taps}
        for n in station.instructions:
            op, dtype, _, access, _ = self.instructions[n]
            cells = {lane: _cell(lane) for lane in lanes_of(self.directions[n])}
            if tap := taps.get(n):
                (_, down, across), age = tap.shift, self.timing.age(number, tap)
                self.values[n] = {lane: _name(tap.sheet, (y + down, x + across), age) for lane, (y, x) in cells.items()}
            elif op in (Op.LOAD, Op.INDEX):
                texts = {
                    lane: self.load(access, dtype, inside, plane, cell)
                    if op == Op.LOAD
                    else self.offset(access, plane, cell)
                    for lane, cell in cells.items()
                }
                self.values[n] = {lane: source.let(c_type(dtype), text) for lane, text in texts.items()}
            elif op != Op.STORE:
                self.values[n] = self.compute(Scope({}, {}, {}), n)
        for n, sheet in enumerate(self.pipeline.sheets):
            if sheet.station == number and n in self.timing.reaches:
                self.fill(n, sheet, inside, plane)

    def load(self, access: int, dtype: DType, inside: str, plane: str, cell: Cell) -> str:
        """What is broadcast is loaded if any of its cells is inside."""
        _, down, across = self.launch.accesses[access].strides[0]
        bits = [bit for (y, x), bit in self.bits.items() if (y * bool(down), x * bool(across)) == cell]
        value = self.element(access, dtype, plane, cell) + " != 0" * (dtype == BOOL)
        return f"{inside} & ({' | '.join(bits)}) ? {value} : 0"

    def fill(self, n: int, sheet: Sheet, inside: str, plane: str) -> None:
        source = self.source
        for lane in lanes_of(self.unrolled[0]):
            source.line(f"{_name(n, _cell(lane), 0)} = {self.value(sheet.value, lane)};")
        if sheet.store is not None:
            shown = [f"({plane} >= top && {plane} < bottom ? owned : 0)", inside]
            shown += [f"~{self.mask(each, plane)}" for each in sheet.hidden]
            written = source.let(self.mask_type, " & ".join(shown), "written")
            for cell, bit in self.bits.items():
                element = self.element(self.instructions[sheet.store].attribute, sheet.dtype, plane, cell)
                source.line(f"if ({written} & {bit}) {element} = {_name(n, cell, 0)};")
        if sheet.beneath is not None:
            age = self.timing.lags[sheet.station] - self.timing.lags[self.pipeline.sheets[sheet.beneath].station]
            for cell, bit in self.bits.items():
                own = _name(n, cell, 0)
                source.line(f"{own} = {inside} & {bit} ? {own} : {_name(sheet.beneath, cell, age)};")

    def mask(self, zone: Zone, plane: str) -> str:
        is_inside = self.within(f"{plane} - {self.number(zone.starts[0])}", self.number(zone.extents[0]))
        return f"({is_inside} ? {self._masks[zone.starts[1:], zone.extents[1:]]} : 0)"

    def within(self, position: str, extent: str) -> str:
        return f"(u{c_type(self.source.offset_dtype)})({position}) < {extent}"

    def offset(self, access: int, plane: str, cell: Cell) -> str:
        return " + ".join(self.terms(access, plane, cell))

    def element(self, access: int, dtype: DType, plane: str, cell: Cell) -> str:
        buffer, (row, column) = self.source.buffer(self.launch.accesses[access].buffer), self.terms(access, plane, cell)
        return f"((__global {c_type(dtype)} *){buffer} + ({row}))[{column}]"

    def terms(self, access: int, plane: str, cell: Cell) -> tuple[str, str]:
        """The offset of the patch's row, and that of the cell within it."""
        _, start, (strides,) = self.launch.accesses[access]
        first = self.source.size(f"offset{access}", start) if varies(start) else self.number(start)
        deep, down, across = (str(n) if n in (0, 1) else self.number(n) for n in strides)
        return f"{first} + y * {down} + x * {across} + {plane} * {deep} + {cell[0]} * {down}", f"{cell[1]} * {across}"

    def number(self, value: int) -> str:
        """A run-time size. Equal ones are one, so that the compiler finds what stations have in common."""
        return self.source.size(self._numbers.setdefault(value, f"n{len(self._numbers)}"), value)
