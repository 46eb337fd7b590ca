"""A share of ONNX's own node tests, and what those leave out against ONNX Runtime."""

import numpy as np
import pytest

import fusion as fx
from tests import onnx_cases
from tests.onnx_models import assert_as_onnx_runtime, model_of

pytest.importorskip("onnxruntime")
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def codes(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)


def test_node_cases(device):
    cases = list(onnx_cases.cases().items())[:: 16 if device == "cpu" else 120]
    refused = [name for name, case in cases if onnx_cases.check(name, case, device)]
    assert len(refused) <= len(cases) / 4


@pytest.mark.parametrize(
    ("kind", "gates", "more"), [("RNN", 1, ""), ("GRU", 3, ", linear_before_reset = 1"), ("LSTM", 4, "")]
)
def test_recurrent_layers_both_ways_with_lengths(kind, gates, more):
    weights = {"w": floats(2, gates * 5, 3), "r": floats(2, gates * 5, 5), "b": floats(2, gates * 10)}
    text = f'y, z = {kind} <hidden_size = 5, direction = "bidirectional", clip = 2.0{more}> (x, w, r, b, lengths, h)'
    feeds = {"x": floats(7, 4, 3), "lengths": np.int32([7, 2, 5, 1]), "h": floats(2, 4, 5)}
    assert_as_onnx_runtime(model_of(text, feeds, weights, "y z"), [feeds])


def kinds(session, feeds):
    return [kernel.kind for kernel in session.explain(feeds).kernels]


def test_a_qdq_layer_is_one_integer_kernel(device):
    weights = {"w": codes(8, 4, 3, 3, dtype=np.int8) // 2, "ws": RNG.uniform(1, 2, 8).astype("f") / 256}
    weights |= {"wz": np.zeros(8, np.int8), "s": np.float32(1 / 32), "z": np.uint8(120), "b": floats(8)}
    text = """
        q = QuantizeLinear (x, s, z)
        real = DequantizeLinear (q, s, z)
        filters = DequantizeLinear <axis = 0> (w, ws, wz)
        sums = Conv <pads = [1, 1, 1, 1]> (real, filters, b)
        positive = Relu (sums)
        y = QuantizeLinear (positive, s, z)
    """
    feeds = {"x": floats(1, 4, 9, 9)}
    session = assert_as_onnx_runtime(model_of(text, feeds, weights), [feeds], device, atol=1)
    quantizing, convolving = session.explain(feeds).kernels
    assert convolving.kind == "conv" and quantizing.bytes_written == feeds["x"].size


def test_dynamic_quantization_reaches_the_integer_kernels(device):
    weights = {"w": codes(40, 24, dtype=np.int8) // 2, "wz": np.int8(3), "f": codes(8, 2, 3), "fz": np.uint8(100)}
    text = """
        q, scale, zero = DynamicQuantizeLinear (x)
        y = MatMulInteger (q, w, zero, wz)
        z = ConvInteger <pads = [1, 2]> (q, f, zero, fz)
    """
    feeds = {"x": floats(5, 2, 40)}
    session = assert_as_onnx_runtime(model_of(text, feeds, weights, "y z"), [feeds], device, atol=0)
    assert {"matmul", "conv"} <= set(kinds(session, feeds))


@pytest.mark.parametrize(("bits", "terms", "has_zeros"), [(4, 96, True), (4, 70, False), (8, 64, True)])
def test_weights_of_a_few_bits(device, bits, terms, has_zeros):
    blocks = -(-terms // 32)
    weights = {"w": codes(24, blocks, 4 * bits), "s": floats(24 * blocks) / 50, "b": floats(24)}
    weights |= {"z": codes(24 * -(-blocks * bits // 8))} if has_zeros else {}
    how = f"K = {terms}, N = 24, bits = {bits}, block_size = 32"
    text = f'y = com.microsoft.MatMulNBits <{how}> (x, w, s, {"z" if has_zeros else chr(34) * 2}, "", b)'
    feeds = {"x": floats(2, 5, terms)}
    session = assert_as_onnx_runtime(model_of(text, feeds, weights), [feeds], device, atol=1e-3)
    assert terms % 32 or kinds(session, feeds) == ["matmul"]


@pytest.mark.parametrize(
    "text",
    [
        "y = com.microsoft.QLinearAdd (q, s, z, q, t, z, s, z)",
        "y = com.microsoft.QLinearMul (q, s, z, q, t, z, s, z)",
        "y = com.microsoft.QLinearSigmoid (q, s, z, t, z)",
        "y = com.microsoft.QLinearLeakyRelu <alpha = 0.3> (q, s, z, s, z)",
        "y = com.microsoft.QLinearGlobalAveragePool (q, s, z, t, z)",
        "y = com.microsoft.QLinearAveragePool <kernel_shape = [3], pads = [1, 1]> (q, s, z, s, z)",
        "y = com.microsoft.QLinearConcat <axis = 1> (s, z, q, s, z, q, t, z)",
        "y = com.microsoft.QGemm <transB = 1> (w, t, z, w, t, z)",
        "y = com.microsoft.DynamicQuantizeMatMul (x, w, t, z, g)",
        "y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, x)",
        "a = com.microsoft.BiasGelu (x, g)\n b = com.microsoft.FastGelu (a, g)\n y = com.microsoft.QuickGelu (b)",
        'a, "", "", b = com.microsoft.SkipLayerNormalization (x, x, g, g, g)\n y = Add (a, b)',
        "y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, x, g)",
    ],
)
def test_onnx_runtimes_own_operators(text):
    values = {"q": codes(2, 3, 8), "x": floats(2, 3, 8)}
    weights = {"s": np.float32(0.05), "t": np.float32(0.004), "z": np.uint8(110), "g": floats(8), "w": codes(8, 8)}
    is_rounded = "QLinear" in text
    assert_as_onnx_runtime(model_of(text, values, weights), [values], "cpu", atol=1 if is_rounded else 1e-4)


def test_random_draws_have_their_distribution():
    text = "y = RandomNormalLike <mean = 3.0, scale = 2.0> (x)"
    text += " z = RandomUniform <shape = [9999], low = 1.0, high = 3.0> ()"
    feeds = {"x": floats(100, 100)}
    session = fx.onnx.InferenceSession(model_of(text, feeds, {}, "y z"))
    (y, z), (again, _) = session.run(None, feeds), session.run(None, feeds)
    assert np.allclose([y.mean(), y.std(), z.min(), z.max()], [3, 2, 1, 3], atol=0.1) and (y != again).any()
