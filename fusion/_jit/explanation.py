"""What a jitted call would do."""

import collections
import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from fusion._array.trace import Fallback
from fusion._jit.regions import Region
from fusion._jit.tape import Launches
from fusion._plan.memory import Step
from fusion.core.backend import Backend
from fusion.core.kernel import READS, Instruction, Launch

_UNREMARKABLE = ("constant", "scalar", "load", "store", "bitcast")


@dataclass(frozen=True, eq=False)
class KernelReport:
    """One launch; of a loop that stays in Python, only that of one round."""

    _step: Step = field(repr=False)
    _backend: Backend = field(repr=False)
    _work: Hashable = field(repr=False)  # which plan of the call it belongs to
    _slots: Mapping[int, Hashable] = field(repr=False)  # of that plan's buffers, those that other plans see
    lines: tuple[tuple[str, int], ...] = ()  # the files and numbers of the lines that its part of the call comes from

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
        heading = f"{self._heading}, from {' and '.join(_places(self.lines))}" if self.lines else self._heading
        return "\n     ".join((heading, computes, self._traffic, f"ends because {self.reason}"))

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
    in_python: tuple[Fallback, ...] = ()  # the lines that stay in Python, and do no array work there

    @property
    def _heading(self) -> str:
        return f"{self.name}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"

    def _remarks(self, shown: int) -> list[str]:
        """What a reader can act on comes first."""
        remarks = [f"compiled: {place}" for place in _places(line for each in self.kernels for line in each.lines)]
        remarks += _some([f"not fused: {_with_advice(each)}" for each in self.fallbacks])
        if self.not_replayed is not None:
            remarks.append(f"some Python runs on every call: {self.not_replayed}")
        told = {(each.filename, each.line_number) for each in (*self.fallbacks, self.not_replayed) if each is not None}
        remarks += _some([f"in Python: {x}" for x in self.in_python if (x.filename, x.line_number) not in told])
        remarks += self.notes
        if len(self.kernels) > shown:
            remarks.append(f"{len(self.kernels) - shown:,} kernels are not shown")
        return remarks

    def __str__(self) -> str:
        counts = collections.Counter(map(str, self.kernels))
        shown = list(counts.items())[:_MOST_SHOWN]
        texts = [f"({count} times) {text}" if count > 1 else text for text, count in shown]
        kernels = [f"{n}. {text}" for n, text in enumerate(texts, 1)]
        return "\n  ".join([self._heading, *self._remarks(sum(count for _, count in shown)), *kernels])

    __repr__ = __str__

    def to_svg(self) -> str:
        """The picture that a notebook shows, as a self-contained SVG document."""
        from fusion._jit.drawing import svg

        return svg(self)

    _repr_svg_ = to_svg

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x: auto">{self.to_svg()}</div>'


_MOST_SHOWN, _MOST_REMARKS = 12, 6


def _with_advice(fallback: Fallback) -> str:
    return f"{fallback}. {fallback.advice}" if fallback.advice else str(fallback)


def _some(remarks: list[str]) -> list[str]:
    hidden = len(remarks) - _MOST_REMARKS
    return remarks if hidden <= 0 else [*remarks[:_MOST_REMARKS], f"... and {hidden:,} more like these"]


def _places(lines: Iterable[tuple[str, int]]) -> list[str]:
    """Such as "model.py:3-7, 12", for each file."""
    places = []
    for filename, group in itertools.groupby(sorted(set(lines)), lambda line: line[0]):
        numbers = [number for _, number in group]
        runs = [
            [number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])
        ]
        spans = (f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)
        places.append(f"{os.path.basename(filename)}:{', '.join(spans)}")
    return places


class Report:
    """Gathers an explanation while a call is rehearsed."""

    def __init__(self) -> None:
        self.kernels: list[KernelReport] = []
        self.fallbacks: dict[Fallback, None] = {}
        self.python: dict[Hashable, Fallback] = {}
        self.too_small: list[tuple[str, int]] = []
        self._regions = 0
        self._launches: dict[Hashable, list[Hashable]] = {}

    def add(self, region: Region, pays: bool, site: Hashable = None) -> None:
        """A site in a loop may be recorded again, as for another branch. Its kernels are shown once."""
        self._regions += 1
        known = self._launches.setdefault(site, [])
        earlier = len(known)
        for n, step in enumerate(region.tracer.tape.steps):
            if isinstance(step, Launches):
                plan, lines = step.work.plan, tuple(region.tracer.lines_of(step.serials))
                slots = {buffer: slot for buffer, slot in enumerate(step.inputs) if type(slot) is int}
                slots.update(zip(plan.results, step.outputs, strict=True))
                shared = {buffer: ("slot", self._regions, slot) for buffer, slot in slots.items()}
                for each in plan.steps:
                    if (each.launch.kernel, each.launch.extents) not in known[:earlier]:
                        known.append((each.launch.kernel, each.launch.extents))
                        self.kernels.append(KernelReport(each, plan.backend, (self._regions, n), shared, lines))
                if not pays:
                    self.too_small += lines or [("", 0)]

    def explanation(self, name: str, not_replayed: Fallback | None) -> Explanation:
        places = " and ".join(_places(line for line in self.too_small if line[1])) or "the work"
        advice = "larger arrays, or strict=True, get the kernels"
        notes = (f"at these sizes {places} runs as written, which is quicker: {advice}",) if self.too_small else ()
        return Explanation(name, self.kernels, [*self.fallbacks], not_replayed, notes, tuple(self.python.values()))
