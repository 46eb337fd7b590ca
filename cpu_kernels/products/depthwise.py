"""Writes the kernel of depthwise convolutions with a multiplier of 1.

Channels lie along the lanes, and their weights stay in registers while the window slides along a row. A pixel is loaded
once, and added to the sums of all the windows that cover it. There is so little to sum that the epilogue is written
into the same loop, where its stores overlap with the loads.
"""

from llvmlite import ir

from fusion.core.dtypes import INT16, INT32
from fusion.core.products import sum_dtype
from fusion.cpu_kernels.code import Value, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import Span, pick
from fusion.cpu_kernels.products.epilogue import Epilogue
from fusion.cpu_kernels.products.frame import Frame, Sum, with_products
from fusion.cpu_kernels.products.variants import DepthwiseVariant, DepthwiseWords
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.vector import Vector


def build_depthwise(variant: DepthwiseVariant, target: Target) -> ir.Module:
    epilogue = Epilogue(variant.epilogue, target, words=2)
    frame = Frame(target, epilogue.values.code)
    return frame.over_items(_Depthwise(frame, epilogue, variant).write)


class _Depthwise:
    def __init__(self, frame: Frame, epilogue: Epilogue, variant: DepthwiseVariant) -> None:
        self.code, self.memory, self.epilogue, self.variant = frame.code, frame.memory, epilogue, variant
        self.words = words = DepthwiseWords(*frame.words(variant.first_word, len(DepthwiseWords._fields)))
        self.total, self.lanes, self.is_x86 = sum_dtype(variant.left), variant.lanes, frame.emitter.target.is_x86
        self.images = frame.buffer(words.images, words.images_offset)
        self.weights = frame.buffer(words.weights, words.weights_offset)
        self.left_zero = frame.emitter.constant(0, self.total, self.lanes)
        if self.total == INT32:
            self.zeros = frame.buffer(words.zeros, words.zeros_offset)
            self.left_zero = pick([self.memory.read(self.zeros, INT32, 1)], [0] * self.lanes)
        # What is read in place of a pixel beside the image.
        self.padding = self.code.scratch(self.lanes * variant.left.itemsize)
        self.memory.write(self.padding, cast(self.left_zero, variant.left))

    def write(self, item: Word) -> None:
        code, words, lanes = self.code, self.words, self.lanes
        across = words.result_width.divided_up(words.block_pixels)
        row, first = item // across, item % across * words.block_pixels
        pixels, line_size = (words.result_width - first).at_most(words.block_pixels), words.width * words.channels
        image = self.memory.at(self.images, row // words.result_height * words.height * line_size, self.variant.left)
        top = row % words.result_height * words.stride_y - words.top
        lines = [
            (
                self.memory.at(image, y * line_size, self.variant.left),
                code.opaque(code.select(_is_in(y, words.height), line_size, 0)),
            )
            for y in (top + words.dilation_y * n for n in range(self.variant.window[0]))
        ]
        with self.epilogue.rows_from(row * words.result_width + first) as position:
            whole = words.channels & -lanes
            with code.loop(0, whole, lanes) as channel:
                self._slide(lines, first, pixels, position, channel, Span(lanes))
            if self.variant.has_rest:
                self._slide(lines, first, pixels, position, whole, Span(lanes, words.channels - whole))

    def _slide(
        self, lines: list[tuple[Value, Word]], first: Word, pixels: Word, position: Word, channel: Word, span: Span
    ) -> None:
        """A round takes `fresh` columns, and finishes the oldest window. The first rounds finish none that exists."""
        code, memory, words, fresh = self.code, self.memory, self.words, self.variant.fresh
        weights, initial = self._weights(channel, span)
        earlier = [Sum(memory, self.total, self.lanes) for _ in range((self.variant.window[1] - 1) // fresh)]
        lines = [(memory.at(line, channel, self.variant.left), size) for line, size in lines]
        offset = code.variable((first * words.stride_x - words.left) * words.channels)
        gap, move = (code.opaque(each * words.channels) for each in (words.dilation_x, words.stride_x))
        with self.epilogue.columns_from(channel, span), code.loop(-len(earlier), pixels) as pixel:
            sums = [initial, *(each.get() for each in earlier)]
            for column in range(fresh):
                along = code.opaque(offset.get() + gap * column)
                for (line, size), row in zip(lines, weights, strict=True):
                    place = memory.at(line, along, self.variant.left)
                    place = code.builder.select(_is_in(along, size), place, self.padding)
                    value = cast(memory.load(place, self.variant.left, 1, span), self.total)
                    for age, weight in enumerate(row[column::fresh]):
                        sums[age] = self._with_product(sums[age], value, weight)
            offset.set(offset.get() + move)
            for each, value in zip(earlier, sums, strict=False):
                each.set(value)
            with code.when(pixel >= 0, likely=True):
                self.epilogue.finish(position + pixel, sums[-1])

    def _weights(self, channel: Word, span: Span) -> tuple[list[list[Vector]], Vector]:
        """Those of each row of the window, and what the left zero point adds to a sum."""
        memory, dtype, (height, width) = self.memory, self.variant.right, self.variant.window
        places = (memory.at(self.weights, self.words.channels * n + channel, dtype) for n in range(height * width))
        taps = [cast(memory.load(place, dtype, 1, span), self.total) for place in places]
        initial = self.left_zero
        if self.variant.has_right_zero:
            zero = memory.read(memory.at(self.zeros, channel + 1, INT32), INT32, self.lanes)
            taps = [each - zero for each in taps]
        if self.total == INT32:
            initial = -self.left_zero * sum(taps[1:], taps[0])
            # x86 multiplies pairs of int16. The second of this one is 0, so the pixel's high half adds nothing.
            taps = [each & 0xFFFF if self.is_x86 else cast(each, INT16) for each in taps]
        return [taps[row * width : (row + 1) * width] for row in range(height)], initial

    def _with_product(self, total: Vector, pixel: Vector, weight: Vector) -> Vector:
        if weight.dtype == INT16:
            return total + pixel * cast(weight, INT32)
        return with_products(total, pixel, weight, INT16)


def _is_in(position: Word, extent: Word) -> Value:
    return position.builder.icmp_unsigned("<", position.value, extent.value)
