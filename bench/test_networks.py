"""Layers and whole networks beside PyTorch, ONNX Runtime and LiteRT, with random weights and equal thread counts.

    pytest bench/test_networks.py --benchmark-columns=min,median [--device gpu] [-k "conv and int8"]

Each peer has its data in the layout that it prefers, and its result is checked against ours. On a GPU the only peer
is PyTorch, with TF32 off, and the layers run at batch 64.
"""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

import fusion as fx
from bench.network_peers import Onnx, litert_layer, onnx_minilm, onnx_resnet18
from examples import embed_sentences, resnet18
from fusion.cpu_kernels.pool import get_num_threads
from tests.network_references import BLOCKS, random_minilm, random_resnet18, torch_minilm

pytestmark = [
    pytest.mark.benchmark(max_time=0.25, min_rounds=5, disable_gc=True),
    pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"),  # by a peer that is skipped
]

PEERS = ["fusion", "torch", "onnxruntime"]
TOLERANCES = {"float32": 1e-3, "float16": 2e-2}  # of the largest result


@dataclass(frozen=True)
class Race:
    """One contestant on one device, in one dtype."""

    benchmark: object
    device: str
    peer: str
    dtype: str
    on_gpu: bool
    threads: int

    def torch(self):
        torch = pytest.importorskip("torch")
        if self.on_gpu and not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        torch.set_num_threads(self.threads)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        return torch

    def tensor(self, values):
        return self.torch().tensor(values, device="cuda" if self.on_gpu else "cpu")

    def images(self, values):
        """NHWC values as PyTorch's channels-last tensor."""
        return self.tensor(values).permute(0, 3, 1, 2)

    def time(self, title, call):
        """Time `call` until its work is done, and give its result."""
        self.benchmark.group = f"{title}, {self.dtype}, {self.device}"
        waits = {"fusion": lambda: fx.synchronize, "torch": lambda: self.torch().cuda.synchronize}
        wait = waits[self.peer]() if self.on_gpu or (self.peer == "fusion" and self.device != "cpu") else None

        def finished():
            outcome = call()
            wait()
            return outcome

        timed = call if wait is None else finished
        for _ in range(3):
            timed()
        outcome = self.benchmark(timed)
        return outcome.cpu().numpy() if hasattr(outcome, "cpu") else outcome

    def check(self, outcome, expected):
        outcome, expected = np.asarray(outcome, np.float32), np.asarray(expected, np.float32)
        assert np.ptp(expected) > 0
        allowed = 1 if self.dtype == "int8" else TOLERANCES[self.dtype] * np.abs(expected).max()
        assert np.abs(outcome - expected).max() <= allowed


@pytest.fixture
def race(benchmark, device, peer, dtype):
    name = fx.asarray(0).device
    on_gpu = name != "cpu" and next(each.type for each in fx.devices() if each.name == name) == "gpu"
    if on_gpu and peer not in ("fusion", "torch"):
        pytest.skip(f"{peer} is raced on the CPU only")
    if (peer, dtype) == ("torch", "int8") or (dtype == "float16" and peer != "fusion" and not on_gpu):
        pytest.skip(f"{peer} is not raced in {dtype} on this device")
    return Race(benchmark, device, peer, dtype, on_gpu, get_num_threads())


@functools.lru_cache(maxsize=8)
def normal(seed, shape, deviation=1.0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(deviation)


@fx.jit(strict=True)
def conv_relu(x, w, bias, to=None):
    return fx.relu(fx.conv2d(x, w, bias, padding=1), to=to)


@fx.jit(strict=True)
def depthwise_relu6(x, w, bias, to=None):
    return fx.relu6(fx.depthwise_conv2d(x, w, bias, padding=1), to=to)


@fx.jit(strict=True)
def dense_gelu(x, w, bias):
    return fx.gelu(x @ w + bias)


def float_layer(race, title, layer, x, w, bias):
    x, w, bias = (each.astype(race.dtype) for each in (x, w, bias))
    ours = functools.partial(layer, *map(fx.asarray, (x, w, bias)))
    depthwise = layer is depthwise_relu6
    groups, filters = (x.shape[3], w.transpose(2, 0, 1)[..., None].copy()) if depthwise else (1, w)
    if race.peer == "fusion":
        assert len(layer.explain(*ours.args).kernels) == 1
        race.time(title, ours)
        return
    if race.peer == "torch":
        functional, operands = race.torch().nn.functional, (race.images(x), race.images(filters), race.tensor(bias))
        activation = functional.relu6 if depthwise else functional.relu
        outcome = race.time(title, lambda: activation(functional.conv2d(*operands, 1, 1, 1, groups), inplace=True))
        outcome = outcome.transpose(0, 2, 3, 1)
    elif race.peer == "onnxruntime":
        graph = Onnx()
        y = graph("Conv", "x", filters.transpose(0, 3, 1, 2), bias, pads=[1] * 4, group=groups)
        y = graph("Clip", y, np.float32(0), np.float32(6)) if depthwise else graph("Relu", y)
        outcome = race.time(title, graph.session(y, x.dtype, race.threads, x=x.transpose(0, 3, 1, 2)))
        outcome = outcome.transpose(0, 2, 3, 1)
    else:
        outcome = race.time(title, litert_layer(depthwise, x, w, bias, race.threads))()
    race.check(outcome[-1], ours()[-1])


def int8_layer(race, title, layer, x, w, bias):
    depthwise = layer is depthwise_relu6
    of_x, of_result = fx.QParams(1 / 32, 3), fx.QParams(6 / 255, -128)  # whose range is that of the activation
    of_w = fx.choose_qparams(w, symmetric=True, axis=2 if depthwise else 0)
    x, w = fx.quantize(fx.asarray(x), of_x), fx.quantize(fx.asarray(w), of_w)
    bias = np.rint(bias / (of_x.scale * of_w.scale)).astype(np.int32)
    ours = functools.partial(layer, x, w, fx.asarray(bias), of_result)
    if race.peer == "fusion":
        assert len(layer.explain(*ours.args).kernels) == 1
        race.time(title, ours)
        return
    codes, filters, expected = np.asarray(x.codes), np.asarray(w.codes), np.asarray(ours().codes)
    if race.peer == "litert":
        run = litert_layer(depthwise, codes, filters, bias, race.threads, (of_x, of_w, of_result))
        race.check(race.time(title, run)(), expected)
        return
    # ONNX Runtime's fast x86 kernels take uint8 images, and cancel these transposes to work channels last.
    graph = Onnx()
    filters = filters.transpose(2, 0, 1)[:, None] if depthwise else filters.transpose(0, 3, 1, 2)
    images = graph("Transpose", "x", perm=[0, 3, 1, 2]), of_x.scale, np.uint8(of_x.zero_point + 128)
    weights, result = (filters, of_w.scale, of_w.zero_point.astype(np.int8)), (of_result.scale, np.uint8(0))
    y = graph("QLinearConv", *images, *weights, *result, bias, pads=[1] * 4, group=len(filters) if depthwise else 1)
    run = graph.session(graph("Transpose", y, perm=[0, 2, 3, 1]), np.uint8, race.threads, x=codes.view(np.uint8) ^ 128)
    outcome = (race.time(title, run) ^ 128).view(np.int8)
    assert np.median(np.abs(outcome.astype(np.int32) - expected)) <= 1  # without VNNI its products saturate


@pytest.mark.parametrize("peer", [*PEERS, "litert"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("kind", ["conv", "depthwise"])
def test_layer(race, kind):
    batch = 64 if race.on_gpu else 1
    if kind == "conv":
        title, layer, shape, w = "Conv 3x3 + bias + ReLU", conv_relu, (56, 56, 64), normal(1, (64, 3, 3, 64), 1 / 24)
    else:
        title, layer, shape, w = "Depthwise 3x3 + ReLU6", depthwise_relu6, (112, 112, 32), normal(1, (3, 3, 32), 0.5)
    x, bias = normal(0, (batch, *shape)), normal(2, shape[-1:], 0.1)
    (int8_layer if race.dtype == "int8" else float_layer)(race, f"{title} at {x.shape}", layer, x, w, bias)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_matmul(race):
    size = 4096 if race.on_gpu else 1024
    title = f"Matmul + bias + GELU at {size}"
    operands = normal(0, (size, size)), normal(1, (size, size), size**-0.5), normal(2, (size,))
    x, w, bias = (each.astype(race.dtype) for each in operands)
    ours = functools.partial(dense_gelu, *map(fx.asarray, (x, w, bias)))
    if race.peer == "fusion":
        run = ours
    elif race.peer == "torch":
        torch, tensors = race.torch(), [race.tensor(each) for each in (bias, x, w)]
        run = lambda: torch.nn.functional.gelu(torch.addmm(*tensors))  # noqa: E731
    else:
        graph = Onnx()
        run = graph.session(graph("Gelu", graph("Add", graph("MatMul", "x", w), bias)), x.dtype, race.threads, x=x)
    expected = fx.gelu(operands[0][-8:] @ operands[1] + operands[2])
    race.check(race.time(title, run)[-8:], expected)


@functools.cache
def resnet18_layers(dtype):
    layers = resnet18.folded(random_resnet18())
    return {name: tuple(each.astype(dtype) for each in layer) for name, layer in layers.items()}


def folded_torch_resnet18(functional, x, layers):
    def conv(name, x, stride=1):
        return functional.conv2d(x, *layers[name], stride, layers[name][0].shape[-1] // 2)

    x = functional.max_pool2d(conv("conv1", x, 2).relu_(), 3, 2, 1)
    for block in BLOCKS:
        stride = 2 if f"{block}.downsample" in layers else 1
        y = conv(f"{block}.conv2", conv(f"{block}.conv1", x, stride).relu_())
        x = y.add_(conv(f"{block}.downsample", x, 2) if stride == 2 else x).relu_()
    return functional.linear(x.mean((2, 3)), *layers["fc"])


@pytest.mark.parametrize(
    ("dtype", "peer"),
    [*((dtype, peer) for dtype in ("float32", "float16") for peer in PEERS), ("int8", "fusion")],
)
def test_resnet18(race):
    title, dtype = "ResNet-18 at batch 1", "float32" if race.dtype == "int8" else race.dtype
    x, layers = normal(0, (1, 224, 224, 3)).astype(dtype), resnet18_layers(dtype)
    weights = resnet18.on_device(layers)
    weights, ranges = resnet18.quantized(weights, x) if race.dtype == "int8" else (weights, {})
    ours = functools.partial(resnet18.resnet18, fx.asarray(x), weights, ranges)
    if race.peer == "fusion":
        assert np.isfinite(np.asarray(race.time(title, ours))).all()
        return
    if race.peer == "torch":
        tensors = {
            name: (race.images(w) if w.ndim == 4 else race.tensor(w), race.tensor(b)) for name, (w, b) in layers.items()
        }
        run = functools.partial(folded_torch_resnet18, race.torch().nn.functional, race.images(x), tensors)
    else:
        graph = Onnx()
        run = graph.session(onnx_resnet18(graph, layers), x.dtype, race.threads, x=x.transpose(0, 3, 1, 2))
    race.check(race.time(title, run), ours())


@functools.cache
def minilm_state(dtype):
    return {name: values.astype(dtype) for name, values in random_minilm().items()}


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_minilm(race):
    title, state = "MiniLM on 8 sentences of 32 tokens", minilm_state(race.dtype)
    tokens = np.random.default_rng(0).integers(0, 1000, (8, 32), np.int32)
    mask = np.arange(32) < np.arange(25, 33)[:, None]
    ours = functools.partial(
        embed_sentences.embed, fx.asarray(tokens), fx.asarray(mask), embed_sentences.on_device(state)
    )
    if race.peer == "fusion":
        assert np.isfinite(np.asarray(race.time(title, ours))).all()
        return
    if race.peer == "torch":
        tensors = {name: race.tensor(values) for name, values in state.items()}
        run = functools.partial(torch_minilm, race.tensor(tokens), race.tensor(mask), tensors)
    else:
        graph = Onnx()
        run = graph.session(onnx_minilm(graph, state, 32), np.float32, race.threads, tokens=tokens, mask=mask)
    race.check(race.time(title, run), ours())
