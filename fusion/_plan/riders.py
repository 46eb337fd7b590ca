"""Lets a map ride on a long reduction over the same elements, as when a step of a solver also measures its change.

A device that has no cache to hold tiles then reads what they share once.
"""

from fusion._plan.assembler import Assembler
from fusion._plan.costs import ON_DEVICE
from fusion._plan.memory import Buffers, Step
from fusion._plan.splitting import SHARED, can_split, split
from fusion.core.backend import Backend
from fusion.core.dtypes import DType
from fusion.core.kernel import ACCESSES, READS, WRITES, Access, Kernel, Launch
from fusion.core.operations import Op
from fusion.core.sizes import same

# With fewer, the map would have too little of a large GPU.
_LEAST_PARTS = 512


def with_riders(steps: list[Step], buffers: Buffers, backend: Backend) -> list[Step]:
    """Steps of the same effect, none of which may be split yet. Those that are joined are split too."""
    done: list[Step] = []
    for step in steps:
        launch = _joined(done[-1].launch, step.launch) if done else None
        if launch is None or (parts := backend.reduction_parts(launch)) < _LEAST_PARTS:
            done.append(step)
            continue
        reason = (step if can_split(step.launch) else done[-1]).reason
        done[-1:] = map(Step, split(launch, parts, buffers.allocate), (SHARED, reason))
    return done


def _joined(first: Launch, second: Launch) -> Launch | None:
    """One launch, whose stores in loop 1 are the map's. None unless that is right and spares a load."""
    rider, reduction = sorted((first, second), key=lambda each: len(each.extents))
    if (rider.kernel.parents, reduction.kernel.parents) != ((-1,), (-1, 0)) or rider.kernel.kind != "map":
        return None
    if reduction.kernel.kind != "reduce" or rider.pipeline or rider.may_exchange or not can_split(reduction):
        return None
    if not same(reduction.extents, ((1,), *rider.extents)) or not _are_independent(rider, reduction):
        return None
    joining = _Joining()
    for launch in (first, second):
        joining.take(launch, is_rider=launch is rider)
    fits = len(joining.accesses) <= ON_DEVICE.operands and len(joining.scalars) <= ON_DEVICE.scalars
    if not (fits and joining.spares_a_load):
        return None
    kernel = Kernel(joining.assembler.finish(), (-1, 0))
    return Launch(kernel, reduction.extents, tuple(joining.accesses), tuple(joining.scalars))


def _inside(access: Access) -> Access:
    """One of the map's, in the reduction's loop."""
    return access._replace(strides=((0,), *access.strides))


def _are_independent(rider: Launch, reduction: Launch) -> bool:
    """Whether all that passes between them is loads, in the reduction's loop, of the very elements that are stored."""
    writes = [each for each in rider.kernel.instructions if each.op in WRITES]
    if any(each.op != Op.STORE for each in writes):
        return False
    stores = [(_inside(rider.accesses[each.attribute]), each.dtype) for each in writes]
    touched = {access.buffer for access in rider.accesses}
    for each in reduction.kernel.instructions:
        if each.op in WRITES and (each.loop or reduction.accesses[each.attribute].buffer in touched):
            return False
        if each.op in READS:
            access = reduction.accesses[each.attribute]
            met = [store for store in stores if store[0].buffer == access.buffer]
            if met and not (each.op == Op.LOAD and each.loop and all(same(x, (access, each.dtype)) for x in met)):
                return False
    return True


class _Joining:
    def __init__(self) -> None:
        self.assembler = Assembler()
        self.accesses: list[Access] = []
        self.scalars: list[int] = []
        self.spares_a_load = False
        self._known: list[tuple[tuple[Access, DType], int]] = []  # what the first launch has in registers, latest last

    def take(self, launch: Launch, is_rider: bool) -> None:
        values: list[int] = []
        moved = []
        for op, dtype, own_args, attribute, loop in launch.kernel.instructions:
            args = tuple(values[arg] for arg in own_args)
            if op not in ACCESSES:
                attribute = self._scalar(launch.scalars[attribute]) if op == Op.SCALAR else attribute
                values.append(self.assembler.add(op, dtype, args, attribute, loop))
                continue
            access, loop = (_inside(launch.accesses[attribute]), 1) if is_rider else (launch.accesses[attribute], loop)
            known = self._known if op == Op.LOAD and loop else []
            value = next((value for place, value in reversed(known) if same(place, (access, dtype))), None)
            if value is None:
                self.accesses.append(access)
                value = self.assembler.add(op, dtype, args, len(self.accesses) - 1, loop)
            else:
                self.spares_a_load = True
            if op in (Op.LOAD, Op.STORE) and loop:
                moved.append((op == Op.STORE, (access, dtype), args[0] if op == Op.STORE else value))
            values.append(value)
        self._known = [(place, value) for _, place, value in sorted(moved, key=lambda each: each[0])]

    def _scalar(self, cell: int) -> int:
        if cell not in self.scalars:
            self.scalars.append(cell)
        return self.scalars.index(cell)
