"""Writes the statements of a nest. A value that is already at hand is not computed again.

A nest has no complex numbers. Here one is a value that stands in no block, and whose operands are its parts.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

from fusion.core.dtypes import BOOL, INT64, DType, complex_of, part_of
from fusion.core.nest import (
    EXACT,
    MOST_OPERANDS,
    Assign,
    Check,
    Fold,
    Origin,
    Roots,
    Slot,
    Statement,
    Store,
    Sweep,
    Value,
)
from fusion.core.operations import Op


class Place(NamedTuple):
    """A line of the user's, in the loop's own function or in a helper."""

    filename: str
    function: str
    line: int


class Fault(NamedTuple):
    """Why a check can fail. `function` raises Python's error for the operands, which have these `kinds`.

    Without one, the loop does what only Python can, such as growing an integer beyond 64 bits.
    """

    function: Callable[..., Any] | None
    kinds: tuple[type, ...]
    places: tuple[Place, ...]
    counters: tuple[str, ...]  # the variables whose values follow the operands


class Unreachable(Exception):
    """The path that is being written has ended in a check that always fails."""


def _parts(value: Value) -> tuple[Value, ...]:
    return value.args if value.dtype.kind == "c" else (value,)


class Builder:
    def __init__(self, refuse: Callable[[str], NoReturn], places: Callable[[], tuple[Place, ...]]) -> None:
        self.refuse = refuse
        self.start: list[Statement] = []
        self.body: list[Statement] = []
        self.faults: list[Fault] = []
        self.counters: dict[str, Value] = {}  # of the loops that are open, which a traceback shows
        self.written: set[Hashable] = set()  # roots
        self.stores = 0
        self.values = 0
        self.size = 0  # the operations that have been written
        self._places = places
        self._block = self.body
        self._sweep: Sweep | None = None
        self._at_start: dict[Hashable, Value] = {}
        self._known = collections.ChainMap({}, self._at_start)
        self._constants: dict[Hashable, Value] = {}
        self._versions: collections.Counter[Hashable] = collections.Counter()
        self._round: Hashable = None  # what a loop reads may have been written by its last round
        self._assumed: Value | None = None
        self._slots: dict[Slot, list[Slot]] = {}

    @property
    def block(self) -> list[Statement]:
        return self._block

    @property
    def round(self) -> Hashable:
        """Stands for the innermost loop."""
        return self._round

    def emit(self, statement: Any) -> Any:
        self._block.append(statement)
        return statement

    @contextlib.contextmanager
    def inside(self, block: list[Statement], repeats: bool = False) -> Iterator[None]:
        outer = self._block, self._known, self._round
        self._block, self._known = block, self._known.new_child()
        self._round = object() if repeats else self._round
        yield
        self._block, self._known, self._round = outer

    @contextlib.contextmanager
    def appending(self, block: list[Statement]) -> Iterator[None]:
        """For the end of a block that has been left, where no more is at hand than what is given."""
        outer = self._block, self._known
        self._block, self._known = block, collections.ChainMap({}, self._at_start)
        yield
        self._block, self._known = outer

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """For values that depend on parameters alone, and that any block may use."""
        outer = self._block, self._known
        self._block, self._known = self.start, collections.ChainMap(self._at_start)
        yield
        self._block, self._known = outer

    @contextlib.contextmanager
    def sweeping(self, count: Value) -> Iterator[Sweep]:
        """Values that are the same in all lanes go before the sweep."""
        self._sweep = sweep = Sweep(count)
        yield sweep
        self._sweep = None
        self._known.maps[0] = {key: value for key, value in self._known.maps[0].items() if not value.per_lane}
        self.emit(sweep)

    @contextlib.contextmanager
    def assuming(self, condition: Value) -> Iterator[None]:
        """What is computed within is used only if the condition holds, so only then can its checks fail."""
        outer = self._assumed
        self._assumed = condition if outer is None else self.both(outer, condition)
        yield
        self._assumed = outer

    def constant(self, number: Any, dtype: DType = INT64) -> Value:
        if dtype.kind == "c":
            return self.pair(*(self.constant(float(part), part_of(dtype)) for part in (number.real, number.imag)))
        key = dtype, repr(number)
        if key not in self._constants:
            self._constants[key] = Value(Origin.CONSTANT, dtype, (), number)
        return self._constants[key]

    def pair(self, real: Value, imag: Value) -> Value:
        return Value(Op.COMPLEX, complex_of(real.dtype), (real, imag))

    def slots_of(self, slot: Slot) -> list[Slot]:
        """Those that the nest has for it."""
        if slot.dtype.kind != "c":
            return [slot]
        return self._slots.setdefault(slot, [Slot(part_of(slot.dtype)) for _ in range(2)])

    def _of_parts(self, address: tuple[Value, ...]) -> list[tuple[Value, ...]]:
        """Where each part of a complex element is."""
        base, *steps = address
        offset, *stride = (self._whole(Op.MULTIPLY, each, 2) for each in steps)
        return [(base, offset, *stride), (base, self._whole(Op.ADD, offset, 1), *stride)]

    def _whole(self, op: Op, value: Value, number: int) -> Value:
        if value.known is not None:
            return self.constant(value.known + number if op is Op.ADD else value.known * number)
        return self.apply(op, INT64, value, self.constant(number), attribute=EXACT)

    def _on_complex(self, op: Op, dtype: DType, args: tuple[Value, ...]) -> Value:
        if op in (Op.COMPLEX, Op.REAL, Op.IMAG):
            return self.pair(*args) if op is Op.COMPLEX else args[0].args[op is Op.IMAG]
        if op not in (Op.ADD, Op.WHERE):
            self.refuse("this use of complex numbers has no machine code")
        parts = zip(*(each.args if each.dtype == dtype else (each, each) for each in args), strict=True)
        return self.pair(*(self.apply(op, part_of(dtype), *each) for each in parts))

    def remembered(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def fresh(self, op: Op | Origin, dtype: DType, *args: Value, attribute: Any = None) -> Value:
        value = Value(op, dtype, args, attribute)
        self.values += 1
        (self._sweep.body if value.per_lane and self._sweep is not None else self._block).append(value)
        self.size += op.row.cost if isinstance(op, Op) else 1  # type: ignore[union-attr]
        return value

    def apply(self, op: Op, dtype: DType, *args: Value, attribute: Any = None) -> Value:
        if dtype.kind == "c" or any(each.dtype.kind == "c" for each in args):
            return self._on_complex(op, dtype, args)
        return self.remembered((op, dtype, args, attribute), lambda: self.fresh(op, dtype, *args, attribute=attribute))

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype != dtype and dtype.kind == "c":
            parts = value.args if value.dtype.kind == "c" else (value, self.constant(0.0, part_of(dtype)))
            return self.pair(*(self.cast(each, part_of(dtype)) for each in parts))
        if value.dtype.kind == "c" and dtype == BOOL:
            return self.either(*(self.cast(each, BOOL) for each in value.args))
        if value.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize >= 4:  # a negative one wraps, as in NumPy
            wrapped = self.cast(self.cast(value, INT64), dtype)
            return self.choose(self.compare(Op.LESS, value, 0.0), wrapped, self.apply(Op.CAST, dtype, value))
        return value if value.dtype == dtype else self.apply(Op.CAST, dtype, value)

    def choose(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        if condition.known is not None or chosen is otherwise:
            return chosen if condition.known else otherwise
        return self.apply(Op.WHERE, chosen.dtype, condition, chosen, otherwise)

    def compare(self, op: Op, left: Value, right: Value | float) -> Value:
        return self.apply(op, BOOL, left, right if isinstance(right, Value) else self.constant(right, left.dtype))

    def negated(self, condition: Value) -> Value:
        if condition.known is not None:
            return self.constant(not condition.known, BOOL)
        return condition.args[0] if condition.op is Op.INVERT else self.apply(Op.INVERT, BOOL, condition)

    def both(self, first: Value, second: Value) -> Value:
        if first.known is not None or second.known is not None:
            known, other = (first, second) if first.known is not None else (second, first)
            return other if known.known else known
        return self.apply(Op.BITWISE_AND, BOOL, first, second)

    def either(self, first: Value, second: Value) -> Value:
        if first.known is not None or second.known is not None:
            known, other = (first, second) if first.known is not None else (second, first)
            return known if known.known else other
        return self.apply(Op.BITWISE_OR, BOOL, first, second)

    def read(self, slot: Slot) -> Value:
        if slot.dtype.kind == "c":
            return self.pair(*map(self.read, self.slots_of(slot)))
        return self.fresh(Origin.READ, slot.dtype, attribute=slot)

    def assign(self, slot: Slot, value: Value) -> None:
        for each in zip(self.slots_of(slot), _parts(value), strict=True):
            self.emit(Assign(*each))

    def load(self, dtype: DType, roots: Roots, *address: Value) -> Value:
        """`address` is a base and an offset, and in a sweep a stride."""
        if dtype.kind == "c":
            return self.pair(*(self.load(part_of(dtype), roots, *each) for each in self._of_parts(address)))
        origin = Origin.ROW if len(address) == 3 else Origin.LOAD
        key = origin, dtype, address, self._round, sum(self._versions[root] for root in roots)
        return self.remembered(key, lambda: self.fresh(origin, dtype, *address, attribute=roots))

    def note_write(self, roots: Roots) -> None:
        self.written |= roots
        self._versions.update(roots)

    def store(self, value: Value, roots: Roots, base: Value, offset: Value, stride: Value | None = None) -> None:
        second = None
        if value.dtype.kind == "c":
            places = self._of_parts((base, offset) if stride is None else (base, offset, stride))
            if stride is None or stride.known != 1:
                for part, place in zip(value.args, places, strict=True):
                    self.store(part, roots, *place)
                return
            (value, second), (_, offset, stride) = value.args, places[0]
        self.note_write(roots)
        self.size += 1
        store = Store(base, offset, value, roots, stride, None, second)
        (self._block if self._sweep is None else self._sweep.body).append(store)

    def pack(self, value: Value, keep: Value, roots: Roots, base: Value, offset: Value) -> None:
        """In a sweep: the elements that are kept go side by side, from that offset on."""
        assert self._sweep is not None
        first, *rest = _parts(value)
        self.note_write(roots)
        offset = self._whole(Op.MULTIPLY, offset, 2) if rest else offset
        self._sweep.body.append(Store(base, offset, first, roots, None, keep, *rest))

    def fold(self, fold: Fold) -> None:
        assert self._sweep is not None
        if fold.value.dtype.kind == "c" and fold.op is not Op.ADD:
            self.refuse("this reduction of complex numbers has no machine code")
        for slot, *values in zip(self.slots_of(fold.slot), _parts(fold.identity), _parts(fold.value), strict=True):
            self._sweep.body.append(Fold(slot, fold.op, *values))

    def abandon(self, reason: str) -> NoReturn:
        """After a check that cannot hold."""
        if self._assumed is not None or self._sweep is not None:
            self.refuse(reason)
        raise Unreachable

    def check(self, condition: Value, function: Callable[..., Any] | None, *operands: tuple[type, Value]) -> None:
        """Unless the condition holds, the loop ends as Python would: with what `function` raises for the operands."""
        if self._assumed is not None:
            condition = self.either(self.negated(self._assumed), condition)
        if condition.per_lane:
            self.refuse("an element of an array may raise an error")
        if not condition.known and (Check, condition) not in self._known:
            self._known[Check, condition] = condition
            shown = dict([*self.counters.items()][: 0 if function is None else MOST_OPERANDS - len(operands)])
            self.faults.append(Fault(function, tuple(kind for kind, _ in operands), self._places(), tuple(shown)))
            self.emit(Check(condition, len(self.faults), (*(value for _, value in operands), *shown.values())))
