"""Products that use each element too seldom for tiles to pay. They run as ordinary reductions."""

from collections.abc import Sequence

from fusion.core.dtypes import INT32, DType
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.operations import LoopReduction, Op
from fusion.core.products import Product, ProductKind
from fusion.core.reducers import Reducer
from fusion.gpu_kernels.products.axes import axes_of, merged, over

# Coordinates and colours: matrices with sides this short would leave most of the smallest tile empty.
_SHORT_SIDE = 8


def is_skinny(product: Product) -> bool:
    if product.kind != ProductKind.MATMUL:
        return False
    *batch, rows, columns = product.shape
    depth = product.left.layout.shape[-1]
    for extent, stride in zip(batch, product.right.layout.strides, strict=False):
        rows *= 1 if stride else extent
    shortest, middle, _ = sorted((rows, columns, depth))
    return shortest == 1 or middle <= _SHORT_SIDE


def as_reduction(launch: Launch, product: Product) -> Launch:
    """A launch with the same result, whose loop 1 runs over the depth."""
    left, right = product.left, product.right
    *left_strides, left_step = left.layout.strides
    *right_strides, right_step, column_stride = right.layout.strides
    factors = [
        (left.dtype, Access(left.buffer, left.layout.offset, ((*left_strides, 0), (left_step,)))),
        (right.dtype, Access(right.buffer, right.layout.offset, ((*right_strides, 0, column_stride), (right_step,)))),
    ]
    return summing(launch, factors, left.layout.shape[-1])


def summing(launch: Launch, factors: Sequence[tuple[DType, Access]], count: int) -> Launch:
    """The launch with a sum of `count` terms in place of its product. A term has one factor, or the product's two."""
    axes = merged(axes_of(launch, *(access.strides[0] for _, access in factors)))
    accesses = [access._replace(strides=(*access.strides, (0,))) for access in over(launch, axes).accesses]
    outer_strides = tuple(axis.left for axis in axes), tuple(axis.right for axis in axes)
    for (_, access), strides in zip(factors, outer_strides, strict=False):
        accesses.append(access._replace(strides=(strides, access.strides[1])))

    instructions: list[Instruction] = []

    def emit(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(instructions) - 1

    def emit_term(dtype: DType, zero_points: tuple[int, ...]) -> int:
        values = [
            emit(Instruction(Op.LOAD, own, (), len(launch.accesses) + n, 1)) for n, (own, _) in enumerate(factors)
        ]
        if len(values) == 1:
            return values[0]
        values = [emit(Instruction(Op.CAST, dtype, (value,), None, 1)) for value in values]
        for n, zero_point in enumerate(zero_points):
            values[n] = emit(Instruction(Op.SUBTRACT, INT32, (values[n], zero_point), None, 1))
        return emit(Instruction(Op.MULTIPLY, dtype, tuple(values), None, 1))

    moved: list[int] = []
    for instruction in launch.kernel.instructions:
        args = tuple(moved[arg] for arg in instruction.args)
        if instruction.op == Op.PRODUCT:
            moved.append(
                emit(
                    Instruction(
                        Op.REDUCE,
                        instruction.dtype,
                        (emit_term(instruction.dtype, args),),
                        LoopReduction(Reducer.SUM, 1),
                    )
                )
            )
        else:
            moved.append(emit(instruction._replace(args=args)))
    extents = tuple(axis.extent for axis in axes), (count,)
    return Launch(Kernel(tuple(instructions), (-1, 0)), extents, tuple(accesses), launch.scalars)
