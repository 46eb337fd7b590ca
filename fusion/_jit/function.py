"""A jitted function: finds the replay for its arguments, records one, or runs live."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import call_untraced
from fusion._array.operands import PLAIN_ARRAYS, is_foreign
from fusion._array.recording import process_wide
from fusion._array.trace import Fallback, Trace, active
from fusion._devices import Placement, checked_name, choose, default_name, use_device
from fusion._interop.libraries import belongs_to
from fusion._jit import rehearsal
from fusion._jit.archive import Archive
from fusion._jit.entry import LIVE, STALE, Replay
from fusion._jit.explanation import Explanation, reports, reports_of_tape
from fusion._jit.live import LiveCall
from fusion._jit.replay import Writer
from fusion._jit.sandbox import Sandbox
from fusion._jit.signature import Spec, flatten_arguments, leaves_of, map_tree
from fusion._jit.tape import Tape
from fusion._tracebacks import USER_ERRORS, trim, trimming
from fusion.core.backend import DeviceInfo

P = ParamSpec("P")
R = TypeVar("R")

# A live call spends about 30 µs on each operation, in which NumPy gets through this many elements.
FEWEST_IN_LIVE_LOOP = 1 << 15


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    def __init__(self, function: Callable[P, R], device: str | None, fastmath: bool, strict: bool) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._device = device
        self._fastmath = fastmath
        self._strict = strict
        self._archive = Archive()
        self._recent: Replay = _declining

    @property
    def _traceable(self) -> Any:
        """What a trace runs when it meets this function."""
        return self._function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __repr__(self) -> str:
        return f"<jit {self._function!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            outcome = self._recent(args, kwargs, self._device)
            if outcome is STALE or outcome is LIVE:
                outcome = self._call(args, kwargs, self._device)
        except USER_ERRORS as error:
            trim(error)
            raise
        return outcome  # type: ignore[no-any-return]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        """A call that the most recent replay did not serve."""
        if (trace := active.get()) is not None:
            return trace.adapt(self._function)(*args, **kwargs)
        form, leaves = flatten_arguments(args, kwargs)
        kind = device or default_name(), form
        for replay in self._archive.candidates(kind, leaves):
            if (outcome := replay(args, kwargs, device)) is not STALE:
                break
        else:
            # Before a replay is made, whose key would keep these arguments alive.
            if foreign := _foreign_in(args, kwargs):
                return self._call_foreign(args, kwargs, device, foreign)
            replay = self._new_replay(kind, args, kwargs, leaves, device)
            outcome = replay(args, kwargs, device)
        if replay is _in_numpy:
            with use_device(device) if device else contextlib.nullcontext():
                return self._function(*args, **kwargs)
        if outcome is STALE or outcome is LIVE:
            return self._run_live(self._trace(process_wide, leaves, device), args, kwargs)
        self._recent = replay
        return outcome

    def _call_foreign(self, args: Any, kwargs: dict[str, Any], device: Any, foreign: list[Any]) -> Any:
        from fusion._interop import calls, for_pyopencl

        if any(belongs_to("pyopencl.array", each) for each in foreign):
            return for_pyopencl.call(self, args, kwargs, device)
        fused = calls.fused_call(self, args, kwargs, device, foreign)
        if not isinstance(fused, Fallback):
            return fused.run()
        self._trace(process_wide, [], device).note_fallback(fused)  # which raises if that is not allowed
        return call_untraced(self._function, args, kwargs)

    def _new_replay(self, kind: Hashable, args: Any, kwargs: dict[str, Any], leaves: list[Any], device: Any) -> Replay:
        if any(type(leaf) is Spec for leaf in leaves):
            raise TypeError("a Spec has no data: it is for explain(), validate() and is_supported()")
        tape = Tape()
        trace = self._trace(tape, leaves, device)
        if self._record(trace, tape, args, kwargs, leaves):

            def record_again(tape: Tape) -> bool:
                return self._record(self._trace(tape, leaves, device), tape, args, kwargs, leaves)

            return self._archive.learn(
                kind, leaves, tape, record_again, lambda tape: Writer(tape, args, kwargs, device).function()
            )
        if trace.obstacle is None:
            return _declining  # the function raised. Running it live raises again, with the effects that come before
        return self._archive.refuse(kind, leaves, _in_numpy if self._better_in_numpy(trace, leaves) else _declining)

    def _better_in_numpy(self, attempt: Trace, leaves: list[Any]) -> Fallback | None:
        """Why a call that cannot be replayed is not run live either, unless kernels were asked for."""
        insists = attempt.strict or attempt.placement.home is not None
        if insists or attempt.obstacle is None or any(isinstance(each, Array) for each in leaves):
            return None
        if attempt.visits_elements:
            why = "and so the whole function runs in NumPy"
        elif attempt.loops and attempt.elements < attempt.arrays * FEWEST_IN_LIVE_LOOP:
            why = "and a function with a loop over small arrays is then quicker in NumPy"
        else:
            return None
        return dataclasses.replace(attempt.obstacle, reason=f"{attempt.obstacle.reason}, {why}")

    def _trace(self, recording: Any, leaves: list[Any], device: Any) -> Trace:
        homes = [leaf._storage.placement for leaf in leaves if isinstance(leaf, Array) and leaf._role is Role.ARRAY]
        placement: Placement = choose(device, homes)
        return Trace(recording, placement, self._fastmath, self._strict, symbolic=recording is not process_wide)

    def _record(self, trace: Trace, tape: Tape, args: Any, kwargs: dict[str, Any], leaves: list[Any]) -> bool:
        """Try the function in a sandbox. If that fails, `trace.obstacle` says why, unless the function raised."""
        sandbox = Sandbox(trace, tape)
        return sandbox.attempt(lambda: tape.finish(sandbox.call(self, args, kwargs, leaves))) is not None

    def _in_sandbox(self, sandbox: Sandbox) -> Any:
        return sandbox.callee(self._function)

    def _where(self, reason: str) -> Fallback:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return Fallback(reason, code.co_filename, code.co_firstlineno) if code else Fallback(reason, "<unknown>", 0)

    def _run_live(self, trace: Trace, args: Any, kwargs: dict[str, Any]) -> Any:
        return LiveCall(trace, self._function, self._where).run(args, kwargs)

    @trimming
    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What a call with these arguments would do. No kernel is compiled or run, and no argument is changed.

        An argument may be a `Spec`. A function that cannot be replayed is run once, by NumPy, on copies.
        """
        return self._examine(args, kwargs, self._device)[0]

    def _examine(self, args: Any, kwargs: dict[str, Any], device: Any) -> tuple[Explanation, Any]:
        """The explanation, and the result with a `Spec` for each array."""
        if foreign := _foreign_in(args, kwargs):
            return self._examine_foreign(args, kwargs, device, foreign)
        name = self._name
        formal_args, formal_kwargs = map_tree(rehearsal.formal, (tuple(args), kwargs))
        leaves = flatten_arguments(formal_args, formal_kwargs)[1]
        tape = Tape()
        attempt = self._trace(tape, leaves, device)
        if self._record(attempt, tape, formal_args, formal_kwargs, leaves):
            return Explanation(name, reports_of_tape(tape), [], None), rehearsal.specs_of(tape.result, tape)
        if reason := self._better_in_numpy(attempt, leaves):
            return self._examine_undecorated(args, kwargs, reason, attempt.obstacle)
        trace = self._trace(process_wide, leaves, device)
        trace.dry, trace.strict = True, False
        with np.errstate(all="ignore"):
            outcome = self._run_live(trace, *map_tree(rehearsal.expendable, (args, kwargs)))
        explanation = Explanation(name, reports(trace.work), list(trace.fallbacks), attempt.obstacle)
        return explanation, map_tree(rehearsal.spec_of, outcome)

    def _examine_foreign(
        self, args: Any, kwargs: dict[str, Any], device: Any, foreign: list[Any]
    ) -> tuple[Explanation, Any]:
        from fusion._interop import calls, for_pyopencl

        if any(belongs_to("pyopencl.array", each) for each in foreign):
            args, kwargs = for_pyopencl.borrowed((args, kwargs))
            return self._examine(args, kwargs, device)
        fused = calls.fused_call(self, args, kwargs, device, foreign)
        if not isinstance(fused, Fallback):
            return fused.examine()
        return self._examine_undecorated(args, kwargs, fused, None)

    def _examine_undecorated(
        self, args: Any, kwargs: dict[str, Any], reason: Fallback, obstacle: Fallback | None
    ) -> tuple[Explanation, Any]:
        with np.errstate(all="ignore"):
            outcome = call_untraced(self._function, *map_tree(rehearsal.expendable, (args, kwargs)))
        return Explanation(self._name, [], [reason], obstacle), map_tree(rehearsal.spec_of, outcome)

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", repr(self._function))

    def __reduce__(self) -> Any:
        """By name where the name leads back here, as for any function; otherwise as the function and its options."""
        found: Any = inspect.getmodule(self._function)
        for part in getattr(self, "__qualname__", "<").split("."):
            found = getattr(found, part, None)
        if found is self and self.__module__ != "__main__":
            return self.__qualname__
        function = self._undecorated if found is self else self._function
        return Jitted, (function, self._device, self._fastmath, self._strict)

    @functools.cached_property
    def _undecorated(self) -> Any:
        """For a function of `__main__`, which cloudpickle must send by value, since its workers have another one.

        pickle goes by name, and the function's own name leads to us. This copy's name leads to the copy.
        """
        function: Any = self._function
        if type(function) is not types.FunctionType:
            return function
        twin = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
        twin.__module__, twin.__qualname__ = self.__module__, f"{function.__qualname__}._undecorated"
        return vars(self).setdefault("_undecorated", twin)  # of two threads' copies, the name can lead to only one


class _Bound:
    """A jitted method with its instance."""

    def __init__(self, function: Jitted[..., Any], instance: Any) -> None:
        self.__func__ = function
        self.__self__ = instance
        self.__doc__ = function.__doc__

    @property
    def _traceable(self) -> Any:
        return types.MethodType(self.__func__._function, self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._traceable)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Bound and other.__func__ is self.__func__ and other.__self__ is self.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__func__.__name__)  # type: ignore[attr-defined]


def _foreign_in(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    leaves = [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) not in PLAIN_ARRAYS]
    return [leaf for leaf in leaves if is_foreign(leaf) or belongs_to("pyopencl.array", leaf)]


def _declining(args: Any, kwargs: Any, device: Any) -> Any:
    """The replay of a call that must run live."""
    return LIVE


def _in_numpy(args: Any, kwargs: Any, device: Any) -> Any:
    """The replay of a call that runs undecorated."""
    return LIVE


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

    `device` is where it runs; by default, where its data is. `fastmath` allows contraction, reassociation,
    reciprocals and unrounded float16 intermediates. `strict` raises `UnsupportedError` where array work would fall
    back to NumPy. Of nested jitted functions the outermost decides.
    """
    name = None if device is None else checked_name(device)
    if f is None:
        return functools.partial(jit, device=name, fastmath=fastmath, strict=strict)
    if isinstance(f, staticmethod | classmethod):
        return type(f)(Jitted(f.__func__, name, fastmath, strict))
    if not callable(f):
        raise TypeError(f"jit takes a function, not {f!r}; options go by keyword, as in jit(device='gpu')")
    return Jitted(f, name, fastmath, strict)
