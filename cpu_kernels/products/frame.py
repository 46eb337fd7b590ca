"""What the product kernels share: their words, their tables of axes, the call of the epilogue, and multiplication."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from fusion.core.dtypes import INT8, INT32, UINT8, DType
from fusion.cpu_kernels.code import POINTER, VOID, WORD, WORD_BYTES, Code, Operand, Value, Word
from fusion.cpu_kernels.memory import VectorMemory
from fusion.cpu_kernels.products.variants import EPILOGUE_ADDRESS, EPILOGUE_WORDS, has_vnni
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.vector import Emitter, Vector, vector_type


class Frame:
    """The function `kernel`, as `runtime` describes it: of a new module, unless its `code` has been begun."""

    def __init__(self, target: Target, code: Code | None = None) -> None:
        self.code = code or Code(ir.Module(), "kernel", VOID, [POINTER, POINTER, POINTER, WORD, WORD])
        self.parameters, self._buffers, self._scalars, self._begin, self._end = self.code.arguments
        self.emitter = Emitter(self.code.builder, target)
        self.memory = VectorMemory(self.code, self.emitter)

    def over_items(self, write: Callable[[Word], None]) -> ir.Module:
        """Finish the function with a loop over its items, of which `write` does one."""
        with self.code.loop(self._begin, self._end) as item:
            write(item)
        self.code.finish()
        return self.code.module

    def words(self, first: int, count: int) -> Iterator[Word]:
        return (self.code.cell(self.parameters, first + n).get() for n in range(count))

    def buffer(self, number: Word, offset: Operand) -> Value:
        """The address `offset` bytes into a buffer."""
        start = self.code.builder.load(self.code.cell(self._buffers, number).pointer, typ=POINTER)
        return self.code.advance(start, offset)

    def operand(self, word: int, offset: Operand = 0) -> Value:
        """The address `offset` bytes into `LEFT`, `RIGHT` or `ZEROS`."""
        number, start = self.words(word, 2)
        return self.buffer(number, start + offset)

    def pair(self, table: Operand, n: Operand) -> tuple[Word, Word]:
        """Entry `n` of the table of pairs that begins at this word."""
        first = self.code.word(n) * 2 + table
        return self.code.cell(self.parameters, first).get(), self.code.cell(self.parameters, first + 1).get()

    def offset(self, table: Operand, axes: Word, position: Word) -> Word:
        """Where a flat position lies, by a table of (extent, stride) that begins with the innermost axis."""
        rest, total = self.code.variable(position), self.code.variable(0)
        with self.code.loop(0, axes) as axis:
            extent, stride = self.pair(table, axis)
            total.set(total.get() + rest.get() % extent * stride)
            rest.set(rest.get() // extent)
        return total.get()

    def finish_block(
        self,
        block: Value,
        pitch: Operand,
        row: Word,
        rows: Word,
        column: Word,
        columns: Word,
        named_by: tuple[int, int] = (EPILOGUE_ADDRESS, EPILOGUE_WORDS),
    ) -> None:
        """Run an epilogue on a block of sums."""
        code = self.code
        address, start = (code.cell(self.parameters, word).get() for word in named_by)
        words = code.advance(self.parameters, start * WORD_BYTES)
        place = code.address(block), pitch, row, rows, column, columns
        code.call(address, VOID, words, self._buffers, self._scalars, *place)


class Sum:
    """A vector variable, which starts at zero and is kept in a register."""

    def __init__(self, memory: VectorMemory, dtype: DType, lanes: int) -> None:
        self._memory, self._dtype, self._lanes = memory, dtype, lanes
        self._place = memory.code.local(vector_type(dtype, lanes))
        self.set(memory.emitter.constant(0, dtype, lanes))

    def get(self) -> Vector:
        return self._memory.read(self._place, self._dtype, self._lanes)

    def set(self, value: Vector) -> None:
        self._memory.write(self._place, value)

    def add_products(self, left: Vector, right: Vector, multiplied: DType) -> None:
        self.set(with_products(self.get(), left, right, multiplied))


def with_products(total: Vector, left: Vector, right: Vector, multiplied: DType) -> Vector:
    """A lane of integers holds several terms, of the type that is `multiplied` on the left.

    Those are two int16, or four bytes that meet int8 on the right.
    """
    emitter, target = total.emitter, total.emitter.target
    if total.dtype != INT32:
        return left.multiply_add(right, total)
    if multiplied == INT8:
        terms = [emitter.builder.bitcast(each.value, vector_type(INT8, 16)) for each in (left, right)]
        value = emitter.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.value.type, [total.value, *terms])
    elif has_vnni(target) and (total.lanes == 16 or _has_narrow_vnni(target)):
        name = f"llvm.x86.avx512.{'vpdpbusd' if multiplied == UINT8 else 'vpdpwssd'}.{32 * total.lanes}"
        value = emitter.intrinsic(name, total.value.type, [total.value, left.value, right.value])
    else:
        return total + _sum_of_pairs(left, right)
    return Vector(emitter, value, INT32)


def _has_narrow_vnni(target: Target) -> bool:
    return target.has("avx512vl") or target.has("avxvnni")


def _sum_of_pairs(left: Vector, right: Vector) -> Vector:
    emitter, target = left.emitter, left.emitter.target
    if not target.is_x86:
        return (left << 16 >> 16) * (right << 16 >> 16) + (left >> 16) * (right >> 16)
    lanes = min(left.lanes, 16 if target.has("avx512bw") else 8 if target.has("avx2") else 4)
    name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]

    def multiply(*pieces: Vector) -> Vector:
        halves = [emitter.builder.bitcast(piece.value, ir.VectorType(ir.IntType(16), 2 * lanes)) for piece in pieces]
        return Vector(emitter, emitter.intrinsic(f"llvm.x86.{name}", vector_type(INT32, lanes), halves), INT32)

    return emitter.in_pieces(lanes, multiply, left, right)
