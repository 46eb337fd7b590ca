"""Result dtypes, shapes, memory order, errors and the keywords of ufuncs. These do not depend on the device."""

import itertools
import operator

import numpy as np
import pytest

import fusion as fx
from tests.numerics import (
    DTYPES,
    assert_as_numpy,
    assert_none,
    difference,
    disagreement,
    each_dtype,
    ignore_warnings,
    outcome,
    samples,
    summary,
)
from tests.test_accuracy import INEXACT
from tests.test_ufuncs import EXACT, FUNCTIONS

pytestmark = ignore_warnings

UFUNCS = [getattr(np, name) for name in EXACT + INEXACT]
BINARY = {ufunc.__name__: ufunc for ufunc in UFUNCS if ufunc.nin == 2} | {
    "**": operator.pow,
    "where": lambda x, y: np.where(True, x, y),
    "clip": lambda x, y: np.clip(x, y, y),
    "select": lambda x, y: np.select([x == x], [np.asarray(x)], y),
    "isclose": np.isclose,
}
NUMBERS = [True, 2, -1, 300, 2**63, -(2**70), 10**400, 0.5, 1e300, np.int8(-1), np.uint64(3), np.float32(2)]
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "gt", "ge")}


def numbers_for(name):
    """Beyond int64, NumPy refuses some integers that we accept, and makes object arrays of others."""
    if name.startswith("logical") or name in ("clip", "select"):
        return [n for n in NUMBERS if type(n) is not int or abs(n) < 2**63]
    return NUMBERS


@each_dtype
def test_dtypes_and_errors_of_one_operand(dtype):
    x = np.ones(3, dtype)
    faults = {ufunc.__name__: disagreement(ufunc, x) for ufunc in UFUNCS if ufunc.nin == 1}
    assert_none(faults | {name: disagreement(function, x, x) for name, function in FUNCTIONS.items()})


@pytest.mark.parametrize("name", BINARY)
def test_dtypes_and_errors_of_two_operands(name):
    arrays = [np.ones(3, dtype) for dtype in DTYPES]
    pairs = [*itertools.product(arrays, arrays), *itertools.product(arrays, numbers_for(name))]
    pairs += itertools.product(numbers_for(name), arrays[1::3])
    pairs = pairs if name in ("add", "power", "less") else pairs[len(name) % 5 :: 5]  # the others share their rules
    assert_none({f"{x!r:.40}, {y!r:.40}": disagreement(BINARY[name], x, y) for x, y in pairs})


@pytest.mark.parametrize("dtypes", ["i8 u8", "u8 i1", "i1 u1", "i4 f4", "i2 f2", "? u2", "f2 f8", "u8 f4"])
def test_values_of_mixed_dtypes(dtypes):
    cases = COMPARISONS | {name: BINARY[name] for name in ("add", "floor_divide", "right_shift", "logical_xor")}
    assert_as_numpy(cases | {"isin": lambda x, y: np.isin(x, y[::150][:9])}, *samples(*dtypes.split()))


def test_int64_is_compared_exactly_with_uint64(device):
    swapped = {f"swapped {name}": lambda x, y, f=f: f(y, x) for name, f in COMPARISONS.items()}
    assert_as_numpy(COMPARISONS | swapped, *samples("i8", "u8"))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float16", "float32"])
def test_values_with_scalars(dtype):
    names = ("subtract", "less", "equal", "logical_and", "where", "select")
    cases = {f"{name} {n!r:.20}": lambda x, f=BINARY[name], n=n: f(x, n) for name in names for n in numbers_for(name)}
    cases |= {f"{n!r:.20} / x": lambda x, n=n: n / x for n in NUMBERS}
    assert_as_numpy(cases, *samples(dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("kind", [float, np.float32, np.float64, np.array])
def test_exact_exponents_may_be_arguments(dtype, kind):
    (x,) = samples(dtype)
    faults = {}
    for function in (operator.pow, np.power):
        jitted = fx.jit(lambda x, n, function=function: function(x, n), strict=True)
        faults |= {(function, n): difference(jitted(x, kind(n)), function(x, kind(n)), x) for n in (-1, 0, 0.5, 1, 2.0)}
    assert_none(faults)


def test_scalars_alone():
    values = [True, 3, 2**63, 2.0, np.float32(0.5), np.uint8(200), np.array(7, np.int16), [1, 2]]
    calls = [(name, pair) for name in ("add", "less") for pair in itertools.product(values, values)]
    calls += [(name, (x,)) for name in ("negative", "sqrt", "round", "modf", "nan_to_num", "fix") for x in values]
    calls += [(name, (x, 1, 2)) for name in ("where", "clip", "isclose") for x in values]
    calls += [("isin", (x, [3, 7])) for x in values]
    faults = {}
    for name, args in calls:
        actual, expected = (outcome(getattr(module, name), *args) for module in (fx, np))
        if isinstance(actual, Exception) or isinstance(expected, Exception):
            faults[name, repr(args)] = summary(actual) != summary(expected) and f"{actual!r}, not {expected!r}"
        else:
            faults[name, repr(args)] = difference(actual, expected)
    assert_none(faults)


def test_broadcasting():
    shapes = [(), (1,), (0,), (3,), (2, 1), (2, 3), (0, 3), (4, 1, 1), (3, 2)]
    assert_none({(a, b): disagreement(np.add, np.ones(a), np.ones(b)) for a in shapes for b in shapes})


@pytest.mark.parametrize("ufunc", [np.add, np.divide, np.less, np.sqrt, np.frexp], ids=lambda ufunc: ufunc.__name__)
def test_errors_of_dtype_casting_and_out(ufunc):
    few = [np.dtype(each) for each in ("?", "u1", "i4", "f4", "f8")]
    faults = {}
    for own, other, casting in itertools.product(few, few, ("no", "safe", "same_kind", "unsafe")):
        x, out = np.ones(3, own), np.ones(3, other)
        for y in (x, 2, 2.5)[: 1 if ufunc.nin == 1 else 3]:
            operands = (x, y)[: ufunc.nin]
            case = f"{own} and {y!r} to {other}, {casting}"
            faults[f"dtype: {case}"] = disagreement(
                lambda *a, d=other, c=casting: ufunc(*a, dtype=d, casting=c), *operands
            )
            faults[f"out: {case}"] = disagreement(lambda *a, c=casting: ufunc(*a, casting=c), *operands, out)
    assert_none(faults)


KEYWORDS = {
    "out": lambda x, y, out: np.add(x, y, out=out),
    "positional out": lambda x, y, out: np.multiply(x, 2, out),
    "out is an operand": lambda x, y, out: np.subtract(out[::-1], out, out=out),
    "out is larger": lambda x, y, out: np.negative(y, out=out),
    "out is smaller": lambda x, y, out: np.negative(x, out=out[0]),
    "out is a list": lambda x, y, out: np.negative(x, out=[out]),
    "out is too long a tuple": lambda x, y, out: np.negative(x, out=(out, out)),
    "out is cast": lambda x, y, out: np.multiply(x, 3, out=y[None].repeat(5, 0), casting="unsafe"),
    "out is not cast": lambda x, y, out: np.multiply(y, 0.5, out=y),
    "two outs": lambda x, y, out: np.divmod(x, y, out=(out, x)),
    "one of two outs": lambda x, y, out: np.modf(x, out=(None, x)),
    "where": lambda x, y, out: np.divide(x, y, out=out, where=y != 0),
    "where is False": lambda x, y, out: np.add(x, y, out=out, where=False),
    "where is a list": lambda x, y, out: np.add(x, y, out=out, where=[1, 0, 0, 2, 1, 0, 1]),
    "where is not bool": lambda x, y, out: np.add(x, y, out=out, where=y),
    "where is too large": lambda x, y, out: np.add(y, y, out=out[0], where=x > 0),
    "where hides negative powers": lambda x, y, out: np.power(y, y, out=y.copy(), where=y >= 0),
    "dtype": lambda x, y, out: np.multiply(y, 20000, dtype=np.int32),
    "dtype narrows": lambda x, y, out: np.add(x, y, dtype=np.int8, casting="unsafe"),
    "dtype with a float": lambda x, y, out: np.multiply(y, 2.5, dtype=np.int16, casting="unsafe"),
    "dtype with an exponent": lambda x, y, out: np.power(y, 2.5, dtype=np.int16, casting="unsafe"),
    "unknown casting": lambda x, y, out: np.add(x, y, casting="any"),
    "in place": lambda x, y, out: operator.ipow(operator.iadd(x, y), 2),
    "in place does not narrow": lambda x, y, out: operator.itruediv(y, 2),
    "clip": lambda x, y, out: np.clip(x, -1, y + 9, out=out),
    "clip by keywords": lambda x, y, out: np.clip(x, min=-1.5),
    "clip without bounds": lambda x, y, out: np.clip(x, None, None),
    "clip with one bound": lambda x, y, out: np.clip(x, 1),
    "round": lambda x, y, out: np.round(x, 1, out=x),
    "round into a wider array": lambda x, y, out: np.round(x, 1, out=out),
    "round integers": lambda x, y, out: np.round(y * 5, -1, out=y),
    "nan_to_num": lambda x, y, out: np.nan_to_num(np.divide(x, y, out=x), copy=False),
    "astype refuses": lambda x, y, out: x.astype(np.int32, casting="safe"),
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_keywords(name):
    def arguments():
        x = np.linspace(-7, 9, 35, dtype=np.float32).reshape(5, 7)
        return x, np.arange(-3, 4, dtype=np.int16), np.arange(35.0).reshape(5, 7)

    ours, theirs = arguments(), arguments()
    expected = outcome(KEYWORDS[name], *theirs)
    # NumPy may be left to raise its own errors.
    actual = outcome(fx.jit(KEYWORDS[name], strict=not isinstance(expected, Exception)), *ours)
    assert summary(actual) == summary(expected), actual
    assert not difference(ours, theirs)
    if not isinstance(expected, Exception):
        assert not difference(actual, expected)
        assert [actual is each for each in ours] == [expected is each for each in theirs]


def test_memory_order():
    block = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    turned = block.transpose(1, 2, 0).copy().transpose(2, 0, 1)
    operands = {
        "C": block,
        "F": np.asfortranarray(block),
        "turned": turned,
        "reversed": turned[::-1],
        "row": block[0, 0],
    }
    functions = {
        "add": np.add,
        "where": lambda x, y: np.where(x > 3, x, y),
        "clip": lambda x, y: np.clip(x, 1, y),
        "astype": lambda x, y: x.astype(np.int32),
        "round": lambda x, y: x.round(1),
        "nan_to_num": lambda x, y: np.nan_to_num(x),
        "select": lambda x, y: np.select([x > 3], [y]),
        **{f"order {order}": lambda x, y, order=order: np.add(x, y, order=order) for order in "CFA"},
    }
    faults = {}
    for (name, function), a, b in itertools.product(functions.items(), operands, operands):
        actual, expected = (f(operands[a], operands[b]) for f in (fx.jit(function, strict=True), function))
        faults[name, a, b] = difference(actual, expected) or (actual.strides != expected.strides and actual.strides)
    assert_none(faults)
