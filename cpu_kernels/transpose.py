"""Transposes tiles to and from scratch space, so that a kernel reads and writes them along its lanes."""

from typing import NamedTuple

from fusion.core.dtypes import DType
from fusion.cpu_kernels.code import Operand, Value, Word
from fusion.cpu_kernels.memory import VectorMemory, pick, stored_as
from fusion.cpu_kernels.vector import Vector

# A block must fit the registers, of which there are at least 16.
_LARGEST_BLOCK = 16


class Lines(NamedTuple):
    """`number` runs of consecutive elements, `stride` elements apart."""

    start: Value
    stride: Operand
    number: Word


def transpose(
    memory: VectorMemory, to: Lines, source: Lines, dtype: DType, largest_block: int = _LARGEST_BLOCK, ahead: int = 0
) -> None:
    """Element n of each line of `source` goes to line n of `to`. The two do not overlap.

    What lies `ahead` lines further on in the source is prefetched.
    """
    code, dtype = memory.code, stored_as(dtype)
    block = min(largest_block, memory.emitter.target.vector_bytes // dtype.itemsize)

    def at(lines: Lines, line: Word, element: Operand) -> Value:
        return memory.at(lines.start, line * lines.stride + element, dtype)

    with code.builder.if_else(source.number.at_most(to.number) >= block) as (in_blocks, singly):
        with in_blocks, code.loop(0, source.number, block) as first, code.loop(0, to.number, block) as second:
            # The last block each way is moved back, to end with the last line.
            line, element = first.at_most(source.number - block), second.at_most(to.number - block)
            vectors = [memory.read(at(source, line + n, element), dtype, block) for n in range(block)]
            for n in range(block if ahead else 0):
                memory.prefetch(at(source, line + (n + ahead), element), 1)
            for n, vector in enumerate(_transposed(vectors)):
                memory.write(at(to, element + n, line), vector)
        with singly, code.loop(0, source.number) as line:
            memory.copy(at(to, code.word(0), line), to.stride, at(source, line, 0), 1, dtype, to.number)


def _transposed(vectors: list[Vector]) -> list[Vector]:
    # Each round exchanges one bit of the row's number with the same bit of the lane's.
    size = len(vectors)
    bit = size // 2
    while bit:
        low = [lane - bit + size if lane & bit else lane for lane in range(size)]
        high = [lane + size if lane & bit else lane + bit for lane in range(size)]
        for n in range(size):
            if not n & bit:
                pair = [vectors[n], vectors[n + bit]]
                vectors[n], vectors[n + bit] = pick(pair, low), pick(pair, high)
        bit //= 2
    return vectors
