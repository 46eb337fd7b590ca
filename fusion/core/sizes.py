"""Extents, strides and offsets that vary from call to call, while work is recorded, planned or bound.

A `Size` goes wherever an `int` would, and has today's value. Arithmetic on it gives another `Size`. A comparison gives
today's answer, and leaves a condition in its ledger. Any other use *pins* it, which leaves the condition that it has
today's value. So whatever is worked out from sizes holds for all values that meet the conditions.

It cannot be hashed: a dict would take two keys for different without comparing them, and a cache would keep it.
"""

import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from fusion.core.polynomials import Polynomial

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class Unhashable(Exception):
    """A `Size` is part of a key."""


class Arithmetic(Protocol):
    done: dict[Any, Any]  # outcomes, by the template and the operands, in which a size is a tuple of its serial

    def compute(self, template: str, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)`, which the template spells."""

    def decide(self, template: str, function: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
        """Today's outcome of a comparison, which becomes a condition."""


class Size:
    """An integer is a polynomial in unknowns: the variables, and what no polynomial can express. A float is an unknown.

    The `template` of a variable is its name. That of any other unknown spells `function` of its `operands`.
    """

    __slots__ = ("function", "ledger", "operands", "serial", "template", "terms", "today")
    __array_priority__ = 1.0  # so that a NumPy scalar leaves `scalar * size` to us

    def __init__(self, ledger: Arithmetic, serial: int, terms: Polynomial, today: Any) -> None:
        self.ledger = ledger
        self.serial = serial
        self.terms = terms
        self.today = today
        self.template = ""
        self.function: Any = None
        self.operands: tuple[Any, ...] = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.today)

    def __hash__(self) -> int:
        raise Unhashable

    def __bool__(self) -> bool:
        return self.ledger.decide("{} != {}", operator.ne, self, 0)

    def __neg__(self) -> Any:
        return self.ledger.compute("{} * {}", operator.mul, self, -1)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        if type(self.today) is float:
            return self.ledger.compute("abs({})", abs, self)
        return -self if self.ledger.decide("{} < {}", operator.lt, self, 0) else self

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(pinned(self), dtype)


_NUMBERS = (int, bool, float, Size)


def _binary(sign: str, function: Callable[[Any, Any], Any], compares: bool, reflected: bool = False) -> Any:
    template = f"{{}} {sign} {{}}"

    def method(self: Size, other: Any) -> Any:
        operands, kind = (other, self) if reflected else (self, other), type(other)
        if kind is int or (kind is Size and other.ledger is self.ledger):  # most are repeats
            own, others = (self.serial,), other if kind is int else (other.serial,)
            known = self.ledger.done.get((template, others, own) if reflected else (template, own, others))
            if known is not None:
                return known
        if kind in _NUMBERS and function is not operator.pow:  # whose type depends on the values
            return (self.ledger.decide if compares else self.ledger.compute)(template, function, *operands)
        is_stand_in = hasattr(type(other), "__array_ufunc__") or hasattr(type(other), "__array_priority__")
        if (compares and (other is None or type(other) in (str, tuple))) or (
            is_stand_in and not issubclass(type(other), np.ndarray | np.generic | Size)
        ):
            return NotImplemented
        return function(*(pinned(each) if type(each) is Size else each for each in operands))

    return method


def _unary(name: str) -> Any:
    function = operator.methodcaller(name)
    keeps_integers = name != "bit_length"
    return lambda self: (
        self if keeps_integers and type(self.today) is int else self.ledger.compute(f"{{}}.{name}()", function, self)
    )


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(pinned(self), *args)


_SIGNS = "add + sub - mul * truediv / floordiv // mod % pow ** and & or | xor ^ lshift << rshift >>"
for _name, _sign in zip(_SIGNS.split()[::2], _SIGNS.split()[1::2], strict=True):
    setattr(Size, f"__{_name}__", _binary(_sign, getattr(operator, f"__{_name}__"), False))
    setattr(Size, f"__r{_name}__", _binary(_sign, getattr(operator, f"__{_name}__"), False, reflected=True))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Size, f"__{_name}__", _binary(_sign, getattr(operator, _name), True))
for _name in ("__ceil__", "__floor__", "__trunc__", "bit_length"):
    setattr(Size, _name, _unary(_name))
for _function in (int, float, complex, operator.index, operator.invert, round, str, repr, format):
    setattr(Size, f"__{_function.__name__}__", _pinning(_function))


def holds(comparison: bool) -> None:
    """For a comparison that is known to hold today, and is made for the condition that it leaves."""
    assert comparison


def as_index(value: Any) -> int:
    """As `operator.index`, but a size stays one."""
    return value if type(value) is Size and type(value.today) is int else operator.index(value)  # type: ignore[return-value]


def _extreme(builtin: Any, template: str) -> Any:
    def extreme(*values: Any) -> Any:
        if Size not in map(type, values):
            return builtin(values)
        sizes, numbers = ([each for each in values if (type(each) is Size) == wanted] for wanted in (True, False))
        combine = functools.partial(sizes[0].ledger.compute, template, builtin)
        return functools.reduce(combine, [*sizes, builtin(numbers)] if numbers else sizes)

    return extreme


# As `min` and `max` of their arguments, but leaving no condition on which one that is.
least: Callable[..., Any] = _extreme(min, "{0} if {0} < {1} else {1}")
most: Callable[..., Any] = _extreme(max, "{0} if {0} > {1} else {1}")


@dataclasses.dataclass(frozen=True, slots=True)
class Later:
    """A call that is made once the sizes in its arguments have their values."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


def later(function: Callable[..., Value], *args: Any) -> Value:
    """`function(*args)`, or a `Later` in its place, which can only be returned or given to `later` again."""
    return Later(function, args) if varies(args) else function(*args)  # type: ignore[return-value]


def packed_words(code: str, words: Sequence[int]) -> bytes:
    """The words as `struct` packs them by this code; `later`, if some are sizes."""
    if Size not in map(type, words):
        return _pack(struct.Struct(f"={len(words)}{code}"), *words)
    pieces: list[Any] = []
    start = 0
    for position in (n for n, word in enumerate(words) if type(word) is Size):  # type: ignore[comparison-overlap]
        pieces += [packed_words(code, words[start:position]), words[position]]
        start = position + 1
    pieces = [each for each in (*pieces, packed_words(code, words[start:])) if type(each) is Size or each]
    layout = "".join(code if type(each) is Size else f"{len(each)}s" for each in pieces)
    return later(_pack, struct.Struct(f"={layout}"), *pieces)


def _pack(layout: struct.Struct, *pieces: Any) -> bytes:
    try:
        return layout.pack(*pieces)
    except struct.error:
        raise ValueError("an array, or the padded image of a convolution, is too big to address") from None


@functools.lru_cache(maxsize=1024)
def _holds_sizes(kind: Any) -> bool:
    """Sizes are looked for only in tuples, and in our own named tuples and frozen dataclasses."""
    is_record = issubclass(kind, tuple) or ("__dataclass_params__" in vars(kind) and kind.__dataclass_params__.frozen)
    return kind is tuple or (is_record and kind.__module__.startswith("fusion."))


def parts_of(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple) else [getattr(value, name) for name in value.__dataclass_fields__]


def varies(value: Any) -> bool:
    """Whether it is a size or holds one."""
    kind: Any = type(value)
    if kind is int or kind is Size or not _holds_sizes(kind):
        return kind is Size
    try:
        hash(value)  # far quicker than a walk
    except Unhashable:
        return True
    except TypeError:
        return any(map(varies, parts_of(value)))
    return False


def sizes_in(value: Any) -> Iterator[Size]:
    if type(value) is Size:
        yield value
    elif varies(value):
        for part in parts_of(value):
            yield from sizes_in(part)


def map_sizes(function: Callable[[Size], Any], value: Value) -> Value:
    kind: Any = type(value)
    if kind is Size:
        return function(value)  # type: ignore[arg-type,no-any-return]
    if not varies(value):
        return value
    parts = [map_sizes(function, part) for part in parts_of(value)]
    return tuple(parts) if kind is tuple else kind(*parts)  # type: ignore[return-value]


def today(value: Value) -> Value:
    """With today's values, for a use on which no answer depends."""
    return value if type(value) is int else map_sizes(operator.attrgetter("today"), value)


def _pin(size: Size) -> Any:
    size.ledger.decide("{} == {}", operator.eq, size, size.today)
    return size.today


def pinned(value: Value) -> Value:
    """With today's values, for any use."""
    return map_sizes(_pin, value)


def spelling(value: Any) -> Hashable:
    """A key that is equal only for values that are equal whatever the variables are."""
    return map_sizes(lambda size: (Size, size.serial), value)  # type: ignore[no-any-return]


def same(first: Any, second: Any) -> bool:
    """As `==` on tuples, but leaving no condition if they differ in what is fixed, and else at most one if they do."""
    try:
        return first is second or (hash(first) == hash(second) and bool(first == second))
    except Unhashable:
        pairs: list[tuple[Any, Any]] = []
    if not _may_be_same(first, second, pairs):
        return False
    return all(a == b for a, b in sorted(pairs, key=lambda pair: today(pair[0]) == today(pair[1])))


def _may_be_same(first: Any, second: Any, pairs: list[tuple[Any, Any]]) -> bool:
    """Compares what is fixed, and adds the rest to `pairs`."""
    if type(first) is Size or type(second) is Size:
        pairs.append((first, second))
        return True
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(_may_be_same(*pair, pairs) for pair in zip(first, second, strict=True))
    return bool(first == second)


class Keys:
    """Stands in for hashing values that may hold sizes. Equal values of one scope get one key."""

    def __init__(self) -> None:
        self._plain: dict[Hashable, dict[Any, None]] = {}
        self._sized: dict[Hashable, dict[Hashable, tuple[Any, Hashable]]] = {}  # by spelling: the value and its key

    def __call__(self, value: Any, scope: Hashable = None) -> Hashable:
        if scope not in self._sized:
            try:
                self._plain.setdefault(scope, {})[value] = None
                return value  # type: ignore[no-any-return]
            except Unhashable:
                self._sized[scope] = {each: (each, each) for each in self._plain[scope]}
        known, own = self._sized[scope], spelling(value)
        if own not in known:
            known[own] = value, next((key for other, key in known.values() if same(value, other)), own)
        return known[own][1]


def distinct(values: Sequence[Any]) -> int:
    """How many different ones there are."""
    return len(set(map(Keys(), values)))


def cached(maxsize: int) -> Callable[[Function], Function]:
    """As `functools.lru_cache`, for the calls whose arguments hold no size."""

    def decorate(function: Any) -> Any:
        remembering = functools.lru_cache(maxsize)(function)

        @functools.wraps(function)
        def either(*args: Any) -> Any:
            try:
                return remembering(*args)
            except Unhashable:
                pass
            return function(*args)

        return either

    return decorate
