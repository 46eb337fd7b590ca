"""NumPy's functions that write at indices: `ufunc.at`, `put` and `put_along_axis`."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.operands import as_array, broadcast_shapes
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._array.writing import destination
from fusion._ops.creation import as_value
from fusion._ops.elementwise import AT_METHODS
from fusion._ops.indexing import picks_of
from fusion._ops.masking import is_single, same_mask, unpicked
from fusion._ops.positions import common_shape, scatter, scatter_along
from fusion._ops.views import ravel
from fusion.core.dtypes import BOOL, DType
from fusion.core.layout import Layout, contiguous, merged
from fusion.core.operations import Op

_ON_NUMBERS: dict[np.ufunc, Op] = {
    np.add: Op.ADD,
    np.subtract: Op.ADD,
    np.multiply: Op.MULTIPLY,
    np.minimum: Op.MINIMUM,
    np.maximum: Op.MAXIMUM,
    np.bitwise_and: Op.BITWISE_AND,
    np.bitwise_or: Op.BITWISE_OR,
    np.bitwise_xor: Op.BITWISE_XOR,
}
_ON_BOOL: dict[np.ufunc, Op] = {
    **dict.fromkeys((np.add, np.maximum, np.logical_or, np.bitwise_or), Op.BITWISE_OR),
    **dict.fromkeys((np.multiply, np.minimum, np.logical_and, np.bitwise_and), Op.BITWISE_AND),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor), Op.BITWISE_XOR),
}


def unselected(*operands: Any) -> tuple[list[Any], Array | None]:
    """For selections by one mask, beside single numbers and None: the whole arrays, and the mask."""
    found = [unpicked(each) for each in operands if each is not None and not is_single(each)]
    masks = [each[1] for each in found if each is not None and each[0].shape == each[1].shape]
    if not masks or len(masks) < len(found) or not all(same_mask(masks[0], mask) for mask in masks[1:]):
        return list(operands), None
    return [(unpicked(each) or (each,))[0] for each in operands], masks[0]


def _may_cast_first(ufunc: np.ufunc, target: DType, values: DType) -> bool:
    """NumPy computes in the common dtype, and casts each outcome. Whether it comes to the same to cast the values."""
    loop = ufunc.resolve_dtypes((target, values, None))[-1]
    if loop == target or loop.kind == target.kind in "fc":
        return loop == target or target.itemsize > 2
    return loop.kind in "iu" and target.kind in "iu" and ufunc not in (np.minimum, np.maximum)


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    if b is None or not isinstance(a, Array) or not a._writeable or not a.shape:
        raise Unfused(f"numpy.{ufunc.__name__}.at has no kernel for these arguments")
    target, items = destination(a), indices if type(indices) is tuple else (indices,)
    picks_elements = len(items) == target.ndim and not any(item is None for item in items)
    (*wholes, b), kept = unselected(*items, b) if picks_elements else ([*items, b], None)
    values, combiner = as_array(b), (_ON_BOOL if target.dtype == BOOL else _ON_NUMBERS).get(ufunc)
    if combiner is None or not _may_cast_first(ufunc, target.dtype, values.dtype):
        raise Unfused(f"numpy.{ufunc.__name__}.at has no kernel for {values.dtype} into {target.dtype}")
    picks = picks_of(target, tuple(wholes))
    if broadcast_shapes(values.shape, picks.layout.shape) != picks.layout.shape:
        raise ValueError("array is not broadcastable to correct shape")
    values = values.astype(target.dtype, copy=False)
    scatter(picks, -values if ufunc is np.subtract else values, combiner, kept=kept)


AT_METHODS.update({ufunc: functools.partial(_at, ufunc) for ufunc in (*_ON_NUMBERS, *_ON_BOOL)})


def _flat(array: Array, function: str) -> Array:
    layout = merged(array._layout)
    if len(layout.shape) > 1 or not array.size:
        raise Unfused(f"numpy.{function} has no kernel for an array that cannot be viewed as a vector")
    return array._view(layout if layout.shape else contiguous((1,))._replace(offset=layout.offset))


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    target, indices = _flat(destination(a), "put"), ravel(ind)
    if (
        mode not in ("raise", "wrap", "clip")
        or indices.dtype.kind not in "iu"
        or not np.can_cast(indices.dtype, np.intp)
    ):
        raise Unfused("numpy.put has no kernel for these arguments")
    values = ravel(as_value(v, _shaped(target, np.shape(v))))
    if values.size != 1 and values.size < indices.size:
        raise Unfused("numpy.put has no kernel for values that repeat")
    scatter(picks_of(target, indices), values if values.size == 1 else values[: indices.size], mode=mode)


def _shaped(array: Array, shape: tuple[int, ...]) -> Array:
    """Something with this shape and the array's dtype."""
    return Array(array._storage, Layout(shape, (0,) * len(shape)), array._role)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    target, indices = destination(arr), as_array(indices)
    if axis is None or indices.ndim != target.ndim or indices.dtype.kind not in "iu":
        raise Unfused("numpy.put_along_axis has no kernel for these arguments")
    axis = normalize_axis_index(axis, target.ndim)
    shape = common_shape((*target.shape[:axis], 1, *target.shape[axis + 1 :]), indices.shape)
    scatter_along(target, indices, as_value(values, _shaped(target, shape)), axis, shape)
