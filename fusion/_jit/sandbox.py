"""Runs a function on stand-ins alone, to record it once and for all.

Everything that the function can reach passes through `Sandbox.admit`. Arrays become inputs of the tape, containers
are copied, and every global, closure cell and attribute that is read gets a guard. The first thing that is not known
to be pure ends the attempt; since nothing has left the sandbox by then, the call can start afresh with its real
arguments.
"""

import builtins
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import PLAIN_ARRAYS
from fusion._array.registry import IMPLEMENTATIONS, name_of
from fusion._array.trace import Fallback, Trace
from fusion._jit import objects, purity
from fusion._jit.bytecode import facts, is_importing
from fusion._jit.namespaces import (
    MISSING,
    Module,
    NdarrayMethods,
    call_numpy,
    cell_value,
    copy_function,
    is_numpy_callable,
    is_ufunc_or_method,
    package_of,
    type_of,
)
from fusion._jit.objects import Inside, Object
from fusion._jit.signature import CONTAINERS, IMMUTABLE, Spec, container_of, flatten, is_plain_set
from fusion._jit.tape import Guard, Tape

_NEVER_COPIED = {"numpy", "fusion", *sys.stdlib_module_names} - {"__main__"}


def _is_written_in_python(kind: type) -> bool:
    """Whether the state of this class's instances is all in their attributes."""
    if issubclass(kind, enum.Enum):
        return kind.__eq__ is object.__eq__
    made_plainly = kind.__new__ is object.__new__ or container_of(kind) is not None
    return made_plainly and package_of(kind) not in _NEVER_COPIED


class Sandbox:
    def __init__(self, trace: Trace, tape: Tape) -> None:
        self.trace = trace
        self.tape = tape
        self._read: dict[Any, Any] = {}
        self._admitted: dict[int, tuple[Any, Any]] = {}  # by id: the object, kept alive, and its stand-in
        self._watched: list[tuple[Callable[[], list[Any]], list[Any], str]] = []

    def give_up(self, reason: str) -> NoReturn:
        self.trace.give_up(reason)

    def read(self, getter: Callable[..., Any], *args: Any) -> Any:
        """The stand-in for `getter(*args)`, which is called again before each replay to see that it has not changed."""
        key = id(getattr(getter, "__self__", getter)), *(arg if type(arg) is str else id(arg) for arg in args)
        if key not in self._read:
            value = getter(*args)
            leaves: list[Any] = []
            self.tape.guards.append(
                Guard(
                    getter,
                    args,
                    flatten(value, leaves),
                    object() if leaves or type(value) is set else value,
                    len(leaves),
                )
            )
            self._read[key] = self.admit_tree(value, self.tape.add_leaves(leaves)[::-1])
        return self._read[key]

    def admit_tree(self, value: Any, leaves: list[int]) -> Any:
        """`leaves` is a stack of the positions that the tape gave to what `flatten` found in the value."""
        kind = type(value)
        if kind in PLAIN_ARRAYS or kind is Spec or issubclass(kind, Array):
            return self.tape.add_input(leaves.pop())
        container = container_of(kind)
        if container is None:
            return self.admit(value)
        if not leaves or self.tape.leaves[leaves[-1]] is not value:
            self.give_up("a container is nested too deeply")
        position = leaves.pop()
        labels = container.labels(value)
        if isinstance(value, dict) and not all(
            type(label) in IMMUTABLE or purity.is_constant(label) for label in labels
        ):
            self.give_up("a dict has keys that cannot be guarded")
        copy = container.build(kind, labels, [self.admit_tree(item, leaves) for item in container.items(value)])
        if isinstance(value, list | dict):
            self.watch(
                lambda: [*copy, *copy.values()] if isinstance(copy, dict) else [*copy], f"a {kind.__name__} is changed"
            )
        stand_in = copy if kind in CONTAINERS else Object(Inside(copy, self, private=True))
        self.tape.containers[id(stand_in)] = stand_in, position
        return stand_in

    def watch(self, contents: Callable[[], list[Any]], change: str) -> None:
        self._watched.append((contents, contents(), change))

    def check_unchanged(self, where: Callable[[str], Fallback]) -> None:
        for contents, before, change in self._watched:
            after = contents()
            if len(after) != len(before) or any(new is not old for new, old in zip(after, before, strict=True)):
                self.trace.obstacle = where(change)
                self.give_up(change)

    def admit(self, value: Any) -> Any:
        """The stand-in for a value that is neither an array nor a container."""
        if value is MISSING or type(value) in IMMUTABLE or id(value) in purity.PURE_PYTHON or purity.is_constant(value):
            return value
        if id(value) not in self._admitted:
            self._admitted[id(value)] = value, self._stand_in(value)
            self.tape.originals[id(self._admitted[id(value)][1])] = self._admitted[id(value)]
        return self._admitted[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind is ModuleType:
            return Module(value, self)
        if is_ufunc_or_method(value) and purity.is_numpy_function(getattr(value, "__self__", value)):
            return value  # its hook misses nothing
        if is_numpy_callable(value):
            return functools.partial(call_numpy, value)
        if hasattr(kind, "_traceable"):
            return value if value._traceable is None else self.admit(value._traceable)
        if is_plain_set(value):
            twin = value.copy()
            self.watch(lambda: [*twin], "a set is changed")
            return twin
        if value is super:
            return objects.Super
        if value is type:
            return self._type_of
        if value is dataclasses.replace:
            return objects.replace
        if kind is types.MethodType:
            if container_of(type(value.__self__)):
                return types.MethodType(self.admit(value.__func__), self.read(getattr, value, "__self__"))
            return types.MethodType(self.admit(value.__func__), self.admit(value.__self__))
        if kind is functools.partial:
            function, args, keywords = (self.read(getattr, value, name) for name in ("func", "args", "keywords"))
            return functools.partial(function, *args, **keywords)
        if kind is property:
            return property(self.admit(value.fget))
        if package_of(value) == "fusion" and (isinstance(value, type) or getattr(value, "_pure", False)):
            return value
        if kind is FunctionType and package_of(value) not in _NEVER_COPIED:
            return self._function(value)
        if kind is types.SimpleNamespace or _is_written_in_python(value if isinstance(value, type) else kind):
            return Object(Inside(value, self))
        self.give_up(f"{name_of(value)} is not known to be free of side effects")

    def callee(self, function: Any) -> Any:
        """The stand-in for a jitted function, which may be any callable."""
        return self._converting(
            self.read([function].__getitem__, 0) if container_of(type(function)) else self.admit(function), "call"
        )

    def _type_of(self, value: Any) -> Any:
        return self.admit(value.__class__ if type(value) is Object else type_of(value))

    def _function(self, function: FunctionType) -> FunctionType:
        known = facts(function.__code__)
        if known.needs_real_globals or known.reflects:
            code = function.__code__
            reason = f"{function.__name__} writes to a global, defines a class, or looks at its own namespace"
            self.trace.obstacle = self.trace.obstacle or Fallback(reason, code.co_filename, code.co_firstlineno)
            self.give_up(reason)
        self.trace.catches_errors |= known.catches_errors
        self.tape.compares_identity |= known.compares_identity
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = copy_function(function, self, cells)
        self._admitted[id(function)] = function, copy  # before its cells, which may lead back to it
        for name, cell, real in zip(function.__code__.co_freevars, cells, function.__closure__ or (), strict=True):
            if name == "__class__":
                cell.cell_contents = cell_value(real)  # for `super()`
            elif (value := self.read(cell_value, real)) is not MISSING:
                cell.cell_contents = value
        if function.__defaults__:
            copy.__defaults__ = self.read(getattr, function, "__defaults__")
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self.read(getattr, function, "__kwdefaults__")
        for name in known.names.intersection(vars(function)) | {name for name in vars(function) if name[0] != "_"}:
            setattr(copy, name, self.read(vars(function).get, name, MISSING))
        self.watch(
            lambda: [*map(cell_value, cells), *vars(copy).values()], "a closure cell or a function attribute is set"
        )
        return copy

    def _converting(self, value: Any, use: str = "value") -> Any:
        """`np.float32` stays a type, but where it is called it must see the stand-in."""
        if use == "call" and type(value) is type and value in IMPLEMENTATIONS:
            return functools.partial(call_numpy, value)
        if use == "attribute" and value is np.ndarray:
            return NdarrayMethods()
        if use == "call" and value is np.ndarray:
            self.give_up("numpy.ndarray is called")
        return value

    def global_value(self, namespace: dict[str, Any], name: str, use: str) -> Any:
        value = self.read(namespace.get, name, MISSING)
        return self._converting(self.admit(vars(builtins).get(name, MISSING)) if value is MISSING else value, use)

    def module_attribute(self, module: ModuleType, name: str, use: str) -> Any:
        if package_of(module) in ("numpy", "scipy", "math", "fusion") and hasattr(module, name):
            value = getattr(module, name)  # nobody rebinds these, and a guard on each would slow every call
            if not isinstance(value, np.ndarray) and container_of(type(value)) is None:
                return self._converting(self.admit(value), use)
        if (value := self.read(getattr, module, name, MISSING)) is MISSING:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return self._converting(value, use)

    def set_module_attribute(self, module: ModuleType, name: str, value: Any) -> None:
        self.give_up(f"{module.__name__}.{name} is set")

    def import_module(self, name: str, *rest: Any) -> Any:
        if not is_importing(1):
            return __import__(name, *rest)  # C code imports through the calling frame's builtins too
        if name not in sys.modules:
            self.give_up(f"{name} is imported")
        return self.admit(__import__(name, *rest))
