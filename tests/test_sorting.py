"""Sorting on an OpenCL device, against NumPy's stable sort."""

import numpy as np
import pytest

import fusion as fx
from tests.numerics import DTYPES, edge_values, ignore_warnings, random_values
from tests.processes import python
from tests.snippets import arguments, assert_agrees, assert_all, assert_raises_as_numpy, compiled, leaves

pytestmark = ignore_warnings

FORMS = """
np.sort(f * 2, 0), np.argsort(f), np.sort(holes, None), x.argsort(0, kind="stable")
np.sort(cube, 1), np.sort(x[:, :1]), np.argsort(x[:, :1]), np.sort(np.broadcast_to(v[0], (3, 4)))
x[::2].sort(0); z = v * 2; z.sort(); z[0] = 9; x, z
v[np.argsort(-v)[:3]]
np.partition(x, 2)[:, 2], np.argpartition(v, (3, -1))[3]
np.median(holes, 1), np.median(n), np.median(cube, (0, 2), keepdims=True), np.median(half, 0)
np.percentile(x, 95), np.percentile(n, [0, 12.5, 100], axis=1), np.quantile(holes, [0.3, 0.5], 0, keepdims=True)
np.unique(n, True, True, True), np.unique(holes.round(), return_counts=True), np.unique(holes, equal_nan=False)
"""
ERRORS = """
np.sort(x, 2)
np.sort(x, kind="bubble")
np.argsort(x, kind="stable", stable=True)
np.partition(v, 12)
np.percentile(x, 101)
np.broadcast_to(v, (2, 12)).sort()
"""


def test_forms(opencl):
    assert_all(assert_agrees, FORMS, opencl, roundings=4)


@pytest.mark.parametrize("line", [2, 5, 6, 7])
def test_statistics_and_sorts_in_place(opencl, line):
    """PoCL gets only a sample of the forms above, and these in one way."""
    function, names = compiled(FORMS.strip().splitlines()[line])
    actual, expected = (leaves(each(*arguments(names))) for each in (fx.jit(function, strict=True), function))
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-6, strict=True)


def test_errors(opencl):
    for snippet in ERRORS.strip().splitlines():
        assert_raises_as_numpy(snippet)


def assert_sorts(x, positions=True):
    values = np.asarray(np.sort(fx.asarray(x)))
    order = np.argsort(x, kind="stable")
    assert values.dtype == x.dtype and values.tobytes() == np.take_along_axis(x, order, -1).tobytes()
    if positions:
        np.testing.assert_array_equal(np.argsort(fx.asarray(x)), order, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(opencl, dtype):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.concatenate([np.resize(edge_values(dtype), 1001), random_values(dtype, 9009, rng)]))
    is_gpu = fx.is_supported(np.negative, np.ones(1, np.float32), device="gpu")
    assert_sorts(x.reshape(-1, 77), is_gpu or dtype == np.float32)
    if is_gpu or dtype in (bool, np.int16, np.float32, np.float64):  # PoCL takes seconds to compile each
        assert_sorts(x, is_gpu or dtype == np.float32)


@pytest.mark.parametrize("shape", [(2,), (1000, 3), (3, 1024), (4096,), (4097,), (5, 9000), (300_001,)], ids=str)
def test_lengths(opencl, shape):
    assert_sorts(np.random.default_rng(1).normal(size=shape).round(2).astype(np.float32))


def test_a_row_of_many_tiles_for_each_group(opencl):
    if not fx.is_supported(np.negative, np.ones(1, np.float32), device="gpu"):
        pytest.skip("the lengths above have such rows on a small device")
    assert_sorts(np.random.default_rng(1).integers(0, 1 << 16, 10_000_001, np.uint16))


def test_lengths_that_vary_share_a_record(opencl, recordings):
    jitted, rng = fx.jit(lambda x: np.sort(x * 2)[1:-1], strict=True), np.random.default_rng(2)
    for length in (10, 20, 300, 5000, 20_001):
        x = rng.random(length, np.float32)
        np.testing.assert_array_equal(jitted(x), np.sort(x * 2)[1:-1], strict=True)
    assert len(recordings) <= 2


def test_a_long_row_with_pocls_own_settings(opencl):
    """The tests otherwise keep it from compiling a kernel for its group size, which is where it moves loads."""
    program = f"""
x = np.random.default_rng(0).integers(0, 1 << 16, 20_001, np.uint16)
assert np.array_equal(np.argsort(fx.asarray(x, device={opencl!r})), np.argsort(x, kind="stable"))
"""
    python(program, POCL_WORK_GROUP_SPECIALIZATION="1")
