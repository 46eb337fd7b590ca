"""Chooses how a matrix product is cut among groups and items."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

WARP = 32
# One tensor-core instruction multiplies 16 rows by 8 columns over this many bytes of depth.
FRAGMENT_BYTES = 32


class Limits(NamedTuple):
    """What a device offers. `units` counts its multiprocessors."""

    local_bytes: int
    units: int
    is_cpu: bool = False
    has_tensor_cores: bool = False


@dataclass(frozen=True, slots=True)
class Tiling:
    """A group computes `rows` by `columns` sums, taking `depth` terms at a time through local memory.

    A worker holds `own_rows` by `own_columns` of them: it is an item, or with `tensor` a warp. `slices` workers share
    each sum, and divide the depth. An item's columns come in vectors of `run`. All are powers of two.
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

    @property
    def group_size(self) -> int:
        workers = self.rows // self.own_rows * (self.columns // self.own_columns) * self.slices
        return workers * WARP if self.tensor else workers

    @property
    def margin(self) -> int:
        """Spare elements after each line in local memory, which spread a column over the banks."""
        return 8 if self.tensor else self.run

    def for_itemsize(self, itemsize: int) -> "Tiling":
        """A tensor tiling for float16, with as many bytes of depth in elements of this size."""
        return replace(self, depth=self.depth * 2 // itemsize)

    def stage_bytes(self, itemsize: int) -> int:
        """Local memory for one step's tiles of both operands."""
        if self.tensor:
            return (self.rows + self.columns) * (self.depth * itemsize + 16)
        return (self.rows + self.columns + 2 * self.margin) * self.depth * itemsize

    def band(self, itemsize: int) -> int:
        """How many rows of finished sums pass through local memory at a time: as many as the stages have room for."""
        rows = self.rows
        while rows > self.own_rows and self._sum_bytes(rows, itemsize) > self.stages * self.stage_bytes(itemsize):
            rows //= 2
        return rows

    def local_bytes(self, itemsize: int) -> int:
        """`itemsize` is that of the elements in local memory."""
        return max(self.stages * self.stage_bytes(itemsize), self._sum_bytes(self.band(itemsize), itemsize))

    def _sum_bytes(self, rows: int, itemsize: int) -> int:
        return self.slices * rows * (self.columns + self.margin) * max(itemsize, 4)


class Problem(NamedTuple):
    """`itemsize` is that of a sum. `tensor_itemsize` is that of the operands if tensor cores can take them, else 0."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    tensor_itemsize: int = 0


# The largest, which is the fastest when it fills the device, comes first.
GPU_TILINGS = (
    Tiling(128, 128, 8, 8, 8),
    Tiling(128, 64, 8, 8, 8),
    Tiling(64, 64, 16, 4, 4),
    Tiling(128, 16, 16, 4, 4),
    Tiling(32, 32, 32, 4, 4, slices=4),
    Tiling(16, 16, 64, 4, 4, slices=8),
)
TENSOR_TILINGS = (
    Tiling(128, 128, 32, 64, 32, tensor=True),
    Tiling(128, 64, 32, 32, 32, tensor=True),
    Tiling(64, 64, 64, 32, 32, tensor=True),
    Tiling(32, 32, 128, 16, 32, slices=4, tensor=True),
)
CPU_TILING = Tiling(32, 64, 32, 8, 32, run=16, stages=1)
# For the least that OpenCL promises.
SMALL_TILINGS = (Tiling(16, 16, 8, 4, 4, stages=1), Tiling(4, 4, 4, 4, 4, stages=1))


def choose_tiling(problem: Problem, limits: Limits, group_size: int) -> Tiling:
    """The largest tiling that fits the device, keeps it busy and computes little beyond the matrix's edges."""
    for family in _families(problem, limits):
        fitting = [
            tiling
            for tiling in family
            if tiling.group_size <= group_size
            and tiling.local_bytes(problem.tensor_itemsize if tiling.tensor else problem.itemsize) <= limits.local_bytes
        ]
        if fitting:
            return next((tiling for tiling in fitting if _suits(tiling, problem, limits)), fitting[-1])
    return SMALL_TILINGS[-1]


def _families(problem: Problem, limits: Limits) -> Iterator[list[Tiling]]:
    if limits.is_cpu:
        yield [CPU_TILING]
    else:
        if limits.has_tensor_cores and problem.tensor_itemsize:
            yield [tiling.for_itemsize(problem.tensor_itemsize) for tiling in TENSOR_TILINGS]
        # An item has registers for 256 bytes of sums.
        yield [tiling for tiling in GPU_TILINGS if tiling.own_rows * tiling.own_columns * problem.itemsize <= 256]
    yield list(SMALL_TILINGS[:1])


def _suits(tiling: Tiling, problem: Problem, limits: Limits) -> bool:
    down, across = -(-problem.rows // tiling.rows), -(-problem.columns // tiling.columns)
    computed = down * tiling.rows * across * tiling.columns
    is_tight = 3 * computed <= 4 * problem.rows * max(problem.columns, 16)
    return is_tight and problem.batch * down * across >= limits.units * 0.9
