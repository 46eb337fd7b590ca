"""The steps of a scan, and the writing of the elements that a selection keeps.

Floats are added and multiplied strictly in order, which gives NumPy's bits. An addition takes two to four cycles, and
the work around it still has all lanes, so one core comes near what its memory can deliver.
"""

from llvmlite import ir

from fusion.core.dtypes import BOOL, INT64, UINT8, DType, signed_like
from fusion.core.kernel import Instruction, Kernel, Launch
from fusion.core.operations import COMBINED_BY, Op
from fusion.core.reducers import Reducer, is_rounded, scan_identity
from fusion.core.schedule import Pass
from fusion.cpu_kernels.code import INT, VOID, WORD, Operand, Value
from fusion.cpu_kernels.memory import Span, VectorMemory, pick, to_stored
from fusion.cpu_kernels.pool import get_num_threads
from fusion.cpu_kernels.primitives import SPELLINGS
from fusion.cpu_kernels.vector import Vector

# Cutting a scan into parts reads its terms twice, and compiles three kernels.
_LEAST_CUT = 1 << 19


def is_worth_cutting(launch: Launch) -> bool:
    """Only what is exact in any order is cut, so this may ask for the number of threads."""
    steps = launch.kernel.instructions
    if any(is_rounded(steps[n].attribute.reducer, steps[n].dtype) for n in launch.kernel.scans):
        return False
    # Two threads that read all the terms twice are no quicker than one, unless the terms are just a mask.
    threads = 2 if all(is_count(launch.kernel, n) for n in launch.kernel.scans) else 3
    return get_num_threads() >= threads and launch.iterations(1) >= _LEAST_CUT and launch.iterations(0) < 16


def is_count(kernel: Kernel, n: int) -> bool:
    """Whether an instruction is a scan that counts the true elements of a mask."""
    steps = kernel.instructions
    if steps[n].op != Op.SCAN or steps[n].attribute.reducer != Reducer.SUM or steps[n].dtype.kind == "f":
        return False
    term = steps[steps[n].args[0]]
    return term.op == Op.CAST and steps[term.args[0]].dtype == BOOL


def scans_in(kernel: Kernel, sweep: Pass) -> list[int]:
    """Those that need a running value."""
    own = (n for n in kernel.scans if n in sweep.body)
    return [n for n in own if kernel.instructions[n].attribute.reducer != Reducer.SPARE_SUM]


def spared_scan(kernel: Kernel, spare: int) -> int:
    """The running sum that a spare one stands beside."""
    steps = kernel.instructions
    term = steps[steps[spare].args[0]].args[0]
    return next(n for n in kernel.scans if steps[n].args == (term,) and steps[n].attribute.reducer == Reducer.SUM)


def start_scan(memory: VectorMemory, step: Instruction, carry: Value, lanes: int) -> None:
    memory.write(carry, memory.emitter.constant(scan_identity(step.attribute.reducer, step.dtype), step.dtype, lanes))


def scanned(memory: VectorMemory, reducer: Reducer, terms: Vector, carry: Value, along: Span | None) -> Vector:
    """The running values, given the one so far at `carry`. Each lane has its own, unless the lanes lie `along` it."""
    combine, dtype = SPELLINGS[COMBINED_BY[reducer]], terms.dtype
    if along is None:
        result = combine(terms, memory.read(carry, dtype, terms.lanes))
        memory.write(carry, result)
        return result
    nothing = scan_identity(reducer, dtype)
    if along.count is not None:
        terms = memory.active(along).select(terms, nothing)
    width = min(terms.lanes, memory.emitter.target.vector_bytes // dtype.itemsize)
    so_far, pieces = memory.read(carry, dtype, 1), []
    for start in range(0, terms.lanes, width):
        piece = pick([terms], range(start, start + width))
        if is_rounded(reducer, dtype):
            lanes = [so_far := combine(pick([piece], [lane]), so_far) for lane in range(width)]
            pieces.append(pick(lanes, range(width)))
            continue
        piece = _across_lanes(reducer, piece)
        pieces.append(combine(piece, pick([so_far], [0] * width)))
        so_far = combine(pick([piece], [width - 1]), so_far)
    memory.write(carry, so_far)
    return pick(pieces, range(terms.lanes))


def _across_lanes(reducer: Reducer, terms: Vector) -> Vector:
    width, nothing = terms.lanes, terms.like(scan_identity(reducer, terms.dtype))
    for distance in (1 << n for n in range(width.bit_length() - 1)):
        before = pick([nothing, terms], range(width - distance, 2 * width - distance))
        terms = SPELLINGS[COMBINED_BY[reducer]](terms, before)
    return terms


def counted_up(memory: VectorMemory, mask: Vector, dtype: DType, carry: Value, along: Span) -> Vector:
    """As `scanned`, for a mask. The next step needs only the bits' count, so lanes that nothing reads cost nothing."""
    builder, mask, so_far = memory.builder, mask & memory.active(along), memory.read(carry, dtype, 1)
    memory.write(carry, so_far + memory.ramp(_count(builder, mask), 0, dtype, 1))
    within = _across_lanes(Reducer.SUM, mask.convert("zext", UINT8))
    return pick([so_far], [0] * mask.lanes) + (
        within.convert("zext", dtype) if dtype.itemsize > 1 else within.view(dtype)
    )


def _count(builder: ir.IRBuilder, mask: Vector) -> Value:
    return builder.ctpop(builder.zext(builder.bitcast(mask.value, ir.IntType(mask.lanes)), WORD))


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
    code, builder, target = memory.code, memory.builder, memory.emitter.target
    values, size = to_stored(values), values.dtype.itemsize
    kept = keep & memory.active(span)
    compresses = target.has("avx512f" if size >= 4 else "avx512vbmi2") and values.lanes * size >= 16
    if is_packed and stride == 0 and compresses and memory.emitter.has_avx512:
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


def _compress(memory: VectorMemory, pointer: Value, kept: Vector, values: Vector) -> None:
    """In a register: the instruction that compresses into memory is microcode on Zen 4."""
    builder, emitter = memory.builder, memory.emitter
    if values.dtype.kind == "c":
        values, kept = values.parts, pick([kept], [lane // 2 for lane in range(2 * kept.lanes)])
    values = values.view(signed_like(values.dtype))
    width = min(values.lanes, 64 // values.dtype.itemsize)
    for start in range(0, values.lanes, width):
        piece, mask = (pick([each], range(start, start + width)) for each in (values, kept))
        kind, count = piece.value.type, _count(builder, mask)
        suffix = f"v{width}{kind.element.intrinsic_name}"
        packed = emitter.intrinsic(
            f"llvm.x86.avx512.mask.compress.{suffix}", kind, [piece.value, piece.value, mask.value]
        )
        front = (emitter.constants(range(width), values.dtype) < memory.ramp(count, 0, values.dtype, width)).value
        emitter.intrinsic(f"llvm.masked.store.{suffix}.p0", VOID, [packed, pointer, INT(1), front])
        pointer = memory.at(pointer, count, values.dtype)
