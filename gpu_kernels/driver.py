"""Imports PyOpenCL, and keeps a forked child away from it."""

import ctypes
import os
import threading
from typing import Any, NoReturn

from fusion.core.errors import DeviceError
from fusion.core.first_use import once

# Read once, as PyOpenCL and PoCL load. PyOpenCL's caches fail in a folder that cannot be written, and ours replaces
# them; PoCL would install a handler that hides the whole process's arithmetic faults.
_SETTINGS = {"PYOPENCL_NO_CACHE": "1", "POCL_SIGFPE_HANDLER": "0"}


@once
def pyopencl() -> Any:
    """The module, imported on first use because that takes a tenth of a second."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import pyopencl

    return pyopencl


def refuse_after_fork() -> NoReturn:
    raise DeviceError(
        "OpenCL cannot be used in a process that was forked after its parent had used it. Start workers with "
        'multiprocessing.get_context("spawn"), or fork before the first use of OpenCL, or use device="cpu".'
    )


class _ForkedLock:
    def __enter__(self) -> NoReturn:
        refuse_after_fork()

    def __exit__(self, *details: object) -> None:
        """Never reached."""


class DriverGuard:
    """Whatever calls the driver does so inside `with guard.lock`, which raises in a forked child.

    The driver's threads do not survive a fork, so there even releasing an object can hang. `owner` must hold every
    driver object, and the child never frees it.
    """

    def __init__(self, owner: object) -> None:
        self.lock: Any = threading.RLock()
        self.is_forked = False
        self._owner = owner
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        self.lock = _ForkedLock()
        self.is_forked = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._owner))
