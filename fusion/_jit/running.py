"""One call of a split function: its drivers visit their sites, which replay a region or leave a piece to Python."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from fusion._array.trace import Fallback
from fusion._jit import costs, effects, purity
from fusion._jit.driver import FRAME, driver_of
from fusion._jit.explanation import Report
from fusion._jit.objects import class_attribute, is_function
from fusion._jit.obstacles import Cause, Obstacle, refusal
from fusion._jit.reader import Options
from fusion._jit.regions import GONE, RESIDENCE, Region, record_pieces
from fusion._jit.replay import Writer
from fusion._jit.residence import Residence
from fusion._jit.script import Verdict
from fusion._jit.sites import Site, Variant, is_miss, shapes_of
from fusion._jit.source import definition_of
from fusion._jit.splitting import Piece, Split, head_of, is_reflective, split_of
from fusion.core import float_errors

# A loop over single elements is no kernel. A time step that sets its boundaries is no such loop.
_FREE_ACCESSES, _GAIN_PER_ACCESS = 256, 300
_INSISTED_GAIN = 1e6  # of a region whose kernels were asked for, so that its loop goes on
_NEWS = 10 * costs.MOST_LOSS  # while a call is explained, a loop goes on as long as it reaches new sites
_MOST_FUNCTIONS = 1024
_NOTHING: dict[str, Any] = {}


class Outcome(NamedTuple):
    """Of a visit: the pieces before `done` are done, with these `variables`, and those before `stop` run as written."""

    done: int
    stop: int
    variables: dict[str, Any]
    gain: float
    obstacle: Obstacle | None = None
    accesses: int = 0  # to single elements, in what runs as written
    is_known: bool = False  # whether what runs as written was recorded, so that it has no effect on other arrays


class Compiled(NamedTuple):
    """A function's driver, and a site for each of its pieces. `cell` is the position of the driver's own cell."""

    split: Split
    code: types.CodeType
    cell: int
    sites: list[Site]
    original: Any  # the code and the globals, whose ids are the key


class Program:
    """What is kept from one call of a split function to the next, for one device."""

    def __init__(self, function: Any, options: Options, strict: bool) -> None:
        self.options, self.strict = options, strict
        self.package = purity.package_of(function)
        self._compiled: dict[tuple[int, int], Compiled | Any] = {}

    def compiled(self, function: types.FunctionType) -> Compiled | None:
        code, namespace = function.__code__, function.__globals__
        key = id(code), id(namespace)
        if key not in self._compiled:
            if len(self._compiled) > _MOST_FUNCTIONS:
                self._compiled.clear()
            self._compiled[key] = self._compile(function) or [code, namespace]
        found = self._compiled.get(key)
        return found if type(found) is Compiled else None

    def is_users(self, function: types.FunctionType) -> bool:
        is_library = purity.is_installed(function) and purity.package_of(function) != self.package
        return not is_library and not purity.is_closed(function)

    def _compile(self, function: types.FunctionType) -> Compiled | None:
        code = function.__code__
        definition = definition_of(code, function.__globals__) if self.is_users(function) else None
        if definition is None or is_reflective(definition) or (driver := driver_of(split_of(definition), code)) is None:
            return None
        split = split_of(definition)
        if [name for name in driver.co_freevars if name != FRAME] != [
            *code.co_freevars
        ] or FRAME not in driver.co_freevars:
            return None
        sites = [Site() for _ in split.pieces]
        return Compiled(split, driver, driver.co_freevars.index(FRAME), sites, (code, function.__globals__))


class Run:
    """With a `report`, the call is only being explained: regions are recorded for it, and everything runs as written."""

    __slots__ = ("accesses", "balances", "gain", "is_careful", "program", "report", "residence")

    def __init__(self, program: Program, report: Report | None = None) -> None:
        home = program.options.placement.home
        self.program, self.report = program, report
        self.residence = None if home is None or report is not None else Residence(home)
        self.is_careful = home is not None or program.strict or report is not None
        self.gain = 0.0  # so far, over running undecorated
        self.accesses = 0
        self.balances: dict[Piece, float] = {}  # of each loop

    def call(self, driver: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.residence is None:
            return driver(*args, **kwargs)
        try:
            return driver(*args, **kwargs)
        finally:
            self.residence.fetch_all(shared_only=False)

    def entered(self, function: Any) -> Any:
        """What to call instead of a function of the user's, so that it has regions too. None if it cannot."""
        kind = type(function)
        if kind is types.FunctionType:
            if (compiled := self.program.compiled(function)) is None:
                return None
            cells = [*(function.__closure__ or ())]
            cells.insert(compiled.cell, types.CellType(Frame(self, compiled, function)))
            driver = types.FunctionType(compiled.code, function.__globals__, None, function.__defaults__, tuple(cells))
            driver.__kwdefaults__ = function.__kwdefaults__
            self.gain -= costs.ENTRY
            return driver
        if kind is types.BuiltinFunctionType:
            return None
        if kind is types.MethodType or getattr(kind, "_is_bound", False):
            return (inner := self.entered(function.__func__)) and types.MethodType(inner, function.__self__)
        if kind is functools.partial:
            return (inner := self.entered(function.func)) and functools.partial(
                inner, *function.args, **function.keywords
            )
        if getattr(kind, "_is_operator", None) is False:
            return self.entered(function._function)
        if kind is type and function.__new__ is object.__new__:
            return (inner := self.entered(class_attribute(function, "__init__"))) and functools.partial(
                _made, function, inner
            )
        declared = class_attribute(kind, "__call__")
        if not is_function(declared):
            return None
        return (inner := self.entered(declared)) and types.MethodType(inner, function)

    def is_unsplit(self, function: Any) -> bool:
        """Whether this is a function of the user's that could not be entered."""
        function = getattr(function, "__func__", function)
        is_function = type(function) is types.FunctionType and not function.__code__.co_flags & inspect.CO_GENERATOR
        return is_function and self.program.is_users(function)

    def fall_back(self, fallback: Fallback) -> None:
        if self.report is not None:
            self.report.fallbacks[fallback] = None
        elif self.program.strict:
            raise refusal(fallback)


def _made(kind: type, initialise: Any, /, *args: Any, **kwargs: Any) -> Any:
    made: Any = object.__new__(kind)
    if (outcome := initialise(made, *args, **kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not {type(outcome).__name__!r}")
    return made


class Frame:
    """What one running driver calls."""

    __slots__ = ("compiled", "function", "marks", "obstacle", "run", "sites")
    locals = locals
    gone = GONE

    def __init__(self, run: Run, compiled: Compiled, function: types.FunctionType) -> None:
        self.run, self.compiled, self.function, self.sites = run, compiled, function, compiled.sites
        self.obstacle: Obstacle | None = None
        self.marks: dict[int, float] = {}

    def visit(self, number: int, variables: dict[str, Any]) -> tuple[int, int, dict[str, Any]]:
        run = self.run
        if float_errors.are_asked_for():
            outcome = Outcome(number, number + 1, _NOTHING, -costs.VISIT)
        else:
            outcome = self.sites[number].recent(variables, run.residence)
            if type(outcome) is Verdict:
                outcome = self._serve(outcome, number, variables)
        done, stop, results, gain, self.obstacle, _, _ = outcome
        run.gain += gain
        if run.is_careful and done == number:
            self._before_python(outcome, variables)
        variables.clear()  # before Python 3.13 the frame keeps this dict, and so would keep its arrays
        return done, stop, results

    def callee(self, function: Any) -> Any:
        return function if self.obstacle is None else self.run.entered(function) or function

    def enters(self, number: int, is_as_written: bool) -> bool:
        """At the start of a loop: whether it runs as written."""
        self.marks[number] = self.run.gain - self.run.balances.get(self.compiled.split.pieces[number], 0)
        return is_as_written

    def gives_up(self, number: int) -> bool:
        """At the start of a round: whether the rest of the loop should run as written."""
        run = self.run
        balance = run.balances[self.compiled.split.pieces[number]] = run.gain - self.marks[number]
        if balance > -costs.MOST_LOSS or (run.program.strict and run.report is None):
            return False
        if run.report is not None and run.accesses:
            run.fall_back(self._at(number, "a loop visits single elements"))
        if run.residence is not None:
            run.residence.fetch_all(shared_only=False)
        return True

    def watched(self, iterable: Any) -> Any:
        return iterable if self.run.residence is None or not effects.is_watched(iterable) else self._watching(iterable)

    def _watching(self, iterable: Any) -> Iterator[Any]:
        self.call_back()
        for item in iterable:
            yield item
            del item
            self.call_back()

    def call_back(self) -> None:
        """Python is about to run code that the driver does not show."""
        if self.run.residence is not None:
            self.run.residence.fetch_all(shared_only=True)

    def _at(self, number: int, reason: str) -> Fallback:
        return Fallback(reason, self.function.__code__.co_filename, self.compiled.split.pieces[number].node.lineno)

    def _before_python(self, outcome: Outcome, variables: dict[str, Any]) -> None:
        run, obstacle = self.run, outcome.obstacle
        piece, *others = self.compiled.split.pieces[outcome.done : outcome.stop]
        callee = effects.callee_of(piece, variables)
        is_entered = obstacle is not None and callee is not None and run.entered(callee) is not None
        if run.residence is not None:
            run.residence.share(
                effects.operands_of([x for each in (piece, *others) for x in head_of(each.node)], variables)
            )
            if not (outcome.is_known or is_entered or (not others and effects.is_blind(piece, variables))):
                self.call_back()
        run.accesses += outcome.accesses
        if run.program.strict and run.report is None and run.accesses > _FREE_ACCESSES + run.gain / _GAIN_PER_ACCESS:
            run.fall_back(self._at(piece.number, "a loop visits single elements"))
        if obstacle is None or is_entered or obstacle.cause is Cause.ERROR:
            return
        if effects.works_on_arrays(piece, variables) or run.is_unsplit(callee):
            run.fall_back(obstacle.fallback)
        elif run.report is not None and not piece.inner:
            run.report.python.setdefault((obstacle.fallback.filename, obstacle.fallback.line_number), obstacle.fallback)

    def _serve(self, verdict: Verdict, number: int, variables: dict[str, Any]) -> Outcome:
        """A visit that the most recent replay did not serve."""
        site, run, split = self.sites[number], self.run, self.compiled.split
        key, size = shapes_of(map(variables.get, site.variables))
        outcome = site.find(verdict, key, variables, run.residence)
        run.gain -= costs.SEARCH
        if not is_miss(outcome):
            return outcome  # type: ignore[no-any-return]
        options = run.program.options
        if not options.insists and (outcome := site.declines(key, size)) is not None:
            return outcome  # type: ignore[no-any-return]
        region, pieces, arrays = record_pieces(
            split, split.pieces[number], self.function, variables, options, site.experience
        )
        site.variables = site.variables or arrays
        key, size = shapes_of(map(variables.get, site.variables))
        variant = self._variant(region, number, pieces)
        site.spent(key, size, variant)
        obstacle = region.tracer.obstacle
        if obstacle is None or obstacle.error is None or not options.insists:  # its guards do not show what raised
            site.keep(key, variant)
        outcome = variant.replay(variables, run.residence)
        if is_miss(outcome):
            site.learn(outcome, variant.replay)
        return variant.otherwise if is_miss(outcome) else outcome  # type: ignore[no-any-return]

    def _variant(self, region: Region, number: int, pieces: list[Piece]) -> Variant:
        run, tracer, script = self.run, region.tracer, region.tracer.script
        stop = pieces[-1].end if pieces else number + 1
        loss = -costs.VISIT - costs.GUARD * len(script.lines) - costs.PIECE * (stop - number)
        otherwise = Outcome(number, stop, _NOTHING, loss, tracer.obstacle)
        if not pieces:
            return Variant(script.function([f"return {script.name(otherwise)}"]), otherwise, region.cost, 0)
        for fallback in region.fallbacks:
            run.fall_back(fallback)
        gain = region.gain(with_guards=True) - costs.VISIT
        is_array_work = region.has_kernels and tracer.largest > 1
        insists = run.program.options.insists and is_array_work
        pays = insists or region.has_own_arrays or (is_array_work and gain > costs.LEAST_GAIN)
        if run.report is not None:
            run.gain += _NEWS * is_array_work
            if is_array_work or pays:
                run.report.add(region, pays, pieces[0])
        if not pays or run.report is not None:
            as_written = otherwise._replace(accesses=tracer.element_accesses * (not is_array_work), is_known=True)
            touched = [each.label for each in tracer.tape.inputs.values() if not each.late]
            touched += [each.label_ for each in tracer.host.operands]
            reads = run.residence is not None and (tracer.tape.steps or tracer.element_accesses)
            lines = [f"{RESIDENCE}.fetch({label})" for label in touched if reads]
            return Variant(script.function([*lines, f"return {script.name(as_written)}"]), otherwise, region.cost, 0)
        lines = Writer(tracer, region.arrays, otherwise, RESIDENCE if run.residence is not None else None).lines
        lines += [f"{RESIDENCE}.share()"] * (region.exposes_arrays and run.residence is not None)
        credit = max(gain, _INSISTED_GAIN) if insists else gain
        lines.append(f"return {stop}, {stop}, {region.text}, {script.name(credit)}, None, 0, False")
        return Variant(script.function(lines), otherwise, region.cost, gain, tracer.host.constant_bytes)
