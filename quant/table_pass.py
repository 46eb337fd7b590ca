"""Replaces costly work that depends on one 8- or 16-bit value, and on scalars, by a look-up."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusion.core import graph
from fusion.core.dtypes import unsigned_like
from fusion.core.graph import NARROW, Node
from fusion.core.layout import Layout
from fusion.core.primitives import PRIMITIVES

# The least cost, in vector instructions, that a look-up replaces: by the width of the codes, then of the entries.
_BREAK_EVEN = {1: {1: 6, 2: 10, 4: 12, 8: 12}, 2: {1: 20, 2: 20, 4: 30, 8: 30}}
# Filling 65,536 entries costs as much as computing that many elements.
_PAYS_FOR_WIDE_TABLE = 1 << 18

Tabulate = Callable[[Node, Node], Node]


class _Chain(NamedTuple):
    """A value that is a function of `source`, or of scalars alone if that is None."""

    source: Node | None
    cost: int = 0
    transcendental: bool = False


def use_tables(outputs: Sequence[Node], tabulate: Tabulate) -> list[Node]:
    """Equal outputs that use tables. `tabulate(node, source)` gives the table of a node over all of a source."""
    if not any(output.flags & NARROW for output in outputs):
        return list(outputs)
    rewrite = _Rewrite(tabulate)
    for node in graph.ancestors(outputs):
        rewrite.visit(node)
    return [rewrite.finished(output) for output in outputs]


def substituted(node: Node, source: Node, replacement: Node) -> Node:
    """The chain that leads from `source` to `node`, applied to `replacement`."""
    copies = {source: replacement}
    for each in graph.ancestors([node], stop=[source]):
        args = tuple(copies[arg] for arg in each.args)
        varies = any(copy is not arg for copy, arg in zip(args, each.args, strict=True))
        copies[each] = Node(each.op, args, replacement.shape, each.dtype, each.attribute) if varies else each
    return copies[node]


class _Rewrite:
    def __init__(self, tabulate: Tabulate) -> None:
        self.tabulate = tabulate
        self.copies: dict[Node, Node] = {}  # each node with tables beneath it, while its own chain may still grow
        self.chains: dict[Node, _Chain] = {}  # keyed by those copies
        self.lookups: dict[Node, Node] = {}
        self.views: dict[tuple[Node, Layout], Node] = {}

    def visit(self, node: Node) -> None:
        if node.op in ("scalar", "constant"):
            self.copies[node], self.chains[node] = node, _Chain(None)
        elif not (self.extend(node) or self.move_view(node)):
            copy = self.copies[node] = self.rebuilt(node, [self.finished(arg) for arg in node.args])
            self.start(copy)

    def start(self, node: Node) -> None:
        if node.dtype.itemsize <= 2 and node.dtype.kind != "b":
            self.chains[node] = _Chain(node)

    def extend(self, node: Node) -> bool:
        """Add a primitive to the chain of its operands, if they share one."""
        chains = [self.chains.get(self.copies[arg]) for arg in dict.fromkeys(node.args)]
        known = [chain for chain in chains if chain is not None]
        sources = {chain.source for chain in known} - {None}
        if node.op not in PRIMITIVES or len(known) < len(chains) or len(sources) > 1:
            return False
        source = sources.pop() if sources else None
        if node.size != (source.size if source else 1):
            return False
        primitive = PRIMITIVES[node.op]
        cost = primitive.cost + sum(chain.cost for chain in known) if source else 0
        transcendental = (primitive.transcendental and node.dtype.kind == "f") or any(c.transcendental for c in known)
        copy = self.copies[node] = self.rebuilt(node, [self.copies[arg] for arg in node.args])
        self.chains[copy] = _Chain(source, min(cost, 1000), transcendental)
        if source and source.dtype.itemsize > node.dtype.itemsize and node.dtype.kind != "b":
            # What follows an 8-bit value is a table over that value, whatever the size of the array.
            self.copies[node] = self.finished(node)
            self.start(self.copies[node])
        return True

    def move_view(self, node: Node) -> bool:
        """Take a view of an 8-bit source rather than of its chain, so that the chain can go on."""
        if node.op != "view" or node.size > node.args[0].size:
            return False
        viewed = self.copies[node.args[0]]
        chain = self.chains.get(viewed)
        if chain is None or chain.source is None or chain.source.dtype.itemsize != 1:
            return False
        key = chain.source, node.attribute
        if key not in self.views:
            self.views[key] = graph.view(*key)
            self.start(self.views[key])
        self.copies[node] = substituted(viewed, chain.source, self.views[key])
        self.chains[self.copies[node]] = chain._replace(source=self.views[key])
        return True

    def rebuilt(self, node: Node, args: list[Node]) -> Node:
        if all(new is old for new, old in zip(args, node.args, strict=True)):
            return node
        return Node(node.op, tuple(args), node.shape, node.dtype, node.attribute)

    def finished(self, node: Node) -> Node:
        """The node for a user outside its chain: a look-up, if that is called for."""
        copy = self.copies[node]
        chain = self.chains.get(copy)
        if chain is None or chain.source is None or not _wants_table(chain, chain.source, copy):
            return copy
        if copy not in self.lookups:
            codes = graph.bitcast(chain.source, unsigned_like(chain.source.dtype))
            self.lookups[copy] = Node("lookup", (self.tabulate(copy, chain.source), codes), copy.shape, copy.dtype)
        return self.lookups[copy]


def _wants_table(chain: _Chain, source: Node, node: Node) -> bool:
    costly = chain.cost >= _BREAK_EVEN[source.dtype.itemsize][node.dtype.itemsize]
    if source.dtype.itemsize == 1:
        return costly or chain.transcendental
    return costly and node.size >= _PAYS_FOR_WIDE_TABLE
