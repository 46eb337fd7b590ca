"""The stages of a launch that writes at indices.

A thread takes its writes in order. Threads share the launch where its first axis keeps them apart. Otherwise each
combines a part into a table of its own, if the target is small, or looks through all for those to its own range.
"""

import dataclasses
import math
from typing import NamedTuple

from fusion.core.dtypes import to_bits
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.layout import contiguous
from fusion.core.operations import Op
from fusion.core.scatters import ScatterLaunch, merged_map, neutral
from fusion.core.sizes import least
from fusion.cpu_kernels.layout import SHORT, operation_cost, register_lanes
from fusion.cpu_kernels.pool import get_num_threads
from fusion.cpu_kernels.stages import Stage, ordinary_stage
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.variant import MOST_LANES, Loop, ScatterVariant, Variant, stride_classes, task_words

# The parts depend on sizes alone, since they decide the order of a sum. Each has at least this many writes, and so
# many for each element of its table, which has to be cleared and read again.
_MOST_PARTS, _LEAST_PART, _WRITES_PER_ENTRY = 64, 1 << 14, 4
_CYCLES_PER_WRITE = 2
# Work of this many cycles a write is done by all threads first, where a single one must then do the writes.
_WORTH_STAGING, _LEAST_STAGED = 8, 1 << 14
# Looking through all the offsets pays where a write misses the caches, or is of a whole row. Prefetching took an
# addition from 3.8 to 2.2 ns in a target of 16 MB, and gained nothing in one of 4 MB.
_MOST_RANGES, _FAR_BYTES, _LEAST_RANGED_ROW = 8, 8 << 20, 16


class Stages(NamedTuple):
    stages: list[Stage]
    scratch_bytes: int = 0


def scatter_stages(launch: Launch, target: Target, scratch: int) -> Stages:
    """`scratch` is the number of the scratch buffer."""
    scatter, writes = ScatterLaunch(launch), launch.iterations(0)
    if len(scatter.extents) > 1 and scatter.strides[0]:
        return Stages([_stage(launch, target)])
    if scatter.may_regroup and scatter.scattering.is_dense:
        part = _WRITES_PER_ENTRY * scatter.reach()[1] + _LEAST_PART
        if (parts := least(writes // part, scatter.extents[0], _MOST_PARTS)) > 1:
            return _in_tables(scatter, 1 << parts.bit_length() - 1, target, scratch)
    last = len(scatter.extents) - 1
    if (
        scatter.strides[last]
        and scatter.extents[last] >= _LEAST_RANGED_ROW
        and last not in scatter.axes_of(scatter.offset)
    ):
        return Stages([_in_order(launch, target, in_ranges=last > 0)])
    is_large = writes >= _LEAST_STAGED and _is_far(scatter)
    if writes >= _LEAST_STAGED and _arithmetic_cycles(launch.kernel, target) >= _WORTH_STAGING:
        return _staged(scatter, is_large, target, scratch)
    stores = any(step.op == Op.STORE for step in scatter.instructions)  # which only one thread may make
    return Stages([_in_order(launch, target, is_large and not stores)])


def _in_tables(scatter: ScatterLaunch, parts: int, target: Target, scratch: int) -> Stages:
    launch, dtype, (lowest, size) = scatter.launch, scatter.dtype, scatter.reach()
    length, *inner = scatter.extents
    step = -(-length // parts)
    parts, pitch = -(-length // step), _padded(size) + MOST_LANES  # the prefetcher reads past the end of a table
    accesses = [
        access._replace(strides=((access.strides[0][0] * step, *access.strides[0]),)) for access in launch.accesses
    ]
    accesses[scatter.number] = Access(scratch, scatter.access.offset - lowest, ((pitch, *scatter.strides),))
    in_parts = dataclasses.replace(
        launch, extents=((parts, step, *inner),), accesses=tuple(accesses), last_extent=length - (parts - 1) * step
    )
    assert scatter.combiner is not None
    blank = Instruction(Op.CONSTANT, dtype, (), to_bits(neutral(scatter.combiner, dtype), dtype))
    clear = merged_map(
        Kernel((blank, Instruction(Op.STORE, dtype, (0,), 0))), (parts * pitch,), [Access(scratch, 0, ((1,),))]
    )
    tables, whole = Access(scratch, 0, ((pitch, 1),)), Access(scatter.access.buffer, lowest, ((0, 1),))
    gathered = scatter.of_stored((parts, size), tables, None, whole)
    stages = [ordinary_stage(clear, target), _stage(in_parts, target), _in_order(gathered, target)]
    return Stages(stages, parts * pitch * dtype.itemsize)


def _staged(scatter: ScatterLaunch, in_ranges: bool, target: Target, scratch: int) -> Stages:
    size, strides = _padded(math.prod(scatter.extents)), (contiguous(scatter.extents).strides,)
    width = scatter.instructions[scatter.offset].dtype.itemsize
    offsets, values = Access(scratch, 0, strides), Access(scratch, size * width // scatter.dtype.itemsize, strides)
    computed = scatter.staging([(scatter.offset, offsets), (scatter.value, values)])
    written = scatter.of_stored(scatter.extents, values, offsets, scatter.access)
    return Stages(
        [ordinary_stage(computed, target), _in_order(written, target, in_ranges)],
        size * (width + scatter.dtype.itemsize),
    )


def _is_far(scatter: ScatterLaunch) -> bool:
    """Whether writes are likely to miss a core's own caches."""
    return scatter.span * scatter.dtype.itemsize >= _FAR_BYTES


def _padded(size: int) -> int:
    return -(-size // MOST_LANES) * MOST_LANES


def _in_order(launch: Launch, target: Target, in_ranges: bool = False) -> Stage:
    accesses = tuple(access._replace(strides=((0, *access.strides[0]),)) for access in launch.accesses)
    stage = _stage(dataclasses.replace(launch, extents=((1, *launch.extents[0]),), accesses=accesses), target)
    ranges = min(get_num_threads(), _MOST_RANGES) if in_ranges else 1  # on which no result depends
    share = -(-ScatterLaunch(launch).span // ranges)
    return stage._replace(parameters=(*stage.parameters[:-1], share), items=ranges)


def _stage(launch: Launch, target: Target) -> Stage:
    """Each position of the first axis is an item."""
    scatter = ScatterLaunch(launch)
    extents, axes = scatter.extents, tuple(range(len(scatter.extents)))
    loop = Loop(axes, None, 1, True)
    if len(axes) > 2 and scatter.strides[-1] and extents[-1] <= SHORT:
        loop = Loop(axes[:-1], axes[-1], int(extents[-1]), True)
    strides = [access.strides[0] for access in launch.accesses]
    classes = tuple(stride_classes([loop], list(row), SHORT) for row in strides)
    variant = Variant(launch.kernel, (loop,), classes, (0, 1))
    launch = dataclasses.replace(launch, last_extent=launch.last_extent or extents[1])
    cycles = extents[0] * math.prod(extents[1:]) * (_CYCLES_PER_WRITE + _arithmetic_cycles(launch.kernel, target))
    words = task_words(launch, extents, strides, _is_far(scatter))
    return Stage(ScatterVariant(variant, scatter.combiner, len(words)), (*words, 0), extents[0], cycles)


def _arithmetic_cycles(kernel: Kernel, target: Target) -> float:
    lanes = register_lanes(kernel, target)
    return sum(operation_cost(step.op, lanes) for step in kernel.instructions) / lanes
