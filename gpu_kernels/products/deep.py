"""Cuts the depth of a matmul that has too few results to keep a device busy, such as `x.T @ x` of a tall `x`."""

import math
from typing import NamedTuple

from fusion.core.kernel import WRITES, Access, Instruction, Kernel, Launch
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import Op
from fusion.core.product_loops import Factor, summing
from fusion.core.products import Blocks, Operand, Product, ProductKind
from fusion.core.sizes import least

# The position of the buffer that holds the partial sums: the back end passes it after all others.
WORKSPACE = -1

_BUSY_GROUPS = 1024
_TILE_SIDE = 32
# Fewer or shorter parts save less than the further launches cost.
_FEWEST_PARTS = 8
_SHORTEST_PART = 512
# Parts start at multiples of this, so that each is as well aligned as the first.
_PART_MULTIPLE = 64


class Parts(NamedTuple):
    launches: list[Launch]
    workspace_bytes: int = 0


def cut_depth(launch: Launch) -> Parts:
    """Launches with the effect of this one: itself, or partial products and then their sum with the epilogue."""
    product = launch.product
    if product is None or product.kind != ProductKind.MATMUL:
        return Parts([launch])
    *batch, rows, columns = product.shape
    depth = product.left.layout.shape[-1]
    groups = math.prod(batch) * -(-rows // _TILE_SIDE) * -(-columns // _TILE_SIDE)
    wanted = min(_BUSY_GROUPS // groups, depth // _SHORTEST_PART)
    if wanted < _FEWEST_PARTS:
        return Parts([launch])
    length = depth // wanted // _PART_MULTIPLE * _PART_MULTIPLE
    if product.blocks and product.blocks.size < depth:
        unit = math.lcm(int(product.blocks.size), _PART_MULTIPLE)
        length = -(-length // unit) * unit
        if length >= depth:
            return Parts([launch])
    count, rest = divmod(depth, length)
    launches = [_partial_products(launch, product, count, length)]
    if rest:
        launches.append(_partial_products(launch, product, 1, rest, count, count * length))
        count += 1
    dtype = launch.kernel.instructions[launch.kernel.product_position].dtype
    size = math.prod(product.shape)
    partial_sums = Access(WORKSPACE, 0, (contiguous(product.shape).strides, (size,)))
    total = summing(launch, (product.shape, (count,)), [Factor(dtype, partial_sums)])
    return Parts([*launches, total], count * size * dtype.itemsize)


def _partial_products(
    launch: Launch, product: Product, count: int, length: int, slot: int = 0, start: int = 0
) -> Launch:
    """A batch of `count` products, each over `length` terms, from term `start` on. They are stored from `slot` on."""

    def cut(operand: Operand, axis: int, terms: int) -> Operand:
        """An element serves this many `terms`, which may be all of them."""
        shape, step = list(operand.layout.shape), operand.layout.strides[axis]
        terms, step = (length, 0) if shape[axis] == 1 else (terms, step)
        shape[axis] = length // terms
        strides, offset = (shape[axis] * step, *operand.layout.strides), operand.layout.offset + start // terms * step
        return operand._replace(layout=Layout((count, *shape), strides, offset))

    shape = (count, *product.shape)
    # What precedes the product keeps its place, since the zero points are among it, but writes nothing.
    instructions = [
        Instruction(Op.CONSTANT, instruction.dtype, (), 0) if instruction.op in WRITES else instruction
        for instruction in launch.kernel.instructions
    ]
    position = launch.kernel.product_position
    instructions[position + 1 :] = [
        Instruction(Op.STORE, instructions[position].dtype, (position,), len(launch.accesses))
    ]
    accesses = [access._replace(strides=((0, *access.strides[0]),)) for access in launch.accesses]
    accesses.append(Access(WORKSPACE, slot * math.prod(product.shape), (contiguous(shape).strides,)))
    if blocks := product.blocks:
        scales, zeros = (cut(each, -2, blocks.size) for each in (blocks.scales, blocks.zeros))
        blocks = Blocks(least(blocks.size, length), blocks.per_byte, scales, zeros)
    left, right = cut(product.left, -1, 1), cut(product.right, -2, blocks.per_byte if blocks else 1)
    parts = Product(ProductKind.MATMUL, shape, left, right, blocks=blocks)
    return Launch(Kernel(tuple(instructions)), (shape,), tuple(accesses), launch.scalars, product=parts)
