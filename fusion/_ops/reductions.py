"""Reductions over any axes."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusion._array.array import Array
from fusion._array.operands import as_array, elementwise, read, reading, result, supported
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._ops.complex_reducers import complex_product, complex_sum
from fusion._ops.creation import into
from fusion._ops.elementwise import REDUCE_METHODS, apply_ufunc, as_mask
from fusion._ops.items import as_items
from fusion._ops.masking import reduced_whole
from fusion._ops.multiplying import float_product
from fusion._ops.selecting import where as choose
from fusion._ops.views import broadcast_to
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, UINT8, UINT64, DType, part_of
from fusion.core.layout import in_order, memory_order
from fusion.core.operations import COMBINED_BY
from fusion.core.reducers import EXTREME_OF, Reducer, identity

Axes = tuple[int, ...]


def axes_of(array: Array, axis: Any) -> Axes:
    if axis is None or (not array.shape and type(axis) is int and axis in (0, -1)):
        return tuple(range(array.ndim))
    if isinstance(axis, list | bool):
        raise TypeError(f"axis must be an integer or a tuple of them, not a {type(axis).__name__}")
    return tuple(sorted(normalize_axis_tuple(axis, array.ndim)))


def _count(array: Array, axes: Axes) -> int:
    return math.prod(array.shape[axis] for axis in axes)


@reading
def reduce(reducer: Reducer, array: Array, axes: Axes, keepdims: bool = False, start: Array | None = None) -> Array:
    """A reducer, in the array's own dtype. Over nothing it gives its identity.

    A product of several floats may have a `start`.
    """
    positional = reducer in EXTREME_OF
    in_memory = memory_order([array._layout])
    kept = [axis for axis in in_memory if axis not in axes]
    swept = list(axes) if positional else [axis for axis in in_memory if axis in axes]
    kept_shape, swept_shape = (tuple(array.shape[axis] for axis in each) for each in (kept, swept))
    length, rows = math.prod(swept_shape), math.prod(kept_shape)
    node = read(array, order=kept + swept)
    if node.dtype == FLOAT16 or (positional and node.dtype == BOOL):
        node = graph.cast(node, FLOAT32 if node.dtype == FLOAT16 else UINT8)
    if positional and length > 1 and rows:
        counting = in_order((rows, length), (0, 1))._replace(strides=(0, 1))
        node = graph.reduce(reducer, (node, graph.view(graph.iota(length), counting)), kept_shape, swept_shape)
    elif positional:
        node = graph.constant(0, INT64)
    elif length == 0:
        node = graph.constant(identity(reducer, node.dtype), node.dtype)
    elif length > 1 and rows and node.dtype.kind == "f" and reducer == Reducer.PROD:
        first = None if start is None else graph.cast(read(start), node.dtype)
        node = float_product(node, kept_shape, swept_shape, first)
    elif length > 1 and rows and node.dtype.kind == "c" and reducer == Reducer.PROD:
        node = complex_product(node, kept_shape, swept_shape)
    elif length > 1 and rows and node.dtype.kind == "c" and reducer.plain == Reducer.SUM:
        node = complex_sum(reducer, node, kept_shape, swept_shape)
    elif length > 1 and rows:
        on_bool = {Reducer.SUM: Reducer.MAX, Reducer.PROD: Reducer.MIN} if node.dtype == BOOL else {}
        node = graph.reduce(on_bool.get(reducer, reducer), (node,), kept_shape, swept_shape)
    elif reducer == Reducer.SUM and node.dtype.kind == "f":
        node += 0  # as NumPy, which starts from +0.0
    elif reducer == Reducer.SUM and node.dtype.kind == "c":
        node = graph.pair(*(part + 0 for part in graph.parts(node)))
    remaining = [axis for axis in range(array.ndim) if keepdims or axis not in axes]
    shape = tuple(1 if axis in axes else array.shape[axis] for axis in remaining)
    order = (
        range(len(shape))
        if positional and kept == sorted(kept)
        else [remaining.index(a) for a in in_memory if a in remaining]
    )
    node = graph.filled(graph.cast(node, INT64 if positional else array.dtype), kept_shape)
    return result(node, in_order(shape, order), [array] if start is None else [array, start], scalar=True)


def _source(a: Any, axis: Any, keepdims: bool, where: Any) -> tuple[Array, Axes, Array | None]:
    """The array, the axes, and the mask of the elements that count. `x[mask]` is `x` where the mask holds."""
    selection = reduced_whole(a, axis, keepdims) if where is True else None
    array, axis, where = selection or (as_array(a), axis, where)
    return array, axes_of(array, axis), None if where is True else broadcast_to(as_mask(where), array.shape)


def _fold(reducer: Reducer, array: Array, axes: Axes, mask: Array | None, keepdims: bool, initial: Any = None) -> Any:
    if mask is not None:
        operands = [mask, array, as_array(identity(reducer, array.dtype))]
        array = elementwise(graph.masked, operands, [BOOL, array.dtype, array.dtype], scalar=False)
    if initial is None:
        return reduce(reducer, array, axes, keepdims)
    if np.ndim(initial):
        raise ValueError("initial must be a single number")
    start = as_array(as_items(initial, array.dtype)).astype(array.dtype)
    if reducer == Reducer.PROD and array.dtype.kind == "f" and _count(array, axes) > 1:
        return reduce(reducer, array, axes, keepdims, start)
    return apply_ufunc(getattr(np, COMBINED_BY[reducer]), reduce(reducer, array, axes, keepdims), start)


def typed(array: Array, dtype: Any) -> Array:
    return array.astype(supported(dtype), copy=False)  # type: ignore[no-any-return]


def _without_nan(array: Array, mask: Array | None) -> Array | None:
    if array.dtype.kind not in "fc":
        return mask
    return ~np.isnan(array) if mask is None else mask & ~np.isnan(array)  # type: ignore[return-value]


def _accumulation(reducer: Reducer, skip_nan: bool = False) -> Callable[..., Any]:
    def accumulate(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        array, axes, mask = _source(a, axis, keepdims, where)
        mask = _without_nan(array, mask) if skip_nan else mask
        if dtype is None:
            dtype = {"b": INT64, "i": INT64, "u": UINT64}.get(array.dtype.kind, array.dtype)
        return into(out, _fold(reducer, typed(array, dtype), axes, mask, keepdims, initial))

    return accumulate


def _extreme(reducer: Reducer, skip_nan: bool = False) -> Callable[..., Any]:
    message = f"zero-size array to reduction operation {COMBINED_BY[reducer]} which has no identity"

    def extreme(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        array, axes, mask = _source(a, axis, keepdims, where)
        if initial is None and (_count(array, axes) == 0 or where is not True):
            raise ValueError(message if where is True else "to use a where mask one has to specify 'initial'")
        counted = _without_nan(array, mask) if skip_nan else mask
        value = _fold(reducer, array, axes, counted, keepdims, initial)
        if initial is None and counted is not mask:
            assert counted is not None
            anything = reduce(Reducer.MAX, counted, axes, keepdims)
            value = elementwise(lambda some, x: graph.where(some, x, math.nan), [anything, value], [BOOL, value.dtype])
        if initial is None and mask is not None:
            value = unless(~reduce(Reducer.MAX, mask, axes), value, ValueError, message)
        return into(out, value)

    return extreme


def unless(fault: Array, value: Array, error: type[Exception], message: str) -> Any:
    """The value, or the error if any of `fault` holds."""
    return elementwise(lambda x, bad: graph.guard(x, bad, error, message), [value, fault], [value.dtype, BOOL])


def _truth(reducer: Reducer) -> Callable[..., Any]:
    def truth(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        array, axes, mask = _source(a, axis, keepdims, where)
        return into(out, _fold(reducer, typed(array, BOOL), axes, mask, keepdims))

    return truth


def _position(reducer: Reducer, skip_nan: bool = False) -> Callable[..., Any]:
    def position(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        array = as_array(a)
        axes = axes_of(array, axis) if axis is None or not array.shape else (normalize_axis_index(axis, array.ndim),)
        if _count(array, axes) == 0:
            raise ValueError(f"attempt to get {reducer} of an empty sequence")
        counted = _without_nan(array, None) if skip_nan else None
        if counted is None:
            value = reduce(reducer, array, axes, keepdims)
        else:
            value = reduce(reducer, choose(counted, array, identity(reducer, array.dtype)), axes, keepdims)
            value = unless(
                ~reduce(Reducer.MAX, counted, axes, keepdims), value, ValueError, "All-NaN slice encountered"
            )
        return into(out, value if value.flags.c_contiguous else value.copy())

    return position


def averaging_dtypes(array: Array, dtype: Any) -> tuple[DType, DType]:
    """The dtype to compute a mean or a variance in, and that of the result."""
    final = supported(dtype) if dtype is not None else array.dtype if array.dtype.kind in "fc" else FLOAT64
    if final.kind not in "fc":
        raise Unfused("a mean or variance in integers has no kernel")
    return FLOAT32 if final == FLOAT16 else final, final


def _average(array: Array, axes: Axes, mask: Array | None, keepdims: bool, less: Any = 0) -> Any:
    total = _fold(Reducer.SUM, array, axes, mask, keepdims)
    if mask is None:
        return total / max(_count(array, axes) - float(less), 0)
    count = typed(reduce(Reducer.SUM, typed(mask, INT64), axes, keepdims), part_of(array.dtype))
    return total / (np.maximum(count - float(less), 0) if less else count)


def _mean(skip_nan: bool = False) -> Callable[..., Any]:
    def mean(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        array, axes, mask = _source(a, axis, keepdims, where)
        mask = _without_nan(array, mask) if skip_nan else mask
        working, final = averaging_dtypes(array, dtype)
        return into(out, typed(_average(typed(array, working), axes, mask, keepdims), final))

    return mean


def squared_size(array: Array) -> Any:
    return array.real * array.real + array.imag * array.imag if array.dtype.kind == "c" else array * array


def _variance(root: bool, skip_nan: bool = False) -> Callable[..., Any]:
    def variance(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        array, axes, mask = _source(a, axis, keepdims, where)
        counted = _without_nan(array, mask) if skip_nan else mask
        working, final = averaging_dtypes(array, dtype)
        if dtype is not None and "c" in (array.dtype.kind, final.kind):
            raise Unfused("a variance of complex numbers has no kernel for dtype=")
        if mean is not None and (as_array(mean).dtype != final or counted is not mask or array is not a):
            raise Unfused("a variance has no kernel for this mean=")
        array = typed(array, working)
        deviation = array - (_average(array, axes, counted, keepdims=True) if mean is None else mean)
        less = ddof if correction is None else correction
        value = _average(squared_size(deviation), axes, counted, keepdims, less)
        if counted is not None and counted is not mask and less:
            enough = reduce(Reducer.SUM, typed(counted, INT64), axes, keepdims) > math.floor(less)
            value = elementwise(lambda ok, x: graph.where(ok, x, math.nan), [enough, value], [BOOL, value.dtype])
        return into(out, typed(apply_ufunc(np.sqrt, value) if root else value, part_of(final)))

    return variance


sum = implements(np.sum)(_accumulation(Reducer.SUM))
prod = implements(np.prod)(_accumulation(Reducer.PROD))
amin = implements(np.min, np.amin)(_extreme(Reducer.MIN))
amax = implements(np.max, np.amax)(_extreme(Reducer.MAX))
mean = implements(np.mean)(_mean())
implements(np.any)(_truth(Reducer.MAX))
implements(np.all)(_truth(Reducer.MIN))
implements(np.argmin)(_position(Reducer.ARGMIN))
implements(np.argmax)(_position(Reducer.ARGMAX))
implements(np.var)(_variance(root=False))
implements(np.std)(_variance(root=True))
implements(np.nansum)(_accumulation(Reducer.SUM, skip_nan=True))
implements(np.nanprod)(_accumulation(Reducer.PROD, skip_nan=True))
implements(np.nanmin)(_extreme(Reducer.MIN, skip_nan=True))
implements(np.nanmax)(_extreme(Reducer.MAX, skip_nan=True))
implements(np.nanargmin)(_position(Reducer.ARGMIN, skip_nan=True))
implements(np.nanargmax)(_position(Reducer.ARGMAX, skip_nan=True))
implements(np.nanmean)(_mean(skip_nan=True))
implements(np.nanvar)(_variance(root=False, skip_nan=True))
implements(np.nanstd)(_variance(root=True, skip_nan=True))


def _reduce_method(ufunc: np.ufunc, function: Callable[..., Any]) -> None:
    def method(array: Any, axis: Any = 0, **kwargs: Any) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if name != "dtype" or value is not None}
        if kwargs.get("initial", 0) is None or not kwargs.keys() <= inspect.signature(function).parameters.keys():
            raise Unfused(f"numpy.{ufunc.__name__}.reduce has no kernel for these arguments")
        return function(array, axis, **kwargs)

    REDUCE_METHODS[ufunc] = method


_reduce_method(np.add, sum)
_reduce_method(np.multiply, prod)
_reduce_method(np.minimum, amin)
_reduce_method(np.maximum, amax)
_reduce_method(np.logical_or, _truth(Reducer.MAX))
_reduce_method(np.logical_and, _truth(Reducer.MIN))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    array, axes, mask = _source(a, axis, keepdims, True)
    return _fold(Reducer.SUM, typed(typed(array, BOOL), INT64), axes, mask, keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return apply_ufunc(np.subtract, amax(a, axis, keepdims=keepdims), amin(a, axis, keepdims=keepdims), out=out)
