"""Every code and every pair of codes against the definition. Each device must give the definition's bytes."""

import numpy as np
import pytest
from scipy import special

import fusion as fx
from fusion._array.operands import read
from fusion._run.devices import cpu
from fusion.core.interpreter import interpret
from fusion.quant.table_pass import use_tables
from tests.quantized_reference import (
    BINARY,
    UNARY,
    assert_codes,
    codes_of,
    every_code,
    every_pair,
    expected,
    fitting,
    real,
)

FIRST, SECOND = fx.QParams(0.047137, 3), fx.QParams(0.031391, 121, "uint8")
RESULT = fx.QParams(0.063713, -5)


def operations(function, *args, **kwargs):
    (kernel,) = function.explain(*args, **kwargs).kernels
    return kernel.operations


def kernels_made():
    return fx.stats().compiles + fx.stats().cache_loads


@pytest.mark.parametrize("rounding", ["half_even", "half_away"])
@pytest.mark.parametrize(("params", "dtype"), [(FIRST, "int8"), (SECOND, "int8"), (SECOND, "uint8"), (FIRST, "int16")])
def test_unary_operators_are_one_exact_look_up(device, params, dtype, rounding):
    q = every_code(params)
    for name, function in UNARY.items():
        to = fitting(function, [q], dtype, rounding)
        assert_codes(getattr(fx, name)(q, to=to), expected(function, [q], to), label=name)
        assert operations(getattr(fx, name), q, to=to) == ("lookup",), name


def test_a_chain_with_requantization_is_one_table(device):
    steps = [fx.QParams(0.011 + 0.0003 * n, n - 10) for n in range(20)]

    def wobble(x):
        return 1.1 * np.sin(x) + 0.02 * x * x

    @fx.jit
    def chain(q):
        for params in steps:
            q = fx.quantize(wobble(q), params)
        return q

    q = wanted = every_code(FIRST)
    for params in steps:
        wanted = fx.QArray(expected(wobble, [wanted], params), params)
    assert_codes(chain(q), wanted.codes, distinct=4)
    assert operations(chain, q) == ("lookup",)


def test_a_chain_on_a_device_is_one_launch(device):
    q = every_code(FIRST)
    middle, last = fx.QParams(1 / 128), fx.QParams(0.012, -128)
    before = fx.stats().launches
    result = fx.exp(fx.tanh(q.to_device(device), to=middle)[::-1], to=last)
    wanted = expected(np.exp, [fx.QArray(expected(np.tanh, [q], middle)[::-1], middle)], last)
    assert_codes(result, wanted)
    assert isinstance(result.codes, fx.Array) and fx.stats().launches == before + 1


def test_a_known_table_joins_the_chain(device):
    table = np.random.default_rng(0).permutation(256).astype(np.uint8)
    q, middle = every_code(SECOND), fx.QParams(1 / 256, 0, "uint8")
    for values in (table, table[::-1].copy()):  # equal but for their contents
        shuffled = fx.lookup(values, fx.sigmoid(q.to_device(device), to=middle).codes)
        wanted = expected(np.tanh, [fx.QArray(values[expected(special.expit, [q], middle)], SECOND)], middle)
        assert_codes(fx.tanh(fx.QArray(shuffled, SECOND), to=middle), wanted)

    @fx.jit
    def inverted(q):
        codes = fx.lookup((255 - np.arange(256)).astype(np.uint8), fx.sigmoid(q, to=middle).codes)
        return fx.tanh(fx.QArray(codes, SECOND), to=middle)

    wanted = expected(np.tanh, [fx.QArray(255 - expected(special.expit, [q], middle), SECOND)], middle)
    assert_codes(inverted(q), wanted)
    assert operations(inverted, q) == ("lookup",)


def test_new_scales_compile_nothing(device):
    def run(n):
        x, y = every_pair(fx.QParams(0.04 + n / 997, n), fx.QParams(0.03 + n / 991, -n))
        to = fx.QParams(0.07 + n / 983, n)
        for name, inputs in (("exp", [x]), ("add", [x, y]), ("power", [x, y])):
            assert_codes(getattr(fx, name)(*inputs, to=to), expected(getattr(np, name), inputs, to))

    run(0)
    before = kernels_made()
    for n in range(1, 5):
        run(n)
    assert kernels_made() == before


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_sixteen_bit_codes_give_the_same_bytes_with_and_without_a_table(device, dtype):
    q = every_code(fx.QParams(1 / 6000, 100 if dtype == "int16" else 30000, dtype))
    many, to = fx.QArray(np.tile(q.codes, 4), q.params), fx.QParams(1 / 6100, -30000, "int16")
    direct = fx.gelu(q, to=to)
    assert_codes(direct, expected(UNARY["gelu"], [q], to), distinct=10000, within=1)
    assert_codes(fx.gelu(many, to=to), np.tile(direct.codes, 4))
    assert operations(fx.gelu, many, to=to) == ("lookup",) and "lookup" not in operations(fx.gelu, q, to=to)


@pytest.mark.parametrize("rounding", ["half_even", "half_away"])
@pytest.mark.parametrize("broadcasts", [False, True])
def test_binary_operators_on_all_pairs(device, rounding, broadcasts):
    x, y = (every_code(FIRST, (-1, 1)), every_code(SECOND)) if broadcasts else every_pair(FIRST, SECOND)
    results = {name: fitting(function, [x, y], "int8", rounding) for name, function in BINARY.items()}
    together = fx.jit(lambda x, y: {name: getattr(fx, name)(x, y, to=to) for name, to in results.items()})
    for name, result in together(x, y).items():
        assert_codes(result, expected(BINARY[name], [x, y], results[name]), distinct=100, label=name)
        (kernel,) = getattr(fx, name).explain(x, y, to=results[name]).kernels
        assert kernel.bytes_written == 65536, f"{name} stores more than its codes"


def test_comparisons_are_of_the_real_values(device):
    def compare(x, y):
        return x < y, x <= y, x > y, x >= y, x == y, x != y

    x, y = every_pair(fx.QParams(0.5, 3), fx.QParams(0.25, 100, "uint8"))
    for result, wanted in zip(fx.jit(compare)(x, y), compare(real(x), real(y)), strict=True):
        assert wanted.any() and not wanted.all()
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_prelu_with_a_real_slope(device):
    q, slopes = every_code(FIRST, (-1, 1)), np.linspace(-1, 1, 7, dtype=np.float32)
    for slope in (slopes, 0.3):
        assert_codes(fx.prelu(q, slope, to=RESULT), codes_of(BINARY["prelu"](real(q), slope), RESULT))


@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_formulas_are_exact_and_usually_found(device, name):
    random, operator, found = np.random.default_rng(1), getattr(fx, name), 0
    before = kernels_made()
    for n in range(20):
        scales, zeros = random.uniform(0.01, 0.1, 2), random.integers(0, 256, 2)
        inputs = every_pair(fx.QParams(scales[0], zeros[0] - 128), fx.QParams(scales[1], zeros[1], "uint8"), 4)
        to = fitting(BINARY[name], inputs, rounding="half_even" if n % 4 else "half_away")
        assert_codes(operator(*inputs, to=to), expected(BINARY[name], inputs, to), distinct=100)
        found += "divide" not in operations(operator, *inputs, to=to)
    assert found >= 16 and kernels_made() <= before + 3  # the formula, and the definition with each rounding


@pytest.mark.parametrize(
    "scales",
    [(0.05, 0.03, 0.1), (1 / 128, 1 / 128, 1 / 64), (1, 1, 1), (1, 1e-5, 0.03), (1e4, 1e4, 1e-3), (1e36, 1e37, 1e37)],
)
def test_scales_that_are_full_of_ties_or_far_apart(device, scales):
    inputs, to = every_pair(fx.QParams(scales[0], 3), fx.QParams(scales[1], 121, "uint8"), 4), fx.QParams(scales[2], -5)
    for name in ("add", "multiply"):
        assert_codes(getattr(fx, name)(*inputs, to=to), expected(BINARY[name], inputs, to), distinct=2, label=name)


def test_a_clipped_blend_gets_a_formula(device):
    def blend(x, y):
        return np.clip(0.75 * x + 0.25 * y + 0.3, 0, 3)

    inputs, jitted = every_pair(FIRST, SECOND, 4), fx.jit(lambda x, y: fx.quantize(blend(x, y), RESULT))
    assert_codes(jitted(*inputs), expected(blend, inputs, RESULT))
    assert "divide" not in operations(jitted, *inputs)


def test_an_activation_before_a_sum_is_looked_up_as_bytes(device):
    (x, y), middle = every_pair(FIRST, SECOND, 4), fx.QParams(0.0079137)
    residual = fx.jit(lambda x, y: fx.add(fx.tanh(x, to=middle), y, to=RESULT))
    assert_codes(residual(x, y), expected(np.add, [fx.QArray(expected(np.tanh, [x], middle), middle), y], RESULT))
    assert residual.explain(x, y).kernels[0].bytes_read == x.size + y.size + 256


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.tanh(x * y) + 0.1 * x,
        lambda x, y: np.arctan2(x.T[::2], y[1::2]),
        lambda x, y: np.sin(x + y).T[::-1] * 3,
        lambda x, y: np.exp(0.3 * (x + 1)[1:] - 0.1 * (x + 1)[:-1]),
        lambda x, y: np.hypot(x[:, :1], y[7, 9]),
    ],
)
def test_a_transcendental_function_of_a_pair_is_numpys(device, function):
    inputs = every_pair(FIRST, SECOND)
    jitted = fx.jit(lambda x, y: (fx.quantize(function(x, y), RESULT), function(x, y)))
    codes, values = jitted(*inputs)
    assert_codes(codes, expected(function, inputs, RESULT))
    np.testing.assert_array_equal(values, function(*map(real, inputs)), strict=True)
    assert {kernel.kind for kernel in jitted.explain(*inputs).kernels} == {"table"}


@pytest.mark.parametrize("axis", [0, -1])
def test_parameters_for_each_channel(device, axis):
    params = fx.QParams([0.01, 0.047, 0.02, 0.033, 0.06], [0, 3, -100, 50, 127], axis=axis)
    to = fx.QParams([0.02, 0.01, 0.05, 0.004, 0.008], [100, 128, 0, 7, 200], "uint8", axis, "half_away")
    q = fx.QArray(np.moveaxis(np.tile(every_code(FIRST).codes, (5, 1)), 0, axis), params)

    @fx.jit
    def several(q):
        return fx.tanh(q, to=to), fx.exp(q, to=RESULT), fx.relu(q, to=to), fx.add(q, q[::-1, ::-1], to=to), np.sin(q)

    *results, sines = several(q)
    x = real(q)
    for result, values in zip(results, (np.tanh(x), np.exp(x), np.maximum(x, 0), x + x[::-1, ::-1]), strict=True):
        assert_codes(result, codes_of(values, result.params), distinct=40)
    np.testing.assert_array_equal(sines, np.sin(x))


def test_softmax_and_mean_are_one_kernel_and_within_one_code(device):
    q = fx.QArray(np.random.default_rng(2).integers(-128, 128, (300, 37), np.int8), FIRST)
    for operator, function, to in (
        (fx.softmax, special.softmax, fx.QParams(1 / 256, -128)),
        (fx.mean, np.mean, fx.QParams(0.011, 4)),
    ):
        wanted = codes_of(function(real(q).astype(np.float64), axis=-1), to)
        assert_codes(operator(q, axis=-1, to=to), wanted, distinct=50, within=1)
        assert [kernel.bytes_written for kernel in operator.explain(q, axis=-1, to=to).kernels] == [wanted.size]


@pytest.mark.parametrize("fastmath", [False, True])
@pytest.mark.parametrize(
    "params",
    [fx.QParams(0.3, 1), fx.QParams(0.3, 9, "uint8", rounding="half_away"), fx.QParams(0.007, -999, "int16")],
    ids=str,
)
def test_quantize_beside_every_tie(device, params, fastmath):
    ties = ((np.arange(-34000, 34000) + 0.5) * params.scale).astype(np.float32)
    special_values = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e38, 0.0, -0.0, 1e-45])
    x = np.concatenate([ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), special_values])
    assert_codes(fx.jit(lambda x: fx.quantize(x, params), fastmath=fastmath)(x), codes_of(x, params), distinct=256)


def test_known_faults_of_other_tools(device):
    def codes(values, *args, **kwargs):
        return fx.quantize(np.float32(values), fx.QParams(*args, **kwargs)).codes.tolist()

    assert codes([0.5, 1.5, 2.5, -0.5, -1.5], 1, 1) == [1, 3, 3, 1, -1]
    assert codes([0.5, 1.5, 2.5, -0.5, 0.49999997], 1, 1, rounding="half_away") == [2, 3, 4, 0, 1]
    assert codes([1.65, -1.65], 0.3) == [5, -5]
    assert codes([-500, 3e9, np.inf, np.nan], 1) == [-128, 127, 127, -128]
    assert fx.dequantize(fx.QArray([-100, 127], fx.QParams(0.5, 100))).tolist() == [-100.0, 13.5]
    twice = fx.jit(lambda x: fx.quantize(fx.quantize(x, fx.QParams(1)), fx.QParams(0.125)))
    assert twice(np.float32([0.3, 1.4])).tolist() == [0, 1]


def random_step(random, values):
    """One more array, as a `QArray` or a real one, beside what NumPy makes of it."""
    (x, x_real), (y, y_real) = (values[n] for n in random.integers(max(0, len(values) - 4), len(values), 2))
    choice = random.integers(4)
    if choice == 0:
        index = tuple(random.choice([slice(None), slice(None, None, -1), slice(-1, None)], 2, p=[0.6, 0.3, 0.1]))
        # A copy, since NumPy's own transcendentals round otherwise on negative strides.
        return (x[index], x_real[index].copy()) if random.integers(3) or 1 in x.shape else (x.T, x_real.T)
    if choice == 1:
        axis = random.choice([None, None, 0, 1])
        scales = random.uniform(0.01, 0.03, () if axis is None else x.shape[axis])
        params = fx.QParams(scales, 100, random.choice(["int8", "uint8"]), axis)
        return fx.quantize(x, params), real(fx.QArray(codes_of(x_real, params), params))
    if choice == 2:
        function = random.choice([np.sin, np.tanh, np.negative])
        return function(x), function(x_real)
    function = random.choice([np.add, np.multiply, np.arctan2, np.hypot])
    return function(x, y), function(x_real, y_real)


def test_the_passes_keep_the_value_of_random_graphs():
    """NumPy runs the rewritten graph, so that many can be tried with no kernel compiled."""
    random = np.random.default_rng(3)
    for _ in range(150):
        inputs = [fx.QArray(random.integers(0, 256, (8, 8)).astype(p.dtype), p) for p in (FIRST, SECOND)]
        values = [(q.to_device("cpu"), real(q)) for q in inputs]
        for _ in range(10):
            values.append(random_step(random, values))
        node = read(fx.positive(values[-1][0]))
        (rewritten,) = use_tables([node], cpu().info, fill=None)
        np.testing.assert_array_equal(interpret(rewritten), values[-1][1].ravel(), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_codes_are_broadcast_and_not_their_real_values(device, dtype):
    x, y = every_code(FIRST, (-1, 1)), fx.QArray(np.arange(-100, 100, dtype=dtype), fx.QParams(0.03, 5, dtype))
    assert_codes(fx.maximum(x, y, to=RESULT), expected(np.maximum, [x, y], RESULT))
    assert [kernel.bytes_written for kernel in fx.maximum.explain(x, y, to=RESULT).kernels] == [x.size * y.size]
