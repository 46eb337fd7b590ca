"""Lays a launch on a grid of two axes, and finds how far from its own position each iteration reads and writes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion.core.dtypes import Shape
from fusion.core.kernel import MOVES, READS, WRITES, Access, Launch
from fusion.core.operations import Op
from fusion.core.tiling import Placing

_LEAST_EXTENT = 32  # shorter axes hold components, such as those of a velocity
_LEAST_CUT = 9  # a back end may fix a shorter axis of a launch in its code


class Ruler(NamedTuple):
    """Element `n` of a buffer has the position `n // unit % extent` on one axis of the grid."""

    unit: int
    extent: int

    @property
    def period(self) -> int:
        return self.unit * self.extent


Rulers = tuple[Ruler, ...]
NO_AXIS = Ruler(1, 1)


class Reach(NamedTuple):
    """An access touches positions from `low` to `high` beyond that of its iteration."""

    low: float
    high: float


class Touch(NamedTuple):
    buffer: int
    writes: bool
    reaches: tuple[Reach, ...]


class Placed(NamedTuple):
    """A launch whose loop 0 has the grid's axes apart from the others."""

    launch: Launch
    placings: tuple[Placing, ...]
    touches: list[Touch]
    rulers: Rulers  # of the buffer that gives it its positions


def rulers_of(shape: Shape, span: int) -> Rulers:
    """The outermost two long axes that an access over `span` elements can go along."""
    units = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    rulers = [each for each in map(Ruler, units, shape) if each.extent >= _LEAST_EXTENT and each.period <= 2 * span]
    rulers = [Ruler(1, each.period) if n and each.unit < _LEAST_CUT else each for n, each in enumerate(rulers[:2])]
    return (*rulers, NO_AXIS, NO_AXIS)[:2]


def axes_of(launch: Launch, access: Access) -> list[tuple[int, int]]:
    """The extent and the stride of each axis of each loop."""
    return [pair for loop in zip(launch.extents, access.strides, strict=True) for pair in zip(*loop, strict=True)]


def is_plain(launch: Launch) -> bool:
    """Whether any box of its iterations can run by itself."""
    only_stores = all(step.op == Op.STORE for step in launch.kernel.instructions if step.op in WRITES)
    return only_stores and launch.kernel.kind in ("map", "table", "reduce") and launch.last_extent is None


def placed(launch: Launch, rulers: Sequence[Rulers], count: int = 2) -> Placed | None:
    """On the first `count` axes of the grid."""
    if not is_plain(launch):
        return None
    steps = [step for step in launch.kernel.instructions if step.op in (*READS, Op.STORE)]
    guide = next(step.attribute for step in steps if step.op == Op.STORE)
    own = (*rulers[launch.accesses[guide].buffer][:count], NO_AXIS)[:2]
    for ruler in own:
        launch = cut(cut(launch, guide, ruler.period), guide, ruler.unit)
    placings = tuple(_placing(launch, launch.accesses[guide], ruler) for ruler in own)
    touches = []
    for step in steps:
        access = launch.accesses[step.attribute]
        theirs = (*rulers[access.buffer][:count], NO_AXIS)[:2]
        reaches = (_reach(launch, access, *each) for each in zip(theirs, placings, strict=True))
        anywhere = (Reach(-math.inf, math.inf),) * 2
        touches.append(Touch(access.buffer, step.op == Op.STORE, tuple(reaches) if step.op in MOVES else anywhere))
    return Placed(launch, placings, touches, own)


def cut(launch: Launch, guide: int, boundary: int) -> Launch:
    """Undo the merging of two axes, if they meet where that access has stepped over `boundary` elements."""
    outer, *inner_loops = launch.extents
    for axis, (extent, stride) in enumerate(zip(outer, launch.accesses[guide].strides[0], strict=True)):
        if 0 < stride < boundary < extent * stride and not boundary % stride and not extent * stride % boundary:
            length, accesses = boundary // stride, []
            for access in launch.accesses:
                own, *others = access.strides
                accesses.append(access._replace(strides=((*own[:axis], own[axis] * length, *own[axis:]), *others)))
            outer = (*outer[:axis], extent // length, length, *outer[axis + 1 :])
            return dataclasses.replace(launch, extents=(outer, *inner_loops), accesses=tuple(accesses))
    return launch


def _placing(launch: Launch, store: Access, ruler: Ruler) -> Placing:
    origin = store.offset // ruler.unit % ruler.extent
    for axis, (extent, stride) in enumerate(zip(launch.extents[0], store.strides[0], strict=True)):
        step, rest = divmod(stride, ruler.unit)
        if step > 0 and not rest and extent >= _LEAST_CUT and origin + step * (extent - 1) < ruler.extent:
            return Placing(axis, origin, step)
    return Placing(None, origin, 1)


def _reach(launch: Launch, access: Access, ruler: Ruler, placing: Placing) -> Reach:
    low = high = access.offset % ruler.period
    along = 0
    for axis, (extent, stride) in enumerate(axes_of(launch, access)):
        if axis == placing.axis:
            if stride != placing.step * ruler.unit:
                return Reach(-math.inf, math.inf)
            along = stride * (extent - 1)
        elif stride % ruler.period:
            low, high = low + min(stride, 0) * (extent - 1), high + max(stride, 0) * (extent - 1)
    if low < 0 or high + along >= ruler.period:
        return Reach(-math.inf, math.inf)
    return Reach(low // ruler.unit - placing.origin, high // ruler.unit - placing.origin)
