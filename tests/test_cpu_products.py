"""Products against NumPy, for each kind of processor, with unreadable pages beside every buffer."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import fusion as fx
from fusion.core.counters import counters
from fusion.core.layout import Layout
from fusion.core.products import Blocks, Operand, Product, Window
from fusion.cpu_kernels import compiler, runtime, stages
from fusion.cpu_kernels.backend import CpuBackend
from fusion.cpu_kernels.products.plan import ProductPlan
from fusion.cpu_kernels.products.streams import paired, streamed
from fusion.cpu_kernels.products.variants import ThinVariant, TileVariant, sum_dtype
from fusion.cpu_kernels.products.weights import pack_stage, weights_of
from fusion.cpu_kernels.target import parse_target
from tests.launches import Builder, assert_same
from tests.test_cpu_skeletons import HOST, guarded
from tests.test_cpu_skeletons import TARGETS as COMMON_TARGETS

PREFIXES = (f"test_product_{n}_" for n in itertools.count())
TARGETS = {
    **COMMON_TARGETS,
    "avx512": parse_target(HOST.triple, "skylake-avx512", "+avx512bw,+avx512dq,+avx512vl,+fma,+f16c,-avx512vnni"),
    "avxvnni": parse_target(HOST.triple, "alderlake", "+avx2,+avxvnni,+fma,+f16c"),
}
CASES = [("host", types) for types in ("ff", "ee", "bb", "BB")]
CASES += [("avx2", "ff"), ("avx2", "Bb"), ("avx512", "bb"), ("generic", "ee"), ("generic", "bB")]


@functools.cache
def address_of(target, variant):
    prefix = next(PREFIXES)
    object_code = compiler.compile_module(stages.build(variant, target), target, prefix)
    return compiler.link(object_code, [prefix + "kernel"])[0] if target.triple == HOST.triple else 0


def runnable(name):
    if not TARGETS[name].features <= HOST.features:
        pytest.skip(f"this processor cannot run {name} code")
    return TARGETS[name]


def run_stages(target, planned, scalars, buffers, cycles):
    tasks = [stage._replace(cycles=cycles).task(functools.partial(address_of, target)) for stage in planned]
    runtime.make_runner(tasks, len(buffers), len(scalars) // 8)(scalars, *buffers)


def run(target, build, launch):
    """Runs twice: whole, and packed beforehand in many chunks at other addresses. Gives the buffers of both runs."""
    for other in (False, True):
        buffers = [guarded(array, other) for array in build.arrays]
        if other and (weights := weights_of(launch, target)):
            buffers.append(guarded(np.full(weights.size, 0xFF, np.uint8), True))
            run_stages(target, [pack_stage(weights, launch.product.right.buffer, len(buffers) - 1, 0)], b"", buffers, 0)
            right = launch.product.right._replace(buffer=len(buffers) - 1)
            launch = dataclasses.replace(launch, product=launch.product._replace(right=right, packed=True))
        plan = ProductPlan(launch, target, len(buffers))
        buffers.append(guarded(np.full(plan.scratch_bytes + 64, 0xFF, np.uint8), other))
        run_stages(target, plan.stages, b"".join(build.cells), buffers, 1e6 * other)
        yield buffers


def operand(build, view):
    base = view.base if isinstance(view.base, np.ndarray) else view
    build.arrays.append(base)
    strides = tuple(stride // view.itemsize for stride in view.strides)
    offset = (view.ctypes.data - base.ctypes.data) // view.itemsize
    return Operand(len(build.arrays) - 1, view.dtype, Layout(view.shape, strides, offset))


def numbers(rng, shape, dtype):
    """All the codes of an integer type, or small whole numbers, whose sums are exact in any order."""
    low, high = (-9, 9) if np.dtype(dtype).kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def convolve(op, images, weights, window, shape):
    (top, left), (stride_y, stride_x), (dilation_y, dilation_x) = window.padding, window.stride, window.dilation
    padded = np.pad(images, ((0, 0), (top, 40), (left, 40), (0, 0)))
    result = np.zeros(shape)
    for y, x in np.ndindex(weights.shape[1:3] if op == "conv" else weights.shape[:2]):
        pixels = padded[:, y * dilation_y :: stride_y, x * dilation_x :: stride_x][:, : shape[1], : shape[2]]
        if op == "depthwise":
            result += np.repeat(pixels, shape[3] // images.shape[3], axis=3) * weights[y, x]
        else:
            groups = zip(np.split(pixels, window.groups, 3), np.split(weights[:, y, x], window.groups), strict=True)
            result += np.concatenate([part @ taps.T for part, taps in groups], axis=3)
    return result


def begin(rng, op, left, right, shape, window=None):
    """A builder, its product's description and instruction, and the expected sums."""
    build, window = Builder(shape), window or Window()
    product = Product(op, shape, operand(build, left), operand(build, right), window)
    zero_points, factors = [], [left.astype(float), right.astype(float)]
    if left.dtype.kind != "f":
        left_zero = np.int32(numbers(rng, (), left.dtype))
        factors[0] -= left_zero
        zero_points = [build.scalar(left_zero), build.constant(0, np.int32)]
        if right.dtype == np.uint8:
            right_zero = numbers(rng, shape[-1], right.dtype)
            factors[1] -= right_zero.reshape(-1, 1, 1, 1) if op == "conv" else right_zero
            zero_points[1] = build.op("cast", build.load(right_zero), dtype=np.int32)
    expected = factors[0] @ factors[1] if op == "matmul" else convolve(op, *factors, window, shape)
    total = build.emit("product", sum_dtype(left.dtype), zero_points, op)
    return build, product, total, expected.astype(sum_dtype(left.dtype)) + 0


def finish(build, product):
    return dataclasses.replace(build.launch(), product=product)


def check(target, rng, op, left, right, shape, window=None):
    build, product, total, expected = begin(rng, op, left, right, shape, window)
    build.result(total)
    for buffers in run(target, build, finish(build, product)):
        np.testing.assert_array_equal(buffers[len(build.arrays) - 1], expected, str(product), strict=True)


def check_convolution(target, rng, types, op, images, taps, out, window):
    axes = zip(images[1:3], taps, window.stride, window.padding, window.dilation, strict=True)
    sizes = [max(1, (size + 2 * pad - (tap - 1) * gap - 1) // step + 1) for size, tap, step, pad, gap in axes]
    weights = (out, *taps, images[3] // window.groups) if op == "conv" else (*taps, out)
    left, right = numbers(rng, images, types[0]), numbers(rng, weights, types[1])
    check(target, rng, op, left, right, (images[0], *sizes, out), window)


def random_window(rng, groups=1):
    stride, padding, dilation = (tuple(rng.choice(each, 2).tolist()) for each in ([1, 1, 2, 3], [0, 1, 4], [1, 1, 2]))
    return Window(stride, padding, dilation, groups)


@pytest.mark.parametrize(("name", "types"), [*CASES, ("host", "dd")])
def test_matmul(name, types):
    target, rng = runnable(name), np.random.default_rng(1)
    for m, k, n in [(1, 1, 61), (7, 5, 64), (205, 33, 127), (11, 1301, 50), (1, 70, 120), (33, 50, 1)]:
        check(target, rng, "matmul", numbers(rng, (m, k), types[0]), numbers(rng, (k, n), types[1]), (m, n))
    left, right = numbers(rng, (140, 19), types[0]).T, numbers(rng, (119, 140), types[1]).T
    check(target, rng, "matmul", left, right, (19, 119))
    left, right = numbers(rng, (9, 24), types[0])[::-1, 3:15], numbers(rng, (24, 183), types[1])[::-2, ::3]
    check(target, rng, "matmul", left, right, (9, 61))


@pytest.mark.parametrize("types", ["ff", "bb"])
def test_batches_and_their_broadcasts(types):
    rng = np.random.default_rng(2)
    for first, second in itertools.product([(2, 3), (1, 3), (2, 1), (1, 1)], repeat=2):
        left = np.broadcast_to(numbers(rng, (*first, 7, 10), types[0]), (2, 3, 7, 10))
        right = np.broadcast_to(numbers(rng, (*second, 10, 20), types[1]), (2, 3, 10, 20))
        check(HOST, rng, "matmul", left, right, (2, 3, 7, 20))


@pytest.mark.parametrize(("name", "types"), CASES)
def test_convolutions(name, types):
    target, rng = runnable(name), np.random.default_rng(3)
    check_convolution(target, rng, types, "conv", (1, 23, 20, 3), (7, 7), 64, Window((2, 2), (3, 3)))
    check_convolution(target, rng, types, "conv", (1, 5, 5, 400), (3, 3), 64, Window((1, 1), (1, 1)))
    check_convolution(target, rng, types, "conv", (2, 9, 30, 10), (2, 3), 4, Window((1, 2), (1, 1), (2, 1), 2))
    for _ in range(25):
        groups, depth, columns = (int(rng.choice(each)) for each in ([1, 1, 3], [1, 3, 8, 21], [7, 16, 61]))
        images, taps = (2, *rng.integers(1, 14, 2).tolist(), groups * depth), rng.integers(1, 4, 2).tolist()
        check_convolution(target, rng, types, "conv", images, taps, groups * columns, random_window(rng, groups))


@pytest.mark.parametrize(("name", "types"), CASES)
def test_depthwise(name, types):
    target, rng = runnable(name), np.random.default_rng(4)
    for channels, multiplier in [(3, 1), (17, 2), (9, 1), (530, 1)]:
        images, window = (2, 6, 21, channels), Window((1, 1), (1, 1))
        check_convolution(target, rng, types, "depthwise", images, (3, 3), channels * multiplier, window)
    for _ in range(12 if name == "host" else 5):
        images, taps = (2, *rng.integers(1, 30, 2).tolist(), int(rng.integers(8, 70))), rng.integers(1, 6, 2).tolist()
        check_convolution(target, rng, types, "depthwise", images, taps, images[3], random_window(rng))
    for images, taps in [((1, 2, 301, 136), (1, 9)), ((1, 12, 13, 8), (12, 11))]:
        check_convolution(target, rng, types, "depthwise", images, taps, images[3], Window(padding=(0, 4)))


@pytest.mark.parametrize("name", ["host", "avx2", "generic"])
def test_products_of_extreme_codes_do_not_saturate(name):
    for code in (127, -128):
        left, right = np.full((8, 300), 255, np.uint8), np.full((300, 64), code, np.int8)
        check(runnable(name), np.random.default_rng(5), "matmul", left, right, (8, 64))


@pytest.mark.parametrize(("op", "out"), [("conv", 83), ("conv", 2), ("depthwise", 19), ("depthwise", 38)])
def test_epilogue_with_broadcasts_a_table_and_several_stores(op, out):
    rng, shape = np.random.default_rng(6), (2, 9, 11, out)
    left, right = numbers(rng, (2, 9, 11, 19), "f"), numbers(rng, (out, 3, 3, 19) if op == "conv" else (3, 3, out), "f")
    build, product, total, expected = begin(rng, op, left, right, shape, Window(padding=(1, 1)))
    updated, table = numbers(rng, shape, "f"), numbers(rng, 256, "f")
    for view in (numbers(rng, out, "f"), numbers(rng, (9, 1, 1), "f"), numbers(rng, shape[::-1], "f").T, updated):
        total, expected = build.op("add", total, build.load(view)), expected + view
    build.store(updated, total)
    code = build.op("cast", build.op("minimum", build.op("maximum", total, 0.0), 255.0), dtype=np.uint8)
    build.store(np.zeros((2, out, 9, 11), "f").transpose(0, 2, 3, 1), build.pick("lookup", table, code))
    for buffers in run(HOST, build, finish(build, product)):
        *_, first, _, second = buffers[: len(build.arrays)]
        assert_same(first, expected)
        assert_same(second.transpose(0, 2, 3, 1), table[expected.clip(0, 255).astype(int)])


@pytest.mark.parametrize("op", ["conv", "depthwise"])
def test_padding_is_a_zero_that_is_multiplied(op):
    left, right = np.ones((1, 4, 4, 16), "f"), np.ones((16, 3, 3, 16) if op == "conv" else (3, 3, 16), "f")
    right[..., 0, 0, :] = np.inf
    with np.errstate(invalid="ignore"):
        check(HOST, np.random.default_rng(0), op, left, right, left.shape, Window(padding=(1, 1)))


def test_bits_do_not_depend_on_threads_or_on_packing():
    rng = np.random.default_rng(7)
    left, right = rng.standard_normal((300, 700), "f"), rng.standard_normal((700, 130), "f")
    build, product, total, expected = begin(rng, "matmul", left, right, (300, 130))
    build.result(total)
    first, second = (buffers[2] for buffers in run(HOST, build, finish(build, product)))
    assert_same(first, second)
    np.testing.assert_allclose(first, expected, atol=2e-4)


def test_the_back_end_packs_and_new_sizes_compile_nothing():
    rng, backend, compiles = np.random.default_rng(8), CpuBackend(), set()
    for m, k, n in [(9, 8, 64), (100, 333, 128), (17, 5, 250)]:
        left, right = numbers(rng, (m, k), "f"), numbers(rng, (k, n), "f")
        build, product, total, expected = begin(rng, "matmul", left, right, (m, n))
        result = build.result(total)
        packed = backend.packing(finish(build, product)).pack(right)
        for weights, described in ((right, product), (packed, product._replace(packed=True))):
            result[...] = 0
            backend.bind([finish(build, described)])(b"", left, weights, result)
            np.testing.assert_array_equal(result, expected)
        compiles.add(counters.compiles + counters.cache_loads)
    assert len(compiles) == 1


@pytest.mark.skipif(not HOST.is_x86, reason="this is not an x86 processor")
@pytest.mark.parametrize("op", ["conv", "depthwise"])
def test_bytes_use_the_dot_products_of_avx_vnni(op):
    rng, target, types = np.random.default_rng(9), TARGETS["avxvnni"], "bb"
    left = numbers(rng, (1, 8, 8, 16), types[0])
    right = numbers(rng, (16, 3, 3, 16) if op == "conv" else (3, 3, 16), types[1])
    build, product, total, _ = begin(rng, op, left, right, left.shape, Window(padding=(1, 1)))
    build.result(total)
    last = ProductPlan(finish(build, product), target, 9).stages[-1]
    assert "vpdp" in compiler.assembly(stages.build(last.variant, target), target)


def plan_of(rng, left, right, target=HOST):
    build, product, total, _ = begin(rng, "matmul", left, right, (*left.shape[:-1], right.shape[-1]))
    build.result(total)
    return ProductPlan(finish(build, product), target, 9)


@pytest.mark.parametrize(("name", "types"), [("host", "ff"), ("host", "dd"), ("avx2", "fe"), ("generic", "ee")])
def test_thin_products(name, types):
    target, rng = runnable(name), np.random.default_rng(8)
    shapes = {"ff": [(1, 2051, 131), (1, 17, 7001), (2, 17001, 17), (13, 801, 263), (1601, 129, 4), (70, 65, 1)]}
    for m, k, n in shapes.get(types, [(7, 4103, 261) if name == "host" else (3, 601, 131)]):
        left = numbers(rng, (k, m), types[0]).T
        for right in (numbers(rng, (k, n), types[1])[::-1], numbers(rng, (n, k), types[1]).T):
            assert any(isinstance(stage.variant, ThinVariant) for stage in plan_of(rng, left, right, target).stages)
            check(target, rng, "matmul", left, right, (m, n))


@pytest.mark.parametrize(("m", "k", "is_tiled"), [(3, 3, False), (12, 7, False), (20, 9, True)])
def test_a_small_matrix_by_long_lines(m, k, is_tiled):
    rng = np.random.default_rng(13)
    left, right = numbers(rng, (m, k), "d"), numbers(rng, (k, 1003), "d")
    assert [isinstance(stage.variant, TileVariant) for stage in plan_of(rng, left, right).stages] == [is_tiled]
    check(HOST, rng, "matmul", left, right, (m, 1003))


def test_a_large_stack_of_small_matrices_is_not_packed():
    rng = np.random.default_rng(14)
    left, right = numbers(rng, (1400, 5, 19), "d"), numbers(rng, (1400, 19, 21), "d")
    assert [type(stage.variant) for stage in plan_of(rng, left, right).stages] == [TileVariant]
    check(HOST, rng, "matmul", left, right, (1400, 5, 21))


@pytest.mark.parametrize(("name", "dtype"), [("host", "f"), ("avx2", "d")])
def test_long_sums_with_few_results_are_cut_into_parts(name, dtype):
    target, rng = runnable(name), np.random.default_rng(10)
    left, right = numbers(rng, (37, 5003), dtype), numbers(rng, (5003, 61), dtype)
    assert len(plan_of(rng, left, right, target).stages[-1].variant.loops) == 2
    check(target, rng, "matmul", left, right, (37, 61))


@pytest.mark.parametrize(("name", "dtype"), [("host", "f"), ("host", "e"), ("avx2", "d")])
def test_half_of_a_symmetric_product_is_mirrored_and_each_result_is_written_once(name, dtype):
    target, rng = runnable(name), np.random.default_rng(11)
    for shape, axes in [((40, 317), (1, 0)), ((317, 35), (0, 1)), ((4200, 125), (1, 0)), ((2, 127, 33), (0, 1, 2))]:
        left = numbers(rng, shape, dtype).transpose(axes)
        build, product, total, expected = begin(rng, "matmul", left, left.mT, (*left.shape[:-1], left.shape[-2]))
        updated = numbers(rng, expected.shape, expected.dtype)
        build.store(updated, build.op("add", total, build.load(updated)))
        launch = finish(build, product._replace(right=product.right._replace(buffer=product.left.buffer)))
        assert any(getattr(stage.variant, "mirrored", False) for stage in ProductPlan(launch, target, 9).stages)
        for buffers in run(target, build, launch):
            assert_same(buffers[len(build.arrays) - 1], expected + updated)


def then_by_the_other_side(a, x, r):
    return np.abs(a @ x) @ a


def each_side(a, x, r):
    return r @ a, x + 1, a @ x


def by_the_reversed_results(a, x, r):
    return (a @ x)[::-1] @ a


def by_shifted_results(a, x, r):
    r[1:] = (a[:-1] @ x) - 1
    return r[:-1] @ a[:-1]


def by_scaled_results(a, x, r):
    q = a @ x
    return np.floor(q / np.abs(q).max() * 4) @ a


def the_other_way_round(a, x, r):
    return a @ (r @ a)


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (then_by_the_other_side, 1),
        (each_side, 1),
        (by_the_reversed_results, 2),
        (by_shifted_results, 2),
        (by_scaled_results, 2),
        (the_other_way_round, 2),
    ],
)
def test_vectors_by_both_sides_of_a_matrix_share_a_pass_if_they_may(function, passes, monkeypatch):
    rng, found = np.random.default_rng(12), []
    monkeypatch.setattr("fusion.cpu_kernels.backend.paired", lambda each: found.extend(paired(each)) or paired(each))
    a, x, r = (numbers(rng, shape, "d") for shape in ((1003, 173), 173, 1003))
    np.testing.assert_equal(fx.jit(function, device="cpu", strict=True)(a, x, r.copy()), function(a, x, r.copy()))
    assert sum(streamed(launch) is not None for launch, *_ in found) == passes


@pytest.mark.parametrize(("name", "dtype"), [("host", "B"), ("avx2", "b"), ("generic", "B")])
def test_narrow_weights(name, dtype):
    target, rng = runnable(name), np.random.default_rng(9)
    left, pairs = numbers(rng, (7, 48), "f"), numbers(rng, (24, 67), dtype)
    check(target, rng, "matmul", left[:, :24], pairs, (7, 67))
    scales, zeros = numbers(rng, (3, 67), "f"), numbers(rng, (3, 67), dtype) >> 4
    codes = np.stack([pairs << 4 >> 4, pairs >> 4], 1).reshape(48, 67).astype(np.float32)
    build = Builder((7, 67))
    blocks = Blocks(16, 2, operand(build, scales), operand(build, zeros))
    product = Product("matmul", (7, 67), operand(build, left), operand(build, pairs), blocks=blocks)
    build.result(build.emit("product", np.float32, [], "matmul"))
    expected = left @ ((codes - zeros.repeat(16, 0)) * scales.repeat(16, 0))
    for buffers in run(target, build, finish(build, product)):
        np.testing.assert_array_equal(buffers[len(build.arrays) - 1], expected, strict=True)
