"""What both back ends ask of a nest."""

import collections
from collections.abc import Hashable

from fusion.core.nest import (
    Assign,
    Block,
    Branch,
    Fold,
    Leave,
    Nest,
    Origin,
    Repeat,
    Slot,
    Statement,
    Store,
    Sweep,
    Value,
    lists_in,
    operands_of,
    statements_in,
)
from fusion.core.operations import Op

_LOOPS = (Repeat, Sweep)


def pruned(nest: Nest) -> Nest:
    """Without the values and assignments that nothing needs. Its blocks are changed in place."""
    setters: dict[Slot, list[Statement]] = collections.defaultdict(list)
    wanted: list[Value | Slot] = [*nest.outputs]
    for statement in statements_in(nest.body):
        if isinstance(statement, Assign | Fold):
            setters[statement.slot].append(statement)
        elif not isinstance(statement, Value):
            wanted += operands_of(statement)
        elif statement.op is Origin.DRAW:
            wanted.append(statement)
    needed: set[Value | Slot] = set()
    while wanted:
        if (each := wanted.pop()) not in needed:
            needed.add(each)
            if isinstance(each, Slot):
                wanted += [value for setter in setters[each] for value in operands_of(setter)]
            else:
                wanted += [each.attribute] if each.op is Origin.READ else each.args

    for body in list(lists_in(nest.body)):
        subjects = (each.slot if isinstance(each, Assign | Fold) else each for each in body)
        body[:] = [x for x, y in zip(body, subjects, strict=True) if not isinstance(y, Value | Slot) or y in needed]
    return nest


def cycles_of(body: list[Statement]) -> int:
    """Roughly those of one pass, but for the loops in it."""
    total = 0
    for each in body:
        if isinstance(each, Branch | Block) and not getattr(each, "is_rare", False):
            total += max(map(cycles_of, (each.then, each.otherwise) if isinstance(each, Branch) else [each.body]))
        elif not isinstance(each, _LOOPS):
            total += each.op.row.cost if isinstance(each, Value) and isinstance(each.op, Op) else 1  # type: ignore[union-attr]
    return total


def spread_loops(body: list[Statement]) -> list[Repeat]:
    """The independent loops, each inside the last, for which one work-item can run one round and all around it."""
    everything = list(statements_in(body))
    loop = next((each for each in everything if isinstance(each, _LOOPS)), None)
    if not isinstance(loop, Repeat) or loop.cost is None or loop.cost.op is not Origin.PARAMETER:
        return []
    written = {root for each in everything if isinstance(each, Store) for root in each.roots}
    inside = {id(loop), *map(id, statements_in(loop.body))}
    for each in (each for each in everything if id(each) not in inside):
        is_load = isinstance(each, Value) and each.op is Origin.LOAD
        if isinstance(each, (Store, *_LOOPS)) or (is_load and written & each.attribute):  # type: ignore[union-attr]
            return []
    return [loop, *spread_loops(loop.body)]


def buffers_in(body: list[Statement]) -> dict[Hashable, int | None]:
    """The size of each, if that is fixed."""
    sizes: dict[Hashable, int | None] = {}
    for each in statements_in(body):
        if isinstance(each, Value) and each.op is Origin.RESERVE:
            size, earlier = each.args[0].known, sizes.get(each.attribute, 0)
            sizes[each.attribute] = None if size is None or earlier is None else max(size, earlier)
    return sizes


def is_left(body: list[Statement]) -> bool:
    """Whether it may leave a block that is around it."""
    everything = list(statements_in(body))
    own = {each for each in everything if isinstance(each, Block)}
    return any(isinstance(each, Leave) and each.block not in own for each in everything)


def values_from_outside(body: list[Statement]) -> list[Value]:
    """Those that it uses and does not make, but for constants."""
    everything = list(statements_in(body))
    own = {x.counter if isinstance(x, Repeat) else x for x in everything if isinstance(x, Repeat | Value)}
    used = dict.fromkeys(value for each in everything for value in operands_of(each))
    return [value for value in used if value not in own and value.op not in (Origin.CONSTANT, Origin.LANE)]


def slots_from_outside(body: list[Statement]) -> list[Slot]:
    """Those that it reads and does not set."""
    everything = list(statements_in(body))
    own = {each.slot for each in everything if isinstance(each, Assign | Fold)}
    read = dict.fromkeys(each.attribute for each in everything if isinstance(each, Value) and each.op is Origin.READ)
    return [slot for slot in read if slot not in own]
