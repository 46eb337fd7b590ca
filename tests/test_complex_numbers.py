"""The ufuncs on complex numbers: NumPy's bits and special values, and the bounds of docs/numbers.md."""

import numpy as np
import pytest

import fusion as fx
from tests import abilities
from tests.numerics import assert_none, difference, edge_values, ignore_warnings, inaccuracy, together, widened

pytestmark = ignore_warnings
each_complex = pytest.mark.parametrize("dtype", [np.dtype("complex64"), np.dtype("complex128")], ids=str)

EXACT = "negative positive conjugate square absolute rint isnan isinf isfinite logical_not"
EXACT_OF_TWO = (
    "add subtract multiply equal not_equal less less_equal greater greater_equal minimum maximum fmin fmax "
    "logical_and logical_xor"
)
# The bound in ULP of each part, and of the size of the result.
EACH_PART = {"sqrt": 4, "sign": 4, "exp": 8, "sin": 8, "cos": 8, "sinh": 8, "cosh": 8, "tan": 16, "tanh": 16}
EACH_PART |= dict.fromkeys(["arcsin", "arccos", "arcsinh", "arccosh"], 8)
OF_THE_SIZE = {"reciprocal": 4, "log": 6, "log2": 8, "log10": 8, "arctan": 8, "arctanh": 8}
# C leaves the sign of a part open where the other part is NaN, or comes from an angle that is not finite.
OPEN_SIGNS = ("exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sqrt", "arcsin", "arccos", "arcsinh")
SAMPLE = [("test_quotients", "complex64"), ("exp", "complex64"), ("sqrt", "complex128"), ("arctanh", "complex128")]
SAMPLE += [("test_arithmetic_and_comparisons_give_numpys_bits", "complex64")]


@pytest.fixture(autouse=True)
def sampled(request, device, dtype):
    """An OpenCL device that is no GPU compiles slowly, and so gets a sample."""
    is_slow = device != "cpu" and not fx.is_supported(np.negative, np.ones(1, np.float32), device="gpu")
    name = request.node.callspec.params.get("name", request.function.__name__)
    if is_slow and (name, dtype.name) not in SAMPLE:
        pytest.skip("this device gets a sample")


def paired(real, imag):
    real, imag = np.broadcast_arrays(real, imag)
    return np.stack([real, imag], -1).view(np.result_type(real, 1j)).ravel()


def parts(z):
    return (z.real, z.imag) if z.dtype.kind == "c" else z


def edges(dtype):
    values = edge_values(np.finfo(dtype).dtype)
    return paired(values[:, None], values)


def specials(dtype):
    values = np.array([0, -0.0, 0.5, -0.5, 1, -1, 2, -2, np.inf, -np.inf, np.nan], np.finfo(dtype).dtype)
    return paired(values[:, None], values)


def sweep(dtype, count=700, seed=0):
    """Finite numbers of every size, and near the axes, the unit circle, the branch points and the edge of overflow."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    low, high = np.log([float(info.smallest_subnormal), float(info.max)])

    def any_part():
        near_one = 1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant, 0, count)
        kinds = [np.exp(rng.uniform(*span, count)) for span in [(low, high), (-40, 40), (high - 2, high)]]
        kinds += [near_one, *(rng.uniform(0, span, count) for span in (0, 1, 3, 30, 2.2 * high))]
        return (rng.permutation(np.concatenate(kinds)) * rng.choice([-1, 1], 9 * count)).astype(info.dtype)

    circle = np.exp(1j * rng.uniform(-4, 4, count)).astype(dtype)
    return np.concatenate([paired(any_part(), any_part()), circle, (edge := edges(dtype))[np.isfinite(edge)]])


def precisely(z):
    return paired(widened(z.real), widened(z.imag))


def error(actual, true, ulps, *args, of=0):
    faults = (inaccuracy(*pair, ulps, *args, of=of) for pair in zip(parts(actual), parts(true), strict=True))
    return next(filter(None, faults), None)


def finite_size(true, dtype):
    return np.where(abs(true) > np.finfo(dtype).smallest_normal, abs(true), np.finfo(dtype).smallest_normal)


@each_complex
def test_arithmetic_and_comparisons_give_numpys_bits(device, dtype):
    abilities.need(abilities.DIVISION)
    a, b = (
        np.concatenate([grid.ravel(), sweep(dtype, seed=n)])
        for n, grid in enumerate(np.meshgrid(*[specials(dtype)] * 2))
    )
    cases = {name: lambda a, b, name=name: getattr(np, name)(a) for name in EXACT.split()}
    cases |= {name: getattr(np, name) for name in EXACT_OF_TWO.split()}
    cases |= {
        "where": lambda a, b: np.where(a, a, b),
        "round": lambda a, b: a.round(2),
        "nan_to_num": lambda a, b: np.nan_to_num(a),
        "cast": lambda a, b: a.astype(np.complex64),
        "from real": lambda a, b: a.imag.astype(dtype),
        "scalars": lambda a, b: 2.5 - a * (0.5 - 3j) + dtype.type(1j) * b.real,
        "isreal": lambda a, b: np.isreal(a) ^ np.iscomplex(b),
    }
    results = zip(cases.items(), together(cases.values(), a, b), strict=True)
    assert_none({name: difference(parts(x), parts(f(a, b)), a, b) for (name, f), x in results})


@each_complex
def test_quotients(device, dtype):
    abilities.need(abilities.DIVISION)
    divide = fx.jit(lambda a, b: a / b, strict=True)
    a, b = (grid.ravel() for grid in np.meshgrid(*[specials(dtype)] * 2))
    c, d = paired(*np.random.default_rng(0).normal(size=(2, 2, 999)).astype(a.real.dtype)).reshape(2, -1)
    e, f = sweep(dtype), sweep(dtype, seed=1)
    true = precisely(e) / precisely(f)
    fits = abs(true) < np.finfo(dtype).max / 2
    fits &= abs(e) > np.finfo(dtype).smallest_normal
    assert_none(
        {
            "special": difference(parts(divide(a, b)), parts(a / b), a, b),
            "ordinary": difference(parts(divide(c, d)), parts(c / d), c, d),
            "any": error(divide(e, f)[fits], true[fits], 6, e[fits], f[fits], of=finite_size(true[fits], dtype)),
        }
    )


def kinds_of(z, signed):
    """Each part where it is a zero, an infinity or a NaN, and otherwise only its sign."""
    kinds = [np.where(np.isfinite(part) & (part != 0), np.sign(part), part) for part in parts(z)]
    return [np.where(signed, each, abs(each)) for each in kinds]


@each_complex
@pytest.mark.parametrize("name", [*EACH_PART, *OF_THE_SIZE])
def test_functions(device, dtype, name):
    function, special, z = getattr(np, name), specials(dtype), sweep(dtype)
    z = z[z != 0]
    actual, at_special = np.split(fx.jit(lambda z: function(z), strict=True)(np.concatenate([z, special])), [len(z)])
    true, expected = function(precisely(z)), function(special)
    ulps, size = (EACH_PART[name], 0) if name in EACH_PART else (OF_THE_SIZE[name], finite_size(true, dtype))
    signed = np.isfinite(special) | (name not in OPEN_SIGNS)
    signed |= ~np.isnan(special) & ~np.isnan(expected) & (name != "exp")
    fits = np.isfinite(true.astype(dtype)) | (name != "reciprocal")
    size = size[fits] if np.ndim(size) else 0
    assert_none(
        {
            "finite": error(actual[fits], true[fits], ulps, z[fits], of=size),
            "special": difference(kinds_of(at_special, signed), kinds_of(expected, signed), special),
        }
    )


@each_complex
def test_functions_that_follow_numpys_formulas(device, dtype):
    rng = np.random.default_rng(0)
    z = np.concatenate([paired(*rng.normal(size=(2, 999)) * rng.choice([1e-3, 1, 5], (2, 999))), specials(dtype)])
    z, eps = z.astype(dtype), np.finfo(dtype).eps
    functions = np.exp2, np.expm1, np.log1p, np.angle, lambda z: np.angle(z, deg=True)
    for function, actual in zip(functions, together(functions, z), strict=True):
        for pair in zip(np.atleast_2d(parts(actual)), np.atleast_2d(parts(function(z))), strict=True):
            size = np.nan_to_num(abs(function(z)), posinf=0) + (function is np.log1p)
            assert np.isclose(*pair, rtol=0, atol=16 * eps * size, equal_nan=True).all(), function


@each_complex
def test_powers(device, dtype):
    rng, special = np.random.default_rng(0), specials(dtype)
    z = np.concatenate([np.exp(paired(*rng.normal(0, [[0.2], [3]], (2, 500)))).astype(dtype), special])
    exponents = [0, 1, 2, 3, 4.0, 7 + 0j, -1, -37, 100, 0.5, -2.5, 2 - 0.5j]
    column = np.array(exponents, dtype)[:, None]
    by_number = together([lambda z, n=n: z**n for n in exponents], z)
    by_array = fx.jit(lambda z, n: z**n, strict=True)(z, column)
    for n, typed, *results in zip(exponents, column, by_number, by_array, strict=True):
        for actual, expected in zip(results, (z**n, z**typed), strict=True):
            ulps = 8 * (1 + abs(n) * (1 + abs(np.log(z))))
            ordinary = np.isfinite(expected) & (z != 0) & np.isfinite(z)
            assert (abs(actual - expected) <= ulps * np.spacing(abs(expected)))[ordinary].all(), n
            for pair in zip(parts(actual[~ordinary]), parts(expected[~ordinary]), strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-5, err_msg=str(n))
