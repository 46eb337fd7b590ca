"""Lanes are the iterations that one work-item unrolls. A `Scope` knows where they lie and which of them exist."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusion.gpu_kernels.layouts.base import Tile


class Direction(NamedTuple):
    """One dimension of the lanes: `length` steps along an axis, to the next element or, if `spaced`, the next run."""

    loop: int
    axis: int
    spaced: bool
    length: int


# The steps taken in each direction, without those that are 0. A value has a variable for each lane of just the
# directions that it varies in, so what is broadcast is computed once.
Lane: TypeAlias = frozenset[tuple[Direction, int]]
Values: TypeAlias = dict[Lane, str]


def directions_of(loop: int, tiles: Iterable[Tile]) -> frozenset[Direction]:
    found = (Direction(loop, t.axis, spaced, n) for t in tiles for spaced, n in ((False, t.vector), (True, t.repeat)))
    return frozenset(direction for direction in found if direction.length > 1)


def lanes_of(directions: Iterable[Direction]) -> list[Lane]:
    """Every lane, in an order that is the same in every process, with neighbours together."""
    ordered = sorted(directions, key=lambda direction: (not direction.spaced, direction))
    steps = itertools.product(*(range(direction.length) for direction in ordered))
    return [frozenset(pair for pair in zip(ordered, taken, strict=True) if pair[1]) for taken in steps]


def project(lane: Lane, directions: frozenset[Direction]) -> Lane:
    return frozenset(pair for pair in lane if pair[0] in directions)


@dataclass(frozen=True, slots=True)
class Scope:
    """One iteration of a loop, inside those that enclose it. Keys are (loop, axis), and values are C expressions.

    `starts` is the position of the first lane, `spacings` the distance between runs, and `remaining` how many
    elements are left from the start, for axes that a tile may overhang. The first lane exists if all of `live` hold.
    Along the axes in `certain`, that many runs are known to be whole; the next may be missing, even if it is the first.
    """

    starts: dict[tuple[int, int], str]
    spacings: dict[tuple[int, int], str]
    remaining: dict[tuple[int, int], str]
    live: tuple[str, ...] = ()
    certain: dict[tuple[int, int], int] = field(default_factory=dict)

    def exists(self, lane: Lane) -> str:
        """The condition that the lane is inside the iteration space; empty if it always is."""
        inside = []
        for key, remaining in self.remaining.items():
            taken = [(direction.spaced, steps) for direction, steps in sorted(lane) if direction[:2] == key]
            distances = [f"{steps} * {self.spacings[key]}" if spaced else str(steps) for spaced, steps in taken]
            if dict(taken).get(True, 0) >= self.certain[key] if key in self.certain else taken:
                inside.append(f"{' + '.join(distances) or 0} < {remaining}")
        return " && ".join((*self.live, *inside))


def either(condition: str, value: str, otherwise: str) -> str:
    return f"{condition} ? {value} : {otherwise}" if condition else value


def when(condition: str, statement: str) -> str:
    return f"if ({condition}) {statement}" if condition else statement
