"""What a call costs beside its kernel: single calls beside NumPy's, and the trip to a device and back."""

import itertools
import math

import numpy as np
import pytest

import fusion as fx
from bench.contestants import Contestant, measure
from bench.workloads import WORKLOADS


@pytest.mark.parametrize("peer", ["fusion", "numpy"])
@pytest.mark.parametrize("size", [10, 1 << 16, 1 << 18, 1 << 20, 1 << 24])
@pytest.mark.parametrize("name", ["add", "tanh"])
def test_single_call(benchmark, device, name, size, peer):
    if device != "cpu":
        pytest.skip("NumPy runs on the CPU")
    args = [np.random.default_rng(n).standard_normal(size, np.float32) for n in range(getattr(np, name).nin)]
    function = getattr(fx if peer == "fusion" else np, name)
    np.testing.assert_allclose(function(*args), getattr(np, name)(*args), 1e-6)
    benchmark.group = f"{name}, {size:,} elements"
    measure(benchmark, Contestant(function), args, False)


def decayed(x, t):
    return x * math.exp(-t) + (1 - t)


@pytest.mark.parametrize("peer", ["fusion", "numpy"])
@pytest.mark.parametrize("size", [10, 1 << 16])
def test_a_new_number_in_each_call(benchmark, device, size, peer):
    if device != "cpu":
        pytest.skip("NumPy runs on the CPU")
    function, times = fx.jit(decayed) if peer == "fusion" else decayed, itertools.count(0, 1e-6)
    x = np.random.default_rng(0).standard_normal(size, np.float32)
    for t in (0.1, 0.2, 0.3):
        np.testing.assert_array_equal(function(x, t), decayed(x, t))
    benchmark.group = f"A new scalar in each call, {size:,} elements"
    measure(benchmark, Contestant(lambda x: function(x, next(times))), [x], False)


@pytest.mark.parametrize("peer", ["fusion", "cpu", "numpy"])
@pytest.mark.parametrize("size", [1 << 16, 1 << 20, 1 << 24])
@pytest.mark.parametrize("name", ["gelu", "black_scholes"])
def test_round_trip(benchmark, device, name, size, peer):
    """NumPy data goes to the device and the result comes back, beside staying on the host."""
    if device == "cpu":
        pytest.skip("nothing is transferred")
    function, make_arguments = WORKLOADS[name]
    args = make_arguments(np.random.default_rng(0), size)
    timed = function if peer == "numpy" else fx.jit(function, device=device if peer == "fusion" else "cpu")
    np.testing.assert_allclose(timed(*args), function(*args), atol=1e-5)
    benchmark.group = f"{name}, round trip, {size:,} elements"
    measure(benchmark, Contestant(timed), args, False)
