"""The exponential, and the functions that are a step away from it."""

import math

from fusion.core.dtypes import FLOAT32
from fusion.cpu_kernels.maths import avx512, coefficients
from fusion.cpu_kernels.maths.floats import (
    at_most,
    clamp,
    ordered_sum,
    polynomial,
    power_of_two,
    rounder,
    scale,
    with_sign,
)
from fusion.cpu_kernels.vector import Vector

SATURATED = {4: 110.0, 8: 760.0}  # exp is infinite above this, and 0 below its negative
_ONE_IS_NEGLIGIBLE = 40.0  # beside the exponential of this, in either type
_LN2 = math.log(2)


def _nearest_exponent(x: Vector) -> Vector:
    return x.multiply_add(1 / _LN2, rounder(x)) - rounder(x)


def _reduced(x: Vector, exponent: Vector) -> Vector:
    """`x - exponent * log(2)`."""
    high, low = coefficients.LN2[x.dtype.itemsize]
    return exponent.multiply_add(-low, exponent.multiply_add(-high, x))


def _small_expm1(x: Vector) -> Vector:
    return (x * x).multiply_add(polynomial(x, coefficients.EXPM1), x)


def _split(x: Vector) -> tuple[Vector, Vector]:
    """`exp(x)` as `(1 + excess) * 2 ** exponent`, for `x` within SATURATED."""
    exponent = _nearest_exponent(x)
    return _small_expm1(_reduced(x, exponent)), exponent


def _joined_less_one(excess: Vector, exponent: Vector) -> Vector:
    """expm1 from the parts of `_split`, for an exponent in the normal range."""
    factor = power_of_two(exponent)
    return factor.multiply_add(excess, factor - 1)


def extended_exp(high: Vector, low: Vector) -> tuple[Vector, Vector]:
    """`exp(high + low)` as a mantissa, little worse than correctly rounded, and an exponent for `scale`."""
    ln2_high, ln2_low = coefficients.LN2[high.dtype.itemsize]
    if high.emitter.has_avx512:
        index, exponent = table_index(high)
        return refined_entry(index, _reduced(high, exponent) + low), exponent
    exponent = _nearest_exponent(high)
    rest, rest_error = ordered_sum(exponent.multiply_add(-ln2_high, high), exponent.multiply_add(-ln2_low, low))
    linear, linear_error = ordered_sum(rest.like(1), rest)
    errors = rest_error.multiply_add(linear, linear_error)
    return linear + (rest * rest).multiply_add(polynomial(rest, coefficients.EXPM1), errors), exponent


def _table_rounder(x: Vector) -> float:
    return rounder(x) / len(coefficients.EXP_TABLE[x.dtype.itemsize])


def table_index(x: Vector) -> tuple[Vector, Vector]:
    """The index of the entry of EXP_TABLE that is nearest to `exp(x)`, and the binary exponent that it stands for."""
    index = x.multiply_add(1 / _LN2, _table_rounder(x))
    return index, index - _table_rounder(x)


def refined_entry(index: Vector, rest: Vector) -> Vector:
    """An entry of EXP_TABLE times `exp(rest)`, little worse than correctly rounded."""
    size = rest.dtype.itemsize
    entry, low = (avx512.look_up(table[size], index) for table in (coefficients.EXP_TABLE, coefficients.EXP_TABLE_LOW))
    return entry + (entry * rest).multiply_add(polynomial(rest, coefficients.EXP_FINE_STEP), low)


def _from_table(index: Vector, exponent: Vector, rest: Vector) -> Vector:
    """`2 ** exponent * exp(rest)`, where `index` is the exponent plus `_table_rounder`."""
    # With a huge argument `rest` is meaningless. Once it is small, the exponent alone gives 0, infinity or NaN.
    rest = avx512.limit_magnitude(rest, 0.125)
    entry = avx512.look_up(coefficients.EXP_TABLE[rest.dtype.itemsize], index)
    return avx512.scale((entry * rest).multiply_add(polynomial(rest, coefficients.EXP_STEP), entry), exponent)


def exp(x: Vector) -> Vector:
    if x.emitter.has_avx512:
        index, exponent = table_index(x)
        return _from_table(index, exponent, _reduced(x, exponent))
    excess, exponent = _split(clamp(x, SATURATED[x.dtype.itemsize]))
    return scale(excess + 1, exponent)


def exp2(x: Vector) -> Vector:
    if x.emitter.has_avx512:
        index = x + _table_rounder(x)
        exponent = index - _table_rounder(x)
        return _from_table(index, exponent, (x - exponent) * _LN2)
    x = clamp(x, SATURATED[x.dtype.itemsize] / _LN2)
    exponent = x + rounder(x) - rounder(x)
    return scale(_small_expm1((x - exponent) * _LN2) + 1, exponent)


def expm1(x: Vector) -> Vector:
    excess, exponent = _split(clamp(x, SATURATED[x.dtype.itemsize]))
    far = scale(excess + 1, exponent) - 1
    return with_sign((abs(x) > _ONE_IS_NEGLIGIBLE).select(far, _joined_less_one(excess, exponent)), x)


def expit(x: Vector) -> Vector:
    small = exp(-abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def sinh(x: Vector) -> Vector:
    magnitude = at_most(abs(x), SATURATED[x.dtype.itemsize])
    excess, exponent = _split(magnitude)
    grown = _joined_less_one(excess, exponent)
    near = (grown + grown / (grown + 1)) * 0.5
    return with_sign((magnitude > _ONE_IS_NEGLIGIBLE).select(scale(excess + 1, exponent - 1), near), x)


def cosh(x: Vector) -> Vector:
    excess, exponent = _split(at_most(abs(x), SATURATED[x.dtype.itemsize]))
    half = scale(excess + 1, exponent - 1)
    return half + 0.25 / half


def tanh(x: Vector) -> Vector:
    if x.emitter.has_avx512 and x.dtype == FLOAT32:
        return coefficients.TANH_PIECES_32(x)
    grown = moderate_expm1(at_most(abs(x) * 2, _ONE_IS_NEGLIGIBLE))
    return with_sign(grown / (grown + 2), x)


def moderate_expm1(x: Vector) -> Vector:
    """expm1 where exp is a normal number. The sign of a zero is lost."""
    return _joined_less_one(*_split(x))
