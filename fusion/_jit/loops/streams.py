"""NumPy's random generators in a nest, which calls NumPy's own C functions on their state."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusion._jit.loops import thresholds
from fusion._jit.loops.recorder import LoopRecorder
from fusion._jit.loops.scalars import Dynamic, Number, Scalar
from fusion._jit.loops.views import View
from fusion._jit.values import Ref
from fusion.core.dtypes import FLOAT64, INT64
from fusion.core.nest import Origin, Value

_POINTER_IN = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_pointer_in = _POINTER_IN(("PyCapsule_GetPointer", ctypes.pythonapi))


def _address_of(generator: Any) -> int:
    return int(_pointer_in(generator._bit_generator.capsule, b"BitGenerator"))


class Stream(Dynamic):
    """A `RandomState` makes normal numbers in pairs. `spare` holds whether one is left over, and that one."""

    def __init__(self, tracer: LoopRecorder, generator: Ref) -> None:
        kind, script = type(generator.target_._bit_generator), tracer.script
        if not kind.__module__.startswith("numpy."):
            tracer.give_up(f"there is no machine code for a {kind.__name__}")
        tracer.require(f"type({generator.label_}._bit_generator) is {script.name(kind)}")
        self.generator, self.has_long_state = generator, kind is np.random.MT19937
        self.address = tracer.inputs.parameter(script.call(_address_of, generator.label_), INT64)
        self.spare: View | None = None
        self.spare_label = "None"

    def overhead(self, may_restart: bool) -> float:
        """In nanoseconds, for each run of the nest."""
        copies = may_restart + 3 * (self.spare is not None)
        return thresholds.CALL_TIME + self.has_long_state * copies * thresholds.LONG_STATE_TIME


def spare_of(tracer: LoopRecorder, stream: Stream) -> View:
    if stream.spare is None:
        stream.spare_label = tracer.script.assign(tracer.script.call(np.zeros, "2"))
        stream.spare = tracer.inputs.array(stream.spare_label, np.zeros(2))
    return stream.spare


def drawn(tracer: LoopRecorder, stream: Stream, name: str, kind: Any, *args: Any) -> Scalar:
    """What the function `random_<name>` of NumPy's C API gives. It takes floats, integers, and a new array to fill."""
    kind, builder = tracer.fixed(kind), tracer.builder

    def word(each: Any) -> Value:
        own, value = (int, each.base) if type(each) is View else tracer.scalar(each).cases[0]
        return value if own is float else builder.cast(value, INT64)

    roots = frozenset(root for each in args if type(each) is View for root in each.roots)
    words, call = [stream.address, *map(word, args)], (f"random_{name}", roots)
    value = builder.fresh(Origin.DRAW, FLOAT64 if kind is float else INT64, *words, attribute=call)
    builder.note_write(roots)
    tracer.effects += 1
    return Scalar([Number(kind, value)])


def state_of(generator: Any, spare: Any) -> Callable[[], None]:
    """A function that puts it back."""
    if spare is not None:
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(setattr, generator._bit_generator, "state", generator._bit_generator.state)


@contextlib.contextmanager
def _with_spare(generator: Any, spare: Any) -> Iterator[None]:
    state = generator.get_state(legacy=False)
    spare[:] = state["has_gauss"], state["gauss"]
    try:
        yield
    finally:
        if spare[0] or state["has_gauss"]:
            generator.set_state(generator.get_state(legacy=False) | {"has_gauss": int(spare[0]), "gauss": spare[1]})


@contextlib.contextmanager
def borrowed(streams: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Around the run of a nest. Each generator comes with its spare number, if that is used."""
    with contextlib.ExitStack() as stack:
        for generator, spare in streams:
            if spare is not None:
                stack.enter_context(_with_spare(generator, spare))
        for lock in sorted({generator._bit_generator.lock for generator, _ in streams}, key=id):
            stack.enter_context(lock)
        yield
