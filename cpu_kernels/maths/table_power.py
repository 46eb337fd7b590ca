"""float32 powers in float32 lanes, from the tables of `log` and `exp` with a second table for what they round away.

The logarithm is carried as a sum of two, good to about 30 bits, since an exponent can magnify its error a hundredfold.
"""

import math
from array import array

from fusion.cpu_kernels.maths import avx512, coefficients
from fusion.cpu_kernels.maths.floats import exact_product, ordered_sum, polynomial, rounder
from fusion.cpu_kernels.vector import Vector

_LN2 = math.log(2)
# Multiples of this add exactly to any binary exponent times the first term of LN2.
_LOG_UNIT = 2.0**-16
_LOGARITHMS = [-math.log(entry) for entry in array("f", coefficients.LOG_RECIPROCALS[4])]
_LOG_HIGH = [round(entry / _LOG_UNIT) * _LOG_UNIT for entry in _LOGARITHMS]
_LOG_LOW = [entry - high for entry, high in zip(_LOGARITHMS, _LOG_HIGH, strict=True)]
_EXP_HIGH = list(array("f", coefficients.EXP_TABLE[4]))
_EXP_LOW = [2 ** (index / len(_EXP_HIGH)) - high for index, high in enumerate(_EXP_HIGH)]
# 11 bits, whose product with a binary exponent in steps of EXP_TABLE is exact.
_LN2_SHORT = round(_LN2 * 2**11) / 2**11
# Between the entries of the tables, Taylor's series are good to 32 and 30 bits.
_LOG_SERIES = {4: (-1 / 2, 1 / 3, -1 / 4, 1 / 5)}
_EXP_SERIES = {4: (1, 1 / 2, 1 / 6)}


def power(base: Vector, exponent: Vector) -> Vector:
    """`exp(exponent * log(base))` for a base that is not negative, also where a factor is infinite."""
    rough, high, low = _logarithm(base)
    table_rounder = rounder(base) / len(_EXP_HIGH)
    index = (exponent * rough).multiply_add(1 / _LN2, table_rounder)
    binary = index - table_rounder
    rest = exponent.multiply_add(low, exponent.multiply_add(high, binary * -_LN2_SHORT))
    # Beside a huge or infinite product `rest` is meaningless. Once it is small, `binary` alone gives the answer.
    rest = avx512.limit_magnitude(binary.multiply_add(_LN2_SHORT - _LN2, rest), 0.125)
    entry = avx512.look_up(_EXP_HIGH, index)
    excess = (entry * rest).multiply_add(polynomial(rest, _EXP_SERIES), avx512.look_up(_EXP_LOW, index))
    return avx512.scale(entry + excess, binary)


def _logarithm(x: Vector) -> tuple[Vector, Vector, Vector]:
    """The logarithm in one float, and as a sum of two. Only the former is right for 0 and infinity."""
    ln2_high, ln2_low = coefficients.LN2[4]
    mantissa = avx512.mantissa(x)
    exponent = avx512.exponent(x) - avx512.exponent(mantissa)
    index = mantissa.multiply_add(coefficients.LOG_STEPS[4], rounder(x))
    near_one, error = exact_product(mantissa, avx512.look_up(coefficients.LOG_RECIPROCALS[4], index))
    rest = near_one - 1
    low = exponent.multiply_add(ln2_low, avx512.look_up(_LOG_LOW, index)) + (-rest).multiply_add(error, error)
    low = (rest * rest).multiply_add(polynomial(rest, _LOG_SERIES), low)
    high, high_error = ordered_sum(exponent.multiply_add(ln2_high, avx512.look_up(_LOG_HIGH, index)), rest)
    return high + low, high, low + high_error
