"""Chains of quantized operators in ONNX Runtime and in LiteRT, as functions from codes to codes.

A chain is a list of `(name, params)` steps. The first takes all the inputs, and each later one the result before it.
"""

import itertools

import numpy as np
import pytest

LEAKY_SLOPE = 0.1
_ONNX = {
    "sigmoid": ("QLinearSigmoid", {}),
    "leaky_relu": ("QLinearLeakyRelu", {"alpha": LEAKY_SLOPE}),
    "softmax": ("QLinearSoftmax", {"axis": -1, "opset": 13}),
    "add": ("QLinearAdd", {}),
    "multiply": ("QLinearMul", {}),
}
_LITERT = {"sigmoid": "LOGISTIC", "tanh": "TANH", "leaky_relu": "LEAKY_RELU", "add": "ADD", "multiply": "MUL"}


def onnx_runtime(inputs, steps, threads=1):
    """The QLinear operators, on the codes of the `QArray`s in `inputs`."""
    onnx = pytest.importorskip("onnx")
    constants, nodes = [], []

    def with_parameters(name, params):
        values = {f"{name}_scale": np.array(params.scale), f"{name}_zero": np.array(params.zero_point, params.dtype)}
        constants.extend(onnx.numpy_helper.from_array(value, key) for key, value in values.items())
        return [name, *values]

    feed = {f"input{n}": np.array(each.codes) for n, each in enumerate(inputs)}
    operands = [part for name, each in zip(feed, inputs, strict=True) for part in with_parameters(name, each.params)]
    for n, (name, params) in enumerate(steps):
        result = with_parameters(f"step{n}", params)
        kind, attributes = _ONNX[name]
        nodes.append(
            onnx.helper.make_node(kind, operands + result[1:], result[:1], domain="com.microsoft", **attributes)
        )
        operands = result
    return onnx_graph(nodes, feed, constants, steps[-1][1].dtype, threads)


def onnx_graph(nodes, feed, constants, dtype, threads=1):
    """A function that runs the nodes, and gives the result of the last."""
    helper, runtime = pytest.importorskip("onnx").helper, pytest.importorskip("onnxruntime")

    def described(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    inputs = [described(name, value.dtype, value.shape) for name, value in feed.items()]
    graph = helper.make_graph(nodes, "chain", inputs, [described(nodes[-1].output[0], dtype, None)], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def litert(inputs, steps, threads=1):
    """The built-in int8 operators, run by XNNPACK. A call copies nothing: it works in the interpreter's own memory."""
    interpreters = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = interpreters.Interpreter(model_content=_litert_model(inputs, steps), num_threads=threads)
    interpreter.allocate_tensors()
    assert any(each["op_name"] == "DELEGATE" for each in interpreter._get_ops_details()), "XNNPACK is not used"
    for n, each in enumerate(inputs):
        interpreter.set_tensor(n, np.array(each.codes))
    result = interpreter.tensor(len(inputs) + len(steps) - 1)

    def run(read=True):
        interpreter.invoke()
        return result().copy() if read else None

    return run


def _litert_model(inputs, steps):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    flatbuffers = pytest.importorskip("flatbuffers")

    def made(kind, **fields):
        value = getattr(schema, f"{kind}T")()
        vars(value).update(fields)
        return value

    def tensor(params):
        quantization = made("QuantizationParameters", scale=[params.scale], zeroPoint=[params.zero_point])
        return made("Tensor", shape=list(inputs[0].shape), type=schema.TensorType.INT8, quantization=quantization)

    options = {"add": ("AddOptions", {}), "multiply": ("MulOptions", {})}
    options["leaky_relu"] = "LeakyReluOptions", {"alpha": LEAKY_SLOPE}
    operators, codes, operands = [], [], list(range(len(inputs)))
    for n, (name, _) in enumerate(steps):
        code = getattr(schema.BuiltinOperator, _LITERT[name])
        codes.append(made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code))
        operators.append(made("Operator", opcodeIndex=n, inputs=operands, outputs=[len(inputs) + n]))
        if name in options:
            kind, fields = options[name]
            operators[-1].builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operators[-1].builtinOptions = made(kind, **fields)
        operands = operators[-1].outputs
    tensors = [tensor(params) for params in itertools.chain((each.params for each in inputs), (p for _, p in steps))]
    graph = made("SubGraph", tensors=tensors, inputs=list(range(len(inputs))), outputs=operands, operators=operators)
    builder = flatbuffers.Builder()
    model = made("Model", version=3, operatorCodes=codes, subgraphs=[graph], buffers=[made("Buffer")])
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
