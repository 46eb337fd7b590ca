"""Items and attributes in a nest: of arrays, of its own tuples and lists, and of the caller's lists and objects.

Each function gives `NotImplemented` for what needs no machine code.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._jit import objects
from fusion._jit.loops import masks, thresholds
from fusion._jit.loops.carriers import Carrier, is_sequence
from fusion._jit.loops.functions import ARRAYS, FUNCTIONS
from fusion._jit.loops.inputs import TEXTS
from fusion._jit.loops.recorder import CELLS, LoopRecorder, is_dynamic
from fusion._jit.loops.scalars import Number, Scalar
from fusion._jit.loops.spelled import SPELLED, put, taken, within
from fusion._jit.loops.spelled_arrays import put_at, taken_at
from fusion._jit.loops.spelled_draws import method_of
from fusion._jit.loops.views import View
from fusion._jit.values import Method, Ref, Sort, is_ref
from fusion.core.operations import Op


def _index(tracer: LoopRecorder, index: Any) -> list[Any]:
    index = tracer.opened(index) if is_ref(index, Sort.OBJECT) and type(index.target_) is tuple else index

    def item(value: Any) -> Any:
        value = tracer.pin(value) if is_ref(value, Sort.PLAIN) else value
        if type(value) is slice:
            start, stop = (None if each is None else tracer.library.integer(each) for each in (value.start, value.stop))
            step = None if value.step is None else tracer.library.integer(value.step)
            return slice(start, stop, step if step is None or step.known != 0 else tracer.lacks(slice))
        if value is None or value is ...:
            return value
        if type(value) in ARRAYS or bool in [case.kind for case in tracer.scalar(value).cases]:
            tracer.give_up("there is no machine code for this kind of index")
        return tracer.library.integer(value)

    return [*map(item, index if type(index) is tuple else (index,))]


def _part(tracer: LoopRecorder, array: View, index: Any, writes: bool = False) -> View:
    """It has no axes if it is an element."""
    if array.kind is None:
        part = tracer.sweeps.indexed(array, items := _index(tracer, index))
        return tracer.give_up("an array has no axes") if not part.shape and any(x is ... for x in items) else part
    return tracer.sweeps.indexed(
        array, [tracer.library.integer(index)], functools.partial(_beyond, array.container, writes)
    )


def _by_vector(tracer: LoopRecorder, array: View, index: Any) -> tuple[View, Any, int] | None:
    """If one item of the index is a vector: the array by the other items, with that vector's axis first; the vector;
    and where NumPy puts its axis."""
    items = list(index) if type(index) is tuple else [index]
    places = [n for n, item in enumerate(items) if type(item) in (*ARRAYS, list)]
    if array.kind is not None or len(places) != 1 or any(item is None or item is ... for item in items):
        return None
    vector, items[places[0]] = tracer.settled(tracer.library.asarray(items[places[0]])), slice(None)
    if len(vector.shape) != 1 or len(items) > len(array.shape):
        return None
    picking = [n for n, item in enumerate(items) if type(item) is not slice or n == places[0]]
    axis = sum(type(item) is slice for item in items[: places[0]])
    # NumPy's error would name the axis as it is in the whole array, so Python finds it.
    part = array if len(items) == 1 else tracer.sweeps.indexed(array, _index(tracer, tuple(items)), None)
    moved = tracer.sweeps.transposed(part, [axis, *(n for n in range(len(part.shape)) if n != axis)]) if axis else part
    return moved, vector, axis if picking[-1] - picking[0] < len(picking) else 0


def _of_arrays(tracer: LoopRecorder, array: View, index: Any) -> list[Any] | None:
    """The items of an index, if they are integers, with arrays of them that are not just one vector."""
    items = list(index) if type(index) is tuple else [index]
    if array.kind is not None or not all(type(x) in (*ARRAYS, list) or tracer.as_scalar(x) is not None for x in items):
        return None
    arrays = {n: tracer.library.asarray(x) for n, x in enumerate(items) if type(x) in (*ARRAYS, list)}
    if sum(len(x.shape) for x in arrays.values()) < 2 or not all(
        np.can_cast(x.dtype, np.intp) and x.dtype != bool for x in arrays.values()
    ):
        return None
    return [arrays[n] if n in arrays else tracer.whole(*_index(tracer, x)) for n, x in enumerate(items)]


def _beyond(container: Any, writes: bool, *operands: Any) -> None:
    (operator.setitem if writes else operator.getitem)(container(), *[0] * (1 + writes))


def _in_bounds(tracer: LoopRecorder, whole: View, rows: View, vector: Any) -> Any:
    return vector if rows is whole else tracer.spell(within, vector, tracer.whole(rows.shape[0]))


def _as_array(tracer: LoopRecorder, owner: Any, is_needed: bool) -> Any:
    is_listed = is_ref(owner, Sort.OBJECT, Sort.PLAIN) and type(owner.target_) in (list, tuple, *TEXTS)
    if is_listed and (is_needed or id(owner.target_) in tracer.lessons.changed):
        return tracer.inputs.listed(owner)
    return tracer.settled(owner) if type(owner) in ARRAYS else owner


def get_item(tracer: LoopRecorder, owner: Any, index: Any) -> Any:
    if masks.is_mask(owner, index):
        return masks.selected(tracer, owner, index)
    owner = _as_array(tracer, owner, type(index) is Scalar)
    if type(owner) is View:
        if (indices := _of_arrays(tracer, owner, index)) is not None:
            return tracer.spell(taken_at, owner, *indices)
        if (picked := _by_vector(tracer, owner, index)) is not None:
            rows, vector, axis = picked
            value = tracer.spell(taken, rows, _in_bounds(tracer, owner, rows, vector))
            return (
                tracer.sweeps.transposed(value, [*range(1, axis + 1), 0, *range(axis + 1, len(value.shape))])
                if axis
                else value
            )
        if (part := _part(tracer, owner, index)).shape:
            return part
        value = tracer.sweeps.element(part, [])
        return Scalar(
            [Number(owner.kind or value.dtype.type, tracer.integers.of(value) if owner.kind in (int, str) else value)]
        )
    if type(index) is not Scalar or objects.is_instance_of_user(owner):
        return NotImplemented
    items = tracer.opened(owner)
    if not is_sequence(items) or not 0 < len(items) <= thresholds.MOST_CHOICES:
        tracer.lacks(operator.getitem)
    error = functools.partial(_beyond, list if type(items) is list else tuple, False)
    position = tracer.sweeps.position(tracer.library.integer(index), tracer.integers.constant(len(items)), 0, error)
    conditions = [tracer.builder.compare(Op.EQUAL, position, n) for n in range(len(items))]
    return _selected(tracer, conditions, list(items))


def _selected(tracer: LoopRecorder, conditions: list[Any], items: list[Any]) -> Any:
    items = [
        tracer.opened(each) if is_ref(each, Sort.OBJECT) and type(each.target_) is tuple else each for each in items
    ]
    if all(type(each) is tuple for each in items):
        return tuple(_selected(tracer, conditions, list(column)) for column in zip(*items, strict=True))
    return tracer.numbers.joined(list(zip(conditions, map(tracer.scalar, items), strict=True)))


def _wrapped(tracer: LoopRecorder, value: Any, target: View) -> Any:
    """At an array of indices, a NumPy scalar that does not fit wraps."""
    return value if tracer.as_scalar(value) is None else tracer.call(target.dtype.type, value)


def set_item(tracer: LoopRecorder, owner: Any, index: Any, value: Any) -> Any:
    tracer.settle(tracer.frames[-1].piece.live)
    if type(owner) in (list, dict):
        tracer.require_unshared(owner)
        return operator.setitem(owner, tracer.fixed(index), tracer.settled(value))
    if is_ref(owner, Sort.OBJECT) and type(owner.target_) is list:
        tracer.lessons.note(id(owner.target_))
    if type(owner := _as_array(tracer, owner, is_needed=True)) is not View:
        return NotImplemented
    if masks.is_mask(owner, index) and masks.assign(tracer, owner, index, value) is not NotImplemented:
        return None
    if (indices := _of_arrays(tracer, owner, index)) is not None:
        return tracer.spell(put_at, _wrapped(tracer, value, owner), owner, *indices)
    if (picked := _by_vector(tracer, owner, index)) is not None and (
        not picked[2] or tracer.as_scalar(value) is not None
    ):
        value = _wrapped(tracer, value, owner)
        return tracer.spell(put, picked[0], _in_bounds(tracer, owner, *picked[:2]), value)
    part = _part(tracer, owner, index, writes=True)
    if owner.kind is None:
        return tracer.library.assign(part, tracer.opened(value))
    kind, number = tracer.scalar(value).cases[0]
    if len(tracer.scalar(value).cases) > 1 or kind is not owner.kind or not owner.writeable:
        tracer.give_up("a list gets a number of another type than those in it")
    tracer.sweeps.set_element(part, [], tracer.integers.narrow(number) if kind is int else number)
    return None


def _of_array(tracer: LoopRecorder, array: Any, name: str) -> Any:
    if name in FUNCTIONS or name in SPELLED:
        return Method(tracer, array, name)
    attributes: dict[str, Callable[[], Any]] = {
        "shape": lambda: tuple(map(tracer.whole, array.shape)),
        "size": lambda: tracer.whole(tracer.sweeps.size_of(array.shape)),
        "ndim": lambda: len(array.shape),
        "dtype": lambda: array.dtype,
        "itemsize": lambda: array.dtype.itemsize,
        "T": lambda: tracer.library.transpose(array),
    }
    return attributes[name]() if name in attributes else tracer.give_up(f"there is no machine code for ndarray.{name}")


def _cell(tracer: LoopRecorder, owner: Ref, name: str) -> Carrier:
    """Where the nest keeps an attribute that it sets."""
    key = id(owner.target_), name
    if key not in tracer.cells:
        value = tracer.settled(objects.attribute(tracer, owner, name))
        tracer.cells[key] = owner, name, tracer.keep_in(key, value, f"the attribute {name!r}")
    return tracer.cells[key][2]


def get_attribute(tracer: LoopRecorder, owner: Any, name: Any, *default: Any) -> Any:
    name = tracer.pin(name)
    if type(owner) in ARRAYS:
        return _of_array(tracer, owner, name)
    if type(owner) is Scalar and name in ("real", "imag"):
        return tracer.numbers.each(functools.partial(tracer.numbers.part, name), owner)
    if (name == "__index__" or (name == "conjugate" and type(owner) is Scalar)) and tracer.as_scalar(owner) is not None:
        return Method(tracer, tracer.scalar(owner), name)
    if type(owner) is Scalar and all(issubclass(case.kind, np.generic) for case in owner.cases):
        if name == "dtype" and len(owner.cases) == 1:
            return np.dtype(owner.cases[0].kind)
        return Method(tracer, owner, name)
    if is_ref(owner, Sort.OBJECT) and (method := method_of(owner.target_, name)) is not None:
        return types.MethodType(tracer.known(method), owner)
    is_cell = is_ref(owner, Sort.OBJECT) and (id(owner.target_), name) in tracer.lessons.changed
    return _cell(tracer, owner, name).read() if is_cell else NotImplemented


def set_attribute(tracer: LoopRecorder, owner: Any, name: Any, value: Any) -> None:
    name = tracer.pin(name)
    if not is_ref(owner, Sort.OBJECT) or not objects.is_set_plainly(owner.target_, name):
        tracer.give_up(f"the attribute {name!r} is set")
    key, value = (id(owner.target_), name), tracer.settled(value)
    if key not in tracer.lessons.changed and is_dynamic(value) and objects.attribute(tracer, owner, name) is value:
        return
    carrier = _cell(tracer, owner, name)
    tracer.lessons.note(key)
    tracer.effects += 1
    if tracer.lessons.learn(CELLS, key, tracer.forms.of(value)) == carrier.form:
        carrier.assign(value)
