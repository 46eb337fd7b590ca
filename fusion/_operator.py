"""The NumPy-like calls. Each is a jitted function of one operation, or records it if an operand is an `Array`."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.adoption import adopted, with_scalars_adopted
from fusion._array.array import Array
from fusion._array.bfloat16 import TAKING_BFLOAT16, in_float32, takes_bfloat16
from fusion._array.calls import call_as
from fusion._array.fallback import map_leaves
from fusion._array.operands import PLAIN_ARRAYS, is_foreign, placements_among, refuse_complex
from fusion._array.qarray import QArray
from fusion._array.registry import IMPLEMENTATIONS, TAKING_SIZES, takes_sizes
from fusion._array.trace import Unfused, active
from fusion._array.transfer import asarray
from fusion._jit.function import Jitted, library_of
from fusion._jit.script import Verdict
from fusion._ops.quantized import quantize
from fusion._run.devices import choose, use_device
from fusion.core import float_errors
from fusion.core.backend import DeviceInfo
from fusion.core.collecting import uncollected
from fusion.core.dtypes import is_storable
from fusion.core.errors import UnsupportedError
from fusion.core.tracebacks import USER_ERRORS, trim, trimming
from fusion.core.trees import leaves_of, map_tree

_SHARED_HELP = """\
`device=` is where it runs; by default, where its data is. `to=params` quantizes the result in the same kernel.
NumPy arguments give NumPy results, and an `Array` gives an `Array`."""
_SHARED_PARAMETERS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in ("device", "to")
]


class Operator(Jitted[..., Any]):
    """A function with NumPy's signature and results, plus `device=` and `to=`."""

    _is_operator = True
    _definition: Any = None  # of an operator that NumPy lacks
    _help = _SHARED_HELP

    def __init__(self, name: str, implementation: Callable[..., Any] | None, in_numpy: Any) -> None:
        """The name may begin with that of an extension, as in `linalg.solve`."""

        def record(*args: Any, to: Any = None, **kwargs: Any) -> Any:
            value = self._apply(implementation, args, kwargs)
            return value if to is None else quantize(value, to)

        record.__module__, _, record.__name__ = f"fusion.{name}".rpartition(".")
        record.__qualname__ = record.__name__
        how = ", fused" if implementation else ". It has no kernel"
        record.__doc__ = f"`numpy.{name}` with the same arguments and values{how}.\n\n{self._help}"
        if implementation in TAKING_SIZES:
            takes_sizes(record)
        self._in_numpy = in_numpy
        super().__init__(record, None, fastmath=False, strict=False)

    def _apply(self, implementation: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
        return call_as(implementation, self._in_numpy, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        try:
            parameters = list(inspect.signature(self._in_numpy).parameters.values())
        except ValueError:  # older versions of NumPy give none for what is written in C
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        own = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("device", "to")]
        return inspect.Signature(sorted([*own, *_SHARED_PARAMETERS], key=lambda each: each.kind))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self

    def __repr__(self) -> str:
        return f"<fusion operator {self._function.__name__}>"

    def __reduce__(self) -> str:
        return self._function.__name__

    def __call__(self, /, *args: Any, device: str | DeviceInfo | None = None, **kwargs: Any) -> Any:
        try:
            outcome = self._site.recent(args, kwargs, device)
            return self._dispatch(outcome, args, kwargs, device) if type(outcome) is Verdict else outcome
        except USER_ERRORS as error:
            trim(error)
            raise

    def _dispatch(self, verdict: Verdict, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        if active.get() is not None:
            return self._function(*args, **kwargs)
        leaves = leaves_of((args, kwargs))
        homes = placements_among(leaves)
        if not homes or (self._definition is not None and any(map(is_foreign, leaves))):
            return self._call(verdict, args, kwargs, device)
        placement = choose(device, homes)  # refuses an Array that lives elsewhere
        return with_scalars_adopted(self._lazily(args, kwargs), placement)

    def _lazily(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator that NumPy lacks has no floating-point errors to report."""
        if self._definition is None or not float_errors.are_asked_for():
            return self._function(*args, **kwargs)
        with float_errors.unasked():
            return self._function(*args, **kwargs)

    def _as_written(self, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        """NumPy's own function, or for one that it lacks, the work on `Array`s."""
        if self._definition is None:
            kwargs = dict(kwargs)
            to = kwargs.pop("to", None)
            args, kwargs = map_leaves(_real_values, (tuple(args), kwargs))
            value = self._in_numpy(*args, **kwargs)
            return value if to is None else own_operator(quantize)(value, to, device=device)
        if (library := library_of(self, args, kwargs)) is not None:
            return library.call(self, args, kwargs, device)
        name = choose(device, []).backend.info.name
        lazy = map_tree(lambda x: asarray(x, device=name) if _can_be_array(x) else x, (tuple(args), kwargs))
        return map_tree(_in_host_memory, self._lazily(*lazy))

    @trimming
    def explain(self, /, *args: Any, device: str | DeviceInfo | None = None, **kwargs: Any) -> Any:
        return self._examine(args, kwargs, device)[0]


class Relocator(Operator):
    """Its `device=` is where the result is to be, wherever the `Array` that it is given lives."""

    def _dispatch(self, verdict: Verdict, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        if device in (None, "auto") or active.get() is not None or not placements_among(leaves_of((args, kwargs))):
            return super()._dispatch(verdict, args, kwargs, device)
        return _moved(super()._dispatch(verdict, args, kwargs, None), device)


class Creator(Operator):
    """Makes an `Array` from numbers."""

    _help = """\
The result is an `Array`, on `device=` or else where `asarray` would put it. `to=params` quantizes it."""

    def _apply(self, implementation: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
        return map_leaves(adopted, super()._apply(implementation, args, kwargs))

    def _dispatch(self, verdict: Verdict, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        if active.get() is not None:
            return self._function(*args, **kwargs)
        with use_device(device) if device else contextlib.nullcontext():
            return _moved(self._function(*args, **kwargs), device)


class Clipper(Operator):
    """The array API standard lets `min` come by position without `max`, which NumPy refuses."""

    def _apply(self, implementation: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) == 2 and not kwargs.keys() & {"a_max", "min"}:
            args, kwargs = args[:1], {"min": args[1], **kwargs}
        return super()._apply(implementation, args, kwargs)


class ReplayedOperator(Operator):
    """Our own Python, which runs on stand-ins as it is. It is replayed on `Array`s too, and its integers are sizes."""

    def __init__(self, definition: Callable[..., Any]) -> None:
        super().__init__(definition.__name__, definition, definition)
        self._definition = definition
        takes_sizes(self._function)
        takes_bfloat16(definition)

    def _dispatch(self, verdict: Verdict, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        with float_errors.unasked():
            return self._call(verdict, args, kwargs, device)

    def _record(self, *args: Any) -> Any:
        return uncollected(super()._record, *args)


def _moved(value: Any, device: Any) -> Any:
    if device in (None, "auto"):
        return value
    return map_tree(lambda each: each.to_device(device) if isinstance(each, Array) else each, value)


def _can_be_array(value: Any) -> bool:
    return type(value) in PLAIN_ARRAYS and is_storable(value.dtype.newbyteorder("="))


def _in_host_memory(value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    return np.array(value)[()] if value._is_scalar else np.array(value)


def _real_values(value: Any) -> Any:
    """Read-only, since a write would be lost."""
    return np.broadcast_to(np.asarray(value), value.shape) if type(value) is QArray else value


def numpy_operator(name: str, module: Any = np, kind: type[Operator] = Operator) -> Operator:
    """Our form of one of NumPy's functions: its kernels if it has any, and else the fallback."""
    function = functools.reduce(getattr, name.split("."), module)
    return kind(name, IMPLEMENTATIONS.get(function), function)


def respelled(name: str, spelling: Callable[..., Any], kind: type[Operator] = Operator) -> Operator:
    """A function whose arguments in the array API standard are not NumPy's. `spelling` calls NumPy's."""
    operator = kind(name, spelling, spelling)
    takes_bfloat16(spelling)
    operator.__doc__ = f"{inspect.getdoc(spelling)}\n\n{operator._help}"
    return operator


@functools.cache
def own_operator(definition: Callable[..., Any]) -> Operator:
    """An operator that NumPy lacks, from its definition on arrays of real numbers."""

    widens = definition not in TAKING_BFLOAT16

    @takes_bfloat16
    @functools.wraps(definition)
    def on_reals(*args: Any, **kwargs: Any) -> Any:
        for leaf in leaves_of((args, kwargs)):
            refuse_complex(leaf)
        return in_float32(definition, *args, **kwargs) if widens else definition(*args, **kwargs)

    @functools.wraps(definition)
    def in_numpy(*args: Any, **kwargs: Any) -> Any:
        try:
            return on_reals(*args, **kwargs)
        except Unfused as unfused:
            raise UnsupportedError(f"{definition.__name__} cannot run: {unfused}") from None

    operator = Operator(definition.__name__, on_reals, in_numpy)
    operator._definition = definition
    operator.__doc__ = f"{inspect.getdoc(definition)}\n\n{_SHARED_HELP}"
    return operator
