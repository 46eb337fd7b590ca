"""Sorting on an OpenCL device, and what is read off sorted values. On the CPU all of it is NumPy's."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.fallback import map_leaves, read_value
from fusion._array.operands import as_array, copy_of, from_host, is_constant, placement_of, read, reading, result
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._array.varying import pin
from fusion._array.writing import assign, destination
from fusion._ops.creation import into
from fusion._ops.indexing import take
from fusion._ops.positions import fits
from fusion._ops.reductions import axes_of
from fusion._ops.selecting import where
from fusion._ops.views import axis_order, ravel
from fusion.core import graph
from fusion.core.dtypes import INT64
from fusion.core.layout import contiguous, in_order

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")
# A sort needs its source, its result, a buffer for between the passes, and as much again for positions.
_BYTES_PER_ELEMENT, _BYTES_PER_POSITION = 4, 16
_LONGEST_ROW = (1 << 31) - (1 << 20)


def _on_device(a: Any, function: str) -> Array:
    """Work that may yet move to the CPU, for want of float64, stays NumPy's too."""
    placement = placement_of([a])
    info = placement.backend.info
    if placement.home is None or ("float64" in info.lacks and not placement.named):
        raise Unfused(f"numpy.{function} has no kernel")
    array = as_array(a)
    if array.dtype.kind not in "biuf" or not array.shape or not array.size or is_constant(array):
        raise Unfused(f"numpy.{function} has no kernel for these values")
    needed = array.nbytes * _BYTES_PER_ELEMENT + array.size * _BYTES_PER_POSITION
    if needed > info.memory or array.size > _LONGEST_ROW or not fits(array, array.size * max(4, array.itemsize)):
        raise Unfused(f"the device has no room for numpy.{function}")
    return array


@reading
def _sorted(array: Array, axis: int, gives_positions: bool) -> Array:
    """In a new array whose `axis` is the densest."""
    order = (*(other for other in axis_order(array, "K") if other != axis), axis)
    shape = tuple(array.shape[each] for each in order)
    node = read(array, order=order)
    if shape[-1] == 1:
        node = graph.filled(graph.constant(0, INT64) if gives_positions else node, shape)
    else:
        node = graph.sort(node if node.size == array.size else graph.filled(node, shape), shape, gives_positions)
    return result(graph.cast(node, INT64) if gives_positions else node, in_order(array.shape, order), [array])


def _along(a: Any, axis: Any, function: str, is_plain: bool) -> tuple[Array, int]:
    array = _on_device(a, function)
    if not is_plain:
        raise Unfused(f"numpy.{function} has no kernel for these arguments")
    return (ravel(array), 0) if axis is None else (array, normalize_axis_index(pin(axis), array.ndim))


def _in_order(array: Array, order: tuple[int, ...]) -> Array:
    return array if array._layout == in_order(array.shape, order) else copy_of(array, order=order)


def _is_plain(kind: Any, order: Any, stable: Any) -> bool:
    return order is None and kind in _KINDS and (kind is None or stable is None)


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Array:
    array, axis = _along(a, axis, "sort", _is_plain(kind, order, stable))
    return _in_order(_sorted(array, axis, False), axis_order(array, "K"))


@implements(np.ndarray.sort)
def _sort_in_place(a: Array, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> None:
    array, axis = _along(a, axis, "ndarray.sort", _is_plain(kind, order, stable) and axis is not None)
    assign(destination(array), _sorted(array, axis, False))


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Array:
    array, axis = _along(a, axis, "argsort", _is_plain(kind, order, stable))
    return _in_order(_sorted(array, axis, True), tuple(range(array.ndim)))


def _check_ranks(a: Any, kth: Any, axis: Any, function: str) -> None:
    """NumPy leaves the order on each side of a rank open, so a sorted array is a partition."""
    array, axis = _along(a, axis, function, True)
    ranks, length = kth if isinstance(kth, list | tuple) else [kth], array.shape[axis]
    if not all(
        isinstance(k, int | np.integer) and not isinstance(k, bool | Array) and -length <= k < length for k in ranks
    ):
        raise Unfused(f"numpy.{function} has no kernel for these ranks")


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1) -> Array:
    _check_ranks(a, kth, axis, "partition")
    return sort(a, axis)


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: Any = -1) -> Array:
    _check_ranks(a, kth, axis, "argpartition")
    return argsort(a, axis)


def _ranked(array: Array, axis: Any, keepdims: bool) -> tuple[Array, tuple[int, ...]]:
    """The sorted values of these axes along the first one, and the shape of a statistic of them."""
    axes = axes_of(array, tuple(map(pin, axis)) if isinstance(axis, list | tuple) else pin(axis))
    others = [each for each in range(array.ndim) if each not in axes]
    rows = array.transpose(*axes, *others).reshape(-1, *(array.shape[each] for each in others))
    shape = tuple(1 if n in axes else extent for n, extent in enumerate(array.shape) if keepdims or n not in axes)
    return _sorted(rows, 0, False), shape


def _statistic(value: Array, ranked: Array, shape: tuple[int, ...]) -> Array:
    if ranked.dtype.kind == "f":
        value = where(np.isnan(ranked[-1, ...]), math.nan, value)
    return copy_of(as_array(value).reshape(shape), scalar=True)


@implements(np.median)
def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    ranked, shape = _ranked(_on_device(a, "median"), axis, keepdims)
    length = ranked.shape[0]
    return into(out, _statistic(ranked[(length - 1) // 2 : length // 2 + 1].mean(0), ranked, shape))


def _quantiles(function: Any, whole: int) -> None:
    @implements(function)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Any:
        array = _on_device(a, function.__name__)
        if method != "linear" or array.dtype.kind == "b" or not is_constant(as_array(q := map_leaves(pin, q))):
            raise Unfused(f"numpy.{function.__name__} has a kernel only for known fractions and the linear method")
        q = read_value(q, "") if isinstance(q, Array) else q
        dtype = function(np.zeros(2, array.dtype), q).dtype  # which raises NumPy's errors too
        ranked, shape = _ranked(array, axis, keepdims)
        if np.ndim(q) > 1 or not np.size(q) or np.asarray(q).dtype.kind + str(whole) in ("i1", "u1", "b1"):
            raise Unfused(f"numpy.{function.__name__} has no kernel for these fractions")
        last = operator.index(ranked.shape[0]) - 1
        places = last * np.true_divide(np.ravel(q), whole)
        below = np.floor(places).astype(INT64)
        low, high = (take(ranked, np.minimum(below + n, last), 0) for n in (0, 1))
        share = (places - below).reshape(-1, *(1,) * (ranked.ndim - 1))
        rise = high - low
        ways = low + rise * from_host(share.astype(dtype)), high - rise * from_host((1 - share).astype(dtype))
        return into(out, _statistic(where(share < 0.5, *ways), ranked, (*np.shape(q), *shape)))


_quantiles(np.quantile, 1)
_quantiles(np.percentile, 100)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    array = _on_device(ar, "unique")
    if axis is not None or array.size < 3:
        raise Unfused("numpy.unique has no kernel along an axis, or for so few values")
    flat = ravel(array)
    order = _sorted(flat, 0, True) if return_index or return_inverse else None
    ranked = _sorted(flat, 0, False) if order is None else take(flat, order)
    changes = ranked[1:] != ranked[:-1]
    if equal_nan and array.dtype.kind == "f":
        changes &= ~np.isnan(ranked[:-1])
    is_first = np.concatenate([[True], changes])
    results = [ranked[is_first]]
    if order is not None and return_index:
        results.append(order[is_first])
    if order is not None and return_inverse:
        inverse = np.empty_like(order)
        inverse[order] = np.cumsum(is_first) - 1
        results.append(inverse.reshape(array.shape))
    if return_counts:
        places = result(graph.iota(array.size, INT64), contiguous((array.size,)), [array])
        ends = where(np.concatenate([changes, [True]]), places + 1, array.size)
        results.append((np.minimum.accumulate(ends[::-1])[::-1] - places)[is_first])
    return tuple(results) if results[1:] else results[0]


def _unique_with(function: Any, **wanted: bool) -> None:
    @implements(function)
    def implementation(x: Any) -> Any:
        results = unique(x, equal_nan=False, **wanted)
        return type(function(np.zeros(1)))(*results)  # NumPy's named tuple


_unique_with(np.unique_all, return_index=True, return_inverse=True, return_counts=True)
_unique_with(np.unique_counts, return_counts=True)
_unique_with(np.unique_inverse, return_inverse=True)
