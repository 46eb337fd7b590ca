"""The definition of quantized arithmetic in plain NumPy, and data that covers every code."""

import numpy as np
from scipy import special

import fusion as fx


def along(values, params, ndim):
    if params.axis is None:
        return values
    return np.reshape(values, [-1 if axis == params.axis % ndim else 1 for axis in range(ndim)])


def real(q):
    codes, params = np.asarray(q.codes), q.params
    steps = codes.astype(np.int32) - along(params.zero_point, params, codes.ndim)
    return steps.astype(np.float32) * along(params.scale, params, codes.ndim)


def codes_of(x, params):
    limits = np.iinfo(params.dtype)
    with np.errstate(all="ignore"):
        steps = (np.asarray(x, np.float32) / along(params.scale, params, np.ndim(x))).astype(np.float64)
    whole = np.rint(steps) if params.rounding == "half_even" else np.sign(steps) * np.floor(np.abs(steps) + 0.5)
    codes = np.clip(whole + along(params.zero_point, params, np.ndim(x)), limits.min, limits.max)
    return np.where(np.isnan(codes), limits.min, codes).astype(params.dtype)


def expected(function, inputs, params):
    with np.errstate(all="ignore"):
        return codes_of(function(*map(real, inputs)), params)


def every_code(params, shape=(-1,)):
    limits = np.iinfo(params.dtype)
    return fx.QArray(np.arange(limits.min, limits.max + 1, dtype=params.dtype).reshape(shape), params)


def every_pair(first, second, repeats=1):
    """Two arrays of one shape."""
    grids = np.meshgrid(every_code(first).codes, every_code(second).codes, indexing="ij")
    return [fx.QArray(np.tile(grid, (repeats, 1)), params) for grid, params in zip(grids, (first, second), strict=True)]


def fitting(function, inputs, dtype="int8", rounding="half_even"):
    """Parameters for most of the function's values, so that its codes vary and some saturate."""
    with np.errstate(all="ignore"):
        values = function(*map(real, inputs))
    chosen = fx.choose_qparams(np.quantile(values[np.isfinite(values)], [0.03, 0.95]), dtype)
    return fx.QParams(chosen.scale, chosen.zero_point, dtype, rounding=rounding)


def assert_codes(q, wanted, distinct=8, within=0, label=""):
    assert np.unique(wanted).size >= distinct, f"{label}: the expected codes hardly vary"
    codes = np.asarray(q.codes)
    assert (codes.shape, codes.dtype) == (wanted.shape, wanted.dtype), label
    np.testing.assert_allclose(codes.astype(np.int32), wanted.astype(np.int32), 0, within, err_msg=label)


UNARY = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": special.erf,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x > 0, x, x * 0.01),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "sigmoid": special.expit,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "silu": lambda x: x * special.expit(x),
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_swish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "gelu": lambda x: x * special.ndtr(x),
    **{name: getattr(np, name) for name in ("exp", "negative", "log", "abs", "sin", "round", "tanh", "sqrt")},
}
BINARY = {
    "squared_difference": lambda x, y: (x - y) * (x - y),
    "prelu": lambda x, slope: np.where(x > 0, x, slope * x),
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum", "power")},
}
