"""Writes the tiles of a matmul whose weights are narrow, and become float32 only in registers."""

from collections.abc import Iterator

from fusion.core.dtypes import FLOAT32, INT32, DType
from fusion.core.products import UPPER_HALVES
from fusion.cpu_kernels.code import Value, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import Span
from fusion.cpu_kernels.products.frame import Frame
from fusion.cpu_kernels.products.tiles import Tiles
from fusion.cpu_kernels.products.variants import ZEROS, TileVariant
from fusion.cpu_kernels.vector import Vector

# How many steps before their use the weights are asked for. From memory, one row took 1.3 times as long with none, and
# 1.1 times with 64.
_STEPS_AHEAD = 128


class ExpandingTiles(Tiles):
    """With blocks, a chunk is one block: its sums are those of `code - zero`, and are scaled as they are stored."""

    def __init__(self, frame: Frame, variant: TileVariant) -> None:
        super().__init__(frame, variant)
        self.scales = self.code.scratch(self.panel.row_bytes)

    def _start_chunk(self, segment: Word, column: Word) -> None:
        if not self.variant.per_byte:
            return
        frame, memory, words, panel = self.frame, self.memory, self.words, self.panel
        parts = (
            (frame.buffer(words.scales_buffer, words.scales_offset), FLOAT32, self.scales, FLOAT32),
            (frame.operand(ZEROS), panel.held, self.right_zeros, INT32),
        )
        for source, dtype, kept, wide in parts:
            row = memory.at(source, segment * words.scales_pitch, dtype)
            memory.prefetch(
                memory.at(row, column + panel.width, dtype), panel.width * dtype.itemsize
            )  # the next panel's
            for start in range(0, panel.width, panel.lanes):
                first = (column + start).at_most(words.columns - 1)
                span = Span(panel.lanes, (words.columns - first).at_most(panel.lanes))
                values = memory.load(memory.at(row, first, dtype), dtype, 1, span)
                memory.write(memory.at(kept, start, wide), cast(values, wide))

    def _weights(self, step: Value, ahead: Word) -> Iterator[list[Vector]]:
        (held,) = super()._weights(step, ahead)
        if self.panel.held == UPPER_HALVES:
            yield [(cast(each, INT32) << 16).view(FLOAT32) for each in held]
            return
        if not self.variant.per_byte:
            yield [cast(each, FLOAT32) for each in held]
            return
        whole = [cast(each, INT32) for each in held]
        terms = [whole]
        if self.variant.per_byte == 2:
            is_signed = self.panel.held.kind == "i"
            terms = [[each << 28 >> 28 if is_signed else each & 15 for each in whole], [each >> 4 for each in whole]]
        for codes in terms:
            zeros = (self._kept(self.right_zeros, n * self.panel.lanes, INT32) for n in range(len(codes)))
            yield [cast(code - zero, FLOAT32) for code, zero in zip(codes, zeros, strict=True)]

    def _prefetch(self, step: Value, ahead: Word) -> None:
        self.memory.prefetch(self.code.advance(step, self.words.right_step * _STEPS_AHEAD), self.panel.step_bytes)

    def _finished(self, sums: Vector, start: int) -> Vector:
        return sums * self._kept(self.scales, start, FLOAT32) if self.variant.per_byte else sums

    def _kept(self, row: Value, start: int, dtype: DType) -> Vector:
        return self.memory.read(self.memory.at(row, start, dtype), dtype, self.panel.lanes)
