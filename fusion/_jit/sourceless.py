"""Records a function that has no source, or syntax that the interpreter lacks, by running a copy of it on stand-ins.

The copy's globals, cells and defaults are stand-ins too. What no stand-in would notice is refused beforehand.
"""

import builtins
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from fusion._array.array import Array
from fusion._array.varying import Varying
from fusion._jit.namespaces import Surroundings
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.values import Ref, for_native_code

_MOST_WORK_IN_LOOPS = 2048  # since a loop cannot be told to stop
_DEEDS = {
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports",
    "LOAD_BUILD_CLASS": "defines a class",
    "MATCH_CLASS": "matches patterns",
    "MATCH_MAPPING": "matches patterns",
    "MATCH_SEQUENCE": "matches patterns",
}
_OUR_OWN = {*Array.__slots__, *Varying.__slots__, *Ref.__slots__}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def _facts(code: CodeType) -> tuple[str | None, bool]:
    """What it does that cannot be recorded, if anything; and whether it has a loop."""
    steps = [step for each in _with_nested(code) for step in dis.get_instructions(each)]
    operations = [step.opname for step in steps]
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    deeds = {
        **{deed: True for name, deed in _DEEDS.items() if name in operations},
        "is a coroutine": code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR),
        "catches errors": operations.count("PUSH_EXC_INFO") > operations.count("WITH_EXCEPT_START"),
        "sets a closure's variable": any(
            step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars for step in steps
        ),
        "compares identities": any(
            second.opname == "IS_OP" and not (first.opname == "LOAD_CONST" and type(first.argval) in (bool, type(None)))
            for first, second in itertools.pairwise(steps)
        ),
        "looks inside an object": any(name in _OUR_OWN or name.startswith("__") for name in attributes),
    }
    return next((deed for deed, is_done in deeds.items() if is_done), None), "JUMP_BACKWARD" in " ".join(operations)


class _Globals(dict[str, Any]):
    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(__name__=surroundings.function.__globals__.get("__name__"), __builtins__=vars(builtins))
        self.surroundings = surroundings

    def __missing__(self, name: str) -> Any:
        return for_native_code(self.surroundings.reader, self.surroundings.global_value(name))


def run(tracer: ArrayRecorder, surroundings: Surroundings, args: Any, kwargs: dict[str, Any]) -> Any:
    function = surroundings.function
    code = function.__code__
    deed, loops = _facts(code)
    if deed is None and not all(each.dtype.isnative for each in tracer.given.values()):
        deed = "could tell that an array's bytes were swapped" if "dtype" in code.co_names else None
    if deed is not None:
        tracer.line = tracer.line or (code.co_filename, code.co_firstlineno)
        tracer.give_up(f"{function.__name__} {deed}, and is a generator or has no source")
    if loops:
        tracer.most_work = min(tracer.most_work, tracer.work + _MOST_WORK_IN_LOOPS)
    cells = tuple(CellType(surroundings.cell_value(name)) for name in code.co_freevars)
    defaults = tuple(surroundings.default(n) for n in range(-len(function.__defaults__ or ()), 0))
    copy = FunctionType(code, _Globals(surroundings), function.__name__, defaults, cells)
    copy.__kwdefaults__ = {name: surroundings.default(name) for name in function.__kwdefaults__ or ()}
    node, tracer.node = tracer.node, None
    outcome = copy(*args, **kwargs)
    tracer.node = node
    if code.co_flags & inspect.CO_GENERATOR:  # which is to blame if the generator is still there at the end
        tracer.line = tracer.line or (code.co_filename, code.co_firstlineno)
    return outcome
