"""The numbers, arrays and lists that a nest is given, with their guards. Extents are parameters like any other."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from fusion._array.varying import Varying, peek
from fusion._jit.aliasing import any_overlap, overlap
from fusion._jit.loops import thresholds
from fusion._jit.loops.bounds import Limits, Polynomial
from fusion._jit.loops.integers import WORD, dtype_for, rung
from fusion._jit.loops.scalars import KINDS, NUMPY_KINDS, Number, dtype_of
from fusion._jit.loops.views import LONGEST_AXIS, Indexing, View
from fusion._jit.reader import Reader
from fusion._jit.values import Ref
from fusion.core.dtypes import INT64, DType, part_of
from fusion.core.nest import Origin, Value

TEXTS: dict[type, type] = {str: str, bytes: int}  # with the type of their items
_C_ORDER, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # in `ndarray.flags.num`
_MOST_PAIRS = 16  # of arrays that are compared each with each


class Given(NamedTuple):
    """An array, or the copy that stands for a list. `label` is its variable in the replay, and `source` the list's."""

    label: str
    today: Any
    view: View
    source: str | None = None


def has_distinct_elements(array: Any) -> bool:
    """May be False for exotic strides where no element is addressed twice."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return False
        reach += (extent - 1) * stride
    return True


def array_of(items: Any, kind: type) -> Any:
    """It raises for other items than numbers of this type."""
    if type(items) in TEXTS:
        data = items.encode("utf-32-le", "surrogatepass") if kind is str else items
        return np.frombuffer(data, "<u4" if kind is str else np.uint8)
    if set(map(type, items)) - {kind}:
        raise TypeError
    return np.array(items, dtype_of(kind))


def kind_of_items(items: Any) -> type | None:
    """The type of the numbers in a list or a tuple, if an array can hold them all."""
    if type(items) in TEXTS:
        return TEXTS[type(items)]
    kind = type(items[0]) if len(items) else None
    is_plain = kind in (bool, int, float, complex, *NUMPY_KINDS) and all(type(each) is kind for each in items)
    return kind if is_plain and (kind is not int or WORD[0] <= min(items) <= max(items) <= WORD[1]) else None


class Inputs:
    def __init__(self, reader: Reader, indexing: Indexing) -> None:
        self.reader, self.script, self.indexing = reader, reader.script, indexing
        self.integers, self.prover = indexing.integers, indexing.integers.prover
        self.parameters: dict[str, Value] = {}  # by the replay's expression
        self.arrays: list[Given] = []
        self._extents: dict[int, Value] = {}  # by today's value
        self.lists: list[Ref] = []  # of which there are copies
        self._lists: dict[str, View] = {}

    def parameter(self, text: str, dtype: DType) -> Value:
        if text not in self.parameters:
            self.parameters[text] = value = Value(Origin.PARAMETER, dtype, (), len(self.parameters))
            value.serial = -len(self.parameters)  # older than any loop
        return self.parameters[text]

    def integer(self, text: str, today: int, limits: tuple[int, int] | None = None) -> Value:
        """One that proofs may rest on."""
        if text not in self.parameters:
            low, high = limits or rung(today, today)
            self.reader.require(f"{low} <= {text} <= {high}")
            value = self.integers.atom(self.parameter(text, dtype_for(low, high)), Limits(low, high))
            self.prover.parameters[value] = text, today
        return self.parameters[text]

    def computed(self, polynomial: Polynomial) -> Value:
        """An estimate, which the replay works out from the parameters."""
        return self.parameter(f"max(0, min({self.prover.text(polynomial)}, {2**31}))", INT64)

    def number(self, varying: Varying) -> Number | None:
        text, today = self.reader.text(varying), peek(varying)
        kind = type(today)
        if kind is int and not WORD[0] <= today < 2**64:
            return Number(int, self.integers.constant(self.reader.pin(varying)))
        if kind is int:
            return Number(int, self.integer(text, today))
        if kind not in KINDS:
            return None
        dtype = np.dtype(kind)
        if dtype.kind == "c":
            parts = (self.parameter(f"{text}.{name}", part_of(dtype)) for name in ("real", "imag"))
            return Number(kind, self.indexing.builder.pair(*parts))
        if dtype.kind in "iu" and dtype != np.uint64:
            return Number(kind, self.integers.typed(self.integer(f"int({text})", int(today)), dtype))
        return Number(kind, self.parameter(text, dtype))

    def _extent(self, text: str, today: int) -> Value:
        """Short axes are unrolled. Others that are equal today are taken to be so, which proves that they match."""
        if today <= thresholds.SHORT_AXIS:
            self.reader.require(f"{text} == {today}")
            return self.integers.constant(today)
        if today in self._extents:
            self.reader.require(f"{text} == {self.prover.parameters[self._extents[today]][0]}")
        else:
            self._extents[today] = self.integer(text, today, (0, 2**31 - 1 if today < 2**31 else LONGEST_AXIS))
        return self._extents[today]

    def _stride(self, text: str, today: int, width: int) -> Value:
        self.reader.require(f"{text} {'==' if today == width else '!='} {width} and not {text} % {width}")
        limits = -LONGEST_AXIS, LONGEST_AXIS
        return self.indexing.one if today == width else self.integer(f"({text} // {width})", today // width, limits)

    def array(self, label: str, array: Any) -> View:
        reader, dtype, flags = self.reader, array.dtype, array.flags.num
        name, mask = self.script.name(dtype), _C_ORDER | _ALIGNED | _WRITEABLE
        reader.require(f"({label}.dtype is {name} or {label}.dtype == {name}) and {label}.ndim == {array.ndim}")
        reader.require(f"{label}.flags.num & {mask} == {flags & mask}")
        if dtype.type not in NUMPY_KINDS or not dtype.isnative or not array.ndim:
            reader.give_up(f"there is no machine code for {dtype} data{'' if array.ndim else ' without axes'}")
        if not flags & _ALIGNED or any(stride % dtype.itemsize for stride in array.strides):
            reader.give_up("there is no machine code for data that is not aligned")
        extents = [self.script.variable() for _ in array.shape]
        self.script.lines.append(f"{', '.join(extents)}, = {label}.shape")
        shape = tuple(map(self._extent, extents, array.shape))
        if flags & _C_ORDER:
            strides = self.indexing.dense_strides(shape, at_start=True)[1:]
        else:
            texts = [self.script.assign(f"{label}.strides[{axis}]") for axis in range(array.ndim)]
            strides = tuple(self._stride(*each, dtype.itemsize) for each in zip(texts, array.strides, strict=True))
        view = self._view(dtype, shape, strides, bool(flags & _WRITEABLE))
        shared = {root for each in self.arrays if overlap(each.today, array) for root in each.view.roots}
        view.roots = frozenset(shared) or view.roots
        self.arrays.append(Given(label, array, view))
        return view

    def _view(self, dtype: DType, shape: tuple[Value, ...], strides: tuple[Value, ...], writeable: bool) -> View:
        position = len(self.arrays)
        base, identity = Value(Origin.ADDRESS, INT64, (), position), self.integers.constant(position + 1)
        view = View(dtype, base, self.indexing.zero, shape, strides, frozenset([position]), identity, writeable)
        view.born = -1
        return view

    def listed(self, container: Ref) -> View | Ref:
        """The copy of the caller's list or tuple of numbers, or string. One that holds anything else stays as it is."""
        label, items = container.label_, container.target_
        if label not in self._lists:
            if (kind := kind_of_items(items)) is None:
                return container
            shape = (self._extent(self.script.assign(f"len({label})"), len(items)),)
            dtype = array_of(items[:0], kind).dtype
            self._lists[label] = view = self._view(dtype, shape, (self.indexing.one,), type(items) is list)
            view.kind, view.container = kind, type(items)
            self.lists.append(container)
            self.arrays.append(Given(self.script.variable(), items, view, label))
        return self._lists[label]

    def copy_lists(self) -> None:
        """After all guards, since it takes time."""
        for label, _, view, source in self.arrays:
            if source is not None:
                self.script.lines.append(f"{label} = {self.script.call(array_of, source, self.script.name(view.kind))}")

    def require_apart(self, written: list[Given]) -> None:
        """What is written to overlaps neither itself, nor any array but those that it shares a root with."""
        for each in (x for x in written if x.source is None and not x.today.flags.c_contiguous):
            if not has_distinct_elements(each.today):
                self.reader.give_up("an array that overlaps itself is written to")
            self.reader.require(self.script.call(has_distinct_elements, each.label))
        arrays = [each for each in self.arrays if each.source is None]
        changed = {each.label for each in written}
        pairs = [(a, b) for a, b in itertools.combinations(arrays, 2) if {a.label, b.label} & changed]
        apart = [(a.label, b.label) for a, b in pairs if not a.view.roots & b.view.roots]
        if len(apart) == len(pairs) > _MOST_PAIRS:
            groups = (", ".join(x.label for x in arrays if (x.label in changed) == side) for side in (True, False))
            self.reader.require(f"not {self.script.call(any_overlap, *(f'[{group}]' for group in groups))}")
            return
        for pair in apart:
            self.reader.require(f"not {self.script.call(overlap, *pair)}")
