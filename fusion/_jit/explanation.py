"""What a jitted call would do."""

import collections
import functools
from dataclasses import dataclass, field

from fusion._array.trace import Fallback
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

    @property
    def kind(self) -> str:
        """ "map", "table", "reduce", ..."""
        return self._step.launch.kernel.kind

    @property
    def device(self) -> str:
        return self._backend.info.name

    @property
    def reason(self) -> str:
        return self._step.reason

    @functools.cached_property
    def source(self) -> str:
        """The generated code: LLVM IR on the CPU, and OpenCL C elsewhere."""
        return self._backend.source(self._step.launch)

    @property
    def operations(self) -> tuple[str, ...]:
        """The primitives that it computes, in order."""
        instructions = self._step.launch.kernel.instructions
        return tuple(_name(each) for each in instructions if each.op not in _UNREMARKABLE)

    @property
    def bytes_read(self) -> int:
        product = self._step.launch.product
        operands = () if product is None else (product.left, product.right)
        return _bytes(self._step.launch, READS) + sum(each.layout.size * each.dtype.itemsize for each in operands)

    @property
    def bytes_written(self) -> int:
        return _bytes(self._step.launch, ("store",))

    def __str__(self) -> str:
        extents = " x ".join(str(list(each)) for each in self._step.launch.extents)
        counts = collections.Counter(self.operations)
        operations = ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items()) or "copy"
        traffic = f"reads {self.bytes_read:,} bytes and writes {self.bytes_written:,}"
        return f"{self.kind} on {self.device} over {extents}: {operations}\n     {traffic}; ends because {self.reason}"

    __repr__ = __str__


def _name(instruction: Instruction) -> str:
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
    """

    name: str
    kernels: list[KernelReport]
    fallbacks: list[Fallback]
    not_replayed: Fallback | None

    def __str__(self) -> str:
        count = len(self.kernels)
        lines = [f"{self.name}: {count} kernel{'s' * (count != 1)}"]
        lines += [f"  {n}. {kernel}" for n, kernel in enumerate(self.kernels[:_MOST_SHOWN], 1)]
        if count > _MOST_SHOWN:
            lines.append(f"  ... and {count - _MOST_SHOWN} more")
        lines += [f"  runs in NumPy: {fallback}" for fallback in self.fallbacks]
        if self.not_replayed is not None:
            lines.append(f"  the Python runs on every call: {self.not_replayed}")
        return "\n".join(lines)

    __repr__ = __str__


_MOST_SHOWN = 100


def reports(work: list[Work]) -> list[KernelReport]:
    return [KernelReport(step, each.plan.backend) for each in work for step in each.plan.steps]
