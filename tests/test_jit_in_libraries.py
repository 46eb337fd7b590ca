"""Under `jit`, the NumPy code inside SciPy and scikit-learn gets kernels, and acts as it does undecorated."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import integrate, optimize, spatial, special, stats

import fusion as fx
from fusion._jit.libraries import Callback
from fusion._jit.running import Visitor

sklearn = pytest.importorskip("sklearn")
metrics = pytest.importorskip("sklearn.metrics")
preprocessing = pytest.importorskip("sklearn.preprocessing")
pytestmark = pytest.mark.real_costs

X = np.random.default_rng(0).normal(size=(4000, 50))
SCALER = preprocessing.StandardScaler().fit(X[:100])


def observed(function, *args):
    """What it returns or raises, the warnings that are not about floating point, and the arguments afterwards."""
    args = [np.copy(each) if isinstance(each, np.ndarray) else each for each in args]
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            outcome = function(*args)
        except ValueError as error:
            outcome = str(error)
    return outcome, [(str(x.message), x.filename, x.lineno) for x in caught if "encountered in" not in str(x)], args


def launches(jitted, *args):
    """Checks a call, and counts its kernels."""
    before = fx.stats().launches
    (got, warned, after), count = observed(jitted, *args), fx.stats().launches - before
    expected, expected_warnings, expected_after = observed(jitted.__wrapped__, *args)
    assert type(got) is type(expected) and warned == expected_warnings
    for pair in zip([got, *after], [expected, *expected_after], strict=True):
        if isinstance(pair[1], str):
            assert pair[0] == pair[1]
        else:
            np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-10, strict=True)
    return count


def spoilt(value):
    x = X.copy()
    x[7, 3] = value
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: stats.norm.cdf(x),
        lambda x: stats.norm.logpdf(x, 1, 2).sum(1),
        lambda x: special.softmax(x, axis=1),
        lambda x: special.logsumexp(x, axis=1),
        lambda x: stats.zscore(x, axis=None, ddof=1),
    ],
)
def test_a_function_that_only_checks_and_computes_is_one_region(function):
    jitted = fx.jit(function)
    assert jitted.explain(X).not_replayed is None
    assert launches(jitted, X) and launches(jitted, X + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: stats.skew(x, axis=None),
        lambda x: metrics.r2_score(x.ravel(), x.ravel() * 0.9),
        lambda x: SCALER.transform(np.tile(x, (4, 1))),
    ],
)
def test_others_are_split_and_keep_their_errors(function):
    jitted = fx.jit(function)
    assert launches(jitted, X) and launches(jitted, X + 1)
    for x in (spoilt(np.nan), spoilt(np.inf), X[:, :0]):
        launches(jitted, x)


def test_an_assumption_that_fails_changes_nothing(device):
    def function(x, total):
        total += 1
        total += stats.expon.pdf(x * 2)
        return total.sum()

    jitted, x = fx.jit(function, device=device), abs(X[:1000]).ravel()
    assert launches(jitted, x, x)
    for other in (x - 0.5, x, -x - 1, x * np.nan):
        launches(jitted, other, x)


def test_warnings_about_the_data_come_from_their_own_lines():
    jitted, constant = fx.jit(lambda x: stats.zscore(x, axis=None)), np.full_like(X, 1.1)
    launches(jitted, X)
    assert "Precision loss" in observed(jitted, constant)[1][0][0]
    launches(jitted, constant)


def test_parameters_that_vary_are_not_recorded_again(recordings):
    jitted = fx.jit(lambda x, scale: stats.norm.pdf(x, scale=scale))
    for scale in (1.5, 2.5, 0.25):
        assert launches(jitted, X, scale)
    assert len(recordings) == 1
    launches(jitted, X, -1.0)


def test_nor_are_sizes(recordings):
    jitted = fx.jit(lambda x: special.logsumexp(stats.norm.logpdf(x)))
    for size in range(100, 110):
        assert launches(jitted, X.ravel()[:size])
    assert len(recordings) == 2


def test_a_librarys_settings_are_seen():
    jitted = fx.jit(lambda x: metrics.r2_score(x.ravel(), x.ravel() * 0.9))
    launches(jitted, X)
    with sklearn.config_context(assume_finite=True):
        launches(jitted, spoilt(np.nan))
        assert sklearn.get_config()["assume_finite"] and not sklearn.get_config()["skip_parameter_validation"]


def test_a_function_that_gains_nothing_is_soon_left_alone(monkeypatch):
    jitted, entered = fx.jit(lambda x: np.tanh(x * 2 + spatial.distance.cdist(x, x[:1]))), []
    launches(jitted, X)
    visit = Visitor.visit
    monkeypatch.setattr(Visitor, "visit", lambda self, *args: entered.append(self.driver) or visit(self, *args))
    assert launches(jitted, X) and not any(each.is_library for each in entered)


def test_functions_that_a_solver_calls_have_regions():
    def fit(y):
        def loss(p):
            return np.mean((y - p[0]) ** 2 * np.exp(-abs(y)))

        return optimize.minimize(loss, [1.0], method="Nelder-Mead", options={"maxiter": 5}).x

    def decay(y):
        return integrate.solve_ivp(lambda t, u: np.sin(t) - u * abs(u), (0, 0.1), y.ravel()).y[:, -1]

    assert launches(fx.jit(fit), X) > 5 and launches(fx.jit(decay), X) > 5


def line(x, slope, offset):
    return x * slope + offset


def test_a_solver_sees_the_function_that_it_is_given():
    launches(fx.jit(lambda x: optimize.curve_fit(line, x, 2 * x + 1)[0]), X[0])  # which reads its signature
    assert pickle.loads(pickle.dumps(Callback(line, None)))(1, 2, 3) == 5
