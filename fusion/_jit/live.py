"""Runs a function that cannot be replayed: its Python runs each time, on its real objects, and its array work is
recorded and fused until a value is needed.

Only arguments and new arrays are traced. Any other array may be changed by code that we do not see, so it is copied
when an operation reads it.
"""

import builtins
import functools
import operator
import types
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import call_unknown, exposed
from fusion._array.operands import PLAIN_ARRAYS, over_host
from fusion._array.registry import name_of
from fusion._array.storage import Storage
from fusion._array.trace import Fallback, Trace, active
from fusion._jit import purity
from fusion._jit.aliasing import overlapping_runs
from fusion._jit.bytecode import facts, is_importing
from fusion._jit.escapes import Walk
from fusion._jit.namespaces import (
    MISSING,
    Module,
    NdarrayMethods,
    call_numpy,
    cell_value,
    copy_function,
    is_installed,
    is_numpy_callable,
    is_ufunc_or_method,
    package_of,
    type_of,
)
from fusion._jit.signature import container_of
from fusion.core import host
from fusion.core.dtypes import SUPPORTED, HostArray

_ALIAS_BUDGET, _ESCAPE_BUDGET = 2_000, 100_000  # objects looked at, before and after a call
_DEEPEST = 32


class LiveCall:
    def __init__(self, trace: Trace, function: Any, where: Callable[[str], Fallback]) -> None:
        self.trace = trace
        self.function = function
        self.where = where
        self.finished = False
        self._arguments: list[tuple[HostArray, Storage]] = []
        self._stand_ins: dict[int, Any] = {}
        self._copies: list[tuple[Any, Any, Any]] = []  # the caller's container, our copy, and what that held at first
        self._originals: dict[int, Any] = {}  # by the id of the copy
        self._functions: dict[FunctionType, FunctionType] = {}
        self._reachable: list[Any] = [function]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = self.trace
        trace.adapt = lambda function: self.adapt(function, "call")
        token = active.set(trace)
        try:
            outcome = [self._call(args, kwargs)]
            self._stand_ins.clear()
            self._settle(outcome)
            return self._restored(outcome[0])
        finally:
            self.finished = True
            trace.strict = False
            try:
                self._clean_up(args, kwargs)
            finally:
                active.reset(token)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traced_args, traced_kwargs = self._enter((args, kwargs))
        for run in overlapping_runs([argument for argument, _ in self._arguments]):
            for position in run:
                self._arguments[position][1].entangled = True
        Walk(self._notice, _ALIAS_BUDGET)(self._reachable)
        return self.adapt(self.function, "call")(*traced_args, **traced_kwargs)

    def _enter(self, value: Any, depth: int = 0) -> Any:
        """An argument with stand-ins for its arrays. Containers that hold any are copied."""
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, value  # ends a cycle
            self._stand_ins[id(value)] = value, self._stand_in(value, depth)
        return self._stand_ins[id(value)][1]

    def _stand_in(self, value: Any, depth: int) -> Any:
        if type(value) in PLAIN_ARRAYS:
            return self._trace_array(value)
        container = container_of(type(value))
        if container is None or depth > _DEEPEST:
            self._reachable.append(value)
            return value
        items = container.items(value)
        entered = [self._enter(item, depth + 1) for item in items]
        if all(new is old for new, old in zip(entered, items, strict=True)):
            return value
        copy = container.build(type(value), container.labels(value), entered)
        self._copies.append((value, copy, (container.labels(value), items)))
        self._originals[id(copy)] = value
        return copy

    def _trace_array(self, value: HostArray) -> Any:
        if value.dtype not in SUPPORTED or not host.is_addressable(value):
            why = "is unaligned" if value.dtype in SUPPORTED else f"holds {value.dtype} data, which has no kernels"
            self.trace.note_fallback(self.where(f"an argument {why}"))
            self._reachable.append(value)
            return value
        stand_in = over_host(value, self.trace.placement, Role.NDARRAY)
        stand_in._storage.pinned = True
        stand_in._storage.origin = value, weakref.ref(stand_in)
        self._arguments.append((value, stand_in._storage))
        return stand_in

    def _notice(self, value: Any) -> Any:
        """The function can reach this array without us, so an argument that overlaps it may change at any time."""
        if not isinstance(value, Array):
            for argument, storage in self._arguments:
                if np.may_share_memory(argument, value):
                    storage.recording.expose(storage)
                    storage.entangled = True
        return value

    def _settle(self, roots: list[Any]) -> None:
        """Put NumPy's arrays in the place of the stand-ins in `roots`, after computing them together."""
        storages: list[Storage] = []
        Walk(functools.partial(_collect, storages), _ESCAPE_BUDGET)(roots)
        self.trace.recording.evaluate(storages)
        Walk(_real, _ESCAPE_BUDGET)(roots)

    def _settle_escapes(self, roots: list[Any]) -> None:
        """Likewise for the stand-ins that outlive the call. Those out of reach of `roots` get their values fixed."""
        stand_ins = self.trace.stand_ins
        self.trace.recording.evaluate([each._storage for each in list(stand_ins.values())])
        Walk(_real, _ESCAPE_BUDGET, lambda: not stand_ins)(roots)
        for stand_in in list(stand_ins.values()):
            exposed(stand_in)

    def _restored(self, value: Any, depth: int = 0) -> Any:
        """The value with the caller's own containers in the place of our copies."""
        if id(value) in self._originals:
            return self._originals[id(value)]
        container = container_of(type(value))
        if container is None or not self._originals or depth > _DEEPEST:
            return value
        items = container.items(value)
        restored = [self._restored(item, depth + 1) for item in items]
        same = all(map(operator.is_, restored, items))
        return value if same else container.build(type(value), container.labels(value), restored)

    def _clean_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._stand_ins.clear()
        copies = [copy for _, copy, _ in self._copies]
        self._settle(copies)
        for (original, _, before), copy in zip(self._copies, copies, strict=True):
            _write_back(original, copy, before, self._restored)
        self._copies.clear()
        self._originals.clear()
        if self.trace.stand_ins:
            self._settle_escapes([[*self._functions], kwargs, args, self.function])
        self._functions.clear()
        self._arguments.clear()
        self._reachable.clear()

    def adapt(self, value: Any, use: str) -> Any:
        """What traced code gets for a global or an attribute of a module. Values are left as they are."""
        if self.finished:
            return value
        if type(value) in PLAIN_ARRAYS:
            return self._notice(value)
        if use == "attribute" and value is np.ndarray:
            return NdarrayMethods()
        if use == "attribute" and isinstance(value, ModuleType):
            return Module(value, self)
        return self._callee(value) if use == "call" and callable(value) else value

    def _callee(self, value: Any) -> Any:
        kind = type(value)
        if value is type:
            return type_of
        if is_ufunc_or_method(value) or package_of(value) == "fusion" or hasattr(kind, "_traceable"):
            return value
        if is_numpy_callable(value):
            return functools.partial(call_numpy, value)
        if id(value) in purity.PURE_PYTHON or (
            package_of(value) == "builtins" and value not in (memoryview, bytes, bytearray)
        ):
            return value
        if kind is types.MethodType and type(value.__func__) is FunctionType:
            return types.MethodType(self._callee(value.__func__), value.__self__)
        if kind is functools.partial:
            return functools.partial(self._callee(value.func), *value.args, **value.keywords)
        origin = value if kind is FunctionType or isinstance(value, type) else kind
        ours = package_of(origin) != "numpy" and (
            not is_installed(origin) or package_of(origin) == package_of(self.function)
        )
        if ours or package_of(value) in ("dataclasses", "collections", "types"):
            return self._copy(value) if kind is FunctionType and ours else value
        return lambda *args, **kwargs: call_unknown(value, args, kwargs, f"{name_of(value)} has no kernel")

    def _copy(self, function: FunctionType) -> FunctionType:
        if function not in self._functions:
            known = facts(function.__code__)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            # Cells stay shared, but for those that hold a module, which nobody rebinds.
            closure = tuple(
                CellType(Module(cell_value(cell), self))
                if isinstance(cell_value(cell), ModuleType)
                and name not in known.rebound_cells
                and not known.compares_identity
                else cell
                for name, cell in cells
            )
            copy = function if known.needs_real_globals else copy_function(function, self, closure)
            copy.__dict__ = function.__dict__
            self._functions[function] = copy
        return self._functions[function]

    def global_value(self, namespace: dict[str, Any], name: str, use: str) -> Any:
        return self.adapt(namespace[name] if name in namespace else vars(builtins).get(name, MISSING), use)

    def module_attribute(self, module: ModuleType, name: str, use: str) -> Any:
        return self.adapt(getattr(module, name), use)

    def set_module_attribute(self, module: ModuleType, name: str, value: Any) -> None:
        setattr(module, name, value)

    def import_module(self, *args: Any) -> Any:
        module = __import__(*args)
        return Module(module, self) if module is np and is_importing(1) and not self.finished else module


def _collect(storages: list[Storage], value: Any) -> Any:
    if isinstance(value, Array):
        storages.append(value._storage)
    return value


def _real(value: Any) -> Any:
    return exposed(value) if isinstance(value, Array) and value._role is not Role.ARRAY else value


def _write_back(original: Any, copy: Any, before: Any, restored: Callable[[Any], Any]) -> None:
    """Repeat in the caller's container what the function did to our copy of it."""
    container = container_of(type(original))
    assert container is not None
    labels, items = container.labels(copy), [restored(item) for item in container.items(copy)]
    if isinstance(original, tuple) or (labels == before[0] and all(map(operator.is_, items, before[1]))):
        return
    if type(original) is list:
        original[:] = items
    elif isinstance(original, dict):
        original.clear()
        original.update(zip(labels, items, strict=True))
    else:
        for name in set(before[0]).difference(labels):
            object.__delattr__(original, name)
        for name, item in zip(labels, items, strict=True):
            object.__setattr__(original, name, item)
