"""How each primitive is written in OpenCL C, on scalars. A bool is a `uchar` that holds 0 or 1."""

import re
from collections.abc import Sequence

import numpy as np

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType, from_bits, to_bits, unsigned_like
from fusion.gpu_kernels.source import Source, c_type, wrapping_type

_SAME_NAME = "floor ceil trunc rint sqrt"
# The functions of limits.cl.
_WITH_LIMITS = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh cbrt erf"
)
# What helpers.cl does on float16 directly.
HALF_OPERATIONS = ("add", "subtract", "multiply", "tanh")

# Primitive -> kinds of the last operand -> expression. {U} is the type in which integers wrap, {bits} the width, and
# @name a helper of `Source`. The result is converted to the instruction's type, which wraps narrow integers.
_SPELLINGS: dict[str, dict[str, str]] = {
    "add": {"f": "{0} + {1}", "iu": "({U}){0} + ({U}){1}"},
    "subtract": {"f": "{0} - {1}", "iu": "({U}){0} - ({U}){1}"},
    "multiply": {"f": "{0} * {1}", "iu": "({U}){0} * ({U}){1}"},
    "divide": {"f": "{0} / {1}"},
    "minimum": {"f": "@minimum({0}, {1})", "biu": "{0} < {1} ? {0} : {1}"},
    "maximum": {"f": "@maximum({0}, {1})", "biu": "{0} > {1} ? {0} : {1}"},
    "negative": {"f": "-{0}", "iu": "0 - ({U}){0}"},
    "absolute": {"f": "fabs({0})", "i": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}", "u": "{0}"},
    "equal": {"iuf": "{0} == {1}"},
    "not_equal": {"iuf": "{0} != {1}"},
    "less": {"iuf": "{0} < {1}"},
    "less_equal": {"iuf": "{0} <= {1}"},
    "bitwise_and": {"biu": "{0} & {1}"},
    "bitwise_or": {"biu": "{0} | {1}"},
    "bitwise_xor": {"biu": "{0} ^ {1}"},
    "invert": {"b": "{0} ^ 1", "iu": "~{0}"},
    "left_shift": {"iu": "({U}){1} < {bits} ? ({U}){0} << {1} : 0"},
    "right_shift": {"i": "{0} >> (({U}){1} < {bits} ? {1} : {bits} - 1)", "u": "{1} < {bits} ? {0} >> {1} : 0"},
    "floor_divide": {"i": "@floor_divide({0}, {1})", "u": "{1} == 0 ? 0 : {0} / ({1} == 0 ? 1 : {1})"},
    "remainder": {"i": "@remainder({0}, {1})", "u": "{0} % ({1} == 0 ? 1 : {1})"},
    "bitwise_count": {"u": "popcount({0})"},
    "gcd": {"u": "@gcd({0}, {1})"},
    "copysign": {"f": "copysign({0}, {1})"},
    "fmod": {"f": "fmod({0}, {1})"},
    "where": {"biuf": "{0} ? {1} : {2}"},
    "power": {"f": "@exact_pow({0}, {1})", "iu": "@power({0}, {1})"},
    "arctan2": {"f": "@exact_atan2({0}, {1})"},
    "hypot": {"f": "@exact_hypot({0}, {1})"},
    **{name: {"f": f"@{name}({{0}})"} for name in ("expit", "erfc", "ndtr", "gelu")},
    **{name: {"f": name + "({0})"} for name in _SAME_NAME.split()},
    **{re.sub("^a", "arc", name): {"f": f"@exact_{name}({{0}})"} for name in _WITH_LIMITS.split()},
}
_IN_FLOAT64 = {
    "sin": "@wave({0}, false)",
    "cos": "@wave({0}, true)",
}
_IN_FLOAT64_BY_SCALAR = _IN_FLOAT64 | {"divide": "@divide_by_scalar({0}, {1})"}


def spell(
    source: Source, op: str, operands: Sequence[str], operand_dtype: DType, dtype: DType, by_scalar: bool = False
) -> str:
    """An expression to assign to a variable of `dtype`.

    `operands` are variables. The last is of `operand_dtype`, and with `by_scalar` the same for every item.
    """
    if op == "cast":
        return _cast(source, operands[0], operand_dtype, dtype)
    if op == "bitcast":
        return f"as_{c_type(dtype)}({operands[0]})"
    template = next(text for kinds, text in _SPELLINGS[op].items() if operand_dtype.kind in kinds)
    if operand_dtype == FLOAT64:
        template = (_IN_FLOAT64_BY_SCALAR if by_scalar else _IN_FLOAT64).get(op, template)
    template = source.with_helpers(template, operand_dtype)
    return template.format(*operands, U=wrapping_type(operand_dtype), bits=8 * operand_dtype.itemsize)


def spell_half(source: Source, op: str, operands: Sequence[str]) -> str:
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
