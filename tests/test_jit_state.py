"""Programs with state of many kinds act under `jit` as they do without it, call after call."""

import asyncio
import collections.abc
import concurrent.futures
import dataclasses
import enum
import functools
import io
import pathlib
import queue
import types
import typing
import warnings

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_equal

import fusion as fx

X = np.arange(12, dtype=np.float32).reshape(3, 4)
BUFFER = np.ones(4, np.float32)
NOT_GIVEN = object()
Point = collections.namedtuple("Point", "x y")
SCENARIOS = []


def scenario(function):
    """A program that takes a decorator, and returns all that it observed."""
    SCENARIOS.append(function)
    return function


def thrice(function, *args):
    return [function(*args) for _ in range(3)]


def types_in(value):
    if isinstance(value, dict):
        return types_in([*value.items()])
    return [types_in(item) for item in value] if isinstance(value, list | tuple) else type(value)


@scenario
def questions_about_types(jit):
    class Options:
        pass

    @dataclasses.dataclass
    class Record:
        gain: float

    def ask(x, options, record):
        total, iterable = x.sum(), collections.abc.Iterable
        about_objects = callable(options), isinstance(options, iterable), dataclasses.is_dataclass(record)
        about_arrays = hasattr(total, "__len__"), isinstance(total, iterable), isinstance(x, fx.Array)
        return about_objects, about_arrays, issubclass(type(options), Options), isinstance(Options, type)

    log = []
    return thrice(jit(ask), X, Options(), Record(1.0)), jit(lambda x: log.append(1) or hasattr(x.sum(), "__len__"))(X)


@scenario
def special_methods(jit):
    class Total:
        value = 0

        def __add__(self, other):
            return self.value + other

        def __iadd__(self, other):
            self.value += other
            return self

    def add(x, total):
        total += 1

    total = Total()
    thrice(jit(add), X, total)
    return total.value


@scenario
def patterns(jit):
    def scale(x, point):
        match point:
            case (factor, _):
                return x * factor
        return x

    return thrice(jit(scale), X, Point(2.0, 3.0))


@scenario
def an_attribute_set_to_its_class_default(jit):
    class Meter:
        count = 0

    def reset(meter):
        meter.count = 0

    meter = Meter()
    jit(reset)(meter)
    return vars(meter)


@scenario
def a_descriptor_runs_once_a_read(jit):
    reads = []

    class Counted:
        def __get__(self, instance, owner):
            reads.append(1)
            return vars(instance)["gain"]

        def __set__(self, instance, value):
            vars(instance)["gain"] = value

    class Model:
        gain = Counted()

    model = Model()
    model.gain = 2.0
    return thrice(jit(lambda x: x * model.gain), X), len(reads)


@scenario
def reloaded_code_and_new_function_attributes(jit):
    def helper(x):
        return x * 2

    function = jit(lambda x: helper(x) * getattr(helper, "_gain", 1))
    seen = [function(X)]
    helper.__code__ = (lambda x: x * 3).__code__
    seen.append(function(X))
    helper._gain = 5
    return *seen, function(X)


@scenario
def a_cell_that_is_set_and_restored(jit):
    gain = 1

    def scale(x):
        return x * gain

    def doubled(x):
        nonlocal gain
        gain += 1
        try:
            return scale(x)
        finally:
            gain -= 1

    return thrice(jit(doubled), X)


@scenario
def equal_values_that_act_differently(jit):
    stop, seconds = jit(lambda span: span.stop), jit(lambda step: step / np.timedelta64(1, "s"))
    return (
        stop(range(0, 10, 3)),
        stop(range(0, 11, 3)),
        seconds(np.timedelta64(1, "s")),
        seconds(np.timedelta64(1, "m")),
    )


@scenario
def objects_as_keys_of_a_result(jit):
    class Layer:
        pass

    layer = Layer()
    return jit(lambda x: {layer: x * 2})(X)[layer]


@scenario
def code_without_a_file(jit):
    namespace = {"np": np, "dataclasses": dataclasses, "made": [], "gain": 2}
    source = """
@dataclasses.dataclass(init=False)
class Box:
    value: object
    def __init__(self, value):
        made.append(1)
        self.value = value

def boxed(x):
    return Box(np.asarray(x) * gain).value
"""
    namespace["__name__"] = "__main__"
    exec(source, namespace)
    function = jit(namespace["boxed"])
    first = thrice(function, X)
    namespace["gain"] = 3
    return first, function(X), len(namespace["made"])


@scenario
def a_dict_that_is_passed_and_also_held(jit):
    class Model:
        def predict(self, x):
            return x * self.parameters["w"]

    def step(model, parameters, x):
        parameters["w"] = parameters["w"] * 2
        return model.predict(x)

    model = Model()
    model.parameters = {"w": X + 1}
    return thrice(jit(step), model, model.parameters, X), model.parameters


@scenario
def a_container_that_is_kept(jit):
    def keep(model, parameters):
        model.parameters = parameters

    model, parameters = types.SimpleNamespace(), {"w": X}
    jit(keep)(model, parameters)
    return model.parameters is parameters, parameters["w"] is X


@scenario
def an_argument_that_a_method_or_a_generator_refills(jit):
    class Reader:
        def refill(self):
            BUFFER[:] += 1

    def frames(buffer):
        while True:
            buffer += 1
            yield

    def by_method(x, reader):
        before = x * 2
        reader.refill()
        return before, x is BUFFER

    BUFFER[:] = 1
    own = np.ones(4, np.float32)
    by_generator = jit(lambda x, source: (x * 2, next(source)))
    return thrice(jit(by_method), BUFFER, Reader()), thrice(by_generator, own, frames(own))


@scenario
def a_lazy_array_that_is_kept(jit):
    def accumulate(state, x):
        state.total = state.total + x

    state, x = types.SimpleNamespace(total=fx.asarray(X)), X.copy()
    jit(accumulate)(state, x)
    x[:] = -1
    return np.asarray(state.total)


@scenario
def arrays_left_in_modules_classes_queues_and_deep_results(jit):
    module, waiting = types.ModuleType("settings"), queue.Queue()

    class Recorder:
        def record(self, value):
            type(self).last = value

    def leave(x, recorder):
        module.last = x * 2
        recorder.record(x * 3)
        waiting.put(x * 4)
        return [[[[[[[[[x * 5]]]]]]]]]

    return jit(leave)(X, Recorder()), module.last, Recorder.last, waiting.get()


@scenario
def compiled_methods_that_write(jit):
    def shuffled(x, rng):
        y = x * 2
        rng.shuffle(y)
        return y

    def noise(x, rng):
        y = np.empty(4)
        rng.random(out=y)
        return y

    def load(x, file):
        file.readinto(x)
        return x * 2

    rng = np.random.default_rng(0)
    return thrice(jit(shuffled), X, rng), jit(noise)(X, rng), jit(load)(X * 0, io.BytesIO(X.tobytes()))


@scenario
def generators_and_coroutines(jit):
    def doubling(x):
        for _ in range(2):
            x = x * 2
            yield x

    async def doubled(x):
        return x * 2

    return list(jit(doubling)(X)), asyncio.run(jit(doubled)(X))


@scenario
def callbacks_and_threads(jit):
    def root(x):
        top = (x * 2).max()
        return scipy.optimize.brentq(lambda t: top - np.float32(t), 0, 100)

    def in_threads(x):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda k: np.asarray(x) * k + x * 2, [2, 3]))

    return jit(root)(X), jit(in_threads)(X)


@scenario
def a_warning_is_shown_once_from_its_own_line(jit):
    def deprecated(x):
        warnings.warn("old", UserWarning, stacklevel=1)
        return x * 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        function = jit(deprecated)
        function(X)
        del caught[:]  # a first call may import modules, and that makes Python forget what it has shown
        thrice(function, X)
    return len(caught) <= 1, all(each.filename == __file__ for each in caught)


@scenario
def named_tuples_as_indices(jit):
    class Cell(typing.NamedTuple):
        row: int
        column: int

        def flipped(self):
            return Cell(self.column, self.row)

    pick = jit(lambda x, where: x[where])
    return pick(X, Point(1, 2)), pick(X, Cell(1, 2)), jit(lambda x: x[Cell(1, 2).flipped()])(X)


@scenario
def state_that_is_keyed_by_identity(jit):
    @dataclasses.dataclass(eq=False)
    class Parameter:
        values: np.ndarray

    steps, parameter = collections.Counter(), Parameter(X)
    thrice(jit(lambda weights: steps.update([id(weights)])), X)
    thrice(jit(lambda each: steps.update([each])), parameter)
    return steps[id(X)], steps[parameter]


@scenario
def a_stack_that_is_reached_in_two_ways(jit):
    stack = [1.0]
    context = types.SimpleNamespace(stack=stack)

    def scaled(x):
        stack.append(2.0)
        y = x * context.stack[-1]
        stack.pop()
        return y

    return thrice(jit(scaled), X)


@scenario
def handlers(jit):
    def retrying(x):
        while True:
            try:
                return x * float(x.max())
            except:  # noqa: E722
                continue

    def careful(x):
        try:
            with np.errstate(divide="raise"):
                return 1 / x
        except FloatingPointError:
            return x

    return jit(retrying)(X), jit(careful)(X)


@pytest.mark.parametrize("program", SCENARIOS)
def test_programs_act_as_they_do_undecorated(program):
    expected, result = program(lambda function: function), program(fx.jit)
    assert_equal(result, expected)
    assert types_in(result) == types_in(expected)


def test_a_constant_is_written_to_its_file_on_every_call(tmp_path):
    function, path = fx.jit(lambda name: np.arange(3).tofile(name)), tmp_path / "values"
    for _ in range(2):
        function(str(path))
        path.unlink()


class Mode(enum.StrEnum):
    UP = "up"
    DOWN = "down"


@dataclasses.dataclass
class Settings:
    gain: float = 2.0
    folder: pathlib.Path = pathlib.Path("results")
    rng: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)


class Base:
    @fx.jit
    def scale(self, x):
        return x * 2


class Derived(Base):
    @fx.jit
    def __call__(self, x):
        return super(Derived, self).scale(self.scale(x))  # noqa: UP008


def annotated(x):
    def inner(y: typing.Optional[np.ndarray], z: typing.Any = None) -> list[float]:  # noqa: UP045
        return y * 2

    return inner(x)


def in_namespace(x):
    STATE.weights *= 1
    return x * 2


STATE = types.SimpleNamespace(weights=X.copy())
SETTINGS, DERIVED, GAINS = Settings(), Derived(), {Mode.UP: 2.0, Mode.DOWN: 3.0, (0, 1): 4.0}
REPLAYED = [
    annotated,
    in_namespace,
    lambda x: x * SETTINGS.gain,
    lambda x: DERIVED(x),
    lambda x, gain=NOT_GIVEN: x * (2 if gain is NOT_GIVEN else gain),
    lambda x, mode=Mode.DOWN: x * (GAINS[mode] if mode == "down" and mode is not Mode.UP else GAINS[0, 1]),
    lambda x: x if isinstance(x, (np.ma.MaskedArray, pathlib.Path)) else x * 2,
    lambda x: {reduce.__name__: reduce(x) for reduce in (np.sum, np.max)},
    lambda x: x * np.mgrid[:3, :4][0] * np.r_[1, 2, 3, 4],
    lambda x: Point(x, 2)._replace(x=x * 2),
    lambda x: x * 2 if hasattr(x, "base") else x,
]


@pytest.mark.parametrize("function", REPLAYED)
def test_common_code_is_replayed(function):
    jitted = fx.jit(function, strict=True)
    assert jitted.explain(X).not_replayed is None
    assert_equal(thrice(jitted, X), thrice(function, X))


def test_a_function_is_fused_through_a_decorator_with_side_effects():
    calls = []

    def counted(function):
        @functools.wraps(function)
        def wrapper(*args):
            calls.append(1)
            return function(*args)

        return wrapper

    function = fx.jit(counted(lambda x: np.asarray(x * 2) * 2), strict=True)
    assert_equal(thrice(function, X), [X * 4] * 3)
    assert len(calls) == 3
