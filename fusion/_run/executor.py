"""Runs a plan: allocates, packs weights, launches, counts, and reads faults.

A run is written as straight-line Python. A replay takes those lines among its own, so that a warm call pays for no loop
and no further frame. All else runs them as a function of their own, through `prepared`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, SupportsBytes

import numpy as np

from fusion._plan.plan import Plan
from fusion._run.memory import memory_on, packed
from fusion._run.namespace import Namespace
from fusion.core.backend import Backend, Memory, Runner
from fusion.core.counters import counters
from fusion.core.dtypes import INT64
from fusion.core.graph import Node

Errors = list[Exception | None]  # for each output of a plan
Prepared = tuple[list[Memory], Callable[[bytes], Errors]]


class Work(NamedTuple):
    """A plan with its arguments. `home` is the back end of the buffers that it makes."""

    plan: Plan
    cells: tuple[SupportsBytes, ...]
    inputs: list[Node]
    home: Backend | None

    @property
    def scalars(self) -> bytes:
        return b"".join(map(bytes, self.cells))


class Execution(NamedTuple):
    """The text of one run."""

    prepare: list[str]  # lines that set the variables of `buffers`, and change nothing else
    launch: list[str]
    errors: str | None  # an expression that waits for the launches and gives their `Errors`, if there can be any
    buffers: list[str]


def execution(
    plan: Plan,
    space: Namespace,
    scalars: str,
    inputs: Sequence[str],
    holders: Mapping[int, str | None],
    names: Mapping[int, str],
    counted: bool = True,
    runner: str | None = None,
) -> Execution:
    """Compile the plan's kernels, and write its run.

    `scalars` and `inputs` are expressions. So are `holders`: for each input that is packed, its `Buffer`.
    `names` are variables for buffers that the plan makes, by number. Any other buffer is `t` and its number.
    `runner` is an expression for the plan's `Runner`, if it is bound elsewhere.
    `inputs` may go on into the allocations.
    """
    backend = space.name(plan.backend)
    made = [allocation(plan, space, buffer) for buffer in range(len(inputs), plan.fault_buffer)]
    if plan.faults:
        made.append(f"{backend}.upload({space.name(np.zeros(len(plan.faults), INT64))})")
    buffers = [text if text.isidentifier() else f"t{n}" for n, text in enumerate(inputs)]
    made += [
        f"{space.name(packed)}({holders[n]}, {backend}, {space.name(how)}, {buffers[n]})" for n, how in plan.packings
    ]
    buffers += [names.get(n, f"t{n}") for n, _ in enumerate(made, len(inputs))]
    prepare = [f"{name} = {text}" for name, text in zip(buffers, (*inputs, *made), strict=True) if name != text]
    launch = [f"{runner or space.name(runner_of(plan))}({', '.join([scalars, *buffers])})"] if plan.steps else []
    if counted:
        launch.append(counting(space, len(plan.steps)))
    errors = space.call(_errors, space.name(plan), buffers[plan.fault_buffer]) if plan.faults else None
    return Execution(prepare, launch, errors, buffers)


def allocation(plan: Plan, space: Namespace, buffer: int) -> str:
    shape, dtype = space.names(*plan.allocations[buffer - plan.inputs])
    return f"{space.name(plan.backend)}.allocate({shape}, {dtype})"


def counting(space: Namespace, launches: int) -> str:
    return f"{space.name(counters)}.launches += {launches}"


def prepared(work: Work, counted: bool = True) -> Prepared:
    """The buffers of one run, and a function that launches it with `work.scalars`."""
    inputs = [memory_on(node, work.home) for node in work.inputs]
    return _preparer(work.plan, len(inputs), counted)(inputs, work.inputs)


@functools.lru_cache(maxsize=512)
def runner_of(plan: Plan) -> Runner:
    return plan.backend.bind([step.launch for step in plan.steps])


@functools.lru_cache(maxsize=512)
def _preparer(plan: Plan, count: int, counted: bool) -> Callable[[list[Memory], list[Node]], Prepared]:
    space, inputs = Namespace(), [f"inputs[{n}]" for n in range(count)]
    holders = {n: f"nodes[{n}].attribute" for n, _ in plan.packings}
    run = execution(plan, space, "scalars", inputs, holders, {}, counted)
    errors = run.errors or f"[None] * {len(plan.results)}"
    launch = ["def launch(scalars):", *(f"    {line}" for line in run.launch), f"    return {errors}"]
    return space.define("inputs, nodes", [*run.prepare, *launch, f"return [{', '.join(run.buffers)}], launch"])


def _errors(plan: Plan, faults: Memory) -> Errors:
    reported = faults
    if type(faults) is not np.ndarray:
        reported = np.empty(len(plan.faults), INT64)
        plan.backend.download(faults, reported)
    return plan.errors(reported) if np.count_nonzero(reported) else [None] * len(plan.results)
