"""What a library may do in a region and the user's code may not: assume a condition, and hide warnings."""

import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._jit.libraries import WarningState
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.values import MISSING, Ref, actual
from fusion._ops.formulas import TRUTHS


def call(tracer: ArrayRecorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The stand-in for the outcome, or `MISSING` if the call means what it would in the user's code."""
    meaning = _MEANINGS.get(id(function))
    return MISSING if meaning is None else meaning(tracer, function, *args, **kwargs)


def _truth(tracer: ArrayRecorder, function: Any, value: Any = False) -> Any:
    return tracer.assumptions.truth(value) if type(value) is Array else MISSING


def _of_items(tracer: ArrayRecorder, function: Any, items: Any) -> Any:
    return function(tracer.call(bool, each) for each in tracer.opened(items))


def _compared(tracer: ArrayRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tracer.call(bool, tracer.operate(TRUTHS[function], function, args, kwargs))


def _masked(tracer: ArrayRecorder, function: Any, array: Any, mask: Any, *value: Any) -> Any:
    """A mask without axes takes all or nothing. It is what code for arrays does with a single number."""
    if type(array) is not Array or type(mask) is not Array or mask.shape or mask.dtype != bool:
        return MISSING
    taken = slice(int(tracer.assumptions.truth(mask)))
    if function is operator.getitem:
        return array[None][taken].copy()
    return MISSING if array._is_scalar else tracer.call(operator.setitem, array[None], taken, *value)


def _place(tracer: ArrayRecorder, function: Any, /, arr: Any, mask: Any, vals: Any) -> Any:
    """`np.place` is a plain write if there is one value, or one for each element and the mask leaves none out."""
    if type(arr) is not Array or type(mask) is not Array:
        return MISSING
    if type(vals) is Array and vals.size == 1:
        vals = vals.reshape(())
    elif type(vals) is Array and vals.size == arr.size == mask.size and tracer.assumptions.truth(mask.all()):
        return tracer.call(np.copyto, arr, vals.reshape(arr.shape), "safe")
    elif not isinstance(actual(vals), float):
        return MISSING
    return tracer.call(np.putmask, arr, mask, vals) if arr.dtype == np.float64 else MISSING


def _catching(tracer: ArrayRecorder, function: Any, /, **options: Any) -> Any:
    return MISSING if options else WarningState(tracer)


def _filtering(tracer: ArrayRecorder, function: Any, /, action: Any, *args: Any, **kwargs: Any) -> Any:
    return None if tracer.filters and tracer.pin(action) == "ignore" else MISSING


def _reflected(tracer: ArrayRecorder, function: Any, value: Any) -> Any:
    """The answer follows from the type, which is guarded."""
    return function(value.target_) if type(value) is Ref else MISSING


_BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    **{bool: _truth, any: _of_items, all: _of_items, np.place: _place, warnings.catch_warnings: _catching},
    **dict.fromkeys(TRUTHS, _compared),
    **dict.fromkeys((operator.getitem, operator.setitem), _masked),
    **dict.fromkeys((warnings.simplefilter, warnings.filterwarnings), _filtering),
    **dict.fromkeys((inspect.isclass, inspect.isfunction, inspect.ismethod), _reflected),
}
_MEANINGS = {id(function): meaning for function, meaning in _BY_FUNCTION.items()}
