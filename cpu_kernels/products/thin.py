"""Writes the kernels of a matmul with very few rows, whose speed is that at which its right operand can be read.

That is read once and where it lies, in several streams. An item is a range of columns. The order of each sum does not
depend on the range.
"""

from collections.abc import Iterator, Sequence

from fusion.cpu_kernels.code import CACHE_LINE, Operand, Value, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import Span, pick
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import BLOCK_BYTES, LEFT, OWN_WORDS, RIGHT, ThinVariant, ThinWords
from fusion.cpu_kernels.vector import Vector

# From memory, 4 to 12 streams were within a tenth of each other, and prefetching gained nothing (AMD EPYC).
_STREAMS = 6


class Thin:
    def __init__(self, frame: Frame, variant: ThinVariant) -> None:
        self.frame, self.code, self.memory, self.variant = frame, frame.code, frame.memory, variant
        self.total, self.lanes = variant.total, variant.lanes
        self.words = ThinWords(*frame.words(OWN_WORDS, len(ThinWords._fields)))
        self.block = self.code.scratch(BLOCK_BYTES + CACHE_LINE)  # the epilogue reads whole registers

    def write(self, item: Word) -> None:
        frame, words, variant = self.frame, self.words, self.variant
        column = item * words.width
        columns = (words.columns - column).at_most(words.width)
        lefts = [self.memory.at(frame.operand(LEFT), words.left_stride * n, self.total) for n in range(variant.rows)]
        if variant.along_terms:
            self._dots(lefts, self._at(frame.operand(RIGHT), column * words.right_stride), columns)
        else:
            self._scaled_rows(lefts, self._at(frame.operand(RIGHT), column), columns)
        frame.finish_block(self.block, words.width, self.code.word(0), self.code.word(variant.rows), column, columns)

    def _scaled_rows(self, lefts: Sequence[Value], right: Value, columns: Word) -> None:
        """Adds up the rows of the right operand, a few at a time."""
        code, memory, words = self.code, self.memory, self.words
        with code.loop(0, words.width * len(lefts), self.lanes) as position:
            memory.write(self._sum_at(0, position), memory.emitter.constant(0, self.total, self.lanes))
        share = words.terms // _STREAMS
        for start, stop, count in ((0, share, _STREAMS), (share * _STREAMS, words.terms, 1)):
            with code.loop(start, stop) as first:
                terms = [first + share * n for n in range(count)]
                lines = [self._at(right, term * words.right_stride) for term in terms]
                factors = [[self._splat(memory.at(left, term, self.total)) for term in terms] for left in lefts]
                for position, span in self._steps(columns):
                    weights = [self._load(line, position, span) for line in lines]
                    for row, own in enumerate(factors):
                        part = own[0] * weights[0]
                        for factor, weight in zip(own[1:], weights[1:], strict=True):
                            part = factor.multiply_add(weight, part)
                        place = self._sum_at(row, position)
                        memory.write(place, memory.read(place, self.total, self.lanes) + part)

    def _dots(self, lefts: Sequence[Value], right: Value, columns: Word) -> None:
        """Each stream has a part of the range. One that would pass its end takes the last column again."""
        code, memory, words = self.code, self.memory, self.words
        streams = _STREAMS // (1 if len(lefts) == 1 else 2)
        part = columns.divided_up(streams)
        with code.loop(0, part) as first:
            numbers = [(first + part * n).at_most(columns - 1) for n in range(streams)]
            lines = [self._at(right, number * words.right_stride) for number in numbers]
            sums = [[Sum(memory, self.total, self.lanes) for _ in lines] for _ in lefts]
            for position, span in self._steps(words.terms):
                weights = [self._load(line, position, span) for line in lines]
                for left, row in zip(lefts, sums, strict=True):
                    terms = memory.load(memory.at(left, position, self.total), self.total, 1, span)
                    for weight, each in zip(weights, row, strict=True):
                        each.add_products(terms, weight, self.total)
            for n, row in enumerate(sums):
                for number, each in zip(numbers, row, strict=True):
                    memory.write(self._sum_at(n, number), _across_lanes(each.get()))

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

    def _sum_at(self, row: int, column: Word) -> Value:
        return self.memory.at(self.block, self.words.width * row + column, self.total)

    def _splat(self, place: Value) -> Vector:
        return pick([self.memory.read(place, self.total, 1)], [0] * self.lanes)


def _across_lanes(sums: Vector) -> Vector:
    while (half := sums.lanes // 2) > 0:
        sums = pick([sums], range(half)) + pick([sums], range(half, 2 * half))
    return sums
