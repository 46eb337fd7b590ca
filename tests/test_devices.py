"""Choosing a device, and asking about a call without making it."""

import asyncio
import dataclasses
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from fusion._run import devices

X = np.arange(6, dtype=np.float32)
double = fx.jit(lambda x: x * 2)


def runs_on(function=double, *args, **options):
    return function.explain(*(args or (X,)), **options).kernels[0].device


@pytest.fixture
def other(device):
    """The name of an OpenCL device, with no default device set."""
    if device == "cpu":
        pytest.skip("needs a second device")
    token = devices._scoped_default.set(None)
    yield fx.asarray(X, device=device).device
    devices._scoped_default.reset(token)
    fx.set_device(None)


def test_the_first_way_of_choosing_decides(other, monkeypatch):
    monkeypatch.delenv("FUSION_DEVICE", raising=False)
    assert runs_on() == "cpu"
    monkeypatch.setenv("FUSION_DEVICE", other)
    assert runs_on() == other == fx.asarray(X).device
    fx.set_device("cpu")
    assert runs_on() == "cpu"
    with fx.use_device(other):
        assert runs_on() == other
        assert runs_on(double, fx.asarray(X, device="cpu")) == "cpu"
        assert runs_on(fx.jit(lambda x: x * 2, device="cpu")) == "cpu" == runs_on(fx.negative, device="cpu")
    assert runs_on() == "cpu"


def test_a_warm_call_follows_a_change_of_device(other, monkeypatch):
    backend, uploads = devices.resolve(other).backend, []
    upload = backend.upload
    monkeypatch.setattr(backend, "upload", lambda host: uploads.append(1) or upload(host))
    function = fx.jit(lambda x: x * 2)
    for name, expected in (("cpu", 0), (other, 1), ("cpu", 1), (other, 2)):
        with fx.use_device(name):
            assert_array_equal(function(X), X * 2, strict=True)
        assert len(uploads) == expected


def test_use_device_is_per_thread_and_task(other):
    seen = []

    async def task(name):
        with fx.use_device(name):
            await asyncio.sleep(0)
            seen.append(runs_on())

    async def both():
        await asyncio.gather(task(other), task("cpu"))

    asyncio.run(both())
    with fx.use_device(other):
        thread = threading.Thread(target=lambda: seen.append(runs_on()))
        thread.start()
        thread.join()
    assert seen == [other, "cpu", "cpu"]


def test_an_array_elsewhere_is_an_error_that_names_to_device(other):
    here, there = fx.asarray(X, device="cpu"), fx.asarray(X, device=other)
    for call in (
        lambda: here + there,
        lambda: fx.add(there, 1, device="cpu"),
        lambda: fx.jit(lambda x: x + 1, device=other)(here),
        lambda: fx.jit(lambda x, y: x + y)(here, there),
    ):
        with pytest.raises(fx.DeviceError, match="to_device"):
            call()
    assert_array_equal(here.to_device(other) + there, X * 2)
    assert there.to_device(other) is there and (there + 1).to_device("cpu").device == "cpu"


def test_absent_devices_are_errors_with_a_remedy():
    for call in (lambda: fx.add(X, 1, device="opencl:99"), lambda: fx.set_device("opencl:99")):
        with pytest.raises(fx.DeviceError, match=r"(?s)no device 'opencl:99'.*driver"):
            call()
    with pytest.raises(TypeError, match="a device is a name"):
        fx.asarray(X, device=3)


def test_a_device_without_float64(other, monkeypatch):
    backend = devices.resolve(other).backend
    monkeypatch.setattr(backend, "info", dataclasses.replace(backend.info, lacks=("float64",)))
    wide = X.astype(np.float64)
    for call in (lambda: fx.subtract(wide, 1.25, device=other), lambda: fx.asarray(wide, device=other)):
        with pytest.raises(fx.UnsupportedError, match=r"lacks float64.*float32"):
            call()
    assert not fx.is_supported(fx.exp, wide, device=other) and fx.is_supported(fx.exp, X, device=other)
    automatic = fx.asarray(X, device=other)
    automatic._storage.placement = automatic._storage.placement._replace(named=False)
    result = (automatic * 2).astype(np.float64) / 3
    assert result.device == "cpu"
    assert_array_equal(result + automatic, wide * 2 / 3 + X)


def test_devices_lists_the_cpu_first(device):
    listed = fx.devices()
    assert listed[0].name == "cpu" and [d.name for d in listed[1:]] == [f"opencl:{n}" for n in range(len(listed) - 1)]
    assert all(d.memory > 0 and d.vendor and d.type in ("cpu", "gpu", "accelerator") for d in listed)


def test_validate_and_is_supported_run_nothing(device):
    before, spec = fx.stats(), fx.Spec((1 << 20, 1 << 12), "float16")
    assert fx.validate(fx.add, spec, fx.Spec(1 << 12, "int16")) == fx.Spec(spec.shape, "float32")
    assert fx.validate(fx.sum, spec, axis=0, keepdims=True) == fx.Spec((1, 1 << 12), "float16")
    assert fx.validate(fx.jit(lambda x: (x.T, {"m": x.max()})), X) == (fx.Spec(6, "f"), {"m": fx.Spec((), "f")})
    assert fx.is_supported(fx.gelu, spec, approximate="tanh") and fx.is_supported(double, fx.asarray(X) + 1)
    assert not fx.is_supported(fx.gelu, fx.Spec(3, "f"), approximate="fast")
    assert not fx.is_supported(fx.add, fx.Spec(3, "timedelta64[s]"), 1)
    assert not fx.is_supported(fx.add, X, 1, device="opencl:99")
    with pytest.raises(ValueError, match=r"broadcast together with shapes \(2,\) \(3,\)"):
        fx.validate(fx.add, fx.Spec(2, "f"), fx.Spec(3, "f"))
    with pytest.raises(TypeError):
        fx.validate(fx.left_shift, X, 1)
    with pytest.raises(fx.UnsupportedError):
        fx.validate(fx.jit(np.poly, strict=True), X)
    assert fx.stats() == before


def test_explain_has_a_kernel_for_each_launch(device):
    function = fx.jit(lambda x, y: x * np.exp(y) + 1)
    args = np.ones((8, 6), np.float32), X
    explanation, before = function.explain(*args), fx.stats().launches
    function(*args)
    assert fx.stats().launches - before == len(explanation.kernels) == 2
    first, second = explanation.kernels
    assert first.operations == ("exp",) and "broadcast" in first.reason
    assert (second.kind, second.bytes_read, second.bytes_written) == ("map", 216, 192)
    assert ("define" if device == "cpu" else "__kernel") in second.source
