"""Functions of Python's and NumPy's that are loops themselves. A nest compiles these as it does the user's helpers.

They are never called. A `raise` in one hands the whole loop back to Python, which then calls the original.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

SPELLED: dict[Any, Any] = {}  # by the original, or by the name of a method of arrays

MODULES = (__name__, f"{__name__}_arrays", f"{__name__}_draws")  # that have such functions

_CORRECTS_SUMS = sys.version_info >= (3, 12)


def spells(*originals: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        SPELLED.update(dict.fromkeys(originals, function))
        return function

    return register


def refused() -> Any:
    """The recorder gives the loop up."""


def require_small(*extents: Any) -> None:
    """Likewise, if a product of matrices with so many terms would be better off as a kernel."""


def shifted(a: Any, axis: Any) -> None:
    """Likewise, once a large array has been shifted along all its axes: it then has no columns to take in strips."""


@spells(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    lost = 0.0
    for item in iterable:
        total = start + item
        if (
            _CORRECTS_SUMS
            and isinstance(start, float)
            and isinstance(item, float)
            and not isinstance(total, np.generic)
        ):
            lost += start - total + item if abs(start) >= abs(item) else item - total + start
        start = total
    return start + lost if _CORRECTS_SUMS and lost and math.isfinite(lost) else start


@spells(math.prod)
def _product(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _extreme(choose: Any, iterable: Any, /) -> Any:
    best = None
    for item in iterable:
        best = item if best is None else choose(best, item)
    if best is None:
        raise ValueError
    return best


SPELLED |= {choose: functools.partial(_extreme, choose) for choose in (min, max)}


@spells(any)
def _any(iterable: Any, /) -> Any:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@spells(all)
def _all(iterable: Any, /) -> Any:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@spells(math.gcd)
def _gcd(first: Any, second: Any, /) -> Any:
    first, second = abs(first.__index__()), abs(second.__index__())
    while second:
        first, second = second, first % second
    return first


@spells(math.isqrt)
def _isqrt(number: Any, /) -> Any:
    if not 0 <= (number := number.__index__()) < 2**52:
        raise ValueError
    return int(math.sqrt(number))


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    if not isinstance(base + exponent + modulus, int) or exponent < 0 or modulus < 1:
        raise ValueError
    power, base = 1 % modulus, base % modulus
    while exponent:
        power = power * base % modulus if exponent & 1 else power
        base, exponent = base * base % modulus, exponent >> 1
    return power


@spells(np.round, np.around, "round")
def _round(a: Any, decimals: Any = 0) -> Any:
    if (not isinstance(a + a, np.floating) and a.dtype.kind != "f") or not 0 <= decimals <= 22:
        raise ValueError
    return np.rint(a * 10.0**decimals) / 10.0**decimals


@spells(np.mean, "mean")
def _mean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    total = a.sum(axis, None if a.dtype.kind in "fc" else float, keepdims=keepdims)
    return total / (a.size if axis is None else a.shape[axis])


@spells(np.var, "var")
def _var(a: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    count = a.size if axis is None else a.shape[axis]
    deviations = a - a.mean(axis, keepdims=True)
    return np.square(np.abs(deviations) if a.dtype.kind == "c" else deviations).sum(axis) / max(count - ddof, 0)


@spells(np.std, "std")
def _std(a: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    return np.sqrt(a.var(axis, ddof=ddof))


@spells(np.ptp)
def _ptp(a: Any, axis: Any = None) -> Any:
    return a.max(axis) - a.min(axis)


@spells(np.trace, "trace")
def _trace(a: Any) -> Any:
    total = a[:0, :0].sum()
    for n in range(min(*a.shape)):
        total += a[n, n]
    return total


@spells(np.cross)
def _cross(a: Any, b: Any) -> Any:
    (x, y, z), (u, v, w) = np.asarray(a), np.asarray(b)
    x.item(), u.item()  # so they are vectors
    return np.array([y * w - z * v, z * u - x * w, x * v - y * u])


def _along(a: Any, axis: Any) -> Any:
    """With that axis first."""
    return a if axis == 0 or (a.ndim == 1 and axis in (-1, None)) else a.swapaxes(0, axis)


def _best(extreme: Any, a: Any, axis: Any = None) -> Any:
    """The first extreme, or the first NaN."""
    a = np.asarray(a)
    if axis is None and a.ndim > 1:
        return _best(extreme, a.flatten())
    a = a if axis is None else np.swapaxes(a, axis, -1)
    if not (count := a.shape[-1]):
        raise ValueError
    best = extreme(a, -1, keepdims=True)
    places = np.where((a == best) | (a != a), np.arange(count), count).min(-1)
    return places if a.ndim < 3 or axis in (-1, -2, a.ndim - 1, a.ndim - 2) else refused()


SPELLED |= dict.fromkeys((np.argmax, "argmax"), functools.partial(_best, np.max))
SPELLED |= dict.fromkeys((np.argmin, "argmin"), functools.partial(_best, np.min))


@spells(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    return _along(_along(m, axis)[::-1], axis)


@spells(np.diff)
def _diff(a: Any, *, axis: Any = -1) -> Any:
    a = _along(a, axis)
    return _along(a[1:] != a[:-1] if a.dtype.kind == "b" else a[1:] - a[:-1], axis)


@spells(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if isinstance(axis, tuple):
        rolled = np.roll(a, shift[0] if isinstance(shift, tuple) else shift, axis[0])
        if isinstance(shift, tuple) and len(shift) != len(axis):
            raise ValueError
        return np.roll(rolled, shift[1:] if isinstance(shift, tuple) else shift, axis[1:]) if axis[1:] else rolled
    rolled = np.empty_like(a)
    source, target = _along(a, axis), _along(rolled, axis)
    shifted(a, axis or 0)
    shift %= max(len(source), 1)
    target[shift:], target[:shift] = source[: len(source) - shift], source[len(source) - shift :]
    return rolled


@spells(np.cumsum, "cumsum")
def _cumsum(a: Any, axis: Any = None) -> Any:
    sums = a.astype(np.zeros(1, a.dtype).sum().dtype)
    along = _along(sums, axis)
    for n in range(1, len(along)):
        along[n] += along[n - 1]
    return sums


def _precedes(first: Any, second: Any) -> Any:
    """NaN comes last."""
    return first < second or (second != second and first == first)


@spells(np.searchsorted, "searchsorted")
def _searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    if side not in ("left", "right"):
        raise ValueError
    low, high, wanted = 0, len(a), np.array([v])[0]
    while low < high:
        middle = (low + high) >> 1
        if _precedes(a[middle], wanted) if side == "left" else not _precedes(wanted, a[middle]):
            low = middle + 1
        else:
            high = middle
    return np.intp(low)


@spells(np.sort)
def _sort(a: Any) -> Any:
    """By insertion, which NumPy beats on longer vectors."""
    if len(ordered := a.copy()) > 64:
        raise ValueError
    for n in range(1, len(ordered)):
        held, place = ordered[n], n
        while place > 0 and _precedes(held, ordered[place - 1]):
            ordered[place] = ordered[place - 1]
            place -= 1
        ordered[place] = held
    return ordered


@spells(np.median)
def _median(a: Any) -> Any:
    ordered = np.sort(a.flatten())
    if not len(ordered):
        raise ValueError
    has_nan = ordered[-1] != ordered[-1]
    return ordered[-1:].mean() if has_nan else ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean()


def taken(a: Any, index: Any) -> Any:
    """`a[index]`, for a vector of integers or of bools."""
    (count,) = index.shape
    if index.dtype.kind != "b":
        part = np.empty((count, *a.shape[1:]), a.dtype)
        for n in range(count):
            part[n] = a[index[n]]
        return part
    if count != len(a):
        raise IndexError
    part, found = np.empty((np.count_nonzero(index), *a.shape[1:]), a.dtype), 0
    for n in range(count):
        if index[n]:
            part[found] = a[n]
            found += 1
    return part


def within(index: Any, extent: Any) -> Any:
    if index.dtype.kind == "u" and (index >= extent).any():
        raise IndexError
    if index.dtype.kind == "i" and ((index >= extent) | (index < -extent)).any():
        raise IndexError
    return index


@spells(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    (count,) = a.shape
    return np.arange(count)[a != 0]


@spells(np.nonzero, "nonzero")
def _nonzero(a: Any) -> Any:
    return (_flatnonzero(a),)


def at(ufunc: Any, a: Any, indices: Any, b: Any) -> None:
    """`ufunc.at`, for a vector of integers. It takes a number of Python's as an array, and wraps what does not fit."""
    (count,), indices = indices.shape, within(indices.copy(), len(a))
    terms = np.empty((count, *a.shape[1:]), (b if isinstance(b, np.ndarray) else np.array([b])).dtype)
    kind = ufunc(a[:0], terms[:0]).dtype.kind
    if indices.dtype.kind not in "iu" or not (kind == a.dtype.kind or (kind == "i" and a.dtype.kind == "u")):
        raise IndexError
    terms[:] = b
    for n in range(count):
        value = ufunc(a[indices[n]], terms[n])
        a[indices[n]] = value if a.ndim > 1 else a.dtype.type(value)


def put(a: Any, index: Any, value: Any) -> None:
    """`a[index] = value`, for a vector of integers or of bools."""
    if index.dtype.kind == "b":
        if len(index) != len(a):
            raise IndexError
        index = _flatnonzero(index)
    index, parts = index.copy(), np.empty((len(index), *a.shape[1:]), a.dtype)
    parts[:] = value
    for position in index:
        a[position]  # NumPy checks all before it writes
    for n in range(len(index)):
        a[index[n]] = parts[n]
