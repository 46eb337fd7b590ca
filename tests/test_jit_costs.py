"""What a jitted function keeps, records, runs and moves. All is counted, and nothing timed."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusion as fx
from bench.programs import effects, library, loops
from fusion.gpu_kernels.backend import OpenCLBackend

X = np.linspace(0, 1, 1000, dtype=np.float32)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Model:
    def __init__(self, size):
        self.weights, self.steps = np.ones(size, np.float32), 0

    def whole(self, x):
        return (self.weights * x).sum()

    def split(self, x):
        self.steps += 1
        self.weights += self.whole(x) * np.sort(x)

    def looping(self, x):
        while self.whole(x) > 1:
            self.weights *= 0.25

    def closure(self, x):
        def scaled(y):
            return self.weights * y

        self.steps += 1
        return [scaled(each) for each in (x, x + 1)]

    def caught(self, x):
        try:
            return self.weights * x[1:]
        except ValueError:
            return x * 2

    def failing(self, x):
        return self.weights * x[1:]


@pytest.mark.parametrize("name", ["whole", "split", "looping", "closure", "caught", "failing"])
def test_dead_arguments_are_freed_at_once(device, name, no_collector):
    function = fx.jit(getattr(Model, name))
    for size in (10, 10, 11):
        model, x = Model(size), np.ones(size, np.float32)
        references = [weakref.ref(each) for each in (model, model.weights, x)]
        try:
            function(model, x)
        except ValueError:
            assert name == "failing"
        del model, x
        assert [each() for each in references] == [None] * 3


def traced(call):
    """The bytes that are still held after the call, and the most that were during it."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_the_constants_of_a_loop_do_not_pile_up():
    @fx.jit
    def bank(x, count):
        total = np.zeros_like(x)
        for k in range(count):
            total += x * np.sin(np.linspace(0, k, len(x)))
        return total

    x = np.ones(1 << 18)
    bank(x, 2)
    assert traced(lambda: bank(x, 150))[1] < 30 * x.nbytes


def test_the_constants_of_each_length_are_not_all_kept():
    window, x = fx.jit(lambda x: x * np.hanning(len(x))), np.ones(1 << 20)
    window(x)
    assert traced(lambda: [window(x[start:]).size for start in range(24)])[0] < 10 * x.nbytes


def calls_in(function, *args, warm=True):
    """How many functions, Python's and compiled, a call runs."""
    events = []
    for _ in range(3 * warm):
        function(*args)
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_call_does_not_look_through_a_container_that_it_indexes_or_appends_to():
    def costs(size):
        table, history = {n: n for n in range(size)}, [np.ones(2) for _ in range(size)]
        look_up, remember = fx.jit(lambda x: x * table[3]), fx.jit(lambda x, history: history.append(x * 2))
        counts = calls_in(look_up, X), calls_in(remember, X, history)
        assert traced(lambda: (look_up(X), remember(X, history)))[1] < 10 * X.nbytes
        return counts

    assert costs(50_000) == costs(10)


def diffuse(u, steps):
    for _ in range(steps):
        u = u + 0.25 * (np.roll(u, 1) - u)
    return u


def test_a_long_loop_is_not_unrolled_for_each_count(recordings):
    function = fx.jit(diffuse)
    for steps in (3000, 3001, 3002):
        before = len(recordings)
        assert_array_equal(function(X, steps), diffuse(X, steps))
    assert len(recordings) == before <= 12
    assert len(str(function.explain(X, 3000)).splitlines()) < 30


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@pytest.mark.real_costs
def test_a_recursion_without_arrays_is_neither_unrolled_nor_split_throughout():
    first = calls_in(fx.jit(fibonacci), 27, warm=False)
    assert first < 4 * calls_in(fibonacci, 27, warm=False)


@pytest.mark.real_costs
def test_tiny_work_on_views_with_gaps_runs_as_written():
    function, window = fx.jit(lambda x: (x * 0.125 + 1).sum()), np.ones((64, 64))[:3, :3]
    before = fx.stats().launches
    assert function(window) == 10.125 and fx.stats().launches == before
    assert function(window.copy()) == 10.125 and fx.stats().launches > before


@pytest.mark.real_costs
def test_decorating_a_driver_keeps_the_kernels_of_its_step():
    step, x = fx.jit(lambda u: np.tanh(u) * 0.5 + u * u * 0.1), np.ones(16_384)

    def drive(u, log):
        for n in range(50):
            u = step(u)
            log.append(n)
        return u

    for function in (drive, fx.jit(drive)):
        function(x, [])
        before = fx.stats().launches
        function(x, [])
        assert fx.stats().launches - before == 50


class Settings:
    dump = tofile = 2.0


SHIFTS, DAYS = np.array([1, 2]), np.datetime64("2024-01-01") + np.arange(1000)
REPLAYED = {
    "an attribute named as a method with an effect": lambda x, k: x * Settings.dump * Settings().tofile * k,
    "a roll by an element of a constant": lambda x, k: np.roll(x, SHIFTS[1]) * k,
    "an element of a constant as an int": lambda x, k: x[int(SHIFTS[0]) :] * k,
    "a generator of arrays": lambda x, k: np.stack(tuple(each * k for each in (x, x + 1))),
    "a sort": lambda x, k: np.sort(x * k) + 1,
    "a transform": lambda x, k: np.fft.irfft(np.fft.rfft(x * k) * 2) + 1,
    "linear algebra": lambda x, k: np.linalg.solve(np.diag(x[1:9]), x[:8] * k) + 1,
    "dates": lambda x, k: np.where(DAYS[9] < DAYS, x * k, 0),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_one_record_serves_every_call(name, recordings):
    function = fx.jit(REPLAYED[name])
    for k in (0.5, 1.5, 2.5):
        assert_allclose(function(X, k), REPLAYED[name](X, k), rtol=1e-6)
    assert len(recordings) == 1 and function.explain(X, 0.5).not_replayed is None


def test_a_write_in_place_stores_no_temporary_that_is_dead():
    u = np.random.default_rng(0).random((400, 400))
    kernels = fx.jit(loops.relax).explain(u, 0.4).kernels
    assert kernels and sum(each.bytes_written for each in kernels) < 2.1 * u.nbytes


@pytest.fixture
def moved(monkeypatch):
    """The size of each array that goes to an OpenCL device, and of each that comes back."""
    sizes = {"upload": [], "download": []}

    def counting(move):
        return lambda *args: sizes[move.__name__].append(args[-1].size) or move(*args)

    for name in sizes:
        monkeypatch.setattr(OpenCLBackend, name, counting(getattr(OpenCLBackend, name)))
    return sizes


def test_particles_are_counted_into_cells_on_the_device(device, moved):
    if device == "cpu":
        pytest.skip("the CPU works where the arrays lie")
    x, v = np.random.default_rng(0).uniform(0, 16, (2, 900))
    results = fx.jit(library.particles_in_cells, device=device, strict=True)(x, v, 16, 2)
    assert [sum(size > 10 for size in sizes) for sizes in moved.values()] == [2, 2]
    assert_allclose(results, library.particles_in_cells(x, v, 16, 2), rtol=1e-9)


@pytest.mark.real_costs
@pytest.mark.parametrize(("function", "stop"), [(effects.conjugate_gradient, 1.0), (effects.logged_diffusion, 45)])
def test_no_whole_array_leaves_the_device_between_steps(device, moved, function, stop):
    if device == "cpu":
        pytest.skip("the CPU works where the arrays lie")
    jitted = fx.jit(function, device=device)
    for _ in range(2):
        ours, theirs = (np.random.default_rng(0).random((96, 96)) for _ in range(2))
        before = fx.stats().launches
        for sizes in moved.values():
            sizes.clear()
        result, expected = jitted(ours, stop), function(theirs, stop)
        assert fx.stats().launches - before > 40
        assert [sum(size > 100 for size in sizes) for sizes in moved.values()] == [1, 1]
        assert_allclose(ours, theirs, rtol=1e-12)
        assert result == expected if type(expected) is str else np.allclose(result, expected, rtol=1e-6)


@pytest.mark.real_costs
@pytest.mark.parametrize("rounds", [12, 150])
def test_complex_arrays_stay_on_the_device(device, moved, rounds):
    if device == "cpu":
        pytest.skip("the CPU works where the arrays lie")
    z = library.plane(96, 1.3)
    counts, expected = fx.jit(library.julia, device=device)(z.copy(), rounds), library.julia(z, rounds)
    assert np.array_equal(counts, expected)
    assert [sum(size >= z.size for size in moved[way]) for way in ("upload", "download")] == [1, 2]


def test_a_long_list_of_small_arrays_is_left_to_numpy():
    rows, doubled = [np.full(3, n) for n in range(1000)], fx.jit(lambda rows: np.array(rows) * 2)
    np.testing.assert_array_equal(doubled(rows), np.array(rows) * 2)
    assert "a long list of small items" in str(doubled.explain(rows))
