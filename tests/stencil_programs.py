"""Seeded random time loops of stencils, which must give NumPy's bits when they run tile by tile.

python -m tests.stencil_programs 0 300 [device]
"""

import contextlib
import random
import sys
from unittest import mock

import numpy as np

import fusion as fx
from fusion._jit import rounds
from fusion._jit.loops import thresholds
from fusion._plan import costs, plan, stencils, tiles
from fusion._run.devices import cpu, resolve
from fusion.cpu_kernels import backend
from fusion.cpu_kernels.pool import get_num_threads
from fusion.gpu_kernels import backend as opencl
from fusion.gpu_kernels.pipelines import timing
from tests.sources import run_source


@contextlib.contextmanager
def small_tiles(cache=16 << 10, large=1 << 10, saved=1):
    """Small grids are treated as large ones are. Gives the launches of the passes that are bound meanwhile."""
    passes, stages = [], backend.pass_stages
    limits = {"_LEAST_BYTES": large, "_LEAST_RUN": 64, "_CALL_BYTES": cache // 8, "_GRID_IN_TILES": 1}
    with (
        mock.patch.multiple(tiles, **limits),
        mock.patch.multiple(stencils, _LEAST_WITH_BORDER=1 << 10, _SHORTEST_ROW=8),
        mock.patch.multiple(costs, BOXES_ON_HOST=1 << 10, SWEEPS_ON_HOST=1 << 6, _LARGE_MATRIX=1 << 10),
        mock.patch.multiple(rounds, LEAST_GAIN=0, _SAVED_PER_BYTE=saved),
        mock.patch.object(thresholds, "LARGE_ARRAY", 1 << 10),
        mock.patch.object(cpu(), "tile_bytes", cache),
        mock.patch.object(backend, "pass_stages", lambda launches: passes.append(launches) or stages(launches)),
    ):
        plan._plan_of_fixed_sizes.cache_clear()
        try:
            yield passes
        finally:
            plan._plan_of_fixed_sizes.cache_clear()


@contextlib.contextmanager
def small_pipelines(device, group_size=None):
    """Likewise on an OpenCL device, with tiles of few items. Gives the launches of the pipelines."""
    launches, backend = [], resolve(device).backend
    tiles = {"_ROW_TILES": [((1, 64), (1, 2))], "_PLANE_TILES": [((16, 16), (2, 1))], "_LEAST_SHARE": 0.1}
    generate = opencl.generate_pipeline
    with (
        small_tiles(),
        mock.patch.multiple(timing, **tiles if group_size else {}, _BUSY_CELLS=256, _ROUNDS_PER_IDLE_ROUND=2),
        mock.patch.multiple(backend, takes_pipelines=True, group_size=group_size or backend.group_size),
        mock.patch.object(opencl, "generate_pipeline", lambda *args: launches.append(args[0]) or generate(*args)),
    ):
        yield launches


class _Writer:
    def __init__(self, rng, shape, long_axes):
        self.rng, self.shape, self.long_axes = rng, shape, long_axes

    def index(self, texts):
        return ", ".join(texts.get(axis, ":") for axis in range(len(self.shape)))

    def shifted(self, reach, step, shifts=True):
        moves = {axis: self.rng.randint(-reach, reach) * shifts for axis in self.long_axes}
        return self.index({axis: f"{reach + n}:{self.shape[axis] - reach + n}:{step}" for axis, n in moves.items()})

    def sum_of(self, term):
        return "0.3 * (" + " + ".join(term(self.rng.choice("abc")) for _ in range(self.rng.randint(1, 3))) + ")"

    def statement(self):
        rng, axis = self.rng, self.rng.choice(self.long_axes)
        target, other = rng.sample("abc", 2)
        reach, step = rng.choice([1, 1, 1, 2, 3]), rng.choice([1, 1, 1, 1, 2])
        inner = self.shifted(reach, step, shifts=rng.random() < 0.2)
        stencil = self.sum_of(lambda name: f"{name}[{self.shifted(reach, step)}]")
        edge, source = (self.index({axis: rng.choice(["0", "1", "-1", "-2", "7"])}) for _ in range(2))
        thick = self.index({axis: rng.choice([":2", "-3:", "5:20"])})
        rolled = self.sum_of(lambda name: f"np.roll({name}, {rng.randint(-2, 2)}, {rng.choice(self.long_axes)})")
        common = [
            f"{target}[{inner}] = {stencil}",
            f"{target}[{inner}] {rng.choice('+-')}= 0.1 * {stencil}",
            f"{target}, {other} = {other}, {target}",
            f"{target} = {other}.copy(); {target}[{inner}] = {stencil}",
            f"{target} = np.zeros_like(a); {target}[{inner}] = {stencil}",
            f"{target}[{edge}] = {rng.choice([target, other])}[{source}]",
            f"{target}[{thick}] = 0.01 * t",
            f"{target} = {rolled}",
            f"{target} = 0.5 * {target} + 0.25 * {other}",
        ]
        rare = [
            f"{target}[{edge}] = forcing[t]",
            f"{target}[...] = 0.5 * {other}[{self.index({axis: '::-1'})}]",
            f"{target} -= 0.5 * {other}.max({rng.randrange(len(self.shape))}, keepdims=True)",
            f"{target} += 0.01 * np.arange({self.shape[-1]}, dtype=a.dtype)",
            f"{target}[{self.index(dict.fromkeys(self.long_axes, '9'))}] += 1",
            "if t % 11 == 5: log.append(float(a.flat[40]))",
            f"d = {stencil}; {target}[{inner}] = d; {other}[{inner}] = d - {target}[{self.shifted(reach, step)}]",
        ]
        if rng.random() < 0.1:
            lines = [f"d = {rng.choice(['np.zeros_like(a)', 'b.copy()', '0.2 * c'])}"]
            for part in (self.shifted(1, 1) for _ in range(rng.randint(3, 5))):
                term = f"0.1 * {rng.choice('abcabcd')}[{self.shifted(1, 1)}]"
                lines.append(f"d[{part}] {rng.choice(['+=', '-=', '=', f'= 0.5 * d[{part}] +'])} {term}")
            return "; ".join([*lines, rng.choice([f"{target} = d", f"{target} -= 0.1 * d"])])
        return rng.choice(common if rng.random() < 0.85 else rare)


def program(seed):
    """Its source, and the shape of its grids."""
    rng = random.Random(seed)
    shape, long_axes = rng.choice(
        [
            ((rng.randint(3000, 9000),), [0]),
            ((rng.randint(100, 260), rng.randint(100, 300)), [0, 1]),
            ((rng.randint(100, 260), rng.randint(100, 300)), [0, 1]),
            ((rng.randint(40, 70), rng.randint(40, 70), rng.randint(24, 40)), [0, 1, 2]),
            ((3, rng.randint(80, 140), rng.randint(80, 140)), [1, 2]),
            ((rng.randint(80, 140), rng.randint(80, 140), 3), [0, 1]),
        ]
    )
    writer = _Writer(rng, shape, long_axes)
    body = [writer.statement() for _ in range(rng.randint(1, 5))]
    heads = [["for t in range(steps):"], ["for t in range(2 * steps, 1, -2):"], ["while t < steps:", "    t += 1"]]
    lines = ["t = 0", *rng.choice(heads), *(f"    {line}" for line in body)]
    lines.append(f"return a, b, c, {rng.choice(['t', '0'])}")
    return "def program(a, b, c, forcing, log, steps):\n" + "".join(f"    {line}\n" for line in lines), shape


def check(seed, device="cpu"):
    """Gives the number of passes."""
    source, shape = program(seed)
    function, rng = run_source(source, {"np": np})["program"], np.random.default_rng(seed)
    dtype, threads = rng.choice(["float32", "float64"]), get_num_threads()
    fx.set_num_threads(int(rng.choice([1, 2, 3, 7])))
    try:
        cache, items = int(rng.choice([8, 32, 128])) << 10, [None, 256, 16][seed % 3]
        with small_tiles(cache) if device == "cpu" else small_pipelines(device, items) as passes:
            jitted = fx.jit(function, device=device)
            for steps in (int(rng.integers(2, 12)), 70, 45)[: 3 if device == "cpu" else 2]:
                grids, forcing = rng.random((3, *shape)).astype(dtype), rng.random(200).astype(dtype)
                ours, theirs = ([*(each.copy() for each in grids), forcing, [], steps] for _ in range(2))
                got, expected = (*jitted(*ours), *ours), (*function(*theirs), *theirs)
                assert all(map(np.array_equal, got, expected)), f"seed {seed}, {steps} steps:\n{source}"
    finally:
        fx.set_num_threads(threads)
    return len(passes)


if __name__ == "__main__":
    counts = [check(seed, *sys.argv[3:]) for seed in range(int(sys.argv[1]), int(sys.argv[2]))]
    print(f"all agree; {np.count_nonzero(counts)} of {len(counts)} ran in tiles")
