"""Tells whose array a value is, without importing anybody."""

import math
import sys
from typing import Any

_TYPES = {
    "pandas": ("Series", "DataFrame", "Index"),
    "xarray": ("DataArray", "Dataset", "Variable"),
    "dask.array": ("Array",),
    "numpy.ma": ("MaskedArray",),
    "pyopencl.array": ("Array",),
}
_LABELLED = {
    "Series": "pandas",
    "DataFrame": "pandas",
    "DataArray": "xarray",
    "Dataset": "xarray",
    "Array": "dask.array",
}


def module(name: str) -> Any:
    return sys.modules[name]


def belongs_to(name: str, value: Any) -> bool:
    loaded = sys.modules.get(name)
    return loaded is not None and any(isinstance(value, getattr(loaded, kind, ())) for kind in _TYPES[name])


def labelling_library(kind: type) -> str | None:
    """For the classes whose operations regions can follow. A subclass may have other rules."""
    name = _LABELLED.get(kind.__name__)
    return name if name is not None and getattr(sys.modules.get(name), kind.__name__, None) is kind else None


def rough_size(value: Any) -> int:
    """Of an instance of such a class: a number that grows with it, and is quick to get."""
    kind = type(value).__name__
    if _LABELLED[kind] == "pandas":
        return len(value) * (len(value.columns) if kind == "DataFrame" else 1)
    size = math.prod(value.sizes.values() if kind == "Dataset" else value.shape)
    return size if type(size) is int else 0


def is_dask(value: Any) -> bool:
    return belongs_to("dask.array", value)


def may_be_masked(value: Any) -> bool:
    """Whether some element is masked, or, of a Dask array, could turn out to be."""
    if is_dask(value):
        return belongs_to("numpy.ma", value._meta)
    return belongs_to("numpy.ma", value) and bool(module("numpy.ma").is_masked(value))
