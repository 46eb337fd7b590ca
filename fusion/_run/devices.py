"""Device names, and the choice among devices."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from fusion.core.backend import Backend, DeviceInfo
from fusion.core.errors import DeviceError, UnsupportedError
from fusion.core.first_use import once
from fusion.gpu_kernels.devices import Listing, listing

_NAME = re.compile(r"auto|cpu|gpu|opencl(:[0-9]+)?")


class Placement(NamedTuple):
    """Where work runs. If the user did not name the device, work and data may move elsewhere as needed."""

    backend: Backend
    named: bool

    @property
    def home(self) -> Backend | None:
        """What a `Buffer` on this device has for its back end."""
        return None if self.backend is cpu() else self.backend

    def for_float64(self) -> "Placement":
        info = self.backend.info
        if "float64" not in info.lacks:
            return self
        if self.named:
            raise UnsupportedError(
                f"{info.name} ({info.model}) lacks float64. Use float32, or device='auto' to run such work on the CPU."
            )
        return Placement(cpu(), named=False)

    def joined(self, other: "Placement") -> "Placement":
        """Where an operation with operands in both places runs."""
        if self.backend is not other.backend and self.named and other.named:
            names = self.backend.info.name, other.backend.info.name
            raise DeviceError(f"the operands live on {names[0]} and on {names[1]}: move one with to_device()")
        return max(self, other, key=lambda each: (each.named, each.home is not None))

    def require(self, other: "Placement") -> None:
        """Refuse an array that lives elsewhere than this device, if it was named."""
        if self.named and self.backend is not other.backend:
            wanted, actual = self.backend.info.name, other.backend.info.name
            raise DeviceError(f"the call runs on {wanted}, but an Array lives on {actual}: use to_device({wanted!r})")


@once
def cpu() -> Backend:
    from fusion.cpu_kernels.backend import CpuBackend

    return CpuBackend()


@once
def opencl() -> Listing:
    return listing()


def _first_usable(name: str) -> Backend | None:
    if (backend := opencl().first(name)) is not None:
        _opened.add(backend)
    return backend


_opened: set[Backend] = set()
_process_default: str | None = None
_scoped_default: ContextVar[str | None] = ContextVar("fusion_device", default=None)
# `os.environ.get` takes 0.6 µs, a third of a small call; the dictionary behind it takes 0.03.
_environment = getattr(os.environ, "_data", os.environ)
_VARIABLE = "FUSION_DEVICE" if _environment is os.environ else os.environ.encodekey("FUSION_DEVICE")


def default_name() -> str:
    """The device for work that neither names one nor has an `Array` operand."""
    name = _scoped_default.get() or _process_default or _environment.get(_VARIABLE)
    return os.fsdecode(name) if name else "auto"


def checked_name(device: str | DeviceInfo) -> str:
    name = device.name if isinstance(device, DeviceInfo) else device
    if not isinstance(name, str):
        raise TypeError(f"a device is a name such as 'cpu' or 'gpu', not {device!r}")
    if not _NAME.fullmatch(name):
        raise DeviceError(f"unknown device {name!r}: use 'cpu', 'gpu', 'opencl', 'opencl:N' or 'auto'")
    return name


def resolve(device: str | DeviceInfo, prefer_gpu: bool = False) -> Placement:
    """The device that a name stands for. "auto" opens OpenCL only with `prefer_gpu`."""
    name = checked_name(device)
    if name == "cpu" or (name == "auto" and not prefer_gpu):
        return Placement(cpu(), named=name == "cpu")
    if name == "auto":
        with contextlib.suppress(DeviceError):  # as in a forked child, where the CPU still works
            return Placement(_first_usable("gpu") or cpu(), named=False)
        return Placement(cpu(), named=False)
    if (backend := _first_usable(name)) is None:
        raise DeviceError(opencl().why_not(name))
    return Placement(backend, named=True)


def choose(device: str | DeviceInfo | None, operands: list[Placement]) -> Placement:
    """Where a call runs, given its `device=` and where its `Array` arguments live."""
    if device is None or device == "auto":
        return functools.reduce(Placement.joined, operands) if operands else resolve(device or default_name())
    placement = resolve(device)
    for operand in operands:
        if operand.backend.info is placement.backend.info:  # the same device, perhaps in the user's own context
            placement = operand._replace(named=True)
    for operand in operands:
        placement.require(operand)
    return placement


def devices() -> list[DeviceInfo]:
    """The CPU and each OpenCL device: its name here, model, vendor, type, memory, lacks, and why it is unusable."""
    return [cpu().info, *opencl().infos()]


def set_device(device: str | DeviceInfo | None) -> None:
    """Make `device` the default of the whole process; None leaves the choice to `FUSION_DEVICE` again."""
    global _process_default
    if device is not None:
        resolve(device)
    _process_default = None if device is None else checked_name(device)


@contextlib.contextmanager
def use_device(device: str | DeviceInfo) -> Iterator[None]:
    """Make `device` the default of this thread or task, within a `with` block."""
    resolve(device)
    token = _scoped_default.set(checked_name(device))
    try:
        yield
    finally:
        _scoped_default.reset(token)


def synchronize() -> None:
    """Wait until every device has finished the work that was started."""
    for backend in tuple(_opened):
        backend.synchronize()


def set_num_threads(n: int) -> None:
    """Set how many threads CPU kernels use. Results do not depend on it."""
    cpu()  # which imports the back end, safe from a fork and Ctrl-C
    from fusion.cpu_kernels import pool

    pool.set_num_threads(n)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_opened.clear)
