"""How each primitive is written in OpenCL C, on scalars. A bool is a `uchar` that holds 0 or 1."""

from collections.abc import Sequence

import numpy as np

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType, from_bits, to_bits, unsigned_like
from fusion.core.operations import Op
from fusion.gpu_kernels.source import Source, c_type, wrapping_type

_SAME_NAME = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.SQRT)
# The functions of limits.cl, where `arcsin` is `asin`.
_WITH_LIMITS = (
    *(Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.CBRT, Op.ERF),
    *(Op.SIN, Op.COS, Op.TAN, Op.ARCSIN, Op.ARCCOS, Op.ARCTAN),
    *(Op.SINH, Op.COSH, Op.TANH, Op.ARCSINH, Op.ARCCOSH, Op.ARCTANH),
)
# What helpers.cl does on float16 directly.
HALF_OPERATIONS = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.TANH)

# Primitive -> kinds of the last operand -> expression. {U} is the type in which integers wrap, {bits} the width, and
# @name a helper of `Source`. The result is converted to the instruction's type, which wraps narrow integers.
_SPELLINGS: dict[Op, dict[str, str]] = {
    Op.ADD: {"f": "{0} + {1}", "iu": "({U}){0} + ({U}){1}"},
    Op.SUBTRACT: {"f": "{0} - {1}", "iu": "({U}){0} - ({U}){1}"},
    Op.MULTIPLY: {"f": "{0} * {1}", "iu": "({U}){0} * ({U}){1}"},
    Op.MULTIPLY_ADD: {"f": "fma({0}, {1}, {2})"},
    Op.DIVIDE: {"f": "{0} / {1}"},
    Op.REAL: {"c": "{0}.x"},
    Op.IMAG: {"c": "{0}.y"},
    Op.MINIMUM: {"f": "@minimum({0}, {1})", "biu": "{0} < {1} ? {0} : {1}"},
    Op.MAXIMUM: {"f": "@maximum({0}, {1})", "biu": "{0} > {1} ? {0} : {1}"},
    Op.NEGATIVE: {"f": "-{0}", "iu": "0 - ({U}){0}"},
    Op.ABSOLUTE: {"f": "fabs({0})", "i": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}", "u": "{0}"},
    Op.EQUAL: {"iuf": "{0} == {1}"},
    Op.NOT_EQUAL: {"iuf": "{0} != {1}"},
    Op.LESS: {"iuf": "{0} < {1}"},
    Op.LESS_EQUAL: {"iuf": "{0} <= {1}"},
    Op.BITWISE_AND: {"biu": "{0} & {1}"},
    Op.BITWISE_OR: {"biu": "{0} | {1}"},
    Op.BITWISE_XOR: {"biu": "{0} ^ {1}"},
    Op.INVERT: {"b": "{0} ^ 1", "iu": "~{0}"},
    Op.LEFT_SHIFT: {"iu": "({U}){1} < {bits} ? ({U}){0} << {1} : 0"},
    Op.RIGHT_SHIFT: {"i": "{0} >> (({U}){1} < {bits} ? {1} : {bits} - 1)", "u": "{1} < {bits} ? {0} >> {1} : 0"},
    Op.FLOOR_DIVIDE: {"i": "@floor_divide({0}, {1})", "u": "{1} == 0 ? 0 : {0} / ({1} == 0 ? 1 : {1})"},
    Op.REMAINDER: {"i": "@remainder({0}, {1})", "u": "{0} % ({1} == 0 ? 1 : {1})"},
    Op.BITWISE_COUNT: {"u": "popcount({0})"},
    Op.GCD: {"u": "@gcd({0}, {1})"},
    Op.COPYSIGN: {"f": "copysign({0}, {1})"},
    Op.FMOD: {"f": "fmod({0}, {1})"},
    Op.WHERE: {"biuf": "{0} ? {1} : {2}"},
    Op.POWER: {"f": "@exact_pow({0}, {1})", "iu": "@power({0}, {1})"},
    Op.ARCTAN2: {"f": "@exact_atan2({0}, {1})"},
    Op.HYPOT: {"f": "@exact_hypot({0}, {1})"},
    **{op: {"f": f"@{op}({{0}})"} for op in (Op.EXPIT, Op.ERFC, Op.NDTR, Op.GELU)},
    **{op: {"f": f"{op}({{0}})"} for op in _SAME_NAME},
    **{op: {"f": f"@exact_{op.replace('arc', 'a')}({{0}})"} for op in _WITH_LIMITS},
}
_IN_FLOAT64 = {
    Op.SIN: "@wave({0}, false)",
    Op.COS: "@wave({0}, true)",
}
_IN_FLOAT64_BY_SCALAR = _IN_FLOAT64 | {Op.DIVIDE: "@divide_by_scalar({0}, {1})"}


def spell(
    source: Source, op: Op, operands: Sequence[str], operand_dtype: DType, dtype: DType, by_scalar: bool = False
) -> str:
    """An expression to assign to a variable of `dtype`.

    `operands` are variables. The last is of `operand_dtype`, and with `by_scalar` the same for every item.
    """
    if op == Op.CAST:
        return _cast(source, operands[0], operand_dtype, dtype)
    if op == Op.BITCAST:
        return f"as_{c_type(dtype)}({operands[0]})"
    if op == Op.COMPLEX:
        return f"({c_type(dtype)})({', '.join(operands)})"
    template = next(text for kinds, text in _SPELLINGS[op].items() if operand_dtype.kind in kinds)
    if operand_dtype == FLOAT64:
        template = (_IN_FLOAT64_BY_SCALAR if by_scalar else _IN_FLOAT64).get(op, template)
    template = source.with_helpers(template, operand_dtype)
    return template.format(*operands, U=wrapping_type(operand_dtype), bits=8 * operand_dtype.itemsize)


def spell_half(source: Source, op: Op, operands: Sequence[str]) -> str:
    """One of `HALF_OPERATIONS` on float16 operands, rounded to float16."""
    source.helper("half_arithmetic", FLOAT32)
    return f"half_{op}({', '.join(operands)})"


def literal(bits: int, dtype: DType) -> str:
    """A constant with exactly this bit pattern."""
    text = from_word(f"{bits:#x}{'UL' if dtype.itemsize == 8 else 'U'}", dtype)
    return f"{text} /* {from_bits(bits, dtype)} */"


def half_literal(bits: int) -> str | None:
    """A float32 constant as float16, if it is one exactly."""
    value = from_bits(bits, FLOAT32)
    with np.errstate(all="ignore"):
        return literal(to_bits(value, FLOAT16), FLOAT16) if value.astype(FLOAT16) == value else None


def from_word(word: str, dtype: DType) -> str:
    """The value held in the low bytes of an unsigned integer."""
    bits = f"({c_type(unsigned_like(dtype))})({word})"
    return f"({bits} != 0)" if dtype == BOOL else f"as_{c_type(dtype)}({bits})"


def _cast(source: Source, operand: str, old: DType, new: DType) -> str:
    if old == new:
        return operand
    if old == FLOAT16:
        return f"{source.helper('widen', FLOAT32)}({operand})"
    if new == FLOAT16:
        return f"{source.helper('narrow', FLOAT32)}({operand})"
    if new == BOOL:
        return f"{operand} != 0"
    if old.kind == "f" and new.kind != "f":
        # A plain cast is undefined out of range.
        return f"convert_{c_type(new) if new.itemsize >= 4 else 'int'}_sat({operand})"
    return f"({c_type(new)}){operand}"
