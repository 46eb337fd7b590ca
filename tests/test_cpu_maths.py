"""The CPU's spelling of every primitive, on each instruction set that this machine can run."""

import ctypes
import functools
import itertools

import mpmath
import numpy as np
import pytest
from llvmlite import ir
from scipy import special

from fusion.core.dtypes import BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, UINT8, unsigned_like
from fusion.core.operations import PRIMITIVES, Mark
from fusion.cpu_kernels import compiler
from fusion.cpu_kernels.primitives import SPELLINGS, emit
from fusion.cpu_kernels.target import host_target, parse_target
from fusion.cpu_kernels.vector import Emitter, Vector, vector_type

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HOST = host_target()
TARGETS = {"host": HOST}
if HOST.is_x86:
    TARGETS["sse2"] = parse_target(HOST.triple, "x86-64", "")
if HOST.has("avx512f"):
    TARGETS["avx2"] = parse_target(HOST.triple, "x86-64", "+avx2,+fma,+f16c")

FLOATS = [FLOAT32, FLOAT64]
INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu"]
TRANSCENDENTAL = [name for name, primitive in PRIMITIVES.items() if primitive.transcendental]
EXACT = [name for name in SPELLINGS if name not in (*TRANSCENDENTAL, "where", "copy", "complex", "multiply_add")]
PRECISE = {
    "erf": mpmath.erf,
    "erfc": mpmath.erfc,
    "ndtr": mpmath.ncdf,
    "expit": lambda x: 1 / (1 + mpmath.exp(-x)),
}

each_target = pytest.mark.parametrize("target", TARGETS)
_serial = itertools.count()


def build(target, operands, outputs, lanes):
    """A module whose `loop(count, *operands, *results)` applies each (op, dtype, attribute) of `outputs`."""
    module = ir.Module()
    index, byte = ir.IntType(64), ir.IntType(8).as_pointer()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [index] + [byte] * (len(operands) + len(outputs))), "loop"
    )
    count, *pointers = function.args
    entry, body, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    emitter = Emitter(builder, target)
    position = builder.phi(index)

    def address(pointer, dtype):
        start = builder.gep(pointer, [builder.mul(position, index(dtype.itemsize))])
        return builder.bitcast(start, vector_type(dtype, lanes).as_pointer())

    args = []
    for pointer, dtype in zip(pointers, operands, strict=False):
        stored = UINT8 if dtype == BOOL else dtype
        args.append(emit("cast", dtype, [Vector(emitter, builder.load(address(pointer, stored), align=1), stored)]))
    for pointer, (op, dtype, attribute) in zip(pointers[len(operands) :], outputs, strict=True):
        result = emit(op, dtype, args[: PRIMITIVES[op].arity], attribute)
        assert result.dtype == dtype
        result = emit("cast", UINT8, [result]) if dtype == BOOL else result
        builder.store(result.value, address(pointer, result.dtype), align=1)
    following = builder.add(position, index(lanes))
    position.add_incoming(index(0), entry)
    position.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, done)
    ir.IRBuilder(done).ret_void()
    return module


@functools.cache
def compiled(target, operands, outputs, lanes):
    prefix = f"maths_test_{next(_serial)}_"
    code = compiler.compile_module(build(TARGETS[target], operands, outputs, lanes), TARGETS[target], prefix)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(operands) + len(outputs)))
    return signature(*compiler.link(code, [prefix + "loop"]))


def run_all(target, outputs, *args, lanes=None):
    lanes = lanes or TARGETS[target].vector_bytes // args[-1].itemsize
    size = len(args[0])
    padded = [np.pad(arg, (0, -size % lanes)) for arg in args]
    results = [np.empty(len(padded[0]), dtype) for _, dtype, _ in outputs]
    loop = compiled(target, tuple(arg.dtype for arg in args), tuple(outputs), lanes)
    loop(len(padded[0]), *(array.ctypes.data for array in padded + results))
    return [result[:size] for result in results]


def run(target, op, *args, lanes=None):
    return run_all(target, [(op, args[-1].dtype, None)], *args, lanes=lanes)[0]


def assert_identical(actual, expected, label, *args):
    same = actual.view(unsigned_like(actual.dtype)) == expected.view(unsigned_like(expected.dtype))
    wrong = np.flatnonzero(~(same | (actual != actual) & (expected != expected)))[:5]
    assert not wrong.size, f"{label}{[arg[wrong] for arg in args]} gave {actual[wrong]}, not {expected[wrong]}"


def edge_values(dtype):
    if dtype.kind != "f":
        width = 8 * dtype.itemsize
        powers = [(1 << bit) + step for bit in (0, 1, 3, width // 2, width - 2, width - 1) for step in (-1, 0, 1)]
        magnitudes = [*powers, width - 1, width, 2**53 + 1]
        return np.array([sign * value % 2**width for value in magnitudes for sign in (1, -1)], np.uint64).astype(dtype)
    info = np.finfo(dtype)
    magnitudes = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        info.eps,
        0.25,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
    ]
    magnitudes += [1.5, 2, 2.5, 3, 1 / info.eps - 0.5, 1 / info.eps + 1, 2 / info.eps, info.max, np.inf, np.nan]
    return np.array([sign * value for value in magnitudes for sign in (1, -1)], dtype)


def random_values(dtype, count, rng):
    """Any bit pattern, and values of ordinary sizes."""
    if dtype == BOOL:
        return rng.random(2 * count) < 0.5
    patterns = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    if dtype.kind == "f":
        ordinary = rng.choice([-1, 1], count) * 2 ** rng.uniform(-30, 45, count)
    else:
        ordinary = rng.permutation(patterns) >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype)
    return np.concatenate([patterns, ordinary.astype(dtype)])


def pairs(dtype, count, rng):
    grid = np.meshgrid(edge_values(dtype), edge_values(dtype))
    return [np.concatenate([edges.ravel(), rng.permutation(random_values(dtype, count, rng))]) for edges in grid]


def arguments(op, dtype, count, rng):
    """Operands that cover the whole domain, and crowd where `op` is hard."""
    info = np.finfo(dtype)
    top, bottom = np.log(float(info.max)), np.log(float(info.smallest_subnormal))
    near_one = 1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant, 0, count)
    if op == "power":
        bases = np.concatenate([near_one, rng.uniform(0.5, 2, count), np.exp(rng.uniform(bottom, top, count))])
        exponents = rng.uniform(bottom - 2, top + 2, len(bases)) / np.log(bases.astype(dtype))
        crowded = [[bases, rng.uniform(-9, 9, count)], [exponents, rng.integers(-40, 40, count)]]
    elif PRIMITIVES[op].arity == 2:
        sizes = np.exp(rng.uniform(bottom, top, count))
        crowded = [[rng.normal(size=count), sizes * rng.normal(size=count)] for _ in range(2)]
    else:
        spans = [rng.uniform(-span, span, count) for span in (0.3, 1, 2, 6, 40, 1.5 * -bottom)]
        ends = [end * factor + rng.uniform(-2, 2, count // 8) for end in (top, bottom) for factor in (1, np.log2(np.e))]
        quarter_turns = np.rint(2 ** rng.uniform(0, 42, count)) * (np.pi / 2)
        values = [edge_values(dtype), random_values(dtype, count, rng), near_one, -near_one, quarter_turns]
        return [np.concatenate([part.astype(dtype) for part in values + spans + ends])]
    return [
        np.concatenate([wide, *more]).astype(dtype)
        for wide, more in zip(pairs(dtype, count, rng), crowded, strict=True)
    ]


def reference(op, args):
    """The true values, with at least 11 bits more than the operands."""
    if op == "gelu":
        return np.maximum(args[0], np.finfo(args[0].dtype).min) * reference("ndtr", args)
    function = getattr(np, op, None) or getattr(special, op)
    if args[0].dtype == FLOAT32:
        return function(*(arg.astype(FLOAT64) for arg in args))
    if op not in PRECISE:
        return function(*(arg.astype(np.longdouble) for arg in args))
    (x,) = args
    values = function(x).astype(np.longdouble)
    with mpmath.workprec(80):
        for position in np.flatnonzero((x != 0) & (abs(x) < (800 if op == "expit" else 40))):
            values[position] = np.longdouble(mpmath.nstr(PRECISE[op](mpmath.mpf(x[position])), 22))
    return values


def ulp_errors(actual, expected):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    info = np.finfo(actual.dtype)
    rounded = expected.astype(actual.dtype)
    exponent = np.frexp(np.maximum(abs(expected), info.smallest_normal))[1]
    errors = np.ldexp(abs(actual - expected), info.nmant + 1 - exponent)
    errors[(actual == rounded) & np.isinf(rounded)] = 0
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(expected)) | (expected == 0) & (actual != 0)] = np.inf
    errors[np.isnan(actual) & np.isnan(expected)] = 0
    return errors


@functools.cache
def sweep(op, dtype):
    count = 400 if dtype == FLOAT64 and op in (*PRECISE, "gelu") else 10_000
    args = arguments(op, dtype, count, np.random.default_rng(1))
    return args, reference(op, args)


def test_every_primitive_is_spelled():
    assert {*SPELLINGS, "cast", "bitcast", "copy"} == set(PRIMITIVES)


@each_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", TRANSCENDENTAL)
def test_transcendentals_are_within_4_ulp(op, dtype, target):
    if dtype == FLOAT64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("the reference needs a long double that is wider than float64")
    args, expected = sweep(op, dtype)
    actual = run(target, op, *args)
    errors = ulp_errors(actual, expected)
    worst = errors.argmax()
    assert errors[worst] <= 4, f"{op}{[arg[worst] for arg in args]} gave {actual[worst]}, not {expected[worst]}"


@pytest.mark.parametrize(("op", "sign"), [("tanh", 1), ("expit", -1)])
def test_every_float32_where_the_error_budget_is_tightest(op, sign):
    first, last = np.array([1, 4], FLOAT32).view(np.int32)
    for start in range(first, last, 2**16):
        x = sign * np.arange(start, start + 2**16, dtype=np.int32).view(FLOAT32)
        assert ulp_errors(run("host", op, x), reference(op, [x])).max() <= 4


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["exp", "log", "tanh", "erf", "sin", "power"])
def test_a_lane_depends_on_nothing_but_its_operands(op, dtype):
    rng = np.random.default_rng(2)
    args = rng.permutation(np.stack(arguments(op, dtype, 1000, rng)), axis=1)
    alone = run("host", op, *args, lanes=1)
    for lanes in (2, 64):
        assert_identical(run("host", op, *args, lanes=lanes), alone, op, *args)


@each_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_round_numbers_give_round_answers(dtype, target):
    def check(op, expected, *args):
        args = [np.array(arg, dtype) for arg in args]
        assert_identical(run(target, op, *args), np.array(expected, dtype), op, *args)

    whole = np.arange(1, 11)
    check("log10", whole, 10**whole)
    check("log2", whole, 2**whole)
    check("exp2", 2**whole, whole)
    check("cbrt", np.arange(-200, 200), np.arange(-200, 200) ** 3)
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    check("power", bases**exponents, bases, exponents)
    check("power", whole, whole**2, [0.5] * len(whole))
    check("hypot", [5, 13], [3, 5], [4, 12])
    check("sin", [1, -1], [np.pi / 2, -np.pi / 2])
    check("cos", [1, -1], [0, np.pi])
    for op in ("exp", "cosh", "erfc"):
        check(op, [1], [0])
    for op in ("expit", "ndtr"):
        check(op, [0, 0.5, 1], [-np.inf, 0, np.inf])
    for op in ("tanh", "erf"):
        check(op, [-1, 1, 1], [-30, 30, np.inf])
    check("tanh", [np.finfo(dtype).eps / 12], [np.finfo(dtype).eps / 12])


@each_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bounded_functions_stay_within_1(dtype, target):
    nearby = np.random.default_rng(3).normal(size=100_000) * np.finfo(dtype).eps ** 0.5
    levelling = np.linspace(3, 20, 200_000)
    for op, x in (("sin", np.pi / 2 + nearby), ("cos", nearby), ("tanh", levelling), ("erf", levelling)):
        assert run(target, op, x.astype(dtype)).max() == 1, op


@each_target
@pytest.mark.parametrize("dtype", [BOOL, *INTEGERS, *FLOATS], ids=str)
def test_exact_primitives_match_numpy(dtype, target):
    x, y = pairs(dtype, 20_000, np.random.default_rng(4))
    ops = [op for op in EXACT if dtype.kind in PRIMITIVES[op].kinds]
    results = run_all(target, [(op, BOOL if PRIMITIVES[op].compares else dtype, None) for op in ops], x, y)
    for op, actual in zip(ops, results, strict=True):
        expected = getattr(np, op)(*(x, y)[: PRIMITIVES[op].arity]).astype(actual.dtype)
        if op in ("minimum", "maximum"):  # either zero may win a tie
            actual, expected = actual + 0, expected + 0
        assert_identical(actual, expected, op, x, y)


@each_target
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_power_wraps(dtype, target):
    base, exponent = pairs(dtype, 1000, np.random.default_rng(5))
    defined = exponent >= 0
    assert_identical(run(target, "power", base, exponent)[defined], base[defined] ** exponent[defined], "power")


@each_target
@pytest.mark.parametrize("source", [BOOL, *INTEGERS, *FLOATS], ids=str)
def test_casts_match_numpy(source, target):
    x = np.concatenate([edge_values(source), random_values(source, 5000, np.random.default_rng(6))])
    dtypes = [dtype for dtype in DTYPES if dtype != FLOAT16]
    for dtype, actual in zip(dtypes, run_all(target, [("cast", dtype, None) for dtype in dtypes], x), strict=True):
        defined = slice(None)
        if source.kind == "f" and dtype.kind in "iu":
            limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
            defined = (x >= limits.min) & (x < float(limits.max))
        via = np.int32 if source.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4 else dtype
        assert_identical(actual[defined], x[defined].astype(via).astype(dtype), f"cast to {dtype}", x[defined])


@each_target
@pytest.mark.parametrize("lanes", [1, 32])
def test_float16_casts_match_numpy(lanes, target):
    halves = np.arange(2**16, dtype=np.uint16).view(FLOAT16)
    (widened,) = run_all(target, [("cast", FLOAT32, None)], halves, lanes=lanes)
    assert_identical(widened, halves.astype(FLOAT32), "widen", halves)

    ties = np.append((widened[:-1] + widened[1:]) / 2, np.float32(65520))
    others = random_values(FLOAT32, 20_000, np.random.default_rng(7))
    x = np.concatenate([widened, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), others])
    assert_identical(*run_all(target, [("cast", FLOAT16, None)], x, lanes=lanes), x.astype(FLOAT16), "narrow", x)


def test_where_selects():
    rng = np.random.default_rng(8)
    mask, x, y = (random_values(dtype, 100, rng) for dtype in (BOOL, FLOAT16, FLOAT16))
    assert_identical(run("host", "where", mask, x, y), np.where(mask, x, y), "where")


@pytest.mark.parametrize("attribute", [None, Mark.RELAXED])
def test_only_relaxed_arithmetic_may_be_contracted(attribute):
    text = str(build(HOST, [FLOAT32, FLOAT32], [("multiply", FLOAT32, attribute)], 4))
    assert ("contract" in text) == (attribute == Mark.RELAXED)
    assert "nnan" not in text and "ninf" not in text


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_primitives_compile_for_arm(dtype):
    arm = parse_target("aarch64-unknown-linux-gnu", "generic", "+neon")
    outputs = [(op, dtype, None) for op in (*TRANSCENDENTAL, "fmod", "floor", "rint")]
    outputs += [("cast", FLOAT16, None)] * (dtype == FLOAT32)
    text = compiler.assembly(build(arm, [dtype, dtype], outputs, 4), arm)
    assert "fmla" in text
    assert "__trunc" not in text and "__gnu" not in text
