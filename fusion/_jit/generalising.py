"""Makes one replay serve every value of the numbers that have been seen to change.

A call is always recorded with its numbers known. If some differ from those of the last call of its kind, it is
recorded again with stand-ins for them. That record is used only if it pins none, and is the same work as the first.
"""

import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fusion._array.varying import NUMBERS, Cell, Ledger, number_key, number_type, peek
from fusion._jit.signature import key_of, map_tree
from fusion._jit.tape import Tape

# More than this are data, and belong in an array.
_MOST_VARYING = 64


class History(NamedTuple):
    """What is known of the numbers in the calls of one form, by their positions among the leaves."""

    last: dict[int, Hashable]
    varying: frozenset[int] = frozenset()
    fixed: frozenset[int] = frozenset()  # the work depends on their values

    def fixing(self, positions: set[int] | frozenset[int]) -> "History":
        return History(self.last, self.varying - positions, self.fixed | positions)


def generalised(
    tape: Tape, history: History | None, record: Callable[[Tape], bool], may_branch: bool
) -> tuple[Tape, History]:
    """A tape with varying numbers that can take the place of `tape`, or else that one, and what has been learnt.

    `record` makes the same call again. Without `may_branch`, numbers that are compared count as pinned.
    """
    numbers = {n: number_key(leaf) for n, leaf in enumerate(tape.leaves) if type(leaf) in NUMBERS}
    if history is None:
        return tape, History(numbers)
    changed = {n for n, key in numbers.items() if history.last.get(n, key) != key}
    history = History(numbers, (history.varying | changed) - history.fixed, history.fixed)
    while 0 < len(history.varying) <= _MOST_VARYING and not tape.needs_real_numbers:
        ledger = Ledger(history.varying)
        general = Tape(ledger)
        recorded = record(general)
        culprits = ledger.pinned | (set() if may_branch else ledger.compared)
        if recorded and not culprits and _work_of(general) == _work_of(tape):
            return general, history
        # An integer is the likelier to have been a size, an axis or an index.
        integers = {n for n, number in ledger.inputs.items() if issubclass(number_type(number), int)}
        history = history.fixing(culprits or integers or history.varying)
    return tape, history.fixing(history.varying)


def _work_of(tape: Tape) -> Any:
    """All that a replay does, with today's numbers."""
    try:
        steps = [
            (
                step.work.plan.program,
                step.work.plan.backend,
                [cell.today() if isinstance(cell, Cell) else cell for cell in step.work.cells],
                [each if type(each) is int else None for each in step.inputs],
                step.outputs,
            )
            for step in tape.steps
        ]
    except (struct.error, OverflowError):
        return None
    return steps, tape.inputs, tape.slots, key_of(map_tree(peek, tape.result))
