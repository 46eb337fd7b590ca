"""Every primitive on OpenCL, against NumPy, SciPy and mpmath."""

import mpmath
import numpy as np
import pytest
from scipy import special

from fusion.core.dtypes import DTYPES
from fusion.core.operations import PRIMITIVES
from tests.abilities import DIVISION, DIVISION_ULPS, flushed, held, lacks, need, under_test
from tests.launches import Builder, assert_same, best_backend
from tests.numerics import inaccuracy

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TESTED_APART = ("where", "copy", "cast", "bitcast", "complex", "multiply_add")  # the last two with complex numbers
COMPUTED = [dtype for dtype in DTYPES if dtype != np.float16]
# The OpenCL specification's bounds in ULP, and ours for the functions that it lacks.
ULP = {
    **dict.fromkeys(["log1p", "cbrt"], 2),
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10"], 3),
    **dict.fromkeys(["sin", "cos", "arcsin", "arccos", "sinh", "cosh", "arcsinh", "arccosh", "hypot", "expit"], 4),
    **dict.fromkeys(["tan", "arctan", "tanh", "arctanh"], 5),
    **dict.fromkeys(["erf", "erfc", "power", "ndtr", "gelu"], 16),
    "arctan2": 6,
}


@pytest.fixture(autouse=True)
def best_device():
    with under_test(best_backend().info.name):
        yield


def samples(dtype, seed, count=4096):
    """Edge values in every pairing (as `seed` is even or odd), then random bit patterns and everyday values."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 709.7, info.max, info.tiny, info.smallest_subnormal], dtype)
        edges = np.concatenate([edges, -edges, np.array([np.inf, -np.inf, np.nan], dtype)])
        everyday = rng.standard_normal(count) * rng.choice([0.5, 4, 15, 60], count)
    else:
        info = np.iinfo(dtype)
        edges = np.array([0, 1, 2, 7, -1, -2, -7, info.bits - 1, info.bits]).astype(dtype)
        edges = np.concatenate([edges, np.array([info.min, info.max], dtype)])
        everyday = rng.integers(-70, 70, count)
    pairs = np.repeat(edges, edges.size) if seed % 2 else np.tile(edges, edges.size)
    return np.concatenate([pairs, np.frombuffer(rng.bytes(count * dtype.itemsize), dtype), everyday.astype(dtype)])


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_exact_primitives_and_casts(dtype):
    a, b = samples(dtype, 0), samples(dtype, 1)
    build = Builder(a.shape)
    x, y = build.load(a), build.load(b)
    results = {}
    for name, primitive in PRIMITIVES.items():
        is_exact = not primitive.transcendental or (name == "power" and dtype.kind != "f")
        if dtype.kind in primitive.kinds and is_exact and name not in TESTED_APART:
            results[name] = build.result(build.op(name, *(x, y)[: primitive.arity]))
    casts = [build.result(build.op("cast", x, dtype=target)) for target in held(COMPUTED)]
    chosen = build.result(build.op("where", build.op("cast", y, dtype=bool), x, y))
    build.run()

    assert_same(chosen, np.where(b, a, b))
    for name, actual in results.items():
        valid = np.ones(a.size, bool)
        if name == "power":
            valid = b >= 0
        elif name in ("minimum", "maximum"):
            valid = (a != 0) | (b != 0)
        expected = getattr(np, name)(*(a[valid], b[valid])[: PRIMITIVES[name].arity]).astype(actual.dtype)
        kept = ~flushed(expected, a[valid], b[valid])
        actual, expected = actual[valid][kept], expected[kept]
        if name in ("divide", "sqrt") and dtype == np.float32 and lacks(DIVISION):
            assert not inaccuracy(actual, expected.astype(np.float64), DIVISION_ULPS), name
        else:
            assert_same(actual, expected, name)
    for actual in casts:
        valid = np.ones(a.size, bool)
        if dtype.kind == "f" and actual.dtype.kind in "iu":
            info = np.iinfo(actual.dtype if actual.itemsize >= 4 else np.int32)
            valid = (a >= info.min) & (a < info.max)
        assert_same(actual[valid], a[valid].astype(actual.dtype), f"cast to {actual.dtype}")


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_lanes_that_share_a_divisor_get_the_bits_of_a_division(dtype):
    need(DIVISION)
    rng, one = np.random.default_rng(0), dtype.type(1)
    limits = np.ldexp(one, [-64, -32, 0, 32, 64])
    hard = np.concatenate([limits, np.nextafter(limits, 0), np.nextafter(limits, np.inf)])
    divisors = np.concatenate([samples(dtype, 0, 64)[702:], hard, np.exp2(rng.uniform(-33, 33, 501)).astype(dtype)])
    # Dividends whose quotients lie nearest to a tie between two floats.
    quotients = rng.uniform(1, 2, (1024, 1)).astype(dtype)
    ties = (quotients.astype(np.longdouble) + np.spacing(quotients) / 2) * divisors
    others = np.concatenate([np.repeat(hard, 8), samples(dtype, 1, 1024)])[:, None]
    x = np.concatenate([ties.astype(dtype), np.repeat(others, divisors.size, 1)])
    build = Builder(x.shape)
    result = build.result(build.op("divide", build.load(x), build.load(divisors)))
    build.run()
    assert "divide_by_inverse" in best_backend().source(build.launch())
    assert_same(result, x / divisors)


def test_float16_conversions_of_every_value_and_tie():
    halves = np.arange(65536).astype(np.uint16).view(np.float16)
    wide = halves.astype(np.float32)
    ties = (wide + np.roll(wide, -1)) / 2
    inputs = [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), wide * 3, wide / 3]
    build = Builder(halves.shape)
    widened = build.result(build.op("cast", build.load(halves), dtype=np.float32))
    bits = build.result(build.op("bitcast", build.load(halves), dtype=np.int16))
    narrowed = [build.result(build.op("cast", build.load(x), dtype=np.float16)) for x in inputs]
    build.run()
    assert_same(widened, wide)
    assert_same(bits, halves.view(np.int16))
    for actual, x in zip(narrowed, inputs, strict=True):
        assert_same(actual, x.astype(np.float16))
    assert "double" not in best_backend().source(build.launch())


def test_constants_and_scalars_keep_their_bits():
    values = [np.float32(-0.0), np.float32("-inf"), np.float64(5e-324), np.float16(0.1), np.int8(-128), np.True_]
    values += [np.False_, np.int64(-(2**63)), np.uint64(2**64 - 1), np.uint16(65535)]
    values = [value for value in values if held([value.dtype])]
    build = Builder((5,))
    results = [(build.result(build.constant(v, v.dtype)), build.result(build.scalar(v))) for v in values]
    build.run()
    for value, (constant, scalar) in zip(values, results, strict=True):
        assert_same(constant, value)
        assert_same(scalar, value)


def test_products_are_not_contracted():
    a = np.random.default_rng(0).random(1000, np.float32)
    build = Builder(a.shape)
    x, y = build.load(a), build.load(a.copy())
    result = build.result(build.op("subtract", build.op("multiply", x, x), build.op("multiply", y, y)))
    build.run()
    assert not result.any()


def true_values(name, *operands):
    """In a wider type than the operands'."""
    if hasattr(np, name):
        return getattr(np, name)(*(x.astype(np.longdouble) for x in operands))
    (x,) = operands
    if name == "gelu":
        return np.maximum(x, np.finfo(x.dtype).min) * true_values("ndtr", x)
    rough = getattr(special, name)(x.astype(np.float64)).astype(np.longdouble)
    exact = {"ndtr": mpmath.ncdf, "expit": lambda t: 1 / (1 + mpmath.exp(-t))}.get(name) or getattr(mpmath, name)
    if x.dtype == np.float64:
        with mpmath.workprec(80):
            for n in np.flatnonzero((abs(x) < 800) & (x != 0)):
                rough[n] = np.longdouble(str(exact(mpmath.mpf(x[n]))))
    return rough


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_transcendentals(dtype):
    assert set(ULP) == {name for name, primitive in PRIMITIVES.items() if primitive.transcendental}
    a, b = samples(dtype, 2, 2048), samples(dtype, 3, 2048)
    build = Builder(a.shape)
    operands = build.load(a), build.load(b)
    results = {name: build.result(build.op(name, *operands[: PRIMITIVES[name].arity])) for name in ULP}
    build.run()
    assert ("double" in best_backend().source(build.launch())) == (dtype == np.float64)

    faults = []
    for name, actual in results.items():
        true = true_values(name, *(a, b)[: PRIMITIVES[name].arity])
        rounded = true.astype(dtype)
        error = abs(actual - true) / np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(dtype).max, 0)))
        is_right = np.where(np.isfinite(rounded), error <= ULP[name], (actual == rounded) | np.isnan(actual + true))
        is_right &= np.isnan(actual) == np.isnan(true)
        is_right &= (true != 0) | (np.signbit(actual) == np.signbit(true))
        is_right |= flushed(rounded, a, b)
        faults += [
            f"{name}({a[n]!r}, {b[n]!r}) = {actual[n]!r}, not {rounded[n]!r}" for n in np.flatnonzero(~is_right)[:4]
        ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", ["erfc", "ndtr"])
@pytest.mark.parametrize(("dtype", "limit", "count"), [(np.float32, 15, 1 << 20), (np.float64, 40, 4000)])
def test_tails_down_to_zero(name, dtype, limit, count):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-limit, limit, count), rng.standard_normal(count)]).astype(dtype)
    build = Builder(x.shape)
    result, centre = (build.result(build.op(name, build.load(each))) for each in (x, x * 0))
    build.run()
    true = true_values(name, x)
    assert ((abs(result - true) <= 6 * np.spacing(true.astype(dtype))) | flushed(true.astype(dtype))).all()
    assert (centre == getattr(special, name)(0)).all()


@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_float16_arithmetic_rounds_as_numpy_does(name):
    a = np.tile(np.arange(65536).astype(np.uint16).view(np.float16), 4)
    b = np.random.default_rng(0).permutation(a)
    b[:65536] = a[:65536]
    build = Builder(a.shape)
    x, y = (build.op("cast", build.load(operand), dtype=np.float32) for operand in (a, b))
    results = [build.result(build.op("cast", build.op(name, x, other), dtype=np.float16)) for other in (y, 1.5, 0.1)]
    build.run()
    for actual, other in zip(results, (b, np.float16(1.5), np.float32(0.1)), strict=True):
        assert_same(actual, getattr(np, name)(a, other).astype(np.float16))


def test_float16_tanh_of_every_value():
    x = np.arange(65536).astype(np.uint16).view(np.float16)
    build = Builder(x.shape)
    wide = build.op("tanh", build.op("cast", build.load(x), dtype=np.float32))
    result = build.result(build.op("cast", wide, dtype=np.float16))
    build.run()
    true = np.tanh(x.astype(np.float64))
    is_number = ~np.isnan(x)
    assert (np.isnan(result) != is_number).all()
    assert (np.signbit(result) == np.signbit(x))[is_number].all()
    assert (abs(result - true) <= 0.6 * np.spacing(abs(true.astype(np.float16))).astype(np.float64))[is_number].all()
