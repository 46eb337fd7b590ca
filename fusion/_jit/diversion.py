"""When a call must run undecorated, whatever it does."""

import os
import sys
from collections.abc import Callable

from fusion._array.recording import rehearsed
from fusion.core.float_errors import are_asked_for

# Read once, on import, since replays do not look at the environment.
IS_DISABLED = os.environ.get("FUSION_DISABLE_JIT", "") not in ("", "0")
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd", "debugpy")
_tool_of: Callable[[int], str | None] = sys.monitoring.get_tool if hasattr(sys, "monitoring") else lambda tool: None
_DEBUGGER_ID = 0  # of `sys.monitoring`
_trace_function, _rehearsed = sys.gettrace, rehearsed.get


def is_diverted() -> bool:
    """Floating-point errors are asked for, a call is being explained, or a debugger is there to stop at its lines."""
    if _trace_function() is not None and _is_debugger(_trace_function()):
        return True
    return are_asked_for() or _rehearsed() or _tool_of(_DEBUGGER_ID) is not None


def _is_debugger(function: object) -> bool:
    kinds = type(getattr(function, "__self__", function)).__mro__
    return any(str(getattr(each, "__module__", "")).startswith(_DEBUGGERS) for each in (function, *kinds))
