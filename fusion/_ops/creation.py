"""New arrays, copies and casts."""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import (
    as_array,
    copy_of,
    elementwise,
    holds_array,
    is_number,
    is_weak,
    result,
    storable,
    supported,
)
from fusion._array.registry import implements, takes_sizes
from fusion._array.trace import Unfused
from fusion._array.varying import on_numbers
from fusion._array.writing import assign, destination
from fusion._ops.items import as_items
from fusion._ops.views import as_shape, axis_order, reshape
from fusion.core import graph
from fusion.core.dtypes import FLOAT16, INT64, DType, Shape
from fusion.core.layout import contiguous, in_order
from fusion.core.operations import Op
from fusion.core.sizes import Size, pinned, today

# Called with no array, these still give one that is traced, so that writes into it fuse.
CREATORS = (np.empty, np.zeros, np.ones, np.full, np.arange, np.empty_like, np.zeros_like, np.ones_like, np.full_like)


def blank(shape: Shape, dtype: DType, order: tuple[int, ...], sources: list[Any]) -> Array:
    """An array that holds nothing yet, with its axes in memory in `order`."""
    return result(graph.empty(tuple(shape[axis] for axis in order), dtype), in_order(shape, order), sources)


def into(out: Any, value: Any, casting: Any = "no") -> Any:
    """Deliver a function's result to its `out=`, if there is one."""
    out = out[0] if type(out) is tuple else out
    if out is None:
        return value
    if destination(out).shape != value.shape or not np.can_cast(value.dtype, out.dtype, casting):
        raise Unfused("there is no kernel for an out= of another shape or dtype than the result's")
    assign(out, value)
    return out


def as_value(value: Any, target: Array, must_fit: bool = False) -> Array:
    """What is assigned to `target`, checked to broadcast to it. A NumPy scalar is just cast, unless it `must_fit`."""
    if must_fit or is_weak(value) or isinstance(value, list | tuple):
        value = as_items(value, target.dtype)
    array = as_array(value)
    while array.ndim > target.ndim and array.shape[0] == 1:
        array = array[0, ...]
    tail = target.shape[target.ndim - array.ndim :]
    if array.ndim > target.ndim or any(own not in (1, other) for own, other in zip(array.shape, tail, strict=True)):
        raise ValueError(f"could not broadcast input array from shape {array.shape} into shape {target.shape}")
    return array


def _as_filling(dtype: DType, number: Any) -> Any:
    return np.full((), number, dtype)[()]  # which casts where an assignment would refuse


def _filled(array: Array, value: Any) -> Array:
    if value is not None:
        if is_number(value):
            value = on_numbers(functools.partial(_as_filling, array.dtype), value)
        elif not holds_array(value):
            value = np.full(np.shape(value), value, array.dtype)
        assign(array, as_value(as_array(value), array))
    return array


@implements(np.full)
@takes_sizes
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, like: Any = None) -> Array:
    if order not in ("C", "F") or fill_value is None:
        raise Unfused("numpy.full has no kernel for these arguments")
    return _new(shape, fill_value, as_array(fill_value).dtype if dtype is None else dtype, order, [fill_value, like])


def _new(shape: Any, value: Any, dtype: Any, order: str, sources: list[Any]) -> Array:
    shape = as_shape(shape)
    axes = tuple(range(len(shape)))
    return _filled(blank(shape, storable(dtype), axes if order == "C" else axes[::-1], sources), value)


@implements(np.full_like)
@takes_sizes
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Array:
    array = as_array(a)
    shape = array.shape if shape is None else as_shape(shape)
    axes = axis_order(array, order)
    if len(shape) != array.ndim:
        axes = tuple(range(len(shape)))[:: -1 if order == "F" else 1]
    return _filled(blank(shape, storable(array.dtype if dtype is None else dtype), axes, [array]), fill_value)


def _with_value(function: Callable[..., Any], like_function: Callable[..., Any], value: int | None) -> None:
    @implements(function)
    @takes_sizes
    def new(shape: Any, dtype: Any = None, order: str = "C", *, like: Any = None) -> Array:
        if order not in ("C", "F"):
            raise Unfused("a new array has no kernel for this order")
        return _new(shape, value, dtype, order, [like])

    @implements(like_function)
    @takes_sizes
    def new_like(a: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None) -> Array:
        return full_like(a, value, dtype, order, subok, shape)


_with_value(np.empty, np.empty_like, None)
_with_value(np.zeros, np.zeros_like, 0)
_with_value(np.ones, np.ones_like, 1)


@implements(np.arange)
@takes_sizes
def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Array:
    start, stop, step = (0, start, step) if stop is None else (start, stop, step)
    step = 1 if step is None else step
    if not all(type(bound) in (int, float, Size) and abs(bound) < 2**53 for bound in (start, stop, step)) or step == 0:
        raise Unfused("numpy.arange has no kernel for these arguments")
    dtype = supported(np.result_type(INT64, *today((start, stop, step))) if dtype is None else dtype)
    is_whole = all(isinstance(bound, int) for bound in (start, stop, step))
    count = max(0, -((start - stop) // step) if is_whole and step in (1, -1) else math.ceil((stop - start) / step))
    if dtype.kind in "bc" or dtype == FLOAT16 or count < (1 if is_whole and dtype == INT64 else 3):
        raise Unfused("numpy.arange has no kernel for these arguments")
    # NumPy sets the first two elements, and goes on by their difference.
    if is_whole and dtype == INT64:
        first, second = start, start + step
    else:
        first, second = np.array(pinned((start, start + step)), dtype)[:, None]
    position = graph.iota(count)
    node = graph.cast(position, dtype) * graph.scalar(second - first, dtype) + graph.scalar(first, dtype)
    if dtype.kind == "f":
        node = graph.where(graph.apply(Op.EQUAL, position, 1), graph.scalar(second, dtype), node)
    return result(node, contiguous((count,)), [])


def _converted(value: Any, dtype: Any, order: str | None, copy: bool | None, keep_scalar: bool = False) -> Array:
    if not holds_array(value):
        raise Unfused("the data is not traced")
    if isinstance(copy, enum.Enum):  # NumPy's `_CopyMode`, which SciPy passes
        copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
    if type(value) in (list, tuple):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        # Only a copy that changes the layout is recorded, so the items are computed straight into their places.
        value = as_items(value, storable(dtype)) if dtype is not None else value
        order, copy = "F" if order in ("F", "f") else "C", None
    array = as_array(value)
    dtype = array.dtype if dtype is None else storable(dtype)
    axes, flags = axis_order(array, order), array.flags
    fits = {"C": flags.c_contiguous, "F": flags.f_contiguous}.get((order or "K").upper(), True)
    scalar = array._is_scalar
    if not copy and fits and dtype == array.dtype and (keep_scalar or not scalar):
        return array
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return copy_of(array, dtype, axes, scalar and keep_scalar)


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", subok: bool = False, ndmin: int = 0
) -> Array:
    converted = _converted(object, dtype, order, copy)
    return (
        reshape(converted, (1,) * (ndmin - converted.ndim) + converted.shape) if ndmin > converted.ndim else converted
    )


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None) -> Array:
    return _converted(a, dtype, order, copy)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Array:
    return _converted(as_array(a), None, order, True)


@implements(np.ndarray.copy)
def _copy_method(a: Array, order: str = "C") -> Array:
    return _converted(a, None, order, True, keep_scalar=True)


@implements(np.ndarray.astype)
def _astype_method(
    a: Array, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Array:
    if casting == "same_value":
        raise Unfused("casting='same_value' has no kernel")
    if casting != "unsafe":
        np.empty(0, a.dtype).astype(dtype, casting=casting)
    return _converted(a, np.dtype(dtype), order, copy or None, keep_scalar=True)


@implements(np.astype)
def astype(
    x: Any, dtype: Any, /, *, copy: bool = True, order: str = "K", casting: Any = "unsafe", subok: bool = True
) -> Array:
    """xarray hands the method's options on to `fusion.astype`."""
    return _astype_method(as_array(x), dtype, order, casting, subok, copy)


def _scalar_type(kind: type) -> None:
    @implements(kind)
    def convert(value: Any, /) -> Any:
        if not holds_array(value):
            raise Unfused("the data is not traced")
        array = as_array(value)
        return asarray(array, kind) if array.shape else elementwise(lambda x: x, [array], [np.dtype(kind)])


for _code in "?bhilqBHILQefdFD":
    _scalar_type(np.dtype(_code).type)
