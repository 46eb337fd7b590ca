"""Runs long calls of a compiler on threads that last no longer than the work."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")

# The caller prepares a job in a quarter of the time that it runs, so it could not feed more.
_MOST_THREADS = 8


def side_by_side(jobs: Iterable[Callable[[], Result]], keep: Callable[[Result], None], threads: int) -> None:
    """Call each job on one of at most so many threads, the caller's included, and `keep` the results in any order.

    `jobs` is read, and `keep` is called, on the caller's thread while earlier jobs run. The first error is raised once
    the running jobs have ended. Unlike an executor, this also works while the interpreter exits.
    """
    waiting, results, errors = deque[Callable[[], Result]](), deque[Result](), list[BaseException]()
    helpers, threads = list[threading.Thread](), min(threads, _MOST_THREADS)

    def run_next() -> bool:
        try:
            job = waiting.popleft()
        except IndexError:
            return False
        try:
            results.append(job())
        except BaseException as error:
            errors.append(error)
        return not errors

    def assist() -> None:
        while run_next():
            pass

    def keep_results() -> None:
        while results:
            keep(results.popleft())
        if errors:
            raise errors[0]

    try:
        for job in jobs:
            waiting.append(job)
            if sum(helper.is_alive() for helper in helpers) < threads - 1:
                with contextlib.suppress(RuntimeError):  # the caller does the work of a thread that is refused
                    (helper := threading.Thread(target=assist, name="fusion compiler")).start()
                    helpers.append(helper)
            if len(waiting) > 2 * (threads - 1):
                run_next()
            keep_results()
        while run_next():
            keep_results()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    keep_results()
