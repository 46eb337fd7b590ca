"""Keeps arrays on a device from one region of a call to the next.

The function's variables always hold real NumPy arrays, but the memory of one may be out of date. It is brought up to
date before any Python runs that could look at it, and before the call returns.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion._run.devices import cpu
from fusion.core import host
from fusion.core.backend import Backend, Memory
from fusion.core.dtypes import DType, HostArray, Shape

# Smaller arrays stay up to date: moving one takes no longer than the launch that made it.
MOST_ON_HOST = 4096
_SHARE_OF_DEVICE = 0.5  # that copies may take up
_MOST_OWNERS = 16


@dataclass(eq=False, slots=True)
class _Copy:
    """The device's copy of `count` elements, `start` bytes into an array that owns its memory.

    A `private` array is held by nothing but variables that no Python has read since a region made it.
    """

    owner: weakref.ref[HostArray]
    start: int
    count: int
    dtype: DType
    memory: Memory
    is_newer: bool = False
    private: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.count * self.dtype.itemsize


def _address(array: HostArray) -> int:
    return int(array.__array_interface__["data"][0])


def _owner(array: Any) -> HostArray | None:
    """None for memory that NumPy does not own, which may have other ways to it."""
    for _ in range(_MOST_OWNERS):
        if getattr(array, "base", None) is None:
            return array if type(array) is np.ndarray and array.flags.owndata and array.flags.forc else None
        array = array.base
    return None


class Residence:
    def __init__(self, device: Backend) -> None:
        self.device = device
        self._copies: dict[int, list[_Copy]] = {}  # by the id of the owner

    @property
    def has_copies(self) -> bool:
        return any(self._copies.values())

    def _copies_of(self, owner: HostArray | None) -> list[_Copy]:
        copies = self._copies.get(id(owner), [])
        return copies if copies and copies[0].owner() is owner else []

    def _drop(self, copies: Iterable[_Copy]) -> None:
        for copy in list(copies):
            if (owner := copy.owner()) is not None:
                if copy.is_newer:
                    self.device.download(copy.memory, np.ndarray(copy.count, copy.dtype, owner.ravel("K"), copy.start))
                self._copies[id(owner)].remove(copy)

    def _find(self, memory: HostArray) -> tuple[HostArray | None, int, _Copy | None]:
        """The owner, the start and the copy of exactly this memory. Copies that overlap it otherwise are dropped."""
        if (owner := _owner(memory)) is None:
            self._drop(each for copies in list(self._copies.values()) for each in copies if not each.private)
            return None, 0, None
        start = _address(memory) - _address(owner)
        near = [each for each in self._copies_of(owner) if each.start < start + memory.nbytes and start < each.stop]
        same = [each for each in near if (each.start, each.count, each.dtype) == (start, memory.size, memory.dtype)]
        if not same:
            self._drop(near)
        is_worth_keeping = memory.size > MOST_ON_HOST and (owner.flags.writeable or not host.is_writeable(memory))
        return (owner if is_worth_keeping else None), start, same[0] if same else None

    def _add(self, owner: HostArray, copy: _Copy) -> None:
        self._copies = {key: copies for key, copies in self._copies.items() if copies and copies[0].owner() is not None}
        everything = [each for copies in self._copies.values() for each in copies]
        if sum(each.stop - each.start for each in everything) > self.device.info.memory * _SHARE_OF_DEVICE:
            self._drop(everything)
        self._copies.setdefault(id(owner), []).append(copy)

    def send(self, memory: HostArray) -> Memory:
        """The device's copy of a C-contiguous array."""
        owner, start, copy = self._find(memory)
        if copy is not None:
            return copy.memory
        sent = self.device.upload(memory)
        if owner is not None:
            self._add(owner, _Copy(weakref.ref(owner), start, memory.size, memory.dtype, sent))
        return sent

    def changed(self, sent: Memory, memory: HostArray) -> None:
        """A kernel has written to what `send` gave."""
        copy = self._find(memory)[2]
        if copy is None or copy.memory is not sent:
            self._drop([copy] if copy else [])
            self.device.download(sent, memory)
        else:
            copy.is_newer = True

    def result(self, made: Memory, shape: Shape, dtype: DType) -> HostArray:
        """The array that stands for a new one on the device."""
        array: HostArray = cpu().allocate(shape, dtype)
        if array.size <= MOST_ON_HOST:
            self.device.download(made, array)
        else:
            self._add(array, _Copy(weakref.ref(array), 0, array.size, dtype, made, is_newer=True, private=True))
        return array

    def fetch(self, array: Any) -> Any:
        """Bring an array up to date, for code that may also change it."""
        if isinstance(array, np.ndarray):
            if (owner := _owner(array)) is None:
                self.fetch_all(shared_only=True)
            else:
                self._drop(self._copies_of(owner))
        return array

    def share(self, values: Iterable[Any] | None = None) -> None:
        """Python has got hold of these values, or of any, and may keep them where other code can find them."""
        arrays = None if values is None else [_owner(each) for each in values if isinstance(each, np.ndarray)]
        for copies in self._copies.values() if arrays is None else map(self._copies_of, arrays):
            for copy in copies:
                copy.private = False

    def fetch_all(self, shared_only: bool) -> None:
        self._drop(x for copies in list(self._copies.values()) for x in copies if not (shared_only and x.private))
