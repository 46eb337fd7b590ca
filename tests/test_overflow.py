"""Sums and products in which some share of the terms overflows or underflows."""

import numpy as np
import pytest

import fusion as fx
from tests.abilities import flushed
from tests.numerics import assert_none, assert_same, each_float, ignore_warnings

pytestmark = ignore_warnings
each_wide_float = pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)


def hard_products(dtype, length):
    """Rows whose running products leave the floats in every way and at every place, or do so only out of order."""
    rng, top = np.random.default_rng(0), np.finfo(np.promote_types(dtype, np.float32)).maxexp
    big = min(2.0 ** (top * 3 // 4), 2.0 ** (np.finfo(dtype).maxexp - 2))
    rows = [np.arange(length), np.arange(length)[::-1], np.full(length, 0.75), np.full(length, -1.5)]
    rows += [
        np.resize([big, 1 / big], length),
        np.resize([-2, 0.5], length),
        rng.random(length),
        rng.normal(size=length),
    ]
    rows += [1 + rng.normal(size=length) * spread for spread in (1e-4, 1e-2)]
    rows += [2.0 ** rng.integers(-top // 8, top // 8 + 1, length) for _ in range(4)]
    for _ in range(40):
        row = rng.choice([1.0, -1.0], length)
        row[rng.integers(0, length, 5)] = rng.choice(
            [big, 1 / big, 0, np.inf, np.nan], 5, p=[0.42, 0.42, 0.07, 0.07, 0.02]
        )
        rows.append(row)
    return np.array(rows).astype(dtype)


def product_fault(actual, expected, length):
    """Zeros, infinities and NaN must be the very same, and the rest within the rounding of so many factors."""
    info = np.finfo(expected.dtype)
    close = abs(actual - expected) <= abs(expected) * max(info.eps, min(length * info.eps, 0.01))
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected)) | np.isnan(actual) & np.isnan(expected)
    wrong = ~np.where(np.isfinite(expected) & (expected != 0), close, same) & ~flushed(expected)
    return wrong.any() and f"at {np.flatnonzero(wrong)}: {actual[wrong]}, not {expected[wrong]}"


PRODUCTS = {
    "rows": lambda x: x.prod(1),
    "without NaN": lambda x: np.nanprod(x, 1),
    "backwards": lambda x: np.multiply.reduce(x[:, ::-1], 1),
    "from a start": lambda x: x.prod(1, initial=2.0**-14),
    "masked": lambda x: x.prod(1, where=x != 0),
    "broadcast back": lambda x: (x.prod(1, keepdims=True) * np.ones_like(x[:, :2]))[:, 1],
}


@each_wide_float
@pytest.mark.parametrize("length", [3, 30, 400, 10_007])
def test_products_are_numpys(device, dtype, length):
    x = hard_products(dtype, length)
    cases = [(name, function, x) for name, function in PRODUCTS.items()]
    cases.append(("columns", lambda x: x.prod(0), np.tile(x.T, 5).copy()))
    cases.append(("two axes", lambda x: x.prod((0, 2)), np.stack([x, x[::-1]])))
    cases.append(("nested", lambda x: np.isnan(x.prod(1)).sum(keepdims=True, dtype=x.dtype), x))
    assert_none({name: product_fault(fx.jit(f, strict=True)(y), f(y), length) for name, f, y in cases})


@each_float
@pytest.mark.parametrize("length", [7, 400, 300_001])
def test_products_of_whole_arrays_are_numpys(device, dtype, length):
    x = hard_products(dtype, length)
    assert not product_fault(np.array([fx.prod(row) for row in x]), x.prod(1), length)


@each_wide_float
@pytest.mark.parametrize("length", [4, 12, 64, 1000, 400_000])
def test_a_sum_is_finite_if_the_true_one_is(device, dtype, length):
    """All the sums are exact in any order, once they have room."""
    rng, big = np.random.default_rng(0), 2.0 ** (np.finfo(dtype).maxexp - 1)
    signs = [np.resize([1, -1], length), np.repeat([1, -1], length // 2), rng.permutation(np.resize([1, -1], length))]
    x = np.array([*signs, *signs, np.ones(length), -np.ones(length), -np.ones(length), np.zeros(length)]) * big
    x[3:6, -1] *= 0.5
    x[8, -1], x[9, :2] = np.inf, np.finfo(dtype).smallest_subnormal
    expected = np.array([0, 0, 0, *-x[3:6, -1], np.inf, -np.inf, np.inf, 2 * x[9, 0]], dtype)
    x, copies = x.astype(dtype), 30 if length <= 1000 else 1
    assert_same(np.array([fx.sum(row) for row in x]), expected)
    assert_same(fx.sum(x, 1), expected)
    assert_same(fx.sum(np.tile(x.T, copies).copy(), 0), np.tile(expected, copies))
    assert_same(fx.mean(x, 1), expected / length)
    assert_same(np.array([fx.dot(row, np.ones_like(row)) for row in x]), expected)


@each_wide_float
def test_numpys_own_formulas_overflow_as_numpys_do(device, dtype):
    x = np.array([[1, -1, 0.3], [np.inf, 1, 1], [np.inf, -np.inf, 1]], dtype) * np.finfo(dtype).max ** 0.6
    for function in (np.var, np.std, np.linalg.norm):
        assert_same(fx.jit(lambda x, f=function: f(x, axis=1), strict=True)(x), function(x, axis=1))
