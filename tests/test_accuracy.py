"""The error of every inexact ufunc, in units in the last place (ULP), over its whole domain."""

import numpy as np
import pytest

import fusion as fx
from tests.abilities import lacks
from tests.numerics import (
    DTYPES,
    assert_none,
    assert_same,
    disagreement,
    each_float,
    ignore_warnings,
    inaccuracy,
    samples,
    special,
    sweep,
    together,
    widened,
)

pytestmark = ignore_warnings

UNARY = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
]
BINARY = ["arctan2", "hypot", "power", "float_power", "logaddexp", "logaddexp2"]
INEXACT = UNARY + BINARY
FROM_SCIPY = ["erf", "erfc", "expit", "ndtr"]
# Where the OpenCL specification allows a built-in more than 4 ULP.
OPENCL_BOUNDS = {"tan": 5, "arctan": 5, "tanh": 5, "arctanh": 5, "arctan2": 6}
OPENCL_BOUNDS |= dict.fromkeys(["erf", "erfc", "ndtr", "power", "float_power"], 16)


def bound(name, dtype, device):
    return 1 if dtype == np.float16 else 4 if device == "cpu" else OPENCL_BOUNDS.get(name, 4)


def assert_accurate(names, device, *args):
    ufuncs = [getattr(np, name) for name in names]
    results = together([lambda *args, ufunc=ufunc: ufunc(*args[: ufunc.nin]) for ufunc in ufuncs], *args)
    faults = {}
    for name, ufunc, actual in zip(names, ufuncs, results, strict=True):
        operands = args[: ufunc.nin]
        assert actual.dtype == ufunc(*operands).dtype
        wide = [widened(each.astype(actual.dtype)) for each in operands]
        # These two are sums, whose terms may cancel.
        scale = np.maximum(np.nan_to_num(abs(np.maximum(*wide))), 1) if name.startswith("logaddexp") else 0
        faults[name] = inaccuracy(actual, ufunc(*wide), bound(name, actual.dtype, device), *operands, of=scale)
    assert_none(faults)


@each_float
def test_functions_of_one_argument(device, dtype):
    assert_accurate(UNARY, device, sweep(dtype, 5000))


@each_float
def test_functions_of_two_arguments(device, dtype):
    rng = np.random.default_rng(1)
    x, y = samples(dtype, dtype)
    wide = sweep(dtype, 2000)
    reach = np.log(float(np.finfo(dtype).max))
    # Exponents that bring the power anywhere between underflow and overflow, whole ones, and unrelated ones.
    partners = [rng.uniform(-1.2 * reach, 1.05 * reach, wide.size) / np.log(abs(wide))]
    partners += [rng.integers(-9, 9, wide.size), wide * rng.normal(size=wide.size), rng.permutation(wide)]
    x, y = np.concatenate([x, abs(wide), wide, wide, wide]), np.concatenate([y, *partners]).astype(dtype)
    x, y = (np.where(np.isnan(each), np.nan, each) for each in (x, y))
    assert_accurate([name for name in BINARY if name != "float_power" or not lacks("float64")], device, x, y)


@pytest.mark.parametrize("dtype", DTYPES[:-3], ids=str)
def test_integers_are_promoted_to_floats(dtype):
    with fx.use_device("cpu"):
        assert_accurate(["exp", "log", "sin", "arctan2"], "cpu", *samples(dtype, dtype))


@each_float
def test_scalar_exponents(device, dtype):
    x = sweep(dtype, 2000)
    x = np.where(np.isnan(x), np.nan, x)
    exponents = [3, 4, 5, -2, 3.0, 2.2, 1 / 3, -0.5, 1.5, np.inf, 7, 16, -15, -1.5, 2.5, -6.5]
    results = together([lambda x, n=n: x**n for n in exponents], x)
    ulps = bound("power", dtype, device)
    faults = {
        repr(n): inaccuracy(actual, widened(x) ** widened(np.full(x.shape, n, dtype)), ulps, x)
        for n, actual in zip(exponents, results, strict=True)
    }
    assert_none(faults)


@each_float
def test_scipy_functions(device, dtype):
    ufuncs = [getattr(pytest.importorskip("scipy.special"), name) for name in FROM_SCIPY]
    x = sweep(dtype, 200 if dtype == np.float64 else 5000)
    if dtype == np.float16:
        x = x[::37]  # SciPy widens it, so the reference is the slow one
    faults = {}
    for name, ufunc, actual in zip(FROM_SCIPY, ufuncs, together(ufuncs, x), strict=True):
        true = special(name, widened(x.astype(actual.dtype)))
        faults[name] = inaccuracy(actual, true, bound(name, actual.dtype, device), x)
        faults |= {(name, each): disagreement(ufunc, np.ones(3, each)) for each in DTYPES}
    assert_none(faults)


def test_float_power_takes_the_exact_short_cuts():
    x = np.array([-np.inf, -0.0, 2, 1e-310, 2.0**52 + 1, 0.146226533])
    results = together([lambda x, n=n: np.float_power(x, n) for n in (-1, 0.5, 2)], x)
    assert_same(results, [1 / x, np.array([np.inf, 0, *np.sqrt(x[2:])]), x * x])


def test_sinc():
    x = np.linspace(-5, 5, 1001, dtype=np.float32)
    np.testing.assert_array_max_ulp(fx.sinc(x), np.sinc(x), 8)


def test_float64_division_by_a_scalar_is_exact_and_waves_stay_within_one(device):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.integers(0, 2**64, 4000, np.uint64).view(np.float64), [0.0, -0.0, np.inf, 5e-324]])
    divide = fx.jit(lambda x, divisor: x / divisor, strict=True)
    for divisor in (2, -0.25, 3.0, 2.0**1022, 2.0**1023, 2.0**-1022, 5e-324, 0.0, -np.inf, np.nan):
        with np.errstate(all="ignore"):
            expected = x / divisor
        result = divide(x, divisor)
        np.testing.assert_array_equal(result, expected)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()
    angles = np.arange(-2000, 2000) * (np.pi / 2) + rng.uniform(-2e-8, 2e-8, 4000)
    waves = fx.jit(lambda x: (np.sin(x), np.cos(x)), strict=True)
    assert np.abs(waves(angles)).max() == 1
    np.testing.assert_array_equal(waves(np.array([0, np.pi / 2, np.pi]))[1][::2], [1, -1])
