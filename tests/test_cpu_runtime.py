"""The CPU's runner, threads, allocator and disk cache."""

import concurrent.futures
import ctypes
import dataclasses
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fusion.core.counters import counters
from fusion.core.dtypes import FLOAT32, UINT8
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.operations import Op
from fusion.cpu_kernels import compiler, pool
from fusion.cpu_kernels.allocator import physical_memory
from fusion.cpu_kernels.backend import CpuBackend, make_task
from fusion.cpu_kernels.layout import choose_layout
from fusion.cpu_kernels.pool import get_num_threads, set_num_threads
from fusion.cpu_kernels.runtime import build_runtime, make_runner
from fusion.cpu_kernels.skeletons import build_kernel
from fusion.cpu_kernels.target import parse_target
from fusion.cpu_kernels.variant import specialise

ADD_IN_PLACE = Kernel(
    (
        Instruction(Op.LOAD, FLOAT32, attribute=0),
        Instruction(Op.SCALAR, FLOAT32, attribute=0),
        Instruction(Op.ADD, FLOAT32, (0, 1)),
        Instruction(Op.STORE, FLOAT32, (2,), 1),
    )
)
ONE = np.array([1, 0], np.float32).tobytes()


def increment(length):
    """A chunk that is skipped or run twice shows in the result."""
    return Launch(ADD_IN_PLACE, ((length,),), (Access(0, 0, ((1,),)),) * 2, (0,))


def count_up(rounds, length=20_000, pause=0.0):
    """Launches jobs that are cut far more finely than their size deserves, and checks each."""
    task = dataclasses.replace(make_task(increment(length)), cycles=1e6)
    runner, x = make_runner([task], 1, 1), np.zeros(length, np.float32)
    for done in range(1, rounds + 1):
        runner(ONE, x)
        assert x.min() == x.max() == done
        if pause:
            time.sleep(pause * (done % 4))


def python(script, **environment):
    root = str(Path(__file__).parent.parent)
    prelude = "from tests.test_cpu_runtime import *\n"
    finished = subprocess.run(
        [sys.executable, "-c", prelude + script],
        env={**os.environ, **environment},
        cwd=root,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


@pytest.fixture
def threads():
    before = get_num_threads()
    yield set_num_threads
    set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 3, 17])
def test_every_chunk_runs_once(threads, count):
    threads(count)
    count_up(1000)
    count_up(60, pause=0.0007)  # around the time at which workers fall asleep


def test_python_threads_share_the_pool(threads):
    threads(3)
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        assert len(list(executor.map(count_up, [300] * 4))) == 4


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_workers_start_late_and_survive_fork_and_interrupt():
    script = """
import signal, threading
def native(): return len(os.listdir("/proc/self/task"))
before = native()
CpuBackend().bind([increment(100)])(ONE, np.zeros(100, np.float32))
print(native() - before)
count_up(5)
print(native() - before, flush=True)
busy = threading.Thread(target=count_up, args=(3000,))
busy.start()
for _ in range(5):
    if os.fork() == 0:
        count_up(20)
        os._exit(native())
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
busy.join()
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    count_up(10**7)
except KeyboardInterrupt:
    count_up(20)
    print("recovered")
"""
    assert python(script, FUSION_NUM_THREADS="3") == ["0", "2", *["3"] * 5, "recovered"]


def test_a_refused_thread_is_noticed_where_a_long_has_32_bits(tmp_path):
    script = """
import ctypes, importlib
from unittest import mock
with mock.patch("ctypes.c_ulong", ctypes.c_uint32):
    importlib.reload(pool)
refuse = ctypes.CFUNCTYPE(ctypes.c_uint64)(lambda: 2**32 - 1)  # the register, after a 32-bit -1
provide = compiler.provide
address = ctypes.cast(refuse, ctypes.c_void_p).value
compiler.provide = lambda symbols: provide({**symbols, "PyThread_start_new_thread": address})
count_up(5)
print(pool._state[pool._WORKERS])
"""
    assert python(script, FUSION_NUM_THREADS="3", FUSION_CACHE_DIR=str(tmp_path)) == ["0"]


def test_a_warm_cache_needs_neither_numba_nor_the_generator(tmp_path):
    script = """
del sys.modules["fusion.cpu_kernels.skeletons"]
count_up(2)
count_up(2, 77)
print(counters.compiles, counters.cache_loads, "numba" in sys.modules, "fusion.cpu_kernels.skeletons" in sys.modules)
"""
    assert python(script, FUSION_CACHE_DIR=str(tmp_path)) == ["1", "0", "True", "True"]
    assert python(script, FUSION_CACHE_DIR=str(tmp_path)) == ["0", "1", "False", "False"]
    assert python(script, FUSION_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")[:2] == ["1", "0"]


def test_source_compiles_nothing():
    before = counters.compiles
    assert "fadd" in CpuBackend().source(increment(9))
    assert counters.compiles == before


def test_thread_counts_are_checked(monkeypatch):
    for value, error in [(0, ValueError), (-2, ValueError), (2.0, TypeError), ("2", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="number of threads"):
            set_num_threads(value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.delenv("FUSION_NUM_THREADS", raising=False)
    for text, expected in [("", 6), ("4,2", 4), ("64", 6), ("many", 6)]:
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        assert pool.default_num_threads() == expected
    monkeypatch.setenv("FUSION_NUM_THREADS", "9")
    assert pool.default_num_threads() == 9
    monkeypatch.setenv("FUSION_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="FUSION_NUM_THREADS"):
        pool.default_num_threads()


def test_a_runner_refuses_wrong_arguments():
    runner, x = CpuBackend().bind([increment(4)] * 2), np.zeros(4, np.float32)
    for arguments in [(), (ONE,), (b"", x), (bytearray(ONE), x), (ONE, [0.0] * 4)]:
        with pytest.raises(TypeError, match="runner"):
            runner(*arguments)
    runner(ONE, x.view(np.recarray))
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 1000)])
def test_results_are_ordinary_arrays(shape):
    x = CpuBackend().allocate(shape, FLOAT32)
    assert (type(x), x.shape, x.dtype, x.base) == (np.ndarray, shape, FLOAT32, None)
    assert x.flags.owndata and x.flags.writeable and x.flags.c_contiguous
    x[...] = 2
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(x)), x)
    size = x.size
    x.resize(size + 100_000, refcheck=False)
    assert x.sum() == x[:size].sum() == 2 * size


def test_blocks_are_reused_but_never_shared():
    backend, rng = CpuBackend(), np.random.default_rng(0)
    address = backend.allocate((1 << 20,), UINT8).ctypes.data
    assert backend.allocate((1 << 18,), FLOAT32).ctypes.data == address
    alive = {}
    for turn in range(2000):
        slot = int(rng.integers(40))
        if slot in alive:
            assert (alive.pop(slot) == slot).all()
        elif turn % 500 < 400:
            alive[slot] = backend.allocate((int(rng.integers(1 << 14, 1 << 16)),), UINT8)
            alive[slot][:] = slot


def test_allocation_errors_are_numpys():
    backend = CpuBackend()
    for shape, error in [((1 << 58,), MemoryError), ((-1,), ValueError), ((1,) * 70, ValueError), ((1.5,), TypeError)]:
        with pytest.raises(error):
            backend.allocate(shape, FLOAT32)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_upload_and_download_copy():
    backend, x = CpuBackend(), np.arange(6, dtype=np.float32).reshape(2, 3)
    memory, back = backend.upload(x), np.empty(4, np.float32)
    x[:] = 0
    backend.download(memory, back)
    assert back.tolist() == [0, 1, 2, 3]


def test_intel_gets_whole_registers():
    target = parse_target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512bw,+avx512vl,+avx512dq")
    variant = specialise(increment(99), choose_layout(increment(99), target), target).variant
    additions = [
        line for line in compiler.assembly(build_kernel(variant, target), target).split("\n") if "addps" in line
    ]
    assert additions and all("zmm" in line for line in additions)


def test_the_runtime_compiles_for_arm():
    target = parse_target("aarch64-unknown-linux-gnu", "generic", "+neon")
    assert "isb" in compiler.assembly(build_runtime(target), target)


def test_windows_is_asked_for_its_memory(monkeypatch):
    def global_memory_status(pointer):
        """`MEMORYSTATUSEX` has 64 bytes. The caller gives that length, and the total comes at byte 8."""
        assert ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint32))[0] == 64
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint64))[1] = 48 << 30

    libraries = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=global_memory_status))
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "windll", libraries, raising=False)
        patch.setattr(sys, "platform", "win32")
        assert physical_memory() == 48 << 30
