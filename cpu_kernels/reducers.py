"""The accumulators of reductions.

A float sum adds short blocks plainly and feeds them to a compensated total, so that its error does not grow with
its length. The order of additions depends only on the sizes, never on addresses or threads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fusion.core.combining import compensated_add, complex_product, complex_wins, neutral_state, state_dtypes, wins
from fusion.core.dtypes import DType
from fusion.core.kernel import Kernel
from fusion.core.operations import COMBINED_BY, Op
from fusion.core.reducers import ORDERED, Reducer
from fusion.cpu_kernels.code import Value
from fusion.cpu_kernels.memory import VectorMemory, from_stored, pick, stored_as, to_stored
from fusion.cpu_kernels.primitives import SPELLINGS
from fusion.cpu_kernels.vector import Emitter, Vector, vector_type


def _apply(op: Op, *operands: Vector) -> Vector:
    return SPELLINGS[op](*operands)


def _chosen(is_new: Vector, new: Sequence[Vector], old: Sequence[Vector]) -> list[Vector]:
    return [is_new.select(chosen, other) for chosen, other in zip(new, old, strict=True)]


def has_overflowed(total: Vector) -> Value:
    """Whether a sum is infinite or NaN in any lane."""
    return (~(abs(total) < math.inf)).any()


@dataclass(frozen=True, slots=True)
class VectorReducer:
    """One `reduce` instruction. Its arguments have the types `operands`, and the vectors of its state `dtypes`."""

    name: Reducer
    operands: tuple[DType, ...]
    result: DType

    @staticmethod
    def of(kernel: Kernel, n: int) -> "VectorReducer":
        step = kernel.instructions[n]
        dtypes = tuple(stored_as(kernel.instructions[arg].dtype) for arg in step.args)
        return VectorReducer(step.attribute.reducer.plain, dtypes, step.dtype)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return state_dtypes(self.operands)

    @property
    def drifts(self) -> bool:
        """Whether a long chain of plain steps would lose accuracy."""
        return self.name == Reducer.SUM and self.result.kind == "f"

    @property
    def is_ordered(self) -> bool:
        return self.name in ORDERED

    @property
    def total_dtypes(self) -> tuple[DType, ...]:
        """The parts of a total: the state, and for a float sum what has been rounded away."""
        return self.dtypes * 2 if self.drifts else self.dtypes

    def identity(self, emitter: Emitter, lanes: int) -> list[Vector]:
        parts = zip(neutral_state(self.name, self.operands), self.dtypes, strict=True)
        return [emitter.constant(value, dtype, lanes) for value, dtype in parts]

    def combine(self, old: Sequence[Vector], new: Sequence[Vector], is_later: bool = False) -> list[Vector]:
        """`is_later` promises that each new position lies after the old one, unless that is still the identity's."""
        if self.operands[0].kind == "c":
            if COMBINED_BY.get(self.name) == Op.MULTIPLY:
                return list(complex_product(_apply, old, new))
            return _chosen(complex_wins(_apply, self.name, new, old), new, old)
        if self.name in COMBINED_BY:
            # `minimum` and `maximum` test their first operand for NaN, which need not wait for the step before.
            return [_apply(COMBINED_BY[self.name], new[0], old[0])]
        if is_later:
            is_new = ~(new[0] >= old[0] if self.name == Reducer.ARGMIN else new[0] <= old[0]) & old[0].equals(old[0])
            return [is_new.select(new[0], old[0]), is_new.select(new[1], old[1].call("smin", new[1]))]
        return _chosen(wins(_apply, self.name, self.dtypes[0], new, old), new, old)

    def narrowed(self, state: Sequence[Vector], lanes: int) -> list[Vector]:
        """The state with its halves combined until it has `lanes` lanes."""
        while (half := state[0].lanes // 2) >= lanes:
            low = [pick([part], range(half)) for part in state]
            state = self.combine(low, [pick([part], range(half, 2 * half)) for part in state])
        return list(state)


@dataclass(frozen=True, slots=True)
class Accumulator:
    """A reducer's state at `places` in memory. One with more places than its state has parts is compensated."""

    reducer: VectorReducer
    memory: VectorMemory
    places: Sequence[Value]
    lanes: int

    @staticmethod
    def fresh(reducer: VectorReducer, memory: VectorMemory, lanes: int, total: bool = False) -> "Accumulator":
        """An empty accumulator that will live in registers."""
        dtypes = reducer.total_dtypes if total else reducer.dtypes
        accumulator = Accumulator(reducer, memory, [memory.code.local(vector_type(d, lanes)) for d in dtypes], lanes)
        accumulator.clear()
        return accumulator

    def clear(self) -> None:
        self._set(self.reducer.identity(self.memory.emitter, self.lanes) * (2 if self._is_compensated else 1))

    def state(self) -> list[Vector]:
        return self._get()[: len(self.reducer.dtypes)]

    def is_unsettled(self) -> Value:
        """Whether a product is finite and not 0 in any lane."""
        size = abs(self.state()[0])
        return ((size > 0) & (size < math.inf)).any()

    def add(self, values: Sequence[Vector], active: Vector | None = None, is_later: bool = False) -> None:
        """Take in the instruction's arguments, or another state, in the lanes that are `active`."""
        if values[0].dtype.kind == "c":
            values = [_apply(Op.REAL, values[0]), _apply(Op.IMAG, values[0]), *values[1:]]
        values = [to_stored(value) for value in values]
        if active is not None:
            identity = self.reducer.identity(self.memory.emitter, self.lanes)
            values = [active.select(value, other) for value, other in zip(values, identity, strict=True)]
        values = self.reducer.narrowed(values, self.lanes)
        if not self._is_compensated:
            self._set(self.reducer.combine(self._get(), values, is_later))
            return
        total, lost = self._get()
        constant = partial(self.memory.emitter.constant, dtype=total.dtype, lanes=self.lanes)
        self._set(compensated_add(_apply, constant, total, lost, values[0]))

    def result(self, lanes: int) -> Vector:
        """The instruction's value: in each lane, or of all lanes together if `lanes` is 1."""
        state, dtype = self.reducer.narrowed(self.state(), lanes), self.reducer.result
        return _apply(Op.COMPLEX, *state) if dtype.kind == "c" else from_stored(state[-1], dtype)

    @property
    def _is_compensated(self) -> bool:
        return len(self.places) > len(self.reducer.dtypes)

    def _get(self) -> list[Vector]:
        parts = zip(self.places, self.reducer.total_dtypes, strict=False)
        return [self.memory.read(place, dtype, self.lanes) for place, dtype in parts]

    def _set(self, parts: Sequence[Vector]) -> None:
        for place, part in zip(self.places, parts, strict=True):
            self.memory.write(place, part)
