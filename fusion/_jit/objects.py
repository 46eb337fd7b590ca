"""Stand-ins for the user's objects and classes in a sandbox: every read is guarded, and a write ends the attempt."""

import dataclasses
import enum
import inspect
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusion._jit.namespaces import MISSING
from fusion._jit.signature import container_of

if TYPE_CHECKING:
    from fusion._jit.sandbox import Sandbox

_HARMLESS_DESCRIPTORS = (types.FunctionType, types.MemberDescriptorType, staticmethod, classmethod)


@dataclasses.dataclass(slots=True)
class Inside:
    """`target` is the user's object, or with `private` a copy whose attributes are stand-ins already."""

    target: Any
    sandbox: "Sandbox"
    private: bool = False
    writeable: bool = False  # it was made during the call


def inside(proxy: Any) -> Inside:
    return object.__getattribute__(proxy, "inside")  # type: ignore[no-any-return]


def _kind(state: Inside) -> Any:
    return type(state.target)


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


class Object:
    __slots__ = ("inside",)

    def __init__(self, state: Inside) -> None:
        object.__setattr__(self, "inside", state)

    def __getattribute__(self, name: str) -> Any:
        state = inside(self)
        target, sandbox, kind = state.target, state.sandbox, type(state.target)
        if name == "__class__":
            return kind
        if isinstance(target, enum.Enum) and name in ("name", "value"):
            return sandbox.read(getattr, target, name)
        declared = _class_attribute(kind, name)
        own = getattr(target, "__dict__", {})
        if isinstance(declared, property) or (name not in own and isinstance(declared, types.FunctionType)):
            if not state.private and not isinstance(declared, property):
                sandbox.read(own.get, name, MISSING)  # guards that the method is not hidden later
            found = sandbox.read(_class_attribute, kind, name)
            return found.__get__(self, kind)
        if isinstance(target, type):
            declared = _class_attribute(target, name)
        plain = name in own and not isinstance(target, type)
        plain = plain or not hasattr(type(declared), "__get__") or isinstance(declared, _HARMLESS_DESCRIPTORS)
        plain = (
            plain
            or (isinstance(target, tuple) and name in target._fields)
            or name == "__name__"
            or isinstance(declared, enum.Enum)
        )  # type: ignore[attr-defined]
        hooked = isinstance(kind.__getattribute__, types.FunctionType) or (
            declared is MISSING and name not in own and hasattr(kind, "__getattr__")
        )
        if not plain or hooked:
            sandbox.give_up(f"{kind.__name__}.{name} is computed by code that cannot be guarded")
        if state.private and (name in own or hasattr(type(declared), "__set__")):
            return getattr(target, name)
        value = sandbox.read(getattr, kind if state.private else target, name, MISSING)
        if value is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        state = inside(self)
        kind = _kind(state)
        simple = kind.__setattr__ is object.__setattr__ and not isinstance(_class_attribute(kind, name), property)
        # `state.weights -= step` writes back the array that it read, which changes nothing.
        if simple and state.writeable:
            setattr(state.target, name, value)
        elif not simple or value is not getattr(self, name, MISSING):
            state.sandbox.give_up(f"the attribute {name!r} is set")

    def __delattr__(self, name: str) -> None:
        inside(self).sandbox.give_up(f"the attribute {name!r} is deleted")

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, inside(self).target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = inside(self)
        if isinstance(state.target, type):
            return _construct(state.target, state.sandbox, args, kwargs)
        return _special(self, "__call__", *args, **kwargs)


def _special(proxy: Object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    state = inside(proxy)
    kind = _kind(state)
    declared = _class_attribute(kind, name)
    if name in _OF_TUPLES and declared is getattr(tuple, name):
        return declared(state.target, *args)
    if isinstance(declared, types.FunctionType):
        return state.sandbox.read(_class_attribute, kind, name)(proxy, *args, **kwargs)
    if name in ("__eq__", "__ne__") and kind.__eq__ is object.__eq__ and declared is getattr(object, name):
        return getattr(object, name)(proxy, *args)
    if name == "__bool__" and declared is MISSING:
        return not hasattr(kind, "__len__") or _special(proxy, "__len__") > 0
    if name == "__hash__" and declared is object.__hash__:
        return id(proxy)
    return state.sandbox.give_up(f"{kind.__name__}.{name} cannot be guarded")


_OF_TUPLES = ("__len__", "__iter__", "__getitem__")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_SPECIAL = (
    "eq ne lt le gt ge hash bool len iter next getitem setitem contains "
    "repr str format int float index neg abs enter exit copy"
)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *args: _special(self, name, *args)


for _name in (*_SPECIAL.split(), *(prefix + name for name in _OPERATORS for prefix in ("", "r"))):
    setattr(Object, f"__{_name}__", _forward(f"__{_name}__"))


class Super:
    """`super()` in a method whose `self` is a stand-in."""

    def __init__(self, *explicit: Any) -> None:
        if explicit:
            inside(explicit[-1]).sandbox.give_up("super() is given arguments")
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


def _construct(kind: Any, sandbox: "Sandbox", args: Any, kwargs: dict[str, Any]) -> Object:
    """Records may be made, as long as none of the user's code runs to make them."""
    if container_of(kind) is None or not _is_plain_record(kind):
        sandbox.give_up(f"{kind.__name__}() may have side effects")
    if hasattr(kind, "_field_defaults"):
        given = inspect.signature(kind).bind(*args, **kwargs).arguments
        omitted = {name: value for name, value in kind._field_defaults.items() if name not in given}
    else:
        given = inspect.signature(kind).bind(*args, **kwargs).arguments
        omitted = {f.name: f.default for f in dataclasses.fields(kind) if f.name not in given}
    kwargs = kwargs | {name: sandbox.read(omitted.get, name) for name in omitted}
    return Object(Inside(kind(*args, **kwargs), sandbox, private=True, writeable=True))


def _has_metaclass(kind: type) -> bool:
    return type(kind) is not type


def _is_plain_record(kind: Any) -> bool:
    named_tuple = hasattr(kind, "_fields")
    generated = kind.__new__ if named_tuple else kind.__init__
    if _has_metaclass(kind) or not getattr(generated, "__code__", None) or generated.__code__.co_filename[0] != "<":
        return False
    if named_tuple:
        return kind.__init__ is tuple.__init__
    fields = dataclasses.fields(kind)
    own_setter = "__setattr__" in vars(kind) and not kind.__dataclass_params__.frozen
    hooks = (
        hasattr(kind, "__post_init__")
        or own_setter
        or any(isinstance(vars(kind).get(f.name), property) for f in fields)
    )
    return not hooks and all(f.init and f.default_factory is dataclasses.MISSING for f in fields)


def replace(record: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`."""
    state = inside(record)
    current = {field.name: getattr(record, field.name) for field in dataclasses.fields(state.target)}
    return _construct(type(state.target), state.sandbox, (), current | changes)
