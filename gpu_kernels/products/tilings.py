"""Chooses how a matrix product is cut among groups and items."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

WARP = 32
# One tensor-core instruction multiplies 16 rows by 8 columns over this many bytes of depth.
FRAGMENT_BYTES = 32
# After each line of their tiles, so that eight lines start in different banks.
TENSOR_MARGIN_BYTES = 16


class Limits(NamedTuple):
    """What a device offers. `units` counts its multiprocessors."""

    local_bytes: int
    units: int
    is_cpu: bool = False
    has_tensor_cores: bool = False
    has_warpgroups: bool = False


@dataclass(frozen=True, slots=True)
class Tiling:
    """A group computes `rows` by `columns` sums, taking `depth` terms at a time through local memory.

    A worker holds `own_rows` by `own_columns` of them: it is an item, or with `tensor` a warp. `slices` workers share
    each sum, and divide the depth. An item's columns come in vectors of `run`. All are powers of two.

    With `warpgroups`, four warps drive the tensor cores together, the depth is 128 bytes, and the limits of
    OpenCL on local memory do not hold.
    """

    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    slices: int = 1
    run: int = 4
    stages: int = 2
    tensor: bool = False
    warpgroups: bool = False

    @property
    def group_size(self) -> int:
        workers = self.rows // self.own_rows * (self.columns // self.own_columns) * self.slices
        return workers * WARP if self.tensor else workers

    @property
    def margin(self) -> int:
        """Spare elements after each line in local memory, which spread a column over the banks."""
        return 8 if self.tensor else self.run

    def held_itemsize(self, itemsize: int) -> int:
        """The size that operands of this size have in local memory. The methods below take it."""
        return itemsize if self.tensor else max(itemsize, 4)

    def for_itemsize(self, itemsize: int) -> "Tiling":
        """As many bytes of depth in elements of this size. Depths are listed for float32, or with `tensor` float16."""
        return replace(self, depth=self.depth * (2 if self.tensor else 4) // itemsize)

    def tile_length(self, side: int, itemsize: int) -> int:
        """The elements of local memory for one operand's tile. Tensor cores take float16 tiles either way round."""
        if not self.tensor:
            return self.depth * (side + self.margin)
        if self.warpgroups:
            return side * self.depth
        lines = max(side, self.depth) if itemsize == 2 else side
        return side * self.depth + lines * TENSOR_MARGIN_BYTES // itemsize

    def stage_bytes(self, itemsize: int) -> int:
        """Local memory for one step's tiles of both operands."""
        return (self.tile_length(self.rows, itemsize) + self.tile_length(self.columns, itemsize)) * itemsize

    def band(self, itemsize: int) -> int:
        """How many rows of finished sums pass through local memory at a time: as many as the stages have room for."""
        rows = self.rows
        while rows > self.own_rows and self._sum_bytes(rows, itemsize) > self.stages * self.stage_bytes(itemsize):
            rows //= 2
        return rows

    def local_bytes(self, itemsize: int) -> int:
        return max(self.stages * self.stage_bytes(itemsize), self._sum_bytes(self.band(itemsize), itemsize))

    def _sum_bytes(self, rows: int, itemsize: int) -> int:
        return self.slices * rows * (self.columns + self.margin) * max(itemsize, 4)


class Problem(NamedTuple):
    """`itemsize` is that of the operands. They are `aligned` if both can be fetched 16 bytes at a time, and
    `along_depth` if that is the way in which both are."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    aligned: bool
    along_depth: bool = False


class Pace(NamedTuple):
    """Nanoseconds for each term of the depth: the `work` of one group, and the `wait` that no other group hides."""

    work: float = 1
    wait: float = 0


# Measured on an H200, from matmuls and convolutions that fill it and from those that take one group for each unit.
GPU_TILINGS = {
    Tiling(128, 128, 8, 8, 8): Pace(95, 26),
    Tiling(128, 64, 16, 8, 8): Pace(53, 31),
    Tiling(64, 64, 32, 8, 4, slices=2): Pace(30, 11),
    Tiling(128, 32, 16, 8, 4): Pace(31, 22),
    Tiling(64, 32, 32, 4, 4, slices=2): Pace(20, 5),
    Tiling(128, 16, 16, 4, 4): Pace(23, 15),
    Tiling(16, 32, 64, 4, 4, slices=8): Pace(7, 5),
}
# Copying straight to local memory (cp.async) is no faster for float16 with the two stages that 48 KB can hold.
TENSOR_TILINGS = {
    Tiling(128, 128, 32, 64, 32, tensor=True): Pace(18, 2),
    Tiling(128, 64, 64, 64, 32, stages=1, tensor=True): Pace(10.5, 4),
    Tiling(64, 64, 64, 32, 32, tensor=True): Pace(5.7, 2),
    Tiling(32, 32, 128, 16, 32, slices=4, tensor=True): Pace(2.5, 1.2),
}
WARPGROUP_TILINGS = {
    Tiling(rows, columns, 64, 16, columns, stages=stages, tensor=True, warpgroups=True): pace
    for rows, columns, stages, pace in (
        (256, 128, 4, Pace(12.4, 2)),
        (128, 128, 3, Pace(6.7, 3)),
        (64, 128, 4, Pace(4.2, 1.8)),
        (128, 64, 3, Pace(4.9, 2.6)),
        (64, 64, 4, Pace(3.1, 1.9)),
    )
}
# Each element that is fetched alone takes registers, so the tile is small and the group is large. A float16 matmul
# at 2047: 268 us, against 514 without tensor cores.
UNALIGNED_TENSOR_TILING = Tiling(64, 64, 32, 16, 32, tensor=True)
# With PoCL, 35 GFLOP/s on one core; 8 rows for each item reach 27 and take half as long again to compile.
CPU_TILING = Tiling(32, 64, 32, 4, 32, run=16, stages=1)
# For the least that OpenCL promises.
SMALL_TILINGS = (Tiling(16, 16, 8, 4, 4, stages=1), Tiling(4, 4, 4, 4, 4, stages=1))
# What an item's registers hold of sums.
_OWN_BYTES = 256


def choose_tiling(problem: Problem, limits: Limits, group_size: int) -> Tiling:
    """Of the tilings that fit the device, the one that should finish first."""
    for family in _families(problem, limits):
        times = {
            tiling: _time(tiling, pace, problem, limits)
            for tiling, pace in family.items()
            if tiling.warpgroups
            or (
                tiling.group_size <= group_size
                and tiling.local_bytes(tiling.held_itemsize(problem.itemsize)) <= limits.local_bytes
            )
        }
        if times:
            return min(times, key=times.__getitem__)
    return SMALL_TILINGS[-1]


def _families(problem: Problem, limits: Limits) -> Iterator[dict[Tiling, Pace]]:
    if limits.is_cpu:
        yield {CPU_TILING: Pace()}
    else:
        if limits.has_tensor_cores and problem.itemsize <= 2:
            # Warpgroups read 16-bit tiles either way round, but 8-bit ones only along the depth.
            is_readable = limits.has_warpgroups and (problem.itemsize == 2 or problem.along_depth)
            listed = TENSOR_TILINGS | WARPGROUP_TILINGS if is_readable else TENSOR_TILINGS
            aligned = {tiling.for_itemsize(problem.itemsize): pace for tiling, pace in listed.items()}
            yield aligned if problem.aligned else {UNALIGNED_TENSOR_TILING: Pace()}
        itemsize = max(problem.itemsize, 4)
        yield {
            tiling.for_itemsize(itemsize): pace
            for tiling, pace in GPU_TILINGS.items()
            if tiling.own_rows * tiling.own_columns * itemsize <= _OWN_BYTES
        }
    yield {SMALL_TILINGS[0]: Pace()}


def _time(tiling: Tiling, pace: Pace, problem: Problem, limits: Limits) -> float:
    groups = problem.batch * -(-problem.rows // tiling.rows) * -(-problem.columns // tiling.columns)
    terms = -(-problem.depth // tiling.depth) * tiling.depth
    return terms * (-(-groups // limits.units) * pace.work + pace.wait)
