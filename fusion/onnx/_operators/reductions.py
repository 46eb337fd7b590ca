"""Reductions, scans and the normalisations that are made of them."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.bfloat16 import widened
from fusion._ops import activations
from fusion.core.dtypes import FLOAT16, FLOAT32
from fusion.onnx._operators.shapes import Flatten, along, made
from fusion.onnx._registry import MICROSOFT, Known, Tensor, Trait, Values, operator


def wide(x: Any) -> Any:
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else widened(x)


def _real(x: Any) -> Any:
    return wide(x) if x.dtype.kind == "f" else x.astype(np.float64)


def _limit(x: Any, sign: int) -> Any:
    kind = x.dtype.kind
    return (
        sign * math.inf
        if kind == "f"
        else sign > 0
        if kind == "b"
        else getattr(np.iinfo(x.dtype), "max" if sign > 0 else "min")
    )


def _log_sum_exp(x: Any, **how: Any) -> Any:
    x = _real(x)
    peak = x.max(how["axis"], keepdims=True, initial=-math.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    logarithm = np.log(np.exp(x - peak).sum(**how))
    return logarithm + peak.reshape(logarithm.shape)


def _extreme(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    return lambda x, **how: function(x, **how) if x.size else function(x, initial=_limit(x, sign), **how)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Mean": np.mean,
    "Max": _extreme(np.max, -1),
    "Min": _extreme(np.min, 1),
    "L1": lambda x, **how: abs(x).sum(**how),
    "L2": lambda x, **how: np.sqrt(np.square(_real(x)).sum(**how)),
    "SumSquare": lambda x, **how: np.square(wide(x)).sum(**how),
    "LogSum": lambda x, **how: np.log(_real(x).sum(**how)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Tensor, axes: Values = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = tuple(np.ravel([] if axes is None else axes).tolist())
        value = function(x, axis=chosen if chosen or noop_with_empty_axes else None, keepdims=bool(keepdims))
        return value if x.dtype.hasobject else value.astype(x.dtype, copy=False)

    return reduce


for _name, _function in _REDUCTIONS.items():
    operator(Trait.ON_SIZES if _name in ("Sum", "Prod") else Trait.NONE, f"Reduce{_name}")(_reduction(_function))


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return -function(np.flip(x, axis), axis, keepdims=bool(keepdims)) + (x.shape[axis] - 1)
        return function(x, axis, keepdims=bool(keepdims))

    return position


operator(name="ArgMax")(_position(np.argmax))
operator(name="ArgMin")(_position(np.argmin))


def _scan(function: Callable[..., Any], start: int) -> Callable[..., Any]:
    def scan(x: Tensor, axis: Values, *, exclusive: int = 0, reverse: int = 0) -> Any:
        axis = np.ravel(axis)[0].item()
        values = np.flip(x, axis) if reverse else x
        if exclusive:
            values = np.concatenate(
                [np.full_like(along(values, axis, slice(1)), start), along(values, axis, slice(-1))], axis
            )
        values = function(wide(values), axis).astype(x.dtype, copy=False)
        return np.flip(values, axis) if reverse else values

    return scan


operator(name="CumSum")(_scan(np.cumsum, 0))
operator(name="CumProd")(_scan(np.cumprod, 1))


def _hardmax(x: Any, axis: int) -> Any:
    count, axis = x.shape[axis], normalize_axis_index(axis, x.ndim)
    positions = made(np.arange, count, count).reshape(count, *(1,) * (x.ndim - axis - 1))
    return (x.argmax(axis, keepdims=True) == positions).astype(x.dtype)


def _along_rows(name: str, function: Callable[[Any, int], Any]) -> None:
    @operator(name=name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Any:
        return function(x, axis) if x.size else x

    @operator(name=name)
    def along_all_from(x: Tensor, *, axis: int = 1) -> Any:
        is_last = normalize_axis_index(axis, x.ndim) == x.ndim - 1
        return along_one_axis(x if is_last else Flatten(x, axis=axis)).reshape(x.shape)


def _softmax(x: Any, axis: int) -> Any:
    """The standard rounds the exponentials of float16, and their sum, which must not overflow for that."""
    if x.dtype != FLOAT16:
        return activations.softmax(x, axis)
    weights = wide(np.exp(x - x.max(axis, keepdims=True)))
    total = weights.sum(axis, keepdims=True)
    return (weights / np.where(total < 65504, total.astype(FLOAT16), total)).astype(FLOAT16)


_along_rows("Softmax", _softmax)
_along_rows("LogSoftmax", activations.log_softmax)
_along_rows("Hardmax", _hardmax)


def _standardised(x: Any, axes: tuple[int, ...], epsilon: float) -> tuple[Any, Any, Any]:
    """With the mean and the reciprocal of the deviation."""
    mean = wide(x).mean(axes, keepdims=True)
    centred = wide(x) - mean
    inverse = 1 / np.sqrt((centred * centred).mean(axes, keepdims=True) + epsilon)
    return centred * inverse, mean, inverse


def _from(axis: int, x: Any) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


def per_channel(values: Any, x: Any) -> Any:
    return values.reshape(-1, *(1,) * (x.ndim - 2))


@operator(Trait.ANY_DTYPE)
def LayerNormalization(
    x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Any:
    normal, mean, inverse = _standardised(x, _from(axis, x), epsilon)
    value = normal.astype(x.dtype, copy=False) * scale
    return value if bias is None else value + bias, mean.astype(FLOAT32), inverse.astype(FLOAT32)


@operator(Trait.ANY_DTYPE)
@operator(Trait.ANY_DTYPE, "SimplifiedLayerNormalization")
def RMSNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Any:
    inverse = 1 / np.sqrt(np.square(wide(x)).mean(_from(axis, x), keepdims=True) + epsilon)
    return (wide(x) * inverse).astype(scale.dtype, copy=False) * scale, inverse.astype(FLOAT32)


@operator(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor = None, bias: Tensor = None, *, epsilon: float = 1e-12
) -> Any:
    total = x + skip if bias is None else x + skip + bias
    return *LayerNormalization(total, gamma, beta, epsilon=epsilon), total


@operator(domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor = None, *, epsilon: float = 1e-12
) -> Any:
    total = x + skip if bias is None else x + skip + bias
    value, inverse = RMSNormalization(total, gamma, epsilon=epsilon)
    return value, np.zeros_like(inverse), inverse, total


@operator()
def InstanceNormalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    normal = _standardised(x, _from(2, x), epsilon)[0]
    return (normal * per_channel(scale, x) + per_channel(bias, x)).astype(x.dtype, copy=False)


@operator(since=21)
def GroupNormalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Any:
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    normal = _standardised(groups, _from(2, groups), epsilon)[0].reshape(x.shape)
    return (normal * per_channel(scale, x) + per_channel(bias, x)).astype(x.dtype, copy=False)


@operator()
def BatchNormalization(
    x: Tensor,
    scale: Known,
    bias: Tensor,
    mean: Tensor,
    variance: Known,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: Literal[1] = 1,
) -> Any:
    running = []
    if training_mode:
        axes = (0, *range(2, x.ndim))
        pairs = (mean, wide(x).mean(axes)), (variance, wide(x).var(axes))
        running = [(old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs]
        mean, variance = (new for _, new in pairs)
    gain = per_channel(wide(scale) / np.sqrt(wide(variance) + epsilon), x)
    return ((wide(x) - per_channel(mean, x)) * gain + per_channel(bias, x)).astype(x.dtype, copy=False), *running


@operator()
def LpNormalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    norm = np.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return np.where(norm == 0, 0, x / norm)


@operator()
def LRN(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Any:
    squares = np.pad(np.square(wide(x)), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, size, 1).sum(-1)
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype, copy=False)


@operator()
def GlobalAveragePool(x: Tensor) -> Any:
    return x.mean(_from(2, x), keepdims=True)


@operator()
def GlobalMaxPool(x: Tensor) -> Any:
    return x.max(_from(2, x), keepdims=True)


@operator()
def GlobalLpPool(x: Tensor, *, p: int = 2) -> Any:
    return np.linalg.vector_norm(x, axis=_from(2, x), keepdims=True, ord=p)
