"""Reductions: NumPy's results and errors, their accuracy, and the kernels and memory that they take."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusion as fx
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

EXACT = """
    n.sum(), n.sum(0), image.sum((0, 2), keepdims=True), mask.sum(-1), image.sum(dtype="uint8"), n.sum(())
    n.prod(1), np.prod(image, 2), n.prod(0, "int8"), mask.sum(0, bool), n.sum(1, initial=5, where=mask)
    x.max(), f.min(0), cube.max((0, -1), keepdims=True), half.max(1), mask.min(0), np.ptp(n, 1)
    x.max(1, initial=0.5), n.min(where=mask, initial=99), image.max(0, where=image < 9, initial=0)
    x.argmax(), f.argmin(), n.argmax(0), n.argmin(1, keepdims=True), mask.argmax(1), half.argmin(0), x[:1].argmax(0)
    cube.T.argmax(1), x[::-1, ::-1].argmin(), np.argmax(cube, keepdims=True), np.zeros_like(x).argmax(1)
    mask.any(), mask.all(0), n.all(1), np.any(x > 1, (0, 1), keepdims=True), holes.all(1), mask.all(1, where=n > 5)
    np.count_nonzero(n, axis=0), np.count_nonzero(holes, (0, 1), keepdims=True), np.count_nonzero(mask, axis=-1)
    holes.max(1), holes.min(), holes.argmax(1), holes.argmin(0), holes.argmax()
    np.nanmax(holes, 1), np.nanmin(holes), np.nanargmax(holes, 0), np.nanargmin(holes), np.nanmax(n)
    nothing.sum(1), nothing.sum(0), nothing.prod(), nothing.max(1), nothing.all(0), nothing.max(0, initial=2)
    nothing.mean(0), nothing.var(), np.linalg.norm(nothing), nothing.argmax(1)
    np.add.reduce(n), np.maximum.reduce(x, 1), np.logical_and.reduce(mask, None), np.multiply.reduce(n, 1, "int16")
    x[mask].max(), n[n > 0].sum(), (n[mask] * 2).min(), x[x > 9].sum(), mask[n > 0].all()
    x.max().sum(), v[0].argmax(), np.broadcast_to(n[0, 0], (3, 4)).sum(1), np.trace(n), np.trace(image, 1, 2, 1)
    x - x.max(0) + x.min(1, keepdims=True) * x.max(), (x == x.max(1)[:, None]).sum(0).max()
"""

ROUNDED = """
    x.sum(), f.sum(0), x.sum(1), cube.sum((0, 2)), x.sum(dtype="float64"), half.sum(1), x.prod(0)
    x.mean(), n.mean(0), image.mean((0, 1), keepdims=True), half.mean(1), mask.mean(), n.mean(1, "float32")
    x.var(), x.std(0), cube.var((1, 2), ddof=1), n.std(1), np.var(x, 1, correction=1.5), half.std(1)
    x.var(1, mean=x.mean(1, keepdims=True)), x[:1].var(0, ddof=1), x.std(0, ddof=9)
    x.mean(1, where=mask), x.var(0, where=mask), x[mask].mean(), x[x > 0].std(ddof=1), x[x > 9].mean()
    np.nansum(holes, 1), np.nanprod(holes, 0), np.nanmean(holes, 1), np.nanmean(holes), np.nanmean(n)
    np.nanvar(holes, 1), np.nanstd(holes, 0, ddof=1), np.nanvar(holes, 1, ddof=6), np.nanstd(holes, keepdims=True)
    np.linalg.norm(x), np.linalg.norm(n, axis=1), np.linalg.norm(cube, "fro", (0, 2), True), np.linalg.norm(cube)
    [np.linalg.norm(x, order, 1) for order in (0, 1, 2, 3, -1, np.inf, -np.inf)], np.linalg.vector_norm(x, ord=1)
    np.average(x), np.average(x, weights=abs(y)), np.average(n, 1, ids[:1] + n[0] ** 2), np.average(image, 2, [1, 2, 1])
    np.average(cube, (2, 0), abs(cube[:, 0].T), keepdims=True), np.average(x, 0, image[0, :5, 0])
    np.trapezoid(x), np.trapezoid(n, dx=0.5, axis=0), np.trapezoid(x, v[:5], axis=0), np.trapezoid(x, y)
"""

ERRORS = """
    nothing.max(0)
    nothing.min()
    nothing.argmax(0)
    np.nanmax(nothing, 0)
    x[x > 9].max()
    np.nanargmax(holes, 1)
    x.sum(2)
    x.sum((0, 0))
    x.sum([0])
    x.sum(1.0)
    x.mean(-3)
    x.argmax((0, 1))
    x.max(where=mask)
    x.sum(where=mask.T)
    x.sum(where=n)
    np.var(x, ddof=1, correction=1)
    np.linalg.norm(v, "fro")
    np.linalg.norm(cube, 2)
    np.average(x, weights=v)
    np.average(x, 0, v)
    np.average(x, 1, mask[0] & False)
    np.ptp(mask)
"""


def test_exact_reductions_are_numpys(device):
    assert_all(assert_agrees, EXACT, device)


def test_float_reductions_are_numpys(device):
    assert_all(assert_agrees, ROUNDED, device, roundings=8)


def test_errors_are_numpys(device):
    assert_all(assert_raises_as_numpy, ERRORS, device)


LONG = [
    ((10**6,), 0),
    ((3, 10**6), 1),
    ((10**6, 3), 0),
    ((100_000, 40), 0),
    ((1000, 2, 1000), (0, 2)),
    ((70, 50_000), 1),
]


@pytest.mark.parametrize(("shape", "axis"), LONG)
def test_sums_meet_the_pairwise_bound(device, shape, axis):
    for x in (np.full(shape, 0.1, np.float32), np.random.default_rng(0).random(shape, np.float32)):
        exact = x.sum(axis, np.float64)
        bound = np.log2(x.size / exact.size) * np.finfo(np.float32).eps / 2
        np.testing.assert_allclose(fx.sum(x, axis), exact, rtol=bound)


def test_float16_accumulates_in_float32(device):
    assert fx.sum(np.ones((5000, 2), np.float16), axis=0).tolist() == [5000, 5000]
    assert fx.mean(np.full(10**5, 100, np.float16)) == 100


def test_bits_do_not_depend_on_the_thread_count():
    script = f"""
import hashlib, numpy as np, fusion as fx
for threads in (1, 2, 3, 7, 1):
    fx.set_num_threads(threads)
    digest = hashlib.sha256()
    for shape, axis in {LONG}:
        x = np.random.default_rng(1).standard_normal(shape, np.float32)
        digest.update(fx.sum(x, axis, device="cpu").tobytes() + fx.var(x, axis, device="cpu").tobytes())
        digest.update(fx.prod(1 + x / 1000, axis, device="cpu").tobytes())
    print(digest.hexdigest())
"""
    digests = _output_of(script).split()
    assert len(digests) == 5
    assert len(set(digests)) == 1


def test_the_first_extreme_wins_across_parts(device):
    x = np.zeros(1 << 21, np.float32)
    x[[700_001, 1_500_000]] = 1
    assert fx.argmax(x) == 700_001
    x[[1_900_000, 2_000_000]] = np.nan
    assert fx.argmax(x) == 1_900_000
    assert np.isnan(fx.max(x))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)


def layer_norm_by_var(x):
    return (x - np.mean(x, axis=-1, keepdims=True)) / np.sqrt(np.var(x, axis=-1, keepdims=True) + 1e-5)


def layer_norm_by_std(x):
    return (x - x.mean(-1)[..., None]) / (x.std(-1)[..., None] + 1e-5)


ROW_BY_ROW = [
    (fx.softmax, softmax),
    (fx.layer_norm, layer_norm),
    *((fx.jit(each, strict=True), each) for each in (softmax, layer_norm, layer_norm_by_var, layer_norm_by_std)),
]


@pytest.mark.parametrize(("fused", "reference"), ROW_BY_ROW)
def test_softmax_and_layer_norm_are_one_kernel(device, fused, reference):
    for shape in ((7,), (1, 1000), (3, 5, 3), (4096, 1024), (8, 50_000)):
        assert len(fused.explain(fx.Spec(shape, np.float32)).kernels) == 1, shape
    x = np.random.default_rng(2).standard_normal((3, 11, 257), np.float32)
    before = fx.stats().launches
    np.testing.assert_allclose(fused(x), reference(x.astype(np.float64)), rtol=2e-6, atol=5e-7)
    assert fx.stats().launches == before + 1


def test_variance_does_not_cancel(device):
    x = np.array([30000, 30001, 30002], np.float32)
    for normalize in (fx.layer_norm, fx.jit(layer_norm_by_var)):
        np.testing.assert_allclose(normalize(x), [-1.2247, 0, 1.2247], atol=1e-4)


NEAREST_CENTRE = """
import resource, numpy as np, fusion as fx

def nearest(points, centres):
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)
    return distances.argmin(axis=1), np.sqrt(distances.min(axis=1))

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

rng = np.random.default_rng(0)
points, centres = rng.random(({count}, 3), np.float32), rng.random((256, 3), np.float32)
fused = fx.jit(nearest, device={device!r}, strict=True)
fused(points[:5000], centres)  # the compiler's own memory is not in question
before = peak()
labels, distances = fused(points, centres)
print(peak() - before)
expected_labels, expected_distances = nearest(points[::997], centres)
assert np.array_equal(labels[::997], expected_labels)
assert np.allclose(distances[::997], expected_distances, rtol=1e-6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_nearest_centre_search_never_holds_the_distances(device):
    count = 10**6 if device == "cpu" else 250_000
    growth = int(_output_of(NEAREST_CENTRE.format(count=count, device=device)))
    assert growth < count * 256 * 4 / 8


def test_nearest_centre_search_writes_only_its_result(device):
    nearest = fx.jit(lambda points, centres: np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1))
    for dimensions in (2, 3, 64):
        (kernel,) = nearest.explain(*(fx.Spec((n, dimensions), np.float32) for n in (10**6, 256))).kernels
        assert kernel.bytes_written == 10**6 * 8


def _output_of(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_whole_arrays_are_compared_and_have_no_imaginary_part():
    assert_agrees("[np.array_equal(holes, holes, nan) for nan in (False, True)], np.array_equal(x, v)", strict=False)
    assert_agrees("np.imag(f), np.imag(n.sum())")


@pytest.mark.parametrize("shape", [(4096, 300), (6151, 200)], ids=str)
def test_long_columns_are_reduced_in_a_kernel_of_their_own(device, shape):
    """Powers of two multiply exactly in any order. The first column underflows, and the second overflows."""
    x = np.random.default_rng(0).choice(np.array([0.5, -1, 2], np.float32), shape, p=[0.002, 0.996, 0.002])
    x[:200, :2] = 0.5, 2
    for function in (lambda x: x.sum(0).max(), lambda x: x.prod(0)):
        jitted = fx.jit(function)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(jitted(x), function(x), strict=True)
        assert any("long columns" in kernel.reason for kernel in jitted.explain(x).kernels)
