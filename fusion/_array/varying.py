"""Numbers that differ from call to call, such as a time or a learning rate, while a call is recorded.

A `Varying` holds today's value but never gives it away unnoticed. Arithmetic on it is written down, to be done again
before each replay; so is a comparison, with its outcome. Any other use *pins* it, and the record is then thrown away.
"""

import math
import operator
import struct
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusion.core.dtypes import DType

NUMBERS = frozenset({int, float, *(np.dtype(code).type for code in "bhilqBHILQefd")})
_CONSTANTS = NUMBERS | {bool, np.bool_, str, type(None)}
# Each takes a replay 0.05 to 1 µs. A loop that computes more is better traced with its numbers known.
_MOST_OPERATIONS = 256
_ABOUT_THE_TYPE = ("dtype", "shape", "ndim", "size", "itemsize")


class Operation(NamedTuple):
    """A call on numbers. If `outcome` is no `Varying`, it is a truth value that a replay must find again."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    outcome: Any


class Ledger:
    """What one call does with its varying numbers. They are known by their positions among its leaves."""

    def __init__(self, positions: Iterable[int] = ()) -> None:
        self.wanted = frozenset(positions)
        self.inputs: dict[int, Varying] = {}
        self.operations: list[Operation] = []
        self.pinned: set[int] = set()
        self.compared: set[int] = set()
        self._outcomes: dict[tuple[Any, ...], Any] = {}
        self._error_handling = np.geterr() if self.wanted else None

    def admit(self, position: int, value: Any) -> Any:
        """What the traced function gets for a number among its leaves."""
        if position not in self.wanted:
            return value
        return self.inputs.setdefault(position, Varying(self, f"x{position}", value, frozenset({position})))

    def record(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """The outcome of a call, and the same one for the same call, as in `x[x < -t] = 2 * x[x < -t]`."""
        key = function, *(each._name if type(each) is Varying else (type(each), number_key(each)) for each in operands)
        if key not in self._outcomes:
            self._outcomes[key] = self._call(function, operands)
        return self._outcomes[key]

    def _call(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        sources = frozenset().union(*(each._sources for each in operands if type(each) is Varying))
        try:
            outcome = function(*map(peek, operands))
        except Exception:
            self.pinned |= sources  # a context manager may swallow it
            raise
        # A replay does not enter the function's `with np.errstate(...)`, and would warn.
        is_repeatable = len(self.operations) < _MOST_OPERATIONS and np.geterr() == self._error_handling
        if is_repeatable and type(outcome) in NUMBERS:
            outcome = Varying(self, f"n{len(self.operations)}", outcome, sources)
        elif is_repeatable and type(outcome) in (bool, np.bool_) and not _may_be_identity(function, operands):
            self.compared |= sources
        else:
            self.pinned |= sources
            return outcome
        self.operations.append(Operation(function, operands, outcome))
        return outcome


def _may_be_identity(function: Callable[..., Any], operands: tuple[Any, ...]) -> bool:
    """Containers try `is` before `==`, so `np.nan in (None, np.nan)` holds although the comparison does not."""
    if function is not operator.eq:
        return False
    left, right = operands
    return all(
        issubclass(number_type(each), float | np.floating) and (type(each) is Varying or math.isnan(each))
        for each in (left, right)
    )


class Varying:
    """Stands for a Python or NumPy number. `_name` is its variable in the replay."""

    __slots__ = ("_ledger", "_name", "_sources", "_value")
    __array_priority__ = 1.0  # so that a NumPy scalar leaves `scalar * varying` to us

    def __init__(self, ledger: Ledger, name: str, value: Any, sources: frozenset[int]) -> None:
        self._ledger = ledger
        self._name = name
        self._value = value
        self._sources = sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)  # NumPy goes on to `__array__`
        attribute = getattr(self._value, name)
        if name not in _ABOUT_THE_TYPE:
            pin(self)
        return attribute

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(pin(self), dtype)


def number_key(value: Any) -> Hashable:
    """Equal for numbers of one type that act alike: 0.0 differs from -0.0, and NaN equals itself."""
    key: Hashable = value.hex() if type(value) is float else value.tobytes() if isinstance(value, np.generic) else value
    return key


def number_type(value: Any) -> type:
    """`type(value)`, which sees through a `Varying`."""
    return type(value._value) if type(value) is Varying else type(value)


def peek(value: Any) -> Any:
    """Today's value, for a use whose outcome is the same for every value of the type."""
    return value._value if type(value) is Varying else value


def pin(value: Any) -> Any:
    """Today's value, for any use."""
    if type(value) is Varying:
        value._ledger.pinned |= value._sources
    return peek(value)


def varies(values: tuple[Any, ...]) -> bool:
    """Whether these are all numbers or plain constants, and some of them vary."""
    return Varying in map(type, values) and all(number_type(each) in _CONSTANTS for each in values)


def on_numbers(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that has no effects. If its arguments are numbers that vary, so does its result."""
    if not varies(args):
        return function(*args)
    return next(each for each in args if type(each) is Varying)._ledger.record(function, args)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if varies(operands):
            return self._ledger.record(function, operands)
        if hasattr(type(others[0]), "__array_function__") and not issubclass(type(others[0]), np.ndarray):
            return NotImplemented  # one of our arrays, whose own operator takes a `Varying`
        return function(*map(pin, operands))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(pin(self), *args)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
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

    @property
    def format(self) -> str:
        """How `struct` packs the number into its 8 bytes. That raises for one that the dtype cannot hold."""
        codes = {"b": "?", "f": "-efd", "i": "bhiq", "u": "BHIQ"}[self.dtype.kind]
        return codes[self.dtype.itemsize.bit_length() - 1] + "x" * (8 - self.dtype.itemsize)

    def today(self) -> bytes:
        return struct.pack("=" + self.format, peek(self.number))

    def __bytes__(self) -> bytes:
        pin(self.number)
        return self.today()
