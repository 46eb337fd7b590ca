"""Quantized operands taken apart, for the operators that work on the codes rather than on the real values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, unplaced
from fusion._array.qarray import QArray
from fusion._array.recorded_params import GivenParams
from fusion.core import graph
from fusion.core.dtypes import FLOAT32, INT32
from fusion.core.layout import contiguous
from fusion.quant.parameters import QParams


def is_quantized(value: Any) -> bool:
    return type(value) is QArray


@dataclass(frozen=True, slots=True)
class Coded:
    """`scale` (float32) and `zero` (integers) have no axis, or one that runs along the channels.

    Each is a host array, or an `Array` if it is known only at run time.
    """

    codes: Array
    scale: Any
    zero: Any

    @property
    def is_symmetric(self) -> bool:
        """Whether the zero point is known to be 0."""
        return not isinstance(self.zero, Array) and not self.zero.any()

    def steps(self, codes: Any) -> Any:
        """Codes, with the channels last, as int32 multiples of the scale."""
        wide = codes.astype(INT32)
        return wide if self.is_symmetric else wide - self.zero.astype(INT32)

    def real(self, steps: Any) -> Any:
        return steps.astype(FLOAT32, copy=False) * self.scale


def coded(value: Any, channel_axis: int | None, late: bool = False) -> Coded | None:
    """The parts of a `QArray` whose parameters vary along `channel_axis` at most; None for anything else.

    With `late`, parameters that change from call to call are read at run time.
    """
    if not is_quantized(value):
        return None
    params, rank = value._params, len(value.shape)
    if params.block_size is not None:
        return None
    if params.axis is not None and (channel_axis is None or (params.axis - channel_axis) % rank):
        return None
    if late and type(params) is GivenParams:
        zero = np.zeros((), INT32) if params.is_symmetric else as_array(params.read("zero_point"))
        return Coded(as_array(value.codes), as_array(params.read("scale")), zero)
    parts = zip((params.scale, params.zero_point), (FLOAT32, INT32), strict=True)
    scale, zero = (each if isinstance(each, Array) else np.asarray(each, dtype) for each, dtype in parts)
    return Coded(as_array(value.codes), scale, zero)


def block_arrays(params: QParams) -> list[Array]:
    """The scales and the zero points of blocks, which are too many to copy."""
    if type(params) is GivenParams:
        return [params.read("scale"), params.read("zero_point")]
    nodes = [graph.buffer(each, each.memory.shape, each.memory.dtype) for each in params._held or ()]
    return [unplaced(graph.filled(node, node.shape), contiguous(node.shape)) for node in nodes]


def shape_of(value: Any) -> tuple[int, ...]:
    """Without recording the real values of a `QArray`."""
    return tuple(value.shape) if is_quantized(value) else np.shape(value)
