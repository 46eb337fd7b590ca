"""Decoding with GPT-2: the example under jit, beside its undecorated self and PyTorch eager.

python -m bench.generate [--tokens 64] [--rounds 3]
"""

import argparse
import functools
import importlib.util
import time

import numpy as np

from bench import figures
from examples import generate as example


def in_pytorch(state):
    """The same model with PyTorch's own fused operators, and a cache that is written in place."""
    import torch
    from torch.nn import functional

    weights = {name: torch.from_numpy(w) for name, w in state.items()}

    def dense(name, x):
        return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])

    def norm(name, x):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    @torch.inference_mode()
    def generate(prompt, count):
        cache = [[torch.from_numpy(each)[None] for each in pair] for pair in example.empty_cache(state)]
        tokens, start = torch.tensor(prompt), 0
        for _ in range(count):
            end = start + len(tokens)
            x = weights["wte.weight"][tokens] + weights["wpe.weight"][start:end]
            for number, (keys, values) in enumerate(cache):
                layer = f"h.{number}"
                mixed = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).view(1, len(x), 3, example.HEADS, -1)
                query, keys[:, :, start:end], values[:, :, start:end] = mixed.permute(2, 0, 3, 1, 4)
                seen = keys[:, :, :end], values[:, :, :end]
                attended = functional.scaled_dot_product_attention(query, *seen, is_causal=start == 0)
                x = x + dense(f"{layer}.attn.c_proj", attended.transpose(1, 2).reshape(x.shape))
                h = functional.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)), approximate="tanh")
                x = x + dense(f"{layer}.mlp.c_proj", h)
            tokens, start = functional.linear(norm("ln_f", x[-1:]), weights["wte.weight"]).argmax(-1), end
            yield int(tokens[0])

    return generate


def timed(tokens):
    """The tokens, and the milliseconds that each but the first took."""
    time.sleep(0.3)  # until the threads of the last contestant sleep
    made, times = zip(*[(token, time.perf_counter()) for token in tokens], strict=True)
    return made, np.diff(times) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    state, tokenizer = example.download()
    state = {name: w.copy() for name, w in state.items()}  # everyone's weights come from NumPy's allocator
    peers = {"NumPy": functools.partial(example.generate, state, step=example.next_token.__wrapped__)}
    if importlib.util.find_spec("torch"):
        peers["PyTorch eager"] = in_pytorch(state)
    ours = {"fusion, NumPy's arrays": state} | {f"fusion, {x}": example.prepared(state, x) for x in example.SCHEMES}
    contestants = peers | {name: functools.partial(example.generate, weights) for name, weights in ours.items()}
    prompt = tokenizer.encode(example.PROMPT).ids
    rounds = [
        {name: timed(run(prompt, options.tokens)) for name, run in contestants.items()} for _ in range(options.rounds)
    ]
    medians = {name: min(np.median(each[name][1]) for each in rounds) for name in contestants}
    theirs = {who: medians[name] / 1e3 for who, name in zip(("numpy", "torch"), peers, strict=False)}
    for name in ours:
        figures.record(name.replace("fusion, ", "Weights: "), theirs | {"fusion": medians[name] / 1e3})
    print(f"{'':24}ms a token     least   speed-up  mean of first round   NumPy's tokens")
    for name, median in medians.items():
        least, gain = min(each[name][1].min() for each in rounds), min(map(medians.get, peers)) / median
        same = np.cumprod(np.equal(rounds[0][name][0], rounds[0]["NumPy"][0])).sum()
        first = rounds[0][name][1].mean()  # which includes recording, and planning for new lengths
        print(f"{name:24}{median:10.2f}{least:10.2f}{gain:11.2f}{first:21.2f}   the first {same} of {options.tokens}")


if __name__ == "__main__":
    main()
