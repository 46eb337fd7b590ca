"""The ways in which a reduction combines its values."""

from enum import StrEnum, auto
from typing import Any

import numpy as np

from fusion.core.dtypes import BOOL, DType

# So many terms, each divided by this, cannot overflow in any order.
HEADROOM = 2.0**32


class Reducer(StrEnum):
    """Values are combined in any order, unless it says otherwise here."""

    SUM = auto()
    PROD = auto()
    # These propagate NaN and, alone, also take bool.
    MIN = auto()
    MAX = auto()
    # These take (value, position) and give the position of the extreme value. NaN is the most extreme, and the lowest
    # position wins a tie.
    ARGMIN = auto()
    ARGMAX = auto()
    # These multiply floats strictly in order. The second may stop once its product is 0, infinite or NaN.
    ORDERED_PROD = auto()
    SETTLED_PROD = auto()
    # Only in graphs: a sum of floats that are too small to overflow in any order, and a sum over `HEADROOM`.
    BOUNDED_SUM = auto()
    SCALED_SUM = auto()
    # Only in kernels. It stands beside a float sum, adds that sum's terms over `HEADROOM`, and is unspecified wherever
    # that sum is finite.
    SPARE_SUM = auto()
    # On integers.
    AND = auto()
    OR = auto()
    XOR = auto()
    # Only in kernels. It takes a scan over its own loop, and gives the value that the scan ends with.
    LAST = auto()

    @property
    def plain(self) -> "Reducer":
        """`SUM` for every kind of sum, and otherwise itself."""
        return Reducer.SUM if self in _SUMS else self


_SUMS = (Reducer.SUM, Reducer.BOUNDED_SUM, Reducer.SCALED_SUM, Reducer.SPARE_SUM)
ORDERED = (Reducer.ORDERED_PROD, Reducer.SETTLED_PROD)
# The reducers that give a position, and what gives the value there.
EXTREME_OF = {Reducer.ARGMIN: Reducer.MIN, Reducer.ARGMAX: Reducer.MAX}


def is_rounded(reducer: Reducer, dtype: DType) -> bool:
    """Whether its result depends on the order."""
    return dtype.kind == "f" and reducer not in (Reducer.MIN, Reducer.MAX)


def scan_identity(reducer: Reducer, dtype: DType) -> Any:
    """As `identity`, but a scan starts from its first value, which may be -0.0."""
    return -dtype.type(0) if reducer in _SUMS and dtype.kind == "f" else identity(reducer, dtype)


def identity(reducer: Reducer, dtype: DType) -> Any:
    """The value that changes no result of a reducer."""
    extreme = EXTREME_OF.get(reducer, reducer)
    if reducer == Reducer.AND:
        return ~dtype.type(0)
    if extreme not in (Reducer.MIN, Reducer.MAX):
        return dtype.type(reducer in (Reducer.PROD, *ORDERED))
    wants_lowest = extreme == Reducer.MIN
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if wants_lowest else np.iinfo(dtype).min)
    if dtype.kind == "c":
        return dtype.type(complex(np.inf, np.inf) if wants_lowest else complex(-np.inf, -np.inf))
    return dtype.type(wants_lowest if dtype == BOOL else np.inf if wants_lowest else -np.inf)
