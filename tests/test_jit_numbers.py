"""Numbers that change from call to call: the answers are NumPy's for every value, and the Python stops running."""

import dataclasses
import math
import operator
import random
import types
from math import cos

import numpy as np
import pytest

import fusion as fx
from fusion._jit.function import Jitted

X = np.linspace(-2, 2, 37, dtype=np.float32)
BYTES = np.arange(37, dtype=np.uint8) * 7
FLOATS = [0.25, 0.75, 1.5, -3.0, 0.0, -0.0, 0.5, 1.0, 2.0, -1.0, 1e-50, 7e4, 1e39, math.inf, math.nan, 0.3, 0.1]
INTEGERS = [5, 6, 7, 0, 1, 2, 3, -1, -7, 255, 256, 300, 2**31, 2**62, 9, 11]
HUGE = [2**63, 2**70]
SCALARS = [np.float32(each) for each in (0.25, 0.75, 1.5, -3, 0, 0.5, 2, math.nan)] + [np.float64(0.3), np.int8(3)]


@pytest.fixture
def traces(monkeypatch):
    """Counts the calls that found no replay."""
    found, attempt = [], Jitted._attempt
    monkeypatch.setattr(Jitted, "_attempt", lambda *args: found.append(1) or attempt(*args))
    return found


def outcome(function, x, *args):
    x = x.copy()
    try:
        with np.errstate(all="ignore"):
            result = function(x, *args)
    except (ArithmeticError, ValueError, TypeError, IndexError) as error:
        return type(error)
    results = (*result, x) if type(result) is tuple else (result, x)
    # Any NaN equals any NaN, and `repr` tells the zeros apart.
    return [(type(each), np.asarray(each).dtype, repr(np.asarray(each).tolist())) for each in results]


def assert_agrees(function, x, values):
    jitted = fx.jit(function, device="cpu")  # so that small work has kernels too
    for value in values:
        assert outcome(jitted, x, value) == outcome(function, x, value), value


def masked(x, t):
    x[x > t] = t
    x[x < -t] = 2 * x[x < -t]
    x[0] += t
    return x


def branching(x, t):
    return x + 1 if t > 1 else x * t if t else -x


REPLAYED = [
    lambda x, t: x * t + (1 - t),
    lambda x, t: t / x - t * t,
    lambda x, t: x * math.sin(t) + cos(t) / np.sqrt(t) * x,
    lambda x, t: x * np.float32(t) + np.float32(2) ** t,
    lambda x, t: np.clip(x, -t, t) + np.where(x > t, t, 0.5),
    lambda x, t: x / (1 - 0.9**t) * abs(float(t)) + max(t, 0.01),
    lambda x, t: (np.full_like(x, t) + np.full(3, t)[0], t + 1, round(t * 3), t),
    lambda x, t: x * sum([0.1, 0.2, t, 0.3]) if isinstance(t, int | float | np.number) and type(t) is not str else x,
    masked,
    branching,
]


@pytest.mark.parametrize("function", REPLAYED)
def test_a_changing_number_is_replayed(function, traces):
    for kind in (float, int, np.float32, np.float64):
        traces.clear()
        assert_agrees(function, X, [kind(2 + n * 1.25) for n in range(20)])
        assert len(traces) == 1, kind


PINNED = [
    lambda x, t: x[t] * x,
    lambda x, t: x[:t] + t,
    lambda x, t: x * len(f"{t}") + len([0] * int(min(t, 9))),
    lambda x, t: x + {5: 1, 0.25: 2}.get(t, 3),
    lambda x, t: x * np.array([t, 1])[0],
    lambda x, t: x * (t == 1 + 0j) + (t == "auto"),
    lambda x, t: x * divmod(t, 2)[1],
    lambda x, t: x + 1 / (t - 2) + math.log(t),
    lambda x, t: x * np.real((-t) ** 0.5),
    lambda x, t: np.maximum(x, t).max(initial=t),
    lambda x, t: np.select([x > 1], [t], x),
]


@pytest.mark.parametrize("function", REPLAYED + PINNED)
def test_every_value_gives_numpys_answer_or_error(function):
    assert_agrees(function, X, INTEGERS + HUGE * (function in REPLAYED) + FLOATS + SCALARS)


@pytest.mark.parametrize("x", [BYTES, BYTES.astype(np.int64), X.astype(np.float16), BYTES > 99], ids=lambda x: x.dtype)
def test_numbers_that_the_dtype_cannot_hold(x):
    def assigned(x, t):
        x[3:] = t
        return np.full_like(x, t)

    functions = [operator.add, operator.lt, lambda x, t: np.clip(x, t, 200), lambda x, t: np.where(x, x, t), assigned]
    for function in functions:
        assert_agrees(function, x, INTEGERS + HUGE + [each for each in FLOATS if each])  # which zero wins is open


def test_an_exponent_keeps_its_exact_cases(traces):
    power, x = fx.jit(lambda x, p: x**p, device="cpu"), X * X + 0.1
    for p in (0.3, 0.4, 0.7, 0.9):
        np.testing.assert_array_max_ulp(power(x, p), x**p, 4)
    assert len(traces) == 1
    for p in (0.5, 2.0, -1.0, 1.0, 0.0, 5, 6, 2, 1, -1):
        assert p in (5, 6) or np.array_equal(power(x, p), x**p), p
        np.testing.assert_array_max_ulp(power(x, p), x**p, 4)


def test_tables_follow_their_numbers():
    curve = lambda x, gamma: (255 * (x / 255) ** gamma).astype(np.uint8)  # noqa: E731
    assert_agrees(curve, BYTES, [0.4, 0.6, 0.8, 1.2])
    wide, halves = fx.jit(lambda x, t: np.tanh(x * t) * np.exp(x)), np.resize(X, 1 << 18).astype(np.float16)
    for t in (0.25, 0.75, 1.5, 3.0):
        assert np.array_equal(wide(halves, t)[:37], wide(halves[:37], t))


def test_operators_check_each_value(device, traces):
    for t in (0.1, 0.2, 0.3, 0.4):
        assert np.array_equal(fx.clamp(X, t, 1.0), X.clip(t, 1))
    assert len(traces) == 1
    for bound in (1.5, math.nan):
        with pytest.raises(ValueError, match="clamp needs"):
            fx.clamp(X, bound, 1.0)


RATE = 0.0


@dataclasses.dataclass
class Settings:
    decay: float


def test_numbers_wherever_they_are_read(device, traces, monkeypatch):
    state, shift, many = types.SimpleNamespace(step=0), 0.0, [0.0] * 100

    def update(x, settings, *, options):
        return x * RATE + state.step - shift * settings.decay + options["bias"][1] * many[70]

    jitted = fx.jit(update, device="cpu")
    for n in range(1, 12):
        monkeypatch.setitem(globals(), "RATE", 1 / n)
        state.step, shift, many[70] = n, n / 3, n / 7
        many[5] = float(n >= 8)
        arguments = X, Settings(n / 5)
        assert np.array_equal(*(each(*arguments, options={"bias": (1, -n)}) for each in (jitted, update)))
    assert len(traces) == 1


def test_a_changing_index_is_replayed(traces):
    row, matrix = fx.jit(lambda m, i, t: m[i] * t, device="cpu"), np.arange(60.0).reshape(20, 3)
    for n in range(200):
        assert np.array_equal(row(matrix, n % 20, n / 7), matrix[n % 20] * (n / 7))
    assert len(traces) == 2


def test_many_branches_are_all_kept(traces):
    def choose(x, mode):
        return next(x + n * n for n in range(20) if mode == n)

    assert_agrees(choose, X, [*range(20)] * 2)
    before = len(traces)
    jitted = fx.jit(choose, device="cpu")
    for mode in [*range(20)] * 5:
        jitted(X, mode)
    assert len(traces) == 2 * before


def test_an_occasional_effect_does_not_end_the_replays(traces, capsys):
    @fx.jit(device="cpu")
    def step(x, n):
        if n % 10 == 0:
            print(n)
        return x * n

    for n in range(35):
        assert np.array_equal(step(X, n), X * n)
    assert capsys.readouterr().out.split() == ["0", "10", "20", "30"] and len(traces) == 2


def test_a_function_that_is_never_pure_is_not_tried_with_every_float(traces):
    log = []
    step = fx.jit(lambda x, t: log.append(t) or x * t)
    for n in range(9):
        assert np.array_equal(step(X, n / 7), X * (n / 7))
    assert len(log) == 9 and len(traces) == 1


@pytest.mark.filterwarnings("error")
def test_suppressed_warnings_stay_suppressed(recwarn):
    @fx.jit(device="cpu")
    def scaled(x, t):
        with np.errstate(all="ignore"):
            return x * np.sqrt(t)

    assert [bool(np.isnan(scaled(X, t)).all()) for t in (1.0, 2.0, 3.0, -1.0)] == [False, False, False, True]
    assert not recwarn


@pytest.mark.parametrize("seed", range(8))
def test_random_arithmetic(seed):
    rng = random.Random(seed)
    binary = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, min, max]
    unary = [operator.neg, abs, math.floor, np.tanh, np.float32, float, int, bool]

    def expression(depth):
        if depth == 0:
            constant = rng.choice([None, None, 2, 0.3, np.float32(1.5), np.int16(3)])
            return lambda t: t if constant is None else constant
        first, second, pick = expression(depth - 1), expression(depth - 1), rng.choice(binary + unary)
        return (lambda t: pick(first(t), second(t))) if pick in binary else lambda t: pick(first(t))

    for _ in range(10):
        number = expression(3)
        assert_agrees(lambda x, t: (x * number(t), number(t)), X, FLOATS + INTEGERS[:12] + SCALARS)  # noqa: B023


EVERYTHING = -1


class Quiet:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return True


QUIET = Quiet()


def swallowing(x, t):
    factor = 1.0
    with QUIET:
        factor = 1 / t
    return x * factor


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, fill: x if fill is np.nan else x + fill, [1.5, 2.5, 3.5, np.nan]),
        (lambda x, fill: x if fill in (None, np.nan) else x + fill, [1.5, 2.5, 3.5, np.nan]),
        (lambda x, n: x if n is EVERYTHING else x * n, [5, 6, 7, -1]),
        (lambda x, n: x if operator.is_(n, EVERYTHING) else x * n, [5, 6, 7, -1]),
        (swallowing, [1.0, 0.0, 2.0, 4.0]),
        (lambda x, t: (x.astype(np.int8) + t, x * 2)[1], [1, 2, 3, 300]),
        (lambda x, t: np.zeros_like(t), [1, 2, 3, 2**63]),
    ],
)
def test_uses_of_a_number_that_reach_no_kernel(function, values):
    assert_agrees(function, X, values)


def test_a_test_for_none_is_no_obstacle(traces):
    assert_agrees(lambda x, t: x if t is None else x + t, X, [n / 4 for n in range(3, 20)])
    assert len(traces) == 1
