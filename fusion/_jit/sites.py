"""A place where a region may begin, with the replays that have been recorded there."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._jit.obstacles import Experience
from fusion._jit.script import MISS, UNSTEADY, Replay, Verdict
from fusion.core.libraries import labelling_library, rough_size
from fusion.core.sizes import today

_MOST_KEYS = 256
_MOST_PER_KEY = 32  # which differ in what the key does not show, such as globals and branches
_GENERAL = "the key of the variants that are general"
_MOST_BYTES = 32 << 20  # of constants
# After this many recordings, another is made only if it pays at once, or the calls that missed have forgone
# `_PATIENCE` times its cost. So a site whose guards keep missing runs nearly as fast as it would undecorated.
_FREE_RECORDINGS, _PATIENCE = 16, 16
_IN_LIBRARY = 3  # what a recording counts for that has looked into a library, and so is far longer


class Variant(NamedTuple):
    """`otherwise` is what the site does for a miss that it does not record. `gain` is for one replay.

    One that `is_general` has sizes that vary, and so is tried under other keys too.
    """

    replay: Replay
    otherwise: Any
    cost: float
    gain: float
    constant_bytes: int = 0
    is_general: bool = False
    guards: int = 0


def _missing(*arguments: Any) -> Verdict:
    return MISS


class Site:
    """A replay checks for itself that it applies, so threads that overwrite each other's only cost a record."""

    __slots__ = ("_forgone", "_last", "_recordings", "_size", "_variants", "experience", "recent", "variables")

    def __init__(self) -> None:
        self.recent: Replay = _missing
        self.experience = Experience()
        self.variables: tuple[str, ...] = ()  # whose shapes make the key
        self._variants: dict[Hashable, tuple[Variant, ...]] = {}
        self._forgone: dict[Hashable, float] = {}
        self._last: Variant | None = None
        self._recordings = self._size = 0

    def find(self, verdict: Verdict, key: Hashable, *arguments: Any) -> Any:
        """What the first replay that applies gives, once the `recent` one has given `verdict`."""
        tried = self.recent
        self.learn(verdict, tried)
        for replay, *_ in (*self._variants.get(key, ()), *self._variants.get(_GENERAL, ())):
            if replay is not tried:
                outcome = replay(*arguments)
                if not is_miss(outcome):
                    self.recent = replay
                    return outcome
                self.learn(outcome, replay)
        return MISS

    def guards(self, key: Hashable) -> int:
        """How many lines `find` may run in vain."""
        return sum(each.guards for each in (*self._variants.get(key, ()), *self._variants.get(_GENERAL, ())))

    def learn(self, miss: Verdict, replay: Replay) -> None:
        if miss.name is UNSTEADY:
            self.experience.barred.add(miss.detail)
            self.forget(replay)

    def forget(self, replay: Replay | None) -> None:
        self.recent = _missing
        for key, variants in list(self._variants.items()):
            self._variants[key] = tuple(each for each in variants if each.replay is not replay)

    def declines(self, key: Hashable, size: int) -> Any:
        """What to do instead of another recording, or None if one is due. `size` is that of the arrays in the key."""
        if self._recordings < _FREE_RECORDINGS or self._last is None:
            return None
        _, otherwise, cost, gain, *_ = self._last
        gain = max(gain, cost / 1000) * (size + 1) / (self._size + 1)
        if len(self._forgone) > _MOST_KEYS:
            self._forgone.clear()
        self._forgone[key] = self._forgone.get(key, 0) + gain
        return None if gain > cost or self._forgone[key] > _PATIENCE * cost else otherwise

    def spent(self, key: Hashable, size: int, variant: Variant, in_library: bool = False) -> None:
        self._recordings += _IN_LIBRARY if in_library else 1
        self._last, self._size = variant._replace(replay=_missing, gain=today(variant.gain)), size
        self._forgone.pop(key, None)

    def keep(self, key: Hashable, variant: Variant) -> None:
        variants = self._variants
        for each in (key, _GENERAL) if variant.is_general else (key,):
            variants[each] = (variant, *variants.pop(each, ()))[:_MOST_PER_KEY]
        self.recent = variant.replay
        kept_bytes = 0
        for n, (each, held) in enumerate(reversed(list(variants.items()))):
            kept_bytes += sum(other.constant_bytes for other in held)
            if n >= _MOST_KEYS or (n and kept_bytes > _MOST_BYTES):
                variants.pop(each, None)


def is_miss(outcome: Any) -> bool:
    return type(outcome) is Verdict and (outcome is MISS or outcome.name is UNSTEADY)


def shapes_of(values: Any) -> tuple[Hashable, int]:
    """A key for these values, and the size of the arrays among them."""
    values = list(values)
    arrays = [each if type(each) in (np.ndarray, Array) else None for each in values]
    key = tuple([None if each is None else (each.shape, each.dtype) for each in arrays])
    labelled = [rough_size(each) for each in values if labelling_library(type(each))]
    return key, sum(each.size for each in arrays if each is not None) + sum(labelled)
