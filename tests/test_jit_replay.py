"""A pure function is replayed, and sees every change to what it read."""

import dataclasses
import enum
import functools
import math
import pickle
import threading
import types
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from numpy import asarray, ascontiguousarray, float32, tanh
from numpy.testing import assert_allclose, assert_array_equal

import fusion as fx

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
GAIN = 2.0
OFFSETS = np.arange(4, dtype=np.float32)
SETTINGS = {"scale": 3.0, "bias": [1.0, 2.0]}
Pair = namedtuple("Pair", "first second")


def assert_replayed(function, *args, kernels=1, **kwargs):
    explanation = function.explain(*args, **kwargs)
    assert explanation.not_replayed is None, explanation
    assert len(explanation.kernels) == kernels, explanation


def assert_follows(function, *args, changes=(), kernels=1):
    """The jitted function agrees with the plain one, before and after each change."""
    jitted = fx.jit(function, strict=True)
    assert_replayed(jitted, *args, kernels=kernels)
    previous = None
    for change in (lambda: None, *changes):
        change()
        expected = function(*args)
        assert previous is None or not np.array_equal(previous, expected)
        assert_array_equal(jitted(*args), expected, strict=True)
        assert_array_equal(jitted(*args), expected, strict=True)
        previous = expected


def test_changed_globals_are_seen(monkeypatch, device):
    monkeypatch.setitem(globals(), "OFFSETS", OFFSETS.copy())
    monkeypatch.setitem(globals(), "SETTINGS", {"scale": 3.0, "bias": [1.0, 2.0]})
    changes = [
        lambda: monkeypatch.setitem(globals(), "GAIN", 5.0),
        lambda: OFFSETS.__setitem__(1, 9),
        lambda: monkeypatch.setitem(globals(), "OFFSETS", OFFSETS + 1),
        lambda: SETTINGS.update(scale=4.0),
        lambda: SETTINGS["bias"].__setitem__(1, 7.0),
    ]
    assert_follows(lambda x: x * GAIN + OFFSETS * 2 + SETTINGS["scale"] * SETTINGS["bias"][1], X, changes=changes)


def test_equal_constants_of_other_types_and_signs_are_told_apart():
    multiply = fx.jit(lambda x, k: x * k)
    x = np.array([1, 2], np.int8)
    for k in (1, 1.0, True, 0.0, -0.0, np.float32(1), np.int16(1), math.nan):
        result = multiply(x, k)
        assert_array_equal(result, x * k, strict=True)
        assert_array_equal(np.signbit(result), np.signbit(x * k))


def test_changed_cells_defaults_and_helpers_are_seen():
    shift, weights = 1.0, np.ones(4, np.float32)

    def helper(x, scale=np.ones(1, np.float32)):  # noqa: B008
        return x * scale * helper.gain

    def move():
        nonlocal shift
        shift = 3.0

    helper.gain = 1.0
    changes = [
        move,
        lambda: weights.fill(2),
        lambda: helper.__defaults__[0].fill(3),
        lambda: setattr(helper, "gain", 4),
    ]
    assert_follows(lambda x: helper(x + shift) * weights, X, changes=changes)


class Layer:
    floor = -1.0

    def __init__(self):
        self.weights = np.arange(4, dtype=np.float32)
        self.options = types.SimpleNamespace(gain=2.0)

    @property
    def doubled(self):
        return self.weights * 2

    @staticmethod
    def squared(x):
        return x * x

    def activate(self, x):
        return np.maximum(self.squared(x) - 9, self.floor)

    def __call__(self, x):
        return self.activate(x * self.doubled) * self.options.gain

    @fx.jit
    def forward(self, x, *, shift=0.0):
        return self(x) + shift

    @fx.jit
    def train(self, gradient):
        self.weights -= 0.5 * gradient


def test_changed_attributes_are_seen(monkeypatch):
    layer = Layer()
    changes = [
        lambda: layer.weights.fill(3),
        lambda: setattr(layer, "weights", layer.weights + 1),
        lambda: setattr(layer.options, "gain", 5.0),
        lambda: monkeypatch.setattr(Layer, "floor", 0.5),
        lambda: setattr(layer, "floor", 2.0),
        lambda: monkeypatch.setattr(Layer, "activate", lambda self, x: -x),
        lambda: setattr(layer, "activate", lambda x: x + 1),
    ]
    assert_follows(layer, X, changes=changes)


def test_methods():
    one, other = Layer(), Layer()
    other.weights = other.weights + 1
    for layer in (one, other, one):
        assert_array_equal(layer.forward(X, shift=1.0), layer(X) + 1)
    assert_replayed(one.forward, X)
    assert fx.validate(one.forward, X) == fx.Spec((3, 4), "float32")
    weights = one.weights
    assert_replayed(one.train, X[0])
    one.train(X[0])
    assert one.weights is weights
    assert_array_equal(weights, np.arange(4, dtype=np.float32) - 0.5 * X[0])


@dataclasses.dataclass(frozen=True)
class State:
    position: np.ndarray
    speed: np.ndarray
    step: float = 0.5

    def moved(self):
        return self.position + self.speed * self.step * GAIN


def test_nested_arguments_and_results(device):
    def function(state, pair, options, *, extra):
        first, second = pair
        moved = dataclasses.replace(state, position=state.moved())
        return {"state": moved, "rest": [Pair(first * options["k"], pair.second + extra[0]), (State(first, second), 3)]}

    jitted = fx.jit(function, strict=True)
    for k in (2, 3):
        args = State(X * k, X + 1), Pair(X, X - k), {"k": k}
        assert_replayed(jitted, *args, extra=[X])
        result, expected = jitted(*args, extra=[X]), function(*args, extra=[X])
        assert type(result["state"]) is State and result["state"].speed is args[0].speed
        assert type(result["rest"][0]) is Pair and result["rest"][1][1] == 3 and result["rest"][1][0].position is X
        assert_array_equal(result["state"].position, expected["state"].position, strict=True)
        assert_array_equal(result["rest"][0], expected["rest"][0])


def test_a_global_that_a_dataclass_method_reads_is_seen(monkeypatch):
    assert_follows(lambda s: s.moved(), State(X, X), changes=[lambda: monkeypatch.setitem(globals(), "GAIN", 7.0)])


def test_containers_updated_in_place_keep_their_identity():
    @fx.jit(strict=True)
    def descend(parameters, gradients):
        for name in parameters:
            parameters[name] -= gradients[name]
        return parameters

    parameters = {"a": X.copy(), "b": X + 1}
    assert_replayed(descend, parameters, {"a": X, "b": X})
    assert descend(parameters, {"a": X, "b": X}) is parameters
    assert_array_equal(parameters["b"], X + 1 - X)


def test_names_that_numpys_hooks_miss(device):
    table = np.arange(256, dtype=np.float32) ** 2

    def function(x, codes):
        import numpy

        out = np.zeros(x.shape, np.float32)
        out[:] = numpy.float32(asarray(x, dtype=np.float64)) + table[codes]
        return ascontiguousarray(float32(out).T) * np.asarray([1, 2, 3], np.float32)

    jitted, codes = fx.jit(function, strict=True), np.arange(12, dtype=np.uint8).reshape(3, 4)
    assert_replayed(jitted, X, codes)
    assert_array_equal(jitted(X, codes), function(X, codes), strict=True)
    assert jitted(X, codes).flags.c_contiguous


def test_stand_ins_answer_as_what_they_stand_for():
    def function(x, kind):
        total = x.sum()
        answers = isinstance(x, np.ndarray), type(x) is np.ndarray, isinstance(total, np.floating), np.isscalar(total)
        kept = total
        total += 1
        return answers, x.dtype.type is np.float32, kind is np.float32, x.dtype == np.float32, kept, total

    jitted, ones = fx.jit(function, strict=True), np.ones(4, np.float32)
    assert jitted(ones, np.float32) == function(ones, np.float32)
    assert type(jitted(ones, np.float32)[-1]) is np.float32


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


def test_functions_enums_and_partials_as_arguments():
    def function(x, activation, mode):
        return activation(x) if mode is Mode.UP else -activation(x) * mode.value

    jitted = fx.jit(function, strict=True)
    for activation in (np.abs, lambda v: v * 2, functools.partial(np.clip, a_min=0, a_max=1), fx.relu):
        for mode in Mode:
            assert_replayed(jitted, X, activation, mode)
            assert_array_equal(jitted(X, activation, mode), function(X, activation, mode))


def test_constants_are_folded_and_never_shared():
    def function(x):
        window = np.exp(-(np.linspace(-1, 1, 3) ** 2))
        window /= window.sum()
        marks = np.eye(2)
        np.fill_diagonal(marks, 5)
        return sum(window[n] * x[:, n : n + 2] for n in range(int(np.arange(3).sum()))), marks

    jitted = fx.jit(function, strict=True)
    assert jitted.explain(X).not_replayed is None
    for _ in range(2):
        smooth, marks = jitted(X)
        assert_allclose(smooth, function(X)[0], 1e-14)
        assert_array_equal(marks, 5 * np.eye(2))
        marks += 1


def test_nested_jit_is_one_kernel_and_the_outermost_decides():
    inner = fx.jit(lambda x: tanh(x) * 2, device="opencl:99")
    outer = fx.jit(lambda x: fx.add(inner(x), 1, device="opencl:99"), device="cpu", strict=True)
    assert_replayed(outer, X)
    assert_allclose(outer(X), np.tanh(X) * 2 + 1, atol=1e-6)


def test_the_same_array_twice(device):
    def function(a, b):
        a += 1
        return a * b, a is b

    jitted = fx.jit(function)
    for make in (lambda x: (x, x.copy()), lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x, x.copy())):
        ours, theirs = make(X.copy()), make(X.copy())
        result, expected = jitted(*ours), function(*theirs)
        assert_array_equal(result[0], expected[0])
        assert result[1] == expected[1]
        assert_array_equal(ours, theirs)


def test_results_alias_what_numpys_would(device):
    def function(x):
        y = x + 1
        return x, x[1], y, y, y.T

    x = X.copy()
    same, row, y, again, transposed = fx.jit(function)(x)
    assert same is x and np.shares_memory(row, x) and y is again and np.shares_memory(y, transposed)
    assert_array_equal(transposed, (X + 1).T)


def test_read_only_arguments_are_refused_as_in_numpy():
    def function(x):
        x += 1

    jitted, x = fx.jit(function), X.copy()
    jitted(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jitted(x)
    assert_array_equal(x, X + 1)


@pytest.mark.parametrize("kind", ["big-endian", "unaligned", "gaps"])
def test_writes_reach_awkward_arguments(kind, device):
    def function(x):
        x[1:] *= 2
        return x + 1

    backing = np.zeros(200, np.uint8)
    x = {
        "big-endian": np.empty(12, ">f4"),
        "unaligned": backing[1:49].view(np.float32),
        "gaps": backing.view(np.float32)[46::-4],
    }[kind]
    x[:] = X.ravel()
    expected = X.flatten()
    assert_array_equal(fx.jit(function, strict=True)(x), function(expected))
    assert_array_equal(x, expected)


def test_ten_thousand_rounds_reuse_a_few_kernels():
    def simulate(u, v):
        for _ in range(10_000):
            u, v = u + 0.001 * v, v - 0.001 * u
        return u, v

    jitted, before = fx.jit(simulate, strict=True), fx.stats()
    assert_array_equal(jitted(X, X + 1), simulate(X, X + 1))
    after = fx.stats()
    assert after.compiles + after.cache_loads - before.compiles - before.cache_loads <= 12
    assert after.launches - before.launches == 1


def test_a_stencil_loop_in_place(device):
    def diffuse(u):
        for _ in range(300):
            u[1:-1] += 0.25 * (u[2:] + u[:-2] - 2 * u[1:-1])

    ours, theirs, before = X.flatten() ** 2, X.flatten() ** 2, fx.stats()
    fx.jit(diffuse, strict=True)(ours)
    diffuse(theirs)
    assert_array_equal(ours, theirs)
    assert fx.stats().compiles - before.compiles <= 6


def test_threads_share_a_function(device):
    function, failures = fx.jit(lambda x, k: x * k + 1), []

    def work(k):
        for size in range(2, 40):
            x = np.arange(size, dtype=np.float32)
            if not np.array_equal(function(x, float(k)), x * k + 1):
                failures.append((k, size))

    threads = [threading.Thread(target=fx.use_device(device)(work), args=(k,)) for k in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


@fx.jit(fastmath=True)
def importable(x):
    return x * 2


def test_pickling_and_metadata():
    assert pickle.loads(pickle.dumps(importable)) is importable
    assert pickle.loads(pickle.dumps(fx.tanh)) is fx.tanh
    assert_array_equal(pickle.loads(pickle.dumps(fx.jit(np.negative)))(X), -X)
    assert importable.__name__ == "importable" and importable.__wrapped__(3) == 6


def test_misuse_of_jit_is_named():
    with pytest.raises(TypeError, match="options go by keyword"):
        fx.jit("gpu")
    with pytest.raises(fx.DeviceError, match="unknown device 'cuda'"):
        fx.jit(device="cuda")
    with pytest.raises(TypeError, match="Spec has no data"):
        importable(fx.Spec(3, "float32"))
    with pytest.raises(TypeError, match="missing 1 required"):
        importable()


class ScaledLayer(Layer):
    def activate(self, x):
        return np.ndarray.flatten(super().activate(x)) * 2


def test_super_ordered_dicts_and_sets(monkeypatch):
    layer, weights, enabled = ScaledLayer(), OrderedDict(shift=X[0].copy()), {"shift"}
    changes = [
        lambda: weights["shift"].fill(3),
        lambda: monkeypatch.setattr(Layer, "activate", lambda self, x: -x),
        enabled.clear,
    ]
    assert_follows(lambda x: layer(x + weights["shift"] * ("shift" in enabled)), X, changes=changes)
