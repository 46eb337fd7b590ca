"""What ends a region, and what a site has learnt about that from its earlier recordings."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from fusion._array.trace import Fallback
from fusion._jit.prospects import Prospect
from fusion.core.errors import UnsupportedError

_FORESEEN = "fusion_foreseen"


class Cause(enum.Enum):
    PYTHON = "the statement does what only Python can"
    ORDER = "the statement can begin a region, but cannot follow what came before it in this one"
    ERROR = "the statement raised"


class Obstacle(NamedTuple):
    fallback: Fallback
    cause: Cause
    error: Exception | None = None
    prospect: Prospect | None = None  # at a site, if the piece may call a library's function on large arrays

    @property
    def lasting(self) -> "Obstacle":
        """Without the error, whose traceback holds the call's arguments."""
        return self._replace(error=None)


def refusal(fallback: Fallback) -> UnsupportedError:
    """What `strict` makes of a fallback."""
    return UnsupportedError(f"{fallback}. With strict=False this part runs in NumPy.")


class NotRecordable(BaseException):
    """Ends an attempt to record. Not an `Exception`, so that no handler on the way takes it for an error."""


def foreseen(error: Exception, is_certain: bool = True) -> Exception:
    """Marks an error that the guards so far make certain. A library's handler may then catch it in a region."""
    vars(error)[_FORESEEN] = is_certain
    return error


def is_foreseen(error: Exception) -> bool:
    return bool(vars(error).get(_FORESEEN))


@dataclass(slots=True)
class Experience:
    """`seen` has the values that were pinned at each position. `barred` are the positions of calls on the host whose
    results have turned out to vary in form, and of assumptions that have failed. `truths` is what was assumed at each.

    `sizes` has, for each place where one was read, its value if that never changed, and a hash of all its values.
    A site `is_rigid` once some work has been unable to take sizes that vary.
    """

    seen: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    barred: set[Hashable] = field(default_factory=set)
    truths: dict[Hashable, bool] = field(default_factory=dict)
    sizes: dict[Hashable, tuple[int | None, int]] = field(default_factory=dict)
    is_rigid: bool = False
