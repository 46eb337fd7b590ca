"""Which NumPy callables are fused."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fusion._array.bfloat16 import suited
from fusion._array.trace import Unfused

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
TAKING_SIZES: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def implements(*originals: Any) -> Callable[[Function], Function]:
    """Register a function as the fused form of these NumPy functions or `ndarray` methods."""

    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, implementation))
        return implementation

    return register


def takes_sizes(implementation: Function) -> Function:
    """Declare that any integer that an implementation is given may be a `Size`. For the others, a region pins them."""
    TAKING_SIZES.add(implementation)
    return implementation


def name_of(function: Any) -> str:
    name = str(getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__))
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if isinstance(module, str) and module not in ("builtins", "_operator") else name


def attempt(implementation: Callable[..., Any] | None, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the implementation gives, or else an `Unfused` that says why it gives nothing."""
    if implementation is None:
        return Unfused(f"{name_of(function)} has no kernel")
    try:
        return suited(implementation, function, args, kwargs)(*args, **kwargs)
    except Unfused as unfused:
        return Unfused(str(unfused))
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        return Unfused(f"{name_of(function)} has no kernel for these arguments")  # they do not fit the signature
