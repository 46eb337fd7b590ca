"""A product as an ordinary reduction, for those that use each element too seldom for tiles to pay."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusion.core.dtypes import FLOAT32, INT32, UINT32, DType, Shape, Strides, to_bits
from fusion.core.kernel import ACCESSES, Access, Instruction, Kernel, Launch
from fusion.core.layout import Layout, contiguous, merge_axes
from fusion.core.operations import LoopReduction, Op
from fusion.core.products import UPPER_HALVES, Blocks, Operand, Product, ProductKind
from fusion.core.reducers import Reducer


class Factor(NamedTuple):
    """One factor of each term of a sum. The access has strides for the results' loop and for the terms'."""

    dtype: DType
    access: Access


class LaunchWriter:
    """Collects the instructions and the accesses of a launch, just as they are given."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.accesses: list[Access] = []

    def add(self, op: Op, dtype: DType, *args: int, attribute: Any = None, loop: int = 0) -> int:
        self.instructions.append(Instruction(op, dtype, args, attribute, loop))
        return len(self.instructions) - 1

    def access(self, buffer: int, offset: int, *strides: Strides) -> int:
        self.accesses.append(Access(buffer, offset, strides))
        return len(self.accesses) - 1

    def cast(self, value: int, dtype: DType) -> int:
        step = self.instructions[value]
        return value if step.dtype == dtype else self.add(Op.CAST, dtype, value, loop=step.loop)


def window_shape(product: Product) -> tuple[int, int]:
    shape = product.right.layout.shape
    return (shape[1], shape[2]) if product.kind == ProductKind.CONV else (shape[0], shape[1])


def as_reduction(launch: Launch, product: Product, left: Operand) -> Launch:
    """The launch with a loop in place of its product. `left` needs no padding."""
    if product.blocks:
        return _over_blocks(launch, product, product.blocks)
    extents, *strides = _loops(product, left.layout)
    factors = [
        Factor(operand.dtype, Access(operand.buffer, operand.layout.offset, tuple(own)))
        for operand, own in zip((left, product.right), strides, strict=True)
    ]
    return summing(launch, extents, factors)


def _over_blocks(launch: Launch, product: Product, blocks: Blocks) -> Launch:
    """A round of the loop takes one byte of codes."""
    left, per_byte = product.left, blocks.per_byte
    *rows, step = left.layout.strides

    def along_columns(operand: Operand, per_block: int, per_round: int) -> Factor:
        *batch, down, across = operand.layout.strides
        strides = (*batch, 0, across), (down * per_block, down * per_round)
        return Factor(operand.dtype, Access(operand.buffer, operand.layout.offset, strides))

    def term(writer: LaunchWriter, loads: Sequence[int]) -> int:
        add = functools.partial(writer.add, loop=1)
        byte, scale, zero, *lefts = loads
        codes = [byte]
        if per_byte == 2:
            dtype = product.right.dtype
            four = writer.add(Op.CONSTANT, dtype, attribute=to_bits(4, dtype))
            halves = add(Op.LEFT_SHIFT, dtype, byte, four), byte
            codes = [add(Op.RIGHT_SHIFT, dtype, half, four) for half in halves]
        zero = writer.cast(zero, INT32)
        steps = [writer.cast(add(Op.SUBTRACT, INT32, writer.cast(code, INT32), zero), FLOAT32) for code in codes]
        terms = [add(Op.MULTIPLY, FLOAT32, *pair) for pair in zip(lefts, steps, strict=True)]
        return add(Op.MULTIPLY, FLOAT32, add(Op.ADD, FLOAT32, *terms) if per_byte == 2 else terms[0], scale)

    strides = (*rows, 0), (step * blocks.size, step * per_byte)
    factors = [
        along_columns(product.right, blocks.size // per_byte, 1),
        *(along_columns(each, 1, 0) for each in (blocks.scales, blocks.zeros)),
        *(Factor(left.dtype, Access(left.buffer, left.layout.offset + n * step, strides)) for n in range(per_byte)),
    ]
    terms = left.layout.shape[-1] // blocks.size, blocks.size // per_byte
    return summing(launch, (product.shape, terms), factors, term)


def summing(
    launch: Launch,
    extents: tuple[Shape, Shape],
    factors: Sequence[Factor],
    term_of: Callable[[LaunchWriter, Sequence[int]], int] | None = None,
) -> Launch:
    """The launch with a sum in place of its product. A term is one factor, the product's two, or `term_of` the loads.

    `extents` are those of the results, in which the launch's last axis may be cut into several, and of the terms.
    """
    column_steps = contiguous(extents[0][len(launch.extents[0]) - 1 :]).strides
    writer, copies = LaunchWriter(), dict[int, int]()

    def read(factor: Factor, dtype: DType, zero_point: Sequence[int]) -> int:
        access = writer.access(factor.access.buffer, factor.access.offset, *factor.access.strides)
        value = writer.add(Op.LOAD, factor.dtype, attribute=access, loop=1)
        if factor.dtype == UPPER_HALVES:
            shift = writer.add(Op.CONSTANT, UINT32, attribute=16)
            bits = writer.add(Op.LEFT_SHIFT, UINT32, writer.cast(value, UINT32), shift, loop=1)
            value = writer.add(Op.BITCAST, FLOAT32, bits, loop=1)
        value = writer.cast(value, dtype)
        is_code = zero_point and len(factors) == 2
        return writer.add(Op.SUBTRACT, dtype, value, *zero_point, loop=1) if is_code else value

    for n, step in enumerate(launch.kernel.instructions):
        args, attribute = [copies[arg] for arg in step.args], step.attribute
        if step.op == Op.PRODUCT:
            if term_of is not None:
                term = term_of(writer, [read(factor, factor.dtype, ()) for factor in factors])
            else:
                values = [read(factor, step.dtype, args[side : side + 1]) for side, factor in enumerate(factors)]
                term = writer.add(Op.MULTIPLY, step.dtype, *values, loop=1) if len(values) == 2 else values[0]
            copies[n] = writer.add(Op.REDUCE, step.dtype, term, attribute=LoopReduction(Reducer.SUM, 1))
            continue
        if step.op in ACCESSES:
            buffer, offset, (own,) = launch.accesses[attribute]
            split = (*own[:-1], *(own[-1] * size for size in column_steps))
            attribute = writer.access(buffer, offset, split, (0,) * len(extents[1]))
        copies[n] = writer.add(step.op, step.dtype, *args, attribute=attribute)
    outer, inner = (merge_axes(extents[loop], [each.strides[loop] for each in writer.accesses]) for loop in (0, 1))
    accesses = (each._replace(strides=(outer[1][n], inner[1][n])) for n, each in enumerate(writer.accesses))
    return Launch(Kernel(tuple(writer.instructions), (-1, 0)), (outer[0], inner[0]), tuple(accesses), launch.scalars)


def _loops(product: Product, left: Layout) -> tuple[tuple[Shape, Shape], Sequence[Strides], Sequence[Strides]]:
    """The extents of the two loops, and each operand's strides in them. A convolution's last axis becomes two."""
    right = product.right.layout
    if product.kind == ProductKind.MATMUL:
        left_strides = (*left.strides[:-1], 0), left.strides[-1:]
        right_strides = (*right.strides[:-2], 0, right.strides[-1]), right.strides[-2:-1]
        return (product.shape, left.shape[-1:]), left_strides, right_strides
    image, line, pixel, _ = contiguous(left.shape).strides
    (stride_y, stride_x), _, (dilation_y, dilation_x), groups = product.window
    groups = groups if product.kind == ProductKind.CONV else left.shape[-1]
    depth, columns, taps = left.shape[-1] // groups, product.shape[-1] // groups, window_shape(product)
    if product.kind == ProductKind.CONV:
        column, terms = math.prod(right.shape[1:]), contiguous(right.shape).strides[1:]
    else:
        column, terms = 1, contiguous(right.shape).strides
    extents = (*product.shape[:-1], groups, columns), (*taps, depth)
    moves = (image, line * stride_y, pixel * stride_x, depth, 0), (line * dilation_y, pixel * dilation_x, 1)
    return extents, moves, ((0, 0, 0, columns * column, column), terms)
