"""A model as it is loaded: nodes that name their values, with nothing left of the file's format."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fusion.core.dtypes import DType, HostArray
from fusion.onnx._registry import Form, OnnxOperator, Trait


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. Each extent of `shape` is a number, a name or None. It is None if the rank is open."""

    name: str
    type: str
    shape: list[int | str | None] | None
    dtype: DType | None = field(repr=False)


@dataclass(eq=False)
class ModelNode:
    """An input or an output that is left out has the empty name. An attribute may be a `ModelGraph`."""

    op_type: str
    name: str
    operator: OnnxOperator
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    @functools.cached_property
    def forms(self) -> list[tuple[str, Form]]:
        return list(zip(self.inputs, self.operator.forms(len(self.inputs)), strict=True))

    @functools.cached_property
    def captured(self) -> list[str]:
        """The values that its graphs take from around them."""
        graphs = [each for each in self.attributes.values() if isinstance(each, ModelGraph)]
        return list(dict.fromkeys(name for graph in graphs for name in graph.free))

    @functools.cached_property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *self.captured]

    def has(self, trait: Trait) -> bool:
        return trait in self.operator.traits

    def __str__(self) -> str:
        return f"the {self.op_type} node {self.name or next(filter(None, self.outputs), '')!r}"


@dataclass(eq=False)
class ModelGraph:
    nodes: list[ModelNode]
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    constants: dict[str, HostArray]

    @property
    def free(self) -> list[str]:
        own = {*self.constants, *(each.name for each in self.inputs), *(x for n in self.nodes for x in n.outputs)}
        used = [*(name for node in self.nodes for name in node.reads), *(each.name for each in self.outputs)]
        return [name for name in dict.fromkeys(used) if name not in own]


def needed_for(nodes: list[ModelNode], outputs: Iterable[str]) -> list[ModelNode]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]
