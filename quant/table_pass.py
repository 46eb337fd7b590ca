"""Replaces costly work that depends on one 8- or 16-bit value, and on scalars, by a look-up."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from fusion.core import graph
from fusion.core.backend import DeviceInfo
from fusion.core.graph import NARROW, Node
from fusion.core.operations import NUMBERS, PRIMITIVES, Op
from fusion.core.rewrite import Copies, rewrite, with_args
from fusion.core.sizes import Keys
from fusion.quant.pair_pass import use_pair_tables
from fusion.quant.rounding import codes_under
from fusion.quant.tables import as_position, every_value, host_table

# The least cost, in vector instructions, that a look-up replaces: by the width of the codes, then of the entries.
# 256 KB of entries outgrow the nearest caches: on Zen 4 a chain of cost 31 took 155 µs computed and 310 looked up.
_BREAK_EVEN = {1: {1: 6, 2: 10, 4: 12, 8: 12, 16: 12}, 2: {1: 20, 2: 20, 4: 50, 8: 50, 16: 50}}
# On a GPU a table of 65,536 entries is read from global memory. On an H200 that only ties with a direct float16 gelu,
# which costs 44.
_WIDE_BREAK_EVEN_ON_GPU = 50
# Filling 65,536 entries costs as much as computing that many elements.
_PAYS_FOR_WIDE_TABLE = 1 << 18

_INTERPRETED = {*NUMBERS, Op.IOTA, Op.VIEW, Op.LOOKUP, *PRIMITIVES}

Fill = Callable[[Node], Node]


class _Chain(NamedTuple):
    """A value that is a function of `source`, or of scalars alone if that is None.

    `waist` is the last 8-bit value before it, if it depends on the source only through that one.
    """

    source: Node | None
    waist: Node | None = None


def use_tables(outputs: Sequence[Node], device: DeviceInfo, fill: Fill) -> list[Node]:
    """Equal outputs that use tables.

    NumPy defines a table on 8-bit codes. One on 16-bit codes comes from `fill(entries)`, which must run the kernel
    that the table replaces, so that the bits do not depend on the size of the array.
    """
    if not any(output.flags & NARROW for output in outputs):
        return list(outputs)
    tabulator = _Tabulator(device, fill)
    return [tabulator.finished(copy) for copy in rewrite(use_pair_tables(outputs), tabulator.visit)]


def _substituted(nodes: Sequence[Node], source: Node, replacement: Node) -> list[Node]:
    """Nodes of a chain that starts at `source`, applied to `replacement`."""

    def resize(each: Node, copies: Copies) -> Node:
        args = tuple(copies[arg] for arg in each.args)
        return each if args == each.args else Node(each.op, args, replacement.shape, each.dtype, each.attribute)

    return rewrite(nodes, resize, {source: replacement})


class _Tabulator:
    """The copy of a node has tables beneath it, while its own chain may still grow."""

    def __init__(self, device: DeviceInfo, fill: Fill) -> None:
        self.device = device
        self.fill = fill
        self.chains: dict[Node, _Chain] = {}  # keyed by the copies
        self.results: dict[Node, Node] = {}  # for those copies, what users outside the chain get
        self.views: dict[Hashable, Node] = {}
        self.key = Keys()

    def visit(self, node: Node, copies: Copies) -> Node:
        if node.op in NUMBERS:
            self.chains[node] = _Chain(None)
            return node
        return (
            self.extend(node, copies)
            or self.move_view(node, copies)
            or self.start(with_args(node, [self.finished(copies[arg]) for arg in node.args]))
        )

    def start(self, node: Node) -> Node:
        if node.dtype.itemsize <= 2 and node.dtype.kind != "b":
            self.chains[node] = _Chain(node)
        return node

    def extend(self, node: Node, copies: Copies) -> Node | None:
        """Add a primitive, or a look-up in a known table, to the chain of its operands, if they share one."""
        if node.op in PRIMITIVES:
            tables, operands = [], node.args
        elif node.op == Op.LOOKUP and _is_known(table := self.finished(copies[node.args[0]])):
            tables, operands = [table], node.args[1:]
        else:
            return None
        chains = [self.chains.get(copies[arg]) for arg in operands]
        known = [chain for chain in chains if chain is not None]
        sources = {chain.source for chain in known} - {None}
        if len(known) < len(chains) or len(sources) > 1:
            return None
        source = sources.pop() if sources else None
        if node.size != (source.size if source else 1) or (tables and source is None):
            return None
        varying = [(copies[arg], chain) for arg, chain in zip(operands, known, strict=True) if chain.source]
        waists = {each if _is_byte(each) else chain.waist for each, chain in varying}
        copy = with_args(node, [*tables, *(copies[arg] for arg in operands)])
        self.chains[copy] = _Chain(source, waists.pop() if len(waists) == 1 else None)
        if source and source.dtype.itemsize > node.dtype.itemsize and node.dtype.kind != "b":
            # What follows an 8-bit value is a table over that value, whatever the size of the array.
            return self.start(self.finished(copy))
        return copy

    def move_view(self, node: Node, copies: Copies) -> Node | None:
        """Take a view of the source rather than of its chain: so that a chain on bytes can go on, and so that
        codes are broadcast rather than their real values, which would be stored."""
        if node.op != Op.VIEW:
            return None
        viewed = copies[node.args[0]]
        chain = self.chains.get(viewed)
        if chain is None or chain.source is None:
            return None
        source, waist = chain.source, chain.waist
        if node.size > viewed.size and (codes := codes_under(viewed)) is not None:
            source, waist = self.result(codes, source, None), None
            (viewed,) = _substituted([viewed], codes, source)
        elif node.size > viewed.size or source.dtype.itemsize != 1:
            return None
        key = source, self.key(node.attribute, source)
        if key not in self.views:
            self.views[key] = self.start(graph.view(source, node.attribute))
        moved, *waists = _substituted([viewed, waist] if waist else [viewed], source, self.views[key])
        self.chains[moved] = _Chain(self.views[key], *waists)
        return moved

    def finished(self, copy: Node) -> Node:
        """What a user outside its chain gets: a look-up, if that is called for."""
        chain = self.chains.get(copy)
        if chain is None or chain.source is None or chain.source is copy:
            return copy
        return self.result(copy, chain.source, chain.waist)

    def result(self, node: Node, source: Node, waist: Node | None) -> Node:
        if node in self.results:
            return self.results[node]
        if not self.wants_table(node, source):
            result = node
        elif waist is not None and node.dtype.itemsize > 1 and not self.wants_table(node, waist):
            # Bytes are looked up several times faster than wide entries, and what is left is cheap.
            (result,) = _substituted([node], waist, self.result(waist, source, None))
        else:
            (entries,) = _substituted([node], source, every_value(source.dtype))
            table = host_table(entries) if source.dtype.itemsize == 1 else self.fill(entries)
            result = Node(Op.LOOKUP, (table, as_position(source)), node.shape, node.dtype)
        self.results[node] = result
        return result

    def wants_table(self, node: Node, source: Node) -> bool:
        wide = source.dtype.itemsize == 2
        if wide and (node.size < _PAYS_FOR_WIDE_TABLE or _may_be_attention(node, source)):
            return False
        break_even = _BREAK_EVEN[source.dtype.itemsize][node.dtype.itemsize]
        varying, cost, looks_up = {source}, 0, False
        for each in graph.ancestors([node], stop=[source]):
            if not wide and each.op in PRIMITIVES and PRIMITIVES[each.op].transcendental and each.dtype.kind == "f":
                return True
            if not varying.isdisjoint(each.args):
                varying.add(each)
                cost += break_even if each.op == Op.LOOKUP else PRIMITIVES[each.op].cost
                looks_up |= each.op == Op.LOOKUP
        if looks_up:
            return cost > break_even  # whatever is done beside one look-up can be done to its table
        return cost >= (_WIDE_BREAK_EVEN_ON_GPU if wide and self.device.type == "gpu" else break_even)


def _may_be_attention(node: Node, source: Node) -> bool:
    """A table would hide the exponentials of a softmax from the planner, which saves far more on them."""
    if source.op != Op.SUBTRACT:
        return False
    own = {each.op for each in graph.ancestors([node], stop=[source])}
    return own <= {Op.EXP, Op.CAST, Op.COPY} and any(each.op == Op.PRODUCT for each in graph.ancestors([source]))


def _is_byte(node: Node) -> bool:
    return node.dtype.itemsize == 1 and node.dtype.kind != "b"


def _is_known(table: Node) -> bool:
    """Whether NumPy can work out the entries now."""
    return graph.is_known(table) and all(
        each.op in _INTERPRETED or (each.op == Op.BUFFER and each.attribute.fill is None)
        for each in graph.ancestors([table])
    )
