"""Notices kernels that fail after they were queued."""

import shutil
from typing import Any

from fusion.gpu_kernels.driver import pyopencl


def failure_of(launches: list[Any], device: Any) -> str | None:
    """Wait for these events, and say why one failed, if any did.

    Only a kernel's own event is sure to tell. On PoCL, whatever is queued once it has failed succeeds.
    """
    cl = pyopencl()
    try:
        cl.wait_for_events(launches)
    except cl.Error as error:
        if error.code != cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST:
            return f"{error}."
        cause = f"the driver gave status {min(each.command_execution_status for each in launches)}."
        if device.platform.name == "Portable Computing Language" and shutil.which("ld") is None:
            return (
                f"{cause} PoCL links each kernel as it first runs, and there is no ld on the PATH (Debian: binutils)."
            )
        return cause
    return None
