"""Joins maps into the one launch that `core/pipelines.py` describes."""

import operator
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from fusion._plan.zones import Grid, GridMap, remainder
from fusion.core.kernel import ACCESSES, Access, Instruction, Kernel, Launch
from fusion.core.operations import Op
from fusion.core.pipelines import Pipeline, Point, Sheet, Station, Tap, Zone, hull

_ORIGIN = (0, 0, 0)


class _Write(NamedTuple):
    member: int
    store: int
    buffer: int
    zone: Zone


def _less(point: Point, other: Point) -> Point:
    return tuple(map(operator.sub, point, other))


def _middle(points: Sequence[Point]) -> Point:
    return tuple((min(axis) + max(axis)) // 2 for axis in zip(*points, strict=True))


class Assembly:
    """`kept` has the member and the instruction of each store that is read after the last member.

    `clashes` are the buffers of which the launch would write what it needs to read. It must write others instead.
    """

    def __init__(
        self, members: Sequence[GridMap], kept: Container[tuple[int, int]], grids: Sequence[Grid | None]
    ) -> None:
        self.members, self.grids = members, grids
        self.shifts: dict[int, Point] = {}  # by buffer: the position of its first element
        self.zones = [self._place(member) for member in members]
        self.writes: list[_Write] = []
        self.is_possible = True
        self.suppliers: dict[tuple[int, int], int | None] = {}  # of a member's load: a write, or memory
        self.needs = defaultdict[int, set[Zone]](set)  # by write
        self.sources = defaultdict[int, set[Zone]](set)  # by buffer
        unplaced = {buffer for n, member in enumerate(members) for buffer in self._add(n, member)}
        self.beneath: dict[int, int | None] = {}  # of a write, likewise
        for n, write in reversed([*enumerate(self.writes)]):
            if rest := remainder(self.needs[n], write.zone):
                # A border that no write meets is handed on by the one before, sooner than loaded again.
                handing = max((m for m in range(n) if self.writes[m].buffer == write.buffer), default=None)
                earlier = self.beneath[n] = handing if (met := self._latest(write.buffer, rest, n)) is None else met
                (self.sources[write.buffer] if earlier is None else self.needs[earlier]).update(rest)
        self.kept = [write for write in self.writes if write[:2] in kept]
        self.clashes = {write.buffer for write in self.kept if write.buffer in unplaced or self._is_loaded(write)}

    def _is_loaded(self, write: _Write) -> bool:
        return any(map(write.zone.meets, self.sources.get(write.buffer, ())))

    def _place(self, member: GridMap) -> Zone:
        """Under what it stores, or amid what it loads; and so for the buffers that are new."""
        starts: list[dict[int, list[Point]]] = [{}, {}]
        for found, op in zip(starts, (Op.STORE, Op.LOAD), strict=True):
            for _, buffer, zone in member.moves(op):
                if zone is not None:
                    found.setdefault(buffer, []).append(zone.starts)
        known = (
            [(*map(operator.add, start, self.shifts[n]),) for n in found if n in self.shifts for start in found[n]]
            for found in starts
        )
        origin = _middle(next(filter(None, known), [_ORIGIN]))
        for buffer, own in (*starts[0].items(), *starts[1].items()):
            self.shifts.setdefault(buffer, _less(origin, _middle(own)))
        return Zone(_ORIGIN, member.launch.extents[0]).moved(origin)

    def _add(self, n: int, member: GridMap) -> list[int]:
        """Gives the buffers that it reads other than by zones."""
        unplaced = []
        for load, buffer, zone in member.moves(Op.LOAD):
            if zone is None:
                unplaced.append(buffer)
                self.is_possible &= all(write.buffer != buffer for write in self.writes)
                continue
            zone = zone.moved(self.shifts[buffer])
            supplier = self.suppliers[n, load] = self._latest(buffer, [zone], len(self.writes))
            (self.sources[buffer] if supplier is None else self.needs[supplier]).add(zone)
        for store, buffer, _ in member.moves(Op.STORE):
            self.is_possible &= member.zones[store].moved(self.shifts[buffer]) == self.zones[n]
            self.writes.append(_Write(n, store, buffer, self.zones[n]))
        return unplaced

    def _latest(self, buffer: int, zones: list[Zone], end: int) -> int | None:
        earlier = reversed([*enumerate(self.writes[:end])])
        return next((n for n, each in earlier if each.buffer == buffer and any(map(each.zone.meets, zones))), None)

    def launch(self, instead: dict[int, int]) -> Launch:
        """`instead` has a buffer of the same shape for each of the clashes."""
        steps: list[Instruction] = []
        accesses: list[Access] = []
        scalars: list[int] = []
        stations: list[Station] = []
        sheets: list[Sheet] = []

        def access(buffer: int, strides: Point, offset: int, origin: Point) -> int:
            accesses.append(Access(buffer, offset - sum(map(operator.mul, strides, origin)), (strides,)))
            return len(accesses) - 1

        def whole(buffer: int, home: int) -> int:
            return access(home, self._grid(buffer).units, 0, self.shifts[buffer])

        for buffer, zones in self.sources.items():
            sheets.append(Sheet(len(stations), len(steps), self._grid(buffer).dtype))
            holes = [write.zone for write in self.writes if write.buffer == buffer and not self._is_loaded(write)]
            hole = max(holes, key=lambda zone: zone.size, default=None)
            stations.append(Station(range(len(steps), len(steps) + 1), hull(zones), is_source=True, hole=hole))
            steps.append(Instruction(Op.LOAD, sheets[-1].dtype, (), whole(buffer, buffer)))
        sources = {buffer: n for n, buffer in enumerate(self.sources)}

        def sheet_of(buffer: int, write: int | None) -> int:
            return sources[buffer] if write is None else len(sources) + write

        for n, (member, zone) in enumerate(zip(self.members, self.zones, strict=True)):
            first, taps, moved = len(steps), list[Tap](), dict[int, int]()
            for m, (op, dtype, args, attribute, _) in enumerate(member.launch.kernel.instructions):
                args, moved[m] = tuple(moved[arg] for arg in args), len(steps)
                own = member.launch.accesses[attribute] if op in ACCESSES else None
                if op == Op.SCALAR:
                    scalars.append(member.launch.scalars[attribute])
                    attribute = len(scalars) - 1
                elif own and op == Op.STORE:
                    w, write = len(sheets) - len(sources), _Write(n, m, own.buffer, zone)
                    sheet = Sheet(len(stations), args[0], dtype)
                    if w in self.beneath:
                        sheet = sheet._replace(beneath=sheet_of(own.buffer, self.beneath[w]))
                    if write not in self.kept:
                        sheets.append(sheet)
                        continue
                    after = [each.zone for each in self.kept if each.buffer == own.buffer and each > write]
                    sheets.append(sheet._replace(store=len(steps), hidden=(*filter(zone.meets, after),)))
                    attribute = whole(own.buffer, instead.get(own.buffer, own.buffer))
                elif own and m in member.zones:
                    shift = _less(member.zones[m].moved(self.shifts[own.buffer]).starts, zone.starts)
                    taps.append(Tap(len(steps), sheet_of(own.buffer, self.suppliers[n, m]), shift))
                    attribute = access(-1, (1, 1, 1), 0, _ORIGIN)
                elif own:
                    attribute = access(own.buffer, own.strides[0], own.offset, zone.starts)
                steps.append(Instruction(op, dtype, args, attribute))
            stations.append(Station(range(first, len(steps)), zone, tuple(taps)))
        pipeline = Pipeline(tuple(stations), tuple(sheets), hull(write.zone for write in self.kept))
        return Launch(Kernel((*steps,)), (pipeline.zone.extents,), (*accesses,), (*scalars,), pipeline=pipeline)

    def _grid(self, buffer: int) -> Grid:
        grid = self.grids[buffer]
        assert grid is not None
        return grid
