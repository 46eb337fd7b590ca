"""Structured control flow and 64-bit arithmetic over llvmlite's builder, so generators read like what they emit."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

BIT = ir.IntType(1)
BYTE = ir.IntType(8)
INT = ir.IntType(32)
WORD = ir.IntType(64)
POINTER = ir.PointerType()
VOID = ir.VoidType()
WORD_BYTES = 8
CACHE_LINE = 64

Value: TypeAlias = Any  # an llvmlite value; comparisons give one of type BIT
Operand: TypeAlias = "Word | int"


def raw(operand: Any) -> Value:
    """The llvmlite value of a `Word`, of an int, or of itself."""
    if isinstance(operand, Word):
        return operand.value
    return WORD(operand) if isinstance(operand, int) else operand


@dataclass(frozen=True, slots=True)
class Word:
    """A signed 64-bit integer of the generated code. Division is for operands that are not negative."""

    builder: ir.IRBuilder
    value: Value

    def _apply(self, operation: str, other: Operand) -> "Word":
        return Word(self.builder, getattr(self.builder, operation)(self.value, raw(other)))

    def __add__(self, other: Operand) -> "Word":
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> "Word":
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> "Word":
        return self._apply("mul", other)

    def __floordiv__(self, other: Operand) -> "Word":
        return self._apply("udiv", other)

    def __mod__(self, other: Operand) -> "Word":
        return self._apply("urem", other)

    def __and__(self, other: Operand) -> "Word":
        return self._apply("and_", other)

    def __lshift__(self, other: Operand) -> "Word":
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> "Word":
        return self._apply("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.icmp_signed("<", self.value, raw(other))

    def __le__(self, other: Operand) -> Value:
        return self.builder.icmp_signed("<=", self.value, raw(other))

    def __gt__(self, other: Operand) -> Value:
        return self.builder.icmp_signed(">", self.value, raw(other))

    def __ge__(self, other: Operand) -> Value:
        return self.builder.icmp_signed(">=", self.value, raw(other))

    def equals(self, other: Operand) -> Value:
        return self.builder.icmp_signed("==", self.value, raw(other))

    def differs(self, other: Operand) -> Value:
        return self.builder.icmp_signed("!=", self.value, raw(other))

    def at_most(self, other: Operand) -> "Word":
        return Word(self.builder, self.builder.select(self < other, self.value, raw(other)))

    def divided_up(self, other: Operand) -> "Word":
        return (self + other - 1) // other


@dataclass(frozen=True, slots=True)
class WordCell:
    """A word in memory, or a local variable. `ordering` makes an access atomic."""

    builder: ir.IRBuilder
    pointer: Value

    def get(self, ordering: str | None = None) -> Word:
        if ordering:
            return Word(self.builder, self.builder.load_atomic(self.pointer, ordering, WORD_BYTES, typ=WORD))
        return Word(self.builder, self.builder.load(self.pointer, typ=WORD))

    def set(self, value: Operand, ordering: str | None = None) -> None:
        if ordering:
            self.builder.store_atomic(raw(value), self._typed(), ordering, WORD_BYTES)
        else:
            self.builder.store(raw(value), self.pointer)

    def update(self, operation: str, value: Operand) -> Word:
        """Atomically "add", "sub" or "xchg", and give the earlier value."""
        return Word(self.builder, self.builder.atomic_rmw(operation, self.pointer, raw(value), "seq_cst"))

    def _typed(self) -> Value:
        # llvmlite's atomic store still asks a pointer what it points to.
        return self.builder.inttoptr(self.builder.ptrtoint(self.pointer, WORD), WORD.as_pointer())


class Code:
    """One function while it is written."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, arguments: Sequence[ir.Type]) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self._entry = ir.IRBuilder(self.function.append_basic_block("entry"))
        self.builder = ir.IRBuilder(self.function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.arguments: list[Any] = [self._wrap(argument) for argument in self.function.args]

    def word(self, value: Any) -> Word:
        return Word(self.builder, raw(value))

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Word:
        return self.word(self.builder.select(condition, raw(chosen), raw(otherwise)))

    def opaque(self, word: Word) -> Word:
        """The same word, of which LLVM knows nothing, so that it derives no further counters or masks from it."""
        return self.word(self.builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [word.value], side_effect=False))

    def local(self, value_type: ir.Type, align: int | None = None) -> Value:
        """Room on the stack, reserved once however often this point is reached."""
        pointer = self._entry.alloca(value_type)
        pointer.type, pointer.align = POINTER, align
        return pointer

    def zeroed(self, value_type: ir.Type) -> Value:
        """A local variable that is zero when the function begins."""
        pointer = self.local(value_type)
        self._entry.store(ir.Constant(value_type, None), pointer)
        return pointer

    def cleared(self, value_type: ir.Type) -> Value:
        """A local variable that is zero at this point."""
        pointer = self.local(value_type)
        self.builder.store(ir.Constant(value_type, None), pointer, align=1)
        return pointer

    def scratch(self, size: int) -> Value:
        """`size` bytes on the stack."""
        return self.local(ir.ArrayType(BYTE, size), CACHE_LINE)

    def variable(self, initial: Operand) -> WordCell:
        cell = WordCell(self.builder, self.local(WORD))
        cell.set(initial)
        return cell

    def advance(self, pointer: Value, count: Operand, element: ir.Type = BYTE) -> Value:
        """The address `count` elements after `pointer`."""
        return self.builder.gep(pointer, [raw(count)], source_etype=element)

    def cell(self, base: Any, index: Operand = 0) -> WordCell:
        """Word number `index` at `base`, which is a pointer or a `Word` that holds an address."""
        return WordCell(self.builder, self.advance(self.pointer(base), index, WORD))

    def pointer(self, address: Any) -> Value:
        return self.builder.inttoptr(address.value, POINTER) if isinstance(address, Word) else address

    def address(self, pointer: Value) -> Word:
        return self.word(self.builder.ptrtoint(pointer, WORD))

    def call(self, callee: Any, result: ir.Type, *arguments: Any) -> Any:
        """Call a function of this module, an outside one by its name, or the one whose address a `Word` holds."""
        values = [raw(argument) for argument in arguments]
        signature = ir.FunctionType(result, [value.type for value in values])
        if isinstance(callee, Word):
            callee = self.builder.inttoptr(callee.value, signature.as_pointer())
        elif isinstance(callee, str):
            callee = self.module.globals.get(callee) or ir.Function(self.module, signature, callee)
        return self._wrap(self.builder.call(callee, values))

    def finish(self, result: Any = None) -> None:
        """Return from the function."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(raw(result))

    def when(self, condition: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.builder.if_then(condition, likely)
        return context

    @contextmanager
    def forever(self) -> Iterator[ir.Block]:
        """An endless loop. Gives the block after it, for `leave`."""
        body, after = self.function.append_basic_block("loop"), ir.Block(self.function, "after")
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield after
        self.builder.branch(body)
        self.function.blocks.append(after)
        self.builder.position_at_end(after)

    def leave(self, after: ir.Block, condition: Value) -> None:
        """Break out of a loop if `condition` holds."""
        rest = self.function.append_basic_block("rest")
        self.builder.cbranch(condition, after, rest)
        self.builder.position_at_end(rest)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1, exact: bool = False) -> Iterator[Word]:
        """`for position in range(start, stop, step)`, with a positive step. An `exact` one is sure not to wrap."""
        with self.when(self.word(start) < stop):
            counter = self.variable(start)
            with self.forever() as after:
                position = counter.get()
                yield position
                following = position + step
                following.value.flags.extend(["nuw", "nsw"] * exact)
                counter.set(following)
                self.leave(after, following >= stop)

    def _wrap(self, value: Value) -> Any:
        return Word(self.builder, value) if value.type == WORD else value
