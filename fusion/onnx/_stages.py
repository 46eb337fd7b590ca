"""Runs a graph as a few regions. One ends where a shape, a branch or a count depends on the data that it computes."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.trace import active
from fusion._array.transfer import asarray
from fusion._array.varying import pin
from fusion._jit.explanation import Explanation
from fusion._jit.sizing import Foresight, foresight
from fusion._operator import ReplayedOperator
from fusion.core import float_errors
from fusion.core.sizes import varies
from fusion.onnx._constants import Constants
from fusion.onnx._evaluation import ON_HOST, evaluate, of_sizes, on_device, results
from fusion.onnx._graph import ModelGraph, ModelNode, needed_for
from fusion.onnx._registry import Form, Trait

_MOST_NODES = 2500  # in a region, whose record is bounded

Report = dict[Any, Explanation] | None
OpenAxes = dict[str, list[int]]  # for some tensors, the axes whose extents will differ from run to run


def _wanted_on_host(nodes: list[ModelNode], constants: Constants) -> set[ModelNode]:
    """The nodes whose results are needed as numbers, and follow from constants and shapes alone."""
    from_shapes = set(constants.values)
    for node in nodes:
        if node.has(Trait.MEASURES) or (not node.has(Trait.APART) and from_shapes.issuperset(node.reads)):
            from_shapes.update(node.outputs)
    wanted, in_numpy = set[str](), set[ModelNode]()
    for node in reversed(nodes):
        if from_shapes.intersection(wanted.intersection(node.outputs)) and not node.has(Trait.MEASURES):
            in_numpy.add(node)
            wanted.update(node.reads)
        elif not node.has(Trait.APART):
            wanted.update(name for name, form in node.forms if name and form in ON_HOST)
    return in_numpy


class _Compiled:
    """Nodes that are one region. Its arguments are its `tensors`, its `numbers` and its weights."""

    def __init__(self, nodes: list[ModelNode], constants: Constants, in_numpy: set[ModelNode], later: set[str]) -> None:
        self.nodes, self.constants, self.in_numpy = nodes, constants, in_numpy
        made = {name: None for node in nodes for name in node.outputs}
        uses = [(name, self._is_on_host(node, name, form)) for node in nodes for name, form in node.forms if name]
        given = dict.fromkeys(use for use in uses if use[0] not in made and use[0] not in constants.values)
        self.numbers = [name for name, is_on_host in given if is_on_host]
        self.tensors = [name for name, is_on_host in given if not is_on_host]
        self.large = list(
            dict.fromkeys(name for name, is_on_host in uses if not is_on_host and constants.is_large(name))
        )
        self.weights = [*map(constants.resident, self.large)]
        self.outputs = [name for name in made if name in later]
        self.last_uses = {name: node for node in nodes for name in node.reads if name not in later}
        self.open_axes: OpenAxes = {}
        self.region = ReplayedOperator(lambda *args: self._record(args))

    def _is_on_host(self, node: ModelNode, name: str, form: Form) -> bool:
        return node in self.in_numpy or form in ON_HOST or (form is Form.KNOWN and name in self.constants.values)

    def _record(self, args: Sequence[Any]) -> tuple[Array, ...]:
        if (recorder := active.get()) is not None:
            recorder.recording.may_loop = False
        count = len(self.numbers)
        numbers = {name: _tensor_of(*each) for name, each in zip(self.numbers, args, strict=False)}
        values = dict(zip([*self.tensors, *self.large], args[count:], strict=True))

        def value(node: ModelNode, name: str, form: Form) -> Any:
            if self._is_on_host(node, name, form) and name in numbers:
                return numbers[name]
            is_own = name in values and not (name in self.constants.values and self._is_on_host(node, name, form))
            return values[name] if is_own else self.constants.values.get(name)

        for node in self.nodes:
            values |= evaluate(node, [value(node, *each) for each in node.forms], node in self.in_numpy)
            for name in node.reads:
                if self.last_uses.get(name) is node:
                    values.pop(name, None)
        outputs = tuple(on_device(values[name]) for name in self.outputs)
        self.open_axes = {
            name: _open_axes(each.shape, varies) for name, each in zip(self.outputs, outputs, strict=True)
        }
        return outputs

    def __call__(self, values: dict[str, Any], open_axes: OpenAxes, report: Report) -> None:
        numbers = [np.asarray(values[name]) for name in self.numbers]
        args = [(each.dtype, each.shape, tuple(each.ravel().tolist())) for each in numbers]
        args += [values[name] for name in self.tensors] + self.weights
        axes = {id(values[name]): open_axes[name] for name in self.tensors if name in open_axes}
        # A single number that kernels computed is a length. Among several, most are fixed, as those of a shape are.
        lengths = [each.item() for each in numbers if each.size == 1 and each.item() > 1]
        context = contextvars.copy_context()
        context.run(foresight.set, Foresight(axes, lengths))
        if report is not None and self not in report:
            report[self] = context.run(self.region.explain, *args, device=self.constants.device)
        values.update(zip(self.outputs, context.run(self.region, *args, device=self.constants.device), strict=True))
        open_axes.update(self.open_axes)


def _open_axes(shape: Sequence[Any] | None, is_open: Callable[[Any], bool]) -> list[int]:
    return [axis for axis, extent in enumerate(shape or ()) if is_open(extent)]


def _tensor_of(dtype: Any, shape: Any, items: Any) -> Any:
    shape = tuple(map(pin, shape))
    return of_sizes(items, shape) if dtype == np.int64 else np.array([*map(pin, items)], dtype).reshape(shape)


class _Apart:
    """A node that runs between regions. It is given `Array`s, and each of its graphs as a function."""

    def __init__(self, node: ModelNode, constants: Constants) -> None:
        self.node, self.constants = node, constants
        graphs = {name: each for name, each in node.attributes.items() if isinstance(each, ModelGraph)}
        self.bodies = {
            name: Stages(each, Constants(each, constants.device, constants)) for name, each in graphs.items()
        }

    def _operand(self, values: dict[str, Any], name: str, form: Form) -> Any:
        is_constant = name in self.constants.values
        if name and form in ON_HOST:
            return np.asarray(self.constants.values[name] if is_constant else values[name]).tolist()
        if not name or is_constant:
            return on_device(self.constants.resident(name)) if name else None
        return asarray(values[name], device=self.constants.device)

    def __call__(self, values: dict[str, Any], open_axes: OpenAxes, report: Report) -> None:
        around = {name: values[name] for name in self.node.captured if name in values}

        def function(body: Stages) -> Callable[..., list[Any]]:
            def run(*args: Any) -> list[Any]:
                return body(around | dict(zip((each.name for each in body.inputs), args, strict=True)), report)

            run.outputs = body.declared  # type: ignore[attr-defined]
            return run

        attributes = self.node.attributes | {name: function(body) for name, body in self.bodies.items()}
        with float_errors.unasked():
            values |= results(self.node, [self._operand(values, *each) for each in self.node.forms], attributes)
        if self.node.op_type == "NonZero":
            open_axes[self.node.outputs[0]] = [1]
        elif self.node.op_type.endswith("Like"):
            open_axes[self.node.outputs[0]] = open_axes.get(self.node.inputs[0], [])


class Stages:
    """Computes these `outputs` of a graph, by default all."""

    def __init__(self, graph: ModelGraph, constants: Constants, outputs: Sequence[str] | None = None) -> None:
        self.inputs, self.declared, self.constants = graph.inputs, graph.outputs, constants
        self.outputs = [each.name for each in graph.outputs] if outputs is None else outputs
        self._open_axes = {each.name: _open_axes(each.shape, lambda x: type(x) is not int) for each in graph.inputs}
        nodes = needed_for(constants.nodes, self.outputs)
        in_numpy = _wanted_on_host(nodes, constants)
        self._stages: list[tuple[_Compiled | _Apart, set[str]]] = []
        later = set(self.outputs)
        for run in reversed(_runs(nodes, in_numpy)):
            is_apart = run[0].has(Trait.APART)
            stage = _Apart(run[0], constants) if is_apart else _Compiled(run, constants, in_numpy, later)
            reads = {name for node in run for name in node.reads}
            self._stages.insert(0, (stage, reads - later))
            later = later | reads

    def __call__(self, values: dict[str, Any], report: Report = None) -> list[Any]:
        """`report` gets the explanation of each region."""
        open_axes = dict(self._open_axes)
        for stage, spent in self._stages:
            stage(values, open_axes, report)
            for name in spent & values.keys():
                del values[name]
        return [values[name] if name in values else np.asarray(self.constants.values[name]) for name in self.outputs]


def _runs(nodes: list[ModelNode], in_numpy: set[ModelNode]) -> list[list[ModelNode]]:
    """The nodes of each stage. There are as few regions as may be, and a node is in the last one that will do."""
    maker = {name: node for node in nodes for name in node.outputs if name}
    # Regions have even levels, and the nodes that run apart have the odd ones between.
    levels: dict[ModelNode, int] = {}
    gaps: dict[ModelNode, list[tuple[ModelNode, int]]] = {}  # the nodes that it reads, and by how much they must lead
    for node in nodes:
        on_host = {name for name, form in node.forms if form in ON_HOST}
        sources = [(maker[name], name in on_host) for name in node.reads if name in maker]
        gaps[node] = [(x, waits and x not in in_numpy and not x.has(Trait.MEASURES)) for x, waits in sources]
        level = max((levels[source] + gap for source, gap in gaps[node]), default=0)
        levels[node] = level + (level + node.has(Trait.APART)) % 2
    latest: dict[ModelNode, int] = {}
    for node in reversed(nodes):
        if node in latest and not node.has(Trait.APART):
            levels[node] = latest[node] - latest[node] % 2
        for source, gap in gaps[node]:
            latest[source] = min(latest.get(source, levels[node]), levels[node] - gap)
    runs: list[list[ModelNode]] = []
    for level, together in itertools.groupby(sorted(nodes, key=levels.__getitem__), levels.__getitem__):
        run, most = list(together), 1 if level % 2 else _MOST_NODES
        runs += [run[start : start + most] for start in range(0, len(run), most)]
    return runs
