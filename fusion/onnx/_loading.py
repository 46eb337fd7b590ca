"""Reads a model with the `onnx` package, and refuses one that is damaged or cannot be run."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusion.core.dtypes import DType, HostArray, is_storable
from fusion.core.errors import UnsupportedError
from fusion.onnx import _operators  # noqa: F401  (importing them registers them)
from fusion.onnx._graph import ModelGraph, ModelNode, NodeArg
from fusion.onnx._registry import OPERATORS, ElementType, OnnxOperator, Trait, operator_for

try:
    import onnx
    import onnx.inliner
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('loading a model needs the onnx package: pip install "fusion-jit[onnx]"') from error

# Before the oldest, operators broadcast otherwise. A later version of an operator may mean anything.
_OLDEST_OPSET, _NEWEST_OPSET = 7, 29
_MOST_NESTED_FUNCTIONS = 6
_CONSTANT_DTYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def load(source: str | os.PathLike[str] | bytes) -> ModelGraph:
    path = None if isinstance(source, bytes | bytearray | memoryview) else Path(source)
    subject = "the model" if path is None else str(path)
    try:
        model = onnx.ModelProto.FromString(bytes(source) if path is None else path.read_bytes())  # type: ignore[arg-type]
    except DecodeError as error:
        raise ValueError(f"{subject} is damaged, or is not an ONNX model: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{subject} is damaged, or is not an ONNX model: it has no outputs or no opset")
    reader = _ModelReader(_with_functions_inlined(model), path)
    try:
        graph = reader.graph(reader.model.graph, set())
    except ValueError as error:
        raise ValueError(f"{subject} cannot be loaded: {error}") from None
    if reader.missing:
        raise UnsupportedError(f"{subject} needs what is not supported: {'; '.join(sorted(reader.missing))}")
    return graph


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _opsets(model: Any) -> dict[str, int]:
    return {_domain(each): each.version for each in model.opset_import}


def _nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _nodes_in(attribute.g)


def _schema(domain: str, name: str, opset: int) -> Any:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def _with_functions_inlined(model: Any) -> Any:
    """The model's own functions, and operators that the standard defines by others and that have none of ours."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    last: set[tuple[str, str]] = set()
    for _ in range(_MOST_NESTED_FUNCTIONS):
        opsets, defined = _opsets(model), set()
        for key in {(_domain(node), node.op_type) for node in _nodes_in(model.graph)} - {("", "Constant")}:
            opset = opsets.get(key[0], 0)
            schema = None if operator_for(*key, opset) else _schema(*key, opset)
            if schema is not None and (schema.has_function or schema.has_context_dependent_function):
                defined.add(key)
        if defined <= last:
            break
        try:
            typed = onnx.shape_inference.infer_shapes(model)
            model = onnx.inliner.inline_selected_functions(typed, sorted(defined), inline_schema_functions=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
            break  # they are named among the missing ones
        last = defined
    return model


class _ModelReader:
    def __init__(self, model: Any, path: Path | None) -> None:
        self.model, self.path, self.opsets = model, path, _opsets(model)
        self.missing: set[str] = set()

    @functools.cached_property
    def dequantized(self) -> set[str]:
        """The values that nothing else reads."""
        reads = [(name, node.op_type) for node in _nodes_in(self.model.graph) for name in node.input]
        others = {name for name, kind in reads if kind != "DequantizeLinear"}
        return {name for name, _ in reads} - others - {each.name for each in self.model.graph.output}

    def dtype(self, code: int) -> DType | None:
        if code not in onnx.TensorProto.DataType.values():
            raise ValueError(f"there is no element type {code}")
        if code and is_storable(dtype := onnx.helper.tensor_dtype_to_np_dtype(code)) and dtype.kind != "c":
            return dtype
        self.missing.update([f"tensors of {onnx.TensorProto.DataType.Name(code).lower()}"] if code else [])
        return None

    def argument(self, info: Any) -> NodeArg:
        if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
            self.missing.add(f"values of the type {kind.removesuffix('_type')}")
        tensor = info.type.tensor_type
        shape = [getattr(each, which) if (which := each.WhichOneof("value")) else None for each in tensor.shape.dim]
        shape = [None if type(each) is int and each < 0 else each for each in shape]
        dtype, name = self.dtype(tensor.elem_type), onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        return NodeArg(info.name, f"tensor({name})", shape if tensor.HasField("shape") else None, dtype)

    def tensor(self, proto: Any) -> HostArray:
        """Codes of 4 bits that are only dequantized become bytes."""
        if proto.data_type in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4) and proto.name in self.dequantized:
            dtype = np.dtype(np.int8 if proto.data_type == onnx.TensorProto.INT4 else np.uint8)
        elif (dtype := self.dtype(proto.data_type)) is None:  # type: ignore[assignment]
            return np.zeros(0)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            proto = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=self.external(proto, dtype))
        try:
            return onnx.numpy_helper.to_array(proto).astype(dtype, copy=False)
        except ValueError as error:
            raise ValueError(f"the data of the tensor {proto.name!r} is damaged: {error}") from None

    def external(self, proto: Any, dtype: DType) -> bytes:
        """A link may lead to where the model's own file really is, as in Hugging Face's cache."""
        entries = {each.key: each.value for each in proto.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        if self.path is None:
            raise ValueError(f"its weights are in the file {location!r}, so it must be loaded by its path")
        file = (self.path.parent / location).resolve()
        if not any(map(file.is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise ValueError(f"the weights {proto.name!r} are in {location!r}, which is outside the model's folder")
        if not file.is_file():
            raise ValueError(f"the file {location!r}, which holds the weights {proto.name!r}, is not beside it")
        length = int(entries.get("length", math.prod(proto.dims) * dtype.itemsize))
        if min(offset, length) < 0 or offset + length > file.stat().st_size:
            raise ValueError(f"the file {location!r} is too short for the weights {proto.name!r}")
        with file.open("rb") as stream:
            stream.seek(offset)
            return bytes(stream.read(length))

    def graph(self, proto: Any, around: set[str]) -> ModelGraph:
        constants = {each.name: self.tensor(each) for each in proto.initializer}
        inputs = [self.argument(each) for each in proto.input if each.name not in constants]
        self.missing.update("sparse tensors" for _ in proto.sparse_initializer)
        known = {"", *around, *constants, *(each.name for each in inputs)}
        known.update(each.values.name for each in proto.sparse_initializer)
        nodes = []
        for node in _in_order(list(proto.node), known):
            if (node.op_type, _domain(node)) == ("Constant", "") and len(node.attribute) == len(node.output) == 1:
                constants[node.output[0]] = self.constant(node.attribute[0])
            elif (operator := self.operator(node)) is not None:
                nodes += self.nodes(node, operator, known)
            else:
                for attribute in node.attribute:
                    self.value(attribute, known)  # whose graphs may need more
            known.update(node.output)
        if lost := [each.name for each in proto.output if each.name not in known]:
            raise ValueError(f"nothing computes the output {lost[0]!r}")
        return ModelGraph(nodes, inputs, [*map(self.argument, proto.output)], constants)

    def constant(self, attribute: Any) -> HostArray:
        if attribute.name not in ("value", *_CONSTANT_DTYPES):
            self.missing.add(f"Constant with the attribute {attribute.name}")
            return np.zeros(0)
        return np.asarray(self.value(attribute, set()), _CONSTANT_DTYPES.get(attribute.name))

    def operator(self, node: Any) -> OnnxOperator | None:
        domain, name = _domain(node), node.op_type
        opset = self.opsets.get(domain, 0)
        if (operator := operator_for(domain, name, opset)) is None:
            has_others = operator_for(domain, name, _NEWEST_OPSET) is not None
            self.missing.add(f"{domain}{'.' * bool(domain)}{name}{f' of opset {opset}' * has_others}")
        elif not domain and not _OLDEST_OPSET <= opset <= _NEWEST_OPSET:
            nearest = min(max(opset, _OLDEST_OPSET), _NEWEST_OPSET)
            versions = {getattr(_schema("", name, each), "since_version", None) for each in (opset, nearest)}
            if len(versions) > 1 or opset > max(onnx.defs.onnx_opset_version(), _NEWEST_OPSET):
                self.missing.add(f"{name} of opset {opset}")
        return operator

    def value(self, attribute: Any, known: set[str]) -> Any:
        if not attribute.type:
            raise ValueError(f"the attribute {attribute.name!r} has no type")
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case attribute.GRAPH:
                return self.graph(value, known)
            case attribute.TENSOR:
                return self.tensor(value)
            case attribute.STRING:
                return value.decode(errors="replace")
            case attribute.STRINGS:
                return [each.decode(errors="replace") for each in value]
        return value

    def nodes(self, proto: Any, operator: OnnxOperator, known: set[str]) -> list[ModelNode]:
        """A product's weights are a node of their own, so that they are prepared once."""
        if Trait.WEIGHTS not in operator.traits or not proto.input or not proto.output:
            return [self.node(proto, list(proto.input), list(proto.output), operator, known)]
        left, *parts, groups, bias = [*proto.input, *[""] * 6][:6]
        self.missing.update([f"{proto.op_type} with g_idx"] * bool(groups))
        right, sums = (f"{proto.output[0]} ({what})" for what in ("weights", "sums"))
        steps = [("Gemm", [left, right, bias], sums), ("CastLike", [sums, left], proto.output[0])]
        plain = (ModelNode(name, proto.name, OPERATORS["", name][0], x, [y], {}) for name, x, y in steps)
        return [self.node(proto, parts, [right], operator, known), *plain]

    def node(
        self, proto: Any, inputs: list[str], outputs: list[str], operator: OnnxOperator, known: set[str]
    ) -> ModelNode:
        attributes = {each.name: self.value(each, known) for each in proto.attribute}
        refusals = [*filter(None, (operator.refusal(*each) for each in attributes.items()))]
        self.missing.update(f"{proto.op_type} with {each}" for each in refusals)
        for name, value in attributes.items():
            if getattr(operator.named(name), "annotation", None) == ElementType:
                attributes[name] = self.dtype(value)
        while inputs and not inputs[-1]:
            inputs.pop()
        node = ModelNode(proto.op_type, proto.name, operator, inputs, outputs, attributes)
        if not refusals and (fault := operator.lacks(inputs, attributes)):
            raise ValueError(f"{node} {fault}")
        if operator.named("outputs"):
            attributes["outputs"] = len(node.outputs)
        return node


def _reads(node: Any) -> set[str]:
    graphs = [each.g for each in node.attribute if each.type == each.GRAPH]
    reads = set(node.input)
    for graph in graphs:
        own = {each.name for each in (*graph.input, *graph.initializer)} | {x for n in graph.node for x in n.output}
        reads |= set().union(*map(_reads, graph.node), (each.name for each in graph.output)) - own
    return reads


def _in_order(nodes: list[Any], known: set[str]) -> Iterator[Any]:
    """Each once what it reads is `known`. Files ought to be in that order, but some tools leave them out of it."""
    while nodes:
        waiting = []
        for node in nodes:
            if _reads(node) <= known:
                yield node
            else:
                waiting.append(node)
        if len(waiting) == len(nodes):
            raise ValueError(
                f"a {nodes[0].op_type} node reads {min(_reads(nodes[0]) - known)!r}, which nothing computes"
            )
        nodes = waiting
