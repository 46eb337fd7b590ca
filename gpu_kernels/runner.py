"""Queues bound launches, with as little Python for each as possible."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

from fusion.gpu_kernels.driver import DriverGuard, pyopencl
from fusion.gpu_kernels.memory import DeviceMemory
from fusion.gpu_kernels.programs import BuiltKernel
from fusion.gpu_kernels.session import Session
from fusion.gpu_kernels.source import CELL_BYTES, Call


class Queued(Protocol):
    def enqueue(self, scalars: bytes, buffers: Sequence[DeviceMemory]) -> None: ...


class BoundCall:
    """A built `Call`. `spilled` holds its sizes if they do not fit among the arguments."""

    def __init__(self, session: Session, call: Call, program: BuiltKernel, spilled: DeviceMemory | None) -> None:
        self._program = program
        self._set_buffer = program.kernel.set_arg
        # `set_arg` reaches bytes only after failing to read them as each kind of OpenCL object. That took
        # 12.6 µs on Zen 4, for the sizes and again for the scalars of a launch, and this takes 0.09 µs.
        self._set_bytes = program.kernel._set_arg_buf
        self._buffers = tuple(enumerate(call.buffers))
        self._sizes = call.sizes
        self._spilled = spilled
        self._note = session.launched.append
        self._pick_scalars = _cell_picker(call.scalars) if call.scalars else None
        grid = (call.groups * call.group_size,), (call.group_size,)
        self._enqueue = functools.partial(pyopencl().enqueue_nd_range_kernel, session.queue, program.kernel, *grid)

    def enqueue(self, scalars: bytes, buffers: Sequence[DeviceMemory]) -> None:
        program, set_buffer = self._program, self._set_buffer
        for argument, position in self._buffers:
            set_buffer(argument, buffers[position].buffer)
        if self._spilled is not None:
            set_buffer(len(self._buffers), self._spilled.buffer)
        elif program.sizes is not self._sizes:
            self._set_bytes(len(self._buffers), self._sizes)
            program.sizes = self._sizes
        if self._pick_scalars is not None and (cells := self._pick_scalars(scalars)) != program.scalars:
            self._set_bytes(len(self._buffers) + 1, cells)
            program.scalars = cells
        self._note(self._enqueue())


class Exchange(BoundCall):
    """A copy of one whole buffer to another, which is made only if the two cannot change places."""

    def enqueue(self, scalars: bytes, buffers: Sequence[DeviceMemory]) -> None:
        source, target = (buffers[position] for _, position in self._buffers)
        if not source.exchange(target):
            super().enqueue(scalars, buffers)


class QueueRunner:
    """Calls in order. The lock keeps another thread from changing a kernel's arguments before it is queued."""

    def __init__(self, guard: DriverGuard, session: Session, steps: Sequence[Queued]) -> None:
        self._guard = guard
        self._session = session
        self._steps = steps
        self._driver_error = pyopencl().Error

    def __call__(self, scalars: bytes, /, *buffers: DeviceMemory) -> None:
        session = self._session
        with self._guard.lock:
            for step in self._steps:
                try:
                    step.enqueue(scalars, buffers)
                except self._driver_error:
                    session.attempt("run a kernel", functools.partial(step.enqueue, scalars, buffers))
                session.launches_left -= 1
                if session.launches_left <= 0:
                    session.end_window()
            # A driver may hold queued work back until it is flushed, as Mesa's does.
            session.attempt("run a kernel", session.queue.flush)


def _cell_picker(cells: Sequence[int]) -> Callable[[bytes], bytes]:
    """What takes these cells out of a block of scalars."""
    if list(cells) == list(range(cells[0], cells[0] + len(cells))):
        return operator.itemgetter(slice(cells[0] * CELL_BYTES, (cells[-1] + 1) * CELL_BYTES))
    pieces = operator.itemgetter(*(slice(cell * CELL_BYTES, (cell + 1) * CELL_BYTES) for cell in cells))
    return lambda block: b"".join(pieces(block))
