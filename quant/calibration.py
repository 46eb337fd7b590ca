"""Choosing parameters from the range of some data."""

from typing import Any

import numpy as np

from fusion.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType, HostArray
from fusion.quant.parameters import code_range

NOT_FINITE = "no parameters cover data that is not finite in float32: it holds NaN or infinity"
_LARGEST, _SMALLEST = float(np.finfo(FLOAT32).max), float(np.finfo(FLOAT32).smallest_normal)
# Values that differ only in this many of float32's last bits share a bin, which is at most 0.8% of them wide.
_BLURRED_BITS = 16
_SIGN = 1 << 31


def is_uncovered(lowest: Any, highest: Any) -> Any:
    """Where there are no parameters."""
    return ~(np.maximum(-lowest.astype(FLOAT64), highest.astype(FLOAT64)) <= _LARGEST)


def covering(lowest: Any, highest: Any, dtype: DType, bits: int, symmetric: bool) -> tuple[Any, Any]:
    """A scale and zero point by which 0 is a code, and all from `lowest` to `highest` is within half a step of one.

    Symmetric parameters have their zero point in the middle of the codes, and leave the lowest code unused. The
    arrays are NumPy's or ours.
    """
    low, high = np.minimum(lowest.astype(FLOAT64), 0), np.maximum(highest.astype(FLOAT64), 0)
    first, last = code_range(dtype, bits)
    middle = (first + last + 1) // 2
    step = np.maximum(-low, high) / (last - middle) if symmetric else (high - low) / (last - first)
    # Some devices flush subnormal numbers to zero.
    scale = np.where(step > 0, np.maximum(step, _SMALLEST), 1).astype(FLOAT32)
    return scale, middle if symmetric else np.clip(first + np.rint(-low / scale), first, last).astype(INT32)


class Tally:
    """How many values of each channel fell into each bin. The bins are fixed, so batches may come in any order."""

    def __init__(self) -> None:
        self._bins, self._counts = np.empty(0, INT64), np.empty(0, INT64)

    def add(self, channels: HostArray) -> None:
        """Each row holds finite float32 values of one channel."""
        bits = channels.view(UINT32)
        ranks = np.where(bits >= _SIGN, ~bits, bits | _SIGN) >> _BLURRED_BITS  # in the order of the values
        bins, counts = np.unique(np.arange(len(channels), dtype=INT64)[:, None] << 32 | ranks, return_counts=True)
        merged, places = np.unique(np.concatenate([self._bins, bins]), return_inverse=True)
        totals = np.zeros(len(merged), INT64)
        np.add.at(totals, places, np.concatenate([self._counts, counts]))
        self._bins, self._counts = merged, totals

    def bounds(self, percentile: float) -> tuple[HostArray, HostArray]:
        """For each channel, a value that this share of it is no less than, and one that it is no greater than."""
        ends, channels = np.cumsum(self._counts), int(self._bins[-1] >> 32) + 1
        count = int(ends[-1]) // channels
        left_out, starts = int(round(count * (100 - percentile) / 100, 6)), np.arange(channels) * count
        positions = starts + left_out, starts + count - 1 - left_out
        low, high = (self._bins[np.searchsorted(ends, each, "right")].astype(UINT32) for each in positions)
        return _value_of(low << _BLURRED_BITS), _value_of(high << _BLURRED_BITS | (1 << _BLURRED_BITS) - 1)


def _value_of(ranks: HostArray) -> HostArray:
    return np.where(ranks >= _SIGN, ranks ^ _SIGN, ~ranks).view(FLOAT32)
