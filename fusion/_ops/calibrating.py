"""Parameters for some data: at once, or over many batches."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.bfloat16 import widened
from fusion._array.operands import as_array, holds_array
from fusion._array.qarray import QArray
from fusion._array.recorded_params import RecordedParams
from fusion._array.trace import active, leave_region
from fusion._array.varying import pin
from fusion._ops.reductions import unless
from fusion.core.dtypes import FLOAT32, INT32, DType, HostArray
from fusion.quant.calibration import NOT_FINITE, Tally, covering, is_uncovered
from fusion.quant.parameters import QParams, blocking, code_dtype


def choose_qparams(
    x: Any,
    dtype: Any = "int8",
    *,
    symmetric: bool = False,
    axis: int | None = None,
    block_size: int | None = None,
    bits: int | None = None,
) -> QParams:
    """Parameters that cover the data and hold 0 exactly; with `axis`, for each channel along it.

    `symmetric` puts the zero point in the middle of the codes: 0 for a signed `dtype`, 128 or 32768 otherwise.
    With `block_size` they are for each block along `axis`, whose codes may have `bits=4`.
    """
    dtype, symmetric, axis = code_dtype(dtype), bool(symmetric), pin(axis)
    block_size, bits = blocking(dtype, axis, block_size, bits)
    values = _real_numbers(x)
    if values.size == 0:
        raise ValueError("parameters cannot be chosen from an empty array")
    if (recorder := active.get()) is not None:
        if block_size is None and holds_array(values) and "float64" not in recorder.placement.backend.info.lacks:
            return _recorded(as_array(values), dtype, symmetric, axis)
        leave_region("these quantization parameters are chosen on the host")
    if block_size is None or axis is None:
        return _chosen(*_extremes(values, axis), dtype, symmetric, axis)
    along, values = normalize_axis_index(axis, values.ndim), np.asarray(values)
    starts = np.arange(0, values.shape[along], block_size)
    lowest, highest = (each.reduceat(values, starts, along) for each in (np.minimum, np.maximum))
    return _chosen(lowest, highest, dtype, symmetric, axis, block_size, bits)


class Calibrator:
    """Gathers the range of data that comes in batches. The arguments are those of `choose_qparams`.

    With `percentile`, such as 99.99, the range leaves out the rest of the values at either end, or if it is `symmetric`
    the rest of the magnitudes. Its ends are then found to within 1%, and never fall short.
    """

    __module__ = "fusion"

    def __init__(
        self, dtype: Any = "int8", *, symmetric: bool = False, axis: int | None = None, percentile: float | None = None
    ) -> None:
        if percentile is not None and not 50 < percentile <= 100:
            raise ValueError(f"percentile must be above 50 and at most 100, such as 99.99, not {percentile}")
        self._dtype, self._symmetric, self._axis, self._percentile = code_dtype(dtype), symmetric, axis, percentile
        self._range: tuple[HostArray, HostArray] | None = None
        self._tally = Tally()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Calibrator":
        leave_region("a Calibrator keeps state")
        return object.__new__(cls)

    def update(self, x: Any) -> None:
        """Take in a batch. One that is refused changes nothing."""
        values = _real_numbers(x)
        if values.size == 0:
            return
        lowest, highest = _checked(*_extremes(values, self._axis))
        if self._range is not None:
            if lowest.shape != self._range[0].shape:
                raise ValueError(
                    f"the channel counts differ: earlier batches had {self._range[0].size}, and this has {lowest.size}"
                )
            lowest, highest = np.minimum(lowest, self._range[0]), np.maximum(highest, self._range[1])
        if self._percentile is not None:
            if np.ma.is_masked(values):
                raise ValueError("percentiles cannot leave out masked values: pass `x.compressed()`")
            on_host = np.asarray(values).astype(FLOAT32, copy=False)
            channels = (on_host if self._axis is None else np.moveaxis(on_host, self._axis, 0)).reshape(lowest.size, -1)
            self._tally.add(np.abs(channels) if self._symmetric else channels)
        self._range = lowest, highest

    def qparams(self) -> QParams:
        """The parameters for all the batches so far."""
        if self._range is None:
            raise ValueError("parameters cannot be chosen before a batch with some values has been given to update()")
        lowest, highest = self._range
        if self._percentile is not None:
            low, high = (each.reshape(lowest.shape) for each in self._tally.bounds(self._percentile))
            lowest, highest = np.maximum(lowest, -high if self._symmetric else low), np.minimum(highest, high)
        return _chosen(lowest, highest, self._dtype, self._symmetric, self._axis)


def _real_numbers(x: Any) -> Any:
    values = widened(x if isinstance(x, Array | QArray) else np.asanyarray(x))
    if values.dtype.kind not in "biuf":
        raise TypeError(f"only real numbers can be quantized, not {values.dtype}")
    return values


def _extremes(values: Any, axis: int | None) -> tuple[Any, Any]:
    channel = None if axis is None else normalize_axis_index(axis, values.ndim)
    others = tuple(each for each in range(values.ndim) if each != channel)
    return values.min(others), values.max(others)


def _checked(lowest: Any, highest: Any) -> tuple[HostArray, HostArray]:
    """On the host."""
    lowest, highest = np.asarray(lowest, np.float64), np.asarray(highest, np.float64)
    if is_uncovered(lowest, highest).any():
        raise ValueError(NOT_FINITE)
    return lowest, highest


def _chosen(
    lowest: Any,
    highest: Any,
    dtype: DType,
    symmetric: bool,
    axis: int | None,
    block_size: int | None = None,
    bits: int | None = None,
) -> QParams:
    scale, zero_point = covering(*_checked(lowest, highest), dtype, bits or 8 * dtype.itemsize, symmetric)
    return QParams(scale, zero_point, dtype, axis, block_size=block_size, bits=bits)


def _recorded(values: Array, dtype: DType, symmetric: bool, axis: int | None) -> QParams:
    lowest, highest = _extremes(values, axis)
    scale, zero_point = covering(lowest, highest, dtype, 8 * dtype.itemsize, symmetric)
    if symmetric and axis is not None:
        zero_point = np.full(scale.shape, zero_point, INT32)
    return RecordedParams(unless(is_uncovered(lowest, highest), scale, ValueError, NOT_FINITE), zero_point, dtype, axis)
