"""The table of elementwise operators, crossed with dtypes, edge values and layouts, bit for bit against NumPy."""

import numpy as np
import pytest

import fusion as fx
from tests.abilities import held
from tests.numerics import (
    DTYPES,
    assert_as_numpy,
    assert_none,
    assert_same,
    difference,
    each_dtype,
    each_float,
    every_value,
    ignore_warnings,
    samples,
    together,
)
from tests.test_accuracy import INEXACT

pytestmark = ignore_warnings

_NAMES = """
    add subtract multiply divide floor_divide remainder divmod fmod negative positive absolute fabs sign conjugate
    square sqrt reciprocal heaviside gcd lcm minimum maximum fmin fmax
    floor ceil trunc rint modf frexp ldexp copysign nextafter spacing deg2rad rad2deg radians degrees
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite signbit
    logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count
"""
EXACT = _NAMES.split()
EITHER_ZERO = ("minimum", "maximum", "fmin", "fmax", "clip", "clip to numbers", "clip above", "clip below")
QUOTIENTS = ("divide", "sqrt", "reciprocal", "power -1", "power 0.5")

FUNCTIONS = {
    "where": lambda x, y: np.where(x, x, y),
    "where with numbers": lambda x, y: np.where(x < y, 1, 2.5),
    "clip": lambda x, y: np.clip(x, y, y[::-1]),
    "clip to numbers": lambda x, y: np.clip(x, -3, 300),
    "clip above": lambda x, y: x.clip(max=y),
    "clip below": lambda x, y: np.clip(x, 0.5, None),
    "round": lambda x, y: np.round(x),
    "round to 2": lambda x, y: x.round(2),
    "round to tens": lambda x, y: np.round(x // 2 if x.dtype.kind in "iub" else x, -1),
    "fix": lambda x, y: np.fix(x),
    "select": lambda x, y: np.select([x < y, x == y], [x, y[::-1]], 7),
    "nan_to_num": lambda x, y: np.nan_to_num(x),
    "nan_to_num with numbers": lambda x, y: np.nan_to_num(x, nan=-1, posinf=2.5, neginf=3),
    "isclose": lambda x, y: np.isclose(x, y),
    "isclose loosely": lambda x, y: np.isclose(x, y, 0.25, 1, equal_nan=True),
    "isposinf": lambda x, y: np.isposinf(x),
    "isneginf": lambda x, y: np.isneginf(x),
    "isin": lambda x, y: np.isin(x, [1, 3, -2]),
    **{f"power {n}": lambda x, y, n=n: x**n for n in (-1, 0, 0.5, 1, 2)},
}
THROUGH_FLOATS = {
    *("fabs", "sqrt", "heaviside", "rint", "modf", "frexp", "ldexp", "copysign", "nextafter", "spacing", "signbit"),
    *("deg2rad", "rad2deg", "radians", "degrees", "round to tens", "isclose", "isclose loosely", "power 0.5"),
    *("isposinf", "isneginf", "clip below"),
}


def on_pair(ufunc):
    return lambda x, y: ufunc(*(x, y)[: ufunc.nin])


def test_no_ufunc_is_missing():
    ufuncs = {each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc) and each.signature is None}
    assert ufuncs - {"isnat"} == {*EXACT, *INEXACT}
    assert all(hasattr(fx, name) for name in (*EXACT, *INEXACT))


@each_dtype
def test_exact_operators(device, dtype):
    cases = {name: on_pair(getattr(np, name)) for name in EXACT} | FUNCTIONS
    if dtype.kind != "f":
        cases["power"] = lambda x, y: x ** (y if dtype.kind != "i" else np.maximum(y, 0))
    x, y = samples(dtype, dtype)
    if device != "cpu" and dtype.kind != "f":
        # These are a cast and then a float operator, each tested by itself; and OpenCL compiles slowly.
        cases = {name: function for name, function in cases.items() if name not in THROUGH_FLOATS}
    assert_as_numpy(cases, x, y, any_zero=EITHER_ZERO, quotients=QUOTIENTS)


def test_exact_operators_on_every_float16(device):
    x = every_value(np.float16)
    x = np.where(np.isnan(x), np.float16("nan"), x)
    cases = {name: on_pair(getattr(np, name)) for name in EXACT} | FUNCTIONS
    assert_as_numpy(cases, x, np.random.default_rng(0).permutation(x), any_zero=EITHER_ZERO)


@each_dtype
def test_casts(device, dtype):
    (x,) = samples(dtype)
    if dtype.kind == "f":
        halves = every_value(np.float16).astype(dtype)
        ties = halves / 2 + np.roll(halves, 1) / 2
        x = np.concatenate([x, halves, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        x = np.concatenate([x, np.array([2.0**63, 1.8e19, -(2.0**63), 2.0**31, 4e9, -(2.0**31)], dtype)])
    faults, targets = {}, held(DTYPES)
    for target, actual in zip(targets, together([lambda x, t=t: x.astype(t) for t in targets], x), strict=True):
        valid = np.ones(x.size, bool)
        if dtype.kind == "f" and target.kind in "iu":
            whole = np.trunc(x.astype(np.float64))
            valid = (whole >= np.iinfo(target).min) & (whole < np.iinfo(target).max + 1)
        faults[target] = difference(actual[valid], x[valid].astype(target), x[valid])
    assert_none(faults)


@each_float
def test_ldexp_rounds_once(device, dtype):
    x, far = samples(dtype, np.int64, count=20_000)
    reach = 3 * np.finfo(dtype).maxexp
    near = np.random.default_rng(0).integers(-reach, reach, x.size, np.int32)
    cases = {"near": lambda x, near, far: np.ldexp(x, near), "far": lambda x, near, far: np.ldexp(x, far)}
    assert_as_numpy(cases, x, near, far)


def test_negative_integer_powers_raise(device):
    x = np.arange(-3, 300)
    with pytest.raises(ValueError, match="negative integer powers"):
        fx.power(x, x)
    assert_same(fx.power(x, x + 3), x ** (x + 3))
    # A table over int8 has entries for negative exponents, which must not raise unless they are used.
    codes = np.arange(100, dtype=np.int8)
    assert_same(fx.power(3, codes), 3**codes)
    with pytest.raises(ValueError, match="negative integer powers"):
        fx.power(3, codes - 1)
    with pytest.raises(ValueError, match="negative integer powers"):
        np.asarray(fx.asarray(x) ** np.array(-1))


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "contiguous": lambda x: x,
    "strided": lambda x: np.repeat(x, 3, axis=1)[:, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "Fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "row": lambda x: x[0],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "field": lambda x: np.rec.fromarrays([x.astype(bool), x]).view(np.ndarray)["f1"],
    "0-d": lambda x: x[3, 5, ...],
    "scalar": lambda x: x[3, 5],
    "empty": lambda x: x[:0],
}


@each_dtype
def test_layouts(device, dtype):
    x, y = (each[-37 * 41 :].reshape(37, 41) for each in samples(dtype, dtype, count=2000))
    pairs = {name: (arrange(x), arrange(y)) for name, arrange in LAYOUTS.items()}
    pairs |= {f"{name} with contiguous": (a, y) for name, (a, _) in pairs.items() if name != "empty"}

    def function(x, y):
        return np.where(x < y, x * y, x + y)

    # OpenCL's loads depend only on the width, and each layout is a kernel to compile.
    if device != "cpu" and dtype not in (np.uint8, np.float32):
        pairs = {name: pairs[name] for name in ("contiguous", "big-endian", "unaligned", "field", "empty")}
    jitted = fx.jit(function, strict=True)
    assert_none({name: difference(jitted(*pair), function(*pair)) for name, pair in pairs.items()})


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_every_short_length(device, dtype):
    x, y = samples(dtype, dtype)
    sizes = [*range(140), 255, 256, 257, 1001]
    assert_none({n: difference(fx.subtract(x[:n], y[-n or len(y) :]), x[:n] - y[-n or len(y) :]) for n in sizes})


def test_outer_products_and_membership(device):
    x, y = np.arange(-20, 22, dtype=np.int16).reshape(6, 7), np.linspace(-9, 9, 37, dtype=np.float32)
    cases = {
        "subtract.outer": lambda x, y: np.subtract.outer(x, y),
        "less.outer": lambda x, y: np.less.outer(y, x),
        "outer with a number": lambda x, y: np.add.outer(x, 2),
        "outer of one": lambda x, y: np.negative.outer(x, y),
        "outer": np.outer,
        "isin": np.isin,
        "not isin": lambda x, y: np.isin(y, x, invert=True),
        "isin nothing": lambda x, y: np.isin(x, y[:0]),
    }
    assert_as_numpy(cases, x, y)
