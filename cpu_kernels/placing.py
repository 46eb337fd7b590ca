"""Writes the elements that a selection keeps."""

from llvmlite import ir

from fusion.core.dtypes import INT32, INT64, signed_like
from fusion.core.kernel import Kernel
from fusion.core.operations import Op
from fusion.cpu_kernels.code import INT, VOID, WORD, Operand, Value, Word
from fusion.cpu_kernels.memory import Span, VectorMemory, pick, to_stored
from fusion.cpu_kernels.scans import is_count, true_lanes
from fusion.cpu_kernels.vector import Emitter, Vector, vector_type

_TABLE = "kept_lanes"


def packs(kernel: Kernel, n: int) -> bool:
    """Whether the offset of a place counts the elements that it keeps, so that they follow one another."""
    steps = kernel.instructions
    offset, keep, _ = steps[n].args
    if steps[offset].op == Op.ADD and not steps[steps[offset].args[0]].loop:
        offset = steps[offset].args[1]
    return is_count(kernel, offset) and steps[steps[offset].args[0]].args == (keep,)


def put(
    memory: VectorMemory,
    pointer: Value,
    stride: Operand,
    offsets: Vector,
    keep: Vector,
    values: Vector,
    span: Span,
    is_packed: bool,
) -> None:
    """Write the values that are kept, at `offsets` from positions `stride` apart. `is_packed` is as for `packs`."""
    code, builder = memory.code, memory.builder
    values, size = to_stored(values), values.dtype.itemsize
    kept = keep & memory.active(span)
    if is_packed and stride == 0 and _can_compress(memory.emitter, size, values.lanes):
        first = pick([offsets], [0]) + (~pick([kept], [0])).convert("zext", offsets.dtype)
        start = builder.sext(builder.extract_element(first.value, INT(0)), WORD)
        _compress(memory, memory.at(pointer, start, values.dtype), kept, values)
        return
    # What is not kept goes to scratch space, since a branch for each lane could not be predicted.
    places = offsets.convert("sext", INT64) + memory.ramp(0, stride, INT64, span.lanes)
    base, aside = (memory.ramp(code.address(each), 0, INT64, span.lanes) for each in (pointer, code.scratch(size)))
    addresses = kept.select(base + places * size, aside)
    for lane in range(span.lanes):
        address = code.word(builder.extract_element(addresses.value, INT(lane)))
        memory.write(code.pointer(address), pick([values], [lane]))


def append(memory: VectorMemory, address: Word, kept: Vector, parts: list[Vector]) -> Word:
    """Write the elements that are kept, each with its parts in turn, and give the address after them.

    There must be room for one more.
    """
    code, lanes, size = memory.code, kept.lanes, parts[0].dtype.itemsize
    order = [part * lanes + lane for lane in range(lanes) for part in range(len(parts))]
    values = pick([to_stored(each) for each in parts], order)
    if _can_compress(memory.emitter, size, values.lanes):
        _compress(memory, code.pointer(address), pick([kept], [each % lanes for each in order]), values)
        return address + code.word(true_lanes(kept)) * (size * len(parts))
    for lane in range(lanes):
        memory.write(code.pointer(address), pick([values], range(lane * len(parts), (lane + 1) * len(parts))))
        is_kept = code.builder.extract_element(kept.value, INT(lane))
        address = address + code.select(is_kept, size * len(parts), 0)
    return address


def _can_compress(emitter: Emitter, size: int, lanes: int) -> bool:
    if emitter.has_avx512:
        return (size >= 4 or emitter.target.has("avx512vbmi2")) and lanes * size >= 16
    return emitter.target.has("avx2") and size >= 4 and lanes * size >= 32


def _compress(memory: VectorMemory, pointer: Value, kept: Vector, values: Vector) -> None:
    """In a register: the instruction that compresses into memory is microcode on Zen 4."""
    emitter = memory.emitter
    dtype = (
        signed_like(values.parts.dtype if values.dtype.kind == "c" else values.dtype) if emitter.has_avx512 else INT32
    )
    parts = values.dtype.itemsize // dtype.itemsize
    lanes = parts * kept.lanes
    values = Vector(emitter, memory.builder.bitcast(values.value, vector_type(dtype, lanes)), dtype)
    width = min(lanes, (64 if emitter.has_avx512 else 32) // dtype.itemsize)
    for start in range(0, lanes, width):
        piece = pick([values], range(start, start + width)).value
        mask = pick([kept], [lane // parts for lane in range(start, start + width)])
        count, suffix = true_lanes(mask), f"v{width}{piece.type.element.intrinsic_name}"
        if emitter.has_avx512:
            packed = emitter.intrinsic(
                f"llvm.x86.avx512.mask.compress.{suffix}", piece.type, [piece, piece, mask.value]
            )
        else:
            packed = emitter.intrinsic("llvm.x86.avx2.permd", piece.type, [piece, _kept_lanes(memory, mask).value])
        front = emitter.constants(range(width), dtype) < memory.ramp(count, 0, dtype, width)
        emitter.intrinsic(f"llvm.masked.store.{suffix}.p0", VOID, [packed, pointer, INT(1), front.value])
        pointer = memory.at(pointer, count, dtype)


def _kept_lanes(memory: VectorMemory, mask: Vector) -> Vector:
    """The numbers of the true ones among eight lanes, in the lowest three bits. A table has them for each mask."""
    module, builder = memory.code.module, memory.builder
    if _TABLE not in module.globals:
        rows = ([lane for lane in range(8) if bits >> lane & 1] for bits in range(256))
        words = [sum(lane << 4 * n for n, lane in enumerate(row)) for row in rows]
        table = ir.GlobalVariable(module, ir.ArrayType(INT, len(words)), _TABLE)
        table.initializer, table.linkage, table.global_constant = table.value_type(words), "private", True
    table = memory.code.pointer(memory.code.address(module.globals[_TABLE]))
    word = memory.read(
        memory.at(table, builder.zext(builder.bitcast(mask.value, ir.IntType(8)), WORD), INT32), INT32, 1
    )
    return pick([word], [0] * 8) >> memory.emitter.constants(range(0, 32, 4), INT32)
