"""The iteration space of one kernel, and affine maps from it to the elements of a node."""

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from fusion.core.dtypes import Shape
from fusion.core.layout import Layout, contiguous, is_dense, merged


class Map(NamedTuple):
    """Element `offset + sum(stride * position[axis])`. `terms` are (axis, stride), sorted, with no stride of 0."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()


def _map(offset: int, terms: Iterable[tuple[int, int]]) -> Map:
    return Map(offset, tuple(sorted([term for term in terms if term[1]])))


class Space:
    """A tree of loops over numbered axes. Loop 0 is parallel. An axis may later be cut in two, to follow a reshape."""

    def __init__(self, shape: Shape) -> None:
        self.extents: list[int] = []
        self.loops: list[list[int]] = []
        self.parents: list[int] = []
        self._cuts: dict[int, tuple[int, int]] = {}
        self.identity = self.counting(self.add_loop(shape, -1))

    def add_loop(self, shape: Shape, parent: int) -> int:
        self.loops.append([self._add_axis(extent) for extent in shape if extent != 1])
        self.parents.append(parent)
        return len(self.loops) - 1

    def make_rows(self, axes: list[int]) -> None:
        """Turn these parallel axes into a loop, so that a value can be computed once for each run of them."""
        self.loops[0] = [axis for axis in self.loops[0] if axis not in axes]
        self.loops.append(axes)
        self.parents.append(0)

    def _add_axis(self, extent: int) -> int:
        self.extents.append(extent)
        return len(self.extents) - 1

    def count(self, axes: Iterable[int]) -> int:
        return math.prod([self.extents[axis] for axis in axes])

    def counting(self, loop: int) -> Map:
        """The map that numbers the iterations of `loop`."""
        axes = self.loops[loop]
        return _map(0, zip(axes, contiguous(tuple(self.extents[axis] for axis in axes)).strides, strict=True))

    def within_runs(self, runs: Map, loop: int) -> Map:
        """The elements that `loop` sweeps, given the map to which run of them is wanted."""
        length = self.count(self.loops[loop])
        return _map(runs.offset * length, [*((a, s * length) for a, s in runs.terms), *self.counting(loop).terms])

    def axes_along(self, length: int, step: int, size: int, map: Map) -> list[int] | None:
        """The axes, outermost first, along which the map walks whole lines of `length` elements that are `step` apart,
        from their starts. None if it does not."""
        along = self.through(Layout((size // (length * step), length, step), (0, 1, 0)), map)
        if along is None or along.offset:
            return None
        terms, own = sorted(along.terms, key=lambda term: -term[1]), dict(self.current(map).terms)
        axes = [axis for axis, _ in terms]
        units = contiguous(tuple(self.extents[axis] for axis in axes)).strides
        is_even = all(n == unit and own[axis] == unit * step for (axis, n), unit in zip(terms, units, strict=True))
        return axes if is_even and self.count(axes) == length else None

    def chain(self, loop: int) -> list[int]:
        """`loop` and those around it."""
        return [loop, *self.chain(self.parents[loop])] if loop >= 0 else []

    def loop_of(self, map: Map) -> int:
        """The innermost loop in which the map varies."""
        for loop in range(len(self.loops) - 1, 0, -1):
            for axis, _ in map.terms:
                if axis in self.loops[loop]:
                    return loop
        return 0

    def idle_axes(self, map: Map) -> list[int]:
        """The axes along which a value at this map would be computed again and again."""
        moving = {axis for axis, _ in map.terms}
        return [axis for loop in self.chain(self.loop_of(map)) for axis in self.loops[loop] if axis not in moving]

    def evaluations(self, map: Map) -> int:
        """How often a value at this map is computed."""
        return self.count(axis for loop in self.chain(self.loop_of(map)) for axis in self.loops[loop])

    def layout(self, map: Map) -> Layout:
        """The elements that the map addresses."""
        return Layout(tuple(self.extents[a] for a, _ in map.terms), tuple(s for _, s in map.terms), map.offset)

    def visits_once(self, map: Map, size: int) -> bool:
        """Whether each of `size` elements is computed exactly once."""
        return self.evaluations(map) == size and not self.idle_axes(map) and is_dense(self.layout(map))

    def current(self, map: Map) -> Map:
        """The map in terms of today's axes."""
        while self._cuts and any(axis in self._cuts for axis, _ in map.terms):
            terms = []
            for axis, stride in map.terms:
                if axis in self._cuts:
                    outer, inner = self._cuts[axis]
                    terms += [(outer, stride * self.extents[inner]), (inner, stride)]
                else:
                    terms.append((axis, stride))
            map = _map(map.offset, terms)
        return map

    def through(self, layout: Layout, map: Map) -> Map | None:
        """The map into a view's source, given the map into the view; None if that is not affine."""
        layout = merged(layout)
        while True:
            map = self.current(map)
            if (result := self._through(layout, map)) is not None:
                return result
            if not self._cut_for(layout, map):
                return None

    def _through(self, layout: Layout, map: Map) -> Map | None:
        units = contiguous(layout.shape).strides

        def position(element: int) -> list[int]:
            return [element // unit % extent for unit, extent in zip(units, layout.shape, strict=True)]

        start = position(map.offset)
        low, high = list(start), list(start)
        terms = []
        for axis, stride in map.terms:
            steps = [after - before for after, before in zip(position(map.offset + stride), start, strict=True)]
            for n, step in enumerate(steps):
                (low if step < 0 else high)[n] += step * (self.extents[axis] - 1)
            terms.append((axis, _dot(steps, layout.strides)))
        # The steps were read off the first element; they hold for all only if no position carries into the next.
        if any(n < 0 for n in low) or any(n >= extent for n, extent in zip(high, layout.shape, strict=True)):
            return None
        return _map(layout.offset + _dot(start, layout.strides), terms)

    def _cut_for(self, layout: Layout, map: Map) -> bool:
        """Cut an axis that runs across several rows of the layout, if it holds a whole number of them."""
        for axis, stride in map.terms:
            extent = self.extents[axis]
            for unit in contiguous(layout.shape).strides:
                inner, remainder = divmod(unit, abs(stride))
                if not remainder and 1 < inner < extent and extent % inner == 0:
                    self._cuts[axis] = halves = self._add_axis(extent // inner), self._add_axis(inner)
                    axes = next(axes for axes in self.loops if axis in axes)
                    axes[axes.index(axis) : axes.index(axis) + 1] = halves
                    return True
        return False


def _dot(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(map(operator.mul, first, second))
