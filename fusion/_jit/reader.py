"""Admits the values that a region reads, and writes the guards under which its record holds.

Only what is read is guarded: `table[3]`, and not the table. An object is known by its type and by the expression that
leads to it, so a replay keeps none alive.
"""

import collections
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import PLAIN_ARRAYS
from fusion._array.qarray import QArray, holding
from fusion._array.recorded_params import GivenParams
from fusion._array.registry import name_of
from fusion._array.storage import Storage
from fusion._array.trace import Fallback, run_under, user_frame
from fusion._array.varying import Varying
from fusion._jit import purity
from fusion._jit.obstacles import Cause, Experience, NotRecordable, Obstacle
from fusion._jit.script import Script
from fusion._jit.sizing import Sizing
from fusion._jit.tape import Tape
from fusion._jit.translation import TRANSLATORS, Translator
from fusion._jit.values import Ref, Sort, actual, is_ref
from fusion._run.devices import Placement
from fusion.core import host
from fusion.core.dtypes import Shape, is_storable
from fusion.core.layout import Layout
from fusion.core.libraries import labelling_library
from fusion.core.operations import Op
from fusion.core.sizes import Size
from fusion.core.trees import NUMBERS, Spec, is_named_tuple, is_number_type, key_of

SEQUENCES = (list, tuple, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)

_ALIGNED_AND_WRITEABLE = 0x500  # in `ndarray.flags.num`
_MOST_LINES = 40_000  # of guards: enough for some thousands of arrays, and half a second to compile
_MOST_NUMBERS = 256  # in one container. More are data, and belong in an array
_MOST_VALUES = 8  # at one position, each of which needs a record of its own
_MOST_IN_LIBRARY = 2  # values of an integer, which is likely a size. Such records take a tenth of a second each
_SIGNS = "add + sub - mul * truediv / floordiv // mod % pow ** eq == ne != lt < le <= gt > ge >="
_INFIX = {getattr(operator, name): sign for name, sign in zip(_SIGNS.split()[::2], _SIGNS.split()[1::2], strict=True)}


class RecordingOptions(NamedTuple):
    """With `insists`, array work becomes kernels whether that pays or not. `device` is as `jit` was given it.

    `long_loops` were too long to unroll, which took long to find out. Each has the count from which it is so.
    """

    placement: Placement
    relaxed: bool
    insists: bool
    device: str | None
    long_loops: dict[Hashable, float]


def form_of_array(array: Array) -> tuple[Any, ...]:
    """What a replay depends on in an `Array`, whose pending work this runs."""
    storage = array._storage
    if storage.node.op != Op.BUFFER:
        run_under(None, storage.recording.evaluate, [storage])
    node = storage.node
    where = storage.placement, node.attribute.backend
    return array._layout, node.size, node.dtype, array.dtype, where, array._role, array._writeable, array._is_scalar


class Reader:
    def __init__(self, script: Script, options: RecordingOptions, experience: Experience) -> None:
        self.script = script
        self.options = options
        self.experience = experience
        self.tape = Tape(options.placement)
        self.sizing = Sizing(script, experience)
        self.obstacle: Obstacle | None = None
        self.node: Hashable = None  # the syntax that is being recorded, if there is any
        self.line: tuple[str, int] | None = None  # the user's own line that led to it
        self.work = 0.0  # in operations on arrays, or what takes as long to record
        self.calls: dict[Hashable, float] = {}  # the functions that are open, with the work before each
        self.has_written = False  # to the caller's memory
        self.handlers = 0  # the `try` statements that are open
        self.filters = 0  # the blocks that are open in which a library hides warnings
        self.in_library = False  # whether the syntax is SciPy's or its like
        self.library_statements = 0  # that have been recorded
        self.rebound: set[str] = set()  # variables that the region has set, and that closures may share
        self.can_split = True  # whether the statements around an obstacle would still have regions
        self.error_handling: dict[str, Any] = {}  # of the `np.errstate` blocks that are open
        self.labels: dict[int, str] = {}  # by the id of the stand-in for an input: its variable
        self.given: dict[Storage, Any] = {}  # the caller's arrays
        self.odd: set[int] = set()  # the ids of stand-ins that may differ from their arrays in type or byte order
        self.late: set[str] = set()  # variables that are set only once steps have run
        self.translator: Translator | None = None  # once it has met a labelled array
        self._read: dict[str, Any] = {}
        self._admitted: dict[int, tuple[Any, str, Any]] = {}  # by id: the object, its variable and its stand-in
        self._kept: list[Any] = []
        self._required: set[str] = set()
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def release(self) -> None:
        """Let go of all that was read. Stand-ins and their tracer form cycles, which would be collected late."""
        for stand_in in self._kept:
            if type(stand_in) is Ref:
                object.__setattr__(stand_in, "target_", None)
        vars(self).clear()

    @property
    def position(self) -> Hashable:
        if self.node is not None:
            return self.node
        frame = user_frame()
        return frame.f_code.co_filename, frame.f_lineno

    def here(self, reason: str, advice: str = "") -> Fallback:
        frame = user_frame()
        return Fallback(reason, *(self.line or (frame.f_code.co_filename, frame.f_lineno)), advice)

    def give_up(self, reason: str, advice: str = "", cause: Cause = Cause.PYTHON) -> NoReturn:
        self.obstacle = self.obstacle or Obstacle(self.here(reason, advice), cause)
        raise NotRecordable

    def refuse(self, value: Any) -> NoReturn:
        self.give_up(f"{name_of(actual(value))} is not known to be free of side effects")

    def require(self, condition: str) -> None:
        if condition not in self._required:
            self._required.add(condition)
            self.script.require(condition)

    def read(self, text: str, value: Any) -> Any:
        """The stand-in for `value`, which the expression gives today."""
        if text not in self._read:
            if len(self.script.lines) > _MOST_LINES:
                self.give_up("too many values would have to be checked on each call", "Stack arrays of one shape.")
            self._read[text] = self.admit(self.script.assign(text), value)
        return self._read[text]

    def known(self, value: Any) -> Any:
        """The stand-in for an object that the replay may keep, and so need not check."""
        if purity.is_constant(value):
            return value
        if id(value) not in self._admitted:
            label, sort = self.script.name(value), Sort.FIXED if purity.is_fixed(value) else Sort.OBJECT
            self._admitted[id(value)] = value, label, Ref(self, sort, label, value)
        return self._admitted[id(value)][2]

    def admit(self, label: str, value: Any) -> Any:
        kind, name = type(value), self.script.name
        if is_number_type(kind) or purity.is_plain(value):
            self.require(f"type({label}) is {name(kind)}")
            return Varying(self, label, value) if is_number_type(kind) else Ref(self, Sort.PLAIN, label, value)
        if kind is not tuple and purity.is_constant(value):
            by_value = isinstance(value, np.dtype) or purity.package_of(kind) == "fusion"
            alike = f" or type({label}) is {name(kind)} and {label} == {name(value)}" if by_value else ""
            self.require(f"({label} is {name(value)}{alike})")
            return value
        if purity.is_fixed(value):
            is_method = isinstance(getattr(value, "__self__", None), np.ufunc)
            self.require(f"{label} {'==' if is_method else 'is'} {name(value)}")
            return self.known(value)
        if id(value) in self._admitted and kind is not Spec:
            _, first, stand_in = self._admitted[id(value)]
            self.require(f"{label} is {first}")
            return stand_in
        self.require(f"type({label}) is {name(kind)}")
        stand_in = self._stand_in(label, value)
        self._admitted[id(value)] = value, label, stand_in
        self.keep(stand_in, label)
        return stand_in

    def keep(self, stand_in: Any, label: str | None) -> None:
        """Keep a stand-in alive, so that its id stays its own. `label` is its variable, if it has one."""
        self._kept.append(stand_in)
        if label is not None:
            self.labels[id(stand_in)] = label

    def _stand_in(self, label: str, value: Any, holder: str | None = None) -> Any:
        kind, layout, memory = type(value), None, None
        if kind is QArray:
            return self._of_qarray(label, value)
        if issubclass(kind, Array):
            if value._role is not Role.ARRAY:
                self.give_up("an array is left over from another region")
            layout, memory = self.sizing.of_array(label, value)
            form = self.script.name((layout, math.prod(memory), *form_of_array(value)[2:]))
            self.require(f"{self.script.call(form_of_array, label)} == {form}")
        elif kind in PLAIN_ARRAYS:
            layout = self.sizing.of_ndarray(label, value)
            self.require_form(label, value, layout)
        elif labelling_library(kind) is not None:
            self.translator = self.translator or TRANSLATORS[0](self)
            return Ref(self, Sort.LABELLED, label, value)
        elif kind is not Spec:
            return Ref(self, Sort.OBJECT, label, value)
        if not is_storable(value.dtype.newbyteorder("=")):
            if value.dtype.hasobject or kind is np.memmap:
                self.give_up(f"there are no kernels for {value.dtype} data")
            example = np.broadcast_to(np.ones((), value.dtype), value.shape) if kind is Spec else value
            return Ref(self, Sort.DATA, label, example)
        stand_in = self.tape.add_input(label, value, holder, sized=layout, memory=memory)
        self.given[stand_in._storage] = value
        if kind is np.memmap or (kind is np.ndarray and not host.is_addressable(value)):
            self.odd.add(id(stand_in))
        return stand_in

    def _of_qarray(self, label: str, value: QArray) -> QArray:
        codes, params, own = self.script.assign(f"{label}._codes"), value._params, f"{label}._params"
        self.require(f"type({codes}) is {self.script.name(type(value._codes))}")
        stand_in = self._stand_in(codes, value._codes, f"{label}._held")
        if self.variety(params) == 1 or type(value._codes) is Spec:
            return holding(stand_in, self.read(own, params))

        @functools.cache
        def read(name: str) -> Any:
            if params._held is None:
                return self.read(f"{own}.{name}", getattr(params, name))
            held = f"{own}._held[{('scale', 'zero_point').index(name)}]"
            return self._stand_in(self.script.assign(f"{own}.{name}"), getattr(params, name), held)

        self.require(f"{own}._form == {self.script.name(params._form)}")
        array = holding(stand_in, GivenParams(params._form, lambda: self.read(own, params), read))
        array._transposed = lambda: self.read(f"{label}.T", run_under(None, getattr, value, "T"))
        return array

    def require_form(self, label: str, array: Any, sized: Layout | None = None) -> None:
        """`sized` is its layout, if that varies."""
        form = array.shape, array.strides
        if sized is not None:
            self.sizing.layouts[label] = sized
            form = sized.shape, tuple(stride * array.itemsize for stride in sized.strides)
        shape, strides, dtype = self.script.names(*form, array.dtype)
        self.script.require(
            f"{label}.shape == {shape}",
            f"{label}.strides == {strides}",
            f"({label}.dtype is {dtype} or {label}.dtype == {dtype})",
            f"{label}.flags.num & {_ALIGNED_AND_WRITEABLE} == {array.flags.num & _ALIGNED_AND_WRITEABLE}",
        )

    def text(self, value: Any) -> str:
        """The replay's expression for a number, a `Ref`, an input or a constant, or a tuple, list or slice of those."""
        kind = type(value)
        if kind is Varying or kind is Ref:
            return str(value._name if kind is Varying else value.label_)
        if kind is list or (kind is tuple and not purity.is_constant(value)):
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"[{items}]" if kind is list else f"({items})"
        if kind is slice and not purity.is_constant(value):
            return f"slice({', '.join(map(self.text, (value.start, value.stop, value.step)))})"
        return self.labels.get(id(value)) or self.script.name(value)

    def is_static(self, value: Any) -> bool:
        """Whether a replay has this value before any step runs, and it holds no array and no code."""
        kind = type(value)
        if kind in (tuple, list, slice):
            return all(map(self.is_static, (value.start, value.stop, value.step) if kind is slice else value))
        return kind is Varying or (value.sort_ is Sort.PLAIN if kind is Ref else purity.is_constant(value))

    def varies(self, value: Any) -> bool:
        """Of a static value: whether it may be another on another call."""
        kind = type(value)
        if kind in (tuple, list, slice):
            return any(map(self.varies, (value.start, value.stop, value.step) if kind is slice else value))
        return kind is Varying or kind is Ref

    def hoist(self, function: Callable[..., Any], /, *operands: Any, **keywords: Any) -> Any:
        """The stand-in for the outcome of a call without effects, which a replay makes before its steps."""
        texts = [*map(self.text, operands), *(f"{key}={self.text(each)}" for key, each in keywords.items())]
        sign = None if self.error_handling or len(texts) != 2 else _INFIX.get(function)
        text = f"{texts[0]} {sign} {texts[1]}" if sign else self.script.call(self.quietly(function), *texts)
        if text in self._read:
            return self._read[text]
        self.work += 1 / 16
        value = function(*map(actual, operands), **{key: actual(each) for key, each in keywords.items()})
        is_mutable = type(value) in (list, np.ndarray)  # so two calls must not give one object
        outcome = self.admit(self.script.assign(text), value) if is_mutable else self.read(text, value)
        self.sizing.derive(outcome, function, operands)
        return outcome

    def shape_of(self, array: Any) -> Shape:
        """That of a stand-in, also for data that has no kernels."""
        if type(array) is not Ref:
            return array.shape  # type: ignore[no-any-return]
        return self.sizing.layouts.get(array.label_, array.target_).shape

    def shown(self, value: Any) -> Any:
        """What an operator gives, as the user's code sees it: a size that varies is a number like any other."""
        return self.sizing.shown(self, value)

    def quietly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A replay does not enter the region's `with np.errstate(...)`, and would warn."""
        return np.errstate(**self.error_handling)(function) if self.error_handling else function

    def variety(self, value: Any) -> int:
        """How many values the recordings of this site have had at this point, today's included."""
        position = self.position
        self._visits[position] += 1
        seen = self.experience.seen.setdefault((position, self._visits[position]), set())
        if len(seen) <= _MOST_VALUES:
            seen.add(hash(key_of(actual(value))))
        return len(seen)

    def pin(self, value: Any) -> Any:
        """Today's value of a static one, which a replay will check."""
        kind = type(value)
        if kind in (tuple, list):
            return kind(map(self.pin, value))
        if kind is slice:
            return slice(*self.pin((value.start, value.stop, value.step)))
        if kind is Size:
            return self.pin(self.shown(value))
        if kind is not Varying and not is_ref(value, Sort.PLAIN):
            return value
        label, today = self.text(value), actual(value)
        is_float = isinstance(today, float | np.floating)
        is_exact = isinstance(today, int | np.integer | str | bytes) or (is_float and 0 < abs(today) <= math.inf)
        if is_exact:
            condition = f"{label} == {self.script.name(today)}"
        else:
            condition = f"{self.script.call(key_of, label)} == {self.script.name(key_of(today))}"
        if label not in self._required:
            most = _MOST_IN_LIBRARY if self.in_library and isinstance(today, int) else _MOST_VALUES
            if self.variety(value) > most and self.can_split and not self.options.insists:
                self.give_up("the work depends on a value that keeps changing")
            self._required.add(label)
            self.require(condition)
            self.sizing.pin(label)
        return today

    def as_size(self, value: Any) -> Any:
        """An integer, or a slice of them, for an operator that takes sizes: a `Size`, or else its value, pinned."""
        if type(value) is slice:
            return slice(*map(self.as_size, (value.start, value.stop, value.step)))
        size = self.sizing.size(value, self.node) if type(value) is Varying else value if type(value) is Size else None
        return self.pin(value) if size is None else size

    def opened(self, value: Any) -> Any:
        """For one of the caller's containers, a copy with the stand-ins of its items. Anything else as it is."""
        if not is_ref(value, Sort.OBJECT):
            return value
        target, label = value.target_, value.label_
        kind = type(target)
        if kind is set and all(map(purity.is_constant, target)):
            return {self.pin(item) for item in self.opened(self.hoist(list, value))}
        if kind not in (*SEQUENCES, *MAPPINGS) and not is_bare_tuple(kind):
            return value
        if len(target) > _MOST_NUMBERS and sum(type(each) in NUMBERS for each in target) > _MOST_NUMBERS:
            self.require(f"len({label}) > {_MOST_NUMBERS}")
            self.give_up(f"a long {kind.__name__} of numbers is read", "Make an array of it once.")
        count = self.pin(self.hoist(len, value))
        if kind in MAPPINGS:
            if not purity.is_constant(keys := tuple(target)):
                self.give_up("a dict has keys that cannot be guarded")
            as_key = tuple if all(type(key) is str for key in keys) else lambda keys: key_of(tuple(keys))
            self.require(f"{self.script.call(as_key, label)} == {self.script.name(as_key(keys))}")
            copy = {key: self.read(f"{label}[{self.script.name(key)}]", target[key]) for key in keys}
            return collections.OrderedDict(copy) if kind is collections.OrderedDict else copy
        items = [self.read(f"{label}[{n}]", target[n]) for n in range(count)]
        if kind is collections.deque:
            return kind(items, self.pin(self.read(f"{label}.maxlen", target.maxlen)))
        return tuple.__new__(kind, items) if issubclass(kind, tuple) else items

    def lower(self, value: Any) -> Any:
        """The value as NumPy's functions can take it: its only stand-ins are arrays and numbers."""
        kind = type(value)
        if kind is Ref:
            if value.sort_ is Sort.OBJECT and (copy := self.opened(value)) is not value:
                return self.lower(copy)
            if value.sort_ in (Sort.OBJECT, Sort.MADE, Sort.LABELLED):
                self.give_up(f"a {type(value.target_).__name__} is given to NumPy")
            return value.target_ if value.sort_ is Sort.FIXED else self.pin(value)
        if kind is dict:
            return {key: self.lower(item) for key, item in value.items()}
        if kind in SEQUENCES:
            return kind(map(self.lower, value))
        return tuple.__new__(kind, map(self.lower, value)) if is_named_tuple(kind) else value


def is_bare_tuple(kind: Any) -> bool:
    """Whether this is a named tuple whose items are read as those of any tuple."""
    special = ("__getitem__", "__iter__", "__len__", "__getattribute__")
    return is_named_tuple(kind) and all(getattr(kind, name) is getattr(tuple, name) for name in special)
