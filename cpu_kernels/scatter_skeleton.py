"""The kernel that writes at indices. Values and addresses are computed in lanes, and then written one by one."""

from llvmlite import ir

from fusion.core.dtypes import INT64, DType
from fusion.core.operations import Op
from fusion.core.scatters import combined
from fusion.core.schedule import schedule
from fusion.cpu_kernels.code import INT, WORD, WORD_BYTES, Operand, Value
from fusion.cpu_kernels.passes import Passes
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.values import Values
from fusion.cpu_kernels.variant import MOST_LANES, ScatterVariant
from fusion.cpu_kernels.vector import Vector

_UNROLLED_WRITES = 8


def build_scatter(scatter: ScatterVariant, target: Target) -> ir.Module:
    """A module whose function `kernel` is as `runtime` describes. An item is a position of the first axis."""
    module = ir.Module()
    values = Values(module, scatter.variant, target)
    body = schedule(scatter.variant.kernel)
    position = next(n for n, step in enumerate(values.instructions) if step.op == Op.SCATTER)
    others = [statement for statement in body if statement != position]
    passes, writer = Passes(values, body), _ScatterWriter(values, position, scatter.combiner)
    first, *middle, last = scatter.variant.loops[0].axes

    def step() -> None:
        passes.run(others, 0)
        for _ in values.unrolled([scatter.variant.loops[0].short]):
            writer.write(last)

    with values.code.loop(*values.words) as item, values.at(first, item), passes.nest(middle, others):
        passes.steps(last, values.code.word(0), values.extent(last), step, ())
    values.code.finish()
    return module


class _ScatterWriter:
    def __init__(self, values: Values, position: int, combiner: Op | None) -> None:
        self.values, self.memory, self.code = values, values.memory, values.code
        self.position, self.combiner = position, combiner
        _, self.dtype, (self.value, self.offset), _, _ = values.instructions[position]
        # A lane that writes nothing is given a place of its own in the last of these, which is quicker than a branch.
        self.width = max(WORD_BYTES, self.dtype.itemsize)
        self.addresses, self.pending, self.bin = (self.code.scratch(MOST_LANES * self.width) for _ in range(3))
        self.memory.write(self.bin, values.emitter.constant(0, INT64, MOST_LANES))

    def write(self, axis: int) -> None:
        stride = self.values.stride(self.position, axis)
        if stride != 0 and axis not in self.values.varies[self.offset]:
            self._write_row(stride)
        else:
            self._write_singly(stride)

    def _write_row(self, stride: Operand) -> None:
        values, memory, builder = self.values, self.memory, self.code.builder
        span = values.span(self.position)
        offset = self.code.word(builder.sext(builder.extract_element(values.get(self.offset, 1).value, INT(0)), WORD))
        new = values.get(self.value, span.lanes)
        with self.code.when(offset >= 0):
            place = memory.at(values.address(self.position), offset, self.dtype)
            if self.combiner is not None:
                new = combined(_apply, self.combiner, self.dtype, memory.load(place, self.dtype, stride, span), new)
            memory.store(place, new, stride, span)

    def _write_singly(self, stride: Operand) -> None:
        values, memory, code, size = self.values, self.memory, self.code, self.dtype.itemsize
        span = values.lanes_here
        offsets = values.get(self.offset, span.lanes).convert("sext", INT64)
        starts = memory.ramp(code.address(values.address(self.position)), stride * size, INT64, span.lanes)
        spare = memory.ramp(code.address(self.bin), self.width, INT64, span.lanes)
        memory.write(self.addresses, (offsets < 0).select(spare, starts + offsets * size))
        memory.write(self.pending, values.get(self.value, span.lanes))
        together = min(span.lanes, _UNROLLED_WRITES) if span.count is None else 1
        with code.loop(0, span.lanes if span.count is None else span.count, together) as first:
            for lane in (first + n for n in range(together)):
                place = code.pointer(code.cell(self.addresses, lane).get())
                self._write_one(place, memory.read(memory.at(self.pending, lane, self.dtype), self.dtype, 1))

    def _write_one(self, place: Value, new: Vector) -> None:
        if self.combiner is not None:
            new = combined(_apply, self.combiner, self.dtype, self.memory.read(place, self.dtype, 1), new)
        self.memory.write(place, new)


def _apply(op: Op, dtype: DType, *operands: Vector) -> Vector:
    return emit(op, dtype, operands)
