"""Writing into an array."""

from typing import Any

from fusion._array.array import Array
from fusion._array.operands import as_array, converted, placement_of, read, reading
from fusion._array.trace import Unfused
from fusion.core import graph
from fusion.core.dtypes import BOOL
from fusion.core.layout import Layout, by_stride, is_injective


def destination(target: Any) -> Array:
    """An array that kernels can write to."""
    if not isinstance(target, Array) or target._is_scalar:
        raise Unfused("the result is written into an array that is not traced")
    if not target._writeable:
        raise ValueError("assignment destination is read-only")
    if not is_injective(target._layout):
        raise Unfused("the result is written into a view that overlaps itself")
    return as_array(target)


def _in_bytes(array: Array) -> Layout:
    return Layout(array.shape, array.strides, array._layout.offset * array.itemsize)


def _depends_on_order(target: Layout, value: Layout) -> bool:
    """NumPy copies an overlapping value first, unless both are vectors that run in the same direction. If their steps
    differ, it may then read what it has just written."""
    if len(target.shape) != 1 or value.size < 2:
        return False
    (low, high), (first, last), step, other = target.bounds(), value.bounds(), target.strides[0], value.strides[-1]
    return step != other and step * other > 0 and first <= high and low <= last


@reading
def assign(target: Array, value: Array, mask: Array | None = None) -> None:
    """`target[...] = value`, only where `mask` holds. Both are known to broadcast to the target."""
    storage, layout = destination(target)._storage, target._layout
    placement_of([target, value, mask])  # refuses operands on two devices
    if target.size == 0 and value._storage.node.flags & graph.GUARDED and storage.recording.writes_at_once:
        storage.recording.evaluate([value._storage])  # NumPy checks a value that it has no place for, too
    if target.size == 0 or (value._storage is storage and value._layout == layout and value.dtype == target.dtype):
        return
    if value._storage is storage and _depends_on_order(_in_bytes(target), _in_bytes(value)):
        raise Unfused("a vector is assigned to one that it overlaps with another step")
    order = by_stride(layout)
    node = converted(read(value, target.shape, order), target.dtype)
    if mask is not None:
        node = graph.masked(graph.cast(read(mask, target.shape, order), BOOL), node, read(target, order=order))
    storage.write(layout.transposed(order), node)
