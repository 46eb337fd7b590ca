"""Writes the kernels of a matmul with very few rows, whose speed is that at which its right operand can be read.

That is read once and where it lies, in several long streams. An item is a part of the terms for a range of columns, and
leaves its sums in memory. An ordinary stage then adds up the parts, and runs the epilogue.
"""

from collections.abc import Iterator, Sequence

from fusion.cpu_kernels.code import Operand, Value, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import Span, pick
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import STREAMS, ThinVariant, ThinWords
from fusion.cpu_kernels.vector import Vector


class Thin:
    def __init__(self, frame: Frame, variant: ThinVariant) -> None:
        self.frame, self.code, self.memory, self.variant = frame, frame.code, frame.memory, variant
        self.total, self.lanes = variant.total, variant.lanes
        self.words = ThinWords(*frame.words(0, len(ThinWords._fields)))

    def write(self, item: Word) -> None:
        frame, memory, words, rows = self.frame, self.memory, self.words, range(self.variant.rows)
        ranges = words.columns.divided_up(words.width)
        part, column = item // ranges, item % ranges * words.width
        term = part * words.depth
        columns, terms = (words.columns - column).at_most(words.width), (words.terms - term).at_most(words.depth)
        left, right = frame.buffer(words.left, words.left_offset), frame.buffer(words.right, words.right_offset)
        lefts = [memory.at(left, words.left_stride * n + term, self.total) for n in rows]
        scratch = frame.buffer(words.sums, words.sums_offset)
        sums = [memory.at(scratch, (part * len(rows) + n) * words.pitch + column, self.total) for n in rows]
        if self.variant.along_terms:
            self._dots(lefts, self._at(right, column * words.right_stride + term), sums, columns, terms)
        else:
            self._scaled_rows(lefts, self._at(right, term * words.right_stride + column), sums, columns, terms)

    def _scaled_rows(
        self, lefts: Sequence[Value], right: Value, sums: Sequence[Value], columns: Word, terms: Word
    ) -> None:
        """Adds up the rows of the right operand, one of each stream at a time."""
        code, memory, total = self.code, self.memory, self.total
        with code.loop(0, columns, self.lanes) as position:
            for row in sums:
                memory.write(memory.at(row, position, total), memory.emitter.constant(0, total, self.lanes))
        share = terms // STREAMS
        for start, stop, count in ((0, share, STREAMS), (share * STREAMS, terms, 1)):
            with code.loop(start, stop) as first:
                numbers = [first + share * n for n in range(count)]
                lines = [self._at(right, number * self.words.right_stride) for number in numbers]
                factors = [[self._splat(memory.at(left, number, total)) for number in numbers] for left in lefts]
                for position, span in self._steps(columns):
                    weights = [self._load(line, position, span) for line in lines]
                    for row, own in zip(sums, factors, strict=True):
                        value = own[0] * weights[0]
                        for factor, weight in zip(own[1:], weights[1:], strict=True):
                            value = factor.multiply_add(weight, value)
                        place = memory.at(row, position, total)
                        memory.write(place, memory.read(place, total, self.lanes) + value)

    def _dots(self, lefts: Sequence[Value], right: Value, sums: Sequence[Value], columns: Word, terms: Word) -> None:
        """Each stream has a share of the columns. One that would pass their end takes the last again."""
        code, memory, total = self.code, self.memory, self.total
        streams = STREAMS if len(lefts) <= 2 else STREAMS // 2
        share = columns.divided_up(streams)
        with code.loop(0, share) as first:
            numbers = [(first + share * n).at_most(columns - 1) for n in range(streams)]
            lines = [self._at(right, number * self.words.right_stride) for number in numbers]
            registers = [[Sum(memory, total, self.lanes) for _ in lines] for _ in lefts]
            for position, span in self._steps(terms):
                weights = [self._load(line, position, span) for line in lines]
                for left, own in zip(lefts, registers, strict=True):
                    factor = memory.load(memory.at(left, position, total), total, 1, span)
                    for weight, each in zip(weights, own, strict=True):
                        each.add_products(factor, weight, total)
            for row, own in zip(sums, registers, strict=True):
                for number, each in zip(numbers, own, strict=True):
                    memory.write(memory.at(row, number, total), _across_lanes(each.get()))

    def _steps(self, count: Word) -> Iterator[tuple[Word, Span]]:
        """The body of a loop over this is written twice: for whole registers, and for the rest."""
        whole = count & -self.lanes
        with self.code.loop(0, whole, self.lanes) as position:
            yield position, Span(self.lanes)
        with self.code.when(whole < count):
            yield whole, Span(self.lanes, count - whole)

    def _load(self, line: Value, position: Word, span: Span) -> Vector:
        return cast(self.memory.load(self._at(line, position), self.variant.right, 1, span), self.total)

    def _at(self, right: Value, offset: Operand) -> Value:
        return self.memory.at(right, offset, self.variant.right)

    def _splat(self, place: Value) -> Vector:
        return pick([self.memory.read(place, self.total, 1)], [0] * self.lanes)


def _across_lanes(sums: Vector) -> Vector:
    while (half := sums.lanes // 2) > 0:
        sums = pick([sums], range(half)) + pick([sums], range(half, 2 * half))
    return sums
