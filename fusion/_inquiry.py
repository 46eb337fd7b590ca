"""Questions that can be answered without running anything."""

from dataclasses import dataclass
from typing import Any

from fusion._jit.explanation import Explanation
from fusion._jit.function import Jitted
from fusion._jit.obstacles import refusal
from fusion.core.backend import DeviceInfo
from fusion.core.counters import counters


@dataclass(frozen=True, slots=True)
class Stats:
    """Kernels compiled, loaded from the disk cache, and run (not transfers or table builds), in this process."""

    compiles: int
    cache_loads: int
    launches: int


def stats() -> Stats:
    """A snapshot of the counters."""
    return Stats(counters.compiles, counters.cache_loads, counters.launches)


def _examine(op: Any, args: Any, device: Any, attributes: dict[str, Any]) -> tuple[Explanation, Any]:
    if hasattr(op, "__self__") and isinstance(getattr(op, "__func__", None), Jitted):
        op, args = op.__func__, (op.__self__, *args)
    function = op if isinstance(op, Jitted) else Jitted(op, None, fastmath=False, strict=False)
    explanation, result = function._examine(args, attributes, device or function._device)
    if function._strict and explanation.fallbacks:
        raise refusal(explanation.fallbacks[0])
    return explanation, result


def _check_callable(op: Any) -> None:
    if not callable(op):
        raise TypeError(f"expected an operator or a jitted function, not {op!r}")


def validate(op: Any, /, *args: Any, device: str | DeviceInfo | None = None, **attributes: Any) -> Any:
    """The `Spec` of what `op(*args, **attributes)` would return, or the error that it would raise.

    An argument may be a `Spec`. No kernel is compiled or run.
    """
    _check_callable(op)
    return _examine(op, args, device, attributes)[1]


def is_supported(op: Any, /, *args: Any, device: str | DeviceInfo | None = None, **attributes: Any) -> bool:
    """Whether `op(*args, **attributes)` is valid and would run wholly as kernels on that device.

    An argument may be a `Spec`. No kernel is compiled or run.
    """
    _check_callable(op)
    try:
        return not _examine(op, args, device, attributes)[0].fallbacks
    except Exception:
        return False
