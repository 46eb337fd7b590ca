"""Programs that between them reach every kind of kernel, with no float64 in them, each beside NumPy's answer."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fusion as fx


def transcendental(x):
    return np.tanh(x) * 0.3, np.exp(x), np.log1p(abs(x)), np.sin(x * 1e4), np.arctan2(x, 0.7), abs(x) ** 1.7


def integers(n):
    return n // 7, n % -3, n << 3, np.where(n > 0, n, -n).astype(np.uint8), n.astype(np.int64) * n


def halves(h):
    return h * h + 1, np.sqrt(abs(h)).astype(np.float32), (h.astype(np.float32) / 3).astype(np.float16)


def layouts(x, y):
    return x.T + y.T[::-1], x[:, ::2] * y[0, ::2], np.concatenate([x[1:], -y])


def reductions(x):
    return x.sum(0), x.max(), x.argmin(1), x.mean(1), x.var(1)


def softmax(x):
    shifted = np.exp(x - x.max(1, keepdims=True))
    return shifted / shifted.sum(1, keepdims=True)


def stencil(x):
    x[1:-1, 1:-1] += 0.25 * (x[2:, 1:-1] + x[:-2, 1:-1])
    return x


def deposits(x, cells):
    totals = np.zeros(5, np.float32)
    np.add.at(totals, cells, np.floor(x * 9))
    x[0, cells] = x
    return totals, x, np.bincount(cells.ravel(), minlength=5)


def complexes(x, y):
    z = x + 1j * y
    return np.exp(z.T * 1j) / (z.T + 9), z[:, ::-1] * z[0], z.max(1), z.argmin(), z[:, :5].prod(1), z.view(np.uint8)[1:]


def convolved(images, weights):
    windows = sliding_window_view(np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    return np.maximum(np.einsum("nhwcij,oijc->nhwo", windows, weights), 0)


def programs(rows, columns):
    """By name, each as a function, its arguments, and the reference if that is another function."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    x, y, codes = normal(rows, columns), normal(rows, columns), rng.integers(0, 256, (rows, columns), np.uint8)
    params, scale = fx.QParams(0.05, 3), np.float32(0.05)
    return {
        **{each.__name__: (each, (x,), None) for each in (transcendental, reductions, softmax, stencil)},
        "integers": (integers, ((x * 1000).astype(np.int32),), None),
        "halves": (halves, (x.astype(np.float16),), None),
        "layouts": (layouts, (x, y), None),
        "complexes": (complexes, (x, y), None),
        "gather": (lambda x, positions: x[positions] * 2, (x, rng.integers(-rows, rows, 13)), None),
        "deposits": (deposits, (x, codes % 7 // 2), None),
        "table": (lambda codes: (np.tanh(codes * np.float32(0.01)) * 99).astype(np.uint8), (codes,), None),
        "quantize": (
            lambda x: fx.dequantize(fx.quantize(x, params)),
            (x,),
            lambda x: (np.clip(np.rint(x / scale) + 3, -128, 127) - 3) * scale,
        ),
        "matmul": (lambda x, w: np.maximum(x @ w + 1, 0), (x, normal(columns, 11)), None),
        "convolution": (
            lambda x, w: fx.relu(fx.conv2d(x, w, padding=1)),
            (normal(1, 5, 6, 3), normal(7, 3, 3, 3)),
            convolved,
        ),
        "pooling": (
            lambda x: fx.max_pool2d(x, 2),
            (normal(1, 4, 6, 5),),
            lambda x: x.reshape(1, 2, 2, 3, 2, 5).max((2, 4)),
        ),
    }


def check(function, args, reference):
    """Runs one on the default device."""
    results = fx.jit(function, strict=True)(*[arg.copy() for arg in args])
    expected = (reference or function)(*[arg.copy() for arg in args])
    pairs = zip(results, expected, strict=True) if type(expected) is tuple else [(results, expected)]
    for result, wanted in pairs:
        tolerance = 1e-4 if wanted.dtype in (np.float32, np.complex64) else 0
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, strict=True)


def check_all(rows, columns):
    """Runs them all, and counts them."""
    cases = programs(rows, columns)
    for case in cases.values():
        check(*case)
    return len(cases)
