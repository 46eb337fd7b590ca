"""Things that a process makes once, when it first needs them."""

import functools
import logging  # noqa: F401  # see the end of this file
import os
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from fusion.core.collecting import uncollected
from fusion.core.interrupts import uninterrupted

Maker = TypeVar("Maker", bound=Callable[..., object])

# One for all makers and for the CPU's compiler, since they call each other. Its holder takes no other lock of ours.
lock = threading.RLock()


def once(make: Maker) -> Maker:
    """As `functools.cache`, and as quick, but threads that ask at the same time get the same result from one call.

    A fork and Ctrl-C wait for that call: half a construction, or half an import, cannot be repeated.
    """
    made = functools.cache(make)

    @functools.cache
    @functools.wraps(make)
    def get(*args: Hashable) -> object:
        with lock, uninterrupted():
            return uncollected(made, *args)

    return cast(Maker, get)


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


# A fork takes the locks that were registered last first. Makers import libraries that need the lock of `logging`, so
# that one must be registered before ours.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: lock.acquire(), after_in_parent=lambda: lock.release(), after_in_child=_renew_lock
    )
