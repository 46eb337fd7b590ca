"""Numbers that are stored as items. NumPy casts an array whatever it holds, but may refuse a single number."""

import functools
import math
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.bfloat16 import widened
from fusion._array.operands import as_array, elementwise, holds_array, is_number
from fusion._array.varying import on_numbers
from fusion._ops.ufuncs import isnan
from fusion.core import graph
from fusion.core.dtypes import FLOAT16, FLOAT32, DType
from fusion.core.graph import Node
from fusion.core.operations import Op


def as_items(value: Any, dtype: DType) -> Any:
    """A number, or each one in nested lists, converted on its own and with NumPy's checks. An array is left alone."""
    if is_number(value):
        return on_numbers(functools.partial(_as_item, dtype), value)
    if isinstance(value, list | tuple):
        return [_as_part(item, dtype) for item in value] if holds_array(value) else np.array(value, dtype)
    value = widened(value) if dtype.kind in "iu" else value
    is_real = isinstance(value, Array) and value._is_scalar and value.dtype.kind != "c"
    if is_real and dtype.kind in "iu" and not np.can_cast(value.dtype, dtype):
        return elementwise(functools.partial(_checked_to_fit, dtype), [value], [value.dtype])
    return value


def _as_part(item: Any, dtype: DType) -> Array:
    """An item of a list, which does not pass through the common type of them all."""
    item = as_items(item, dtype)
    part = as_array(item if is_number(item) or holds_array(item) else np.array(item, dtype))
    return part.astype(dtype, copy=False)  # type: ignore[no-any-return]


def _as_item(dtype: DType, number: Any) -> Any:
    cell = np.empty((), dtype)
    cell[()] = number  # raises NumPy's errors for a number that does not fit
    return cell[()]


def _misfits(dtype: DType, x: Node) -> list[tuple[Any, Node]]:
    """Each way in which `x` may not fit an integer type: an example, and whether it is so."""
    limits = np.iinfo(dtype)
    if x.dtype.kind == "f":
        whole = graph.apply(Op.TRUNC, graph.cast(x, FLOAT32 if x.dtype == FLOAT16 else x.dtype))
        return [(math.nan, isnan(x)), (math.inf, (whole < limits.min) | (whole >= limits.max + 1))]
    own = np.iinfo(x.dtype)
    outside = (x < max(limits.min, own.min)) | (x > min(limits.max, own.max))
    return [(own.max if own.max > limits.max else own.min, outside)]


def _checked_to_fit(dtype: DType, x: Node) -> Node:
    """NumPy is asked which misfits it refuses: it lets any scalar into an unsigned type."""
    for example, fault in _misfits(dtype, x):
        try:
            with np.errstate(all="ignore"):
                _as_item(dtype, x.dtype.type(example))
        except (ValueError, OverflowError) as error:
            what = "NaN" if math.isnan(example) else f"a scalar of {x.dtype} that is out of bounds"
            x = graph.guard(x, fault, type(error), f"cannot convert {what} to {dtype}")
    return graph.cast(x, dtype)
