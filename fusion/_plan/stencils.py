"""Spares the writes that stencils and solvers would make in vain."""

import itertools
import math
from collections.abc import Iterator, Sequence

from fusion._plan.costs import is_edge
from fusion._plan.pieces import Box, box_of, replaces_most, users_of
from fusion.core import graph
from fusion.core.dtypes import Shape
from fusion.core.graph import UPDATED, Node
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import OVERWRITING, PRIMITIVES, Op
from fusion.core.rewrite import Copies, rewrite, with_args
from fusion.core.sizes import same, today

# A border takes up to two more kernels to compile, and a line of the cache from each end of each row.
_LEAST_WITH_BORDER, _SHORTEST_ROW = 1 << 20, 256


def read_back(outputs: Sequence[Node]) -> list[Node]:
    """Equal outputs in which a value that was written to an array is read from there, if its neighbours are too, or
    if it is reduced after the last write.

    It would otherwise be computed again, perhaps from a copy of what it replaced, or be stored twice.
    """
    nodes = graph.ancestors(outputs) if any(output.flags & UPDATED for output in outputs) else []
    users, sources = users_of(nodes), dict[tuple[Node, Node], Node]()  # by user and value
    reduced = _reduced_last(nodes)
    for node in nodes:
        if node.op == Op.UPDATE and len(users[value := node.args[1]]) > 1 and value.op != Op.BUFFER:
            shape = node.attribute.shape
            is_read = value in reduced or any(user.op == Op.VIEW and same(user.shape, shape) for user in users[node])
            if is_read and same(value.shape, shape):
                overwriters = (user for user in users[node] if user.op in OVERWRITING and user.args[0] is node)
                end = next((user.serial for user in overwriters), math.inf)
                sources |= {(user, value): node for user in users[value] if node.serial < user.serial < end}

    def visit(node: Node, copies: Copies) -> Node | None:
        found = [sources.get((node, arg)) for arg in node.args]
        if not any(found) or node.op in (*OVERWRITING, Op.GATHER, Op.LOOKUP, Op.PRODUCT):
            return None
        pairs = zip(node.args, found, strict=True)
        return with_args(node, [graph.view(copies[it], it.attribute) if it else copies[arg] for arg, it in pairs])

    return rewrite(outputs, visit) if sources else list(outputs)


def _reduced_last(nodes: list[Node]) -> set[Node]:
    """The terms of the reductions that follow all updates, and what those are computed from since."""
    found: set[Node] = set()
    for node in itertools.takewhile(lambda node: node.op != Op.UPDATE, reversed(nodes)):
        if node.op == Op.REDUCE or node in found:
            found.update(node.args)
    return found


def by_turns(outputs: Sequence[Node]) -> list[Node]:
    """Equal outputs in which, of two steps of a stencil in place, the first goes to a copy and the second comes back.

    Each would otherwise be put aside, and then be copied to its place.
    """
    nodes = graph.ancestors(outputs) if any(output.flags & UPDATED for output in outputs) else []
    waiting, pairs = dict[Node, list[Node]](), dict[Node, list[Node]]()
    for node in (node for node in nodes if node.op == Op.UPDATE and today(node.size) >= _LEAST_WITH_BORDER):
        before = waiting.pop(node.args[0], [])  # a first step, and the edges that were set since
        if not _reads_around(node):
            waiting[node] = [*before, node] if before and is_edge(node.attribute.size, node.size) else []
        elif before and same(before[0].attribute, node.attribute) and node.size >= _LEAST_WITH_BORDER:
            pairs[node] = before
        else:
            waiting[node] = [node]
    firsts = {before[0] for before in pairs.values()}

    def visit(node: Node, copies: Copies) -> Node | None:
        if node in firsts:
            base = graph.filled(copies[node.args[0]], node.shape)
        elif node in pairs:
            first, *edges = pairs[node]
            base = copies[first.args[0]]
            for edge in edges:
                base = graph.update(base, graph.view(copies[node.args[0]], edge.attribute), edge.attribute)
        else:
            return None
        return graph.update(base, copies[node.args[1]], node.attribute)

    return rewrite(outputs, visit) if pairs else list(outputs)


def _reads_around(update: Node) -> bool:
    """Whether it replaces most of an array by what is computed from other places of it, or of a copy."""
    (base, value), layout = update.args[:2], update.attribute
    seen, waiting = {value}, [value] if value.op in PRIMITIVES else []
    while waiting:
        node = waiting.pop()
        if node.op in PRIMITIVES:
            waiting += [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(node.args)
        elif node.op == Op.VIEW:
            source = node.args[0].args[0] if node.args[0].op == Op.COPY else node.args[0]
            if source is base and same(node.shape, layout.shape) and not same(node.attribute, layout):
                return replaces_most(update)
    return False


def borders_only(outputs: Sequence[Node]) -> list[Node]:
    """Equal outputs in which a large copy, or an array of one value, is not filled where it is overwritten unread."""
    nodes = graph.ancestors(outputs) if any(output.flags & UPDATED for output in outputs) else []
    users, interiors = users_of(nodes), dict[Node, Box]()
    for start in (node for node in nodes if node.op == Op.COPY and node.shape):
        node = start
        while len(users[node]) == 1 and node not in outputs and start not in interiors:
            (following,) = users[node]
            if following.op != Op.UPDATE or following.args[0] is not node or start.size < _LEAST_WITH_BORDER:
                break
            box = box_of(following.attribute, start.shape) if replaces_most(following) else None
            if box is not None and (box.extents[-1] >= _SHORTEST_ROW or box.extents[-1] == start.shape[-1]):
                interiors[start] = box
            node = following

    def visit(node: Node, copies: Copies) -> Node | None:
        if node not in interiors:
            return None
        whole = graph.empty(node.shape, node.dtype)
        for layout in _around(interiors[node], node.shape):
            whole = graph.update(whole, graph.view(copies[node.args[0]], layout), layout)
        return whole

    return rewrite(outputs, visit) if interiors else list(outputs)


def _around(box: Box, shape: Shape) -> Iterator[Layout]:
    """The slabs that make up the rest of the array."""
    strides, offset = contiguous(shape).strides, 0
    for axis, (start, extent) in enumerate(zip(box.starts, box.extents, strict=True)):
        for first, count in ((0, start), (start + extent, shape[axis] - start - extent)):
            if count:
                yield Layout((*box.extents[:axis], count, *shape[axis + 1 :]), strides, offset + first * strides[axis])
        offset += start * strides[axis]
