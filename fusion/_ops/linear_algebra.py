"""The identity, and those of `numpy.linalg` and `numpy.fft` that are short formulas over the other operators."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusion._array.calls import call
from fusion._array.operands import as_array, result
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._ops import formulas, matrices, reductions
from fusion._ops.joining import roll
from fusion._ops.selecting import outer
from fusion._ops.views import as_shape
from fusion.core import graph
from fusion.core.layout import contiguous


@implements(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, like: Any = None) -> Any:
    shape = as_shape((N, N if M is None else M))
    rows, columns = (result(graph.iota(extent), contiguous((extent,)), [like]) for extent in shape)
    return reductions.typed(columns - rows[:, None] == operator.index(k), dtype)


@implements(np.linalg.outer)
def _outer(x1: Any, x2: Any, /) -> Any:
    left, right = as_array(x1), as_array(x2)
    if left.ndim != 1 or right.ndim != 1:
        raise Unfused("numpy.linalg.outer takes vectors")
    return outer(left, right)


@implements(np.linalg.cross)
def _cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return formulas.cross(x1, x2, axis=axis)


@implements(np.linalg.trace)
def _trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return matrices.trace(x, offset, -2, -1, dtype)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if ord not in (1, -1, math.inf, -math.inf):
        return formulas.norm(x, ord, (-2, -1), keepdims)
    sums = formulas.vector_norm(x, axis=-2 if abs(ord) == 1 else -1, keepdims=True, ord=1)
    if ord < 0:
        return reductions.amin(sums, (-2, -1), keepdims=keepdims)
    return reductions.amax(sums, (-2, -1), keepdims=keepdims, initial=0)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    """By repeated squaring, in NumPy's order."""
    matrix = as_array(a)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or not isinstance(n, int | np.integer) or n < 1:
        raise Unfused("numpy.linalg.matrix_power has a kernel only for positive powers of square matrices")
    squares = [matrix]
    while 1 << len(squares) <= n:
        squares.append(squares[-1] @ squares[-1])
    factors = [square for bit, square in enumerate(squares) if n >> bit & 1]
    return functools.reduce(operator.matmul, factors[::-1] if n == 3 else factors)


def _shift(function: Callable[..., Any], direction: int) -> None:
    @implements(function)
    def implementation(x: Any, axes: Any = None) -> Any:
        array = as_array(x)
        if not array.shape:
            raise Unfused(f"numpy.fft.{function.__name__} has no kernel for a single number")
        shifted = range(array.ndim) if axes is None else normalize_axis_tuple(axes, array.ndim, allow_duplicate=True)
        for axis in shifted:
            array = roll(array, direction * (array.shape[axis] // 2), axis)
        return array if shifted else call(np.copy, array)


_shift(np.fft.fftshift, 1)
_shift(np.fft.ifftshift, -1)
