"""A JIT compiler that turns NumPy code into fused CPU and OpenCL kernels."""

import importlib as _importlib
import os as _os
import types as _types
import typing as _typing

# In a checkout the back ends and `quant` lie beside this package; installed, they lie inside it.
if not _os.path.isdir(_os.path.join(__path__[0], "cpu_kernels")):
    __path__.append(_os.path.dirname(__path__[0]))

from fusion import _ops, _quantized_methods  # noqa: F401  (they give Array and QArray their methods)
from fusion import fft as fft
from fusion import linalg as linalg
from fusion import special as special
from fusion._array.array import Array as Array
from fusion._array.transfer import array as array
from fusion._array.transfer import asarray as asarray
from fusion._array.transfer import evaluate as evaluate
from fusion._array.transfer import from_dlpack as from_dlpack
from fusion._functions import *  # noqa: F403
from fusion._inquiry import is_supported as is_supported
from fusion._inquiry import stats as stats
from fusion._inquiry import validate as validate
from fusion._interop import registration as _registration  # noqa: F401
from fusion._interop.for_pyopencl import opencl_queue as opencl_queue
from fusion._jit.function import jit as jit
from fusion._namespace import API_VERSIONS as _API_VERSIONS
from fusion._namespace import NamespaceInfo as _NamespaceInfo
from fusion._networks import *  # noqa: F403
from fusion._quantization import *  # noqa: F403
from fusion._run.devices import devices as devices
from fusion._run.devices import set_device as set_device
from fusion._run.devices import set_num_threads as set_num_threads
from fusion._run.devices import synchronize as synchronize
from fusion._run.devices import use_device as use_device
from fusion._saving import load_safetensors as load_safetensors
from fusion._saving import save_safetensors as save_safetensors
from fusion.core.errors import DeviceError as DeviceError
from fusion.core.errors import FusionError as FusionError
from fusion.core.errors import UnsupportedError as UnsupportedError
from fusion.core.trees import Spec as Spec
from fusion.core.version import VERSION as _VERSION

__version__ = _VERSION
__array_api_version__ = _API_VERSIONS[-1]
__array_namespace_info__ = _NamespaceInfo

if _typing.TYPE_CHECKING:
    from fusion import onnx as onnx
else:  # type checkers follow the imports above, and cannot compute this

    def __getattr__(name: str) -> _types.ModuleType:
        """`fusion.onnx` is imported when it is first used."""
        if name != "onnx":
            raise AttributeError(f"module 'fusion' has no attribute {name!r}")
        return _importlib.import_module("fusion.onnx")

    __all__ = [name for name, value in globals().items() if name[0] != "_" and not isinstance(value, _types.ModuleType)]
