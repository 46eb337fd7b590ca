"""A call that is made only to see the form of its results, and that the user must not notice."""

import contextlib
import threading
import warnings
from typing import Any

from fusion._array.trace import run_under


class _OnThisThread:
    """In the place of a filter's pattern. `warnings.catch_warnings` would act on other threads too."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self._thread


def try_out(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A warning is raised as an error: it may be about made-up data, and if not, it is due on every call."""
    filters: Any = warnings.filters
    entry = "error", _OnThisThread(), Warning, None, 0
    try:
        filters.insert(0, entry)
        return run_under(None, function, *args, **kwargs)
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)
