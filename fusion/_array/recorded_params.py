"""The stand-ins for parameters that a region chooses from its data, or is given anew on each call."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.trace import leave_region
from fusion.core.dtypes import DType
from fusion.quant.parameters import QParams


class RecordedParams(QParams):
    """Its scale is an array that kernels compute, and so is its zero point unless that is known.

    A replay makes real parameters of one that leaves its region.
    """

    __slots__ = ()

    def __init__(self, scale: Array, zero_point: Any, dtype: DType, axis: int | None) -> None:
        scale, zero_point = (_as_in_numpy(each) if isinstance(each, Array) else each for each in (scale, zero_point))
        values = {"scale": scale, "zero_point": zero_point, "dtype": dtype, "axis": axis, "rounding": "half_even"}
        for name, value in (values | {"block_size": None, "bits": 8 * dtype.itemsize, "_held": None}).items():
            object.__setattr__(self, name, value)

    def _with(self, scale: Any, zero_point: Any, axis: int | None) -> QParams:
        is_number = axis is None and not isinstance(zero_point, Array)
        return RecordedParams(scale, int(zero_point) if is_number else zero_point, self.dtype, axis)

    def arguments(self) -> tuple[Any, ...]:
        """Those of the real `QParams`. A zero point that is known is the same for all channels."""
        zero_point = self.zero_point if isinstance(self.zero_point, Array) else int(np.max(self.zero_point))
        return self.scale, zero_point, self.dtype, self.axis

    def shows(self, name: str) -> bool:
        """Whether this attribute can stand for the real one. An array cannot stand for a Python integer."""
        if name == "zero_point":
            return isinstance(self.zero_point, Array) != (self.axis is None)
        return name in ("scale", "dtype", "axis", "rounding", "block_size", "bits")

    def _needs_values(self, *args: Any) -> NoReturn:
        leave_region("Python needs the values of quantization parameters")
        raise RuntimeError("these parameters are a stand-in from a region that has ended")

    __eq__ = __hash__ = __reduce__ = __repr__ = _needs_values


class GivenParams(QParams):
    """Those of a `QArray` argument that has had others, as when one function serves every layer of a model.

    Products `read` the scale and the zero point at run time, by their names. Any other use pins them to today's.
    """

    __slots__ = ("_pinned", "is_symmetric", "read")
    _pinned: Callable[[], QParams]
    is_symmetric: bool
    read: Callable[[str], Any]

    def __init__(self, form: tuple[Any, ...], pinned: Callable[[], QParams], read: Callable[[str], Any]) -> None:
        names = ("dtype", "axis", "rounding", "block_size", "bits", "is_symmetric", "_pinned", "read")
        for name, value in zip(names, (*form, pinned, read), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pinned(), name)


def _as_in_numpy(array: Array) -> Array:
    return Array(array._storage, array._layout, Role.NDARRAY if array.shape else Role.SCALAR, writeable=False)
