"""The state of the `jit` call in progress, and where in the user's code it stands."""

import functools
import linecache
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from fusion._array.weak import WeakValues
from fusion._devices import Placement
from fusion._plan.dispatch import Work
from fusion.core.errors import UnsupportedError

if TYPE_CHECKING:
    from fusion._array.recording import Recording
    from fusion._array.storage import Storage

Result = TypeVar("Result")

# A loop over single elements is far faster in NumPy than as thousands of recorded operations. A time step that sets
# its boundaries is no such loop.
_FREE_ACCESSES, _ELEMENTS_PER_ACCESS = 256, 1024


@dataclass(frozen=True, slots=True)
class Fallback:
    """Why something did not become a kernel, and the user's line that asked for it."""

    reason: str
    filename: str
    line_number: int

    @property
    def line(self) -> str:
        return linecache.getline(self.filename, self.line_number).strip()

    def __str__(self) -> str:
        return f"{self.reason}, at {self.filename}:{self.line_number}" + (f": {self.line}" if self.line else "")

    def __contains__(self, text: str) -> bool:
        return text in str(self)


def refusal(fallback: Fallback) -> UnsupportedError:
    """What `strict` makes of a fallback."""
    return UnsupportedError(f"{fallback}. With strict=False this part runs in NumPy.")


class NotReplayable(BaseException):
    """Ends an attempt to record a call once and for all. Not an `Exception`, so that the user's handlers pass it on."""


class Unfused(Exception):
    """Raised by an operator, with the reason, for arguments that only NumPy can handle."""


@dataclass(eq=False, slots=True)
class Trace:
    """`symbolic` calls only record, for replay. `dry` calls are being explained: NumPy stands in for the kernels."""

    recording: "Recording"
    placement: Placement
    relaxed: bool = False
    strict: bool = False
    symbolic: bool = False
    dry: bool = False
    catches_errors: bool = False
    loops: bool = False  # some function of the call has a loop
    element_accesses: int = 0
    arrays: int = 0  # that were given or made
    elements: int = 0  # of all those
    in_operation: bool = False
    borrowed: list["Storage"] = field(default_factory=list)  # untraced arrays that the operation reads in place
    obstacle: Fallback | None = None  # why the call cannot be replayed
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    work: list[Work] = field(default_factory=list)  # kept for symbolic and dry calls
    stand_ins: WeakValues[Any] = field(default_factory=WeakValues)
    adapt: Any = None  # gives the function to run in place of a nested jitted one

    @property
    def visits_elements(self) -> bool:
        """Whether reading and writing single elements outweighs the work on arrays."""
        return self.element_accesses > _FREE_ACCESSES + self.elements // _ELEMENTS_PER_ACCESS

    def count(self, size: int) -> None:
        """Take note of an array."""
        self.elements += size
        self.arrays += 1

    def give_up(self, reason: str | Fallback) -> NoReturn:
        self.obstacle = self.obstacle or located(reason)
        raise NotReplayable

    def note_fallback(self, fallback: Fallback) -> None:
        if self.symbolic:
            self.give_up(fallback.reason)
        if self.strict:
            raise refusal(fallback)
        self.fallbacks[fallback] = None


active: ContextVar[Trace | None] = ContextVar("fusion_trace", default=None)


def run_under(trace: Trace | None, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call the function with `trace` as the active one.

    Ctrl-C can arrive after any call returns. A token, or a context manager's `__enter__`, would then be lost with
    the trace still active.
    """
    outer = active.get()
    try:
        active.set(trace)
        return function(*args, **kwargs)
    finally:
        active.set(outer)


@functools.lru_cache(maxsize=1024)
def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("fusion", "numpy")


def user_frame() -> FrameType:
    """The innermost frame that is neither ours nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_ours(dict.get(frame.f_globals, "__name__") or ""):
        frame = frame.f_back
    return frame


def here(reason: str) -> Fallback:
    frame = user_frame()
    return Fallback(reason, os.fspath(frame.f_code.co_filename), frame.f_lineno)


def located(reason: str | Fallback) -> Fallback:
    return here(reason) if isinstance(reason, str) else reason
