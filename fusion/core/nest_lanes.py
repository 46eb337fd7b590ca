"""Which independent loops of a nest run with a round in each lane of a vector, and what then differs between lanes."""

import collections
import enum
from typing import Any

from fusion.core.nest import (
    WIDE,
    Assign,
    Block,
    Branch,
    Check,
    Leave,
    Origin,
    Repeat,
    Slot,
    Statement,
    Store,
    Sweep,
    Value,
    statements_in,
)
from fusion.core.nest_passes import cycles_of
from fusion.core.operations import PRIMITIVES, Op

# A gather costs about as much as single loads, and a scatter more. So there must be this much other work for each.
_CYCLES_PER_GATHER, _CYCLES_PER_SCATTER = 16, 32
_KEEP_A_RUN = (Op.ADD, Op.CAST, Op.BITWISE_AND, Op.MINIMUM, Op.MAXIMUM)


class Spread(enum.IntEnum):
    """How a value changes from one lane to the next."""

    SAME = 0
    NEXT = 1  # by 1
    ANY = 2


class Variation:
    """`divergent` are the blocks that some lanes may leave before others."""

    def __init__(self, loop: Repeat) -> None:
        self._spreads: dict[Value | Slot, Spread] = {loop.counter: Spread.NEXT}
        self.divergent: set[Block] = set()
        self._nearly: dict[Value | Slot, bool] = {}
        self._given: dict[Slot, list[Value]] = collections.defaultdict(list)
        for each in statements_in(loop.body):
            if isinstance(each, Assign):
                self._given[each.slot].append(each.value)
        known = None
        while known != (known := (dict(self._spreads), set(self.divergent))):
            self._walk(loop.body, is_divergent=False)

    def of(self, subject: Value | Slot | None) -> Spread:
        return Spread.SAME if subject is None else self._spreads.get(subject, Spread.SAME)

    def is_nearly_next(self, subject: Value | Slot) -> bool:
        """Whether it goes up by 1 except where it wraps round or is cut off, as an index does at the end of a row."""
        if self.of(subject) is not Spread.ANY or subject.dtype.kind != "i":
            return self.of(subject) is Spread.NEXT
        if subject not in self._nearly:
            self._nearly[subject] = False  # if it comes from itself
            self._nearly[subject] = bool(sources := self._sources(subject)) and all(map(self.is_nearly_next, sources))
        return self._nearly[subject]

    def _sources(self, subject: Value | Slot) -> list[Any]:
        """Those whose runs of consecutive numbers it keeps."""
        if isinstance(subject, Slot):
            return [each for each in self._given[subject] if self.of(each)]
        if subject.op is Origin.READ:
            return [subject.attribute]
        moving = [each for each in subject.args[subject.op is Op.WHERE :] if self.of(each)]
        keeps = subject.op is Op.WHERE or (subject.op in _KEEP_A_RUN and len(moving) == 1)
        keeps |= subject.op in (Op.SUBTRACT, Op.REMAINDER) and moving == [subject.args[0]]
        return moving if keeps else []

    def _of_value(self, value: Value) -> Spread:
        spreads = [*map(self.of, value.args)]
        if value.op is Origin.READ:
            return self.of(value.attribute)
        is_moved = value.op is Op.ADD or (value.op is Op.SUBTRACT and not spreads[1])
        is_same_word = value.op is Op.CAST and value.dtype == value.args[0].dtype
        if (is_moved or is_same_word) and sum(spreads) == Spread.NEXT:
            return Spread.NEXT
        return Spread.ANY if any(spreads) else Spread.SAME

    def _walk(self, body: list[Statement], is_divergent: bool) -> None:
        for each in body:
            match each:
                case Value():
                    self._spreads[each] = self._of_value(each)
                case Assign(slot, value) if is_divergent or self.of(value):
                    self._spreads[slot] = Spread.ANY
                case Leave(block) if is_divergent:
                    self.divergent.add(block)
                case Branch(condition, then, otherwise):
                    self._walk(then + otherwise, is_divergent or bool(self.of(condition)))
                case Block(inner):
                    self._walk(inner, is_divergent or each in self.divergent)
                case Repeat(count, _, inner):
                    self._walk(inner, is_divergent or bool(self.of(count)))


def _gains(loop: Repeat) -> bool:
    everything = list(statements_in(loop.body))
    values = [each for each in everything if isinstance(each, Value)]
    if any(isinstance(each, Sweep) for each in everything) or any(
        x.op is Origin.RESERVE or x.dtype == WIDE for x in values
    ):
        return False
    loops = [each for each in everything if isinstance(each, Repeat)]
    calls = any(each.op in PRIMITIVES and PRIMITIVES[each.op].transcendental for each in values)
    variation = Variation(loop)
    offsets = [each.args[1] for each in values if each.op is Origin.LOAD and variation.of(each.args[1]) is Spread.ANY]
    wraps = any(map(variation.is_nearly_next, offsets))
    if not loops and not calls and not wraps and not any(isinstance(each, Check) for each in everything):
        return False  # LLVM makes vectors of it

    def is_spread(base: Value | Slot, offset: Value | Slot) -> bool:
        return bool(variation.of(base)) or (variation.of(offset) is Spread.ANY and not variation.is_nearly_next(offset))

    def gains(body: list[Statement]) -> bool:
        cost = 0
        for each in statements_in(body):
            if isinstance(each, Store):
                cost += _CYCLES_PER_SCATTER * is_spread(each.base, each.offset)
            elif isinstance(each, Value) and each.op is Origin.LOAD:
                cost += _CYCLES_PER_GATHER * is_spread(*each.args)
        return cost <= cycles_of(body)

    innermost = [each for each in (loop, *loops) if not any(isinstance(x, Repeat) for x in statements_in(each.body))]
    return all(gains(each.body) for each in innermost)


def choose_lanes(body: list[Statement]) -> None:
    """Of the loops that may have lanes, leave that to the innermost ones that gain."""
    loops = [each for each in statements_in(body) if isinstance(each, Repeat)]
    dense: set[Repeat] = set()
    for loop in reversed(loops):
        inner = {each for each in statements_in(loop.body) if isinstance(each, Repeat)}
        if loop.has_lanes and not inner:
            dense.add(loop)
        loop.has_lanes = loop.has_lanes and not any(x.has_lanes or x in dense for x in inner) and _gains(loop)
        loop.unless = loop.unless if loop.has_lanes else None
