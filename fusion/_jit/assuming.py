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
from fusion.core.dtypes import HostArray
from fusion.core.graph import Node, SizeCell
from fusion.core.interpreter import interpret
from fusion.core.operations import Op
from fusion.core.sizes import today

_MOST_ASSUMPTIONS = 64
_LARGEST = 1 << 23  # elements of a value. NumPy holds all that a condition is made of at once
_MOST_KEPT = 64 << 20  # bytes
_NEEDED = "Python needs the value of an array to branch on it"


class Assumptions:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.fetch: Callable[[Any], Any] = lambda array: array  # brings one of the caller's arrays up to date
        self._values: dict[Node, HostArray] = {}
        self._visits: collections.Counter[Hashable] = collections.Counter()

    def release(self) -> None:
        self._values.clear()

    def truth(self, array: Array) -> bool:
        reader = self.reader
        has_numbers = any(type(each.attribute) is Cell for each in graph.ancestors([array._node]))  # it would pin them
        if (is_constant(array) and not has_numbers) or array.size != 1 or array._role is Role.ARRAY:
            return bool(array)
        self._visits[reader.position] += 1
        place = reader.position, self._visits[reader.position]
        if place in reader.experience.barred:
            reader.give_up(_NEEDED)
        if reader.has_written or self._visits.total() > _MOST_ASSUMPTIONS:
            reader.give_up(_NEEDED, cause=Cause.ORDER)
        condition, truths = copy_of(array), reader.experience.truths
        if place not in truths:
            truths[place] = bool(self._today(condition._node)[0])
        failure = reader.script.name(Verdict(UNSTEADY, place))
        name = reader.script.variable()
        reader.tape.assume(name, condition, f"if {'not ' * truths[place]}{name}: return {failure}")
        return truths[place]

    def _today(self, condition: Node) -> HostArray:
        """Its value, for which nothing is pinned. The next condition is likely made of the same values."""
        values = self._values
        if sum(each.nbytes for each in values.values()) > _MOST_KEPT:
            values.clear()
        nodes = graph.ancestors([condition], stop=values)
        if any(each.op == Op.PRODUCT or today(each.size) > _LARGEST for each in nodes):
            self.reader.give_up(_NEEDED)
        values |= {each: self._given(each) for each in nodes if each.op == Op.BUFFER}
        for node in nodes:
            if type(node.attribute) in (Cell, SizeCell):
                values[node] = np.array([peek(node.attribute.number)]).astype(node.dtype)
            elif node.op != Op.BUFFER:
                values[node] = run_under(None, interpret, node, {each: values[each] for each in node.args})
        return values[condition]

    def _given(self, node: Node) -> HostArray:
        reader = self.reader
        if node.attribute.slot is None:
            return memory_on(node, None).reshape(-1)  # type: ignore[no-any-return]
        for storage, given in reader.given.items():
            if (found := reader.tape.inputs[storage]).slot == node.attribute.slot and isinstance(given, np.ndarray):
                self.fetch(given)
                return host.span(host.packed(given) if found.form == "packed" else given).reshape(-1)
        reader.give_up(_NEEDED, cause=Cause.ORDER)
