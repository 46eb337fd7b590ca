import numpy as np
import pytest

import fusion as fx
from tests.window_references import affordable, assert_close, interpreted, random_qarray, real


def scrambled(rng, shape, dtype):
    """Random values, in one of several arrangements in memory."""
    drawn = rng.standard_normal(shape) if np.dtype(dtype).kind == "f" else rng.integers(-3, 4, shape) * 37
    values = np.asarray(drawn).astype(dtype)
    if values.ndim == 0:
        return values
    return [values, np.asfortranarray(values), np.flip(values), np.repeat(values, 2, -1)[..., ::2]][rng.integers(4)]


def assert_product(actual, function, a, b):
    expected = function(a, b)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
        return
    a, b = (each.astype(expected.dtype).astype(np.longdouble) for each in (a, b))
    assert_close(actual, function(a, b), expected.dtype, function(abs(a), abs(b)))


def random_shapes(rng, extents):
    m, k, n = rng.choice(extents, 3)
    batch = rng.integers(1, 4, rng.integers(3))
    left, right = (tuple(np.where(rng.random(batch.size) < 0.3, 1, batch)[rng.integers(2) :]) for _ in range(2))
    return (k,) if rng.random() < 0.15 else (*left, m, k), (k,) if rng.random() < 0.15 else (*right, k, n)


def test_shapes_and_dtypes_are_numpys():
    rng = np.random.default_rng(0)
    dtypes = ["float16", "float32", "float32", "float64", "int8", "uint8", "int64", "bool"]
    for _ in range(300):
        a, b = (scrambled(rng, shape, rng.choice(dtypes)) for shape in random_shapes(rng, [0, 1, 1, 2, 3, 5, 7]))
        for function in (np.matmul, np.dot):
            assert_product(interpreted(function(fx.asarray(a, device="cpu"), b)), function, a, b)


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (np.inner, (2, 3, 4), (5, 4)),
        (np.inner, (3, 4), (2, 5, 4)),
        (np.inner, (4,), (4,)),
        (np.dot, (), (3, 4)),
        (np.vdot, (3, 4), (2, 6)),
        (np.vecdot, (3, 1, 4), (5, 4)),
        (lambda a, b: np.vecdot(a, b, axis=0), (4, 3), (4, 1)),
        (np.tensordot, (2, 3, 4), (3, 4, 5)),
        (lambda a, b: np.tensordot(a, b, 0), (2, 3), (4,)),
        (lambda a, b: np.tensordot(a, b, ([2, 0], [0, 1])), (2, 3, 4), (4, 2, 5)),
        (lambda a, b: a.dot(b), (3, 4), (4, 2)),
        (lambda a, b: a.T @ b.mT, (4, 3), (2, 5, 4)),
    ],
)
def test_relatives_of_matmul(function, first, second):
    rng = np.random.default_rng(1)
    for dtype in ("float16", "float32", "int16"):
        a, b = scrambled(rng, first, dtype), scrambled(rng, second, dtype)
        assert fx.is_supported(fx.jit(function), a, b)
        assert_product(interpreted(function(*(fx.asarray(each, device="cpu") for each in (a, b)))), function, a, b)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 10), ("float16", 3), ("float64", 3), ("int8", 1)])
def test_random_matmul(device, dtype, count):
    rng = np.random.default_rng(count + np.dtype(dtype).itemsize)
    for _ in affordable(count):
        a, b = (scrambled(rng, shape, dtype) for shape in random_shapes(rng, [1, 2, 7, 16, 33, 67, 130]))
        assert_product(fx.matmul(a, b), np.matmul, a, b)


def test_float16_is_summed_in_float32(device):
    ones = np.ones((2, 5000), np.float16)
    assert fx.matmul(ones, ones.T).tolist() == [[5000, 5000]] * 2


def test_two_vectors_give_a_scalar():
    total = fx.matmul(np.float32([1, 2]), np.float32([3, 4]))
    assert type(total) is np.float32 and total == 11


def test_empty_sums_are_zero(device):
    zeros = fx.matmul(np.ones((2, 0), np.float32), np.ones((0, 3), np.float32))
    np.testing.assert_array_equal(zeros, np.zeros((2, 3), np.float32), strict=True)


def test_the_epilogue_shares_the_kernel(device):
    @fx.jit(strict=True)
    def layer(x, w, bias, residual):
        return np.maximum(x @ w.T + bias + residual, 0)

    rng = np.random.default_rng(2)
    x, w, bias, residual = (
        rng.integers(-4, 5, each).astype(np.float32) for each in ((3, 9, 21), (35, 21), 35, (3, 9, 35))
    )
    arguments = x, fx.asarray(w), bias, residual
    assert [kernel.kind for kernel in layer.explain(*arguments).kernels] == ["matmul"]
    np.testing.assert_array_equal(layer(*arguments), np.maximum(x @ w.T + bias + residual, 0))


@pytest.mark.parametrize("normalise", [fx.softmax, fx.layer_norm])
def test_a_normalised_product_is_two_kernels(device, normalise):
    explanation = fx.jit(lambda a: normalise(a @ a * 0.5)).explain(fx.Spec((64, 64), "float32"))
    assert [kernel.kind for kernel in explanation.kernels] == ["matmul", "reduce"]


def test_in_place_product_reads_the_old_values(device):
    @fx.jit(strict=True)
    def square(a):
        a @= a

    a = np.random.default_rng(3).integers(-4, 5, (70, 70)).astype(np.float32)
    expected, resident = a @ a, fx.asarray(a)
    resident @= resident
    square(a)
    np.testing.assert_array_equal(a, expected)
    np.testing.assert_array_equal(resident, expected)


def test_a_write_to_packed_weights_is_seen(device):
    multiply = fx.jit(lambda x, w: x @ w)
    x = np.ones((9, 20), np.float32)
    for w in (np.ones((20, 35), np.float32), fx.asarray(np.ones((20, 35), np.float32))):
        assert (np.asarray(multiply(x, w)) == 20).all()
        w[3] = 5
        assert (np.asarray(multiply(x, w)) == 24).all()
        w *= 2
        assert (np.asarray(multiply(x, w)) == 48).all()


def test_pairs_do_not_saturate_in_16_bits(device):
    left = fx.QArray(np.uint8([250, 250]), fx.QParams(1, dtype="uint8"))
    right = fx.QArray(np.int8([120, 120]), fx.QParams(1))
    assert left @ right == 60000


@pytest.mark.parametrize(
    ("left", "right", "axis", "symmetric"),
    [("uint8", "int8", -1, True), ("int8", "int8", None, False), ("int8", "uint8", -1, False)],
)
def test_quantized_sums_are_exact(device, left, right, axis, symmetric):
    rng = np.random.default_rng(4)
    for first, second in (((2, 19, 131), (131, 37)), ((3, 5, 7), (3, 7, 2))):
        a, b = random_qarray(rng, first, left), random_qarray(rng, second, right, axis, symmetric)
        assert [kernel.kind for kernel in fx.matmul.explain(a, b).kernels] == ["matmul"]
        np.testing.assert_array_equal(a @ b, (real(a) @ real(b)).astype(np.float32), strict=True)


@pytest.mark.parametrize(("axis", "symmetric"), [(None, True), (-1, True), (-1, False)])
def test_sums_are_exact_with_parameters_for_each_row(axis, symmetric):
    rng = np.random.default_rng(6)
    a, b = random_qarray(rng, (2, 19, 3001), "int8", 1, symmetric), random_qarray(rng, (3001, 37), "uint8", axis)
    exact = (real(a) @ real(b)).astype(np.float32)
    np.testing.assert_array_equal(fx.matmul(a, b, device="cpu"), exact, strict=True)
    np.testing.assert_array_equal(fx.inner(a[0], b.T, device="cpu"), exact[0], strict=True)
    np.testing.assert_array_equal(fx.matmul(a, b[:, 5], device="cpu"), exact[..., 5], strict=True)
    kinds = [kernel.kind for kernel in fx.matmul.explain(a, b, device="cpu").kernels]
    assert kinds[-1] == "matmul" and (len(kinds) == 1) == symmetric  # the zero points need the sums of the columns


def test_other_quantized_operands_stand_for_their_real_values():
    rng = np.random.default_rng(5)
    for (left, along), (right, axis), depth in (
        (("int16", None), ("int8", None), 9),
        (("int8", 1), ("int8", 1), 9),
        (("int8", None), ("int8", 0), 9),
        (("uint8", None), ("uint8", None), 40000),  # too long for int32
    ):
        a, b = random_qarray(rng, (3, depth), left, along), random_qarray(rng, (depth, 4), right, axis)
        actual = interpreted(a.to_device("cpu") @ b)
        assert_close(actual, real(a) @ real(b), np.float32, abs(real(a)) @ abs(real(b)))


@pytest.mark.parametrize(("first", "second"), [((2, 3), (4, 5)), ((2, 2, 3), (3, 3, 4)), ((), (3,)), ((3,), (4,))])
def test_impossible_shapes_are_shown(first, second):
    for attempt in (fx.matmul, lambda *arguments: fx.validate(fx.matmul, *arguments)):
        with pytest.raises(ValueError) as raised:
            attempt(np.ones(first), np.ones(second))
        assert f"{first} and {second}" in str(raised.value)


def test_a_vector_by_a_large_matrix_of_any_length():
    rng = np.random.default_rng(9)
    both_ways = fx.jit(lambda v, a: (v @ a + 1, a.T @ v), strict=True, device="cpu")
    for k in (300, 301, 777, 2100, 10):
        v, a = rng.standard_normal(k, np.float32), rng.standard_normal((k, 260), np.float32)
        first, second = both_ways(v, a)
        assert_product(second, np.matmul, v, a)
        np.testing.assert_allclose(first, second + 1, atol=1e-4)
        assert ("matmul" in [kernel.kind for kernel in both_ways.explain(v, a).kernels]) == (k > 10)
