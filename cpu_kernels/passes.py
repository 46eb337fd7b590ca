"""Writes the statements of a schedule: passes with lanes along their loop, and serial folds in each lane."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from fusion.core.kernel import MOVES, WRITES, Kernel
from fusion.core.operations import PRIMITIVES, Op
from fusion.core.reducers import Reducer
from fusion.core.schedule import Pass, Statement
from fusion.cpu_kernels.code import CACHE_LINE, WORD, Operand, Value, Word, WordCell
from fusion.cpu_kernels.gates import Gates
from fusion.cpu_kernels.layout import SHORT, operation_cost, register_lanes
from fusion.cpu_kernels.memory import Span, stored_as
from fusion.cpu_kernels.reducers import Accumulator, VectorReducer, has_overflowed
from fusion.cpu_kernels.scans import scans_in, start_scan
from fusion.cpu_kernels.values import Values
from fusion.cpu_kernels.variant import ALIGNS, EXCEEDS_CACHE, MOST_LANES, STREAMS
from fusion.cpu_kernels.vector import Vector, vector_type

# The terms that a float sum adds plainly before it compensates, as many as NumPy's pairwise sum does.
_PLAIN_TERMS = 16
_UNBLOCKED = 1 << 40
# The factors that a product takes before it looks again whether it has settled.
_SETTLING_TERMS = 1024
# Independent registers in a step hide the latency of long chains, but multiply the time to compile. Four
# registers of a float64 haversine ran 1.4 times as fast as one; four of Black-Scholes were no faster than two.
_INTERLEAVED_REGISTERS = 4
_LARGEST_STEP_COST = 800  # or twice this for one long chain: nine rounds of a Julia set then ran 1.4 times as fast
# A flat map this light is held up by the branches of each step, so even its bytes take several registers at a time.
_LIGHT_STEP_COST = 16
# A page ahead and into L2 took layer norm of 2**24 elements from 5.0 to 2.7 ms; 1 KiB ahead, or into L1, did less.
_PREFETCH_DISTANCE = 4096
_HOT_STEPS = 12

# One pass serves every position of the short axis of the loop around it, such as the channels of an image. So an
# accumulator belongs to a reduction and to such a position, which is 0 where there is no short axis.
Accumulators: TypeAlias = Mapping[tuple[int, int], Accumulator]


class Band(NamedTuple):
    """Neighbouring rows: a range of positions of the axis outside the lanes'."""

    axis: int
    top: Word
    bottom: Word


def flatten(statements: Sequence[Statement]) -> Iterator[int]:
    """The instructions of the statements and of all passes among them, but for the reductions."""
    for statement in statements:
        if isinstance(statement, Pass):
            yield from flatten(statement.body)
        else:
            yield statement


def _settles(reducers: Iterable[VectorReducer]) -> bool:
    return {reducer.name for reducer in reducers} == {Reducer.SETTLED_PROD}


def _is_long_chain(kernel: Kernel) -> bool:
    """Whether plain arithmetic mostly waits for itself, as the rounds of an unrolled iteration do."""
    costs = [operation_cost(step.op, 1) for step in kernel.instructions]
    depths: list[int] = []
    for step, cost in zip(kernel.instructions, costs, strict=True):
        depths.append(cost + max((depths[arg] for arg in step.args), default=0))
    is_plain = not any(step.op in PRIMITIVES and PRIMITIVES[step.op].transcendental for step in kernel.instructions)
    return is_plain and 2 * max(depths) > sum(costs)


class Passes:
    """A loop with lanes takes steps of `wide` lanes, and then what is left in masked steps of `narrow` lanes."""

    def __init__(self, values: Values, body: Sequence[Statement]) -> None:
        self.values = values
        self.code = values.code
        self.variant = variant = values.variant
        self.spare_sums = variant.kernel.spare_sums
        self.gates = Gates(variant.kernel, variant.idle, variant.kept)
        self.narrow = register_lanes(variant.kernel, values.emitter.target)
        self.wide = self._choose_wide_lanes()
        self._aligns = values.parameter(ALIGNS).differs(0)
        # The processor's own prefetcher loses track of a stream that pauses while a row is swept again. Other kernels
        # gain 5 to 30% from prefetching beside streamed stores. They lose 15% in the cache, and gain nothing if they
        # only read.
        sweeps_again = not variant.loops[0].vector and sum(isinstance(statement, Pass) for statement in body) > 1
        self._prefetches = values.parameter(STREAMS).differs(0) if variant.exceeds_cache else None
        self._always_prefetches = sweeps_again
        self._exceeds_cache = values.parameter(EXCEEDS_CACHE).differs(0)
        self._rows = {
            n: self.code.scratch((variant.kept_capacity + MOST_LANES) * values.instructions[n].dtype.itemsize)
            for n in variant.kept
        }

    def run(self, statements: Sequence[Statement], loop: int) -> None:
        """One iteration of a loop's run-time axes, which is every position of its short axis."""
        values, short = self.values, self.variant.loops[loop].short
        writes = [n for n in statements if isinstance(n, int) and values.instructions[n].op in WRITES]
        others = (statement for statement in statements if statement not in writes)
        for _, group in itertools.groupby(others, type):
            alike = list(group)
            for sweep in (statement for statement in alike if isinstance(statement, Pass)):
                self._sweep(sweep)
            self._compute([statement for statement in alike if isinstance(statement, int)], short)
        self._branch([n for n in writes if n in self.gates.branches], short)
        for n in writes:
            with self.any_holds([self.gates.conditions[n]], short) if n in self.gates.branches else nullcontext():
                if values.instructions[n].op != Op.PLACE:
                    values.write(n, short)
                    continue
                for _ in values.unrolled([short]):
                    values.place(n)

    @contextmanager
    def any_holds(self, conditions: Iterable[int], short: int | None = None) -> Iterator[None]:
        """A branch for when one of them is true in some lane. Values made inside are dropped."""
        values = self.values
        bits = [values.get(n, values.span(n).lanes).any() for n in conditions for _ in values.unrolled([short])]
        with values.when(functools.reduce(self.code.builder.or_, bits)):
            yield

    def _compute(self, instructions: list[int], short: int | None) -> None:
        """What only gates need is left to their branches."""
        depth, wanted = self.gates.depths.__getitem__, [n for n in instructions if n not in self.gates.owners]
        for _, level in itertools.groupby(sorted(wanted, key=depth), depth):
            together = list(level)
            self._branch([n for n in together if n in self.gates.branches], short)
            for _ in self.values.unrolled([short]):
                for n in together:
                    self.values.compute(n)

    def _branch(self, gates: list[int], short: int | None) -> None:
        """Define the arguments of these gates that can be skipped. They are 0 in a step that has no use for them."""
        values, steps = self.values, self.values.instructions
        for branch, arms in self.gates.arms(gates).items():
            skipped = self.gates.skipped(arms)
            if values.varies[branch.condition] & values.short_positions.keys():
                # An arm may serve the next position of the outer short axis too, where the condition is another.
                for _ in values.unrolled([short]):
                    for n in skipped:
                        values.compute(n)
                continue
            places = [
                (n, self.code.cleared(vector_type(stored_as(steps[n].dtype), values.span(n).lanes)))
                for _ in values.unrolled([short])
                for n in arms
            ]
            heat = self._prefetch_while_hot(skipped, branch.loop)
            with self.any_holds([branch.condition], short):
                heat.set(_HOT_STEPS)
                slots = iter(places)
                for _ in values.unrolled([short]):
                    for n in skipped:
                        values.compute(n)
                    for n, place in itertools.islice(slots, len(arms)):
                        values.memory.write(place, values.get(n, values.span(n).lanes))
            slots = iter(places)
            for _ in values.unrolled([short]):
                for n, place in itertools.islice(slots, len(arms)):
                    values.define(n, values.memory.read(place, steps[n].dtype, values.span(n).lanes))

    def _prefetch_while_hot(self, skipped: list[int], loop: int) -> WordCell:
        """The processor's prefetcher loses a stream that is read now and then. So for some steps after each one that
        takes a branch, its loads are prefetched. Gives the count of those steps that are left."""
        heat, axes = WordCell(self.code.builder, self.code.zeroed(WORD)), self.variant.loops[loop].axes
        if self.variant.loops[loop].vector and any(self.values.instructions[n].op == Op.LOAD for n in skipped):
            with self.code.when(heat.get() > 0):
                heat.set(heat.get() - 1)
                self.values.prefetch(skipped, axes[-1], _PREFETCH_DISTANCE)
        return heat

    @contextmanager
    def nest(self, axes: Sequence[int], body: Sequence[Statement]) -> Iterator[None]:
        """A plain loop over each of `axes`, with what does not vary in `body` computed as far out as it can be."""
        with ExitStack() as loops:
            self.values.hoist(flatten(body))
            for axis in axes:
                position = loops.enter_context(self.code.loop(0, self.values.extent(axis)))
                loops.enter_context(self.values.at(axis, position))
                self.values.hoist(flatten(body))
            yield

    def steps(
        self,
        axis: int,
        start: Word,
        stop: Word,
        write: Callable[[], None],
        body: Sequence[Statement],
        band: Band | None = None,
    ) -> None:
        """Cover a range of an axis with lanes. A first partial step aligns the store among `body`, if that pays.

        With a `band`, each masked step goes down all its rows, so that short rows share the cost of preparing it.
        """
        code, values = self.code, self.values

        def wide_steps(first: Word, end: Word) -> None:
            with self._down(band, body), code.loop(first, end, self.wide) as at, values.at(axis, at, Span(self.wide)):
                self._prefetch(body)
                write()

        def masked_steps(first: Word, end: Word) -> None:
            follows_wide = not (self.variant.is_edge or self.variant.exceeds_cache)
            with self._masked(axis, first, end, follows_wide), self._down(band, ()):
                if self.variant.exceeds_cache:
                    self._ask_ahead(body)
                write()

        if self.variant.is_edge:
            masked_steps(start, stop)
            return
        stores = [n for n in body if isinstance(n, int) and values.instructions[n].op == Op.STORE]
        aligned = next((n for n in stores if values.stride(n, axis) == 1), None)
        if aligned is None or not self.variant.exceeds_cache:
            rest = start + (stop - start & -self.wide)
            with nullcontext() if band is None else code.when(start < rest):
                wide_steps(start, rest)
            masked_steps(rest, stop)
            return
        self._prefetch_row_end(aligned, axis, start, stop, band)
        cursor = code.variable(start)
        with code.forever() as finished:
            first = cursor.get()
            end = code.variable(stop)
            with code.when(stop - first >= self.wide):
                head = self._until_aligned(aligned, axis, first, band)
                cursor.set(code.select(head.equals(0), first + (stop - first & -self.wide), first))
                end.set(code.select(head.equals(0), stop, (first + head).at_most(stop)))
                wide_steps(first, cursor.get())
            limit = end.get()
            masked_steps(cursor.get(), limit)
            cursor.set(limit)
            code.leave(finished, limit >= stop)

    def fold_block(self, sweep: Pass, start: Word, stop: Word, totals: Accumulators, ahead: int = 0) -> None:
        """Feed a short range of the last run-time axis of a pass to the totals, one position at a time.

        Beyond the cache, what lies `ahead` positions further on is prefetched.
        """
        code, values, axis = self.code, self.values, self.variant.loops[sweep.loop].axes[-1]
        if _settles(total.reducer for total in totals.values()):
            unsettled = functools.reduce(code.builder.or_, (total.is_unsettled() for total in totals.values()))
            stop = code.select(unsettled, stop, start)
        with self._block(totals) as partial, code.loop(start, stop) as position, values.at(axis, position):
            if ahead and self.variant.exceeds_cache:
                with code.when(self._exceeds_cache), values.at(axis, code.word(ahead)):
                    values.prefetch((n for n in sweep.body if isinstance(n, int)), axis, 0)
            self.iterate(sweep, partial)

    def iterate(self, sweep: Pass, accumulators: Accumulators, span: Span | None = None) -> None:
        """One iteration of a pass. `span` is given if its own loop has the lanes."""
        values = self.values
        for n in sweep.restores:
            if not values.is_known(n):
                dtype, lanes = values.instructions[n].dtype, values.span(n).lanes
                values.define(n, values.memory.read(self._kept_place(n), dtype, lanes))
        active = None if span is None or span.count is None else values.memory.active(span)
        for member in self._members(sweep):
            self.run(sweep.body, sweep.loop)
            for _ in values.unrolled([self.variant.loops[sweep.loop].short]):
                for n in sweep.reductions:
                    accumulator = accumulators[n, member]
                    operands = [values.get(arg, accumulator.lanes) for arg in values.instructions[n].args]
                    accumulator.add(operands, active, self._counts_up(n, sweep.loop))
        for n in sweep.saves:
            values.memory.write(self._kept_place(n), values.get(n, values.span(n).lanes))

    def without_spares(self, sweep: Pass) -> tuple[Pass, Pass]:
        """The pass without its spare sums, and one for them alone, which is run only after an overflow."""
        usual = tuple(n for n in sweep.reductions if n not in self.spare_sums)
        spare = tuple(n for n in sweep.reductions if n in self.spare_sums)
        return replace(sweep, reductions=usual), replace(sweep, reductions=spare, saves=())

    @contextmanager
    def _down(self, band: Band | None, hoisted: Sequence[Statement]) -> Iterator[None]:
        if band is None:
            yield
            return
        with self.code.loop(band.top, band.bottom) as row, self.values.at(band.axis, row):
            self.values.hoist(flatten(hoisted))
            yield

    @contextmanager
    def _masked(self, axis: int, start: Word, stop: Word, follows_wide: bool) -> Iterator[Span]:
        """Narrow steps over a range. After wide ones that are no wider, there is at most one, and it is partial."""
        code, lanes = self.code, self.narrow
        if follows_wide and self.wide == lanes:
            with code.when(start < stop):
                span = Span(lanes, stop - start, is_partial=True)
                with self.values.at(axis, start, span):
                    yield span
            return
        with code.loop(start, stop, lanes) as position:
            span = Span(lanes, (stop - position).at_most(lanes))
            with self.values.at(axis, position, span):
                yield span

    def _counts_up(self, n: int, loop: int) -> bool:
        """Whether an argmin or an argmax meets its positions in order within a block, which lies along one axis."""
        steps = self.values.instructions
        return self.variant.loops[loop].short is None and [steps[arg].op for arg in steps[n].args[1:]] == [Op.INDEX]

    def _members(self, sweep: Pass) -> Iterator[int]:
        """Take each position of the short axis of the loop around a pass."""
        around = self.variant.loops[self.variant.kernel.parents[sweep.loop]]
        return (member for member, _ in enumerate(self.values.unrolled([around.short])))

    def _sweep(self, sweep: Pass) -> None:
        values = self.values
        usual, spare = self.without_spares(sweep)
        results = self._reduce(usual)
        if spare.reductions:
            stand_ins = {
                (n, member): Accumulator.fresh(
                    VectorReducer.of(self.variant.kernel, n), values.memory, values.span(n).lanes
                )
                for member in self._members(sweep)
                for n in spare.reductions
            }
            overflows = (has_overflowed(results[self.spare_sums[n], member]) for n, member in stand_ins)
            with values.when(functools.reduce(self.code.builder.or_, overflows), likely=False):
                for key, result in self._reduce(spare).items():
                    stand_ins[key].add([result])
            results |= {key: stand_in.result(stand_in.lanes) for key, stand_in in stand_ins.items()}
        for member in self._members(sweep):
            for n in sweep.reductions:
                values.define(n, results[n, member])

    def _reduce(self, sweep: Pass) -> dict[tuple[int, int], Vector]:
        """Write a pass, and give the results of its reductions."""
        values, loop = self.values, self.variant.loops[sweep.loop]
        reducers = {n: VectorReducer.of(self.variant.kernel, n) for n in sweep.reductions}
        lanes = {n: self.narrow if loop.vector else values.span(n).lanes for n in reducers}
        totals = {
            (n, member): Accumulator.fresh(reducer, values.memory, lanes[n], total=bool(loop.axes))
            for member in self._members(sweep)
            for n, reducer in reducers.items()
        }
        self._start_scans(sweep)
        terms = _PLAIN_TERMS // loop.unroll if any(reducer.drifts for reducer in reducers.values()) else _UNBLOCKED
        terms = _SETTLING_TERMS if _settles(reducers.values()) else terms
        if not loop.axes:
            self.iterate(sweep, totals)
        else:
            with self.nest(loop.axes[:-1], sweep.body):
                axis = loop.axes[-1]
                extent = values.extent(axis)
                if not loop.vector:
                    with self.code.loop(0, extent, terms) as start:
                        self.fold_block(sweep, start, (start + terms).at_most(extent), totals)
                elif totals:
                    self._reduce_row(sweep, axis, extent, terms, totals)
                else:
                    self.steps(axis, self.code.word(0), extent, lambda: self.iterate(sweep, {}), sweep.body)
        return {(n, member): total.result(values.span(n).lanes) for (n, member), total in totals.items()}

    def _start_scans(self, sweep: Pass) -> None:
        """Give each a running value in registers, for each position of the short axis of the loop around the pass."""
        values, short = self.values, self.variant.loops[0].short

        def own(places: list[Value]) -> Value:
            return places[0 if short is None else values.short_positions[short]]

        for n in scans_in(self.variant.kernel, sweep):
            step = values.instructions[n]
            lanes = 1 if self.variant.loops[sweep.loop].vector else values.span(n).lanes
            places = [self.code.local(vector_type(step.dtype, lanes)) for _ in self._members(sweep)]
            for place in places:
                start_scan(values.memory, step, place, lanes)
            values.carries[n] = functools.partial(own, places)

    def _reduce_row(self, sweep: Pass, axis: int, extent: Word, terms: int, totals: Accumulators) -> None:
        code, values = self.code, self.values
        if sweep.reductions[0] in self.spare_sums:  # seldom run, so it gets the least code
            with code.loop(0, extent, terms * self.narrow) as start:
                self._masked_block(sweep, axis, start, (start + terms * self.narrow).at_most(extent), totals, False)
            return
        rest, block = extent & -self.wide, terms * self.wide
        with (
            code.loop(0, rest, block) as start,
            self._block(totals, self.wide) as partial,
            code.loop(start, (start + block).at_most(rest), self.wide) as position,
            values.at(axis, position, Span(self.wide)),
        ):
            self._prefetch(sweep.body)
            self.iterate(sweep, partial)
        with code.when(rest < extent):
            self._masked_block(sweep, axis, rest, extent, totals, True)

    def _masked_block(
        self, sweep: Pass, axis: int, start: Word, stop: Word, totals: Accumulators, follows_wide: bool
    ) -> None:
        with self._block(totals) as partial, self._masked(axis, start, stop, follows_wide) as span:
            self._ask_ahead(sweep.body)
            self.iterate(sweep, partial, span)

    @contextmanager
    def _block(self, totals: Accumulators, lanes: int = 0) -> Iterator[Accumulators]:
        """Plain accumulators in registers, which are added to the totals afterwards. Ordered totals get none."""
        partial = {
            key: Accumulator.fresh(total.reducer, self.values.memory, lanes or total.lanes)
            for key, total in totals.items()
            if not total.reducer.is_ordered
        }
        yield {**totals, **partial}
        for key, accumulator in partial.items():
            totals[key].add(accumulator.state())

    def _prefetch(self, body: Sequence[Statement]) -> None:
        if not self._always_prefetches and self._prefetches is None:
            return
        with nullcontext() if self._always_prefetches else self.code.when(self._prefetches):
            self._ask_ahead(body)

    def _ask_ahead(self, body: Sequence[Statement]) -> None:
        """Masked loads need this: without it, rows of 30 float64 came from memory at a quarter of the speed (Zen 5)."""
        own = (statement for statement in body if isinstance(statement, int))
        self.values.prefetch(own, self.variant.loops[0].axes[0], _PREFETCH_DISTANCE)

    def _kept_place(self, n: int) -> Value:
        values = self.values
        step = values.instructions[n]
        loop = self.variant.loops[step.loop]
        position = values.positions[loop.axes[0]]
        for axis in loop.axes[1:]:
            position = position * values.extent(axis) + values.positions[axis]
        spacing: Operand = 1 if loop.vector else values.span(n).lanes
        return values.memory.at(self._rows[n], position * spacing, step.dtype)

    def _address_in_row(self, store: int, axis: int, position: Word, band: Band | None) -> Value:
        values = self.values
        with values.at(axis, position), nullcontext() if band is None else values.at(band.axis, band.top):
            return values.address(store)

    def _prefetch_row_end(self, store: int, axis: int, start: Word, stop: Word, band: Band | None) -> None:
        """The line that two rows share cannot stream, and all later stores would wait while it is fetched."""
        with self.code.when(self._aligns):
            end = self._address_in_row(store, axis, stop + (stop - start), band)
            with self.code.when((self.code.address(end) & CACHE_LINE - 1).differs(0)):
                self.values.memory.prefetch(end, 1)

    def _until_aligned(self, store: int, axis: int, position: Word, band: Band | None) -> Word:
        """The elements from this position to the store's next cache line; 0 if rows are too short to care."""
        address = self.code.address(self._address_in_row(store, axis, position, band))
        gap = (self.code.word(0) - address & CACHE_LINE - 1) // self.values.instructions[store].dtype.itemsize
        return self.code.select(self._aligns, gap, 0)

    def _choose_wide_lanes(self) -> int:
        variant, cost = self.variant, 0
        lane_axes = [loop.axes[-1] for loop in variant.loops if loop.vector]
        for n, step in enumerate(variant.kernel.instructions):
            if not self.values.varies[n].isdisjoint(lane_axes):
                each = operation_cost(step.op, self.narrow)
                takes_rows = step.op == Op.GATHER and self.values.varies[step.args[0]].isdisjoint(lane_axes)
                if takes_rows or (step.op in MOVES and step.attribute not in variant.staged):
                    strides = [variant.strides[step.attribute][axis] for axis in lane_axes]
                    each = 4 * self.narrow if None in strides else 1
                cost += each * math.prod(k for axis, k in self.values.unrolls.items() if axis in self.values.varies[n])
        # The copies of a longer unrolled axis hide each other's latency, and their shuffles are slow to compile.
        registers = 1 if max(self.values.unrolls.values(), default=1) > SHORT else _INTERLEAVED_REGISTERS
        largest = _LARGEST_STEP_COST * (2 if _is_long_chain(variant.kernel) else 1)
        while registers > 1 and registers * cost > largest:
            registers //= 2
        if variant.axis_count == 1 and self.narrow == MOST_LANES and cost <= _LIGHT_STEP_COST:
            return self.narrow * registers
        return min(self.narrow * registers, MOST_LANES)
