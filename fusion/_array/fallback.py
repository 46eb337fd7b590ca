"""Hands work that has no kernel to NumPy, and takes the results back so that what follows is fused again."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import STANDS_FOR_ARRAY, as_array, copy_of, from_host, over_host, placement_of, read_only
from fusion._array.registry import call_as
from fusion._array.storage import Storage
from fusion._array.trace import Fallback, active, located, run_under
from fusion.core import host
from fusion.core.dtypes import SUPPORTED, HostArray
from fusion.core.graph import VARIABLE
from fusion.core.layout import Layout, contiguous

_IN_PLACE_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
# These write to their first argument. Any other writer is found out when it is refused a read-only array.
_WRITERS = {setattr, operator.setitem, *(getattr(operator, f"__i{name}__") for name in _IN_PLACE_OPERATORS.split())}
_OF_MEMMAPS = ("flush", "filename", "mode", "offset")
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


def _note(reason: str | Fallback, arrays: list[Array]) -> None:
    """Work on constants alone is no fallback: it is done once, while the call is traced."""
    trace = active.get()
    if trace is not None and any(array._storage.node.flags & VARIABLE for array in arrays):
        trace.note_fallback(located(reason))


def _host_view(array: Array, memory: HostArray, writeable: bool) -> Any:
    if array._is_scalar:
        return host.strided(memory, array._layout)[()]
    if writeable and array._storage.origin is not None and array._is_argument():
        return array._storage.origin[0]
    view = host.strided(memory, array._layout)
    if not (writeable and array._writeable):
        view = view.view()
        view.flags.writeable = False
    return view if array._storage.origin is None else view.view()  # never the argument itself, whose shape may be set


def _is_on_device(storage: Storage) -> bool:
    return storage.node.op == "buffer" and storage.node.attribute.backend is not None


def _snapshot(array: Array) -> Any:
    """The values on the host, read-only and perhaps not a copy."""
    storage = array._storage
    if _is_on_device(storage) and array.size < storage.node.size // 2:
        array = copy_of(array, scalar=array._is_scalar)  # so that only this much leaves the device
    return _host_view(array, array._storage.recording.host_memories([array._storage])[array._storage], False)


def read_value(array: Array, reason: str) -> Any:
    """The values, for a use that neither keeps nor changes them."""
    _note(reason, [as_array(array)])
    return _snapshot(array)


def exposed(array: Array) -> Any:
    """The NumPy array or scalar that a stand-in stands for."""
    if array._role is Role.SCALAR:
        return _snapshot(array)
    return _host_view(array, array._storage.recording.expose(array._storage), writeable=True)


def as_ndarray(array: Array, dtype: Any, copy: bool | None) -> HostArray:
    """For `__array__`. An `Array` gives a copy, which is read-only where an `ndarray` would have given itself."""
    if array._role is Role.ARRAY and copy is False:
        raise ValueError("an Array cannot become a NumPy array without a copy")
    _note("an array is converted by code that cannot be traced", [as_array(array)])
    if array._role is Role.NDARRAY and not copy:
        return np.array(exposed(array), dtype, copy=copy)
    values = _snapshot(array)
    if _is_on_device(array._storage) and array.shape and array.size == array._storage.node.size and values.flags.forc:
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


def _leave_sandbox(reason: str) -> None:
    if (trace := active.get()) is not None and trace.symbolic:
        trace.give_up(reason)


def numpy_attribute(array: Array, name: str) -> Any:
    """An attribute of `ndarray` that `Array` does not define."""
    if name.startswith("_"):
        if name in ("__array_interface__", "__array_namespace__") and array._role is Role.NDARRAY:
            if name == "__array_namespace__":
                _leave_sandbox("an array is asked for its namespace")
            return getattr(array.__array__(), name)
        raise AttributeError(name)
    if name == "ctypes" and array._role is Role.ARRAY:
        raise AttributeError("an Array has no address for ctypes: use numpy.array()")
    kind = array.dtype.type if array._role is Role.SCALAR else np.ndarray
    if name in _OF_MEMMAPS and array._storage.pinned and array._role is Role.NDARRAY:
        _leave_sandbox(f"memmap.{name} is used")
        return getattr((array._storage.origin or [None])[0], name)
    if not hasattr(kind, name):
        raise AttributeError(f"'{array.__class__.__name__}' object has no attribute '{name}'")
    if not callable(getattr(kind, name)):
        return fall_back(getattr, (array, name), {}, f"ndarray.{name} has no kernel")
    return functools.partial(_call_method, getattr(kind, name), array)


def base_of(array: Array) -> Any:
    """`ndarray.base`: None for an array that is no view, else an array that is all of its memory."""
    storage = array._storage
    if storage.pinned and array._role is Role.NDARRAY:
        _note("the base of an argument is asked for", [array])
        base = exposed(array).base
        argument, stand_in = storage.origin or (None, lambda: None)
        return stand_in() if base is argument and stand_in() is not None else base
    if not array._is_view and _is_whole(array):
        return None
    return Array(storage, contiguous(storage.node.shape), array._role)


def _is_whole(array: Array) -> bool:
    return array.size == array._storage.node.size and array._layout.offset == 0


def resized(array: Array, shape: tuple[Any, ...]) -> tuple[Storage, Layout]:
    """The storage and the layout that `ndarray.resize` leaves."""
    if array._storage.pinned or not _is_whole(array):
        raise ValueError("cannot resize this array: it does not own its data")

    def resize(values: HostArray) -> HostArray:
        copy = values.copy("K")
        copy.resize(*shape, refcheck=False)
        return copy

    result = fall_back(resize, (array,), {}, "ndarray.resize has no kernel")
    return result._storage, result._layout


def _call_method(method: Any, *args: Any, **kwargs: Any) -> Any:
    return call_as(None, method, args, kwargs)


def call_untraced(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call code that knows nothing of the trace. Any jitted function that it calls runs on its own."""
    trace = active.get()
    return run_under(trace if trace is not None and trace.symbolic else None, function, *args, **kwargs)


def call_unknown(function: Any, args: Any, kwargs: dict[str, Any], reason: str | Fallback) -> Any:
    """Call a function that may do anything with its arguments, keeping them included."""

    def unwrap(value: Any) -> Any:
        if not isinstance(value, Array) or value._role is Role.ARRAY:
            return value
        _note(reason, [value])
        return exposed(value)

    return call_untraced(function, *map_leaves(unwrap, (args, kwargs)))


def fall_back(function: Any, args: Any, kwargs: dict[str, Any], reason: str | Fallback) -> Any:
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
    _note(reason, arrays)
    if not arrays:
        return map_leaves(lambda value: _constant(value, others), call_untraced(function, args, kwargs))
    written: list[Any] = []
    if kwargs.get("out") is not None:
        map_leaves(written.append, kwargs["out"])
    if function in _WRITERS or getattr(function, "__name__", "") == "at":
        written.append(args[0])
    if any(callable(each) and not isinstance(each, type | np.ufunc) for each in others):
        # The user's code must not run twice, and may keep what it is given, or write to it by another way.
        if all(array._role is not Role.ARRAY for array in arrays):
            _leave_sandbox("NumPy is given a function to call")
            return call_unknown(function, args, kwargs, reason)
        return _HostCall(arrays, arrays).run(function, args, kwargs, reason)
    try:
        return _HostCall(arrays, written).run(function, args, kwargs, reason)
    except ValueError as error:
        if not any(word in str(error) for word in ("read-only", "writeable", "writable", "not acceptable")):
            raise
    return _HostCall(arrays, arrays).run(function, args, kwargs, reason)


def _constant(value: Any, given: list[Any]) -> Any:
    """A new array is traced from here on. A view of one that is not stays a view."""
    trace = active.get()
    if trace is None or not trace.symbolic or type(value) is not np.ndarray or value.dtype not in SUPPORTED:
        return value
    is_view = any(isinstance(each, np.ndarray) and np.may_share_memory(value, each) for each in given)
    return value if is_view else from_host(value)


class _HostCall:
    def __init__(self, arrays: list[Array], written: list[Any]) -> None:
        self.arrays = arrays
        self.may_repeat = not written
        self.written = {each._storage for each in written if isinstance(each, Array) and not each._is_scalar}
        self.role = max(Role.NDARRAY, *(array._role for array in arrays))
        recording = arrays[0]._storage.recording
        for storage in self.written:
            recording.release(storage)
        self.memories = recording.host_memories([array._storage for array in arrays])
        self.passed: list[tuple[Any, Array]] = []
        self.others: list[HostArray] = []  # the caller's own arrays, of which a result may be a view
        self.keeps_memory = False

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], reason: str | Fallback) -> Any:
        host_args, host_kwargs = map_leaves(self.unwrap, (args, kwargs))
        try:
            outcome = call_untraced(function, host_args, host_kwargs)
        finally:
            for storage in self.written:
                storage.recording.replace(storage, self.memories[storage])
        results = map_leaves(self.wrap, outcome)
        if self.keeps_memory and self.role is not Role.ARRAY and self.may_repeat:
            return call_unknown(function, args, kwargs, reason)
        return results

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
            self.keeps_memory = True
            return value
        is_copied = False
        fits = type(value) is np.ndarray and value.dtype in SUPPORTED and host.is_addressable(value)
        for storage, memory in self.memories.items():
            if np.may_share_memory(value, memory):
                if fits and value.dtype == memory.dtype:
                    return self.view_of(storage, value)
                self.keeps_memory = True
                value, is_copied = value.copy(), True
        if is_copied and not fits and self.role is Role.ARRAY:
            return _unwritable(value)
        if not fits or any(np.may_share_memory(value, other) for other in self.others):
            return value
        if (trace := active.get()) is not None and trace.symbolic:
            return from_host(value)
        array = over_host(value if value.flags.writeable else value.copy(), placement_of(self.arrays), self.role)
        if self.role is Role.ARRAY and array._storage.placement.home is not None:
            array._storage.recording.replace(array._storage, array._storage.node.attribute.memory)
        return read_only(array) if is_copied and self.role is Role.ARRAY else array  # a write to it would be lost

    def view_of(self, storage: Storage, view: HostArray) -> Array:
        start = view.__array_interface__["data"][0] - self.memories[storage].__array_interface__["data"][0]
        strides = tuple(stride // view.itemsize for stride in view.strides)
        source = next(array for array in self.arrays if array._storage is storage)
        return source._view(Layout(view.shape, strides, start // view.itemsize))
