"""When fusing pays. Nothing here bears on whether a kernel is right."""

import math
from dataclasses import dataclass

from fusion._plan.program import Entry, Program
from fusion.core.layout import merged
from fusion.core.primitives import PRIMITIVES

# A kernel stays within OpenCL's portable 1,024 bytes of arguments, and its compile time stays bounded.
MAX_OPERANDS = 32
MAX_SCALARS = 64
MAX_COST = 1200
MAX_LOOP_DEPTH = 3

# In vector instructions an element. Storing a value and loading it again costs about _STORING.
_FREE_UNDER_BROADCAST = 4
_STORING = 8
_TO_SAVE_MEMORY = 200
_HUGE = 1 << 22


@dataclass(frozen=True, slots=True)
class Estimate:
    """What computing one element of a node takes, if all that can be fused into it is.

    `footprint` is the size of the largest array read, and `run` the length of a reduction among the work (or 0).
    """

    cost: int
    footprint: int
    run: int = 0
    across: bool = False  # that reduction runs across memory, as a sum over axis 0 does


def own_cost(entry: Entry) -> int:
    return PRIMITIVES[entry.op].cost if entry.op in PRIMITIVES else 4


def estimate(program: Program, stored: set[int]) -> list[Estimate]:
    estimates: list[Estimate] = []
    for entry in program.entries:
        args = [Estimate(1, program.entries[a].size) if a in stored else estimates[a] for a in sorted(set(entry.args))]
        cost = sum(arg.cost for arg in args)
        footprint = max((arg.footprint for arg in args), default=1)
        reducing = max(args, key=lambda arg: arg.run, default=Estimate(0, 0))
        if entry.op in ("buffer", "empty", "update"):
            estimates.append(Estimate(1, entry.size))
        elif not args:
            estimates.append(Estimate(0, 1))
        elif entry.op == "view" and entry.size > program.entries[entry.args[0]].size:
            estimates.append(Estimate(min(cost, _FREE_UNDER_BROADCAST), footprint))  # more would be stored
        elif entry.op == "view":
            estimates.append(Estimate(cost, footprint, reducing.run, reducing.across))
        elif entry.op == "reduce":
            run = math.prod(entry.attribute[1])
            source = program.entries[entry.args[0]]
            across = source.op == "view" and merged(source.attribute).strides[-1:] not in ((), (1,), (0,))
            estimates.append(Estimate(min(_HUGE, (cost + _STORING) * run), footprint, run, across))
        elif entry.size > 1 and any(program.entries[arg].size == 1 for arg in entry.args):
            varying = [estimates[a] for a in set(entry.args) if program.entries[a].size > 1 and a not in stored]
            reducing = max(varying, key=lambda arg: arg.run, default=Estimate(0, 0))
            cost = sum(arg.cost for arg in varying) + own_cost(entry)
            estimates.append(Estimate(min(_HUGE, cost), footprint, reducing.run, reducing.across))
        else:
            estimates.append(Estimate(min(_HUGE, cost + own_cost(entry)), footprint, reducing.run, reducing.across))
    return estimates


def cheap_to_repeat(node: Estimate) -> bool:
    """Whether to compute a value again for each element that it is broadcast to."""
    return node.cost <= _FREE_UNDER_BROADCAST


def worth_duplicating(node: Estimate, size: int, places: int, reduced: bool) -> bool:
    """Whether to compute a value in several places; `reduced` if one of them is inside a reduction."""
    if size >= _HUGE and size > 4 * node.footprint and places <= 4:
        return True  # such as a matrix of distances, far larger than what it is made from
    if size == 1 and not node.run:
        return node.cost <= _TO_SAVE_MEMORY
    return node.cost * (places - 1) <= (_TO_SAVE_MEMORY if reduced and not node.run else _STORING)


def starves_device(rows: int, run: int, across: bool) -> bool:
    """Whether a kernel that keeps each row within one thread or work-group would leave most of a device idle."""
    if across:
        return rows < 4096 and run > 1 << 12 and rows * run > 1 << 20
    return rows < 64 and run > 1 << 18
