"""Cheap formulas for a quantized function of two 8-bit codes. One is used only if it is right for all 65,536 pairs.

The constants are fitted to the definition's own results, so whatever rounds to the same codes qualifies: a sum, a
difference or a product, a weighted blend, any of them clipped. They are run-time scalars, and compile nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusion.core import graph
from fusion.core.dtypes import FLOAT32, INT32, DType, HostArray
from fusion.core.graph import Node, apply, cast
from fusion.core.interpreter import interpret
from fusion.quant.rounding import unrounded

# Rounding noise decides the few pairs that lie next to a tie, so the best constants are not always the nearest.
_NUDGES = np.array(sorted(range(-8, 9), key=abs))
# A function that is farther than this from its fitted curve, in codes, is another function.
_MISFIT = 1e-2
# Added to a small float32, this leaves the nearest integer in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)


def _integer(value: int) -> Node:
    return graph.scalar(np.array(value).astype(INT32), INT32)  # an intermediate may wrap, if the total does not


@dataclass(frozen=True, slots=True)
class Sum:
    """`(x * x_weight + y * y_weight + offset) >> shift`"""

    x_weight: int
    y_weight: int
    offset: int
    shift: int

    def __call__(self, x: Node, y: Node) -> Node:
        total = x * _integer(self.x_weight) + y * _integer(self.y_weight) + _integer(self.offset)
        return total >> _integer(self.shift)


@dataclass(frozen=True, slots=True)
class Product:
    """`rint((x - x_zero) * (y - y_zero) * factor) + zero_point`"""

    x_zero: int
    y_zero: int
    factor: float
    zero_point: int

    def __call__(self, x: Node, y: Node) -> Node:
        exact = (x - _integer(self.x_zero)) * (y - _integer(self.y_zero))
        rounded = cast(exact, FLOAT32) * graph.scalar(self.factor, FLOAT32) + float(_ROUNDER)
        return graph.bitcast(rounded, INT32) + _integer(self.zero_point - int(_ROUNDER.view(INT32)))


@dataclass(frozen=True, slots=True)
class Formula:
    """An unsaturated code, and the limits that it is held to."""

    unsaturated: Sum | Product
    lowest: int
    highest: int
    dtype: DType

    def __call__(self, x: Node, y: Node) -> Node:
        code = self.unsaturated(cast(x, INT32), cast(y, INT32))
        return cast(apply("minimum", apply("maximum", code, _integer(self.lowest)), _integer(self.highest)), self.dtype)


def find_formula(definition: Node, x: Node, y: Node) -> Formula | None:
    """`definition` is a quantized function of `x` and `y`, which together run through all pairs of codes."""
    known = {node: interpret(node) for node in (x, y)}
    steps, zero_point = unrounded(definition)
    known[steps] = interpret(steps, known)
    expected = interpret(definition, known)
    lowest, highest = int(expected.min()), int(expected.max())
    inside = (expected > lowest) & (expected < highest)
    if not inside.any():
        return None
    first, second, codes = (each.astype(np.int64) for each in (known[x], known[y], expected))
    both, x_slope, y_slope, intercept = fit = _bilinear_fit(first[inside], second[inside], known[steps][inside])
    if not np.isfinite(fit).all():
        return None
    zero = int(interpret(zero_point)[0])
    candidates: Iterator[Sum | Product]
    if abs(both) * 256**2 < _MISFIT:
        candidates = _sums(first, second, codes, x_slope, y_slope, intercept + zero)
    else:
        candidates = _products(
            first, second, codes, Product(round(-y_slope / both), round(-x_slope / both), both, zero)
        )
    formulas = (Formula(each, lowest, highest, definition.dtype) for each in candidates)
    return next((each for each in formulas if np.array_equal(interpret(each(x, y), known), expected)), None)


def _bilinear_fit(x: HostArray, y: HostArray, values: HostArray) -> list[float]:
    """The coefficients of `x * y`, `x`, `y` and 1, or NaN if the values are no such function."""
    terms = np.stack([x * y, x, y, np.ones_like(x)]).astype(np.float64)
    # `einsum` leaves BLAS's threads asleep, which would otherwise spin beside the kernel that is about to run.
    products, moments = np.einsum("in,jn->ij", terms, terms), np.einsum("in,n->i", terms, values.astype(np.float64))
    coefficients = np.linalg.lstsq(products, moments, rcond=1e-14)[0]
    fits = np.abs(np.einsum("in,i->n", terms, coefficients) - values).max() < _MISFIT
    return [float(each) if fits else np.nan for each in coefficients]


def _sums(x: HostArray, y: HostArray, codes: HostArray, x_slope: float, y_slope: float, offset: float) -> Iterator[Sum]:
    """Each pair bounds the offset from below and from above. Find weights for which the bounds leave room."""
    shift = 31 - (int(np.abs(x * x_slope + y * y_slope + offset).max()) + 2).bit_length()
    if shift < 0:
        return
    x_weight, y_weight = round(x_slope * 2**shift), round(y_slope * 2**shift)
    least_offsets = (codes << shift) - x * x_weight - y * y_weight
    x_nudges, y_nudges = (each.reshape(-1, 1) for each in np.meshgrid(_NUDGES, _NUDGES))

    def tightest(bounds: HostArray, applies: HostArray, sign: int) -> HostArray:
        """For each nudge, the greatest of `sign * bounds`. Only those near the top can become it."""
        near = applies & (sign * bounds >= (sign * bounds[applies]).max() - 4 * 256 * _NUDGES.max())
        greatest: HostArray = (sign * (bounds[near] - x[near] * x_nudges - y[near] * y_nudges)).max(axis=1)
        return sign * greatest

    least = tightest(least_offsets, codes > codes.min(), 1)
    most = tightest(least_offsets + (1 << shift) - 1, codes < codes.max(), -1)
    for n in np.flatnonzero(least <= most)[:1]:
        yield Sum(x_weight + int(x_nudges[n, 0]), y_weight + int(y_nudges[n, 0]), int(least[n]), shift)


def _products(x: HostArray, y: HostArray, codes: HostArray, nearest: Product) -> Iterator[Product]:
    """The factors around the nearest that are right next to the ties."""
    if max(abs(nearest.x_zero), abs(nearest.y_zero)) > 1 << 10:
        return
    exact = (x - nearest.x_zero) * (y - nearest.y_zero)
    near = np.abs(exact * nearest.factor % 1 - 0.5) < _MISFIT
    exact, wanted = exact[near].astype(FLOAT32), codes[near]
    for factor in (np.float32(nearest.factor).view(INT32) + _NUDGES.astype(INT32)).view(FLOAT32):
        if np.array_equal(np.clip(np.rint(exact * factor) + nearest.zero_point, codes.min(), codes.max()), wanted):
            yield Product(nearest.x_zero, nearest.y_zero, float(factor), nearest.zero_point)
            return
