"""The example networks against PyTorch: with the published weights where they can be had, else with random ones."""

import functools

import numpy as np
import pytest

import fusion as fx
from examples import embed_sentences, resnet18
from tests.network_references import random_minilm, random_resnet18, torch_minilm, torch_resnet18

torch = pytest.importorskip("torch")

CATS = range(281, 286)  # among the ImageNet classes


@functools.cache
def checkpoint(example):
    """The weights, and whether they are the published ones."""
    try:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        if not isinstance(try_to_load_from_cache(example.MODEL, "model.safetensors"), str):
            get_hf_file_metadata(hf_hub_url(example.MODEL, "model.safetensors"))  # fails at once without a network
        return example.download(), True
    except Exception:  # the hub's HTTP client has error types of its own
        return (random_resnet18 if example is resnet18 else random_minilm)(), False


def tensors(state):
    return {name: torch.tensor(values) for name, values in state.items()}


@pytest.fixture(scope="module")
def cat():
    """The photograph, and PyTorch's logits for it."""
    images = resnet18.prepared([pytest.importorskip("skimage.data").chelsea()])
    return images, torch_resnet18(torch.tensor(images).permute(0, 3, 1, 2), tensors(checkpoint(resnet18)[0])).numpy()


def test_resnet18(device, cat, record_property):
    (state, published), (images, expected) = checkpoint(resnet18), cat
    weights = resnet18.on_device(resnet18.folded(state))
    logits = np.asarray(resnet18.resnet18(images, weights, {}))
    record_property("largest error", float(np.abs(logits - expected).max()))
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert not published or logits.argmax() in CATS
    explanation = resnet18.resnet18.explain(images, weights, {})
    assert explanation.not_replayed is None
    assert [kernel.kind for kernel in explanation.kernels].count("conv") == 20 and len(explanation.kernels) <= 24


def test_resnet18_in_int8(device, cat, record_property):
    (state, published), (images, expected) = checkpoint(resnet18), cat
    samples = resnet18.prepared(resnet18.calibration_photos())
    weights, ranges = resnet18.quantized(resnet18.on_device(resnet18.folded(state)), samples)
    assert all(type(w) is fx.QArray for w, _ in weights.values())
    logits = np.asarray(resnet18.resnet18(images, weights, ranges))
    correlation = np.corrcoef(logits[0], expected[0])[0, 1]
    record_property("correlation", float(correlation))
    assert correlation > 0.98
    assert not published or logits.argmax() in CATS
    assert len(resnet18.resnet18.explain(images, weights, ranges).kernels) <= 24


def test_minilm(device, record_property):
    state, published = checkpoint(embed_sentences)
    if published:
        pytest.importorskip("tokenizers", "1")
        tokens, mask = embed_sentences.tokenized(embed_sentences.SENTENCES)
    else:
        tokens, mask = np.random.default_rng(0).integers(0, 1000, (4, 11), np.int32), np.arange(11) < np.c_[8:12]
    weights = embed_sentences.on_device(state)
    vectors = np.asarray(embed_sentences.embed(tokens, mask, weights))
    expected = torch_minilm(torch.tensor(tokens), torch.tensor(mask), tensors(state)).numpy()
    record_property("largest error", float(np.abs(vectors - expected).max()))
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-4)
    assert embed_sentences.embed.explain(tokens, mask, weights).not_replayed is None
    if published:
        assert (vectors @ vectors.T - np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]
