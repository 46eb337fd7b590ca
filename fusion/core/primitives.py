"""The closed set of elementwise primitives. Each back end has one spelling of each; all else is built from them.

A primitive that shares its name with a NumPy or SciPy ufunc means what that ufunc means on operands of one dtype:
integers wrap, division floors and gives 0 for a zero divisor, shifts by the width or more (or by a negative count)
shift everything out, `minimum` and `maximum` propagate NaN, and nothing traps. `power` on integers gives an
unspecified value for a negative exponent. The others are:

where     (bool, T, T) -> T
copy      T -> T; never reaches a kernel
gelu      `x * ndtr(x)`, without underflow on the way; -0.0 at -inf
bitcast   the same bits in another dtype of that width; never to or from bool
cast      `astype`. A float that is out of an integer type's range gives an unspecified value, never a trap or
          poison; 8- and 16-bit integers are reached through int32, so that -1.0 wraps to 255 as NumPy's does.

The reducers are sum, prod, min, max, argmin and argmax, and combine in any order. `min` and `max` propagate NaN and,
alone, also take bool. `argmin` and `argmax` take (value, position) and give the position of the extreme value: NaN is
the most extreme, and the lowest position wins a tie.

Two more reducers multiply floats strictly in the order of their loop: ordered_prod, and settled_prod, which may stop
at any point once its product is 0, infinite or NaN.

Only graphs have bounded_sum, a sum of floats that are known to be too small to overflow in any order, and scaled_sum,
their sum over `HEADROOM`. Only kernels have spare_sum. It stands beside a float sum, adds that sum's terms over
`HEADROOM`, and is unspecified wherever that sum is finite.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.core.dtypes import BOOL, DType


@dataclass(frozen=True, slots=True)
class Primitive:
    """`kinds` are the `dtype.kind`s of the operands; `cost` is roughly the vector instructions of one use."""

    arity: int
    kinds: str
    cost: int = 1
    compares: bool = False
    transcendental: bool = False


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


PRIMITIVES: dict[str, Primitive] = {
    **_each("add subtract multiply", Primitive(2, "iuf")),
    **_each("minimum maximum", Primitive(2, "iuf")),
    **_each("negative absolute", Primitive(1, "iuf")),
    **_each("floor ceil trunc rint", Primitive(1, "f")),
    **_each("equal not_equal less less_equal", Primitive(2, "iuf", compares=True)),
    **_each("bitwise_and bitwise_or bitwise_xor", Primitive(2, "biu")),
    **_each("left_shift right_shift", Primitive(2, "iu")),
    **_each("floor_divide remainder", Primitive(2, "iu", 20)),
    "invert": Primitive(1, "biu"),
    "bitwise_count": Primitive(1, "u", 4),  # the result keeps the operand's dtype
    "copysign": Primitive(2, "f"),
    "divide": Primitive(2, "f", 6),
    "sqrt": Primitive(1, "f", 6),
    "fmod": Primitive(2, "f", 30),
    "gcd": Primitive(2, "u", 100),
    "where": Primitive(3, "biuf"),
    "copy": Primitive(1, "biuf", 0),
    "cast": Primitive(1, "biuf"),
    "bitcast": Primitive(1, "iuf", 0),
    **_each("exp exp2 expm1 log log2 log10 log1p tanh expit", Primitive(1, "f", 20, transcendental=True)),
    **_each("sin cos tan arcsin arccos arctan sinh cosh cbrt erf", Primitive(1, "f", 30, transcendental=True)),
    **_each("arcsinh arccosh arctanh erfc ndtr gelu", Primitive(1, "f", 40, transcendental=True)),
    **_each("arctan2 hypot", Primitive(2, "f", 40, transcendental=True)),
    "power": Primitive(2, "iuf", 60, transcendental=True),
}

# The attribute of a float add, subtract, multiply or divide that may be contracted, reassociated or turned into a
# reciprocal. NaN and infinity must still work.
RELAXED = "relaxed"

# So many terms, each divided by this, cannot overflow in any order.
HEADROOM = 2.0**32

ORDERED = ("ordered_prod", "settled_prod")
# The primitive by which each reducer combines two values. argmin and argmax have none.
COMBINED_BY = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
COMBINED_BY |= dict.fromkeys(ORDERED, "multiply")


def identity(reducer: str, dtype: DType) -> Any:
    """The value that changes no result of a reducer."""
    if reducer.endswith(("sum", "prod")):
        return dtype.type(reducer.endswith("prod"))
    wants_lowest = reducer.endswith("min")
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if wants_lowest else np.iinfo(dtype).min)
    return dtype.type(wants_lowest if dtype == BOOL else np.inf if wants_lowest else -np.inf)
