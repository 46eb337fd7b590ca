"""SciPy and scikit-learn on `Array`s. SciPy reads its switch when it is imported, so each test has a process."""

import numpy as np
import pytest

import fusion as fx
from tests import abilities
from tests.processes import python

CALLS = """
import scipy.special, scipy.stats, sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

rng = np.random.default_rng(0)
X = rng.standard_normal((60, 5)) * np.arange(1, 6)
Y = X @ rng.standard_normal(5) + rng.standard_normal(60)
CALLS = {
    "zscore": lambda x, y: scipy.stats.zscore(x),
    "logsumexp": lambda x, y: scipy.special.logsumexp(x, axis=1),
    "logsumexp_of_all": lambda x, y: scipy.special.logsumexp(y),
    "PCA": lambda x, y: PCA(3).fit(x).transform(x),
    "Ridge": lambda x, y: Ridge(solver="svd").fit(x, y).predict(x),
    "rbf_kernel": lambda x, y: rbf_kernel(x, x[:7], gamma=0.05),
}
"""

ON_ARRAYS = """
sklearn.set_config(array_api_dispatch=True)
x, y = fx.asarray(X, device=os.environ["TESTED"]), fx.asarray(Y, device=os.environ["TESTED"])
for name, call in CALLS.items():
    before = fx.stats().launches
    result = call(x, y)
    assert type(result) is fx.Array and result.device == x.device, name
    np.testing.assert_allclose(result, call(X, Y), 1e-10, 1e-12, err_msg=name, strict=True)
    assert fx.stats().launches > before, name

before = fx.stats().launches
fused = scipy.special.erf(x * 2) + 1
assert fx.stats().launches == before
np.testing.assert_allclose(fused, scipy.special.erf(X * 2) + 1, 1e-12, 1e-15)
jitted = fx.jit(lambda x: scipy.special.logsumexp(scipy.special.expit(x), axis=1), strict=True)
for each in (x, X):
    np.testing.assert_allclose(jitted(each), jitted.__wrapped__(X), 1e-12)
    assert jitted.explain(each).not_replayed is None

on_host = scipy.special.zeta(abs(y[0]) + 2), scipy.special.j0(y[0]), scipy.special.betainc(2.0, 3.0, x * 0 + 0.5)
assert {(type(each), each.device) for each in on_host} == {(fx.Array, x.device)}
np.testing.assert_allclose(on_host[1], scipy.special.j0(Y[0]), 1e-14)
"""

WITHOUT_THE_SWITCH = """
for name, call in CALLS.items():
    result = call(fx.asarray(X), fx.asarray(Y))
    assert isinstance(result, np.ndarray | np.generic), name
    np.testing.assert_allclose(result, call(X, Y), 1e-10, 1e-12, err_msg=name, strict=True)
"""


def test_arrays_give_arrays_with_numpys_values(device):
    pytest.importorskip("sklearn")
    abilities.need("float64")
    python(CALLS + ON_ARRAYS, SCIPY_ARRAY_API=1, TESTED=device)


def test_without_the_switch_arrays_give_numpys():
    pytest.importorskip("sklearn")
    python(CALLS + WITHOUT_THE_SWITCH, SCIPY_ARRAY_API="", FUSION_DEVICE="cpu")


@pytest.mark.parametrize(
    "call",
    [
        lambda d: d.where(d > 3).mean("t"),
        lambda d: d.median("t", skipna=False) + d.quantile(0.3, "t", skipna=False),
        lambda d: d.cumsum("t", skipna=False) - d.cumprod("t", skipna=False),
        lambda d: d.rolling(t=2).mean(),
        lambda d: d.shift(t=1).fillna(0).astype("float32", casting="same_kind").T,
        lambda d: d.isel(t=[2, 0]).clip(2) @ d.sum("t"),
    ],
)
def test_xarray_finds_what_it_asks_of_a_namespace(call):
    xarray = pytest.importorskip("xarray")
    x = np.arange(12.0).reshape(4, 3)
    actual, expected = (call(xarray.DataArray(each, dims=("t", "x"))) for each in (fx.asarray(x, device="cpu"), x))
    assert isinstance(actual.data, fx.Array)
    xarray.testing.assert_allclose(actual.as_numpy(), expected)
