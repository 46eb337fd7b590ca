"""Convolution, pooling and resizing, one output pixel at a time in float64; and helpers for their tests."""

import math
from fractions import Fraction

import numpy as np

import fusion as fx
from fusion._array.recording import whole_value
from fusion.core.host import strided


def interpreted(array):
    """The value of pending work by NumPy, so that many cases can be tried without compiling any."""
    return strided(whole_value(array._storage.node), array._layout)


def affordable(count):
    """The cases to try on the default device: fewer on a CPU's OpenCL runtime, which takes 2 s to compile each."""
    name = fx.asarray(0).device
    slow = name != "cpu" and any(each.name == name and each.type == "cpu" for each in fx.devices())
    return range(math.ceil(count / 2) if slow else count)


def assert_close(actual, expected, dtype, bound):
    """Within the rounding of `dtype`, and that of a float sum of terms whose magnitudes add up to `bound`."""
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (np.shape(expected), np.dtype(dtype))
    summing, result = np.finfo(np.promote_types(dtype, np.float32)), np.finfo(dtype)
    allowed = 8 * summing.eps * bound + float(result.eps) * np.abs(expected) + float(result.smallest_subnormal)
    assert (np.abs(actual - expected) <= allowed).all()


def random_qarray(rng, shape, dtype, axis=None, symmetric=False):
    """Codes over the whole range. Scales are powers of two, so that float32 holds the real values exactly."""
    limits, count = np.iinfo(dtype), None if axis is None else shape[axis]
    zero = 0 if symmetric else rng.integers(limits.min, limits.max + 1, count)
    params = fx.QParams(2.0 ** rng.integers(-7, -3, count), zero, dtype, axis)
    return fx.QArray(rng.integers(limits.min, limits.max + 1, shape, dtype), params)


def real(q):
    shape = [-1 if q.params.axis is not None and axis == q.params.axis % q.ndim else 1 for axis in range(q.ndim)]
    steps = np.asarray(q.codes).astype(np.float64) - np.reshape(q.params.zero_point, shape)
    return steps * np.reshape(q.params.scale, shape)


def patches(x, size, stride, padding, dilation=(1, 1), fill=0.0):
    """(n, oh, ow, kh, kw, c), with `fill` in the padding."""
    padded = np.pad(np.asarray(x, np.float64), ((0, 0), *padding, (0, 0)), constant_values=fill)
    height, width = ((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))
    rows = [
        [
            padded[:, i : i + height : dilation[0], j : j + width : dilation[1]]
            for j in range(0, padded.shape[2] - width + 1, stride[1])
        ]
        for i in range(0, padded.shape[1] - height + 1, stride[0])
    ]
    return np.array(rows).transpose(2, 0, 1, 3, 4, 5)


def conv2d(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    images = np.split(patches(x, w.shape[1:3], stride, padding, dilation), groups, -1)
    filters = np.split(np.asarray(w, np.float64), groups)
    return np.concatenate([np.einsum("nyxijc,oijc->nyxo", *each) for each in zip(images, filters, strict=True)], -1)


def depthwise_conv2d(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    images = patches(x, w.shape[:2], stride, padding, dilation)
    return (images.repeat(w.shape[2] // x.shape[3], -1) * w).sum((3, 4))


def resize_image(x, size, method, align_corners):
    x = np.asarray(x, np.float64)
    for axis, count in zip((1, 2), size, strict=True):
        extent, lines = x.shape[axis], []
        for i in range(count):
            half = Fraction(1, 2)
            at = Fraction(i * (extent - 1), max(count - 1, 1)) if align_corners else (i + half) * extent / count - half
            at = min(max(at, 0), extent - 1)
            low, high, part = x.take(math.floor(at), axis), x.take(math.ceil(at), axis), float(at % 1)
            lines.append(low + (high - low) * part if method == "bilinear" else high if part >= 0.5 else low)
        x = np.stack(lines, axis)
    return x
