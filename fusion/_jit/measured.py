"""NumPy's functions whose length depends on the data, as plain Python that finds the length first.

Where a split function calls one, this is entered in its place and split in turn, so that both halves are regions.
"""

from typing import Any

import numpy as np

# On the CPU, NumPy has counted fewer values than this before a split function has been entered.
_FEWEST_VALUES = 1 << 16


def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """`np.bincount`, with a `minlength` that covers the values."""
    if hasattr(x, "dtype") and x.dtype.kind in "biu" and x.size and type(minlength) is int and minlength >= 0:
        minlength = max(minlength, int(x.max()) + 1, 1)
    return np.bincount(x, weights, minlength)


def driver_pays(x: Any, is_careful: bool, memory: int) -> bool:
    """Whether to enter `bincount`. A device that has these bytes must hold the values whole, to find the greatest."""
    if type(x) not in (np.ndarray, np.memmap):
        return is_careful
    return bool(x.nbytes <= memory // 4 and (is_careful or x.size >= _FEWEST_VALUES))
