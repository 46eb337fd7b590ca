"""Where traced arrays meet untraced ones, libraries and plain Python, a call still does what it does undecorated."""

import copy
import dataclasses
import inspect
import json
import math
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx

X = np.linspace(-2, 3, 12).reshape(3, 4)
LARGE = np.arange(1 << 18, dtype=np.float32).reshape(1024, 256) % 7


def assert_alike(function, *args):
    jitted = fx.jit(function)
    for _ in range(2):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        result, expected = jitted(*ours), function(*theirs)
        assert type(result) is type(expected)
        np.testing.assert_equal((result, ours), (expected, theirs))


def centring_a_grid(x):
    _, columns = np.mgrid[0:3.0, 0:4.0]
    view = np.asarray(columns)
    view -= 1.5
    return x * columns


def filling_real_parts(x):
    z = np.zeros(4, complex)
    np.real(z)[:] = np.arange(4)
    return abs(z) * x


def writing_beneath_a_view_in_another_dtype(x):
    k = np.array([1.0, 2.0])
    raw = k.view(np.uint8)
    k[0] = 0
    return raw.sum() * x


def scattering_beneath_a_computed_row(x):
    table = np.arange(6.0).reshape(2, 3)
    row = table[x[0, :2].argmax()]
    table[[0, 1], [0, 0]] = -1
    return row + 0


def jittering_rows(x):
    rng = np.random.default_rng(0)
    return np.apply_along_axis(lambda row: row.__iadd__(rng.normal()), 1, x)


def copying_unless_converted(x):
    y = np.asarray_chkfinite(x)
    y = y.copy() if y is x else y
    y -= 1
    return y


def copying_unless_reshaped(x):
    for y in (np.atleast_2d(x), np.squeeze(x), np.broadcast_arrays(x, x[0])[0]):
        y = y.copy() if y is x else y
        y -= 1
    return y


def copying_a_view(x):
    y = x * 2
    z = y.T.copy() if y.T.base is not None else y.T
    z += 1
    return y, y.base is None


class Curves(dict):
    def __call__(self):
        raise AssertionError


CURVES = Curves(steep=np.square)


@dataclasses.dataclass
class Summary:
    largest: float


@pytest.mark.parametrize(
    "function",
    [
        centring_a_grid,
        filling_real_parts,
        writing_beneath_a_view_in_another_dtype,
        scattering_beneath_a_computed_row,
        jittering_rows,
        copying_unless_converted,
        copying_unless_reshaped,
        copying_a_view,
        lambda x: CURVES["steep"](x),
        lambda x: [hasattr(x, name) for name in ("__call__", "__name__", "mro", "shape", "cumsum")],
        lambda x: np.linalg.diagonal(x * 2).flags.writeable,
        lambda x: copy.deepcopy(x.max()),
        lambda x: json.JSONEncoder().encode(dataclasses.asdict(Summary(x.max()))),
        lambda x: slice((x[0] > -1).argmax(), None),
        lambda x: np.random.default_rng((x > 0).sum()).permutation((x > 1).sum()),
        lambda x: math.trunc(x.max()),
        lambda x: x.__array_namespace__().max(x),
        lambda x: (x.flags["W"], x.T.flags["F"]),
        lambda x: (x[0, 0] * np.inf) ** 0.5,
    ],
)
def test_as_undecorated(function):
    assert_alike(function, X)


def test_an_update_of_an_untraced_neighbour_runs_once():
    def step(position, velocity):
        position += velocity

    particles = np.zeros(5, [("position", "f8"), ("velocity", "f4")])
    particles["velocity"] = 1
    fx.jit(step)(particles["position"], particles["velocity"])
    assert_array_equal(particles["position"], 1)
    z = np.array([2 + 1j, 3 + 1j])
    fx.jit(step)(z, z.real)
    assert_array_equal(z, [4 + 1j, 6 + 1j])


def test_a_view_of_all_of_an_argument_is_not_the_argument(device):
    def frozen(x):
        view = x.view()
        view.flags.writeable = False
        return view

    x = np.ones(6)
    assert not fx.jit(frozen)(x).flags.writeable and x.flags.writeable
    flat = fx.jit(lambda x: x.reshape(-1))(x)
    assert flat is not x and flat.base is x


def test_a_number_in_a_frame_is_a_number():
    pd = pytest.importorskip("pandas")

    def summarise(x):
        frame = pd.DataFrame({"a": x[0]})
        frame["largest"] = x.max()
        return frame.iloc[x[0].argmax()].to_numpy()

    assert_alike(summarise, X)


@pytest.mark.parametrize(("value", "error"), [(np.nan, ValueError), (1e30, OverflowError)])
def test_a_number_that_an_integer_cannot_hold(device, value, error):
    def store(x):
        counts = np.zeros(2, np.int64)
        counts[0] = x.max()
        return counts

    def cast(x):
        counts = np.zeros(2, np.int8)
        counts[counts == 0] = x.max()
        return counts

    assert_alike(store, X)
    assert_alike(cast, X + 300)
    for function in (store, fx.jit(store, strict=True)):
        with pytest.raises(error):
            function(np.full((3, 4), value))


def test_a_bad_index_raises_even_if_its_element_is_not_used(device):
    def unused(x, ids, total):
        x[ids]
        total += 1

    x, total = np.ones(3), np.zeros(3)
    for function in (unused, lambda x, ids, _: x[ids][:1], lambda x, ids, _: (x[ids], x + 1)[1]):
        jitted = fx.jit(function, strict=True)
        with pytest.raises(IndexError, match="9 is out of bounds"):
            jitted(x, np.array([0, 9]), total)
        assert not total.any()
        assert_alike(function, x, np.array([0, 2]), total)


def test_a_compiled_function_gets_numpys_arrays():
    def factorise(x):
        from scipy.linalg import lu

        return lu(x * x)

    assert_alike(factorise, X)
    assert_alike(pytest.importorskip("scipy.linalg").lu, LARGE[:256])


def test_memory_whose_owner_is_its_own_base():
    class Owner(bytearray):
        base = property(lambda self: self)

    assert_array_equal(fx.add(np.frombuffer(Owner(16)), 1), [1, 1])


def test_a_change_of_class_is_seen():
    class On:
        def gate(self, x):
            return x

    class Off:
        def gate(self, x):
            return -x

    state = On()
    gated = fx.jit(lambda x: state.gate(x) * 2)
    assert_array_equal(gated(X), X * 2)
    state.__class__ = Off
    assert_array_equal(gated(X), X * -2)


def test_a_memmap_can_be_flushed(tmp_path):
    def fill(mapped):
        mapped[:] = 1
        mapped.flush()

    fx.jit(fill)(np.memmap(tmp_path / "data", np.float64, "w+", shape=4))
    assert_array_equal(np.fromfile(tmp_path / "data"), np.ones(4))


def test_many_containers_without_arrays():
    assert_alike(lambda x, edges: x[np.array(edges)[:, 0]], X, [(n % 3, n % 2) for n in range(12_000)])


def test_a_jitted_method_is_like_any_other():
    class Model:
        @fx.jit
        def curve(self, t, rate):
            """Decay."""
            return np.exp(-rate * t)

    model = Model()
    assert str(inspect.signature(model.curve)) == "(t, rate)"
    assert (model.curve.__name__, model.curve.__doc__) == ("curve", "Decay.")
    assert len({model.curve, model.curve, Model().curve}) == 2


def test_a_lazy_view_in_a_dtype_without_kernels_refuses_writes(device):
    with pytest.raises(ValueError, match="read-only"):
        fx.asarray(np.zeros(2, np.float32)).view("S4")[:] = b"1"


def test_a_large_untraced_operand_is_read_before_it_changes(device):
    def update(x):
        time.time()
        table = np.sort(LARGE.tolist())  # from a list, so not traced
        product = x * table
        view = np.atleast_2d(x, table)[1]
        x += table[::-1]
        table[:] = 0
        return product + x, view.sum() if device == "cpu" else None

    assert_alike(update, LARGE.astype(np.float64))


def halving(x):
    while x.max() > 1:
        x = x / 2
    return x


def running_total(x):
    for n in range(1, 2000):
        x[n] += float(str(x[n - 1]))


def halving_aloud(x):
    while float(str(x.max())) > 1:
        x = x / 2
    return x


@pytest.mark.real_costs
@pytest.mark.parametrize(("function", "x"), [(halving_aloud, X), (running_total, LARGE.ravel())])
def test_loops_that_need_python_and_gain_nothing_run_in_numpy(function, x):
    before = fx.stats().launches
    assert_alike(function, x)
    assert fx.stats().launches == before


@pytest.mark.real_costs
def test_a_loop_over_small_arrays_has_kernels_on_request():
    assert "runs as written" in str(fx.jit(halving_aloud).explain(X))
    before = fx.stats().launches
    assert_array_equal(fx.jit(halving_aloud, strict=True)(X), X / 4)
    assert fx.stats().launches - before == 5  # three tests and two rounds


def test_a_loop_over_single_elements_that_needs_python_is_a_fallback():
    x = LARGE.ravel()
    explanation = fx.jit(running_total).explain(x)
    assert not explanation.kernels and "single elements" in explanation.fallbacks[0].reason
    with pytest.raises(fx.UnsupportedError, match="single elements"):
        fx.jit(running_total, strict=True)(x.copy())


@pytest.mark.real_costs
def test_a_loop_over_large_arrays_is_fused_and_explained():
    *test, step = fx.jit(halving).explain(LARGE).kernels
    assert {kernel.kind for kernel in test} == {"reduce"} and step.operations == ("divide",)
    before = fx.stats().launches
    assert_array_equal(fx.jit(halving)(LARGE), LARGE / 8)
    assert fx.stats().launches - before == 4 * len(test) + 3


@pytest.mark.real_costs
def test_boundaries_do_not_stop_a_time_loop_from_being_compiled(recordings):
    def advance(u):
        for _ in range(400):
            u[1:-1] = 0.5 * (u[2:] + u[:-2])
            u[0], u[-1] = 0, 1

    u, before = LARGE.ravel(), fx.stats().launches
    assert_alike(advance, u)
    assert fx.stats().launches - before >= 2 * 400 and len(recordings) <= 8
    assert fx.is_supported(advance, u)


def writing_from_a_callback(x):
    y = x * 2

    def visit(row):
        y[1] += 7
        return row.sum()

    return np.apply_along_axis(visit, 1, y), y


def keeping_from_a_callback(x):
    y, rows = x * 2, []
    np.apply_along_axis(lambda row: rows.append(row) or 0, 1, y)
    y += 1
    return rows[0] + 0


@pytest.mark.parametrize("function", [writing_from_a_callback, keeping_from_a_callback])
def test_a_callback_sees_the_array_itself(function):
    assert_alike(function, X)


@pytest.mark.parametrize("name", ["stack", "hstack", "column_stack"])
def test_an_operator_that_visits_elements_gives_a_numpy_array(name):
    values = np.arange(300.0)
    result = getattr(fx, name)(values)
    assert type(result) is np.ndarray
    assert_array_equal(result, getattr(np, name)(values), strict=True)


@pytest.mark.parametrize("upload", [lambda x: fx.asarray(x), lambda x: [fx.asarray(x) for _ in range(2)].pop()])
def test_new_arrays_go_to_the_device_of_the_call(device, upload):
    with fx.use_device(device):
        assert fx.jit(upload, device="cpu")(X).device == "cpu"
