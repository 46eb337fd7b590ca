"""The CPU's spelling of each primitive."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusion.core.dtypes import DType
from fusion.core.operations import Mark, Op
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
_RELAXED_INSTRUCTIONS = {Op.ADD: "fadd", Op.SUBTRACT: "fsub", Op.MULTIPLY: "fmul", Op.DIVIDE: "fdiv"}


def _extreme(name: Op, beats: Callable[[Vector, Vector], Vector], x: Vector, y: Vector) -> Vector:
    if x.dtype.kind == "f" and x.emitter.target.is_arm:
        return x.call(name, y)  # one instruction, which is also NumPy's there
    # The comparison already gives `y` where `y` is NaN, and is one x86 instruction with its selection.
    winner = beats(x, y).select(x, y)
    if x.dtype.kind != "f":
        return winner
    # LLVM merges the two selections unless the first is frozen. That saves instructions only beside a constant.
    return x.is_nan().select(x, winner if y.is_constant else winner.frozen())


def _complex(real: Vector, imag: Vector) -> Vector:
    in_turn = [lane + start for lane in range(real.lanes) for start in (0, real.lanes)]
    return real.emitter.shuffle(real, imag, in_turn).paired


def _part(first: int, z: Vector) -> Vector:
    return z.emitter.shuffle(z.parts, z.parts, range(first, 2 * z.lanes, 2))


SPELLINGS: dict[Op, Callable[..., Vector]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.MULTIPLY_ADD: Vector.multiply_add,
    Op.DIVIDE: operator.truediv,
    Op.NEGATIVE: operator.neg,
    Op.ABSOLUTE: operator.abs,
    Op.MINIMUM: partial(_extreme, Op.MINIMUM, operator.lt),
    Op.MAXIMUM: partial(_extreme, Op.MAXIMUM, operator.gt),
    Op.EQUAL: Vector.equals,
    Op.NOT_EQUAL: Vector.differs,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.BITWISE_AND: operator.and_,
    Op.BITWISE_OR: operator.or_,
    Op.BITWISE_XOR: operator.xor,
    Op.INVERT: operator.invert,
    Op.WHERE: Vector.select,
    Op.COMPLEX: _complex,
    Op.REAL: partial(_part, 0),
    Op.IMAG: partial(_part, 1),
    Op.BITWISE_COUNT: lambda x: x.call("ctpop"),
    Op.COPYSIGN: lambda x, sign: x.call(Op.COPYSIGN, sign),
    Op.SQRT: lambda x: x.call(Op.SQRT),
    Op.FLOOR: rounding.floor,
    Op.CEIL: rounding.ceil,
    Op.TRUNC: rounding.trunc,
    Op.RINT: rounding.rint,
    Op.LEFT_SHIFT: integers.left_shift,
    Op.RIGHT_SHIFT: integers.right_shift,
    Op.FLOOR_DIVIDE: integers.floor_divide,
    Op.REMAINDER: integers.remainder,
    Op.GCD: integers.gcd,
    Op.FMOD: remainder.fmod,
    Op.POWER: powers.power,
    Op.CBRT: powers.cbrt,
    Op.HYPOT: powers.hypot,
    Op.EXP: exponential.exp,
    Op.EXP2: exponential.exp2,
    Op.EXPM1: exponential.expm1,
    Op.EXPIT: exponential.expit,
    Op.SINH: exponential.sinh,
    Op.COSH: exponential.cosh,
    Op.TANH: exponential.tanh,
    Op.LOG: logarithm.log,
    Op.LOG2: logarithm.log2,
    Op.LOG10: logarithm.log10,
    Op.LOG1P: logarithm.log1p,
    Op.ARCSINH: logarithm.arcsinh,
    Op.ARCCOSH: logarithm.arccosh,
    Op.ARCTANH: logarithm.arctanh,
    Op.SIN: trigonometry.sin,
    Op.COS: trigonometry.cos,
    Op.TAN: trigonometry.tan,
    Op.ARCSIN: trigonometry.arcsin,
    Op.ARCCOS: trigonometry.arccos,
    Op.ARCTAN: trigonometry.arctan,
    Op.ARCTAN2: trigonometry.arctan2,
    Op.ERF: gaussian.erf,
    Op.ERFC: gaussian.erfc,
    Op.NDTR: gaussian.ndtr,
    Op.GELU: gaussian.gelu,
}


def emit(op: Op, dtype: DType, args: Sequence[Vector], attribute: Any = None) -> Vector:
    """Writes one primitive, whose result has `dtype`. It may add blocks, and leaves the builder in the last."""
    if op == Op.CAST:
        return casts.cast(args[0], dtype)
    if op == Op.BITCAST:
        return args[0].view(dtype)
    if attribute == Mark.RELAXED and dtype.kind == "f" and op in _RELAXED_INSTRUCTIONS:
        return args[0].binary(_RELAXED_INSTRUCTIONS[op], args[1], _RELAXED_FLAGS)
    return SPELLINGS[op](*args)
