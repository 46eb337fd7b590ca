"""Whether the caller has asked NumPy for floating-point errors. Kernels report none, so NumPy must then do the work."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def _numpys_variable() -> contextvars.ContextVar[Any]:
    """Where NumPy keeps its settings. Reading it takes 0.03 µs, and `np.geterr` 0.7, a third of a small call."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    (variable,) = context
    return variable


_settings = _numpys_variable().get
_is_unasked = contextvars.ContextVar("fusion_unasked", default=False)
_harmless_filters: list[Any] = []  # the last that were seen to be so


def are_asked_for() -> bool:
    """By `np.errstate` or `np.seterr`, or by a filter that makes an error of `RuntimeWarning` in particular."""
    if (settings := _settings(None)) is not None and _differ(settings):
        return True
    return warnings.filters != _harmless_filters and not _is_unasked.get() and _is_filtered()


@contextlib.contextmanager
def unasked() -> Iterator[None]:
    """Within this, no errors count as asked for."""
    token = _is_unasked.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _is_unasked.reset(token)


def asks(settings: Mapping[str, Any]) -> bool:
    """Whether these arguments of `np.errstate` ask for more than NumPy does by default."""
    modes = {kind: settings.get(kind) or settings.get("all") for kind in ("divide", "over", "invalid", "under")}
    return modes["under"] == "warn" or any(mode not in (None, "warn", "ignore") for mode in modes.values())


@functools.lru_cache(maxsize=16)
def _differ(settings: Any) -> bool:
    return asks(np.geterr())


def _is_filtered() -> bool:
    global _harmless_filters
    filters = list(warnings.filters)
    for action, message, category, module, _ in filters:
        if category is RuntimeWarning and action == "error":
            return True
        if issubclass(RuntimeWarning, category) and message is None and module is None:
            break
    _harmless_filters = filters
    return False
