"""One function of a nest while it is written: its values and slots, its faults, its fuel and its buffers."""

from collections.abc import Hashable, Iterable
from typing import Any

from llvmlite import ir

from fusion.core import nest
from fusion.core.dtypes import INT64, DType
from fusion.core.nest import OUT_OF_MEMORY, Origin, Roots, Slot, Statement, Value, statements_in
from fusion.core.operations import Op
from fusion.cpu_kernels.code import WORD, Code, Operand, Word, WordCell
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.memory import from_stored, stored_as
from fusion.cpu_kernels.nests import context
from fusion.cpu_kernels.nests.numbers import Numbers, scalar_type
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.vector import Emitter, Vector

_RARELY = [1, 100_000]
_STATE, _NEXT_DOUBLE = 0, 3  # words of NumPy's `bitgen_t`


class Scopes:
    """Tells LLVM which accesses cannot meet. All that is only read is one scope."""

    def __init__(self, module: ir.Module, body: list[Statement]) -> None:
        self._module, self._domain = module, module.add_metadata(["memory"])
        self._written = {root for each in statements_in(body) if isinstance(each, nest.Store) for root in each.roots}

    def mark(self, instruction: Any, roots: Roots = frozenset()) -> Any:
        """It touches no array but those with these roots."""
        own = {str(root) if root in self._written else "read" for root in roots}
        for kind, names in (("alias.scope", own), ("noalias", {"read", *map(str, self._written)} - own)):
            if names:
                scopes = [self._module.add_metadata([name, self._domain]) for name in sorted(names)]
                instruction.set_metadata(kind, self._module.add_metadata(scopes))
        return instruction


class NestFunction:
    """`words` is the address of the context. Only the caller's own function reports operands, and what it has spent."""

    def __init__(self, code: Code, target: Target, scopes: Scopes, words: Word, is_callers: bool) -> None:
        self.code, self.builder, self.scopes, self.words, self.is_callers = (
            code,
            code.builder,
            scopes,
            words,
            is_callers,
        )
        self.emitter = Emitter(code.builder, target)
        self.numbers = Numbers(self.emitter)
        self.values: dict[Value, Vector] = {}
        self.fuel = code.variable(context.FIRST_FUEL if is_callers else context.CHUNK_FUEL)
        self.fault = code.variable(0)
        self.exit = ir.Block(code.function, "exit")
        self._slots: dict[Slot, Any] = {}
        self._buffers: dict[Hashable, tuple[Word, WordCell, WordCell]] = {}  # its words, its address and its size
        self._fixed: set[Hashable] = set()

    def get(self, value: Value) -> Vector:
        return self.numbers.constant(value) if value.op is Origin.CONSTANT else self.values[value]

    def word(self, value: Value) -> Word:
        return self.code.word(self.get(value).value)

    def load(self, pointer: Any, dtype: DType) -> Vector:
        return Vector(self.emitter, self.builder.load(pointer, typ=scalar_type(dtype)), dtype)

    def put(self, position: int, vector: Vector) -> None:
        """Into a word of the context."""
        word = cast(vector, nest.word_dtype(vector.dtype))
        self.builder.store(word.value, self.code.cell(self.words, position).pointer)

    def slot(self, slot: Slot) -> Any:
        if slot not in self._slots:
            self._slots[slot] = self.code.zeroed(scalar_type(slot.dtype))
        return self._slots[slot]

    def read(self, slot: Slot) -> Vector:
        return self.load(self.slot(slot), slot.dtype)

    def continue_at(self, block: ir.Block) -> None:
        self.builder.branch(block)
        self.code.function.blocks.append(block)
        self.builder.position_at_end(block)

    def end_if(self, condition: Any, fault: Operand, operands: Iterable[Value] = ()) -> None:
        failed, rest = self.builder.append_basic_block("fault"), self.builder.append_basic_block("checked")
        self.builder.cbranch(condition, failed, rest).set_weights(_RARELY)
        self.builder.position_at_end(failed)
        for n, each in enumerate(operands if self.is_callers else ()):
            self.put(context.OPERANDS + n, self.get(each))
        self.fault.set(fault)
        self.builder.branch(self.exit)
        self.builder.position_at_end(rest)

    def spend(self, cycles: Operand) -> None:
        self.fuel.set(self.fuel.get() - cycles)

    def poll(self) -> None:
        code, mark = self.code, self.scopes.mark
        with code.when(self.fuel.get() < 0, likely=False):
            if self.is_callers:
                spent = code.cell(self.words, context.SPENT)
                total = code.word(mark(spent.get().value)) + context.FUEL - self.fuel.get()
                mark(self.builder.store(total.value, spent.pointer))
            self.fuel.set(context.FUEL)
            fault = code.word(mark(code.call(context.POLL, WORD, self.words).value))
            self.end_if(fault.differs(0), fault)

    def add_buffer(self, name: Hashable, words: Word, size: int | None) -> None:
        """One of a known size is made now."""
        self._buffers[name] = words, self.code.variable(0), self.code.variable(0)
        if size is not None:
            self._fixed.add(name)
            self._grow(name, self.code.word(size))

    def _grow(self, name: Hashable, wanted: Word) -> None:
        words, address, size = self._buffers[name]
        address.set(self.code.call(context.GROW, WORD, words, wanted))
        size.set(self.code.cell(words, 1).get())
        self.end_if(address.get().equals(0), OUT_OF_MEMORY)

    def pointer(self, base: Value, offset: Value, dtype: DType) -> Any:
        start, element = self.code.pointer(self.word(base)), scalar_type(stored_as(dtype))
        return self.builder.gep(start, [self.get(offset).value], inbounds=True, source_etype=element)

    def compute(self, value: Value, is_sure: bool = True) -> Vector:
        """Unless it `is_sure`, its operands may lie outside what has been proved of them."""
        if isinstance(value.op, Op):
            return self.numbers.compute(value, [*map(self.get, value.args)], is_sure)
        if value.op is Origin.READ:
            return self.read(value.attribute)
        if value.op is Origin.LOAD:
            element = self.load(self.pointer(value.args[0], value.args[1], value.dtype), stored_as(value.dtype))
            self.scopes.mark(element.value, value.attribute)
            return from_stored(element, value.dtype)
        if value.op is Origin.DRAW:
            args = [self.get(each).value for each in value.args]
            (callee, roots), kind = value.attribute, scalar_type(value.dtype)
            if callee == "random_standard_uniform":  # which only calls the generator's own function
                state, function = (self.code.cell(self.word(value.args[0]), n).get() for n in (_STATE, _NEXT_DOUBLE))
                call = self.code.call(function, kind, state)
            else:
                call = self.emitter.intrinsic(callee, kind, args)
            return Vector(self.emitter, self.scopes.mark(call, roots), value.dtype)
        _, address, size = self._buffers[value.attribute]
        if value.attribute not in self._fixed:
            with self.code.when(self.word(value.args[0]) > size.get(), likely=False):
                self._grow(value.attribute, self.word(value.args[0]))
        return Vector(self.emitter, address.get().value, INT64)
