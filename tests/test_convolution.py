import numpy as np
import pytest

import fusion as fx
from tests import window_references as reference
from tests.window_references import affordable, assert_close, interpreted, random_qarray, real

SAME = ((1, 1), (1, 1))


def random_case(rng, name, channels=(1, 2, 3, 5, 8, 17, 33)):
    """The shapes of x and w, and the attributes."""
    size, stride, dilation = (
        tuple(rng.choice(each, 2).tolist()) for each in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
    least = [max((k - 1) * d + 1 - sum(pad), 1) for k, d, pad in zip(size, dilation, padding, strict=True)]
    batch = (int(rng.integers(1, 4)), *(each + int(rng.choice([0, 1, 4, 11])) for each in least))
    attributes = {"stride": stride, "padding": padding, "dilation": dilation}
    inputs, outputs, factor = *rng.choice(channels, 2).tolist(), int(rng.choice([1, 1, 2, 3]))
    if name == "depthwise_conv2d":
        return (*batch, inputs), (*size, inputs * factor), attributes
    return (*batch, inputs * factor), (outputs * factor, *size, inputs), {**attributes, "groups": factor}


def check_real(rng, name, dtype, run, **options):
    images, filters, attributes = random_case(rng, name, **options)
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in (images, filters))
    x = np.asfortranarray(x) if rng.random() < 0.2 else x
    bias = rng.standard_normal(filters[0 if name == "conv2d" else 2]).astype(dtype)
    expected = getattr(reference, name)(x, w, **attributes) + bias
    bound = getattr(reference, name)(abs(x), abs(w), **attributes) + abs(bias)
    assert_close(run(getattr(fx, name)(fx.asarray(x), w, bias, **attributes)), expected, dtype, bound)


def check_quantized(rng, name, run, **options):
    images, filters, attributes = random_case(rng, name, **options)
    axis, dtypes = 0 if name == "conv2d" else 2, rng.choice(["int8", "uint8"], 2)
    x = random_qarray(rng, images, dtypes[0])
    w = random_qarray(rng, filters, dtypes[1], axis if rng.random() < 0.7 else None, symmetric=rng.random() < 0.5)
    bias = rng.integers(-9999, 9999, filters[axis], np.int32)
    expected = getattr(reference, name)(real(x), real(w), **attributes) + bias * (x.params.scale * w.params.scale)
    actual = run(getattr(fx, name)(x.to_device(fx.asarray(0).device), w, bias, **attributes))
    np.testing.assert_array_equal(actual, expected.astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
def test_definitions(name):
    rng = np.random.default_rng(0)
    with fx.use_device("cpu"):
        for _ in range(40):
            for dtype in ("float16", "float32", "float64"):
                check_real(rng, name, dtype, interpreted, channels=(1, 2, 3))
            check_quantized(rng, name, interpreted, channels=(1, 2, 3))


@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
@pytest.mark.parametrize(("dtype", "count"), [("float32", 5), ("float16", 2), ("float64", 1)])
def test_random_convolutions(device, name, dtype, count):
    rng = np.random.default_rng(count)
    for _ in affordable(count):
        check_real(rng, name, dtype, np.asarray)


@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
def test_quantized_sums_are_exact_and_padding_is_real_zero(device, name):
    rng = np.random.default_rng(7)
    for _ in affordable(4):
        check_quantized(rng, name, np.asarray)


def test_the_reference_is_pytorchs_convolution():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(1)
    x, w = rng.standard_normal((2, 9, 8, 6)), rng.standard_normal((4, 3, 2, 3))
    tensors = (torch.tensor(each).permute(0, 3, 1, 2) for each in (x, w))
    theirs = torch.nn.functional.conv2d(*tensors, None, (2, 1), (1, 2), (1, 2), 2).permute(0, 2, 3, 1)
    np.testing.assert_allclose(reference.conv2d(x, w, (2, 1), ((1, 1), (2, 2)), (1, 2), 2), theirs.numpy())


@pytest.mark.parametrize(
    ("given", "stride", "meant"),
    [
        (2, 1, ((2, 2), (2, 2))),
        ((1, 0), 1, ((1, 1), (0, 0))),
        ("valid", 1, ((0, 0), (0, 0))),
        ("same", 1, ((1, 1), (1, 2))),
        ("same", 2, ((0, 1), (1, 2))),
    ],
)
def test_ways_to_give_padding(given, stride, meant):
    rng = np.random.default_rng(2)
    x, w = rng.integers(-9, 9, (1, 6, 7, 2)), rng.integers(-9, 9, (3, 3, 4, 2))
    actual = interpreted(fx.conv2d(fx.asarray(x, device="cpu"), w, stride=stride, padding=given))
    np.testing.assert_array_equal(actual, reference.conv2d(x, w, (stride, stride), meant).astype(int), strict=True)


@fx.jit(strict=True)
def block(x, w, bias, to=None):
    return fx.clamp(fx.conv2d(x, w, bias, padding=1) + x, 0, 60, to=to)


def test_conv_bias_residual_and_clamp_are_one_kernel(device):
    rng = np.random.default_rng(3)
    x, w, bias = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 9, 7, 20), (20, 3, 3, 20), 20))
    assert [kernel.kind for kernel in block.explain(x, w, bias).kernels] == ["conv"]
    launches = fx.stats().launches
    np.testing.assert_array_equal(block(x, w, bias), (reference.conv2d(x, w, padding=SAME) + bias + x).clip(0, 60))
    assert fx.stats().launches == launches + 1


def test_requantization_is_in_the_kernel(device):
    rng = np.random.default_rng(4)
    x, w = random_qarray(rng, (1, 6, 5, 12), "uint8"), random_qarray(rng, (12, 3, 3, 12), "int8", 0, symmetric=True)
    bias, to = rng.integers(-9, 9, 12).astype(np.float32), fx.QParams(0.25, -128)
    assert [kernel.kind for kernel in block.explain(x, w, bias, to).kernels] == ["conv"]
    exact = (reference.conv2d(real(x), real(w), padding=SAME) + bias + real(x)).clip(0, 60)
    expected = np.rint(exact / 0.25) - 128
    assert len(np.unique(expected)) > 20
    np.testing.assert_array_equal(block(x, w, bias, to).codes, expected)


def test_mixed_operands_stand_for_their_real_values():
    rng = np.random.default_rng(5)
    x, w = random_qarray(rng, (1, 4, 4, 2), "int16").to_device("cpu"), random_qarray(rng, (3, 2, 2, 2), "int8", 0)
    bias, expected = np.int32([500, -7, 0]), reference.conv2d(real(x), real(w))
    bound = reference.conv2d(abs(real(x)), abs(real(w)))
    assert_close(interpreted(fx.conv2d(x, real(w).astype(np.float32))), expected, np.float32, bound)
    assert_close(
        interpreted(fx.conv2d(x, w, bias)), expected + bias * x.params.scale * w.params.scale, np.float32, bound
    )


def test_a_write_to_packed_weights_is_seen(device):
    x, bias = np.ones((2, 9, 7, 20), np.float32), np.zeros(20, np.float32)
    for w in (np.zeros((20, 3, 3, 20), np.float32), fx.asarray(np.zeros((20, 3, 3, 20), np.float32))):
        assert (np.asarray(block(x, w, bias)) == 1).all()
        w[:, 1, 1, :5] = 2
        assert (np.asarray(block(x, w, bias)) == 11).all()


@pytest.mark.parametrize("holder", ["Array", "QArray", "QArray of an Array"])
def test_weights_are_packed_once(holder):
    x, w = np.ones((2, 9, 7, 20), np.float32), np.ones((20, 3, 3, 20), np.float32)
    w = w if holder == "QArray" else fx.asarray(w, device="cpu")
    if holder != "Array":
        x, w = fx.quantize(x, fx.QParams(1)), fx.quantize(w, fx.QParams(1))
    seen = []
    for _ in range(3):
        with fx.use_device("cpu"):
            np.asarray(block(x, w, np.zeros(20, np.float32)))
        held = w._held if holder == "QArray" else (w if holder == "Array" else w.codes)._storage.node.attribute
        seen += held.packed.values()
    assert len(seen) == 3 and seen[0] is seen[1] is seen[2]


def test_a_stride_may_be_far_larger_than_the_image():
    x = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
    assert fx.conv2d(x, np.ones((1, 2, 2, 1), np.float32), stride=2**70).tolist() == [[[[10]]]]


def test_empty_operands(device):
    x, w, bias = np.ones((2, 4, 4, 3), np.float32), np.ones((5, 3, 3, 3), np.float32), np.arange(5, dtype=np.float32)
    assert fx.conv2d(x[:0], w, bias).shape == (0, 2, 2, 5)
    assert fx.conv2d(x, w[:0]).shape == (2, 2, 2, 0)
    np.testing.assert_array_equal(fx.conv2d(x[..., :0], w[..., :0], bias), np.broadcast_to(bias, (2, 2, 2, 5)))


@pytest.mark.parametrize(
    ("op", "images", "filters", "attributes", "cause"),
    [
        (fx.conv2d, (5, 5, 3), (4, 3, 3, 3), {}, "four axes"),
        (fx.conv2d, (1, 5, 5, 3), (3, 3, 3), {}, "four axes"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 2), {}, "3 channels"),
        (fx.conv2d, (1, 5, 5, 4), (3, 3, 3, 2), {"groups": 2}, "do not divide"),
        (fx.conv2d, (1, 5, 5, 4), (4, 3, 3, 4), {"groups": 0}, "groups"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"stride": 0}, "stride"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"stride": 1.5}, "stride"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"dilation": 3}, "spans 7"),
        (fx.conv2d, (1, 5, 5, 3), (4, 0, 3, 3), {}, "size"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"padding": -1}, "padding"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"padding": (1, 1, 1, 1)}, "padding"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"padding": "full"}, "padding"),
        (fx.conv2d, (1, 5, 5, 3), (4, 3, 3, 3), {"bias": np.ones(3)}, "bias"),
        (fx.depthwise_conv2d, (1, 5, 5, 3), (3, 3, 4), {}, "multiple"),
        (fx.depthwise_conv2d, (1, 5, 5, 3), (1, 3, 3, 3), {}, "three axes"),
        (fx.depthwise_conv2d, (1, 2, 5, 3), (3, 3, 3), {}, "height is 2"),
    ],
)
def test_impossible_convolutions_show_the_shapes(op, images, filters, attributes, cause):
    with pytest.raises(ValueError, match=cause) as called:
        op(np.ones(images, np.float32), np.ones(filters, np.float32), **attributes)
    with pytest.raises(ValueError) as validated:
        fx.validate(op, fx.Spec(images, "float32"), fx.Spec(filters, "float32"), **attributes)
    assert str(called.value) == str(validated.value)
    assert str(images) in str(called.value) and str(filters) in str(called.value)


def ones(*shape):
    return fx.QArray(np.ones(shape, np.int8), fx.QParams(0.5))


def test_an_int32_bias_saturates(device):
    bias = np.array([2**31 - 1, -(2**31), 7], np.int32)
    x, w = ones(1, 1, 1, 4), fx.QArray(np.int8([1, -1, 1]).repeat(4).reshape(3, 1, 1, 4), fx.QParams(0.5))
    np.testing.assert_array_equal(fx.conv2d(x, w, bias).ravel(), np.float32([2**29, -(2**29), 11 / 4]))


def test_an_int32_bias_counts_steps_in_any_array_and_in_matmul(device):
    bias = np.array([4, 8], np.int32)
    assert fx.conv2d(ones(1, 1, 1, 4), ones(2, 1, 1, 4), np.ma.array(bias)).ravel().tolist() == [2, 3]
    assert fx.matmul(ones(3, 4), ones(4, 2), bias=bias).tolist() == [[2, 3]] * 3
    assert fx.matmul(ones(4), np.ones((4, 2), np.float32), bias=bias / 2).tolist() == [4, 6]


@pytest.mark.parametrize(("x", "dtype"), [(np.ones((1, 1, 1, 4), np.float32), np.int32), (ones(1, 1, 1, 4), np.int64)])
def test_a_bias_of_integers_whose_unit_is_unknown(x, dtype):
    with pytest.raises(ValueError, match="bias of integers"):
        fx.conv2d(x, ones(2, 1, 1, 4), np.ones(2, dtype))


def test_a_padding_too_large_to_address():
    with pytest.raises(ValueError, match="too big"):
        fx.conv2d(*np.ones((2, 4, 2, 2, 8), np.float32), padding=2**30, stride=2**30, device="cpu")
