"""Drivers that are missing or cannot work, and a PyOpenCL that cannot be imported."""

import pytest

from fusion.gpu_kernels.devices import opencl_backends
from tests.launches import best_backend
from tests.processes import python

HEAD = """
import contextlib, io, types, pytest
from fusion.__main__ import main
from fusion.gpu_kernels.driver import pyopencl
x = np.ones(3, np.float32)
def shown():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main(["devices"]) == 0
    return text.getvalue()
"""


@pytest.fixture(autouse=True)
def _no_default_device(monkeypatch):
    monkeypatch.delenv("FUSION_DEVICE", raising=False)


def test_the_verdict_agrees_with_pyopencl(tmp_path):
    script = """
cl, working = pyopencl(), set()
with contextlib.suppress(cl.LogicError):  # no driver at all
    for device in [device for platform in cl.get_platforms() for device in platform.get_devices()]:
        with contextlib.suppress(cl.Error):
            context = cl.Context([device])
            cl.Program(context, "__kernel void k(__global int *x) { *x = 1; }").build("-cl-std=CL1.2")
            working.add(device.name.strip())
assert {each.model for each in fx.devices()[1:] if not each.unusable} == working
"""
    python(HEAD + script, FUSION_CACHE_DIR=tmp_path)


def test_a_driver_whose_compiler_fails_until_it_is_mended(tmp_path):
    if {each._device.platform.name for each in (best_backend(), *opencl_backends())} != {"Portable Computing Language"}:
        pytest.skip("only PoCL's compiler can be broken from outside")
    broken = """
pyopencl().Device.type = pyopencl().device_type.GPU
assert fx.asarray(x).device == "cpu" == fx.asarray(x).to_device("auto").device
cause = "(?s)unusable: its driver cannot build a kernel.*error.*pocl-opencl-icd.*conda-forge"
for name in ("opencl:0", fx.devices()[1]):
    with pytest.raises(fx.DeviceError, match=cause):
        fx.add(x, 1, device=name)
assert not fx.is_supported(fx.add, x, 1, device="opencl:0")
assert all(line in shown() for line in fx.devices()[1].unusable.splitlines())
"""
    python(HEAD + broken, FUSION_CACHE_DIR=tmp_path, POCL_EXTRA_BUILD_FLAGS="-Dget_global_id=+")
    assert python("print(fx.devices()[1].unusable)", FUSION_CACHE_DIR=tmp_path) == ["None"]
    # A success is remembered, so that listing opens no context, until the driver changes.
    counting = """
cl, opened = pyopencl(), []
context, cl.Context = cl.Context, lambda devices: opened.append(devices) or context(devices)
print(fx.devices()[1].unusable, bool(opened), fx.stats().compiles, fx.stats().cache_loads)
"""
    assert python(HEAD + counting, FUSION_CACHE_DIR=tmp_path) == ["None", "False", "0", "0"]
    update = "pyopencl().Device.driver_version = 'the next'"
    assert python(HEAD + update + counting, FUSION_CACHE_DIR=tmp_path) == ["None", "True", "0", "0"]


@pytest.mark.parametrize(
    ("fault", "cause", "number"),
    [("version = 'OpenCL 1.1 Mesa'", "OpenCL 1.1 Mesa.*1.2", 0), ("compiler_available = False", "no compiler", -1)],
)
def test_a_working_device_is_chosen_over_a_better_one_that_is_unusable(fault, cause, number):
    best_backend()
    script = f"""
cl = pyopencl()
platforms = cl.get_platforms()
class Card:
    name, type, host_unified_memory, global_mem_size = "old card", cl.device_type.GPU, False, 1 << 50
    platform = types.SimpleNamespace(name="Clover", version="OpenCL 1.1")
    {fault}
    def __getattr__(self, name):
        return getattr(platforms[0].get_devices()[0], name)
class Platform:
    get_devices = lambda self: [Card()]
cl.get_platforms = lambda: [Platform(), *platforms]
card = fx.devices()[1:][{number}]
assert card.model == "old card" and "vendor's current driver" in card.unusable
working = next(each for each in fx.devices()[1:] if not each.unusable)
a = fx.asarray(x, device="opencl")
assert a.device == working.name and np.asarray(a + 1)[0] == 2
assert fx.asarray(x).device == (working.name if working.type == "gpu" else "cpu")
for name in [card.name] + ["gpu"] * (working.type != "gpu"):
    with pytest.raises(fx.DeviceError, match="old card. is unusable.*{cause}"):
        fx.set_device(name)
assert "unusable" in shown()
"""
    python(HEAD + script)


def test_looking_for_a_gpu_tries_no_other_device(tmp_path):
    best_backend()
    script = """
pyopencl().Device.type, pyopencl().Context = pyopencl().device_type.CPU, None
print(fx.asarray(x).device)
"""
    assert python(HEAD + script, FUSION_CACHE_DIR=tmp_path) == ["cpu"]


@pytest.mark.parametrize("error", ["ImportError", "AttributeError"])
def test_a_pyopencl_that_cannot_be_imported(tmp_path, error):
    (tmp_path / "pyopencl.py").write_text(f"raise {error}('built for another NumPy')")
    script = f"""
sys.path.insert(0, {str(tmp_path)!r})
cause = "PyOpenCL could not be imported: {error}: built for another NumPy"
with pytest.raises(fx.DeviceError, match=cause) as raised:
    fx.add(x, 1, device="opencl")
assert cause in shown() and "driver" not in shown() + str(raised.value)
print(len(fx.devices()), fx.asarray(x).device)
"""
    assert python(HEAD + script) == ["1", "cpu"]


def test_the_command_explains_a_missing_driver():
    script = """
pyopencl().get_platforms = list
assert shown().startswith("cpu")
assert all(word in shown() for word in ("No OpenCL device", "NVIDIA", "AMD", "Intel", "PoCL", "conda-forge"))
"""
    python(HEAD + script)
