"""`--device` for the tests and the benchmarks."""

import os

import pytest
from platformdirs import user_cache_dir

# PoCL otherwise compiles every kernel a second time, for the work-group size, which doubles the time of the suite.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# Two processes that compile one kernel at once can fail to rename a file in PoCL's own cache.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["POCL_CACHE_DIR"] = os.path.join(os.environ.get("POCL_CACHE_DIR") or user_cache_dir("pocl"), worker)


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
