"""Attributes, items and special methods of stand-ins. Every read is guarded, and a write ends the region."""

import collections
import enum
import functools
import keyword
import math
import operator
import types
from typing import Any

import numpy as np

from fusion._array.array import Array, Flags
from fusion._array.qarray import QArray
from fusion._array.recorded_params import RecordedParams
from fusion._array.varying import ABOUT_THE_TYPE, Varying
from fusion._jit import purity
from fusion._jit.obstacles import foreseen
from fusion._jit.reader import MAPPINGS, SEQUENCES, is_bare_tuple
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.results import attributes_of
from fusion._jit.values import IN_PLACE, MISSING, Method, Ref, Sort, Super, actual, is_ref
from fusion._jit.wrappers import is_function
from fusion.core.trees import is_named_tuple

CONTAINERS = (*SEQUENCES, *MAPPINGS, set, frozenset)

_FIELD_OF_TUPLE = type(vars(collections.namedtuple("Example", "field"))["field"])
_STORAGE = (types.MemberDescriptorType, _FIELD_OF_TUPLE)
_PLAIN_SETTERS = (object.__setattr__, types.SimpleNamespace.__setattr__)
# Nobody rebinds their names, and a guard on each would slow every call.
_UNGUARDED = ("numpy", "scipy", "math", "fusion")
_OF_CLASSES = ("__name__", "__qualname__", "__module__")
_OF_ANY_ARRAY = ("shape", "ndim", "size", "itemsize", "nbytes", "T", "mT", "real", "imag")


def class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _inherited(owner: type, kind: type, name: str) -> Any:
    later = kind.__mro__[kind.__mro__.index(owner) + 1 :]
    return next((vars(base)[name] for base in later if name in vars(base)), MISSING)


def _dotted(label: str, name: str) -> str:
    """Any string may name an attribute."""
    is_spellable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{label}.{name}" if is_spellable else f"getattr({label}, {name!r})"


def _declared(tracer: ArrayRecorder, kind: type, name: str) -> Any:
    """The stand-in for what a class holds under that name, with no descriptor applied."""
    value, label = class_attribute(kind, name), tracer.script.name(kind)
    is_as_found = type(value) in (types.FunctionType, property)
    text = _dotted(label, name) if is_as_found else tracer.script.call(class_attribute, label, repr(name))
    return tracer.read(text, value)


def is_instance_of_user(value: Any) -> bool:
    """Whether its special methods, if it has any, are for us to look up."""
    kind: Any = type(value.target_ if type(value) is Ref else value)
    if type(value) is not Ref:
        return is_named_tuple(kind) and _has_special_methods(kind)
    is_container = kind in CONTAINERS or (is_bare_tuple(kind) and not _has_special_methods(kind))
    return value.sort_ in (Sort.OBJECT, Sort.MADE) and not is_container


@functools.lru_cache(maxsize=256)
def _has_special_methods(kind: type) -> bool:
    """Of the user's own."""
    members = [member for base in kind.__mro__ for name, member in vars(base).items() if name.startswith("__")]
    return any(type(each) is types.FunctionType and not purity.is_closed(each) for each in members)


def attribute(tracer: ArrayRecorder, owner: Any, name: str) -> Any:
    """Its stand-in, or `MISSING`."""
    kind = type(owner)
    if issubclass(kind, Array | QArray):
        return _of_array(tracer, owner, name)
    if kind is Varying or is_ref(owner, Sort.PLAIN, Sort.DATA):
        return _of_value(tracer, owner, name)
    if kind is RecordedParams and owner.shows(name):
        return getattr(owner, name)
    if kind is Super:
        return _of_super(tracer, owner, name)
    if is_ref(owner, Sort.FIXED):
        return _of_fixed(tracer, owner, name)
    if kind is Ref and type(owner.target_) not in CONTAINERS:
        return _of_instance(tracer, owner, name)
    if is_named_tuple(kind) and name not in (*owner._fields, *purity.READING_METHODS):
        return _of_class(tracer, owner, kind, name)
    is_known = kind in (Ref, *CONTAINERS, slice, Flags) or is_named_tuple(kind) or purity.is_constant(owner)
    if not is_known:
        tracer.give_up(f"the attribute {name!r} of a {kind.__name__} is read")
    found = getattr(owner.target_ if kind is Ref else owner, name, MISSING)
    if name == "__class__":
        return tracer.known(found)
    is_method = type(found) in (types.BuiltinMethodType, types.MethodWrapperType, types.MethodType)
    if is_method and name not in getattr(kind, "_fields", ()):
        return Method(tracer, owner, name)
    if kind is Ref and found is not MISSING:
        tracer.give_up(f"the attribute {name!r} of a {type(owner.target_).__name__} is read")
    return found


def _of_array(tracer: ArrayRecorder, array: Any, name: str) -> Any:
    kind = array.__class__
    if name == "__array_namespace__":
        return Method(tracer, array, name)
    if name[0] == "_" or (id(array) in tracer.odd and not (name in _OF_ANY_ARRAY or callable(getattr(kind, name, 0)))):
        if name == "dtype" and id(array) in tracer.labels:
            return tracer.given[array._storage].dtype
        if name == "dtype" and all(each.dtype.isnative for each in tracer.given.values()):
            return array.dtype
        tracer.give_up(f"the attribute {name!r} of an array is read")
    declared = getattr(kind, name, getattr(np.ndarray, name, MISSING) if kind is Array else MISSING)
    if declared is MISSING:
        return MISSING
    return Method(tracer, array, name) if callable(declared) else tracer.shown(getattr(array, name))


def _of_value(tracer: ArrayRecorder, owner: Any, name: str) -> Any:
    if name[0] == "_":
        tracer.give_up(f"the attribute {name!r} of a {type(actual(owner)).__name__} is read")
    found = getattr(actual(owner), name, MISSING)
    if name in ("shape", "size", "nbytes") and is_ref(owner, Sort.DATA):
        size = math.prod(shape := tracer.shape_of(owner))
        return tracer.shown({"shape": shape, "size": size, "nbytes": size * owner.target_.itemsize}[name])
    if found is MISSING or (name in (*ABOUT_THE_TYPE, "nbytes") and not is_ref(owner, Sort.PLAIN)):
        return found
    if callable(found):
        return Method(tracer, owner, name)
    if not is_ref(owner, Sort.DATA):
        return tracer.hoist(getattr, owner, name)
    if name in _OF_ANY_ARRAY and owner.label_ not in tracer.late and np.may_share_memory(found, owner.target_):
        return tracer.read(f"{owner.label_}.{name}", found)
    return tracer.operate(None, getattr, (owner, name), {})


def _of_super(tracer: ArrayRecorder, proxy: Super, name: str) -> Any:
    kind = type(actual(proxy.instance))
    if issubclass(kind, type):
        tracer.give_up("super() is used in a class method")
    text = tracer.script.call(_inherited, *tracer.script.names(proxy.owner, kind), repr(name))
    found = _inherited(proxy.owner, kind, name)
    if type(found) is property:
        return tracer.call(tracer.read(f"{text}.fget", found.fget), proxy.instance)
    if not is_function(found) and type(found) not in (types.WrapperDescriptorType, types.MethodDescriptorType):
        tracer.give_up(f"super().{name} cannot be guarded")
    return types.MethodType(tracer.read(text, found), proxy.instance)


def _of_fixed(tracer: ArrayRecorder, owner: Ref, name: str) -> Any:
    target = owner.target_
    if isinstance(target, type):
        declared = class_attribute(target, name)
        is_member = name in getattr(target, "_member_map_", ())
        is_computed = hasattr(type(declared), "__get__") and not isinstance(declared, staticmethod | classmethod)
        is_hooked = declared is MISSING and hasattr(type(target), "__getattr__") and name not in _OF_CLASSES
        is_of_metaclass = type(class_attribute(type(target), name)) is property
        if not is_member and (is_hooked or is_of_metaclass or (is_computed and not callable(declared))):
            tracer.give_up(f"{target.__name__}.{name} is computed by code that cannot be guarded")
    is_lazy = type(target) is types.ModuleType and name not in vars(target) and "__getattr__" in vars(target)
    if is_lazy and purity.package_of(target) not in _UNGUARDED:
        tracer.give_up(f"{target.__name__}.{name} is computed by code that cannot be guarded")
    found = getattr(target, name, MISSING)
    is_settled = purity.package_of(target) in _UNGUARDED or isinstance(target, np.ufunc)
    if is_settled and (found is MISSING or purity.is_constant(found) or purity.is_fixed(found)):
        return found if found is MISSING else tracer.known(found)
    return _stored(tracer, owner.label_, name, found)


def _stored(tracer: ArrayRecorder, label: str, name: str, found: Any) -> Any:
    if found is MISSING:
        tracer.require(f"not hasattr({label}, {name!r})")
        return MISSING
    return tracer.read(_dotted(label, name), found)


def _of_instance(tracer: ArrayRecorder, owner: Ref, name: str) -> Any:
    target, label = owner.target_, owner.label_
    kind = type(target)
    declared = class_attribute(kind, name)
    if type(kind.__getattribute__) is types.FunctionType:
        tracer.give_up(f"{kind.__name__}.{name} is computed by code that cannot be guarded")
    if isinstance(target, enum.Enum) and name in ("name", "value"):
        return tracer.read(f"{label}._{name}_", getattr(target, name))
    is_own = name in getattr(target, "__dict__", ()) and not hasattr(type(declared), "__set__")
    if owner.sort_ is Sort.MADE:
        stored = attributes_of(target)
        is_stored = name in stored and (is_own or type(declared) in _STORAGE)
        return stored[name] if is_stored else _of_class(tracer, owner, kind, name)
    if is_own and (hasattr(type(declared), "__get__") or hasattr(kind, "__getattr__")):
        return tracer.read(f"{label}.__dict__[{name!r}]", vars(target)[name])  # were it deleted, code would run
    if is_own or (type(declared) in _STORAGE and not hasattr(kind, "__getattr__")):
        return _stored(tracer, label, name, getattr(target, name, MISSING))
    if type(declared) is not property and hasattr(target, "__dict__"):
        tracer.require(f"{name!r} not in {label}.__dict__")
    return _of_class(tracer, owner, kind, name)


def _of_class(tracer: ArrayRecorder, owner: Any, kind: type, name: str) -> Any:
    """An attribute that the instance does not hold itself."""
    declared, label = class_attribute(kind, name), tracer.script.name(kind)
    if name == "__class__" and type(declared) is types.GetSetDescriptorType:
        return tracer.known(kind)
    if declared is MISSING:
        tracer.require(f"not hasattr({label}, {name!r})")
        hooked = hasattr(kind, "__getattr__")
        return tracer.call(_declared(tracer, kind, "__getattr__"), owner, name) if hooked else MISSING
    if type(declared) is property:
        return tracer.call(tracer.read(f"{_dotted(label, name)}.fget", declared.fget), owner)
    if is_function(declared):
        return types.MethodType(_declared(tracer, kind, name), owner)
    if type(declared) in (staticmethod, classmethod) or not hasattr(type(declared), "__get__"):
        return tracer.read(_dotted(label, name), getattr(kind, name))
    if callable(declared) and not hasattr(type(declared), "__set__"):
        return Method(tracer, owner, name)
    tracer.give_up(f"{kind.__name__}.{name} is computed by code that cannot be guarded")


def is_set_plainly(target: Any, name: str) -> bool:
    """Whether the object holds this attribute itself, and setting it runs no code."""
    kind: Any = type(target)
    declared = class_attribute(kind, name)
    is_own = name in getattr(target, "__dict__", ()) and not hasattr(type(declared), "__set__")
    return kind.__setattr__ in _PLAIN_SETTERS and (is_own or type(declared) is types.MemberDescriptorType)


def set_attribute(tracer: ArrayRecorder, owner: Any, name: str, value: Any, hooks: bool = True) -> None:
    """Only an object that the region made can be changed. `self.u += step` stores what it read, which is no change."""
    if type(owner) is Array and name in ("real", "imag") and not owner._is_scalar:
        return setattr(owner, name, tracer.lower(value))
    if is_ref(owner, Sort.MADE, Sort.OBJECT):
        kind: Any = type(owner.target_)
        declared = class_attribute(kind, name)
        is_hooked = hasattr(type(declared), "__set__") and type(declared) is not types.MemberDescriptorType
        if not is_hooked and (not hooks or kind.__setattr__ in _PLAIN_SETTERS):
            if owner.sort_ is Sort.MADE:
                return object.__setattr__(owner.target_, name, value)
            is_stored = name in getattr(owner.target_, "__dict__", ()) or type(declared) is types.MemberDescriptorType
            if is_stored and issubclass(type(value), Array) and attribute(tracer, owner, name) is value:
                return None
    tracer.give_up(f"the attribute {name!r} is set")


def _is_indexed_plainly(kind: Any) -> bool:
    getter = class_attribute(kind, "__getitem__")
    is_plain = any(getter is base.__getitem__ for base in (*SEQUENCES, *MAPPINGS))
    return is_plain and (kind is collections.defaultdict or not hasattr(kind, "__missing__"))


def item(tracer: ArrayRecorder, container: Ref, index: Any, default: Any = MISSING) -> Any:
    """One item of the caller's container, at an index that need not be pinned."""
    target, label = container.target_, container.label_
    index = tracer.opened(index) if is_ref(index, Sort.OBJECT) and type(index.target_) is tuple else index
    if not tracer.is_static(index) and not is_ref(index, Sort.FIXED, Sort.OBJECT):
        index = operator.index(index)
    if is_ref(index, Sort.OBJECT) and type(type(index.target_).__hash__) is types.FunctionType:
        tracer.give_up(f"a {type(index.target_).__name__} is a key")
    may_lack = default is not MISSING or type(target) is collections.defaultdict
    if may_lack and not tracer.hoist(operator.contains, container, index):
        if default is MISSING:
            tracer.give_up("a dict is changed")
        return default
    if tracer.handlers and type(target) is dict and not tracer.hoist(operator.contains, container, index):
        raise foreseen(KeyError(actual(index)))
    if type(actual(index)) is slice:
        return tracer.hoist(operator.getitem, container, index)
    return tracer.read(f"{label}[{tracer.text(index)}]", target[actual(index)])


def on_container(tracer: ArrayRecorder, function: Any, container: Ref, *args: Any) -> Any:
    """One of Python's operators with the caller's list, tuple, dict or set on its left."""
    kind = type(container.target_)
    if function is operator.getitem:
        return item(tracer, container, *args)
    is_lookup = function is operator.contains and kind not in SEQUENCES and tracer.is_static(args[0])
    if function in (len, bool) or is_lookup:
        return tracer.hoist(function, container, *args)
    if function is operator.setitem and kind in (list, dict) and issubclass(type(args[1]), Array):
        exists = kind is list or tracer.call(operator.contains, container, args[0])
        if exists and item(tracer, container, args[0]) is args[1]:
            return None
    changes = function in (operator.setitem, operator.delitem) or function in IN_PLACE
    if changes and not issubclass(kind, tuple):
        tracer.give_up(f"a {kind.__name__} is changed")
    if (copy := tracer.opened(container)) is container:
        tracer.give_up(f"a {kind.__name__} of objects is read")
    return tracer.call(function, copy, *args)


def special(tracer: ArrayRecorder, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a special method of one of the user's objects. Python looks it up on the class. `MISSING` if it has none."""
    kind: Any = type(owner.target_ if type(owner) is Ref else owner)
    declared = class_attribute(kind, name)
    if declared is MISSING:
        return MISSING
    if is_function(declared):
        return tracer.call(_declared(tracer, kind, name), owner, *args, **kwargs)
    if name == "__getitem__" and type(owner) is Ref and _is_indexed_plainly(kind):
        return item(tracer, owner, *args)
    if issubclass(kind, tuple) and declared is class_attribute(tuple, name) and type(tracer.opened(owner)) is kind:
        return declared(tracer.opened(owner), *map(tracer.opened, args))
    if name in ("__eq__", "__ne__") and kind.__eq__ is object.__eq__ and declared is vars(object)[name]:
        return NotImplemented
    tracer.give_up(f"{kind.__name__}.{name} is not known to be free of side effects")
