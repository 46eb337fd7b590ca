"""Time the first call of each whole program, in a new process with empty caches.

    python -m bench.first_calls [--device opencl] [NAME ...]

"adds" is the seconds of the first call less those of the second. It includes loading the compiler and the driver, but
not `import fusion`.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import fusion as fx
from bench.programs import KINDS

ROOT = Path(__file__).parent.parent
# Ours, PoCL's and NVIDIA's.
CACHES = ("FUSION_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")
MOST_SECONDS = 300


def programs():
    """By name, the file of each."""
    files = (importlib.import_module(f"bench.programs.{file}") for files in KINDS.values() for file in files)
    return {function.__name__: file.__name__ for file in files for function in file.PROGRAMS}


def call_twice(file, name, device):
    """In the new process."""
    source = importlib.import_module(file)
    function, seconds = getattr(source, name), []
    jitted = fx.jit(function, device=device)
    for _ in range(2):
        args = source.PROGRAMS[function](np.random.default_rng(0))
        with warnings.catch_warnings(action="ignore"):
            start = time.perf_counter()
            jitted(*args)
            seconds.append(time.perf_counter() - start)
    print(json.dumps({"first": seconds[0], "adds": seconds[0] - seconds[1], "kernels": fx.stats().compiles}))


def measure(names=(), device="cpu"):
    """The name of each program, with the seconds of its "first" call, those that this "adds", and its "kernels"."""
    files = programs()
    for name in names or files:
        script = f"from bench.first_calls import call_twice; call_twice({files[name]!r}, {name!r}, {device!r})"
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {variable: os.path.join(folder, variable) for variable in CACHES}
            command = [sys.executable, "-c", script]
            printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=MOST_SECONDS)
        yield name, json.loads(printed.splitlines()[-1])


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m bench.first_calls", description=__doc__)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.names) - set(programs()):
        parser.error(f"there is no program {min(unknown)!r}")
    print(f"{'':22}{'first':>7}{'adds':>7}{'kernels':>9}")
    added = {}
    for name, row in measure(options.names, options.device):
        added[name] = row["adds"]
        print(f"{name:22}{row['first']:7.2f}{row['adds']:7.2f}{row['kernels']:9}", flush=True)
    median, worst = statistics.median(added.values()), max(added, key=added.get)
    print(f"the median program adds {median:.2f} s to its first call; {worst} adds the most, {added[worst]:.2f} s")


if __name__ == "__main__":
    main()
