"""Running sums, products and extremes, against NumPy and against sums in wider numbers."""

import numpy as np
import pytest

import fusion as fx
from fusion.cpu_kernels.pool import get_num_threads
from tests.numerics import DTYPES, assert_same, ignore_warnings, random_values
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy, is_slow

pytestmark = ignore_warnings

FORMS = """
np.cumsum(x)
x.cumsum(0) * y
np.cumsum(f, 1), np.cumsum(f)
np.cumprod(cube[::-1, 1::2], axis=-2)
image.cumsum(1, np.uint8), image.cumprod(0)
np.cumsum(mask, 1), np.cumsum(mask, 1, dtype=bool), np.cumprod(mask, 0, dtype=bool)
np.cumsum(x, dtype=float), np.cumsum(x * 9, dtype=int)
np.nancumsum(holes, 1), np.nancumprod(holes, 0), np.nancumsum(n)
np.cumulative_sum(v, include_initial=True), np.cumulative_prod(n, axis=0, include_initial=True)
np.cumsum(x, 1, out=y); y
np.cumsum(x, 0, out=x); x
x[:, 1:] = np.cumsum(x[:, :-1], 1); x
np.cumsum(nothing), np.cumsum(nothing, 1), np.cumulative_sum(nothing, axis=0, include_initial=True)
np.cumsum(x[0, 0]), np.cumsum(x[:, :1], 1)
np.cumsum(np.broadcast_to(v, (3, 12)), 0), np.cumsum(np.ones_like(n), 1)
np.cumsum(n[:, ::-1], 1)[:, ::-1]
n.cumsum(0).cumsum(1)
c = np.cumsum(n, 1); c[:, 2:] - c[:, :-2], c[:, -1]
c = np.cumsum(abs(x), 1); c / c.max(1, keepdims=True), c.argmin(1)
np.cumsum(x - x.mean(1, keepdims=True), 1)
np.cumsum(n.sum(1)), np.cumsum(n, 1).sum(0), np.cumsum(n, 1).sum()
np.cumsum(n @ n.T, 1), np.cumsum(n, 0) @ n.T
np.cumsum(n, 1).reshape(7, 5) + 1
np.cumsum(n, 1)[:, :, None] * ids
np.cumsum(x, 1).prod(1)
np.cumsum(x + 1j * y, 1), np.nancumsum(holes * (1 - 2j))
np.maximum.accumulate(holes, 1), np.minimum.accumulate(holes)
np.fmax.accumulate(holes, 1), np.fmin.accumulate(holes[1:]), np.fmax.accumulate(n)
np.maximum.accumulate(half, -1), np.minimum.accumulate(mask, 1)
np.logical_and.accumulate(n, 1), np.logical_or.accumulate(x > 1), np.logical_xor.accumulate(mask, 1)
np.bitwise_and.accumulate(image, 1), np.bitwise_or.accumulate(n), np.bitwise_xor.accumulate(n, 1)
np.add.accumulate(image, axis=2), np.multiply.accumulate(n, dtype=np.int8)
"""
ERRORS = """
np.cumsum(x, 2)
np.cumsum(x, (0, 1))
np.cumsum(x, out=y)
np.cumulative_sum(x)
np.add.accumulate(x[0, 0])
np.add.accumulate(x, None)
np.bitwise_or.accumulate(x)
"""
# Lines that a team or a vector takes, columns, short lines, and long ones that are cut into parts.
SHAPES = [((37, 301), 1), ((301, 157), 0), ((500, 3), 1), ((3, 700, 3), 1), ((600_011,), 0), ((9001, 70), 0)]


def test_forms(device):
    assert_all(assert_agrees, FORMS, device, roundings=0 if device == "cpu" else 16)


def test_errors():
    assert_all(assert_raises_as_numpy, ERRORS, "cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_is_exact_in_any_order(device, dtype):
    if is_slow(device) and dtype not in ("i1", "f2"):
        pytest.skip("the device compiles slowly")

    def scans(x):
        exact = [np.maximum, np.fmin] if dtype.kind == "f" else [np.minimum, np.add, np.multiply, np.bitwise_xor]
        return [ufunc.accumulate(x, axis=1, dtype=dtype) for ufunc in exact]

    x = random_values(dtype, 9 * 203, np.random.default_rng(0)).reshape(9, 203)
    for got, wanted in zip(fx.jit(scans, strict=True)(x), scans(x), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.fixture
def many_threads():
    """The CPU cuts a long scan into parts only if it has enough of them."""
    before = get_num_threads()
    fx.set_num_threads(4)
    yield
    fx.set_num_threads(before)


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_integers_in_every_layout(device, shape, axis):
    def scans(x):
        return np.cumsum(x * 3, axis) - 1, np.maximum.accumulate(x, axis)

    x = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
    for got, wanted in zip(fx.jit(scans, strict=True)(x), scans(x), strict=True):
        assert_same(got, wanted)


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("shape", [(5, 41), (800, 803)], ids=str)
def test_a_line_across_rows_with_gaps(device, shape):
    x = np.random.default_rng(0).integers(-9, 9, shape)
    assert_same(fx.jit(lambda x: np.cumsum(x[1:, 2:]), strict=True)(x), np.cumsum(x[1:, 2:]))


@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_sums_of_floats_are_accurate_and_follow_their_terms(device, shape, axis):
    rng = np.random.default_rng(1)
    x = (rng.lognormal(0, 5, shape) * (rng.random(shape) < 0.3)).astype(np.float32)
    running = fx.jit(lambda x: np.cumsum(x, axis), strict=True)
    got, true = running(x), np.cumsum(x, axis, float)
    steps = np.diff(got, axis=axis, prepend=0)
    assert (steps >= 0).all() and not steps[x == 0].any()
    assert_same(running(-x), -got)
    if device == "cpu":
        assert_same(got, np.cumsum(x, axis))
    else:
        assert (abs(got - true) <= min(shape[axis], 100) * 2.0**-24 * true).all()


@pytest.mark.parametrize("length", [301, 600_011])
def test_sums_overflow_only_where_numpys_do(device, length):
    large = np.finfo(np.float32).max * np.float32(0.75)
    x = np.zeros(length, np.float32)
    x[[0, length // 2, length // 2 + 1, -3, -2]] = -large, large, large, -large, -large
    running = fx.jit(lambda x: np.cumsum(x, 0), strict=True)
    assert_same(running(x), np.cumsum(x))
    x[:] = 1
    x[[length // 3, length // 2]] = np.inf, -np.inf
    assert_same(running(x), np.cumsum(x))


@pytest.mark.parametrize(("shape", "axis"), [((7, 301), 1), ((301, 40), 0), ((70_001,), 0)], ids=str)
def test_products_are_taken_in_order(device, shape, axis):
    x = np.random.default_rng(2).uniform(0.9, 1.1, shape).astype(np.float32)
    np.moveaxis(x, axis, 0)[:8].T[...] *= np.float32([1e-30, 1e30, 1e30, 1e-30] * 2)
    np.moveaxis(x, axis, 0)[-9:].T[...] = [1e30, 1e30, 1e30, 1e-30, 1e-30, 1e-30, -1, 0, 1]
    assert_same(fx.jit(lambda x: np.cumprod(x, axis), strict=True)(x), np.cumprod(x, axis))


def test_the_work_around_scans_is_one_kernel(device):
    def worst_losses(shocks):
        prices = 100 * np.exp(np.cumsum(0.01 * shocks, axis=1))
        return (1 - prices / np.maximum.accumulate(prices, axis=1)).max(axis=1), prices.mean(axis=1)

    shocks = np.random.default_rng(0).standard_normal((300, 252), np.float32)
    jitted = fx.jit(worst_losses, strict=True)
    (kernel,) = jitted.explain(shocks).kernels
    assert kernel.kind == "scan" and kernel.bytes_written == 2 * 300 * 4
    np.testing.assert_allclose(jitted(shocks), worst_losses(shocks), rtol=1e-4)


def test_new_sizes_are_not_recorded_again(device, recordings):
    running = fx.jit(lambda x: np.cumsum(x, 1) + 1, strict=True)
    for n, shape in enumerate([(5, 300), (6, 310), (7, 320), (9, 17), (2, 40_000), (300, 5)]):
        x = np.random.default_rng(n).integers(0, 9, shape)
        assert_same(running(x), np.cumsum(x, 1) + 1)
    assert len(recordings) == 2
