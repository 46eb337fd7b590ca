"""The memory behind an array and its views, as a graph node that each write replaces."""

import itertools
import threading
from collections.abc import Sequence
from typing import Protocol

from fusion._array.retyping import Retyped
from fusion._array.trace import leave_region
from fusion._run.devices import Placement
from fusion.core import graph
from fusion.core.dtypes import BOOL, UINT8, DType, HostArray
from fusion.core.graph import GUARDED, Buffer, Node
from fusion.core.host import strided
from fusion.core.layout import (
    Layout,
    are_disjoint,
    by_stride,
    contiguous,
    covers,
    is_injective,
    merged,
    without_repeats,
)
from fusion.core.operations import Op, Scattering
from fusion.core.sizes import same
from fusion.gpu_kernels import sharing


class Keeper(Protocol):
    """What is asked of the `Recording` that a storage belongs to."""

    lock: "threading.RLock"
    writes_at_once: bool

    def track(self, storage: "Storage") -> None: ...
    def run_if_overgrown(self, storage: "Storage") -> None: ...
    def settle(self, storages: Sequence["Storage"], everything: bool) -> None: ...
    def release(self, storage: "Storage") -> None: ...
    def evaluate(self, storages: Sequence["Storage"]) -> None: ...
    def host_memories(self, storages: list["Storage"]) -> dict["Storage", HostArray]: ...
    def replace(self, storage: "Storage", memory: HostArray) -> None: ...


class Storage:
    """No other storage has the same node, so its memory can be updated in place.

    pinned     the caller holds this memory too, so writes must reach it
    entangled  another storage may overlap it
    exposed    code that we do not see holds it, and may write to it at any time
    sealed     a copy stands for a view of it, or it is that copy, so a write cannot be recorded for replay
    imitation  it is that copy

    A run keeps safe only the nodes that storages own, and `read` and `whole` may give others. So nothing may run from
    then until what is made of them has a storage: see `operands.reading`.
    """

    __slots__ = (
        "__weakref__",
        "_reread",
        "_stencil",
        "entangled",
        "exposed",
        "imitation",
        "node",
        "pinned",
        "placement",
        "recording",
        "sealed",
        "thread",
    )

    def __init__(self, node: Node, placement: Placement, recording: Keeper) -> None:
        self.node = node
        self.placement = placement
        self.recording = recording
        self.pinned = self.entangled = self.exposed = self.sealed = self.imitation = False
        self._reread = self._stencil = False
        if node.op != Op.BUFFER:
            self.thread = threading.get_ident()
            recording.track(self)

    def read(self, layout: Layout, dtype: DType) -> Node:
        """Those elements of the memory seen as `dtype`, as they are now."""
        if dtype == self.node.dtype:
            return self._read(layout)
        return Retyped(self.node, self._read, self.whole).read(layout, dtype)

    def _read(self, layout: Layout) -> Node:
        node = self.node
        if self.exposed:
            return _copied(node, layout)
        if node.op == Op.UPDATE:
            # What was just written need not come from memory, unless its neighbours do anyway, as in a stencil.
            is_same = same(merged(node.attribute), merged(layout))
            if not self._stencil and is_same:
                return node.args[1]
            self._reread = True
            self._stencil = self._stencil or (not is_same and not are_disjoint(node.attribute, layout))
        return graph.view(node, layout)

    def check_before_slicing(self, layout: Layout, dtype: DType) -> None:
        """A kernel checks only the elements that it computes, but NumPy raises for those that are sliced away too."""
        if self.node.flags & GUARDED and not self.recording.writes_at_once:
            distinct = without_repeats(layout)[0]
            if not is_injective(distinct) or distinct.size * dtype.itemsize < self.node.nbytes:
                self.recording.evaluate([self])

    def whole(self, dtype: DType) -> Node:
        """All the elements, for reading at computed addresses."""
        node = self.node
        if dtype != node.dtype:
            return self.read(contiguous((node.nbytes // dtype.itemsize,)), dtype)
        if node.op == Op.COPY and node.args[0].op == Op.BUFFER and node.args[0].size == node.size:
            return node.args[0]
        self._reread = True
        return self._read(contiguous((node.size,))) if self.exposed else node

    def write(self, layout: Layout, value: Node) -> None:
        """`value` holds the layout's elements in C order, or one element for all. The layout counts in its dtype."""
        with self.recording.lock:
            if value.dtype != self.node.dtype:
                layout, value = Retyped(self.node, self._read, self.whole).stored(layout, value)
            (value,) = self._before_write(value)
            node = self.node
            order = by_stride(layout)
            if not self.pinned and covers(layout.transposed(order), node.size):
                in_memory_order = contiguous(layout.shape).transposed(order)
                self.node = graph.filled(graph.view(value, in_memory_order), in_memory_order.shape)
            elif node.op == Op.UPDATE and not self._reread and same(merged(node.attribute), merged(layout)):
                self.node = graph.update(node.args[0], value, layout)
            else:
                self.node = graph.update(node, value, layout)
            self._after_write()

    def scatter(self, scattering: Scattering, value: Node, offsets: Node) -> None:
        """Write at computed addresses."""
        with self.recording.lock:
            value, offsets = self._before_write(value, offsets)
            self.node = graph.scatter(self.node, value, offsets, scattering)
            self._after_write()

    def hold_any_byte(self) -> None:
        """Before bools are seen as another dtype, through which any byte may be written. It must not be pinned."""
        with self.recording.lock:
            if self.node.dtype == BOOL:
                self.node = graph.filled(self.read(contiguous(self.node.shape), UINT8), self.node.shape)
                self.thread = threading.get_ident()
                self.recording.track(self)

    def _before_write(self, *operands: Node) -> list[Node]:
        """The operands, computed now if they may fail or the write might change them unseen."""
        if self.sealed:
            leave_region("an array is written to while a copy stands for a view of it")
        # Work may move to the CPU, for want of a dtype, but a shared buffer must be updated where it lies.
        must_stay = self.exposed and self.placement.home is not None
        checks = self.recording.writes_at_once
        due = [self.entangled or must_stay or (checks and bool(each.flags & GUARDED)) for each in operands]
        if not any(due):
            return list(operands)
        # What is broadcast stays so. Each gets a storage, since the run may overwrite what the others read.
        sources = [each.args[0] if _is_broadcast(each) else each for each in operands]
        held = [Storage(graph.filled(each, each.shape), self.placement, self.recording) for each in sources]
        self.recording.settle(list(itertools.compress(held, due)), everything=self.pinned)
        return [
            new.node if source is old else graph.view(new.node, old.attribute)
            for old, source, new in zip(operands, sources, held, strict=True)
        ]

    def _after_write(self) -> None:
        recording = self.recording
        self._reread = False
        self.thread = threading.get_ident()
        recording.track(self)
        recording.run_if_overgrown(self)
        if self.pinned and recording.writes_at_once:
            recording.evaluate([self])


def _is_broadcast(node: Node) -> bool:
    return node.op == Op.VIEW and node.args[0].size < node.size


def _copied(node: Node, layout: Layout) -> Node:
    """Those elements of a buffer, from a copy that is made at once."""
    held = node.attribute
    if held.backend is None:
        distinct, in_copy = without_repeats(layout)
        snapshot = strided(held.memory, distinct).copy()
        return graph.view(graph.buffer(Buffer(snapshot), distinct.shape, node.dtype), in_copy)
    lowest, highest = layout.bounds()
    count = highest + 1 - lowest
    part = Buffer(sharing.snapshot(held.backend, held.memory, lowest, count, node.dtype), held.backend)
    in_part = layout._replace(offset=layout.offset - lowest)
    return graph.view(graph.buffer(part, layout.shape if covers(in_part, count) else (count,), node.dtype), in_part)
