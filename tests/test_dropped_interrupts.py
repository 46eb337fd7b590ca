"""Python drops a Ctrl-C that arrives in code that runs as an object dies, so no such code may run."""

import _thread
import operator
import signal

import numpy as np
import pytest

import fusion as fx


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def read_by_a_write(a):
    pending, other = a * 2, a + 1
    other.sort()  # which asks what reads it, and so puts all pending work in the index
    return pending, other


def deep(a):
    for _ in range(50):
        a = a + 1
    return (a,)


@pytest.mark.parametrize("make", [lambda a: (a * 2,), read_by_a_write, deep], ids=["fresh", "indexed", "deep"])
def test_ctrl_c_as_pending_work_dies(make, device):
    a = fx.asarray(np.ones(3, np.float32))
    doomed = list(make(a))
    kept = doomed[1:]
    with pytest.raises(KeyboardInterrupt):
        # No bytecode runs between the signal and the death, so Python would handle the signal in a callback.
        list(map(operator.call, [_thread.interrupt_main, doomed.clear]))
        for _ in range(1000):
            pass
    assert not doomed and all(each.tolist() == [2, 2, 2] for each in kept)
