"""The operators that NumPy lacks, against wider references and within the tolerances that they state."""

import math

import numpy as np
import pytest

import fusion as fx
from tests.abilities import flushed, held, lacks
from tests.numerics import (
    DTYPES,
    assert_none,
    assert_same,
    difference,
    each_dtype,
    each_float,
    every_value,
    ignore_warnings,
    inaccuracy,
    samples,
    special,
    sweep,
    together,
    widened,
)

pytestmark = ignore_warnings


def times(x, factor):
    return np.where(x == -np.inf, -0.0, x * factor)


def tanh_gate(x):
    pi, cubic = 4 * np.arctan(x.dtype.type(1)), x.dtype.type("0.044715")
    return special("expit", 2 * np.sqrt(2 / pi) * (x + cubic * x**3))


# Name -> the operator, its true value, and its tolerance in ULP.
SMOOTH = {
    "elu": (fx.elu, lambda x: np.where(x > 0, x, np.expm1(x)), 5),
    "elu with alpha": (lambda x: fx.elu(x, alpha=3), lambda x: np.where(x > 0, x, 3 * np.expm1(x)), 5),
    "sigmoid": (fx.sigmoid, lambda x: special("expit", x), 4),
    "softplus": (fx.softplus, lambda x: np.logaddexp(x, 0), 8),
    "hard_sigmoid": (fx.hard_sigmoid, lambda x: np.clip(x + 3, 0, 6) / 6, 2),
    "hard_swish": (fx.hard_swish, lambda x: times(x, np.clip(x + 3, 0, 6) / 6), 3),
    "rsqrt": (fx.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "erf": (fx.erf, lambda x: special("erf", x), 4),
}
# Name -> the operator, the factor by which it multiplies x, and its tolerance in ULP.
GATED = {
    "silu": (fx.silu, lambda x: special("expit", x), lambda x: 5),
    "gelu": (fx.gelu, lambda x: special("ndtr", x), lambda x: 5),
    "tanh gelu": (lambda x: fx.gelu(x, approximate="tanh"), tanh_gate, lambda x: 6 - (x < 0) * (5 * x + 0.3 * x**3)),
}
MORE_ON_OPENCL = {"erf": 12, "gelu": 12}


@each_float
def test_activations(device, dtype):
    # In the tails a factor is subnormal or 0 before the result is.
    tails = [(-755, -700), (-39, -37), (-22, -21)] if dtype == np.float64 else [(-112, -60), (-15, -12), (-11, -9)]
    x = sweep(dtype, 250 if dtype == np.float64 else 10_000)
    x = np.concatenate([x, *(np.linspace(*tail, 200, dtype=dtype) for tail in tails)])
    if dtype == np.float32 and lacks("subnormals"):
        factors = [factor(widened(x)) for _, factor, _ in GATED.values()]
        x = x[~np.any([flushed(factor.astype(dtype)) for factor in factors], axis=0)]
    wide = widened(x)
    rows = SMOOTH | GATED
    faults = {}
    for name, actual in zip(rows, together([row[0] for row in rows.values()], x), strict=True):
        assert actual.dtype == dtype
        _, reference, ulps = rows[name]
        true = reference(wide)
        if name in GATED:
            true, ulps = times(wide, true), ulps(wide)
        ulps = 1 if dtype == np.float16 else ulps + (device != "cpu") * MORE_ON_OPENCL.get(name, 0)
        faults[name] = inaccuracy(actual, true, ulps, x)
    assert_none(faults)


@pytest.mark.parametrize("dtype", DTYPES[:-3], ids=str)
def test_activations_of_integers_are_those_of_their_floats(dtype):
    (x,) = samples(dtype)
    functions = [row[0] for row in (SMOOTH | GATED).values()]
    floats = together(functions, x.astype(np.tanh(x).dtype))
    pairs = zip(SMOOTH | GATED, together(functions, x), floats, strict=True)
    assert_none({name: actual.dtype != e.dtype or inaccuracy(actual, widened(e), 1, x) for name, actual, e in pairs})


EXACT = {
    "relu": (lambda x, y: fx.relu(x), lambda x, y: np.where(x < 0, np.zeros_like(x), x)),
    "relu6": (lambda x, y: fx.relu6(x), lambda x, y: np.clip(x, 0, 6)),
    "clamp": (lambda x, y: fx.clamp(x, 1, 100), lambda x, y: np.clip(x, 1, 100)),
    "clamp by an array": (lambda x, y: fx.clamp(x, max=y), np.minimum),
    "prelu": (fx.prelu, lambda x, y: np.where(x > 0, x, y * x)),
    "leaky_relu": (lambda x, y: fx.leaky_relu(x), lambda x, y: np.where(x > 0, x, 0.01 * x)),
    "squared_difference": (fx.squared_difference, lambda x, y: (x - y) ** 2),
}


@each_dtype
def test_exact_operators(device, dtype):
    x, y = samples(dtype, dtype)
    rows = {name: row for name, row in EXACT.items() if (name, dtype.kind) != ("squared_difference", "b")}
    faults = {
        name: difference(actual, rows[name][1](x, y), x, y, any_zero=name.startswith(("relu", "clamp")))
        for name, actual in zip(rows, together([row[0] for row in rows.values()], x, y), strict=True)
    }
    assert_none(faults)


def test_slopes_broadcast_and_promote(device):
    x, slope = np.arange(-12, 12, dtype=np.int8).reshape(2, 4, 3), np.array([0.1, -2, 0], np.float32)
    assert_same(fx.prelu(x, slope), np.where(x > 0, x, slope * x))


def saturated(x, dtype):
    """By Python's exact arithmetic."""
    if dtype.kind == "f":
        largest = np.finfo(dtype).max
        return x if x.dtype == dtype else np.clip(x.astype(dtype), -largest, largest)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([0 if math.isnan(each) else round(min(max(each, low), high)) for each in x.tolist()], dtype)


@each_dtype
def test_saturating_casts(device, dtype):
    (x,) = samples(dtype, count=300)
    if dtype.kind == "f":
        limits = np.array([sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)], dtype)
        x = np.concatenate([x, limits, limits - 0.5, limits - 1.5, np.nextafter(limits, 0)])
    results = together([lambda x, t=t: fx.cast(x, t, saturate=True) for t in held(DTYPES)], x)
    faults = {}
    for target, actual in zip(held(DTYPES), results, strict=True):
        expected = saturated(x, target)
        if dtype.kind == target.kind == "f" and target.itemsize > dtype.itemsize:
            expected = x.astype(target)
        faults[target] = difference(actual, expected, x)
    assert_none(faults)


def test_a_plain_cast_truncates():
    assert_same(fx.cast(np.array([1.5, -2.7, 2.5]), "int8"), np.array([1, -2, 2], np.int8))


@pytest.mark.parametrize(("codes", "entries"), [("u1", "u1"), ("u1", "f4"), ("u1", "?"), ("u2", "f2"), ("u2", "i8")])
def test_lookup(device, codes, entries):
    codes = np.random.default_rng(0).permutation(np.tile(every_value(codes), 3))[1:]
    table = samples(entries, count=1 << 17)[0][: 2 * 256**codes.itemsize]
    for view in (table[: table.size // 2], table[::-2]):
        assert_same(fx.jit(fx.lookup, strict=True)(view, codes), view[codes])


@each_float
@pytest.mark.parametrize("axis", [-1, 0])
def test_softmax(device, dtype, axis):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(45, 301)) * rng.choice([0.1, 3, 30], (45, 1)) + rng.choice([0, 1000], (45, 1))).astype(dtype)
    x[3, 5:9], x[4, 20], x[5, 30], x[6] = -np.inf, np.nan, np.inf, -np.inf
    shifted = widened(x) - x.max(axis, keepdims=True)
    total = np.exp(shifted).sum(axis, keepdims=True)
    soft, log_soft = together([lambda x: fx.softmax(x, axis), lambda x: fx.log_softmax(x, axis=axis)], x)
    assert soft.dtype == log_soft.dtype == dtype
    assert not inaccuracy(soft, np.exp(shifted) / total, 1 if dtype == np.float16 else 10 - shifted, x)
    assert not inaccuracy(log_soft, shifted - np.log(total), 1 if dtype == np.float16 else 10, x, of=1)


@each_float
def test_layer_norm(device, dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(45, 301)) * rng.choice([0.01, 1, 300], (45, 1)) + rng.choice([0, 900], (45, 1))).astype(dtype)
    gain, bias = rng.uniform(-1, 1, (2, 301)).astype(dtype)
    wide = widened(x)
    deviation = np.sqrt(wide.var(-1, keepdims=True) + 1e-3)
    true = (wide - wide.mean(-1, keepdims=True)) / deviation
    scale = np.maximum(abs(wide).max(-1, keepdims=True) / deviation, 1)
    plain, affine = together(
        [lambda x, *_: fx.layer_norm(x, eps=1e-3), lambda *a: fx.layer_norm(*a, 1e-3)], x, gain, bias
    )
    assert plain.dtype == affine.dtype == dtype
    assert not inaccuracy(plain, true, 8, x, of=scale)
    assert not inaccuracy(affine, true * gain + bias, 8, x, of=scale)


@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
@pytest.mark.parametrize("length", [3, 301])
def test_row_operators_neither_overflow_nor_underflow(device, dtype, length):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.geomspace(float(info.smallest_subnormal) * 1e4, float(info.max) / 2, 100)[:, None] * 1.99
    shapes = [
        rng.uniform(-1, 1, length),
        rng.uniform(0.9, 1, length),
        np.resize([1, -1, -1], length),
        np.eye(length)[1],
    ]
    x = np.concatenate([sizes * shape for shape in shapes]).astype(dtype)
    wide = widened(x)
    for eps in (1e-5, 0.0, 1e30):
        deviation = np.sqrt(wide.var(-1, keepdims=True) + eps)
        true = (wide - wide.mean(-1, keepdims=True)) / deviation
        scale = np.maximum(abs(wide).max(-1, keepdims=True) / deviation, 1)
        assert not inaccuracy(fx.layer_norm(x, eps=eps), true, 8, x, of=scale)
    assert not fx.layer_norm(np.repeat(sizes, length, 1).astype(dtype)).any()
    shifted = wide - x.max(-1, keepdims=True)
    total = np.exp(shifted).sum(-1, keepdims=True)
    assert not inaccuracy(fx.softmax(x), np.exp(shifted) / total, 10 - shifted, x)
    assert not inaccuracy(fx.log_softmax(x), shifted - np.log(total), 10, x, of=1)


@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
def test_the_average_of_a_window_does_not_overflow(device, dtype):
    x = np.full((1, 4, 4, 3), np.finfo(dtype).max, dtype) * np.array([1, -0.5, 0], dtype)
    assert_same(fx.avg_pool2d(x, 2), x[:, :2, :2])


@pytest.mark.parametrize("operator", [fx.softmax, fx.log_softmax, fx.layer_norm], ids=lambda each: each.__name__)
def test_row_operators_are_one_kernel_and_take_any_dtype(device, operator):
    for dtype in DTYPES:
        assert fx.validate(operator, fx.Spec((64, 100), dtype)) == fx.Spec((64, 100), np.tanh(dtype.type(1)).dtype)
        assert len(operator.explain(fx.Spec((64, 100), dtype)).kernels) == 1
    assert operator(np.ones((0, 3), np.float32)).shape == (0, 3)


@pytest.mark.parametrize("operator", [fx.relu, fx.relu6, fx.leaky_relu, fx.sigmoid, fx.gelu], ids=lambda f: f.__name__)
def test_operators_take_what_ufuncs_take(operator):
    x = np.linspace(-8, 8, 12).reshape(3, 4)
    expected = operator(x)
    assert_same(operator(x.tolist()), expected)
    assert_same(operator(x.astype(">f8")), expected)
    assert_same(operator(x[:0]), expected[:0])
    assert_same(operator(x.T), expected.T)
    assert_same(np.asarray(operator(fx.asarray(x, device="cpu"))), expected)
    for scalar in (float(x[1, 1]), x[1, 1], x[1, 1, ...]):
        assert_same(operator(scalar), expected[1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fx.clamp(x, 2, 1), ValueError, "min <= max"),
        (lambda x: fx.clamp(x, np.float32(2), np.int8(1)), ValueError, "min <= max"),
        (lambda x: fx.clamp(x, np.nan, 1), ValueError, "NaN"),
        (lambda x: fx.clamp(x, max=np.float32("nan")), ValueError, "NaN"),
        (lambda x: fx.gelu(x, approximate="fast"), ValueError, "'none' or 'tanh'"),
        (lambda x: fx.tanh(x, 1.7, 0.6), TypeError, "argument"),
        (lambda x: fx.prelu(x, np.ones(2)), ValueError, "broadcast"),
        (lambda x: fx.lookup(np.ones(256), x), TypeError, "uint8 or uint16"),
        (lambda x: fx.lookup(x, x.astype(np.uint8)), ValueError, "256"),
        (lambda x: fx.softmax(x, axis=1), np.exceptions.AxisError, "out of bounds"),
        (lambda x: fx.layer_norm(x[0]), ValueError, "at least one axis"),
        (lambda x: fx.sigmoid(x + 1j), fx.UnsupportedError, "complex"),
        (lambda x: fx.cast(x, complex, saturate=True), fx.UnsupportedError, "complex"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(3, np.float32))


def test_clamp_checks_bounds_that_the_call_computes(device):
    between = fx.jit(lambda x, low, high: fx.clamp(x, low.max(), high.min()), strict=True)
    below = fx.jit(lambda x, high: fx.clamp(x, 1, high.min()), strict=True)
    above = fx.jit(lambda x, low: fx.clamp(x, low.max()), strict=True)
    x = np.arange(5, dtype=np.float32)
    assert between(x, x[:2], x[3:]).tolist() == below(x, x[3:]).tolist() == [1, 1, 2, 3, 3]
    assert above(x, x[:2]).tolist() == [1, 1, 2, 3, 4]
    for function, *bounds in ((between, x[3:], x[:2]), (below, x[:2]), (above, x[:2] * np.nan)):
        with pytest.raises(ValueError, match="clamp needs"):
            function(x, *bounds)
