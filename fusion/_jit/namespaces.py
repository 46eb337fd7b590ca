"""What a function reads from outside itself: globals, builtins, closure cells and defaults."""

import types
from typing import Any

from fusion._jit.obstacles import Cause
from fusion._jit.reader import Reader


class Surroundings:
    """`label` is the replay's variable for the function, or None if the replay may keep its globals."""

    def __init__(self, reader: Reader, function: types.FunctionType, label: str | None) -> None:
        self.reader = reader
        self.function = function
        self._label = label
        self._globals = reader.script.name(function.__globals__) if label is None else None

    @property
    def label(self) -> str:
        return self._label or self.reader.script.name(self.function)

    def global_value(self, name: str) -> Any:
        reader, namespace = self.reader, self.function.__globals__
        if type(namespace) is not dict:
            reader.give_up("the function's globals are no plain dict")
        label = self._globals or f"{self.label}.__globals__"
        if name in namespace:
            return reader.read(f"{label}[{name!r}]", namespace[name])
        builtins = getattr(self.function, "__builtins__")  # noqa: B009  (not every version of the stubs has it)
        if name not in builtins:
            raise NameError(f"name {name!r} is not defined", name=name)
        reader.require(f"{name!r} not in {label}")
        return reader.known(builtins[name])

    def cell_value(self, name: str) -> Any:
        if name in self.reader.rebound:
            self.reader.give_up(f"a closure may read {name}, which has just been set", cause=Cause.ORDER)
        position = self.function.__code__.co_freevars.index(name)
        cells: Any = self.function.__closure__
        return self.reader.read(f"{self.label}.__closure__[{position}].cell_contents", cells[position].cell_contents)

    def default(self, key: int | str) -> Any:
        """That of a keyword-only parameter, or of a positional one counted from the end."""
        holder = "__kwdefaults__" if isinstance(key, str) else "__defaults__"
        try:
            value = getattr(self.function, holder)[key]
        except (LookupError, TypeError):
            raise TypeError(f"{self.function.__qualname__}() is missing an argument") from None
        return self.reader.read(f"{self.label}.{holder}[{key!r}]", value)
