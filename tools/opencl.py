"""Sees to it that this virtual environment can run OpenCL kernels: python -m tools.opencl

If no driver of the machine's can, PoCL is installed into the environment, and only its Python will see it.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tools import conda

_POCL = Path(sys.prefix, "pocl")
VENDORS = "etc/OpenCL/vendors"
_PROBE = """
import numpy as np, fusion as fx
x = np.arange(100_000, dtype=np.float32)
assert np.array_equal(fx.jit(lambda x: x + 1, device="opencl", strict=True)(x), x + 1)
"""
_REMEDY = """\
Install an OpenCL driver (Debian: pocl-opencl-icd), and try again; `{python} -m fusion devices` says what is found.
`{python} -m pytest` runs the tests that need no OpenCL."""


def pocl() -> Path:
    """Installs PoCL, and gives the folder that `OCL_ICD_VENDORS` must name."""
    linker = [f"ld_impl_{conda.HERE}"] if sys.platform == "linux" else []  # PoCL runs one, and does not ask for it
    return conda.install(_POCL, "pocl-cpu=7", *linker) / VENDORS


def _fault() -> str | None:
    """Why no kernel runs, if none does. A process of its own reads the settings afresh, and may crash."""
    done = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, check=False)
    return f"{done.stderr}(exit status {done.returncode})" if done.returncode else None


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("This installs into a virtual environment: run `make opencl`.")
    # Our PoCL hides the machine's drivers, so it steps aside while they are tried.
    hook = Path(sysconfig.get_path("purelib"), "fusion_pocl.pth")
    hook.unlink(missing_ok=True)
    if os.environ.get("OCL_ICD_VENDORS") == str(_POCL / VENDORS):
        del os.environ["OCL_ICD_VENDORS"]
    if not _fault():
        return
    remedy = _REMEDY.format(python=sys.executable)
    if "OCL_ICD_VENDORS" in os.environ:
        sys.exit(f"No driver in OCL_ICD_VENDORS={os.environ['OCL_ICD_VENDORS']} can run a kernel. Unset it.")
    try:
        vendors = pocl()
    except Exception as error:  # rattler's errors share no base
        sys.exit(f"No OpenCL driver can run a kernel, and PoCL could not be installed: {error}\n{remedy}")
    hook.write_text(f"import os; os.environ.setdefault('OCL_ICD_VENDORS', {str(vendors)!a})\n")
    if fault := _fault():
        hook.unlink()
        sys.exit(f"{fault}\nNo OpenCL driver can run a kernel, nor can conda-forge's PoCL.\n{remedy}")


if __name__ == "__main__":
    main()
