"""Questions about a value's type, identity and attributes, answered for what a stand-in stands for."""

import types
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.recorded_params import RecordedParams
from fusion._array.varying import Varying
from fusion._jit import objects, purity
from fusion._jit.libraries import DistinctShapes, WarningState
from fusion._jit.obstacles import foreseen
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.statements import Closure, ErrorState
from fusion._jit.values import MISSING, Method, Ref, Sort, Super, actual, is_ref
from fusion.quant.parameters import QParams

_ABOUT_CLASSES = ("abc", "builtins", "typing")  # whose checks of an instance look only at its class


class Inspector(ArrayRecorder):
    def type_of(self, value: Any) -> type:
        kind = type(value)
        if issubclass(kind, Array):
            if id(value) not in self.odd:
                return value.__class__  # type: ignore[no-any-return]
            if id(value) not in self.labels:
                self.give_up("the type of an array is asked for")
            return type(self.given[value._storage])
        if kind in (Method, Super, ErrorState, WarningState, types.GeneratorType):
            self.give_up("the type of a method or a generator is asked for")
        if kind is RecordedParams:
            return QParams
        if kind is DistinctShapes:
            return set
        if kind is Closure:
            return types.FunctionType
        return type(actual(value)) if kind in (Ref, Varying) else kind

    def is_instance(self, value: Any, kinds: Any) -> bool:
        kind = self.type_of(value)
        if objects.class_attribute(kind, "__class__") is not vars(object)["__class__"] and kind is not Array:
            self.give_up(f"a {kind.__name__} decides by itself what its class is")
        return self.is_subclass(kind, kinds)

    def is_subclass(self, kind: Any, kinds: Any) -> bool:
        kinds = self.lower(kinds)
        for each in kinds if type(kinds) is tuple else getattr(kinds, "__args__", [kinds]):
            check = getattr(type(each), "__instancecheck__", None)
            if type(check) is types.FunctionType and purity.package_of(check) not in _ABOUT_CLASSES:
                self.give_up(f"{each!r} decides by itself what its instances are")
        return issubclass(self.lower(kind), kinds)

    def is_same(self, left: Any, right: Any) -> bool:
        if left is right and type(left) not in (Method, Varying):
            return True
        if {type(left), type(right)} == {Method, types.NoneType}:
            return False
        both, kinds = (left, right), (self.type_of(left), self.type_of(right))
        if kinds[0] is not kinds[1] and np.memmap not in kinds:
            return False
        if any(id(each) in self.odd or (issubclass(type(each), Array) and each._is_scalar) for each in both):
            self.give_up("the identity of an array is asked for")
        if any(self.labels.get(id(each)) in self.late for each in both):
            return False
        others = [each for each in both if not self._is_from_outside(each)]
        if len(others) == 2 or not all(map(purity.is_constant, others)):
            return False
        first, second = (self.given.get(each._storage) if type(each) is Array else actual(each) for each in both)
        return bool(self.read(f"{self.text(left)} is {self.text(right)}", first is second))

    def _is_from_outside(self, value: Any) -> bool:
        return id(value) in self.labels or type(value) is Varying or is_ref(value, Sort.PLAIN)

    def get_attribute(self, owner: Any, name: Any, *default: Any) -> Any:
        found = objects.attribute(self, owner, name := self.pin(name))
        if found is MISSING and not default:
            raise foreseen(AttributeError(f"{self.type_of(owner).__name__!r} object has no attribute {name!r}"))
        return default[0] if found is MISSING else found

    def has_attribute(self, owner: Any, name: Any) -> bool:
        if issubclass(type(owner), Array) and (kind := self.type_of(owner)) is not Array:
            return hasattr(kind, self.pin(name))
        if type(owner) is Varying or is_ref(owner, Sort.PLAIN, Sort.DATA):
            return hasattr(actual(owner), self.pin(name))
        return objects.attribute(self, owner, self.pin(name)) is not MISSING
