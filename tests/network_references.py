"""ResNet-18 and MiniLM in PyTorch, and checkpoints of seeded random weights for them."""

import numpy as np

BLOCKS = [f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)]


def _normal(rng, deviation, *shape):
    return rng.standard_normal(shape, np.float32) * np.float32(deviation)


def random_resnet18():
    rng = np.random.default_rng(18)
    state = {"fc.weight": _normal(rng, 0.05, 1000, 512), "fc.bias": _normal(rng, 0.1, 1000)}

    def add(conv, norm, outputs, inputs, size):
        state[f"{conv}.weight"] = _normal(rng, (inputs * size * size) ** -0.5, outputs, inputs, size, size)
        for name in ("weight", "running_var"):
            state[f"{norm}.{name}"] = rng.uniform(0.7, 1.4, outputs).astype(np.float32)
        for name in ("bias", "running_mean"):
            state[f"{norm}.{name}"] = _normal(rng, 0.1, outputs)

    add("conv1", "bn1", 64, 3, 7)
    inputs = 64
    for number, block in enumerate(BLOCKS):
        outputs = 64 << (number // 2)
        add(f"{block}.conv1", f"{block}.bn1", outputs, inputs, 3)
        add(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if outputs != inputs:
            add(f"{block}.downsample.0", f"{block}.downsample.1", outputs, inputs, 1)
        inputs = outputs
    return state


def random_minilm(vocabulary=1000):
    rng = np.random.default_rng(6)
    state = {
        f"embeddings.{name}_embeddings.weight": _normal(rng, 1, rows, 384)
        for name, rows in (("word", vocabulary), ("position", 512), ("token_type", 2))
    }
    norms = ["embeddings"]
    sizes = {f"attention.{name}": (384, 384) for name in ("self.query", "self.key", "self.value", "output.dense")}
    sizes |= {"intermediate.dense": (1536, 384), "output.dense": (384, 1536)}
    for layer in [f"encoder.layer.{number}" for number in range(6)]:
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        for name, (outputs, inputs) in sizes.items():
            state[f"{layer}.{name}.weight"] = _normal(rng, inputs**-0.5, outputs, inputs)
            state[f"{layer}.{name}.bias"] = _normal(rng, 0.1, outputs)
    for name in norms:
        state[f"{name}.LayerNorm.weight"] = 1 + _normal(rng, 0.1, 384)
        state[f"{name}.LayerNorm.bias"] = _normal(rng, 0.1, 384)
    return state


def torch_resnet18(images, state):
    """The logits of NCHW images, from a checkpoint of tensors."""
    from torch.nn import functional

    def layer(x, conv, norm, stride=1):
        w = state[f"{conv}.weight"]
        statistics = (state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, w, None, stride, w.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(layer(images, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in BLOCKS:
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2")
        x = (y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def torch_minilm(tokens, mask, state):
    """The sentence embeddings, from a checkpoint of tensors."""
    from torch.nn import functional

    def dense(name, x):
        return functional.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def norm(name, x):
        return functional.layer_norm(
            x, (384,), state[f"{name}.LayerNorm.weight"], state[f"{name}.LayerNorm.bias"], 1e-12
        )

    x = functional.embedding(tokens, state["embeddings.word_embeddings.weight"])
    x = x + state["embeddings.token_type_embeddings.weight"][0]
    x = norm("embeddings", x + state["embeddings.position_embeddings.weight"][: tokens.shape[1]])
    for layer in [f"encoder.layer.{number}" for number in range(6)]:
        parts = (dense(f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value"))
        heads = (part.unflatten(2, (12, 32)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(*heads, mask[:, None, None, :]).transpose(1, 2).flatten(2)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", attended))
        hidden = functional.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    return functional.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
