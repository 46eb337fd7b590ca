"""NumPy's functions that are short formulas over the other operators. They round where NumPy's own do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusion._array.array import Array
from fusion._array.calls import call
from fusion._array.fallback import read_value
from fusion._array.operands import as_array, supported
from fusion._array.registry import implements, name_of
from fusion._array.trace import Unfused
from fusion._ops import reductions
from fusion._ops.creation import full_like
from fusion._ops.joining import diff, stack
from fusion._ops.masking import is_single
from fusion._ops.reductions import averaging_dtypes, axes_of, reduce, squared_size, typed, unless
from fusion._ops.selecting import isclose
from fusion._ops.views import along, moveaxis, reshape, transpose
from fusion.core.dtypes import FLOAT64, part_of
from fusion.core.reducers import Reducer


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    if returned:
        raise Unfused("numpy.average has no kernel for returned=")
    if weights is None:
        return reductions.mean(a, tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims)
    array, weights = as_array(a), as_array(weights)
    axes = None if axis is None else normalize_axis_tuple(axis, array.ndim)
    if weights.shape != array.shape:
        if axes is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        if weights.shape != tuple(array.shape[each] for each in axes):
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        in_order = transpose(weights, sorted(range(len(axes)), key=axes.__getitem__))
        weights = reshape(in_order, [extent if n in axes else 1 for n, extent in enumerate(array.shape)])
    dtype = supported(np.result_type(array.dtype if array.dtype.kind in "fc" else FLOAT64, weights.dtype))
    weights = typed(weights, dtype)
    scale = reductions.sum(weights, axes, keepdims=keepdims)
    scale = unless(scale == 0, scale, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return reductions.sum(typed(array, dtype) * weights, axes, keepdims=keepdims) / scale


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    array = as_array(x)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    working, final = averaging_dtypes(array, None)
    axes, array = axes_of(array, axis), typed(array, working)
    if ord is None or ord == 2:
        value = call(np.sqrt, reduce(Reducer.SUM, squared_size(array), axes, keepdims))
    elif ord == math.inf:
        value = reductions.amax(abs(array), axes, keepdims=keepdims, initial=0)
    elif ord == -math.inf:
        value = reductions.amin(abs(array), axes, keepdims=keepdims)
    elif ord in (0, 1):
        value = reduce(Reducer.SUM, abs(array) if ord else typed(array != 0, part_of(working)), axes, keepdims)
    else:
        value = reduce(Reducer.SUM, abs(array) ** float(ord), axes, keepdims) ** (1 / float(ord))
    return typed(value, part_of(final))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    array = as_array(x)
    rank = len(axes_of(array, axis))
    if (rank == 2 and ord in (None, "fro", "f")) or (axis is None and ord is None):
        return vector_norm(array, axis=axis, keepdims=keepdims)
    if rank != 1:
        raise Unfused("of the matrix norms, only Frobenius's has a kernel")
    return vector_norm(array, axis=axis, keepdims=keepdims, ord=ord)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return as_array(isclose(a, b, rtol, atol, equal_nan)).all()


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    first, second = as_array(a1), as_array(a2)
    if first.shape != second.shape:
        return False
    same = first == second
    return (same | (np.isnan(first) & np.isnan(second)) if equal_nan else same).all()


def _as_truth(original: Any, /, *args: Any, **kwargs: Any) -> bool:
    answer = TRUTHS[original](*args, **kwargs)
    return answer is not False and bool(read_value(answer, f"{name_of(original)} gives Python a bool"))


# These give Python's own bool. Each is listed with the work that comes before that.
TRUTHS: dict[Any, Callable[..., Any]] = {np.allclose: allclose, np.array_equal: array_equal}
for _original in TRUTHS:
    implements(_original)(functools.partial(_as_truth, _original))


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    array = as_array(f)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
    spacings = varargs * len(axes) if len(varargs) == 1 else varargs or (1.0,) * len(axes)
    if len(spacings) != len(axes) or not all(map(is_single, spacings)) or edge_order != 1 or array.dtype.kind == "b":
        raise Unfused("numpy.gradient has a kernel only for even spacing and edge_order=1")
    array = array if array.dtype.kind in "fc" else typed(array, FLOAT64)
    slopes = tuple(_slope(array, each, spacing) for each, spacing in zip(axes, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(array: Array, axis: int, spacing: Any) -> Array:
    if array.shape[axis] < 2:
        raise ValueError(
            "Shape of array too small to calculate a numerical gradient, at least 2 elements are required."
        )
    slope = full_like(array, None)
    for place, after, before, distance in (
        (slice(1, -1), slice(2, None), slice(-2), 2.0 * spacing),
        (slice(1), slice(1, 2), slice(1), spacing),
        (slice(-1, None), slice(-1, None), slice(-2, -1), spacing),
    ):
        along(slope, axis, place)[...] = (along(array, axis, after) - along(array, axis, before)) / distance
    return slope


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = as_array(y)
    widths = dx
    if x is not None:
        points = as_array(x)
        trailing = heights.ndim - 1 - normalize_axis_index(axis, heights.ndim)
        widths = diff(points)[(..., *(None,) * trailing)] if points.ndim == 1 else diff(points, axis=axis)
    own_axis = normalize_axis_index(axis, heights.ndim)
    sides = along(heights, own_axis, slice(1, None)) + along(heights, own_axis, slice(-1))
    return reductions.sum(call(np.multiply, widths, sides) / 2.0, axis)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    if isinstance(p, np.poly1d) or isinstance(x, np.poly1d):
        raise Unfused("a poly1d has no kernel")
    coefficients, points = as_array(p), as_array(x)
    value = full_like(points, 0)
    for n in range(len(coefficients)):
        value = value * points + coefficients[n, ...]
    return value


@implements(np.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Array:
    left, right = as_array(a), as_array(b)
    if any(not each.shape or each.shape[normalize_axis_index(axis, each.ndim)] != 3 for each in (left, right)):
        raise Unfused("numpy.cross has a kernel only for vectors of three")
    u, v = ([moveaxis(each, axis, 0)[n, ...] for n in range(3)] for each in (left, right))
    components = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return moveaxis(stack(components, -1), -1, axis)
