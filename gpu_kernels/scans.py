"""Writes a scan: along an item's neighbouring lanes, then across its team, then from one run and round to the next.

At each level the total of what comes before is combined with every element, and becomes the very value that the last
of those elements has. So a sum of floats never moves against the sign of a term, whatever is rounded.
"""

import itertools
from collections.abc import Callable

from fusion.core.dtypes import UINT32, to_bits
from fusion.core.kernel import Instruction
from fusion.core.operations import COMBINED_BY
from fusion.core.reducers import Reducer, is_rounded, scan_identity
from fusion.gpu_kernels.lanes import Direction, Lane, Scope, Values, either, lanes_of
from fusion.gpu_kernels.layouts.base import GroupLayout
from fusion.gpu_kernels.reducers import exchanged
from fusion.gpu_kernels.source import Source, c_type
from fusion.gpu_kernels.spellings import literal, spell

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


class Scanner:
    """One `scan` instruction during one sweep. `carries` hold its running value, for each lane of loop 0."""

    def __init__(
        self, source: Source, layout: GroupLayout, scan: Instruction, directions: frozenset[Direction]
    ) -> None:
        self.source, self.layout, self.dtype, self.type = source, layout, scan.dtype, c_type(scan.dtype)
        self.reducer: Reducer = scan.attribute.reducer
        self.nothing = literal(to_bits(scan_identity(self.reducer, self.dtype), self.dtype), self.dtype)
        along = frozenset(direction for direction in directions if direction.loop == scan.loop)
        self.runs = lanes_of(direction for direction in along if direction.spaced)
        self.neighbours = lanes_of(direction for direction in along if not direction.spaced)
        self.carries: Values = {lane: self._let(self.nothing, "carry") for lane in lanes_of(directions - along)}

    def step(self, scope: Scope, term: Callable[[Lane], str]) -> Values:
        """The running values of one tile."""
        results: Values = {}
        for line, carry in self.carries.items():
            lanes = [[line | run | each for each in self.neighbours] for run in self.runs]
            runs = [[self._let(either(scope.exists(lane), term(lane), self.nothing)) for lane in run] for run in lanes]
            if self.layout.sharing is None:
                for value in runs[0]:
                    self._take_in(carry, [value])
                    self.source.line(f"{carry} = {value};")
            elif self.reducer == Reducer.PROD and is_rounded(self.reducer, self.dtype):
                for run in runs:
                    self._in_order(carry, run)
            else:
                self._in_teams(carry, runs)
            results.update(zip(itertools.chain(*lanes), itertools.chain(*runs), strict=True))
        return results

    def _in_teams(self, carry: str, runs: list[list[str]]) -> None:
        for run in runs:
            for before, value in itertools.pairwise(run):
                self._take_in(before, [value])
        totals = [self._let(run[-1], "total") for run in runs]
        # Where nothing hangs on the rounding, what comes before a run is gathered first and taken in once.
        is_direct = self.reducer == Reducer.SUM and is_rounded(self.reducer, self.dtype)
        targets = runs if is_direct else [[self._let(self.nothing, "before")] for _ in runs]
        self._through_registers(totals, targets)
        self._through_memory(totals, targets)
        for total, target, run in zip(totals, targets, runs, strict=True):
            self._take_in(carry, [*target, total])
            self.source.line(f"{carry} = {total};")
            if not is_direct:
                self._take_in(target[0], run)

    def _through_registers(self, totals: list[str], targets: list[list[str]]) -> None:
        """A butterfly, in which the upper half of each block of members takes in the total of the lower."""
        source = self.source
        source.helper("exchange", UINT32)
        with source.block("for (int reach = 1; reach < team && reach < EXCHANGE_REACH; reach *= 2)"):
            for total, target in zip(totals, targets, strict=True):
                other = self._let(exchanged(total, self.dtype))
                self._take_in(self._let(f"member & reach ? {other} : {self.nothing}"), target)
                self._take_in(other, [total])

    def _through_memory(self, totals: list[str], targets: list[list[str]]) -> None:
        """The rest of the butterfly, four blocks at a step."""
        source, size = self.source, self.layout.group_size
        shared = self._shared(len(totals))
        with source.block("for (int reach = EXCHANGE_REACH; reach < team; reach *= 4)"):
            for n, total in enumerate(totals):
                source.line(f"{shared}[{n * size} + item] = {total};")
            source.line(_BARRIER)
            source.line("const int blocks = 3 * reach & (team - 1), own = item & blocks, lowest = item - own;")
            for n, (total, target) in enumerate(zip(totals, targets, strict=True)):
                before = self._let(self.nothing, "before")
                source.line(f"{total} = {shared}[{n * size} + lowest];")
                for block in (1, 2, 3):
                    source.line(f"if (own == {block} * reach) {before} = {total};")
                    with source.block(f"if ({block} * reach < team)"):
                        self._take_in(self._let(f"{shared}[{n * size} + lowest + {block} * reach]"), [total])
                self._take_in(before, target)
            source.line(_BARRIER)

    def _in_order(self, carry: str, run: list[str]) -> None:
        """The first member walks the whole team's terms. Only its `carry` is kept up."""
        source, count = self.source, len(run)
        shared = self._shared(count)
        places = [f"{shared}[item * {count} + {n}]" for n in range(count)]
        for place, value in zip(places, run, strict=True):
            source.line(f"{place} = {value};")
        source.line(_BARRIER)
        with source.block("if (member == 0)"), source.block(f"for (int at = 0; at < team * {count}; at += {count})"):
            theirs = [f"{shared}[item * {count} + at + {n}]" for n in range(count)]
            for place, value in zip(theirs, [self._let(place) for place in theirs], strict=True):
                self._take_in(value, [carry])
                source.line(f"{place} = {carry};")
        source.line(_BARRIER)
        for place, value in zip(places, run, strict=True):
            source.line(f"{value} = {place};")
        source.line(_BARRIER)

    def _shared(self, count: int) -> str:
        """So many values for each item. Without `volatile`, a compiler has been seen to move a load past a barrier."""
        return self.source.local_array(f"scanned_{self.type}", f"volatile {self.type}", count * self.layout.group_size)

    def _take_in(self, other: str, variables: list[str]) -> None:
        op = COMBINED_BY[self.reducer.plain]
        for variable in variables:
            self.source.line(f"{variable} = {spell(self.source, op, (other, variable), self.dtype, self.dtype)};")

    def _let(self, expression: str, stem: str = "v") -> str:
        return self.source.let(self.type, expression, stem)
