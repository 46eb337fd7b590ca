"""Conversions between dtypes."""

from llvmlite import ir

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, INT32, UINT16, UINT32, DType
from fusion.cpu_kernels.vector import Vector

_DROPPED_BITS = 13  # float32 has this many more fraction bits than float16
_EXPONENT_GAP = (127 - 15) << 23  # the difference of their biases, in float32's exponent field
_FLOAT32_INFINITY = 0x7F800000
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_FLOAT16_SIGN = 0x8000
_FLOAT16_SMALLEST_NORMAL = 2.0**-14


def cast(x: Vector, dtype: DType) -> Vector:
    """`x.astype(dtype)`. float16 goes only to and from float32."""
    if x.dtype == dtype:
        return x
    if FLOAT16 in (x.dtype, dtype):
        if FLOAT32 not in (x.dtype, dtype):
            raise ValueError(f"a kernel cannot cast {x.dtype} to {dtype}: float16 goes only to and from float32")
        return _narrow_to_float16(x) if dtype == FLOAT16 else _widen_float16(x)
    if dtype == BOOL:
        return x.differs(0)
    widens = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
    if x.dtype.kind == "f":
        return x.convert("fpext" if widens else "fptrunc", dtype) if dtype.kind == "f" else _to_integer(x, dtype)
    if dtype.kind == "f":
        return x.convert("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    if widens:
        return x.convert("sext" if x.dtype.kind == "i" else "zext", dtype)
    return x.convert("trunc", dtype)


def _to_integer(x: Vector, dtype: DType) -> Vector:
    if dtype.itemsize < INT32.itemsize:
        return _to_integer(x, INT32).convert("trunc", dtype)
    return x.convert("fptosi" if dtype.kind == "i" else "fptoui", dtype).frozen()


def _converts_float16(x: Vector) -> bool:
    """Without the instructions, LLVM would call helpers that the process does not have."""
    return x.emitter.target.is_arm or x.emitter.target.has("f16c")


def _widen_float16(x: Vector) -> Vector:
    if _converts_float16(x):
        halves = x.emitter.builder.bitcast(x.value, ir.VectorType(ir.HalfType(), x.lanes))
        return Vector(x.emitter, halves, FLOAT16).convert("fpext", FLOAT32)
    bits = x.view(UINT16).convert("zext", INT32)
    magnitude = bits & (_FLOAT16_SIGN - 1)
    shifted = magnitude << _DROPPED_BITS
    normal = (magnitude >= _FLOAT16_INFINITY).select(shifted | _FLOAT32_INFINITY, shifted + _EXPONENT_GAP)
    subnormal = magnitude.convert("sitofp", FLOAT32) * 2.0**-24
    unsigned = (subnormal < _FLOAT16_SMALLEST_NORMAL).select(subnormal.bits, normal)
    return (unsigned | ((bits & _FLOAT16_SIGN) << 16)).view(FLOAT32)


def _narrow_to_float16(x: Vector) -> Vector:
    if _converts_float16(x):
        halves = x.emitter.builder.fptrunc(x.value, ir.VectorType(ir.HalfType(), x.lanes))
        return Vector(x.emitter, halves, FLOAT16).view(FLOAT16)
    magnitude = abs(x)
    # Just under half a unit, plus the last kept bit, carries exactly when rounding to even goes up.
    last_kept = (magnitude.bits >> _DROPPED_BITS) & 1
    normal = (magnitude.bits + last_kept + ((1 << _DROPPED_BITS - 1) - 1 - _EXPONENT_GAP)) >> _DROPPED_BITS
    # float32s just above 0.5 are as far apart as float16's subnormals, so the addition does the rounding.
    subnormal = (magnitude + 0.5).bits - x.like(0.5).bits
    unsigned = (magnitude < _FLOAT16_SMALLEST_NORMAL).select(subnormal, normal)
    unsigned = x.is_nan().select(_FLOAT16_NAN, (magnitude >= 2.0**16).select(_FLOAT16_INFINITY, unsigned))
    return ((x.view(UINT32) >> 16) & _FLOAT16_SIGN | unsigned).convert("trunc", FLOAT16)
