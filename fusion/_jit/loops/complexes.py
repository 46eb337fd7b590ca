"""Python's operators and `cmath` on single complex numbers. Where Python would raise, the loop is handed back to it."""

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._jit.loops.scalars import Number, Scalars, is_python
from fusion._ops import complex_ufuncs
from fusion._ops.complex_ufuncs import COMPLEX_UFUNCS, MULTIPLIED_POWERS, Parts, on_parts, plain_product
from fusion._ops.ufuncs import UFUNCS, isfinite
from fusion.core.dtypes import COMPLEX128, FLOAT64
from fusion.core.graph import Node, apply, where
from fusion.core.nest import Value
from fusion.core.operations import Op

# From Python 3.14 a real operand is not made complex first, which shows in the signs of zeros and beside infinities.
_KEEPS_REALS = math.copysign(1, (0.0 + complex(0, -0.0)).imag) < 0
_FUNCTIONS = "exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
# The ufunc that each function of `cmath` is.
CMATH: dict[Any, str] = {
    getattr(cmath, name): f"arc{name[1:]}" if name[0] == "a" else name
    for name in f"{_FUNCTIONS} isnan isinf isfinite".split()
}


def _quotient(a: Parts, b: Parts) -> Parts:
    """Smith's method as Python has it."""
    is_flat = abs(b.real) >= abs(b.imag)
    larger, smaller = where(is_flat, b.real, b.imag), where(is_flat, b.imag, b.real)
    ratio = smaller / larger
    flat, steep = (a.real + a.imag * ratio, a.imag - a.real * ratio), (a.real * ratio + a.imag, a.imag * ratio - a.real)
    return Parts(*(where(is_flat, *both) / (larger + smaller * ratio) for both in zip(flat, steep, strict=True)))


def _whole_power(exponent: int, z: Parts, _: Parts) -> Parts:
    value = complex_ufuncs.by_squaring(z, abs(exponent))
    return value if exponent >= 0 else _quotient(z.like(1), value)


def _size(z: Parts) -> Node:
    return apply(Op.HYPOT, *z)


def _with_real(ufunc: np.ufunc, is_first: bool, a: Parts, b: Parts) -> Parts:
    x, z = (a.real, b) if is_first else (b.real, a)
    if ufunc in (np.add, np.subtract):
        return Parts(UFUNCS[ufunc.__name__](a.real, b.real), -z.imag if is_first and ufunc is np.subtract else z.imag)
    if ufunc is np.divide and is_first:
        return _quotient(Parts(x, a.like(-0.0).real), z)
    return z.each(lambda part: UFUNCS[ufunc.__name__](part, x))


# Single numbers, NumPy's too, do not take the formulas of its vector loops.
_SINGLY = {np.multiply: on_parts(plain_product), np.absolute: on_parts(_size)}
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide)
_AS_IN_NUMPY = (np.add, np.subtract, np.negative, np.positive, np.equal, np.not_equal, np.power)


class Complexes(Scalars):
    def on_complex(self, ufunc: np.ufunc, *operands: Number) -> Number:
        """An operator with a complex operand. To Python's complex numbers a float64 is a float like any other."""
        kinds = [each.kind for each in operands]
        if not all(map(is_python, kinds)) and kinds != [complex, np.float64]:
            return self.ufunc(ufunc, *operands, instead=_SINGLY.get(ufunc))
        values = [self.as_operand(each, COMPLEX128) for each in operands]
        outcome = self.defined(self._in_python(ufunc, operands), *values)
        if ufunc is np.absolute:
            is_excused = self.builder.negated(self.defined(COMPLEX_UFUNCS["isfinite"], *values))
            self.check(self.builder.either(self.defined(isfinite, outcome), is_excused), None)
        elif ufunc in (np.divide, np.power):
            self._require_finite(outcome)
        elif _KEEPS_REALS and ufunc is np.multiply:  # which finds infinities again among NaNs
            self.check(self.builder.negated(self.defined(COMPLEX_UFUNCS["isnan"], outcome)), None)
        return self._pythons(outcome)

    def _in_python(self, ufunc: np.ufunc, operands: tuple[Number, ...]) -> Callable[..., Any]:
        exponent = operands[-1].value.known
        if _KEEPS_REALS and ufunc in _ARITHMETIC and any(each.kind is not complex for each in operands):
            return on_parts(functools.partial(_with_real, ufunc, operands[0].kind is not complex))
        if ufunc is np.power and exponent is not None and abs(exponent) <= MULTIPLIED_POWERS and exponent % 1 == 0:
            return on_parts(functools.partial(_whole_power, int(exponent)))
        if ufunc in _AS_IN_NUMPY:
            return COMPLEX_UFUNCS[ufunc.__name__]
        definition = on_parts(_quotient) if ufunc is np.divide else _SINGLY.get(ufunc)
        return definition or self.builder.refuse(f"complex numbers have no {ufunc.__name__}")

    def _require_finite(self, value: Value) -> None:
        self.check(self.defined(COMPLEX_UFUNCS["isfinite"], value), None)

    def _pythons(self, value: Value) -> Number:
        return Number(type(value.dtype.type().item()), value)

    def cmath(self, function: Any, number: Number) -> Number:
        value = self.as_operand(number, COMPLEX128)
        if function is cmath.phase:
            return Number(float, self.builder.apply(Op.ARCTAN2, FLOAT64, *value.args[::-1]))
        outcome = self.defined(COMPLEX_UFUNCS[CMATH[function]], value)
        for each in (value, outcome) if outcome.dtype == COMPLEX128 else ():
            self._require_finite(each)
        return self._pythons(outcome)

    def from_parts(self, function: Any, *operands: Number) -> Number:
        """The builtin `complex`."""
        if len(operands) == 1:
            return Number(complex, self.as_operand(*operands, COMPLEX128))
        return Number(complex, self.builder.pair(*map(self.as_float, operands)))

    def part(self, name: str, number: Number) -> Number:
        """`real` or `imag`, of any number."""
        kind, value = number
        if value.dtype.kind == "c":
            part = value.args[name == "imag"]
            return Number(float if kind is complex else part.dtype.type, part)
        if kind is bool:
            kind, value = int, self.integers.of(value)
        return Number(kind, value) if name == "real" else self.constant(kind(0))

    def conjugate(self, number: Number) -> Number:
        if number.value.dtype.kind != "c":
            return self.part("real", number)
        return Number(number.kind, self.defined(COMPLEX_UFUNCS["conjugate"], number.value))
