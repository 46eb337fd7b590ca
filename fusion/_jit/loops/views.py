"""Arrays in a nest. Their dtypes and numbers of axes are fixed; their addresses, extents and strides are values."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusion._jit.loops.bounds import Limits, Polynomial
from fusion._jit.loops.builder import Builder
from fusion._jit.loops.integers import Integers
from fusion._jit.loops.scalars import Dynamic
from fusion.core.dtypes import INT64, UINT64, DType
from fusion.core.nest import Branch, Origin, Roots, Slot, Value, now
from fusion.core.operations import Op

Index = Sequence[Value]
Positions = tuple[Polynomial | None, ...]  # on each axis of an array, where they are known

LONGEST_AXIS = 2**48
NEW = 0  # an identity. Those of the caller's own array objects count up from it, and those of views count down.


class Cut(NamedTuple):
    """What a view takes of an axis: one position, or those from there on that its own `axis` goes through."""

    start: Value
    axis: int | None = None
    step: Value | None = None


@dataclass(eq=False, repr=False)
class View(Dynamic):
    """`identity` says which object Python would get. A view of another has that as its `parent`, and unless it has a
    new shape, a cut for each of the parent's axes. One that is read from a variable `stands_for` all that may be there.

    One that is the copy of a `container`, such as a list, has items of this `kind`.
    """

    dtype: DType
    base: Value
    offset: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    roots: Roots
    identity: Value
    writeable: bool = True
    parent: "View | None" = None
    cuts: tuple[Cut, ...] | None = None
    stands_for: "list[View] | None" = None
    kind: type | None = None
    container: type | None = None

    def __post_init__(self) -> None:
        self.born = now()

    @property
    def sources(self) -> list["View"]:
        return [self]


@dataclass(eq=False, repr=False)
class Formula(Dynamic):
    """Elementwise work that has not been done. It is valid only while the builder's count of `stores` is the same."""

    dtype: DType
    shape: tuple[Value, ...]
    element: Callable[[Index], Value]
    sources: list[View]
    stores: int
    done: View | None = None

    @property
    def current(self) -> "ArrayValue":
        return self if self.done is None else self.done


ArrayValue = View | Formula


@dataclass(eq=False, repr=False)
class Masked(Dynamic):
    """The elements of the `whole` at a mask of its shape, which have not been picked."""

    whole: Formula
    mask: Formula
    done: View | None = None

    @property
    def sources(self) -> list[View]:
        return [*self.whole.sources, *self.mask.sources]

    @property
    def current(self) -> "Masked | View":
        return self if self.done is None else self.done


UNDONE = (Formula, Masked)


class Access(NamedTuple):
    view: View
    at: tuple[Value, ...]
    writes: bool


def _out_of_bounds(index: int, axis: int, extent: int) -> None:
    raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")


class Indexing:
    def __init__(self, builder: Builder, integers: Integers) -> None:
        self.builder, self.integers = builder, integers
        self.zero, self.one = integers.constant(0), integers.constant(1)
        self.accesses: list[Access] = []
        self._identities = itertools.count(NEW - 1, -1)

    def _address(self, view: View, index: Index) -> list[Value]:
        """The index is aligned with the last axes, and an axis of one element is broadcast."""
        offset, stride = view.offset, []
        for position, extent, step in zip(index[len(index) - len(view.shape) :], view.shape, view.strides, strict=True):
            if extent.known != 1 and position.op is Origin.LANE:
                stride = [step]
            elif extent.known != 1:
                offset = self.integers.offset(offset, position, step)
        return [view.base, offset, *stride]

    def _own(self, array: ArrayValue, index: Index) -> tuple[Value, ...]:
        pairs = zip(index[len(index) - len(array.shape) :], array.shape, strict=True)
        return tuple(self.zero if extent.known == 1 else position for position, extent in pairs)

    def element(self, array: ArrayValue, index: Index) -> Value:
        if isinstance(array, Formula):
            return array.element(self._own(array, index))
        self.accesses.append(Access(array, self._own(array, index), writes=False))
        return self.builder.load(array.dtype, array.roots, *self._address(array, index))

    def set_element(self, view: View, index: Index, value: Value) -> None:
        self.accesses.append(Access(view, self._own(view, index), writes=True))
        self.builder.store(value, view.roots, *self._address(view, index))

    def position(self, index: Value, extent: Value, axis: int, error: Any = _out_of_bounds) -> Value:
        """An index as a position in bounds."""
        integers, builder = self.integers, self.builder

        def is_inside(position: Value) -> Value:
            return builder.compare(Op.LESS, builder.cast(position, UINT64), builder.cast(extent, UINT64))

        def checked(position: Value) -> Value:
            builder.check(is_inside(position), error, (int, index), (int, integers.constant(axis)), (int, extent))
            return position

        def wrapped() -> Value:
            limits = Limits(0, integers.facts(extent).high, (), (integers.polynomial(extent) - 1,))
            own, length = integers.polynomial(index), integers.polynomial(extent)
            if integers.prover.holds(own + length, length - own - 1):
                is_negative = builder.compare(Op.LESS, index, 0)
                value = builder.choose(is_negative, builder.apply(Op.ADD, INT64, index, extent), index)
                return integers.atom(value, limits)
            builder.assign(position := Slot(INT64), index)
            branch = builder.emit(Branch(builder.negated(is_inside(index)), [], [], is_rare=True))
            with builder.inside(branch.then):
                builder.assign(position, checked(builder.apply(Op.ADD, INT64, index, extent)))
            return integers.atom(builder.read(position), limits)

        is_natural = integers.is_natural(index)
        if not is_natural and not integers.is_at_most(index, integers.constant(-1)):
            return builder.remembered((Slot, index, extent), wrapped)
        plain = index if is_natural else integers.add(index, extent)
        is_proved = integers.is_natural(plain) and integers.is_at_most(integers.add(plain, self.one), extent)
        return plain if is_proved else checked(plain)

    def _bound(self, bound: Value | None, default: Value, extent: Value, low: Value, high: Value) -> Value:
        integers = self.integers
        if bound is None:
            return default
        bound = integers.clamped(bound)
        if not integers.is_natural(bound):
            wrapped = integers.maximum(integers.add(bound, extent), low)
            if integers.is_at_most(bound, integers.constant(-1)):
                return wrapped
            is_negative = integers.compare(Op.LESS, bound, self.zero)
            bound = integers.choose(is_negative, integers.minimum(wrapped, high), integers.maximum(bound, low, False))
        return integers.minimum(bound, high)

    def steps(self, distance: Value, step: Value) -> Value:
        """How many of these positive steps begin within the distance."""
        integers = self.integers
        distance = integers.maximum(distance, self.zero)
        if step.known == 1:
            return integers.narrow(distance)
        return integers.floor_divide(integers.add(distance, integers.subtract(step, self.one)), step)

    def _sliced(self, start: Value | None, stop: Value | None, step: Value, extent: Value) -> tuple[Value, Value]:
        """The first position and the count."""
        integers = self.integers
        is_rising = step.known is None or step.known > 0
        if step.known is None and not integers.is_at_most(self.one, step):
            step = integers.narrow(step, 1)
        low, high = (self.zero, extent) if is_rising else (integers.constant(-1), integers.subtract(extent, self.one))
        first = self._bound(start, low if is_rising else high, extent, low, high)
        last = self._bound(stop, high if is_rising else low, extent, low, high)
        distance = integers.subtract(last, first) if is_rising else integers.subtract(first, last)
        return first, self.steps(distance, integers.clamped(step if is_rising else integers.constant(-step.known)))

    def indexed(self, view: View, items: list[Any], error: Any = _out_of_bounds) -> View:
        """An item is a value, None, `...`, or a slice of values. A step that is not fixed must be positive."""
        used = sum(item is not None and item is not ... for item in items)
        if used > len(view.shape) or sum(item is ... for item in items) > 1:
            self.builder.refuse("an index does not fit its array")
        place = next((n for n, item in enumerate(items) if item is ...), len(items))
        items = [*items[:place], *[slice(None)] * (len(view.shape) - used), *items[place + 1 :]]
        offset, axes, cuts = view.offset, [], list[Cut]()
        for item in items:
            if item is None:
                axes.append((self.one, self.zero))
                continue
            extent, stride = view.shape[len(cuts)], view.strides[len(cuts)]
            if isinstance(item, slice):
                start, count = self._sliced(item.start, item.stop, step := item.step or self.one, extent)
                cuts.append(Cut(start, len(axes), step))
                axes.append((count, self.integers.offset(self.zero, step, stride)))
            else:
                cuts.append(Cut(start := self.position(item, extent, len(cuts), error)))
            offset = self.integers.offset(offset, start, stride)
        shape, strides = tuple(count for count, _ in axes), tuple(stride for _, stride in axes)
        return self.part(view, offset=offset, shape=shape, strides=strides, cuts=tuple(cuts))

    def part(self, view: View, **changes: Any) -> View:
        changes = {"cuts": None, "stands_for": None, **changes}
        return dataclasses.replace(
            view, identity=self.integers.constant(next(self._identities)), parent=view, **changes
        )

    def transposed(self, view: View, axes: Sequence[int]) -> View:
        shape, strides = (tuple(each[n] for n in axes) for each in (view.shape, view.strides))
        cuts = tuple(Cut(self.zero, axes.index(n), self.one) for n in range(len(axes)))
        return self.part(view, shape=shape, strides=strides, cuts=cuts)

    def positions(self, index: Index) -> Positions:
        return tuple(map(self.integers.polynomial, index))

    def located(self, view: View, positions: Positions, since: int = -1) -> tuple[View, Positions]:
        """The same element, in the array that the view was taken of. One that is older than `since` counts as that."""
        polynomial = self.integers.polynomial

        def position(start: Value, axis: int | None, step: Value | None) -> Polynomial | None:
            if axis is None or step is None:
                return polynomial(start)
            return None if (own := positions[axis]) is None else own * polynomial(step) + polynomial(start)

        while view.born > since and view.parent is not None:
            positions = (
                (None,) * len(view.parent.shape) if view.cuts is None else tuple(position(*x) for x in view.cuts)
            )
            view = view.parent
        return view, positions

    def counter(self, origin: Origin, count: Value, last: Sequence[Polynomial] = ()) -> Value:
        """It stays below the count, and is at most each of `last`."""
        facts = self.integers.facts(count)
        limits = Limits(0, max(facts.high - 1, 0), (), (*last, facts.polynomial - 1))
        return self.integers.atom(Value(origin, INT64), limits)

    def never_overlap(self, *views: View) -> bool:
        """Whether two views can be proved to lie on either side of a position on some axis."""
        anywhere = ([self.counter(Origin.COUNTER, extent) for extent in each.shape] for each in views)
        (whole, own), (other, others) = map(self.located, views, map(self.positions, anywhere))
        gaps = (a - b for a, b in zip(own, others, strict=True) if a and b) if whole is other else ()
        return any(self.integers.prover.holds(gap - 1) or self.integers.prover.holds(-gap - 1) for gap in gaps)

    def dense_strides(self, shape: Sequence[Value], at_start: bool = False) -> tuple[Value, ...]:
        """Those of C order, after the number of elements."""
        strides = [self.one]
        with self.builder.at_start() if at_start else contextlib.nullcontext():
            for extent in reversed(shape):
                strides.insert(0, self.integers.offset(self.zero, strides[0], extent))
        return tuple(strides)

    def span(self, view: View) -> tuple[Value, Value]:
        """The address of its first byte, and that after its last. For an empty one they mean nothing."""
        integers, width = self.integers, self.integers.constant(view.dtype.itemsize)
        low = high = view.offset
        for extent, stride in zip(view.shape, view.strides, strict=True):
            reach = integers.offset(self.zero, integers.subtract(extent, self.one), stride)
            low = integers.offset(low, integers.minimum(reach, self.zero, False), self.one)
            high = integers.offset(high, integers.maximum(reach, self.zero, False), self.one)
        ends = (integers.offset(self.zero, low, width), integers.offset(width, high, width))
        first, last = (self.builder.apply(Op.ADD, end.dtype, view.base, end) for end in ends)
        return first, last

    def are_apart(self, first: View, second: View) -> Value:
        """The condition that their bytes do not interleave."""
        (low, high), (other_low, other_high) = self.span(first), self.span(second)
        compare = self.builder.compare
        return self.builder.either(compare(Op.LESS_EQUAL, high, other_low), compare(Op.LESS_EQUAL, other_high, low))
