"""Writes the statements of a nest as LLVM IR. The rounds of an independent loop get a function that threads share."""

from llvmlite import ir

from fusion.core import nest
from fusion.core.dtypes import INT64
from fusion.core.nest import LOST, Nest, Origin, Repeat, Slot, Statement, Value, statements_in
from fusion.core.nest_passes import buffers_in, cycles_of, is_left, slots_from_outside, values_from_outside
from fusion.cpu_kernels.code import VOID, WORD, WORD_BYTES, Code, Word
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import to_stored
from fusion.cpu_kernels.nests import context
from fusion.cpu_kernels.nests.function import NestFunction, Scopes
from fusion.cpu_kernels.nests.lanes import LaneWriter, lanes_of
from fusion.cpu_kernels.nests.sweeps import SweepWriter, rolled_loop
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.runtime import CYCLES_PER_THREAD, DATA_OFFSET
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.vector import Vector

_STRIP = 1 << 20  # the cycles of an innermost loop between two looks at its fuel
_CHUNK_CYCLES, _MOST_CHUNKS = 6_000, 256
_CAPTURE_BYTES = nest.WIDE.itemsize


def build_nest(whole: Nest, target: Target) -> ir.Module:
    """It exports `nest(block, arrays)`, which takes a bytearray with the context and a tuple, and `release(block)`."""
    module = ir.Module()
    context.define_helpers(module)
    first_output = context.HEADER_WORDS + len(whole.parameters)
    table_offset = (first_output + len(whole.outputs)) * WORD_BYTES
    code = Code(module, "nest", VOID, [WORD, WORD])
    block, arrays = code.arguments
    words = code.call("PyByteArray_AsString", WORD, block)
    code.cell(words, context.CALLER).set(context.thread(code))
    writer = _Writer(code, target, Scopes(module, whole.body), words, is_callers=True)
    for value in values_from_outside(whole.body):
        if value.op is Origin.ADDRESS:
            array = code.call("PyTuple_GetItem", WORD, arrays, value.attribute)
            writer.values[value] = writer.load(code.pointer(array + DATA_OFFSET), INT64)
        else:
            cell = code.cell(words, context.HEADER_WORDS + value.attribute)
            writer.values[value] = cast(writer.load(cell.pointer, nest.word_dtype(value.dtype)), value.dtype)
    writer.add_buffers(whole.body, words + table_offset)
    writer.body(whole.body)
    writer.continue_at(writer.exit)
    for n, slot in enumerate(whole.outputs):
        writer.put(first_output + n, writer.read(slot))
    spent, state = code.cell(words, context.SPENT), code.cell(words, context.THREAD_STATE).get()
    spent.set(spent.get() + context.FIRST_FUEL - writer.fuel.get())
    code.cell(words, context.FAULT).set(writer.fault.get())
    with code.when(state.differs(0)):
        code.call("PyEval_RestoreThread", VOID, state)
    code.finish()
    code = Code(module, "release", VOID, [WORD])
    _free(code, code.call("PyByteArray_AsString", WORD, *code.arguments) + table_offset, len(buffers_in(whole.body)))
    code.finish()
    return module


def _define_rounds(caller: NestFunction, loop: Repeat, captured: list[Value | Slot]) -> ir.Function:
    """A kernel for the pool, whose parameters are the captured values and whose buffers are the context."""
    module = caller.code.module
    code = Code(module, module.get_unique_name("rounds"), VOID, [WORD] * 5)
    code.function.linkage = "internal"
    captures, words, _, begin, end = code.arguments
    fault = code.cell(words, context.FAULT)
    with code.when(fault.get("monotonic").differs(0), likely=False):
        code.finish()
    writer = _Writer(code, caller.emitter.target, caller.scopes, words, is_callers=False)
    for n, each in enumerate(captured):
        given = writer.load(code.pointer(captures + n * _CAPTURE_BYTES), each.dtype)
        if isinstance(each, Slot):
            code.builder.store(given.value, writer.slot(each))
        else:
            writer.values[each] = given
    count = len(buffers_in(loop.body))
    table = code.address(code.scratch(2 * count * WORD_BYTES))
    for n in range(2 * count):
        code.cell(table, n).set(0)
    writer.add_buffers(loop.body, table)
    writer.rounds(loop, begin, end)
    writer.continue_at(writer.exit)
    with code.when(writer.fault.get().differs(0), likely=False), code.when(fault.get("monotonic").equals(0)):
        fault.set(code.select(writer.fault.get() > 0, LOST, writer.fault.get()), "monotonic")
    _free(code, table, count)
    code.finish()
    return code.function


def _free(code: Code, table: Word, count: int) -> None:
    with code.loop(0, count) as n, code.when((block := code.cell(table, n * 2).get()).differs(0)):
        code.call("PyMem_RawFree", VOID, block)


class _Writer(NestFunction):
    def add_buffers(self, body: list[Statement], table: Word) -> None:
        self._ends: dict[nest.Block, ir.Block] = {}
        loops = [each for each in statements_in(body) if isinstance(each, Repeat) and self._is_shared(each)]
        elsewhere = {name for loop in loops for name in buffers_in(loop.body)}
        for n, (name, size) in enumerate(buffers_in(body).items()):
            if name not in elsewhere:
                self.add_buffer(name, table + 2 * n * WORD_BYTES, size)

    def _is_shared(self, loop: Repeat) -> bool:
        return loop.cost is not None and self.is_callers

    def body(self, statements: list[Statement]) -> None:
        builder = self.builder
        for each in statements:
            match each:
                case Value():
                    self.values[each] = self.compute(each)
                case nest.Assign(slot, value):
                    builder.store(self.get(value).value, self.slot(slot))
                case nest.Store(base, offset, value, roots):
                    store = builder.store(to_stored(self.get(value)).value, self.pointer(base, offset, value.dtype))
                    self.scopes.mark(store, roots)
                case nest.Check(condition, fault, operands):
                    self.end_if(builder.not_(self.get(condition).value), fault, operands)
                case nest.Branch(condition, then, otherwise, is_rare):
                    before = builder.block
                    with builder.if_else(self.get(condition).value, likely=False if is_rare else None) as arms:
                        if not is_rare:  # or a choice on which the next round waits is turned back into a jump
                            before.terminator.set_metadata("unpredictable", self.code.module.add_metadata([]))
                        for arm, inner in zip(arms, (then, otherwise), strict=True):
                            with arm:
                                self.body(inner)
                case nest.Block(inner):
                    self._ends[each] = ir.Block(self.code.function, "end")
                    self.body(inner)
                    self.continue_at(self._ends[each])
                case nest.Leave(block):
                    builder.branch(self._ends[block])
                    builder.position_at_end(builder.append_basic_block("left"))
                case nest.Sweep():
                    self._sweep(each)
                case Repeat(None):
                    with self.code.forever():
                        self._polling(each)
                case Repeat(Value() as count, _, _, Value() as cost) if self._is_shared(each):
                    self._dispatch(each, self.word(count), self.word(cost))
                case Repeat(Value() as count):
                    first = self.code.word(0) if each.first is None else self.word(each.first)
                    self.rounds(each, first, first + self.word(count))

    def _sweep(self, sweep: nest.Sweep) -> None:
        writer = SweepWriter(self.code, self.emitter, sweep, self.get)
        self.spend(self.word(sweep.count) * max(1, cycles_of(sweep.body) // writer.lanes))
        for fold, total in writer.write():
            self.builder.store(emit(fold.op, total.dtype, [self.read(fold.slot), total]).value, self.slot(fold.slot))

    def _polling(self, loop: Repeat) -> None:
        self.body(loop.body)
        self.spend(cycles_of(loop.body) + 1)
        self.poll()

    def rounds(self, loop: Repeat, begin: Word, end: Word) -> None:
        code, cycles = self.code, cycles_of(loop.body) + 1
        if loop.has_lanes and lanes_of(self.emitter.target):
            LaneWriter(self, loop).write(begin, end)
        elif is_left(loop.body) or any(
            isinstance(x, Repeat | nest.Sweep | nest.Check) for x in statements_in(loop.body)
        ):
            has_sweeps = any(isinstance(each, nest.Sweep) for each in statements_in(loop.body))
            with (rolled_loop if has_sweeps else Code.loop)(code, begin, end, exact=True) as counter:
                self.values[loop.counter] = Vector(self.emitter, counter.value, INT64)
                self._polling(loop)
        else:  # in strips, since LLVM makes vectors only of a loop without a call
            start, length = code.variable(begin), max(1, _STRIP // cycles)
            with code.forever() as after:
                first = start.get()
                start.set(last := (first + length).at_most(end))
                self.spend((last - first) * cycles)
                with code.loop(first, last, exact=True) as counter:
                    self.values[loop.counter] = Vector(self.emitter, counter.value, INT64)
                    self.body(loop.body)
                code.leave(after, last >= end)
                self.poll()

    def _dispatch(self, loop: Repeat, count: Word, cost: Word) -> None:
        code = self.code
        captured: list[Value | Slot] = [*values_from_outside([loop]), *slots_from_outside([loop])]
        captures = code.scratch(len(captured) * _CAPTURE_BYTES)
        for n, each in enumerate(captured):
            given = self.read(each) if isinstance(each, Slot) else self.get(each)
            self.builder.store(given.value, code.advance(captures, n * _CAPTURE_BYTES))
        rounds, poll = _define_rounds(self, loop, captured), code.module.globals[context.POLL]
        lanes = loop.has_lanes * lanes_of(self.emitter.target) or 1
        has_lanes = any(isinstance(each, Repeat) and each.has_lanes for each in statements_in([loop]))
        work = count.at_most(1 << 31) * cost // (has_lanes * lanes_of(self.emitter.target) // 2 or 1)
        self.spend(work + count)
        self.poll()
        dispatch, pool = (code.cell(self.words, field).get() for field in (context.DISPATCH, context.POOL))
        with code.when(count > 0):
            grain = count.divided_up((work // _CHUNK_CYCLES + 1).at_most(_MOST_CHUNKS) * lanes) * lanes
            threads = (work // CYCLES_PER_THREAD).at_most(count.divided_up(grain))
            job = code.address(rounds), code.address(captures), self.words, 0, count, grain, threads
            code.call(dispatch, VOID, pool, *job, code.address(poll))
        fault = code.cell(self.words, context.FAULT).get()
        self.end_if(fault.differs(0), fault)
