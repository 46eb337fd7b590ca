"""Makes an `Array` of what would be NumPy's own value, for the functions of the array API standard."""

from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import map_leaves
from fusion._array.operands import copy_of, from_host
from fusion._array.trace import active
from fusion._run.devices import Placement, default_name, resolve
from fusion.core.dtypes import FLOAT64, is_storable, part_of
from fusion.core.layout import memory_order


def adopted(value: Any, placement: Placement | None = None) -> Any:
    """A new array or a scalar as an `Array`, by default where `asarray` would put it. In a region, that decides.

    What an `Array` cannot hold is left as it is.
    """
    kind = type(value)
    if issubclass(kind, Array):
        if value._role is Role.ARRAY:
            return value
        source, is_scalar = value, value._is_scalar
    elif (kind is np.ndarray or issubclass(kind, np.generic)) and is_storable(value.dtype):
        source, is_scalar = from_host(np.asarray(value)), kind is not np.ndarray
    else:
        return value
    array = copy_of(source, order=memory_order([source._layout]), scalar=is_scalar)
    array._role = Role.ARRAY
    if active.get() is None:  # nothing has been computed yet, so it may still be put anywhere
        placement = placement or resolve(default_name(), prefer_gpu=True)
        array._storage.placement = placement.for_float64() if part_of(array.dtype) == FLOAT64 else placement
    return array


def with_scalars_adopted(outcome: Any, placement: Placement) -> Any:
    """The outcome of work on `Array`s. A fallback gives NumPy's scalars, where the standard has only arrays."""
    if type(outcome) is Array:
        return outcome
    return map_leaves(lambda each: adopted(each, placement) if issubclass(type(each), np.generic) else each, outcome)
