"""Builds kernels, through the disk cache."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.core import cache
from fusion.core.counters import counters
from fusion.gpu_kernels import hopper
from fusion.gpu_kernels.driver import pyopencl
from fusion.gpu_kernels.failures import failure_of
from fusion.gpu_kernels.source import KERNEL_NAME

# The first NVIDIA generation whose tensor cores take the fragments of products/tiled.cl.
_MMA_FROM = 8
# The first in which every card has each of the instructions that the .cl files ask for. All have portable twins.
_PTX_FROM = {"RECIPROCAL": 7, "HALF": 7, "SHUFFLE": 7, "EXTREMES": 8, "MMA": _MMA_FROM}
_LOG_LINES = 3
_TRIAL = f"__kernel void {KERNEL_NAME}(__global float *x) {{ x[get_global_id(0)] += 1; }}"


def try_kernel(device: Any, source: str = _TRIAL) -> str | None:
    """Why the device cannot build and run a kernel that adds 1, if it cannot.

    That needs a context and the driver's compiler, so a success is kept on disk. A failure is tried again by each
    process, since its remedy need not change the driver's version.
    """
    key = _cache_key(device, f"has run {source}")
    if cache.load(key) is not None:
        return None
    cl, stage = pyopencl(), "build"
    try:
        with _interrupts_held():
            context = cl.Context([device])  # Intel's programs do not keep theirs alive
            kernel = _from_source(context, device, source)[1]
            if device.type & cl.device_type.CPU:
                # PoCL drops its library of built-in functions with its last context, and takes a second to read it.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
            stage = "run"
            cause = _run_trial(context, device, kernel)
    except cl.Error as error:
        cause = "\n".join(getattr(error, "__notes__", ())).strip() or str(error)
    if cause is not None:
        return f"its driver cannot {stage} a kernel: " + "\n".join(cause.splitlines()[:_LOG_LINES])
    cache.store(key, b"")
    return None


def _run_trial(context: Any, device: Any, kernel: Any) -> str | None:
    cl, x = pyopencl(), np.arange(4, dtype=np.float32)
    queue = cl.CommandQueue(context, device)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
    kernel.set_arg(0, buffer)
    launch = cl.enqueue_nd_range_kernel(queue, kernel, x.shape, None)
    queue.flush()
    if (cause := failure_of([launch], device)) is not None:
        return cause
    cl.enqueue_copy(queue, x, buffer).wait()
    return None if x.tolist() == [1, 2, 3, 4] else f"it gave the wrong answer {x.tolist()} for [0, 1, 2, 3] + 1."


def has_tensor_cores(device: Any) -> bool:
    return _nvidia_generation(device) >= _MMA_FROM


def has_warpgroups(device: Any) -> bool:
    """No driver promises them, so they are tried."""
    return _nvidia_generation(device) == hopper.GENERATION and try_kernel(device, hopper.TRIAL) is None


def _nvidia_generation(device: Any) -> int:
    return device.compute_capability_major_nv if "cl_nv_device_attribute_query" in device.extensions else 0


def _compiles_at_launch(device: Any) -> bool:
    """Whether a program's binary would be compiled just for us, and never run. That was 40% of PoCL's first calls."""
    is_pocl = device.platform.name == "Portable Computing Language"
    return is_pocl and os.environ.get("POCL_WORK_GROUP_SPECIALIZATION") != "0"


def _options(device: Any) -> str:
    options = "-cl-std=CL1.2 -w"
    if device.single_fp_config & pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options += " -cl-fp32-correctly-rounded-divide-sqrt"
    generation = _nvidia_generation(device)
    if generation == hopper.GENERATION:
        options += " -DHAS_PTX_WARPGROUPS"
    return options + "".join(f" -DHAS_PTX_{name}" for name, first in _PTX_FROM.items() if generation >= first)


def _cache_key(device: Any, source: str) -> str:
    """The source is the whole of a kernel, so the key needs nothing about the code that generated it."""
    identity = device.platform.version, device.name, device.version, device.driver_version
    return "\n".join(("opencl", *identity, _options(device), source))


def _build(program: Any, device: Any) -> Any:
    """`pyopencl.Program` would add its own cache, and warn of any remark in the compiler's log."""
    cl = pyopencl()
    try:
        program._build(_options(device).encode(), [device])
    except cl.Error as error:
        error.add_note(program.get_build_info(device, cl.program_build_info.LOG))
        raise
    return cl.Kernel(program, KERNEL_NAME)


def _from_source(context: Any, device: Any, source: str) -> tuple[Any, Any]:
    """A program, and its kernel."""
    cl = pyopencl()
    program = cl._cl._Program(context, source)
    kernel = _build(program, device)
    if hopper.MARK in source and _nvidia_generation(device) == hopper.GENERATION:
        binary = hopper.retargeted(bytes(program.get_info(cl.program_info.BINARIES)[0]))
        program = cl._cl._Program(context, [device], [binary])
        kernel = _build(program, device)
    return program, kernel


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C waits for a build. A driver's LLVM would answer it by deleting its temporary files, and then fail."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass(slots=True)
class BuiltKernel:
    """A built kernel. Every launch of its variant shares it, so it notes whose sizes and which scalars it holds."""

    kernel: Any
    largest_group: int
    sizes: object = None
    scalars: bytes | None = None


class Programs:
    """One device's kernels, by their source."""

    def __init__(self, context: Any, device: Any) -> None:
        self.context = context
        self.device = device
        self._built: dict[str, BuiltKernel] = {}

    def get(self, source: str) -> BuiltKernel:
        if source not in self._built:
            key = _cache_key(self.device, source)
            with _interrupts_held():
                kernel = self._load(key, source) or self._compile(key, source)
            self._built[source] = BuiltKernel(kernel, self._largest_group(kernel))
        return self._built[source]

    def _largest_group(self, kernel: Any) -> int:
        if _nvidia_generation(self.device):
            # This driver answers 256 for every kernel, and fits its registers to the size that it requires.
            return int(self.device.max_work_group_size)
        return int(kernel.get_work_group_info(pyopencl().kernel_work_group_info.WORK_GROUP_SIZE, self.device))

    def _load(self, key: str, source: str) -> Any:
        """An empty entry says that the driver's own cache has the kernel."""
        cl, binary = pyopencl(), cache.load(key)
        if binary is None:
            return None
        try:
            origin = ([self.device], [binary]) if binary else (source,)
            kernel = _build(cl._cl._Program(self.context, *origin), self.device)
        except cl.Error:
            return None  # a driver may refuse its own binary after an update
        counters.cache_loads += 1
        return kernel

    def _compile(self, key: str, source: str) -> Any:
        cl = pyopencl()
        program, kernel = _from_source(self.context, self.device, source)
        counters.compiles += 1
        if _compiles_at_launch(self.device):
            cache.store(key, b"")
            return kernel
        with contextlib.suppress(cl.Error):
            if binary := program.get_info(cl.program_info.BINARIES)[0]:
                cache.store(key, bytes(binary))
        return kernel
