"""What makes a jitted function look like the function: its name, its binding to an instance, and its pickle."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any


class Wrapper:
    """The base of jitted functions. An operator is one of ours: pure, one operation, and never split."""

    _is_operator = False

    def __init__(self, function: Callable[..., Any], device: str | None, fastmath: bool, strict: bool) -> None:
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self._function = function
        self._device = device
        self._fastmath = fastmath
        self._strict = strict

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __repr__(self) -> str:
        return f"<jit {self._function!r}>"

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", repr(self._function))

    def __reduce__(self) -> Any:
        """By name where the name leads back here, as for any function; otherwise as the function and its options."""
        found: Any = inspect.getmodule(self._function)
        for part in getattr(self, "__qualname__", "<").split("."):
            found = getattr(found, part, None)
        if found is self and self.__module__ != "__main__":
            return self.__qualname__
        function = self._undecorated if found is self else self._function
        return type(self), (function, self._device, self._fastmath, self._strict)

    @functools.cached_property
    def _undecorated(self) -> Any:
        """For a function of `__main__`, which cloudpickle must send by value, since its workers have another one.

        pickle goes by name, and the function's own name leads to us. This copy's name leads to the copy.
        """
        function: Any = self._function
        if type(function) is not types.FunctionType:
            return function
        twin = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
        twin.__module__, twin.__qualname__ = self.__module__, f"{function.__qualname__}._undecorated"
        return vars(self).setdefault("_undecorated", twin)  # of two threads' copies, the name can lead to only one


class _Bound:
    """A jitted method with its instance."""

    def __init__(self, function: Any, instance: Any) -> None:
        self.__func__ = function
        self.__self__ = instance
        self.__doc__ = function.__doc__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self.__func__._function, self.__self__))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Bound and other.__func__ is self.__func__ and other.__self__ is self.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__func__.__name__)


def is_operator(value: Any) -> bool:
    return issubclass(type(value), Wrapper) and value._is_operator


def is_jitted(value: Any) -> bool:
    """Whether this is a function of the user's under `jit`."""
    return issubclass(type(value), Wrapper) and not value._is_operator


def is_function(value: Any) -> bool:
    """Whether this is a Python function, jitted or not."""
    return type(value) is types.FunctionType or is_jitted(value)


def is_bound(value: Any) -> bool:
    """Whether this is a method with its instance, jitted or not."""
    return type(value) in (types.MethodType, _Bound)
