"""Polynomials with integer coefficients, in a normal form. Their unknowns are numbered."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the unknowns that are multiplied, in order
# Monomials with their coefficients, none of which is 0. The highest degree comes first, so a constant comes last.
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]
Interval: TypeAlias = tuple[float, float]

EVERYTHING: Interval = -math.inf, math.inf


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted([term for term in sums.items() if term[1]], key=lambda term: (-len(term[0]), term[0])))


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def unknown(number: int) -> Polynomial:
    return (((number,), 1),)


def add(first: Polynomial, second: Polynomial) -> Polynomial:
    return _collected(first + second)


def subtract(first: Polynomial, second: Polynomial) -> Polynomial:
    return _collected((*first, *((monomial, -coefficient) for monomial, coefficient in second)))


def multiply(first: Polynomial, second: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(a + b)), x * y) for a, x in first for b, y in second)


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder, such that `dividend = quotient * divisor + remainder`."""
    (leading, scale), quotient = divisor[0], constant(0)
    while True:
        for monomial, coefficient in dividend:
            if coefficient % scale == 0 and all(monomial.count(each) >= leading.count(each) for each in leading):
                rest = list(monomial)
                for each in leading:
                    rest.remove(each)
                term = ((tuple(rest), coefficient // scale),)
                quotient, dividend = add(quotient, term), subtract(dividend, multiply(term, divisor))
                break
        else:
            return quotient, dividend


def primitive(polynomial: Polynomial) -> tuple[int, Polynomial, int]:
    """A scale, a part and a shift, such that `polynomial = scale * part + shift`.

    Polynomials that differ only by a factor and a constant have the same part.
    """
    shift = sum(coefficient for monomial, coefficient in polynomial if not monomial)
    terms = [term for term in polynomial if term[0]]
    scale = math.gcd(*(coefficient for _, coefficient in terms)) * (-1 if terms and terms[0][1] < 0 else 1)
    return scale, tuple((monomial, coefficient // scale) for monomial, coefficient in terms), shift


def interval(polynomial: Polynomial, bounds: Callable[[int], Interval]) -> Interval:
    """Bounds on its values, given those of each unknown. They are exact for a linear one."""
    ranges = {each: bounds(each) for monomial, _ in polynomial for each in monomial}
    is_linear = not polynomial or len(polynomial[0][0]) <= 1
    if not is_linear:
        if any(low == -math.inf for low, _ in ranges.values()):
            return EVERYTHING
        # Counted from its least value no unknown is negative, and `n * m - n` shows that it cannot be.
        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in polynomial:
            term = constant(coefficient)
            for each in monomial:
                term = multiply(term, unknown(each) + constant(int(ranges[each][0])))
            terms += term
        polynomial = _collected(terms)
        ranges = {each: (0, high - low) for each, (low, high) in ranges.items()}
    least: float = 0
    most: float = 0
    for monomial, coefficient in polynomial:
        if all(ranges[each] != (0, 0) for each in monomial):
            low, high = sorted(coefficient * math.prod(ranges[each][side] for each in monomial) for side in (0, 1))
            least, most = least + low, most + high
    return least, most
