"""Random loops that sweep arrays along one axis, compared with their undecorated selves.

    python -m tests.column_programs FIRST LAST

Most keep to their columns, and so run in strips. Others look at a neighbour, share memory, or raise in some round.
"""

import random
import re
import sys
from unittest import mock

import numpy as np

import fusion as fx
from fusion._jit.loops import recording
from tests.loop_programs import eagerly
from tests.sources import run_source

PRELUDE = """
import numpy as np

def limited(x, most):
    y = x - most
    return np.where(y > 0, most, x)

"""
# `$` and a letter is one of that letter's choices, and `<i>` the index of the columns at `i`.
CHOICES = {
    "A": "a|b|c",
    "I": "k|k|k|k - 1|k - 1|k - 2|0|-1|n - 1 - k",
    "P": "$A<$I>|$A<$I>|$A<k>|r<$I>|r<k>|p|q|w",
    "C": "2|3|0.5|-1|k|s|f[k]|np.float32(1.5)",
    "E": "$P|$P|($E + $E)|($E - $E)|($E * $C)|np.minimum($E, $E)|limited($E, $C)|($E + f[:3].sum())|($P + row)"
    "|($E if k % 2 else $P + 0.0)|($P + (row * $C).T)",
    "S": "$A<$I> = $E|$A<k> = $E|$A<k> = $E|$A<k> += $E|$A<k> = $C|p = $E|q = $E + 1|p, q = q, p|w[:] = $E|w -= $E"
    "|t = $E * 2; $A<k> = t - $P|t = np.zeros_like(w); t += $P; w[...] = t|if k > 2: $A<k> = $E|if f[k] > 6: continue"
    "|p = $A<$I>|for m in range(k % 3): w += $P|s += 1|s = s / 2 + f[k]",
    "O": "w[1:] = w[:-1] + 1|w[:] = $P[::-1]|s += $P.max()|w[0] = k|w -= $P.max(0)|w -= $P.min(-1, keepdims=True)"
    "|w[..., 1:] += $P[..., :-1]|$A<k + 2> = $E|s += 1 // (k - 4)|if f[k] > 7: break|if k == 5: return s, p"
    "|w[:] = np.roll(w, 1, -1)|w += np.flip($P, 0)|q = q[::-1]|w[:] = w.T|w += np.arange(w.shape[-1])|w[1:] += $P[1:]"
    "|if f[k] > 7: raise KeyError|w += $P[0]|w += $P.sum(0)",
}
EAGER = {"LEAST_IN_STRIPS": 0, "LEAST_IN_STRIDED_STRIPS": 0, "STRIP": 8, "STRIDED_STRIP": 4, "NARROW_STRIP": 3}


def program(seed):
    """Its text, and the axis that it sweeps of arrays with so many."""
    rng = random.Random(seed)
    ndim = rng.choice([2, 3, 3])
    axis = rng.randrange(ndim)

    def expanded(text, depth=0):
        def chosen(hole):
            choices = CHOICES[hole[1]].split("|")
            return expanded(rng.choice(choices[: 2 if depth > 2 and hole[1] == "E" else None]), depth + 1)

        return re.sub(r"\$(\w)", chosen, text)

    def loop(indent):
        head = rng.choice(["for k in range(2, n):", "for k in range(n - 1, 1, -1):", "for k in range(2, n, 2):"])
        body = [expanded("$O" if rng.random() < 0.15 else "$S") for _ in range(rng.randint(1, 4))]
        return [indent + head, *(f"{indent}    {line}" for line in body)]

    lines = ["def program(a, b, c, r, w, row, f, n):", expanded("    s, p, q = 0.0, r<0> + 0.0, r<1> * 1.0")]
    lines += ["    for _ in range(3):", *loop(" " * 8), *loop(" " * 8)] if rng.random() < 0.3 else loop(" " * 4)
    lines.append("    return " + rng.choice(["None", "s", "s, k, p", "p, q"]))
    text = re.sub(r"<([^<>]+)>", lambda index: f"[{':, ' * axis}{index[1]}]", "\n".join(lines))
    return text + "\n", axis, ndim


def observe(function, seed, call, axis, ndim):
    choices, rng = random.Random(seed), np.random.default_rng([seed, call])
    columns, n = [choices.choice([3, 7, 7, 12, 21]) + call for _ in range(ndim - 1)], 8 + call
    shape, order = (*columns[:axis], n, *columns[axis:]), choices.choice("CCCF")
    a, b, c, r = (np.asarray(rng.integers(9, size=shape), float, order) for _ in range(4))
    w, row, f = (rng.integers(9, size=each).astype(float) for each in (columns, columns[-1], n))
    b, r = a if choices.random() < 0.1 else b, c[::-1] if choices.random() < 0.05 else r
    try:
        outcome = function(a, b, c, r, w, row, f, n)
    except Exception as error:
        outcome = type(error).__name__, str(error)
    values = [*(outcome if type(outcome) is tuple else [outcome]), a, b, c, w]
    return [(type(each), np.asarray(each).dtype, np.asarray(each).tolist()) for each in values]


def check(seed):
    """Gives whether a loop has been cut into strips."""
    text, *axes = program(seed)
    function = run_source(PRELUDE + text, {"__name__": "program"})["program"]
    jitted = fx.jit(function)
    with (
        eagerly(),
        mock.patch.multiple("fusion._jit.loops.thresholds", **EAGER),
        mock.patch.object(recording, "cut", wraps=recording.cut) as cut,
    ):
        for call in (0, 1):
            assert observe(jitted, seed, call, *axes) == observe(function, seed, call, *axes), f"seed {seed}:\n{text}"
    return cut.called


if __name__ == "__main__":
    failures = cuts = 0
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            cuts += check(number)
        except AssertionError as failure:
            failures += 1
            print(failure, flush=True)
    print(f"{failures} failed; {cuts} ran in strips")
    sys.exit(failures > 0)
