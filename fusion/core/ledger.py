"""Does the arithmetic of sizes, and keeps the conditions under which their comparisons come out as they did today."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fusion.core import polynomials
from fusion.core.polynomials import EVERYTHING, Interval, Polynomial
from fusion.core.sizes import Size, Value, map_sizes, sizes_in

_RING = {operator.add: polynomials.add, operator.sub: polynomials.subtract, operator.mul: polynomials.multiply}
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)


@dataclass(slots=True)
class Condition:
    """An integer lies between these bounds, and is none of `excluded`."""

    low: float = -math.inf
    high: float = math.inf
    excluded: set[int] = field(default_factory=set)


class SizeLedger:
    """Equal polynomials are one `Size`, and an operation is worked out once.

    `conditions` are on integers, by their serials. `outcomes` are those of comparisons with floats: a template, its
    operands and its value. `variables` have the names that the generated code knows them by. `kept` is for what
    has been worked out from these sizes, by their `spelling`.
    """

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.variables: dict[str, Size] = {}
        self.conditions: dict[int, Condition] = {}
        self.outcomes: list[tuple[str, tuple[Any, Any], bool]] = []
        self.kept: dict[Any, Any] = {}
        self.is_closed = False  # once the conditions have been written out
        self._by_terms: dict[Polynomial, Size] = {}
        self._ranges: dict[int, Interval] = {}  # that sizes have by their nature, or that others check
        self.done: dict[Any, Any] = {}

    def variable(self, name: str, today: int) -> Any:
        if name not in self.variables:
            self.variables[name] = self._unknown(name, None, (), today)
        return self.variables[name]

    @property
    def is_open(self) -> bool:
        """Whether the conditions leave some variable a choice."""
        return any(low < high for low, high in (self._bounds(each.terms) for each in self.variables.values()))

    def assume(self, outer: "SizeLedger") -> None:
        """Take for granted the bounds that another ledger has on our variables, and on polynomials in them."""
        for serial in {*outer.conditions, *outer._ranges}:
            size = outer.sizes[serial]
            unknowns = size.operands if not size.template else (size,)
            if all(not each.operands and each.template in self.variables for each in unknowns):
                scale, part, _ = polynomials.primitive(self.adopted(size).terms)
                low, high = outer._bounds(size.terms)
                if abs(scale) == 1:
                    self._ranges[self._of(part).serial] = (low, high) if scale == 1 else (-high, -low)

    def adopted(self, value: Value) -> Value:
        """With the same formulas in our variables of the same names."""
        found: dict[int, Any] = {}

        def adopt(size: Any) -> Any:
            if type(size) is not Size:
                return size
            if size.serial not in found:
                operands = map(adopt, size.operands)
                if not size.template:
                    terms = [scale * math.prod([next(operands) for _ in each]) for each, scale in size.terms]
                    found[size.serial] = sum(terms)
                elif size.operands:
                    found[size.serial] = self.compute(size.template, size.function, *operands)
                else:
                    found[size.serial] = self.variables[size.template]
            return found[size.serial]

        return map_sizes(adopt, value)

    def compute(self, template: str, function: Callable[..., Any], *operands: Any) -> Any:
        key = template, *map(self._key, operands)
        if key not in self.done:
            if function in _DIVISIONS:
                bool(operands[1])  # whether it raises is a condition, even if nothing needs the quotient
            value = function(*map(_today, operands))
            kinds = {type(_today(each)) for each in operands}
            if Size not in map(type, operands):
                self.done[key] = value
            elif type(value) is int and float not in kinds:
                self.done[key] = self._integer(template, function, operands, value)
            elif function in (min, max) and len(kinds) > 1:  # the type of the result depends on the values
                self.done[key] = function(operands)
            else:
                self.done[key] = self._unknown(template, function, operands, value)
        return self.done[key]

    def decide(self, template: str, function: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
        key = template, self._key(left), self._key(right)
        if key not in self.done:
            a, b = _today(left), _today(right)
            outcome = self.done[key] = function(a, b)
            if type(a) is float or type(b) is float:
                assert not self.is_closed
                self.outcomes.append((template, (left, right), outcome))
            else:
                # The outcomes for a difference that is negative, zero and positive, where they are today's.
                below, at, above = (function(sign, 0) == outcome for sign in (-1, 0, 1))
                self._require(polynomials.subtract(_terms(left), _terms(right)), below, at, above)
        return self.done[key]  # type: ignore[no-any-return]

    def _key(self, number: Any) -> Any:
        if type(number) is not Size:
            return number.hex() if type(number) is float else number
        assert number.ledger is self
        return (number.serial,)

    def _require(self, difference: Polynomial, below: bool, at: bool, above: bool) -> None:
        scale, part, shift = polynomials.primitive(difference)
        if not part:
            return
        if scale < 0:
            scale, shift, below, above = -scale, -shift, above, below
        size, (low, high) = self._of(part), self._bounds(part)
        root, is_between = -shift // scale, -shift % scale != 0  # the difference is zero there, or just beyond
        least = low if below else root + (is_between or not at)
        most = high if above else root - (not is_between and not at)
        excludes = below and above and not is_between and low <= root <= high
        if least > low or most < high or excludes:
            condition = self.conditions.setdefault(size.serial, Condition())
            assert not self.is_closed or (excludes and root in condition.excluded)
            condition.excluded.update([root] * excludes)
            least, most = max(least, low), min(most, high)
            while least in condition.excluded:
                least += 1
            while most in condition.excluded:
                most -= 1
            condition.low = least if least > low else condition.low
            condition.high = most if most < high else condition.high

    def _bounds(self, terms: Polynomial) -> Interval:
        """What the conditions so far imply."""
        scale, part, shift = polynomials.primitive(terms)
        if not part:
            return shift, shift
        low, high = polynomials.interval(part, self._known_bounds)
        if (size := self._by_terms.get(part)) is not None:
            own = self._known_bounds(size.serial)
            low, high = max(low, own[0]), min(high, own[1])
        low, high = sorted((scale * low + shift, scale * high + shift))
        return low, high

    def _known_bounds(self, serial: int) -> Interval:
        (low, high), condition = self._ranges.get(serial, EVERYTHING), self.conditions.get(serial)
        return (low, high) if condition is None else (max(low, condition.low), min(high, condition.high))

    def _of(self, terms: Polynomial) -> Any:
        if not terms or not terms[0][0]:
            return terms[0][1] if terms else 0
        if terms not in self._by_terms:
            value = sum(scale * math.prod(self.sizes[n].today for n in monomial) for monomial, scale in terms)
            self._by_terms[terms] = size = Size(self, len(self.sizes), terms, value)
            size.operands = tuple(self.sizes[n] for monomial, _ in terms for n in monomial)
            self.sizes.append(size)
        return self._by_terms[terms]

    def _unknown(
        self, template: str, function: Any, operands: tuple[Any, ...], value: Any, bounds: Interval = EVERYTHING
    ) -> Size:
        key = "unknown", template, *map(self._key, operands)
        if key not in self.done:
            serial = len(self.sizes)
            size = self.done[key] = Size(self, serial, polynomials.unknown(serial), value)
            size.template, size.function, size.operands = template, function, operands
            self._by_terms[size.terms], self._ranges[serial] = size, bounds
            self.sizes.append(size)
        return self.done[key]  # type: ignore[no-any-return]

    def _integer(self, template: str, function: Any, operands: tuple[Any, ...], value: int) -> Any:
        first, last = _terms(operands[0]), _terms(operands[-1])
        if function in _RING:
            return self._of(_RING[function](first, last))
        if function in (operator.floordiv, operator.mod) and operands[1] > 0:
            return self._divided(template, function, first, last)
        if function in (min, max):
            low, high = self._bounds(polynomials.subtract(first, last))
            if low >= 0 or high <= 0:
                return operands[(low >= 0) == (function is min)]
            lows, highs = zip(self._bounds(first), self._bounds(last), strict=True)
            return self._unknown(template, function, operands, value, (function(lows), function(highs)))
        return self._unknown(template, function, operands, value)

    def _divided(self, template: str, function: Any, dividend: Polynomial, divisor: Polynomial) -> Any:
        """By a divisor that is positive."""
        quotient, rest = polynomials.divide(dividend, divisor)
        (low, high), (smallest, largest) = self._bounds(rest), self._bounds(divisor)
        known = None  # what is left of the quotient, if that is fixed
        if smallest == largest and math.isfinite(high - low) and low // smallest == high // smallest:
            known = int(low // smallest)
        elif low >= 0 and self._bounds(polynomials.subtract(rest, divisor))[1] < 0:
            known = 0
        elif high < 0 and self._bounds(polynomials.add(rest, divisor))[0] >= 0:
            known = -1
        if known is not None and function is operator.mod:
            return self._of(polynomials.subtract(rest, polynomials.multiply(divisor, polynomials.constant(known))))
        if known is not None:
            return self._of(polynomials.add(quotient, polynomials.constant(known)))
        operands = self._of(rest), self._of(divisor)
        value = function(*map(_today, operands))
        if function is operator.mod:
            return self._unknown(template, function, operands, value, (0, largest - 1))
        ends = [[_floor_divided(end, each) for each in (smallest, largest)] for end in (low, high)]
        left = self._unknown(template, function, operands, value, (min(ends[0]), max(ends[1])))
        return self._of(polynomials.add(quotient, left.terms))


def ledger_of(value: Any) -> SizeLedger | None:
    """That of the sizes in the value, if it has any."""
    return next((size.ledger for size in sizes_in(value)), None)  # type: ignore[return-value]


def variables_in(value: Any) -> dict[str, int]:
    """Those that its sizes depend on, with today's values."""
    pending, seen, found = list(sizes_in(value)), set(), {}
    while pending:
        if (size := pending.pop()).serial not in seen:
            seen.add(size.serial)
            pending += [each for each in size.operands if type(each) is Size]
            if not size.operands:
                found[size.template] = size.today
    return dict(sorted(found.items()))


def _floor_divided(end: float, divisor: float) -> float:
    return end if math.isinf(end) else -(end < 0) if math.isinf(divisor) else end // max(divisor, 1)


def _today(number: Any) -> Any:
    return number.today if type(number) is Size else number


def _terms(number: Any) -> Polynomial:
    return number.terms if type(number) is Size else polynomials.constant(int(number))
