"""Convolutions of any rank, and transposed ones, as those of images."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.operands import as_array
from fusion._array.qarray import holding
from fusion._ops.coded import coded, shape_of
from fusion._ops.convolution import check_groups, conv2d
from fusion._ops.creation import blank
from fusion._ops.products import check_bias
from fusion._ops.windows import Sweep, check_axes, margins, per_axis, sweeps, windows
from fusion.core.sizes import today


def _moved(value: Any, channel_axis: int | None, move: Callable[[Any, Any], Any]) -> Any:
    """`move(elements, zero)`, on the codes of a `QArray` if its channels, which stay where they are, allow."""
    if (parts := coded(value, channel_axis)) is None:
        return move(as_array(value), 0)
    return holding(move(parts.codes, parts.zero), value.params)


def _folded(x: Any, w: Any, move: Sweep, groups: int) -> tuple[Any, Any]:
    """Without their first axes: its outputs join the batch, and its taps the channels of each group."""

    def images(values: Any, zero: Any) -> Any:
        if move.meets_padding:
            widths = [(0, 0), (move.before, move.after), *[(0, 0)] * (values.ndim - 2)]
            values = np.pad(values, widths, constant_values=zero)
        batch, length, *rest, channels = values.shape
        seen = windows(values.reshape(batch, length, math.prod(rest) * channels), [move])
        seen = seen.reshape(batch, move.count, *rest, groups, channels // groups, move.size).swapaxes(-1, -2)
        return seen.reshape(batch * move.count, *rest, channels * move.size)

    def filters(values: Any, zero: Any) -> Any:
        count, size, *rest, depth = values.shape
        return np.moveaxis(values, 1, -2).reshape(count, *rest, size * depth)

    return _moved(x, None, images), _moved(w, 0, filters)


def convolved(x: Any, w: Any, bias: Any, moves: list[Sweep], groups: int, planar: Callable[..., Any] = conv2d) -> Any:
    """The operands are checked. `planar` is like `conv2d`."""
    if len(moves) > 2:
        outcome = convolved(*_folded(x, w, moves[0], groups), bias, moves[1:], groups, planar)
        return outcome.reshape(shape_of(x)[0], moves[0].count, *outcome.shape[1:])
    if len(moves) == 1:
        x, w = (_moved(each, axis, lambda values, _: values[:, None]) for each, axis in ((x, None), (w, 0)))
        return convolved(x, w, bias, [Sweep(1, 1, 1, 1, 0, 0), *moves], groups, planar)[:, 0]
    stride, padding, dilation = zip(*[(m.stride, (m.before, m.after), m.dilation) for m in moves], strict=True)
    return planar(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


def checked(name: str, rank: int, x: Any, w: Any, bias: Any, groups: int) -> str:
    """Gives the description of the call, for errors."""
    images, filters = shape_of(x), shape_of(w)
    call = f"{name} of x {today(images)} and w {today(filters)}"
    check_axes(images, rank, call)
    check_axes(filters, rank, call, "w", ("out", "channels / groups"))
    check_groups(images, filters, groups, call)
    check_bias(bias, filters[0], call)
    return call


def _phases(move: Sweep, count: int) -> list[tuple[slice, slice, slice, Sweep] | None]:
    """The outputs of a transposed convolution that are `stride` apart meet the same taps, as in a plain one.

    For each such phase: its outputs, its inputs, its taps and their sweep. None if it meets no pixel.
    """
    found: list[tuple[slice, slice, slice, Sweep] | None] = []
    common = math.gcd(move.stride, move.dilation)
    for phase in range(min(move.stride, count)):
        taps = [n for n in range(move.size) if (phase + move.before - n * move.dilation) % move.stride == 0]
        outputs, gap = (count - 1 - phase) // move.stride + 1, move.dilation // common
        first = (phase + move.before - taps[-1] * move.dilation) // move.stride if taps else move.extent
        end = first + outputs + (len(taps) - 1) * gap
        if first >= move.extent or end <= 0:
            found.append(None)
            continue
        start, stop = max(first, 0), min(end, move.extent)
        sweep = Sweep(stop - start, len(taps), 1, gap, start - first, end - stop)
        backwards = slice(taps[-1], None, -(move.stride // common))
        found.append((slice(phase, None, move.stride), slice(start, stop), backwards, sweep))
    return found


def transposed(x: Any, w: Any, bias: Any, moves: list[Sweep], groups: int, call: str) -> Any:
    """Each sweep's margins are cut from the result; a negative one extends it."""
    counts = [(move.extent - 1) * move.stride + move.reach - move.before - move.after for move in moves]
    if any(count < 1 or move.extent < 1 for count, move in zip(counts, moves, strict=True)):
        raise ValueError(f"{call}: the result would have the extents {today(tuple(counts))}")
    phases = list(itertools.product(*map(_phases, moves, counts)))
    shape, whole = (shape_of(x)[0], *counts, shape_of(w)[0]), None
    for phase in phases:
        if len(axes := [each for each in phase if each is not None]) < len(moves):
            continue
        outputs, inputs, taps, plain = zip(*axes, strict=True)
        pixels = _moved(x, None, lambda values, _, inputs=inputs: values[:, *inputs])  # type: ignore[misc]
        filters = _moved(w, 0, lambda values, _, taps=taps: values[:, *taps])  # type: ignore[misc]
        part = convolved(pixels, filters, bias, list(plain), groups)
        if whole is None:
            whole = _untouched(x, w, bias, shape, groups, part if all(map(all, phases)) else None)
        whole[:, *outputs] = part
    return _untouched(x, w, bias, shape, groups, None) if whole is None else whole


def _untouched(x: Any, w: Any, bias: Any, shape: Any, groups: int, part: Any) -> Any:
    """The result before any pixel has reached it. It is left empty if each `part` will be written."""
    if part is None:
        zero = _moved(x, None, lambda values, zero: np.full_like(values, zero, shape=(1, 1, 1, values.shape[-1])))
        none = _moved(w, 0, lambda values, _: np.zeros_like(values, shape=(len(values), 1, 1, values.shape[-1])))
        return np.broadcast_to(conv2d(zero, none, bias, groups=groups)[0, 0, 0], shape).copy()
    return blank(shape, part.dtype, tuple(range(len(shape))), [part])


def of_rank(rank: int) -> list[Callable[..., Any]]:
    """The two operators for images of this rank."""

    def conv(
        x: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        """As `conv2d`, with another number of axes between the first and the last of `x` and `w`."""
        call = checked(conv.__name__, rank, x, w, bias, groups)
        return convolved(x, w, bias, sweeps(shape_of(x), shape_of(w)[1:-1], stride, padding, dilation, call), groups)

    def conv_transpose(
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        """Each pixel of `x` adds its products with the filters `w` (out, *taps, c / groups) to the result.

        Neighbours do so `stride` apart. `padding` is cut from the result's ends, and `output_padding` is added to the
        far ones; "same" leaves `stride` times the extents of `x`. Otherwise as `conv2d`.
        """
        call = checked(conv_transpose.__name__, rank, x, w, bias, groups)
        named = (shape_of(w)[1:-1], "the size of the window"), (stride, "stride"), (dilation, "dilation")
        axes = list(zip(*(per_axis(value, rank, name, call) for value, name in named), strict=True))
        sides = margins(padding, [(size - 1) * gap + 1 - step for size, step, gap in axes], call)
        extra = per_axis(output_padding, rank, "output_padding", call, least=0)
        parts = zip(shape_of(x)[1:-1], axes, sides, extra, strict=True)
        moves = [
            Sweep(n, size, step, gap, before, after - more) for n, (size, step, gap), (before, after), more in parts
        ]
        return transposed(x, w, bias, moves, groups, call)

    for each in (conv, conv_transpose):
        each.__name__ = each.__qualname__ = f"{each.__name__}{rank}d"
    return [conv, conv_transpose]
