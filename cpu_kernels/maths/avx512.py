"""The AVX-512 instructions that LLVM has no generic form of, on float vectors of any length."""

from collections.abc import Sequence

from llvmlite import ir

from fusion.cpu_kernels.vector import Vector

_REGISTER_BYTES = 64
_IMMEDIATE = ir.IntType(32)
_CURRENT_ROUNDING = 4


def _masked(name: str, args: Sequence[Vector], immediates: Sequence[int] = ()) -> Vector:
    """Applies an instruction whose intrinsic ends in a fallback, a mask and a rounding mode, to all lanes."""
    emitter, dtype = args[0].emitter, args[0].dtype
    lanes = _REGISTER_BYTES // dtype.itemsize
    full_name = f"llvm.x86.avx512.mask.{name}.{'ps' if dtype.itemsize == 4 else 'pd'}.512"

    def apply(*registers: Vector) -> Vector:
        values = [register.value for register in registers]
        options = [*map(_IMMEDIATE, immediates), values[0], ir.IntType(lanes)(-1), _IMMEDIATE(_CURRENT_ROUNDING)]
        return Vector(emitter, emitter.intrinsic(full_name, values[0].type, values + options), dtype)

    return emitter.in_pieces(lanes, apply, *args)


def scale(x: Vector, exponent: Vector) -> Vector:
    """`x * 2 ** floor(exponent)`, rounded once, for any exponent."""
    return _masked("scalef", [x, exponent])


def exponent(x: Vector) -> Vector:
    """`floor(log2(abs(x)))`, also for subnormals, 0 and infinity."""
    return _masked("getexp", [x])


def mantissa(x: Vector) -> Vector:
    """`x` scaled by a power of two into [0.75, 1.5). Zeros and infinity give 1, and negative numbers NaN."""
    return _masked("getmant", [x], [0b1111])


def limit_magnitude(x: Vector, limit: float) -> Vector:
    """`x` clamped to [-limit, limit]. A quiet NaN gives one of the ends."""
    return _masked("range", [x, x.like(limit)], [0b0010])


def look_up(table: Sequence[float], index: Vector) -> Vector:
    """The entries of a table two registers long that the lowest bits of the floats `index` pick."""
    emitter, dtype = index.emitter, index.dtype
    lanes = _REGISTER_BYTES // dtype.itemsize
    name = f"llvm.x86.avx512.vpermi2var.{'ps' if dtype.itemsize == 4 else 'pd'}.512"
    low, high = emitter.constants(table[:lanes], dtype).value, emitter.constants(table[lanes:], dtype).value

    def apply(register: Vector) -> Vector:
        return Vector(emitter, emitter.intrinsic(name, low.type, [low, register.value, high]), dtype)

    return emitter.in_pieces(lanes, apply, index.bits)
