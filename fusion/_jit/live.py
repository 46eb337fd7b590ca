"""Runs a function that cannot be replayed: its Python runs each time, on its real objects, and its array work is
recorded and fused until a value is needed.

Only arguments and new arrays are traced. Any other array may be changed by code that we do not see, so it is copied
when an operation reads it.
"""

import builtins
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import call_unknown, call_untraced, exposed
from fusion._array.operands import PLAIN_ARRAYS, over_host
from fusion._array.registry import name_of
from fusion._array.storage import Storage
from fusion._array.trace import Fallback, Trace, active, run_under
from fusion._jit import purity
from fusion._jit.aliasing import overlapping_runs
from fusion._jit.bytecode import Facts, facts, is_importing
from fusion._jit.escapes import QUICK, THOROUGH, Effort, Replacer, Search
from fusion._jit.namespaces import (
    MISSING,
    Module,
    NdarrayMethods,
    cell_value,
    copy_function,
    has_attribute,
    is_instance,
    is_library,
    is_numpy_callable,
    is_ufunc_or_method,
    package_of,
    traced_numpy,
    type_of,
)
from fusion._jit.signature import CONTAINERS, DEEPEST, Container, container_of
from fusion._plan.limits import TooLargeError
from fusion.core import host
from fusion.core.dtypes import SUPPORTED, HostArray

# These would see the stand-ins for what they are.
_REPLACEMENTS: dict[int, Any] = {id(type): type_of, id(isinstance): is_instance, id(hasattr): has_attribute}
# These are given stand-ins: they only store or show them, and some look at the frame of their caller.
_CALLED_DIRECTLY = ("builtins", "dataclasses", "collections", "types", "warnings", "_warnings", "logging", "fusion")
_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_BUFFER_READERS = (memoryview, bytes, bytearray)


class Copy(NamedTuple):
    """A container among the arguments that holds arrays, and the copy of it that holds their stand-ins."""

    original: Any
    copy: Any
    labels: Any  # of the original before the call, as are the items
    items: list[Any]


class LiveCall:
    def __init__(self, trace: Trace, function: Any, where: Callable[[str], Fallback]) -> None:
        self.trace = trace
        self.function = function
        self.where = where
        self._package = package_of(function)
        self._arguments: list[tuple[HostArray, Storage]] = []
        self._untraced_arguments: list[HostArray] = []
        self._stand_ins: dict[int, Any] = {}  # by id: an argument, kept alive, and what the function gets for it
        self._copies: dict[int, Copy] = {}  # by the id of the copy
        self._functions: dict[FunctionType, FunctionType] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = self.trace
        reachable = self._reachable_otherwise(args, kwargs)
        if (reason := self._why_untraceable(reachable)) is not None:
            trace.note_fallback(self.where(reason))
            return call_untraced(self.function, args, kwargs)
        trace.adapt = lambda function: self.adapt(function, "call")
        return run_under(trace, self._run, args, kwargs, reachable)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], reachable: list[Any]) -> Any:
        outcome: list[Any] = []
        try:
            outcome.append(self._call(args, kwargs, reachable))
            self._stand_ins.clear()
            self._evaluate(outcome)
        except TooLargeError:
            # Tidying up would compute, one by one, what has just been refused.
            outcome.clear()
            self.trace.stand_ins.clear()
            raise
        finally:
            self.trace.strict = False  # what an error has left behind must not raise another
            self._clean_up(outcome, [self.function, args, kwargs])
        return outcome[0]

    def _reachable_otherwise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What the function can reach other than through the containers and arrays that it is passed."""
        roots, seen, stack = [self.function], set(), [*args, *kwargs.values()]
        while stack:
            value = stack.pop()
            container = _copyable(value)
            if container is None and type(value) not in PLAIN_ARRAYS:
                roots.append(value)
            elif container is not None and id(value) not in seen:
                seen.add(id(value))
                roots.append(type(value))
                stack += container.items(value)
        return list(Search(roots, self._package, QUICK))

    def _own_functions(self, reachable: list[Any]) -> list[FunctionType]:
        return [each for each in reachable if type(each) is FunctionType and not is_library(each, self._package)]

    def _why_untraceable(self, reachable: list[Any]) -> str | None:
        if any(test(self.function) for test in _RUNS_LATER):
            return "a generator or a coroutine does its work after the call has ended"
        for function in self._own_functions(reachable):
            known = facts(function.__code__)
            if known.filling_methods:
                return f"{function.__name__} calls {min(known.filling_methods)}(), which must write to a NumPy array"
            if known.compares_variables:
                return (
                    f"{function.__name__} uses `is`, and a stand-in is not the array that a library gives back for it"
                )
            if "id" in known.global_names:
                return f"{function.__name__} calls id(), which must see the caller's own arrays"
            if "FloatingPointError" in known.global_names:
                return f"{function.__name__} waits for a floating-point error, which no kernel raises"
        return None

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], reachable: list[Any]) -> Any:
        arrays = [each for each in reachable if issubclass(type(each), np.ndarray)]
        # A copy of a container would part ways with the original, and a stand-in `is` not its array.
        untraced = [each for each in reachable if type(each) is not tuple and container_of(type(each))]
        if arrays and any(facts(each.__code__).compares_identity for each in self._own_functions(reachable)):
            untraced += arrays
        self._stand_ins.update((id(each), (each, each)) for each in untraced)
        traced_args = [self._enter(arg) for arg in args]
        traced_kwargs = {name: self._enter(arg) for name, arg in kwargs.items()}
        for run in overlapping_runs([argument for argument, _ in self._arguments]):
            aliases = [self._arguments[position][1] for position in run]
            for storage in aliases:
                storage.entangled, storage.aliases = True, aliases
        shared = [each._storage for each in reachable if type(each) is Array and each._storage.entangled]
        memories = [each.node.attribute.memory for each in shared if each.node.op == "buffer"]
        for array in [*arrays, *memories, *self._untraced_arguments]:
            self._notice(array)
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
        container = _copyable(value)
        if container is None or depth > DEEPEST:
            return value
        labels, items = container.labels(value), container.items(value)
        entered = [self._enter(item, depth + 1) for item in items]
        if all(map(operator.is_, entered, items)):
            return value
        copy = container.build(type(value), labels, entered)
        self._copies[id(copy)] = Copy(value, copy, labels, items)
        return copy

    def _trace_array(self, value: HostArray) -> Any:
        if value.dtype not in SUPPORTED or not host.is_addressable(value):
            why = "is unaligned" if value.dtype in SUPPORTED else f"holds {value.dtype} data, which has no kernels"
            self.trace.note_fallback(self.where(f"an argument {why}"))
            self._untraced_arguments.append(value)
            return value
        stand_in = over_host(value, self.trace.placement, Role.NDARRAY)
        stand_in._storage.pinned = True
        stand_in._storage.origin = value, weakref.ref(stand_in)
        self._arguments.append((value, stand_in._storage))
        return stand_in

    def _notice(self, array: HostArray) -> None:
        """The function can reach this array without us, so an argument that overlaps it may change at any time."""
        for argument, storage in self._arguments:
            if np.may_share_memory(argument, array):
                storage.recording.expose(storage)
                storage.entangled = True

    def _clean_up(self, outcome: list[Any], roots: list[Any]) -> None:
        """Put NumPy's arrays and the caller's containers in the place of ours, wherever the call has left them."""
        self._stand_ins.clear()
        stand_ins = self.trace.stand_ins
        copies = [each.copy for each in self._copies.values()]
        self._restore([outcome, *copies], THOROUGH, done=lambda: False)
        for each in self._copies.values():
            _write_back(each)
        roots = [*roots, *self._functions]
        if copies:
            self._restore(roots, QUICK, done=lambda: False)
        del copies
        self._copies.clear()
        for effort in (QUICK, THOROUGH):
            self._restore(roots, effort, done=lambda: not stand_ins)
        for stand_in in list(stand_ins.values()):
            exposed(stand_in)  # out of reach, so its value is fixed instead
        for _, storage in self._arguments:
            storage.recording.release(storage)  # a lazy `Array` must not see the caller's later writes
            storage.aliases = ()
        self._functions.clear()
        self._arguments.clear()
        self._untraced_arguments.clear()

    def _evaluate(self, outcome: list[Any]) -> None:
        """Compute together the results, and all else that outlives the call."""
        results = [each for each in Search(outcome, self._package, QUICK) if issubclass(type(each), Array)]
        self.trace.recording.evaluate([each._storage for each in [*results, *self.trace.stand_ins.values()]])

    def _restore(self, roots: list[Any], effort: Effort, done: Callable[[], bool]) -> None:
        replacer = Replacer(self._real, effort, done)
        for holder in Search(roots, self._package, effort):
            if done():
                return
            replacer.replace_in(holder)

    def _real(self, value: Any) -> Any:
        if issubclass(type(value), Array) and value._role is not Role.ARRAY:
            return exposed(value)
        return self._copies[id(value)].original if id(value) in self._copies else value

    def adapt(self, value: Any, use: str) -> Any:
        """What traced code gets for a global or an attribute of a module. Values are left as they are."""
        if type(value) in PLAIN_ARRAYS:
            self._notice(value)
        if active.get() is not self.trace:
            return value  # the call has ended, or this is another thread or a library's callback
        if use == "attribute" and value is np.ndarray:
            return NdarrayMethods()
        if use in ("attribute", "import") and isinstance(value, ModuleType):
            return Module(value, self)
        is_called = use == "call" or (use == "import" and inspect.isroutine(value))
        return self._callee(value) if is_called and callable(value) else value

    def _callee(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in _REPLACEMENTS:
            return _REPLACEMENTS[id(value)]
        if is_ufunc_or_method(value) or hasattr(kind, "_traceable") or id(value) in purity.PURE_PYTHON:
            return value
        if is_numpy_callable(value):
            return traced_numpy(value)
        if package_of(value) in _CALLED_DIRECTLY and not any(value is each for each in _BUFFER_READERS):
            return value
        if kind is types.MethodType and type(value.__func__) is FunctionType:
            return types.MethodType(self._callee(value.__func__), value.__self__)
        if kind is functools.partial:
            return functools.partial(self._callee(value.func), *value.args, **value.keywords)
        is_compiled = inspect.isroutine(value) and kind is not FunctionType
        if is_compiled or is_library(value if kind is FunctionType or isinstance(value, type) else kind, self._package):
            return lambda *args, **kwargs: call_unknown(value, args, kwargs, f"{name_of(value)} has no kernel")
        return self._copy(value) if kind is FunctionType else value

    def _copy(self, function: FunctionType) -> FunctionType:
        if function not in self._functions:
            known = facts(function.__code__)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            closure = tuple(self._cell(name, cell, known) for name, cell in cells)
            copy = function if known.needs_real_globals else copy_function(function, self, closure)
            copy.__dict__ = function.__dict__
            self._functions[function] = copy
        return self._functions[function]

    def _cell(self, name: str, cell: CellType, known: Facts) -> CellType:
        """Cells stay shared, but for those that hold a module or are only called, as in a decorator."""
        value = cell_value(cell)
        if name in known.called_cells and callable(value):
            return CellType(lambda *args, **kwargs: self.adapt(cell.cell_contents, "call")(*args, **kwargs))
        if isinstance(value, ModuleType) and name not in known.rebound_cells and not known.compares_identity:
            return CellType(Module(value, self))
        return cell

    def global_value(self, namespace: dict[str, Any], name: str, use: str) -> Any:
        return self.adapt(namespace[name] if name in namespace else vars(builtins).get(name, MISSING), use)

    def module_attribute(self, module: ModuleType, name: str, use: str) -> Any:
        return self.adapt(getattr(module, name), use)

    def set_module_attribute(self, module: ModuleType, name: str, value: Any) -> None:
        setattr(module, name, value)

    def import_module(self, *args: Any) -> Any:
        module = __import__(*args)
        return Module(module, self) if is_importing(1) and active.get() is self.trace else module


def _copyable(value: Any) -> Container | None:
    """How to copy a container, unless it could be a key in a dict where its copy would not be found."""
    kind: Any = type(value)
    return None if kind.__hash__ is object.__hash__ and kind not in CONTAINERS else container_of(kind)


def _write_back(entry: Copy) -> None:
    """Repeat in the caller's container what the function did to our copy of it."""
    original = entry.original
    container = container_of(type(original))
    assert container is not None
    labels, items = container.labels(entry.copy), container.items(entry.copy)
    if isinstance(original, tuple) or (labels == entry.labels and all(map(operator.is_, items, entry.items))):
        return
    if type(original) is list:
        original[:] = items
    elif isinstance(original, dict):
        original.clear()
        original.update(zip(labels, items, strict=True))
    else:
        for name in set(entry.labels).difference(labels):
            object.__delattr__(original, name)
        for name, item in zip(labels, items, strict=True):
            object.__setattr__(original, name, item)
