"""Finds the edges and corners of an array that a schedule writes box by box, and gives them one kernel.

They are many, and little work. Each has the interior's formula, but for operands that coincide there, as by a
reflecting `pad`, or that are a number, as by a constant one.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fusion.core.dtypes import BOOL, INT32
from fusion.core.kernel import ACCESSES, Access, Instruction, Kernel, Launch, needed_for
from fusion.core.operations import Op
from fusion.core.sizes import most, spelling

# An edge has at most this share of the elements of the largest box.
_THINNESS = 16
_LEAST_INTERIOR = 1 << 16
_MOST_FILLED = 24  # enough for 5 x 5; each is one more scalar, for which OpenCL's arguments still have room


class _Likeness(NamedTuple):
    """`images` has the edge's instruction for each of the interior's. Of those that are `filled`, it is a scalar."""

    stores: tuple[int, ...]
    images: dict[int, int]
    filled: frozenset[int]


def with_edges(launches: Sequence[Launch]) -> list[Launch]:
    """Equal launches, with `is_edge` set. A single thin box, such as a row added to a table, is no edge."""
    marked, writers = list(launches), defaultdict[int, list[int]](list)
    for n, launch in enumerate(launches):
        if _is_box(launch):
            for buffer in _stores(launch):
                writers[buffer].append(n)
    alike = defaultdict[tuple[Kernel, tuple[int, ...]], dict[int, tuple[Launch, _Likeness]]](dict)
    for boxes in (boxes for boxes in writers.values() if len(boxes) > 2):
        sizes = [launches[n].iterations(0) for n in boxes]
        # Whole arrays that take turns in a buffer are not compared, which would narrow the sizes that are served.
        if len(set(map(spelling, sizes))) == 1 or (largest := most(*sizes)) < _LEAST_INTERIOR:
            continue
        thin = dict.fromkeys(n for n, size in zip(boxes, sizes, strict=True) if _THINNESS * size <= largest)
        interiors = {launches[n].kernel: launches[n] for n in boxes if n not in thin}.values()
        for n in thin if len(thin) > 1 else ():
            marked[n] = dataclasses.replace(launches[n], is_edge=True)
            found = [(each, likeness) for each in interiors if (likeness := _likeness(each, launches[n]))]
            if found:
                interior, likeness = min(found, key=lambda pair: len(pair[1].filled))
                alike[interior.kernel, likeness.stores][n] = interior, likeness
    for edges in alike.values():
        filled = frozenset[int]().union(*(likeness.filled for _, likeness in edges.values()))
        if len(filled) <= _MOST_FILLED and len({launches[n].kernel for n in edges}) > 1:
            for n, (interior, likeness) in edges.items():
                marked[n] = _as_interior(dataclasses.replace(launches[n], is_edge=True), interior, likeness, filled)
    return marked


def _is_box(launch: Launch) -> bool:
    is_map = launch.pipeline is None and launch.kernel.kind in ("map", "table")
    return is_map and not any(step.op == Op.PLACE for step in launch.kernel.instructions)


def _stores(launch: Launch) -> dict[int, int]:
    """By its buffer, the position of a store."""
    steps = enumerate(launch.kernel.instructions)
    return {launch.accesses[step.attribute].buffer: n for n, step in steps if step.op == Op.STORE}


def _likeness(interior: Launch, edge: Launch) -> _Likeness | None:
    """Beside the array, each box may store temporaries of its own."""
    theirs, own = _stores(interior), _stores(edge)
    if own.keys() <= theirs.keys():
        stores = sorted((theirs[buffer], n) for buffer, n in own.items())
    else:
        stores = list(zip(theirs.values(), own.values(), strict=False))
    return _matched(interior.kernel, edge.kernel, tuple(stores))


@functools.lru_cache(maxsize=1024)
def _matched(interior: Kernel, edge: Kernel, stores: tuple[tuple[int, int], ...]) -> _Likeness | None:
    images, filled, waiting = dict[int, int](), set[int](), list(stores)
    while waiting:
        n, image = waiting.pop()
        step, other = interior.instructions[n], edge.instructions[image]
        if n in images:
            if images[n] != image:
                return None
            continue
        images[n] = image
        is_alike = step.op == other.op and (step.op in (*ACCESSES, Op.SCALAR) or step.attribute == other.attribute)
        may_fill = other.op == Op.SCALAR and step.op != Op.CONSTANT and step.dtype.kind != "c"
        if step.dtype != other.dtype or not (is_alike or may_fill):
            return None
        if is_alike:
            waiting += zip(step.args, other.args, strict=True)
        else:
            filled.add(n)
    positions = tuple(n for n, _ in stores)
    # What only filled values need is still computed, from any elements of the right type.
    real = images.keys() - filled
    idle = [interior.instructions[n] for n in needed_for(interior.instructions, positions) if n not in real]
    loaded = {step.dtype for step in edge.instructions if step.op == Op.LOAD}
    is_safe = all(step.op not in ACCESSES or (step.op == Op.LOAD and step.dtype in loaded) for step in idle)
    is_whole = len(set(images.values())) == len(edge.instructions)
    return _Likeness(positions, images, frozenset(filled)) if is_safe and is_whole else None


def _as_interior(edge: Launch, interior: Launch, likeness: _Likeness, filled: frozenset[int]) -> Launch:
    """Where any of the edges has a number, an index without strides says whether this one does."""
    own, places = edge.kernel.instructions, dict[int, int]()
    steps, accesses, cells = list[Instruction](), list[Access](), list[int]()
    spare = {step.dtype: edge.accesses[step.attribute] for step in own if step.op == Op.LOAD}

    def add(step: Instruction, access: Access | None = None, cell: int | None = None) -> int:
        if access is not None:
            step = step._replace(attribute=len(accesses))
            accesses.append(access)
        elif cell is not None:
            step = step._replace(attribute=len(cells))
            cells.append(cell)
        steps.append(step)
        return len(steps) - 1

    zero = add(Instruction(Op.CONSTANT, INT32, attribute=0)) if filled else -1
    for n in needed_for(interior.kernel.instructions, likeness.stores):
        step, is_filled = interior.kernel.instructions[n], n in likeness.filled
        image = own[likeness.images[n]] if n in likeness.images else None
        twin, step = None if is_filled else image, step._replace(args=tuple(places[arg] for arg in step.args))
        if step.op in ACCESSES:
            places[n] = add(step, access=edge.accesses[twin.attribute] if twin else spare[step.dtype])
        elif step.op == Op.SCALAR:
            places[n] = add(step, cell=edge.scalars[twin.attribute] if twin else 0)
        else:
            places[n] = add(step)
        if n in filled:
            flag = add(Instruction(Op.INDEX, INT32), access=Access(-1, int(is_filled), ((0,) * len(edge.extents[0]),)))
            number = add(
                Instruction(Op.SCALAR, step.dtype), cell=edge.scalars[image.attribute] if is_filled and image else 0
            )
            is_number = add(Instruction(Op.NOT_EQUAL, BOOL, (flag, zero)))
            places[n] = add(Instruction(Op.WHERE, step.dtype, (is_number, number, places[n])))
    return dataclasses.replace(edge, kernel=Kernel(tuple(steps)), accesses=tuple(accesses), scalars=tuple(cells))
