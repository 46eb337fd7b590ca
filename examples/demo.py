"""A tone curve, a vignette and an activation on a photograph, as one kernel."""

import argparse
import timeit

import numpy as np
from PIL import Image, ImageOps

import fusion as fx


def develop(image, balance, falloff):
    """Plain NumPy: uint8 pixels in, uint8 pixels out."""
    light = (image.astype(np.float32) / 255) ** 2.2 * balance * falloff
    contrast = 1.7 * np.tanh(0.9 * (light - 0.02))
    lifted = np.where(contrast > 0, contrast, 0.1 * contrast)
    return np.round(255 * np.sqrt(np.clip(lifted, 0, 1))).astype(np.uint8)


def vignette(height, width):
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    return (1 - 0.35 * (x * x + y * y)).astype(np.float32)[..., None]


def photograph(path):
    if path is None:
        from skimage import data

        return data.astronaut()  # Eileen Collins, by NASA: public domain
    with Image.open(path) as picture:
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))


def milliseconds(function, args):
    return min(timeit.repeat(lambda: function(*args), number=3, repeat=7)) / 3 * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a photograph (default: one that ships with scikit-image)")
    parser.add_argument("--device", default="cpu", help="cpu, gpu, opencl or opencl:N")
    parser.add_argument("--output", default="demo.png")
    options = parser.parse_args()
    try:
        image = photograph(options.image)
        args = image, np.array([1.1, 1.0, 0.85], np.float32), vignette(*image.shape[:2])
        fused = fx.jit(develop, device=options.device, strict=True)
        result = fused(*args)
        Image.fromarray(result).save(options.output)
    except (OSError, ValueError, fx.FusionError) as error:
        parser.exit(1, f"error: {error}\n")

    print(fused.explain(*args))
    difference = np.abs(result.astype(np.int16) - develop(*args))
    print(f"agreement with NumPy: {np.mean(difference == 0):.4%} equal, largest difference {difference.max()}")
    theirs, ours = milliseconds(develop, args), milliseconds(fused, args)
    print(f"NumPy {theirs:.2f} ms, fusion {ours:.2f} ms: a speed-up of {theirs / ours:.1f}")
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
