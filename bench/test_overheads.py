"""What a call costs beside its kernel: single calls beside NumPy's, compiling, and the trip to a device and back."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

import fusion as fx
from bench.contestants import Contestant, info, measure
from bench.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
FIRST_CALL = """
import sys, numpy, fusion
from bench.workloads import WORKLOADS

function, make_arguments = WORKLOADS[sys.argv[1]]
fusion.set_device(sys.argv[2])
args = [fusion.asarray(each) for each in make_arguments(numpy.random.default_rng(0), 1 << 20)]
fusion.negative(numpy.ones(1 << 20))  # imports the compiler, opens the device and starts the threads
before = fusion.stats().compiles
input("ready\\n")
fusion.jit(function)(*args)
fusion.synchronize()
print(fusion.stats().compiles - before, flush=True)
"""


@pytest.mark.parametrize("peer", ["fusion", "numpy"])
@pytest.mark.parametrize("size", [10, 1 << 16, 1 << 18, 1 << 20, 1 << 24])
@pytest.mark.parametrize("name", ["add", "tanh"])
def test_single_call(benchmark, device, name, size, peer):
    if device != "cpu":
        pytest.skip("NumPy runs on the CPU")
    args = [np.random.default_rng(n).standard_normal(size, np.float32) for n in range(getattr(np, name).nin)]
    function = getattr(fx if peer == "fusion" else np, name)
    np.testing.assert_allclose(function(*args), getattr(np, name)(*args), 1e-6)
    benchmark.group = f"{name}, {size} elements"
    measure(
        benchmark, Contestant(function), args, False, section="calls", name=name, size=size, peer=peer, device="cpu"
    )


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
    benchmark.group = f"a new number, {size} elements"
    labels = {"section": "calls", "name": "x * exp(-t) + (1 - t), new t", "size": size, "peer": peer, "device": "cpu"}
    measure(benchmark, Contestant(lambda x: function(x, next(times))), [x], False, **labels)


@pytest.mark.parametrize("name", WORKLOADS)
def test_first_call(benchmark, device, name, tmp_path):
    """Tracing, planning and compiling, in a new process with no cache, ours or the driver's."""
    caches = {"FUSION_CACHE_DIR": str(tmp_path), "POCL_KERNEL_CACHE": "0", "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-c", FIRST_CALL, name, device]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=ROOT, env=os.environ | caches) as child:

        def first_call():
            print(file=child.stdin, flush=True)
            return child.stdout.readline()

        assert child.stdout.readline() == "ready\n"
        benchmark.group = f"first call, {device}"
        benchmark.extra_info.update(section="compiles", name=name, peer="fusion", device=info(device).name, calls=1)
        assert int(benchmark.pedantic(first_call, rounds=1)) >= 1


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
    benchmark.group = f"round trip, {name}, {size} elements"
    labels = {"section": "round trips", "name": name, "size": size, "peer": peer, "device": info(device).name}
    measure(benchmark, Contestant(timed), args, False, **labels)
