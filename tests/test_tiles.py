"""Launches over large grids that share a pass, and the rounds of a loop that are taken together."""

import numpy as np
import pytest

import fusion as fx
from bench.programs.effects import poisson_operator
from bench.programs.grids import five_points, limited_diffusion, sea_water, seven_points
from fusion._jit import rounds
from fusion.core.counters import counters
from tests import stencil_programs
from tests.stencil_programs import small_pipelines, small_tiles


def test_random_time_loops_give_numpys_bits():
    passes = [stencil_programs.check(seed) for seed in (0, 2)]
    assert all(passes)


def periodic(u, v, steps):
    for _ in range(steps):
        u = u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
    return u


def copied(u, v, steps):
    for _ in range(steps):
        new = u.copy()
        new[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        new[0], new[-1] = 1, 0
        u = new
    return u


def agree(function, *args, device="cpu"):
    ours, theirs = ([np.copy(each) if np.ndim(each) else each for each in args] for _ in range(2))
    return all(map(np.array_equal, (fx.jit(function, device=device)(*ours), *ours), (function(*theirs), *theirs)))


def test_a_large_grid_runs_in_tiles_by_default():
    u, v = np.random.default_rng(0).random((2, 1500, 1500), np.float32)
    assert agree(five_points, u, v, 6)
    kernels = fx.jit(five_points, device="cpu").explain(u, v, 6).kernels
    assert len(kernels) == 6 and all("tile by tile" in str(each) for each in kernels)
    assert {each.bytes_written for each in kernels} == {u[1:-1, 1:-1].nbytes}


@pytest.mark.parametrize("function", [five_points, periodic, copied])
def test_a_long_loop_takes_many_steps_in_a_pass(function):
    u, v = np.random.default_rng(0).random((2, 300, 700))
    with small_tiles(256 << 10, large=1 << 20) as passes:
        assert agree(function, u, v, 150)
    steps = [sum(launch.iterations(0) > u.size / 2 for launch in each) for each in passes]
    assert max(steps) >= 16


def counted(u, v, seen, steps):
    for step in range(steps, 0, -1):
        v[1:-1] = 0.5 * (u[2:] + u[:-2]) + 1e-3 * step
        u, v = v, u
        if step % 50 == 7:
            seen[step] = u[100]
    return step


def failing(u, v, seen, steps):
    try:
        for step in range(steps):
            v[1:-1] = 0.5 * (u[2:] + u[:-2]) + 1 / (150 - step)
            u, v = v, u
    except ZeroDivisionError:
        return step


def raising(u, v, steps):
    for step in range(steps):
        v[1:-1] = 0.5 * (u[2:] + u[:-2]) + 1 / (150 - step)
        u, v = v, u


def test_effects_and_errors_come_in_their_own_rounds():
    u, v = np.random.default_rng(0).random((2, 200_000))
    with small_tiles(64 << 10) as passes:
        assert agree(counted, u, v, np.zeros(300), 203) and agree(failing, u, v, np.zeros(1), 203) and passes
        ours = [u.copy(), v.copy()]
        for function, grids in (fx.jit(raising, device="cpu"), ours), (raising, [u, v]):
            with pytest.raises(ZeroDivisionError):
                function(*grids, 203)
    assert np.array_equal(ours, [u, v])


def oscillate(x, speed, steps):
    for _ in range(steps):
        speed -= 0.01 * x
        x += 0.01 * speed


def test_steps_without_neighbours_share_a_kernel():
    x, speed = np.random.default_rng(0).random((2, 200_000))
    with small_tiles():
        before = counters.launches
        assert agree(oscillate, x, speed, 300)
    assert counters.launches - before < 40


def test_sizes_that_keep_changing_stop_being_pinned():
    jitted = fx.jit(lambda u, v: five_points(u, v, 4), device="cpu")
    with small_tiles() as passes:
        for rows in range(200, 220):
            u, v = np.random.default_rng(rows).random((2, rows, 150))
            assert np.array_equal(jitted(u.copy(), v.copy()), five_points(u, v, 4))
    assert 2 < len(passes) < 12


def test_stages_of_a_stencil_and_long_polynomials_are_one_kernel():
    rng = np.random.default_rng(0)
    cases = {limited_diffusion: (rng.random((204, 404)), rng.random((200, 400))), sea_water: rng.random((3, 5000))}
    for function, args in cases.items():
        assert agree(function, *args) and len(fx.jit(function, device="cpu").explain(*args).kernels) == 1


def walled(u, v, rate, steps):
    """Each array is read around the places that it is written at, so a pipeline must write others."""
    for step in range(steps):
        u[1:-1, 1:-1] += rate[1:-1] * (u[2:, 2:] + u[:-2, 1:-1] + v[1:-1, :-2] - 3 * u[1:-1, 1:-1])
        u[:, 0] = u[:, 1]
        v[:-1] -= 0.1 * (u[1:] - u[:-1])
        v[0] = step
    return u


@pytest.mark.parametrize("case", ["plane", "walls", "volume"])
def test_steps_are_one_kernel_on_a_gpu(opencl, case):
    shape = (30, 27, 33) if case == "volume" else (90, 150)
    u, v = np.random.default_rng(0).random((2, *shape), np.float32)
    calls = {"plane": (five_points, u, v, 4), "walls": (walled, u, v, 0.1 * v[0], 2), "volume": (seven_points, u, v, 3)}
    with small_pipelines(opencl, 16 if case == "plane" else 128) as pipelines:
        assert agree(*calls[case], device=opencl) and pipelines
        explanation = fx.jit(calls[case][0], device=opencl).explain(*calls[case][1:])
    assert "sweeps over the grid in one pass" in str(explanation)


def test_a_long_loop_takes_many_steps_in_a_kernel_on_a_gpu(opencl):
    u, v = np.random.default_rng(0).random((2, 90, 150), np.float32)
    with small_pipelines(opencl, 128):
        before = counters.launches
        assert agree(five_points, u, v, 129, device=opencl)
    assert counters.launches - before < 40


def test_a_first_call_takes_steps_together_only_if_that_repays_their_recording():
    u, v = np.random.default_rng(0).random((2, 300, 700))
    with small_tiles(256 << 10, large=1 << 20, saved=rounds._SAVED_PER_BYTE) as passes:
        jitted = fx.jit(five_points, device="cpu")
        jitted(u, v, 150)
        assert not passes
        jitted(u, v, 150)
        assert passes
        passes.clear()
        fx.jit(five_points, device="cpu")(u[1:].copy(), v[1:].copy(), 5000)
        assert passes


def test_what_is_reduced_after_its_update_is_not_copied_first(device):
    def step(x, r, p, rate):
        x += rate * p
        r -= rate * p
        return abs(r).max()

    args = *np.random.default_rng(0).random((3, 50_000)), 0.5
    assert agree(step, *args, device=device)
    assert all(kernel.operations for kernel in fx.jit(step).explain(*args).kernels)


def test_slices_that_are_added_to_a_new_array_are_one_sweep():
    p = np.random.default_rng(0).random((200, 300))
    assert agree(poisson_operator, p)
    assert sum(each.bytes_written for each in fx.jit(poisson_operator, device="cpu").explain(p).kernels) == p.nbytes


def insulated(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        u[:, 0] = u[:, 1]
        u[7, 9] += 1
        u[-1] *= 0.5


def test_steps_in_place_take_turns_with_a_copy():
    u = np.random.default_rng(0).random((200, 300))
    with small_tiles():
        assert agree(insulated, u, 4) and agree(insulated, u, 75)
        kernels = fx.jit(insulated, device="cpu").explain(u, 4).kernels
    assert sum(each.bytes_written for each in kernels) < 4.1 * u.nbytes
