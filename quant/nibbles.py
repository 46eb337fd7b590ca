"""Codes of 4 bits, two to a byte along one axis: first the low bits. The arrays are NumPy's or ours."""

from typing import Any

import numpy as np

from fusion.core.dtypes import Shape


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    """The shape with these in place of one axis, which is not negative."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def paired(codes: Any, axis: int) -> Any:
    low, high = (codes[(*[slice(None)] * axis, slice(first, None, 2))] for first in (0, 1))
    return (low & 15) | (high << 4)


def unpaired(pairs: Any, axis: int) -> Any:
    """The last shift brings the sign along, if the dtype has one."""
    shifts = np.array([4, 0], pairs.dtype).reshape(2, *[1] * (pairs.ndim - 1 - axis))
    codes = (np.expand_dims(pairs, axis + 1) << shifts) >> 4
    return codes.reshape(with_extent(pairs.shape, axis, 2 * pairs.shape[axis]))
