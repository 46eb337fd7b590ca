"""The outer loops of a kernel: from a range of work items to rows, transposed tiles or tiles of columns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from llvmlite import ir

from fusion.core.kernel import MOVES, WRITES, needed_for
from fusion.core.operations import Op
from fusion.core.schedule import Pass, Statement, schedule
from fusion.cpu_kernels.code import VOID, Value, Word
from fusion.cpu_kernels.layout import LONGEST_STAGED_ROW, ROW_BLOCK
from fusion.cpu_kernels.passes import Accumulators, Band, Passes, flatten
from fusion.cpu_kernels.reducers import Accumulator, VectorReducer, has_overflowed
from fusion.cpu_kernels.scans import scans_in, start_scan
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.transpose import Lines, transpose
from fusion.cpu_kernels.values import Values
from fusion.cpu_kernels.variant import EXCEEDS_CACHE, MOST_LANES, STAGED_COLUMNS, STAGED_ROWS, Variant

# The rows of a tile that are read side by side, between two updates of its accumulators. 4 were as fast, and 16
# were 20% slower.
_ROWS_PER_BLOCK = 8
# Taking short rows together was twice as fast for float32 rows of 5 to 15, and level at 100.
# In the cache, a stencil over rows of 200 to 500 gained a fifth too.
_LONG_STREAMED_ROW, _LONG_ROW, _SHORT_ROWS_TOGETHER = 256, 768, 32


def build_kernel(variant: Variant, target: Target) -> ir.Module:
    """A module whose function `kernel` is as `runtime` describes."""
    module = ir.Module()
    values = Values(module, variant, target)
    body = schedule(variant.kernel, variant.kept)
    passes = Passes(values, body)
    values.hoist(flatten(body))
    transposed = _transposed_tiles if len(variant.loops) == 1 else _transposed_rows
    skeleton = transposed if variant.staged else _column_tiles if variant.tile else _row
    with _bands(values) as (positions, band, start, stop):
        if band is None:
            skeleton(passes, body, positions, start, stop)
        elif len(variant.loops) == 1 and variant.loops[0].vector and not variant.staged:
            _map_rows(passes, body, positions, band, start, stop)
        else:
            with values.code.loop(band.top, band.bottom) as row:
                skeleton(passes, body, [*positions, row * variant.item_extents[band.axis]], start, stop)
    if values.streams is not None:
        with values.code.when(values.streams):
            values.code.call("llvm.x86.sse.sfence", VOID)  # streamed stores are not ordered by anything else
    values.code.finish()
    return module


@contextmanager
def _bands(values: Values) -> Iterator[tuple[list[Word], Band | None, Word, Word]]:
    """A loop over the call's items: positions of loop 0's outer axes, a band of items, and a range of its last axis."""
    code, (begin, end) = values.code, values.words
    *outer, last = values.variant.loops[0].axes
    sizes = values.variant.item_extents
    if not outer:
        yield [], None, begin * sizes[last], (end * sizes[last]).at_most(values.extent(last))
        return
    counts = [values.extent(axis).divided_up(size) for axis, size in enumerate(sizes)]
    digits = [code.variable(0) for _ in sizes]
    with code.when(begin > 0):
        rest = begin
        for digit, count in zip(digits[::-1], counts[::-1], strict=True):
            digit.set(rest % count)
            rest //= count
    left = code.variable(end - begin)
    with code.forever() as finished:
        first = digits[last].get()
        taken = left.get().at_most(counts[last] - first)
        stop = ((first + taken) * sizes[last]).at_most(values.extent(last))
        # Whole rows that follow one another get a plain loop, in which their addresses are cheap to find.
        positions, top = [digits[axis].get() * sizes[axis] for axis in outer[:-1]], digits[last - 1].get()
        rows = code.select(first.equals(0), (left.get() // taken).at_most(counts[last - 1] - top), 1)
        yield positions, Band(last - 1, top, top + rows), first * sizes[last], stop
        left.set(left.get() - taken * rows)
        code.leave(finished, left.get().equals(0))
        digits[last].set(0)
        carry = rows
        for axis in reversed(outer):
            following = digits[axis].get() + carry
            wraps = following.equals(counts[axis])
            digits[axis].set(code.select(wraps, 0, following))
            carry = code.select(wraps, 1, 0)


@contextmanager
def _at(values: Values, positions: Sequence[Word], body: Sequence[Statement]) -> Iterator[None]:
    with ExitStack() as places:
        for axis, position in enumerate(positions):
            places.enter_context(values.at(axis, position))
        values.hoist(flatten(body))
        yield


def _row(passes: Passes, body: Sequence[Statement], positions: list[Word], start: Word, stop: Word) -> None:
    values, axis = passes.values, len(positions)
    with _at(values, positions, body):
        if values.variant.loops[0].vector:
            passes.steps(axis, start, stop, lambda: passes.run(body, 0), body)
        else:
            with values.code.loop(start, stop) as position, values.at(axis, position):
                passes.run(body, 0)


def _map_rows(
    passes: Passes, body: Sequence[Statement], positions: list[Word], band: Band, start: Word, stop: Word
) -> None:
    values, code = passes.values, passes.code
    conditions = passes.gates.of_all_writes
    if conditions and all(values.varies[n] <= {*range(band.axis + 1)} for n in conditions):
        # Each row is selected or not as a whole.
        with _at(values, positions, ()), code.loop(band.top, band.bottom) as row, values.at(band.axis, row):
            values.hoist(needed_for(values.instructions, conditions))
            with passes.any_holds(conditions):
                values.hoist(flatten(body))
                passes.steps(band.axis + 1, start, stop, lambda: passes.run(body, 0), body)
        return
    long_row = code.select(values.parameter(EXCEEDS_CACHE).differs(0), _LONG_STREAMED_ROW, _LONG_ROW)
    height = code.select(stop - start < long_row, _SHORT_ROWS_TOGETHER, 1)
    with _at(values, positions, body), code.loop(band.top, band.bottom, height) as top:
        rows = Band(band.axis, top, (top + height).at_most(band.bottom))
        passes.steps(band.axis + 1, start, stop, lambda: passes.run(body, 0), body, rows)


def _transposed_tiles(
    passes: Passes, body: Sequence[Statement], positions: list[Word], start: Word, stop: Word
) -> None:
    values, code = passes.values, passes.code
    *outer, top = positions
    row_axis, lane_axis = len(outer), len(positions)
    tiles = {n: _tile(values, n, STAGED_ROWS) for n in _staged(values)}
    rows = (values.extent(row_axis) - top).at_most(STAGED_ROWS)
    with _at(values, outer, body), code.loop(start, stop, STAGED_COLUMNS) as left:
        columns = (stop - left).at_most(STAGED_COLUMNS)
        with values.at(row_axis, top), values.at(lane_axis, left):
            for n, tile in tiles.items():
                source = Lines(values.address(n), values.stride(n, lane_axis), columns)
                transpose(values.memory, Lines(tile, STAGED_COLUMNS, rows), source, values.instructions[n].dtype)
                values.redirect(n, tile, row_axis, top * STAGED_COLUMNS + left)
        with code.loop(top, top + rows) as row, values.at(row_axis, row):
            values.hoist(flatten(body))
            passes.steps(lane_axis, left, left + columns, lambda: passes.run(body, 0), ())


def _transposed_rows(passes: Passes, body: Sequence[Statement], positions: list[Word], start: Word, stop: Word) -> None:
    """Each lane takes a short row. Those that lie in memory one after another pass through tiles, in and out."""
    values, code, lane_axis = passes.values, passes.code, len(positions)
    tiles = {n: _tile(values, n, LONGEST_STAGED_ROW) for n in _staged(values)}
    with _at(values, positions, body), code.loop(start, stop, STAGED_COLUMNS) as first:
        rows = (stop - first).at_most(STAGED_COLUMNS)
        stores = []
        with values.at(lane_axis, first):
            for n, tile in tiles.items():
                step = values.instructions[n]
                (axis,) = values.variant.loops[step.loop].axes
                in_tile = Lines(tile, STAGED_COLUMNS, values.extent(axis))
                in_memory = Lines(values.address(n), values.stride(n, lane_axis), rows)
                values.redirect(n, tile, axis, first)
                if step.op == Op.LOAD:
                    ahead = STAGED_COLUMNS * values.variant.exceeds_cache
                    transpose(values.memory, in_tile, in_memory, step.dtype, ROW_BLOCK, ahead)
                else:
                    stores.append((in_memory, in_tile, step.dtype))
        passes.steps(lane_axis, first, first + rows, lambda: passes.run(body, 0), ())
        for store in stores:
            transpose(values.memory, *store, ROW_BLOCK)


def _staged(values: Values) -> list[int]:
    moves = [n for n, step in enumerate(values.instructions) if step.op in MOVES]
    return [n for n in moves if values.instructions[n].attribute in values.variant.staged]


def _tile(values: Values, n: int, rows: int) -> Value:
    """A partial step moves whole registers, and may begin anywhere in the last row."""
    return values.code.scratch((rows * STAGED_COLUMNS + MOST_LANES) * values.instructions[n].dtype.itemsize)


def _column_tiles(passes: Passes, body: Sequence[Statement], positions: list[Word], start: Word, stop: Word) -> None:
    values, tile = passes.values, passes.variant.tile
    with _at(values, positions, body), values.code.loop(start, stop, tile) as left:
        _ColumnTile(passes, body, left, (left + tile).at_most(stop)).write()


class _ColumnTile:
    """Each pass streams its rows across a range of columns, whose totals wait in scratch space."""

    def __init__(self, passes: Passes, body: Sequence[Statement], left: Word, right: Word) -> None:
        self.passes, self.body, self.left, self.right = passes, body, left, right
        self.values, self.code, self.variant = passes.values, passes.code, passes.variant
        self.axis = self.variant.loops[0].axes[-1]
        self.totals: dict[int, tuple[VectorReducer, list[Value]]] = {}

    def write(self) -> None:
        for statement in self.body:
            if isinstance(statement, Pass):
                self._sweep(statement)
        writes = [n for n in self.body if isinstance(n, int) and self.values.instructions[n].op in WRITES]
        if writes:
            self._across(writes, lambda: self.passes.run(writes, 0))

    def _sweep(self, sweep: Pass) -> None:
        code, lanes = self.code, self.passes.narrow
        usual, spare = self.passes.without_spares(sweep)
        self._reduce(usual)
        if spare.reductions:
            overflowed = code.variable(0)
            with code.loop(self.left, self.right, lanes) as column:
                for n in spare.reductions:
                    total = self._total(self.passes.spare_sums[n], column, lanes).result(lanes)
                    overflowed.set(code.select(has_overflowed(total), 1, overflowed.get()))
            with self.values.when(overflowed.get().differs(0), likely=False):
                self._reduce(spare)

    def _reduce(self, sweep: Pass) -> None:
        code, loop = self.code, self.variant.loops[sweep.loop]
        for n in sweep.reductions:
            reducer = VectorReducer.of(self.variant.kernel, n)
            self.totals[n] = reducer, [code.scratch(self.variant.tile * d.itemsize) for d in reducer.total_dtypes]
            with code.loop(self.left, self.right, self.passes.narrow) as column:
                self._total(n, column, self.passes.narrow).clear()

        for n in scans_in(self.variant.kernel, sweep):
            self._start_scan(n)

        def totals() -> Accumulators:
            column = self.values.positions[self.axis]
            return {(n, 0): self._total(n, column, self.values.span(n).lanes) for n in sweep.reductions}

        def fold(start: Word, stop: Word) -> None:
            self.values.hoist(flatten(sweep.body))
            # The processor's own prefetcher is slow to pick up each block's rows: this was 1.4 to 2 times as fast.
            self.passes.fold_block(sweep, start, stop, totals(), ahead=_ROWS_PER_BLOCK)

        wanted = [*flatten(sweep.body), *(arg for n in sweep.reductions for arg in self.values.instructions[n].args)]
        if not loop.axes:
            self._across(wanted, lambda: self.passes.iterate(sweep, totals()))
            return
        with self.passes.nest(loop.axes[:-1], sweep.body):
            extent, rows = self.values.extent(loop.axes[-1]), _ROWS_PER_BLOCK // loop.unroll
            with code.loop(0, extent, rows) as start:
                stop = (start + rows).at_most(extent)
                self._across(wanted, lambda: fold(start, stop))

    def _start_scan(self, n: int) -> None:
        values, step, lanes = self.values, self.values.instructions[n], self.passes.narrow
        array = self.code.scratch((self.variant.tile + MOST_LANES) * step.dtype.itemsize)
        with self.code.loop(0, self.right - self.left, lanes) as column:
            start_scan(values.memory, step, values.memory.at(array, column, step.dtype), lanes)
        values.carries[n] = lambda: values.memory.at(array, values.positions[self.axis] - self.left, step.dtype)

    def _total(self, n: int, column: Word, lanes: int) -> Accumulator:
        (reducer, arrays), memory = self.totals[n], self.values.memory
        parts = zip(arrays, reducer.total_dtypes, strict=True)
        return Accumulator(reducer, memory, [memory.at(array, column - self.left, d) for array, d in parts], lanes)

    def _across(self, wanted: Sequence[int], write: Callable[[], None]) -> None:
        """Step over the columns, first bringing in the values of loop 0 that `wanted` depend on."""
        values = self.values
        own = [n for n in needed_for(values.instructions, wanted, self.totals) if values.instructions[n].loop == 0]

        def step() -> None:
            for n in own:
                if n in self.totals:
                    lanes = values.span(n).lanes
                    values.define(n, self._total(n, values.positions[self.axis], lanes).result(lanes))
                elif values.instructions[n].op not in WRITES:
                    values.compute(n)
            write()

        self.passes.steps(self.axis, self.left, self.right, step, ())
