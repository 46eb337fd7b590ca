"""The exact remainder of a float division."""

import math

from fusion.cpu_kernels.maths.floats import exact_product, fraction_bits, with_sign
from fusion.cpu_kernels.maths.library import replace_rare
from fusion.cpu_kernels.maths.rounding import floor
from fusion.cpu_kernels.vector import Vector

_SPLITTABLE = 2.0**60  # within this factor of 1, the parts of a product without FMA neither overflow nor underflow


def fmod(x: Vector, y: Vector) -> Vector:
    dividend, divisor = abs(x), abs(y)
    quotient = floor(dividend / divisor)
    is_rare = quotient >= 2.0 ** fraction_bits(x)
    if x.emitter.has_fma:
        rest = quotient.multiply_add(-divisor, dividend)
        is_rare |= divisor.equals(math.inf)
    else:
        product, product_error = exact_product(quotient, divisor)
        rest = dividend - product - product_error
        is_rare |= (divisor > _SPLITTABLE) | (divisor < 1 / _SPLITTABLE)
    # The division may have rounded up to the next whole number.
    return replace_rare(with_sign((rest < 0).select(rest + divisor, rest), x), is_rare, "fmod", x, y)
