"""Whether arrays that a region is given may share memory."""

import collections
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusion._array.array import Array
from fusion._array.storage import Storage
from fusion._run.streaming import mapping_of

# Interleaved slices, such as two columns, are told apart in far fewer steps than this.
_MOST_WORK = 64


def _memory(value: Any) -> Any:
    """What it has on the host, if anything."""
    if not isinstance(value, Array):
        return value if isinstance(value, np.ndarray) else None
    held = value._node.attribute
    return held.memory if held.backend is None else None


def _may_be_one_file(first: Any, second: Any) -> bool:
    """Two maps of one file, or of one block of shared memory, have different addresses."""
    maps = mapping_of(first), mapping_of(second)
    if maps[0] is None or maps[1] is None or maps[0] is maps[1]:
        return False
    try:
        return os.path.samefile(first.filename, second.filename)
    except (AttributeError, TypeError, OSError):
        return True


def overlap(first: Any, second: Any) -> bool:
    if type(first) is type(second) is np.ndarray:
        one, other = first.base, second.base
        if one is other is None:
            return first is second
        one, other = first if one is None else one, second if other is None else other
        if one is not other and type(one) is type(other) is np.ndarray and one.base is other.base is None:
            return False
    if isinstance(first, Array) and isinstance(second, Array) and first._storage is second._storage:
        return True
    first, second = _memory(first), _memory(second)
    if first is None or second is None:
        return False
    return np.may_share_memory(first, second, _MOST_WORK) or _may_be_one_file(first, second)  # type: ignore[arg-type]


def _owner(value: Any) -> int | None:
    """The id of the NumPy array that owns all of its memory, if there is one."""
    owner = value.base if type(value) is np.ndarray and value.base is not None else value
    return id(owner) if type(owner) is np.ndarray and owner.base is None else None


class Neighbours:
    """A set of inputs, in which those that may overlap an array are found without looking at all."""

    def __init__(self) -> None:
        self.members: set[Storage] = set()
        self._by_owner: dict[int | None, list[Storage]] = {}

    def add(self, storage: Storage, value: Any) -> None:
        if storage not in self.members:
            self.members.add(storage)
            self._by_owner.setdefault(_owner(value), []).append(storage)

    def near(self, value: Any) -> list[Storage]:
        owners = self._by_owner if (owner := _owner(value)) is None else (owner, None)
        return [storage for each in owners for storage in self._by_owner.get(each, ())]


def any_overlap(written: Sequence[Any], read: Sequence[Any]) -> bool:
    """Whether one of `written` may share memory with any other array, without comparing each with each."""
    arrays = [*written, *read]
    storages = collections.Counter(each._storage for each in arrays if isinstance(each, Array))
    if any(storages[each._storage] > 1 for each in written if isinstance(each, Array)):
        return True
    memories = [(memory, n < len(written)) for n, each in enumerate(arrays) if (memory := _memory(each)) is not None]
    owners = [_owner(memory) for memory, _ in memories]
    if None not in owners:
        counts = collections.Counter(owners)
        if all(counts[owner] == 1 for owner, (_, is_written) in zip(owners, memories, strict=True) if is_written):
            return False
    mapped = [each for each in memories if mapping_of(each[0]) is not None]
    if any(_may_be_one_file(memory, other) for memory, is_written in mapped if is_written for other, _ in mapped):
        return True
    reaching: list[tuple[int, Any, bool]] = []
    for (low, high), n in sorted((byte_bounds(memory), n) for n, (memory, _) in enumerate(memories)):
        memory, is_written = memories[n]
        reaching = [each for each in reaching if each[0] > low]
        if any((is_written or also) and overlap(memory, other) for _, other, also in reaching):
            return True
        reaching.append((high, memory, is_written))
    return False
