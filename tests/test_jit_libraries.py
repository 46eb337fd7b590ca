"""Programs that use libraries, containers and the rarer parts of NumPy act under `jit` as they do without it."""

import collections
import contextlib
import copy
import io
import logging
import math
import pickle
import sys
import threading
import types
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
from tests.styles import assert_alike, data, on_each

PROGRAMS = []
SCALE = 2.0


def program(function):
    """It takes a decorator, and returns all that it observed."""
    PROGRAMS.append(function)
    return function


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
        return y, fx.add(q, model.weights, to=model.params).codes, (model.lazy * x).tolist()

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


@pytest.mark.parametrize("run", PROGRAMS)
def test_with_every_region_compiled(run, device):
    assert_alike(run(fx.jit), run(lambda function: function))


@pytest.mark.real_costs
@pytest.mark.parametrize("run", PROGRAMS)
def test_with_small_work_as_written(run):
    assert_alike(run(fx.jit), run(lambda function: function))
