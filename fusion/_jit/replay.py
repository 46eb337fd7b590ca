"""Turns a tape into straight-line Python, so that a warm call costs little more than its kernels."""

import struct
from typing import Any, SupportsBytes

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.recording import process_wide
from fusion._array.storage import Storage
from fusion._array.trace import Misjudged
from fusion._array.trimming import array_over, trimmed
from fusion._array.varying import Cell, peek
from fusion._jit.aliasing import any_overlap, overlap
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.script import UNSTEADY, Verdict
from fusion._jit.tape import HostCall, Input, Launches, Returned, Selected
from fusion._plan.plan import Plan
from fusion._run.binding import Binder
from fusion._run.executor import execution
from fusion._run.memory import memory_on, move, sent_once
from fusion._run.streaming import SMALL_BYTES, free_bytes
from fusion.core import graph, host
from fusion.core.graph import Buffer, SizeCell
from fusion.core.layout import contiguous
from fusion.core.sizes import most, today

# Comparing two arrays takes 0.1 to 0.3 µs, and finding the bounds of one 3 µs.
_PAIRS_PER_ARRAY = 12


def _read_only(array: Any) -> Any:
    array = array.view()
    array.flags.writeable = False
    return array


class Writer:
    """`lines` run the steps and set the variables of `results`. On an error they return `declined` instead.

    `residence` is the replay's variable for a `Residence`, through which the caller's arrays then travel.
    """

    def __init__(
        self, recorder: ArrayRecorder, results: dict[str, Returned | Selected], declined: Any, residence: str | None
    ) -> None:
        self.tape, self.script, self.residence = recorder.tape, recorder.script, residence
        self.call, self.name, self.names = self.script.call, self.script.name, self.script.names
        self.declined = declined
        self.lines: list[str] = []
        self.inputs = {each.slot: each for each in self.tape.inputs.values()}
        self.wholes: dict[int, str] = {}  # for each slot, what the views of it that Python gets share
        self.carried: dict[int, bool] = {}  # inputs that stay on a device for the next step: whether they changed there
        self.blocks: dict[tuple[SupportsBytes, ...], str] = {}
        steps = self.tape.steps
        last_use = {slot: n for n, step in enumerate(steps) for slot in _slots_of(step)}
        kept = {each.slot for each in results.values()} | {x.count for x in results.values() if type(x) is Selected}
        self.used = kept.union(last_use)
        self.pack_numbers()
        self.check_room()
        self.runs = self.bind([step for step in steps if isinstance(step, Launches)])
        self.check_aliasing([each for each in self.inputs.values() if each.slot in last_use])
        for operand in recorder.host.operands:
            self.fetch(operand.label_)
        self.load([each for each in self.inputs.values() if not each.late])
        for n, step in enumerate(steps):
            if isinstance(step, HostCall):
                self.call_on_host(step)
            else:
                self.launch(step, steps[n + 1] if n + 1 < len(steps) else None)
            dead = {slot for slot in _slots_of(step) if last_use[slot] == n}.difference(kept, self.inputs)
            self.lines += [f"del s{slot}" for slot in sorted(dead) if n + 1 < len(steps)]
        self.hand_over(results, to_host_call=False)

    def assign(self, name: str, text: str) -> str:
        self.lines.append(f"{name} = {text}")
        return name

    def fetch(self, label: str) -> None:
        """Bring one of the caller's arrays up to date."""
        if self.residence is not None:
            self.lines.append(f"{self.residence}.fetch({label})")

    def pack_numbers(self) -> None:
        """The blocks of scalars that hold a number that varies. That is a guard too: the number must fit its cell."""
        for cells in dict.fromkeys(step.work.cells for step in self.tape.steps if isinstance(step, Launches)):
            formats = [_format(cell) for cell in cells]
            if not any(formats):
                self.blocks[cells] = self.name(b"".join(map(bytes, cells)))
                continue
            block = struct.Struct("=" + "".join(each or "8s" for each in formats))
            values = (
                self.number(cell) if own else self.name(bytes(cell)) for cell, own in zip(cells, formats, strict=True)
            )
            self.blocks[cells] = self.script.assign(self.call(block.pack, *values))

    def number(self, cell: Any) -> str:
        return cell.name if type(cell) is Cell else self.name(cell.number)

    def bind(self, steps: list[Launches]) -> dict[Plan, tuple[Binder, str]]:
        """For each plan whose sizes vary, the variable of its run. Binding may fail, so it comes before any step."""
        runs: dict[Plan, tuple[Binder, str]] = {}
        for step in steps:
            if (plan := step.work.plan).cases is not None and plan not in runs:
                binder = Binder(plan)
                runs[plan] = binder, self.assign(f"r{len(runs)}", binder.text(self.script))
        return runs

    def check_room(self) -> None:
        """Once the device has filled up, the region is recorded anew, and then streams."""
        needed: dict[Any, int] = {}
        for step in self.tape.steps:
            if isinstance(step, Launches) and today(step.room):
                needed[step.work.home] = most(step.room, needed.get(step.work.home, 0))
        for home, room in needed.items():
            free, bytes_needed = self.call(free_bytes, self.name(home)), self.name(room)
            self.script.require(f"({bytes_needed} <= {SMALL_BYTES} or {free} >= {bytes_needed})")

    def check_aliasing(self, inputs: list[Input]) -> None:
        written = [each for each in inputs if each.slot in self.tape.written]
        read = [each for each in inputs if each.slot not in self.tape.written and not each.late]
        if len(written) > _PAIRS_PER_ARRAY and not self.tape.copied:
            lists = (f"[{', '.join(each.label for each in group)}]" for group in (written, read))
            self.script.require("not " + self.call(any_overlap, *lists))
            return
        for n, each in enumerate(written):
            for other in (*written[:n], *read):
                if each.slot not in self.tape.copied.get(other.slot, ()):
                    self.script.require("not " + self.call(overlap, each.label, other.label))

    def load(self, inputs: list[Input]) -> None:
        for label, slot, form, *_ in (each for each in inputs if each.slot in self.used):
            if form == "array":
                if slot in self.tape.written:
                    self.lines.append(self.call(process_wide.release, f"{label}._storage"))
                label += "._storage.node.attribute.memory"
            elif form == "scalar":
                label = self.call(np.asarray, label)
            elif slot in self.tape.copied and form != "packed":
                self.fetch(label)
                label = self.call(host.span, label) + ".copy()"
            elif form == "packed":
                self.fetch(label)
                label = self.call(host.span, self.call(host.packed, label))
            elif form == "span":
                label = self.call(host.span, label)
            self.assign(f"s{slot}", label)

    def resides(self, slot: int) -> bool:
        """Whether the slot is the caller's own memory, of which a device may have a newer copy."""
        given = None if slot in self.tape.copied else self.inputs.get(slot)
        return self.residence is not None and given is not None and given.form in ("whole", "span") and not given.late

    def moved(self, slot: int, home: Any) -> str:
        shape, dtype, own, _ = self.tape.slots[slot]
        if self.resides(slot):
            return f"{self.residence}.{'fetch' if home is None else 'send'}(s{slot})"
        return f"s{slot}" if own is home else self.call(move, f"s{slot}", *self.names(own, home, shape, dtype))

    def holder(self, source: Any) -> str | None:
        """The `Buffer` that keeps what is prepared from an input of a step, if the input cannot change unseen."""
        if type(source) is not int:
            return self.name(source.attribute)
        return self.inputs[source].holder if source in self.inputs else None

    def operand(self, source: Any, home: Any, is_weight: bool) -> str:
        if type(source) is not int:
            return self.name(memory_on(source, home))
        if source in self.carried:
            return f"sent{source}"
        on_host = source in self.inputs and self.inputs[source].form != "array"
        if is_weight and on_host and home is not None and (held := self.holder(source)):
            return self.call(sent_once, held, self.name(home), f"lambda: {self.moved(source, home)}")
        return self.moved(source, home)

    def launch(self, step: Launches, following: Launches | HostCall | None) -> None:
        plan, home = step.work.plan, step.work.home
        products = [each.launch.product for each in plan.steps if each.launch.product is not None]
        weights = {operand.buffer for product in products for operand in product.operands[1:]}
        inputs = [self.operand(source, home, n in weights) for n, source in enumerate(step.inputs)]
        holders = {n: self.holder(step.inputs[n]) for n in plan.program.lasting}
        slots = dict(zip(plan.results, step.outputs, strict=True))
        names = {buffer: f"s{slot}" for buffer, slot in slots.items()}
        scalars = self.blocks[step.work.cells]
        if plan in self.runs:
            binder, run = self.runs[plan]
            prepare, launch, errors, buffers = binder.execution(run, self.script, scalars, inputs, holders, names)
        else:
            prepare, launch, errors, buffers = execution(plan, self.script, scalars, inputs, holders, names)
        self.lines += [*prepare, *launch]
        if step.may_fail and errors:
            verdict = self.name(self.declined)
            if step.guessed:
                unsteady = self.name(Verdict(UNSTEADY, step.guessed[0]))
                verdict = f"{unsteady} if {self.name(Misjudged)} in map(type, {errors}) else {verdict}"
            self.lines.append(f"if any({errors}): return {verdict}")
        for buffer, slot in enumerate(step.inputs):
            was_carried, is_newer = slot in self.carried, self.carried.pop(slot, False) or buffer in plan.written
            if self.is_sent_next(slot, home, following):
                self.carried[slot] = is_newer
                self.assign(f"sent{slot}", buffers[buffer])
                continue
            if is_newer:
                self.write_back(slots.get(buffer, slot), buffers[buffer], home)
            self.lines += [f"del sent{slot}"] * was_carried
        if following is not None:
            self.lines += [f"del {name}" for name in buffers if name[0] == "t"]

    def is_sent_next(self, slot: Any, home: Any, following: Launches | HostCall | None) -> bool:
        """Whether an input that lives elsewhere goes to the same device for the next step too."""
        is_sent = slot in self.inputs and home not in (None, self.tape.slots[slot].home) and not self.resides(slot)
        return is_sent and isinstance(following, Launches) and following.work.home is home and slot in following.inputs

    def write_back(self, slot: int, buffer: str, home: Any) -> None:
        """After an update in place of one of a plan's inputs."""
        if slot not in self.inputs:
            self.assign(f"s{slot}", buffer)
            return
        given = self.inputs[slot]
        if home is not None and self.resides(slot):
            self.lines.append(f"{self.residence}.changed({buffer}, s{slot})")
        elif home is not self.tape.slots[slot].home:
            self.lines.append(self.call(home.download, buffer, f"s{slot}"))
        if given.form == "array":
            self.lines.append(f"{given.holder}.packed = None")
        if given.form == "packed":
            self.lines.append(f"{given.label}[...] = {self.call(host.strided, f's{slot}', self.name(given.layout))}")

    def call_on_host(self, step: HostCall) -> None:
        self.hand_over(step.operands, to_host_call=True)
        self.lines += self.script.guarded(step.lines, self.declined)
        self.lines += [f"del {name}" for name in step.operands]
        self.load(step.results)

    def hand_over(self, arrays: dict[str, Returned | Selected], to_host_call: bool) -> None:
        self.wholes.clear()
        for name, each in arrays.items():
            if isinstance(each, Selected):
                self.assign(name, self.as_selection(each))
            else:
                self.assign(name, self.as_array(each) if each.role is Role.ARRAY else self.as_numpy(each, to_host_call))

    def as_selection(self, selected: Selected) -> str:
        """Only its count is waited for."""
        slot, (shape, dtype, home, placement) = f"s{selected.slot}", self.tape.slots[selected.slot]
        self.assign(f"{slot}, shape", self.call(trimmed, slot, f"s{selected.count}", *self.names(home, shape, dtype)))
        if selected.role is Role.ARRAY:
            return self.call(array_over, slot, "shape", *self.names(dtype, home, placement, selected.axes))
        if home is not None and self.residence is not None:
            slot = f"{self.residence}.result({slot}, shape, {self.name(dtype)})"
        elif home is not None:
            slot = self.call(move, slot, self.name(home), "None", "shape", self.name(dtype))
        return slot if list(selected.axes) == sorted(selected.axes) else f"{slot}.transpose({selected.axes})"

    def as_numpy(self, returned: Returned, is_read_now: bool) -> str:
        slot, layout = returned.slot, returned.layout
        shape, dtype, home, _ = self.tape.slots[slot]
        if slot not in self.wholes:
            if is_read_now or not self.residence or (home is None and not self.resides(slot)):
                text = self.moved(slot, None)
            elif home is None:
                text = f"s{slot}"
            else:
                text = f"{self.residence}.result(s{slot}, {self.name(shape)}, {self.name(dtype)})"
            self.wholes[slot] = text if text.isidentifier() else self.assign(f"h{slot}", text)
            is_first = slot not in self.inputs or is_read_now
        else:
            is_first = False
        text = self.wholes[slot]
        if layout != contiguous(shape) or returned.dtype != dtype:
            text = self.call(host.strided, text, *self.names(layout, returned.dtype))
        elif (returned.is_view or not is_first) and not returned.scalar:
            text += ".view()"  # another object, whose shape may be set on its own
        if returned.scalar:
            return f"{text}[()]"
        return text if returned.writeable else self.call(_read_only, text)

    def as_array(self, returned: Returned) -> str:
        slot = returned.slot
        shape, dtype, home, placement = self.tape.slots[slot]
        if slot in self.inputs and self.inputs[slot].form == "array":
            self.wholes[slot] = f"{self.inputs[slot].label}._storage"
        elif slot not in self.wholes:
            node = self.call(graph.buffer, self.call(Buffer, f"s{slot}", self.name(home)), *self.names(shape, dtype))
            self.wholes[slot] = self.assign(f"h{slot}", self.call(Storage, node, *self.names(placement, process_wide)))
        return self.call(Array, self.wholes[slot], *self.names(*returned[1:-1]))


def _slots_of(step: Launches | HostCall) -> list[int]:
    if isinstance(step, HostCall):
        return [each.slot for each in step.operands.values()]
    return [slot for slot in (*step.inputs, *step.outputs) if type(slot) is int]


def _format(cell: Any) -> str | None:
    """How `struct` packs a number that varies into its 8 bytes. That raises for one that the dtype cannot hold.

    None if it raises today, since NumPy turns a float that is too large for its type into an infinity.
    """
    if type(cell) not in (Cell, SizeCell):
        return None
    codes = {"b": "?", "f": "-efd", "i": "bhiq", "u": "BHIQ"}[cell.dtype.kind]
    spelt: str = codes[cell.dtype.itemsize.bit_length() - 1] + "x" * (8 - cell.dtype.itemsize)
    try:
        struct.pack("=" + spelt, peek(cell.number))
    except (struct.error, OverflowError):
        return None
    return spelt
