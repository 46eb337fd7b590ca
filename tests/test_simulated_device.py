"""Whole programs under Oclgrind, which checks every access, on a device whose compiler refuses float64."""

import os
import shutil

import pytest

from tests.processes import python

WITHOUT_FLOAT64 = """
import pytest, re
from fusion._run import devices
from fusion.gpu_kernels import programs
from fusion.gpu_kernels.driver import pyopencl
from tests.whole_programs import check_all

device = pyopencl().get_platforms()[0].get_devices()[0]
assert "Oclgrind" in device.name
pyopencl().Device.extensions = device.extensions.replace("cl_khr_fp64", "")
fx.set_device("opencl")
backend = devices.resolve("opencl").backend
assert "float64" in backend.info.lacks

sources, get = set(), programs.Programs.get
programs.Programs.get = lambda self, source: sources.add(source) or get(self, source)
print(check_all(rows=9, columns=37))
backend.largest_buffer = 1 << 10
x = np.arange(9 * 401, dtype=np.float32).reshape(9, 401)
assert np.array_equal(fx.add(x[:, ::-1], x[0]), x[:, ::-1] + x[0])

# The compiler takes a literal without a suffix for a float, where another device would compute in double.
for source in sources:
    code = re.sub(r"(?s)//.*?\\n|/\\*.*?\\*/|\\".*?\\"", " ", source)
    assert not re.findall(r"(?<![\\w.])(?:\\d+\\.\\d*|\\.\\d+|\\d+(?=e))(?:e[-+]?\\d+)?(?![\\w.])", code), source

with pytest.raises(fx.UnsupportedError, match="lacks float64"):
    fx.add(np.ones(3), 1)
with pytest.raises(pyopencl().Error, match="BUILD_PROGRAM_FAILURE"):
    backend._session.programs.get("__kernel void probe(__global double *x) { x[0] += 1; }")
"""


def test_float32_programs_are_clean_and_hold_no_double(tmp_path):
    if not shutil.which("oclgrind") and not os.environ.get("CI"):
        pytest.skip("oclgrind is not installed")
    no_float64 = ["--disable-pch", "--build-options", "-cl-ext=-cl_khr_fp64"]  # the precompiled header has it enabled
    oclgrind = ["oclgrind", "--data-races", "--uniform-writes", *no_float64]
    printed = python(WITHOUT_FLOAT64, under=oclgrind, OCLGRIND_LOG=tmp_path / "log", FUSION_CACHE_DIR=tmp_path)
    assert int(printed[0]) > 10
    assert (tmp_path / "log").read_text() == ""  # Oclgrind exits with 0 whatever it finds
