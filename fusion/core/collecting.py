"""Keeps Python's collector of cycles out of work that makes many lasting objects."""

import gc
import os
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

# Python 3.12 freezes a few hundred objects of its own. A program that froze its objects has many more.
_FROZEN_BY_PYTHON = 1000

_is_paused = False


def uncollected(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call the function with the collector paused. It took a sixth of the time of recording and planning a model."""
    global _is_paused
    if not gc.isenabled():
        return function(*args, **kwargs)
    try:
        _is_paused = True
        gc.disable()
        return function(*args, **kwargs)
    finally:
        gc.enable()
        _is_paused = False


def make_old() -> None:
    """Move all objects to the oldest generation without looking at them, after the import of a large library.

    The collector would otherwise take them through each generation: 50 ms for Numba, and 200 ms beside SciPy.
    """
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()


def _resume() -> None:
    """A forked child lacks the thread that would."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
