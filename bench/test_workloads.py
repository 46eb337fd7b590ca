"""Every workload beside NumPy, numexpr, jax.jit, torch.compile and a plain copy of as many bytes.

    pytest bench/test_workloads.py [--device gpu] [--log2 24] [-k "gelu and not torch"]

Data is resident on the device, every contestant allocates its result, and each is checked against NumPy.
"""

import functools
import importlib.util

import numpy as np
import pytest

from bench import odd_workloads, workloads
from bench.contestants import CONTESTANTS, measure

if importlib.util.find_spec("triton"):
    importlib.import_module("triton")  # torch.compile does so later, which crashes once PoCL has loaded its own LLVM

WORKLOADS = workloads.WORKLOADS | odd_workloads.WORKLOADS
TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-9}  # loose, since the peers do not promise NumPy's rounding


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@functools.lru_cache(maxsize=1)
def prepared(name, log2):
    function, make_arguments = WORKLOADS[name]
    args = make_arguments(np.random.default_rng(0), 1 << log2)
    with np.errstate(all="ignore"):
        return function, args, [np.asarray(each) for each in as_tuple(function(*args))]


def check(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    step = expected.size >> 20 | 1
    result, expected = result.ravel()[::step], expected.ravel()[::step]
    if expected.dtype.kind == "f":
        tolerance = TOLERANCES[expected.itemsize]
        np.testing.assert_allclose(result, expected, tolerance, tolerance)
    else:
        assert np.abs(result.astype(np.int64) - expected).max() <= 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("peer", [*CONTESTANTS, "copy"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(benchmark, device, log2, name, peer):
    if (peer, device) == ("torch", "cpu") and log2 <= 10:
        pytest.skip("it compiles for seconds, and its call alone then takes longer than most of these")
    function, args, expected = prepared(name, log2)
    moved = sum(each.nbytes for each in (*args, *expected))
    if peer == "copy":  # on all cores, which NumPy's is not
        function, args = np.copy, (np.random.default_rng(0).random(moved // 8, np.float32),)
        expected = args
    contestant = CONTESTANTS.get(peer, CONTESTANTS["fusion"])(function, device)
    uploaded = [contestant.upload(each) for each in args]
    for result, wanted in zip(as_tuple(contestant.function(*uploaded)), expected, strict=True):
        check(contestant.download(result), wanted)
    benchmark.group = f"{name}, 2**{log2}, {device}"
    measure(benchmark, contestant, uploaded, queued=device != "cpu")
