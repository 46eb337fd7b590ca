"""Runs work on a device while its arrays stay on the host, so that they may be larger than the device can hold.

`Streamed` is a back end whose memory is host arrays. A plan made for it is run and replayed like any other.
"""

import dataclasses
import functools
import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import numpy as np

from fusion._plan.memory import buffers_of, renumber
from fusion._plan.plan import plan_for
from fusion._run.devices import cpu
from fusion._run.executor import Work
from fusion.core.backend import Backend, Memory, Runner
from fusion.core.dtypes import UINT8, DType, HostArray, Shape
from fusion.core.errors import DeviceError
from fusion.core.graph import Node
from fusion.core.kernel import ACCESSES, MOVES, WRITES, Access, Launch
from fusion.core.layout import Layout, without_repeats
from fusion.core.nest import Nest, NestRunner
from fusion.core.operations import Op
from fusion.core.products import Packing, Product
from fusion.core.sizes import later, most, varies

# For each operand. Transfers to a GPU pass through pinned memory from 32 MB on, and are then four times as fast.
_CHUNK_BYTES = 64 << 20
# Buffers are rounded up by as much as an eighth, and the driver needs some memory for itself.
_USABLE_SHARE = 0.8
# Below this a plan is not worth cutting up, and a replay does not look at the device's free memory.
SMALL_BYTES = 1 << 20
# The chain from a view to the owner of its memory need not end: a Cython array is its own base.
_MOST_OWNERS = 16


class _Pool(Protocol):
    held_bytes: int

    def idle_bytes(self) -> int: ...


class _Device(Backend, Protocol):
    """A back end with memory of its own."""

    largest_buffer: int
    pool: _Pool


def free_bytes(backend: Backend) -> int:
    """What this process has left of the device's memory. OpenCL does not tell what others use."""
    device = cast(_Device, backend)
    return int((device.info.memory - device.pool.held_bytes + device.pool.idle_bytes()) * _USABLE_SHARE)


def mapping_of(memory: Any) -> mmap.mmap | None:
    """The memory map that a host array is a view of, if any."""
    for _ in range(_MOST_OWNERS):
        if memory is None or isinstance(memory, mmap.mmap):
            return memory
        memory = memory.obj if type(memory) is memoryview else getattr(memory, "base", None)
    return None


def streamable_bytes(work: Work) -> list[int]:
    """The sizes of the buffers that a run would add to its device; none if its data is mostly there already."""
    if work.home is None:
        return []
    sent = [node.nbytes for node in work.inputs if node.attribute.backend is not work.home]
    resident = [node for node in work.inputs if node.attribute.backend is work.home and not node.attribute.constant]
    if resident and sum(node.nbytes for node in resident) >= sum(sent):
        return []
    return sent + [math.prod(shape) * dtype.itemsize for shape, dtype in work.plan.allocations]


def fitted(ways: list[Work], mapped: Callable[[Node], bool]) -> Work:
    """The way with the fewest launches; or the first, streamed, if the host arrays do not fit on the device or are
    `mapped` from a file."""
    quickest, first = min(ways, key=lambda work: len(work.plan.steps)), ways[0]
    if not _must_stream(quickest, mapped):
        return quickest
    return first._replace(plan=plan_for(first.plan.program, _streamed(first.home)), home=None)


def _must_stream(work: Work, mapped: Callable[[Node], bool]) -> bool:
    sizes = streamable_bytes(work)
    if not sizes:
        return False
    device = cast(_Device, work.home)
    total = sum(sizes)
    is_short = (varies(total) or total > SMALL_BYTES) and total > max(free_bytes(device), SMALL_BYTES)
    too_large = most(*sizes) > device.largest_buffer or is_short
    from_file = any(mapped(node) and node.nbytes > _CHUNK_BYTES for node in work.inputs)
    # Other work needs the file whole anyway, and streaming would only send its temporaries to the host and back.
    return too_large or (from_file and all(_is_elementwise(step.launch) for step in work.plan.steps))


def _is_elementwise(launch: Launch) -> bool:
    return launch.product is None and len(launch.extents) == 1


def _stays_on_host(launch: Launch) -> bool:
    """A scan or a selection cannot be cut into chunks, and takes the CPU less time than its transfer would."""
    return any(step.op in (Op.SCAN, Op.PLACE) for step in launch.kernel.instructions)


class Streamed:
    """Implements `Backend`. Elementwise launches visit the device a chunk at a time, and most others whole."""

    exchanges_buffers = False
    tile_bytes = 0
    takes_pipelines = False

    def __init__(self, device: _Device) -> None:
        self.device = device
        self.info = device.info

    def allocate(self, shape: Shape, dtype: DType, /) -> Memory:
        return cpu().allocate(shape, dtype)

    def upload(self, host: HostArray, /) -> Memory:
        return cpu().upload(host)

    def download(self, memory: Memory, host: HostArray, /) -> None:
        cpu().download(memory, host)

    def reduction_parts(self, launch: Launch, /) -> int:
        return 1 if _stays_on_host(launch) else self.device.reduction_parts(launch)

    def packing(self, launch: Launch, /) -> Packing | None:
        return None

    def source(self, launch: Launch, /) -> str:
        return (cpu() if _stays_on_host(launch) else self.device).source(launch)

    def takes_attention(self, first: Product, second: Product, /) -> bool:
        return self.device.takes_attention(first, second)

    def pipeline_cost(self, launch: Launch, /) -> None:
        return None

    def has_transforms(self) -> bool:
        return self.device.has_transforms()

    def takes_transform(self, shape: Shape, dtype: DType, /) -> bool:
        return self.device.takes_transform(shape, dtype)

    def takes_nest(self, nest: Nest, /) -> bool:
        return self.device.takes_nest(nest)

    def nest_source(self, nest: Nest, /) -> str:
        return self.device.nest_source(nest)

    def bind_nest(self, nest: Nest, /) -> NestRunner:
        return self.device.bind_nest(nest)

    def bind(self, launches: Sequence[Launch], /) -> Runner:
        if varies(launches):
            return later(self.bind, launches)
        streams = [None if _stays_on_host(launch) else _Stream(self.device, launch) for launch in launches]
        runners = [
            cpu().bind([launch]) if each is None else each.run for each, launch in zip(streams, launches, strict=True)
        ]

        def run(scalars: bytes, /, *buffers: Memory) -> None:
            for stream in filter(None, streams):
                stream.check(buffers)  # before any array is changed
            for runner in runners:
                runner(scalars, *buffers)

        return run

    def synchronize(self) -> None:
        """A runner returns once its results are on the host."""


_streamed = functools.cache(Streamed)


class _Stream:
    """One launch. On the device its buffers are those that are sent `whole`, and then one for each piece."""

    def __init__(self, device: _Device, launch: Launch) -> None:
        self.device = device
        self.bound = functools.lru_cache(maxsize=8)(lambda launch: device.bind([launch]))
        self.owners = {each.attribute: each for each in launch.kernel.instructions if each.op in ACCESSES}
        self.is_elementwise = _is_elementwise(launch)
        # For the accesses that are cut up, their buffers on the host.
        self.pieces = {
            n: launch.accesses[n].buffer
            for n, owner in self.owners.items()
            if self.is_elementwise and owner.op in MOVES
        }
        uncut = [buffer for n, buffer in enumerate(buffers_of(launch)) if n not in self.pieces]
        self.whole = sorted(set(uncut) - {-1})
        writes = [n for n, owner in self.owners.items() if owner.op in WRITES and n not in self.pieces]
        self.written = {launch.accesses[n].buffer for n in writes}
        numbers = dict.fromkeys(buffers_of(launch), -1) | {buffer: n for n, buffer in enumerate(self.whole)}
        self.launch = renumber(launch, numbers)

    def check(self, buffers: Sequence[HostArray]) -> None:
        largest, free = self.device.largest_buffer, free_bytes(self.device)
        sizes = [buffers[buffer].nbytes for buffer in self.whole]
        if max(sizes, default=0) > largest or sum(sizes) > max(free, SMALL_BYTES):
            work = "indexing by an array" if self.is_elementwise else f"a {self.launch.kernel.kind} kernel"
            raise DeviceError(
                f"{self.device.info.name} cannot hold the {sum(sizes):,} bytes that {work} needs at once: its largest "
                f"buffer has {largest:,} bytes, and {free:,} are free. Only elementwise work is cut into chunks. "
                'Work on the array in pieces, or use device="cpu".'
            )

    def run(self, scalars: bytes, /, *buffers: HostArray) -> None:
        whole = [self.device.upload(buffers[buffer]) for buffer in self.whole]
        if self.is_elementwise:
            for start, shape in _boxes(self.launch.extents[0], self._chunk_elements()):
                self._run_chunk(start, shape, scalars, buffers, whole)
        else:
            self.bound(self.launch)(scalars, *whole)
        for buffer, memory in zip(self.whole, whole, strict=True):
            if buffer in self.written:
                self.device.download(memory, buffers[buffer])

    def _chunk_elements(self) -> int:
        widths = [self.owners[n].dtype.itemsize for n in self.pieces] or [UINT8.itemsize]
        room = max(free_bytes(self.device), SMALL_BYTES) // sum(widths)
        most = max(1, min(min(_CHUNK_BYTES, self.device.largest_buffer) // max(widths), room))
        return 1 << (most.bit_length() - 1)  # so that the pool's buffers fit without waste

    def _run_chunk(
        self, start: Shape, shape: Shape, scalars: bytes, buffers: Sequence[HostArray], whole: list[Memory]
    ) -> None:
        memories, accesses, stores = list(whole), [], []
        for n, (buffer, offset, (strides,)) in enumerate(self.launch.accesses):
            offset += sum(position * stride for position, stride in zip(start, strides, strict=True))
            if n not in self.pieces:
                accesses.append(Access(buffer, offset, (strides,)))
                continue
            # Each element is sent once, in the order of the loop, so a piece has no gaps whatever its strides were.
            dtype = self.owners[n].dtype
            distinct, in_copy = without_repeats(Layout(shape, strides))
            steps = [stride * dtype.itemsize for stride in strides]
            piece: HostArray = np.ndarray(
                distinct.shape, dtype, buffers[self.pieces[n]], offset * dtype.itemsize, steps
            )
            accesses.append(Access(len(memories), 0, (in_copy.strides,)))
            if self.owners[n].op == Op.LOAD:
                memories.append(self.device.upload(np.ascontiguousarray(piece)))
            else:
                memories.append(self.device.allocate(distinct.shape, dtype))
                stores.append((memories[-1], piece))
        self.bound(_chunk_of(self.launch, shape, accesses))(scalars, *memories)
        for memory, piece in stores:
            received = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
            self.device.download(memory, received)
            if received is not piece:
                piece[...] = received


def _boxes(extents: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """The corners and shapes of boxes of at most so many elements, which together cover `extents`."""
    sides: list[int] = []
    for extent in reversed(extents):
        sides.insert(0, min(extent, most))
        most //= sides[0]
    for start in itertools.product(*(range(0, extent, side) for extent, side in zip(extents, sides, strict=True))):
        yield start, tuple(min(side, extent - at) for side, extent, at in zip(sides, extents, start, strict=True))


def _chunk_of(launch: Launch, shape: Shape, accesses: list[Access]) -> Launch:
    """A launch has no axis of extent 1, unless that is its only one."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1] or [len(shape) - 1]
    kept = tuple(access._replace(strides=(tuple(access.strides[0][axis] for axis in axes),)) for access in accesses)
    return dataclasses.replace(launch, extents=(tuple(shape[axis] for axis in axes),), accesses=kept)
