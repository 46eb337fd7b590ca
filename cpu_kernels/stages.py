"""A stage is one job of the pool before it is compiled. An ordinary launch is one stage, and a product a few."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.cpu_kernels.attention.variants import AttentionVariant
from fusion.cpu_kernels.layout import Arrangement, LaneLayout, choose_layout
from fusion.cpu_kernels.products.variants import (
    DepthwiseVariant,
    EpilogueVariant,
    PackVariant,
    ThinVariant,
    TileVariant,
)
from fusion.cpu_kernels.runtime import Task
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.tile_walk import TileWalk, build_walk
from fusion.cpu_kernels.variant import ScatterVariant, Variant, bytes_moved, specialise

if TYPE_CHECKING:
    from llvmlite import ir

AnyVariant: TypeAlias = (
    Variant
    | ScatterVariant
    | EpilogueVariant
    | PackVariant
    | TileVariant
    | ThinVariant
    | DepthwiseVariant
    | AttentionVariant
    | TileWalk
)

# What one core moves from its outer caches, and how long a typical vector instruction takes.
_BYTES_PER_CYCLE = 24
_CYCLES_PER_INSTRUCTION = 0.7


class Stage(NamedTuple):
    """The addresses of the `epilogue` and of that for `scoring`, if there are such, go before the parameters.
    Those of the `callees` go after them."""

    variant: AnyVariant
    parameters: tuple[int, ...]
    items: int
    cycles: float
    epilogue: EpilogueVariant | None = None
    scoring: EpilogueVariant | None = None
    callees: tuple[AnyVariant, ...] = ()

    @property
    def epilogues(self) -> list[EpilogueVariant]:
        return [each for each in (self.epilogue, self.scoring) if each is not None]

    def task(self, address_of: Callable[[AnyVariant], int]) -> Task:
        before, after = map(address_of, self.epilogues), map(address_of, self.callees)
        return Task(address_of(self.variant), (*before, *self.parameters, *after), self.items, self.cycles)


def ordinary_stage(launch: Launch, target: Target) -> Stage:
    """A launch without a product, in its best layout."""
    return _stage(launch, choose_layout(launch, target), target)


def dense_stage(launch: Launch, target: Target) -> Stage:
    """A map with lanes along its last axis however short that is, so that all sizes share one variant."""
    return _stage(launch, LaneLayout(0, {0: Arrangement(tuple(range(len(launch.extents[0]))), None, True)}), target)


def build(variant: AnyVariant, target: Target) -> "ir.Module":
    """The module of the variant's function `kernel`."""
    # A process that finds its kernels in the cache does not pay for importing the generators.
    from fusion.cpu_kernels.attention.blocks import QueryBlocks
    from fusion.cpu_kernels.products import depthwise, epilogue, expanding, panels, thin, tiles
    from fusion.cpu_kernels.products.frame import Frame
    from fusion.cpu_kernels.scatter_skeleton import build_scatter
    from fusion.cpu_kernels.skeletons import build_kernel

    if isinstance(variant, Variant):
        return build_kernel(variant, target)
    if isinstance(variant, TileWalk):
        return build_walk()
    if isinstance(variant, ScatterVariant):
        return build_scatter(variant, target)
    if isinstance(variant, EpilogueVariant):
        return epilogue.build_epilogue(variant, target)
    if isinstance(variant, DepthwiseVariant):
        return depthwise.build_depthwise(variant, target)
    frame = Frame(target)
    match variant:
        case PackVariant():
            return frame.over_items(panels.Packer(frame, variant).write)
        case TileVariant():
            kind = tiles.Tiles if variant.panel.narrow is None else expanding.ExpandingTiles
            return frame.over_items(kind(frame, variant).write)
        case AttentionVariant():
            return frame.over_items(QueryBlocks(frame, variant).write)
        case ThinVariant():
            writer = thin.Thin(frame, variant)
            return frame.over_items(writer.write_both if variant.both else writer.write)


def _stage(launch: Launch, layout: LaneLayout, target: Target) -> Stage:
    moved = bytes_moved(launch, Op.LOAD) + bytes_moved(launch, Op.STORE)
    cycles = layout.cost * _CYCLES_PER_INSTRUCTION + moved / _BYTES_PER_CYCLE
    return Stage(*specialise(launch, layout, target), cycles)
