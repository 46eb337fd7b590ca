"""The steps of a reduction that are more than one primitive. Each back end writes them in values of its own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from fusion.core.dtypes import DType, part_of
from fusion.core.operations import Op
from fusion.core.reducers import EXTREME_OF, Reducer, identity

V = TypeVar("V")


def state_dtypes(operands: Sequence[DType]) -> tuple[DType, ...]:
    """A state holds a value for each operand of the reduction, and two for a complex one."""
    return tuple(part_of(dtype) for dtype in operands for _ in range(1 + (dtype.kind == "c")))


def neutral_state(reducer: Reducer, operands: Sequence[DType]) -> list[Any]:
    """What changes no result. Of equal values the lowest position wins, so the highest never does."""
    value, *position = (identity(each, dtype) for each, dtype in zip((reducer, Reducer.MIN), operands, strict=False))
    return [value.real, value.imag, *position] if operands[0].kind == "c" else [value, *position]


def complex_product(apply: Callable[..., V], first: Sequence[V], second: Sequence[V]) -> tuple[V, V]:
    (a, b), (c, d) = first, second
    real = apply(Op.SUBTRACT, apply(Op.MULTIPLY, a, c), apply(Op.MULTIPLY, b, d))
    return real, apply(Op.ADD, apply(Op.MULTIPLY, a, d), apply(Op.MULTIPLY, b, c))


def complex_wins(apply: Callable[..., V], reducer: Reducer, first: Sequence[V], second: Sequence[V]) -> V:
    """As `wins`, by the real parts and then by the imaginary ones. A minimum or a maximum has no positions."""
    both, either = partial(apply, Op.BITWISE_AND), partial(apply, Op.BITWISE_OR)
    low, high = (first, second) if EXTREME_OF.get(reducer, reducer) == Reducer.MIN else (second, first)
    on_tie = apply(Op.LESS, low[1], high[1])
    is_number = both(*(apply(Op.EQUAL, part, part) for part in second[:2]))
    has_nan = either(*(apply(Op.NOT_EQUAL, part, part) for part in first[:2]))
    if reducer in EXTREME_OF:
        earlier = apply(Op.LESS, first[2], second[2])
        on_tie = either(on_tie, both(apply(Op.EQUAL, low[1], high[1]), earlier))
        has_nan = both(has_nan, either(is_number, earlier))
    better = either(apply(Op.LESS, low[0], high[0]), both(apply(Op.EQUAL, low[0], high[0]), on_tie))
    return either(has_nan, both(is_number, better))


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
