"""Time whole programs under `fusion.jit` beside NumPy, and beside Numba, JAX and PyTorch where they have a version.

    python -m bench.programs loops             all of a kind
    python -m bench.programs effects train     some of them

Each contestant runs in a new process with empty caches, and is checked against NumPy. "first" is the seconds of our
first call, without `import fusion`, and "kernels" how many it compiles. "lead" is the time of the fastest rival over
ours: NumPy, for loops also numba.njit on the same source, and for grids every peer.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import figures
from bench.processes import ROOT, environment
from bench.programs import KINDS, PORTED, RIVALS

COLUMNS = ("numpy", "numba", "jax", "torch", "fusion")
# Ours, PoCL's and NVIDIA's. PyTorch keeps its own, and its first call is not shown.
CACHES = ("FUSION_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")
TURNS = 3
# With many cores, several contestants make their first calls at once. Warm calls always have the machine to themselves.
STARTED_TOGETHER = max(1, os.cpu_count() // 3)


class Runner:
    """The process of one contestant. If that fails, `error` is its last line."""

    def __init__(self, file, name, who, device):
        self.name, self.who, self.figures, self.error = name, who, {}, None
        self.folder = tempfile.TemporaryDirectory()
        command = [sys.executable, "-m", "bench.programs.race", file, name, who, *([device] if device else [])]
        caches = {variable: str(Path(self.folder.name, variable)) for variable in CACHES}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(command, cwd=ROOT, env=environment(**caches), text=True, **pipes)
        self.listen()

    def listen(self):
        line = ""
        for line in self.process.stdout:
            if line.startswith('{"'):
                self.figures = json.loads(line)
                return
        self.figures, self.error = {}, line.strip() or f"status {self.process.wait()}"

    def take_turn(self):
        if not self.error:
            print(file=self.process.stdin, flush=True)
            self.listen()

    def close(self):
        self.process.kill()
        self.process.communicate()
        self.folder.cleanup()


def contestants(file, name, peers):
    same_source = getattr(importlib.import_module(f"bench.programs.{file}"), "NUMBA", False)
    entered = [who for who in peers if name in PORTED[who] or (who == "numba" and same_source)]
    return ["fusion", *filter(importlib.util.find_spec, entered)]


def measure(file, names, options):
    """The name of each program with its figures, and the errors of its contestants."""
    for group in [names] if STARTED_TOGETHER > 1 else [[name] for name in names]:
        entries = [(name, who) for name in group for who in contestants(file, name, options.peers)]
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(STARTED_TOGETHER) as pool:
            started = pool.map(lambda entry: Runner(file, *entry, options.device), entries)
            runners = [stack.enter_context(contextlib.closing(runner)) for runner in started]
            for name in group:
                own = [runner for runner in runners if runner.name == name]
                for runner in own * TURNS:
                    runner.take_turn()
                row = {column: value for runner in own for column, value in runner.figures.items()}
                yield name, row, {runner.who: runner.error for runner in own if runner.error}


def report(file, names, options):
    """Print a table of these programs, and say whether all of them ran and met the options' bounds."""
    print(f"{file + ', ms':22}{''.join(f'{who:>10}' for who in COLUMNS)}{'lead':>8}{'first':>7}{'kernels':>9}")
    leads, wait, failed = [], 0, 0
    for name, row, errors in measure(file, names, options):
        figures.record(f"{file}.{name}", row)
        failed += bool(errors)
        for who, error in errors.items():
            print(f"{name:22}{who} failed: {error}", flush=True)
        if "fusion" in row:
            leads.append(min(row.get(who, math.inf) for who in RIVALS[options.kind]) / row["fusion"])
            wait = max(wait, row["fusion first"] - row["numpy"])
            cells = "".join(f"{row[who] * 1e3:10.3f}" if who in row else " " * 10 for who in COLUMNS)
            print(f"{name:22}{cells}{leads[-1]:8.3f}{row['fusion first']:7.2f}{row['kernels']:9}", flush=True)
    mean, worst = (statistics.geometric_mean(leads), min(leads)) if leads else (0, 0)
    print(f"{failed} failed; lead: geometric mean {mean:.3f}, worst {worst:.3f}; a first call adds up to {wait:.1f} s")
    return not failed and mean >= options.lead and worst >= options.floor and wait <= options.first


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m bench.programs", description=__doc__)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device")
    parser.add_argument("--peers", nargs="*", choices=PORTED, default=list(PORTED), help="by default, all of them")
    parser.add_argument("--lead", type=float, default=0, help="exit 1 if a geometric mean lead is below this")
    parser.add_argument("--floor", type=float, default=0, help="exit 1 if any lead is below this")
    parser.add_argument("--first", type=float, default=math.inf, help="exit 1 if a first call adds more seconds")
    options = parser.parse_intermixed_args(arguments)
    files = {
        function.__name__: file
        for file in KINDS[options.kind]
        for function in importlib.import_module(f"bench.programs.{file}").PROGRAMS
    }
    if unknown := [name for name in options.names if name not in files]:
        parser.error(f"there is no program {unknown[0]!r}; choose from {', '.join(files)}")
    tables = {}
    for name in options.names or files:
        tables.setdefault(files[name], []).append(name)
    passed = [report(file, names, options) for file, names in tables.items()]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
