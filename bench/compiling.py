"""Time the compiling of each CPU kernel of the whole programs and the workloads, and print the median.

    python -m bench.compiling [NAME ...]

Kernels are compiled one at a time into an empty cache. A kernel's time runs from writing its LLVM IR to storing its
object code. One that several programs share counts once.
"""

import argparse
import importlib
import os
import statistics
import tempfile
import time
import warnings
from unittest import mock

import numpy as np

import fusion as fx
from bench import figures, odd_workloads, workloads
from bench.programs import KINDS
from fusion.core.counters import counters
from fusion.cpu_kernels import compiler

ELEMENTS = 1 << 20


def cases():
    """By name, each function with a maker of its arguments."""
    found = {}
    for file in (file for files in KINDS.values() for file in files):
        for function, make in importlib.import_module(f"bench.programs.{file}").PROGRAMS.items():
            found[function.__name__] = function, make
    for name, (function, make) in (workloads.WORKLOADS | odd_workloads.WORKLOADS).items():
        found[name] = function, lambda rng, make=make: make(rng, ELEMENTS)
    return found


def compile_times(function, args):
    """The seconds of each kernel that the call compiles."""
    seconds, prepare = [], compiler.prepare

    def one_by_one(units):
        for unit in units:
            before, start = counters.compiles, time.perf_counter()
            prepare([unit])
            seconds.extend([time.perf_counter() - start] * (counters.compiles - before))

    with mock.patch.object(compiler, "prepare", one_by_one), warnings.catch_warnings(action="ignore"):
        fx.jit(function, device="cpu")(*args)
    return seconds


def measure(names=()):
    """By name, the seconds of the new kernels of each case. Those that this process has compiled are not new."""
    known = cases()
    importlib.import_module("fusion.cpu_kernels.compilation")  # the import of Numba belongs to no kernel
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FUSION_CACHE_DIR=cache):
        for name in names or known:
            function, make = known[name]
            yield name, compile_times(function, make(np.random.default_rng(0)))


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m bench.compiling", description=__doc__)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("names", nargs="*")
    names = parser.parse_args(arguments).names
    if unknown := set(names) - set(cases()):
        parser.error(f"there is no program or workload {min(unknown)!r}")
    every = []
    for name, seconds in measure(names):
        every += seconds
        print(f"{name:22}", *(f"{each * 1e3:.0f}" for each in seconds), flush=True)
    if every:
        figures.record(f"compiling the median of {len(every)} kernels", {"fusion": statistics.median(every)})
        figures.record("compiling the slowest", {"fusion": max(every)})
        median, longest = statistics.median(every) * 1e3, max(every) * 1e3
        print(
            f"{len(every)} kernels in {sum(every):.1f} s; the median takes {median:.1f} ms, the longest {longest:.0f}"
        )


if __name__ == "__main__":
    main()
