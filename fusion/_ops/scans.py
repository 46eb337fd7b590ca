"""Running sums, products and extremes along an axis."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.operands import as_array, read, reading, result, supported
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._ops.creation import into
from fusion._ops.elementwise import ACCUMULATE_METHODS
from fusion._ops.reductions import typed
from fusion._ops.selecting import where
from fusion._ops.ufuncs import isnan
from fusion._ops.views import ravel
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, INT64, UINT8, UINT64, DType
from fusion.core.graph import Node
from fusion.core.layout import in_order, memory_order
from fusion.core.reducers import Reducer, identity, is_rounded

_REDUCERS: dict[np.ufunc, Reducer] = {
    np.add: Reducer.SUM,
    np.multiply: Reducer.PROD,
    np.minimum: Reducer.MIN,
    np.maximum: Reducer.MAX,
    np.fmin: Reducer.MIN,
    np.fmax: Reducer.MAX,
    np.bitwise_and: Reducer.AND,
    np.bitwise_or: Reducer.OR,
    np.bitwise_xor: Reducer.XOR,
    np.logical_and: Reducer.AND,
    np.logical_or: Reducer.OR,
    np.logical_xor: Reducer.XOR,
}
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor)


@reading
def scan(reducer: Reducer, array: Array, axis: int, skip_nan: bool = False) -> Array:
    """In the array's own dtype and order in memory. An extreme that skips NaN is NaN until it meets a number."""
    order = memory_order([array._layout])
    shape, place = tuple(array.shape[each] for each in order), order.index(axis)

    def running(reducer: Reducer, terms: Node) -> Node:
        if terms.dtype == BOOL:
            terms, reducer = graph.cast(terms, UINT8), Reducer.OR if reducer == Reducer.SUM else reducer
        return graph.scan(reducer, terms, shape, range(place, place + 1))

    node = read(array, order=order)
    node = graph.cast(node, FLOAT32) if node.dtype == FLOAT16 else node
    if node.dtype.kind == "c":
        node = graph.pair(*(running(reducer, part) for part in graph.parts(node)))
    elif skip_nan and node.dtype.kind == "f":
        has_begun = graph.cast(running(Reducer.OR, ~isnan(node)), BOOL)
        extreme = running(reducer, graph.where(isnan(node), identity(reducer, node.dtype), node))
        node = graph.where(has_begun, extreme, math.nan)
    else:
        node = running(reducer, node)
    return result(graph.filled(graph.cast(node, array.dtype), shape), in_order(array.shape, order), [array])


def _dtype_of(ufunc: np.ufunc, own: DType, dtype: Any) -> DType:
    if dtype is not None:
        return supported(dtype)
    if ufunc in (np.add, np.multiply):
        return {"b": INT64, "i": INT64, "u": UINT64}.get(own.kind, own)
    return BOOL if ufunc in _LOGICAL else own


def _accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    array, reducer = as_array(array), _REDUCERS[ufunc]
    dtype = _dtype_of(ufunc, array.dtype, dtype)
    is_on_bits = reducer in (Reducer.AND, Reducer.OR, Reducer.XOR)
    is_refused = dtype != BOOL if ufunc in _LOGICAL else is_on_bits and dtype.kind == "f"
    is_refused |= dtype.kind == "c" and ufunc is not np.add
    if is_refused or not array.shape or type(axis) is bool or not isinstance(axis, int | np.integer):
        raise Unfused(f"numpy.{ufunc.__name__}.accumulate has no kernel for these arguments")
    if dtype == FLOAT16 and is_rounded(reducer, dtype):
        raise Unfused("a running sum or product in float16 has no kernel")
    axis = normalize_axis_index(int(axis), array.ndim)
    return into(out, scan(reducer, typed(array, dtype), axis, ufunc in (np.fmin, np.fmax)))


def _running(ufunc: np.ufunc, skip_nan: bool = False) -> Callable[..., Any]:
    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        array = as_array(a)
        if skip_nan and array.dtype.kind in "fc":
            array = where(np.isnan(array), ufunc.identity, array)
        if axis is None or not array.shape:
            array = ravel(array)
        return _accumulate(ufunc, array, 0 if axis is None else axis, dtype, out)

    return running


def _cumulative(ufunc: np.ufunc) -> Callable[..., Any]:
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Any:
        array = as_array(x)
        if axis is None and array.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        value = _running(ufunc)(array, axis, dtype)
        if include_initial:
            axis = normalize_axis_index(axis or 0, value.ndim)
            first = np.full_like(value, ufunc.identity, shape=(*value.shape[:axis], 1, *value.shape[axis + 1 :]))
            value = np.concatenate([first, value], axis)
        return into(out, value)

    return cumulative


implements(np.cumsum)(_running(np.add))
implements(np.cumprod)(_running(np.multiply))
implements(np.nancumsum)(_running(np.add, skip_nan=True))
implements(np.nancumprod)(_running(np.multiply, skip_nan=True))
if hasattr(np, "cumulative_sum"):  # since NumPy 2.1
    implements(np.cumulative_sum)(_cumulative(np.add))
    implements(np.cumulative_prod)(_cumulative(np.multiply))
ACCUMULATE_METHODS.update({ufunc: functools.partial(_accumulate, ufunc) for ufunc in _REDUCERS})
