"""Takes our frames out of the traceback of an error in the user's call, so that it ends at the user's line."""

import functools
import os
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from fusion.core.errors import FusionError

Function = TypeVar("Function", bound=Callable[..., Any])

# Any other error that we raise is a fault of ours, and keeps its frames.
USER_ERRORS = (ValueError, TypeError, IndexError, OverflowError, FusionError)


def is_users(error: Exception) -> bool:
    """Whether the error is of a kind that bad input causes, or was raised by code that is not ours."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, USER_ERRORS) or not str(dict.get(frame.f_globals, "__name__")).startswith("fusion.")


def trim(error: BaseException) -> None:
    """Follow it by a bare `raise`, which adds no frame. `FUSION_TRACEBACK=full` turns it off."""
    if os.environ.get("FUSION_TRACEBACK") == "full":
        return
    kept, is_ours = [], False
    entry = error.__traceback__
    while entry is not None:
        module = str(dict.get(entry.tb_frame.f_globals, "__name__"))
        is_ours = module.startswith("fusion.") or (is_ours and module.startswith("numpy."))  # called by us
        if not is_ours:
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = entry


def trimming(function: Function) -> Function:
    """For a function that the user's code calls."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except USER_ERRORS as error:
            trim(error)
            raise

    return cast(Function, wrapper)
