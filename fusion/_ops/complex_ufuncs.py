"""What each ufunc computes on complex numbers, over the primitives on their real and imaginary parts.

Arithmetic follows NumPy's own formulas, and the other functions have the special values of C99's Annex G.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusion._ops.ufuncs import UFUNCS, Definition, equal, isfinite, isinf, isnan, maximum, not_equal
from fusion.core import graph
from fusion.core.dtypes import FLOAT32, INT32
from fusion.core.graph import Node, apply, where
from fusion.core.operations import Op

# NumPy takes a whole exponent below this by multiplications.
MULTIPLIED_POWERS = 100
# Whether NumPy's vector loops round a product and a sum once on this machine. Iterations such as z * z + c magnify
# any difference, so kernels do as it does.
_FUSES = bool(np.square(np.full(64, 1 + 2**-30 + 1j))[0].real != 2**-29)


class Parts(NamedTuple):
    real: Node
    imag: Node

    @property
    def swapped(self) -> "Parts":
        return Parts(self.imag, self.real)

    @property
    def limits(self) -> Any:
        return np.finfo(self.real.dtype)

    def like(self, real: float, imag: float = 0) -> "Parts":
        return Parts(graph.constant(real, self.real.dtype), graph.constant(imag, self.real.dtype))

    def each(self, function: Callable[[Node], Node]) -> "Parts":
        return Parts(function(self.real), function(self.imag))


def on_parts(definition: Callable[..., Parts | Node]) -> Definition:
    def on_numbers(*operands: Node) -> Node:
        outcome = definition(*(Parts(*graph.parts(each)) for each in operands))
        return graph.pair(*outcome) if isinstance(outcome, Parts) else outcome

    return on_numbers


def _choose(condition: Node, chosen: Parts, other: Parts) -> Parts:
    return Parts(where(condition, chosen.real, other.real), where(condition, chosen.imag, other.imag))


def _signed(size: Node | float, sign: Node) -> Node:
    return apply(Op.COPYSIGN, size, sign)


def _is_zero(z: Parts) -> Node:
    return equal(z.real, 0) & equal(z.imag, 0)


def _has_nan(z: Parts) -> Node:
    return isnan(z.real) | isnan(z.imag)


def _has_infinity(z: Parts) -> Node:
    return isinf(z.real) | isinf(z.imag)


def _multiply_add(x: Node, y: Node, addend: Node | float) -> Node:
    return apply(Op.MULTIPLY_ADD, x, y, addend) if _FUSES else x * y + addend


def multiply(a: Parts, b: Parts) -> Parts:
    return Parts(_multiply_add(a.real, b.real, -(a.imag * b.imag)), _multiply_add(a.real, b.imag, a.imag * b.real))


def plain_product(a: Parts, b: Parts) -> Parts:
    """As NumPy multiplies outside its vector loops."""
    return Parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _by_size(z: Parts) -> tuple[Node, Node, Node]:
    """Whether the real part is the larger, and then the larger part and the smaller."""
    is_flat = abs(z.real) >= abs(z.imag)
    return is_flat, *_choose(is_flat, z, z.swapped)


def _into_range(larger: Node) -> Node:
    """A power of two that leaves a divisor, twice it and their reciprocals among the normal numbers."""
    limits, size = np.finfo(larger.dtype), abs(larger)
    ordinary = where(size > float(limits.max) / 16, graph.constant(1 / 16, larger.dtype), 1)
    return where(size < float(limits.smallest_normal), 2.0**60, ordinary)


def divide(a: Parts, b: Parts) -> Parts:
    """Smith's method, with the operands scaled at the ends of the range."""
    is_flat, larger, smaller = _by_size(b)
    scale, is_zero = _into_range(larger), equal(larger, 0) & is_flat
    ratio = smaller / larger
    inverse = apply(Op.DIVIDE, 1, larger * scale + smaller * scale * ratio)
    is_large = maximum(abs(a.real), abs(a.imag)) > float(a.limits.max) / 2
    x, y = a.each(lambda part: where(is_large, part * 0.5, part))
    first, second = _choose(is_flat, Parts(x, y), Parts(y, x))
    across = first * ratio
    quotient = Parts(first + second * ratio, where(is_flat, second - across, across - second))
    undo = where(is_large, scale * 2, scale)
    return _choose(is_zero, a.each(lambda part: part * math.inf), quotient.each(lambda part: part * inverse * undo))


def reciprocal(z: Parts) -> Parts:
    is_flat, larger, smaller = _by_size(z)
    scale, ratio = _into_range(larger), smaller / larger
    divisor = larger * scale + smaller * scale * ratio
    return Parts(where(is_flat, 1, ratio) / divisor * scale, -where(is_flat, ratio, 1) / divisor * scale)


def _larger_and_ratio(z: Parts) -> tuple[Node, Node]:
    """The size of the larger part, and that of the smaller over it. An infinity outweighs a NaN."""
    _, larger, smaller = _by_size(z.each(abs))
    is_infinite = _has_infinity(z)
    return where(is_infinite, math.inf, larger), where(is_infinite | equal(smaller, 0), 0, smaller / larger)


def absolute(z: Parts) -> Node:
    larger, ratio = _larger_and_ratio(z)
    return apply(Op.SQRT, _multiply_add(ratio, ratio, 1)) * larger


def sign(z: Parts) -> Parts:
    scale = _into_range(_by_size(z)[1])
    scaled = z.each(lambda part: part * scale)
    size = apply(Op.HYPOT, *scaled)
    on_axis = z.each(lambda part: where(isinf(part), _signed(1, part), 0))
    at_infinity = _choose(isinf(z.real) & isinf(z.imag), z.like(math.nan, math.nan), on_axis)
    finite = _choose(_is_zero(z), z.like(0), scaled.each(lambda part: part / size))
    return _choose(_has_infinity(z), at_infinity, finite)


def _reduced(x: Node) -> tuple[Node, Callable[[Node], Node]]:
    """`x` less so much that its exponential is finite, and what multiplies a value by the exponential of that.

    Twice the step is enough for any result that a sine leaves finite. What is left is so large that cosh is exp / 2.
    """
    step, least = (60, 20) if x.dtype == FLOAT32 else (600, 100)
    first, second = x > step + least, x > 2 * step + least
    factors = [where(is_taken, graph.constant(math.exp(step), x.dtype), 1) for is_taken in (first, second)]
    rest = where(second, x - 2 * step, where(first, x - step, x))
    return rest, lambda value: value * factors[0] * factors[1]


def exp(z: Parts) -> Parts:
    x, y = z
    rest, grown = _reduced(x)
    size = apply(Op.EXP, rest)
    real, imag = (grown(apply(wave, y) * size) for wave in (Op.COS, Op.SIN))
    is_lost = isinf(x) & ~isfinite(y)
    return Parts(where(is_lost, size, real), where(equal(y, 0) | (is_lost & (x < 0)), _signed(0, y), imag))


def expm1(z: Parts) -> Parts:
    x, y = z
    rest, grown = _reduced(x)
    half = apply(Op.SIN, y * 0.5)
    real = grown(apply(Op.EXPM1, rest) * apply(Op.COS, y)) - half * half * 2
    imag = grown(apply(Op.EXP, rest) * apply(Op.SIN, y))
    return Parts(real, where(equal(y, 0) & isfinite(x), y, imag))


def _log_of_size(z: Parts) -> Node:
    larger, ratio = _larger_and_ratio(z)
    return apply(Op.LOG, larger) + apply(Op.LOG1P, ratio * ratio) * 0.5


def log(z: Parts) -> Parts:
    return Parts(_log_of_size(z), apply(Op.ARCTAN2, z.imag, z.real))


def sqrt(z: Parts) -> Parts:
    x, y = z
    scale = _into_range(_by_size(z)[1])
    size = abs(x) * scale + apply(Op.HYPOT, x * scale, y * scale)
    larger = apply(Op.SQRT, size * 0.5) * where(scale > 1, 2.0**-30, where(scale < 1, 4, scale))
    smaller = where(isinf(y), math.inf, where(equal(larger, 0), 0, abs(y) / (larger * 2)))
    larger = where(isinf(y), math.inf, larger)
    real, imag = _choose(x < 0, Parts(smaller, larger), Parts(larger, smaller))
    return Parts(real, _signed(imag, y))


def _hyperbolic(z: Parts, first: Op, second: Op) -> Parts:
    """`first(x) cos(y) + i second(x) sin(y)`. A factor of 0 outweighs an infinity or a NaN."""
    x, y = z
    rest, grown = _reduced(abs(x))
    rest = _signed(rest, x)
    real, imag = (grown(apply(op, rest) * apply(wave, y)) for op, wave in ((first, Op.COS), (second, Op.SIN)))
    real = where(isinf(x) & ~isfinite(y), math.inf, real)
    is_flat = equal(x, 0) & ~isfinite(y)
    if first == Op.SINH:
        return Parts(where(is_flat, x, real), where(equal(y, 0), y, imag))
    return Parts(real, where(is_flat, 0, where(equal(y, 0), y * _signed(1, x), imag)))


def sinh(z: Parts) -> Parts:
    return _hyperbolic(z, Op.SINH, Op.COSH)


def cosh(z: Parts) -> Parts:
    return _hyperbolic(z, Op.COSH, Op.SINH)


def tanh(z: Parts) -> Parts:
    """Kahan's formula."""
    x, y = z
    tangent, sine = apply(Op.TAN, y), apply(Op.SINH, x)
    secant_squared = tangent * tangent + 1
    divisor = secant_squared * sine * sine + 1
    near = Parts(secant_squared * apply(Op.SQRT, sine * sine + 1) * sine / divisor, tangent / divisor)
    decay = apply(Op.EXP, -abs(x))
    far = Parts(_signed(1, x), tangent / secant_squared * 4 * decay * decay)
    real, imag = _choose(abs(x) > (11 if x.dtype == FLOAT32 else 22), far, near)
    is_lost = ~isfinite(y)
    real = where(equal(x, 0), x, where(is_lost & isfinite(x), math.nan, real))
    return Parts(real, where(equal(y, 0) | (is_lost & isinf(x)), _signed(0, y), imag))


def _is_far(z: Parts) -> Node:
    """Whether 1 is lost beside it."""
    far = 1 / float(z.limits.eps)
    return (abs(z.real) > far) | (abs(z.imag) > far)


def _arc(z: Parts) -> tuple[Node, Node]:
    """By Kahan's formulas, the real part of `sqrt(1 - z * z)` and the size of the imaginary part of `arcsin(z)`."""
    x, y = z.each(abs)
    below, above = sqrt(Parts(-x + 1, y)), sqrt(Parts(x + 1, y))
    side = below.real * above.real + below.imag * above.imag
    height = apply(Op.ARCSINH, below.real * above.imag + below.imag * above.real)
    is_far = _is_far(z)
    return where(equal(x, 0), 1, where(is_far, y, side)), where(is_far, _log_of_size(z) + math.log(2), height)


def arcsin(z: Parts) -> Parts:
    side, height = _arc(z)
    return Parts(apply(Op.ARCTAN2, z.real, side), _signed(height, z.imag))


def arccos(z: Parts) -> Parts:
    side, height = _arc(z)
    return Parts(apply(Op.ARCTAN2, side, z.real), -_signed(height, z.imag))


def arccosh(z: Parts) -> Parts:
    side, height = _arc(z)
    return Parts(height, _signed(apply(Op.ARCTAN2, side, z.real), z.imag))


def arctanh(z: Parts) -> Parts:
    x, y = z.each(abs)
    gap = -x + 1
    real = apply(Op.LOG1P, x * 4 / (gap * gap + y * y)) * 0.25
    at_pole = equal(x, 1) & (y < float(z.limits.eps))  # where y * y may underflow
    real = where(at_pole, (apply(Op.LOG, y) - math.log(2)) * -0.5, real)
    imag = apply(Op.ARCTAN2, y * 2, gap * (x + 1) - y * y) * 0.5
    far = Parts(where(_has_infinity(z), 0, reciprocal(Parts(x, y)).real), where(isnan(y), y, math.pi / 2))
    real, imag = _choose(_is_far(z) & (_has_infinity(z) | ~_has_nan(z)), far, Parts(real, imag))
    return Parts(_signed(where(equal(x, 0), 0, real), z.real), _signed(imag, z.imag))


def _turned(function: Callable[[Parts], Parts]) -> Callable[[Parts], Parts]:
    """`-i f(i z)`, for an odd function that is real on the real axis."""
    return lambda z: function(z.swapped).swapped


def _at_zero(base: Parts, exponent: Parts, value: Parts) -> Parts:
    of_zero = _choose(exponent.real > 0, base.like(0), base.like(math.nan, math.nan))
    return _choose(_is_zero(base), of_zero, value)


def by_squaring(z: Parts, exponent: int) -> Parts:
    value, square = z.like(1), z
    for bit in range(exponent.bit_length()):
        value = plain_product(value, square) if exponent >> bit & 1 else value
        square = plain_product(square, square)
    return value


def whole_power(z: Parts, exponent: int) -> Parts:
    """By NumPy's multiplications, in its order."""
    if exponent == 0:
        return z.like(1)
    if exponent in (1, 2, 3):
        value = functools.reduce(lambda power, _: plain_product(z, power), range(1, exponent), z)
        return _at_zero(z, z.like(exponent), value)
    value = by_squaring(z, abs(exponent))
    return _at_zero(z, z.like(exponent), value if exponent > 0 else divide(z.like(1), value))


def _keeping_infinities(a: Parts, b: Parts) -> Parts:
    """C's product, in which an infinite factor outweighs a NaN."""

    def direction(z: Parts) -> Parts:
        units = z.each(lambda part: _signed(graph.cast(isinf(part), part.dtype), part))
        return _choose(_has_infinity(z), units, z.each(lambda part: where(isnan(part), 0, part)))

    value = plain_product(a, b)
    is_lost = isnan(value.real) & isnan(value.imag) & (_has_infinity(a) | _has_infinity(b))
    return _choose(is_lost, plain_product(direction(a), direction(b)).each(lambda part: part * math.inf), value)


def power_by_logarithm(z: Parts, exponent: Parts) -> Parts:
    return _at_zero(z, exponent, exp(_keeping_infinities(exponent, log(z))))


def power(z: Parts, exponent: Parts) -> Parts:
    """As `whole_power` where the exponent turns out to be one for it."""
    n = exponent.real
    is_whole = equal(exponent.imag, 0) & equal(apply(Op.RINT, n), n) & (abs(n) < MULTIPLIED_POWERS)
    bits = graph.cast(where(is_whole, abs(n), 0), INT32)
    value, square = z.like(1), z
    for bit in range(MULTIPLIED_POWERS.bit_length()):
        value = _choose(not_equal(bits & (1 << bit), 0), plain_product(value, square), value)
        square = plain_product(square, square)
    value = _at_zero(z, exponent, _choose(n < 0, divide(z.like(1), value), value))
    for small in range(4):
        value = _choose(equal(n, small), whole_power(z, small), value)
    return _choose(is_whole, value, power_by_logarithm(z, exponent))


def _ordered(op: Op) -> Callable[[Parts, Parts], Node]:
    """By the real parts, and then by the imaginary ones."""

    def compare(a: Parts, b: Parts) -> Node:
        by_real = (a.real < b.real) & ~(isnan(a.imag) | isnan(b.imag))
        return by_real | (equal(a.real, b.real) & apply(op, a.imag, b.imag))

    return compare


_less, _less_equal = _ordered(Op.LESS), _ordered(Op.LESS_EQUAL)

_ON_PARTS: dict[str, Callable[..., Parts | Node]] = {
    "add": lambda a, b: Parts(*map(operator.add, a, b)),
    "subtract": lambda a, b: Parts(*map(operator.sub, a, b)),
    "multiply": multiply,
    "divide": divide,
    "negative": lambda z: z.each(operator.neg),
    "conjugate": lambda z: Parts(z.real, -z.imag),
    "square": lambda z: multiply(z, z),
    "reciprocal": reciprocal,
    "absolute": absolute,
    "sign": sign,
    "rint": lambda z: z.each(UFUNCS["rint"]),
    "sqrt": sqrt,
    "power": power,
    "float_power": power,
    "exp": exp,
    "exp2": lambda z: exp(z.each(lambda part: part * math.log(2))),
    "expm1": expm1,
    "log": log,
    "log2": lambda z: log(z).each(lambda part: part * math.log2(math.e)),
    "log10": lambda z: log(z).each(lambda part: part * math.log10(math.e)),
    "log1p": lambda z: log(Parts(z.real + 1, z.imag)),
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "sin": _turned(sinh),
    "cos": lambda z: cosh(Parts(-z.imag, z.real)),
    "tan": _turned(tanh),
    "arcsin": arcsin,
    "arccos": arccos,
    "arctan": _turned(arctanh),
    "arcsinh": _turned(arcsin),
    "arccosh": arccosh,
    "arctanh": arctanh,
    "equal": lambda a, b: equal(a.real, b.real) & equal(a.imag, b.imag),
    "not_equal": lambda a, b: not_equal(a.real, b.real) | not_equal(a.imag, b.imag),
    "less": _less,
    "less_equal": _less_equal,
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: _less_equal(b, a),
    "minimum": lambda a, b: _choose(_has_nan(a) | _less_equal(a, b), a, b),
    "maximum": lambda a, b: _choose(_has_nan(a) | _less_equal(b, a), a, b),
    "fmin": lambda a, b: _choose(_has_nan(b) | _less_equal(a, b), a, b),
    "fmax": lambda a, b: _choose(_has_nan(b) | _less_equal(b, a), a, b),
    "isnan": _has_nan,
    "isinf": _has_infinity,
    "isfinite": lambda z: isfinite(z.real) & isfinite(z.imag),
}

COMPLEX_UFUNCS: dict[str, Definition] = {
    **{name: on_parts(definition) for name, definition in _ON_PARTS.items()},
    **{name: UFUNCS[name] for name in ("positive", "logical_and", "logical_or", "logical_xor", "logical_not")},
}
