"""What makes `fusion` a namespace of the array API standard, beside its functions."""

import sys
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.extending import extends
from fusion._run.devices import default_name, devices, resolve
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import DType

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_NEED_FLOAT64 = ("float64", "complex128")

Device = str | DeviceInfo | None


@extends
class _Namespace(Array):
    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """The module `fusion`."""
        if self._role is not Role.ARRAY:
            return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"fusion has the array API standard up to {API_VERSIONS[-1]}, not {api_version!r}")
        return sys.modules["fusion"]


def _info(device: Device) -> DeviceInfo:
    return resolve(device or default_name(), prefer_gpu=True).backend.info


class NamespaceInfo:
    """The array API standard's questions about devices and dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """The standard's optional features, all of which are there."""
        return dict(np.__array_namespace_info__().capabilities())

    def default_device(self) -> str:
        """Where `asarray` and `zeros` put an `Array` now."""
        return _info(None).name

    def devices(self) -> tuple[str, ...]:
        """The names of those that work."""
        return tuple(each.name for each in devices() if each.unusable is None)

    def default_dtypes(self, *, device: Device = None) -> dict[str, Any]:
        """NumPy's, on every device."""
        _info(device)
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: Device = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """Those of the standard's dtypes that the device computes in, by name."""
        absent = _NEED_FLOAT64 if "float64" in _info(device).lacks else ()
        known: Any = np.__array_namespace_info__().dtypes(kind=kind)  # type: ignore[arg-type]
        return {name: dtype for name, dtype in known.items() if name not in absent}
