"""Fourier transforms by VkFFT, through the optional package pyvkfft."""

import atexit
import functools
import importlib
from collections.abc import Sequence
from typing import Any

from fusion.core.dtypes import DType, Shape
from fusion.core.errors import DeviceError
from fusion.core.first_use import once
from fusion.core.kernel import Launch
from fusion.gpu_kernels.memory import DeviceMemory
from fusion.gpu_kernels.session import Session

SOURCE = "// VkFFT generates this kernel."
_KEPT_PLANS = 32  # each holds its tables, and for a long transform a buffer as large as the data


@once
def library() -> Any:
    """pyvkfft's OpenCL side, or None."""
    try:
        return importlib.import_module("pyvkfft.opencl")
    except (ImportError, OSError):  # the latter if it was built for CUDA alone
        return None


@functools.lru_cache(maxsize=_KEPT_PLANS)
def plan_for(session: Session, shape: Shape, dtype: DType) -> Any:
    """For all axes but the first, without scaling. None if VkFFT cannot make one."""
    try:
        # Tables of sines are more accurate than those that a GPU computes.
        return library().VkFFTApp(shape, dtype, session.queue, len(shape) - 1, inplace=False, norm=0, useLUT=1)
    except RuntimeError:
        return None


atexit.register(plan_for.cache_clear)  # a plan cannot be freed once pyvkfft's module has gone


class BoundTransform:
    """A step of a `QueueRunner`."""

    def __init__(self, session: Session, launch: Launch) -> None:
        (rows,), lengths = launch.extents
        _, self._dtype, _, self._is_inverse, _ = launch.kernel.instructions[1]
        self._session, self._shape = session, (rows, *lengths)
        self._buffers = [access.buffer for access in launch.accesses]

    def enqueue(self, scalars: bytes, buffers: Sequence[DeviceMemory]) -> None:
        if (plan := plan_for(self._session, self._shape, self._dtype)) is None:
            raise DeviceError(f"VkFFT could not plan a transform of shape {self._shape} on {self._session.name}")
        queue, kind = self._session.queue, library().cla.Array
        source, target = (kind(queue, self._shape, self._dtype, data=buffers[n].buffer) for n in self._buffers)
        try:
            (plan.ifft if self._is_inverse else plan.fft)(source, target, queue)
        except RuntimeError as error:
            raise DeviceError(f"{self._session.name} could not run a Fourier transform: {error}") from error
