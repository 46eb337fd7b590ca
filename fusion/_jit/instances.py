"""Instances of the user's classes while a region is recorded: how they are made, and Python's operators on them."""

import dataclasses
import inspect
import operator
import types
from typing import Any

from fusion._jit import libraries, objects, purity
from fusion._jit.inspection import Inspector
from fusion._jit.values import ARITHMETIC, COMPARISONS, IN_PLACE, MISSING, PROTOCOLS, Ref, Sort, actual
from fusion.core.trees import is_named_tuple

_CONVERSIONS = (hash, int, float, complex, operator.index, str, repr, format)
_YIELDING = (int, float, bool, str, types.NoneType)  # their operators leave an object of the user's to itself


def construct(tracer: Inspector, kind: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if type(kind).__call__ is not type.__call__ or hasattr(kind, "__del__"):
        tracer.refuse(kind)
    if _is_generated_tuple(kind):
        return kind(*args, **kwargs)
    is_closed = purity.package_of(kind) in purity.NEVER_ENTERED  # which a library's class may claim to be
    if kind.__new__ is not object.__new__ or (is_closed and not any(map(libraries.is_library, vars(kind).values()))):
        tracer.refuse(kind)
    made = Ref(tracer, Sort.MADE, "", object.__new__(kind))
    if _has_generated_init(kind):
        _set_fields(tracer, made, inspect.signature(kind).bind(*args, **kwargs).arguments)
    elif args or kwargs or kind.__init__ is not object.__init__:
        outcome = objects.special(tracer, made, "__init__", *args, **kwargs)
        if outcome is not None:
            raise TypeError("__init__() should return None")
    return made


def _is_generated_tuple(kind: Any) -> bool:
    """Whether this is a named tuple whose making runs no code of the user's."""
    if not is_named_tuple(kind) or kind.__init__ is not tuple.__init__:
        return False
    is_generated = getattr(kind.__new__, "__globals__", {}).get("_tuple_new") is tuple.__new__
    return is_generated and purity.is_constant(kind.__new__.__defaults__)


def _has_generated_init(kind: Any) -> bool:
    """Whether its `__init__` is the one that `dataclasses` made for its fields."""
    owner = next(base for base in kind.__mro__ if "__init__" in vars(base))
    code = getattr(kind.__init__, "__code__", None)
    is_generated = code is not None and code.co_qualname.startswith("__create_fn__.")
    return is_generated and dataclasses.is_dataclass(owner) and dataclasses.fields(owner) == dataclasses.fields(kind)


def _set_fields(tracer: Inspector, made: Ref, given: dict[str, Any]) -> None:
    """What the `__init__` that `dataclasses` generates does."""
    kind = type(made.target_)
    fields = dataclasses.fields(kind)
    if len(fields) < len(kind.__dataclass_fields__) and hasattr(kind, "__post_init__"):
        tracer.refuse(kind)  # it may have an `InitVar`
    for each in fields:
        if each.name in given:
            value = given[each.name]
        elif each.default_factory is not dataclasses.MISSING:
            value = tracer.call(tracer.known(each.default_factory))
        elif each.default is not dataclasses.MISSING:
            value = tracer.read(tracer.script.name(each.default), each.default)
        else:
            continue
        objects.set_attribute(tracer, made, each.name, value, hooks=not kind.__dataclass_params__.frozen)
    objects.special(tracer, made, "__post_init__")


def replace(tracer: Inspector, record: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`."""
    kind = tracer.type_of(record)
    if not all(each.init for each in dataclasses.fields(kind)):
        tracer.refuse(dataclasses.replace)
    current = {each.name: tracer.get_attribute(record, each.name) for each in dataclasses.fields(kind)}
    return construct(tracer, kind, (), current | changes)


def protocol(tracer: Inspector, function: Any, owner: Any, *rest: Any) -> Any:
    """A builtin that calls one special method of its first argument."""
    outcome = objects.special(tracer, owner, PROTOCOLS[function], *rest)
    if outcome is MISSING and function is bool:
        length = objects.special(tracer, owner, "__len__")
        return length is MISSING or tracer.call(bool, length)
    if outcome is MISSING or function in _CONVERSIONS:
        tracer.give_up(f"{function.__name__}() is applied to a {type(actual(owner)).__name__}")
    return outcome


def binary(tracer: Inspector, function: Any, left: Any, right: Any) -> Any:
    """An operator with an instance on either side. The methods are tried in Python's order."""
    plain = IN_PLACE.get(function, function)
    name, reflection = (ARITHMETIC | COMPARISONS)[plain]
    first, second = tracer.type_of(left), tracer.type_of(right)
    unknown = f"{name} of a {first.__name__} and a {second.__name__} is not known to be free of side effects"
    if first is not second and issubclass(second, first):
        tracer.give_up(unknown)
    tries = [(left, name, right)]
    if function in IN_PLACE:
        tries.insert(0, (left, f"__{function.__name__}__", right))
    if first is not second or plain in COMPARISONS:
        tries.append((right, reflection, left))
    for owner, method, other in tries:
        if objects.is_instance_of_user(owner):
            outcome = objects.special(tracer, owner, method, other)
            if outcome is not MISSING and outcome is not NotImplemented:
                return outcome
        elif tracer.type_of(owner) not in _YIELDING:
            tracer.give_up(unknown)
    if plain not in (operator.eq, operator.ne):
        tracer.give_up(unknown)
    return tracer.is_same(left, right) == (plain is operator.eq)
