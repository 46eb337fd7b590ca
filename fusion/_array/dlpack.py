"""DLPack, as the array API standard has it. Tensors cross on the host, and NumPy makes and reads the capsules."""

import ctypes
from typing import Any

import numpy as np

from fusion._array.array import HOST_DLPACK_DEVICE, Array
from fusion.core.dtypes import HostArray

_IN_HOST_MEMORY = (1, 3, 11)  # kDLCPU, and the pinned memory of kDLCUDAHost and kDLROCMHost
_IS_COPIED = 2
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class CopyNeededError(BufferError, ValueError):
    """`copy=False` cannot be met. The standard asks `from_dlpack` for both of these types."""


def is_on_host(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] in _IN_HOST_MEMORY


def imported(tensor: Any, copy: bool | None) -> HostArray:
    """The tensor's values, which are its own memory if `copy` is False."""
    if not is_on_host(tensor):
        if copy is False:
            raise CopyNeededError(f"this {type(tensor).__name__} is not in host memory, so it must be copied")
        return np.from_dlpack(tensor, device="cpu")  # which asks its library for a copy on the host
    try:
        return np.from_dlpack(tensor, copy=False if copy is False else None)
    except TypeError:  # a producer from before DLPack 1.0 takes no `copy`, and never makes one
        return np.from_dlpack(tensor)


def exported(source: Array, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """Pending work may read an `Array`'s memory, so it gives a copy: a read-only one, unless a copy was asked for."""
    if dl_device is not None and tuple(dl_device) != HOST_DLPACK_DEVICE:
        raise BufferError(f"an Array is exported by DLPack to the host only, not to device {dl_device}")
    if copy is False:
        raise CopyNeededError("an Array cannot be exported by DLPack without a copy")
    has_flags = max_version is not None and max_version[0] >= 1
    if not (has_flags or copy):
        raise BufferError("DLPack before 1.0 cannot mark the copy of an Array as read-only: export numpy.array(a)")
    capsule = source.__array__(copy=copy).__dlpack__(stream=stream, max_version=max_version)
    if has_flags:  # NumPy sets this flag only on a second copy of its own, which is never read-only
        _Header.from_address(_pointer_of(capsule, b"dltensor_versioned")).flags |= _IS_COPIED
    return capsule
