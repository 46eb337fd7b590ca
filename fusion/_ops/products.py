"""What matmul and the convolutions share: the product node, and the choice between integer and real sums."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, read, reading, result
from fusion._ops.coded import Coded, coded, is_quantized, shape_of
from fusion._ops.elementwise import kind_of, operand
from fusion._ops.widened import plain_codes
from fusion.core import graph
from fusion.core.dtypes import FLOAT16, FLOAT32, INT32, DType, Shape, in_kernels
from fusion.core.graph import Node
from fusion.core.layout import broadcast, contiguous
from fusion.core.products import Blocks, Operand, Product, ProductKind, Window

_MOST_EXACT_TERMS = (2**31 - 1) // 255**2  # beyond this an int32 sum could wrap


class BlockArrays(NamedTuple):
    """As the `Blocks` of a product, for a right operand of two axes."""

    size: int
    per_byte: int
    scales: Array
    zeros: Array


@dataclass(frozen=True, slots=True)
class Factors:
    """The operands of a product, of one dtype; or, with `quantized`, 8-bit codes.

    Those are the codes of two `QArray`s, or the bytes from which plain `integers` of that dtype were made.
    In a matmul, float32 may also meet narrow weights, with `blocks` or with a `scale` for all or for each column.
    """

    left: Array
    right: Array
    quantized: tuple[Coded, Coded] | None = None
    integers: DType | None = None
    blocks: BlockArrays | None = None
    scale: Any = None

    @property
    def sum_dtype(self) -> DType:
        return INT32 if self.quantized else FLOAT32 if self.left.dtype == FLOAT16 else self.left.dtype

    @property
    def dtype(self) -> DType:
        """That of the result."""
        return self.left.dtype if not self.quantized else FLOAT32 if self.integers is None else self.integers

    def scaled(self, sums: Array) -> Any:
        """The real values of sums whose last axis runs along the channels, and the one before it along the rows."""
        if self.quantized is None:
            return sums if self.scale is None else sums * self.scale
        if self.integers is not None:
            return sums.astype(self.integers, copy=False)
        first, second = self.quantized
        if first.scale.ndim:
            return sums.astype(FLOAT32) * (for_each_row(first.scale, sums.shape) * second.scale)
        return sums.astype(FLOAT32) * (first.scale * second.scale)


def for_each_row(values: Any, shape: Shape) -> Array:
    """Repeated for every matrix of a stack, since the product's kernel may see the stack as one tall matrix."""
    return as_array(np.broadcast_to(values[:, None], (*shape[:-1], 1)).copy())


def factors(
    left: Any, right: Any, channel_axis: int | None, terms: int, row_axis: int | None = None, tiles: bool = True
) -> Factors:
    """`row_axis` of `left` and `channel_axis` of `right` survive in the result; `terms` is the length of each sum.

    Plain integers are taken apart only if the product has the shape for `tiles`.
    """
    if operands := of_codes(left, right, channel_axis, terms, row_axis):
        return operands
    left, right = as_array(left), as_array(right)
    dtype = np.promote_types(left.dtype, right.dtype)
    if tiles and (parts := _bytes_under(left, right, dtype, terms, (row_axis, channel_axis))):
        return Factors(parts[0].codes, parts[1].codes, parts, dtype)
    return Factors(left.astype(dtype, copy=False), right.astype(dtype, copy=False))


def of_codes(left: Any, right: Any, channel_axis: int | None, terms: int, row_axis: int | None) -> Factors | None:
    """As `factors`, for two `QArray`s whose codes can be summed exactly."""
    first = coded(left, row_axis, late=True) if terms <= _MOST_EXACT_TERMS else None
    second = first and coded(right, channel_axis, late=True)
    if first and second and first.codes.itemsize == second.codes.itemsize == 1:
        return Factors(first.codes, second.codes, (first, second))
    return None


def _bytes_under(
    left: Array, right: Array, dtype: DType, terms: int, axes: tuple[int | None, int | None]
) -> tuple[Coded, Coded] | None:
    """Sums that wrap in int32 have the low bits of any wider sum, and all of it if they do not wrap."""
    if dtype.kind not in "iu" or left.size == 0 or right.size == 0:
        return None
    first, second = plain_codes(left, axes[0]), plain_codes(right, axes[1])
    if first is None or second is None:
        return None
    for array, (parts, is_code) in ((left, first), (right, second)):
        is_exact = parts.is_symmetric or (is_code and array.dtype.kind == "i")  # the difference cannot have wrapped
        if not is_exact and (array.dtype.itemsize < dtype.itemsize or dtype.itemsize > INT32.itemsize):
            return None
    return (first[0], second[0]) if dtype.itemsize <= INT32.itemsize or terms <= _MOST_EXACT_TERMS else None


def _zero_point(values: Any, shape: Shape) -> Node:
    if isinstance(values, Array):
        return graph.cast(read(values, shape), INT32)
    distinct = np.unique(values)
    if distinct.size == 1:
        return graph.scalar(distinct[0], INT32)
    return read(as_array(values), shape)


@reading
def product(kind: ProductKind, operands: Factors, shape: Shape, window: Window = Window()) -> Array:  # noqa: B008
    """The sums, in `operands.sum_dtype`. The operands have the shapes that `Product` describes."""
    left, right = operands.left, operands.right
    if left.size == 0 or right.size == 0:
        node = graph.filled(graph.constant(0, operands.sum_dtype), shape)
        return result(node, contiguous(shape), [left, right])
    more: tuple[Node, ...] = ()
    blocks = None
    if operands.quantized:
        first, second = operands.quantized
        of_weights = graph.constant(0, INT32) if second.is_symmetric else _zero_point(second.zero, shape)
        more = _zero_point(first.zero, shape), of_weights
    if operands.blocks:
        size, per_byte, arrays = operands.blocks.size, operands.blocks.per_byte, operands.blocks[2:]
        scales, zeros = (Operand(-1, x.dtype, broadcast(x._layout, (*shape[:-2], *x.shape))) for x in arrays)
        blocks, more = Blocks(size, per_byte, scales, zeros), tuple(each._storage.whole(each.dtype) for each in arrays)
    described = (Operand(-1, in_kernels(each.dtype), each._layout) for each in (left, right))
    description = Product(kind, shape, next(described), next(described), window, blocks=blocks)
    node = graph.product(description, left._storage.whole(left.dtype), right._storage.whole(right.dtype), more)
    return result(node, contiguous(shape), [left, right])


def check_bias(bias: Any, channels: int, call: str) -> None:
    if bias is not None and shape_of(bias) not in ((), (1,), (channels,)):
        raise ValueError(f"{call}: bias must have the shape ({channels},), not {shape_of(bias)}")


def finished(sums: Any, operands: Factors, bias: Any, x: Any, w: Any, channel_axis: int | None) -> Any:
    """The sums of `x` by `w`: scaled, biased, and only then rounded to float16."""
    if bias is None:
        return operands.scaled(sums).astype(operands.dtype, copy=False)
    bias = operand(bias)
    if not _counts_steps(bias, x, w):
        dtype = np.add.resolve_dtypes((operands.dtype, kind_of(bias), None))[2]
        return (operands.scaled(sums) + bias).astype(dtype, copy=False)
    if not operands.quantized:
        return operands.scaled(sums) + bias.astype(FLOAT32) * _unit(x, w, channel_axis)
    limits = np.iinfo(INT32)  # the bias of a channel with tiny weights is often at one of them
    return operands.scaled(sums.clip(limits.min - np.minimum(bias, 0), limits.max - np.maximum(bias, 0)) + bias)


def _counts_steps(bias: Any, x: Any, w: Any) -> bool:
    """Whether a bias is in units of the product of the two scales, rather than real."""
    if not isinstance(bias, Array) or bias.dtype.kind not in "iu" or not (is_quantized(x) or is_quantized(w)):
        return False
    if bias.dtype != INT32 or not (is_quantized(x) and is_quantized(w)):
        raise ValueError(
            "a bias of integers counts steps of x.scale * w.scale, so it must be int32 and both operands QArrays, but "
            f"it is {bias.dtype} and {'both are' if is_quantized(x) and is_quantized(w) else 'only one is'}. "
            "Pass a real bias as floats; pooling, padding and arithmetic give a QArray only with to=."
        )
    return True


def _unit(x: Any, w: Any, channel_axis: int | None) -> Any:
    """The real value of one step of an int32 bias."""
    first, second = coded(x, None), coded(w, channel_axis)
    if first is None or second is None:
        raise ValueError("an int32 bias needs one scale for x, and one for w or for each of its output channels")
    return first.scale * second.scale
