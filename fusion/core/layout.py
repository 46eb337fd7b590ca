"""Strided views of flat memory, in elements. Every NumPy view is one of these."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion.core.dtypes import Shape, Strides
from fusion.core.sizes import cached, same


class Layout(NamedTuple):
    """Element `position` lies at `offset + sum(strides * position)`."""

    shape: Shape
    strides: Strides
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transposed(self, axes: Sequence[int]) -> "Layout":
        return Layout(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest element addressed."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)


@cached(maxsize=4096)
def contiguous(shape: Shape) -> Layout:
    """C order."""
    strides = []
    step = 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return Layout(shape, tuple(reversed(strides)))


def runs_of_axes(extents: Shape, strides: Sequence[Sequence[int]]) -> dict[int, int]:
    """The runs of neighbouring axes that all the strides step through evenly: the innermost of each, with the
    extent of the whole run. Axes of extent 1 belong to none."""
    runs: dict[int, int] = {}
    last = -1
    for axis, extent in enumerate(extents):
        if extent != 1:
            continues = runs and all(row[last] == row[axis] * extent for row in strides)
            runs[axis], last = extent * (runs.pop(last) if continues else 1), axis
    return runs


def merge_axes(extents: Shape, strides: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """The same positions in the same order on as few axes as all the strides allow, but at least one."""
    if not (runs := runs_of_axes(extents, strides)):
        return (1,), [row[-1:] or (0,) for row in strides]
    return tuple(runs.values()), [tuple(row[axis] for axis in runs) for row in strides]


@cached(maxsize=4096)
def merged(layout: Layout) -> Layout:
    """The same elements in the same order, on as few axes as possible."""
    runs = runs_of_axes(layout.shape, [layout.strides])
    return Layout(tuple(runs.values()), tuple(layout.strides[axis] for axis in runs), layout.offset)


def without_repeats(layout: Layout) -> tuple[Layout, Layout]:
    """The layout with its broadcast axes cut to one element, and what it becomes in a C-ordered copy of that."""
    distinct = tuple(extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True))
    strides = tuple(new if old else 0 for new, old in zip(contiguous(distinct).strides, layout.strides, strict=True))
    return layout._replace(shape=distinct), Layout(layout.shape, strides)


def is_contiguous(layout: Layout) -> bool:
    """Whether the elements follow each other in C order."""
    return merged(layout).strides in ((), (1,)) or 0 in layout.shape


def covers(layout: Layout, size: int) -> bool:
    """Whether this is all of a memory of `size` elements, in order."""
    return is_contiguous(layout) and layout.size == size and layout.offset == 0


def by_stride(layout: Layout) -> tuple[int, ...]:
    """The axes from the widest stride to the narrowest."""
    return tuple(sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis])))


def is_dense(layout: Layout) -> bool:
    """Whether each element between the bounds is addressed exactly once, in any order."""
    forwards = Layout(layout.shape, tuple(map(abs, layout.strides)))
    return is_contiguous(forwards.transposed(by_stride(layout)))


def is_injective(layout: Layout) -> bool:
    """True if no element is addressed twice; may be False for exotic strides where none is."""
    reach = 0
    for axis in reversed(by_stride(layout)):
        if layout.shape[axis] > 1:
            if abs(layout.strides[axis]) <= reach:
                return False
            reach += (layout.shape[axis] - 1) * abs(layout.strides[axis])
    return True


def are_disjoint(first: Layout, second: Layout) -> bool:
    """True if the two share no element; may be False for exotic strides where they share none."""
    (low, high), (other_low, other_high) = first.bounds(), second.bounds()
    if high < other_low or other_high < low:
        return True
    first, second = merged(first), merged(second)
    # Columns of one matrix interleave, so compare what is left of each modulo a row.
    for period in [abs(stride) for stride in first.strides + second.strides if stride]:
        (low, high), (other_low, other_high) = (
            Layout(each.shape, tuple(s if s % period else 0 for s in each.strides), each.offset).bounds()
            for each in (first, second)
        )
        gap = (other_low - low) % period
        if gap > high - low and gap + other_high - other_low < period:
            return True
    return False


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """`layout` stretched to a shape that it is known to broadcast to."""
    if same(layout.shape, shape):
        return layout
    kept = tuple(stride if extent != 1 else 0 for extent, stride in zip(layout.shape, layout.strides, strict=True))
    return Layout(shape, (0,) * (len(shape) - len(kept)) + kept, layout.offset)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in C order in another shape, or None if no strides can express that."""
    if is_contiguous(layout):
        return contiguous(shape)._replace(offset=layout.offset)
    source = merged(layout)
    runs = list(zip(source.shape, source.strides, strict=True))
    strides = []
    left, step = 1, 1
    for extent in reversed(shape):
        if left == 1 and extent != 1:
            left, step = runs.pop()
        if left % extent:
            return None
        strides.append(step)
        left, step = left // extent, step * extent
    return Layout(shape, tuple(reversed(strides)), layout.offset)


def memory_order(layouts: Sequence[Layout]) -> tuple[int, ...]:
    """The axes, outermost first, in which NumPy lays out the result of an operation on these broadcast operands.

    One axis moves inside another only if every operand that moves along both agrees; otherwise C order stands.
    """
    shape = layouts[0].shape
    order: list[int] = []  # innermost first
    for axis in reversed(range(len(shape))):
        place = len(order)
        for position in reversed(range(len(order))):
            other = order[position]
            votes = [
                abs(each.strides[other]) > abs(each.strides[axis])
                for each in layouts
                if each.strides[axis] and each.strides[other] and shape[axis] != 1 and shape[other] != 1
            ]
            if votes and not all(votes):
                break
            if votes:
                place = position
        order.insert(place, axis)
    return tuple(reversed(order))


def in_order(shape: Shape, order: Sequence[int]) -> Layout:
    """The dense layout of `shape` whose axes lie in memory in `order`, outermost first."""
    packed = contiguous(tuple(shape[axis] for axis in order))
    return packed.transposed(sorted(range(len(order)), key=order.__getitem__))
