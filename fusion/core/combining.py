"""The steps of a reduction that are more than one primitive. Each back end writes them in values of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fusion.core.dtypes import DType
from fusion.core.operations import Op
from fusion.core.reducers import Reducer, identity

V = TypeVar("V")


def neutral_state(reducer: Reducer, dtypes: Sequence[DType]) -> list[Any]:
    """What changes no result, for each operand. Of equal values the lowest position wins, so the highest never does."""
    return [identity(each, dtype) for each, dtype in zip((reducer, Reducer.MIN), dtypes, strict=False)]


def wins(apply: Callable[..., V], reducer: Reducer, dtype: DType, first: Sequence[V], second: Sequence[V]) -> V:
    """Whether an argmin or an argmax prefers the first (value, position). `apply(op, *operands)` writes a primitive."""
    (value, position), (rival, rival_position) = first, second
    better = apply(Op.LESS, value, rival) if reducer == Reducer.ARGMIN else apply(Op.LESS, rival, value)
    earlier = apply(Op.LESS, position, rival_position)
    verdict = apply(Op.BITWISE_OR, better, apply(Op.BITWISE_AND, apply(Op.EQUAL, value, rival), earlier))
    if dtype.kind != "f":
        return verdict
    is_nan = apply(Op.NOT_EQUAL, value, value)
    is_first_nan = apply(Op.BITWISE_AND, is_nan, apply(Op.BITWISE_OR, earlier, apply(Op.EQUAL, rival, rival)))
    return apply(Op.BITWISE_OR, verdict, is_first_nan)


def compensated_add(apply: Callable[..., V], constant: Callable[[float], V], total: V, lost: V, x: V) -> tuple[V, V]:
    """Kahan's step: the total with `x` added, and what has then been rounded away."""
    term = apply(Op.ADD, x, lost)
    new_total = apply(Op.ADD, total, term)
    lost = apply(Op.SUBTRACT, term, apply(Op.SUBTRACT, new_total, total))
    # Beside an infinite total the correction is not finite either, and would turn the total into NaN.
    is_finite = apply(Op.LESS, apply(Op.ABSOLUTE, lost), constant(math.inf))
    return new_total, apply(Op.WHERE, is_finite, lost, constant(0))
