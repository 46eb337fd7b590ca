"""`--log2` for the benchmarks that pytest runs, and the record of their figures."""

import os

import pytest

from bench import figures

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take three quarters of a GPU


def pytest_addoption(parser):
    parser.addoption(
        "--log2", action="append", type=int, help="elements in a workload, as a power of 2; may be repeated"
    )


def pytest_generate_tests(metafunc):
    if "log2" in metafunc.fixturenames:
        metafunc.parametrize("log2", metafunc.config.getoption("log2") or [20])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A benchmark that has passed its checks is a cell: its group is the row, and its `peer` the column."""
    outcome = yield
    benchmark, peer = item.funcargs.get("benchmark"), item.funcargs.get("peer")
    if peer and benchmark and benchmark.stats:
        row = benchmark.group.replace(f", {item.funcargs['device']}", "")
        figures.record(row, {peer: benchmark.stats.stats.min / benchmark.extra_info.get("calls", 1)})
    return outcome
