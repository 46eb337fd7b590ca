"""Makes Python's values of the words that a nest leaves behind."""

from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusion._jit.loops.carriers import Carrier, MaybeForm, ScalarForm, TupleForm, ViewForm
from fusion._jit.loops.scalars import CHARACTERS, KINDS, Unset, payload_key
from fusion._jit.loops.views import NEW
from fusion._jit.values import MISSING
from fusion.core.dtypes import DType, HostArray
from fusion.core.nest import word_dtype

Decoder = Callable[[Iterator[Any], "Memories"], Any]


class Memories:
    """The caller's arrays, and copies of the nest's buffers by their addresses. A view is made only once."""

    def __init__(self, arrays: Sequence[HostArray], buffers: dict[int, HostArray]) -> None:
        self.arrays, self.buffers = arrays, buffers
        self._made: dict[tuple[int, ...], HostArray] = {}

    def forget_parts(self) -> None:
        """Those of a new array must be made after it."""
        self._made = {words: array for words, array in self._made.items() if words[2] == NEW}

    def view(self, dtype: DType, words: tuple[int, ...]) -> HostArray:
        base, offset, identity, *rest = words
        if identity > NEW:
            return self.arrays[identity - 1]
        if words not in self._made:
            whole = self.buffers[base].view(dtype) if base in self.buffers else self._given(base, dtype)
            shape, strides = rest[: len(rest) // 2], [dtype.itemsize * each for each in rest[len(rest) // 2 :]]
            first = as_strided(whole, (2,), (offset * dtype.itemsize,), subok=True)[1:]
            self._made[words] = as_strided(first, shape, strides, subok=True)
            if identity == NEW:
                self._made[words] = self.buffers[base] = self._made[words].copy()
        return self._made[words]

    def _given(self, base: int, dtype: DType) -> HostArray:
        return next(each for each in self.arrays if each.dtype == dtype and each.ctypes.data == base)


def _complex(words: Iterator[Any]) -> complex:
    return complex(next(words), next(words))


def _of_scalar(carrier: Carrier) -> Decoder:
    keys = list(carrier.slots)
    texts = carrier.forms.numbers.texts
    others: dict[type, Callable[[Any], Any]] = {
        Unset: lambda _: MISSING,
        NoneType: lambda _: None,
        str: lambda code: chr(code) if code < CHARACTERS else texts[code - CHARACTERS],
    }
    makers = {KINDS.index(kind): others.get(kind, kind) for kind in carrier.kinds}
    places = {KINDS.index(x): -1 if payload_key(x) is None else keys.index(payload_key(x)) for x in carrier.kinds}
    takers: list[Callable[[Any], Any]] = [
        _complex if slot.dtype.kind == "c" else next for slot in carrier.slots.values()
    ]
    if len(makers) == 1:
        (make,) = makers.values()
        return lambda words, _: make(takers[0](words) if keys else None)

    def decode(words: Iterator[Any], memories: Memories) -> Any:
        own = [take(words) for take in takers]
        return makers[own[-1]](own[places[own[-1]]])

    return decode


def decoder_of(carrier: Carrier) -> Decoder:
    """It takes one word for each of the carrier's slots."""
    form, inner, count = carrier.form, [*map(decoder_of, carrier.inner)], len(list(carrier.all_slots))
    match form:
        case ScalarForm():
            return _of_scalar(carrier)
        case ViewForm(dtype):
            return lambda words, memories: memories.view(dtype, tuple(next(words) for _ in range(count)))
        case TupleForm(kind) if kind is list:
            return lambda words, memories: [each(words, memories) for each in inner]
        case TupleForm(kind):
            return lambda words, memories: tuple.__new__(kind, [each(words, memories) for each in inner])
    assert isinstance(form, MaybeForm)

    def decode(words: Iterator[Any], memories: Memories) -> Any:
        own = iter([next(words) for _ in range(count)])
        absence = inner[0](own, memories)
        return inner[1](own, memories) if type(absence) is bool else absence

    return decode


def records_decoder(carrier: Carrier) -> Callable[[HostArray, int], list[Any]]:
    """It takes the bytes of so many records, each with a word for each of the carrier's slots."""
    dtypes = [word_dtype(slot.dtype) for slot in carrier.all_slots]
    record, decode = np.dtype([(f"f{n}", each) for n, each in enumerate(dtypes)]), decoder_of(carrier)
    nothing = Memories((), {})
    is_plain_tuple = getattr(carrier.form, "kind", None) is tuple and all(
        isinstance(x.form, ScalarForm) and x.kinds in ([int], [float]) for x in carrier.inner
    )

    def records(data: HostArray, count: int) -> list[Any]:
        if isinstance(carrier.form, ScalarForm) and len(carrier.kinds) == len(dtypes) == 1 and carrier.kinds != [str]:
            column = np.frombuffer(data, dtypes[0], count).astype(next(carrier.all_slots).dtype)
            return list(column) if issubclass(carrier.kinds[0], np.generic) else column.tolist()
        rows = np.frombuffer(data, record, count).tolist() if dtypes else [()] * count
        if is_plain_tuple:
            return rows
        return [decode(iter(row), nothing) for row in rows]

    return records
