"""Writes at indices, `bincount` and the histograms, against NumPy."""

import math

import numpy as np
import pytest

import fusion as fx
from fusion.cpu_kernels.pool import get_num_threads
from tests.abilities import lacks
from tests.numerics import DTYPES, assert_same, edge_values, ignore_warnings, random_values
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

pytestmark = ignore_warnings

WRITES = """
v[ids] = v[:6] * 2; v
x[ids] = y[0]; x[ids[:2], ids[2:4]] = 7; x
x[::-1][ids] = ids[:, None]; x
f[:, ids] = y[:, 1:]; f
cube[ids[1:4, None], 1:5:2, [0, -1]] = cube[0, 0, :2]; cube
v[ids] += 1; v
z = np.zeros(12, "int8"); z[n] = n + 0.5; z
old = v[ids]; v[ids] = v[ids[::-1]]; old + v[:6]
v[ids] = v[:6]; ids[ids] = ids; v, ids
x[x[:, 0].argmax()] = 0; v[v.argmin()] = v[0]; x, v
mask[[0, 0, 4], [1, 1, 2]] = [2, 0, 1]; v[ids[:0]] = 3; mask, v
np.add.at(v, ids, v[:6]); np.subtract.at(n, (ids, ids), 3); v, n
np.add.at(cube, ids[1:4], cube[0]); np.add.at(cube[0], ids, 1); cube
np.multiply.at(x[:, 1], ids, y[0, 1:]); np.maximum.at(holes, (slice(None), ids), x[:, :6]); x, holes
np.logical_xor.at(mask, ids, mask[0]); np.bitwise_or.at(image, (0, ids), image[1]); mask, image
np.add.at(v, n[mask], x[mask]); np.minimum.at(ids, 2, -7); v, ids
np.put(x, ids * 9, v, mode="wrap"); v.put(ids * 9, 5, mode="clip"); x, v
np.put_along_axis(x, n // 2, y, 1); np.put_along_axis(f, f.argmax(0)[None], 0, axis=0); x, f
"""
COUNTS = """
np.bincount(ids % 5, minlength=8), np.bincount(image.ravel(), cube.ravel(), 256)
np.bincount(abs(n)[mask], x[mask], minlength=10), np.bincount(mask[0], minlength=2)
np.histogram(holes, 5, (-1, 1)), np.histogram(n, 1, (-3, -3))
np.histogram(f), np.histogram(n, 7, density=True)
np.histogram(x[mask], 4, weights=y[mask]), np.histogram(x[x > 9], 3)
np.histogram(holes, [-1, 0, 0, 0.5, np.inf], weights=n), np.histogram(n, np.arange(-4, 5))
np.histogram(cube, 6, (cube.mean(), 2))
np.histogram2d(x.ravel(), y.ravel(), (3, 4), [(-1, 1), (0, 2)], weights=f.ravel())
np.histogramdd(cube[0], [2, [-1, 0, 3], 2], density=True)
"""
LEFT_TO_NUMPY = """
np.bincount(ids[:0], minlength=3), np.bincount([1, 1, 3]) * v[:4]
np.add.at(n, ids, 0.5); np.negative.at(v, ids); np.put(x, ids, [1, 2]); n, v, x
np.histogram(x, "auto"), np.histogram(nothing)
"""
ERRORS = """
v[ids * 3] = 1; v
x[ids, ids[:2]] = 1; x
x[ids] = v; x
image[ids[:2] % 2] = 300; image
np.broadcast_to(v, (2, 12))[[0]] = 1; v
np.add.at(x, (ids, ids * 2), 1); x
np.add.at(v, ids, v); v
np.put(v, ids + 9, 1); v
np.put_along_axis(x, n, 1, 0); x
np.bincount(ids, minlength=9)
np.bincount(v)
np.bincount(abs(ids), v, 9)
np.histogram(holes)
np.histogram(x, 0)
np.histogram(x, 3, (1, 0))
np.histogram(x, 3, (x.max(), x.min()))
np.histogram(x, v)
np.histogram(x * 1e-9 + 1e9, 50)
"""


def test_forms(device):
    assert_all(assert_agrees, WRITES, device, roundings=2)
    assert_all(assert_agrees, COUNTS, device, roundings=4)


def test_forms_that_are_left_to_numpy():
    assert_all(assert_agrees, LEFT_TO_NUMPY, "cpu", strict=False)


def test_errors():
    assert_all(assert_raises_as_numpy, ERRORS, "cpu")


def assign(a, ids, values):
    a[ids] = values


def both(function, target, *args):
    """The target after the call under `jit`, and after NumPy's."""
    actual, expected = target.copy("K"), target.copy("K")
    fx.jit(function, strict=True)(actual, *args)
    function(expected, *args)
    return actual, expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_gives_numpys_bits(device, dtype):
    rng = np.random.default_rng(0)
    ufuncs = {
        "b": (np.logical_or, np.logical_and, np.logical_xor),
        "f": (np.add, np.subtract, np.multiply, np.minimum, np.maximum),
    }.get(dtype.kind, (np.add, np.multiply, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    writers = [assign, *(ufunc.at for ufunc in ufuncs)]
    if not fx.is_supported(np.negative, np.ones(1, np.float32), device="gpu"):  # each gets some of the dtypes
        writers = writers[DTYPES.index(dtype) % len(writers) :: 3 if device == "cpu" else 9]
    values = np.concatenate([edge_values(dtype), random_values(dtype, 500, rng)])
    if lacks("subnormals") and dtype.kind == "f":
        values[abs(values) < 1e-3] = 1
    ids, target = rng.integers(-150, 150, len(values)), random_values(dtype, 150, rng)
    for write in writers:
        actual, expected = both(lambda a, ids, values, write=write: write(a, ids, values), target, ids, values)
        np.testing.assert_array_equal(actual, expected, str(write), strict=True)


@pytest.mark.parametrize("length", [3, 700, 70_000])
def test_long_lists_of_indices(device, length):
    rng = np.random.default_rng(length)
    ids = (rng.random(90_001) ** 3 * length).astype(np.int32)
    whole, parts = rng.integers(-(2**62), 2**62, len(ids)), rng.integers(-99, 99, len(ids)).astype(np.float32)
    assert_same(*both(assign, np.zeros(length, np.float32), ids, parts))
    for values in (whole, parts):  # whose sums are exact in any order
        assert_same(*both(lambda a, ids, x: np.add.at(a, ids, x), -np.zeros(length, values.dtype), ids, values))
    assert_same(np.asarray(np.bincount(fx.asarray(ids))), np.bincount(ids))


def test_rows_and_lines(device):
    rng = np.random.default_rng(1)
    ids, rows = rng.integers(0, 3, 5000), rng.integers(-9, 9, (5000, 21)).astype(np.float32)
    assert_same(*both(lambda a, ids, x: np.add.at(a, ids, x), np.ones((4, 21), np.float32), ids, rows))
    places = rng.integers(-4, 4, rows.shape)
    assert_same(*both(lambda a, ids, x: np.put_along_axis(a, ids, x, 0), np.ones((4, 21), np.float32), places, rows))


def test_threads_share_a_large_target():
    def deposit(a, ids, x):
        np.add.at(a, ids, np.floor(np.exp(np.sin(x) + np.cos(x) + np.tan(x / 9))))

    rng = np.random.default_rng(2)
    ids, x = rng.integers(-900, 900, 30_001) * 1234, rng.normal(size=30_001)
    for write in (deposit, assign):
        assert_same(*both(write, np.zeros(1_200_000), ids, x))
    assert_same(*both(assign, np.zeros((900, 19)), ids // 1234, rng.normal(size=(30_001, 19))))
    with pytest.raises(IndexError, match="index 1200000 is out of bounds"):
        fx.jit(assign)(a := np.zeros(1_200_000), np.where(np.arange(30_001) == 29_999, 1_200_000, ids), x)
    assert not a.any()


def test_a_float_sum_meets_its_bound_and_keeps_its_bits_with_any_threads(device):
    rng = np.random.default_rng(3)
    ids, x = rng.integers(0, 7, 200_000, np.int32), rng.normal(size=200_000).astype(np.float32)
    add = fx.jit(lambda a, ids, x: np.add.at(a, ids, x), strict=True)
    totals = np.zeros((5, 7), np.float32)
    threads = get_num_threads()
    try:
        for count, row in enumerate(totals, 1):
            fx.set_num_threads(count)
            add(row, ids, x)
    finally:
        fx.set_num_threads(threads)
    assert (totals == totals[0]).all()
    for n, total in enumerate(totals[0]):
        terms = x[ids == n].tolist()
        assert abs(total - math.fsum(terms)) <= math.sqrt(len(terms)) * 2.0**-24 * math.fsum(map(abs, terms))


def test_a_bad_index_changes_nothing(device):
    def step(a, ids):
        a[ids] = 2 * a[: len(ids)]

    a, bad = np.arange(9, dtype=np.float32), np.array([3, 1, 9, 2])
    lazy, jitted = fx.array(a), fx.jit(step)
    jitted(a.copy(), bad % 9)
    for function, target in ((jitted, a), (step, lazy), (jitted, lazy)):
        with pytest.raises(IndexError, match="index 9 is out of bounds for axis 0 with size 9"):
            function(target, fx.asarray(bad) if target is lazy else bad)
        assert np.asarray(target).tolist() == list(range(9))


def test_a_few_writes_take_no_pass_over_the_array():
    def swap(a, ids):
        old, first = a[ids], a[:4] * 2
        a[ids] += a[ids[::-1]]
        return old + first + a[ids]

    explanation = fx.jit(swap).explain(fx.Spec(10**8, "float32"), fx.Spec(4, "int64"))
    assert explanation.not_replayed is None
    assert sum(kernel.bytes_read + kernel.bytes_written for kernel in explanation.kernels) < 2000


def test_sizes_that_vary_share_a_record(device, recordings):
    def count(x, cells):
        ids = (x * cells).astype(np.int32)
        totals = np.zeros(cells, np.float32)
        np.add.at(totals, ids, np.floor(x * 9))
        return totals, np.bincount(ids, minlength=cells)

    rng, jitted = np.random.default_rng(4), fx.jit(count, strict=True)
    for size, cells in [(100, 5), (110, 6), (120, 7), (90_000, 9), (50, 2000), (70_001, 11)]:
        x = rng.random(size, np.float32)
        assert_same(jitted(x, cells), count(x, cells))
    assert len(recordings) <= 3


@pytest.mark.parametrize("minlength", [0, 6])
def test_a_length_that_depends_on_the_data_is_found_by_kernels(minlength):
    def means(ids, x):
        return np.bincount(ids, x * 2, minlength) / 4

    rng, jitted = np.random.default_rng(5), fx.jit(means, strict=True)
    for length in (5, 9, 40, 2, 77):
        ids, x, before = rng.integers(0, length, 500), rng.random(500), fx.stats().launches
        assert_same(jitted(ids, x), means(ids, x))
        assert fx.stats().launches > before
        with pytest.raises(ValueError, match="no negative elements"):
            jitted(ids - 1, x)


def test_an_index_that_is_in_bounds_by_construction_is_not_checked():
    def wrap(a, ids, period):
        a[ids % period] = a[np.clip(ids, 0, 8)] + a[ids[:9].argmax()]

    ids, jitted = np.arange(-20, 20) * 7, fx.jit(wrap)
    assert not any("check" in kernel.operations for kernel in jitted.explain(np.arange(9.0), ids, 9).kernels)
    for period in (9, 5, 0, -9, 7):
        actual, expected = np.arange(9.0), np.arange(9.0)
        jitted(actual, ids, period)
        wrap(expected, ids, period)
        assert_same(actual, expected)
    for period in (10, -11):
        with pytest.raises(IndexError):
            jitted(np.arange(9.0), ids, period)


def test_counts_are_made_where_the_values_are(device):
    x = fx.asarray(np.float32([3, 1, 2, 3]))
    with fx.use_device("cpu"):
        results = np.bincount(x.astype("int32")), np.histogram(x, 2)[0], np.unique(x, return_counts=True)[1]
    assert {each.device for each in results} == {x.device}
    assert [each.tolist() for each in results] == [[0, 1, 1, 2], [1, 3], [1, 1, 2]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_values_on_and_beside_the_edges_of_bins(device, dtype):
    if device != "cpu" and dtype != "float32" and not fx.is_supported(np.negative, np.float32([1]), device="gpu"):
        pytest.skip("an OpenCL device that is no GPU compiles slowly")
    jitted = fx.jit(lambda x, low, high: np.histogram(x, 37, (low, high)), strict=True)
    for low, high in [(-0.3, 0.7), (1.1, 1000.3), (-111.0, 111.0)]:
        edges = np.linspace(low, high, 38).astype(dtype)
        beside = (
            (edges - 1, edges + 1) if dtype == "int64" else (np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf))
        )
        x = np.concatenate([edges, *beside, np.resize(edge_values(np.dtype(dtype)), 60)])
        assert_same(jitted(x, low, high), np.histogram(x, 37, (low, high)))

    def nearly_even(x):
        return np.histogram(x, np.linspace(-111, 111, 38) + np.arange(38) % 2)[0]

    x = np.concatenate([x, np.arange(-115, 115).astype(dtype)])
    assert_same(fx.jit(nearly_even, strict=True)(x), nearly_even(x))
