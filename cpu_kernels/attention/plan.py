"""Chooses the stages that run attention. Nothing here compiles."""

import math
import os
from typing import NamedTuple

from fusion.core.kernel import Launch
from fusion.core.layout import contiguous, merge_axes
from fusion.core.products import Operand, Product, sum_dtype
from fusion.core.sizes import least, most
from fusion.cpu_kernels.attention.variants import MOST_ROWS, OWN_WORDS, SUM_BYTES, AttentionVariant, AttentionWords
from fusion.cpu_kernels.code import CACHE_LINE
from fusion.cpu_kernels.products import launches
from fusion.cpu_kernels.products.plan import epilogue_of
from fusion.cpu_kernels.products.variants import even_part
from fusion.cpu_kernels.products.weights import Weights, axis_table, pack_stage, product_of, tile_height, weights_of
from fusion.cpu_kernels.stages import Stage, ordinary_stage
from fusion.cpu_kernels.target import Target

# Thinner products have no tiles.
_SHORTEST_SIDE, _MOST_COLUMNS = 5, 512
# 16 queries by 1,024 keys took 1.3 times as long as apart. Only the queries are shared among threads, long sums are not
# cut to fit the cache, and the keys are packed on every call.
_FEW_KEYS, _ENOUGH_ROWS, _ENOUGH_ROWS_IN_ALL, _DEEPEST, _MOST_PACKED_PER_ROW = 256, 32, 256, 512, 2048
_MOST_ROWS_IN_PLACE = 256
_ITEMS_PER_CORE = 4
_CYCLES_PER_REGISTER_OF_SCORES = 12


def is_worth_joining(first: Product, second: Product) -> bool:
    (rows, keys), columns = first.shape[-2:], second.shape[-1]
    return least(rows, keys, columns) >= _SHORTEST_SIDE and columns <= _MOST_COLUMNS and is_quicker(first)


def is_quicker(first: Product) -> bool:
    (*batch, rows, keys), depth = first.shape, first.left.layout.shape[-1]
    # Margins, which are not negative where a test holds. So short and long sentences meet the same condition.
    many = least(rows - _ENOUGH_ROWS, math.prod(batch) * rows - _ENOUGH_ROWS_IN_ALL)
    small = least(_FEW_KEYS - keys, rows * _MOST_PACKED_PER_ROW - keys * depth)
    return bool(most(least(many, _DEEPEST - depth), least(-1 - many, small)) >= 0)


class _Matrices(NamedTuple):
    """An operand in bytes: the `axes` that lead to a matrix, then the `stride` of its rows or panels."""

    buffer: int
    offset: int
    axes: list[tuple[int, int]]
    stride: int
    step: int

    @property
    def words(self) -> tuple[int, ...]:
        return self.buffer, self.offset, len(self.axes), self.stride, self.step


class AttentionPlan:
    """The stages of a launch, and the bytes that they need in the buffer numbered `scratch`."""

    def __init__(self, launch: Launch, target: Target, scratch: int) -> None:
        assert launch.attention is not None
        self._target, self._scratch = target, scratch
        self.stages: list[Stage] = []
        self.scratch_bytes = 0
        scores, weighting, diagonal = launch.attention
        first, second = product_of(scores), product_of(launch)
        keys, values = weights_of(scores, target), weights_of(launch, target)
        assert keys is not None and values is not None
        operands = self._queries(scores), self._panels(first, keys), self._panels(second, values)
        heights = [tile_height(each.panel, target, has_blocks=False) for each in (keys, values)]
        variant = AttentionVariant(keys.panel, heights[0], values.panel, heights[1], weighting)

        matrices, rows = math.prod(first.shape[:-2]), first.shape[-2]
        unit, blocks = max(heights), -(-_ITEMS_PER_CORE * (os.cpu_count() or 1) // matrices)
        fitting = least(MOST_ROWS, SUM_BYTES // (values.panels * values.panel.row_bytes))
        block_rows = even_part(rows, least(fitting, most(-(-rows // blocks), 3 * unit)), unit)
        sizes = rows, block_rows, keys.columns, keys.run, values.columns, keys.columns if diagonal is None else diagonal
        words = [*AttentionWords(*sizes, *(word for each in operands for word in each.words))]
        words += [word for each in operands for word in axis_table(each.axes)]
        (finishing, of_results), (scoring, of_scores) = epilogue_of(launch), epilogue_of(scores)
        start = OWN_WORDS + len(words)
        parameters = start, start + len(of_results), *words, *of_results, *of_scores
        registers = matrices * rows * keys.panels * keys.panel.vectors
        cycles = registers * ((keys.run + values.columns) // 2 + _CYCLES_PER_REGISTER_OF_SCORES)
        scoring = scoring._replace(kept_at=variant.scores_at)
        self.stages.append(Stage(variant, parameters, matrices * -(-rows // block_rows), cycles, finishing, scoring))

    def _reserve(self, size: int) -> int:
        start = self.scratch_bytes
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        return start

    def _queries(self, scores: Launch) -> _Matrices:
        left = product_of(scores).left
        if (dtype := sum_dtype(left.dtype)) != left.dtype:
            offset = self._reserve(math.prod(launches.distinct_shape(left.layout)) * dtype.itemsize) // dtype.itemsize
            left, copy = launches.copy_matrices(scores, left, dtype, self._scratch, offset)
            self.stages.append(ordinary_stage(copy, self._target))
        return _in_place(left, *left.layout.strides[-2:])

    def _panels(self, product: Product, weights: Weights) -> _Matrices:
        right, panel = product.right, weights.panel
        is_ready = right.dtype == panel.held and weights.column_stride == 1 and weights.columns % panel.width == 0
        if is_ready and product.shape[-2] <= _MOST_ROWS_IN_PLACE:
            return _in_place(right, panel.width, weights.term_stride)
        offset = self._reserve(weights.size)
        self.stages.append(pack_stage(weights, right.buffer, self._scratch, offset))
        distinct = launches.distinct_shape(right.layout)[:-2]
        size = weights.panels * weights.panel_bytes
        strides = [
            n * size if extent > 1 else 0 for extent, n in zip(distinct, contiguous(distinct).strides, strict=True)
        ]
        return _Matrices(self._scratch, offset, _axes(right, strides), weights.panel_bytes, panel.step_bytes)


def _in_place(operand: Operand, stride: int, step: int) -> _Matrices:
    size = operand.dtype.itemsize
    axes = _axes(operand, [each * size for each in operand.layout.strides[:-2]])
    return _Matrices(operand.buffer, operand.layout.offset * size, axes, stride * size, step * size)


def _axes(operand: Operand, strides: list[int]) -> list[tuple[int, int]]:
    extents, (merged,) = merge_axes(operand.layout.shape[:-2], [tuple(strides)])
    return list(zip(extents, merged, strict=True))
