"""Searches in sorted tables. Every value is bisected the same number of times, so a search is a chain of gathers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of, elementwise, is_constant, supported
from fusion._array.registry import implements
from fusion._array.trace import Unfused, active
from fusion._ops.creation import full_like
from fusion._ops.indexing import take
from fusion._ops.masking import is_single
from fusion._ops.selecting import where
from fusion._ops.ufuncs import compare, equal, isnan, maximum, minimum
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT64, INT64
from fusion.core.graph import Node
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import Op

# The first three bisections are seven comparisons with single values, which cost less than three gathers.
_PIVOTS = 7
# A region reads the whole table to check its order. NumPy finds one value in the time that this takes for so many.
_CHECKED_PER_SEARCH = 200


def _before(x: Node, y: Node) -> Node:
    """Whether `x` sorts before `y`. NaN is last."""
    less = compare(Op.LESS, x, y)
    return less | (isnan(y) & ~isnan(x)) if x.dtype.kind == "f" else less


def _at(table: Array, position: Node | int) -> Node:
    """The elements of a table that has a storage of its own."""
    if not isinstance(position, Node):
        position = graph.scalar(position, graph.index_dtype(table.size))
    shape = position.shape if position.size != 1 else ()
    return graph.gather(table._storage.whole(table.dtype), position, Layout(shape, (0,) * len(shape)))


def _count(table: Array, holds: Callable[[Node], Node], start: Node) -> Node:
    """For how many of the table's first elements a condition holds. `start` is 0."""
    step = 1
    while (_PIVOTS + 1) * step <= table.size:
        step *= 2
    length = graph.scalar(table.size, start.dtype)
    count = start
    for pivot in range(1, (_PIVOTS if step > 1 else table.size) + 1):
        probe = minimum(start + pivot * step, length)
        count = graph.where(holds(_at(table, probe - 1)), probe, count)
    while step := step // 2:
        probe = minimum(count + step, length)
        count = graph.where(holds(_at(table, probe - 1)), probe, count)
    return count


def _searched(
    definition: Callable[..., Node],
    table: Array,
    operands: list[Array],
    falls: Callable[[Node, Node], Node] = _before,
    disorder: str = "",
) -> Any:
    """Apply `definition(start, *operands)`, in the table's dtype.

    An entry that `falls` from the one before it is an error, if there is a `disorder` to say so. Otherwise NumPy's
    answer depends on its own way of searching, so a replay leaves the work to NumPy.
    """
    dtypes = [table.dtype] * len(operands)
    start = graph.constant(0, graph.index_dtype(2 * table.size))

    def unchecked() -> Any:
        like_table = full_like(table, 0, BOOL, shape=())  # the result is an `Array` if the table is, on its device
        return elementwise(lambda _, *nodes: definition(start, *nodes), [like_table, *operands], [BOOL, *dtypes])

    if table.size < 2 or not (disorder or active.get()):
        return unchecked()
    if table._placement.backend.info.name == "cpu" and table.size > _CHECKED_PER_SEARCH * (operands[0].size + 100):
        raise Unfused("NumPy is quicker at finding a few values in a long table")
    is_unsorted = elementwise(falls, [table[1:], table[:-1]], [table.dtype] * 2).any()
    if is_constant(is_unsorted) and not graph.is_sized(is_unsorted._node):
        if is_unsorted:
            raise Unfused("the table is not sorted")
        return unchecked()

    def checked(fault: Node, *nodes: Node) -> Node:
        return definition(graph.guard(start, fault, ValueError, disorder or "the table is not sorted"), *nodes)

    return elementwise(checked, [is_unsorted, *operands], [BOOL, *dtypes])


def _vector(values: Any, function: str) -> Array:
    array = as_array(values)
    if array.ndim != 1 or array.dtype.kind == "c":
        raise Unfused(f"numpy.{function} has a kernel only for a table that is a vector of real numbers")
    return array


def _positions(table: Array, values: Array, is_right: bool, disorder: str = "") -> Any:
    dtype = supported(np.promote_types(table.dtype, values.dtype))
    if dtype.kind == "c":
        raise Unfused("there is no kernel for a search among complex numbers")
    table = copy_of(table, dtype)

    def position(start: Node, value: Node) -> Node:
        is_last = isnan(value)
        if is_right:
            count = _count(table, lambda entry: compare(Op.LESS_EQUAL, entry, value) | is_last, start)
        else:
            count = _count(table, lambda entry: _before(entry, value), start)
        return graph.cast(count, INT64)

    return _searched(position, table, [_in_c_order(values)], disorder=disorder)


def _in_c_order(values: Array) -> Array:
    return values if values._layout == contiguous(values.shape) else copy_of(values)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    table = _vector(a, "searchsorted")
    if side not in ("left", "right"):
        raise Unfused("numpy.searchsorted has no kernel for this side")
    if sorter is not None:
        order = as_array(sorter)
        if order.shape != table.shape or order.dtype.kind not in "iu" or not table.size:
            raise Unfused("the sorter does not fit the table")
        faults = (order < 0) | (order >= table.size)
        order = elementwise(_unless_out_of_range, [order, faults], [order.dtype, BOOL])
        table = take(table, order, mode="clip")
    return _positions(table, as_array(v), side == "right")


def _unless_out_of_range(index: Node, fault: Node) -> Node:
    return graph.guard(index, fault, ValueError, "Sorter index out of range.")


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, values = _vector(bins, "digitize"), as_array(x)
    if not edges.size:
        raise Unfused("numpy.digitize has no kernel without bins")
    falls = elementwise(_before, [edges[-1], edges[0]], [edges.dtype] * 2)
    disorder = "bins must be monotonically increasing or decreasing"
    found = _positions(where(falls, edges[::-1], edges), values, not right, disorder)
    operands = [falls, found, edges.size]
    return elementwise(lambda flip, n, total: graph.where(flip, total - n, n), operands, [BOOL, INT64, INT64])


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: None = None) -> Any:
    points, knots, heights = as_array(x), _vector(xp, "interp"), _vector(fp, "interp")
    ends = [heights[n] if end is None else end for n, end in ((0, left), (-1, right)) if heights.size]
    if period is not None or knots.size != heights.size or knots.size < 2 or not all(map(is_single, ends)):
        raise Unfused("numpy.interp has no kernel for a period, or for fewer than two points")
    operands = [_in_c_order(points), *map(as_array, ends)]
    if any(each.dtype.kind == "c" for each in operands):
        raise Unfused("numpy.interp has no kernel for complex numbers")
    knots, heights = copy_of(knots, FLOAT64), copy_of(heights, FLOAT64)

    def interpolate(start: Node, x: Node, left: Node, right: Node) -> Node:
        count = _count(knots, lambda knot: knot <= x, start)
        low = maximum(minimum(count, graph.scalar(knots.size - 1, count.dtype)) - 1, 0)
        x0, x1, y0, y1 = (_at(table, low + n) for table in (knots, heights) for n in (0, 1))
        slope = (y1 - y0) / (x1 - x0)
        # Between infinite heights NumPy starts from the other end, and then from neither.
        value = slope * (x - x0) + y0
        value = graph.where(isnan(value), slope * (x - x1) + y1, value)
        value = graph.where(isnan(value) & equal(y0, y1), y0, value)
        cases = [(equal(x, x0), y0), (equal(x, x1), y1), (x < x0, left), (x > x1, right), (isnan(x), x)]
        return functools.reduce(lambda other, case: graph.where(case[0], case[1], other), cases, value)

    return _searched(interpolate, knots, operands, falls=lambda knot, last: ~(last <= knot))
