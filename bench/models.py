"""ONNX models beside ONNX Runtime, at equal threads: `python -m bench.models`.

The weights are downloaded on the first run. Sentences have lengths that neither session has seen. "lead" is the
median over the runs. "later" is of the sum of all but the first, and "in all" of all, with the recording in the first.
"first" is the seconds of loading and the first result in a new process, with a warm cache and `onnx` already imported.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime import quantization
from safetensors.numpy import load_file

import fusion as fx
from bench import figures
from examples import resnet18

FIRST = """
import pickle, sys, time, onnx, fusion.onnx
feeds, start = pickle.load(sys.stdin.buffer), time.perf_counter()
session = fusion.onnx.InferenceSession(*sys.argv[1:])
for each in feeds:
    session.run(None, each)
print(time.perf_counter() - start)
"""


def resnet50(folder):
    """The graph that PyTorch's exporter writes: channels second, with the batch norms folded in."""
    layers = resnet18.folded(load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")))
    nodes, weights = [], []

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"{kind}{len(nodes)}"], f"node{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def layer(kind, name, x, **attributes):
        w, bias = layers[name]
        w = w.transpose(0, 3, 1, 2) if w.ndim == 4 else w
        weights.extend([numpy_helper.from_array(w, f"{name}.w"), numpy_helper.from_array(bias, f"{name}.b")])
        return node(kind, x, f"{name}.w", f"{name}.b", **attributes)

    def conv(name, x, stride=1):
        size = layers[name][0].shape[1]
        return layer("Conv", name, x, kernel_shape=[size] * 2, pads=[size // 2] * 4, strides=[stride] * 2)

    x = node("MaxPool", node("Relu", conv("conv1", "images", 2)), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for stage, count in enumerate((3, 4, 6, 3), 1):
        for number in range(count):
            block, stride = f"layer{stage}.{number}", 2 if stage > 1 and not number else 1
            y = node("Relu", conv(f"{block}.conv2", node("Relu", conv(f"{block}.conv1", x)), stride))
            y = conv(f"{block}.conv3", y)
            x = node("Relu", node("Add", y, x if number else conv(f"{block}.downsample", x, stride)))
    x = layer("Gemm", "fc", node("Flatten", node("GlobalAveragePool", x)), transB=1)
    ends = [[helper.make_tensor_value_info(*each)] for each in (("images", 1, ["n", 3, 224, 224]), (x, 1, ["n", 1000]))]
    graph = helper.make_graph(nodes, "resnet50", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "f.onnx")
    return folder / "f.onnx"


def resnet50_int8(folder):
    samples = iter(photographs(None, 4))
    reader = type("Samples", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(samples, None)})()
    kind = quantization.QuantType.QUInt8
    quantization.quantize_static(resnet50(folder), folder / "q.onnx", reader, per_channel=True, activation_type=kind)
    return folder / "q.onnx"


def photographs(rng, count):
    from skimage import data, transform

    pictures = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    small = [(transform.resize(each, (224, 224)) - resnet18.MEAN) / resnet18.DEVIATION for each in pictures]
    return [{"images": small[n % 4].transpose(2, 0, 1)[None].astype(np.float32, order="C")} for n in range(count)]


def sentences(rng, count):
    tokens = [rng.integers(1000, 20_000, (1, length)) for length in rng.permutation(np.arange(5, 129))[:count]]
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in tokens]


def phonemes(rng, count):
    """Without noise, so that the two runtimes agree."""
    ids = [rng.integers(3, 60, (1, length)) for length in rng.permutation(np.arange(40, 160))[:count]]
    return [{"input": x, "input_lengths": np.array([x.size]), "scales": np.float32([0, 1, 0])} for x in ids]


def from_hub(repository, file):
    return lambda folder: hf_hub_download(repository, file)


# What makes the file, what makes the feeds, and how many of those.
MODELS = {
    "minilm": (from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentences, 120),
    "minilm_int8": (from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), sentences, 120),
    "resnet50": (resnet50, photographs, 20),
    "resnet50_int8": (resnet50_int8, photographs, 20),
    "piper": (from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), phonemes, 16),
}


def timed(session, all_feeds):
    time.sleep(0.3)  # lets the other runtime's threads stop spinning
    times, results = [], []
    for feeds in all_feeds:
        start = time.perf_counter()
        results.append(session.run(None, feeds)[0])
        times.append(time.perf_counter() - start)
    return times, results


def in_new_process(path, device, all_feeds):
    command = [sys.executable, "-c", FIRST, path, device]
    return float(subprocess.run(command, input=pickle.dumps(all_feeds), capture_output=True, check=True).stdout)


def race(name, threads, device):
    make_model, make_feeds, count = MODELS[name]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    with tempfile.TemporaryDirectory() as folder:
        path, feeds = str(make_model(Path(folder))), make_feeds(np.random.default_rng(0), count)
        in_new_process(path, device, feeds)  # which fills the disk cache
        first = in_new_process(path, device, feeds[:1])
        ours, got = timed(fx.onnx.InferenceSession(path, device), feeds)
        theirs, expected = timed(onnxruntime.InferenceSession(path, options), feeds)
    likeness = min(np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(got, expected, strict=True))
    lead = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    later, in_all = sum(theirs[1:]) / sum(ours[1:]), sum(theirs) / sum(ours)
    medians = {"fusion": statistics.median(ours), "onnxruntime": statistics.median(theirs)}
    figures.record(name, medians | {"lead later": later, "lead in all": in_all, "fusion first": first})
    cells = "".join(f"{statistics.median(each) * 1e3:9.2f}" for each in (ours, theirs))
    print(f"{name:16}{cells}{lead:8.2f}{later:8.2f}{in_all:8.2f}{first:7.2f}{likeness:13.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m bench.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    fx.set_num_threads(options.threads)
    print(f"{'median ms':16}{'fusion':>9}{'ORT':>9}{'lead':>8}{'later':>8}{'in all':>8}{'first':>7}{'correlation':>13}")
    for name in options.names or MODELS:
        race(name, options.threads, options.device)


if __name__ == "__main__":
    main()
