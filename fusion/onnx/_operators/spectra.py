"""Fourier transforms. A last axis of two holds the real and the imaginary part."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusion.onnx._operators.reductions import wide
from fusion.onnx._registry import Tensor, Values, operator


def _numbers(x: Any) -> Any:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis must have 1 or 2 elements, not {x.shape[-1]}")
    return wide(x[..., 0]) if x.shape[-1] == 1 else wide(x).copy().view(np.result_type(x.dtype, np.complex64))[..., 0]


def _parts(z: Any, like: Any) -> Any:
    return (np.stack([z.real, z.imag], -1) if z.dtype.kind == "c" else z[..., None]).astype(like.dtype, copy=False)


@operator(since=20)
def DFT(x: Tensor, length: Values = None, axis: Values = -2, *, inverse: int = 0, onesided: int = 0) -> Any:
    transform = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))[bool(inverse)][bool(onesided)]
    return _parts(transform(_numbers(x), None if length is None else np.ravel(length)[0].item(), axis % x.ndim), x)


@operator(name="DFT")
def _first_dft(x: Tensor, length: Values = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Any:
    return DFT(x, length, axis, inverse=inverse, onesided=onesided)


@operator()
def STFT(x: Tensor, step: Values, window: Tensor = None, length: Values = None, *, onesided: int = 1) -> Any:
    signal = x if x.ndim == 2 else _numbers(x)
    size = np.ravel(length)[0].item() if length is not None else signal.shape[1] if window is None else len(window)
    frames = sliding_window_view(signal, size, 1)[:, :: np.ravel(step)[0].item()]
    return _parts((np.fft.rfft if onesided else np.fft.fft)(frames if window is None else frames * window), x)
