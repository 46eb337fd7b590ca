"""A program made ready for one device."""

import functools
from collections.abc import Sequence

import numpy as np

from fusion._plan.grouping import group_nodes
from fusion._plan.memory import Buffers, Step, lower_groups, reuse_temporaries
from fusion._plan.program import Program
from fusion._plan.splitting import can_split, split
from fusion.core.backend import Backend, Memory, Runner
from fusion.core.dtypes import INT64


class Plan:
    """Launches over the program's input buffers, followed by `allocations`. Compiled when first run.

    `results` are the buffers of the program's outputs, and `written` the inputs that it updates in place.
    """

    def __init__(self, program: Program, backend: Backend) -> None:
        self.backend = backend
        buffers = Buffers(program)
        steps: list[Step] = []
        for step in lower_groups(group_nodes(program), buffers):
            parts = backend.reduction_parts(step.launch) if can_split(step.launch) else 1
            if parts > 1 and step.launch.extents[1][0] > 1:
                first, second = split(step.launch, parts, buffers.allocate)
                steps += [Step(first, "a long reduction is shared among all threads"), Step(second, step.reason)]
            else:
                steps.append(step)
        self.steps, self.results = reuse_temporaries(steps, buffers, [buffers.home(n) for n in program.outputs])
        self.allocations = buffers.allocations
        self.written = [buffer for buffer in self.results if buffer < buffers.inputs]
        self.faults: list[tuple[type[Exception], str]] = [program.entries[n].attribute for n in buffers.guards]

    @functools.cached_property
    def runner(self) -> Runner:
        return self.backend.bind([step.launch for step in self.steps]) if self.steps else lambda scalars, *buffers: None

    def prepare(self, inputs: Sequence[Memory]) -> list[Memory]:
        """Compile, and gather the buffers for one run."""
        self.runner  # noqa: B018
        buffers = [*inputs, *[self.backend.allocate(shape, dtype) for shape, dtype in self.allocations]]
        return [*buffers, self.no_faults()] if self.faults else buffers

    def no_faults(self) -> Memory:
        return self.backend.upload(np.zeros(len(self.faults), INT64))

    def fault(self, memory: Memory) -> Exception | None:
        """The error that a guard reported in the last buffer of a run."""
        reported = np.empty(len(self.faults), INT64)
        self.backend.download(memory, reported)
        pairs = zip(reported.tolist(), self.faults, strict=True)
        return next((error(message.format(value)) for value, (error, message) in pairs if value), None)


@functools.lru_cache(maxsize=512)
def plan_for(program: Program, backend: Backend) -> Plan:
    return Plan(program, backend)
