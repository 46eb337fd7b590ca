"""Writes docs/performance.md and its chart from pytest-benchmark results.

    python -m bench.report [RESULTS.json ...]

Each file that is given replaces the matching figures in bench/results/, where there is one file for each device.
"""

import argparse
import json
import math
import re
from collections import defaultdict
from pathlib import Path

from bench import odd_workloads, workloads

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"
PEERS = {"numpy": "NumPy", "numexpr": "numexpr", "jax": "jax.jit", "torch": "torch.compile"}
SETS = {"workloads": "Reference workloads", "odd workloads": "Other formulas, odd lengths and ragged rows"}

INTRODUCTION = """\
# Performance

![The lead over the fastest peer on each workload](performance.png)

`make bench` measures this machine and writes this page again; `make bench DEVICE=gpu LOG2="10 26"` does so for a GPU.
The workloads are plain NumPy functions in `bench/workloads.py` and `bench/odd_workloads.py`, run in the default mode,
not `fastmath`. Data is resident on the device, and every contestant allocates its result and is checked against NumPy.

Times are in microseconds, the best of several runs. **Lead** is the time of the fastest peer over ours. **Of copy** is
the time of our own copy kernel, moving as many bytes as the workload must, over ours: near 100%, memory is the limit.
On a CPU, much of the lead on large arrays comes from reusing the memory of earlier results, where the peers fault in
fresh pages. The two-core machine is a shared one: a time can double from run to run if it is a few microseconds, or if
the data nearly fills the last cache, as that of `adam` does at 2^20. An empty cell was not measured.
[Quantized data](quantization.md), [networks](networks.md) and [start-up](reliability.md) have their own figures.
"""


def absorb(path):
    """Keep the best time of each benchmark in a results file."""
    run = json.loads(Path(path).read_text(encoding="utf-8"))
    machine = run["machine_info"]
    for benchmark in run["benchmarks"]:
        labels = dict(benchmark["extra_info"])
        if "section" not in labels:
            continue
        device, calls = labels.pop("device"), labels.pop("calls")
        brand = re.sub(r"\((R|TM)\)| Processor", "", machine["cpu"]["brand_raw"])
        cpu = f"{brand}, {machine['cpu']['count']} cores"
        title = cpu if device == "cpu" else machine["devices"][device]
        file = RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', title.lower()).strip('-')}.json"
        kept = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"microseconds": {}}
        key = "|".join(
            str(each) for each in (labels["section"], labels.get("log2") or labels.get("size", 0), labels["name"])
        )
        kept["microseconds"].setdefault(key, {})[labels["peer"]] = float(
            f"{benchmark['stats']['min'] / calls * 1e6:.4g}"
        )
        kept.update(title=title, packages=machine["packages"])
        RESULTS.mkdir(exist_ok=True)
        file.write_text(json.dumps(kept, indent=1) + "\n", encoding="utf-8")


def _place(name):
    names = [*workloads.WORKLOADS, *odd_workloads.WORKLOADS]
    return names.index(name) if name in names else -1


def load():
    """For each device: its title, its packages, and `times[section][size][name][peer]`."""
    for file in sorted(RESULTS.glob("*.json")):
        kept = json.loads(file.read_text(encoding="utf-8"))
        times = defaultdict(lambda: defaultdict(dict))
        for key, by_peer in sorted(kept["microseconds"].items(), key=lambda item: _place(item[0].split("|")[2])):
            section, size, name = key.split("|")
            times[section][int(size)][name] = by_peer
        yield kept["title"], kept["packages"], times


def lead(by_peer):
    return min(time for peer, time in by_peer.items() if peer in PEERS) / by_peer["fusion"]


def table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "".join("| " + " | ".join(str(cell) for cell in line) + " |\n" for line in lines)


def figure(time):
    return "" if time is None else f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def races(devices):
    for title, _, times in devices:
        for section in SETS:
            for log2, by_name in sorted(times[section].items()):
                yield title, section, log2, by_name


def summary(devices):
    rows, losses = [], []
    for title, section, log2, by_name in races(devices):
        leads = {name: lead(by_peer) for name, by_peer in by_name.items()}
        worst = min(leads, key=leads.get)
        mean = math.prod(leads.values()) ** (1 / len(leads))
        rows.append([title, section, f"2^{log2}", f"{mean:.2f}", f"{leads[worst]:.2f} ({worst})"])
        if lost := [f"`{name}`" for name, value in leads.items() if value < 1]:
            losses.append(f"- {title}, {section}, 2^{log2} elements: {', '.join(lost)}\n")
    overview = table(["Device", "Set", "Elements", "Geometric mean lead", "Worst"], rows)
    return (
        f"## Summary\n\n{overview}\n### Where we lose\n\n{''.join(losses) or 'Nowhere in these runs.'}".rstrip() + "\n"
    )


def workload_table(by_name):
    peers = [peer for peer in PEERS if any(peer in by_peer for by_peer in by_name.values())]
    rows = [
        [
            f"`{name}`",
            *(figure(each.get(peer)) for peer in (*peers, "fusion")),
            f"{lead(each):.2f}",
            f"{each['copy'] / each['fusion']:.0%}",
        ]
        for name, each in by_name.items()
    ]
    return table(["Workload", *(PEERS[peer] for peer in peers), "fusion", "Lead", "Of copy"], rows)


def sized_table(by_size, columns):
    rows = [
        [f"`{name}`", f"{size:,}", *(figure(each.get(peer)) for peer in columns)]
        for size, by_name in sorted(by_size.items())
        for name, each in by_name.items()
    ]
    return table(["Function", "Elements", *columns.values()], sorted(rows, key=lambda row: row[0]))


def device_section(device):
    title, packages, times = device
    parts = [f"## {title}\n", "With " + ", ".join(f"{name} {version}" for name, version in packages.items()) + ".\n"]
    for _, section, log2, by_name in races([device]):
        parts += [f"### {SETS[section]}, 2^{log2} elements\n", workload_table(by_name)]
    if times["calls"]:
        parts += [
            "### Single warm calls, float32\n",
            sized_table(times["calls"], {"numpy": "NumPy", "fusion": "fusion"}),
        ]
    if times["round trips"]:
        columns = {"numpy": "NumPy", "cpu": "fusion on the CPU", "fusion": "To this device and back"}
        parts += ["### NumPy data to the device and back\n", sized_table(times["round trips"], columns)]
    if times["compiles"]:
        rows = [[f"`{name}`", f"{each['fusion'] / 1e3:.0f}"] for name, each in times["compiles"][0].items()]
        note = "Tracing, planning and compiling, once the compiler has been imported.\n"
        parts += ["### First calls\n", note, table(["Workload", "Milliseconds"], rows)]
    return "\n".join(parts)


def draw(devices, path):
    from matplotlib.figure import Figure

    panels = [(title, times["workloads"]) for title, _, times in devices if times["workloads"]]
    chart = Figure(figsize=(4.2 * len(panels) + 1, 6), layout="constrained")
    for axes, (title, by_size) in zip(
        chart.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True
    ):
        for (log2, by_name), marker in zip(sorted(by_size.items()), "os^Dv", strict=False):
            axes.plot(
                [lead(each) for each in by_name.values()], list(by_name), marker, label=f"$2^{{{log2}}}$ elements"
            )
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="times as fast as the fastest peer")
        axes.set_title(title, fontsize=10)
        ticks = [2.0**n for n in range(-1, 8) if 2.0**n <= axes.get_xlim()[1]]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_inverted(True)
        axes.grid(alpha=0.3)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, fontsize=8, frameon=False)
    chart.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="*", help="files written by pytest's --benchmark-json")
    for path in parser.parse_args().results:
        absorb(path)
    devices = list(load())
    if not devices:
        parser.error(f"there are no results in {RESULTS}: run `make bench`")
    page = "\n".join([INTRODUCTION, summary(devices), *map(device_section, devices)])
    (ROOT / "docs" / "performance.md").write_text(page, encoding="utf-8")
    draw(devices, ROOT / "docs" / "performance.png")


if __name__ == "__main__":
    main()
