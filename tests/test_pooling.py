import numpy as np
import pytest

import fusion as fx
from tests import window_references as reference
from tests.window_references import assert_close, interpreted, random_qarray, real


def random_images(rng, shape, kind):
    """Images on the default device, their real values, and the dtype of a mean of them."""
    if kind == "quantized":
        x = random_qarray(rng, shape, rng.choice(["int8", "uint8", "int16"]), [None, 3][rng.integers(2)])
        return x.to_device(fx.asarray(0).device), real(x), np.float32
    x = rng.integers(0, 256, shape, np.uint8) if kind == "uint8" else (rng.standard_normal(shape) - 1).astype(kind)
    flip = (slice(None), slice(None, None, rng.choice([1, -1])))
    return fx.asarray(x)[flip], x[flip].astype(np.float64), np.float32 if kind == "uint8" else kind


def check_pooling(rng, kind, run):
    size, stride = (tuple(rng.integers(1, 5, 2).tolist()) for _ in range(2))
    padding = tuple(tuple(rng.integers(0, each, 2).tolist()) for each in size)
    extents = (max(k - sum(pad), 1) + int(rng.choice([0, 1, 9])) for k, pad in zip(size, padding, strict=True))
    x, values, dtype = random_images(rng, (rng.integers(1, 3), *extents, rng.choice([1, 3, 19, 32])), kind)
    patches, count_padding = reference.patches(values, size, stride, padding, fill=np.nan), bool(rng.integers(2))
    largest = run(fx.max_pool2d(x, size, stride=stride, padding=padding))
    np.testing.assert_array_equal(largest, np.nanmax(patches, (3, 4)).astype(x.dtype), strict=True)
    mean = run(fx.avg_pool2d(x, size, stride=stride, padding=padding, count_padding=count_padding))
    expected = np.nanmean(np.nan_to_num(patches) if count_padding else patches, (3, 4))
    assert_close(mean, expected, dtype, abs(values).max())


def check_resizing(rng, kind, run):
    x, values, dtype = random_images(rng, (2, *rng.integers(1, 12, 2), rng.choice([1, 3, 19])), kind)
    size, align_corners = tuple(rng.integers(1, 20, 2).tolist()), bool(rng.integers(2))
    nearest = run(fx.resize_image(x, size, method="nearest", align_corners=align_corners))
    expected = reference.resize_image(values, size, "nearest", align_corners)
    np.testing.assert_array_equal(nearest, expected.astype(x.dtype), strict=True)
    blended = run(fx.resize_image(x, size, align_corners=align_corners))
    assert_close(blended, reference.resize_image(values, size, "bilinear", align_corners), dtype, abs(values).max())


@pytest.mark.parametrize("check", [check_pooling, check_resizing])
def test_definitions(check):
    rng = np.random.default_rng(0)
    with fx.use_device("cpu"):
        for kind in ["float16", "float32", "float64", "uint8", "quantized"] * 20:
            check(rng, kind, interpreted)


@pytest.mark.parametrize("check", [check_pooling, check_resizing])
def test_random_cases_are_one_kernel(device, check):
    def run(pending):
        launches = fx.stats().launches
        values = np.asarray(pending)
        assert fx.stats().launches <= launches + 1
        return values

    rng = np.random.default_rng(1)
    for kind in ["float32", "float16", "quantized"]:
        check(rng, kind, run)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: fx.max_pool2d(x, 3, stride=2, padding=1),
        lambda x: fx.max_pool2d(x, 2),
        lambda x: fx.avg_pool2d(x, 3, stride=1, padding="same"),
        lambda x: fx.resize_image(x, (20, 9)),
        lambda x: fx.resize_image(x, (20, 9), method="nearest"),
    ],
)
def test_the_epilogue_shares_the_kernel(device, op):
    layer = fx.jit(lambda x, bias: fx.sigmoid(op(x) + bias, to=fx.QParams(1 / 256, -128)), strict=True)
    q = random_qarray(np.random.default_rng(2), (2, 12, 12, 16), "int8")
    for x in (q, real(q).astype(np.float32)):
        assert len(layer.explain(x, np.ones(16, np.float32)).kernels) == 1


@pytest.mark.parametrize("align_corners", [False, True])
def test_the_reference_resizes_as_pytorch(align_corners):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(3).standard_normal((1, 7, 10, 2))
    tensor, interpolate = torch.tensor(x).permute(0, 3, 1, 2), torch.nn.functional.interpolate
    theirs = {"bilinear": interpolate(tensor, (12, 3), mode="bilinear", align_corners=align_corners)}
    if not align_corners:
        theirs["nearest"] = interpolate(tensor, (12, 3), mode="nearest-exact")
    for method, expected in theirs.items():
        ours = reference.resize_image(x, (12, 3), method, align_corners)
        np.testing.assert_allclose(ours, expected.permute(0, 2, 3, 1).numpy(), atol=1e-12)


def test_nan_and_infinity_stay_in_their_windows():
    x = np.float32([np.inf, 1, 2, 3, np.nan]).reshape(1, 1, 5, 1)
    window = {"size": (1, 2), "stride": 1, "padding": (0, 1)}
    np.testing.assert_array_equal(fx.max_pool2d(x, **window).ravel(), [np.inf, np.inf, 2, 3, np.nan, np.nan])
    np.testing.assert_array_equal(fx.avg_pool2d(x, **window).ravel(), [np.inf, np.inf, 1.5, 2.5, np.nan, np.nan])
    np.testing.assert_array_equal(fx.resize_image(x, (1, 5)), x)


def test_an_empty_batch():
    x = np.ones((0, 4, 4, 3), np.float32)
    for result in (fx.max_pool2d(x, 2), fx.avg_pool2d(x, 3, stride=2, padding=1), fx.resize_image(x, (2, 2))):
        assert (result.shape, result.dtype) == ((0, 2, 2, 3), np.float32)


@pytest.mark.parametrize(
    ("op", "shape", "size", "attributes", "cause"),
    [
        (fx.max_pool2d, (4, 4, 3), 2, {}, "four axes"),
        (fx.max_pool2d, (1, 4, 4, 3), 5, {}, "spans 5"),
        (fx.max_pool2d, (1, 4, 4, 3), 0, {}, "size"),
        (fx.avg_pool2d, (1, 4, 4, 3), 2, {"stride": (1, -1)}, "stride"),
        (fx.avg_pool2d, (1, 4, 4, 3), 2, {"padding": 2}, "only padding"),
        (fx.resize_image, (1, 4, 4, 3), (0, 2), {}, "size"),
        (fx.resize_image, (1, 0, 4, 3), (2, 2), {}, "without pixels"),
        (fx.resize_image, (1, 4, 4, 3), (2, 2), {"method": "cubic"}, "method"),
    ],
)
def test_impossible_arguments_show_the_shape(op, shape, size, attributes, cause):
    with pytest.raises(ValueError, match=cause) as called:
        op(np.ones(shape, np.float32), size, **attributes)
    with pytest.raises(ValueError) as validated:
        fx.validate(op, fx.Spec(shape, "float32"), size, **attributes)
    assert str(shape) in str(called.value) and str(called.value) == str(validated.value)
