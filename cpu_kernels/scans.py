"""The steps of a scan.

Floats are added and multiplied strictly in order, which gives NumPy's bits. An addition takes two to four cycles, and
the work around it still has all lanes, so one core comes near what its memory can deliver.
"""

from llvmlite import ir

from fusion.core.dtypes import BOOL, UINT8, DType
from fusion.core.kernel import Instruction, Kernel, Launch
from fusion.core.operations import COMBINED_BY, Op
from fusion.core.reducers import Reducer, is_rounded, scan_identity
from fusion.core.schedule import Pass
from fusion.cpu_kernels.code import WORD, Value
from fusion.cpu_kernels.memory import Span, VectorMemory, pick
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
    mask, so_far = mask & memory.active(along), memory.read(carry, dtype, 1)
    memory.write(carry, so_far + memory.ramp(true_lanes(mask), 0, dtype, 1))
    within = _across_lanes(Reducer.SUM, mask.convert("zext", UINT8))
    return pick([so_far], [0] * mask.lanes) + (
        within.convert("zext", dtype) if dtype.itemsize > 1 else within.view(dtype)
    )


def true_lanes(mask: Vector) -> Value:
    """How many there are, as a word."""
    builder = mask.emitter.builder
    return builder.ctpop(builder.zext(builder.bitcast(mask.value, ir.IntType(mask.lanes)), WORD))
