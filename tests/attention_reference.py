"""Attention by its formula in float64, and data for it."""

import numpy as np

import fusion as fx

TOLERANCES = {"float16": 3e-3, "float32": 4e-6, "float64": 1e-14}


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def heads(rows=37, keys=45, depth=16, width=16, batch=(2, 3), dtype="float32"):
    return normal((*batch, rows, depth), (*batch, keys, depth), (*batch, keys, width), dtype=dtype)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def reference(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (np.asarray(each, np.float64) for each in (q, k, v))
    if min(q.ndim, k.ndim) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (np.repeat(each, q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    with np.errstate(all="ignore"):
        scores = np.einsum("...id,...jd->...ij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if causal:
            rows, keys = scores.shape[-2:]
            scores = np.where(np.tri(rows, keys, keys - rows, bool), scores, -np.inf)
        return np.einsum("...ij,...jd->...id", softmax(scores), v)


def assert_close(got, wanted, dtype):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=TOLERANCES[str(dtype)], atol=TOLERANCES[str(dtype)])


def kinds(function, *args, **kwargs):
    return [kernel.kind for kernel in fx.jit(function).explain(*args, **kwargs).kernels]
