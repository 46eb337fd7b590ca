"""Resampling of images with the channels last. Each axis has a table of the pixels that make up each output."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of
from fusion._ops.coded import shape_of
from fusion._ops.pooling import blending_dtypes, pixels
from fusion._ops.reductions import reduce
from fusion._ops.windows import check_axes, per_axis, pixels_at, spread
from fusion.core.dtypes import DType, HostArray
from fusion.core.reducers import Reducer
from fusion.core.sizes import today

# Up to this many pixels for each output are blended in one kernel. Beyond, the axes take turns.
_MOST_AT_ONCE = 16


class Taps(NamedTuple):
    """Both are (output, tap). Without `weights`, the one tap is copied."""

    positions: HostArray
    weights: HostArray | None = None


class Filter(NamedTuple):
    """The `weight` of a pixel, by its distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[HostArray], HostArray]


LINEAR = Filter(1, lambda distance: 1 - distance)


def cubic(a: float) -> Filter:
    return Filter(2, lambda d: np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a))


def filtered(
    whole: HostArray, fraction: HostArray, extent: int, kind: Filter, scale: float = 1, drops_outside: bool = False
) -> Taps:
    """For outputs that lie at `whole + fraction`. A `scale` below 1 widens the filter, against aliasing."""
    reach = math.ceil(kind.radius / scale)
    offsets = np.arange(1 - reach, reach + 1)
    positions, distances = whole[:, None] + offsets, abs(offsets - fraction[:, None]) * scale
    counts = (distances < kind.radius) & ((positions >= 0) & (positions < extent) if drops_outside else True)
    weights = np.where(counts & (distances != 1), kind.weight(distances), 0)
    if scale < 1 or drops_outside:
        weights /= weights.sum(1, keepdims=True)
    # A weight of 0 would turn an infinite neighbour into NaN. Such taps share the heaviest pixel instead.
    heaviest = np.arange(len(offsets)) == weights.argmax(1)[:, None]
    shares = heaviest | (weights == 0)
    weights = np.where(shares, weights[heaviest][:, None] / shares.sum(1, keepdims=True), weights)
    return Taps(np.where(shares, positions[heaviest][:, None], positions), weights)


def _blended(read: Callable[[list[Any]], Any], axes: Sequence[Taps | None], dtype: DType, chosen: list[Any]) -> Any:
    """The sum over the taps of the axes that have not been `chosen`, written out."""
    if len(chosen) == len(axes):
        return read(chosen).astype(dtype)
    if (taps := axes[len(chosen)]) is None or taps.weights is None:
        return _blended(read, axes, dtype, [*chosen, taps and taps.positions])
    weights = taps.weights.astype(dtype).reshape(*taps.weights.shape, *(1,) * (len(axes) - len(chosen)))
    parts = (_blended(read, axes, dtype, [*chosen, each[:, None]]) for each in taps.positions.T)
    return functools.reduce(operator.add, (part * weights[:, n] for n, part in enumerate(parts)))


def _in_turn(images: Array, axes: Sequence[Taps | None]) -> Array:
    rank = len(axes)
    for axis, taps in enumerate(axes):
        if taps is not None:
            assert taps.weights is not None
            seen = pixels_at(images, [taps.positions if n == axis else None for n in range(rank)])
            terms = seen * as_array(spread(taps.weights.astype(images.dtype), axis, rank))
            images = reduce(Reducer.SUM, terms, tuple(range(rank + 2, 2 * rank + 2)))
    return images


def resampled(x: Any, axes: Sequence[Taps | None]) -> Any:
    """An axis without taps stays as it is, and at least one has them. Edges replicate."""
    images, parts = pixels(x)
    working, final = blending_dtypes(images.dtype)

    def read(tables: list[Any]) -> Any:
        values = pixels_at(images, tables)[(..., *(0,) * len(axes))]
        return values if parts is None else parts.steps(values)

    if all(taps is None or taps.weights is None for taps in axes):
        picked = read([taps and taps.positions for taps in axes])
        return copy_of(picked) if parts is None else parts.real(picked)
    if math.prod(taps.positions.shape[1] for taps in axes if taps) <= _MOST_AT_ONCE:
        value = _blended(read, axes, working, [])
    else:
        value = _in_turn((images if parts is None else parts.steps(images)).astype(working), axes)
    return value.astype(final, copy=False) if parts is None else parts.real(value)


def _taps(extent: int, count: int, method: str, align_corners: bool, antialias: bool) -> Taps:
    """Where each output lies among the input's pixels is an exact fraction."""
    outputs = np.arange(count)
    if align_corners:
        centres, denominator = outputs * (extent - 1), max(count - 1, 1)
    else:
        centres, denominator = (2 * outputs + 1) * extent - count, 2 * count
    if method == "nearest":
        return Taps(((2 * centres + denominator) // (2 * denominator))[:, None])
    if method == "bilinear" and not antialias:
        centres = centres.clip(0, (extent - 1) * denominator)
    whole, remainder = np.divmod(centres, denominator)
    kind = LINEAR if method == "bilinear" else cubic(-0.5 if antialias else -0.75)
    return filtered(whole, remainder / denominator, extent, kind, min(count / extent, 1) if antialias else 1, antialias)


def resize_image(
    x: Any, size: Any, *, method: str = "bilinear", align_corners: bool = False, antialias: bool = False
) -> Any:
    """`x` (n, h, w, c) resampled to `size`, which is (height, width), by "bilinear", "bicubic" or "nearest".

    Pixel centres are at half-integers unless `align_corners`, and edges replicate. With `antialias` the filters are
    Pillow's, which widen when an image shrinks. "nearest" keeps the dtype and breaks ties towards the later pixel; the
    others turn integers into floats.
    """
    shape = shape_of(x)
    call = f"resize_image of x {today(shape)}"
    check_axes(shape, 2, call)
    counts = per_axis(size, 2, "size", call)
    if method not in ("bilinear", "bicubic", "nearest"):
        raise ValueError(f"{call}: method must be 'bilinear', 'bicubic' or 'nearest', not {method!r}")
    if antialias and (method == "nearest" or align_corners):
        raise ValueError(f"{call}: antialias goes with neither 'nearest' nor align_corners")
    if 0 in shape[1:3]:
        raise ValueError(f"{call}: an image without pixels cannot be resized")
    extents = zip(map(int, shape[1:3]), counts, strict=True)
    return resampled(x, [_taps(extent, count, method, align_corners, antialias) for extent, count in extents])
