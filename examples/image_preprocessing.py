"""Prepares a camera frame for a network. The crop, the channel swap and the transpose cost no pass of their own."""

import numpy as np

import fusion as fx
from examples.command_line import main

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


@fx.jit
def preprocess(frame):
    """A uint8 BGR frame (height, width, 3) as a normalised float16 RGB square (3, side, side)."""
    height, width, _ = frame.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    rgb = frame[top : top + side, left : left + side, ::-1]
    normalised = (rgb.astype(np.float32) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1), np.float16)


def make_arguments(rng, size):
    return (rng.integers(0, 256, (size, size * 16 // 9, 3), np.uint8),)


if __name__ == "__main__":
    main(preprocess, make_arguments, size=1080)
