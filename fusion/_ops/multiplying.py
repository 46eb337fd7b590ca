"""Float products that are NumPy's, which multiplies in order.

Kernels deal a row out to lanes, threads and launches. Such a share can overflow where the row does not, as every other
element of [1e200, 1e-200, 1e200, 1e-200] does.
"""

import math

import numpy as np

from fusion._ops.ufuncs import equal, isfinite, maximum, minimum, not_equal
from fusion._plan.costs import LONGEST_ORDERED
from fusion.core import graph
from fusion.core.dtypes import Shape
from fusion.core.graph import Node, apply, where
from fusion.core.layout import Layout
from fusion.core.operations import Op
from fusion.core.reducers import Reducer

_LEAST_STRETCH = 2048


def float_product(factors: Node, kept: Shape, swept: Shape, start: Node | None = None) -> Node:
    """What multiplying in order from `start` gives: a product that overflows or underflows on the way stays so.

    A short row is multiplied in order. A long one is multiplied in any order if bounds show that its running product
    stays among the normal numbers, and otherwise in order until that is 0, infinite or NaN.
    """
    rows, length = math.prod(kept), math.prod(swept)
    if start is not None:
        position = graph.view(graph.iota(length), Layout((rows, length), (0, 1)))
        factors = where(equal(position, 0), factors * start, factors)
    if length <= LONGEST_ORDERED:
        return graph.reduce(Reducer.ORDERED_PROD, (factors,), kept, swept)
    size, unit, is_safe = _in_any_order(factors, kept, length)
    skipped = graph.view(is_safe, Layout((rows, length), (1, 0)))
    in_order = graph.reduce(Reducer.SETTLED_PROD, (where(skipped, 0, factors),), kept, swept)
    return where(is_safe, size, abs(in_order)) * unit


def _in_any_order(factors: Node, kept: Shape, length: int) -> tuple[Node, Node, Node]:
    """The product as a size times a unit (a signed 1, 0, infinity or NaN), and whether that size can be trusted.

    Within a stretch of the row, the running product grows by no more than the factors above 1 together. Taking
    stretches lets factors on either side of 1 cancel; the bound is tightest with a cube root's worth of them.
    """
    count = 1
    while length >= (count + 1) * _LEAST_STRETCH and 8 * length > (2 * count + 1) ** 3:
        count += 1
    rows = math.prod(kept)
    stretches, width = _stretches(factors, rows, length, count)
    is_ordinary = isfinite(stretches) & not_equal(stretches, 0)
    sizes = where(is_ordinary, abs(stretches), 1)
    units = where(is_ordinary, apply(Op.COPYSIGN, 1, stretches), stretches)
    growth, decay, unit = (
        graph.reduce(Reducer.PROD, (each,), (count, *kept) if count > 1 else kept, (width,))
        for each in (where(sizes > 1, sizes, 1), where(sizes < 1, sizes, 1), units)
    )
    size = growth * decay
    if count > 1:

        def over(reducer: Reducer, value: Node) -> Node:
            return graph.reduce(reducer, (graph.view(value, Layout((rows, count), (1, rows))),), kept, (count,))

        growth = over(Reducer.PROD, maximum(size, 1)) * over(Reducer.MAX, growth)
        decay = over(Reducer.PROD, minimum(size, 1)) * over(Reducer.MIN, decay)
        size, unit = over(Reducer.PROD, size), over(Reducer.PROD, unit)
    limits = np.finfo(factors.dtype)
    return size, unit, (growth < float(limits.max) / 4) & (decay > float(limits.smallest_normal) * 4)


def _stretches(factors: Node, rows: int, length: int, count: int) -> tuple[Node, int]:
    """Each row in `count` stretches, and their width. The last is the longest, and the others are padded with 1.

    The stretch is the outermost axis, so that rows which are neighbours in memory have neighbouring results.
    """
    step, spare = divmod(length, count)
    shape = (count, rows, step + spare)
    stretches = graph.view(factors, Layout(shape, (step, length, 1)))
    if spare:
        number = graph.view(graph.iota(count), Layout(shape, (1, 0, 0)))
        position = graph.view(graph.iota(shape[2]), Layout(shape, (0, 0, 1)))
        is_own = position < graph.scalar(step, position.dtype)
        stretches = where(is_own | equal(number, graph.scalar(count - 1, number.dtype)), stretches, 1)
    return stretches, shape[2]
