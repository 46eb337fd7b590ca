"""The operators that NumPy lacks. Each is a definition on nodes; float16 is computed in float32 and rounded once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.bfloat16 import takes_bfloat16, widened
from fusion._array.operands import as_array, elementwise, is_number, refuse_complex, storable
from fusion._array.varying import on_numbers
from fusion._ops import reductions, ufuncs
from fusion._ops.elementwise import apply_ufunc, operand
from fusion._ops.selecting import common_dtype
from fusion._ops.ufuncs import in_float32, maximum, minimum
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, UINT8, DType, is_bfloat16, signed_like
from fusion.core.graph import Node, apply, where
from fusion.core.operations import Op
from fusion.core.reducers import Reducer

_MOST_BFLOAT16 = 255 * 2.0**120


def _floating(dtype: DType) -> DType:
    """The dtype that `np.tanh` would give."""
    return np.promote_types(dtype, FLOAT16)


def _on_floats(definition: Callable[..., Node], x: Any, *parameters: Any) -> Any:
    array, others = as_array(x), [operand(each) for each in parameters]
    dtype = common_dtype(_floating(array.dtype), *others)
    return elementwise(in_float32(definition), [array, *others], [dtype] * (1 + len(others)))


def _times(x: Node, factor: Node) -> Node:
    """`x * factor` for a factor that vanishes as x goes to -inf, where the limit is -0."""
    return maximum(x, float(np.finfo(x.dtype).min)) * factor  # type: ignore[no-any-return]


def _times_sigmoid(x: Node, gate: Node) -> Node:
    """`x * sigmoid(gate)`. Far below 0 the sigmoid is an exponential, of which a factor is left until the end."""
    far, shift = (-64, 32) if x.dtype == FLOAT32 else (-512, 64)
    is_far = gate < far
    value = _times(x, apply(Op.EXPIT, where(is_far, gate + shift, gate)))
    return where(is_far, value * math.exp(-shift), value)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """`x` limited to [min, max]; NaN stays NaN. Scalar bounds that are NaN or out of order are a ValueError."""
    known = [b for b in (min, max) if is_number(b)]
    if any(bound != bound for bound in known):
        raise ValueError(f"clamp needs bounds that are not NaN, but got min={min} and max={max}")
    if len(known) == 2 and min > max:
        raise ValueError(f"clamp needs min <= max, but got min={min} and max={max}")
    return as_array(x).clip(*_checked_bounds([min, max]))


def _checked_bounds(bounds: list[Any]) -> list[Any]:
    """Scalars that are computed are checked by the kernel."""

    def checked(value: Node, fault: Node) -> Node:
        return graph.guard(value, fault, ValueError, "clamp needs min <= max, and bounds that are not NaN")

    computed = [n for n, each in enumerate(bounds) if isinstance(each, Array) and each._is_scalar]
    if computed:
        scalars = [each for n, each in enumerate(bounds) if n in computed or is_number(each)]
        fault = ~(scalars[0] <= scalars[-1])  # a lone bound is compared with itself, which only NaN fails
        bound = bounds[computed[0]]
        bounds[computed[0]] = elementwise(checked, [bound, fault], [bound.dtype, BOOL])
    return bounds


def prelu(x: Any, slope: Any) -> Any:
    """`x` where `x > 0`, else `slope * x`. `slope` broadcasts."""
    operands = [as_array(x), operand(slope)]
    dtype = common_dtype(*operands)
    return elementwise(
        lambda x, s: where(ufuncs.compare(Op.LESS_EQUAL, x, 0), ufuncs.UFUNCS["multiply"](s, x), x),
        operands,
        [dtype] * 2,
    )


def relu(x: Any) -> Any:
    """`max(x, 0)`."""
    return apply_ufunc(np.maximum, x, False)


def relu6(x: Any) -> Any:
    """`min(max(x, 0), 6)`."""
    array = as_array(x)
    if array.dtype.kind != "f":
        return array.clip(0, 6)
    return _on_floats(lambda x: minimum(maximum(x, 0), 6), array)  # constants take fewer instructions than scalars


def leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    """`x` where `x > 0`, else `slope * x`."""
    return prelu(x, slope)


def elu(x: Any, alpha: Any = 1) -> Any:
    """`x` where `x > 0`, else `alpha * (exp(x) - 1)`. Within 5 ULP."""
    return _on_floats(lambda x, alpha: where(x > 0, x, alpha * apply(Op.EXPM1, x)), x, alpha)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`. Within 4 ULP."""
    return _on_floats(lambda x: apply(Op.EXPIT, x), x)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`. Within 8 ULP."""
    return _on_floats(lambda x: maximum(x, 0) + apply(Op.LOG1P, apply(Op.EXP, -abs(x))), x)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`. Within 5 ULP."""
    return _on_floats(lambda x: _times_sigmoid(x, x), x)


def _hard_sigmoid(x: Node) -> Node:
    return minimum(maximum(x + 3, 0), 6) / 6  # type: ignore[no-any-return]


def hard_sigmoid(x: Any) -> Any:
    """`relu6(x + 3) / 6`. Within 2 ULP."""
    return _on_floats(_hard_sigmoid, x)


def hard_swish(x: Any) -> Any:
    """`x * hard_sigmoid(x)`. Within 3 ULP."""
    return _on_floats(lambda x: _times(x, _hard_sigmoid(x)), x)


def _gelu_tanh(x: Node) -> Node:
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
    scale = 2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(x, x * (x * x * (0.044715 * scale) + scale))


def gelu(x: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution function of `x`, or its "tanh" approximation.

    The exact form is within 5 ULP (17 on OpenCL). The approximation is within 6 ULP of its formula; for negative
    `x` the rounding of the cubic adds up to `5 * abs(x) + 0.3 * abs(x)**3`.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return _on_floats(_gelu_tanh if approximate == "tanh" else lambda x: apply(Op.GELU, x), x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`. Within 2 ULP."""
    return _on_floats(lambda x: apply(Op.DIVIDE, 1, apply(Op.SQRT, x)), x)


def erf(x: Any) -> Any:
    """The error function. Within 4 ULP, or 16 on OpenCL."""
    return _on_floats(lambda x: apply(Op.ERF, x), x)


def squared_difference(x: Any, y: Any) -> Any:
    """`(x - y) ** 2`."""
    return apply_ufunc(np.square, apply_ufunc(np.subtract, x, y))


def saturated(x: Node, dtype: DType) -> Node:
    """The nearest value of `dtype`, with ties to even and NaN to 0."""
    if x.dtype == BOOL:
        return graph.cast(x, dtype)
    if dtype == BOOL:
        return graph.cast(saturated(x, UINT8), BOOL)
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        x = graph.cast(x, FLOAT32) if dtype == FLOAT16 and x.dtype.kind != "f" else x
        narrower = x.dtype.kind == "f" and dtype.itemsize < x.dtype.itemsize
        return graph.cast(minimum(maximum(x, -largest), largest) if narrower else x, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if x.dtype.kind != "f":
        own = np.iinfo(x.dtype)
        return graph.cast(minimum(maximum(x, max(low, own.min)), min(high, own.max)), dtype)
    x = apply(Op.RINT, graph.cast(x, np.promote_types(x.dtype, FLOAT32)))
    x = maximum(where(ufuncs.isnan(x), 0, x), low)
    if high < 2 ** np.finfo(x.dtype).nmant:
        return graph.cast(minimum(x, high), dtype)
    return where(x < high + 1, graph.cast(x, dtype), high)  # `high` itself is not a float of this width


@takes_bfloat16
def cast(x: Any, dtype: Any, saturate: bool = False) -> Any:
    """`x.astype(dtype)`. With `saturate`: round ties to even, clamp to the range of `dtype`, and turn NaN into 0
    if that is an integer type."""
    array = as_array(x)
    if not saturate:
        return array.astype(dtype)
    array, target = widened(array), storable(dtype)
    if is_bfloat16(target):
        return np.clip(array.astype(np.promote_types(array.dtype, FLOAT32)), -_MOST_BFLOAT16, _MOST_BFLOAT16).astype(
            target
        )
    refuse_complex(np.empty(0, target))
    return elementwise(lambda x: saturated(x, target), [array], [array.dtype])


def lookup(table: Any, codes: Any) -> Any:
    """`table[codes]`, for uint8 codes and 256 entries, or uint16 codes and 65,536."""
    table, codes = as_array(table), as_array(codes)
    if codes.dtype.kind != "u" or codes.itemsize > 2:
        raise TypeError(f"lookup takes uint8 or uint16 codes, not {codes.dtype}")
    if table.shape != (256**codes.itemsize,):
        raise ValueError(f"{codes.dtype} codes need a table of shape ({256**codes.itemsize},), not {table.shape}")
    return (table if table.size == table._node.size and table.flags.c_contiguous else table.copy())[codes]


def _widened(x: Any) -> tuple[Array, DType]:
    array = as_array(x)
    final = _floating(array.dtype)
    return array.astype(np.promote_types(final, FLOAT32), copy=False), final


def _shifted(x: Array, axis: Any) -> Any:
    return x - reductions.reduce(Reducer.MAX, x, reductions.axes_of(x, axis), keepdims=True)


def softmax(x: Any, axis: Any = -1) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow. Within `10 + max(x) - x` ULP."""
    array, final = _widened(x)
    weights = np.exp(_shifted(array, axis))
    return (weights / weights.sum(axis, keepdims=True)).astype(final, copy=False)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """`log(softmax(x))`, without overflow. Within 10 ULP of the larger of the result and 1."""
    array, final = _widened(x)
    shifted = _shifted(array, axis)
    # One of the largest terms is left out of the sum, so that a probability near 1 keeps its small logarithm.
    is_largest = shifted == 0
    terms = is_largest.astype(array.dtype), np.where(is_largest, 0, np.exp(shifted))
    ties, others = (each.sum(axis, keepdims=True) for each in terms)
    return (shifted - np.log1p(ties - 1 + others)).astype(final, copy=False)


def _row_scaling(half_mean: Node, half_size: Node, eps: Node) -> tuple[Node, Node, Node]:
    """A power of two that brings a row or the root of `eps` near 1, and the row's mean and `eps` on that scale."""
    limits, bits = np.finfo(eps.dtype), signed_like(eps.dtype)
    tiny = float(limits.smallest_normal)
    size = maximum(half_size, maximum(apply(Op.SQRT, abs(eps)), tiny))
    field = (2 * limits.maxexp - 1) << limits.nmant
    scale = graph.bitcast((graph.bitcast(size, bits) & field) ^ field, eps.dtype)
    offset = eps * scale * scale
    # Were a positive `eps` to vanish, a constant row would be 0 / 0.
    return scale, half_mean * scale * 2, where(eps > 0, maximum(offset, tiny), offset)


def layer_norm(x: Any, gain: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """`(x - mean) / sqrt(variance + eps) * gain + bias` over the last axis.

    The variance is that of the centred values, so it does not cancel, and each row is scaled so that it neither
    overflows nor underflows. The error is within 8 ULP of the larger of 1 and
    `max(abs(x)) / sqrt(variance + eps)`, before the gain.
    """
    array, final = _widened(x)
    if not array.shape:
        raise ValueError("layer_norm needs an array with at least one axis")
    length = max(array.shape[-1], 1)

    def total(terms: Any) -> Any:
        return reductions.reduce(Reducer.BOUNDED_SUM, terms, (array.ndim - 1,), keepdims=True)

    # Terms that are divided first cannot overflow, even in a sum that rounds upwards.
    shares = array * (0.5 / length)
    sums = total(shares), total(abs(shares))
    scale, centre, offset = elementwise(_row_scaling, [*sums, on_numbers(float, eps)], [array.dtype] * 3)
    centred = array * scale - centre
    # What the rounding of the mean has left in every element. It is summed in the same pass as the squares.
    excess = total(centred) / length
    variance = np.maximum(total(centred * centred) / length - excess * excess, 0)
    value = (centred - excess) * (1 / np.sqrt(variance + offset))
    for combine, parameter in ((np.multiply, gain), (np.add, bias)):
        if parameter is not None:
            parameter = operand(parameter)
            value = apply_ufunc(combine, value, parameter)
            final = np.result_type(final, parameter.dtype if isinstance(parameter, Array) else parameter)
    return value.astype(final, copy=False)
