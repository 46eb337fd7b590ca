"""Stand-ins for the user's objects and classes in a sandbox: every read is guarded, and a write ends the attempt."""

import collections
import dataclasses
import enum
import inspect
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from fusion._array.registry import name_of
from fusion._jit.namespaces import MISSING
from fusion._jit.signature import container_of

if TYPE_CHECKING:
    from fusion._jit.sandbox import Sandbox

_FIELD_OF_TUPLE = type(vars(collections.namedtuple("Example", "field"))["field"])
_HARMLESS_DESCRIPTORS = (types.FunctionType, types.MemberDescriptorType, staticmethod, classmethod, _FIELD_OF_TUPLE)


@dataclasses.dataclass(slots=True)
class Inside:
    """`target` is the user's object, or with `private` a copy whose attributes are stand-ins already."""

    target: Any
    sandbox: "Sandbox"
    private: bool = False
    writeable: bool = False  # it was made during the call
    opaque: bool = False  # it may be passed around and asked for its type, but any use ends the attempt

    def refuse(self) -> NoReturn:
        self.sandbox.give_up(f"{name_of(self.target)} is not known to be free of side effects")


def inside(proxy: Any) -> Inside:
    return object.__getattribute__(proxy, "inside")  # type: ignore[no-any-return]


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _is_method(declared: Any) -> bool:
    """Whether a class attribute is a Python function, jitted or not."""
    if hasattr(type(declared), "_traceable") and hasattr(type(declared), "__get__"):
        declared = declared._traceable
    return type(declared) is types.FunctionType


def _is_stored(target: Any, name: str) -> bool:
    """Whether reading an attribute runs none of the user's code."""
    kind = type(target)
    if isinstance(kind.__getattribute__, types.FunctionType):
        return False
    is_class = isinstance(target, type)
    if is_class and name in ("__name__", "__qualname__"):
        return True
    if isinstance(target, enum.Enum) and name in ("name", "value"):
        return True
    if is_class and name in getattr(target, "_member_map_", ()):
        return True
    declared = _class_attribute(target if is_class else kind, name)
    is_own = not is_class and name in getattr(target, "__dict__", ())
    if declared is MISSING:
        return is_own or not hasattr(kind, "__getattr__")
    if is_own and not hasattr(type(declared), "__set__"):
        return True
    return not hasattr(type(declared), "__get__") or isinstance(declared, _HARMLESS_DESCRIPTORS) or _is_method(declared)


class Object:
    __slots__ = ("inside",)

    def __init__(self, state: Inside) -> None:
        object.__setattr__(self, "inside", state)

    def __getattribute__(self, name: str) -> Any:
        state = inside(self)
        target, sandbox, kind = state.target, state.sandbox, type(state.target)
        if name == "__class__":
            return kind
        if state.opaque:
            state.refuse()
        if name.startswith("__array"):
            sandbox.give_up(f"a {kind.__name__} is used as an array or an index")
        declared = _class_attribute(kind, name)
        own = getattr(target, "__dict__", {})
        if isinstance(declared, property):
            return sandbox.read(_class_attribute, kind, name).__get__(self, kind)
        if not _is_stored(target, name):
            sandbox.give_up(f"{kind.__name__}.{name} is computed by code that cannot be guarded")
        if name not in own and _is_method(declared):
            if not state.private:
                sandbox.guard(own.get, name, MISSING)  # that the method is not hidden later
            return sandbox.read(_class_attribute, kind, name).__get__(self, kind)
        if state.private and (name in own or hasattr(type(declared), "__set__")):
            return getattr(target, name)
        value = sandbox.read(getattr, kind if state.private else target, name, MISSING)
        if value is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        state = inside(self)
        kind: Any = type(state.target)
        declared = _class_attribute(kind, name)
        is_slot = type(declared) is types.MemberDescriptorType
        hooked = kind.__setattr__ not in _PLAIN_SETTERS or (hasattr(type(declared), "__set__") and not is_slot)
        if state.writeable and not hooked:
            setattr(state.target, name, value)
            return
        # `state.weights -= step` writes back the array that it read, which changes nothing.
        exists = is_slot or name in getattr(state.target, "__dict__", ())
        if hooked or not exists or value is not getattr(self, name, MISSING):
            state.sandbox.give_up(f"the attribute {name!r} is set")

    def __delattr__(self, name: str) -> None:
        inside(self).sandbox.give_up(f"the attribute {name!r} is deleted")

    def __instancecheck__(self, value: Any) -> bool:
        return inside(self).sandbox.is_instance(value, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = inside(self)
        if isinstance(state.target, type) and not state.opaque:
            return _construct(state.target, state.sandbox, args, kwargs)
        return _special(self, "__call__", *args, **kwargs)


def _special(proxy: Object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a special method, which Python looks up on the class."""
    state = inside(proxy)
    if state.opaque:
        state.refuse()
    kind: Any = type(state.target)
    declared = _class_attribute(kind, name)
    if name in _OF_TUPLES and declared is getattr(tuple, name):
        return declared(state.target, *args)
    if _is_method(declared):
        return state.sandbox.read(_class_attribute, kind, name)(proxy, *args, **kwargs)
    if name in ("__eq__", "__ne__") and kind.__eq__ is object.__eq__ and declared is getattr(object, name):
        return declared(proxy, *args)
    if name == "__bool__" and declared is MISSING:
        return not hasattr(kind, "__len__") or _special(proxy, "__len__") > 0
    if name in _IN_PLACE and declared is MISSING:
        return NotImplemented  # Python goes on to the plain operator
    if name == "__reversed__" and declared is MISSING and issubclass(kind, tuple):
        return reversed(state.target)
    # A hash is refused too: a stand-in that became a key could be returned in its dict.
    return state.sandbox.give_up(f"{kind.__name__}.{name} cannot be guarded")


_PLAIN_SETTERS = (object.__setattr__, types.SimpleNamespace.__setattr__)
_OF_TUPLES = ("__len__", "__iter__", "__getitem__")
_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_IN_PLACE = {f"__i{name}__" for name in _OPERATORS.split()}
_OTHERS = (
    "eq ne lt le gt ge hash bool len iter reversed next getitem setitem delitem contains repr str format "
    "int float complex index round trunc floor ceil neg pos abs invert enter exit copy"
)
_SPECIAL = (
    *(f"__{name}__" for name in _OTHERS.split()),
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *_IN_PLACE,
)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *args: _special(self, name, *args)


for _name in _SPECIAL:
    setattr(Object, _name, _forward(_name))


class Super:
    """`super()` in a method whose `self` is a stand-in."""

    def __init__(self, *explicit: Any) -> None:
        if explicit:
            self.bound = inside(explicit[0]).target, explicit[1]
        else:
            frame = sys._getframe(1)
            self.bound = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]

    def __getattribute__(self, name: str) -> Any:
        owner, proxy = object.__getattribute__(self, "bound")
        state = inside(proxy)
        method = state.sandbox.read(_inherited, owner, type(state.target), name)
        if type(method) is not types.FunctionType:
            state.sandbox.give_up(f"super().{name} cannot be guarded")
        return types.MethodType(method, proxy)


def _inherited(owner: type, kind: type, name: str) -> Any:
    later = kind.__mro__[kind.__mro__.index(owner) + 1 :]
    return next((vars(base)[name] for base in later if name in vars(base)), MISSING)


def _construct(kind: Any, sandbox: "Sandbox", args: Any, kwargs: dict[str, Any]) -> Any:
    """Records may be made, as long as none of the user's code runs to make them."""
    if container_of(kind) is None or not _is_plain_record(kind):
        sandbox.give_up(f"{kind.__name__}() may have side effects")
    if hasattr(kind, "_field_defaults"):
        defaults = kind._field_defaults
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    given = inspect.signature(kind).bind(*args, **kwargs).arguments
    omitted = {name: sandbox.read(defaults.get, name) for name in defaults if name not in given}
    return sandbox.stand_in_for_record(kind(*args, **kwargs, **omitted), writeable=True)


def _is_plain_record(kind: Any) -> bool:
    is_named_tuple = hasattr(kind, "_fields")
    code = getattr(kind.__new__ if is_named_tuple else kind.__init__, "__code__", None)
    # The file name alone would not do: code from `exec` or `python -c` has the same one.
    is_generated = code is not None and code.co_filename == "<string>" and _was_generated(code, is_named_tuple)
    has_metaclass = type(kind) is not type
    if has_metaclass or not is_generated:
        return False
    if is_named_tuple:
        return kind.__init__ is tuple.__init__
    fields = dataclasses.fields(kind)
    has_setter = kind.__setattr__ is not object.__setattr__ and not kind.__dataclass_params__.frozen
    if has_setter or hasattr(kind, "__post_init__") or hasattr(kind, "__del__"):
        return False
    for field in fields:
        declared = _class_attribute(kind, field.name)
        if hasattr(type(declared), "__set__") and type(declared) is not types.MemberDescriptorType:
            return False
    return all(field.init and field.default_factory is dataclasses.MISSING for field in fields)


def _was_generated(code: types.CodeType, is_named_tuple: bool) -> bool:
    return code.co_name == "<lambda>" if is_named_tuple else code.co_qualname.startswith("__create_fn__")


def replace(record: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`."""
    state = inside(record)
    current = {field.name: getattr(record, field.name) for field in dataclasses.fields(state.target)}
    return _construct(type(state.target), state.sandbox, (), current | changes)
