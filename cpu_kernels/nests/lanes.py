"""An independent loop with a round in each lane. A mask holds the lanes that have reached the current statement.

At least one lane has, wherever a load of one element or a loop begins. So what is the same in all lanes stays scalar.
"""

from typing import Any

from llvmlite import ir

from fusion.core import nest
from fusion.core.dtypes import BOOL, INT64
from fusion.core.nest import LOST, Origin, Repeat, Roots, Slot, Statement, Value, statements_in
from fusion.core.nest_lanes import Spread, Variation
from fusion.core.nest_passes import cycles_of, is_left
from fusion.core.operations import Op
from fusion.cpu_kernels.code import INT, POINTER, VOID, Word
from fusion.cpu_kernels.memory import Span, VectorMemory, from_stored, stored_as, to_stored
from fusion.cpu_kernels.nests.function import NestFunction
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.vector import Vector, element_type, vector_type

_MOST_UNTESTED = 24  # the cycles of statements that are cheaper to run for no lane than to jump over


def lanes_of(target: Target) -> int:
    """Two registers of words, since most such loops wait for their own results. 0 if there are no masked moves."""
    return target.vector_bytes // 4 if target.has("avx2") else 0


class LaneWriter:
    def __init__(self, function: NestFunction, loop: Repeat) -> None:
        self.function, self.loop, self.variation = function, loop, Variation(loop)
        self.spread = self.variation.of
        self.code, self.builder, self.emitter = function.code, function.builder, function.emitter
        self.memory, self.lanes = VectorMemory(self.code, self.emitter), lanes_of(self.emitter.target)
        self.none = self.emitter.constant(False, BOOL, self.lanes)
        self._vectors: dict[Value, Vector] = {}
        self._slots: dict[Any, Any] = {}  # also the mask, and the lanes that wait at the end of each block and loop

    def write(self, begin: Word, end: Word) -> None:
        step: Any = self.lanes
        if self.loop.unless is not None:
            step = self.code.select(self.function.get(self.loop.unless).value, 1, self.lanes)
        with self.code.loop(begin, end, step, exact=True) as first:
            self.function.values[self.loop.counter] = Vector(self.emitter, first.value, INT64)
            self.mask = self.memory.storing(Span(self.lanes, (end - first).at_most(step)))
            self._round(self.loop)

    def _get(self, key: Any, dtype: Any = BOOL) -> Vector:
        kind = vector_type(dtype, self.lanes)
        if key not in self._slots:
            self._slots[key] = self.code.zeroed(kind)
        return Vector(self.emitter, self.builder.load(self._slots[key], typ=kind), dtype)

    def _set(self, key: Any, vector: Vector) -> None:
        self._get(key, vector.dtype)
        self.builder.store(vector.value, self._slots[key])

    @property
    def mask(self) -> Vector:
        return self._get(self)

    @mask.setter
    def mask(self, lanes: Vector) -> None:
        self._set(self, lanes)

    def vector(self, value: Value) -> Vector:
        if self.spread(value) is Spread.ANY:
            return self._vectors[value]
        if self.spread(value) is Spread.NEXT:
            return self.memory.ramp(self.function.word(value), 1, value.dtype, self.lanes)
        return self.emitter.splat(self.function.get(value).value, value.dtype, self.lanes)

    def _where(self, condition: Value, holds: bool = True) -> Vector:
        """Those of the current lanes."""
        return self.mask.select(self.vector(condition) if holds else ~self.vector(condition), self.none)

    def _move(self, base: Value, offset: Value, dtype: Any, roots: Roots, value: Vector | None) -> Any:
        """A load, or with a value a store."""
        stored, builder, code = stored_as(dtype), self.builder, self.code
        kind, name = vector_type(stored, self.lanes), f"v{self.lanes}{element_type(stored).intrinsic_name}"

        def masked(name: str, place: Any) -> Any:
            operands = [place, INT(stored.itemsize), self.mask.value]
            operands = [*operands, ir.Constant(kind, None)] if value is None else [to_stored(value).value, *operands]
            call = self.emitter.intrinsic(f"llvm.masked.{name}", kind if value is None else VOID, operands)
            self.function.scopes.mark(call, roots)
            return self.none if value is not None else Vector(self.emitter, call, stored)

        def side_by_side(first: Word) -> Any:
            place = self.memory.at(code.pointer(self.function.word(base)), first, dtype)
            return masked(f"{'load' if value is None else 'store'}.{name}.p0", place)

        def apart() -> Any:
            addresses = self.vector(base) + self.vector(offset) * stored.itemsize
            place = builder.inttoptr(addresses.value, ir.VectorType(POINTER, self.lanes))
            return masked(f"{'gather' if value is None else 'scatter'}.{name}.v{self.lanes}p0", place)

        if self.spread(base) or not self.variation.is_nearly_next(offset):
            return apart()
        if self.spread(offset) is Spread.NEXT:
            return side_by_side(self.function.word(offset))
        first = code.word(builder.extract_element((offsets := self.vector(offset)).value, INT(0)))
        strays = self.mask.select(offsets.differs(self.memory.ramp(first, 1, offset.dtype, self.lanes)), self.none)
        return self.emitter.branch(strays.any(), apart, lambda: side_by_side(first))

    def _value(self, value: Value) -> None:
        function = self.function
        if self.spread(value) is not Spread.ANY:
            function.values[value] = function.compute(value, is_sure=False)
        elif isinstance(value.op, Op):
            self._vectors[value] = emit(value.op, value.dtype, [*map(self.vector, value.args)])
        elif value.op is Origin.READ:
            self._vectors[value] = self._get(value.attribute, value.dtype)
        else:
            load = self._move(value.args[0], value.args[1], value.dtype, value.attribute, None)
            self._vectors[value] = from_stored(load, value.dtype)

    def _assign(self, slot: Slot, value: Value) -> None:
        if self.spread(slot):
            self._set(slot, self.mask.select(self.vector(value), self._get(slot, slot.dtype)))
        else:
            self.builder.store(self.function.get(value).value, self.function.slot(slot))

    def _needs_a_lane(self, statements: list[Statement]) -> bool:
        for each in statements_in(statements):
            is_single_load = isinstance(each, Value) and each.op is Origin.LOAD and not self.spread(each)
            if (
                is_single_load
                or isinstance(each, Repeat)
                or (isinstance(each, nest.Assign) and not self.spread(each.slot))
            ):
                return True
        return cycles_of(statements) > _MOST_UNTESTED

    def _if_any(self, statements: list[Statement], is_rare: bool = False) -> None:
        if not is_rare and not self._needs_a_lane(statements):
            return self._body(statements)
        with self.code.when(self.mask.any(), likely=False if is_rare else None):
            return self._body(statements)

    def _body(self, statements: list[Statement]) -> None:
        for n, each in enumerate(statements):
            match each:
                case Value():
                    self._value(each)
                case nest.Assign(slot, value):
                    self._assign(slot, value)
                case nest.Store(base, offset, value, roots):
                    self._move(base, offset, value.dtype, roots, self.vector(value))
                case nest.Check(condition):
                    self.function.end_if(self._where(condition, holds=False).any(), LOST)
                case nest.Branch():
                    self._branch(each)
                case nest.Block(inner):
                    self._set(each, self.none)
                    self._body(inner)
                    self.mask |= self._get(each)
                case nest.Leave(block):
                    self._set(block, self._get(block) | self.mask)
                    self.mask = self.none
                case Repeat():
                    self._repeat(each)
            if is_left([each]):
                return self._if_any(statements[n + 1 :])
        return None

    def _branch(self, branch: nest.Branch) -> None:
        if not self.spread(branch.condition):
            holds = self.function.get(branch.condition).value
            with self.builder.if_else(holds, likely=False if branch.is_rare else None) as arms:
                for arm, inner in zip(arms, (branch.then, branch.otherwise), strict=True):
                    with arm:
                        self._body(inner)
            return
        before, others = self.mask, self._where(branch.condition, holds=False)
        self.mask = self._where(branch.condition)
        self._if_any(branch.then, branch.is_rare)
        through, self.mask = self.mask, others
        self._if_any(branch.otherwise)
        self.mask = self.mask | through if is_left([branch]) else before

    def _round(self, loop: Repeat) -> None:
        self._body(loop.body)
        self.function.spend(2 * cycles_of(loop.body) + 1)
        self.function.poll()

    def _repeat(self, loop: Repeat) -> None:
        function, counter = self.function, self.code.variable(0)
        self._set(loop, self.none)
        with self.code.forever() as after:
            function.values[loop.counter] = Vector(self.emitter, (n := counter.get()).value, INT64)
            if loop.count is not None and self.spread(loop.count):
                goes_on = self.vector(loop.counter) < self.vector(loop.count)
                self._set(loop, self._get(loop) | self.mask.select(~goes_on, self.none))
                self.mask = self.mask.select(goes_on, self.none)
            elif loop.count is not None:
                self.code.leave(after, n >= function.word(loop.count))
            if self.spread(loop.count) or is_left(loop.body):
                self.code.leave(after, self.builder.not_(self.mask.any()))
            self._round(loop)
            counter.set(n + 1)
        self.mask |= self._get(loop)
