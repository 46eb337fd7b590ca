"""The reducers on complex numbers, over those on their parts."""

import math

from fusion._array.trace import Unfused
from fusion._ops.complex_ufuncs import Parts, plain_product
from fusion._ops.ufuncs import equal, isnan
from fusion.core import graph
from fusion.core.dtypes import UINT8, Shape
from fusion.core.graph import Node, where
from fusion.core.layout import Layout
from fusion.core.reducers import EXTREME_OF, Reducer, identity

_LONGEST_PRODUCT = 16


def reduced(reducer: Reducer, terms: Node, kept: Shape, swept: Shape) -> Node:
    """One result for each run of `swept` terms, of which there are several."""
    rows, z = _Rows(kept, swept), Parts(*graph.parts(terms))
    if reducer == Reducer.PROD:
        return graph.pair(*rows.product(terms))
    if reducer.plain == Reducer.SUM:
        return graph.pair(*(rows.reduce(reducer, part) for part in z))
    position = rows.first_extreme(EXTREME_OF.get(reducer, reducer), z)
    if reducer in EXTREME_OF:
        return position
    is_it = equal(rows.positions, rows.spread(position))
    return graph.pair(*(rows.reduce(Reducer.MAX, where(is_it, part, -math.inf)) for part in z))


class _Rows:
    def __init__(self, kept: Shape, swept: Shape) -> None:
        self.kept, self.swept = kept, swept
        self.count, self.length = math.prod(kept), math.prod(swept)
        self.positions = graph.view(graph.iota(self.length), Layout((self.count, self.length), (0, 1)))

    def reduce(self, reducer: Reducer, *terms: Node) -> Node:
        return graph.reduce(reducer, terms, self.kept, self.swept)

    def spread(self, results: Node) -> Node:
        return graph.view(results, Layout((self.count, self.length), (1, 0)))

    def first_extreme(self, extreme: Reducer, z: Parts) -> Node:
        """The position of the first NaN, or else of the extreme by the real parts and then by the imaginary ones."""
        has_nan = isnan(z.real) | isnan(z.imag)
        leads = equal(z.real, self.spread(self.reduce(extreme, where(has_nan, math.nan, z.real))))
        best = self.reduce(extreme, where(leads, z.imag, identity(extreme, z.imag.dtype)))
        wins = has_nan | (leads & equal(z.imag, self.spread(best)))
        return self.reduce(Reducer.ARGMAX, graph.cast(wins, UINT8), self.positions)

    def product(self, factors: Node) -> Parts:
        if self.length > _LONGEST_PRODUCT:
            raise Unfused("a long product of complex numbers has no kernel")
        value = Parts(*graph.parts(graph.constant(1, factors.dtype)))
        for n in range(self.length):
            factor = graph.view(factors, Layout((self.count,), (self.length,), n))
            value = plain_product(value, Parts(*graph.parts(factor)))
        return value
