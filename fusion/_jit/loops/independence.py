"""Whether the rounds of a loop can run in any order: no round writes to memory that another reads or writes."""

import functools
import itertools
from typing import NamedTuple

from fusion._jit.loops.bounds import Polynomial
from fusion._jit.loops.sweeps import Sweeps
from fusion._jit.loops.views import Access, Positions, View
from fusion.core.dtypes import BOOL
from fusion.core.nest import Value

_MOST_PAIRS = 4096


class Reach(NamedTuple):
    """An access, as the array from before the loop that it goes to, and its position on each axis."""

    whole: View
    positions: Positions
    writes: bool


class Independence:
    """Of a loop whose values are newer than `since`. `distinct` are integers that are another in each round."""

    def __init__(self, sweeps: Sweeps, since: int, distinct: list[Value]) -> None:
        self.sweeps, self.since, self.distinct = sweeps, since, distinct
        self.integers, self.prover = sweeps.integers, sweeps.prover
        self.is_doubtful = False  # whether the condition asks more than that arrays which take turns are not one

    def condition(self, accesses: list[Access], own_roots: set[int]) -> Value | None:
        """What must hold before the loop, or None. Each round has the arrays with `own_roots` to itself."""
        written = {root for each in accesses if each.writes for root in each.view.roots} - own_roots
        reaches = {self._key(x): x for x in (self._reach(each) for each in accesses if each.view.roots & written)}
        writes = [each for each in reaches.values() if each.writes]
        if not writes or len(writes) * len(reaches) > _MOST_PAIRS:
            return None
        unproved: dict[frozenset[int], tuple[View, View]] = {}
        for write, other in itertools.product(writes, reaches.values()):
            wholes = write.whole, other.whole
            if not write.whole.roots & other.whole.roots:
                continue
            if any(each.born > self.since for each in wholes):
                return None
            if write.whole is not other.whole:
                unproved[frozenset(map(id, wholes))] = wholes
            elif not self._are_apart(list(zip(write.positions, other.positions, strict=True))):
                return None
        self.is_doubtful = any(each.stands_for is None for wholes in unproved.values() for each in wholes)
        builder = self.sweeps.builder
        conditions = itertools.starmap(self.sweeps.are_apart, unproved.values())
        return functools.reduce(builder.both, conditions, builder.constant(True, BOOL))

    def _key(self, reach: Reach) -> object:
        return id(reach.whole), tuple(each and each.key for each in reach.positions), reach.writes

    def _reach(self, access: Access) -> Reach:
        return Reach(*self.sweeps.located(access.view, self.sweeps.positions(access.at), self.since), access.writes)

    def _parts(self, position: Polynomial, counter: Value) -> tuple[Polynomial, Polynomial, Polynomial] | None:
        """A slope, what does not change in the loop, and the rest."""
        if (split := position.split(counter)) is None or any(x.serial > self.since for x in split[0].atoms):
            return None
        slope, rest = split
        fixed = Polynomial({term: x for term, x in rest.terms.items() if all(a.serial < self.since for a in term)})
        return slope, fixed, rest - fixed

    def _are_apart(self, pairs: list[tuple[Polynomial | None, Polynomial | None]]) -> bool:
        """Two accesses, by their positions on each axis. As in `a[i, i:] = a[i:, i]`, neither may be the earlier."""
        return any(itertools.starmap(self._never_meet, pairs)) or any(
            any(self._is_no_earlier(a, b, counter) for a, b in pairs)
            and any(self._is_no_earlier(b, a, counter) for a, b in pairs)
            for counter in self.distinct
        )

    def _is_no_earlier(self, first: Polynomial | None, second: Polynomial | None, counter: Value) -> bool:
        """Whether the two are equal only if the counter of the first is at least that of the second."""
        if first is None or second is None:
            return False
        for own, direction in ((first, 1), (second, 1), (second, -1), (first, -1)):
            slope, _, rest = self._parts(own, counter) or (own, own, own)
            if slope.known == direction and not rest.terms and self.prover.holds((second - first) * direction):
                return True
        return False

    def _never_meet(self, first: Polynomial | None, second: Polynomial | None) -> bool:
        """Whether the two positions differ, in different rounds."""
        if first is None or second is None:
            return False
        for counter in self.distinct:
            a, b = self._parts(first, counter), self._parts(second, counter)
            if a is not None and b is not None and a[0].terms and a[0].key == b[0].key:
                # Each round has a stretch of its own, as long as the slope.
                for room in (a[0] - 1, -a[0] - 1):
                    if self.prover.holds(a[2], b[2], room - (a[1] - b[1]) - a[2], room - (b[1] - a[1]) - b[2]):
                        return True
        # Or one stays below the other in all rounds. They may then have no atom of the loop in common.
        if any(atom.serial > self.since for atom in first.atoms & second.atoms):
            return False
        sides = [any(atom.serial > self.since for atom in each.atoms) for each in (first, second)]
        return not all(sides) and (self.prover.holds(first - second - 1) or self.prover.holds(second - first - 1))
