"""Writes docs/performance.md and the README's table from the files in bench/results/: `python -m bench.report`.

The page's text is in performance.md beside this file, where each `$name` stands for tables that are made here.
"""

import math
import re
import statistics
from pathlib import Path
from string import Template

from bench import figures
from bench.processes import ROOT
from bench.programs import HEADLINE, KINDS, RIVALS

PEERS = {
    "numpy": "NumPy",
    "numexpr": "numexpr",
    "numba": "Numba",
    "jax": "JAX",
    "cupy": "CuPy",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "litert": "LiteRT",
}
STENCIL_PEERS = {"numpy": "NumPy", "copy": "`np.copy` under `jit`"}
# A lead below this is a loss; above it, runs on a shared machine do not tell.
TIE = 0.95
MARKS = "<!-- from here to the next mark is written by `make bench` -->\n", "<!-- end of the figures -->\n"


def figure(value, scale=1):
    if value is None:
        return ""
    value *= scale
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value):
    return "" if value is None else f"{value:.0f}" if value >= 9.95 else f"{value:.{1 if value >= 1.995 else 2}f}"


def lead(row, peers=PEERS):
    times = [row[peer] for peer in peers if peer in row]
    return min(times) / row["fusion"] if times and "fusion" in row else None


def table(header, rows, labels=1):
    lines = [header, ["---"] * labels + ["---:"] * (len(header) - labels), *rows]
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def folded(summary, text):
    return f"<details><summary>{summary}</summary>\n\n{text}\n</details>\n"


def label(name):
    """Names in the code are set as code."""
    name = name.partition(".")[2] if re.fullmatch(r"\w+\.\w+", name) else name
    return re.sub(r"^([a-z]\w*)(?=$|,)", r"`\1`", name).replace("2**", "2^")


def seconds_in(column):
    return lambda row: f"{row[column]:.2f}" if column in row else ""


def race_table(corner, rows, scale, peers=PEERS, extras=None):
    """The times of those peers that have any, ours, the lead, and `extras`: by heading, a function of the row."""
    columns = {who: name for who, name in peers.items() if any(who in row for row in rows.values())}
    columns["fusion"] = "fusion"
    extras = {"Lead": lambda row: ratio(lead(row, peers))} | (extras or {})
    lines = [
        [label(name), *(figure(row.get(who), scale) for who in columns), *(cell(row) for cell in extras.values())]
        for name, row in rows.items()
    ]
    return table([corner, *columns.values(), *extras], lines)


def each_machine(machines, suite):
    return [(machine["title"], machine["suites"][suite]) for machine in machines if suite in machine["suites"]]


def races(machines, suite, scale, **options):
    return [race_table(title, rows, scale, **options) for title, rows in each_machine(machines, suite)]


def programs_of(machine):
    """By file, the rows of its programs."""
    files = {}
    for suite in ("programs", "grids", "products"):
        for key, row in machine["suites"].get(suite, {}).items():
            file, name = key.split(".")
            files.setdefault(file, {})[name] = row
    return files


def headline(machine):
    known = {name: row for rows in programs_of(machine).values() for name, row in rows.items()}
    rows, compilers = {HEADLINE[name]: known.get(name, {}) for name in HEADLINE}, ("numba", "jax", "fusion")

    def cell(row, who):
        time, is_best = figure(row.get(who), 1e3), row.get(who) == min(row.get(each, math.inf) for each in compilers)
        first = f" ({row[f'{who} first']:.1f} s)" if f"{who} first" in row else ""
        return (f"**{time}**" if is_best else time) + first

    def over_all(average, value):
        """For each contestant; it is left empty unless every program has it."""
        found = [[value(row, who) for row in rows.values()] for who in ("numpy", *compilers)]
        return [None if None in values else average(values) for values in found]

    speeds = over_all(statistics.geometric_mean, lambda row, who: row["numpy"] / row[who] if who in row else None)
    lines = [
        [name, figure(row.get("numpy"), 1e3), *(cell(row, who) for who in compilers)] for name, row in rows.items()
    ]
    lines.append(["*Times as fast as NumPy, geometric mean*", "", *map(ratio, speeds[1:])])
    for title, column in {"*First call, median*": "first", "*Import before that*": "import"}.items():
        medians = over_all(statistics.median, lambda row, who, column=column: row.get(f"{who} {column}"))
        lines.append([title, *("" if each is None else f"{each:.1f} s" for each in medians)])
    return table([f"Milliseconds (first call); {machine['title']}", "NumPy", "Numba", "JAX", "fusion"], lines)


def with_programs(machines):
    return [machine for machine in machines if "programs" in machine["suites"]]


def mean_and_worst(leads):
    worst = min(leads, key=leads.get)
    return [ratio(statistics.geometric_mean(leads.values())), f"{ratio(leads[worst])} ({label(worst)})"]


def all_programs(machine):
    summary, tables, files = [], [], programs_of(machine)
    kinds = {file: kind for kind in KINDS for file in KINDS[kind] if file in files}
    for file, kind in kinds.items():
        rows, rivals = files[file], {who: PEERS[who] for who in RIVALS[kind]}
        if leads := {name: lead(row, rivals) for name, row in rows.items() if "fusion" in row}:
            firsts = [rows[name]["fusion first"] for name in leads]
            counted = str(len(rows)) if len(leads) == len(rows) else f"{len(leads)} of {len(rows)}"
            over = ", ".join(name for who, name in rivals.items() if any(who in row for row in rows.values()))
            waits = f"{min(firsts):.1f} to {max(firsts):.1f}"
            summary.append([f"`{file}.py`", over, counted, *mean_and_worst(leads), waits])
        tables.append(race_table(f"`{file}.py`", rows, 1e3, rivals, {"First call, s": seconds_in("fusion first")}))
    header = [machine["title"], "Beside", "Programs", "Mean lead", "Worst", "First call, s"]
    return table(header, summary, labels=2) + "\n" + folded("Each program, in milliseconds", "\n".join(tables))


def kernels(machine):
    rows = machine["suites"].get("kernels", {}) | machine["suites"].get("large-kernels", {})
    by_size, calls = {}, {name: row for name, row in rows.items() if "2**" not in name}
    for key in [key for key in rows if key not in calls]:
        name, log2 = key.split(", 2**")
        by_size.setdefault(int(log2), {})[name] = rows[key]
    of_copy = {"Of copy": lambda row: f"{row['copy'] / row['fusion']:.0%}" if {"copy", "fusion"} <= set(row) else ""}
    summary, tables = [], []
    for log2, sized in sorted(by_size.items()):
        if leads := {name: lead(row) for name, row in sized.items() if lead(row)}:
            summary.append([f"2^{log2} elements", str(len(leads)), *mean_and_worst(leads)])
        tables.append(race_table(f"2^{log2} elements", sized, 1e6, extras=of_copy))
    if calls:
        tables.append(race_table("Single calls", calls, 1e6, PEERS | {"cpu": "fusion on the CPU"}))
    details = folded("Each workload, in microseconds", "\n".join(tables))
    return table([machine["title"], "Workloads", "Mean lead", "Worst"], summary) + "\n" + details if rows else ""


def compiling(title, rows):
    lines = [
        [name.capitalize(), *(figure(row.get(who), 1e3) for who in ("numpy", "jax", "fusion"))]
        for name, row in rows.items()
    ]
    return table([title, "NumPy", "JAX", "fusion"], lines)


def losses(machine):
    lines = []
    for suite, rows in machine["suites"].items():
        peers = STENCIL_PEERS if suite == "stencils" else PEERS
        lost = sorted((share, name) for name, row in rows.items() if (share := lead(row, peers)) and share < TIE)
        winners = [min(sorted(peers.keys() & rows[name]), key=rows[name].get) for _, name in lost]
        cells = [
            f"{label(name)}: {share:.2f} of {peers[who]}" for (share, name), who in zip(lost, winners, strict=True)
        ]
        lines += [[suite, "<br>".join(cells)]] if cells else []
    return table([machine["title"], "Our share of the fastest peer's speed"], lines, labels=2) if lines else ""


def sections(machines):
    sizes = {"A repeated size": lambda row: figure(row["repeated"], 1e6), "Recorded": lambda row: f"{row['traces']:g}"}
    models = {
        "Lead later": lambda row: ratio(row["lead later"]),
        "Lead in all": lambda row: ratio(row["lead in all"]),
        "First result, s": seconds_in("fusion first"),
    }
    return {
        "headline": map(headline, with_programs(machines)),
        "programs": [all_programs(machine) for machine in machines if programs_of(machine)],
        "losses": filter(None, map(losses, machines)),
        "stencils": races(machines, "stencils", 1e3, peers=STENCIL_PEERS),
        "compiling": [compiling(*each) for each in each_machine(machines, "compiling")],
        "sizes": races(machines, "sizes", 1e6, extras=sizes),
        "kernels": filter(None, map(kernels, machines)),
        "library": races(machines, "library", 1e3, peers=PEERS | {"the CPU": "fusion on the CPU"}),
        "networks": races(machines, "networks", 1e3),
        "attention": races(machines, "attention", 1e3),
        "quantized": races(machines, "quantized", 1e6),
        "models": races(machines, "models", 1e3, extras=models),
        "gpt2": races(machines, "gpt2", 1e3),
        "machines": [
            "".join(
                f"- {machine['title']}: {', '.join(map(' '.join, machine['packages'].items()))}.\n"
                for machine in machines
            )
        ],
    }


def page(machines):
    texts = {name: "\n".join(tables).rstrip() or "Not measured." for name, tables in sections(machines).items()}
    return Template(Path(__file__).with_name("performance.md").read_text(encoding="utf-8")).substitute(texts)


def readme(text, machines):
    """It shows the first machine that has run the whole programs."""
    before, after = text.partition(MARKS[0])[0], text.partition(MARKS[1])[2]
    return "\n".join([before + MARKS[0], *map(headline, with_programs(machines)[:1]), MARKS[1] + after])


def write():
    machines, front = figures.machines(), ROOT / "README.md"
    (ROOT / "docs" / "performance.md").write_text(page(machines), encoding="utf-8")
    front.write_text(readme(front.read_text(encoding="utf-8"), machines), encoding="utf-8")


if __name__ == "__main__":
    write()
