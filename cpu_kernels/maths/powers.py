"""Powers and roots."""

import math

from fusion.core.dtypes import FLOAT32, FLOAT64
from fusion.core.operations import MOST_MULTIPLIED
from fusion.cpu_kernels.maths import avx512, coefficients, integers
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.maths.exponential import SATURATED, exp, extended_exp, refined_entry, table_index
from fusion.cpu_kernels.maths.floats import (
    clamp,
    decompose,
    exact_product,
    ordered_sum,
    polynomial,
    power_of_two,
    rounder,
    scale,
    with_sign,
)
from fusion.cpu_kernels.maths.logarithm import extended_log, extended_log_32, log
from fusion.cpu_kernels.maths.rounding import rint
from fusion.cpu_kernels.vector import Vector

_HUGE_EXPONENT = 2.0**70  # any base but 1 overflows or underflows
_LN2 = math.log(2)
_LN2_SHORT = round(_LN2 * 2**11) / 2**11  # its product with an exponent from `table_index` is exact in float32


def _is_positive_and_finite(x: Vector) -> Vector:
    return (x > 0) & (x < math.inf)


def _power_from_tables(base: Vector, exponent: Vector) -> Vector:
    """In float32 lanes throughout, which is nearly three times as fast as going through float64."""
    rough, high, low = extended_log_32(base)
    index, binary = table_index(exponent * rough)
    rest = exponent.multiply_add(low, exponent.multiply_add(high, binary * -_LN2_SHORT))
    # Beside a huge or infinite product `rest` is meaningless. Once it is small, `binary` alone gives the answer.
    rest = avx512.limit_magnitude(binary.multiply_add(_LN2_SHORT - _LN2, rest), 0.125)
    return scale(refined_entry(index, rest), binary)


def _magnitude_power(base: Vector, exponent: Vector) -> Vector:
    """`exp(exponent * log(base))` for a base that is not negative. The product needs more bits than the result."""
    if base.dtype == FLOAT32 and base.emitter.has_avx512:
        return _power_from_tables(base, exponent)
    if base.dtype == FLOAT32:
        return cast(exp(cast(exponent, FLOAT64) * log(cast(base, FLOAT64))), FLOAT32)
    exponent = clamp(exponent, _HUGE_EXPONENT)
    logarithm, logarithm_low = extended_log(base)
    high, low = exact_product(exponent, logarithm)
    low = exponent.multiply_add(logarithm_low, low)
    # The logarithms of 0, infinity and NaN have the sign of `base - 1`.
    high = _is_positive_and_finite(base).select(high, exponent * ((base - 1) * math.inf))
    limit = SATURATED[base.dtype.itemsize]
    return scale(*extended_exp(clamp(high, limit), (abs(high) < limit).select(low, 0)))


def power(base: Vector, exponent: Vector) -> Vector:
    if base.dtype.kind != "f":
        return integers.power(base, exponent)
    result = _magnitude_power(abs(base), exponent)
    is_special = (base.bits < 0) | result.is_nan()
    return base.emitter.branch(is_special.any(), lambda: _with_special_cases(result, base, exponent), lambda: result)


def constant_power(base: Vector, exponent: float) -> Vector:
    """By products in twice the precision, for a small exponent that is whole or half of a whole number."""
    whole, half = divmod(abs(exponent), 1)
    if half not in (0, 0.5) or not 0 < abs(exponent) <= MOST_MULTIPLIED:
        return power(base, base.like(exponent))
    magnitude = _by_products(base, int(whole)) if whole else base.like(1)
    magnitude = magnitude * base.call("sqrt") if half else magnitude
    quick = 1 / magnitude if exponent < 0 else magnitude
    limit = 2.0 ** (100 if base.dtype == FLOAT32 else 900)  # within which the errors of the products are exact
    is_right = (abs(magnitude) < limit) & ((abs(magnitude) > 1 / limit) | base.bits.equals(0))

    def with_others() -> Vector:
        return is_right.select(quick, power(base, base.like(exponent)))

    return base.emitter.branch((~is_right).any(), with_others, lambda: quick)


def _by_products(x: Vector, count: int) -> Vector:
    if count <= 2:
        return x * x if count == 2 else x
    high, low = x, None
    for bit in bin(count)[3:]:
        square, error = exact_product(high, high)
        high, low = square, error if low is None else low.multiply_add(high + high, error)
        if bit == "1":
            high, error = exact_product(high, x)
            low = low.multiply_add(x, error)
    assert low is not None
    return high + low


def _with_special_cases(result: Vector, base: Vector, exponent: Vector) -> Vector:
    """The power, given that of the magnitude. Only a negative base or a NaN changes anything."""
    is_whole = rint(exponent).equals(exponent)
    half = exponent * 0.5
    result = (abs(base).equals(1) & is_whole).select(1, result)
    result = (is_whole & rint(half).differs(half)).select(with_sign(result, base), result)
    result = (_is_positive_and_finite(-base) & ~is_whole).select(math.nan, result)
    return (base.equals(1) | exponent.equals(0)).select(1, result)


def cbrt(x: Vector) -> Vector:
    magnitude = abs(x)
    mantissa, exponent = decompose(magnitude)
    third = exponent.multiply_add(1 / 3, rounder(x)) - rounder(x)
    reduced = mantissa * power_of_two(third.multiply_add(-3, exponent))
    root = polynomial(reduced, coefficients.CBRT)
    # One step of Halley's method triples the good bits. Its residual is exact, so cubes give whole numbers.
    square, square_low = exact_product(root, root)
    cube, cube_low = exact_product(square, root)
    residual = cube - reduced + square_low.multiply_add(root, cube_low)
    root = root - root * residual / cube.multiply_add(2, reduced)
    return _is_positive_and_finite(magnitude).select(with_sign(root * power_of_two(third), x), x)


def hypot(x: Vector, y: Vector) -> Vector:
    x, y = abs(x), abs(y)
    # Scaling by a power of two keeps the larger square from overflowing or losing bits.
    threshold, factor = (2.0**50, 2.0**90) if x.dtype == FLOAT32 else (2.0**450, 2.0**700)
    larger = (x > y).select(x, y)
    is_large, is_small = larger > threshold, larger < 1 / threshold
    inward = is_large.select(1 / factor, is_small.select(factor, x.like(1)))
    outward = is_large.select(factor, is_small.select(1 / factor, x.like(1)))
    across, up = larger * inward, (x > y).select(y, x) * inward
    # The root of a square that is rounded only once is exact, so whole triangles have whole sides.
    (first, first_low), (second, second_low) = exact_product(across, across), exact_product(up, up)
    square, square_low = ordered_sum(first, second)
    length = (square + (square_low + (first_low + second_low))).call("sqrt") * outward
    return (x.equals(math.inf) | y.equals(math.inf)).select(math.inf, length)
