"""Records the statements of a nest. A branch or a loop that depends on the data becomes one of the nest's."""

import ast
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from fusion._jit.expressions import OPERATORS, StackFrame
from fusion._jit.loops import spelled, thresholds
from fusion._jit.loops.builder import Unreachable
from fusion._jit.loops.carriers import Carrier, is_sequence, present, union
from fusion._jit.loops.independence import Independence
from fusion._jit.loops.iteration import items_of, like, rounds_of, short_count
from fusion._jit.loops.recorder import LoopRecorder, Rounds, is_dynamic
from fusion._jit.loops.scalars import Scalar
from fusion._jit.loops.views import View
from fusion._jit.scopes import Scope, bound_by
from fusion._jit.splitting import Piece
from fusion._jit.statements import Interpreter
from fusion._jit.values import MISSING
from fusion.core.dtypes import INT64
from fusion.core.nest import Block, Branch, Leave, Statement, Value, now

RESULT = ".result"  # the variable for the value of a call, or of an expression with a branch in it

State = dict[str, Any]


class Edge(NamedTuple):
    """A path, which ends with this list of statements."""

    block: list[Statement]
    state: State


@dataclass(eq=False)
class Exit:
    """The end of a block, at which the `live` variables are needed."""

    live: frozenset[str]
    block: Block = field(default_factory=Block)
    edges: list[Edge] = field(default_factory=list)


def _jumps(pieces: Sequence[Piece], kind: type) -> bool:
    """Whether a `break` or a `continue` among them is for the loop around them."""

    def blocks(piece: Piece) -> list[list[Piece]]:
        skipped = id(piece.node.body) if isinstance(piece.node, ast.For | ast.While) else None
        return [block for key, block in piece.inner.items() if key != skipped]

    return any(isinstance(each.node, kind) or any(_jumps(x, kind) for x in blocks(each)) for each in pieces)


class Flow(Interpreter):
    """Each way to run statements says whether a path comes out at their end."""

    tracer: LoopRecorder

    def __init__(self, tracer: LoopRecorder, frame: StackFrame) -> None:
        super().__init__(tracer, frame)
        self.builder, self.top = tracer.builder, tracer.frames[-1]
        self.is_users &= frame.surroundings.function.__module__ not in spelled.MODULES
        self.exits: dict[type, Exit | None] = {}  # for each kind of jump
        self.returns = 0

    def at(self, node: Any) -> None:
        super().at(node)
        if self.is_users:
            self.tracer.lines.add((self.filename, node.lineno))
        if self.frame.surroundings is self.top.surroundings:
            self.top.line = node.lineno

    def closure(self, definition: Any) -> NoReturn:
        self.tracer.give_up("a function is defined in a loop")

    def body(self, pieces: Sequence[Piece]) -> bool:
        for piece in pieces:
            self.top.piece = piece
            self.at(piece.node)
            if self.builder.values > thresholds.MOST_SIZE:
                self.tracer.give_up("the loop is too long to compile")
            if not self._path(functools.partial(self._piece, piece)):
                return False
        return True

    def _piece(self, piece: Piece) -> bool:
        control = getattr(self, f"run_{type(piece.node).__name__}", None)
        if control is None and piece.inner:
            self.unknown(piece.node)
        return self.run([piece.node]) is None if control is None else bool(control(piece, piece.node))

    def _path(self, action: Callable[[], bool]) -> bool:
        try:
            return action()
        except Unreachable:
            return False

    def condition(self, value: Any) -> bool | Value:
        truth = self.tracer.call(bool, value)
        return truth.cases[0].value if type(truth) is Scalar else bool(truth)

    def edge(self, live: frozenset[str]) -> Edge:
        values = self.top.values
        values |= {name: self.tracer.settled(values[name]) for name in sorted(live & values.keys())}
        return Edge(self.builder.block, dict(values))

    def join(self, edges: list[Edge], before: State, live: frozenset[str], since: int) -> bool:
        """Go on where these paths meet. `before` is the state in which they began, and `since` the time."""
        forms, joined = self.tracer.forms, {}
        for name in sorted({name for edge in edges for name in edge.state} & live):
            values = [edge.state.get(name, MISSING) for edge in edges]
            is_same = all(value is values[0] for value in values)
            if is_same and (values[0] is before.get(name) or not is_dynamic(values[0])):
                joined[name] = values[0]
                continue
            self.tracer.freeze(values)
            model = next((each for each in values if type(present(each)) is View or is_sequence(present(each))), None)
            carrier = Carrier(forms, functools.reduce(union, [forms.of(each, model, since) for each in values]), model)
            for edge, value in zip(edges, values, strict=True):
                with self.builder.appending(edge.block):
                    carrier.assign(value)
            joined[name] = carrier.read()
        self.top.values = joined
        return bool(edges)

    def fork(self, condition: bool | Value, arms: Sequence[Callable[[], bool]], live: frozenset[str]) -> bool:
        """The first arm if the condition holds, or else the second."""
        if isinstance(condition, bool):
            return arms[not condition]()
        self.tracer.settle(self.top.piece.needed)
        before, since, edges, piece = self.top.values, now(), [], self.top.piece
        branch = self.builder.emit(Branch(condition, [], []))
        for block, arm in zip((branch.then, branch.otherwise), arms, strict=True):
            self.top.values, self.top.piece = dict(before), piece
            with self.builder.inside(block):
                edges += [self.edge(live)] if self._path(arm) else []
        self.top.piece = piece
        return self.join(edges, before, live, since)

    def leavable(self, jump: type, live: frozenset[str], is_used: bool, action: Callable[[], bool]) -> bool:
        """Run statements, whose end can be reached by a kind of jump too."""
        outer, end = self.exits.get(jump), Exit(live) if is_used else None
        self.exits[jump] = end
        if end is None:
            goes_on = self._path(action)
        else:
            before, since = dict(self.top.values), now()
            with self.builder.inside(self.builder.emit(end.block).body):
                last = [self.edge(live)] if self._path(action) else []
            edges = [*end.edges, *last]
            if goes_on := len(edges) == 1 and edges[0].block is end.block.body:  # nothing jumps
                self.builder.block[-1:] = end.block.body
                self.top.values = {name: value for name, value in edges[0].state.items() if name in live}
            else:
                goes_on = self.join(edges, before, live, since)
                for edge in end.edges:
                    edge.block.append(Leave(end.block))
        self.exits[jump] = outer
        return goes_on

    def leave(self, jump: type) -> bool:
        end = self.exits.get(jump) or self.tracer.give_up("the loop leaves another that is around it")
        end.edges.append(self.edge(end.live))
        self.returns += jump is ast.Return
        return False

    def called(self) -> Any:
        """The value of the frame's function."""
        *pieces, last = self.top.split.body
        has_early = any(isinstance(each.node, ast.Return) and each is not last for each in self.top.split.pieces)

        def run() -> bool:
            if goes_on := self.body(pieces if isinstance(last.node, ast.Return) else [*pieces, last]):
                self.top.piece = last
                self.top.values[RESULT] = self.evaluate(last.node.value) if isinstance(last.node, ast.Return) else None
            return goes_on

        if not self.leavable(ast.Return, frozenset([RESULT]), has_early, run):
            raise Unreachable
        return self.top.values[RESULT]

    def run_Return(self, piece: Piece, node: ast.Return) -> bool:
        self.top.values[RESULT] = self.evaluate(node.value)
        return self.leave(ast.Return)

    def run_Break(self, piece: Piece, node: ast.Break | ast.Continue) -> bool:
        return self.leave(type(node))

    run_Continue = run_Break

    def run_Raise(self, piece: Piece, node: ast.stmt) -> bool:
        """Python runs the loop again to get here, so that it makes the error itself."""
        self.tracer.numbers.fail(None)
        return False

    def run_Assert(self, piece: Piece, node: ast.Assert) -> bool:
        holds = sys.flags.optimize or self.condition(self.evaluate(node.test))
        if isinstance(holds, Value):
            self.builder.check(holds, None)
        return holds is not False or self.run_Raise(piece, node)

    def run_Delete(self, piece: Piece, node: ast.Delete) -> NoReturn:
        self.unknown(node)

    def _blocks(self, piece: Piece, node: ast.If | ast.For | ast.While) -> tuple[list[Piece], list[Piece]]:
        return piece.inner[id(node.body)], piece.inner.get(id(node.orelse), [])

    def run_If(self, piece: Piece, node: ast.If) -> bool:
        arms = [functools.partial(self.body, block) for block in self._blocks(piece, node)]
        return self.fork(self.condition(self.evaluate(node.test)), arms, piece.live)

    def run_For(self, piece: Piece, node: ast.For | ast.While) -> bool:
        rounds = rounds_of(self.tracer, self.evaluate(node.iter)) if isinstance(node, ast.For) else None
        self.tracer.settle(piece.needed)
        body, otherwise = self._blocks(piece, node)
        breaks = rounds is None or _jumps(body, ast.Break)
        outer = self.exits.get(ast.Break)
        is_listing = isinstance(node, ast.For) and self.tracer.is_comprehension(node)

        def finish() -> bool:
            """The `else`, whose jumps are for the loop around this one."""
            own, self.exits[ast.Break] = self.exits[ast.Break], outer
            goes_on = self.body(otherwise)
            self.exits[ast.Break], self.top.piece = own, piece
            return goes_on

        def run() -> bool:
            count = None if rounds is None else rounds.count.known
            is_short = count is not None and count <= thresholds.MOST_UNROLLED
            with self.tracer.within(piece, rounds):
                if rounds is not None and (rounds.unrolls or (is_listing and is_short)):
                    goes_on = self._unrolled(piece, node, rounds)
                else:
                    goes_on = self._repeated(piece, node, rounds, finish)
            return goes_on and finish()

        if otherwise or is_listing or (rounds is not None and rounds.unrolls):
            return self.leavable(ast.Break, piece.live, breaks, run)
        with self.tracer.passage((self.filename, node.lineno)):
            return self.leavable(ast.Break, piece.live, breaks, run)

    run_While = run_For

    def _round(self, piece: Piece, node: ast.For | ast.While, item: Any) -> bool:
        body, self.top.piece, outer = piece.inner[id(node.body)], piece, self.builder.counters
        if isinstance(node, ast.For):
            self.assign(node.target, item)
            self.builder.counters = outer | self._counters(node)
        goes_on = self.leavable(ast.Continue, piece.again, _jumps(body, ast.Continue), lambda: self.body(body))
        self.builder.counters = outer
        return goes_on

    def _counters(self, node: ast.For) -> dict[str, Value]:
        names = sorted(bound_by([node.target]) - bound_by(node.body)) if self.top is self.tracer.frames[0] else []
        scalars = {name: each.cases for name in names if type(each := self.top.values[name]) is Scalar}
        return {
            name: x[0].value
            for name, x in scalars.items()
            if [case.kind for case in x] == [int] and x[0].value.dtype == INT64
        }

    def _item(self, piece: Piece, node: ast.For | ast.While, rounds: Rounds, counter: Value) -> bool:
        def run() -> bool:
            item, self.tracer.distinct = rounds.item(counter), []
            return self._round(piece, node, item)

        self.top.piece = piece
        return self.fork(rounds.test is None or self.condition(rounds.test(counter)), [run, lambda: True], piece.again)

    def _unrolled(self, piece: Piece, node: ast.For | ast.While, rounds: Rounds) -> bool:
        for n in range(short_count(self.tracer, rounds)):
            with self.tracer.within(n):
                if not self._item(piece, node, rounds, self.tracer.integers.constant(n)):
                    return False
        return True

    def _carriers(self, piece: Piece, place: Hashable) -> dict[str, Carrier]:
        """An array that a variable holds is taken to stay there, as after `u += step`, until that proves wrong."""
        tracer, entry, carriers = self.tracer, self.edge(piece.again).state, {}
        known = tracer.lessons.forms.get(place, {})
        for name in sorted(bound_by([piece.node]) & piece.again):
            value = entry.get(name, MISSING)
            if name in known or tracer.as_scalar(value) is not None:
                form = tracer.lessons.learn(place, name, tracer.forms.of(value, value, now()))
                carriers[name] = Carrier(tracer.forms, form, value)
                carriers[name].assign(value)
        tracer.freeze(entry)
        return carriers

    def _carry(self, piece: Piece, place: Hashable, carriers: dict[str, Carrier], entry: State, since: int) -> None:
        """From the end of a round to the start of the next."""
        tracer, lessons = self.tracer, self.tracer.lessons
        for name, value in self.edge(piece.again).state.items():
            old = entry.get(name, MISSING)
            if name in carriers:
                if lessons.learn(place, name, tracer.forms.of(value, old, since)) == carriers[name].form:
                    carriers[name].assign(value)
            elif name in piece.again and value is not old:
                lessons.learn(place, name, union(tracer.forms.of(old, old, since), tracer.forms.of(value, old, since)))
                lessons.count += 1

    def _repeated(self, piece: Piece, node: Any, rounds: Rounds | None, finish: Callable[[], bool]) -> bool:
        tracer, sweeps, place = self.tracer, self.tracer.sweeps, self.tracer.point
        carriers = self._carriers(piece, place)
        entry, since = self.top.values, now()
        accesses, roots, effects = len(sweeps.accesses), len(sweeps.roots), tracer.effects + self.returns
        with sweeps.repeating(*((None,) if rounds is None else (rounds.count, rounds.last))) as (loop, costs):
            self.top.values = entry | {name: each.read() for name, each in carriers.items()}
            tracer.distinct = distinct = [loop.counter]

            def run() -> bool:
                if rounds is not None:
                    return self._item(piece, node, rounds, loop.counter)
                arms = [lambda: True, lambda: finish() and self.leave(ast.Break)]
                holds = self.condition(self.evaluate(node.test))
                return self.fork(holds, arms, piece.needed) and self._round(piece, node, None)

            if self._path(run):
                self._carry(piece, place, carriers, entry, since)
        self.top.piece = piece
        is_ordered = carriers or self.exits[ast.Break] is not None or tracer.effects + self.returns != effects
        if not is_ordered:
            analysis = Independence(sweeps, since, distinct)
            own = sweeps.accesses[accesses:], set(sweeps.roots[roots:])
            tracer.share(loop, costs[0], functools.partial(analysis.condition, *own), is_users=True)
            loop.has_lanes &= not analysis.is_doubtful
        if loop.cost is not None:
            tracer.independent[loop] = self.filename, node.lineno
        tracer.last_loop = loop
        self.top.values = entry | {name: each.read() for name, each in carriers.items()}
        return rounds is not None

    def chosen(self, condition: Any, *arms: Callable[[], Any]) -> Any:
        """The value of the first if the condition holds, or else of the second."""

        def run(arm: Callable[[], Any]) -> bool:
            self.top.values[RESULT] = arm()
            return True

        live = self.top.piece.needed | self.top.piece.live | {RESULT}
        if not self.fork(self.condition(condition), [functools.partial(run, arm) for arm in arms], live):
            raise Unreachable
        return self.top.values.pop(RESULT)

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self.chosen(
            self.evaluate(node.test), lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
        )

    def _BoolOp(self, node: ast.BoolOp, start: int = 0) -> Any:
        value = self.evaluate(node.values[start])
        if start == len(node.values) - 1:
            return value
        arms = [lambda: self._BoolOp(node, start + 1), lambda: value]
        return self.chosen(value, *(arms if isinstance(node.op, ast.And) else arms[::-1]))

    def _Compare(self, node: ast.Compare, start: int = 0, left: Any = MISSING) -> Any:
        left = self.evaluate(node.left) if left is MISSING else left
        comparison, right = node.ops[start], self.evaluate(node.comparators[start])
        if isinstance(comparison, ast.In | ast.NotIn):
            outcome = self.do(node, bool, self.do(node, operator.contains, right, left))
            outcome = outcome if isinstance(comparison, ast.In) else self.do(node, operator.not_, outcome)
        else:
            outcome = self.do(node, OPERATORS[type(comparison)], left, right)
        if start == len(node.ops) - 1:
            return outcome
        return self.chosen(outcome, lambda: self._Compare(node, start + 1, right), lambda: outcome)

    def _GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp) -> Any:
        """One with a single `for` is evaluated where its items are used."""
        if not isinstance(node, ast.GeneratorExp) or len(node.generators) > 1:
            return super()._GeneratorExp(node)
        (clause,) = node.generators
        source = rounds_of(self.tracer, self.evaluate(clause.iter))
        scope = Scope(frozenset(bound_by([clause.target])), frozenset(), frozenset())

        def value(expression: ast.expr, counter: Value) -> Any:
            inner = Flow(self.tracer, StackFrame(scope, self.frame.surroundings, self.frame))
            inner.assign(clause.target, source.item(counter))
            return inner.evaluate(expression)

        rounds = like(Rounds(source.count, functools.partial(value, node.elt), source.last), source)
        rounds.unrolls |= source.count.known is not None and source.count.known <= thresholds.SHORT_AXIS
        rounds.test = functools.partial(value, ast.BoolOp(ast.And(), clause.ifs)) if clause.ifs else None
        return rounds

    def _List(self, node: ast.List) -> Any:
        return self.tracer.made(self.spread(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return frozenset(super()._Set(node))

    def rounds(self, node: ast.AST, iterable: Any, most: float | None = None) -> Iterator[Any]:
        """The items that are unpacked, or that a generator goes through."""
        tracer, iterable = self.tracer, self.tracer.there(iterable)
        if is_sequence(iterable) or isinstance(iterable, Iterator):
            return iter(list(iterable))
        is_unpacked = isinstance(node, ast.Tuple | ast.List) and ast.Starred not in map(type, node.elts)
        return iter(items_of(tracer, rounds_of(tracer, iterable), len(node.elts) if is_unpacked else None))  # type: ignore[attr-defined]
