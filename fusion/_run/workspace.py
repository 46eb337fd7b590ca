"""One block of the CPU's memory, in which lie the temporaries of any plan whose sizes vary.

The allocator keeps blocks for arrays of the same size. Without this one, a model that met new lengths spent a quarter
of its time on fresh pages.
"""

import functools
from collections.abc import Sequence

from fusion._run.devices import cpu
from fusion._run.namespace import Namespace
from fusion.core.backend import Memory
from fusion.core.dtypes import UINT8, DType, Shape

_LEAST_BYTES, _MOST_KEPT_BYTES, _KEPT_SHARE_OF_MEMORY = 1 << 16, 256 << 20, 32
_CACHE_LINE = 64

_idle: list[Memory] = []


def carving(space: Namespace, allocations: Sequence[tuple[Shape, DType]]) -> tuple[list[str], list[str], str]:
    """The lines that borrow the block, an expression for each allocation in it, and the line that gives it back."""
    lines = ["start0 = 0"]
    for n, (shape, dtype) in enumerate(allocations):
        size = " * ".join(space.names(*shape, dtype.itemsize))
        lines.append(f"start{n + 1} = start{n} + {size} + {_CACHE_LINE - 1} & -{_CACHE_LINE}")
    lines.append(f"block = {space.call(_borrowed, f'start{len(allocations)}')}")
    return lines, [f"block[start{n}:]" for n in range(len(allocations))], space.call(_give_back, "block")


def _borrowed(size: int) -> Memory:
    try:
        if len(block := _idle.pop()) >= size:
            return block
        del block
    except IndexError:
        pass
    step = max(1 << size.bit_length() >> 3, _LEAST_BYTES)  # so that a size that creeps up seldom needs a new block
    return cpu().allocate(((size // step + 1) * step,), UINT8)


def _give_back(block: Memory) -> None:
    if len(block) <= _most_kept():
        _idle[:] = (block,)


@functools.cache
def _most_kept() -> int:
    return min(_MOST_KEPT_BYTES, cpu().info.memory // _KEPT_SHARE_OF_MEMORY or _MOST_KEPT_BYTES)
