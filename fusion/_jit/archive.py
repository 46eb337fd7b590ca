"""What a jitted function remembers of its calls: replays, and which calls could not be recorded."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fusion._jit.entry import Replay
from fusion._jit.generalising import History, generalised
from fusion._jit.signature import number_keys
from fusion._jit.tape import Tape

_MOST_KEYS = 256
_MOST_REPLAYS = 8  # for one key, which differ in the globals that they saw, or the branches that they took


class _Refusal(NamedTuple):
    """`numbers` are the keys of those of the call, or None if its floats do not seem to matter."""

    replay: Replay
    numbers: Hashable


class Archive:
    """A call's `kind` is its device and the form of its arguments. Replays check for themselves that they apply, so
    threads that overwrite each other's entries only cost a trace."""

    def __init__(self) -> None:
        self._replays: dict[Hashable, list[Replay]] = {}
        self._histories: dict[Hashable, History] = {}
        self._refusals: dict[Hashable, _Refusal] = {}

    def candidates(self, kind: Hashable, leaves: list[Any]) -> Iterator[Replay]:
        """The replays that may serve a call, the most recent first."""
        yield from self._replays.get(self._key(kind, leaves), ())
        refusal = self._refusals.get((kind, _integers(leaves)))
        if refusal is not None and refusal.numbers in (None, number_keys(leaves)):
            yield refusal.replay

    def learn(
        self,
        kind: Hashable,
        leaves: list[Any],
        tape: Tape,
        record: Callable[[Tape], bool],
        write: Callable[[Tape], Replay],
    ) -> Replay:
        """Keep a replay of the call that is on `tape`, which `record` makes again."""
        may_branch = len(self._replays.get(self._key(kind, leaves), ())) < _MOST_REPLAYS
        tape, history = generalised(tape, self._histories.get(kind), record, may_branch)
        replay = write(tape)
        _keep(self._histories, kind, history)
        key = self._key(kind, leaves)
        _keep(self._replays, key, [replay, *self._replays.get(key, ())][:_MOST_REPLAYS])
        return replay

    def refuse(self, kind: Hashable, leaves: list[Any], replay: Replay) -> Replay:
        """Keep what stands for the replay of a call that could not be recorded.

        If that happens again with other floats, and no call of the kind ever could be, no further floats are tried.
        """
        key = kind, _integers(leaves)
        is_hopeless = key in self._refusals and kind not in self._histories
        _keep(self._refusals, key, _Refusal(replay, None if is_hopeless else number_keys(leaves)))
        return replay

    def _key(self, kind: Hashable, leaves: list[Any]) -> Hashable:
        history = self._histories.get(kind)
        return kind, number_keys(leaves, history.varying if history else ())


def _integers(leaves: list[Any]) -> Hashable:
    return tuple([leaf for leaf in leaves if issubclass(type(leaf), int | np.integer)])


def _keep(recent: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MOST_KEYS:
        for oldest in list(recent)[: _MOST_KEYS // 4]:
            recent.pop(oldest, None)
