"""Finds what a live call can reach: other ways to its arguments, and stand-ins that it has left behind."""

import collections
import contextlib
import gc
import itertools
import logging
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._jit.bytecode import facts
from fusion._jit.namespaces import MISSING, cell_value, is_library, package_of, real_globals
from fusion._jit.signature import CONTAINERS, IMMUTABLE

_NUMBERS_AND_TEXT = frozenset({*IMMUTABLE, float, complex, *np.sctypeDict.values()})
_DEAD_ENDS = (Array, np.ndarray, np.dtype, np.ufunc, types.CodeType, types.FrameType, logging.Logger)
# Python calls these methods although no code names them.
_IMPLICIT = ("__init__", "__call__", "__enter__", "__exit__", "__iter__", "__next__", "__getitem__", "__setitem__")


class Effort(NamedTuple):
    objects: int  # in all
    items: int  # of one container, from its end, where the new ones are


QUICK = Effort(objects=2_000, items=256)
THOROUGH = Effort(objects=100_000, items=100_000)


class Search:
    """Yields each object that can be reached from the roots, the nearest first.

    Of modules and classes it follows the attributes that the functions it has met name, and of libraries none.
    """

    def __init__(self, roots: Iterable[Any], own_package: str, effort: Effort) -> None:
        self._queue = collections.deque(roots)
        self._own_package = own_package
        self._effort = effort
        self._names = set(_IMPLICIT)
        self._namespaces: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        seen: dict[int, Any] = {}  # holds the objects, so that no id is used again
        while self._queue and len(seen) < self._effort.objects:
            value = self._queue.popleft()
            kind = type(value)
            if kind in _NUMBERS_AND_TEXT or id(value) in seen:
                continue
            if issubclass(kind, type | ModuleType) and is_library(value, self._own_package):
                continue
            if issubclass(kind, Array | np.ndarray):
                yield value  # not kept, so that a stand-in dies once it is replaced
                continue
            seen[id(value)] = value
            yield value
            self._queue.extend(self._held_by(value))

    def _held_by(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (list, tuple, dict):
            items = reversed(value.values() if kind is dict else value)
            return list(itertools.islice(items, self._effort.items))
        if kind is FunctionType:
            return self._held_by_function(value)
        if issubclass(kind, type | ModuleType):
            self._namespaces.append(vars(value))
            return [*_named(vars(value), self._names), *(value.__bases__ if issubclass(kind, type) else ())]
        if hasattr(kind, "_traceable"):
            return [value._traceable]
        if _is_dead_end(kind):
            return []
        return gc.get_referents(value)[: -self._effort.items - 1 : -1]

    def _held_by_function(self, function: FunctionType) -> list[Any]:
        held = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, vars(function) or None]
        if is_library(function, self._own_package):
            return held
        known = facts(function.__code__)
        new_names = known.names - self._names
        self._names |= new_names
        for namespace in self._namespaces:
            held += _named(namespace, new_names)
        return held + _named(real_globals(function), known.global_names)


def _is_dead_end(kind: type) -> bool:
    """Our own objects are not looked into, but for those that the user sees as holders of arrays."""
    return issubclass(kind, _DEAD_ENDS) or (package_of(kind) == "fusion" and kind not in CONTAINERS)


def _named(namespace: Any, names: Iterable[str]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


class Replacer:
    """Puts `substitute(item)` in the place of each item of an object, until it is `done`."""

    def __init__(self, substitute: Callable[[Any], Any], effort: Effort, done: Callable[[], bool]) -> None:
        self._substitute = substitute
        self._effort = effort
        self._done = done

    def replace_in(self, holder: Any) -> None:
        kind = type(holder)
        if issubclass(kind, list | collections.deque):
            base: Any = list if issubclass(kind, list) else collections.deque  # a subclass's methods are not run
            with contextlib.suppress(IndexError):  # another thread has shortened it
                self._replace(holder, reversed(range(base.__len__(holder))), base.__getitem__, base.__setitem__)
        elif issubclass(kind, dict):
            keys = list(itertools.islice(reversed(dict.keys(holder)), self._effort.items))
            self._replace(holder, keys, dict.get, dict.__setitem__)
        elif kind is CellType:
            self._replace(holder, ["cell_contents"], lambda cell, _: cell_value(cell), setattr)
        elif kind is FunctionType:
            self._replace(real_globals(holder), facts(holder.__code__).global_names, dict.get, dict.__setitem__)
        elif issubclass(kind, type):
            self._replace(holder, list(vars(holder)), lambda owner, name: vars(owner).get(name), type.__setattr__)
        elif not _is_dead_end(kind):
            self._replace_attributes(holder)

    def _replace_attributes(self, holder: Any) -> None:
        kind = type(holder)
        for base in kind.__mro__:
            if "__slots__" in vars(base):
                slots = [each for each in vars(base).values() if type(each) is types.MemberDescriptorType]
                self._replace(holder, slots, _slot_value, lambda owner, slot, new: slot.__set__(owner, new))
        if kind.__dictoffset__:
            with contextlib.suppress(AttributeError):  # some compiled classes hide theirs
                self.replace_in(object.__getattribute__(holder, "__dict__"))

    def _replace(self, holder: Any, keys: Iterable[Any], get: Callable[..., Any], put: Callable[..., Any]) -> None:
        for key in itertools.islice(keys, self._effort.items):
            if self._done():
                return
            old = get(holder, key)
            new = self._replaced(old)
            if new is not old and get(holder, key) is old:  # another thread may be emptying a queue
                put(holder, key, new)
            del old  # so that `done` sees it go

    def _replaced(self, value: Any) -> Any:
        """A tuple cannot be changed, so it is made anew."""
        if type(value) in _NUMBERS_AND_TEXT:
            return value
        new = self._substitute(value)
        if new is not value or not issubclass(type(value), tuple):
            return new
        items = [self._replaced(item) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple.__new__(type(value), items)


def _slot_value(owner: Any, slot: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING
