"""Keeps Python's collector of cycles out of work that makes many lasting objects."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def uncollected(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call the function with the collector paused. It took a sixth of the time of recording and planning a model."""
    if not gc.isenabled():
        return function(*args, **kwargs)
    try:
        gc.disable()
        return function(*args, **kwargs)
    finally:
        gc.enable()
