"""What is known while a nest is recorded: its statements so far, the frames of its functions, and the lessons.

What a variable holds at the start of a round depends on the rounds before. So a nest is recorded again until an attempt
has learnt nothing new.
"""

import ast
import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from fusion._array.operands import PLAIN_ARRAYS
from fusion._array.varying import Varying
from fusion._jit.expressions import StackFrame
from fusion._jit.loops import spelled, thresholds
from fusion._jit.loops.arithmetic import Arithmetic
from fusion._jit.loops.bounds import Polynomial, Prover
from fusion._jit.loops.builder import Builder, Place
from fusion._jit.loops.carriers import MIXED, Carrier, Form, Forms, Maybe, is_sequence, union, widened
from fusion._jit.loops.functions import Library
from fusion._jit.loops.inputs import Inputs
from fusion._jit.loops.integers import Integers
from fusion._jit.loops.scalars import KINDS, Dynamic, Number, Scalar, Unset, is_python
from fusion._jit.loops.sweeps import Sweeps
from fusion._jit.loops.views import UNDONE, Masked, View
from fusion._jit.namespaces import Surroundings
from fusion._jit.obstacles import Experience
from fusion._jit.pieces import HIDDEN
from fusion._jit.reader import RecordingOptions
from fusion._jit.scopes import parameters_of, scope_of
from fusion._jit.script import Script
from fusion._jit.splitting import Piece, SplitFunction
from fusion._jit.tracer import Tracer
from fusion._jit.values import MISSING, Method, Ref, Sort, is_ref
from fusion.core.nest import Block, Repeat, Statement, Sweep, Value

CELLS = "attributes"  # the place of their lessons


@dataclass(slots=True)
class Lessons:
    """`changed` are the caller's lists and attributes that the nest sets. `count` grows with each lesson."""

    forms: dict[Hashable, dict[Hashable, Form]] = field(default_factory=dict)
    changed: set[Hashable] = field(default_factory=set)
    count: int = 0
    roots: dict[Hashable, int] = field(default_factory=dict)

    def root(self, site: Hashable) -> int:
        """Those of the caller's arrays are their positions."""
        return self.roots.setdefault(site, -1 - len(self.roots))

    def learn(self, place: Hashable, name: Hashable, form: Form) -> Form:
        """The form that covers this one, and all that the variable has had there."""
        forms = self.forms.setdefault(place, {})
        wider = widened(union(forms[name], form), forms[name]) if name in forms else widened(form)
        self.count += name in forms and wider != forms[name]
        forms[name] = wider
        return wider

    def note(self, changed: Hashable) -> None:
        self.count += changed not in self.changed
        self.changed.add(changed)


class Rounds(Dynamic):
    """What a `for` goes through. `last` bound the round's number, and `held` are the arrays that the items come from.

    With `unrolls`, an item can be had only for a round that is known.
    """

    def __init__(
        self, count: Value, item: Callable[[Value], Any], last: tuple[Polynomial, ...], held: Any = ()
    ) -> None:
        self.count, self.item, self.last, self.held = count, item, last, held
        self.unrolls = False
        self.test: Callable[[Value], Any] | None = None  # whether a round has an item, if not all do
        self.bounds: tuple[Value, Value, Value] | None = None  # of a range, which can be gone through twice


class Sharing(NamedTuple):
    """Bounds on a loop whose rounds are independent."""

    rounds: Polynomial
    cost: Polynomial


@dataclass(eq=False)
class Passage:
    """A loop of the user's, with its `line`, its `cost`, and its share of what the sweeps have listed."""

    loop: Repeat | Block
    line: tuple[str, int]
    cost: Polynomial
    accesses: slice
    roots: slice
    sizes: slice
    serial_sizes: slice


def _unbound(name: str) -> None:
    raise UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")


def parts_in(value: Any) -> Iterator[Any]:
    """All that the value holds, containers aside."""
    kind = type(value)
    if is_sequence(value) or kind in (dict, slice):
        for item in (
            value.values() if kind is dict else (value.start, value.stop, value.step) if kind is slice else value
        ):
            yield from parts_in(item)
    elif kind in (Maybe, Method, Rounds, types.MethodType):
        yield value
        name = {Maybe: "value", Method: "owner", Rounds: "held"}.get(kind, "__self__")
        yield from parts_in(getattr(value, name))
    else:
        yield value


def holds(value: Any, *kinds: type) -> bool:
    return any(type(part) in kinds for part in parts_in(value))


def is_dynamic(value: Any) -> bool:
    return any(issubclass(type(part), Dynamic) for part in parts_in(value))


class LoopFrame(StackFrame):
    """A function that is being recorded. `piece` and `line` are where it has got to."""

    def __init__(self, tracer: "LoopRecorder", split: SplitFunction, surroundings: Surroundings) -> None:
        scope = scope_of(split.definition)
        super().__init__(scope._replace(locals=scope.locals | split.lowering.hidden), surroundings)
        self.tracer, self.split = tracer, split
        self.first = next(iter(parameters_of(split.definition)), None)
        self.piece: Piece = split.pieces[0]
        self.line = split.definition.lineno
        self.is_ours = surroundings.function.__module__ in spelled.MODULES

    def local(self, name: str) -> Any:
        return self.tracer.bound(name, self.values.get(name, MISSING))

    def set(self, name: str, value: Any) -> None:
        if name in self.split.captured:
            self.tracer.rebound.add(name)
        if name[0] != HIDDEN and type(value) is not Masked:
            is_iterator = isinstance(value, Iterator) or (type(value) is Rounds and value.bounds is None)
            value = self.tracer.give_up("an iterator is kept") if is_iterator else self.tracer.settled(value)
        self.values[name] = value


class LoopRecorder(Tracer):
    """Implements `Owner`. Arrays are `View`s here, and no array work goes to the tape."""

    def __init__(self, script: Script, options: RecordingOptions, experience: Experience, lessons: Lessons) -> None:
        super().__init__(script, options, experience)
        self.lessons = lessons
        self.builder = Builder(self.give_up, self.places)
        self.prover = Prover(self.require)
        self.integers = Integers(self.builder, self.prover)
        self.numbers = Arithmetic(self.builder, self.integers)
        self.sweeps = Sweeps(self.builder, self.integers, self)
        self.library = Library(self.numbers, self.sweeps, self.scalar, self.fixed)
        self.forms = Forms(self.numbers, self.as_scalar)
        self.inputs = Inputs(self, self.sweeps)
        self.frames: list[LoopFrame] = []
        self.path: list[Hashable] = []  # the calls and the unrolled rounds that lead to this point
        self.held: list[Any] = []  # by loops and by calls, beside what variables hold
        self.cells: dict[Hashable, tuple[Ref, str, Carrier]] = {}  # the attributes that are set
        # Their carriers, also of those that are not yet reached: each holds what the last round left in it.
        self.attributes = {key: Carrier(self.forms, form) for key, form in lessons.forms.get(CELLS, {}).items()}
        self.distinct: list[Value] = []  # integers that are another in each round of their loop
        self.shared: dict[Repeat, Sharing] = {}
        self.independent: dict[Repeat, tuple[str, int]] = {}  # the user's own loops among those, with their lines
        self.passages: list[Passage] = []  # those without other effects than on arrays, inner ones first
        self.last_loop: Repeat | None = None
        self.is_needless = False
        self.effects = 0  # other than writes to arrays, which keep the rounds of a loop in their order
        self.lines: set[tuple[str, int]] = set()
        self._unshared: dict[int, tuple[list[Any], list[Statement]]] = {}  # the nest's own lists, by id
        self._sites: dict[Hashable, int] = {}

    def places(self) -> tuple[Place, ...]:
        codes = [(frame.surroundings.function.__code__, frame.line) for frame in self.frames if not frame.is_ours]
        return tuple(Place(code.co_filename, code.co_name, line) for code, line in codes)

    @property
    def point(self) -> Hashable:
        return *self.path, self.frames[-1].piece

    def site(self) -> int:
        self._sites[self.point] = self._sites.get(self.point, 0) + 1
        return self.lessons.root((self.point, self._sites[self.point]))

    def decline(self, reason: str) -> NoReturn:
        """The loop could be machine code, but is better off in Python."""
        self.is_needless = True
        self.give_up(reason)

    def held_bases(self, root: int, afterwards: bool = False) -> list[Value]:
        """`afterwards` leaves out what only the current piece needs."""
        names = [x.piece.live if afterwards and x is self.frames[-1] else x.piece.needed for x in self.frames]
        values = [
            [x for name, x in frame.values.items() if name in own]
            for frame, own in zip(self.frames, names, strict=True)
        ]
        parts = parts_in([values, self.held, [*map(Carrier.read, self.attributes.values())]])
        arrays = [part.current if type(part) in UNDONE else part for part in parts]
        views = [view for each in arrays if type(each) in (View, *UNDONE) for view in each.sources]
        return list(dict.fromkeys(view.base for view in views if root in view.roots))

    def keep_in(self, key: Hashable, value: Any, what: str) -> Carrier:
        """The carrier for a part of the caller's object, which begins with this value."""
        form = self.lessons.learn(CELLS, key, self.forms.of(value))
        if key not in self.attributes or self.attributes[key].form != form:
            self.attributes[key] = Carrier(self.forms, form)
        if form is None:
            self.give_up(f"{what} is set to what is no number and no array")
        with self.builder.at_start():
            self.attributes[key].assign(value)
        return self.attributes[key]

    def share(
        self, loop: Repeat, cost: Polynomial, condition: Callable[[], Value | None], is_users: bool = False
    ) -> None:
        rounds = self.sweeps.most(loop.counter) + 1
        is_large = self.placement.home is not None or self.prover.exceeds(rounds * cost, thresholds.LEAST_SHARED)
        is_long = is_users and self.prover.exceeds(rounds, thresholds.LEAST_IN_LANES)
        if is_large or is_long:
            self.builder.block.pop()
            is_apart = condition()
            loop.has_lanes = is_long and is_apart is not None
            loop.unless = None if is_apart is None or is_apart.known else self.builder.negated(is_apart)
            if is_large and is_apart is not None:
                loop.cost = self.builder.choose(is_apart, self.inputs.computed(cost), self.sweeps.zero)
                self.shared[loop] = Sharing(rounds, cost)
            self.builder.emit(loop)

    @contextlib.contextmanager
    def passage(self, line: tuple[str, int]) -> Iterator[None]:
        """Around the writing of a loop."""
        sweeps, block = self.sweeps, self.builder.block
        lists: tuple[list[Any], ...] = sweeps.accesses, sweeps.roots, sweeps.sizes, sweeps.serial_sizes
        starts, written, cost, effects = [*map(len, lists)], len(block), sweeps.cost, self.effects
        yield
        loops = [each for each in block[written:] if isinstance(each, Repeat | Block | Sweep)]
        if len(loops) == 1 and not isinstance(loop := loops[0], Sweep) and effects == self.effects:
            self.passages.append(Passage(loop, line, sweeps.cost - cost, *map(slice, starts, map(len, lists))))

    @contextlib.contextmanager
    def within(self, step: Hashable, held: Any = None) -> Iterator[None]:
        self.path.append(step)
        self.held.append(held)
        try:
            yield
        finally:
            del self.path[-1], self.held[-1]

    def _stand_in(self, label: str, value: Any, holder: str | None = None) -> Any:
        if type(value) in PLAIN_ARRAYS:
            return self.inputs.array(label, value)
        if hasattr(type(value), "__array_function__"):
            self.give_up(f"there is no machine code for a {type(value).__name__}")
        return Ref(self, Sort.OBJECT, label, value)

    def operate(self, implementation: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> NoReturn:
        self.lacks(function)

    def spell(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Look into a function of `spelled`."""
        if type(function) is functools.partial:
            return self.spell(function.func, *function.args, *args, **kwargs)
        return self.inline(self.known(function), [*map(self.opened, args)], kwargs)

    def lacks(self, function: Any) -> NoReturn:
        self.give_up(f"there is no machine code for this use of {getattr(function, '__name__', 'a function')}")

    def as_scalar(self, value: Any) -> Scalar | None:
        kind = type(value)
        if kind is Varying:
            number = self.inputs.number(value)
        elif is_ref(value, Sort.PLAIN) and type(value.target_) is str:
            number = self.numbers.constant(self.pin(value))
        elif value is MISSING:
            number = Number(Unset, self.sweeps.zero)
        else:
            number = self.numbers.constant(value) if kind in KINDS else None
        return value if kind is Scalar else number and Scalar([number])

    def scalar(self, value: Any) -> Scalar:
        if (found := self.as_scalar(value)) is None:
            self.give_up("there is machine code only for numbers, and arrays and tuples of them")
        return found

    def whole(self, value: Value) -> Any:
        """As a Python integer."""
        return self.plain(Scalar([Number(int, value)]))

    def plain(self, value: Any) -> Any:
        """A number of Python's as itself, if it is known."""
        if type(value) is not Scalar or len(value.cases) > 1:
            return value
        kind, number = value.cases[0]
        return kind(number.known) if is_python(kind) and number.known is not None else value

    def fixed(self, value: Any) -> Any:
        if is_dynamic(value):
            self.give_up("an axis, a dtype or a step changes within a loop")
        return self.lower(self.pin(value))

    def settled(self, value: Any) -> Any:
        """With its array work done, so that it stays valid whatever is written."""
        if type(value) in UNDONE:
            return self.sweeps.stored(value)
        if type(value) is Rounds:
            self.settled(value.held)
        if type(value) is Method:
            return Method(self, self.settled(value.owner), value.name)
        if type(value) in (list, dict):
            for key in list(value if type(value) is dict else range(len(value))):
                value[key] = self.settled(value[key])
        elif is_sequence(value) and holds(value, *UNDONE):
            return tuple.__new__(type(value), map(self.settled, value))
        elif is_ref(value, Sort.OBJECT) and is_sequence(value.target_) and type(value.target_) is not list:
            return self.settled(self.opened(value)) if len(value.target_) <= thresholds.SHORT_AXIS else value
        return value

    def settle(self, names: frozenset[str]) -> None:
        """Those of the innermost function's variables."""
        values = self.frames[-1].values
        for name in sorted(names & values.keys()):
            if holds(values[name], *UNDONE):
                values[name] = self.settled(values[name])

    def bound(self, name: str, value: Any) -> Any:
        """What a variable holds, if it has a value."""
        if value is MIXED:
            self.give_up(f"{'a value' if name[0] == HIDDEN else name} is of another kind from round to round")
        if type(value) in UNDONE:
            return value.current
        scalar = value.absence if type(value) is Maybe else self.as_scalar(value) if value is MISSING else value
        if type(scalar) is not Scalar or all(case.kind is not Unset for case in scalar.cases):
            return value
        self.builder.check(self.numbers.has_kind(scalar, lambda kind: kind is not Unset), lambda: _unbound(name))
        if not (cases := [case for case in scalar.cases if case.kind is not Unset]):
            self.builder.abandon(f"{name} has no value")
        scalar = Scalar(cases, scalar.tag if len(cases) > 1 else None)
        return scalar if type(value) is not Maybe else Maybe(scalar, value.value) if len(cases) > 1 else value.value

    def there(self, value: Any) -> Any:
        """For a use that None has not."""
        if type(value) is not Maybe:
            return self.settled(value) if type(value) is Masked else value
        self.builder.check(self.numbers.has_kind(value.absence, lambda kind: kind is bool), None)
        return value.value

    def made(self, items: list[Any]) -> list[Any]:
        """A list of the nest's own can be changed only on the path that made it, with no branch or loop in between."""
        self._unshared[id(items)] = items, self.builder.block
        return items

    def require_unshared(self, container: Any) -> None:
        if self._unshared.get(id(container), (None, None))[1] is not self.builder.block:
            self.give_up(f"a {type(container).__name__} that the loop has made is changed in a branch or a loop")

    def freeze(self, value: Any) -> None:
        """From now on there may be copies of the lists in it, as where paths meet."""
        self._unshared.pop(id(value), None)
        inner = value.values() if type(value) is dict else value if is_sequence(value) else ()
        for each in [value.value] if type(value) is Maybe else inner:
            self.freeze(each)

    def is_comprehension(self, node: ast.For) -> bool:
        return all(each.id[0] == HIDDEN for each in ast.walk(node.target) if isinstance(each, ast.Name))
