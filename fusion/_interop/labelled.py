"""What a region knows of a Series, a DataFrame, a DataArray or a Dask array: its data, and apart from that its labels.

The library itself works out the names, attributes, dimensions and dtype of each result, on *samples* of one element.
A replay remembers what it said for each set of samples, and so asks again only when a name or an attribute changes.
"""

import datetime
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion._jit import purity
from fusion._jit.trials import try_out
from fusion.core.trees import key_of

_MOST_SAMPLES = 1024
_LARGEST_ATTRIBUTE = 4096  # elements


class Declined(Exception):
    """Raised, with the reason, for an operation that is left to the library."""


class Held(NamedTuple):
    """A variable of the replay, and today's value."""

    text: str
    today: Any


class Sample:
    """Equal only to itself, which makes it a quick key."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(eq=False)
class Labelled:
    """`library` is one of the `for_` modules. `data` is an `Array`, or a `Term` if it is Dask's.

    `owners` has where each index or coordinate is found. One that `is_shared` has given its data away.
    """

    library: Any
    data: Any
    dims: tuple[Any, ...]
    shape: tuple[Any, ...]
    sample: Held
    owners: dict[Any, Held]
    is_shared: bool = False


_samples: dict[Hashable, Sample] = {}


def sample_for(key: Hashable, make: Callable[[], Any]) -> Sample:
    if (found := _samples.get(key)) is None:
        if len(_samples) > _MOST_SAMPLES:
            _samples.clear()
        found = _samples[key] = Sample(make())
    return found


def frozen(value: Any) -> Hashable:
    """A key for a name or for attributes."""
    kind = type(value)
    if kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if kind is dict:
        return kind, *[(frozen(key), frozen(each)) for key, each in value.items()]
    if kind in (list, tuple):
        return kind, *map(frozen, value)
    if kind is np.ndarray and value.size <= _LARGEST_ATTRIBUTE and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return repr(value), str(getattr(value, "unit", None))
    if not purity.is_constant(value):
        raise Declined(f"a {kind.__name__} is among its names or attributes")
    return key_of(value)


class Derivation:
    """One operation on samples. `operands` has the others, and the class `Sample` in the place of each of those."""

    def __init__(self, function: Callable[..., Any], operands: list[Any], keywords: tuple[str, ...]) -> None:
        self._function, self._operands, self._keywords = function, operands, keywords
        self._known: dict[tuple[Sample, ...], Sample] = {}

    def __call__(self, *samples: Sample) -> Sample:
        if (found := self._known.get(samples)) is None:
            if len(self._known) > _MOST_SAMPLES:
                self._known.clear()
            values = (each.value for each in samples)
            given = [next(values) if each is Sample else each for each in self._operands]
            found = self._known[samples] = Sample(quietly(self._function, given, self._keywords))
        return found


def split_keywords(operands: list[Any], keywords: tuple[str, ...]) -> tuple[list[Any], dict[str, Any]]:
    """The last operands go by `keywords`."""
    count = len(operands) - len(keywords)
    return operands[:count], dict(zip(keywords, operands[count:], strict=True))


def quietly(function: Callable[..., Any], operands: list[Any], keywords: tuple[str, ...]) -> Any:
    """A call on made-up values."""
    with np.errstate(all="ignore"):
        return try_out(function, *split_keywords(operands, keywords))
