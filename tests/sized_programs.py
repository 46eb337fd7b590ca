"""Seeded random NumPy programs that take arrays of any shape, and integers that they use as sizes and indices.

`python -m tests.sized_programs 0 300` calls each with many sizes. It must do what it does in NumPy, errors included,
and give the bits of a record that is made for just those sizes. Floats stay whole numbers for the first comparison.
"""

import random
import sys

import numpy as np

import fusion as fx
from tests.sources import run_source

EXTENTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33, 64, 65, 70, 130)
LOOKS = ("", "", "", ".T.copy().T", "[::-1]", ".repeat(2, -1)[..., ::2]")
LARGEST_VALUE, LARGEST_SIZE = 1 << 12, 1 << 16

# `{a}` and `{b}` are arrays, `{k}` is an axis, `{i}` and `{j}` are integers, and `{s}` and `{t}` are indices.
VALUES = (
    *["{a}[{s}]", "{a}[{s}, {t}]", "{a}[..., {s}]"] * 2,
    *("{a}.T", "{a}.reshape(-1)", "{a}.reshape({i}, -1)", "{a}.reshape({b}.shape)", "{a}.reshape(len({a}), 1, -1)"),
    *("{a}.ravel('F')", "np.expand_dims({a}, {k})", "np.squeeze({a})", "np.flip({a}, {k})", "np.diagonal({a}, 1)"),
    *("np.broadcast_to({a}, ({i}, *{a}.shape))", "np.array_split({a}, 3, {k})[1]", "np.split({a}, 2, {k})[1]"),
    *("np.split({a}, [{i}], {k})[0]", "np.lib.stride_tricks.sliding_window_view({a}, 3, {k})"),
    *["{a} + {b}", "{a} * 2 - {b}", "np.maximum({a}, {b})", "np.where({a} > 1, {b}, {i})"] * 2,
    *("{a} - {a}.size", "{a}.astype('int32')", "{a}.copy('F')", "{a}[1:] - {a}[:-1]", "np.tril({a}, {i})"),
    *("np.concatenate([{a}, {b}], {k})", "np.concatenate([{a}[:{i}], {b} + 1])", "np.stack([{a}, {b}], {k})"),
    *("np.roll({a}, 1, {k}) + np.roll({a}, -2, 0)", "np.pad({a}, ({i}, 1))", "np.pad({a}, 2, 'wrap')", "np.diff({a})"),
    *("np.repeat({a}, {i}, {k})", "np.tile({a}, 2).copy()", "np.cumsum({a}, {k})", "np.sort({a}, {k})"),
    *("np.arange({i}, {j} + 9)", "{a} + np.arange({a}.shape[-1])", "np.zeros(({i}, len({a})), 'float32')"),
    *("np.full({a}.shape, {i})", "np.ones_like({a})", "{a}[np.arange(len({a}))[::-1]].copy()"),
    *("{a}[{b}.astype('int32').ravel()[:5]].copy()", "np.take({a}, [0, -2], {k}).copy()"),
    *["{a}.sum({k})", "{a} - {a}.max({k}, keepdims=True)", "{a} @ {b}.T", "{a}.T @ {b}", "{a} @ {b}"] * 2,
    *("{a}.sum()", "{a}.argmax({k})", "{a}[{a} > 0].sum()", "np.einsum('ij,ij->j', {a}, {b})", "{a}.min({k})"),
    *("np.bincount({a}.astype('int32').ravel() % {j}, minlength={i})", "np.histogram({a}, {j}, (-3, 4))[0]"),
)
WRITES = (
    *("{a}[{s}] = {b}[{s}]", "{a}[{s}] += 1", "{a}[..., {s}] = {i}", "{a}[{s}] = {a}[{t}] * 2", "{a} -= {b}"),
    *("{a}[{b}.astype('int32').ravel()[:5]] += {i}", "np.add.at({a}, {b}.astype('int32') % len({a}), {a}[0])"),
)
INTEGERS = ("i", "j", "i", "j", "i + 1", "j - i", "-i", "i // 2", "len(v0) - i", "v0.shape[1] // 2", "1", "2", "-1")


def arguments(seed, call, whole=True):
    """Three arrays and two integers. Most calls have sizes that fit each other."""
    rng, own = random.Random(f"{seed} {call}"), random.Random(seed)
    is_odd = call > 3 and rng.random() < 0.3  # the others are like the first, so that one record can serve them
    rows, columns = (rng.choice(EXTENTS[0 if is_odd else 9 :]) if call else extent for extent in (12, 8))
    columns = (columns, rows, 8)[own.randrange(3)]
    shapes = [(rows, columns), (rows, columns), (columns,)]
    if is_odd and rng.random() < 0.3:
        shapes[1] = rng.choice(((1, columns), (rows + 1, columns), (rows, 1)))
    integers = [rng.randint(-2, min(rows, columns) + 2) if is_odd else low + call % 2 for low in (2, 5)]
    data, arrays = np.random.default_rng([seed, call]), []
    for shape in shapes:
        values = data.integers(-4, 5, shape) if whole else data.standard_normal(shape) * 2
        arrays.append(eval(f"x{own.choice(LOOKS)}", {"x": values.astype(own.choice(("float32", "float32", "int32")))}))
    return [*arrays, *integers]


def source(seed, length):
    rng, lines, names = random.Random(seed), [], ["v0", "v1", "v2"]

    def index():
        start, stop = (rng.choice((*INTEGERS, *[""] * 6)) for _ in range(2))
        return rng.choice(
            (rng.choice(INTEGERS), *[f"{start}:{stop}"] * 3, f"{start}:{stop}:{rng.choice((2, -1, 'j'))}")
        )

    while len(lines) < length:
        parts = {key: rng.choice(names + names[-2:]) for key in "ab"} | {key: rng.choice(INTEGERS) for key in "ij"}
        parts |= {"k": rng.choice((0, -1)), "s": index(), "t": index()}
        writes = rng.random() < 0.2
        line = (rng.choice(WRITES) if writes else f"v{len(names)} = {rng.choice(VALUES)}").format(**parts)
        values = dict(zip(("v0", "v1", "v2", "i", "j"), arguments(seed, 0), strict=True))
        try:
            exec("\n".join([*lines, line]), {"np": np}, values)
        except (ValueError, TypeError, IndexError):
            continue
        if all(np.size(each) for each in values.values()):
            lines.append(line)
            names += [f"v{len(names)}"] * (not writes)
    if seed % 5 == 2:
        lines.insert(len(lines) // 2, "print(end='')")  # which splits the function
    results = ", ".join(dict.fromkeys([*names[-2:], rng.choice(names)]))
    return "\n    ".join(["def program(v0, v1, v2, i, j):", *lines, f"return {results}, {names[-1]}.shape"])


def outcome(function, given):
    """The results or the error, and the arrays afterwards."""
    try:
        return [*function(*given), *given[:3]]
    except (ValueError, TypeError, IndexError) as error:
        return [repr(error), *given[:3]]


def is_tame(text, given):
    """Whether every value on the way is small, so that sums are exact in any order."""
    values = dict(zip(("v0", "v1", "v2", "i", "j"), given, strict=True))
    for line in text.splitlines()[1:-1]:
        try:
            exec(line.strip(), {"np": np}, values)
        except (ValueError, TypeError, IndexError):
            break
        if any(np.size(x) > LARGEST_SIZE or np.abs(x).max(initial=0) > LARGEST_VALUE for x in values.values()):
            return False
    return True


def check(seed, length=5, calls=12, same_bits=True):
    text = source(seed, length)
    function = run_source(text, {"np": np, "__name__": "sized_program"}, findable=seed % 5 > 0)["program"]
    jitted = fx.jit(function, device=fx.asarray(0).device)
    for call in range(calls):
        if not is_tame(text, arguments(seed, call)):
            continue
        about = f"seed {seed}, call {call} with {[getattr(x, 'shape', x) for x in arguments(seed, call)]}\n{text}"
        pairs = [[outcome(each, arguments(seed, call)) for each in (jitted, function)]]
        if same_bits and call % 3 == 2 and "sort" not in text:
            fresh = fx.jit(function, device=fx.asarray(0).device)
            pairs.append([outcome(each, arguments(seed, call, whole=False)) for each in (jitted, fresh)])
        for actual, expected in pairs:
            assert list(map(type, actual)) == list(map(type, expected)), f"{actual[0]}, not {expected[0]}: {about}"
            for got, wanted in zip(actual, expected, strict=True):
                np.testing.assert_array_equal(got, wanted, about, strict=True)


if __name__ == "__main__":
    with fx.use_device(sys.argv[3] if sys.argv[3:] else "cpu"):
        for number in range(int(sys.argv[1]), int(sys.argv[2])):
            check(number, length=3 + number % 5, calls=24)
