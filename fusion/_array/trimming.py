"""Cuts the memory that had room for a whole array down to the elements that a selection put at its start."""

import math

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import reading
from fusion._array.recording import process_wide
from fusion._array.storage import Storage
from fusion._run.devices import Placement
from fusion._run.memory import memory_on
from fusion.core import graph
from fusion.core.backend import Backend, Memory
from fusion.core.dtypes import DType, Shape
from fusion.core.graph import Buffer
from fusion.core.layout import contiguous
from fusion.gpu_kernels import sharing

# A selection that fills less of its room than one part in this many is copied out of it.
_MOST_WASTE = 4


def trimmed(room: Memory, count: Memory, home: Backend | None, shape: Shape, dtype: DType) -> tuple[Memory, Shape]:
    """The memory and its shape, whose first extent is the count. `room` has `shape`, and is not used again."""
    if home is not None:
        held, count = count, np.empty((), graph.index_dtype(shape[0]))
        home.download(held, count)
    length = int(count.reshape(-1).view(graph.index_dtype(shape[0]))[0])
    own = (length, *shape[1:])
    if home is None:
        room.resize(own, refcheck=False)
    elif length * _MOST_WASTE < shape[0]:
        size = math.prod(own)
        room = sharing.snapshot(home, room, 0, size, dtype) if size else home.allocate(own, dtype)
    return room, own


def array_over(
    memory: Memory, shape: Shape, dtype: DType, home: Backend | None, placement: Placement, axes: tuple[int, ...]
) -> Array:
    storage = Storage(graph.buffer(Buffer(memory, home), shape, dtype), placement, process_wide)
    return Array(storage, contiguous(shape).transposed(axes), Role.ARRAY)


def axes_in_memory(room: Array, axis: int) -> tuple[int, ...]:
    """For each axis of a selection's room, its place in memory, where the selected one comes first."""
    strides = room._layout.strides
    order = sorted(range(room.ndim), key=lambda each: (each != axis, -strides[each]))
    return tuple(order.index(each) for each in range(room.ndim))


@reading
def trimmed_array(room: Array, count: Array, axis: int) -> Array:
    """Runs the work that they stand for."""
    process_wide.evaluate([room._storage, count._storage])
    node, axes = room._node, axes_in_memory(room, axis)
    home = node.attribute.backend
    memory, shape = trimmed(node.attribute.memory, memory_on(count._node, home), home, node.shape, node.dtype)
    return array_over(memory, shape, node.dtype, home, room._placement, axes)
