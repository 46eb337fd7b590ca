"""The quantized array type."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import read_value
from fusion._array.operands import as_array, holds_array
from fusion._array.trace import active
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import FLOAT32, DType, HostArray, Shape
from fusion.core.graph import Buffer
from fusion.core.libraries import may_be_masked
from fusion.core.trees import CONTAINERS, Container, Spec
from fusion.quant.parameters import ChannelsLostError, QParams, channel_shape, checked, rearranged


def _on_real_values(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from fusion._quantization import on_real_values

    return on_real_values(function)(*args, **kwargs)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "QArray", *others: Any) -> Any:
        if any(getattr(type(other), "__array_ufunc__", True) is None for other in others):
            return NotImplemented
        return _on_real_values(function, *((*others, self) if reflected else (self, *others)))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, reflected=True)


def _real_method(name: str) -> Callable[..., Any]:
    def of_array(array: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    def method(self: "QArray", *args: Any, **kwargs: Any) -> Any:
        return _on_real_values(of_array, self, *args, **kwargs)

    of_array.__name__ = method.__name__ = name
    method.__doc__ = f"As `numpy.ndarray.{name}`, of the real values."
    return method


def _moving_method(name: str) -> Callable[..., "QArray"]:
    def method(self: "QArray", *args: Any, **kwargs: Any) -> "QArray":
        if name != "copy":
            self._check_order(name, *args, *kwargs.values())
        return self._moved(operator.methodcaller(name, *args, **kwargs))

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`. The result is a `QArray` of the same codes."
    return method


def _reading(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(np.asarray(self), *args)


class QArray:
    """Integer codes with their `QParams`. In any expression it stands for its real values, in float32.

    It is immutable, and keeps a copy of `codes`: on the host for a NumPy array, and on its device for an `Array`.
    Indexing, reshaping and transposing move the codes, and give a `QArray`. With a `Spec` for its codes, it is an
    argument for `explain`, `validate` and `is_supported`.
    """

    __slots__ = ("_codes", "_held", "_params")
    __module__ = "fusion"
    _codes: Any
    _params: QParams
    _held: Buffer  # keeps what is prepared from codes on the host, such as packed weights

    def __init__(self, codes: Any, params: QParams) -> None:
        checked(params)
        if type(codes) is QArray or may_be_masked(codes):
            raise TypeError(f"codes must be a plain array of integers, not a {type(codes).__name__}")
        own = _own_codes(codes, params.dtype)
        if own.dtype != params.dtype:
            raise ValueError(f"the codes have dtype {own.dtype}, but the parameters are for {params.dtype}")
        channel_shape(params, own.shape)
        self._codes, self._params, self._held = own, params, Buffer(None)

    @property
    def codes(self) -> Any:
        """The integers, read-only."""
        codes = self._codes
        if isinstance(codes, Array):
            return codes._view(codes._layout, writeable=False)
        if type(codes) is Spec:
            return codes
        view = codes.view()
        view.flags.writeable = False
        return view

    @property
    def params(self) -> QParams:
        return self._params

    @property
    def shape(self) -> Shape:
        return self._codes.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """That of the real values. The codes have `params.dtype`."""
        return FLOAT32

    @property
    def device(self) -> str:
        return self._codes.device if isinstance(self._codes, Array) else "cpu"

    def to_device(self, device: str | DeviceInfo, /) -> "QArray":
        """The same values, with the codes in an `Array` on that device."""
        from fusion._array.transfer import asarray

        return holding(asarray(self._codes, device=device), self._params)

    def _check_order(self, name: str, *arguments: Any) -> None:
        """The channels' numbers lie otherwise in memory than the codes, and cannot follow an order that asks."""
        orders = {each.upper() for each in arguments if isinstance(each, str)}
        if self._params.axis is not None and orders & {"A", "K"}:
            raise ChannelsLostError(f"{name} of a QArray with channels takes the order 'C' or 'F'")

    def _moved(self, move: Callable[[Any], Any], follow: Callable[[Any], Any] | None = None) -> "QArray":
        """Rearrange the codes, and follow the channels by rearranging their numbers in the same way, or by `follow`."""
        codes, params = _with_axes(move(self._codes)), self._params
        if params.axis is not None:
            numbers = np.arange(len(params.scale), dtype=np.int32).reshape(channel_shape(params, self.shape))
            params = rearranged(params, np.asarray((follow or move)(np.broadcast_to(numbers, self.shape))))
        return holding(codes, params)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        place = None if self._params.axis is None else _place_of_axis(items, self._params.axis, self.ndim)
        if place is not None and not _is_mask(items[place]) and np.ndim(items[place]) > 1:
            from fusion._quantization import values_at

            return values_at(self, index)  # no one axis of the result could hold the channels

        def follow(numbers: HostArray) -> Any:
            return numbers[tuple(_known_item(item, picks_channels=n == place) for n, item in enumerate(items))]

        traced = active.get() is not None and holds_array(index)  # which NumPy's own indexing would miss
        source = holding(as_array(self._codes), self._params) if traced else self
        return source._moved(operator.itemgetter(index), follow)

    def __len__(self) -> int:
        return len(self._codes)

    def __iter__(self) -> Iterator["QArray"]:
        return (self[position] for position in range(len(self)))

    @property
    def T(self) -> "QArray":
        return self.transpose()

    @property
    def mT(self) -> "QArray":
        return self.swapaxes(-1, -2)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        from fusion._quantization import dequantize

        if copy is False:
            raise ValueError("a QArray cannot become a NumPy array without a copy")
        values = dequantize(self)
        return np.array(values, dtype, copy=isinstance(values, Array) or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = (*kwargs.get("out", ()), *inputs[: method == "at"])
        if any(type(each) is QArray for each in written):
            raise TypeError("a QArray is immutable: to quantize a result, use to= or quantize()")
        return _on_real_values(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _on_real_values(function, *args, **kwargs)

    def __reduce__(self) -> Any:
        return QArray, (self._codes, self._params)

    def __repr__(self) -> str:
        if type(self._codes) is Spec:
            return f"QArray({self._codes!r}, {self._params!r})"
        codes = np.array2string(np.asarray(self._codes), separator=", ", prefix="QArray(")
        device = f", device={self.device!r}" if _is_resident(self._codes) else ""
        return f"QArray({codes}, {self._params!r}{device})"

    def __format__(self, specification: str) -> str:
        return format(np.asarray(self), specification) if specification else repr(self)

    __hash__ = None  # type: ignore[assignment]
    __bool__, __int__, __float__ = _reading(bool), _reading(int), _reading(float)
    __contains__ = _reading(operator.contains)
    __round__ = _reading(lambda values, *digits: round(values[()], *digits))
    item, tolist = _reading(np.ndarray.item), _reading(np.ndarray.tolist)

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

    def take(self, *args: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.take`, of the real values."""
        return np.take(self, *args, **kwargs)

    reshape, ravel, flatten = _moving_method("reshape"), _moving_method("ravel"), _moving_method("flatten")
    transpose, swapaxes, squeeze = _moving_method("transpose"), _moving_method("swapaxes"), _moving_method("squeeze")
    copy = _moving_method("copy")

    all, any = _real_method("all"), _real_method("any")
    argmax, argmin = _real_method("argmax"), _real_method("argmin")
    max, min = _real_method("max"), _real_method("min")
    mean, std, var = _real_method("mean"), _real_method("std"), _real_method("var")
    prod, sum = _real_method("prod"), _real_method("sum")
    astype, clip, round = _real_method("astype"), _real_method("clip"), _real_method("round")


def holding(codes: Any, params: QParams) -> QArray:
    """A `QArray` over codes that fit the parameters, and that nobody will change."""
    array = object.__new__(QArray)
    array._codes, array._params, array._held = codes, params, Buffer(None)
    return array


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


def _is_resident(codes: Any) -> bool:
    return isinstance(codes, Array) and codes._role is Role.ARRAY


def _with_axes(codes: Any) -> Any:
    """A single code as an array of no axes, which unlike a NumPy scalar is data to a jitted function."""
    if isinstance(codes, Array):
        return codes._view(codes._layout) if codes._is_scalar else codes
    return np.asarray(codes)


def _own_codes(codes: Any, dtype: DType) -> Any:
    """A copy. Python's integers have no dtype of their own, and take that of the parameters."""
    if type(codes) is Spec:
        return codes
    if holds_array(codes):
        return _with_axes(as_array(codes).copy("K"))
    values = np.array(codes)
    if hasattr(codes, "dtype") or (values.size and values.dtype.kind not in "iu"):
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    converted = values.astype(dtype)
    if (converted != values).any():
        raise ValueError(f"the code {values[converted != values][0]} is out of the range of {dtype}")
    return converted


CONTAINERS[QArray] = Container(
    lambda array: array._params, lambda array: [array._codes], lambda _, params, items: holding(items[0], params)
)
