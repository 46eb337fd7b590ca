"""`x[mask]` in a nest. For as long as it can, work on it is done on all elements, and so stays in vectors.

Each function gives `NotImplemented` for what needs the selected elements side by side.
"""

import operator
from typing import Any

import numpy as np

from fusion._jit.loops.arithmetic import UFUNC_OF
from fusion._jit.loops.functions import ARRAYS
from fusion._jit.loops.recorder import LoopRecorder
from fusion._jit.loops.views import Masked, View
from fusion._jit.values import IN_PLACE, Method
from fusion.core.dtypes import BOOL

_REDUCTIONS = {np.sum: "sum", np.mean: "mean"}


def is_mask(array: Any, index: Any) -> bool:
    is_array = type(array) in ARRAYS and getattr(array, "kind", None) is None
    return is_array and type(index) in ARRAYS and index.dtype == BOOL and len(index.shape) == len(array.shape)


def _fit(tracer: LoopRecorder, array: Any, mask: Any) -> None:
    for pair in zip(array.shape, mask.shape, strict=True):
        tracer.library.same_extent(*pair)


def selected(tracer: LoopRecorder, array: Any, mask: Any) -> Masked:
    _fit(tracer, array, mask)
    sweeps = tracer.sweeps
    return Masked(sweeps.frozen(array), sweeps.frozen(mask))


def assign(tracer: LoopRecorder, target: View, mask: Any, value: Any) -> Any:
    """`target[mask] = value`, for a number, or for what has that mask."""
    if type(value) is Masked and value.done is None and tracer.sweeps.are_same(mask, value.mask):
        chosen = tracer.library.astype(value.whole, target.dtype)
    elif (number := tracer.as_scalar(value)) is not None:
        chosen = tracer.library.item_for(number, target.dtype)
    else:
        return NotImplemented
    _fit(tracer, target, mask)
    return tracer.library.assign(target, tracer.library.where(mask, chosen, target))


def _elementwise(tracer: LoopRecorder, ufunc: np.ufunc, args: Any) -> Any:
    first, *others = (each for each in args if type(each) is Masked)
    if len(args) != ufunc.nin or ufunc.signature or ufunc.nout != 1:
        return NotImplemented
    if any(type(each) is not Masked and tracer.as_scalar(each) is None for each in args):
        return NotImplemented
    if not all(tracer.sweeps.are_same(first.mask, each.mask) for each in others):
        return NotImplemented
    return Masked(tracer.call(ufunc, *(x.whole if type(x) is Masked else x for x in args)), first.mask)


def _count(tracer: LoopRecorder, value: Masked) -> Any:
    return tracer.call(int, tracer.library.sum(value.mask))


def _reduced(tracer: LoopRecorder, name: str, value: Masked) -> Any:
    library, dtype = tracer.library, value.whole.dtype
    terms = library.where(value.mask, value.whole, dtype.type(0))
    if name == "sum":
        return library.sum(terms)
    total = library.sum(terms, None, None if dtype.kind in "fc" else float)
    return tracer.call(operator.truediv, total, _count(tracer, value))


def call(tracer: LoopRecorder, function: Any, args: Any) -> Any:
    """One of the arguments is `Masked`, or the function is a method of that."""
    if type(function) is Method:
        is_plain = type(function.owner) is Masked and function.name in _REDUCTIONS.values() and not args
        return _reduced(tracer, function.name, function.owner) if is_plain else NotImplemented
    first = args[0]
    if function is getattr and (name := tracer.pin(args[1])) in ("size", *_REDUCTIONS.values()):
        return _count(tracer, first) if name == "size" else Method(tracer, first, name)
    if len(args) == 1 and (function is len or any(function is each for each in _REDUCTIONS)):
        return _count(tracer, first) if function is len else _reduced(tracer, _REDUCTIONS[function], first)
    if function is operator.setitem and type(first) is View and is_mask(first, args[1]):
        tracer.settle(tracer.frames[-1].piece.live)
        return assign(tracer, *args)
    plain = next((each for key, each in IN_PLACE.items() if key is function), function)
    ufunc = plain if type(plain) is np.ufunc else next((x for key, x in UFUNC_OF.items() if key is plain), None)
    if ufunc is None or (made := _elementwise(tracer, ufunc, args)) is NotImplemented or plain is function:
        return NotImplemented if ufunc is None else made
    if type(first) is not Masked or not np.can_cast(made.whole.dtype, first.whole.dtype, "same_kind"):
        return NotImplemented
    first.whole = tracer.library.astype(made.whole, first.whole.dtype)
    return first
