"""The end of each operation of a live call, where values go back to code that we do not see."""

from collections.abc import Callable
from typing import Any

from fusion._array.array import Array, Role
from fusion._array.fallback import exposed, map_leaves
from fusion._array.trace import Trace
from fusion.core import graph


def operate(trace: Trace, operation: Callable[[], Any]) -> Any:
    """Record one operation of the user's. Those that it is made of do not come here."""
    try:
        trace.in_operation = True
        return map_leaves(lambda value: _handed_over(value, trace), operation())
    finally:
        trace.in_operation = False
        while trace.borrowed:
            storage = trace.borrowed.pop()
            storage.recording.expose(storage)  # runs what reads it, before its owner can change it
            storage.entangled = True  # for any view of it that lives on


def _handed_over(value: Any, trace: Trace) -> Any:
    """Compiled code knows a number by its exact type, so one is computed at once, and is NumPy's own.

    A call that must report each use of a value by Python keeps the stand-in.
    """
    if type(value) is not Array or value._role is not Role.SCALAR:
        return value
    storage = value._storage
    if all(map(_is_one_number, graph.ancestors([storage.node]))):
        with storage.recording.lock:
            storage.recording.interpret([storage])
    else:
        storage.recording.evaluate([storage])
    return value if trace.strict or trace.dry else exposed(value)


def _is_one_number(node: graph.Node) -> bool:
    """Whether this is arithmetic on single numbers, or memory on the host that they are picked from."""
    if node.op == "buffer":
        return node.size == 1 or node.attribute.backend is None
    return node.size == 1 and node.op not in ("reduce", "product")
