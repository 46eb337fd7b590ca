"""Each way of dealing a scan to work-items, against NumPy. The sizes are small enough for Oclgrind."""

import numpy as np
import pytest

import fusion as fx
from tests.launches import assert_same, best_backend

CASES = {
    "several teams in a group": ((11, 37), lambda x: (np.cumsum(x, 1) * x).max(1)),
    "columns in parts": ((301, 17), lambda x: np.cumsum(abs(x), 0)),
    "a row in parts": ((16_501,), lambda x: np.cumsum(x, 0)),
    "rows with gaps": ((9, 70), lambda x: x[:, 1:][x[:, 1:] > 0]),
    "in order": ((2, 1100), lambda x: np.cumprod(np.copysign(1, x), 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_scans(case):
    shape, function = CASES[case]
    x = np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)  # whose sums are exact in any order
    assert_same(fx.jit(function, device=best_backend().info.name, strict=True)(x), function(x))
