"""Elementwise operators."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import elementwise
from fusion._ops import activations
from fusion.core import graph
from fusion.core.dtypes import BOOL, unsigned_like
from fusion.onnx._registry import MICROSOFT, ElementType, Known, Tensor, Trait, operator

_ON_SIZES = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Abs": np.absolute},
    **{"Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
}
_NAMED_ALIKE = "Sqrt Exp Expm1 Log Log1p Floor Ceil Sign Reciprocal IsNaN Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan"
_UFUNCS = {
    **{name: getattr(np, name.lower()) for name in (*_NAMED_ALIKE.split(), "Asinh", "Acosh", "Atanh")},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Round": np.rint},
    **{"BitwiseNot": np.invert, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
}
_ACTIVATIONS = {
    **{"Relu": activations.relu, "Sigmoid": activations.sigmoid, "Softplus": activations.softplus},
    **{"Erf": activations.erf, "HardSwish": activations.hard_swish},
}


def _of(function: Callable[..., Any]) -> Callable[..., Any]:
    return (lambda a, b: function(a, b)) if getattr(function, "nin", 1) == 2 else lambda x: function(x)


for _name, _function in (_ON_SIZES | _UFUNCS | _ACTIVATIONS).items():
    operator(Trait.ON_SIZES if _name in _ON_SIZES else Trait.NONE, _name)(_of(_function))


@operator(Trait.ON_SIZES)
def Div(a: Tensor, b: Tensor) -> Any:
    """Integers are rounded towards zero."""
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.hasobject or b.dtype.hasobject:
        return np.frompyfunc(lambda x, y: x // y if (x < 0) == (y < 0) else -(-x // y), 2, 1)(a, b)
    return (a - np.fmod(a, b)) // b


@operator(Trait.ON_SIZES)
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    if fmod and (a.dtype.hasobject or b.dtype.hasobject):
        return a - Div(a, b) * b
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@operator()
def Pow(base: Tensor, exponent: Known) -> Any:
    if type(exponent) is np.ndarray and exponent.size == 1 and base.dtype.kind == "f" and exponent.ndim <= base.ndim:
        value = exponent.item()
        return np.power(base, int(value) if value in (2, 3, 4) else value)
    if base.dtype.kind == "f":
        return np.power(base, exponent.astype(base.dtype))
    if exponent.dtype.kind == "f":
        return np.power(base.astype(np.float64), exponent).astype(base.dtype)
    # A negative power of an integer is 0, unless that is 1 or -1.
    power = np.power(base, abs(exponent).astype(base.dtype))
    return np.where((exponent < 0) & (abs(base) != 1), np.zeros((), base.dtype), power)


@operator(Trait.ON_SIZES)
def Max(*values: Tensor) -> Any:
    return functools.reduce(np.maximum, values)


@operator(Trait.ON_SIZES)
def Min(*values: Tensor) -> Any:
    return functools.reduce(np.minimum, values)


@operator()
def Sum(*values: Tensor) -> Any:
    return functools.reduce(np.add, values)


@operator()
def Mean(*values: Tensor) -> Any:
    return Sum(*values) / len(values)


@operator(Trait.ON_SIZES)
def Where(condition: Tensor, x: Known, y: Tensor) -> Any:
    """A zero becomes part of the kernel: the planner must see it, where PyTorch's attention puts it in place of NaN."""
    is_single = type(x) is np.ndarray and x.dtype.kind == "f" and x.size == 1 and x.ndim <= y.ndim
    if is_single and isinstance(y, Array) and not any(x.tobytes()):
        return elementwise(lambda chosen, other: graph.where(chosen, 0, other), [condition, y], [BOOL, y.dtype], False)
    return np.where(condition, x, y)


@operator()
def Clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@operator()
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@operator()
def BitShift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return x << y if direction == "LEFT" else x >> y


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Cast(x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Any:
    """The last two are about floats of 8 bits."""
    return x if x.dtype.hasobject else x.astype(to, copy=False)


@operator(Trait.ANY_DTYPE)
def CastLike(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return x.astype(like.dtype, copy=False)


@operator(Trait.ANY_DTYPE)
def BitCast(x: Tensor, *, to: ElementType) -> Any:
    return x.view(unsigned_like(to)) != 0 if to.kind == "b" else x.view(to)


@operator()
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Any:
    return activations.leaky_relu(x, alpha)


@operator()
def PRelu(x: Tensor, slope: Tensor) -> Any:
    return activations.prelu(x, slope)


@operator()
def Elu(x: Tensor, *, alpha: float = 1) -> Any:
    return activations.elu(x, alpha)


@operator()
def Selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return activations.elu(x, alpha) * gamma


@operator()
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.clip(x * alpha + beta, 0, 1)


@operator()
def Softsign(x: Tensor) -> Any:
    return x / (abs(x) + 1)


@operator()
def ThresholdedRelu(x: Tensor, *, alpha: float = 1) -> Any:
    return np.where(x > alpha, x, 0)


@operator()
@operator(domain=MICROSOFT)
def Gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return activations.gelu(x, approximate)


@operator(domain=MICROSOFT)
def BiasGelu(x: Tensor, bias: Tensor) -> Any:
    return activations.gelu(x + bias)


@operator(domain=MICROSOFT)
def FastGelu(x: Tensor, bias: Tensor = None) -> Any:
    return activations.gelu(x if bias is None else x + bias, "tanh")


@operator(domain=MICROSOFT)
def QuickGelu(x: Tensor, *, alpha: float = 1.702) -> Any:
    return x * activations.sigmoid(x * alpha)
