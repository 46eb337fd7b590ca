"""Logarithms, and the inverse hyperbolic functions."""

import math
from collections.abc import Callable

from fusion.cpu_kernels.maths import avx512, coefficients
from fusion.cpu_kernels.maths.floats import decompose, exact_product, ordered_sum, polynomial, rounder, with_sign
from fusion.cpu_kernels.vector import Vector

_LN2 = math.log(2)
_ONE_IS_NEGLIGIBLE = 2.0**60  # beside this, in either type; its square is still a float32


def _table_parts(x: Vector) -> tuple[Vector, Vector, Vector]:
    """The mantissa, the exponent, and the index into the tables."""
    # These instructions give 0, infinity and negative numbers parts that join to the right answer.
    mantissa = avx512.mantissa(x)
    index = mantissa.multiply_add(coefficients.LOG_STEPS[x.dtype.itemsize], rounder(x))
    return mantissa, avx512.exponent(x) - avx512.exponent(mantissa), index


def _logarithm(x: Vector, join: Callable[[Vector, Vector], Vector]) -> Vector:
    """Applies `join` to the binary exponent of `x` and the natural logarithm of its mantissa."""
    size = x.dtype.itemsize
    if x.emitter.has_avx512:
        mantissa, exponent, index = _table_parts(x)
        rest = mantissa.multiply_add(avx512.look_up(coefficients.LOG_RECIPROCALS[size], index), -1)
        step = (rest * rest).multiply_add(polynomial(rest, coefficients.LOG_STEP), rest)
        return join(exponent, avx512.look_up(coefficients.LOG_TABLE[size], index) + step)
    mantissa, exponent = decompose(x)
    excess = mantissa - 1
    ratio = excess / (mantissa + 1)
    square = ratio * ratio
    # Twice the ratio is `excess - ratio * excess`, whose leading term is exact.
    result = join(
        exponent, ratio.multiply_add(square.multiply_add(polynomial(square, coefficients.LOG), -excess), excess)
    )
    return (x > 0).select((x < math.inf).select(result, x), x.equals(0).select(x.like(-math.inf), math.nan))


def extended_log(x: Vector) -> tuple[Vector, Vector]:
    """The logarithm of a positive finite float64 as a sum of two, good to about 64 bits."""
    mantissa, exponent = decompose(x)
    excess = mantissa - 1
    divisor, divisor_low = ordered_sum(x.like(2), excess)
    reciprocal = 1 / divisor
    ratio = excess * reciprocal
    back, back_low = exact_product(ratio, divisor)
    ratio_low = ratio.multiply_add(-divisor_low, excess - back - back_low) * reciprocal

    square, square_low = exact_product(ratio, ratio)
    cube, cube_low = exact_product(square, ratio)
    factor_high, factor_low = coefficients.TWO_THIRDS[8]
    factor_rest = square.multiply_add(polynomial(square, coefficients.LOG_EXTENDED), factor_low)
    factor, factor_error = ordered_sum(x.like(factor_high), factor_rest)
    cubic, low = exact_product(cube, factor)
    low = cube.multiply_add(factor_error, square_low.multiply_add(ratio, cube_low).multiply_add(factor, low))
    # The series' derivative, 2 / (1 - square), carries the ratio's low part through.
    low = ratio_low.multiply_add(square.multiply_add(square.multiply_add(2, 2), 2), low)

    ln2_high, ln2_low = coefficients.LN2[8]
    series, series_error = ordered_sum(ratio + ratio, cubic)
    high, high_error = ordered_sum(exponent * ln2_high, series)
    return ordered_sum(high, exponent.multiply_add(ln2_low, low + series_error) + high_error)


def extended_log_32(x: Vector) -> tuple[Vector, Vector, Vector]:
    """The logarithm of a float32 on AVX-512: in one float, and as a sum of two that is good to about 30 bits.

    Only the former is right for 0 and infinity.
    """
    ln2_high, ln2_low = coefficients.LN2[4]
    mantissa, exponent, index = _table_parts(x)
    tables = (coefficients.LOG_RECIPROCALS, coefficients.LOG_TABLE_HIGH, coefficients.LOG_TABLE_LOW)
    reciprocal, entry_high, entry_low = (avx512.look_up(table[4], index) for table in tables)
    near_one, error = exact_product(mantissa, reciprocal)
    rest = near_one - 1
    low = exponent.multiply_add(ln2_low, entry_low) + (-rest).multiply_add(error, error)
    low = (rest * rest).multiply_add(polynomial(rest, coefficients.LOG_FINE_STEP), low)
    high, high_error = ordered_sum(exponent.multiply_add(ln2_high, entry_high), rest)
    return high + low, high, low + high_error


def log(x: Vector) -> Vector:
    return _logarithm(x, lambda exponent, rest: exponent.multiply_add(_LN2, rest))


def log2(x: Vector) -> Vector:
    return _logarithm(x, lambda exponent, rest: rest.multiply_add(1 / _LN2, exponent))


def log10(x: Vector) -> Vector:
    # The largest term is exact and added last, so that powers of ten give whole numbers.
    high, low = coefficients.LOG10_2[x.dtype.itemsize]
    return _logarithm(
        x, lambda exponent, rest: exponent.multiply_add(high, rest.multiply_add(math.log10(math.e), exponent * low))
    )


def log1p(x: Vector) -> Vector:
    total = x + 1
    correction = (x - (total - 1)) / total
    return with_sign(log(total) + correction.is_nan().select(0, correction), x)


def _log1p_or_doubled(near: Vector, x: Vector) -> Vector:
    """`log1p(near)`, or where `x` is huge, `log(2 * x)`."""
    is_huge = x > _ONE_IS_NEGLIGIBLE
    result = log1p(is_huge.select(x, near))
    return is_huge.select(result + _LN2, result)


def arcsinh(x: Vector) -> Vector:
    magnitude, square = abs(x), x * x
    return with_sign(_log1p_or_doubled(magnitude + square / ((square + 1).call("sqrt") + 1), magnitude), x)


def arccosh(x: Vector) -> Vector:
    excess = x - 1
    near = excess + excess.multiply_add(excess, excess + excess).call("sqrt")
    return (x < 1).select(math.nan, _log1p_or_doubled(near, x))


def arctanh(x: Vector) -> Vector:
    magnitude = abs(x)
    doubled = magnitude + magnitude
    result = log1p(doubled.multiply_add(magnitude / (1 - magnitude), doubled)) * 0.5
    return (magnitude > 1).select(math.nan, with_sign(result, x))
