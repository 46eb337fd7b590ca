"""Functions that only change how an array's memory is looked at."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from fusion._array.array import Array
from fusion._array.operands import as_array, broadcast_shapes, copy_of
from fusion._array.registry import IMPLEMENTATIONS, implements, takes_sizes
from fusion._ops.masking import whole_of
from fusion.core.dtypes import HostArray, Shape
from fusion.core.layout import Layout, broadcast, by_stride, is_contiguous, memory_order, reshaped
from fusion.core.sizes import as_index, holds, least, pinned, same, today, varies


def outline(array: Array) -> HostArray:
    """An array of this shape that holds one element, from which NumPy works out shapes and raises its own errors."""
    return np.ndarray(array.shape, array.dtype, bytes(array.itemsize), 0, (0,) * array.ndim)


def todays_outline(array: Array) -> HostArray:
    """As `outline`, but pinning no size. The caller must compare whatever sizes NumPy's answer depends on."""
    return np.ndarray(today(array.shape), array.dtype, bytes(array.itemsize), 0, (0,) * array.ndim)


def _extents(shape: Any) -> Shape:
    return tuple(map(as_index, shape)) if np.iterable(shape) else (as_index(shape),)


def _todays(shape: Any) -> Any:
    return [today(extent) for extent in shape] if type(shape) is list else today(shape)


def as_shape(shape: Any) -> Shape:
    if isinstance(shape, Array):
        shape = shape.tolist()
    extents = _extents(shape)
    if any(extent < 0 for extent in extents):
        raise ValueError("negative dimensions are not allowed")
    return extents


def axis_order(array: Array, order: str | None) -> tuple[int, ...]:
    """The axes, outermost first, that NumPy's `order=` asks of a copy of the array."""
    forwards, flags = tuple(range(array.ndim)), array.flags
    letter = order.upper() if isinstance(order, str) else order or "K"
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter == "F" or (letter != "C" and flags.f_contiguous and not flags.c_contiguous):
        return forwards[::-1]
    return by_stride(array._layout) if letter == "K" and not flags.c_contiguous else forwards


def _keeping_scalars(array: Array, layout: Layout) -> Array:
    return array if array._is_scalar and not layout.shape else array._view(layout)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Array:
    array = as_array(a)
    order = range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, array.ndim)
    if len(order) != array.ndim:
        raise ValueError("axes don't match array")
    return _keeping_scalars(array, array._layout.transposed(order))


@implements(np.ndarray.transpose)
def _transpose_method(array: Array, *axes: Any) -> Array:
    return transpose(array, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    array = as_array(a)
    order = list(range(array.ndim))
    first, second = normalize_axis_index(axis1, array.ndim), normalize_axis_index(axis2, array.ndim)
    order[first], order[second] = second, first
    return transpose(array, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Array:
    np.matrix_transpose(todays_outline(as_array(x)))
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    array = as_array(a)
    return transpose(array, np.moveaxis(_numbered(array), source, destination).shape)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Array:
    array = as_array(a)
    return transpose(array, np.rollaxis(_numbered(array), axis, start).shape)


def _numbered(array: Array) -> HostArray:
    """An empty array of that rank, each of whose axes is known by its extent."""
    return np.empty(tuple(range(array.ndim)))


def _new_shape(array: Array, shape: Any, order: str) -> Shape:
    """With the extent that is left open filled in."""
    answer: Shape = todays_outline(array).reshape(_todays(shape), order=order).shape  # type: ignore[call-overload]
    if shape is None:
        return array.shape
    extents = _extents(shape)
    if not varies((extents, array.shape)):
        return answer
    given = math.prod(extent for extent in extents if extent >= 0)
    extents = tuple(extent if extent >= 0 else array.size // given for extent in map(_open_pinned, extents))
    holds(math.prod(extents) == array.size)
    return extents


def _open_pinned(extent: int) -> int:
    return extent if extent >= 0 else int(extent)


@implements(np.reshape)
@takes_sizes
def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    array = as_array(a)
    shape = _new_shape(array, shape, order)
    letter = (order or "C").upper()
    if letter == "F" or (letter == "A" and array.flags.f_contiguous and not array.flags.c_contiguous):
        return transpose(reshape(transpose(array), shape[::-1], copy=copy))
    layout = None if copy else reshaped(array._layout, shape)
    if layout is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return reshape(copy_of(array), shape) if layout is None else _keeping_scalars(array, layout)


@implements(np.ndarray.reshape)
@takes_sizes
def _reshape_method(array: Array, first: Any, *rest: Any, order: str = "C", copy: bool | None = None) -> Array:
    return reshape(array, (first, *rest) if rest else first, order, copy=copy)


def _in_reading_order(array: Array, order: str | None) -> Array:
    as_stored = order in ("K", "k")  # unlike a copy's, this order leaves broadcast axes where they are
    return transpose(array, memory_order([array._layout]) if as_stored else axis_order(array, order or "C"))


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Array:
    array = _in_reading_order(as_array(a), order)
    return reshape(array, -1, copy=None if is_contiguous(array._layout) else True)


@implements(np.ndarray.flatten)
def _flatten(array: Array, order: str = "C") -> Array:
    return reshape(_in_reading_order(array, order), -1, copy=True)


def _by_shape(function: Callable[..., Any]) -> None:
    """Register a function that only adds or drops axes of extent 1."""

    @implements(function)
    def implementation(a: Any, *args: Any, **kwargs: Any) -> Any:
        if args and function not in (np.squeeze, np.expand_dims):
            return tuple(implementation(each) for each in (a, *args))
        array = as_array(a)
        like, kept = todays_outline(array), iter([extent for extent in array.shape if extent != 1])
        answer = function(like, *args, **kwargs)
        shape = tuple(1 if extent == 1 else next(kept) for extent in answer.shape)
        return array if answer is like and not array._is_scalar else reshape(array, shape)


for _function in (np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _by_shape(_function)


@implements(np.broadcast_to)
@takes_sizes
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    source = as_array(array)
    np.broadcast_to(todays_outline(source), _todays(shape))
    shape = as_shape(shape)
    holds(same(broadcast_shapes(shape, source.shape), shape))
    return source._view(broadcast(source._layout, shape), writeable=False)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Array, ...]:
    arrays = [as_array(arg) for arg in args]
    shape = broadcast_shapes(*(array.shape for array in arrays)) if arrays else ()
    return tuple(
        array if same(array.shape, shape) and not array._is_scalar else array._view(broadcast(array._layout, shape))
        for array in arrays
    )


@implements(sliding_window_view)
def sliding_windows(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    array = as_array(x)
    windows = sliding_window_view(todays_outline(array), window_shape, axis).shape[array.ndim :]
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim, allow_duplicate=True)
    extents, (_, strides, offset) = list(array.shape), array._layout
    for each, window in zip(axes, windows, strict=True):
        holds(extents[each] >= window)
        extents[each] -= window - 1
    return array._view(Layout((*extents, *windows), (*strides, *(strides[each] for each in axes)), offset), writeable)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    array = as_array(m)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
    return array[tuple(slice(None, None, -1 if each in axes else 1) for each in range(array.ndim))]


def _flip_along(function: Callable[..., Any], axis: int) -> None:
    @implements(function)
    def implementation(m: Any) -> Any:
        function(todays_outline(as_array(m)))
        return flip(m, axis)


_flip_along(np.flipud, 0)
_flip_along(np.fliplr, 1)


def along(array: Array, axis: int, index: Any) -> Any:
    """`array[:, ..., :, index]`, with the index on `axis`."""
    return array[(*[slice(None)] * axis, index)]


def _splitter(function: Callable[..., Any], fixed_axis: int | None = None) -> None:
    @implements(function)
    @takes_sizes
    def implementation(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
        array = as_array(ary)
        cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Array) else indices_or_sections
        pieces = function(
            todays_outline(array),
            _todays(cuts) if np.iterable(cuts) else pinned(cuts),
            *([axis] if fixed_axis is None else []),
        )
        axis = normalize_axis_index(axis if fixed_axis is None else min(fixed_axis, array.ndim - 1), array.ndim)
        if not np.iterable(cuts):
            each, spare = divmod(array.shape[axis], len(pieces))
            holds(function is np.array_split or spare == 0)
            cuts = [n * each + least(n, spare) for n in range(1, len(pieces))]
        return [along(array, axis, slice(*ends)) for ends in zip([0, *cuts], [*cuts, None], strict=True)]


_splitter(np.split)
_splitter(np.array_split)
_splitter(np.vsplit, 0)
_splitter(np.hsplit, 1)
_splitter(np.dsplit, 2)


@implements(np.unstack)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(moveaxis(x, axis, 0))


def _asking_about_form(function: Callable[..., Any]) -> None:
    """Register a function whose answer depends on shapes and dtypes alone."""

    def formal(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [formal(item) for item in value]
        if not is_about_sizes and whole_of(value) is not None:
            return np.empty((0,) * value.ndim, value.dtype)
        if not isinstance(value, Array):
            return value
        return outline(value) if is_about_sizes else todays_outline(value)

    def implementation(*args: Any, **kwargs: Any) -> Any:
        if is_about_sizes and len(args) == 1 and not kwargs and isinstance(args[0], Array):
            return getattr(args[0], function.__name__)
        return function(*map(formal, args), **kwargs)

    is_about_sizes = function is np.shape or function is np.size
    IMPLEMENTATIONS[function] = implementation


for _question in (np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj):
    _asking_about_form(_question)
