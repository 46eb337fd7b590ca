"""Keeps track of pending work, decides what runs together, and runs it."""

import contextlib
import os
import threading
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from fusion._array.pending import Pending
from fusion._array.storage import Storage
from fusion._array.trace import active, user_frame
from fusion._run.dispatch import dispatch
from fusion._run.executor import Errors, Work, prepared
from fusion._run.memory import memory_on
from fusion._run.streaming import fitted, mapping_of
from fusion.core import graph
from fusion.core.dtypes import INT64, HostArray
from fusion.core.errors import FusionError
from fusion.core.graph import Buffer, Node
from fusion.core.interpreter import interpret
from fusion.core.interrupts import uninterrupted
from fusion.core.layout import contiguous
from fusion.core.operations import OVERWRITING, Op
from fusion.core.sizes import most, today, varies

# A loop's graph is cut at about this depth: deep enough for any formula, and a kernel that still compiles quickly.
_DEPTH = 128
# It is cut sooner if it keeps this many arrays and bytes alive. That is looked into every so many operations.
_HELD_ARRAYS, _HELD_BYTES, _HELD_INTERVAL = 8, 128 << 20, 16
# In a large graph it is looked into less often: at this many nodes for each operation.
_NODES_PER_OPERATION = 32

# Whether a call is only being explained. NumPy then does the work of the kernels.
rehearsed: ContextVar[bool] = ContextVar("fusion_rehearsed", default=False)


class Recording:
    """The pending storages that may share nodes: those of the whole process, or of one region."""

    may_loop = True  # if not, a deep graph has no kernels that would repeat, and is planned whole
    writes_at_once = True  # since the caller may look at a pinned storage at any time

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._pending = Pending(deep=_DEPTH // 4)
        self._cut_site: Hashable = None
        self._most_depth = _DEPTH
        self._until_look = _HELD_INTERVAL

    def track(self, storage: Storage) -> None:
        with self.lock:
            self._pending.add(storage)

    def run_if_overgrown(self, storage: Storage) -> None:
        """Call it once an operation is recorded in full."""
        with self.lock:
            depth = storage.node.depth
            self._until_look -= depth >= _HELD_ARRAYS and self.writes_at_once
            if depth > self._most_depth and self.may_loop:
                self._cut(storage)
            elif self._until_look <= 0 and self._holds_much(storage.node):
                self.evaluate([storage])

    def between_rounds(self) -> None:
        """A loop that is being unrolled is best cut here, where no formula is half done."""
        self._most_depth = 2 * _DEPTH
        deepest = max(self._pending.deep.values(), key=lambda each: each.node.depth, default=None)
        if deepest is not None and 4 * deepest.node.depth > 3 * _DEPTH and self.may_loop:
            self._cut(deepest)

    def _holds_much(self, node: Node) -> bool:
        nodes = graph.ancestors([node])
        self._until_look = max(_HELD_INTERVAL, len(nodes) // _NODES_PER_OPERATION)
        sizes = [each.nbytes for each in nodes if each.op == Op.BUFFER]
        return len(sizes) >= _HELD_ARRAYS and sum(sizes) > _HELD_BYTES

    def _cut(self, storage: Storage) -> None:
        """Run a graph that has grown deep. Always at the same point of the user's loop, so that the kernels repeat."""
        recorder, frame = active.get(), user_frame()
        site = (frame.f_code, frame.f_lasti) if recorder is None else recorder.position
        if self._cut_site in (None, site) or storage.node.depth > 2 * _DEPTH:
            self._cut_site = site
            deep = [each for each in self._pending.deep.values() if each.node.depth > _DEPTH // 4]
            self.evaluate([storage, *_worth_storing([each for each in deep if each.thread == storage.thread])])

    def settle(self, storages: Sequence[Storage], everything: bool) -> None:
        """Evaluate them; with `everything`, after all that this thread recorded before them."""
        with self.lock:
            self.evaluate([*storages, *(self._of_this_thread() if everything else ())])

    def _of_this_thread(self) -> list[Storage]:
        thread = threading.get_ident()
        return [each for each in self._pending if each.thread == thread]

    def release(self, storage: Storage) -> None:
        """Evaluate a storage and all that reads it, so that its memory can be changed."""
        with self.lock:
            self.evaluate([storage])
            readers = self._pending.reading([storage.node])
            self._attempt(readers + self._of_this_thread() if storage.entangled else readers)

    def evaluate(self, storages: Sequence[Storage]) -> None:
        with self.lock:
            self._attempt(storages)
            if failed := [storage.node for storage in storages if storage.node.op != Op.BUFFER]:
                interpret(min(failed, key=lambda node: node.serial).args[0])  # raises the error that it met

    def _attempt(self, storages: Sequence[Storage]) -> None:
        """Each gets its value, or else keeps its error for whoever asks for it."""
        by_device: dict[Any, list[Storage]] = {}
        for storage in storages:
            by_device.setdefault(storage.placement.backend, []).append(storage)
        for together in by_device.values():
            if wanted := {storage for storage in together if storage.node.op != Op.BUFFER}:
                ordered = sorted(self._with_companions(wanted), key=lambda storage: storage.node.serial)
                ways = dispatch([storage.node for storage in ordered], together[0].placement)
                self._run(ordered, fitted(ways, self._is_mapped))

    def _with_companions(self, wanted: set[Storage]) -> set[Storage]:
        """Add what must run now, as it reads memory that is about to change, and what should, as it would be computed
        over and over."""
        while True:
            nodes = graph.ancestors(storage.node for storage in wanted)
            overwritten = [n.args[0] for n in nodes if n.op in OVERWRITING and n.args[0].op == Op.BUFFER]
            more = set(self._pending.reading(overwritten))
            if any(node.computed for node in nodes):
                more.update(_worth_storing(self._pending.owning(nodes)))
            if more <= wanted:
                for node in nodes:
                    node.computed = bool(node.args) and node.op != Op.VIEW
                return wanted
            wanted = wanted | more

    def _is_mapped(self, node: Node) -> bool:
        return node.attribute.backend is None and mapping_of(node.attribute.memory) is not None

    def _finish(self, storage: Storage, held: Buffer) -> None:
        storage.node.become(held)
        self._pending.discard(storage)

    def _fail(self, storage: Storage, error: Exception) -> None:
        self._pending.discard(storage)
        storage.node = _failing(storage.node, error)

    def _run(self, storages: list[Storage], work: Work) -> None:
        if rehearsed.get():
            return self.interpret(storages)
        plan = work.plan
        buffers, launch = prepared(work)
        # Other work that is cut short stays pending and runs again. An update in place must not be made twice.
        with uninterrupted() if plan.written else contextlib.nullcontext():
            try:
                self._keep(storages, work, buffers, launch(work.scalars))
            except BaseException as error:
                lost = FusionError(f"this value was lost when {error!r} cut an update in place short")
                for storage in storages if plan.written else ():
                    if storage.node.op != Op.BUFFER:
                        self._fail(storage, error if isinstance(error, FusionError) else lost)
                raise

    def _keep(self, storages: list[Storage], work: Work, buffers: list[Any], errors: Errors) -> None:
        for storage, result, fault in zip(storages, work.plan.results, errors, strict=True):
            held = Buffer(buffers[result], work.home)
            if fault is not None:
                self._fail(storage, fault)
                continue
            if storage.pinned:
                held = work.inputs[result].attribute
                if held.backend is not work.home and work.home is not None:
                    work.home.download(buffers[result], held.memory)
            self._finish(storage, held)

    def interpret(self, storages: list[Storage]) -> None:
        """Evaluate them with NumPy instead of kernels."""
        values = [whole_value(storage.node) for storage in storages]
        for storage, value in zip(storages, values, strict=True):
            if storage.pinned:
                base = storage.node
                while base.op in OVERWRITING:
                    base = base.args[0]
                base.attribute.memory.reshape(-1)[:] = value.reshape(-1)
                value = base.attribute.memory
            self._finish(storage, Buffer(value))

    def host_memories(self, storages: list[Storage]) -> dict[Storage, HostArray]:
        """The values on the host: a storage's own memory if that is there, so release it before any change."""
        with self.lock:
            self.evaluate(storages)
            return {storage: memory_on(storage.node, None) for storage in dict.fromkeys(storages)}

    def replace(self, storage: Storage, memory: HostArray) -> None:
        """Take back what `host_memories` gave, after a change to it. The storage has been released."""
        if not storage.pinned:
            home = storage.placement.home
            held = Buffer(memory if home is None else home.upload(memory), home)
            storage.node = graph.buffer(held, memory.shape, memory.dtype)
        elif storage.node.attribute.backend is not None:  # a buffer that was lent, and must stay the same one
            storage.write(contiguous(memory.shape), graph.buffer(Buffer(memory), memory.shape, memory.dtype))


def whole_value(node: Node) -> HostArray:
    """A new array with the node's value, by NumPy."""
    given = {leaf: memory_on(leaf, None).reshape(-1) for leaf in graph.ancestors([node]) if leaf.op == Op.BUFFER}
    result = np.empty(node.shape, node.dtype)
    result.reshape(-1)[:] = interpret(node, given)
    return result


def _failing(node: Node, error: Exception) -> Node:
    """A value that only raises the error again, since what the node read may be gone by now."""
    message = str(error).replace("{", "{{").replace("}", "}}")
    return graph.filled(
        graph.guard(graph.constant(0, node.dtype), graph.constant(1, INT64), type(error), message), node.shape
    )


def _worth_storing(storages: list[Storage]) -> list[Storage]:
    """Those that are not far larger than what they are made from, as a matrix of distances is."""
    largest: dict[Node, int] = {}  # the largest array beneath each node
    for node in graph.ancestors(
        storage.node for storage in storages if varies(storage.node.size) or storage.node.size > 1 << 16
    ):
        beneath = (largest[arg] for arg in node.args)
        largest[node] = node.size if node.op == Op.BUFFER else max(beneath, key=today, default=0)
    return [
        each for each in storages if each.node.size <= most(4 * (largest.get(each.node) or each.node.size), 1 << 16)
    ]


process_wide = Recording()


def current_recording() -> Recording:
    recorder = active.get()
    return process_wide if recorder is None else recorder.recording


def _after_fork() -> None:
    process_wide.lock = threading.RLock()  # its holder may be a thread that the child lacks


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
