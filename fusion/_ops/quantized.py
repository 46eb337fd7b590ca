"""Between real values and codes. Every other operator on quantized data is an ordinary one between these two."""

from collections.abc import Sequence
from typing import Any

from fusion._array.array import Array
from fusion._array.operands import STANDS_FOR_ARRAY, as_array, elementwise, is_foreign, result
from fusion._array.qarray import QArray, holding
from fusion._array.trace import Unfused
from fusion.core.dtypes import FLOAT32, Shape
from fusion.core.errors import UnsupportedError
from fusion.core.layout import contiguous
from fusion.quant.parameters import QParams, checked
from fusion.quant.rounding import dequantized, per_channel, quantized


def parameter_operands(params: QParams, shape: Shape, beside: Sequence[Array] = ()) -> list[Any]:
    """The scale and the zero point, as operands that broadcast against an array of `shape`, where `beside` is."""
    if params.axis is None:
        return [float(params.scale), params.zero_point]
    layout = contiguous(params.channel_shape(shape))
    return [result(per_channel(values), layout, beside) for values in (params.scale, params.zero_point)]


def quantize(x: Any, params: QParams) -> QArray:
    """A `QArray` of `saturate(round(x / scale) + zero_point)`.

    `x` is first cast to float32, and the division is a true one in float32. NaN becomes the lowest code.
    """
    checked(params)
    if type(x) is tuple:
        raise TypeError("only one array can be quantized, not a tuple of them")
    if is_foreign(x):
        raise UnsupportedError(f"a QArray cannot keep the labels or mask of a {type(x).__name__}: pass a plain array")
    try:
        array = as_array(x)
    except Unfused as unfused:
        raise UnsupportedError(f"this cannot be quantized: {unfused}") from None
    codes = elementwise(
        lambda x, scale, zero_point: quantized(x, scale, zero_point, params.dtype, params.rounding),
        [array, *parameter_operands(params, array.shape, [array])],
        [FLOAT32] * 3,
        scalar=False,
    )
    return holding(codes, params)


def dequantize(q: QArray) -> Array:
    """The real values of a `QArray`, in float32: `float32(code - zero_point) * float32(scale)`."""
    if type(q) is not QArray:
        raise TypeError(f"dequantize takes a QArray, not {q.__class__.__name__}")
    codes = as_array(q._codes)
    operands = [codes, *parameter_operands(q.params, codes.shape, [codes])]
    real: Array = elementwise(dequantized, operands, [codes.dtype, FLOAT32, FLOAT32], scalar=False)
    return real


STANDS_FOR_ARRAY[QArray] = dequantize
