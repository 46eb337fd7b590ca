"""Takes variables through the points where paths meet: the end of a branch, the start of a round, the end of a nest.

A *form* says what a variable may hold there, and a `Carrier` has the slots for any value of that form.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from fusion._jit.loops.bounds import Limits
from fusion._jit.loops.integers import SMALL_STEP, UNREACHED, dtype_for, rung
from fusion._jit.loops.scalars import KINDS, Dynamic, Number, Scalar, Scalars, Unset, payload_key
from fusion._jit.loops.views import LONGEST_AXIS, View
from fusion._jit.values import MISSING
from fusion.core.dtypes import INT64, DType
from fusion.core.nest import Origin, Roots, Slot, Value
from fusion.core.trees import is_named_tuple

ABSENT = frozenset({Unset, NoneType})


class Mixed(Dynamic):
    """Stands for values that no one form describes. It can be overwritten, and nothing else."""


MIXED = Mixed()


class Maybe(Dynamic):
    """An array or a tuple, or None, or no value. `absence` is a bool if it is there."""

    def __init__(self, absence: Scalar, value: Any) -> None:
        self.absence, self.value = absence, value


@dataclass(frozen=True)
class ScalarForm:
    kinds: frozenset[type]
    interval: tuple[int, int] | None = None  # of a Python integer


@dataclass(frozen=True)
class ViewForm:
    """`varying` are the positions, among `parts_of` a view, of those that are not the same on all paths."""

    dtype: DType
    ndim: int
    kind: type | None
    roots: Roots
    writeable: bool
    varying: frozenset[int]


@dataclass(frozen=True)
class TupleForm:
    kind: type
    items: tuple["Form", ...]


@dataclass(frozen=True)
class MaybeForm:
    absence: ScalarForm
    present: "Form"


Form = ScalarForm | ViewForm | TupleForm | MaybeForm | None  # None is that of `MIXED`


def parts_of(view: View) -> list[Value]:
    return [view.base, view.offset, view.identity, *view.shape, *view.strides]


def is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list) or is_named_tuple(type(value))


def present(value: Any) -> Any:
    return value.value if type(value) is Maybe else value


def _is_absent(form: Form) -> bool:
    return isinstance(form, ScalarForm) and form.kinds <= ABSENT


def union(first: Form, second: Form) -> Form:
    match first, second:
        case ScalarForm(), ScalarForm():
            # A case that does not apply holds 0.
            ends = [end for each in (first, second) for end in each.interval or (0, 0)]
            kinds = first.kinds | second.kinds
            return ScalarForm(kinds, (min(ends), max(ends)) if int in kinds else None)
        case ViewForm(), ViewForm() if (first.dtype, first.ndim, first.kind) == (
            second.dtype,
            second.ndim,
            second.kind,
        ):
            roots, varying = first.roots | second.roots, first.varying | second.varying
            writeable = first.writeable and second.writeable
            return dataclasses.replace(first, roots=roots, writeable=writeable, varying=varying)
        case TupleForm(), TupleForm() if (first.kind, len(first.items)) == (second.kind, len(second.items)):
            items = tuple(map(union, first.items, second.items))
            return None if None in items else TupleForm(first.kind, items)
    both = first, second
    if None in both or not any(_is_absent(each) or isinstance(each, MaybeForm) for each in both):
        return None
    absences = [x.absence if isinstance(x, MaybeForm) else x if _is_absent(x) else None for x in both]
    kinds = frozenset({bool}).union(*(each.kinds for each in absences if isinstance(each, ScalarForm)))
    inner = functools.reduce(union, [x.present if isinstance(x, MaybeForm) else x for x in both if not _is_absent(x)])
    return MaybeForm(ScalarForm(kinds), inner) if isinstance(inner, ViewForm | TupleForm) else None


def widened(form: Form, earlier: Form = None) -> Form:
    """With each interval on the ladder. One that has crept just beyond the `earlier` form's is that of a count."""
    match form:
        case ScalarForm(kinds, (low, high)):
            before = earlier.interval if isinstance(earlier, ScalarForm) and earlier.interval else (low, high)
            low = min(low, -UNREACHED) if 0 < before[0] - low <= SMALL_STEP else low
            high = max(high, UNREACHED) if 0 < high - before[1] <= SMALL_STEP else high
            return ScalarForm(kinds, rung(low, high))
        case TupleForm(kind, items):
            return TupleForm(kind, tuple(map(widened, items)))
        case MaybeForm(absence, inner):
            return MaybeForm(absence, widened(inner))
    return form


class Forms:
    """`as_scalar` gives None for what is no number."""

    def __init__(self, numbers: Scalars, as_scalar: Callable[[Any], Scalar | None]) -> None:
        self.numbers, self.as_scalar = numbers, as_scalar
        self.builder, self.integers = numbers.builder, numbers.integers
        self.carried: set[int] = set()  # the roots of the arrays that carriers have been given

    def of(self, value: Any, model: Any = None, since: float = 0) -> Form:
        """The parts of an array do not vary if they equal the model's, and those are older than `since`."""
        model = present(model)
        if type(value) is Maybe:
            absence = self.of(value.absence)
            assert isinstance(absence, ScalarForm)
            return MaybeForm(absence, self.of(value.value, model, since))
        if type(value) is View:
            parts = parts_of(value)
            is_like = type(model) is View and len(model.shape) == len(value.shape)
            same = [n for n, x in enumerate(parts_of(model) if is_like else ()) if self._is_same(parts[n], x, since)]
            varying = frozenset(range(len(parts))).difference(same)
            return ViewForm(value.dtype, len(value.shape), value.kind, value.roots, value.writeable, varying)
        if is_sequence(value):
            items = tuple(self.of(item, _item_of(model, n), since) for n, item in enumerate(value))
            return None if None in items else TupleForm(type(value), items)
        if (scalar := self.as_scalar(value)) is None:
            return None
        whole = self.numbers.payloads(scalar).get(int)
        interval = None if whole is None else self.integers.facts(whole)[:2]
        return ScalarForm(frozenset(case.kind for case in scalar.cases), interval)

    def _is_same(self, part: Value, model: Value, since: float) -> bool:
        is_at_hand = model.serial < since or model.op in (Origin.CONSTANT, Origin.PARAMETER, Origin.ADDRESS)
        return is_at_hand and self.integers.are_equal(part, model)


def _item_of(model: Any, position: int) -> Any:
    return model[position] if is_sequence(model) and position < len(model) else None


class Carrier:
    """The parts of an array that do not vary are taken from the `model`."""

    def __init__(self, forms: Forms, form: Form, model: Any = None) -> None:
        self.forms, self.form, self.model = forms, form, present(model)
        self.slots: dict[Any, Slot] = {}
        self.inner: list[Carrier] = []
        self._views: list[View] = []
        match form:
            case ScalarForm():
                self.kinds = sorted(form.kinds, key=KINDS.index)
                keys = [key for key in map(payload_key, self.kinds) if key is not None]
                whole = dtype_for(*form.interval or (0, 0))
                self.slots = {
                    key: Slot(whole if key is int else INT64 if key is str else np.dtype(key)) for key in keys
                }
                self.slots |= {"tag": Slot(INT64)} if len(self.kinds) > 1 else {}
            case ViewForm():
                varying = form.varying if type(self.model) is View else range(3 + 2 * form.ndim)
                self.slots = {n: Slot(INT64) for n in sorted(varying)}
            case TupleForm():
                self.inner = [Carrier(forms, each, _item_of(self.model, n)) for n, each in enumerate(form.items)]
            case MaybeForm():
                self.inner = [Carrier(forms, form.absence), Carrier(forms, form.present, model)]

    @property
    def all_slots(self) -> Iterator[Slot]:
        for slot in self.slots.values():
            yield from self.forms.builder.slots_of(slot)
        for each in self.inner:
            yield from each.all_slots

    @property
    def roots(self) -> Roots:
        """Of the arrays that it may hold."""
        return self.form.roots if isinstance(self.form, ViewForm) else frozenset().union(*(x.roots for x in self.inner))

    def assign(self, value: Any) -> None:
        builder = self.forms.builder
        match self.form:
            case ScalarForm(_, interval):
                scalar = self.forms.as_scalar(value)
                assert scalar is not None
                values = {**self.forms.numbers.payloads(scalar), "tag": self.forms.numbers.tag(scalar)}
                if interval is not None and int in values:
                    values[int] = self.forms.integers.narrow(values[int], *interval)
                for key, slot in self.slots.items():
                    builder.assign(slot, builder.cast(values.get(key) or builder.constant(0, slot.dtype), slot.dtype))
            case ViewForm():
                self._views.append(value)
                self.forms.carried |= value.roots
                for n, slot in self.slots.items():
                    builder.assign(slot, parts_of(value)[n])
            case TupleForm():
                for carrier, item in zip(self.inner, value, strict=True):
                    carrier.assign(item)
            case MaybeForm():
                is_there = type(value) is View or is_sequence(value)
                self.inner[0].assign(value.absence if type(value) is Maybe else is_there or value)
                if is_there or type(value) is Maybe:
                    self.inner[1].assign(present(value))

    def read(self) -> Any:
        builder, integers = self.forms.builder, self.forms.integers
        values = {key: builder.read(slot) for key, slot in self.slots.items()}
        match self.form:
            case ScalarForm(_, interval):
                if interval is not None:
                    integers.atom(values[int], Limits(*interval))
                if len(self.kinds) == 1 and self.kinds[0] in ABSENT:
                    return MISSING if self.kinds[0] is Unset else None
                cases = [Number(kind, values.get(payload_key(kind)) or builder.constant(0)) for kind in self.kinds]
                return Scalar(cases, values.get("tag"))
            case ViewForm(dtype, ndim, kind, roots, writeable):
                base, offset, identity, *rest = (values.get(n) or parts_of(self.model)[n] for n in range(3 + 2 * ndim))
                shape = tuple(integers.atom(x, Limits(0, LONGEST_AXIS)) if x.known is None else x for x in rest[:ndim])
                view = View(dtype, base, offset, shape, tuple(rest[ndim:]), roots, identity, writeable, kind=kind)
                view.stands_for = self._views
                return view
            case TupleForm(kind):
                items = [each.read() for each in self.inner]
                return items if kind is list else tuple.__new__(kind, items)
            case MaybeForm():
                return Maybe(*(each.read() for each in self.inner))
        return MIXED
