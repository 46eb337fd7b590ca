"""Decides along which axes a launch's vector lanes lie, by estimating the cost of each choice.

On the way from loop 0 to any instruction at most one loop has lanes. Those above it run one position at a time, and
those inside it are serial folds in each lane. A very short axis is unrolled instead of being given lanes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fusion.core.dtypes import part_of
from fusion.core.kernel import ACCESSES, MOVES, Instruction, Kernel, Launch
from fusion.core.operations import NUMBERS, PRIMITIVES, Op
from fusion.core.reducers import Reducer, is_rounded
from fusion.core.sizes import most
from fusion.cpu_kernels.target import Target

# The channels of an image, or the coordinates of a point.
SHORT = 4
# Unrolling rows of 5 to 8 as well is about twice as fast. Each length is then a kernel of its own, so the launch must
# be long enough to repay that, and light enough to compile quickly.
_SHORT_IF_WORTHWHILE, _LEAST_ITERATIONS, _MOST_UNROLLED_COST = 8, 1 << 17, 64
# Enough for a 3 x 3 or 3 x 4 matrix on each pixel. Every copy adds to the time to compile.
_MOST_COPIES = 12
# Costs are in vector instructions. Entering a row, and combining the lanes after a pass (thrice that with positions):
_ROW_COST = 6
_ACROSS_LANES_COST = 30
# A lane of a scan that waits for the one before it.
_ORDERED_LANE_COST = 4
# One element moved by itself: from a line that its neighbours share, or from a line of its own.
_NEAR_ELEMENT_COST = 1
_FAR_ELEMENT_COST = 3
# Lanes across float32 rows of 16 to 24 were up to 2.6 times as fast as lanes along them, and across 28 slower.
_NEAR_BYTES = 96
# Rows up to this long can be transposed in square blocks of this side, so that each lane takes one.
LONGEST_STAGED_ROW, ROW_BLOCK = 64, 8
# Softmax over float32 rows of 10 to 33 was then 1.3 to 3 times as fast as otherwise, and over rows of 64 level.
_STAGED_COST = 8


class Arrangement(NamedTuple):
    """One loop's axes from outermost to innermost, as their positions in the launch.

    `short` is unrolled inside those of `order`. If `vector`, lanes lie along the last of `order`.
    """

    order: tuple[int, ...]
    short: int | None
    vector: bool


class LaneLayout(NamedTuple):
    """An arrangement for each of some loops, and the estimated vector instructions that they take."""

    cost: float
    loops: dict[int, Arrangement]


def register_lanes(kernel: Kernel, target: Target) -> int:
    """How many of the kernel's widest values fit a register."""
    widths = [part_of(step.dtype).itemsize for step in kernel.instructions if step.op not in NUMBERS]
    return target.vector_bytes // max(widths, default=1)


def operation_cost(op: Op, lanes: int) -> int:
    """The vector instructions of one use of anything but a load or a store."""
    if op in PRIMITIVES:
        return PRIMITIVES[op].cost
    return {Op.CONSTANT: 0, Op.SCALAR: 0, Op.GATHER: lanes, Op.PLACE: lanes, Op.LOOKUP: min(lanes, 8)}.get(op, 1)


def short_limit(launch: Launch) -> int:
    """The longest axis that is unrolled, and the longest stride that is part of the code."""
    if most(*map(launch.iterations, range(len(launch.extents)))) < _LEAST_ITERATIONS:
        return SHORT
    cost = sum(operation_cost(step.op, _MOST_UNROLLED_COST) for step in launch.kernel.instructions)
    return _SHORT_IF_WORTHWHILE if cost <= _MOST_UNROLLED_COST else SHORT


def can_stage_rows(launch: Launch, step: Instruction, lane_axis: int) -> bool:
    """Whether an instruction loads or stores a short, dense row at each position of an axis of loop 0."""
    if step.op not in MOVES or launch.kernel.parents[step.loop] != 0 or launch.last_extent is not None:
        return False
    strides, (length, *others) = launch.accesses[step.attribute].strides, launch.extents[step.loop]
    is_row = not others and strides[step.loop] == (1,) and ROW_BLOCK < length <= LONGEST_STAGED_ROW
    return is_row and abs(strides[0][lane_axis]) > ROW_BLOCK


def choose_layout(launch: Launch, target: Target) -> LaneLayout:
    """The cheapest arrangement of every loop. It does not depend on the number of threads."""
    search = _Search(launch, register_lanes(launch.kernel, target))
    return search.of_edge() if launch.is_edge else search.best(0)


class _Search:
    def __init__(self, launch: Launch, lanes: int) -> None:
        self.launch = launch
        self.lanes = lanes
        self.short = short_limit(launch)
        parents = launch.kernel.parents
        self.children = [[n for n, parent in enumerate(parents) if parent == loop] for loop in range(len(parents))]
        self.arithmetic = [0] * len(parents)
        self.moves: list[list[Instruction]] = [[] for _ in parents]
        self.gathers: list[list[Instruction]] = [[] for _ in parents]
        for step in launch.kernel.instructions:
            if step.op in (Op.GATHER, Op.PLACE):
                self.gathers[step.loop].append(step)
            elif step.op in MOVES:
                self.moves[step.loop].append(step)
            else:
                loop = step.attribute.loop if step.op == Op.REDUCE else step.loop
                self.arithmetic[loop] += operation_cost(step.op, lanes)

    def strides_in(self, loop: int) -> list[tuple[tuple[int, ...], ...]]:
        """Those of the loop's loads and stores."""
        return [self.launch.accesses[step.attribute].strides for step in self.moves[loop]]

    def best(self, loop: int) -> LaneLayout:
        """The best layout of a loop that no loop with lanes encloses."""
        choices = [self.with_lanes(loop, arrangement) for arrangement in self.vector_arrangements(loop)]
        if self.children[loop] or not choices:
            inner = [self.best(child) for child in self.children[loop]]
            own = self.launch.iterations(loop) * (
                self.arithmetic[loop] + len(self.moves[loop]) + len(self.gathers[loop])
            )
            loops = {loop: self.around_lanes(loop)}
            for layout in inner:
                loops.update(layout.loops)
            choices.append(LaneLayout(own + sum(layout.cost for layout in inner), loops))
        return min(choices, key=lambda layout: layout.cost)

    def of_edge(self) -> LaneLayout:
        """Lanes take much code. Filled one by one they pay only for much arithmetic, and never for a few totals."""
        best, iterations = self.best(0), self.launch.iterations(0)
        cost = iterations * (self.arithmetic[0] + len(self.moves[0]) + len(self.gathers[0]))
        if not self.children[0] and iterations > 1 and cost > best.cost:
            return best
        loops = [Arrangement(tuple(range(len(extents))), None, False) for extents in self.launch.extents]
        return LaneLayout(cost, dict(enumerate(loops)))

    def is_fixed(self, loop: int, axis: int) -> bool:
        """Whether this axis counts the parts of a split reduction, or is the one whose last part is shorter."""
        return self.launch.last_extent is not None and loop < 2 and axis == 0

    def vector_arrangements(self, loop: int) -> Iterator[Arrangement]:
        extents = self.launch.extents[loop]
        axes = range(len(extents))
        if (loop == 0 and self.children[0] and extents == (1,)) or loop in self.launch.kernel.ordered_loops:
            return
        if loop and self.launch.kernel.scans:
            yield Arrangement(tuple(axes), None, True)
            return
        for lane_axis in reversed(axes):
            if loop == 0 and self.is_fixed(0, lane_axis):
                continue
            others = [axis for axis in axes if axis != lane_axis]
            shorts = [
                axis for axis in others if extents[axis] <= self.short and self.should_unroll(loop, axis, lane_axis)
            ]
            short = shorts[-1] if shorts else None
            # Only the last axis is sure to be dense, so lanes leave it only when it would waste most of them.
            if lane_axis == axes[-1] or short == axes[-1] or 2 * extents[-1] <= self.lanes:
                yield Arrangement((*(axis for axis in others if axis != short), lane_axis), short, True)

    def should_unroll(self, loop: int, axis: int, lane_axis: int) -> bool:
        """Whether `axis` lies inside the lanes' axis in memory, so that its positions are best handled together."""
        extents = self.launch.extents[loop]
        if extents[axis] == 1 or self.is_fixed(loop, axis):
            return False
        return axis == len(extents) - 1 or any(
            strides[loop][axis] == 1 and strides[loop][lane_axis] == extents[axis] for strides in self.strides_in(loop)
        )

    def with_lanes(self, loop: int, arrangement: Arrangement) -> LaneLayout:
        axis = arrangement.order[-1]
        extent = self.launch.extents[loop][axis]
        steps = math.ceil(extent / self.lanes) / extent
        cost = self.launch.iterations(loop) / extent * (_ROW_COST + self.across_lanes_cost(loop))
        cost += self.launch.iterations(loop) * steps * self.scan_cost(loop)
        loops = {loop: arrangement}
        pending = [(loop, 1)]
        while pending:
            inner, copies = pending.pop()
            if (short := loops[inner].short) is not None:
                copies *= self.launch.extents[inner][short]
            may_stage = loop == 0 and arrangement.short is None
            moves = sum(self.move_cost(step, loop, axis, may_stage) for step in self.moves[inner])
            moves += sum(self.gather_cost(step, loop, axis) for step in self.gathers[inner])
            cost += self.launch.iterations(inner) * steps * (self.arithmetic[inner] + moves)
            loops.update({child: self.fold(child, copies) for child in self.children[inner]})
            pending += [(child, copies) for child in self.children[inner]]
        return LaneLayout(cost, loops)

    def across_lanes_cost(self, loop: int) -> int:
        reductions = [step for step in self.launch.kernel.instructions if step.op == Op.REDUCE]
        has_positions = any(len(step.args) > 1 and step.attribute.loop == loop for step in reductions)
        return 0 if loop == 0 else _ACROSS_LANES_COST * (3 if has_positions else 1)

    def scan_cost(self, loop: int) -> int:
        """What the scans of a loop add to each step if it has the lanes itself."""
        scans = [self.launch.kernel.instructions[n] for n in self.launch.kernel.scans if loop]
        return sum(
            _ORDERED_LANE_COST * self.lanes if is_rounded(reducer, step.dtype) else 3 * self.lanes.bit_length()
            for step in scans
            if (reducer := step.attribute.reducer) != Reducer.SPARE_SUM
        )

    def around_lanes(self, loop: int) -> Arrangement:
        """A loop whose inner loops have the lanes. Its last axis is unrolled if that fills the gaps in their loads."""
        extents = self.launch.extents[loop]
        interleaved = any(
            strides[loop][-1] == 1 and strides[child][-1] == extents[-1]
            for child in self.children[loop]
            for strides in self.strides_in(child)
        )
        if interleaved and len(extents) > 1:
            return self.fold(loop)
        return Arrangement(tuple(range(len(extents))), None, False)

    def fold(self, loop: int, copies: int = 1) -> Arrangement:
        """A loop without lanes, whose code the loops around it already repeat `copies` times."""
        extents = self.launch.extents[loop]
        last = len(extents) - 1
        if 1 < extents[last] <= min(self.short, _MOST_COPIES // copies) and not self.is_fixed(loop, last):
            return Arrangement(tuple(range(last)), last, False)
        return Arrangement(tuple(range(last + 1)), None, False)

    def gather_cost(self, gather: Instruction, loop: int, axis: int) -> float:
        """With lanes along this axis. A gather whose offset is the same in all of them is a load."""
        varies: list[bool] = []
        for step in self.launch.kernel.instructions[: gather.args[0] + 1]:
            moves = step.op in ACCESSES and self.launch.accesses[step.attribute].strides[loop][axis] != 0
            varies.append(moves or any(varies[arg] for arg in step.args))
        if varies[-1]:
            return operation_cost(gather.op, self.lanes)
        return self.move_cost(gather, loop, axis)

    def move_cost(self, step: Instruction, loop: int, axis: int, may_stage: bool = False) -> float:
        """With lanes along this axis."""
        stride = self.launch.accesses[step.attribute].strides[loop][axis]
        if -1 <= stride <= self.short:
            return max(1, abs(stride))
        if may_stage and can_stage_rows(self.launch, step, axis):
            return _STAGED_COST
        each = _NEAR_ELEMENT_COST if abs(stride) * step.dtype.itemsize <= _NEAR_BYTES else _FAR_ELEMENT_COST
        return self.lanes * each * (2 if step.op == Op.STORE else 1)
