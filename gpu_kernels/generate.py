"""Turns a launch into OpenCL C by walking its schedule."""

import math
from dataclasses import replace
from functools import partial

from fusion.core.dtypes import UINT8
from fusion.core.kernel import MOVES, WRITES, Launch
from fusion.core.operations import Op
from fusion.core.reducers import Reducer
from fusion.core.schedule import Pass, Statement, schedule
from fusion.core.sizes import most, pinned
from fusion.gpu_kernels.lanes import Scope, Values, lanes_of
from fusion.gpu_kernels.layouts.base import GroupLayout
from fusion.gpu_kernels.layouts.choice import choose_layout
from fusion.gpu_kernels.loops import Loops
from fusion.gpu_kernels.reducers import TeamReducer, share
from fusion.gpu_kernels.render import Renderer
from fusion.gpu_kernels.scans import Scanner
from fusion.gpu_kernels.source import Call, Source, c_type

# What 32-bit offsets may reach, leaving room for tiles and groups that overhang the end.
NARROW_LIMIT = (1 << 31) - (1 << 20)
_BYTE_TABLE_ENTRIES = 256
# A quarter of the local memory that OpenCL promises; further tables are read from global memory.
_LOCAL_TABLE_BYTES = 8192


def generate(launch: Launch, group_size: int, is_cpu: bool = False, growth: int = 1) -> Call:
    """The kernel for a launch, in groups of at most `group_size` items, or `growth` times that: powers of two."""
    if launch.extents == ((1,),):
        # The strides of a single element mean nothing; as 1 they choose the kernel of every other length.
        dense = {i.attribute for i in launch.kernel.instructions if i.op in MOVES}
        accesses = (a._replace(strides=((1,),)) if n in dense else a for n, a in enumerate(launch.accesses))
        launch = replace(launch, accesses=tuple(accesses))
    layout = choose_layout(launch, group_size, is_cpu, growth)
    call = _Generator(launch, replace(layout, tiles=pinned(layout.tiles))).call()
    return replace(call, may_exchange=launch.may_exchange)


def needs_wide_offsets(launch: Launch, *others: int) -> bool:
    """Whether any address or count of the launch, or one of `others`, is too large for 32 bits."""
    extents = sum(launch.extents, ())
    reaches = [
        abs(access.offset)
        + sum(most(0, stride) * (extent - 1) for stride, extent in zip(sum(access.strides, ()), extents, strict=True))
        for access in launch.accesses
    ]
    strides = [abs(stride) for access in launch.accesses for stride in sum(access.strides, ())]
    # Rounding each axis up to whole tiles never gives more tiles than elements.
    counts = [math.prod(own) for own in launch.extents]
    return bool(most(*counts, *reaches, *strides, *others) > NARROW_LIMIT)


class _Generator(Renderer):
    def __init__(self, launch: Launch, layout: GroupLayout) -> None:
        super().__init__(launch, layout, Source(needs_wide_offsets(launch)))
        self.group_size = self.layout.group_size
        self.loops = Loops(self.source, launch, self.layout)
        self.scanners: dict[int, Scanner] = {}

    def call(self) -> Call:
        self.source.line("const int item = get_local_id(0);")
        self.copy_tables()
        is_split = self.launch.last_extent is not None and not self.launch.kernel.scans
        statements = schedule(self.launch.kernel, self.layout.kept, writes_at_once=is_split)
        # The sweeps that write, and the first of the writes of loop 0, which come last.
        fenced: list[Statement] = [s for s in statements if isinstance(s, Pass) and not s.reductions]
        fenced += [s for s in statements if isinstance(s, int) and self.instructions[s].op in WRITES][:1]
        self.body(self.loops.enter(), statements, fenced if self.layout.sharing else ())
        return self.source.finish(self.launch.scalars, self.loops.groups, self.group_size)

    def copy_tables(self) -> None:
        """Bring byte-indexed tables into local memory, where scattered reads are cheap."""
        source, room = self.source, _LOCAL_TABLE_BYTES
        for n, instruction in enumerate(self.instructions):
            needed = _BYTE_TABLE_ENTRIES * instruction.dtype.itemsize
            if instruction.op == Op.LOOKUP and self.instructions[instruction.args[0]].dtype == UINT8 and needed <= room:
                room -= needed
                table = source.local_array(f"table{n}", c_type(instruction.dtype), _BYTE_TABLE_ENTRIES)
                addresses = self.addresses(Scope({}, {}, {}), n)
                with source.block(f"for (int code = item; code < {_BYTE_TABLE_ENTRIES}; code += {self.group_size})"):
                    source.line(f"{table}[code] = {addresses.pointer(addresses.first)}[code];")
                self.local_tables[n] = table
        if self.local_tables:
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def compute(self, scope: Scope, n: int) -> Values:
        if n in self.scanners:
            return self.scanners[n].step(scope, partial(self.value, self.instructions[n].args[0]))
        return super().compute(scope, n)

    def sweep(self, outer: Scope, sweep: Pass) -> None:
        for n in self.launch.kernel.scans:
            if n in sweep.body:
                self.scanners[n] = Scanner(self.source, self.layout, self.instructions[n], self.directions[n])
        lasts = [n for n in sweep.reductions if self.instructions[n].attribute.reducer == Reducer.LAST]
        self.reduce(outer, replace(sweep, reductions=tuple(n for n in sweep.reductions if n not in lasts)))
        for n in lasts:
            self.values[n] = self.scanners[self.instructions[n].args[0]].carries

    def reduce(self, outer: Scope, sweep: Pass) -> None:
        reducers = {n: self.reducer(n) for n in sweep.reductions}
        results = [(n, lane) for n in sweep.reductions for lane in lanes_of(self.directions[n])]
        is_one_tree = self.loops.is_unrolled(sweep.loop) and sweep.loop not in self.launch.kernel.ordered_loops
        totals = {} if is_one_tree else {(n, lane): reducers[n].start() for n, lane in results}
        with self.loops.sweep(outer, sweep.loop) as scope:
            self.body(scope, sweep.body)
            inner = lanes_of(self.unrolled[sweep.loop])
            counts = replace(scope, live=()).exists  # the results of a team beyond the end are never written
            for n, lane in results:
                terms = [(counts(step), reducers[n].partial(self.operands(n, lane | step))) for step in inner]
                if is_one_tree:
                    totals[n, lane] = reducers[n].fold(terms)
                else:
                    reducers[n].add(totals[n, lane], terms)
            if {reducer.name for reducer in reducers.values()} == {Reducer.SETTLED_PROD}:
                unsettled = " || ".join(f"({total} != 0 && isfinite({total}))" for (total,) in totals.values())
                self.source.line(f"if (!({unsettled})) break;")
        finished = {(n, lane): reducers[n].finish(totals[n, lane]) for n, lane in results}
        if finished and self.loops.is_shared(sweep.loop):
            share(self.source, [(reducers[n], result) for (n, _), result in finished.items()], self.group_size)
        for n in sweep.reductions:
            self.values[n] = {lane: reducers[n].value(finished[n, lane]) for lane in lanes_of(self.directions[n])}

    def reducer(self, n: int) -> TeamReducer:
        instruction = self.instructions[n]
        dtypes = [self.instructions[arg].dtype for arg in instruction.args]
        # A spare sum is always taken, beside its own: skipping it would need the agreement of a whole group.
        return TeamReducer(self.source, instruction.attribute.reducer.plain, dtypes)
