"""The float arithmetic that the transcendental functions are built from."""

from collections.abc import Mapping, Sequence

import numpy as np

from fusion.core.dtypes import INT32
from fusion.cpu_kernels.maths import avx512
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.vector import Operand, Vector

BySize = Mapping[int, Sequence[float]]


def fraction_bits(x: Vector) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Vector) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def rounder(x: Vector) -> float:
    """Adding this rounds a small enough float to a whole number, which is then the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x)


def at_most(x: Vector, limit: Operand) -> Vector:
    """Keeps a NaN in `x`."""
    return (x > limit).select(limit, x)


def at_least(x: Vector, limit: Operand) -> Vector:
    """Keeps a NaN in `x`."""
    return (x < limit).select(limit, x)


def clamp(x: Vector, limit: float) -> Vector:
    """`x` within [-limit, limit]. Keeps NaN."""
    return at_most(at_least(x, -limit), limit)


def with_sign(magnitude: Vector, sign: Vector) -> Vector:
    return magnitude.call("copysign", sign)


def polynomial(x: Vector, coefficients: BySize) -> Vector:
    """Horner's rule. Its chain of dependencies is hidden by having several registers in flight."""
    *lower, highest = coefficients[x.dtype.itemsize]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def odd_polynomial(x: Vector, square: Vector, coefficients: BySize) -> Vector:
    """`x + x * square * P(square)`. Adding 0 makes a zero factor positive, so that -0 stays -0."""
    return x.multiply_add(square.multiply_add(polynomial(square, coefficients), 0.0), x)


def ordered_sum(larger: Vector, smaller: Vector) -> tuple[Vector, Vector]:
    """The rounded sum and its exact error. `larger` is 0 or has at least the exponent of `smaller`."""
    total = larger + smaller
    return total, larger - total + smaller


def _halves(x: Vector) -> tuple[Vector, Vector]:
    spread = x * (2.0 ** (fraction_bits(x) // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


def exact_product(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The rounded product and its exact error, for operands far from overflow."""
    product = x * y
    if x.emitter.has_fma:
        return product, x.multiply_add(y, -product)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def power_of_two(exponent: Vector) -> Vector:
    """`2 ** exponent` for a whole exponent in the normal range."""
    biased = exponent + (rounder(exponent) + exponent_bias(exponent))
    return (biased.bits << fraction_bits(exponent)).view(exponent.dtype)


def scale(x: Vector, exponent: Vector) -> Vector:
    """`x * 2 ** exponent` for `x` near 1 and a whole exponent up to 1.5 times the normal range, rounded once."""
    if x.emitter.has_avx512:
        return avx512.scale(x, exponent)
    half = exponent.multiply_add(0.5, rounder(x)) - rounder(x)
    return x * power_of_two(half) * power_of_two(exponent - half)


def rough_reciprocal(x: Vector) -> Vector:
    """Within an eighth above `1 / x`, for a positive `x` far from the ends of the range. It spares the divider."""
    return (2 * (exponent_bias(x) << fraction_bits(x)) - x.bits).view(x.dtype)


def decompose(x: Vector) -> tuple[Vector, Vector]:
    """A positive finite `x` as a mantissa between sqrt(1/2) and sqrt(2), and its exponent. Both are always finite."""
    width = fraction_bits(x)
    is_subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    lowest = x.like(0.5**0.5).bits
    above_lowest = is_subnormal.select(x * 2.0**width, x).bits - lowest
    mantissa = ((above_lowest & ((1 << width) - 1)) + lowest).view(x.dtype)
    # Only AVX-512 shifts and converts signed 64-bit lanes, so the exponent is taken from the upper 32 bits.
    lower_bits = 8 * x.dtype.itemsize - 32
    exponent = cast(cast(above_lowest >> lower_bits, INT32) >> (width - lower_bits), x.dtype)
    return mantissa, is_subnormal.select(exponent - width, exponent)
