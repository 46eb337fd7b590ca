"""The allow-list: what a region may use and still be replayed without running its Python again."""

import builtins
import cmath
import collections
import contextlib
import copy
import enum
import functools
import itertools
import math
import operator
import sys
import sysconfig
import typing
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    ModuleType,
    NoneType,
    NotImplementedType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from fusion._array.registry import IMPLEMENTATIONS
from fusion._jit.wrappers import is_operator
from fusion.core.trees import is_number_type
from fusion.quant.parameters import QParams


def _members(module: ModuleType, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


def _functions(module: ModuleType) -> list[Any]:
    return [value for name, value in vars(module).items() if callable(value) and name[0] != "_"]


def _identities(*values: Any) -> frozenset[int]:
    return frozenset(map(id, values))


# These arrange, compare or add the items that they are given, through those items' own special methods.
ARRANGING = _identities(
    *_members(builtins, "all any dict enumerate filter frozenset iter len list map max min next reversed set slice"),
    *_members(builtins, "sorted sum tuple zip"),
    *_functions(itertools),
    *_members(operator, "attrgetter itemgetter methodcaller"),
    *_members(functools, "partial reduce"),
    *(collections.OrderedDict, contextlib.nullcontext, typing.cast),
)
# These give a plain value for plain values, so a replay can call them again.
COMPUTING = _identities(
    *_members(builtins, "abs bool chr complex divmod float format int len max min ord pow range repr round str sum"),
    *_functions(math),
    *_functions(cmath),
    *(getattr(operator, name) for name in operator.__all__ if name[-6:] not in ("getter", "caller") and name != "call"),
    np.clip,
)
# These look only at their arguments.
INSPECTING = _identities(
    *(hash, copy.copy, copy.deepcopy),
    *_members(np, "dtype errstate finfo iinfo isdtype isscalar issubdtype iterable ndindex promote_types"),
    np.broadcast_shapes,
)
SHOWING = _identities(str, repr, format)  # which for an array depends on NumPy's print options
INDEXERS = _identities(*_members(np, "mgrid ogrid r_ c_"))
# NumPy's functions that make arrays from numbers. Those that take arrays are known by their hook.
_MAKING = _identities(
    *_members(np, "eye identity indices tri tril_indices triu_indices diag_indices"),
    *_members(np, "hamming hanning blackman bartlett kaiser"),
    *_members(np.fft, "fftfreq rfftfreq"),
)
CONVERTING = _identities(*_members(np, "asarray asanyarray atleast_1d"))
# These take a `device`, and NumPy has only one.
PLACING = _identities(
    *_members(np, "asarray asanyarray astype arange eye linspace empty zeros ones full"),
    *_members(np, "empty_like zeros_like ones_like full_like"),
)
# These have effects, or depend on more than the values of their arguments.
_IMPURE = _identities(
    *_members(np, "save savetxt savez savez_compressed array2string array_repr array_str"),
    *_members(np, "shares_memory may_share_memory"),
)
METHODS_WITH_EFFECTS = frozenset({"tofile", "dump", "setflags", "setfield", "resize", "at"})
READING_METHODS = frozenset({"copy", "count", "get", "index", "items", "keys", "values", "_asdict", "_replace"})
_HOOKED = type(np.sum)
_PURE_IN_SCIPY = ("scipy.fft.", "scipy.linalg.", "scipy.ndimage.", "scipy.signal.", "scipy.special.")
_SETTINGS_IN_SCIPY = ("set_", "get_", "register", "_", "seterr")

SINGLETONS = (bool, np.bool_, NoneType, EllipsisType, NotImplementedType)
_SCALAR_HOMES = ("numpy", "ml_dtypes")
_CONSTANT_TYPES = (*SINGLETONS, int, float, complex, str, bytes, range, np.finfo, np.iinfo, GenericAlias, UnionType)
_PLAIN_TYPES = (str, bytes, range, np.str_, np.datetime64, np.timedelta64)
_BUILTIN_TYPES = _identities(bool, int, float, complex)
NEVER_ENTERED = {"numpy", "fusion", *sys.stdlib_module_names} - {"__main__"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def package_of(value: Any) -> str:
    module = value.__name__ if type(value) is ModuleType else getattr(value, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_installed(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))


def home_of(function: FunctionType) -> str:
    """The module whose code this is, which `functools.wraps` does not change."""
    return str(dict.get(function.__globals__, "__name__"))


def is_closed(function: FunctionType) -> bool:
    """Whether a Python function is one that we know by name or not at all, and never look into."""
    package = home_of(function).partition(".")[0]
    is_theirs = package in ("numpy", "fusion") or (package in NEVER_ENTERED and is_installed(function))
    wrapped = getattr(function, "__wrapped__", None)
    wraps_user = type(wrapped) is FunctionType and not is_installed(wrapped) and package_of(wrapped) != "fusion"
    return (is_theirs and not wraps_user) or is_array_function(function)


def is_array_function(value: Any) -> bool:
    """Whether this is one of NumPy's or SciPy's functions, with no effect but on the arrays that it is given."""
    if type(value) is BuiltinFunctionType and isinstance(value.__self__, np.ufunc):
        value = value.__self__
    if isinstance(value, np.ufunc):
        return "O" * value.nin + "->" + "O" * value.nout != "".join(value.types)  # `frompyfunc` wraps any Python
    if type(value) is _HOOKED:
        return id(value) not in _IMPURE
    if type(value) is type and value.__module__ == "ml_dtypes":
        return is_number_type(value)
    if type(value) in (BuiltinFunctionType, FunctionType, type) and value in IMPLEMENTATIONS:
        return package_of(value) == "numpy"
    module = f"{getattr(value, '__module__', None)}."
    is_scipy = type(value) is FunctionType and module.startswith(_PURE_IN_SCIPY) and home_of(value).startswith("scipy.")
    return id(value) in _MAKING or (is_scipy and not value.__name__.startswith(_SETTINGS_IN_SCIPY))


def meant(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Without a buffer, the class of arrays does what `np.empty` does."""
    is_empty = function is np.ndarray and len(args) <= 2 and kwargs.keys() <= {"shape", "dtype", "order"}
    return np.empty if is_empty else function


def is_fixed(value: Any) -> bool:
    """Whether this is code or a namespace, which a replay may keep alive."""
    kind = type(value)
    if kind is FunctionType:
        return is_closed(value)
    if kind is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType | np.ufunc)
    if issubclass(kind, type | np.ufunc) or kind in (ModuleType, _HOOKED, MethodDescriptorType, WrapperDescriptorType):
        return True
    return id(value) in INDEXERS or is_operator(value)


def is_plain(value: Any) -> bool:
    """Whether this is an immutable value that leads to nothing else, and that `repr` tells apart from any other."""
    kind = type(value)
    if kind is slice:
        return all(each is None or isinstance(each, int | np.integer) for each in (value.start, value.stop, value.step))
    if kind is frozenset:
        return all(map(is_constant, value))
    return kind in _PLAIN_TYPES


def is_constant(value: Any) -> bool:
    """Whether this is a value that cannot change, and leads to nothing that can."""
    kind = type(value)
    if kind in _CONSTANT_TYPES or kind is QParams or issubclass(kind, np.number | np.datetime64 | np.str_ | np.dtype):
        return True
    if is_number_type(kind):
        return True
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return _is_plain_member(value)
    if kind is type:
        return id(value) in _BUILTIN_TYPES or (issubclass(value, np.generic) and value.__module__ in _SCALAR_HOMES)
    return value is np.s_ or value is np.index_exp or kind.__module__ == "typing"


def _is_plain_member(member: enum.Enum) -> bool:
    """Whether a member of an enumeration has a constant value, and no code or attributes of the user's."""
    own_classes = [base for base in type(member).__mro__ if base.__module__ not in ("enum", "builtins")]
    for base in own_classes:
        for name, value in vars(base).items():
            is_member = name in type(member).__members__
            is_machinery = name[0] == "_" and getattr(value, "__module__", None) != base.__module__
            if not is_member and not is_machinery:
                return False
    return is_constant(member._value_) and all(name[0] == "_" for name in vars(member))
