"""Finds the work that only a mask's true elements need, which a step skips if it has none.

A *gate* is an instruction that has a use for some of its arguments only where a condition holds: a `where` that is
marked as seldom true, a place, or a store of such a `where` over the very elements that it otherwise gives.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fusion.core.kernel import READS, WRITES, Kernel, Launch, needed_for
from fusion.core.operations import NUMBERS, PRIMITIVES, Mark, Op
from fusion.core.sizes import same

# A branch that was not foreseen costs about as much as this, or as a line from memory.
_LEAST_SKIPPED = 16
_NEVER_SKIPPED = (Op.REDUCE, Op.SCAN, Op.PRODUCT, *NUMBERS)
# The positions of a gate's arguments that are needed only where its condition holds.
_GATED = {Op.WHERE: (1,), Op.PLACE: (0, 2), Op.STORE: (0,)}


class Branch(NamedTuple):
    """The gates of one loop and condition that have equally many gates beneath them, so none waits for another."""

    condition: int
    depth: int
    loop: int


def idle_stores(launch: Launch) -> tuple[int, ...]:
    """The stores that change nothing where their value's condition fails."""
    steps = launch.kernel.instructions

    def is_idle(store: int) -> bool:
        value = steps[steps[store].args[0]]
        choices = [steps[n] for n in value.args] if value.op == Op.COMPLEX else [value]
        if any(each.attribute != Mark.SELDOM or each.args[0] != choices[0].args[0] for each in choices):
            return False
        olds = [steps[each.args[2]] for each in choices]
        if value.op == Op.COMPLEX:
            if [old.op for old in olds] != [Op.REAL, Op.IMAG]:
                return False
            olds = [steps[old.args[0]] for old in olds]
        own = launch.accesses[steps[store].attribute]
        return all(old.op == Op.LOAD and same(launch.accesses[old.attribute], own) for old in olds)

    return tuple(n for n, step in enumerate(steps) if step.op == Op.STORE and is_idle(n))


class Gates:
    """`branches` has that of each gate that is worth one, and `owners` that of each instruction which it skips.

    `idle` are as `idle_stores` gives them, and what is `kept` is never skipped.
    """

    def __init__(self, kernel: Kernel, idle: Collection[int], kept: Collection[int]) -> None:
        self.steps = steps = kernel.instructions
        self.conditions = {n: found for n in range(len(steps)) if (found := self._condition(n, idle)) is not None}
        self.depths: list[int] = []
        for n, step in enumerate(steps):
            self.depths.append(max((self.depths[arg] for arg in step.args), default=0) + (n in self.conditions))
        self.branches: dict[int, Branch] = {}
        self.owners: dict[int, Branch] = {}
        wanting: defaultdict[int, set[Branch | None]] = defaultdict(set)
        for n, step in reversed(list(enumerate(steps)) if self.conditions else []):
            owner = next(iter(wanting[n])) if len(wanting[n]) == 1 else None
            if owner and owner.loop == step.loop and step.op not in _NEVER_SKIPPED and n not in kept:
                self.owners[n] = owner
            elif n in self.conditions:
                self.branches[n] = Branch(self.conditions[n], self.depths[n], step.loop)
                wanting[self.conditions[n]].add(None)
            for position, arg in enumerate(step.args):
                is_gated = n in self.branches and position in _GATED[step.op]
                wanting[arg].add(self.branches[n] if is_gated else self.owners.get(n))
        costs: defaultdict[Branch, int] = defaultdict(int)
        for n, owner in self.owners.items():
            op = steps[n].op
            costs[owner] += PRIMITIVES[op].cost if op in PRIMITIVES else _LEAST_SKIPPED * (op in READS)
        self.owners = {n: owner for n, owner in self.owners.items() if costs[owner] >= _LEAST_SKIPPED}
        worthwhile = {*self.owners.values(), *(each for n, each in self.branches.items() if steps[n].op == Op.PLACE)}
        self.branches = {n: branch for n, branch in self.branches.items() if branch in worthwhile}

    def _condition(self, n: int, idle: Collection[int]) -> int | None:
        step = self.steps[n]
        if n in idle:
            value = self.steps[step.args[0]]
            return (self.steps[value.args[0]] if value.op == Op.COMPLEX else value).args[0]
        return step.args[1] if step.op == Op.PLACE else step.args[0] if step.attribute == Mark.SELDOM else None

    def arms(self, gates: Iterable[int]) -> dict[Branch, list[int]]:
        """For each of their branches, those of their arguments that it skips."""
        found: defaultdict[Branch, list[int]] = defaultdict(list)
        for arg in sorted({arg for n in gates for arg in self.steps[n].args if arg in self.owners}):
            found[self.owners[arg]].append(arg)
        return found

    def skipped(self, arms: list[int]) -> list[int]:
        """With all that is skipped along with them, in order."""
        others = set(range(len(self.steps))) - self.owners.keys()
        return [n for n in needed_for(self.steps, arms, others) if n in self.owners]

    @property
    def of_all_writes(self) -> set[int] | None:
        """The conditions of which one must hold for anything to be written, if there are such."""
        writes = [n for n, step in enumerate(self.steps) if step.op in WRITES]
        return {self.conditions[n] for n in writes} if all(n in self.conditions for n in writes) else None
