"""Finds arguments that may share memory, without comparing each with each."""

from collections.abc import Iterator, Sequence

from numpy.lib.array_utils import byte_bounds

from fusion.core.dtypes import HostArray


def overlapping_runs(arrays: Sequence[HostArray]) -> Iterator[list[int]]:
    """The positions of arrays whose bounds overlap, directly or through others. Those that stand alone are left out."""
    run: list[int] = []
    reach = 0
    for (low, high), position in sorted((byte_bounds(array), n) for n, array in enumerate(arrays) if array.size):
        if low >= reach:
            if len(run) > 1:
                yield run
            run = []
        run.append(position)
        reach = max(reach, high)
    if len(run) > 1:
        yield run
