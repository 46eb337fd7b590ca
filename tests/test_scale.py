"""Very many operands, operations and shapes; and names that must never become code."""

import ast
import collections
import dataclasses
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from fusion._plan import limits, plan
from fusion._run import namespace
from tests.processes import python


def arrays(count, dtype=np.int32):
    return [np.arange(n, n + 8).astype(dtype) for n in range(count)]


def steps_of(call):
    """The lines of Python that a call runs, once its kernels are compiled. Unlike a time, that is exact."""
    call()
    plan._plan_of_fixed_sizes.cache_clear()
    plan._plan_of_any_size.cache_clear()
    count, outer = 0, sys.gettrace()

    def counting(frame, event, arg):
        nonlocal count
        count += 1
        return counting

    sys.settrace(counting)
    try:
        call()
    finally:
        sys.settrace(outer)
    return count


def tree_sum(xs):
    return xs[0] if len(xs) == 1 else tree_sum(xs[: len(xs) // 2]) + tree_sum(xs[len(xs) // 2 :])


def chain(x, rounds):
    """A loop over a list is unrolled further than one over a range."""
    for _ in rounds:
        x = x * 3 + 1
    return x


def shares(xs):
    total = tree_sum(xs)
    return [x - total for x in xs]


def updates(xs, ys):
    for x, y in zip(xs, ys, strict=True):
        x -= y


def tables(xs):
    return [(np.tanh(x * np.float32(0.1)) * 99).astype(np.int8) for x in xs]


def checked(function, make_args, split=False):
    """Runs the function, jitted afresh, beside NumPy."""

    def call():
        calls, args, copies = [], make_args(), make_args()
        jitted = fx.jit((lambda *args: calls.append(1) or function(*args)) if split else function, strict=True)
        assert_array_equal(jitted(*args), function(*copies))
        assert_array_equal(args[0], copies[0])

    return call


def lazy_updates(count):
    """Each update in place must find the one pending value that reads its array."""

    def call():
        targets = [fx.asarray(x) for x in arrays(count)]
        pending = [target * 2 for target in targets]
        for target in targets:
            target[1:] += 1
            fx.evaluate(target)
        assert_array_equal([np.asarray(each) for each in pending], np.multiply(arrays(count), 2))

    return call


WORKLOADS = {
    "running sum": lambda n: checked(sum, lambda: (arrays(n),)),
    "chain": lambda n: checked(chain, lambda: (arrays(1)[0], [None] * n)),
    "shares of a total": lambda n: checked(shares, lambda: (arrays(n),)),
    "updates": lambda n: checked(updates, lambda: (arrays(n), arrays(n))),
    "split updates": lambda n: checked(updates, lambda: (arrays(n), arrays(n)), split=True),
    "lazy updates": lazy_updates,
    "stack": lambda n: checked(np.stack, lambda: (arrays(n),)),
    "views": lambda n: checked(lambda xs: [x[1:] for x in xs], lambda: (arrays(n),)),
    "tables": lambda n: checked(tables, lambda: (arrays(n, np.int8),)),
    "byte chain": lambda n: checked(chain, lambda: (arrays(1, np.uint8)[0], [None] * n)),
    "checked indices": lambda n: checked(lambda xs: [x[x & 7] for x in xs], lambda: (arrays(n),)),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_work_is_linear_in_the_size_of_a_program(name):
    with fx.use_device("cpu"):
        small, large = (steps_of(WORKLOADS[name](count)) for count in (50, 200))
    assert large < 4.3 * small


def test_hundreds_of_operands_and_thousands_of_operations(device):
    for function, args in [(sum, (arrays(500),)), (chain, (arrays(1)[0], [None] * 2000))]:
        jitted, before = fx.jit(function, strict=True), fx.stats()
        assert_array_equal(jitted(*args), function(*args))
        assert 10 < fx.stats().launches - before.launches < 100
        assert fx.stats().compiles - before.compiles < 8


def test_many_written_arguments_are_still_checked_for_overlap():
    jitted, xs, ys = fx.jit(updates), arrays(40), arrays(40)
    jitted(xs, ys)
    results = []
    for function in (jitted, updates):
        xs, ys = arrays(40), arrays(40)
        ys[39] = xs[0][:]
        function(xs, ys)
        results.append(xs)
    assert_array_equal(*results)


@pytest.mark.real_costs
def test_more_operands_than_one_region_takes():
    assert_array_equal(fx.jit(sum)([np.ones(2) for _ in range(15_000)]), [15_000, 15_000])


@pytest.mark.parametrize("split", [False, True])
def test_too_many_kernels_are_refused_before_any_is_compiled(device, split, monkeypatch):
    monkeypatch.setattr(limits, "MOST_KERNELS", 30)
    operations = (np.add, np.subtract, np.multiply, np.bitwise_xor, np.minimum, np.maximum)

    def all_different(x):
        if split:
            print("a side effect")
        return [operations[n // 6](operations[n % 6](x[n:], 3), 3) for n in range(31)]

    before = fx.stats()
    with pytest.raises(fx.UnsupportedError, match="more than 30 different kernels"):
        fx.jit(all_different)(np.arange(1 << 16, dtype=np.int32))
    assert fx.stats() == before


def test_a_loop_of_ten_thousand_time_steps():
    def diffuse(u):
        for _ in range(10_000):
            u[1:-1] = (u[2:] + u[:-2]) * 0.5
        return u

    start, before = np.arange(300, dtype=np.float32) ** 2, fx.stats()
    assert_array_equal(fx.jit(diffuse, strict=True, device="cpu")(start.copy()), diffuse(start))
    assert fx.stats().compiles - before.compiles < 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_changing_shapes_hold_memory_flat():
    """100,000 calls, with 20,000 shapes. The first 6,000 fill the caches."""
    script = """
import gc
x, negative = np.ones(200_000, np.int8), fx.jit(lambda x: -x)
def resident_after(sizes):
    for size in sizes:
        for _ in range(5):
            result = negative(x[:size])
    assert result.shape == (size,) and result[-1] == -1
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
early, compiles = resident_after(range(100, 6100)), fx.stats().compiles
print(resident_after(range(6100, 20_100)) - early, fx.stats().compiles - compiles)
"""
    growth, compiles = map(int, python(script, FUSION_DEVICE="cpu"))
    assert growth < 1 << 20 and compiles <= 1  # under 75 bytes for each new shape


def test_names_and_strings_never_become_code(device, monkeypatch):
    marker, texts, compiled = "zebra", [], namespace._compiled
    awkward = f"{marker}'\"\n */ }}); {{0}} %s \\ #define é"
    monkeypatch.setattr(namespace, "_compiled", lambda text: texts.append(text) or compiled(text))
    pair = collections.namedtuple(marker, [f"{marker}_first", f"{marker}_second"])
    record = dataclasses.make_dataclass(marker, [f"{marker}_field"])

    def function(table, pair, record, text, **named):
        total = table[awkward] * pair[0] + getattr(record, awkward) + record.zebra_field + named[awkward] + len(text)
        return {awkward: total, text: type(pair)(-total, pair.zebra_second)}, text

    function.__name__ = function.__qualname__ = awkward
    function.__code__ = function.__code__.replace(co_name=awkward, co_filename=awkward)
    x = np.arange(5, dtype=np.float32)
    instance = record(x + 1)
    setattr(instance, awkward, x + 2)
    args, named, jitted = ({awkward: x}, pair(x + 3, awkward), instance, awkward * 2), {awkward: x}, fx.jit(function)
    for _ in range(2):
        np.testing.assert_equal(jitted(*args, **named), function(*args, **named))
    sources = [kernel.source for kernel in jitted.explain(*args, **named).kernels]
    assert texts and sources and not any(marker in source for source in sources)
    for node in (node for text in texts for node in ast.walk(ast.parse(text))):
        if not isinstance(node, ast.Attribute | ast.Constant):  # a replay reads them, by name or as quoted keys
            assert not any(marker in value for _, value in ast.iter_fields(node) if isinstance(value, str))
