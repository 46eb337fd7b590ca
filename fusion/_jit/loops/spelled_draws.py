"""The methods of NumPy's random generators, in the manner of `spelled.py`. Each draws just what NumPy does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._jit.loops import streams

DRAWS: dict[str, Any] = {}  # by qualified name

# The recorder gives them their first argument.
_drawn: Any = streams.drawn
_spare_of: Any = streams.spare_of
_LEAST_LONG, _MOST_LONG = np.iinfo(np.long).min, np.iinfo(np.long).max


def _spells(new: str = "", old: str = "") -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        DRAWS.update({f"Generator.{name}": function for name in new.split()})
        DRAWS.update({f"RandomState.{name}": function for name in old.split()})
        return function

    return register


def method_of(owner: Any, name: str) -> Any:
    """NumPy's own, if this is one of its generators and that method is spelled here."""
    kind = type(owner)
    is_spelled = kind.__module__.startswith("numpy.random.") and f"{kind.__name__}.{name}" in DRAWS
    return getattr(kind, name) if is_spelled else None


def _sized(size: Any, dtype: Any, draw: Any, *args: Any) -> Any:
    if size is None:
        return draw(*args)
    made = np.empty(size, dtype)
    flat = made.reshape(-1)
    for n in range(len(flat)):
        flat[n] = draw(*args)
    return made


def _floats(stream: Any, name: str, size: Any, *args: Any) -> Any:
    return _sized(size, float, _drawn, stream, name, float, *args)


def _standard(stream: Any, name: str, all_at_once: str, size: Any) -> Any:
    if size is None:
        return _drawn(stream, name, float)
    made = np.empty(size)
    _drawn(stream, all_at_once, int, made.size, made)
    return made


def _scale(value: Any) -> Any:
    if math.copysign(1.0, value := float(value)) < 0:
        raise ValueError
    return value


@_spells("random", "random random_sample")
def _random(stream: Any, size: Any = None) -> Any:
    return _standard(stream, "standard_uniform", "standard_uniform_fill", size)


@_spells(old="rand")
def _rand(stream: Any, *shape: Any) -> Any:
    return _random(stream, shape or None)


@_spells("uniform", "uniform")
def _uniform(stream: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    if not math.isfinite(width := _scale(float(high) - float(low))):
        raise OverflowError
    return _floats(stream, "uniform", size, float(low), width)


@_spells("standard_normal")
def _standard_normal(stream: Any, size: Any = None) -> Any:
    return _standard(stream, "standard_normal", "standard_normal_fill", size)


@_spells("normal")
def _normal(stream: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _floats(stream, "normal", size, float(loc), _scale(scale))


@_spells("lognormal")
def _lognormal(stream: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _floats(stream, "lognormal", size, float(mean), _scale(sigma))


@_spells("exponential")
def _exponential(stream: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _floats(stream, "exponential", size, _scale(scale))


@_spells("gamma")
def _gamma(stream: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _floats(stream, "gamma", size, _scale(shape), _scale(scale))


@_spells("beta")
def _beta(stream: Any, a: Any, b: Any, size: Any = None) -> Any:
    if not (a > 0 and b > 0):
        raise ValueError
    return _floats(stream, "beta", size, float(a), float(b))


@_spells("poisson")
def _poisson(stream: Any, lam: Any = 1.0, size: Any = None) -> Any:
    if not 0 <= lam < 1e18:
        raise ValueError
    return _sized(size, np.int64, _drawn, stream, "poisson", int, float(lam))


def _polar(stream: Any) -> Any:
    """Marsaglia's method."""
    spare = _spare_of(stream)
    if spare[0]:
        kept, spare[0], spare[1] = float(spare[1]), 0.0, 0.0
        return kept
    x = y = square = 0.0
    while square >= 1.0 or square == 0.0:
        x, y = 2.0 * _random(stream) - 1.0, 2.0 * _random(stream) - 1.0
        square = x * x + y * y
    factor = float(np.sqrt(-2.0 * np.log(square) / square))
    spare[0], spare[1] = 1.0, factor * x
    return factor * y


def _shifted(stream: Any, loc: Any, scale: Any) -> Any:
    return loc + scale * _polar(stream)


@_spells(old="standard_normal")
def _old_standard_normal(stream: Any, size: Any = None) -> Any:
    return _sized(size, float, _polar, stream)


@_spells(old="randn")
def _randn(stream: Any, *shape: Any) -> Any:
    return _old_standard_normal(stream, shape or None)


@_spells(old="normal")
def _old_normal(stream: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _sized(size, float, _shifted, stream, float(loc), _scale(scale))


def _by_inversion(stream: Any, scale: Any) -> Any:
    return scale * -float(np.log(1.0 - _random(stream)))


@_spells(old="exponential")
def _old_exponential(stream: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _sized(size, float, _by_inversion, stream, _scale(scale))


def _bounds(low: Any, high: Any, endpoint: Any, least: int, most: int) -> Any:
    """The first integer, and how many follow it."""
    first = 0 if high is None else low.__index__()
    last = (low if high is None else high).__index__() - (0 if endpoint else 1)
    if not least <= first <= last <= most or last - first > 2**62:
        raise ValueError
    return first, last - first


def _whole(stream: Any, size: Any, is_masked: int, first: Any, others: Any) -> Any:
    if size is not None:
        made = np.empty(size, np.int64)
        _drawn(stream, "bounded_uint64_fill", int, first, others, made.size, is_masked, made)
        return made
    mask = others
    for shift in (1, 2, 4, 8, 16, 32):
        mask |= mask >> shift
    return _drawn(stream, "bounded_uint64", int, first, others, mask, is_masked)


@_spells("integers")
def _integers(stream: Any, low: Any, high: Any = None, size: Any = None, *, endpoint: Any = False) -> Any:
    made = _whole(stream, size, 0, *_bounds(low, high, endpoint, -(2**63), 2**63 - 1))
    return np.int64(made) if size is None else made


@_spells(old="randint")
def _randint(stream: Any, low: Any, high: Any = None, size: Any = None) -> Any:
    made = _whole(stream, size, 1, *_bounds(low, high, False, _LEAST_LONG, _MOST_LONG))
    return made if size is None or made.dtype == np.long else made.astype(np.long)


def _by_weight(stream: Any, totals: Any) -> Any:
    return int(np.searchsorted(totals, _random(stream), "right"))


def _chosen(stream: Any, among: Any, dtype: Any, a: Any, size: Any, replace: Any, p: Any) -> Any:
    is_count = not isinstance(a, (np.ndarray, list, tuple))
    (count,) = (a.__index__(),) if is_count else (a := np.asarray(a)).shape
    if not replace or count < 1:
        raise ValueError
    if p is None:
        place = among(stream, count, None, size)
    else:
        weights = np.asarray(p).astype(float)
        totals = weights.cumsum()
        if len(totals) != count or not (weights.min() >= 0 and abs(totals[-1] - 1) < 1e-8):
            raise ValueError
        place = _sized(size, dtype, _by_weight, stream, totals / totals[-1])
    return a[place] if not is_count else int(place) if size is None else place


@_spells("choice")
def _choice(stream: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    return _chosen(stream, _integers, np.int64, a, size, replace, p)


@_spells(old="choice")
def _old_choice(stream: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    return _chosen(stream, _randint, np.long, a, size, replace, p)


@_spells("shuffle", "shuffle")
def _shuffle(stream: Any, x: Any) -> None:
    (count,) = x.shape
    for n in range(count - 1, 0, -1):
        other = _drawn(stream, "interval", int, n)
        x[n], x[other] = x[other], x[n]


@_spells("permutation", "permutation")
def _permutation(stream: Any, x: Any) -> Any:
    items = x.copy() if isinstance(x, np.ndarray) else np.arange(x.__index__())
    _shuffle(stream, items)
    return items
