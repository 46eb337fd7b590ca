"""Resizing, and sampling at computed places."""

import functools
import itertools
import operator as operators
from typing import Any, Literal

import numpy as np

from fusion._array.operands import as_array
from fusion._ops import resizing
from fusion.core.dtypes import INT64, HostArray
from fusion.onnx._operators.reductions import wide
from fusion.onnx._operators.shapes import in_memory_order, made
from fusion.onnx._registry import Tensor, Values, operator

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _centres(extent: int, count: int, length: float, mode: str, region: Any) -> HostArray:
    """Where each of `count` outputs lies in the input. `length` is that count before it was rounded."""
    outputs = np.arange(count)
    halves = ((2 * outputs + 1) * extent - length) / (2 * length)
    match mode:
        case "align_corners":
            centres = outputs * (extent - 1) / max(count - 1, 1)
        case "asymmetric" | "tf_half_pixel_for_nn":
            centres = (outputs + 0.5 * (mode != "asymmetric")) * extent / length
        case "half_pixel_symmetric":
            centres = halves + extent / 2 * (1 - count / length)
        case "tf_crop_and_resize":
            shares = outputs / (count - 1) if count > 1 else np.full(count, 0.5)
            centres = (region[0] + shares * (region[1] - region[0])) * (extent - 1)
        case _:
            centres = halves * (count > 1 or mode == "half_pixel")
    return np.asarray(centres, float)


def _lengths(extents: list[int], scales: Any, sizes: Any, policy: str) -> list[tuple[int, float]]:
    if not sizes:
        # In float32, as the scale is: 10 times its 0.7 is then 7.
        return [
            (int(np.float32(extent) * np.float32(scale)), extent * scale)
            for extent, scale in zip(extents, scales, strict=True)
        ]
    if policy == "stretch":
        return [(size, size) for size in sizes]
    scale = (min if policy == "not_larger" else max)(size / extent for size, extent in zip(sizes, extents, strict=True))
    return [(int(extent * scale + 0.5), extent * scale) for extent in extents]


@operator(since=11)
def Resize(
    x: Tensor,
    roi: Values = None,
    scales: Values = None,
    sizes: Values = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Any:
    if bool(scales) == bool(sizes):
        raise ValueError("it takes either scales or sizes")
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    taps: dict[int, resizing.Taps] = {}
    outside = []
    if not crops and sizes and keep_aspect_ratio_policy == "stretch":  # so that the batch may vary
        axes, sizes = (
            [each[n] for each in zip(axes, sizes, strict=True) if each[1] != x.shape[each[0]]] for n in (0, 1)
        )
    elif not crops and scales:
        axes, scales = ([each[n] for each in zip(axes, scales, strict=True) if each[1] != 1] for n in (0, 1))
    extents = [int(x.shape[axis]) for axis in axes]
    for n, (count, length) in enumerate(_lengths(extents, scales or [], sizes, keep_aspect_ratio_policy)):
        extent, region = extents[n], roi[n :: len(axes)] if crops and roi else (0, 1)
        at = _centres(extent, count, length, coordinate_transformation_mode, region)
        if crops:
            outside.append(as_array(((at < 0) | (at > extent - 1)).reshape(-1, *(1,) * (x.ndim - 1 - axes[n]))))
        if mode == "nearest":
            taps[axes[n]] = resizing.Taps(_ROUNDINGS[nearest_mode](at).astype(INT64)[:, None])
        else:
            kind, whole = resizing.LINEAR if mode == "linear" else resizing.cubic(cubic_coeff_a), np.floor(at)
            scale = min(length / extent, 1) if antialias else 1
            taps[axes[n]] = resizing.filtered(
                whole.astype(INT64), at - whole, extent, kind, scale, bool(exclude_outside)
            )
    if not taps:
        return x

    def resampled(values: Any, order: list[int]) -> Any:
        before, after = ((None,) * (end in taps) for end in (order[0], order[-1]))
        inner = order[not before : len(order) - (not after)]
        resized = resizing.resampled(values[(*before, ..., *after)], [taps.get(axis) for axis in inner])
        return resized[(*(0 for _ in before), ..., *(0 for _ in after))]

    value = in_memory_order(as_array(x), resampled)
    if outside:
        value = np.where(functools.reduce(operators.or_, outside), extrapolation_value, value)
    if value.dtype.kind == "f" and x.dtype.kind != "f":
        value = np.rint(value).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return value.astype(x.dtype, copy=False)


@operator(name="Resize")
@operator()
def Upsample(x: Tensor, scales: Values, *, mode: Literal["nearest", "linear"] = "nearest") -> Any:
    rounding: Any = "ceil" if min(scales) < 1 else "floor"
    return Resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding)


def _reflected(at: Any, low: float, high: float) -> Any:
    span = high - low
    return low + span - abs((at - low) % (2 * span) - span) if span else at * 0


def _neighbours(at: Any, mode: str) -> list[tuple[Any, Any]]:
    """The pixels around a place, and their weights."""
    if mode == "nearest":
        return [(np.rint(at), 1)]
    low = np.floor(at)
    kind = resizing.LINEAR if mode.endswith("linear") else resizing.cubic(-0.75)
    return [(low + n, kind.weight(abs(at - low - n))) for n in range(1 - kind.radius, kind.radius + 1)]


@operator()
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Any:
    rank, axes = x.ndim - 2, []
    for axis, extent in enumerate(map(int, x.shape[2:])):
        share = wide(grid[..., rank - 1 - axis]) + 1
        at = share / 2 * (extent - 1) if align_corners else (share * extent - 1) / 2
        ends = (0, extent - 1) if align_corners else (-0.5, extent - 0.5)
        if padding_mode == "reflection":
            at = np.where((at < ends[0]) | (at > ends[1]), _reflected(at, *ends), at)
        elif padding_mode == "border" and not mode.endswith("cubic"):
            at = at.clip(0, extent - 1)
        taps = []
        for pixel, weight in _neighbours(at, mode):
            pixel = _reflected(pixel, *ends) if padding_mode == "reflection" else pixel
            is_inside = (pixel >= 0) & (pixel < extent) if padding_mode == "zeros" else True
            taps.append((np.nan_to_num(pixel).clip(0, extent - 1).astype(INT64), weight, is_inside))
        axes.append(taps)
    images = as_array(x).transpose(0, *range(2, x.ndim), 1)
    batch = made(np.arange, x.shape[0], x.shape[0]).reshape(-1, *(1,) * rank)
    total: Any = 0
    for taps in itertools.product(*axes):  # type: ignore[assignment]
        pixels, weights, insides = zip(*taps, strict=True)
        values = images[(batch, *pixels)]
        values = values if mode == "nearest" else values * functools.reduce(operators.mul, weights)[..., None]
        is_inside = functools.reduce(operators.and_, insides)
        total = total + (values if is_inside is True else np.where(is_inside[..., None], values, 0))
    return np.moveaxis(total, -1, 1).astype(x.dtype, copy=False)
