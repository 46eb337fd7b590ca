"""Decides what each call means while a region is recorded: array work, a guard, Python to look into, or an obstacle."""

import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusion._array.array import Array
from fusion._array.fallback import map_leaves
from fusion._array.operands import holds_array
from fusion._array.qarray import QArray
from fusion._array.registry import IMPLEMENTATIONS
from fusion._array.trace import run_under
from fusion._array.varying import Varying, peek
from fusion._jit import objects, purity, sourceless
from fusion._jit.expressions import Frame
from fusion._jit.namespaces import Surroundings
from fusion._jit.obstacles import Cause, NotRecordable, Obstacle
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.scopes import scope_of
from fusion._jit.source import definition_of
from fusion._jit.statements import Closure, ErrorState, run_function
from fusion._jit.values import (
    ARITHMETIC,
    COMPARISONS,
    IN_PLACE,
    MISSING,
    PROTOCOLS,
    Method,
    Ref,
    Sort,
    Super,
    actual,
    is_ref,
)
from fusion._ops.creation import CREATORS
from fusion._ops.elementwise import ufunc_implementation
from fusion._run.devices import checked_name
from fusion.core.errors import DeviceError, UnsupportedError
from fusion.core.trees import is_named_tuple

Result = TypeVar("Result")

_SYNTAX = frozenset(map(id, (*ARITHMETIC, *COMPARISONS, *IN_PLACE, *PROTOCOLS)))
# Each item counts, so a replay calls these on a whole tuple or list of numbers.
_OF_ALL_ITEMS = frozenset(map(id, (sum, min, max, operator.mod, operator.contains, math.fsum, math.prod, math.dist)))
# These call back, and hold nothing but stand-ins and constants.
_OUR_CALLABLES = (Closure, functools.partial, operator.itemgetter, operator.attrgetter, operator.methodcaller)
_NAMES_A_STAND_IN = re.compile(r"\b(Ref|Varying|Method|Closure|Array|Selection)\b")
_ABOUT_CLASSES = ("abc", "builtins")


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


class Tracer(ArrayRecorder):
    already_gained = 0.0  # of `numpy_time`, in functions that are jitted themselves

    def attempt(self, action: Callable[[], Result]) -> Result | None:
        """What `action` gives while this records. If None, `obstacle` says why."""
        try:
            with np.errstate(all="ignore"):
                outcome = run_under(self, action)
        except (UnsupportedError, DeviceError):
            raise  # NumPy would do the work where the user did not ask for it
        except NotRecordable:
            return None
        except Exception as error:
            is_ours = type(error) is RecursionError or _NAMES_A_STAND_IN.search(str(error))
            cause = Cause.PYTHON if self.handlers or is_ours else Cause.ERROR
            self.obstacle = self.obstacle or Obstacle(self.here(f"{type(error).__name__}: {error}"), cause, error)
            return None
        return outcome if self.obstacle is None else None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is Method:
            return self._method(function.owner, function.name, args, kwargs)
        if kind is types.MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind in _OUR_CALLABLES:
            return function(*args, **kwargs)
        if is_ref(function, Sort.OBJECT, Sort.MADE):
            return self._object(function, args, kwargs)
        if kind is Ref:
            function = function.target_
        elif not purity.is_fixed(function):
            self.refuse(function)
        if (question := _QUESTIONS.get(id(function))) is not None:
            return question(self, *args, **kwargs)
        if id(function) in _SYNTAX and args and not kwargs:
            return self._syntax(function, *args)
        return self._fixed(function, args, kwargs)

    def _object(self, function: Ref, args: Any, kwargs: dict[str, Any]) -> Any:
        target, label = function.target_, function.label_
        kind = type(target)

        def part(name: str) -> Any:
            return self.read(f"{label}.{name}", getattr(target, name))

        if kind is types.FunctionType:
            return self.inline(function, args, kwargs)
        if kind is types.MethodType or getattr(kind, "_is_bound", False):
            return self.call(part("__func__"), part("__self__"), *args, **kwargs)
        if kind is types.BuiltinMethodType and type(target.__self__) in objects.CONTAINERS:
            return self._method(part("__self__"), self.pin(part("__name__")), args, kwargs)
        if kind is functools.partial:
            return self.call(part("func"), *self.opened(part("args")), *args, **self.opened(part("keywords")) | kwargs)
        if getattr(kind, "_is_operator", None) is False:
            before = self.numpy_time - self.already_gained
            outcome = self.call(part("_function"), *args, **kwargs)
            self.already_gained = self.numpy_time - before
            return outcome
        if not objects.is_function(objects.class_attribute(kind, "__call__")) or purity.package_of(kind) == "numpy":
            self.refuse(function)
        return objects.special(self, function, "__call__", *args, **kwargs)

    def inline(self, function: Ref, args: Any, kwargs: dict[str, Any]) -> Any:
        target, label = function.target_, function.label_
        code = target.__code__  # which a notebook replaces when it reloads a module
        self.require(f"{label}.__code__ is {self.script.name(code)}")
        surroundings = Surroundings(self, target, None if label == self.script.name_if_kept(target) else label)
        if (definition := definition_of(code, target.__globals__)) is None:
            return sourceless.run(self, surroundings, args, kwargs)
        return run_function(
            self, definition, Frame(scope_of(definition), surroundings), surroundings.default, args, kwargs
        )

    def _syntax(self, function: Any, first: Any, *rest: Any) -> Any:
        """One of Python's operators, or a builtin that calls a special method."""
        is_binary = function not in PROTOCOLS
        if objects.is_instance_of_user(first) or (is_binary and objects.is_instance_of_user(rest[0])):
            return self._binary(function, first, rest[0]) if is_binary else self._protocol(function, first, rest)
        if is_ref(first, Sort.OBJECT):
            return objects.on_container(self, function, first, *rest)
        if function in (operator.getitem, operator.setitem) and issubclass(type(first), Array):
            return function(first, *rest)
        if is_ref(first, Sort.DATA) and function in (len, iter):
            count = len(first.target_)
            return count if function is len else (self.call(operator.getitem, first, n) for n in range(count))
        if any(is_ref(each, Sort.DATA) for each in ((first, *rest) if is_binary else [first])):
            return self.operate(None, function, (first, *rest), {})
        if function is operator.getitem and is_ref(first, Sort.FIXED) and id(first.target_) in purity.INDEXERS:
            return self.operate(None, function, (first, *rest), {})
        if type(first) in (list, dict) and function in (operator.setitem, operator.getitem, operator.delitem):
            return function(first, self.pin(self.opened(rest[0])), *rest[1:])
        return self._computed(function, (first, *map(self.opened, rest)), {})

    def _protocol(self, function: Any, owner: Any, rest: tuple[Any, ...]) -> Any:
        outcome = objects.special(self, owner, PROTOCOLS[function], *rest)
        if outcome is MISSING and function is bool:
            outcome = objects.special(self, owner, "__len__")
            return outcome is MISSING or self.call(bool, outcome)
        if outcome is MISSING or function in (hash, int, float, complex, operator.index, str, repr, format):
            self.give_up(f"{function.__name__}() is applied to a {type(actual(owner)).__name__}")
        return outcome

    def _binary(self, function: Any, left: Any, right: Any) -> Any:
        tries = [(left, f"__{function.__name__}__", right)] * (function in IN_PLACE)
        function = IN_PLACE.get(function, function)
        name, reflection = (ARITHMETIC | COMPARISONS)[function]
        kinds = self.type_of(left), self.type_of(right)
        is_yielding = objects.is_instance_of_user(left) or kinds[0] in (int, float, bool, str, types.NoneType)
        if is_yielding and (kinds[0] is kinds[1] or not issubclass(*kinds[::-1])):
            tries += [
                (left, name, right),
                *[(right, reflection, left)] * (kinds[0] is not kinds[1] or function in COMPARISONS),
            ]
            for owner, method, other in tries:
                if objects.is_instance_of_user(owner):
                    outcome = objects.special(self, owner, method, other)
                    if outcome is not MISSING and outcome is not NotImplemented:
                        return outcome
                elif not issubclass(self.type_of(owner), int | float | str | types.NoneType):
                    break
            else:
                if function in (operator.eq, operator.ne):
                    return self.is_same(left, right) == (function is operator.eq)
        self.give_up(
            f"{name} of a {kinds[0].__name__} and a {kinds[1].__name__} is not known to be free of side effects"
        )

    def _method(self, owner: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = self.type_of(owner) if not holds_array(owner) or type(owner) in (list, tuple) else type(owner)
        if name in purity.METHODS_WITH_EFFECTS:
            self.give_up(f"{kind.__name__}.{name} has an effect")
        if issubclass(type(owner), Array | QArray):
            args, kwargs = self.lower((args, kwargs))
            return getattr(owner, name)(*(self.pin(args) if kind is QArray else args), **kwargs)
        if is_ref(owner, Sort.DATA):
            return self.operate(None, getattr(kind, name), (owner, *args), kwargs)
        if is_ref(owner, Sort.OBJECT, Sort.MADE):
            if name == "get" and kind in objects.CONTAINERS and not kwargs:
                return objects.item(self, owner, args[0], args[1] if args[1:] else None)
            if name not in purity.READING_METHODS or (copy := self.opened(owner)) is owner:
                is_container = kind in objects.CONTAINERS
                self.give_up(
                    f"a {kind.__name__} is changed"
                    if is_container
                    else f"{kind.__qualname__}.{name} is not known to be free of side effects"
                )
            owner = copy
        if type(owner) in objects.CONTAINERS or is_named_tuple(type(owner)):
            return getattr(owner, name)(*args, **kwargs)
        args = [list(each) if type(each) is types.GeneratorType else self.opened(each) for each in args]
        if self.is_static((owner, *args, *kwargs.values())) and self.varies((owner, *args, *kwargs.values())):
            return self.hoist(_call_method, owner, name, *args, **kwargs)
        return self._native(_call_method, (owner, name, *args), kwargs, self.pin)

    def _fixed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(type(function), "_is_operator", False):
            if (device := kwargs.pop("device", None)) is not None:
                checked_name(self.lower(device))  # the region decides where it runs, but a misspelling is one still
            return self.operate(function._function, function._in_numpy, args, kwargs)
        if purity.is_array_function(function):
            return self._numpy(function, args, kwargs)
        if id(function) in purity.COMPUTING:
            args = [list(each) if type(each) is types.GeneratorType else self.opened(each) for each in args]
            return self._computed(function, args, kwargs)
        if function is next and type(args[0]) is Ref:
            self.give_up("an iterator is advanced")
        if id(function) in purity.ARRANGING:
            keeps_them = function in (functools.partial, contextlib.nullcontext, next) or function.__name__ == "cast"
            return function(
                *(args if keeps_them else map(self.opened, args[:1])), *(() if keeps_them else args[1:]), **kwargs
            )
        if id(function) in purity.INSPECTING or (
            isinstance(function, type) and purity.package_of(function) == "fusion"
        ):
            return self._native(function, args, kwargs, peek if function is np.isscalar else self.pin)
        if type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType) and args:
            kind = self.type_of(args[0])
            if getattr(kind, function.__name__, None) is function and function.__name__[0] != "_":
                return self._method(args[0], function.__name__, args[1:], kwargs)
        return self._construct(function, args, kwargs) if isinstance(function, type) else self.refuse(function)

    def _computed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pure function of Python's. With numbers that vary a replay calls it again."""
        everything = (*args, *kwargs.values())
        has_items = any(type(each) in (list, tuple) for each in args) and id(function) not in _OF_ALL_ITEMS
        if not has_items and function is not iter and self.is_static(everything) and self.varies(everything):
            return self.hoist(function, *args, **kwargs)
        arranges = id(function) in purity.ARRANGING or type(args[0] if args else None) in objects.CONTAINERS
        if (
            arranges
            and id(function) not in purity.SHOWING
            and not any(issubclass(type(x), Array) for x in args[1:2] if function in ARITHMETIC)
        ):
            return function(*(self.lower(x) if is_ref(x, Sort.PLAIN) else x for x in args), **kwargs)
        if id(function) in purity.SHOWING and not self.is_static(everything):
            self.give_up("an array or an object is shown")
        return self._native(function, args, kwargs, lambda value: value)

    def _native(self, function: Any, args: Any, kwargs: dict[str, Any], number: Callable[[Any], Any]) -> Any:
        args, kwargs = map_leaves(number, self.lower((tuple(args), kwargs)))
        leaves: list[Any] = []
        map_leaves(leaves.append, (args, kwargs))
        if any(type(each) in (Ref, Closure, Method, types.MethodType) for each in leaves):
            self.refuse(function)
        outcome = function(*args, **kwargs)
        return self.refuse(function) if type(outcome) is np.ndarray else outcome

    def _numpy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ufunc = getattr(function, "__self__", function)
        ufunc = ufunc if isinstance(ufunc, np.ufunc) else None
        everything = (*args, *kwargs.values())
        on_numbers = function is ufunc or function is np.clip or isinstance(function, type)
        if on_numbers and self.is_static(everything) and not any(type(each) in (list, tuple) for each in everything):
            return self.hoist(function, *args, **kwargs) if self.varies(everything) else function(*args, **kwargs)
        args, kwargs = self.lower((tuple(args), kwargs))
        leaves: list[Any] = []
        map_leaves(leaves.append, (args, kwargs))
        if function not in CREATORS and not any(map(holds_array, leaves)):
            return self.operate(None, function, args, kwargs)
        if ufunc is None:
            return self.operate(IMPLEMENTATIONS.get(function), function, args, kwargs)
        if QArray in map(type, leaves) or (function is not ufunc and Ref not in map(type, leaves)):
            return function(*args, **kwargs)  # NumPy sorts the arguments, and comes back through a hook
        return self.operate(
            ufunc_implementation(ufunc, "__call__") if function is ufunc else None, function, args, kwargs
        )

    def _construct(self, kind: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_plain = type(kind).__call__ is type.__call__ and not hasattr(kind, "__del__")
        if is_plain and is_named_tuple(kind) and kind.__init__ is tuple.__init__:
            is_generated = kind.__new__.__globals__.get("_tuple_new") is tuple.__new__
            if is_generated and purity.is_constant(kind.__new__.__defaults__):
                return kind(*args, **kwargs)
        if not is_plain or kind.__new__ is not object.__new__ or purity.package_of(kind) in purity.NEVER_ENTERED:
            self.refuse(kind)
        made = Ref(self, Sort.MADE, "", object.__new__(kind))
        if dataclasses.is_dataclass(kind) and kind.__init__.__code__.co_filename == "<string>":
            self._set_fields(made, inspect.signature(kind).bind(*args, **kwargs).arguments)
            return made
        if (args or kwargs or kind.__init__ is not object.__init__) and objects.special(
            self, made, "__init__", *args, **kwargs
        ):
            raise TypeError("__init__() should return None")
        return made

    def _set_fields(self, made: Ref, given: dict[str, Any]) -> None:
        """What the `__init__` that `dataclasses` generates does."""
        kind = type(made.target_)
        fields = dataclasses.fields(kind)
        if len(fields) < len(kind.__dataclass_fields__) and hasattr(kind, "__post_init__"):
            self.refuse(kind)  # it may have an `InitVar`
        for each in fields:
            if each.name in given:
                value = given[each.name]
            elif each.default_factory is not dataclasses.MISSING:
                value = self.call(self.known(each.default_factory))
            elif each.default is not dataclasses.MISSING:
                value = self.read(self.script.name(each.default), each.default)
            else:
                continue
            objects.set_attribute(self, made, each.name, value, hooks=not kind.__dataclass_params__.frozen)
        objects.special(self, made, "__post_init__")

    def type_of(self, value: Any) -> type:
        kind = type(value)
        if issubclass(kind, Array):
            if id(value) in self.odd:
                is_given = id(value) in self.labels
                return (
                    type(self.given[value._storage]) if is_given else self.give_up("the type of an array is asked for")
                )
            return value.__class__  # type: ignore[no-any-return]
        if kind in (Method, Super, ErrorState, types.GeneratorType):
            self.give_up("the type of a method or a generator is asked for")
        return types.FunctionType if kind is Closure else type(actual(value)) if kind in (Ref, Varying) else kind

    def is_instance(self, value: Any, kinds: Any) -> bool:
        kind = self.type_of(value)
        if objects.class_attribute(kind, "__class__") is not vars(object)["__class__"] and kind is not Array:
            self.give_up(f"a {kind.__name__} decides by itself what its class is")
        return self.is_subclass(kind, kinds)

    def is_subclass(self, kind: Any, kinds: Any) -> bool:
        kinds = self.lower(kinds)
        for each in kinds if type(kinds) is tuple else getattr(kinds, "__args__", [kinds]):
            check = getattr(type(each), "__instancecheck__", None)
            if type(check) is types.FunctionType and purity.package_of(check) not in (*_ABOUT_CLASSES, "typing"):
                self.give_up(f"{each!r} decides by itself what its instances are")
        return issubclass(self.lower(kind), kinds)

    def is_same(self, left: Any, right: Any) -> bool:
        if left is right and type(left) not in (Method, Varying):
            return True
        if self.type_of(left) is not self.type_of(right) and np.memmap not in (self.type_of(left), self.type_of(right)):
            return False
        if any(id(each) in self.odd or (issubclass(type(each), Array) and each._is_scalar) for each in (left, right)):
            self.give_up("the identity of an array is asked for")
        outside = [id(x) in self.labels or type(x) is Varying or is_ref(x, Sort.PLAIN) for x in (left, right)]
        if any(self.labels.get(id(each)) in self.late for each in (left, right)):
            return False
        if all(
            is_outside or purity.is_constant(x) for x, is_outside in zip((left, right), outside, strict=True)
        ) and any(outside):
            same = [self.given.get(x._storage) if type(x) is Array else actual(x) for x in (left, right)]
            return bool(self.read(f"{self.text(left)} is {self.text(right)}", same[0] is same[1]))
        return False

    def get_attribute(self, owner: Any, name: Any, *default: Any) -> Any:
        found = objects.attribute(self, owner, name := self.pin(name))
        if found is MISSING and not default:
            raise AttributeError(f"{self.type_of(owner).__name__!r} object has no attribute {name!r}")
        return default[0] if found is MISSING else found

    def has_attribute(self, owner: Any, name: Any) -> bool:
        if issubclass(type(owner), Array) and (kind := self.type_of(owner)) is not Array:
            return hasattr(kind, self.pin(name))
        if type(owner) is Varying or is_ref(owner, Sort.PLAIN, Sort.DATA):
            return hasattr(actual(owner), self.pin(name))
        return objects.attribute(self, owner, self.pin(name)) is not MISSING

    def replace(self, record: Any, /, **changes: Any) -> Any:
        """`dataclasses.replace`."""
        kind = self.type_of(record)
        if not all(each.init for each in dataclasses.fields(kind)):
            self.refuse(dataclasses.replace)
        current = {each.name: self.get_attribute(record, each.name) for each in dataclasses.fields(kind)}
        return self._construct(kind, (), current | changes)


def _is_callable(tracer: Tracer, value: Any) -> bool:
    return callable(actual(value)) if type(value) in (Ref, Varying) else callable(value)


# These would see the stand-ins for what they are.
_QUESTIONS: dict[int, Callable[..., Any]] = {
    id(function): answer
    for function, answer in {
        getattr: Tracer.get_attribute,
        hasattr: Tracer.has_attribute,
        setattr: lambda tracer, owner, name, value: objects.set_attribute(tracer, owner, tracer.pin(name), value),
        object.__setattr__: lambda tracer, owner, name, value: objects.set_attribute(tracer, owner, name, value, False),
        object.__init__: lambda tracer, owner: None,
        type: lambda tracer, value: tracer.known(tracer.type_of(value)),
        isinstance: Tracer.is_instance,
        issubclass: Tracer.is_subclass,
        callable: _is_callable,
        super: lambda tracer, owner, instance: Super(tracer.lower(owner), instance),
        operator.is_: Tracer.is_same,
        operator.is_not: lambda tracer, left, right: not tracer.is_same(left, right),
        operator.not_: lambda tracer, value: not tracer.call(bool, value),
        np.errstate: ErrorState,
        dataclasses.replace: Tracer.replace,
        dataclasses.is_dataclass: lambda tracer, value: dataclasses.is_dataclass(actual(value)),
    }.items()
}
