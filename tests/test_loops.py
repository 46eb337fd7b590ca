"""Loops as machine code: what is compiled, and that it means what Python and NumPy mean."""

import copy
import signal
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
import types

import numpy as np
import pytest

import fusion as fx
from bench.programs import loops, more_loops
from fusion._jit.loops.calling import NativeLoop
from fusion.core.trees import leaves_of
from tests import column_programs, loop_programs
from tests.loop_styles import STYLES

pytestmark = pytest.mark.real_costs


@pytest.fixture
def runs(monkeypatch):
    """For each run of machine code, whether it has done its loop."""
    found, call = [], NativeLoop.__call__

    def spy(*args):
        found.append(type(outcome := call(*args)) is tuple)
        return outcome

    monkeypatch.setattr(NativeLoop, "__call__", spy)
    return found


def assert_same(got, expected, exactly=True):
    for ours, theirs in zip(leaves_of(got), leaves_of(expected), strict=True):
        assert type(ours) is type(theirs) and getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        if isinstance(theirs, np.ndarray | np.generic | float | complex):
            np.testing.assert_allclose(ours, theirs, rtol=0 if exactly else 1e-9, atol=0 if exactly else 1e-11)
        elif isinstance(theirs, int | str):
            assert ours == theirs


def assert_alike(function, *args, device=None, exactly=True):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        assert_same((fx.jit(function, device=device)(*ours), ours), (function(*theirs), theirs), exactly)


def loops_of(function, *args, device=None):
    return [each for each in fx.jit(function, device=device).explain(*args).kernels if each.kind == "loop"]


@pytest.mark.parametrize("name", STYLES)
def test_styles(name, runs):
    function, make = STYLES[name]
    assert_alike(function, *make(np.random.default_rng(0)), exactly=False)
    assert runs == [True]


@pytest.mark.parametrize("share", range(4))
def test_random_nests(device, share):
    seeds = range(share * 14, share * 14 + 14) if device == "cpu" else range(share * 12, share * 12 + 12, 3)
    assert sum(loop_programs.check(seed, None if device == "cpu" else device) for seed in seeds)


def test_random_sweeps():
    assert sum(map(column_programs.check, range(12))) >= 4


@pytest.mark.parametrize("function", [loops.escape_times, loops.eliminate, loops.relax, more_loops.page_rank])
def test_benchmarks(function, runs):
    make = (loops.PROGRAMS | more_loops.PROGRAMS)[function]
    assert_alike(function, *make(np.random.default_rng(0)), exactly=False)
    assert runs == [True]


def promoted(small, single):
    total, product = 0, 1.0
    for n in range(len(small)):
        total += small[n]
        product = product * 0.999 + single[n]
    return total, product


def test_numpy_scalars_keep_their_types(runs):
    assert_alike(promoted, np.arange(200, dtype=np.uint8), np.linspace(0, 1, 200, dtype=np.float32))
    assert runs == [True]


def factorial(marks):
    product = 1
    for n in range(len(marks)):
        marks[n] += 1
        product *= n + 1
    return product


def test_an_integer_that_outgrows_a_word_is_left_to_python_with_nothing_written_twice(runs):
    assert_alike(factorial, np.zeros(100))
    assert runs == [False]


def generated(state, out):
    for n in range(len(out)):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        out[n] = state >> 33
    return state


def test_a_generator_modulo_a_word(runs):
    assert_alike(generated, 2**64 - 1, np.zeros(500, np.int64))
    assert runs == [True]


def _quotient(top, bottom):
    return top / bottom


def failing(x, places, stop):
    for i in range(len(places)):
        x[i] = 1
        x[places[i]] += _quotient(1, i - stop)


@pytest.mark.parametrize(("stop", "error", "line"), [(-1, IndexError, 3), (40, ZeroDivisionError, 3)])
def test_an_error_is_raised_at_its_line_after_the_earlier_writes(stop, error, line, runs):
    places = np.r_[-np.arange(1, 71), 100, np.arange(29)]
    found = []
    for function in (fx.jit(failing), failing):
        with pytest.raises(error) as raised:
            function(x := np.zeros(100), places, stop)
        frames = [(each.name, each.lineno) for each in traceback.extract_tb(raised.tb) if each.filename == __file__]
        (own,) = (frame for frame, _ in traceback.walk_tb(raised.tb) if frame.f_code.co_name == "failing")
        found.append((str(raised.value), frames, x.tolist(), own.f_locals["i"]))
    assert found[0] == found[1] and ("failing", failing.__code__.co_firstlineno + line) in found[0][1]
    assert runs == [True]


def gathered(out, x, places):
    for i in range(len(out)):
        out[i] += x[places[i]] * 2


def test_an_error_among_independent_rounds_leaves_no_later_write(device):
    places = np.arange(100_000)
    places[500] = 100_000
    with pytest.raises(IndexError, match="100000 is out of bounds"):
        fx.jit(gathered, device=device)(out := np.ones(100_000), np.ones(100_000), places)
    assert (out[:500] == 3).all() and (out[500:] == 1).all()


def last_above(x, level):
    for i in range(len(x)):
        if x[i] > level:
            last = i
    return last


def test_a_variable_that_no_round_sets(runs):
    function, x = fx.jit(last_above), np.arange(3000.0)
    assert function(x, 5.0) == 2999
    with pytest.raises(UnboundLocalError, match="last"):
        function(x, 4000.0)
    assert runs == [True, True]


def extremes(x):
    first, second, total = 0, 0, 0.0
    for value in x:
        first, second, total = max(first, value), max(value, second), total + value
    return first, second, total


@pytest.mark.parametrize("x", [np.r_[np.arange(200.0), np.nan], -np.ones(200), np.tile([1e16, 1, -1e16, 1], 50)])
def test_builtin_max_and_the_order_of_a_sum(x, runs):
    assert_alike(extremes, x)
    assert runs == [True]


def smoothed(source, target):
    for i in range(1, len(source) - 1):
        target[i] = (source[i - 1] + source[i + 1]) / 2


def test_rounds_run_side_by_side_only_if_the_arrays_are_apart():
    function, x = fx.jit(smoothed), np.random.default_rng(0).random(200_000)
    assert loops_of(smoothed, x, x.copy())[0].parallel
    function(x.copy(), x.copy())
    for make in (lambda y: (y, y), lambda y: (y[:-1], y[1:])):
        ours, theirs = x.copy(), x.copy()
        function(*make(ours)), smoothed(*make(theirs))
        assert np.array_equal(ours, theirs)


def test_any_count_takes_one_record_and_no_memory(recordings, runs):
    function, u = fx.jit(loops.string_wave), np.ones(50)
    function(u.copy(), 1000)
    before = len(recordings), fx.stats().compiles
    tracemalloc.start()
    for steps in (3000, 200_000):
        function(u.copy(), steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(recordings), fx.stats().compiles) == before and peak < 50_000 and runs == [True] * 3


def test_a_new_length_takes_no_new_code():
    function = fx.jit(extremes)
    function(np.ones(1000))
    before = fx.stats().compiles + fx.stats().cache_loads
    assert [function(np.ones(n))[2] for n in range(900, 930)] == list(range(900, 930))
    assert fx.stats().compiles + fx.stats().cache_loads == before


def test_independent_rounds_are_one_kernel(device):
    arguments = np.linspace(-1.6, 1.6, 130), np.linspace(-1, 1, 70), 30
    (loop,) = loops_of(loops.escape_times, *arguments, device=device)
    assert loop.parallel and (loop.device == "cpu") == (device == "cpu")
    assert ("__kernel" in loop.source) == (device != "cpu")
    assert_alike(loops.escape_times, *arguments, device=device)


def attraction(positions, steps):
    pulls = np.zeros_like(positions)
    for _ in range(steps):
        for i in range(len(positions)):
            for j in range(0, len(positions), 20):
                apart = positions[j] - positions[i]
                pulls[i] += apart / (1 + apart @ apart)
        positions += 0.001 * pulls
    return pulls


def test_a_kernel_within_a_loop_of_steps(device):
    arguments = np.random.default_rng(0).random((700, 3)), 2
    assert [each.device == "cpu" for each in loops_of(attraction, *arguments, device=device)] == [device == "cpu"]
    assert_alike(attraction, *arguments, device=device, exactly=False)


def test_rounds_in_order_stay_on_the_cpu(device):
    arguments = loops.PROGRAMS[loops.trades](np.random.default_rng(0))[0][:5000], 0.5
    (loop,) = loops_of(loops.trades, *arguments, device=device)
    assert "loop on cpu" in str(loop) and "in order" in str(loop)
    before = fx.stats().launches
    assert_alike(loops.trades, *arguments, device=device)
    assert fx.stats().launches == before + 1


def test_large_arrays_in_a_loop_stay_with_the_kernels():
    kinds = {each.kind for each in fx.jit(loops.relax).explain(np.eye(300), 0.1).kernels}
    assert kinds and "loop" not in kinds


def shown(x):
    for i in range(len(x)):
        for j in range(len(x)):
            x[i] += x[j] / 1000
        x[i] = float(f"{x[i]:.3f}")


def test_what_cannot_be_compiled_runs_as_before_and_is_named(runs):
    assert_alike(shown, x := np.linspace(0, 1, 60))
    assert runs == [True] * 60
    assert (
        f"test_loops.py:{shown.__code__.co_firstlineno + 4}"
        in str(fx.jit(shown).explain(x)).split("stays in Python")[1]
    )


def test_strict_takes_a_compiled_loop_and_names_what_keeps_another_in_python():
    def formatted(x):
        for i in range(len(x)):
            x[i] = len(str(x[i]))

    assert fx.jit(extremes, strict=True)(np.ones(1000))[2] == 1000 and fx.is_supported(fx.jit(extremes), np.ones(1000))
    with pytest.raises(fx.UnsupportedError, match="no machine code for this use of str"):
        fx.jit(formatted, strict=True)(np.ones(1000))


ENDLESS = """
import sys, threading, numpy as np, fusion as fx

@fx.jit
def in_order(x, limit):
    rounds = 0
    try:
        while x[0] < limit:
            x[0] = (x[0] + 1) % 1000
            rounds += 1
    except KeyboardInterrupt:
        return rounds > 1000

@fx.jit
def side_by_side(x, limit):
    for i in range(len(x)):
        while i == len(x) - 1 and x[i] < limit:
            x[i] = (x[i] + 1) % 1000

def announce():
    while not x.any():
        pass
    print("running", flush=True)

function, x = globals()[sys.argv[1]], np.zeros(10_000)
function(x.copy(), 500)
threading.Thread(target=announce).start()
try:
    print(function(x, 2000))
except KeyboardInterrupt:
    print(True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process")
@pytest.mark.parametrize("name", ["in_order", "side_by_side"])
def test_other_threads_run_meanwhile_and_ctrl_c_stops_a_loop(name, tmp_path):
    (script := tmp_path / "endless.py").write_text(ENDLESS)
    start = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    command = [sys.executable, "-c", f"{start}runpy.run_path({str(script)!r})", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        assert process.stdout.readline() == "running\n"
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "True\n"
        watchdog.cancel()


def changed_later(y, out):
    for n in range(300):
        y = y + 1
        out.append(y)
        y[n % 3] = 0


def kept_twice(y, out):
    for n in range(300):
        y = y + 1 if n % 2 else y
        out.append(y)


def kept_in_an_inner_loop(y, out):
    for _ in range(150):
        y = y + 1
        for _ in range(len(y) - 1):
            out.append(y)


def returned_too(y, out):
    for _ in range(300):
        y = y + 1
        out.append(y)
    out.append(y)


def parts_of_it(y, out):
    for n in range(300):
        y = y + 1
        out.append(y[n % 3 :])
        out.append(y)


def copies_of_every_length(y, out):
    for n in range(300):
        y += 1
        out.append(y[: n % 4].copy())


@pytest.mark.parametrize(
    "function", [changed_later, kept_twice, kept_in_an_inner_loop, returned_too, parts_of_it, copies_of_every_length]
)
def test_arrays_in_a_list_share_memory_as_in_python(function, runs):
    got, expected = [], []
    fx.jit(function)(np.zeros(3), got)
    function(np.zeros(3), expected)
    for items in (got, expected):
        for each in items:
            each += 1
    assert_same(got, expected)
    assert runs == [True] * (function is copies_of_every_length)


def suppression(boxes, scores):
    order, kept = np.argsort(scores)[::-1], []
    while order.size:
        best, rest = order[0], order[1:]
        kept.append(best)
        overlap = np.minimum(boxes[best, 1], boxes[rest, 1]) - np.maximum(boxes[best, 0], boxes[rest, 0])
        order = order[np.where(overlap < 0.3)[0] + 1]
    return kept


def marked(boxes, scores):
    for (row, column), value in np.ndenumerate(boxes):
        boxes[[row, -row], column] += value * scores[row]
        boxes[row, boxes[row] > 9] = 0
    return boxes


@pytest.mark.parametrize("function", [suppression, marked])
def test_a_vector_among_other_indices(function, runs):
    boxes, scores = np.random.default_rng(0).random((300, 2)).cumsum(1), np.linspace(1, 0, 300)
    assert_same(fx.jit(function)(boxes.copy(), scores), function(boxes.copy(), scores))
    assert runs == [True]


def narrowed(out, grid, levels):
    for _ in (0, 2):
        for j in range(2):
            out[:j] = (grid[:, :, None] > levels).sum(axis=(0, 1))[:j]


def test_a_narrowed_store_of_one_element_leaves_its_neighbours():
    out, grid = np.ones(8, np.uint8), np.arange(36, dtype=np.uint8).reshape(6, 6)
    with loop_programs.eagerly() as outcomes:
        fx.jit(narrowed)(out, grid, grid[:, 0] + 1)
    assert outcomes and out.tolist() == [34, 1, 1, 1, 1, 1, 1, 1]


def wrapped_at_indices(out, ids, values):
    for i in range(len(values)):
        out[i % 2, ids] = values[i]
    return out


def test_a_scalar_that_is_stored_at_a_vector_wraps(runs):
    args = np.array([0, 2]), np.arange(65_000, 65_500, dtype=np.uint16)
    ours, theirs = (each(np.zeros((2, 3), np.int8), *args) for each in (fx.jit(wrapped_at_indices), wrapped_at_indices))
    assert_same(ours, theirs)
    assert runs == [True]


def sorted_anew(model, x):
    for k in range(300):
        model.u, earlier = np.sort(x * k), model.u
    return earlier


def test_an_attribute_keeps_its_array_while_the_next_is_made(runs):
    model = types.SimpleNamespace(u=np.zeros(3))
    assert fx.jit(sorted_anew)(model, np.array([2.0, 1, 3])).tolist() == [298, 596, 894]
    assert model.u.tolist() == [299, 598, 897] and runs == [True]


def driven(model, times, x):
    for _ in range(5):
        model.t += 1.0
        times.append(times[-1] + 1)
        for i in range(len(x)):
            x[i] += model.t * i + times[-1]


def test_all_cores_see_what_an_outer_loop_has_set():
    args = types.SimpleNamespace(t=1.0), [1.0], np.ones(100)
    with loop_programs.eagerly():
        assert_alike(driven, *args)
        assert loops_of(driven, *args)[0].parallel
