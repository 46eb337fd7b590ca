"""The lazy `Array`."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)


def launches_of(action):
    before = fx.stats().launches
    action()
    return fx.stats().launches - before


def test_an_expression_runs_fused_when_it_is_needed(device):
    a, results = fx.asarray(X), []
    assert launches_of(lambda: results.append(np.maximum(fx.relu(a * 2 + 1) - X, 0.5))) == 0
    assert type(results[0]) is fx.Array and not isinstance(results[0], np.ndarray)
    assert launches_of(lambda: np.asarray(results[0])) == 1
    assert launches_of(lambda: assert_array_equal(results[0], np.maximum(np.maximum(X * 2 + 1, 0) - X, 0.5))) <= 4
    assert launches_of(lambda: np.asarray(results[0])) == 0


def test_evaluate_runs_several_together(device):
    a = fx.asarray(X)
    b, c = a + 1, a * 2
    assert launches_of(lambda: fx.evaluate(b, [c])) == 1
    fx.synchronize()
    assert_array_equal(np.asarray(c), X * 2)


def test_attributes_and_conversions(device):
    a = fx.asarray(X.T)
    assert (a.shape, a.ndim, a.size, a.nbytes, a.dtype, a.strides, len(a)) == ((4, 3), 2, 12, 48, "f4", (4, 16), 4)
    assert a.flags.f_contiguous and a.T.flags["C_CONTIGUOUS"] and a.tolist() == X.T.tolist()
    assert float(a[0, 0]) == -2 and a.max().item() == 3 and f"{a[0, 0]:.1f}" == "-2.0" and 3 in a
    assert repr(fx.asarray([1, 2])) == f"Array([1, 2], dtype=int64, device={a.device!r})"
    for twin in (copy.copy(a), copy.deepcopy(a), pickle.loads(pickle.dumps(a)), fx.array(a)):
        assert type(twin) is fx.Array and twin is not a
        assert_array_equal(np.asarray(twin), X.T)
    assert fx.asarray(a) is a and fx.asarray(a, np.int8).dtype == np.int8
    with pytest.raises(ValueError, match="ambiguous"):
        bool(a)
    with pytest.raises(fx.UnsupportedError, match="timedelta"):
        fx.asarray(X.astype("timedelta64[s]"))
    with pytest.raises(AttributeError, match="no attribute 'nonsense'"):
        _ = a.nonsense


def test_laziness_never_sees_a_later_write(device):
    host, operand = X.copy(), X.copy()
    a = fx.asarray(host)
    doubled, summed = a * 2, a + operand
    host[:] = operand[:] = 99
    np.array(a)[:] = 77
    a[0] = 50
    assert_array_equal(np.asarray(a)[:2, 0], [50, X[1, 0]])
    assert_array_equal(np.asarray(doubled), X * 2)
    assert_array_equal(np.asarray(summed), X + X)


def test_copy_false_shares_memory():
    host = X.copy()
    a = fx.asarray(host, copy=False)
    before = a * 2
    a[1:] += a[:-1]
    assert_array_equal(host, np.vstack([X[:1], X[1:] + X[:-1]]))
    assert_array_equal(np.asarray(before), X * 2)
    with pytest.raises(ValueError, match="copy"):
        fx.asarray([1, 2], copy=False)


def test_jit_takes_and_gives_arrays(device):
    def function(x, y):
        x *= 2
        return x[0], x + y, x.max()

    a = fx.asarray(X)
    for scale in (2, 4):
        earlier, results = a + 0, []
        assert launches_of(lambda: results.extend(fx.jit(function)(a, X))) >= 1  # noqa: B023
        assert all(type(each) is fx.Array and each.device == a.device for each in results)
        assert_array_equal(np.asarray(earlier), X * scale / 2)
        assert_array_equal(np.asarray(results[1]), X * scale + X)
    results[0][:] = 0
    assert not np.asarray(a)[0].any()


def test_a_captured_array_is_read_afresh(device):
    weights = fx.asarray(X)
    function = fx.jit(lambda x: x + weights, strict=True)
    assert_array_equal(np.asarray(function(X)), X + X)
    weights *= 2
    assert_array_equal(np.asarray(function(X)), X + X * 2)


def test_what_has_no_kernel_runs_in_numpy(device):
    a = fx.asarray(-X)
    doubled = a * 2
    assert type(np.sort(a)) is fx.Array and np.cumsum(a).device == a.device
    a.sort()
    a[[0, 1], [0, 0]] = 9
    expected = np.sort(-X)
    expected[[0, 1], [0, 0]] = 9
    assert_array_equal(np.asarray(a), expected)
    assert_array_equal(np.asarray(doubled), X * -2)
    assert_array_equal(np.asarray(a[a > 0]), expected[expected > 0])


def test_a_bad_index_spoils_only_its_own_result(device):
    a = fx.asarray(X)
    picked = a[fx.asarray([5])]
    a[0] += 1
    for _ in range(2):
        with pytest.raises(IndexError, match="index 5"):
            np.asarray(picked)
    assert_array_equal(np.asarray(a)[0], X[0] + 1)


def test_a_bad_index_that_nobody_looks_at_does_not_disturb_others(device):
    a = fx.asarray(X)
    picked = a[fx.asarray([5])]
    a[0] += 1
    assert_array_equal(np.asarray(a)[0], X[0] + 1)
    with pytest.raises(IndexError, match="index 5"):
        np.asarray(picked)


def test_a_long_loop_keeps_its_graph_bounded(device):
    a, expected, before = fx.asarray(X), X, fx.stats()
    tracemalloc.start()
    for round in range(3000):
        a, expected = a * 0.999 + 0.5, expected * 0.999 + 0.5
        if round == 1000:
            settled = tracemalloc.get_traced_memory()[0]
    grown = tracemalloc.get_traced_memory()[0] - settled
    tracemalloc.stop()
    assert_array_equal(np.asarray(a), expected)
    assert grown < 300_000 and fx.stats().compiles - before.compiles <= 8


def test_a_long_sum_does_not_hold_all_its_terms():
    total = fx.asarray(np.zeros(1 << 21, np.float32), device="cpu")
    tracemalloc.start()
    for _ in range(100):
        total = total + np.ones(1 << 21, np.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.asarray(total)[0] == 100 and peak < 300 << 20


def resize(x):
    y = x * 2
    y.resize((3, 5), refcheck=False)
    return y + 1


def set_parts(x):
    y, z = x + 1, x + 2
    y.real = 3
    z.flat = [1, 2]
    return y + z


@pytest.mark.parametrize(
    "function",
    [
        resize,
        set_parts,
        lambda x: np.array([x.base is None, x[1:].base is x, (x * 2).base is None, (x * 2)[1:].base is None]),
        lambda x: np.array([1, 2] * (x > 2).sum() + (x > 2).sum() * [3]),
    ],
)
def test_rarer_parts_of_ndarray_under_jit(function):
    assert_array_equal(fx.jit(function)(X.copy()), function(X.copy()), strict=True)
