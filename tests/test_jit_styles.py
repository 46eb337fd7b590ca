"""Programs in the styles that people write act under `jit` as they do without it, call after call."""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import operator
import pickle
import sys
import threading
import types
import typing
import warnings

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.sparse
import scipy.special

import fusion as fx

PROGRAMS = []
SCALE = 2.0


def program(function):
    """It takes a decorator, and returns all that it observed."""
    PROGRAMS.append(function)
    return function


def data(*shape, seed=0):
    return np.random.default_rng(seed).random(shape or (4, 6))


def on_each(function, *more):
    """Three calls with different data."""
    return [function(data(seed=seed), *more) for seed in range(3)]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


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
def logging_and_formatting(jit):
    stream, logger = io.StringIO(), logging.Logger("solver")
    logger.addHandler(handler := logging.StreamHandler(stream))
    handler.setFormatter(logging.Formatter("%(funcName)s:%(lineno)d %(message)s"))

    def solve(x, name="run"):
        for n in range(3):
            x = x * 0.5 + 1
            logger.info("step %d: %.4f", n, x.max())
            logger.warning(f"{name!r:>{n + 8}} {x.shape=} {x.mean():.{n}f} {x.dtype}")
        with np.printoptions(precision=2):
            print(x[0], "{:.2f} {}".format(x.min(), n), "%s" % (x.shape,), sep="|", file=stream)  # noqa: UP031, UP032
        warnings.warn("slow", stacklevel=1)
        return x

    with warnings.catch_warnings(record=True, action="always") as caught:
        return on_each(jit(solve)), stream.getvalue(), [(each.filename, each.lineno) for each in caught]


@program
def warnings_that_blame_the_caller(jit):
    def old(x):
        warnings.warn("old", FutureWarning, stacklevel=2)
        return x * 2

    def caller(x):
        return old(x + 1) * 3

    with warnings.catch_warnings(record=True, action="always") as caught:
        return on_each(jit(caller)), [(each.filename, each.lineno) for each in caught]


@program
def a_library_that_reads_its_callers_variables(jit):
    def evaluate(text):
        frame = sys._getframe(1)
        return eval(text, frame.f_globals, frame.f_locals)

    formula = "a + b"

    def run(x):
        a, b = x * 2, x + 1
        c = a * b
        return evaluate("a * b + SCALE") + c

    def with_a_formula_from_outside(x):
        a, b = x * 2, x + 1
        c = a * b
        return evaluate(formula) + c

    def names(x):
        y = x * 2
        return sorted(locals()), y

    return on_each(jit(run)), on_each(jit(names)), on_each(jit(with_a_formula_from_outside))


@program
def scipy_inside(jit):
    def run(x):
        smooth = scipy.ndimage.gaussian_filter(x * 2, 1.0) + scipy.special.gammaln(x + 1)
        labels, count = scipy.ndimage.label(x > 0.6)
        peaks, _ = scipy.signal.find_peaks(x.ravel() * 2, height=0.5)
        factor = scipy.linalg.cho_factor(x @ x.T + np.eye(4))
        solved = scipy.linalg.cho_solve(factor, x[:, 0] + 1)
        scipy.ndimage.uniform_filter(x, 3, smooth)
        rank = np.linalg.matrix_rank(x * (x > 0.8))
        return smooth + 1, labels * count, peaks + 1, solved * 2, scipy.sparse.csr_array(x * 2) @ x[0], rank

    def solve(x):
        path = scipy.integrate.solve_ivp(jit(lambda t, y: -y * x[0] + np.sin(t)), (0, 1), x[1]).y[:, -1]
        return path, scipy.optimize.least_squares(jit(lambda p: p * 2 - x[0]), np.zeros(6)).x

    return on_each(jit(run)), jit(solve)(data())


@program
def results_whose_form_depends_on_the_data(jit):
    functions = [
        lambda x: np.linalg.eigvals(x[:, :4] - 0.5) * 2,
        lambda x: np.bincount((x.ravel() * 40).astype(int)).shape,
        lambda x: np.repeat(x[0], (x[1] * 3).astype(int)) * 2,
        lambda x: np.roots(x[0] - 0.5).dtype,
        lambda x: np.histogram(x * 2, bins="auto")[0] + 1,
        lambda x: np.linalg.lstsq(x.T, x[0])[2] + 1,
        lambda x: np.real_if_close(x + 0j * x) * 2,
        lambda x: np.delete(x[0], (x[1] * 6).astype(int)) + 1,
        lambda x: np.split(x[0] * 2, (x[1, :1] * 6).astype(int)),
        lambda x: np.arange(x.max() * 30).size,
        lambda x: np.emath.sqrt(x[0, 0] - 0.5),
        lambda x: np.array_equal(x, data()),
    ]
    return [on_each(jit(function)) for function in functions]


@program
def numpy_functions_that_write(jit):
    def run(x):
        a, b, c, d, e, f = (x * k for k in range(1, 7))
        np.copyto(a, 0, where=x > 0.5)
        np.putmask(b, x > 0.5, 1)
        np.place(c, x > 0.5, [1, 2])
        np.put_along_axis(d, x.argmax(1, keepdims=True), -1, 1)
        np.nan_to_num(np.divide(e, 0, out=e), copy=False, posinf=7)
        f.partition(2)
        return a + b, c + d, e, f[:, 2]

    def conditional(x):
        y = x * 2
        np.put(y, np.flatnonzero(x[0] > 2), 1)
        np.putmask(y, x > 0.5, 0)
        return y

    with np.errstate(all="ignore"):
        return on_each(jit(run)), on_each(jit(conditional))


@program
def pandas_inside(jit):
    pd = pytest.importorskip("pandas")

    def run(x, model):
        frame = pd.DataFrame(x * 2, columns=list("abcdef"))
        frame["g"] = np.where(x[:, 0] > 0.5, "high", "low")
        threshold = (x + 1).mean() - 1
        doubled = threshold * 2
        chosen = frame.query("a > @threshold").groupby("g")["b"].mean()
        return chosen.to_numpy() * doubled, np.log1p(model.prices * x[:, 0]).rolling(2).sum().to_numpy()

    return on_each(jit(run), types.SimpleNamespace(prices=pd.Series(data(4))))


@program
def structured_arrays(jit):
    def move(particles, dt):
        particles["velocity"] -= dt * particles["position"]
        particles["position"] += dt * particles["velocity"]
        particles["name"][0] = "moved"
        particles[1]["mass"] *= 2
        return (particles["mass"][:, None] * particles["velocity"] ** 2).sum(), np.sort(particles, order="mass")["mass"]

    particles = np.zeros(5, [("position", "f8", 3), ("velocity", "f8", 3), ("mass", "f8"), ("name", "U6")])
    particles["position"], particles["mass"] = data(5, 3), data(5)
    moved, records = jit(move), particles.copy().view(np.recarray)
    seen = [moved(particles, 0.5), moved(particles, 0.25), jit(lambda r: r.mass * 2 + r.position[:, 0])(records)]
    return seen, particles["position"], particles["name"], particles["mass"]


@program
def dates_strings_and_complex_numbers(jit):
    def late(x, days, today):
        waited = (today - days) / np.timedelta64(1, "D")
        return np.where(days < today, waited * x[0], 0), days[x[0].argmax()], days.astype("datetime64[M]"), days.max()

    def spectrum(x, phase):
        z = np.fft.rfft(x * np.hanning(6)) * np.exp(1j * phase)
        z[:, 0] = 0
        z.imag *= 2
        z *= 3
        return np.fft.irfft(z) + 1, abs(z) ** 2, z.real * 2, z.conj().T, z[1, 1] * 2

    def named(x, names):
        return x[0] * (names == "b") + np.strings.str_len(names), names[x[0] > 0.5], str(names[0]) + "!"

    days, names = np.datetime64("2024-01-28") + np.arange(6), np.array(list("abcabc"))
    dated = jit(late)
    return (
        [on_each(dated, days, today) for today in (days[3], days[4], np.datetime64("2024-02-01T12"))],
        on_each(jit(spectrum), 0.5),
        on_each(jit(named), names),
    )


@program
def views_of_other_dtypes_that_the_call_writes_to(jit):
    def run(z):
        before = z.real * 2
        z.real[:] = z.imag + 1
        copied = z.copy()
        z.imag *= 2
        return before, copied, abs(z), z.sum()

    def transformed(x):
        z = np.fft.fft(x)
        part = z.real
        part += 1
        return z, z * 2

    z = data() + 1j * data(seed=1)
    function = jit(run)
    return function(z), function(z), z, on_each(jit(transformed))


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
def context_managers(jit):
    lock = threading.Lock()

    @contextlib.contextmanager
    def perturbed(x, by):
        saved = x.copy()
        x += by
        try:
            yield x
        finally:
            x[...] = saved

    def run(x):
        with lock, contextlib.ExitStack() as stack:
            y = stack.enter_context(perturbed(x, 1.0)) * 2
            with contextlib.suppress(IndexError):
                y = y + 1
                y = y[9]
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            print((x + y).argmax())
        return y - x, shown.getvalue()

    return on_each(jit(run))


@program
def containers_of_every_kind(jit):
    def run(x, window, totals, counts, options):
        window.append(x * 2)
        totals["sum"] += x
        counts[int(x.argmax())] += 1
        merged = {**options, "b": 2} | {"c": x + 1}
        first, *rest = sorted(merged, key=str.upper, reverse=True)
        ranked = sorted([x[0], x[1], x[2]], key=lambda row: row.sum())
        return sum(window) / len(window), merged[first] * options.get("z", 3), rest, ranked, max(x[0], key=abs)

    state = collections.deque(maxlen=2), collections.defaultdict(float), collections.Counter()
    return on_each(jit(run), *state, collections.ChainMap({"a": 1})), state[1]["sum"], dict(state[2])


@program
def containers_that_are_made_and_returned(jit):
    def run(x, window, shared):
        recent = window.copy()
        recent.append(x * 2)
        row = [x + 1]
        return list(recent), recent, [row, row], shared[:], shared + row, dict.fromkeys("ab", row)

    window = collections.deque([data(), data(seed=5)], maxlen=2)
    results = on_each(jit(run), window, [1.0])
    return [(items, recent.maxlen, rows[0] is rows[1], rest) for items, recent, rows, *rest in results]


@program
def a_default_that_keeps_state(jit):
    def smoothed(x, history=[], last={}):  # noqa: B006
        history.append(x.mean())
        last["x"] = 0.5 * last.setdefault("x", x) + x
        return last["x"] * np.mean(history)

    return on_each(jit(smoothed))


@program
def copies_and_pickles(jit):
    def run(x, model):
        trial = copy.deepcopy(model)
        trial.w += x
        shallow = copy.copy(model)
        shallow.w *= 2
        return trial.w, pickle.loads(pickle.dumps(x * 2)) + copy.deepcopy({"x": [x]})["x"][0], copy.copy(x)

    model = types.SimpleNamespace(w=data())
    return on_each(jit(run), model), model.w


@program
def shapes_and_flags_that_are_set(jit):
    def run(x):
        y = x * 2
        z = y.view()
        z.flags.writeable = False
        y.resize(24, refcheck=False) if y.base is not None else None
        w = np.asfortranarray(x + 1)
        return z.flags.writeable, y.flags.writeable, w.strides, w.flags.f_contiguous, w.tobytes("A")[:0], y.flat[7]

    return on_each(jit(run))


@program
def numbers_of_python_and_of_numpy(jit):
    def run(x, n):
        width = int(math.ceil(len(x) / n))  # noqa: RUF046
        count = (x > 0.5).sum()
        whole, part = divmod(count, n)
        best = x.ravel()[x.argmax()].item()
        parts = [x[k * width : (k + 1) * width].sum() for k in range(n)]
        return whole, part, type(best), round(best, 2), parts, 2**70 * n, n / 2, [0] * count, x.shape[::-1]

    function = jit(run)
    return [on_each(function, n) for n in (1, 2, np.int64(3).item())]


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
def classes_and_imports_inside(jit):
    def run(x):
        import numpy.linalg as la
        from scipy import stats

        scale = x.max() * 2

        class Local:
            factor = scale + 1

            def apply(self, y: np.ndarray) -> np.ndarray:
                return y * self.factor * scale

        def helper():
            """Help."""

        y: np.ndarray = Local().apply(x) / la.norm(x)
        return stats.rankdata(y[0]) * 2, Local.__qualname__, helper.__qualname__, helper.__doc__

    return on_each(jit(run))


@program
def quantized_arrays_and_operators_in_a_split_function(jit):
    def run(x, model):
        model.calls += 1
        q = fx.quantize(fx.relu(x - 0.2), model.params)
        model.seen.append(q)
        y = fx.softmax(fx.dequantize(q) * 2 + model.weights, axis=-1)
        print(end="")
        return y, fx.add(q, model.weights, to=model.params).codes, np.asarray(model.lazy * x)

    params = fx.QParams(0.125)
    weights = fx.quantize(np.float32(data()), params)
    model = types.SimpleNamespace(calls=0, seen=[], params=params, weights=weights, lazy=fx.asarray(data()))
    return on_each(jit(run), model), [(type(each), each.codes) for each in model.seen]


@program
def subclasses_of_ndarray(jit):
    class Tagged(np.ndarray):
        def __array_finalize__(self, source):
            self.tag = getattr(source, "tag", None)

    def run(x, model):
        tagged = (x * 2).view(Tagged)
        tagged.tag = "metres"
        masked = model.masked * x + 1
        return (tagged + 1).tag, type(np.asanyarray(tagged)).__name__, masked.filled(0), float(masked.mean())

    return on_each(jit(run), types.SimpleNamespace(masked=np.ma.masked_less(data(), 0.5)))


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


def assert_alike(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_alike([*got.items()], [*expected.items()])
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(expected, np.ndarray | np.generic | float) and np.asarray(expected).dtype.kind in "fc":
        rounding = np.finfo(np.asarray(expected).dtype).eps
        np.testing.assert_allclose(got, expected, 1000 * rounding, 1000 * rounding, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("run", PROGRAMS)
def test_with_every_region_compiled(run, device):
    assert_alike(run(fx.jit), run(lambda function: function))


@pytest.mark.real_costs
@pytest.mark.parametrize("run", PROGRAMS)
def test_with_small_work_as_written(run):
    assert_alike(run(fx.jit), run(lambda function: function))
