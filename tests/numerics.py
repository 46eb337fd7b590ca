"""Inputs, references and comparisons for the tests of the numeric promises."""

import warnings

import numpy as np
import pytest

import fusion as fx
from tests.abilities import DIVISION, DIVISION_ULPS, flushed, is_refusal, lacks, need

DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]
FLOATS = DTYPES[-3:]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
ignore_warnings = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def every_value(dtype):
    """All the bit patterns of an 8- or 16-bit dtype."""
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.1, 0.5, 1 - info.epsneg, 1, 1 + info.eps]
        sizes += [1.5, 2, 2.5, 3, 6, 127.5, 255, 1 / info.eps - 0.5, 1 / info.eps + 1, info.max, np.inf, np.nan]
        return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)
    bits = 8 * dtype.itemsize
    sizes = [2**power + step for power in (0, 3, bits // 2, bits - 1) for step in (-1, 0, 1)]
    sizes += [3, bits - 1, bits, 2**53 + 1, 2**60 + 2**36 + 1]
    return np.unique(np.array([sign * size % 2**bits for size in sizes for sign in (1, -1)], np.uint64).astype(dtype))


def random_values(dtype, count, rng):
    """Half of them any bit pattern, and half of everyday sizes, mixed."""
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    patterns = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    everyday = rng.standard_normal(count) * rng.choice([0.5, 4, 30], count)
    everyday = everyday.astype(dtype) if dtype.kind == "f" else everyday.astype(np.int64).astype(dtype)
    values = np.where(rng.random(count) < 0.5, patterns, everyday)
    values[values != values] = np.nan if dtype.kind == "f" else 0  # NumPy's loops disagree on signalling NaNs
    return values


def samples(*dtypes, count=1001, seed=0):
    """One array for each dtype: every combination of edge values, then random ones."""
    rng = np.random.default_rng(seed)
    dtypes = [np.dtype(dtype) for dtype in dtypes]
    grids = np.meshgrid(*map(edge_values, dtypes))
    return [np.concatenate([grid.ravel(), random_values(grid.dtype, count, rng)]) for grid in grids]


def together(functions, *args):
    """The result of each function, from one strict call, so that they share kernels."""
    functions = tuple(functions)
    return fx.jit(lambda *args: [function(*args) for function in functions], strict=True)(*args)


def outcome(function, *args, **kwargs):
    """What a call returns or raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*args, **kwargs)
        except Exception as error:
            return error


def summary(value):
    """What `validate` must agree on: the built-in type of an error, or the shapes and dtypes."""
    if isinstance(value, Exception):
        return next(kind for kind in type(value).__mro__ if kind.__module__ == "builtins")
    if isinstance(value, tuple | list):
        return [summary(each) for each in value]
    return value.shape, value.dtype


def disagreement(function, *args):
    """How `validate` differs from NumPy's own call, or None. Nothing is compiled."""
    expected = outcome(function, *(arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args))
    actual = outcome(fx.validate, fx.jit(function, strict=True), *args)
    if is_refusal(actual):
        return None
    return None if summary(actual) == summary(expected) else f"{actual!r}, not {expected!r}"


def _examples(wrong, actual, expected, args):
    places = np.flatnonzero(wrong)[:3]
    inputs = [arg.ravel()[places] for arg in args if isinstance(arg, np.ndarray) and arg.shape == wrong.shape]
    return f"{wrong.sum()} wrong: {inputs} gave {actual.ravel()[places]!r}, not {expected.ravel()[places]!r}"


def difference(actual, expected, *args, any_zero=False):
    """How a result differs from NumPy's in type or in bits, or None. Any NaN equals any NaN."""
    if isinstance(expected, tuple | list):
        parts = (difference(*pair, *args, any_zero=any_zero) for pair in zip(actual, expected, strict=True))
        return next(filter(None, parts), None)
    if isinstance(actual, np.generic) != isinstance(expected, np.generic) or summary(actual) != summary(expected):
        return f"{type(actual).__name__} {summary(actual)}, not {type(expected).__name__} {summary(expected)}"
    actual, expected = np.asarray(actual), np.asarray(expected)
    wrong = actual != expected
    if actual.dtype.kind == "b":
        wrong = actual.view(np.uint8) != expected.view(np.uint8)
    elif actual.dtype.kind == "f":
        wrong |= (np.signbit(actual) != np.signbit(expected)) & (not any_zero)
        wrong &= ~(np.isnan(actual) & np.isnan(expected))
    wrong &= ~flushed(expected, *args)
    return _examples(wrong, actual, expected, args) if wrong.any() else None


def assert_none(faults):
    """`faults` maps the name of each case to what is wrong with it, if anything."""
    assert faults, "no case was checked"
    lines = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    assert not lines, "\n".join([f"{len(lines)} of {len(faults)} cases fail", *lines[:25]])


def assert_same(actual, expected):
    assert_none({"result": difference(actual, expected)})


def assert_as_numpy(cases, *args, any_zero=(), quotients=()):
    """Each function gives NumPy's bits or raises NumPy's error. Those named in `any_zero` may give either zero.

    Those in `quotients` are one division or root, which a device may not round correctly. Those that need float64 are
    left out on a device that lacks it.
    """
    expected = {name: outcome(function, *args) for name, function in cases.items()}
    valid = [name for name in cases if not isinstance(expected[name], Exception)]
    faults = {name: disagreement(cases[name], *args) for name in cases}
    valid = [name for name in valid if not faults[name]]
    if lacks("float64"):
        valid = [name for name in valid if fx.is_supported(fx.jit(cases[name], strict=True), *args)]
        if not valid and not any(faults.values()):
            need("float64")
    for name, actual in zip(valid, together([cases[name] for name in valid], *args), strict=True):
        if name in quotients and lacks(DIVISION) and actual.dtype == np.float32:
            faults[name] = inaccuracy(actual, widened(expected[name]), DIVISION_ULPS, *args)
        else:
            faults[name] = difference(actual, expected[name], *args, any_zero=name in any_zero)
    assert_none(faults)


def widened(x):
    """The values in a float type with at least 11 more bits."""
    if np.promote_types(x.dtype, np.float16) != np.float64:
        return x.astype(np.float64)
    if np.finfo(np.longdouble).nmant < 63:
        pytest.skip("this platform has no float wider than float64")
    return x.astype(np.longdouble)


def special(name, x):
    """SciPy's `erf`, `erfc`, `ndtr` or `expit`, at the precision of `x`."""
    if name == "expit":
        small = np.exp(-abs(x))
        return np.where(x < 0, small, 1) / (1 + small)
    values = getattr(pytest.importorskip("scipy.special"), name)(x.astype(np.float64)).astype(x.dtype)
    if x.dtype != np.float64:
        mpmath = pytest.importorskip("mpmath")
        precise = mpmath.ncdf if name == "ndtr" else getattr(mpmath, name)
        with mpmath.workprec(80):
            for place in np.flatnonzero((x != 0) & (abs(x) < 40)):
                values[place] = np.longdouble(mpmath.nstr(precise(mpmath.mpf(float(x[place]))), 22))
    return values


def inaccuracy(actual, true, ulps, *args, of=0):
    """Where a result is over `ulps` from the true value, or has the wrong NaN, infinity or sign of zero; or None.

    The unit in the last place is that of the true value, or of `of` where that is larger.
    """
    info = np.finfo(actual.dtype)
    size = np.clip(np.fmax(abs(true), of), info.smallest_normal, info.max)
    unit = np.ldexp(np.ones_like(true), np.frexp(size)[1] - 1 - info.nmant)
    # Infinity counts as the number after the largest, so that a result may overflow within its tolerance.
    beyond = np.ldexp(true.dtype.type(1), info.maxexp)
    error = abs(np.clip(actual.astype(true.dtype), -beyond, beyond) - np.clip(true, -beyond, beyond)) / unit
    wrong = (error > ulps) | (np.isnan(actual) != np.isnan(true)) | (np.isinf(true) & (actual != true))
    wrong |= (true == 0) & (of == 0) & ((actual != 0) | (np.signbit(actual) != np.signbit(true)))
    wrong &= ~flushed(true.astype(actual.dtype), *args) if lacks("subnormals") else True
    return f"up to {error[wrong].max():.1f} ULP, {_examples(wrong, actual, true, args)}" if wrong.any() else None


def sweep(dtype, count, seed=0):
    """Every float16; else `count` values from each stretch in which a function may be hard."""
    if dtype == np.float16:
        return every_value(dtype)
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    limits = np.log([float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)])
    parts = [
        np.exp(np.linspace(limits[2], limits[0], count)),
        *(rng.uniform(0, span, count) for span in (1, 3, 10, 40)),
        1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant, 0, count),
        rng.choice([*limits, *limits / np.log(2)], count) + rng.uniform(-2, 2, count),
        np.rint(2 ** rng.uniform(0, 40, count)) * (np.pi / 2),
    ]
    values = np.concatenate(parts).astype(dtype)
    return np.concatenate([edge_values(dtype), values * rng.choice(np.array([-1, 1], dtype), values.size)])
