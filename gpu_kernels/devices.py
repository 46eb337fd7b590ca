"""Finds the OpenCL devices."""

import os
import threading
from typing import Any

from fusion.core.backend import DeviceInfo
from fusion.gpu_kernels.backend import OpenCLBackend
from fusion.gpu_kernels.driver import pyopencl, refuse_after_fork

MISSING_DRIVER_HELP = """\
An OpenCL device needs its vendor's driver:
  NVIDIA  the GPU driver includes it (Debian: nvidia-opencl-icd). In a container, pass the GPU through and
          put the line libnvidia-opencl.so.1 in /etc/OpenCL/vendors/nvidia.icd
  AMD     ROCm's rocm-opencl-runtime, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi
  Intel   intel-opencl-icd
  no GPU  PoCL runs OpenCL on the CPU: pocl-opencl-icd, or pip install pocl-binary-distribution
On Windows and macOS it comes with the graphics driver. `clinfo -l` shows what is installed."""

_backends: tuple[OpenCLBackend, ...] | None = None
_listing_process: int | None = None
_lock = threading.Lock()


def opencl_backends() -> tuple[OpenCLBackend, ...]:
    """Every usable device, the best first; none without a driver. No context is opened."""
    global _backends, _listing_process
    if _listing_process not in (None, os.getpid()) and _backends != ():
        refuse_after_fork()
    if _backends is None:
        _listing_process = os.getpid()
        with _lock:
            if _backends is None:
                devices = sorted(_usable_devices(), key=_rank)
                _backends = tuple(OpenCLBackend(device, _describe(device, n)) for n, device in enumerate(devices))
    return _backends


def _usable_devices() -> list[Any]:
    try:
        cl = pyopencl()
    except ImportError:
        return []  # a PyOpenCL that was built against a system loader which is not there
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: list[Any] = []
    for platform in platforms:
        # A driver may be registered twice; two like cards under one driver are both kept.
        seen = {(device.platform.name, device.name) for device in found}
        try:
            found += [
                device
                for device in platform.get_devices()
                if device.available and device.compiler_available and device.endian_little
                if (platform.name, device.name) not in seen
            ]
        except cl.Error:
            continue  # one broken driver must not hide the others
    return found


def _type(device: Any) -> str:
    kinds = pyopencl().device_type
    return "gpu" if device.type & kinds.GPU else "cpu" if device.type & kinds.CPU else "accelerator"


def _rank(device: Any) -> tuple[int, bool, int]:
    """GPUs first, and of those the ones with memory of their own, and the most of it."""
    return ("gpu", "accelerator", "cpu").index(_type(device)), bool(device.host_unified_memory), -device.global_mem_size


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
