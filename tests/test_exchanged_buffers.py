"""An update from an array's own elements, on a device: the value's buffer takes the place of the array's."""

import numpy as np
import pytest

import fusion as fx
from fusion._plan import exchanges, plan
from fusion.core.layout import Layout
from tests.launches import best_backend


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    best_backend()
    monkeypatch.setattr(exchanges, "_LAUNCH_BYTES", 0)
    plan._plan_of_fixed_sizes.cache_clear()
    yield
    plan._plan_of_fixed_sizes.cache_clear()


def interior(u):
    u[1:-1, 1:-1] = u[2:, 1:-1] - u[1:-1, :-2]


def corner(u):
    u[2:, :-1] = u[:-2, 1:] + 1


def whole(u):
    u[...] = u[::-1] * 2


def twice_with_edges(u):
    for _ in range(2):
        before = u[0].copy()
        u[1:-1, 1:-1] = u[2:, 1:-1] - u[1:-1, :-2]
        u[0], u[-1] = u[1], before


def buffer_of(array):
    fx.evaluate(array)
    return array._node.attribute.memory.buffer


def grid(rows=40):
    return np.random.default_rng(0).integers(-99, 99, (rows, 37)).astype(np.float32)


@pytest.mark.parametrize("step", [interior, corner, whole, twice_with_edges])
def test_steps_leave_numpys_values_in_every_view(step):
    expected, jitted = grid(), fx.jit(step, strict=True)
    u = fx.asarray(expected, device="opencl")
    view, buffers = u[::2, 1:], set()
    for _ in range(3):
        step(expected)
        jitted(u)
        buffers.add(buffer_of(u).int_ptr)
        np.testing.assert_array_equal(np.asarray(view), expected[::2, 1:])
    np.testing.assert_array_equal(np.asarray(u), expected)
    assert len(buffers) > 1 or step is twice_with_edges


def test_numpy_arrays_of_varying_sizes():
    jitted = fx.jit(interior, device="opencl", strict=True)
    for rows in (40, 41, 50, 64, 4, 70):
        u, expected = grid(rows), grid(rows)
        jitted(u)
        interior(expected)
        np.testing.assert_array_equal(u, expected)


def test_a_buffer_that_pyopencl_shares_stays_in_its_place():
    expected = grid()
    u = fx.asarray(expected, device="opencl")
    shared = u.to_pyopencl()
    for each in (u, expected):
        interior(each)
    fx.evaluate(u)
    np.testing.assert_array_equal(shared.get(), expected)


def test_the_rest_and_the_region_make_up_the_buffer():
    rng = np.random.default_rng(0)
    for _ in range(200):
        places = np.arange(6 * 7 * 8).reshape(6, 7, 8)
        region = places[tuple(slice(rng.integers(3), 9 - rng.integers(6), rng.integers(1, 3)) for _ in range(3))]
        layout = Layout(region.shape, tuple(n // region.itemsize for n in region.strides), int(region.flat[0]))
        found = [region.ravel()]
        for each in exchanges._rest(layout, places.size):
            found.append(each.offset + np.tensordot(each.strides, np.indices(each.shape), 1).ravel())
        np.testing.assert_array_equal(np.sort(np.concatenate(found)), places.ravel())
