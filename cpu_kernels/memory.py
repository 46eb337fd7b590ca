"""Moves vectors between registers and memory, without touching a byte before the first element or after the last."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from fusion.core.dtypes import BOOL, INT32, INT64, UINT8, DType, part_of
from fusion.cpu_kernels.code import CACHE_LINE, INT, VOID, WORD, Code, Operand, Value, Word, raw
from fusion.cpu_kernels.vector import Emitter, Vector, blank, element_type, vector_type

_INTO_L2, INTO_L1 = 2, 3


@dataclass(frozen=True, slots=True)
class Span:
    """`lanes` consecutive positions, of which only the first `count` exist if that is given. It is at least 1.

    One that `is_partial` is seldom or never whole, and gets no code of its own for that.
    """

    lanes: int
    count: Word | None = None
    is_partial: bool = False

    @property
    def of_parts(self) -> "Span":
        """The same span, in parts of complex numbers."""
        return Span(2 * self.lanes, None if self.count is None else self.count * 2, self.is_partial)


def stored_as(dtype: DType) -> DType:
    """The type that holds `dtype` in memory."""
    return UINT8 if dtype == BOOL else dtype


def to_stored(vector: Vector) -> Vector:
    return vector.convert("zext", UINT8) if vector.dtype == BOOL else vector


def from_stored(vector: Vector, dtype: DType) -> Vector:
    return vector.differs(0) if dtype == BOOL else vector


def pick(vectors: Sequence[Vector], positions: Sequence[int]) -> Vector:
    """The lanes at `positions` of the vectors laid end to end."""
    emitter, pieces = vectors[0].emitter, list(vectors)
    while len(pieces) > 2:
        pieces += pieces[-1:] * (len(pieces) % 2)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [emitter.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
    return emitter.shuffle(pieces[0], pieces[-1], positions)


class VectorMemory:
    """Strides count elements. One that is an int is known now, and gets wide moves and shuffles."""

    def __init__(self, code: Code, emitter: Emitter) -> None:
        self.code = code
        self.emitter = emitter
        self.builder = code.builder

    def at(self, pointer: Value, offset: Operand, dtype: DType) -> Value:
        """The address `offset` elements after `pointer`."""
        return self.code.advance(pointer, offset, element_type(stored_as(dtype)))

    def active(self, span: Span) -> Vector:
        """The mask of the lanes that exist."""
        if span.count is None:
            return self.emitter.constant(True, BOOL, span.lanes)
        if self.emitter.target.has("avx512f"):
            unused = self.code.word(span.lanes) - span.count
            bits = self.code.word((1 << span.lanes) - 1) >> unused
            mask = self.builder.bitcast(
                self.builder.trunc(bits.value, ir.IntType(span.lanes)), vector_type(BOOL, span.lanes)
            )
            return Vector(self.emitter, mask, BOOL)
        count = self.emitter.splat(self.builder.trunc(span.count.value, INT), INT32, span.lanes)
        return self.emitter.constants(range(span.lanes), INT32) < count

    def read(self, pointer: Value, dtype: DType, lanes: int) -> Vector:
        """Consecutive elements, all of which exist."""
        value = self.builder.load(pointer, align=1, typ=vector_type(stored_as(dtype), lanes))
        return from_stored(Vector(self.emitter, value, stored_as(dtype)), dtype)

    def write(self, pointer: Value, vector: Vector) -> None:
        """Consecutive elements, all of which exist."""
        self.builder.store(to_stored(vector).value, pointer, align=1)

    def load(self, pointer: Value, dtype: DType, stride: Operand, span: Span, phase: int | None = None) -> Vector:
        """Elements `stride` apart. With `phase`, each is that member of a group of `stride` which all exist."""
        if dtype.kind == "c" and stride == 1:
            return self.load(pointer, part_of(dtype), 1, span.of_parts).paired
        stored = stored_as(dtype)
        if span.count is None:
            return from_stored(self._load_whole(pointer, stored, stride, span.lanes, phase), dtype)
        if stride == 1 and self._can_mask(stored):
            zeros = self.emitter.constant(0, stored, span.lanes).value
            arguments = [pointer, INT(1), self.active(span).value, zeros]
            value = self.emitter.intrinsic(f"llvm.masked.load.{_suffix(zeros)}.p0", zeros.type, arguments)
            return from_stored(Vector(self.emitter, value, stored), dtype)
        buffer = self.code.scratch(span.lanes * stored.itemsize)
        with self._unless_whole(
            span, lambda: self.write(buffer, self._load_whole(pointer, stored, stride, span.lanes, phase))
        ):
            self.builder.store(blank(vector_type(stored, span.lanes)), buffer, align=1)
            self.copy(buffer, 1, pointer, stride, stored, span.count)
        return self.read(buffer, dtype, span.lanes)

    def store(self, pointer: Value, vector: Vector, stride: Operand, span: Span, streams: Value = None) -> None:
        """Elements `stride` apart. Where the bit `streams` is set, whole aligned lines bypass the cache."""
        if vector.dtype.kind == "c" and stride == 1:
            vector, span = vector.parts, span.of_parts
        vector = to_stored(vector)
        if span.count is None:
            self._store_whole(pointer, vector, stride, streams)
            return
        with self._unless_whole(span, lambda: self._store_whole(pointer, vector, stride, streams)):
            if stride == 1 and self._can_mask(vector.dtype):
                arguments = [vector.value, pointer, INT(1), self.storing(span).value]
                self.emitter.intrinsic(f"llvm.masked.store.{_suffix(vector.value)}.p0", VOID, arguments)
            else:
                buffer = self.code.scratch(span.lanes * vector.dtype.itemsize)
                self.write(buffer, vector)
                self.copy(pointer, stride, buffer, 1, vector.dtype, span.count)

    def store_interleaved(self, pointer: Value, vectors: Sequence[Vector], span: Span, streams: Value) -> None:
        """One element of each vector in turn, with no gaps."""
        group, dtype = len(vectors), stored_as(vectors[0].dtype)
        positions = [member * span.lanes + lane for lane in range(span.lanes) for member in range(group)]
        vectors = [to_stored(vector) for vector in vectors]
        for start in range(0, group * span.lanes, span.lanes):
            piece, place = pick(vectors, positions[start : start + span.lanes]), self.at(pointer, start, dtype)
            if span.count is None:
                self.store(place, piece, 1, span, streams)
                continue
            left = span.count * group - start
            with self.code.when(left > 0):
                self.store(place, piece, 1, Span(span.lanes, left.at_most(span.lanes)))

    def storing(self, span: Span) -> Vector:
        """The mask of a store, which LLVM must not work out: with one lane, it forgets to narrow what it stores."""
        assert span.count is not None
        return self.active(Span(span.lanes, self.code.opaque(span.count)))

    def prefetch(self, pointer: Value, size: int, locality: int = _INTO_L2) -> None:
        """Ask for the lines of `size` bytes. It cannot fault."""
        for start in range(0, size, CACHE_LINE):
            line = self.code.advance(pointer, start)
            self.code.call("llvm.prefetch.p0", VOID, line, INT(0), INT(locality), INT(1))

    def gather(self, pointer: Value, dtype: DType, offsets: Vector) -> Vector:
        """The elements at these offsets, all of which exist."""
        # Zen 4's gather instructions took 1.3 to 1.5 times as long as these single loads.
        stored = stored_as(dtype)
        return from_stored(
            self._collect([self.at(pointer, word, stored) for word in self._words(offsets)], stored), dtype
        )

    def ramp(self, start: Operand, stride: Operand, dtype: DType, lanes: int) -> Vector:
        """`start + stride * lane` in an integer type."""
        first, step = (
            self.emitter.splat(self.builder.trunc(raw(word), element_type(dtype)), dtype, lanes)
            for word in (start, stride)
        )
        return first + step * self.emitter.constants(range(lanes), dtype)

    def gather_along(self, pointer: Value, dtype: DType, stride: Operand, offsets: Vector, span: Span) -> Vector:
        """The elements at `offsets` from positions `stride` apart. Lanes that do not exist repeat the first."""
        if stride != 0:
            offsets = offsets.convert("sext", INT64) + self.ramp(0, stride, INT64, span.lanes)
        if span.count is not None:
            offsets = self.active(span).select(offsets, pick([offsets], [0] * span.lanes))
        return self.gather(pointer, dtype, offsets)

    def copy(self, to: Value, to_stride: Operand, source: Value, stride: Operand, dtype: DType, count: Word) -> None:
        """`count` elements, one at a time."""
        with self.code.loop(0, count) as n:
            self.write(self.at(to, n * to_stride, dtype), self.read(self.at(source, n * stride, dtype), dtype, 1))

    @contextmanager
    def _unless_whole(self, span: Span, move_whole: Callable[[], None]) -> Iterator[None]:
        assert span.count is not None
        if span.is_partial:
            yield
            return
        with self.builder.if_else(span.count.equals(span.lanes)) as (whole, partial):
            with whole:
                move_whole()
            with partial:
                yield

    def _can_mask(self, dtype: DType) -> bool:
        target = self.emitter.target
        return target.has("avx") if dtype.itemsize >= 4 else target.has("avx512bw") and target.has("avx512vl")

    def _load_whole(self, pointer: Value, dtype: DType, stride: Operand, lanes: int, phase: int | None) -> Vector:
        if lanes == 1 or stride == 1:
            return self.read(pointer, dtype, lanes)
        if stride == -1:
            return pick([self.read(self.at(pointer, 1 - lanes, dtype), dtype, lanes)], range(lanes)[::-1])
        if isinstance(stride, int) and stride <= lanes:
            if phase is None:
                # The last block is moved back, to end with the last element.
                starts = [min(block * lanes, (lanes - 1) * (stride - 1)) for block in range(stride)]
            else:
                starts = [block * lanes - phase for block in range(stride)]
            blocks = [self.read(self.at(pointer, start, dtype), dtype, lanes) for start in starts]
            places = {start + lane: block * lanes + lane for block, start in enumerate(starts) for lane in range(lanes)}
            return pick(blocks, [places[lane * stride] for lane in range(lanes)])
        return self._collect(self._places(pointer, stride, dtype, lanes), dtype)

    def _words(self, vector: Vector) -> list[Word]:
        """Each lane as a word. Narrow lanes leave the vector a word at a time, since shifts are cheaper than that."""
        builder, bits = self.builder, 8 * vector.dtype.itemsize
        together = WORD.width // bits
        if vector.dtype.kind == "i" or vector.lanes < together:
            widen = builder.sext if vector.dtype.kind == "i" else builder.zext
            lanes = (builder.extract_element(vector.value, INT(lane)) for lane in range(vector.lanes))
            return [self.code.word(widen(lane, WORD)) for lane in lanes]
        packed = builder.bitcast(vector.value, ir.VectorType(WORD, vector.lanes // together))
        words = [self.code.word(builder.extract_element(packed, INT(n))) for n in range(packed.type.count)]
        return [word >> bits * lane & (1 << bits) - 1 for word in words for lane in range(together)]

    def _places(self, pointer: Value, stride: Operand, dtype: DType, lanes: int) -> list[Value]:
        places = [pointer]
        while len(places) < lanes:
            places.append(self.at(places[-1], stride, dtype))
        return places

    def _collect(self, places: Sequence[Value], dtype: DType) -> Vector:
        if dtype.kind == "c":
            return pick([self.read(place, dtype, 1) for place in places], range(len(places)))
        value = blank(vector_type(dtype, len(places)), "undef")
        for lane, place in enumerate(places):
            element = self.builder.load(place, align=1, typ=element_type(dtype))
            value = self.builder.insert_element(value, element, INT(lane))
        return Vector(self.emitter, value, dtype)

    def _store_whole(self, pointer: Value, vector: Vector, stride: Operand, streams: Value) -> None:
        lanes, dtype = vector.lanes, vector.dtype
        if stride == 1 and streams is not None and lanes * dtype.itemsize >= CACHE_LINE:
            aligned = (self.code.address(pointer) & CACHE_LINE - 1).equals(0)
            with self.builder.if_else(self.builder.and_(streams, aligned)) as (streamed, cached):
                with streamed:
                    store = self.builder.store(vector.value, pointer, align=CACHE_LINE)
                    store.set_metadata("nontemporal", self.code.module.add_metadata([INT(1)]))
                with cached:
                    self.write(pointer, vector)
        elif lanes == 1 or stride == 1:
            self.write(pointer, vector)
        elif stride == -1:
            self.write(self.at(pointer, 1 - lanes, dtype), pick([vector], range(lanes)[::-1]))
        else:
            for lane, place in enumerate(self._places(pointer, stride, dtype, lanes)):
                if dtype.kind == "c":
                    self.write(place, pick([vector], [lane]))
                else:
                    self.builder.store(self.builder.extract_element(vector.value, INT(lane)), place, align=1)


def _suffix(vector: Value) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"
