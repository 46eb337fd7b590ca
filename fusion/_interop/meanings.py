"""What the methods of labelled arrays do to the data, in NumPy's terms. A call that does not fit is the library's."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._interop.labelled import Declined


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    return np.clip(x, min, max)


def clip_between(x: Any, lower: Any = None, upper: Any = None) -> Any:
    """pandas keeps an element that equals a bound, and with it the sign of a zero."""
    raised = x if lower is None else np.where(x < lower, lower, x)
    return raised if upper is None else np.where(x > upper, upper, raised)


def astype(x: Any, dtype: Any) -> Any:
    if x.dtype.kind in "fc" and np.dtype(dtype).kind not in "fc":
        raise Declined("it has its own rule for floats that become integers")
    return x.astype(dtype)


def round(x: Any, decimals: Any = 0) -> Any:
    return np.round(x, decimals)


def where(x: Any, cond: Any, other: Any = np.nan) -> Any:
    return np.where(cond, x, other)


def mask(x: Any, cond: Any, other: Any = np.nan) -> Any:
    return np.where(cond, other, x)


def choose(cond: Any, x: Any, y: Any) -> Any:
    return np.where(cond, x, y)


def fillna(x: Any, value: Any) -> Any:
    return np.where(np.isnan(x), value, x)


def isnull(x: Any) -> Any:
    return np.isnan(x)


def notnull(x: Any) -> Any:
    return ~np.isnan(x)


def between(x: Any, left: Any, right: Any) -> Any:
    return (x >= left) & (x <= right)


def shifted(x: Any, count: int, axis: int) -> Any:
    """With NaN in the places that are left."""
    if type(count) is not int or not 0 < abs(count) < x.shape[axis] or x.dtype.kind == "b":
        raise Declined("it has its own rule for this shift")
    x, before = x if x.dtype.kind in "fc" else x.astype(np.float64), (slice(None),) * axis
    gap = np.full_like(x[(*before, slice(abs(count)))], np.nan)
    if count > 0:
        return np.concatenate([gap, x[(*before, slice(-count))]], axis)
    return np.concatenate([x[(*before, slice(-count, None))], gap], axis)


def reduced(name: str, x: Any, axes: tuple[int, ...], skipna: bool, **options: Any) -> Any:
    if x.size == 0 or not axes:
        raise Declined("there is nothing to reduce")
    skips = skipna and x.dtype.kind in "fc" and name not in ("any", "all")
    return getattr(np, f"nan{name}" if skips else name)(x, axis=axes, **options)


REDUCTIONS = ("sum", "mean", "std", "var", "min", "max", "any", "all")
OF_ALL: dict[str, Callable[..., Any]] = {"clip": clip, "astype": astype, "round": round}
# NumPy's functions that call the method of the same name, and those that take only the values of pandas and xarray.
DELEGATING = {np.clip: "clip", np.round: "round", np.around: "round"}
CONVERTING = (np.where, np.select, np.array, np.asarray)
OPERATORS = frozenset(
    {abs}
    | {getattr(operator, f"__{name}__") for name in "add sub mul truediv floordiv mod pow and or xor".split()}  # noqa: SIM905
    | {getattr(operator, name) for name in "lshift rshift eq ne lt le gt ge neg pos invert".split()}  # noqa: SIM905
)
ELEMENTWISE = frozenset(
    "cast clamp elu erf gelu hard_sigmoid hard_swish leaky_relu prelu relu relu6 rsqrt sigmoid silu softplus "  # noqa: SIM905
    "squared_difference".split()
)
