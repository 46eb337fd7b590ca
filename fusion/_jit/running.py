"""One call of a split function: its drivers visit their sites, which replay a region or leave a piece to Python."""

import dataclasses
import functools
import inspect
import math
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fusion._array.trace import Fallback
from fusion._jit import costs, effects, libraries, measured, purity, rounds
from fusion._jit.driver import VISITOR, driver_of
from fusion._jit.explanation import Report
from fusion._jit.loops.recording import record_loop
from fusion._jit.loops.visiting import refusal_of, variant_of
from fusion._jit.objects import class_attribute
from fusion._jit.obstacles import Cause, Obstacle, refusal
from fusion._jit.prospects import Prospect
from fusion._jit.reader import RecordingOptions
from fusion._jit.regions import GONE, RESIDENCE, Region, record_pieces
from fusion._jit.replay import Writer
from fusion._jit.residence import Residence
from fusion._jit.script import Verdict
from fusion._jit.sites import Site, Variant, is_miss, shapes_of
from fusion._jit.source import definition_of
from fusion._jit.splitting import Piece, SplitFunction, is_reflective, split_of
from fusion._jit.wrappers import is_bound, is_function, is_jitted
from fusion.core import float_errors
from fusion.core.collecting import uncollected
from fusion.core.sizes import today

# A loop over single elements is no kernel. A time step that sets its boundaries is no such loop.
_FREE_ACCESSES, _GAIN_PER_ACCESS = 256, 300
_INSISTED_GAIN = 1e6  # of a region whose kernels were asked for, so that its loop goes on
_NEWS = 10 * costs.MOST_LOSS  # while a call is explained, a loop goes on as long as it reaches new sites
_FREE_ENTRIES = 64  # into one function while the call loses, as in a recursion that has no array work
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


class Driver(NamedTuple):
    """A function's driver, and a site for each of its pieces. `cell` is the position of the driver's own cell."""

    split: SplitFunction
    code: types.CodeType
    cell: int
    sites: list[Site]
    loops: dict[int, Site]  # of the pieces at which a loop has been tried as machine code
    is_library: bool
    rounds: dict[int, rounds.Rounds]  # of each loop whose rounds could go together, by the first piece of its body


class Drivers:
    """What is kept from one call of a split function to the next, for one device."""

    def __init__(self, function: Any, options: RecordingOptions, strict: bool) -> None:
        self.options, self.strict = options, strict
        self.function, self.package = function, purity.package_of(function)
        self.debt = 0.0  # what recordings in libraries have cost, beyond what calls have gained since
        self.refusals: dict[Piece, Fallback] = {}  # why each loop is no machine code
        # By the ids of a function's code and globals, and the code that a library's wraps. The entry keeps them alive.
        self._found: dict[tuple[int, int, int], tuple[Driver | None, Any]] = {}

    def of(self, function: types.FunctionType, may_be_library: bool) -> Driver | None:
        code, namespace = function.__code__, function.__globals__
        wrapped = getattr(vars(function).get("__wrapped__"), "__code__", None) if may_be_library else None
        key = id(code), id(namespace), id(wrapped if wrapped and libraries.is_library(function) else None)
        if (found := self._found.get(key)) is None:
            if len(self._found) > _MOST_FUNCTIONS:
                self._found.clear()
            is_library = libraries.is_library(function) and function is not self.function
            if is_library and not may_be_library:
                return None
            found = self._found[key] = uncollected(self._compile, function, is_library), (code, namespace, wrapped)
        return None if found[0] is None or (found[0].is_library and not may_be_library) else found[0]

    def is_users(self, function: types.FunctionType) -> bool:
        is_library = purity.is_installed(function) and purity.package_of(function) != self.package
        is_library |= libraries.is_library(function) and function is not self.function
        return function is measured.bincount or (not is_library and not purity.is_closed(function))

    def _compile(self, function: types.FunctionType, is_library: bool) -> Driver | None:
        code = function.__code__
        if is_library and libraries.only_checks(function):
            return None
        definition = definition_of(code, function.__globals__) if is_library or self.is_users(function) else None
        if definition is None or is_reflective(definition):
            return None
        split = split_of(definition)
        driver = driver_of(split, code)
        if driver is None or VISITOR not in driver.co_freevars:
            return None
        if tuple(name for name in driver.co_freevars if name != VISITOR) != code.co_freevars:
            return None
        cell, sites = driver.co_freevars.index(VISITOR), [Site() for _ in split.pieces]
        return Driver(split, driver, cell, sites, {}, is_library, {} if is_library else rounds.of(split))


class Run:
    """With a `report`, the call is only being explained: regions are recorded for it, and all runs as written."""

    __slots__ = (
        "accesses",
        "balances",
        "drivers",
        "effort",
        "entries",
        "gain",
        "is_careful",
        "report",
        "residence",
        "token",
    )

    def __init__(self, drivers: Drivers, report: Report | None = None) -> None:
        home = drivers.options.placement.home
        self.drivers, self.report = drivers, report
        self.residence = None if home is None or report is not None else Residence(home)
        self.is_careful = home is not None or drivers.strict or report is not None
        self.gain = 0.0  # so far, over running undecorated
        self.token = object()  # stands for this call, and keeps nothing alive
        self.accesses = 0
        self.effort = 0.0  # that has gone into compiling the functions of libraries
        self.balances: dict[Piece, float] = {}  # of each loop
        self.entries: dict[int, int] = {}  # by the id of each driver

    @property
    def is_spent(self) -> bool:
        """Whether the rest of the libraries' functions must run as written, so that the call does not take too long."""
        return max(self.effort, self.drivers.debt) > costs.MOST_EFFORT_IN_LIBRARIES

    def call(self, driver: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.residence is None:
            return driver(*args, **kwargs)
        try:
            return driver(*args, **kwargs)
        finally:
            self.residence.fetch_all(shared_only=False)

    def entered(self, function: Any, prospect: Prospect | None = None) -> Any:
        """What to call instead of a function, so that it has regions too. None if it cannot.

        A library's needs a `prospect` that has not been tried, or that has paid.
        """
        kind = type(function)
        if kind is types.FunctionType:
            is_open = prospect is not None and (prospect.worth > 0 if prospect.is_tried else not self.is_spent)
            if (found := self.drivers.of(function, is_open)) is None:
                return None
            entries = self.entries[id(found)] = self.entries.get(id(found), 0) + 1
            if entries > _FREE_ENTRIES and self.gain < -costs.MOST_LOSS and not self.is_careful:
                return None
            trial = prospect if found.is_library and prospect is not None and not prospect.is_tried else None
            if trial is not None and entries == 1:
                self.effort += costs.SPLITTING * len(found.sites)
            cells = [*(function.__closure__ or ())]
            cells.insert(found.cell, types.CellType(Visitor(self, found, function, trial)))
            driver = types.FunctionType(found.code, function.__globals__, None, function.__defaults__, tuple(cells))
            driver.__kwdefaults__ = function.__kwdefaults__
            self.gain -= costs.ENTRY
            return driver
        if kind is types.BuiltinFunctionType:
            return None
        if is_bound(function):
            inner = self.entered(function.__func__, prospect)
            return inner and types.MethodType(inner, function.__self__)
        if kind is functools.partial:
            inner = self.entered(function.func, prospect)
            return inner and functools.partial(inner, *function.args, **function.keywords)
        if is_jitted(function):
            return self.entered(function._function)
        if kind is type and function.__new__ is object.__new__:
            inner = self.entered(class_attribute(function, "__init__"))
            return inner and functools.partial(_made, function, inner)
        declared = class_attribute(kind, "__call__")
        inner = self.entered(declared, prospect) if is_function(declared) else None
        return inner and types.MethodType(inner, function)

    def call_back(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A library calls a function of the user's, perhaps on a thread of its own."""
        run = self if self.residence is None else Run(self.drivers)
        return run.call(run.entered(function) or function, args, kwargs)

    def is_unsplit(self, function: Any) -> bool:
        """Whether this is a function of the user's that could not be entered."""
        function = getattr(function, "__func__", function)
        is_plain = type(function) is types.FunctionType and not function.__code__.co_flags & inspect.CO_GENERATOR
        return is_plain and self.drivers.is_users(function)

    def fall_back(self, fallback: Fallback) -> None:
        if self.report is not None:
            self.report.fallbacks[fallback] = None
        elif self.drivers.strict:
            raise refusal(fallback)


def _made(kind: type, initialise: Any, /, *args: Any, **kwargs: Any) -> Any:
    made: Any = object.__new__(kind)
    if (outcome := initialise(made, *args, **kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not {type(outcome).__name__!r}")
    return made


class Visitor:
    """What one running driver calls."""

    __slots__ = (
        *("__weakref__", "counters", "driver", "function", "large", "lends"),
        *("loops", "marks", "obstacle", "prospect", "run", "sites"),
    )
    locals = locals
    gone = GONE

    def __init__(self, run: Run, driver: Driver, function: types.FunctionType, prospect: Prospect | None) -> None:
        self.run, self.driver, self.function, self.sites = run, driver, function, driver.sites
        self.prospect = prospect  # of this call, if it is the first
        if prospect is not None:
            prospect.trial = weakref.ref(self)
        self.lends = False  # whether the piece that is running gives functions to a library that calls them
        self.loops = driver.loops
        self.obstacle: Obstacle | None = None
        self.marks: dict[int, float] = {}
        self.counters: dict[int, rounds.Counter | None] = {}  # of each `for` that is running
        self.large = -1  # the piece at which a region with a large gain last began

    def visit(self, number: int, variables: dict[str, Any]) -> tuple[int, int, dict[str, Any]]:
        run = self.run
        if float_errors.are_asked_for():
            outcome = Outcome(number, number + 1, _NOTHING, -costs.VISIT)
        elif number == self.large and (several := self._several_rounds(number, variables)):
            outcome = several
        elif (native := self._loop(number, variables) if number in self.loops else None) and native[0] > number:
            outcome = native
        else:
            outcome = self.sites[number].recent(variables, run.residence)
            if type(outcome) is Verdict:
                outcome = self._serve(outcome, number, variables)
            if native is None and outcome[4] is not None and number in self.driver.split.loops:
                outcome = self._record_loop(outcome, number, variables)
        done, stop, results, gain, self.obstacle, _, _ = outcome
        run.gain += gain
        if (
            gain > rounds.LEAST_GAIN
            and (loop := self.driver.rounds.get(number))
            and loop.is_hopeful
            and done == loop.end
        ):
            self.large = number
        if self.prospect is not None:
            self.prospect.gain += gain if gain > 0 else costs.COLD * gain
        if run.is_careful and done == number:
            self._before_python(outcome, variables)
        variables.clear()  # before Python 3.13 the frame keeps this dict, and so would keep its arrays
        return done, stop, results

    def callee(self, function: Any) -> Any:
        self.lends = self.obstacle is not None and not self.driver.is_library and libraries.calls_back(function)
        if self.obstacle is None or self.lends:
            return function
        entered = self._entered(function, prospect := self.obstacle.prospect)
        if prospect is not None:
            prospect.is_tried = True
            if entered is not None and self.prospect is not None:
                self.prospect.callees.append(prospect)
        return entered or function

    def lent(self, value: Any) -> Any:
        function = value.__func__ if type(value) is types.MethodType else value
        is_own = type(function) is types.FunctionType and self.run.drivers.of(function, may_be_library=False)
        return libraries.Callback(value, self.run.call_back) if is_own else value

    def _entered(self, function: Any, prospect: Prospect | None = None) -> Any:
        if function is not np.bincount or self.function is measured.bincount:
            return self.run.entered(function, prospect)
        return self._count

    def _count(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        pays = args and measured.driver_pays(args[0], run.is_careful, run.drivers.options.placement.backend.info.memory)
        if pays and (driver := run.entered(measured.bincount)) is not None:
            return driver(*args, **kwargs)
        if run.residence is not None:
            run.residence.fetch_all(shared_only=False)
        return np.bincount(*args, **kwargs)

    def enters(self, number: int, is_as_written: bool) -> bool:
        """At the start of a loop: whether it runs as written."""
        self.marks[number] = self.run.gain - self.run.balances.get(self.driver.split.pieces[number], 0)
        return is_as_written

    def gives_up(self, number: int) -> bool:
        """At the start of a round: whether the rest of the loop should run as written."""
        run = self.run
        balance = run.balances[self.driver.split.pieces[number]] = run.gain - self.marks[number]
        if balance > -costs.MOST_LOSS or (run.drivers.strict and run.report is None):
            return False
        if run.report is not None and run.accesses:
            run.fall_back(self._visits_elements(number))
        if run.residence is not None:
            run.residence.fetch_all(shared_only=False)
        return True

    def watched(self, number: int, iterable: Any) -> Any:
        if type(iterable) is range:
            self.counters[number] = counter = iter(iterable), iterable.step
            return counter[0]
        self.counters[number] = None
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

    def _visits_elements(self, number: int) -> Fallback:
        """With what keeps the innermost loop around this piece from being machine code."""
        pieces, refusals = self.driver.split.pieces, self.run.drivers.refusals
        here = Fallback("a loop visits single elements", self.function.__code__.co_filename, pieces[number].node.lineno)
        why = next((refusals[each] for each in pieces[number::-1] if each in refusals and each.end > number), None)
        return here if why is None else dataclasses.replace(why, reason=f"{here.reason} in Python, since {why.reason}")

    def _before_python(self, outcome: Outcome, variables: dict[str, Any]) -> None:
        run, obstacle = self.run, outcome.obstacle
        piece, *others = self.driver.split.pieces[outcome.done : outcome.stop]
        callee = effects.callee_of(piece, variables)
        is_entered = obstacle is not None and callee is not None and self._entered(callee) is not None
        if run.residence is not None and run.residence.has_copies:
            run.residence.share(effects.operands_of((piece, *others), variables))
            is_blind = outcome.is_known or is_entered or (not others and effects.is_blind(piece, variables))
            if not is_blind:
                self.call_back()
        run.accesses += outcome.accesses
        allowed = _FREE_ACCESSES + max(run.gain, 0) / _GAIN_PER_ACCESS
        if run.drivers.strict and run.report is None and run.accesses > allowed:
            run.fall_back(self._visits_elements(piece.number))
        if obstacle is None or is_entered or obstacle.cause is Cause.ERROR or self.driver.is_library:
            return
        if effects.works_on_arrays(piece, variables) or run.is_unsplit(callee):
            run.fall_back(obstacle.fallback)
        elif run.report is not None and not piece.inner:
            run.report.python.setdefault((obstacle.fallback.filename, obstacle.fallback.line_number), obstacle.fallback)

    def _several_rounds(self, number: int, variables: dict[str, Any]) -> Outcome | None:
        run, loop = self.run, self.driver.rounds[number]
        if run.report is not None:
            return None

        def record(pieces: list[Piece], site: Site) -> rounds.Recorded:
            where = self.driver.split, pieces, self.function, variables
            region, taken, arrays = record_pieces(
                *where, run.drivers.options, site.experience, run.residence, shortens=False
            )
            return region, arrays, functools.partial(self._variant, region, number, taken) if taken else None

        return loop.run(run.token, self.counters.get(loop.number), variables, run.residence, record)  # type: ignore[no-any-return]

    def _loop(self, number: int, variables: dict[str, Any]) -> Outcome | None:
        """What the loop that begins here gives as machine code. None if no replay applies."""
        site, run = self.loops[number], self.run
        outcome = site.recent(variables, run.residence)
        if type(outcome) is Verdict and is_miss(outcome := site.find(outcome, None, variables, run.residence)):
            return None
        run.gain += outcome[3] if outcome[0] == number else 0
        return outcome  # type: ignore[no-any-return]

    def _record_loop(self, otherwise: Outcome, number: int, variables: dict[str, Any]) -> Outcome:
        """No region can begin here."""
        run, split, site = self.run, self.driver.split, self.loops.setdefault(number, Site())
        if self.driver.is_library or site.declines(None, 0) is not None:
            return otherwise
        loop = split.loops[number]
        recorded = record_loop(split, split.pieces[number], loop, self.function, variables, run.drivers.options)
        variant = variant_of(recorded, loop, Outcome(number, number, _NOTHING, 0), run.report)
        if (reason := refusal_of(recorded)) is not None:
            run.drivers.refusals[loop] = reason
        elif recorded.nest is not None:
            run.drivers.refusals.pop(loop, None)
        recorded.tracer.release()
        site.spent(None, 0, variant)
        site.keep(None, variant)
        outcome = self._loop(number, variables)
        return outcome if outcome is not None and outcome[0] > number else otherwise

    def _serve(self, verdict: Verdict, number: int, variables: dict[str, Any]) -> Outcome:
        """A visit that the most recent replay did not serve."""
        site, run, split = self.sites[number], self.run, self.driver.split
        key, size = shapes_of(map(variables.get, site.variables))
        outcome = site.find(verdict, key, variables, run.residence)
        run.gain -= costs.SEARCH if self.prospect is None else 0
        if not is_miss(outcome):
            return outcome  # type: ignore[no-any-return]
        options = run.drivers.options
        if not options.insists and (outcome := site.declines(key, size)) is not None:
            run.gain -= costs.GUARD * site.guards(key)
            return outcome  # type: ignore[no-any-return]
        if self.driver.is_library and run.is_spent:
            run.gain -= costs.GUARD * site.guards(key)
            return Outcome(number, number + 1, _NOTHING, -costs.VISIT)
        region, pieces, arrays = record_pieces(
            split, split.pieces[number].following, self.function, variables, options, site.experience, run.residence
        )
        site.variables = site.variables or arrays
        key, size = shapes_of(map(variables.get, site.variables))
        variant = self._variant(region, number, pieces)
        if pieces and number in self.driver.rounds:
            self.driver.rounds[number].notice(region)
        site.spent(key, size, variant, region.tracer.library_statements > 0)
        if self.driver.is_library:
            run.effort += 2 * region.cost  # with the longer attempts before it
            run.drivers.debt += 2 * region.cost
        has_raised = region.tracer.obstacle is not None and region.tracer.obstacle.error is not None
        region.tracer.release()
        if not has_raised or not options.insists:  # its guards do not show what raised
            site.keep(key, variant)
        outcome = variant.replay(variables, run.residence)
        if is_miss(outcome):
            site.learn(outcome, variant.replay)
        return variant.otherwise if is_miss(outcome) else outcome  # type: ignore[no-any-return]

    def _variant(self, region: Region, number: int, pieces: list[Piece]) -> Variant:
        variant, script = self._written(region, number, pieces), region.tracer.script
        return variant._replace(is_general=script.ledger.is_open, guards=len(script.lines))

    def _written(self, region: Region, number: int, pieces: list[Piece]) -> Variant:
        run, tracer, script = self.run, region.tracer, region.tracer.script
        stop = pieces[-1].end if pieces else number + 1
        gain = region.gain(with_guards=True) - costs.VISIT if pieces else 0
        is_array_work = bool(pieces) and region.has_kernels and tracer.largest > 1
        insists = run.drivers.options.insists and is_array_work
        is_needed = bool(pieces) and (insists or region.has_own_arrays or region.has_tasks)
        kernels = region.kernels if pieces and self.driver.is_library else 0
        least = costs.least_gain_in_library(tracer.largest, kernels) if self.driver.is_library else costs.LEAST_GAIN
        may_gain = is_array_work or (bool(pieces) and tracer.library_statements > 0 and not self.driver.is_library)
        pays = is_needed or (may_gain and gain > least)
        if not pays and not run.drivers.options.insists:
            script.abridge()
        loss = -costs.VISIT - costs.GUARD * len(script.lines) - costs.PIECE * (stop - number)
        is_large = any(math.prod(each.shape) >= costs.FEWEST_IN_LIBRARY for each in tracer.given.values())
        obstacle = tracer.obstacle and tracer.obstacle.lasting._replace(prospect=Prospect() if is_large else None)
        otherwise = Outcome(number, stop, _NOTHING, loss, obstacle)
        if not pieces:
            return Variant(script.function([f"return {script.name(otherwise)}"]), otherwise, region.cost, 0)
        for fallback in () if self.driver.is_library else region.fallbacks:
            run.fall_back(fallback)
        if run.report is not None:
            run.gain += _NEWS if is_array_work else 0
            if is_array_work or pays:
                run.report.add(region, pays, pieces[0])
        if not pays or run.report is not None:
            as_written = otherwise._replace(accesses=0 if is_array_work else tracer.element_accesses, is_known=True)
            touched = [each.label for each in tracer.tape.inputs.values() if not each.late]
            touched += [each.label_ for each in tracer.host.operands]
            reads = run.residence is not None and (tracer.tape.steps or tracer.element_accesses)
            lines = [f"{RESIDENCE}.fetch({label})" for label in touched if reads]
            return Variant(script.function([*lines, f"return {script.name(as_written)}"]), otherwise, region.cost, 0)
        run.effort += costs.COMPILING * kernels
        if tracer.translator is not None and run.residence is not None:  # the library may copy data among the guards
            script.lines.insert(0, f"{RESIDENCE}.fetch_all(shared_only=False)")
        lines = Writer(tracer, region.arrays, otherwise, RESIDENCE if run.residence is not None else None).lines
        if region.exposes_arrays and run.residence is not None:
            lines.append(f"{RESIDENCE}.share()")
        credit = max(today(gain), _INSISTED_GAIN) if insists or region.has_tasks else gain
        lines.append(f"return {stop}, {stop}, {region.text}, {script.name(credit)}, None, 0, False")
        return Variant(script.function(lines), otherwise, region.cost, gain, tracer.host.constant_bytes)
