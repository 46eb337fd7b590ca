"""Time whole programs under `fusion.jit` beside NumPy, and beside numba.njit where it takes the same source.

    python -m bench.programs loops             all of a kind
    python -m bench.programs effects train     some of them

Each program runs in a new process with an empty kernel cache, and is checked against NumPy on its first call and on
other data. "first" is the seconds that the first call takes; "lead" is the fastest peer's time over ours.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.programs import KINDS

ROOT = Path(__file__).parents[2]
COLUMNS = ("numpy", "numba", "fusion")
SLOW_NUMPY = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
MOST_SECONDS = 120


def measure(file, name, device):
    command = [sys.executable, "-m", "bench.programs.race", file, name, *([device] if device else [])]
    environment = {key: value for key, value in os.environ.items() if key not in SLOW_NUMPY}
    with tempfile.TemporaryDirectory() as cache:
        environment["FUSION_CACHE_DIR"] = cache
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=MOST_SECONDS, check=True
        )
    return json.loads(done.stdout.splitlines()[-1])


def report(file, names, options):
    """Print a table of these programs, and say whether all of them ran and met the options' bounds."""
    print(f"{file + ', ms':22}{''.join(f'{who:>10}' for who in COLUMNS)}{'lead':>8}{'first':>7}")
    leads, wait = [], 0
    for name in names:
        try:
            row = measure(file, name, options.device)
        except subprocess.TimeoutExpired:
            print(f"{name:22}failed: it took more than {MOST_SECONDS} s", flush=True)
        except subprocess.CalledProcessError as error:
            print(f"{name:22}failed: {(error.stderr or f'status {error.returncode}').splitlines()[-1]}", flush=True)
        else:
            leads.append(min(row["numpy"], row.get("numba", math.inf)) / row["fusion"])
            wait = max(wait, row["first"] - row["numpy"])
            cells = "".join(f"{row[who] * 1e3:10.3f}" if who in row else " " * 10 for who in COLUMNS)
            print(f"{name:22}{cells}{leads[-1]:8.3f}{row['first']:7.1f}", flush=True)
    failed = len(names) - len(leads)
    mean, worst = (statistics.geometric_mean(leads), min(leads)) if leads else (0, 0)
    print(f"{failed} failed; lead: geometric mean {mean:.3f}, worst {worst:.3f}; a first call adds up to {wait:.1f} s")
    return not failed and mean >= options.lead and worst >= options.floor and wait <= options.first


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m bench.programs", description=__doc__)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device")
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
