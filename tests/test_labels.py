"""pandas, xarray and masked arguments give what they would undecorated."""

import gc
import types
import weakref

import numpy as np
import pytest

import fusion as fx

pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = np.array([1.5, -2, 0, np.nan, np.inf, 0.1])
LABELS = pd.Index(list("abcdef"), name="key")
SCALE = 3.0


def series(values=VALUES, name="x", index=LABELS, **options):
    made = pd.Series(values, index, name=name, **options)
    made.attrs["unit"] = "m"
    return made


def frame(dtype=np.float64):
    return pd.DataFrame(np.stack([VALUES, -VALUES[::-1]], 1).astype(dtype), LABELS, pd.Index(["p", "q"], name="kind"))


def field():
    coords = {"t": ("t", [10, 20], {"unit": "s"}), "x": list("abc"), "height": 2.0, "area": ("x", [1, 2, 3])}
    return xr.DataArray(VALUES.reshape(2, 3), coords, ("t", "x"), "heat", {"unit": "K"})


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.Series | pd.DataFrame):
        check = pd.testing.assert_series_equal if expected.ndim == 1 else pd.testing.assert_frame_equal
        check(actual, expected, check_exact=True)
        assert actual.attrs == expected.attrs
    elif isinstance(expected, xr.DataArray | xr.Dataset):
        xr.testing.assert_identical(actual, expected)
        assert list(actual.xindexes) == list(expected.xindexes)
        assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def fuses(function, *args):
    """Checks the result, and says whether kernels computed it."""
    jitted, expected = fx.jit(function), function(*args)
    explanation, before = jitted.explain(*args), fx.stats().launches
    assert_same(jitted(*args), expected)
    if not explanation.fallbacks:
        assert fx.stats().launches - before == len(explanation.kernels) > 0
    return not explanation.fallbacks


def arithmetic(x, y):
    return np.clip(np.sqrt(abs(x)) * SCALE - y / 2, -1, 4), (x > 0) & (y < 1), -x, np.where(x > y, x, 0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (series(), series(VALUES[::-1])),
        lambda: (series(), series(VALUES[::-1], "y", LABELS.copy())),
        lambda: (series(index=pd.date_range("2020", periods=6)), VALUES[::-1]),
        lambda: (frame(), frame() * 2),
        lambda: (field(), field().rename("other") + 1),
    ],
)
def test_elementwise_functions_fuse(make):
    assert fuses(arithmetic, *make())


def test_plain_operands_broadcast_as_the_library_has_them():
    for x, y in [(series(), np.float64(2)), (series(), VALUES), (frame(), VALUES[:2]), (field(), VALUES[:3])]:
        assert fuses(lambda x, y: (y * x + np.square(y), x), x, y)


def test_labelled_data_runs_on_the_device(device):
    function = fx.jit(lambda x: x * 2 + 1, device=device)
    assert_same(function(series()), series() * 2 + 1)
    assert function.explain(series()).kernels[0].device.startswith(device.replace("gpu", "opencl"))


def test_xarray_broadcasts_by_name():
    def anomaly(x, mean, other):
        return (mean - x) * other, mean * 2

    assert fuses(anomaly, field(), field().isel(t=0, drop=True), field().T)
    assert fuses(lambda x, y: np.where(x > 0, x, y), field()[:, :2], field()[:, :2].T)
    with xr.set_options(keep_attrs=False):
        assert fuses(anomaly, field(), field().isel(t=0, drop=True), field().T)


COUNTS = series([7, -7, 0, 3, 1, 2])


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (lambda x, y: x + y, (series(), series(index=LABELS[::-1])), "align"),
        (lambda x, y: x + y, (series(), series(index=LABELS.rename("other"))), "align"),
        (lambda x, y: x + y, (field(), field().assign_coords(t=[20, 30])), "align"),
        (lambda x, y: x + y, (field(), field().assign_coords(height=3.0)), "align"),
        (lambda x, y: x - y, (frame(), frame().iloc[0][::-1]), "align"),
        (lambda x, y: (x // y, x % y), (COUNTS, series([1, 2, 0, 0, 1, 1])), "division by zero"),
        (lambda x: x - x.median(), (series(),), "'median'"),
        (lambda x: np.sum(x), (series(),), "numpy.sum"),
        (lambda x: x[1:] * 2, (series(),), "indexing"),
        (lambda x: x * (2 if hasattr(x, "index") else 3), (series(),), "'index'"),
        (lambda x: np.clip(x, 1, -1), (series(),), "bounds"),
        (lambda x: np.clip(x, np.nan, 1), (series(),), "bounds"),
        (lambda x: np.power(-x, 0.5), (series(dtype=np.float16),), "float16"),
        (lambda x: x * 2, (series(dtype="Float64"),), "Float64"),
        (lambda x: x * 2, (series(list("uvwxyz")),), "no kernels"),
        (lambda x: x * 2, (frame().assign(r=1),), "differ in dtype"),
        (lambda x: x * 2, (field().to_dataset(),), "DataArrays"),
        (lambda x, y: x * y, (field(), frame().iloc[:3].T), "another library"),
    ],
)
def test_the_rest_runs_undecorated_and_says_why(function, args, reason):
    assert not fuses(function, *args)
    assert reason in fx.jit(function).explain(*args).fallbacks[0].reason
    with pytest.raises(fx.UnsupportedError, match="strict"):
        fx.jit(function, strict=True)(*args)


@pytest.mark.parametrize("size", [6, 1_000_002], ids=["small", "numexpr"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pandas_decides_the_promotion(dtype, size):
    x = pd.Series(np.resize([1, 0.1, -3], size).astype(dtype))
    for function in (lambda x: x * 0.1, lambda x: x * np.float64(0.1), lambda x: x > np.float64(0.1), lambda x: x / x):
        fuses(function, x)
    fuses(lambda x: np.clip(x, 0.3, 2), x)


def test_formulas_between_the_librarys_calls_are_fused():
    def features(model):
        table = model.table
        middle = (table["p"] + table.q) / 2
        table["r"] = abs(middle - middle.cummax()) * SCALE
        return table.pipe(lambda t: t["r"] * t["p"] - 1)

    ours, theirs = (types.SimpleNamespace(table=frame().assign(text="a")) for _ in range(2))
    before = fx.stats().launches
    assert_same(fx.jit(features)(ours), features(theirs))
    assert_same(ours.table, theirs.table)
    assert fx.stats().launches - before == 3


def test_one_record_serves_all_names_and_attributes(recordings):
    function = fx.jit(lambda x, y: x * y + 1)
    for name, other, unit in [("a", "a", "m"), ("a", "b", "s"), (1, 1.0, [1]), (None, ("t", 2), np.arange(2))]:
        x, y = series(name=name), series(name=other)
        x.attrs["unit"] = y.attrs["unit"] = unit
        result, expected = function(x, y), x * y + 1
        assert repr((result.name, result.attrs)) == repr((expected.name, expected.attrs))
    assert len(recordings) == 1


def test_labels_that_change_between_calls_are_seen():
    function, x, y = fx.jit(lambda x, y: x * y + 1), series(), series(index=LABELS.copy())
    one, other = field(), field()
    for change in (lambda: setattr(y.index, "name", "other"), lambda: setattr(y, "index", LABELS[::-1])):
        function(x, y)
        change()
        assert_same(function(x, y), x * y + 1)
    for name, value in [("height", 3.0), ("t", [20, 30])]:
        function(one, other)
        other.coords[name] = value
        assert_same(function(one, other), one * other + 1)


def test_stacked_dimensions_keep_their_index():
    assert fuses(lambda x, y: (x * y - 1).where(x > 0), *(field().stack(cell=("t", "x")) for _ in range(2)))


def test_a_result_shares_nothing_that_it_would_not_undecorated():
    def function(table):
        return table["p"], table["p"], table["p"].astype(float), table["p"] * 2

    table = frame()
    first, *others = fx.jit(function)(table)
    for each in (first, others[1]):
        each.iloc[0] = 9
    assert_same(table, frame())
    assert_same(others[0], frame()["p"])


def test_errors_are_the_librarys_own():
    with pytest.raises(ValueError, match="identically-labeled"):
        fx.jit(lambda x, y: x < y)(series(), series(index=LABELS[::-1]))
    with pytest.raises(ValueError, match="ambiguous"):
        fx.jit(lambda x: x if x > 0 else -x)(series())


def test_effects_happen_once_and_explain_has_none():
    calls, x = [], series()

    def function(x):
        calls.append(1)
        x += 1
        return x

    assert fx.jit(function)(x) is x and calls == [1]
    fx.jit(function).explain(x)
    assert_same(x, series() + 1)


def test_results_are_independent_and_arguments_are_not_kept(monkeypatch):
    function, x = fx.jit(lambda x: x * SCALE), series()
    result = function(x)
    result.iloc[0], result.attrs["unit"] = 9, "s"
    assert_same(x, series())
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_same(function(x), x * 5)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.real_costs
def test_small_work_is_left_alone():
    function, before = fx.jit(lambda x: x + 1), fx.stats().launches
    assert_same(function(series()), series() + 1)
    assert "runs as written" in str(function.explain(series())) and fx.stats().launches == before
    assert fuses(lambda x: x * 2 + 1, pd.Series(np.arange(1e6)))


def test_masks_follow_numpys_rules():
    x = np.ma.array([4.0, -1, 0, 9], mask=[0, 0, 0, 1], fill_value=7)
    function = lambda x: np.sqrt(x) + 1 / x  # noqa: E731
    result = fx.jit(function)(x)
    assert result.tolist() == [2.25, None, None, None] and result.fill_value == 7
    np.testing.assert_array_equal(result.data, function(x).data)


def test_our_operators_keep_labels():
    expected = fx.sigmoid(VALUES)
    assert_same(fx.sigmoid(series()), series(expected))
    assert_same(fx.sigmoid(x=field()), field().copy(data=expected.reshape(2, 3)))
    assert_same(fx.sigmoid(field().to_dataset()), field().copy(data=expected.reshape(2, 3)).to_dataset())
    assert_same(fx.relu(frame().assign(r=[1, -1] * 3)), frame().assign(r=[1, -1] * 3).clip(lower=0))
    assert_same(fx.relu(series([1, -1, None] * 2, dtype="Int8")), series([1, 0, None] * 2, dtype="Int8"))
    assert_same(fx.relu(series([1, -1, None] * 2, dtype="Float64")), series([1, 0, None] * 2, dtype="Float64"))
    assert_same(fx.softmax(frame()), pd.DataFrame(fx.softmax(frame().to_numpy()), *frame().axes))
    assert_same(fx.lookup(-np.arange(256), abs(COUNTS).astype(np.uint8)), -abs(COUNTS))
    assert_same(fx.tanh(COUNTS * 0), np.tanh(COUNTS * 0))
    assert fx.validate(fx.sigmoid, series()) == fx.Spec(6, np.float64) and fx.is_supported(fx.sigmoid, field())


def test_our_operators_align():
    for x, y in [
        (series(), series(VALUES[:3], "y", pd.Index(list("fzb"), name="key"))),
        (frame(), pd.Series({"q": 1.0, "r": 2.0})),
        (field(), field().isel(t=0, x=[2, 0], drop=True)),
    ]:
        assert_same(fx.squared_difference(x, y), (x - y) ** 2)


def test_our_operators_fuse_with_their_neighbours():
    assert fuses(lambda x: fx.relu(x * 2) + fx.clamp(x, max=1) + fx.abs(x), series())
    assert fuses(lambda x: fx.relu(x * 2) + 1, field())
    assert not fuses(lambda x: fx.relu(x - x.median()), COUNTS)
    weights = series()
    assert_same(fx.jit(lambda x: fx.relu(weights) * x)(VALUES), fx.relu(weights) * VALUES)


def test_our_operators_keep_masks():
    x = np.ma.array([[1.0, -2], [-3, 4]], mask=[[0, 0], [0, 1]], fill_value=7)
    result = fx.prelu(x, np.ma.array([0.5, 0.25], mask=[1, 0]))
    assert result.tolist() == [[None, -0.5], [None, None]] and result.fill_value == 7
    assert not np.shares_memory(fx.relu(x).mask, x.mask)
    for refused in (lambda: fx.softmax(x), lambda: fx.relu(x, to=fx.QParams(1.0)), lambda: fx.asarray(x)):
        with pytest.raises(fx.UnsupportedError, match="filled"):
            refused()


def test_quantizing_takes_the_values():
    for operator in (fx.relu, fx.abs):
        np.testing.assert_array_equal(operator(COUNTS, to=fx.QParams(0.5)).codes, operator(COUNTS.to_numpy()) * 2)


def test_a_gain_with_a_further_dimension_is_refused():
    with pytest.raises(ValueError, match="dimensions of x"):
        fx.layer_norm(xr.DataArray(VALUES, dims="a"), xr.DataArray(VALUES, dims="b"))
