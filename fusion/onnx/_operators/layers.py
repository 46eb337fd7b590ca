"""Products, convolutions and pools. Images have their channels second, but lie in memory with them last."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from fusion._array.operands import as_array
from fusion._ops import pooling, volumes
from fusion._ops.windows import Sweep, same_padding, spread, sweeps
from fusion.core.errors import UnsupportedError
from fusion.onnx._operators.reductions import wide
from fusion.onnx._registry import MICROSOFT, Coded, Tensor, Values, operator

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Axes = list[int] | None


def channels_last(x: Any) -> Any:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_second(x: Any) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


@operator()
def MatMul(a: Coded, b: Coded) -> Any:
    return a @ b


@operator()
def Gemm(
    a: Coded, b: Coded, c: Tensor = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    value = product if alpha == 1 else product * alpha
    value = value if c is None or beta == 0 else value + (c if beta == 1 else c * beta)
    return value.astype(product.dtype, copy=False)


@operator(domain=MICROSOFT)
def FusedMatMul(
    a: Coded,
    b: Coded,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: Literal[0] = 0,
    transBatchB: Literal[0] = 0,
) -> Any:
    return ((a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b)) * alpha


@operator()
def Einsum(*values: Tensor, equation: str) -> Any:
    return np.einsum(equation, *values)


@operator()
def Det(x: Tensor) -> Any:
    return np.linalg.det(wide(x)).astype(x.dtype)


def _shared_out(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _margins(rank: int, pads: Axes) -> list[tuple[int, int]]:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _padding(x: Any, size: Any, strides: Axes, dilations: Axes, pads: Axes, auto_pad: str) -> Any:
    """For images with their channels last."""
    ones = [1] * (x.ndim - 2)
    if not auto_pad.startswith("SAME"):
        return _margins(len(ones), None if auto_pad == "VALID" else pads)
    axes = zip(x.shape[1:-1], size, strides or ones, dilations or ones, strict=True)
    return [_shared_out(same_padding(*each), auto_pad) for each in axes]


@operator()
def Conv(
    x: Coded,
    w: Coded,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Axes = None,
    group: int = 1,
    kernel_shape: Axes = None,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    x, w = channels_last(x), channels_last(w)
    call, size = volumes.checked("Conv", x.ndim - 2, x, w, bias, group), w.shape[1:-1]
    moves = sweeps(
        x.shape, size, strides or 1, _padding(x, size, strides, dilations, pads, auto_pad), dilations or 1, call
    )
    return channels_second(volumes.convolved(x, w, bias, moves, group))


@operator()
def ConvTranspose(
    x: Coded,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Axes = None,
    group: int = 1,
    kernel_shape: Axes = None,
    output_padding: Axes = None,
    output_shape: Axes = None,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    (depth, count, *size), rank = w.shape, x.ndim - 2
    w = w.reshape(group, depth // group, count, *size).swapaxes(1, 2).reshape(group * count, depth // group, *size)
    x, w = channels_last(x), channels_last(w)
    call, moves = volumes.checked("ConvTranspose", rank, x, w, bias, group), []
    for axis, sides in enumerate(_margins(rank, None if auto_pad == "VALID" else pads)):
        step, gap = (each[axis] if each else 1 for each in (strides, dilations))
        move = Sweep(x.shape[1 + axis], size[axis], step, gap, 0, 0)
        extra = output_padding[axis] if output_padding else 0
        excess = move.reach - move.stride + extra  # over `stride` times the extent
        if output_shape:
            total = excess + move.extent * move.stride - output_shape[axis - rank]
            sides = _shared_out(total, auto_pad) if total > 0 else (0, total)
        elif auto_pad.startswith("SAME"):
            sides = _shared_out(excess, auto_pad) if excess > 0 else (0, excess)
        moves.append(dataclasses.replace(move, before=sides[0], after=sides[1] - extra))
    return channels_second(volumes.transposed(x, w, bias, moves, group, call))


def _pooling(x: Any, size: list[int], strides: Axes, dilations: Axes, pads: Axes, auto_pad: str, ceil: int) -> Any:
    padding = _padding(x, size, strides, dilations, pads, auto_pad)
    return pooling.pooling(
        "a pool", len(size), x, size, strides or 1, padding, dilations or 1, ceil and auto_pad == "NOTSET"
    )


@operator()
def MaxPool(
    x: Coded,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Axes = None,
    pads: Axes = None,
    storage_order: int = 0,
    strides: Axes = None,
    outputs: int,
) -> Any:
    images = channels_last(x)
    moves = _pooling(images, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    value = channels_second(pooling.largest(images, moves))
    if outputs == 1:
        return value
    rank, extents = len(moves), [int(each) for each in x.shape[2:]]
    steps = [math.prod(extents[:axis] if storage_order else extents[axis + 1 :]) for axis in range(rank)]
    places: Any = sum(as_array(spread(pooling.nearest_taps(move) * steps[n], n, rank)) for n, move in enumerate(moves))
    taps: Any = pooling.pooled(as_array(images), moves)
    taps, places = (np.broadcast_to(each, taps.shape).reshape(*taps.shape[:-rank], -1) for each in (taps, places))
    found = channels_second(np.take_along_axis(places, taps.argmax(-1, keepdims=True), -1)[..., 0])
    planes = np.arange(int(x.shape[0] * x.shape[1])).reshape(-1, int(x.shape[1]), *(1,) * rank)
    return value, found + planes * math.prod(extents)


@operator()
def AveragePool(
    x: Coded,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Axes = None,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    images = channels_last(x)
    moves = _pooling(images, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and any(move.overhang and move.dilation > 1 for move in moves):
        raise UnsupportedError("runtimes disagree on the mean of a dilated window that overhangs its counted padding")
    return channels_second(pooling.average(images, moves, bool(count_include_pad)))


@operator()
def LpPool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Axes = None,
    p: int = 2,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    images = as_array(channels_last(x))
    moves = _pooling(images, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    taps = pooling.without_padding(wide(pooling.pooled(images, moves)), moves)
    return channels_second(np.linalg.vector_norm(taps, axis=pooling.tap_axes(moves), ord=p).astype(x.dtype))


@operator()
def MaxUnpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Values = None,
    *,
    kernel_shape: list[int],
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    rank = len(kernel_shape)
    axes = zip(x.shape[2:], strides or [1] * rank, kernel_shape, _margins(rank, pads), strict=True)
    shape = (*x.shape[:2], *((extent - 1) * step + size - sum(sides) for extent, step, size, sides in axes))
    shape = tuple(output_shape or shape)
    flat = np.zeros_like(x, shape=math.prod(shape))
    flat[indices.ravel()] = x.ravel()
    return flat.reshape(shape)


@operator()
def Dropout(x: Tensor, ratio: Values = 0.5, training_mode: Values = False, *, seed: int = 0) -> Any:
    if np.any(training_mode) and np.any(ratio):
        raise UnsupportedError("Dropout in training mode is not supported")
    return x, np.broadcast_to(as_array(True), x.shape)
