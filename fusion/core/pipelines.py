"""Describes maps over one grid that are one kernel, although each reads its neighbours' results.

The kernel's instructions are those of its stations, one after another. A station has a value at each position of a
zone of the grid, which has three axes; an access's offset is that of position 0. What a station would store is a
sheet, which later stations read through taps. It goes to memory only if something after the kernel needs it.

No element of memory is both written and needed, so any part of the grid may be computed, any number of times.
"""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusion.core.dtypes import DType

Point = tuple[int, ...]


class Zone(NamedTuple):
    """The positions from `starts` up to `stops`."""

    starts: Point
    stops: Point

    @property
    def extents(self) -> Point:
        return tuple(map(operator.sub, self.stops, self.starts))

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    def moved(self, shift: Point) -> "Zone":
        return Zone(*(tuple(map(operator.add, corner, shift)) for corner in self))

    def meets(self, other: "Zone") -> bool:
        return all(map(operator.lt, self.starts + other.starts, other.stops + self.stops))

    def without(self, other: "Zone") -> Iterator["Zone"]:
        if not self.meets(other):
            yield self
            return
        starts, stops = list(self.starts), list(self.stops)
        for axis, (start, stop) in enumerate(zip(*other, strict=True)):
            if starts[axis] < start:
                yield Zone((*starts,), (*stops[:axis], start, *stops[axis + 1 :]))
                starts[axis] = start
            if stop < stops[axis]:
                yield Zone((*starts[:axis], stop, *starts[axis + 1 :]), (*stops,))
                stops[axis] = stop


def hull(zones: Iterable[Zone]) -> Zone:
    starts, stops = zip(*zones, strict=True)
    return Zone(tuple(map(min, zip(*starts, strict=True))), tuple(map(max, zip(*stops, strict=True))))


class Tap(NamedTuple):
    """Stands for a load, whose access has no buffer: the sheet's value at the station's position plus `shift`."""

    instruction: int
    sheet: int
    shift: Point


class Station(NamedTuple):
    """A source only loads what a buffer held before the kernel, and nothing is needed from within its `hole`."""

    instructions: range
    zone: Zone
    taps: tuple[Tap, ...] = ()
    is_source: bool = False
    hole: Zone | None = None


class Sheet(NamedTuple):
    """The instruction `value` within its station's zone. Outside, if that is needed, it is the sheet `beneath`.

    With a `store`, that instruction writes the zone, but for the parts that are `hidden` by later ones.
    """

    station: int
    value: int
    dtype: DType
    beneath: int | None = None
    store: int | None = None
    hidden: tuple[Zone, ...] = ()


class Pipeline(NamedTuple):
    """`zone` holds all that is stored."""

    stations: tuple[Station, ...]
    sheets: tuple[Sheet, ...]
    zone: Zone
