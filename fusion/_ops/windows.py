"""How a window moves over a batch of NHWC images, and reading the pixels that it meets."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import reading, result
from fusion.core import graph
from fusion.core.dtypes import HostArray, Shape
from fusion.core.layout import Layout, contiguous


@dataclass(frozen=True, slots=True)
class Sweep:
    """A window of `size` taps that moves along one axis of `extent` pixels, padded `before` and `after`."""

    extent: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The number of outputs."""
        return (self.before + self.extent + self.after - self.reach) // self.stride + 1

    @property
    def meets_padding(self) -> bool:
        return self.before > 0 or (self.count - 1) * self.stride + self.reach > self.extent

    def positions(self) -> HostArray:
        """The pixel under each (output, tap). Those in the padding are out of bounds."""
        return np.add.outer(np.arange(self.count) * self.stride - self.before, np.arange(self.size) * self.dilation)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def pair(value: Any, name: str, call: str, least: int = 1) -> tuple[int, int]:
    """One integer or two, as two. `call` describes the operator and its operands, for errors."""
    both = value if _is_pair(value) else (value, value)
    if not all(_is_integer(each) and each >= least for each in both):
        raise ValueError(f"{call}: {name} must be one integer or two, each at least {least}, not {value!r}")
    return int(both[0]), int(both[1])


def check_images(shape: Shape, call: str) -> None:
    if len(shape) != 4:
        raise ValueError(f"{call}: x must have the four axes (batch, height, width, channels)")


def _padding(padding: Any, axis: int, needed: int, call: str) -> tuple[int, int]:
    if not isinstance(padding, str):
        return pair(padding[axis] if _is_pair(padding) else padding, "the padding of an axis", call, least=0)
    if padding not in ("same", "valid"):
        raise ValueError(f"{call}: padding must be 'same', 'valid' or integers, not {padding!r}")
    return (needed // 2, needed - needed // 2) if padding == "same" else (0, 0)


def sweeps(shape: Shape, size: Any, stride: Any, padding: Any, dilation: Any, call: str) -> tuple[Sweep, Sweep]:
    """The checked movement of a window down and across images of this shape."""
    sizes = pair(size, "the size of the window", call)
    strides, dilations = pair(stride, "stride", call), pair(dilation, "dilation", call)
    found = []
    for axis, name in enumerate(("height", "width")):
        extent, step = shape[axis + 1], strides[axis]
        reach = (sizes[axis] - 1) * dilations[axis] + 1
        needed = max((extent - 1) // step * step + reach - extent, 0)
        before, after = _padding(padding, axis, needed, call)
        if reach > before + extent + after:
            raise ValueError(
                f"{call}: the window spans {reach} pixels, but the {name} is {extent}, "
                f"or {before + extent + after} with padding"
            )
        # A step that is never taken may be any number, but kernels hold it in a machine word.
        step, gap = min(step, before + extent + after), min(dilations[axis], reach)
        found.append(Sweep(extent, sizes[axis], step, gap, before, after))
    return found[0], found[1]


def windows(images: Array, down: Sweep, across: Sweep) -> Array:
    """The view (n, oh, ow, c, kh, kw) of windows that start at the first pixel and meet no padding."""
    batch, row, column, channel = images._layout.strides
    shape = (images.shape[0], down.count, across.count, images.shape[3], down.size, across.size)
    moves = (batch, row * down.stride, column * across.stride, channel, row * down.dilation, column * across.dilation)
    return images._view(Layout(shape, moves, images._layout.offset), writeable=False)


@reading
def pixels_at(images: Array, rows: HostArray, columns: HostArray) -> Array:
    """(n, oh, ow, c, kh, kw) from tables of rows (oh, kh) and columns (ow, kw), which are clamped to the image.

    Every channel shares an offset, so that a kernel loads the channels of a pixel as one vector.
    """
    batch, row, column, channel = images._layout.strides
    shape = (images.shape[0], rows.shape[0], columns.shape[0], images.shape[3], rows.shape[1], columns.shape[1])
    if images.size == 0:
        return result(graph.empty(shape, images.dtype), contiguous(shape), [images])
    source = images._storage.whole(images.dtype)
    dtype = graph.index_dtype(source.size)
    down = graph.known((rows.clip(0, images.shape[1] - 1) * row).astype(dtype))
    across = graph.known((columns.clip(0, images.shape[2] - 1) * column).astype(dtype))
    down = graph.view(down, Layout(shape, (0, rows.shape[1], 0, 0, 1, 0)))
    across = graph.view(across, Layout(shape, (0, 0, columns.shape[1], 0, 0, 1)))
    layout = Layout(shape, (batch, 0, 0, channel, 0, 0), images._layout.offset)
    return result(graph.gather(source, down + across, layout), contiguous(shape), [images])
