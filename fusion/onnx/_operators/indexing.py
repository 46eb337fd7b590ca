"""Reading and writing at indices, sorting, and selections whose length depends on the data."""

import operator as operators
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.operands import as_array
from fusion._array.qarray import QArray
from fusion.core.dtypes import INT64
from fusion.onnx._operators.shapes import along, made
from fusion.onnx._registry import Coded, Known, Sizes, Tensor, Trait, operator

_COMBINING = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
Combining = Literal["none", "add", "mul", "max", "min", "mean"]


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Gather(x: Coded, indices: Known, *, axis: int = 0) -> Any:
    if type(indices) is np.ndarray and not indices.ndim:
        return along(x, axis, indices.item())
    if type(x) is QArray and x.params.axis is not None:
        x = as_array(x)
    return along(x, axis, indices.astype(INT64) if type(x) is np.ndarray else indices)


def _grid(shape: Any, count: int) -> list[Any]:
    """The positions along each of the first axes, shaped to broadcast."""
    steps = (made(np.arange, extent, extent) for extent in shape[:count])
    return [each.reshape(-1, *(1,) * (len(shape) - axis - 1)) for axis, each in enumerate(steps)]


@operator(Trait.ANY_DTYPE)
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    part = x[tuple(slice(None if n == axis else extent) for n, extent in enumerate(indices.shape))]
    return np.take_along_axis(part, indices, axis)


@operator(Trait.ANY_DTYPE)
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    return x[(*_grid(indices.shape[:-1], batch_dims), *(indices[..., n] for n in range(indices.shape[-1])))]


def _scattered(x: Any, index: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    if reduction == "mean":
        counts = _scattered(np.ones_like(x), index, np.ones_like(updates), "add")
        sums = _scattered(x, index, updates, "add")
        return sums / counts if x.dtype.kind == "f" else sums // counts
    x = x.copy()
    if updates.size:
        (operators.setitem if reduction == "none" else _COMBINING[reduction].at)(x, index, updates)
    return x


@operator()
@operator(name="Scatter")
def ScatterElements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Combining = "none"
) -> Any:
    index = _grid(indices.shape, indices.ndim)
    index[axis] = indices
    return _scattered(x, tuple(index), updates, reduction)


@operator()
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Combining = "none") -> Any:
    return _scattered(x, tuple(indices[..., n] for n in range(indices.shape[-1])), updates, reduction)


@operator()
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:
    axis = normalize_axis_index(axis, cache.ndim)
    *before, positions = _grid(update.shape[: axis + 1], axis + 1)
    positions = positions if starts is None else positions + starts.reshape(-1, *(1,) * axis)
    return _scattered(
        cache, (*before, positions % cache.shape[axis] if mode == "circular" else positions), update, "none"
    )


@operator()
def ReverseSequence(x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Any:
    grid = _grid(x.shape[:2], 2)
    lengths = lengths[:, None] if batch_axis == 0 else lengths
    grid[time_axis] = np.where(grid[time_axis] < lengths, lengths - 1 - grid[time_axis], grid[time_axis])
    return x[tuple(grid)]


@operator()
def TopK(x: Tensor, k: Sizes, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal values the earlier comes first."""
    (count,) = k if isinstance(k, list) else [k]
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"{count} elements cannot be taken from {x.shape[axis]}")
    if largest:
        order = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
        chosen = -along(order, axis, slice(count)) + (x.shape[axis] - 1)
    else:
        chosen = along(np.argsort(x, axis, kind="stable"), axis, slice(count))
    return np.take_along_axis(x, chosen, axis), chosen


@operator(Trait.APART)
def NonZero(x: Tensor) -> Any:
    return np.stack(np.nonzero(x)) if x.ndim else np.zeros((0, int(x != 0)), INT64)


@operator(Trait.APART)
def Compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Any:
    return np.take(x, np.flatnonzero(condition), axis)


@operator(Trait.APART)
def Unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    values, first, inverse, counts = np.unique(np.asarray(x), True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    return values.take(order, axis or 0), first[order], np.argsort(order)[inverse.ravel()], counts[order]


@operator(Trait.APART)
def NonMaxSuppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor = 0,
    overlap: Tensor = 0,
    least: Tensor = None,
    *,
    center_point_box: int = 0,
) -> Any:
    """Each choice depends on the last, so NumPy makes them."""
    boxes, scores, most, overlap = map(np.asarray, (boxes, scores, most, overlap))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    areas, kept = (high - low).prod(-1), []
    for batch, kind in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[batch, kind], kind="stable")
        left = left if least is None else left[scores[batch, kind, left] > np.asarray(least).item()]
        for _ in range(min(most.item(), len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append((batch, kind, best))
            sides = np.minimum(high[batch, left], high[batch, best]) - np.maximum(low[batch, left], low[batch, best])
            common = sides.clip(0).prod(-1)
            with np.errstate(invalid="ignore"):
                left = left[~(common / (areas[batch, left] + areas[batch, best] - common) > overlap.item())]
    return np.array(kept, INT64).reshape(-1, 3)
