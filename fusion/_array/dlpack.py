"""DLPack, as the array API standard has it. Tensors cross on the host, and NumPy makes and reads the capsules."""

import ctypes
from typing import Any

import numpy as np

from fusion._array.array import HOST_DLPACK_DEVICE, Array
from fusion._array.bfloat16 import bfloat16
from fusion.core.dtypes import HostArray, in_kernels, is_bfloat16

_IN_HOST_MEMORY = (1, 3, 11)  # kDLCPU, and the pinned memory of kDLCUDAHost and kDLROCMHost
_IS_COPIED = 2
_UINT, _BFLOAT = 1, 4
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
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


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _name_of(capsule)
    return _Tensor.from_address(_pointer_of(capsule, name) + ctypes.sizeof(_Header) * name.endswith(b"_versioned"))


class _Producer:
    """Shows NumPy a tensor of bfloat16, which it would refuse, as one of uint16."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.is_bfloat16 = tensor, False

    def __dlpack__(self, **options: Any) -> Any:
        described = _tensor_in(capsule := self.tensor.__dlpack__(**options))
        if (described.code, described.bits) == (_BFLOAT, 16):
            described.code, self.is_bfloat16 = _UINT, True
        return capsule


class CopyNeededError(BufferError, ValueError):
    """`copy=False` cannot be met. The standard asks `from_dlpack` for both of these types."""


def is_on_host(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] in _IN_HOST_MEMORY


def imported(tensor: Any, copy: bool | None) -> HostArray:
    """The tensor's values, which are its own memory if `copy` is False."""
    producer: Any = _Producer(tensor)
    if not is_on_host(tensor):
        if copy is False:
            raise CopyNeededError(f"this {type(tensor).__name__} is not in host memory, so it must be copied")
        values = np.from_dlpack(producer, device="cpu")  # which asks its library for a copy on the host
    else:
        try:
            values = np.from_dlpack(producer, copy=False if copy is False else None)
        except TypeError:  # a producer from before DLPack 1.0 takes no `copy`, and never makes one
            values = np.from_dlpack(producer)
    return values.view(bfloat16(f"this {type(tensor).__name__} holds")) if producer.is_bfloat16 else values


def exported(source: Array, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """Pending work may read an `Array`'s memory, so it gives a copy: a read-only one, unless a copy was asked for."""
    if dl_device is not None and tuple(dl_device) != HOST_DLPACK_DEVICE:
        raise BufferError(f"an Array is exported by DLPack to the host only, not to device {dl_device}")
    if copy is False:
        raise CopyNeededError("an Array cannot be exported by DLPack without a copy")
    has_flags = max_version is not None and max_version[0] >= 1
    if not (has_flags or copy):
        raise BufferError("DLPack before 1.0 cannot mark the copy of an Array as read-only: export numpy.array(a)")
    values = source.__array__(copy=copy).view(in_kernels(source.dtype))
    capsule = values.__dlpack__(stream=stream, max_version=max_version)
    if is_bfloat16(source.dtype):
        _tensor_in(capsule).code = _BFLOAT
    if has_flags:  # NumPy sets this flag only on a second copy of its own, which is never read-only
        _Header.from_address(_pointer_of(capsule, b"dltensor_versioned")).flags |= _IS_COPIED
    return capsule
