"""Elements and reductions are NumPy's scalars: immutable, and checked when they are stored."""

import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from fusion.core.dtypes import DTYPES
from tests import numerics
from tests.snippets import arguments, assert_agrees, assert_all, assert_raises_as_numpy, compiled, quietly

X = np.arange(6.0, dtype=np.float32).reshape(2, 3)
SCALARS = {
    "mean": lambda a: a.mean(),
    "element": lambda a: a[1, 2],
    "computed element": lambda a: a[0, a[0].argmax()],
    "arithmetic": lambda a: np.sqrt(a[1, 1, ...]) + 1,
    "product": lambda a: a[0] @ a[1],
    "selection": lambda a: a[a > 1].sum(),
    "cast": lambda a: a.max().astype(np.float16).copy().T,
    "fallback": lambda a: np.median(a),
    "jit": fx.jit(lambda a: a.sum()),
    "operator": lambda a: fx.max(a),
    "copied": lambda a: copy.deepcopy(a.min()),
    "pickled": lambda a: pickle.loads(pickle.dumps(a.max())),
    "moved": lambda a: a.max().to_device("cpu"),
}


@pytest.mark.parametrize("make", SCALARS.values(), ids=SCALARS)
def test_a_scalar_never_changes(make, device):
    a, expected = fx.asarray(X), make(X)
    low = high = make(a)
    low -= 1
    a += 10
    for copied in (high[...], high[None], high.reshape(1), np.atleast_1d(high), fx.asarray(high), np.asarray(high)):
        copied += 5
    high.fill(9)
    for write in (lambda: np.add(1, 2, out=high), lambda: np.copyto(high, 1)):
        with pytest.raises(TypeError):
            write()
    assert (low, high) == (expected - 1, expected) and hash(high) == hash(expected)
    assert_array_equal(a, X + 10)


def test_assignment_changes_only_that_scalar(device):
    a = fx.asarray(X)
    element = a[1, 2]
    twin, later = element[()], element + 1
    element[element > 0] = 7
    assert (element, twin, later, a[1, 2]) == (7, 5, 6, 5)
    with pytest.raises(TypeError):
        fx.jit(lambda x: operator.setitem(x.sum(), ..., 0))(X)


def test_jit_tells_a_scalar_from_an_array_without_axes(device):
    @fx.jit
    def bump(x):
        x += 1
        return x

    for _ in range(2):
        scalar, array = fx.asarray(X).sum(), fx.asarray(X.sum())
        assert (bump(scalar), scalar, bump(array), array) == (16, 15, 16, 16)


REFUSED = """
    z = n.astype("int8"); z[0, 0] = image.sum(); z
    z = n.astype("int8"); z[1:] = image.max(); z
    z = n.astype("int8"); z[1:1] = image.max(); z
    z = n.astype("int8"); z.fill(ids[0] * -33); z
    z = n.astype("int8"); z[ids[1], 0] = image.sum(); z
    z = n.astype("int8"); z[0, :2] = image.sum(), 1; z
    z = n.astype("int8"); z[0, :2] = ids[0], 300; z
    z = n.astype("int8"); z[0, :2] = ids[0], np.int64(300); z
    z = n.astype("int8"); z[mask[:, 0]] = [image.sum()] * 7; z
    z = n.astype("int8"); np.fill_diagonal(z, [image.sum()] * 5); z
    n[0] = holes.max(); n
    n[0, :2] = [1, x.max() / 0]; n
    np.pad(n.astype("int8"), 1, constant_values=image.sum())
    np.pad(n, 0, constant_values=holes.max())
    np.pad(n, 1, constant_values=(0, holes[1, 0, ...]))
    np.pad(image[0], 1, constant_values=((-1, 0), (0, 0)))
    n.astype("int8").max(initial=image.sum())
    n.sum(dtype="int8", initial=np.int64(300))
    np.array([image.sum(), 1], "int8") + n[0, 0]
    np.putmask(n, mask, ids[0, ...]); n
"""

CAST = """
    image[0, 0, 0] = ids[0] * 100; image[1] = ids[2]; image
    z = n.astype("int8"); z[mask] = image.sum(); z[0] = image.max()[...]; z
    z = n.astype("int8"); np.putmask(z, mask, image.sum()); np.fill_diagonal(z, image.max()); z
    z = n.astype("int8"); np.copyto(z, image.sum(), "unsafe"); np.copyto(z[0], [300], "unsafe"); z
    z = n.astype("int8"); z[0, :3] = ids[0], 2.5, x.max(); z
    np.full_like(n, image.sum(), "int8"), np.full_like(n, [image.sum()], "int8")
"""


def test_stores_are_checked_where_numpy_checks_them(device):
    assert_all(assert_raises_as_numpy, REFUSED, device)
    assert_all(assert_agrees, CAST, device)


def test_a_store_into_real_is_checked_if_this_numpy_checks_it(device):
    snippet = 'z = n.astype("int8"); z.real = image.sum(); z'
    function, names = compiled(snippet)
    is_refused = isinstance(numerics.outcome(function, *arguments(names)), OverflowError)
    (assert_raises_as_numpy if is_refused else assert_agrees)(snippet)


def store(out, x):
    out[0] = 1
    out[1:] = x[0]


def outcome(function, out, x):
    try:
        quietly(function, (out, x))
    except (OverflowError, ValueError) as error:
        return type(error), out.tolist()
    return None, out.tolist()


@pytest.mark.parametrize("source", [each for each in DTYPES if each.kind != "b"], ids=str)
def test_the_limits_of_each_type(source, device):
    for target in map(np.dtype, ["int8", "int16", "int32", "int64"] if device == "cpu" else ["int32"]):
        edges = [np.iinfo(target).min, np.iinfo(target).max]
        if source.kind == "f":
            with np.errstate(over="ignore"):
                near = np.array([0, edges[0] - 1.0, *edges, edges[1] + 1.0]).astype(source)
                values = np.hstack(
                    [near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf), np.nan], dtype=source
                )
        else:
            own = np.iinfo(source)
            near = [0, own.min, own.max, *(edge + step for edge in edges for step in (-1, 0, 1))]
            values = np.array([each for each in near if own.min <= each <= own.max], source)
        jitted = fx.jit(store, strict=True)
        for x in values[:, None]:
            expected = outcome(store, np.zeros(3, target), x)
            assert outcome(jitted, np.zeros(3, target), x) == expected, (target, x)
            assert outcome(store, fx.asarray(np.zeros(3, target)), fx.asarray(x)) == expected, (target, x)


@pytest.mark.parametrize(
    "source, target", [("int8", "int16"), ("uint16", "int32"), ("int32", "uint8"), ("int64", "f4")]
)
def test_a_store_that_cannot_fail_waits_for_nothing(source, target, device):
    out, x, before = fx.asarray(np.zeros(3, target)), fx.asarray(np.ones(3, source)), fx.stats().launches
    store(out, x)
    assert fx.stats().launches == before and out.tolist() == [1, 1, 1]
