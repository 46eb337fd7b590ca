"""The OpenCL back end's memory, runner, cache and errors."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fusion.core.counters import counters
from fusion.core.dtypes import FLOAT32, UINT8
from fusion.core.errors import DeviceError
from fusion.core.kernel import Access
from fusion.gpu_kernels import session, transfers
from fusion.gpu_kernels.backend import OpenCLBackend
from fusion.gpu_kernels.driver import pyopencl
from fusion.gpu_kernels.generate import generate
from fusion.gpu_kernels.memory import rounded_size
from tests.launches import Builder, assert_same, best_backend
from tests.processes import python


@pytest.fixture
def fresh_backend():
    return OpenCLBackend(best_backend()._device, best_backend().info)


def scaled(length):
    """buffer 1 = buffer 0 * scalar 0 + scalar 1"""
    build = Builder((length,))
    product = build.op("multiply", build.load(np.empty(length, "f")), build.scalar(np.float32(0)))
    build.result(build.op("add", product, build.scalar(np.float32(0))))
    return build.launch()


def cells(*values):
    return b"".join(np.float32(value).tobytes().ljust(8, b"\0") for value in values)


def fetch(backend, memory, length):
    host = np.empty(length, "f")
    backend.download(memory, host)
    return host


def check_works(backend):
    x = np.arange(100, dtype="f")
    memory = backend.upload(x)
    backend.bind([scaled(100)])(cells(2, 1), memory, memory)
    assert_same(fetch(backend, memory, 100), x * 2 + 1)


def run_python(program, **environment):
    finished = subprocess.run(
        [sys.executable, "-c", program],
        env={**os.environ, **environment},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_every_contiguous_length_shares_one_kernel():
    assert len({best_backend().source(scaled(length)) for length in (1, 2, 3, 4, 127, 1024, 99991, 2**26)}) == 1


def test_row_lengths_share_a_few_kernels():
    sources = set()
    for length in range(9, 5000, 37):
        build = Builder((length // 3,), (length,))
        x = build.load(np.empty((length // 3, length), "f"), 1)
        build.store(np.empty((length // 3, length), "f"), build.op("subtract", x, build.reduce("max", 1, x)), 1)
        sources.add(best_backend().source(build.launch()))
    assert len(sources) <= 6  # up to 1,024, 4,096 and 8,192 elements, each aligned or not


@pytest.mark.parametrize("columns", [1, 4])
def test_long_sums_do_not_drift(columns):
    build = Builder((columns,), (10**6,))
    total = build.result(build.reduce("sum", 1, build.load(np.full((10**6, columns), 0.1, "f").T, 1)))
    build.run()
    np.testing.assert_allclose(total, 10**6 * float(np.float32(0.1)), rtol=2e-7)


def test_only_long_reductions_with_few_outputs_are_split():
    def parts(outputs, length):
        build = Builder((outputs,), (length,))
        build.result(build.reduce("sum", 1, build.load(np.empty(1, "f"), 1)))
        launch = build.launch()
        accesses = (Access(0, 0, ((length,), (1,))), *launch.accesses[1:])
        return best_backend().reduction_parts(replace(launch, accesses=accesses))

    assert parts(1, 1000) == parts(100_000, 1000) == 1
    assert 256 <= parts(1, 2**26) <= parts(1, 2**40) <= 2**16


def test_threads_share_kernels_without_mixing_their_arguments():
    backend = best_backend()

    def work(number):
        length = 50 + number
        runner = backend.bind([replace(scaled(length), scalars=(2, 0))])
        memory = backend.upload(np.zeros(length, "f"))
        for _ in range(session.WINDOW):
            result = backend.allocate((length,), FLOAT32)
            runner(cells(number, 99, 1), memory, result)
            memory = result
        return fetch(backend, memory, length)

    with ThreadPoolExecutor(4) as threads:
        for number, result in enumerate(threads.map(work, range(1, 5)), 1):
            assert_same(result, np.float32(number * session.WINDOW))


def test_empty_arrays_and_scalars(fresh_backend):
    fresh_backend.download(fresh_backend.upload(np.empty((0, 3), "f")), np.empty((0, 3), "f"))
    result = np.empty((), "d")
    fresh_backend.download(fresh_backend.upload(np.array(2.5)), result)
    assert result == 2.5


def test_staged_transfers(fresh_backend):
    check_works(fresh_backend)
    fresh_backend._session.transfers.is_staged = True
    size = transfers._STAGED_FROM + transfers._STAGES * transfers._STAGE_BYTES + 12345
    x = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    result = np.empty_like(x)
    fresh_backend.download(fresh_backend.upload(x), result)
    assert (result == x).all()


@pytest.mark.parametrize(
    "later",
    ["threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()", "atexit.register(work)"],
)
def test_staged_transfers_after_the_main_thread_has_ended(later):
    best_backend()
    script = """
import atexit, threading
def work():
    fx.asarray(np.ones(1, np.uint8), device="opencl")._storage.placement.backend._session.transfers.is_staged = True
    x = np.arange(8 << 20, dtype=np.int32)
    print(np.array_equal(fx.add(x, 1, device="opencl"), x + 1))
"""
    assert python(script + later) == ["True"]


def test_staged_transfers_without_threads_and_with_a_failure(fresh_backend, monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("refused")

    check_works(fresh_backend)
    fresh_backend._session.transfers.is_staged = True
    x = np.arange(transfers._STAGED_FROM // 4, dtype="f")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="refused"):
        patch.setattr(pyopencl(), "enqueue_copy", refuse)
        fresh_backend.upload(x)
    monkeypatch.setattr("threading.Thread.start", refuse)
    assert_same(fetch(fresh_backend, fresh_backend.upload(x), x.size), x)


# Makes any driver hold launches back until their queue is flushed, as Mesa's does.
BATCHING = """
import signal, time
from fusion.gpu_kernels.driver import pyopencl
cl, gates, launches = pyopencl(), {}, []
import pyopencl.array
launch, COMPLETE = cl.enqueue_nd_range_kernel, cl.command_execution_status.COMPLETE
def held_back(queue):
    gates.setdefault(queue, []).append(gate := cl.UserEvent(queue.context))
    return [gate]
def submitting(method):
    def submit(queue):
        for gate in gates.pop(queue, ()):
            gate.set_status(COMPLETE)
        method(queue)
    return submit
def enqueue(queue, *args):
    launches.append(launch(queue, *args, wait_for=held_back(queue)))
    return launches[-1]
cl.enqueue_nd_range_kernel = enqueue
cl.CommandQueue.flush, cl.CommandQueue.finish = submitting(cl.CommandQueue.flush), submitting(cl.CommandQueue.finish)
def require(condition):
    if not condition:
        os._exit(3)  # an orderly exit would wait for what is held back
x = np.arange(64, dtype=np.float32)
"""


def test_work_starts_without_anyone_waiting_for_it():
    best_backend()
    script = """
a, double = fx.asarray(x), fx.jit(lambda a: a * 2)
for start in (lambda: fx.evaluate(a + 1), lambda: double(a), lambda: double(a), lambda: (a - 1).to_pyopencl()):
    launches.clear()
    start()
    require(not gates)
    while launches[-1].command_execution_status != COMPLETE:
        time.sleep(0.001)
    print(len(launches))
"""
    assert python(BATCHING + script, FUSION_DEVICE="opencl") == ["1"] * 4


@pytest.mark.parametrize("queue", ["ours", "other", "None", "cl.CommandQueue(ours.context)"])
def test_another_queue_is_flushed_before_it_is_waited_for(queue):
    best_backend()
    script = f"""
ours = fx.opencl_queue()
other = cl.CommandQueue(ours.context)
theirs = cl.array.empty(ours, x.shape, x.dtype).with_queue({queue})
theirs.add_event(cl.enqueue_copy(other, theirs.data, x, is_blocking=False, wait_for=held_back(other)))
theirs.add_event(done := cl.UserEvent(ours.context))  # which has no queue
done.set_status(COMPLETE)
wait = cl.wait_for_events
cl.wait_for_events = lambda events: require(not gates) or wait(events)
shared = fx.asarray(theirs)
require(not gates)
print(np.array_equal(shared + 1, x + 1))
"""
    assert python(BATCHING + script) == ["True"]


def test_control_c_is_not_lost_while_memory_goes_back_to_the_pool(fresh_backend):
    def press(frame, event, arg):
        if event == "call":
            sys.setprofile(None)
            signal.default_int_handler(signal.SIGINT, frame)

    memory = fresh_backend.allocate((1000,), UINT8)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(press)
        del memory
        fresh_backend.synchronize()
    assert fresh_backend.pool.idle_bytes() == rounded_size(1000)


def test_rounded_sizes_hold_a_wide_load_and_waste_little():
    for size in [*range(5000), 2**20 - 1, 2**20, 2**20 + 1, 3 * 10**9]:
        assert max(size, 1) <= rounded_size(size) <= size * 1.125 + 256
        assert rounded_size(size) % 16 == 0


def test_the_pool_reuses_memory_and_is_bounded(fresh_backend):
    for _ in range(10):
        fresh_backend.allocate((1000,), UINT8)
    assert fresh_backend.pool.held_bytes == rounded_size(1000)
    fresh_backend.pool.idle_limit = 1 << 20
    held = [fresh_backend.allocate((size << 14,), UINT8) for size in range(1, 40)]
    assert fresh_backend.pool.held_bytes > 10 << 20
    del held
    fresh_backend.synchronize()
    assert fresh_backend.pool.held_bytes <= 1 << 20


def test_too_large_an_array(fresh_backend):
    with pytest.raises(DeviceError, match="its largest is"):
        fresh_backend.allocate((fresh_backend.largest_buffer + 1,), UINT8)
    check_works(fresh_backend)


def test_running_out_of_memory_frees_the_pool_and_then_raises(fresh_backend, monkeypatch):
    cl, pool = pyopencl(), fresh_backend.pool
    create = cl.Buffer

    def small_device(context, flags, size):
        if pool.held_bytes + size > 3 << 20:
            raise cl.MemoryError(
                cl._cl._ErrorRecord("clCreateBuffer", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "")
            )
        return create(context, flags, size)

    monkeypatch.setattr(cl, "Buffer", small_device)
    fresh_backend.allocate((3 << 20,), UINT8)
    held = fresh_backend.allocate((2 << 20,), UINT8)
    with pytest.raises(DeviceError, match="out of memory"):
        fresh_backend.allocate((2 << 20,), UINT8)
    del held
    check_works(fresh_backend)


def test_a_failed_build_or_launch_is_a_device_error(fresh_backend):
    call = generate(scaled(100), fresh_backend.group_size)
    with pytest.raises(DeviceError, match=r"(?s)could not build.*no_such_type"):
        fresh_backend.bind_skeletons([lambda _: replace(call, source="no_such_type x;")])
    runner = fresh_backend.bind_skeletons([lambda _: replace(call, group_size=call.group_size // 2)])
    memory = fresh_backend.allocate((100,), FLOAT32)
    with pytest.raises(DeviceError, match="could not run"):
        runner(cells(1, 1), memory, memory)
    check_works(fresh_backend)


def test_a_device_with_small_groups(fresh_backend, monkeypatch):
    fresh_backend.group_size = 4
    monkeypatch.setattr("tests.launches.best_backend", lambda: fresh_backend)
    x = np.arange(40 * 52, dtype="f").reshape(40, 52)
    for view in (x, x.T):
        build = Builder(view.shape[:1], view.shape[1:])
        total = build.result(build.reduce("sum", 1, build.load(view, 1)))
        build.run()
        assert_same(total, view.sum(1))


def test_binaries_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))
    changes = []
    for _ in range(2):
        before = replace(counters)
        backend = OpenCLBackend(best_backend()._device, best_backend().info)
        check_works(backend)
        check_works(backend)
        changes.append((counters.compiles - before.compiles, counters.cache_loads - before.cache_loads))
    assert changes == [(1, 0), (0, 1)]


def test_importing_and_listing_open_nothing():
    best_backend()
    program = """
import sys
from fusion.gpu_kernels.devices import opencl_backends
print("pyopencl" in sys.modules, opencl_backends()[0].info.name, opencl_backends()[0]._session)
"""
    assert run_python(program) == ["False", "opencl:0", "None"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_refused_and_exits():
    best_backend()
    program = """
import gc, os, signal, sys
from tests.test_opencl_runtime import *

backend = best_backend()
runner, memory = backend.bind([scaled(10**6)]), backend.upload(np.zeros(10**6, "f"))
backend.allocate((1,), UINT8)
for _ in range(300):
    runner(cells(1, 1), memory, memory)
if os.fork() == 0:
    signal.alarm(30)
    for use in (
        lambda: runner(cells(1, 1), memory, memory),
        lambda: backend.allocate((1,), UINT8),
        lambda: backend.bind([scaled(5)]),
        lambda: fetch(backend, memory, 5),
        backend.synchronize,
    ):
        with pytest.raises(DeviceError, match="spawn"):
            use()
    del runner, memory, backend, use
    gc.collect()
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), fetch(backend, memory, 1)[0])
"""
    assert run_python(program) == ["7", "300.0"]
