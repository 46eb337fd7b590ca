"""`--device` for the tests and the benchmarks."""

import os

import pytest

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
    import fusion as fx

    try:
        with fx.use_device(request.param):
            pass
    except fx.DeviceError as error:
        required = os.environ.get("CI") or request.config.getoption("device")
        (pytest.fail if required else pytest.skip)(str(error))
    with fx.use_device(request.param):
        yield request.param
