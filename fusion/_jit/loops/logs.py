"""Appending to the caller's lists. A nest writes records, of which Python makes the items afterwards."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fusion._jit.loops.bounds import Limits
from fusion._jit.loops.carriers import Carrier, Form, MaybeForm, ScalarForm, TupleForm
from fusion._jit.loops.outputs import records_decoder
from fusion._jit.loops.recorder import CELLS, LoopRecorder
from fusion._jit.loops.views import LONGEST_AXIS, View
from fusion._jit.values import Ref
from fusion.core.dtypes import INT64, DType, HostArray
from fusion.core.nest import Origin, Roots, Slot, word_dtype
from fusion.core.operations import Op

_LOGS, _KINDS = "lists", "the kinds of their items"  # the places of lessons


class Heap(NamedTuple):
    """`length` things at `address`."""

    address: Slot
    length: Slot


class Log(NamedTuple):
    """A record has the carrier's slots. With a `dtype`, it is the shape of the next array in `elements`."""

    target: Ref
    carrier: Carrier
    records: Heap
    dtype: DType | None
    elements: Heap

    def decoder(self) -> Callable[[Any, dict[int, HostArray]], list[Any]]:
        """It takes a word for each slot of the two heaps."""
        records, dtype = records_decoder(self.carrier), self.dtype

        def decode(words: Any, buffers: dict[int, HostArray]) -> list[Any]:
            address, count, place, length = (next(words) for _ in range(4))
            items = records(buffers[address], count) if count else []
            if dtype is None or not count:
                return items
            values, end = np.frombuffer(buffers[place] if length else b"", dtype, length), 0
            if items.count(items[0]) == count:
                return [*map(np.ndarray.copy, values.reshape(count, *items[0]))]
            return [values[end : (end := end + math.prod(shape))].reshape(shape).copy() for shape in items]

        return decode


def _holds_only_numbers(form: Form) -> bool:
    if isinstance(form, TupleForm | MaybeForm):
        return all(map(_holds_only_numbers, form.items if isinstance(form, TupleForm) else [form.present]))
    return isinstance(form, ScalarForm)


class Logs:
    def __init__(self, tracer: LoopRecorder) -> None:
        self.tracer = tracer
        self.of: dict[int, Log] = {}  # by the id of the list
        self._asked: set[int] = set()  # the ids of the lists whose last item has been read
        self._begun: set[Hashable] = set()
        self._still_read: set[int] = set()  # the roots of arrays that are copied into a log while others hold them

    def append(self, target: Ref, value: Any, /) -> None:
        tracer, key = self.tracer, id(target.target_)
        array = value = tracer.settled(value)
        is_read = self._is_read(key, key in self._asked)
        if is_read and tracer.lessons.learn(CELLS, (_LOGS, key), tracer.forms.of(value)) == self._last(target).form:
            self._last(target).assign(value)
        if type(array) is View:
            self._take(array, is_read)
            value = tuple(map(tracer.whole, array.shape))
        form = tracer.lessons.learn(_LOGS, key, tracer.forms.of(value))
        if tracer.lessons.learn(_KINDS, key, tracer.forms.of(array)) is None or not _holds_only_numbers(form):
            tracer.give_up("what is appended to a list is not always numbers, or arrays of one kind")
        if type(value) is list:
            tracer.give_up("a list is appended to a list")
        if key not in self.of:
            records, elements = (Heap(Slot(INT64), Slot(INT64)) for _ in range(2))
            dtype = array.dtype if type(array) is View else None
            self.of[key] = Log(target, Carrier(tracer.forms, form), records, dtype, elements)
        tracer.effects += 1
        if form == (log := self.of[key]).carrier.form:
            self._write_record(log, value)
            if type(array) is View:
                self._write_elements(log, array)

    def _is_read(self, key: int, is_seen_to_be: bool) -> bool:
        """Whether the nest both appends to the list and reads its last item."""
        if is_seen_to_be:
            self.tracer.lessons.note((_LOGS, key))
        return (_LOGS, key) in self.tracer.lessons.changed

    def last(self, target: Ref) -> Any:
        """`target[-1]`, if the nest appends to it."""
        self._asked.add(key := id(target.target_))
        return self._last(target).read() if self._is_read(key, key in self.of) else NotImplemented

    def _last(self, target: Ref) -> Carrier:
        """It is kept as an attribute would be."""
        tracer, key = self.tracer, (_LOGS, id(target.target_))
        if key not in self._begun:
            self._begun.add(key)
            tracer.require(f"{'' if target.target_ else 'not '}{target.label_}")
            if not target.target_:
                tracer.give_up("the last item is read of a list that may be empty")
            tracer.keep_in(
                key, tracer.settled(tracer.read(f"{target.label_}[-1]", target.target_[-1])), "a list's last item"
            )
        return tracer.attributes[key]

    def _take(self, array: View, is_read: bool) -> None:
        """The list gets a copy, so nothing may tell that from the array itself."""
        tracer = self.tracer
        if tracer.sweeps.unlisted.pop(id(array), (array, self))[1] is not tracer.builder.round:
            tracer.give_up("an array is appended to a list that is no new one of this round, as a copy would be")
        self._still_read.update(root for root in array.roots if is_read or tracer.held_bases(root, afterwards=True))

    def require_unchanged(self, kept: Roots) -> None:
        """`kept` are the roots of the arrays that outlive the loop."""
        if self._still_read & (kept | self.tracer.sweeps.rewritten):
            self.tracer.give_up("an array that is appended to a list may change later, as a copy would not")

    def _grown(self, heap: Heap, count: Any, item_bytes: int) -> tuple[Any, Any]:
        """Its address, and its length before."""
        builder = self.tracer.builder
        earlier = builder.read(heap.length)
        builder.assign(heap.length, later := builder.apply(Op.ADD, INT64, earlier, count))
        size = builder.apply(Op.MULTIPLY, INT64, later, builder.constant(item_bytes))
        name = _LOGS, [each for log in self.of.values() for each in (log.records, log.elements)].index(heap)
        builder.assign(heap.address, base := builder.fresh(Origin.RESERVE, INT64, size, attribute=name))
        return base, earlier

    @property
    def _roots(self) -> Roots:
        return frozenset([self.tracer.lessons.root(_LOGS)])

    def _write_record(self, log: Log, value: Any) -> None:
        builder, slots = self.tracer.builder, list(log.carrier.all_slots)
        log.carrier.assign(value)
        base, earlier = self._grown(log.records, self.tracer.sweeps.one, 8 * max(len(slots), 1))
        start = builder.apply(Op.MULTIPLY, INT64, earlier, builder.constant(len(slots)))
        for n, slot in enumerate(slots):
            offset = builder.apply(Op.ADD, INT64, start, builder.constant(n))
            builder.store(builder.cast(builder.read(slot), word_dtype(slot.dtype)), self._roots, base, offset)

    def _write_elements(self, log: Log, array: View) -> None:
        sweeps = self.tracer.sweeps
        size, *strides = sweeps.dense_strides(array.shape)
        base, earlier = self._grown(log.elements, size, array.dtype.itemsize)
        start = sweeps.integers.atom(earlier, Limits(0, LONGEST_AXIS))
        sweeps.fill(View(array.dtype, base, start, array.shape, tuple(strides), self._roots, array.identity), array)
