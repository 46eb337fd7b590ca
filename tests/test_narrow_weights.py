"""Real values by weights that stay narrow, and codes in blocks. The reference is NumPy on values expanded here."""

import pickle

import numpy as np
import pytest

import fusion as fx
from tests.launches import best_backend
from tests.processes import python
from tests.window_references import assert_close, interpreted, random_qarray, real


def in_blocks(rng, shape, dtype, axis, size, bits):
    """A `QArray` and its real values."""
    lowest = -(2 ** (bits - 1)) if np.dtype(dtype).kind == "i" else 0
    counts = [-(-extent // size) if n == axis else extent for n, extent in enumerate(shape)]
    codes, zeros = (rng.integers(lowest, lowest + 2**bits, each, dtype) for each in (shape, counts))
    scales = rng.standard_normal(counts, np.float32)
    spread = [each.take(np.arange(shape[axis]) // size, axis) for each in (zeros, scales)]
    values = (codes.astype(np.float32) - spread[0]) * spread[1]
    return fx.QArray(codes, fx.QParams(scales, zeros, dtype, axis, block_size=size, bits=bits)), values


def weights(kind, depth, columns, seed=0):
    rng = np.random.default_rng(seed)
    if kind in ("float16", "int8"):
        values = (rng.standard_normal((depth, columns)) * 30).astype(kind)
        return values, values
    if kind in ("symmetric", "asymmetric", "one scale"):
        axis = None if kind == "one scale" else 1
        q = random_qarray(rng, (depth, columns), "b" if kind == "symmetric" else "B", axis, kind == "symmetric")
        return q, real(q)
    dtype, size, bits, *turned = kind.split()
    if turned:
        return tuple(each.T for each in in_blocks(rng, (columns, depth), dtype, 1, int(size), int(bits)))
    return in_blocks(rng, (depth, columns), dtype, 0, int(size), int(bits))


KINDS = ["float16", "int8", "symmetric", "asymmetric", "one scale"]
KINDS += ["uint8 32 4", "int8 16 4 T", "int8 32 8", "uint8 10 4 T", "uint8 16 8 T", "int8 10 4"]


def assert_product(actual, x, values):
    x, values = x.astype(np.float64), values.astype(np.float64)
    assert_close(actual, x @ values, np.float32, abs(x) @ abs(values))


@pytest.mark.parametrize("kind", KINDS)
def test_shapes(kind):
    rng = np.random.default_rng(0)
    for depth, columns in ((160, 7), (160, 1), (44, 9), (6, 3), (0, 3), (32, 0)):
        if kind.endswith("symmetric") and not columns:
            continue
        w, values = weights(kind, depth, columns)
        for rows in ((), (1,), (0,), (5,), (2, 3)):
            x = rng.standard_normal((*rows, depth), np.float32)
            assert_product(interpreted(fx.asarray(x, device="cpu") @ w), x, values)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_not_expanded_in_memory(kind):
    w, values = weights(kind, 320, 256)
    for rows in (1, 8):
        kernels = fx.jit(lambda x, w: np.tanh(x @ w), strict=True).explain(np.ones((rows, 320), "f"), w).kernels
        assert sum(kernel.bytes_read + kernel.bytes_written for kernel in kernels) < 0.6 * values.size * 4


@pytest.mark.parametrize("kind", KINDS)
def test_kernels(kind, device):
    layer = fx.jit(lambda x, w: x @ w, strict=True)
    rng, number = np.random.default_rng(1), KINDS.index(kind)
    w, values = weights(kind, 160, (77, 132)[number % 2])
    for rows in (1, 15):
        x = rng.standard_normal((rows, 160), np.float32)
        assert_product(layer(x, w), x, values)


@pytest.mark.parametrize("kind", ["asymmetric", "uint8 32 4"])
def test_long_sums_and_stacks(kind, device):
    w, values = weights(kind, 4384, 12)
    x = np.random.default_rng(2).standard_normal((5, 3, 4384), np.float32).swapaxes(0, 1)
    assert_product(fx.jit(lambda x, w: x @ w, strict=True)(x, w), x, values)


def test_rows_that_vary():
    w, values = weights("uint8 32 4", 64, 70)
    layer = fx.jit(lambda x, w: x @ w, strict=True)
    for rows in (3, 4, 9, 30, 1, 2, 200):
        x = np.random.default_rng(rows).standard_normal((rows, 64), np.float32)
        assert_product(layer(x, w), x, values)


def test_weights_that_are_widened_by_hand():
    w, x = weights("float16", 64, 40)[0], np.ones((8, 64), np.float32)
    layer = fx.jit(lambda x, w: x @ w.astype(np.float32), strict=True)
    assert [kernel.kind for kernel in layer.explain(x, w).kernels] == ["matmul"]
    assert_product(layer(x, w), x, w)


BLOCKS = [((6, 20), "uint8", 1, 8, 4), ((16, 3, 2), "int8", 0, 4, 4), ((3, 7, 2), "int16", 1, 3, 16)]


@pytest.mark.parametrize("form", BLOCKS)
def test_blocks_stand_for_their_real_values(form):
    q, values = in_blocks(np.random.default_rng(3), *form)
    ids = np.array([[2, 0], [1, 1]])
    uses = [
        lambda a: a + 0,
        lambda a: a.T,
        lambda a: np.moveaxis(a, 0, -1),
        lambda a: np.reshape(a, -1),
        lambda a: a[1],
        lambda a: a[ids],
        lambda a: a[1:, 1],
        lambda a: np.take(a, ids, 0),
        lambda a: np.take(a, ids, axis=1),
        lambda a: np.concatenate([a, a]),
    ]
    for use in uses:
        lazy = use(q.to_device("cpu"))
        np.testing.assert_array_equal(interpreted(fx.asarray(lazy + 0)), use(values), strict=True)
    assert q.shape == values.shape and len(q) == len(values) and type(q.T) is fx.QArray
    assert q.packed.nbytes * 8 == q.size * form[-1]
    copy = pickle.loads(pickle.dumps(q))
    assert copy.params == q.params and copy.params != q.T.params
    np.testing.assert_array_equal(copy.codes, q.codes)
    with pytest.raises(ValueError, match="dequantize the array first"):
        q.reshape(-1)


@pytest.mark.parametrize(("dtype", "symmetric"), [("uint8", False), ("int8", True)])
def test_quantizing_in_blocks(dtype, symmetric, device):
    x = np.random.default_rng(4).standard_normal((5, 40), np.float32)
    params = fx.choose_qparams(x, dtype, symmetric=symmetric, axis=-1, block_size=16, bits=4)
    q = fx.quantize(x * 1.5, params)
    scale, zero = (each.repeat(16, 1)[:, :40] for each in (params.scale, params.zero_point))
    lowest = -8 if symmetric else 0
    np.testing.assert_array_equal(q.codes, np.clip(np.rint(x * 1.5 / scale) + zero, lowest, lowest + 15))
    assert (abs(np.asarray(fx.quantize(x, params)) - x) <= scale * 0.5001).all()
    assert fx.validate(fx.quantize, fx.Spec(x.shape, "f"), params).codes == fx.Spec(x.shape, dtype)


def test_rows_of_a_table_are_picked_before_they_are_expanded():
    q, values = in_blocks(np.random.default_rng(5), (1000, 64), "uint8", 1, 32, 4)
    look_up, ids = fx.jit(lambda q, ids: q[ids], strict=True), np.array([5, 999, 5])
    np.testing.assert_array_equal(look_up(q, ids), values[ids])
    assert sum(kernel.bytes_written for kernel in look_up.explain(q, ids).kernels) < 2000


def test_packed_codes_have_the_low_bits_first():
    packed = np.array([[0x21, 0xF8]], np.uint8)
    for dtype, codes in (("uint8", [[1, 2, 8, 15]]), ("int8", [[1, 2, -8, -1]])):
        q = fx.QArray.from_packed(packed, fx.QParams([[1.0]], 0, dtype, axis=1, block_size=4, bits=4))
        assert q.codes.tolist() == codes
        assert fx.QArray(codes, q.params).packed.tobytes() == packed.tobytes()


FOUR_BITS = fx.QParams([[1.0]], 0, "uint8", axis=1, block_size=4, bits=4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fx.QParams(1.0, bits=4), "even block_size"),
        (lambda: fx.QParams(1.0, bits=3), "4 or 8 bits"),
        (lambda: fx.QParams([1.0], block_size=4), "needs the axis"),
        (lambda: fx.QParams([1.0], axis=0, block_size=0), "positive"),
        (lambda: fx.QParams([1.0], axis=1, block_size=4), "axes of the codes"),
        (lambda: fx.QParams([1.0], 8, axis=0, block_size=4, bits=4), "range of 4 bits"),
        (lambda: fx.QParams([[1.0, np.inf]], axis=0, block_size=4), r"block \(0, 1\) is not finite"),
        (lambda: fx.QParams([1.0], [0, 0], axis=0, block_size=4), "block counts differ"),
        (lambda: fx.QArray([[0, 16]], FOUR_BITS), "code 16"),
        (lambda: fx.QArray([[0, 1, 2]], FOUR_BITS), "is odd"),
        (lambda: fx.quantize(np.ones((1, 6)), FOUR_BITS), "block counts differ"),
        (lambda: fx.QArray.from_packed([[0, 1, 2]], FOUR_BITS), "block counts differ"),
        (lambda: fx.QArray.from_packed([0], fx.QParams(1.0)), "only codes of 4 bits"),
    ],
)
def test_what_cannot_work_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("kind", ["symmetric", "one scale", "uint8 32 4"])
@pytest.mark.parametrize("use", ["product", "transposed", "codes", "values"])
def test_one_function_serves_many_layers(kind, use):
    def layer(x, w):
        x = fx.quantize(x, fx.QParams(2**-4)) if use == "codes" else x
        return x @ (w.T if use == "transposed" else w + 0 if use == "values" else w)

    jitted, rng = fx.jit(layer, strict=True), np.random.default_rng(6)
    for n in range(8):
        w, values = weights(kind, (64, 96)[n > 4], 70, seed=n)
        x = rng.integers(-99, 99, (5, len(values))).astype(np.float32) / 16
        assert_product(jitted(x, w.T if use == "transposed" else w), x, values)
    assert use == "values" or jitted._site._recordings <= 4


def test_layers_on_a_device_and_their_parameters(device):
    layer, whole = fx.jit(lambda x, w: x @ w, strict=True), fx.jit(lambda w: (w.T, w.params), strict=True)
    x = np.ones((1, 160), np.float32)
    for n in range(4):
        w, values = weights("uint8 32 4", 160, 132, seed=n)
        assert_product(layer(x, w), x, values)
        assert whole(w)[0].params == w.T.params and whole(w)[1] == w.params


def test_blocks_with_pocls_own_settings():
    """The tests otherwise keep it from compiling a kernel for its group size."""
    program = f"""
from tests.test_narrow_weights import assert_product, weights
(w, values), x = weights("int8 16 4 T", 160, 77), np.eye(15, 160, dtype="f") + 1
assert_product(fx.matmul(x, w, device={best_backend().info.name!r}), x, values)
"""
    python(program, POCL_WORK_GROUP_SPECIALIZATION="1")
