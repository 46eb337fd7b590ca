"""A second set of workloads, with other formulas, odd lengths and ragged rows, to show that gains are general.

`WORKLOADS` has the form that it has in `workloads`.
"""

import numpy as np
from scipy import special

F32 = np.float32


def swiglu(gate, value):
    return gate / (1 + np.exp(-gate)) * value


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


def huber(prediction, target):
    error = np.abs(prediction - target)
    return np.where(error < 1.0, 0.5 * error * error, error - 0.5)


def polar(x, y):
    return np.hypot(x, y), np.arctan2(y, x)


def normal_score(x, mean, deviation):
    return 0.5 * special.erfc((mean - x) / (deviation * 1.4142135623730951))


def hash_mix(keys):
    keys = (keys ^ (keys >> 15)) * 739982445
    return (keys ^ (keys >> 12)) & 0xFFFFF


def luminance(image):
    pixels = np.astype(image, np.float32)
    return 0.299 * pixels[:, :, 0] + 0.587 * pixels[:, :, 1] + 0.114 * pixels[:, :, 2]


def decibels(samples):
    return 20 * np.log10(np.abs(np.astype(samples, np.float32)) / 32768 + 1e-6)


def rms_norm(x, gain):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def log_sum_exp(x):
    top = np.max(x, axis=-1, keepdims=True)
    return np.log(np.sum(np.exp(x - top), axis=-1, keepdims=True)) + top


def column_peak(x):
    return np.max(np.abs(x), axis=0)


def sobel(u):
    across = u[:-2, 2:] + 2 * u[1:-1, 2:] + u[2:, 2:] - u[:-2, :-2] - 2 * u[1:-1, :-2] - u[2:, :-2]
    down = u[2:, :-2] + 2 * u[2:, 1:-1] + u[2:, 2:] - u[:-2, :-2] - 2 * u[:-2, 1:-1] - u[:-2, 2:]
    return np.sqrt(across * across + down * down)


def class_probabilities(logits):
    weights = np.exp(logits - np.max(logits, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def periodic_step(u):
    return u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)


def _odd(n):
    return n - n // 13 | 1


def _vector(rng, n):
    return rng.standard_normal(_odd(n), dtype=F32)


def _width(n):
    return min(769, n // 40 | 1)


def _matrix(rng, n):
    return rng.standard_normal((_odd(n // _width(n)), _width(n)), dtype=F32)


WORKLOADS = {
    "swiglu": (swiglu, lambda r, n: (_vector(r, n), _vector(r, n))),
    "mish": (mish, lambda r, n: (_vector(r, n),)),
    "huber": (huber, lambda r, n: (_vector(r, n), _vector(r, n))),
    "polar": (polar, lambda r, n: (_vector(r, n), _vector(r, n))),
    "normal_score": (
        normal_score,
        lambda r, n: (_matrix(r, n).astype(np.float64), r.normal(size=_width(n)), r.uniform(1, 2, _width(n))),
    ),
    "hash_mix": (hash_mix, lambda r, n: (r.integers(0, 2**31, _odd(n), np.int32),)),
    "luminance": (luminance, lambda r, n: (r.integers(0, 256, (_odd(n // _width(n)), _width(n), 3), np.uint8),)),
    "decibels": (decibels, lambda r, n: (r.integers(-30000, 30000, _odd(n), np.int16),)),
    "rms_norm": (rms_norm, lambda r, n: (_matrix(r, n), r.standard_normal(_width(n), dtype=F32))),
    "log_sum_exp": (log_sum_exp, lambda r, n: (_matrix(r, n),)),
    "column_peak": (column_peak, lambda r, n: (_matrix(r, n),)),
    "sobel": (sobel, lambda r, n: (_matrix(r, n),)),
    "class_probabilities": (class_probabilities, lambda r, n: (r.standard_normal((_odd(n // 21), 21), dtype=F32),)),
    "periodic_step": (periodic_step, lambda r, n: (_matrix(r, n),)),
}
