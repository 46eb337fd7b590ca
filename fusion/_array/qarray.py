"""The quantized array type."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.extending import METHOD
from fusion._array.operands import as_array, holds_array
from fusion._array.trace import active
from fusion._array.transfer import asarray
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import FLOAT32, DType, HostArray, Shape
from fusion.core.graph import Buffer
from fusion.core.libraries import may_be_masked
from fusion.core.trees import CONTAINERS, Container, Spec
from fusion.quant.nibbles import paired, unpaired, with_extent
from fusion.quant.parameters import (
    ChannelsLostError,
    QParams,
    channel_shape,
    check_fit,
    checked,
    code_range,
    rearranged,
)


def _moving_method(name: str) -> Callable[..., "QArray"]:
    def method(self: "QArray", *args: Any, **kwargs: Any) -> "QArray":
        if name != "copy":
            self._check_order(name, *args, *kwargs.values())
        move = operator.methodcaller(name, *args, **kwargs)
        return self._permuted(move) if name in ("transpose", "swapaxes", "copy") else self._moved(move)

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

    __slots__ = ("_codes", "_held", "_params", "_transposed")
    __module__ = "fusion"
    _codes: Any  # in pairs, if they have 4 bits
    _params: QParams
    _held: Buffer  # keeps what is prepared from codes on the host, such as packed weights
    _transposed: "QArray | Callable[[], QArray] | None"  # kept, so that `x @ q.T` prepares its weights once

    def __init__(self, codes: Any, params: QParams) -> None:
        own = _own_codes(codes, checked(params).dtype)
        _check_codes(own, own.shape, params)
        if params.bits == 4:
            own = _in_pairs(own, params)
        self._codes, self._params, self._held, self._transposed = own, params, Buffer(None), None

    @staticmethod
    def from_packed(packed: Any, params: QParams) -> "QArray":
        """From bytes that each hold two codes of 4 bits, neighbours along `params.axis`: first the low bits."""
        if checked(params).bits != 4:
            raise ValueError(f"only codes of 4 bits are packed, but the parameters are for {params.bits}")
        own = _own_codes(packed, params.dtype)
        if own.dtype.kind in "iu" and own.dtype.itemsize == 1:
            own = Spec(own.shape, params.dtype) if type(own) is Spec else own.astype(params.dtype, copy=False)
        array = holding(own, params)
        _check_codes(own, array.shape, params)
        return array

    @property
    def codes(self) -> Any:
        """The integers, read-only."""
        if self._params.bits != 4 or self._params.axis is None:
            return self.packed
        if type(self._codes) is Spec:
            return Spec(self.shape, self._params.dtype)
        return _read_only(unpaired(self._codes, self._params.axis))

    @property
    def packed(self) -> Any:
        """The codes as they are kept, read-only: those of 4 bits as `from_packed` takes them."""
        return _read_only(self._codes)

    @property
    def params(self) -> QParams:
        return self._params._pinned()

    @property
    def shape(self) -> Shape:
        shape: Shape = self._codes.shape
        if self._params.bits != 4:
            return shape
        return tuple(2 * extent if axis == self._params.axis else extent for axis, extent in enumerate(shape))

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
        return holding(asarray(self._codes, device=device), self._params)

    def _check_order(self, name: str, *arguments: Any) -> None:
        """The channels' numbers lie otherwise in memory than the codes, and cannot follow an order that asks."""
        orders = {each.upper() for each in arguments if isinstance(each, str)}
        if self._params.axis is not None and orders & {"A", "K"}:
            raise ChannelsLostError(f"{name} of a QArray with channels takes the order 'C' or 'F'")

    def _moved(self, move: Callable[[Any], Any], follow: Callable[[Any], Any] | None = None) -> "QArray":
        """Rearrange the codes, and follow the channels by rearranging their numbers in the same way, or by `follow`."""
        if self._params.block_size is not None:
            raise ChannelsLostError("blocks can follow only a change in the order of axes: dequantize the array first")
        codes, params = _with_axes(move(self._codes)), self._params
        if params.axis is not None:
            numbers = np.arange(len(params.scale), dtype=np.int32).reshape(channel_shape(params, self.shape))
            params = rearranged(params, np.asarray((follow or move)(np.broadcast_to(numbers, self.shape))))
        return holding(codes, params)

    def _permuted(self, move: Callable[[Any], Any]) -> "QArray":
        """As `_moved`, for a move that changes the order of the axes at most."""
        params = self._params
        if params.block_size is None:
            return self._moved(move)
        order = move(np.empty(range(self.ndim))).shape
        return holding(
            move(self._codes), params._with(move(params.scale), move(params.zero_point), order.index(params.axis))
        )

    def __len__(self) -> int:
        return self.shape[0] if self._params.bits == 4 else len(self._codes)

    def __iter__(self) -> Iterator["QArray"]:
        return (self[position] for position in range(len(self)))

    @property
    def T(self) -> "QArray":
        if self._transposed is not None:
            return self._transposed() if callable(self._transposed) else self._transposed
        transposed = self.transpose()
        if active.get() is None:
            self._transposed = transposed
        return transposed

    @property
    def mT(self) -> "QArray":
        return self.swapaxes(-1, -2)

    def __reduce__(self) -> Any:
        return QArray.from_packed if self._params.bits == 4 else QArray, (self._codes, self.params)

    def __repr__(self) -> str:
        if type(self._codes) is Spec:
            return f"QArray({self.codes!r}, {self._params!r})"
        codes = np.array2string(np.asarray(self.codes), separator=", ", prefix="QArray(")
        device = f", device={self.device!r}" if _is_resident(self._codes) else ""
        return f"QArray({codes}, {self._params!r}{device})"

    def __format__(self, specification: str) -> str:
        return format(np.asarray(self), specification) if specification else repr(self)

    __hash__ = None  # type: ignore[assignment]
    __bool__, __int__, __float__ = _reading(bool), _reading(int), _reading(float)
    __contains__ = _reading(operator.contains)
    __round__ = _reading(lambda values, *digits: round(values[()], *digits))
    item, tolist = _reading(np.ndarray.item), _reading(np.ndarray.tolist)

    def take(self, *args: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.take`, of the real values."""
        return np.take(self, *args, **kwargs)

    reshape, ravel, flatten = _moving_method("reshape"), _moving_method("ravel"), _moving_method("flatten")
    transpose, swapaxes, squeeze = _moving_method("transpose"), _moving_method("swapaxes"), _moving_method("squeeze")
    copy = _moving_method("copy")

    if TYPE_CHECKING:  # `_quantized_methods.py` defines these

        def __getitem__(self, index: Any) -> Any: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray: ...
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any: ...
        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any: ...

        __neg__ = __pos__ = __abs__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = METHOD
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = METHOD
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = METHOD
        __divmod__ = __rdivmod__ = __pow__ = __rpow__ = METHOD
        all = any = argmax = argmin = max = min = mean = std = var = prod = sum = dot = astype = clip = round = METHOD


QArray.from_packed.__module__ = "fusion"  # as pickles name it


def holding(codes: Any, params: QParams) -> QArray:
    """A `QArray` over codes that fit the parameters, and that nobody will change."""
    array = object.__new__(QArray)
    array._codes, array._params, array._held, array._transposed = codes, params, Buffer(None), None
    return array


def _read_only(codes: Any) -> Any:
    if isinstance(codes, Array):
        return codes._view(codes._layout, writeable=False)
    if type(codes) is Spec:
        return codes
    view = codes.view()
    view.flags.writeable = False
    return view


def _check_codes(codes: Any, shape: Shape, params: QParams) -> None:
    if codes.dtype != params.dtype:
        raise ValueError(f"the codes have dtype {codes.dtype}, but the parameters are for {params.dtype}")
    check_fit(params, shape)


def _in_pairs(codes: Any, params: QParams) -> Any:
    axis, (lowest, highest) = params.axis or 0, code_range(params.dtype, params.bits)
    if type(codes) is Spec:
        return Spec(with_extent(codes.shape, axis, codes.shape[axis] // 2), codes.dtype)
    for code in (codes.min(), codes.max()) if codes.size else ():
        if not lowest <= int(code) <= highest:
            raise ValueError(f"the code {int(code)} is out of the range of 4 bits, {lowest} to {highest}")
    return paired(codes, axis)


def _is_resident(codes: Any) -> bool:
    return isinstance(codes, Array) and codes._role is Role.ARRAY


def _with_axes(codes: Any) -> Any:
    """A single code as an array of no axes, which unlike a NumPy scalar is data to a jitted function."""
    if isinstance(codes, Array):
        return codes._view(codes._layout) if codes._is_scalar else codes
    return np.asarray(codes)


def _own_codes(codes: Any, dtype: DType) -> Any:
    """A copy. Python's integers have no dtype of their own, and take that of the parameters."""
    if type(codes) is QArray or may_be_masked(codes):
        raise TypeError(f"codes must be a plain array of integers, not a {type(codes).__name__}")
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
    lambda array: array.params, lambda array: [array._codes], lambda _, params, items: holding(items[0], params)
)
