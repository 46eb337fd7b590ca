"""`bincount` and the histograms: additions at indices, into a new array."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.fallback import read_value
from fusion._array.operands import (
    as_array,
    copy_of,
    elementwise,
    from_host,
    is_constant,
    is_number,
    number,
    placement_of,
    result,
)
from fusion._array.registry import implements, takes_sizes
from fusion._array.trace import Misjudged, Recorder, Unfused, active
from fusion._array.varying import Varying, peek
from fusion._ops.creation import full
from fusion._ops.indexing import picks_of
from fusion._ops.masking import is_single
from fusion._ops.positions import fits, scatter
from fusion._ops.ranges import is_within
from fusion._ops.reductions import unless
from fusion._ops.scattering import unselected
from fusion._ops.searching import searchsorted
from fusion._ops.selecting import where
from fusion._ops.ufuncs import maximum, minimum
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from fusion.core.graph import Node
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import Op
from fusion.core.sizes import Size, as_index, varies

_NEGATIVE = "'list' argument must have no negative elements"
_OF_DATA_LENGTH = "the length of numpy.bincount depends on the data"
# With more bins than this, a bin that is estimated in float32 may be off by more than one.
_MOST_BINS_IN_FLOAT32, _MOST_BINS = 1 << 20, 1 << 30
_LARGEST_EDGE = 2.0**52  # below which integers are exact as floats


def _beside(array: Array, node: Node) -> Array:
    """The node as an array, on the other's device."""
    return result(graph.filled(node, node.shape), contiguous(node.shape), [array])


def _totals(bins: Array, length: int, weights: Array | None, kept: Array | None) -> Array:
    """How often each bin is named where they are `kept`, or the sum of its weights. They are all in range there."""
    sources = [bins, weights, kept]
    if weights is None:
        weights = _beside(bins, graph.constant(1, INT64))
    totals = full(length, 0, weights.dtype, like=max((x for x in sources if x is not None), key=lambda x: x._role))
    scatter(picks_of(totals, bins[...]), weights, Op.ADD, "trust", kept)
    return totals


@implements(np.bincount)
@takes_sizes
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    (x, weights), kept = unselected(x, weights)
    bins, weights = as_array(x), None if weights is None else as_array(weights)
    is_taken = bins.dtype.kind in "biu" and np.can_cast(bins.dtype, np.intp) and (bins.ndim == 1 or kept is not None)
    if weights is not None:
        is_taken = is_taken and weights.shape == bins.shape and np.can_cast(weights.dtype, FLOAT64)
    if not is_taken or not bins.size or not isinstance(minlength, int | np.integer) or minlength < 0:
        raise Unfused("numpy.bincount has no kernel for these arguments")
    if weights is not None and _lacks_float64(bins, weights):
        raise Unfused("numpy.bincount adds weights in float64, which the device lacks")
    length = as_index(minlength)
    bins = bins.astype(INT32) if bins.dtype == BOOL else bins
    bins = bins if kept is None else where(kept, bins, 0)
    if (recorder := active.get()) is None:
        highest = unless(bins.min() < 0, bins.max(), ValueError, _NEGATIVE)
        length = max(length, int(highest if kept is None else where(kept.any(), highest.astype(INT64), -1)) + 1)
    elif is_constant(bins):
        raise Unfused("numpy.bincount of constants is left to NumPy")
    elif length:
        bins = elementwise(functools.partial(_below, recorder, length), [bins], [bins.dtype])
    else:
        recorder.give_up(_OF_DATA_LENGTH)
    if not length:
        raise Unfused("nothing is counted")
    return _totals(bins, length, None if weights is None else weights.astype(FLOAT64, copy=False), kept)


def _below(recorder: Recorder, length: int, bins: Node) -> Node:
    """A region guesses that `minlength` is the length."""
    if is_within(bins, length):
        return bins
    bins = graph.cast(bins, INT32 if np.can_cast(bins.dtype, INT32) and length < 2**31 else INT64)
    highest = graph.scalar(length - 1, bins.dtype)
    inside = graph.guard(minimum(maximum(bins, 0), highest), bins < 0, ValueError, _NEGATIVE)
    inside = graph.guard(inside, bins > highest, Misjudged, _OF_DATA_LENGTH)
    recorder.guess(inside, _OF_DATA_LENGTH)
    return inside


def _extremes(values: Array, kept: Array | None, dtype: DType) -> tuple[Array, Array]:
    """The range that NumPy finds for itself."""
    if not fits(values, values.nbytes):
        raise Unfused("the device has no room to find the range of a histogram")
    values = values.astype(dtype, copy=False)
    if kept is None:
        ends = values.min(), values.max()
    else:
        ends = where(kept, values, math.inf).min(), where(kept, values, -math.inf).max()
        ends = where(kept.any(), ends[0], 0), where(kept.any(), ends[1], 1)
    return unless(
        ~(np.isfinite(ends[0]) & np.isfinite(ends[1])), ends[0], ValueError, "autodetected range is not finite"
    ), ends[1]


def _even_edges(values: Array, kept: Array | None, count: int, limits: Any, dtype: DType | None = None) -> Array:
    """Those of `count` equal bins, by NumPy's formulas. Without a `dtype` they get that of `np.histogram`."""
    ends: list[Any] = [None, None] if limits is None else list(limits)
    if len(ends) != 2 or not 1 <= count <= _MOST_BINS or not (limits is None or all(map(is_single, ends))):
        raise Unfused("there is no kernel for these bins")
    if all(is_number(end) and type(end) not in (Varying, Size) for end in ends) and type(count) is int:
        example = np.empty(0, dtype or values.dtype)
        return from_host(np.histogram_bin_edges(example, count, (ends[0], ends[1])))
    kinds = (
        [values.dtype] * 2 if limits is None else [end.dtype if isinstance(end, Array) else peek(end) for end in ends]
    )
    spaced = np.result_type(*kinds, 1.0)
    if dtype is None:
        dtype = np.result_type(*kinds, values.dtype)
        dtype = dtype if dtype.kind == "f" else FLOAT64
    if limits is None:
        first, last = _extremes(values, kept, spaced)
    else:
        first, last = (_beside(values, number(end, spaced)) if is_number(end) else end.astype(spaced) for end in ends)
        is_valid = (first <= last) & np.isfinite(first) & np.isfinite(last)
        first = unless(~is_valid, first, ValueError, "the range must be finite, and its max larger than its min")
    first, last = (where(first == last, end + margin, end) for end, margin in ((first, -0.5), (last, 0.5)))

    def edge(position: Node, first: Node, last: Node, count: Node) -> Node:
        steps, parts = graph.cast(position, spaced), graph.cast(count, spaced)
        return graph.cast(graph.where(position < count, steps * ((last - first) / parts) + first, last), dtype)

    operands = [_beside(values, graph.iota(count + 1)), first, last, count]
    edges: Array = elementwise(edge, operands, [INT64, spaced, spaced, INT64])
    return _refused_if(edges[:-1] >= edges[1:], edges, "Too many bins for data range.")


def _refused_if(faults: Array, edges: Array, message: str) -> Array:
    """The edges, checked now unless only a replay can know them."""
    fault = faults.any()
    if active.get() is not None and (not is_constant(fault) or graph.is_sized(fault._node)):
        return unless(fault, edges, ValueError, message)  # type: ignore[no-any-return]
    if fault:
        raise ValueError(message)
    return edges


def _even_bins(values: Array, edges: Array) -> Array:
    """The bin of each value that lies within the edges: an estimate, which the edges then correct by at most one."""
    count = edges.size - 1
    dtype = np.promote_types(edges.dtype, FLOAT32 if count <= _MOST_BINS_IN_FLOAT32 else FLOAT64)
    table = edges._storage

    def corrected(x: Node, first: Node, last: Node) -> Node:
        def edge(position: Node) -> Node:
            shape = position.shape if position.size != 1 else ()
            return graph.gather(table.whole(edges.dtype), position, Layout(shape, (0,) * len(shape)))

        wide, low, high = (graph.cast(each, dtype) for each in (x, first, last))
        share, highest = (wide - low) / (high - low) * graph.scalar(count, dtype), graph.scalar(count - 1, INT32)
        guess: Node = minimum(graph.cast(graph.where((share > 0) & (x <= last), share, 0), INT32), highest)
        guess = maximum(guess, 0)
        moved = graph.where(x < edge(guess), guess - 1, graph.where(x >= edge(guess + 1), guess + 1, guess))
        return minimum(moved, highest)  # type: ignore[no-any-return]

    return elementwise(corrected, [values, edges[0, ...], edges[-1, ...]], [edges.dtype] * 3)  # type: ignore[no-any-return]


def _are_even(edges: Array) -> bool:
    """Whether they are known, and so nearly even that `_even_bins` finds every bin, as those of `np.linspace` are."""
    if not is_constant(edges) or varies(edges._layout) or graph.is_sized(edges._node):
        return False
    known = read_value(edges, "").astype(FLOAT64)
    if not (abs(known) < _LARGEST_EDGE).all():
        return False
    even, width = np.linspace(known[0], known[-1], len(known), retstep=True)
    return bool((abs(known - even) < width / 4).all())


def _lacks_float64(*arrays: Array) -> bool:
    return "float64" in placement_of(arrays).backend.info.lacks


def _binned(
    values: Array, kept: Array | None, bins: Any, limits: Any, dtype: DType | None = None
) -> tuple[Array, Array, Array]:
    """The edges along one dimension, the bin of each value, and whether it has one."""
    if values.dtype.kind not in "iuf" or not values.size or isinstance(bins, str):
        raise Unfused("there is no kernel for a histogram of these values, or for a rule that chooses the bins")
    if isinstance(bins, int | np.integer) and not isinstance(bins, Array):
        edges = _even_edges(values, kept, as_index(bins), limits, dtype)
        found = _even_bins(values, edges)
        ends: Sequence[Any] = [edges[0, ...], edges[-1, ...]]
        if (
            values.dtype.kind != "f"
            and dtype is None
            and limits is not None
            and all(isinstance(x, int) for x in limits)
        ):
            ends = limits  # large integers are compared exactly
        else:
            values = values.astype(edges.dtype, copy=False)
    else:
        edges = as_array(bins)
        if edges.ndim != 1 or edges.size < 2 or edges.dtype.kind not in "iuf":
            raise Unfused("there is no kernel for these bins")
        ends, common = [edges[0, ...], edges[-1, ...]], np.promote_types(edges.dtype, values.dtype)
        if _are_even(edges) and not _lacks_float64(values):
            found = _even_bins(values, copy_of(edges, common if common.kind == "f" else FLOAT64))
        else:
            disorder = "`bins` must increase monotonically, when an array"
            found = searchsorted(_refused_if(edges[:-1] > edges[1:], edges[:-1], disorder), values, "right") - 1
    return edges, found, (values >= ends[0]) & (values <= ends[1])


def _weights(weights: Any, values: Array) -> Array | None:
    if weights is None:
        return None
    array = as_array(weights)
    if array.shape != values.shape or array.dtype.kind not in "iuf":
        raise Unfused("a histogram has no kernel for these weights")
    return array


@implements(np.histogram)
@takes_sizes
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    (a, weights), kept = unselected(a, weights)
    values = as_array(a)
    weights, dtype = _weights(weights, values), INT64
    edges, found, inside = _binned(values, kept, bins, range)
    if weights is not None:
        dtype = weights.dtype
        widest = FLOAT32 if _lacks_float64(values, weights) else FLOAT64
        weights = weights.astype(np.promote_types(dtype, widest) if dtype.kind == "f" else INT64, copy=False)
    totals = _totals(found, edges.size - 1, weights, inside if kept is None else inside & kept).astype(
        dtype, copy=False
    )
    return totals / (edges[1:] - edges[:-1]).astype(FLOAT64) / totals.sum() if density else totals, edges


@implements(np.histogramdd)
@takes_sizes
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    points = as_array(sample)
    if points.ndim not in (1, 2) or not points.size:
        raise Unfused("numpy.histogramdd has no kernel for this sample")
    if isinstance(sample, list | tuple) and points.ndim == 2:
        columns = [as_array(each).astype(points.dtype, copy=False) for each in sample]
    else:
        columns = [points] if points.ndim == 1 else list(points.T)
    all_bins = [bins] * len(columns) if is_single(bins) else bins
    all_limits = [None] * len(columns) if range is None else range
    if not isinstance(all_bins, list | tuple) or not len(all_bins) == len(all_limits) == len(columns):
        raise Unfused("numpy.histogramdd has no kernel for these bins")
    edges, found, inside = zip(*map(_along_dimension, columns, all_bins, all_limits), strict=True)
    shape = tuple(each.size - 1 for each in edges)
    flat = found[0].astype(INT64)
    for extent, each in zip(shape[1:], found[1:], strict=True):
        flat = flat * extent + each
    weights = _weights(weights, columns[0])
    weights = None if weights is None else weights.astype(FLOAT64, copy=False)
    totals = _totals(flat, math.prod(shape), weights, functools.reduce(operator.and_, inside))
    totals = totals.astype(FLOAT64, copy=False).reshape(shape)
    if density:
        total = totals.sum()
        for axis, each in enumerate(edges):
            totals = totals / (each[1:] - each[:-1])[(..., *(None,) * (len(shape) - 1 - axis))]
        totals = totals / total
    return totals, list(edges)


def _along_dimension(values: Array, bins: Any, limits: Any) -> tuple[Array, Array, Array]:
    """Here the edges have the dtype of `np.linspace`, and the values are not rounded to it."""
    kinds = [values.dtype] if limits is None else [end.dtype if isinstance(end, Array) else peek(end) for end in limits]
    dtype = np.result_type(*kinds, 1.0)
    if is_single(bins) and not np.can_cast(values.dtype, dtype):
        raise Unfused("there is no kernel for a range of a narrower dtype than the sample's")
    return _binned(values, None, bins, limits, dtype)


@implements(np.histogram2d)
@takes_sizes
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x, y = as_array(x), as_array(y)
    if x.ndim != 1 or x.shape != y.shape:
        raise Unfused("numpy.histogram2d has no kernel for these samples")
    if not is_single(bins) and len(bins) > 2:
        bins = [as_array(bins)] * 2
    totals, edges = histogramdd([x, y], bins, range, density, weights)
    return totals, *edges
