"""Simplifies the axes of a product's launch, which arrives with all of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusion.core.kernel import Launch
from fusion.core.layout import runs_of_axes


class Axis(NamedTuple):
    """`strides` has one for each access of the launch; `left`, `right` and `blocks` are those of the operands."""

    extent: int
    strides: tuple[int, ...]
    left: int = 0
    right: int = 0
    blocks: int = 0

    @property
    def steps(self) -> tuple[int, ...]:
        return (*self.strides, self.left, self.right, self.blocks)


def axes_of(launch: Launch, *operands: Sequence[int]) -> list[Axis]:
    """The axes of loop 0, with the operands' strides along them if they have such."""
    return [
        Axis(extent, tuple(access.strides[0][n] for access in launch.accesses), *own)
        for n, (extent, *own) in enumerate(zip(launch.extents[0], *operands, strict=True))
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
