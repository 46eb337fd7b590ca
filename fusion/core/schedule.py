"""Orders a kernel's instructions into nested passes over its loops. Every skeleton walks this tree."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from fusion.core.kernel import WRITES, Kernel, needed_for
from fusion.core.operations import PRIMITIVES, Op

# Keeping a value costs a store and a load, so anything from a division up is cheaper kept than computed again.
_WORTH_KEEPING = 6
_COSTLY = (Op.REDUCE, Op.SCAN, Op.GATHER, Op.LOOKUP)

Statement: TypeAlias = "int | Pass"


@dataclass(frozen=True, slots=True)
class Pass:
    """One sweep over a loop.

    Each iteration fetches `restores`, runs `body` (instruction positions, and passes over inner loops), puts
    `saves` aside, and feeds the arguments of `reductions` to their accumulators. Afterwards `reductions` have
    their values. Stores and checks are part of `body`, at its end.
    """

    loop: int
    body: tuple[Statement, ...]
    reductions: tuple[int, ...] = ()
    saves: tuple[int, ...] = ()
    restores: tuple[int, ...] = ()


def schedule(kernel: Kernel, kept: Iterable[int] = (), writes_at_once: bool = False) -> tuple[Statement, ...]:
    """The body of loop 0.

    A value that several passes need is computed in each, unless it is in `kept`: then the first saves it, one
    element an iteration, and the others restore it. Only values of loops directly inside loop 0 can be kept.

    With `writes_at_once`, there is one such loop, whose writes need no result of it and join its last reduction.
    """
    writes = [n for n, instruction in enumerate(kernel.instructions) if instruction.op in WRITES]
    scheduler = _Scheduler(kernel, frozenset(kept))
    statements = list(scheduler.body(0, writes, set())[0])
    passes = [each for each in statements if isinstance(each, Pass)]
    if writes_at_once and len(passes) > 1 and not passes[-1].reductions and not kept:
        *_, reducing, writing = passes
        inner = [n for n in writes if kernel.instructions[n].loop]
        statements[statements.index(reducing)] = scheduler.sweep(writing.loop, [*reducing.reductions], inner, set())
        statements.remove(writing)
    return tuple(statements)


@functools.lru_cache(maxsize=256)
def worth_keeping(kernel: Kernel, loads: bool = False) -> tuple[int, ...]:
    """The costly values that several passes would compute; with `loads`, also what several would load."""
    kept: list[int] = []
    while True:
        seen: set[int] = set()
        repeated: set[int] = set()
        for statement in schedule(kernel, kept):
            if isinstance(statement, Pass):
                values = {n for s in statement.body for n in (s.reductions if isinstance(s, Pass) else (s,))}
                repeated |= seen & values
                seen |= values
        costly: set[int] = set()
        for n in sorted(repeated):
            instruction = kernel.instructions[n]
            if instruction.op in PRIMITIVES:
                dear = PRIMITIVES[instruction.op].cost >= _WORTH_KEEPING
            else:
                dear = instruction.op in _COSTLY or (loads and instruction.op == Op.LOAD)
            if dear or costly.intersection(instruction.args):
                costly.add(n)
        if not costly:
            return tuple(sorted(kept))
        kept.append(max(costly))


class _Scheduler:
    def __init__(self, kernel: Kernel, kept: frozenset[int]) -> None:
        self.instructions = kernel.instructions
        self.parents = kernel.parents
        self.kept = kept
        # The number of reductions that must finish, one after another, before each value is known.
        self.stages: list[int] = []
        for instruction in kernel.instructions:
            stage = max((self.stages[arg] for arg in instruction.args), default=0)
            self.stages.append(stage + (instruction.op == Op.REDUCE))

    def child_towards(self, loop: int, inner: int) -> int | None:
        """The loop directly inside `loop` that is or holds `inner`."""
        while inner >= 0 and self.parents[inner] != loop:
            inner = self.parents[inner]
        return inner if inner >= 0 else None

    def body(self, loop: int, wanted: list[int], saved: set[int]) -> tuple[tuple[Statement, ...], set[int]]:
        """The statements of one iteration of `loop` that give `wanted`, and the saved values that they use."""
        needed = set(needed_for(self.instructions, wanted, saved))
        own = sorted(n for n in needed - saved if self.instructions[n].loop == loop)
        inner_saved: set[int] = set()
        statements: list[Statement] = []
        for stage in sorted({self.stages[n] for n in own}):
            now = [n for n in own if self.stages[n] == stage]
            reductions = [n for n in now if self.instructions[n].op == Op.REDUCE]
            for child in sorted({self.instructions[n].attribute.loop for n in reductions}):
                together = [n for n in reductions if self.instructions[n].attribute.loop == child]
                statements.append(self.sweep(child, together, [], inner_saved))
            statements += [n for n in now if self.instructions[n].op not in (Op.REDUCE, *WRITES)]
        writes = [n for n in wanted if self.instructions[n].op in WRITES]
        children = {n: self.child_towards(loop, self.instructions[n].loop) for n in writes}
        # Checks sweep before stores, which may overwrite what they read.
        order = sorted({c for c in children.values() if c is not None})
        order.sort(key=lambda c: any(children[n] == c and self.instructions[n].op == Op.STORE for n in writes))
        for child in order:
            statements.append(self.sweep(child, [], [n for n in writes if children[n] == child], inner_saved))
        statements += [n for n in writes if self.instructions[n].loop == loop]
        return tuple(statements), {n for n in needed & saved if self.instructions[n].loop == loop}

    def sweep(self, loop: int, reductions: list[int], writes: list[int], saved: set[int]) -> Pass:
        wanted = [arg for n in reductions for arg in self.instructions[n].args] + writes
        body, restores = self.body(loop, wanted, saved)
        values = [n for s in body for n in (s.reductions if isinstance(s, Pass) else (s,))]
        saves = tuple(n for n in values if n in self.kept)
        saved.update(saves)
        return Pass(loop, body, tuple(reductions), saves, tuple(sorted(restores)))
