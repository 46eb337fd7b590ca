"""Writes the function that turns a block of sums into the launch's results."""

from contextlib import ExitStack

from llvmlite import ir

from fusion.core.kernel import WRITES
from fusion.core.schedule import schedule
from fusion.cpu_kernels.code import Word
from fusion.cpu_kernels.layout import register_lanes
from fusion.cpu_kernels.memory import Span
from fusion.cpu_kernels.passes import flatten
from fusion.cpu_kernels.products.variants import EpilogueVariant
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.values import Values

_REGISTERS = 2


def build_epilogue(epilogue: EpilogueVariant, target: Target) -> ir.Module:
    """Columns are the outer loop, so that a bias or a scale is prepared once for all the rows of the block."""
    module, variant = ir.Module(), epilogue.variant
    values = Values(module, variant, target, words=6)
    values.streams = None
    code, steps = values.code, values.instructions
    block, pitch, first_row, rows, first_column, columns = values.words
    *outer_axes, row_axis, lane_axis = variant.loops[0].axes
    body = list(flatten(schedule(variant.kernel)))
    product = variant.kernel.product_position
    dtype, narrow = steps[product].dtype, register_lanes(variant.kernel, target)
    values.hoist(body)

    def sweep(done: Word, top: Word, count: Word, column: Word, span: Span) -> None:
        with values.at(lane_axis, first_column + column, span):
            values.hoist(body)
            with code.loop(0, count) as row, values.at(row_axis, top + row):
                element = (done + row) * pitch + column
                place = values.memory.at(code.pointer(block), element, dtype)
                values.define(product, values.memory.read(place, dtype, span.lanes))
                for n in body:
                    if steps[n].op not in WRITES:
                        values.compute(n)
                    elif epilogue.kept_at is None:
                        values.write(n, None)
                    else:
                        kept = values.memory.at(code.pointer(block + epilogue.kept_at), element, steps[n].dtype)
                        values.memory.write(kept, values.get(steps[n].args[0], span.lanes))

    progress = code.variable(0)
    with code.forever() as finished, ExitStack() as places:
        done = progress.get()
        top, count = first_row + done, rows - done
        if outer_axes:
            rest, top = top // values.extent(row_axis), top % values.extent(row_axis)
            count = count.at_most(values.extent(row_axis) - top)
            for axis in reversed(outer_axes):
                places.enter_context(values.at(axis, rest % values.extent(axis)))
                rest //= values.extent(axis)
        wide = narrow * _REGISTERS
        whole = columns & -wide
        with code.loop(0, whole, wide) as column:
            sweep(done, top, count, column, Span(wide))
        with code.loop(whole, columns, narrow) as column:
            sweep(done, top, count, column, Span(narrow, (columns - column).at_most(narrow)))
        progress.set(done + count)
        code.leave(finished, done + count >= rows)
    code.finish()
    return module
