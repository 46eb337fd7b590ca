"""Threads, worker processes, interrupts, and hosts that lack a driver or vector instructions."""

import functools
import importlib.util
import itertools
import operator
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from fusion._array.storage import Storage
from fusion._array.trace import active
from fusion._run import executor
from tests.processes import python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
HERE = "from tests.test_concurrency import *\n"


@fx.jit
def affine(x, scale):
    return x * scale + 1


def exercise(number, device="cpu", size=5000):
    """A jitted call, a single call and lazy work with an update in place, on data that no other number has."""
    x = np.arange(size + number % 3, dtype=np.float32) + number
    with fx.use_device(device):
        assert_array_equal(affine(x, number % 5), x * (number % 5) + 1)
        assert_array_equal(fx.maximum(x, 40), np.maximum(x, 40))
        a = fx.asarray(x)
        before = a * 2
        a[1:] += 3
        assert_array_equal(a[1:], x[1:] + 3)
        assert_array_equal(before, x * 2)
    return number


@pytest.fixture
def restless():
    """Threads take turns as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_many_threads(device, restless):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(exercise, range(200), [device] * 200)) == list(range(200))


def test_threads_trace_evict_and_split_at_once(device, restless):
    calls = []
    pure, impure = fx.jit(lambda x: x * 3 + 1), fx.jit(lambda x: calls.append(1) or x * 3 + 1)

    def work(number):
        x = np.arange(2 + number, dtype=np.float32)
        with fx.use_device(device):
            return all(np.array_equal(function(x), x * 3 + 1) for function in (pure, impure))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(400)))
    assert len(calls) == 400


def test_threads_share_pending_work(device, restless):
    x, gate = np.arange(64, dtype=np.float32), threading.Barrier(4)

    def read(shared, target, number):
        gate.wait()
        target[number] += 1
        return np.asarray(shared + 1)

    with ThreadPoolExecutor(4) as threads:
        for _ in range(25):
            target = fx.asarray(x)
            for result in threads.map(read, [target * 2] * 4, [target] * 4, range(4)):
                assert_array_equal(result, x * 2 + 1)
            assert_array_equal(target, x + (x < 4))


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_worker_processes(method, device):
    if method == "fork" and device != "cpu":
        pytest.skip("is refused, as the next test shows")
    script = f"""
import multiprocessing
exercise(0, "{device}", 1 << 20)  # large enough to start the threads
with multiprocessing.get_context("{method}").Pool(2) as workers:
    print(*workers.starmap_async(exercise, [(n, "{device}", 1 << 20) for n in range(4)]).get(200))
    print(workers.apply(affine, (np.ones(3), 2.0))[0], exercise(1, "{device}"))
"""
    assert python(HERE + script, FUSION_NUM_THREADS=2) == ["0", "1", "2", "3", "3.0", "1"]


@needs_fork
def test_opencl_in_a_forked_child_is_refused_and_the_cpu_works(device):
    if device == "cpu":
        pytest.skip("needs OpenCL")
    script = f"""
x = np.ones(9, np.float32)
fx.set_device("{device}")
a = fx.asarray(x)
pending = affine(a, 2) + affine(x, 2)
if os.fork() == 0:
    signal.alarm(100)
    for use in (lambda: affine(x, 2), lambda: affine(a, 2), lambda: fx.asarray(x), lambda: np.asarray(pending)):
        with pytest.raises(fx.DeviceError, match="spawn"):
            use()
    fx.set_device(None)
    fx.synchronize()
    assert np.asarray(fx.asarray(x) + 1)[0] == 2
    sys.exit(exercise(7))
print(os.waitstatus_to_exitcode(os.wait()[1]), np.asarray(pending)[0])
"""
    assert python(HERE + script) == ["7", "6.0"]


@needs_fork
def test_a_fork_while_another_thread_compiles(tmp_path):
    script = """
from fusion.cpu_kernels.compilation import Compilation
compiling, emit = threading.Event(), Compilation.object_code
exercise(0)
Compilation.object_code = lambda self: (compiling.set(), time.sleep(0.05), emit(self))[-1]
for dtype, call in [("i1", fx.square), ("i2", lambda x: np.asarray(fx.asarray(x, device="cpu") ** 2))]:
    compiling.clear()
    thread = threading.Thread(target=call, args=(np.ones(5, dtype),))
    thread.start()
    compiling.wait()
    if os.fork() == 0:
        signal.alarm(100)
        os._exit(exercise(4) + int(call(np.full(7, 3, dtype))[0]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    thread.join()
"""
    assert python(HERE + script, FUSION_CACHE_DIR=tmp_path) == ["13", "13"]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_beside_pytorch(device):
    """PyTorch brings an LLVM and a pool of threads of its own."""
    script = f"""
import torch
def in_torch(number):
    square = torch.full((200, 200), float(number))
    return int((square @ square)[0, 0]) == 200 * number**2
with ThreadPoolExecutor(4) as threads:
    runs = threads.map(lambda n: in_torch(n) and exercise(n, "{device}", 1 << 18) == n, range(12))
    print(all(runs))
"""
    assert python(HERE + script) == ["True"]


def press_control_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def interruptible():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def test_an_interrupt_during_a_trace(device, interruptible, monkeypatch):
    from fusion._array.pending import Pending

    calls, x = [], np.arange(9, dtype=np.float32)
    impure = fx.jit(lambda x: calls.append(1) or x * 3 + 1)
    for function in (fx.jit(lambda x: x * 3 + 1), impure):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Pending, "add", lambda *args: press_control_c())
            function(x)
        result = function(x)
        assert type(result) is np.ndarray and np.array_equal(result, x * 3 + 1)
    assert len(calls) == 2


def test_an_interrupt_during_a_compile(device, tmp_path):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.arange(9, dtype=np.float32)
a = fx.asarray(x)
fx.negative(x)
for call in (lambda: affine(x, 2), lambda: np.asarray(a + (a + 1))):
    def watch(frame, event, arg):
        if event == "call" and frame.f_code.co_name in ("_tidying", "_build"):
            sys.setprofile(None)
            press_control_c()
    sys.setprofile(watch)
    with pytest.raises(KeyboardInterrupt):
        call()
    with ThreadPoolExecutor(1) as other:  # which would wait for any lock that was left held
        print(np.array_equal(other.submit(call).result(100), x * 2 + 1))
"""
    assert python(HERE + script, FUSION_CACHE_DIR=tmp_path, FUSION_DEVICE=device) == ["True", "True"]


def around_launches(patch, wrapper):
    """Have pending work call `wrapper(launch, scalars)` in the place of each launch of a plan."""

    def prepared(work):
        buffers, launch = executor.prepared(work)
        return buffers, functools.partial(wrapper, launch)

    patch.setattr("fusion._array.recording.prepared", prepared)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_an_interrupt_during_a_run_neither_loses_nor_repeats_work(device, interruptible, monkeypatch, moment):
    def pressing(launch, scalars):
        if moment == "before":
            press_control_c()
        errors = launch(scalars)
        if moment == "after":
            press_control_c()
        return errors

    x = np.arange(64, dtype=np.float32)
    a = fx.asarray(x)
    doubled = fx.asarray(x) * 2
    a[1:] += 3
    for pending, expected in ((doubled, x * 2), (a, x + 3 * (x > 0))):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            around_launches(patch, pressing)
            fx.evaluate(pending)
        assert_array_equal(pending, expected)


def test_an_update_that_another_error_cuts_short_is_never_repeated(device, monkeypatch):
    def timed_out(launch, scalars):
        launch(scalars)
        raise TimeoutError  # as the handler of an alarm might

    a = fx.asarray(np.arange(64, dtype=np.float32))
    a[1:] += 3
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        around_launches(patch, timed_out)
        fx.evaluate(a)
    with pytest.raises(fx.FusionError, match="lost when TimeoutError"):
        np.asarray(a)


def interrupted(moment, action):
    """Whether `action` was cut short by Ctrl-C at this one of the moments when Python looks for signals."""
    moments = itertools.count()

    def watch(frame, event, arg):
        if event != "c_call" and next(moments) == moment:
            sys.setprofile(None)
            press_control_c()

    try:
        sys.setprofile(watch)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def tracing(x):
    function = fx.jit(lambda x: x * 3 + 1)
    return lambda: function(x), lambda: function(x), x * 3 + 1


def running_split(x, function=fx.jit(lambda x: time.time() and np.sort(x * 3) + bool(time.time()))):  # noqa: B008
    return lambda: function(x), lambda: function(x), x * 3 + 1


def updating_lazily(x):
    a = fx.asarray(x)
    before = a * 2
    a[1:] += 3
    return lambda: fx.evaluate(a), lambda: np.asarray(a + before), 3 * x + 3 * (x > 0)


# One that arrives in a finalizer or in the callback of a weak reference is reported and dropped by Python.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("prepare", [tracing, running_split, updating_lazily])
def test_an_interrupt_at_every_moment(device, interruptible, prepare):
    x, settings = np.arange(64, dtype=np.float32), np.geterr()
    for action in prepare(x)[:2] * 2:
        action()
    for moment in itertools.count(step=1 if device == "cpu" or prepare is updating_lazily else 3):
        action, result, expected = prepare(x)
        was_cut_short = interrupted(moment, action)
        assert active.get() is None and np.geterr() == settings, moment
        value = result()
        assert type(value) is np.ndarray and np.array_equal(value, expected), moment
        if not was_cut_short:
            break
    assert moment > 100
    with ThreadPoolExecutor(1) as other:  # which would wait for any lock that was left held
        assert other.submit(exercise, 1, device).result(100) == 1


def test_importing_starts_compiles_and_opens_nothing():
    script = """
import threading
print(threading.active_count(), fx.stats().compiles, *{"numba", "llvmlite", "pyopencl"} & set(sys.modules))
fx.add(np.ones(3, np.float32), 1)
print("pyopencl" in sys.modules)
"""
    assert python(script, FUSION_DEVICE="auto") == ["1", "0", "False"]


def test_without_a_driver_the_cpu_works(tmp_path, monkeypatch):
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)  # an empty one crashes the loader in PyOpenCL's wheel
    script = """
if len(fx.devices()) > 1:
    print("built-in")
    sys.exit()
x = np.ones(3, np.float32)
for name in ("gpu", "opencl"):
    with pytest.raises(fx.DeviceError, match="(?s)found: none.*vendor's driver"):
        fx.add(x, 1, device=name)
fx.synchronize()
print(fx.asarray(x).device, exercise(1, "auto"))
"""
    printed = python(HERE + script, OCL_ICD_VENDORS=tmp_path, FUSION_DEVICE="auto")
    if printed == ["built-in"]:
        pytest.skip("this OpenCL finds its drivers elsewhere")
    assert printed == ["cpu", "1"]


def test_a_cpu_without_avx2():
    script = """
from tests.whole_programs import check_all
from fusion.cpu_kernels.target import host_target
print(host_target().has("avx"), check_all(rows=9, columns=1031) > 10)
"""
    assert python(script, NUMBA_CPU_NAME="generic", FUSION_DEVICE="cpu") == ["False", "True"]


READERS = {
    "elementwise": lambda written, copied: written[1:] * 2,
    "copy": lambda written, copied: written[1:].copy(),
    "reduction": lambda written, copied: written[1:].sum(),
    "assignment": lambda written, copied: operator.setitem(copied, slice(1, None), written[1:]) or copied,
    "gather": lambda written, copied: copied[[3, 1]],
    "take_along_axis": lambda written, copied: np.take_along_axis(copied, np.array([3, 1]), 0),
    "product": lambda written, copied: copied.reshape(2, 4) @ np.ones((4, 2), np.float32),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_thread_overwrites_the_source_of_what_another_is_reading(reader, monkeypatch):
    def derived(source):
        written = np.zeros_like(source)
        written[1:] = source[1:]
        return written, source.copy()

    x = np.arange(8, dtype=np.float32)
    source = fx.asarray(x, device="cpu")
    operands = derived(source)
    writer = threading.Thread(target=lambda: fx.evaluate(operator.iadd(source[1:], 100)))

    def interrupting(method):
        def read(storage, *args):
            node = method(storage, *args)
            if writer.ident is None and any(storage is each._storage for each in operands):
                writer.start()
                writer.join(0.3)  # in vain if it has to wait for the reader
            return node

        return read

    fx.evaluate(operator.iadd(fx.asarray(x, device="cpu")[1:], 100))  # compiles the writer's kernel
    for name in ("read", "whole"):
        monkeypatch.setattr(Storage, name, interrupting(getattr(Storage, name)))
    result = READERS[reader](*operands)
    writer.join()
    assert_array_equal(result, READERS[reader](*derived(x)))
