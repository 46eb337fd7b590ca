"""The accesses that decide a kernel's speed, and how wide they can be."""

import math
from typing import NamedTuple

from fusion.core.kernel import ACCESSES, Access, Launch
from fusion.core.operations import Op
from fusion.gpu_kernels.layouts.base import (
    VECTOR_BYTES,
)

# A stride beyond any real one.
_FAR = 1 << 62


class Stream(NamedTuple):
    access: Access
    itemsize: int
    stores: bool


def is_aligned(launch: Launch, access: Access, width: int, within: set[tuple[int, int]]) -> bool:
    """Whether every step along an axis not `within` (loop, axis) leaves the address a multiple of `width`."""
    return access.offset % width == 0 and all(
        stride % width == 0 or launch.extents[loop][axis] == 1 or (loop, axis) in within
        for loop, strides in enumerate(access.strides)
        for axis, stride in enumerate(strides)
    )


def streams_of(launch: Launch, loops: range) -> list[Stream]:
    """The loads, gathers and stores of these loops that touch the most elements, and so decide the speed."""
    found: list[tuple[int, Stream]] = []
    varies: list[set[tuple[int, int]]] = []
    for instruction in launch.kernel.instructions:
        inherited = set[tuple[int, int]]().union(*(varies[arg] for arg in instruction.args))
        if instruction.op == Op.REDUCE:
            inherited = {(loop, axis) for loop, axis in inherited if loop != instruction.attribute.loop}
        own = launch.accesses[instruction.attribute].strides if instruction.op in ACCESSES else ()
        varies.append(inherited | {(loop, axis) for loop, row in enumerate(own) for axis, n in enumerate(row) if n})
        if instruction.op in (Op.LOAD, Op.GATHER, Op.STORE) and instruction.loop in loops:
            access = launch.accesses[instruction.attribute]
            if instruction.op == Op.GATHER:
                access = _scattered(access, inherited)
            axes = zip(sum(launch.extents, ()), sum(access.strides, ()), strict=True)
            touched = math.prod(extent for extent, stride in axes if stride)
            found.append((touched, Stream(access, instruction.dtype.itemsize, instruction.op == Op.STORE)))
    most = max((touched for touched, _ in found), default=0)
    return [stream for touched, stream in found if touched == most]


def _scattered(access: Access, axes: set[tuple[int, int]]) -> Access:
    """A gather as the layout sees it: along the axes on which its offset varies, its elements lie far apart."""
    strides = tuple(
        tuple(_FAR if (loop, axis) in axes else stride for axis, stride in enumerate(own))
        for loop, own in enumerate(access.strides)
    )
    return access._replace(strides=strides)


def vector_width(launch: Launch, streams: list[Stream], loop: int, axis: int, narrower: bool = False) -> int:
    """How many neighbours along an axis fill the widest load, if all that is dense along it is aligned to that.

    Otherwise 1, or with `narrower`, as many as are aligned.
    """
    dense = [s for s in streams if s.access.strides[loop][axis] == 1]
    if not dense:
        return 1
    width = VECTOR_BYTES // max(s.itemsize for s in dense)
    while width > 1 and not all(is_aligned(launch, s.access, width, {(loop, axis)}) for s in dense):
        width = width // 2 if narrower else 1
    return width
