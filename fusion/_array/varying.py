"""The numbers that a region is given, such as a time or a learning rate, while it is recorded.

A `Varying` holds today's value but never gives it away unnoticed. Arithmetic on it is written down, to be done again
before each replay; so is a comparison, with its outcome. Any other use *pins* it: the replay then checks its value.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fusion.core.dtypes import DType
from fusion.core.sizes import Size, pinned
from fusion.core.trees import is_number_type

_CONSTANTS = frozenset({bool, np.bool_, str, type(None)})
ABOUT_THE_TYPE = ("dtype", "shape", "ndim", "size", "itemsize")


class Ledger(Protocol):
    """Writes down what is done with numbers."""

    def hoist(self, function: Callable[..., Any], /, *operands: Any) -> Any:
        """The stand-in for the outcome of a call without effects, which a replay makes before its steps."""

    def pin(self, value: Any) -> Any:
        """Today's value, which a replay will check."""


class Varying:
    """Stands for a Python or NumPy number. `_name` is its variable in the replay."""

    __slots__ = ("_ledger", "_name", "_value")
    __array_priority__ = 1.0  # so that a NumPy scalar leaves `scalar * varying` to us

    def __init__(self, ledger: Ledger, name: str, value: Any) -> None:
        self._ledger = ledger
        self._name = name
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)  # NumPy goes on to `__array__`
        attribute = getattr(self._value, name)
        if name not in ABOUT_THE_TYPE:
            pin(self)
        return attribute

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(pin(self), dtype)


def number_type(value: Any) -> type:
    """`type(value)`, which sees through a `Varying` and a `Size`."""
    return type(peek(value))


def peek(value: Any) -> Any:
    """Today's value, for a use whose outcome is the same for every value of the type."""
    return value._value if type(value) is Varying else value.today if type(value) is Size else value


def pin(value: Any) -> Any:
    """Today's value, for any use."""
    return value._ledger.pin(value) if type(value) is Varying else pinned(value) if type(value) is Size else value


def varies(values: tuple[Any, ...]) -> bool:
    """Whether these are all numbers or plain constants, and some of them vary."""
    kinds = set(map(type, values))
    return Varying in kinds and all(kind is Varying or kind in _CONSTANTS or is_number_type(kind) for kind in kinds)


def on_numbers(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that has no effects. If its arguments are numbers that vary, so does its result."""
    if not varies(args):
        return function(*map(pin, args)) if Size in map(type, args) else function(*args)
    return next(each for each in args if type(each) is Varying)._ledger.hoist(function, *args)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if varies(operands):
            return self._ledger.hoist(function, *operands)
        if hasattr(type(others[0]), "__array_ufunc__") and not issubclass(type(others[0]), np.ndarray):
            return NotImplemented  # another stand-in, whose own operator takes a `Varying`
        return function(*map(pin, operands))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(pin(self), *args)


_BINARY = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"
for _name in _BINARY.split():
    _function: Any = {"divmod": divmod, "pow": pow}.get(_name) or getattr(operator, f"__{_name}__")
    setattr(Varying, f"__{_name}__", _operator(_function))
    setattr(Varying, f"__r{_name}__", _operator(_function, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (bool, round, math.floor, math.ceil, math.trunc):
    setattr(Varying, f"__{_function.__name__}__", _operator(_function))
for _function in (int, float, complex, operator.index, hash, str, repr, format):
    setattr(Varying, f"__{_function.__name__}__", _pinning(_function))
for _name in ("copy", "deepcopy"):
    setattr(Varying, f"__{_name}__", lambda self, *memo: self)


@dataclass(frozen=True, slots=True)
class Cell:
    """The attribute of a scalar node whose value varies. `bytes(cell)` is that of an ordinary one, and pins it."""

    name: str
    dtype: DType
    number: Varying = field(compare=False)

    def __bytes__(self) -> bytes:
        with np.errstate(over="ignore"):
            return np.asarray(pin(self.number), self.dtype).tobytes().ljust(8, b"\0")
