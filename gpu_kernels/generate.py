"""Turns a launch into OpenCL C by walking its schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fusion.core.dtypes import BOOL, FLOAT16, INT64, UINT8
from fusion.core.kernel import ACCESSES, WRITES, Launch
from fusion.core.schedule import Pass, Statement, schedule
from fusion.gpu_kernels.accesses import Addresses
from fusion.gpu_kernels.lanes import Direction, Lane, Scope, Values, directions_of, lanes_of, project, when
from fusion.gpu_kernels.layout import choose_layout
from fusion.gpu_kernels.loops import Loops
from fusion.gpu_kernels.reducers import Partial, Reducer, share
from fusion.gpu_kernels.source import Call, Source, c_type
from fusion.gpu_kernels.spellings import HALF_OPERATIONS, from_word, half_literal, literal, spell, spell_half

# What 32-bit offsets may reach, leaving room for tiles and groups that overhang the end.
_NARROW_LIMIT = (1 << 31) - (1 << 20)
_BYTE_TABLE_ENTRIES = 256
# A quarter of the local memory that OpenCL promises; further tables are read from global memory.
_LOCAL_TABLE_BYTES = 8192


def generate(launch: Launch, group_size: int) -> Call:
    """The kernel for a launch, in groups of at most `group_size` items, a power of two."""
    if launch.extents == ((1,),):
        # The strides of a single element mean nothing; as 1 they choose the kernel of every other length.
        dense = {i.attribute for i in launch.kernel.instructions if i.op in ("load", "store")}
        accesses = (a._replace(strides=((1,),)) if n in dense else a for n, a in enumerate(launch.accesses))
        launch = replace(launch, accesses=tuple(accesses))
    return _Generator(launch, group_size).call()


def _needs_wide_offsets(launch: Launch) -> bool:
    extents = sum(launch.extents, ())
    reaches = [
        abs(access.offset)
        + sum(max(0, stride) * (extent - 1) for stride, extent in zip(sum(access.strides, ()), extents, strict=True))
        for access in launch.accesses
    ]
    strides = [abs(stride) for access in launch.accesses for stride in sum(access.strides, ())]
    # Rounding each axis up to whole tiles never gives more tiles than elements.
    counts = [math.prod(own) for own in launch.extents]
    return max(*counts, *reaches, *strides) > _NARROW_LIMIT


class _Generator:
    def __init__(self, launch: Launch, group_size: int) -> None:
        self.launch = launch
        self.instructions = launch.kernel.instructions
        self.layout = choose_layout(launch, group_size)
        self.group_size = self.layout.group_size
        self.source = Source(_needs_wide_offsets(launch))
        self.loops = Loops(self.source, launch, self.layout)
        self.unrolled = [directions_of(loop, tiles) for loop, tiles in enumerate(self.layout.tiles)]
        self.directions = self.find_directions()
        self.values: dict[int, Values] = {}
        self.local_tables: dict[int, str] = {}

    def call(self) -> Call:
        self.source.line("const int item = get_local_id(0);")
        self.copy_tables()
        statements = schedule(self.launch.kernel, self.layout.kept)
        # The sweeps that write, and the first of the writes of loop 0, which come last.
        fenced: list[Statement] = [s for s in statements if isinstance(s, Pass) and not s.reductions]
        fenced += [s for s in statements if isinstance(s, int) and self.instructions[s].op in WRITES][:1]
        self.body(self.loops.enter(), statements, fenced if self.layout.sharing else ())
        return self.source.finish(self.launch.scalars, self.loops.groups, self.group_size)

    def find_directions(self) -> list[frozenset[Direction]]:
        """The directions that each value varies in."""
        everything = frozenset[Direction]().union(*self.unrolled)
        found: list[frozenset[Direction]] = []
        for instruction in self.instructions:
            own = frozenset[Direction]().union(*(found[arg] for arg in instruction.args))
            if instruction.op in ACCESSES:
                strides = self.launch.accesses[instruction.attribute].strides
                loops = self.enclosing(instruction.loop)
                own |= {d for d in everything if d.loop in loops and strides[d.loop][d.axis]}
            elif instruction.op == "reduce":
                own -= self.unrolled[instruction.attribute[1]]
            found.append(own)
        return found

    def enclosing(self, loop: int) -> list[int]:
        return [loop, *self.enclosing(self.launch.kernel.parents[loop])] if loop >= 0 else []

    def copy_tables(self) -> None:
        """Bring byte-indexed tables into local memory, where scattered reads are cheap."""
        source, room = self.source, _LOCAL_TABLE_BYTES
        for n, instruction in enumerate(self.instructions):
            needed = _BYTE_TABLE_ENTRIES * instruction.dtype.itemsize
            if instruction.op == "lookup" and self.instructions[instruction.args[0]].dtype == UINT8 and needed <= room:
                room -= needed
                table = source.local_array(f"table{n}", c_type(instruction.dtype), _BYTE_TABLE_ENTRIES)
                addresses = self.addresses(Scope({}, {}, {}), n)
                with source.block(f"for (int code = item; code < {_BYTE_TABLE_ENTRIES}; code += {self.group_size})"):
                    source.line(f"{table}[code] = {addresses.pointer(addresses.first)}[code];")
                self.local_tables[n] = table
        if self.local_tables:
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def body(self, scope: Scope, statements: Sequence[Statement], fenced: Sequence[Statement] = ()) -> None:
        """Write one iteration. The whole group waits before each statement in `fenced`."""
        # Loads go first: compilers do not move them above the branches inside a division or a built-in.
        loads = {
            n: self.addresses(scope, n).load(self.directions[n])
            for n in statements
            if isinstance(n, int) and self.instructions[n].op == "load"
        }
        for statement in statements:
            if statement in fenced:
                # In an update in place, one member may store what the others have yet to load.
                self.source.line("barrier(CLK_GLOBAL_MEM_FENCE);")
            if isinstance(statement, Pass):
                self.sweep(scope, statement)
            elif statement in loads:
                self.values[statement] = loads[statement]()
            elif self.instructions[statement].op in WRITES:
                self.write(scope, statement)
            else:
                self.values[statement] = self.compute(scope, statement)

    def sweep(self, outer: Scope, sweep: Pass) -> None:
        reducers = {n: self.reducer(n) for n in sweep.reductions}
        results = [(n, lane) for n in sweep.reductions for lane in lanes_of(self.directions[n])]
        is_unrolled = self.loops.is_unrolled(sweep.loop)
        totals = {} if is_unrolled else {(n, lane): reducers[n].start() for n, lane in results}
        with self.loops.sweep(outer, sweep.loop) as scope:
            self.body(scope, sweep.body)
            inner = lanes_of(self.unrolled[sweep.loop])
            for n, lane in results:
                folded = reducers[n].fold([(scope.exists(step), self.operands(n, lane | step)) for step in inner])
                if is_unrolled:
                    totals[n, lane] = folded
                else:
                    reducers[n].add(totals[n, lane], folded)
        finished = {(n, lane): reducers[n].finish(totals[n, lane]) for n, lane in results}
        if self.loops.is_shared(sweep.loop):
            share(self.source, [(reducers[n], result) for (n, _), result in finished.items()], self.group_size)
        for n in sweep.reductions:
            self.values[n] = {lane: finished[n, lane][-1] for lane in lanes_of(self.directions[n])}

    def reducer(self, n: int) -> Reducer:
        instruction = self.instructions[n]
        dtypes = [self.instructions[arg].dtype for arg in instruction.args]
        return Reducer(self.source, instruction.attribute[0], dtypes)

    def compute(self, scope: Scope, n: int) -> Values:
        source, instruction = self.source, self.instructions[n]
        op, dtype, lanes = instruction.op, instruction.dtype, lanes_of(self.directions[n])
        if op == "gather":
            addresses = self.addresses(scope, n)
            elements = (f"{addresses.pointer(addresses.offset(lane))}[{self.operands(n, lane)[0]}]" for lane in lanes)
            return {lane: addresses.read(lane, element) for lane, element in zip(lanes, elements, strict=True)}
        if op == "constant":
            expressions = [literal(instruction.attribute, dtype)]
        elif op == "scalar":
            expressions = [from_word(f"scalars.cell[{instruction.attribute}]", dtype)]
        elif op == "index":
            addresses = self.addresses(scope, n)
            expressions = [addresses.offset(lane) for lane in lanes]
        elif op == "lookup":
            table = self.local_tables.get(n)
            if table is None:
                addresses = self.addresses(scope, n)
                table = addresses.pointer(addresses.first)
            expressions = [f"{table}[{self.operands(n, lane)[0]}]{' != 0' if dtype == BOOL else ''}" for lane in lanes]
        elif half := self.half_operation(n):
            name, operands = half
            expressions = [spell_half(source, name, [operand(lane) for operand in operands]) for lane in lanes]
        else:
            operand_dtype = self.instructions[instruction.args[-1]].dtype
            expressions = [spell(source, op, self.operands(n, lane), operand_dtype, dtype) for lane in lanes]
        return {lane: source.let(c_type(dtype), text) for lane, text in zip(lanes, expressions, strict=True)}

    def half_operation(self, n: int) -> tuple[str, list[Callable[[Lane], str]]] | None:
        """If `n` rounds one of `HALF_OPERATIONS` on float16 values, that operation and its operands, as float16."""
        rounding = self.instructions[n]
        operation = self.instructions[rounding.args[0]]
        if rounding.op != "cast" or rounding.dtype != FLOAT16 or operation.op not in HALF_OPERATIONS:
            return None
        operands: list[Callable[[Lane], str]] = []
        for arg in operation.args:
            operand = self.instructions[arg]
            if operand.op == "cast" and self.instructions[operand.args[0]].dtype == FLOAT16:
                operands.append(partial(self.value, operand.args[0]))
            elif operand.op == "constant" and (text := half_literal(operand.attribute)):
                operands.append(dict.fromkeys(lanes_of(self.directions[n]), text).__getitem__)
            else:
                return None
        return operation.op, operands

    def write(self, scope: Scope, n: int) -> None:
        instruction = self.instructions[n]
        if instruction.loop == 0 and self.layout.sharing is not None:
            scope = Scope(scope.starts, scope.spacings, scope.remaining, (*scope.live, "member == 0"))
        addresses = self.addresses(scope, n)
        if instruction.op == "store":
            addresses.store(self.directions[n], lambda lane: self.operands(n, lane)[0])
            return
        report = self.source.helper("report", INT64)
        for lane in lanes_of(self.directions[n]):
            (value,) = self.operands(n, lane)
            condition = " && ".join(filter(None, (f"{value} != 0", scope.exists(lane))))
            self.source.line(when(condition, f"{report}({addresses.pointer(addresses.offset(lane))}, {value});"))

    def operands(self, n: int, lane: Lane) -> Partial:
        return tuple(self.value(arg, lane) for arg in self.instructions[n].args)

    def value(self, n: int, lane: Lane) -> str:
        return self.values[n][project(lane, self.directions[n])]

    def addresses(self, scope: Scope, n: int) -> Addresses:
        instruction = self.instructions[n]
        return Addresses(self.source, self.launch, self.layout, scope, instruction.attribute, instruction.dtype)
