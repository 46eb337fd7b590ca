"""A program made ready for one device."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from fusion._plan.grouping import group_nodes
from fusion._plan.memory import Buffers, Step, lower_groups, reuse_temporaries
from fusion._plan.program import Program
from fusion._plan.splitting import can_split, split
from fusion.core.backend import Backend, Memory, Runner
from fusion.core.dtypes import INT64
from fusion.core.products import Packing


class Plan:
    """Launches over these buffers: the program's inputs, `allocations`, one for `faults` if there are any, and one for
    each of `packings` (an input, and how to rearrange it). Compiled when first run.

    `results` are the buffers of the program's outputs, and `written` the inputs that it updates in place.
    """

    def __init__(self, program: Program, backend: Backend) -> None:
        self.backend = backend
        buffers, lowered = self._lower(program)
        steps = [part for step in lowered for part in self._in_parts(step, buffers)]
        steps, self.results = reuse_temporaries(steps, buffers, [buffers.home(n) for n in program.outputs])
        self.allocations = buffers.allocations
        self.written = [buffer for buffer in self.results if buffer < buffers.inputs]
        self.faults = [_fault(program, guard) for guard in buffers.guards]
        self.fault_buffer = buffers.inputs + len(self.allocations)
        self.packings: list[tuple[int, Packing]] = []
        updated = {buffers.owner[n] for n, entry in enumerate(program.entries) if entry.op == "update"}
        steady = {
            entry.attribute for n, entry in enumerate(program.entries) if entry.op == "buffer" and n not in updated
        }
        self.steps = [self._with_packing(step, steady) for step in steps]

    def _lower(self, program: Program) -> tuple[Buffers, list[Step]]:
        alone: dict[int, str] = {}
        while True:
            buffers, known = Buffers(program), len(alone)
            steps = lower_groups(group_nodes(program, alone), buffers, alone)
            for step in steps:
                if step.product is not None and (library := self.backend.library(step.launch)):
                    alone.setdefault(step.product, f"{library} computes the product")
            if len(alone) == known:
                return buffers, steps

    def _in_parts(self, step: Step, buffers: Buffers) -> list[Step]:
        parts = self.backend.reduction_parts(step.launch) if can_split(step.launch) else 1
        if parts == 1 or step.launch.extents[1][0] == 1:
            return [step]
        first, second = split(step.launch, parts, buffers.allocate)
        return [Step(first, "a long reduction is shared among all threads"), Step(second, step.reason)]

    def _with_packing(self, step: Step, steady: set[int]) -> Step:
        product = step.launch.product
        if product is None or product.right.buffer not in steady or not (how := self.backend.packing(step.launch)):
            return step
        wanted, known = (product.right.buffer, how.key), [(buffer, each.key) for buffer, each in self.packings]
        if wanted not in known:
            self.packings.append((product.right.buffer, how))
        buffer = self.fault_buffer + bool(self.faults) + [*known, wanted].index(wanted)
        product = product._replace(right=product.right._replace(buffer=buffer), packed=True)
        return step._replace(launch=dataclasses.replace(step.launch, product=product))

    @functools.cached_property
    def runner(self) -> Runner:
        return self.backend.bind([step.launch for step in self.steps]) if self.steps else lambda scalars, *buffers: None

    def prepare(self, inputs: Sequence[Memory], packed: Sequence[Memory] = ()) -> list[Memory]:
        """Compile, and gather the buffers for one run."""
        self.runner  # noqa: B018
        allocated = [self.backend.allocate(shape, dtype) for shape, dtype in self.allocations]
        return [*inputs, *allocated, *([self.no_faults()] if self.faults else ()), *packed]

    def no_faults(self) -> Memory:
        return self.backend.upload(np.zeros(len(self.faults), INT64))

    def errors(self, memory: Memory) -> list[Exception | None]:
        """For each output, the error that one of its guards reported in the fault buffer of a run."""
        reported = np.empty(len(self.faults), INT64)
        self.backend.download(memory, reported)
        errors: list[Exception | None] = [None] * len(self.results)
        for value, (error, message, outputs) in zip(reported.tolist(), self.faults, strict=True):
            for output in outputs if value else ():
                errors[output] = errors[output] or error(message.format(value))
        return errors


def _fault(program: Program, guard: int) -> tuple[type[Exception], str, list[int]]:
    """A guard's error and message, and the outputs that depend on it."""
    spoiled = {guard}
    for n in range(guard, len(program.entries)):
        if not spoiled.isdisjoint(program.entries[n].args):
            spoiled.add(n)
    error, message = program.entries[guard].attribute
    return error, message, [n for n, output in enumerate(program.outputs) if output in spoiled]


@functools.lru_cache(maxsize=512)
def plan_for(program: Program, backend: Backend) -> Plan:
    return Plan(program, backend)
