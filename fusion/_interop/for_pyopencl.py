"""PyOpenCL arrays, which share their buffers with ours."""

from typing import Any

from fusion._array.array import Array
from fusion._array.lending import lend
from fusion._array.transfer import asarray
from fusion._jit.script import MISS
from fusion._run.devices import resolve
from fusion.core.backend import DeviceInfo
from fusion.core.errors import DeviceError
from fusion.core.libraries import belongs_to
from fusion.core.trees import map_tree
from fusion.gpu_kernels import sharing


def opencl_queue(device: str | DeviceInfo = "opencl") -> Any:
    """The `pyopencl.CommandQueue` on which a device's kernels run. Arrays made on it mix freely with `Array`s."""
    if (home := resolve(device).home) is None:
        raise DeviceError(f"{device!r} is not an OpenCL device")
    return sharing.queue_of(home)


class PyOpenClArrays:
    """Implements `Library`. A call with PyOpenCL arrays gives PyOpenCL arrays."""

    def serves(self, function: Any, value: Any) -> bool:
        return belongs_to("pyopencl.array", value)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        outcome = function._call(MISS, *borrowed((args, kwargs)), device)
        return map_tree(lambda each: lend(each) if type(each) is Array else each, outcome)

    def examine(self, function: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        return function._examine(*borrowed((args, kwargs)), device)


def borrowed(arguments: Any) -> Any:
    return map_tree(lambda each: asarray(each) if belongs_to("pyopencl.array", each) else each, arguments)
