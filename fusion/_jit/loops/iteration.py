"""What a `for` in a nest can go through: ranges, arrays, lists and tuples, and `enumerate`, `zip` and `reversed`."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusion._jit.loops import thresholds
from fusion._jit.loops.bounds import Limits
from fusion._jit.loops.carriers import is_sequence
from fusion._jit.loops.inputs import TEXTS
from fusion._jit.loops.recorder import LoopRecorder, Rounds
from fusion._jit.loops.views import Formula, View
from fusion._jit.values import Sort, actual, is_ref
from fusion.core.nest import Value
from fusion.core.operations import Op


def rounds_of(tracer: LoopRecorder, iterable: Any) -> Rounds:
    iterable, today = tracer.there(iterable), actual(iterable) if is_ref(iterable, *Sort) else iterable
    if type(iterable) is Rounds:
        return iterable
    if type(today) is range:
        return counted(tracer, *(tracer.call(getattr, iterable, name) for name in ("start", "stop", "step")))
    if is_ref(iterable, Sort.OBJECT, Sort.PLAIN) and (is_sequence(today) or type(today) in TEXTS):
        iterable = tracer.opened(tracer.inputs.listed(iterable))
    if type(iterable) in (View, Formula):
        iterable = tracer.settled(iterable)
        count = iterable.shape[0]
    elif is_sequence(iterable):
        tracer.freeze(iterable)
        iterable, count = tuple(tracer.settled(iterable)), tracer.integers.constant(len(iterable))
    elif isinstance(today, Iterator):
        tracer.decline("only Python can advance an iterator")
    else:
        tracer.give_up(f"there is no machine code for the items of a {type(today).__name__}")
    last = (tracer.integers.polynomial(count) - 1,)
    rounds = Rounds(count, lambda n: tracer.call(operator.getitem, iterable, tracer.whole(n)), last, [iterable])
    rounds.unrolls = type(iterable) is tuple
    return rounds


def short_count(tracer: LoopRecorder, rounds: Rounds) -> int:
    if rounds.count.known is None or rounds.count.known > thresholds.MOST_UNROLLED:
        tracer.give_up("a loop goes through more items than can be compiled one by one")
    return int(rounds.count.known)


def items_of(tracer: LoopRecorder, rounds: Rounds, count: int | None = None) -> list[Any]:
    """`count` is how many there must be."""
    like(rounds, rounds)
    if count is None or rounds.count.known is not None:
        count = short_count(tracer, rounds)
    tracer.builder.check(tracer.integers.compare(Op.EQUAL, rounds.count, tracer.integers.constant(count)), None)
    return [tracer.settled(rounds.item(tracer.integers.constant(n))) for n in range(count)]


def counted(tracer: LoopRecorder, *bounds: Any) -> Rounds:
    """`range`."""
    given = [tracer.library.integer(each) for each in bounds]
    start, stop, step = (
        (tracer.sweeps.zero, *given, tracer.sweeps.one) if len(given) == 1 else (*given, tracer.sweeps.one)[:3]
    )
    if len(given) > 3:
        tracer.lacks(range)
    return _range(tracer, start, stop, tracer.integers.pinned_unit(step))


def _range(tracer: LoopRecorder, start: Value, stop: Value, step: Value) -> Rounds:
    integers, zero, one = tracer.integers, tracer.sweeps.zero, tracer.sweeps.one
    first, end = integers.facts(start), integers.facts(stop)
    rising, falling = integers.subtract(stop, start), integers.subtract(start, stop)
    if integers.is_at_most(one, step):
        distance, size = rising, step
        limits = Limits(first.low, max(end.high - 1, first.low), (first.polynomial,), (end.polynomial - 1,))
    elif integers.is_at_most(step, integers.constant(-1)):
        distance, size = falling, integers.subtract(zero, step)
        limits = Limits(min(end.low + 1, first.high), first.high, (end.polynomial + 1,), (first.polynomial,))
    else:
        tracer.builder.check(integers.compare(Op.NOT_EQUAL, step, zero), functools.partial(range, 0, 0, 0))
        is_rising = integers.compare(Op.LESS, zero, step)
        distance = integers.choose(is_rising, rising, falling)
        size = integers.maximum(integers.choose(is_rising, step, integers.subtract(zero, step)), one, proves=False)
        limits = Limits(min(first.low, end.low), max(first.high, end.high))

    def item(n: Value) -> Any:
        tracer.distinct.append(value := integers.stepped(start, n, step, limits))
        return tracer.whole(value)

    count = tracer.sweeps.steps(integers.clamped(distance, exactly=size.known != 1), integers.clamped(size))
    rounds = Rounds(count, item, (integers.polynomial(distance) - 1,))
    rounds.bounds = start, stop, step
    return rounds


def numbered(tracer: LoopRecorder, iterable: Any, start: Any = 0) -> Rounds:
    """`enumerate`."""
    inner, first = rounds_of(tracer, iterable), tracer.library.integer(start)

    def item(n: Value) -> Any:
        return tracer.whole(tracer.integers.add(first, n)), inner.item(n)

    return like(Rounds(inner.count, item, inner.last), inner)


def zipped(tracer: LoopRecorder, *iterables: Any, strict: Any = False) -> Rounds:
    inner = [rounds_of(tracer, each) for each in iterables]
    shortest = tracer.library.same_extent if tracer.fixed(strict) else tracer.integers.minimum
    count = functools.reduce(shortest, [each.count for each in inner])
    last = tuple(bound for each in inner for bound in each.last)
    return like(Rounds(count, lambda n: tuple([each.item(n) for each in inner]), last), *inner)


def backwards(tracer: LoopRecorder, iterable: Any) -> Rounds:
    """`reversed`."""
    integers, one, inner = tracer.integers, tracer.sweeps.one, rounds_of(tracer, iterable)
    if type(iterable) is Rounds and inner.bounds is None:
        tracer.lacks(reversed)
    if inner.bounds is not None and inner.bounds[2].known == 1:
        stop, start = (integers.narrow(integers.subtract(each, one)) for each in inner.bounds[:2])
        made = _range(tracer, start, stop, integers.constant(-1))
        made.bounds = None
        return made
    highest = integers.subtract(inner.count, one)
    limits = Limits(0, max(integers.facts(highest).high, 0))
    made = Rounds(
        inner.count, lambda n: inner.item(integers.stepped(highest, n, integers.constant(-1), limits)), inner.last
    )
    return like(made, inner)


def combined(tracer: LoopRecorder, *iterables: Any, repeat: Any = 1) -> Rounds:
    """`itertools.product`, of ranges: it would take the items of anything else at once."""
    integers, inner = tracer.integers, [rounds_of(tracer, each) for each in iterables] * tracer.fixed(repeat)
    if any(each.bounds is None for each in inner):
        tracer.lacks(itertools.product)

    def item(n: Value) -> Any:
        items = []
        for each in reversed(inner):
            count = integers.maximum(each.count, tracer.sweeps.one)
            items.append(each.item(integers.remainder(n, count)))
            n = integers.floor_divide(n, count)
        del tracer.distinct[1:]
        return tuple(reversed(items))

    return Rounds(integers.narrow(functools.reduce(integers.multiply, [each.count for each in inner])), item, ())


def indices(tracer: LoopRecorder, *shape: Any) -> Rounds:
    """`np.ndindex`."""
    extents = tracer.opened(shape[0]) if len(shape) == 1 and tracer.as_scalar(shape[0]) is None else shape
    for each in map(tracer.library.integer, extents):
        if not tracer.integers.is_natural(each):
            tracer.integers.narrow(each, 0)
    return combined(tracer, *(counted(tracer, each) for each in extents))


def placed(tracer: LoopRecorder, array: Any) -> Rounds:
    """`np.ndenumerate`."""
    if type(array := tracer.settled(array)) is not View:
        tracer.lacks(np.ndenumerate)
    inner = indices(tracer, tuple(map(tracer.whole, array.shape)))
    return Rounds(inner.count, lambda n: (at := inner.item(n), tracer.call(operator.getitem, array, at)), (), [array])


def like(rounds: Rounds, *inner: Rounds) -> Rounds:
    """For rounds that have an item for each of those of others."""
    if any(each.test is not None for each in inner):
        raise TypeError("a generator with a condition is counted")
    rounds.held, rounds.unrolls = [each.held for each in inner], any(each.unrolls for each in inner)
    return rounds
