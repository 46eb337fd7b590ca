"""Programs in the styles that people write act under `jit` as they do without it, call after call."""

import abc
import dataclasses
import enum
import functools
import itertools
import operator
import typing

import numpy as np
import pytest

import fusion as fx
from tests.styles import assert_alike, data, on_each, outcome

PROGRAMS = []


def program(function):
    """It takes a decorator, and returns all that it observed."""
    PROGRAMS.append(function)
    return function


@program
def layers_with_inheritance(jit):
    class Module(abc.ABC):
        training = True

        def __call__(self, *args):
            self.output = self.forward(*args)
            return self.output

        @abc.abstractmethod
        def forward(self, x): ...

    class Dense(Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.w, self.b = data(inputs, outputs), np.zeros(outputs)

        def forward(self, x):
            self.__input = x
            return x @ self.w + self.b

        def backward(self, gradient):
            self.w -= 0.01 * self.__input.T @ gradient
            self.b -= 0.01 * gradient.sum(axis=0)
            return gradient @ self.w.T

    class Squashed(Dense):
        def forward(self, x):
            return np.tanh(super().forward(x))

        def backward(self, gradient):
            return super().backward(gradient * (1 - self.output**2))

    def step(x, layers):
        for layer in layers:
            x = layer(x)
        loss = (x**2).mean()
        for layer in reversed(layers):
            x = layer.backward(x)
        return float(loss)

    layers = [Squashed(6, 5), Dense(5, 2)]
    return on_each(jit(step), layers), [each.w for each in layers]


@program
def dataclasses_of_every_kind(jit):
    @dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
    class Config:
        rate: float = 0.1
        tags: list = dataclasses.field(default_factory=list)

    @dataclasses.dataclass
    class Scaled:
        values: np.ndarray
        factor: dataclasses.InitVar[float] = 2.0
        total: float = dataclasses.field(init=False, default=0.0)
        made: typing.ClassVar[int] = 0

        def __post_init__(self, factor):
            self.total = (self.values * factor).sum()

    @dataclasses.dataclass(order=True)
    class Pair:
        key: int
        values: np.ndarray = dataclasses.field(compare=False)

    @dataclasses.dataclass
    class Unused:
        values: np.ndarray
        ignored: dataclasses.InitVar[int] = 0

    def run(x):
        config = dataclasses.replace(Config(), rate=0.5)
        least = min(Pair(2, x + 1), Pair(1, x * config.rate))
        return dataclasses.asdict(Scaled(x, 3.0)), least.values, config.tags, Pair(1, x) == Pair(1, x)

    return on_each(jit(run)), on_each(jit(lambda x: vars(Unused(x * 2, 3)))), on_each(jit(lambda x: Config().tags))


@program
def operators_of_the_users_own(jit):
    class Dual:
        __slots__ = ("slope", "value")
        __array_ufunc__ = None

        def __init__(self, value, slope=0.0):
            self.value, self.slope = value, slope

        def __add__(self, other):
            other = other if isinstance(other, Dual) else Dual(other)
            return Dual(self.value + other.value, self.slope + other.slope)

        def __mul__(self, other):
            other = other if isinstance(other, Dual) else Dual(other)
            return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)

        __radd__, __rmul__ = __add__, __mul__

        def __neg__(self):
            return -1 * self

        def __iter__(self):
            yield from (self.value, self.slope)

    def derivative(x):
        d = Dual(x, 1.0)
        return tuple(sum([d * d, 3 * d, -d, x * d, np.float64(2) * d]))

    return on_each(jit(derivative))


@program
def cached_and_computed_attributes(jit):
    class Grid:
        def __init__(self):
            self._spacing, self.calls = 0.5, 0

        @functools.cached_property
        def weights(self):
            self.calls += 1
            return np.arange(6) * self._spacing

        @property
        def spacing(self):
            return self._spacing

        @spacing.setter
        def spacing(self, value):
            self._spacing = value
            del self.weights

        @classmethod
        def unit(cls):
            return cls()

    class Settings(dict):
        __getattr__ = dict.__getitem__

    @functools.cache
    def table(n):
        return np.arange(n) ** 2

    def run(x, grid, settings):
        y = x * grid.weights + table(6) * Grid.unit().spacing * settings.gain
        grid.spacing *= 2
        table(6)[0] += 1
        return y * grid.weights

    grid = Grid()
    return on_each(jit(run), grid, Settings(gain=3)), grid.calls


@program
def decorators_and_dispatch(jit):
    log = []

    def retried(times):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                for attempt in range(times):
                    try:
                        return function(*args, attempt=attempt, **kwargs)
                    except ArithmeticError as error:
                        log.append(repr(error))

            return wrapper

        return decorate

    @retried(3)
    def flaky(x, *, attempt):
        return (x + 1) * (1 / attempt)

    @functools.singledispatch
    def size(value):
        return 0

    size.register(np.ndarray, lambda value: value.size)
    size.register(float, lambda value: -1)

    @np.errstate(divide="ignore")
    def inverse(x):
        return 1 / (x * 0)

    return on_each(jit(flaky)), log, on_each(jit(lambda x: x * size(x * 2) + size(x.sum()))), on_each(jit(inverse))


@program
def closures_that_share_variables(jit):
    def run(x):
        total, calls = x * 0, 0

        def add(y):
            nonlocal total, calls
            total = total + y
            calls += 1
            return total

        late = [lambda: x * k for k in range(3)]  # noqa: B023
        early = [lambda k=k: x * k for k in range(3)]
        for each in late + early:
            add(each())
        print(end="")
        x = x + 1
        return total + add(late[0]()) + total, calls

    return on_each(jit(run))


@program
def generators_and_iterators(jit):
    def batches(x, size):
        for start in range(0, len(x), size):
            received = yield x[start : start + size] * 2
            x = x if received is None else x + received

    def run(x, source):
        sums = [each.sum(0) for each in batches(x, 2)]
        running = list(itertools.accumulate(x * 2, operator.add))
        stream = batches(x, 1)
        first, second = next(stream), stream.send(1.0)
        pairs = [b - a for a, b in itertools.pairwise(x)]
        return sums, running, first + second + next(source), functools.reduce(np.maximum, pairs), next(iter([]), 5)

    def lazy(x):
        y = x * 2
        rows = (row + y[0] for row in y)
        y += 1
        return rows, map(abs, y), zip(x, y, strict=True), enumerate(y), reversed([x, y])

    return on_each(jit(run), itertools.count()), [[*map(list, each)] for each in on_each(jit(lazy))]


@program
def a_generator_that_cleans_up(jit):
    def guarded(x):
        try:
            yield x * 2
        finally:
            x += 1

    def shifted(x):
        with np.errstate(all="ignore"):
            yield x * 3
            yield x * 4

    def run(x):
        return next(guarded(x)) + x, next(shifted(x)), x

    return on_each(jit(run)), np.geterr()


@program
def matching(jit):
    class Kind(enum.Enum):
        SUM = enum.auto()
        MAX = enum.auto()

    @dataclasses.dataclass
    class Scale:
        by: float

    def apply(x, *steps):
        for step in steps:
            match step:
                case Scale(by=by) if (x * by).max() > 1:
                    x = x * by
                case Kind():
                    x = x + x.sum()
                case str("sum" | "total"):
                    x = x + x.sum()
                case {"shift": amount, **rest}:
                    x = x + amount + len(rest)
                case [low, *_, high]:
                    x = x.clip(low, high)
                case np.ndarray(ndim=2) as other:
                    x = x * other
                case _:
                    x = -x
        return x

    return on_each(jit(apply), Scale(9), Kind.SUM, {"shift": 1, "a": 2}, (0, 1, 200), data(), "sum", Scale(0))


@program
def recursion(jit):
    @jit
    def transform(x):
        if len(x) == 1:
            return x
        even, odd = transform(x[::2]), transform(x[1::2])
        return np.concatenate([even + odd, even - odd])

    @jit
    def ordered(x):
        if x.size < 2:
            return x
        return np.concatenate([ordered(x[x < x[0]]), x[x == x[0]], ordered(x[x > x[0]])])

    @jit
    def deep(x, n):
        return x if n == 0 else deep(x + 1, n - 1)

    return transform(data(8)), ordered(data(12)), deep(data(), 150)


@program
def exceptions_of_every_kind(jit):
    class Diverged(Exception):
        def __init__(self, state):
            self.state = state

    def run(x, log):
        y = x * 2
        try:
            try:
                y += 1
                np.linalg.cholesky(-y[:, :4])
            except np.linalg.LinAlgError as error:
                raise Diverged(y * 3) from error
            finally:
                y -= 5
        except Diverged as error:
            log.append((error.state, type(error.__cause__).__name__))
        try:
            raise ExceptionGroup("all", [KeyError(1), ValueError(2)])
        except* KeyError:
            y = y * 2
        except* ValueError:
            y = y + 1
        return y

    def unpacking(x):
        first, second = x * 2
        return first + second

    log = []
    failing = [unpacking, lambda x: x.missing, lambda x: {}["key"] * x, lambda x: bool(x * 2), lambda x: len(x.sum())]
    return on_each(jit(run), log), log, [outcome(jit(each), data()) for each in failing]


@program
def a_default_that_keeps_state(jit):
    def smoothed(x, history=[], last={}):  # noqa: B006
        history.append(x.mean())
        last["x"] = 0.5 * last.setdefault("x", x) + x
        return last["x"] * np.mean(history)

    return on_each(jit(smoothed))


@program
def loops_that_leave_early(jit):
    def run(x, tolerance):
        for n in range(10_000):
            new = 0.5 * (x + 2 / x)
            if np.allclose(new, x, atol=tolerance):
                break
            x = new
            if n % 2:
                continue
            x = x * 1.0
        else:
            raise RuntimeError
        while (error := abs(x - 1).max()) > 0.1:
            x = 0.5 * (x + 1)
        else:
            n = -n
        del new
        return x, n, error

    return on_each(jit(run), 1e-3)


@program
def lists_that_change_while_they_are_looped_over(jit):
    def run(x, outer):
        queue, total = [x * 2], 0
        for item in queue:
            total = total + item
            if len(queue) < 4:
                queue.append(item + 1)
        for item in outer:
            if len(outer) < 3:
                outer.append(item * x)
        return total, len(outer)

    return on_each(jit(run), [1.0])


@program
def objects_that_notice_their_death(jit):
    log = []

    class Scratch:
        def __init__(self, values):
            self.values = values

        def __del__(self):
            log.append("freed")

    def run(x):
        y = Scratch(x * 2).values + 1
        log.append("first")
        scratch = Scratch(y)
        y = scratch.values * 2
        scratch = None
        log.append("second")
        if Scratch(y).values.any():
            log.append("third")
        for _ in [Scratch(y).values]:
            log.append("fourth")
        return y

    return on_each(jit(run)), log


@program
def methods_of_every_kind(jit):
    class Filter:
        gain = 2.0

        @staticmethod
        @jit
        def first(x):
            return x * 2

        @jit
        @classmethod
        def second(cls, x):
            cls.gain += 1
            return cls.first(x) * cls.gain

        @property
        @jit
        def third(self):
            return data() * self.gain

        @jit
        def __init__(self, x):
            self.mean = (x * 2).mean(0)

        @jit
        def __getitem__(self, index):
            return self.mean[index] * 2

        fourth = functools.partialmethod(jit(lambda self, k, x: x * k + self.mean), 3)

    made = Filter(data())
    return on_each(made.first), on_each(Filter.second), made.third, list(made), on_each(made.fourth)


@pytest.mark.parametrize("run", PROGRAMS)
def test_with_every_region_compiled(run, device):
    assert_alike(run(fx.jit), run(lambda function: function))


@pytest.mark.real_costs
@pytest.mark.parametrize("run", PROGRAMS)
def test_with_small_work_as_written(run):
    assert_alike(run(fx.jit), run(lambda function: function))
