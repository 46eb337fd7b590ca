"""One OpenCL device as a `Backend`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import UINT8, UINT16, DType, HostArray, Shape, is_bfloat16
from fusion.core.edges import with_edges
from fusion.core.errors import DeviceError
from fusion.core.kernel import Launch
from fusion.core.nest import Nest, NestRunner
from fusion.core.operations import Op
from fusion.core.products import Packing, Product
from fusion.core.sizes import later, most, pinned, varies
from fusion.gpu_kernels import transforms
from fusion.gpu_kernels.attention.choice import is_worth_joining
from fusion.gpu_kernels.attention.tiles import generate_attention
from fusion.gpu_kernels.driver import DriverGuard, pyopencl
from fusion.gpu_kernels.generate import generate
from fusion.gpu_kernels.layouts.base import floor_power
from fusion.gpu_kernels.layouts.choice import reduction_parts
from fusion.gpu_kernels.memory import DeviceMemory, Pool, rounded_size
from fusion.gpu_kernels.nests import DeviceNest, NestSource, is_possible
from fusion.gpu_kernels.pipelines.rounds import generate_pipeline
from fusion.gpu_kernels.pipelines.timing import best_fit
from fusion.gpu_kernels.products.choice import generate_product
from fusion.gpu_kernels.products.deep import cut_depth
from fusion.gpu_kernels.products.skinny import is_skinny
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.programs import BuiltKernel, has_tensor_cores, has_warpgroups
from fusion.gpu_kernels.recipes import Recipe, Skeleton
from fusion.gpu_kernels.runner import BoundCall, Exchange, Queued, QueueRunner
from fusion.gpu_kernels.scatters import scatter_recipe
from fusion.gpu_kernels.session import Session
from fusion.gpu_kernels.sorts import sort_recipe
from fusion.gpu_kernels.source import Call

# Groups of 128 are within 1% of this on an H200, and long rows need the larger.
_GROUP_SIZE = 256
_LARGEST_GROUP = 1024
# A driver may keep a little local memory for itself.
_DRIVER_LOCAL_BYTES = 64
# The share of a device's memory that may lie idle in the pool. A CPU device shares its memory with everything else.
_IDLE_SHARE = {"gpu": 1 / 4, "accelerator": 1 / 4, "cpu": 1 / 16}


class OpenCLBackend:
    """`largest_buffer` is the most bytes that one allocation may have. The context opens on first use.

    Work goes to `queue`, an in-order one of the user's, if that is given.
    """

    exchanges_buffers = True
    tile_bytes = 0

    def __init__(self, device: Any, info: DeviceInfo, queue: Any = None) -> None:
        self.info = info
        self.largest_buffer: int = device.max_mem_alloc_size
        self.pool = Pool(int(info.memory * _IDLE_SHARE[info.type]))
        allowed = floor_power(min(_LARGEST_GROUP, device.max_work_group_size, device.max_work_item_sizes[0]))
        self.group_size = min(_GROUP_SIZE, allowed)
        self.growth = allowed // self.group_size if info.type == "gpu" else 1
        local_bytes = device.local_mem_size - _DRIVER_LOCAL_BYTES
        cores = has_tensor_cores(device), has_warpgroups(device)
        self.limits = Limits(local_bytes, device.max_compute_units, info.type == "cpu", *cores)
        self.takes_pipelines = info.type == "gpu"
        self._device = device
        self._queue = queue
        self._guard = DriverGuard(self)
        self._session: Session | None = None

    def allocate(self, shape: Shape, dtype: DType, /) -> DeviceMemory:
        size = math.prod(shape) * dtype.itemsize
        shelf = self.pool.shelves.get(rounded_size(size))
        if shelf is None or self._guard.is_forked:
            buffer, shelf = self._new_buffer(size)
        else:
            try:
                buffer = shelf.pop()
            except IndexError:
                buffer, shelf = self._new_buffer(size)
        return DeviceMemory(buffer, shelf)

    def upload(self, host: HostArray, /) -> DeviceMemory:
        memory = self.allocate(host.shape, host.dtype)
        if host.size:
            with self._guard.lock:
                session = self._open()
                session.attempt("receive an array", partial(session.transfers.upload, memory.buffer, _bits(host)))
        return memory

    def download(self, memory: DeviceMemory, host: HostArray, /) -> None:
        with self._guard.lock:
            if host.size:
                session = self._open()
                session.wait("return an array", partial(session.transfers.download, memory.buffer, _bits(host)))
                self.pool.trim(self.pool.idle_limit)

    def reduction_parts(self, launch: Launch, /) -> int:
        return reduction_parts(launch, self.group_size)

    def packing(self, launch: Launch, /) -> Packing | None:
        return None

    def source(self, launch: Launch, /) -> str:
        if launch.kernel.kind == Op.FFT:
            return transforms.SOURCE
        return "\n".join(dict.fromkeys(each(self.group_size).source for each in self._recipe(launch).skeletons))

    def bind(self, launches: Sequence[Launch], /) -> Callable[..., None]:
        recipes = [self._recipe(launch) for launch in with_edges(launches)]
        runner = self.bind_skeletons([each for recipe in recipes for each in recipe.skeletons or recipe.foreign])
        sizes = [most(*each) for each in itertools.zip_longest(*(each.workspaces for each in recipes), fillvalue=0)]
        return later(self._with_workspaces, runner, *reversed(sizes)) if sizes else runner

    def _with_workspaces(self, runner: QueueRunner, *sizes: int) -> Callable[..., None]:
        return lambda scalars, *buffers: runner(scalars, *buffers, *[self.allocate((size,), UINT8) for size in sizes])

    def takes_attention(self, first: Product, second: Product, /) -> bool:
        return is_worth_joining(first, second, self.limits, self.group_size, self.info.memory)

    def pipeline_cost(self, launch: Launch, /) -> float | None:
        return fit.cost if (fit := best_fit(launch, self.limits)) else None

    def has_transforms(self) -> bool:
        # Work on a device without float64 may yet move to the CPU, which has none.
        return "float64" not in self.info.lacks and transforms.library() is not None

    def takes_transform(self, shape: Shape, dtype: DType, /) -> bool:
        with self._guard.lock:
            return self.has_transforms() and transforms.plan_for(self._open(), shape, dtype) is not None

    def takes_nest(self, nest: Nest, /) -> bool:
        return is_possible(nest, self.info)

    def nest_source(self, nest: Nest, /) -> str:
        return NestSource(nest).call(1, self.group_size).source

    def bind_nest(self, nest: Nest, /) -> NestRunner:
        return DeviceNest(self, nest)

    def bind_skeletons(self, skeletons: Sequence[Skeleton | Launch]) -> QueueRunner:
        with self._guard.lock:
            session = self._open()
            steps = tuple(later(self._step, session, skeleton) for skeleton in skeletons)
            return later(QueueRunner, self._guard, session, steps)

    def synchronize(self) -> None:
        if self._session is not None:
            with self._guard.lock:
                self._session.wait("finish its work", self._session.queue.finish)
                self.pool.trim(self.pool.idle_limit)

    def _recipe(self, launch: Launch) -> Recipe:
        if launch.scattering is not None:
            return scatter_recipe(launch, self.limits)
        if launch.kernel.kind == Op.FFT:
            return Recipe(foreign=[launch])
        if launch.kernel.kind == Op.SORT:
            return sort_recipe(launch, self.limits)
        if launch.pipeline is not None and (fit := best_fit(launch, self.limits)):
            return Recipe([partial(generate_pipeline, launch, fit, self.growth)])
        if launch.attention is not None:
            return Recipe([later(partial, generate_attention, launch, self.limits)])
        launches, workspace_bytes = cut_depth(launch)
        return Recipe([self._skeleton(part) for part in launches], [workspace_bytes] if workspace_bytes else [])

    def _skeleton(self, launch: Launch) -> Skeleton:
        if launch.product is None:
            return partial(generate, launch, is_cpu=self.limits.is_cpu, growth=self.growth)
        if varies(launch) and not is_skinny(launch.product):  # tiles are fitted to the divisors of each size
            return later(self._skeleton, launch)
        return partial(generate_product, launch, self.limits)

    def _step(self, session: Session, skeleton: Skeleton | Launch) -> Queued:
        if isinstance(skeleton, Launch):
            return transforms.BoundTransform(session, pinned(skeleton))
        group_size = self.group_size
        while True:
            call = skeleton(group_size)
            with self._guard.lock:
                program = session.attempt("build a kernel", partial(session.programs.get, call.source))
            # A kernel that needs many registers may allow fewer items than the device does.
            if call.group_size <= program.largest_group or group_size == 1:
                return later(self._with_sizes, session, call, program)
            group_size //= 2

    def _with_sizes(self, session: Session, call: Call, program: BuiltKernel) -> BoundCall:
        spilled = self.upload(np.frombuffer(call.sizes, np.uint8)) if call.spilled else None
        return (Exchange if call.may_exchange else BoundCall)(session, call, program, spilled)

    def _new_buffer(self, size: int) -> tuple[Any, list[Any]]:
        with self._guard.lock:
            if size > self.largest_buffer:
                raise DeviceError(
                    f"{self.info.name} cannot hold an array of {size:,} bytes: its largest is "
                    f'{self.largest_buffer:,} bytes. Work on it in pieces, or use device="cpu".'
                )
            cl, session, rounded = pyopencl(), self._open(), rounded_size(size)
            create = partial(cl.Buffer, session.context, cl.mem_flags.READ_WRITE, min(rounded, self.largest_buffer))
            return session.attempt(f"allocate {size:,} bytes", partial(self.pool.grow, rounded, create))

    def _open(self) -> Session:
        if self._session is None:
            try:
                self._session = Session(self._device, self.info.name, self.pool, self._queue)
            except pyopencl().Error as error:
                raise DeviceError(f"{self.info.name} ({self.info.model}) could not be opened: {error}") from error
        return self._session


def _bits(host: HostArray) -> HostArray:
    """Python's buffers have no format for bfloat16."""
    return host.view(UINT16) if is_bfloat16(host.dtype) else host
