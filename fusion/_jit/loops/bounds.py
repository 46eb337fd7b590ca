"""Proves inequalities among a nest's integers, so that an index needs no check and rounds can be told apart.

An integer is a polynomial over *atoms*: parameters, counters and opaque values. Each atom is replaced by one of its
bounds until only parameters are left. What then holds for today's parameters becomes a guard of the replay.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusion.core.nest import Value

Term = tuple[Value, ...]

_MOST_CANDIDATES = 12


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms = {term: factor for term, factor in terms.items() if factor}

    @staticmethod
    def of(value: "Polynomial | Value | int") -> "Polynomial":
        if isinstance(value, Polynomial):
            return value
        return Polynomial({(): value} if isinstance(value, int) else {(value,): 1})

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        terms = dict(self.terms)
        for term, factor in Polynomial.of(other).terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Polynomial(terms)

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        terms: dict[Term, int] = {}
        for (first, a), (second, b) in itertools.product(self.terms.items(), Polynomial.of(other).terms.items()):
            term = tuple(sorted(first + second, key=lambda atom: atom.serial))
            terms[term] = terms.get(term, 0) + a * b
        return Polynomial(terms)

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -Polynomial.of(other)

    @property
    def key(self) -> frozenset[tuple[Term, int]]:
        return frozenset(self.terms.items())

    @property
    def atoms(self) -> set[Value]:
        return {atom for term in self.terms for atom in term}

    @property
    def known(self) -> int | None:
        return None if self.atoms else self.terms.get((), 0)

    def split(self, atom: Value) -> "tuple[Polynomial, Polynomial] | None":
        """`a` and `b` such that this is `a * atom + b`, if it is linear in the atom."""
        if any(term.count(atom) > 1 for term in self.terms):
            return None
        slope = {tuple(x for x in term if x is not atom): factor for term, factor in self.terms.items() if atom in term}
        return Polynomial(slope), Polynomial({term: factor for term, factor in self.terms.items() if atom not in term})


class Limits(NamedTuple):
    """What is known of an atom: numbers that it lies between, and polynomials over older atoms that it does."""

    low: int
    high: int
    below: tuple[Polynomial, ...] = ()
    above: tuple[Polynomial, ...] = ()


class Prover:
    def __init__(self, require: Callable[[str], None]) -> None:
        self.require = require
        self.limits: dict[Value, Limits] = {}
        self.parameters: dict[Value, tuple[str, int]] = {}  # the replay's expression for each, and today's value

    def is_given(self, polynomial: Polynomial) -> bool:
        """Whether the replay can compute it before the loop begins."""
        return polynomial.atoms <= self.parameters.keys()

    def today(self, polynomial: Polynomial) -> int:
        terms = polynomial.terms.items()
        return sum(factor * math.prod(self.parameters[atom][1] for atom in term) for term, factor in terms)

    def text(self, polynomial: Polynomial) -> str:
        products = (
            " * ".join([*([str(factor)] if factor != 1 or not term else []), *(self.parameters[x][0] for x in term)])
            for term, factor in polynomial.terms.items()
        )
        return " + ".join(sorted(products)) or "0"

    def _lower_bounds(self, polynomial: Polynomial) -> Iterator[Polynomial]:
        """Polynomials over parameters alone."""
        atom = max(polynomial.atoms - self.parameters.keys(), key=lambda each: each.serial, default=None)
        if atom is None:
            yield polynomial
        elif (parts := polynomial.split(atom)) is not None:
            slope, rest = parts
            low, high, below, above = self.limits[atom]
            bounds: tuple[Polynomial | int, ...]
            bounds = (*below, low) if self.holds(slope) else (*above, high) if self.holds(-slope) else ()
            for bound in bounds:
                yield from self._lower_bounds(slope * bound + rest)

    def _is_sure(self, polynomial: Polynomial) -> bool:
        """Whether a polynomial over parameters is at least 0 for all that they can be."""
        least = 0
        for term, factor in polynomial.terms.items():
            least += min(factor * math.prod(ends) for ends in itertools.product(*(self.limits[x][:2] for x in term)))
        return least >= 0

    def holds(self, *polynomials: Polynomial) -> bool:
        """Whether each is at least 0. If so, the replay will check whatever that rests on."""
        witnesses = []
        for polynomial in polynomials:
            candidates = itertools.islice(self._lower_bounds(polynomial), _MOST_CANDIDATES)
            if (witness := next((each for each in candidates if self.today(each) >= 0), None)) is None:
                return False
            witnesses.append(witness)
        for witness in witnesses:
            if not self._is_sure(witness):
                self.require(f"{self.text(witness)} >= 0")
        return True

    def most(self, polynomial: Polynomial) -> Polynomial | None:
        """A polynomial over parameters that this one never exceeds."""
        bounds = [-each for each in itertools.islice(self._lower_bounds(-polynomial), _MOST_CANDIDATES)]
        return min(bounds, key=self.today, default=None)

    def exceeds(self, polynomial: Polynomial, threshold: float) -> bool:
        """Of a polynomial over parameters. The replay checks that the answer is the same."""
        answer = self.today(polynomial) > threshold
        if polynomial.known is None:
            self.require(f"{self.text(polynomial)} {'>' if answer else '<='} {int(threshold)}")
        return answer
