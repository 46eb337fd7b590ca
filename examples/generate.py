"""Continue a text with GPT-2, written in plain NumPy, with float, int8 or 4-bit weights.

    python -m examples.generate ["Some text"] [--weights int8] [--tokens 40] [--device gpu] [--perplexity FILE]

Needs huggingface_hub, safetensors and tokenizers. The weights (548 MB) are downloaded on the first run.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np

import fusion as fx

MODEL = "openai-community/gpt2"
LAYERS, HEADS = 12, 12
PROMPT = "Alan Turing theorized that computers would one day become"
# How to quantize a matrix whose sums run along axis 0.
SCHEMES = {
    "float32": None,
    "int8": {"dtype": "int8", "symmetric": True, "axis": 1},
    "4-bit": {"dtype": "uint8", "axis": 0, "block_size": 32, "bits": 4},
}


def transformer(weights, tokens, start, cache):
    """The final states of `tokens`, which follow the `start` earlier ones whose keys and values are in `cache`."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        centred = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return centred / deviation * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    end = start + len(tokens)
    is_visible = np.arange(end) <= np.arange(start, end)[:, None]
    x = np.take(weights["wte.weight"], tokens, 0) + weights["wpe.weight"][start:end]
    for number, (keys, values) in enumerate(cache):
        layer = f"h.{number}"
        mixed = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        query, keys[:, start:end], values[:, start:end] = mixed.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(is_visible, query @ keys[:, :end].mT / math.sqrt(query.shape[-1]), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        attended = shares / shares.sum(-1, keepdims=True) @ values[:, :end]
        x = x + dense(f"{layer}.attn.c_proj", attended.swapaxes(0, 1).reshape(x.shape))
        h = dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))
        h = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
        x = x + dense(f"{layer}.mlp.c_proj", h)
    return norm("ln_f", x)


@fx.jit
def next_token(weights, tokens, start, cache):
    """The likeliest one, in an array of its own."""
    return (transformer(weights, tokens, start, cache)[-1:] @ weights["wte.weight"].T).argmax(-1)


@fx.jit
def surprise(weights, tokens, cache):
    """Minus the logarithm of the probability of each token but the first."""
    logits = transformer(weights, tokens[:-1], 0, cache) @ weights["wte.weight"].T
    logits = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, tokens[1:, None], 1)[:, 0]


def empty_cache(weights):
    """Room for the keys and values of each layer, where the weights are."""
    positions = weights["wpe.weight"]
    shape, layers = (HEADS, len(positions), positions.shape[1] // HEADS), sum(".ln_1.bias" in name for name in weights)
    zeros = positions.__array_namespace__().zeros
    return [[zeros(shape, dtype=np.float32, device=positions.device) for _ in range(2)] for _ in range(layers)]


def generate(weights, prompt, count, step=next_token):
    """The numbers of the `count` tokens that follow those of the prompt, one at a time."""
    cache, tokens, start = empty_cache(weights), np.array(prompt), 0
    for _ in range(count):
        tokens, start = np.array(step(weights, tokens, start, cache)), start + len(tokens)
        yield int(tokens[0])


def perplexity(weights, tokens):
    """Of a text that is read in pieces as long as the model's context."""
    length = len(weights["wpe.weight"])
    pieces = [np.array(tokens[start : start + length + 1]) for start in range(0, len(tokens) - 1, length)]
    return math.exp(np.concatenate([np.array(surprise(weights, each, empty_cache(weights))) for each in pieces]).mean())


def prepared(state, scheme="float32", device="cpu"):
    """The weights on a device, where they are packed for its kernels only once."""

    def quantized(w, scheme):
        return fx.quantize(w, fx.choose_qparams(w, **SCHEMES[scheme]), device="cpu").to_device(device)

    def held(name, w):
        if scheme == "float32" or w.ndim != 2 or name == "wpe.weight":
            return fx.asarray(w, device=device)
        # The embeddings also choose the next token, for which 4 bits are too few.
        return quantized(w.T, "int8").T if name == "wte.weight" else quantized(w, scheme)

    return {name: held(name, w) for name, w in state.items()}


def download():
    """The checkpoint, without its stored masks, and the tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    state = fx.load_safetensors(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    return {name: w for name, w in state.items() if not name.endswith(".attn.bias")}, tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--weights", choices=SCHEMES, default="float32")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="measure it on this text instead")
    parser.add_argument("--device", default="cpu", help="cpu, gpu, opencl or opencl:N")
    options = parser.parse_args()
    try:
        fx.set_device(options.device)
        text = options.perplexity.read_text("utf-8") if options.perplexity else options.prompt
    except (fx.FusionError, ValueError, OSError) as error:
        parser.error(str(error))

    state, tokenizer = download()
    tokens, room = tokenizer.encode(text).ids, len(state["wpe.weight"])
    if len(tokens) < (2 if options.perplexity else 1):
        parser.error("the text is too short")
    if not options.perplexity and not 0 < options.tokens <= room - len(tokens):
        parser.error(f"--tokens must be positive, and with the {len(tokens)} of the prompt at most {room}")
    weights = prepared(state, options.weights, options.device)
    if options.perplexity:
        print(f"perplexity {perplexity(weights, tokens):.2f} over {len(tokens):,} tokens")
        return
    timed = [(token, time.perf_counter()) for token in generate(weights, tokens, options.tokens)]
    made, times = zip(*timed, strict=True)
    print(text + tokenizer.decode(list(made)))
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens a second with {options.weights} weights")


if __name__ == "__main__":
    main()
