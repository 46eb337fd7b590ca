"""The definitions of quantizing and dequantizing, on nodes. None of their arithmetic is ever relaxed."""

import numpy as np

from fusion.core.dtypes import FLOAT32, INT32, DType, HostArray
from fusion.core.graph import Node, apply, bitcast, cast, known, where
from fusion.core.operations import Mark, Op
from fusion.quant.parameters import code_range

# Adding 0.5 itself would carry this very number up to 1.
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
_BELOW_ALL_CODES = -(2.0**17)
# From here on float32s are whole numbers, and their bit patterns count them.
_ROUNDER = np.float32(1.5 * 2**23)


def nearest_plus(x: Node, offset: Node) -> Node:
    """`rint(x) + offset` in int32, for `abs(x) < 2**22`; a greater `x` gives at least that of `2**22`.

    Rounding, adding and converting would all queue for the float adders: an int8 sum took 1.27 times as long (Zen 4).
    """
    return bitcast(x + float(_ROUNDER), INT32) + (offset - int(_ROUNDER.view(INT32)))


def per_channel(values: HostArray) -> Node:
    return Node(Op.COPY, (known(values),), values.shape, values.dtype, Mark.PER_CHANNEL)


def dequantized(codes: Node, scale: Node, zero_point: Node) -> Node:
    """`scale` is float32, and `zero_point` is int32."""
    real = cast(Node(Op.CAST, (codes,), codes.shape, INT32, Mark.FROM_CODES) - zero_point, FLOAT32) * scale
    return _as_deep_as(codes, real)


def quantized(x: Node, scale: Node, zero_point: Node, dtype: DType, rounding: str, bits: int | None = None) -> Node:
    """`x` and `scale` are float32, and `zero_point` is int32."""
    steps = x / scale
    steps = where(steps > _BELOW_ALL_CODES, steps, _BELOW_ALL_CODES)  # which is where NaN goes
    if rounding == "half_away":
        steps = apply(Op.TRUNC, steps + apply(Op.COPYSIGN, _JUST_UNDER_HALF, steps))
    lowest, highest = code_range(dtype, bits or 8 * dtype.itemsize)
    code = apply(Op.MINIMUM, apply(Op.MAXIMUM, nearest_plus(steps, zero_point), lowest), highest)
    return _as_deep_as(x, Node(Op.CAST, (code,), code.shape, dtype, Mark.TO_CODES), more=1)


def _as_deep_as(operand: Node, node: Node, more: int = 0) -> Node:
    """A recording cuts deep graphs. Most requantization vanishes into a table, so it counts as one operation."""
    node.depth = operand.depth + more
    return node


def unrounded(codes: Node) -> tuple[Node, Node]:
    """The quotient and the zero point from which `quantized` made these codes."""
    steps, biased_zero_point = codes.args[0].args[0].args[0].args
    while steps.op != Op.DIVIDE:
        steps = steps.args[1 if steps.op == Op.WHERE else 0]
    return steps, biased_zero_point.args[0]


def codes_under(real: Node) -> Node | None:
    """The codes, if `dequantized` made this node from them."""
    for op in (Op.MULTIPLY, Op.CAST, Op.SUBTRACT):
        if real.op != op:
            return None
        real = real.args[0]
    return real.args[0] if real.attribute is Mark.FROM_CODES else None
