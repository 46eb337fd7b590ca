"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import numpy as np
import pytest

import fusion as fx

onnx = pytest.importorskip("onnx")


def proto_of(text, feeds, weights=None, outputs="y", opset=18):
    """The inputs are like the `feeds`, but all their extents are open."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} model () => () {{ {text} }}")
    for name, value in feeds.items():
        code, shape = onnx.helper.np_dtype_to_tensor_dtype(value.dtype), [f"{name}{n}" for n in range(value.ndim)]
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()
    )
    return model


def model_of(*args, **kwargs):
    return proto_of(*args, **kwargs).SerializeToString()


def assert_as_onnx_runtime(model, all_feeds, device="cpu", atol=1e-5):
    """Gives our session."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    ours, theirs = fx.onnx.InferenceSession(model, device), runtime.InferenceSession(model, options)
    for feeds in all_feeds:
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (type(got), got.dtype, got.shape) == (np.ndarray, expected.dtype, expected.shape)
            np.testing.assert_allclose(got.astype(float), expected, 1e-5 * (got.dtype.kind == "f"), atol)
    return ours
