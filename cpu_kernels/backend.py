"""The CPU as a device: its memory is ndarrays, and its work is done when a runner returns."""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusion.core.backend import DeviceInfo, Memory, Runner
from fusion.core.dtypes import DType, HostArray, Shape
from fusion.core.kernel import Launch
from fusion.core.products import Packing
from fusion.cpu_kernels import compiler, runtime
from fusion.cpu_kernels.allocator import physical_memory
from fusion.cpu_kernels.layout import choose_layout
from fusion.cpu_kernels.pool import get_num_threads, set_num_threads
from fusion.cpu_kernels.target import host_target
from fusion.cpu_kernels.variant import Variant, bytes_moved, specialise

if TYPE_CHECKING:
    from llvmlite import ir

__all__ = ["CpuBackend", "get_num_threads", "set_num_threads"]

# A reduction is cut until it has this many items of work, as long as each part keeps this many iterations.
_ENOUGH_ITEMS = 64
_LEAST_PART = 1 << 15
# A part's results are written, read again by another core and combined, which costs as much as several of its rows.
_LEAST_PART_PER_RESULT = 64
# What one core moves from its outer caches, and how long a typical vector instruction takes.
_BYTES_PER_CYCLE = 24
_CYCLES_PER_INSTRUCTION = 0.7


class CpuBackend:
    """Implements `Backend`. Making one compiles nothing and starts no thread."""

    def __init__(self) -> None:
        target = host_target()
        self.info = DeviceInfo("cpu", f"{target.cpu} ({platform.machine()})", _vendor(), "cpu", physical_memory())

    def allocate(self, shape: Shape, dtype: DType, /) -> Memory:
        # The builtin takes this method's place, so that later calls run no Python.
        builtin: Callable[[Shape, DType], HostArray] = runtime.allocate_builtin()
        vars(self)["allocate"] = builtin
        return builtin(shape, dtype)

    def upload(self, host: HostArray, /) -> Memory:
        memory = self.allocate(host.shape, host.dtype)
        np.copyto(memory, host)
        return memory

    def download(self, memory: Memory, host: HostArray, /) -> None:
        host.reshape(-1).view(np.uint8)[:] = memory.reshape(-1).view(np.uint8)[: host.nbytes]

    def reduction_parts(self, launch: Launch, /) -> int:
        iterations = max(launch.iterations(loop) for loop in range(len(launch.extents)))
        if iterations < 2 * _LEAST_PART:
            return 1
        items = specialise(launch, choose_layout(launch, host_target()), host_target()).items
        per_result = iterations // launch.iterations(0)
        limits = (iterations // (items * _LEAST_PART), per_result // _LEAST_PART_PER_RESULT, launch.extents[1][0])
        return max(1, min(_ENOUGH_ITEMS // items, *limits))

    def packing(self, launch: Launch, /) -> Packing | None:
        return None

    def library(self, launch: Launch, /) -> str | None:
        return None

    def source(self, launch: Launch, /) -> str:
        return str(_build(specialise(launch, choose_layout(launch, host_target()), host_target()).variant))

    def bind(self, launches: Sequence[Launch], /) -> Runner:
        buffers = max((access.buffer for launch in launches for access in launch.accesses), default=-1) + 1
        cells = max((cell for launch in launches for cell in launch.scalars), default=-1) + 1
        return runtime.make_runner([make_task(launch) for launch in launches], buffers, cells)

    def synchronize(self) -> None:
        """Nothing is ever queued."""


def make_task(launch: Launch) -> runtime.Task:
    """The launch's kernel, compiled if it is new, with its sizes."""
    layout = choose_layout(launch, host_target())
    variant, parameters, items = specialise(launch, layout, host_target())
    moved = bytes_moved(launch, "load") + bytes_moved(launch, "store")
    cycles = layout.cost * _CYCLES_PER_INSTRUCTION + moved / _BYTES_PER_CYCLE
    return runtime.Task(_address(variant), parameters, items, cycles)


@functools.cache
def _address(variant: Variant) -> int:
    return compiler.load(repr(variant), lambda: _build(variant), ["kernel"])[0]


def _build(variant: Variant) -> "ir.Module":
    # A process that finds its kernels in the cache does not pay for importing the generator.
    from fusion.cpu_kernels.skeletons import build_kernel

    return build_kernel(variant, host_target())


def _vendor() -> str:
    target = host_target()
    if target.is_x86:
        return "AMD" if target.has("sse4a") else "Intel" if target.has("sse3") else "unknown"
    return "Apple" if "apple" in target.triple else "Arm" if target.is_arm else "unknown"
