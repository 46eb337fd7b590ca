"""Random programs that mix array work with effects, aliases, exceptions and calls that cannot be looked into.

`python -m tests.effect_programs FIRST LAST [DEVICE]` checks a range of seeds. The data are integers, so that every
value must be NumPy's exactly.
"""

import contextlib
import io
import random
import sys
import traceback
import warnings
from unittest import mock

import numpy as np

import fusion as fx
from tests.sources import run_source

PRELUDE = """
import array, contextlib, operator, types
import numpy as np

class Model:
    factor = 3

    def __init__(self, u, v):
        self.u, self.v, self.count, self.log, self.__hidden = u, v, 0, [], 2
        self.table = {"u": u, "w": v + 1, 3: 5}

    @property
    def doubled(self):
        return self.u * self.__hidden

    @property
    def ticking(self):
        self.count += 1
        return self.v - self.count

    def advance(self, x):
        self.u = self.u + x
        self.count += 1
        self.v -= x
        return self.u * self.factor

    def __matmul__(self, x):
        self.log.append("matmul")
        return x[::-1]

def pure(x, y=2):
    return x * y + K

def bump(x):
    x += 1
    return x

def noted(x, log):
    y = x * 2
    log.append(y)
    return y - G

def checked(x):
    if x.sum() % 3 == 0:
        raise ValueError(int(x[0]))
    return x + 1

def spoil():
    global K
    K += 1
    G[K % 6] = K

def pairs(x):
    for n in range(2):
        x[n] += 1
        yield x * n

@contextlib.contextmanager
def shifted(x):
    x += 5
    try:
        yield x
    finally:
        x -= 2

hidden = np.frompyfunc(lambda v: v + 1, 1, 1)
"""
ARRAYS, NUMBERS = ["a", "b", "c", "d"], ["k", "m"]
PLACES = ["model.u", "model.v", "G", "model.table['u']", "model.table['w']", "items[0]", "items[-1]"]


class Writer:
    """Arrays have six elements, so that any two fit. A variable may still have been deleted, or never set."""

    def __init__(self, rng):
        self.rng = rng
        self.lines = []

    def one_of(self, *templates, depth=0):
        fillers = {
            "A": lambda: self.array(depth + 1),
            "N": lambda: self.number(depth + 1),
            "T": lambda: self.test(depth + 1),
            "P": lambda: self.rng.choice(ARRAYS * 2 + PLACES),
            "V": lambda: self.rng.choice(ARRAYS),
            "S": lambda: self.rng.choice(NUMBERS),
            "I": lambda: str(self.rng.randrange(6)),
        }
        first, *rest = self.rng.choice(templates).split("$")
        return first + "".join(fillers[part[0]]() + part[1:] for part in rest)

    def array(self, depth):
        if depth > 2 or self.rng.random() < 0.3 * depth:
            return self.one_of("$P", "$P", "$P", "$P[::-1]", "$P[:]", depth=depth)
        if self.rng.random() < 0.65:
            return self.one_of("($A + $A)", "($A - $A)", "($A * $N)", "($N + $A)", "pure($A)", depth=depth)
        return self.one_of(
            *("np.sort($A)", "np.cumsum($A)", "$A[$A % 7]", "np.roll($P, $N)", "$A.copy()", "np.asarray($A)"),
            *("bump($A)", "noted($A, model.log)", "checked($A)", "model.advance($A)", "(model @ $A)"),
            *("model.doubled", "model.ticking", "rng.integers(9, size=6)", "hidden($A).astype(int)"),
            *(
                "($A if $T else $A)",
                "sum(x * k for x in ($P, $P))",
                "[x + $N for x in items][-1]",
                "list(pairs($A))[1]",
            ),
            *("grid[$N % 6]", "grid[:, $N % 6]", "grid[$A.argmax()]", "np.zeros(6, int)", "np.array([$N] * 6)"),
            *("(c := $A)", "(lambda x: x - b)($A)", "np.where($A > $N, $A, $N)", "($A + 0j).real.astype(int)"),
            depth=depth,
        )

    def number(self, depth):
        if depth > 2 or self.rng.random() < 0.5:
            return self.one_of("$S", "$S", "$I", "K", "model.count", "model.table[3]", depth=depth)
        return self.one_of(
            *("$A.sum() % 5", "int($A.max()) % 4", "$P[$I] % 8", "$P[$S] % 8", "($N + 1)", "len(model.log)"),
            *("(6 // $N)", "len($P[$P > 2])", "min($N, $N)", "($T and 2 or 1)"),
            depth=depth,
        ).join("()")

    def test(self, depth):
        return self.one_of(
            *("$N > $I", "$N % 2", "($A > $N).any()", "$P is $P", "type($A) is np.ndarray", "not $N"),
            *("isinstance($N, int)", "np.shares_memory($P, $P)", "($N < $N or $A.sum() % 2)", "0 < $N < 4"),
            depth=depth,
        ).join("()")

    def simple(self):
        if self.rng.random() < 0.55:
            return self.one_of("$V = $A", "$V = $A", "$V += $A", "$P -= $A", "$P[1:] = $A[:-1]", "$S = $N")
        return self.one_of(
            *("model.u = $A", "model.count += 1", "model.log.append($A)", "model.log.append($N)", "items[0] = $A"),
            *('model.table["w"] = $A', "$V, $V = $V, $A", "model.u, $V = $A, model.u", "$V = $V = $A", "$P[$S] = $N"),
            *("$P[$I] += $N", "grid[$S % 6] = $A", "grid[:, $S % 6] += $A", "$P[$A % 6] = $N", "$P[$P > $N] = $N"),
            *('print($N, $A, f"{$N:>3}", file=out)', "spoil()", "rng.shuffle($P)", "$P.sort()", "buffer[$I] = $I"),
            *("del $V", "K = $N", "items = [$A, $A]", "assert $T, $N", "np.add($A, $A, out=$P)", "bump($P)"),
            *("model.log.append(lambda: d)", "model.log.append({'x': $V, 'y': ($V, $N)})", "$S += 1"),
        )

    def block(self, indent, count, in_loop):
        for _ in range(count):
            if indent < 3 and self.rng.random() < 0.22:
                self.compound(indent, in_loop)
            else:
                self.lines.append("    " * indent + self.simple())
        if indent > 1 and self.rng.random() < 0.15:
            jumps = ["return $A, $N", "raise KeyError($N)", *["break", "continue"] * 2 * in_loop]
            self.lines.append("    " * indent + self.one_of(*jumps))

    def compound(self, indent, in_loop):
        clauses = self.rng.choice(
            [
                ["if $T:"],
                ["if $T:", "else:"],
                ["for $S in range($I):"],
                ["for $S in range(k % 3, 4):", "else:"],
                ["for $V in list(items):"],
                ["for $V in grid[:2]:"],
                ["while next(fuel, 0) and $T:"],
                ["try:", "except (ValueError, IndexError, NameError, ZeroDivisionError):"],
                ["try:", "except KeyError:", "else:", "finally:"],
                ["with shifted($P):"],
                ["with contextlib.suppress(Exception):"],
                ["with np.errstate(all='ignore'):"],
            ]
        )
        for clause in clauses:
            self.lines.append("    " * indent + self.one_of(clause))
            loops = clause.startswith(("for", "while"))
            self.block(indent + 1, self.rng.randint(1, 3), (in_loop or loops) and clause != "finally:")


def program(seed):
    writer = Writer(random.Random(seed))
    writer.block(1, writer.rng.randint(2, 7), in_loop=False)
    head = (
        "def program(a, b, k, model, items, grid, rng, out, buffer, fuel):\n    global K, G\n    c, d, m = a + 1, b, 2"
    )
    return "\n".join([head, *writer.lines, "    return " + writer.one_of("$A", "$V, $A, $N", "[$V, $V], $S", "None")])


def world(seed, call, namespace):
    """The arguments. Their aliases depend on the seed and, in some programs, on the call."""
    choices = random.Random(seed * 3 + call * (seed % 2))
    rng = np.random.default_rng([seed, call])
    buffer = namespace["array"].array("q", range(6))
    grid, wide = rng.integers(9, size=(6, 6)), rng.integers(9, size=12)
    shared = [rng.integers(9, size=6), np.frombuffer(buffer, np.int64), grid[1], grid[:, 2], wide[:6], wide[3:9]]
    a, b, u, v, first, namespace["G"] = (
        choices.choice(shared) if choices.random() < 0.3 else rng.integers(9, size=6) for _ in range(6)
    )
    namespace["K"], model = 1 + call, namespace["Model"](u, v)
    arguments = a, b, call + seed % 5, model, [first, a * 1], grid, rng, io.StringIO(), buffer, iter([1] * 5)
    return arguments, shared


def state(value, arrays):
    """All that can be told about a value. Its arrays are gathered, to compare how they share memory."""
    if isinstance(value, np.ndarray):
        first = next((n for n, each in enumerate(arrays) if each is value), len(arrays))
        arrays.append(value)
        return type(value), value.dtype, value.tolist(), value.flags.writeable, first
    if isinstance(value, list | tuple):
        return type(value), [state(each, arrays) for each in value]
    if isinstance(value, dict) or type(value).__name__ == "Model":
        return state(list(getattr(value, "__dict__", value).items()), arrays)
    if isinstance(value, np.random.Generator | io.StringIO):
        return value.getvalue() if isinstance(value, io.StringIO) else value.bit_generator.state
    if callable(value):
        with contextlib.suppress(NameError):
            return state(value(), arrays)
        return "unset"
    return list(value) if hasattr(value, "__next__") else (type(value), repr(value))


def observe(function, namespace, seed, call):
    arguments, shared = world(seed, call, namespace)
    try:
        outcome = function(*arguments)
    except Exception as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.name == "program"]
        # Python 3.11 sometimes gives the line before for a variable without a value.
        # In a comprehension it also calls a local variable a free one, as later versions and drivers do not.
        is_unset = isinstance(error, NameError)
        outcome = (
            ("unset", str(error).split("'")[1], len(lines)) if is_unset else (type(error).__name__, str(error), lines)
        )
    arrays = []
    seen = state([outcome, arguments, shared, namespace["G"], namespace["K"]], arrays)
    return seen, [[np.shares_memory(x, y) for x in arrays[:40]] for y in arrays[:40]]


def check(seed, device=None):
    """Most programs are made to believe that their arrays are large, so that every region is compiled."""
    text = PRELUDE + program(seed)
    plain, ours = (run_source(text, {"__name__": "program"}, findable=seed % 16 != 15) for _ in range(2))
    jitted = fx.jit(ours["program"], device=device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch("fusion._jit.costs.NUMPY_ELEMENT", 1e4 if seed % 4 else 200))
        for module in ("residence", "recorder"):
            stack.enter_context(mock.patch(f"fusion._jit.{module}.MOST_ON_HOST", 1))
        for call in (0, 0, 1, 2):
            got, expected = observe(jitted, ours, seed, call), observe(plain["program"], plain, seed, call)
            assert got == expected, f"seed {seed}, call {call}:\n{program(seed)}\n{_difference(got, expected)}"


def _difference(got, expected):
    if isinstance(got, list | tuple) and type(got) is type(expected) and len(got) == len(expected):
        return next(
            (
                f"[{n}]{_difference(*each)}"
                for n, each in enumerate(zip(got, expected, strict=True))
                if each[0] != each[1]
            ),
            "",
        )
    return f" is {got}, not {expected}"


if __name__ == "__main__":
    failures = 0
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(number, *sys.argv[3:])
        except AssertionError as failure:
            failures += 1
            print(failure, flush=True)
    print(f"{failures} failed; {fx.stats()}")
    sys.exit(failures > 0)
