"""OpenCL kernels that build, and then fail or give a wrong answer."""

import shutil

import pytest

from fusion.gpu_kernels.devices import opencl_backends
from tests.launches import best_backend
from tests.processes import python

HEAD = "import pytest\nx = np.ones(3, np.float32)\n"
WORKS = HEAD + "print(fx.add(x, 1, device='opencl:0')[0])"


@pytest.fixture
def caches(tmp_path, monkeypatch):
    if {each._device.platform.name for each in (best_backend(), *opencl_backends())} != {"Portable Computing Language"}:
        pytest.skip("only PoCL can be broken from outside")
    monkeypatch.delenv("FUSION_DEVICE", raising=False)
    return {"FUSION_CACHE_DIR": tmp_path / "fusion", "POCL_CACHE_DIR": tmp_path / "pocl"}


@pytest.fixture
def without_linker(caches, tmp_path):
    """PoCL runs `ld` as a kernel first runs. Its own cache is apart, since that would hold linked kernels."""
    settings = {**caches, "POCL_CACHE_DIR": tmp_path / "unlinked", "PATH": tmp_path}
    script = """
import pyopencl as cl
queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()))
launch = cl.Program(queue.context, "__kernel void k() {}").build().k(queue, (1,), None)
queue.finish()
print(launch.command_execution_status)
"""
    if not shutil.which("ld") or python(script, prelude="", PYOPENCL_NO_CACHE=1, **settings) == ["0"]:
        pytest.skip("this PoCL does not take its linker from the PATH")
    return settings


def test_a_device_that_builds_but_cannot_run_is_unusable_until_it_is_mended(caches, without_linker):
    script = """
assert "cannot run a kernel" in fx.devices()[1].unusable
with pytest.raises(fx.DeviceError, match="unusable.*no ld on the PATH"):
    fx.add(x, 1, device="opencl")
"""
    python(HEAD + script, **without_linker)
    assert python(WORKS, **caches) == ["2.0"]


def test_a_device_that_gives_a_wrong_answer_is_unusable(caches):
    unusable = python("print(fx.devices()[1].unusable)", POCL_EXTRA_BUILD_FLAGS="-Dfloat=int", **caches)
    assert "wrong answer" in " ".join(unusable)


@pytest.mark.parametrize(
    "work",
    [
        "fx.add(x, 1, device='opencl:0')",
        "fx.evaluate(b); fx.synchronize()",
        "fx.evaluate(b); queue.finish(); np.asarray(b)",  # the download itself then succeeds
        "fx.evaluate(b); queue.finish(); [double(a) for _ in range(1000)]",
    ],
)
def test_a_kernel_that_fails_is_an_error_and_stays_one(caches, without_linker, work):
    assert python("print(fx.devices()[1].unusable)", **caches) == ["None"]
    script = f"""
from fusion.gpu_kernels import session
session.WINDOW = 2
a, queue, double = fx.asarray(x, device="opencl:0"), fx.opencl_queue("opencl:0"), fx.jit(lambda a: a * 2)
b = a + 1
with pytest.raises(fx.DeviceError, match="a kernel has failed.*no ld on the PATH"):
    {work}
with pytest.raises(fx.DeviceError, match="a kernel has failed"):
    np.asarray(b)
assert fx.add(x, 1, device="cpu")[0] == 2
"""
    python(HEAD + script, **without_linker)
    assert python(WORKS, **caches) == ["2.0"]
