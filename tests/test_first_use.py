"""The first use in a process, which meets other threads, a fork or Ctrl-C."""

import pytest

from tests.processes import python
from tests.test_concurrency import HERE, needs_fork

# Calls `action` in the middle of the import of a library, when some of its modules are complete.
AMID = """
def amid(library, action):
    modules, moment = [], {"llvmlite": 14, "numba": 60, "pyopencl": 4}[library]
    def watch(event, args):
        if event == "exec" and f"{os.sep}{library}{os.sep}" in getattr(args[0], "co_filename", ""):
            modules.append(args[0])
            if len(modules) == moment:
                action()
    sys.addaudithook(watch)
"""


@pytest.mark.parametrize("first", ["exercise(number, device)", "fx.devices()"])
def test_eight_threads_at_once(device, first):
    script = f"""
import platform
machine = platform.machine
platform.machine = lambda: time.sleep(0.1) or machine()  # the others catch up with a thread that makes the CPU's
sys.setswitchinterval(1e-6)
device, gate = "{device}", threading.Barrier(8)
def work(number):
    gate.wait()
    {first}
    return fx.asarray(np.ones(3, np.float32), device=device) + np.ones(3, np.float32), fx.devices()
with ThreadPoolExecutor(8) as threads:
    arrays, listings = zip(*threads.map(work, range(8)))
import gc
from fusion.cpu_kernels.backend import CpuBackend
print(sum(type(each) is CpuBackend for each in gc.get_objects()))
print(len({{a._storage.placement.backend for a in arrays}}), len({{tuple(map(id, each)) for each in listings}}))
print(np.asarray(sum(arrays))[0])
"""
    assert python(HERE + script) == ["1", "1", "1", "16.0"]


@pytest.mark.parametrize("library", ["llvmlite", "numba", "pyopencl"])
def test_control_c_amid_an_import(library, tmp_path):
    script = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
amid("{library}", press_control_c)
with pytest.raises(KeyboardInterrupt):
    exercise(0), fx.devices()
with ThreadPoolExecutor(1) as other:  # which would wait for any lock that was left held
    print(other.submit(exercise, 1, fx.devices()[-1]).result(200))
"""
    cache = {"FUSION_CACHE_DIR": tmp_path} if library == "numba" else {}
    assert python(HERE + AMID + script, **cache) == ["1"]


@needs_fork
@pytest.mark.parametrize("library", ["llvmlite", "pyopencl"])
def test_a_fork_amid_an_import(library):
    # Neither pytest nor `concurrent.futures` is imported, so the order of the fork's locks is as in a small program.
    script = f"""
import signal, threading, time
importing, x = threading.Event(), np.ones(3, np.float32)
def pause():
    import logging
    importing.set()
    time.sleep(0.3)
    logging.getLogger("library")
amid("{library}", pause)
threading.Thread(target=lambda: fx.negative(x) + fx.asarray(x)).start()
signal.alarm(200)
importing.wait()
if os.fork() == 0:
    signal.alarm(100)
    os._exit(int(np.asarray(fx.asarray(x) + 6)[0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(AMID + script, FUSION_DEVICE="auto") == ["7"]
