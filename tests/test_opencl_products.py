"""Products on OpenCL against NumPy. Operands hold small whole numbers, so every order of summing is exact."""

import itertools

import numpy as np
import pytest

from fusion.core.products import Window
from fusion.gpu_kernels import generate
from fusion.gpu_kernels.products import tiled, tilings
from fusion.gpu_kernels.products.choice import generate_product
from fusion.gpu_kernels.products.tilings import Limits
from tests.launches import Builder, assert_same, best_backend

LARGE_GPU = Limits(48 << 10, 132, has_tensor_cores=True)


@pytest.fixture
def as_gpu(monkeypatch):
    """Choose kernels as for a GPU, whatever the device."""
    backend = best_backend()
    monkeypatch.setattr(backend, "limits", backend.limits._replace(is_cpu=False))


def numbers(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    low, high = (-8, 8) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, endpoint=True).astype(dtype)


def shifted(array):
    """The same values, one element into their buffer."""
    return np.concatenate([array.ravel()[:1], array.ravel()])[1:].reshape(array.shape)


def convolve(x, w, window, shape):
    """One tap at a time. `w` is (out, kh, kw, in / groups)."""
    (top, left), groups = window.padding, window.groups
    x = np.pad(x, ((0, 0), (top, 64), (left, 64), (0, 0)))
    total = np.zeros(shape)
    for i, j in np.ndindex(w.shape[1:3]):
        seen = x[:, i * window.dilation[0] :: window.stride[0], j * window.dilation[1] :: window.stride[1]]
        seen = seen[:, : shape[1], : shape[2]].reshape(*shape[:3], groups, -1)
        total += np.einsum("nyxgc,goc->nyxgo", seen, w[:, i, j].reshape(groups, -1, w.shape[3])).reshape(shape)
    return total


def start(op, left, right, window=None, asymmetric=True):
    """A builder, its product's value, and what that should be."""
    window = window or Window()
    if op == "matmul":
        shape = (*left.shape[:-1], right.shape[-1])
    else:
        taps = right.shape[-3:-1]
        sides = zip(left.shape[1:3], window.padding, taps, window.dilation, window.stride, strict=True)
        counts = [(side + 2 * pad - (tap - 1) * step - 1) // stride + 1 for side, pad, tap, step, stride in sides]
        shape = (len(left), *counts, right.shape[0 if op == "conv" else -1])
    build, zero_points = Builder(shape), ()
    x, w = left.astype(float), right.astype(float)
    if left.dtype.kind != "f":
        left_zero = np.int32(-77 if left.dtype == np.int8 else 201)
        right_zero = numbers(shape[-1:], right.dtype, 5).astype(np.int32) * asymmetric
        zero_points = build.scalar(left_zero), build.load(right_zero) if asymmetric else build.constant(0, np.int32)
        x, w = x - left_zero, w - (right_zero[:, None, None, None] if op == "conv" else right_zero)
    value = build.multiply(op, left, right, window, zero_points)
    if op == "depthwise":
        w, window = w.transpose(2, 0, 1)[..., None], window._replace(groups=left.shape[3])
    expected = x @ w if op == "matmul" else convolve(x, w, window, shape)
    return build, value, expected.astype(build.dtype(value))


def check(op, left, right, window=None, asymmetric=True):
    """The product with a bias and a residual, added in place."""
    build, value, expected = start(op, left, right, window, asymmetric)
    bias, residual = numbers(expected.shape[-1:], expected.dtype, 1), numbers(expected.shape, expected.dtype, 2)
    expected = expected + bias + residual
    build.store(residual, build.op("add", build.op("add", value, build.load(bias)), build.load(residual)))
    build.run()
    assert expected.min() < expected.max() or expected.size == 1
    np.testing.assert_array_equal(residual, expected)


MATMULS = {
    "aligned": lambda: (numbers((36, 40), "f"), numbers((40, 68), "f")),
    "odd": lambda: (numbers((35, 33), "d"), numbers((33, 67), "d")),
    "transposed": lambda: (numbers((24, 20), "e").T, numbers((12, 24), "e").T),
    "reversed and stepped": lambda: (numbers((11, 40), "f")[::-1, ::2], numbers((20, 39), "f")[::-1, ::-3]),
    "batched": lambda: (
        np.broadcast_to(numbers((2, 1, 9, 12), "B"), (2, 3, 9, 12)),
        np.broadcast_to(numbers((3, 12, 10), "b"), (2, 3, 12, 10)),
    ),
    "shared weights": lambda: (numbers((3, 5, 12), "f"), np.broadcast_to(numbers((12, 16), "f"), (3, 12, 16))),
    "single rows": lambda: (numbers((9, 2, 1, 12), "f"), np.broadcast_to(numbers((2, 12, 9), "f"), (9, 2, 12, 9))),
    "matrix by vector": lambda: (numbers((21, 300), "e"), numbers((300, 1), "e")),
    "vector by matrix": lambda: (numbers((1, 70), "b"), numbers((70, 36), "B")),
    "dot": lambda: (numbers((1, 1000), "f"), numbers((1000, 1), "f")),
    "deep": lambda: (numbers((4100, 3), "B").T, numbers((4100, 2), "b")),
    "deep dot": lambda: (numbers((1, 8192), "e"), numbers((8192, 1), "e")),
    "outer": lambda: (numbers((20, 1), "f"), numbers((1, 30), "f")),
    "many small": lambda: (numbers((50, 3, 3), "f"), numbers((50, 3, 3), "f", 1)),
}


@pytest.mark.parametrize("name", MATMULS)
def test_matmul(name):
    check("matmul", *MATMULS[name]())


@pytest.mark.parametrize(
    ("image", "weights", "dtypes", "window"),
    [
        ((2, 6, 5, 8), (12, 3, 3, 8), "ff", Window(padding=(1, 1))),
        ((1, 11, 9, 3), (5, 5, 3, 3), "ee", Window((2, 1), (2, 3), (1, 2))),
        ((2, 5, 5, 8), (6, 2, 3, 4), "Bb", Window((1, 2), (1, 1), groups=2)),
        ((1, 1, 1, 4), (1, 3, 3, 4), "ff", Window(padding=(1, 1))),
        ((1, 5, 6, 4), (4, 3, 2, 1), "bB", Window(padding=(1, 0), groups=4)),
    ],
)
def test_conv(image, weights, dtypes, window):
    check("conv", numbers(image, dtypes[0]), numbers(weights, dtypes[1]), window)


DEPTHWISE = [
    ((2, 7, 5, 8), (3, 3, 8), "ff", Window(padding=(1, 1))),
    ((1, 12, 9, 3), (5, 4, 6), "ee", Window((2, 1), (2, 3), (1, 2))),
    ((1, 9, 6, 8), (3, 3, 8), "Bb", Window((2, 2), (1, 1), (2, 1))),
    ((1, 6, 3, 4), (3, 1, 4), "bb", Window(padding=(9, 0), dilation=(9, 1))),
]


@pytest.mark.parametrize(("image", "weights", "dtypes", "window"), DEPTHWISE)
def test_depthwise(image, weights, dtypes, window, as_gpu):
    check("depthwise", numbers(image, dtypes[0]), numbers(weights, dtypes[1]), window)


@pytest.mark.parametrize(("op", "weights"), [("conv", (4, 3, 3, 4)), ("depthwise", (3, 3, 4))])
def test_unaligned_operands(op, weights):
    x, w = shifted(numbers((1, 5, 5, 4), "b")), shifted(numbers(weights, "b"))
    check(op, x, w, Window(padding=(1, 1)), asymmetric=False)


@pytest.mark.parametrize(("op", "weights"), [("conv", (4, 3, 3, 8)), ("depthwise", (3, 3, 8))])
def test_offsets_of_64_bits(op, weights, monkeypatch):
    monkeypatch.setattr(generate, "NARROW_LIMIT", 0)
    check(op, numbers((2, 5, 5, 8), "e"), numbers(weights, "e"), Window(padding=(1, 1)))


def force(monkeypatch, tiling, itemsize=4):
    backend = best_backend()
    if tiling.group_size > backend.group_size or tiling.local_bytes(itemsize) > backend.limits.local_bytes:
        pytest.skip("the device is too small for this tiling")
    monkeypatch.setattr(tiled, "choose_tiling", lambda *_: tiling)


@pytest.mark.parametrize(("n", "tiling"), list(enumerate([*tilings.GPU_TILINGS, *tilings.SMALL_TILINGS])))
def test_every_gpu_tiling(n, tiling, monkeypatch, as_gpu):
    force(monkeypatch, tiling)
    rows, columns, depth = tiling.rows - 1, tiling.columns - 4, 2 * tiling.depth + 4
    if n % 2:
        window = Window(padding=(0, depth // 8))
        check("conv", numbers((1, 1, rows, 4), "B"), numbers((columns or 4, 1, depth // 4, 4), "b"), window)
    else:
        check("matmul", numbers((rows, depth), "f"), numbers((depth, max(columns, 12)), "f"))


@pytest.mark.parametrize("tiling", [*tilings.TENSOR_TILINGS, tilings.UNALIGNED_TENSOR_TILING])
@pytest.mark.parametrize("case", ["float16", "float16 transposed", "bytes", "bytes conv"])
def test_every_tensor_tiling(tiling, case, monkeypatch, as_gpu):
    """Without tensor cores their portable twin runs, so that one case for each tiling is enough."""
    if not best_backend().limits.has_tensor_cores and case != ("bytes" if tiling.stages == 1 else "float16 transposed"):
        pytest.skip("the device has no tensor cores")
    is_aligned, itemsize = tiling in tilings.TENSOR_TILINGS, 2 if "float16" in case else 1
    force(monkeypatch, tiling.for_itemsize(itemsize) if is_aligned else tiling, itemsize)
    odd = 0 if is_aligned else 1
    rows, columns, depth = tiling.rows - 16 + odd, tiling.columns - 16 + odd, tiling.depth + 16 + odd
    if case == "float16":
        check("matmul", numbers((rows, depth), "e"), numbers((columns, depth), "e").T)
    elif case == "float16 transposed":
        check("matmul", numbers((depth, rows), "e").T, numbers((depth, columns), "e"))
    elif case == "bytes":
        check("matmul", numbers((depth, rows), "B").T, numbers((depth, columns), "b"))
    else:
        check("conv", numbers((2, 9, 9, 32 + odd), "b"), numbers((70, 3, 3, 32 + odd), "B"), Window(padding=(1, 1)))


@pytest.mark.parametrize("tiling", tilings.WARPGROUP_TILINGS)
@pytest.mark.parametrize("case", ["float16", "float16 transposed", "float16 conv", "bytes", "bytes conv"])
def test_every_warpgroup_tiling(tiling, case, monkeypatch, as_gpu):
    """The depths end inside a step, before the stages are full or after they have been filled again."""
    itemsize, limits = 2 if "float16" in case else 1, best_backend().limits
    is_twin_run = (tiling.rows, tiling.columns, "transposed" in case or case == "bytes conv") == (64, 128, True)
    if not limits.has_warpgroups and not (is_twin_run and tiling.local_bytes(2) <= limits.local_bytes):
        pytest.skip("the device has no warpgroups")
    monkeypatch.setattr(tiled, "choose_tiling", lambda *_: tiling.for_itemsize(itemsize))
    rows, columns = 2 * tiling.rows - 8, tiling.columns + 8
    for depth in (16, 688):
        if case == "float16":
            check("matmul", numbers((rows + 1, depth), "e"), numbers((columns + 1, depth), "e").T)
        elif case == "float16 transposed":
            check("matmul", numbers((2, depth, rows), "e").swapaxes(1, 2), numbers((2, depth, columns), "e"))
        elif case == "bytes":
            left, right = numbers((rows, depth), "B"), numbers((columns, depth), "b").T
            check("matmul", left, right, asymmetric=depth > 16)
        else:
            dtypes, inputs = "ee" if itemsize == 2 else "bB", min(depth, 80)
            image, weights = numbers((2, 7, 6, 2 * inputs), dtypes[0]), numbers((140, 3, 3, inputs), dtypes[1])
            check("conv", image, weights, Window(padding=(1, 1), groups=2))


def test_warpgroups_take_only_what_they_can_read():
    hopper = LARGE_GPU._replace(has_warpgroups=True)
    for itemsize, aligned, along_depth in itertools.product((1, 2, 4), (False, True), (False, True)):
        problem = tilings.Problem(1, 4096, 4096, 4096, itemsize, aligned, along_depth)
        is_readable = aligned and (itemsize == 2 or (itemsize == 1 and along_depth))
        assert tilings.choose_tiling(problem, hopper, 256).warpgroups == is_readable
        assert not tilings.choose_tiling(problem, LARGE_GPU, 256).warpgroups


@pytest.mark.parametrize(("op", "weights"), [("conv", (8, 1, 1, 8)), ("depthwise", (2, 2, 8))])
def test_epilogue_with_tables_strides_and_several_stores(op, weights, as_gpu):
    build, value, expected = start(op, numbers((2, 5, 6, 8), "f"), numbers(weights, "f"))
    per_image, table = numbers((2, 1, 1, 8), "f", 3), numbers((256,), "e")
    scaled = build.op("multiply", value, build.load(per_image))
    planar = build.store(np.zeros(expected.shape[::-1], "f").T, scaled)
    code = build.op("cast", build.op("cast", value, dtype=np.int32), dtype=np.uint8)
    looked_up = build.result(build.pick("lookup", table, code))
    position = build.result(build.index(((1000, 100, 10, 1),)))
    build.run()
    np.testing.assert_array_equal(planar, expected * per_image)
    assert_same(looked_up, table[expected.astype(np.int32).astype(np.uint8)])
    assert_same(position, np.tensordot([1000, 100, 10, 1], np.indices(expected.shape), 1))


def test_infinities_stay_in_their_own_rows_and_columns():
    left, right = np.ones((13, 11), "f"), np.ones((11, 14), "f")
    left[-1, -1], right[0, -1] = np.inf, np.nan
    build = Builder((13, 14))
    result = build.result(build.multiply("matmul", left, right))
    build.run()
    assert_same(result, (left[..., None] * right).sum(1))


def plain_matmul(rows, depth, columns, dtype):
    build = Builder((rows, columns))
    build.result(build.multiply("matmul", np.empty((rows, depth), dtype), np.empty((depth, columns), dtype)))
    return build.launch()


def test_new_sizes_share_a_few_kernels():
    sizes = np.random.default_rng(0).integers(3, 600, (100, 3)) * 4
    sources = {generate_product(plain_matmul(*map(int, size), "f"), LARGE_GPU, 256).source for size in sizes}
    assert len(sources) <= len(tilings.GPU_TILINGS)


@pytest.mark.parametrize("local_bytes", [1 << 10, 16 << 10, 48 << 10])
@pytest.mark.parametrize("group_size", [1, 16, 64, 256])
def test_tilings_fit_the_device(local_bytes, group_size):
    for is_cpu in (False, True):
        for itemsize in (1, 2, 4, 8):
            for side in (20, 4096):
                problem = tilings.Problem(1, side, side, side, itemsize, aligned=True)
                tiling = tilings.choose_tiling(problem, Limits(local_bytes, 8, is_cpu, True), group_size)
                assert tiling.group_size <= group_size
                assert tiling.local_bytes(tiling.held_itemsize(itemsize)) <= local_bytes
