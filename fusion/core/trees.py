"""The forms of arrays, and the trees of containers that arguments and results come in."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fusion.core.dtypes import DType, Shape

NUMBERS = frozenset({int, float, complex, *(np.dtype(code).type for code in "bhilqBHILQefdFD")})
_DEEPEST = 32  # containers inside containers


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


def instance(kind: type, names: Any, items: list[Any]) -> Any:
    """An object with these attributes. None of its class's code runs."""
    made: Any = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(made, name, item)
    return made


_SEQUENCE = Container(len, list, lambda kind, _, items: kind(items))
_NAMED_TUPLE = Container(len, list, lambda kind, _, items: tuple.__new__(kind, items))
_DICT = Container(tuple, lambda value: [*value.values()], lambda kind, keys, items: kind(zip(keys, items, strict=True)))
_DATACLASS = Container(lambda value: tuple(_attributes(value)), lambda value: [*_attributes(value).values()], instance)

# Further types that hold arrays, such as `QArray`.
CONTAINERS: dict[type, Container] = {tuple: _SEQUENCE, list: _SEQUENCE, dict: _DICT, OrderedDict: _DICT}


def is_number_type(kind: type) -> bool:
    return kind in NUMBERS or (kind.__name__ == "bfloat16" and issubclass(kind, np.generic))


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def container_of(kind: Any) -> Container | None:
    if kind in CONTAINERS or kind in NUMBERS:
        return CONTAINERS.get(kind)
    if is_named_tuple(kind):
        return _NAMED_TUPLE
    plain = hasattr(kind, "__dataclass_fields__") and kind is not Spec and kind.__new__ is object.__new__
    return _DATACLASS if plain else None


def number_key(value: Any) -> Hashable:
    """Equal for numbers of one type that act alike: 0.0 differs from -0.0, and NaN equals itself."""
    if type(value) is complex:
        return value.real.hex(), value.imag.hex()
    key: Hashable = value.hex() if type(value) is float else value.tobytes() if isinstance(value, np.generic) else value
    return key


def key_of(value: Any) -> Hashable:
    """Equal for immutable values that act alike. Unlike with `==`, 1 differs from 1.0, and 0.0 from -0.0."""
    kind: Any = type(value)
    if kind in NUMBERS:
        return kind, number_key(value)
    if kind in (tuple, list, frozenset):
        return kind, *map(key_of, value)
    return kind, (repr(value) if kind in (slice, range) or issubclass(kind, complex | np.generic) else value)


def map_tree(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """The value with `function` applied to all that is not a container. What holds no change is not copied."""
    container = container_of(type(value))
    if container is None or depth >= _DEEPEST:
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
