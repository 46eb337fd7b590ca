"""How a benchmark hands its figures to `python -m bench`, and how those are kept: one file for each machine."""

import json
import math
import os
import re
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
LOG = "BENCH_FIGURES"


def record(row, cells):
    """Add to a row of the running suite's table. Times are in seconds. A benchmark that runs alone keeps nothing."""
    if path := os.environ.get(LOG):
        cells = {column: float(f"{value:.4g}") for column, value in cells.items() if not math.isnan(value)}
        with open(path, "a", encoding="utf-8") as log:
            print(json.dumps([row, cells]), file=log)


def recorded(path):
    rows = {}
    for row, cells in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        rows.setdefault(row, {}).update(cells)
    return rows


def keep(title, suite, rows, packages):
    """Replace the figures of one suite on the machine with this title."""
    file = RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', title.lower()).strip('-')}.json"
    machine = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"suites": {}}
    machine |= {"title": title, "packages": machine.get("packages", {}) | packages}
    machine["suites"][suite] = rows
    text = re.sub(r"\n {4}|\n {3}(?=})", " ", json.dumps(machine, indent=1))  # a row to a line
    file.write_text(text + "\n", encoding="utf-8")


def machines():
    return [json.loads(file.read_text(encoding="utf-8")) for file in sorted(RESULTS.glob("*.json"))]
