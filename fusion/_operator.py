"""The NumPy-like calls. Each is a jitted function of one operation, or records it if an operand is an `Array`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.registry import IMPLEMENTATIONS, call_as
from fusion._array.trace import Unfused, active
from fusion._devices import choose
from fusion._jit.entry import LIVE, STALE
from fusion._jit.function import Jitted
from fusion._jit.sandbox import Sandbox
from fusion._jit.signature import leaves_of
from fusion.core.backend import DeviceInfo
from fusion.core.errors import UnsupportedError


class Operator(Jitted[..., Any]):
    """A function with NumPy's signature and results, plus `device=`."""

    _traceable = None  # a trace calls it as it is

    def __init__(self, name: str, implementation: Callable[..., Any] | None, in_numpy: Any) -> None:
        @functools.wraps(in_numpy, assigned=("__doc__",), updated=())
        def record(*args: Any, to: Any = None, **kwargs: Any) -> Any:
            value = call_as(implementation, in_numpy, args, kwargs)
            if to is None:
                return value
            from fusion._ops.quantized import quantize

            return quantize(value, to)

        record.__name__ = record.__qualname__ = name
        record.__module__ = "fusion"
        super().__init__(record, None, fastmath=False, strict=False)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self

    def __repr__(self) -> str:
        return f"<fusion operator {self._function.__name__}>"

    def __reduce__(self) -> str:
        return self._function.__name__

    def __call__(self, /, *args: Any, device: str | DeviceInfo | None = None, **kwargs: Any) -> Any:
        outcome = self._recent(args, kwargs, device)
        if outcome is not STALE and outcome is not LIVE:
            return outcome
        if active.get() is not None:
            return self._function(*args, **kwargs)
        homes = [each._storage.placement for each in leaves_of((args, kwargs)) if isinstance(each, Array)]
        if not homes:
            return self._call(args, kwargs, device)
        choose(device, homes)  # refuses an Array that lives elsewhere
        return self._function(*args, **kwargs)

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

    return Operator(definition.__name__, definition, in_numpy)
