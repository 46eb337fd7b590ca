"""Attention. It is only its formula: the planner makes one kernel of that, however it was written."""

import math
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, broadcast_shapes, elementwise, result
from fusion._ops.activations import softmax
from fusion._ops.elementwise import operand
from fusion._ops.matmul import stacked_sums
from fusion._ops.products import Factors
from fusion._ops.views import broadcast_to
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT16, Shape
from fusion.core.layout import contiguous
from fusion.core.sizes import most, today


def attention(query: Any, key: Any, value: Any, mask: Any = None, *, causal: bool = False, scale: Any = None) -> Any:
    """`softmax(query @ key.mT * scale + mask) @ value`, without storing the scores.

    The shapes are (..., heads, queries, depth), (..., heads, keys, depth) and (..., heads, keys, width). The keys and
    the values may have fewer heads, each of which then serves several neighbours. `scale` defaults to `depth ** -0.5`.
    A boolean `mask` is True where a key counts. With `causal` the last query sees all keys, and each query before it
    one fewer. A query that sees no key gives NaN.
    """
    arrays = [as_array(each) for each in (query, key, value)]
    dtype = np.result_type(*(each.dtype for each in arrays), FLOAT16)
    query, key, value = (each.astype(dtype, copy=False) for each in arrays)
    mask = None if mask is None else as_array(mask)
    batch, group = _checked_batch(query, key, value, mask)
    (rows, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
    if scale is not None and np.ndim(scale):
        raise ValueError(f"attention: scale must be a single number, not of shape {today(np.shape(scale))}")
    shape, inner = (*batch, rows, width), batch if group == 1 else (*batch[:-1], batch[-1] // group, group)
    query = broadcast_to(query, (*batch, rows, depth))
    mask = None if mask is None else broadcast_to(mask, (*batch, rows, keys))
    key, value = (each if group == 1 else each[..., None, :, :] for each in (key, value))
    if rows == 1 and inner and all(each.shape[-3:-2] in ((), (1,)) for each in (key, value)):
        # The heads that share their keys are the rows of one product, which took a half to a fifth of the time.
        key, value = (each.reshape(*each.shape[:-3], *each.shape[-2:]) for each in (key, value))
        inner, rows, causal = inner[:-1], inner[-1], False
    query = query.reshape(*inner, rows, depth)
    key, value = (broadcast_to(each, (*inner, *each.shape[-2:])) for each in (key, value))
    scores = stacked_sums(Factors(query, key.swapaxes(-1, -2)), inner)
    factor = 1 / math.sqrt(most(depth, 1)) if scale is None else operand(scale)
    scores = elementwise(lambda x, y: x * y, [scores, factor], [scores.dtype] * 2)
    if mask is not None:
        mask = mask.reshape(scores.shape)
        scores = _kept(mask, scores) if mask.dtype == BOOL else scores + mask.astype(scores.dtype, copy=False)
    if causal:
        position = result(graph.iota(rows + keys), contiguous((rows + keys,)), [scores])
        scores = _kept(broadcast_to(position[rows:], scores.shape) <= position[keys:, None], scores)
    weights = softmax(scores) if keys else scores
    sums = stacked_sums(Factors(weights.astype(dtype, copy=False), value), inner)
    return sums.astype(dtype, copy=False).reshape(shape)


def _kept(mask: Array, scores: Array) -> Any:
    return elementwise(lambda keep, x: graph.where(keep, x, -math.inf), [mask, scores], [BOOL, scores.dtype])


def _checked_batch(query: Array, key: Array, value: Array, mask: Array | None) -> tuple[Shape, int]:
    """The leading axes of the result, and how many heads of queries share one of keys and values."""
    call = f"attention of shapes {today(query.shape)}, {today(key.shape)} and {today(value.shape)}"
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError(f"{call}: each needs an axis of positions and one of features")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"{call}: the last axes of query and key must be equally long")
    if key.shape[-2] != value.shape[-2]:
        raise ValueError(f"{call}: there must be as many values as keys")
    group = 1
    try:
        shared = broadcast_shapes(key.shape[:-2], value.shape[:-2])
        if shared and query.ndim > 2 and 1 < shared[-1] < query.shape[-3] and query.shape[-3] % shared[-1] == 0:
            group, shared = query.shape[-3] // shared[-1], (*shared[:-1], 1)
        batch = broadcast_shapes(query.shape[:-2], shared)
    except ValueError:
        raise ValueError(
            f"{call}: the leading axes could not be broadcast together, nor do the heads of key and value divide those "
            "of query"
        ) from None
    if mask is None:
        return batch, group
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"attention: mask must be of bool, to choose keys, or of floats, to add to the scores, not of {mask.dtype}"
        )
    shape = (*batch, query.shape[-2], key.shape[-2])
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or not all(own == wanted or own == 1 for own, wanted in pairs):
        raise ValueError(f"{call}: a mask of shape {today(mask.shape)} does not fit scores of shape {today(shape)}")
    return batch, group
