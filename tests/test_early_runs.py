"""Work that must run early, for a check or for a write by NumPy, leaves all other pending work as NumPy would."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from tests.snippets import assert_agrees, assert_all


def test_a_value_outlives_the_memory_that_it_was_made_from(device):
    """The slice of a checked result makes work run early, and with it the write that is pending on `v`."""
    snippets = """
        z = y[0] * 1; z[:2] = v[:2]; v[:6] = 7; z[:2] += v[ids][4:]; z
        kept = v.copy(); v[1:] += 1; kept[(v[ids] * 3).astype("int8")[:3]]
        x += y; y[0] = 3; x + y[ids][:5]
    """
    assert_all(assert_agrees, snippets, device)


@pytest.mark.parametrize("steps", range(123, 129))
def test_both_results_of_an_operator_precede_a_later_write(steps):
    """The first result may be where a deep graph is cut."""

    def program(a, b, step):
        b[1:] = a[1:]
        a[1:] += step[1:]
        for _ in range(steps):
            a = a + step
        return divmod(a[1:], b[1:])

    operands = [np.arange(1, 9, dtype=np.int32), np.zeros(8, np.int32), np.ones(8, np.int32)]
    expected = program(*map(np.copy, operands))
    np.testing.assert_array_equal(fx.jit(program, device="cpu")(*map(np.copy, operands)), expected)


def test_an_unused_index_is_checked_as_it_was(device):
    @fx.jit(strict=True)
    def probe(table, ids, later):
        own = table[ids].astype(np.int64)
        own[:1] + 0  # now it lies in memory
        table[own]
        own[0] = later
        return own

    table, ids = np.array([0, 1, 9]), np.array([0, 1])
    assert probe(table, ids, 50).tolist() == [50, 1]
    with pytest.raises(IndexError, match="index 9"):
        probe(table, np.array([2, 1]), 0)


def adding_a_gather(table, ids):
    total = ids * 1.0
    total += table[ids]
    return total


@pytest.mark.parametrize("fail", [lambda table, ids: table[ids][:1], adding_a_gather])
def test_a_write_before_a_bad_index_is_kept(device, fail):
    @fx.jit(strict=True)
    def counted(count, table, ids):
        count += 1
        return fail(table, ids)

    count = np.zeros(2, np.float32)
    with pytest.raises(IndexError):
        counted(count, np.arange(4, dtype=np.float32), np.array([0, 9]))
    assert count.tolist() == [1, 1]


def scatter(a, b):
    before = b + 1
    a[[0, 1]] = 9
    return before, b + 1


def write_through_a_handle(a, b):
    handle = memoryview(a)
    before = b + 1
    handle[0] = 9
    return before, b + 1


@pytest.mark.parametrize("function", [scatter, write_through_a_handle])
def test_numpy_writes_to_one_of_two_overlapping_arguments(device, function):
    ours, theirs = np.arange(4, dtype=np.int32), np.arange(4, dtype=np.int32)
    assert_array_equal(fx.jit(function)(ours, ours[:3]), function(theirs, theirs[:3]))


def test_arrays_that_share_host_memory():
    def read_then_write(source, target):
        before = source + 1
        target += 10
        return before

    x = np.arange(4.0)
    a, b = fx.asarray(x, copy=False), fx.asarray(x, copy=False)
    pending = b + 1
    fx.jit(lambda a: a.fill(0))(a)
    assert pending.tolist() == [1, 2, 3, 4]
    assert fx.jit(read_then_write)(a, x).tolist() == [1, 1, 1, 1]
    assert x.tolist() == [10] * 4


def test_an_index_from_constants_of_which_one_has_been_stored(device):
    def rotated(x):
        positions = np.arange(8)
        following = (positions + 1) % 8
        for _ in range(300):  # the graph is cut twice, and the second time stores `positions`
            x = x + positions
        try:
            return x[following]
        except Exception:
            return x

    x = np.arange(8)
    assert_array_equal(fx.jit(rotated)(x), rotated(x))
    zeros = np.zeros_like(fx.asarray(x))
    ones = zeros + 1
    fx.evaluate(zeros)
    assert fx.asarray(x)[ones].tolist() == [1] * 8


def test_a_caught_error_is_not_raised_again(device):
    errors = []

    @fx.jit
    def fetch(table, ids):
        try:
            return np.take(table, ids)
        except IndexError as error:
            errors.append(error)
            return table + 1

    assert fetch(np.arange(3), np.array([0, 9])).tolist() == [1, 2, 3]
    assert len(errors) == 1


def test_a_lazy_error_stays_with_its_array(device):
    table = fx.asarray([3, 1, 2])
    picked = table[fx.asarray([9])]
    table.sort()
    assert table.tolist() == [1, 2, 3]
    with pytest.raises(IndexError, match="index 9"):
        np.asarray(picked)
