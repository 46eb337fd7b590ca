"""Cheap formulas for a quantized function of two 8-bit codes. One is used only if it is right for all 65,536 pairs.

The constants are fitted to the definition's own results, so whatever rounds to the same codes qualifies: a sum, a
difference or a product, a weighted blend, any of them clipped. They are run-time scalars, and compile nothing.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusion.core import graph
from fusion.core.dtypes import FLOAT32, INT32, DType, HostArray
from fusion.core.graph import Node, apply, cast
from fusion.core.interpreter import interpret
from fusion.core.operations import Op
from fusion.quant.rounding import nearest_plus, unrounded

# Rounding noise decides the few pairs that lie next to a tie, so the best constants are not always the nearest.
_NUDGES = np.array(sorted(range(-8, 9), key=abs))
# A function that is farther than this from its fitted curve, in codes, is another function.
_MISFIT = 1e-2
# The fit averages the noise of so many pairs to well below one nudge.
_FITTED_PAIRS = 4000


def _integer(value: int) -> Node:
    return graph.scalar(np.array(value).astype(INT32), INT32)  # an intermediate may wrap, if the total does not


@dataclass(frozen=True, slots=True)
class ShiftedSum:
    """`(x * x_weight + y * y_weight + offset) >> shift`"""

    x_weight: int
    y_weight: int
    offset: int
    shift: int

    def __call__(self, x: Node, y: Node) -> Node:
        total = x * _integer(self.x_weight) + y * _integer(self.y_weight) + _integer(self.offset)
        return total >> _integer(self.shift)


@dataclass(frozen=True, slots=True)
class ScaledProduct:
    """`rint((x - x_zero) * (y - y_zero) * factor) + zero_point`"""

    x_zero: int
    y_zero: int
    factor: float
    zero_point: int

    def __call__(self, x: Node, y: Node) -> Node:
        exact = (x - _integer(self.x_zero)) * (y - _integer(self.y_zero))
        return nearest_plus(cast(exact, FLOAT32) * graph.scalar(self.factor, FLOAT32), _integer(self.zero_point))


@dataclass(frozen=True, slots=True)
class PairFormula:
    """An unsaturated code, and the limits that it is held to."""

    unsaturated: ShiftedSum | ScaledProduct
    lowest: int
    highest: int
    dtype: DType

    def __call__(self, x: Node, y: Node) -> Node:
        code = self.unsaturated(cast(x, INT32), cast(y, INT32))
        return cast(
            apply(Op.MINIMUM, apply(Op.MAXIMUM, code, _integer(self.lowest)), _integer(self.highest)), self.dtype
        )


def find_formula(definition: Node, x: Node, y: Node) -> PairFormula | None:
    """`definition` is a quantized function of `x` and `y`, which together run through all pairs of codes."""
    known = {node: interpret(node) for node in (x, y)}
    steps, zero_point = unrounded(definition)
    known[steps] = interpret(steps, known)
    expected = interpret(definition, known)
    lowest, highest = int(expected.min()), int(expected.max())
    inside = np.flatnonzero((expected > lowest) & (expected < highest))
    if not inside.size:
        return None
    inside = inside[:: inside.size // _FITTED_PAIRS | 1]
    first, second, codes = (each.astype(np.int64) for each in (known[x], known[y], expected))
    both, x_slope, y_slope, intercept = fit = _bilinear_fit(first[inside], second[inside], known[steps][inside])
    if not np.isfinite(fit).all():
        return None
    zero = int(interpret(zero_point)[0])
    candidates: Iterator[ShiftedSum | ScaledProduct]
    if abs(both) * 256**2 < _MISFIT:
        candidates = _sums(first, second, codes, x_slope, y_slope, intercept + zero)
    else:
        candidates = _products(
            first, second, codes, ScaledProduct(round(-y_slope / both), round(-x_slope / both), both, zero)
        )
    formulas = (PairFormula(each, lowest, highest, definition.dtype) for each in candidates)
    return next((each for each in formulas if np.array_equal(interpret(each(x, y), known), expected)), None)


def _bilinear_fit(x: HostArray, y: HostArray, values: HostArray) -> list[float]:
    """The coefficients of `x * y`, `x`, `y` and 1, or NaN if the values are no such function."""
    terms = np.stack([x * y, x, y, np.ones_like(x)]).astype(np.float64)
    # `einsum` leaves BLAS's threads asleep, which would otherwise spin beside the kernel that is about to run.
    products, moments = np.einsum("in,jn->ij", terms, terms), np.einsum("in,n->i", terms, values.astype(np.float64))
    coefficients = np.linalg.lstsq(products, moments, rcond=1e-14)[0]
    fits = np.abs(np.einsum("in,i->n", terms, coefficients) - values).max() < _MISFIT
    return [float(each) if fits else np.nan for each in coefficients]


def _sums(
    x: HostArray, y: HostArray, codes: HostArray, x_slope: float, y_slope: float, offset: float
) -> Iterator[ShiftedSum]:
    """Each pair bounds the offset from below and from above. Find weights for which the bounds leave room."""
    corners = itertools.product((x.min(), x.max()), (y.min(), y.max()))
    shift = 31 - (int(max(abs(a * x_slope + b * y_slope + offset) for a, b in corners)) + 2).bit_length()
    if shift < 0:
        return
    x_weight, y_weight = round(x_slope * 2**shift), round(y_slope * 2**shift)
    least_offsets = (codes << shift) - x * x_weight - y * y_weight
    floors = _near_top(least_offsets, -x, -y, codes > codes.min())
    ceilings = _near_top(1 - (1 << shift) - least_offsets, x, y, codes < codes.max())
    nudges = np.stack([np.ones(_NUDGES.size**2, int), *(each.ravel() for each in np.meshgrid(_NUDGES, _NUDGES))], 1)
    # Round scales put thousands of pairs on a tie, and a sample of them rules out most weights.
    samples = [each[:, :: each.shape[1] // 300 | 1] for each in (floors, ceilings)]
    for nudge in nudges[(nudges @ samples[0]).max(axis=1) <= -(nudges @ samples[1]).max(axis=1)]:
        if (least := int((nudge @ floors).max())) <= -(nudge @ ceilings).max():
            yield ShiftedSum(x_weight + int(nudge[1]), y_weight + int(nudge[2]), least, shift)
            return


def _near_top(bounds: HostArray, x: HostArray, y: HostArray, applies: HostArray) -> HostArray:
    """The columns (a bound, and what a nudge of each weight adds to it) that some nudge can make the greatest."""
    near = np.flatnonzero(applies & (bounds >= bounds[applies].max() - 4 * 256 * _NUDGES.max()))
    return np.stack([bounds[near], x[near], y[near]])


def _products(x: HostArray, y: HostArray, codes: HostArray, nearest: ScaledProduct) -> Iterator[ScaledProduct]:
    """The factors around the nearest that are right next to the ties."""
    if max(abs(nearest.x_zero), abs(nearest.y_zero)) > 1 << 10:
        return
    exact = (x - nearest.x_zero) * (y - nearest.y_zero)
    steps = exact * nearest.factor
    near = np.abs(steps - np.rint(steps)) > 0.5 - _MISFIT
    exact, wanted = exact[near].astype(FLOAT32), codes[near]
    for factor in (np.float32(nearest.factor).view(INT32) + _NUDGES.astype(INT32)).view(FLOAT32):
        if np.array_equal(np.clip(np.rint(exact * factor) + nearest.zero_point, codes.min(), codes.max()), wanted):
            yield ScaledProduct(nearest.x_zero, nearest.y_zero, float(factor), nearest.zero_point)
            return
