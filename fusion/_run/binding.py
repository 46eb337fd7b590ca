"""Runs a plan whose sizes vary. For values that are new, it is chosen and bound by generated arithmetic."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusion._plan.plan import Plan
from fusion._run.executor import Errors, Execution, allocation, counting, execution
from fusion._run.namespace import Namespace
from fusion._run.workspace import carving
from fusion.core.backend import Runner
from fusion.core.cases import Cases
from fusion.core.kernel import Launch

# Bound runs are kept for this many values, but with no more launches than this in all: each takes some 400 bytes.
_MOST_VALUES, _MOST_LAUNCHES = 1024, 16_384
_MOST_PLANS = 64

Run = Callable[..., Errors | None]
Prepared = tuple[Run | None, Cases[Sequence[Launch], Runner]]


class Binder:
    """The plans of one program agree in their inputs and results, and may differ in any other buffer.

    So a run takes the block of scalars, those buffers, and the `Buffer` of each input that may be packed. It makes the
    rest itself, and gives the plan's errors if there can be any.
    """

    def __init__(self, plan: Plan) -> None:
        assert plan.cases is not None
        self._today, self._plans = plan, plan.cases
        self._shared = max(plan.inputs - 1, *plan.results) + 1
        self._held = sorted(plan.program.lasting)
        self._room = max(1, min(_MOST_VALUES, _MOST_LAUNCHES // (len(plan.steps) + 1)))
        self._bound: dict[Any, Run] = {}
        self._prepared: dict[Plan, Prepared] = {}

    def text(self, space: Namespace) -> str:
        """An expression for the run, in terms of the plan's variables. It compiles whatever kernels are new."""
        variables = ", ".join(self._plans.variables)
        return f"{space.name(self._bound)}.get(({variables})) or {space.call(self._bind, variables)}"

    def execution(
        self,
        run: str,
        space: Namespace,
        scalars: str,
        inputs: Sequence[str],
        holders: Mapping[int, str | None],
        names: Mapping[int, str],
    ) -> Execution:
        """As `executor.execution`, given the variable of the run."""
        plan = self._today
        made = [allocation(plan, space, buffer) for buffer in range(plan.inputs, self._shared)]
        buffers = [text if text.isidentifier() else f"t{n}" for n, text in enumerate(inputs)]
        buffers += [names[buffer] for buffer in range(plan.inputs, self._shared)]
        prepare = [f"{name} = {text}" for name, text in zip(buffers, (*inputs, *made), strict=True) if name != text]
        arguments = ", ".join([scalars, *buffers, *(str(holders[n]) for n in self._held)])
        launch = [f"errors = {run}({arguments})", counting(space, len(plan.steps))]
        return Execution(prepare, launch, "errors or ()", buffers)

    def _bind(self, *values: int) -> Run:
        plan = self._plans(*values)
        around, runners = self._prepared.get(plan) or self._prepare(plan)
        runner = runners(*values)
        run = runner if around is None else functools.partial(around, runner, *values)
        if len(self._bound) >= self._room:
            self._bound.clear()
        self._bound[values if len(values) > 1 else values[0]] = run
        return run

    def _prepare(self, plan: Plan) -> Prepared:
        """What a run does around the runner, if anything; and the runners."""
        space, variables = Namespace(), self._plans.variables
        given, holders = [f"t{n}" for n in range(self._shared)], {n: f"h{n}" for n in self._held}
        temporaries = plan.allocations[self._shared - plan.inputs :]
        is_carved = temporaries and plan.backend.info.name == "cpu"
        borrow, carved, give_back = carving(space, temporaries) if is_carved else ([], [], "")
        prepare, launch, errors, _ = execution(plan, space, "scalars", given + carved, holders, {}, False, "runner")
        more = len(plan.steps) - len(self._today.steps)  # than the replay counts
        around = None
        if prepare or holders or more or not launch:
            parameters = ", ".join(["runner", *variables, "scalars", *given, *holders.values()])
            lines = [*borrow, *prepare, *launch, give_back, counting(space, more), f"return {errors}"]
            around = space.define(parameters, lines)
        if len(self._prepared) >= _MOST_PLANS:
            self._prepared.clear()
        launches: Sequence[Launch] = tuple(step.launch for step in plan.steps)
        prepared = self._prepared[plan] = around, Cases(plan.backend.bind, launches, variables)
        return prepared
