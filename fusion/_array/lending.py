"""`Array`s that share their buffers with PyOpenCL's arrays."""

from typing import Any

from fusion._array.array import Array, Role
from fusion._array.recording import process_wide
from fusion._array.storage import Storage
from fusion._run import devices
from fusion._run.devices import Placement
from fusion.core import graph
from fusion.core.dtypes import SUPPORTED
from fusion.core.errors import DeviceError
from fusion.core.graph import Buffer
from fusion.core.layout import Layout, contiguous
from fusion.gpu_kernels import sharing


def borrow(source: Any) -> Array | None:
    """A read-only `Array` over the buffer, or None if kernels cannot read it where it lies."""
    width = source.dtype.itemsize
    if source.dtype not in SUPPORTED or not source.size or any(n % width for n in (source.offset, *source.strides)):
        return None
    if (borrowed := sharing.borrow(source)) is None:
        return None
    backend, memory = borrowed
    devices._opened.add(backend)
    layout = Layout(source.shape, tuple(stride // width for stride in source.strides), source.offset // width)
    shape = source.shape if layout == contiguous(source.shape) else (layout.bounds()[1] + 1,)
    node = graph.buffer(Buffer(memory, backend, shared=True), shape, source.dtype)
    storage = Storage(node, Placement(backend, named=False), process_wide)
    storage.pinned = storage.exposed = True
    return Array(storage, layout, Role.ARRAY, writeable=False)


def lend(source: Array) -> Any:
    source = source[...] if source._is_scalar else source  # a copy, which the borrower may change
    storage = source._storage
    if source._role is Role.ARRAY and storage.placement.home is not None:
        storage.recording.release(storage)  # the borrower may write to it
        held = storage.node.attribute
        if held.backend is not None:
            held.shared, held.packed = True, None
            storage.pinned = storage.exposed = True
            offset = source._layout.offset * source.itemsize
            return sharing.lend(held.backend, held.memory, source.shape, source.dtype, source.strides, offset)
    raise DeviceError("this array is in host memory: move it with to_device('opencl') first")
