"""The text of a replay: straight-line Python that checks what a region read, and then runs its steps.

Every value, the user's included, is passed in the namespace. The text holds only names that are made up here, and
those of attributes and variables.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

Replay = Callable[..., Any]
OF_CALL = "args, kwargs, device"  # the parameters of a whole call's replay


class Verdict(NamedTuple):
    """What a replay returns instead of a result. It has then changed nothing that the caller can see."""

    name: str
    detail: Any = None


MISS = Verdict("a guard does not hold")
AS_WRITTEN = Verdict("the statements run as they were written")
UNSTEADY = "a call on the host gave another form"  # the detail is its position


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    """Replays that differ only in sizes and scalars have the same text."""
    return compile(text, "<fusion replay>", "exec")


class Script:
    """`lines` may fail in any way, which counts as a miss. So nothing in them may have an effect."""

    def __init__(self, parameters: str) -> None:
        self.parameters = parameters
        self.lines: list[str] = []
        self.on_failure = MISS  # of the conditions that are added next
        self._namespace: dict[str, Any] = {"__builtins__": __builtins__, "__name__": __name__}
        self._names: dict[Any, str] = {}
        self._variables = 0

    def name(self, value: Any) -> str:
        """The name of a value that the replay keeps."""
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

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def assign(self, text: str) -> str:
        """A variable that holds the value of the expression."""
        if text.isidentifier():
            return text
        name = self.variable()
        self.lines.append(f"{name} = {text}")
        return name

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return {self.name(self.on_failure)}")

    def guarded(self, lines: list[str], verdict: Any) -> list[str]:
        """Those lines, with `verdict` in the place of any error. The user's own code then raises it where it should."""
        return [
            "try:",
            *(f"    {line}" for line in lines or ["pass"]),
            f"except Exception: return {self.name(verdict)}",
        ]

    def function(self, body: list[str]) -> Replay:
        text = "".join(f"    {line}\n" for line in (*self.guarded(self.lines, MISS), *body))
        exec(_compiled(f"def replay({self.parameters}):\n{text}"), self._namespace)
        return self._namespace.pop("replay")  # type: ignore[no-any-return]
