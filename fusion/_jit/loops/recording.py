"""Records a loop of a split function as one nest, and decides where that runs."""

import ast
import functools
import itertools
import math
import types
from typing import Any, NamedTuple

from fusion._jit.loops import thresholds
from fusion._jit.loops.bounds import Polynomial
from fusion._jit.loops.carriers import Carrier, union
from fusion._jit.loops.columns import in_strips
from fusion._jit.loops.flow import RESULT, Flow
from fusion._jit.loops.inputs import Given
from fusion._jit.loops.recorder import Lessons, LoopFrame
from fusion._jit.loops.tracer import LoopTracer
from fusion._jit.namespaces import Surroundings
from fusion._jit.obstacles import Experience
from fusion._jit.pieces import HIDDEN
from fusion._jit.reader import RecordingOptions
from fusion._jit.regions import RESIDENCE, VARIABLES
from fusion._jit.scopes import bound_by, own_nodes
from fusion._jit.script import Script
from fusion._jit.splitting import Piece, SplitFunction
from fusion._jit.values import MISSING
from fusion._run.devices import cpu
from fusion.core.backend import Backend
from fusion.core.dtypes import INT64
from fusion.core.nest import Check, Nest, Repeat, statements_in
from fusion.core.nest_lanes import choose_lanes
from fusion.core.nest_passes import pruned, spread_loops
from fusion.core.nest_strips import cut

_HOMES = "outputs"  # the place of their lessons
_MOST_ATTEMPTS = 24


class RecordedLoop(NamedTuple):
    """Without a `nest`, the tracer's obstacle says why.

    `homes` hold the variables that it leaves, and `written` are the arrays that it changes. If it `may_restart`, Python
    may have to do it all again.
    """

    tracer: LoopTracer
    nest: Nest | None = None
    backend: Backend | None = None
    homes: dict[str, Carrier] = {}  # noqa: RUF012
    written: list[Given] = []  # noqa: RUF012
    may_restart: bool = False


class _Variables(LoopFrame):
    """Those of the running driver."""

    def __init__(
        self,
        tracer: LoopTracer,
        split: SplitFunction,
        function: types.FunctionType,
        variables: dict[str, Any],
        loop: Piece,
    ) -> None:
        super().__init__(tracer, split, Surroundings(tracer, function, None))
        self.free = function.__code__.co_freevars
        self.scope = self.scope._replace(locals=self.scope.locals.union(self.free))
        self.variables, self.loop = variables, loop
        self.homes: dict[str, Carrier] = {}
        self.entry: dict[str, Any] = {}

    def given(self, name: str) -> Any:
        if name in self.variables:
            return self.tracer.read(f"{VARIABLES}[{name!r}]", self.variables[name])
        self.tracer.require(f"{name!r} not in {VARIABLES}")
        return MISSING

    def local(self, name: str) -> Any:
        return super().local(name) if name in self.entry else self.tracer.bound(name, self.given(name))

    def set(self, name: str, value: Any) -> None:
        if name in self.free:
            self.tracer.give_up(f"{name}, which is not a local variable, is set")
        super().set(name, value)
        if name[0] != HIDDEN and name in self.loop.always:
            self.deliver(name, self.values[name])

    def deliver(self, name: str, value: Any) -> None:
        forms, value = self.tracer.forms, self.tracer.settled(value)
        form = self.tracer.lessons.learn(_HOMES, name, union(forms.of(MISSING), forms.of(value)))
        if form is None:
            what = "what the loop returns" if name == RESULT else f"{name}, which is read after the loop,"
            self.tracer.give_up(f"{what} is not always a number, or an array or a tuple of one kind")
        if self.homes.setdefault(name, Carrier(forms, form)).form == form:
            self.homes[name].assign(value)


def _trace(tracer: LoopTracer, frame: _Variables, pieces: list[Piece]) -> bool:
    loop, bound = frame.loop, sorted(bound_by(each.node for each in pieces))
    tracer.frames.append(frame)
    tracer.rebound.update(frame.split.captured.intersection(bound))
    flow = Flow(tracer, frame)
    flow.at(loop.node)
    frame.entry = {name: tracer.settled(frame.given(name)) if name in pieces[0].needed else MISSING for name in bound}
    frame.values = dict(frame.entry)

    def run() -> bool:
        if goes_on := flow.body(pieces):
            flow.at(loop.node)
            for name in bound:
                is_wanted = name in loop.live and name not in loop.always
                if is_wanted and (value := frame.values.get(name, MISSING)) is not frame.entry[name]:
                    frame.deliver(name, value)
            frame.values[RESULT] = MISSING
        return goes_on

    returns = any(isinstance(each, ast.Return) for each in own_nodes([loop.node]))
    if flow.leavable(ast.Return, frozenset([RESULT]), returns, run) and returns:
        frame.deliver(RESULT, frame.values[RESULT])
    flow.at(loop.node)
    return True


def _size(tracer: LoopTracer, given: Given) -> Polynomial:
    return math.prod(map(tracer.integers.polynomial, given.view.shape), start=Polynomial.of(1))


def _on_device(tracer: LoopTracer, nest: Nest, frame: _Variables, device: Backend) -> Nest | None:
    """The nest as one kernel, if it can be that, and is large enough."""
    prover, sharing, arrays = tracer.prover, tracer.shared, tracer.inputs.arrays
    grid = []
    for loop in spread_loops(nest.body):
        if (bound := tracer.sweeps.bound(loop.counter)) is None:
            break
        grid.append((loop, bound + 1))
    items = math.prod((rounds for _, rounds in grid), start=Polynomial.of(1))
    has_outputs = tracer.logs.of or tracer.cells or frame.homes or tracer.streams
    is_plain = all(
        x.source is None and x.today.flags.c_contiguous and x.view.roots == {n} for n, x in enumerate(arrays)
    )
    if grid and is_plain and not has_outputs and prover.exceeds(items, thresholds.LEAST_ITEMS):
        extents = tuple((loop, tracer.inputs.parameter(prover.text(rounds), INT64)) for loop, rounds in grid)
        kernel = Nest(nest.body, [*tracer.inputs.parameters.values()], [], False, extents)
        rounds, cost = sharing[grid[0][0]]
        if prover.exceeds(rounds * cost, thresholds.LEAST_ON_DEVICE) and device.takes_nest(kernel):
            return pruned(kernel)
    inner = [] if tracer.last_loop in tracer.independent else [sharing[loop] for loop in tracer.independent]
    if any(prover.exceeds(each.rounds * each.cost, thresholds.LEAST_ON_DEVICE) for each in inner):
        tracer.decline("the loops in it are kernels")
    return None


def _finish(tracer: LoopTracer, frame: _Variables) -> RecordedLoop:
    builder, prover, sweeps, device = tracer.builder, tracer.prover, tracer.sweeps, tracer.placement.home
    large = thresholds.LARGE_ARRAY if device is None else thresholds.LARGE_ON_DEVICE
    strips = in_strips(tracer) if device is None else {}
    sizes, serial_sizes = sweeps.sizes.copy(), sweeps.serial_sizes.copy()
    for each in sorted(strips, key=lambda each: -each.sizes.start):
        del sizes[each.sizes], serial_sizes[each.serial_sizes]
    if any(prover.exceeds(size, large) for size in {size.key: size for size in sizes}.values()):
        tracer.decline("its large arrays are quicker in kernels")
    if any(prover.exceeds(size, thresholds.LARGE_ON_ONE_CORE) for size in serial_sizes):
        tracer.decline("its large reductions are quicker in kernels")
    is_sure = not sweeps.has_guessed and not tracer.options.insists
    if is_sure and not strips and not prover.exceeds(sweeps.operations, thresholds.LEAST_OPERATIONS):
        tracer.decline("it is too short to gain")
    written = [each for each in tracer.inputs.arrays if each.view.roots & builder.written and each.view.writeable]
    tracer.inputs.require_apart(written)
    tracer.require_unchanged_apart()
    carriers = [*frame.homes.values(), *(carrier for _, _, carrier in tracer.cells.values())]
    outputs = [slot for each in carriers for slot in each.all_slots]
    outputs += [slot for log in tracer.logs.of.values() for slot in (*log.records, *log.elements)]
    tracer.logs.require_unchanged(kept := frozenset[int]().union(*(each.roots for each in carriers)))
    keeps = bool(tracer.logs.of or (sweeps.roots and kept))
    nest = pruned(Nest([*builder.start, *builder.body], [*tracer.inputs.parameters.values()], outputs, keeps))
    for passage, chosen in strips.items():
        tracer.independent[cut(nest, chosen)] = passage.line
    kernel = None if device is None else _on_device(tracer, nest, frame, device)
    checks = [each for each in statements_in(nest.body) if isinstance(each, Check)]
    if kernel is not None:
        return RecordedLoop(tracer, kernel, device, {}, written, bool(checks))
    nest = nest._replace(parameters=[*tracer.inputs.parameters.values()])  # with those of a kernel that was refused
    choose_lanes(nest.body)
    shared = [
        each.body for each in statements_in(nest.body) if isinstance(each, Repeat) and (each.cost or each.has_lanes)
    ]
    may_restart = any(builder.faults[each.fault - 1].function is None for each in checks)
    may_restart |= any(isinstance(each, Check) for body in shared for each in statements_in(body))
    copied = [_size(tracer, each) for each in written if may_restart and each.source is None]
    copied += [_size(tracer, each) * thresholds.LIST_TO_ARRAY for each in tracer.inputs.arrays if each.source]
    excess = sum(copied, sweeps.operations * -thresholds.COPIED_PER_OPERATION)
    if copied and is_sure and prover.exceeds(excess, 0):
        tracer.decline("it would copy more than it gains")
    overhead = sum(each.overhead(may_restart) for each in tracer.streams.values())
    if overhead and is_sure and not prover.exceeds(sweeps.operations, overhead / thresholds.OPERATION_TIME):
        tracer.decline("it is too short to gain")
    tracer.inputs.copy_lists()
    return RecordedLoop(tracer, nest, cpu(), frame.homes, written, may_restart)


def record_loop(
    split: SplitFunction,
    first: Piece,
    loop: Piece,
    function: types.FunctionType,
    variables: dict[str, Any],
    options: RecordingOptions,
) -> RecordedLoop:
    """From `first`, which is the loop or a part of its first line. The replay takes `variables` and `residence`."""
    lessons, pieces = Lessons(), first.block[first.block.index(first) : first.block.index(loop) + 1]
    for attempt in itertools.count(1):
        count, tracer = lessons.count, LoopTracer(Script(f"{VARIABLES}, {RESIDENCE}"), options, Experience(), lessons)
        frame = _Variables(tracer, split, function, variables, loop)
        is_traced = tracer.attempt(functools.partial(_trace, tracer, frame, pieces))
        if lessons.count == count:
            return (is_traced and tracer.attempt(functools.partial(_finish, tracer, frame))) or RecordedLoop(tracer)
        if attempt == _MOST_ATTEMPTS:
            break
        tracer.release()
    tracer.attempt(lambda: tracer.give_up("the types of its variables do not settle"))
    return RecordedLoop(tracer)
