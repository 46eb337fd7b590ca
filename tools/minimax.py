"""Weighted minimax polynomials whose coefficients are exactly representable in a float type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np

Function = Callable[[Any], Any]

_NODES_PER_COEFFICIENT = 10
_LAWSON_ROUNDS = 60


@dataclass(frozen=True)
class Fit:
    """Coefficients from the constant term up, and the largest weighted error in units of the type's roundoff."""

    coefficients: tuple[float, ...]
    error: float


def rounded(value: Any, dtype: np.dtype[Any]) -> float:
    """The nearest value of `dtype`."""
    with mpmath.workprec(np.finfo(dtype).nmant + 1):
        return float(+mpmath.mpf(value))


def _orthonormalise(columns: list[list[Any]]) -> tuple[list[list[Any]], list[list[Any]]]:
    """Gram-Schmidt: an orthonormal basis, and each column's coordinates in it."""
    basis: list[list[Any]] = []
    coordinates = []
    for column in columns:
        along = []
        for unit in basis:
            along.append(mpmath.fdot(unit, column))
            column = [entry - along[-1] * part for entry, part in zip(column, unit, strict=True)]
        length = mpmath.sqrt(mpmath.fdot(column, column))
        basis.append([entry / length for entry in column])
        coordinates.append([*along, length])
    return basis, coordinates


def _lawson(basis: Any, residual: Any) -> Any:
    """The combination of columns that is nearest to `residual` in the maximum norm, by reweighted least squares."""
    weights = np.ones(len(residual))
    for _ in range(_LAWSON_ROUNDS):
        root = np.sqrt(weights)
        step = np.linalg.lstsq(basis * root[:, None], residual * root)[0]
        weights *= np.abs(residual - basis @ step) + 1e-300
        weights = weights / weights.max() + 1e-12
    return step


def fit(
    function: Function,
    interval: tuple[Any, Any],
    degree: int,
    dtype: np.dtype[Any],
    weight: Function | None = None,
    pinned: Sequence[float] = (),
) -> Fit:
    """Minimises `weight * |polynomial - function|`, by default the relative error. `pinned` are the first coefficients.

    Coefficients are rounded from the lowest up, and the rest are fitted again each time, so that they make up for it.
    """
    low, high = map(mpmath.mpf, interval)
    count = _NODES_PER_COEFFICIENT * (degree + 2)
    nodes = [(low + high + (high - low) * mpmath.cospi((index + 0.5) / count)) / 2 for index in range(count)]
    values = [function(node) for node in nodes]
    weights = [abs(weight(node)) for node in nodes] if weight else [1 / abs(value) for value in values]

    # The highest power comes first, so that fixing the lowest free coefficient only drops the last column.
    columns = [[scale * node**power for scale, node in zip(weights, nodes, strict=True)] for power in range(degree + 1)]
    target = [scale * value for scale, value in zip(weights, values, strict=True)]
    basis, coordinates = _orthonormalise([*reversed(columns), target])
    *wanted, distance = coordinates.pop()
    residual = np.array(basis.pop(), float) * float(distance)
    matrix = np.array(basis, float).T

    coefficients: list[float] = []
    for last in reversed(range(degree + 1)):
        if len(coefficients) < len(pinned):
            coefficient = pinned[len(coefficients)]
        else:
            best = wanted[last] + _lawson(matrix[:, : last + 1], residual)[last]
            coefficient = rounded(best / coordinates[last][last], dtype)
        coefficients.append(coefficient)
        wanted = [want - coefficient * part for want, part in zip(wanted, coordinates[last], strict=True)]
        residual = residual + matrix[:, last] * float(wanted.pop())
    return Fit(tuple(coefficients), float(np.abs(residual).max() / np.finfo(dtype).epsneg))
