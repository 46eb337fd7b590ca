"""Chooses whether attention is one kernel, and how it is cut among groups and items."""

import math
from typing import NamedTuple

from fusion.core.dtypes import FLOAT16
from fusion.core.products import Product, sum_dtype
from fusion.gpu_kernels.products.tilings import Limits

QUAD = 4
# The terms that pass through local memory at a time, without tensor cores.
CHUNK = 16
# The side of a fragment, and the float16 elements of one load.
FRAGMENT, PIECE = 16, 8
_DEEPEST_FRAGMENTS = 128
_FEWEST_ROWS = _FEWEST_KEYS = 16
_FEWEST_COLUMNS, _MOST_COLUMNS = 8, 256
# Up to here three launches cost more than the idle units of one.
_FEW_KEYS = 128
# Longer sums are better off in the larger tiles of a matmul.
_DEEPEST = 256
# Scores that would take this share of the device's memory are never stored.
_LARGE_SHARE = 32
# What an item's registers hold of sums.
_OWN_BYTES = 256


class AttentionTiling(NamedTuple):
    """A group takes `rows` queries and `columns` of the values, and meets `keys` keys at a time.

    An item has `own_rows` of the rows, and shares each with its neighbours, `across` in all.
    """

    rows: int
    keys: int
    own_rows: int
    across: int
    columns: int = 0
    tensor: bool = False

    @property
    def group_size(self) -> int:
        return self.rows // self.own_rows * self.across

    @property
    def chunk_length(self) -> int:
        """The elements of local memory for a chunk of queries and keys, or for one of values."""
        return CHUNK * max(self.rows + self.keys + 2 * QUAD, self.columns)

    @property
    def local_length(self) -> int:
        """With the weights, and a number for each row of each item."""
        return self.chunk_length + self.keys * (self.rows + QUAD) + self.rows * self.across


VECTOR_TILINGS = (
    AttentionTiling(64, 64, 8, 16),
    AttentionTiling(64, 64, 4, 8),
    AttentionTiling(32, 32, 4, 8),
    AttentionTiling(16, 16, 4, 4),
    AttentionTiling(4, 16, 4, 1),
)
# By the most terms and columns that they have registers for.
TENSOR_TILINGS = {64: AttentionTiling(128, 64, 4, 4), _DEEPEST_FRAGMENTS: AttentionTiling(128, 64, 2, 4)}
FEW_ROWS_TENSOR_TILING = AttentionTiling(64, 64, 2, 4)


def is_worth_joining(first: Product, second: Product, limits: Limits, group_size: int, memory: int) -> bool:
    (rows, keys), columns = first.shape[-2:], second.shape[-1]
    if rows < _FEWEST_ROWS or keys < _FEWEST_KEYS or not _FEWEST_COLUMNS <= columns <= _MOST_COLUMNS:
        return False
    is_large = math.prod(first.shape) * second.left.dtype.itemsize > memory // _LARGE_SHARE
    return is_large or is_quicker(first, second, limits, group_size)


def is_quicker(first: Product, second: Product, limits: Limits, group_size: int) -> bool:
    tiling, (rows, keys) = choose_tiling(first, second, limits, group_size), first.shape[-2:]
    # PoCL took 1 to 4 times as long as for three kernels, and those have tensor cores whenever the device does.
    if limits.is_cpu or (limits.has_tensor_cores and second.left.dtype == FLOAT16 and not tiling.tensor):
        return False
    if second.shape[-1] > tiling.columns or 2 * rows < tiling.rows or first.left.layout.shape[-1] > _DEEPEST:
        return False
    return keys <= _FEW_KEYS or _groups(first, tiling) >= limits.units


def choose_tiling(first: Product, second: Product, limits: Limits, group_size: int) -> AttentionTiling:
    (rows, depth), columns = first.left.layout.shape[-2:], second.shape[-1]
    if limits.has_tensor_cores and _suits_fragments(first, second):
        tiling = next(each for most, each in TENSOR_TILINGS.items() if depth <= most and columns <= most)
        if 2 * rows <= tiling.rows or _groups(first, tiling) < limits.units:
            tiling = FEW_ROWS_TENSOR_TILING
        if tiling.group_size <= group_size:
            return tiling._replace(columns=padded(columns, FRAGMENT), tensor=True)
    itemsize = sum_dtype(second.left.dtype).itemsize
    for each in VECTOR_TILINGS:
        unit, widest = QUAD * each.across, _OWN_BYTES // itemsize // each.own_rows * each.across
        tiling = each._replace(columns=padded(columns, unit) if columns < widest else widest)
        is_filled = each.rows <= 32 or (2 * columns > unit and rows > 32 and not limits.is_cpu)
        if is_filled and tiling.group_size <= group_size and tiling.local_length * itemsize <= limits.local_bytes:
            break
    return tiling


def padded(extent: int, unit: int) -> int:
    return int(-(-extent // unit)) * unit


def _groups(first: Product, tiling: AttentionTiling) -> int:
    return math.prod(first.shape[:-2]) * -(-first.shape[-2] // tiling.rows)


def _suits_fragments(first: Product, second: Product) -> bool:
    """Whether each query, key and value is a short run of whole, aligned pieces of float16."""
    axes = len(first.shape)
    keys = first.right.layout.transposed([*range(axes - 2), axes - 1, axes - 2])
    return first.left.dtype == second.left.dtype == FLOAT16 and all(
        strides[-1] == 1
        and shape[-1] <= _DEEPEST_FRAGMENTS
        and all(
            each % PIECE == 0
            for each in (shape[-1], offset, *(s for n, s in zip(shape, strides[:-1], strict=False) if n > 1))
        )
        for shape, strides, offset in (first.left.layout, keys, second.right.layout)
    )
