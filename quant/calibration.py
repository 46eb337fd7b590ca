"""Choosing parameters from the range of some data."""

from typing import Any

import numpy as np

from fusion.core.dtypes import FLOAT32, DType
from fusion.quant.parameters import QParams


def covering(lowest: Any, highest: Any, dtype: DType, symmetric: bool, axis: int | None) -> QParams:
    """Parameters under which 0 is a code, and all from `lowest` to `highest` is within half a step of one.

    Symmetric parameters have their zero point in the middle of the codes, and leave the lowest code unused.
    """
    low, high = np.minimum(np.asarray(lowest, np.float64), 0), np.maximum(np.asarray(highest, np.float64), 0)
    if not (np.maximum(-low, high) <= np.finfo(FLOAT32).max).all():
        raise ValueError("no parameters cover data that is not finite in float32: it holds NaN or infinity")
    first, last = np.iinfo(dtype).min, np.iinfo(dtype).max
    middle = (first + last + 1) // 2
    step = np.maximum(-low, high) / (last - middle) if symmetric else (high - low) / (last - first)
    # Some devices flush subnormal numbers to zero.
    scale = np.where(step > 0, np.maximum(step, np.finfo(FLOAT32).smallest_normal), 1).astype(FLOAT32)
    zero_point = middle if symmetric else np.clip(first + np.rint(-low / scale), first, last)
    return QParams(scale, zero_point, dtype, axis)
