"""Kernels compile on several threads, which meets errors, Ctrl-C, a fork and the user's own Numba."""

import gc
import threading

import pytest

from fusion.core.collecting import make_old, uncollected
from fusion.core.side_by_side import side_by_side
from tests.processes import python
from tests.test_concurrency import HERE, needs_fork

# `several(dtype)` needs ten new kernels in one schedule. `on_helper` is called before a helper emits the first of them.
SEVERAL = """
import gc
from numba.core.codegen import AOTCodeLibrary
ufuncs = np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor
def several(dtype):
    def function(x):
        return [ufunc(x[n:], x[:-n]) for n, ufunc in enumerate([*ufuncs, np.less, np.equal], 1)]
    x = np.arange(300).astype(dtype)
    np.testing.assert_equal(fx.jit(function, device="cpu", strict=True)(x), function(x))
    return True
def helpers():
    return sum(thread.name == "fusion compiler" for thread in threading.enumerate())
exercise(0)
on_helper, emit = [], AOTCodeLibrary.emit_native_object
def emit_watched(library):
    if threading.current_thread().name == "fusion compiler" and on_helper:
        on_helper.pop()()
    return emit(library)
AOTCodeLibrary.emit_native_object = emit_watched
"""


def test_jobs_overlap_and_are_kept_on_the_callers_thread():
    gate, kept = threading.Barrier(3, timeout=100), []
    jobs = [lambda n=n: (gate.wait(), n)[1] for n in range(3)]
    side_by_side(jobs, lambda n: kept.append((n, threading.get_ident())), 3)
    assert sorted(kept) == [(n, threading.get_ident()) for n in range(3)]


@pytest.mark.parametrize("failing", ["a job", "the jobs", "keep"])
def test_an_error_is_raised_once_the_helpers_have_ended(failing):
    def fail_if(place, n):
        if (place, n) == (failing, 5):
            raise MemoryError(place)
        return n

    before = threading.enumerate()
    jobs = (lambda n=fail_if("the jobs", n): fail_if("a job", n) for n in range(20))  # noqa: B008
    with pytest.raises(MemoryError, match=failing):
        side_by_side(jobs, lambda n: fail_if("keep", n), 4)
    assert set(threading.enumerate()) <= set(before)


def test_the_caller_does_the_work_of_threads_that_are_refused(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    kept = []
    side_by_side([lambda n=n: n for n in range(9)], kept.append, 4)
    assert kept == list(range(9))


def test_the_collector_is_left_as_it_was():
    with pytest.raises(KeyError):
        uncollected(lambda: {}[uncollected(gc.isenabled)])
    assert gc.isenabled()
    gc.disable()
    try:
        assert not uncollected(gc.isenabled) and not gc.isenabled()
    finally:
        gc.enable()


def test_what_the_program_froze_stays_frozen():
    make_old()
    assert gc.get_freeze_count() < 1000
    gc.freeze()
    try:
        make_old()
        assert gc.get_freeze_count() > 1000
    finally:
        gc.unfreeze()


def test_control_c_ends_the_batch_and_keeps_what_was_compiled(tmp_path):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
on_helper.append(lambda: signal.raise_signal(signal.SIGINT))
before = fx.stats().compiles
with pytest.raises(KeyboardInterrupt):
    several("i2")
print(0 < fx.stats().compiles - before < 10, helpers(), gc.isenabled())
with ThreadPoolExecutor(1) as other:  # which would wait for any lock that was left held
    print(other.submit(several, "i2").result(200), fx.stats().compiles - before)
"""
    printed = python(HERE + SEVERAL + script, FUSION_CACHE_DIR=tmp_path, FUSION_NUM_THREADS=2)
    assert printed == ["True", "0", "True", "True", "10"]


@needs_fork
def test_beside_numba_and_a_fork(tmp_path):
    script = """
import numba
from fusion.core.collecting import uncollected
def forked(check):
    if os.fork() == 0:
        signal.alarm(100)
        os._exit(7 * (gc.isenabled() and check()))
    return os.waitstatus_to_exitcode(os.wait()[1])
with ThreadPoolExecutor(2) as others:
    runs = [others.submit(several, dtype) for dtype in ("u1", "u4")]
    print(numba.njit(lambda n: n * n)(3), *(run.result(200) for run in runs))
    began, may_end = threading.Event(), threading.Event()
    on_helper.append(lambda: (began.set(), time.sleep(0.2)))
    run = others.submit(several, "i2")
    print(began.wait(200), forked(lambda: several("i2") and several("i4")), run.result(200))
    began.clear()
    others.submit(uncollected, lambda: (began.set(), may_end.wait(200)))
    print(began.wait(200), forked(lambda: True))
    may_end.set()
"""
    printed = python(HERE + SEVERAL + script, FUSION_CACHE_DIR=tmp_path, FUSION_NUM_THREADS=4)
    assert printed == ["9", "True", "True", "True", "7", "True", "True", "7"]
