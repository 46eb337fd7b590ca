"""The storages whose values are still to be computed. No question about them takes a walk over them all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from fusion._array.storage import Storage
from fusion._array.weak import WeakValues
from fusion.core.graph import Node

# The index is dropped once it has this many times the entries that it began with, and this many more.
_GROWTH, _SLACK = 2, 4096


class Pending:
    """Holds storages weakly, and nodes only by their serial numbers, so it keeps no memory alive.

    The index from a node to its users is brought up to date only when it is asked. It may list nodes that have died.
    """

    def __init__(self, deep: int) -> None:
        self._deep_from = deep
        self.deep: WeakValues[Storage] = WeakValues()  # by id
        self._unindexed: WeakValues[Storage] = WeakValues()  # by id
        self._owners: WeakValues[Storage] = WeakValues()  # by the serial of the node
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        self._recipes: set[int] = set()  # the indexed nodes that still read their operands
        self._entries = self._most_entries = 0

    def __iter__(self) -> Iterator[Storage]:
        owners = [storage for serial, storage in self._owners.items() if storage.node.serial == serial]
        return iter({*self._unindexed.values(), *owners})

    def add(self, storage: Storage) -> None:
        """Call it again whenever the storage gets another node."""
        self._unindexed[id(storage)] = storage
        if storage.node.depth > self._deep_from:
            self.deep[id(storage)] = storage

    def discard(self, storage: Storage) -> None:
        """Call it while the storage still has the node that was pending, which may have become its result."""
        for each in (self._unindexed, self.deep):
            each.discard(id(storage))
        self._owners.discard(storage.node.serial)
        if not storage.node.args:
            self._recipes.discard(storage.node.serial)

    def owning(self, nodes: Iterable[Node]) -> list[Storage]:
        """The storages whose nodes these are."""
        self._update()
        return self._owning(node.serial for node in nodes)

    def reading(self, nodes: Iterable[Node]) -> list[Storage]:
        """The storages that depend on these nodes."""
        stack = [node.serial for node in nodes]
        if stack:
            self._update()
        reached = set(stack)
        while stack:
            for user in self._users.get(stack.pop(), ()):
                if user in self._recipes and user not in reached:
                    reached.add(user)
                    stack.append(user)
        return self._owning(reached)

    def _owning(self, serials: Iterable[int]) -> list[Storage]:
        found = ((serial, self._owners.get(serial)) for serial in serials)
        return [storage for serial, storage in found if storage is not None and storage.node.serial == serial]

    def _update(self) -> None:
        afresh = self._entries >= self._most_entries
        if afresh:
            for storage in self:
                self._unindexed[id(storage)] = storage
            for index in (self._recipes, self._users, self._owners):
                index.clear()
            self._entries = 0
        # Should an interrupt leave the index half made, the next update starts afresh.
        most, self._most_entries = self._most_entries, 0
        for storage in self._unindexed.values():
            self._owners[storage.node.serial] = storage
            self._index(storage.node)
        self._unindexed.clear()
        self._most_entries = _GROWTH * self._entries + _SLACK if afresh else most

    def _index(self, root: Node) -> None:
        stack = [root]
        while stack:
            node = stack.pop()
            if node.args and node.serial not in self._recipes:
                self._recipes.add(node.serial)
                self._entries += 1
                for arg in node.args:
                    self._users[arg.serial].append(node.serial)
                stack += node.args
