"""Copies between the host and a device."""

import ctypes
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusion.core.dtypes import HostArray
from fusion.core.interrupts import uninterrupted
from fusion.gpu_kernels.driver import pyopencl

# 256 MB to an H200: 28 GB/s in 8 stages of 4 MB, 22 in 4 stages, 11 in stages of 1 MB, and 7 directly. At 16 MB the
# direct copy still wins, with 11 GB/s against 7.
_STAGES = 8
_STAGE_BYTES = 4 << 20
_STAGED_FROM = 32 << 20


class Transfers:
    """Large copies pass through pinned memory, which the device reaches several times faster than pageable memory.

    One thread cannot fill or empty it at that speed, so each of several has a stage of its own.
    """

    def __init__(self, context: Any, queue: Any, is_staged: bool) -> None:
        self.context = context
        self.queue = queue
        self.is_staged = is_staged
        self._stages: list[HostArray] = []

    def upload(self, buffer: Any, host: HostArray) -> None:
        copy = pyopencl().enqueue_copy

        def send(piece: HostArray, stage: HostArray, start: int) -> None:
            stage[:] = piece
            copy(self.queue, buffer, stage, dst_offset=start, is_blocking=False).wait()

        if not self._in_stages(host, send):
            copy(self.queue, buffer, host).wait()

    def download(self, buffer: Any, host: HostArray) -> None:
        copy = pyopencl().enqueue_copy

        def fetch(piece: HostArray, stage: HostArray, start: int) -> None:
            copy(self.queue, stage, buffer, src_offset=start, is_blocking=False).wait()
            piece[:] = stage

        if not self._in_stages(host, fetch):
            copy(self.queue, host, buffer).wait()  # a blocking copy that fails need not raise by itself

    def _in_stages(self, host: HostArray, move: Callable[[HostArray, HostArray, int], None]) -> bool:
        """Move all of `host` piece by piece, if that pays."""
        if not self.is_staged or host.nbytes < _STAGED_FROM:
            return False
        self._pin()
        data = host.reshape(-1).view(np.uint8)

        def work(number: int) -> None:
            for start in range(number * _STAGE_BYTES, data.size, _STAGES * _STAGE_BYTES):
                piece = data[start : start + _STAGE_BYTES]
                move(piece, self._stages[number][: piece.size], start)

        with uninterrupted():  # no thread may go on using the stages, or the caller's array
            _side_by_side([partial(work, number) for number in range(_STAGES)])
        return True

    def _pin(self) -> None:
        cl = pyopencl()
        while len(self._stages) < _STAGES:
            pinned = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, _STAGE_BYTES)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            stage, _ = cl.enqueue_map_buffer(self.queue, pinned, flags, 0, (_STAGE_BYTES,), np.uint8)
            # Freeing it at exit would queue an unmapping, which aborts Intel's driver as that is torn down.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stage))
            self._stages.append(stage)


def _side_by_side(jobs: list[Callable[[], None]]) -> None:
    """Do each job in a thread of its own. `concurrent.futures` would refuse once the main thread has ended."""
    errors: list[Exception] = []
    threads = []

    def run(job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            errors.append(error)

    try:
        for job in jobs:
            thread = threading.Thread(target=run, args=(job,))
            try:
                thread.start()
            except RuntimeError:  # the system has no more threads, or Python is shutting down
                run(job)
            else:
                threads.append(thread)
    finally:
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
