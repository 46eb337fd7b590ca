"""Between real values and codes. Every other operator on quantized data is an ordinary one between these two."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.calls import call_as
from fusion._array.operands import STANDS_FOR_ARRAY, as_array, elementwise, is_foreign, refuse_complex, result
from fusion._array.qarray import QArray, holding
from fusion._array.registry import IMPLEMENTATIONS, TAKING_SIZES, takes_sizes
from fusion._array.trace import Unfused
from fusion._ops import indexing, joining, views  # noqa: F401  (registers the functions below)
from fusion._ops.coded import block_arrays
from fusion.core.dtypes import FLOAT32, INT32, DType
from fusion.core.errors import UnsupportedError
from fusion.core.graph import Node
from fusion.core.layout import contiguous
from fusion.quant.nibbles import paired, unpaired, with_extent
from fusion.quant.parameters import ChannelsLostError, QParams, channel_shape, check_fit, checked
from fusion.quant.rounding import dequantized, per_channel, quantized

# These only rearrange one array, and so give a `QArray` for a `QArray`, as its own methods do.
_PERMUTATIONS = (np.transpose, np.matrix_transpose, np.linalg.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis)
MOVES = (*_PERMUTATIONS, np.reshape, np.ravel, np.squeeze, np.expand_dims, np.flip, np.fliplr, np.flipud)
# These give real values, but only compute those that they pick.
GATHERS = (np.take, np.take_along_axis)
# These give real values too. They join the codes, if one scale and zero point serve all, so that a table can follow.
JOINS = (np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.roll, np.pad)


def _with_parameters(definition: Callable[..., Node], array: Array, params: QParams, dtype: DType) -> Array:
    """Apply a definition to the array in `dtype`, the scale and the zero point."""
    if params.block_size is not None and params.axis is not None:
        check_fit(params, array.shape)
        return _by_blocks(definition, array, block_arrays(params), params.axis, params.block_size, dtype)
    if params.axis is None:
        operands = _numbers(params)
    elif isinstance(params.scale, Array):
        shape = channel_shape(params, array.shape)
        operands = [as_array(each).reshape(shape) for each in (params.scale, params.zero_point)]
    else:
        layout = contiguous(channel_shape(params, array.shape))
        operands = [result(per_channel(values), layout, [array]) for values in (params.scale, params.zero_point)]
    value: Array = elementwise(definition, [array, *operands], [dtype, FLOAT32, INT32], scalar=False)
    return value


def _numbers(params: QParams) -> list[Any]:
    return [params.scale if isinstance(params.scale, Array) else float(params.scale), params.zero_point]


def _by_blocks(
    definition: Callable[..., Node], array: Array, parameters: Sequence[Any], axis: int, size: int, dtype: DType
) -> Array:
    extent, shape = array.shape[axis], array.shape
    if extent % size:
        parameters = [np.take(each, np.arange(extent) // size, axis) for each in parameters]
    else:
        array = array.reshape(with_extent(shape, axis, extent // size, size))
        parameters = [np.expand_dims(each, axis + 1) for each in parameters]
    value: Array = elementwise(definition, [array, *parameters], [dtype, FLOAT32, INT32]).reshape(shape)
    return value


def quantize(x: Any, params: QParams) -> QArray:
    """A `QArray` of `saturate(round(x / scale) + zero_point)`.

    `x` is first cast to float32, and the division is a true one in float32. NaN becomes the lowest code.
    """
    checked(params)
    if type(x) is tuple and any(isinstance(each, Array | np.ndarray) for each in x):
        raise TypeError("only one array can be quantized, not a tuple of them")
    if is_foreign(x):
        raise UnsupportedError(f"a QArray cannot keep the labels or mask of a {type(x).__name__}: pass a plain array")
    try:
        array = as_array(x)
        refuse_complex(array)
    except Unfused as unfused:
        raise UnsupportedError(f"this cannot be quantized: {unfused}") from None
    definition = functools.partial(quantized, dtype=params.dtype, rounding=params.rounding, bits=params.bits)
    codes = _with_parameters(definition, array, params, FLOAT32)
    return holding(paired(codes, params.axis or 0) if params.bits == 4 else codes, params)


def dequantize(q: QArray) -> Array:
    """The real values of a `QArray`, in float32: `float32(code - zero_point) * float32(scale)`."""
    if type(q) is not QArray:
        raise TypeError(f"dequantize takes a QArray, not {q.__class__.__name__}")
    codes = as_array(q._codes)
    codes = unpaired(codes, q.params.axis or 0) if q.params.bits == 4 else codes
    return _with_parameters(dequantized, codes, q.params, q.params.dtype)


def _picked(q: QArray, pick: Callable[[Array], Any], before_blocks: bool) -> Any:
    """`pick(dequantize(q))`, by picking the codes and the parameters.

    Blocks can be picked only along the axes before theirs, which `before_blocks` promises.
    """
    params = q.params
    if params.block_size is not None and params.axis is not None:
        if not before_blocks:
            return pick(dequantize(q))
        codes, *parameters = map(pick, (as_array(q._codes), *block_arrays(params)))
        axis = params.axis + codes.ndim - q.ndim
        codes = unpaired(codes, axis) if params.bits == 4 else codes
        return _by_blocks(dequantized, codes, parameters, axis, params.block_size, params.dtype)
    if params.axis is None:
        operands = _numbers(params)
    else:
        shape = channel_shape(params, q.shape)
        operands = [
            pick(views.broadcast_to(each.reshape(shape), q.shape)) for each in (params.scale, params.zero_point)
        ]
    return elementwise(dequantized, [pick(as_array(q._codes)), *operands], [params.dtype, FLOAT32, INT32])


def values_at(q: QArray, index: Any, before_blocks: bool = False) -> Any:
    """The real values of a `QArray` at an index."""
    return _picked(q, lambda array: array[index], before_blocks)


def _gathering_codes(function: Callable[..., Any]) -> Callable[..., Any]:
    on_arrays = IMPLEMENTATIONS[function]

    def implementation(*args: Any, **kwargs: Any) -> Any:
        has_out = len(args) > 3 or "out" in kwargs
        if args and type(args[0]) is QArray and not has_out:
            q, axis = args[0], kwargs.get("axis", (*args[2:], None)[0])
            before_blocks = function is np.take and type(axis) is int and axis % (q.ndim or 1) < (q.params.axis or 0)
            return _picked(q, lambda array: on_arrays(array, *args[1:], **kwargs), before_blocks)
        return call_as(on_arrays, function, args, kwargs)

    return implementation


def _shared_params(pieces: Any) -> QParams | None:
    """The one scale and zero point of a list of `QArray`s, if it is such a list."""
    if type(pieces) not in (list, tuple) or not pieces or any(type(each) is not QArray for each in pieces):
        return None
    params: QParams = pieces[0].params
    return (
        params
        if params.axis is None and all(each.params is params or each.params == params for each in pieces)
        else None
    )


def _joining_codes(function: Callable[..., Any]) -> Callable[..., Any]:
    on_arrays = IMPLEMENTATIONS[function]
    takes_one = function in (np.roll, np.pad)

    def implementation(*args: Any, **kwargs: Any) -> Any:
        pieces = args[0] if args and not takes_one else args[:1]
        only_moves = len(args) <= 2 + takes_one and kwargs.keys() <= {"axis", "shift", "pad_width", "mode"}
        if not only_moves or (params := _shared_params(pieces)) is None:
            return call_as(on_arrays, function, args, kwargs)
        if function is np.pad and kwargs.get("mode", (*args[2:], "constant")[0]) == "constant":
            kwargs["constant_values"] = params.zero_point
        codes = [as_array(each._codes) for each in pieces]
        return dequantize(holding(on_arrays(codes[0] if takes_one else codes, *args[1:], **kwargs), params))

    return implementation


def _moving_codes(function: Callable[..., Any]) -> Callable[..., Any]:
    on_arrays = IMPLEMENTATIONS[function]

    def implementation(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is QArray:
            with contextlib.suppress(ChannelsLostError):
                args[0]._check_order(function.__name__, *args[1:], *kwargs.values())
                moved = args[0]._permuted if function in _PERMUTATIONS else args[0]._moved
                return moved(lambda codes: function(codes, *args[1:], **kwargs))
        return call_as(on_arrays, function, args, kwargs)

    return implementation


STANDS_FOR_ARRAY[QArray] = dequantize
for _functions, _on_codes in ((MOVES, _moving_codes), (GATHERS, _gathering_codes), (JOINS, _joining_codes)):
    for _function in _functions:
        _wrapped = _on_codes(_function)
        IMPLEMENTATIONS[_function] = takes_sizes(_wrapped) if IMPLEMENTATIONS[_function] in TAKING_SIZES else _wrapped
