"""How a window moves over a batch of images with the channels last, and reading the pixels that it meets.

An image has any number of axes between its batch and its channels: that is its rank.
"""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import reading, result
from fusion.core import graph
from fusion.core.dtypes import HostArray, Shape
from fusion.core.layout import Layout, contiguous

_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_COUNTS = {2: "two", 3: "three", 4: "four", 5: "five"}


@dataclass(frozen=True, slots=True)
class Sweep:
    """A window of `size` taps that moves along one axis of `extent` pixels, padded `before` and `after`.

    Its last position may `overhang` the padding.
    """

    extent: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The number of outputs."""
        return (self.before + self.extent + self.after + self.overhang - self.reach) // self.stride + 1

    @property
    def meets_padding(self) -> bool:
        return self.before > 0 or (self.count - 1) * self.stride + self.reach > self.extent

    def positions(self) -> HostArray:
        """The pixel under each (output, tap). Those in the padding are out of bounds."""
        return np.add.outer(np.arange(self.count) * self.stride - self.before, np.arange(self.size) * self.dilation)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == length


def per_axis(value: Any, rank: int, name: str, call: str, least: int = 1) -> tuple[int, ...]:
    """One integer or `rank` of them, as that many. `call` describes the operator and its operands, for errors."""
    values = value if _has_length(value, rank) else (value,) * rank
    if not all(_is_integer(each) and each >= least for each in values):
        several = f" or {_COUNTS.get(rank, rank)}, each" if rank > 1 else ","
        raise ValueError(f"{call}: {name} must be one integer{several} at least {least}, not {value!r}")
    return tuple(map(int, values))


def check_axes(
    shape: Shape, rank: int, call: str, name: str = "x", ends: Sequence[str] = ("batch", "channels")
) -> None:
    axes = (*ends[:-1], *_AXES.get(rank, ("extent",) * rank), ends[-1])
    if len(shape) != len(axes):
        raise ValueError(f"{call}: {name} must have the {_COUNTS.get(len(axes), len(axes))} axes ({', '.join(axes)})")


def margins(padding: Any, needed: Sequence[int], call: str) -> list[tuple[int, ...]]:
    """What is before and after each axis. "same" shares out what is `needed`."""
    if not isinstance(padding, str):
        rank = len(needed)
        each = padding if _has_length(padding, rank) else (padding,) * rank
        if rank > 2 and _has_length(padding, 2):
            raise ValueError(f"{call}: padding must be one integer, or have an entry for each of the {rank} axes")
        return [per_axis(sides, 2, "the padding of an axis", call, least=0) for sides in each]
    if padding not in ("same", "valid"):
        raise ValueError(f"{call}: padding must be 'same', 'valid' or integers, not {padding!r}")
    return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in needed]


def same_padding(extent: int, size: int, stride: int, dilation: int) -> int:
    """How much gives `ceil(extent / stride)` outputs."""
    return max((extent - 1) // stride * stride + (size - 1) * dilation + 1 - extent, 0)


def sweeps(
    shape: Shape, size: Any, stride: Any, padding: Any, dilation: Any, call: str, ceil_mode: bool = False
) -> list[Sweep]:
    """The checked movement of a window along each axis of images of this shape.

    With `ceil_mode` there is a last window that overhangs, if it begins before the padding at the end.
    """
    rank = len(shape) - 2
    named = (size, "the size of the window"), (stride, "stride"), (dilation, "dilation")
    axes = list(zip(shape[1:-1], *(per_axis(value, rank, name, call) for value, name in named), strict=True))
    sides = margins(padding, [same_padding(*each) if padding == "same" else 0 for each in axes], call)
    found = []
    for name, (extent, taps, step, gap), (before, after) in zip(
        _AXES.get(rank, ["extent"] * rank), axes, sides, strict=True
    ):
        reach, padded = (taps - 1) * gap + 1, before + extent + after
        overhang = (reach - padded) % step if ceil_mode else 0
        overhang = overhang if overhang and padded + overhang - reach < before + extent else 0
        if reach > padded + overhang:
            raise ValueError(
                f"{call}: the window spans {reach} pixels, but the {name} is {extent}, or {padded} with padding"
            )
        # A step that is never taken may be any number, but kernels hold it in a machine word.
        found.append(Sweep(extent, taps, min(step, padded), min(gap, reach), before, after, overhang))
    return found


def windows(images: Array, moves: Sequence[Sweep]) -> Array:
    """The view (n, *outputs, c, *taps) of windows that start at the first pixel and meet no padding."""
    batch, *steps, channel = images._layout.strides
    shape = (images.shape[0], *(move.count for move in moves), images.shape[-1], *(move.size for move in moves))
    outputs = (step * move.stride for step, move in zip(steps, moves, strict=True))
    taps = (step * move.dilation for step, move in zip(steps, moves, strict=True))
    return images._view(Layout(shape, (batch, *outputs, channel, *taps), images._layout.offset), writeable=False)


def spread(table: HostArray, axis: int, rank: int) -> HostArray:
    """A table of (output, tap) for one axis, shaped to broadcast against windows."""
    shape = [1] * (2 * rank + 1)
    shape[axis], shape[rank + 1 + axis] = table.shape
    return table.reshape(shape)


@reading
def pixels_at(images: Array, tables: Sequence[HostArray | None]) -> Array:
    """(n, *outputs, c, *taps), from a table of positions (output, tap) for each axis. They are clamped to the image.

    An axis without a table stays as it is, with one tap. Every channel shares an offset, so that a kernel loads the
    channels of a pixel as one vector.
    """
    (batch, *steps, channel), rank = images._layout.strides, len(tables)
    sizes = [
        (extent, 1) if each is None else each.shape for each, extent in zip(tables, images.shape[1:], strict=False)
    ]
    shape = (images.shape[0], *(each[0] for each in sizes), images.shape[-1], *(each[1] for each in sizes))
    if images.size == 0:
        return result(graph.empty(shape, images.dtype), contiguous(shape), [images])
    source = images._storage.whole(images.dtype)
    dtype = graph.index_dtype(source.size)
    offsets = []
    for axis, (table, step) in enumerate(zip(tables, steps, strict=True)):
        if table is not None:
            strides = [0] * len(shape)
            strides[1 + axis], strides[rank + 2 + axis] = table.shape[1], 1
            known = graph.known(np.ascontiguousarray(table.clip(0, images.shape[1 + axis] - 1) * step, dtype))
            offsets.append(graph.view(known, Layout(shape, tuple(strides))))
    kept = (step if table is None else 0 for table, step in zip(tables, steps, strict=True))
    layout = Layout(shape, (batch, *kept, channel, *(0,) * rank), images._layout.offset)
    return result(graph.gather(source, sum(offsets[1:], offsets[0]), layout), contiguous(shape), [images])
