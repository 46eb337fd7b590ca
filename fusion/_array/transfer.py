"""Making an `Array` on a device, and moving it to another."""

from typing import Any

import numpy as np

from fusion._array import dlpack
from fusion._array.adoption import adopted
from fusion._array.array import Array, Role
from fusion._array.dlpack import CopyNeededError
from fusion._array.fallback import map_leaves, read_value
from fusion._array.lending import borrow
from fusion._array.operands import as_array, copy_of, holds_array, over_host
from fusion._array.recording import current_recording
from fusion._array.storage import Storage
from fusion._array.trace import Recorder, active, leave_region
from fusion._array.varying import Varying, pin
from fusion._run.devices import Placement, default_name, resolve
from fusion._run.memory import move
from fusion.core import graph, host
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import FLOAT64, DType, HostArray, is_storable, part_of
from fusion.core.errors import UnsupportedError
from fusion.core.graph import Buffer
from fusion.core.layout import is_dense
from fusion.core.libraries import belongs_to, may_be_masked
from fusion.core.trees import leaves_of


class UnsupportedTypeError(UnsupportedError, TypeError):
    """An `Array` cannot hold the data. Code for the array API standard expects a `TypeError`."""


def asarray(x: Any, dtype: Any = None, *, device: str | DeviceInfo | None = None, copy: bool | None = None) -> Array:
    """`x` as an `Array` on a device; "auto" picks a GPU if there is one.

    Host data is copied, unless `copy=False`: then the `Array` is on the CPU and shares the memory of `x`.
    An `Array` that already has the dtype and the device is returned as it is, unless `copy=True`.
    A `pyopencl.array.Array` is shared, read-only, unless `copy=True`.
    """
    if (recorder := active.get()) is not None:
        return _recorded(recorder, x, dtype, device, copy)
    if holds_array(x):
        x = as_array(x)
        if x._role is Role.ARRAY:
            return _converted(x, dtype, device, copy)
        x = np.asarray(x)
    if belongs_to("pyopencl.array", x):
        return _from_pyopencl(x, dtype, device, copy)
    if may_be_masked(x):
        raise UnsupportedError("an Array has no mask: fill the masked values first, with x.filled(value)")
    x = dlpack.imported(x, copy) if _prefers_dlpack(x) else x
    values = np.asarray(x, dtype, copy=False if copy is False else None)
    placement = _for_dtype(resolve(device or default_name(), prefer_gpu=copy is not False), values.dtype)
    if copy is False:
        if placement.home is not None or not host.is_addressable(values):
            raise CopyNeededError(f"this array cannot be put on {placement.backend.info.name} without a copy")
        array = over_host(values, placement, Role.ARRAY)
        array._storage.pinned = array._storage.entangled = True
        return array
    if placement.home is None or not (host.is_addressable(values) and values.flags.forc):
        values = host.packed(values)
    memory = host.span(values)
    return Array(_holding(memory, placement), host.layout_of(values), Role.ARRAY)


# The stored format: pickles name `fusion.asarray`, and those of version 0.1.0 name `fusion._array.transfer.asarray`.
asarray.__module__ = "fusion"


def array(x: Any, dtype: Any = None, *, device: str | DeviceInfo | None = None, copy: bool | None = True) -> Array:
    """As `asarray`, but a copy by default."""
    return asarray(x, dtype, device=device, copy=copy)


def from_dlpack(x: Any, /, *, device: str | DeviceInfo | None = None, copy: bool | None = None) -> Array:
    """An `Array` with the values of a tensor, such as PyTorch's. `device` and `copy` are as for `asarray`."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"a {type(x).__name__} does not support DLPack: use fusion.asarray()")
    return asarray(x if isinstance(x, Array) else dlpack.imported(x, copy), device=device, copy=copy)


def _recorded(recorder: Recorder, x: Any, dtype: Any, device: str | DeviceInfo | None, copy: bool | None) -> Array:
    """`asarray` in a region, which can make an `Array` only on its own device. One of numbers goes there unasked."""
    source = as_array(x) if holds_array(x) else None
    if source is not None and source._role is Role.ARRAY:
        return _converted(source, dtype, device, copy)
    goes_anywhere = source is None and device is None
    wanted = recorder.placement if goes_anywhere else resolve(device or default_name(), prefer_gpu=True)
    if copy is False or wanted.backend is not recorder.placement.backend or (source is not None and source is not x):
        recorder.give_up("an Array is made")
    if source is None and type(x) is Varying and (dtype is None or np.dtype(dtype).kind == "f"):
        source = as_array(x)
    values: Any = np.array(map_leaves(pin, x), dtype) if source is None else source
    _for_dtype(recorder.placement, np.dtype(dtype or values.dtype))
    return _converted(adopted(values), dtype, None, None)


def _prefers_dlpack(x: Any) -> bool:
    """PyTorch's `__array__` cannot promise to make no copy."""
    if isinstance(x, np.ndarray) or not hasattr(type(x), "__dlpack__"):
        return False
    return not hasattr(x, "__array__") or dlpack.is_on_host(x)


def _from_pyopencl(x: Any, dtype: Any, device: str | DeviceInfo | None, copy: bool | None) -> Array:
    if (shared := borrow(x)) is None:
        if copy is False:
            raise CopyNeededError("kernels cannot read this PyOpenCL array where it lies, so it must be copied")
        return asarray(x.get(), dtype, device=device or "opencl")
    # In the user's own context it has its own back end, but is on the device of that name all the same.
    is_there = device is not None and resolve(device).backend.info is shared._storage.placement.backend.info
    return _converted(shared, dtype, None if is_there and not copy else device, copy)


def _for_dtype(placement: Placement, dtype: DType) -> Placement:
    if not is_storable(dtype.newbyteorder("=")):
        raise UnsupportedTypeError(f"an Array holds bool or numbers of the usual sizes, not {dtype}: keep it in NumPy")
    return placement.for_float64() if part_of(dtype.newbyteorder("=")) == FLOAT64 else placement


def _holding(memory: HostArray, placement: Placement) -> Storage:
    held = Buffer(move(memory, None, placement.home, memory.shape, memory.dtype), placement.home)
    return Storage(graph.buffer(held, memory.shape, memory.dtype), placement, current_recording())


def _converted(source: Array, dtype: Any, device: str | DeviceInfo | None, copy: bool | None) -> Array:
    converted = source[...] if source._is_scalar and copy is not False else source  # a copy that can be written to
    if dtype is not None and np.dtype(dtype) != source.dtype:
        _for_dtype(resolve("auto"), np.dtype(dtype))
        converted = converted.astype(dtype)
    if device is not None and device != "auto":
        converted = to_device(converted, device)
    if copy is False and converted is not source:
        raise CopyNeededError("the Array cannot be converted without a copy")
    return source.copy("K") if copy and converted is source else converted


def to_device(source: Array, device: str | DeviceInfo) -> Array:
    if source._role is not Role.ARRAY:
        np.empty(0).to_device(device)  # type: ignore[arg-type]  # NumPy's answer: "cpu", or its error
        return source
    placement = _for_dtype(resolve(device, prefer_gpu=True), source.dtype)
    if placement.backend is source._storage.placement.backend:
        return source
    leave_region("an Array is moved to another device")
    is_all = (source.size, source.dtype) == (source._node.size, source._node.dtype) and is_dense(source._layout)
    if source._storage.pinned or not is_all:
        source = copy_of(source, scalar=source._is_scalar)
    storage = source._storage
    memory = storage.recording.host_memories([storage])[storage]
    if placement.home is None and memory is storage.node.attribute.memory:  # computed there, for want of a dtype
        memory = memory.copy()
    moved = _holding(memory, placement)
    return Array(moved, source._layout, Role.ARRAY, scalar=source._is_scalar)


def pickled(source: Array) -> Any:
    """An `Array` is pickled as its values, and is loaded onto the default device."""
    leave_region("an array is pickled")
    if source._is_scalar:
        return np.take, (source[...], 0)
    values = read_value(source, "an array is pickled")
    return asarray, (np.array(values),)


def evaluate(*arrays: Any) -> None:
    """Start the pending work of these arrays now, together. Lists, tuples and dicts are looked into."""
    current_recording().evaluate([as_array(each)._storage for each in leaves_of(arrays) if holds_array(each)])
