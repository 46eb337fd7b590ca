"""Chooses the stages that run a launch with a product. Nothing here compiles."""

import itertools
import math
import os
from typing import NamedTuple

from fusion.core.dtypes import INT32, DType, Shape
from fusion.core.kernel import Launch
from fusion.core.layout import Layout, contiguous, merge_axes
from fusion.core.operations import Op
from fusion.core.product_loops import as_reduction, window_shape
from fusion.core.products import Blocks, Operand, Product, ProductKind, sum_dtype
from fusion.core.sizes import least, most, same
from fusion.cpu_kernels.code import CACHE_LINE
from fusion.cpu_kernels.layout import SHORT, operation_cost, register_lanes
from fusion.cpu_kernels.products import launches, streams, variants
from fusion.cpu_kernels.products.variants import BLOCK_BYTES, CACHED_BYTES, MOST_BLOCK_ROWS, Panel, even_part
from fusion.cpu_kernels.products.weights import (
    Weights,
    axis_table,
    pack_stage,
    product_of,
    tile_height,
    weights_of,
)
from fusion.cpu_kernels.stages import Stage, dense_stage, ordinary_stage
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.variant import MOST_LANES, Loop, Variant, task_words

# With no more rows than this, packing the right operand on each call costs more than tiles save.
_THIN_ROWS = 2
# Reading a right operand in place was 3 times as fast as packing it for 4 rows, and level for 256. If its lines are
# a multiple of 2 KiB apart they compete for a few sets of the cache, and it was level for 100.
_MOST_ROWS_IN_PLACE, _MOST_ALIASED_ROWS, _ALIASED = 256, 100, 2048
# Rows up to this long are prefetched for a tile.
_SHORT_ROW_BYTES = 4096
# Reading a transposed left operand in place was 1.3 times as fast as copying it for 2 panels, and level for 4.
_FEW_PANELS = 2
# Each tap of a depthwise window has code of its own, so a larger one is left to a reduction.
_MOST_TAPS = 128
# The part of a panel that all tiles of a block read before they go on. 16 KiB was 4% slower, and 256 no faster.
_CHUNK_BYTES = 64 << 10
# Tiles that read a wide matrix in place ask for a later panel. With short sums that was 1.2 to 1.7 times as fast.
_PANELS_AHEAD = 4
# Enough that the last item to finish keeps the other cores waiting for little.
_ITEMS_PER_CORE = 8
# What a depthwise item reads from one line, and the pixels that repay loading the weights and filling the window.
_DEPTHWISE_LINE_BYTES, _FEWEST_PIXELS = 8 << 10, 32
# A sum is cut into parts that read this many elements for each sum that they store, if there are enough of those.
_LONG_SUM, _SHORTEST_PART, _READ_PER_SUM, _FEWEST_PARTS = 4096, 512, 8, 4
# With fewer terms, computing a sum takes less time than mirroring it.
_FEWEST_MIRRORED_TERMS = 32
Axes = list[tuple[int, int]]


class ProductPlan:
    """The stages of a launch, and the bytes that they need in the buffer numbered `scratch`.

    With a `partner`, they are also those of that launch, which `streams.paired` has found.
    """

    def __init__(self, launch: Launch, target: Target, scratch: int, partner: Launch | None = None) -> None:
        thin = streams.streamed(launch)
        self._launch, self._target, self._scratch = thin or launch, target, scratch
        self._product = product = product_of(self._launch)
        self.stages: list[Stage] = []
        self.scratch_bytes = 0
        weights = weights_of(launch, target)
        if partner is not None:
            self._both(partner)
        elif thin is not None:
            self._thin()
        elif weights is not None and (product.packed or self._rows_per_matrix(weights) > _THIN_ROWS):
            self._tiles(weights)
        elif _suits_depthwise(product):
            self._depthwise()
        else:
            left = self._padded(product.left.dtype) if launches.is_padded(product) else product.left
            self.stages.append(ordinary_stage(as_reduction(launch, product, left), target))

    def _rows_per_matrix(self, weights: Weights) -> int:
        matrices = math.prod(extent for extent, _ in weights.groups)
        return math.prod(self._product.shape) // (matrices * weights.columns)

    def _reserve(self, size: int) -> int:
        """Room in the scratch buffer, after which a panel's width may still be read."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE + MOST_LANES * INT32.itemsize
        return start

    def _padded(self, dtype: DType) -> Operand:
        layout = contiguous(launches.padded_shape(self._product))
        offset = self._reserve(layout.size * dtype.itemsize) // dtype.itemsize
        padded = Operand(self._scratch, dtype, layout._replace(offset=offset))
        self.stages += [
            dense_stage(each, self._target) for each in launches.pad_images(self._launch, self._product, padded)
        ]
        return padded

    def _zero_points(self, with_right: bool) -> tuple[int, int]:
        """The buffer and the offset of the left zero point, with the right one of each column after it."""
        if self._product.blocks:
            return _place(self._product.blocks.zeros)
        if self._product.left.dtype.kind == "f":
            return self._scratch, 0
        counts = (1, self._product.shape[-1]) if with_right else (1,)
        start = self._reserve(sum(counts) * INT32.itemsize)
        for side, count in enumerate(counts):
            store = launches.store_zero_point(self._launch, side, count, self._scratch, start // INT32.itemsize + side)
            self.stages.append(dense_stage(store, self._target))
        return self._scratch, start

    def _tiled_left(self, weights: Weights) -> Operand:
        """The left operand as tiles read it: of the multiplied type, padded, and with whole steps side by side."""
        left, arithmetic = self._product.left, weights.panel.arithmetic
        is_ready = left.dtype == arithmetic.left and weights.run % arithmetic.depth == 0
        if self._product.kind == ProductKind.CONV:
            return left if is_ready and not launches.is_padded(self._product) else self._padded(arithmetic.left)
        if is_ready and (left.layout.strides[-1] == 1 or (arithmetic.depth == 1 and weights.panels <= _FEW_PANELS)):
            return left
        return self._dense_left(arithmetic.left)

    def _dense_left(self, dtype: DType) -> Operand:
        left = self._product.left
        offset = self._reserve(math.prod(launches.distinct_shape(left.layout)) * dtype.itemsize) // dtype.itemsize
        left, copy = launches.copy_matrices(self._launch, left, dtype, self._scratch, offset)
        self.stages.append(ordinary_stage(copy, self._target))
        return left

    def _tiled_right(self, weights: Weights) -> "_Panels":
        right, panel = self._product.right, weights.panel
        size = right.dtype.itemsize
        if not self._product.packed and self._reads_in_place(weights):
            groups = [stride * size for _, stride in weights.groups]
            last = weights.columns - panel.width
            return _Panels(
                right.buffer, weights.offset * size, groups, panel.step_bytes, last, weights.term_stride * size
            )
        buffer, offset = right.buffer, 0
        if not self._product.packed:
            buffer, offset = self._scratch, self._reserve(weights.size)
            self.stages.append(pack_stage(weights, right.buffer, buffer, offset))
        matrices = contiguous(tuple(extent for extent, _ in weights.groups)).strides
        groups = [stride * weights.panels * weights.panel_bytes for stride in matrices]
        return _Panels(buffer, offset, groups, weights.panel_bytes, weights.columns, panel.step_bytes)

    def _reads_in_place(self, weights: Weights) -> bool:
        """Whether the rows of a matrix can serve as the steps of its panels, and are not read often enough to pack."""
        if weights.dtype != weights.panel.held or self._product.kind != ProductKind.MATMUL or self._product.blocks:
            return False
        rows, is_aliased = self._rows_per_matrix(weights), weights.term_stride * weights.dtype.itemsize % _ALIASED == 0
        is_cheaper = rows <= (_MOST_ALIASED_ROWS if is_aliased else _MOST_ROWS_IN_PLACE)
        return weights.column_stride == 1 and weights.columns >= weights.panel.width and is_cheaper

    def _tiles(self, weights: Weights) -> None:
        product, panel = self._product, weights.panel
        right, is_symmetric = self._tiled_right(weights), _is_symmetric(product)
        if is_symmetric and right.buffer == self._scratch and len(product.shape) == 2:
            # The columns of the panels are the rows of the left operand.
            place, rows = (right.buffer, right.offset), weights.columns
            walk = _Walk([(weights.panels, right.stride), (panel.width, panel.held.itemsize)], [], [], [0], right.step)
        else:
            left = self._tiled_left(weights)
            walker = _walk_matrices if product.kind == ProductKind.MATMUL else _walk_images
            place, walk = _place(left), walker(product, left, weights, right)
            rows = math.prod(extent for extent, _ in walk.rows)
        groups = math.prod(extent for extent, _ in walk.left_groups)
        mirrored = is_symmetric and rows == weights.columns > panel.width and weights.run >= _FEWEST_MIRRORED_TERMS
        height = min(tile_height(panel, self._target, product.blocks is not None), _lowest_height(rows))
        blocks = product.blocks
        segments, per_chunk = (_blocks(walk, blocks), 1) if blocks else _segments(walk, weights)
        per_part = _segments_per_part(product, segments, rows, groups)
        parts = -(-len(segments) // per_part)
        block_rows = _block_rows(rows, parts * groups * weights.panels, panel, height)
        per_step = blocks.per_byte if blocks else 1
        scales = (*_place(blocks.scales), blocks.scales.layout.strides[-2]) if blocks else (0, 0, 0)
        left_bytes = rows * weights.run * per_step * panel.arithmetic.left.itemsize
        spare = least(CACHED_BYTES, weights.panels * weights.panel_bytes) - left_bytes
        operands = (*place, right.buffer, right.offset, *self._zero_points(panel.sums_rows))
        is_wide = right.step > right.stride and weights.panels > 2 * _PANELS_AHEAD
        words = variants.TileWords(
            rows=rows,
            columns=weights.columns,
            terms=weights.runs * weights.run,
            block_rows=block_rows,
            panels_outermost=most(0, least(1, spare + 1)),  # whether it is not negative, with no condition on sizes
            panel_stride=right.stride,
            last_panel=right.last,
            left_step=walk.step,
            left_asked=_asked_of_rows(walk, weights, rows * groups),
            right_step=right.step,
            right_ahead=right.stride * (1 if len(segments) > 1 else _PANELS_AHEAD) if is_wide else 0,
            rows_per_group=rows if product.kind == ProductKind.MATMUL else 0,
            columns_per_group=0 if product.kind == ProductKind.MATMUL else weights.columns,
            row_axes=len(walk.rows),
            group_axes=len(walk.left_groups),
            segments=len(segments),
            segments_per_chunk=per_chunk,
            segments_per_part=per_part,
            groups=groups,
            scales_buffer=scales[0],
            scales_offset=scales[1],
            scales_pitch=scales[2],
        )
        tables = (
            *axis_table(walk.rows),
            *axis_table(walk.left_groups),
            *axis_table(walk.right_groups),
            *itertools.chain(*segments),
        )
        left_shift = variants.code_shift(product.left.dtype, panel.arithmetic.left)
        right_shift = variants.code_shift(product.right.dtype, panel.arithmetic.right)
        items = parts * groups * weights.panels * -(-rows // block_rows)
        cycles = groups * weights.panels * (rows + 2) * weights.runs * weights.run_steps * per_step * panel.registers
        per_byte = blocks.per_byte if blocks else 0
        variant = variants.TileVariant(panel, height, left_shift, right_shift, per_byte, mirrored)
        self._finish(variant, (*operands, *words, *tables), items, cycles, parts)

    def _thin(self) -> None:
        left, total = self._product.left, sum_dtype(self._product.left.dtype)
        if left.dtype != total or left.layout.strides[-1] != 1:
            left = self._dense_left(total)
        variant, words = streams.cut(self._product, left.layout.strides[0], self._target)
        parts = -(-words.terms // words.depth)
        cycles = (words.rows + 2) * words.terms * words.columns / variant.lanes
        operands = (*_place(left), *_place(self._product.right), 0, 0)
        self._finish(variant, (*operands, *words), parts * -(-words.columns // words.width), cycles, parts)

    def _both(self, partner: Launch) -> None:
        left, right, second = self._product.left, self._product.right, product_of(partner)
        variant, words = streams.cut(self._product, 0, self._target)
        words, lines = streams.cut_for_both(words, right.dtype.itemsize)
        parts = -(-words.columns // lines)
        sums = self._partial_sums(parts, second.shape)
        more = variants.BothWords(
            *_place(second.left), *_place(sums), sums.layout.strides[0] * sums.dtype.itemsize, lines
        )
        cycles = 4 * words.terms * words.columns / variant.lanes
        self._finish(variant._replace(both=True), (*_place(left), *_place(right), 0, 0, *words, *more), parts, cycles)
        self.stages.append(ordinary_stage(launches.add_parts(partner, sums), self._target))

    def _partial_sums(self, parts: int, shape: Shape) -> Operand:
        """Room for those of each part, in whole cache lines."""
        total = sum_dtype(self._product.left.dtype)
        size = -(-math.prod(shape) * total.itemsize // CACHE_LINE) * CACHE_LINE
        strides = size // total.itemsize, *contiguous(shape).strides
        return Operand(
            self._scratch, total, Layout((parts, *shape), strides, self._reserve(parts * size) // total.itemsize)
        )

    def _depthwise(self) -> None:
        product = self._product
        left, right, window = product.left, product.right, product.window
        images, result_height, result_width, channels = product.shape
        _, height, width, _ = left.layout.shape
        size, (down, across) = sum_dtype(left.dtype).itemsize, map(int, window_shape(product))
        # Arm multiplies a register of int16 into two of sums.
        widest = self._target.vector_bytes // size << (self._target.is_arm and left.dtype.kind != "f")
        lanes = int(widest if channels >= widest else 2 * SHORT)
        fresh = min(int(window.stride[1]), across) if window.dilation[1] == 1 else across
        epilogue, first_words = epilogue_of(self._launch)
        has_rest, has_zero = bool(channels % lanes != 0), self._launch.kernel.has_right_zero
        variant = variants.DepthwiseVariant(
            left.dtype, right.dtype, lanes, has_rest, (down, across), fresh, has_zero, epilogue, len(first_words)
        )
        room = most(_DEPTHWISE_LINE_BYTES // (channels * left.dtype.itemsize), _FEWEST_PIXELS * across // 3)
        block_pixels = even_part(result_width, room, 1)
        words = variants.DepthwiseWords(
            *_place(left),
            *_place(right),
            *self._zero_points(has_zero),
            height,
            width,
            channels,
            result_height,
            result_width,
            *window.stride,
            *window.padding,
            *window.dilation,
            block_pixels,
        )
        items = images * result_height * -(-result_width // block_pixels)
        cycles = math.prod(product.shape) * down * across / lanes + self._cycles_of(self._launch)
        self.stages.append(Stage(variant, (*first_words, *words), items, cycles))

    def _cycles_of(self, epilogue: Launch) -> float:
        lanes = register_lanes(epilogue.kernel, self._target)
        cost = sum(operation_cost(step.op, lanes) for step in epilogue.kernel.instructions)
        return cost * epilogue.iterations(0) / lanes

    def _finish(
        self,
        variant: variants.TileVariant | variants.ThinVariant,
        words: tuple[int, ...],
        items: int,
        cycles: float,
        parts: int = 1,
    ) -> None:
        """The sums of several parts are stored, and an ordinary stage adds them up and runs the epilogue."""
        launch, after = self._launch, []
        if parts > 1:
            sums = self._partial_sums(parts, self._product.shape)
            after.append(ordinary_stage(launches.add_parts(launch, sums), self._target))
            launch = launches.store_sums(launch, sums)
        epilogue, epilogue_words = epilogue_of(launch)
        cycles += self._cycles_of(launch)
        parameters = (variants.LEFT + len(words), *words, *epilogue_words)
        self.stages += [Stage(variant, parameters, items, cycles, epilogue), *after]


class _Panels(NamedTuple):
    """Where tiles find the right operand, in bytes. `groups` are the strides of the axes of `Weights.groups`."""

    buffer: int
    offset: int
    groups: list[int]
    stride: int
    last: int
    step: int


class _Walk(NamedTuple):
    """How tiles find things, in bytes. `runs` are the offsets of a row's runs from its start."""

    rows: Axes
    left_groups: Axes
    right_groups: Axes
    runs: list[int]
    step: int


def _place(operand: Operand) -> tuple[int, int]:
    return operand.buffer, operand.layout.offset * operand.dtype.itemsize


def _walk_matrices(product: Product, left: Operand, weights: Weights, right: _Panels) -> _Walk:
    """Batch axes next to the rows count as rows if they share one right matrix."""
    distinct = launches.distinct_shape(product.right.layout)[:-2]
    split = max((axis + 1 for axis, extent in enumerate(distinct) if extent > 1), default=0)
    strides = tuple(stride * left.dtype.itemsize for stride in left.layout.strides[:-1])
    moving = iter(right.groups)
    matrices = [next(moving) if extent > 1 else 0 for extent in distinct]
    step = left.layout.strides[-1] * weights.panel.arithmetic.total.itemsize
    left_groups, right_groups = (list(zip(product.shape[:split], each, strict=False)) for each in (strides, matrices))
    return _Walk(_merged(product.shape[split:-1], strides[split:]), left_groups, right_groups, [0], step)


def _walk_images(product: Product, left: Operand, weights: Weights, right: _Panels) -> _Walk:
    image, line, pixel, channel = (stride * left.dtype.itemsize for stride in contiguous(left.layout.shape).strides)
    (stride_y, stride_x), _, (dilation_y, dilation_x), groups = product.window
    _, height, _, depth = product.right.layout.shape
    taps = itertools.product(range(height), range(weights.runs // height))
    return _Walk(
        _merged(product.shape[:-1], (image, line * stride_y, pixel * stride_x)),
        [(groups, depth * channel)],
        [(groups, right.groups[0])],
        [y * dilation_y * line + x * dilation_x * pixel for y, x in taps],
        weights.panel.arithmetic.total.itemsize,
    )


def _merged(extents: Shape, strides: tuple[int, ...]) -> Axes:
    extents, (strides,) = merge_axes(extents, [strides])
    return list(zip(extents, strides, strict=True))


def _segments(walk: _Walk, weights: Weights) -> tuple[Axes, int]:
    """The runs cut to fit a chunk, as (offset, steps), and how many of them make a chunk."""
    room, size = _CHUNK_BYTES // weights.panel.step_bytes, weights.panel.arithmetic.total.itemsize
    steps = even_part(weights.run_steps, room, CACHE_LINE // size)
    starts = [n * steps for n in range(-(-weights.run_steps // steps))]
    segments = [
        (run + start * walk.step, least(steps, weights.run_steps - start)) for run in walk.runs for start in starts
    ]
    return segments, even_part(len(segments), room // segments[0][1], 1)


def _blocks(walk: _Walk, blocks: Blocks) -> Axes:
    """A segment for each block."""
    count = blocks.scales.layout.shape[-2]
    return [(n * blocks.size * walk.step, blocks.size // blocks.per_byte) for n in range(count)]


def _segments_per_part(product: Product, segments: Axes, rows: int, groups: int) -> int:
    """A long sum with few results is cut, so that all cores have work, and the operands of a part stay in the cache."""
    columns, terms = product.shape[-1], product.left.layout.shape[-1]
    if product.kind != ProductKind.MATMUL or product.right.dtype.kind != "f" or product.packed or terms < _LONG_SUM:
        return len(segments)
    depth = most(_SHORTEST_PART, _READ_PER_SUM * rows * columns // (rows + columns))
    return -(-depth // segments[0][1]) if terms >= _FEWEST_PARTS * depth and groups == 1 else len(segments)


def _asked_of_rows(walk: _Walk, weights: Weights, rows: int) -> int:
    """The bytes in a row, if short rows follow one another, come from afar, and are used too seldom to hide that."""
    pitch = walk.rows[-1][1] if walk.rows else 0
    if weights.panels > _FEW_PANELS or weights.runs > 1 or not walk.step < pitch <= _SHORT_ROW_BYTES:
        return 0
    return pitch if rows * pitch > CACHED_BYTES and pitch <= 2 * weights.run_steps * walk.step else 0


def _suits_depthwise(product: Product) -> bool:
    if product.kind != ProductKind.DEPTHWISE or math.prod(window_shape(product)) > _MOST_TAPS:
        return False
    return bool(product.left.layout.shape[-1] == product.shape[-1] >= 2 * SHORT)


def _is_symmetric(product: Product) -> bool:
    """Whether it is that of a matrix of floats with its own transpose."""
    left, right = product.left, product.right
    if product.kind != ProductKind.MATMUL or left.dtype.kind != "f" or left[:2] != right[:2]:
        return False
    return same(left.layout, streams.transposed(right.layout))


def _lowest_height(rows: int) -> int:
    """Very few rows have lower tiles of their own, so that a tile's registers are not spent on rows that are absent."""
    return 1 if rows == 1 else 4 if rows <= 4 else MOST_BLOCK_ROWS


def _block_rows(rows: int, panels: int, panel: Panel, height: int) -> int:
    """As many as fit, while all cores have work. A row's sum is the same in any block."""
    cores = os.cpu_count() or 1
    wanted, needed = (-(-rows // -(-items // panels)) for items in (_ITEMS_PER_CORE * cores, cores))
    fitting = min(BLOCK_BYTES // panel.row_bytes, MOST_BLOCK_ROWS)
    return even_part(rows, least(fitting, most(wanted, least(needed, 10 * height) + height - 1)), height)


def epilogue_of(launch: Launch) -> tuple[variants.EpilogueVariant, tuple[int, ...]]:
    steps = [
        step._replace(args=(), attribute=None) if step.op == Op.PRODUCT else step for step in launch.kernel.instructions
    ]
    (*outer, columns), own = launch.extents[0], [access.strides[0] for access in launch.accesses]
    extents, rows = merge_axes(tuple(outer), [each[:-1] for each in own])
    strides = [(*row, each[-1]) for row, each in zip(rows, own, strict=True)]
    classes = tuple(
        (*(None if stride else 0 for stride in row), int(last) if -1 <= last <= SHORT else None)
        for *row, last in strides
    )
    loop = Loop(tuple(range(len(extents) + 1)), None, 1, True)
    variant = Variant(launch.kernel._replace(instructions=tuple(steps)), (loop,), classes)
    return variants.EpilogueVariant(variant), task_words(launch, (*extents, columns), strides)
