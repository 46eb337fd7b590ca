"""Writes the statements of a nest as LLVM IR. The rounds of an independent loop get a function that threads share."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from llvmlite import ir

from fusion.core import nest
from fusion.core.dtypes import INT64
from fusion.core.nest import LOST, OUT_OF_MEMORY, Nest, Origin, Repeat, Roots, Slot, Statement, Value, statements_in
from fusion.core.nest_passes import buffers_in, cycles_of
from fusion.core.operations import Op
from fusion.cpu_kernels.code import VOID, WORD, WORD_BYTES, Code, Operand, Word, WordCell
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import from_stored, stored_as, to_stored
from fusion.cpu_kernels.nests import context
from fusion.cpu_kernels.nests.numbers import Numbers, scalar_type
from fusion.cpu_kernels.nests.sweeps import SweepWriter
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.runtime import CYCLES_PER_THREAD, DATA_OFFSET
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.vector import Emitter, Vector

_STRIP = 1 << 20  # the cycles of an innermost loop between two looks at its fuel
_CHUNK_CYCLES, _MOST_CHUNKS = 6_000, 256
_CAPTURE_BYTES = nest.WIDE.itemsize
_RARELY = [1, 100_000]


class NestModule:
    """It exports `nest(block, arrays)`, which takes a bytearray with the context and a tuple, and `release(block)`."""

    def __init__(self, whole: Nest, target: Target) -> None:
        self.module, self.target = ir.Module(), target
        self.poll, self.grow = context.define_poll(self.module), context.define_grow(self.module)
        stores = (each for each in statements_in(whole.body) if isinstance(each, nest.Store))
        self._written = sorted({root for each in stores for root in each.roots})
        self._domain = self.module.add_metadata(["memory"])
        self._define_nest(whole)

    def scopes(self, roots: Iterable[Any]) -> Any:
        """All that is only read is one."""
        names = sorted({str(root) if root in self._written else "read" for root in roots})
        return self.module.add_metadata([self.module.add_metadata([name, self._domain]) for name in names])

    def mark(self, instruction: Any, roots: Roots) -> Any:
        """Tell LLVM that it touches no array but those with these roots."""
        others = [root for root in self._written if root not in roots]
        others += [None] if roots <= set(self._written) else []  # type: ignore[list-item]
        for name, own in (("alias.scope", roots), ("noalias", others)):
            if own:
                instruction.set_metadata(name, self.scopes(own))
        return instruction

    def _define_nest(self, whole: Nest) -> None:
        code = Code(self.module, "nest", VOID, [WORD, WORD])
        block, arrays = code.arguments
        words = code.call("PyByteArray_AsString", WORD, block)
        code.cell(words, context.CALLER).set(context.thread(code))
        first_output = context.HEADER_WORDS + len(whole.parameters)
        table = words + (first_output + len(whole.outputs)) * WORD_BYTES
        writer = _Writer(self, code, words, context.FIRST_FUEL)
        for value in _outside(whole.body):
            if value.op is Origin.ADDRESS:
                array = code.call("PyTuple_GetItem", WORD, arrays, value.attribute)
                writer.values[value] = writer.vector(code.cell(array + DATA_OFFSET).get().value, INT64)
            else:
                kind, cell = nest.word_dtype(value.dtype), code.cell(words, context.HEADER_WORDS + value.attribute)
                writer.values[value] = cast(
                    writer.vector(code.builder.load(cell.pointer, typ=scalar_type(kind)), kind), value.dtype
                )
        writer.function(whole.body, table)
        for n, slot in enumerate(whole.outputs):
            writer.put(first_output + n, writer.read(slot))
        spent, state = code.cell(words, context.SPENT), code.cell(words, context.THREAD_STATE).get()
        spent.set(spent.get() + context.FIRST_FUEL - writer.fuel.get())
        code.cell(words, context.FAULT).set(writer.fault.get())
        with code.when(state.differs(0)):
            code.call("PyEval_RestoreThread", VOID, state)
        code.finish()
        code = Code(self.module, "release", VOID, [WORD])
        table = (
            code.call("PyByteArray_AsString", WORD, *code.arguments) + (first_output + len(whole.outputs)) * WORD_BYTES
        )
        _free(code, table, len(buffers_in(whole.body)))
        code.finish()

    def define_rounds(self, loop: Repeat, captured: list[Value]) -> ir.Function:
        """A kernel for the pool, whose parameters are the captured values and whose buffers are the context."""
        code = Code(self.module, self.module.get_unique_name("rounds"), VOID, [WORD] * 5)
        code.function.linkage = "internal"
        captures, words, _, begin, end = code.arguments
        fault = code.cell(words, context.FAULT)
        with code.when(fault.get("monotonic").differs(0), likely=False):
            code.finish()
        writer = _Writer(self, code, words, context.CHUNK_FUEL, shared=(loop, begin, end))
        for n, value in enumerate(captured):
            place = code.pointer(captures + n * _CAPTURE_BYTES)
            writer.values[value] = writer.vector(code.builder.load(place, typ=scalar_type(value.dtype)), value.dtype)
        count = len(buffers_in(loop.body))
        table = code.address(code.scratch(2 * count * WORD_BYTES))
        for n in range(2 * count):
            code.cell(table, n).set(0)
        writer.function([loop], table)
        with code.when(writer.fault.get().differs(0), likely=False):
            fault.set(code.select(writer.fault.get() > 0, LOST, writer.fault.get()), "monotonic")
        _free(code, table, count)
        code.finish()
        return code.function


def _free(code: Code, table: Word, count: int) -> None:
    with code.loop(0, count) as n, code.when((block := code.cell(table, n * 2).get()).differs(0)):
        code.call("PyMem_RawFree", VOID, block)


def _outside(body: list[Statement]) -> list[Value]:
    """The values that it uses and does not make."""
    everything = list(statements_in(body))
    own = {
        each.counter if isinstance(each, Repeat) else each for each in everything if isinstance(each, Repeat | Value)
    }
    used = dict.fromkeys(value for each in everything for value in nest.operands_of(each))
    return [value for value in used if value not in own and value.op not in (Origin.CONSTANT, Origin.LANE)]


class _Writer:
    """Of one function. That of a `shared` loop runs only the rounds between two bounds."""

    def __init__(
        self, owner: NestModule, code: Code, words: Word, fuel: int, shared: tuple[Repeat, Word, Word] | None = None
    ) -> None:
        self.owner, self.code, self.builder, self.words, self.shared = owner, code, code.builder, words, shared
        self.emitter = Emitter(code.builder, owner.target)
        self.numbers = Numbers(self.emitter)
        self.values: dict[Value, Vector] = {}
        self.fuel, self.fault = code.variable(fuel), code.variable(0)
        self._slots: dict[Slot, Any] = {}
        self._ends: dict[nest.Block, ir.Block] = {}
        self._buffers: dict[Hashable, tuple[Word, WordCell, WordCell]] = {}  # its words, its address and its size
        self._exit = ir.Block(code.function, "exit")

    def vector(self, value: Any, dtype: Any) -> Vector:
        return Vector(self.emitter, value, dtype)

    def get(self, value: Value) -> Vector:
        return self.numbers.constant(value) if value.op is Origin.CONSTANT else self.values[value]

    def word(self, value: Value) -> Word:
        return self.code.word(self.get(value).value)

    def put(self, position: int, vector: Vector) -> None:
        self.builder.store(
            cast(vector, nest.word_dtype(vector.dtype)).value, self.code.cell(self.words, position).pointer
        )

    def slot(self, slot: Slot) -> Any:
        if slot not in self._slots:
            self._slots[slot] = self.code.zeroed(scalar_type(slot.dtype))
        return self._slots[slot]

    def read(self, slot: Slot) -> Vector:
        return self.vector(self.builder.load(self.slot(slot), typ=scalar_type(slot.dtype)), slot.dtype)

    def function(self, body: list[Statement], table: Word) -> None:
        """It ends where the function does, with or without a fault."""
        for n, name in enumerate(buffers_in(body)):
            self._buffers[name] = table + 2 * n * WORD_BYTES, self.code.variable(0), self.code.variable(0)
        self._fixed = {name: size for name, size in buffers_in(self._own(body)).items() if size is not None}
        for name, size in self._fixed.items():
            self._grow(name, self.code.word(size))
        self.body(body)
        self._continue_at(self._exit)

    def _own(self, body: list[Statement]) -> list[Statement]:
        """Its values, but for those in a loop that has a function of its own."""
        loops = [x for x in statements_in(body) if isinstance(x, Repeat) and x.cost is not None and not self.shared]
        elsewhere = {id(each) for loop in loops for each in statements_in(loop.body)}
        return [each for each in statements_in(body) if isinstance(each, Value) and id(each) not in elsewhere]

    def _continue_at(self, block: ir.Block) -> None:
        self.builder.branch(block)
        self.code.function.blocks.append(block)
        self.builder.position_at_end(block)

    def _end_if(self, condition: Any, fault: Operand, operands: Iterable[Value] = ()) -> None:
        failed, rest = self.builder.append_basic_block("fault"), self.builder.append_basic_block("checked")
        self.builder.cbranch(condition, failed, rest).set_weights(_RARELY)
        self.builder.position_at_end(failed)
        for n, each in enumerate(() if self.shared else operands):
            self.put(context.OPERANDS + n, self.get(each))
        self.fault.set(fault)
        self.builder.branch(self._exit)
        self.builder.position_at_end(rest)

    def _spend(self, cycles: Operand) -> None:
        self.fuel.set(self.fuel.get() - cycles)

    def _poll(self) -> None:
        with self.code.when(self.fuel.get() < 0, likely=False):
            if not self.shared:
                spent = self.code.cell(self.words, context.SPENT)
                total = self.code.word(self.owner.mark(spent.get().value, frozenset())) + context.FUEL - self.fuel.get()
                self.owner.mark(self.builder.store(total.value, spent.pointer), frozenset())
            self.fuel.set(context.FUEL)
            fault = self.code.call(self.owner.poll, WORD, self.words)
            self.owner.mark(fault.value, frozenset())
            self._end_if(fault.differs(0), fault)

    def _grow(self, name: Hashable, wanted: Word) -> None:
        words, address, size = self._buffers[name]
        address.set(self.code.call(self.owner.grow, WORD, words, wanted))
        size.set(self.code.cell(words, 1).get())
        self._end_if(address.get().equals(0), OUT_OF_MEMORY)

    def _pointer(self, base: Value, offset: Value, dtype: Any) -> Any:
        start, element = self.code.pointer(self.word(base)), scalar_type(stored_as(dtype))
        return self.builder.gep(start, [self.get(offset).value], inbounds=True, source_etype=element)

    def _value(self, value: Value) -> Vector:
        if isinstance(value.op, Op):
            return self.numbers.compute(value, [*map(self.get, value.args)])
        if value.op is Origin.READ:
            return self.read(value.attribute)
        if value.op is Origin.LOAD:
            stored = stored_as(value.dtype)
            load = self.builder.load(
                self._pointer(value.args[0], value.args[1], value.dtype), typ=scalar_type(stored), align=stored.itemsize
            )
            return from_stored(self.vector(self.owner.mark(load, value.attribute), stored), value.dtype)
        _, address, size = self._buffers[value.attribute]
        if value.attribute not in self._fixed:
            with self.code.when(self.word(value.args[0]) > size.get(), likely=False):
                self._grow(value.attribute, self.word(value.args[0]))
        return self.vector(address.get().value, INT64)

    def body(self, statements: list[Statement]) -> None:
        builder = self.builder
        for each in statements:
            match each:
                case Value():
                    self.values[each] = self._value(each)
                case nest.Assign(slot, value):
                    builder.store(self.get(value).value, self.slot(slot))
                case nest.Store(base, offset, value, roots):
                    stored, pointer = to_stored(self.get(value)), self._pointer(base, offset, value.dtype)
                    self.owner.mark(builder.store(stored.value, pointer, align=stored.dtype.itemsize), roots)
                case nest.Check(condition, fault, operands):
                    self._end_if(builder.not_(self.get(condition).value), fault, operands)
                case nest.Branch(condition, then, otherwise, is_rare):
                    with builder.if_else(self.get(condition).value, likely=False if is_rare else None) as arms:
                        for arm, inner in zip(arms, (then, otherwise), strict=True):
                            with arm:
                                self.body(inner)
                case nest.Block(inner):
                    self._ends[each] = ir.Block(self.code.function, "end")
                    self.body(inner)
                    self._continue_at(self._ends[each])
                case nest.Leave(block):
                    builder.branch(self._ends[block])
                    builder.position_at_end(builder.append_basic_block("left"))
                case nest.Sweep():
                    self._sweep(each)
                case Repeat():
                    self._repeat(each)

    def _sweep(self, sweep: nest.Sweep) -> None:
        writer = SweepWriter(self.code, self.emitter, sweep, self.get)
        self._spend(self.word(sweep.count) * max(1, cycles_of(sweep.body) // writer.lanes))
        for fold, total in writer.write():
            self.builder.store(emit(fold.op, total.dtype, [self.read(fold.slot), total]).value, self.slot(fold.slot))

    def _repeat(self, loop: Repeat) -> None:
        code, cycles, inner = self.code, cycles_of(loop.body) + 1, list(statements_in(loop.body))
        if loop.count is None:
            with code.forever():
                self.body(loop.body)
                self._spend(cycles)
                self._poll()
            return
        if loop.cost is not None and not self.shared:
            return self._dispatch(loop, self.word(loop.count), self.word(loop.cost))
        begin, end = (
            self.shared[1:] if self.shared and self.shared[0] is loop else (code.word(0), self.word(loop.count))
        )
        blocks = {each for each in inner if isinstance(each, nest.Block)}
        is_left = any(isinstance(each, nest.Leave) and each.block not in blocks for each in inner)
        if is_left or any(isinstance(each, Repeat | nest.Sweep | nest.Check) for each in inner):
            with code.loop(begin, end, exact=True) as counter:
                self._round(loop, counter)
                self._spend(cycles)
                self._poll()
            return
        # In strips, since LLVM makes vectors only of a loop without a call.
        start, length = code.variable(begin), max(1, _STRIP // cycles)
        with code.forever() as after:
            first = start.get()
            start.set(last := (first + length).at_most(end))
            self._spend((last - first) * cycles)
            with code.loop(first, last, exact=True) as counter:
                self._round(loop, counter)
            code.leave(after, last >= end)
            self._poll()

    def _round(self, loop: Repeat, counter: Word) -> None:
        self.values[loop.counter] = self.vector(counter.value, INT64)
        self.body(loop.body)

    def _dispatch(self, loop: Repeat, count: Word, cost: Word) -> None:
        code, captured = self.code, _outside([loop])
        captures = code.scratch(len(captured) * _CAPTURE_BYTES)
        for n, value in enumerate(captured):
            self.builder.store(self.get(value).value, code.advance(captures, n * _CAPTURE_BYTES))
        rounds, cell = self.owner.define_rounds(loop, captured), functools.partial(code.cell, self.words)
        work = count.at_most(1 << 31) * cost
        self._spend(work + count)
        self._poll()
        with code.when(count > 0):
            grain = count.divided_up((work // _CHUNK_CYCLES + 1).at_most(_MOST_CHUNKS))
            threads = (work // CYCLES_PER_THREAD).at_most(count)
            job = code.address(rounds), code.address(captures), self.words, 0, count, grain, threads
            code.call(cell(context.DISPATCH).get(), VOID, cell(context.POOL).get(), *job, code.address(self.owner.poll))
        fault = cell(context.FAULT).get()
        self._end_if(fault.differs(0), fault)
