"""Every kind of kernel, threads and the cache, in brief. `make test-platforms` runs this on other platforms.

It needs only NumPy and pytest, and uses only public names.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import fusion as fx
from tests import whole_programs
from tests.numerics import DTYPES, assert_as_numpy, assert_none, disagreement, each_float, ignore_warnings, samples
from tests.processes import python

pytestmark = pytest.mark.without_float64

SIZE = 1 << 18


def small_integers(dtype, *shape):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def depthwise(images, weights):
    return np.einsum("nhwcij,ijc->nhwc", sliding_window_view(images, (3, 3), (1, 2)), weights)


def on_codes(operator):
    """The operator on int8 codes, whose sums are multiples of the result's scale."""
    inputs, result = fx.QParams(0.5, 1), fx.QParams(0.25, 0, "int16")
    return lambda x, w: operator(fx.QArray(x, inputs), fx.QArray(w, fx.QParams(0.5)), to=result).codes


def of_codes(reference):
    return lambda x, w: reference(x.astype(np.int16) - 1, w.astype(np.int16))


def chain(h):
    return np.tanh(np.exp(np.sin(h.astype(np.float32))) - 1)


def scans(x):
    return np.cumsum(x, 1), np.maximum.accumulate(x), np.cumsum(x), x[x > 1], np.searchsorted(np.float32([-2, 0, 3]), x)


def loops(x):
    counts, peaks = np.zeros(x.shape, np.int32), []
    for i in range(len(x)):
        for j in range(x.shape[1]):
            z = x[i, j] / 4
            while abs(z) < 2 and counts[i, j] < 9:
                z, counts[i, j] = z * z + x[j, i] / 8, counts[i, j] + 1
    for i in range(1, len(x)):
        x[i] = (x[i] + x[i - 1]) % 7
        peaks.append(x[i, :i].max())
    return counts, np.array(peaks)


def narrow_weights(x, codes):
    return x @ fx.QArray(codes, fx.QParams(0.5, 1)), x[0] @ fx.QArray(codes, fx.QParams(0.25))


PROGRAMS = whole_programs.programs(rows=257, columns=401) | {
    "scans": (scans, (small_integers("f4", 257, 401),), None),
    "loops": (loops, (small_integers("f4", 90, 90),), None),
    "narrow weights": (
        narrow_weights,
        (small_integers("f4", 5, 515), small_integers("i1", 515, 301)),
        lambda x, codes: (x @ (codes - 1) / 2, x[0] @ codes / 4),
    ),
    "long sum": (lambda x: (x.sum(), x.argmax()), (small_integers("f4", 8 * SIZE + 3),), None),
    "short rows": (lambda x: x - x.max(1, keepdims=True), (small_integers("f4", 9001, 19),), None),
    "transpose": (lambda x: np.ascontiguousarray(x.T), (small_integers("i2", 515, 301),), None),
    "16-bit table": (chain, (np.linspace(-9, 9, 8 * SIZE).astype(np.float16),), None),
    "matrix by vector": (np.matmul, (small_integers("f4", 515, 301), small_integers("f4", 301)), None),
    "float16 matmul": (np.matmul, (small_integers("f2", 67, 99), small_integers("f2", 99, 35)), None),
    "int8 matmul": (
        on_codes(fx.matmul),
        (small_integers("i1", 67, 99) * 9, small_integers("i1", 99, 35)),
        of_codes(np.matmul),
    ),
    "depthwise": (fx.depthwise_conv2d, (small_integers("f4", 2, 9, 11, 19), small_integers("f4", 3, 3, 19)), depthwise),
    "int8 depthwise": (
        on_codes(fx.depthwise_conv2d),
        (small_integers("i1", 2, 9, 11, 19) * 31, small_integers("i1", 3, 3, 19)),
        of_codes(depthwise),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_numpys_answer(device, name):
    whole_programs.check(*PROGRAMS[name])


def test_sorting(device):
    x = np.random.default_rng(0).standard_normal(20_011, np.float32)
    assert_array_equal(fx.sort(fx.asarray(x)), np.sort(x))


def test_attention():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 150, 24), np.float32)
    weights = np.exp(q @ k.swapaxes(1, 2) / 24**0.5) * np.tri(150)
    wanted = weights @ v / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(fx.attention(q, k, v, causal=True), wanted, atol=4e-6)


def test_the_programs_reach_every_kind_of_kernel(device):
    explained = (fx.jit(function, strict=True).explain(*args) for function, args, _ in PROGRAMS.values())
    kernels = [kernel for each in explained for kernel in each.kernels]
    assert {kernel.kind for kernel in kernels} == {
        "map",
        "table",
        "reduce",
        "matmul",
        "conv",
        "scan",
        "scatter",
        "loop",
    }
    assert all(
        kernel.device.startswith("cpu" if device == "cpu" else "opencl") for kernel in kernels if kernel.kind != "loop"
    )


@ignore_warnings
@each_float
def test_arithmetic_gives_numpys_bits(device, dtype):
    cases = {
        "no contraction": lambda x, y: x * y + x,
        "divide": np.divide,
        "sqrt": lambda x, y: np.sqrt(x),
        "rint": lambda x, y: np.rint(x),
        "maximum": np.maximum,
        "less": np.less,
    }
    assert_as_numpy(cases, *samples(dtype, dtype), any_zero=["maximum"], quotients=["divide", "sqrt"])


def test_powers_have_numpys_dtypes():
    """NumPy changed these up to the oldest version that is declared."""
    exponents = [2, 0.5, 2.0, -1.0, True, np.int8(2), np.int64(2), np.float32(0.5), np.float64(2)]
    cases = itertools.product(DTYPES, exponents)
    assert_none({(dtype, repr(n)): disagreement(lambda x, n=n: x**n, np.ones(SIZE, dtype)) for dtype, n in cases})


def test_lazy_arrays_are_updated_in_place(device):
    x = small_integers("f4", SIZE)
    a = fx.asarray(x)
    before = a * 2
    a[1:] += 3
    fx.evaluate(a, before)
    assert_array_equal(a[1:], x[1:] + 3)
    assert_array_equal(before, x * 2)


def test_calls_from_many_threads(device):
    affine = fx.jit(lambda x, y: x * y + 1, device=device, strict=True)

    def is_right(number):
        x = np.arange(SIZE + number % 3, dtype=np.float32) % 1000 + number
        return np.array_equal(affine(x, x), x * x + 1)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(24)))


def test_the_number_of_worker_threads_changes_no_bit():
    script = """
x = np.random.default_rng(0).random(1 << 21, np.float32)
total = fx.jit(lambda x: (x * x).sum(), device="cpu", strict=True)
for count in (1, 2, 5):
    fx.set_num_threads(count)
    print(total(x).tobytes().hex())
assert np.isclose(total(x), np.square(x, dtype=np.float64).sum(), rtol=1e-6)
"""
    first, *others = python(script)
    assert others == [first, first]


def test_a_second_process_compiles_nothing(device, tmp_path):
    script = f"""
x = np.arange({SIZE}, dtype=np.float32)
assert np.array_equal(fx.jit(lambda x: x * x + 1, strict=True)(x), x * x + 1)
print(fx.stats().compiles, fx.stats().cache_loads)
"""
    cold, warm = (python(script, FUSION_CACHE_DIR=tmp_path, FUSION_DEVICE=device) for _ in range(2))
    assert cold[0] != "0" and warm == ["0", cold[0]]
