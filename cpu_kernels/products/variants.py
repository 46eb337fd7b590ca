"""What the code of each product kernel depends on, and the words that it is given at run time.

A kernel that calls an epilogue finds these before its own words: the epilogue's address, where the epilogue's words
are, and a buffer and an offset in bytes for each of the left operand, the right one and the zero points.
"""

from typing import Generic, NamedTuple, TypeVar

from fusion.core.dtypes import INT8, INT16, INT32, UINT8, DType
from fusion.core.products import sum_dtype
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.variant import Variant

Number = TypeVar("Number")

EPILOGUE_ADDRESS, EPILOGUE_WORDS = 0, 1
LEFT, RIGHT, ZEROS, OWN_WORDS = 2, 4, 6, 8
# The sums that wait for the epilogue. With the operands that stream past them, they must fit a 32 KiB cache.
BLOCK_BYTES = 24 << 10
MOST_BLOCK_ROWS = 192
# An operand this small stays in the caches while it is used.
CACHED_BYTES = 4 << 20
# The processor does not foresee that a tile reads several short rows side by side. They are asked for so far ahead.
SHORT_ROWS_AHEAD = 8192
# The lines that a thin product reads at once. From memory, 4 to 12 were within a tenth of each other.
STREAMS = 6


def registers(target: Target) -> int:
    return 32 if target.has("avx512f") or target.is_arm else 16


def even_part(total: int, room: int, unit: int) -> int:
    """The size, a multiple of `unit` and at most `room`, that cuts `total` into few parts of nearly equal size."""
    units = -(-total // unit)
    parts = -(-units // (room // unit))
    return -(-units // parts) * unit


class Arithmetic(NamedTuple):
    """The types that are multiplied and summed. Each lane of a sum takes `depth` neighbouring terms at a time."""

    left: DType
    right: DType
    total: DType

    @property
    def depth(self) -> int:
        return self.total.itemsize // self.left.itemsize


def has_vnni(target: Target) -> bool:
    return target.has("avx512vnni" if target.has("avx512f") else "avxvnni")


def choose_arithmetic(operand: DType, target: Target) -> Arithmetic:
    """Without an instruction for dot products of bytes they are widened first: AVX2's saturates in 16 bits."""
    total = sum_dtype(operand)
    if total != INT32:
        return Arithmetic(total, total, total)
    if target.has("dotprod"):
        return Arithmetic(INT8, INT8, INT32)
    return Arithmetic(UINT8, INT8, INT32) if has_vnni(target) else Arithmetic(INT16, INT16, INT32)


def code_shift(source: DType, multiplied: DType) -> int:
    """What is added to a code, and so to its zero point, to bring it into the range of the type that is multiplied."""
    return {(INT8, UINT8): 128, (UINT8, INT8): -128}.get((source, multiplied), 0)


class Panel(NamedTuple):
    """Some columns of the right operand, packed in the order that they are read.

    Each step along the sum is `vectors` registers. If `sums_rows`, a register of ones follows, which yields the sum
    of the left operand's row for the right zero point to multiply. A panel of integers ends with its column sums.

    Weights that the tile expands stay `narrow`: a step is one element of that type for each column.
    """

    arithmetic: Arithmetic
    lanes: int
    vectors: int
    sums_rows: bool
    narrow: DType | None = None

    @property
    def held(self) -> DType:
        """The type of one lane in memory."""
        return self.arithmetic.total if self.narrow is None else self.narrow

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def row_bytes(self) -> int:
        return self.width * self.arithmetic.total.itemsize

    @property
    def registers(self) -> int:
        return self.vectors + self.sums_rows

    @property
    def step_bytes(self) -> int:
        return self.registers * self.lanes * self.held.itemsize

    def size(self, steps: int) -> int:
        return steps * self.step_bytes + (self.row_bytes if self.arithmetic.total == INT32 else 0)


class EpilogueVariant(NamedTuple):
    """A function of (parameters, buffers, scalars, block, pitch, first row, rows, first column, columns).

    Columns lie along the launch's last axis, and rows count through all the others. `pitch` is in elements.
    With `kept_at`, its store goes to a block of the same pitch, that many bytes after the first.
    """

    variant: Variant
    kept_at: int | None = None


class PackVariant(NamedTuple):
    """`dense` is the axis of the source whose stride is 1: "columns", "terms" or "neither"."""

    panel: Panel
    source: DType
    dense: str


class PackWords(NamedTuple, Generic[Number]):
    """Followed by the table of `group_axes` (extent, stride) pairs. The terms of a column are `runs` runs of `run`.

    An item takes `item_terms` of each run, which is all of them unless they are floats in one run.
    """

    source_buffer: Number
    source_offset: Number
    buffer: Number
    byte_offset: Number
    columns: Number
    column_stride: Number
    term_stride: Number
    runs: Number
    run: Number
    item_terms: Number
    panel_bytes: Number
    group_axes: Number


class TileVariant(NamedTuple):
    """`height` rows of a panel are summed in registers. The shifts are those of `code_shift`.

    `per_byte` is that of the product's `Blocks`, or 0 if it has none. Each segment of the sum is then one block.
    If the sums are symmetric they are `mirrored`: those above the diagonal are taken from below it.
    """

    panel: Panel
    height: int
    left_shift: int
    right_shift: int
    per_byte: int = 0
    mirrored: bool = False


class TileWords(NamedTuple, Generic[Number]):
    """Followed by tables of pairs; offsets and strides are in bytes.

    They are: (extent, stride) of the left operand's row axes; the same of its group axes; the same of the right
    operand's group axes; and (left offset, steps) of each segment of the sum. Axes are listed innermost first.

    A panel that would begin after column `last_panel` begins there, so that a matrix is not read beyond its edge.
    The scales and the zero points of one block are `scales_pitch` elements before those of the next.
    A tile asks for `left_asked` bytes for each of its rows, from those of the tiles that follow.
    After a panel's last chunk come the bytes `right_ahead` of its start, or if that is 0 those that follow it.
    Each part of a long sum has `segments_per_part`, and its rows are counted after all those of the part before.
    """

    rows: Number
    columns: Number
    terms: Number
    block_rows: Number
    panels_outermost: Number
    panel_stride: Number
    last_panel: Number
    left_step: Number
    left_asked: Number
    right_step: Number
    right_ahead: Number
    rows_per_group: Number
    columns_per_group: Number
    row_axes: Number
    group_axes: Number
    segments: Number
    segments_per_chunk: Number
    segments_per_part: Number
    groups: Number
    scales_buffer: Number
    scales_offset: Number
    scales_pitch: Number


class ThinVariant(NamedTuple):
    """Groups of `rows` dense rows of the type `total`, by a matrix that is dense `along_terms` or along its columns.

    With `both`, one row is multiplied by each side of the matrix.
    """

    total: DType
    right: DType
    lanes: int
    rows: int
    streams: int
    along_terms: bool
    both: bool = False


class ThinWords(NamedTuple, Generic[Number]):
    """An item is `depth` terms of `width` columns. The strides, in elements, are those that are not 1.

    A stream asks for the memory `ahead` bytes after the start of its line, and for that `pace` further with each step.
    """

    rows: Number
    columns: Number
    terms: Number
    width: Number
    depth: Number
    left_stride: Number
    right_stride: Number
    ahead: Number
    pace: Number


class BothWords(NamedTuple, Generic[Number]):
    """These follow, for the second product. An item has `lines` of the matrix, and `sums_bytes` for its sums."""

    left: Number
    left_offset: Number
    sums: Number
    sums_offset: Number
    sums_bytes: Number
    lines: Number


class DepthwiseVariant(NamedTuple):
    """Each move of the `window` brings `fresh` new columns under it. `has_rest` if a last register is not full.

    The words of the epilogue come first, and the kernel's own begin at `first_word`.
    """

    left: DType
    right: DType
    lanes: int
    has_rest: bool
    window: tuple[int, int]
    fresh: int
    has_right_zero: bool
    epilogue: EpilogueVariant
    first_word: int


class DepthwiseWords(NamedTuple, Generic[Number]):
    """An item is `block_pixels` of one row of the result. Operands are a buffer and an offset in bytes."""

    images: Number
    images_offset: Number
    weights: Number
    weights_offset: Number
    zeros: Number
    zeros_offset: Number
    height: Number
    width: Number
    channels: Number
    result_height: Number
    result_width: Number
    stride_y: Number
    stride_x: Number
    top: Number
    left: Number
    dilation_y: Number
    dilation_x: Number
    block_pixels: Number
