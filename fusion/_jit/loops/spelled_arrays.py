"""NumPy's functions that join, arrange and multiply small arrays, in the manner of `spelled.py`."""

from typing import Any

import numpy as np

from fusion._jit.loops.spelled import refused, require_small, spells, within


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
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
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


@spells(np.diag)
def _diag(v: Any) -> Any:
    v = np.asarray(v)
    if v.ndim != 1:
        return v.diagonal()
    made = np.zeros((len(v), len(v)), v.dtype)
    for n in range(len(v)):
        made[n, n] = v[n]
    return made


@spells(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    rows, columns = shape
    if not (0 <= (place := indices.__index__()) < rows * columns and columns > 0):
        raise ValueError
    return np.intp(place // columns), np.intp(place % columns)


def _widened(a: Any) -> Any:
    """A copy, in the type in which LAPACK works on it."""
    return a.astype(complex if a.dtype.kind == "c" else float)


def _rounded(x: Any, *operands: Any) -> Any:
    """To the type that LAPACK's answer is given in."""
    if all([each.dtype == np.float32 or each.dtype == np.complex64 for each in operands]):  # noqa: C419
        return x.astype(np.complex64 if x.dtype.kind == "c" else np.float32)
    return x


def _eliminate(a: Any, b: Any) -> Any:
    """Makes `a` triangular, and gives its determinant. One that is nearly singular is left to LAPACK."""
    (count, columns), determinant = a.shape, a.dtype.type(1)
    require_small(count, count, count + b.shape[1])
    if not count == columns == len(b) or not count:
        raise ValueError
    least = np.abs(a).max() * 1e-8
    for k in range(count):
        pivot = k
        for row in range(k + 1, count):
            pivot = row if abs(a[row, k]) > abs(a[pivot, k]) else pivot
        if not abs(a[pivot, k]) > least:
            raise ValueError
        for n in range(k, count):
            a[k, n], a[pivot, n] = a[pivot, n], a[k, n]
        for n in range(b.shape[1]):
            b[k, n], b[pivot, n] = b[pivot, n], b[k, n]
        determinant *= a[k, k] if pivot == k else -a[k, k]
        for row in range(k + 1, count):
            factor = a[row, k] / a[k, k]
            for n in range(k + 1, count):
                a[row, n] -= factor * a[k, n]
            for n in range(b.shape[1]):
                b[row, n] -= factor * b[k, n]
    return determinant


@spells(np.linalg.det)
def _det(a: Any) -> Any:
    a = np.asarray(a)
    wide = _widened(a)
    return _rounded(_eliminate(wide, wide[:, :0]), a)


@spells(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    upper, solution = _widened(a), b.astype(complex) if a.dtype.kind == "c" else _widened(b)
    x = solution[:, None] if b.ndim == 1 else solution
    _, columns = x.shape
    _eliminate(upper, x)
    for k in range(len(x) - 1, -1, -1):
        for n in range(columns):
            x[k, n] /= upper[k, k]
        for row in range(k):
            for n in range(columns):
                x[row, n] -= upper[row, k] * x[k, n]
    return _rounded(solution, a, b)


@spells(np.linalg.inv)
def _inv(a: Any) -> Any:
    a = np.asarray(a)
    return _solve(a, np.eye(len(a)).astype(a.dtype))


@spells(np.ix_)
def _ix(*args: Any) -> Any:
    vectors = [np.asarray(each) for each in args]
    if any([each.ndim != 1 or each.dtype.kind == "b" for each in vectors]):  # noqa: C419
        return refused()
    return tuple([x[(None,) * n + (slice(None),) + (None,) * (len(args) - 1 - n)] for n, x in enumerate(vectors)])


def _positions(a: Any, indices: Any) -> Any:
    """The shape that they are broadcast to, and each of them flattened."""
    if all([isinstance(each, np.ndarray) and each.ndim == 1 for each in indices]):  # noqa: C419
        if any([len(each) != len(indices[0]) for each in indices]):  # noqa: C419
            raise IndexError
        return indices[0].shape, [within(each.copy(), a.shape[n]) for n, each in enumerate(indices)]
    zeros = np.intp(0)
    for each in indices:
        zeros = zeros + np.intp(0) * each
    return zeros.shape, [within((zeros + each).flatten(), a.shape[n]) for n, each in enumerate(indices)]


def taken_at(a: Any, *indices: Any) -> Any:
    """`a[indices]`, for integers and arrays of them."""
    (shape, positions), rest = _positions(a, indices), a.shape[len(indices) :]
    made = np.empty((*shape, *rest), a.dtype)
    flat = made.reshape((len(positions[0]), *rest))
    for n in range(len(flat)):
        flat[n] = a[tuple([each[n] for each in positions])]
    return made


def put_at(value: Any, a: Any, *indices: Any) -> None:
    (shape, positions), rest = _positions(a, indices), a.shape[len(indices) :]
    parts = np.empty((*shape, *rest), a.dtype)
    parts[...] = value
    flat = parts.reshape((len(positions[0]), *rest))
    for n in range(len(flat)):
        a[tuple([each[n] for each in positions])] = flat[n]
