"""Products of plain integers that were widened from bytes reach the tiled kernels, with NumPy's answers."""

import numpy as np
import pytest

import fusion as fx
from tests.window_references import conv2d, interpreted


def codes(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)


def kinds(function, *args):
    return [kernel.kind for kernel in fx.jit(function, strict=True).explain(*args).kernels]


FORMS = {
    "widened": lambda a, b, p, q: a.astype(np.int32) @ b.astype(np.int32),
    "dtype": lambda a, b, p, q: np.matmul(a, b, dtype=np.int32),
    "bytes": lambda a, b, p, q: a @ b,
    "one side": lambda a, b, p, q: np.dot(a.astype(np.int64), b),
    "zero points": lambda a, b, p, q: (a.astype(np.int32) - p) @ (b.astype(np.int32) - q),
    "numbers": lambda a, b, p, q: (a.astype(np.int32) - 3) @ (b.astype(np.int32) - 100),
    "int16": lambda a, b, p, q: np.matmul(a.astype(np.int16) - p, b.astype(np.int16) - q, dtype=np.int16),
    "int64": lambda a, b, p, q: (a.astype(np.int64) - p) @ (b.astype(np.int64) - q),
    "transposed": lambda a, b, p, q: (a.astype(np.int32) - p) @ (b.T.astype(np.int32) - q[:, None]).T,
    "stack": lambda a, b, p, q: (a.astype(np.int32) - p).reshape(2, 6, -1) @ (b.astype(np.int32) - q),
}
# These need more than the one kernel, or cannot be summed as bytes.
OTHER_FORMS = {
    "rows": lambda a, b, p, q: (a.astype(np.int32) - a[:, :1]) @ (b.astype(np.int32) - q),
    "no code": lambda a, b, p, q: (a.astype(np.int32) - 70_000) @ (b.astype(np.int32) - q.astype(np.int32) * 999),
    "along the sum": lambda a, b, p, q: (a.astype(np.int32) - a[0]) @ (b.astype(np.int32) - b[:, :1]),
    "wraps first": lambda a, b, p, q: (a.astype(np.uint16) - 90) @ b.astype(np.int32),
    "wraps in bytes": lambda a, b, p, q: (a - p).astype(np.int32) @ b,
    "narrowed": lambda a, b, p, q: a.astype(np.uint16).astype(np.int32) @ b.astype(np.uint32),
    "large in int64": lambda a, b, p, q: (a.astype(np.int64) - 2**40) @ b,
    "reversed": lambda a, b, p, q: a[:, ::-1].astype(np.int32) @ (b.astype(np.int32) - q)[:, ::-1],
    "sliced": lambda a, b, p, q: (a.astype(np.int32) - p)[1:, 2:] @ (b.astype(np.int32) - q)[2:, 1:],
    "from a number": lambda a, b, p, q: (5 - a.astype(np.int32)) @ b,
}


def operands(dtypes, depth=37):
    rng = np.random.default_rng(0)
    shapes = (12, depth), (depth, 37), (), (37,)
    return [codes(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes * 2, strict=True)]


@pytest.mark.parametrize("name", FORMS | OTHER_FORMS)
def test_every_spelling_has_numpys_answer(name):
    function = (FORMS | OTHER_FORMS)[name]
    for dtypes in ("bb", "Bb", "bB", "BB"):
        args = operands(dtypes)
        lazy = function(*(fx.asarray(each, device="cpu") for each in args))
        np.testing.assert_array_equal(interpreted(lazy), function(*args), strict=True)
        assert name in OTHER_FORMS or kinds(function, *args) == ["matmul"]


@pytest.mark.parametrize("name", ["zero points", "rows", "no code"])
def test_kernels(name, device):
    function, args = (FORMS | OTHER_FORMS)[name], operands("Bb")
    assert "matmul" in kinds(function, *args)
    np.testing.assert_array_equal(fx.jit(function, strict=True)(*args), function(*args), strict=True)


def test_a_number_may_leave_the_range_of_the_codes(device):
    a, b, _, q = operands("Bb")
    function = fx.jit(FORMS["zero points"], strict=True)
    for zero in (3, 255, 256, -1, 7):
        np.testing.assert_array_equal(function(a, b, zero, q), FORMS["zero points"](a, b, zero, q), strict=True)


def test_long_sums_wrap_only_where_numpys_do():
    a, b = np.full((5, 40_000), 255, np.uint8), np.full((40_000, 5), 255, np.uint8)
    for dtype in (np.int32, np.int64):
        np.testing.assert_array_equal(fx.matmul(a, b, dtype=dtype), np.matmul(a, b, dtype=dtype), strict=True)


def test_bytes_that_are_overwritten_after_widening():
    def function(a, b):
        wide = b.astype(np.int32)
        b[...] = 1
        return a.astype(np.int32) @ wide

    a, b, _, _ = operands("bb")
    expected = function(a, b.copy())
    np.testing.assert_array_equal(fx.jit(function, strict=True)(a, b.copy()), expected)
    np.testing.assert_array_equal(function(fx.array(a), fx.array(b)), expected)


@pytest.mark.parametrize("groups", [1, 8])
def test_convolution_with_zero_points(groups, device):
    def function(x, w, p, q):
        images = (x.astype(np.int32) - p).transpose(0, 2, 3, 1)
        return fx.conv2d(images, w.astype(np.int32) - q[:, None, None, None], padding=1, groups=groups)

    rng = np.random.default_rng(1)
    args = x, w, p, q = [codes(rng, shape, "B") for shape in ((2, 8, 5, 6), (8, 3, 3, 8 // groups), (), (8,))]
    images, filters = x.transpose(0, 2, 3, 1).astype(int) - p, w.astype(int) - q[:, None, None, None]
    expected = conv2d(images, filters, padding=((1, 1), (1, 1)), groups=groups).astype(np.int32)
    np.testing.assert_array_equal(fx.jit(function, strict=True)(*args), expected, strict=True)
    assert kinds(function, *args)[-1] == "conv"
