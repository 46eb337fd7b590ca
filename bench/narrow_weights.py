"""Times `x @ w` for weights of each width, and products of widened bytes.

python -m bench.narrow_weights [--device gpu] [--size 2048] [--rows 1 8 512]
"""

import argparse
import timeit

import numpy as np

import fusion as fx


def kinds_of_weights(w):
    def quantized(*args, **kwargs):
        return fx.quantize(w, fx.choose_qparams(w, *args, **kwargs))

    by_rows = w.T.copy()
    return {
        "float32": w,
        "float16": w.astype(np.float16),
        "int8": quantized("int8", symmetric=True, axis=1),
        "uint8": quantized("uint8", axis=1),
        "4 bits": quantized("uint8", axis=0, block_size=32, bits=4),
        "4 bits, .T": fx.quantize(by_rows, fx.choose_qparams(by_rows, "uint8", axis=1, block_size=32, bits=4)).T,
    }


def microseconds(function, *args):
    def calls():
        for _ in range(5):
            fx.evaluate(function(*args))
        fx.synchronize()

    calls()
    return min(timeit.repeat(calls, number=1, repeat=10)) / 5 * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 512])
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    kinds = kinds_of_weights(rng.standard_normal((options.size, options.size), np.float32))
    fx.set_device(options.device)
    held = {name: w.to_device(options.device) if type(w) is fx.QArray else fx.asarray(w) for name, w in kinds.items()}
    print(f"{'µs, rows':10}", *(f"{name:>11}" for name in (*held, "int32 sums")))
    for rows in options.rows:
        x = fx.asarray(rng.standard_normal((rows, options.size), np.float32))
        times = [microseconds(fx.jit(lambda x, w: x @ w), x, w) for w in held.values()]
        widened = fx.jit(lambda a, b: a.astype(np.int32) @ b.astype(np.int32))
        codes = fx.asarray(rng.integers(0, 256, x.shape, np.uint8)), fx.asarray(kinds["int8"].codes)
        print(f"{rows:<10}", *(f"{each:11.0f}" for each in (*times, microseconds(widened, *codes))))


if __name__ == "__main__":
    main()
