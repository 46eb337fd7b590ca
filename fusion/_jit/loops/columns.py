"""Finds the loops whose array work keeps to its own columns, as in `d[:, k] -= a[:, k] * d[:, k - 1]`.

A *direction* is a set of axes of the arrays that such a loop writes, one of each, and the inner loops that go along
them. Every access to those arrays has the same position there, so no column sees what another writes.
"""

import collections
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fusion._jit.loops import thresholds
from fusion._jit.loops.bounds import Polynomial
from fusion._jit.loops.recorder import LoopRecorder, Passage
from fusion._jit.loops.views import Positions, View
from fusion.core.dtypes import INT64
from fusion.core.nest import Origin, Repeat, Roots, Statement, Store, Sweep, Value, inner_lists, statements_in
from fusion.core.nest_passes import is_left
from fusion.core.nest_strips import Direction, Strips, Temporary, has_wide_slots, keeps_its_numbers, reads_in

Axis = tuple[Roots, int]  # of the array with those roots

_MOST_PLACES = 64  # that the array in one variable may lie in


class Columns(NamedTuple):
    """A direction, with the axis that it is of each array."""

    loops: list[Repeat | Sweep]
    extent: Polynomial
    axes: dict[Roots, int]

    @property
    def has_lanes(self) -> bool:
        return any(isinstance(each, Sweep) for each in self.loops)


def widths_of(extents: tuple[int, ...], elements: int, wanted: int, has_lanes: bool) -> list[int]:
    """Those of a strip, and then how many strips there are. `elements` are those of the largest array in a round."""
    room = min(wanted, max(elements // thresholds.FEWEST_STRIPS, thresholds.NARROW_STRIP))
    room, strips, widths = room * math.prod(extents) // max(elements, 1), 1, list[int]()
    for extent in reversed(extents):
        unit = thresholds.NARROW_STRIP if has_lanes and not widths else 1
        count = max(extent // max(room, unit), 1)
        widths.insert(0, width := max(-(-extent // (count * unit)), 1) * unit)
        room, strips = room // max(min(width, extent), 1), strips * -(-extent // width)
    return [*widths, max(strips, 1)]


class _Analysis:
    def __init__(self, tracer: LoopRecorder, passage: Passage) -> None:
        self.tracer, self.sweeps, self.prover, self.passage = tracer, tracer.sweeps, tracer.prover, passage
        self.everything = list(statements_in([passage.loop]))
        self.accesses = self.sweeps.accesses[passage.accesses]
        self.made = {frozenset([root]): self.sweeps.made[root] for root in self.sweeps.roots[passage.roots]}
        self.reaches: dict[Roots, list[Positions]] = collections.defaultdict(list)  # of the arrays that it writes
        self.reads = reads_in(tracer.builder.body)

    def _places(self, view: View, positions: Positions) -> list[tuple[View, Positions]] | None:
        """Where an access may go: a variable stands for each array that it is given."""
        seen, found, waiting = set[Hashable](), [], [(view, positions)]
        while waiting and len(seen) <= _MOST_PLACES:
            whole, positions = self.sweeps.located(*waiting.pop())
            if (key := (id(whole), tuple(x and x.key for x in positions))) not in seen:
                seen.add(key)
                found += [(whole, positions)] if whole.stands_for is None else []
                waiting += [(each, positions) for each in whole.stands_for or () if len(each.shape) == len(positions)]
        return None if waiting else found

    def _gather(self) -> bool:
        written = {root for each in self.everything if isinstance(each, Store) for root in each.roots}
        wholes: dict[int, Roots] = {}
        for view, index, _ in self.accesses:
            places = self._places(view, self.sweeps.positions(index)) if view.roots & written else []
            if places is None:
                return False
            for whole, positions in places:
                if whole.roots & written:
                    self.reaches[whole.roots].append(positions)
                    wholes[id(whole)] = whole.roots
        roots = [root for each in wholes.values() for root in each]
        return len(roots) == len(set(roots)) and written <= set(roots)

    def _counter(self, position: Polynomial | None) -> Value | None:
        """That of the one inner loop which a position follows, if nothing else moves it."""
        moving = [] if position is None else list(position.atoms - self.prover.parameters.keys())
        parts = position.split(moving[0]) if position and len(moving) == 1 and moving[0] in self.sweeps.loops else None
        return moving[0] if parts is not None and parts[0].known else None

    def _groups(self) -> Iterator[list[Value | Axis]]:
        """The counters and the axes that accesses tie together."""
        ties: dict[Value | Axis, list[Value | Axis]] = collections.defaultdict(list)
        for whole, accesses in self.reaches.items():
            for positions in accesses:
                for axis, counter in enumerate(map(self._counter, positions)):
                    if counter is not None:
                        ties[counter].append((whole, axis))
                        ties[whole, axis].append(counter)
        while ties:
            group, waiting = [], [next(iter(ties))]
            while waiting:
                if (each := waiting.pop()) in ties:
                    group.append(each)
                    waiting += ties.pop(each)
            yield group

    def _is_straight(self, whole: Roots, axis: int, extent: Polynomial) -> bool:
        """Whether all accesses have the same position there. Of a temporary they must take the whole axis."""
        lines = set()
        for position in (each[axis] for each in self.reaches[whole]):
            parts = (counter := self._counter(position)) and position and position.split(counter)
            lines.add(parts and (parts[0].known, parts[1].key))
        if whole in self.made:
            own = self.sweeps.integers.polynomial(self.made[whole].view.shape[axis])
            return lines == {(1, frozenset())} and own.key == extent.key
        return len(lines) == 1 and None not in lines

    def _direction(self, group: list[Value | Axis]) -> Columns | None:
        loops = [self.sweeps.loops[each] for each in group if isinstance(each, Value)]
        axes = dict(each for each in group if not isinstance(each, Value))
        extent, *others = (self.sweeps.integers.polynomial(each.count) for each in loops if each.count)
        if len(loops) + len(axes) < len(group) or any(x.key != extent.key for x in others):
            return None
        if not self.prover.is_given(extent) or not all(self._is_straight(*each, extent) for each in axes.items()):
            return None
        # What does not have the axis is computed again in each strip, so it must be a temporary that stays within it.
        rest = [whole for whole in self.reaches if whole not in axes]
        if any(whole not in self.made or whole & self.tracer.forms.carried for whole in rest):
            return None
        roots, own = frozenset[int]().union(*rest), set(loops)
        for each in statements_in([statement for loop in loops for statement in loop.body]):
            if (isinstance(each, Store) and each.roots & roots) or (isinstance(each, Repeat | Sweep) and each in own):
                return None
        return Columns(loops, extent, axes) if all(keeps_its_numbers(each, self.reads) for each in loops) else None

    def _repeated(self, body: list[Statement], cut: set[Repeat | Sweep]) -> Polynomial:
        """The rounds of the inner loops that each strip would run again, for one pass through the loops around."""
        total = Polynomial.of(0)
        for each in body:
            if not isinstance(each, Repeat | Sweep) or each not in cut:
                inner = sum((self._repeated(x, cut) for x in inner_lists(each)), Polynomial.of(0))
                if isinstance(each, Repeat | Sweep) and cut.isdisjoint(_loops_in(each.body)):
                    inner = (inner + 1) * self.sweeps.most(each.count)
                total += inner
        return total

    def _parameter(self, polynomial: Polynomial) -> Value:
        return self.tracer.inputs.parameter(self.prover.text(polynomial), INT64)

    def _size(self, shape: tuple[Value, ...]) -> Polynomial:
        return math.prod(map(self.sweeps.integers.polynomial, shape), start=Polynomial.of(1))

    def _temporary(self, view: View, buffers: list[Hashable], directions: list[Columns]) -> Temporary:
        axes, width = [each.axes.get(view.roots) for each in directions], view.dtype.itemsize
        steps = [Polynomial.of(0) if n is None else self._size(view.shape[n + 1 :]) * width for n in axes]
        is_shared = bool(view.roots & self.tracer.forms.carried) or (None not in axes and axes != [*range(len(axes))])
        size = self._parameter(self._size(view.shape) * width)
        return Temporary(buffers, size, [*map(self._parameter, steps)], is_shared)

    def strips(self) -> Strips | None:
        """If there is a direction, and it gains."""
        prover, passage, script = self.prover, self.passage, self.tracer.script
        if is_left([passage.loop]) or has_wide_slots(passage.loop) or not self._gather():
            return None
        directions = sorted(
            filter(None, map(self._direction, self._groups())), key=lambda x: (x.has_lanes, min(x.axes.values()))
        )
        cut = [made for roots, made in self.made.items() if any(roots in each.axes for each in directions)]
        if not directions or not all(prover.is_given(self._size(each.view.shape)) for each in cut):
            return None
        sizes = (math.prod(map(self.sweeps.most, x.view.shape), start=Polynomial.of(1)) for x in self.accesses)
        elements = max({each.key: each for each in sizes}.values(), key=prover.today)
        columns = math.prod((each.extent for each in directions), start=Polynomial.of(1))
        repeated = self._repeated([passage.loop], {loop for each in directions for loop in each.loops})
        is_strided = any(map(_is_strided, self.everything))
        least = thresholds.LEAST_IN_STRIDED_STRIPS if is_strided else thresholds.LEAST_IN_STRIPS
        if (
            not prover.exceeds(elements, least)
            or not prover.exceeds(passage.cost, thresholds.LEAST_SHARED)
            or not prover.exceeds(columns, 1)
            or prover.exceeds(elements - columns * thresholds.LARGE_ARRAY, 0)
            or prover.exceeds(repeated, thresholds.MOST_REPEATED)
        ):
            return None
        extents = "".join(f"{prover.text(each.extent)}, " for each in directions)
        wanted = thresholds.STRIDED_STRIP if is_strided else thresholds.STRIP
        numbers = f"({extents})", prover.text(elements), str(wanted), str(directions[-1].has_lanes)
        widths, parameter = script.assign(script.call(widths_of, *numbers)), self.tracer.inputs.parameter
        return Strips(
            passage.loop,
            [
                Direction(each.loops, self._parameter(each.extent), parameter(f"{widths}[{n}]", INT64))
                for n, each in enumerate(directions)
            ],
            [self._temporary(*each, directions) for each in cut],
            parameter(f"max(0, min(({prover.text(passage.cost)}) // {widths}[-1], {2**31}))", INT64),
            frozenset([self.tracer.lessons.root(Strips)]),
        )


def _loops_in(body: list[Statement]) -> Iterator[Repeat | Sweep]:
    return (each for each in statements_in(body) if isinstance(each, Repeat | Sweep))


def _is_strided(statement: Statement) -> bool:
    is_row = isinstance(statement, Value) and statement.op is Origin.ROW
    stride = statement.args[2] if is_row else statement.stride if isinstance(statement, Store) else None  # type: ignore[union-attr]
    return stride is not None and (stride.known is None or abs(stride.known) > thresholds.SHORT_AXIS)


def in_strips(tracer: LoopRecorder) -> dict[Passage, Strips]:
    """The outermost loops that had better run so."""
    found: dict[Passage, Strips] = {}
    within: set[int] = set()
    for passage in reversed(tracer.passages):
        is_large = passage.sizes.start < passage.sizes.stop and id(passage.loop) not in within
        if is_large and (strips := _Analysis(tracer, passage).strips()) is not None:
            found[passage] = strips
            within.update(map(id, statements_in([passage.loop])))
    return found
