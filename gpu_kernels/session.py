"""An open device: its context, its one in-order queue, and what lives in them."""

from collections.abc import Callable
from typing import Any, TypeVar

from fusion.core.errors import DeviceError
from fusion.gpu_kernels.driver import pyopencl
from fusion.gpu_kernels.failures import failure_of
from fusion.gpu_kernels.memory import Pool
from fusion.gpu_kernels.programs import Programs
from fusion.gpu_kernels.transfers import Transfers

Result = TypeVar("Result")

# The host runs ahead of the device by one to two windows of launches. Each queued launch holds driver memory.
# On an H200 a launch takes 10.3 us with windows of 32 or 1,024, and 9.4 us with 256.
WINDOW = 256


class Session:
    """Used only under the device's lock."""

    def __init__(self, device: Any, name: str, pool: Pool, queue: Any = None) -> None:
        cl = pyopencl()
        self.name = name
        self.pool = pool
        self.context = cl.Context([device]) if queue is None else queue.context
        self.queue = cl.CommandQueue(self.context, device) if queue is None else queue
        self.programs = Programs(self.context, device)
        self.transfers = Transfers(self.context, self.queue, is_staged=not device.host_unified_memory)
        self.launches_left = WINDOW
        self.launched: list[Any] = []  # the events of kernels that are not yet known to have succeeded
        self._window_end: Any = None
        self._failure: str | None = None

    def attempt(self, purpose: str, action: Callable[[], Result]) -> Result:
        """Call the driver. Some drivers find memory only when a buffer is first used, so any call may run out."""
        cl = pyopencl()
        try:
            try:
                return action()
            except cl.Error as error:
                status = cl.status_code
                if error.code not in (
                    status.MEM_OBJECT_ALLOCATION_FAILURE,
                    status.OUT_OF_RESOURCES,
                    status.OUT_OF_HOST_MEMORY,
                ):
                    raise
            self.queue.finish()
            self.pool.trim(0)
            return action()
        except cl.Error as error:
            details = "\n".join((str(error), *getattr(error, "__notes__", ())))
            if isinstance(error, cl.MemoryError):
                details = f"it is out of memory, with {self.pool.held_bytes:,} bytes in use ({details})"
            raise DeviceError(f"{self.name} could not {purpose}: {details}") from error

    def wait(self, purpose: str, action: Callable[[], object], unfinished: int = 0) -> None:
        """Attempt something that waits for all launches but the last `unfinished`, and raise if any has ever failed.

        What a failed kernel should have written may have spread to any array, so the failure is never forgotten.
        """
        try:
            self.attempt(purpose, action)
        except DeviceError:
            self._check_launches(purpose, unfinished)
            raise
        self._check_launches(purpose, unfinished)

    def _check_launches(self, purpose: str, unfinished: int) -> None:
        if (count := len(self.launched) - unfinished) > 0:
            self._failure = self._failure or failure_of(self.launched[:count], self.programs.device)
            del self.launched[:count]
        if self._failure is not None:
            raise DeviceError(
                f"{self.name} could not {purpose}, since a kernel has failed as it ran: {self._failure} "
                "This process can get no more results from the device."
            )

    def end_window(self) -> None:
        """Mark the end of a window of launches, and wait for the end of the one before."""
        self.launches_left = WINDOW
        earlier = self._window_end
        self._window_end = self.attempt("run a kernel", lambda: pyopencl().enqueue_marker(self.queue))
        self.attempt("run a kernel", self.queue.flush)
        if earlier is not None:
            self.wait("run a kernel", earlier.wait, unfinished=WINDOW)
