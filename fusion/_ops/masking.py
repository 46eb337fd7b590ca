"""`x[mask]`, whose length depends on the data. While it only meets its like, the work is done on whole arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.calls import call_as
from fusion._array.operands import copy_of, is_number, read
from fusion.core.dtypes import DType
from fusion.core.graph import Node
from fusion.core.layout import by_stride
from fusion.core.operations import OVERWRITING, Op

_MOST_COMPARED = 200


class Selection(Array):
    """The elements of `whole` where `mask` holds. Both are private copies, and are None once NumPy has picked the
    elements out, which it does when anything asks for the storage or the layout."""

    __slots__ = ("mask", "whole")

    def __init__(self, whole: Array, mask: Array) -> None:
        self.whole: Array | None = whole
        self.mask: Array | None = mask
        self._role = max(whole._role, mask._role)
        self._writeable, self._is_view, self._is_scalar = True, False, False

    @property
    def dtype(self) -> DType:
        return (self._node if self.whole is None else self.whole).dtype

    def __getattr__(self, name: str) -> Any:
        if name not in ("_storage", "_layout"):
            return super().__getattr__(name)
        picked = call_as(None, operator.getitem, (self.whole, self.mask), {})
        self._storage, self._layout, self.whole, self.mask = picked._storage, picked._layout, None, None
        return getattr(self, name)


def select(array: Array, mask: Array) -> Selection:
    order = by_stride(array._layout)
    return Selection(copy_of(array, order=order), copy_of(mask))


def unpicked(value: Any) -> tuple[Array, Array] | None:
    """The whole array and the mask of a selection that is still unpicked."""
    if type(value) is Selection and value.whole is not None and value.mask is not None:
        return value.whole, value.mask
    return None


def same_mask(first: Array, second: Array) -> bool:
    """Whether two masks are computed alike from the same data, as in `x[x > 0] = 2 * x[x > 0]`."""
    pairs = [(read(first), read(second))]
    for _ in range(_MOST_COMPARED):
        if not pairs:
            return first.shape == second.shape
        a, b = map(_without_copies, pairs.pop())
        if a is not b:
            alike = (a.op, a.size, a.dtype, a.attribute) == (b.op, b.size, b.dtype, b.attribute)
            if not alike or a.op in (Op.EMPTY, *OVERWRITING):
                return False
            pairs += zip(a.args, b.args, strict=True)
    return False


def _without_copies(node: Node) -> Node:
    while node.op == Op.COPY and node.args[0].size == node.size:
        node = node.args[0]
    return node


def is_single(value: Any) -> bool:
    """Whether this is one number, without picking a selection to find out."""
    if isinstance(value, Array):
        return unpicked(value) is None and not value.shape
    return is_number(value)


def _cannot_fail(base: Any, exponent: Any) -> bool:
    """Only integers to a negative integer power are an error."""
    if any(np.result_type(each).kind in "fc" for each in (base, exponent)):
        return True
    return not isinstance(exponent, Array) and exponent >= 0


def on_selections(ufunc: np.ufunc, apply: Callable[..., Any], inputs: Sequence[Any], out: Any) -> Any:
    """The ufunc on selections by one mask and on single numbers; None for any other operands."""
    selections = [unpicked(value) for value in (*inputs, out) if value is not None and not is_single(value)]
    masks = [each[1] for each in selections if each is not None]
    if not masks or len(masks) < len(selections) or not all(same_mask(masks[0], mask) for mask in masks[1:]):
        return None
    if ufunc is np.power and not _cannot_fail(*inputs):
        return None  # an element that was not selected could raise an error
    wholes = [value if is_single(value) else value.whole for value in inputs]
    if out is None:
        return Selection(apply(ufunc, *wholes), masks[0]) if not all(map(is_single, inputs)) else None
    if is_single(out):
        return None
    apply(ufunc, *wholes, out=out.whole)
    return out
