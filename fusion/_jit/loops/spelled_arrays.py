"""NumPy's functions that join, arrange and multiply small arrays, in the manner of `spelled.py`."""

from typing import Any

import numpy as np

from fusion._jit.loops.spelled import spells


@spells(np.flipud)
def _flipud(m: Any) -> Any:
    return m[::-1]


@spells(np.fliplr)
def _fliplr(m: Any) -> Any:
    return m[:, ::-1]


@spells(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    if not -a.ndim - 1 <= axis <= a.ndim:
        raise ValueError
    return a[(slice(None),) * (axis % (a.ndim + 1)) + (None,)]


def _vector(value: Any) -> Any:
    """`np.atleast_1d`."""
    return np.asarray(value if isinstance(value, (np.ndarray, list, tuple)) else [value])


@spells(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.concatenate((_vector(arr).flatten(), _vector(values).flatten()))
    return np.concatenate((arr, values), axis)


@spells(np.hstack)
def _hstack(tup: Any) -> Any:
    parts = [_vector(each) for each in tup]
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@spells(np.vstack)
def _vstack(tup: Any) -> Any:
    return np.concatenate([x[None] if x.ndim == 1 else x for x in [_vector(each) for each in tup]])


@spells(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return np.concatenate([x[:, None] if x.ndim == 1 else x for x in [_vector(each) for each in tup]], 1)


@spells(np.stack)
def _stack(arrays: Any, axis: Any = 0) -> Any:
    return np.concatenate([np.expand_dims(np.asarray(each), axis) for each in arrays], axis)


@spells(np.triu)
def _triu(m: Any, k: Any = 0) -> Any:
    return np.where(np.arange(m.shape[-2])[:, None] + k <= np.arange(m.shape[-1]), m, m.dtype.type(0))


@spells(np.tril)
def _tril(m: Any, k: Any = 0) -> Any:
    return np.where(np.arange(m.shape[-2])[:, None] + k >= np.arange(m.shape[-1]), m, m.dtype.type(0))


@spells(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50) -> Any:
    if not isinstance(start + stop + 0.0, float) or num < 2 or not (step := (float(stop) - float(start)) / (num - 1)):
        raise ValueError
    points = np.arange(num) * step + float(start)
    points[-1] = stop
    return points


@spells(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return (np.abs(a - b * 1.0) <= atol + rtol * np.abs(b * 1.0)) & np.isfinite(b) | (a == b)


@spells(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    close = np.isclose(a, b, rtol, atol)
    return bool(close.all() if isinstance(close, np.ndarray) else close)


@spells(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    a1, a2 = np.asarray(a1), np.asarray(a2)
    return a1.ndim == a2.ndim and all([a1.shape[n] == a2.shape[n] for n in range(a1.ndim)]) and bool((a1 == a2).all())  # noqa: C419


@spells(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return np.dot(a, np.asarray(b).T)


@spells(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return a.conj() @ b if a.ndim == b.ndim == 1 else a.conj().flatten() @ b.flatten()


@spells(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:  # noqa: A002
    x = np.asarray(x)
    x = np.abs(x) if x.dtype.kind == "c" else x if x.dtype.kind == "f" else x.astype(float)
    is_of_vectors = isinstance(axis, int) or (axis is None and x.ndim == 1)
    if ord is None or (ord == 2 and is_of_vectors) or (ord == "fro" and axis is None and x.ndim == 2):
        return np.sqrt(np.square(x).sum(axis, keepdims=keepdims))
    if ord == 1 and is_of_vectors:
        return np.abs(x).sum(axis, keepdims=keepdims)
    if ord == np.inf and is_of_vectors and x.size:
        return np.abs(x).max(axis, keepdims=keepdims)
    raise ValueError
