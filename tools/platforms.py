"""Runs tests/test_cross_section.py on other platforms: python -m tools.platforms NAME... [--pytest ARGUMENT...]

It needs Linux on x86-64. Each platform is built once, under the virtual environment's folder `platforms`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tools import conda, opencl

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(sys.prefix, "platforms")
# uv's name for each of conda's platforms.
_WHEELS = {
    "linux-64": "x86_64-manylinux_2_28",
    "linux-aarch64": "aarch64-manylinux_2_28",
    "win-64": "x86_64-pc-windows-msvc",
}


@dataclass(frozen=True)
class Platform:
    """`python` is the command that starts Python there."""

    python: list[str | Path]
    devices: tuple[str, ...]
    environment: dict[str, str | Path]


def _python(name: str, version: str, *, subdir: str = "linux-64", lowest: bool = False) -> Path:
    """A folder with Python, pytest and the declared dependencies."""
    folder = conda.install(HOME / name, f"python={version}", subdir=subdir)
    site = folder / ("Lib" if subdir == "win-64" else f"lib/python{version}") / "site-packages"
    install: list[str | Path] = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary", ":all:"]
    install += ["--python-version", version, "--python-platform", _WHEELS[subdir], "--target", site, "--upgrade"]
    subprocess.run([*install, "pytest"], check=True)
    resolution = "lowest-direct" if lowest else "highest"
    subprocess.run([*install, "--resolution", resolution, "-r", ROOT / "pyproject.toml"], check=True)
    return folder


def _debian(name: str, *packages: str) -> list[str | Path]:
    """The command that runs a program among these packages of Debian 13, where it also sees the project."""
    if missing := [program for program in ("mmdebstrap", "bwrap") if not shutil.which(program)]:
        sys.exit(f"{' and '.join(missing)} not found: install Debian's mmdebstrap and bubblewrap")
    root = HOME / name
    if not root.exists():
        print(f"Unpacking {', '.join(packages)} from Debian 13 into {root}", flush=True)
        HOME.mkdir(exist_ok=True)
        include = ",".join(("base-files", "coreutils", "dash", *packages))
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            # Through an archive, the files belong to whoever runs this.
            archive, unpacked = Path(scratch, "root.tar"), Path(scratch, "root")
            options = ["--quiet", "--variant=extract", "--skip=output/dev", f"--include={include}"]
            subprocess.run(["mmdebstrap", *options, "trixie", archive], check=True)
            shutil.unpack_archive(archive, unpacked, filter="tar")
            unpacked.rename(root)
    shared = [part for folder in (ROOT, sys.prefix) for part in ("--bind", folder, folder)]
    system = ["--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys", "--tmpfs", "/tmp"]
    return ["bwrap", "--bind", root, "/", *system, *shared, "--setenv", "HOME", "/tmp", "--unsetenv", "TMPDIR"]


def arm() -> Platform:
    """Linux on aarch64. This build of QEMU also emulates the child processes, with no help from the kernel."""
    qemu = conda.install(HOME / "qemu", "qemu-execve-aarch64=10")
    emulator = qemu / "bin/qemu-execve-aarch64"
    environment: dict[str, str | Path] = {
        "QEMU_CPU": "neoverse-n1",
        "QEMU_EXECVE": emulator,
        "QEMU_LD_PREFIX": qemu / "aarch64-conda-linux-gnu/sysroot",
    }
    return Platform([emulator, _python("arm", "3.12", subdir="linux-aarch64") / "bin/python"], ("cpu",), environment)


def intel() -> Platform:
    """Intel's OpenCL runtime for the CPU."""
    runtime = conda.install(HOME / "intel-opencl", "intel-opencl-rt=2026")
    environment: dict[str, str | Path] = {
        "OCL_ICD_VENDORS": runtime / opencl.VENDORS,
        "LD_LIBRARY_PATH": runtime / "lib",
    }
    return Platform([_python("intel", "3.13") / "bin/python"], ("opencl",), environment)


def oldest() -> Platform:
    """The oldest Python and dependencies that pyproject.toml allows."""
    python = _python("oldest", "3.11", lowest=True) / "bin/python"
    return Platform([python], ("cpu", "opencl"), {"OCL_ICD_VENDORS": opencl.pocl()})


def newest() -> Platform:
    """Python 3.14, with the newest dependencies."""
    return Platform([_python("newest", "3.14") / "bin/python"], ("cpu", "opencl"), {"OCL_ICD_VENDORS": opencl.pocl()})


def mesa() -> Platform:
    """Mesa's Rusticl driver on the CPU, which lacks float64, subnormals and correctly rounded division."""
    python = [*_debian("mesa-root", "mesa-opencl-icd"), _python("mesa", "3.13") / "bin/python"]
    return Platform(python, ("opencl",), {"OCL_ICD_VENDORS": "rusticl.icd", "RUSTICL_ENABLE": "llvmpipe"})


def windows() -> Platform:
    """Windows' builds of Python and the dependencies, under Wine."""
    folder = _python("windows", "3.12", subdir="win-64")
    environment: dict[str, str | Path] = {
        "WINEPREFIX": HOME / "wine-prefix",
        "WINEPATH": f"Z:{folder}/Library/bin",
        "XDG_RUNTIME_DIR": "/tmp",
        "PYTEST_ADDOPTS": "--color=no -p no:terminalprogress",  # Wine's console garbles them
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b",
    }
    wine = [*_debian("wine-root", "wine", "wine64"), "/usr/lib/wine/wine64"]
    # What the package's install script would do; Wine's own libraries do not load without it.
    usr = HOME / "wine-root/usr"
    shutil.copy(usr / "x86_64-w64-mingw32/lib/zlib1.dll", usr / "lib/x86_64-linux-gnu/wine/x86_64-windows")
    return Platform([*wine, folder / "python.exe"], ("cpu",), environment)


PLATFORMS: dict[str, Callable[[], Platform]] = {
    each.__name__: each for each in (arm, intel, oldest, newest, mesa, windows)
}


def _passes(platform: Platform, arguments: list[str]) -> bool:
    devices = [f"--device={device}" for device in platform.devices]
    command = [*platform.python, "-m", "pytest", "-p", "no:cacheprovider", *devices, *arguments]
    with tempfile.TemporaryDirectory() as cache:
        settings = {name: str(value) for name, value in platform.environment.items()}
        environment = os.environ | settings | {"FUSION_CACHE_DIR": cache}
        done = subprocess.run(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, timeout=1200, check=False)
    return done.returncode == 0


def main() -> None:
    listing = "\n".join(f"{name:<9}{build.__doc__}" for name, build in PLATFORMS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=PLATFORMS)
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, default=[], help="further arguments for pytest")
    options = parser.parse_args()
    failed = []
    for name in options.names:
        start = time.monotonic()
        print(f"\n{name}: {PLATFORMS[name].__doc__}", flush=True)
        if not _passes(PLATFORMS[name](), ["tests/test_cross_section.py", *options.pytest]):
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"failed on: {', '.join(failed)}")


if __name__ == "__main__":
    main()
