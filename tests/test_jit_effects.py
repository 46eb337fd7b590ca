"""Functions that cannot be replayed, or fused throughout, still do exactly what they do undecorated."""

import contextlib
import copy
import dataclasses
import hashlib
import math
import random
import time

import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

import fusion as fx

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
CALLS = 0
LAST = None
SHARED = np.zeros(4, np.float32)


def assert_same(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(result, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert_array_equal(result, expected, strict=True)


def assert_agrees(function, *args):
    jitted = fx.jit(function)
    for _ in range(2):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(jitted(*ours), function(*theirs))
        assert_same(ours, theirs)
    return jitted.explain(*args)


def test_a_branch_on_data(device):
    def function(x):
        y = x * 2 + 1
        if y.max() > 0:
            return y * 3 - 1
        return -y

    assert_agrees(function, -abs(X) - 1)
    explanation = assert_agrees(function, X)
    reason = explanation.not_replayed
    assert "branch" in reason.reason and reason.line == "if y.max() > 0:" and reason.filename == __file__
    assert len(explanation.kernels) == 2 and reason.line in str(explanation) and not explanation.fallbacks
    before = fx.stats().launches
    assert_same(fx.jit(function, strict=True)(X), function(X))
    assert fx.stats().launches - before == 2


def test_the_work_around_an_unknown_function_is_fused(device):
    def function(x):
        return scipy.ndimage.minimum_filter(np.unwrap(x * -2 + 1) * 3 - 1, 2)

    explanation = assert_agrees(function, X)
    assert [kernel.kind for kernel in explanation.kernels] == ["map", "map"]
    assert "numpy.unwrap" in explanation.fallbacks[0] and "minimum_filter" in explanation.fallbacks[1]
    assert not fx.is_supported(fx.jit(function), X)
    assert fx.validate(fx.jit(function), fx.Spec((5, 2), "float32")) == fx.Spec((5, 2), "float32")


def sort_in_place(x):
    before = x * 2
    x[::-1].sort(axis=0)
    return before, x + 1


def scatter(x):
    before = x + 1
    x[[0, 2], [1, 1]] = 7
    np.add.at(x, (0, 0), 1)
    np.fill_diagonal(x, 9)
    np.subtract.accumulate(x, 0, None, x)
    return before, x * 2


def through_foreign_views(x):
    y = x + 1
    before = y * 2
    np.rot90(y)[0] = 5
    middle = y + 0
    y.view(np.int32)[0] = 0
    y.flat[5] = 8
    return before, middle, y * 1


def element_loop(x):
    out = np.zeros(600)
    for n in range(1, 600):
        out[n] = float(str(out[n - 1])) * 0.5 + x[n % 3, 0]
    return out * 2


def until_converged(x):
    while (x > 0.01).any():
        x = x * 0.75
    return x


def caught_index_error(x):
    try:
        return x[(x[0] * 100).astype(np.int64)]
    except IndexError:
        return x - 1


def swallowing(x):
    try:
        return x * float(x.max())
    except:  # noqa: E722
        return x


FALLING_BACK = [
    sort_in_place,
    scatter,
    through_foreign_views,
    element_loop,
    lambda x: (np.fft.fft(x * 2).real + 1, abs(x * 1j)),
    lambda x: (x.astype(object) * 2, (x + 1).astype("U5")),
    lambda x: (x[x > 0] * 2, np.nonzero(x > 0), np.unique(x > 0)),
    lambda x: (x + 1).tolist(),
    lambda x: hashlib.sha256(x * 2).hexdigest(),
    lambda x: (np.median(x + 1, axis=0) * 2, np.linalg.svd(x)[1] + 0, np.allclose(x, x + 0)),
    lambda x: np.vectorize(lambda v: v + 1)(x * 2),
    lambda x: np.apply_along_axis(lambda row: row[::-1] * 2, 1, x + 1),
    lambda x: (np.ma.masked_less(x + 1, 0) * x).filled(-1),
]


@pytest.mark.parametrize("function", FALLING_BACK)
def test_fallbacks_are_right_and_reported(function):
    assert assert_agrees(function, X).fallbacks


ONLY_SPLIT = [
    until_converged,
    swallowing,
    lambda x: [1, 2, 3, 4][x[0].argmax()] * x[: x[0].argmax()],
    lambda x: (x * math.sqrt(x.max()), int(x.min()), f"{x.max():.2f}", round(x.max()), max(x[0])),
]


@pytest.mark.parametrize("function", ONLY_SPLIT)
def test_a_number_that_python_needs_is_no_fallback(function):
    explanation = assert_agrees(function, X)
    assert explanation.kernels and explanation.not_replayed and not explanation.fallbacks


@pytest.mark.parametrize("function", [sort_in_place, scatter, through_foreign_views, caught_index_error])
def test_fallbacks_that_write_on_every_device(function, device):
    assert_agrees(function, X)


def test_arguments_of_a_dtype_without_kernels():
    explanation = assert_agrees(lambda t, x: t * (x * 2 + 1), np.full(X.shape, 60, "timedelta64[s]"), X)
    assert "timedelta64" in explanation.fallbacks[0] and len(explanation.kernels) == 1


def test_a_loop_that_tests_its_data_does_not_compile_each_round():
    def relax(x):
        while True:
            new = x * 0.97 + 0.01
            change = abs(new - x).max()
            x = new
            if change < 1e-6:
                return x

    before = fx.stats()
    assert_array_equal(fx.jit(relax)(X), relax(X))
    after = fx.stats()
    assert after.launches - before.launches == 1
    assert after.compiles + after.cache_loads - before.compiles - before.cache_loads <= 6


@pytest.mark.parametrize(
    "noise",
    [
        lambda rng: np.random.rand(4),
        lambda rng: rng.random(4),
        lambda rng: np.random.default_rng().random(),
        lambda rng: random.random(),
        lambda rng: time.perf_counter(),
    ],
)
def test_random_numbers_and_clocks_are_not_frozen(noise):
    function, rng = fx.jit(lambda x, rng: x * 2 + noise(rng), strict=True), np.random.default_rng(0)
    x = X.astype(np.float64)
    assert not np.array_equal(function(x, rng), function(x, rng))
    explanation = function.explain(x, rng)
    assert [each.operations for each in explanation.kernels] == [("multiply",), ("add",)]
    assert "every call" in str(explanation)


def test_a_seeded_generator_advances_once_a_call():
    function = fx.jit(lambda x, rng: x + rng.normal(size=4))
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    for _ in range(3):
        assert_array_equal(function(X, ours), X + theirs.normal(size=4))


def test_side_effects_happen_once_a_call(capsys, monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    log, count, counts = [], 0, {"n": 0}

    def to_global(x):
        global CALLS, LAST
        CALLS += 1
        LAST = x * 2

    def to_cell(x):
        nonlocal count
        count += 1

    def to_attribute(x):
        to_attribute.calls += 1

    def to_dict(x):
        counts["n"] += 1

    to_attribute.calls = 0
    for function in (to_global, to_cell, to_attribute, to_dict, lambda x: log.append(x + 1), lambda x: print("hi")):
        jitted = fx.jit(function)
        for _ in range(3):
            jitted(X)
    assert (CALLS, count, to_attribute.calls, counts["n"], len(log)) == (3, 3, 3, 3, 3)
    assert capsys.readouterr().out == "hi\n" * 3
    assert_same(LAST, X * 2)
    assert_same(log, [X + 1] * 3)


@dataclasses.dataclass
class Momentum:
    velocity: np.ndarray
    steps: int = 0


class Optimiser:
    def __init__(self):
        self.velocity = np.zeros_like(X)
        self.history = []

    @fx.jit
    def step(self, weights, gradient):
        self.velocity = 0.5 * gradient + 0.5 * self.velocity
        self.history.append({"loss": (gradient * gradient).max(), "pair": (gradient + 1, 1)})
        weights -= self.velocity


def test_state_that_a_call_leaves_is_plain_numpy(device):
    optimiser, weights = Optimiser(), X.copy()
    optimiser.step(weights, X)
    optimiser.step(weights, X)
    assert_same(optimiser.velocity, 0.5 * X + 0.25 * X)
    assert_same(weights, X - 0.5 * X - optimiser.velocity)
    assert_same(optimiser.history[1]["loss"], np.float32(9))
    assert_same(optimiser.history[0]["pair"], (X + 1, 1))


def test_changes_to_containers_reach_the_caller():
    def function(state, items, named):
        state.velocity = state.velocity * 2
        state.steps += 1
        items.append(items.pop(0) + 1)
        named["new"] = named.pop("old") * 3
        return [state, items]

    state, items, named = Momentum(X), [X, X * 2], {"old": X}
    result = fx.jit(function)(state, items, named)
    assert result[0] is state and result[1] is items and state.steps == 1 and list(named) == ["new"]
    assert_same([state.velocity, *items, named["new"]], [X * 2, X * 2, X + 1, X * 3])


def test_an_argument_that_is_also_reached_another_way():
    class Holder:
        def spoil(self):
            self.array[0] = random.randint(50, 50)

    def by_object(x, holder):
        y = x * 2
        holder.spoil()
        return y, x + 0

    def by_global(x):
        y = x * 2
        SHARED[0] += 1
        return y, x + 0

    holder = Holder()
    holder.array = np.ones(4)
    assert_array_equal(fx.jit(by_object)(holder.array[:2], holder), [[2, 2], [50, 1]])
    SHARED[:] = 1
    assert_array_equal(fx.jit(by_global)(SHARED), [[2, 2, 2, 2], [2, 1, 1, 1]])


def test_an_error_leaves_the_writes_that_came_before_it(device):
    def function(x, y, ids):
        x += 1
        picked = x[ids]
        y += 1
        return picked + np.ones(7)

    for ids, error, written in ((np.array([0]), ValueError, 1), (np.array([99]), IndexError, 0)):
        x, y = X.copy(), X.copy()
        with pytest.raises(error):
            fx.jit(function)(x, y, ids)
        assert_same((x, y), (X + 1, X + written))


def test_a_bad_index_in_a_replay_stops_the_writes_after_it(device):
    @fx.jit(strict=True)
    def function(x, y, ids):
        x += 1
        y += x[ids]

    x, y = X.copy(), X.copy()
    with pytest.raises(IndexError, match="index 99 is out of bounds for axis 0 with size 3"):
        function(x, y, np.array([0, 99, 1]))
    assert_same((x, y), (X + 1, X))


def test_returned_closures_generators_and_objects():
    class Box:
        def __init__(self, value):
            self.value = value

    def function(x):
        y = x * 2
        return Box(y + 1), (lambda: np.asarray(y) + 1), (row * 2 for row in y)

    x = X.copy()
    box, closure, rows = fx.jit(function)(x)
    x[:] = 0
    assert_same([box.value, closure()], [X * 2 + 1] * 2)
    assert_array_equal(list(rows), X * 4)


def test_masked_arrays_keep_their_masks():
    result = fx.jit(lambda x: x * 2)(np.ma.array([1, 2], mask=[False, True]))
    assert type(result) is np.ma.MaskedArray and result.tolist() == [2, None]


def test_explain_changes_and_runs_nothing(device):
    def function(x):
        x += 1
        with contextlib.suppress(ValueError):
            return np.unwrap(x) * 2

    x, before = X.copy(), fx.stats()
    assert len(fx.jit(function).explain(x).kernels) == 2
    assert fx.stats() == before
    assert_allclose(x, X)
