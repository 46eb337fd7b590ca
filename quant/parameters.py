"""How integer codes stand for real numbers."""

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusion.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, DType, HostArray, Shape

CODE_DTYPES = (INT8, UINT8, INT16, UINT16)
ROUNDINGS = ("half_even", "half_away")


@dataclass(frozen=True, init=False, eq=False, repr=False, slots=True)
class QParams:
    """A code stands for `float32(code - zero_point) * float32(scale)`.

    `dtype` is int8, uint8, int16 or uint16. With `axis`, `scale` and `zero_point` are read-only arrays with one entry
    for each channel along that axis; a single number is repeated. `rounding` settles ties: "half_even" is ONNX's
    rule, and "half_away" rounds them away from zero. Parameters are immutable, and compare and hash by value.
    """

    __module__ = "fusion"
    scale: Any
    zero_point: Any
    dtype: DType
    axis: int | None
    rounding: str

    # One `bytes` keeps its hash, so that parameters are cheap to find among a jitted function's signatures.
    _key: bytes = field(init=False)

    def __init__(
        self, scale: Any, zero_point: Any = 0, dtype: Any = "int8", axis: int | None = None, rounding: str = "half_even"
    ) -> None:
        dtype = code_dtype(dtype)
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding must be 'half_even' or 'half_away', not {rounding!r}")
        axis = None if axis is None else operator.index(axis)
        scales, zero_points = _per_channel(_scales(scale), _zero_points(zero_point, dtype), axis)
        key = f"{dtype} {axis} {rounding} ".encode() + scales.tobytes() + zero_points.tobytes()
        scale, zero_point = (scales[()], int(zero_points)) if axis is None else (scales, zero_points)
        values = {"scale": scale, "zero_point": zero_point, "dtype": dtype, "axis": axis, "rounding": rounding}
        for name, value in (*values.items(), ("_key", key)):
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return type(other) is QParams and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> Any:
        return QParams, (self.scale, self.zero_point, self.dtype.name, self.axis, self.rounding)

    def __repr__(self) -> str:
        scale, zero_point = (
            np.array2string(np.asarray(each), separator=", ", formatter={"float_kind": str})
            for each in (self.scale, self.zero_point)
        )
        axis = "" if self.axis is None else f", axis={self.axis}"
        rounding = "" if self.rounding == "half_even" else f", rounding={self.rounding!r}"
        return f"QParams({scale}, {zero_point}, {self.dtype.name!r}{axis}{rounding})"


def channel_shape(params: QParams, shape: Shape) -> Shape:
    """The shape in which `scale` and `zero_point` broadcast against an array of `shape`, which must fit them."""
    if params.axis is None:
        return ()
    if not -len(shape) <= params.axis < len(shape):
        raise ValueError(f"the channel axis {params.axis} is out of range for an array of shape {shape}")
    if shape[params.axis] != len(params.scale):
        raise ValueError(
            f"the channel counts differ: the parameters have {len(params.scale)} channels, "
            f"but axis {params.axis} of shape {shape} has {shape[params.axis]}"
        )
    return (len(params.scale),) + (1,) * (len(shape) - params.axis % len(shape) - 1)


def checked(params: Any) -> QParams:
    if type(params) is not QParams:
        raise TypeError(f"expected QParams, not {type(params).__name__}")
    return params


def code_dtype(dtype: Any) -> DType:
    result: DType = np.dtype(dtype)
    if result not in CODE_DTYPES:
        raise ValueError(f"the dtype of codes must be int8, uint8, int16 or uint16, not {result}")
    return result


def _numbers(value: Any, name: str) -> HostArray:
    values = np.asarray(value)
    if values.dtype.kind == "O" and all(isinstance(each, int | float) for each in values.flat):
        values = values.astype(np.float64)  # integers beyond 64 bits
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a real number, or one for each channel, not {value!r}")
    if values.ndim > 1:
        raise ValueError(f"{name} must be a number, or one for each channel, but has shape {values.shape}")
    return values


def _refuse(values: HostArray, faulty: HostArray, name: str, problem: str) -> None:
    if faulty.any():
        first = int(np.argmax(faulty))
        channel = f" of channel {first}" if values.ndim else ""
        raise ValueError(f"{name}{channel} is {problem}: {values.flat[first]}")


def _scales(scale: Any) -> HostArray:
    given = _numbers(scale, "scale")
    with np.errstate(all="ignore"):
        scales = given.astype(FLOAT32)
    _refuse(given, ~np.isfinite(scales), "the scale", "not finite in float32")
    _refuse(given, given < 0, "the scale", "negative, but must be positive")
    _refuse(given, scales == 0, "the scale", "zero in float32, but must be positive")
    return scales


def _zero_points(zero_point: Any, dtype: DType) -> HostArray:
    given, limits = _numbers(zero_point, "zero_point"), np.iinfo(dtype)
    outside = (given < limits.min) | (given > limits.max)
    _refuse(given, outside, "the zero point (zero_point)", f"out of the range of {dtype}, {limits.min} to {limits.max}")
    _refuse(given, given != np.floor(given), "the zero point (zero_point)", "not an integer")
    return given.astype(INT32)


def _per_channel(scales: HostArray, zero_points: HostArray, axis: int | None) -> tuple[HostArray, HostArray]:
    if axis is None and (scales.ndim or zero_points.ndim):
        raise ValueError("a scale or a zero point for each channel needs the axis of the channels")
    if axis is not None and not (scales.ndim or zero_points.ndim):
        raise ValueError(f"axis={axis} needs a scale for each channel, but there is one number")
    if scales.ndim and zero_points.ndim and scales.size != zero_points.size:
        raise ValueError(f"the channel counts differ: {scales.size} scales and {zero_points.size} zero points")
    scales, zero_points = (each.copy() for each in np.broadcast_arrays(scales, zero_points))
    scales.flags.writeable = zero_points.flags.writeable = False
    return scales, zero_points


class ChannelsLostError(ValueError):
    """After a move, no one axis would tell which channel an element is of."""


def rearranged(params: QParams, channels: HostArray) -> QParams:
    """The parameters of an array whose elements came from these channels of `params`."""
    moving = [axis for axis in range(channels.ndim) if channels.strides[axis] and channels.shape[axis] > 1]
    if len(moving) > 1:
        moving = [axis for axis in moving if (channels != channels.take([0], axis)).any()]
    if len(moving) > 1:
        raise ChannelsLostError("the channels would no longer lie along one axis: dequantize the array first")
    if channels.size == 0:
        return QParams(1.0, 0, params.dtype, None, params.rounding)
    axis = moving[0] if moving else None
    chosen = channels[tuple(slice(None) if each == axis else 0 for each in range(channels.ndim))]
    return QParams(params.scale[chosen], params.zero_point[chosen], params.dtype, axis, params.rounding)
