"""Chooses the shape of a product's tiles, and with it the packed form of its right operand."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from fusion.core.dtypes import FLOAT32, DType
from fusion.core.kernel import Launch
from fusion.core.products import Product, ProductKind
from fusion.cpu_kernels.products import launches, variants
from fusion.cpu_kernels.products.streams import is_flat, is_streamed
from fusion.cpu_kernels.products.variants import CACHED_BYTES, Panel, registers
from fusion.cpu_kernels.stages import Stage
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.variant import STAGED_ROWS

# A product with no more columns than this would leave most lanes of a tile empty, and runs as a reduction.
_THIN_COLUMNS = {ProductKind.MATMUL: 4, ProductKind.CONV: 2}
# x86 has registers for the addresses of this many rows.
_TALLEST_TILE = 8
# A stack of float64 matrices of 10 to 20 rows took 1.3 times as long if it was packed.
_FEW_ROWS = 32


class Weights(NamedTuple):
    """All that the packed form of a right operand depends on.

    `groups` are the (extent, stride) of the axes that lead to each matrix. A matrix has `runs` runs of `run` terms,
    each of which the left operand holds side by side.
    """

    panel: Panel
    dtype: DType
    offset: int
    groups: tuple[tuple[int, int], ...]
    columns: int
    column_stride: int
    term_stride: int
    runs: int
    run: int

    @property
    def run_steps(self) -> int:
        return -(-self.run // self.panel.arithmetic.depth)

    @property
    def panels(self) -> int:
        return -(-self.columns // self.panel.width)

    @property
    def panel_bytes(self) -> int:
        return self.panel.size(self.runs * self.run_steps)

    @property
    def size(self) -> int:
        return math.prod(extent for extent, _ in self.groups) * self.panels * self.panel_bytes


def weights_of(launch: Launch, target: Target) -> Weights | None:
    """None for a product that is not worth tiles even if its right operand is packed already."""
    product = product_of(launch)
    layout, columns = product.right.layout, product.shape[-1] // product.window.groups
    if product.kind == ProductKind.DEPTHWISE or columns <= _THIN_COLUMNS[product.kind]:
        return None
    if is_streamed(product) or is_flat(product):
        return None
    panel = _choose_panel(launch, columns, target)
    if product.kind == ProductKind.MATMUL:
        groups = tuple(zip(launches.distinct_shape(layout)[:-2], layout.strides[:-2], strict=True))
        groups = tuple(axis for axis in groups if axis[0] > 1)
        strides, terms = (layout.strides[-1], layout.strides[-2]), (1, layout.shape[-2])
    else:
        _, height, width, depth = layout.shape
        strides = height * width * depth, 1
        groups = ((product.window.groups, columns * strides[0]),)
        side_by_side = product.window.groups == 1 and product.window.dilation[1] == 1
        terms = (height, width * depth) if side_by_side else (height * width, depth)
    return Weights(panel, product.right.dtype, layout.offset, groups, columns, *strides, *terms)


def pack_stage(weights: Weights, source: int, buffer: int, byte_offset: int) -> Stage:
    dense = "columns" if weights.column_stride == 1 else "terms" if weights.term_stride == 1 else "neither"
    is_cut = weights.runs == 1 and weights.panel.arithmetic.depth == 1
    item_terms = STAGED_ROWS if is_cut else weights.run
    words = variants.PackWords(
        source_buffer=source,
        source_offset=weights.offset,
        buffer=buffer,
        byte_offset=byte_offset,
        columns=weights.columns,
        column_stride=weights.column_stride,
        term_stride=weights.term_stride,
        runs=weights.runs,
        run=weights.run,
        item_terms=item_terms,
        panel_bytes=weights.panel_bytes,
        group_axes=len(weights.groups),
    )
    variant = variants.PackVariant(weights.panel, weights.dtype, dense)
    items = weights.size // weights.panel_bytes * (-(-weights.run // item_terms) if is_cut else 1)
    return Stage(variant, (*words, *axis_table(weights.groups)), items, weights.size / 8)


def _choose_panel(launch: Launch, columns: int, target: Target) -> Panel:
    left, dtype = product_of(launch).left.dtype, product_of(launch).right.dtype
    arithmetic = variants.choose_arithmetic(left, target)
    sums_rows = launch.kernel.has_right_zero or variants.code_shift(dtype, arithmetic.right) != 0
    lanes = target.vector_bytes // arithmetic.total.itemsize
    widest = (4 if registers(target) == 32 else 2) // (1 + sums_rows)
    if _is_stack_of_small(product_of(launch)):
        widest = max(1, *(count for count in range(widest + 1) if count * lanes <= columns))
    # A narrower tile loads more for each product, which counts here as a third of a register more in each step.
    vectors = min(range(widest, 0, -1), key=lambda count: -(-columns // (count * lanes)) * (count + 1 / 3))
    return Panel(arithmetic, lanes, vectors, sums_rows, dtype if left == FLOAT32 != dtype else None)


def _is_stack_of_small(product: Product) -> bool:
    """Whether panels had better overlap, and be read in place, than be packed out of the cache for a few rows each."""
    right, shape = product.right, launches.distinct_shape(product.right.layout)
    if product.kind != ProductKind.MATMUL or right.dtype.kind != "f" or right.layout.strides[-1] != 1:
        return False
    is_stack = math.prod(shape[:-2]) > 1 and product.shape[-2] <= _FEW_ROWS
    return is_stack and math.prod(shape) * right.dtype.itemsize > CACHED_BYTES


def tile_height(panel: Panel, target: Target, has_blocks: bool) -> int:
    """Beside the sums there are a step of the panel, a term, and a product that waits to be added.

    With blocks there are also the codes and the zero points. Spilling for them took 2.5 times as long.
    """
    return min((registers(target) - panel.registers * (3 if has_blocks else 1) - 2) // panel.registers, _TALLEST_TILE)


def product_of(launch: Launch) -> Product:
    assert launch.product is not None
    return launch.product


def axis_table(axes: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """(extent, stride) pairs as a kernel reads them, innermost first."""
    return tuple(itertools.chain(*reversed(list(axes))))
