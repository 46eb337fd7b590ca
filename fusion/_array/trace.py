"""What operators ask of the region that is being recorded, if there is one."""

import linecache
import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, Protocol, TypeVar

from fusion._run.devices import Placement
from fusion.core.graph import Node

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Fallback:
    """Why something did not become a kernel, the user's line that asked for it, and what could be changed."""

    reason: str
    filename: str
    line_number: int
    advice: str = ""

    @property
    def line(self) -> str:
        return linecache.getline(self.filename, self.line_number).strip()

    def __str__(self) -> str:
        return f"{self.reason}, at {self.filename}:{self.line_number}" + (f": {self.line}" if self.line else "")

    def __contains__(self, text: str) -> bool:
        return text in str(self)


class Unfused(Exception):
    """Raised by an operator, with the reason, for arguments that only NumPy can handle."""


class Misjudged(Exception):
    """The error of a guard that checks a guess. The region is then recorded again, without that guess."""


class Recorder(Protocol):
    """Under a recorder nothing runs: arrays are stand-ins, and their work is kept for a replay."""

    @property
    def recording(self) -> Any:
        """The `Recording` of its arrays."""

    @property
    def placement(self) -> Placement: ...

    @property
    def relaxed(self) -> bool:
        """Whether `fastmath` is on."""

    @property
    def position(self) -> Hashable:
        """The same for each round of a loop."""

    def operate(self, implementation: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a call of one of NumPy's functions: by our implementation if there is one that takes the arguments."""

    def count(self, size: int) -> None:
        """Take note of an array that NumPy would have made."""

    def guess(self, guard: Node, reason: str) -> None:
        """Take note of a guard that raises `Misjudged`. If it has done so here before, give up for this reason."""

    def give_up(self, reason: str, advice: str = "") -> NoReturn:
        """End the region before the statement that is being recorded."""


active: ContextVar[Recorder | None] = ContextVar("fusion_recorder", default=None)


def run_under(recorder: Recorder | None, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call the function with `recorder` as the active one.

    Ctrl-C can arrive after any call returns. A token, or a context manager's `__enter__`, would then be lost with
    the recorder still active.
    """
    outer = active.get()
    try:
        active.set(recorder)
        return function(*args, **kwargs)
    finally:
        active.set(outer)


def leave_region(reason: str) -> None:
    """For what cannot be recorded, but can be done to an `Array` that is no stand-in."""
    if (recorder := active.get()) is not None:
        recorder.give_up(reason)


def user_frame() -> FrameType:
    """The innermost frame that is neither ours nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and str(dict.get(frame.f_globals, "__name__")).split(".")[0] in ("fusion", "numpy"):
        frame = frame.f_back
    return frame
