"""Python's operators, its builtins and `math` on single numbers. With a NumPy scalar, an operator is a ufunc."""

import math
import operator
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from fusion._jit.loops.bounds import Limits
from fusion._jit.loops.complexes import Complexes
from fusion._jit.loops.scalars import CHARACTERS, ORDERINGS, Number, Scalar, is_python, is_whole
from fusion._ops.ufuncs import UFUNCS
from fusion.core.dtypes import BOOL, FLOAT64, INT64
from fusion.core.nest import Value
from fusion.core.operations import Op

UFUNC_OF: dict[Any, np.ufunc] = {
    **{operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide},
    **{operator.floordiv: np.floor_divide, operator.mod: np.remainder, operator.pow: np.power, pow: np.power},
    **{operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor},
    **{operator.lshift: np.left_shift, operator.rshift: np.right_shift, operator.invert: np.invert},
    **{operator.neg: np.negative, operator.pos: np.positive, abs: np.absolute, operator.abs: np.absolute},
    **{operator.lt: np.less, operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal},
    **{operator.eq: np.equal, operator.ne: np.not_equal},
}
_BITWISE = {np.bitwise_and: Op.BITWISE_AND, np.bitwise_or: Op.BITWISE_OR, np.bitwise_xor: Op.BITWISE_XOR}
_MOST_FACTORS = 8

_NEVER_FAIL = "sin cos tan atan tanh asinh erf erfc cbrt fabs"  # for a finite argument
_MAY_FAIL = "sqrt exp exp2 expm1 log log2 log10 log1p asin acos sinh cosh acosh atanh pow hypot fmod"
_NAMES = {"pow": "power", "fabs": "absolute"}
# The ufunc that each function of `math` is on floats.
MATH: dict[Any, str] = {
    getattr(math, name): _NAMES.get(name) or (f"arc{name[1:]}" if name[0] == "a" else name)
    for name in f"{_NEVER_FAIL} {_MAY_FAIL} atan2 copysign degrees radians isnan isinf isfinite".split()
}
_CHECKED = {getattr(math, name) for name in f"sin cos tan {_MAY_FAIL}".split()} - {math.hypot}
ROUNDINGS = {int: Op.TRUNC, math.trunc: Op.TRUNC, math.floor: Op.FLOOR, math.ceil: Op.CEIL, round: Op.RINT}


class Arithmetic(Complexes):
    def operate(self, function: Any, *operands: Number) -> Number:
        """One of Python's operators."""
        ufunc = UFUNC_OF[function]
        if any(each.value.dtype.kind == "c" for each in operands):
            return self.on_complex(ufunc, *operands)
        if not all(is_python(each.kind) for each in operands):
            return self.ufunc(ufunc, *operands)
        if float in [each.kind for each in operands] or ufunc is np.divide:
            return self._on_floats(function, ufunc, operands)
        if ufunc in _BITWISE and all(each.kind is bool for each in operands):
            return Number(bool, self.builder.apply(_BITWISE[ufunc], BOOL, *(each.value for each in operands)))
        return self._on_integers(ufunc, *(self.integers.of(each.value) for each in operands))

    def equality(self, function: Any, left: Number, right: Number) -> Number:
        """`==` or `!=`."""
        others = [each.kind for each in (left, right) if each.kind in (str, NoneType)]
        if not others:
            return self.operate(function, left, right)
        if others == [str, str]:
            return Number(bool, self.integers.compare(ORDERINGS[UFUNC_OF[function]][0], left.value, right.value))
        return self.constant(function(left.kind(), right.kind()))

    def code_point(self, number: Number) -> Number:
        self.check(
            self.builder.both(
                self.constant(number.kind is str).value,
                self.builder.compare(Op.LESS, self.builder.cast(number.value, INT64), CHARACTERS),
            ),
            None,
        )
        return Number(int, self.integers.atom(self.builder.fresh(Op.CAST, INT64, number.value), Limits(0, CHARACTERS)))

    def _on_integers(self, ufunc: np.ufunc, left: Value, *rest: Value) -> Number:
        integers, zero = self.integers, self.integers.constant(0)
        if ufunc in ORDERINGS:
            op, is_swapped = ORDERINGS[ufunc]
            return Number(bool, integers.compare(op, *((*rest, left) if is_swapped else (left, *rest))))
        if ufunc in _BITWISE:
            return Number(int, integers.bitwise(_BITWISE[ufunc], left, *rest))
        if ufunc is np.power:
            return self._whole_power(left, *rest)
        unary: dict[Any, Callable[[], Value]] = {
            np.positive: lambda: left,
            np.negative: lambda: integers.subtract(zero, left),
            np.invert: lambda: integers.subtract(integers.constant(-1), left),
            np.absolute: lambda: self._magnitude(left),
        }
        return Number(int, unary[ufunc]() if ufunc in unary else getattr(integers, ufunc.__name__)(left, *rest))

    def _magnitude(self, value: Value) -> Value:
        integers, zero = self.integers, self.integers.constant(0)
        larger = integers.maximum(value, integers.subtract(zero, value), proves=False)
        return integers.maximum(larger, zero, proves=False)

    def _whole_power(self, base: Value, exponent: Value) -> Number:
        integers, one = self.integers, self.integers.constant(1)
        if base.known in (2, -1):  # a negative exponent gives a float
            self.check(integers.compare(Op.LESS_EQUAL, integers.constant(0), exponent), None)
            if base.known == 2:
                return Number(int, integers.left_shift(one, exponent))
            is_odd = self.truth(Number(int, integers.bitwise(Op.BITWISE_AND, exponent, one))).value
            return Number(int, integers.choose(is_odd, base, one))
        if exponent.known is None or exponent.known > _MOST_FACTORS:
            self.builder.refuse("an integer is raised to a power that is large or that changes")
        if exponent.known < 0:
            return self._on_floats(operator.pow, np.power, (Number(int, base), Number(int, exponent)))
        product = one
        for _ in range(exponent.known):
            product = integers.multiply(product, base)
        return Number(int, product)

    def _on_floats(self, function: Any, ufunc: np.ufunc, operands: tuple[Number, ...]) -> Number:
        builder, kinds = self.builder, [each.kind for each in operands]
        exactly = ufunc in ORDERINGS or float not in kinds
        if ufunc is np.divide and float not in kinds and self.integers._power_of_two(operands[1].value) is not None:
            exactly = False  # the one rounding is the conversion's
            operands = operands[0], self.constant(float(operands[1].value.known))
        floats = [
            x if x.kind is float else Number(float, self.integers.as_float(self.integers.of(x.value), exactly))
            for x in operands
        ]
        if ufunc in (np.divide, np.floor_divide, np.remainder):
            self.check(self.truth(floats[1]).value, function, *operands)
        outcome = self.ufunc(ufunc, *floats).value
        if ufunc is np.power:
            base, exponent = (each.value for each in floats)
            if exponent.known is None or not exponent.known.is_integer():  # the power may be complex
                is_whole_power = builder.compare(Op.EQUAL, builder.apply(Op.TRUNC, FLOAT64, exponent), exponent)
                self.check(builder.either(builder.negated(builder.compare(Op.LESS, base, 0.0)), is_whole_power), None)
            self._check_result(function, outcome, floats)
        return Number(bool if ufunc in ORDERINGS else float, outcome)

    def _check_result(self, function: Any, outcome: Value, operands: list[Number]) -> None:
        """Python raises where finite numbers give none, and where others that are no NaN give a NaN."""
        builder, values = self.builder, [each.value for each in operands]
        is_excused = builder.negated(self.defined(UFUNCS["isfinite"], values[0]))
        for value in values[1:]:
            is_excused = builder.either(is_excused, builder.negated(self.defined(UFUNCS["isfinite"], value)))
        was_nan = builder.either(*(self.defined(UFUNCS["isnan"], each) for each in (values[0], values[-1])))
        is_excused = builder.both(is_excused, builder.either(was_nan, builder.compare(Op.EQUAL, outcome, outcome)))
        self.check(builder.either(self.defined(UFUNCS["isfinite"], outcome), is_excused), function, *operands)

    def math(self, function: Any, *operands: Number) -> Number:
        floats = [Number(float, self.as_float(each)) for each in operands]
        if function is math.log and len(floats) == 2:
            return self.operate(operator.truediv, *(self.math(math.log, each) for each in floats))
        outcome = self.defined(UFUNCS[MATH[function]], *(each.value for each in floats))
        if function is math.sqrt:
            self.check(self.builder.negated(self.builder.compare(Op.LESS, floats[0].value, 0.0)), function, *floats)
        elif function in _CHECKED:
            self._check_result(function, outcome, floats)
        return Number(bool if outcome.dtype == BOOL else float, outcome)

    def rounded(self, function: Any, number: Number) -> Number:
        if function is not int and number.kind is not float and not issubclass(number.kind, int | float):
            if function is math.trunc or number.kind is np.bool_:
                self.builder.refuse(f"{function.__name__} is applied to a {number.kind.__name__}")
            if function is not round and is_whole(number.kind):
                number = Number(float, self.as_float(number))
        return Number(int, self.as_int(number, ROUNDINGS[function]))

    def converted(self, kind: type, number: Number) -> Number:
        """`float(x)`, `np.uint8(x)` and their like."""
        if kind is float:
            return Number(float, self.as_float(number))
        dtype = np.dtype(kind)
        is_checked = is_python(number.kind) and dtype.kind in "iu"
        return Number(kind, self.as_item(number, dtype, kind) if is_checked else self.as_operand(number, dtype))

    def extreme(self, function: Any, first: Scalar, second: Scalar) -> Scalar:
        """The builtins `min` and `max`, which keep the first unless the second beats it."""
        if all([case.kind for case in each.cases] == [int] for each in (first, second)):
            pick = self.integers.minimum if function is min else self.integers.maximum
            return Scalar([Number(int, pick(first.cases[0].value, second.cases[0].value, proves=False))])
        comparison = operator.lt if function is min else operator.gt
        beats = self.each(lambda x, y: self.truth(self.operate(comparison, x, y)), second, first, plain=comparison)
        return self.joined([(beats.cases[0].value, second), (self.builder.constant(True, BOOL), first)])
