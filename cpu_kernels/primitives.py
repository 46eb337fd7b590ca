"""The CPU's spelling of each primitive."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusion.core.dtypes import DType
from fusion.core.primitives import RELAXED
from fusion.cpu_kernels.maths import (
    casts,
    exponential,
    gaussian,
    integers,
    logarithm,
    powers,
    remainder,
    rounding,
    trigonometry,
)
from fusion.cpu_kernels.vector import Vector

# Neither `nnan` nor `ninf`: NaN and infinity must still work.
_RELAXED_FLAGS = ("contract", "reassoc", "arcp")
_RELAXED_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}


def _extreme(beats: Callable[[Vector, Vector], Vector], x: Vector, y: Vector) -> Vector:
    # The comparison already gives `y` where `y` is NaN, and is one x86 instruction with its selection.
    winner = beats(x, y).select(x, y)
    return x.is_nan().select(x, winner) if x.dtype.kind == "f" else winner


SPELLINGS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": operator.abs,
    "minimum": partial(_extreme, operator.lt),
    "maximum": partial(_extreme, operator.gt),
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "where": Vector.select,
    "bitwise_count": lambda x: x.call("ctpop"),
    "copysign": lambda x, sign: x.call("copysign", sign),
    "sqrt": lambda x: x.call("sqrt"),
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.trunc,
    "rint": rounding.rint,
    "left_shift": integers.left_shift,
    "right_shift": integers.right_shift,
    "floor_divide": integers.floor_divide,
    "remainder": integers.remainder,
    "gcd": integers.gcd,
    "fmod": remainder.fmod,
    "power": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "expit": exponential.expit,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "arcsinh": logarithm.arcsinh,
    "arccosh": logarithm.arccosh,
    "arctanh": logarithm.arctanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "arcsin": trigonometry.arcsin,
    "arccos": trigonometry.arccos,
    "arctan": trigonometry.arctan,
    "arctan2": trigonometry.arctan2,
    "erf": gaussian.erf,
    "erfc": gaussian.erfc,
    "ndtr": gaussian.ndtr,
    "gelu": gaussian.gelu,
}


def emit(op: str, dtype: DType, args: Sequence[Vector], attribute: Any = None) -> Vector:
    """Writes one primitive, whose result has `dtype`. It may add blocks, and leaves the builder in the last."""
    if op == "cast":
        return casts.cast(args[0], dtype)
    if op == "bitcast":
        return args[0].view(dtype)
    if attribute == RELAXED and dtype.kind == "f" and op in _RELAXED_INSTRUCTIONS:
        return args[0].binary(_RELAXED_INSTRUCTIONS[op], args[1], _RELAXED_FLAGS)
    return SPELLINGS[op](*args)
