"""Convolutions of NHWC images."""

import dataclasses
import math
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of
from fusion._ops.coded import shape_of
from fusion._ops.products import Factors, check_bias, factors, finished, product
from fusion._ops.reductions import reduce
from fusion._ops.windows import Sweep, check_axes, sweeps, windows
from fusion.core.dtypes import FLOAT16, FLOAT32, Shape
from fusion.core.products import ProductKind, Window
from fusion.core.reducers import Reducer
from fusion.core.sizes import today


def check_groups(images: Shape, filters: Shape, groups: int, call: str) -> None:
    if isinstance(groups, bool) or not isinstance(groups, int | np.integer) or groups < 1:
        raise ValueError(f"{call}: groups must be a positive integer, not {groups!r}")
    if filters[-1] * groups != images[-1]:
        raise ValueError(f"{call}: x has {images[-1]} channels, but w takes {filters[-1]} in each of {groups} group(s)")
    if filters[0] % groups:
        raise ValueError(f"{call}: {filters[0]} output channels do not divide into {groups} groups")


def conv2d(
    x: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    """The convolution of images `x` (n, h, w, c) with filters `w` (out, kh, kw, c / groups), which are not flipped.

    `padding` is an int, `(h, w)`, `((top, bottom), (left, right))`, "same" or "valid", and stands for real zeros.
    float16 is summed in float32. Two 8-bit `QArray`s are summed exactly in int32; `bias` is then real, or an int32
    array in units of `x.scale * w.scale`.
    """
    images, filters = shape_of(x), shape_of(w)
    call = f"conv2d of x {today(images)} and w {today(filters)}"
    check_axes(images, 2, call)
    check_axes(filters, 2, call, "w", ("out", "channels / groups"))
    check_groups(images, filters, groups, call)
    moves = sweeps(images, filters[1:3], stride, padding, dilation, call)
    check_bias(bias, filters[0], call)
    operands = factors(x, w, 0, math.prod(filters[1:]))
    if groups > 1 and filters[3] == 1:
        by_tap = operands.right[..., 0].transpose(1, 2, 0)
        sums = _sums(ProductKind.DEPTHWISE, dataclasses.replace(operands, right=by_tap), moves, filters[0])
    else:
        sums = _sums(ProductKind.CONV, operands, moves, filters[0], int(groups))
    return finished(sums, operands, bias, x, w, 0)


def depthwise_conv2d(x: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Any:
    """Each channel of `x` (n, h, w, c) convolved with its own filters in `w` (kh, kw, c * m).

    Output channel `i * m + j` reads input channel `i`. Otherwise as `conv2d`.
    """
    images, filters = shape_of(x), shape_of(w)
    call = f"depthwise_conv2d of x {today(images)} and w {today(filters)}"
    check_axes(images, 2, call)
    if len(filters) != 3:
        raise ValueError(f"{call}: w must have the three axes (height, width, channels * multiplier)")
    if filters[2] % images[3] if images[3] else filters[2]:
        raise ValueError(f"{call}: the {filters[2]} filters are not a multiple of the {images[3]} channels")
    moves = sweeps(images, filters[:2], stride, padding, dilation, call)
    check_bias(bias, filters[2], call)
    operands = factors(x, w, 2, filters[0] * filters[1])
    return finished(_sums(ProductKind.DEPTHWISE, operands, moves, filters[2]), operands, bias, x, w, 2)


def _in_c_order(array: Array) -> Array:
    return array if array.flags.c_contiguous else copy_of(array)


def _sums(kind: ProductKind, operands: Factors, moves: list[Sweep], channels: int, groups: int = 1) -> Array:
    down, across = moves
    left, right = operands.left, operands.right
    if not operands.quantized and left.dtype not in (FLOAT16, FLOAT32) and left.size and right.size:
        if kind == ProductKind.DEPTHWISE:
            right, groups = right.transpose(2, 0, 1)[..., None], left.shape[3]
        return _by_reduction(left, right, down, across, groups)
    window = Window(
        (down.stride, across.stride), (down.before, across.before), (down.dilation, across.dilation), groups
    )
    dense = dataclasses.replace(operands, left=_in_c_order(left), right=_in_c_order(right))
    return product(kind, dense, (left.shape[0], down.count, across.count, channels), window)


def _by_reduction(images: Array, filters: Array, down: Sweep, across: Sweep, groups: int) -> Array:
    """For the dtypes that have no product kernel: float64, and plain integers, which wrap as in NumPy."""
    if down.meets_padding or across.meets_padding:
        images = as_array(np.pad(images, ((0, 0), (down.before, down.after), (across.before, across.after), (0, 0))))
    seen = windows(images, [down, across])
    channels, height, width, depth = filters.shape
    grouped = seen.reshape(*seen.shape[:3], groups, 1, depth, height, width)
    terms = grouped * filters.transpose(0, 3, 1, 2).reshape(groups, channels // groups, depth, height, width)
    return _in_c_order(reduce(Reducer.SUM, terms, (5, 6, 7)).reshape(*seen.shape[:3], channels))
