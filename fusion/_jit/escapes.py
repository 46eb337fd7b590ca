"""Finds arrays in the user's objects: those that alias an argument, and stand-ins that a call has left behind."""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._jit.bytecode import facts
from fusion._jit.namespaces import cell_value, real_globals
from fusion._jit.signature import IMMUTABLE

_DEEPEST = 6
_OPAQUE = (*IMMUTABLE, float, np.generic, types.ModuleType, types.BuiltinFunctionType)


class Walk:
    """Replaces each array that can be reached by `visit(array)`, in place where the holder allows.

    It looks at no more than `budget` objects, and at the end of a list first, where new items are.
    """

    def __init__(self, visit: Callable[[Any], Any], budget: int, done: Callable[[], bool] = lambda: False) -> None:
        self.visit = visit
        self.budget = budget
        self.done = done
        self.seen: set[int] = set()

    def __call__(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if issubclass(kind, Array | np.ndarray):
            return self.visit(value)
        if issubclass(kind, _OPAQUE) or depth > _DEEPEST or self.budget <= 0:
            return value
        self.budget -= 1
        if issubclass(kind, tuple):
            items = [self(item, depth + 1) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else tuple.__new__(kind, items)
        if id(value) not in self.seen:
            self.seen.add(id(value))
            self.look_inside(value, depth + 1)
        return value

    def look_inside(self, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, list | collections.deque):
            self.replace(value.__getitem__, value.__setitem__, reversed(range(len(value))), depth)
        elif issubclass(kind, dict):
            self.replace(
                lambda key: dict.get(value, key),
                lambda *pair: dict.__setitem__(value, *pair),
                list(dict.keys(value))[::-1],
                depth,
            )
        elif kind is types.FunctionType:
            self.replace(
                cell_value, lambda cell, new: setattr(cell, "cell_contents", new), value.__closure__ or (), depth
            )
            namespace = real_globals(value)
            self.replace(namespace.get, namespace.__setitem__, facts(value.__code__).names, depth)
            self([value.__defaults__, vars(value)], depth)
        elif kind is types.MethodType:
            self([value.__self__, value.__func__], depth - 1)
        elif issubclass(kind, type):
            self.replace(
                vars(value).get,
                lambda *pair: setattr(value, *pair),
                [n for n, v in vars(value).items() if not callable(v) and n[:2] != "__"],
                depth,
            )
        else:
            slots = [
                each
                for base in kind.__mro__[:-1]
                for each in vars(base).values()
                if type(each) is types.MemberDescriptorType
            ]
            self.replace(
                lambda slot: _slot_value(slot, value), lambda slot, new: slot.__set__(value, new), slots, depth
            )
            if kind.__dictoffset__:
                self(object.__getattribute__(value, "__dict__"), depth - 1)

    def replace(
        self, get: Callable[[Any], Any], put: Callable[[Any, Any], Any], keys: Iterable[Any], depth: int
    ) -> None:
        for key in keys:
            if self.budget <= 0 or self.done():
                return
            self.budget -= 1
            old = get(key)
            if (new := self(old, depth)) is not old:
                put(key, new)
            del old  # so that `done` sees it go


def _slot_value(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return None
