"""The element types that kernels handle."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")

DTYPES = (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64)
COMPLEX_DTYPES = (COMPLEX64, COMPLEX128)
SUPPORTED = frozenset(DTYPES + COMPLEX_DTYPES)


def is_bfloat16(dtype: DType) -> bool:
    """It is that of `ml_dtypes`, which is imported only by whoever has such an array."""
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def is_storable(dtype: DType) -> bool:
    """Whether an `Array` can have it. Arithmetic is on `SUPPORTED` types alone."""
    return dtype in SUPPORTED or (is_bfloat16(dtype) and dtype.isnative)


def in_kernels(dtype: DType) -> DType:
    """The type that back ends see. They know bfloat16 only as its bits."""
    return UINT16 if is_bfloat16(dtype) else dtype


def part_of(dtype: DType) -> DType:
    """The type of each part of a complex number, and any other type itself."""
    return dtype if dtype.kind != "c" else FLOAT32 if dtype.itemsize == 8 else FLOAT64


def complex_of(part: DType) -> DType:
    return COMPLEX64 if part == FLOAT32 else COMPLEX128


def unsigned_like(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def signed_like(dtype: DType) -> DType:
    """The signed integer type of the same width."""
    return np.dtype(f"i{dtype.itemsize}")


def to_bits(value: Any, dtype: DType) -> int:
    """The bit pattern of `value` in `dtype`. Constants are keyed by it, since `0.0 == -0.0` and `nan != nan`."""
    return int(np.array(value, dtype).view(unsigned_like(dtype)))


def from_bits(bits: int, dtype: DType) -> Any:
    """The NumPy scalar with this bit pattern."""
    return np.array(bits, unsigned_like(dtype)).view(dtype)[()]
