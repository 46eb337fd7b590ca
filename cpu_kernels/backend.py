"""The CPU as a device: its memory is ndarrays, and its work is done when a runner returns."""

import functools
import itertools
import platform
from collections.abc import Callable, Sequence

import numpy as np

from fusion.core.backend import DeviceInfo, Memory, Runner
from fusion.core.dtypes import UINT8, DType, HostArray, Shape
from fusion.core.edges import with_edges
from fusion.core.kernel import Launch
from fusion.core.nest import Nest, NestRunner
from fusion.core.products import Packing, Product
from fusion.core.sizes import later, least, most
from fusion.cpu_kernels import compiler, runtime
from fusion.cpu_kernels.allocator import physical_memory
from fusion.cpu_kernels.attention.plan import AttentionPlan, is_worth_joining
from fusion.cpu_kernels.code import CACHE_LINE
from fusion.cpu_kernels.layout import choose_layout
from fusion.cpu_kernels.nests.runner import CpuNest
from fusion.cpu_kernels.nests.statements import build_nest
from fusion.cpu_kernels.patterns import Patterns, Unit
from fusion.cpu_kernels.products.plan import ProductPlan
from fusion.cpu_kernels.products.streams import paired
from fusion.cpu_kernels.products.weights import Weights, pack_stage, weights_of
from fusion.cpu_kernels.scans import is_worth_cutting
from fusion.cpu_kernels.scatters import scatter_stages
from fusion.cpu_kernels.short_rows import join_rows
from fusion.cpu_kernels.stages import AnyVariant, Stage, build, ordinary_stage
from fusion.cpu_kernels.target import host_target
from fusion.cpu_kernels.tiled_passes import TILE_BYTES, pass_stages
from fusion.cpu_kernels.variant import specialise

# A reduction is cut until it has this many items of work, as long as each part keeps this many iterations.
_ENOUGH_ITEMS = 64
_LEAST_PART, _LEAST_CUT = 1 << 13, 1 << 16
# A part's results are written, read again by another core and combined, which costs as much as several of its rows.
_LEAST_PART_PER_RESULT = 64

_addresses: dict[AnyVariant, int] = {}


class CpuBackend:
    """Implements `Backend`. Making one compiles nothing and starts no thread."""

    exchanges_buffers = False
    tile_bytes = TILE_BYTES
    takes_pipelines = False

    def __init__(self) -> None:
        target = host_target()
        self.info = DeviceInfo("cpu", f"{target.cpu} ({platform.machine()})", _vendor(), "cpu", physical_memory())

    def allocate(self, shape: Shape, dtype: DType, /) -> Memory:
        # The builtin takes this method's place, so that later calls run no Python.
        builtin: Callable[[Shape, DType], HostArray] = runtime.allocate_builtin()
        vars(self)["allocate"] = builtin
        return builtin(shape, dtype)

    def upload(self, host: HostArray, /) -> Memory:
        memory = self.allocate(host.shape, host.dtype)
        np.copyto(memory, host)
        return memory

    def download(self, memory: Memory, host: HostArray, /) -> None:
        host.reshape(-1).view(np.uint8)[:] = memory.reshape(-1).view(np.uint8)[: host.nbytes]

    def reduction_parts(self, launch: Launch, /) -> int:
        iterations = most(*map(launch.iterations, range(len(launch.extents))))
        if iterations < _LEAST_CUT or (launch.kernel.scans and not is_worth_cutting(launch)):
            return 1
        items = specialise(launch, choose_layout(launch, host_target()), host_target()).items
        per_result = iterations // launch.iterations(0)
        limits = (iterations // (items * _LEAST_PART), per_result // _LEAST_PART_PER_RESULT, launch.extents[1][0])
        return most(1, least(_ENOUGH_ITEMS // items, *limits))  # type: ignore[no-any-return]

    def packing(self, launch: Launch, /) -> Packing | None:
        weights = weights_of(launch, host_target())
        return None if weights is None else Packing(weights, later(functools.partial, self._pack, weights))

    def source(self, launch: Launch, /) -> str:
        if launch.scattering is not None:
            stages = scatter_stages(launch, host_target(), _buffer_count([launch])).stages
        elif launch.product is not None:
            stages = _product_plan(launch, _buffer_count([launch])).stages
        else:
            stages = [ordinary_stage(launch, host_target())]
        variants = dict.fromkeys(variant for stage in stages for variant in (stage.variant, *stage.epilogues))
        return "\n".join(str(build(variant, host_target())) for variant in variants)

    def bind(self, launches: Sequence[Launch], /) -> Runner:
        launches, buffers = with_edges(launches), _buffer_count(launches)
        cells = max((cell for launch in launches for part in launch.parts for cell in part.scalars), default=-1) + 1
        units: list[Unit] = []
        for number, run in itertools.groupby(launches, lambda launch: launch.tiling and launch.tiling.number):
            together = tuple(run)
            units += paired(together) if number is None else [together]
        return Patterns(units, _work, _loaded, buffers, cells).runner()

    def takes_attention(self, first: Product, second: Product, /) -> bool:
        return is_worth_joining(first, second)

    def pipeline_cost(self, launch: Launch, /) -> None:
        return None

    def has_transforms(self) -> bool:
        return False

    def takes_transform(self, shape: Shape, dtype: DType, /) -> bool:
        return False

    def takes_nest(self, nest: Nest, /) -> bool:
        return True

    def nest_source(self, nest: Nest, /) -> str:
        return str(build_nest(nest, host_target()))

    def bind_nest(self, nest: Nest, /) -> NestRunner:
        return CpuNest(nest)

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def _pack(self, weights: Weights, source: Memory) -> Memory:
        block = self.allocate((weights.size + CACHE_LINE,), UINT8)
        packed = block[-block.ctypes.data % CACHE_LINE :][: weights.size]
        _packer(weights)(b"", source, packed)
        return packed


def make_task(launch: Launch) -> runtime.Task:
    """The kernel of a launch without a product, compiled if it is new, with its sizes."""
    return _task(ordinary_stage(launch, host_target()))


def _buffer_count(launches: Sequence[Launch]) -> int:
    launches = [part for launch in launches for part in launch.parts]
    numbers = [access.buffer for launch in launches for access in launch.accesses]
    products = [launch.product for launch in launches if launch.product is not None]
    numbers += [operand.buffer for product in products for operand in product.operands]
    return max(numbers, default=-1) + 1


def _product_plan(launch: Launch, scratch: int) -> ProductPlan | AttentionPlan:
    return (ProductPlan if launch.attention is None else AttentionPlan)(launch, host_target(), scratch)


def _work(unit: Unit, scratch: int) -> tuple[Sequence[Stage | runtime.Repetition], int]:
    """With the bytes that it needs in the buffer numbered `scratch`."""
    launch, *partner = unit
    if launch.tiling is not None:
        return pass_stages(unit), 0
    if launch.product is not None:
        plan = ProductPlan(launch, host_target(), scratch, *partner) if partner else _product_plan(launch, scratch)
        return plan.stages, plan.scratch_bytes
    if launch.scattering is not None:
        return scatter_stages(launch, host_target(), scratch)
    if joined := join_rows(launch, scratch):
        stages = (ordinary_stage(part, host_target()) for part in joined.launches)
        return [*joined.repetitions, *stages], joined.scratch_bytes
    return [ordinary_stage(launch, host_target())], 0


def _loaded(variants: Sequence[AnyVariant]) -> dict[AnyVariant, int]:
    """With their addresses among others. The kernels that are new are compiled side by side."""
    if new := {variant: _unit(variant) for variant in variants if variant not in _addresses}:
        # A key spells out its kernel. The longest go first, or one of them might be left to compile alone.
        compiler.prepare([runtime.UNIT, *sorted(new.values(), key=lambda unit: -len(unit.key))])
        _addresses.update({variant: compiler.load(unit)[0] for variant, unit in new.items()})
    return _addresses


def _task(stage: Stage) -> runtime.Task:
    return stage.task(_loaded([stage.variant]).__getitem__)


def _unit(variant: AnyVariant) -> compiler.Unit:
    return compiler.Unit(repr(variant), lambda: build(variant, host_target()), ["kernel"])


@functools.lru_cache(maxsize=1024)
def _packer(weights: Weights) -> Runner:
    return runtime.make_runner([_task(pack_stage(weights, 0, 1, 0))], 2, 0)


def _vendor() -> str:
    target = host_target()
    if target.is_x86:
        return "AMD" if target.has("sse4a") else "Intel" if target.has("sse3") else "unknown"
    return "Apple" if "apple" in target.triple else "Arm" if target.is_arm else "unknown"
