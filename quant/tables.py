"""Makes the tables that the passes look up, and keeps the recent ones."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from fusion.core import graph
from fusion.core.dtypes import DType, unsigned_like
from fusion.core.graph import Buffer, Node
from fusion.core.interpreter import interpret
from fusion.core.operations import Op

T = TypeVar("T")

_MOST_BYTES = 64 << 20
_BYTES_PER_NODE = 200  # of a key, roughly


class _Recent:
    """Results by the work that made them, up to `_MOST_BYTES`. The least recently used go first."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, int]] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def find(self, key: Hashable, size: int, make: Callable[[], T]) -> T:
        found: tuple[T, int] = self._entries.get(key) or (make(), size)
        # A busy lock only costs this entry its place, so a child that was forked at a bad moment never waits.
        if not self._lock.locked():
            with self._lock:
                self._bytes += found[1] - self._entries.pop(key, (None, 0))[1]
                self._entries[key] = found
                while self._bytes > _MOST_BYTES:
                    self._bytes -= self._entries.pop(next(iter(self._entries)))[1]
        return found[0]


_recent = _Recent()


def remembered(node: Node, purpose: Hashable, size: int, make: Callable[[], T]) -> T:
    """`make()`, or what it gave for an equal node and purpose. It holds `size` bytes, and `node` depends on no data."""
    positions: dict[Node, int] = {}
    key = []
    for each in graph.ancestors([node]):
        positions[each] = len(positions)
        attribute = each.attribute.memory.tobytes() if each.op == Op.BUFFER else each.attribute
        attribute = bytes(attribute) if each.op == Op.SCALAR else attribute
        size += _BYTES_PER_NODE + (len(attribute) if each.op == Op.BUFFER else 0)
        key.append((each.op, tuple([positions[arg] for arg in each.args]), each.size, each.dtype, attribute))
    return _recent.find((purpose, *key), size, make)


def table_of(entries: Node, filler: Hashable, make: Callable[[], Buffer]) -> Node:
    held = remembered(entries, filler, entries.nbytes, make)
    # A new node each time, so that its place in the program does not depend on when the table was made.
    return graph.buffer(held, (entries.size,), entries.dtype)


def host_table(entries: Node) -> Node:
    """The entries as NumPy computes them, which are the same for every device."""
    return table_of(entries, "NumPy", lambda: Buffer(np.array(interpret(entries)), constant=True))


def as_codes(numbers: Node, dtype: DType) -> Node:
    """The values of `dtype` that have the low bits of these integers."""
    return graph.bitcast(graph.cast(numbers, unsigned_like(dtype)), dtype)


def as_position(codes: Node) -> Node:
    """Where a value's entry lies in a table."""
    return graph.bitcast(codes, unsigned_like(codes.dtype))


def every_value(dtype: DType) -> Node:
    """In the order of a table's entries."""
    return as_codes(graph.iota(256**dtype.itemsize), dtype)
