"""Embed sentences with all-MiniLM-L6-v2, and show how alike they are.

    python -m examples.embed_sentences ["A sentence." "Another one." ...] [--device gpu]

Needs huggingface_hub, safetensors and tokenizers. The weights (91 MB) are downloaded on the first run.
"""

import argparse
import timeit

import numpy as np

import fusion as fx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, MOST_TOKENS = 6, 12, 256
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is napping on the couch.",
    "The central bank raised interest rates again.",
    "Borrowing money has become more expensive.",
]


@fx.jit(strict=True)
def embed(tokens, mask, weights):
    """A unit vector for each row of `tokens`. `mask` is False where a row is padded."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        return fx.layer_norm(x, weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], eps=1e-12)

    def heads(x):
        return x.reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2)

    x = weights["embeddings.word_embeddings.weight"][tokens] + weights["embeddings.token_type_embeddings.weight"][0]
    x = norm("embeddings", x + weights["embeddings.position_embeddings.weight"][: tokens.shape[1]])
    for layer in [f"encoder.layer.{number}" for number in range(LAYERS)]:
        query, key, value = (heads(dense(f"{layer}.attention.self.{part}", x)) for part in ("query", "key", "value"))
        scores = np.where(mask[:, None, None, :], query @ key.mT * query.shape[-1] ** -0.5, -np.inf)
        attended = (fx.softmax(scores) @ value).swapaxes(1, 2).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", attended))
        hidden = fx.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    mean = x.mean(1, where=mask[:, :, None])
    return mean / np.linalg.norm(mean, axis=1, keepdims=True)


def on_device(state, device=None):
    """Weights that are held in an `Array` stay on the device, and are packed for its kernels only once."""
    return {name: fx.asarray(values, device=device) for name, values in state.items()}


def download():
    """The checkpoint."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def tokenized(sentences):
    """The token numbers, padded to the longest sentence, and the mask of the real ones."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    rows = [each.ids for each in tokenizer.encode_batch(sentences, padding=None, truncation=Truncation(MOST_TOKENS))]
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", default="auto", help="cpu, gpu, opencl or opencl:N")
    options = parser.parse_args()
    try:
        fx.set_device(options.device)
    except (fx.FusionError, ValueError) as error:
        parser.error(str(error))

    arguments = (*tokenized(options.sentences), on_device(download()))
    vectors = np.asarray(embed(*arguments))
    seconds = min(timeit.repeat(lambda: np.asarray(embed(*arguments)), number=1, repeat=10))
    print(f"{len(vectors)} sentences in {seconds * 1e3:.1f} ms, {len(embed.explain(*arguments).kernels)} kernels")
    print("Cosine similarity:")
    for sentence, row in zip(options.sentences, vectors @ vectors.T, strict=True):
        print(*(f"{value:6.2f}" for value in row), "", sentence)


if __name__ == "__main__":
    main()
