"""Integer primitives with NumPy's meaning. None of them can trap."""

from collections.abc import Callable, Sequence

from fusion.core.dtypes import FLOAT32, FLOAT64, INT32, unsigned_like
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.vector import SCALAR, Vector


def left_shift(x: Vector, count: Vector) -> Vector:
    width = 8 * x.dtype.itemsize
    return (count.view(unsigned_like(x.dtype)) < width).select(x << count, 0)


def right_shift(x: Vector, count: Vector) -> Vector:
    width = 8 * x.dtype.itemsize
    count = count.view(unsigned_like(x.dtype))
    if x.dtype.kind == "i":
        return x >> count.call("umin", width - 1)
    return (count < width).select(x >> count, 0)


def _unsigned_quotient(x: Vector, divisor: Vector) -> Vector:
    """The divisor is not 0. No vector unit divides integers, so this goes through floats."""
    if x.lanes == SCALAR:
        return x.binary("udiv", divisor)
    if x.dtype.itemsize <= 4:
        # With bits to spare, rounding never carries a quotient up to the next whole number.
        wide = FLOAT32 if x.dtype.itemsize <= 2 else FLOAT64
        return cast(cast(x, wide) / cast(divisor, wide), x.dtype)
    if not x.emitter.has_avx512:
        return x.binary("udiv", divisor)
    # The reciprocal is made too small by more than all roundings together, so an estimate is never too large.
    # The first is short by up to 2**15, and the second by at most 1.
    reciprocal = (1 - 2.0**-50) / cast(divisor, FLOAT64)
    first = cast(cast(x, FLOAT64) * reciprocal, x.dtype)
    rest = x - first * divisor
    second = cast(cast(cast(rest, FLOAT64) * reciprocal, INT32), x.dtype)
    return first + second + cast(rest - second * divisor >= divisor, x.dtype)


def _floor_quotient(x: Vector, divisor: Vector) -> Vector:
    """Treats a divisor of 0 as 1."""
    divisor = divisor.equals(0).select(1, divisor)
    if x.dtype.kind == "u":
        return _unsigned_quotient(x, divisor)
    # With a positive divisor, floor(n / d) is ~(~n // d) for a negative n; a negative divisor negates both.
    unsigned = unsigned_like(x.dtype)
    is_negative = (divisor < 0).select(x > 0, x < 0)
    numerator = abs(x) - cast(is_negative, x.dtype)
    quotient = _unsigned_quotient(numerator.view(unsigned), abs(divisor).view(unsigned)).view(x.dtype)
    return is_negative.select(~quotient, quotient)


def floor_divide(x: Vector, divisor: Vector) -> Vector:
    return divisor.equals(0).select(0, _floor_quotient(x, divisor))


def remainder(x: Vector, divisor: Vector) -> Vector:
    return divisor.equals(0).select(0, x - _floor_quotient(x, divisor) * divisor)


def _until_last_is_zero(step: Callable[..., Sequence[Vector]], *start: Vector) -> Sequence[Vector]:
    """Repeats `step` on a state, at least once, until the state's last vector is 0 in every lane."""
    builder = start[0].emitter.builder
    before = builder.block
    body, after = builder.append_basic_block("repeat"), builder.append_basic_block("repeated")
    builder.branch(body)
    builder.position_at_end(body)
    state = [Vector(vector.emitter, builder.phi(vector.value.type), vector.dtype) for vector in start]
    stepped = step(*state)
    for current, first, following in zip(state, start, stepped, strict=True):
        current.value.add_incoming(first.value, before)
        current.value.add_incoming(following.value, builder.block)
    builder.cbranch(stepped[-1].differs(0).any(), body, after)
    builder.position_at_end(after)
    return stepped


def gcd(x: Vector, y: Vector) -> Vector:
    def step(larger: Vector, smaller: Vector) -> Sequence[Vector]:
        return smaller.equals(0).select(larger, smaller), remainder(larger, smaller)

    return _until_last_is_zero(step, x, y)[0]


def power(base: Vector, exponent: Vector) -> Vector:
    def step(product: Vector, square: Vector, bits: Vector) -> Sequence[Vector]:
        return (bits & 1).differs(0).select(product * square, product), square * square, bits >> 1

    return _until_last_is_zero(step, base.like(1), base, exponent.view(unsigned_like(base.dtype)))[0]
