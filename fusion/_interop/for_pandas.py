"""Series and DataFrames. pandas itself works out the names, attributes and dtypes, on the first row."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion._array.operands import is_foreign
from fusion._interop.formula import Declined, Formula, FormulaStep, check_dtypes
from fusion._interop.libraries import Unwrapped, belongs_to, module
from fusion.core.dtypes import SUPPORTED

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"} | {
    each.__name__ for each in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
}
_BITWISE = {"and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor"}
_POWERS = {"pow", "power"}
_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "truediv", "divide"} | _POWERS


def _dtype(value: Any) -> Any:
    dtypes = set(value.dtypes) if isinstance(value, module("pandas").DataFrame) else {value.dtype}
    if len(dtypes) != 1:
        raise Declined("its columns differ in dtype")
    (dtype,) = dtypes
    if not isinstance(dtype, np.dtype) or dtype not in SUPPORTED:
        raise Declined(f"there are no kernels for {dtype} data")
    return dtype


def _uses_numexpr(size: int) -> bool:
    expressions = sys.modules.get("pandas.core.computation.expressions")
    return bool(getattr(expressions, "USE_NUMEXPR", False)) and size > getattr(expressions, "_MIN_ELEMENTS", 0)


def _check_rules(step: FormulaStep, operands: list[Any], size: int) -> None:
    """Refuse the steps whose values, or whose dtype for some values, pandas defines in its own way."""
    dtypes = [_dtype(each) for each in operands if hasattr(each, "shape")]
    kinds = {dtype.kind for dtype in dtypes}
    name = step.name
    if name in ("floordiv", "floor_divide") or (name in ("mod", "remainder") and kinds != {"f"}):
        raise Declined("pandas has its own rule for division by zero")
    if name == "power" and np.float16 in dtypes:
        raise Declined("pandas takes numpy.power for **, which differs for float16")
    if name in _BITWISE and (kinds != {"b"} or len(dtypes) < 2):
        raise Declined("pandas has its own rules for &, | and ^ on numbers")
    if name in _COMPARISONS and len(set(dtypes)) > 1 and any(getattr(each, "shape", None) == () for each in operands):
        raise Declined("pandas has its own rule for comparing with a NumPy scalar")
    if name == "clip" and not (kinds == {"f"} and _are_plain_bounds(operands[1:], dtypes[0])):
        raise Declined("pandas has its own rules for clipping to these bounds")
    if name in _ARITHMETIC | _COMPARISONS and _uses_numexpr(size):
        narrow = any(dtype in (np.float32, np.int32) for dtype in dtypes)
        mixed = len(dtypes) < 2 or len(set(dtypes)) > 1 or (kinds == {"i"} and name in ("truediv", "divide"))
        if (narrow and mixed) or "b" in kinds or (name in _POWERS and kinds != {"f"}):
            raise Declined("at this size pandas hands the work to numexpr, which promotes in its own way")


def _are_plain_bounds(given: list[Any], dtype: Any) -> bool:
    bounds = [each for each in given if each is not None]
    exact = all(np.isscalar(each) and type(each) is not bool and float(dtype.type(each)) == each for each in bounds)
    return exact and bounds == sorted(bounds)


def unwrap(formula: Formula, inputs: Sequence[Any], substitute: Callable[[Any], Any]) -> Unwrapped:
    pandas = module("pandas")
    labelled = [each for each in inputs if is_foreign(each)]
    first = labelled[0]
    if any(type(each) is not type(first) for each in labelled) or type(first) not in (pandas.Series, pandas.DataFrame):
        raise Declined("only Series together, or DataFrames together, are fused")
    for other in labelled[1:]:
        if not all(_are_identical(*pair) for pair in zip(first.axes, other.axes, strict=True)):
            raise Declined("the labels differ, so pandas must align them")
    if any(each.shape not in ((), first.shape, first.shape[1:]) for each in inputs):
        raise Declined("pandas has its own rules for broadcasting")
    samples = [
        each.iloc[:1] if is_foreign(each) else each[:1] if each.shape == first.shape else each for each in inputs
    ]
    values = formula.values(samples, substitute)
    dtypes = [_dtype(each) for each in values]
    for step in formula.steps:
        if any(belongs_to("pandas", each) for each in step.given(values)):
            _check_rules(step, step.given(values), first.size)
    arrays = [np.asarray(each) for each in inputs]
    check_dtypes(formula, dtypes, arrays, "pandas")
    return Unwrapped(arrays, [functools.partial(_like, values[n], first.axes) for n in formula.outputs])


def _are_identical(one: Any, other: Any) -> bool:
    return bool((one.is_(other) and one.names == other.names) or one.identical(other))


def _like(template: Any, axes: list[Any], values: Any) -> Any:
    """The values with these labels, and the name, attributes and flags of `template`."""
    if type(template) is np.ndarray:
        return values
    labels = dict(zip(("index", "columns"), axes, strict=False))
    return template._constructor(values, **labels, copy=False).__finalize__(template)


def apply_operator(function: Callable[..., Any], operands: dict[str, Any], elementwise: bool) -> Any:
    """One of our operators, which aligns its operands as arithmetic does."""
    pandas = module("pandas")
    tables = [each for each in operands.values() if isinstance(each, pandas.Series | pandas.DataFrame)]
    if not tables:
        index = next(each for each in operands.values() if isinstance(each, pandas.Index))
        return pandas.Index(function(**{name: np.asarray(each) for name, each in operands.items()}), name=index.name)
    main = max(tables, key=lambda each: each.ndim)
    for other in tables:
        main = _aligned(main, other, "outer")[0]
    operands = {
        name: _aligned(main, each, "left")[1] if isinstance(each, pandas.Series | pandas.DataFrame) else each
        for name, each in operands.items()
    }
    if main.ndim == 2 and elementwise and any(len(set(x.dtypes)) > 1 or _is_nullable(x) for x in tables if x.ndim == 2):
        columns = [{name: _column(x, n, main.shape) for name, x in operands.items()} for n in range(main.shape[1])]
        result = pandas.concat([apply_operator(function, each, elementwise) for each in columns], axis=1)
        return result.set_axis(main.columns, axis=1).__finalize__(main)
    nullable = [each for each in operands.values() if belongs_to("pandas", each) and _is_nullable(each)]
    values = function(**{name: _values(each) for name, each in operands.items()})
    if not nullable:
        result = _like(main, main.axes, values)
    else:
        values = np.ma.asarray(values)
        result = _like(main, main.axes, values.data).astype(pandas.array(np.zeros(0, _widened(values.dtype))).dtype)
        result = result.mask(np.ma.getmaskarray(values))
    if main.ndim == 1 and any(each.name != main.name for each in tables):
        result.name = None
    return result


def _widened(dtype: Any) -> Any:
    """pandas has no float16 with missing values."""
    return np.float32 if dtype == np.float16 else dtype


def _aligned(main: Any, other: Any, join: str) -> tuple[Any, Any]:
    if all(one.equals(two) for one, two in zip(main.axes[::-1], other.axes[::-1], strict=False)):
        return main, other
    return main.align(other, join=join, axis=1 if other.ndim < main.ndim else None)  # type: ignore[no-any-return]


def _is_nullable(value: Any) -> bool:
    return any(hasattr(dtype, "numpy_dtype") for dtype in (value.dtypes if value.ndim == 2 else [value.dtype]))


def _values(value: Any) -> Any:
    """As a masked array, for a dtype that has missing values."""
    if not belongs_to("pandas", value):
        return value
    if not _is_nullable(value):
        return value.to_numpy()
    dtypes = value.dtypes if value.ndim == 2 else [value.dtype]
    dtype = np.result_type(*(getattr(each, "numpy_dtype", each) for each in dtypes))
    return np.ma.array(value.to_numpy(dtype, na_value=dtype.type(0)), mask=np.asarray(value.isna()))


def _column(value: Any, position: int, shape: tuple[int, int]) -> Any:
    if isinstance(value, module("pandas").DataFrame):
        return value.iloc[:, position]
    return np.broadcast_to(value, shape)[:, position]
