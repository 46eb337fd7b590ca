"""The record of a pure call: its inputs, its guards, and the plans to run. Nothing runs while it is made."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import copy_of
from fusion._array.qarray import QArray
from fusion._array.recording import Recording, whole_value
from fusion._array.storage import SEALED, Storage
from fusion._array.trace import Trace, active
from fusion._array.varying import Ledger, Varying
from fusion._devices import Placement
from fusion._jit import purity
from fusion._jit.objects import Object, inside
from fusion._jit.signature import IMMUTABLE, Spec, container_of
from fusion._plan.dispatch import Work
from fusion._plan.limits import check_kernels, check_operands
from fusion._plan.streaming import SMALL_BYTES, is_mapped, streamable_bytes
from fusion.core import graph, host
from fusion.core.backend import Backend
from fusion.core.dtypes import SUPPORTED, DType, HostArray, Shape
from fusion.core.graph import GUARDED, Buffer, Node
from fusion.core.kernel import Kernel
from fusion.core.layout import Layout, by_stride, contiguous, is_dense, is_injective

_MOST_STEPS = 20_000  # the plans are shared, so a step is some hundred bytes
_MOST_CONTAINERS = 10_000


class Guard(NamedTuple):
    """`getter(*args)` must have the `form` and the numbers that `value` had; `leaves` counts those in it."""

    getter: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any
    form: Hashable
    leaves: int


class Input(NamedTuple):
    """The memory of leaf `leaf` is slot `slot`. `form` is "array", "whole", "span" or "packed"."""

    leaf: int
    slot: int
    form: str
    layout: Layout


class Step(NamedTuple):
    """`inputs` are slots, or buffer nodes that hold constants. `outputs` are the slots of the plan's results.

    `room` is the free memory that the device must have, if the step could be streamed through it instead.
    """

    work: Work
    inputs: list[Any]
    outputs: list[int]
    room: int


class Slot(NamedTuple):
    shape: Shape
    dtype: DType
    home: Backend | None
    placement: Placement


class Returned(NamedTuple):
    """An array among the results."""

    slot: int
    layout: Layout
    role: Role
    writeable: bool
    scalar: bool


class Leaf(NamedTuple):
    """An argument that is returned as it is."""

    position: int


class Built(NamedTuple):
    """A container among the results."""

    kind: type
    labels: Any
    items: list[Any]

    def build(self, items: list[Any]) -> Any:
        container = container_of(self.kind)
        assert container is not None
        return container.build(self.kind, self.labels, items)


class Tape(Recording):
    writes_at_once = False

    def __init__(self, ledger: Ledger | None = None) -> None:
        super().__init__()
        self.ledger = ledger or Ledger()
        self.leaves: list[Any] = []
        self.guards: list[Guard] = []
        self.inputs: list[Input] = []
        self.slots: list[Slot] = []
        self.steps: list[Step] = []
        self.written: set[int] = set()  # the slots of inputs
        self.compares_identity = self.needs_real_numbers = False
        self.result: Any = None
        # By the id of a stand-in, which is kept alive beside it: its leaf, or the object that it stands for.
        self.containers: dict[int, tuple[Any, int]] = {}
        self.originals: dict[int, tuple[Any, Any]] = {}
        self._arguments: dict[Storage, tuple[Array, Input]] = {}
        self._arrays = self._containers = 0
        self._guards: list[Node] = []  # which may not have run yet
        self._guarded: set[int] = set()  # the serials of the nodes that were searched for them
        self._mapped: set[int] = set()  # slots
        self._kernels: set[Kernel] = set()

    @property
    def trace(self) -> Trace:
        trace = active.get()
        assert trace is not None
        return trace

    def add_leaves(self, leaves: list[Any]) -> list[int]:
        self.leaves += leaves
        self._arrays += sum(isinstance(leaf, np.ndarray | Array) for leaf in leaves)
        self._containers += sum(container_of(type(leaf)) is not None for leaf in leaves)
        check_operands(self._arrays)
        if self._containers > _MOST_CONTAINERS:
            self.trace.give_up(f"more than {_MOST_CONTAINERS:,} containers would have to be checked on each call")
        return list(range(len(self.leaves) - len(leaves), len(self.leaves)))

    def add_input(self, leaf: int) -> Array:
        """The stand-in for an array among the leaves."""
        value, placement = self.leaves[leaf], self.trace.placement
        role, home, writeable = Role.NDARRAY, None, True
        dtype = value.dtype.newbyteorder("=")
        if dtype not in SUPPORTED:
            self.trace.give_up(f"there are no kernels for {dtype} data")
        if isinstance(value, Array):
            if value._role is not Role.ARRAY:
                self.trace.give_up("an argument is left over from another jitted call")
            storage = value._storage
            form, layout, shape = "array", value._layout, storage.node.shape
            role, home, writeable, placement = (
                Role.ARRAY,
                storage.node.attribute.backend,
                value._writeable,
                storage.placement,
            )
        elif isinstance(value, Spec):
            form, layout, shape = "whole", contiguous(value.shape), value.shape
        else:
            form, writeable = _form(value, placement), value.flags.writeable
            usable = host.packed(value) if form == "packed" else value
            layout, shape = host.layout_of(usable), host.span(usable).shape
            if is_mapped(usable):
                self._mapped.add(len(self.slots))
        self.inputs.append(Input(leaf, len(self.slots), form, layout))
        held = self._new_slot(shape, dtype, home, placement)
        held.shared = form != "array" and not self.is_in_qarray(leaf)
        storage = Storage(graph.buffer(held, shape, dtype), placement, self)
        storage.pinned = True
        self.trace.count(layout.size)
        stand_in = Array(storage, layout, role, writeable, isinstance(value, Array) and value._is_scalar)
        self._arguments[storage] = stand_in, self.inputs[-1]
        return stand_in

    def is_in_qarray(self, leaf: int) -> bool:
        """A container is the leaf before what it holds, and a `QArray` holds nothing but its codes."""
        return leaf > 0 and type(self.leaves[leaf - 1]) is QArray

    def _new_slot(self, shape: Shape, dtype: DType, home: Backend | None, placement: Placement) -> Buffer:
        self.slots.append(Slot(shape, dtype, home, placement))
        return Buffer(None, home, slot=len(self.slots) - 1, shared=True)

    def track(self, storage: Storage) -> None:
        stack = [storage.node]
        while stack:
            node = stack.pop()
            if node.flags & GUARDED and node.serial not in self._guarded:
                self._guarded.add(node.serial)
                self._guards += [node] * (node.op == "guard")
                stack += node.args
        super().track(storage)

    def has_unchecked_guards(self) -> bool:
        self._guards = [node for node in self._guards if node.op == "guard" and not node.computed]
        return bool(self._guards)

    def _run_unused_guards(self) -> None:
        """NumPy raises for a bad index even if nothing is done with what it picks."""
        if self.has_unchecked_guards():
            self.evaluate(self._stored(self._guards))

    def _stored(self, guards: list[Node]) -> list[Storage]:
        return [Storage(graph.filled(node, node.shape), self.trace.placement, self) for node in guards]

    def _urgent(self, running: list[Node], overwritten: list[Node]) -> list[Storage]:
        """Guards have no storages to speak for them. One that fails ends the call, so earlier writes go with it."""
        urgent = super()._urgent(running, overwritten)
        if any(node.op == "guard" for node in running):
            urgent += [storage for storage in self._arguments if storage.node.op != "buffer"]
        if overwritten and self.has_unchecked_guards():
            covered = {*running, *graph.ancestors(storage.node for storage in urgent)}
            urgent += self._stored([node for node in self._guards if node not in covered])
        return urgent

    def settle(self, value: Node, placement: Placement, everything: bool = False) -> Node:
        settled = super().settle(value, placement, everything)
        if everything:
            self._run_unused_guards()
        return settled

    def _is_mapped(self, node: Node) -> bool:
        return node.attribute.slot in self._mapped

    def _run(self, storages: list[Storage], work: Work) -> None:
        if len(self.steps) > _MOST_STEPS:
            self.trace.give_up("the call is too long to keep a record of")
        self._kernels |= work.plan.kernels
        check_kernels(self._kernels)
        room = sum(streamable_bytes(work))
        inputs = [node if node.attribute.slot is None else node.attribute.slot for node in work.inputs]
        outputs = []
        for storage, result in zip(storages, work.plan.results, strict=True):
            node = storage.node
            if storage.pinned:
                held = work.inputs[result].attribute
                if held.backend not in (None, work.home):
                    self.trace.give_up("an Array is updated on another device than its own")
                self.written.add(held.slot)
            else:
                held = self._new_slot(node.shape, node.dtype, work.home, storage.placement)
            outputs.append(held.slot)
            self._finish(storage, held)
        self.steps.append(Step(work._replace(inputs=[]), inputs, outputs, room if room > SMALL_BYTES else 0))

    def host_memories(self, storages: list[Storage]) -> dict[Storage, HostArray]:
        if not all(graph.is_known(storage.node) for storage in storages):
            self.trace.give_up("Python needs the value of an array")
        return {storage: whole_value(storage.node) for storage in storages}

    def release(self, storage: Storage) -> None:
        """Only constants are changed on the host, and they get new memory each time."""

    def replace(self, storage: Storage, memory: HostArray) -> None:
        if storage.sealed:
            self.trace.give_up(SEALED)
        storage.node = graph.filled(graph.known(memory.copy()), memory.shape)
        self.track(storage)

    def expose(self, storage: Storage) -> HostArray:
        memory = self.host_memories([storage])[storage]
        memory.flags.writeable = False  # a write would be lost; this way it ends the attempt
        storage.sealed = True
        return memory

    def finish(self, result: Any) -> "Tape":
        """Plan what is left: the results, and the writes to arguments."""
        self.needs_real_numbers |= self.trace.catches_errors
        arrays: list[Array] = []
        self._describe(result, arrays.append, set())
        sharers: dict[Storage, set[int]] = {}
        for array in arrays:
            sharers.setdefault(array._storage, set()).add(id(array))
        final = {id(array): _compact(array) if len(sharers[array._storage]) == 1 else array for array in arrays}
        self.evaluate([*(array._storage for array in final.values()), *self._arguments])
        self._run_unused_guards()
        for stand_in, _ in self._arguments.values():
            if stand_in._storage.node.attribute.slot in self.written and not is_injective(stand_in._layout):
                self.trace.give_up("an argument that overlaps itself is written to")
        self.result = self._describe(result, lambda array: self._returned(final[id(array)]), set())
        return self

    def _returned(self, array: Array) -> Returned | Leaf:
        stand_in, given = self._arguments.get(array._storage, (None, None))
        if given is not None and stand_in is array:
            return Leaf(given.leaf)
        slot = array._storage.node.attribute.slot
        if given is not None and given.form == "packed":
            self.trace.give_up("a view is returned of an argument that must be copied for the kernels")
        return Returned(slot, array._layout, array._role, array._writeable, array._is_scalar)

    def _describe(self, value: Any, on_array: Callable[[Array], Any], seen: set[int]) -> Any:
        if id(value) in self.containers:
            return Leaf(self.containers[id(value)][1])
        if id(value) in self.originals:
            return self.originals[id(value)][0]
        if type(value) is Object:
            value = inside(value).target
        if isinstance(value, Array):
            return on_array(value)
        if (container := container_of(type(value))) is not None:
            if isinstance(value, dict) and not purity.is_constant(tuple(value)):
                self.trace.give_up("a dict is returned whose keys are not constants")
            if id(value) in seen and not isinstance(value, tuple):
                self.trace.give_up(f"one {type(value).__name__} is returned twice")
            seen.add(id(value))
            items = [self._describe(item, on_array, seen) for item in container.items(value)]
            return Built(type(value), container.labels(value), items)
        if type(value) not in (*IMMUTABLE, Varying) and not purity.is_constant(value):
            self.trace.give_up(f"a {type(value).__name__} is returned")
        return value


def _form(array: HostArray, placement: Placement) -> str:
    if not host.is_addressable(array):
        return "packed"
    if array.flags.c_contiguous:
        return "whole"
    # Gaps are not sent to a device, unless broadcasting makes the span the smaller.
    sparse = placement.home is not None and host.span(array).size > array.size
    return "packed" if sparse else "span"


def _compact(array: Array) -> Array:
    """For a view of part of a value that nothing else needs: just that part."""
    storage, layout = array._storage, array._layout
    partial = layout.size < storage.node.size or not is_dense(layout)
    if storage.pinned or storage.node.op in ("buffer", "update") or not partial or layout.size > storage.node.size:
        return array
    copy = copy_of(array, order=by_stride(layout))
    copy._writeable = array._writeable
    return copy
