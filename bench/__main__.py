"""Measure this machine, and write docs/performance.md and the README's table again.

    python -m bench                            every suite for the CPU but large-kernels
    python -m bench programs grids             some of them
    python -m bench --device gpu               every suite for a GPU

A suite replaces only its own figures, in this machine's file in bench/results/. After copying in the file of another
machine, run `python -m bench.report`. A peer that is not installed leaves its cells empty.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import cpuinfo

from bench import figures, report
from bench.processes import ROOT, environment

PACKAGES = ("numpy", "numba", "jax", "torch", "numexpr", "onnxruntime", "ai-edge-litert", "cupy")
PYTEST = "pytest -q --benchmark-quiet --benchmark-columns=min"

# Each command follows `python -m`, and `{device}` is the option that chooses one.
CPU_SUITES = {
    "programs": [f"bench.programs {kind} {{device}}" for kind in ("effects", "loops", "library")],
    "grids": ["bench.programs grids {device}"],
    "stencils": ["bench.stencils {device}"],
    "products": ["bench.programs products {device}"],
    "compiling": ["bench.compiling", f"{PYTEST} bench/test_startup.py -k first_result"],
    "sizes": ["bench.sizes {device}"],
    "networks": [f"{PYTEST} bench/test_networks.py {{device}}"],
    "quantized": [f"{PYTEST} bench/test_quantized.py -k operators {{device}}"],
    "attention": ["bench.attention --cases decoding 256 1024 1024-causal {device}"],
    "models": ["bench.models {device}"],
    "gpt2": ["bench.generate --tokens 32 --rounds 2"],
    "kernels": [f"{PYTEST} bench/test_workloads.py bench/test_overheads.py --log2 10 --log2 20 {{device}}"],
    "large-kernels": [f"{PYTEST} bench/test_workloads.py --log2 24 {{device}}"],
}
GPU_SUITES = {
    "stencils": CPU_SUITES["stencils"],
    "library": ["bench.gpu_library {device}"],
    "attention": ["bench.attention --cases decoding 1024 4096 4096-causal {device}"],
    "networks": CPU_SUITES["networks"],
    "kernels": [f"{PYTEST} bench/test_workloads.py bench/test_overheads.py --log2 10 --log2 26 {{device}}"],
}
# Run only when they are named, since they take minutes more.
SLOW = ("large-kernels",)


def title_of(device):
    if device == "cpu":
        cpu = cpuinfo.get_cpu_info()
        return f"{re.sub(r'[(](R|TM)[)]| Processor', '', cpu['brand_raw'])}, {cpu['count']} cores"
    from bench.contestants import info

    return info(device).model


def versions():
    installed = {
        re.sub(r"-cuda.*", "", each.name.lower().replace("_", "-")): each.version
        for each in reversed(list(metadata.distributions()))  # so that the first on the path is kept
    }
    return {name: installed[name] for name in PACKAGES if name in installed}


def run(commands, device):
    """The rows that these commands record, and whether all of them succeeded."""
    # On the CPU no device is named, as in a bare decorator.
    option, only_cpu = ("", {"JAX_PLATFORMS": "cpu"}) if device == "cpu" else (f"--device {device}", {})
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "figures")
        log.touch()
        variables = environment(**{figures.LOG: str(log)}, **only_cpu)
        lines = [[sys.executable, "-m", *command.format(device=option).split()] for command in commands]
        statuses = [subprocess.call(line, cwd=ROOT, env=variables) for line in lines]
        return figures.recorded(log), not any(statuses)


def main(arguments=None):
    listed = f"For the CPU: {', '.join(CPU_SUITES)}.\nFor a GPU: {', '.join(GPU_SUITES)}."
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, epilog=listed)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("suites", nargs="*")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_intermixed_args(arguments)
    suites = CPU_SUITES if options.device == "cpu" else GPU_SUITES
    if unknown := [name for name in options.suites if name not in suites]:
        parser.error(f"there is no suite {unknown[0]!r} for this device; choose from {', '.join(suites)}")
    title, failed = title_of(options.device), []
    for name in options.suites or [name for name in suites if name not in SLOW]:
        start = time.perf_counter()
        rows, passed = run(suites[name], options.device)
        if rows:
            figures.keep(title, name, rows, versions())
            report.write()
        if not passed:
            failed.append(name)
        print(f"{name} on {title}: {len(rows)} rows in {time.perf_counter() - start:.0f} s\n", flush=True)
    return f"Some of {', '.join(failed)} failed; those figures are missing." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
