"""Writes the register-tiled kernel of matrix products and convolutions.

An item is a block of rows by one panel. A row of the left operand is wherever a table says, and its terms are
segments at fixed offsets from there, so a convolution reads its image in place. The sum is taken a chunk of segments
at a time, which every tile of the block reads while it is in the cache.
"""

from collections.abc import Iterator

from fusion.core.dtypes import INT32
from fusion.cpu_kernels.code import CACHE_LINE, INT, WORD_BYTES, Value, Word
from fusion.cpu_kernels.memory import pick
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import (
    BLOCK_BYTES,
    LEFT,
    MOST_BLOCK_ROWS,
    OWN_WORDS,
    RIGHT,
    SHORT_ROWS_AHEAD,
    ZEROS,
    TileVariant,
    TileWords,
)
from fusion.cpu_kernels.transpose import Lines, transpose
from fusion.cpu_kernels.vector import Vector

# The sums that hide the latency of two FMA units. The rows that are left over are taken in tiles of so many.
_FEWEST_SUMS = 8
# Larger blocks are transposed little faster, and take far longer to compile.
_MIRRORED_BLOCK = 8


class Tiles:
    def __init__(self, frame: Frame, variant: TileVariant) -> None:
        self.frame, self.code, self.memory = frame, frame.code, frame.memory
        self.variant, self.panel, self.total = variant, variant.panel, variant.panel.arithmetic.total
        self.words = words = TileWords(*frame.words(OWN_WORDS, len(TileWords._fields)))
        self.row_table = self.code.word(OWN_WORDS + len(words))
        self.left_table = self.row_table + words.row_axes * 2
        self.right_table = self.left_table + words.group_axes * 2
        self.segment_table = self.right_table + words.group_axes * 2
        self.block = self.code.scratch(BLOCK_BYTES + variant.height * self.panel.row_bytes)  # a last tile is whole
        self.row_offsets = self.code.scratch((MOST_BLOCK_ROWS + variant.height) * WORD_BYTES)
        self.initial_row = self.code.scratch(self.panel.row_bytes)
        self.right_zeros = self.code.scratch(self.panel.row_bytes)

    def write(self, item: Word) -> None:
        code, words, panel = self.code, self.words, self.panel
        blocks, panels = words.rows.divided_up(words.block_rows), words.columns.divided_up(panel.width)
        matrix, within = item // (blocks * panels), item % (blocks * panels)
        part, group = matrix // words.groups, matrix % words.groups
        panels_outermost = words.panels_outermost.differs(0)
        inner = code.select(panels_outermost, blocks, panels)
        row = code.select(panels_outermost, within % inner, within // inner) * words.block_rows
        number = code.select(panels_outermost, within // inner, within % inner)
        end = (row + words.block_rows).at_most(words.rows)
        if not self.variant.mirrored:
            self._write_block(part, group, row, end - row, number)
            return
        row = code.select(row < number * panel.width, number * panel.width, row)
        with code.when(row < end):
            self._write_block(part, group, row, end - row, number)

    def _write_block(self, part: Word, group: Word, row: Word, rows: Word, number: Word) -> None:
        frame, words, panel = self.frame, self.words, self.panel
        columns = (words.columns - number * panel.width).at_most(panel.width)
        column = group * words.columns_per_group + number * panel.width
        right_offset = frame.offset(self.right_table, words.group_axes, group)
        left = frame.operand(LEFT, frame.offset(self.left_table, words.group_axes, group))
        overlap = number * panel.width - (number * panel.width).at_most(words.last_panel)
        right_offset += number * words.panel_stride - overlap * panel.held.itemsize
        right = frame.operand(RIGHT, right_offset)
        self._locate_rows(row, rows)
        self._start_sums(right, column)
        self._sum_block(left, right, rows, column, part * words.segments_per_part)
        block, top = (
            self.memory.at(self.block, overlap, self.total),
            (part * words.groups + group) * words.rows_per_group,
        )
        frame.finish_block(block, panel.width, top + row, rows, column, columns)
        if self.variant.mirrored:
            self._mirror(block, top, row, rows, column, columns)

    def _mirror(self, block: Value, top: Word, row: Word, rows: Word, column: Word, columns: Word) -> None:
        """Finish the transpose of those rows that lie below the panel's square on the diagonal."""
        code, width = self.code, self.panel.width
        first = code.select(row < column + width, column + width, row)
        count = row + rows - first
        with code.when(count > 0):
            turned = code.scratch(BLOCK_BYTES + CACHE_LINE)  # the epilogue reads whole registers
            source = Lines(self.memory.at(block, (first - row) * width, self.total), width, count)
            transpose(self.memory, Lines(turned, count, columns), source, self.total, _MIRRORED_BLOCK)
            self.frame.finish_block(turned, count, top + column, columns, first, count)

    def _locate_rows(self, first: Word, rows: Word) -> None:
        code = self.code
        extent, stride = self.frame.pair(self.row_table, 0)
        progress = code.variable(0)
        with code.forever() as finished:
            done = progress.get()
            offset = self.frame.offset(self.row_table, self.words.row_axes, first + done)
            count = (rows - done).at_most(extent - (first + done) % extent)
            with code.loop(0, count) as row:
                code.cell(self.row_offsets, done + row).set(offset + row * stride)
            progress.set(done + count)
            code.leave(finished, done + count >= rows)

    def _start_sums(self, right: Value, column: Word) -> None:
        """The sum of `(a - p) * (b - q)` is that of `a * b`, less `q * sum(a)`, less `p * (sum(b) - terms * q)`."""
        code, memory, words, panel, lanes = self.code, self.memory, self.words, self.panel, self.panel.lanes
        for start in range(0, panel.width, lanes):
            initial = memory.emitter.constant(0, self.total, lanes)
            if self.total == INT32:
                zeros = self.frame.operand(ZEROS)
                column_sums = code.advance(right, words.panel_stride - panel.row_bytes)
                sums = memory.read(memory.at(column_sums, start, INT32), INT32, lanes)
                if panel.sums_rows:
                    zero = memory.read(memory.at(zeros, column + (1 + start), INT32), INT32, lanes)
                    zero += self.variant.right_shift
                    memory.write(memory.at(self.right_zeros, start, INT32), zero)
                    sums -= zero * memory.emitter.splat(code.builder.trunc(words.terms.value, INT), INT32, lanes)
                initial -= (self._broadcast(zeros) + self.variant.left_shift) * sums
            memory.write(memory.at(self.initial_row, start, self.total), initial)

    def _sum_block(self, left: Value, right: Value, rows: Word, column: Word, begin: Word) -> None:
        code, words, height = self.code, self.words, self.variant.height
        short = min(height, -(-_FEWEST_SUMS // self.panel.registers))
        with code.loop(rows, rows + (short - 1)) as row:
            code.cell(self.row_offsets, row).set(code.cell(self.row_offsets).get())
        end = (begin + words.segments_per_part).at_most(words.segments)
        skipped = begin * self.frame.pair(self.segment_table, 0)[1]
        chunk_start = code.variable(code.address(right) + skipped * words.right_step)
        with code.loop(begin, end, words.segments_per_chunk) as first:
            last = (first + words.segments_per_chunk).at_most(end)
            chunk = chunk_start.get()
            with code.loop(first, last) as segment:
                steps = self.frame.pair(self.segment_table, segment)[1]
                chunk_start.set(chunk_start.get() + steps * words.right_step)
            self._start_chunk(first, column)
            turns = code.builder.and_(last.equals(words.segments), words.right_ahead > 0)
            following = code.select(turns, code.address(right) + words.right_ahead, chunk_start.get())
            top = code.variable(0)
            for size, stop in {height: rows - (height - 1), short: rows}.items():
                with code.loop(top.get(), stop, size) as row:
                    self._ask_for_rows(code.advance(left, code.cell(self.row_offsets, row).get()), size)
                    # Each tile asks for one line of every step of the next chunk, which arrives while this is used.
                    ahead = following - chunk + row // height * CACHE_LINE % self.panel.step_bytes
                    self._store(self._sum_tile(left, chunk, row, size, first, last, ahead), row, first.equals(begin))
                    top.set(row + size)

    def _ask_for_rows(self, start: Value, height: int) -> None:
        with self.code.loop(0, self.words.left_asked * height, CACHE_LINE) as offset:
            self.memory.prefetch(self.code.advance(start, offset + SHORT_ROWS_AHEAD), 1)

    def _start_chunk(self, segment: Word, column: Word) -> None:
        """Prepare what all tiles of a chunk share."""

    def _weights(self, step: Value, ahead: Word) -> Iterator[list[Vector]]:
        """The registers of each term of a step."""
        memory, panel, dtype = self.memory, self.panel, self.panel.held
        weights = [
            memory.read(memory.at(step, n * panel.lanes, dtype), dtype, panel.lanes) for n in range(panel.registers)
        ]
        self._prefetch(step, ahead)
        yield weights

    def _prefetch(self, step: Value, ahead: Word) -> None:
        self.memory.prefetch(self.code.advance(step, ahead), 1)

    def _finished(self, sums: Vector, start: int) -> Vector:
        """What the sums of a chunk add to the columns from `start` on."""
        return sums

    def _sum_tile(
        self, left: Value, chunk: Word, top: Word, height: int, first: Word, last: Word, ahead: Word
    ) -> list[list[Sum]]:
        code, memory, panel, total = self.code, self.memory, self.panel, self.total
        sums = [[Sum(memory, total, panel.lanes) for _ in range(panel.registers)] for _ in range(height)]
        starts = [code.advance(left, code.cell(self.row_offsets, top + row).get()) for row in range(height)]
        cursor = code.variable(chunk)
        with code.loop(first, last) as segment:
            offset, steps = self.frame.pair(self.segment_table, segment)
            along = code.variable(offset)
            with code.loop(0, steps):
                for weights in self._weights(code.pointer(cursor.get()), ahead):
                    position = code.opaque(along.get())
                    for start, row in zip(starts, sums, strict=True):
                        term = self._broadcast(code.advance(start, position))
                        for weight, each in zip(weights, row, strict=True):
                            each.add_products(term, weight, panel.arithmetic.left)
                    along.set(position + self.words.left_step)
                cursor.set(cursor.get() + self.words.right_step)
        return sums

    def _store(self, sums: list[list[Sum]], top: Word, is_first: Value) -> None:
        code, memory, panel, total = self.code, self.memory, self.panel, self.total
        for number, row in enumerate(sums):
            place = code.advance(self.block, (top + number) * panel.row_bytes)
            earlier = code.builder.select(is_first, self.initial_row, place)
            for vector, each in enumerate(row[: panel.vectors]):
                start = vector * panel.lanes
                value = self._finished(each.get(), start)
                value += memory.read(memory.at(earlier, start, total), total, panel.lanes)
                if panel.sums_rows:
                    value -= row[-1].get() * memory.read(memory.at(self.right_zeros, start, total), total, panel.lanes)
                memory.write(memory.at(place, start, total), value)

    def _broadcast(self, place: Value) -> Vector:
        return pick([self.memory.read(place, self.total, 1)], [0] * self.panel.lanes)
