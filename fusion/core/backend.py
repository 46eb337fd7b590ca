"""What the dispatcher asks of a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from fusion.core.dtypes import DType, HostArray, Shape
from fusion.core.kernel import Launch
from fusion.core.nest import Nest, NestRunner
from fusion.core.products import Packing, Product

# A block of a device's memory, freed when the last reference goes. On the CPU it is an aligned, C-contiguous ndarray
# of any shape; elsewhere only the back end looks inside.
Memory: TypeAlias = Any


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A device as `devices()` lists it.

    `name` is what `device=` takes. `type` is "cpu", "gpu" or "accelerator", and `memory` is in bytes. `lacks` may
    hold "float64", "correctly rounded division" and "subnormals". `unusable` is None for a device that works, and
    otherwise gives the cause and the remedy.
    """

    name: str
    model: str
    vendor: str
    type: str
    memory: int
    lacks: tuple[str, ...] = ()
    unusable: str | None = None


class Runner(Protocol):
    """Compiled launches, bound to their sizes. Safe to call from several threads at once."""

    def __call__(self, scalars: bytes, /, *buffers: Memory) -> None:
        """Run, or start, the launches in order. `scalars` is a block of 8-byte cells."""


class Backend(Protocol):
    """One device. Work is ordered: whatever is asked of it sees the effect of all that was asked before."""

    info: DeviceInfo
    exchanges_buffers: bool  # whether a launch that `may_exchange` them costs nothing
    tile_bytes: int  # what the tiles of a pass of several launches may take of a cache; 0 if it makes no such passes
    takes_pipelines: bool

    def __hash__(self) -> int:
        """Back ends are told apart by identity."""

    def allocate(self, shape: Shape, dtype: DType, /) -> Memory:
        """Uninitialised memory. The shape may hold zeros."""

    def upload(self, host: HostArray, /) -> Memory:
        """A copy of a C-contiguous array, which the caller may change as soon as this returns."""

    def download(self, memory: Memory, host: HostArray, /) -> None:
        """Wait for `memory`, and fill the C-contiguous array `host` from its start."""

    def reduction_parts(self, launch: Launch, /) -> int:
        """Into how many parts to cut axis 0 of loop 1, to keep the device busy; 1 for none.

        Asked only of launches that can be split. The answer must not depend on the number of threads, since it
        decides the order of a sum, and is bounded, since each part holds its partial results in memory.
        """

    def packing(self, launch: Launch, /) -> Packing | None:
        """How to prepare the right operand of the launch's product ahead of time, if that helps. Compiles nothing.

        Asked when the operand exists before the plan runs, and cannot change unseen. The result is kept until it
        does. A launch whose product is not `packed` must work too.
        """

    def source(self, launch: Launch, /) -> str:
        """The generated code, for people to read. Compiles nothing."""

    def bind(self, launches: Sequence[Launch], /) -> Runner:
        """Choose each launch's variant, compile those that are new, and pack their sizes.

        The launches may hold sizes that vary, and the runner is then one that is made `later`.
        """

    def takes_attention(self, first: Product, second: Product, /) -> bool:
        """Whether two matmuls with a softmax between them are better off as one launch."""

    def pipeline_cost(self, launch: Launch, /) -> float | None:
        """The bytes that memory could move in the time of a launch with a pipeline. None if it cannot run that."""

    def has_transforms(self) -> bool:
        """Whether it has Fourier transforms at all."""

    def takes_transform(self, shape: Shape, dtype: DType, /) -> bool:
        """Whether it has the one along all axes but the first. Finding out may compile it."""

    def takes_nest(self, nest: Nest, /) -> bool:
        """Whether it can run this one. A device other than the CPU is asked only of one that has a grid."""

    def nest_source(self, nest: Nest, /) -> str:
        """The generated code, for people to read. Compiles nothing."""

    def bind_nest(self, nest: Nest, /) -> NestRunner:
        """Compile it, if it is new."""

    def synchronize(self) -> None:
        """Wait for all queued work."""
