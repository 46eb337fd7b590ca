"""The public names for quantized data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.bfloat16 import takes_bfloat16
from fusion._array.fallback import map_leaves
from fusion._array.operands import as_array, is_foreign, read_only
from fusion._array.qarray import QArray
from fusion._array.registry import IMPLEMENTATIONS
from fusion._jit.function import jit
from fusion._operator import Operator, own_operator
from fusion._ops import quantized
from fusion._ops.calibrating import Calibrator, choose_qparams
from fusion._run.devices import use_device
from fusion.core.trees import leaves_of
from fusion.quant.parameters import QParams, checked
from fusion.quant.report import QuantizationReport

__all__ = [
    "Calibrator",
    "QArray",
    "QParams",
    "QuantizationReport",
    "choose_qparams",
    "dequantize",
    "quantization_report",
    "quantize",
]

# These move or pick the codes of a `QArray`, or accumulate those of two in int32, and so must see them.
_TAKE_CODES = frozenset((*quantized.MOVES, *quantized.GATHERS, np.matmul, np.linalg.matmul, np.dot, np.inner))

quantize = own_operator(quantized.quantize)
dequantize = own_operator(quantized.dequantize)
values_at = own_operator(quantized.values_at)


@functools.lru_cache(maxsize=512)
def on_real_values(function: Callable[..., Any]) -> Operator:
    """One of NumPy's functions or Python's operators, as an operator for which a `QArray` is its real values."""
    if function in _TAKE_CODES:
        return Operator(function.__name__, IMPLEMENTATIONS[function], function)

    def definition(*args: Any, **kwargs: Any) -> Any:
        on_host = any(map(is_foreign, leaves_of((args, kwargs))))

        def real(value: Any) -> Any:
            if type(value) is not QArray:
                return value
            return np.broadcast_to(np.asarray(value), value.shape) if on_host else read_only(as_array(value))

        args, kwargs = map_leaves(real, (args, kwargs))  # read-only, since a write would be lost
        return function(*args, **kwargs)

    return Operator(function.__name__, takes_bfloat16(definition), function)


def quantization_report(function: Callable[[Any], Any], params: QParams, to: QParams) -> QuantizationReport:
    """The errors of `quantize(function(q), to)` for a `QArray` with `params`, over all its codes.

    `function` is elementwise. Its true values are what it gives for a float64 array, so if it requantizes on the way,
    the report does not count that as an error.
    """
    if checked(params).axis is not None or checked(to).axis is not None:
        raise ValueError("a report is for one scale and zero point: ask for each channel in turn")
    limits = np.iinfo(params.dtype)
    every_code = QArray(np.arange(limits.min, limits.max + 1, dtype=params.dtype), params)
    with use_device("cpu"), np.errstate(all="ignore"):
        inputs = np.asarray(every_code, np.float64)
        exact = np.asarray(function(inputs.copy()), np.float64)
        if exact.shape != inputs.shape:
            raise ValueError(f"a report needs an elementwise function, but shape {inputs.shape} became {exact.shape}")
        table = jit(lambda q: quantize(function(dequantize(q)), to))(every_code)
    return QuantizationReport(getattr(function, "__name__", "function"), inputs, exact, table.codes, to)
