"""Buffers that are shared with the user's own PyOpenCL code.

A buffer works only in the context that made it. One from a context of the user's therefore gets a back end of its own,
which builds its kernels in that context.
"""

import importlib
import threading
from typing import Any

from fusion.core.backend import Backend
from fusion.core.dtypes import DType, Shape
from fusion.gpu_kernels.backend import OpenCLBackend
from fusion.gpu_kernels.devices import opencl_backends
from fusion.gpu_kernels.driver import pyopencl
from fusion.gpu_kernels.memory import DeviceMemory

_guests: dict[int, OpenCLBackend] = {}  # by the address of the context, which they keep alive
_lock = threading.Lock()


def queue_of(backend: Backend) -> Any:
    assert isinstance(backend, OpenCLBackend)
    with backend._guard.lock:
        return backend._open().queue


def _backend_for(array: Any) -> OpenCLBackend | None:
    cl, context, queue = pyopencl(), array.context, array.queue
    device = context.devices[0] if queue is None else queue.device
    own = next((each for each in opencl_backends() if each._device == device), None)
    if own is None:
        return None
    with own._guard.lock, _lock:
        if own._session is not None and own._session.context == context:
            return own
        if context.int_ptr not in _guests:
            if queue is None or queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
                queue = cl.CommandQueue(context, device)  # the pool and every plan rely on order
            _guests[context.int_ptr] = OpenCLBackend(device, own.info, queue)
        return _guests[context.int_ptr]


def borrow(array: Any) -> tuple[Backend, DeviceMemory] | None:
    """The buffer of a PyOpenCL array, for reading, once the work queued on it is done; None if it cannot be used.

    A wide load may pass the end of such a buffer, but stays in the aligned 16 bytes that hold the last element.
    Drivers align buffers to more than that, unless the memory is the user's own.
    """
    cl, buffer = pyopencl(), array.base_data
    if not isinstance(buffer, cl.MemoryObjectHolder):
        return None  # shared virtual memory
    if buffer.flags & (cl.mem_flags.USE_HOST_PTR | cl.mem_flags.WRITE_ONLY) or not (backend := _backend_for(array)):
        return None
    own = queue_of(backend)
    # Work that its queue still holds back would be waited for in vain.
    for queue in {event.command_queue for event in array.events} - {None, own}:
        queue.flush()
    if array.queue != own:
        if array.queue is not None:
            array.queue.finish()
        array.finish()
    elif array.events:
        cl.enqueue_barrier(own, wait_for=array.events)  # they may be another queue's
    return backend, DeviceMemory(buffer, shelf=[])  # which is no shelf of the pool's


def lend(
    backend: Backend, memory: DeviceMemory, shape: Shape, dtype: DType, strides: tuple[int, ...], offset: int
) -> Any:
    """A PyOpenCL array on the back end's queue. The buffer leaves the pool, as we cannot see when it falls idle."""
    assert isinstance(backend, OpenCLBackend)
    with backend._guard.lock:
        backend.pool.disown(memory)
        kind = importlib.import_module("pyopencl.array").Array
        return kind(queue_of(backend), shape, dtype, data=memory.buffer, offset=offset, strides=strides)


def snapshot(backend: Backend, memory: DeviceMemory, start: int, count: int, dtype: DType) -> DeviceMemory:
    """A copy of some elements of a shared buffer. It is waited for, since any queue may write to the buffer next."""
    assert isinstance(backend, OpenCLBackend)
    copy: DeviceMemory = backend.allocate((count,), dtype)
    extent = {"src_offset": start * dtype.itemsize, "byte_count": count * dtype.itemsize}
    with backend._guard.lock:
        pyopencl().enqueue_copy(queue_of(backend), copy.buffer, memory.buffer, **extent).wait()
    return copy
