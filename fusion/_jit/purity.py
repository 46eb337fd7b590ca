"""The allow-list: what a function may use and still be replayed without running its Python again."""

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
import typing
from types import GenericAlias, ModuleType, UnionType
from typing import Any

import numpy as np

from fusion._jit.signature import IMMUTABLE


def _members(module: ModuleType, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


# These look only at their arguments. Whatever they are handed has been vetted in its turn.
_PYTHON = [
    *_members(builtins, "abs all any bool callable chr complex dict divmod enumerate filter float format frozenset"),
    *_members(builtins, "getattr hasattr int isinstance issubclass iter len list map max min next object ord pow"),
    *_members(builtins, "range repr reversed round set slice sorted str sum tuple zip NotImplemented"),
    *(kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, BaseException)),
    *(
        value
        for module in (math, cmath, itertools)
        for name, value in vars(module).items()
        if callable(value) and name[0] != "_"
    ),
    *(getattr(operator, name) for name in operator.__all__),
    collections.OrderedDict,
    functools.partial,
    functools.reduce,
    contextlib.nullcontext,
    copy.copy,
    copy.deepcopy,
    typing.cast,
    *_members(np, "dtype errstate finfo iinfo isdtype isscalar issubdtype iterable ndindex promote_types s_ index_exp"),
    *_members(np, "broadcast_shapes mgrid ogrid r_ c_"),
]
# NumPy's functions that make arrays from numbers. Those that take arrays are known by their hook.
_NUMPY = [
    *_members(np, "eye identity indices tri fromfunction tril_indices triu_indices diag_indices"),
    *_members(np, "hamming hanning blackman bartlett kaiser"),
    *_members(np.fft, "fftfreq rfftfreq"),
]
_WITH_EFFECTS = _members(np, "save savetxt savez savez_compressed array2string array_repr array_str")

PURE_PYTHON = frozenset(map(id, _PYTHON))
# Called on numbers, these give one. NumPy's ufuncs and scalar types do too.
ON_NUMBERS = frozenset(map(id, [abs, float, int, np.clip, *filter(callable, vars(math).values())]))
_PURE_NUMPY = frozenset(map(id, _NUMPY))
_IMPURE_NUMPY = frozenset(map(id, _WITH_EFFECTS))
_HOOKED = type(np.sum)
_CONSTANT_TYPES = (float, complex, range, object, np.finfo, np.iinfo, GenericAlias, UnionType)


def is_numpy_function(value: Any) -> bool:
    """Whether this is a function of arrays with no effect but on them."""
    if isinstance(value, np.ufunc):
        return "O" * value.nin + "->" + "O" * value.nout != "".join(value.types)  # `frompyfunc` wraps any Python
    return id(value) in _PURE_NUMPY or (type(value) is _HOOKED and id(value) not in _IMPURE_NUMPY)


def is_constant(value: Any) -> bool:
    """Whether this is a value that cannot change, and leads to nothing that can."""
    kind = type(value)
    if kind in IMMUTABLE or kind in _CONSTANT_TYPES or issubclass(kind, np.number | np.bool_ | np.dtype):
        return True
    if kind is tuple:
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return _is_plain_member(value)
    if issubclass(kind, type):
        is_scalar_type = issubclass(value, np.generic) and value.__module__ == "numpy"
        return is_scalar_type or value is np.ndarray or value.__module__ in ("numbers", "collections.abc", "typing")
    return kind.__module__ == "typing"  # the annotations of inner functions are evaluated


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
