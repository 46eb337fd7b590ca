"""The values that generated Python refers to, so that its text holds only names."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from fusion.core.formulas import expression
from fusion.core.sizes import varies


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    """Functions that differ only in sizes and scalars have the same text."""
    return compile(text, "<fusion replay>", "exec")


class Namespace:
    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {"__builtins__": __builtins__, "__name__": __name__}
        self._names: dict[Any, str] = {}

    def name(self, value: Any) -> str:
        """The name of a value that the function keeps; or an expression for it, if it holds sizes that vary."""
        if varies(value):
            return expression(value, self.name)
        key = (type(value), repr(value)) if type(value) in (int, float, str) and value == value else id(value)
        if key not in self._names:
            self._names[key] = f"k{len(self._names)}"
            self._namespace[self._names[key]] = value
        return self._names[key]

    def name_if_kept(self, value: Any) -> str | None:
        return self._names.get(id(value))

    def names(self, *values: Any) -> list[str]:
        return [self.name(value) for value in values]

    def call(self, function: Any, *args: str) -> str:
        return f"{self.name(function)}({', '.join(args)})"

    def define(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        text = "".join(f"    {line}\n" for line in lines)
        exec(_compiled(f"def replay({parameters}):\n{text}"), self._namespace)
        return self._namespace.pop("replay")  # type: ignore[no-any-return]
