"""From pending nodes to a plan on one device, with the memory that it reads."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusion._devices import Placement, cpu
from fusion._plan.plan import Plan, plan_for
from fusion._plan.program import Program, linearise
from fusion.core import graph
from fusion.core.backend import Backend, Memory
from fusion.core.dtypes import FLOAT64, DType, HostArray, Shape, unsigned_like
from fusion.core.graph import Buffer, Node
from fusion.core.interpreter import interpret
from fusion.quant.table_pass import substituted, use_tables

_MOST_TABLES = 128  # at most 64 MB, if all have 65,536 float64 entries
_tables: dict[tuple[Program, bytes, Backend | None], Node] = {}


class Work(NamedTuple):
    """A plan with its arguments. `home` is the back end of the buffers that it makes."""

    plan: Plan
    scalars: bytes
    inputs: list[Node]
    home: Backend | None


def dispatch(outputs: Sequence[Node], placement: Placement) -> Work:
    """Nothing is compiled or run yet."""
    if placement.backend.info.lacks and any(node.dtype == FLOAT64 for node in graph.ancestors(outputs)):
        # Tables are filled on the host, so they may take the float64 work away.
        tabled = use_tables(outputs, functools.partial(_tabulate, cpu()))
        if any(node.dtype == FLOAT64 for node in graph.ancestors(tabled)):
            placement = placement.for_float64()
    program, inputs, scalars = linearise(use_tables(outputs, functools.partial(_tabulate, placement.backend)))
    return Work(plan_for(program, placement.backend), scalars, inputs, placement.home)


def move(memory: Memory, source: Backend | None, target: Backend | None, shape: Shape, dtype: DType) -> Memory:
    """The memory as it is if it is on `target`, else a copy there. None is the host."""
    if source is target:
        return memory
    if source is not None:
        host = cpu().allocate(shape, dtype)
        source.download(memory, host)
        memory = host
    return memory if target is None else target.upload(memory)


def memory_on(node: Node, home: Backend | None) -> Memory:
    """The contents of a buffer node, there. Constants are sent to each device once."""
    held: Buffer = node.attribute
    if held.memory is None and held.fill is not None:
        held.memory = held.fill()
    if not held.constant or home is None or held.backend is home:
        return move(held.memory, held.backend, home, node.shape, node.dtype)
    if held.copies is None:
        held.copies = {}
    if home not in held.copies:
        held.copies[home] = move(held.memory, held.backend, home, node.shape, node.dtype)
    return held.copies[home]


@functools.cache
def _every_value(dtype: DType) -> HostArray:
    return np.arange(1 << 8 * dtype.itemsize, dtype=unsigned_like(dtype)).view(dtype)


def _tabulate(backend: Backend, node: Node, source: Node) -> Node:
    """NumPy defines a table on 8-bit codes. One on 16-bit codes is filled by the kernel that it replaces."""
    entries = substituted(node, source, graph.known(_every_value(source.dtype)))
    program, inputs, scalars = linearise([entries])
    key = program, scalars, None if source.dtype.itemsize == 1 else backend
    table = _tables.pop(key, None)
    if table is None and key[2] is None:
        table = graph.known(np.ascontiguousarray(interpret(entries)))
    elif table is None:
        if any(entry.dtype == FLOAT64 for entry in program.entries) and "float64" in backend.info.lacks:
            backend = cpu()
        work = Work(plan_for(program, backend), scalars, inputs, Placement(backend, named=True).home)
        held = Buffer(None, work.home, constant=True, fill=functools.partial(_fill, work))
        table = graph.buffer(held, entries.shape, entries.dtype)
    _tables[key] = table
    for oldest in list(_tables)[:-_MOST_TABLES]:
        _tables.pop(oldest, None)
    # A new node each time, so that its place in the program does not depend on when the table was made.
    return graph.buffer(table.attribute, table.shape, table.dtype)


def _fill(work: Work) -> Memory:
    buffers = work.plan.prepare([memory_on(node, work.home) for node in work.inputs])
    work.plan.runner(work.scalars, *buffers)
    return buffers[work.plan.results[0]]
