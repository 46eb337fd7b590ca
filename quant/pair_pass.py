"""Replaces work on two quantized 8-bit values, or on one and the parameters of its channel, by a table or a formula.

A transcendental function of both is always a table, so that its bytes are NumPy's on every device.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusion.core import graph
from fusion.core.dtypes import INT32, UINT16
from fusion.core.graph import Node
from fusion.core.layout import Layout
from fusion.core.operations import NUMBERS, PRIMITIVES, Mark, Op
from fusion.core.rewrite import Copies, rewrite, with_args
from fusion.core.sizes import spelling
from fusion.quant.formulas import find_formula
from fusion.quant.tables import as_codes, as_position, host_table, remembered

# Finding a formula takes up to 10 ms, once, and saves 0.12 ns an element on each call (Zen 4, one thread).
_PAYS_FOR_FORMULA = 1 << 18
# A table for this many channels has a million entries. It is there for its bytes more than for speed: at 0.5 ns an
# element it takes half the time of a direct gelu, but 1.6 times that of a sigmoid.
_MOST_CHANNELS = 4096

_Views = tuple[Layout, ...]


class _Input(NamedTuple):
    """Codes, or if that is None the number of a channel: `size` of them, seen through `views`, in order."""

    codes: Node | None
    size: int
    views: _Views = ()

    def viewed(self, *layouts: Layout) -> "_Input":
        """A single element is the same through any view."""
        views = self.views
        for layout in layouts:
            if (views[-1].size if views else self.size) > 1:
                views += (layout,)
        return self._replace(views=views)


class _Function(NamedTuple):
    """A value that depends only on `inputs` and scalars. `joint` if a transcendental depends on both inputs."""

    inputs: tuple[_Input, ...]
    joint: bool = False


def use_pair_tables(outputs: Sequence[Node]) -> list[Node]:
    """Equal outputs that use those tables and formulas."""
    nodes = graph.ancestors(outputs)
    if not any(node.attribute is Mark.FROM_CODES for node in nodes):
        return list(outputs)
    functions: dict[Node, _Function] = {}
    for node in nodes:
        if (function := _function_of(node, functions)) is not None:
            functions[node] = function
    # Only the last node of a chain is replaced, since nothing needs the others any more.
    needed, replacements = set(outputs), {}
    for node in reversed(nodes):
        if node in needed:
            if node in functions and (replacement := _replacement(node, functions[node])) is not None:
                replacements[node] = replacement
                needed.update(each.codes for each in functions[node].inputs if each.codes is not None)
            else:
                needed.update(node.args)

    def replace(node: Node, copies: Copies) -> Node:
        if node not in replacements:
            return with_args(node, [copies[arg] for arg in node.args])
        value = replacements[node](*(_value_of(each, copies) for each in functions[node].inputs))
        return graph.filled(value, node.shape)

    return rewrite(outputs, replace) if replacements else list(outputs)


def _input_of(node: Node) -> _Input | None:
    """The input that a chain begins with at this node."""
    if node.attribute is Mark.PER_CHANNEL and node.size > 1:
        return _Input(None, node.size)
    if node.attribute is not Mark.FROM_CODES or node.args[0].dtype.itemsize != 1:
        return None
    codes, views = node.args[0], []
    while codes.op == Op.VIEW:
        views.append(codes.attribute)
        codes = codes.args[0]
    return _Input(codes, codes.size).viewed(*reversed(views))


def _function_of(node: Node, functions: Mapping[Node, _Function]) -> _Function | None:
    if node.op in NUMBERS or (node.attribute is Mark.PER_CHANNEL and node.size == 1):
        return _Function(())
    if (first := _input_of(node)) is not None:
        return _Function((first,))
    if node.op != Op.VIEW and node.op not in PRIMITIVES:
        return None
    if not all(arg in functions and arg.attribute is not Mark.TO_CODES for arg in node.args):
        return None
    inputs = tuple({spelling(each): each for arg in node.args for each in functions[arg].inputs}.values())
    joint = any(functions[arg].joint for arg in node.args)
    if node.op == Op.VIEW:
        return _Function(tuple(each.viewed(node.attribute) for each in inputs), joint)
    channels = [each for each in inputs if each.codes is None]
    if len(inputs) > 2 or len(channels) > 1 or any(each.size > _MOST_CHANNELS for each in channels):
        return None
    joint |= len(inputs) == 2 and PRIMITIVES[node.op].transcendental and node.dtype.kind == "f"
    return _Function(tuple(sorted(inputs, key=lambda each: each.codes is not None)), joint)


def _replacement(node: Node, function: _Function) -> Callable[[Node, Node], Node] | None:
    """What to compute from the two inputs in place of `node`."""
    if len(function.inputs) != 2:
        return None
    first, second = function.inputs
    may_have_formula = node.attribute is Mark.TO_CODES and first.codes is not None and node.size >= _PAYS_FOR_FORMULA
    if not (function.joint or may_have_formula):
        return None
    assert second.codes is not None
    entry = graph.iota(256 * (first.size if first.codes is None else 256))
    row, y = entry >> 8, as_codes(entry, second.codes.dtype)
    x = row if first.codes is None else as_codes(row, first.codes.dtype)
    entries = _applied(node, {spelling(first): x, spelling(second): y})
    if not function.joint:
        return remembered(entries, "formula", 0, lambda: find_formula(entries, x, y))
    return functools.partial(_look_up_channel if first.codes is None else _look_up_pair, host_table(entries))


def _look_up_pair(table: Node, x: Node, y: Node) -> Node:
    return graph.lookup(table, graph.cast(as_position(x), UINT16) << 8 | graph.cast(as_position(y), UINT16))


def _look_up_channel(table: Node, channel: Node, codes: Node) -> Node:
    offsets = channel << 8 | graph.cast(as_position(codes), INT32)
    return graph.gather(table, offsets, Layout(offsets.shape, (0,) * len(offsets.shape)))


def _value_of(source: _Input, copies: Copies) -> Node:
    value = graph.known(np.arange(source.size, dtype=INT32)) if source.codes is None else copies[source.codes]
    return functools.reduce(graph.view, source.views, value)


def _applied(last: Node, values: Mapping[Hashable, Node]) -> Node:
    """The chain that ends with `last`, on other values of its inputs, which are given by their `spelling`.

    One node may be reached through different views, as in `x[1:] - x[:-1]`, and is then a different value each time.
    """
    shape = next(iter(values.values())).shape
    copies: dict[Hashable, Node] = {}
    stack: list[tuple[Node, _Views]] = [(last, ())]
    while stack:
        node, views = stack[-1]
        key = spelling(stack[-1])
        below = (node.attribute, *views) if node.op == Op.VIEW else views
        source = _input_of(node)
        operands = [] if source else [(arg, below if arg.size > 1 else ()) for arg in node.args]
        if missing := [operand for operand in operands if spelling(operand) not in copies]:
            stack += missing
            continue
        stack.pop()
        if key in copies:
            continue
        args = tuple(copies[spelling(operand)] for operand in operands)
        if source is not None:
            value = values[spelling(source.viewed(*views))]
            args = (node.args[0], value) if source.codes is None else (value,)
            copies[key] = Node(Op.LOOKUP if source.codes is None else Op.CAST, args, shape, node.dtype)
        elif node.op in (Op.VIEW, Op.COPY) or not args:
            copies[key] = args[0] if args else node
        else:
            varies = any(arg.size > 1 for arg in args)
            copies[key] = Node(node.op, args, shape if varies else (), node.dtype, node.attribute)
    return copies[last, ()]
