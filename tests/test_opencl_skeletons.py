"""Each way of dealing iterations to work-items, against NumPy. The sizes are small enough for Oclgrind."""

import numpy as np
import pytest

from fusion.gpu_kernels import generate
from tests.launches import Builder, assert_same, best_backend


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-50, 50, shape).astype(dtype)


def check_sum_of_views(out, *views):
    """Also checks that nothing beside `out` is written."""
    whole = out if out.base is None else out.base
    before = out.copy()
    untouched = whole.copy()
    build = Builder(out.shape)
    total = build.constant(1, out.dtype)
    for view in views:
        total = build.op("add", total, build.op("cast", build.load(view), dtype=out.dtype))
    expected = sum(view.astype(out.dtype) for view in views) + out.dtype.type(1)
    build.store(out, total)
    build.run()
    assert_same(out, expected)
    out[...] = before
    assert_same(whole, untouched)


@pytest.mark.parametrize("dtypes", ["ff", "BB", "hf", "db", "?H"])
def test_contiguous_of_any_length(dtypes):
    for length in (1, 2, 15, 16, 17, 1023, 4099):
        check_sum_of_views(numbers(length + 40, dtype=dtypes[1])[:length], numbers(length, dtype=dtypes[0]))


def test_offsets_steps_and_reversal():
    x = numbers(3000)
    check_sum_of_views(numbers(1010)[3:1004], x[1:1002], x[:1001], x[2002:0:-2])


@pytest.mark.parametrize("shape", [(9, 256), (7, 131), (33, 12), (33, 7), (50, 3), (5, 6, 8)])
def test_broadcasts(shape):
    check_sum_of_views(numbers(*shape), numbers(*shape), numbers(shape[-1]), numbers(*shape[:-1], 1))


def test_rows_that_end_inside_a_vector():
    check_sum_of_views(numbers(5, 136)[:, :133], numbers(5, 140)[:, 4:137])


def test_stencil():
    u = numbers(12, 600)
    check_sum_of_views(numbers(10, 598), u[2:, 1:-1], u[:-2, 1:-1], u[1:-1, 2:], u[1:-1, :-2])


@pytest.mark.parametrize(("pixels", "channels"), [(400, 3), (401, 3), (64, 2), (130, 4)])
def test_channels_move_between_first_and_last(pixels, channels):
    check_sum_of_views(numbers(channels, pixels), numbers(pixels, channels, dtype="B").T, numbers(channels, 1))
    check_sum_of_views(numbers(pixels, channels, dtype="B"), numbers(channels, pixels, dtype="B").T)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 72, 132), "f"), ((1, 67, 35), "f"), ((3, 32, 48), "B")])
def test_transposes(shape, dtype):
    x = numbers(shape[0], shape[2], shape[1], dtype=dtype).transpose(0, 2, 1)
    check_sum_of_views(numbers(*shape, dtype=dtype), x, numbers(*shape, dtype=dtype))


def test_update_in_place():
    x = numbers(1001)
    check_sum_of_views(x, x, x)


def test_sizes_that_overflow_the_arguments():
    shape = (2, 3, 2, 3, 5)
    views = [numbers(*shape[:-1], 11 + n)[..., :10:2] for n in range(39)]
    build = Builder(shape)
    total = build.constant(0, np.float32)
    for value in [*map(build.load, views), *(build.scalar(np.float32(n)) for n in range(64))]:
        total = build.op("add", total, value)
    result = build.result(total)
    build.run()
    assert generate.generate(build.launch(), 256).spilled
    assert_same(result, sum(views) + sum(range(64)))


def test_positions_beyond_32_bits():
    build = Builder((3, 7, 5))
    result = build.result(build.index(((2**33, -(2**31), 1),), offset=5))
    build.run()
    i, j, k = np.indices((3, 7, 5))
    assert_same(result, 5 + i * 2**33 - j * 2**31 + k)


@pytest.mark.parametrize(("codes", "entries"), ["BB", "Bd", "B?", "He"])
def test_lookup(codes, entries):
    size = np.iinfo(codes).max + 1
    table, x = numbers(size + 3, dtype=entries)[3:], np.random.default_rng(0).integers(0, size, 5003).astype(codes)
    build = Builder(x.shape)
    result = build.result(build.pick("lookup", table, build.load(x)))
    build.run()
    assert_same(result, table[x])


def test_gather_and_check():
    table, positions = numbers(50), np.random.default_rng(0).integers(1000, 1050, 1001)
    build = Builder(positions.shape)
    position = build.op("subtract", build.load(positions), 1000.0)
    result = build.result(build.pick("gather", table, position))
    raised, quiet = np.zeros(1, np.int64), np.zeros(1, np.int64)
    for flag, limit in ((raised, 40.0), (quiet, 50.0)):
        outside = build.op("bitwise_or", build.op("less", position, 0.0), build.op("less_equal", limit, position))
        build.store(flag, build.op("where", outside, position, 0.0), op="check")
    build.run()
    assert_same(result, table[positions - 1000])
    assert 40 <= raised[0] < 50
    assert quiet[0] == 0


@pytest.mark.parametrize("dtype", ["f", "e", "?"])
def test_gathered_rows_are_wide_loads_where_aligned(dtype):
    table = (np.random.default_rng(0).random(500) < 0.5 if dtype == "?" else np.arange(500)).astype(dtype)
    starts = np.array([0, 16, 3, 468, 32, 467, 1], np.int32)
    build = Builder((7, 32))
    rows = build.emit("gather", dtype, [build.load(starts[:, None])], build.access(table[:32], 0))
    result = build.result(rows)
    build.run()
    assert_same(result, table[starts[:, None] + np.arange(32)])
    assert "wide" in best_backend().source(build.launch())


@pytest.fixture(params=["for any length", "fitted"])
def either_kernel(request, monkeypatch):
    """Small launches also get the kernels of large ones, with the lanes of a GPU."""
    if request.param == "fitted":
        monkeypatch.setattr("fusion.gpu_kernels.layouts.rows._FITTED_ELEMENTS", 1)
        monkeypatch.setattr("fusion.gpu_kernels.layouts.base._CPU_UNROLLED_COST", 4096)


def check_reducers(x, kept_axes=1):
    """Reduce the trailing axes of a view in every way."""
    outer, inner = x.shape[:kept_axes], x.shape[kept_axes:]
    build = Builder(outer, inner)
    value = build.load(x, 1)
    position = build.index(((0,) * kept_axes, np.empty(inner, "B").strides), 1)
    results = {name: build.result(build.reduce(name, 1, value)) for name in ("sum", "min", "max")}
    results |= {name: build.result(build.reduce(name, 1, value, position)) for name in ("argmin", "argmax")}
    build.run()
    for name, actual in results.items():
        with np.errstate(invalid="ignore"):
            expected = getattr(np, name)(x.reshape(*outer, -1), axis=-1)
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype), err_msg=name)


@pytest.mark.parametrize("shape", [(70, 3), (70, 7), (37, 20), (5, 101), (3, 1024), (1, 9001)])
@pytest.mark.parametrize("along", ["rows", "columns"])
def test_reductions(either_kernel, shape, along):
    x = numbers(*shape) if along == "rows" else numbers(*shape[::-1]).T
    if len(x) > 2:
        x[0, 1:3] = np.nan
        x[1, -1] = np.inf
        x[2, :2] = -np.inf, np.inf
    check_reducers(x)


def test_reductions_of_wide_columns_and_several_axes(either_kernel):
    check_reducers(numbers(70, 136, dtype="h")[:, :133].T)
    check_reducers(numbers(4, 3, 2, 132, dtype="d").transpose(1, 2, 0, 3), kept_axes=2)
    check_reducers(numbers(9, 5, 4, dtype="B")[..., :3].transpose(1, 0, 2))


def test_product_any_all_and_a_sum_of_a_constant():
    x = numbers(6, 45, dtype="i") | 1
    build = Builder((6,), (45,))
    value = build.load(x, 1)
    large = build.op("less", 45.0, value)
    results = [build.reduce("prod", 1, value), build.reduce("max", 1, large)]
    results += [build.reduce("min", 1, build.op("invert", large)), build.reduce("sum", 1, build.constant(2, "i"))]
    results = [build.result(result) for result in results]
    build.run()
    expected = x.prod(1, dtype="i"), (x > 45).any(1), (x <= 45).all(1), np.int32(90)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("shape", [(40, 3), (9, 10), (19, 100), (5, 1024), (2, 4100), (1, 17000), (-40, 36)])
def test_softmax_in_place(either_kernel, shape):
    x = numbers(*shape) if shape[0] > 0 else numbers(shape[1], -shape[0]).T
    expected = np.exp(x - x.max(1, keepdims=True).astype(np.float64))
    build = Builder(x.shape[:1], x.shape[1:])
    value = build.load(x, 1)
    weight = build.op("exp", build.op("subtract", value, build.reduce("max", 1, value)))
    total = build.reduce("sum", 1, weight)
    build.store(x, build.op("divide", weight, total), 1)
    totals = build.result(total)
    build.run()
    np.testing.assert_allclose(totals, expected.sum(1), 1e-6)
    np.testing.assert_allclose(x, expected / expected.sum(1, keepdims=True), 1e-6, 1e-37)


@pytest.mark.parametrize("length", [9, 10, 16, 17, 100, 255, 257, 768, 769, 896, 897, 7169])
def test_rows_of_two_lengths_at_the_edges_of_their_classes(either_kernel, length):
    x, y = numbers(5, length), numbers(5, length // 3 + 4, dtype="h")[:, :-2]
    build = Builder((5,), (length,), y.shape[1:])
    value, top = build.load(x, 1), build.reduce("max", 2, build.op("cast", build.load(y, 2), dtype="f"))
    scaled = np.zeros((5, length + 4), "f")
    build.store(scaled[:, :length], build.op("subtract", value, build.op("add", build.reduce("sum", 1, value), top)), 1)
    build.run()
    assert_same(scaled, np.pad(x - (x.sum(1) + y.max(1))[:, None], ((0, 0), (0, 4))))


def test_fitted_rows_need_few_kernels():
    def source(length):
        x = np.empty(((1 << 23) // length + 1, length), "f")
        build = Builder(x.shape[:1], x.shape[1:])
        build.result(build.reduce("sum", 1, build.load(x, 1)))
        return generate.generate(build.launch(), 256).source

    assert len({source(length) for length in range(513, 1024, 2)}) <= 5


@pytest.mark.parametrize("length", [20_001, 33_001])
def test_very_long_rows_take_larger_groups(either_kernel, monkeypatch, length):
    monkeypatch.setattr(best_backend(), "growth", 4)
    x = numbers(2, length)
    build = Builder((2,), (length,))
    value = build.load(x, 1)
    excess = build.op("subtract", value, build.reduce("min", 1, value))
    results = [build.result(build.reduce(name, 1, excess)) for name in ("sum", "max")]
    build.run()
    assert "reqd_work_group_size(1024" in best_backend().source(build.launch())
    assert_same(results[0], (x - x.min(1, keepdims=True)).sum(1))
    assert_same(results[1], np.ptp(x, 1))


@pytest.mark.parametrize(("count", "dimensions"), [(5, 3), (40, 3), (40, 13)])
def test_nested_reductions(count, dimensions):
    points, centres = numbers(30, dimensions), numbers(count, dimensions)
    build = Builder((30,), (count,), (dimensions,), parents=(-1, 0, 1))
    difference = build.op("subtract", build.load(points[:, None], 2), build.load(centres, 2))
    distance = build.reduce("sum", 2, build.op("multiply", difference, difference))
    nearest = build.result(build.reduce("argmin", 1, distance, build.index(((0,), (1,), (0,)), 1)))
    build.run()
    assert_same(nearest, ((points[:, None] - centres) ** 2).sum(-1).argmin(-1))


@pytest.mark.parametrize(
    ("length", "last", "columns"),
    [(600, 1, 1), (601, 333, 1), (4, 3, 1), (512, 512, 1), (40, 7, 12), (64, 64, 8), (3, 1, 8)],
)
def test_the_last_part_of_a_split_is_shorter(either_kernel, length, last, columns):
    x = numbers(2 * length + last, columns)
    parts = np.zeros((3, columns), np.float32)
    build = Builder((3, columns), (length,), last_extent=last)
    value = build.load(x[:1, :, None], 1)
    build.accesses[-1] = build.accesses[-1]._replace(strides=((length * columns, 1), (columns,)))
    build.store(parts, build.reduce("sum", 1, value))
    build.run()
    assert_same(parts, np.add.reduceat(x, [0, length, 2 * length]))
