"""`--device` for the tests and the benchmarks."""

import os

import pytest

import fusion as fx
from tests import abilities

# PoCL otherwise compiles every kernel a second time, for the work-group size, which doubles the time of the suite.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="cpu, opencl, gpu or opencl:N; may be repeated")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        default = ["cpu"] if "benchmark" in metafunc.fixturenames else ["cpu", "opencl"]
        metafunc.parametrize("device", metafunc.config.getoption("device") or default, indirect=True)


@pytest.fixture
def device(request):
    """The name of a device, which is the default one during the test."""
    try:
        with fx.use_device(request.param):
            pass
    except fx.DeviceError as error:
        required = os.environ.get("CI") or request.config.getoption("device")
        (pytest.fail if required else pytest.skip)(str(error))
    with fx.use_device(request.param), abilities.under_test(request.param):
        yield request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that computes in float64 is skipped on a device that lacks it."""
    try:
        return (yield)
    except fx.UnsupportedError as error:
        if abilities.is_refusal(error) and not item.get_closest_marker("without_float64"):
            abilities.need("float64")
        raise
