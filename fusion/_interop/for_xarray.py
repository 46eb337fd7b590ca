"""DataArrays. xarray itself works out the dimensions, names and attributes, on one element."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion._array.operands import is_foreign
from fusion._interop.formula import Declined, Formula, Unwrapped, check_dtypes
from fusion.core.libraries import is_dask, module


def unwrap(formula: Formula, inputs: Sequence[Any], substitute: Callable[[Any], Any]) -> Unwrapped:
    xarray = module("xarray")
    labelled = [each for each in inputs if is_foreign(each)]
    if any(type(each) is not xarray.DataArray for each in labelled):
        raise Declined("only DataArrays together are fused")
    sizes = _common_sizes(labelled)
    owners = _owners_of_coordinates(labelled)
    arrays = [_along(each, list(sizes)) if is_foreign(each) else each for each in inputs]
    if other := [each for each in arrays if is_foreign(each) and not is_dask(each)]:
        raise Declined(f"its data is a {type(other[0]).__name__}")
    values = formula.values([_sample(each) for each in inputs], substitute)
    # NumPy's own arrays broadcast by position, which is the same only if all have the same dimensions in order.
    if plain := [each for each in values if type(each) is not xarray.DataArray and each.shape]:
        alike = all(each.dims == labelled[0].dims for each in labelled) and all(x.ndim <= len(sizes) for x in plain)
        shape = labelled[0].shape
        if not alike or np.broadcast_shapes(*(each.shape for each in inputs)) != shape:
            raise Declined("it is broadcast both by name and by position")
    if any(map(is_dask, arrays)) and any(type(each) is not xarray.DataArray for each in values[formula.inputs :]):
        raise Declined("xarray computes its Dask array for one of the steps")
    check_dtypes(formula, [each.dtype for each in values], arrays, "xarray", substitute)
    return Unwrapped(arrays, [functools.partial(_like, values[n], list(sizes), owners) for n in formula.outputs])


def _common_sizes(arrays: Sequence[Any]) -> dict[Any, int]:
    sizes: dict[Any, int] = {}
    for array in sorted(arrays, key=lambda each: -each.ndim):
        for dimension, size in array.sizes.items():
            if sizes.setdefault(dimension, size) != size:
                raise Declined("the labels differ, so xarray must align them")
    return sizes


def _owners_of_coordinates(arrays: Sequence[Any]) -> dict[Any, Any]:
    """For each coordinate, the first array that has it."""
    owners: dict[Any, Any] = {}
    for array in arrays:
        for name, theirs in array.coords.variables.items():
            ours = owners.setdefault(name, array).coords.variables[name]
            if ours is not theirs and not (ours.dtype == theirs.dtype and ours.equals(theirs, equiv=_are_equal)):
                raise Declined("the labels differ, so xarray must align them")
    return owners


def _are_equal(one: Any, other: Any) -> bool:
    if is_dask(one) or is_dask(other):
        return is_dask(one) and is_dask(other) and one.name == other.name
    return one is other or np.array_equal(one, other)


def _along(array: Any, dimensions: list[Any]) -> Any:
    """The data, with an axis for each of these dimensions."""
    data = array.data.transpose([array.dims.index(each) for each in dimensions if each in array.dims])
    return data[(*(slice(None) if each in array.dims else None for each in dimensions), ...)]


def _sample(value: Any) -> Any:
    ones = np.ones((1,) * value.ndim, value.dtype)
    return ones if not is_foreign(value) else value.isel(dict.fromkeys(value.dims, slice(1))).copy(False, ones)


def _like(template: Any, dimensions: list[Any], owners: dict[Any, Any], data: Any) -> Any:
    xarray = module("xarray")
    if type(template) is not xarray.DataArray:
        return data
    present = [each for each in dimensions if each in template.dims]
    data = data[(*(slice(None) if each in present else 0 for each in dimensions), ...)]
    data = data.transpose([present.index(each) for each in template.dims])
    variables = {name: owners[name].coords.variables[name].copy(deep=False) for name in template.coords}
    for name, variable in variables.items():
        variable.attrs = template.coords.variables[name].attrs
    coordinates = xarray.Coordinates(variables, {name: owners[name].xindexes[name] for name in template.xindexes})
    result = xarray.DataArray(data, coordinates, template.dims, attrs=template.attrs)
    result.name, result.encoding = template.name, copy.copy(template.encoding)
    return result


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
