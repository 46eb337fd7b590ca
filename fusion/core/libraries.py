"""Tells whose array a value is, without importing anybody."""

import sys
from typing import Any

_TYPES = {
    "pandas": ("Series", "DataFrame", "Index"),
    "xarray": ("DataArray", "Dataset", "Variable"),
    "dask.array": ("Array",),
    "numpy.ma": ("MaskedArray",),
    "pyopencl.array": ("Array",),
}


def module(name: str) -> Any:
    return sys.modules[name]


def belongs_to(name: str, value: Any) -> bool:
    loaded = sys.modules.get(name)
    return loaded is not None and any(isinstance(value, getattr(loaded, kind, ())) for kind in _TYPES[name])


def is_dask(value: Any) -> bool:
    return belongs_to("dask.array", value)


def may_be_masked(value: Any) -> bool:
    """Whether some element is masked, or, of a Dask array, could turn out to be."""
    if is_dask(value):
        return belongs_to("numpy.ma", value._meta)
    return belongs_to("numpy.ma", value) and bool(module("numpy.ma").is_masked(value))
