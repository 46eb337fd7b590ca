"""Fourier transforms, on a device that has them. Elsewhere they are NumPy's.

The device only transforms complex numbers along their last axes. Cutting, padding, scaling and the halves of real
transforms are elementwise work around that.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of, is_constant, placement_of, read, reading, result
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._ops.joining import pad
from fusion._ops.positions import fits
from fusion._ops.selecting import where
from fusion._ops.views import along, axis_order
from fusion.core import graph
from fusion.core.dtypes import COMPLEX64, COMPLEX128
from fusion.core.layout import contiguous, in_order
from fusion.core.sizes import pinned

_MOST_AXES = 3


class _Kind(NamedTuple):
    is_inverse: bool = False
    takes_half: bool = False  # of a spectrum, and gives real numbers
    gives_half: bool = False


def _on_device(a: Any, name: str) -> Array:
    backend = (placement := placement_of([a])).backend
    if placement.home is None:
        raise Unfused(f"numpy.fft.{name} has no kernel")
    if not backend.has_transforms():
        raise Unfused(f"numpy.fft.{name} has no kernel unless pyvkfft is installed")
    array = as_array(a)
    if not array.shape or not array.size or is_constant(array):
        raise Unfused(f"numpy.fft.{name} has no kernel for these values")
    return array


@reading
def _transformed(array: Array, axes: Sequence[int], is_inverse: bool) -> Array:
    """Without scaling, in a new array whose `axes` are the densest."""
    in_memory = axis_order(array, "K")
    order = [axis for taken in (False, True) for axis in in_memory if (axis in axes) == taken]
    shape = pinned(tuple(array.shape[axis] for axis in order))
    form, backend = (math.prod(shape[: -len(axes)]), *shape[-len(axes) :]), placement_of([array]).backend
    if not fits(array, array.nbytes) or not backend.takes_transform(form, array.dtype):
        raise Unfused(f"the device has no Fourier transform of {array.dtype} data of shape {array.shape}")
    node = read(array, order=order)
    source = node if node.size == array.size else graph.filled(node, shape)
    return result(graph.transform(source, shape, len(axes), is_inverse), in_order(array.shape, order), [array])


def _resized(array: Array, axis: int, length: int) -> Array:
    missing = length - array.shape[axis]
    if missing <= 0:
        return along(array, axis, slice(length))  # type: ignore[no-any-return]
    return pad(array, [(0, missing if each == axis else 0) for each in range(array.ndim)])


def _with_mirrored_doubled(half: Array, axis: int, length: int) -> Any:
    """Each term that also stands for its conjugate counts twice in the real part of a sum."""
    count = half.shape[axis]
    position = result(graph.iota(count), contiguous((count,)), [half])[(..., *(None,) * (half.ndim - axis - 1))]
    return where((position == 0) | (position > (length - 1) // 2), half, half + half)


def _transform(array: Array, lengths: Sequence[Any], axes: Sequence[Any], norm: Any, kind: _Kind) -> Array:
    """A length of None is that of the data."""
    are_axes = all(isinstance(axis, int | np.integer) and -array.ndim <= axis < array.ndim for axis in axes)
    axes = [int(axis) % array.ndim for axis in axes] if are_axes else []
    are_lengths = all(each is None or (isinstance(each, int | np.integer) and each > 0) for each in lengths)
    is_valid = are_lengths and 0 < len(set(axes)) == len(axes) == len(lengths)
    dtype = COMPLEX64 if array.dtype in (np.float32, COMPLEX64) else COMPLEX128
    is_valid &= array.dtype != np.float16 and not (kind.gives_half and array.dtype.kind == "c")
    if not is_valid or norm not in (None, "backward", "ortho", "forward"):
        raise Unfused("this Fourier transform has no kernel for these arguments")
    own = [array.shape[axis] for axis in axes]
    own[-1] = 2 * (own[-1] - 1) if kind.takes_half else own[-1]
    lengths = [default if length is None else int(length) for length, default in zip(lengths, own, strict=True)]
    if not lengths[-1]:
        raise Unfused("this Fourier transform has no points")
    order, half = axis_order(array, "K"), slice(lengths[-1] // 2 + 1)
    value = array.astype(dtype, copy=False)
    if kind.takes_half:
        value = _with_mirrored_doubled(along(value, axes[-1], half), axes[-1], lengths[-1])
    for axis, length in zip(axes, lengths, strict=True):
        value = _resized(value, axis, length)
    long = [axis for axis in axes if value.shape[axis] > 1]
    for start in range(0, len(long), _MOST_AXES):
        value = _transformed(value, long[start : start + _MOST_AXES], kind.is_inverse)
    value = value.real if kind.takes_half else along(value, axes[-1], half) if kind.gives_half else value
    if norm == "ortho" or (norm == "forward") != kind.is_inverse:
        value = value * math.prod(lengths) ** (-0.5 if norm == "ortho" else -1)
    is_finished = not value._is_view and value._layout == in_order(value.shape, order)
    return value if is_finished else copy_of(value, order=order)


def _register(name: str, kind: _Kind) -> None:
    @implements(getattr(np.fft, name))
    def along_one(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Array:
        return _transform(_on_device(a, name), [n], [axis], norm, kind)

    def along_several(array: Array, s: Any, axes: Any, norm: Any) -> Array:
        if not np.iterable(axes) or not (s is None or (np.iterable(s) and None not in s)):
            raise Unfused("this Fourier transform has no kernel for these arguments")
        return _transform(array, [None for _ in axes] if s is None else list(s), list(axes), norm, kind)

    @implements(getattr(np.fft, f"{name}2"))
    def along_two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Array:
        return along_several(_on_device(a, f"{name}2"), s, axes, norm)

    @implements(getattr(np.fft, f"{name}n"))
    def along_any(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Array:
        array = _on_device(a, f"{name}n")
        return along_several(array, s, range(array.ndim) if axes is None and s is None else axes, norm)


_register("fft", _Kind())
_register("ifft", _Kind(is_inverse=True))
_register("rfft", _Kind(gives_half=True))
_register("irfft", _Kind(is_inverse=True, takes_half=True))
