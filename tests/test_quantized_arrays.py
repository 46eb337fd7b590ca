"""Parameters, the array type, calibration and the report."""

import copy
import operator
import pickle

import numpy as np
import pytest

import fusion as fx
from tests.quantized_reference import assert_codes, codes_of, every_code, expected, real

PARAMS = fx.QParams(0.05, 3)
CHANNELS = fx.QParams([0.1, 0.2, 0.3], [1, -2, 3], axis=1)
CODES = np.random.default_rng(0).integers(-128, 128, (4, 3, 6), np.int8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "scale is zero"),
        ((1e-60,), "scale is zero"),
        ((-0.1,), "scale is negative"),
        ((np.nan,), "scale is not finite"),
        ((1e39,), "scale is not finite"),
        (([1, np.inf], 0, "int8", 0), "scale of channel 1 is not finite"),
        ((1, 128), "zero point.*out of the range of int8"),
        ((1, -1, "uint16"), "zero point.*out of the range of uint16"),
        ((1, 2**70), "zero point.*out of the range"),
        ((1, 0.5), "zero point.*not an integer"),
        (([1, 2], [0, 0, 0], "int8", 0), "channel counts differ: 2 scales and 3 zero points"),
        (([1, 2],), "needs the axis"),
        ((1, 0, "int8", 0), "needs a scale for each channel"),
        ((1, 0, "int32"), "int8, uint8, int16 or uint16"),
        ((1, 0, "int8", None, "up"), "rounding"),
    ],
)
def test_bad_parameters_say_what_is_wrong(arguments, message):
    with pytest.raises(ValueError, match=message):
        fx.QParams(*arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fx.QArray(CODES[:, :2], CHANNELS), ValueError, "channel counts differ"),
        (lambda: fx.quantize(np.ones((2, 1), np.float32), CHANNELS), ValueError, "channel counts differ"),
        (lambda: fx.exp(np.ones(3), to=CHANNELS), ValueError, "axis 1 is out of range"),
        (lambda: fx.QArray(CODES.view(np.uint8), PARAMS), ValueError, "dtype uint8"),
        (lambda: fx.QArray([1, 200], PARAMS), ValueError, "200 is out of the range"),
        (lambda: fx.quantize(np.ones(3), 0.1), TypeError, "QParams"),
        (lambda: fx.quantize(np.ones(3, complex), PARAMS), fx.UnsupportedError, "complex"),
        (lambda: fx.quantize(np.ma.masked_less([1.0, 2], 2), PARAMS), fx.UnsupportedError, "mask"),
        (lambda: fx.dequantize(CODES), TypeError, "QArray"),
        (lambda: np.add(1, 2, out=fx.QArray([0], PARAMS)), TypeError, "immutable"),
        (lambda: fx.QArray(CODES, CHANNELS).reshape(9, 8), ValueError, "one axis"),
        (lambda: fx.QArray(CODES, CHANNELS).T.ravel("K"), ValueError, "order"),
        (lambda: fx.choose_qparams([1, np.nan]), ValueError, "not finite"),
        (lambda: fx.choose_qparams([]), ValueError, "empty"),
        (lambda: fx.quantization_report(np.sum, PARAMS, PARAMS), ValueError, "elementwise"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_parameters_are_immutable_values():
    scales = np.float32([0.1, 0.2, 0.3])
    params = fx.QParams(scales, [1, -2, 3], axis=1)
    scales[0] = 9
    assert params == CHANNELS == pickle.loads(pickle.dumps(params)) == eval(repr(params), vars(fx))
    different = [PARAMS, fx.QParams(0.05, 4), fx.QParams(0.05, 3, "uint8"), fx.QParams(0.05, 3, rounding="half_away")]
    assert len({*different, params, CHANNELS}) == 5 and PARAMS.scale == 0.05
    with pytest.raises(AttributeError):
        params.axis = 0
    with pytest.raises(ValueError, match="read-only"):
        params.scale[0] = 1


@pytest.mark.parametrize("make", [fx.QArray, fx.jit(lambda codes, params: fx.QArray(codes, params))])
@pytest.mark.parametrize("place", [np.array, fx.array])
def test_the_codes_are_its_own_and_read_only(make, place):
    with fx.use_device("cpu"):
        codes = place(CODES)
        q = make(codes, PARAMS)
        codes[...] = 0
        for each in (q, q[1], copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
            with pytest.raises(ValueError, match="read-only"):
                each.codes[0] = 0
        np.testing.assert_array_equal(np.asarray(q.codes), CODES)


MOVES = [
    lambda x: x[1],
    lambda x: x[:, 2],
    lambda x: x[1, 2, 3],
    lambda x: x[None, ::-1, ::-2, 1:],
    lambda x: x[:, [2, 0, 0, 1]],
    lambda x: x[CODES > 0],
    lambda x: x[:, :0],
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2).mT,
    lambda x: x.reshape(2, 2, 3, 6),
    lambda x: x.reshape(4, 18),
    lambda x: x.T.ravel(),
    lambda x: np.moveaxis(np.flip(x, 1), 1, 0),
    lambda x: np.squeeze(np.expand_dims(np.reshape(x, (4, 18)), 0)),
    lambda x: fx.transpose(x, axes=(1, 2, 0)),
]


@pytest.mark.parametrize("params", [PARAMS, CHANNELS])
@pytest.mark.parametrize("where", ["host", "array", "jit"])
def test_moving_the_codes_moves_the_values(params, where):
    q = fx.QArray(CODES, params)
    for move in MOVES:
        moved = (fx.jit(move) if where == "jit" else move)(q.to_device("cpu") if where == "array" else q)
        assert type(moved) is fx.QArray and isinstance(moved.codes, fx.Array if where == "array" else np.ndarray)
        np.testing.assert_array_equal(real(moved), move(real(q)), strict=True)


EXPRESSIONS = [
    lambda x: x[..., np.array([[0, 2], [1, 1]]), 1:],
    lambda x: np.take(x, [2, 0], 1),
    lambda x: np.take_along_axis(x, CODES % 3, 1),
    lambda x: -x + abs(x) * 2 - 1 / (x + 0.01),
    lambda x: 2 - x,
    lambda x: x**2,
    lambda x: np.ones(6, np.float32) * x,
    lambda x: x * np.ones(6),
    lambda x: x >= x[0],
    lambda x: np.where(x > 0, x, 0),
    lambda x: np.concatenate([x, x]),
    lambda x: np.sort(x),
    lambda x: np.reshape(x, (9, 8)),
    lambda x: np.ravel(x.T, "K"),
    lambda x: np.maximum.reduce(x),
    lambda x: x.max(axis=0),
    lambda x: x.astype(np.float64),
]


@pytest.mark.parametrize("where", ["host", "array", "jit"])
def test_it_stands_for_its_real_values(where):
    q = fx.QArray(CODES, CHANNELS)
    for expression in EXPRESSIONS:
        result = (fx.jit(expression) if where == "jit" else expression)(q.to_device("cpu") if where == "array" else q)
        assert type(result) is (fx.Array if where == "array" else np.ndarray)
        np.testing.assert_array_equal(np.asarray(result), expression(real(q)), strict=True)
    assert (np.shape(q), len(q), q.ndim, q.size, float(q[0, 0, 0])) == (CODES.shape, 4, 3, 72, real(q)[0, 0, 0])


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("look_up", [operator.getitem, lambda table, ids: np.take(table, ids, axis=0)])
def test_an_embedding_table_is_read_as_codes(axis, look_up):
    rng = np.random.default_rng(1)
    values, ids = rng.standard_normal((1000, 33), np.float32), rng.integers(-1000, 1000, (3, 5))
    table = fx.quantize(values, fx.choose_qparams(values, axis=axis))
    embed = fx.jit(lambda table, ids: look_up(table, ids) * 2, device="cpu", strict=True)
    for chosen in (ids, ids[::-1].copy()):
        np.testing.assert_array_equal(embed(table, chosen), real(table)[chosen] * 2, strict=True)
    assert len(embed.explain(table, ids).kernels) <= 2  # the check of the bounds, and the rows
    with pytest.raises(IndexError):
        embed(table, ids + 1000)


def test_channels_follow_an_index_that_is_data():
    q, ids = fx.QArray(CODES, CHANNELS), np.array([2, 0, 0])
    for move in (lambda x, i: x[:, i], lambda x, i: x[i, None, ..., i], lambda x, i: x[i[0], i], lambda x, i: x[i, 1]):
        for chosen in (ids, ids[::-1].copy()):
            np.testing.assert_array_equal(real(fx.jit(move)(q, chosen)), move(real(q), chosen), strict=True)


def test_labelled_operands_keep_their_labels():
    pandas = pytest.importorskip("pandas")
    series, q = pandas.Series([1.0, 2.0], ["a", "b"]), fx.QArray([5, 7], PARAMS)
    for function in (operator.add, np.add, fx.add):
        pandas.testing.assert_series_equal(function(q, series), real(q) + series)


def test_resident_codes_stay_on_their_device(device):
    q = every_code(PARAMS)
    resident = q.to_device(device)
    for result in (fx.add(resident, q, to=PARAMS), fx.jit(lambda x, y: fx.quantize(x + y, PARAMS))(resident, q)):
        assert isinstance(result.codes, fx.Array) and result.device == resident.device
        assert_codes(result, expected(np.add, [q, q], PARAMS))


def test_replays_see_new_codes_and_parameters():
    weights, to = every_code(PARAMS), PARAMS
    scaled = fx.jit(lambda q: fx.multiply(q, weights, to=to))
    for scale in (0.05, 0.05, 0.02):
        q, to = fx.QArray(np.roll(weights.codes, 7), fx.QParams(scale)), fx.QParams(scale * 4, 1)
        weights = fx.QArray(np.roll(weights.codes, 50), PARAMS)
        assert_codes(scaled(q), expected(np.multiply, [q, weights], to))
    assert scaled.explain(q).not_replayed is None


def test_a_function_that_is_split(device):
    seen, captured = [], every_code(fx.QParams(0.02))

    @fx.jit
    def calibrated(q):
        values = np.tanh(q) + captured
        seen.append(fx.quantize(values, fx.choose_qparams(values)))
        return seen[-1], q

    q = every_code(PARAMS)
    result, same = calibrated(q)
    values = np.tanh(real(q)) + real(captured)
    assert result.params == fx.choose_qparams(values)
    for each, wanted in ((result, codes_of(values, result.params)), (seen[0], result.codes), (same, q.codes)):
        assert type(each.codes) is np.ndarray
        assert_codes(each, wanted)


def test_questions_need_no_data():
    q = fx.QArray(fx.Spec((8, 3), "int8"), CHANNELS)
    result = fx.validate(fx.exp, q, to=PARAMS)
    assert (result.codes, result.params) == (fx.Spec((8, 3), "int8"), PARAMS)
    assert fx.is_supported(fx.add, q, q, to=CHANNELS) and not fx.is_supported(fx.sum, q, to=CHANNELS)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("axis", [None, -1])
def test_chosen_parameters_cover_the_data_and_hold_zero(dtype, symmetric, axis):
    x = np.random.default_rng(0).normal([0, 9, -9, 0, 0], [1, 1, 1, 0, 1e-30], (500, 5)).astype(np.float32)
    params = fx.choose_qparams(x, dtype, symmetric=symmetric, axis=axis)
    q = fx.QArray(codes_of(x, params), params)
    assert (np.abs(real(q) - x) <= 0.51 * params.scale).all()
    assert np.ptp(q.codes.astype(int)) > 0.45 * 256 ** np.dtype(dtype).itemsize
    assert not real(fx.QArray(codes_of(0 * x, params), params)).any()
    assert not symmetric or np.all(params.zero_point == {"uint8": 128, "uint16": 32768}.get(dtype, 0))
    assert fx.choose_qparams(fx.asarray(x, device="cpu"), dtype, symmetric=symmetric, axis=axis) == params


def test_the_report_measures_rounding_and_saturation():
    report = fx.quantization_report(lambda x: 1.5 * x, fx.QParams(1), fx.QParams(1))
    errors = np.clip(np.rint(1.5 * np.arange(-128, 128)), -128, 127) - 1.5 * np.arange(-128, 128)
    assert (report.worst_error, report.worst_unsaturated_error, report.undefined) == (64, 0.5, 0)
    assert report.rms_error == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert report.saturated == (43 + 42) / 256  # from -86 down and from 86 up

    report = fx.quantization_report(fx.log, fx.QParams(0.05), fx.QParams(0.03))
    assert (report.undefined, report.saturated) == (0.5, 1 / 256)
    assert 0.01 < report.worst_error <= 0.015 and "log on 256 codes" in str(report)


def test_the_report_plots_the_table_and_the_curve():
    figures = pytest.importorskip("matplotlib.figure")
    report = fx.quantization_report(np.tanh, PARAMS, fx.QParams(1 / 16))
    curve, table = report.plot(figures.Figure().subplots()).get_lines()
    np.testing.assert_array_equal(curve.get_ydata(), np.tanh(curve.get_xdata()))
    np.testing.assert_array_equal(table.get_ydata(), np.rint(16 * np.tanh(curve.get_xdata())) / 16)


def test_asarray_gives_the_real_values_and_evaluate_the_codes(device):
    q = every_code(PARAMS)
    values = fx.asarray(q, device=device)
    assert isinstance(values, fx.Array)
    np.testing.assert_array_equal(np.asarray(values), real(q), strict=True)
    pending = fx.exp(q.to_device(device), to=PARAMS)
    fx.evaluate(pending)
    launches = fx.stats().launches
    assert_codes(pending, expected(np.exp, [q], PARAMS))
    assert fx.stats().launches == launches


@pytest.mark.parametrize(
    "write",
    [
        lambda q, x: fx.add(x, 1, out=q),
        np.copyto,
        lambda q, x: np.clip(x, 0, 1, q),
        lambda q, x: np.putmask(q, x > 0, 1),
    ],
)
def test_a_write_is_refused(write):
    with pytest.raises((ValueError, TypeError), match=r"read-only|immutable"):
        write(fx.QArray(CODES, PARAMS), np.ones(CODES.shape, np.float32))


def test_parameters_print_in_full():
    for params in (fx.QParams(1.23456e-4), fx.QParams([1.23456e-4, 3], axis=0)):
        assert eval(repr(params), {"QParams": fx.QParams}) == params


def test_membership_rounding_and_picking():
    q = fx.quantize((1.0, 2.5), fx.QParams(0.5))
    assert 2.5 in q and 2 not in q and round(q[1]) == 2
    assert q.take([1]).tolist() == [2.5] and q.dot(q) == 7.25


def joins_of_codes(q):
    other = q[::-1]
    return [
        *(np.roll(q, 3), np.roll(q, shift=1, axis=1), np.pad(q, 1), np.pad(q, 2, "edge"), np.pad(q, 1, mode="wrap")),
        *(
            np.concatenate([q, other], axis=1),
            np.stack((q, other), 2),
            np.hstack([q, other]),
            np.concatenate([q], None),
        ),
    ]


def test_a_table_follows_a_join_of_codes(device):
    q = fx.QArray(np.arange(-128, 128, dtype=np.int8).reshape(16, 16), PARAMS)
    results = fx.jit(lambda q: [np.tanh(each) for each in joins_of_codes(q)], strict=True)(q)
    for result, joined in zip(results, joins_of_codes(np.asarray(q)), strict=True):
        np.testing.assert_array_equal(result, np.tanh(joined), strict=True)


def test_other_joins_take_the_real_values(device):
    def joins(q, other, channels):
        return [
            *(np.concatenate([q, other]), np.stack([q, q + 1]), np.roll(channels, 1, 1), np.vstack([q, q], dtype="f8")),
            *(np.pad(q, 1, constant_values=0.123), np.pad(q, 1, "mean"), np.pad(q[:0], 1), np.concatenate(q)),
        ]

    operands = [fx.QArray(CODES, params) for params in (PARAMS, fx.QParams(0.3), CHANNELS)]
    for function in (joins, fx.jit(joins)):
        for result, wanted in zip(function(*operands), joins(*map(np.asarray, operands)), strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
