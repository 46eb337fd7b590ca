"""Writes the kernels of a matmul with few rows, whose speed is that at which its right operand can be read.

That is read once and where it lies, in several long streams. An item is a part of the terms for a range of columns. Its
rows are taken a group at a time, and all groups but the first find the matrix in the cache.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusion.cpu_kernels.code import CACHE_LINE, Value, Word, WordCell
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import INTO_L1, Span, pick
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import (
    BLOCK_BYTES,
    LEFT,
    OWN_WORDS,
    RIGHT,
    STREAMS,
    BothWords,
    ThinVariant,
    ThinWords,
)
from fusion.cpu_kernels.vector import Vector


class _Rows(NamedTuple):
    """Dense rows that are `pitch` elements apart."""

    start: Value
    pitch: Word


class Thin:
    def __init__(self, frame: Frame, variant: ThinVariant) -> None:
        self.frame, self.code, self.memory, self.variant = frame, frame.code, frame.memory, variant
        self.total, self.lanes = variant.total, variant.lanes
        self.words = ThinWords(*frame.words(OWN_WORDS, len(ThinWords._fields)))
        self.block = _Rows(self.code.scratch(BLOCK_BYTES + CACHE_LINE), self.words.width)

    def write(self, item: Word) -> None:
        frame, words = self.frame, self.words
        ranges = words.columns.divided_up(words.width)
        part, column = item // ranges, item % ranges * words.width
        term = part * words.depth
        columns, terms = (words.columns - column).at_most(words.width), (words.terms - term).at_most(words.depth)
        left = _Rows(self.memory.at(frame.operand(LEFT), term, self.total), words.left_stride)
        if self.variant.along_terms:
            self._dots(left, self._line(column, term), columns, terms)
        else:
            self._clear(self.block.start, words.rows.divided_up(self.variant.rows) * self.variant.rows * words.width)
            self._scaled_rows(left, self._line(term, column), self.block, columns, terms)
        frame.finish_block(self.block.start, words.width, part * words.rows, words.rows, column, columns)

    def write_both(self, item: Word) -> None:
        """An item is a range of the matrix's lines, which are the columns of the first product, and the terms of the
        second. The first is finished a block at a time, since its results may be the second's factors."""
        frame, code, memory, words = self.frame, self.code, self.memory, self.words
        second = BothWords(*frame.words(OWN_WORDS + len(words), len(BothWords._fields)))
        sums = _Rows(frame.buffer(second.sums, second.sums_offset + item * second.sums_bytes), code.word(0))
        self._clear(sums.start, words.terms)
        end = ((item + 1) * second.lines).at_most(words.columns)
        with code.loop(item * second.lines, end, words.width) as first:
            lines, matrix = (end - first).at_most(words.width), self._line(first, code.word(0))
            self._dots(_Rows(frame.operand(LEFT), code.word(0)), matrix, lines, words.terms)
            frame.finish_block(self.block.start, words.width, code.word(0), code.word(1), first, lines)
            left = _Rows(memory.at(frame.buffer(second.left, second.left_offset), first, self.total), code.word(0))
            self._scaled_rows(left, matrix, sums, words.terms, lines)

    def _clear(self, start: Value, count: Word) -> None:
        with self.code.loop(0, count, self.lanes) as position:
            zeros = self.memory.emitter.constant(0, self.total, self.lanes)
            self.memory.write(self.memory.at(start, position, self.total), zeros)

    def _scaled_rows(self, left: _Rows, right: Value, sums: _Rows, columns: Word, terms: Word) -> None:
        """Adds the lines of the right operand to the sums, one of each stream at a time."""
        code, memory, total = self.code, self.memory, self.total
        share = terms // STREAMS
        for start, stop, count in ((0, share, STREAMS), (share * STREAMS, terms, 1)):
            with code.loop(start, stop) as first:
                numbers = [first + share * n for n in range(count)]
                lines = [self._at(right, number * self.words.right_stride) for number in numbers]
                asked = code.variable(self.words.ahead)
                for top, lefts in self._groups(left):
                    factors = [[self._splat(memory.at(each, number, total)) for number in numbers] for each in lefts]
                    rows = [memory.at(sums.start, (top + n) * sums.pitch, total) for n in range(len(lefts))]
                    for position, _, weights in self._steps(lines, columns, asked):
                        for row, own in zip(rows, factors, strict=True):
                            value = own[0] * weights[0]
                            for factor, weight in zip(own[1:], weights[1:], strict=True):
                                value = factor.multiply_add(weight, value)
                            place = memory.at(row, position, total)
                            memory.write(place, memory.read(place, total, self.lanes) + value)

    def _dots(self, left: _Rows, right: Value, columns: Word, terms: Word) -> None:
        """Each stream has a share of the columns. One that would pass their end takes the last again."""
        code, memory, total, streams = self.code, self.memory, self.total, self.variant.streams
        share = columns.divided_up(streams)
        with code.loop(0, share) as first:
            numbers = [(first + share * n).at_most(columns - 1) for n in range(streams)]
            lines = [self._at(right, number * self.words.right_stride) for number in numbers]
            asked = code.variable(self.words.ahead)
            for top, lefts in self._groups(left):
                registers = [[Sum(memory, total, self.lanes) for _ in lines] for _ in lefts]
                for position, span, weights in self._steps(lines, terms, asked):
                    for each_left, own in zip(lefts, registers, strict=True):
                        factor = memory.load(memory.at(each_left, position, total), total, 1, span)
                        for weight, each in zip(weights, own, strict=True):
                            each.add_products(factor, weight, total)
                kept = code.scratch(len(lefts) * streams * self.lanes * total.itemsize)
                for n, each in enumerate(each for own in registers for each in own):
                    memory.write(memory.at(kept, n * self.lanes, total), each.get())
                with code.loop(0, len(lefts)) as row, code.loop(0, streams) as stream:
                    sums = memory.read(memory.at(kept, (row * streams + stream) * self.lanes, total), total, self.lanes)
                    place = (top + row) * self.block.pitch + (first + share * stream).at_most(columns - 1)
                    memory.write(memory.at(self.block.start, place, total), _across_lanes(sums))

    def _groups(self, left: _Rows) -> Iterator[tuple[Word, list[Value]]]:
        """The first row of each group, and its rows. The last group is filled up with the last row."""
        size, rows = self.variant.rows, self.words.rows
        if size == 1:
            yield self.code.word(0), [left.start]
            return
        with self.code.loop(0, rows, size) as top:
            numbers = [(top + n).at_most(rows - 1) for n in range(size)]
            yield top, [self.memory.at(left.start, number * left.pitch, self.total) for number in numbers]

    def _steps(self, lines: Sequence[Value], count: Word, asked: WordCell) -> Iterator[tuple[Word, Span, list[Vector]]]:
        """The body of a loop over this is written twice: for whole registers of each line, and for the rest."""
        code, whole, size = self.code, count & -self.lanes, self.variant.right.itemsize
        # A stream that asks for its own line goes on to the next where its part of that ends.
        gap = code.select(self.words.ahead < count * size, (self.words.right_stride - count) * size, 0)
        with code.loop(0, whole, self.lanes) as position:
            offset = asked.get() + code.select(asked.get() < count * size, 0, gap)
            for line in lines:
                self.memory.prefetch(code.advance(line, offset), 1, INTO_L1)
            asked.set(asked.get() + self.words.pace)
            yield position, Span(self.lanes), [self._load(line, position, Span(self.lanes)) for line in lines]
        with self.code.when(whole < count):
            rest = Span(self.lanes, count - whole)
            yield whole, rest, [self._load(line, whole, rest) for line in lines]

    def _line(self, number: Word, position: Word) -> Value:
        return self._at(self.frame.operand(RIGHT), number * self.words.right_stride + position)

    def _load(self, line: Value, position: Word, span: Span) -> Vector:
        return cast(self.memory.load(self._at(line, position), self.variant.right, 1, span), self.total)

    def _at(self, right: Value, offset: Word) -> Value:
        return self.memory.at(right, offset, self.variant.right)

    def _splat(self, place: Value) -> Vector:
        return pick([self.memory.read(place, self.total, 1)], [0] * self.lanes)


def _across_lanes(sums: Vector) -> Vector:
    while (half := sums.lanes // 2) > 0:
        sums = pick([sums], range(half)) + pick([sums], range(half, 2 * half))
    return sums
