"""Gathers launches over large grids into passes, in which each tile goes through all of them while it is in the cache.

They are the steps of a time loop, or the stages of a stencil. `core/tiling.py` has the rule that keeps their order.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion._plan.grids import NO_AXIS, Placed, Reach, Rulers, axes_of, is_plain, placed, rulers_of
from fusion._plan.memory import Step
from fusion._plan.program import Program
from fusion.core.dtypes import Shape
from fusion.core.kernel import MOVES, Access, Instruction, Launch
from fusion.core.operations import OVERWRITING, PRIMITIVES, Op
from fusion.core.sizes import pinned, today
from fusion.core.tiling import GridAxis, Tiling

# The figures are those of stencils on float32, with 1 MiB of second cache and 32 MiB of third.
_LEAST_BYTES = 16 << 20  # that a pass touches. Below that, tiles gained a fifth at best, and lost as much in 3-D.
_LEAST_REUSE = 1.5  # how often each of them would otherwise be moved
_LEAST_RUN = 4096  # bytes in a row that a tile takes from a buffer, for the prefetcher's sake
_CALL_BYTES = 128 << 10  # of a tile in all buffers, which repay the call of a kernel
_WIDTH_IN_MARGINS = 1.5  # since a tile fetches again what its margin takes from the tile before it
# Tiles may spill into the third cache, if they are far smaller than the grid. In 3-D that beat fewer steps by 15%.
_MOST_SPILLED, _GRID_IN_TILES = 10, 8
# Of the steps that are planned together: the launches over large arrays, all launches, and the instructions.
_MOST_SWEEPS, _MOST_LAUNCHES, _MOST_COST = 32, 256, 512
_COST_OF_MOVING = 24  # vector instructions that take as long as a vector takes to come from memory

Part = tuple[int, int]  # a buffer, and which of the grids that lie one after another in it


class _Pass(NamedTuple):
    """Launches that may go together. `ahead` is by buffer, whether it was written, and axis: the greatest margin less
    a low reach, and the greatest margin plus a high one. From these follows the margin of the next launch."""

    extents: tuple[int, ...]
    members: tuple[tuple[Placed, tuple[float, ...]], ...] = ()  # each with its margins
    ahead: dict[tuple[int, bool, int], Reach] = {}  # noqa: RUF012
    wraps: tuple[bool, ...] = (False, False)
    touched: dict[Part, int] = {}  # noqa: RUF012
    moved: int = 0
    run: int = 0  # the bytes from one position of the second axis to the next

    def joined_by(self, member: Placed, touched: dict[Part, int]) -> "_Pass":
        margins, wraps, ahead = [0.0, 0.0], list(self.wraps), dict(self.ahead)
        touches = []
        for buffer, writes, reaches in member.touches:
            for axis, (reach, extent) in enumerate(zip(reaches, self.extents, strict=True)):
                turn = -extent if 2 * reach.low > extent else extent if 2 * reach.high < -extent else 0
                low, high = reach.low + turn, reach.high + turn
                wraps[axis] |= turn != 0
                touches.append(((buffer, writes, axis), low, high))
                for kind in (True, False) if writes else (True,):
                    if earlier := self.ahead.get((buffer, kind, axis)):
                        margins[axis] = max(margins[axis], earlier.high - low, earlier.low + high)
        for key, low, high in touches:
            earlier, margin = ahead.get(key, Reach(-math.inf, -math.inf)), margins[key[2]]
            ahead[key] = Reach(max(earlier.low, margin - low), max(earlier.high, margin + high))
        total = self.touched | {part: max(size, self.touched.get(part, 0)) for part, size in touched.items()}
        members = (*self.members, (member, tuple(margins)))
        run = self.run or member.rulers[1].unit * member.launch.kernel.instructions[-1].dtype.itemsize
        return _Pass(self.extents, members, ahead, tuple(wraps), total, self.moved + sum(touched.values()), run)

    def grid(self, cache: int) -> tuple[GridAxis, ...] | None:
        """None if no tile fits into these bytes. A second axis that needs no cut gets one position."""
        (height, width), size = self.extents, sum(self.touched.values()) / math.prod(self.extents)
        down, across = (max(margins[axis] for _, margins in self.members) for axis in (0, 1))
        if 4 * down > height:
            return None
        columns, second = width, GridAxis(1, False, 0, 1)
        if 4 * across <= width:
            least = max(_WIDTH_IN_MARGINS * across, _LEAST_RUN / self.run, 1)
            wanted = max(least, (cache - _CALL_BYTES) / ((down + 2) * size) - across)
            if 1.25 * wanted < width:
                columns = -(-(width + int(across)) // round(width / wanted + 0.5))
                second = GridAxis(width, self.wraps[1], int(across), columns)
        room = max(cache, min(_MOST_SPILLED * cache, size * height * width / _GRID_IN_TILES))
        if (down + 2) * (columns + second.margin) * size > room:
            return None
        rows = max(1, int(_CALL_BYTES / (columns * size)))
        return GridAxis(height, self.wraps[0], int(down), rows), second

    @property
    def pays(self) -> bool:
        """Threads share a pass by its first axis, so some launch must go along most of that."""
        size = sum(self.touched.values())
        spans = [
            member.launch.extents[0][axis] * member.placings[0].step
            for member, _ in self.members
            if (axis := member.placings[0].axis) is not None
        ]
        return (
            size >= _LEAST_BYTES and self.moved >= _LEAST_REUSE * size and 2 * max(spans, default=0) > self.extents[0]
        )


def is_large(program: Program) -> bool:
    """Whether its inputs and results could have a pass."""
    arrays = {n for n, entry in enumerate(program.entries) if entry.op == Op.BUFFER}
    arrays.update(n for n in program.outputs if program.entries[n].op not in OVERWRITING)
    return 2 * sum(program.entries[n].size * program.entries[n].dtype.itemsize for n in arrays) >= _LEAST_BYTES


def in_tiles(steps: list[Step], shapes: Sequence[Shape], cache: int) -> list[Step]:
    """`shapes` are those of the buffers, and `cache` the bytes that a tile may take. The sizes of a pass are pinned."""
    launches = [today(step.launch) for step in steps]
    rulers = _rulers(launches, [*map(today, shapes)])
    members = [placed(launch, rulers) for launch in launches]
    tiled, start = list(steps), 0
    while start < len(steps):
        found, grid = _longest(members[start:], rulers, cache)
        if grid is None or not found.pays:
            start += 1
            continue
        number, written = start, {buffer for buffer, writes, _ in found.ahead if writes}
        for member, margins in found.members:
            if grid[1].extent == 1:
                member, margins = placed(launches[start], rulers, 1) or member, (margins[0], 0)
            placings = (each._replace(margin=int(n)) for each, n in zip(member.placings, margins, strict=True))
            accesses = _pinned(steps[start].launch, member.launch, written)
            launch = dataclasses.replace(member.launch, accesses=accesses, tiling=Tiling(number, grid, (*placings,)))
            tiled[start] = steps[start]._replace(launch=launch)
            start += 1
    return tiled


def _pinned(sized: Launch, launch: Launch, written: set[int]) -> tuple[Access, ...]:
    """The accesses of `launch`, which has today's sizes. Offsets into what the pass only reads may still vary."""
    pinned((sized.extents, *[each if each.buffer in written else each.strides for each in sized.accesses]))
    pairs = zip(launch.accesses, sized.accesses, strict=True)
    return tuple(own if own.buffer in written else own._replace(offset=other.offset) for own, other in pairs)


def _rulers(launches: list[Launch], shapes: list[Shape]) -> list[Rulers]:
    spans = [0] * len(shapes)
    for launch in launches:
        for access in (each for each in launch.accesses if 0 <= each.buffer < len(shapes)):
            span = 1 + sum(abs(stride) * (extent - 1) for extent, stride in axes_of(launch, access))
            spans[access.buffer] = max(spans[access.buffer], span)
    return [*map(rulers_of, shapes, spans)]


def _longest(
    members: list[Placed | None], rulers: list[Rulers], cache: int
) -> tuple[_Pass, tuple[GridAxis, ...] | None]:
    """The pass that begins with the first of them."""
    if members[0] is None or members[0].rulers[0] == NO_AXIS:
        return _Pass(()), None
    # Staggered and padded grids differ a little in their extents.
    extents = tuple(
        max(each[axis].extent for each in rulers if 8 * each[axis].extent <= 9 * own.extent)
        for axis, own in enumerate(members[0].rulers)
    )
    found, grid = _Pass(extents), None
    for member in members:
        if member is None or any(own.extent > extent for own, extent in zip(member.rulers, extents, strict=True)):
            break
        longer = found.joined_by(member, _touched(member.launch, rulers))
        if (fitting := longer.grid(cache)) is None:
            break
        found, grid = longer, fitting
    return found, grid


def _touched(launch: Launch, rulers: list[Rulers]) -> dict[Part, int]:
    """In bytes."""
    touched: dict[Part, int] = {}
    for step in launch.kernel.instructions:
        if step.op in MOVES:
            access = launch.accesses[step.attribute]
            part = access.buffer, access.offset // rulers[access.buffer][0].period
            touched[part] = max(_bytes(launch, step), touched.get(part, 0))
    return touched


def _bytes(launch: Launch, move: Instruction) -> int:
    axes = axes_of(launch, launch.accesses[move.attribute])
    return move.dtype.itemsize * math.prod(extent for extent, stride in axes if stride)


def steps_worth_joining(launches: Sequence[Launch], on_device: bool) -> tuple[int, int]:
    """How many steps of a time loop to plan together, if each has these launches, and the bytes that one touches."""
    sweeps = cost = arrays = 0
    largest: dict[int, int] = {}
    for launch in map(today, launches):
        if not is_plain(launch):
            return 1, 0
        moves = [step for step in launch.kernel.instructions if step.op in MOVES]
        sizes = {launch.accesses[step.attribute].buffer: _bytes(launch, step) for step in moves}
        largest |= {buffer: max(size, largest.get(buffer, 0)) for buffer, size in sizes.items()}
        if large := sum(8 * size >= _LEAST_BYTES for size in sizes.values()):
            sweeps, arrays = sweeps + 1, arrays + large
            cost += sum(PRIMITIVES[step.op].cost for step in launch.kernel.instructions if step.op in PRIMITIVES)
    if sum(largest.values()) < _LEAST_BYTES or not sweeps or cost > _COST_OF_MOVING * arrays:
        return 1, 0
    most = _MOST_SWEEPS * (1 + on_device)  # there the last steps of each region take a pass each
    return min(most // sweeps, _MOST_LAUNCHES // len(launches), _MOST_COST // max(cost, 1)), sum(largest.values())
