"""Writes a kernel's instructions at the current position of its loops. The skeletons decide the loops.

A value that does not vary along the lanes is computed in one lane and repeated where it is used. A value is written
once for all the loops inside the innermost axis that it varies along.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from fusion.core.dtypes import BOOL, from_bits
from fusion.core.kernel import ACCESSES, WRITES
from fusion.core.operations import Mark, Op
from fusion.core.reducers import Reducer
from fusion.cpu_kernels.code import BIT, INT, POINTER, VOID, WORD, WORD_BYTES, Code, Operand, Value, Word
from fusion.cpu_kernels.division import divide, divides_integers, safe_reciprocal
from fusion.cpu_kernels.maths.powers import constant_power
from fusion.cpu_kernels.memory import Span, VectorMemory, pick
from fusion.cpu_kernels.placing import packs, put
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.scans import counted_up, is_count, scanned, spared_scan
from fusion.cpu_kernels.tables import prepare_lookup
from fusion.cpu_kernels.target import Target
from fusion.cpu_kernels.variant import EXTENTS, LAST_EXTENT, STAGED_COLUMNS, STREAMS, Variant
from fusion.cpu_kernels.vector import Emitter, Vector

_SINGLE = Span(1)
# What is remembered about an instruction.
_VALUE, _RECIPROCAL = range(2)


class Values:
    """The function `kernel` of a module, with the values that are known at the point where it is being written.

    Its last arguments are `words`, of which a task has two: the range of its items.
    """

    def __init__(self, module: ir.Module, variant: Variant, target: Target, words: int = 2) -> None:
        self.variant = variant
        self.instructions = variant.kernel.instructions
        self.code = code = Code(module, "kernel", VOID, [POINTER, POINTER, POINTER, *[WORD] * words])
        self._parameters, buffers, self._scalars, *self.words = code.arguments
        self.emitter = Emitter(code.builder, target)
        self.memory = VectorMemory(code, self.emitter)
        self.unrolls = {loop.short: loop.unroll for loop in variant.loops if loop.short is not None}
        self.varies = self._find_variation()
        self.streams = self.parameter(STREAMS).differs(0) if target.is_x86 and variant.exceeds_cache else None

        self._extents = [self.parameter(EXTENTS + axis) for axis in range(variant.axis_count)]
        self._bases: list[Value] = []
        self._strides: list[list[Operand]] = []
        self._offsets: list[Word] = []
        for access, classes in enumerate(variant.strides):
            first = variant.access_word(access)
            self._bases.append(code.builder.load(code.cell(buffers, self.parameter(first)).pointer, typ=POINTER))
            self._offsets.append(self.parameter(first + 1))
            self._strides.append([self.parameter(first + 2 + n) if c is None else c for n, c in enumerate(classes)])

        self.positions: dict[int, Word] = {}
        self.short_positions: dict[int, int] = {}
        # For each scan, what gives the place of its running value at this point. The pass that sweeps it sets that.
        self.carries: dict[int, Callable[[], Value]] = {}
        self._tiles: dict[int, tuple[Value, int]] = {}
        self._lane_axis: int | None = None
        self._span = _SINGLE
        self._known: dict[tuple[int, ...], Vector] = {}
        self._tables: dict[int, Callable[[Vector], Vector]] = {
            n: prepare_lookup(self.memory, self.address(n), step.dtype, self.instructions[step.args[0]].dtype)
            for n, step in enumerate(self.instructions)
            if step.op == Op.LOOKUP
        }

    def parameter(self, word: int) -> Word:
        return self.code.cell(self._parameters, word).get()

    def extent(self, axis: int) -> Word:
        if self.variant.ragged is None or axis != self.variant.ragged[1]:
            return self._extents[axis]
        parts = self.variant.ragged[0]
        is_last = (self.positions[parts] + 1).equals(self._extents[parts])
        return self.code.select(is_last, self.parameter(LAST_EXTENT), self._extents[axis])

    @contextmanager
    def at(self, axis: int, position: Word, span: Span | None = None) -> Iterator[None]:
        """Move to a position of an axis, or with `span` spread the lanes from there. Values made inside are dropped."""
        outside = self._known, self._offsets, self.positions, self._lane_axis, self._span
        self._known = dict(self._known)
        self.positions = {**self.positions, axis: position}
        self._offsets = [
            offset if strides[axis] == 0 else offset + position * strides[axis]
            for offset, strides in zip(self._offsets, self._strides, strict=True)
        ]
        if span is not None:
            self._lane_axis, self._span = axis, span
        yield
        self._known, self._offsets, self.positions, self._lane_axis, self._span = outside

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """A branch. Values made inside are dropped."""
        outside, self._known = self._known, dict(self._known)
        with self.code.when(condition, likely):
            yield
        self._known = outside

    def unrolled(self, axes: Iterable[int | None]) -> Iterator[None]:
        """Take each position of these short axes in turn."""
        shorts = [axis for axis in axes if axis is not None]
        outside = self.short_positions
        for positions in itertools.product(*(range(self.unrolls[axis]) for axis in shorts)):
            self.short_positions = {**outside, **dict(zip(shorts, positions, strict=True))}
            yield
        self.short_positions = outside

    @property
    def lanes_here(self) -> Span:
        """The lanes of the present step."""
        return self._span

    def span(self, n: int) -> Span:
        """The lanes that instruction `n` takes here."""
        return self._span if self._lane_axis in self.varies[n] else _SINGLE

    def is_known(self, n: int) -> bool:
        return self._key(n) in self._known

    def define(self, n: int, value: Vector) -> None:
        self._known[self._key(n)] = value

    def get(self, n: int, lanes: int) -> Vector:
        """A value that is known, in this many lanes."""
        step = self.instructions[n]
        if step.op == Op.CONSTANT:
            return self.emitter.constant(from_bits(step.attribute, step.dtype), step.dtype, lanes)
        value = self._known[self._key(n)]
        return value if value.lanes == lanes else pick([value], [0] * lanes)

    def hoist(self, instructions: Iterable[int]) -> None:
        """Compute those of the instructions, which are in order, that no loop inside this point would change."""
        for n in instructions:
            step = self.instructions[n]
            if step.op in WRITES or step.op == Op.SCAN:
                continue
            for _ in self._settled(n):
                if all(self.is_known(arg) for arg in step.args):
                    self.compute(n)
            if self.emitter.has_fma and divides_integers(self.variant.kernel, n):
                self._prepare_divisor(step.args[1])

    def compute(self, n: int) -> None:
        """Write an instruction that gives a value, unless it is known. Its arguments must be."""
        if not self.is_known(n):
            self.define(n, self._computed(n))

    def write(self, n: int, short: int | None) -> None:
        """Write a store or a check, for every position of its loop's short axis."""
        step, span = self.instructions[n], self.span(n)
        values = [self.get(step.args[0], span.lanes) for _ in self.unrolled([short])]
        if n in self._tiles:
            self.memory.write(self._place_in_tile(n), *values)
            return
        places = [self.address(n) for _ in self.unrolled([short])]
        stride = self._lane_stride(n)
        if step.op == Op.CHECK:
            for place, value in zip(places, values, strict=True):
                self._check(place, stride, value, span)
        elif short is not None and self._is_grouped(n, short):
            self.memory.store_interleaved(places[0], values, span, self.streams)
        else:
            for place, value in zip(places, values, strict=True):
                self.memory.store(place, value, stride, span, self.streams)

    def place(self, n: int) -> None:
        """Write a place, at one position of the short axes."""
        (offset, keep, value), span = self.instructions[n].args, self.span(n)
        if self.span(offset).lanes == self.span(keep).lanes == 1 and self._lane_stride(n) != 0:
            with self.code.when(self.get(keep, 1).any()):
                start = self._moved(n, self.get(offset, 1))
                self.memory.store(start, self.get(value, span.lanes), self._lane_stride(n), span)
            return
        offsets, kept, values = (self.get(arg, span.lanes) for arg in (offset, keep, value))
        is_packed = self.variant.loops[self.instructions[n].loop].vector and packs(self.variant.kernel, n)
        put(self.memory, self.address(n), self._lane_stride(n), offsets, kept, values, span, is_packed)

    def prefetch(self, instructions: Iterable[int], rows: int, distance: int) -> None:
        """Ask for the lines `distance` bytes after the dense loads among the instructions that move along `rows`."""
        for n in instructions:
            step = self.instructions[n]
            leads = step.op == Op.LOAD and rows in self.varies[n] and step.attribute not in self.variant.trailing
            if leads and isinstance(stride := self._lane_stride(n), int):
                start = self.code.advance(self.address(n), distance)
                self.memory.prefetch(start, self._span.lanes * stride * step.dtype.itemsize)

    def address(self, n: int) -> Value:
        """Where the first lane of instruction `n` is. Axes that have no position yet count as at their start."""
        step = self.instructions[n]
        return self.memory.at(self._bases[step.attribute], self._offset(step.attribute), step.dtype)

    def stride(self, n: int, axis: int) -> Operand:
        return self._strides[int(self.instructions[n].attribute)][axis]

    def redirect(self, n: int, tile: Value, axis: int, origin: Word) -> None:
        """Let a load or a store use a tile, with a row for each position of `axis`. It starts at element `origin`."""
        self._tiles[n] = self.memory.at(tile, origin * -1, self.instructions[n].dtype), axis

    def _place_in_tile(self, n: int) -> Value:
        assert self._lane_axis is not None
        tile, axis = self._tiles[n]
        offset = self.positions[axis] * STAGED_COLUMNS + self.positions[self._lane_axis]
        return self.memory.at(tile, offset, self.instructions[n].dtype)

    def _find_variation(self) -> list[frozenset[int]]:
        """The axes along which each instruction's value varies."""
        variant = self.variant
        varies: list[frozenset[int]] = []
        for step in self.instructions:
            axes = {axis for arg in step.args for axis in varies[arg]}
            if step.op in ACCESSES:
                axes.update(axis for axis, stride in enumerate(variant.strides[step.attribute]) if stride != 0)
            elif step.op == Op.SCAN:
                inner = variant.loops[step.loop]
                axes.update(inner.axes, [] if inner.short is None else [inner.short])
                if variant.tile:
                    axes.add(variant.loops[0].axes[-1])
            elif step.op == Op.PRODUCT:
                axes.update(range(variant.axis_count))
            elif step.op == Op.REDUCE:
                loop = variant.loops[step.attribute.loop]
                axes -= {*loop.axes, loop.short}
                if variant.ragged is not None:
                    axes.add(variant.ragged[0])
                if variant.tile and step.loop == 0:
                    axes.add(variant.loops[0].axes[-1])
            varies.append(frozenset(axes))
        return varies

    def _key(self, n: int, what: int = _VALUE) -> tuple[int, ...]:
        return (n, what, *(self.short_positions[axis] for axis in self.unrolls if axis in self.varies[n]))

    def _offset(self, access: int) -> Word:
        offset = self._offsets[access]
        for axis, position in self.short_positions.items():
            if position and self._strides[access][axis] != 0:
                offset += self.code.word(position) * self._strides[access][axis]
        return offset

    def _moved(self, n: int, offset: Vector) -> Value:
        """The address of instruction `n` plus an offset that is the same in all lanes."""
        word = self.code.builder.sext(self.code.builder.extract_element(offset.value, INT(0)), WORD)
        return self.memory.at(self.address(n), word, self.instructions[n].dtype)

    def _lane_stride(self, n: int) -> Operand:
        return 0 if self._lane_axis is None else self.stride(n, self._lane_axis)

    def _settled(self, n: int) -> Iterator[None]:
        """Each position of the short axes that `n` varies along further in; none if it varies along a loop there."""
        unsettled = self.varies[n] - self.positions.keys() - self.short_positions.keys()
        if unsettled <= self.unrolls.keys():
            yield from self.unrolled(sorted(unsettled))

    def _prepare_divisor(self, n: int) -> None:
        for _ in self._settled(n):
            if self.is_known(n) and self.span(n).lanes == 1 and self._key(n, _RECIPROCAL) not in self._known:
                self._known[self._key(n, _RECIPROCAL)] = safe_reciprocal(self.get(n, 1))

    def _is_grouped(self, n: int, short: int) -> bool:
        """Whether the positions of a short axis exactly fill the gaps between the lanes of an access."""
        return self.stride(n, short) == 1 and self._lane_stride(n) == self.unrolls[short]

    def _computed(self, n: int) -> Vector:
        step, span, memory = self.instructions[n], self.span(n), self.memory
        args = [self.get(arg, span.lanes) for arg in step.args]
        match step.op:
            case Op.CONSTANT:
                return self.get(n, 1)
            case Op.SCALAR:
                cell = self.parameter(self.variant.access_word(len(self._bases)) + step.attribute)
                return memory.read(self.code.advance(self._scalars, cell * WORD_BYTES), step.dtype, 1)
            case Op.LOAD if n in self._tiles:
                return memory.read(self._place_in_tile(n), step.dtype, span.lanes)
            case Op.LOAD:
                phases = (position for axis, position in self.short_positions.items() if self._is_grouped(n, axis))
                return memory.load(self.address(n), step.dtype, self._lane_stride(n), span, next(phases, None))
            case Op.INDEX:
                return memory.ramp(self._offset(step.attribute), self._lane_stride(n), step.dtype, span.lanes)
            case Op.GATHER if span.lanes > 1 and self.span(step.args[0]).lanes == 1:
                return memory.load(self._moved(n, self.get(step.args[0], 1)), step.dtype, self._lane_stride(n), span)
            case Op.GATHER:
                return memory.gather_along(self.address(n), step.dtype, self._lane_stride(n), args[0], span)
            case Op.DIVIDE if span.lanes > 1 and span.count is None and divides_integers(self.variant.kernel, n):
                if reciprocal := self._known.get(self._key(step.args[1], _RECIPROCAL)):
                    return divide(args[0], args[1], reciprocal)
            case Op.SCAN if step.attribute.reducer == Reducer.SPARE_SUM:
                # The sum that it stands beside is taken in order, so that an overflow is NumPy's.
                return self.get(spared_scan(self.variant.kernel, n), span.lanes)
            case Op.SCAN:
                along = span if self.variant.loops[step.loop].vector else None
                counted = self.instructions[step.args[0]]
                if along and is_count(self.variant.kernel, n):
                    return counted_up(
                        memory, self.get(counted.args[0], span.lanes), step.dtype, self.carries[n](), along
                    )
                return scanned(memory, step.attribute.reducer, args[0], self.carries[n](), along)
            case Op.WHERE if step.attribute == Mark.SELDOM and span.lanes > self.span(step.args[0]).lanes:
                if step.dtype != BOOL:
                    return self._blended(self.get(step.args[0], 1), *args[1:])
            case Op.POWER if step.dtype.kind == "f" and self.instructions[step.args[1]].op == Op.CONSTANT:
                return constant_power(args[0], float(from_bits(self.instructions[step.args[1]].attribute, step.dtype)))
            case Op.LOOKUP:
                return self._tables[n](args[0])
        return emit(step.op, step.dtype, args, step.attribute)

    def _blended(self, condition: Vector, chosen: Vector, other: Vector) -> Vector:
        """One of two vectors. LLVM would branch for that, at random for a mask, if it knew that all bits are alike."""
        ones = self.code.word(-1) - (self.parameter(STREAMS) >> 1)
        mask = self.memory.ramp(self.code.select(condition.any(), ones, 0), 0, chosen.bits.dtype, chosen.lanes)
        return ((chosen.bits & mask) | (other.bits & ~mask)).view(chosen.dtype)

    def _check(self, place: Value, stride: Operand, value: Vector, span: Span) -> None:
        builder = self.code.builder
        failed = value.differs(0) & self.memory.active(span)
        with self.code.when(failed.any(), likely=False):
            bits = builder.zext(builder.bitcast(failed.value, ir.IntType(span.lanes)), WORD)
            lane = self.code.word(builder.cttz(bits, BIT(1)))
            place = self.memory.at(place, lane * stride, value.dtype)
            builder.store(builder.extract_element(value.value, lane.value), place)
