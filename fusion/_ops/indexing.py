"""Reading and writing by index: slices and arrays of integers."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.operands import (
    as_array,
    broadcast_shapes,
    copy_of,
    is_constant,
    is_number,
    is_weak,
    read,
    reading,
    result,
)
from fusion._array.registry import implements
from fusion._array.trace import Unfused, active
from fusion._array.writing import assign, destination
from fusion._ops.creation import as_value, into
from fusion._ops.masking import is_single, whole_of
from fusion._ops.positions import Picks, common_shape, position_of, scatter
from fusion.core import graph
from fusion.core.dtypes import BOOL, Shape
from fusion.core.layout import Layout, contiguous
from fusion.core.sizes import Size, as_index


def _item(item: Any) -> Any:
    """An int, a slice, None, `...` or an array."""
    if item is None or item is ... or type(item) in (int, Size, slice):
        return item
    if not isinstance(item, Array) and isinstance(item, np.integer):
        return int(item)
    if type(item) is bool or not isinstance(item, Array | np.ndarray | list | tuple | range):
        raise Unfused("this kind of index has no kernel")
    array: Any = item if whole_of(item) is not None else as_array(item)
    if array.dtype.kind not in "biu":
        raise Unfused("this kind of index has no kernel")
    if _is_integer(array) and array.dtype != BOOL and is_constant(array):
        return int(array)
    return array


def expanded(shape: Shape, index: Any) -> tuple[list[Any], bool]:
    """The items with trailing slices filled in, and whether they pick one element as a scalar."""
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses = [n for n, item in enumerate(items) if item is ...]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {used} were indexed")
    rest = [slice(None)] * (len(shape) - used)
    place = ellipses[0] if ellipses else len(items)
    items[place:place] = rest  # an ellipsis stays, since it keeps index arrays apart even when it is empty
    return items, not ellipses


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype == BOOL


def _is_integer(indices: Array) -> bool:
    """Whether this stands for an integer such as `argmax` gives, rather than for an array of them."""
    return indices._is_scalar


def _picked(item: slice, extent: int) -> tuple[int, int, int]:
    """The start, the length and the step of a slice."""
    if Size not in map(type, (extent, item.start, item.stop, item.step)):
        picked = range(*item.indices(extent))
        return picked.start, len(picked), picked.step
    step = 1 if item.step is None else as_index(item.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    first, last = (0, extent) if step > 0 else (extent - 1, -1)

    def clipped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = as_index(bound)
        return max(bound + extent, 0 if step > 0 else -1) if bound < 0 else min(bound, last if step > 0 else first)

    start, stop = clipped(item.start, first), clipped(item.stop, last)
    distance = stop - start if step > 0 else start - stop
    return start, (distance - 1) // abs(step) + 1 if distance > 0 else 0, step


def _slice(layout: Layout, items: list[Any]) -> tuple[Layout, list[tuple[Array, int, int, int]], int]:
    """The layout without the axes that arrays index; each array with its axis, extent and stride; and where among
    the remaining axes the arrays' own go."""
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = layout.offset, 0
    arrays, places = [], []
    for n, item in enumerate(items):
        if item is None:
            shape.append(1)
            strides.append(0)
        if item is None or item is ...:
            continue
        extent, stride = layout.shape[axis], layout.strides[axis]
        if type(item) is slice:
            start, count, step = _picked(item, extent)
            shape.append(count)
            strides.append(stride * step)
            offset += stride * start if count else 0
        elif isinstance(item, int):
            if not -extent <= item < extent:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {extent}")
            offset += stride * (item + extent if item < 0 else item)
            places.append((n, len(shape)))
        else:
            arrays.append((item, axis, extent, stride))
            places.append((n, len(shape)))
        axis += 1
    adjacent = bool(places) and places[-1][0] - places[0][0] == len(places) - 1
    return Layout(tuple(shape), tuple(strides), offset), arrays, places[0][1] if adjacent else 0


def getitem(array: Array, index: Any) -> Any:
    """For an index without masks."""
    array = as_array(array)
    items, as_scalar = expanded(array.shape, index)
    layout, arrays, place = _slice(array._layout, items)
    if arrays and (layout.shape or not as_scalar) and all(_is_integer(indices) for indices, *_ in arrays):
        return _view_at_computed_position(array, items)
    if arrays:
        return _gather(array, layout, arrays, place, "raise", as_scalar)
    if layout.shape or not as_scalar:
        return array._view(layout)
    return copy_of(array._view(layout), scalar=True)


def _view_at_computed_position(array: Array, items: list[Any]) -> Array:
    """`x[x[:, 0].argmax()]` is a view, whose start must be known. A copy serves as long as neither is written to."""
    if active.get() is None:
        numbers = [int(item) if isinstance(item, Array) else item for item in items]
        return array._view(_slice(array._layout, numbers)[0])
    copy = _gather(array, *_slice(array._layout, items), "raise", as_scalar=False)
    array._storage.sealed = copy._storage.sealed = copy._storage.imitation = True
    return copy


@reading
def _gather(
    array: Array, rest: Layout, arrays: list[tuple[Array, int, int, int]], place: int, mode: str, as_scalar: bool
) -> Array:
    picks = Picks(array, rest, arrays, place)
    picked, layout = picks.picked, picks.layout
    shape = layout.shape
    sources = [array, *(indices for indices, *_ in arrays)]
    if array.size == 0 or (0 in shape and 0 not in picked):
        raise Unfused("an empty array is indexed by an array")
    if 0 in picked:
        return result(graph.empty(shape, array.dtype), contiguous(shape), sources)
    source = array._storage.whole(array.dtype)
    first = read(arrays[0][0], picked)
    if (
        first.dtype.kind == "u"
        and array._layout == contiguous((source.size,))
        and source.size == 256**first.dtype.itemsize
    ):
        return result(graph.filled(graph.lookup(source, first), shape), contiguous(shape), sources, as_scalar)
    dtype = graph.index_dtype(source.size)
    terms = [
        graph.cast(position_of(read(indices, picked), axis, extent, mode), dtype) * graph.scalar(stride, dtype)
        for indices, axis, extent, stride in arrays
    ]
    node = graph.gather(source, graph.view(sum(terms[1:], terms[0]), picks.spread), layout)
    return result(node, contiguous(shape), sources, as_scalar)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    array, indices = as_array(a), as_array(indices)
    if mode not in ("raise", "wrap", "clip") or indices.dtype.kind not in "biu":
        raise Unfused("numpy.take has no kernel for these arguments")
    if axis is None or not array.shape:
        array = array.reshape(-1)
    axis = normalize_axis_index(axis or 0, array.ndim)
    items = [indices if n == axis else slice(None) for n in range(array.ndim)]
    return into(out, _gather(array, *_slice(array._layout, items), mode, as_scalar=True))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    array, indices = as_array(arr), as_array(indices)
    if axis is None or indices.ndim != array.ndim or indices.dtype.kind not in "iu":
        raise Unfused("numpy.take_along_axis has no kernel for these arguments")
    axis = normalize_axis_index(axis, array.ndim)
    shape = common_shape((*array.shape[:axis], 1, *array.shape[axis + 1 :]), indices.shape)
    if 0 in shape or array.size == 0:
        raise Unfused("an empty array is indexed by an array")
    return _gather_along(array, indices, axis, shape)


@reading
def _gather_along(array: Array, indices: Array, axis: int, shape: Shape) -> Array:
    own = array._layout
    strides = tuple(0 if n == axis or own.shape[n] == 1 else stride for n, stride in enumerate(own.strides))
    source = array._storage.whole(array.dtype)
    dtype = graph.index_dtype(source.size)
    position = graph.cast(position_of(read(indices, shape), axis, own.shape[axis], "raise"), dtype)
    node = graph.gather(source, position * graph.scalar(own.strides[axis], dtype), Layout(shape, strides, own.offset))
    return result(node, contiguous(shape), [array, indices])


def setitem(array: Array, index: Any, value: Any) -> None:
    """For an index without masks."""
    items, as_scalar = expanded(destination(array).shape, index)
    layout, arrays, place = _slice(array._layout, items)
    are_integers = all(_is_integer(indices) for indices, *_ in arrays)
    if as_scalar and are_integers and not layout.shape and not is_single(value) and np.ndim(value):
        raise Unfused("a sequence is assigned to one element")
    if arrays:
        picks = Picks(array, layout, arrays, place)
        return scatter(picks, as_value(value, picks.stand_in, must_fit=are_integers))
    target = array._view(layout)
    return assign(target, as_value(value, target, must_fit=True))


def picks_of(array: Array, index: Any) -> Picks:
    """The elements that an index of slices, integers and arrays of integers picks."""
    items = expanded(array.shape, index)[0]
    if any(map(_is_mask, items)):
        raise Unfused("a mask has no kernel here")
    return Picks(array, *_slice(array._layout, items))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = destination(dst)
    np.copyto(np.empty(0, target.dtype), src if is_weak(src) else np.empty(0, as_array(src).dtype), casting)
    mask = None if where is True else as_array(where)
    if mask is not None and (mask.dtype != BOOL or broadcast_shapes(mask.shape, target.shape) != target.shape):
        raise Unfused("the mask does not fit the array")
    assign(target, as_value(src if is_weak(src) else as_array(src), target), mask)


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    target, mask = destination(a), as_array(mask)
    if mask.shape != target.shape or not (is_single(values) or np.shape(values) == target.shape):
        raise Unfused("numpy.putmask has no kernel for values that repeat")
    is_scalar = values._is_scalar if isinstance(values, Array) else is_number(values)
    if not is_scalar and not np.can_cast(as_array(values).dtype, target.dtype):
        raise Unfused("numpy.putmask has no kernel for this cast")
    assign(target, as_value(values, target), mask)


@implements(np.ndarray.fill)
def fill(array: Array, value: Any) -> None:
    if not is_single(value):
        raise Unfused("an array is filled with something other than a number")
    assign(array, as_value(value, destination(array), must_fit=True))
