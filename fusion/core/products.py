"""Matrix products and convolutions, as a launch carries them.

A launch with a `product` has loop 0 alone, and its extents are the product's `shape` as it is: no axis is dropped,
merged or moved. Its one `product` instruction gives the finished sum at the current position, and the rest of the
kernel is the epilogue.

kind        left                 right                              shape
matmul      (*batch, m, k)       (*batch, k, n)                     (*batch, m, n)
conv        (n, h, w, c)         (out, kh, kw, c / groups)          (n, oh, ow, out)
depthwise   (n, h, w, c)         (kh, kw, c * multiplier)           (n, oh, ow, c * multiplier)

Both operands are float16 or both float32, with float32 sums; or both float64 (matmul only); or each is int8 or uint8,
with exact int32 sums. No extent is 0. Batch axes are already broadcast, with strides of 0. The operands of a matmul
have any strides; those of a convolution are C-contiguous, at any offset. Neither overlaps what the launch writes.

With 8-bit operands the sum is that of `(left - left_zero) * (right - right_zero)`, and padding adds nothing to it.
The `product` instruction then has two arguments: the zero points, int32 values that are known at run time.
`left_zero` is one number. `right_zero` varies along the last axis at most, and is the constant 0 for symmetric
weights.

The float32 left operand of a matmul may also meet float16, int8 or uint8 on the right. Those weights are expanded to
float32 as they are read. Bytes may have `Blocks`. Weights of uint16 are bfloat16: the upper halves of float32.
"""

from collections.abc import Callable, Hashable, Sequence
from enum import StrEnum, auto
from typing import Any, NamedTuple

from fusion.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, DType, Shape
from fusion.core.layout import Layout

EXPANDED = (FLOAT16, INT8, UINT8)
UPPER_HALVES = UINT16
# Smaller products gain more from fusing into a reduction, and so do shorter lines, of which a register holds several.
_THIN_ROWS, _THIN_SIZE, _THIN_LINE, _THIN_LINES = 4, 1 << 12, 16, 6


class ProductKind(StrEnum):
    MATMUL = auto()
    CONV = auto()
    DEPTHWISE = auto()
    ATTENTION = auto()  # only of the instruction, in a launch that has `attention`


def sum_dtype(operand: DType) -> DType:
    """The type in which products of such operands are summed."""
    return INT32 if operand.kind != "f" else FLOAT32 if operand == FLOAT16 else operand


class Window(NamedTuple):
    """How a convolution moves over (height, width). `padding` is (top, left); the shape implies the other sides."""

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


class Operand(NamedTuple):
    """Elements of a buffer. In the graph, `buffer` is not yet known and is -1."""

    buffer: int
    dtype: DType
    layout: Layout


class Blocks(NamedTuple):
    """A weight is `(code - zero) * scale`, with the scale and zero of its column for each `size` terms of the sum.

    `scales` (float32) and `zeros` (of the codes' dtype) have one layout, (*batch, k / size, n), whose last stride is 1.
    If `per_byte` is 2 the right operand has k / 2 rows, and each byte holds two terms: first its low four bits.
    """

    size: int
    per_byte: int
    scales: Operand
    zeros: Operand


class Product(NamedTuple):
    """With `packed`, the buffer of `right` holds what the back end's `Packing` made of the one that it describes."""

    kind: ProductKind
    shape: Shape
    left: Operand
    right: Operand
    window: Window = Window()
    packed: bool = False
    blocks: Blocks | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        """All that is read from memory, in the order of the node's arguments."""
        return (self.left, self.right, *((self.blocks.scales, self.blocks.zeros) if self.blocks else ()))

    def with_operands(self, operands: Sequence[Operand]) -> "Product":
        left, right, *rest = operands
        blocks = self.blocks._replace(scales=rest[0], zeros=rest[1]) if self.blocks else None
        return self._replace(left=left, right=right, blocks=blocks)


def is_thin(rows: int, right: Layout) -> bool:
    """Whether so few rows meet one dense matrix that a CPU does best to read it where it lies."""
    if len(right.shape) != 2 or right.size < _THIN_SIZE or rows > _THIN_ROWS:
        return False
    lines, line = right.shape if right.strides[1] == 1 else right.shape[::-1]
    return 1 in right.strides and line >= _THIN_LINE and lines >= _THIN_LINES


class Packing(NamedTuple):
    """Rearranges the right operand's memory into new memory, ahead of time. Equal keys rearrange alike."""

    key: Hashable
    pack: Callable[[Any], Any]
