"""DataArrays: their dimensions and coordinates, and where xarray's rules are NumPy's."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._interop import meanings
from fusion._interop.labelled import Declined, Held, Labelled, Sample, frozen, sample_for
from fusion.core.libraries import is_dask, module

NAME = "xarray"
# In the nanoseconds of `_jit/costs.py`: an operation with one and with two labelled operands, and our own work.
UNARY, BINARY, OPENING, COMPARING, LABELLING = 18_000, 100_000, 20_000, 8000, 90_000
VALUES, VALUES_METHOD = ("values", "data"), "to_numpy"
METHODS: dict[str, Callable[..., Any]] = {
    **meanings.OF_ALL,
    **{name: getattr(meanings, name) for name in ("where", "fillna", "isnull", "notnull")},
}
ALONG_AXES = (*meanings.REDUCTIONS, "shift")
FUNCTIONS = {"where": meanings.choose}
_OPTIONS = ("keep_attrs", "arithmetic_broadcast", "arithmetic_join", "arithmetic_compat")
_PLAIN_INDEXES = ("PandasIndex", "PandasMultiIndex")


def dtype_of(value: Any) -> Any:
    return value.dtype


def dims_of(value: Any) -> tuple[Any, ...]:
    return value.dims  # type: ignore[no-any-return]


def form_of(value: Any) -> tuple[Any, ...]:
    """What the dtypes, dimensions and coordinates of results depend on. The first is its own dtype."""
    if type(value) is not module("xarray").DataArray:
        raise Declined("only its DataArrays are fused")
    indexes, options = value.xindexes, module("xarray").get_options()
    kinds = {name: type(indexes[name]).__name__ for name in indexes}
    if len(set(value.dims)) < value.ndim or not all(kind in _PLAIN_INDEXES for kind in kinds.values()):
        raise Declined("it has an index of its own kind, or a dimension twice")
    coordinates = [(name, each.dims, kinds.get(name)) for name, each in value.coords.variables.items()]
    return value.dtype, value.dims, tuple(coordinates), tuple(map(options.get, _OPTIONS))


def data_of(value: Any) -> Any:
    return value.data


def sample_of(value: Any, form: tuple[Any, ...]) -> Sample:
    variables = value.coords.variables

    def make() -> Any:
        xarray = module("xarray")
        coordinates = {name: (x.dims, np.zeros((1,) * x.ndim), copy.deepcopy(x.attrs)) for name, x in variables.items()}
        indexed = {name: coordinates[name] for name, dims, kind in form[2] if kind and dims == (name,)}
        made = xarray.Coordinates(coordinates, dict(xarray.Coordinates(indexed).xindexes))
        sample = xarray.DataArray(np.ones((1,) * value.ndim, value.dtype), made, value.dims)
        sample.name, sample.attrs = value.name, copy.deepcopy(value.attrs)
        return sample

    attributes = [frozen(each.attrs or None) for each in (value, *variables.values())]
    return sample_for((form, frozen(value.name), *attributes), make)


def copied(sample: Any) -> Any:
    return sample.copy()


def owners_of(held: Held) -> dict[Any, Held]:
    return dict.fromkeys(held.today.coords, held)


def agree(name: Any, one: Any, other: Any) -> bool:
    """Whether two arrays have the same coordinate of this name."""
    ours, theirs = one.coords.variables[name], other.coords.variables[name]
    indexes = [each.xindexes.get(name) for each in (one, other)]
    if type(indexes[0]) is not type(indexes[1]) or ours.dtype != theirs.dtype:
        return False
    if indexes[0] is not None:
        return ours.dims == theirs.dims and bool(indexes[0] is indexes[1] or indexes[0].equals(indexes[1]))
    return ours is theirs or bool(ours.equals(theirs, equiv=_are_equal))


def _are_equal(one: Any, other: Any) -> bool:
    if is_dask(one) or is_dask(other):
        return is_dask(one) and is_dask(other) and one.name == other.name
    return one is other or np.array_equal(one, other)


def keys_of(sample: Any) -> tuple[Any, ...]:
    """Those of a result's owners."""
    return tuple(sample.coords)


def labelled(sample: Sample, data: Any, *owners: Any) -> Any:
    xarray, template = module("xarray"), sample.value
    variables, indexes = {}, {}
    for (name, model), owner in zip(template.coords.variables.items(), owners, strict=True):
        variables[name] = owner.coords.variables[name].copy(deep=False)
        variables[name].attrs = copy.deepcopy(model.attrs) if model.attrs else {}
        if (index := owner.xindexes.get(name)) is not None:
            indexes[name] = index
    result = xarray.DataArray(data, xarray.Coordinates(variables, indexes), template.dims)
    result.name, result.attrs = template.name, copy.deepcopy(template.attrs) if template.attrs else {}
    return result


def placed(name: str, operands: list[Labelled], options: dict[str, Any]) -> list[Labelled]:
    return operands


def takes(name: str, ndim: int, dims: tuple[Any, ...]) -> bool:
    """Whether a plain array of this many axes is matched with the last ones."""
    return True


def check(name: str, operands: list[Any], size: Any, holds: Callable[..., bool]) -> None:
    """Its rules are NumPy's, but for dtypes that the samples show."""


def along_axes(name: str, x: Labelled, *args: Any, **kwargs: Any) -> tuple[Any, dict[Any, Held]]:
    """The data that a method gives which is not elementwise, and the owners of its labels."""
    if name != "shift":
        return _reduced(name, x, *args, **kwargs), x.owners
    if args or len(kwargs) != 1 or not kwargs.keys() <= set(x.dims):
        raise Declined("xarray has its own rules for these arguments of shift")
    ((dimension, count),) = kwargs.items()
    return meanings.shifted(x.data, count, x.dims.index(dimension)), x.owners


def _reduced(
    name: str, x: Labelled, dim: Any = None, *, skipna: Any = None, keep_attrs: Any = None, **rest: Any
) -> Any:
    if rest.keys() - {"ddof"} or x.data.dtype == np.float16:
        raise Declined(f"xarray has its own rules for this {name}")
    dims = x.dims if dim is None or dim is ... else [dim] if isinstance(dim, str) else dim
    return meanings.reduced(name, x.data, tuple(map(x.dims.index, dims)), skipna is None or skipna, **rest)


def apply_operator(function: Callable[..., Any], operands: dict[str, Any]) -> Any:
    """One of our operators, which aligns and broadcasts its operands as a ufunc does."""
    xarray = module("xarray")
    join = xarray.get_options()["arithmetic_join"]
    return xarray.apply_ufunc(
        lambda *arrays: function(**dict(zip(operands, arrays, strict=True))),
        *operands.values(),
        join=join,
        dataset_join=join,
        dataset_fill_value=np.nan,
        dask="allowed",
        keep_attrs=xarray.get_options()["keep_attrs"] is not False and "drop_conflicts",
    )
