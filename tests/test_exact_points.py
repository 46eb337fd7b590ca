"""Limits, ranges and exact points of every function, which no device may miss by even one ULP."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from scipy import special

import fusion as fx
from tests.abilities import DIVISION, lacks
from tests.numerics import FLOATS, assert_none, difference, each_float, ignore_warnings, sweep, together
from tests.test_cpu_maths import TRANSCENDENTAL, each_target, run

pytestmark = ignore_warnings

INF, NAN, PI = math.inf, math.nan, math.pi
# Their exact points are those of the device's division or root.
QUOTIENTS = (np.sqrt, fx.rsqrt, fx.hard_sigmoid, fx.hard_swish)


def beyond(start):
    """Sizes from `start` to infinity."""
    return np.concatenate([start + np.arange(512) / 32, np.geomspace(start, 1e308, 400), [INF]])


def odd(*pairs):
    return [(np.multiply(x, sign), np.multiply(y, sign)) for x, y in pairs for sign in (1.0, -1.0)]


def unary_points(dtype):
    """Each function, with pairs of arguments and their results."""
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(math.ceil(math.log10(info.smallest_normal)), int(math.log10(info.max)) + 1)
    roots = np.arange(1.0, 2 ** ((info.nmant + 1) / 3), 1 + (dtype == np.float64) * 100)
    thirds = twos[twos % 3 == 0]
    # Where tanh and erf come within half a step of 1, and where exponentials leave the floats.
    with mpmath.workprec(100):
        last = 1 - mpmath.mpf(float(info.epsneg)) / 2
        flat_tanh, flat_erf = (beyond(float(inverse(last)) + 0.01) for inverse in (mpmath.atanh, mpmath.erfinv))
    flat, huge = beyond(1 - math.log(info.epsneg)), beyond(10 - math.log(info.smallest_subnormal))
    zero, small = odd((0.0, 0.0)), odd((2.0**-30, 2.0**-30), (0.0, 0.0))
    one_at_zero, logarithm = [([0.0, -0.0], 1)], [(1, 0), ([0.0, -0.0], -INF), (INF, INF), ([-1, -INF], NAN)]
    gate = [*zero, (huge, huge), (-huge, -0.0)]
    return {
        np.exp: [*one_at_zero, (huge, INF), (-huge, 0)],
        np.exp2: [*one_at_zero, (twos, np.ldexp(1.0, twos)), (2 * huge, INF), (-2 * huge, 0)],
        np.expm1: [*zero, (huge, INF), (-flat, -1)],
        np.log: logarithm,
        np.log2: [*logarithm, (np.ldexp(1.0, twos), twos)],
        np.log10: [*logarithm, ([float(f"1e{n}") for n in tens], tens)],
        np.log1p: [*zero, (-1, -INF), (INF, INF), (-2, NAN)],
        np.sqrt: [*zero, (roots**2, roots), (INF, INF), (-1, NAN)],
        np.cbrt: odd((0.0, 0.0), (roots**3, roots), (np.ldexp(1.0, thirds), np.ldexp(1.0, thirds // 3)), (INF, INF)),
        np.sin: [*small, *odd((INF, NAN))],
        np.cos: [*one_at_zero, *odd((INF, NAN))],
        np.tan: [*small, *odd((INF, NAN))],
        np.arcsin: [*small, *odd((1, PI / 2), (1.5, NAN))],
        np.arccos: [(1, 0), ([0.0, -0.0], PI / 2), (-1, PI), *odd((1.5, NAN))],
        np.arctan: [*small, *odd((1, PI / 4), (beyond(1e17), PI / 2))],
        np.sinh: [*small, *odd((huge, INF))],
        np.cosh: [*one_at_zero, (huge, INF), (-huge, INF)],
        np.tanh: [*small, *odd((flat_tanh, 1))],
        np.arcsinh: [*small, *odd((INF, INF))],
        np.arccosh: [(1, 0), (INF, INF), ([0.5, -INF], NAN)],
        np.arctanh: [*small, *odd((1, INF), (1.5, NAN))],
        fx.erf: [*zero, *odd((flat_erf, 1))],
        special.erfc: [*one_at_zero, (huge, 0), (-flat, 2)],
        special.ndtr: [([0.0, -0.0], 0.5), (huge, 1), (-huge * 10, 0)],
        fx.sigmoid: [([0.0, -0.0], 0.5), (flat, 1), (-huge, 0)],
        fx.softplus: [(flat, flat), (-huge, 0)],
        fx.elu: [*zero, (flat, flat), (-flat, -1)],
        fx.rsqrt: [*odd((0.0, INF)), (INF, 0), ([0.25, 1, 4], [2, 1, 0.5])],
        fx.hard_sigmoid: [(0, 0.5), (beyond(3), 1), (-beyond(3), 0)],
        fx.hard_swish: gate,
        fx.silu: gate,
        fx.gelu: gate,
        approximate_gelu: gate,
    }


def approximate_gelu(x):
    return fx.gelu(x, approximate="tanh")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_by_a_literal_are_exact_where_they_can_be(dtype):
    roots = np.array([0, 1, 2, 3, 0.5, 0.25, 1.5], dtype)
    twos = roots[[1, 2, 4, 5]]
    exponents = [5, 6, 7, 1.5, 2.5, 6.5]
    with fx.use_device("cpu"):
        powers = together([lambda x, n=n: x**n for n in exponents], roots * roots)
        inverses = together([lambda x, n=n: x**-n for n in exponents], twos * twos)
    for n, power, inverse in zip(exponents, powers, inverses, strict=True):
        assert power.tolist() == [float(Fraction(float(root)) ** round(2 * n)) for root in roots]
        assert inverse.tolist() == [float(Fraction(float(two)) ** round(-2 * n)) for two in twos]


def binary_points(dtype):
    """Each function, with triples of two arguments and their results."""
    info = np.finfo(dtype)
    whole = 2 ** (info.nmant + 1)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    edges = [0.0, -0.0, 1, -1, INF, -INF, NAN]
    x, y = (each.ravel() for each in np.meshgrid(edges, edges))
    powers = [(base, n, base**n) for base in range(-40, 200) for n in range(54) if base and abs(base) ** n < whole]
    roots = [(b**k, n / k, b**n) for b in range(2, 45) for k in (2, 4) for n in range(9) if b ** max(n, k) < whole]
    m, n = np.random.default_rng(0).integers(1, math.isqrt(whole // 2), (2, 2000))
    scales = np.array([[1], [2.0**info.minexp], [2.0 ** (info.maxexp - 1) / whole]])
    triangles = (scales * (m * m - n * n), scales * (2 * m * n), scales * (m * m + n * n))
    anything = np.nan_to_num(sweep(dtype, 100), nan=1)
    return {
        np.power: [
            (x, y, np.power(x, y)),
            *powers,
            *roots,
            (2, twos, np.ldexp(1.0, twos)),
            (0.25, twos / -2, np.ldexp(1.0, twos)),
            *((anything, 1, anything), (anything, 0, 1), (1, anything, 1)),
        ],
        np.hypot: [triangles, (anything, 0, abs(anything)), (INF, NAN, INF), (NAN, -INF, INF)],
        np.arctan2: [(x, y, np.arctan2(x, y)), ([3, 100], [3, 100], PI / 4), (-7, -7, -0.75 * PI)],
        np.logaddexp: [(anything + 0, -INF, anything + 0), (INF, INF, INF)],
        np.logaddexp2: [(anything + 0, -INF, anything + 0), (twos, twos, twos + 1)],
    }


def assert_exact(table, dtype, results=together):
    """All functions take all the arguments, so that they share a kernel."""
    rows = [(function, np.broadcast_arrays(*row)) for function, points in table.items() for row in points]
    *args, expected = np.concatenate([np.reshape(row, (len(row), -1)) for _, row in rows], 1).astype(dtype)
    owners = np.concatenate([np.full(row[0].size, function.__name__) for function, row in rows])
    faults = {}
    for function, actual in zip(table, results(table, *args), strict=True):
        if dtype == np.float32 and function in QUOTIENTS and lacks(DIVISION):
            continue
        own = owners == function.__name__
        faults[function.__name__] = difference(actual[own].astype(dtype), expected[own], *(x[own] for x in args))
    assert_none(faults)


@each_float
def test_functions_of_one_argument(device, dtype):
    assert_exact({f: [*points, (NAN, NAN)] for f, points in unary_points(dtype).items()}, dtype)


@each_float
def test_functions_of_two_arguments(device, dtype):
    assert_exact(binary_points(dtype), dtype)


@each_target
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_the_code_for_other_processors(target, dtype):
    def results(table, *args):
        return [run(target, function.__name__, *args) for function in table]

    for table in (unary_points(dtype), binary_points(dtype)):
        assert_exact({f: points for f, points in table.items() if f.__name__ in TRANSCENDENTAL}, dtype, results)


RANGES = {
    **dict.fromkeys([np.sin, np.cos, np.tanh, fx.erf], (-1, 1)),
    **dict.fromkeys([fx.sigmoid, fx.hard_sigmoid, special.ndtr], (0, 1)),
    **dict.fromkeys([np.arcsin, np.arctan], (-PI / 2, PI / 2)),
    **dict.fromkeys([np.exp, np.exp2, np.arccosh, fx.softplus], (0, INF)),
    **{np.arccos: (0, PI), np.cosh: (1, INF), np.expm1: (-1, INF), special.erfc: (0, 2)},
}


@each_float
def test_ranges(device, dtype):
    x = sweep(dtype, 20_000)
    faults = {}
    for (function, (low, high)), actual in zip(RANGES.items(), together(RANGES, x), strict=True):
        outside = (actual < dtype.type(low)) | (actual > dtype.type(high))
        faults[function.__name__] = outside.any() and f"{x[outside][:3]} gave {actual[outside][:3]}"
    assert_none(faults)


def test_a_gelu_written_by_hand_vanishes(device):
    x = np.float32([-10, -300, -1e20] * 40)
    assert not fx.jit(lambda x: x * (1 + np.tanh(x)), strict=True)(x).any()
