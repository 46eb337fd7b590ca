"""Matrix products, with NumPy's shapes and dtypes."""

import dataclasses
import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusion._array.array import Array
from fusion._array.bfloat16 import is_of_bfloat16, widened
from fusion._array.operands import as_array, broadcast_shapes, copy_of, elementwise, placement_of, supported
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._array.writing import destination
from fusion._ops.coded import is_quantized, shape_of
from fusion._ops.complex_ufuncs import Parts, on_parts
from fusion._ops.creation import ascontiguousarray, into
from fusion._ops.elementwise import apply_ufunc
from fusion._ops.joining import stack
from fusion._ops.narrow_weights import with_narrow_weights
from fusion._ops.products import Factors, check_bias, factors, finished, for_each_row, of_codes, product
from fusion._ops.reductions import reduce
from fusion._ops.retyped_views import view
from fusion._ops.views import broadcast_to, moveaxis
from fusion._ops.widened import is_in_memory
from fusion.core.dtypes import FLOAT16, FLOAT32, INT32, Shape, part_of
from fusion.core.layout import reshaped
from fusion.core.products import ProductKind, is_thin
from fusion.core.reducers import Reducer
from fusion.core.sizes import today

# Plain integers with few columns, or few rows that are not wide, are summed by a reduction, which all threads share.
_FEW, _WIDE = 4, 64
# Written out, complex sums of 2 terms took a third of BLAS's time and those of 4 about as long (Zen 5).
_SHORT_COMPLEX_SUM = 4


def _operand(value: Any) -> Any:
    return value if is_quantized(value) else as_array(value)


def _sum_of_products(left: Array, right: Array, axis: int) -> Any:
    """By a reduction, into which the work before it fuses too. float16 is not rounded on the way."""
    dtype = FLOAT32 if left.dtype == FLOAT16 else left.dtype
    terms = apply_ufunc(np.multiply, left, right, dtype=dtype)
    return reduce(Reducer.SUM, terms, (axis % terms.ndim,))


def _is_worth_streaming(matrix: Array, rows: int) -> bool:
    """A reduction is better on a device, and where it saves storing the matrix."""
    return matrix._placement.home is None and is_in_memory(matrix) and is_thin(rows, matrix._layout)


def stacked_sums(operands: Factors, batch: Shape) -> Any:
    """The sums (*batch, m, n) of operands with two axes or more."""
    left, right = operands.left, operands.right
    (m, k), n = left.shape[-2:], right.shape[-1]
    rows = math.prod(batch) * m
    shares_right = math.prod(right.shape[:-2]) == 1
    # Tiles gain by using each operand many times. A vector is for a reduction, unless its matrix can be streamed:
    # by a kernel, or by BLAS if it is complex.
    has_vector = n == 1 or (rows if shares_right else m) == 1
    if has_vector and not operands.quantized and left.dtype == right.dtype and left.dtype.kind in "fc":
        is_streamed = shares_right and _is_worth_streaming(right.reshape(k, n), rows)
        has_vector = not (is_streamed or (n == 1 and not batch and _is_worth_streaming(left.T, 1)))
    if left.dtype.kind == "c" and not has_vector and left.size and right.size:
        return _of_complex(left, right, batch)
    if not operands.quantized and (left.dtype.kind != "f" or (has_vector and left.dtype == right.dtype)):
        sums = _sum_of_products(left[..., None], right[..., None, :, :], axis=-2)
        return sums if sums.flags.c_contiguous else copy_of(sums)
    if shares_right and left.size and (folded := reshaped(left._layout, (rows, k))) is not None:
        tall = dataclasses.replace(operands, left=left._view(folded), right=right.reshape(right.shape[-2:]))
        return product(ProductKind.MATMUL, tall, (rows, n)).reshape(*batch, m, n)
    left, right = broadcast_to(left, (*batch, m, k)), broadcast_to(right, (*batch, *right.shape[-2:]))
    return product(ProductKind.MATMUL, dataclasses.replace(operands, left=left, right=right), (*batch, m, n))


def _of_complex(left: Array, right: Array, batch: Shape) -> Any:
    """Short sums are written out. Others are one real product, by the 2 x 2 matrix of each element on the right."""
    (k, n), part = right.shape[-2:], part_of(left.dtype)
    if k <= _SHORT_COMPLEX_SUM:
        return copy_of(functools.reduce(operator.add, (left[..., j, None] * right[..., None, j, :] for j in range(k))))
    if placement_of([left, right]).home is None:
        raise Unfused("NumPy's BLAS multiplies complex matrices faster on the CPU")
    turned = elementwise(on_parts(lambda z: Parts(-z.imag, z.real)), [right], [right.dtype])
    blocks = stack([right, turned], -2).reshape(*right.shape[:-2], 2 * k, n)
    return view(
        stacked_sums(Factors(*(view(ascontiguousarray(each), part) for each in (left, blocks))), batch), left.dtype
    )


def _sums(operands: Factors, batch: Shape) -> Any:
    """The kernels know one zero point on the left. Those of single rows are taken off afterwards, still in int32."""
    if not operands.quantized or not operands.quantized[0].zero.ndim or not operands.left.size:
        return stacked_sums(operands, batch)
    first, second = operands.quantized
    is_known = not isinstance(first.zero, Array)
    shared = first.zero[0, ...] if is_known else np.zeros((), INT32)
    sums = stacked_sums(
        dataclasses.replace(operands, quantized=(dataclasses.replace(first, zero=shared), second)), batch
    )
    if is_known and (first.zero == shared).all():
        return sums
    columns = reduce(Reducer.SUM, second.steps(operands.right), (operands.right.ndim - 2,), keepdims=True)
    return sums - columns * for_each_row(first.zero.astype(INT32) - shared, sums.shape)


def _multiplied(x1: Any, x2: Any, name: str, bias: Any = None) -> Any:
    """`x1 @ x2 + bias` for arrays and `QArray`s."""
    first, second = shape_of(x1), shape_of(x2)
    call = f"{name} of shapes {today(first)} and {today(second)}"
    if not first or not second:
        raise ValueError(f"{call}: an operand does not have enough dimensions")
    depth = second[-2 if len(second) > 1 else 0]
    if first[-1] != depth:
        raise ValueError(f"{call}: mismatch in the core dimension, {first[-1]} and {depth} are not aligned")
    try:
        batch = broadcast_shapes(first[:-2], second[:-2])
    except ValueError:
        raise ValueError(f"{call}: the leading axes could not be broadcast together") from None
    channel_axis = -1 if len(second) > 1 else None
    check_bias(bias, second[-1] if channel_axis else 1, call)
    rows, columns = math.prod(first[:-1] if len(second) < 3 else first[-2:-1]), second[-1] if channel_axis else 1
    tiles = np.promote_types(x1.dtype, x2.dtype).kind in "iu" and columns > _FEW and (rows > _FEW or columns >= _WIDE)
    row_axis = -2 if len(first) > 1 else None
    operands = (
        of_codes(x1, x2, channel_axis, depth, row_axis)
        or with_narrow_weights(x1, x2, has_vector=rows == 1 or columns == 1)
        or factors(x1, x2, channel_axis, depth, row_axis, tiles)
    )
    left = operands.left[None] if len(first) == 1 else operands.left
    right = operands.right[:, None] if len(second) == 1 else operands.right
    sums = _sums(dataclasses.replace(operands, left=left, right=right), batch)
    value = finished(sums, operands, bias, x1, x2, channel_axis)
    shape = (*batch, *first[-2:-1], *(second[-1:] if len(second) > 1 else ()))
    return value.reshape(shape) if shape else copy_of(value.reshape(()), scalar=True)


@implements(np.matmul, np.linalg.matmul)
def matmul(
    x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind", bias: Any = None
) -> Any:
    if casting in ("no", "equiv") and any(map(is_of_bfloat16, (x1, x2))):
        raise Unfused("a matrix product has no kernel for this casting=")
    x1, x2, bias = widened(_operand(x1)), widened(_operand(x2)), widened(bias)
    if dtype is not None:
        x1, x2 = (as_array(each).astype(supported(dtype), casting=casting, copy=False) for each in (x1, x2))
    elif casting in ("no", "equiv") and as_array(x1).dtype != as_array(x2).dtype:
        raise Unfused("a matrix product has no kernel for this casting=")
    return into(out, _multiplied(x1, x2, "matmul", bias), casting)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = _operand(a), _operand(b)
    if out is not None and not destination(out).flags.c_contiguous:
        raise Unfused("numpy.dot has no kernel for an out= that is not C-contiguous")
    if not a.shape or not b.shape:
        value = apply_ufunc(np.multiply, a, b)
    elif len(a.shape) > 1 and len(b.shape) > 2:
        value = tensordot(a, b, (-1, -2))
    else:
        value = _multiplied(a, b, "dot")
    return into(out, value)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = _operand(a), _operand(b)
    if not a.shape or not b.shape:
        return apply_ufunc(np.multiply, a, b)
    return _multiplied(a, b.T, "inner") if b.ndim <= 2 else tensordot(a, b, (-1, -1))


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return _multiplied(as_array(a).conj().reshape(-1), as_array(b).reshape(-1), "vdot")


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1) -> Any:
    x1, x2 = (moveaxis(each, axis, -1) for each in (x1, x2))
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vecdot of shapes {x1.shape} and {x2.shape}: mismatch in the core dimension")
    operands = factors(x1.conj(), x2, None, x1.shape[-1], tiles=False)
    sums = _sum_of_products(operands.left, operands.right, axis=-1)
    return into(out, sums.astype(operands.dtype, copy=False), "same_kind")


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    chosen = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    summed_a, summed_b = (normalize_axis_tuple(own, each.ndim) for own, each in zip(chosen, (a, b), strict=True))
    if [a.shape[axis] for axis in summed_a] != [b.shape[axis] for axis in summed_b]:
        raise ValueError(f"shape-mismatch for sum over axes {summed_a} of {a.shape} and {summed_b} of {b.shape}")
    kept_a = [axis for axis in range(a.ndim) if axis not in summed_a]
    kept_b = [axis for axis in range(b.ndim) if axis not in summed_b]
    rows, columns = [a.shape[axis] for axis in kept_a], [b.shape[axis] for axis in kept_b]
    depth = math.prod(a.shape[axis] for axis in summed_a)
    left = a.transpose([*kept_a, *summed_a]).reshape(math.prod(rows), depth)
    right = b.transpose([*summed_b, *kept_b]).reshape(depth, math.prod(columns))
    return _multiplied(left, right, "tensordot").reshape((*rows, *columns))
