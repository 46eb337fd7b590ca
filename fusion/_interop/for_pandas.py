"""Series and DataFrames: their labels, and where pandas's rules are NumPy's."""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._interop import meanings
from fusion._interop.labelled import Declined, Held, Labelled, Sample, frozen, sample_for
from fusion.core.libraries import belongs_to, module

NAME = "pandas"
# In the nanoseconds of `_jit/costs.py`: an operation with one and with two labelled operands, and our own work.
UNARY, BINARY, OPENING, COMPARING, LABELLING = 15_000, 18_000, 7000, 1000, 11_000
VALUES, VALUES_METHOD = ("values",), "to_numpy"
_AXES = ("index", "columns")

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"} | {
    each.__name__ for each in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
}
_BITWISE = {"and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor"}
_POWERS = {"pow", "power"}
_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "truediv", "divide"} | _POWERS
_FILLING = ("where", "mask", "fillna")


def _flexible(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(x: Any, other: Any, *, axis: Any = None) -> Any:
        return function(x, other)

    method.__name__ = function.__name__
    return method


METHODS: dict[str, Callable[..., Any]] = {
    **meanings.OF_ALL,
    **{name: getattr(meanings, name) for name in (*_FILLING, "between", "isnull", "notnull")},
    **{"abs": abs, "clip": meanings.clip_between, "isna": meanings.isnull, "notna": meanings.notnull},
    **{name: _flexible(getattr(operator, name)) for name in "add sub mul truediv pow eq ne lt le gt ge".split()},  # noqa: SIM905
    **{"subtract": _flexible(operator.sub), "multiply": _flexible(operator.mul)},
    **dict.fromkeys(("div", "divide"), _flexible(operator.truediv)),
}
ALONG_AXES = (*meanings.REDUCTIONS, "shift", "diff", "pct_change")
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def dtype_of(value: Any) -> Any:
    if value.ndim == 1:
        return value.dtype
    if len(dtypes := set(value.dtypes.to_numpy())) != 1:
        raise Declined("its columns differ in dtype")
    return dtypes.pop()


def dims_of(value: Any) -> tuple[str, ...]:
    return _AXES[: value.ndim]


def form_of(value: Any) -> tuple[Any, ...]:
    """What the dtypes of results depend on. The first is its own."""
    return dtype_of(value), _least_for_numexpr()


def _least_for_numexpr() -> float:
    expressions = sys.modules.get("pandas.core.computation.expressions")
    return getattr(expressions, "_MIN_ELEMENTS", 0) if getattr(expressions, "USE_NUMEXPR", False) else np.inf


def data_of(value: Any) -> Any:
    return value.to_numpy()


def sample_of(value: Any, form: tuple[Any, ...]) -> Sample:
    def make() -> Any:
        return type(value)(np.ones((1,) * value.ndim, form[0])).__finalize__(value)

    name = frozen(value.name) if value.ndim == 1 else Sample
    return sample_for((form, name, frozen(value.attrs or None), value.flags.allows_duplicate_labels), make)


def copied(sample: Any) -> Any:
    return copy.copy(sample)


def owners_of(held: Held) -> dict[Any, Held]:
    return {axis: Held(f"{held.text}.{axis}", getattr(held.today, axis)) for axis in dims_of(held.today)}


def agree(axis: str, one: Any, other: Any) -> bool:
    return bool(one is other or (one.is_(other) and one.names == other.names) or one.identical(other))


def keys_of(sample: Any) -> tuple[str, ...]:
    """Those of a result's owners."""
    return dims_of(sample)


def labelled(sample: Sample, data: Any, *axes: Any) -> Any:
    return _like(sample.value, list(axes), data)


def placed(name: str, operands: list[Labelled], options: dict[str, Any]) -> list[Labelled]:
    """The operands of an elementwise operation. Beside a DataFrame, the index of a Series stands for the columns."""
    if len({each.dims for each in operands}) == 1:
        return operands
    if name not in _ARITHMETIC | _COMPARISONS:
        raise Declined("pandas has its own rules for a Series beside a DataFrame")
    axis = "index" if options.get("axis") in (0, "index") else "columns"
    if options.get("axis") not in (None, 0, 1, *_AXES):
        raise Declined("the axis is not known")
    return [
        x if x.dims == _AXES else Labelled(x.library, x.data, (axis,), x.shape, x.sample, {axis: x.owners["index"]})
        for x in operands
    ]


def takes(name: str, ndim: int, dims: tuple[Any, ...]) -> bool:
    """Whether a plain array of this many axes is matched with the last ones."""
    return ndim == len(dims) or name in _ARITHMETIC | _COMPARISONS


def check(name: str, operands: list[Any], size: Any, holds: Callable[..., bool]) -> None:
    """Refuse the steps whose values, or whose dtype for some values, pandas defines in its own way.

    `operands` are the data and the numbers. `holds` asks a question about numbers, which a replay asks again.
    """
    shaped = [each for each in operands if hasattr(each, "shape") and not isinstance(each, type | np.dtype)]
    dtypes = [each.dtype for each in shaped]
    kinds = {dtype.kind for dtype in dtypes}
    if name in ("floordiv", "floor_divide") or (name in ("mod", "remainder") and kinds != {"f"}):
        raise Declined("pandas has its own rule for division by zero")
    if name == "power" and np.float16 in dtypes:
        raise Declined("pandas takes numpy.power for **, which differs for float16")
    if name in _BITWISE and (kinds != {"b"} or len(dtypes) < 2):
        raise Declined("pandas has its own rules for &, | and ^ on numbers")
    has_scalar = len(set(dtypes)) > 1 and any(each.shape == () for each in shaped)
    if name in (*_COMPARISONS, "between") and has_scalar and not (dtypes[0] == np.float64 and shaped[0].shape):
        raise Declined("pandas has its own rule for comparing with a NumPy scalar")
    if name == "clip_between" and not (dtypes[0].kind == "f" and holds(_are_plain_bounds, dtypes[0], *operands[1:])):
        raise Declined("pandas has its own rules for clipping to these bounds")
    if name in _FILLING:
        conditions, others = operands[1 : 1 + (name != "fillna")], operands[1 + (name != "fillna") :]
        is_plain = all(getattr(x, "ndim", 0) and x.dtype == bool for x in conditions) and all(map(_is_number, others))
        if dtypes[0] != np.float64 or not is_plain:
            raise Declined(f"the dtype that {name} gives may depend on the values")
    if name in (*_ARITHMETIC, *_COMPARISONS, "between") and (least := _least_for_numexpr()) < np.inf and size > least:
        narrow = any(dtype in (np.float32, np.int32) for dtype in dtypes)
        mixed = len(dtypes) < 2 or len(set(dtypes)) > 1 or (kinds == {"i"} and name in ("truediv", "divide"))
        if (narrow and mixed) or "b" in kinds or (name in _POWERS and kinds != {"f"}):
            raise Declined("at this size pandas hands the work to numexpr, which promotes in its own way")


def _is_number(value: Any) -> bool:
    """Whether float64 holds it exactly, whatever its value."""
    if type(value) is int:
        return abs(value) < 2**53
    return isinstance(value, float) or getattr(value, "dtype", None) == np.float64


def _are_plain_bounds(dtype: Any, *given: Any) -> bool:
    bounds = [each for each in given if each is not None]
    with np.errstate(over="ignore"):
        exact = all(np.isscalar(x) and type(x) is not bool and float(dtype.type(x)) == x for x in bounds)
    return exact and bounds == sorted(bounds)


def along_axes(name: str, x: Labelled, *args: Any, **kwargs: Any) -> tuple[Any, dict[Any, Held]]:
    """The data that a method gives which is not elementwise, and the owners of its labels."""
    if name not in meanings.REDUCTIONS:
        return _stepped(name, x.data, *args, **kwargs), x.owners
    is_exact = x.data.dtype == bool or (x.data.dtype in (np.float64, np.int64) and name not in ("any", "all"))
    if not is_exact or (args and name in ("any", "all")):
        raise Declined(f"pandas has its own rule for the {name} of {x.data.dtype} data")
    return _reduced(name, x, *args, **({"ddof": 1} | kwargs if name in ("std", "var") else kwargs))


def _reduced(name: str, x: Labelled, /, axis: Any = 0, *, skipna: Any = True, **options: Any) -> tuple[Any, Any]:
    if axis not in (0, 1, *_AXES) or options.keys() - {"ddof"}:
        raise Declined(f"pandas has its own rules for these arguments of {name}")
    position = _AXES.index(axis) if axis in _AXES else axis
    owners = {"index": x.owners[_AXES[1 - position]]} if len(x.dims) > 1 else {}
    return meanings.reduced(name, x.data, (position,), skipna, **options), owners


def _stepped(name: str, data: Any, periods: int = 1) -> Any:
    earlier = meanings.shifted(data, periods, 0)
    if name == "shift":
        return earlier
    if data.dtype.kind != "f" or (name == "pct_change" and int(module("pandas").__version__.split(".")[0]) < 3):
        raise Declined(f"pandas has its own rule for the {name} of {data.dtype} data")
    return data - earlier if name == "diff" else data / earlier - 1


def _like(template: Any, axes: list[Any], values: Any) -> Any:
    """The values with these labels, and the name, attributes and flags of `template`."""
    return template._constructor(values, *axes, copy=False).__finalize__(template)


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
