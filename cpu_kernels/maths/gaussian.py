"""The error function, its complement, and the normal distribution's cumulative function."""

from fusion.core.dtypes import FLOAT32
from fusion.cpu_kernels.maths import coefficients
from fusion.cpu_kernels.maths.exponential import extended_exp, moderate_expm1
from fusion.cpu_kernels.maths.floats import (
    BySize,
    at_most,
    exact_product,
    polynomial,
    rough_reciprocal,
    scale,
    with_sign,
)
from fusion.cpu_kernels.vector import Vector

# The tails round to 0 from here on.
_ERFC_LIMIT = {4: 10.5, 8: 27.5}
_NDTR_LIMIT = {4: 14.5, 8: 39.0}
_ERF_IS_ONE = {4: 3.92, 8: 5.922}


def erf(x: Vector) -> Vector:
    return (abs(x) >= _ERF_IS_ONE[x.dtype.itemsize]).select(with_sign(x.like(1), x), _fitted_erf(x))


def _fitted_erf(x: Vector) -> Vector:
    if x.emitter.has_avx512:
        return coefficients.ERF_PIECES_32(x) if x.dtype == FLOAT32 else coefficients.ERF_PIECES_64(x)
    magnitude = at_most(abs(x), coefficients.ERF_LIMIT[x.dtype.itemsize])
    return with_sign(moderate_expm1(-magnitude.multiply_add(polynomial(magnitude, coefficients.ERF), magnitude)), x)


def _tail(x: Vector, decay: float, slope: float, fitted: BySize) -> tuple[Vector, Vector]:
    """`exp(-decay * x**2) / (1 + slope * x)` times a fitted factor near 1, as a mantissa and an exponent."""
    mantissa, exponent = extended_exp(*exact_product(x * -decay, x))
    fraction = x / (x + coefficients.TAIL_PIVOT)
    divisor = x * slope + 1
    divisor_error = (x * slope - (divisor - 1)) * rough_reciprocal(divisor)
    excess = fraction.multiply_add(polynomial(fraction.multiply_add(2, -1), fitted), -divisor_error)
    quotient = mantissa / divisor
    return quotient.multiply_add(excess, quotient), exponent


def erfc(x: Vector) -> Vector:
    tail = scale(*_tail(at_most(abs(x), _ERFC_LIMIT[x.dtype.itemsize]), 1, 2, coefficients.ERFC))
    return (x < 0).select(2 - tail, tail)


def ndtr(x: Vector) -> Vector:
    mantissa, exponent = _tail(at_most(abs(x), _NDTR_LIMIT[x.dtype.itemsize]), 0.5, 1, coefficients.NDTR)
    tail = scale(mantissa, exponent - 1)
    return (x > 0).select(1 - tail, tail)


def gelu(x: Vector) -> Vector:
    """A negative `x` is multiplied in before the tail is scaled, which may make it subnormal."""
    size = at_most(abs(x), _NDTR_LIMIT[x.dtype.itemsize])
    mantissa, exponent = _tail(size, 0.5, 1, coefficients.NDTR)
    tail = scale(mantissa * (x > 0).select(1, with_sign(size, x)), exponent - 1)
    return (x > 0).select(x * (1 - tail), tail)
