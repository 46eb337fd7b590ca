"""Spares the copy that ends `u[1:-1] = f(u)`, on a device whose buffers can change places.

The value is put aside in a buffer like the array's own. That gets the rest of the array too, and then takes its place.
"""

import dataclasses
import math
from collections import defaultdict

from fusion._plan.lowering import copying
from fusion._plan.memory import Buffers, Step, buffers_of
from fusion.core.dtypes import BOOL, UINT8
from fusion.core.kernel import Access, Launch
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import Op

# A copy of this many bytes takes an H100 as long as it takes to queue a launch.
_LAUNCH_BYTES = 12 << 20


def with_exchanges(steps: list[Step], buffers: Buffers, results: list[int]) -> list[Step]:
    """Steps of the same effect. No buffer may serve for two values yet."""
    steps, users = list(steps), defaultdict[int, list[int]](list)
    for n, step in enumerate(steps):
        for buffer in buffers_of(step.launch):
            users[buffer].append(n)
    instead: dict[int, list[Step]] = {}
    for n, step in enumerate(steps):
        if not _is_copy(step.launch):
            continue
        (load, store), dtype = step.launch.accesses, step.launch.kernel.instructions[0].dtype
        dtype = UINT8 if dtype == BOOL else dtype  # which keeps any byte
        aside, home = load.buffer, store.buffer
        *earlier, last = users[aside]
        if aside < buffers.inputs or aside in (home, *results) or last != n or instead.keys() & earlier:
            continue
        shape, held = buffers.kinds[home]
        size = math.prod(shape) * held.itemsize // dtype.itemsize
        region = Layout(step.launch.extents[0], store.strides[0], store.offset)
        if 4 * region.size < 3 * size or (rest := _rest(region, size)) is None:
            continue
        if rest and region.size * dtype.itemsize < len(rest) * _LAUNCH_BYTES:
            continue
        if load != (moved := store._replace(buffer=aside)):
            if len(earlier) != 1 or (writer := _storing_at(steps[earlier[0]].launch, step.launch, moved)) is None:
                continue
            steps[earlier[0]] = steps[earlier[0]]._replace(launch=writer)
        elif math.prod(buffers.kinds[aside][0]) * buffers.kinds[aside][1].itemsize > size * dtype.itemsize:
            continue
        buffers.allocations[aside - buffers.inputs] = shape, held
        whole = copying(aside, contiguous((size,)), home, contiguous((size,)), dtype)
        instead[n] = [
            *(Step(copying(home, each, aside, each, dtype), "the rest of the array joins the value") for each in rest),
            Step(dataclasses.replace(whole, may_exchange=True), "the value's memory takes the place of the array's"),
        ]
    return [each for n, step in enumerate(steps) for each in instead.get(n, [step])]


def _is_copy(launch: Launch) -> bool:
    moves = [(each.op, each.attribute) for each in launch.kernel.instructions[:3]]
    return moves == [(Op.LOAD, 0), (Op.STORE, 1)] and len(launch.extents) == 1 and len(launch.accesses) == 2


def _storing_at(writer: Launch, copy: Launch, access: Access) -> Launch | None:
    """The writer with this access, if it goes through the elements as the copy does."""
    stores = [writer.accesses[each.attribute] for each in writer.kernel.instructions if each.op == Op.STORE]
    if writer.extents != copy.extents or copy.accesses[0] not in stores:
        return None
    accesses = tuple(access if each.buffer == access.buffer else each for each in writer.accesses)
    return dataclasses.replace(writer, accesses=accesses)


def _rest(region: Layout, size: int) -> list[Layout] | None:
    """The other elements of a buffer: the gaps along each axis, and both ends. None unless the region is in order."""
    rest, span = [], 1
    for axis in reversed(range(len(region.shape))):
        extent, stride = region.shape[axis], region.strides[axis]
        if stride < span:
            return None
        if stride > span and extent > 1:
            shape, strides = (*region.shape[:axis], extent - 1, stride - span), (*region.strides[: axis + 1], 1)
            rest.append(Layout(shape, strides, region.offset + span))
        span += (extent - 1) * stride
    before, end = region.offset, region.offset + span
    if before and before == size - end:
        return [*rest, Layout((2, before), (end, 1))]
    return rest + [Layout((count,), (1,), start) for start, count in ((0, before), (end, size - end)) if count]
