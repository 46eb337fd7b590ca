"""A sweep as a loop in vectors, with the maths of the kernels."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fusion.core.nest import Fold, Origin, Store, Sweep, Value
from fusion.core.nest_passes import cycles_of
from fusion.core.operations import Op
from fusion.cpu_kernels.code import INT, Code, Operand, Word, WordCell
from fusion.cpu_kernels.memory import Span, VectorMemory, pick
from fusion.cpu_kernels.placing import append
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.vector import Emitter, Vector, vector_type

_MOST_TWICE = 48  # the cycles of a body that is written twice, for whole vectors and for the rest
_MOST_LANES, _CHEAP = 32, 8


@contextlib.contextmanager
def rolled_loop(code: Code, start: Operand, stop: Operand, step: int = 1, exact: bool = False) -> Iterator[Word]:
    """One that LLVM does not unroll, which for loops in vectors took a third of the time to compile."""
    with code.loop(start, stop, step, exact) as position:
        head = code.builder.block
        yield position
    hint = code.module.add_metadata(["llvm.loop.unroll.disable"])
    identity = code.module.add_metadata([f"{code.function.name}.{head.name}"])
    identity.operands = identity, hint
    jumps = (block.terminator for block in reversed(code.function.blocks) if block.is_terminated)
    next(each for each in jumps if head in each.operands).set_metadata("llvm.loop", identity)


class SweepWriter:
    """`scalar` gives what is the same in all lanes."""

    def __init__(self, code: Code, emitter: Emitter, sweep: Sweep, scalar: Callable[[Value], Vector]) -> None:
        self.code, self.emitter, self.sweep, self.scalar = code, emitter, sweep, scalar
        self.memory = VectorMemory(code, emitter)
        values = [each if isinstance(each, Value) else each.value for each in sweep.body]  # type: ignore[union-attr]
        widest = max((each.dtype.itemsize for each in values), default=8)
        self.folds = [each for each in sweep.body if isinstance(each, Fold)]
        # A cheap body waits for its fold, and narrow registers leave room for two at a time.
        registers = 2 if emitter.target.vector_bytes < 64 or (self.folds and cycles_of(sweep.body) < _CHEAP) else 1
        self.lanes = min(registers * emitter.target.vector_bytes // widest, _MOST_LANES)
        self._cursors: dict[Store, WordCell] = {}
        self._totals = [code.local(vector_type(each.value.dtype, self.lanes)) for each in self.folds]

    def write(self) -> list[tuple[Fold, Vector]]:
        """Gives the outcome of each fold."""
        code, lanes, count = self.code, self.lanes, self._word(self.sweep.count)
        for each in self.sweep.body:
            if isinstance(each, Store) and each.keep is not None:
                self._cursors[each] = code.variable(
                    self._word(each.base) + self._word(each.offset) * each.value.dtype.itemsize
                )
        for fold, total in zip(self.folds, self._totals, strict=True):
            code.builder.store(self._splat(fold.identity).value, total)
        if cycles_of(self.sweep.body) > _MOST_TWICE:
            with rolled_loop(code, 0, count, lanes) as start:
                self._body(start, Span(lanes, (count - start).at_most(lanes)))
        else:
            whole = count & -lanes
            with rolled_loop(code, 0, whole, lanes) as start:
                self._body(start, Span(lanes))
            with code.when(whole < count):
                self._body(whole, Span(lanes, count & lanes - 1))
        return [(fold, self._across(fold, self._total(n))) for n, fold in enumerate(self.folds)]

    def _word(self, value: Value) -> Word:
        return self.code.word(self.scalar(value).value)

    def _splat(self, value: Value) -> Vector:
        if value.known is not None:
            return self.emitter.constant(value.known, value.dtype, self.lanes)
        return self.emitter.splat(self.scalar(value).value, value.dtype, self.lanes)

    def _total(self, n: int) -> Vector:
        dtype = self.folds[n].value.dtype
        return Vector(self.emitter, self.code.builder.load(self._totals[n], typ=vector_type(dtype, self.lanes)), dtype)

    def _across(self, fold: Fold, vector: Vector) -> Vector:
        while (half := vector.lanes // 2) > 0:
            vector = emit(fold.op, vector.dtype, [pick([vector], range(n, n + half)) for n in (0, half)])
        return Vector(self.emitter, self.code.builder.extract_element(vector.value, INT(0)), vector.dtype)

    def _place(self, base: Value, offset: Value, stride: Value, start: Word, dtype: Any) -> tuple[Any, Operand]:
        step = (
            stride.known
            if stride.known is not None and (stride.known > 0 or stride.known == -1)
            else self._word(stride)
        )
        return self.memory.at(self.code.pointer(self._word(base)), start * step + self._word(offset), dtype), step

    def _body(self, start: Word, span: Span) -> None:
        known: dict[Value, Vector] = {}
        start = start if self.sweep.first is None else start + self._word(self.sweep.first)

        def vector(value: Value) -> Vector:
            if value not in known:
                is_lane = value.op is Origin.LANE
                known[value] = self.memory.ramp(start, 1, value.dtype, self.lanes) if is_lane else self._splat(value)
            return known[value]

        for each in self.sweep.body:
            if isinstance(each, Store) and each.keep is not None:
                parts = [vector(part) for part in (each.value, each.second) if part is not None]
                cursor = self._cursors[each]
                cursor.set(append(self.memory, cursor.get(), vector(each.keep) & self.memory.active(span), parts))
            elif isinstance(each, Store):
                assert each.stride is not None
                pointer, step = self._place(each.base, each.offset, each.stride, start, each.value.dtype)
                if each.second is None:
                    self.memory.store(pointer, vector(each.value), step, span)
                else:
                    self.memory.store_interleaved(pointer, [vector(each.value), vector(each.second)], span, None)
            elif isinstance(each, Fold):
                n, terms = self.folds.index(each), vector(each.value)
                terms = terms if span.count is None else self.memory.active(span).select(terms, vector(each.identity))
                self.code.builder.store(emit(each.op, terms.dtype, [self._total(n), terms]).value, self._totals[n])
            elif isinstance(each, Value) and isinstance(each.op, Op):
                known[each] = emit(each.op, each.dtype, [*map(vector, each.args)])
            elif isinstance(each, Value):
                base, offset, stride = each.args
                pointer, step = self._place(base, offset, stride, start, each.dtype)
                known[each] = self.memory.load(pointer, each.dtype, step, span)
