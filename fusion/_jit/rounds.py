"""Takes several rounds of a loop over large arrays as one region, so that they can share a pass over memory.

That is tried once a round has been one region with a large gain. If a guard fails, as before a round that prints,
the loop goes on round by round. A first call takes rounds together only if that repays their recording.
"""

import ast
import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from fusion._jit.pieces import load, store
from fusion._jit.regions import Region
from fusion._jit.residence import Residence
from fusion._jit.scopes import bound_by, mentioned_in
from fusion._jit.sites import Site, Variant, is_miss, shapes_of
from fusion._jit.splitting import Piece, SplitFunction
from fusion._jit.tape import Launches
from fusion._plan.tiles import steps_worth_joining
from fusion.core.kernel import Launch

LEAST_GAIN = 200_000  # nanoseconds, of a round that may be worth a look
_ATTEMPTS, _MOST_KEYS = 2, 256
# In seconds, on Zen 5: to record and compile rounds, more for each launch of theirs, and saved on each byte of a round.
_RECORDING, _PER_LAUNCH, _SAVED_PER_BYTE = 0.15, 0.005, 2e-11

# A region, the variables that held arrays, and a maker of its replay if it took all the pieces.
Recorded = tuple[Region, tuple[str, ...], Callable[[], Variant] | None]
Record = Callable[[list[Piece], Site], Recorded]
Counter = tuple[Iterator[int], int]  # what is left of the range that a `for` goes through, and its step


@dataclasses.dataclass
class _Joining:
    """How many rounds to take at once. That pays once the loop has `owed` more, or runs in a call after the `first`."""

    count: int
    owed: float = 0
    first: object = None


def of(split: SplitFunction) -> dict[int, "Rounds"]:
    """By the first piece of each loop's body."""
    loops = [Rounds(piece) for piece in split.pieces if isinstance(piece.node, ast.For | ast.While)]
    return {each.body[0].number: each for each in loops if each.is_possible}


class Rounds:
    """What is kept of one loop from call to call."""

    def __init__(self, loop: Piece) -> None:
        self.loop = loop
        self.body = loop.inner[id(loop.node.body)]  # type: ignore[attr-defined]
        self.number, self.end = loop.number, self.body[-1].end
        self.variables: tuple[str, ...] = ()  # whose shapes make the key
        self.is_hopeful = False
        self._joinings: dict[Hashable, _Joining] = {}
        self._sites: dict[tuple[int, int], Site] = {}  # by count and step
        self._attempts = collections.Counter[Hashable]()

    def notice(self, region: Region) -> None:
        """Of a region that begins a round. If its sizes vary, larger ones may come without a recording."""
        self.is_hopeful |= region.tracer.script.ledger.is_open or steps_worth_joining(_launches(region), False)[0] > 1

    def run(
        self,
        call: object,
        counter: Counter | None,
        variables: dict[str, Any],
        residence: Residence | None,
        record: Record,
    ) -> Any:
        """The outcome of some rounds, of which the first begins now. None if there is none."""
        if counter is None and self._target is not None:
            return None
        joining, key = self._joining(call, variables, record)
        count, joining.owed = joining.count, joining.owed - 1
        if joining.first is call and joining.owed > (operator.length_hint(counter[0]) if counter else 0):
            return None
        joining.first = None
        if counter is not None:
            # The loop's own variable is left behind, so the last round runs alone if that may be read afterwards.
            is_read = bool(self.loop.node.orelse) or self._target in self.loop.live  # type: ignore[attr-defined]
            count = min(count, operator.length_hint(counter[0]) + 1 - is_read)
        if count < 2:
            return None
        form = count, counter[1] if counter else 0
        site = self._sites.get(form) or self._sites.setdefault(form, Site())
        outcome = site.recent(variables, residence)
        if is_miss(outcome) and is_miss(outcome := site.find(outcome, key, variables, residence)):
            made = self._record(form, key, record)
            outcome = made and made.replay(variables, residence)
        if outcome is None or is_miss(outcome) or outcome[0] != self.end:
            return None
        if counter is not None:
            collections.deque(itertools.islice(counter[0], count - 1), 0)
        return outcome

    @property
    def _target(self) -> str | None:
        return getattr(getattr(self.loop.node, "target", None), "id", None)

    @property
    def is_possible(self) -> bool:
        """Not if the body sets the loop's variable, or a handler could see it lag."""
        name = self._target
        is_free = name not in self.loop.always and name not in bound_by(piece.node for piece in self.body)
        return isinstance(self.loop.node, ast.While) or (name is not None and is_free)

    def _joining(self, call: object, variables: dict[str, Any], record: Record) -> tuple[_Joining, Hashable]:
        key, _ = shapes_of(map(variables.get, self.variables))
        if key not in self._joinings:
            if len(self._joinings) > _MOST_KEYS:
                return _Joining(1), key
            region, arrays, variant = record(self.body, Site())
            launches = _launches(region) if variant else []
            count, size = steps_worth_joining(launches, _is_on_device(region))
            region.tracer.release()
            self.variables = self.variables or arrays
            key, _ = shapes_of(map(variables.get, self.variables))
            cost = _RECORDING + _PER_LAUNCH * count * len(launches)
            self._joinings[key] = _Joining(count, cost / (_SAVED_PER_BYTE * size), call) if count > 1 else _Joining(1)
        return self._joinings[key], key

    def _record(self, form: tuple[int, int], key: Hashable, record: Record) -> Variant | None:
        if self._attempts[form, key] >= _ATTEMPTS:
            return None
        self._attempts[form, key] += 1
        region, _, variant = record(self._pieces(*form), self._sites[form])
        try:
            if variant is None:
                return None
            launches = _launches(region)
            if not launches or (len(launches) >= form[0] and not any(launch.tiling for launch in launches)):
                if form[0] == self._joinings[key].count:
                    self._joinings[key].count = 1
                return None
            made = variant()
        finally:
            region.tracer.release()
        self._sites[form].keep(key, made)
        return made

    def _pieces(self, count: int, step: int) -> list[Piece]:
        name, first = self._target, self.body[0]
        if name is None or name not in mentioned_in(piece.node for piece in self.body):
            return self.body * count
        advance = ast.copy_location(store(name, ast.BinOp(load(name), ast.Add(), ast.Constant(step))), self.loop.node)
        between = dataclasses.replace(first, node=ast.fix_missing_locations(advance), live=first.needed | {name})
        body = [dataclasses.replace(piece, live=piece.live | {name}) for piece in self.body]
        return [*body, *[between, *body] * (count - 1)]


def _launches(region: Region) -> list[Launch]:
    """None at all if it has other steps too."""
    steps = [step for step in region.tracer.tape.steps if isinstance(step, Launches) and not step.may_fail]
    is_plain = len(steps) == len(region.tracer.tape.steps)
    return [each.launch for step in steps for each in step.work.plan.steps if is_plain]


def _is_on_device(region: Region) -> bool:
    return any(isinstance(step, Launches) and step.work.home is not None for step in region.tracer.tape.steps)
