"""Complex numbers in loops have Python's and NumPy's types, values and errors."""

import cmath

import numpy as np
import pytest

import fusion as fx
from tests.numerics import ignore_warnings
from tests.sources import run_source

pytestmark = ignore_warnings
KINDS = ["complex(z[n])", "z[n]", "np.complex64(z[n])", "z[n].imag", "float(z[n].imag)", "n % 5 - 2"]
VALUES = np.array([complex(a, b) for a in (0.0, -0.0, 1.5, -0.3, 7) for b in (0.0, -0.0, 2.1, -1)] * 6)


def loop_of(expressions):
    """It leaves a tuple of the expressions for each round."""
    namespace = {"np": np, "cmath": cmath, "__name__": "complex_loop"}
    lines = ["found = []", "for n in range(len(z)):", f"    found.append(({', '.join(expressions)},))", "return found"]
    run_source("\n    ".join(["def loop(z, w):", *lines]), namespace)
    return namespace["loop"]


def is_one_loop(jitted, *args):
    return [kernel.kind for kernel in jitted.explain(*args).kernels] == ["loop"]


@pytest.mark.parametrize("left", KINDS[:3])
def test_operators_between_all_kinds_of_numbers(left):
    others = [kind.replace("z[", "w[") for kind in KINDS]
    pairs = [pair for other in others for pair in ((left, other), (other, left))]
    expressions = [f"({a}) {sign} ({b})" for a, b in pairs for sign in ("-", "*", "==")]
    expressions += [f"({other}) / ({left} + 9)" for other in others]
    expressions += [f"-{left}", f"{left}.real", f"{left}.conjugate()", f"not {left}", f"{left} ** 2", f"{left} ** 5"]
    loop, args = loop_of(expressions), (VALUES, np.roll(VALUES, 7) * 1.1)
    jitted = fx.jit(loop)
    for got, wanted in zip(jitted(*args), loop(*args), strict=True):
        assert list(map(type, got)) == list(map(type, wanted))
        np.testing.assert_allclose(np.array(got), np.array(wanted), 1e-6)
    assert is_one_loop(jitted, *args)


def test_functions():
    names = ("exp", "sqrt", "sin", "tanh", "acos", "asinh", "phase", "isnan")
    loop = loop_of([*(f"cmath.{name}(z[n])" for name in names), "abs(z[n])", "np.exp(w[n])", "complex(w[n]) ** 0.3j"])
    jitted, args = fx.jit(loop), (VALUES, VALUES + 1)
    for got, wanted in zip(jitted(*args), loop(*args), strict=True):
        assert list(map(type, got)) == list(map(type, wanted))
        np.testing.assert_allclose(np.array(got), np.array(wanted), 1e-14)
    assert is_one_loop(jitted, *args)


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("1 / complex(z[n])", ZeroDivisionError),
        ("complex(z[n]) ** -1", ZeroDivisionError),
        ("abs(complex(z[n].real * 2e307, 1.7e308))", OverflowError),
        ("cmath.exp(z[n] * 200)", OverflowError),
        ("cmath.log(z[n])", ValueError),
        ("complex(z[n]) < 1", TypeError),
        ("float(complex(z[n]))", TypeError),
    ],
)
def test_errors_are_pythons(expression, error):
    with pytest.raises(error):
        fx.jit(loop_of([expression]))(VALUES, VALUES)


def escape_times(plane, limit):
    counts, last = np.zeros(plane.shape, int), np.zeros_like(plane)
    for i in range(plane.shape[0]):
        for j in range(plane.shape[1]):
            z, c, n = 0j, complex(plane[i, j]), 0
            while abs(z) <= 2 and n < limit:
                z = z * z + c
                n += 1
            counts[i, j], last[i, j] = n, z
    return counts, last


def test_independent_rounds(device):
    plane = np.linspace(-2, 0.6, 90) + 1j * np.linspace(-1.1, 1.1, 70)[:, None]
    jitted = fx.jit(escape_times, device=device)
    for got, wanted in zip(jitted(plane, 100), escape_times(plane, 100), strict=True):
        np.testing.assert_array_equal(got, wanted)
    (loop,) = (each for each in jitted.explain(plane, 100).kernels if each.kind == "loop")
    assert (loop.device == "cpu") == (device == "cpu")


def test_a_python_complex_number_stays_weak_beside_a_float64():
    def turned(z, x):
        return z * (1j * x.sum()), x.max() * 1j * z

    args = np.ones(3, np.complex64), np.arange(3.0)
    for got, wanted in zip(fx.jit(turned, strict=True)(*args), turned(*args), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
