"""A function that gained nothing from being split rests: for a while, calls of about those sizes run undecorated.

A wrong guess costs speed, and nothing else.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fusion._jit.script import OF_CALL, Replay, Script
from fusion.core.libraries import labelling_library, rough_size

_FIRST_CALLS, _MOST_CALLS = 8, 4096  # each rest is twice as long as the last
_MOST_KEYS = 4096
_MOST_PARTS, _MOST_SIZES = 64, 4  # of one object: the parts that are looked at, and the arrays that are compared


class Rests:
    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[Replay, int]] = {}  # with the length of the next rest

    def begin(
        self, key: Hashable, args: Any, kwargs: dict[str, Any], finish: Callable[[Script], Replay]
    ) -> tuple[Replay | None, Replay]:
        """The replay of the last rest, and that of the new one, which `finish` makes from its guards."""
        script = Script(OF_CALL)
        script.require(f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}")
        labels = [f"args[{n}]" for n in range(len(args))] + [f"kwargs[{name!r}]" for name in kwargs]
        for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
            script.require(*_no_larger(script, label, value))
        last, calls = self._last.pop(key, (None, _FIRST_CALLS))
        script.require(f"next({script.name(itertools.repeat(True, calls))})")
        if len(self._last) > _MOST_KEYS:
            self._last.clear()
        replay = finish(script)
        self._last[key] = replay, min(2 * calls, _MOST_CALLS)
        return last, replay


def _no_larger(script: Script, label: str, value: Any) -> list[str]:
    """Conditions under which an argument probably makes no more work than this one."""
    if type(value) is int:
        return [f"abs({label}) <= {script.name(2 * abs(value) + 1)}"]
    if isinstance(value, np.ndarray):
        return [f"{label}.size <= {script.name(2 * value.size)}"]
    conditions = [f"type({label}) is {script.name(type(value))}"]
    if labelling_library(type(value)) is not None:
        return [*conditions, f"{script.call(rough_size, label)} <= {script.name(2 * rough_size(value))}"]
    arrays = [(text, x) for text, x in _parts(label, value) if isinstance(x, np.ndarray) or labelling_library(type(x))]
    for text, part in arrays[:_MOST_SIZES]:
        conditions += _no_larger(script, text, part)
    return conditions


def _parts(label: str, value: Any) -> list[tuple[str, Any]]:
    """Some of what the value holds, each with its expression."""
    if type(value) in (list, tuple):
        return [(f"{label}[0]", first) for first in value[:1]]
    if type(value) is not dict:
        label, value = f"{label}.__dict__", getattr(value, "__dict__", {})
    items = list(itertools.islice(value.items(), _MOST_PARTS))
    return [(f"{label}[{key!r}]", part) for key, part in items if type(key) is str]
