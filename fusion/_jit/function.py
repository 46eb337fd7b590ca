"""A jitted function: replays the whole call, runs it split into regions, or leaves it as written."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from fusion._array.operands import PLAIN_ARRAYS, placements_among
from fusion._array.recording import rehearsed
from fusion._array.trace import Fallback, active
from fusion._jit import rehearsal
from fusion._jit.diversion import IS_DISABLED, is_diverted
from fusion._jit.explanation import Explanation, Report
from fusion._jit.obstacles import Cause, Experience, Obstacle, refusal
from fusion._jit.reader import RecordingOptions
from fusion._jit.regions import Region, record_call, with_sizes
from fusion._jit.replay import Writer
from fusion._jit.resting import Rests
from fusion._jit.running import Drivers, Run
from fusion._jit.script import AS_WRITTEN, OF_CALL, Replay, Script, Verdict
from fusion._jit.sites import Site, Variant, is_miss, shapes_of
from fusion._jit.source import definition_of
from fusion._jit.tape import Selected
from fusion._jit.tracer import Tracer
from fusion._jit.wrappers import Wrapper
from fusion._run.devices import Placement, checked_name, choose, default_name, use_device
from fusion.core.backend import DeviceInfo
from fusion.core.tracebacks import is_users, trim, trimming
from fusion.core.trees import Spec, leaves_of, map_tree

P = ParamSpec("P")
R = TypeVar("R")

_SPLIT = "the call is split"  # the name of a verdict, whose detail is the `Drivers` and the obstacle
_RAISES = "the call seems about to raise"  # likewise
_DECLINED = Verdict("the call runs as written, on its device")


class Library(Protocol):
    """Serves the calls that are given another library's arrays."""

    def serves(self, function: "Jitted[..., Any]", value: Any) -> bool: ...

    def call(self, function: "Jitted[..., Any]", args: Any, kwargs: dict[str, Any], device: Any) -> Any: ...

    def examine(self, function: "Jitted[..., Any]", args: Any, kwargs: dict[str, Any], device: Any) -> Any: ...


LIBRARIES: list[Library] = []


class Jitted(Wrapper, Generic[P, R]):
    """What `jit` returns."""

    _function: Callable[P, R]

    def __init__(self, function: Callable[P, R], device: str | None, fastmath: bool, strict: bool) -> None:
        super().__init__(function, device, fastmath, strict)
        self._site = Site()
        self._drivers: dict[Placement, Drivers] = {}
        self._rests = Rests()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            outcome = self._site.recent(args, kwargs, self._device)
            if type(outcome) is not Verdict:
                return outcome  # type: ignore[no-any-return]
            if outcome is AS_WRITTEN:
                return self._function(*args, **kwargs)
            return self._call(outcome, args, kwargs, self._device)  # type: ignore[no-any-return]
        except Exception as error:
            if is_users(error):
                trim(error)
            raise

    def _call(self, verdict: Verdict, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        """A call for which the most recent replay gave this verdict."""
        outcome: Any = verdict
        if is_miss(verdict):
            if is_diverted() or (IS_DISABLED and not self._is_operator):
                return self._as_written(args, kwargs, device)
            key, size = _shapes(args, kwargs)
            outcome = self._site.find(verdict, key, args, kwargs, device)
            if is_miss(outcome):
                if (library := library_of(self, args, kwargs)) is not None:
                    return library.call(self, args, kwargs, device)
                outcome = self._record(key, size, args, kwargs, device)
        if type(outcome) is not Verdict:
            return outcome
        if outcome.name is _SPLIT:
            drivers, obstacle = outcome.detail
            return self._run_split(drivers, obstacle, args, kwargs, device)
        result = self._as_written(args, kwargs, device)
        if outcome.name is _RAISES:  # but did not: the fault was the recording's
            variant, obstacle = outcome.detail
            if self._strict:
                raise refusal(obstacle.fallback)
            self._site.keep(_shapes(args, kwargs)[0], variant)
        return result

    def _as_written(self, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        with use_device(device) if device else contextlib.nullcontext():
            return self._function(*args, **kwargs)

    def _options(self, args: Any, kwargs: dict[str, Any], device: Any) -> RecordingOptions:
        homes = placements_among(leaves_of((args, kwargs)))
        placement = choose(device, homes)
        insists = self._strict or self._is_operator or placement.home is not None
        name = None if device is None else checked_name(device)
        return RecordingOptions(placement, self._fastmath, insists, name, {})

    def _attempt(self, options: RecordingOptions, experience: Experience, args: Any, kwargs: dict[str, Any]) -> Region:
        def record(sizes_vary: bool) -> Region:
            tracer = Tracer(Script(OF_CALL), options, experience)
            tracer.can_split = not self._is_operator and _may_have_source(self._function)
            tracer.sizing.is_on = sizes_vary
            return record_call(tracer, self if self._is_operator else self._function, args, kwargs)

        return with_sizes(experience, record)

    def _drivers_for(self, options: RecordingOptions) -> Drivers:
        return self._drivers.setdefault(options.placement, Drivers(self._function, options, self._strict))

    def _record(self, key: Hashable, size: int, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        if any(type(leaf) is Spec for leaf in leaves_of((args, kwargs))):
            raise TypeError("a Spec has no data: it is for explain(), validate() and is_supported()")
        site, options = self._site, self._options(args, kwargs, device)
        if not (options.insists or options.placement.named) and (otherwise := site.declines(key, size)) is not None:
            return otherwise
        region = self._attempt(options, site.experience, args, kwargs)
        variant = self._variant(region, device)._replace(is_general=region.tracer.script.ledger.is_open)
        obstacle = region.tracer.obstacle
        site.spent(key, size, variant, region.tracer.library_statements > 0)
        region.tracer.release()
        if obstacle is not None:
            if obstacle.error is not None and self._is_operator:
                raise obstacle.error
            obstacle = obstacle.lasting  # its error leads back to this frame
            if obstacle.cause is Cause.ERROR:
                return Verdict(_RAISES, (variant, obstacle))  # undecorated: its traceback has every variable
        site.keep(key, variant)
        outcome = variant.replay(args, kwargs, device)
        if not is_miss(outcome):
            return outcome
        barred = len(site.experience.barred)
        site.learn(outcome, variant.replay)
        has_learnt = len(site.experience.barred) > barred
        return self._record(key, size, args, kwargs, device) if has_learnt else _DECLINED

    def _pays(self, region: Region) -> bool:
        options = region.tracer.options
        if options.insists or options.placement.named or region.has_own_arrays or region.has_tasks:
            return True
        return region.has_kernels and region.gain(with_guards=False) > 0

    def _variant(self, region: Region, device: Any) -> Variant:
        tracer, script = region.tracer, region.tracer.script
        if tracer.obstacle is None and self._pays(region):
            if self._strict and region.fallbacks:
                raise refusal(region.fallbacks[0])
            lines = [*Writer(tracer, region.arrays, _DECLINED, None).lines, f"return {region.text}"]
            gain, constant_bytes = region.gain(with_guards=False), tracer.host.constant_bytes
            return Variant(self._replay(script, device, lines), _DECLINED, region.cost, gain, constant_bytes)
        if not tracer.options.insists:
            script.abridge()
        if tracer.obstacle is None:
            verdict = AS_WRITTEN
        elif self._is_operator:
            verdict = _DECLINED
        else:
            verdict = Verdict(_SPLIT, (self._drivers_for(tracer.options), tracer.obstacle.lasting))
        return Variant(self._verdict(script, device, verdict), verdict, region.cost, 0)

    def _verdict(self, script: Script, device: Any, verdict: Verdict) -> Replay:
        """A replay that only checks its guards."""
        return self._replay(script, device, [f"return {script.name(verdict)}"], may_divert=verdict is not AS_WRITTEN)

    def _replay(self, script: Script, device: Any, lines: list[str], may_divert: bool = True) -> Replay:
        """With the guards that every replay of a whole call begins with."""
        guards, script.lines = script.lines, []
        if self._is_operator:
            script.require(f"{script.call(active.get)} is None", f"device == {script.name(device)}")
        if device is None:
            script.require(f"{script.call(default_name)} == {script.name(default_name())}")
        if may_divert:
            script.require(f"not {script.call(is_diverted)}")
        script.lines += guards
        return script.function(lines)

    def _run_split(self, drivers: Drivers, obstacle: Obstacle, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        run = Run(drivers)
        if (driver := run.entered(self._function)) is None:
            if self._strict:
                raise refusal(_unsplit(obstacle))
            run.gain = -1
        if device is None:
            outcome = run.call(driver or self._function, args, kwargs)
        else:
            with use_device(device):
                outcome = run.call(driver or self._function, args, kwargs)
        if drivers.debt > 0:
            drivers.debt -= max(run.gain, 0)
        if run.gain < 0 and device is None and not drivers.options.insists:
            self._rest(args, kwargs)
        return outcome

    def _rest(self, args: Any, kwargs: dict[str, Any]) -> None:
        key = _shapes(args, kwargs)[0]
        last, replay = self._rests.begin(key, args, kwargs, lambda script: self._verdict(script, None, AS_WRITTEN))
        self._site.forget(last)
        self._site.keep(key, Variant(replay, AS_WRITTEN, 0, 0))

    def _where(self, reason: str) -> Fallback:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return Fallback(reason, code.co_filename, code.co_firstlineno) if code else Fallback(reason, "<unknown>", 0)

    @trimming
    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What a call with these arguments would do. No region is compiled or run, and no argument is changed.

        An argument may be a `Spec`. A function that is not one region is run once on copies, by NumPy but for its
        compiled loops.
        """
        return self._examine(args, kwargs, self._device)[0]

    def _examine(self, args: Any, kwargs: dict[str, Any], device: Any) -> tuple[Explanation, Any]:
        """The explanation, and the result with a `Spec` for each array."""
        if (library := library_of(self, args, kwargs)) is not None:
            return library.examine(self, args, kwargs, device)  # type: ignore[no-any-return]
        options = self._options(args, kwargs, device)
        experience = Experience(barred=set(self._site.experience.barred))
        region = self._attempt(options, experience, *map_tree(rehearsal.formal, (tuple(args), kwargs)))
        if (obstacle := region.tracer.obstacle) is None:
            report = Report()
            report.add(region, self._pays(region))
            report.fallbacks.update(dict.fromkeys(region.fallbacks))
            explanation = report.explanation(self._name, None)
            if Selected in map(type, region.arrays.values()):  # whose length only a run can tell
                return explanation, self._rehearsed(None, args, kwargs, device)
            return explanation, rehearsal.specs_of(region.value, region.tracer)
        if obstacle.error is not None and self._is_operator:
            raise obstacle.error
        return self._rehearse(options, obstacle, args, kwargs, device)

    def _rehearse(
        self, options: RecordingOptions, obstacle: Obstacle, args: Any, kwargs: dict[str, Any], device: Any
    ) -> tuple[Explanation, Any]:
        report = Report()
        run = Run(Drivers(self._function, options, self._strict), report)
        driver = None if self._is_operator or obstacle.cause is Cause.ERROR else run.entered(self._function)
        if driver is None:
            run.fall_back(obstacle.fallback if self._is_operator else _unsplit(obstacle))
        specs = self._rehearsed(driver, args, kwargs, device)
        for each in run.drivers.refusals.values():
            why = dataclasses.replace(each, reason=f"a loop stays in Python, since {each.reason}")
            report.python[each.filename, each.line_number] = why
        return report.explanation(self._name, obstacle.fallback), specs

    def _rehearsed(self, driver: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        """The result of a run on copies of the arguments, with a `Spec` for each array."""
        args, kwargs = map_tree(rehearsal.expendable, (tuple(args), kwargs))
        context = contextvars.copy_context()
        context.run(rehearsed.set, True)
        context.run(np.seterr, all="ignore")
        if driver is None:
            outcome = context.run(self._as_written, args, kwargs, device)
        else:
            outcome = context.run(driver, *args, **kwargs)
        return map_tree(rehearsal.spec_of, outcome)


def library_of(function: Jitted[..., Any], args: Any, kwargs: dict[str, Any]) -> Library | None:
    leaves = [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) not in PLAIN_ARRAYS]
    return next((each for each in LIBRARIES if any(each.serves(function, leaf) for leaf in leaves)), None)


def _shapes(args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, int]:
    return shapes_of((*args, *kwargs.values()))


def _may_have_source(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return True
    return definition_of(function.__code__, function.__globals__) is not None


def _unsplit(obstacle: Obstacle) -> Fallback:
    why = "and the function cannot be split there, so it runs in NumPy"
    advice = "Only a plain function whose source is in a file or a notebook, and that does not use `locals`, can be."
    return dataclasses.replace(obstacle.fallback, reason=f"{obstacle.fallback.reason}, {why}", advice=advice)


@overload
def jit(
    f: Callable[P, R], *, device: str | DeviceInfo | None = ..., fastmath: bool = ..., strict: bool = ...
) -> Jitted[P, R]: ...


@overload
def jit(
    *, device: str | DeviceInfo | None = ..., fastmath: bool = ..., strict: bool = ...
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(f: Any = None, *, device: str | DeviceInfo | None = None, fastmath: bool = False, strict: bool = False) -> Any:
    """Run a NumPy function as fused kernels. Use it as a decorator, bare or with arguments.

    It behaves as it does undecorated. Runs of array work are compiled, while side effects, branches on data and work
    that is too small to gain run as written. `.explain(*args)` says which is which.

    `device` is where it runs; by default, where its data is. `fastmath` allows contraction, reassociation,
    reciprocals and unrounded float16 intermediates. `strict` compiles work of any size, and raises `UnsupportedError`
    where array work would fall back to NumPy. Of nested jitted functions the outermost decides.
    """
    name = None if device is None else checked_name(device)
    if f is None:
        return functools.partial(jit, device=name, fastmath=fastmath, strict=strict)
    if isinstance(f, staticmethod | classmethod):
        return type(f)(Jitted(f.__func__, name, fastmath, strict))
    if not callable(f):
        raise TypeError(f"jit takes a function, not {f!r}; options go by keyword, as in jit(device='gpu')")
    return Jitted(f, name, fastmath, strict)
