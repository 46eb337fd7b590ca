"""The disk cache, as whole processes meet it."""

import os
import shutil
import signal
import stat

import pytest

from fusion.core import cache
from tests.processes import finish, python, start

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses permissions, signals and resource limits")

# Prints the number of compiles and of loads.
WORK = """
x = np.arange(1000, dtype=np.float32)
assert np.array_equal(fx.jit(lambda x: x * x + 1)(x), x * x + 1)
assert np.array_equal(fx.jit(lambda x: x.reshape(10, 100).max(1))(x), x[99::100])
print(fx.stats().compiles, fx.stats().cache_loads)
"""
COLD, WARM = ["2", "0"], ["0", "2"]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Gives a folder that one process has filled on a device."""
    folders = {}

    def folder_for(device):
        if device not in folders:
            folders[device] = tmp_path_factory.mktemp("filled") / "cache"
            script = "os.umask(0)\n" + WORK
            assert python(script, FUSION_CACHE_DIR=folders[device], FUSION_DEVICE=device) == COLD
        return folders[device]

    return folder_for


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSION_DEVICE", "cpu")
    return tmp_path / "cache"


@pytest.fixture
def warm(device, folder, filled, monkeypatch):
    monkeypatch.setenv("FUSION_DEVICE", device)
    return shutil.copytree(filled(device), folder)


def test_a_second_process_compiles_nothing(warm):
    assert python(WORK) == WARM


def test_the_cache_is_private_whatever_the_umask(filled):
    folder = filled("cpu")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in folder.iterdir()} == {0o600}


def test_entries_that_others_could_have_written_are_not_used(folder, monkeypatch):
    cache.store("key", b"code")
    (entry,) = folder.iterdir()
    for mode, expected in [(0o620, None), (0o602, None), (0o644, b"code")]:
        entry.chmod(mode)
        assert cache.load("key") == expected
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.load("key") is None


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_BYTES", "100000")
    monkeypatch.setattr(cache, "_written_since_trim", None)
    folder.mkdir()
    foreign = [folder / "notes.kernel", folder / "download.partial"]
    for path in foreign:
        path.write_bytes(b"mine")
    cache.store("in use", b"code")
    for number in range(300):
        cache.store(str(number), bytes(2000))
        os.utime(cache._path(str(number)), (number, number))  # the file system's clock is too coarse
        assert sum(status.st_size for _, status in cache.entries()) <= 100_000
    assert cache.load("in use") == b"code" and cache.load("298") and cache.load("0") is None
    cache.clear()
    assert sorted(folder.iterdir()) == sorted(foreign)


def test_a_process_keeps_to_the_limit(folder, filled):
    shutil.copytree(filled("cpu"), folder)
    assert python("fx.negative(np.ones(9, np.int16))", FUSION_CACHE_BYTES=4000) == []
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 4000


def test_eight_processes_fill_it_at_once(device, folder, filled):
    # They meet before each write, so that the writes really collide. Each kernel is new to all of them.
    meeting = """
import pathlib, time
from fusion.core import cache
store, gate = cache.store, pathlib.Path(os.environ["GATE"])
def together(key, payload):
    name = cache._path(key).stem
    (gate / f"{name}.{os.getpid()}").touch()
    while len(list(gate.glob(name + ".*"))) < 8:
        time.sleep(0.01)
    for _ in range(20):
        store(key, payload)
        assert cache.load(key) is not None
cache.store = together
"""
    if device != "cpu":
        shutil.copytree(filled("cpu"), folder)  # spares eight compiles of the host's allocator
    (gate := folder.with_name("gate")).mkdir()
    children = [start(meeting + WORK, FUSION_DEVICE=device, GATE=gate) for _ in range(8)]
    try:
        assert [finish(child) for child in children] == [COLD] * 8
    finally:
        for child in children:
            child.kill()
    assert set(os.listdir(folder)) == {*os.listdir(filled(device)), *os.listdir(filled("cpu"))}
    assert python(WORK, FUSION_DEVICE=device) == WARM


def test_a_kill_in_the_middle_of_a_write(folder):
    # At its default, this signal ends the process within the system call that passes the limit.
    killed = """
import resource, signal
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""
    finish(start(killed + WORK), status=-signal.SIGXFSZ)
    assert [(entry.suffix, entry.stat().st_size) for entry in folder.iterdir()] == [(".partial", 500)]
    assert python(WORK) == COLD
    assert python(WORK) == WARM
    cache.clear()
    assert not os.listdir(folder)


def test_damaged_entries_are_compiled_again_and_mended(warm):
    damages = [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-99] + b"\xcc" * 99]
    for number, entry in enumerate(sorted(warm.iterdir())):
        entry.write_bytes(damages[number % 3](entry.read_bytes()))
    assert python(WORK) == COLD
    assert python(WORK) == WARM


def test_a_full_disk_only_costs_the_compiles(folder):
    full = "import resource\nsys.dont_write_bytecode = True\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    assert python(full + WORK) == COLD
    assert not os.listdir(folder)


def test_a_folder_that_cannot_be_made_only_costs_the_compiles(device, folder):
    folder.write_text("a plain file")
    assert python(WORK, FUSION_CACHE_DIR=folder / "beneath", FUSION_DEVICE=device) == COLD


def test_a_read_only_disk_is_still_read(warm):
    read_only = """
import errno
def refuse(event, args):
    writes = event in ("os.mkdir", "os.utime", "os.rename", "os.remove") or (event == "open" and args[2] & os.O_CREAT)
    if writes and str(args[0]).startswith(os.environ["FUSION_CACHE_DIR"]):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
sys.addaudithook(refuse)
"""
    before = sorted(os.listdir(warm))
    more = "assert fx.negative(x)[3] == -3\nprint(fx.stats().compiles)"
    assert python(read_only + WORK + more) == [*WARM, "1"]
    assert sorted(os.listdir(warm)) == before


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['NUMBA_CPU_NAME'] = 'generic'",
        "from fusion.core import cache; cache.VERSION += '.1'",
        "import llvmlite; llvmlite.__version__ += '.1'",
    ],
    ids=["cpu", "version", "llvm"],
)
def test_another_cpu_or_version_compiles_afresh(folder, filled, change):
    shutil.copytree(filled("cpu"), folder)
    assert python(change + WORK) == COLD


def test_another_driver_compiles_afresh(device, warm):
    if device == "cpu":
        pytest.skip("has no driver")
    change = "from fusion.gpu_kernels.driver import pyopencl\npyopencl().Device.driver_version = 'the next'\n"
    assert python(change + WORK) == COLD
