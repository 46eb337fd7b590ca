"""Small array work in a nest, as loops in vectors: stores, temporaries and reductions. Nothing is allocated twice."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusion._jit.loops import thresholds
from fusion._jit.loops.bounds import Limits, Polynomial
from fusion._jit.loops.builder import Builder
from fusion._jit.loops.integers import Integers
from fusion._jit.loops.views import NEW, Access, ArrayValue, Formula, Index, Indexing, Masked, View
from fusion.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from fusion.core.nest import Branch, Fold, Origin, Repeat, Slot, Sweep, Value
from fusion.core.operations import Op


class Owner(Protocol):
    def site(self) -> int:
        """A root for the point of the user's code that is being compiled, the same on each attempt."""

    def held_bases(self, root: int) -> list[Value]:
        """The addresses of the arrays with this root that something may still read."""

    def share(self, loop: Repeat, cost: Polynomial, condition: Callable[[], Value | None]) -> None:
        """Mark the loop that has just been written as independent, if the condition holds. `cost` is of one round."""


class Made(NamedTuple):
    """An array of the nest's own, and the buffers that it may lie in."""

    view: View
    buffers: list[Hashable]


class Sweeps(Indexing):
    """`cost` is the cycles that what has been written takes, at most, as a polynomial over the parameters."""

    def __init__(self, builder: Builder, integers: Integers, owner: Owner) -> None:
        super().__init__(builder, integers)
        self.prover, self.owner = integers.prover, owner
        self.buffers = 0
        self.cost = Polynomial.of(0)
        self.operations = Polynomial.of(0)  # that NumPy or Python would dispatch
        self.has_guessed = False  # a count
        self.roots: list[int] = []  # of the arrays that have been made
        self.made: dict[int, Made] = {}  # by those
        self.loops: dict[Value, Repeat | Sweep] = {}  # those over the axes of arrays, by their counters
        self.rewritten: set[int] = set()  # the roots of those that are assigned to
        self.unlisted: dict[int, tuple[View, Hashable]] = {}  # by id, those in no list, each with its round
        self.shifted: dict[Hashable, set[int]] = {}  # by the size of an array, the axes along which one was rolled
        self.serial_sizes: list[Polynomial] = []
        self.sizes: list[Polynomial] = []  # of array work whose size does not change from round to round

    def bound(self, count: Value) -> Polynomial | None:
        """Over the parameters, unless it says no more than a type does."""
        bound = self.prover.most(self.integers.polynomial(count))
        return bound if bound is not None and (bound.known or 0) < 2**31 - 2 else None

    def most(self, count: Value | None) -> Polynomial:
        """A bound on a count, or a guess."""
        bound = count and self.bound(count)
        self.has_guessed |= bound is None
        return bound or Polynomial.of(thresholds.UNKNOWN_ROUNDS)

    @contextlib.contextmanager
    def repeating(
        self, count: Value | None, last: Sequence[Polynomial] = ()
    ) -> Iterator[tuple[Repeat, list[Polynomial]]]:
        """Gives the loop, and a list that afterwards holds the cost of one round. `last` bound the counter too."""
        builder = self.builder
        counter = Value(Origin.COUNTER, INT64) if count is None else self.counter(Origin.COUNTER, count, last)
        loop, per_round = Repeat(count, counter), list[Polynomial]()
        outer, size = (self.cost, self.operations), builder.size
        self.cost = self.operations = Polynomial.of(0)
        with builder.inside(loop.body, repeats=True):
            yield loop, per_round
        rounds = self.most(None if count is None else counter) + 1
        per_round.append(self.cost + (builder.size - size + 1) // 2)
        self.cost, self.operations, builder.size = (
            outer[0] + rounds * per_round[0],
            outer[1] + rounds * self.operations,
            size,
        )
        builder.emit(loop)

    def size_of(self, shape: Sequence[Value]) -> Value:
        return self.dense_strides(shape)[0]

    def _lane_axis(self, shape: Sequence[Value], views: Sequence[View]) -> int | None:
        """The axis along which most of the views lie side by side. None if the loops had better be plain."""

        def neighbours(axis: int) -> int:
            place = axis - len(shape)
            return sum(
                len(x.shape) >= -place and x.strides[place].known == 1 and x.shape[place].known != 1 for x in views
            )

        long = [
            axis for axis, extent in enumerate(shape) if extent.known is None or extent.known > thresholds.SHORT_AXIS
        ]
        best = max(reversed(long), key=neighbours, default=None)
        return best if best is not None and (neighbours(best) or best == len(shape) - 1) else None

    def visit(
        self, shape: Sequence[Value], lane_axis: int | None, body: Callable[[Index], None], is_independent: bool = False
    ) -> None:
        """Write the loops over a shape around `body`. If it `is_independent`, threads may share the outermost."""
        order = [axis for axis in range(len(shape)) if axis != lane_axis]

        def descend(index: dict[int, Value], is_outermost: bool) -> None:
            if len(index) == len(order):
                return self._innermost(shape, lane_axis, index, body)
            axis = order[len(index)]
            extent = shape[axis]
            if extent.known is not None and extent.known <= thresholds.SHORT_AXIS and len(order) - len(index) <= 2:
                for position in range(extent.known):
                    descend({**index, axis: self.integers.constant(position)}, is_outermost)
                return None
            with self.repeating(extent) as (loop, per_round):
                self.loops[loop.counter] = loop
                descend({**index, axis: loop.counter}, is_outermost=False)
            if is_outermost and is_independent:
                self.owner.share(loop, per_round[0], lambda: self.builder.constant(True, BOOL))
            return None

        descend({}, is_outermost=True)

    def _innermost(
        self, shape: Sequence[Value], lane_axis: int | None, index: dict[int, Value], body: Callable[[Index], None]
    ) -> None:
        if lane_axis is None:
            return body([index[axis] for axis in range(len(shape))])
        size, lane = self.builder.size, self.counter(Origin.LANE, shape[lane_axis])
        with self.builder.sweeping(shape[lane_axis]) as self.loops[lane]:
            body([index.get(axis, lane) for axis in range(len(shape))])
        cost = self.most(shape[lane_axis]) * max(1, (self.builder.size - size) // 8)
        self.cost += cost
        self.sizes += [cost] if self.prover.is_given(self.integers.polynomial(shape[lane_axis])) else []
        return None

    def _note(self, array: ArrayValue) -> None:
        if isinstance(array, Formula) and array.stores != self.builder.stores:
            self.builder.refuse("an array is written to in the middle of an expression")
        size = self.integers.polynomial(self.size_of(array.shape))
        self.sizes += [size] if self.prover.is_given(size) else []

    def formula(
        self, dtype: DType, shape: Sequence[Value], element: Callable[[Index], Value], *operands: Any
    ) -> Formula:
        arrays = [each for each in operands if isinstance(each, View | Formula)]
        for each in arrays:
            self._note(each)
        return Formula(dtype, tuple(shape), element, [x for each in arrays for x in each.sources], self.builder.stores)

    def new(self, dtype: DType, shape: Sequence[Value]) -> View:
        """An array from the buffers of this site: the first that nothing may still read."""
        builder, root = self.builder, self.owner.site()
        self.roots.append(root)
        size, *strides = self.dense_strides(shape)
        wanted = self.integers.offset(self.one, size, self.integers.constant(dtype.itemsize))
        held, base = self.owner.held_bases(root), Slot(INT64)

        def reserve(left: int) -> None:
            # A buffer that is held is only asked for its address, so that it does not move.
            self.buffers += 1
            buffer, is_free = self.buffers - 1, builder.constant(True, BOOL)
            if left:
                address = builder.fresh(Origin.RESERVE, INT64, self.one, attribute=buffer)
                is_free = functools.reduce(
                    builder.both, (builder.compare(Op.NOT_EQUAL, address, each) for each in held)
                )
            branch = builder.emit(Branch(is_free, [], []))
            with builder.inside(branch.then):
                builder.assign(base, builder.fresh(Origin.RESERVE, INT64, wanted, attribute=buffer))
            with builder.inside(branch.otherwise):
                return reserve(left - 1) if left else None

        reserve(len(held))
        identity = self.integers.constant(NEW)
        view = View(dtype, builder.read(base), self.zero, tuple(shape), tuple(strides), frozenset([root]), identity)
        self.unlisted[id(view)] = view, builder.round
        self.made[root] = Made(view, [*range(self.buffers - len(held) - 1, self.buffers)])
        return view

    def fill(self, target: View, array: ArrayValue) -> None:
        """The two do not overlap, unless element for element."""

        def body(index: Index) -> None:
            self.set_element(target, index, self.builder.cast(self.element(array, index), target.dtype))

        lane_axis = self._lane_axis(target.shape, [target, target, *array.sources])
        self.visit(target.shape, lane_axis, body, is_independent=True)

    def copy(self, array: ArrayValue, dtype: DType | None = None) -> View:
        self._note(array)
        target = self.new(dtype or array.dtype, array.shape)
        self.fill(target, array)
        return target

    def frozen(self, array: ArrayValue) -> Formula:
        """Its elements as they are now."""
        return self.formula(array.dtype, array.shape, functools.partial(self.element, array), array)

    def stored(self, array: ArrayValue | Masked) -> View:
        if isinstance(array, View):
            return array
        if array.done is None:
            array.done = self.copy(array) if isinstance(array, Formula) else self._picked(array.whole, array.mask)
        return array.done

    def _picked(self, whole: Formula, mask: Formula) -> View:
        builder, integers, size, found = self.builder, self.integers, self.size_of(mask.shape), Slot(INT64)
        self._note(whole)
        self._note_serial(mask)
        room = self.new(whole.dtype, [integers.add(size, self.one)])
        builder.assign(found, self.zero)

        def count() -> Value:
            return integers.atom(builder.read(found), Limits(0, integers.facts(size).high))

        def body(index: Index) -> None:
            position, value, keep = count(), self.element(whole, index), self.element(mask, index)
            self.accesses.append(Access(room, (position,), writes=True))
            if index[-1].op is Origin.LANE:
                builder.pack(value, keep, room.roots, room.base, position)
                builder.fold(Fold(found, Op.ADD, self.zero, builder.cast(keep, INT64)))
            else:  # the next one overwrites it if it is not kept, so there is no branch
                builder.store(value, room.roots, room.base, position)
                builder.assign(found, builder.apply(Op.ADD, INT64, position, builder.cast(keep, INT64)))

        is_long = mask.shape[-1].known is None or mask.shape[-1].known > thresholds.SHORT_AXIS
        self.visit(mask.shape, len(mask.shape) - 1 if is_long else None, body)
        picked = dataclasses.replace(room, shape=(count(),))
        self.unlisted[id(picked)] = picked, builder.round
        return picked

    def are_same(self, first: ArrayValue, second: ArrayValue) -> bool:
        """Whether they are sure to have equal shapes and elements."""
        if len(first.shape) != len(second.shape) or not all(map(self.integers.are_equal, first.shape, second.shape)):
            return False
        self._note(first)
        self._note(second)
        accesses, size = len(self.accesses), self.builder.size
        with self.builder.inside([]):
            index = [self.counter(Origin.COUNTER, extent) for extent in first.shape]
            is_same = self.element(first, index) is self.element(second, index)
        del self.accesses[accesses:]
        self.builder.size = size
        return is_same

    def _is_alike(self, source: View, target: View) -> bool:
        """Whether each element of the source is read just where that of the target is written."""
        if source.base is not target.base or (source.dtype, len(source.shape)) != (target.dtype, len(target.shape)):
            return False
        pairs = zip(*((x.offset, *x.strides, *x.shape) for x in (source, target)), strict=True)
        return all(self.integers.are_equal(*pair) for pair in pairs)

    def assign(self, target: View, array: ArrayValue) -> None:
        """As in NumPy, all is read before anything is written."""
        builder = self.builder
        self._note(array)
        self._note(target)
        risks = [x for x in array.sources if x.roots & target.roots and not self._is_alike(x, target)]
        if isinstance(array, View) and array.roots & target.roots and not risks:
            return  # onto itself
        risks = [each for each in {id(x): x for x in risks}.values() if not self.never_overlap(each, target)]
        if not risks:
            self.fill(target, array)
        else:
            is_safe = functools.reduce(builder.both, (self.are_apart(each, target) for each in risks))
            branch, cost = builder.emit(Branch(is_safe, [], [])), self.cost
            with builder.inside(branch.otherwise):
                self._assign_overlapping(target, array)
            self.cost = cost
            with builder.inside(branch.then):
                self.fill(target, array)
        builder.stores += 1
        self.rewritten |= target.roots

    def _assign_overlapping(self, target: View, array: ArrayValue) -> None:
        """NumPy copies one vector to another with no temporary unless their directions differ, and that shows."""
        builder, integers = self.builder, self.integers
        copied = builder.block
        if isinstance(array, View) and len(array.shape) == len(target.shape) == 1 and array.shape[0].known != 1:
            own, other = target.strides[0], array.strides[0]
            is_opposite = integers.compare(Op.LESS, integers.offset(self.zero, own, other), self.zero)
            branch = builder.emit(Branch(is_opposite, copied := [], []))
            with builder.inside(branch.otherwise):
                self._copy_in_order(target, array)
        with builder.inside(copied):
            self.fill(target, self.copy(self.frozen(array)))

    def _copy_in_order(self, target: View, source: View) -> None:
        """From the lowest address up, or down if the source begins below the target and reaches it."""
        builder, integers, count = self.builder, self.integers, target.shape[0]
        (start, _), (low, _) = self.span(target), self.span(source)
        step = integers.offset(
            self.zero, builder.apply(Op.ABSOLUTE, INT64, source.strides[0]), integers.constant(source.dtype.itemsize)
        )
        reach = builder.apply(Op.ADD, INT64, low, integers.offset(self.zero, count, step))
        is_down = builder.both(builder.compare(Op.LESS, low, start), builder.compare(Op.LESS, start, reach))
        is_backwards = builder.apply(Op.BITWISE_XOR, BOOL, is_down, builder.compare(Op.LESS, target.strides[0], 0))
        with self.repeating(count) as (loop, _):
            mirrored = integers.offset(integers.subtract(count, self.one), loop.counter, integers.constant(-1))
            index = [builder.choose(is_backwards, mirrored, loop.counter)]
            self.set_element(target, index, builder.cast(self.element(source, index), target.dtype))

    def identity(self, op: Op, dtype: DType) -> Value:
        if op in (Op.MINIMUM, Op.MAXIMUM):
            ends = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            return self.builder.constant(ends[op is Op.MINIMUM], dtype)
        return self.builder.constant(dtype.type(op in (Op.MULTIPLY, Op.BITWISE_AND)).item(), dtype)

    def _folded(self, op: Op, dtype: DType, shape: Sequence[Value], lane_axis: int | None, element: Any) -> Value:
        builder = self.builder
        is_long = any(each.known is None or each.known > thresholds.SHORT_AXIS for each in shape)
        wide = FLOAT64 if dtype == FLOAT32 and op is Op.ADD and is_long else dtype  # as exact as NumPy's pairs
        total, identity = Slot(wide), self.identity(op, wide)
        builder.assign(total, identity)

        def body(index: Index) -> None:
            value = builder.cast(builder.cast(element(index), dtype), wide)
            if any(each.op is Origin.LANE for each in index):
                builder.fold(Fold(total, op, identity, value))
            else:
                builder.assign(total, builder.apply(op, wide, builder.read(total), value))

        self.visit(shape, None if op is Op.MULTIPLY else lane_axis, body)  # the order of a product decides its overflow
        return builder.cast(builder.read(total), dtype)

    def _note_serial(self, array: ArrayValue) -> None:
        """One core does this work, so it is too large sooner, also if its size changes with the counters."""
        self._note(array)
        size = self.integers.polynomial(self.size_of(array.shape))
        if all(atom.op in (Origin.COUNTER, Origin.PARAMETER) for atom in size.atoms):
            self.serial_sizes.append(math.prod(map(self.most, array.shape), start=Polynomial.of(1)))

    def reduce(self, op: Op, array: ArrayValue, dtype: DType) -> Value:
        self._note_serial(array)
        lane_axis = self._lane_axis(array.shape, array.sources)
        return self._folded(op, dtype, array.shape, lane_axis, functools.partial(self.element, array))

    def reduce_along(self, op: Op, array: ArrayValue, dtype: DType, axes: Sequence[int]) -> View:
        """Over some axes, in rising order, but not all."""
        builder, kept = self.builder, [axis for axis in range(len(array.shape)) if axis not in axes]
        extents, lane_axis = [array.shape[axis] for axis in axes], self._lane_axis(array.shape, array.sources)
        (self._note_serial if lane_axis in kept else self._note)(array)
        result = self.new(dtype, [array.shape[axis] for axis in kept])

        def element(outer: Index, inner: Index) -> Value:
            index = dict(zip((*kept, *axes), (*outer, *inner), strict=True))
            return builder.cast(self.element(array, [index[axis] for axis in sorted(index)]), dtype)

        def fold(outer: Index) -> None:
            lanes = None if lane_axis is None else axes.index(lane_axis)
            self.set_element(result, outer, self._folded(op, dtype, extents, lanes, functools.partial(element, outer)))

        if lane_axis is None or lane_axis in axes:
            self.visit(result.shape, None, fold, is_independent=True)
            return result
        self.fill(result, self.formula(dtype, result.shape, lambda _: self.identity(op, dtype)))
        lanes = kept.index(lane_axis)

        def accumulate(outer: Index, places: list[Index]) -> None:
            def body(index: Index) -> None:
                whole = [*outer[:lanes], index[0], *outer[lanes:]]
                terms = (element(whole, inner) for inner in places)
                self.set_element(
                    result,
                    whole,
                    functools.reduce(functools.partial(builder.apply, op, dtype), terms, self.element(result, whole)),
                )

            self.visit([result.shape[lanes]], 0, body)

        def row(outer: Index) -> None:
            self.visit(
                extents[:-1],
                None,
                lambda first: self._in_groups(extents[-1], lambda last: accumulate(outer, [[*first, x] for x in last])),
            )

        self.visit([*result.shape[:lanes], *result.shape[lanes + 1 :]], None, row, is_independent=True)
        return result

    def _in_groups(self, count: Value, body: Callable[[list[Value]], None]) -> None:
        """Go through a range some positions at a time, so that what they add to is loaded and stored less often."""
        integers, size = self.integers, self.integers.constant(thresholds.SHORT_AXIS)
        if count.known is not None and count.known <= size.known:
            return body([*map(integers.constant, range(count.known))])
        groups = integers.floor_divide(count, size)
        with self.repeating(groups) as (loop, _):
            body([integers.offset(integers.constant(n), loop.counter, size) for n in range(size.known)])
        with self.repeating(integers.remainder(count, size)) as (loop, _):
            body([integers.offset(loop.counter, groups, size)])
        return None
