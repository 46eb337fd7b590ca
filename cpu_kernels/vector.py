"""LLVM vectors that know their dtype, with Python's operators.

The operators are LLVM's plain instructions: floats are never contracted, integers wrap, and a shift count must be
less than the width. A Python number on either side becomes a constant of the vector's dtype. A complex vector holds
the two parts of each lane side by side, as memory does, and can only be shuffled.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType, complex_of, part_of, signed_like
from fusion.cpu_kernels.target import Target

Operand: TypeAlias = "Vector | float"

SCALAR = 0  # the lanes of a single number, which is no LLVM vector
_INDEX = ir.IntType(32)


@functools.cache
def element_type(dtype: DType) -> Any:
    """The LLVM type of one lane. bool is one bit, and float16 is held as its bits."""
    if dtype.kind == "c":
        return ir.ArrayType(element_type(part_of(dtype)), 2)
    if dtype == FLOAT32:
        return ir.FloatType()
    if dtype == FLOAT64:
        return ir.DoubleType()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


@functools.cache
def vector_type(dtype: DType, lanes: int) -> Any:
    """The LLVM type of a `Vector`."""
    if dtype.kind == "c":
        return vector_type(part_of(dtype), 2 * lanes)
    return element_type(dtype) if lanes == SCALAR else ir.VectorType(element_type(dtype), lanes)


def _literal(value: Any, dtype: DType) -> str:
    """One typed lane in LLVM's syntax, in which a float of either width is written as the bits of a double."""
    if dtype == BOOL:
        text = str(int(bool(value)))
    elif dtype == FLOAT16:
        text = str(np.float16(value).view(np.int16))
    elif dtype.kind == "f":
        text = "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    else:
        text = str(int(value) % (1 << 8 * dtype.itemsize))
    return f"{element_type(dtype)} {text}"


class _Written(ir.FormattedConstant):  # type: ignore[misc]
    """A constant in LLVM's syntax. llvmlite's own class would copy the text into every lane."""

    def __init__(self, type_: Any, text: str) -> None:
        self.type = type_
        self.constant = text


@functools.lru_cache(maxsize=4096)
def _positions(*positions: int) -> Any:
    """Modules share these. Making and writing them was a quarter of the time of a module's text."""
    return ir.Constant(ir.VectorType(_INDEX, len(positions)), positions)


def blank(type_: Any, text: str = "zeroinitializer") -> Any:
    """A constant of zeros, or one that is "undef", which llvmlite would write lane by lane."""
    return _Written(type_, text)


class _Freeze(ir.Instruction):  # type: ignore[misc]
    """LLVM's `freeze`, which llvmlite's builder lacks."""

    def descr(self, buffer: list[str]) -> None:
        buffer.append(f"freeze {self.type} {self.operands[0].get_reference()}\n")


class Emitter:
    """Where instructions are written, and for which processor."""

    def __init__(self, builder: Any, target: Target) -> None:
        self.builder = builder
        self.target = target

    @property
    def has_fma(self) -> bool:
        """Whether `multiply_add` rounds once."""
        return self.target.is_arm or self.target.has("fma")

    @property
    def has_avx512(self) -> bool:
        """Whether the AVX-512 instructions that every server and desktop model shares are there."""
        return all(self.target.has(feature) for feature in ("avx512f", "avx512dq", "avx512vl"))

    def constant(self, value: Any, dtype: DType, lanes: int) -> Vector:
        """`value` in every lane."""
        literal = _literal(value, dtype)
        text = literal.partition(" ")[2] if lanes == SCALAR else f"splat ({literal})"
        return Vector(self, _Written(vector_type(dtype, lanes), text), dtype)

    def constants(self, values: Sequence[Any], dtype: DType) -> Vector:
        """One lane for each of `values`."""
        text = "<" + ", ".join(_literal(value, dtype) for value in values) + ">"
        return Vector(self, _Written(vector_type(dtype, len(values)), text), dtype)

    def splat(self, scalar: Any, dtype: DType, lanes: int) -> Vector:
        """The LLVM scalar in every lane."""
        single = self.builder.insert_element(blank(vector_type(dtype, 1), "undef"), scalar, _INDEX(0))
        return Vector(self, self.builder.shuffle_vector(single, single, _positions(*[0] * lanes)), dtype)

    def intrinsic(self, name: str, return_type: Any, args: Sequence[Any]) -> Any:
        """Calls the function of this full name on LLVM values, declaring it on first use."""
        module = self.builder.module
        function = module.globals.get(name)
        if function is None:
            function = ir.Function(module, ir.FunctionType(return_type, [arg.type for arg in args]), name)
        return self.builder.call(function, args)

    def branch(self, is_rare: Any, rarely: Callable[[], Vector], usually: Callable[[], Vector]) -> Vector:
        """The result of one of two functions, by an LLVM bit. Only the code of that one runs."""
        outcomes = []
        with self.builder.if_else(is_rare, likely=False) as arms:
            for arm, write in zip(arms, (rarely, usually), strict=True):
                with arm:
                    outcomes.append((write(), self.builder.block))
        merged = self.builder.phi(outcomes[0][0].value.type)
        for outcome, block in outcomes:
            merged.add_incoming(outcome.value, block)
        return Vector(self, merged, outcomes[0][0].dtype)

    def shuffle(self, first: Vector, second: Vector, positions: Sequence[int]) -> Vector:
        """The lanes at `positions` of `first` followed by `second`."""
        if first.dtype.kind == "c":
            positions = [2 * lane + part for lane in positions for part in range(2)]
        return Vector(self, self.builder.shuffle_vector(first.value, second.value, _positions(*positions)), first.dtype)

    def in_pieces(self, lanes: int, function: Callable[..., Vector], *args: Vector) -> Vector:
        """Applies a lane-wise `function` that takes exactly `lanes` lanes to vectors of any length."""
        total = args[0].lanes
        if total == lanes:
            return function(*args)
        if total < lanes:
            result = function(*(self.shuffle(arg, arg, [lane % total for lane in range(lanes)]) for arg in args))
            return self.shuffle(result, result, range(total))
        pieces = [
            function(*(self.shuffle(arg, arg, range(start, start + lanes)) for arg in args))
            for start in range(0, total, lanes)
        ]
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
        return pieces[0]


class Vector:
    """An LLVM vector value. `==` is left alone: compare lanes with `equals` and `differs`."""

    __slots__ = ("dtype", "emitter", "value")

    def __init__(self, emitter: Emitter, value: Any, dtype: DType) -> None:
        self.emitter = emitter
        self.value = value
        self.dtype = dtype

    @property
    def lanes(self) -> int:
        return int(getattr(self.value.type, "count", SCALAR)) >> (self.dtype.kind == "c")

    @property
    def is_constant(self) -> bool:
        return isinstance(self.value, ir.Constant)

    @property
    def parts(self) -> Vector:
        """The real and the imaginary part of each lane in turn."""
        return Vector(self.emitter, self.value, part_of(self.dtype))

    @property
    def paired(self) -> Vector:
        """The complex vector whose `parts` these are."""
        return Vector(self.emitter, self.value, complex_of(self.dtype))

    @property
    def bits(self) -> Vector:
        """The same bits as signed integers."""
        return self.view(signed_like(self.dtype))

    def like(self, operand: Operand) -> Vector:
        """A vector as it is, or a number as a constant of this vector's type."""
        return operand if isinstance(operand, Vector) else self.emitter.constant(operand, self.dtype, self.lanes)

    def view(self, dtype: DType) -> Vector:
        """The same bits in another dtype of this width."""
        return self.convert("bitcast", dtype)

    def convert(self, instruction: str, dtype: DType) -> Vector:
        """Applies one of LLVM's conversion instructions."""
        value = getattr(self.emitter.builder, instruction)(self.value, vector_type(dtype, self.lanes))
        return Vector(self.emitter, value, dtype)

    def frozen(self) -> Vector:
        """With some fixed value in place of poison."""
        builder = self.emitter.builder
        frozen = _Freeze(builder.block, self.value.type, "freeze", [self.value])
        builder._insert(frozen)
        return Vector(self.emitter, frozen, self.dtype)

    def call(self, name: str, *others: Operand) -> Vector:
        """Applies the generic intrinsic `llvm.<name>`, whose operands and result all have this type."""
        args = [self.value, *(self.like(other).value for other in others)]
        full_name = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}{element_type(self.dtype).intrinsic_name}"
        return Vector(self.emitter, self.emitter.intrinsic(full_name, self.value.type, args), self.dtype)

    def binary(self, instruction: str, other: Operand, flags: Sequence[str] = ()) -> Vector:
        """Applies one of LLVM's two-operand instructions."""
        value = getattr(self.emitter.builder, instruction)(self.value, self.like(other).value)
        value.flags.extend(flags)
        return Vector(self.emitter, value, self.dtype)

    def multiply_add(self, factor: Operand, addend: Operand) -> Vector:
        """`self * factor + addend`, rounded once exactly where the target has FMA."""
        return self.call("fma", factor, addend) if self.emitter.has_fma else self * factor + addend

    def select(self, if_true: Operand, if_false: Operand) -> Vector:
        """Chooses by this mask. At least one of the choices is a vector."""
        model = if_true if isinstance(if_true, Vector) else if_false
        assert isinstance(model, Vector)
        value = self.emitter.builder.select(self.value, model.like(if_true).value, model.like(if_false).value)
        return Vector(self.emitter, value, model.dtype)

    def any(self) -> Any:
        """Whether any lane of this mask is set, as an LLVM scalar."""
        return self.emitter.intrinsic(f"llvm.vector.reduce.or.v{self.lanes}i1", ir.IntType(1), [self.value])

    def _compare(self, operator: str, other: Operand) -> Vector:
        builder = self.emitter.builder
        if self.dtype.kind == "f":
            compare = builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.dtype.kind == "i" else builder.icmp_unsigned
        return Vector(self.emitter, compare(operator, self.value, self.like(other).value), BOOL)

    def _arithmetic(self, instruction: str, other: Operand) -> Vector:
        return self.binary("f" + instruction if self.dtype.kind == "f" else instruction, other)

    def equals(self, other: Operand) -> Vector:
        return self._compare("==", other)

    def differs(self, other: Operand) -> Vector:
        return self._compare("!=", other)

    def is_nan(self) -> Vector:
        return self.differs(self)

    def __lt__(self, other: Operand) -> Vector:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Vector:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Vector:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Vector:
        return self._compare(">=", other)

    def __add__(self, other: Operand) -> Vector:
        return self._arithmetic("add", other)

    def __radd__(self, other: float) -> Vector:
        return self + other

    def __sub__(self, other: Operand) -> Vector:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Vector:
        return self._arithmetic("mul", other)

    def __rmul__(self, other: float) -> Vector:
        return self * other

    def __truediv__(self, other: Operand) -> Vector:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __and__(self, other: Operand) -> Vector:
        return self.binary("and_", other)

    def __or__(self, other: Operand) -> Vector:
        return self.binary("or_", other)

    def __xor__(self, other: Operand) -> Vector:
        return self.binary("xor", other)

    def __lshift__(self, count: Operand) -> Vector:
        return self.binary("shl", count)

    def __rshift__(self, count: Operand) -> Vector:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", count)

    def __invert__(self) -> Vector:
        return self ^ -1

    def __neg__(self) -> Vector:
        if self.dtype.kind == "f":
            return Vector(self.emitter, self.emitter.builder.fneg(self.value), self.dtype)
        return 0 - self

    def __abs__(self) -> Vector:
        if self.dtype.kind == "f":
            return self.call("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self
