"""Dask arrays, and pickling."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusion as fx

da = pytest.importorskip("dask.array")
dask = pytest.importorskip("dask")
cloudpickle = pytest.importorskip("cloudpickle")

X = np.random.default_rng(0).standard_normal((8, 6), np.float32)
ROW = np.arange(6, dtype=np.float32)
OFFSET = 1.0


@fx.jit
def blend(x, y):
    total = np.clip(x * y, -1, 2)
    total += OFFSET
    return np.where(x > 0, total, fx.relu(y))


def tasks(*arrays):
    return len({key for array in arrays for key in array.__dask_graph__()})


def refusing_to_compute():
    def refuse(*args, **kwargs):
        pytest.fail("a Dask array was computed")

    return dask.config.set(scheduler=refuse)


def assert_like_undecorated(function, *args):
    with refusing_to_compute():
        actual, expected = function(*args), function.__wrapped__(*args)
    for got, wanted in zip(*((actual, expected) if type(actual) is tuple else ([actual], [expected])), strict=True):
        assert type(got) is type(wanted) and got.dtype == wanted.dtype
        np.testing.assert_equal(getattr(got, "chunks", None), getattr(wanted, "chunks", None))
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)
    return actual


def test_each_block_is_one_task_and_one_kernel(device):
    x = da.from_array(X, (4, 3))
    result = blend(x, x)
    assert tasks(result) == tasks(x) + 4
    before = fx.stats().launches
    np.testing.assert_array_equal(result.compute(), blend(X, X), strict=True)
    assert fx.stats().launches - before == 4 + 1
    explanation = blend.explain(x, x)
    assert "4 blocks" in str(explanation) and explanation.kernels[0].bytes_written == 4 * 3 * 4
    assert explanation.kernels[0].device == blend.explain(X, X).kernels[0].device


@pytest.mark.parametrize(
    "y",
    [da.from_array(X, (3, 6)), da.from_array(ROW, 2), da.from_array(X[:, :1], 5), ROW, X, da.from_array(X).max(), 2.0],
    ids=["rechunked", "row", "column", "numpy row", "numpy", "0-d", "number"],
)
def test_broadcasting_and_chunkings(y):
    function = fx.jit(lambda x, y: x * y + 1, strict=True)
    assert_like_undecorated(function, da.from_array(X, (4, 3)), y)


def test_several_outputs_share_a_task():
    x, row = da.from_array(X, (4, 3)), da.from_array(ROW, 6)
    function = fx.jit(lambda x, row, plain: (x + row, x > row, row * 2, x, plain + 1), strict=True)
    total, greater, _, same, _ = assert_like_undecorated(function, x, row, ROW)
    before = fx.stats().launches
    dask.compute(total, greater)
    assert fx.stats().launches - before == 4 and same is x


def test_the_graph_holds_the_values_of_the_call(monkeypatch):
    x, row = da.from_array(X, 4), ROW.copy()
    first, expected = blend(x, row), blend(X, row)
    assert blend(x, row).name == first.name
    monkeypatch.setitem(globals(), "OFFSET", 5.0)
    assert blend(x, row).name != first.name
    row[:] = 0
    np.testing.assert_array_equal(first, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x[1:] - x[:-1],
        lambda x: np.cumsum(x, 0) / x.shape[0],
        lambda x: x @ x.T,
        lambda x: x[x > 0] * 2,
        lambda x: x + np.arange(6),
    ],
)
def test_anything_else_stays_lazy(function):
    assert isinstance(assert_like_undecorated(fx.jit(function), da.from_array(X, (4, 3))), da.Array)


def test_the_formulas_around_a_reduction_are_tasks():
    x = da.from_array(X, (4, 3))
    result = assert_like_undecorated(fx.jit(lambda x: abs(x * 2 - (x * x + 1).max(0)) / 4), x)
    before = fx.stats().launches
    result.compute()
    assert fx.stats().launches - before == 4 + 4


def test_an_array_that_a_device_computed_is_given_to_dask(device):
    plain = np.arange(8192.0)
    function = fx.jit(lambda x, plain: x * abs(plain - 9) + 1, device=device)
    assert_like_undecorated(function, da.from_array(plain, 4096), plain)


def test_masked_blocks_keep_their_masks():
    masked = np.ma.masked_less(X, -1)
    for function in (fx.jit(lambda x: x * 2), fx.relu):
        assert function(da.from_array(masked, 4)).compute().tolist() == function(masked).tolist()


def test_our_operators_stay_lazy():
    x, images = da.from_array(X, (4, 3)), X.reshape(1, 4, 4, 3)
    with refusing_to_compute():
        lazy = fx.prelu(x, ROW), fx.softmax(x, 0), fx.layer_norm(x, ROW), fx.max_pool2d(da.from_array(images, 2), 2)
        assert tasks(fx.gelu(x)) == tasks(x) + 4 and len(fx.gelu.explain(x).kernels) == 1
    expected = fx.prelu(X, ROW), fx.softmax(X, 0), fx.layer_norm(X, ROW), fx.max_pool2d(images, 2)
    for got, wanted in zip(lazy, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got.compute(), wanted, rtol=1e-6, strict=True)


def test_xarray_over_dask():
    xr = pytest.importorskip("xarray")
    field = xr.DataArray(X, {"x": ROW}, ("t", "x"), "heat", {"unit": "K"}).chunk(t=4)
    function = fx.jit(lambda x, mean: fx.relu(mean - x) * 2, strict=True)
    mean = xr.DataArray(ROW, {"x": ROW}, "x")
    xr.testing.assert_identical(assert_like_undecorated(function, field, mean), function.__wrapped__(field, mean))


def test_jitted_functions_pickle():
    assert pickle.loads(pickle.dumps(blend)) is blend and pickle.loads(pickle.dumps(fx.gelu)) is fx.gelu
    copy = pickle.loads(cloudpickle.dumps(fx.jit(lambda x: np.sort(x) * X, strict=True)))
    with pytest.raises(fx.UnsupportedError):
        copy(X)


SCRIPT = """
import multiprocessing, os, pickle
import dask.array as da, numpy as np
from distributed import Client, LocalCluster
import fusion as fx

@fx.jit
def affine(x, scale=2):
    return x * scale + 1

def scaled_by(scale):
    return fx.jit(lambda x: affine(x, scale))

if __name__ == "__main__":
    values = np.arange(64.0)
    assert pickle.loads(pickle.dumps(affine))(1) == 3
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert (pool.apply(affine, [values]) == values * 2 + 1).all()
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_port=0, dashboard_address=None)
    with LocalCluster(processes=True, **options) as cluster, Client(cluster) as client:
        x = da.from_array(values, 8)
        assert (affine(x).compute() == values * 2 + 1).all()
        launches = client.run(lambda: (os.getpid(), fx.stats().launches)).values()
        assert sum(count for _, count in launches) >= 8 and os.getpid() not in dict(launches)
        assert (x.map_blocks(scaled_by(3), meta=values).compute() == values * 3 + 1).all()
        assert (client.submit(affine, values).result() == values * 2 + 1).all()
        assert (fx.jit(lambda x: fx.relu(x - x.mean()))(x).compute() == np.maximum(values - 31.5, 0)).all()
"""


def test_on_a_cluster_of_worker_processes(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(Path(fx.__file__).parent.parent))
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True, timeout=300)


def test_a_lookup_keeps_the_table_that_it_was_given():
    table = np.arange(256.0)
    looked_up = fx.lookup(table, da.from_array(np.uint8([1, 2]), 1))
    table[:] = 0
    assert looked_up.compute().tolist() == [1, 2]


def test_masked_blocks_are_refused_where_the_mask_would_be_lost():
    masked = da.ma.masked_less(da.from_array(X, 4), 0)
    for convert in (fx.asarray, lambda x: fx.quantize(x, fx.QParams(0.1))):
        with pytest.raises(fx.UnsupportedError, match="mask"):
            convert(masked)
