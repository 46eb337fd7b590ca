"""Writes the code that gives each work-item its place in the loops."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusion.core.kernel import Launch
from fusion.gpu_kernels.lanes import Scope, either
from fusion.gpu_kernels.layouts.base import GroupLayout, Tile, run_step
from fusion.gpu_kernels.source import Source

# Spaced runs start a multiple of this many tiles apart, so that they start on a memory sector as the first does.
_SPACING_MULTIPLE = 8


class Loops:
    """An axis is cut into cells, one for each tile; the cells of a loop's axes are numbered in one sequence.

    The kernel has the variables `item`, its place in the group, and with a team, `team`, `member`, and `gap`, the
    distance between members' items.
    """

    def __init__(self, source: Source, launch: Launch, layout: GroupLayout) -> None:
        self.source = source
        self.launch = launch
        self.layout = layout
        self.group_size = group_size = layout.group_size
        self.grid = [self._cells(0, axis) for axis in layout.order]
        if layout.block_width:
            self.block = (group_size // layout.block_width, layout.block_width)
            self.grid[-2:] = [-(-cells // side) for cells, side in zip(self.grid[-2:], self.block, strict=True)]
            self.groups = math.prod(self.grid)
        else:
            self.groups = -(-math.prod(self.grid) // (group_size // layout.team))

    def enter(self) -> Scope:
        """Start loop 0. Items beyond its end return, unless they must stay for their group's barriers."""
        source, layout = self.source, self.layout
        if layout.block_width:
            return self._enter_block()
        if layout.sharing is None:
            source.line(f"const offset place = (offset)get_group_id(0) * {self.group_size} + item;")
            source.line(f"if (place >= {source.size('count0', math.prod(self.grid))}) return;")
        else:
            self._form_teams()
            is_alone = layout.fitted and layout.team == self.group_size
            inside = "true" if is_alone else f"place < {source.size('count0', math.prod(self.grid))}"
            source.line(f"const bool live = {inside};")
        outside = Scope({}, {}, {}, ("live",) if layout.sharing else ())
        return self._scope(outside, 0, self._split(0, "place", layout.order, self.grid))

    @contextlib.contextmanager
    def in_turns(self) -> Iterator[Scope]:
        """Loop 0 of a map, shared among however many groups there are."""
        count = self.source.size("count0", math.prod(self.grid))
        with self.source.block(f"for (offset place = get_global_id(0); place < {count}; place += get_global_size(0))"):
            yield self._scope(Scope({}, {}, {}), 0, self._split(0, "place", self.layout.order, self.grid))

    @contextlib.contextmanager
    def sweep(self, outer: Scope, loop: int) -> Iterator[Scope]:
        """This item's share of an inner loop."""
        source, extents = self.source, self.launch.extents[loop]
        axes = range(len(extents))
        if self.is_held(loop):
            scope = self._scope(outer, loop, {0: "member"})
            yield replace(scope, certain={**scope.certain, (loop, 0): self._certain_runs(loop)})
        elif self.is_unrolled(loop):
            yield self._scope(outer, loop, {0: "0"})
        elif self.is_shared(loop) and self.launch.kernel.scans:
            with self._rounds(outer, loop) as scope:
                yield scope
        else:
            cells = [self._cells(loop, axis) for axis in axes]
            count = source.size(f"count{loop}", math.prod(cells))
            if loop == 1 and self.launch.last_extent is not None:
                last_cells = min(cells[0], -(-self.launch.last_extent // self._tile(1, 0).vector))
                count = self._in_last_part(outer, source.size("last_count", last_cells * math.prod(cells[1:])), count)
            end = source.let("offset", either(" && ".join(outer.live), count, "0"), "end")
            first, step = ("member", "team") if self.is_shared(loop) else ("0", "1")
            place = f"place{loop}"
            with source.block(f"for (offset {place} = {first}; {place} < {end}; {place} += {step})"):
                inside = Scope(outer.starts, outer.spacings, outer.remaining)
                yield self._scope(inside, loop, self._split(loop, place, axes, cells))

    @contextlib.contextmanager
    def _rounds(self, outer: Scope, loop: int) -> Iterator[Scope]:
        """A team walks its loop in order, a tile for each member at a time. All items take all rounds."""
        source, extents, (tile,) = self.source, self.launch.extents[loop], self.layout.tiles[loop]
        axes = range(len(extents))
        cells = [*extents[:-1], -(-extents[-1] // tile.vector)]
        count = source.size(f"count{loop}", math.prod(cells))
        with source.block(f"for (offset round = 0; round < {count}; round += team * {tile.repeat})"):
            place = source.let("offset", "round + member", "place")
            starts, remaining = {**outer.starts}, {**outer.remaining}
            for axis, cell in self._split(loop, place, axes, cells).items():
                start = source.let("offset", f"{cell} * {tile.vector}", "start") if axis == tile.axis else cell
                extent = source.size(f"extent{loop}_{axis}", extents[axis])
                if axis == 0 and self.launch.last_extent is not None:
                    extent = self._in_last_part(outer, source.size("last_extent", self.launch.last_extent), extent)
                starts[loop, axis] = start
                if axis in (0, tile.axis):
                    remaining[loop, axis] = source.let("offset", f"{extent} - {start}", "remaining")
            spacings = {**outer.spacings, (loop, tile.axis): f"(team * {tile.vector})"}
            yield Scope(starts, spacings, remaining, outer.live, {(loop, 0): 0})

    def is_shared(self, loop: int) -> bool:
        return self.layout.sharing is not None and self.launch.kernel.parents[loop] == 0

    def is_held(self, loop: int) -> bool:
        return self.layout.held and self.is_shared(loop)

    def is_unrolled(self, loop: int) -> bool:
        """Whether one tile is all that an item sees of an inner loop."""
        return self.is_held(loop) or (len(self.launch.extents[loop]) == 1 and self._tile(loop, 0).whole)

    def _form_teams(self) -> None:
        source, team = self.source, self.layout.team
        teams = self.group_size // team
        source.line(f"const int team = {self._team_size('team', team)};")
        if self.layout.sharing == "rows":
            source.line("const int gap = 1, member = item & (team - 1);")
            slot = f"(item >> {self._team_size('team_bits', team.bit_length() - 1)})"
        else:
            bits = self._team_size("gap_bits", teams.bit_length() - 1)
            source.line(f"const int gap = 1 << {bits}, member = item >> {bits};")
            slot = "(item & (gap - 1))"
        source.line(f"const offset place = (offset)get_group_id(0) * {self._team_size('teams', teams)} + {slot};")

    def _team_size(self, name: str, value: int) -> str:
        return str(value) if self.layout.fitted else self.source.size(name, value)

    def _certain_runs(self, loop: int) -> int:
        """How many runs of a held loop are whole for every length that shares this kernel."""
        tile = self._tile(loop, 0)
        least = tile.repeat - run_step(tile.repeat)
        fills = self.launch.extents[loop][0] >= least * tile.vector * self.layout.team
        return least if self.layout.fitted and fills else 0

    def _enter_block(self) -> Scope:
        source, (height, width) = self.source, self.block
        source.line("const offset place = get_group_id(0);")
        cells = self._split(0, "place", self.layout.order, self.grid)
        down, along = self.layout.order[-2:]
        for axis, side, inside in ((down, height, f"item / {width}"), (along, width, f"item % {width}")):
            cells[axis] = source.let("offset", f"{cells[axis]} * {side} + {inside}", "cell")
            source.line(f"if ({cells[axis]} >= {source.size(f'bound{axis}', self._cells(0, axis))}) return;")
        return self._scope(Scope({}, {}, {}), 0, cells)

    def _split(self, loop: int, place: str, order: Sequence[int], counts: Sequence[int]) -> dict[int, str]:
        """The cell of each axis, from their joint number."""
        cells = {axis: "0" for axis in order if self._tile(loop, axis).whole}
        moving = [(axis, count) for axis, count in zip(order, counts, strict=True) if axis not in cells]
        for axis, count in reversed(moving[1:]):
            place, cells[axis] = self.source.divide(place, f"cells{loop}_{axis}", count)
        if moving:
            cells[moving[0][0]] = place
        return cells

    def _scope(self, outer: Scope, loop: int, cells: dict[int, str]) -> Scope:
        source = self.source
        scope = replace(outer, starts={**outer.starts}, spacings={**outer.spacings}, remaining={**outer.remaining})
        for axis, cell in sorted(cells.items()):
            tile, key = self._tile(loop, axis), (loop, axis)
            if tile.whole:
                continue
            scope.starts[key] = cell if tile.vector == 1 else source.let("offset", f"{cell} * {tile.vector}", "start")
            if tile.repeat > 1:
                size = self._team_size if self.is_held(loop) else source.size
                scope.spacings[key] = size(f"spacing{loop}_{axis}", self._cells(loop, axis) * tile.vector)
            if self._may_overhang(loop, axis):
                extent = source.size(f"extent{loop}_{axis}", self.launch.extents[loop][axis])
                if key == (1, 0) and self.launch.last_extent is not None:
                    extent = self._in_last_part(outer, source.size("last_extent", self.launch.last_extent), extent)
                scope.remaining[key] = source.let("offset", f"{extent} - {scope.starts[key]}", "remaining")
        return scope

    def _may_overhang(self, loop: int, axis: int) -> bool:
        tile = self._tile(loop, axis)
        lanes = tile.vector * tile.repeat
        if lanes == 1 and not self.is_held(loop):
            return False
        # An exact fit is a variant of its own where it pays (layer norm: 131 us against 136; row sums: 63 against
        # 70), and where the alignment of the rows all but implies it. A one-dimensional map has only one variant.
        is_row = loop == 0 and axis > 0 and axis == self.layout.order[-1] and tile.repeat == 1
        if not (is_row or self.is_shared(loop)) or any(other.whole for other in self.layout.tiles[loop]):
            return True
        extents = [self.launch.extents[loop][axis]]
        if (loop, axis) == (1, 0) and self.launch.last_extent is not None:
            extents.append(self.launch.last_extent)
        return any(extent != self._cells(loop, axis) * lanes for extent in extents)

    def _in_last_part(self, scope: Scope, value: str, otherwise: str) -> str:
        last = self.source.size("last_part", self.launch.extents[0][0] - 1)
        return f"({scope.starts[0, 0]} == {last} ? {value} : {otherwise})"

    def _tile(self, loop: int, axis: int) -> Tile:
        return next((tile for tile in self.layout.tiles[loop] if tile.axis == axis), Tile(axis))

    def _cells(self, loop: int, axis: int) -> int:
        if self.is_held(loop):
            return self.layout.team
        tile = self._tile(loop, axis)
        cells = -(-self.launch.extents[loop][axis] // (tile.vector * tile.repeat))
        if tile.repeat > 1 and cells > _SPACING_MULTIPLE**2:
            cells += -cells % _SPACING_MULTIPLE
        return cells
