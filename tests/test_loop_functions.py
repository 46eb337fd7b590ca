"""NumPy's functions, indices and random draws inside loops of machine code, against NumPy itself."""

import copy
import textwrap

import numpy as np
import pytest

import fusion as fx
from tests.loop_programs import eagerly
from tests.sources import run_source
from tests.test_loops import assert_same

# Each group is one loop. A line is a statement, or an expression whose value is kept.
GROUPS = {
    "masks": """
        x[x > i].mean()
        np.sum(a[a > 0.5] * 2 + a[a > 0.5])
        len(x[x > i]) + ids[ids > i].size
        kept = x[x > i]; x[3] += 1; kept += i
        kept
        z[x > i]
        (ids > 2)[x > 1]
        a.astype(np.float32)[a > 0.3 * i]
        a[a > 0.8] = a[a > 0.8] ** 2
        x[x < 2] += 0.5
        ids[ids > 4] = 1.5
        z[abs(z) < 2] = z[abs(z) < 2] ** 2 + i
        z[x > 1].mean() + z.mean() + z.var()
    """,
    "contractions": """
        np.einsum("ij,ij->i", a, a)
        np.einsum("ij,kj", a, a[:3])
        np.einsum("i,j->ji", x, ids)
        np.tensordot(x, a, 1)
        np.tensordot(a, a[:, :2], ([1], [0]))
        np.inner(a, x) + np.vdot(z, z)
        np.linalg.norm(z) + np.linalg.norm(x, 1) + np.linalg.norm(a, np.inf, axis=0)
        np.maximum.reduce([x, a[i]]) + np.add.reduce(a)
    """,
    "joins": """
        np.hstack((a[:, :1], a[:, i:]))
        np.hstack([i, x])
        np.vstack([x, a[i:]])
        np.stack((x, ids), axis=-1)
        np.column_stack([x, a])
        np.append(x, i)
        np.triu(a, i) - np.tril(np.flipud(np.fliplr(a)), -1) + np.diag(x)
        np.expand_dims(a, 1).transpose(2, 0, 1) * 1
        np.linspace(0, i + 1, 5) + np.arange(8, -1, -2)
        np.isclose(x, x + 1e-5 * i)
        np.allclose(x, x + 1e-5 * i) + 2 * np.array_equal(ids, ids * i)
    """,
    "indices": """
        a[ids, ids[::-1] - 6]
        a[np.ix_(ids[:2], [i, 3, 1])] += 1
        a[ids.reshape(2, 3)]
        a[np.arange(6), ids] = i
        np.argmax(a, 0) + a.argmin(1) + np.argmax(np.where(ids > 4 - i, np.nan, x)) + (a > 0.5).argmax()
        np.diag(a[i:]) * 2
        np.unravel_index(a.argmax(), a.shape)
        (i, ids[i] > 9) != (1, 0)
        np.add.at(x, ids // 2, a[i])
        small = ids.astype(np.uint8); np.add.at(small, ids // 2, -1); np.maximum.at(small, ids[:2], 300)
        np.add.at(small.reshape(3, 2), ids // 2, ids[:2] * 100)
        small
    """,
    "solvers": """
        np.linalg.solve(a + i * np.eye(6), z)
        np.linalg.inv(a[:2, :2].astype(np.float32))
        np.linalg.det(a[i:, i:])
    """,
    "generator": """
        rng.random() + rng.uniform(-1, i) + rng.normal(i, 2) + rng.standard_normal() + rng.lognormal()
        rng.exponential(2) + rng.gamma(i + 0.5) + rng.beta(1, 2)
        rng.poisson(20 * i)
        rng.integers(-5, 2**(20 * i))
        rng.integers(i, size=(2, 3), endpoint=True)
        rng.random(i)
        rng.choice(7)
        rng.choice([-1, 1])
        rng.choice(x, 4, p=a[i] / a[i].sum())
        rng.shuffle(x); rng.random()
        rng.permutation(5)
    """,
    "legacy": """
        np.random.rand() + np.random.random() + np.random.uniform(1, 2) + np.random.exponential(3)
        np.random.randn(2, i)
        np.random.normal(1, 2)
        np.random.randint(-5, 2**(10 * i))
        np.random.randint(3, size=4)
        np.random.choice(2, p=[0.25, 0.75])
        np.random.choice(x)
        np.random.permutation(x)
    """,
}


def looped(lines, rounds=3):
    body, logs = [], []
    for line in textwrap.dedent(lines).strip().splitlines():
        try:
            compile(line, "line", "eval")
        except SyntaxError:
            body.append(line)
        else:
            logs.append(f"log{len(logs)}")
            body.append(line if ".at(" in line else f"{logs[-1]}.append({line})")
    text = f"""def program(x, a, z, ids, rng):
    {"; ".join(f"{log} = []" for log in logs)}
    for i in range({rounds}):
{textwrap.indent(chr(10).join(body), " " * 8)}
    return {", ".join(logs)}
"""
    return run_source(text, {"__name__": "program", "np": np})["program"]


def outcome_of(function):
    """With its arguments afterwards, and the next draws."""
    rng = np.random.default_rng(0)
    args = 3 * rng.random(6), rng.random((6, 6)), rng.random(6) * 1j + 0.3, rng.permutation(6), copy.deepcopy(rng)
    np.random.seed(1)
    np.random.randn()  # which leaves a spare
    try:
        value = function(*args)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        value = repr(error)
    return value, args[:4], args[4].integers(9, size=3), np.random.randn(3)


@pytest.mark.parametrize("name", GROUPS)
def test_functions(name):
    function = looped(GROUPS[name])
    with eagerly() as outcomes:
        assert_same(outcome_of(fx.jit(function)), outcome_of(function), exactly=name == "generator")
    assert [type(each) for each in outcomes] == [tuple]


@pytest.mark.parametrize(
    "failing",
    ["rng.normal(0, 1 - i)", "1 // (2 - i)", "np.linalg.inv(a[:2, :2] * (2 - i))", "a[ids, ids + i // 2]"],
)
def test_an_error_leaves_the_generators_where_python_would(failing):
    function = looped(f"x[i] = rng.random() + np.random.randn()\n{failing}")
    with eagerly() as outcomes:
        got, expected = outcome_of(fx.jit(function)), outcome_of(function)
    assert_same(got, expected, exactly=False)
    assert outcomes and type(expected[0]) is str


def test_a_bool_is_no_extent():
    with eagerly(), pytest.raises(TypeError):
        outcome_of(fx.jit(looped("x[i] + rng.random(True)")))


def mirrored(a, x, shift):
    for i in range(len(a) - 1):
        a[i:, i] = a[i, i:] = x[i:] * i + a[i + shift, i:]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_row_and_its_column_are_one_round(shift):
    ours, theirs, x = np.ones((40, 40)), np.ones((40, 40)), np.arange(40.0)
    with eagerly():
        (loop,) = fx.jit(mirrored).explain(ours, x, shift).kernels
        fx.jit(mirrored)(ours, x, shift)
    mirrored(theirs, x, shift)
    assert_same(ours, theirs)
    assert (
        ("test_loop_functions.py", mirrored.__code__.co_firstlineno + 1) in [(f[-22:], n) for f, n in loop.parallel]
    ) == (not shift)


def turned(rows, angles):
    for i in range(len(rows)):
        rows[i, i % 3 :] *= np.exp(1j * angles[i])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_rows_of_complex_numbers_are_stored_whole(device, dtype):
    angles = np.linspace(0, 1, 50, dtype=dtype(0).real.dtype)
    ours, theirs = (np.arange(50 * 21, dtype=dtype).reshape(50, 21) for _ in range(2))
    with eagerly() as outcomes:
        fx.jit(turned, device=device)(ours, angles)
    turned(theirs, angles)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    assert outcomes
