"""Writes the kernel of attention.

An item is a block of queries, which meets the keys a block at a time. Each row keeps its greatest score so far, the
total of its weights and its sums of values; when the first grows, the other two are scaled down.
"""

import math
from collections.abc import Callable

from fusion.core.dtypes import DType
from fusion.core.kernel import Weighting
from fusion.cpu_kernels.attention.variants import (
    FINISHING,
    MOST_ROWS,
    OWN_WORDS,
    SCORING,
    SUM_BYTES,
    AttentionVariant,
    AttentionWords,
)
from fusion.cpu_kernels.code import CACHE_LINE, Operand, Value, Word
from fusion.cpu_kernels.maths.exponential import SATURATED, exp
from fusion.cpu_kernels.memory import pick
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import Panel
from fusion.cpu_kernels.vector import Vector


class QueryBlocks:
    def __init__(self, frame: Frame, variant: AttentionVariant) -> None:
        self.frame, self.code, self.memory, self.variant = frame, frame.code, frame.memory, variant
        self.dtype, self.lanes = variant.values.held, variant.values.lanes
        self.words = words = AttentionWords(*frame.words(OWN_WORDS, len(AttentionWords._fields)))
        self.products = self.code.scratch(variant.scores_at + MOST_ROWS * variant.pitch * self.dtype.itemsize)
        self.scores = self.code.advance(self.products, variant.scores_at)
        self.sums = self.code.scratch(SUM_BYTES + CACHE_LINE)
        self.panels = words.columns.divided_up(variant.values.width)
        self.sum_pitch = self.panels * variant.values.width
        # The totals have a register for each row, and the others an element.
        self.totals = self.code.scratch(MOST_ROWS * self.lanes * self.dtype.itemsize)
        self.peaks, self.shifts, self.decays = (self.code.scratch(MOST_ROWS * self.dtype.itemsize) for _ in range(3))

    def write(self, item: Word) -> None:
        frame, code, words, variant = self.frame, self.code, self.words, self.variant
        blocks = words.rows.divided_up(words.block_rows)
        # The last rows come first, since under a causal mask they have the most to do.
        matrix, row = item // blocks, (blocks - 1 - item % blocks) * words.block_rows
        rows, first = (words.rows - row).at_most(words.block_rows), matrix * words.rows + row
        table, starts = code.word(OWN_WORDS + len(words)), []
        for buffer, offset, axes in (
            (words.query_buffer, words.query_offset + row * words.query_stride, words.query_axes),
            (words.key_buffer, words.key_offset, words.key_axes),
            (words.value_buffer, words.value_offset, words.value_axes),
        ):
            starts.append(frame.buffer(buffer, offset + frame.offset(table, axes, matrix)))
            table += axes * 2
        queries, keys, values = starts
        self._clear(rows)
        reach = (row + rows + words.diagonal).at_most(words.keys)
        reach = code.select(reach < 0, 0, reach)
        end = code.select(self._are_finite(values, reach, words.keys), reach, words.keys)
        with code.loop(0, end, variant.block_keys) as key:
            count = (end - key).at_most(variant.block_keys)
            self._multiply(queries, code.advance(keys, key // variant.keys.width * words.key_panel), rows, count)
            frame.finish_block(self.products, variant.pitch, first, rows, key, count, SCORING)
            counts = code.variable(1)
            with code.when(self._are_weightless(rows, count), likely=False):
                counts.set(code.select(self._are_finite(values, key, key + count), 0, 1))
            with code.when(counts.get().differs(0)):
                self._weigh(rows, count)
                self._add_values(code.advance(values, key * words.value_step), rows, count)
        self._divide(rows)
        frame.finish_block(self.sums, self.sum_pitch, first, rows, code.word(0), words.columns, FINISHING)

    def _clear(self, rows: Word) -> None:
        with self.code.loop(0, MOST_ROWS, self.lanes) as row:
            for each in (self.peaks, self.shifts):
                self._put(each, row, self._constant(-math.inf))
        with self.code.loop(0, rows * self.lanes, self.lanes) as n:
            self._put(self.totals, n, self._constant(0))
        with self.code.loop(0, rows * self.sum_pitch, self.lanes) as n:
            self._put(self.sums, n, self._constant(0))

    def _multiply(self, queries: Value, keys: Value, rows: Word, count: Word) -> None:
        code, words, panel = self.code, self.words, self.variant.keys
        with code.loop(0, count.divided_up(panel.width)) as number:

            def keep(row: Word, start: int, sums: Vector) -> None:
                element = row * self.variant.pitch + number * panel.width + start
                self.memory.write(self.memory.at(self.products, element, panel.held), sums)

            left = queries, words.query_stride, words.query_step
            right = code.advance(keys, number * words.key_panel), words.key_step
            self._tiles(panel, self.variant.key_height, left, right, rows, words.depth, keep)

    def _add_values(self, values: Value, rows: Word, count: Word) -> None:
        code, words, panel, size = self.code, self.words, self.variant.values, self.dtype.itemsize
        with code.loop(0, self.panels) as number:

            def keep(row: Word, start: int, sums: Vector) -> None:
                element = row * self.sum_pitch + number * panel.width + start
                earlier = self._get(self.sums, element)
                self._put(self.sums, element, earlier.multiply_add(self._of_row(self.decays, row), sums))

            left = self.scores, self.variant.pitch * size, size
            right = code.advance(values, number * words.value_panel), words.value_step
            self._tiles(panel, self.variant.value_height, left, right, rows, count, keep)

    def _tiles(
        self,
        panel: Panel,
        height: int,
        left: tuple[Value, Operand, Operand],
        right: tuple[Value, Word],
        rows: Word,
        terms: Word,
        keep: Callable[[Word, int, Vector], None],
    ) -> None:
        """Multiply rows (their start, stride and step) by a panel (its start and step), and `keep` each register."""
        code, memory, dtype, lanes = self.code, self.memory, panel.held, panel.lanes
        top = code.variable(0)
        for size in (height, 2, 1):
            with code.loop(top.get(), rows - (size - 1), size) as row:
                sums = [[Sum(memory, dtype, lanes) for _ in range(panel.vectors)] for _ in range(size)]
                starts = [code.advance(left[0], (row + n) * left[1]) for n in range(size)]
                with code.loop(0, terms) as term:
                    step = code.advance(right[0], term * right[1])
                    weights = [
                        memory.read(memory.at(step, n * lanes, dtype), dtype, lanes) for n in range(panel.vectors)
                    ]
                    for start, own in zip(starts, sums, strict=True):
                        factor = self._repeated(code.advance(start, term * left[2]), dtype, lanes)
                        for weight, each in zip(weights, own, strict=True):
                            each.add_products(factor, weight, dtype)
                for down, own in enumerate(sums):
                    for across, each in enumerate(own):
                        keep(row + down, across * lanes, each.get())
                top.set(row + size)

    def _are_weightless(self, rows: Word, count: Word) -> Value:
        """Whether every score is so far below its row's greatest that its weight is 0. Also ends each row with -inf."""
        code, pitch = self.code, self.variant.pitch
        with code.loop(0, rows) as row:
            self._put(self.scores, row * pitch + count, self._constant(-math.inf))
        left = code.variable(rows)
        with code.forever() as finished:
            row = left.get() - 1
            peak, counts = self._of_row(self.peaks, row), Sum(self.memory, self.dtype, self.lanes)
            with code.loop(0, count, self.lanes) as key:
                score = self._get(self.scores, row * pitch + key)
                vanishes = (score - peak < -SATURATED[self.dtype.itemsize]) | score.equals(-math.inf)
                counts.set(vanishes.select(counts.get(), 1))
            code.leave(finished, counts.get().differs(0).any())
            left.set(row)
            code.leave(finished, row.equals(0))
        return left.get().equals(0)

    def _are_finite(self, values: Value, start: Word, stop: Word) -> Value:
        """Whether the values of these keys are, so that weights of 0 add nothing."""
        code, words = self.code, self.words
        zeros = [Sum(self.memory, self.dtype, self.lanes) for _ in range(self.variant.values.vectors)]
        with code.loop(0, self.panels) as number, code.loop(start, stop) as key:
            place = code.advance(values, number * words.value_panel + key * words.value_step)
            for n, each in enumerate(zeros):
                each.add_products(self._get(place, n * self.lanes), self._constant(0), self.dtype)
        return code.builder.not_(sum((each.get() for each in zeros), self._constant(0)).is_nan().any())

    def _weigh(self, rows: Word, count: Word) -> None:
        """Turn the scores into weights. A NaN may be lost among the greatest, since it shows in the total."""
        code, pitch, lanes = self.code, self.variant.pitch, self.lanes
        with code.loop(0, rows) as row:
            peak = Sum(self.memory, self.dtype, lanes)
            peak.set(self._of_row(self.peaks, row))
            with code.loop(0, count, lanes) as key:
                peak.set(_greater(self._get(self.scores, row * pitch + key), peak.get()))
            self._put(self.shifts, row, _folded(peak.get(), _greater))
        with code.loop(0, rows, lanes) as row:
            peaks = self._get(self.shifts, row)
            shifts = peaks.equals(-math.inf).select(0, peaks)
            self._put(self.decays, row, self._cleared(exp(self._get(self.peaks, row) - shifts)))
            self._put(self.peaks, row, peaks)
            self._put(self.shifts, row, shifts)
        with code.loop(0, rows) as row:
            shift, total = self._of_row(self.shifts, row), Sum(self.memory, self.dtype, lanes)
            with code.loop(0, count, lanes) as key:
                weights = exp(self._get(self.scores, row * pitch + key) - shift)
                self._put(self.scores, row * pitch + key, self._cleared(weights))
                total.set(total.get() + weights)
            earlier = self._get(self.totals, row * lanes)
            self._put(self.totals, row * lanes, earlier.multiply_add(self._of_row(self.decays, row), total.get()))

    def _divide(self, rows: Word) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(0, rows) as row:
            self._put(self.shifts, row, _folded(self._get(self.totals, row * lanes), Vector.__add__))
        with code.loop(0, rows, lanes) as row:
            totals, unit = self._get(self.shifts, row), self._constant(1)
            if self.variant.weighting == Weighting.UNSHIFTED:
                unit = exp(self._get(self.peaks, row))
            elif self.variant.weighting == Weighting.CLEARED:
                totals = (totals > 0).select(totals, math.inf)
            self._put(self.decays, row, unit / (totals * unit))
        with code.loop(0, rows) as row, code.loop(row * self.sum_pitch, (row + 1) * self.sum_pitch, lanes) as n:
            self._put(self.sums, n, self._get(self.sums, n) * self._of_row(self.decays, row))

    def _cleared(self, factors: Vector) -> Vector:
        """Where a row of NaN stands for zeros, only its total may learn of a NaN."""
        return factors.is_nan().select(0, factors) if self.variant.weighting == Weighting.CLEARED else factors

    def _constant(self, value: float) -> Vector:
        return self.frame.emitter.constant(value, self.dtype, self.lanes)

    def _get(self, array: Value, element: Operand) -> Vector:
        return self.memory.read(self.memory.at(array, element, self.dtype), self.dtype, self.lanes)

    def _put(self, array: Value, element: Operand, value: Vector) -> None:
        self.memory.write(self.memory.at(array, element, self.dtype), value)

    def _of_row(self, array: Value, row: Word) -> Vector:
        return self._repeated(self.memory.at(array, row, self.dtype), self.dtype, self.lanes)

    def _repeated(self, place: Value, dtype: DType, lanes: int) -> Vector:
        return pick([self.memory.read(place, dtype, 1)], [0] * lanes)


def _greater(new: Vector, old: Vector) -> Vector:
    return (new > old).select(new, old)


def _folded(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """All lanes in one."""
    while (half := vector.lanes // 2) > 0:
        vector = combine(pick([vector], range(half)), pick([vector], range(half, 2 * half)))
    return vector
