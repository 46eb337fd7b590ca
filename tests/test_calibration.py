"""Parameters that are chosen inside a region, and over many batches."""

import numpy as np
import pytest

import fusion as fx
from tests.window_references import assert_close, random_qarray, real

CHOICES = [
    {"dtype": "uint8"},
    {"dtype": "int8", "symmetric": True},
    {"dtype": "uint8", "axis": 0},
    {"dtype": "int8", "symmetric": True, "axis": -2},
]


def batches(count, shape=(9, 40)):
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(shape, np.float32) + n % 3) * np.float32(3.0**n) for n in range(count)]


@pytest.mark.parametrize("choice", CHOICES)
def test_a_dynamic_layer_replays_whole(choice):
    @fx.jit(strict=True)
    def layer(x, w):
        return fx.quantize(x, fx.choose_qparams(x, **choice)) @ w

    w = random_qarray(np.random.default_rng(1), (40, 24), "int8", 1)
    explanation = layer.explain(batches(1)[0], w)
    assert explanation.not_replayed is None and "matmul" in [kernel.kind for kernel in explanation.kernels]
    for n, x in enumerate(batches(5)):
        x = x[: 9 - n]
        q = real(fx.quantize(x, fx.choose_qparams(x, **choice)))
        assert_close(layer(x, w), q @ real(w), np.float32, abs(q) @ abs(real(w)))


@pytest.mark.parametrize("choice", CHOICES[::3])
def test_parameters_leave_a_region_as_real_ones(choice, device):
    def quantized(x):
        params = fx.choose_qparams(x, **choice)
        return fx.quantize(x, params).T, params, params.scale, isinstance(params, fx.QParams)

    jitted = fx.jit(quantized, strict=True)
    for x in (*batches(3), np.zeros((9, 40), np.float32)):
        (q, *rest), (expected, *others) = jitted(x), quantized(x)
        assert type(rest[0]) is fx.QParams and q.params == expected.params and rest[::2] == others[::2]
        np.testing.assert_array_equal(q.codes, expected.codes, strict=True)
        np.testing.assert_array_equal(rest[1], others[1], strict=True)
    assert jitted.explain(x).not_replayed is None


@pytest.mark.parametrize("choice", CHOICES[::3])
@pytest.mark.parametrize(
    "use",
    [
        lambda q, params: q.codes - np.min(params.zero_point),
        lambda q, params: np.array([params == q.params, params == fx.QParams(1.0), len(repr(params))]),
        lambda q, params: fx.tanh(q[1:3], to=fx.QParams(0.01)) + q[0],
        lambda q, params: np.take(q, [2, 0], 0) + np.concatenate([q, q])[:2],
        lambda q, params: np.ones((3, 9), np.float32) @ q,
    ],
)
def test_any_use_of_chosen_parameters_has_the_undecorated_result(use, choice):
    def function(x):
        params = fx.choose_qparams(x, **choice)
        return use(fx.quantize(x, params), params)

    jitted = fx.jit(function, device="cpu")
    for x in batches(2):
        np.testing.assert_allclose(jitted(x), function(x), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_data_that_is_not_finite_is_refused_by_a_replay(bad):
    jitted, x = fx.jit(lambda x: fx.quantize(x, fx.choose_qparams(x)) + 0, strict=True), batches(1)[0]
    jitted(x)
    x[3, 3] = bad
    with pytest.raises(ValueError, match="not finite"):
        jitted(x)


@pytest.mark.parametrize("choice", CHOICES)
def test_the_range_of_batches_is_that_of_all_their_data(choice):
    for percentile in (None, 100):
        calibrator = fx.Calibrator(**choice, percentile=percentile)
        for n, x in enumerate(batches(4)):
            calibrator.update(fx.asarray(x, device="cpu") if n == 1 else x)
        assert calibrator.qparams() == fx.choose_qparams(np.hstack(batches(4)), **choice)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("axis", [None, 1])
def test_percentiles_are_found_within_one_percent(symmetric, axis):
    data = (np.random.default_rng(2).standard_cauchy((20_000, 3)) * [1e-6, 1, 1e6]).astype(np.float32)
    forwards, backwards = (fx.Calibrator(symmetric=symmetric, axis=axis, percentile=99.9) for _ in range(2))
    for batch in np.array_split(data, 7):
        forwards.update(batch)
    for batch in np.array_split(data[::-1], 3):
        backwards.update(batch)
    along, rank = (None, 59_939) if axis is None else (0, 19_979)
    low, high = (np.sort(x, along)[rank] for x in (-data, abs(data) if symmetric else data))
    ratio = forwards.qparams().scale / (high / 127 if symmetric else (high + low) / 255)
    assert forwards.qparams() == backwards.qparams() and np.all((ratio > 1 - 1e-6) & (ratio < 1.01))


def test_a_calibrator_gathers_under_jit():
    calibrator = fx.Calibrator()

    @fx.jit
    def layer(x):
        calibrator.update(x * 2)
        return x + 1

    for x in batches(3):
        layer(x)
    assert calibrator.qparams() == fx.choose_qparams(np.array(batches(3)) * 2)


def test_a_refused_batch_changes_nothing():
    calibrator = fx.Calibrator(axis=1, percentile=99)
    with pytest.raises(ValueError, match="before a batch"):
        calibrator.qparams()
    calibrator.update(batches(1)[0])
    before = calibrator.qparams()
    for batch, message in ((np.full((2, 40), np.nan), "not finite"), (np.ones((2, 3)), "channel counts differ")):
        with pytest.raises(ValueError, match=message):
            calibrator.update(batch)
    assert calibrator.qparams() == before
    with pytest.raises(ValueError, match="above 50"):
        fx.Calibrator(percentile=0.999)
