"""A program made ready for one device."""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator

import numpy as np

from fusion._plan import costs
from fusion._plan.attention import find_softmaxes, joined, without_softmaxes
from fusion._plan.exchanges import with_exchanges
from fusion._plan.grouping import group_nodes
from fusion._plan.limits import check_kernels
from fusion._plan.memory import Buffers, Step, lower_groups, reuse_temporaries
from fusion._plan.pipelines import in_pipelines
from fusion._plan.program import Program
from fusion._plan.riders import with_riders
from fusion._plan.scan_parts import can_cut, cut_scans
from fusion._plan.splitting import SHARED, can_split, split
from fusion._plan.tiles import in_tiles, is_large
from fusion.core.backend import Backend
from fusion.core.cases import Cases
from fusion.core.dtypes import HostArray, Shape
from fusion.core.ledger import ledger_of, variables_in
from fusion.core.operations import OVERWRITING, Failure, Op
from fusion.core.products import Packing
from fusion.core.sizes import Unhashable, spelling

# Stands for any shape. No single value has as many bytes, so none shares a temporary with such an array.
_ANY_SHAPE = (1009,)
_MOST_PINNED = 6


class Plan:
    """Launches over these buffers: the program's `inputs`, `allocations`, one for `faults` if there are any, and one
    for each of `packings` (an input, and how to rearrange it).

    `results` are the buffers of the program's outputs, and `written` the inputs that it updates in place.

    If sizes vary, this is the plan for today's, and `cases` gives that for any others.
    """

    cases: "Cases[Program, Plan] | None" = None

    def __init__(self, program: Program, backend: Backend, pins: Iterator[bool] | None = None) -> None:
        """Tiles pin sizes. If those vary, `pins` has an item for each further plan that may do so."""
        self.program = program
        self.backend = backend
        self._terms = costs.ON_HOST._replace(tiles=is_large(program)) if backend.tile_bytes else costs.ON_DEVICE
        buffers, steps = self._with_attention(program)
        results = [buffers.home(n) for n in program.outputs]
        if backend.takes_pipelines and len(steps) > 1 and is_large(program) and (pins is None or next(pins, False)):
            steps = in_pipelines(steps, buffers, results, backend)
        if backend.exchanges_buffers:
            steps = with_exchanges(steps, buffers, results)
        if backend.takes_pipelines:
            steps = with_riders(steps, buffers, backend)
        steps = [part for step in steps for part in self._in_parts(step, buffers)]
        may_tile = self._terms.tiles and len(steps) > 1
        steps, self.results = reuse_temporaries(steps, buffers, results, keeps_shapes=may_tile)
        if may_tile and (pins is None or next(pins, False)):
            steps = in_tiles(steps, [shape for shape, _ in buffers.kinds], backend.tile_bytes)
        self.inputs, self.allocations = buffers.inputs, buffers.allocations
        self.written = [buffer for buffer in self.results if buffer < buffers.inputs]
        self.faults: list[Failure] = [program.entries[guard].attribute for guard in buffers.guards]
        self._exposure = _exposure(program, buffers.guards)
        self.fault_buffer = buffers.inputs + len(self.allocations)
        self.packings: list[tuple[int, Packing]] = []
        updated = [
            program.entries[buffers.owner[n]] for n, entry in enumerate(program.entries) if entry.op in OVERWRITING
        ]
        steady = program.lasting.difference(entry.attribute for entry in updated if entry.op == Op.BUFFER)
        self.steps = [self._with_packing(step, steady) for step in steps]
        self.kernels = frozenset(part.kernel for step in self.steps for part in step.launch.parts)
        check_kernels(self.kernels)

    def _with_attention(self, program: Program) -> tuple[Buffers, list[Step]]:
        softmaxes = find_softmaxes(program, self.backend)
        while True:
            buffers, steps = self._lower(without_softmaxes(program, softmaxes))
            results, taken = [buffers.home(n) for n in program.outputs], []
            for softmax in softmaxes:
                if fewer := joined(steps, buffers.home(softmax.scores), softmax, results):
                    steps = fewer
                    taken.append(softmax)
            if len(taken) == len(softmaxes):
                return buffers, steps
            softmaxes = taken

    def _lower(self, program: Program) -> tuple[Buffers, list[Step]]:
        alone: dict[int, str] = {}
        while True:
            buffers, known = Buffers(program), len(alone)
            steps = lower_groups(group_nodes(program, alone, self._terms), buffers, alone)
            if len(alone) == known:
                return buffers, steps

    def _in_parts(self, step: Step, buffers: Buffers) -> list[Step]:
        parts = self.backend.reduction_parts(step.launch) if can_split(step.launch) or can_cut(step.launch) else 1
        if parts == 1 or step.launch.extents[1][0] == 1:
            return [step]
        if step.launch.kernel.scans:
            reasons = *["a long scan is shared among all threads"] * 2, step.reason
            return [*map(Step, cut_scans(step.launch, parts, buffers.allocate), reasons)]
        first, second = split(step.launch, parts, buffers.allocate)
        return [Step(first, SHARED), Step(second, step.reason)]

    def _with_packing(self, step: Step, steady: frozenset[int]) -> Step:
        product = None if step.launch.attention else step.launch.product
        if product is None or product.right.buffer not in steady or not (how := self.backend.packing(step.launch)):
            return step
        wanted, known = (product.right.buffer, how.key), [(buffer, each.key) for buffer, each in self.packings]
        if wanted not in known:
            self.packings.append((product.right.buffer, how))
        buffer = self.fault_buffer + bool(self.faults) + [*known, wanted].index(wanted)
        product = product._replace(right=product.right._replace(buffer=buffer), packed=True)
        return step._replace(launch=dataclasses.replace(step.launch, product=product))

    def resized(self, program: Program, shape: Shape) -> "Plan":
        """The plan of `program`, which has `shape` wherever this one has `_ANY_SHAPE`."""
        plan, extents = copy.copy(self), ((math.prod(shape),),)
        plan.program = program
        plan.allocations = [(shape if old == _ANY_SHAPE else old, dtype) for old, dtype in self.allocations]
        plan.steps = [
            step._replace(launch=dataclasses.replace(step.launch, extents=extents))
            if step.launch.extents == (_ANY_SHAPE,)
            else step
            for step in self.steps
        ]
        return plan

    def errors(self, reported: HostArray) -> list[Exception | None]:
        """For each output, the error that one of its guards reported in the fault buffer of a run."""
        failed = sum(1 << n for n in np.flatnonzero(reported).tolist())

        def first(guards: int) -> Exception:
            position = (guards & -guards).bit_length() - 1
            return self.faults[position].about(int(reported[position]))

        return [first(guards & failed) if guards & failed else None for guards in self._exposure]


def _exposure(program: Program, guards: dict[int, int]) -> list[int]:
    """For each output, the positions of the guards that it depends on, as the bits of a number."""
    beneath = [0] * len(program.entries)
    for n, entry in enumerate(program.entries if guards else ()):
        own = 1 << guards[n] if n in guards else 0
        beneath[n] = functools.reduce(operator.or_, (beneath[arg] for arg in entry.args), own)
    return [beneath[output] for output in program.outputs]


def plan_for(program: Program, backend: Backend) -> Plan:
    try:
        return _plan_of_fixed_sizes(program, backend)
    except Unhashable:
        ledger = ledger_of(program)
    assert ledger is not None
    if (key := (spelling(program), backend)) not in ledger.kept:
        variables = variables_in(program)
        pins = iter([True] * _MOST_PINNED)
        cases = Cases(functools.partial(Plan, backend=backend, pins=pins), program, tuple(variables))
        plan = ledger.kept[key] = copy.copy(cases(*variables.values()))
        allocations, steps = ledger.adopted((tuple(plan.allocations), tuple(plan.steps)))
        plan.program, plan.allocations, plan.steps, plan.cases = program, list(allocations), list(steps), cases
    return ledger.kept[key]  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=512)
def _plan_of_fixed_sizes(program: Program, backend: Backend) -> Plan:
    """Plain arithmetic is grouped alike at every size, so a new size is spared that: 40% of the cost of a new shape."""
    if (shape := program.only_shape()) is None:
        return Plan(program, backend)
    return _plan_of_any_size(program.reshaped(shape, _ANY_SHAPE), backend).resized(program, shape)


_plan_of_any_size = functools.lru_cache(maxsize=128)(functools.partial(Plan, pins=iter(())))
