"""Arrays that are put together from pieces. Each piece is computed straight into its place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusion._array.array import Array
from fusion._array.calls import call
from fusion._array.fallback import map_leaves
from fusion._array.operands import as_array, copy_of, holds_array, is_weak, placement_of, storable
from fusion._array.registry import implements, takes_sizes
from fusion._array.trace import Unfused, active
from fusion._array.writing import assign
from fusion._ops.creation import arange, blank, full_like, into
from fusion._ops.views import along, as_shape, broadcast_to, ravel, reshape
from fusion.core.dtypes import DType
from fusion.core.layout import Layout, memory_order
from fusion.core.sizes import Size, as_index, holds, pinned, today

_UNSET: Any = object()


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    if axis is None and any(is_weak(each) for each in arrays):
        raise Unfused("numpy.concatenate has no kernel for Python numbers")
    pieces = [as_array(each) if axis is not None else ravel(each) for each in arrays]
    axis = 0 if axis is None else axis
    if pieces and pieces[0].ndim:
        axis = normalize_axis_index(axis, pieces[0].ndim)
    # Pieces of no length give NumPy's dtype and errors, at no cost.
    hollow = [
        np.empty([0 if n == axis else extent for n, extent in enumerate(today(p.shape))], p.dtype) for p in pieces
    ]
    joined = np.concatenate(hollow, axis, dtype=dtype, casting=casting)
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    holds(all(piece.shape[:axis] == before and piece.shape[axis + 1 :] == after for piece in pieces))
    shape = (*before, sum(piece.shape[axis] for piece in pieces), *after)
    moving = [[s if n != 1 else 0 for n, s in zip(p.shape, p._layout.strides, strict=True)] for p in pieces]
    target = blank(shape, storable(joined.dtype), memory_order([Layout(shape, tuple(s)) for s in moving]), pieces)
    start = 0
    for piece in pieces:
        assign(along(target, axis, slice(start, start + piece.shape[axis])), piece)
        start += piece.shape[axis]
    return into(out, target)  # type: ignore[no-any-return]


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    pieces = [as_array(each) for each in arrays]
    if not pieces:
        raise ValueError("need at least one array to stack")
    if any(piece.shape != pieces[0].shape for piece in pieces):
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, pieces[0].ndim + 1)
    return concatenate([along(piece, axis, None) for piece in pieces], axis, out, dtype=dtype, casting=casting)


def _stacker(function: Callable[..., Any], raise_rank: Callable[[Any], Any], axis: int) -> None:
    @implements(function)
    def implementation(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
        pieces = [raise_rank(as_array(each)) for each in tup]
        return concatenate(pieces, min(axis, pieces[0].ndim - 1) if pieces else 0, dtype=dtype, casting=casting)


_stacker(np.vstack, np.atleast_2d, 0)
_stacker(np.hstack, np.atleast_1d, 1)
_stacker(np.dstack, np.atleast_3d, 2)
_stacker(np.column_stack, lambda piece: piece if piece.ndim > 1 else reshape(piece, (-1, 1)), 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    return concatenate([as_array(arr), as_array(values)], axis)


@implements(np.roll)
@takes_sizes
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    array = as_array(a)
    if axis is None:
        return reshape(roll(ravel(array), shift, 0), array.shape)
    if not isinstance(shift, int) and np.ndim(shift) > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    shifts = dict.fromkeys(range(array.ndim), 0)
    steps = np.asarray(0 if type(shift) is Size else shift)
    for step, each in np.broadcast(steps, normalize_axis_tuple(pinned(axis), array.ndim, allow_duplicate=True)):
        shifts[int(each)] += shift if type(shift) is Size else int(step)  # type: ignore[operator]
    moves: list[tuple[tuple[slice, ...], tuple[slice, ...]]] = [((), ())]
    for extent, step in zip(array.shape, shifts.values(), strict=True):
        step %= extent or 1
        halves = [(slice(step, None), slice(extent - step)), (slice(step), slice(extent - step, None))]
        moves = [((*to, new), (*source, old)) for to, source in moves for new, old in halves[: 1 + bool(step)]]
    target = full_like(array, None)
    for to, source in moves:
        target[to] = array[source]
    return target


def _constants(values: Any, ndim: int, dtype: DType) -> list[list[Any]]:
    """The values that `pad` puts before and after each axis."""
    if holds_array(values):
        pairs = broadcast_to(values, (ndim, 2))
        return [[pairs[axis, side] for side in range(2)] for axis in range(ndim)]
    storable(np.asarray(values).dtype)
    np.pad(np.zeros((1,) * ndim, dtype), 0, constant_values=values)  # raises NumPy's errors for those that do not fit
    return [list(pair) for pair in np.broadcast_to(values, (ndim, 2))]


def _widths(pad_width: Any, ndim: int) -> list[list[Any]]:
    """Before and after each axis. NumPy spreads them, with its errors, and each keeps its size if it is one."""
    given: list[Any] = []
    map_leaves(given.append, pad_width)
    todays = np.asarray(map_leaves(today, pad_width))
    widths: list[list[Any]] = np.broadcast_to(todays, (ndim, 2)).tolist()
    if Size not in map(type, given) or len(given) != todays.size or todays.dtype.kind != "i":
        pinned(tuple(each for each in given if type(each) is Size))
        return widths
    positions = np.broadcast_to(np.arange(len(given)).reshape(todays.shape), (ndim, 2))
    return [[as_index(given[n]) for n in pair] for pair in positions]


@implements(np.pad)
@takes_sizes
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = _UNSET) -> Array:
    source = as_array(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or isinstance(pad_width, dict):
        raise Unfused(f"numpy.pad has no kernel for mode {mode!r}")
    widths = _widths(pad_width, source.ndim)
    odd = any(type(width) not in (int, Size) or width < 0 for pair in widths for width in pair)
    if odd or not source.size or not source.shape or (mode != "constant" and constant_values is not _UNSET):
        raise Unfused("numpy.pad has no kernel for these arguments")
    constants = _constants(
        0 if constant_values is _UNSET else map_leaves(pinned, constant_values), source.ndim, source.dtype
    )
    shape = tuple(before + extent + after for (before, after), extent in zip(widths, source.shape, strict=True))
    fortran = source.flags.f_contiguous and not source.flags.c_contiguous
    target = blank(shape, source.dtype, tuple(range(source.ndim))[:: -1 if fortran else 1], [source])
    inner = [slice(before, before + extent) for (before, _), extent in zip(widths, source.shape, strict=True)]
    target[tuple(inner)] = source
    for axis, (before, after) in enumerate(widths):
        band = target[(*[slice(None)] * (axis + 1), *inner[axis + 1 :])]
        core = along(band, axis, inner[axis])
        margins = along(band, axis, slice(before)), along(band, axis, slice(inner[axis].stop, None))
        fillings = constants[axis] if mode == "constant" else _margins(core, axis, before, after, mode)
        for margin, filling in zip(margins, fillings, strict=True):
            if margin.size or mode == "constant":
                margin[...] = filling
    return target


def _margins(core: Array, axis: int, before: int, after: int, mode: str) -> list[Any]:
    extent = core.shape[axis]
    if mode == "edge":
        return [along(core, axis, slice(1)), along(core, axis, slice(-1, None))]
    skip = mode == "reflect"
    if max(before, after) + skip > extent:  # the margin goes round more than once
        positions = np.pad(np.arange(extent), (before, after), mode)  # type: ignore[call-overload]
        return [
            np.take(core, part, axis) if part.size else None
            for part in (positions[:before], positions[before + extent :])
        ]
    if mode == "wrap":
        return [along(core, axis, slice(extent - before, None)), along(core, axis, slice(after))]
    ends = slice(skip, before + skip), slice(extent - after - skip, extent - skip)
    return [np.flip(along(core, axis, end), axis) for end in ends]


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n == 0:
        return a
    array = as_array(a)
    if n < 0 or not array.shape:
        raise Unfused("numpy.diff has no kernel for these arguments")
    axis = normalize_axis_index(axis, array.ndim)
    if prepend is not None or append is not None:
        thin = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        pieces = [as_array(each) for each in (prepend, array, append) if each is not None]
        array = concatenate([piece if piece.shape else broadcast_to(piece, thin) for piece in pieces], axis)
    difference = np.not_equal if array.dtype.kind == "b" else np.subtract
    for _ in range(n):
        array = call(difference, along(array, axis, slice(1, None)), along(array, axis, slice(-1)))
    return array


@implements(np.tile)
@takes_sizes
def tile(A: Any, reps: Any) -> Array:
    array, counts = as_array(A), as_shape(reps)
    rank = max(array.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - array.ndim) + array.shape, strict=True))
    spaced = reshape(array, [n for _, extent in pairs for n in (1, extent)])
    copies = copy_of(broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return reshape(copies, [count * extent for count, extent in pairs])


def _repeated_positions(counts: Array, extent: int) -> Any:
    """Each position as often as its count says. This keeps the data on a device; on the CPU NumPy is quicker."""
    if counts.shape != (extent,) or not extent or not np.can_cast(counts.dtype, np.intp) or counts.min() < 0:
        raise Unfused("numpy.repeat has no kernel for these counts")
    ends = call(np.cumsum, counts, dtype=np.intp)
    return call(np.searchsorted, ends, arange(int(ends[-1])), "right")


@implements(np.repeat)
@takes_sizes
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    is_uniform = isinstance(repeats, int | np.integer) and not isinstance(repeats, Array)
    if not is_uniform and (active.get() is not None or placement_of([a, repeats]).home is None):
        raise Unfused("numpy.repeat has no kernel for counts that vary")
    array = ravel(a) if axis is None or not np.ndim(a) else as_array(a)
    axis = normalize_axis_index(axis or 0, array.ndim)
    if not is_uniform:
        return np.take(array, _repeated_positions(as_array(repeats), array.shape[axis]), axis)  # type: ignore[no-any-return]
    before, after, count = array.shape[: axis + 1], array.shape[axis + 1 :], as_index(repeats)
    copies = copy_of(broadcast_to(along(array, axis + 1, None), (*before, count, *after)))
    return reshape(copies, (*before[:-1], before[-1] * count, *after))


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [reshape(x, [-1 if n == axis else 1 for n in range(len(xi))]) for x, axis in zip(xi, axes, strict=True)]
    spread: Any = grids if sparse else call(np.broadcast_arrays, *grids)
    return tuple(copy_of(grid) if copy else grid for grid in spread)
