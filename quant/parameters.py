"""How integer codes stand for real numbers."""

import hashlib
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusion.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, DType, HostArray, Shape
from fusion.core.graph import Buffer

CODE_DTYPES = (INT8, UINT8, INT16, UINT16)
ROUNDINGS = ("half_even", "half_away")


@dataclass(frozen=True, init=False, eq=False, repr=False, slots=True)
class QParams:
    """A code stands for `float32(code - zero_point) * float32(scale)`.

    `dtype` is int8, uint8, int16 or uint16. With `axis`, `scale` and `zero_point` are read-only arrays with one entry
    for each channel along that axis; a single number is repeated. `rounding` settles ties: "half_even" is ONNX's
    rule, and "half_away" rounds them away from zero. Parameters are immutable, and compare and hash by value.

    With `block_size`, each run of that many codes along `axis` has its own scale and zero point. `scale` then has the
    shape of the codes, but for the number of blocks along `axis`, and `zero_point` has that shape and `dtype`. Blocks
    of int8 or uint8 may have `bits=4`: codes from -8 to 7, or from 0 to 15, which are kept two to a byte.
    """

    __module__ = "fusion"
    scale: Any
    zero_point: Any
    dtype: DType
    axis: int | None
    rounding: str
    block_size: int | None
    bits: int

    # One `bytes` keeps its hash, so that parameters are cheap to find among a jitted function's signatures.
    _key: bytes = field(init=False)
    _form: tuple[Any, ...] = field(init=False)  # the fields that are no arrays, and whether all zero points are 0
    _held: tuple[Buffer, Buffer] | None = field(init=False)  # the arrays of blocks, so that a device gets them once

    def __new__(cls, *args: Any, **kwargs: Any) -> "QParams":
        """Having its own keeps it from being taken apart like a user's dataclass."""
        return object.__new__(cls)

    def __init__(
        self,
        scale: Any,
        zero_point: Any = 0,
        dtype: Any = "int8",
        axis: int | None = None,
        rounding: str = "half_even",
        block_size: int | None = None,
        bits: int | None = None,
    ) -> None:
        dtype = code_dtype(dtype)
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding must be 'half_even' or 'half_away', not {rounding!r}")
        axis = None if axis is None else operator.index(axis)
        block_size, bits = blocking(dtype, axis, block_size, bits)
        given = _scales(scale, block_size), _zero_points(zero_point, dtype, bits, block_size)
        if block_size is None or axis is None:
            scales, zero_points = _per_channel(*given, axis)
            key, held = f"{dtype} {axis} {rounding} ".encode() + scales.tobytes() + zero_points.tobytes(), None
        else:
            scales, zero_points, axis = _per_block(*given, dtype, axis)
            digests = b"".join(hashlib.sha256(each.reshape(-1).data).digest() for each in (scales, zero_points))
            key = f"{dtype} {axis} {rounding} blocks {block_size} {bits} {scales.shape} ".encode() + digests
            held = Buffer(scales, constant=True), Buffer(zero_points, constant=True)
        scale, zero_point = (scales[()], int(zero_points)) if axis is None else (scales, zero_points)
        values = {"scale": scale, "zero_point": zero_point, "dtype": dtype, "axis": axis, "rounding": rounding}
        values |= {"block_size": block_size, "bits": bits, "_key": key, "_held": held}
        values["_form"] = dtype, axis, rounding, block_size, bits, not zero_points.any()
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return type(other) is QParams and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> Any:
        blocks = () if self.block_size is None else (self.block_size, self.bits)
        return QParams, (self.scale, self.zero_point, self.dtype.name, self.axis, self.rounding, *blocks)

    def _pinned(self) -> "QParams":
        """The real parameters, if this is a stand-in that can give them."""
        return self

    def _with(self, scale: Any, zero_point: Any, axis: int | None) -> "QParams":
        """For the same kind of codes."""
        return QParams(scale, zero_point, self.dtype, axis, self.rounding, self.block_size, self.bits)

    def __repr__(self) -> str:
        scale, zero_point = (
            np.array2string(np.asarray(each), separator=", ", formatter={"float_kind": str})
            for each in (self.scale, self.zero_point)
        )
        axis = "" if self.axis is None else f", axis={self.axis}"
        rounding = "" if self.rounding == "half_even" else f", rounding={self.rounding!r}"
        blocks = "" if self.block_size is None else f", block_size={self.block_size}, bits={self.bits}"
        return f"QParams({scale}, {zero_point}, {self.dtype.name!r}{axis}{rounding}{blocks})"


def blocking(dtype: DType, axis: int | None, block_size: Any, bits: Any) -> tuple[int | None, int]:
    """The size of a block and the bits of a code, checked."""
    whole = 8 * dtype.itemsize
    bits = whole if bits is None else operator.index(bits)
    block_size = None if block_size is None else operator.index(block_size)
    if bits != whole and (bits, whole) != (4, 8):
        raise ValueError(f"codes of {dtype} have {'4 or 8' if whole == 8 else whole} bits, not {bits}")
    if block_size is not None and block_size < 1:
        raise ValueError(f"block_size must be positive, not {block_size}")
    if block_size is not None and axis is None:
        raise ValueError("block_size needs the axis along which the blocks run")
    if bits == 4 and (block_size is None or block_size % 2):
        raise ValueError(f"codes of 4 bits are kept two to a byte, and need an even block_size, not {block_size}")
    return block_size, bits


def code_range(dtype: DType, bits: int) -> tuple[int, int]:
    """The lowest code and the highest."""
    lowest = -(1 << bits - 1) if dtype.kind == "i" else 0
    return lowest, lowest + (1 << bits) - 1


def check_fit(params: QParams, shape: Shape) -> None:
    """Raise if an array of this shape cannot have these parameters."""
    if params.block_size is None or params.axis is None:
        channel_shape(params, shape)
        return
    blocks = tuple(-(-extent // params.block_size) if n == params.axis else extent for n, extent in enumerate(shape))
    if blocks != params.scale.shape:
        raise ValueError(
            f"the block counts differ: the scales have shape {params.scale.shape}, but blocks of {params.block_size} "
            f"along axis {params.axis} of shape {shape} need {blocks}"
        )
    if params.bits == 4 and shape[params.axis] % 2:
        raise ValueError(f"codes of 4 bits are kept two to a byte, but axis {params.axis} of shape {shape} is odd")


def channel_shape(params: QParams, shape: Shape) -> Shape:
    """The shape in which `scale` and `zero_point` broadcast against an array of `shape`, which must fit them."""
    if params.axis is None:
        return ()
    if not -len(shape) <= params.axis < len(shape):
        raise ValueError(f"the channel axis {params.axis} is out of range for an array of shape {shape}")
    if shape[params.axis] != params.scale.shape[0]:
        raise ValueError(
            f"the channel counts differ: the parameters have {len(params.scale)} channels, "
            f"but axis {params.axis} of shape {shape} has {shape[params.axis]}"
        )
    return tuple(params.scale.shape) + (1,) * (len(shape) - params.axis % len(shape) - 1)


def checked(params: Any) -> QParams:
    if not isinstance(params, QParams):
        raise TypeError(f"expected QParams, not {type(params).__name__}")
    return params


def code_dtype(dtype: Any) -> DType:
    result: DType = np.dtype(dtype)
    if result not in CODE_DTYPES:
        raise ValueError(f"the dtype of codes must be int8, uint8, int16 or uint16, not {result}")
    return result


def _numbers(value: Any, name: str, block_size: int | None) -> HostArray:
    values = np.asarray(value)
    if values.dtype.kind == "O" and all(isinstance(each, int | float) for each in values.flat):
        values = values.astype(np.float64)  # integers beyond 64 bits
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a real number, or one for each channel, not {value!r}")
    if values.ndim > 1 and block_size is None:
        raise ValueError(f"{name} must be a number, or one for each channel, but has shape {values.shape}")
    return values


def _refuse(values: HostArray, faulty: HostArray, name: str, problem: str) -> None:
    if faulty.any():
        first = int(np.argmax(faulty))
        channel = f" of channel {first}" if values.ndim else ""
        if values.ndim > 1:
            channel = f" of block {tuple(map(int, np.unravel_index(first, values.shape)))}"
        raise ValueError(f"{name}{channel} is {problem}: {values.flat[first]}")


def _scales(scale: Any, block_size: int | None) -> HostArray:
    given = _numbers(scale, "scale", block_size)
    with np.errstate(all="ignore"):
        scales = given.astype(FLOAT32)
    _refuse(given, ~np.isfinite(scales), "the scale", "not finite in float32")
    if block_size is None:  # published blocks have scales of either sign, and 0 where all their weights are
        _refuse(given, given < 0, "the scale", "negative, but must be positive")
        _refuse(given, scales == 0, "the scale", "zero in float32, but must be positive")
    return scales


def _zero_points(zero_point: Any, dtype: DType, bits: int, block_size: int | None) -> HostArray:
    given, (lowest, highest) = _numbers(zero_point, "zero_point", block_size), code_range(dtype, bits)
    outside, kind = (given < lowest) | (given > highest), "4 bits" if bits == 4 else dtype
    _refuse(given, outside, "the zero point (zero_point)", f"out of the range of {kind}, {lowest} to {highest}")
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


def _per_block(scales: HostArray, zero_points: HostArray, dtype: DType, axis: int) -> tuple[HostArray, HostArray, int]:
    if not -scales.ndim <= axis < scales.ndim:
        raise ValueError(
            f"blocks along axis {axis} need scales with the axes of the codes, not of shape {scales.shape}"
        )
    if zero_points.ndim and zero_points.shape != scales.shape:
        raise ValueError(f"the block counts differ: scales of shape {scales.shape}, zero points of {zero_points.shape}")
    scales, zero_points = scales.copy(), np.broadcast_to(zero_points, scales.shape).astype(dtype, order="C")
    scales.flags.writeable = zero_points.flags.writeable = False
    return scales, zero_points, axis % scales.ndim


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
    return params._with(params.scale[chosen], params.zero_point[chosen], axis)
