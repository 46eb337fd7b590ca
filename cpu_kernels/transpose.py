"""Copies a tile of a transposed operand to scratch space, so that a kernel reads it along its lanes."""

from fusion.core.dtypes import DType
from fusion.cpu_kernels.code import Value, Word
from fusion.cpu_kernels.memory import Memory, pick, stored_as
from fusion.cpu_kernels.variant import STAGED_COLUMNS

# A block must fit the registers, of which there are at least 16.
_LARGEST_BLOCK = 16


def stage(memory: Memory, tile: Value, source: Value, stride: Word, dtype: DType, rows: Word, columns: Word) -> None:
    """`tile[row * STAGED_COLUMNS + column] = source[column * stride + row]`."""
    code, dtype = memory.code, stored_as(dtype)
    block = min(_LARGEST_BLOCK, memory.emitter.target.vector_bytes // dtype.itemsize)

    def places(row: Word, column: Word) -> tuple[Value, Value]:
        return memory.at(tile, row * STAGED_COLUMNS + column, dtype), memory.at(source, column * stride + row, dtype)

    whole_rows, whole_columns = rows & -block, columns & -block
    with code.loop(0, whole_columns, block) as column, code.loop(0, whole_rows, block) as row:
        _transpose_block(memory, *places(row, column), stride, dtype, block)
    with code.when(code.builder.or_(whole_rows < rows, whole_columns < columns)), code.loop(0, columns) as column:
        row = code.select(column < whole_columns, whole_rows, 0)
        to, start = places(row, column)
        memory.copy(to, STAGED_COLUMNS, start, 1, dtype, rows - row)


def _transpose_block(memory: Memory, tile: Value, source: Value, stride: Word, dtype: DType, size: int) -> None:
    vectors = [memory.read(memory.at(source, stride * n, dtype), dtype, size) for n in range(size)]
    # Each round exchanges one bit of the row's number with the same bit of the lane's.
    bit = size // 2
    while bit:
        low = [lane - bit + size if lane & bit else lane for lane in range(size)]
        high = [lane + size if lane & bit else lane + bit for lane in range(size)]
        for n in range(size):
            if not n & bit:
                pair = [vectors[n], vectors[n + bit]]
                vectors[n], vectors[n + bit] = pick(pair, low), pick(pair, high)
        bit //= 2
    for n, vector in enumerate(vectors):
        memory.write(memory.at(tile, n * STAGED_COLUMNS, dtype), vector)
