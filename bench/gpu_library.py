"""Scans, selections, scatters, sorting and loops on a GPU, beside CuPy, PyTorch and JAX: `python -m bench.gpu_library`.

The data is on the device for every contestant, and each result is checked against NumPy's. A peer that is not installed
is left out.
"""

import argparse
import importlib
import importlib.util
import math
import time

import numpy as np

import fusion as fx
from bench import figures
from bench.contestants import Contestant, enter_fusion
from bench.programs import loops

# Each takes a module like NumPy and an array, which the second function makes.
KERNELS = {
    "cumsum": (lambda xp, x: xp.cumsum(x, 0), lambda rng, n: rng.random(n, np.float32)),
    "mask": (lambda xp, x: x[x > 0.5], lambda rng, n: rng.random(n, np.float32)),
    "bincount": (lambda xp, x: xp.bincount(x), lambda rng, n: rng.integers(1000, size=n)),
    "complex": (
        lambda xp, z: xp.exp(-0.5j * xp.abs(z) ** 2) * z + z * z,
        lambda rng, n: rng.random(2 * n, np.float32).view(np.complex64),
    ),
    "sort": (lambda xp, x: xp.sort(x), lambda rng, n: rng.standard_normal(n, np.float32)),
}
RELAX_TOLERANCE = 2e-4


def with_cupy(function):
    import cupy

    wait = cupy.cuda.Device().synchronize
    return Contestant(lambda x: function(cupy, x), cupy.asarray, lambda _: wait(), cupy.asnumpy)


def with_torch(function):
    import torch

    return Contestant(
        lambda x: function(torch, x),
        lambda x: torch.from_numpy(x).cuda(),
        lambda _: torch.cuda.synchronize(),
        lambda result: (result if torch.is_tensor(result) else result.values).cpu().numpy(),
    )


def best_seconds(contestant, make, rounds):
    """The last result too. `make` gives the arguments, and is not timed."""
    best = math.inf
    for _ in range(rounds + 1):
        args = make()
        contestant.wait(args)
        start = time.perf_counter()
        contestant.wait(result := contestant.function(*args))
        best = min(best, time.perf_counter() - start)
    return best, result


def report(name, seconds):
    figures.record(name, seconds)
    peers = [value for who, value in seconds.items() if who != "fusion"]
    lead = f"lead {min(peers) / seconds['fusion']:.2f}" if peers else ""
    print(f"{name:14}{''.join(f'{who} {value * 1e3:8.3f} ms   ' for who, value in seconds.items())}{lead}", flush=True)


def race_kernel(name, size, device):
    function, make = KERNELS[name]
    values = make(np.random.default_rng(0), size)
    expected = function(np, values.astype(float) if name == "cumsum" else values)
    contestants = {"fusion": enter_fusion(lambda x: function(np, x), device)}
    peers = {"cupy": with_cupy, "torch": with_torch} if device == "gpu" else {}
    contestants |= {who: enter(function) for who, enter in peers.items() if importlib.util.find_spec(who)}
    seconds = {}
    for who, contestant in contestants.items():
        sent = contestant.upload(values)
        seconds[who], result = best_seconds(contestant, lambda sent=sent: (sent,), 20)
        got = contestant.download(result)
        assert got.shape == expected.shape and np.allclose(got[::101], expected[::101], 1e-3, 1e-5), who
    report(name, seconds)


def relax_in_jax():
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)

    def step(state):
        u = state[0]
        mean = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return u.at[1:-1, 1:-1].set(0.5 * (mean + u[1:-1, 1:-1])), abs(mean - u[1:-1, 1:-1]).max()

    def relax(u, tolerance):
        return jax.lax.while_loop(lambda state: state[1] > tolerance, step, (u, 1.0))[0]

    return Contestant(jax.jit(relax, donate_argnums=0), jax.device_put, jax.block_until_ready)


def race_relax(side, device):
    values, ours = np.random.default_rng(0).random((side, side)), enter_fusion(loops.relax, device)
    contestants = {"fusion": ours._replace(function=lambda u, tolerance: ours.function(u, tolerance) or u)}
    if importlib.util.find_spec("jax"):
        contestants["jax"] = relax_in_jax()
    seconds, results = {}, []
    for who, each in contestants.items():
        seconds[who], result = best_seconds(each, lambda each=each: (each.upload(values), RELAX_TOLERANCE), 2)
        results.append(each.download(result))
    assert np.allclose(results[0], results[-1])
    report("relax", seconds)


def race_escape_times(side, device):
    """NumPy arrays go in and come out, so the time includes their transfer."""
    args, seconds, results = (np.linspace(-1.6, 1.6, side), np.linspace(-1, 1, side), 1000), {}, []
    for who, where in (("fusion", device), ("the CPU", "cpu")):
        jitted = fx.jit(loops.escape_times, device=where)
        seconds[who], result = best_seconds(Contestant(jitted), lambda: args, 2)
        results.append(result)
    assert np.array_equal(*results)
    before = fx.stats().launches
    fx.jit(loops.escape_times, device=device)(*args)
    report("escape_times", seconds)
    print(f"{'':14}launches: {fx.stats().launches - before}")


def main():
    programs = {"relax": race_relax, "escape_times": race_escape_times}
    parser = argparse.ArgumentParser("python -m bench.gpu_library", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(KERNELS | programs)}")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--log2", type=int, default=26, help="of a kernel's elements; a grid has a quarter of those")
    options = parser.parse_args()
    for name in options.names or KERNELS | programs:
        if name in KERNELS:
            race_kernel(name, 1 << options.log2, options.device)
        else:
            programs[name](1 << options.log2 // 2 - 1, options.device)


if __name__ == "__main__":
    main()
