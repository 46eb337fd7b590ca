"""`--device` for the tests and the benchmarks."""

import gc
import os

import pytest

import fusion as fx
from tests import abilities

# PoCL otherwise compiles every kernel a second time, for the work-group size, which doubles the time of the suite.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# The collector would walk all that earlier tests have left in caches, again and again.
gc.set_threshold(20_000, 20, 50)


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="cpu, opencl, gpu or opencl:N; may be repeated")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        default = ["cpu"] if "benchmark" in metafunc.fixturenames else ["cpu", "opencl"]
        metafunc.parametrize("device", metafunc.config.getoption("device") or default, indirect=True)


def pytest_collection_modifyitems(config, items):
    """OpenCL compiles slowly. Unless a device is named, it gets only every third case of a test with many."""
    cases = {}
    for item in () if config.getoption("device") else items:
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "opencl":
            cases.setdefault(item.function, []).append(item)
    left_out = {item for own in cases.values() if len(own) > 3 for n, item in enumerate(reversed(own)) if n % 3}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
