"""A join is a new array that is put together by updates, each of a box of it, as by `roll`, `pad` or `concatenate`."""

from collections import defaultdict
from typing import NamedTuple

from fusion.core.dtypes import Shape
from fusion.core.graph import Node
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import Op


class Box(NamedTuple):
    """Part of an array in C order. `axes[n]` is the axis of a layout that runs along axis n, if any does."""

    starts: Shape
    extents: Shape
    axes: tuple[int | None, ...]


def box_of(layout: Layout, shape: Shape) -> Box | None:
    """What the layout picks from an array of this shape, if that is a box in its own order."""
    units = contiguous(shape).strides
    moving = [axis for axis, extent in enumerate(layout.shape) if extent != 1]
    axes = [
        moving.pop(0) if moving and extent != 1 and layout.strides[moving[0]] == unit else None
        for extent, unit in zip(shape, units, strict=True)
    ]
    starts = tuple(layout.offset // unit % extent for extent, unit in zip(shape, units, strict=True))
    extents = tuple(1 if axis is None else layout.shape[axis] for axis in axes)
    fits = all(start + extent <= length for start, extent, length in zip(starts, extents, shape, strict=True))
    return Box(starts, extents, tuple(axes)) if fits and not moving else None


def is_blank(node: Node) -> bool:
    """Whether a join can start from this: an array that is empty, or filled with one value."""
    return node.op == Op.EMPTY or (node.op == Op.COPY and node.args[0].size == 1)


def users_of(nodes: list[Node]) -> dict[Node, list[Node]]:
    """Empty for a node that none of them uses."""
    users = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    return users


def replaces_most(update: Node) -> bool:
    """Whether it leaves no more of its array than a border."""
    return bool(8 * update.attribute.size > 7 * update.size)
