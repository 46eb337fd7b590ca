"""Decides what each call means while a region is recorded: array work, a guard, Python to look into, or an obstacle."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import operator
import re
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusion._array.array import Array
from fusion._array.fallback import map_leaves
from fusion._array.operands import holds_array, is_constant
from fusion._array.qarray import QArray
from fusion._array.registry import IMPLEMENTATIONS
from fusion._array.trace import run_under
from fusion._array.varying import Varying, peek
from fusion._jit import allowances, instances, libraries, objects, purity, sourceless
from fusion._jit.expressions import StackFrame
from fusion._jit.inspection import Inspector
from fusion._jit.namespaces import Surroundings
from fusion._jit.obstacles import Cause, NotRecordable, Obstacle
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
    flattened,
    is_ref,
)
from fusion._jit.wrappers import is_bound, is_function, is_jitted, is_operator
from fusion._ops.creation import CREATORS
from fusion._ops.elementwise import ufunc_implementation
from fusion._ops.standard import RECORDABLE
from fusion._run.devices import checked_name
from fusion.core.collecting import uncollected
from fusion.core.errors import DeviceError, UnsupportedError
from fusion.core.trees import is_named_tuple

Result = TypeVar("Result")

SYNTAX = frozenset(map(id, (*ARITHMETIC, *COMPARISONS, *IN_PLACE, *PROTOCOLS)))
# Each item counts, so a replay calls these on a whole tuple or list of numbers.
_OF_ALL_ITEMS = frozenset(map(id, (sum, min, max, operator.mod, operator.contains, math.fsum, math.prod, math.dist)))
# These call back, and hold nothing but stand-ins and constants.
_OUR_CALLABLES = (Closure, functools.partial, operator.itemgetter, operator.attrgetter, operator.methodcaller)
_NAMES_A_STAND_IN = re.compile(r"\b(Ref|Varying|Method|Closure|Array|Selection|Size)\b")
# NumPy copies an item of this size in less time than its guards take, and each takes half a millisecond to record.
_MOST_JOINED, _SMALL_ITEM = 64, 1 << 14
_PASS_THROUGH = (functools.partial, contextlib.nullcontext, next, typing.cast)  # they do not look into containers


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _has_many_small_items(value: Any) -> bool:
    items = value.target_ if is_ref(value, Sort.OBJECT) else None
    first = items[0] if isinstance(items, list | tuple) and len(items) > _MOST_JOINED else None
    return type(first) in (list, tuple) or (type(first) is np.ndarray and first.size < _SMALL_ITEM)


class Tracer(Inspector):
    already_gained = 0.0  # of `numpy_time`, in functions that are jitted themselves
    _in_entry = False  # whether a library's function has been called, and has not yet returned

    @property
    def needs_fixed_sizes(self) -> bool:
        """Whether an attempt met an error while sizes varied, so that another must tell whose error it is."""
        return self.sizing.is_used and self.obstacle is not None and self.obstacle.error is not None

    def attempt(self, action: Callable[[], Result]) -> Result | None:
        """What `action` gives while this records. If None, `obstacle` says why."""
        try:
            context = contextvars.copy_context()  # Ctrl-C amid `np.errstate` would leave the caller's warnings off
            context.run(np.seterr, all="ignore")
            outcome = uncollected(context.run, run_under, self, action)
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
        if self.sizing.is_used:  # a function without source sees sizes as they are
            args = tuple(map(self.shown, args))
        if self.translator is not None and (outcome := self.translator.call(function, args, kwargs)) is not MISSING:
            return outcome
        if kind is Method:
            return self._method(function.owner, function.name, args, kwargs)
        if kind is types.MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind in _OUR_CALLABLES:
            return function(*args, **kwargs)
        if is_ref(function, Sort.OBJECT, Sort.MADE):
            return self._object(function, args, kwargs)
        if kind is Ref:
            function = libraries.bare(function.target_)
        elif not purity.is_fixed(function):
            self.refuse(function)
        function = purity.meant(function, args, kwargs)
        if self.in_library and (outcome := allowances.call(self, function, args, kwargs)) is not MISSING:
            return outcome
        if (question := _QUESTIONS.get(id(function))) is not None:
            return question(self, *args, **kwargs)
        if id(function) in SYNTAX and args and not kwargs:
            return self._syntax(function, *args)
        return self._fixed(function, args, kwargs)

    def _object(self, function: Ref, args: Any, kwargs: dict[str, Any]) -> Any:
        target, label = function.target_, function.label_
        kind = type(target)

        def part(name: str) -> Any:
            return self.read(f"{label}.{name}", getattr(target, name))

        if kind is types.FunctionType:
            return self.inline(function, args, kwargs)
        if is_bound(target):
            return self.call(part("__func__"), part("__self__"), *args, **kwargs)
        if kind is types.BuiltinMethodType and type(target.__self__) in (*objects.CONTAINERS, np.ndarray):
            return self._method(part("__self__"), self.pin(part("__name__")), args, kwargs)
        if kind is functools.partial:
            return self.call(part("func"), *self.opened(part("args")), *args, **self.opened(part("keywords")) | kwargs)
        if kind is libraries.MEMOISED and libraries.is_library(target.__wrapped__):
            everything = (*args, *kwargs.values())
            if all(self.is_static(each) or is_ref(each, Sort.FIXED) for each in everything):
                self.require(f"{label} is {self.script.name(target)}")
                return self.hoist(target, *args, **kwargs)
        if is_jitted(target):
            before = self.numpy_time - self.already_gained
            outcome = self.call(part("_function"), *args, **kwargs)
            self.already_gained = self.numpy_time - before
            return outcome
        if not is_function(objects.class_attribute(kind, "__call__")) or purity.package_of(kind) == "numpy":
            self.refuse(function)
        return objects.special(self, function, "__call__", *args, **kwargs)

    def inline(self, function: Ref, args: Any, kwargs: dict[str, Any]) -> Any:
        target, label = function.target_, function.label_
        code = target.__code__  # which a notebook replaces when it reloads a module
        self.require(f"{label}.__code__ is {self.script.name(code)}")
        surroundings = Surroundings(self, target, None if label == self.script.name_if_kept(target) else label)
        if (definition := definition_of(code, target.__globals__)) is None:
            return sourceless.run(self, surroundings, args, kwargs)
        frame = StackFrame(scope_of(definition), surroundings)
        start, is_entry = len(self.script.lines), libraries.is_library(target) and not self._in_entry
        self._in_entry |= is_entry
        try:
            return run_function(self, definition, frame, surroundings.default, args, kwargs)
        finally:
            if is_entry:
                self._in_entry = False
                self.script.make_dear(start)

    def _syntax(self, function: Any, first: Any, *rest: Any) -> Any:
        """One of Python's operators, or a builtin that calls a special method."""
        is_binary = function not in PROTOCOLS
        if objects.is_instance_of_user(first) or (is_binary and objects.is_instance_of_user(rest[0])):
            return (
                instances.binary(self, function, first, *rest)
                if is_binary
                else instances.protocol(self, function, first, *rest)
            )
        if is_ref(first, Sort.OBJECT):
            return objects.on_container(self, function, first, *rest)
        if function in (operator.getitem, operator.setitem) and issubclass(type(first), Array):
            return function(first, *rest)
        if function is len and (type(first) is Array or is_ref(first, Sort.DATA)) and (shape := self.shape_of(first)):
            return self.shown(shape[0])
        if is_ref(first, Sort.DATA) and function in (len, iter):
            count = len(first.target_) if not first.target_.ndim else self.shape_of(first)[0]
            return count if function is len else (self.call(operator.getitem, first, n) for n in range(count))
        if any(is_ref(each, Sort.DATA) for each in ((first, *rest) if is_binary else [first])):
            return self.operate(None, function, (first, *rest), {})
        if function is operator.getitem and is_ref(first, Sort.FIXED) and id(first.target_) in purity.INDEXERS:
            return self.operate(None, function, (first, *rest), {})
        if type(first) in (list, dict) and function in (operator.setitem, operator.getitem, operator.delitem):
            return function(first, self.pin(self.opened(rest[0])), *rest[1:])
        return self._computed(function, (first, *map(self.opened, rest)), {})

    def _method(self, owner: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = self.type_of(owner) if not holds_array(owner) or type(owner) in (list, tuple) else type(owner)
        if name in purity.METHODS_WITH_EFFECTS:
            self.give_up(f"{kind.__name__}.{name} has an effect")
        if issubclass(type(owner), Array | QArray):
            args, kwargs = self.lower((args, kwargs))
            outcome = getattr(owner, name)(*(self.pin(args) if kind is QArray else args), **kwargs)
            return self.known(outcome) if type(outcome) is types.ModuleType else outcome
        if is_ref(owner, Sort.DATA):
            return self.operate(None, getattr(kind, name), (owner, *args), kwargs)
        if is_ref(owner, Sort.OBJECT, Sort.MADE):
            if name == "get" and kind in objects.CONTAINERS and not kwargs:
                return objects.item(self, owner, args[0], args[1] if args[1:] else None)
            if name not in purity.READING_METHODS or (copy := self.opened(owner)) is owner:
                if kind in objects.CONTAINERS:
                    self.give_up(f"a {kind.__name__} is changed")
                self.give_up(f"{kind.__qualname__}.{name} is not known to be free of side effects")
            owner = copy
        if type(owner) in objects.CONTAINERS or is_named_tuple(type(owner)):
            return getattr(owner, name)(*args, **kwargs)
        args = self._unpacked(args)
        if self.is_static((owner, *args, *kwargs.values())) and self.varies((owner, *args, *kwargs.values())):
            return self.hoist(_call_method, owner, name, *args, **kwargs)
        return self._native(_call_method, (owner, name, *args), kwargs, self.pin)

    def _unpacked(self, args: Any) -> list[Any]:
        return [list(each) if type(each) is types.GeneratorType else self.opened(each) for each in args]

    def _fixed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_operator(function):
            if (device := kwargs.pop("device", None)) is not None:
                checked_name(self.lower(device))  # the region decides where it runs, but a misspelling is one still
            return self.operate(function._function, function._in_numpy, args, kwargs)
        if any(function is each for each in RECORDABLE):
            return self._native(function, args, kwargs, lambda value: value)
        if purity.is_array_function(function):
            if self._is_formula(function, (*args, *kwargs.values())):
                return self.inline(self.known(function), args, kwargs)
            return self._numpy(function, args, kwargs)
        if id(function) in purity.COMPUTING:
            args = self._unpacked(args)
            return self._computed(function, args, kwargs)
        if function is next and type(args[0]) is Ref:
            self.give_up("an iterator is advanced")
        if id(function) in purity.ARRANGING:
            if args and function not in _PASS_THROUGH:
                args = self.opened(args[0]), *args[1:]
            return function(*args, **kwargs)
        if function is np.iterable and args and type(args[0]) is Array:
            return args[0].ndim > 0  # to begin to iterate would pin its length
        is_our_class = isinstance(function, type) and purity.package_of(function) == "fusion"
        if id(function) in purity.INSPECTING or is_our_class:
            return self._native(function, args, kwargs, peek if function is np.isscalar else self.pin)
        if type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType) and args:
            name = function.__name__
            if getattr(self.type_of(args[0]), name, None) is function and name[0] != "_":
                return self._method(args[0], name, args[1:], kwargs)
        return (
            instances.construct(self, function, args, kwargs) if isinstance(function, type) else self.refuse(function)
        )

    def _is_formula(self, function: Any, operands: tuple[Any, ...]) -> bool:
        """Whether it is better to look into this pure function than to call it on the host."""
        arrays = [each for each in operands if type(each) is Array and not is_constant(each)]
        return bool(arrays) and libraries.is_formula(function)

    def _computed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pure function of Python's. With numbers that vary a replay calls it again."""
        everything = (*args, *kwargs.values())
        has_items = any(type(each) in (list, tuple) for each in args) and id(function) not in _OF_ALL_ITEMS
        if not has_items and function is not iter and self.is_static(everything) and self.varies(everything):
            return self.hoist(function, *args, **kwargs)
        arranges = id(function) in purity.ARRANGING or type(args[0] if args else None) in objects.CONTAINERS
        is_array_arithmetic = function in ARITHMETIC and issubclass(type(args[-1]), Array)
        if arranges and id(function) not in purity.SHOWING and not is_array_arithmetic:
            return function(*(self.lower(x) if is_ref(x, Sort.PLAIN) else x for x in args), **kwargs)
        if id(function) in purity.SHOWING and not self.is_static(everything):
            self.give_up("an array or an object is shown")
        return self._native(function, args, kwargs, lambda value: value)

    def _native(self, function: Any, args: Any, kwargs: dict[str, Any], number: Callable[[Any], Any]) -> Any:
        args, kwargs = map_leaves(number, self.lower((tuple(args), kwargs)))
        leaves = flattened((args, kwargs))
        if any(type(each) in (Ref, Closure, Method, types.MethodType) for each in leaves):
            self.refuse(function)
        outcome = function(*args, **kwargs)
        return self.refuse(function) if type(outcome) is np.ndarray else outcome

    def _numpy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ufunc = getattr(function, "__self__", function)
        ufunc = ufunc if isinstance(ufunc, np.ufunc) else None
        if "device" in kwargs and id(function) in purity.PLACING and self.pin(kwargs["device"]) in (None, "cpu"):
            kwargs = {key: each for key, each in kwargs.items() if key != "device"}
        everything = (*args, *kwargs.values())
        on_numbers = function is ufunc or function is np.clip or isinstance(function, type)
        if on_numbers and self.is_static(everything) and not any(type(each) in (list, tuple) for each in everything):
            return self.hoist(function, *args, **kwargs) if self.varies(everything) else function(*args, **kwargs)
        if args and self.can_split and not self.options.insists and _has_many_small_items(args[0]):
            self.require(f"len({args[0].label_}) > {_MOST_JOINED}")
            self.give_up("a long list of small items is read", "Make an array of it once.")
        args, kwargs = self.lower((tuple(args), kwargs))
        if self.in_library and id(function) in purity.CONVERTING and args and type(args[0]) is Varying:
            # A call on the host would hide its value from the assumptions.
            number = self.operate(IMPLEMENTATIONS[np.full], np.full, ((), args[0], np.asarray(peek(args[0])).dtype), {})
            args = number, *args[1:]
        leaves = flattened((args, kwargs))
        if function not in CREATORS and not any(map(holds_array, leaves)):
            return self.operate(None, function, args, kwargs)
        if ufunc is None:
            return self.operate(IMPLEMENTATIONS.get(function), function, args, kwargs)
        if QArray in map(type, leaves) or (function is not ufunc and Ref not in map(type, leaves)):
            return function(*args, **kwargs)  # NumPy sorts the arguments, and comes back through a hook
        implementation = ufunc_implementation(ufunc, "__call__") if function is ufunc else None
        return self.operate(implementation, function, args, kwargs)


# These would see the stand-ins for what they are.
_ANSWERS: dict[Any, Callable[..., Any]] = {
    getattr: Inspector.get_attribute,
    hasattr: Inspector.has_attribute,
    setattr: lambda tracer, owner, name, value: objects.set_attribute(tracer, owner, tracer.pin(name), value),
    object.__setattr__: lambda tracer, owner, name, value: objects.set_attribute(tracer, owner, name, value, False),
    object.__init__: lambda tracer, owner: None,
    type: lambda tracer, value: tracer.known(tracer.type_of(value)),
    isinstance: Inspector.is_instance,
    issubclass: Inspector.is_subclass,
    callable: lambda tracer, value: callable(actual(value)),
    super: lambda tracer, owner, instance: Super(tracer.lower(owner), instance),
    operator.is_: lambda tracer, left, right: tracer.is_same(left, right),
    operator.is_not: lambda tracer, left, right: not tracer.is_same(left, right),
    operator.not_: lambda tracer, value: not tracer.call(bool, value),
    np.errstate: ErrorState,
    dataclasses.replace: instances.replace,
    dataclasses.is_dataclass: lambda tracer, value: dataclasses.is_dataclass(actual(value)),
}
_QUESTIONS = {id(function): answer for function, answer in _ANSWERS.items()}
