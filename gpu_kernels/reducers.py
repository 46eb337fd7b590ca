"""Writes a reduction: a tree over an item's lanes, a running total over its tiles, then a tree over its team."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from fusion.core.combining import compensated_add, complex_product, complex_wins, neutral_state, state_dtypes, wins
from fusion.core.dtypes import UINT32, DType, to_bits, unsigned_like
from fusion.core.operations import COMBINED_BY, PRIMITIVES, Op
from fusion.core.reducers import EXTREME_OF, ORDERED, Reducer
from fusion.gpu_kernels.lanes import either
from fusion.gpu_kernels.source import Source, c_type, wrapping_type
from fusion.gpu_kernels.spellings import from_word, literal, spell

# The variables of a partial result: a value or its two parts and, for argmin and argmax, its position.
Partial: TypeAlias = tuple[str, ...]

# This many results of items, each with a position, take at most half the local memory that OpenCL promises.
_SHARED_AT_ONCE = 1024
_CONNECTIVES = {Op.BITWISE_AND: " && ", Op.BITWISE_OR: " || "}


class TeamReducer:
    """One `reduce` instruction, whose arguments have the types `operands`."""

    def __init__(self, source: Source, name: Reducer, operands: Sequence[DType]) -> None:
        self.source = source
        self.name = name
        self.is_complex = operands[0].kind == "c"
        self.dtypes = dtypes = state_dtypes(operands)
        self.types = [c_type(dtype) for dtype in dtypes]
        neutral = neutral_state(name, operands)
        self.neutral = [literal(to_bits(value, dtype), dtype) for value, dtype in zip(neutral, dtypes, strict=True)]
        self.is_compensated = name == Reducer.SUM and dtypes[0].kind == "f"

    def partial(self, operands: Partial) -> Partial:
        """That of one term."""
        return (f"{operands[0]}.x", f"{operands[0]}.y", *operands[1:]) if self.is_complex else operands

    def value(self, result: Partial) -> str:
        """The instruction's own."""
        if not self.is_complex or self.name in EXTREME_OF:
            return result[-1]
        return self.source.let(f"{self.types[0]}2", f"({self.types[0]}2)({', '.join(result)})")

    def start(self) -> Partial:
        """A running total. That of a float sum is followed by what has been rounded away."""
        total = self._declare(self.neutral, "total")
        return total + self._declare(["0"], "lost") if self.is_compensated else total

    def fold(self, lanes: Sequence[tuple[str, Partial]]) -> Partial:
        """Combine in pairs those lanes whose conditions hold."""
        level = [
            self._declare([either(exists, *pair) for pair in zip(lane, self.neutral, strict=True)]) if exists else lane
            for exists, lane in lanes
        ]
        while len(level) > 1:
            level = [self._combine(*level[n : n + 2]) if level[n + 1 :] else level[n] for n in range(0, len(level), 2)]
        return level[0]

    def add(self, total: Partial, lanes: Sequence[tuple[str, Partial]]) -> None:
        """Take in those lanes whose conditions hold."""
        if self.is_compensated:
            self._assign(total, compensated_add(self._apply, self._constant, total[0], total[1], self.fold(lanes)[0]))
        else:
            for together in [[lane] for lane in lanes] if self.name in ORDERED else [lanes]:
                self._assign(total, self._combine(total, self.fold(together)))

    def finish(self, total: Partial) -> Partial:
        """The result so far, in variables of its own."""
        return self._declare([f"{total[0]} + {total[1]}"] if len(total) > len(self.types) else total, "result")

    def merge(self, result: Partial, *others: Sequence[str]) -> None:
        """Combine into `result` the partial results that these expressions give."""
        self._assign(result, self._combine(result, self.fold([("", self._declare(other)) for other in others])))

    def _combine(self, a: Partial, b: Partial) -> Partial:
        if self.is_complex and COMBINED_BY.get(self.name) == Op.MULTIPLY:
            return complex_product(self._apply, a, b)
        if self.is_complex:
            verdict = complex_wins(self._apply, self.name, a, b)
        elif self.name in COMBINED_BY:
            return (self._apply(COMBINED_BY[self.name], a[0], b[0]),)
        else:
            verdict = wins(self._apply, self.name, self.dtypes[0], a, b)
        choice = self.source.let("bool", verdict, "wins")
        return self._declare([either(choice, *pair) for pair in zip(a, b, strict=True)])

    def _apply(self, op: Op, *operands: str) -> str:
        """A condition as an expression, and any other value as a variable."""
        if op in _CONNECTIVES:
            return f"({_CONNECTIVES[op].join(operands)})"
        text = spell(self.source, op, operands, self.dtypes[0], self.dtypes[0])
        return f"({text})" if PRIMITIVES[op].compares else self.source.let(self.types[0], text)

    def _constant(self, value: float) -> str:
        return literal(to_bits(value, self.dtypes[0]), self.dtypes[0])

    def _declare(self, expressions: Sequence[str], stem: str = "v") -> Partial:
        return tuple(self.source.let(kind, text, stem) for kind, text in zip(self.types, expressions, strict=False))

    def _assign(self, targets: Sequence[str], values: Partial) -> None:
        for target, value in zip(targets, values, strict=True):
            self.source.line(f"{target} = {value};")


def share(source: Source, results: Sequence[tuple[TeamReducer, Partial]], group_size: int) -> None:
    """Replace each member's results by the whole team's: a butterfly, through registers as far as the device can."""
    source.helper("exchange", UINT32)
    with source.block("for (int reach = gap; reach < gap * team && reach < EXCHANGE_REACH; reach *= 2)"):
        for reducer, result in results:
            fields = zip(result, reducer.dtypes, strict=True)
            reducer.merge(result, [exchanged(name, dtype) for name, dtype in fields])
    _share_in_memory(source, results, group_size)


def exchanged(name: str, dtype: DType) -> str:
    """The variable of the item whose place differs by the bits of `reach`."""
    return from_word(f"exchange_{wrapping_type(dtype)}({_as_word(name, dtype)}, reach)", dtype)


def _as_word(name: str, dtype: DType) -> str:
    return f"as_{c_type(unsigned_like(dtype))}({name})"


def _share_in_memory(source: Source, results: Sequence[tuple[TeamReducer, Partial]], group_size: int) -> None:
    """The rest of the butterfly, four members at a step."""
    count = _SHARED_AT_ONCE // group_size
    # One loop for all: the time that PoCL takes to compile grows steeply with the number of loops that have barriers.
    with source.block("for (int reach = max(gap, EXCHANGE_REACH); reach < gap * team; reach *= 4)"):
        for batch in (results[first : first + count] for first in range(0, len(results), count)):
            rows: Counter[str] = Counter()
            places: dict[str, str] = {}
            for reducer, result in batch:
                for name, dtype in zip(result, reducer.dtypes, strict=True):
                    word = wrapping_type(dtype)
                    array = source.local_array(f"shared_{word}", word, (rows[word] + 1) * group_size)
                    places[name] = f"({array} + {rows[word] * group_size})"
                    rows[word] += 1
                    source.line(f"{places[name]}[item] = {_as_word(name, dtype)};")
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
            for reducer, result in batch:
                fields = list(zip(result, reducer.dtypes, strict=True))
                near, *far = (
                    [from_word(f"{places[name]}[item ^ {distance} * reach]", dtype) for name, dtype in fields]
                    for distance in (1, 2, 3)
                )
                reducer.merge(result, near)
                with source.block("if (2 * reach < gap * team)"):
                    reducer.merge(result, *far)
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
