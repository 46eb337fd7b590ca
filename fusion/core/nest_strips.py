"""Turns a loop whose array work keeps to its own columns inside out: each strip of columns runs all the rounds."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from fusion.core.dtypes import BOOL, INT64
from fusion.core.nest import (
    WIDE,
    Assign,
    Block,
    Branch,
    Check,
    Fold,
    Leave,
    Nest,
    Origin,
    Repeat,
    Roots,
    Slot,
    Statement,
    Store,
    Sweep,
    Value,
    lists_in,
    statements_in,
)
from fusion.core.operations import Op


class Direction(NamedTuple):
    """One in which the columns are cut. Each of the `loops` goes through its `extent`."""

    loops: list[Repeat | Sweep]
    extent: Value
    width: Value


class Temporary(NamedTuple):
    """An array that the loop makes. `steps` are its bytes from one position to the next, in each direction.

    Unless it `is_shared`, a strip has memory for its own part alone. Its elements keep their offsets.
    """

    buffers: list[Hashable]
    size: Value
    steps: list[Value]
    is_shared: bool


class Strips(NamedTuple):
    """`cost` is that of one strip. `roots` are for memory that nothing else uses."""

    loop: Repeat | Block
    directions: list[Direction]
    temporaries: list[Temporary]
    cost: Value
    roots: Roots


def _slots(body: list[Statement]) -> tuple[collections.Counter[Slot], collections.Counter[Slot]]:
    """How often each is read, and how often it is set."""
    everything = list(statements_in(body))
    reads = (each.attribute for each in everything if isinstance(each, Value) and each.op is Origin.READ)
    return collections.Counter(reads), collections.Counter(x.slot for x in everything if isinstance(x, Assign | Fold))


def keeps_its_numbers(loop: Repeat | Sweep, reads: collections.Counter[Slot]) -> bool:
    """Whether it has no check, and sets no slot that is read outside it. `reads` are those of the whole nest."""
    own, written = _slots([loop])
    return all(reads[x] == own[x] for x in written) and not any(isinstance(x, Check) for x in statements_in([loop]))


def reads_in(body: list[Statement]) -> collections.Counter[Slot]:
    return _slots(body)[0]


def has_wide_slots(loop: Statement) -> bool:
    return any(each.dtype == WIDE for each in _slots([loop])[1])


def _number(number: int) -> Value:
    return Value(Origin.CONSTANT, INT64, (), number)


class _Lines(list[Statement]):
    def value(self, op: Op | Origin, *args: Value | int, dtype: Any = INT64, attribute: Any = None) -> Value:
        self.append(made := Value(op, dtype, tuple(_number(x) if isinstance(x, int) else x for x in args), attribute))
        return made

    def read(self, slot: Slot) -> Value:
        return self.value(Origin.READ, dtype=slot.dtype, attribute=slot)


def _deferred(loop: Statement, after: _Lines) -> list[Statement]:
    """A check fails alike in all strips. Each stops there, and the nest ends once all have."""
    block, fault = Block([loop]), Slot(INT64)
    failed = after.read(fault)

    def replaced(check: Check) -> Iterator[Statement]:
        slots = [Slot(each.dtype) for each in check.operands]
        noted: list[Statement] = [Assign(fault, _number(check.fault)), *map(Assign, slots, check.operands)]
        yield (fails := Value(Op.INVERT, BOOL, (check.condition,)))
        yield Branch(fails, [*noted, Leave(block)], [], is_rare=True)
        holds = after.value(Op.NOT_EQUAL, failed, check.fault, dtype=BOOL)
        after.append(Check(holds, check.fault, tuple(map(after.read, slots))))

    for body in list(lists_in([loop])):
        body[:] = [new for each in body for new in (replaced(each) if isinstance(each, Check) else [each])]
    return [Assign(fault, _number(0)), block]


def _place(strips: Strips, bounds: list[tuple[Value, Value]], before: _Lines, within: _Lines) -> None:
    """Reserve the buffers of the temporaries, for the strip with these first positions and counts."""
    addresses = {}
    for buffers, size, steps, is_shared in strips.temporaries:
        skipped = _number(0)
        for (first, count), step, direction in zip(bounds, steps, strips.directions, strict=True):
            if not is_shared:
                skipped = within.value(Op.ADD, skipped, within.value(Op.MULTIPLY, first, step))
                others = within.value(Op.MULTIPLY, within.value(Op.SUBTRACT, direction.extent, count), step)
                size = within.value(Op.SUBTRACT, size, others)
        for name in buffers:
            addresses[name] = (before if is_shared else within).value(Origin.RESERVE, size, attribute=name), skipped
    for each in statements_in([strips.loop]):
        if isinstance(each, Value) and each.op is Origin.RESERVE and each.attribute in addresses:
            each.op, each.args, each.attribute = Op.SUBTRACT, addresses[each.attribute], None


def cut(nest: Nest, strips: Strips) -> Repeat:
    """Gives the loop over the strips. All strips compute the same single numbers, so any of them may hand those on."""
    before, within, after, checks = _Lines(), _Lines(), _Lines(), _Lines()
    home = next(body for body in lists_in(nest.body) if any(each is strips.loop for each in body))
    position = next(n for n, each in enumerate(home) if each is strips.loop)
    rest = counter = Value(Origin.COUNTER, INT64)
    total, bounds = _number(1), list[tuple[Value, Value]]()
    for loops, extent, width in reversed(strips.directions):
        count = before.value(Op.FLOOR_DIVIDE, before.value(Op.ADD, extent, before.value(Op.ADD, width, -1)), width)
        total = before.value(Op.MULTIPLY, total, count)
        first = within.value(Op.MULTIPLY, within.value(Op.REMAINDER, rest, count), width)
        rest, end = (
            within.value(Op.FLOOR_DIVIDE, rest, count),
            within.value(Op.MINIMUM, within.value(Op.ADD, first, width), extent),
        )
        bounds.insert(0, (first, within.value(Op.SUBTRACT, end, first)))
        for loop in loops:
            loop.first, loop.count = bounds[0]
    _place(strips, bounds, before, within)
    home[position] = outer = Repeat(total, counter, [], strips.cost)
    reads, written = _slots(nest.body)
    work = _deferred(strips.loop, checks)
    for each in statements_in(work):
        if isinstance(each, Repeat):
            each.cost, each.has_lanes = None, False
    own_reads, own_written = _slots(work)
    wanted = {*reads, *nest.outputs, *reads_in(checks)}
    handed = [slot for slot in own_written if slot in wanted]
    for slot in dict.fromkeys([*(each for each in own_reads if each in written), *handed]):
        within.append(Assign(slot, before.read(slot)))
    within += work
    words = before.value(Origin.RESERVE, 8 * len(handed) + 8, attribute=outer)
    for n, slot in enumerate(handed):
        offset = _number(n * 8 // slot.dtype.itemsize)
        within.append(Store(words, offset, within.read(slot), strips.roots))
        after.append(Assign(slot, after.value(Origin.LOAD, words, offset, dtype=slot.dtype, attribute=strips.roots)))
    outer.body += within
    home[position : position + 1] = [*before, outer, *after, *checks]
    return outer
