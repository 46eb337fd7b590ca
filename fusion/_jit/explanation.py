"""What a jitted call would do."""

import collections
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusion._array.trace import Fallback
from fusion._jit.tape import Tape
from fusion._plan.dispatch import Work
from fusion._plan.memory import Step
from fusion.core.backend import Backend
from fusion.core.kernel import READS, Instruction, Launch

_UNREMARKABLE = ("constant", "scalar", "load", "store", "bitcast")


@dataclass(frozen=True, eq=False)
class KernelReport:
    """One launch. `reason` says why the kernel ends where it does."""

    _step: Step = field(repr=False)
    _backend: Backend = field(repr=False)
    _work: int = field(repr=False)  # which plan of the call it belongs to
    _slots: dict[int, int] = field(repr=False)  # of that plan's buffers, those that other plans see

    def _buffer(self, number: int) -> Hashable:
        return self._slots.get(number, (self._work, number))

    @property
    def kind(self) -> str:
        """One of "map", "table", "reduce", "matmul" and "conv"."""
        return self._step.launch.kernel.kind

    @property
    def device(self) -> str:
        """The name of the device, as in `devices()`."""
        return self._backend.info.name

    @property
    def reason(self) -> str:
        """Why its results go to memory, instead of staying in registers for what follows."""
        return self._step.reason

    @functools.cached_property
    def source(self) -> str:
        """The generated code: LLVM IR on the CPU, and OpenCL C elsewhere."""
        return self._backend.source(self._step.launch)

    @property
    def operations(self) -> tuple[str, ...]:
        """The primitives that it computes, in order."""
        instructions = self._step.launch.kernel.instructions
        return tuple(name_of_instruction(each) for each in instructions if each.op not in _UNREMARKABLE)

    @property
    def bytes_read(self) -> int:
        """From memory. An element that is broadcast counts once."""
        product = self._step.launch.product
        operands = () if product is None else (product.left, product.right)
        return _bytes(self._step.launch, READS) + sum(each.layout.size * each.dtype.itemsize for each in operands)

    @property
    def bytes_written(self) -> int:
        """To memory."""
        return _bytes(self._step.launch, ("store",))

    @property
    def _heading(self) -> str:
        outer, *inner = (" x ".join(f"{extent:,}" for extent in each) for each in self._step.launch.extents)
        reduced = f", reducing {' and '.join(dict.fromkeys(inner))} for each" if inner else ""
        return f"{self.kind} on {self.device} over {outer} position{'s' * (outer != '1')}{reduced}"

    @property
    def _traffic(self) -> str:
        return f"reads {self.bytes_read:,} bytes and writes {self.bytes_written:,}"

    def __str__(self) -> str:
        counts = collections.Counter(self.operations)
        operations = ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())
        computes = f"computes {operations}" if operations else "copies"
        return "\n     ".join((self._heading, computes, self._traffic, f"ends because {self.reason}"))

    __repr__ = __str__


def name_of_instruction(instruction: Instruction) -> str:
    op, _, _, attribute, _ = instruction
    return str(attribute[0] if op == "reduce" else attribute if op == "product" else op)


def _bytes(launch: Launch, ops: tuple[str, ...]) -> int:
    """Counts each element once for each access that reaches it."""
    total = 0
    for instruction in launch.kernel.instructions:
        if instruction.op in ops:
            count = 1
            for extents, strides in zip(launch.extents, launch.accesses[instruction.attribute].strides, strict=True):
                for extent, stride in zip(extents, strides, strict=True):
                    count *= extent if stride else 1
            if instruction.op == "lookup":
                count = 256 ** launch.kernel.instructions[instruction.args[0]].dtype.itemsize
            elif instruction.op == "gather":
                count = launch.iterations(instruction.loop)
            total += count * instruction.dtype.itemsize
    return total


@dataclass(frozen=True)
class Explanation:
    """`kernels` has one entry a launch, and `fallbacks` the work that NumPy does instead.

    `not_replayed` says why the function's Python runs on every call, or is None if it runs only once.
    In a notebook it is shown as the graph of operations, with a box around each kernel.
    """

    name: str
    kernels: list[KernelReport]
    fallbacks: list[Fallback]
    not_replayed: Fallback | None
    notes: tuple[str, ...] = ()

    @property
    def _heading(self) -> str:
        return f"{self.name}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"

    def _remarks(self, shown: int) -> list[str]:
        remarks = [f"... and {len(self.kernels) - shown:,} more"] if len(self.kernels) > shown else []
        remarks += [*self.notes, *(f"not fused: {fallback}" for fallback in self.fallbacks)]
        if self.not_replayed is not None:
            remarks.append(f"the Python runs on every call: {self.not_replayed}")
        return remarks

    def __str__(self) -> str:
        kernels = [f"{n}. {kernel}" for n, kernel in enumerate(self.kernels[:_MOST_SHOWN], 1)]
        return "\n  ".join([self._heading, *kernels, *self._remarks(_MOST_SHOWN)])

    __repr__ = __str__

    def to_svg(self) -> str:
        """The picture that a notebook shows, as a self-contained SVG document."""
        from fusion._jit.drawing import svg

        return svg(self)

    _repr_svg_ = to_svg

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x: auto">{self.to_svg()}</div>'


_MOST_SHOWN = 100


def reports(work: Sequence[Work]) -> list[KernelReport]:
    return [KernelReport(step, each.plan.backend, n, {}) for n, each in enumerate(work) for step in each.plan.steps]


def reports_of_tape(tape: Tape) -> list[KernelReport]:
    found = []
    for n, recorded in enumerate(tape.steps):
        plan = recorded.work.plan
        slots = {buffer: slot for buffer, slot in enumerate(recorded.inputs) if type(slot) is int}
        slots.update(zip(plan.results, recorded.outputs, strict=True))
        found += [KernelReport(step, plan.backend, n, slots) for step in plan.steps]
    return found
