"""Writes the kernel that packs the right operand. An item is some terms of one panel of one group."""

from fusion.core.dtypes import INT32
from fusion.cpu_kernels.code import Operand, Value, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import Span
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import PackVariant, PackWords, code_shift
from fusion.cpu_kernels.transpose import Lines, transpose
from fusion.cpu_kernels.variant import STAGED_COLUMNS, STAGED_ROWS
from fusion.cpu_kernels.vector import Vector


class Packer:
    """Columns and terms beyond the operand's are packed as zeros."""

    def __init__(self, frame: Frame, variant: PackVariant) -> None:
        self.frame, self.code, self.memory = frame, frame.code, frame.memory
        self.variant, self.panel, self.arithmetic = variant, variant.panel, variant.panel.arithmetic
        self.words = PackWords(*frame.words(0, len(PackWords._fields)))
        self.sums: list[Sum] = []

    def write(self, item: Word) -> None:
        frame, code, memory, words, panel = self.frame, self.code, self.memory, self.words, self.panel
        dtype = self.variant.source
        if self.arithmetic.total == INT32:
            self.sums = [Sum(memory, INT32, panel.lanes) for _ in range(panel.vectors)]
        panels, pieces = words.columns.divided_up(panel.width), words.run.divided_up(words.item_terms)
        number, group, begin = item % panels, item // (panels * pieces), item // panels % pieces * words.item_terms
        column = number * panel.width
        columns = (words.columns - column).at_most(panel.width)
        offset = frame.offset(len(words), words.group_axes, group) + column * words.column_stride
        source = memory.at(frame.buffer(words.source_buffer, 0), words.source_offset + offset, dtype)
        packed = frame.buffer(words.buffer, words.byte_offset + (group * panels + number) * words.panel_bytes)
        filled, end = code.variable(begin * panel.step_bytes), (begin + words.item_terms).at_most(words.run)
        with code.loop(0, words.runs) as run, code.loop(begin, end, STAGED_ROWS) as first:
            terms = (words.run - first).at_most(STAGED_ROWS)
            start = memory.at(source, (run * words.run + first) * words.term_stride, dtype)
            term_stride: Operand = words.term_stride
            if self.variant.dense == "terms":
                tile = code.scratch(STAGED_ROWS * STAGED_COLUMNS * dtype.itemsize)
                transpose(memory, Lines(tile, STAGED_COLUMNS, terms), Lines(start, words.column_stride, columns), dtype)
                start, term_stride = tile, STAGED_COLUMNS
            with code.loop(0, terms, self.arithmetic.depth) as term:
                place = memory.at(start, term * term_stride, dtype)
                self._step(code.advance(packed, filled.get()), place, term_stride, terms - term, columns)
                filled.set(filled.get() + panel.step_bytes)
        for n, total in enumerate(self.sums):
            memory.write(memory.at(code.advance(packed, filled.get()), n * panel.lanes, INT32), total.get())

    def _step(self, packed: Value, source: Value, term_stride: Operand, terms: Word, columns: Word) -> None:
        code, memory, panel, total = self.code, self.memory, self.panel, self.panel.held
        depth, bits = self.arithmetic.depth, 8 * self.arithmetic.right.itemsize
        for vector in range(panel.registers):
            register = Sum(memory, total, panel.lanes)
            for member in range(depth):
                is_ones, left = vector == panel.vectors, columns - vector * panel.lanes
                with code.when(terms > member if is_ones else code.builder.and_(terms > member, left > 0)):
                    if is_ones:
                        value = memory.emitter.constant(1, total, panel.lanes)
                    else:
                        place = memory.at(source, code.word(term_stride) * member, self.variant.source)
                        value = self._load(place, vector, left.at_most(panel.lanes))
                    register.set(register.get() | (value & (1 << bits) - 1) << bits * member if depth > 1 else value)
            memory.write(memory.at(packed, vector * panel.lanes, total), register.get())

    def _load(self, row: Value, vector: int, count: Word) -> Vector:
        memory, lanes, dtype = self.memory, self.panel.lanes, self.variant.source
        stride: Operand = self.words.column_stride if self.variant.dense == "neither" else 1
        place = memory.at(row, self.code.word(stride) * (vector * lanes), dtype)
        value = cast(memory.load(place, dtype, stride, Span(lanes, count)), self.panel.held)
        if self.sums:
            value += code_shift(dtype, self.arithmetic.right)
            self.sums[vector].set(self.sums[vector].get() + value)
        return value
