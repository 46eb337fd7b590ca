"""Searches in tables, and the convolution of vectors, against NumPy."""

import itertools

import numpy as np
import pytest

import fusion as fx
from tests.numerics import DTYPES, assert_as_numpy, assert_same, ignore_warnings, samples
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

pytestmark = ignore_warnings

FORMS = """
np.searchsorted([0, 1], x)
np.searchsorted(np.arange(12.0) - 6, f, "right")
(v * 0).searchsorted(y[::-1, ::2])
np.searchsorted(np.arange(-9, 9), n[0, 0])
np.searchsorted(abs(ids[:1]), 4.0)
np.searchsorted(nothing[:, 0], x)
np.searchsorted([1, 2], nothing)
np.searchsorted(ids, n, sorter=[4, 2, 1, 3, 5, 0])
np.searchsorted([-1.0, 0.0, 1.0], holes, side="right")
np.digitize(holes, [-1, 0, 0, 1])
np.digitize(n, np.array([5, 2, 2, -3]), right=True)
np.digitize(image, [100])
np.digitize(x[0, 0], np.arange(3) - ids[0])
np.interp(f, [-1, 0, 1], ids[:3], left=-7, right=v[0])
np.interp(0.3, np.arange(12), v)
np.interp(nothing, [0, 1], [1, 2])
np.convolve(n[0], ids)
np.correlate(ids[:4], n[0], "same")
np.convolve(image.ravel(), image[0].ravel(), "same")
np.convolve(mask.ravel(), mask[0], "valid")
"""
ERRORS = """
np.searchsorted(x, v)
np.searchsorted(v, x, side="middle")
np.searchsorted(ids, n, sorter=ids + 9)
np.digitize(x, v)
np.digitize(x, [0, 2, 1])
np.interp(x, v, ids)
np.interp(x, [], [])
np.convolve(v, nothing.ravel())
np.convolve(x, v)
np.correlate(v, v, "most")
"""


def test_forms(device):
    assert_all(assert_agrees, FORMS, device, roundings=2)


def test_errors():
    assert_all(assert_raises_as_numpy, ERRORS, "cpu")


def test_a_table_that_is_out_of_order_gives_numpys_answer(device):
    rng = np.random.default_rng(0)
    x, heights = rng.normal(size=(2, 3000))
    table = np.sort(heights)
    search = fx.jit(lambda x, table: (np.searchsorted(table, x), np.interp(x, table, heights)), device=device)
    for each in (table, heights, table[::-1].copy(), np.append(table[1:], np.nan), table):
        assert_same(search(x, each), (np.searchsorted(each, x), np.interp(x, each, heights)))


@pytest.mark.parametrize("dtype", [DTYPES[n] for n in (0, 1, 5, 8, 9, 10, 11)], ids=str)
def test_searches_over_the_whole_range(device, dtype):
    (values,) = samples(dtype, count=300)
    cases = {
        "left": lambda table, x: np.searchsorted(table, x),
        "right": lambda table, x: np.searchsorted(table, x, "right"),
        "falling": lambda table, x: np.digitize(x, table[::-1]),
    }
    assert_as_numpy(cases, np.sort(np.concatenate([values[::3], values[::7], values[:44]])), values)


def test_tables_of_every_length_share_a_few_records():
    search = fx.jit(lambda table, x: np.searchsorted(table, x), strict=True, device="cpu")
    x = np.arange(-2, 140) / 2
    for length in range(70):
        assert_same(search(np.arange(float(length)), x), np.searchsorted(np.arange(length), x))
    before = fx.stats().compiles
    assert_same(search(np.arange(100.0), x), np.searchsorted(np.arange(100), x))
    assert fx.stats().compiles - before <= 1


def test_interpolation_between_special_values(device):
    (x,) = samples(np.float64)
    knots = np.array([-np.inf, -1e308, -3, -1, -1, 0, 0.5, 1, 2, 2.5, 6, 6, 1e308, np.inf])
    heights = np.array([1, 2, np.inf, np.inf, 4, -0.0, 8, -np.inf, np.nan, 2, 1, 16, 1, 5])
    cases = {
        "whole": np.interp,
        "inner": lambda x, knots, heights: np.interp(x, knots[2:-2], heights[2:-2], -1, 9),
        "pair": lambda x, knots, heights: np.interp(x, knots[5:7], heights[5:7]),
    }
    for name, function in cases.items():
        expected = function(x, knots, heights)
        np.testing.assert_allclose(fx.jit(function, strict=True)(x, knots, heights), expected, 1e-15, err_msg=name)


@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_every_mode_and_pair_of_lengths(function):
    rng = np.random.default_rng(1)
    for mode, (n, k) in itertools.product(["full", "same", "valid"], [(1, 1), (40, 1), (40, 4), (5, 40), (14, 41)]):
        a, v = rng.integers(-9, 9, n), rng.integers(-9, 9, k)
        assert_same(np.asarray(function(fx.asarray(a, device="cpu"), v, mode)), function(a, v, mode))


@pytest.mark.parametrize("taps", [3, 40])
@pytest.mark.parametrize("dtype", DTYPES[-3:], ids=str)
def test_convolved_floats(device, dtype, taps):
    rng = np.random.default_rng(2)
    a, v = rng.random(500).astype(dtype), rng.random(taps).astype(dtype)
    convolve = fx.jit(lambda a, v: np.convolve(a, v), strict=True)
    true = np.convolve(a.astype(np.longdouble), v.astype(np.longdouble))
    assert convolve(a, v).dtype == dtype
    np.testing.assert_allclose(convolve(a, v), true, 4 * np.finfo(dtype).eps, np.finfo(dtype).smallest_subnormal)
    a[200], v[0], v[-1] = np.nan, np.inf, np.inf
    np.testing.assert_allclose(convolve(a, v), np.convolve(a, v), 8 * np.finfo(dtype).eps)
