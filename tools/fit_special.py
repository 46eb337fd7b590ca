"""Fits the approximations of the special functions, and writes fusion/_ops/special_fits.py.

Run it from the repository's root: python -m tools.fit_special
"""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
from mpmath import erfc, erfinv, exp, expm1, findroot, log, loggamma, mpf, pi, psi, sinpi, sqrt

from tools.minimax import Function, fit, rounded

mpmath.mp.prec = 200

OUTPUT = Path(__file__).parent.parent / "fusion" / "_ops" / "special_fits.py"
DTYPES = np.dtype("float32"), np.dtype("float64")
HEADER = '''"""Written by tools/fit_special.py: change that, not this.

Dictionaries are keyed by the float's size in bytes. A fit is a numerator and a denominator, from the constant term up.
Its relative error is in units of 2**-24 or 2**-53.
"""

# fmt: off
Fit = dict[int, tuple[tuple[float, ...], tuple[float, ...]]]
'''
ROOT = findroot(lambda x: psi(0, x), 1.46)


def stirling(z: Any) -> Any:
    x = 1 / sqrt(z)
    return x * (loggamma(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2)


def digamma_tail(z: Any) -> Any:
    x = 1 / sqrt(z)
    return (log(x) - 1 / (2 * x) - psi(0, x)) / z


def inverse_erf(w: Any) -> Any:
    y = sqrt(-expm1(-w))
    if w < 9:
        return erfinv(y) / y
    return findroot(lambda x: log(erfc(x)) - log(exp(-w) / (1 + y)), sqrt(w)) / y


def inverse_erf_from(start: float) -> Function:
    return lambda s: inverse_erf((start + s) ** 2)


# The name, the meaning, the function, its interval, and the degrees of numerator and denominator for each dtype.
FITS = [
    ("LOG_GAMMA", "gammaln(2 + u) / u", lambda u: loggamma(2 + u) / u, (-0.5, 0.5), [(8, 0), (18, 0)]),
    ("STIRLING", "x times the rest of Stirling's formula, in 1 / x**2", stirling, (0, 1 / 64), [(2, 0), (6, 0)]),
    ("SIN_PI", "sin(pi * r) / r, in r**2", lambda z: sinpi(sqrt(z)) / sqrt(z), (0, 0.25), [(4, 0), (8, 0)]),
    ("DIGAMMA", "digamma(1 + u) / (1 + u - ROOT)", lambda u: psi(0, 1 + u) / (1 + u - ROOT), (0, 1), [(3, 3), (6, 7)]),
    (
        "DIGAMMA_TAIL",
        "x**2 * (log(x) - 0.5 / x - digamma(x)), in 1 / x**2",
        digamma_tail,
        (0, 1 / 64),
        [(2, 0), (6, 0)],
    ),
    ("ERFINV", "erfinv(y) / y, in w = -log(1 - y**2)", inverse_erf, (0, 2.25**2), [(4, 4), (10, 10)]),
    ("ERFINV_TAIL", "the same, in sqrt(w) - 2.25", inverse_erf_from(2.25), (0, 2.25), [(4, 4), (10, 10)]),
    ("ERFINV_FAR", "the same, in sqrt(w) - 4.5", inverse_erf_from(4.5), (0, 23), [(4, 4), (10, 10)]),
]


def denominator_of(function: Function, interval: tuple[float, float], above: int, below: int) -> list[Any]:
    """That of a ratio near the function: least squares on `numerator - function * denominator`, reweighted."""
    low, high = map(mpf, interval)
    count = 4 * (above + below + 1)
    nodes = [(low + high + (high - low) * mpmath.cospi((index + 0.5) / count)) / 2 for index in range(count)]
    values = [function(node) for node in nodes]
    denominator = [mpf(1)]
    for _ in range(4 if below else 0):
        weights = [1 / mpmath.polyval(denominator[::-1], node) for node in nodes]
        rows = [
            [*(w * x**n / y for n in range(above + 1)), *(-w * x**n for n in range(1, below + 1))]
            for w, x, y in zip(weights, nodes, values, strict=True)
        ]
        denominator[1:] = list(mpmath.qr_solve(mpmath.matrix(rows), mpmath.matrix(weights))[0])[above + 1 :]
    return denominator


def ratio(function: Function, interval: tuple[float, float], degrees: tuple[int, int], dtype: Any) -> str:
    """The numerator is fitted last, so that it makes up for the rounding of the denominator."""
    below = tuple(rounded(each, dtype) for each in denominator_of(function, interval, *degrees))
    above = fit(lambda x: function(x) * mpmath.polyval(below[::-1], x), interval, degrees[0], dtype)
    lines = [
        textwrap.fill(f"{each},", 120, initial_indent=" " * 8, subsequent_indent=" " * 9)
        for each in (above.coefficients, below)
    ]
    return "\n".join([f"    {dtype.itemsize}: (  # error {above.error:.2f}", *lines, "    ),"])


def sections() -> Iterator[str]:
    parts = {dtype.itemsize: (high := rounded(ROOT - 1, dtype), rounded(ROOT - 1 - high, dtype)) for dtype in DTYPES}
    yield f"# The positive zero of digamma, less 1, as the sum of two floats.\nROOT = {parts}\n"
    for name, meaning, function, interval, degrees in FITS:
        ratios = "\n".join(ratio(function, interval, *each) for each in zip(degrees, DTYPES, strict=True))
        yield f"# {meaning}, from {interval[0]} to {interval[1]}.\n{name}: Fit = {{\n{ratios}\n}}\n"


if __name__ == "__main__":
    OUTPUT.write_text("\n".join([HEADER, *sections()]))
