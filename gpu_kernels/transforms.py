"""Fourier transforms by VkFFT, through the optional package pyvkfft."""

import contextlib
import functools
import importlib
import io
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
    rank = len(shape) - 1
    # Tables of sines are more accurate than the ones that a GPU computes. pyvkfft prints the errors that it raises.
    with contextlib.suppress(RuntimeError), contextlib.redirect_stdout(io.StringIO()):
        return library().VkFFTApp(shape, dtype, session.queue, rank, inplace=False, norm=0, useLUT=1)
    return None


class BoundTransform:
    """A step of a `QueueRunner`."""

    def __init__(self, session: Session, launch: Launch) -> None:
        (rows,), lengths = launch.extents
        _, self._dtype, _, is_inverse, _ = launch.kernel.instructions[1]
        self._session, self._shape = session, (rows, *lengths)
        self._buffers = [access.buffer for access in launch.accesses]
        if (plan := plan_for(session, self._shape, self._dtype)) is None:
            raise DeviceError(f"VkFFT could not plan a transform of shape {self._shape} on {session.name}")
        self._run = plan.ifft if is_inverse else plan.fft

    def enqueue(self, scalars: bytes, buffers: Sequence[DeviceMemory]) -> None:
        queue, kind = self._session.queue, library().cla.Array
        source, target = (kind(queue, self._shape, self._dtype, data=buffers[n].buffer) for n in self._buffers)
        try:
            self._run(source, target, queue)
        except RuntimeError as error:
            raise DeviceError(f"{self._session.name} could not run a Fourier transform: {error}") from error
