"""The public names for quantized data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.fallback import map_leaves
from fusion._array.operands import is_foreign
from fusion._array.qarray import QArray, holding
from fusion._array.registry import IMPLEMENTATIONS
from fusion._jit import signature
from fusion._operator import Operator, own_operator
from fusion._ops import quantized
from fusion.quant.calibration import covering
from fusion.quant.parameters import QParams, code_dtype

__all__ = ["QArray", "QParams", "choose_qparams", "dequantize", "quantize"]

signature.IMMUTABLE.add(QParams)
signature.CONTAINERS[QArray] = signature.Container(
    lambda array: array._params, lambda array: [array._codes], lambda _, params, items: holding(items[0], params)
)

quantize = own_operator(quantized.quantize)
dequantize = own_operator(quantized.dequantize)


@functools.lru_cache(maxsize=512)
def on_real_values(function: Callable[..., Any]) -> Operator:
    """One of NumPy's functions or Python's operators, as an operator for which a `QArray` is its real values."""
    if function is np.matmul and function in IMPLEMENTATIONS:  # which multiplies the codes themselves
        return Operator("matmul", IMPLEMENTATIONS[function], function)

    def definition(*args: Any, **kwargs: Any) -> Any:
        convert = np.asarray if any(map(is_foreign, signature.leaves_of((args, kwargs)))) else dequantize
        args, kwargs = map_leaves(lambda each: convert(each) if type(each) is QArray else each, (args, kwargs))
        return function(*args, **kwargs)

    return Operator(function.__name__, definition, function)


def choose_qparams(x: Any, dtype: Any = "int8", *, symmetric: bool = False, axis: int | None = None) -> QParams:
    """Parameters that cover the data and hold 0 exactly; with `axis`, for each channel along it.

    `symmetric` puts the zero point in the middle of the codes: 0 for a signed `dtype`, 128 or 32768 otherwise.
    """
    dtype = code_dtype(dtype)
    values = x if isinstance(x, Array | QArray) else np.asanyarray(x)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"only real numbers can be quantized, not {values.dtype}")
    if values.size == 0:
        raise ValueError("parameters cannot be chosen from an empty array")
    channel = None if axis is None else normalize_axis_index(axis, values.ndim)
    others = tuple(each for each in range(values.ndim) if each != channel)
    return covering(values.min(others), values.max(others), dtype, symmetric, axis)
