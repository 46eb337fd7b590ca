"""Sums and products of complex numbers."""

import math

from fusion._ops.complex_ufuncs import Parts, absolute
from fusion._ops.multiplying import float_product
from fusion._ops.ufuncs import equal
from fusion._plan.costs import LONGEST_ORDERED
from fusion.core import graph
from fusion.core.dtypes import Shape
from fusion.core.graph import Node, where
from fusion.core.reducers import Reducer


def complex_sum(reducer: Reducer, terms: Node, kept: Shape, swept: Shape) -> Node:
    return graph.pair(*(graph.reduce(reducer, (part,), kept, swept) for part in graph.parts(terms)))


def complex_product(factors: Node, kept: Shape, swept: Shape) -> Node:
    """A short row is multiplied in order. A long one is the product of its sizes, which is NumPy's in overflow and
    underflow, times that of its directions, which can do neither."""
    if math.prod(swept) <= LONGEST_ORDERED:
        return graph.reduce(Reducer.ORDERED_PROD, (factors,), kept, swept)
    z = Parts(*graph.parts(factors))
    sizes = absolute(z)
    directions = where(equal(sizes, 0), 1, graph.pair(*z.each(lambda part: part / sizes)))
    size, direction = float_product(sizes, kept, swept), graph.reduce(Reducer.PROD, (directions,), kept, swept)
    return graph.pair(*(part * size for part in graph.parts(direction)))
