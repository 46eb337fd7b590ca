"""The tests of OpenCL kernels again, on a simulated device that checks every access for bounds and races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("kind", ["skeletons", "products", "attention", "scans"])
def test_kernels_are_clean_under_oclgrind(kind, tmp_path):
    if not shutil.which("oclgrind") and not os.environ.get("CI"):
        pytest.skip("oclgrind is not installed")
    log, tests = tmp_path / "log", Path(__file__).with_name(f"test_opencl_{kind}.py")
    program = (
        "import sys, pytest\n"
        "from fusion.gpu_kernels.devices import opencl_backends\n"
        "assert 'Oclgrind' in opencl_backends()[0].info.model\n"
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', sys.argv[1]]))"
    )
    finished = subprocess.run(
        ["oclgrind", "--data-races", "--uniform-writes", sys.executable, "-c", program, tests],
        env={**os.environ, "OCLGRIND_LOG": str(log), "FUSION_CACHE_DIR": str(tmp_path / "cache")},
        cwd=tests.parent.parent,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert log.read_text() == ""  # Oclgrind exits with 0 whatever it finds
