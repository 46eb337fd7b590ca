"""Records a region: a whole call, or as many pieces of a split function as record cleanly."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from fusion._array.array import Array
from fusion._array.qarray import QArray
from fusion._array.recording import rehearsed
from fusion._array.trace import Fallback
from fusion._jit import costs
from fusion._jit.expressions import StackFrame
from fusion._jit.namespaces import Surroundings
from fusion._jit.obstacles import Cause, Experience
from fusion._jit.pieces import HIDDEN
from fusion._jit.reader import RecordingOptions
from fusion._jit.residence import Residence
from fusion._jit.results import Describer
from fusion._jit.scopes import parameters_of, scope_of
from fusion._jit.script import Script
from fusion._jit.splitting import Piece, SplitFunction
from fusion._jit.statements import Interpreter
from fusion._jit.tape import HostCall, Launches, Returned, Selected
from fusion._jit.tracer import Tracer
from fusion._jit.values import MISSING, Sort, is_ref

GONE: Any = type("Gone", (), {})()  # the value of a variable that a region has set, and that nothing will read
VARIABLES, RESIDENCE = "variables", "residence"  # the parameters of a piece's replay


class Region(NamedTuple):
    """`text` is the replay's expression for the result, once it has set the variables of `arrays`.

    If the tracer has an obstacle, nothing could be recorded. `value` is the stand-in for a whole call's result.
    """

    tracer: Tracer
    text: str = ""
    arrays: dict[str, Returned | Selected] = {}  # noqa: RUF012
    value: Any = None
    exposes_arrays: bool = False  # whether other code than the function's own statements could reach one of them

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step.fallback for step in self.tracer.tape.steps if isinstance(step, HostCall) and step.fallback]

    @property
    def has_kernels(self) -> bool:
        return any(isinstance(step, Launches) and step.work.plan.steps for step in self.tracer.tape.steps)

    @property
    def kernels(self) -> int:
        """How many different ones it has."""
        plans = [step.work.plan for step in self.tracer.tape.steps if isinstance(step, Launches)]
        return len({kernel for plan in plans for kernel in plan.kernels})

    @property
    def has_own_arrays(self) -> bool:
        """Whether it is given `Array`s or `QArray`s, which NumPy cannot work on."""
        return any(each.holder is not None for each in self.tracer.tape.inputs.values())

    @property
    def has_tasks(self) -> bool:
        """Whether it hands fused work to a library that runs it later."""
        return self.tracer.translator is not None and self.tracer.translator.has_tasks

    def gain(self, with_guards: bool) -> float:
        """What one replay saves. A function that is jitted itself would have made its own gain anyway."""
        tracer = self.tracer
        guards = len(tracer.script.lines) if with_guards or tracer.library_statements else 0
        python = costs.LIBRARY_STATEMENT * tracer.library_statements
        gain = costs.gain(tracer.numpy_time + python, tracer.numpy_growth, tracer.tape, guards)
        if tracer.already_gained:
            return min(gain, tracer.numpy_time - tracer.already_gained + costs.LEAST_GAIN)
        return gain

    @property
    def cost(self) -> float:
        """Of recording it."""
        trials = costs.TRIAL_ELEMENT * self.tracer.host.elements
        return costs.RECORDING + costs.RECORDING_PER_OPERATION * self.tracer.work + trials


def with_sizes(experience: Experience, record: Callable[[bool], Region]) -> Region:
    """Call `record(True)`, to let sizes vary; and if that meets an error, or is not to be tried, `record(False)`."""
    region = record(not experience.is_rigid and not rehearsed.get())
    if not region.tracer.needs_fixed_sizes:
        return region
    region.tracer.release()
    region = record(False)
    experience.is_rigid = region.tracer.obstacle is None or region.tracer.obstacle.error is None
    return region


def record_call(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Region:
    """The replay takes `args` and `kwargs`."""

    def record() -> Region:
        script = tracer.script
        script.require(
            f"len(args) == {len(args)}", f"tuple(kwargs) == {script.name(tuple(kwargs))}" if kwargs else "not kwargs"
        )
        labels = [script.variable() for _ in args]
        if args:
            script.lines.append(f"{', '.join(labels)}, = args")
        given = [tracer.admit(label, each) for label, each in zip(labels, args, strict=True)]
        named = {key: tracer.read(f"kwargs[{key!r}]", each) for key, each in kwargs.items()}
        value = tracer.call(tracer.known(function), *given, **named)
        tracer.node = None
        describer = Describer(tracer)
        return Region(tracer, describer.describe(value), describer.computed(with_writes=True), value)

    return tracer.attempt(record) or Region(tracer)


class _Variables(StackFrame):
    """The variables of a running driver, with what the region has set laid over them."""

    def __init__(
        self, tracer: Tracer, split: SplitFunction, function: types.FunctionType, variables: dict[str, Any]
    ) -> None:
        scope = scope_of(split.definition)
        names = scope.locals | split.lowering.hidden | frozenset(function.__code__.co_freevars)
        super().__init__(scope._replace(locals=names), Surroundings(tracer, function, None))
        self.first = next(iter(parameters_of(split.definition)), None)
        self.tracer, self.split, self.variables = tracer, split, variables
        self.free = function.__code__.co_freevars
        self.arrays: list[str] = []  # the variables that held one
        self.setters: dict[str, int] = {}  # the position of the last piece that set each
        self.position = 0

    def local(self, name: str) -> Any:
        if name in self.values or name not in self.variables:
            return super().local(name)
        value = self.tracer.read(f"{VARIABLES}[{name!r}]", self.variables[name])
        if (type(value) is Array or is_ref(value, Sort.LABELLED)) and name not in self.arrays:
            self.arrays.append(name)
        return value

    def set(self, name: str, value: Any) -> None:
        if name in self.free:
            self.tracer.give_up(f"{name}, which is not a local variable, is set")
        if name in self.split.captured:
            self.tracer.rebound.add(name)
        self.values[name], self.setters[name] = value, self.position


def record_pieces(
    split: SplitFunction,
    pieces: list[Piece],
    function: types.FunctionType,
    variables: dict[str, Any],
    options: RecordingOptions,
    experience: Experience,
    residence: Residence | None,
    shortens: bool = True,
) -> tuple[Region, list[Piece], tuple[str, ...]]:
    """The longest region that begins these pieces, its own pieces, and the variables in which it found arrays.

    The replay takes `variables` and `residence`, and its result is a dict of the variables that the region sets.
    Unless it `shortens`, it takes all the pieces or none, and plans them whole.
    """
    keeps_all = False
    frames: list[_Variables] = []

    def record(sizes_vary: bool) -> Region:
        tracer = Tracer(Script(f"{VARIABLES}, {RESIDENCE}"), options, experience)
        tracer.sizing.is_on, tracer.tape.may_loop = sizes_vary, shortens
        if residence is not None:
            tracer.assumptions.fetch = residence.fetch
        frames.append(_Variables(tracer, split, function, variables))
        return tracer.attempt(lambda: _record(tracer, frames[-1], pieces, keeps_all)) or Region(tracer)

    while True:
        region = with_sizes(experience, record)
        tracer, frame = region.tracer, frames.pop()
        if tracer.obstacle is None or frame.position == 0 or not shortens:
            return region, pieces if tracer.obstacle is None else [], tuple(frame.arrays)
        # If an error is about to be raised, its traceback should show every variable.
        keeps_all = tracer.obstacle.cause is Cause.ERROR
        pieces = pieces[: frame.position]
        tracer.release()


def _is_needed(name: str, after: Piece, keeps_all: bool) -> bool:
    return name in after.live or (keeps_all and name[0] != HIDDEN)


def _record(tracer: Tracer, frame: _Variables, pieces: list[Piece], keeps_all: bool) -> Region:
    """On an obstacle, `frame.position` is that of the piece before which the region must end."""
    interpreter, last = Interpreter(tracer, frame), pieces[-1]
    for frame.position, piece in enumerate(pieces):
        frame.stored = piece.stored
        if interpreter.run([piece.node]) is not None:
            tracer.give_up("a block is left early")
        # An array that is still held would be computed and stored along with a write to anything that it reads.
        frame.values |= {name: MISSING for name in frame.values if not _is_needed(name, piece, keeps_all)}
    describer, items, exposes = Describer(tracer), [], False
    for name, value in frame.values.items():
        if value is not MISSING:
            interpreter.at(pieces[frame.setters[name]].node)
            frame.position = frame.setters[name] or min(1, len(pieces) - 1)  # later pieces may be to blame
            items.append(f"{last.key(name)!r}: {describer.describe(value)}")
            exposes |= name in frame.split.exposed and issubclass(type(value), Array | QArray)
        elif name[0] != HIDDEN:
            items.append(f"{name!r}: {tracer.script.name(GONE)}")
    frame.position, tracer.node = len(pieces) // 2, None
    arrays = describer.computed(with_writes=True)
    return Region(tracer, "{" + ", ".join(items) + "}", arrays, None, exposes or describer.nests_arrays)
