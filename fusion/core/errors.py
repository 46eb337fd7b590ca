"""Our own errors. Where NumPy would raise, NumPy's type of error is raised instead."""


class FusionError(Exception):
    """Base class of the errors that are particular to this library."""

    __module__ = "fusion"


class DeviceError(FusionError):
    """A device is absent, has failed, is out of memory, or does not hold an operand."""

    __module__ = "fusion"


class UnsupportedError(FusionError):
    """The work cannot run as a kernel on the chosen device."""

    __module__ = "fusion"
