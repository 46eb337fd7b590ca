"""The parts of a product that are ordinary launches: zero points, copies of the left operand, and partial sums."""

import dataclasses
from collections.abc import Iterator

from fusion.core.dtypes import DType, Shape, Strides, to_bits
from fusion.core.kernel import ACCESSES, Access, Kernel, Launch
from fusion.core.layout import Layout, contiguous, merge_axes
from fusion.core.operations import Op
from fusion.core.product_loops import Factor, LaunchWriter, summing, window_shape
from fusion.core.products import Operand, Product, ProductKind
from fusion.cpu_kernels.products.variants import code_shift


def padded_shape(product: Product) -> Shape:
    """The part of the padded images that the windows of a convolution cover."""
    images, _, _, channels = product.left.layout.shape
    axes = zip(product.shape[1:3], window_shape(product), product.window.stride, product.window.dilation, strict=True)
    height, width = ((count - 1) * stride + (taps - 1) * dilation + 1 for count, taps, stride, dilation in axes)
    return images, height, width, channels


def is_padded(product: Product) -> bool:
    if product.kind == ProductKind.MATMUL:
        return False
    sizes = zip(padded_shape(product), product.left.layout.shape, strict=True)
    return any(product.window.padding) or any(covered > extent for covered, extent in sizes)


class _PartWriter(LaunchWriter):
    """Puts a launch together, from new instructions and from those of a launch with a product."""

    def __init__(self, source: Launch) -> None:
        super().__init__()
        self.source = source

    def convert(self, value: int, source: DType, dtype: DType) -> int:
        """A code or a float of type `source`, as the type that is multiplied."""
        value = self.cast(value, dtype)
        if code_shift(source, dtype):
            sign = self.add(Op.CONSTANT, dtype, attribute=to_bits(code_shift(source, dtype), dtype))
            return self.add(Op.BITWISE_XOR, dtype, value, sign)
        return value

    def zero_point(self, side: int, strides: Strides) -> int:
        """A zero point, in a launch where a step along each axis is this many steps along the product's last."""
        steps = self.source.kernel.instructions
        copies: dict[int, int] = {}

        def copy(n: int) -> int:
            if n not in copies:
                step, attribute = steps[n], steps[n].attribute
                args = [copy(arg) for arg in step.args]
                if step.op in ACCESSES:
                    buffer, offset, (own,) = self.source.accesses[attribute]
                    attribute = self.access(buffer, offset, tuple(own[-1] * stride for stride in strides))
                copies[n] = self.add(step.op, step.dtype, *args, attribute=attribute)
            return copies[n]

        return copy(steps[self.source.kernel.product_position].args[side])

    def store(self, value: int, buffer: int, layout: Layout) -> Launch:
        access = self.access(buffer, layout.offset, layout.strides)
        self.add(Op.STORE, self.instructions[value].dtype, value, attribute=access)
        return Launch(Kernel(tuple(self.instructions)), (layout.shape,), tuple(self.accesses), self.source.scalars)


def store_zero_point(launch: Launch, side: int, count: int, buffer: int, offset: int) -> Launch:
    """Writes the left (0) or the right (1) zero point of the first `count` columns."""
    writer = _PartWriter(launch)
    return writer.store(writer.zero_point(side, (1,)), buffer, Layout((count,), (1,), offset))


def store_sums(launch: Launch, to: Operand) -> Launch:
    """An epilogue that stores the sums as they are."""
    writer = _PartWriter(launch)
    stored = writer.store(writer.add(Op.PRODUCT, to.dtype, attribute=ProductKind.MATMUL), to.buffer, to.layout)
    return dataclasses.replace(stored, scalars=())


def add_parts(launch: Launch, sums: Operand) -> Launch:
    """The launch with a sum over the first axis of `sums` in place of its product."""
    (parts, *shape), (step, *strides), offset = sums.layout
    factor = Factor(sums.dtype, Access(sums.buffer, offset, (tuple(strides), (step,))))
    return summing(launch, (tuple(shape), (parts,)), [factor])


def _copy(launch: Launch, source: Operand, to: Operand) -> Launch:
    writer = _PartWriter(launch)
    access = writer.access(source.buffer, source.layout.offset, source.layout.strides)
    value = writer.convert(writer.add(Op.LOAD, source.dtype, attribute=access), source.dtype, to.dtype)
    return writer.store(value, to.buffer, to.layout)


def distinct_shape(layout: Layout) -> Shape:
    """The shape of a matrix operand, with 1 for each batch axis that is broadcast."""
    batch = zip(layout.shape[:-2], layout.strides[:-2], strict=True)
    return (*(extent if stride else 1 for extent, stride in batch), *layout.shape[-2:])


def copy_matrices(launch: Launch, left: Operand, dtype: DType, buffer: int, offset: int) -> tuple[Operand, Launch]:
    """A C-contiguous copy of the left operand of a matmul, and the launch that makes it."""
    shape = distinct_shape(left.layout)
    strides = tuple(stride * (extent > 1) for extent, stride in zip(shape, contiguous(shape).strides, strict=True))
    extents, (reading, writing) = merge_axes(shape, [left.layout.strides, strides])
    source = left._replace(layout=Layout(extents, reading, left.layout.offset))
    copy = _copy(launch, source, Operand(buffer, dtype, Layout(extents, writing, offset)))
    return Operand(buffer, dtype, Layout(left.layout.shape, strides, offset)), copy


def pad_images(launch: Launch, product: Product, to: Operand) -> Iterator[Launch]:
    """Fills `to`, which has the `padded_shape`. Each launch has three axes, of which the last is dense."""
    images, height, width, channels = to.layout.shape
    source = product.left
    top, left = min(product.window.padding[0], height), min(product.window.padding[1], width)
    bottom, right = min(top + source.layout.shape[1], height), min(left + source.layout.shape[2], width)

    def part(y: int, y_end: int, x: int, x_end: int) -> Layout:
        shape, strides = (images, y_end - y, (x_end - x) * channels), (*to.layout.strides[:2], 1)
        return Layout(shape, strides, to.layout.offset + (y * width + x) * channels)

    if (inside := part(top, bottom, left, right)).size:
        strides = (*contiguous(source.layout.shape).strides[:2], 1)
        reading = source._replace(layout=Layout(inside.shape, strides, source.layout.offset))
        yield _copy(launch, reading, to._replace(layout=inside))
    for edges in ((0, top, 0, width), (bottom, height, 0, width), (top, bottom, 0, left), (top, bottom, right, width)):
        if (border := part(*edges)).size:
            writer = _PartWriter(launch)
            if source.dtype.kind == "f":
                value = writer.add(Op.CONSTANT, to.dtype, attribute=to_bits(0, to.dtype))
            else:
                value = writer.convert(writer.zero_point(0, (0, 0, 0)), source.dtype, to.dtype)
            yield writer.store(value, to.buffer, border)
