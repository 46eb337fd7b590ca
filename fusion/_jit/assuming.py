"""A library branches on data to check its input, and nearly always goes the same way. So a region assumes that way.

Which way it is today is found by NumPy. A replay computes the condition along with its results, and checks it before it
has changed anything. If it fails, the statements run as written, and from then on the branch splits the function.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import copy_of, is_constant
from fusion._array.trace import run_under
from fusion._array.varying import Cell, peek
from fusion._jit.obstacles import Cause
from fusion._jit.reader import Reader
from fusion._jit.script import UNSTEADY, Verdict
from fusion._run.memory import memory_on
from fusion.core import graph, host
from fusion.core.graph import Node, SizeCell
from fusion.core.interpreter import interpret
from fusion.core.operations import Op
from fusion.core.sizes import today

_MOST_ASSUMPTIONS = 64
_LARGEST = 1 << 23  # elements of a value. NumPy holds all that a condition is made of at once
_NEEDED = "Python needs the value of an array to branch on it"


class Assumptions:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.fetch: Callable[[Any], Any] = lambda array: array  # brings one of the caller's arrays up to date
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def truth(self, array: Array) -> bool:
        reader = self.reader
        if is_constant(array) or array.size != 1 or array._role is Role.ARRAY:
            return bool(array)
        self._visits[reader.position] += 1
        place = reader.position, self._visits[reader.position]
        if place in reader.experience.barred:
            reader.give_up(_NEEDED)
        if reader.has_written or self._visits.total() > _MOST_ASSUMPTIONS:
            reader.give_up(_NEEDED, cause=Cause.ORDER)
        condition, truths = copy_of(array), reader.experience.truths
        if place not in truths:
            node = condition._node
            truths[place] = bool(run_under(None, interpret, node, self._leaves(node))[0])
        failure = reader.script.name(Verdict(UNSTEADY, place))
        name = reader.script.variable()
        reader.tape.assume(name, condition, f"if {'not ' * truths[place]}{name}: return {failure}")
        return truths[place]

    def _leaves(self, condition: Node) -> dict[Node, Any]:
        """Today's values, which are not pinned."""
        reader, values = self.reader, {}
        inputs = {reader.tape.inputs[storage].slot: storage for storage in reader.given}
        for node in graph.ancestors([condition]):
            if node.op == Op.PRODUCT or today(node.size) > _LARGEST:
                reader.give_up(_NEEDED)
            if type(node.attribute) in (Cell, SizeCell):
                values[node] = np.array([peek(node.attribute.number)]).astype(node.dtype)
            elif node.op == Op.BUFFER and node.attribute.slot is None:
                values[node] = memory_on(node, None).reshape(-1)
            elif node.op == Op.BUFFER:
                storage = inputs.get(node.attribute.slot)
                if storage is None or not isinstance(given := reader.given[storage], np.ndarray):
                    reader.give_up(_NEEDED, cause=Cause.ORDER)
                self.fetch(given)
                is_packed = reader.tape.inputs[storage].form == "packed"
                values[node] = host.span(host.packed(given) if is_packed else given).reshape(-1)
        return values
