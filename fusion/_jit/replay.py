"""Turns a tape into straight-line Python, so that a warm call costs little more than its kernels."""

import collections
import struct
from typing import Any, SupportsBytes

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.recording import process_wide
from fusion._array.storage import Storage
from fusion._array.varying import NUMBERS, Cell, Varying, number_type
from fusion._jit.aliasing import overlapping_runs
from fusion._jit.entry import LIVE, STALE, Entry
from fusion._jit.signature import container_of
from fusion._jit.tape import Built, Leaf, Returned, Step, Tape
from fusion._plan.dispatch import memory_on, move, sent_once
from fusion._plan.packing import packed
from fusion._plan.plan import Plan
from fusion._plan.streaming import free_bytes
from fusion.core import graph, host
from fusion.core.counters import counters
from fusion.core.dtypes import BOOL
from fusion.core.graph import Buffer
from fusion.core.layout import contiguous

# Comparing two arrays takes 0.2 µs, and finding the bounds of one 3 µs.
_PAIRS_PER_ARRAY = 12


def _host_memory(leaf: Any) -> Any:
    held = leaf._storage.node.attribute
    return held.memory if held.backend is None else None


def _overlap(first: Any, second: Any) -> bool:
    if isinstance(first, Array) and isinstance(second, Array) and first._storage is second._storage:
        return True
    first, second = (_host_memory(each) if isinstance(each, Array) else each for each in (first, second))
    return first is not None and second is not None and np.may_share_memory(first, second)


def _any_overlap(written: frozenset[int], *leaves: Any) -> bool:
    """Whether a leaf at one of the positions `written` may share memory with another."""
    storages = collections.Counter(leaf._storage for leaf in leaves if isinstance(leaf, Array))
    if any(isinstance(leaves[n], Array) and storages[leaves[n]._storage] > 1 for n in written):
        return True
    memories = [_host_memory(leaf) if isinstance(leaf, Array) else leaf for leaf in leaves]
    on_host = [n for n, memory in enumerate(memories) if memory is not None]
    return any(on_host[n] in written for run in overlapping_runs([memories[n] for n in on_host]) for n in run)


def _raise_fault(plan: Plan, memory: Any) -> None:
    for error in plan.errors(memory):
        if error is not None:
            raise error


def _read_only(array: Any) -> Any:
    array = array.view()
    array.flags.writeable = False
    return array


class Writer(Entry):
    """Writes a replay."""

    def __init__(self, tape: Tape, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> None:
        super().__init__(args, kwargs, device, tape.leaves, tape.ledger.inputs)
        self.tape = tape
        self.inputs = {each.slot: each for each in tape.inputs}
        self.returned: dict[Returned, str] = {}
        self.storages: dict[int, str] = {}
        self.blocks: dict[tuple[SupportsBytes, ...], str] = {}
        self.check_guards()
        self.compute_numbers()
        self.check_room()
        self.check_aliasing()
        self.load_inputs()
        keep = {each.slot for each in _returned_in(tape.result)} | set(self.inputs)
        last_use = {slot: n for n, step in enumerate(tape.steps) for slot in (*step.inputs, *step.outputs)}
        for n, step in enumerate(tape.steps):
            self.run(step)
            dead = {s for s in (*step.inputs, *step.outputs) if type(s) is int and last_use[s] == n} - keep
            self.lines += [f"del s{slot}" for slot in sorted(dead)]
        self.lines.append(f"return {self.result(tape.result)}")

    def check_guards(self) -> None:
        for getter, args, value, form, leaves in self.tape.guards:
            self.require_like(self.call(getter, *self.names(*args)), value, form, leaves)

    def compute_numbers(self) -> None:
        """Repeat the arithmetic on varying numbers, and pack the blocks of scalars that hold any."""
        start = len(self.lines)
        for function, operands, outcome in self.tape.ledger.operations:
            text = self.call(function, *map(self.value, operands))
            if type(outcome) is Varying:
                self.assign(outcome._name, text)
                self.require(f"{self.call(type, outcome._name)} is {self.name(number_type(outcome))}")
            else:
                self.require(text if outcome else f"not {text}")
        for cells in dict.fromkeys(step.work.cells for step in self.tape.steps if self.tape.ledger.inputs):
            if any(type(cell) is Cell for cell in cells):
                block = struct.Struct("=" + "".join(cell.format if type(cell) is Cell else "8s" for cell in cells))
                values = (cell.name if type(cell) is Cell else self.name(cell) for cell in cells)
                self.blocks[cells] = self.assign(f"c{len(self.blocks)}", self.call(block.pack, *values))
        if body := [f"    {line}" for line in self.lines[start:]]:
            # With its numbers known, the call raises that error itself, or has another way to go.
            self.lines[start:] = ["try:", *body, f"except {self.name(Exception)}: return {self.name(STALE)}"]

    def value(self, constant: Any) -> str:
        return constant._name if type(constant) is Varying else self.name(constant)

    def check_room(self) -> None:
        """Once the device has filled up, the call is recorded anew, and then streams."""
        needed: dict[Any, int] = {}
        for step in self.tape.steps:
            if step.room:
                needed[step.work.home] = max(step.room, needed.get(step.work.home, 0))
        for home, room in needed.items():
            self.require(f"{self.call(free_bytes, self.name(home))} >= {self.name(room)}")

    def overlaps(self) -> list[str]:
        """Conditions of which one holds if an argument that is written may share memory with another."""
        inputs = self.tape.inputs
        written = frozenset(n for n, each in enumerate(inputs) if each.slot in self.tape.written)
        if len(written) > _PAIRS_PER_ARRAY:
            return [self.call(_any_overlap, self.name(written), *(f"x{each.leaf}" for each in inputs))]
        pairs = [
            (inputs[n], inputs[m]) for n in sorted(written) for m in range(len(inputs)) if m > n or m not in written
        ]
        return [
            self.call(_overlap if "array" in (a.form, b.form) else np.may_share_memory, f"x{a.leaf}", f"x{b.leaf}")
            for a, b in pairs
        ]

    def check_aliasing(self) -> None:
        clashes = self.overlaps()
        mutable = [n for n, leaf in enumerate(self.tape.leaves) if type(leaf) not in (tuple, *NUMBERS)]
        if self.tape.compares_identity and len(mutable) > 1:
            identities = ", ".join(self.call(id, f"x{n}") for n in mutable)
            clashes.append(f"{self.call(len, '{' + identities + '}')} < {len(mutable)}")
        self.lines += [f"if {clash}: return {self.name(LIVE)}" for clash in clashes]

    def load_inputs(self) -> None:
        used = {slot for step in self.tape.steps for slot in step.inputs}
        used |= {each.slot for each in _returned_in(self.tape.result)}
        for leaf, slot, form, _ in self.tape.inputs:
            if slot not in used:
                continue
            value = f"x{leaf}"
            if form == "array":
                if slot in self.tape.written:
                    self.lines.append(self.call(process_wide.release, f"{value}._storage"))
                value += "._storage.node.attribute.memory"
            elif form != "whole":
                value = self.call(host.span, self.call(host.packed, value) if form == "packed" else value)
            self.lines.append(f"s{slot} = {value}")

    def moved(self, slot: int, home: Any) -> str:
        shape, dtype, own, _ = self.tape.slots[slot]
        return f"s{slot}" if own is home else self.call(move, f"s{slot}", *self.names(own, home, shape, dtype))

    def holder(self, source: Any) -> str | None:
        """The `Buffer` that keeps what is prepared from an input of a step, if the input cannot change unseen."""
        if type(source) is not int:
            return self.name(source.attribute)
        if source not in self.inputs:
            return None
        leaf, _, form, _ = self.inputs[source]
        if form == "array":
            return f"x{leaf}._storage.node.attribute"
        return f"x{leaf - 1}._held" if self.tape.is_in_qarray(leaf) else None

    def operand(self, source: Any, home: Any, is_weight: bool) -> str:
        if type(source) is not int:
            return self.name(memory_on(source, home))
        on_host = source in self.inputs and self.inputs[source].form != "array"
        if is_weight and on_host and home is not None and (held := self.holder(source)):
            return self.call(sent_once, held, self.name(home), f"lambda: {self.call(home.upload, f's{source}')}")
        return self.moved(source, home)

    def run(self, step: Step) -> None:
        plan, home = step.work.plan, step.work.home
        runner = plan.runner
        buffers: list[str] = []
        weights = {each.launch.product.right.buffer for each in plan.steps if each.launch.product is not None}
        for n, source in enumerate(step.inputs):
            text = self.operand(source, home, n in weights)
            buffers.append(text if text.isidentifier() else self.assign(f"t{len(buffers)}", text))
        plan.backend.allocate((), BOOL)  # after which the CPU's is a native function
        allocate = plan.backend.allocate
        slots = dict(zip(plan.results, step.outputs, strict=True))
        for allocation in plan.allocations:
            name = f"s{slots[len(buffers)]}" if len(buffers) in slots else f"t{len(buffers)}"
            buffers.append(self.assign(name, self.call(allocate, *self.names(*allocation))))
        if plan.faults:
            buffers.append(self.assign(f"t{len(buffers)}", self.call(plan.no_faults)))
        for n, packing in plan.packings:
            held = self.holder(step.inputs[n])
            assert held is not None
            buffers.append(
                self.assign(f"t{len(buffers)}", self.call(packed, held, *self.names(home, packing), buffers[n]))
            )
        self.lines.append(self.call(runner, self.blocks.get(step.work.cells) or self.name(step.work.scalars), *buffers))
        self.lines.append(f"{self.name(counters)}.launches += {len(plan.steps)}")
        for buffer in plan.written:
            self.write_back(slots[buffer], buffers[buffer], home)
        if plan.faults:
            self.lines.append(self.call(_raise_fault, self.name(plan), buffers[plan.fault_buffer]))
        if step is not self.tape.steps[-1]:
            self.lines += [f"del {name}" for name in buffers if name[0] == "t"]

    def write_back(self, slot: int, buffer: str, home: Any) -> None:
        """After an update in place of one of a plan's inputs."""
        if slot not in self.inputs:
            self.assign(f"s{slot}", buffer)
            return
        if buffer != f"s{slot}":
            self.lines.append(self.call(home.download, buffer, f"s{slot}"))
        leaf, _, form, layout = self.inputs[slot]
        if form == "array":
            self.lines.append(f"x{leaf}._storage.node.attribute.packed = None")
        if form == "packed":
            self.lines.append(f"x{leaf}[...] = {self.call(host.strided, f's{slot}', self.name(layout))}")

    def result(self, described: Any) -> str:
        if type(described) is Leaf:
            return f"x{described.position}"
        if type(described) is Returned:
            if described not in self.returned:
                text = self.as_array(described) if described.role is Role.ARRAY else self.as_numpy(described)
                self.returned[described] = text if text.isidentifier() else self.assign(f"r{len(self.returned)}", text)
            return self.returned[described]
        if type(described) is not Built:
            return self.value(described)
        items = "".join(f"{self.result(item)}, " for item in described.items)
        if described.kind is tuple:
            return f"({items})"
        container = container_of(described.kind)
        assert container is not None
        return self.call(container.build, *self.names(described.kind, described.labels), f"[{items}]")

    def as_numpy(self, returned: Returned) -> str:
        slot, layout = returned.slot, returned.layout
        shape, _, home, _ = self.tape.slots[slot]
        if slot not in self.storages:
            self.storages[slot] = f"s{slot}" if home is None else self.assign(f"h{slot}", self.moved(slot, None))
        text = self.storages[slot]
        if layout != contiguous(shape) or slot in self.inputs:
            text = self.call(host.strided, text, self.name(layout))
        if slot in self.inputs:
            text += ".view()"  # never the argument itself, whose shape may be set
        if returned.role is Role.SCALAR:
            return f"{text}[()]"
        return text if returned.writeable else self.call(_read_only, text)

    def as_array(self, returned: Returned) -> str:
        slot = returned.slot
        shape, dtype, home, placement = self.tape.slots[slot]
        if slot in self.inputs and self.inputs[slot].form == "array":
            self.storages[slot] = f"x{self.inputs[slot].leaf}._storage"
        elif slot not in self.storages:
            node = self.call(graph.buffer, self.call(Buffer, f"s{slot}", self.name(home)), *self.names(shape, dtype))
            self.storages[slot] = self.assign(
                f"h{slot}", self.call(Storage, node, *self.names(placement, process_wide))
            )
        return self.call(
            Array, self.storages[slot], *self.names(returned.layout, Role.ARRAY, returned.writeable, returned.scalar)
        )


def _returned_in(described: Any) -> list[Returned]:
    if type(described) is Built:
        return [each for item in described.items for each in _returned_in(item)]
    return [described] if type(described) is Returned else []
