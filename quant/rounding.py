"""The definitions of quantizing and dequantizing, on nodes. None of their arithmetic is ever relaxed."""

import numpy as np

from fusion.core.dtypes import FLOAT32, DType
from fusion.core.graph import Node, apply, where

# The attributes of the casts from and to codes, by which the passes know quantized data. Kernels ignore them.
FROM_CODES = "from codes"
TO_CODES = "to codes"

# Adding 0.5 itself would carry this very number up to 1.
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def dequantized(codes: Node, scale: Node, zero_point: Node) -> Node:
    """The parameters are float32, in which the difference of two 16-bit integers is exact."""
    return (Node("cast", (codes,), codes.shape, FLOAT32, FROM_CODES) - zero_point) * scale


def quantized(x: Node, scale: Node, zero_point: Node, dtype: DType, rounding: str) -> Node:
    """All three operands are float32."""
    steps = x / scale
    if rounding == "half_even":
        whole = apply("rint", steps)
    else:
        whole = apply("trunc", steps + apply("copysign", _JUST_UNDER_HALF, steps))
    limits = np.iinfo(dtype)
    code = whole + zero_point
    code = where(code > limits.min, code, limits.min)  # which is where NaN goes
    code = where(code < limits.max, code, limits.max)
    return Node("cast", (code,), code.shape, dtype, TO_CODES)
