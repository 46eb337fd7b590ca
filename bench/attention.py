"""Times `fx.attention`, beside its three kernels and beside PyTorch's fused attention, where that is installed.

python -m bench.attention [--device gpu] [--dtypes float16] [--cases 4096 decoding] [--always]
"""

import argparse
import importlib.util
import timeit
from unittest import mock

import numpy as np

import fusion as fx
from bench import figures
from fusion._plan import plan
from fusion.gpu_kernels.attention import choice

# Batch, heads, queries, keys, depth, and whether it is causal. A GPU gets four times the batch.
CASES = {
    "MiniLM": (8, 12, 32, 32, 32, False),
    "decoding": (1, 12, 1, 1024, 64, False),
    "256": (1, 8, 256, 256, 64, False),
    "1024": (1, 8, 1024, 1024, 64, False),
    "1024-causal": (1, 8, 1024, 1024, 64, True),
    "4096": (1, 8, 4096, 4096, 64, False),
    "4096-causal": (1, 8, 4096, 4096, 64, True),
    "4096-deep": (1, 4, 4096, 4096, 128, False),
}


def microseconds(call, wait):
    def calls(count):
        for _ in range(count):
            call()
        wait()

    calls(1)
    count = int(np.clip(0.01 / timeit.timeit(lambda: calls(1), number=1), 1, 50))
    return min(timeit.repeat(lambda: calls(count), number=1, repeat=7)) / count * 1e6


def ours(function, arrays):
    """The time and the result."""
    plan._plan_of_fixed_sizes.cache_clear()
    jitted, held = fx.jit(function, strict=True), [fx.asarray(each) for each in arrays]
    return microseconds(lambda: fx.evaluate(jitted(*held)), fx.synchronize), np.asarray(jitted(*held))


def theirs(function, arrays, on_gpu):
    if importlib.util.find_spec("torch") is None:
        return np.nan
    import torch

    held = [torch.from_numpy(each).to("cuda" if on_gpu else "cpu") for each in arrays]
    return microseconds(lambda: function(torch, *held), torch.cuda.synchronize if on_gpu else lambda: None)


def time_case(name, dtype, on_gpu):
    batch, heads, rows, keys, depth, causal = CASES[name]
    rng = np.random.default_rng(0)
    shapes = [(batch * (4 if on_gpu else 1), heads, length, depth) for length in (rows, keys, keys)]
    arrays = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    fused, result = ours(lambda *qkv: fx.attention(*qkv, causal=causal), arrays)
    with mock.patch.object(plan, "find_softmaxes", lambda *_: []):
        apart, wanted = ours(lambda *qkv: fx.attention(*qkv, causal=causal), arrays)
    peer = theirs(lambda t, *qkv: t.nn.functional.scaled_dot_product_attention(*qkv, is_causal=causal), arrays, on_gpu)
    error = np.abs(result.astype(np.float32) - wanted).max()
    title = f"{(shapes[0][0], heads, rows, keys, depth)}{', causal' * causal}, {dtype}"
    figures.record(title, {"fusion": fused / 1e6, "torch": peer / 1e6})
    print(f"{name:12} {dtype:8} {fused:10.0f} {apart:10.0f} {peer:10.0f} {peer / fused:6.2f} {error:10.1e}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--always", action="store_true", help="on OpenCL, one kernel even where three are chosen")
    options = parser.parse_args()
    if options.always:
        choice.is_quicker = lambda *args: True
    fx.set_device(options.device)
    on_gpu = options.device == "gpu"
    print(f"{'µs':21} {'fusion':>10} {'apart':>10} {'PyTorch':>10} {'share':>6} {'difference':>10}")
    for dtype in options.dtypes or (["float16", "float32"] if on_gpu else ["float32"]):
        for name in options.cases:
            time_case(name, dtype, on_gpu)
    if on_gpu:
        squares = list(np.random.default_rng(0).standard_normal((2, 4096, 4096), np.float32).astype(np.float16))
        own, peer = ours(lambda a, b: a @ b, squares)[0], theirs(lambda _, a, b: a @ b, squares, on_gpu)
        figures.record("A plain matmul at 4096, float16", {"fusion": own / 1e6, "torch": peer / 1e6})
        print(f"{'matmul 4096':12} {'float16':8} {own:10.0f} {'':10} {peer:10.0f} {peer / own:6.2f}")


if __name__ == "__main__":
    main()
