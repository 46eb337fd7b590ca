"""Odd functions that level off at 1, as piecewise polynomials whose coefficients are looked up in AVX-512 registers.

`rows[k]` holds every piece's coefficient of the k-th power. Beyond `limit` the function is 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fusion.cpu_kernels.maths import avx512
from fusion.cpu_kernels.maths.floats import at_most, rounder, with_sign
from fusion.cpu_kernels.vector import Vector

Rows = Sequence[Sequence[float]]


def _evaluate(rows: Rows, index: Vector, x: Vector) -> Vector:
    total = avx512.look_up(rows[-1], index)
    for row in reversed(rows[:-1]):
        total = total.multiply_add(x, avx512.look_up(row, index))
    return total


@dataclass(frozen=True, slots=True)
class BinadePieces:
    """Pieces are numbered by the bits of `slope * abs(x) + offset` from `shift` up, so they widen by doubling."""

    limit: float
    slope: float
    offset: float
    shift: int
    rows: Rows

    def __call__(self, x: Vector) -> Vector:
        magnitude = at_most(abs(x), self.limit)
        index = (magnitude.multiply_add(self.slope, self.offset).bits >> self.shift).view(x.dtype)
        return with_sign(_evaluate(self.rows, index, magnitude), x)


@dataclass(frozen=True, slots=True)
class ParabolaPieces:
    """Pieces are numbered by a parabola, so they widen smoothly. High degrees need an origin close to each piece."""

    limit: float
    slope: float
    bend: float
    origins: Sequence[float]
    rows: Rows

    def __call__(self, x: Vector) -> Vector:
        magnitude = at_most(abs(x), self.limit)
        index = magnitude.multiply_add(magnitude.multiply_add(-self.bend, self.slope), rounder(x))
        return with_sign(_evaluate(self.rows, index, magnitude - avx512.look_up(self.origins, index)), x)
