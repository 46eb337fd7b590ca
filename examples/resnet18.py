"""Classify a photograph with ResNet-18, in float32 and in int8.

    python -m examples.resnet18 [PHOTO] [--device gpu]

Needs huggingface_hub, safetensors, pillow and scikit-image. The weights (47 MB) are downloaded on the first run.
"""

import argparse
import json
import timeit
from pathlib import Path

import numpy as np

import fusion as fx

MODEL = "timm/resnet18.a1_in1k"
NAMES_FROM = "microsoft/resnet-50"  # whose configuration lists the ImageNet classes
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def activations(images, weights, ranges):
    """The output of each layer. Those that have `QParams` in `ranges` are quantized."""
    outputs = {}

    def keep(name, x):
        outputs[name] = fx.quantize(x, ranges[name]) if name in ranges else x
        return outputs[name]

    def conv(name, x, stride=1):
        w, bias = weights[name]
        return fx.conv2d(x, w, bias, stride=stride, padding=w.shape[1] // 2)

    x = keep("images", images)
    x = keep("conv1", fx.relu(conv("conv1", x, stride=2)))
    x = fx.max_pool2d(x, 3, stride=2, padding=1, to=ranges.get("conv1"))
    for block in [f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)]:
        stride = 2 if f"{block}.downsample" in weights else 1
        y = keep(f"{block}.conv1", fx.relu(conv(f"{block}.conv1", x, stride)))
        if stride == 2:
            x = keep(f"{block}.downsample", conv(f"{block}.downsample", x, stride))
        x = keep(block, fx.relu(conv(f"{block}.conv2", y) + x))
    w, bias = weights["fc"]
    return keep("features", x.mean((1, 2))) @ w.T + bias, outputs


@fx.jit(strict=True)
def resnet18(images, weights, ranges):
    """The logits of normalised images (n, 224, 224, 3). `ranges` is empty for a float network."""
    return activations(images, weights, ranges)[0]


def folded(state):
    """(weights, bias) for each layer of a timm checkpoint: channels last, with the batch norm folded in."""
    layers = {"fc": (state["fc.weight"], state["fc.bias"])}
    for name in [key.removesuffix(".weight") for key, value in state.items() if value.ndim == 4]:
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        w = state[f"{name}.weight"].transpose(0, 2, 3, 1) * gain[:, None, None, None]
        bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        layers[name.removesuffix(".0")] = (np.ascontiguousarray(w), bias)
    return layers


def on_device(layers, device=None):
    """Weights that are held in an `Array` stay on the device, and are packed for its kernels only once."""
    return {name: tuple(fx.asarray(each, device=device) for each in layer) for name, layer in layers.items()}


def quantized(weights, samples):
    """int8 weights with a scale for each channel, and the uint8 range of each layer's output on sample images."""
    _, outputs = fx.jit(activations, strict=True)(samples, weights, {})
    ranges = {name: fx.choose_qparams(np.asarray(output), "uint8") for name, output in outputs.items()}
    narrow = {}
    for name, (w, bias) in weights.items():
        params = fx.choose_qparams(np.asarray(w), "int8", symmetric=True, axis=0)
        narrow[name] = (fx.quantize(w, params), bias)
    return narrow, ranges


def prepared(photos):
    """A batch of the central 224 x 224 pixels of uint8 RGB photographs, resized and normalised as in training."""
    from PIL import Image

    crops = []
    for photo in photos:
        height, width = photo.shape[:2]
        side = 0.95 * min(height, width)
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        crops.append(np.asarray(Image.fromarray(photo).resize((224, 224), Image.Resampling.BICUBIC, box)))
    return (np.stack(crops) / np.float32(255) - MEAN) / DEVIATION


def calibration_photos():
    from skimage import data

    return [data.astronaut(), data.coffee(), data.rocket(), data.immunohistochemistry()]


def download():
    """The checkpoint."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def class_names():
    from huggingface_hub import hf_hub_download

    labels = json.loads(Path(hf_hub_download(NAMES_FROM, "config.json")).read_text())["id2label"]
    return [labels[str(number)].split(",")[0] for number in range(len(labels))]


def report(title, images, weights, ranges, names):
    logits = np.asarray(resnet18(images, weights, ranges))[0]
    seconds = min(timeit.repeat(lambda: np.asarray(resnet18(images, weights, ranges)), number=1, repeat=10))
    kernels = len(resnet18.explain(images, weights, ranges).kernels)
    print(f"{title}: {seconds * 1e3:.1f} ms, {kernels} kernels")
    chances = fx.softmax(logits)
    for number in np.argsort(-logits)[:5]:
        print(f"  {chances[number]:6.1%}  {names[number]}")
    return logits


def main():
    from PIL import Image
    from skimage import data

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="an image file (default: scikit-image's cat)")
    parser.add_argument("--device", default="auto", help="cpu, gpu, opencl or opencl:N")
    options = parser.parse_args()
    try:
        fx.set_device(options.device)
        photo = np.asarray(Image.open(options.photo).convert("RGB")) if options.photo else data.chelsea()
    except (fx.FusionError, OSError, ValueError) as error:
        parser.error(str(error))

    weights, names = on_device(folded(download())), class_names()
    images = fx.asarray(prepared([photo]))
    exact = report("float32", images, weights, {}, names)
    narrow = report("int8", images, *quantized(weights, prepared(calibration_photos())), names)
    print(f"int8 logits: correlation {np.corrcoef(exact, narrow)[0, 1]:.4f} with float32,", end=" ")
    print(f"largest difference {np.abs(exact - narrow).max():.2f} in a range of {np.ptp(exact):.1f}")


if __name__ == "__main__":
    main()
