"""Exporters write the same work many times over: a shape, a mask, the positions that a mask selects."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from fusion.onnx._graph import ModelGraph, ModelNode
from fusion.onnx._registry import OPERATORS

# Larger constants are not compared.
_MOST_COMPARED = 64


def without_repeats(nodes: list[ModelNode], constants: Mapping[str, Any]) -> list[ModelNode]:
    """Equal nodes, where all read the first of those that do the same. The others become an `Identity` of it."""
    keys = {name: _key(value) for name, value in constants.items()}
    firsts: dict[str, str] = {}
    known: dict[Hashable, ModelNode] = {}
    kept = []
    for given in nodes:
        node = dataclasses.replace(given, inputs=[firsts.get(name, name) for name in given.inputs])
        inputs = tuple([keys.get(name, name) for name in node.inputs])
        attributes = tuple([(name, _key(value)) for name, value in node.attributes.items()])
        first = known.setdefault((node.operator, inputs, attributes, tuple(map(bool, node.outputs))), node)
        if first is node or node.operator.named("seed"):
            kept.append(node)
            continue
        for name, source in zip(filter(None, node.outputs), filter(None, first.outputs), strict=True):
            firsts[name] = source
            kept.append(ModelNode("Identity", node.name, OPERATORS["", "Identity"][0], [source], [name], {}))
    return kept


def _key(value: Any) -> Hashable:
    if type(value) is np.ndarray and value.size <= _MOST_COMPARED:
        return value.dtype, value.shape, value.tobytes()
    return (id(value),) if isinstance(value, ModelGraph) or hasattr(value, "__array__") else (repr(value),)
