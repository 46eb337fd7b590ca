"""The functions of `scipy.special` that are built from the primitives, against mpmath and at SciPy's special points."""

import numpy as np
import pytest

import fusion as fx
from tests.numerics import (
    DTYPES,
    assert_none,
    disagreement,
    edge_values,
    ignore_warnings,
    inaccuracy,
    samples,
    sweep,
    together,
)

mpmath = pytest.importorskip("mpmath")
special = pytest.importorskip("scipy.special")
pytestmark = ignore_warnings
each_wide_float = pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)


def erfcinv(q):
    if q > 0.01:
        return mpmath.erfinv(1 - q)
    return mpmath.findroot(lambda x: mpmath.log(mpmath.erfc(x) / q), mpmath.sqrt(-mpmath.log(q)))


def reflection(x):
    """The size of the terms that cancel for a negative argument."""
    return np.where(x < 0, np.maximum(abs(np.log(abs(x))), 2), 0)


# The true function, the bound in ULP, and the least size that the ULP is taken of.
UNARY = {
    "gammaln": (lambda x: mpmath.loggamma(x).real, 8, lambda x: reflection(x) + (x < 0) * special.gammaln(abs(x))),
    "gamma": (mpmath.gamma, 12, None),
    "digamma": (lambda x: mpmath.psi(0, abs(x)) - (x < 0) * (1 / x + mpmath.pi * _cot_pi(x)), 8, reflection),
    "erfinv": (mpmath.erfinv, 8, None),
    "erfcinv": (erfcinv, 8, None),
    "ndtri": (lambda p: -mpmath.sqrt(2) * erfcinv(2 * p), 8, None),
    "logit": (lambda x: mpmath.log(x / (1 - x)), 6, None),
    "log_expit": (lambda x: min(x, 0) - mpmath.log1p(mpmath.exp(-abs(x))), 8, None),
    "entr": (lambda x: -x * mpmath.log(x), 6, None),
}
BINARY = {
    "xlogy": (lambda x, y: x * mpmath.log(y), 6, None),
    "xlog1py": (lambda x, y: x * mpmath.log1p(y), 6, None),
    "rel_entr": (lambda x, y: x * mpmath.log(x / y), 8, None),
}


def _cot_pi(x):
    return mpmath.cospi(x) / mpmath.sinpi(x) if x < 0 else 0


def true_values(name, function, args):
    """SciPy decides the results at the poles, at the ends and outside the domain."""
    values = getattr(special, name)(*(each.astype(np.float64) for each in args)).astype(np.longdouble)
    is_plain = np.isfinite(values) & np.isfinite(args).all(axis=0) & ((values != 0) | (name == "gamma"))
    is_plain |= (name in ("gammaln", "erfcinv")) & (args[0] != 0) & (abs(args[0]) < 1e-308) & ~np.isnan(values)
    with mpmath.workprec(100):
        for place in np.flatnonzero(is_plain):
            values[place] = np.longdouble(mpmath.nstr(function(*(mpmath.mpf(float(x[place])) for x in args)), 22))
    return values


def assert_accurate(table, device, *args):
    if np.finfo(np.longdouble).nmant < 63 and args[0].dtype == np.float64:
        pytest.skip("this platform has no float wider than float64")
    faults = {}
    for (name, (function, ulps, size)), actual in zip(
        table.items(), together([getattr(special, name) for name in table], *args), strict=True
    ):
        ulps += 32 * (name == "gamma" and device != "cpu")
        least = 0 if size is None else np.nan_to_num(size(args[0].astype(np.float64)))
        faults[name] = inaccuracy(actual, true_values(name, function, args), ulps, *args, of=least)
    assert_none(faults)


@each_wide_float
def test_functions_of_one_argument(device, dtype, count=40):
    rng = np.random.default_rng(0)
    near = rng.choice([0.5, 1, 1.4616321449683623, 1.5, 2, 2.5, 8, 24, -0.5, -1, -3], 4 * count)
    parts = [
        sweep(dtype, count),
        near * (1 + rng.normal(size=near.size) * 2 ** rng.uniform(-np.finfo(dtype).nmant, -2, near.size)),
        np.exp(-rng.uniform(0, 30, 3 * count)),
        rng.uniform(-172, 172, 2 * count),
    ]
    assert_accurate(UNARY, device, np.concatenate(parts).astype(dtype))


@each_wide_float
def test_functions_of_two_arguments(device, dtype, count=300):
    x, y = samples(dtype, dtype, count=count)
    close = abs(sweep(dtype, count // 10))
    y = np.concatenate([y, close * np.random.default_rng(0).normal(1, 0.01, close.size).astype(dtype)])
    assert_accurate(BINARY, device, np.concatenate([x, close]), y)


def test_factorials_and_zeros_are_exact(device):
    x = np.arange(1.0, 24)
    gamma, gammaln = together([special.gamma, special.gammaln], x)
    assert gamma.tolist() == [float(mpmath.factorial(n)) for n in range(23)]
    assert gammaln[:2].tolist() == [0, 0]


def test_dtypes_are_scipys():
    ufuncs = [getattr(special, name) for name in UNARY | BINARY]
    assert_none({(f, d): disagreement(f, *[np.ones(3, d)] * f.nin) for f in ufuncs for d in DTYPES})


def test_complex_arguments_are_left_to_scipy():
    z = edge_values(np.dtype(float))[8:20] + 0.5j
    np.testing.assert_array_equal(fx.jit(lambda z: special.gamma(z), device="cpu")(z), special.gamma(z))


def test_in_a_loop():
    def likelihood(counts):
        total = 0.0
        for count in counts:
            total += special.xlogy(count, 3.0) - special.gammaln(count + 1)
        return total

    counts = np.arange(2000.0) % 17
    jitted = fx.jit(likelihood)
    assert jitted(counts) == pytest.approx(likelihood(counts), 1e-14)
    assert [kernel.kind for kernel in jitted.explain(counts).kernels] == ["loop"]
