"""What stands for the user's values, other than arrays and numbers, while a region is recorded.

A list, tuple, dict or set that the region makes is a real one, with stand-ins in it. Constants stand for themselves.
"""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fusion._array.fallback import map_leaves
from fusion._array.varying import peek

MISSING: Any = type("Missing", (), {})()

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
# For each of Python's operators: its special method, and that of the right operand.
ARITHMETIC: dict[Any, tuple[str, str]] = {
    **{getattr(operator, f"__{name}__"): (f"__{name}__", f"__r{name}__") for name in _BINARY.split()},
    divmod: ("__divmod__", "__rdivmod__"),
}
COMPARISONS: dict[Any, tuple[str, str]] = {
    getattr(operator, name): (f"__{name}__", f"__{mirrored}__")
    for name, mirrored in {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}.items()
}
IN_PLACE: dict[Any, Any] = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _BINARY.split()
}
# Functions that call one special method of their first argument.
PROTOCOLS: dict[Any, str] = {
    function: f"__{function.__name__}__"
    for function in (
        *(operator.neg, operator.pos, operator.invert, operator.index, operator.contains),
        *(operator.getitem, operator.setitem, operator.delitem),
        *(abs, len, iter, reversed, bool, int, float, complex, round, str, repr, format, hash),
        *(math.floor, math.ceil, math.trunc),
    )
}
# Python insists that their special methods give a value of its own.
_CONVERSIONS = (operator.index, len, bool, int, float, complex, str, repr, format, hash)


class Sort(enum.Enum):
    FIXED = "a module, a class or a library's function: it is checked to be the very same object"
    PLAIN = "an immutable value such as a string: its value is checked only if the work depends on it"
    DATA = "an array or a scalar of a dtype that has no kernels"
    OBJECT = "anything else that existed before: its type is checked, and whatever is read from it"
    LABELLED = "another library's array that has one of NumPy's inside, whose translator decides what it means"
    MADE = "an instance that the region made, whose attributes are stand-ins"


class Caller(Protocol):
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What `function(*args, **kwargs)` would give, where any of them may be a stand-in."""

    def text(self, value: Any) -> str:
        """The replay's expression for a constant."""

    def pin(self, value: Any) -> Any:
        """Today's value of a number or a string, which a replay will check."""


class Ref:
    """`label_` is its variable in the replay. Whatever is done to it is passed to the tracer, which knows whether that
    is free of effects. The odd names keep clear of the user's attributes."""

    __slots__ = ("label_", "sort_", "target_", "tracer_")
    __array_ufunc__ = None

    def __init__(self, tracer: Caller, sort: Sort, label: str, target: Any) -> None:
        for slot, value in zip(Ref.__slots__, (label, sort, target, tracer), strict=True):
            object.__setattr__(self, slot, value)

    label_: str
    sort_: Sort
    target_: Any
    tracer_: Caller

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.tracer_.call(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or (name == "dtype" and isinstance(self.target_, type)):
            raise AttributeError(name)  # compiled code is finding out what this is
        return for_native_code(self.tracer_, self.tracer_.call(getattr, self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self.tracer_.call(setattr, self, name, value)

    def __delattr__(self, name: str) -> None:
        self.tracer_.call(delattr, self, name)


def for_native_code(tracer: Caller, value: Any) -> Any:
    """A type such as `np.float32` is a constant, but code that the interpreter does not see must call it through us."""
    return Ref(tracer, Sort.FIXED, tracer.text(value), value) if type(value) is type else value


def _forwarding(function: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Ref, *others: Any) -> Any:
        outcome = self.tracer_.call(function, *((*others, self) if reflected else (self, *others)))
        return self.tracer_.pin(outcome) if function in _CONVERSIONS else outcome

    return method


for _function, (_name, _reflection) in (ARITHMETIC | COMPARISONS).items():
    setattr(Ref, _name, _forwarding(_function))
    if _function in ARITHMETIC:
        setattr(Ref, _reflection, _forwarding(_function, reflected=True))
for _function in IN_PLACE:
    setattr(Ref, f"__{_function.__name__}__", _forwarding(_function))
for _function, _name in PROTOCOLS.items():
    setattr(Ref, _name, _forwarding(_function))


class Method:
    """A method of an array, a number or a container, which has been looked up and not yet called."""

    __slots__ = ("name", "owner", "tracer")

    def __init__(self, tracer: Caller, owner: Any, name: str) -> None:
        self.tracer, self.owner, self.name = tracer, owner, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.call(self, *args, **kwargs)


class Truth:
    """Python's `bool` of an array without axes. A region can leave it in a variable, but not use it."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


class Super(NamedTuple):
    owner: type
    instance: Any


def is_ref(value: Any, *sorts: Sort) -> bool:
    return type(value) is Ref and value.sort_ in sorts


def actual(value: Any) -> Any:
    """Today's value of a number or a `Ref`, and of tuples, lists and slices of those. Nothing is guarded."""
    kind = type(value)
    if kind is Ref:
        return value.target_
    if kind is slice:
        return slice(actual(value.start), actual(value.stop), actual(value.step))
    return kind(map(actual, value)) if kind in (tuple, list) else peek(value)


def flattened(value: Any) -> list[Any]:
    """All in the value that is not a list, a tuple or a dict."""
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves
