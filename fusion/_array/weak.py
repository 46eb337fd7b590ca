"""Weak references whose death runs no Python.

Python cannot raise from code that runs as an object dies, so a Ctrl-C that arrives there is dropped. The containers
of `weakref` have such code, as do `weakref.finalize` and `__del__`.
"""

import functools
import weakref
from typing import Generic, TypeVar

Value = TypeVar("Value")


class WeakValues(Generic[Value]):
    """Objects by number, each for as long as it lives. No two living objects may have the same number."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Value]] = {}

    def __len__(self) -> int:
        return len(self._references)

    def __setitem__(self, key: int, value: Value) -> None:
        if self.get(key) is not value:
            # The callback is compiled code throughout. It is given the reference, which `pop` takes as its default.
            self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: int) -> Value | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def items(self) -> list[tuple[int, Value]]:
        return [(key, value) for key, each in self._references.copy().items() if (value := each()) is not None]

    def values(self) -> list[Value]:
        return [value for _, value in self.items()]

    def discard(self, key: int) -> None:
        self._references.pop(key, None)

    def clear(self) -> None:
        self._references.clear()
