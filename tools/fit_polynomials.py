"""Fits every polynomial and table, and writes cpu_kernels/maths/coefficients.py and gpu_kernels/polynomials.cl.

Run it from the repository's root: python -m tools.fit_polynomials
"""

import itertools
import runpy
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
from mpmath import asin, atan, cbrt, erf, erfc, exp, expm1, log, log1p, mpf, pi, sin, sqrt, tan, tanh

from tools.minimax import Fit, Function, fit, rounded

mpmath.mp.prec = 320

OUTPUT = Path(__file__).parent.parent / "cpu_kernels" / "maths" / "coefficients.py"
OPENCL_OUTPUT = Path(__file__).parent.parent / "gpu_kernels" / "polynomials.cl"
ON_OPENCL = ("EXPM1", "ERFC", "NDTR")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
TABLE_BYTES = 128  # two AVX-512 registers, which one instruction can index
ERF_LIMIT = {4: 4.0, 8: 6.0}  # erf rounds to 1 from here on
TAIL_PIVOT = 4

HEADER = '''"""Written by tools/fit_polynomials.py: change that, not this.

Dictionaries are keyed by the float's size in bytes. Polynomials start at the constant term. An error is that of the
approximation alone, relative to the function that it serves, in units of 2**-24 or 2**-53.
"""

from fusion.cpu_kernels.maths.pieces import BinadePieces, ParabolaPieces

# fmt: off
'''


@dataclass(frozen=True)
class Polynomial:
    """`degrees` are for float32 and float64. `weight` turns its error into the relative error of the final result."""

    name: str
    meaning: str
    function: Function
    interval: tuple[Any, Any]
    degrees: tuple[int | None, int | None]
    weight: Function | None = None


def odd(name: str, function: Function, limit: Any, degrees: tuple[int, int]) -> Polynomial:
    return Polynomial(
        name,
        f"{name.lower()}(x) = x + x**3 P(x**2) up to {float(limit):.3f}",
        lambda z: (function(sqrt(z)) / sqrt(z) - 1) / z,
        (0, mpf(limit) ** 2),
        degrees,
        lambda z: z * sqrt(z) / function(sqrt(z)),
    )


def exponential(name: str, limit: Any, degrees: tuple[int, int], result: Function) -> Polynomial:
    meaning = f"expm1(r) = r + r**2 P(r) within {float(limit):.4f}"
    return Polynomial(
        name, meaning, lambda r: (expm1(r) - r) / r**2, (-limit, limit), degrees, lambda r: r**2 / result(r)
    )


def tail(name: str, stretch: Any, slope: int, limit: float, degrees: tuple[int | None, int | None]) -> Polynomial:
    def scaled(t: Any) -> Any:
        x = TAIL_PIVOT * (1 + t) / (1 - t)
        return erfc(stretch * x) * exp((stretch * x) ** 2) * (1 + slope * x)

    return Polynomial(
        name,
        f"the tail over its Gaussian is (1 + u P(2u - 1)) / (1 + {slope}x), u = x / (x + TAIL_PIVOT)",
        lambda t: (scaled(t) - 1) * 2 / (1 + t),
        (-1, mpf(limit - TAIL_PIVOT) / (limit + TAIL_PIVOT)),
        degrees,
        lambda t: (1 + t) / 2 / scaled(t),
    )


def polynomials() -> Iterator[Polynomial]:
    yield exponential("EXPM1", log(2) / 2 * 1.001, (4, 10), expm1)
    for name, narrow, wide in (("EXP_STEP", 1, 5), ("EXP_FINE_STEP", 2, 6)):
        for size, degrees in ((4, (narrow, None)), (8, (None, wide))):
            limit = log(2) / 2 / (TABLE_BYTES // size) * 1.002
            meaning = "exp(r) = 1 + r P(r) between entries of EXP_TABLE"
            yield Polynomial(name, meaning, lambda r: expm1(r) / r, (-limit, limit), degrees, lambda r: r)

    def excess(z: Any) -> Any:
        return 2 * mpmath.atanh(sqrt(z)) / sqrt(z) - 2

    squares = (0, (3 - 2 * sqrt(2)) ** 2 * 1.001)
    meaning = "log((1 + s) / (1 - s)) = 2s + s**3 P(s**2)"
    yield Polynomial("LOG", meaning, lambda z: excess(z) / z, squares, (2, 6), lambda z: z / 2)
    meaning = "log((1 + s) / (1 - s)) = 2s + 2/3 s**3 + s**5 P(s**2); the error is after magnifying by 745"
    yield Polynomial(
        "LOG_EXTENDED",
        meaning,
        lambda z: (excess(z) / z - mpf(2) / 3) / z,
        squares,
        (None, 7),
        lambda z: 745 * z**2 / 2,
    )
    for name, size, degrees in (
        ("LOG_STEP", 4, (2, None)),
        ("LOG_STEP", 8, (None, 7)),
        ("LOG_FINE_STEP", 4, (3, None)),
    ):
        limit = 1 / (1.5 * log_steps(size))
        meaning = "log1p(r) = r + r**2 P(r) between entries of LOG_TABLE"
        yield Polynomial(name, meaning, lambda r: (log1p(r) - r) / r**2, (-limit, limit), degrees, lambda r: r)

    yield odd("SIN", sin, pi / 2 * 1.004, (3, 7))
    yield odd("TAN", tan, pi / 4 * 1.008, (6, 14))
    yield odd("ARCSIN", asin, 0.5, (4, 11))
    yield odd("ARCTAN", atan, 1, (8, 19))
    yield Polynomial("CBRT", "a first estimate of cbrt(x)", cbrt, (0.35, 3), (5, 14))

    for size, degrees in ((4, (8, None)), (8, (None, 22))):
        yield Polynomial(
            "ERF",
            "erfc(x) = exp(-x - x P(x)) up to ERF_LIMIT",
            lambda x: -log(erfc(x)) / x - 1,
            (0, ERF_LIMIT[size]),
            degrees,
            lambda x: x * erfc(x) / erf(x),
        )
    yield tail("ERFC", 1, 2, 10.5, (9, None))
    yield tail("ERFC", 1, 2, 27.5, (None, 22))
    yield tail("NDTR", sqrt(0.5), 1, 14.5, (9, None))
    yield tail("NDTR", sqrt(0.5), 1, 39, (None, 22))


def numbers(values: Sequence[float], dtype: np.dtype[Any], indent: int = 8) -> str:
    """A tuple's source. A float32 is given the fewest digits that identify it."""
    text = ", ".join(str(dtype.type(value)) for value in values) + ","
    lines = textwrap.fill(
        text, 120, initial_indent=" " * indent, subsequent_indent=" " * indent, break_on_hyphens=False
    )
    return f"(\n{lines}\n{' ' * (indent - 4)})"


def by_size(name: str, meaning: str, entries: Sequence[tuple[np.dtype[Any], Sequence[float], str]]) -> str:
    rows = "".join(f"    {dtype.itemsize}: {numbers(values, dtype)},{remark}\n" for dtype, values, remark in entries)
    return f"# {meaning}\n{name}: dict[int, tuple[float, ...]] = {{\n{rows}}}\n"


def polynomial_sections() -> Iterator[str]:
    for name, group in itertools.groupby(polynomials(), lambda polynomial: polynomial.name):
        entries = []
        for polynomial in group:
            for dtype, degree in zip((FLOAT32, FLOAT64), polynomial.degrees, strict=True):
                if degree is not None:
                    result = fit(polynomial.function, polynomial.interval, degree, dtype, polynomial.weight)
                    entries.append((dtype, result.coefficients, f"  # error {result.error:.3g}"))
        yield by_size(name, polynomial.meaning, entries)


def log_steps(size: int) -> int:
    """Entries per unit, such that the points from 0.75 to 1.5 fit in a table."""
    return TABLE_BYTES // size * 5 // 4


def log_entry(point: Any, dtype: np.dtype[Any]) -> tuple[float, float]:
    """A reciprocal near `1 / point` whose logarithm is very nearly a float, and minus that logarithm."""
    nearest = dtype.type(1 / point)
    candidates = [float(nearest + step * np.spacing(nearest)) for step in sorted(range(-64, 65), key=abs)]
    best = min(candidates, key=lambda candidate: abs(log(candidate) - rounded(log(candidate), dtype)))
    return best, rounded(-log(best), dtype)


def table_sections() -> Iterator[str]:
    powers, power_errors, reciprocals, logarithms = [], [], [], []
    for dtype in (FLOAT32, FLOAT64):
        count, steps = TABLE_BYTES // dtype.itemsize, log_steps(dtype.itemsize)
        exact = [2 ** (mpf(index) / count) for index in range(count)]
        powers.append((dtype, [rounded(power, dtype) for power in exact], ""))
        power_errors.append((dtype, [rounded(power - rounded(power, dtype), dtype) for power in exact], ""))
        first = steps * 3 // 4
        entries = [log_entry(mpf(first + (index - first) % count) / steps, dtype) for index in range(count)]
        reciprocals.append((dtype, [entry[0] for entry in entries], ""))
        logarithms.append((dtype, [entry[1] for entry in entries], ""))
    yield by_size("EXP_TABLE", "2 ** (index / length)", powers)
    yield by_size("EXP_TABLE_LOW", "what EXP_TABLE has rounded away", power_errors)
    yield by_size("LOG_RECIPROCALS", "about LOG_STEPS / k, at k modulo the length", reciprocals)
    yield by_size("LOG_TABLE", "-log(LOG_RECIPROCALS)", logarithms)
    exact = [-log(reciprocal) for reciprocal in reciprocals[0][1]]
    highs = [float(mpmath.nint(logarithm * 2**16)) / 2**16 for logarithm in exact]
    lows = [rounded(logarithm - high, FLOAT32) for logarithm, high in zip(exact, highs, strict=True)]
    yield by_size(
        "LOG_TABLE_HIGH", "LOG_TABLE, short enough to add exactly to multiples of LN2", [(FLOAT32, highs, "")]
    )
    yield by_size("LOG_TABLE_LOW", "what LOG_TABLE_HIGH has rounded away", [(FLOAT32, lows, "")])


def split(value: Any, widths: Sequence[int]) -> list[float]:
    """Positive terms of these many bits that add up to `value`. Being positive, they keep the sign of a zero."""
    terms = []
    for width in widths:
        terms.append(float(mpmath.fadd(value, 0, prec=width, rounding="d")))
        value -= terms[-1]
    return terms


def constant_sections() -> Iterator[str]:
    yield f"ERF_LIMIT = {ERF_LIMIT}\nLOG_STEPS = { ({size: log_steps(size) for size in (4, 8)}) }\n{TAIL_PIVOT = }\n"
    for name, meaning, value, narrow, wide in (
        ("LN2", "log(2); the first term times any exponent is exact", log(2), (15, 24), (40, 53)),
        ("LOG10_2", "log10(2), likewise", mpmath.log10(2), (15, 24), (40, 53)),
        ("TWO_THIRDS", "2 / 3", mpf(2) / 3, (24, 24), (53, 53)),
        ("PI", "pi", +pi, (24, 24, 24), (53, 53, 53)),
    ):
        yield by_size(name, meaning, [(FLOAT32, split(value, narrow), ""), (FLOAT64, split(value, wide), "")])
    terms = numbers(split(+pi, (31, 20, 31, 53)), FLOAT64, 4)
    yield f"# pi in float64 terms, all but the last of which have exact products with 22 bits\nPI_SHORT = {terms}\n"


def fit_piece(function: Function, low: Any, high: Any, origin: float, degree: int, dtype: np.dtype[Any]) -> Fit:
    """One piece of an odd function that levels off at 1."""
    if rounded(function(low), dtype) == 1:
        return Fit((1.0,) + (0.0,) * degree, float((1 - function(low)) / np.finfo(dtype).epsneg))
    pinned = (0.0, rounded(mpmath.diff(function, 0), dtype)) if low == 0 else ()
    return fit(lambda r: function(r + origin), (low - origin, high - origin), degree, dtype, pinned=pinned)


def rows_source(fits: Sequence[Fit], dtype: np.dtype[Any]) -> str:
    rows = zip(*(piece.coefficients for piece in fits), strict=True)
    body = "".join(f"        {numbers(row, dtype, 12)},\n" for row in rows)
    return f"    rows=(\n{body}    ),  # error {max(piece.error for piece in fits):.3g}\n"


def binade_pieces(name: str, function: Function, slope: float, offset: float, limit: float, degree: int) -> str:
    """float32 pieces, numbered by the two lowest exponent bits and three top fraction bits of `slope * x + offset`."""
    shift, count = 20, TABLE_BYTES // FLOAT32.itemsize
    first = int(np.float32(offset).view(np.int32)) >> shift
    fits = {}
    for number in range(first, first + count):
        low, high = (mpf(float(np.int32(edge << shift).view(np.float32))) - offset for edge in (number, number + 1))
        fits[number % count] = fit_piece(function, max(low, 0) / slope, high / slope, 0, degree, FLOAT32)
    assert limit * slope < high
    rows = rows_source([fits[index] for index in range(count)], FLOAT32)
    return f"{name} = BinadePieces(\n    {limit=},\n    {slope=},\n    {offset=},\n    {shift=},\n{rows})\n"


def parabola_pieces(
    name: str, function: Function, dtype: np.dtype[Any], slope: float, bend: float, limit: float, degree: int
) -> str:
    """Pieces numbered by `rint(x * (slope - bend * x))`."""
    count = TABLE_BYTES // dtype.itemsize
    assert limit * (slope - bend * limit) < count - 0.5
    inner = [(slope - sqrt(slope**2 - 4 * bend * (number + 0.5))) / (2 * bend) for number in range(count - 1)]
    intervals = list(itertools.pairwise([0, *inner, limit]))
    origins = [int(low * 256) / 256 for low, _ in intervals]
    fits = [fit_piece(function, *span, origin, degree, dtype) for span, origin in zip(intervals, origins, strict=True)]
    fields = f"    {limit=},\n    {slope=},\n    {bend=},\n    origins={numbers(origins, dtype)},\n"
    return f"{name} = ParabolaPieces(\n{fields}{rows_source(fits, dtype)})\n"


def piece_sections() -> Iterator[str]:
    # An offset just above a power of two halves the first piece, where the relative error is hardest to hold.
    # Having no origins saves 2 of 16 instructions but spends the error budget: over all float32s the worst case is
    # 3.9 ULP with this slope, and 4.1 to 4.7 with others from 1 to 1.53.
    yield binade_pieces("TANH_PIECES_32", tanh, slope=1.4375, offset=1.0625, limit=10.0, degree=4)
    yield parabola_pieces("ERF_PIECES_32", erf, FLOAT32, slope=11.0, bend=0.79, limit=4.0, degree=4)
    yield parabola_pieces("ERF_PIECES_64", erf, FLOAT64, slope=4.2, bend=0.27, limit=5.95, degree=10)


def horner(coefficients: Sequence[float]) -> str:
    last, *others = reversed(coefficients)
    return f"    $T sum = {last!r}$f;\n" + "".join(f"    sum = fma(sum, x, {each!r}$f);\n" for each in others)


def opencl_sections(fitted: dict[str, Any]) -> Iterator[str]:
    yield "// Written by tools/fit_polynomials.py, which says what each is: change that, not this.\n"
    yield f"//# tail_pivot\n#define tail_pivot_$T {TAIL_PIVOT}\n"
    for name in ON_OPENCL:
        narrow, wide = (horner(fitted[name][dtype.itemsize]) for dtype in (FLOAT32, FLOAT64))
        head = f"//# {name.lower()}_fit\n$T {name.lower()}_fit_$T($T x) {{\n"
        yield f"{head}#if $bits == 32\n{narrow}#else\n{wide}#endif\n    return sum;\n}}\n"


def main() -> None:
    sections = [*constant_sections(), *polynomial_sections(), *table_sections(), *piece_sections()]
    OUTPUT.write_text(HEADER + "\n".join(sections))
    OPENCL_OUTPUT.write_text("\n".join(opencl_sections(runpy.run_path(str(OUTPUT)))))


if __name__ == "__main__":
    main()
