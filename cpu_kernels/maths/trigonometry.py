"""The circular functions and their inverses."""

import math

from fusion.core.dtypes import FLOAT64
from fusion.cpu_kernels.maths import coefficients
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.maths.floats import clamp, odd_polynomial, rounder, with_sign
from fusion.cpu_kernels.maths.library import replace_rare
from fusion.cpu_kernels.vector import Vector


def _reduction_limit(x: Vector) -> float:
    """Up to here the terms of pi leave even the smallest remainder accurate."""
    if x.dtype == FLOAT64:
        return 2.0**40 if x.emitter.has_fma else 2.0**21
    return 2.0**17


def _reduced(x: Vector, multiple: Vector, unit: float = 1) -> Vector:
    """`x - multiple * unit * pi`."""
    if x.emitter.has_fma:
        rest, terms = x, coefficients.PI[x.dtype.itemsize]
    else:
        rest, multiple, terms = cast(x, FLOAT64), cast(multiple, FLOAT64), coefficients.PI_SHORT
    for term in terms:
        rest = multiple.multiply_add(-unit * term, rest)
    return cast(rest, x.dtype)


def _finished(result: Vector, name: str, x: Vector) -> Vector:
    return replace_rare(result, abs(x) > _reduction_limit(x), name, x)


def _signed_sine(angle: Vector, turns: Vector) -> Vector:
    """The sine of an angle within a quarter turn, negated where the lowest bit of `turns` is set."""
    angle = (angle.bits ^ (turns.bits << (8 * angle.dtype.itemsize - 1))).view(angle.dtype)
    # Rounding can carry the polynomial just past 1, which would make `arcsin(sin(x))` NaN.
    return clamp(odd_polynomial(angle, angle * angle, coefficients.SIN), 1)


def sin(x: Vector) -> Vector:
    turns = x.multiply_add(1 / math.pi, rounder(x))
    return _finished(_signed_sine(_reduced(x, turns - rounder(x)), turns), "sin", x)


def cos(x: Vector) -> Vector:
    magnitude = abs(x)
    turns = magnitude.multiply_add(1 / math.pi, 0.5) + rounder(x)
    return _finished(_signed_sine(_reduced(magnitude, turns - rounder(x) - 0.5), turns), "cos", x)


def tan(x: Vector) -> Vector:
    quarters = x.multiply_add(2 / math.pi, rounder(x))
    angle = _reduced(x, quarters - rounder(x), 0.5)
    tangent = odd_polynomial(angle, angle * angle, coefficients.TAN)
    return _finished((quarters.bits & 1).equals(0).select(tangent, -1 / tangent), "tan", x)


def _folded_arcsin(magnitude: Vector) -> tuple[Vector, Vector]:
    """Where the magnitude is above 1/2; there, half its arccosine, and elsewhere its arcsine."""
    is_large = magnitude > 0.5
    square = is_large.select(magnitude.multiply_add(-0.5, 0.5), magnitude * magnitude)
    return is_large, odd_polynomial(is_large.select(square.call("sqrt"), magnitude), square, coefficients.ARCSIN)


def arcsin(x: Vector) -> Vector:
    is_large, angle = _folded_arcsin(abs(x))
    return with_sign(is_large.select(angle.multiply_add(-2, math.pi / 2), angle), x)


def arccos(x: Vector) -> Vector:
    is_large, angle = _folded_arcsin(abs(x))
    doubled = angle + angle
    return is_large.select((x < 0).select(math.pi - doubled, doubled), math.pi / 2 - with_sign(angle, x))


def _quadrant_angle(ratio: Vector, is_steep: Vector) -> Vector:
    """The arctangent of a ratio in [0, 1], or where `is_steep`, of its reciprocal."""
    angle = ratio.equals(1).select(math.pi / 4, odd_polynomial(ratio, ratio * ratio, coefficients.ARCTAN))
    return is_steep.select(math.pi / 2 - angle, angle)


def arctan(x: Vector) -> Vector:
    magnitude = abs(x)
    is_steep = magnitude > 1
    return with_sign(_quadrant_angle(is_steep.select(1 / magnitude, magnitude), is_steep), x)


def arctan2(y: Vector, x: Vector) -> Vector:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = is_steep.select(run, rise) / is_steep.select(rise, run)
    # Two zeros and two infinities have an angle too.
    ratio = rise.equals(run).select(cast(run > 0, x.dtype), ratio)
    angle = _quadrant_angle(ratio, is_steep)
    return with_sign((x.bits < 0).select(math.pi - angle, angle), y)
