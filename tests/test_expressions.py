"""Seeded random programs of exact operations, bit for bit against NumPy."""

import numpy as np
import pytest

import fusion as fx
from tests.numerics import DTYPES, difference, edge_values, ignore_warnings, outcome, random_values

pytestmark = ignore_warnings

# Adding False makes -0.0 into 0.0, where either zero is allowed.
STEPS = [
    *(f"{{a}} {symbol} {{b}}" for symbol in ("+", "+", "-", "-", "*", "*", "/", "//", "%", "&", "|", "^", "<<", ">>")),
    *(f"{{a}} {symbol} {{b}}" for symbol in ("<", ">=", "==")),
    *(f"{{a}} {symbol} {{n}}" for symbol in ("+", "*", "/", "//", "%", ">>", "&", ">")),
    *(f"{{n}} {symbol} {{a}}" for symbol in ("-", "/")),
    *(f"np.{name}({{a}})" for name in ("abs", "negative", "invert", "sqrt", "floor", "ceil", "rint", "sign", "square")),
    *(f"np.{name}({{a}}, {{b}}) + False" for name in ("minimum", "maximum", "fmax")),
    "np.clip({a}, {n}, 100) + False",
    "np.where({a} > {b}, {c}, {a})",
    "np.where({a}, {n}, {b})",
    "np.fmod({a}, {b})",
    "{a} ** 2",
    "np.round({a} * 0.5, 1)",
    "({a} if {a}.dtype.kind != 'f' else np.clip(np.nan_to_num({a}), 0, 127) + 0).astype('{dtype}')",
    "{a}.astype('float16')",
    "{a}.astype('float32')",
    "{a}[::-1]",
]
NUMBERS = [1, 2, 3, 7, 10, 255, -1, -5, 0, 0.1, -2.5, 1e-3, "np.float32(0.3)", "np.uint8(3)"]
SHAPES = [(19, 67)] * 4 + [(67,), (19, 1)]


def random_program(seed, length=30):
    """The source of a function, and its arguments. Steps that NumPy refuses are left out."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    dtypes = [pick(DTYPES), pick(DTYPES)]
    values = {}
    for name in "xyz":
        dtype, shape = pick(dtypes), pick(SHAPES)
        pool = np.concatenate([edge_values(dtype), random_values(dtype, 200, rng)])
        values[name] = np.asarray(rng.choice(pool, shape), order=pick("CCCF"))
    args, lines = list(values.values()), []
    while len(lines) < length:
        names = list(values)
        step = pick(STEPS).format(a=pick(names[-4:]), b=pick(names), c=pick(names), n=pick(NUMBERS), dtype=pick(DTYPES))
        value = outcome(eval, step, {"np": np}, values)
        if not isinstance(value, Exception) and len(np.unique(value)) > 1:
            values[f"v{len(lines)}"] = value
            lines.append(f"v{len(lines)} = {step}")
    lines.append("return " + ", ".join(list(values)[:2:-4]))
    return "\n    ".join(["def program(x, y, z):", *lines]), args


def check(seed, on_arrays=False):
    source, args = random_program(seed)
    namespace = {"np": np}
    exec(source, namespace)
    program = namespace["program"]
    if on_arrays:
        results = program(*map(fx.asarray, args))
        fx.evaluate(*results)
        results = [np.asarray(each) for each in results]
    else:
        results = fx.jit(program, strict=True)(*args)
    fault = difference(results, program(*args))
    assert not fault, f"{fault}\n{source}\n{[(arg.dtype, arg.shape) for arg in args]}"


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(device, seed):
    check(seed, on_arrays=seed % 3 == 0)


@pytest.mark.parametrize("seed", range(6, 30))
def test_more_random_programs_on_the_default_device(seed):
    check(seed)
