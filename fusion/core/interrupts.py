"""Holds Ctrl-C back from work that can be neither undone nor repeated."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[Sequence[object]]:
    """An interrupt that arrives within the block is delivered at its end. Only the main thread ever gets one.

    Gives a list of those that have arrived, so that long work can end early.
    """
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield ()
        return
    arrived: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
    try:
        yield arrived
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, arrived[0])
