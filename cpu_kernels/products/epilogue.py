"""Writes what turns sums into the launch's results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from llvmlite import ir

from fusion.core.kernel import WRITES
from fusion.core.schedule import schedule
from fusion.cpu_kernels.code import Value, Word
from fusion.cpu_kernels.layout import register_lanes
from fusion.cpu_kernels.memory import Span
from fusion.cpu_kernels.passes import flatten
from fusion.cpu_kernels.products.variants import EpilogueVariant
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.values import Values
from fusion.cpu_kernels.vector import Vector

_REGISTERS = 2


class Epilogue:
    """The function `kernel` of a new module, whose last arguments are so many `words`."""

    def __init__(self, epilogue: EpilogueVariant, target: Target, words: int) -> None:
        variant = epilogue.variant
        self.values = Values(ir.Module(), variant, target, words)
        self.values.streams = None
        *self.outer_axes, self.row_axis, self._lane_axis = variant.loops[0].axes
        self._body = list(flatten(schedule(variant.kernel)))
        self.values.hoist(self._body)

    @contextmanager
    def rows_from(self, row: Word) -> Iterator[Word]:
        """Move along the outer axes to a row that is counted through all of them. Gives its place on the last."""
        values, rest = self.values, row
        with ExitStack() as places:
            if self.outer_axes:
                rest, row = row // values.extent(self.row_axis), row % values.extent(self.row_axis)
            for axis in reversed(self.outer_axes):
                places.enter_context(values.at(axis, rest % values.extent(axis)))
                rest //= values.extent(axis)
            yield row

    @contextmanager
    def columns_from(self, column: Word, span: Span) -> Iterator[None]:
        """A bias or a scale is prepared here, once for all the rows that are finished inside."""
        with self.values.at(self._lane_axis, column, span):
            self.values.hoist(self._body)
            yield

    def finish(self, row: Word, sums: Vector, kept: Value = None, element: Word | None = None) -> None:
        """With `kept`, the result is stored at that `element` of it."""
        values, steps = self.values, self.values.instructions
        with values.at(self.row_axis, row):
            values.define(values.variant.kernel.product_position, sums)
            for n in self._body:
                if steps[n].op not in WRITES:
                    values.compute(n)
                elif kept is None:
                    values.write(n, None)
                else:
                    place = values.memory.at(kept, element or 0, steps[n].dtype)
                    values.memory.write(place, values.get(steps[n].args[0], sums.lanes))


def build_epilogue(variant: EpilogueVariant, target: Target) -> ir.Module:
    """The function that finishes a block of sums. Columns are its outer loop."""
    epilogue, kernel = Epilogue(variant, target, words=6), variant.variant.kernel
    code, memory = epilogue.values.code, epilogue.values.memory
    block, pitch, first_row, rows, first_column, columns = epilogue.values.words
    dtype, narrow = kernel.instructions[kernel.product_position].dtype, register_lanes(kernel, target)
    kept = None if variant.kept_at is None else code.pointer(block + variant.kept_at)

    def sweep(done: Word, top: Word, count: Word, column: Word, span: Span) -> None:
        with epilogue.columns_from(first_column + column, span), code.loop(0, count) as row:
            element = (done + row) * pitch + column
            sums = memory.read(memory.at(code.pointer(block), element, dtype), dtype, span.lanes)
            epilogue.finish(top + row, sums, kept, element)

    progress = code.variable(0)
    with code.forever() as finished:
        done = progress.get()
        with epilogue.rows_from(first_row + done) as top:
            count, wide = rows - done, narrow * _REGISTERS
            if epilogue.outer_axes:
                count = count.at_most(epilogue.values.extent(epilogue.row_axis) - top)
            whole = columns & -wide
            with code.loop(0, whole, wide) as column:
                sweep(done, top, count, column, Span(wide))
            with code.loop(whole, columns, narrow) as column:
                sweep(done, top, count, column, Span(narrow, (columns - column).at_most(narrow)))
        progress.set(done + count)
        code.leave(finished, done + count >= rows)
    code.finish()
    return code.module
