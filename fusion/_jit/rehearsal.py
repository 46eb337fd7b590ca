"""Arguments and results for a call that is only being asked about."""

import contextlib
import copy
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import PLAIN_ARRAYS, is_foreign
from fusion._array.recording import process_wide, whole_value
from fusion._array.storage import Storage
from fusion._jit.reader import Reader
from fusion._jit.results import attributes_of
from fusion._jit.values import Ref, Sort, actual, is_ref
from fusion.core import graph, host
from fusion.core.dtypes import HostArray
from fusion.core.graph import Buffer
from fusion.core.libraries import belongs_to
from fusion.core.operations import Op
from fusion.core.trees import Spec, instance, leaves_of, map_tree


def formal(value: Any) -> Any:
    """For an `Array` that would first have to be computed: one of the same form, with no memory."""
    if not isinstance(value, Array) or value._node.op == Op.BUFFER:
        return value
    return _twin(value, Buffer(None, value._placement.home))


def expendable(value: Any) -> Any:
    """An argument that a call may write to without harm."""
    if isinstance(value, Array):
        return _twin(value, Buffer(whole_value(value._node)))
    if type(value) is Spec:
        return _made_up(value)
    if type(value) not in PLAIN_ARRAYS:
        with contextlib.suppress(Exception):  # a file or a lock cannot be copied
            return copy.deepcopy(value) if is_foreign(value) or _holds_arrays(value) else value
        return value
    twin = value.copy("K")
    twin.flags.writeable = host.is_writeable(value)
    return twin


def _holds_arrays(value: Any) -> bool:
    return not callable(value) and any(
        isinstance(each, np.ndarray) for each in leaves_of(getattr(value, "__dict__", ()))
    )


def _made_up(spec: Spec) -> HostArray:
    """Zeros are valid indices, but as floats they would make every matrix singular."""
    if spec.dtype.kind not in "fc":
        return np.zeros(spec.shape, spec.dtype)
    return np.array(np.random.default_rng(0).random(spec.shape), spec.dtype)


def _twin(array: Array, held: Buffer) -> Array:
    storage = Storage(graph.buffer(held, array._node.shape, array.dtype), array._placement, process_wide)
    return Array(storage, array._layout, array._role, array._writeable, array._is_scalar, array.dtype)


def spec_of(value: Any) -> Any:
    """The `Spec` of an array of any library, if it has one NumPy dtype and a known shape; else the value."""
    if belongs_to("pandas", value) and value.ndim == 2:
        dtype = value.dtypes.iloc[0] if len(set(value.dtypes)) == 1 else None
    else:
        dtype = value.dtype if isinstance(value, Array | np.ndarray | np.generic) or _is_foreign_array(value) else None
    has_form = isinstance(dtype, np.dtype) and all(type(extent) is int for extent in value.shape)
    return Spec(value.shape, dtype) if has_form else value


def _is_foreign_array(value: Any) -> bool:
    return is_foreign(value) and hasattr(type(value), "dtype")


def specs_of(recorded: Any, reader: Reader) -> Any:
    """The result of a region, with a `Spec` for each array."""

    def described(value: Any) -> Any:
        if is_ref(value, Sort.MADE):
            attributes = attributes_of(value.target_)
            return instance(type(value.target_), attributes, [specs_of(each, reader) for each in attributes.values()])
        if is_ref(value, Sort.LABELLED) and reader.translator is not None:
            return reader.translator.spec_of(value)
        if type(value) is Ref:
            return map_tree(spec_of, actual(value))
        return spec_of(actual(value))

    return map_tree(described, recorded)
