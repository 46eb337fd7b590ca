"""`--log2` for the benchmarks, and the record of where they ran."""

import os
from importlib import metadata

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take three quarters of a GPU

PACKAGES = ("numpy", "numba", "jax", "torch", "numexpr")


def pytest_addoption(parser):
    parser.addoption(
        "--log2", action="append", type=int, help="elements in a workload, as a power of 2; may be repeated"
    )


def pytest_generate_tests(metafunc):
    if "log2" in metafunc.fixturenames:
        metafunc.parametrize("log2", metafunc.config.getoption("log2") or [20])


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    import fusion as fx

    machine_info["devices"] = {device.name: device.model for device in fx.devices()}
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    machine_info["packages"] = {name: installed[name] for name in PACKAGES if name in installed}
