"""Between real values and codes. Every other operator on quantized data is an ordinary one between these two."""

import functools
from collections.abc import Callable
from typing import Any

from fusion._array.array import Array
from fusion._array.operands import STANDS_FOR_ARRAY, as_array, elementwise, is_foreign, result
from fusion._array.qarray import QArray, holding
from fusion._array.trace import Unfused
from fusion.core.dtypes import FLOAT32, INT32, DType
from fusion.core.errors import UnsupportedError
from fusion.core.graph import Node
from fusion.core.layout import contiguous
from fusion.quant.parameters import QParams, checked
from fusion.quant.rounding import dequantized, per_channel, quantized


def _with_parameters(definition: Callable[..., Node], array: Array, params: QParams, dtype: DType) -> Array:
    """Apply a definition to the array in `dtype`, the scale and the zero point."""
    if params.axis is None:
        operands = [float(params.scale), params.zero_point]
    else:
        layout = contiguous(params.channel_shape(array.shape))
        operands = [result(per_channel(values), layout, [array]) for values in (params.scale, params.zero_point)]
    value: Array = elementwise(definition, [array, *operands], [dtype, FLOAT32, INT32], scalar=False)
    return value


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
    definition = functools.partial(quantized, dtype=params.dtype, rounding=params.rounding)
    return holding(_with_parameters(definition, array, params, FLOAT32), params)


def dequantize(q: QArray) -> Array:
    """The real values of a `QArray`, in float32: `float32(code - zero_point) * float32(scale)`."""
    if type(q) is not QArray:
        raise TypeError(f"dequantize takes a QArray, not {q.__class__.__name__}")
    return _with_parameters(dequantized, as_array(q._codes), q.params, q.params.dtype)


STANDS_FOR_ARRAY[QArray] = dequantize
