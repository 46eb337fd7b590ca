"""Diagonals, triangles and rotations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusion._array.array import Array
from fusion._array.operands import as_array, result
from fusion._array.registry import implements, takes_sizes
from fusion._array.trace import Unfused
from fusion._array.writing import assign, destination
from fusion._ops import reductions
from fusion._ops.creation import as_value, full_like
from fusion._ops.masking import is_single
from fusion._ops.selecting import where
from fusion._ops.views import flip, swapaxes, todays_outline
from fusion.core import graph
from fusion.core.dtypes import INT32
from fusion.core.layout import Layout, contiguous
from fusion.core.sizes import Size, least, most


def _diagonal_layout(array: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Layout:
    np.diagonal(todays_outline(array), offset, axis1, axis2)
    rows, columns = normalize_axis_tuple((axis1, axis2), array.ndim)
    _, strides, start = array._layout
    offset, others = operator.index(offset), [axis for axis in range(array.ndim) if axis not in (rows, columns)]
    length = max(least(array.shape[rows] + min(offset, 0), array.shape[columns] - max(offset, 0)), 0)
    if length:
        start += abs(offset) * strides[columns if offset > 0 else rows]
    shape = (*(array.shape[axis] for axis in others), length)
    return Layout(shape, (*(strides[axis] for axis in others), strides[rows] + strides[columns]), start)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    array = as_array(a)
    return array._view(_diagonal_layout(array, offset, axis1, axis2), writeable=False)


@implements(np.linalg.diagonal)
def _last_diagonal(x: Any, /, *, offset: int = 0) -> Array:
    return diagonal(x, offset, -2, -1)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Array:
    array = as_array(v)
    if array.ndim == 2:
        return diagonal(array, k)
    if array.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    matrix = full_like(array, 0, shape=(array.size + abs(k),) * 2)
    assign(matrix._view(_diagonal_layout(matrix, k)), array)
    return matrix


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    matrix = destination(a)
    if matrix.ndim != 2 or wrap or not is_single(val):
        raise Unfused("numpy.fill_diagonal has a kernel only for one number in a matrix")
    target = matrix._view(_diagonal_layout(matrix))
    assign(target, as_value(val, target))


def _triangle(function: Callable[..., Any], keeps: Callable[[Any, Any], Any]) -> None:
    @implements(function)
    @takes_sizes
    def implementation(m: Any, k: int = 0) -> Any:
        array = as_array(m)
        if array.ndim < 2 or most(*array.shape) >= 2**30 or type(k) not in (int, Size):
            raise Unfused(f"numpy.{function.__name__} has no kernel for these arguments")
        row, column = (result(graph.iota(extent, INT32), contiguous((extent,)), [array]) for extent in array.shape[-2:])
        reach = most(*array.shape)
        kept = keeps(column - row[:, None], least(most(k, -reach), reach))
        return where(kept, array, np.zeros((), array.dtype))


_triangle(np.tril, operator.le)
_triangle(np.triu, operator.ge)


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    array = as_array(m)
    np.rot90(todays_outline(array), k, axes)
    first, second = axes
    turned = flip(array, ((), second, (first, second), first)[k % 4])
    return swapaxes(turned, first, second) if k % 2 else turned
