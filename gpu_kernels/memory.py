"""Pooled device memory: a fresh buffer for each result would nearly triple the time of a large call."""

from collections.abc import Callable
from functools import partial
from typing import Any

# Sizes are rounded up to four significant bits, which wastes at most an eighth, and to this many bytes, so that a
# wide load that starts inside the data ends inside the buffer.
_SIGNIFICANT_BITS = 4
_GRAIN_BITS = 8


class DeviceMemory:
    """A buffer on loan. The queue runs in order, so it can be lent again while work on it is still queued.

    Each has a `__del__` of its own, which ends the loan. That is never a Python function, which would swallow a Ctrl-C
    that landed in it.
    """

    __slots__ = ("__del__", "buffer")

    def __init__(self, buffer: Any, shelf: list[Any]) -> None:
        self.buffer = buffer
        self.__del__ = partial(shelf.append, buffer)

    def exchange(self, other: "DeviceMemory") -> bool:
        """Give each the other's buffer, if both go back to one shelf. One that the user has seen goes back to none."""
        if is_alike := self.__del__.func == other.__del__.func:
            self.buffer, self.__del__, other.buffer, other.__del__ = (
                other.buffer,
                other.__del__,
                self.buffer,
                self.__del__,
            )
        return is_alike


class Pool:
    """Idle buffers lie on one shelf for each size. Lending and returning one are single list operations, so need
    no lock; `grow`, `disown` and `trim` need the device's."""

    def __init__(self, idle_limit: int) -> None:
        self.idle_limit = idle_limit
        self.shelves: dict[int, list[Any]] = {}
        self.held_bytes = 0
        self._buffers: dict[int, tuple[Any, int]] = {}  # with sizes; idle or not, so that only `trim` releases one

    def grow(self, size: int, create: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """A new buffer of a rounded size, and the shelf that it goes back to."""
        self.trim(self.idle_limit)
        buffer = create()
        self._buffers[id(buffer)] = buffer, size
        self.held_bytes += size
        shelf = self.shelves[size] = self.shelves.pop(size, [])
        return buffer, shelf

    def disown(self, memory: DeviceMemory) -> None:
        """Let a buffer on loan leave the pool for good."""
        memory.__del__ = partial([].append, memory.buffer)
        self.held_bytes -= self._buffers.pop(id(memory.buffer), (None, 0))[1]

    def idle_bytes(self) -> int:
        return sum(size * len(shelf) for size, shelf in tuple(self.shelves.items()))

    def trim(self, limit: int) -> bool:
        """Release idle buffers down to `limit` bytes, the sizes that grew longest ago first. True if any went."""
        before = self.held_bytes
        if before <= limit:
            return False
        excess = self.idle_bytes() - limit
        for size, shelf in self.shelves.items():
            while before - self.held_bytes < excess:
                try:
                    buffer = shelf.pop()
                except IndexError:
                    break
                del self._buffers[id(buffer)]
                self.held_bytes -= size
                buffer.release()
        return self.held_bytes < before


def rounded_size(size: int) -> int:
    if size <= 1 << (_GRAIN_BITS + _SIGNIFICANT_BITS):
        return (((size - 1) >> _GRAIN_BITS) + 1 or 1) << _GRAIN_BITS
    shift = size.bit_length() - _SIGNIFICANT_BITS
    return (((size - 1) >> shift) + 1) << shift
