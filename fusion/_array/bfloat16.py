"""Which calls on bfloat16 arrays have kernels, and how.

The dtype is `ml_dtypes`'s, which NumPy does not count among its floats. So an implementation sees it only if it is
known to move elements, or to call ufuncs alone. A few more work on float32, and the rest are NumPy's. Among those are
sums in bfloat16, which NumPy rounds at every step.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from fusion._array.array import Array
from fusion._array.trace import Unfused
from fusion._array.varying import peek
from fusion.core.dtypes import FLOAT32, DType, is_bfloat16
from fusion.core.trees import leaves_of, map_tree

Implementation = Callable[..., Any]
Function = TypeVar("Function", bound=Implementation)

TAKING_BFLOAT16: weakref.WeakSet[Implementation] = weakref.WeakSet()

_AS_IT_IS = frozenset(
    """
    transpose swapaxes matrix_transpose moveaxis rollaxis reshape ravel flatten squeeze expand_dims flip flipud fliplr
    atleast_1d atleast_2d atleast_3d broadcast_to broadcast_arrays sliding_window_view view diagonal tril triu rot90
    split array_split vsplit hsplit dsplit unstack concatenate stack vstack hstack dstack column_stack append roll tile
    repeat take take_along_axis where copyto fill shape ndim size result_type can_cast divmod clip outer diff
    full full_like empty_like zeros_like ones_like array asarray asanyarray ascontiguousarray asfortranarray copy astype
    float16 float32 float64
    """.split()  # noqa: SIM905
)
_ROUNDED_ONCE = frozenset("max amax min amin argmax argmin any all count_nonzero dot inner tensordot".split())  # noqa: SIM905
_WITH_DTYPES = (Array, np.ndarray, np.generic)
_SUMS = ("sum", "mean", "prod", "cumsum", "cumprod")


def bfloat16(subject: str) -> DType:
    """The dtype, for data that comes from outside Python."""
    try:
        import ml_dtypes
    except ImportError:
        raise ImportError(f"{subject} bfloat16, which needs the ml_dtypes package: pip install ml_dtypes") from None
    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def takes_bfloat16(implementation: Function) -> Function:
    """Declare that an implementation sees to it itself."""
    TAKING_BFLOAT16.add(implementation)
    return implementation


def _dtype_of(value: Any) -> DType | None:
    value = peek(value)
    return value.dtype if issubclass(type(value), _WITH_DTYPES) else None


def is_of_bfloat16(value: Any) -> bool:
    return (dtype := _dtype_of(value)) is not None and is_bfloat16(dtype)


def _is_in(values: Iterable[Any]) -> bool:
    return any(_is_in(each) if type(each) in (tuple, list) else is_of_bfloat16(each) for each in values)


def _is_among(args: Any, kwargs: dict[str, Any]) -> bool:
    """Every call is asked this."""
    return "ml_dtypes" in sys.modules and _is_in((*args, *kwargs.values()))


def widened(value: Any) -> Any:
    """An array of bfloat16 as float32, and anything else as it is."""
    return value.astype(FLOAT32) if is_of_bfloat16(value) else value


def in_float32(function: Implementation, /, *args: Any, **kwargs: Any) -> Any:
    """Call it on float32 in place of bfloat16. Results of float32 are rounded, unless another float was given too."""
    if not _is_among(args, kwargs):
        return function(*args, **kwargs)
    leaves = leaves_of((args, kwargs))
    dtypes = {dtype for dtype in map(_dtype_of, leaves) if dtype is not None and dtype.kind not in "biu"}
    args, kwargs = map_tree(widened, (args, kwargs))
    outcome = function(*args, **kwargs)
    return outcome if len(dtypes) > 1 else _rounded(dtypes.pop(), outcome)


def _rounded(dtype: DType, value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_rounded(dtype, each) for each in value)
    return value.astype(dtype) if (own := _dtype_of(value)) is not None and own == FLOAT32 else value


def suited(implementation: Implementation, function: Any, args: Any, kwargs: dict[str, Any]) -> Implementation:
    """The implementation, in the form that these arguments need. Raises `Unfused` if there is none."""
    if not _is_among(args, kwargs) or implementation in TAKING_BFLOAT16:
        return implementation
    name = getattr(function, "__qualname__", getattr(function, "__name__", "")).rpartition(".")[2]
    if name in _AS_IT_IS or getattr(function, "__module__", None) in ("_operator", "operator"):
        return implementation
    if name == "matmul" or (isinstance(function, np.ufunc) and function.signature is None):
        return implementation
    arrays = [dtype for dtype in map(_dtype_of, leaves_of((args, kwargs))) if dtype is not None]
    if kwargs.get("out") is None and len(args) <= 2 + (name == "tensordot"):
        if name in _ROUNDED_ONCE and all(dtype.kind not in "iu" or dtype.itemsize == 1 for dtype in arrays):
            return functools.partial(in_float32, implementation)
        if name in _SUMS and kwargs.get("dtype") is not None and np.dtype(kwargs["dtype"]).char in "fd":
            return lambda x, *rest, **options: implementation(widened(x), *rest, **options)
    advice = ", which NumPy rounds at every step: pass dtype=np.float32" * (name in _SUMS)
    raise Unfused(f"{name} has no kernel for bfloat16{advice}")
