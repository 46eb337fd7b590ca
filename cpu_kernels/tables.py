"""Looks codes up in a full table, by the fastest means that the processor has."""

from collections.abc import Callable
from functools import partial

from fusion.core.dtypes import UINT8, DType, unsigned_like
from fusion.cpu_kernels.code import Value
from fusion.cpu_kernels.memory import Span, VectorMemory, from_stored, pick, stored_as
from fusion.cpu_kernels.vector import Vector, vector_type

_ENTRIES = 256
_SHUFFLE_BYTES = 16
_PERMUTE_BYTES = 64


def prepare_lookup(memory: VectorMemory, table: Value, dtype: DType, code_dtype: DType) -> Callable[[Vector], Vector]:
    """Load here whatever stays in registers, and give the function that looks codes up in `table`."""
    target, stored = memory.emitter.target, stored_as(dtype)
    small = code_dtype.itemsize == 1
    find: Callable[[Vector], Vector]
    if small and stored.itemsize <= 4 and target.has("avx512vbmi"):
        find = partial(_by_byte_planes, _byte_planes(memory, table, stored.itemsize), stored)
    elif small and stored.itemsize == 1 and target.has("avx2"):
        width = 64 if target.has("avx512bw") else 32
        repeated = [pick([part], [n % _SHUFFLE_BYTES for n in range(width)]) for part in _sixteenths(memory, table)]
        find = partial(memory.emitter.in_pieces, width, partial(_by_shuffles, repeated))
    elif small and stored.itemsize == 1 and target.is_arm:
        find = partial(memory.emitter.in_pieces, _SHUFFLE_BYTES, partial(_by_neon, _sixteenths(memory, table)))
    else:
        find = partial(memory.gather, table, stored)

    def look_up(codes: Vector) -> Vector:
        entries = memory.gather(table, stored, codes) if codes.lanes == 1 else find(codes)
        return from_stored(entries.view(stored), dtype)

    return look_up


def _sixteenths(memory: VectorMemory, table: Value) -> list[Vector]:
    starts = range(0, _ENTRIES, _SHUFFLE_BYTES)
    return [memory.read(memory.at(table, start, UINT8), UINT8, _SHUFFLE_BYTES) for start in starts]


def _by_shuffles(sixteenths: list[Vector], codes: Vector) -> Vector:
    """The low four bits choose within each sixteenth, and each higher bit halves the candidates."""
    emitter, lanes = codes.emitter, codes.lanes
    name = "llvm.x86.avx2.pshuf.b" if lanes == 32 else "llvm.x86.avx512.pshuf.b.512"

    def shuffle(part: Vector, positions: Vector) -> Vector:
        return Vector(emitter, emitter.intrinsic(name, codes.value.type, [part.value, positions.value]), UINT8)

    # A shuffle gives zero where the top bit is set, which settles that bit without a blend.
    halves = zip(sixteenths[:8], sixteenths[8:], strict=True)
    candidates = [shuffle(low, codes) | shuffle(high, codes ^ 0x80) for low, high in halves]
    for bit in (4, 5, 6):
        is_set = (codes << 7 - bit).bits < 0
        candidates = [is_set.select(odd, even) for even, odd in zip(candidates[::2], candidates[1::2], strict=True)]
    return candidates[0]


def _by_neon(sixteenths: list[Vector], codes: Vector) -> Vector:
    """Each instruction covers a quarter of the table. `tbx` leaves alone the lanes whose codes are beyond it."""
    emitter, found = codes.emitter, list[Value]()
    for quarter in range(4):
        parts = [part.value for part in sixteenths[4 * quarter : 4 * quarter + 4]]
        name = f"llvm.aarch64.neon.{'tbx4' if found else 'tbl4'}.v16i8"
        found = [emitter.intrinsic(name, codes.value.type, [*found, *parts, (codes - 64 * quarter).value])]
    return Vector(emitter, found[0], UINT8)


def _byte_planes(memory: VectorMemory, table: Value, itemsize: int) -> list[list[Vector]]:
    """For each byte of an entry, the four registers that hold that byte of all entries."""
    return [
        [
            memory.load(memory.at(table, start * itemsize + byte, UINT8), UINT8, itemsize, Span(_PERMUTE_BYTES), byte)
            for start in range(0, _ENTRIES, _PERMUTE_BYTES)
        ]
        for byte in range(itemsize)
    ]


def _by_byte_planes(planes: list[list[Vector]], dtype: DType, codes: Vector) -> Vector:
    emitter = codes.emitter

    def permute(low: Vector, high: Vector, positions: Vector) -> Vector:
        arguments = [low.value, positions.value, high.value]
        return Vector(emitter, emitter.intrinsic("llvm.x86.avx512.vpermi2var.qi.512", low.value.type, arguments), UINT8)

    def look_up(piece: Vector) -> Vector:
        upper = piece.bits < 0
        found = [upper.select(permute(c, d, piece), permute(a, b, piece)) for a, b, c, d in planes]
        woven = pick(found, [byte * piece.lanes + lane for lane in range(piece.lanes) for byte in range(len(planes))])
        entries = unsigned_like(dtype)
        return Vector(emitter, emitter.builder.bitcast(woven.value, vector_type(entries, piece.lanes)), entries)

    return emitter.in_pieces(_PERMUTE_BYTES, look_up, codes)
