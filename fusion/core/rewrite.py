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

    A node that the rule leaves alone is made again all the same, so that reads and updates keep their order.
    """
    copies = dict(given or {})
    for node in ancestors(outputs, stop=copies):
        copies[node] = rule(node, copies) or remade(node, copies)
    return [copies[output] for output in outputs]


def remade(node: Node, copies: Copies) -> Node:
    """The node over the copies of its operands."""
    return with_args(node, [copies[arg] for arg in node.args])


def with_args(node: Node, args: Iterable[Node]) -> Node:
    """The same operation on other operands. A node without any stands for itself."""
    return Node(node.op, tuple(args), node.shape, node.dtype, node.attribute) if node.args else node
