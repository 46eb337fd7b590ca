"""Single numbers in a nest, with Python's and NumPy's meaning.

A variable may hold a Python float on one round and a NumPy scalar on the next. A `Scalar` therefore has a case for each
type that it may have, and a tag that says which it has. An operation is done for each case, and the tag selects.
"""

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fusion._jit.loops.bounds import Limits
from fusion._jit.loops.builder import Builder
from fusion._jit.loops.integers import Integers
from fusion._ops.complex_ufuncs import COMPLEX_UFUNCS, MULTIPLIED_POWERS, on_parts, whole_power
from fusion._ops.ufuncs import UFUNCS
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT64, INT64, DType, from_bits
from fusion.core.graph import Node
from fusion.core.nest import WIDE, Value
from fusion.core.operations import Op


class Unset:
    """The type of a variable that has no value yet."""


NUMPY_KINDS = tuple(dict.fromkeys(np.dtype(code).type for code in "?bhilqBHILQfdFD"))
KINDS: tuple[type, ...] = (Unset, types.NoneType, str, bool, int, float, complex, *NUMPY_KINDS)  # a tag is its position
CHARACTERS = 0x110000  # a string is held as the code of its one character, or as a number from here up
_MOST_COMBINATIONS = 27
_LARGEST_WHOLE = 2**61  # of a float that becomes an integer, so that a little can be added to that


class Number(NamedTuple):
    kind: type
    value: Value


class Dynamic:
    """A value that is known only when the nest runs. Python's own operators must not guess about it."""

    def _refuse(self, *others: Any) -> NoReturn:
        raise TypeError("a value that is computed in the loop is needed by Python")

    __bool__ = __eq__ = __ne__ = __index__ = __iter__ = __str__ = __format__ = _refuse
    __hash__ = None  # type: ignore[assignment]


class Scalar(Dynamic):
    def __init__(self, cases: Sequence[Number], tag: Value | None = None) -> None:
        self.cases, self.tag = tuple(cases), tag


def dtype_of(kind: type) -> DType:
    return INT64 if kind in (int, str, Unset, types.NoneType) else np.dtype(kind)


def is_python(kind: type) -> bool:
    return kind in (bool, int, float, complex)


def is_whole(kind: type) -> bool:
    return issubclass(kind, int | np.integer | np.bool_)


def loop_of(ufunc: np.ufunc, kinds: Sequence[type]) -> tuple[DType, ...]:
    """The dtypes in which NumPy computes it. Python's numbers are weak, if anything is not."""
    is_weak = [kind in (int, float, complex) and not all(map(is_python, kinds)) for kind in kinds]
    given = [kind if weak else np.dtype(kind) for kind, weak in zip(kinds, is_weak, strict=True)]
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))


def _stored(dtype: DType, number: Any) -> None:
    np.empty(1, dtype)[0] = number


def _raises(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except (ArithmeticError, TypeError, ValueError):
        return True
    return False


class Scalars:
    def __init__(self, builder: Builder, integers: Integers) -> None:
        self.builder, self.integers = builder, integers
        self.texts = [""]  # the strings that are no single character

    def constant(self, number: Any) -> Number:
        kind = type(number)
        if kind is int:
            return Number(int, self.integers.constant(number))
        if kind is str:
            self.texts += [number] * (len(number) != 1 and number not in self.texts)
            return Number(
                str, self.builder.constant(ord(number) if len(number) == 1 else CHARACTERS + self.texts.index(number))
            )
        value = number.item() if isinstance(number, np.generic) else 0 if number is None else number
        return Number(kind, self.builder.constant(value, dtype_of(kind)))

    def tag(self, scalar: Scalar) -> Value:
        return scalar.tag or self.builder.constant(KINDS.index(scalar.cases[0].kind))

    def has_kind(self, scalar: Scalar, wanted: Callable[[type], bool]) -> Value:
        """The condition."""
        kinds = [case.kind for case in scalar.cases if wanted(case.kind)]
        if len(kinds) in (0, len(scalar.cases)):
            return self.builder.constant(bool(kinds), BOOL)
        tests = (self.builder.compare(Op.EQUAL, self.tag(scalar), KINDS.index(kind)) for kind in kinds)
        return functools.reduce(self.builder.either, tests)

    def joined(self, alternatives: Sequence[tuple[Value, Scalar]]) -> Scalar:
        """The first whose condition holds, or else the last."""
        builder, (_, last) = self.builder, alternatives[-1]
        kinds = dict.fromkeys(case.kind for _, scalar in alternatives for case in scalar.cases)
        tag, shared = self.tag(last), dict[Any, Value]()
        for condition, scalar in reversed(alternatives):
            tag = builder.choose(condition, self.tag(scalar), tag)
            # Cases that the machine holds alike share one value, so that work on them is done once.
            for key, value in self.payloads(scalar).items():
                choose = self.integers.choose if key is int else builder.choose
                shared[key] = choose(condition, value, shared[key]) if key in shared else value
        cases = [Number(kind, shared.get(payload_key(kind)) or builder.constant(0)) for kind in kinds]
        return Scalar(cases, tag if len(cases) > 1 else None)

    def payloads(self, scalar: Scalar) -> dict[Any, Value]:
        return {payload_key(kind): value for kind, value in scalar.cases if payload_key(kind) is not None}

    def each(
        self,
        function: Callable[..., Any],
        *operands: Scalar,
        plain: Callable[..., Any] | None = None,
        takes_all: bool = False,
    ) -> Any:
        """`function` takes a `Number` of each, and gives a `Number` or a `Scalar`. `plain` is what Python would call.

        Only with `takes_all` does it get None and strings.
        """
        if math.prod(len(each.cases) for each in operands) > _MOST_COMBINATIONS:
            self.builder.refuse("variables change their types too often")
        alternatives = []
        for cases in itertools.product(*(each.cases for each in operands)):
            tests = (
                self.has_kind(x, functools.partial(operator.is_, c.kind)) for x, c in zip(operands, cases, strict=True)
            )
            condition = functools.reduce(self.builder.both, tests)
            with self.builder.assuming(condition):
                kinds = [] if takes_all else [case.kind for case in cases]
                if str in kinds:
                    self.builder.refuse("there is no machine code for this use of a string")
                if types.NoneType in kinds:
                    self.fail(plain, *cases)
                elif (outcome := function(*cases)) is not None:
                    alternatives.append((condition, outcome if isinstance(outcome, Scalar) else Scalar([outcome])))
        return self.joined(alternatives) if alternatives else self.builder.abandon("an operation always fails")

    def fail(self, function: Callable[..., Any] | None, *operands: Number) -> None:
        self.check(self.builder.constant(False, BOOL), function, *operands)

    def check(self, condition: Value, function: Callable[..., Any] | None, *operands: Number) -> None:
        if not condition.known:
            is_reportable = all(value.dtype != WIDE and value.dtype.kind != "c" for _, value in operands)
            self.builder.check(condition, function if is_reportable else None, *operands * is_reportable)

    def value(self, function: Callable[[Number], Value], scalar: Scalar, kind: type) -> Value:
        """What a function of one number gives, which is of the same kind for every case."""
        outcome: Scalar = self.each(lambda number: Number(kind, function(number)), scalar)
        return outcome.cases[0].value

    def truth(self, number: Number) -> Number:
        kind, value = number
        if kind is str:
            value = self.builder.compare(Op.NOT_EQUAL, value, CHARACTERS)
        elif kind is int:
            value = self.integers.compare(Op.NOT_EQUAL, value, self.integers.constant(0))
        elif value.known is not None:
            value = self.builder.constant(bool(value.known), BOOL)
        return Number(bool, self.builder.cast(value, BOOL))

    def as_float(self, number: Number) -> Value:
        if number.kind in (int, bool):
            return self.integers.as_float(self.integers.of(number.value))
        return self.builder.cast(number.value, FLOAT64)

    def as_index(self, number: Number) -> Value:
        if not issubclass(number.kind, int | np.integer):
            self.builder.refuse(f"a {number.kind.__name__} is used as an integer")
        return self.integers.narrow(self.integers.of(number.value))

    def as_int(self, number: Number, rounding: Op = Op.TRUNC) -> Value:
        """Python's `int`."""
        if is_whole(number.kind):
            return self.integers.of(number.value)
        builder, value = self.builder, self.as_float(number)
        size = builder.apply(Op.ABSOLUTE, FLOAT64, value)
        self.check(builder.compare(Op.LESS, size, float(_LARGEST_WHOLE)), None)
        whole = builder.cast(value if rounding is Op.TRUNC else builder.apply(rounding, FLOAT64, value), INT64)
        return self.integers.atom(builder.fresh(Op.CAST, INT64, whole), Limits(-_LARGEST_WHOLE, _LARGEST_WHOLE))

    def as_operand(self, number: Number, dtype: DType) -> Value:
        """For a ufunc's loop. A Python integer must fit."""
        kind, value = number
        if kind is int and dtype.kind in "fc":
            value = self.integers.as_float(value)
        elif kind is int and dtype.kind != "b":
            limits = np.iinfo(dtype)
            self.check(self.integers.within(value, int(limits.min), int(limits.max)), dtype.type, number)
        elif kind is int:
            return self.truth(number).value
        if value.known is not None and not (value.dtype.kind == "f" and dtype.kind in "iu"):
            wrapped = value.known % 2**64 if dtype.kind in "iu" else value.known
            return self.builder.constant(
                np.array(wrapped, "u8" if dtype.kind in "iu" else None).astype(dtype).item(), dtype
            )
        return self.builder.cast(value, dtype)

    def as_item(self, number: Number, dtype: DType, store: Callable[..., Any] | None = None) -> Value:
        """What storing it in an array gives. NumPy is asked which misfits it refuses."""
        kind, store = number.kind, store or functools.partial(_stored, dtype)
        if dtype.kind not in "iu" or (kind is not int and np.can_cast(kind, dtype)):
            return self.as_operand(number, dtype)
        limits = np.iinfo(dtype)
        if is_whole(kind):
            own = np.iinfo(INT64 if kind is int else kind)
            misfit = 2**64 if kind is int else kind(own.max if own.max > limits.max else own.min)
            if _raises(store, misfit):
                fits = self.integers.within(self.integers.of(number.value), int(limits.min), int(limits.max))
                self.check(fits, store, number)
        elif _raises(store, kind(math.inf)):
            value = self.builder.apply(Op.TRUNC, FLOAT64, self.as_float(number))
            above = self.builder.compare(Op.LESS_EQUAL, self.builder.constant(float(limits.min), FLOAT64), value)
            self.check(self.builder.both(above, self.builder.compare(Op.LESS, value, limits.max + 1.0)), store, number)
        return self.builder.cast(number.value, dtype)

    def defined(self, definition: Callable[..., Any], *operands: Value) -> Any:
        """The values that one of our definitions on graph nodes computes."""
        leaves = [Node(Op.SCALAR, (), (), value.dtype) for value in operands]
        outcome = definition(*leaves)
        values = dict(zip(leaves, operands, strict=True))
        for node in graph.ancestors(outcome if isinstance(outcome, tuple) else [outcome], leaves):
            args = [values[arg] for arg in node.args]
            if node.op is Op.CONSTANT:
                values[node] = self.builder.constant(from_bits(node.attribute, node.dtype).item(), node.dtype)
            elif node.op is Op.GUARD:
                self.check(self.builder.compare(Op.EQUAL, args[1], 0), None)
                values[node] = args[0]
            else:
                values[node] = args[0] if node.op is Op.COPY else self.builder.apply(node.op, node.dtype, *args)
        return tuple(values[each] for each in outcome) if isinstance(outcome, tuple) else values[outcome]

    def definition(self, ufunc: np.ufunc, last: Number | None, dtypes: Sequence[DType]) -> Callable[..., Any]:
        """Small whole powers are products, as in the kernels."""
        exponent = last.value.known if ufunc is np.power and last is not None else None
        if dtypes[0].kind == "c":
            return self._on_complex_numbers(ufunc, exponent)
        if exponent in (1, 2, 3, 4) or (exponent == -1 and dtypes[0].kind == "f"):
            return lambda x, _: (
                UFUNCS["reciprocal"](x) if exponent < 0 else math.prod([x] * (int(exponent) - 1), start=x)
            )
        if exponent is not None and exponent >= 0 and dtypes[0].kind != "f":
            return lambda x, y: graph.apply(Op.POWER, x, y)
        return UFUNCS[ufunc.__name__]

    def _on_complex_numbers(self, ufunc: np.ufunc, exponent: float | None) -> Callable[..., Any]:
        if exponent is not None and abs(exponent) < MULTIPLIED_POWERS and exponent % 1 == 0:
            return on_parts(lambda z, _: whole_power(z, int(exponent)))
        return COMPLEX_UFUNCS.get(ufunc.__name__) or self.builder.refuse(f"complex numbers have no {ufunc.__name__}")

    def ufunc(self, ufunc: np.ufunc, *operands: Number, instead: Callable[..., Any] | None = None) -> Number:
        dtypes = loop_of(ufunc, [each.kind for each in operands])
        if ufunc.nout != 1 or not all(each.type in NUMPY_KINDS for each in dtypes):
            self.builder.refuse(f"this use of {ufunc.__name__} has no machine code")
        if ufunc in ORDERINGS and int in [x.kind for x in operands] and all(is_whole(x.kind) for x in operands):
            op, is_swapped = ORDERINGS[ufunc]
            whole = [self.integers.of(each.value) for each in operands]
            return Number(np.bool_, self.integers.compare(op, *(whole[::-1] if is_swapped else whole)))
        values = [self.as_operand(each, dtype) for each, dtype in zip(operands, dtypes, strict=False)]
        return Number(dtypes[-1].type, self.defined(instead or self.definition(ufunc, operands[-1], dtypes), *values))


# For each comparison: its primitive, and whether that takes the operands the other way round.
ORDERINGS: dict[Any, tuple[Op, bool]] = {
    **{np.less: (Op.LESS, False), np.greater: (Op.LESS, True)},
    **{np.less_equal: (Op.LESS_EQUAL, False), np.greater_equal: (Op.LESS_EQUAL, True)},
    **{np.equal: (Op.EQUAL, False), np.not_equal: (Op.NOT_EQUAL, False)},
}


def payload_key(kind: type) -> Any:
    """Equal for the kinds that the machine holds alike. None for those that have no value."""
    return None if kind in (Unset, types.NoneType) else kind if kind in (int, str) else np.dtype(kind).name
