"""What a new size costs: `python -m bench.sizes`.

A short function is called with 1,000 lengths, and a small GPT-2 decodes with either style of cache.
"""

import argparse
import contextlib
import time

import numpy as np

import fusion as fx
from bench import figures
from fusion._jit.tracer import Tracer


def squash(x):
    return np.clip(1.7 * np.tanh(0.6 * x - 0.1), -1, 1)


def standardise(x):
    return (x - x.mean()) / (x.std() + 1e-5)


def smooth(x):
    padded = np.concatenate([x[:1], x, x[-1:]])
    return (padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4 + np.arange(len(x)) * 1e-3


def make_model(layers, width, heads, vocabulary, context, seed=0):
    rng = np.random.default_rng(seed)

    def dense(rows, columns):
        return {"w": rng.standard_normal((rows, columns), np.float32) / rows**0.5, "b": np.zeros(columns, np.float32)}

    def norm():
        return {"g": np.ones(width, np.float32), "b": np.zeros(width, np.float32)}

    def block():
        attention = {"ln_1": norm(), "qkv": dense(width, 3 * width), "out": dense(width, width)}
        return attention | {"ln_2": norm(), "up": dense(width, 4 * width), "down": dense(4 * width, width)}

    wte, wpe = (rng.standard_normal((rows, width), np.float32) / 10 for rows in (vocabulary, context))
    return {"wte": wte, "wpe": wpe, "blocks": [block() for _ in range(layers)], "ln_f": norm(), "heads": heads}


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, g, b):
    return g * (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) + b


def linear(x, w, b):
    return x @ w + b


def projected(x, block, heads):
    qkv = linear(layer_norm(x, **block["ln_1"]), **block["qkv"])
    return [each.reshape(1, heads, -1).transpose(1, 0, 2) for each in np.split(qkv, 3, axis=-1)]


def attended(x, block, q, k, v):
    weights = softmax(q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5)
    x = x + linear((weights @ v).transpose(1, 0, 2).reshape(1, -1), **block["out"])
    return x + linear(gelu(linear(layer_norm(x, **block["ln_2"]), **block["up"])), **block["down"])


def step_by_concatenating(model, token, position, cache):
    x, grown = (model["wte"][token] + model["wpe"][position])[None], []
    for block, (keys, values) in zip(model["blocks"], cache, strict=True):
        q, k, v = projected(x, block, model["heads"])
        grown.append((np.concatenate([keys, k], axis=1), np.concatenate([values, v], axis=1)))
        x = attended(x, block, q, *grown[-1])
    return layer_norm(x, **model["ln_f"])[0] @ model["wte"].T, grown


def step_by_slicing(model, token, position, cache):
    x, end = (model["wte"][token] + model["wpe"][position])[None], position + 1
    for block, (keys, values) in zip(model["blocks"], cache, strict=True):
        q, keys[:, position:end], values[:, position:end] = projected(x, block, model["heads"])
        x = attended(x, block, q, keys[:, :end], values[:, :end])
    return layer_norm(x, **model["ln_f"])[0] @ model["wte"].T, cache


def decode(step, model, tokens, room):
    """Yields the logits after each of these tokens. The cache begins with `room` positions."""
    shape = model["heads"], room, model["wte"].shape[1] // model["heads"]
    cache = [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in model["blocks"]]
    for position, token in enumerate(tokens):
        logits, cache = step(model, token, position, cache)
        yield logits


@contextlib.contextmanager
def counted_traces():
    traces, attempt = [], Tracer.attempt
    Tracer.attempt = lambda self, action: traces.append(None) or attempt(self, action)
    try:
        yield traces
    finally:
        Tracer.attempt = attempt


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def race_lengths(function, lengths, **options):
    """Each length is new to the function on its first call, and repeated on its second."""
    jitted, data = fx.jit(function, **options), np.random.default_rng(0).standard_normal(max(lengths), np.float32)
    with counted_traces() as traces:
        times = np.array([[seconds(jitted, data[:n]), seconds(jitted, data[:n])] for n in lengths]) * 1e6
    for n in lengths[::50]:
        np.testing.assert_allclose(jitted(data[:n]), function(data[:n]), rtol=1e-4, atol=1e-5)
    plain = np.median([seconds(function, data[:n]) for n in lengths]) * 1e6
    new, repeated = np.median(times, axis=0)
    medians = {"fusion": new / 1e6, "repeated": repeated / 1e6, "numpy": plain / 1e6}
    figures.record(f"{function.__name__}, {min(lengths):,} to {max(lengths):,}", medians | {"traces": len(traces)})
    print(
        f"{function.__name__:12}{f'{min(lengths)} to {max(lengths)}':>14}{len(traces):8}{new:10.1f}{repeated:10.1f}"
        f"{plain:10.1f}{times[:, 0].mean():20.1f}"
    )


def race_decoding(step, model, count, room, **options):
    tokens = np.random.default_rng(1).integers(len(model["wte"]), size=count).tolist()

    def timed(function, traces=()):
        steps, rows = decode(function, model, tokens, room), []
        for _ in tokens:
            start = time.perf_counter()
            logits = next(steps)
            rows.append((time.perf_counter() - start, len(traces)))
        return *np.array(rows).T, logits

    jitted = fx.jit(step, **options)
    with counted_traces() as traces:
        first, counts, logits = timed(jitted, traces)
    again = timed(jitted)[0]
    plain, _, expected = timed(step)
    np.testing.assert_allclose(logits, expected, rtol=1e-3, atol=1e-3)
    seconds = {"fusion": np.median(first), "repeated": np.median(again), "numpy": np.median(plain)}
    figures.record(step.__name__, seconds | {"traces": len(traces)})
    last = int(np.argmax(counts == counts[-1])) + 1
    medians = "".join(f"{np.median(each) * 1e6:10.0f}" for each in (first, again, plain))
    print(f"{step.__name__:24}{len(traces):7}{last:7}{medians}{first.sum():10.2f}{again.sum():8.2f}{plain.sum():8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    for name, default in {"layers": 4, "width": 256, "heads": 4, "vocabulary": 4096, "tokens": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    print("Median microseconds a call. The mean of new lengths includes tracing and compiling.")
    print(f"{'':12}{'lengths':>14}{'traces':>8}{'new':>10}{'repeated':>10}{'NumPy':>10}{'mean of new':>20}")
    shuffled = np.random.default_rng(0).permutation(1000)
    for function in (squash, standardise, smooth):
        for lengths in (1 + shuffled, 1000 + 17 * shuffled):
            race_lengths(function, lengths.tolist(), device=given.device)
    print(f"\nGPT-2 with {given.layers} layers of width {given.width}, {given.tokens} tokens.")
    print("Every length is new in the first text. The last trace is given by its token.")
    print(f"{'':38}{'median microseconds a token':>30}{'seconds in all':>26}")
    print(
        f"{'':24}{'traces':>7}{'last':>7}{'first':>10}{'second':>10}{'NumPy':>10}{'first':>10}{'second':>8}{'NumPy':>8}"
    )
    model = make_model(given.layers, given.width, given.heads, given.vocabulary, 2 * given.tokens)
    race_decoding(step_by_concatenating, model, given.tokens, 0, device=given.device)
    race_decoding(step_by_slicing, model, given.tokens, 2 * given.tokens, device=given.device)


if __name__ == "__main__":
    main()
