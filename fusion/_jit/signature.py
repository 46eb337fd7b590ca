"""What a trace may depend on in a value, as a key; the arrays and numbers in it are gathered on the side."""

import dataclasses
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.operands import PLAIN_ARRAYS
from fusion._array.varying import NUMBERS, number_key
from fusion.core.dtypes import DType, Shape

DEEPEST = 32  # containers inside containers
ALIGNED_AND_WRITEABLE = 0x500  # in `ndarray.flags.num`
# Hashable values that are equal only if they act alike. `QParams` joins them.
IMMUTABLE: set[type] = {int, bool, str, bytes, types.NoneType, types.EllipsisType}


@dataclasses.dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of an array, without its data."""

    __module__ = "fusion"
    shape: Shape
    dtype: DType

    def __init__(self, shape: Any, dtype: Any) -> None:
        object.__setattr__(self, "shape", np.broadcast_shapes(shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))


class Container(NamedTuple):
    """How to take a value apart, and how to put one like it together."""

    labels: Callable[[Any], Any]
    items: Callable[[Any], list[Any]]
    build: Callable[[type, Any, list[Any]], Any]


def _attributes(value: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value)]
    declared = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return declared | getattr(value, "__dict__", {})


def _instance(kind: type, names: Any, items: list[Any]) -> Any:
    instance: Any = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


_SEQUENCE = Container(len, list, lambda kind, _, items: kind(items))
_NAMED_TUPLE = Container(len, list, lambda kind, _, items: tuple.__new__(kind, items))
_DICT = Container(tuple, lambda value: [*value.values()], lambda kind, keys, items: kind(zip(keys, items, strict=True)))
_DATACLASS = Container(lambda value: tuple(_attributes(value)), lambda value: [*_attributes(value).values()], _instance)

# Further types that hold arrays, such as `QArray`.
CONTAINERS: dict[type, Container] = {tuple: _SEQUENCE, list: _SEQUENCE, dict: _DICT, OrderedDict: _DICT}


def container_of(kind: Any) -> Container | None:
    if kind in CONTAINERS or kind in IMMUTABLE:
        return CONTAINERS.get(kind)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _NAMED_TUPLE
    plain = hasattr(kind, "__dataclass_fields__") and kind is not Spec and kind.__new__ is object.__new__
    return _DATACLASS if plain else None


class Identity:
    """A key that is equal only for the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.value is self.value


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Any:
    """The form of a value. Its arrays, numbers and containers are added to `leaves`, each container before what it
    holds. Of a number, the form has only the type."""
    kind = type(value)
    if kind in PLAIN_ARRAYS:
        leaves.append(value)
        return value.shape, value.strides, value.dtype, value.flags.num & ALIGNED_AND_WRITEABLE
    if kind in NUMBERS:
        leaves.append(value)
        return kind
    if kind in IMMUTABLE:
        return kind, value
    if issubclass(kind, Array):
        leaves.append(value)
        return array_key(value)
    if issubclass(kind, np.number | np.bool_):
        return kind, value.dtype, value.tobytes()  # the dtype holds the unit of a timedelta
    if (container := container_of(kind)) is not None and depth < DEEPEST:
        leaves.append(value)
        labels = container.labels(value)
        if container is _DICT and not all(type(label) is str for label in labels):
            labels = key_of(labels, depth + 1)
        return kind, labels, *[flatten(item, leaves, depth + 1) for item in container.items(value)]
    if kind is types.MethodType:
        return kind, Identity(value.__func__), Identity(value.__self__)
    if kind in (slice, range, complex):
        return kind, repr(value)
    if is_plain_set(value):
        return kind, *[(type(item), item) for item in value]
    if kind is Spec:
        leaves.append(value)
        return kind, value
    return Identity(value)


def number_keys(leaves: list[Any], varying: Collection[int] = ()) -> tuple[Hashable, ...]:
    """The keys of the numbers among the leaves, but for those at the positions `varying`."""
    return tuple([number_key(leaf) for n, leaf in enumerate(leaves) if type(leaf) in NUMBERS and n not in varying])


def key_of(value: Any, depth: int = 0) -> Hashable:
    """The form of a value, with its numbers."""
    leaves: list[Any] = []
    return flatten(value, leaves, depth), number_keys(leaves)


def flatten_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """The form of a call's arguments, and their leaves."""
    leaves: list[Any] = []
    return (len(args), *[flatten(each, leaves) for each in ((*args, kwargs) if kwargs else args)]), leaves


def is_plain_set(value: Any) -> bool:
    return type(value) in (set, frozenset) and all(type(item) in IMMUTABLE for item in value)


def array_key(array: Array) -> Any:
    storage = array._storage
    if storage.node.op != "buffer":
        storage.recording.evaluate([storage])
    node = storage.node
    where = storage.placement, node.attribute.backend
    return array._layout, node.size, node.dtype, where, array._role is Role.ARRAY, array._writeable, array._is_scalar


def map_tree(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """The value with `function` applied to all that is not a container. What holds no change is not copied."""
    container = container_of(type(value))
    if container is None or depth >= DEEPEST:
        return function(value)
    items = container.items(value)
    mapped = [map_tree(function, item, depth + 1) for item in items]
    if all(new is old for new, old in zip(mapped, items, strict=True)):
        return value
    return container.build(type(value), container.labels(value), mapped)


def leaves_of(value: Any) -> list[Any]:
    """All in the value that is not a container."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_tree(note, value)
    return found
