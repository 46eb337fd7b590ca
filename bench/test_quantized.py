"""int8 operators beside ONNX Runtime's QLinear operators and LiteRT with XNNPACK, at equal thread counts.

    [FUSION_NUM_THREADS=1] pytest bench/test_quantized.py --benchmark-columns=min,median [--log2 20]
    pytest bench/test_quantized.py --benchmark-columns=min,median --device gpu -k bandwidth

We and ONNX Runtime take NumPy's arrays and make a new result on each call. LiteRT is timed in its own memory, with no
copy in or out. Every result is checked against the definition.
"""

import functools

import numpy as np
import pytest

import fusion as fx
from fusion.cpu_kernels.pool import get_num_threads
from tests.quantized_peers import LEAKY_SLOPE, litert, onnx_runtime
from tests.quantized_reference import BINARY, UNARY, assert_codes, expected

pytestmark = [
    pytest.mark.benchmark(max_time=0.25, min_rounds=20, disable_gc=True, warmup=True, warmup_iterations=20),
    pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"),  # by a peer that is skipped
]

# Calibration gives scales like the first two. Round ones put thousands of pairs on ties, which no formula reproduces.
CALIBRATED = [fx.QParams(0.047137, 3), fx.QParams(0.031391, -7)]
ROUND = [fx.QParams(0.05, 3), fx.QParams(0.03, -7)]
SIGMOID = "sigmoid", fx.QParams(1 / 256, -128)  # the only result that XNNPACK allows
LEAKY = "leaky_relu", fx.QParams(0.029173, -100)
CASES = {
    "sigmoid": (CALIBRATED[:1], [SIGMOID]),
    "chain_of_four": (CALIBRATED[:1], [LEAKY, SIGMOID, ("leaky_relu", fx.QParams(0.004519, -120)), SIGMOID]),
    "add": (CALIBRATED, [("add", fx.QParams(0.063713, 5))]),
    "multiply": (CALIBRATED, [("multiply", fx.QParams(0.151379, 5))]),
    "add_round_scales": (ROUND, [("add", fx.QParams(0.1, 5))]),
    "multiply_round_scales": (ROUND, [("multiply", fx.QParams(0.1, 5))]),
}
DEFINITIONS = {**UNARY, **BINARY, "leaky_relu": lambda x: np.where(x > 0, x, x * LEAKY_SLOPE)}


def random_codes(size, params, seed=0):
    return fx.QArray(np.random.default_rng(seed).integers(-128, 128, size, np.int8), params)


def ours(steps):
    def chain(*operands):
        for name, to in steps:
            attributes = [LEAKY_SLOPE] if name == "leaky_relu" else []
            operands = [getattr(fx, name)(*operands, *attributes, to=to)]
        return operands[0]

    return fx.jit(chain)


def defined(inputs, steps):
    for name, to in steps:
        inputs = [fx.QArray(expected(DEFINITIONS[name], inputs, to), to)]
    return inputs[0].codes


def finished(function, *args, calls=1):
    for _ in range(calls):
        function(*args)
    fx.synchronize()


@pytest.mark.parametrize("peer", ["fusion", "onnxruntime", "litert"])
@pytest.mark.parametrize("case", CASES)
def test_operators(benchmark, device, log2, case, peer):
    parameters, steps = CASES[case]
    inputs = [random_codes(2**log2, params, seed) for seed, params in enumerate(parameters)]
    wanted, threads = defined(inputs, steps), get_num_threads()
    benchmark.group = f"{case}, 2**{log2} int8 codes, {device}"
    if peer == "fusion":
        function, operands = ours(steps), inputs if device == "cpu" else [q.to_device(device) for q in inputs]
        assert_codes(function(*operands), wanted)
        benchmark(function if device == "cpu" else functools.partial(finished, function), *operands)
    elif device != "cpu":
        pytest.skip("the peers run on the CPU")
    else:
        run = (litert if peer == "litert" else onnx_runtime)(inputs, steps, threads)
        assert_codes(fx.QArray(run(), steps[-1][1]), wanted, within=len(steps))
        benchmark(functools.partial(run, read=False) if peer == "litert" else run)


@pytest.mark.parametrize("work", ["copy", "table", "add"])
def test_bandwidth(benchmark, device, work):
    """Far beyond any cache. `add` moves three bytes an element, and the others two."""
    on_gpu = any(each.type == "gpu" for each in fx.devices()) and device != "cpu"
    block, calls = random_codes(2**20, CALIBRATED[0]), 10 if on_gpu else 1
    codes = np.tile(block.codes, 2**10 if on_gpu else 2**6)
    inputs = [fx.QArray(codes, params).to_device(device) for params in CALIBRATED[: 1 + (work == "add")]]
    if work == "copy":
        function, operands = fx.jit(lambda codes: codes.copy()), [inputs[0].codes]
        np.testing.assert_array_equal(np.asarray(function(*operands)[-block.size :]), block.codes)
    else:
        steps = CASES["add" if work == "add" else "sigmoid"][1]
        function, operands = ours(steps), inputs
        wanted = defined([fx.QArray(block.codes, q.params) for q in inputs], steps)
        assert_codes(function(*operands)[-block.size :], wanted)
    benchmark.group = f"{calls} x {codes.size >> 20} MiB of codes, {device}"
    benchmark.extra_info["bytes"] = calls * codes.size * (len(operands) + 1)
    benchmark(finished, function, *operands, calls=calls)
