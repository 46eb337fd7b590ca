"""Views of an array's memory as another dtype, of which the parts of complex numbers are two."""

from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import as_array, storable
from fusion._array.registry import implements
from fusion._array.retyping import coarser, finer
from fusion._array.trace import Unfused
from fusion._ops.creation import full_like
from fusion._ops.elementwise import apply_ufunc
from fusion._ops.positions import fits
from fusion.core.dtypes import BOOL, DType, part_of
from fusion.core.layout import Layout

_OWN: Any = object()


def _seen_as(array: Array, layout: Layout, dtype: DType) -> Any:
    view = array._view(layout, dtype=dtype)
    return view[()] if array._is_scalar else view


@implements(np.ndarray.view)
def view(array: Array, dtype: Any = _OWN) -> Any:
    array = as_array(array)
    dtype = array.dtype if dtype is _OWN else storable(dtype)
    layout = _retyped_layout(array, dtype)
    if dtype != array.dtype and not fits(array, array._node.nbytes):
        raise Unfused("the array that is seen as another dtype is too large for the device")
    if array._node.dtype == BOOL != dtype and array.size and not array._is_scalar:
        _free_bytes_of_bools(array)
    return _seen_as(array, layout, dtype)


def _free_bytes_of_bools(array: Array) -> None:
    """Memory of bools takes only 0 and 1 from a kernel, but any byte may be written through a view."""
    if not array._storage.pinned:
        array._storage.hold_any_byte()
    elif array._role is Role.NDARRAY:
        array._storage.sealed = True
    else:
        raise Unfused("bools in shared memory are seen as another dtype")


def _retyped_layout(array: Array, dtype: DType) -> Layout:
    layout = array._layout
    if dtype.itemsize == array.itemsize:
        return layout
    if not layout.shape or not layout.size or (layout.shape[-1] != 1 and layout.strides[-1] != 1):
        raise Unfused("an array that has no dense last axis is seen as a dtype of another size")
    rows = Layout(layout.shape[:-1], layout.strides[:-1], layout.offset)
    if dtype.itemsize < array.itemsize:
        count = array.itemsize // dtype.itemsize
        rows, length = finer(rows, count), layout.shape[-1] * count
    else:
        count = dtype.itemsize // array.itemsize
        if any(each % count for each in (layout.shape[-1], rows.offset, *rows.strides)):
            raise Unfused(f"a view as {dtype} does not begin and end at whole elements of it")
        rows, length = coarser(rows, count), layout.shape[-1] // count
    return Layout((*rows.shape, length), (*rows.strides, 1), rows.offset)


@implements(np.real)
def real(val: Any) -> Any:
    array = as_array(val)
    return _seen_as(array, finer(array._layout, 2), part_of(array.dtype)) if array.dtype.kind == "c" else array


@implements(np.imag)
def imag(val: Any) -> Any:
    array = as_array(val)
    if array.dtype.kind == "c":
        return _seen_as(array, finer(array._layout, 2, 1), part_of(array.dtype))
    zeros = full_like(array, 0, order="A")
    return zeros[()] if array._is_scalar else zeros._view(zeros._layout, writeable=False)


@implements(np.ndarray.conj, np.ndarray.conjugate)
def _conjugate_method(array: Array) -> Any:
    return apply_ufunc(np.conjugate, array) if array.dtype.kind == "c" else as_array(array)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    array = as_array(z)
    radians = apply_ufunc(np.arctan2, imag(array) if array.dtype.kind == "c" else 0, real(array))
    return radians * (180 / np.pi) if deg else radians


@implements(np.isreal)
def isreal(x: Any) -> Any:
    return imag(x) == 0


@implements(np.iscomplex)
def iscomplex(x: Any) -> Any:
    return imag(x) != 0
