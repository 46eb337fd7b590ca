"""What Python's operators and builtins, `math` and NumPy mean for the values of a nest.

Each gives `NotImplemented` for operands that need no machine code.
"""

import cmath
import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import GeneratorType, NoneType
from typing import Any

import numpy as np

from fusion._array.varying import Varying, peek
from fusion._jit.loops import contractions, items, iteration, streams, thresholds  # noqa: F401, for what they register
from fusion._jit.loops.arithmetic import MATH, ROUNDINGS, UFUNC_OF
from fusion._jit.loops.carriers import Maybe, is_sequence
from fusion._jit.loops.complexes import CMATH
from fusion._jit.loops.functions import ARRAYS, FUNCTIONS
from fusion._jit.loops.recorder import LoopRecorder, Rounds, is_dynamic
from fusion._jit.loops.scalars import NUMPY_KINDS, Dynamic, Number, Scalar, is_whole
from fusion._jit.loops.spelled import SPELLED, at, modular_power, refused, require_small, shifted
from fusion._jit.loops.views import View
from fusion._jit.values import IN_PLACE

Meaning = Callable[..., Any]
MEANINGS: dict[int, Meaning] = {}  # by the id of the function, which is their second argument

_REDUCTIONS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_REDUCTIONS |= {np.logical_or: "any", np.logical_and: "all"}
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
    are_tuples = type(first) is tuple and not _computes(*rest) and is_dynamic((first, rest))
    if function in (operator.eq, operator.ne) and are_tuples:
        return _compare_tuples(tracer, function, first, tracer.opened(*rest))
    if not _computes(first, *rest):
        joins = function in (operator.add, operator.mul) and (is_sequence(first) or is_sequence(rest[0]))
        return (
            _arranged(tracer, function, *map(tracer.opened, map(tracer.pin, (first, *rest))))
            if joins
            else NotImplemented
        )
    if function is pow and len(rest) == 2:
        return tracer.spell(modular_power, first, rest[0], _right_operand(tracer, operator.mod, rest[1]))
    if len(rest) != UFUNC_OF[function].nin - 1:
        tracer.lacks(function)
    args = first, *(_right_operand(tracer, function, each) for each in rest)
    if any(type(each) in ARRAYS for each in args):
        return tracer.library.ufunc(UFUNC_OF[function], *map(tracer.opened, args))
    if function in (operator.eq, operator.ne):
        return tracer.numbers.each(
            functools.partial(tracer.numbers.equality, function), *map(tracer.scalar, args), takes_all=True
        )
    return _on_numbers(tracer, tracer.numbers.operate, function, *args)


def _compare_tuples(tracer: LoopRecorder, function: Any, first: Any, second: Any) -> Any:
    """Of integers: a NaN is equal if it is the same object."""
    if type(second) is not tuple or not all(
        is_whole(x.kind) for each in first + second for x in tracer.scalar(each).cases
    ):
        tracer.lacks(function)
    tests = (tracer.call(bool, tracer.call(operator.eq, *pair)) for pair in zip(first, second, strict=False))
    are_equal = functools.reduce(functools.partial(tracer.call, operator.and_), tests, len(first) == len(second))
    return are_equal if function is operator.eq else tracer.call(operator.not_, are_equal)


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
    if type(target) is Scalar and plain in UFUNC_OF and tracer.as_scalar(value) is not None:
        operands = target, tracer.scalar(_right_operand(tracer, plain, value))
        return tracer.numbers.each(functools.partial(tracer.numbers.operate, plain), *operands, plain=function)
    is_immutable = type(target) is tuple or tracer.is_static(target) or type(target) is Scalar
    return tracer.call(plain, target, value) if is_immutable and type(target) is not list else tracer.lacks(function)


@_means(divmod)
def _divmod(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return (
        tuple(tracer.call(each, *args) for each in (operator.floordiv, operator.mod))
        if _computes(*args)
        else NotImplemented
    )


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
    holds = tracer.numbers.each(tracer.numbers.truth, value, takes_all=True).cases[0].value
    return Scalar([Number(bool, tracer.builder.negated(holds) if function is operator.not_ else holds)])


@_means(operator.contains)
def _contains(tracer: LoopRecorder, function: Any, container: Any, value: Any) -> Any:
    if not is_dynamic((container, value)):
        return NotImplemented
    container = tracer.lower(container) if not is_dynamic(container) else container
    if type(container) is str:  # with more than one character, the value may be a part of it
        tracer.call(ord, value)
    elif not is_sequence(container) and type(container) is not frozenset:
        tracer.lacks(function)
    kinds = [case.kind for each in container for case in tracer.scalar(each).cases] if is_dynamic(container) else []
    if any(issubclass(kind, float | np.floating) for kind in kinds):  # a NaN is found if it is the same object
        tracer.lacks(function)
    tests = (tracer.call(bool, tracer.call(operator.eq, tracer.scalar(value), each)) for each in container)
    return functools.reduce(functools.partial(tracer.call, operator.or_), tests, False)


@_means(*ROUNDINGS)
def _rounded(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    if function is round and len(args) == 2 and _computes(args[0]):
        is_numpys = all(issubclass(case.kind, np.floating) for case in tracer.scalar(args[0]).cases)
        return tracer.call(np.round, *args) if is_numpys else tracer.lacks(function)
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


@_means(complex)
def _complex(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return _on_numbers(tracer, tracer.numbers.from_parts, function, *args) if _computes(*args) else NotImplemented


@_means(*CMATH, cmath.phase)
def _cmath(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return _on_numbers(tracer, tracer.numbers.cmath, function, *args) if _computes(*args) else NotImplemented


def _listed(tracer: LoopRecorder, iterable: Any) -> Any:
    if type(iterable) in (Rounds, *ARRAYS):
        return iteration.items_of(tracer, iteration.rounds_of(tracer, iterable))
    return list(iterable) if type(iterable) is GeneratorType else tracer.opened(iterable)


@_means(min, max)
def _extreme(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    if len(args) == 1:
        return _of_items(tracer, function, *args)
    numbers = map(tracer.scalar, args)
    return (
        functools.reduce(functools.partial(tracer.numbers.extreme, function), numbers)
        if is_dynamic(args)
        else NotImplemented
    )


@_means(sum, math.prod, any, all)
def _of_items(tracer: LoopRecorder, function: Any, iterable: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(iterable) is GeneratorType:
        return tracer.call(function, tuple(iterable), *args, **kwargs)
    return _spelled(tracer, function, iterable, *args, **kwargs)


def _spelled(tracer: LoopRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tracer.spell(SPELLED[function], *args, **kwargs) if is_dynamic((args, kwargs)) else NotImplemented


@_means(isinstance)
def _is_instance(tracer: LoopRecorder, function: Any, value: Any, kinds: Any) -> Any:
    if type(value) is Scalar:
        return Scalar([Number(bool, tracer.numbers.has_kind(value, lambda kind: tracer.is_subclass(kind, kinds)))])
    return tracer.is_subclass(np.ndarray, kinds) if type(value) in ARRAYS else NotImplemented


@_means(ord)
def _code(tracer: LoopRecorder, function: Any, value: Any) -> Any:
    return tracer.numbers.each(tracer.numbers.code_point, value, takes_all=True) if _computes(value) else NotImplemented


@_means(len)
def _length(tracer: LoopRecorder, function: Any, value: Any) -> Any:
    if type(value) in ARRAYS or (type(value) is Rounds and value.bounds is not None):
        return tracer.whole(value.count if type(value) is Rounds else value.shape[0])
    return len(value) if is_sequence(value) else NotImplemented


@_means(tuple, list)
def _sequence(tracer: LoopRecorder, function: Any, iterable: Any = ()) -> Any:
    return _arranged(tracer, function, _listed(tracer, iterable))


@_means(refused)
def _refused(tracer: LoopRecorder, function: Any) -> Any:
    tracer.give_up(f"there is no machine code for this use of {tracer.frames[-1].surroundings.function.__name__[1:]}")


@_means(require_small)
def _require_small(tracer: LoopRecorder, function: Any, *extents: Any) -> None:
    tracer.library.require_small([*map(tracer.library.integer, extents)])


@_means(shifted)
def _shifted(tracer: LoopRecorder, function: Any, array: Any, axis: Any) -> None:
    size = tracer.integers.polynomial(tracer.sweeps.size_of(array.shape))
    axes = tracer.sweeps.shifted.setdefault(size.key, set())
    axes.add(tracer.fixed(axis) % len(array.shape))
    is_mixed = len(axes) == len(array.shape) and tracer.prover.is_given(size)
    if is_mixed and tracer.prover.exceeds(size, thresholds.LARGE_ARRAY):
        tracer.decline("its large arrays are quicker in kernels")


@_means(slice)
def _slice(tracer: LoopRecorder, function: Any, *args: Any) -> Any:
    return slice(*args)


def numpy_function(tracer: LoopRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of `FUNCTIONS`, or a ufunc."""
    function = np.nonzero if function is np.where and len(args) == 1 else function
    if function in SPELLED:
        return _spelled(tracer, function, *args, **kwargs)
    is_ufunc = isinstance(function, np.ufunc) and function not in FUNCTIONS
    if (
        (is_ufunc or function is np.clip)
        and all(map(tracer.is_static, args))
        and not any(map(is_sequence, args))
        and not kwargs
    ):
        return NotImplemented
    if "out" in kwargs or function == "fill" or (is_ufunc and len(args) > function.nin):
        tracer.settle(tracer.frames[-1].piece.live)
    args = tuple(map(tracer.opened, args))
    return (
        tracer.library.ufunc(function, *args, **kwargs)
        if is_ufunc
        else FUNCTIONS[function](tracer.library, *args, **kwargs)
    )


def method_of_ufunc(tracer: LoopRecorder, method: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    ufunc, name = method.__self__, method.__name__
    if name == "outer":
        return tracer.library.outer(array, *args, ufunc=ufunc, **kwargs)
    if name == "at":
        return tracer.spell(at, tracer.known(ufunc), array, *args, **kwargs)
    if name != "reduce" or ufunc not in _REDUCTIONS:
        tracer.lacks(method)
    return numpy_function(tracer, _REDUCTIONS[ufunc], array, *args, **({} if args else {"axis": 0}) | kwargs)


def method_of_number(tracer: LoopRecorder, number: Scalar, name: str, *args: Any) -> Any:
    """Of a NumPy scalar, or `__index__` or `conjugate` of any."""
    if name in ("conj", "conjugate") and not args:
        return tracer.numbers.each(tracer.numbers.conjugate, number)
    if name == "__index__":
        return _index(tracer, operator.index, number, *args)
    if name == "astype":
        return tracer.call(np.dtype(tracer.fixed(*args)).type, number)
    kinds = {type(case.kind().item()) for case in number.cases}
    return (
        tracer.call(kinds.pop(), number, *args)
        if name == "item" and len(kinds) == 1
        else tracer.lacks(getattr(np.generic, name))
    )


def _without_function(meaning: Meaning) -> Meaning:
    return lambda tracer, function, *args, **kwargs: meaning(tracer, *args, **kwargs)


_OTHERS: dict[Any, Meaning] = {
    **{streams.drawn: streams.drawn, streams.spare_of: streams.spare_of},
    **{operator.getitem: items.get_item, operator.setitem: items.set_item},
    **{getattr: items.get_attribute, setattr: items.set_attribute},
    **{range: iteration.counted, enumerate: iteration.numbered, zip: iteration.zipped, reversed: iteration.backwards},
    **{itertools.product: iteration.combined, np.ndindex: iteration.indices, np.ndenumerate: iteration.placed},
}
MEANINGS |= {id(function): _without_function(meaning) for function, meaning in _OTHERS.items()}
MEANINGS = {id(each): numpy_function for each in (*FUNCTIONS, *SPELLED) if callable(each)} | MEANINGS
