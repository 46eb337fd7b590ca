"""Finds the edges and corners of an array that a schedule writes box by box.

They are many, and little work, so each gets the least code that will do: a dense one only masked steps, and the others
one loop without lanes that serves all strides.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.core.sizes import most

# An edge has at most this share of the elements of the largest box.
_THINNESS = 16
_LEAST_INTERIOR = 1 << 16


def with_edges(launches: Sequence[Launch]) -> list[Launch]:
    """The launches, with `is_edge` set. A single thin box, such as a row added to a table, is no edge."""
    marked, writers = list(launches), defaultdict[int, list[int]](list)
    for n, launch in enumerate(launches):
        steps = launch.kernel.instructions
        if launch.kernel.kind in ("map", "table") and not any(step.op == Op.PLACE for step in steps):
            for buffer in {launch.accesses[step.attribute].buffer for step in steps if step.op == Op.STORE}:
                writers[buffer].append(n)
    for boxes in (boxes for boxes in writers.values() if len(boxes) > 2):
        sizes = [launches[n].iterations(0) for n in boxes]
        if (interior := most(*sizes)) >= _LEAST_INTERIOR:
            thin = [n for n, size in zip(boxes, sizes, strict=True) if _THINNESS * size <= interior]
            for n in thin if len(thin) > 1 else ():
                marked[n] = dataclasses.replace(launches[n], is_edge=True)
    return marked
