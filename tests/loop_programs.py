"""Random loop nests, with branches, aliases, mixed dtypes and errors, compared with their undecorated selves.

    python -m tests.loop_programs FIRST LAST [DEVICE]

Every operation in them is exact or correctly rounded, so all bits, types, errors and lines must agree.
"""

import contextlib
import random
import re
import sys
import traceback
import warnings
from unittest import mock

import numpy as np

import fusion as fx
from fusion._jit.loops.calling import NativeLoop
from tests.effect_programs import _difference, state
from tests.sources import run_source

PRELUDE = """
import math
import numpy as np

class Model:
    def __init__(self, u):
        self.total, self.u = 0, u

    def step(self, value):
        self.total += value
        return self.total

def clamp(value, low=0, high=5):
    if value < low:
        return low
    return high if value > high else value

def find(array, wanted):
    for position, value in enumerate(array):
        if value >= wanted:
            return position
    return -1

def swap(array, first, second):
    array[first], array[second] = array[second], array[first]

def halves(array):
    return array[: len(array) // 2], array[len(array) // 2 :] + 1

"""
DTYPES = ["int64", "int64", "int32", "uint8", "int8", "uint16", "uint64", "float64", "float64", "float32", "bool"]
# `$` and a letter is one of that letter's choices. The first choices of each have no such hole, or only simpler ones.
CHOICES = {
    "S": "s|t|x|y",  # a variable with any number
    "P": "p|q",  # one with a Python integer
    "A": "a|b|c|u|v",  # a vector
    "M": "g|h",
    "K": "0|1|2|3|-1|-2|5|7",
    "C": "$K|$K|$K|0.5|-1.5|2.0|0.0|True|255|300|1000003|np.float32(0.1)|np.uint8(200)|np.int32(-7)|k|w",
    "I": "$L|$L|$L|$L|$L|$L - 1|$L + 1|-$L|$K|n - 1 - $L|$P % n|ids[$L]|($L + $L) % n|$L // 2|$P & 3"
    "|($L + 1) % n|($L - 2) % n|min($L + 1, n - 1)|$L - 2|find($A, $K)",
    "E": "$A[$I]|$A[$I]|$A[$L]|$M[$I, $I]|$M[$L][$L]|table[$I]|(2, 0.5, -3)[$L % 3]|model.u[$I]",
    "J": "$P|$L|$K|k|($J + $J)|($J - $J)|($J * $K)|($J * $J % 1009)|($J // $J)|($J % $J)|($J >> ($J & 7))|($J ^ $J)"
    "|($J & $J)|(($J << 40) % 2**64)|(($P * 6364136223846793005 + 1) % 2**64)|abs($J)|min($J, $J)|max($J, $J)|(-$J)"
    "|int($E)|(~$J)|len($V)|ids[$I].item()|($P * 2**31)|round($E / 2)|math.floor($E * 0.5)|divmod($J, $K)[$L % 2]",
    "N": "$S|$S|$E|$E|$E|$J|$C|($N + $N)|($N + $N)|($N - $N)|($N * $C)|($E * $N)|($N / $N)|($N // $N)|($N % $N)|(-$N)"
    "|abs($N)|min($N, $N)|max($N, $N, $C)|float($N)|($N if $T else $N)|clamp($N)|math.sqrt($N)|(math.sin($N) > 0.3)"
    "|($T)|np.float32($N)|np.maximum($N, $N)|($E ** 2)|($N or $N)|($E & $K)|($E >> 1)|np.uint8($J & 255)|$R"
    "|(math.log($E) > 1)",
    "R": "$V.max()|$V.min()|$W.sum()|($W @ $W)|$V.argmax()|np.count_nonzero($V > 2)|($V < 3).any()|sum($V)|max($V)"
    "|np.searchsorted(np.sort($A), $E)|np.ptp($V)|np.median($V)|$M.argmin()|any(m > 3 for m in $V)|np.trace($M[:2])"
    "|sum(m * $K for m in $V if m != 2)|math.gcd($J, $J)|pow($J, $L, 7)|np.round($E * 0.37, 1)|ord('abcab'[$I])"
    "|$A[$A > 2].size|ids[$A > 2].sum()|np.einsum('i,i', $W, $W)|np.array_equal($V, $V)",
    "T": "$N < $N|$E > $K|$L % 2|$L == $L|$N != $N|not $N|$K <= $N < $K|$T and $T|$T or $T|$J in (1, 2, 5)|z is None",
    "V": "$A|$A[:$I]|$A[$I:]|$A[$I:$I]|$A[::-1]|$A[$I::2]|$M[$I]|$M[:, $I]|$M[$I, :$L]|$M.T[$L]|$A[ids[:$L]]"
    "|$A[:: $L + 1]|np.diff($A)|$A[$A > 2]|np.concatenate(($V, $V))|$A[[$I, $I]]"
    "|$M[$I, ids[:$L]]|$M[[$I, $I], $I]|$M[:, ids[:2]][$I]|$M[$A > 2, $I]|np.flatnonzero($V > 2)"
    "|$M[$M > 2]|$M[ids, ids - $L]|np.append($V, $E)|np.hstack([$V, $V])|np.triu($M, $K)[$I]|($A[$A > 1] * $K)",
    "W": "ids|ids[::-1]|(ids * $L)|(ids % 3 - $K)",  # whose sums are exact
    # A vector of the full length.
    "F": "$A|$M[$I]|$M[:, $L]|$A[::-1]|($F + $F)|($F * $K)|($F - $E)|np.minimum($F, $F)|np.where($F > 2, $F, $F)"
    "|$F.copy()|np.abs($F)|np.roll($F, $J % 50)|np.flip($F)|np.cumsum($F)"
    "|$M.max(axis=0)|$M.argmax(axis=1)|(ids @ np.add.outer(ids, ids))|(np.outer(ids, ids % 2) @ ids)"
    "|($M[:, :, None] > $A).sum(axis=(0, 1))",
    "O": "+|-|*",
    "X": "$S = $N|$S = $N|$S += $N|$S -= $E|$P = $J|$P += 1|$P = $J|$S, $S = $N, $N|$A[$I] = $N|$A[$L] = $N|$A[$I] = $E"
    "|$A[$I] += $N|$M[$I, $I] = $N|$M[$L, $L] $O= $E|$A[$I:$I] = $E|$A[:] = $F|$A[1:] = $A[:-1]|$M[$I] = $F|$A $O= $K"
    "|$A[:$L] = $F[:$L]|$M[$L, $L:] $O= $E|u, v = v, u|u = u + u|v = v[::-1]|u = v.copy()|swap($A, $I, $I)|z = $N"
    "|z = None|log.append($N)|log.append(($L, $N))|model.step($E)|table[$I] = float($N)|e = $N|$S = e|r = $V"
    "|r = $F * 2|$A[$L] = halves($A)[1][0]|$M[...] = $M.T|$S = sum([$E, $E, 1])|$A[$A > 3] = $K|assert $T|$S = z"
    "|log.append($F * 2)|log.append(u)|log.append($V.copy())|$M[$I, ids[:$L]] = $E|$M[$A > 3, $I] += $K"
    "|$A[[$I, $I]] = $A[[$I, $I]]|$A[ids[:$L]] += 1|z = 'long' if $T else 'x'|$P += z == 'x'"
    "|$A[$A > 3] $O= $K|$M[ids[:$L], ids[:$L] + $K] = $E|$M[np.ix_(ids[:2], ids[:$L])] += $K|r = $A[$A > 2]"
    "|np.add.at($A, ids % 2 + $K, $K)|u[u > 2] = v[u > 2]|$M[$M > 4] = $E",
    "D": "c[i] = $N|c[i] += $E|g[i, $L] = $E * $E|g[i] = $F|c[i] = $S|g[i, $L] = $S|g[i, :$L] $O= $E|c[$I] = $E",
    "H": "range(n)|range(n)|range(1, n - 1)|range(n - 1, -1, -1)|range(0, n, 2)|reversed(range(n))|range(k)"
    "|range($L)|range($L, n)|range($K, n, $K)|range(ids[$L], n)|ids|reversed(ids)|(0, 2)",
}
CHOICES = {letter: text.split("|") for letter, text in CHOICES.items()}
# In a loop that is meant to have independent rounds: mostly single numbers, from arrays that it does not write to.
IN_MAP = CHOICES | {
    "A": ["a", "b", "u"],
    "M": ["h"],
    "R": ["$E", "$E", "$V.max()"],
    "X": CHOICES["X"][:8] * 2 + CHOICES["D"],
}
IN_MAP["E"], IN_MAP["I"] = CHOICES["E"][:5], [*CHOICES["I"][:-1], *["$L", "i"] * 9]
IN_MAP["J"] = [each for each in CHOICES["J"] if "2**" not in each and "len" not in each]


class Writer:
    def __init__(self, rng):
        self.rng, self.lines, self.counters = rng, [], []
        self.is_map = False  # whether the loop is meant to have independent rounds

    def filled(self, text, depth=0):
        def fill(match):
            if match[1] == "L":
                return self.rng.choice(self.counters or ["1"])
            choices = (IN_MAP if self.is_map else CHOICES)[match[1]]
            simple = choices[:4] if match[1] in "NJTF" else choices
            choice = self.rng.choice(simple if depth > 2 or self.rng.random() < 0.25 else choices)
            return self.filled(choice, depth + 1)

        return re.sub(r"\$([A-Z])", fill, text)

    def add(self, indent, text):
        self.lines.append("    " * indent + self.filled(text))

    def block(self, indent):
        for _ in range(self.rng.randint(1, 3)):
            chance = self.rng.random()
            if chance < 0.15 * (1 + self.is_map) and len(self.counters) < 3:
                self.loop(indent)
            elif chance < 0.35 and indent < 5:
                for clause in self.rng.choice([["if $T:"], ["if $T:", "else:"], ["if $T:", "elif $T:", "else:"]]):
                    self.add(indent, clause)
                    self.block(indent + 1)
                    if self.rng.random() < 0.3 and (not self.is_map or len(self.counters) > 1):
                        jumps = ["break", "continue"] * 3 + ["return $N", "return $V, $N", "raise KeyError($N)"]
                        self.add(indent + 1, self.rng.choice(jumps[: 2 if self.is_map else None]))
            else:
                self.add(indent, "$X")

    def loop(self, indent):
        name = "ijl"[len(self.counters)]
        heads = ["for # in $H:"] * 5 + ["for #, $S in enumerate($V):", "for #, ($S, $S) in enumerate(zip($A, $V)):"]
        head = (
            "for # in range(n):"
            if self.is_map and not self.counters
            else self.rng.choice([*heads, "while # < n - 1:", "while # < 4 and ($T):"])
        )
        if head.startswith("while"):
            self.add(indent, f"{name} = -1")
        self.add(indent, head.replace("#", name))
        if head.startswith("while"):
            self.add(indent + 1, f"{name} += 1")
        self.counters.append(name)
        if self.is_map and name == "i":
            self.add(indent + 1, "s, t, x, y, p, q = a[i], 0, 1.5, b[i], i, k")
        self.block(indent + 1)
        if self.is_map and name == "i":
            self.add(indent + 1, "c[i], g[i, 0] = $S, $P + $S")
        self.counters.pop()
        if self.rng.random() < 0.1 and not self.is_map:
            self.add(indent, "else:")
            self.add(indent + 1, "$X")


def program(seed):
    writer = Writer(random.Random(seed))
    writer.is_map, is_caught = seed % 3 == 0, seed % 5 == 1 and seed % 3 != 0
    writer.add(1, "s, t, x, y, p, q, z, r = $C, 0, 1.5, a[0], $K, k, None, None")
    writer.add(1, "if k < 0: e = 0")
    writer.add(1, "try:" if is_caught else "pass")
    writer.loop(1 + is_caught)
    if is_caught:
        writer.add(1, "except (IndexError, ArithmeticError, ValueError) as error:")
        writer.add(2, "log.append(str(error))")
    results = ["s, t, x, y, p, q, z, r, u, v", "$S", "$S, $P", "None", "u, v, r", "i, $S", "e"]
    writer.add(1, "return " + ("None" if writer.is_map else writer.rng.choice(results)))
    return "\n".join(["def program(a, b, c, u, v, g, h, ids, n, k, w, table, log, model):", *writer.lines])


def world(seed, call, namespace):
    """The dtypes and aliases depend on the seed and, in some programs, on the call."""
    choices, rng = random.Random(seed * 3 + call * (seed % 4 == 0)), np.random.default_rng([seed, call])
    n, made = choices.choice([3, 6, 6, 11, 19, 35]) + call, []
    dtypes = choices.choices(DTYPES, k=choices.choice([1, 1, 2, 5]))

    def array(*shape, dtype=None):
        data = rng.integers(-3 * (seed % 2), 9, size=shape).astype(dtype or choices.choice(dtypes))
        if data.dtype.kind == "f":
            data += rng.integers(4, size=shape) / 4
            data[rng.random(shape) < 0.03 * (seed % 7 < 2)] = np.nan
        made.append(data)
        return data

    g = array(n, n).T if choices.random() < 0.15 else array(n, n)
    h, wide = g if choices.random() < 0.1 else array(n, n), array(2 * n)
    shared = [array(n), g[1], h[:, 2], wide[:n], wide[2 : n + 2], wide[::2], wide[::-2]]
    a, b, c, u = (choices.choice(shared) if choices.random() < 0.2 else array(n) for _ in range(4))
    ids, table = rng.permutation(n).astype(choices.choice(["int64", "int32"])), rng.integers(9, size=n) / 2
    model, v = namespace["Model"](choices.choice([a, b])), array(n, dtype=u.dtype)
    return (a, b, c, u, v, g, h, ids, n, call + seed % 4, 0.25 * call, table.tolist(), [], model), made


def _without_nan(value):
    return "NaN" if value != value else [*map(_without_nan, value)] if type(value) in (list, tuple) else value


def observe(function, namespace, seed, call):
    arguments, made = world(seed, call, namespace)
    try:
        outcome = function(*arguments)
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name in namespace]
        # Python 3.11 sometimes gives the line before for a variable without a value.
        lines = [(each.name, None if isinstance(error, NameError) else each.lineno) for each in frames]
        outcome = type(error).__name__, str(error), lines
    arrays = []
    seen = _without_nan(state([outcome, arguments, made], arrays))
    return seen, [[np.shares_memory(x, y) for x in arrays[:16]] for y in arrays[:16]]


# So that every loop is compiled, and every independent one is shared out, however short it is.
EAGER = {
    "_jit.expressions.MOST_IN_LOOP": 0.1,
    "_jit.statements.MOST_IN_LOOP": 0.1,
    "_jit.loops.thresholds.LEAST_OPERATIONS": -1,
    "_jit.loops.thresholds.COPIED_PER_OPERATION": 10**6,
    "_jit.loops.thresholds.CALL_TIME": -1e6,
    "_jit.loops.thresholds.LEAST_SHARED": 0,
    "_jit.loops.thresholds.LEAST_ON_DEVICE": 0,
    "_jit.loops.thresholds.LEAST_ITEMS": 0,
    "_jit.loops.thresholds.LEAST_IN_LANES": 0,
    "core.nest_lanes._CYCLES_PER_GATHER": 0,
    "core.nest_lanes._CYCLES_PER_SCATTER": 0,
    "cpu_kernels.nests.statements.CYCLES_PER_THREAD": 1,
    "cpu_kernels.nests.statements._CHUNK_CYCLES": 1,
}


@contextlib.contextmanager
def eagerly():
    """Gives a list, with the outcome of each run of machine code."""
    outcomes, call = [], NativeLoop.__call__
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for name, value in EAGER.items():
            stack.enter_context(mock.patch(f"fusion.{name}", value))
        stack.enter_context(
            mock.patch.object(NativeLoop, "__call__", lambda *x: outcomes.append(call(*x)) or outcomes[-1])
        )
        yield outcomes


def check(seed, device=None):
    """Gives whether machine code has run a loop to its end or its error."""
    text = PRELUDE + program(seed)
    plain, ours = (run_source(text, {"__name__": "program"}) for _ in range(2))
    jitted = fx.jit(ours["program"], device=device)
    with eagerly() as outcomes:
        for call in (0, 1):
            with warnings.catch_warnings(record=True, action="always") as given:
                expected = observe(plain["program"], plain, seed, call)
            if any("invalid value encountered in cast" in str(each.message) for each in given):
                continue  # what that gives depends on the processor
            got = observe(jitted, ours, seed, call)
            assert got == expected, f"seed {seed}, call {call}:\n{program(seed)}\n{_difference(got, expected)}"
    return any(type(each) is tuple for each in outcomes)


if __name__ == "__main__":
    failures = native = 0
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            native += check(number, *sys.argv[3:])
        except AssertionError as failure:
            failures += 1
            print(failure, flush=True)
    print(f"{failures} failed; {native} ran as machine code; {fx.stats()}")
    sys.exit(failures > 0)
