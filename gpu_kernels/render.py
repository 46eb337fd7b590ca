"""Writes a kernel's instructions as OpenCL C, once for each lane. Every skeleton builds on this."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fusion.core.dtypes import BOOL, FLOAT16, INT64
from fusion.core.kernel import ACCESSES, WRITES, Launch
from fusion.core.operations import Op
from fusion.core.schedule import Pass, Statement
from fusion.gpu_kernels.accesses import Addresses
from fusion.gpu_kernels.division import LEAST_SHARING, divide_all
from fusion.gpu_kernels.lanes import Direction, Lane, Scope, Values, directions_of, lanes_of, project, when
from fusion.gpu_kernels.layouts.base import GroupLayout
from fusion.gpu_kernels.reducers import Partial
from fusion.gpu_kernels.source import Source, c_type
from fusion.gpu_kernels.spellings import HALF_OPERATIONS, from_word, half_literal, literal, spell, spell_half


class Renderer:
    """`values[n]` are the variables of instruction n. A skeleton with inner loops gives `sweep`."""

    def __init__(self, launch: Launch, layout: GroupLayout, source: Source) -> None:
        self.launch = launch
        self.instructions = launch.kernel.instructions
        self.layout = layout
        self.source = source
        self.unrolled = [directions_of(loop, tiles) for loop, tiles in enumerate(layout.tiles)]
        self.directions = self.find_directions()
        self.values: dict[int, Values] = {}
        self.local_tables: dict[int, str] = {}

    def sweep(self, outer: Scope, sweep: Pass) -> None:
        raise NotImplementedError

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
            elif instruction.op == Op.REDUCE:
                own -= self.unrolled[instruction.attribute.loop]
            elif instruction.op == Op.SCAN:
                own |= self.unrolled[instruction.loop]
            elif instruction.op == Op.PRODUCT:
                own = everything
            found.append(own)
        return found

    def enclosing(self, loop: int) -> list[int]:
        return [loop, *self.enclosing(self.launch.kernel.parents[loop])] if loop >= 0 else []

    def body(self, scope: Scope, statements: Sequence[Statement], fenced: Sequence[Statement] = ()) -> None:
        """Write one iteration. The whole group waits before each statement in `fenced`."""
        # Loads go first: compilers do not move them above the branches inside a division or a built-in.
        loads = {
            n: self.addresses(scope, n).load(self.directions[n])
            for n in statements
            if isinstance(n, int) and self.instructions[n].op == Op.LOAD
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

    def compute(self, scope: Scope, n: int) -> Values:
        source, instruction = self.source, self.instructions[n]
        op, dtype, lanes = instruction.op, instruction.dtype, lanes_of(self.directions[n])
        if op == Op.GATHER:
            (offset,) = instruction.args
            return self.addresses(scope, n).gather(
                self.directions[n], self.directions[offset], partial(self.value, offset)
            )
        if op == Op.DIVIDE and self.is_divisor_shared(n):
            return divide_all(source, dtype, {lane: self.operands(n, lane) for lane in lanes})
        if op == Op.CONSTANT:
            expressions = [literal(instruction.attribute, dtype)]
        elif op == Op.SCALAR:
            expressions = [from_word(f"scalars.cell[{instruction.attribute}]", dtype)]
        elif op == Op.INDEX:
            addresses = self.addresses(scope, n)
            expressions = [addresses.offset(lane) for lane in lanes]
        elif op == Op.LOOKUP:
            table = self.local_tables.get(n)
            if table is None:
                addresses = self.addresses(scope, n)
                table = addresses.pointer(addresses.first)
            expressions = [f"{table}[{self.operands(n, lane)[0]}]{' != 0' if dtype == BOOL else ''}" for lane in lanes]
        elif half := self.half_operation(n):
            name, operands = half
            expressions = [spell_half(source, name, [operand(lane) for operand in operands]) for lane in lanes]
        else:
            last = self.instructions[instruction.args[-1]]
            expressions = [
                spell(source, op, self.operands(n, lane), last.dtype, dtype, last.op == Op.SCALAR) for lane in lanes
            ]
        return {lane: source.let(c_type(dtype), text) for lane, text in zip(lanes, expressions, strict=True)}

    def is_divisor_shared(self, n: int) -> bool:
        """Constants are left to the compiler, which knows the powers of two."""
        divisor = self.instructions[n].args[1]
        sharing = len(lanes_of(self.directions[n] - self.directions[divisor]))
        return sharing >= LEAST_SHARING and self.instructions[divisor].op != Op.CONSTANT

    def half_operation(self, n: int) -> tuple[Op, list[Callable[[Lane], str]]] | None:
        """If `n` rounds one of `HALF_OPERATIONS` on float16 values, that operation and its operands, as float16."""
        rounding = self.instructions[n]
        operation = self.instructions[rounding.args[0]]
        if rounding.op != Op.CAST or rounding.dtype != FLOAT16 or operation.op not in HALF_OPERATIONS:
            return None
        operands: list[Callable[[Lane], str]] = []
        for arg in operation.args:
            operand = self.instructions[arg]
            if operand.op == Op.CAST and self.instructions[operand.args[0]].dtype == FLOAT16:
                operands.append(partial(self.value, operand.args[0]))
            elif operand.op == Op.CONSTANT and (text := half_literal(operand.attribute)):
                operands.append(dict.fromkeys(lanes_of(self.directions[n]), text).__getitem__)
            else:
                return None
        return operation.op, operands

    def write(self, scope: Scope, n: int) -> None:
        instruction = self.instructions[n]
        if instruction.loop == 0 and self.layout.sharing is not None:
            scope = replace(scope, live=(*scope.live, "member == 0"))
        addresses = self.addresses(scope, n)
        if instruction.op == Op.STORE:
            addresses.store(self.directions[n], lambda lane: self.operands(n, lane)[0])
            return
        if instruction.op == Op.PLACE:
            for lane in lanes_of(self.directions[n]):
                offset, keep, value = self.operands(n, lane)
                condition = " && ".join(filter(None, (keep, scope.exists(lane))))
                self.source.line(
                    when(condition, f"*{addresses.pointer(f'{addresses.offset(lane)} + {offset}')} = {value};")
                )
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
