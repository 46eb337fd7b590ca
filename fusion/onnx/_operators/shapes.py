"""Operators that measure, make, rearrange and join tensors."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusion._array.array import Array
from fusion._array.calls import call
from fusion._array.operands import as_array
from fusion._ops.views import axis_order
from fusion.core.dtypes import FLOAT32, INT64
from fusion.core.sizes import pinned, varies
from fusion.onnx._evaluation import of_sizes, scalar_of
from fusion.onnx._registry import Coded, ElementType, Known, Number, Sizes, Tensor, Trait, Values, operator

_FEW = 64  # elements, up to which a new tensor is NumPy's, since it may be part of a shape


def along(x: Any, axis: int, index: Any) -> Any:
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (index, ...)]


def in_memory_order(x: Any, work: Callable[[Any, list[int]], Any]) -> Any:
    """`work(values, axes)` on the axes as they lie in memory, so that channels that are last there stay so."""
    order = list(axis_order(x, "K") if isinstance(x, Array) else range(x.ndim))
    return work(x.transpose(order), order).transpose(np.argsort(order).tolist())


def made(function: Any, count: Any, *args: Any) -> Any:
    """A new tensor of so many elements."""
    return function(*args) if not varies(count) and count <= _FEW else call(function, *args)


@operator(Trait.MEASURES | Trait.ANY_DTYPE)
def Shape(x: Coded, *, start: int = 0, end: int | None = None) -> Any:
    return of_sizes(x.shape[start:end])


@operator(Trait.MEASURES | Trait.ANY_DTYPE)
def Size(x: Coded) -> Any:
    return of_sizes([math.prod(x.shape)], ())


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Identity(x: Coded) -> Any:
    return x


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Any:
    return x.reshape(tuple(x.shape[n] if not allowzero and extent == 0 else extent for n, extent in enumerate(shape)))


@operator(Trait.ANY_DTYPE)
def Flatten(x: Tensor, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Squeeze(x: Tensor, axes: Values = None) -> Any:
    return x.squeeze(tuple(np.ravel(axes).tolist()) if axes not in (None, []) else None)


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Unsqueeze(x: Tensor, axes: Values) -> Any:
    places = normalize_axis_tuple(axes, x.ndim + np.size(axes))
    return x[(*(None if n in places else slice(None) for n in range(x.ndim + len(places))), ...)]


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Transpose(x: Coded, *, perm: list[int] | None = None) -> Any:
    return x.transpose(perm or list(reversed(range(x.ndim))))


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Concat(*values: Tensor, axis: int) -> Any:
    return np.concatenate(values, axis)


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Split(x: Tensor, split: Sizes = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int) -> Any:
    extent = x.shape[axis]
    if split is None:
        share = (extent + outputs - 1) // outputs
        split = [share] * (outputs - 1) + [extent - share * (outputs - 1)]
    if sum(split) != extent or len(split) != outputs:
        raise ValueError(f"{extent} elements cannot be split into {outputs} parts of {split}")
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(split)])]


@operator(Trait.ON_SIZES | Trait.ANY_DTYPE)
def Slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Values = None, steps: Values = None) -> Any:
    index = [slice(None)] * x.ndim
    parts = zip(range(len(starts)) if axes is None else axes, starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in parts:
        # Going backwards, a start before the first element is that element, where Python gives nothing.
        index[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[(*index, ...)]


@operator(Trait.GROWS | Trait.ANY_DTYPE)
def Expand(x: Tensor, shape: Sizes) -> Any:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(shape), fillvalue=1)
    return np.broadcast_to(x, tuple([own if wanted == 1 else wanted for own, wanted in pairs][::-1]))


@operator(Trait.GROWS | Trait.ANY_DTYPE)
def Tile(x: Tensor, repeats: Sizes) -> Any:
    spaced = x.reshape(tuple(each for extent in x.shape for each in (1, extent)))
    pairs = list(zip(repeats, x.shape, strict=True))
    return np.broadcast_to(spaced, sum(pairs, ())).reshape(tuple(count * extent for count, extent in pairs))


@operator(Trait.GROWS)
def ConstantOfShape(shape: Sizes, *, value: Any = None) -> Any:
    value = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return made(np.full, math.prod(shape), tuple(shape), value[()], value.dtype)


@operator(Trait.GROWS)
def Range(start: Number, limit: Number, delta: Number, *, stash_type: int = 1) -> Any:
    (first, dtype), (end, _), (step, _) = start, limit, delta
    is_float = dtype.kind not in "iu"
    count = max(math.ceil((end - first) / step) if is_float else -((first - end) // step), 0)
    steps = made(np.arange, count, count).astype(np.promote_types(dtype, FLOAT32) if is_float else dtype)
    offset = scalar_of(first, dtype) if varies(first) else first
    return (steps * pinned(step) + offset).astype(dtype, copy=False)


@operator(Trait.GROWS | Trait.ANY_DTYPE)
def EyeLike(x: Tensor, *, dtype: ElementType = None, k: int = 0) -> Any:
    rows, columns = (made(np.arange, extent, extent) for extent in x.shape)
    return (rows[:, None] + k == columns).astype(dtype or x.dtype)


@operator()
def Trilu(x: Tensor, k: Tensor = None, *, upper: int = 1) -> Any:
    rows, columns = (made(np.arange, extent, extent) for extent in x.shape[-2:])
    distance = columns - (rows[:, None] if k is None else rows[:, None] + k.reshape(()))
    return np.where(distance >= 0 if upper else distance <= 0, x, np.zeros((), x.dtype))


@operator()
def Pad(
    x: Tensor,
    pads: Sizes,
    value: Known = None,
    axes: Values = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    """A negative width crops."""
    axes, widths = range(x.ndim) if axes is None else axes, [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before < 0 or after < 0:
            extent = x.shape[axis]
            x = along(x, axis, slice(max(-before, 0), max(extent + min(after, 0), 0)))
            before, after = before + min(extent + after, 0), after + min(extent + before, 0)
        widths[axis] = max(before, 0), max(after, 0)
    if mode != "constant":
        return in_memory_order(x, lambda values, order: np.pad(values, [widths[n] for n in order], mode))
    filling = np.zeros((), x.dtype) if value is None or not np.size(value) else np.reshape(value, ())

    def padded(values: Any, order: list[int]) -> Any:
        for axis, sides in enumerate(widths[n] for n in order):
            if any(sides):
                shapes = ((*values.shape[:axis], width, *values.shape[axis + 1 :]) for width in sides)
                element = as_array(filling) if isinstance(values, Array) else filling
                before, after = (np.broadcast_to(element.astype(x.dtype), shape) for shape in shapes)
                values = np.concatenate([before, values, after], axis)
        return values

    return in_memory_order(x, padded)


@operator()
def DepthToSpace(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if mode == "DCR":
        blocks = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * side, width * side)


@operator()
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), side = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // side, side, width // side, side)
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * side**2, height // side, width // side)


@operator(Trait.GROWS)
def OneHot(indices: Tensor, depth: Values, values: Tensor, *, axis: int = -1) -> Any:
    count, axis = int(np.ravel(depth)[0]), normalize_axis_index(axis, indices.ndim + 1)
    positions = made(np.arange, count, count).reshape(count, *(1,) * (indices.ndim - axis))
    indices = Unsqueeze(indices.astype(INT64), [axis])
    return np.where(np.where(indices < 0, indices + count, indices) == positions, values[1], values[0])
