"""A map and a long reduction over the same elements share a kernel on a GPU. Whole numbers keep every sum exact."""

import numpy as np
import pytest

import fusion as fx
from fusion._plan import plan, riders
from tests.launches import best_backend


@pytest.fixture(autouse=True)
def as_on_a_small_gpu(monkeypatch):
    monkeypatch.setattr(best_backend(), "takes_pipelines", True)
    monkeypatch.setattr(riders, "_LEAST_PARTS", 2)
    plan._plan_of_fixed_sizes.cache_clear()
    yield
    plan._plan_of_fixed_sizes.cache_clear()


def relaxed(u, v):
    mean = u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:]
    change = np.abs(mean - u[1:-1, 1:-1]).max()
    u[1:-1, 1:-1] = mean + u[1:-1, 1:-1]
    return (change,)


def new_and_change(u, v):
    new = u * 2 - v
    return new, (new - u).sum(), new.argmax()


def measured_then_overwritten(u, v):
    before = (u - v).sum()
    u -= 3 * v
    return (before,)


def overwritten_then_measured(u, v):
    u -= 3 * v
    return ((u - v).min(),)


def normalised(u, v):
    return (u - (u + v).max(),)


def measured_in_reverse(u, v):
    u += v
    return ((u[::-1, ::-1] * v).max(),)


def with_an_overwritten_element(u, v):
    change = (u + v).max() + u[5, 5]
    u += v
    return (change,)


def grids(rows, dtype):
    return list(np.random.default_rng(rows).integers(-9, 9, (2, rows, 301)).astype(dtype))


def check(step, jitted, rows, dtype="float32"):
    ours, numpys = grids(rows, dtype), grids(rows, dtype)
    for got, expected in zip((*jitted(*ours), *ours), (*step(*numpys), *numpys), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("step", "dtype", "rides"),
    [
        (relaxed, "float32", True),
        (new_and_change, "float32", True),
        (measured_then_overwritten, "int32", True),
        (overwritten_then_measured, "float16", True),
        (normalised, "float32", False),
        (measured_in_reverse, "float32", False),
        (with_an_overwritten_element, "float32", False),
    ],
)
def test_steps(step, dtype, rides):
    jitted = fx.jit(step, device="opencl", strict=True)
    check(step, jitted, 1003, dtype)
    kernels = jitted.explain(*grids(1003, dtype)).kernels
    assert any(each.kind == "reduce" and each.bytes_written > 300_000 for each in kernels) == rides


def test_sizes_that_vary():
    jitted = fx.jit(relaxed, device="opencl", strict=True)
    for rows in (1003, 1010, 950, 3, 1100):
        check(relaxed, jitted, rows)
