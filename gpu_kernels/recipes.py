"""A launch that takes several calls, and memory of its own for what passes between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from fusion.core.kernel import Launch
from fusion.gpu_kernels.source import Call

# Given the most items that a group may have, a power of two, a skeleton gives its call.
Skeleton: TypeAlias = Callable[[int], Call]


@dataclass(slots=True)
class Recipe:
    """`workspaces` are in bytes. The back end passes those buffers after all others, the first of them last."""

    skeletons: list[Skeleton] = field(default_factory=list)
    workspaces: list[int] = field(default_factory=list)
    foreign: list[Launch] = field(default_factory=list)  # in place of skeletons: what another library generates

    def workspace(self, size: int) -> int:
        """The position of a new buffer."""
        self.workspaces.append(size)
        return -len(self.workspaces)
