"""The kernel that writes at indices. Values and addresses are computed in lanes, queued, and written one by one."""

from llvmlite import ir

from fusion.core.dtypes import INT64, UINT64, DType
from fusion.core.operations import Op
from fusion.core.scatters import combined
from fusion.core.schedule import schedule
from fusion.cpu_kernels.code import BIT, INT, POINTER, VOID, WORD, WORD_BYTES, Code, Operand, Value, Word
from fusion.cpu_kernels.memory import VectorMemory
from fusion.cpu_kernels.passes import Passes
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.values import Values
from fusion.cpu_kernels.variant import EXCEEDS_CACHE, MOST_LANES, ScatterVariant
from fusion.cpu_kernels.vector import Emitter, Vector

_QUEUE_LENGTH, _UNROLLED_WRITES, _PREFETCHED = 512, 8, 48
_ALL_OFFSETS = 1 << 62


def build_scatter(scatter: ScatterVariant, target: Target) -> ir.Module:
    """A module whose function `kernel` is as `runtime` describes."""
    module = ir.Module()
    values = Values(module, scatter.variant, target)
    body = schedule(scatter.variant.kernel)
    position = next(n for n, step in enumerate(values.instructions) if step.op == Op.SCATTER)
    others = [statement for statement in body if statement != position]
    code, (begin, end), share = values.code, values.words, values.parameter(scatter.share_word)
    in_ranges = share.differs(0)
    lowest, count = begin * share, code.select(in_ranges, (end - begin) * share, _ALL_OFFSETS)
    passes, writer = Passes(values, body), _ScatterWriter(values, position, scatter.combiner, lowest, count)
    (first, *middle, last), short = scatter.variant.loops[0][:2]

    def step() -> None:
        passes.run(others, 0)
        for _ in values.unrolled([short]):
            writer.write(last)

    with (
        code.loop(code.select(in_ranges, 0, begin), code.select(in_ranges, 1, end)) as item,
        values.at(first, item),
        passes.nest(middle, others),
        code.when(writer.owns_row() if values.varies[writer.offset].isdisjoint((last, short)) else BIT(1)),
    ):
        passes.steps(last, code.word(0), values.extent(last), step, ())
    writer.flush()
    code.finish()
    return module


class _ScatterWriter:
    """Makes the writes whose offsets are among the `count` from `lowest` on."""

    def __init__(self, values: Values, position: int, combiner: Op | None, lowest: Word, count: Word) -> None:
        self.values, self.memory, self.code = values, values.memory, values.code
        self.position, self.combiner, self.lowest, self.count = position, combiner, lowest, count
        _, self.dtype, (self.value, self.offset), _, _ = values.instructions[position]
        self.width = max(WORD_BYTES, self.dtype.itemsize)
        self.addresses, self.pending = (self.code.scratch((_QUEUE_LENGTH + MOST_LANES) * self.width) for _ in range(2))
        self.queued = self.code.variable(0)
        # A lane that writes nothing is given a place of its own here, which is quicker than a branch.
        self.bin = self.code.scratch(MOST_LANES * self.width)
        self.memory.write(self.bin, values.emitter.constant(0, INT64, MOST_LANES))

    def owns_row(self) -> Value:
        """Whether a row with one offset is this thread's. One that is not written still has its checks and stores."""
        offset = self._row_offset()
        return self._is_own(self.code.select(offset < 0, 0, offset))

    def write(self, axis: int) -> None:
        stride = self.values.stride(self.position, axis)
        if stride != 0 and axis not in self.values.varies[self.offset]:
            self._write_row(stride)
        else:
            self._write_singly(stride)

    def _row_offset(self) -> Word:
        builder = self.code.builder
        return self.code.word(
            builder.sext(builder.extract_element(self.values.get(self.offset, 1).value, INT(0)), WORD)
        )

    def _is_own(self, offset: Word) -> Value:
        return self.code.builder.icmp_unsigned("<", (offset - self.lowest).value, self.count.value)

    def _write_row(self, stride: Operand) -> None:
        values, memory, offset = self.values, self.memory, self._row_offset()
        span = values.span(self.position)
        new = values.get(self.value, span.lanes)
        with self.code.when(self._is_own(offset)):
            place = memory.at(values.address(self.position), offset, self.dtype)
            if self.combiner is not None:
                new = combined(_apply, self.combiner, self.dtype, memory.load(place, self.dtype, stride, span), new)
            memory.store(place, new, stride, span)

    def _write_singly(self, stride: Operand) -> None:
        values, memory, code, size = self.values, self.memory, self.code, self.dtype.itemsize
        span = values.lanes_here
        offsets = values.get(self.offset, span.lanes).convert("sext", INT64)
        lowest, count = (values.emitter.splat(each.value, UINT64, span.lanes) for each in (self.lowest, self.count))
        starts = memory.ramp(code.address(values.address(self.position)), stride * size, INT64, span.lanes)
        spare = memory.ramp(code.address(self.bin), self.width, INT64, span.lanes)
        is_own, queued = offsets.view(UINT64) - lowest < count, self.queued.get()
        memory.write(memory.at(self.addresses, queued, INT64), is_own.select(starts + offsets * size, spare))
        memory.write(memory.at(self.pending, queued, self.dtype), values.get(self.value, span.lanes))
        self.queued.set(queued + (span.lanes if span.count is None else span.count))
        with code.when(self.queued.get() >= _QUEUE_LENGTH):
            self.flush()

    def flush(self) -> None:
        """Make the writes that wait in the queue."""
        queue = self.addresses, self.pending, self.queued.get(), self.values.parameter(EXCEEDS_CACHE)
        module = self.code.module
        self.code.call(module.globals.get("flush") or self._define_flush(module), VOID, *queue)
        self.queued.set(0)

    def _define_flush(self, module: ir.Module) -> ir.Function:
        code = Code(module, "flush", VOID, [POINTER, POINTER, WORD, WORD])
        code.function.linkage = "internal"
        (addresses, pending, count, is_far), dtype = code.arguments, self.dtype
        memory = VectorMemory(code, Emitter(code.builder, self.values.emitter.target))

        def write(n: Word) -> None:
            place = code.pointer(code.cell(addresses, n).get())
            new = memory.read(memory.at(pending, n, dtype), dtype, 1)
            if self.combiner is not None:
                new = combined(_apply, self.combiner, dtype, memory.read(place, dtype, 1), new)
            memory.write(place, new)

        def prefetch(n: Word) -> None:
            code.call("llvm.prefetch.p0", VOID, code.pointer(code.cell(addresses, n).get()), INT(1), INT(3), INT(1))

        near = code.select(is_far.equals(0), count & -_UNROLLED_WRITES, 0)
        with code.loop(0, near, _UNROLLED_WRITES) as first:
            for lane in range(_UNROLLED_WRITES):
                write(first + lane)
        with code.loop(near, count.at_most(_PREFETCHED)) as n:
            prefetch(n)
        with code.loop(near, count) as n:
            prefetch((n + _PREFETCHED).at_most(count - 1))
            write(n)
        code.finish()
        return code.function


def _apply(op: Op, dtype: DType, *operands: Vector) -> Vector:
    return emit(op, dtype, operands)
