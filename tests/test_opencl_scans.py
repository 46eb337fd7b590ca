"""Each way of dealing a scan to work-items, in sizes small enough for Oclgrind, which gets the teams of a GPU."""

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


def test_a_sum_follows_its_terms_across_items_and_parts():
    rng = np.random.default_rng(0)
    x = (rng.lognormal(0, 3, 16_501) * (rng.random(16_501) < 0.3)).astype(np.float32)
    got = fx.jit(CASES["a row in parts"][1], device=best_backend().info.name, strict=True)(x)
    steps = np.diff(got, prepend=0)
    assert (steps >= 0).all() and not steps[x == 0].any()
    np.testing.assert_allclose(got, np.cumsum(x, dtype=float), 100 * 2.0**-24)
