"""What `explain` says of one launch."""

import collections
import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from fusion._plan.memory import Step
from fusion.core.backend import Backend
from fusion.core.kernel import READS, Instruction, Launch
from fusion.core.operations import Op

_UNREMARKABLE = (Op.CONSTANT, Op.SCALAR, Op.LOAD, Op.STORE, Op.BITCAST)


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
        """One of "map", "table", "reduce", "scan", "matmul", "conv", "attention", "scatter", "sort" and "fft"."""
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
        instructions = [each for part in reversed(self._step.launch.parts) for each in part.kernel.instructions]
        return tuple(name_of_instruction(each) for each in instructions if each.op not in _UNREMARKABLE)

    @property
    def bytes_read(self) -> int:
        """From memory. An element that is broadcast counts once."""
        parts = self._step.launch.parts
        operands = [each for part in parts if part.product for each in part.product.operands if each.buffer >= 0]
        return sum(_bytes(part, READS) for part in parts) + sum(x.layout.size * x.dtype.itemsize for x in operands)

    @property
    def bytes_written(self) -> int:
        """To memory. Of a selection, at most."""
        return _bytes(self._step.launch, (Op.STORE, Op.SCATTER, Op.PLACE))

    @property
    def _heading(self) -> str:
        outer, *inner = (" x ".join(f"{extent:,}" for extent in each) for each in self._step.launch.extents)
        is_folded = self.kind not in ("sort", "fft")
        verb = "scanning" if self.kind == "scan" else "reducing"
        reduced = f", {verb} {' and '.join(dict.fromkeys(inner))} for each" if inner and is_folded else ""
        return f"{self.kind} on {self.device} over {outer} position{'s' * (outer != '1')}{reduced}"

    @property
    def _traffic(self) -> str:
        return f"reads {self.bytes_read:,} bytes and writes {self.bytes_written:,}"

    def __str__(self) -> str:
        counts = collections.Counter(self.operations)
        operations = ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())
        computes = f"computes {operations}" if operations else "copies"
        heading = f"{self._heading}, from {' and '.join(places_of(self.lines))}" if self.lines else self._heading
        tiled = ["runs tile by tile with its neighbours, in one pass"] if self._step.launch.tiling else []
        if pipeline := self._step.launch.pipeline:
            tiled = [f"takes {sum(not each.is_source for each in pipeline.stations)} sweeps over the grid in one pass"]
        return "\n     ".join((heading, computes, self._traffic, *tiled, f"ends because {self.reason}"))

    __repr__ = __str__


def name_of_instruction(instruction: Instruction) -> str:
    op, _, _, attribute, _ = instruction
    if op == Op.SCAN:
        return f"running {attribute.reducer}"
    return str(attribute[0] if op == Op.REDUCE else attribute if op == Op.PRODUCT else op)


def _bytes(launch: Launch, ops: tuple[Op, ...]) -> int:
    """Counts each element once for each access that reaches it."""
    total = 0
    for instruction in launch.kernel.instructions:
        if instruction.op in ops and launch.accesses[instruction.attribute].buffer >= 0:
            count = 1
            for extents, strides in zip(launch.extents, launch.accesses[instruction.attribute].strides, strict=True):
                for extent, stride in zip(extents, strides, strict=True):
                    count *= extent if stride else 1
            if instruction.op == Op.LOOKUP:
                count = 256 ** launch.kernel.instructions[instruction.args[0]].dtype.itemsize
            elif instruction.op in (Op.GATHER, Op.SCATTER, Op.PLACE):
                count = launch.iterations(instruction.loop)
            total += count * instruction.dtype.itemsize
    return total


def places_of(lines: Iterable[tuple[str, int]]) -> list[str]:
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
