"""Hands work on `Array`s that has no kernel to NumPy, and takes the results back so that what follows is fused."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import STANDS_FOR_ARRAY, as_array, copy_of, is_constant, over_host, placement_of, read_only
from fusion._array.storage import Storage
from fusion._array.trace import active, leave_region
from fusion.core import host
from fusion.core.dtypes import BOOL, HostArray, is_storable
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import Op

_IN_PLACE_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
# These write to their first argument. Any other writer is found out when it is refused a read-only array.
_WRITERS = {setattr, operator.setitem, *(getattr(operator, f"__i{name}__") for name in _IN_PLACE_OPERATORS.split())}
_REFUSED_WRITE = ("read-only", "writeable", "writable", "not acceptable")
_PLAIN_VALUES = (np.generic, np.dtype, bool, int, float, complex, str, bytes, slice, type(None))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to all that is not a list, tuple or dict. What holds no change is not copied."""
    kind = type(value)
    if kind is dict:
        items = [map_leaves(function, item) for item in value.values()]
        return value if all(map(operator.is_, items, value.values())) else dict(zip(value, items, strict=True))
    if kind is list or issubclass(kind, tuple):
        items = [map_leaves(function, item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    return function(value)


def _host_view(array: Array, memory: HostArray, writeable: bool) -> Any:
    view = host.strided(memory, array._layout, array.dtype)
    if array._is_scalar:
        return view[()]
    if not (writeable and array._writeable):
        view = view.view()
        view.flags.writeable = False
    return view


def _is_on_device(storage: Storage) -> bool:
    return storage.node.op == Op.BUFFER and storage.node.attribute.backend is not None


def _snapshot(array: Array) -> Any:
    """The values on the host, read-only and perhaps not a copy."""
    storage = array._storage
    if _is_on_device(storage) and array.nbytes < storage.node.nbytes // 2:
        array = copy_of(array, scalar=array._is_scalar)  # so that only this much leaves the device
    return _host_view(array, array._storage.recording.host_memories([array._storage])[array._storage], False)


def read_value(array: Array, reason: str) -> Any:
    """The values, for a use that neither keeps nor changes them. A region ends there, unless they are constants."""
    if active.get() is not None and not is_constant(as_array(array)):
        leave_region(reason)
    return _snapshot(array)


def as_ndarray(array: Array, dtype: Any, copy: bool | None) -> HostArray:
    """For `__array__`. An `Array` gives a copy, which is read-only where an `ndarray` would have given itself."""
    if array._role is Role.ARRAY and copy is False:
        raise ValueError("an Array cannot become a NumPy array without a copy")
    leave_region("an array is converted by code that cannot be recorded")
    values = _snapshot(array)
    if _is_on_device(array._storage) and array.shape and _is_whole(array) and values.flags.forc:
        values.flags.writeable = True
        values = np.asarray(values, dtype)
    else:
        values = np.array(values, dtype)
    return values if copy or array._is_scalar or values.dtype != array.dtype else _unwritable(values)


def _unwritable(copy: HostArray) -> HostArray:
    """A copy that stands for an array's own memory. A write to it would be lost, so its flag cannot be set again."""
    for each in (copy, copy.base):
        if isinstance(each, np.ndarray):
            each.flags.writeable = False
    return copy.view()


def base_of(array: Array) -> Any:
    """`ndarray.base`: None for an array that is no view, else an array that is all of its memory."""
    leave_region("the base of an array is asked for")
    if not array._is_view and _is_whole(array):
        return None
    return Array(array._storage, contiguous(array._storage.node.shape), array._role)


def _is_whole(array: Array) -> bool:
    return array.nbytes == array._storage.node.nbytes and array._layout.offset == 0


def resized(array: Array, shape: tuple[Any, ...]) -> tuple[Storage, Layout]:
    """The storage and the layout that `ndarray.resize` leaves."""
    leave_region("an array is resized")
    if array._storage.pinned or not _is_whole(array):
        raise ValueError("cannot resize this array: it does not own its data")

    def resize(values: HostArray) -> HostArray:
        copy = values.copy("K")
        copy.resize(*shape, refcheck=False)
        return copy

    result = fall_back(resize, (array,), {})
    return result._storage, result._layout


def fall_back(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function of NumPy's on the values of the arrays among its arguments."""
    arrays: list[Array] = []
    others: list[Any] = []

    def collect(value: Any) -> Any:
        if type(value) in STANDS_FOR_ARRAY:
            value = read_only(as_array(value))
        if isinstance(value, Array):
            arrays.append(as_array(value))
        else:
            others.append(value)
        return value

    args, kwargs = map_leaves(collect, (tuple(args), kwargs))
    if not arrays:
        return function(*args, **kwargs)
    written: list[Any] = []
    if kwargs.get("out") is not None:
        map_leaves(written.append, kwargs["out"])
    if function in _WRITERS or getattr(function, "__name__", "") == "at":
        written.append(args[0])
    if any(callable(each) and not isinstance(each, type | np.ufunc) for each in others):
        written = arrays  # the user's code must not run twice
    try:
        return _HostCall(arrays, written).run(function, args, kwargs)
    except ValueError as error:
        if written is arrays or not any(word in str(error) for word in _REFUSED_WRITE):
            raise
    return _HostCall(arrays, arrays).run(function, args, kwargs)


class _HostCall:
    def __init__(self, arrays: list[Array], written: list[Any]) -> None:
        self.arrays = arrays
        self.written = {each._storage for each in written if isinstance(each, Array) and not each._is_scalar}
        self.role = max(Role.NDARRAY, *(array._role for array in arrays))
        recording = arrays[0]._storage.recording
        for storage in self.written:
            recording.release(storage)
        self.memories = recording.host_memories([array._storage for array in arrays])
        self.passed: list[tuple[Any, Array]] = []
        self.others: list[HostArray] = []  # the caller's own arrays, of which a result may be a view

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        host_args, host_kwargs = map_leaves(self.unwrap, (args, kwargs))
        try:
            outcome = function(*host_args, **host_kwargs)
        finally:
            for storage in self.written:
                storage.recording.replace(storage, self.memories[storage])
        return map_leaves(self.wrap, outcome)

    def unwrap(self, value: Any) -> Any:
        if not isinstance(value, Array):
            if isinstance(value, np.ndarray):
                self.others.append(value)
            return value
        view = _host_view(value, self.memories[value._storage], value._storage in self.written)
        self.passed.append((view, value))
        return view

    def wrap(self, value: Any) -> Any:
        if isinstance(value, _PLAIN_VALUES) or any(value is other for other in self.others):
            return value
        for view, array in self.passed:
            if value is view:
                return array
        if not isinstance(value, np.ndarray):
            return value
        is_copied = False
        fits = type(value) is np.ndarray and is_storable(value.dtype) and host.is_addressable(value)
        for storage, memory in self.memories.items():
            if np.may_share_memory(value, memory):
                if fits and (view := self.view_of(storage, value)) is not None:
                    return view
                value, is_copied = value.copy(), True
        if is_copied and not fits and self.role is Role.ARRAY:
            return _unwritable(value)
        if not fits or any(np.may_share_memory(value, other) for other in self.others):
            return value
        array = over_host(value if value.flags.writeable else value.copy(), placement_of(self.arrays), self.role)
        if self.role is Role.ARRAY and array._storage.placement.home is not None:
            array._storage.recording.replace(array._storage, array._storage.node.attribute.memory)
        return read_only(array) if is_copied and self.role is Role.ARRAY else array  # a write to it would be lost

    def view_of(self, storage: Storage, view: HostArray) -> Array | None:
        start = view.__array_interface__["data"][0] - self.memories[storage].__array_interface__["data"][0]
        if start % view.itemsize or storage.node.dtype == BOOL != view.dtype:
            return None
        strides = tuple(stride // view.itemsize for stride in view.strides)
        source = next(array for array in self.arrays if array._storage is storage)
        return source._view(Layout(view.shape, strides, start // view.itemsize), dtype=view.dtype)
