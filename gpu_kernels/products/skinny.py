"""Products that use each element too seldom for tiles to pay. They run as ordinary reductions."""

from fusion.core.dtypes import INT32
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.products import Product
from fusion.gpu_kernels.products.axes import axes_of, merged, over

# Coordinates and colours: matrices with sides this short would leave most of the smallest tile empty.
_SHORT_SIDE = 8


def is_skinny(product: Product) -> bool:
    if product.op != "matmul":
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
    axes = merged(axes_of(launch, (*left_strides, 0), (*right_strides, 0, column_stride)))
    accesses = [access._replace(strides=(*access.strides, (0,))) for access in over(launch, axes).accesses]
    accesses.append(Access(left.buffer, left.layout.offset, (tuple(axis.left for axis in axes), (left_step,))))
    accesses.append(Access(right.buffer, right.layout.offset, (tuple(axis.right for axis in axes), (right_step,))))

    instructions: list[Instruction] = []

    def emit(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(instructions) - 1

    moved: list[int] = []
    for instruction in launch.kernel.instructions:
        dtype, args = instruction.dtype, tuple(moved[arg] for arg in instruction.args)
        if instruction.op != "product":
            moved.append(emit(instruction._replace(args=args)))
            continue
        factors = []
        for n, operand in enumerate((left, right)):
            factor = emit(Instruction("load", operand.dtype, (), len(launch.accesses) + n, 1))
            factor = emit(Instruction("cast", dtype, (factor,), None, 1))
            factors.append(emit(Instruction("subtract", INT32, (factor, args[n]), None, 1)) if args else factor)
        term = emit(Instruction("multiply", dtype, tuple(factors), None, 1))
        moved.append(emit(Instruction("reduce", dtype, (term,), ("sum", 1))))
    extents = tuple(axis.extent for axis in axes), left.layout.shape[-1:]
    return Launch(Kernel(tuple(instructions), (-1, 0)), extents, tuple(accesses), launch.scalars)
