"""The functions of the array API standard that NumPy spells otherwise. Each only rearranges a call of NumPy's."""

from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.transfer import array, asarray
from fusion._ops.calibrating import choose_qparams
from fusion.core.dtypes import DType


class FloatLimits(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Array | np.ndarray | np.generic) else value


def finfo(type: Any, /) -> FloatLimits:
    """The limits of a floating-point dtype, or of an array's. They are Python's numbers, and so widen no array."""
    known = np.finfo(_dtype_of(type))
    limits = (known.eps, known.max, known.min, known.smallest_normal)
    return FloatLimits._make((known.bits, *map(float, limits), known.dtype))


def iinfo(type: Any, /) -> "np.iinfo[Any]":
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(type))


# These are no operators, but a region may call them on its stand-ins.
RECORDABLE = (array, asarray, choose_qparams, finfo, iinfo)


def sort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True) -> Any:
    """`numpy.sort`, with `descending=`. Equal numbers cannot be told apart, so `stable` changes nothing."""
    ascending = np.sort(x, axis)
    return np.flip(ascending, axis).copy() if descending else ascending


def argsort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True) -> Any:
    """`numpy.argsort`, with `descending=`, and stable by default."""
    if not descending:
        return np.argsort(x, axis, stable=stable)
    from_the_end = np.argsort(np.flip(x, axis), axis, stable=stable)
    return np.size(x, axis) - 1 - np.flip(from_the_end, axis)


def unique_values(x: Any, /) -> Any:
    """`numpy.unique_values`, but in ascending order, as in `unique_counts`."""
    return np.unique(x, equal_nan=False)


def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    """`numpy.linalg.pinv`. By default `rtol` is the dtype's `eps` times the larger extent of a matrix."""
    return np.linalg.pinv(x, rtol=rtol)


def _as_complex(x: Any) -> Any:
    return x.astype(np.result_type(x.dtype, np.complex64), copy=False)


def eig(x: Any, /) -> EigResult:
    """`numpy.linalg.eig`, with complex results whatever the eigenvalues are."""
    return EigResult(*map(_as_complex, np.linalg.eig(x)))


def eigvals(x: Any, /) -> Any:
    """`numpy.linalg.eigvals`, with a complex result whatever the eigenvalues are."""
    return _as_complex(np.linalg.eigvals(x))


def _as_real(frequencies: Any, dtype: Any) -> Any:
    if np.dtype(dtype).kind != "f":
        raise ValueError(f"frequencies need a real floating-point dtype, not {np.dtype(dtype)}")
    return frequencies.astype(dtype, copy=False)


def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None) -> Any:
    """`numpy.fft.fftfreq`, with `dtype=`."""
    return _as_real(np.fft.fftfreq(n, d), dtype)


def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None) -> Any:
    """`numpy.fft.rfftfreq`, with `dtype=`."""
    return _as_real(np.fft.rfftfreq(n, d), dtype)
