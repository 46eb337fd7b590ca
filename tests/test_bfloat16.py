"""bfloat16 as a storage type, against NumPy with ml_dtypes."""

import pickle

import numpy as np
import pytest

import fusion as fx

ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

bfloat16 = ml_dtypes.bfloat16
EVERY = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(bfloat16)


def assert_alike(got, wanted, steps=0, atol=0.0):
    """Within so many units in the last place."""
    for own, other in zip(*(x if type(x) in (tuple, list) else [x] for x in (got, wanted)), strict=True):
        own, other = np.asarray(own), np.asarray(other)
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        np.testing.assert_allclose(own.astype(complex), other.astype(complex), steps * 2.0**-7, atol)


def fused(function, device, *args):
    jitted = fx.jit(function, device=device, strict=True)
    assert jitted.explain(*args).not_replayed is None
    return jitted(*args)


def test_every_value_widens(device):
    def widen(x):
        return x.astype(np.float32), x.astype(np.float64), x.astype(np.float16), x.astype(bool), x.view(np.int16)

    assert_alike(fused(widen, device, EVERY), widen(EVERY))


def rounded_once(x):
    """Some versions of ml_dtypes round to float32 on the way."""
    with np.errstate(all="ignore"):
        last_place = np.maximum(np.frexp(x := x.astype(np.longdouble))[1] - 8, -133)
        return np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place).astype(np.float32).astype(bfloat16)


def test_casts_round_once(device):
    rng = np.random.default_rng(0)
    ties = np.repeat(np.arange(1 << 16, dtype=np.uint32) << 16, 3) + np.tile(
        np.uint32([0x7FFF, 0x8000, 0x8001]), 1 << 16
    )
    near = ties.view(np.float32)[1::3].astype(np.float64) * (1 + rng.integers(-1, 2, 1 << 16) * 2.0**-40)
    whole = (rng.integers(-255, 256, 9000) * 2 + 1 << rng.integers(0, 55, 9000)) + rng.integers(-1, 2, 9000)
    integers = [whole.astype(code) for code in ("i8", "u8", "i4", "u4", "i2", "u1", "?")]
    sources = [ties.view(np.float32), near, EVERY.view(np.float16), *integers]
    assert_alike(fused(lambda xs: [x.astype(bfloat16) for x in xs], device, sources), [*map(rounded_once, sources)])


EXACT = "add subtract multiply divide minimum maximum fmin fmax copysign less equal logical_and sqrt negative absolute"
EXACT += " rint floor sign square reciprocal isnan isinf signbit heaviside fmod frexp modf"


@pytest.mark.parametrize(("names", "steps"), [(EXACT, 0), ("exp log tanh sin power hypot arctan2 logaddexp", 1)])
def test_ufuncs_on_every_value(device, names, steps):
    ufuncs = [getattr(np, name) for name in names.split()]

    def apply(x, y):
        outcomes = [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs]
        return [x for each in outcomes for x in (each if type(each) is tuple else [each])]

    other = np.random.default_rng(0).permutation(EVERY)
    assert_alike(fused(apply, device, EVERY, other), apply(EVERY, other), steps, steps * 1e-40)


def mixed(x, codes, rate):
    y = (x * rate + 0.1) / 3 - x**2
    y[1:, ::2] += x[:-1, ::2] * codes[:-1, ::2]
    y[0] = 7.3
    z = np.zeros(x.shape, bfloat16)
    z[x > 0.3] = rate
    return (
        np.where(y > 0.1, y, 0.2),
        np.concatenate([y.T[::-1], z.T]),
        y[codes[:, 0] % 5],
        x + codes.astype(np.int16),
        x + codes.astype(np.float16),
        x * 1j,
        np.clip(y, -1, 1),
        y.max(axis=1),
        y.argmin(0),
        x[2, 3] * rate + bfloat16(0.3) * bfloat16(rate),
        np.ones_like(x).sum(1, dtype=np.float32),
    )


def test_a_program_has_numpys_bits_and_dtypes(device):
    x, codes = normal(40, 300), np.random.default_rng(1).integers(-100, 100, (40, 300), np.int8)
    jitted = fx.jit(mixed, device=device, strict=True)
    for rate in (0.7, 1.3, 1e39):
        assert_alike(jitted(x, codes, rate), mixed(x, codes, rate))
    assert jitted.explain(x, codes, 0.5).not_replayed is None
    assert_alike(jitted(x[::-1, ::2], codes[:, ::2], bfloat16(3)), mixed(x[::-1, ::2], codes[:, ::2], bfloat16(3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x).sum(),
        lambda x: np.mean(x + 1, axis=0),
        lambda x: np.cumsum(x),
        lambda x: np.sort(x * 2),
        lambda x: np.nextafter(x, x * 2),
        lambda x: np.add.reduce(x),
        lambda x: np.linalg.norm(x),
        lambda x: x[x > 0].sum() + x[x < 0].max(),
        lambda x: np.pad(x, 1) * bfloat16(0.3),
    ],
)
def test_the_rest_is_numpys(function):
    x = normal(30, 100)
    assert_alike(fx.jit(function)(x), function(x))
    assert_alike(function(fx.asarray(x, device="cpu")), function(x))


def test_explain_says_how_to_sum():
    (fallback,) = fx.jit(lambda x: (x * x).sum()).explain(normal(100)).fallbacks
    assert "dtype=np.float32" in fallback.reason


def test_a_loop_over_elements_has_numpys_answer():
    def running(x):
        total = x[0]
        for n in range(len(x)):
            total = total * 0.5 + x[n]
        return total

    assert_alike(fx.jit(running)(normal(2000)), running(normal(2000)))


def test_own_operators_round_once(device):
    x, image, filters = normal(2, 20, 32), normal(1, 9, 9, 8), normal(16, 3, 3, 8)
    calls = [(fx.gelu, [x]), (fx.softmax, [x]), (fx.attention, [x, x, x]), (fx.conv2d, [image, filters])]
    for operator, args in calls:
        wanted = operator(*(each.astype(np.float32) for each in args), device="cpu").astype(bfloat16)
        assert_alike(operator(*args, device=device), wanted, 1, 1e-5)
    assert fx.cast(x, np.float32, device=device).dtype == np.float32
    assert float(fx.cast(np.float32([np.inf]), bfloat16, True, device=device)[0]) == float(
        ml_dtypes.finfo(bfloat16).max
    )
    params = fx.choose_qparams(x)
    assert params == fx.choose_qparams(x.astype(np.float32))
    assert np.array_equal(fx.quantize(x, params, device=device).codes, fx.quantize(x.astype(np.float32), params).codes)


@pytest.mark.parametrize(("rows", "columns"), [(1, 200), (3, 300), (40, 70), (20, 3)])
def test_weights_stay_narrow(device, rows, columns):
    x, w = normal(rows, 256).astype(np.float32), normal(256, columns, seed=1)
    for weights in (w, np.asfortranarray(w)):
        assert len(fx.matmul.explain(x, weights, device=device).kernels) == 1
        assert_alike(fx.matmul(x, weights, device=device), x @ weights, atol=1e-4)


def test_products_have_numpys_dtypes(device):
    def products(x, w):
        return x @ w, np.dot(x, w), x.astype(np.float64) @ w

    x, w = normal(20, 64), normal(64, 30)
    assert_alike(fused(products, device, x, w), products(x, w), 1, 1e-5)


def test_arrays_hold_it(device):
    x = normal(6, 50)
    array = fx.asarray(x, device=device)
    array[1] *= 2
    x[1] *= 2
    assert array.dtype == bfloat16 and "bfloat16" in repr(array)
    for copy in (array, pickle.loads(pickle.dumps(array)), array.to_device("cpu"), fx.from_dlpack(Tensor(array))):
        assert_alike(copy, x)
    assert_alike(fx.asarray([0.1, 2], bfloat16, device=device), np.array([0.1, 2], bfloat16))


class Tensor:
    """Another library's, as far as we can tell."""

    def __init__(self, array):
        self.__dlpack_device__, self.array = array.__dlpack_device__, array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_numpy_is_told_that_a_capsule_holds_no_integers():
    with pytest.raises((RuntimeError, BufferError), match="dtype"):
        np.from_dlpack(fx.asarray(normal(3), device="cpu"))


def test_safetensors(tmp_path, device):
    pytest.importorskip("safetensors")
    fx.save_safetensors(tmp_path / "w", {"w": normal(3, 5).T})
    assert b'"BF16"' in (tmp_path / "w").read_bytes()
    assert_alike(fx.load_safetensors(tmp_path / "w", device=device)["w"], normal(3, 5).T)
