"""Against ONNX Runtime: equal, but for one code where the true value is within 1e-3 of a tie."""

import numpy as np
import pytest
from scipy import special

import fusion as fx
from tests.quantized_peers import LEAKY_SLOPE, onnx_graph, onnx_runtime
from tests.quantized_reference import assert_codes, every_code, every_pair, fitting, real

FUNCTIONS = {
    "sigmoid": special.expit,
    "leaky_relu": lambda x: np.where(x > 0, x, LEAKY_SLOPE * x),
    "add": np.add,
    "multiply": np.multiply,
}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("scales", [(0.047137, 0.031391), (0.05, 0.025)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_qlinear_operators(device, name, scales, dtype):
    middle = 128 * (dtype == "uint8")
    first, second = fx.QParams(scales[0], middle + 3, dtype), fx.QParams(scales[1], middle - 7, dtype)
    inputs = every_pair(first, second, 4) if name in ("add", "multiply") else [every_code(first)]
    to = fx.QParams(0.1, middle + 1, dtype) if scales[0] == 0.05 else fitting(FUNCTIONS[name], inputs, dtype)
    theirs = onnx_runtime(inputs, [(name, to)])()
    ours = getattr(fx, name)(*inputs, *[LEAKY_SLOPE] * (name == "leaky_relu"), to=to)
    assert_codes(ours, theirs, within=1)
    steps = FUNCTIONS[name](*(real(q).astype(np.float64) for q in inputs)) / float(to.scale)
    clear_of_ties = np.abs(steps % 1 - 0.5) > 1e-3
    np.testing.assert_array_equal(ours.codes[clear_of_ties], theirs[clear_of_ties])


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_quantize_and_dequantize_for_each_channel(device, dtype):
    onnx = pytest.importorskip("onnx")
    x = np.random.default_rng(0).normal(0, [1, 5, 0.1], (5000, 3)).astype(np.float32)
    params = fx.choose_qparams(x[:50], dtype, axis=1)
    values = {"scale": params.scale, "zero": params.zero_point.astype(dtype)}
    constants = [onnx.numpy_helper.from_array(value, name) for name, value in values.items()]

    def run(kind, operand, dtype):
        node = onnx.helper.make_node(kind, ["x", *values], ["y"], axis=1)
        return onnx_graph([node], {"x": operand}, constants, dtype)()

    q = fx.quantize(x, params)
    assert_codes(q, run("QuantizeLinear", x, dtype), distinct=256)
    np.testing.assert_array_equal(fx.dequantize(q), run("DequantizeLinear", np.array(q.codes), np.float32))


def test_softmax(device):
    q = fx.QArray(np.random.default_rng(0).integers(0, 256, (200, 12), np.uint8), fx.QParams(0.03, 100, "uint8"))
    to = fx.QParams(1 / 256, 0, "uint8")
    assert_codes(fx.softmax(q, to=to), onnx_runtime([q], [("softmax", to)])(), distinct=50, within=1)
