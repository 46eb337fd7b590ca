"""The one way in which all of NumPy's callables are called on arrays."""

import operator
from collections.abc import Callable
from typing import Any

from fusion._array.adoption import with_scalars_adopted
from fusion._array.fallback import fall_back
from fusion._array.operands import placement_of
from fusion._array.registry import IMPLEMENTATIONS, attempt
from fusion._array.trace import Unfused, active
from fusion.core import float_errors
from fusion.core.trees import leaves_of


def call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Record `function` if it is fused for these arguments, and else have NumPy run it."""
    return call_as(IMPLEMENTATIONS.get(function), function, args, kwargs)


def call_as(implementation: Callable[..., Any] | None, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (recorder := active.get()) is not None:
        return recorder.operate(implementation, function, args, kwargs)
    if function is not operator.getitem and implementation is not None and float_errors.are_asked_for():
        placement = placement_of(leaves_of((args, kwargs)))
        return with_scalars_adopted(fall_back(function, args, kwargs), placement)
    outcome = attempt(implementation, function, args, kwargs)
    return fall_back(function, args, kwargs) if type(outcome) is Unfused else outcome
