"""The one walk by which a pass turns a graph into another."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from fusion.core.graph import Node, ancestors

# For each node that has been visited, what stands for it in the new graph.
Copies: TypeAlias = Mapping[Node, Node]
# What stands for a node, or None for the same operation on the copies of its operands.
Rule: TypeAlias = Callable[[Node, Copies], Node | None]


def rewrite(outputs: Sequence[Node], rule: Rule, given: Copies | None = None) -> list[Node]:
    """What stands for the outputs once the rule has seen each node, operands first, short of those `given`.

    A node for which the rule gives None is made again even if nothing beneath it changed, so that reads and updates
    keep their order.
    """
    copies = dict(given or {})
    for node in ancestors(outputs, stop=copies):
        copies[node] = rule(node, copies) or _remade(node, tuple([copies[arg] for arg in node.args]))
    return [copies[output] for output in outputs]


def with_args(node: Node, args: Iterable[Node]) -> Node:
    """The same operation on these operands: the node itself, in its old place in the order, if they are its own."""
    args = tuple(args)
    return node if args == node.args else _remade(node, args)


def _remade(node: Node, args: tuple[Node, ...]) -> Node:
    return Node(node.op, args, node.shape, node.dtype, node.attribute) if args else node
