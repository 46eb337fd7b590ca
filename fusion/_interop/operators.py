"""The operators that NumPy lacks, on other libraries' arrays: they keep labels, masks and laziness as a ufunc does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusion._array.fallback import fall_back, map_leaves
from fusion._array.operands import is_foreign
from fusion._array.qarray import QArray
from fusion._interop import for_dask, for_pandas, for_xarray
from fusion._interop.meanings import ELEMENTWISE
from fusion._jit.explanation import Explanation
from fusion.core.errors import UnsupportedError
from fusion.core.libraries import belongs_to, is_dask, may_be_masked
from fusion.core.trees import Spec, map_tree

_ALONG_AN_AXIS = ("softmax", "log_softmax", "layer_norm")  # the result has the shape of the first operand


@functools.cache
def _signature(operator: Any) -> inspect.Signature:
    return inspect.signature(operator._definition)


class _Codes(NamedTuple):
    """A `QArray` on its way through `fall_back`, which would put its real values in its place."""

    codes: Any
    params: Any


def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of our operators, with another library's array among its arguments."""
    name = operator.__name__
    if name not in ELEMENTWISE and name not in _ALONG_AN_AXIS:
        args, kwargs = map_leaves(lambda x: _Codes(x.codes, x.params) if type(x) is QArray else x, (args, kwargs))

    def on_host(*args: Any, **kwargs: Any) -> Any:
        return apply(operator, *map(_rejoined, args), **{key: _rejoined(each) for key, each in kwargs.items()})

    return fall_back(on_host, args, kwargs)


def _rejoined(value: Any) -> Any:
    return QArray(*value) if type(value) is _Codes else value


def apply(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _lifted(operator, operator, _signature(operator).bind(*args, **kwargs).arguments)


def imitation(function: Any, seen: list[Explanation] | None = None) -> Any:
    """For one of our operators, a function that gives zeros in the form of its result, with no kernel."""
    if getattr(function, "_definition", None) is None:
        return function

    def zeros(**arguments: Any) -> Any:
        explanation, spec = function._examine((), arguments, None)
        if seen is not None:
            seen.append(explanation)
        return np.broadcast_to(np.zeros((), spec.dtype), spec.shape) if type(spec) is Spec else spec

    def imitate(*args: Any, to: Any = None, **kwargs: Any) -> Any:
        arguments = _signature(function).bind(*args, **kwargs).arguments
        return _lifted(function, zeros, arguments) if to is None else zeros(**map_tree(_formal, arguments), to=to)

    return imitate


def _formal(value: Any) -> Any:
    return Spec(value.shape, value.dtype) if is_dask(value) else np.asarray(value) if is_foreign(value) else value


def _lifted(operator: Any, on_plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Takes off one library's wrapping, outermost first, and comes back for the next."""
    name = operator.__name__
    keeps_shape = name in ELEMENTWISE or name in _ALONG_AN_AXIS
    plain = (np.ndarray, list, tuple) if keeps_shape else np.ndarray  # elsewhere a list may be a size or a padding
    operands = {key: x for key, x in arguments.items() if is_foreign(x) or (isinstance(x, plain) and key != "axis")}
    options = {key: value for key, value in arguments.items() if key not in operands}
    foreign = [each for each in operands.values() if is_foreign(each)]
    if not foreign:
        return on_plain(**arguments)

    def inner(**unwrapped: Any) -> Any:
        return _lifted(operator, on_plain, arguments | unwrapped)

    if name == "lookup" and is_foreign(operands.get("codes")):
        return _lifted_lookup(operator, on_plain, arguments)
    if labelled := {key: each for key, each in operands.items() if belongs_to("xarray", each)}:
        dimensions = {dimension for each in labelled.values() for dimension in each.dims}
        if name in _ALONG_AN_AXIS and "x" in labelled and dimensions != set(labelled["x"].dims):
            raise ValueError(f"{name} works along the dimensions of x, but another operand has more: {dimensions}")
        if keeps_shape:
            return for_xarray.apply_operator(inner, operands)
        return inner(**{key: each.data for key, each in labelled.items()})
    if keeps_shape and any(belongs_to("pandas", each) for each in foreign):
        return for_pandas.apply_operator(inner, operands, name in ELEMENTWISE)
    if name != "quantize" and any(map(is_dask, foreign)):
        return for_dask.apply_operator(operator, on_plain, operands, options, _whole_axes(name, arguments))
    if name in ELEMENTWISE and any(isinstance(each, np.ma.MaskedArray) for each in foreign):
        return _masked(inner, operands)
    result = inner(**{key: _plain(name, each) for key, each in operands.items()})
    return foreign[0].__array_wrap__(result) if keeps_shape else result


def _lifted_lookup(operator: Any, on_plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """It is elementwise in its codes alone."""
    table, codes = _plain("lookup", arguments["table"]), arguments["codes"]

    def inner(codes: Any) -> Any:
        return _lifted(operator, on_plain, {"table": table, "codes": codes})

    if belongs_to("xarray", codes):
        return for_xarray.apply_operator(inner, {"codes": codes})
    if belongs_to("pandas", codes):
        return for_pandas.apply_operator(inner, {"codes": codes}, elementwise=True)
    if is_dask(codes):
        return for_dask.apply_operator(operator, on_plain, {"codes": codes}, {"table": table.copy()}, ())
    return _masked(inner, {"codes": codes}) if isinstance(codes, np.ma.MaskedArray) else inner(_plain("lookup", codes))


def _whole_axes(name: str, arguments: dict[str, Any]) -> tuple[int, ...] | None:
    if name in ELEMENTWISE:
        return ()
    axis = arguments.get("axis", -1)
    return None if name not in _ALONG_AN_AXIS or axis is None else axis if type(axis) is tuple else (axis,)


def _masked(function: Callable[..., Any], operands: dict[str, Any]) -> Any:
    masked = {key: each for key, each in operands.items() if isinstance(each, np.ma.MaskedArray)}
    values = function(**operands | {key: each.data for key, each in masked.items()})
    masks = [each.mask for each in masked.values() if each.mask is not np.ma.nomask]
    mask = functools.reduce(np.logical_or, masks, np.zeros(values.shape, bool)) if masks else np.ma.nomask
    first = next(iter(masked.values()))
    fill_value = first._fill_value if first.dtype == values.dtype else None  # type: ignore[attr-defined]
    return np.ma.array(values, mask=mask, fill_value=fill_value, hard_mask=first.hardmask)


def _plain(name: str, value: Any) -> Any:
    """The values, of an array that has nothing else that the result would need."""
    if belongs_to("pandas", value):
        value = for_pandas._values(value)
    if may_be_masked(value):
        raise UnsupportedError(f"{name} has no meaning for masked values: fill them first, with x.filled(value)")
    hook = getattr(type(value), "__array_ufunc__", np.ndarray.__array_ufunc__)
    if hook is not np.ndarray.__array_ufunc__ and not is_dask(value):
        raise UnsupportedError(f"{name} cannot keep the meaning of a {type(value).__name__}: pass numpy.asarray(x)")
    return np.asarray(value)
