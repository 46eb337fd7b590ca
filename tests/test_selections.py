"""Selections whose length depends on the data, against NumPy."""

import dataclasses

import numpy as np
import pytest

import fusion as fx
from bench.programs.library import k_means
from fusion.cpu_kernels.target import host_target
from tests.numerics import DTYPES, assert_same, ignore_warnings, random_values
from tests.processes import python
from tests.snippets import arguments, assert_agrees, assert_all, assert_raises_as_numpy, compiled, is_slow, leaves

pytestmark = ignore_warnings

# Each of these is one region.
WHOLE = """
x[mask]
f[mask], x[f > 0] * 2, half[mask], mask[x > 0]
x[x > 99], x[x < 99], v[:1][v[:1] < 99], x[:1][v[:1] < 99]
x[1:, ::-2][mask[1:, ::2]]
x[v[:5] > 0], f[v[:5] > 0], cube[cube[:, :, 0] > 0]
x[:, v[:7] > 0], cube[:, ids > 0], cube[..., image[0] > 99], cube[1:, ids > 0, ::-1]
x[v[:5] > 0, 2], cube[0, :, v[:3] > 0], cube[None, 1, ids > 0], cube[v[:4] > 0, ..., 1]
x[[True, False, True, True, False]]
np.nonzero(n), np.where(f > 0), cube.nonzero(), np.flatnonzero(f > 0), np.nonzero(holes)
np.argwhere(mask), np.argwhere(v > 0), np.argwhere(cube > 9)
np.compress(v[:4] > 0, x, 0), np.compress(ids, f), x.compress([0, 1, 1], axis=0), np.extract(mask, f)
x[np.nonzero(mask)], x[np.where(v[:5] > 0)], x[:, np.flatnonzero(ids > 0)]
v[n[mask]], v[(n * 2)[abs(n) < 6]], cube[:, n[abs(n) < 6]]
i, j = np.nonzero(mask); x[j % 5, i]
i = np.flatnonzero(ids > 0); i += 1; v[i]
x[mask][x[mask] > 0]
s = x[mask]; s[s < 0] = 0; s[s > 1] *= 2; s
rows = x[v[:5] > 0]; rows[:, 0] *= 2; rows[:, 1:3] = rows[:, :2]; rows[..., -1] = 7; rows
w = (x + 1j * y)[mask]; w, w.real, w.imag * np.angle(w), (cube * 1j)[v[:4] > 0]
rows = x[v[:5] > 0]; rows[:, ::-1], rows[:, 0], rows, rows[:, None, 1] * rows
rows = x[v[:5] > 0]; column = rows[:, 1]; rows += 1; column *= 2; rows, column
x[v[:5] > 0] - v[:7], x[v[:5] > 0] * y[:1], cube[:, ids > 0] + v[:4, None, None]
np.where(x[mask] > 0, y[mask], 0), x[mask].clip(0, 1), x[mask].astype(int), np.round(x[mask], 1)
np.searchsorted([-1, 0, 1], x[mask]).sum(), np.interp(x[mask], [0, 1], [2, 3]), np.isin(n[mask], [1, 2])
x[v[:5] > 0].mean(axis=0), x[v[:5] > 0].sum(), x[v[:5] > 0].std(0, keepdims=True), x[:, v[:7] > 0].max(1)
cube[cube[:, :, 0] > 0].min(0), cube[:, ids > 0].sum((0, 1)), x[v[:5] > 99].mean(0)
x[v[:5] > 0].sum(1), np.linalg.norm(x[v[:5] > 0], axis=1).max(), cube[:, :2][v[:4] > 0].argmax(-1)
y[v[:5] > 0] = x[v[:5] > 0][:, ::-1]; y
y[:, v[:7] > 0] += x[:, v[:7] > 0]; y
y[v[:5] > 0, 2] = x[v[:5] > 0, 0] * 2; y
cube[0, :, v[:3] > 0] = ids; cube
y[np.where(mask)] = x[mask]; y
y[np.flatnonzero(v[:5] > 0)] = v[:7]; y
v[np.arange(12) % 2 == ids[1]] = ids; v
x[np.arange(5) % 2 == ids[1]] = y[:3]; x
x[:, np.arange(7) < ids[3]] = y[:, :2]; x
x[np.arange(5) < ids[3]] = [[1], [2]]; x
x[mask] = v[:1]; x
x[x > 99] = v[:0]; x
nothing[nothing > 0], nothing[nothing[:, 0] > 0], np.nonzero(nothing), np.argwhere(nothing)
v[np.arange(12) >= ids[3]] = v[:10]; v
x[np.arange(5) % 2 == 0].T @ y[:3]
"""
# In these a region ends with the selection, and the next one takes it up.
SPLIT = """
len(x[mask]), x[mask].shape, x[v[:5] > 0].size
np.cumsum(n[mask]) * 2
x[mask][::-1] + y[mask]
x[mask].argmax(), x[v[:5] > 0].T, cube[v[:4] > 0].max(0)
s = x[mask]; s[0] = 7; s
rows = x[v[:5] > 0]; column = rows[:, 1]; rows[0] = 7; column
y[mask] = x[mask[::-1]]; y
n[mask] ** abs(n[mask])
s = n[mask]; np.isin(s, s)
"""
IN_NUMPY = """
x[v[:5] > 0, ids[:1]], x[mask[:, 0], np.flatnonzero(mask[:, 0])]
np.compress(ids > 0, x, 1)
nothing[:, v[:3] > 0]
x[True], x[mask[0, 0]]
"""
ERRORS = """
x[v > 0]
x[:, mask]
x[mask] = v; x
rows = x[v[:5] > 0]; rows[:, :2] = v[:3]; rows
x[mask] = v[:0]; x
x[mask] = y[~mask][:2]; x
x[mask] = y; x
x[v[:5] > 0] = v[:3]; x
x[mask] + y[mask | (y > 0)]
x[v[:5] > 0] + v[:3]
x[v[:5] > 0][:, 7]
x[v[:5] > 99].max(0)
v[(n * 2)[mask]]
np.compress(v < 99, x, 0)
np.nonzero(x[0, 0])
np.where(mask, x)
"""


def test_forms(device):
    assert_all(assert_agrees, SPLIT if is_slow(device) else WHOLE.strip() + SPLIT, device, roundings=8)


def test_forms_that_are_one_region():
    def check(snippet):
        function, names = compiled(snippet)
        assert fx.jit(function).explain(*arguments(names)).not_replayed is None

    assert_all(check, WHOLE, "cpu")


def test_forms_that_are_left_to_numpy():
    assert_all(assert_agrees, IN_NUMPY, "cpu", strict=False)


def test_errors():
    assert_all(assert_raises_as_numpy, ERRORS, "cpu")


def test_a_wrong_number_of_values_changes_nothing(device):
    def deal(x, values):
        x[x > 2] = values

    for convert, function in ((np.array, fx.jit(deal)), (fx.asarray, deal)):
        x = convert(np.arange(6))
        with pytest.raises(ValueError, match="cannot assign 2 input values"):
            function(x, convert(np.arange(2)))
        assert_same(np.asarray(x), np.arange(6))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    if is_slow(device) and dtype not in ("?", "f2", "i8"):
        pytest.skip("the device compiles slowly")
    rng = np.random.default_rng(0)
    x, mask = random_values(dtype, 1001, rng), rng.random(1001) < 0.5
    assert_same(fx.jit(lambda x, mask: x[mask], strict=True)(x, mask), x[mask])


@pytest.mark.parametrize("shape", [(600_011,), (200_003, 3), (2003, 301)], ids=str)
def test_large_arrays_at_any_density(device, shape):
    if is_slow(device) and shape[0] != 200_003:
        pytest.skip("the device compiles slowly")
    rng = np.random.default_rng(0)
    x, draws = rng.random(shape, np.float32), rng.random(shape[0], np.float32)
    pick = fx.jit(lambda x, draws, share: (np.sqrt(x[draws < share]), np.flatnonzero(draws < share)), strict=True)
    for share in (0.5, 0.0, 0.001, 0.3, 1.0):
        values, positions = pick(x, draws, share)
        assert_same(values, np.sqrt(x[draws < share]))
        assert_same(positions, np.flatnonzero(draws < share))
        assert values.flags.owndata and values.flags.writeable


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 299_997][:, None] * x,
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 150_000)[x[:150_001] < 2],
        lambda x: np.broadcast_to(x, (300_000, 300_000))[np.flatnonzero(x < 2) + 1],
    ],
)
def test_few_long_rows_need_no_room_for_all(function):
    x = np.arange(300_000.0)
    assert_same(fx.jit(function)(x), function(x))
    assert_same(np.asarray(function(fx.asarray(x, device="cpu"))), function(x))


def test_numpy_picks_from_an_array_that_there_is_no_room_for(monkeypatch):
    x, cpu = np.arange(1000.0).reshape(10, 100), fx.asarray(0, device="cpu")._placement.backend
    monkeypatch.setattr(cpu, "info", dataclasses.replace(cpu.info, memory=x.nbytes))

    def picked(x):
        return x[:, x[0] > 90], x[x > 5].sum()

    assert fx.jit(picked).explain(x).fallbacks
    np.testing.assert_equal(fx.jit(picked)(x), picked(x))
    np.testing.assert_equal([*map(np.asarray, picked(fx.asarray(x, device="cpu")))], picked(x))


@pytest.mark.skipif(not host_target().has("avx2"), reason="the processor lacks AVX2")
def test_selections_with_avx2_alone():
    script = (
        "x = np.random.default_rng(0).random(1001)\n"
        "pick = lambda x: (x[x > 0.5], x.astype('f4')[x > 0.5], (x * 1j)[x > 0.5], x.astype('f2')[x > 0.5])\n"
        "np.testing.assert_equal(fx.jit(pick, device='cpu')(x), pick(x))\n"
        "print(fx.stats().launches > 0)"
    )
    assert python(script, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2") == ["True"]


def test_a_new_count_is_neither_recorded_nor_compiled(device, recordings):
    def rises(x, level):
        kept = x[x > level]
        return kept[1:] - kept[:-1]

    x, jitted = np.random.default_rng(0).random(5000, np.float32), fx.jit(rises, strict=True)
    for n, level in enumerate(np.linspace(0.1, 0.9, 12).tolist()):
        if n == 3:
            before = len(recordings), fx.stats().compiles
        assert_same(jitted(x, level), rises(x, level))
    assert (len(recordings), fx.stats().compiles) == before


def test_the_form_of_a_selection_is_found_by_a_run():
    x = np.arange(6.0)
    assert fx.validate(lambda x: x[x > 3], x) == fx.Spec(2, "float64")


@pytest.mark.parametrize("shape", [(5003,), (1001, 3), (301, 8), (61, 301)], ids=str)
def test_work_that_a_sparse_mask_lets_the_cpu_skip(shape):
    def update(x, y, rows):
        before = x[rows].sum(0), y[rows].max(initial=-9)
        kept = x[rows]
        x[rows] = y[rows] // 3
        y[rows] = kept // 2 + y[rows]
        y[~rows] %= 5
        return before

    rng, jitted = np.random.default_rng(0), fx.jit(update, strict=True, device="cpu")
    for share in (0, 0.01, 0.5, 1):
        values, rows = rng.integers(-99, 99, (2, *shape)), rng.random(shape[0]) < share
        expected = values.copy()
        np.testing.assert_equal(jitted(*values, rows), update(*expected, rows))
        assert_same(values, expected)


def test_work_on_selections_is_done_without_picking(device):
    def summary(points, labels, edges):
        near = points[labels == 1]
        return near.mean(axis=0), np.histogram(near[:, 0], 4, (0, 1))[0], np.searchsorted(edges, near[:, 1]).sum()

    rng = np.random.default_rng(0)
    args = rng.random((999, 3), np.float32), rng.integers(3, size=999), np.linspace(0, 1, 9, dtype=np.float32)
    explanation = fx.jit(summary).explain(*args)
    assert explanation.not_replayed is None and not any("place" in each.operations for each in explanation.kernels)
    for got, wanted in zip(fx.jit(summary, strict=True)(*args), summary(*args), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5)


def trimmed_rises(x):
    kept = x[x > 0.5]
    rises = kept[1:] - kept[:-1]
    return np.cumsum(rises[rises > 0])[-1]


@pytest.mark.parametrize("program", [k_means, trimmed_rises])
def test_arrays_stay_on_the_device(device, program, monkeypatch):
    if device == "cpu":
        pytest.skip("the CPU moves nothing")
    points = np.random.default_rng(0).random((20_000, 3), np.float32)
    args = (points, points[:3].copy(), 4) if program is k_means else (points,)
    backend, jitted, moved = fx.asarray(points)._placement.home, fx.jit(program), []
    upload, download = backend.upload, backend.download
    monkeypatch.setattr(backend, "upload", lambda host: moved.append(host.size) or upload(host))
    monkeypatch.setattr(backend, "download", lambda memory, host: moved.append(host.size) or download(memory, host))
    got, wanted = jitted(*args), program(*args)
    np.testing.assert_allclose(*(leaves(each)[0] for each in (got, wanted)), 1e-3)
    assert [size for size in moved if size > 100] == [points.size, *[len(points)] * (program is k_means)]
