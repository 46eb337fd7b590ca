"""The NumPy-like calls. Each is a jitted function of one operation, or records it if an operand is an `Array`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import is_foreign
from fusion._array.registry import IMPLEMENTATIONS, call_as
from fusion._array.trace import Trace, Unfused, active
from fusion._devices import checked_name, choose, default_name, use_device
from fusion._interop.libraries import belongs_to
from fusion._jit.entry import LIVE, STALE
from fusion._jit.explanation import Explanation
from fusion._jit.function import Jitted
from fusion._jit.rehearsal import spec_of
from fusion._jit.sandbox import Sandbox
from fusion._jit.signature import leaves_of, map_tree
from fusion._tracebacks import USER_ERRORS, trim, trimming
from fusion.core.backend import DeviceInfo
from fusion.core.errors import UnsupportedError

_SHARED_HELP = """\
`device=` is where it runs; by default, where its data is. `to=params` quantizes the result in the same kernel.
NumPy arguments give NumPy results, and an `Array` gives an `Array`."""
_SHARED_PARAMETERS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in ("device", "to")
]


class Operator(Jitted[..., Any]):
    """A function with NumPy's signature and results, plus `device=` and `to=`."""

    _traceable = None  # a trace calls it as it is
    _definition: Any = None  # of an operator that NumPy lacks

    def __init__(self, name: str, implementation: Callable[..., Any] | None, in_numpy: Any) -> None:
        def record(*args: Any, to: Any = None, **kwargs: Any) -> Any:
            foreign = any(map(is_foreign, (*args, *kwargs.values())))
            if foreign and self._definition is not None:
                from fusion._interop import operators

                value = operators.call(self, args, kwargs)
            else:
                value = call_as(implementation, in_numpy, args, kwargs)
            if to is None:
                return value
            from fusion import _quantization
            from fusion._ops.quantized import quantize

            return (_quantization.quantize if foreign else quantize)(value, to)

        record.__name__ = record.__qualname__ = name
        record.__module__ = "fusion"
        record.__doc__ = f"`numpy.{name}` with the same arguments and results, fused.\n\n{_SHARED_HELP}"
        self._in_numpy = in_numpy
        super().__init__(record, None, fastmath=False, strict=False)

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
            outcome = self._recent(args, kwargs, device)
            return self._dispatch(args, kwargs, device) if outcome is STALE or outcome is LIVE else outcome
        except USER_ERRORS as error:
            trim(error)
            raise

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: Any) -> Any:
        if active.get() is not None:
            if device is not None:
                checked_name(device)  # the jitted function around this call decides, but a misspelling is one still
            return self._function(*args, **kwargs)
        homes = [each._storage.placement for each in leaves_of((args, kwargs)) if isinstance(each, Array)]
        if not homes:
            return self._call(args, kwargs, device)
        choose(device, homes)  # refuses an Array that lives elsewhere
        return self._function(*args, **kwargs)

    def _better_in_numpy(self, attempt: Trace, leaves: list[Any]) -> None:
        """Never: with no trace around it, the function only records."""

    def _keeps_wrapping(self, foreign: list[Any]) -> bool:
        """Whether it is for us to keep labels and masks, since no library knows this operator."""
        return self._definition is not None and not any(belongs_to("pyopencl.array", each) for each in foreign)

    def _call_foreign(self, args: Any, kwargs: dict[str, Any], device: Any, foreign: list[Any]) -> Any:
        if not self._keeps_wrapping(foreign):
            return super()._call_foreign(args, kwargs, device, foreign)
        with use_device(device or default_name()):
            return self._function(*args, **kwargs)

    def _examine_foreign(
        self, args: Any, kwargs: dict[str, Any], device: Any, foreign: list[Any]
    ) -> tuple[Explanation, Any]:
        if not self._keeps_wrapping(foreign):
            return super()._examine_foreign(args, kwargs, device, foreign)
        from fusion._interop import operators

        parts: list[Explanation] = []
        with use_device(device or default_name()):
            outcome = operators.imitation(self, parts)(*args, **kwargs)
        kernels = [kernel for part in parts for kernel in part.kernels]
        fallbacks = [fallback for part in parts for fallback in part.fallbacks]
        return Explanation(self._name, kernels, fallbacks, None), map_tree(spec_of, outcome)

    @trimming
    def explain(self, /, *args: Any, device: str | DeviceInfo | None = None, **kwargs: Any) -> Any:
        return self._examine(args, kwargs, device)[0]

    def _in_sandbox(self, sandbox: Sandbox) -> Any:
        return self._function


def numpy_operator(name: str, module: Any = np) -> Operator:
    """Our form of one of NumPy's functions."""
    function = getattr(module, name)
    return Operator(name, IMPLEMENTATIONS[function], function)


def own_operator(definition: Callable[..., Any]) -> Operator:
    """An operator that NumPy lacks, from its definition on arrays."""

    @functools.wraps(definition)
    def in_numpy(*args: Any, **kwargs: Any) -> Any:
        try:
            return definition(*args, **kwargs)
        except Unfused as unfused:
            raise UnsupportedError(f"{definition.__name__} cannot run: {unfused}") from None

    operator = Operator(definition.__name__, definition, in_numpy)
    operator._definition = definition
    operator.__doc__ = f"{inspect.getdoc(definition)}\n\n{_SHARED_HELP}"
    return operator
