"""Finds the OpenCL devices, and which of them work."""

import dataclasses
import os
from typing import Any

from fusion.core.backend import DeviceInfo
from fusion.core.first_use import once
from fusion.gpu_kernels.backend import OpenCLBackend
from fusion.gpu_kernels.driver import pyopencl, refuse_after_fork
from fusion.gpu_kernels.programs import try_kernel

_POCL = "your distribution's package (Debian: pocl-opencl-icd), or conda-forge's pocl"
MISSING_DRIVER_HELP = f"""\
An OpenCL device needs its vendor's driver:
  NVIDIA  the GPU driver includes it (Debian: nvidia-opencl-icd). In a container, pass the GPU through and
          put the line libnvidia-opencl.so.1 in /etc/OpenCL/vendors/nvidia.icd
  AMD     ROCm's rocm-opencl-runtime, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi
  Intel   intel-opencl-icd
  no GPU  PoCL runs OpenCL on the CPU: {_POCL}
On Windows and macOS it comes with the graphics driver. `clinfo -l` shows what is installed."""


class Listing:
    """The machine's devices, the best first. Each is tried only when it is asked about, and keeps its number.

    `advice` is for whoever misses a device.
    """

    def __init__(self) -> None:
        self.advice = MISSING_DRIVER_HELP
        self._process = os.getpid()
        self._devices: list[tuple[Any, DeviceInfo]] = []
        try:
            pyopencl()
        except Exception as error:  # one that does not suit this NumPy raises more than ImportError
            self.advice = (
                f"PyOpenCL could not be imported: {type(error).__name__}: {error}\n"
                "Install it afresh: pip install --upgrade --force-reinstall --no-deps pyopencl"
            )
        else:
            self._devices = [(each, _describe(each, n)) for n, each in enumerate(sorted(_installed(), key=_rank))]

    def infos(self) -> list[DeviceInfo]:
        """Every device, usable or not."""
        return [_tried(*each)[0] for each in self._called("opencl")]

    def first(self, name: str) -> OpenCLBackend | None:
        """The best usable device among those that `name` stands for."""
        return next(filter(None, (_tried(*each)[1] for each in self._called(name))), None)

    def why_not(self, name: str) -> str:
        """Why `first` gave none."""
        if unusable := [_tried(*each)[0] for each in self._called(name)]:
            return "\n".join(f"{info.name} ({info.model}) is unusable: {info.unusable}" for info in unusable)
        found = ", ".join(f"{info.name} ({info.model}, a {info.type})" for _, info in self._devices) or "none"
        return f"there is no device {name!r}. OpenCL devices found: {found}.\n{self.advice}"

    def _called(self, name: str) -> list[tuple[Any, DeviceInfo]]:
        if self._devices and self._process != os.getpid():
            refuse_after_fork()
        return [(device, info) for device, info in self._devices if name in ("opencl", info.name, info.type)]


@once
def listing() -> Listing:
    return Listing()


def opencl_backends() -> tuple[OpenCLBackend, ...]:
    """Every usable device, the best first; none without a driver. No context is left open."""
    return tuple(filter(None, (listing().first(info.name) for info in listing().infos())))


@once
def _tried(device: Any, info: DeviceInfo) -> tuple[DeviceInfo, OpenCLBackend | None]:
    if (cause := _defect(device) or _trial_failure(device)) is None:
        return info, OpenCLBackend(device, info)
    remedy = "Install the vendor's current driver"
    if device.platform.name == "Portable Computing Language":
        remedy = f"Mend or replace this PoCL (as a wheel it is called pocl-binary-distribution). Good ones are {_POCL}"
    elif device.platform.name == "Clover":
        remedy += ", or use Mesa's rusticl (RUSTICL_ENABLE=radeonsi)"
    return dataclasses.replace(info, unusable=f"{cause}\n{remedy}."), None


def _defect(device: Any) -> str | None:
    """What rules a device out, by its own account."""
    if not device.available:
        return "its driver reports it as unavailable."
    if not device.compiler_available:
        return "its driver has no compiler."
    if not device.endian_little:
        return "it is big-endian."
    return None


def _trial_failure(device: Any) -> str | None:
    if device.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
        return f"its driver offers {device.version.strip()}, and kernels need OpenCL 1.2."
    return try_kernel(device)


def _installed() -> list[Any]:
    cl = pyopencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: list[Any] = []
    for platform in platforms:
        # A driver may be registered twice; two like cards under one driver are both kept.
        seen = {_identity(device) for device in found}
        try:
            found += [device for device in platform.get_devices() if _identity(device) not in seen]
        except cl.Error:
            continue  # one broken driver must not hide the others
    return found


def _identity(device: Any) -> tuple[str, str, str]:
    """Two versions of a driver are told apart, since only one of them may work."""
    return device.platform.name, device.platform.version, device.name


def _type(device: Any) -> str:
    kinds = pyopencl().device_type
    return "gpu" if device.type & kinds.GPU else "cpu" if device.type & kinds.CPU else "accelerator"


def _rank(device: Any) -> tuple[bool, int, bool, int]:
    """GPUs first, and of those the ones with memory of their own, and the most of it."""
    kind = ("gpu", "accelerator", "cpu").index(_type(device))
    return _defect(device) is not None, kind, bool(device.host_unified_memory), -device.global_mem_size


def _describe(device: Any, number: int) -> DeviceInfo:
    features = pyopencl().device_fp_config
    has = {
        "float64": "cl_khr_fp64" in device.extensions.split(),
        "correctly rounded division": device.single_fp_config & features.CORRECTLY_ROUNDED_DIVIDE_SQRT,
        "subnormals": device.single_fp_config & features.DENORM,
    }
    lacks = tuple(feature for feature, is_present in has.items() if not is_present)
    model, vendor = device.name.strip(), device.vendor.strip()
    return DeviceInfo(f"opencl:{number}", model, vendor, _type(device), device.global_mem_size, lacks)
