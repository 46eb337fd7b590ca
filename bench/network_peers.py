"""Layers and networks as ONNX and LiteRT models, built in memory."""

import numpy as np
import pytest

from tests.network_references import BLOCKS


class Onnx:
    """A graph under construction. An operand is the name of a value, or an array for a constant."""

    def __init__(self):
        self.onnx = pytest.importorskip("onnx")
        self.nodes, self.constants = [], []

    def __call__(self, op, *operands, **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self.nodes.append(self.onnx.helper.make_node(op, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, values):
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(values), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def session(self, output, dtype, threads, **inputs):
        """A function that runs the graph on these inputs."""
        runtime, helper = pytest.importorskip("onnxruntime"), self.onnx.helper
        element = helper.np_dtype_to_tensor_dtype
        described = [helper.make_tensor_value_info(name, element(x.dtype), x.shape) for name, x in inputs.items()]
        result = helper.make_tensor_value_info(output, element(np.dtype(dtype)), None)
        graph = helper.make_graph(self.nodes, "benchmark", described, [result], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        inputs = {name: np.ascontiguousarray(x) for name, x in inputs.items()}
        return lambda: session.run(None, inputs)[0]


def onnx_resnet18(graph, layers):
    """From the NCHW input "x"."""

    def conv(name, x, stride=1):
        w, bias = layers[name]
        return graph("Conv", x, w.transpose(0, 3, 1, 2), bias, strides=[stride] * 2, pads=[w.shape[1] // 2] * 4)

    x = graph("MaxPool", graph("Relu", conv("conv1", "x", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in BLOCKS:
        stride = 2 if f"{block}.downsample" in layers else 1
        y = conv(f"{block}.conv2", graph("Relu", conv(f"{block}.conv1", x, stride)))
        x = graph("Relu", graph("Add", y, conv(f"{block}.downsample", x, 2) if stride == 2 else x))
    return graph("Gemm", graph("Flatten", graph("GlobalAveragePool", x)), *layers["fc"], transB=1)


def onnx_minilm(graph, state, length):
    """From the inputs "tokens" and "mask"."""

    def dense(name, x):
        return graph("Add", graph("MatMul", x, state[f"{name}.weight"].T), state[f"{name}.bias"])

    def norm(name, x, y):
        gain, bias = state[f"{name}.LayerNorm.weight"], state[f"{name}.LayerNorm.bias"]
        return graph("LayerNormalization", graph("Add", x, y), gain, bias, epsilon=1e-12)

    def heads(name, x, order):
        return graph("Transpose", graph("Reshape", dense(name, x), [0, 0, 12, 32]), perm=order)

    places = (
        state["embeddings.position_embeddings.weight"][:length] + state["embeddings.token_type_embeddings.weight"][0]
    )
    x = norm("embeddings", graph("Gather", state["embeddings.word_embeddings.weight"], "tokens"), places)
    penalty = graph("Unsqueeze", graph("Where", "mask", np.float32(0), np.float32(-np.inf)), [1, 2])
    for layer in [f"encoder.layer.{number}" for number in range(6)]:
        query = heads(f"{layer}.attention.self.query", x, [0, 2, 1, 3])
        key = heads(f"{layer}.attention.self.key", x, [0, 2, 3, 1])
        value = heads(f"{layer}.attention.self.value", x, [0, 2, 1, 3])
        scores = graph("Add", graph("Mul", graph("MatMul", query, key), np.float32(32**-0.5)), penalty)
        attended = graph("Transpose", graph("MatMul", graph("Softmax", scores), value), perm=[0, 2, 1, 3])
        attended = graph("Reshape", attended, [0, 0, 384])
        x = norm(f"{layer}.attention.output", x, dense(f"{layer}.attention.output.dense", attended))
        hidden = graph("Gelu", dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x, dense(f"{layer}.output.dense", hidden))
    total = graph("ReduceSum", graph("Where", graph("Unsqueeze", "mask", [2]), x, np.float32(0)), [1], keepdims=0)
    return graph("Div", total, graph("ReduceL2", total, [1]))


def litert_layer(depthwise, x, w, bias, threads, params=None):
    """A "same" convolution with ReLU, or a depthwise one with ReLU6; `params` are those of x, w and the result.

    The function that is returned copies nothing: its input is already in place, and it gives a getter of the result.
    """
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    import flatbuffers
    from ai_edge_litert.interpreter import Interpreter

    def made(kind, **fields):
        instance = getattr(schema, f"{kind}T")()
        vars(instance).update(fields)
        return instance

    w = w[None] if depthwise else w
    quantization = [None] * 4
    if params is not None:
        of_x, of_w, of_result = params
        scales = [[of_x.scale], of_w.scale, of_x.scale * of_w.scale, [of_result.scale]]
        zeros = [[of_x.zero_point], of_w.zero_point, of_w.zero_point, [of_result.zero_point]]
        quantization = [
            made("QuantizationParameters", scale=list(scale), zeroPoint=list(map(int, zero)), quantizedDimension=axis)
            for scale, zero, axis in zip(scales, zeros, (0, 3 * depthwise, 0, 0), strict=True)
        ]
    tensors = [
        made("Tensor", shape=like.shape, type=getattr(schema.TensorType, like.dtype.name.upper()), buffer=buffer)
        for like, buffer in ((x, 0), (w, 1), (bias, 2), (x, 0))
    ]
    for tensor, parameters in zip(tensors, quantization, strict=True):
        tensor.quantization = parameters
    kind = "DepthwiseConv2DOptions" if depthwise else "Conv2DOptions"
    activation = schema.ActivationFunctionType.RELU6 if depthwise else schema.ActivationFunctionType.RELU
    options = made(kind, strideW=1, strideH=1, depthMultiplier=1, fusedActivationFunction=activation)
    options_type = getattr(schema.BuiltinOptions, kind)
    layer = made("Operator", inputs=[0, 1, 2], outputs=[3], builtinOptionsType=options_type, builtinOptions=options)
    code = schema.BuiltinOperator.DEPTHWISE_CONV_2D if depthwise else schema.BuiltinOperator.CONV_2D
    model = made(
        "Model",
        version=3,
        operatorCodes=[made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=3)],
        subgraphs=[made("SubGraph", tensors=tensors, inputs=[0], outputs=[3], operators=[layer])],
        buffers=[made("Buffer"), *(made("Buffer", data=np.frombuffer(each.tobytes(), np.uint8)) for each in (w, bias))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    getter = interpreter.tensor(3)

    def run():
        interpreter.invoke()
        return getter

    return run
