"""Runs a recorded loop, and leaves variables, arrays and errors as Python would have."""

import struct
import sys
from collections.abc import Callable, Sequence
from types import NoneType, TracebackType
from typing import Any

import numpy as np

from fusion._jit.driver import JUMP, JUMP_VALUE
from fusion._jit.loops import thresholds
from fusion._jit.loops.builder import Fault, Place
from fusion._jit.loops.flow import RESULT
from fusion._jit.loops.outputs import Memories, decoder_of
from fusion._jit.loops.recording import RecordedLoop
from fusion._jit.loops.streams import borrowed, state_of
from fusion._jit.pieces import HIDDEN
from fusion._jit.regions import GONE, RESIDENCE
from fusion._jit.residence import Residence
from fusion._jit.scopes import bound_by
from fusion._jit.splitting import Piece
from fusion._jit.values import MISSING
from fusion._run.devices import cpu
from fusion.core.counters import counters
from fusion.core.dtypes import HostArray
from fusion.core.nest import OUT_OF_MEMORY, Check, Ending, statements_in, word_format


def _shown_at(places: Sequence[Place]) -> TracebackType | None:
    """A traceback with a frame for each of these lines."""
    traceback = None
    for filename, function, line in reversed(places):
        code = compile("frame()", filename, "eval").replace(co_name=function, co_qualname=function, co_firstlineno=line)
        traceback = TracebackType(traceback, eval(code, {"frame": sys._getframe}), -1, line)
    return traceback


def _error_of(fault: Fault, operands: Sequence[Any]) -> Exception:
    assert fault.function is not None
    try:
        fault.function(*(None if kind is NoneType else kind(x) for kind, x in zip(fault.kinds, operands, strict=True)))
    except Exception as error:
        return error.with_traceback(_shown_at(fault.places[1:]))
    raise AssertionError(f"{fault.function} takes {operands}, which machine code has refused")


class NativeLoop:
    """A replay ends by calling this. `otherwise` is its outcome if Python must run the loop after all."""

    def __init__(self, recorded: RecordedLoop, loop: Piece, otherwise: Any, overhead: float) -> None:
        tracer, nest, backend = recorded.tracer, recorded.nest, recorded.backend
        assert nest is not None and backend is not None
        self._runner = backend.bind_nest(nest)
        self._device = None if backend is cpu() else backend
        streams = tracer.streams.values()
        self._otherwise = otherwise
        self._overhead = overhead + sum(each.overhead(recorded.may_restart) for each in streams)
        self._end, self._line = loop.end, loop.node.lineno
        self._may_restart = recorded.may_restart
        arrays = tracer.inputs.arrays
        changed = [n for n, each in enumerate(arrays) if any(each is other for other in recorded.written)]
        self._written = [n for n in changed if arrays[n].source is None]
        self._lists = [n for n in changed if arrays[n].source is not None]
        self._copied_lists = [n for n, each in enumerate(arrays) if each.source is not None]
        checks = [each for each in statements_in(nest.body) if isinstance(each, Check)]
        formats = {each.fault: word_format(value.dtype for value in each.operands) for each in checks}
        self._faults = {number: (tracer.builder.faults[number - 1], text) for number, text in formats.items()}
        self._homes = [(loop.key(name), decoder_of(carrier)) for name, carrier in recorded.homes.items()]
        self._cells = [(name, decoder_of(carrier)) for _, name, carrier in tracer.cells.values()]
        self._logs = [log.decoder() for log in tracer.logs.of.values()]
        self._result = loop.key(RESULT)
        unread = bound_by([loop.node]) - loop.always
        self._gone = {name: GONE for name in unread - loop.live if name[0] != HIDDEN}
        self._gone_on_error = {name: GONE for name in unread if name[0] != HIDDEN}
        owners = [x.label_ for x, _, _ in tracer.cells.values()] + [x.target.label_ for x in tracer.logs.of.values()]
        owners += [arrays[n].source or "" for n in self._lists]
        generators = [f"({each.generator.label_}, {each.spare_label})" for each in streams]
        groups = (tracer.inputs.parameters, [each.label for each in arrays], owners, generators)
        self.arguments = [*("(" + "".join(f"{text}, " for text in group) + ")" for group in groups), RESIDENCE]

    def __call__(self, numbers: Any, arrays: Any, owners: Any, streams: Any, residence: Residence | None) -> Any:
        counters.launches += 1
        if self._device is not None:
            assert residence is not None
            return self._on_device(numbers, arrays, residence)
        if residence is not None:
            for each in arrays:
                residence.fetch(each)
        earlier = [cpu().upload(arrays[n]) for n in self._written] if self._may_restart else ()
        states = [state_of(*each) for each in streams] if self._may_restart else ()
        if streams:
            with borrowed(streams):
                ending = self._runner(numbers, arrays)
        else:
            ending = self._runner(numbers, arrays)
        copied = (
            sum(each.size for each in earlier)
            + sum(arrays[n].size for n in self._copied_lists) * thresholds.LIST_TO_ARRAY
        )
        loss = self._overhead + copied * thresholds.COPY_TIME
        if not ending.fault:
            variables = self._variables(ending, arrays, owners)
            if (result := variables.pop(self._result, MISSING)) is not MISSING:
                variables[JUMP], variables[JUMP_VALUE] = None, result
        elif (failure := self._failure(ending)) is not None:
            variables = self._gone_on_error | failure | self._variables(ending, arrays, owners)
        else:
            for n, copy in zip(self._written, earlier, strict=True):
                np.copyto(arrays[n], copy)
            for restore in states:
                restore()
            return self._otherwise._replace(gain=-loss)
        return self._end, self._end, variables, ending.spent * thresholds.GAIN_PER_CYCLE - loss, None, 0, False

    def _failure(self, ending: Ending) -> dict[str, Any] | None:
        """A line, the error to raise there, and the counters."""
        if ending.error is not None:
            return {JUMP: self._line, JUMP_VALUE: ending.error.with_traceback(None)}
        if ending.fault == OUT_OF_MEMORY:
            return {JUMP: self._line, JUMP_VALUE: MemoryError("there is no room for an array that the loop makes")}
        fault, text = self._faults.get(ending.fault, (None, ""))
        if fault is None or fault.function is None:
            return None
        words, count = struct.unpack_from(text, ending.operands), len(fault.kinds)
        counters = {name: word for name, word in zip(fault.counters, words[count:], strict=True) if name[0] != HIDDEN}
        return counters | {JUMP: fault.places[0].line, JUMP_VALUE: _error_of(fault, words[:count])}

    def _variables(self, ending: Ending, arrays: Any, owners: Any) -> dict[str, Any]:
        memories = Memories(arrays, ending.buffers)
        for _ in range(1 + bool(ending.buffers)):
            memories.forget_parts()
            words, variables = iter(ending.outputs), {} if ending.fault else dict(self._gone)
            for key, decode in self._homes:
                if (value := decode(words, memories)) is not MISSING:
                    variables[key] = value
            cells = [(name, decode(words, memories)) for name, decode in self._cells]
        if owners:
            rest = iter(owners)
            for name, value in cells:
                setattr(next(rest), name, value)
            for items_of in self._logs:
                next(rest).extend(items_of(words, ending.buffers))
            for items, n in zip(rest, self._lists, strict=True):
                items[:] = list(arrays[n]) if isinstance(items[0], np.generic) else arrays[n].tolist()
        return variables

    def _on_device(self, numbers: Any, arrays: Sequence[HostArray], residence: Residence) -> Any:
        """If it may fail, it works on copies of what it changes."""
        device = self._device
        assert device is not None
        copied = self._written if self._may_restart else []
        sent = [device.upload(residence.fetch(x)) if n in copied else residence.send(x) for n, x in enumerate(arrays)]
        if self._runner(numbers, tuple(sent)).fault:
            return self._otherwise
        keep: Callable[[Any, HostArray], None] = device.download if copied else residence.changed
        for n in self._written:
            keep(sent[n], arrays[n])
        return self._end, self._end, dict(self._gone), thresholds.KERNEL_GAIN, None, 0, False
