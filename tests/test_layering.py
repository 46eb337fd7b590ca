"""Which folder may import which."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BACK_ENDS = ("fusion.cpu_kernels", "fusion.gpu_kernels")
LIBRARIES = {"numba": "cpu_kernels", "llvmlite": "cpu_kernels", "pyopencl": "gpu_kernels"}


def imports(folder, top_level_only=False):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in tree.body if top_level_only else ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", ["fusion/core", "quant", "cpu_kernels", "gpu_kernels"])
def test_the_lower_layers_import_only_core_and_themselves(folder):
    allowed = ("fusion.core", f"fusion.{Path(folder).name}")
    assert [pair for pair in imports(folder) if pair[1].startswith("fusion") and not pair[1].startswith(allowed)] == []


@pytest.mark.parametrize("folder", ["fusion", "quant", "cpu_kernels", "gpu_kernels"])
def test_each_compiler_stays_in_its_back_end(folder):
    assert [pair for pair in imports(folder) if LIBRARIES.get(pair[1].split(".")[0], folder) != folder] == []


def test_the_front_end_imports_the_back_ends_lazily():
    assert [pair for pair in imports("fusion", top_level_only=True) if pair[1].startswith(BACK_ENDS)] == []


def test_importing_loads_no_compiler_and_numpy_data_does_not_touch_opencl():
    program = """
import sys, threading, numpy, fusion
assert not {"numba", "llvmlite", "pyopencl", "scipy"} & set(sys.modules)
assert threading.active_count() == 1 and fusion.stats().compiles == 0
assert fusion.add(numpy.ones(3), 1).sum() == 6
assert "pyopencl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
