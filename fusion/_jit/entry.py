"""The head of a replay: generated Python that checks the arguments, and names their leaves `x0`, `x1`, ...

The text holds only names that are made up here; every value, the user's included, is passed in the namespace.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.trace import active
from fusion._array.varying import NUMBERS, number_key
from fusion._devices import default_name
from fusion._jit.signature import ALIGNED_AND_WRITEABLE, Container, container_of, flatten, number_keys

# What a replay returns instead of a result, before it has done anything.
STALE: Any = object()  # the arguments or a guarded value differ
LIVE: Any = object()  # this call must run live, as when arguments that are written overlap

_MOST_SPELLED_OUT = 64  # items of one container

Replay = Callable[[tuple[Any, ...], dict[str, Any], Any], Any]


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    """Replays that differ only in sizes and scalars have the same text."""
    return compile(text, "<fusion replay>", "exec")


class Entry:
    """The checks say what equal keys from `flatten` would, spelled out for the usual arguments: 0.15 µs an array.

    `leaves` are those that the trace saw. Of the numbers at the positions `varying`, only the type is checked.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: Any,
        leaves: Sequence[Any],
        varying: Collection[int],
    ) -> None:
        self.lines: list[str] = []
        self.named = 0  # leaves
        self._leaves = leaves
        self._varying = varying
        self._namespace: dict[str, Any] = {"__builtins__": {}, "__name__": __name__}
        self._names: dict[int, str] = {}
        self.require(f"{self.call(len, 'args')} == {len(args)} and {self.call(active.get)} is None")
        self.require(f"device == {self.name(device)}")
        if device is None:
            self.require(f"{self.call(default_name)} == {self.name(default_name())}")
        if args:
            self.lines.append("".join(f"a{n}, " for n in range(len(args))) + "= args")
        for n, arg in enumerate(args):
            self._require_value(f"a{n}", arg)
        if kwargs:
            self._require_value("kwargs", kwargs)
        else:
            self.require("not kwargs")

    def name(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"k{len(self._names)}"
            self._namespace[self._names[id(value)]] = value
        return self._names[id(value)]

    def names(self, *values: Any) -> list[str]:
        return [self.name(value) for value in values]

    def call(self, function: Any, *args: str) -> str:
        return f"{self.name(function)}({', '.join(args)})"

    def assign(self, name: str, text: str) -> str:
        self.lines.append(f"{name} = {text}")
        return name

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return {self.name(STALE)}")

    def require_like(self, text: str, value: Any, form: Any, leaves: int) -> None:
        """Check that the expression has the form and the numbers of `value`, and name its leaves."""
        kind, leaf = type(value), f"x{self.named}"
        container = container_of(kind)
        if kind is np.ndarray:
            self._require_ndarray(self.assign(leaf, text), *form)
        elif kind is Array:
            self._require_array(self.assign(leaf, text), value)
        elif kind in NUMBERS:
            self._require_number(self.assign(leaf, text), self._leaves[self.named])
        elif container is not None and leaves and len(form) <= _MOST_SPELLED_OUT and container.labels(value) == form[1]:
            self._require_container(self.assign(leaf, text), value, container)
            return
        elif leaves or kind is set:
            self._require_flattened(text, form, leaves)
        else:
            self.require(f"({text} is {self.name(value)} or {self.call(flatten, text, '[]')} == {self.name(form)})")
        self.named += leaves

    def _require_number(self, x: str, like: Any) -> None:
        kind = type(like)
        has_type = f"{self.call(type, x)} is {self.name(kind)}"
        if self.named in self._varying:
            self.require(has_type)
        elif kind is int or (like != 0 and not math.isnan(like)):  # where `==` is exact
            self.require(f"({x} is {self.name(like)} or {has_type} and {x} == {self.name(like)})")
        else:
            self.require(has_type, f"{self.call(number_key, x)} == {self.name(number_key(like))}")

    def _require_flattened(self, text: str, form: Any, count: int) -> None:
        leaves = list(self._leaves[self.named : self.named + count])
        varying = frozenset(n for n in range(count) if self.named + n in self._varying)
        self.assign("found", "[]")
        self.require(f"{self.call(flatten, text, 'found')} == {self.name(form)}")
        if keys := number_keys(leaves, varying):
            self.require(f"{self.call(number_keys, 'found', self.name(varying))} == {self.name(keys)}")
        for n, leaf in enumerate(leaves):
            if type(leaf) not in NUMBERS or n in varying:
                self.assign(f"x{self.named + n}", f"found[{n}]")

    def _require_value(self, text: str, value: Any) -> None:
        leaves: list[Any] = []
        self.require_like(text, value, flatten(value, leaves), len(leaves))

    def _require_container(self, x: str, like: Any, container: Container) -> None:
        self.named += 1
        labels = self.name(container.labels(like))
        self.require(
            f"{self.call(type, x)} is {self.name(type(like))}",
            f"((labels := {self.call(container.labels, x)}) is {labels} or labels == {labels})",
        )
        items = {f"{x}_{n}": item for n, item in enumerate(container.items(like))}
        if isinstance(like, tuple | list):
            contents = x
        elif isinstance(like, dict):
            contents = f"{x}.values()"
        else:
            contents = self.call(container.items, x)
        if items:
            self.assign("".join(f"{name}, " for name in items), contents)
        for name, item in items.items():
            self._require_value(name, item)

    def _require_ndarray(self, x: str, shape: Any, strides: Any, dtype: Any, flags: int) -> None:
        self.require(
            f"{self.call(type, x)} is {self.name(np.ndarray)}",
            f"{x}.shape == {self.name(shape)}",
            f"{x}.strides == {self.name(strides)}",
            f"({x}.dtype is {self.name(dtype)} or {x}.dtype == {self.name(dtype)})",
            f"{x}.flags.num & {ALIGNED_AND_WRITEABLE} == {flags}",
        )

    def _require_array(self, x: str, like: Array) -> None:
        node = like._storage.node
        self.require(
            f"{self.call(type, x)} is {self.name(Array)}",
            f"(node := {x}._storage.node).op == 'buffer'",
            f"{x}._layout == {self.name(like._layout)}",
            f"node.size == {self.name(node.size)}",
            f"(node.dtype is {self.name(node.dtype)} or node.dtype == {self.name(node.dtype)})",
            f"node.attribute.backend is {self.name(node.attribute.backend)}",
            f"{x}._storage.placement == {self.name(like._storage.placement)}",
            f"{x}._role is {self.name(Role.ARRAY)}",
            f"{x}._writeable is {like._writeable}",
            f"{x}._is_scalar is {like._is_scalar}",
        )

    def function(self) -> Replay:
        body = "".join(f"    {line}\n" for line in self.lines)
        exec(_compiled(f"def replay(args, kwargs, device):\n{body}"), self._namespace)
        return self._namespace.pop("replay")  # type: ignore[no-any-return]
