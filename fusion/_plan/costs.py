"""When fusing pays. Nothing here bears on whether a kernel is right."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fusion._plan.program import Program, ProgramEntry
from fusion.core.layout import merged
from fusion.core.operations import IN_MEMORY, PRIMITIVES, Op
from fusion.core.sizes import least, most


class Terms(NamedTuple):
    """How much a kernel may hold, which bounds its compile time; and whether the program may run tile by tile."""

    operands: int
    scalars: int
    cost: int
    is_host: bool
    tiles: bool = False


# On a device that stays within OpenCL's portable 1,024 bytes of arguments.
ON_DEVICE, ON_HOST = Terms(32, 64, 1200, False), Terms(48, 512, 1600, True)

MAX_LOOP_DEPTH = 3
# One lane or work-item walks a row this long by itself about as quickly as several would share it.
LONGEST_ORDERED = 256

# From this many elements, work on a join is cut into boxes, each shape of which costs a compilation. On the host a
# smaller join stays in the caches, where storing it is as quick; on a device its elements pick their pieces.
BOXES_ON_HOST = 1 << 19
BOXES_ON_DEVICE = 1 << 23
SWEEPS_ON_HOST = 1 << 15  # likewise for an array that is updated again and again

# In vector instructions an element. Storing a value and loading it again costs about _STORING.
_FREE_UNDER_BROADCAST = 4
_STORING = 8
_THROUGH_MEMORY, _BEYOND_CACHE = 64, 1 << 16  # the same, for a value of this many elements
_TO_SAVE_MEMORY = 200
_HUGE = 1 << 22
_SCAN = 12
# More work than this on an element is better shared among threads than done beside a scan that one thread takes.
MOST_BESIDE_SERIAL_SCAN = 100

# `x.sum(0).max()` of 100,000 x 300 float32 took 41 ms nested and 4 ms with the sums stored (Zen 4). For 512 x 512 and
# for 100 x 10,000 the further launch cost more than it saved.
_LONG_COLUMN, _LARGE_MATRIX = 256, 1 << 20
_NEAR_BYTES = 64  # a cache line


@dataclass(frozen=True, slots=True)
class Estimate:
    """What computing one element of a node takes, if all that can be fused into it is.

    `footprint` is the size of the largest array read, and `run` the length of a reduction among the work (or 0).
    """

    cost: int
    footprint: int
    run: int = 0
    across: bool = False  # that reduction runs across memory, as a sum over axis 0 does
    product: int = 0  # the latest matmul or convolution whose epilogue the work is; that is never node 0
    leap: int = 0  # the widest step, in bytes, from one element that a view gives to the next; a reduction keeps it
    line: int = 0  # the length of a scan among the work; a reduction keeps it if it runs over as many


def own_cost(entry: ProgramEntry) -> int:
    return PRIMITIVES[entry.op].cost if entry.op in PRIMITIVES else _SCAN if entry.op == Op.SCAN else 4


def estimate(program: Program, stored: set[int]) -> list[Estimate]:
    estimates: list[Estimate] = []
    # An epilogue cannot hold a reduction, so a product that is reduced is stored, and costs its users only a load.
    reduced = _reduced(program.entries)
    stored = set(stored)
    for node, entry in enumerate(program.entries):
        args = {n: Estimate(1, program.entries[n].size) if n in stored else estimates[n] for n in entry.args}
        if entry.size > 1 and entry.op != Op.VIEW:
            # A single value is computed outside the loop, or stored.
            args = {n: arg for n, arg in args.items() if program.entries[n].size > 1}
        estimates.append(_estimate(node, program.entries, list(args.values())))
        if node in reduced and estimates[node].product:
            stored.add(node)
    return estimates


def _reduced(entries: tuple[ProgramEntry, ...]) -> set[int]:
    """The operands of reductions, and the values beneath one that meet its result, as in a normalisation."""
    reduced = {entry.args[0] for entry in entries if entry.op in (Op.REDUCE, Op.SCAN)}
    plain = [n for n, entry in enumerate(entries) if entry.op in PRIMITIVES or entry.op == Op.VIEW] if reduced else []
    # The reductions that each node comes before and after, as the bits of a number.
    before, after = [0] * len(entries), [0] * len(entries)
    for bit, n in enumerate(n for n, entry in enumerate(entries) if entry.op == Op.REDUCE):
        after[n] = 1 << bit
        before[entries[n].args[0]] |= 1 << bit
    for n in reversed(plain):
        for arg in entries[n].args:
            before[arg] |= before[n]
    for n in plain:
        for arg in entries[n].args:
            after[n] |= after[arg]
        reduced.update(arg for arg in entries[n].args if before[arg] & after[n])
    return reduced | {entries[n].args[0] for n in reduced if entries[n].op == Op.VIEW}


def _estimate(node: int, entries: tuple[ProgramEntry, ...], args: list[Estimate]) -> Estimate:
    entry = entries[node]
    if entry.op in IN_MEMORY or entry.op == Op.PLACE:
        return Estimate(1, entry.size)
    if entry.op == Op.PRODUCT:
        return Estimate(_HUGE, entry.size, product=node)
    if not args:
        return Estimate(0, 1)
    cost, footprint = sum([arg.cost for arg in args]), most(*[arg.footprint for arg in args])
    source = entries[entry.args[0]]
    is_view, leap = entry.op == Op.VIEW, most(*[arg.leap for arg in args])
    if is_view and entry.size > source.size:
        return Estimate(least(cost, _FREE_UNDER_BROADCAST), footprint, leap=leap)  # more would be stored
    line = entry.attribute.length if entry.op == Op.SCAN else most(*[arg.line for arg in args])
    if entry.op == Op.REDUCE:
        run = math.prod(entry.attribute.shape)
        across = source.op == Op.VIEW and merged(source.attribute).strides[-1:] not in ((), (1,), (0,))
        line = run if line and line == run else 0
        return Estimate(least(_HUGE, (cost + _STORING) * run), footprint, run, across, leap=leap, line=line)
    reducing = max(args, key=lambda arg: arg.run)
    if is_view:
        leap = most(leap, *(abs(stride) * entry.dtype.itemsize for stride in merged(entry.attribute).strides[-1:]))
    cost = least(_HUGE, cost + (0 if is_view else own_cost(entry)))
    return Estimate(cost, footprint, reducing.run, reducing.across, max([arg.product for arg in args]), leap, line)


def cheap_to_repeat(node: Estimate) -> bool:
    """Whether to compute a value again for each element that it is broadcast to."""
    return node.cost <= _FREE_UNDER_BROADCAST


def worth_duplicating(node: Estimate, size: int, places: int, reduced: bool) -> bool:
    """Whether to compute a value in several places; `reduced` if one of them is inside a reduction."""
    if places <= 4 and size >= most(_HUGE, 4 * node.footprint + 1):
        return True  # such as a matrix of distances, far larger than what it is made from
    if size == 1 and not node.run:
        return node.cost <= _TO_SAVE_MEMORY
    return node.cost * (places - 1) <= (_TO_SAVE_MEMORY if reduced and not node.run else _STORING)


def beats_memory(node: Estimate, size: int, places: int) -> bool:
    """Whether to compute a value at several neighbouring positions of one kernel, as a stage of a stencil."""
    return not node.run and node.cost * (places - 1) <= _THROUGH_MEMORY and size >= _BEYOND_CACHE


def walks_long_columns(reduction: Estimate, size: int) -> bool:
    """Whether a reduction runs down the columns of a large array, whose rows only a kernel of its own would stream."""
    is_large = reduction.leap > _NEAR_BYTES and _LARGE_MATRIX <= size * reduction.run <= 2 * reduction.footprint
    return is_large and reduction.run >= _LONG_COLUMN


def starves_device(rows: int, run: int, across: bool, is_host: bool = False) -> bool:
    """Whether a kernel that keeps each row within one thread or work-group would leave most of a device idle."""
    if across:
        return run > 1 << 12 and rows < 4096 and rows * run > 1 << 18
    # One core would fetch what the kernels around it leave in the caches of all.
    return (is_host and run >= 1 << 16 and rows == 1) or (run > 1 << 18 and rows < 64)


def is_long_scan(lines: int, length: int, across: bool) -> bool:
    """As `starves_device`. A team of work-items waits for itself at each step of a scan, so shorter lines count."""
    return starves_device(lines, length, True) if across else length > 1 << 15 and lines < 64


def is_edge(part: int, whole: int) -> bool:
    """Whether so many elements are a thin slice of a large array."""
    return whole >= _LARGE_MATRIX // 2 and 16 * part < whole


def picking_limit(memory: int) -> int:
    """From how many elements a device with these bytes does not pick pieces: sources to pick from cannot stream."""
    return min(memory // 512, 1 << 29)
