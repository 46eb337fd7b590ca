"""Writes the kernel of depthwise convolutions with a multiplier of 1. Channels lie along the lanes."""

from collections.abc import Iterator

from fusion.core.dtypes import INT16, INT32
from fusion.core.products import sum_dtype
from fusion.cpu_kernels.code import Operand, Value, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import pick
from fusion.cpu_kernels.products.frame import Frame, Sum
from fusion.cpu_kernels.products.variants import (
    BLOCK_BYTES,
    LEFT,
    OWN_WORDS,
    RIGHT,
    STRIP,
    ZEROS,
    DepthwiseVariant,
    DepthwiseWords,
)
from fusion.cpu_kernels.vector import Vector


class Depthwise:
    def __init__(self, frame: Frame, variant: DepthwiseVariant) -> None:
        self.frame, self.code, self.memory, self.variant = frame, frame.code, frame.memory, variant
        self.words = DepthwiseWords(*frame.words(OWN_WORDS, len(DepthwiseWords._fields)))
        self.total, self.lanes = sum_dtype(variant.left), variant.lanes
        self.images = frame.operand(LEFT)
        self.weights = frame.operand(RIGHT)
        self.block = self.code.scratch(BLOCK_BYTES)
        # What is read in place of a pixel beside the image.
        self.padding = self.code.scratch(self.lanes * variant.left.itemsize)
        self.left_zero = frame.emitter.constant(0, self.total, self.lanes)
        if self.total == INT32:
            self.zeros = frame.operand(ZEROS)
            self.left_zero = pick([self.memory.read(self.zeros, INT32, 1)], [0] * self.lanes)
        self.memory.write(self.padding, cast(self.left_zero, variant.left))

    def write(self, item: Word) -> None:
        code, memory, words, lanes = self.code, self.memory, self.words, self.lanes
        across = words.result_width.divided_up(words.block_pixels)
        deep = words.channels.divided_up(words.block_channels)
        row, first_pixel = item // deep // across, item // deep % across * words.block_pixels
        first_channel = item % deep * words.block_channels
        pixels = (words.result_width - first_pixel).at_most(words.block_pixels)
        channels = (words.channels - first_channel).at_most(words.block_channels)
        image_size = words.height * words.width * words.channels
        image = memory.at(self.images, row // words.result_height * image_size, self.variant.left)
        y = row % words.result_height * words.stride_y - words.top
        # The last vector of channels is moved back to end with the last channel, perhaps to before the block's first.
        block = memory.at(self.block, lanes, self.total)
        with code.loop(0, pixels, STRIP) as pixel, code.loop(0, channels, lanes) as step:
            channel = (first_channel + step).at_most(words.channels - lanes)
            sums = self._sum_strip(image, y, (first_pixel + pixel) * words.stride_x - words.left, channel)
            for number, each in enumerate(sums):
                place = (pixel + number) * words.block_channels + channel - first_channel
                memory.write(memory.at(block, place, self.total), each.get())
        first_row = row * words.result_width + first_pixel
        self.frame.finish_block(block, words.block_channels, first_row, pixels, first_channel, channels)

    def _sum_strip(self, image: Value, top: Word, left: Word, channel: Word) -> list[Sum]:
        code, memory, words, variant = self.code, self.memory, self.words, self.variant
        sums = [Sum(memory, self.total, self.lanes) for _ in range(STRIP)]
        with code.loop(0, words.window_height) as window_row:
            y = top + window_row * words.dilation_y
            width = code.select(_is_within(y, words.height), words.width, 0)
            line = memory.at(image, y * words.width * words.channels + channel, variant.left)
            first_tap = window_row * words.window_width
            if variant.unrolled is None:
                with code.loop(0, words.window_width) as tap:
                    weight, x = self._weight(first_tap + tap, channel), left + tap * words.dilation_x
                    for each, pixel in zip(sums, self._pixels(line, width, x, words.stride_x, STRIP), strict=True):
                        each.add_products(pixel, weight, INT16)
            else:
                taps, stride = variant.unrolled
                weights = [self._weight(first_tap + tap, channel) for tap in range(taps)]
                for column, pixel in enumerate(self._pixels(line, width, left, 1, (STRIP - 1) * stride + taps)):
                    for number, each in enumerate(sums):
                        if 0 <= column - number * stride < taps:
                            each.add_products(pixel, weights[column - number * stride], INT16)
        return sums

    def _pixels(self, line: Value, width: Word, first: Word, step: Operand, count: int) -> Iterator[Vector]:
        dtype, channels = self.variant.left, self.words.channels
        offset, stride, end = first * channels, channels * step, channels * width
        for _ in range(count):
            place = self.code.builder.select(_is_within(offset, end), self.memory.at(line, offset, dtype), self.padding)
            value = cast(self.memory.read(place, dtype, self.lanes), self.total)
            yield value - self.left_zero if self.total == INT32 else value
            offset += stride

    def _weight(self, tap: Word, channel: Word) -> Vector:
        """An integer is the first of a pair of int16 whose second is 0, so the pixel's high half adds nothing."""
        memory, dtype = self.memory, self.variant.right
        place = memory.at(self.weights, tap * self.words.channels + channel, dtype)
        value = cast(memory.read(place, dtype, self.lanes), self.total)
        if self.variant.has_right_zero:
            value -= memory.read(memory.at(self.zeros, channel + 1, INT32), INT32, self.lanes)
        return value & 0xFFFF if self.total == INT32 else value


def _is_within(position: Word, extent: Word) -> Value:
    return position.builder.icmp_unsigned("<", position.value, extent.value)
