"""The definitions of quantizing and dequantizing, on nodes. None of their arithmetic is ever relaxed."""

import numpy as np

from fusion.core.dtypes import FLOAT32, DType, HostArray
from fusion.core.graph import Node, apply, known, where

# Attributes by which the passes know quantized data, and which kernels ignore: those of the casts from and to codes,
# and that of a copy of the known scales, or zero points, of all channels.
FROM_CODES = "from codes"
TO_CODES = "to codes"
PER_CHANNEL = "per channel"

# Adding 0.5 itself would carry this very number up to 1.
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def per_channel(values: HostArray) -> Node:
    return Node("copy", (known(values.astype(FLOAT32)),), values.shape, FLOAT32, PER_CHANNEL)


def dequantized(codes: Node, scale: Node, zero_point: Node) -> Node:
    """The parameters are float32, in which the difference of two 16-bit integers is exact."""
    real = (Node("cast", (codes,), codes.shape, FLOAT32, FROM_CODES) - zero_point) * scale
    return _as_deep_as(codes, real)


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
    return _as_deep_as(x, Node("cast", (code,), code.shape, dtype, TO_CODES), more=1)


def _as_deep_as(operand: Node, node: Node, more: int = 0) -> Node:
    """A recording cuts deep graphs. Most requantization vanishes into a table, so it counts as one operation."""
    node.depth = operand.depth + more
    return node


def unrounded(codes: Node) -> tuple[Node, Node]:
    """The quotient and the zero point from which `quantized` made these codes."""
    steps, zero_point = codes.args[0].args[1].args[1].args
    while steps.op != "divide":
        steps = steps.args[0]
    return steps, zero_point
