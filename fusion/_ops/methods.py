"""The methods of `Array` that record work or run it."""

import functools
import math
import opcode
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.calls import call, call_as
from fusion._array.dlpack import exported
from fusion._array.extending import extends
from fusion._array.fallback import as_ndarray, base_of, fall_back, read_value, resized
from fusion._array.lending import lend
from fusion._array.registry import IMPLEMENTATIONS
from fusion._array.trace import active, leave_region, user_frame
from fusion._array.transfer import pickled, to_device
from fusion._array.varying import number_type
from fusion._ops.elementwise import ufunc_implementation
from fusion._ops.joining import stack
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import DType, HostArray
from fusion.core.layout import Layout
from fusion.core.tracebacks import trimming

_PARTS_CHECK_SCALARS = np.lib.NumpyVersion(np.__version__) >= "2.5.0"  # before, `x.real = s` casts whatever `s` holds


def _unary(ufunc: np.ufunc) -> Callable[[Array], Any]:
    return trimming(lambda self: self.__array_ufunc__(ufunc, "__call__", self))


def _defers_to(other: Any) -> bool:
    """Whether NumPy's own operators would leave the operation to `other`."""
    if hasattr(type(other), "__array_ufunc__"):
        return type(other).__array_ufunc__ is None
    return getattr(other, "__array_priority__", 0) > 0


def _binary(ufunc: np.ufunc, plain: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    @trimming
    def method(self: Array, other: Any) -> Any:
        if not isinstance(other, Array | int | float | complex | np.generic) and _defers_to(other):
            return NotImplemented
        if self._is_scalar and ufunc is np.multiply and isinstance(other, list | tuple | str | bytes):
            return NotImplemented  # a NumPy scalar repeats a sequence, where an array would multiply its items
        if reflected and number_type(other) is complex and self._role is Role.SCALAR and self.dtype == np.float64:
            leave_region("Python takes a float64 for its own float, and gives a complex number that is weak")
        operands = (other, self) if reflected else (self, other)
        return call_as(IMPLEMENTATIONS.get(plain) or IMPLEMENTATIONS.get(ufunc), plain, operands, {})

    return method


def _in_place(ufunc: np.ufunc, pure: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    @trimming
    def method(self: Array, other: Any) -> Any:
        if self._is_scalar:
            return NotImplemented  # immutable, so Python rebinds the name
        implementation = IMPLEMENTATIONS.get(pure) or IMPLEMENTATIONS.get(ufunc)
        return call_as(implementation and (lambda x, y: implementation(x, y, out=x)), plain, (self, other), {})

    return method


def _arithmetic(ufunc: np.ufunc, name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    plain = getattr(operator, f"__{name}__")
    return (
        _binary(ufunc, plain),
        _binary(ufunc, plain, True),
        _in_place(ufunc, plain, getattr(operator, f"__i{name}__")),
    )


def _method(name: str) -> Callable[..., Any]:
    """A method that takes what NumPy's function of that name takes, unless it has an implementation of its own."""
    original = getattr(np.ndarray, name)

    def in_numpy(value: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(value, name)(*args, **kwargs)

    @trimming
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        implementation = IMPLEMENTATIONS.get(original) or IMPLEMENTATIONS.get(getattr(np, name, None))
        return call_as(implementation, in_numpy, (self, *args), kwargs)

    in_numpy.__qualname__, in_numpy.__module__ = f"ndarray.{name}", "numpy"
    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _value(function: Callable[..., Any], purpose: str) -> Callable[..., Any]:
    @trimming
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return function(read_value(self, f"Python needs the value of an array {purpose}"), *args, **kwargs)

    return method


def _is_read_only_ndarray(value: Any) -> bool:
    return type(value) is np.ndarray and not value.flags.writeable


def _refuse_compiled_swap() -> None:
    """For `x[i] = x[j]` on rows. In Python that means what it means for an `ndarray`.

    Compiled code such as NumPy's `shuffle` sees that `x` is no `ndarray`, and swaps its items as those of a list.
    Rows are views, so one of each pair would be lost.
    """
    frame = user_frame()
    if active.get() is None and frame.f_code.co_code[frame.f_lasti] != opcode.opmap["STORE_SUBSCR"]:
        raise TypeError(
            "compiled code cannot move an Array's rows: to shuffle, use a[...] = a[rng.permutation(len(a))]"
        )


def _set_scalar(scalar: Array, index: Any, value: Any) -> None:
    """NumPy's scalars refuse this. The array API standard has none, and its libraries assign to any result."""
    if scalar._role is not Role.ARRAY:
        raise TypeError(f"'numpy.{scalar.dtype}' object does not support item assignment")
    leave_region("an element or a reduction of an Array is assigned to")
    changed = scalar[...]  # a copy, so that nothing else that has this memory sees the change
    changed[index] = value
    scalar._storage, scalar._layout = changed._storage, changed._layout


def _numpy_attribute(array: Array, name: str) -> Any:
    """An attribute of `ndarray` that `Array` does not define."""
    kind = array.dtype.type if array._role is Role.SCALAR else np.ndarray
    if name.startswith("_") or not hasattr(kind, name):
        raise AttributeError(f"'{array.__class__.__name__}' object has no attribute '{name}'")
    if callable(getattr(kind, name)):
        return functools.partial(_call_method, getattr(kind, name), array)
    leave_region(f"ndarray.{name} is asked for")
    if name == "ctypes":
        raise AttributeError("an Array has no address for ctypes: use numpy.array()")
    return fall_back(getattr, (array, name), {})


def _call_method(method: Any, *args: Any, **kwargs: Any) -> Any:
    return call_as(None, method, args, kwargs)


def _set_part(part: Array, values: Any) -> None:
    part[...] = values[...] if isinstance(values, Array) and not _PARTS_CHECK_SCALARS else values


@extends
class _Methods(Array):
    def _view(self, layout: Layout, writeable: bool = True, dtype: DType | None = None) -> Array:
        if self._is_scalar:
            return call(np.array, self)._view(layout, writeable, dtype)  # type: ignore[no-any-return]
        dtype = self.dtype if dtype is None else dtype
        self._storage.check_before_slicing(layout, dtype)
        view = Array(self._storage, layout, self._role, self._writeable and writeable, dtype=dtype)
        view._is_view = True
        return view

    @staticmethod
    def _stacked(pieces: list[Array]) -> Array:
        return stack(pieces)

    def to_device(self, device: str | DeviceInfo, /, *, stream: None = None) -> Array:
        """The array on that device: a copy, unless it is there already."""
        return to_device(self, device)

    def to_pyopencl(self) -> Any:
        """A `pyopencl.array.Array` over the same buffer, on the queue that computes it."""
        return lend(self)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return exported(self, stream, max_version, dl_device, copy)

    @property
    def T(self) -> Any:
        return call(np.transpose, self)

    @property
    def mT(self) -> Any:
        return call(np.matrix_transpose, self)

    @property
    def flat(self) -> Any:
        return self.__getattr__("flat")

    @flat.setter
    def flat(self, values: Any) -> None:
        call(setattr, self, "flat", values)

    @property
    def base(self) -> Any:
        return base_of(self)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """As `numpy.ndarray.resize`. Views that were taken before keep the old memory."""
        if not self._is_scalar:  # NumPy resizes a copy of a scalar
            self._storage, self._layout = resized(self, shape)

    @property
    def real(self) -> Any:
        return call(np.real, self) if self.dtype.kind == "c" else self

    @real.setter
    def real(self, values: Any) -> None:
        _set_part(self.real, values)

    @property
    def imag(self) -> Any:
        return call(np.imag, self)

    @imag.setter
    def imag(self, values: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        _set_part(self.imag, values)

    @trimming
    def __getitem__(self, index: Any) -> Any:
        return call(operator.getitem, self, index)

    @trimming
    def __setitem__(self, index: Any, value: Any) -> None:
        if self._is_scalar:
            return _set_scalar(self, index, value)
        if type(index) is int and isinstance(value, Array) and value._is_view and value._storage is self._storage:
            _refuse_compiled_swap()
        call(operator.setitem, self, index, value)

    @trimming
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return call_as(ufunc_implementation(ufunc, method), function, inputs, kwargs)

    @trimming
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Code that wants an array of its own, as `rng.permutation` does, asks this of what `numpy.asarray` gave it.
        if function is np.may_share_memory and self._role is Role.ARRAY and any(map(_is_read_only_ndarray, args)):
            return True
        return call(function, *args, **kwargs)

    @trimming
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return as_ndarray(self, dtype, copy)

    def __getattr__(self, name: str) -> Any:
        return _numpy_attribute(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickled(self)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise TypeError(f"unhashable type: '{self.__class__.__name__}'")
        return hash(self.item())

    def __format__(self, specification: str) -> str:
        leave_region("an array is shown")  # even a constant, since NumPy's print options may change
        return format(read_value(self, ""), specification) if specification else str(read_value(self, ""))

    __bool__ = _value(bool, "to branch on it")
    __int__ = _value(int, "as an int")
    __float__ = _value(float, "as a float")
    __complex__ = _value(complex, "as a complex number")
    __round__, __trunc__ = _value(round, "to round it"), _value(math.trunc, "to round it")
    __contains__ = _value(operator.contains, "to search it")
    item = _value(lambda values, *index: values.item(*index), "as a number")
    tolist = _value(lambda values: values.tolist(), "as a list")

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __add__, __radd__, __iadd__ = _arithmetic(np.add, "add")
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract, "sub")
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply, "mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide, "truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide, "floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder, "mod")
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power, "pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul, "matmul")
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and, "and")
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or, "or")
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor, "xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift, "lshift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift, "rshift")
    __divmod__, __rdivmod__ = _binary(np.divmod, divmod), _binary(np.divmod, divmod, True)
    __eq__, __ne__ = _binary(np.equal, operator.eq), _binary(np.not_equal, operator.ne)
    __lt__, __le__ = _binary(np.less, operator.lt), _binary(np.less_equal, operator.le)
    __gt__, __ge__ = _binary(np.greater, operator.gt), _binary(np.greater_equal, operator.ge)

    all, any = _method("all"), _method("any")
    argmax, argmin = _method("argmax"), _method("argmin")
    max, min = _method("max"), _method("min")
    mean, std, var = _method("mean"), _method("std"), _method("var")
    prod, sum, dot = _method("prod"), _method("sum"), _method("dot")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    compress, nonzero = _method("compress"), _method("nonzero")
    astype, copy, fill = _method("astype"), _method("copy"), _method("fill")
    clip, round = _method("clip"), _method("round")
    conj, conjugate = _method("conj"), _method("conjugate")
    flatten, ravel, reshape = _method("flatten"), _method("ravel"), _method("reshape")
    squeeze, swapaxes, transpose = _method("squeeze"), _method("swapaxes"), _method("transpose")
    diagonal, trace = _method("diagonal"), _method("trace")
    searchsorted, put = _method("searchsorted"), _method("put")
    sort, argsort, argpartition = _method("sort"), _method("argsort"), _method("argpartition")
    repeat, take, view = _method("repeat"), _method("take"), _method("view")
