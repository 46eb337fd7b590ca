"""Turns what the user passed into arrays, and nodes into results."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.recording import current_recording
from fusion._array.storage import Storage
from fusion._array.trace import Result, Unfused, active, leave_region
from fusion._array.varying import Cell, Varying, number_type, on_numbers, peek, pin
from fusion._run.devices import Placement, default_name, resolve
from fusion.core import graph, host
from fusion.core.dtypes import (
    COMPLEX128,
    FLOAT64,
    SUPPORTED,
    UINT16,
    DType,
    HostArray,
    Shape,
    is_bfloat16,
    is_storable,
    part_of,
    to_bits,
)
from fusion.core.graph import Buffer, Node
from fusion.core.layout import Layout, broadcast, contiguous, in_order, memory_order
from fusion.core.operations import Op
from fusion.core.sizes import Size, cached, same

Arguments = ParamSpec("Arguments")

PYTHON_NUMBERS = (bool, int, float, complex)
PLAIN_ARRAYS = (np.ndarray, np.memmap)
_PARTS = operator.attrgetter("real"), operator.attrgetter("imag")
_DISCARDS = "a cast discards imaginary parts, of which NumPy warns"

# Types that stand for an array in any expression, such as `QArray`, and how to get that array.
STANDS_FOR_ARRAY: dict[type, Callable[[Any], Array]] = {}


def is_weak(value: Any) -> bool:
    """Whether this is a Python number, which takes the dtype of the array that it meets."""
    return number_type(value) in PYTHON_NUMBERS


def is_number(value: Any) -> bool:
    """Whether this is a Python number or a NumPy scalar, and no result of recorded work."""
    return is_weak(value) or issubclass(number_type(value), np.generic)


def supported(dtype: Any) -> DType:
    result: DType = np.dtype(dtype)
    if result not in SUPPORTED:
        raise Unfused(f"there are no kernels for {result} data")
    return result


def storable(dtype: Any) -> DType:
    """As `supported`, for work that only moves or casts elements."""
    result: DType = np.dtype(dtype)
    return result if is_storable(result) else supported(result)


def refuse_complex(value: Any) -> None:
    """For an operand of an operator that has a meaning only for real numbers."""
    dtype = COMPLEX128 if number_type(value) is complex else getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "c":
        raise Unfused(f"it takes real numbers, not {dtype}")


def is_foreign(value: Any) -> bool:
    """Whether NumPy's functions give this more than a plain array's meaning: labels, a mask, units, laziness."""
    kind = type(value)
    if kind in PLAIN_ARRAYS or kind in STANDS_FOR_ARRAY or isinstance(value, Array | np.generic):
        return False
    return hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__") or hasattr(kind, "__array_wrap__")


def holds_array(value: Any) -> bool:
    """Whether this is an `Array`, or a nested list or tuple with one in it."""
    if type(value) in (list, tuple):
        return any(map(holds_array, value))
    return isinstance(value, Array) or type(value) in STANDS_FOR_ARRAY


def is_constant(array: Array) -> bool:
    """Whether its values depend on no argument of a region, and so can be read while that is recorded."""
    return graph.is_known(array._node)


def as_array(value: Any) -> Array:
    """An operand. Host data is copied, so that a later change to it is not seen."""
    if isinstance(value, Array):
        if value._storage.recording is not current_recording():
            leave_region("an Array is reached in a way that cannot be guarded")
            raise RuntimeError("this array is a stand-in from a region that has ended")
        return value
    if type(value) is Varying:
        dtype = np.dtype(number_type(value))
        if np.asarray(peek(value)).dtype == dtype:  # as it is for all but huge integers, which no replay takes
            return unplaced(graph.filled(number(value, dtype), ()), contiguous(()))
        value = pin(value)
    if type(value) in STANDS_FOR_ARRAY:
        return STANDS_FOR_ARRAY[type(value)](value)
    if is_foreign(value):
        raise Unfused(f"a {type(value).__name__} has its own meaning for NumPy's functions")
    if holds_array(value):
        return Array._stacked([as_array(item) for item in value])
    return from_host(np.asarray(value))


def from_host(values: HostArray) -> Array:
    """A copy of host data, which goes wherever it is needed."""
    storable(values.dtype.newbyteorder("="))
    values = host.packed(values)
    node = graph.known(host.span(values)) if values.ndim else graph.scalar(values, values.dtype)
    node = graph.filled(node, node.shape) if values.size else graph.empty(values.shape, values.dtype)
    return unplaced(node, host.layout_of(values))


def unplaced(node: Node, layout: Layout) -> Array:
    trace = active.get()
    placement = resolve("auto") if trace is None else trace.placement._replace(named=False)
    return Array(Storage(node, placement, current_recording()), layout, Role.NDARRAY)


def over_host(values: HostArray, placement: Placement, role: Role) -> Array:
    """An array over an addressable host array's own memory."""
    memory = host.span(values)
    storage = Storage(
        graph.buffer(Buffer(memory, shared=True), memory.shape, memory.dtype), placement, current_recording()
    )
    return Array(storage, host.layout_of(values), role, values.flags.writeable)


def read_only(array: Array) -> Array:
    """A view that refuses writes."""
    return Array(array._storage, array._layout, array._role, False, array._is_scalar, array.dtype)


def placements_among(values: Sequence[Any]) -> list[Placement]:
    """Where each of those that are arrays lives."""
    return [value._placement for value in values if isinstance(value, Array)]


def placement_of(sources: Sequence[Any]) -> Placement:
    """Where work on these operands runs."""
    trace = active.get()
    found = None if trace is None else trace.placement
    for source in sources:
        if isinstance(source, Array) and (source._role is Role.ARRAY or trace is None):
            own = source._storage.placement
            found = own if found is None or found == own else found.joined(own)
    return found or resolve(default_name())


def result(node: Node, layout: Layout, sources: Sequence[Any], scalar: bool = False) -> Array:
    """A new array whose memory is `node`, which nothing else may own. With `scalar`, no axes make a NumPy scalar."""
    return _finished(_new_storage(node, layout, sources), layout, sources, scalar)


def _new_storage(node: Node, layout: Layout, sources: Sequence[Any]) -> Storage:
    placement = placement_of(sources)
    if placement.backend.info.lacks and part_of(node.dtype) == FLOAT64:
        placement = placement.for_float64()
    if node.size == 0:
        node = graph.empty(layout.shape, node.dtype)
    return Storage(node, placement, current_recording())


def _finished(storage: Storage, layout: Layout, sources: Sequence[Any], scalar: bool) -> Array:
    """This may run work, so every result of an operator must have its storage first."""
    scalar = scalar and not layout.shape
    role = Role.SCALAR if scalar else Role.NDARRAY
    for source in sources:
        if isinstance(source, Array) and source._role is Role.ARRAY:
            role = Role.ARRAY
    if (trace := active.get()) is not None:
        trace.count(storage.node.size)
    storage.recording.run_if_overgrown(storage)
    return Array(storage, layout, role, scalar=scalar)


def owned(node: Node, shape: Shape, others: Sequence[Node] = ()) -> Node:
    """A node of `shape` with that value, which no storage has yet: `node` itself if it is fresh and fits."""
    fresh = node.args and node.op != Op.VIEW and same(node.shape, shape) and all(node is not other for other in others)
    return node if fresh else graph.filled(node, shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    return _broadcast_shapes(shapes)


@cached(maxsize=1024)
def _broadcast_shapes(shapes: tuple[Shape, ...]) -> Shape:
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = extent
            elif extent != 1 and extent != common[axis]:
                listed = " ".join(str(each).replace(" ", "") for each in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(common)


def number(value: Any, dtype: DType) -> Node:
    """A number as a run-time scalar. As in NumPy, a Python integer must fit an integer type."""
    if dtype.kind == "c":
        return graph.pair(*(number(part, part_of(dtype)) for part in _parts_of_number(value)))
    if number_type(value) is complex:
        raise Unfused(_DISCARDS)
    if is_bfloat16(dtype):
        return graph.bitcast(number(on_numbers(functools.partial(_bits_in, dtype), value), UINT16), dtype)
    if type(value) is Varying:
        if dtype.kind in "iu" and number_type(value) is int:
            on_numbers(dtype.type, value)  # which a replay repeats, even if no kernel comes to read the number
        elif number_type(value) is int:
            on_numbers(float, value)
        return Node(Op.SCALAR, (), (), dtype, Cell(value._name, dtype, value))
    if dtype.kind == "f" and type(value) is not Size and not -65504 <= value <= 65504:
        with np.errstate(over="ignore"):
            return graph.scalar(value, dtype)
    return graph.scalar(value, dtype)


def _bits_in(dtype: DType, value: Any) -> int:
    with np.errstate(over="ignore"):
        return to_bits(value, dtype)


def _parts_of_number(value: Any) -> list[Any]:
    if issubclass(number_type(value), complex | np.complexfloating):
        return [on_numbers(part, value) for part in _PARTS]
    return [value, 0.0]


def converted(node: Node, dtype: DType) -> Node:
    """A cast that the user asked for."""
    if node.dtype.kind == "c" and dtype.kind not in "cb":
        raise Unfused(_DISCARDS)
    return graph.cast(node, dtype)


def reading(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that reads nodes and gives a storage what it makes of them. No other thread runs work meanwhile.

    Nor may the function itself once it has read, as making a view or asking for a value can.
    """

    @functools.wraps(function)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with current_recording().lock:
            return function(*args, **kwargs)

    return locked


def read(array: Array, shape: Shape | None = None, order: Sequence[int] | None = None) -> Node:
    """The elements, broadcast to `shape`, with the axes in `order`; or just one, if all are the same one."""
    layout = array._layout if shape is None else broadcast(array._layout, shape)
    if 0 in layout.shape:
        return graph.constant(0, array.dtype)
    return array._storage.read(layout if order is None else layout.transposed(order), array.dtype)


@cached(maxsize=4096)
def _result_order(shape: Shape, layouts: tuple[Layout, ...]) -> tuple[tuple[int, ...] | None, Shape, Layout]:
    order = memory_order([broadcast(layout, shape) for layout in layouts]) if len(shape) > 1 else ()
    if list(order) == sorted(order):
        return None, shape, contiguous(shape)
    return order, tuple(shape[axis] for axis in order), in_order(shape, order)


@reading
def elementwise(
    definition: Callable[..., Node | tuple[Node, ...]],
    operands: Sequence[Any],
    dtypes: Sequence[DType],
    scalar: bool = True,
) -> Any:
    """Apply a definition on nodes to operands (arrays or Python numbers), broadcast and cast to `dtypes`.

    The results are laid out in memory as NumPy would lay them out.
    """
    layouts = tuple([operand._layout for operand in operands if isinstance(operand, Array)])
    shape = broadcast_shapes(*[layout.shape for layout in layouts]) if layouts else ()
    order, stored_shape, layout = _result_order(shape, layouts)
    given = [
        read(operand, shape, order) if isinstance(operand, Array) else number(operand, dtype)
        for operand, dtype in zip(operands, dtypes, strict=True)
    ]
    nodes = definition(*[converted(node, dtype) for node, dtype in zip(given, dtypes, strict=True)])
    if not isinstance(nodes, tuple):
        return result(owned(nodes, stored_shape, given), layout, operands, scalar)
    storages = [_new_storage(graph.filled(node, stored_shape), layout, operands) for node in nodes]
    return tuple(_finished(storage, layout, operands, scalar) for storage in storages)


@reading
def copy_of(
    array: Array, dtype: DType | None = None, order: Sequence[int] | None = None, scalar: bool = False
) -> Array:
    """A new array whose axes lie in memory in `order`, by default C order."""
    layout = contiguous(array.shape) if order is None else in_order(array.shape, order)
    shape = array.shape if order is None else tuple(array.shape[axis] for axis in order)
    node = converted(read(array, order=order), dtype or array.dtype)
    return result(graph.filled(node, shape), layout, [array], scalar)
