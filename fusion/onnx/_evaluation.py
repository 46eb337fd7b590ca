"""Evaluates one node. Arithmetic on shapes is done by NumPy while a region is recorded, on sizes that may vary.

A value is an `Array`, a `QArray` that stands for its real values, or an `ndarray`. The last has the dtype object if it
is a tensor of int64 with such sizes in it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.bfloat16 import in_float32
from fusion._array.operands import as_array, elementwise
from fusion._array.qarray import QArray
from fusion._array.recording import process_wide
from fusion._array.trace import active
from fusion.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, HostArray, Shape
from fusion.core.graph import GUARDED
from fusion.core.sizes import Size, pinned
from fusion.onnx._graph import ModelNode
from fusion.onnx._registry import Form, Trait

ON_HOST = (Form.VALUES, Form.SIZES, Form.NUMBER)
_HOLD_SIZES = (INT32, FLOAT32, FLOAT64)


def of_sizes(items: Iterable[Any], shape: Shape | None = None) -> HostArray:
    """The tensor of these integers."""
    items = list(items)
    values = np.empty(len(items), object if Size in map(type, items) else INT64)
    for n, item in enumerate(items):
        values[n] = item
    return values if shape is None else values.reshape(shape)


class CastSizes(NamedTuple):
    """Sizes that were cast to another dtype, which holds them exactly. Only some uses need them fixed."""

    sizes: HostArray
    dtype: DType

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes.shape)


def has_sizes(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.hasobject


def _fixed(value: Any) -> Any:
    if type(value) is CastSizes:
        return _fixed(value.sizes).astype(value.dtype)
    return of_sizes(map(pinned, value.flat), value.shape) if has_sizes(value) else value


def scalar_of(number: Any, dtype: DType) -> Any:
    """A size stays free to vary."""
    return elementwise(lambda node: node, [number], [dtype], scalar=False)


def on_device(value: Any) -> Array:
    if type(value) is CastSizes:
        return as_array(on_device(value.sizes).astype(value.dtype))
    if not has_sizes(value):
        return as_array(value)
    items = [scalar_of(item, INT64) for item in value.flat]
    return as_array((items[0] if len(items) == 1 else np.stack(items)).reshape(value.shape))


def _settled(value: Any) -> Any:
    if isinstance(value, Array | QArray) or value is None:
        return value
    if type(value) in (int, Size):  # all that is left of an array of objects without axes
        return of_sizes([value], ())
    return of_sizes(value.flat, value.shape) if has_sizes(value) else np.asarray(value)


def _for_kernels(value: Any, form: Form) -> Any:
    if form is Form.KNOWN and type(value) is np.ndarray and not has_sizes(value):
        return value
    return value if form is Form.CODED and type(value) is QArray else on_device(value)


def _operands(node: ModelNode, values: Sequence[Any], in_numpy: bool) -> list[Any]:
    given = [(value, form) for value, (_, form) in zip(values, node.forms, strict=True) if value is not None]
    data = [value for value, form in given if form not in ON_HOST]
    has_sized_shape = any(
        has_sizes(value) or type(value) is CastSizes for value, form in given if form in (Form.SIZES, Form.NUMBER)
    )
    keeps_sizes = node.has(Trait.ON_SIZES) and node.attributes.get("to", INT64) == INT64
    is_free = not has_sized_shape and not node.has(Trait.GROWS) and (keeps_sizes or not any(map(has_sizes, data)))
    in_numpy = in_numpy or (is_free and all(type(value) is np.ndarray for value in data))

    def operand(value: Any, form: Form) -> Any:
        if value is None or node.has(Trait.MEASURES):
            return value
        if type(value) is CastSizes and form is Form.NUMBER:
            return value.sizes.item(), value.dtype
        if type(value) is CastSizes and (in_numpy or form in ON_HOST):
            value = _fixed(value)
        if form in ON_HOST:
            numbers = np.asarray(_fixed(value) if form is Form.VALUES or in_numpy else value)
            return (
                (numbers.item(), INT64 if has_sizes(numbers) else numbers.dtype)
                if form is Form.NUMBER
                else numbers.tolist()
            )
        if not in_numpy:
            return _for_kernels(value, form)
        return value if keeps_sizes else _fixed(value)

    return [operand(value, form) for value, (_, form) in zip(values, node.forms, strict=True)]


def results(node: ModelNode, operands: Sequence[Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Those that have names. An error says which node it is from."""
    function = node.operator.function
    try:
        outcome = (function if node.has(Trait.ANY_DTYPE) else partial(in_float32, function))(*operands, **attributes)
        outcomes = outcome if isinstance(outcome, tuple | list) else [outcome]
        if active.get() is None:  # an index out of bounds would else be raised by whichever node made the work run
            unchecked = [each._storage for each in outcomes if isinstance(each, Array) and each._node.flags & GUARDED]
            process_wide.evaluate(unchecked)
    except Exception as error:
        if not getattr(error, "__notes__", None):
            error.add_note(f"in {node}")
        raise
    if any(node.outputs[len(outcomes) :]):
        raise ValueError(f"{node} has {len(node.outputs)} outputs, but gives {len(outcomes)}")
    return {name: _settled(value) for name, value in zip(node.outputs, outcomes, strict=False) if name}


def evaluate(node: ModelNode, values: Sequence[Any], in_numpy: bool) -> dict[str, Any]:
    """With `in_numpy` no input is on a device, and the results are wanted at once, even if that fixes a size."""
    is_cast = in_numpy and node.op_type == "Cast" and has_sizes(values[0]) and node.attributes["to"] in _HOLD_SIZES
    if is_cast and all(abs(each) <= 2**24 for each in values[0].flat):
        return {node.outputs[0]: CastSizes(values[0], node.attributes["to"])}
    found = results(node, _operands(node, values, in_numpy), node.attributes)
    return {name: np.asarray(x) if in_numpy and isinstance(x, Array) else x for name, x in found.items()}
