"""NumPy's convolution and correlation of two vectors."""

import functools
import operator
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of, supported
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._ops import reductions
from fusion._ops.creation import full_like
from fusion._ops.joining import concatenate, pad
from fusion._ops.reductions import typed
from fusion._ops.views import sliding_windows
from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32

# Up to this many taps the sum is written out, so that it fuses with the work after it.
_MOST_WRITTEN_OUT = 12


def _inside(signal: Array, taps: Array) -> Any:
    """The sums for which all taps lie within the signal."""
    if taps.size <= _MOST_WRITTEN_OUT:
        count = signal.size - taps.size + 1
        return functools.reduce(operator.add, (signal[n : n + count] * taps[n] for n in range(taps.size)))
    return reductions.sum(sliding_windows(signal, taps.size) * taps, -1, signal.dtype)


def _overhanging(signal: Array, taps: Array, before: int, after: int) -> Any:
    """The sums at one end. A tap beyond the signal is left out: times zero, it could be NaN."""
    padded = (pad(each, (before, after)) for each in (signal, full_like(signal, True, BOOL)))
    values, present = (sliding_windows(each, taps.size) for each in padded)
    return reductions.sum(values * taps, -1, signal.dtype, where=present)


def _correlation(first: Array, second: Array, mode: Any) -> Array:
    """`first` is at least as long as `second`."""
    dtype = supported(np.promote_types(first.dtype, second.dtype))
    signal, taps = (typed(typed(each, dtype), FLOAT32 if dtype == FLOAT16 else dtype) for each in (first, second))
    reach = taps.size - 1
    before, after = {"valid": (0, 0), "same": (taps.size // 2, reach - taps.size // 2), "full": (reach, reach)}[mode]
    parts = [_inside(signal, taps)]
    if before:
        parts.insert(0, _overhanging(signal[:reach], taps, before, 0))
    if after:
        parts.append(_overhanging(signal[signal.size - reach :], taps, 0, after))
    return typed(concatenate(parts) if len(parts) > 1 else parts[0], dtype)


def _vectors(a: Any, v: Any, mode: Any) -> tuple[Array, Array]:
    first, second = as_array(a), as_array(v)
    if any(each.ndim != 1 or not each.size for each in (first, second)) or mode not in ("valid", "same", "full"):
        raise Unfused("convolving has a kernel only for two vectors that are not empty, and a mode by name")
    return first, second


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    first, second = _vectors(a, v, mode)
    signal, taps = (second, first) if second.size > first.size else (first, second)
    return _correlation(signal, taps[::-1], mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    first, second = _vectors(a, v, mode)
    second = second.conj()
    if second.size > first.size:
        return copy_of(_correlation(second, first, mode)[::-1])
    return _correlation(first, second, mode)
