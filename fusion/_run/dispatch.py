"""From pending nodes to a plan on one device, with the memory that it reads."""

import functools
from collections.abc import Sequence

from fusion._plan import costs
from fusion._plan.boxes import in_boxes, in_one_sweep
from fusion._plan.picking import by_position
from fusion._plan.plan import plan_for
from fusion._plan.program import linearise
from fusion._plan.stencils import borders_only, by_turns, read_back
from fusion._run.devices import Placement, cpu
from fusion._run.executor import Work, prepared
from fusion.core import graph
from fusion.core.backend import Backend, Memory
from fusion.core.dtypes import FLOAT64, part_of
from fusion.core.graph import Buffer, Node
from fusion.quant.table_pass import use_tables
from fusion.quant.tables import table_of


def dispatch(outputs: Sequence[Node], placement: Placement) -> list[Work]:
    """Equal ways to compute the outputs, of which the first streams best. Nothing is compiled or run yet."""
    if placement.backend.info.lacks and _needs_float64(outputs):
        # Tables are filled on the host, so they may take the float64 work away.
        tabled = _with_tables(outputs, cpu())
        if _needs_float64(tabled):
            placement = placement.for_float64()
    forms = _without_joins(read_back(_with_tables(outputs, placement.backend)), placement)
    return [_work(form, placement) for form in forms]


def _needs_float64(outputs: Sequence[Node]) -> bool:
    return any(part_of(node.dtype) == FLOAT64 for node in graph.ancestors(outputs))


def _work(outputs: Sequence[Node], placement: Placement) -> Work:
    program, inputs, cells = linearise(outputs)
    return Work(plan_for(program, placement.backend), cells, inputs, placement.home)


def _without_joins(outputs: list[Node], placement: Placement) -> list[list[Node]]:
    """Equal forms of the outputs. Many joins of one shape can share their launches, so picking does not always win."""
    if placement.home is None:
        swept = in_one_sweep(in_boxes(outputs, costs.BOXES_ON_HOST), costs.SWEEPS_ON_HOST)
        return [borders_only(by_turns(swept))]
    picked = by_position(outputs, costs.BOXES_ON_DEVICE, costs.picking_limit(placement.backend.info.memory))
    return [in_boxes(form, costs.BOXES_ON_DEVICE) for form in ([outputs] if picked == outputs else [outputs, picked])]


def _with_tables(outputs: Sequence[Node], backend: Backend) -> list[Node]:
    def fill(entries: Node) -> Node:
        return table_of(entries, backend, lambda: _filled_by_kernel(entries, backend))

    return use_tables(outputs, backend.info, fill)


def _filled_by_kernel(entries: Node, backend: Backend) -> Buffer:
    """A table whose kernel runs when it is first needed."""
    if "float64" in backend.info.lacks and _needs_float64([entries]):
        backend = cpu()
    work = _work([entries], Placement(backend, named=True))
    return Buffer(None, work.home, constant=True, fill=functools.partial(_fill, work))


def _fill(work: Work) -> Memory:
    buffers, launch = prepared(work, counted=False)
    launch(work.scalars)
    return buffers[work.plan.results[0]]
