"""What a chain costs in kernels, compiles and memory, and what tables and `fastmath` do to its bits."""

import tracemalloc

import numpy as np
import pytest

import fusion as fx
from tests.numerics import assert_same, each_float, every_value, ignore_warnings, inaccuracy, samples, widened

pytestmark = ignore_warnings


def head(x, y, gain=1.7):
    return np.clip(gain * np.tanh(0.6 * (x - y)), -1, 1)


def step(weight, gradient):
    moment = 0.9 * weight + 0.1 * gradient
    return weight - moment / (np.sqrt(gradient**2) + 1e-8), moment, moment > 0


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def kinds(function, *args):
    explanation = function.explain(*args)
    assert not explanation.fallbacks
    return [kernel.kind for kernel in explanation.kernels]


def builds():
    stats = fx.stats()
    return stats.compiles + stats.cache_loads


@pytest.mark.parametrize("function", [head, step])
def test_a_chain_is_one_kernel(device, function):
    x, y = np.random.default_rng(0).random((2, 30, 40), np.float32)
    jitted = fx.jit(function, strict=True)
    before = fx.stats()
    assert kinds(jitted, x, y) == kinds(jitted, x[:, 0], y.T) == kinds(jitted, x[::2], y[::-2]) == ["map"]
    assert fx.stats() == before
    jitted(x, y)
    assert fx.stats().launches == before.launches + 1


def test_an_expression_on_arrays_is_one_launch(device):
    x, y = (fx.asarray(each) for each in np.random.default_rng(0).random((2, 1200), np.float32))
    before = fx.stats().launches
    result = head(x, y)
    assert fx.stats().launches == before
    np.asarray(result)
    np.asarray(result)
    assert fx.stats().launches == before + 1


def test_new_sizes_and_scalars_compile_nothing(device):
    rng = np.random.default_rng(0)

    def blend(x, y, share):
        return x * share + y * (1 - share) + x // share

    def call(*shape):
        x, y = rng.random((2, *shape), np.float32)
        share = float(rng.random())
        assert_same(fx.jit(blend, strict=True)(x, y, share), blend(x, y, share))

    start = builds()
    for size in (2, 1000, 1001, 100_000, 100_001):
        call(size)
    assert 1 <= builds() - start <= 4
    start = builds()
    for shape in [(3,), (17,), (64,), (999,), (4096,), (33, 77), (5, 6, 7), (123_457,)]:
        call(*shape)
    assert builds() == start


TONE_CURVES = {
    "gamma": lambda x, n: ((abs(x / 255) ** (1 / n)) * 255 + 0.5).astype(np.uint8),
    "float16": lambda x, n: np.tanh(np.sin(x) * n),
    "float32": lambda x, n: np.exp(x.astype(np.float32) / 40) - np.log1p(x * np.float32(n)),
    "float64": lambda x, n: np.arctan2(x, np.float64(n)),
}


@pytest.mark.parametrize("name", TONE_CURVES)
def test_transcendental_chains_on_bytes_give_numpys_bytes(device, name):
    curve = TONE_CURVES[name]
    jitted = fx.jit(curve, strict=True)
    for dtype in (np.uint8, np.int8):
        x = np.random.default_rng(0).permutation(np.tile(every_value(dtype), 5))
        assert kinds(jitted, x, 2.2) == ["table"]
        for part in (x, x[:3], x[5:6]):
            assert_same(jitted(part, 2.2), curve(part, 2.2))
        start = builds()
        assert_same(jitted(x, 1.8), curve(x, 1.8))
        assert builds() == start


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(gelu, np.float16), (lambda x: fx.gelu(np.sin(x / np.float32(4000))), np.int16)],
    ids=["float16", "int16"],
)
def test_a_table_of_16_bit_values_changes_no_bits(device, function, dtype):
    jitted, x = fx.jit(function, strict=True), every_value(dtype)
    many = np.tile(x, 16)
    assert kinds(jitted, x) == ["map"]
    if device == "cpu" or dtype is np.int16:  # a GPU computes gelu as fast as it looks it up
        assert kinds(jitted, many) == ["table"]
    assert_same(jitted(many), np.tile(jitted(x), 16))


def test_a_chain_allocates_only_its_outputs():
    x, y = np.random.default_rng(0).random((2, 700, 1000), np.float32)
    jitted = fx.jit(step, device="cpu", strict=True)
    for args in ((x, y), (x.T, y.T), (x[::-1, ::2], y[0, ::2])):
        jitted(*args)
        tracemalloc.start()
        try:
            outputs = sum(each.nbytes for each in jitted(*args))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert outputs <= peak < outputs + 100_000


@each_float
def test_fastmath_is_close_and_keeps_nan_and_infinity(device, dtype):
    def formula(x, y):
        return (x * y + x + 2) / 3, np.isnan(x - x), np.isinf(x * 2), np.maximum(x + 1, y)

    x, y = np.random.default_rng(0).uniform(0.5, 9, (2, 1000)).astype(dtype)
    x[:3] = np.nan, np.inf, -np.inf
    actual, true = fx.jit(formula, fastmath=True, strict=True)(x, y), formula(widened(x), widened(y))
    assert actual[0].dtype == dtype
    assert not inaccuracy(actual[0], true[0], 4, x, y)
    assert_same(actual[1:], formula(x, y)[1:])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_fastmath_leaves_the_insides_of_operators_alone(device, dtype):
    x, y = samples(dtype, dtype)

    def exact(x, y):
        return x // y, x % y, np.spacing(x), np.modf(x), fx.cast(x, np.int8, saturate=True)

    assert_same(fx.jit(exact, fastmath=True)(x, y), fx.jit(exact)(x, y))


def test_fastmath_does_not_leak_into_other_functions(device):
    a = np.random.default_rng(0).random(1000, np.float32)

    def cancel(a, b):
        return a * a - b * b

    relaxed = fx.jit(cancel, fastmath=True)
    assert abs(relaxed(a, a.copy())).max() < 1e-7
    assert not fx.jit(cancel)(a, a.copy()).any()
    assert not fx.jit(lambda a, b: relaxed(a, b))(a, a.copy()).any()


def test_all_that_follows_one_product_shares_its_kernel():
    def function(x, w):
        z, other = x @ w + 1, x @ (w * 2)
        return z.astype(np.float16), np.maximum(z, 0), other * 2, z > 0, other - 1

    x, w = (
        np.arange(67 * 13, dtype=np.float32).reshape(67, 13) % 5,
        np.arange(13 * 37, dtype=np.float32).reshape(13, 37) % 3,
    )
    jitted = fx.jit(function, device="cpu")
    assert [kernel.kind for kernel in jitted.explain(x, w).kernels].count("matmul") == 2
    assert len(jitted.explain(x, w).kernels) == 3  # and the doubling of w
    for result, expected in zip(jitted(x, w), function(x, w), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_returned_containers_keep_their_keys_and_identity():
    by_function = fx.jit(lambda x: {each: each(x) for each in (np.sum, np.max)}, device="cpu")(np.ones(3))
    first, second = fx.jit(lambda x: [[x * 2]] * 2, device="cpu")(np.ones(3))
    assert by_function == {np.sum: 3, np.max: 1} and first is second
