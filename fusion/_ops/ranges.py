"""Indices that cannot be out of bounds, such as `n % len(a)`. They need no check, which a write must wait for."""

from typing import Any

import numpy as np

from fusion._array.varying import Cell
from fusion.core.dtypes import from_bits
from fusion.core.graph import Node, SizeCell
from fusion.core.operations import Op
from fusion.core.reducers import EXTREME_OF
from fusion.core.sizes import Size

_MOST_LEVELS = 8
_KEEPING_VALUES = (Op.COPY, Op.VIEW, Op.GATHER, Op.GUARD)


def is_within(index: Node, extent: int) -> bool:
    """True if no element is negative or reaches `extent`. A region's replay checks the numbers that this relies on."""
    return _Bound(None).holds(index) and _Bound(extent).holds(index)


class _Bound:
    """That values are under `extent`, or if that is None, not negative."""

    def __init__(self, extent: int | None) -> None:
        self.extent = extent

    def holds(self, node: Node, levels: int = _MOST_LEVELS) -> bool:
        if node.dtype.kind not in "iu" or not levels:
            return False
        if node.dtype.kind == "u" and (
            self.extent is None or (node.dtype.itemsize < 4 and self._admits(256**node.dtype.itemsize))
        ):
            return True
        op, args = node.op, node.args
        if op in _KEEPING_VALUES:
            return self.holds(args[0], levels - 1)
        if op == Op.CAST:
            return np.can_cast(args[0].dtype, node.dtype) and self.holds(args[0], levels - 1)
        if op in (Op.MINIMUM, Op.MAXIMUM):
            one_will_do = (op == Op.MAXIMUM) == (self.extent is None)
            return (any if one_will_do else all)(self.holds(arg, levels - 1) for arg in reversed(args))
        if op == Op.WHERE:
            return all(self.holds(arg, levels - 1) for arg in args[1:])
        if op == Op.REMAINDER:  # by 0 it is 0
            return (divisor := self._number(args[1])) is not None and bool(divisor >= 0) and self._admits(divisor)
        if op == Op.REDUCE and node.attribute.reducer in EXTREME_OF:
            return self.holds(args[1], levels - 1)
        if op == Op.SORT and node.attribute.gives_positions:
            return self._admits(node.attribute.length)
        if op == Op.IOTA:
            return self._admits(node.size)
        if (number := self._number(node)) is not None:
            return bool(number >= 0 if self.extent is None else number < self.extent)
        return False

    def _admits(self, count: Any) -> bool:
        """Whether the bound holds for all of `range(count)`."""
        return self.extent is None or bool(count <= self.extent)

    def _number(self, node: Node) -> Any:
        """Its value, if it is one number that can be compared with the extent without being pinned."""
        while node.op == Op.COPY or (node.op == Op.CAST and np.can_cast(node.args[0].dtype, node.dtype)):
            node = node.args[0]
        if node.dtype.kind not in "iu" or node.op not in (Op.CONSTANT, Op.SCALAR):
            return None
        if node.op == Op.CONSTANT:
            return int(from_bits(node.attribute, node.dtype))
        if type(node.attribute) is Cell:
            return None if type(self.extent) is Size else node.attribute.number  # type: ignore[comparison-overlap]
        if type(node.attribute) is SizeCell:
            return node.attribute.number if node.dtype.itemsize >= 4 else None
        return int(np.frombuffer(node.attribute, node.dtype, 1)[0])
