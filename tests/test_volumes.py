"""Convolutions and pools of other ranks, transposed convolutions and the wider filters of resizing."""

import itertools

import numpy as np
import pytest

import fusion as fx
from tests.window_references import assert_close, interpreted, random_qarray, real


def placements(count, size, stride, dilation, before):
    """For each tap, the position of each of so many windows."""
    for tap in itertools.product(*map(range, size)):
        parts = zip(count, tap, stride, dilation, before, strict=True)
        yield tap, [np.arange(n) * step + k * gap - first for n, k, step, gap, first in parts]


def taps_of(x, count, size, stride, dilation, padding, fill):
    """The pixels under each tap."""
    wide = np.pad(x.astype(float), [(0, 0), *[(30, 30)] * len(size), (0, 0)], constant_values=fill)
    for tap, places in placements(count, size, stride, dilation, [before for before, _ in padding]):
        yield tap, wide[:, *np.ix_(*(each + 30 for each in places))]


def by_group(x, w, groups):
    pairs = zip(np.split(x, groups, -1), np.split(w.astype(float), groups), strict=True)
    return np.concatenate([pixels @ filters.T for pixels, filters in pairs], -1)


def counts(shape, size, stride, dilation, padding, ceil_mode=False):
    found = []
    for extent, k, step, gap, (before, after) in zip(shape[1:-1], size, stride, dilation, padding, strict=True):
        room = extent + before + after - (k - 1) * gap - 1
        count = (-(-room // step) if ceil_mode else room // step) + 1
        found.append(count - (ceil_mode and (count - 1) * step >= extent + before))
    return found


def conv(x, w, stride, dilation, padding, groups):
    how = w.shape[1:-1], stride, dilation, padding
    return sum(by_group(pixels, w[:, *tap], groups) for tap, pixels in taps_of(x, counts(x.shape, *how), *how, 0))


def conv_transpose(x, w, stride, dilation, padding, groups, extra):
    size = w.shape[1:-1]
    whole = [
        (n - 1) * s + (k - 1) * d + 1 + e
        for n, s, k, d, e in zip(x.shape[1:], stride, size, dilation, extra, strict=False)
    ]
    y = np.zeros((len(x), *whole, len(w)))
    for tap, places in placements(x.shape[1:-1], size, stride, dilation, [0] * len(size)):
        y[:, *np.ix_(*places)] += by_group(x.astype(float), w[:, *tap], groups)
    return y[:, *(slice(before, n - after) for n, (before, after) in zip(whole, padding, strict=True))]


def case(rng, rank):
    size, stride, dilation = (tuple(rng.integers(1, most + 1, rank).tolist()) for most in (3, 3, 2))
    padding = tuple(tuple(rng.integers(0, k, 2).tolist()) for k in size)
    return size, {"stride": stride, "dilation": dilation, "padding": padding}, rng.integers(5, 9, rank).tolist()


def convolutions(seed, dtype):
    """The operator, its arguments and the reference."""
    rng, rank, groups = np.random.default_rng(seed), seed % 3 + 1, (1, 2, 4)[seed // 6 % 3]
    size, how, extents = case(rng, rank)
    shapes = (2, *extents, 4), (8, *size, 4 // groups)
    if dtype == "codes":
        x, w = random_qarray(rng, shapes[0], "uint8"), random_qarray(rng, shapes[1], "int8", axis=0)
        values = real(x), real(w)
    else:
        values = x, w = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    bias = rng.standard_normal(8).astype(x.dtype)
    if seed % 2:
        extra = tuple(rng.integers(0, 2, rank).tolist())
        name, expected = (
            "conv_transpose",
            [conv_transpose(*map(f, values), **how, groups=groups, extra=extra) for f in (np.array, abs)],
        )
        how["output_padding"] = extra
    else:
        name, expected = "conv", [conv(*map(f, values), **how, groups=groups) for f in (np.array, abs)]
    return getattr(fx, f"{name}{rank}d"), (x, w, bias), how | {"groups": groups}, expected[0] + bias, expected[1] + 3


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "codes"])
def test_convolutions_of_every_form(dtype):
    for seed in range(36):
        operator, (x, w, bias), how, expected, bound = convolutions(seed, dtype)
        x = x.to_device("cpu") if dtype == "codes" else fx.asarray(x, device="cpu")
        assert_close(interpreted(operator(x, w, bias, **how)), expected, bias.dtype, bound)


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float32"), (8, "codes"), (3, "codes")])
def test_convolutions_as_kernels(device, seed, dtype):
    operator, args, how, expected, bound = convolutions(seed, dtype)
    assert_close(operator(*args, **how), expected, "float32", bound)
    assert "conv" in {kernel.kind for kernel in operator.explain(*args, **how).kernels}


def test_an_infinite_pixel_reaches_only_its_own_outputs():
    x, w = np.float32([[[1], [np.inf], [1], [1]]]), np.ones((1, 3, 1), np.float32)
    assert fx.conv_transpose1d(x, w, stride=2).ravel().tolist() == [1, 1, np.inf, np.inf, np.inf, 1, 2, 1, 1]
    assert fx.conv_transpose1d(x, w, stride=2, padding="same").shape == (1, 8, 1)


@pytest.mark.parametrize("seed", range(3))
def test_pools_of_every_form(seed):
    rng, rank = np.random.default_rng(seed), seed + 1
    for n in range(16):
        size, how, extents = case(rng, rank)
        x = rng.standard_normal((2, *extents, 3), np.float32)
        windows = counts(x.shape, size, *how.values(), n % 2), size, *how.values()
        taps = np.array([pixels for _, pixels in taps_of(x, *windows, np.nan)])
        given = fx.asarray(x, device="cpu"), size
        largest, mean = (
            getattr(fx, f"{name}_pool{rank}d")(*given, **how, ceil_mode=bool(n % 2)) for name in ("max", "avg")
        )
        value = interpreted if n > 1 else np.asarray
        assert np.array_equal(value(largest), np.nanmax(taps, 0))
        assert_close(value(mean), np.nanmean(taps, 0), "float32", 4)


def test_counted_padding_leaves_out_the_overhang(device):
    x = np.arange(1.0, 5, dtype=np.float32).reshape(1, 4, 1)
    assert fx.avg_pool1d(x, 3, stride=2, padding=1, ceil_mode=True, count_padding=True).ravel().tolist() == [1, 3, 2]


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_antialiasing_is_pillows(device, method):
    image = pytest.importorskip("PIL.Image")
    x = np.random.default_rng(0).random((37, 23), np.float32)
    for size in [(9, 11), (50, 7)]:
        expected = image.fromarray(x).resize(size[::-1], getattr(image.Resampling, method.upper()))
        actual = fx.resize_image(x[None, ..., None], size, method=method, antialias=True)
        np.testing.assert_allclose(actual[0, ..., 0], expected, atol=1e-6)


@pytest.mark.parametrize("align_corners", [False, True])
def test_bicubic_resizing_is_onnx_runtimes(align_corners):
    runtime, models = pytest.importorskip("onnxruntime"), pytest.importorskip("tests.onnx_models")
    x = np.random.default_rng(0).random((1, 2, 7, 9), np.float32)
    how = f'mode = "cubic", coordinate_transformation_mode = "{"align_corners" if align_corners else "half_pixel"}"'
    model = models.model_of(f'y = Resize <{how}> (x, "", "", sizes)', {"x": x}, {"sizes": [1, 2, 12, 5]})
    actual = fx.resize_image(x.transpose(0, 2, 3, 1), (12, 5), method="bicubic", align_corners=align_corners)
    np.testing.assert_allclose(
        actual.transpose(0, 3, 1, 2), runtime.InferenceSession(model).run(None, {"x": x})[0], atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: fx.conv1d(x[None], x), "three axes"),
        (lambda x: fx.conv3d(x[None, None], x), "five axes"),
        (lambda x: fx.conv1d(x, x[..., :1]), "channels"),
        (lambda x: fx.conv_transpose1d(x, x, padding=9), "extents"),
        (lambda x: fx.max_pool1d(x, 2, dilation=9, padding=4), "only padding"),
        (lambda x: fx.avg_pool3d(x[None, None], 1, padding=(0, 0)), "each of the 3 axes"),
        (lambda x: fx.resize_image(x[None], 2, method="nearest", antialias=True), "antialias"),
    ],
)
def test_errors_name_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(np.ones((2, 4, 2), np.float32))
