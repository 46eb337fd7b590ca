"""What a `for` in a nest can go through: ranges, arrays, lists and tuples, and `enumerate`, `zip` and `reversed`."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

from fusion._jit.loops.bounds import Limits
from fusion._jit.loops.carriers import is_sequence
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
    if is_ref(iterable, Sort.OBJECT) and is_sequence(today):
        iterable = tracer.opened(tracer.inputs.listed(iterable))
    if type(iterable) in (View, Formula):
        iterable = tracer.settled(iterable)
        count = iterable.shape[0]
    elif is_sequence(iterable):
        iterable, count = tuple(tracer.settled(iterable)), tracer.integers.constant(len(iterable))
        tracer.freeze()
    elif isinstance(today, Iterator):
        tracer.decline("only Python can advance an iterator")
    else:
        tracer.give_up(f"there is no machine code for the items of a {type(today).__name__}")
    last = (tracer.integers.polynomial(count) - 1,)
    rounds = Rounds(count, lambda n: tracer.call(operator.getitem, iterable, tracer.whole(n)), last, [iterable])
    rounds.unrolls = type(iterable) is tuple
    return rounds


def counted(tracer: LoopRecorder, *bounds: Any) -> Rounds:
    """`range`."""
    given = [tracer.library.integer(each) for each in bounds]
    start, stop, step = (tracer.sweeps.zero, *given, tracer.sweeps.one) if len(given) == 1 else (*given, tracer.sweeps.one)[:3]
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

    return _like(Rounds(inner.count, item, inner.last), inner)


def zipped(tracer: LoopRecorder, *iterables: Any, strict: Any = False) -> Rounds:
    inner = [rounds_of(tracer, each) for each in iterables]
    shortest = tracer.library.same_extent if tracer.fixed(strict) else tracer.integers.minimum
    count = functools.reduce(shortest, [each.count for each in inner])
    last = tuple(bound for each in inner for bound in each.last)
    return _like(Rounds(count, lambda n: tuple([each.item(n) for each in inner]), last), *inner)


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
    made = Rounds(inner.count, lambda n: inner.item(integers.stepped(highest, n, integers.constant(-1), limits)), inner.last)
    return _like(made, inner)


def _like(rounds: Rounds, *inner: Rounds) -> Rounds:
    rounds.held, rounds.unrolls = [each.held for each in inner], any(each.unrolls for each in inner)
    return rounds
