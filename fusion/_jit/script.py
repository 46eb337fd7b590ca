"""The text of a replay: straight-line Python that checks what a region read, and then runs its steps.

Every value, the user's included, is passed in the namespace. The text holds only names that are made up here, and
those of attributes and variables.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fusion._run.namespace import Namespace
from fusion.core.formulas import checks
from fusion.core.ledger import SizeLedger

Replay = Callable[..., Any]
OF_CALL = "args, kwargs, device"  # the parameters of a whole call's replay
_MOST_CHEAP = 100  # lines in a library, which take less time than any call that has so many
_VARIABLE = re.compile(r"\bv\d+\b")


class Verdict(NamedTuple):
    """What a replay returns instead of a result. It has then changed nothing that the caller can see."""

    name: str
    detail: Any = None


MISS = Verdict("a guard does not hold")
AS_WRITTEN = Verdict("the statements run as they were written")
UNSTEADY = "a call on the host gave another form"  # the detail is its position


class Script(Namespace):
    """`lines` may fail in any way, which counts as a miss. So nothing in them may have an effect."""

    def __init__(self, parameters: str) -> None:
        super().__init__()
        self.parameters = parameters
        self.lines: list[str] = []
        self.on_failure = MISS  # of the conditions that are added next
        self.ledger = SizeLedger()  # its variables are set by `lines`, and its conditions are checked after them
        self.dear: set[str] = set()  # variables that take microseconds to set
        self.hints: list[str] = []  # cheap conditions that roughly do the work of the guards on those
        self._dear_lines: set[str] = set()
        self._is_abridged = False
        self._variables = 0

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

    def make_dear(self, start: int) -> None:
        """The lines from this one on are a library's, and are dear if they are many."""
        self._dear_lines.update(self.lines[start:])

    def abridge(self) -> None:
        """Drop the dear guards, for a replay that only says to run as written. That is right whatever they found."""
        if not self.dear and len(self._dear_lines) <= _MOST_CHEAP:
            return
        for name, size in self.ledger.variables.items():
            low, high = self.names(abs(size.today) // 2, 2 * abs(size.today) + 1)
            self.hints.append(f"{low} <= abs({name}) <= {high}")
        for hint in self.hints:
            self.require(hint)
        lines, self.lines, self._is_abridged = self.lines, [], True
        for line in lines:
            if line not in self._dear_lines and self.dear.isdisjoint(_VARIABLE.findall(line)):
                self.lines.append(line)
            elif assigned := _VARIABLE.match(line):
                self.dear.add(assigned[0])

    def guarded(self, lines: list[str], verdict: Any) -> list[str]:
        """Those lines, with `verdict` in the place of any error. The user's own code then raises it where it should."""
        return [
            "try:",
            *(f"    {line}" for line in lines or ["pass"]),
            f"except Exception: return {self.name(verdict)}",
        ]

    def function(self, body: list[str]) -> Replay:
        conditions = [] if self._is_abridged else checks(self.ledger, self.name(MISS))
        return self.define(self.parameters, [*self.guarded([*self.lines, *conditions], MISS), *body])
