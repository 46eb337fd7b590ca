"""The array work of one region: its inputs, and the steps that a replay runs. Nothing runs while it is made.

No step that can fail comes after one that writes to the caller's memory. So a replay that meets an error has changed
nothing, and the statements can run as written, to raise it at their own line.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import copy_of
from fusion._array.recording import Recording, whole_value
from fusion._array.storage import Storage
from fusion._array.trace import Fallback, leave_region
from fusion._plan.limits import check_kernels
from fusion._run.devices import Placement
from fusion._run.executor import Work
from fusion._run.streaming import SMALL_BYTES, mapping_of, streamable_bytes
from fusion.core import graph, host
from fusion.core.backend import Backend
from fusion.core.dtypes import BOOL, DType, HostArray, Shape
from fusion.core.graph import GUARDED, Buffer, Node
from fusion.core.kernel import Kernel
from fusion.core.layout import Layout, by_stride, contiguous, in_order, is_contiguous, is_dense
from fusion.core.operations import OVERWRITING, Op
from fusion.core.reducers import Reducer
from fusion.core.sizes import today, varies
from fusion.core.trees import Spec

# Storing the value of a guard takes the simplest kernel, but beyond this costs more than reducing its faults.
_MOST_STORED_TO_CHECK = 1 << 14


class Input(NamedTuple):
    """The memory of the replay's variable `label` is slot `slot`.

    `form` is "array", "whole", "span", "packed" or "scalar". `holder` is an expression for the `Buffer` that keeps
    what is prepared from it, if it cannot change unseen. A `late` one is the result of a call on the host.
    """

    label: str
    slot: int
    form: str
    layout: Layout
    holder: str | None
    late: bool


class Slot(NamedTuple):
    shape: Shape
    dtype: DType
    home: Backend | None
    placement: Placement


class Returned(NamedTuple):
    """An array that Python gets: a result of the region, or an operand of a call on the host."""

    slot: int
    layout: Layout
    role: Role
    writeable: bool
    scalar: bool
    dtype: DType
    is_view: bool


class Selected(NamedTuple):
    """A selection that Python gets: the start of `slot`, whose first extent is in slot `count`, with these `axes`."""

    slot: int
    count: int  # type: ignore[assignment]
    axes: tuple[int, ...]
    role: Role


class Launches(NamedTuple):
    """`inputs` are slots, or buffer nodes that hold constants. `outputs` are the slots of the plan's results.

    `room` is the free memory that the device must have, if the step could be streamed through it instead.
    `serials` are those of the nodes that it computes, and `guessed` the positions of the guesses that it checks.
    """

    work: Work
    inputs: list[Any]
    outputs: list[int]
    room: int
    may_fail: bool
    serials: list[int]
    guessed: list[Hashable]


class HostCall(NamedTuple):
    """A pure function that has no kernel. `lines` call it on the `operands`, and check the forms of its `results`."""

    operands: dict[str, Returned | Selected]
    lines: list[str]
    results: list[Input]
    fallback: Fallback | None  # None for work on numbers and constants alone


class Tape(Recording):
    writes_at_once = False

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement
        self.inputs: dict[Storage, Input] = {}
        self.slots: list[Slot] = []
        self.steps: list[Launches | HostCall] = []
        self.written: set[int] = set()  # the slots of inputs, other than late ones, that steps have updated
        self.copied: dict[int, set[int]] = {}  # inputs that are read from a copy: the written ones that each overlaps
        # Those that no step has checked. Each has a storage, so that it runs before what it reads is overwritten.
        self.guards: dict[Node, Storage] = {}
        self.guesses: dict[Node, Hashable] = {}  # the guards that check one, and where it was made
        self.changed: list[Storage] = []  # inputs that were written to, since the recorder last looked
        self.last_write = 0  # the number of elements that a storage was last given
        self._assumed: dict[str, tuple[Array, str]] = {}  # by variable, until a step checks it: the value and the line
        self._searched: set[int] = set()  # the serials of the nodes that were searched for guards
        self._mapped: set[int] = set()  # slots
        self._kernels: set[Kernel] = set()

    def add_input(
        self,
        label: str,
        value: Any,
        holder: str | None = None,
        late: bool = False,
        sized: Layout | None = None,
        memory: Shape | None = None,
    ) -> Array:
        """The stand-in for an array, a `Spec` or a NumPy scalar.

        If sizes vary, `sized` is the array's layout, and `memory` the shape of an `Array`'s memory.
        """
        role, home, writeable, placement = Role.NDARRAY, None, True, self.placement
        dtype = seen_as = value.dtype.newbyteorder("=")
        if isinstance(value, Array):
            node, placement, dtype = value._node, value._placement, value._node.dtype
            form, layout, shape = "array", sized or value._layout, memory or node.shape
            holder = f"{label}._storage.node.attribute"
            role, home, writeable = Role.ARRAY, node.attribute.backend, value._writeable
        elif isinstance(value, np.generic):
            form, layout, shape, role = "scalar", contiguous(()), (), Role.SCALAR
        elif isinstance(value, Spec):
            form, layout, shape = "whole", contiguous(value.shape), value.shape
        else:
            (form, layout, shape), writeable = _form(value, sized, placement), host.is_writeable(value)
            if form != "packed" and mapping_of(value) is not None:
                self._mapped.add(len(self.slots))
        held = self._new_slot(shape, dtype, home, placement)
        held.shared = holder is None
        storage = Storage(graph.buffer(held, shape, dtype), placement, self)
        storage.pinned = True
        self.inputs[storage] = Input(label, len(self.slots) - 1, form, layout, holder, late)
        return Array(storage, layout, role, writeable, isinstance(value, Array) and value._is_scalar, seen_as)

    def _new_slot(self, shape: Shape, dtype: DType, home: Backend | None, placement: Placement) -> Buffer:
        self.slots.append(Slot(shape, dtype, home, placement))
        return Buffer(None, home, slot=len(self.slots) - 1, shared=True)

    def is_callers(self, storage: Storage) -> bool:
        return storage.pinned and not self.inputs[storage].late

    def track(self, storage: Storage) -> None:
        stack, guards = [storage.node], []
        while stack:
            node = stack.pop()
            if node.flags & GUARDED and node.serial not in self._searched:
                self._searched.add(node.serial)
                if node.op == Op.GUARD:
                    guards.append(node)
                stack += node.args
        for node in sorted(guards, key=lambda each: each.serial):
            self.guards[node] = Storage(graph.filled(node, node.shape), self.placement, self)
            self._pending.deep.discard(id(self.guards[node]))  # what uses it checks it, without storing it
        self.last_write = graph.elements_written(storage.node)
        if self.is_callers(storage):
            self.changed.append(storage)
        super().track(storage)

    def follows_write(self, nodes: Sequence[Node]) -> bool:
        """Whether these nodes can be computed only once the caller's memory has been changed."""
        callers = {each.slot for each in self.inputs.values() if not each.late}
        bases = [node.args[0] for node in graph.ancestors(nodes) if node.op in OVERWRITING]
        return bool(self.written) or any(node.op == Op.BUFFER and node.attribute.slot in callers for node in bases)

    def _attempt(self, storages: Sequence[Storage]) -> None:
        if (self.guards or self._assumed) and self.follows_write([storage.node for storage in storages]):
            self._check_assumptions()
            self.check_guards()
        super()._attempt(storages)

    def assume(self, name: str, condition: Array, line: str) -> None:
        """A replay runs the line, with the condition in that variable, before a write and before a call on the host."""
        self._assumed[name] = condition, line

    def _check_assumptions(self) -> None:
        assumed, self._assumed = self._assumed, {}
        if assumed:
            super()._attempt([condition._storage for condition, _ in assumed.values()])
            step = HostCall({}, [line for _, line in assumed.values()], [], None)
            step.operands.update((name, _returned(condition)) for name, (condition, _) in assumed.items())
            self.steps.append(step)

    def check_guards(self) -> None:
        """NumPy raises for a bad index even if nothing is done with what it picks."""
        is_on_host = self.placement.home is None  # a reduction could not be streamed through a device
        for node in [each for each in self.guards if is_on_host and today(each.size) > _MOST_STORED_TO_CHECK]:
            self._summarise(node)
        if self.guards:
            super()._attempt([*self.guards.values()])

    def _summarise(self, guard: Node) -> None:
        """Check only whether there is any fault, which stores nothing. A replay never says which."""
        faulty = graph.reduce(Reducer.MAX, (graph.cast(guard.args[1], BOOL),), (), guard.shape)
        summary = graph.guard(faulty, faulty, *guard.attribute)
        Storage(graph.filled(summary, ()), self.placement, self)  # which is tracked, as any guard is
        del self.guards[guard]
        if guard in self.guesses:
            self.guesses[summary] = self.guesses.pop(guard)

    def _is_mapped(self, node: Node) -> bool:
        return node.attribute.slot in self._mapped

    def _run(self, storages: list[Storage], work: Work) -> None:
        self._kernels |= work.plan.kernels
        check_kernels(self._kernels)
        nodes = graph.ancestors(storage.node for storage in storages)
        may_fail = bool([self.guards.pop(node) for node in nodes if node in self.guards])
        room = sum(streamable_bytes(work))
        inputs = [node if node.attribute.slot is None else node.attribute.slot for node in work.inputs]
        outputs = []
        for storage, result in zip(storages, work.plan.results, strict=True):
            node = storage.node
            if storage.pinned:
                held = work.inputs[result].attribute
                if held.backend not in (None, work.home):
                    leave_region("an Array is updated on another device than its own")
                if self.is_callers(storage):
                    self.written.add(held.slot)
            else:
                held = self._new_slot(node.shape, node.dtype, work.home, storage.placement)
            outputs.append(held.slot)
            self._finish(storage, held)
        if may_fail and self.written:
            leave_region("an index that may be out of bounds cannot be checked before a write")
        room = room if varies(room) or room > SMALL_BYTES else 0
        serials = [node.serial for node in nodes]
        guessed = [self.guesses.pop(node) for node in nodes if node in self.guesses]
        self.steps.append(Launches(work._replace(inputs=[]), inputs, outputs, room, may_fail, serials, guessed))

    def host_memories(self, storages: list[Storage]) -> dict[Storage, HostArray]:
        if not all(graph.is_known(storage.node) for storage in storages):
            leave_region("Python needs the value of an array")
        return {storage: whole_value(storage.node) for storage in storages}

    def computed(self, arrays: Sequence[Array], with_writes: bool = False) -> list[Returned]:
        """Plan these arrays; `with_writes`, at the end of the region, also all else that must happen."""
        if with_writes:
            sharers: dict[Storage, int] = {}
            for array in arrays:
                sharers[array._storage] = sharers.get(array._storage, 0) + 1
            arrays = [_compact(array) if sharers[array._storage] == 1 else array for array in arrays]
        storages = [array._storage for array in (*arrays, *(condition for condition, _ in self._assumed.values()))]
        self.evaluate([*storages, *(self.inputs if with_writes else ())])
        self._check_assumptions()
        if with_writes:
            self.check_guards()
        return [*map(_returned, arrays)]


def _returned(x: Array) -> Returned:
    return Returned(x._node.attribute.slot, x._layout, x._role, x._writeable, x._is_scalar, x.dtype, x._is_view)


def _form(array: HostArray, sized: Layout | None, placement: Placement) -> tuple[str, Layout, Shape]:
    """How a replay loads it, and then its layout and the shape of its memory, as `host` will find them."""
    if not host.is_addressable(array):
        return "packed", *_in_span(host.layout_of(host.packed(array)))
    layout = sized or host.layout_of(array)
    if is_contiguous(layout):
        return "whole", *_in_span(layout)
    layout, shape = _in_span(layout)
    # Gaps are not sent to a device, unless broadcasting makes the span the smaller.
    if placement.home is not None and math.prod(shape) > layout.size:
        return "packed", *_in_span(in_order(layout.shape, by_stride(layout)))
    return "span", layout, shape


def _in_span(layout: Layout) -> tuple[Layout, Shape]:
    if is_contiguous(layout):
        return contiguous(layout.shape), layout.shape
    lowest, highest = layout._replace(offset=0).bounds()
    is_transposed = is_contiguous(layout.transposed(range(len(layout.shape))[::-1]))
    return layout._replace(offset=-lowest), layout.shape[::-1] if is_transposed else (highest + 1 - lowest,)


def _compact(array: Array) -> Array:
    """For a view of part of a value that nothing else needs: just that part."""
    storage, layout = array._storage, array._layout
    if storage.pinned or storage.node.op in (Op.BUFFER, *OVERWRITING) or array.nbytes >= storage.node.nbytes:
        return array
    if not is_dense(layout) or min(layout.strides, default=0) < 0:  # strides decide whether `ravel` gives a view
        return array
    copy = copy_of(array, order=by_stride(layout))
    copy._writeable, copy._is_view = array._writeable, True
    return copy
