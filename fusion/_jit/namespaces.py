"""Copies of functions that see their globals and modules through us.

NumPy's hooks miss `np.asarray(x)`, `np.float32(x)`, `np.zeros(n)` and `table[x]`. Running a copy of a function with
globals of its own catches them, without patching NumPy for anybody else.
"""

import builtins
import contextlib
import functools
import sys
import sysconfig
from collections.abc import Hashable
from types import BuiltinMethodType, CellType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, Protocol

import numpy as np

from fusion._array.array import Array
from fusion._array.fallback import fall_back, map_leaves
from fusion._array.operands import holds_array
from fusion._array.registry import IMPLEMENTATIONS, call
from fusion._array.varying import peek
from fusion._jit.bytecode import use_of_load
from fusion._jit.purity import is_numpy_function
from fusion._ops.creation import CREATORS

MISSING: Any = type("Missing", (), {})()
# C code reads these globals without asking `__missing__`.
_READ_DIRECTLY = ("__name__", "__file__", "__package__", "__spec__", "__loader__", "__warningregistry__")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


class Observer(Protocol):
    """Decides what traced code gets. `use` is as from `use_of_load`."""

    def global_value(self, namespace: dict[str, Any], name: str, use: str) -> Any: ...

    def module_attribute(self, module: ModuleType, name: str, use: str) -> Any: ...

    def set_module_attribute(self, module: ModuleType, name: str, value: Any) -> None: ...

    def import_module(self, *args: Any) -> Any: ...


class Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], observer: Observer) -> None:
        super().__init__({name: real[name] for name in _READ_DIRECTLY if name in real})
        self["__builtins__"] = {**vars(builtins), "__import__": observer.import_module}
        self.real = real
        self.observer = observer

    def __missing__(self, name: str) -> Any:
        value = self.observer.global_value(self.real, name, use_of_load(1))
        if value is MISSING:
            raise NameError(f"name {name!r} is not defined", name=name)
        return value


class Module:
    """Stands for a module."""

    __slots__ = ("module", "observer")

    def __init__(self, module: ModuleType, observer: Observer) -> None:
        object.__setattr__(self, "module", module)
        object.__setattr__(self, "observer", observer)

    def __getattribute__(self, name: str) -> Any:
        module, observer = _inside(self)
        return observer.module_attribute(module, name, use_of_load(1))

    def __setattr__(self, name: str, value: Any) -> None:
        module, observer = _inside(self)
        observer.set_module_attribute(module, name, value)


def _inside(proxy: Module) -> tuple[ModuleType, Observer]:
    return object.__getattribute__(proxy, "module"), object.__getattribute__(proxy, "observer")


class NdarrayMethods:
    """Stands for `np.ndarray` in `np.ndarray.flatten(x)`, which would refuse a stand-in."""

    def __getattribute__(self, name: str) -> Any:
        method = getattr(np.ndarray, name)
        if type(method) is not MethodDescriptorType:
            return method
        return lambda x, *args, **kwargs: (
            getattr(x, name)(*args, **kwargs) if isinstance(x, Array) else method(x, *args, **kwargs)
        )


def real_globals(function: FunctionType) -> dict[str, Any]:
    """A function that was defined inside a copy has the copy's globals."""
    namespace = function.__globals__
    return namespace.real if isinstance(namespace, Globals) else namespace


def copy_function(function: FunctionType, observer: Observer, closure: tuple[CellType, ...]) -> FunctionType:
    namespace = real_globals(function)
    if "warn" in function.__code__.co_names:
        namespace.setdefault("__warningregistry__", {})  # or each copy would show its warnings anew
    copy = FunctionType(function.__code__, Globals(namespace, observer), function.__name__, None, closure)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    copy.__qualname__, copy.__module__, copy.__doc__ = function.__qualname__, function.__module__, function.__doc__
    return copy


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def package_of(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library(value: Any, own_package: str) -> bool:
    """Whether a function, a class or a module is installed, and not part of the jitted function's own package."""
    package = package_of(value)
    if package in ("numpy", "fusion"):
        return True
    if package == own_package:
        return False
    if isinstance(value, FunctionType):
        return value.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    module = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
    path = getattr(module, "__dict__", {}).get("__file__")
    return path.startswith(_INSTALLED) if isinstance(path, str) else package in sys.stdlib_module_names


def type_of(*args: Any) -> Any:
    """`type`, which answers for a stand-in as for what it stands for. So do the next two."""
    return args[0].__class__ if len(args) == 1 and isinstance(args[0], Array) else type(*args)


def is_instance(value: Any, kinds: Any) -> bool:
    if issubclass(type(value), Array):
        with contextlib.suppress(TypeError):  # a protocol with attributes can only be asked about instances
            return issubclass(value.__class__, kinds)
    return isinstance(value, kinds)


def has_attribute(value: Any, name: str) -> bool:
    if not issubclass(type(value), Array):
        return hasattr(peek(value), name)
    kinds = (*value.__class__.__mro__, *[np.ndarray] * (value.__class__ is Array and name[:1] != "_"))
    return any(name in vars(kind) for kind in kinds)


def is_ufunc_or_method(value: Any) -> bool:
    return isinstance(value.__self__ if type(value) is BuiltinMethodType else value, np.ufunc)


def is_numpy_callable(value: Any) -> bool:
    """Whether calls of this go through `call_numpy`."""
    return is_numpy_function(value) or (
        isinstance(value, Hashable) and package_of(value) == "numpy" and value in IMPLEMENTATIONS
    )


def call_numpy(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of NumPy's functions, as traced code calls it. Without a traced array, only those that make one are ours."""
    found: list[Any] = []
    map_leaves(found.append, (args, kwargs))
    if function in CREATORS or any(map(holds_array, found)):
        return call(function, *args, **kwargs)
    return fall_back(function, args, kwargs, "")


def traced_numpy(function: Any) -> Any:
    """What traced code gets in the place of one of NumPy's functions."""
    stand_in: Any = functools.partial(call_numpy, function)
    stand_in.__name__ = stand_in.__qualname__ = function.__name__
    return stand_in
