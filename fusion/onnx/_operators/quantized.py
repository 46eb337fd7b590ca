"""Quantized operators. Codes with known parameters become `QArray`s, which the integer kernels take."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.operands import as_array
from fusion._array.qarray import QArray, holding
from fusion._ops import activations
from fusion._ops.quantized import quantize
from fusion.core.dtypes import FLOAT32, INT32, UINT8, DType
from fusion.onnx._operators import layers, reductions
from fusion.onnx._operators.layers import AutoPad, Axes
from fusion.onnx._operators.shapes import along
from fusion.onnx._registry import MICROSOFT, ElementType, Known, Tensor, Trait, operator
from fusion.quant.parameters import QParams


def _are_known(*values: Any) -> bool:
    return all(each is None or type(each) is np.ndarray for each in values)


def _parameters(scale: Any, zero: Any, dtype: DType, axis: int, rank: int) -> QParams | None:
    """If they are known, and are of a kind that a `QArray` has."""
    if not _are_known(scale, zero) or scale.dtype != FLOAT32 or scale.ndim > 1 or dtype.itemsize > 2:
        return None
    if not (np.isfinite(scale) & (scale >= np.finfo(FLOAT32).smallest_normal)).all():
        return None
    zero = np.zeros((), dtype) if zero is None else zero
    if scale.size == zero.size == 1:
        return QParams(scale.item(), zero.item(), dtype)
    return QParams(scale, zero.item() if zero.size == 1 else zero, dtype, normalize_axis_index(axis, rank))


def _spread(values: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block_size:
        return along(np.repeat(values, block_size, axis), axis, slice(x.shape[axis]))
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *(1,) * (x.ndim - 1 - normalize_axis_index(axis, x.ndim))) if values.ndim == 1 else values


@operator(Trait.ANY_DTYPE)
@operator(Trait.ANY_DTYPE, domain=MICROSOFT)
def QuantizeLinear(
    x: Tensor,
    scale: Known,
    zero: Known = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = None,
    precision: ElementType = None,
    saturate: int = 1,
) -> Any:
    dtype = (output_dtype or UINT8) if zero is None else zero.dtype
    is_plain = not block_size and x.dtype == FLOAT32 and precision in (None, FLOAT32) and type(x) is not np.ndarray
    if is_plain and (params := _parameters(scale, zero, dtype, axis, x.ndim)):
        return quantize(x, params).codes
    working = precision or scale.dtype
    steps = np.rint(x.astype(working) / _spread(scale, x, axis, block_size).astype(working)).astype(FLOAT32)
    return activations.cast(steps if zero is None else steps + _spread(zero, x, axis, block_size), dtype, saturate=True)


@operator(Trait.ANY_DTYPE)
@operator(Trait.ANY_DTYPE, domain=MICROSOFT)
def DequantizeLinear(
    x: Tensor, scale: Known, zero: Known = None, *, axis: int = 1, block_size: int = 0, output_dtype: ElementType = None
) -> Any:
    dtype = output_dtype or scale.dtype
    if not block_size and dtype == FLOAT32 and (params := _parameters(scale, zero, x.dtype, axis, x.ndim)):
        return QArray(x, params) if type(x) is np.ndarray else holding(x, params)
    if block_size and dtype == FLOAT32 and x.itemsize == 1 and _are_known(x, scale, zero) and np.isfinite(scale).all():
        zero = np.zeros((), x.dtype) if zero is None else zero
        low = -8 if x.dtype.kind == "i" else 0
        fits = all(low <= each.min() and each.max() < low + 16 for each in (x, zero))
        bits = 4 if fits and block_size % 2 == x.shape[axis] % 2 == 0 else 8
        return QArray(x, QParams(scale, zero, x.dtype, axis, block_size=block_size, bits=bits))
    steps = x if zero is None else x.astype(INT32) - _spread(zero, x, axis, block_size)
    return (steps.astype(FLOAT32) * _spread(scale, x, axis, block_size).astype(FLOAT32)).astype(dtype, copy=False)


@operator()
def DynamicQuantizeLinear(x: Tensor) -> Any:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = np.rint((-low / scale).clip(0, 255))
    return (np.rint(x / scale) + zero).clip(0, 255).astype(UINT8), scale, zero.astype(UINT8)


def _centred(codes: Any, zero: Any, axis: int) -> Any:
    if zero is None or (type(zero) is np.ndarray and not zero.any()):
        return codes.astype(INT32)
    return codes.astype(INT32) - _spread(zero, codes, axis)


@operator()
def MatMulInteger(a: Tensor, b: Tensor, a_zero: Known = None, b_zero: Known = None) -> Any:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator()
def ConvInteger(
    x: Tensor,
    w: Tensor,
    x_zero: Known = None,
    w_zero: Known = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Axes = None,
    group: int = 1,
    kernel_shape: Axes = None,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    x, w = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    return layers.Conv(x, w, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)


def _requantized(sums: Any, unit: Any, scale: Any, zero: Any, axis: int = -1) -> Any:
    """The codes of int32 sums that count steps of `unit`."""
    steps = np.rint(sums.astype(FLOAT32) * (unit / _spread(scale, sums, axis).astype(FLOAT32)))
    return activations.cast(steps + _spread(zero, sums, axis), zero.dtype, saturate=True)


def _unit(a: Any, a_scale: Any, b: Any, b_scale: Any) -> Any:
    return _spread(a_scale, a, -2).astype(FLOAT32) * _spread(b_scale, b, -1).astype(FLOAT32)


@operator()
def QLinearMatMul(
    a: Tensor, a_scale: Known, a_zero: Known, b: Tensor, b_scale: Known, b_zero: Known, scale: Known, zero: Known
) -> Any:
    return _requantized(MatMulInteger(a, b, a_zero, b_zero), _unit(a, a_scale, b, b_scale), scale, zero, -2)


@operator()
def QLinearConv(
    x: Tensor,
    x_scale: Known,
    x_zero: Known,
    w: Tensor,
    w_scale: Known,
    w_zero: Known,
    scale: Known,
    zero: Known,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Axes = None,
    group: int = 1,
    kernel_shape: Axes = None,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    sums = ConvInteger(
        x, w, x_zero, w_zero, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    sums = sums if bias is None else sums + reductions.per_channel(bias, sums)
    return _requantized(sums, x_scale.reshape(()) * _spread(w_scale, sums, 1), scale, zero)


@operator(domain=MICROSOFT)
def QGemm(
    a: Tensor,
    a_scale: Known,
    a_zero: Known,
    b: Tensor,
    b_scale: Known,
    b_zero: Known,
    bias: Tensor = None,
    scale: Known = None,
    zero: Known = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    a, b = a.T if transA else a, b.T if transB else b
    sums, unit = MatMulInteger(a, b, a_zero, b_zero), _unit(a, a_scale, b, b_scale) * alpha
    sums = sums if bias is None else sums + bias
    return sums.astype(FLOAT32) * unit if scale is None else _requantized(sums, unit, scale, zero)


@operator(domain=MICROSOFT)
def MatMulIntegerToFloat(
    a: Tensor,
    b: Tensor,
    a_scale: Known,
    b_scale: Known,
    a_zero: Known = None,
    b_zero: Known = None,
    bias: Tensor = None,
) -> Any:
    value = MatMulInteger(a, b, a_zero, b_zero).astype(FLOAT32) * _unit(a, a_scale, b, b_scale)
    return (value if bias is None else value + bias).astype(b_scale.dtype, copy=False)


@operator(domain=MICROSOFT)
def DynamicQuantizeMatMul(a: Tensor, b: Tensor, b_scale: Known, b_zero: Known = None, bias: Tensor = None) -> Any:
    codes, scale, zero = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(codes, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Any, rows: int, bits: int, count: int) -> Any:
    """The low bits come first."""
    packed = packed.reshape(rows, -1)
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).reshape(rows, -1)[:, :count]


@operator(Trait.WEIGHTS, domain=MICROSOFT)
def MatMulNBits(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Any:
    """`accuracy_level` allows the left operand to be rounded, which it is not."""
    scales = scales.reshape(N, -1).astype(FLOAT32)
    codes = _unpacked(packed, N, bits, K)
    if zeros is None:
        zeros = np.full(scales.shape, 1 << bits - 1, UINT8)
    elif zeros.dtype != UINT8:
        offsets, steps = (_spread(each.reshape(N, -1), codes, 1, block_size) for each in (zeros, scales))
        return ((codes.astype(FLOAT32) - offsets) * steps).T
    else:
        zeros = _unpacked(zeros, N, bits, scales.shape[1])
    return DequantizeLinear(codes, scales, zeros, block_size=block_size).T


def _real(codes: Any, scale: Any, zero: Any) -> Any:
    return as_array(DequantizeLinear(codes, scale, zero))


def _codes(values: Any, scale: Any, zero: Any, like: Any) -> Any:
    return QuantizeLinear(values, scale, zero, output_dtype=like.dtype)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def combine(
        a: Tensor,
        a_scale: Known,
        a_zero: Known = None,
        b: Tensor = None,
        b_scale: Known = None,
        b_zero: Known = None,
        scale: Known = None,
        zero: Known = None,
    ) -> Any:
        return _codes(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a)

    return combine


operator(name="QLinearAdd", domain=MICROSOFT)(_binary(np.add))
operator(name="QLinearMul", domain=MICROSOFT)(_binary(np.multiply))


@operator(domain=MICROSOFT)
def QLinearSigmoid(x: Tensor, x_scale: Known, x_zero: Known = None, scale: Known = None, zero: Known = None) -> Any:
    return _codes(activations.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x)


@operator(domain=MICROSOFT)
def QLinearLeakyRelu(
    x: Tensor, x_scale: Known, x_zero: Known = None, scale: Known = None, zero: Known = None, *, alpha: float = 0.01
) -> Any:
    return _codes(activations.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x)


@operator(domain=MICROSOFT)
def QLinearSoftmax(
    x: Tensor,
    x_scale: Known,
    x_zero: Known = None,
    scale: Known = None,
    zero: Known = None,
    *,
    opset: int,
    axis: int = -1,
) -> Any:
    values = _real(x, x_scale, x_zero)
    weights = activations.softmax(values, axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim)))
    return _codes(weights, scale, zero, x)


@operator(domain=MICROSOFT)
def QLinearGlobalAveragePool(
    x: Tensor, x_scale: Known, x_zero: Known, scale: Known, zero: Known, *, channels_last: Literal[0] = 0
) -> Any:
    return _codes(reductions.GlobalAveragePool(_real(x, x_scale, x_zero)), scale, zero, x)


@operator(domain=MICROSOFT)
def QLinearAveragePool(
    x: Tensor,
    x_scale: Known,
    x_zero: Known = None,
    scale: Known = None,
    zero: Known = None,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: Literal[0] = 0,
    count_include_pad: int = 0,
    pads: Axes = None,
    strides: Axes = None,
) -> Any:
    mean = layers.AveragePool(
        DequantizeLinear(x, x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _codes(mean, scale, zero, x)


@operator(domain=MICROSOFT)
def QLinearConcat(scale: Known, zero: Known, *parts: Known, axis: int) -> Any:
    pieces = (_real(as_array(parts[n]), *parts[n + 1 : n + 3]) for n in range(0, len(parts), 3))
    return np.concatenate([QuantizeLinear(each, scale, zero) for each in pieces], axis)
