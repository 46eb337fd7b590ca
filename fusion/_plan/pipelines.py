"""Chooses which maps over a large grid become one kernel on a device that has no cache to hold tiles.

They are the steps of a time loop, or the stages of a stencil.
"""

import math
from typing import NamedTuple

from fusion._plan.memory import Buffers, Step
from fusion._plan.stations import Assembly
from fusion._plan.zones import Grid, GridMap, as_map, grid_of, last_readers
from fusion.core.backend import Backend
from fusion.core.dtypes import in_kernels
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.operations import Op
from fusion.core.sizes import pinned, today

_MOST_MEMBERS = 48
_LEAST_GAIN = 1.25  # a pipeline takes several times as long to compile as its members
_LAUNCH_BYTES = 8 << 20  # that an H200 moves in the time of the shortest launch


class _Waiting(NamedTuple):
    """A step. `readers` has, for each store, how many steps are left after the last one that reads it."""

    step: Step
    map: GridMap | None
    readers: dict[int, int]
    moved: int  # bytes; none for a copy that a pipeline has left to be made


def in_pipelines(steps: list[Step], buffers: Buffers, results: list[int], backend: Backend) -> list[Step]:
    """The sizes of a pipeline are pinned."""
    grids = [grid_of(today(shape), in_kernels(dtype)) for shape, dtype in buffers.kinds]
    maps = [as_map(step.launch, grids) for step in steps]
    readers = last_readers([step.launch for step in steps], maps, {*range(buffers.inputs), *results})
    waiting = [
        _Waiting(step, own, {store: len(steps) - 1 - n for store, n in read.items()}, _moved(own) if own else 0)
        for step, own, read in zip(steps, maps, readers, strict=True)
    ]
    done: list[Step] = []
    while waiting:
        if (assembly := _best(waiting, grids, backend)) is None:
            done.append(waiting.pop(0).step)
            continue
        taken, waiting = waiting[: len(assembly.members)], waiting[len(assembly.members) :]
        for each in taken:
            _pin(each, buffers)
        instead = {buffer: buffers.allocate(*buffers.kinds[buffer]) for buffer in sorted(assembly.clashes)}
        grids += [grids[buffer] for buffer in instead]
        done.append(Step(assembly.launch(instead), taken[-1].step.reason))
        waiting[:0] = [
            _copy(taken[member], store, instead[buffer], grids)
            for member, store, buffer, _ in assembly.kept
            if buffer in instead
        ]
    return done


def _best(waiting: list[_Waiting], grids: list[Grid | None], backend: Backend) -> Assembly | None:
    """Of the pipelines that begin with the first step, the one that gains most."""
    best, most, largest = None, _LEAST_GAIN, 0
    members: list[GridMap] = []
    for count, (_, own, _, _) in enumerate(waiting[:_MOST_MEMBERS], 1):
        if own is None:
            break
        members.append(own)
        largest = max(largest, own.launch.iterations(0))
        following = waiting[count].map if count < min(len(waiting), _MOST_MEMBERS) else None
        if count == 1 or (following and 2 * following.launch.iterations(0) < largest):
            continue  # the edges that follow a step go with it
        left = len(waiting) - count
        kept = {(n, store) for n in range(count) for store, after in waiting[n].readers.items() if after < left}
        assembly = Assembly(members[:], kept, grids)
        if not kept:
            continue
        if not assembly.is_possible or (cost := backend.pipeline_cost(assembly.launch({}))) is None:
            break
        # The copies that mend a clash are free only if the next pipeline begins with them.
        copies = [each for each in assembly.kept if each.buffer in assembly.clashes and following is None]
        cost += sum(_LAUNCH_BYTES + 2 * each.zone.size * _itemsize(members[each.member], each.store) for each in copies)
        if (gain := sum(each.moved for each in waiting[:count]) / (cost + _LAUNCH_BYTES)) > most:
            best, most = assembly, gain
    return best


def _itemsize(own: GridMap, move: int) -> int:
    return own.launch.kernel.instructions[move].dtype.itemsize


def _moved(own: GridMap) -> int:
    moves = {(op, buffer): n for op in (Op.LOAD, Op.STORE) for n, buffer, zone in own.moves(op) if zone}
    return _LAUNCH_BYTES + math.prod(own.launch.extents[0]) * sum(_itemsize(own, n) for n in moves.values())


def _pin(each: _Waiting, buffers: Buffers) -> None:
    assert each.map is not None
    launch = each.step.launch
    placed = [launch.accesses[launch.kernel.instructions[n].attribute] for n in each.map.zones]
    pinned((launch.extents, *placed, *[access.strides for access in launch.accesses]))
    pinned(tuple(buffers.kinds[access.buffer][0] for access in placed))


def _copy(writer: _Waiting, store: int, source: int, grids: list[Grid | None]) -> _Waiting:
    """Takes what a store wrote to `source` to where it belongs."""
    assert writer.map is not None
    sized, step = writer.step.launch, writer.step.launch.kernel.instructions[store]
    target: Access = sized.accesses[step.attribute]
    kernel = Kernel((Instruction(Op.LOAD, step.dtype, (), 0), Instruction(Op.STORE, step.dtype, (0,), 1)))
    launch = pinned(Launch(kernel, sized.extents, (target._replace(buffer=source), target)))
    return _Waiting(Step(launch, writer.step.reason), as_map(launch, grids), {1: writer.readers[store]}, 0)
