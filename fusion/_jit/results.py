"""The replay's expressions for values that Python gets: the results of a region, and the operands of a host call."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

from fusion._array.array import Array
from fusion._array.qarray import QArray, holding
from fusion._array.recorded_params import RecordedParams
from fusion._array.trimming import axes_in_memory
from fusion._array.varying import Varying
from fusion._jit import purity
from fusion._jit.reader import Reader
from fusion._jit.tape import Returned, Selected
from fusion._jit.values import Method, Ref, Sort, Truth
from fusion._ops.masking import Selection, counted, has_room, packed, same_mask, whole_of
from fusion.core.sizes import Size
from fusion.core.trees import instance, is_named_tuple
from fusion.quant.parameters import QParams

_BUILT = (Sort.MADE, Sort.LABELLED)


class Describer:
    """Each array is named by a variable, which the replay sets before it evaluates the expressions."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.script = reader.script
        self.arrays: dict[str, Array] = {}
        self.selections: dict[str, tuple[Array, Array, tuple[int, ...]]] = {}  # each one's room, count and axes
        self._counts: list[tuple[Array, Array]] = []  # each with its mask
        self.nests_arrays = False  # whether one of them ends up inside another object
        self._names: dict[int, tuple[Any, str | None]] = {}  # by id; None while it is being described

    def describe(self, value: Any) -> str:
        kind = type(value)
        if kind is Size:  # from a function without source
            return self.script.name(value)
        if id(value) in self.reader.labels or kind is Varying or (kind is Ref and value.sort_ not in _BUILT):
            return self.reader.text(value)
        if kind is not Ref and not issubclass(kind, Array) and purity.is_constant(value):
            return self.script.name(value)
        if id(value) in self._names:
            return self._names[id(value)][1] or self.reader.give_up("a container holds itself")
        name = self.script.variable()
        if has_room(value) and value.origin is None:
            room, count = packed(value), self._count_of(value.mask)
            self._names[id(value)] = value, name
            self.selections[name] = room, count, axes_in_memory(room, value.selected_axis)
            return name
        if issubclass(kind, Array) and (whole_of(value) is None or value.origin is None):
            self._check(value)
            self._names[id(value)], self.arrays[name] = (value, name), value
            return name
        self._names[id(value)] = value, None
        text = self._built(value)
        self._names[id(value)] = value, name
        return f"({name} := {text})"

    def _count_of(self, mask: Array) -> Array:
        count = next((count for count, other in self._counts if same_mask(mask, other)), None)
        if count is None:
            self._counts.append((count := counted(mask), mask))
        return count

    def _check(self, array: Array) -> None:
        storage = array._storage
        given = self.reader.tape.inputs.get(storage)
        if storage.imitation:
            self.reader.give_up("a view begins at a position that is computed")
        if id(array) in self.reader.odd or (
            given is not None and (given.form == "packed" or given.slot in self.reader.tape.copied)
        ):
            self.reader.give_up("a view is kept of an array that kernels cannot use where it lies")

    def _items(self, values: Any) -> str:
        values = list(values)
        self.nests_arrays |= any(issubclass(type(each), Array | QArray) for each in values)
        return "".join(f"{self.describe(each)}, " for each in values)

    def _pairs(self, mapping: Any) -> str:
        return "{" + "".join(f"{self.describe(key)}: {self._items([item])}" for key, item in mapping.items()) + "}"

    def _built(self, value: Any) -> str:
        kind, call, name = type(value), self.script.call, self.script.name
        if kind is Selection:
            return call(value.origin.taking, self.describe(value.origin.base))
        if kind is Ref and value.sort_ is Sort.LABELLED:
            assert self.reader.translator is not None
            self.nests_arrays = True
            return self.reader.translator.describe(value, self.describe)
        if kind is Ref:
            made = value.target_
            attributes = attributes_of(made)
            return call(instance, name(type(made)), name(tuple(attributes)), f"[{self._items(attributes.values())}]")
        if kind in (tuple, list):
            return f"({self._items(value)})" if kind is tuple else f"[{self._items(value)}]"
        if kind in (set, frozenset):
            return call(kind, f"[{self._items(value)}]")
        if kind is collections.deque:
            return call(kind, f"[{self._items(value)}]", name(value.maxlen))
        if kind in (dict, collections.OrderedDict):
            return self._pairs(value) if kind is dict else call(kind, self._pairs(value))
        if is_named_tuple(kind):
            return call(tuple.__new__, name(kind), f"[{self._items(value)}]")
        if kind is functools.partial:
            return call(kind, self._items([value.func, *value.args]) + f"**{self._pairs(value.keywords)}")
        parts: dict[type, Callable[[], tuple[Any, ...]]] = {
            QArray: lambda: (holding, value._codes, value.params),
            RecordedParams: lambda: (QParams, *value.arguments()),
            Truth: lambda: (bool, value.array),
            slice: lambda: (slice, value.start, value.stop, value.step),
            Method: lambda: (getattr, value.owner, value.name),
            types.MethodType: lambda: (types.MethodType, value.__func__, value.__self__),
        }
        if kind not in parts:
            self.reader.give_up(f"a {kind.__name__.lower()} is made, and is used later")
        function, *operands = parts[kind]()
        return call(function, self._items(operands))

    def computed(self, with_writes: bool) -> dict[str, Returned | Selected]:
        if with_writes and self.reader.translator is not None:
            self.reader.translator.finish()
        parts = [part for room, count, _ in self.selections.values() for part in (room, count)]
        planned = iter(self.reader.tape.computed([*self.arrays.values(), *parts], with_writes))
        found: dict[str, Returned | Selected] = {name: next(planned) for name in self.arrays}
        for name, (room, _, axes) in self.selections.items():
            found[name] = Selected(next(planned).slot, next(planned).slot, axes, room._role)
        return found


def attributes_of(made: Any) -> dict[str, Any]:
    """Those that are stored in an instance, in its slots too."""
    state: Any = object.__getstate__(made)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}
