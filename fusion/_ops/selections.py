"""Reading and writing under masks, the positions at which a mask holds, and the functions that need not pick."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusion._array.array import Array
from fusion._array.operands import as_array, reading, result
from fusion._array.registry import IMPLEMENTATIONS, attempt, implements, takes_sizes
from fusion._array.trace import Unfused
from fusion._array.writing import assign, destination
from fusion._ops import formulas, indexing, retyped_views, searching  # noqa: F401 (they register what is wrapped here)
from fusion._ops.creation import as_value, ascontiguousarray, into
from fusion._ops.items import as_items
from fusion._ops.masking import (
    Origin,
    Selection,
    beside,
    is_better_picked,
    is_single,
    on_wholes,
    outgrows,
    running_count,
    same_mask,
    select,
    spread,
    unpicked,
    whole_of,
)
from fusion._ops.reductions import count_nonzero, typed, unless
from fusion._ops.selecting import where
from fusion._ops.views import broadcast_to, moveaxis, ravel
from fusion.core import graph
from fusion.core.dtypes import BOOL, INT64
from fusion.core.layout import Layout, contiguous
from fusion.core.sizes import today

_ALL = slice(None)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype == BOOL


def _is_all(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def _picks(items: list[Any]) -> list[int]:
    """The places of the integers and the arrays."""
    return [n for n, item in enumerate(items) if isinstance(item, Array | int)]


def _axis_of(items: list[Any], place: int) -> int:
    """The first axis that an item indexes."""
    return sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items[:place])


def _place_in_result(items: list[Any]) -> int:
    """Where the axes of the integers and arrays go: they stay in their place if they stand together."""
    picks = _picks(items)
    return sum(item is not ... for item in items[: picks[0]]) if picks[-1] - picks[0] < len(picks) else 0


def _with_mask_for_coordinates(array: Array, items: list[Any]) -> list[Any]:
    """`x[np.nonzero(mask)]` is `x[mask]`."""
    places = [n for n, item in enumerate(items) if isinstance(item, Array)]
    found = [items[n] for n in places]
    for axis, (n, item) in enumerate(zip(places, found, strict=True)):
        whole = whole_of(item)
        if whole is None or item.coordinate is None or item.coordinate[0] != axis or n != places[0] + axis:
            return items
        if item.coordinate[1] is not whole._node or item.mask is not found[0].mask:
            return items
    first = _axis_of(items, places[0]) if places else 0
    if not found or array.shape[first : first + len(found)] != found[0].mask.shape:
        return items
    return [*items[: places[0]], found[0].mask, *items[places[-1] + 1 :]]


def _under_mask(array: Array, items: list[Any]) -> tuple[Array, Array, int] | None:
    """If the only array among the items is a mask: the view that it selects from, the mask, and the axes after it."""
    places = [n for n, item in enumerate(items) if isinstance(item, Array)]
    if len(places) != 1 or not _is_mask(mask := items[places[0]]):
        return None
    (place,), axis = places, _axis_of(items, places[0])
    if array.shape[axis : axis + mask.ndim] != mask.shape or not mask.shape:
        raise Unfused("the mask does not fit the array")
    view = indexing.getitem(array, (*items[:place], *[_ALL] * mask.ndim, *items[place + 1 :]))
    first, wanted = sum(item is None or type(item) is slice for item in items[:place]), _place_in_result(items)
    if first != wanted:
        view = moveaxis(view, list(range(first, first + mask.ndim)), list(range(mask.ndim)))
    return view, mask, view.ndim - wanted - mask.ndim


def _with_coordinates_for_masks(array: Array, items: list[Any]) -> list[Any]:
    """Beside other arrays, a mask stands for the positions at which it holds."""
    spelt: list[Any] = []
    for n, item in enumerate(items):
        axis = _axis_of(items, n)
        if _is_mask(item) and (array.shape[axis : axis + item.ndim] != item.shape or not item.shape):
            raise Unfused("the mask does not fit the array")
        spelt += nonzero(item) if _is_mask(item) else [item]
    return spelt


def _at_selected_indices(array: Array, items: list[Any]) -> Selection | None:
    """`table[ids[mask]]` is `table[ids][mask]`, once the indices that are not selected are made harmless."""
    found = [item for item in items if isinstance(item, Array)]
    if not found or not all(unpicked(item) and same_mask(item.mask, found[0].mask) for item in found) or not array.size:
        return None
    mask = found[0].mask
    safe = (where(mask, item.whole, 0) if isinstance(item, Array) else item for item in items)
    basic = indexing.getitem(array, tuple(0 if isinstance(item, Array) else item for item in items))
    if outgrows(basic.size * mask.size, 0, mask):
        return None
    whole = indexing.getitem(array, tuple(safe))
    return Selection(whole, mask, whole.ndim - _place_in_result(items) - mask.ndim)


def _of_selection(selection: Selection, whole: Array, index: Any) -> Selection | None:
    """An index that leaves the selected axis alone gives a view, and a mask along it a narrower selection."""
    mask, given = selection.mask, index if type(index) is tuple else (index,)
    if len(given) == 1 and unpicked(given[0]) and given[0].dtype == BOOL and not selection.selected_axis:
        return select(whole, mask & given[0].whole, selection.trailing) if same_mask(given[0].mask, mask) else None
    if not all(item is None or item is ... or type(item) in (int, slice) for item in given):
        return None
    items = indexing.expanded((1,) * selection.ndim, given)[0]
    place = [n for n, item in enumerate(items) if item is not None and item is not ...][selection.selected_axis]
    bounds = [each for item in items if type(item) is slice for each in (item.start, item.stop, item.step)]
    if not _is_all(items[place]) or not all(each is None or type(each) is int for each in bounds):
        return None
    try:
        view = indexing.getitem(whole, (*items[:place], *[_ALL] * mask.ndim, *items[place + 1 :]))
    except IndexError:
        return None  # the message should name the selection's own axis
    trailing = sum(item is None or type(item) is slice for item in items[place + 1 :])
    return Selection(view, mask, trailing, Origin(selection, operator.itemgetter(index))) if view.size else None


@implements(operator.getitem)
@takes_sizes
def getitem(array: Any, index: Any) -> Any:
    if (whole := whole_of(array)) is not None and (outcome := _of_selection(array, whole, index)) is not None:
        return outcome
    if _is_basic(index):
        return indexing.getitem(array, index)
    array = as_array(array)
    items = _with_mask_for_coordinates(array, indexing.expanded(array.shape, index)[0])
    # Overlapping windows and broadcast rows may be far more than the memory that they are read from.
    masked = _under_mask(array, items)
    if masked is not None and not outgrows(masked[0].size, array._node.nbytes // array.itemsize, masked[1]):
        view, mask, trailing = masked
        if not view.size and mask.size:
            raise Unfused("an empty array is indexed by a mask")
        after = view.ndim - trailing
        shape = (*view.shape[: after - mask.ndim], 0, *view.shape[after:])
        return select(*masked) if mask.size else result(graph.empty(shape, view.dtype), contiguous(shape), [view, mask])
    items = _with_coordinates_for_masks(array, items)
    outcome = _at_selected_indices(array, items)
    return indexing.getitem(array, tuple(items)) if outcome is None else outcome


def _is_basic(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(item, Array | np.ndarray | list | tuple) for item in items)


@implements(operator.setitem)
@takes_sizes
def setitem(array: Any, index: Any, value: Any) -> None:
    if (own := whole_of(array)) is not None and _is_assigned_unpicked(array, own, index, value):
        return None
    if _is_basic(index):
        return indexing.setitem(array, index, value)
    items = _with_mask_for_coordinates(array, indexing.expanded(destination(array).shape, index)[0])
    if (masked := _under_mask(array, items)) is None:
        return indexing.setitem(array, tuple(_with_coordinates_for_masks(array, items)), value)
    target, mask, trailing = masked
    rank = target.ndim - mask.ndim + 1
    if not is_single(value) and whole_of(value) is None:
        value = as_array(as_items(value, target.dtype) if isinstance(value, list | tuple) else value)
    if not is_single(value) and value.ndim > rank:
        raise Unfused("the value has more axes than what the mask selects")
    whole = beside(value, mask, trailing)
    if whole is None:
        whole = _dealt_out(value, mask, value.ndim - trailing - 1)
    return assign(target, as_value(whole, target), spread(mask, trailing))


def _is_assigned_unpicked(selection: Selection, whole: Array, index: Any, value: Any) -> bool:
    """Write into a selection's whole array, if the index is one that `_of_selection` takes and the value fits."""
    part = _of_selection(selection, whole, index)
    if part is None or not (isinstance(value, Array) or is_single(value)):
        return False
    target, fitting = whole if part.origin is None else part.whole, beside(value, part.mask, part.trailing)
    if target is None or fitting is None or (whole_of(value) is not None and value.ndim > part.ndim):
        return False
    try:
        fitting = as_value(fitting, target, must_fit=part.origin is not None)
    except ValueError:
        return False  # the message should name the selection's own shape
    assign(target, fitting, spread(part.mask, part.trailing) if part.origin is None else None)
    return True


def _dealt_out(values: Array, mask: Array, axis: int) -> Array:
    """The values along an axis, one for each place where the mask holds, with the mask's axes in place of that one."""
    length = values.shape[axis]
    if not mask.size or 0 in values.shape[:axis] + values.shape[axis + 1 :]:
        raise Unfused("an empty array is assigned under a mask")
    message = f"cannot assign {today(length)} input values to another number of places where the mask is true"
    last = unless(count_nonzero(mask) != length, _number(length - 1, mask), ValueError, message)
    if not length:  # only the check is left
        return broadcast_to(last, (*values.shape[:axis], *(1,) * mask.ndim, *values.shape[axis + 1 :]))
    return indexing.take(values, np.minimum(_ranks(mask), last), axis, mode="clip")  # type: ignore[no-any-return]


def _number(value: int, like: Array) -> Array:
    return result(graph.filled(graph.scalar(value, graph.index_dtype(value)), ()), contiguous(()), [like])


@reading
def _ranks(mask: Array) -> Array:
    """For each element, how many before it hold, if it holds itself."""
    return result(graph.filled(running_count(mask) - 1, mask.shape), contiguous(mask.shape), [mask])


def _mask_of(a: Any) -> Array:
    array = as_array(a)
    if not array.shape:
        raise Unfused("the positions in an array without axes have no kernel")
    return array.astype(BOOL, order="C")  # type: ignore[no-any-return]


def _positions_along(mask: Array, axis: int) -> Array:
    strides = tuple(int(each == axis) for each in range(mask.ndim))
    node = graph.view(graph.iota(mask.shape[axis]), Layout(mask.shape, strides))
    return result(graph.filled(graph.cast(node, INT64), mask.shape), contiguous(mask.shape), [mask])


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Array, ...]:
    mask = _mask_of(a)
    if not mask.size:
        return tuple(ravel(mask).astype(INT64) for _ in mask.shape)
    wholes = [_positions_along(mask, axis) for axis in range(mask.ndim)]
    found = tuple(Selection(whole, mask) for whole in wholes)
    for axis, (each, whole) in enumerate(zip(found, wholes, strict=True)):
        each.coordinate = axis, whole._node
    return found


@implements(np.where)
def _where(condition: Any, /, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise Unfused("numpy.where has no kernel for these arguments")
    return where(condition, *choices) if choices else nonzero(condition)


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Array:
    return nonzero(ravel(a))[0]


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    mask = _mask_of(a)
    if not mask.size:
        return mask.reshape(0, mask.ndim).astype(INT64)
    axes, whole = as_array(np.arange(mask.ndim)), _positions_along(mask, 0)[..., None]
    for axis in range(1, mask.ndim):
        whole = where(axes == axis, _positions_along(mask, axis)[..., None], whole)
    return select(whole, mask, 1)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Any:
    mask, array = as_array(condition), ravel(a) if axis is None else as_array(a)
    axis = normalize_axis_index(axis or 0, max(array.ndim, 1))
    if mask.ndim != 1 or not array.shape or mask.size > array.shape[axis]:
        raise Unfused("numpy.compress has no kernel for a condition of this shape")
    if axis or out is not None:  # the result is in C order, which takes the count
        return into(out, indexing.take(array, flatnonzero(mask), axis))
    return getitem(ascontiguousarray(array[: mask.size]), typed(mask, BOOL))


@implements(np.ndarray.compress)
def _compress_method(a: Array, condition: Any, axis: int | None = None, out: Any = None) -> Any:
    return compress(condition, a, axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(ravel(condition), arr)


Lift = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def _without_picking(lift: Lift, *functions: Any) -> None:
    """Let `lift(implementation, args, kwargs)` try those of their calls that are given an unpicked selection."""

    def wrap(function: Any, implementation: Callable[..., Any]) -> None:
        def plainly(*args: Any, **kwargs: Any) -> Any:
            if type(outcome := attempt(implementation, function, args, kwargs)) is Unfused:
                raise outcome
            return outcome

        @implements(function)
        def lifted(*args: Any, **kwargs: Any) -> Any:
            is_given = any(whole_of(each) is not None for each in args) and kwargs.get("out") is None
            outcome = lift(plainly, args, kwargs) if is_given else None
            return plainly(*args, **kwargs) if outcome is None else outcome

    for function in functions:
        wrap(function, IMPLEMENTATIONS[function])


def _elementwise_in(*places: int, most: int) -> Lift:
    """For a function that is elementwise in the arguments at these places, if it is given at most so many."""

    def lift(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [n for n in places if n < len(args)]

        def call(*wholes: Any) -> Any:
            swapped = dict(zip(given, wholes, strict=True))
            return function(*(swapped.get(n, each) for n, each in enumerate(args)), **kwargs)

        has_arrays = any(isinstance(each, Array | np.ndarray | list | tuple) for each in kwargs.values())
        is_plain = len(args) <= most and not has_arrays and not {"order", "ndmin", "copy"} & kwargs.keys()
        return on_wholes(call, [args[n] for n in given]) if is_plain else None

    return lift


def _along_rows(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A reduction over an axis that comes after the selected one."""
    selection, axis = args[0], args[1] if len(args) == 2 else kwargs.get("axis")
    whole, others = whole_of(selection), {name: value for name, value in kwargs.items() if name != "axis"}
    if (
        whole is None
        or len(args) + ("axis" in kwargs) != 2
        or not others.keys() <= {"keepdims", "dtype", "ddof", "ord"}
    ):
        return None
    if type(axis) is not int or not -selection.trailing <= (axis := axis - selection.ndim * (axis >= 0)) < 0:
        return None
    if is_better_picked(selection):
        return None
    outcome = function(whole, axis=axis, **others)
    return Selection(outcome, selection.mask, selection.trailing - whole.ndim + outcome.ndim)


def _norm_of_rows(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _along_rows(function, args, kwargs) if len(args) == 1 else None


def _part(name: str) -> Lift:
    """The real or the imaginary part of complex numbers is a view."""

    def lift(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if len(args) > 1 or base.dtype.kind != "c":
            return base if len(args) == 1 and name == "real" else None
        return Selection(function(base.whole), base.mask, base.trailing, Origin(base, operator.attrgetter(name)))

    return lift


def _choice(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return on_wholes(function, args) if len(args) == 3 and not kwargs else None


_without_picking(_part("real"), np.real)
_without_picking(_part("imag"), np.imag)
_without_picking(_choice, np.where, np.clip, np.ndarray.clip)
_without_picking(_elementwise_in(0, 1, most=2), np.isclose)
_without_picking(_elementwise_in(0, most=1), np.copy, np.ndarray.copy, np.nan_to_num, np.sinc, np.angle)
_without_picking(
    _elementwise_in(0, most=2), np.ndarray.astype, np.astype, np.asarray, np.array, np.round, np.around, np.isin
)
_without_picking(_elementwise_in(0, most=3), np.digitize, np.interp)
_without_picking(_elementwise_in(1, most=3), np.searchsorted)
_without_picking(_along_rows, np.sum, np.prod, np.mean, np.var, np.std, np.min, np.max, np.amin, np.amax, np.ptp)
_without_picking(_along_rows, np.any, np.all, np.argmin, np.argmax, np.count_nonzero, np.nansum, np.nanmean)
_without_picking(_norm_of_rows, np.linalg.norm)
