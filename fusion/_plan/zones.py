"""Finds the zones of their buffers that maps read and write, and who last reads each write."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from fusion._plan.grids import cut
from fusion._plan.memory import buffers_of
from fusion.core.dtypes import DType, Shape
from fusion.core.kernel import ACCESSES, MOVES, Access, Launch
from fusion.core.layout import contiguous
from fusion.core.operations import Op
from fusion.core.pipelines import Point, Zone
from fusion.core.sizes import today, varies


class Grid(NamedTuple):
    """A buffer with three axes. Of a matrix, the middle one has one position."""

    extents: Point
    dtype: DType

    @property
    def units(self) -> Point:
        strides = contiguous(self.extents).strides
        return tuple(stride * (extent > 1) for stride, extent in zip(strides, self.extents, strict=True))


def grid_of(shape: Shape, dtype: DType) -> Grid | None:
    long = [extent for extent in shape if extent != 1]
    return {2: Grid((*long[:1], 1, *long[1:]), dtype), 3: Grid((*long,), dtype)}.get(len(long))


class GridMap(NamedTuple):
    """A launch with the three axes of what it stores. `zones` has each load and store that covers a zone."""

    launch: Launch
    zones: dict[int, Zone]  # by instruction

    def moves(self, op: Op) -> list[tuple[int, int, Zone | None]]:
        """The instruction, the buffer and the zone of each load, or of each store."""
        steps, accesses = self.launch.kernel.instructions, self.launch.accesses
        return [
            (n, accesses[step.attribute].buffer, self.zones.get(n)) for n, step in enumerate(steps) if step.op == op
        ]


def as_map(sized: Launch, grids: Sequence[Grid | None]) -> GridMap | None:
    """With today's extents and strides. None unless it only loads and stores, and each store covers a zone."""
    steps = sized.kernel.instructions
    if sized.kernel.kind != "map" or any(step.op in ACCESSES and step.op not in (*MOVES, Op.INDEX) for step in steps):
        return None
    launch, guide = today(sized), next(step.attribute for step in steps if step.op == Op.STORE)
    if (grid := grids[launch.accesses[guide].buffer]) is None:
        return None
    for unit in grid.units[:2]:
        launch = cut(launch, guide, unit)
    own = zip(launch.accesses[guide].strides[0], launch.extents[0], strict=True)
    axes = {stride: axis for axis, (stride, extent) in enumerate(own) if extent > 1}
    if not set(axes) <= set(grid.units):
        return None

    def on_grid(numbers: tuple[int, ...], otherwise: int) -> tuple[Point]:
        return (tuple(numbers[axes[unit]] if unit in axes else otherwise for unit in grid.units),)

    extents = on_grid(launch.extents[0], 1)
    accesses = [each._replace(strides=on_grid(each.strides[0], 0)) for each in launch.accesses]
    zones: dict[int, Zone] = {}
    for n, step in enumerate(steps):
        if step.op in ACCESSES:
            access, offset = accesses[step.attribute], sized.accesses[step.attribute].offset
            theirs = grids[access.buffer] if step.op in MOVES else None
            zone = _zone(access, extents[0], theirs) if theirs and theirs.dtype == step.dtype else None
            if zone is not None and not (varies(offset) and 2 * zone.size < math.prod(grid.extents)):
                zones[n] = zone
            elif step.op == Op.STORE:
                return None
            else:
                accesses[step.attribute] = access._replace(offset=offset)  # such as that of a series in time
    return GridMap(Launch(launch.kernel, extents, tuple(accesses), launch.scalars), zones)


def _zone(access: Access, extents: Point, grid: Grid) -> Zone | None:
    sides = [*zip(grid.units, grid.extents, strict=True)]
    zone = Zone((0, 0, 0), extents).moved(tuple(access.offset // unit % side if unit else 0 for unit, side in sides))
    axes = zip(access.strides[0], extents, zone.stops, sides, strict=True)
    return zone if all((n == 1 or stride == unit) and stop <= side for stride, n, stop, (unit, side) in axes) else None


def remainder(zones: Iterable[Zone], covered: Zone) -> list[Zone]:
    return [part for zone in zones for part in zone.without(covered)]


def last_readers(
    launches: Sequence[Launch], maps: Sequence[GridMap | None], seen: Container[int]
) -> list[dict[int, int]]:
    """For each store of each map, the last launch that reads it; one past the end if the buffer is `seen`."""
    readers: list[dict[int, int]] = [{} for _ in maps]
    showing: dict[int, list[tuple[int, int, list[Zone]]]] = {}  # by buffer: stores, and what is not yet overwritten

    def read(reader: int, buffer: int, zone: Zone | None) -> None:
        for writer, store, parts in showing.get(buffer, ()):
            if zone is None or any(map(zone.meets, parts)):
                readers[writer][store] = reader

    for n, (launch, own) in enumerate(zip(launches, maps, strict=True)):
        for _, buffer, zone in own.moves(Op.LOAD) if own else [(0, buffer, None) for buffer in buffers_of(launch)]:
            read(n, buffer, zone)
        for store, buffer, zone in own.moves(Op.STORE) if own else ():
            assert zone is not None
            earlier = [(*place, remainder(parts, zone)) for *place, parts in showing.get(buffer, ())]
            showing[buffer] = [*(each for each in earlier if each[-1]), (n, store, [zone])]  # type: ignore[list-item]
            readers[n][store] = n
    for buffer in showing:
        if buffer in seen:
            read(len(maps), buffer, None)
    return readers
