"""PyOpenCL arrays, which share their buffers with ours."""

from typing import Any

from fusion._array.array import Array, Role
from fusion._array.recording import process_wide
from fusion._array.storage import Storage
from fusion._jit.script import MISS
from fusion._run import devices
from fusion._run.devices import Placement, resolve
from fusion.core import graph
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import SUPPORTED
from fusion.core.errors import DeviceError
from fusion.core.graph import Buffer
from fusion.core.layout import Layout, contiguous
from fusion.core.libraries import belongs_to
from fusion.core.trees import map_tree


def opencl_queue(device: str | DeviceInfo = "opencl") -> Any:
    """The `pyopencl.CommandQueue` on which a device's kernels run. Arrays made on it mix freely with `Array`s."""
    from fusion.gpu_kernels import sharing

    if (home := resolve(device).home) is None:
        raise DeviceError(f"{device!r} is not an OpenCL device")
    return sharing.queue_of(home)


def borrow(source: Any) -> Array | None:
    """A read-only `Array` over the buffer, or None if kernels cannot read it where it lies."""
    from fusion.gpu_kernels import sharing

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
    from fusion.gpu_kernels import sharing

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


class PyOpenClArrays:
    """Implements `Library`. A call with PyOpenCL arrays gives PyOpenCL arrays."""

    def owns(self, value: Any) -> bool:
        return belongs_to("pyopencl.array", value)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        outcome = function._call(MISS, *borrowed((args, kwargs)), device)
        return map_tree(lambda each: lend(each) if type(each) is Array else each, outcome)

    def examine(self, function: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        return function._examine(*borrowed((args, kwargs)), device)


def borrowed(arguments: Any) -> Any:
    from fusion._array.transfer import asarray

    return map_tree(lambda each: asarray(each) if belongs_to("pyopencl.array", each) else each, arguments)
