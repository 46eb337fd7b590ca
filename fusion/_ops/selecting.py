"""Elementwise functions of NumPy's that are not ufuncs."""

import functools
import operator
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of, elementwise, is_weak, storable
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._array.varying import number_type, on_numbers, peek, pin
from fusion._array.writing import assign
from fusion._ops import ufuncs
from fusion._ops.creation import into
from fusion._ops.elementwise import apply_ufunc, operand
from fusion._ops.views import axis_order, ravel
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT64, DType, part_of
from fusion.core.graph import Node

_MISSING: Any = object()
_COMPARED_ONE_BY_ONE = 16
# Beyond this, comparing every pair loses to NumPy: to its table of integers, and to its sorting of floats.
_MOST_INTEGERS, _MOST_FLOATS = 64, 1024


def common_dtype(*operands: Any) -> DType:
    return storable(np.result_type(*(each.dtype if isinstance(each, Array) else peek(each) for each in operands)))


def _wrapping(value: Any, dtype: DType) -> Any:
    """`where` and `select` may let a Python integer wrap, where a ufunc would refuse it."""
    if number_type(value) is int and dtype.kind in "iu":
        return on_numbers(lambda number: np.where(True, number, np.zeros((), dtype)).item(), value)
    return value


def where(condition: Any, x: Any, y: Any, /) -> Any:
    x, y = operand(x), operand(y)
    dtype = common_dtype(x, y)
    operands = [as_array(condition), _wrapping(x, dtype), _wrapping(y, dtype)]
    return elementwise(graph.where, operands, [BOOL, dtype, dtype], scalar=False)


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = _MISSING,
    a_max: Any = _MISSING,
    out: Any = None,
    *,
    min: Any = _MISSING,
    max: Any = _MISSING,
    **kwargs: Any,
) -> Any:
    if (a_min is _MISSING) != (a_max is _MISSING):
        raise TypeError("clip() needs both a_min and a_max, or neither")
    if a_min is not _MISSING and (min is not _MISSING or max is not _MISSING):
        raise ValueError("Passing `min` or `max` keyword argument when `a_min` and `a_max` are provided is forbidden.")
    bounds = (min, max) if a_min is _MISSING else (a_min, a_max)
    low, high = (None if bound is _MISSING else bound for bound in bounds)
    return _clip_method(as_array(a), low, high, out, **kwargs)


@implements(np.ndarray.clip)
def _clip_method(a: Array, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
    if a.dtype.kind in "iu":
        min = None if number_type(min) is int and min <= np.iinfo(a.dtype).min else min
        max = None if number_type(max) is int and max >= np.iinfo(a.dtype).max else max
    bounds = [bound for bound in (min, max) if bound is not None]
    one_sided = np.maximum if max is None else np.minimum
    ufunc = (np.positive, one_sided, np._core.umath.clip)[len(bounds)]  # type: ignore[attr-defined]
    return apply_ufunc(ufunc, a, *bounds, out=out, **kwargs)


def _from_parts(real: Array, imag: Array) -> Any:
    return elementwise(graph.pair, [real, imag], [real.dtype] * 2)


@implements(np.round, np.around)
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    array, decimals = as_array(a), operator.index(decimals)
    if array.dtype == BOOL and decimals:
        raise Unfused("numpy.round has no kernel for bool")
    if array.dtype.kind in "iu" and decimals >= 0:
        return apply_ufunc(np.positive, array, out=out)
    if array.dtype.kind == "c" and decimals:
        return into(out, _from_parts(round(array.real, decimals), round(array.imag, decimals)))
    if decimals == 0:
        return apply_ufunc(np.rint, array, out=out)
    scale = functools.reduce(operator.mul, [10.0] * min(abs(decimals), 400))  # as NumPy does: not always 10.0**n
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    # Each step is rounded to the dtype of `out`, as in NumPy.
    whole = apply_ufunc(np.rint, apply_ufunc(there, array, scale, out=out, order="A"), out=out)
    rounded = apply_ufunc(back, whole, scale, out=out)
    return rounded.astype(array.dtype, copy=False) if out is None else out


@implements(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return apply_ufunc(np.trunc, x, out=out)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = [as_array(each) for each in condlist], [operand(each) for each in (*choicelist, default)]
    if not conditions or len(conditions) + 1 != len(choices) or any(each.dtype != BOOL for each in conditions):
        raise Unfused("numpy.select has no kernel for these arguments")

    def first_that_holds(*nodes: Node) -> Node:
        chosen = nodes[-1]
        for n in reversed(range(len(conditions))):
            chosen = graph.where(nodes[n], nodes[len(conditions) + n], chosen)
        return chosen

    dtype = common_dtype(*choices)
    choices = [np.asarray(pin(each)).astype(dtype).item() if number_type(each) is int else each for each in choices]
    dtypes = [BOOL] * len(conditions) + [dtype] * len(choices)
    return copy_of(elementwise(first_that_holds, conditions + choices, dtypes, scalar=False))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    array = as_array(x)
    if not copy and not isinstance(x, Array):
        raise Unfused("the result is written into an array that is not traced")
    if array.dtype.kind not in "fc":
        return copy_of(array, order=axis_order(array, "K"), scalar=True) if copy else array
    largest = float(np.finfo(array.dtype).max)
    fillings = map(operand, (nan, largest if posinf is None else posinf, -largest if neginf is None else neginf))

    def replace(x: Node, nan: Node, high: Node, low: Node) -> Node:
        return graph.where(ufuncs.isnan(x), nan, graph.where(ufuncs.isinf(x), graph.where(x > 0, high, low), x))

    def in_parts(z: Node, *fillings: Node) -> Node:
        return graph.pair(*(replace(part, *fillings) for part in graph.parts(z)))

    dtypes = [array.dtype, *[part_of(array.dtype)] * 3]
    replaced = elementwise(in_parts if array.dtype.kind == "c" else replace, [array, *fillings], dtypes)
    if copy or not array.shape:
        return replaced
    assign(array, replaced)
    return array


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = as_array(a) if is_weak(b) else operand(a), operand(b)
    if isinstance(y, Array):
        y = y.astype(np.result_type(y.dtype, 1.0), copy=False)
    elif number_type(y) is not complex:
        y = on_numbers(float, y)
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


def _signed_infinity(function: Any, infinity: float) -> None:
    @implements(function)
    def implementation(x: Any, out: Any = None) -> Any:
        array = as_array(x)
        if array.dtype.kind == "c":
            raise Unfused("a complex infinity has no sign")
        return apply_ufunc(np.equal, array if array.dtype.kind == "f" else array.astype(FLOAT64), infinity, out=out)


_signed_infinity(np.isposinf, np.inf)
_signed_infinity(np.isneginf, -np.inf)


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: None = None
) -> Any:
    array, members = as_array(element), ravel(test_elements)
    most = _MOST_FLOATS if {array.dtype.kind, members.dtype.kind} & set("fc") else _MOST_INTEGERS
    if members.size > most or kind is not None:
        raise Unfused(f"numpy.isin has no kernel for more than {most} values, or with kind=")
    if 0 < members.size <= _COMPARED_ONE_BY_ONE:
        found = functools.reduce(operator.or_, (array == members[n, ...] for n in range(members.size)))
    else:
        found = (array[..., None] == members).any(axis=-1)
    return copy_of(~found if invert else found)


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return apply_ufunc(np.multiply, ravel(a)[:, None], ravel(b)[None, :], out=out)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * as_array(x)
    angle = where(angle, angle, as_array(np.finfo(angle.dtype).eps))
    return np.sin(angle) / angle
