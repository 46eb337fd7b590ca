"""A matmul of real values by weights that stay narrow in memory: 16-bit floats, bytes, or the codes of a `QArray`."""

from typing import Any

import numpy as np

from fusion._array.operands import as_array
from fusion._ops.coded import block_arrays, coded, is_quantized
from fusion._ops.products import BlockArrays, Factors
from fusion._ops.widened import narrowed
from fusion.core.dtypes import FLOAT32, is_bfloat16
from fusion.core.products import EXPANDED

# The sums of each block are scaled, which for shorter ones costs more than expanding all the weights first.
_SHORTEST_BLOCK = 8


def with_narrow_weights(left: Any, right: Any, has_vector: bool) -> Factors | None:
    """None if the weights cannot be expanded by the kernel. A reduction expands plain ones for a vector by itself."""
    if np.promote_types(left.dtype, right.dtype) != FLOAT32 or right.ndim < 2 or 0 in right.shape:
        return None
    if not is_quantized(right):
        weights = right if has_vector else narrowed(right, EXPANDED)
        is_narrow = weights.dtype in EXPANDED or is_bfloat16(weights.dtype)
        return Factors(_real(left), weights) if is_narrow and not has_vector else None
    params, depth = right._params, right.shape[-2]
    if params.dtype not in EXPANDED:
        return None
    if params.block_size is not None:
        size = min(params.block_size, depth)
        if right.ndim > 2 or params.axis != 0 or depth % size or size < _SHORTEST_BLOCK:
            return None
        blocks = BlockArrays(size, 8 // params.bits, *block_arrays(params))
        return Factors(_real(left), as_array(right.packed), blocks=blocks)
    if (parts := coded(right, -1, late=True)) is None:
        return None
    if parts.is_symmetric:
        return Factors(_real(left), parts.codes, scale=parts.scale)
    if right.ndim > 2:
        return None
    rows = (np.broadcast_to(each, (1, right.shape[1])) for each in (parts.scale, parts.zero.astype(params.dtype)))
    return Factors(_real(left), parts.codes, blocks=BlockArrays(depth, 1, *(as_array(row.copy()) for row in rows)))


def _real(left: Any) -> Any:
    return as_array(left).astype(FLOAT32, copy=False)
