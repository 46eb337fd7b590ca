"""Elementwise faults that fusing compilers are prone to, each with the right answer written out."""

import functools

import numpy as np
import pytest

import fusion as fx
from tests.numerics import assert_same

inf, nan = np.inf, np.nan
f32, f16, u8, i32 = (functools.partial(np.array, dtype=dtype) for dtype in ("f4", "f2", "u1", "i4"))

CASES = {
    "a scalar does not widen": (lambda x, h: x * (0.5 * h), [f32([1, 3]), 3.0], f32([1.5, 4.5])),
    "uint64 stays exact": (lambda x: x + 1 > x, [np.array([2**60 + 1] * 2, np.uint64)], np.array([True, True])),
    "narrow intermediates wrap": (lambda x: (x + x) // 2, [u8([200, 7])], u8([72, 7])),
    "signed intermediates wrap": (lambda x: x + 1 > x, [i32([2**31 - 1, 0])], np.array([False, True])),
    "float16 rounds": (lambda x: x.astype(np.float16).astype(np.float32), [f32([2049, 2051])], f32([2048, 2052])),
    "float16 rounds each step": (lambda x: x + 1 + 1, [f16([2048, 1])], f16([2048, 3])),
    "division floors and never traps": (
        divmod,
        [i32([-7, 7, -(2**31), 9]), i32([3, -3, -1, 0])],
        (i32([-3, -3, -(2**31), 0]), i32([2, -2, 0, 0])),
    ),
    "nothing is contracted": (lambda a, b: a * a - b * b, [f32([0.1, 0.3]), f32([0.1, 0.3])], f32([0, 0])),
    "zeros keep their sign": (
        lambda x: (1 / np.ceil(x), 1 / (np.ceil(x) + 0.0)),
        [f32([-0.25, 1])],
        (f32([-inf, 1]), f32([inf, 1])),
    ),
    "round has no integer inside": (np.round, [f32([3e9, 2.5, -0.5])], f32([3e9, 2, -0.0])),
    "tanh of a tiny number": (np.tanh, [f32([1e-8, -0.0])], f32([1e-8, -0.0])),
    "GELU's tails": (lambda x: fx.gelu(x, approximate="tanh"), [f32([-30, 30])], f32([-0.0, 30])),
    "NaN is kept": (
        lambda x: (np.maximum(x, 3), x.clip(0, 3), fx.clamp(x, 0, 3), fx.relu(x)),
        [f32([2, nan, 5])],
        (f32([3, nan, 5]), f32([2, nan, 3]), f32([2, nan, 3]), f32([2, nan, 5])),
    ),
    "infinite constants": (lambda x: np.where(x > 1, -np.inf, x), [f32([1, 2])], f32([1, -inf])),
    "variance does not cancel": (
        lambda x: fx.layer_norm(x).round(3),
        [f32([30000, 30001, 30002])],
        f32([-1.225, 0, 1.225]),
    ),
    "reversed columns": (lambda x: x[::-1, 0] + 1, [i32([[1, 2], [3, 4]])], i32([4, 2])),
    "big-endian data": (lambda x: x + 1, [np.array([255, 1], ">u2")], np.array([256, 2], np.uint16)),
}


@pytest.mark.parametrize("name", CASES)
def test_right_answer(device, name):
    function, args, expected = CASES[name]
    assert_same(fx.jit(function, strict=True)(*args), expected)


def test_exp_and_log_reach_the_ends_of_the_range(device):
    np.testing.assert_array_max_ulp(fx.exp(f32([88.7, -100])), f32([3.3259769e38, 3.8e-44]), 4)
    assert_same(fx.exp(f32([88.8, -104.5])), f32([inf, 0]))
    np.testing.assert_array_max_ulp(fx.log(f32([1e-41, 1])), f32([-94.40602, 0]), 4)


def test_the_output_does_not_overwrite_unread_input(device):
    a = i32([1, 2, 3, 4])
    fx.add(a[1:], a[:-1], out=a[1:])
    assert a.tolist() == [1, 3, 5, 7]


def test_pending_work_does_not_see_a_later_write(device):
    host = f32([1, 2, 3])
    x = fx.asarray(host)
    y = x * 2 + host
    x[0] = host[1] = 50
    assert y.tolist() == [3, 6, 9]


def test_equal_scalars_of_another_sign_or_type_are_told_apart(device):
    multiply, x = fx.jit(lambda x, n: x * n, strict=True), u8([1, 200])
    for number in (0.0, -0.0, 1, 1.0, True):
        assert_same(multiply(x, number), x * number)


def test_a_mask_is_kept():
    assert fx.multiply(np.ma.array([1, 5], mask=[False, True]), 2).tolist() == [2, None]


def test_two_hundred_operands(device):
    arrays = list(np.random.default_rng(0).normal(size=(200, 50)).astype(np.float32))
    assert_same(fx.jit(lambda arrays: sum(arrays), strict=True)(arrays), sum(arrays))


@pytest.mark.filterwarnings("error")
def test_no_floating_point_warning_is_raised(device):
    assert_same(fx.divide(f32([1, 0]), 0), f32([inf, nan]))
    assert_same(fx.multiply(f16([1, -1]), 1e10), f16([inf, -inf]))
    assert_same(fx.multiply(f16([1, -1]), 1e-10), f16([0, -0.0]))
    assert_same(fx.log(u8([0, 1])), f16([-inf, 0]))


@pytest.mark.parametrize(("length", "value"), [(768, 1000.1), (768, 30000.1), (3, 1000000.1)])
def test_layer_norm_of_a_constant_row(device, length, value):
    assert not fx.layer_norm(np.full((2, length), value, np.float32)).any()
