"""Every skeleton against NumPy, for each kind of processor, with unreadable pages beside every buffer."""

import ctypes
import functools
import itertools
import math
import mmap

import numpy as np
import pytest

from fusion.core.counters import counters
from fusion.cpu_kernels import compiler, runtime
from fusion.cpu_kernels.backend import CpuBackend, make_task
from fusion.cpu_kernels.layout import choose_layout
from fusion.cpu_kernels.skeletons import build_kernel
from fusion.cpu_kernels.stages import ordinary_stage
from fusion.cpu_kernels.target import host_target, parse_target
from fusion.cpu_kernels.variant import EXCEEDS_CACHE, STREAMS, specialise
from tests.launches import Builder, assert_same

HOST = host_target()
TARGETS = {
    "host": HOST,
    "avx2": parse_target(HOST.triple, "haswell", "+avx2,+fma,+f16c"),
    "generic": parse_target(HOST.triple, "generic", ""),
    "aarch64": parse_target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
PREFIXES = (f"test_skeleton_{n}_" for n in itertools.count())


@functools.cache
def address_of(variant, target):
    """None for a target that this machine cannot run, whose kernel is only compiled."""
    prefix = next(PREFIXES)
    object_code = compiler.compile_module(build_kernel(variant, target), target, prefix)
    if target.triple == HOST.triple and target.features <= HOST.features:
        return compiler.link(object_code, [prefix + "kernel"])[0]
    return None


def guarded(array, at_end):
    """A copy that touches an unreadable page."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (block[:page], block[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_on(target, build):
    """Runs twice: whole, and at other addresses in many chunks with streamed stores. The bits must agree."""
    launch = build.launch()
    variant, parameters, items = specialise(launch, choose_layout(launch, target), target)
    streaming = address_of(variant._replace(exceeds_cache=True), target)
    if streaming is None:
        return run_on(HOST, build)
    runs = []
    for other in (False, True):
        address, words = make_task(launch).address if target == HOST and not other else streaming, list(parameters)
        words[EXCEEDS_CACHE] = words[STREAMS] = int(other)
        buffers = [guarded(array, other) for array in build.arrays]
        task = runtime.Task(address, tuple(words), items, 1e6 if other else 0)
        runtime.make_runner([task], len(buffers), len(build.cells))(b"".join(build.cells), *buffers)
        runs.append(buffers)
    for array, first, second in zip(build.arrays, *runs, strict=True):
        assert_same(first, second)
        array[...] = first
    return variant


@pytest.fixture(params=TARGETS)
def run(request):
    return functools.partial(run_on, TARGETS[request.param])


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-50, 50, shape).astype(dtype)


def check_sum_of_views(run, out, *views):
    """Also checks that nothing beside `out` is written."""
    whole = out if out.base is None else out.base
    before, untouched = out.copy(), whole.copy()
    build = Builder(out.shape)
    total = build.scalar(out.dtype.type(1))
    for view in views:
        total = build.op("add", total, build.op("cast", build.load(view), dtype=out.dtype))
    expected = sum(view.astype(out.dtype) for view in views) + out.dtype.type(1)
    build.store(out, total)
    variant = run(build)
    assert_same(out, expected)
    out[...] = before
    assert_same(whole, untouched)
    return variant


@pytest.mark.parametrize("dtypes", ["ff", "BB", "hd", "?H"])
def test_every_length_shares_one_kernel(run, dtypes):
    lengths = (1, 2, 3, 15, 16, 17, 63, 64, 65, 127, 1023, 4099)
    variants = {check_sum_of_views(run, numbers(n, dtype=dtypes[1]), numbers(n, dtype=dtypes[0])) for n in lengths}
    assert len(variants) == 1


@pytest.mark.parametrize("dtype", "fB")
def test_steps_and_reversal(run, dtype):
    for n in (5, 64, 128, 1001):
        views = [numbers((n - 1) * abs(step) + 1, dtype=dtype)[::step] for step in (-1, 2, 3, 4, 7, -2)]
        check_sum_of_views(run, numbers(n, dtype=dtype)[::-1], *views)
        check_sum_of_views(run, numbers(3 * n - 2, dtype=dtype)[::3], views[0])


def test_broadcasts(run):
    for shape in [(9, 256), (7, 531), (33, 12), (33, 7), (50, 3), (2, 3), (5, 6, 8), (5, 60, 2)]:
        check_sum_of_views(run, numbers(*shape), numbers(*shape), numbers(shape[-1]), numbers(*shape[:-1], 1))


def test_short_rows_are_joined_without_a_new_kernel():
    compiles = set()
    for shape in [(9, 20), (512, 5), (577, 7), (1000, 31)]:
        x, row = numbers(*shape), numbers(shape[1] + 2, dtype="h")[2:]
        build = Builder(shape)
        total = build.op("add", build.load(x), build.op("cast", build.load(row), dtype=np.float32))
        build.store(x, total)
        buffers = [guarded(array, True) for array in build.arrays]
        CpuBackend().bind([build.launch()])(b"", *buffers)
        assert_same(buffers[0], x + row)
        compiles.add(counters.compiles + counters.cache_loads)
    assert len(compiles) == 1


@pytest.mark.parametrize("step", [1, -1, 7])
def test_gathered_rows(run, step):
    for length in (16, 37, 200):
        table, rows = numbers(11, (length - 1) * abs(step) + 1), np.array([[10], [0], [3], [10], [5]], np.int32)
        build = Builder((5, length))
        offset = build.op("multiply", build.load(rows), build.scalar(np.int32(table.shape[1])))
        result = build.result(build.emit("gather", table.dtype, [offset], build.access(table[0, ::step], 0)))
        run(build)
        assert_same(result, table[rows[:, 0], ::step])


def test_stencil(run):
    u = numbers(12, 600)
    check_sum_of_views(run, numbers(10, 603)[:, :598], u[2:, 1:-1], u[:-2, 1:-1], u[1:-1, 2:], u[1:-1, :-2])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_channels_move_between_first_and_last(run, channels):
    for pixels in (128, 401):
        image = numbers(pixels, channels, dtype="B")
        variant = check_sum_of_views(run, numbers(channels, pixels), image.T, numbers(channels, 1))
        assert variant.loops[0].unroll == channels
        check_sum_of_views(run, image, numbers(channels, pixels, dtype="B").T)


@pytest.mark.parametrize("dtype", "fBd")
def test_transposes(run, dtype):
    for shape in [(2, 72, 132), (3, 67, 35), (2, 32, 64)]:
        x = numbers(shape[0], shape[2], shape[1], dtype=dtype).transpose(0, 2, 1)
        assert check_sum_of_views(run, numbers(*shape, dtype=dtype), x, numbers(*shape, dtype=dtype)).staged


def test_update_in_place(run):
    x = numbers(1001)
    check_sum_of_views(run, x, x)
    image = numbers(77, 3)
    check_sum_of_views(run, image, image, numbers(3))


def test_any_byte_but_zero_is_true(run):
    flags = np.arange(200, dtype=np.uint8) % 7
    build = Builder(flags.shape)
    loaded = build.emit("load", bool, attribute=build.access(flags, 0))
    out = build.result(build.op("cast", loaded, dtype=np.uint8))
    run(build)
    assert_same(out, (flags != 0).astype(np.uint8))


@pytest.mark.parametrize(("code", "entry"), ["BB", "B?", "Be", "Bf", "Bd", "HB", "He", "Hf"])
def test_lookup(run, code, entry):
    size = np.iinfo(code).max + 1
    rng = np.random.default_rng(0)
    table = rng.integers(0, 2 if entry == "?" else 250, size).astype(entry)
    codes = np.concatenate([rng.permutation(size), [0, size - 1, 5]]).astype(code)
    build = Builder(codes.shape)
    out = build.result(build.pick("lookup", table, build.load(codes)))
    run(build)
    assert_same(out, table[codes])


def test_gather_index_and_check(run):
    table, ids = numbers(50), np.random.default_rng(0).integers(1000, 1050, (7, 45))
    quiet, loud = np.zeros(1, np.int64), np.zeros(1, np.int64)
    build = Builder(ids.shape)
    # Lanes beyond a row load 0, which would be far out of bounds here and would fail the first check.
    offsets = build.op("subtract", build.load(ids), 1000.0)
    out = build.result(build.pick("gather", table, offsets))
    position = build.index(((100, 2),), offset=3)
    positions = build.result(position)
    build.store(quiet, build.op("minimum", offsets, 0.0), op="check")
    build.store(loud, build.op("where", build.op("equal", position, 691.0), position, 0.0), op="check")
    run(build)
    assert_same(out, table[ids - 1000])
    assert_same(positions, 3 + 100 * np.arange(7)[:, None] + 2 * np.arange(45))
    assert (quiet[0], loud[0]) == (0, 691)


def check_reductions(run, x, kept_axes=1):
    """`x` has the axes that are kept first."""
    outer, inner = x.shape[:kept_axes], x.shape[kept_axes:]
    build = Builder(outer, inner)
    value = build.load(x, 1)
    position = build.index(((0,) * len(outer), tuple(math.prod(inner[n + 1 :]) for n in range(len(inner)))), 1)
    results = {name: build.result(build.reduce(name, 1, value)) for name in ("sum", "min", "max")}
    results |= {name: build.result(build.reduce(name, 1, value, position)) for name in ("argmin", "argmax")}
    results["any"] = build.result(build.reduce("max", 1, build.op("equal", value, 49.0)))
    signs = build.op("where", build.op("less", value, 0.0), build.constant(-1, x.dtype), 1.0)
    results["prod"] = build.result(build.reduce("prod", 1, signs))
    variant = run(build)
    rows = x.reshape(*outer, -1)
    for name, actual in results.items():
        source = {"any": rows == 49, "prod": np.where(rows < 0, -1, 1)}.get(name, rows)
        np.testing.assert_array_equal(actual, getattr(np, name)(source, -1).astype(actual.dtype), name)
    return variant


@pytest.mark.parametrize("dtype", "fh")
def test_reductions_along_each_axis(run, dtype):
    def data(*shape):
        x = numbers(*shape, dtype=dtype)
        if dtype == "f":
            x.flat[[5, 6, x.size - 1]] = np.nan
        return x

    for shape in [(1, 7), (1, 5003), (6, 256), (5, 1301), (131, 3), (70, 6)]:
        check_reductions(run, data(*shape))
    assert check_reductions(run, data(43, 2101).T).tile
    check_reductions(run, data(40, 21).T)
    check_reductions(run, data(901, 3).T)


def test_reductions_over_several_axes(run):
    x = numbers(20, 5, 140)
    check_reductions(run, x.transpose(1, 0, 2))
    check_reductions(run, x[:, :3].transpose(2, 0, 1))
    check_reductions(run, numbers(2, 300, 4)[:, :, :3])
    check_reductions(run, x.transpose(1, 2, 0), kept_axes=2)


def test_softmax_along_each_axis(run):
    rng = np.random.default_rng(0)
    cases = [((5, 1003), 1), ((3, 20001), 1), ((70, 3), 1), ((30, 150), 0), ((9, 40), 0)]
    for shape, axis in cases:
        x = rng.standard_normal(shape, np.float32)
        exact = np.exp(x.astype(float))
        rows = x if axis else x.T
        build = Builder(rows.shape[:1], rows.shape[1:])
        value = build.load(rows, 1)
        power = build.op("exp", build.op("subtract", value, build.reduce("max", 1, value)))
        build.store(rows, build.op("divide", power, build.reduce("sum", 1, power)), 1)
        run(build)
        np.testing.assert_allclose(x, exact / exact.sum(axis, keepdims=True), 2e-6)


@pytest.mark.parametrize(("count", "choices", "rank"), [(301, 20, 3), (100, 9, 7), (10, 11, 130), (1, 200, 2)])
def test_nearest_centre(run, count, choices, rank):
    points, centres = numbers(count, rank), numbers(choices, rank)
    build = Builder((count,), (choices,), (rank,), parents=(-1, 0, 1))
    gap = build.op("subtract", build.load(points[:, None], 2), build.load(centres, 2))
    distance = build.reduce("sum", 2, build.op("multiply", gap, gap))
    out = build.result(build.reduce("argmin", 1, distance, build.index(((0,), (1,), (0,)), 1)))
    run(build)
    assert_same(out, ((points[:, None] - centres) ** 2).sum(-1).argmin(-1))


@pytest.mark.parametrize("columns", [1, 3, 20, 200])
def test_last_part_is_shorter(run, columns):
    x = numbers(1000, columns)
    build = Builder((4, columns), (300,), last_extent=100)
    value = build.load(x[0, :1], 1)
    build.accesses[0] = build.accesses[0]._replace(strides=((300 * columns, 1), (columns,)))
    out = build.result(build.reduce("sum", 1, value))
    run(build)
    assert_same(out, np.add.reduceat(x, [0, 300, 600, 900]))


@pytest.mark.parametrize("dtype", "fd")
def test_long_sums_do_not_drift_and_keep_infinities(dtype):
    rows, gap = 100_000, 20
    for columns in (1, 8, 100):
        for special in (0.1, np.inf, np.nan):
            # Overlapping rows give long columns without the memory.
            x = np.full(rows * gap + columns, 0.1, dtype)
            x[0] = special
            length, stride = (rows * gap, 1) if columns == 1 else (rows, gap)
            build = Builder((columns,), (length,))
            value = build.load(x[:1], 1)
            build.accesses[0] = build.accesses[0]._replace(strides=((1,), (stride,)))
            out = build.result(build.reduce("sum", 1, value))
            run_on(HOST, build)
            np.testing.assert_allclose(out[0], float(x[0]) + float(x[1]) * (length - 1), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", "fd")
def test_integers_over_one_divisor_are_correctly_rounded(run, dtype):
    rng = np.random.default_rng(0)
    awkward = [255, 3, np.nextafter(np.dtype(dtype).type(2), 0), -7, 0, 1e-38, 1e38, np.inf, np.nan, 2.0**-32, 2.0**32]
    divisors = np.array([*awkward, *np.exp(rng.uniform(-30, 30, 200))], dtype)[:, None]
    x = np.concatenate([np.arange(-256, 256), rng.integers(-(2**63), 2**63, 4000) >> rng.integers(0, 60, 4000)])
    build = Builder((divisors.size, x.size))
    out = build.result(build.op("divide", build.op("cast", build.load(x), dtype=dtype), build.load(divisors)))
    run(build)
    with np.errstate(all="ignore"):
        assert_same(out, x.astype(dtype) / divisors)


def test_channels_of_each_image_are_reduced_together(run):
    assert check_reductions(run, numbers(2, 333, 3).transpose(0, 2, 1), kept_axes=2).loops[0].unroll == 3
    check_reductions(run, numbers(9, 70, 3).transpose(1, 2, 0), kept_axes=2)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_short_rows_pass_through_transposed_tiles(run, dtype):
    for rows, length in ((3, 9), (8, 16), (65, 13), (141, 17)):
        x = numbers(rows, length, dtype=dtype)
        build = Builder((rows,), (length,))
        element = build.load(x, 1)
        expected = x.max(1, keepdims=True) - x
        build.store(x, build.op("subtract", build.reduce("max", 1, element), element), 1)
        assert rows < 65 or ordinary_stage(build.launch(), HOST).variant.staged == (0, 1)
        run(build)
        assert_same(x, expected)


def test_longer_rows_are_unrolled_only_in_long_launches(run):
    for rows, unroll in [(101, 1), (30_001, 5)]:
        x = numbers(rows, 5)
        assert check_sum_of_views(run, x.copy(), x, numbers(rows, 1)).loops[0].unroll == unroll
    assert check_reductions(run, numbers(30_001, 7)).loops[1].unroll == 7


def random_view(rng, shape, dtype, broadcasts):
    """Its axes lie in any order in memory, with gaps, reversed, or absent."""
    shape = [1 if broadcasts and rng.random() < 0.25 else extent for extent in shape]
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    steps = [int(rng.choice([-1, 2, 3])) if rng.random() < 0.12 else 1 for _ in shape]
    whole = rng.integers(0, 7, [(shape[axis] - 1) * abs(steps[axis]) + 1 for axis in order]).astype(dtype)
    return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


def check_random_kernel(run, seed):
    """A chain of up to three loops, with values that flow inwards and outwards, and stores at every depth."""
    rng = np.random.default_rng(seed)
    depth, dtype = int(rng.integers(1, 4)), np.dtype(rng.choice(list("dhiB")))
    while True:
        extents = [tuple(map(int, rng.choice([2, 3, 4, 7, 19, 70, 300], rng.integers(1, 3)))) for _ in range(depth)]
        if math.prod(map(math.prod, extents)) < 100_000:
            break
    build, outputs = Builder(*extents, parents=tuple(range(-1, depth - 1))), []
    shapes = [sum(extents[: loop + 1], ()) for loop in range(depth)]

    def spread(array, loop):
        return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shapes[loop]) - array.ndim)), shapes[loop])

    def load(loop):
        view = random_view(rng, shapes[loop], rng.choice([dtype, np.dtype("B")]), True)
        return build.op("cast", build.load(view, loop), dtype=dtype), spread(view.astype(dtype), loop)

    def mix(loop, first, second):
        name = rng.choice(["add", "maximum"] + (["floor_divide"] if dtype.kind != "f" else []))
        with np.errstate(all="ignore"):
            return build.op(name, first[0], second[0]), getattr(np, name)(
                spread(first[1], loop), spread(second[1], loop)
            )

    def reduce(loop, value):
        name, axes = str(rng.choice(["sum", "min", "max"])), tuple(range(len(shapes[loop - 1]), len(shapes[loop])))
        return build.reduce(name, loop, value[0]), getattr(np, name)(value[1], axes).astype(dtype)

    def value_of(loop, outer):
        value = mix(loop, load(loop), outer or load(loop))
        if loop + 1 < depth:
            inner = value_of(loop + 1, value if rng.random() < 0.5 else None)
            value = mix(loop, value, reduce(loop + 1, inner))
            if rng.random() < 0.5:
                again = mix(loop + 1, inner, value)
                outputs.append((loop + 1, again))
                value = mix(loop, value, reduce(loop + 1, again))
        return value

    outputs.append((0, value_of(0, None)))
    stored = [build.store(random_view(rng, shapes[loop], dtype, False), value[0], loop) for loop, value in outputs]
    run(build)
    for actual, (_, (_, expected)) in zip(stored, outputs, strict=True):
        assert_same(actual, expected, f"seed {seed}")


@pytest.mark.parametrize("seed", range(16))
def test_random_kernels(seed):
    check_random_kernel(functools.partial(run_on, list(TARGETS.values())[seed % len(TARGETS)]), seed)
