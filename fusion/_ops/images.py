"""Pooling and resizing of NHWC images. A `QArray` is read as codes, which become real only after the window."""

from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of
from fusion._ops.coded import Coded, coded, shape_of
from fusion._ops.reductions import reduce
from fusion._ops.selecting import where
from fusion._ops.windows import Sweep, check_images, pair, pixels_at, sweeps, windows
from fusion.core.dtypes import FLOAT32, INT32, DType, HostArray
from fusion.core.reducers import HEADROOM, Reducer
from fusion.core.sizes import today

_TAPS = (4, 5)


def _pixels(x: Any) -> tuple[Array, Coded | None]:
    parts = coded(x, -1)
    return (as_array(x) if parts is None else parts.codes), parts


def _blending_dtypes(dtype: DType) -> tuple[DType, DType]:
    """The dtype in which pixels are blended, and that of the result."""
    working = np.promote_types(dtype, FLOAT32)
    return working, dtype if dtype.kind == "f" else working


def _pooling(name: str, x: Any, size: Any, stride: Any, padding: Any) -> tuple[Sweep, Sweep]:
    shape = shape_of(x)
    call = f"{name} of x {today(shape)}"
    check_images(shape, call)
    moves = sweeps(shape, size, size if stride is None else stride, padding, 1, call)
    if any(max(move.before, move.after) >= move.size or move.extent == 0 for move in moves):
        raise ValueError(f"{call}: with size {size!r} and padding {padding!r} a window could hold only padding")
    return moves


def _pooled(images: Array, down: Sweep, across: Sweep) -> Array:
    """The windows. A tap in the padding repeats the nearest pixel, which is in its window too."""
    if down.meets_padding or across.meets_padding:
        return pixels_at(images, down.positions(), across.positions())
    return windows(images, down, across)


def max_pool2d(x: Any, size: Any, *, stride: Any = None, padding: Any = 0) -> Any:
    """The largest value in each window of `x` (n, h, w, c). `stride` defaults to `size`.

    `padding` is as for `conv2d`, and never wins. NaN does.
    """
    down, across = _pooling("max_pool2d", x, size, stride, padding)
    images, parts = _pixels(x)
    largest = reduce(Reducer.MAX, _pooled(images, down, across), _TAPS)
    return largest if parts is None else parts.real(parts.steps(largest))


def avg_pool2d(x: Any, size: Any, *, stride: Any = None, padding: Any = 0, count_padding: bool = False) -> Any:
    """The mean of each window of `x` (n, h, w, c). `stride` defaults to `size`.

    `padding` is as for `conv2d`, and counts as zeros only with `count_padding`. Integers give floats.
    """
    down, across = _pooling("avg_pool2d", x, size, stride, padding)
    images, parts = _pixels(x)
    working, final = _blending_dtypes(images.dtype)
    taps: Any = _pooled(images, down, across)
    taps = taps.astype(working) if parts is None else np.moveaxis(parts.steps(np.moveaxis(taps, 3, -1)), -1, 3)
    count: Any = down.size * across.size
    if parts is not None and count * 256**images.itemsize > np.iinfo(INT32).max:
        taps = taps.astype(working)
    if down.meets_padding or across.meets_padding:
        rows, columns = ((move.positions() >= 0) & (move.positions() < move.extent) for move in (down, across))
        taps = where(as_array(rows[:, None, None, :, None]) & columns[:, None, None, :], taps, 0)
        if not count_padding:
            count = as_array(rows.sum(1).astype(working)[:, None, None]) * columns.sum(1).astype(working)[:, None]
    mean = reduce(Reducer.SUM, taps, _TAPS).astype(working, copy=False) / count
    if images.dtype == working:  # only then can a sum overflow, where its mean cannot
        mean = where(np.isfinite(mean), mean, reduce(Reducer.SCALED_SUM, taps, _TAPS) / count * HEADROOM)
    return mean.astype(final, copy=False) if parts is None else parts.real(mean)


def _centres(extent: int, count: int, align_corners: bool) -> tuple[HostArray, int]:
    """Where each output pixel lies among the input's, as exact fractions: the numerators, and their denominator."""
    outputs = np.arange(count)
    if align_corners:
        return outputs * (extent - 1), max(count - 1, 1)
    return np.clip((2 * outputs + 1) * extent - count, 0, (extent - 1) * 2 * count), 2 * count


def _nearest(centres: HostArray, denominator: int) -> HostArray:
    return np.asarray((2 * centres + denominator) // (2 * denominator))


def _neighbours(centres: HostArray, denominator: int, dtype: DType) -> list[tuple[HostArray, HostArray]]:
    """The pixel on each side, and its weight. A centre that is on a pixel takes half of it twice, since a weight of 0
    would turn an infinite neighbour into NaN."""
    lower, remainder = np.divmod(centres, denominator)
    weight = np.where(remainder, remainder / denominator, 0.5)
    return [(lower, (1 - weight).astype(dtype)), (lower + (remainder > 0), weight.astype(dtype))]


def resize_image(x: Any, size: Any, *, method: str = "bilinear", align_corners: bool = False) -> Any:
    """`x` (n, h, w, c) resampled to `size`, which is (height, width), by "bilinear" or "nearest".

    Pixel centres are at half-integers unless `align_corners`, edges replicate, and there is no antialiasing. "nearest"
    keeps the dtype and breaks ties towards the later pixel; "bilinear" turns integers into floats.
    """
    shape = shape_of(x)
    call = f"resize_image of x {today(shape)}"
    check_images(shape, call)
    height, width = pair(size, "size", call)
    if method not in ("bilinear", "nearest"):
        raise ValueError(f"{call}: method must be 'bilinear' or 'nearest', not {method!r}")
    if 0 in shape[1:3]:
        raise ValueError(f"{call}: an image without pixels cannot be resized")
    images, parts = _pixels(x)
    down, across = _centres(shape[1], height, align_corners), _centres(shape[2], width, align_corners)

    def at(rows: HostArray, columns: HostArray) -> Any:
        values = pixels_at(images, rows[:, None], columns[:, None])[..., 0, 0]
        return values if parts is None else parts.steps(values)

    if method == "nearest":
        picked = at(_nearest(*down), _nearest(*across))
        return copy_of(picked) if parts is None else parts.real(picked)
    working, final = _blending_dtypes(images.dtype)
    (top, of_top), (bottom, of_bottom) = _neighbours(*down, working)
    (left, of_left), (right, of_right) = _neighbours(*across, working)
    of_left, of_right = of_left[:, None], of_right[:, None]
    upper, lower = (
        at(row, left).astype(working) * of_left + at(row, right).astype(working) * of_right for row in (top, bottom)
    )
    value = upper * of_top[:, None, None] + lower * of_bottom[:, None, None]
    return value.astype(final, copy=False) if parts is None else parts.real(value)
