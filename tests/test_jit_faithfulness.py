"""Programs whose aliases, types or errors are easy to miss end under `jit` as they do without it."""

import array
import operator
import tempfile
import types
import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import lu_factor
from scipy.sparse.linalg import splu

import fusion as fx
from tests.styles import assert_alike, data, on_each, outcome

PROGRAMS = []


def program(function):
    """It takes a decorator, and returns all that it observed."""
    PROGRAMS.append(function)
    return function


@program
def two_maps_of_one_file(jit):
    def mirror(source, target):
        target[:] = source[::-1] * 2

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        np.arange(1000.0).tofile(path := f"{folder}/values")
        source, target = np.memmap(path, float, "r"), np.memmap(path, float, "r+")
        jit(mirror)(source, target)
        return np.array(target)


@program
def a_mapped_file_is_known_for_one(jit):
    def doubled(x):
        if isinstance(x, np.memmap):
            x = np.array(x)
        x *= 2
        return x[0]

    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, float, "w+", shape=8)
        mapped[:] = 1
        return jit(doubled)(mapped), mapped[0], type(jit(lambda x: x[1:])(mapped))


@program
def errors_that_are_asked_for_inside(jit):
    def softmax(x):
        try:
            with np.errstate(over="raise"):
                e = np.exp(x)
        except ArithmeticError:
            e = np.exp(x - x.max())
        return e / e.sum()

    function = jit(softmax)
    return function(np.array([2.0, 1.0])), function(np.array([1000.0, 1.0]))


@program
def an_alias_deep_in_a_container(jit):
    def step(self, x):
        self.steps += 1
        before = x.copy()
        self.state[0] += 1
        return x - before

    model = types.SimpleNamespace(steps=0, state={n: np.ones(4) for n in range(300)})
    return jit(step)(model, model.state[0])


@program
def a_buffer_that_is_refilled_under_an_argument(jit):
    samples = array.array("d", [0, 0])

    def read(frame):
        louder = frame + 1
        samples[0] = 9
        return louder

    return jit(read)(np.frombuffer(samples))


@program
def a_method_of_a_compiled_class(jit):
    factors = splu(sparse.identity(4, format="csc") * 2)
    return on_each(jit(lambda u: factors.solve(u + 1)))


@program
def a_shuffle_that_is_passed_as_a_value(jit):
    def mixed(x, mix):
        y = x * 1
        mix(y)
        return y

    return on_each(jit(mixed), np.random.default_rng(0).shuffle)


@program
def a_type_that_a_method_asks_for(jit):
    class Layer:
        calls = 0

        def prepared(self, x):
            return x if type(x) is np.ndarray else np.array([x])

        def run(self, x):
            self.calls += 1
            return self.prepared(x) * 2

    return on_each(jit(Layer().run))


@program
def a_row_at_a_computed_position_is_a_view(jit):
    x = data()
    jit(lambda x: x[x[:, 0].argmax()])(x)[:] = 0
    return x


@program
def views_of_results_own_no_memory(jit):
    results = jit(lambda x: (x * 2, (x * 3)[1:], (x * 4)[:], (x * 5)[:, ::2]))(data())
    return [each.base is None for each in results]


@program
def a_view_with_gaps_keeps_them(jit):
    def run(x):
        part = (x * 2)[:, :3]
        print(end="")
        part.ravel()[0] = 99
        return part, part.strides

    return on_each(jit(run))


@program
def writes_before_an_exit(jit):
    def finish(x):
        x += 1
        raise SystemExit

    x = np.zeros(3)
    with pytest.raises(SystemExit):
        jit(finish)(x)
    return x


@program
def vectors_that_overlap_with_unlike_steps(jit):
    def spread(x):
        x[::2] = x[:6]
        return x * 2

    def mirror(grid):
        grid[:, 1] = grid[0, :4]
        grid[2, :4] = grid[:, 3]

    def copy(target, source):
        target[:] = source

    x, y, z, grid = data(12), data(12), data(12), data()
    jit(mirror)(grid)
    jit(copy)(y[::2], y[:6])
    jit(lambda target, source: np.copyto(target, source))(z[::2], z[:6])
    return jit(spread)(x), x, y, z, grid


@program
def comparisons_that_give_pythons_bool(jit):
    def compare(x, y):
        close, equal = np.allclose(x * 2, y + y), np.array_equal(x + 0, y)
        both = [*map(np.allclose, x, y)]
        return close is True, equal, close + equal, both, np.array_equal(x, y[0]), np.allclose(x * 1j, y * 1j)

    return on_each(jit(compare), data()), outcome(jit(lambda x: np.allclose(x * 2, x.T)), data())


@pytest.mark.parametrize("run", PROGRAMS)
def test_as_undecorated(run, device):
    assert_alike(run(fx.jit), run(lambda function: function))


@pytest.mark.parametrize("compare", [np.allclose, np.array_equal])
def test_a_comparison_of_whole_arrays_is_fused(device, compare):
    function, x = fx.jit(lambda x, y: compare(x * 2, y), strict=True), np.float32(data())
    assert function(x, x + x) is True and function(x, x) is False
    explanation = function.explain(x, x)
    assert [kernel.kind for kernel in explanation.kernels] == ["reduce"] and not explanation.fallbacks
    assert f"numpy.{compare.__name__} gives Python a bool" in explanation.not_replayed


@pytest.mark.parametrize(
    "function",
    [
        lambda n, x: np.polyfit(n[0], x[0] * 2, 2),
        lambda n, x: lu_factor(n * 2),
        lambda n, x: (x + 1j).astype(float) * 2,
    ],
)
def test_a_call_without_a_kernel_warns_and_prints_as_it_does_undecorated(function, capfd):
    def observe(function):
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = [function((data(6, 6) * 99).astype(int), data()) for _ in range(2)]
        return results, [each.category for each in caught], list(capfd.readouterr())

    assert_alike(observe(fx.jit(function)), observe(function))


WAYS_TO_DIVIDE = {
    "jit": lambda: fx.jit(lambda x: 1 / x),
    "strict": lambda: fx.jit(lambda x: 1 / x, strict=True),
    "a split function": lambda: fx.jit(lambda x: print(end="") or 1 / x),
    "an operator": lambda: lambda x: fx.divide(1, x),
    "an Array": lambda: lambda x: np.asarray(operator.truediv(1, fx.asarray(x))),
}


@pytest.mark.parametrize("way", WAYS_TO_DIVIDE)
def test_whoever_asks_for_floating_point_errors_gets_them(device, way):
    invert, zeros = WAYS_TO_DIVIDE[way](), np.zeros(2, np.float32)
    assert (invert(zeros + 2) == 0.5).all()
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        invert(zeros)
    with warnings.catch_warnings(action="error", category=RuntimeWarning), pytest.raises(RuntimeWarning):
        invert(zeros)
    settings = np.seterr(all="raise")
    try:
        assert outcome(invert, zeros)[0] == "FloatingPointError"
    finally:
        np.seterr(**settings)
    before = fx.stats().launches
    assert np.isinf(invert(zeros)).all() and fx.stats().launches > before
