"""Collects the instructions of a kernel: shares repeated ones, and turns float16 work into float32 work."""

import math
from typing import Any

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT32, DType, from_bits, in_kernels, to_bits
from fusion.core.kernel import WRITES, Instruction, needed_for
from fusion.core.operations import LoopReduction, Mark, Op
from fusion.core.reducers import HEADROOM, Reducer

_MOVES_BITS = (Op.WHERE, Op.BITCAST)
_NEEDS_NO_ROUNDING = (
    Op.NEGATIVE,
    Op.ABSOLUTE,
    Op.MINIMUM,
    Op.MAXIMUM,
    Op.FLOOR,
    Op.CEIL,
    Op.TRUNC,
    Op.RINT,
    Op.COPYSIGN,
)
_MAY_RELAX = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE)
_NEVER_NEGATIVE = (Op.ABSOLUTE, Op.SQRT, Op.EXP, Op.EXP2, Op.EXPIT, Op.HYPOT, Op.COSH, Op.ERFC, Op.NDTR)


class Assembler:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._positions: dict[Instruction, int] = {}
        self._wide: dict[int, int] = {}  # for a float16 value, a float32 value that may stand for it

    def add(self, op: Op, dtype: DType, args: tuple[int, ...] = (), attribute: Any = None, loop: int = 0) -> int:
        """One instruction, as it is. It varies in `loop` and wherever its arguments do, unless it is a reduction."""
        if op != Op.REDUCE:
            for arg in args:
                loop = max(loop, self.instructions[arg].loop)
        instruction = Instruction(op, in_kernels(dtype), args, attribute, loop)
        position = self._positions.setdefault(instruction, len(self.instructions))
        if position == len(self.instructions):
            self.instructions.append(instruction)
        return position

    def primitive(self, op: Op, dtype: DType, args: tuple[int, ...], attribute: Any = None) -> int:
        if op == Op.COPY or (op == Op.BITCAST and in_kernels(dtype) == self.instructions[args[0]].dtype):
            return args[0]
        if op == Op.CAST:
            return self.cast(args[0], dtype)
        if op == Op.POWER and self._constant(args[1]) in (3, 4, 5):
            return self.cast(self._small_power(*args), dtype)
        kept = attribute if op in _MAY_RELAX or attribute == Mark.SELDOM else None
        if self.instructions[args[0]].dtype != FLOAT16 or op in _MOVES_BITS:
            return self.add(op, dtype, args, kept)
        wide = self.add(op, BOOL if dtype == BOOL else FLOAT32, tuple(self.cast(arg, FLOAT32) for arg in args), kept)
        if dtype == BOOL:
            return wide
        narrow = self.add(Op.CAST, FLOAT16, (wide,))
        if op in _NEEDS_NO_ROUNDING or attribute == Mark.RELAXED:
            self._wide[narrow] = wide
        return narrow

    def reduction(self, reducer: Reducer, dtype: DType, args: tuple[int, ...], loop: int, parent: int) -> int:
        """A float sum is finite if the true one is: where a share of its terms overflows, a spare sum stands in."""
        plain = self.add(Op.REDUCE, dtype, args, LoopReduction(reducer.plain, loop), parent)
        if reducer != Reducer.SCALED_SUM and not (reducer == Reducer.SUM and self._may_overflow_and_cancel(args[0])):
            return plain
        spare = self.add(
            Op.REDUCE, dtype, (self._scaled(args[0], 1 / HEADROOM),), LoopReduction(Reducer.SPARE_SUM, loop), parent
        )
        if reducer == Reducer.SCALED_SUM:
            return self.scaled_sum(plain, spare)
        return self._where_finite(plain, plain, self._scaled(spare, HEADROOM))

    def scan(self, reducer: Reducer, term: int, loop: int) -> int:
        """A running sum of floats has a spare one, as a reduction has."""
        dtype = self.instructions[term].dtype
        plain = self.add(Op.SCAN, dtype, (term,), LoopReduction(reducer, loop), loop)
        if reducer != Reducer.SUM or not self._may_overflow_and_cancel(term):
            return plain
        scaled = self._scaled(term, 1 / HEADROOM)
        spare = self.add(Op.SCAN, dtype, (scaled,), LoopReduction(Reducer.SPARE_SUM, loop), loop)
        return self._where_finite(plain, plain, self._scaled(spare, HEADROOM))

    def scaled_sum(self, plain: int, spare: int) -> int:
        """A sum over `HEADROOM`, whether or not it has overflowed."""
        return self._where_finite(plain, self._scaled(plain, 1 / HEADROOM), spare)

    def _scaled(self, value: int, factor: float) -> int:
        dtype = self.instructions[value].dtype
        return self.add(Op.MULTIPLY, dtype, (value, self.add(Op.CONSTANT, dtype, (), to_bits(factor, dtype))))

    def _where_finite(self, value: int, chosen: int, otherwise: int) -> int:
        dtype = self.instructions[value].dtype
        infinity = self.add(Op.CONSTANT, dtype, (), to_bits(math.inf, dtype))
        is_finite = self.add(Op.LESS, BOOL, (self.add(Op.ABSOLUTE, dtype, (value,)), infinity))
        return self.add(Op.WHERE, dtype, (is_finite, chosen, otherwise))

    def _may_overflow_and_cancel(self, term: int) -> bool:
        """Not if the terms are integers, come from a narrower type, or have one sign."""
        op, dtype, args, _, _ = self.instructions[term]
        if dtype.kind != "f":
            return False
        if op == Op.CAST:
            source = self.instructions[args[0]].dtype
            return source.kind == "f" and source.itemsize > dtype.itemsize
        return op not in _NEVER_NEGATIVE and not (op == Op.MULTIPLY and args[0] == args[1])

    def cast(self, value: int, dtype: DType) -> int:
        source = self.instructions[value]
        if source.dtype == dtype:
            return value
        if source.dtype == FLOAT16 and source.op == Op.CONSTANT:
            value = self.add(Op.CONSTANT, FLOAT32, (), to_bits(from_bits(source.attribute, FLOAT16), FLOAT32))
        elif source.dtype == FLOAT16:
            value = self._wide[value] if value in self._wide else self.add(Op.CAST, FLOAT32, (value,))
        elif dtype == FLOAT16:
            value = self._round_to_odd(value) if source.dtype == FLOAT64 else self.cast(value, FLOAT32)
        return value if self.instructions[value].dtype == dtype else self.add(Op.CAST, dtype, (value,))

    def _constant(self, value: int) -> Any:
        op, dtype, _, bits, _ = self.instructions[value]
        return from_bits(bits, dtype) if op == Op.CONSTANT else None

    def _small_power(self, base: int, exponent: int) -> int:
        """For a constant exponent of 3, 4 or 5, plain multiplications are within the bound."""
        dtype, count = self.instructions[exponent].dtype, self._constant(exponent)
        dtype = FLOAT32 if dtype == FLOAT16 else dtype
        base = self.cast(base, dtype)
        square = self.add(Op.MULTIPLY, dtype, (base, base))
        power = self.add(Op.MULTIPLY, dtype, (square, base if count == 3 else square))
        return self.add(Op.MULTIPLY, dtype, (power, base)) if count == 5 else power

    def _round_to_odd(self, value: int) -> int:
        """float64 to float32 with the last bit set if any was lost, so that rounding on to float16 rounds once."""
        rounded = self.add(Op.CAST, FLOAT32, (value,))
        back = self.add(Op.CAST, FLOAT64, (rounded,))
        grew = self.add(
            Op.LESS, BOOL, (self.add(Op.ABSOLUTE, FLOAT64, (value,)), self.add(Op.ABSOLUTE, FLOAT64, (back,)))
        )
        bits = self.add(Op.SUBTRACT, UINT32, (self.add(Op.BITCAST, UINT32, (rounded,)), self.cast(grew, UINT32)))
        inexact = self.cast(self.add(Op.NOT_EQUAL, BOOL, (value, back)), UINT32)
        return self.add(Op.BITCAST, FLOAT32, (self.add(Op.BITWISE_OR, UINT32, (bits, inexact)),))

    def finish(self) -> tuple[Instruction, ...]:
        """The instructions that some write depends on."""
        writes = [n for n, instruction in enumerate(self.instructions) if instruction.op in WRITES]
        renumbered = {old: new for new, old in enumerate(needed_for(self.instructions, writes))}
        if len(renumbered) == len(self.instructions):
            return tuple(self.instructions)
        return tuple(
            self.instructions[n]._replace(args=tuple(renumbered[arg] for arg in self.instructions[n].args))
            for n in renumbered
        )
