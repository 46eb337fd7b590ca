"""What Python's operators and builtins, `math` and NumPy mean for the values of a nest.

Each gives `NotImplemented` for operands that need no machine code.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable
from types import GeneratorType, NoneType
from typing import Any

import numpy as np

from fusion._array.varying import Varying, peek
from fusion._jit.loops import items, iteration
from fusion._jit.loops.arithmetic import MATH, ROUNDINGS, UFUNC_OF
from fusion._jit.loops.carriers import Maybe, is_sequence
from fusion._jit.loops.functions import ARRAYS, FUNCTIONS
from fusion._jit.loops.recorder import LoopRecorder, Rounds, is_dynamic
from fusion._jit.loops.scalars import NUMPY_KINDS, Dynamic, Number, Scalar
from fusion._jit.loops.views import View
from fusion._jit.values import IN_PLACE
from fusion.core.nest import Slot

Meaning = Callable[..., Any]
MEANINGS: dict[int, Meaning] = {}  # by the id of the function, which is their second argument

_SMALL_POWER, _LARGE_DIVISOR = 8, 2**31


def _means(*functions: Any) -> Callable[[Meaning], Meaning]:
    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(map(id, functions), meaning))
        return meaning

    return register


def _computes(*values: Any) -> bool:
    return any(issubclass(type(each), Dynamic) for each in values)


def _on_numbers(tracer: LoopRecorder, compute: Callable[..., Any], function: Any, *args: Any) -> Any:
    """`compute` takes the function and a `Number` of each argument."""
    return tracer.numbers.each(functools.partial(compute, function), *map(tracer.scalar, args), plain=function)


def _right_operand(tracer: LoopRecorder, function: Any, value: Any) -> Any:
    """A small exponent and a large modulus decide what code is right, and seldom change."""
    if type(value) is Varying and type(today := peek(value)) is int:
        is_power = function in (operator.pow, pow) and abs(today) <= _SMALL_POWER
        if is_power or (function in (operator.mod, operator.floordiv) and today >= _LARGE_DIVISOR):
            return tracer.pin(value)
    return value


@_means(*UFUNC_OF)
def _operator(tracer: LoopRecorder, function: Any, first: Any, *rest: Any) -> Any:
    if function in (operator.eq, operator.ne) and Scalar in map(type, (first, *rest)) and NoneType in map(type, (first, *rest)):
        return _is(tracer, operator.is_ if function is operator.eq else operator.is_not, first, *rest)
    if not _computes(first, *rest):
        joins = function in (operator.add, operator.mul) and (is_sequence(first) or is_sequence(rest[0]))
        return _arranged(tracer, function, *map(tracer.opened, map(tracer.pin, (first, *rest)))) if joins else NotImplemented
    if len(rest) != UFUNC_OF[function].nin - 1:
        tracer.lacks(function)
    args = first, *(_right_operand(tracer, function, each) for each in rest)
    if any(type(each) in ARRAYS for each in args):
        return tracer.library.ufunc(UFUNC_OF[function], *map(tracer.opened, args))
    if function in (operator.eq, operator.ne) and any(x.kind is NoneType for y in args for x in tracer.scalar(y).cases):
        return tracer.numbers.each(functools.partial(tracer.numbers.operate, function), *map(tracer.scalar, args))
    return _on_numbers(tracer, tracer.numbers.operate, function, *args)


def _arranged(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    made = function(*map(tracer.settled, args))
    return tracer.made(made) if type(made) is list else made


@_means(*IN_PLACE)
def _in_place(tracer: LoopRecorder, function: Any, target: Any, value: Any) -> Any:
    plain = IN_PLACE[function]
    if type(target) in ARRAYS and plain in UFUNC_OF:
        tracer.settle(tracer.frames[-1].piece.live)
        value = _right_operand(tracer, plain, tracer.opened(value))
        return tracer.library.ufunc(UFUNC_OF[plain], target := tracer.settled(target), value, out=target)
    is_immutable = type(target) is tuple or tracer.is_static(target) or type(target) is Scalar
    return tracer.call(plain, target, value) if is_immutable and type(target) is not list else tracer.lacks(function)


@_means(divmod)
def _divmod(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return tuple(tracer.call(each, *args) for each in (operator.floordiv, operator.mod)) if _computes(*args) else NotImplemented


@_means(operator.is_, operator.is_not)
def _is(tracer: LoopRecorder, function: Any, left: Any, right: Any) -> Any:
    if not is_dynamic((left, right)):
        return NotImplemented
    if left is not None and right is not None:
        return function(left, right) if left is right and type(left) is View else tracer.lacks(function)
    value = right if left is None else left
    if type(value) not in (Scalar, Maybe):
        return function(value, None)
    scalar = value.absence if type(value) is Maybe else value
    return Scalar([Number(bool, tracer.numbers.has_kind(scalar, lambda kind: function(kind, NoneType)))])


@_means(bool, operator.truth, operator.not_)
def _truth(tracer: LoopRecorder, function: Any, value: Any = False) -> Any:
    if type(value) is Maybe and is_sequence(value.value) and len(value.value):
        value = value.absence
    if type(value) is not Scalar:
        return function(len(value)) if is_sequence(value) else NotImplemented
    holds = tracer.numbers.each(tracer.numbers.truth, value).cases[0].value
    return Scalar([Number(bool, tracer.builder.negated(holds) if function is operator.not_ else holds)])


@_means(operator.contains)
def _contains(tracer: LoopRecorder, function: Any, container: Any, value: Any) -> Any:
    if not is_dynamic((container, value)):
        return NotImplemented
    container = tracer.lower(container) if not is_dynamic(container) else container
    if not is_sequence(container) and type(container) is not frozenset:
        tracer.lacks(function)
    if any(issubclass(case.kind, float | np.floating) for each in container for case in tracer.scalar(each).cases):
        if is_dynamic(container):  # a NaN is found if it is the same object
            tracer.lacks(function)
    tests = (tracer.call(bool, tracer.call(operator.eq, tracer.scalar(value), each)) for each in container)
    return functools.reduce(functools.partial(tracer.call, operator.or_), tests, False)


@_means(*ROUNDINGS)
def _rounded(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return _on_numbers(tracer, tracer.numbers.rounded, function, *args) if _computes(*args) else NotImplemented


@_means(operator.index)
def _index(tracer: LoopRecorder, function: Any, value: Any) -> Any:
    return tracer.whole(tracer.library.integer(value)) if _computes(value) else NotImplemented


@_means(float, *NUMPY_KINDS)
def _converted(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return _on_numbers(tracer, tracer.numbers.converted, function, *args) if _computes(*args) else NotImplemented


@_means(*MATH)
def _math(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return _on_numbers(tracer, tracer.numbers.math, function, *args) if _computes(*args) else NotImplemented


def _folded(tracer: LoopRecorder, array: Any, start: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """The elements of a vector in their order. The outcome must be of their type."""
    builder, kind, total = tracer.builder, array.dtype.type, Slot(array.dtype)

    def assign(value: Any) -> None:
        cases = tracer.scalar(value).cases
        builder.assign(total, cases[0].value if [case.kind for case in cases] == [kind] else tracer.lacks(combine))

    rounds, one = iteration.rounds_of(tracer, array), tracer.sweeps.one
    if len(array.shape) != 1:
        tracer.lacks(combine)
    if not tracer.integers.is_at_most(one, rounds.count):
        builder.check(tracer.numbers.truth(Number(int, rounds.count)).value, None)
    first = rounds.item(tracer.sweeps.zero)
    assign(first if start is None else combine(start, first))
    rest = tracer.integers.maximum(tracer.integers.subtract(rounds.count, one), tracer.sweeps.zero)
    with tracer.sweeps.repeating(rest, [each - 1 for each in rounds.last]) as (loop, _):
        assign(combine(Scalar([Number(kind, builder.read(total))]), rounds.item(tracer.integers.add(loop.counter, one))))
    return Scalar([Number(kind, builder.read(total))])


def _listed(tracer: LoopRecorder, iterable: Any) -> Any:
    return list(iterable) if type(iterable) is GeneratorType else tracer.opened(iterable)


@_means(min, max)
def _extreme(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    def combine(first: Any, second: Any) -> Any:
        return tracer.numbers.extreme(function, tracer.scalar(first), tracer.scalar(second))

    if len(args) == 1 and type(args[0]) in ARRAYS:
        return _folded(tracer, args[0], None, combine)
    if not is_dynamic(args) and GeneratorType not in map(type, args):
        return NotImplemented
    return functools.reduce(combine, args if len(args) > 1 else _listed(tracer, *args))


@_means(sum, math.prod)
def _total(tracer: LoopRecorder, function: Any, iterable: Any, /, start: Any = None) -> Any:
    combine = functools.partial(tracer.call, operator.add if function is sum else operator.mul)
    start = int(function is not sum) if start is None else start
    if type(iterable) in ARRAYS:
        return _folded(tracer, iterable, start, combine)
    terms = _listed(tracer, iterable)
    if not is_dynamic((terms, start)):
        return NotImplemented if type(iterable) is not GeneratorType else tracer.call(function, tuple(terms), start=start)
    if function is sum and sys.version_info >= (3, 12) and float in [x.kind for y in terms for x in getattr(tracer.as_scalar(y), "cases", ())]:
        tracer.give_up("Python adds its own floats with a correction")
    return functools.reduce(combine, terms, start)


@_means(len)
def _length(tracer: LoopRecorder, function: Any, value: Any) -> Any:
    if type(value) in ARRAYS or (type(value) is Rounds and value.bounds is not None):
        return tracer.whole(value.count if type(value) is Rounds else value.shape[0])
    return len(value) if is_sequence(value) else NotImplemented


@_means(tuple, list)
def _sequence(tracer: LoopRecorder, function: Any, iterable: Any = ()) -> Any:
    return _arranged(tracer, function, _listed(tracer, iterable))


@_means(slice)
def _slice(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return slice(*args)


def numpy_function(tracer: LoopRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of `FUNCTIONS`, or a ufunc."""
    is_ufunc = isinstance(function, np.ufunc) and function not in FUNCTIONS
    if (is_ufunc or function is np.clip) and all(map(tracer.is_static, args)) and not any(map(is_sequence, args)) and not kwargs:
        return NotImplemented
    if "out" in kwargs or function == "fill" or (is_ufunc and len(args) > function.nin):
        tracer.settle(tracer.frames[-1].piece.live)
    args = tuple(map(tracer.opened, args))
    return tracer.library.ufunc(function, *args, **kwargs) if is_ufunc else FUNCTIONS[function](tracer.library, *args, **kwargs)


def method_of_number(tracer: LoopRecorder, number: Scalar, name: str, *args: Any) -> Any:
    """Of a NumPy scalar."""
    if name == "astype":
        return tracer.call(np.dtype(tracer.fixed(*args)).type, number)
    kinds = {type(case.kind().item()) for case in number.cases}
    return tracer.call(kinds.pop(), number, *args) if name == "item" and len(kinds) == 1 else tracer.lacks(getattr(np.generic, name))


def _without_function(meaning: Meaning) -> Meaning:
    return lambda tracer, function, *args, **kwargs: meaning(tracer, *args, **kwargs)


_OTHERS: dict[Any, Meaning] = {
    **{operator.getitem: items.get_item, operator.setitem: items.set_item},
    **{getattr: items.get_attribute, setattr: items.set_attribute},
    **{range: iteration.counted, enumerate: iteration.numbered, zip: iteration.zipped, reversed: iteration.backwards},
}
MEANINGS |= {id(function): _without_function(meaning) for function, meaning in _OTHERS.items()}
MEANINGS |= {id(function): numpy_function for function in FUNCTIONS if callable(function)}
