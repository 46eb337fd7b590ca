"""Simplifies the axes of a product's launch, which arrives with all of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusion.core.kernel import Launch
from fusion.core.layout import runs_of_axes


class Axis(NamedTuple):
    """`strides` has one for each access of the launch; `left` and `right` are those of the operands."""

    extent: int
    strides: tuple[int, ...]
    left: int = 0
    right: int = 0

    @property
    def steps(self) -> tuple[int, ...]:
        return (*self.strides, self.left, self.right)


def axes_of(launch: Launch, left: Sequence[int] = (), right: Sequence[int] = ()) -> list[Axis]:
    """The axes of loop 0, with the operands' strides along them if they have such."""
    zeros = [0] * len(launch.extents[0])
    return [
        Axis(extent, tuple(access.strides[0][n] for access in launch.accesses), *operands)
        for n, (extent, *operands) in enumerate(zip(launch.extents[0], left or zeros, right or zeros, strict=True))
    ]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same positions in the same order, on as few axes as possible, but at least one if there was one."""
    runs = runs_of_axes(tuple(axis.extent for axis in axes), list(zip(*(axis.steps for axis in axes), strict=True)))
    return [axes[n]._replace(extent=extent) for n, extent in runs.items()] or list(axes[-1:])


def over(launch: Launch, axes: Sequence[Axis]) -> Launch:
    """The launch with these axes as its loop 0."""
    accesses = tuple(
        access._replace(strides=(tuple(axis.strides[n] for axis in axes),)) for n, access in enumerate(launch.accesses)
    )
    return replace(launch, extents=(tuple(axis.extent for axis in axes),), accesses=accesses)
