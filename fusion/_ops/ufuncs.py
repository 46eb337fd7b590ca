"""What each elementwise ufunc computes, on nodes that already have the dtypes of the loop that NumPy would choose."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, INT32, UINT8, DType, signed_like, unsigned_like
from fusion.core.graph import Node, apply, bitcast, cast, constant, guard, where
from fusion.core.operations import PRIMITIVES, Op

Definition = Callable[..., Any]


def primitive(op: Op, for_bool: Op | None = None) -> Definition:
    return lambda *x: apply(for_bool if for_bool and x[0].dtype == BOOL else op, *x)


def in_float32(definition: Definition, narrow: DType = FLOAT16) -> Definition:
    """Compute a narrow float in float32, and round once."""

    @functools.wraps(definition)
    def widened(*operands: Node) -> Any:
        if operands[0].dtype != narrow:
            return definition(*operands)
        outcome = definition(*(cast(x, FLOAT32) if x.dtype == narrow else x for x in operands))
        narrowed = tuple(cast(x, narrow) if x.dtype == FLOAT32 else x for x in _as_tuple(outcome))
        return narrowed if isinstance(outcome, tuple) else narrowed[0]

    return widened


def _as_tuple(outcome: Any) -> tuple[Node, ...]:
    return outcome if isinstance(outcome, tuple) else (outcome,)


def _floats_only(op: Op) -> Definition:
    return lambda x: apply(op, x) if x.dtype.kind == "f" else x


def compare(op: Op, x: Node, y: Node | float) -> Node:
    if isinstance(y, Node) and x.dtype != y.dtype:  # int64 with uint64, which no one dtype holds
        signed = x if x.dtype.kind == "i" else y
        if_negative = op == Op.NOT_EQUAL or (op != Op.EQUAL and signed is x)
        as_unsigned = (bitcast(each, unsigned_like(each.dtype)) for each in (x, y))
        return where(signed < 0, if_negative, apply(op, *as_unsigned))
    if x.dtype == BOOL:
        return apply(op, cast(x, UINT8), cast(y, UINT8) if isinstance(y, Node) else y)
    return apply(op, x, y)


equal = functools.partial(compare, Op.EQUAL)
not_equal = functools.partial(compare, Op.NOT_EQUAL)
minimum = primitive(Op.MINIMUM, Op.BITWISE_AND)
maximum = primitive(Op.MAXIMUM, Op.BITWISE_OR)


def isnan(x: Node) -> Node:
    return not_equal(x, x) if x.dtype.kind == "f" else constant(False, BOOL)


def isinf(x: Node) -> Node:
    return equal(abs(x), math.inf) if x.dtype.kind == "f" else constant(False, BOOL)


def isfinite(x: Node) -> Node:
    return abs(x) < math.inf if x.dtype.kind == "f" else constant(True, BOOL)


def signbit(x: Node) -> Node:
    return bitcast(x, signed_like(x.dtype)) < 0


def sign(x: Node) -> Node:
    if x.dtype.kind == "u":
        return minimum(x, 1)  # type: ignore[no-any-return]
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


@in_float32
def floor_divide_and_remainder(x: Node, y: Node) -> tuple[Node, Node]:
    if x.dtype.kind != "f":
        return apply(Op.FLOOR_DIVIDE, x, y), apply(Op.REMAINDER, x, y)
    rest = apply(Op.FMOD, x, y)
    wrong_sign = not_equal(rest, 0) & ((y < 0) ^ (rest < 0))
    remainder = where(wrong_sign, rest + y, where(equal(rest, 0), apply(Op.COPYSIGN, 0, y), rest))
    # (x - rest) / y is a whole number but for its rounding, which is undone by taking the nearest.
    near = (x - rest) / y
    near = where(wrong_sign, near - 1, near)
    below = apply(Op.FLOOR, near)
    quotient = where(equal(near, 0), apply(Op.COPYSIGN, 0, x / y), where(near - below > 0.5, below + 1, below))
    return where(equal(y, 0), x / y, quotient), remainder


def fmod(x: Node, y: Node) -> Node:
    if x.dtype.kind == "f":
        return apply(Op.FMOD, x, y)
    floored = apply(Op.REMAINDER, x, y)
    return floored if x.dtype.kind == "u" else where(not_equal(floored, 0) & ((x ^ y) < 0), floored - y, floored)


def reciprocal(x: Node) -> Node:
    if x.dtype.kind == "f":
        return apply(Op.DIVIDE, 1, x)
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros((), x.dtype))  # infinity as an integer, which depends on the machine
    return where(equal(x, 0), constant(of_zero, x.dtype), where(equal(abs(x), 1), x, 0))


def power(x: Node, y: Node) -> Node:
    if x.dtype.kind != "i" or (y.op == Op.SCALAR and np.frombuffer(bytes(y.attribute), y.dtype)[0] >= 0):
        return apply(Op.POWER, x, y)
    value = apply(Op.POWER, x, maximum(y, 0))  # NumPy may fill a table of this over every exponent
    return guard(value, minimum(y, 0), ValueError, "Integers to negative integer powers are not allowed.")


def _magnitude(x: Node) -> Node:
    return bitcast(abs(x), unsigned_like(x.dtype))


def lcm(x: Node, y: Node) -> Node:
    a, b = _magnitude(x), _magnitude(y)
    return bitcast(apply(Op.FLOOR_DIVIDE, a, apply(Op.GCD, a, b)) * b, x.dtype)


def _angle(to_radians: bool) -> Definition:
    def convert(x: Node) -> Node:
        pi, half_turn = x.dtype.type(math.pi), x.dtype.type(180)
        return x * constant(pi / half_turn if to_radians else half_turn / pi, x.dtype)

    return in_float32(convert)


def _log_add_exp(exponential: Op, scale: float, of_two: float) -> Definition:
    def add(x: Node, y: Node) -> Node:
        correction = apply(Op.LOG1P, apply(exponential, -abs(x - y)))
        return where(equal(x, y), x + of_two, maximum(x, y) + (correction if scale == 1 else correction * scale))

    return in_float32(add)


def _power_of_two(exponent: Node, dtype: DType) -> Node:
    limits = np.finfo(dtype)
    return bitcast((cast(exponent, signed_like(dtype)) + (limits.maxexp - 1)) << limits.nmant, dtype)


@in_float32
def ldexp(x: Node, exponent: Node) -> Node:
    limits = np.finfo(x.dtype)
    highest, lowest = limits.maxexp - 1, limits.minexp
    # Steps down stop short of the subnormals, so that only the last multiplication rounds.
    down = lowest + limits.nmant + 1
    left = cast(minimum(maximum(exponent, 2 * down + lowest), 3 * highest), INT32)
    for _ in range(2):
        step = where(left > highest, constant(highest, INT32), where(left < lowest, constant(down, INT32), 0))
        x, left = x * _power_of_two(step, x.dtype), left - step
    return x * _power_of_two(left, x.dtype)


@in_float32
def frexp(x: Node) -> tuple[Node, Node]:
    limits = np.finfo(x.dtype)
    subnormal = abs(x) < float(limits.smallest_normal)
    bits = bitcast(where(subnormal, x * 2.0**64, x), signed_like(x.dtype))
    field, half = (2 * limits.maxexp - 1) << limits.nmant, limits.maxexp - 2
    exponent = cast((bits & field) >> limits.nmant, INT32) - where(subnormal, constant(half + 64, INT32), half)
    ordinary = isfinite(x) & not_equal(x, 0)
    return where(ordinary, bitcast((bits & ~field) | (half << limits.nmant), x.dtype), x), where(ordinary, exponent, 0)


@in_float32
def modf(x: Node) -> tuple[Node, Node]:
    whole = apply(Op.TRUNC, x)
    return apply(Op.COPYSIGN, where(isinf(x), 0, x - whole), x), whole


def _step(x: Node, outwards: Node) -> Node:
    bits = bitcast(x, signed_like(x.dtype))
    return bitcast(where(outwards, bits + 1, bits - 1), x.dtype)


def nextafter(x: Node, y: Node) -> Node:
    from_zero = apply(Op.COPYSIGN, float(np.finfo(x.dtype).smallest_subnormal), y)
    moved = where(equal(x, 0), from_zero, _step(x, (x < y) ^ (x < 0)))
    zeros = np.array([0.0, -0.0], x.dtype)
    tie = y if np.signbit(np.nextafter(*zeros)) else x  # NumPy's float16 differs from C here, in some releases
    return where(isnan(x) | isnan(y), math.nan, where(equal(x, y), tie, moved))


def spacing(x: Node) -> Node:
    x = where(equal(x, 0), 0, x)
    # NumPy steps away from zero, but towards +inf in float16.
    following = _step(x, x >= 0 if x.dtype == FLOAT16 else constant(True, BOOL))
    return where(isfinite(x), following - x, math.nan)


def _ignoring_nan(extreme: Definition) -> Definition:
    return lambda x, y: where(isnan(x), y, where(isnan(y), x, extreme(x, y))) if x.dtype.kind == "f" else extreme(x, y)


def _logical(op: Op) -> Definition:
    return lambda *x: apply(op, *(cast(each, BOOL) for each in x))


UFUNCS: dict[str, Definition] = {
    **{op: primitive(op) for op, each in PRIMITIVES.items() if each.transcendental and op != Op.GELU},
    **{op: primitive(op) for op in (Op.SUBTRACT, Op.DIVIDE, Op.NEGATIVE, Op.SQRT, Op.RINT, Op.COPYSIGN, Op.INVERT)},
    **{op: primitive(op) for op in (Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR, Op.LEFT_SHIFT, Op.RIGHT_SHIFT)},
    **{op: _floats_only(op) for op in (Op.FLOOR, Op.CEIL, Op.TRUNC)},
    **{op: functools.partial(compare, op) for op in (Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL)},
    "greater": lambda x, y: compare(Op.LESS, y, x),
    "greater_equal": lambda x, y: compare(Op.LESS_EQUAL, y, x),
    "add": primitive(Op.ADD, Op.BITWISE_OR),
    "multiply": primitive(Op.MULTIPLY, Op.BITWISE_AND),
    "minimum": minimum,
    "maximum": maximum,
    "fmin": _ignoring_nan(minimum),
    "fmax": _ignoring_nan(maximum),
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "absolute": lambda x: x if x.dtype == BOOL else abs(x),
    "fabs": abs,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": reciprocal,
    "sign": sign,
    "heaviside": lambda x, at_zero: where(equal(x, 0), at_zero, where(x > 0, 1, where(x < 0, 0, x))),
    "divmod": floor_divide_and_remainder,
    "floor_divide": lambda x, y: floor_divide_and_remainder(x, y)[0],
    "remainder": lambda x, y: floor_divide_and_remainder(x, y)[1],
    "fmod": fmod,
    "power": power,
    "float_power": power,
    "gcd": lambda x, y: bitcast(apply(Op.GCD, _magnitude(x), _magnitude(y)), x.dtype),
    "lcm": lcm,
    "bitwise_count": lambda x: cast(apply(Op.BITWISE_COUNT, _magnitude(x)), UINT8),
    "logical_and": _logical(Op.BITWISE_AND),
    "logical_or": _logical(Op.BITWISE_OR),
    "logical_xor": _logical(Op.BITWISE_XOR),
    "logical_not": _logical(Op.INVERT),
    "isnan": isnan,
    "isinf": isinf,
    "isfinite": isfinite,
    "signbit": signbit,
    "deg2rad": _angle(to_radians=True),
    "radians": _angle(to_radians=True),
    "rad2deg": _angle(to_radians=False),
    "degrees": _angle(to_radians=False),
    "logaddexp": _log_add_exp(Op.EXP, 1, math.log(2)),
    "logaddexp2": _log_add_exp(Op.EXP2, 1 / math.log(2), 1),
    "ldexp": ldexp,
    "frexp": frexp,
    "modf": modf,
    "nextafter": nextafter,
    "spacing": spacing,
}
