"""A write into an `Array` by other code arrives or raises."""

import ctypes
import io
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import fusion as fx

pytestmark = pytest.mark.filterwarnings("ignore:you are shuffling")
X = np.arange(12, dtype=np.float32).reshape(6, 2)[::-1].copy()


def unlock_and_write(a):
    x = np.asarray(a)
    x.setflags(write=True)
    x += 1


ARRIVING = {
    "out=": lambda a: np.cumsum(X, 0, out=a),
    "out by position": lambda a: np.cumsum(a, 0, None, a),
    "out= of a view": lambda a: np.median(a, 0, out=a[1]),
    "at": lambda a: np.add.at(a, [0, 0], 1),
    "put": lambda a: np.put(a, [3], -1),
    "place": lambda a: np.place(a, X > 4, [0]),
    "partition": lambda a: a.partition(range(6), axis=0),
    "view as integers": lambda a: a.view(np.int32).fill(0),
    "view as complex": lambda a: a.view(np.complex64).fill(0),
    "byteswap": lambda a: a.byteswap(True),
    "shuffle of elements": lambda a: np.random.default_rng(0).shuffle(a[:, 0]),
    "the shuffle in the manual": lambda a: operator.setitem(a, ..., a[np.random.default_rng(0).permutation(len(a))]),
}
REFUSED = {
    "ndimage": lambda a: ndimage.uniform_filter(X, 3, output=a),
    "ndimage into a view": lambda a: ndimage.correlate1d(X[0], [1, 2], output=a[1]),
    "asarray": lambda a: operator.isub(np.asarray(a), 1),
    "asarray with the dtype": lambda a: operator.isub(np.asarray(a, np.float32), 1),
    "asarray unlocked": unlock_and_write,
    "ascontiguousarray": lambda a: np.ascontiguousarray(a).fill(0),
    "as_strided": lambda a: np.lib.stride_tricks.as_strided(a).fill(0),
    "masked array": lambda a: operator.setitem(np.ma.asarray(a), 0, -1),
    "flat": lambda a: operator.setitem(a.flat, 0, -1),
    "view as a subclass": lambda a: a.view(np.recarray).fill(0),
    "buffer": lambda a: io.BytesIO(bytes(48)).readinto(a),
    "data": lambda a: io.BytesIO(bytes(48)).readinto(a.data),
    "ctypes": lambda a: ctypes.memset(a.ctypes.data, 0, 48),
    "dlpack": lambda a: np.from_dlpack(a).fill(0),
    "random": lambda a: np.random.default_rng(0).random(dtype=np.float32, out=a),
    "shuffle": lambda a: np.random.default_rng(0).shuffle(a),
    "legacy shuffle": lambda a: np.random.RandomState(0).shuffle(a),
}


@pytest.mark.parametrize("write", ARRIVING.values(), ids=ARRIVING)
def test_a_write_arrives(write, device):
    a, expected = fx.asarray(X), X.copy()
    pending = a * 2
    write(a)
    write(expected)
    assert not np.array_equal(expected, X)
    assert_array_equal(a, expected)
    assert_array_equal(pending, X * 2)


@pytest.mark.parametrize("write", REFUSED.values(), ids=REFUSED)
def test_a_write_that_cannot_arrive_raises(write, device):
    a, plain = fx.asarray(X), X.copy()
    write(plain)
    assert not np.array_equal(plain, X)
    with pytest.raises((ValueError, TypeError, BufferError, AttributeError)):
        write(a)
    assert_array_equal(a, X)


def test_what_numpy_would_copy_is_the_callers_own(device):
    a = fx.asarray(X)
    earlier = np.asarray(a)
    for own in (
        np.array(a),
        np.asarray(a, copy=True),
        np.asarray(a, np.int8),
        np.array(a[1:, 0]),
        np.from_dlpack(a, copy=True),
    ):
        own[...] = -1
    assert_array_equal(a, X)
    a[0] = -1
    assert_array_equal(earlier, X)


def test_code_that_only_reads_still_can(device):
    for x, a in ((X, fx.asarray(X)), (X[:, 0], fx.asarray(X[:, 0]))):
        for read in (
            lambda x: np.random.default_rng(0).permutation(x),
            lambda x: np.random.RandomState(0).permutation(x),
            lambda x: np.random.default_rng(0).permuted(x),
            ndimage.laplace,
        ):
            assert_array_equal(read(a), read(x))
        assert_array_equal(a, x)
