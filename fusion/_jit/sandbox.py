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
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import PLAIN_ARRAYS, is_foreign
from fusion._array.registry import IMPLEMENTATIONS
from fusion._array.trace import Fallback, NotReplayable, Result, Trace, run_under
from fusion._array.varying import NUMBERS, on_numbers, peek, varies
from fusion._jit import objects, purity
from fusion._jit.bytecode import facts, is_importing
from fusion._jit.namespaces import (
    MISSING,
    Module,
    NdarrayMethods,
    cell_value,
    copy_function,
    has_attribute,
    is_instance,
    is_numpy_callable,
    is_ufunc_or_method,
    package_of,
    traced_numpy,
    type_of,
)
from fusion._jit.objects import Inside, Object
from fusion._jit.signature import CONTAINERS, Spec, container_of, flatten, is_plain_set
from fusion._jit.tape import Guard, Tape
from fusion._plan.limits import TooLargeError

_NEVER_COPIED = {"numpy", "fusion", *sys.stdlib_module_names} - {"__main__"}
_OF_NAMED_TUPLES = {
    *("__new__", "__slots__", "__match_args__", "_fields", "_field_defaults"),
    *("__doc__", "__module__", "__annotations__", "__orig_bases__"),
}


def _is_written_in_python(kind: type) -> bool:
    """Whether the state of this class's instances is all in their attributes."""
    if issubclass(kind, enum.Enum):
        return kind.__eq__ is object.__eq__
    made_plainly = kind.__new__ is object.__new__ or container_of(kind) is not None
    return made_plainly and package_of(kind) not in _NEVER_COPIED


def _can_be_guarded(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, enum.Enum) or _is_written_in_python(value)
    return type(value) is types.SimpleNamespace or (_is_written_in_python(type(value)) and not is_foreign(value))


def _is_bare_named_tuple(kind: Any) -> bool:
    """Whether the class has none of the user's code or data, so that an instance needs no stand-in."""
    extras = {name: value for name, value in vars(kind).items() if name not in kind._fields}
    return kind.__bases__ == (tuple,) and all(
        name in _OF_NAMED_TUPLES or package_of(value) == "collections" for name, value in extras.items()
    )


def _key_of_call(getter: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A method is a new object each time that it is looked up, so its owner stands for it."""
    owner = getattr(getter, "__self__", getter)
    return id(owner), getter.__name__, *(arg if type(arg) is str else id(arg) for arg in args)


def _own_attributes(function: FunctionType) -> list[str]:
    """Those that the user has set: `functools.wraps` adds `__wrapped__`, and all that the wrapped object had."""
    inherited = getattr(getattr(function, "__wrapped__", None), "__dict__", ())
    return [name for name in vars(function) if name[:2] != "__" and not (name[0] == "_" and name in inherited)]


def _sum(items: Any, /, start: Any = 0) -> Any:
    """Since Python 3.12, `sum` adds floats more exactly than `+` does."""
    return on_numbers(lambda first, *rest: sum(rest, first), start, *items)


class Sandbox:
    def __init__(self, trace: Trace, tape: Tape) -> None:
        self.trace = trace
        self.tape = tape
        trace.adapt = self.callee
        self._read: dict[Any, Any] = {}
        self._guarded: set[Any] = set()
        self._admitted: dict[int, tuple[Any, Any]] = {}  # by id: the object, kept alive, and its stand-in
        self._cells: dict[int, CellType] = {}  # by the id of the real cell
        self._watched: list[tuple[Callable[[], list[Any]], list[Any], str]] = []
        # A stand-in that C code can tell from the real thing, and whether the function could notice that it did.
        self._imperfect: Inside | None = None
        self._may_notice = False
        # These would see the stand-ins for what they are.
        self._replacements: dict[int, Any] = {
            id(super): objects.Super,
            id(type): self._type_of,
            id(isinstance): self.is_instance,
            id(issubclass): lambda kind, kinds: issubclass(self._original(kind), self._classes(kinds)),
            id(callable): lambda value: callable(self._original(value)),
            id(hasattr): has_attribute,
            id(dataclasses.is_dataclass): lambda value: dataclasses.is_dataclass(self._original(value)),
            id(dataclasses.replace): objects.replace,
        }
        if tape.ledger.wanted:
            self._replacements[id(sum)] = _sum

    def attempt(self, action: Callable[[], Result]) -> Result | None:
        """What `action` gives under the trace. If None, `trace.obstacle` says why, unless the function raised."""
        try:
            outcome = run_under(self.trace, action)
        except TooLargeError:
            raise  # running it live would compile for minutes
        except (Exception, NotReplayable):
            return None
        return outcome if self.trace.obstacle is None else None

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], leaves: list[Any]) -> Any:
        """Call the stand-in for a jitted function on those for its arguments, in which `flatten` found `leaves`."""
        positions = self.tape.add_leaves(leaves)[::-1]
        traced_args = [self.admit_tree(arg, positions) for arg in args]
        traced_kwargs = self.admit_tree(kwargs, positions) if kwargs else {}
        outcome = function._in_sandbox(self)(*traced_args, **traced_kwargs)
        self.check_unchanged(function._where)
        return outcome

    def give_up(self, reason: str | Fallback) -> NoReturn:
        self.trace.give_up(reason)

    def read(self, getter: Callable[..., Any], *args: Any) -> Any:
        """The stand-in for `getter(*args)`, which is called again before each replay to see that it has not changed."""
        key = _key_of_call(getter, args)
        if key not in self._read:
            self._read[key] = self.admit_tree(*self._add_guard(getter, args))
        return self._read[key]

    def guard(self, getter: Callable[..., Any], *args: Any) -> None:
        """As `read`, for a value that holds no array and that the function does not get."""
        key = _key_of_call(getter, args)
        if key not in self._guarded:
            self._guarded.add(key)
            self._add_guard(getter, args)

    def _add_guard(self, getter: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, list[int]]:
        value = getter(*args)
        leaves: list[Any] = []
        self.tape.guards.append(Guard(getter, args, value, flatten(value, leaves), len(leaves)))
        return value, self.tape.add_leaves(leaves)[::-1]

    def admit_tree(self, value: Any, leaves: list[int]) -> Any:
        """`leaves` is a stack of the positions that the tape gave to what `flatten` found in the value."""
        kind = type(value)
        if kind in PLAIN_ARRAYS or kind is Spec or issubclass(kind, Array):
            return self.tape.add_input(leaves.pop())
        if kind in NUMBERS:
            return self.tape.ledger.admit(leaves.pop(), value)
        container = container_of(kind)
        if container is None:
            return self.admit(value)
        if not leaves or self.tape.leaves[leaves[-1]] is not value:
            self.give_up("a container is nested too deeply")
        position = leaves.pop()
        labels = container.labels(value)
        if isinstance(value, dict) and not purity.is_constant(labels):
            self.give_up("a dict has keys that cannot be guarded")
        copy = container.build(kind, labels, [self.admit_tree(item, leaves) for item in container.items(value)])
        if isinstance(value, list):
            self.watch(lambda: [*copy], "a list is changed")
        elif isinstance(value, dict):
            self.watch(lambda: [*copy, *copy.values()], "a dict is changed")
        stand_in = copy if kind in CONTAINERS else self.stand_in_for_record(copy)
        self.tape.containers[id(stand_in)] = stand_in, position
        return stand_in

    def stand_in_for_record(self, copy: Any, writeable: bool = False) -> Any:
        """The stand-in for a dataclass or a named tuple whose fields are stand-ins."""
        state = Inside(copy, self, private=True, writeable=writeable)
        if isinstance(copy, tuple):
            if _is_bare_named_tuple(type(copy)):
                return copy
            self._imperfect = state
        return Object(state)

    def watch(self, contents: Callable[[], list[Any]], change: str) -> None:
        self._watched.append((contents, contents(), change))

    def check_unchanged(self, where: Callable[[str], Fallback]) -> None:
        for contents, before, change in self._watched:
            after = contents()
            if len(after) != len(before) or any(new is not old for new, old in zip(after, before, strict=True)):
                self.give_up(where(change))
        if self._imperfect is not None and self._may_notice:
            self.give_up(where(f"a {type(self._imperfect.target).__name__} may meet a handler or a pattern"))

    def admit(self, value: Any) -> Any:
        """The stand-in for a value that is neither an array nor a container."""
        is_safe = value is MISSING or id(value) in purity.PURE_PYTHON or purity.is_constant(value)
        if is_safe and id(value) not in self._replacements:
            return value
        if id(value) not in self._admitted:
            stand_in = self._stand_in(value)
            self._admitted[id(value)] = value, stand_in
            self.tape.originals.setdefault(id(stand_in), (value, stand_in))
        return self._admitted[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._replacements:
            return self._replacements[id(value)]
        if kind is ModuleType:
            return Module(value, self)
        if is_ufunc_or_method(value) and purity.is_numpy_function(getattr(value, "__self__", value)):
            return value  # its hook misses nothing
        if is_numpy_callable(value):
            return traced_numpy(value)
        if hasattr(kind, "_traceable"):
            return value if value._traceable is None else self._admit_callable(value._traceable)
        if is_plain_set(value):
            twin = value.copy()
            self.watch(lambda: [*twin], "a set is changed")
            return twin
        if kind is types.MethodType:
            owner = value.__self__
            traced_owner = self.read(getattr, value, "__self__") if container_of(type(owner)) else self.admit(owner)
            return types.MethodType(self.admit(value.__func__), traced_owner)
        if kind is functools.partial:
            function, args, keywords = (self.read(getattr, value, name) for name in ("func", "args", "keywords"))
            return functools.partial(function, *args, **keywords)
        if kind is property:
            return property(self.admit(value.fget))
        if package_of(value) == "fusion" and isinstance(value, type):
            return value
        if kind is FunctionType and package_of(value) not in _NEVER_COPIED:
            return self._function(value)
        if _can_be_guarded(value):
            self.guard(type, value)
            return Object(Inside(value, self))
        self._imperfect = Inside(value, self, opaque=True)
        if isinstance(value, type) and issubclass(value, BaseException):
            self._imperfect.refuse()  # `raise` and `except` take no stand-in
        return Object(self._imperfect)

    def callee(self, function: Any) -> Any:
        """The stand-in for a jitted function, which may be any callable."""
        return self._converting(self._admit_callable(function), "call")

    def _admit_callable(self, function: Any) -> Any:
        """A dataclass may be callable, and its fields need a guard."""
        return self.read([function].__getitem__, 0) if container_of(type(function)) else self.admit(function)

    def is_instance(self, value: Any, kinds: Any) -> bool:
        return is_instance(self._original(value), self._classes(kinds))

    def _original(self, value: Any) -> Any:
        """What a stand-in stands for, only to ask about its type."""
        if type(value) is Object:
            return objects.inside(value).target
        return self.tape.originals.get(id(value), (peek(value),))[0]

    def _classes(self, kinds: Any) -> Any:
        """The second argument of `isinstance`, without stand-ins."""
        if type(kinds) is tuple:
            return tuple(map(self._classes, kinds))
        kinds = self._original(kinds)
        check = getattr(type(kinds), "__instancecheck__", None)
        if type(check) is FunctionType and package_of(check) not in ("abc", "typing"):
            self.give_up(f"{kinds!r} decides by itself what its instances are")
        return kinds

    def _type_of(self, value: Any) -> Any:
        return self.admit(type_of(self._original(value)))

    def _function(self, function: FunctionType) -> FunctionType:
        self._vet(function)
        real_cells = function.__closure__ or ()
        # Functions that share a cell share its copy.
        cells = tuple(self._cells.setdefault(id(real), CellType()) for real in real_cells)
        copy = copy_function(function, self, cells)
        self._admitted[id(function)] = function, copy  # before its cells, which may lead back to it
        for name, cell, real in zip(function.__code__.co_freevars, cells, real_cells, strict=True):
            if cell_value(cell) is not MISSING:
                continue
            value = cell_value(real) if name == "__class__" else self.read(cell_value, real)  # `super()` needs a class
            if value is not MISSING:
                cell.cell_contents = value
        if function.__defaults__:
            copy.__defaults__ = self.read(getattr, function, "__defaults__")
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self.read(getattr, function, "__kwdefaults__")
        self.guard(getattr, function, "__code__")  # which a notebook replaces when it reloads a module
        self.guard(len, vars(function))
        for name in _own_attributes(function):
            setattr(copy, name, self.read(vars(function).get, name, MISSING))
        self.watch(lambda: [*map(cell_value, cells)], "a closure cell is set")
        self.watch(lambda: [*vars(copy).values()], "a function attribute is set")
        return copy

    def _vet(self, function: FunctionType) -> None:
        """End the attempt if the function can do what no stand-in would see."""
        code = function.__code__
        known = facts(code)
        self.trace.loops |= known.loops
        deeds = {
            "writes to a global, defines a class, or looks at its own namespace": known.needs_real_globals,
            "looks at its own namespace, or inside an object": known.reflects,
            "may write a file": known.writes_files,
            "catches every exception in a loop": known.may_retry_forever,
            "waits for a floating-point error": "FloatingPointError" in known.global_names,
            "is a coroutine": inspect.iscoroutinefunction(function),
        }
        if deed := next((deed for deed, is_done in deeds.items() if is_done), None):
            self.give_up(Fallback(f"{function.__name__} {deed}", code.co_filename, code.co_firstlineno))
        self.trace.catches_errors |= known.catches_errors
        # A list that is reached in two ways has two copies, so a change that is undone again would show in only one.
        self.tape.compares_identity |= known.compares_identity or not known.names.isdisjoint({"pop", "remove"})
        self.tape.needs_real_numbers |= known.may_identify_numbers
        self._may_notice |= known.catches_errors or known.matches_patterns

    def _converting(self, value: Any, use: str = "value") -> Any:
        """`np.float32` stays a type, but where it is called it must see the stand-in."""
        if use == "call" and type(value) is type and value in IMPLEMENTATIONS:
            return self._on_numbers(value, traced_numpy(value))
        if use == "call" and self.tape.ledger.wanted:
            original = self._original(value)
            if id(original) in purity.ON_NUMBERS or type(value) is np.ufunc:
                return self._on_numbers(original, value)
        if use == "attribute" and value is np.ndarray:
            return NdarrayMethods()
        if use == "call" and value is np.ndarray:
            self.give_up("numpy.ndarray is called")
        return value

    def _on_numbers(self, function: Any, stand_in: Any) -> Any:
        """`stand_in`, but `function` itself for numbers that vary."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return on_numbers(function, *args) if not kwargs and varies(args) else stand_in(*args, **kwargs)

        return call if self.tape.ledger.wanted else stand_in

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
        namespace, _, _, level = rest
        if importlib.util.resolve_name("." * level + name, namespace.get("__package__")) not in sys.modules:
            self.give_up(f"{name} is imported")
        return self.admit(__import__(name, *rest))
