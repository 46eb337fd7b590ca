"""A graph's constants: what follows from them is worked out once, and the large ones are kept on the device."""

from typing import Any

import numpy as np

from fusion._array.array import Role
from fusion._array.operands import over_host
from fusion._array.qarray import QArray, holding
from fusion._array.transfer import asarray
from fusion._run.devices import resolve
from fusion.onnx._evaluation import evaluate
from fusion.onnx._graph import ModelGraph, ModelNode
from fusion.onnx._registry import Trait
from fusion.onnx._repeats import without_repeats

# A constant of up to this many elements is part of a region's record. A larger one is an argument.
_MOST_RECORDED = 16
_FILTERS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # the position among the inputs


class Constants:
    def __init__(self, graph: ModelGraph, device: str, around: "Constants | None" = None) -> None:
        own = {each.name for each in graph.inputs}
        inherited = {} if around is None else {name: x for name, x in around.values.items() if name not in own}
        self.values: dict[str, Any] = inherited | graph.constants
        self.device = device
        self.nodes: list[ModelNode] = []  # those that are left to run
        self._resident: dict[str, Any] = {}
        for node in graph.nodes:
            if node.has(Trait.APART) or not all(name in self.values for name in node.reads):
                self.nodes.append(node)
                continue
            with np.errstate(all="ignore"):
                self.values |= evaluate(node, [self.values.get(name) for name in node.inputs], in_numpy=True)
        self.nodes = without_repeats(self.nodes, self.values)
        self._filters = {node.inputs[_FILTERS[node.op_type]] for node in self.nodes if node.op_type in _FILTERS}
        used = {name for node in self.nodes for name in node.reads} | {each.name for each in graph.outputs}
        self.values = {name: value for name, value in self.values.items() if name in used}

    def is_large(self, name: str) -> bool:
        return name in self.values and (self.values[name].size > _MOST_RECORDED or type(self.values[name]) is QArray)

    def resident(self, name: str) -> Any:
        """The constant on the device. Filters lie there as the convolutions read them."""
        if name not in self._resident:
            value = self.values[name]
            if name not in self._filters or value.ndim < 3 or (type(value) is QArray and value.params.block_size):
                self._resident[name] = value.to_device(self.device) if type(value) is QArray else self._sent(value)
            elif type(value) is QArray:
                self._resident[name] = holding(self._channels_last(value.codes), value.params)
            else:
                self._resident[name] = self._channels_last(value)
        return self._resident[name]

    def _sent(self, values: Any) -> Any:
        """The CPU reads it where it lies, since nothing will change it."""
        if self.device != "cpu" or not values.flags.forc or not values.flags.aligned:
            return asarray(values, device=self.device)
        array = over_host(values, resolve("cpu"), Role.ARRAY)
        array._node.attribute.shared = False
        return array

    def _channels_last(self, filters: Any) -> Any:
        taps = range(2, filters.ndim)
        order = (1, *taps, 0) if filters.shape[1] == 1 else (0, *taps, 1)
        return self._sent(np.ascontiguousarray(filters.transpose(order))).transpose(np.argsort(order).tolist())
