"""Finds out whether a function is pure and wholly elementwise, by running it on stand-ins that allow nothing else."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import read_value
from fusion._array.operands import PLAIN_ARRAYS, PYTHON_NUMBERS, is_foreign
from fusion._array.qarray import QArray
from fusion._array.storage import Storage
from fusion._array.trace import Fallback
from fusion._interop.formula import Constant, Formula, FormulaStep
from fusion._jit import purity
from fusion._jit.function import Jitted
from fusion._jit.obstacles import Experience
from fusion._jit.reader import RecordingOptions
from fusion._jit.script import Script
from fusion._jit.tracer import Tracer
from fusion._jit.values import Ref, Sort, is_ref
from fusion._ops.elementwise import is_fused
from fusion._run.devices import resolve
from fusion.core import graph, host
from fusion.core.dtypes import SUPPORTED
from fusion.core.operations import Op
from fusion.core.trees import Spec, leaves_of, map_tree

_FUNCTIONS = {np.where: (3,), np.clip: (3,), np.round: (1, 2)}  # with how many arguments each may have
_MOST_STEPS = 1000
_OF_IDENTITY = (operator.is_, operator.is_not)
ELEMENTWISE = frozenset(
    "cast clamp elu erf gelu hard_sigmoid hard_swish leaky_relu prelu relu relu6 rsqrt sigmoid silu softplus "  # noqa: SIM905
    "squared_difference".split()
)


def clip(x: Any, low: Any, high: Any) -> Any:
    return x.clip(low, high)


def astype(x: Any, dtype: str) -> Any:
    return x.astype(dtype)


class Probe:
    """Stands for another library's array, or for what was computed from one."""

    __slots__ = ("_number", "_prober")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, prober: "_Prober", number: int) -> None:
        self._prober = prober
        self._number = number  # inputs count down from -1, and steps up from 0

    def _refuse(self, what: str) -> NoReturn:
        self._prober.give_up(f"{what} is not elementwise arithmetic")

    def _record(self, function: Any, *args: Any, **kwargs: Any) -> "Probe":
        return self._prober.record(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> "Probe":
        if method != "__call__" or kwargs or ufunc.nout != 1 or not is_fused(ufunc):
            self._refuse(f"this use of {ufunc.__name__}")
        return self._record(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Probe":
        if kwargs or len(args) not in _FUNCTIONS.get(function, ()):
            self._refuse(f"this use of numpy.{function.__name__}")
        return self._record(function, *args)

    def clip(self, low: Any, high: Any, /) -> "Probe":
        return self._record(clip, self, low, high)

    def astype(self, dtype: Any, /) -> "Probe":
        if np.dtype(dtype).kind != "f":
            self._refuse(f"a conversion to {np.dtype(dtype)}, which pandas checks,")
        return self._record(astype, self, np.dtype(dtype).str)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse(f"the attribute {name!r}")


def _recording(function: Any, reflected: bool = False) -> Callable[..., Probe]:
    return lambda self, *other: self._record(function, *((*other, self) if reflected else (self, *other)))


def _in_place(function: Any) -> Callable[..., Probe]:
    def method(self: Probe, other: Any) -> Probe:
        if not self._prober.immutable:
            self._refuse("an update in place")
        return self._record(function, self, other)

    return method


def _refusing(what: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: self._refuse(what)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _function = getattr(operator, _name + "_" * (_name in ("and", "or")))
    setattr(Probe, f"__{_name}__", _recording(_function))
    setattr(Probe, f"__r{_name}__", _recording(_function, reflected=True))
    setattr(Probe, f"__i{_name}__", _in_place(_function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Probe, f"__{_name}__", _recording(getattr(operator, _name)))
for _what, _names in {
    "indexing": ("getitem", "setitem", "iter", "len", "contains"),
    "a matrix product": ("matmul", "rmatmul"),
    "a conversion": ("array", "bool", "int", "float", "index", "repr", "format", "copy", "deepcopy"),
}.items():
    for _name in _names:
        setattr(Probe, f"__{_name}__", _refusing(_what))


class _Prober(Tracer):
    """Plain arrays are known while the function is probed, so whatever it does to them alone is done by NumPy."""

    def __init__(self, immutable: bool) -> None:
        super().__init__(Script(""), RecordingOptions(resolve("auto"), relaxed=False, insists=True), Experience())
        self.immutable = immutable  # as Dask's arrays are, for which `+=` only rebinds a name
        self.inputs: list[Any] = []
        self.steps: list[FormulaStep] = []
        self._returned: dict[Storage, tuple[Array, int]] = {}

    def _stand_in(self, label: str, value: Any, holder: str | None = None) -> Any:
        if is_foreign(value):
            return self._input(value)
        if isinstance(value, Array | QArray | Spec):
            self.give_up(f"a fusion.{type(value).__name__} is used too")
        if type(value) not in PLAIN_ARRAYS or value.dtype.newbyteorder("=") not in SUPPORTED:
            return super()._stand_in(label, value)
        usable = value if host.is_addressable(value) else host.packed(value)
        storage = Storage(graph.known(host.span(usable)), self.placement, self.tape)
        return Array(storage, host.layout_of(usable), Role.NDARRAY, writeable=False)

    def operate(self, implementation: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if Probe not in map(type, args):
            return super().operate(implementation, function, args, kwargs)
        return function(*(self._input(self._values(x)) if type(x) is Array and x.shape else x for x in args), **kwargs)

    def type_of(self, value: Any) -> type:
        return value._refuse("asking for its type") if type(value) is Probe else super().type_of(value)

    def is_same(self, left: Any, right: Any) -> bool:
        return left is right if Probe in (type(left), type(right)) else super().is_same(left, right)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A probe records for itself what NumPy's functions, Python's operators and ours do to it."""
        target = function.target_ if is_ref(function, Sort.FIXED) else function
        if self.handlers:
            self.give_up("the function catches errors")
        if type(getattr(target, "__self__", None) if type(target) is not Ref else None) is Probe:
            return target(*args, **kwargs)
        if Probe not in map(type, (*args, *kwargs.values())) or type(target) is Ref:
            return super().call(function, *args, **kwargs)
        if isinstance(target, Jitted):
            return self._operator(target, *args, **kwargs)
        is_syntax = id(target) in purity.COMPUTING and id(target) not in purity.ARRANGING
        if (is_syntax or target is getattr or purity.is_array_function(target)) and target not in _OF_IDENTITY:
            return target(*self.pin(self.lower(args)), **self.lower(kwargs))
        return super().call(function, *args, **kwargs)

    def _operator(self, operator: Any, /, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if operator._definition is None:
            return self.call(operator._in_numpy, *args, **kwargs)
        if operator.__name__ not in ELEMENTWISE or "to" in kwargs:
            self.give_up(f"{operator.__name__} is not elementwise arithmetic")
        return self.record(operator, args, kwargs)

    def _input(self, value: Any) -> Probe:
        self.inputs.append(value)
        return Probe(self, -len(self.inputs))

    def _values(self, array: Array) -> Any:
        node = array._node
        as_given = node.op == Op.BUFFER and node.attribute.constant and array._role is Role.NDARRAY
        return host.strided(node.attribute.memory, array._layout) if as_given else read_value(array, "")

    def _operand(self, value: Any) -> int | Constant:
        value = self.pin(self.lower(value))
        if type(value) is Array:
            value = self._values(value)
        if type(value) is np.ndarray:
            value = self._input(value)
        if type(value) is Probe:
            return value._number
        if type(value) in (*PYTHON_NUMBERS, str, type(None)) or isinstance(value, np.integer | np.floating | np.bool_):
            return Constant(value)
        if isinstance(value, type | np.dtype):
            return Constant(np.dtype(value).str)
        self.give_up(f"a {type(value).__name__} is an operand")

    def record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Probe:
        if len(self.steps) == _MOST_STEPS:
            self.give_up(f"the function has more than {_MOST_STEPS} operations")
        self.steps.append(FormulaStep(function, tuple(map(self._operand, (*args, *kwargs.values()))), tuple(kwargs)))
        return Probe(self, len(self.steps) - 1)

    def result(self, value: Any) -> int:
        """The number of a result. One made from plain arrays alone is known already, and counts as an input."""
        if type(value) is Probe:
            return value._number
        if type(value) is not Array or value._node.op == Op.BUFFER:
            self.give_up("a result is not a new array")
        if value._storage not in self._returned:
            known = read_value(value, "")
            self._returned[value._storage] = value, self._input(known.copy("K"))._number
        first, number = self._returned[value._storage]
        if first is not value:
            self.give_up("two results share their memory")
        return number

    def position(self, number: int) -> int:
        return -number - 1 if number < 0 else len(self.inputs) + number


class Probed(NamedTuple):
    """`outcome` is what the function returned, with probes in it; `positions` has their values', by their id."""

    formula: Formula
    inputs: list[Any]
    outcome: Any
    positions: dict[int, int]


def probe(function: Jitted[..., Any], args: Any, kwargs: dict[str, Any], immutable: bool) -> Probed | Fallback:
    """The function as a formula of its arrays, or why it is none. Nothing that the caller can see is changed."""
    prober = _Prober(immutable)

    def run() -> tuple[Any, dict[int, int]]:
        given = [prober.admit(prober.script.variable(), each) for each in args]
        named = {key: prober.admit(prober.script.variable(), each) for key, each in kwargs.items()}
        callee = prober.known(function if function._is_operator else function._function)
        outcome = map_tree(lambda each: prober.pin(prober.lower(each)), prober.call(callee, *given, **named))
        results = [each for each in leaves_of(outcome) if type(each) in (Probe, Array) or not purity.is_constant(each)]
        return outcome, {id(each): prober.result(each) for each in results}

    if (found := prober.attempt(run)) is None:
        assert prober.obstacle is not None
        if prober.obstacle.error is None:
            return prober.obstacle.fallback
        return function._where("the function does more than elementwise arithmetic")
    outcome, numbers = found
    steps = tuple(
        step._replace(operands=tuple(prober.position(n) if isinstance(n, int) else n for n in step.operands))
        for step in prober.steps
    )
    positions = {identity: prober.position(number) for identity, number in numbers.items()}
    outputs = tuple(position for position in dict.fromkeys(positions.values()) if position >= len(prober.inputs))
    return Probed(Formula(len(prober.inputs), steps, outputs), prober.inputs, outcome, positions)
