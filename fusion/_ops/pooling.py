"""Pooling of images with the channels last. A `QArray` is read as codes, which become real only after the window."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array
from fusion._ops.coded import Coded, coded, shape_of
from fusion._ops.reductions import reduce
from fusion._ops.selecting import where
from fusion._ops.windows import Sweep, check_axes, pixels_at, spread, sweeps, windows
from fusion.core.dtypes import FLOAT32, INT32, DType, HostArray
from fusion.core.reducers import HEADROOM, Reducer
from fusion.core.sizes import today


def pixels(x: Any) -> tuple[Array, Coded | None]:
    parts = coded(x, -1)
    return (as_array(x) if parts is None else parts.codes), parts


def blending_dtypes(dtype: DType) -> tuple[DType, DType]:
    """The dtype in which pixels are blended, and that of the result."""
    working = np.promote_types(dtype, FLOAT32)
    return working, dtype if dtype.kind == "f" else working


def tap_axes(moves: Sequence[Sweep]) -> tuple[int, ...]:
    return tuple(range(len(moves) + 2, 2 * len(moves) + 2))


def _is_inside(move: Sweep, with_padding: bool = False) -> HostArray:
    positions = move.positions()
    return (positions >= -move.before * with_padding) & (positions < move.extent + move.after * with_padding)


def nearest_taps(move: Sweep) -> HostArray:
    """The positions, where a tap in the padding repeats the nearest one of its window that is not."""
    positions, is_inside = move.positions(), _is_inside(move)
    low, high = positions.min(1, where=is_inside, initial=move.extent), positions.max(1, where=is_inside, initial=0)
    return positions.clip(low[:, None], high[:, None])


def pooled(images: Array, moves: Sequence[Sweep]) -> Array:
    """The windows, with `nearest_taps`."""
    if any(move.meets_padding for move in moves):
        return pixels_at(images, [*map(nearest_taps, moves)])
    return windows(images, moves)


def largest(x: Any, moves: Sequence[Sweep]) -> Any:
    images, parts = pixels(x)
    value = reduce(Reducer.MAX, pooled(images, moves), tap_axes(moves))
    return value if parts is None else parts.real(parts.steps(value))


def without_padding(taps: Any, moves: Sequence[Sweep]) -> Any:
    """Windows with zeros in the padding."""
    if not any(move.meets_padding for move in moves):
        return taps
    masks = (as_array(spread(_is_inside(move), axis, len(moves))) for axis, move in enumerate(moves))
    return where(functools.reduce(operator.and_, masks), taps, 0)


def average(x: Any, moves: Sequence[Sweep], count_padding: bool) -> Any:
    images, parts = pixels(x)
    (working, final), rank = blending_dtypes(images.dtype), len(moves)
    taps: Any = pooled(images, moves)
    if parts is None:
        taps = taps.astype(working)
    else:
        taps = np.moveaxis(parts.steps(np.moveaxis(taps, rank + 1, -1)), -1, rank + 1)
    count: Any = math.prod(move.size for move in moves)
    if parts is not None and count * 256**images.itemsize > np.iinfo(INT32).max:
        taps = taps.astype(working)
    taps = without_padding(taps, moves)
    if any(move.overhang if count_padding else move.meets_padding for move in moves):
        counts = (_is_inside(move, count_padding).sum(1).astype(working) for move in moves)
        count = math.prod(as_array(each.reshape(-1, *(1,) * (rank - axis))) for axis, each in enumerate(counts))
    mean = reduce(Reducer.SUM, taps, tap_axes(moves)).astype(working, copy=False) / count
    if images.dtype == working:  # only then can a sum overflow, where its mean cannot
        mean = where(np.isfinite(mean), mean, reduce(Reducer.SCALED_SUM, taps, tap_axes(moves)) / count * HEADROOM)
    return mean.astype(final, copy=False) if parts is None else parts.real(mean)


def pooling(name: str, rank: int, x: Any, size: Any, stride: Any, *how: Any) -> list[Sweep]:
    """`how` is the padding, the dilation and the `ceil_mode`."""
    shape, (padding, dilation, ceil_mode) = shape_of(x), how
    call = f"{name} of x {today(shape)}"
    check_axes(shape, rank, call)
    moves = sweeps(shape, size, size if stride is None else stride, padding, dilation, call, ceil_mode)
    for move in moves:
        has_gaps = move.dilation > move.extent and not _is_inside(move).any(1).all()
        if max(move.before, move.after) >= move.reach or move.extent == 0 or has_gaps:
            raise ValueError(f"{call}: with size {size!r} and padding {padding!r} a window could hold only padding")
    return moves


def of_rank(rank: int) -> list[Callable[..., Any]]:
    """The two operators for images of this rank."""

    def max_pool(
        x: Any, size: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> Any:
        """The largest value in each window of `x`, whose channels are last. `stride` defaults to `size`.

        `padding` is as for `conv2d`, and never wins. NaN does. With `ceil_mode` a last window may overhang.
        """
        return largest(x, pooling(max_pool.__name__, rank, x, size, stride, padding, dilation, ceil_mode))

    def avg_pool(
        x: Any,
        size: Any,
        *,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
    ) -> Any:
        """The mean of each window of `x`, whose channels are last. `stride` defaults to `size`.

        `padding` is as for `conv2d`, and counts as zeros only with `count_padding`. With `ceil_mode` a last window may
        overhang. Integers give floats.
        """
        return average(
            x, pooling(avg_pool.__name__, rank, x, size, stride, padding, dilation, ceil_mode), count_padding
        )

    for each in (max_pool, avg_pool):
        each.__name__ = each.__qualname__ = f"{each.__name__}{rank}d"
    return [max_pool, avg_pool]
