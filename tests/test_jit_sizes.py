"""Sizes are run-time values: one record serves many, and does for each what a record of just that size would."""

import itertools
import operator
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion as fx
from bench import sizes as programs
from fusion._ops import reductions
from fusion._run import binding, workspace
from fusion.core.cases import Cases
from fusion.core.ledger import SizeLedger
from fusion.core.sizes import Keys, Unhashable, least, most
from tests import sized_programs
from tests.sources import run_source

WEIGHTS = np.arange(24 * 40, dtype=np.float32).reshape(24, 40) % 5


def rows(count, columns=24):
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(count).integers(-4, 5, (count, columns)).astype(np.float32)


def defined(text, findable=True):
    return run_source(text, {"np": np, "fx": fx, "w": WEIGHTS, "__name__": "sized"}, findable)["f"]


def assert_settles(recordings, function, calls, warm=4, **options):
    """It gives NumPy's answers and makes NumPy's writes, and is not recorded after the first calls."""
    jitted, known = fx.jit(function, **options), None
    for n, make in enumerate(calls):
        given, expected = make(), make()
        np.testing.assert_allclose(np.asarray(jitted(*given)), function(*expected), rtol=1e-5, atol=1e-5, strict=True)
        for actual, wanted in zip(given, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)
        known = len(recordings) if n < warm else known
    assert len(recordings) == known


EXPRESSIONS = (
    *("x[i] * 2", "x[i:, i:] * 2", "x[-i:] + 1", "x[::i] + 1", "x[np.int64(i) : 2 * i].sum(0)", "x[i : i + 1]"),
    *("x.mean(0)", "x.var(axis=0, ddof=1)", "x.argmax(0)", "x[x > 0].sum()", "np.sign(x).prod(0)"),
    *("x @ w", "x.T @ x", "np.ones(len(x), 'float32') @ x", "np.einsum('ij,ik->jk', x, x)"),
    *("x.reshape(-1, 4, 6).sum(1)", "x.reshape(len(x) * 2, 12)[:, 0] * 2", "np.split(x * 2, [i])[1]"),
    *("np.zeros((i, len(x))) + 1", "np.zeros(np.shape(x), 'float32') + np.size(x)", "x / x.shape[0] ** 0.5"),
    *("np.vstack([x, x[0]]) + 1", "np.pad(x, [(0, 199 - len(x)), (i, 2)], 'edge') * 2", "np.roll(x, i, 0) + x"),
    *("np.tril(x[:, :1] * x[:, 0], i)", "np.reshape(x, (len(x), 2, -1)) + 1", "np.repeat(x, i, 1)"),
    *("x[np.arange(len(x)), x.argmax(1)]", "np.arange(i, len(x)) * 2", "x[[0, 5]] * 2"),
    *("np.sort(x, 0) * 2", "np.tri(len(x), dtype=x.dtype) * 2", "np.linspace(0, 1, len(x))[:, None] * x"),
    "np.abs(np.fft.rfft(x.astype(float), axis=0)) * 2",
)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_new_size_needs_no_new_record(expression, recordings):
    calls = [lambda n=n: (rows(70 + 2 * n), 3 + n) for n in range(17)]
    assert_settles(recordings, defined(f"def f(x, i): return {expression}"), calls, warm=10)


@pytest.mark.parametrize("look", ["x", "x.T", "x[::-1, 3:]", "x.astype('uint8')", "x.astype('complex64')"])
def test_any_layout_may_change_its_size(look, device, recordings):
    def function(x):
        return abs(x[1:]).astype(np.float32) * x.shape[1] - len(x)

    calls = [lambda n=n: [eval(look, {"x": abs(rows(4 * n, 4 * n + 8))})] for n in range(18, 26)]
    assert_settles(recordings, function, calls)


def test_a_moving_slice_of_a_large_array_needs_no_new_record(device, recordings):
    data = rows(4000)
    calls = [lambda n=n: (data, 100 + 7 * n, 200 + 11 * n) for n in range(8)]
    assert_settles(recordings, lambda x, start, stop: x[start:stop].sum(0), calls)


def test_an_array_on_a_device_may_change_its_size(device, recordings):
    jitted = fx.jit(lambda x, i: (x[i:] * 2).sum(0))
    for n in range(70, 80):
        result = jitted(fx.asarray(rows(n))[n % 3 + 1 :], n // 8)
        assert isinstance(result, fx.Array)
        np.testing.assert_array_equal(result, (rows(n)[n % 3 + 1 :][n // 8 :] * 2).sum(0))
    assert len(recordings) <= 3


def test_operators_take_a_new_batch_size(recordings):
    filters = np.ones((8, 3, 3, 1), np.float32)
    network = fx.jit(lambda x: fx.max_pool2d(fx.relu(fx.conv2d(x, filters, padding=1)), 2))
    batches = [rows(n, 36).reshape(n, 6, 6, 1) for n in range(5, 12)]
    results = [network(batch) for batch in batches]
    assert len(recordings) == 2
    np.testing.assert_array_equal(results[-1], fx.jit(network.__wrapped__)(batches[-1]))


def test_quantized_arrays_take_a_new_batch_size(recordings):
    def function(q, weights):
        return fx.quantize(np.tanh(np.reshape(q, (-1, 24))[1:] @ weights), fx.QParams(0.01))

    jitted, weights = fx.jit(function), fx.quantize(WEIGHTS / 99, fx.QParams(np.linspace(0.01, 0.02, 40), axis=1))
    batches = [fx.quantize(rows(n, 48), fx.QParams(0.5, 3)) for n in range(9, 14)]
    before = len(recordings)
    results = [jitted(batch, weights) for batch in batches]
    assert len(recordings) - before == 2
    np.testing.assert_array_equal(results[-1], fx.jit(function)(batches[-1], weights))


def test_a_function_without_source_takes_new_sizes(recordings):
    text = "def f(x): return x.reshape(x.shape[0], 2, -1).sum(1) / np.sqrt(x.size - 1) + x.shape[0] // 2"
    assert_settles(recordings, defined(text, findable=False), [lambda n=n: [rows(n)] for n in range(70, 80)], warm=2)


@pytest.mark.real_costs
@pytest.mark.parametrize("function", [programs.squash, programs.standardise, programs.smooth])
def test_a_thousand_lengths_are_recorded_at_most_five_times(function, recordings):
    jitted, data = fx.jit(function), np.random.default_rng(0).standard_normal(1000)
    for length in np.random.default_rng(1).permutation(1000) + 1:
        np.testing.assert_allclose(jitted(data[:length]), function(data[:length]), atol=1e-12)
    assert len(recordings) <= 5


@pytest.mark.real_costs
def test_whether_kernels_pay_follows_the_size():
    jitted, launched = fx.jit(lambda x: x + 1), []
    for length in (8, 9, 100_000, 10, 100_001, 11):
        before = fx.stats().launches
        jitted(np.ones(length))
        launched.append(fx.stats().launches > before)
    assert launched == [False, False, True, False, True, False]


def test_cycling_through_lengths_binds_each_once(monkeypatch):
    bound, bind = [], binding.Binder._bind
    monkeypatch.setattr(binding.Binder, "_bind", lambda self, *values: bound.append(values) or bind(self, *values))
    jitted = fx.jit(lambda x: x * 2 + 1)
    for length in [*range(2, 302)] * 3:
        np.testing.assert_array_equal(jitted(np.ones(length)), np.full(length, 3.0))
    assert len(bound) == len(set(bound)) == 300


def test_sums_have_the_bits_of_a_record_of_that_size(device, recordings):
    def function(x):
        return x.sum(), (x - x.mean(0)).sum(1)

    jitted, data = fx.jit(function, strict=True), np.random.default_rng(0).standard_normal((90_000, 12), np.float32)
    lengths = (100, 101, 12, 5461, 5462, 90_000, 3, 20_000)
    results = [jitted(data[:n]) for n in lengths]
    assert len(recordings) == 2
    for n, result in zip(lengths, results, strict=True):
        for actual, wanted in zip(result, fx.jit(function, strict=True)(data[:n]), strict=True):
            assert actual.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("expression", "bad"),
    [
        ("x + y", (9, 8, 2)),
        ("x[i] + 1", (9, 9, 9)),
        ("x[-i] + 1", (9, 9, 10)),
        ("x[[0, 5]] + 1", (5, 5, 2)),
        ("x.T @ y", (9, 8, 2)),
        ("np.hstack([x, y]) + 1", (9, 8, 2)),
        ("x.reshape(-1, 48) + 1", (9, 9, 2)),
        ("np.split(x, 2)[0] + 1", (9, 9, 2)),
        ("np.broadcast_to(x, y.shape) + 1", (9, 8, 2)),
        ("np.zeros(i) + x.sum()", (9, 9, -1)),
        ("x[i:].max()", (9, 9, 9)),
        ("x[::i] + 1", (9, 9, 0)),
    ],
)
def test_sizes_that_do_not_fit_raise_what_numpy_raises(expression, bad):
    function = defined(f"def f(x, y, i):\n    y[0] += 1\n    return {expression}")
    jitted = fx.jit(function)
    for n in (10, 12, 14):
        np.testing.assert_array_equal(jitted(rows(n), rows(n), n // 2), function(rows(n), rows(n), n // 2))
    outcomes = []
    for each in (jitted, function):
        x, y = rows(bad[0]), rows(bad[1])
        with pytest.raises((ValueError, IndexError)) as caught:
            each(x, y, bad[2])
        outcomes.append((caught.type, str(caught.value), y.tolist()))
    assert outcomes[0] == outcomes[1]


def test_sizes_that_were_equal_may_part_and_may_broadcast():
    def function(x, y):
        return x[:, None] * y + len(y), x + y if len(x) in (1, len(y)) else None

    jitted = fx.jit(function)
    for n, m in ((5, 5), (6, 6), (7, 7), (7, 9), (1, 9), (9, 9), (0, 4), (8, 3)):
        x, y = np.arange(float(n)), np.arange(float(m))
        np.testing.assert_equal(jitted(x, y), function(x, y))


def test_regions_in_a_loop_take_its_counter(recordings):
    def eliminate(a, seen):
        for k in range(len(a) - 1):
            seen.append(len(recordings))
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]

    a = np.random.default_rng(0).random((60, 60)) + 60 * np.eye(60)
    expected, seen = a.copy(), []
    fx.jit(eliminate)(a, seen)
    eliminate(expected, [])
    np.testing.assert_array_equal(a, expected)
    assert seen[5] == seen[-5]


def test_a_loop_over_rows_is_not_unrolled_for_each_count(recordings):
    def total(x):
        result = np.zeros(24, np.float32)
        for row in x:
            result = result * 0.5 + row
        return result

    assert_settles(recordings, total, [lambda n=n: [rows(n)] for n in range(3, 24)], warm=12)


def test_cycling_through_sizes_that_are_pinned_records_each_once(recordings):
    jitted = fx.jit(lambda x, y: x * len([0] * len(y)), strict=True)
    for n in [*range(2, 42)] * 2:
        np.testing.assert_array_equal(jitted(np.ones(2 * n), np.ones(n)), np.full(2 * n, n))
    assert len(recordings) == 40


@pytest.mark.parametrize(("step", "room"), [(programs.step_by_concatenating, 0), (programs.step_by_slicing, 32)])
def test_a_language_model_is_recorded_only_for_its_first_tokens(step, room, recordings):
    model, tokens = programs.make_model(1, 32, 2, 50, 32), list(range(20))
    steps = zip(*(programs.decode(each, model, tokens, room) for each in (fx.jit(step), step)), strict=True)
    counts = []
    for actual, expected in steps:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        counts.append(len(recordings))
    assert counts[3] == counts[-1] <= 4


def test_work_that_cannot_take_a_size_is_recorded_for_each(monkeypatch):
    count = reductions._count
    monkeypatch.setattr(reductions, "_count", lambda array, axes: {count(array, axes)}.pop())
    jitted = fx.jit(lambda x: x.mean(0), strict=True)
    for n in (8, 16, 32):
        np.testing.assert_array_equal(jitted(rows(n)), rows(n).mean(0))


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_on_the_cpu(seed):
    with fx.use_device("cpu"):
        sized_programs.check(seed, length=4)


@pytest.mark.parametrize("seed", range(6, 8))
def test_random_programs_on_each_device(seed, device):
    sized_programs.check(seed, length=3, calls=7)


@pytest.mark.parametrize("seed", range(60))
def test_a_case_gives_what_the_work_gives_on_integers(seed):
    functions = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, least, most, min, max)
    comparisons = (operator.eq, operator.ne, operator.lt, operator.ge)

    def work(given):
        rng, values = random.Random(seed), [*given, 1, 2, 4, -3]
        for _ in range(12):
            (a, b, c, d), function = rng.choices(values, k=4), rng.choice(functions)
            if rng.choice(comparisons)(c, d * 1.5 if rng.random() < 0.1 else d):
                a, b = b, a
            values.append(function(a, b) if function not in (operator.floordiv, operator.mod) or b else a)
        return tuple(values)

    ledger = SizeLedger()
    cases = Cases(work, (ledger.variable("n", 5), ledger.variable("m", 7)), ("n", "m"))
    for values in random.Random(seed).sample(list(itertools.product(range(-6, 14), repeat=2)), 40):
        assert cases(*values) == work(values)


def test_keys_compare_sizes_where_a_dict_would_not():
    ledger, key = SizeLedger(), Keys()
    n = ledger.variable("n", 8)
    with pytest.raises(Unhashable):
        hash((n, 2))
    assert key((9, 3)) != key((n, 2)) and not ledger.conditions
    assert key((n, 2)) != key((9, 2)) and ledger.conditions[n.serial].excluded == {9}
    assert key((8, 2)) == key((n, 2))


def test_temporaries_of_varying_sizes_share_one_block_and_no_thread_sees_anothers():
    def layers(x, w):
        return np.maximum(x @ w, 0) @ w.T @ w

    jitted, counts = fx.jit(layers, strict=True), [*range(900, 500, -20)]
    for count in (1100, 1000):
        jitted(rows(count), WEIGHTS)
    (block,) = workspace._idle
    kept = [jitted(rows(count), WEIGHTS) for count in counts]
    assert workspace._idle[0] is block
    with ThreadPoolExecutor(4) as pool:
        kept += pool.map(lambda count: jitted(rows(count), WEIGHTS), counts)
    for count, result in zip(counts * 2, kept, strict=True):
        np.testing.assert_array_equal(result, layers(rows(count), WEIGHTS))
