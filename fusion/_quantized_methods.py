"""The methods of `QArray` that compute real values. They are operators, so codes on the host give NumPy results."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.extending import extends
from fusion._array.fallback import read_value
from fusion._array.operands import as_array, holds_array
from fusion._array.qarray import QArray, holding
from fusion._array.trace import active
from fusion._quantization import dequantize, on_real_values, values_at
from fusion.core.dtypes import HostArray


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: QArray, *others: Any) -> Any:
        if any(getattr(type(other), "__array_ufunc__", True) is None for other in others):
            return NotImplemented
        return on_real_values(function)(*((*others, self) if reflected else (self, *others)))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, reflected=True)


def _real_method(name: str) -> Callable[..., Any]:
    def of_array(array: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    def method(self: QArray, *args: Any, **kwargs: Any) -> Any:
        return on_real_values(of_array)(self, *args, **kwargs)

    of_array.__name__ = method.__name__ = name
    method.__doc__ = f"As `numpy.ndarray.{name}`, of the real values."
    return method


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype.kind == "b"


def _place_of_axis(items: tuple[Any, ...], axis: int, rank: int) -> int | None:
    """Which item of an index applies to this axis."""
    widths = [item.ndim if _is_mask(item) else int(item is not None and item is not ...) for item in items]
    widths = [rank - sum(widths) if item is ... else width for item, width in zip(items, widths, strict=True)]
    return next((n for n, end in enumerate(itertools.accumulate(widths)) if end > axis % rank), None)


def _known_item(item: Any, picks_channels: bool) -> Any:
    """An item of an index, on the host. Of integers that pick within the channels, only the shape matters."""
    if not isinstance(item, Array):
        return item
    if picks_channels or _is_mask(item):
        return read_value(item, "the parameters of this QArray depend on its index; numpy.take gives real values")
    return np.zeros(item.shape, np.intp)


@extends
class _Methods(QArray):
    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        place = None if self._params.axis is None else _place_of_axis(items, self._params.axis, self.ndim)
        if self._params.block_size is not None:
            return values_at(self, index, before_blocks=place is None)
        if place is not None and not _is_mask(items[place]) and np.ndim(items[place]) > 1:
            return values_at(self, index)  # no one axis of the result could hold the channels

        def follow(numbers: HostArray) -> Any:
            return numbers[tuple(_known_item(item, picks_channels=n == place) for n, item in enumerate(items))]

        traced = active.get() is not None and holds_array(index)  # which NumPy's own indexing would miss
        source = holding(as_array(self._codes), self._params) if traced else self
        return source._moved(operator.itemgetter(index), follow)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a QArray cannot become a NumPy array without a copy")
        values = dequantize(self)
        return np.array(values, dtype, copy=isinstance(values, Array) or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = (*kwargs.get("out", ()), *inputs[: method == "at"])
        if any(type(each) is QArray for each in written):
            raise TypeError("a QArray is immutable: to quantize a result, use to= or quantize()")
        return on_real_values(ufunc if method == "__call__" else getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return on_real_values(function)(*args, **kwargs)

    __neg__, __pos__, __abs__ = _operator(operator.neg), _operator(operator.pos), _operator(operator.abs)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)

    dot = _operator(np.dot)

    all, any = _real_method("all"), _real_method("any")
    argmax, argmin = _real_method("argmax"), _real_method("argmin")
    max, min = _real_method("max"), _real_method("min")
    mean, std, var = _real_method("mean"), _real_method("std"), _real_method("var")
    prod, sum = _real_method("prod"), _real_method("sum")
    astype, clip, round = _real_method("astype"), _real_method("clip"), _real_method("round")
