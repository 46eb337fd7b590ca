"""Python's integers, which never wrap. The interval of each result decides how wide a type computes it.

One that outgrows 64 bits may pass through `WIDE` on its way to a mask or a remainder. If it must be kept, or used in
any other way, a check ends the native loop, and Python does it all instead.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusion._jit.loops.bounds import Limits, Polynomial, Prover
from fusion._jit.loops.builder import Builder
from fusion.core.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from fusion.core.nest import EXACT, WIDE, WIDE_BITS, Value
from fusion.core.operations import Op

WORD = (-(2**63), 2**63 - 1)
# A count that starts small and moves by at most `SMALL_STEP` would take months to get this far, so it needs no check.
# No other interval ends at this odd number.
UNREACHED, SMALL_STEP = 2**60 - 12345, 256
# The intervals that a parameter, or a variable that a loop changes, is taken to lie in: the first that holds it.
_LADDER = (
    (0, 2**31 - 1),
    (-(2**31), 2**31 - 1),
    (0, 2**32 - 1),
    (0, UNREACHED),
    (-UNREACHED, UNREACHED),
    (0, WORD[1]),
    WORD,
    (0, 2**64 - 1),
)
_MOST_TERMS = 8
_MOST_SHIFT = 128


class Facts(NamedTuple):
    low: int
    high: int
    polynomial: Polynomial


def rung(low: int, high: int) -> tuple[int, int]:
    """The interval of the ladder for these numbers. If there is none, a word, which they must be checked to fit."""
    is_small = all(abs(end) <= UNREACHED // 2 or abs(end) == UNREACHED for end in (low, high))
    fitting = (each for each in _LADDER if each[0] <= low and high <= each[1] and (is_small or each[1] != UNREACHED))
    return next(fitting, WORD)


def dtype_for(low: int, high: int) -> DType:
    return INT64 if WORD[0] <= low and high <= WORD[1] else UINT64 if low >= 0 and high < 2**64 else WIDE


class Integers:
    def __init__(self, builder: Builder, prover: Prover) -> None:
        self.builder, self.prover = builder, prover
        self._facts: dict[Value, Facts] = {}
        self._wholes: dict[Value, Value] = {}

    def constant(self, number: int) -> Value:
        if abs(number) >= 2 ** (WIDE_BITS - 1):
            self.builder.refuse("an integer is too large for machine code")
        return self.builder.constant(number, dtype_for(number, number))

    def atom(self, value: Value, limits: Limits) -> Value:
        if value not in self._facts:
            self.prover.limits[value] = limits
            self._facts[value] = Facts(limits.low, limits.high, Polynomial.of(value))
        return value

    def facts(self, value: Value) -> Facts:
        if value.known is not None:
            return Facts(int(value.known), int(value.known), Polynomial.of(int(value.known)))
        if value not in self._facts:
            self.atom(value, Limits(int(np.iinfo(value.dtype).min), int(np.iinfo(value.dtype).max)))
        return self._facts[value]

    def polynomial(self, value: Value) -> Polynomial:
        return self.facts(value).polynomial

    def of(self, value: Value) -> Value:
        """The integer with the value of a bool or of one of NumPy's integers."""
        if value.known is not None:
            return self.constant(int(value.known))
        if value.dtype in (INT64, UINT64, WIDE):
            return value
        if value in self._wholes:
            return self._wholes[value]
        low, high = (0, 1) if value.dtype == BOOL else self.facts(value)[:2]
        return self.atom(self.builder.cast(value, INT64), Limits(low, high))

    def typed(self, parameter: Value, dtype: DType) -> Value:
        """As one of NumPy's integers, which holds it. What is known of it is kept."""
        with self.builder.at_start():
            value = self.builder.cast(parameter, dtype)
        self._wholes[value] = parameter
        return value

    def _as(self, value: Value, dtype: DType) -> Value:
        """In a type that holds it."""
        return self.builder.cast(value, dtype) if value.known is None else self.builder.constant(value.known, dtype)

    def _common(self, *values: Value, low: int = 0, high: int = 0) -> list[Value]:
        facts = [self.facts(value) for value in values]
        dtype = dtype_for(min(low, *(each.low for each in facts)), max(high, *(each.high for each in facts)))
        return [self._as(value, dtype) for value in values]

    def _opaque(self, op: Op, operands: list[Value], limits: Limits) -> Value:
        if limits.low == limits.high:
            return self.constant(limits.low)
        is_unsigned = op in (Op.FLOOR_DIVIDE, Op.REMAINDER) and all(self.facts(each).low >= 0 for each in operands)
        widened = self._common(*operands, low=limits.low, high=2**63 if is_unsigned else limits.high)
        value = self.builder.apply(op, widened[-1].dtype, *widened)
        return self.atom(self.builder.cast(value, dtype_for(limits.low, limits.high)), limits)

    def _exact(self, op: Op, left: Value, right: Value, facts: Facts) -> Value:
        polynomial = facts.polynomial
        if polynomial.known is not None:
            return self.constant(polynomial.known)
        if len(polynomial.terms) == 1 and polynomial.key == Polynomial.of(atom := next(iter(polynomial.atoms))).key:
            return atom

        def make() -> Value:
            operands = self._common(left, right, low=facts.low, high=facts.high)
            value = self.builder.fresh(op, operands[0].dtype, *operands, attribute=EXACT)
            value = self.builder.cast(value, dtype_for(facts.low, facts.high))
            if len(polynomial.terms) > _MOST_TERMS:
                return self.atom(value, Limits(facts.low, facts.high))
            self._facts[value] = facts
            return value

        return self.builder.remembered((polynomial.key, facts[:2]), make)

    def _arithmetic(self, op: Op, function: Callable[..., object], left: Value, right: Value) -> Value:
        a, b = self.facts(left), self.facts(right)
        ends = [function(x, y) for x in a[:2] for y in b[:2]]
        low, high = min(ends), max(ends)  # type: ignore[type-var]
        assert isinstance(low, int) and isinstance(high, int)
        if max(-low, high) >= 2 ** (WIDE_BITS - 2):
            return self._arithmetic(op, function, self.narrow(left), self.narrow(right))
        if op is not Op.MULTIPLY and max(-b.low, b.high) <= SMALL_STEP:
            low, high = (old if abs(old) == UNREACHED else new for old, new in ((a.low, low), (a.high, high)))
        polynomial = function(a.polynomial, b.polynomial)
        assert isinstance(polynomial, Polynomial)
        if dtype_for(low, high) != INT64 and self.prover.holds(
            polynomial + UNREACHED // 2, -polynomial + UNREACHED // 2
        ):
            low, high = max(low, -UNREACHED // 2), min(high, UNREACHED // 2)
        return self._exact(op, left, right, Facts(low, high, polynomial))

    def add(self, left: Value, right: Value) -> Value:
        if self.facts(left).high - self.facts(left).low < self.facts(right).high - self.facts(right).low:
            left, right = right, left
        return self._arithmetic(Op.ADD, operator.add, left, right)

    def subtract(self, left: Value, right: Value) -> Value:
        return self._arithmetic(Op.SUBTRACT, operator.sub, left, right)

    def multiply(self, left: Value, right: Value) -> Value:
        return self._arithmetic(Op.MULTIPLY, operator.mul, left, right)

    def offset(self, start: Value, index: Value, stride: Value) -> Value:
        """`start + index * stride` within an array, which cannot overflow."""
        half = UNREACHED // 2
        if stride.known == 1 and index.dtype == INT64:
            return self._exact(
                Op.ADD, start, index, Facts(-half, half, self.polynomial(start) + self.polynomial(index))
            )
        step = self._exact(
            Op.MULTIPLY, index, stride, Facts(-half, half, self.polynomial(index) * self.polynomial(stride))
        )
        return self._exact(Op.ADD, start, step, Facts(-half, half, self.polynomial(start) + self.polynomial(step)))

    def clamped(self, value: Value, exactly: bool = False) -> Value:
        """Cut off at a size that no count reaches, so that a sum of two fits a word. Or checked to lie within it."""
        facts, limit = self.facts(value), 2**61
        if exactly:
            return self.narrow(value, -limit, limit)
        value = self.minimum(value, self.constant(limit)) if facts.high > limit else value
        return self.maximum(value, self.constant(-limit)) if facts.low < -limit else value

    def pinned_unit(self, value: Value) -> Value:
        """As a constant, if it can be proved to be 1 or -1."""
        units = map(self.constant, (1, -1))
        return next((unit for unit in units if self.are_equal(value, unit)), value)

    def stepped(self, start: Value, rounds: Value, step: Value, limits: Limits) -> Value:
        """`start + rounds * step`, which lies within the limits. For a step of one it keeps its polynomial."""
        if step.known in (1, -1):
            polynomial = self.polynomial(start) + self.polynomial(rounds) * step.known
            return self._exact(Op.ADD if step.known > 0 else Op.SUBTRACT, start, rounds, Facts(*limits[:2], polynomial))
        if None not in (start.known, rounds.known, step.known):
            return self.constant(start.known + rounds.known * step.known)
        distance = self.builder.apply(Op.MULTIPLY, INT64, rounds, step)
        return self.atom(self.builder.fresh(Op.ADD, INT64, start, distance), limits)

    def within(self, value: Value, low: int, high: int) -> Value:
        """The condition."""
        return self.builder.both(
            self.compare(Op.LESS_EQUAL, self.constant(low), value),
            self.compare(Op.LESS_EQUAL, value, self.constant(high)),
        )

    def narrow(self, value: Value, low: int = WORD[0], high: int = WORD[1]) -> Value:
        """The same number, known to lie in that interval."""
        facts = self.facts(value)
        if low <= facts.low and facts.high <= high:
            return value
        self.builder.check(self.within(value, low, high), None)
        if facts.high < low or high < facts.low:
            return self.constant(low)
        low, high = max(low, facts.low), min(high, facts.high)
        copy = self.builder.fresh(Op.CAST, dtype_for(low, high), value)
        return self.atom(copy, Limits(low, high, (facts.polynomial,), (facts.polynomial,)))

    def is_at_most(self, left: Value, right: Value) -> bool:
        """Whether that can be proved."""
        a, b = self.facts(left), self.facts(right)
        return a.high <= b.low or self.prover.holds(b.polynomial - a.polynomial)

    def is_natural(self, value: Value) -> bool:
        return self.is_at_most(self.constant(0), value)

    def are_equal(self, left: Value, right: Value) -> bool:
        difference = self.polynomial(left) - self.polynomial(right)
        return left is right or self.prover.holds(difference, -difference)

    def compare(self, op: Op, left: Value, right: Value) -> Value:
        a, b = self.facts(left), self.facts(right)
        known = (a.polynomial - b.polynomial).known
        low, high = (a.low - b.high, a.high - b.low) if known is None else (known, known)
        holds = {Op.LESS: operator.lt, Op.LESS_EQUAL: operator.le, Op.EQUAL: operator.eq, Op.NOT_EQUAL: operator.ne}[op]
        outcomes = {holds(difference, 0) for difference in (low, min(max(low, 0), high), high)}
        if len(outcomes) == 1:
            return self.builder.constant(outcomes.pop(), BOOL)
        return self.builder.compare(op, *self._common(left, right))

    def choose(self, condition: Value, chosen: Value, otherwise: Value, limits: Limits | None = None) -> Value:
        if condition.known is not None or chosen is otherwise:
            return chosen if condition.known else otherwise
        a, b = self.facts(chosen), self.facts(otherwise)
        limits = limits or Limits(min(a.low, b.low), max(a.high, b.high))
        value = self.builder.choose(condition, *self._common(chosen, otherwise))
        return self.atom(self.builder.cast(value, dtype_for(limits.low, limits.high)), limits)

    def minimum(self, left: Value, right: Value, proves: bool = True) -> Value:
        if proves and (is_left := self.is_at_most(left, right)) | (not is_left and self.is_at_most(right, left)):
            return left if is_left else right
        a, b = self.facts(left), self.facts(right)
        limits = Limits(min(a.low, b.low), min(a.high, b.high), (), (a.polynomial, b.polynomial))
        return self.choose(self.compare(Op.LESS, right, left), right, left, limits)

    def maximum(self, left: Value, right: Value, proves: bool = True) -> Value:
        if proves and (is_left := self.is_at_most(right, left)) | (not is_left and self.is_at_most(left, right)):
            return left if is_left else right
        a, b = self.facts(left), self.facts(right)
        most = self.prover.most(a.polynomial) if proves and right.known is not None else None  # as of `x[i : i + 32]`
        above = (most,) if most is not None and self.prover.holds(most - b.polynomial) else ()
        limits = Limits(max(a.low, b.low), max(a.high, b.high), (a.polynomial, b.polynomial), above)
        return self.choose(self.compare(Op.LESS, left, right), right, left, limits)

    def _power_of_two(self, value: Value) -> int | None:
        known = value.known
        return known.bit_length() - 1 if known is not None and known > 0 and known & (known - 1) == 0 else None

    def _dividing(self, function: Callable[..., int], left: Value, right: Value) -> tuple[Value, Value]:
        fits = dtype_for(min(self.facts(left).low, self.facts(right).low), 0) == INT64
        is_natural = self.facts(left).low >= 0 and self.facts(right).low >= 0
        bounds = (0, 2**64 - 1) if is_natural and fits else (WORD[0] + 1, WORD[1])
        left, right = self.narrow(left, *bounds), self.narrow(right, *bounds)
        is_safe = self.compare(Op.NOT_EQUAL, right, self.constant(0))
        if not is_safe.known and not self.is_at_most(self.constant(1), right):
            self.builder.check(is_safe, function, (int, self.constant(1)), (int, right))
        return left, right

    def floor_divide(self, left: Value, right: Value) -> Value:
        if (shift := self._power_of_two(right)) is not None:
            return self.right_shift(left, self.constant(shift))
        left, right = self._dividing(operator.floordiv, left, right)
        a, b = self.facts(left), self.facts(right)
        if a.low >= 0 and b.low >= 0:
            return self._opaque(Op.FLOOR_DIVIDE, [left, right], Limits(0, a.high // max(b.low, 1), (), (a.polynomial,)))
        largest = max(-a.low, a.high)
        return self._opaque(Op.FLOOR_DIVIDE, [left, right], Limits(-largest, largest))

    def remainder(self, left: Value, right: Value) -> Value:
        if self._power_of_two(right) is not None:
            return self.bitwise(Op.BITWISE_AND, left, self.constant(right.known - 1))
        left, right = self._dividing(operator.mod, left, right)
        a, b = self.polynomial(left), self.facts(right)
        above = (b.polynomial - 1,) if b.low >= 0 else ()
        limits = Limits(min(0, b.low + 1), max(0, b.high - 1), (), above)
        is_plain = right.known is not None or b.low < 0 or b.high > UNREACHED  # a constant needs no division
        if is_plain or not self.prover.holds(a + b.polynomial, b.polynomial * 2 - a - 1):
            return self._opaque(Op.REMAINDER, [left, right], limits)
        value, zero = left, self.constant(0)  # within a period of its place, as a neighbour on a periodic grid is
        if not self.is_natural(left):
            value = self.choose(self.compare(Op.LESS, left, zero), self.add(left, right), value)
        if not self.prover.holds(b.polynomial - a - 1):
            value = self.choose(self.compare(Op.LESS, left, right), value, self.subtract(left, right))
        return left if value is left else self.atom(self.builder.fresh(Op.CAST, INT64, value), limits)

    def _count(self, function: Callable[..., int], count: Value) -> Value:
        count = self.narrow(count)
        if not self.is_natural(count):
            is_valid = self.compare(Op.LESS_EQUAL, self.constant(0), count)
            self.builder.check(is_valid, function, (int, self.constant(1)), (int, count))
        return self.maximum(count, self.constant(0), proves=False)

    def left_shift(self, value: Value, count: Value) -> Value:
        count = self._count(operator.lshift, count)
        if count.known is not None and count.known <= _MOST_SHIFT:
            return self.multiply(value, self.constant(1 << count.known))
        if not self.is_at_most(count, self.constant(_MOST_SHIFT)):
            count = self.narrow(count, 0, _MOST_SHIFT)
        a = self.facts(value := self.narrow(value, WORD[0], 2**64 - 1))
        most = min(self.facts(count).high, _MOST_SHIFT)
        return self._opaque(
            Op.LEFT_SHIFT, [value, count], Limits(min(a.low << most, a.low), max(a.high << most, a.high))
        )

    def right_shift(self, value: Value, count: Value) -> Value:
        count = self._count(operator.rshift, count)
        a, shifts = self.facts(value), [min(end, WIDE_BITS) for end in self.facts(count)[:2]]
        ends = [end >> shift for end in a[:2] for shift in shifts]
        above = (a.polynomial,) if a.low >= 0 else ()
        return self._opaque(Op.RIGHT_SHIFT, [value, count], Limits(min(ends), max(ends), (), above))

    def bitwise(self, op: Op, left: Value, right: Value) -> Value:
        a, b = self.facts(left), self.facts(right)
        naturals = [each for each in (a, b) if each.low >= 0]
        if op is Op.BITWISE_AND and naturals:
            limits = Limits(0, min(each.high for each in naturals), (), tuple(each.polynomial for each in naturals))
        else:
            size = 1 << max((end if end >= 0 else ~end).bit_length() for end in (*a[:2], *b[:2]))
            limits = Limits(0 if len(naturals) == 2 else -size, size - 1)
        return self._opaque(op, [left, right], limits)

    def as_float(self, value: Value, exactly: bool = False) -> Value:
        """`exactly`: only where no rounding happens, as comparisons and `/` need."""
        if value.known is not None and abs(value.known) <= 2**53:
            return self.builder.constant(float(value.known), FLOAT64)
        facts = self.facts(value)
        if exactly and any(abs(end) > 2**53 and abs(end) != UNREACHED for end in facts[:2]):
            value = self.narrow(value, -(2**53), 2**53)
        elif value.dtype == WIDE:
            value = self.narrow(value, *((0, 2**64 - 1) if facts.low >= 0 else WORD))
        return self.builder.cast(value, FLOAT64)
