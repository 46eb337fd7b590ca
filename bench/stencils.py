"""A hundred steps of a stencil on a grid far larger than the cache, beside as many copies of that grid.

    python -m bench.stencils [--device gpu]

A step that reads and writes the grid once can at best tie with the copy, which is our own kernel. The grids are float32
and stay on the device. Each stencil is written in three ways, and checked against NumPy in a corner.
"""

import argparse
import timeit
from functools import partial

import numpy as np

import fusion as fx
from bench import figures
from bench.contestants import enter_fusion, info
from bench.programs.grids import five_points, seven_points

STEPS = 100
# So many cells of the corner, along each axis, do not depend on the rest of the grid within those steps.
CHECKED = 24
SHAPES = {"cpu": [(6000, 6000), (352, 352, 352)], "gpu": [(8192, 8192), (512, 512, 512)]}


def smoothed(u):
    if u.ndim == 2:
        return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:])


def in_place(u, steps):
    inner = (slice(1, -1),) * u.ndim
    for _ in range(steps):
        u[inner] = smoothed(u)
    return u


def from_a_copy(u, steps):
    inner = (slice(1, -1),) * u.ndim
    for _ in range(steps):
        old = u.copy()
        u[inner] = smoothed(old)
    return u


def seconds_a_step(call):
    return min(timeit.repeat(lambda: (call(), fx.synchronize()), number=1, repeat=2)) / STEPS


def race(shape, device):
    values, corner = np.random.default_rng(0).random(shape, np.float32), (slice(-STEPS - CHECKED, None),) * len(shape)
    sure = (slice(-CHECKED, None),) * len(shape)
    expected = in_place(values[corner].copy(), STEPS)[sure]
    copy = enter_fusion(np.copy, device)

    def copies(u):
        for _ in range(STEPS):
            u = copy.function(u)

    peers = {"copy": seconds_a_step(partial(copies, copy.upload(values)))}
    swapping = five_points if len(shape) == 2 else seven_points
    if device == "cpu":
        peers["numpy"] = timeit.timeit(partial(swapping, values.copy(), values.copy(), 2), number=1) / 2
    for way, function in {"two grids": swapping, "in place": in_place, "from `u.copy()`": from_a_copy}.items():
        grids = [copy.upload(values.copy()) for _ in range(2 if function is swapping else 1)]
        call = partial(enter_fusion(function, device).function, *grids, STEPS)
        np.testing.assert_allclose(np.asarray(call()[sure]), expected, 1e-5)
        title, seconds = f"{2 * len(shape) + 1} points, {' x '.join(map(str, shape))}, {way}", seconds_a_step(call)
        figures.record(title, {"fusion": seconds} | (peers if function is swapping else {"copy": peers["copy"]}))
        print(f"{title:44}{seconds * 1e3:9.3f}{peers['copy'] * 1e3:9.3f}{peers['copy'] / seconds:7.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m bench.stencils", description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"{'ms a step':44}{'fusion':>9}{'copy':>9}{'lead':>7}")
    for shape in SHAPES[info(device).type]:
        race(shape, device)


if __name__ == "__main__":
    main()
