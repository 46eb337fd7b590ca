"""Finds the narrow values under an array that was widened from them, so that a product can read those instead."""

import math
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import reading
from fusion._array.storage import Storage
from fusion._array.varying import Cell
from fusion._ops.coded import Coded
from fusion.core import graph
from fusion.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from fusion.core.graph import Node
from fusion.core.layout import Layout, broadcast, contiguous, is_dense
from fusion.core.operations import Op

BYTES = (INT8, UINT8)
_ONE, _ZERO = np.ones((), FLOAT32), np.zeros((), INT32)


def _uncopied(node: Node) -> Node:
    while node.op == Op.COPY and node.attribute is None and node.args[0].size == node.size:
        node = node.args[0]
    return node


def is_in_memory(array: Array) -> bool:
    return _uncopied(array._node).op == Op.BUFFER and array.dtype == array._node.dtype


def _before_cast(node: Node, dtypes: tuple[DType, ...]) -> Node | None:
    """The same values in one of these dtypes, if the node has them or was cast from them; or for float16, bfloat16."""
    node = _uncopied(node)
    if node.dtype in dtypes:
        return node
    if node.op == Op.VIEW:
        source = _before_cast(node.args[0], dtypes)
        return None if source is None else graph.view(source, node.attribute)
    if FLOAT16 in dtypes and node.dtype == FLOAT32 and (halves := graph.bfloat16_under(node)) is not None:
        return _uncopied(halves)
    is_widened = node.op == Op.CAST and node.args[0].dtype in dtypes and np.can_cast(node.args[0].dtype, node.dtype)
    return _uncopied(node.args[0]) if is_widened else None


def _beside(array: Array, node: Node, layout: Layout) -> Array:
    """A new array where `array` is. Making it runs nothing, so the nodes that were found stay as they are."""
    storage = Storage(graph.filled(node, node.shape), array._placement, array._storage.recording)
    return Array(storage, layout, array._role)


@reading
def narrowed(array: Array, dtypes: tuple[DType, ...]) -> Array:
    """The same values in one of these dtypes, if it is a cast of such that has not run yet; else the array."""
    node = None if array.dtype in dtypes or array.dtype != array._node.dtype else _before_cast(array._node, dtypes)
    return array if node is None or node.size != array._node.size else _beside(array, node, array._layout)


def _is_code(zero: Node, dtype: DType) -> bool:
    """Whether all its values are known to be in the range of `dtype`."""
    zero, limits = _uncopied(zero), np.iinfo(dtype)
    if zero.op == Op.SCALAR and type(zero.attribute) in (Cell, bytes):
        cell = zero.attribute
        value: Any = cell.number if type(cell) is Cell else np.frombuffer(cell, zero.dtype)[0]
        return bool(value >= limits.min) and bool(value <= limits.max)
    return _before_cast(zero, (dtype,)) is not None


def _along(array: Array, zero: Node, axis: int) -> Array | None:
    """`zero` has a value for each element of the array's memory. The one of each position along `axis`, if the others
    make no difference."""
    zero, layout = _uncopied(zero), array._layout
    if zero.op == Op.CAST and np.can_cast(zero.args[0].dtype, zero.dtype):
        zero = zero.args[0]
    if zero.op != Op.VIEW or layout.size != zero.size or not is_dense(layout):
        return None
    shape, strides, offset = zero.attribute
    moving = [n for n in range(len(shape)) if strides[n] and shape[n] > 1]
    if len(moving) != 1:
        return None
    extent, step = shape[moving[0]], math.prod(shape[moving[0] + 1 :])
    if layout.shape[axis] != extent or layout.strides[axis] != step:
        return None
    return _beside(array, zero.args[0], Layout((extent,), (strides[moving[0]],), offset))


@reading
def plain_codes(array: Array, axis: int | None) -> tuple[Coded, bool] | None:
    """Integers that are bytes, less a zero point that varies along `axis` at most; and whether that is a code too.

    One that may be no code is given for each position along `axis`, since the kernels pad with a single one.
    """
    if array.dtype in BYTES:
        return Coded(array, _ONE, _ZERO), True
    node = _uncopied(array._node)
    if node.dtype != array.dtype:  # a view of other bits
        return None
    is_shifted = node.op == Op.SUBTRACT
    codes = _before_cast(node.args[0] if is_shifted else node, BYTES)
    if codes is None or codes.size != array._node.size:
        return None
    narrow = _beside(array, codes, array._layout)
    if not is_shifted:
        return Coded(narrow, _ONE, _ZERO), True
    is_code, zero = _is_code(node.args[1], codes.dtype), None
    if node.args[1].size != 1:
        zero = None if axis is None else _along(array, node.args[1], axis)
    elif is_code or axis is not None:
        layout = contiguous(())
        zero = _beside(array, node.args[1], layout if is_code else broadcast(layout, (array.shape[axis or 0],)))
    return None if zero is None else (Coded(narrow, _ONE, zero), is_code)
