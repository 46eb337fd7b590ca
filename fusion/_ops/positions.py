"""From arrays of indices to addresses, and writing there."""

from typing import NamedTuple

from fusion._array.array import Array
from fusion._array.operands import broadcast_shapes, converted, placement_of, read, reading
from fusion._array.trace import Unfused, active
from fusion._ops.ranges import is_within
from fusion._ops.ufuncs import maximum, minimum
from fusion.core import graph
from fusion.core.dtypes import INT64, DType, Shape
from fusion.core.graph import Node
from fusion.core.interpreter import interpret
from fusion.core.layout import Layout, contiguous, is_dense
from fusion.core.operations import Op, Scattering
from fusion.core.sizes import today

# NumPy takes as long to write an element at an index as to compute this many in a ufunc, unless the target is a
# vector. Then it assigns as quickly as a kernel, and combines at half the speed.
_ELEMENTS_PER_WRITE = 6


class Picks(NamedTuple):
    """Elements of `array`. `rest` is its layout without the axes that `arrays` index, each of which comes with its
    axis, extent and stride. Their own axes go at `place` among the others."""

    array: Array
    rest: Layout
    arrays: list[tuple[Array, int, int, int]]
    place: int

    @property
    def picked(self) -> Shape:
        """The common shape of the arrays of indices."""
        return common_shape((), *(indices.shape for indices, *_ in self.arrays))

    @property
    def layout(self) -> Layout:
        """Where the elements would lie if every index were 0."""
        (shape, strides, offset), picked, place = self.rest, self.picked, self.place
        strides = (*strides[:place], *(0,) * len(picked), *strides[place:])
        return Layout((*shape[:place], *picked, *shape[place:]), strides, offset)

    @property
    def spread(self) -> Layout:
        """How something of the shape of the indices is broadcast to the elements."""
        before, after = (0,) * self.place, (0,) * (len(self.rest.shape) - self.place)
        return Layout(self.layout.shape, (*before, *contiguous(self.picked).strides, *after))

    @property
    def stand_in(self) -> Array:
        """An array with the shape and the dtype of the elements."""
        return Array(self.array._storage, self.layout, self.array._role, dtype=self.array.dtype)


def common_shape(*shapes: Shape) -> Shape:
    try:
        return broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(f"shape mismatch: indexing arrays could not be broadcast together: {listed}") from None


def position_of(index: Node, axis: int, extent: int, mode: str) -> Node:
    """An index as a position that is in bounds whatever the index is."""
    dtype = INT64 if index.dtype.itemsize + (index.dtype.kind == "u") > 4 else graph.index_dtype(extent)
    safe = is_within(index, extent)
    index, count = graph.cast(index, dtype), graph.scalar(extent, dtype)
    if safe:
        return index
    if mode == "wrap":
        return graph.apply(Op.REMAINDER, index, count)
    wrapped = index if mode == "clip" else graph.where(index < 0, index + count, index)
    position: Node = minimum(maximum(wrapped, 0), count - 1)
    if mode == "clip":
        return position
    fault = graph.where(graph.apply(Op.EQUAL, position, wrapped), 0, index)
    checked = graph.guard(
        position, fault, IndexError, f"index {{}} is out of bounds for axis {axis} with size {today(extent)}"
    )
    if not graph.is_known(checked) or graph.is_sized(checked):
        return checked
    interpret(checked)  # known indices are checked here and now
    return position


@reading
def scatter(
    picks: Picks, value: Array, combiner: Op | None = None, mode: str = "raise", kept: Array | None = None
) -> None:
    """Write the value, which is known to broadcast, at the picks in order; only where the indices are `kept`.

    `mode` is that of `np.put`, or "trust" for indices that are neither negative nor out of bounds.
    """
    picked = picks.picked
    if _is_idle(picks.array, picks.layout.shape, picked):
        return
    dtype, mask = _offset_dtype(picks.array), None if kept is None else read(kept, picked)
    terms = []
    for indices, axis, extent, stride in picks.arrays:
        index = read(indices, picked)
        if mode != "trust":
            index = position_of(index if mask is None else graph.where(mask, index, 0), axis, extent, mode)
        terms.append(_distance(graph.cast(index, dtype), extent, stride))
    offsets = sum(terms[1:], terms[0]) if terms else graph.constant(0, dtype)
    offsets = graph.view(offsets if mask is None else graph.where(mask, offsets, -1), picks.spread)
    placement_of([picks.array, value, kept, *(each[0] for each in picks.arrays)])  # refuses operands on two devices
    _write(picks.array, picks.layout, [each[2:] for each in picks.arrays], value, offsets, combiner)


@reading
def scatter_along(array: Array, indices: Array, value: Array, axis: int, shape: Shape) -> None:
    """As `np.put_along_axis`. The array, the indices and the value are known to broadcast to `shape`."""
    if _is_idle(array, shape, shape):
        return
    own = array._layout
    strides = tuple(0 if n == axis or own.shape[n] == 1 else stride for n, stride in enumerate(own.strides))
    extent, stride = own.shape[axis], own.strides[axis]
    position = graph.cast(position_of(read(indices, shape), axis, extent, "raise"), _offset_dtype(array))
    placement_of([array, indices, value])
    _write(array, Layout(shape, strides, own.offset), [(extent, stride)], value, _distance(position, extent, stride))


def fits(array: Array, size: int) -> bool:
    """Whether the array's device is sure to take this many bytes at once, for work that cannot be streamed."""
    placement = placement_of([array])
    return placement.home is None or size <= placement.backend.info.memory // 4


def _is_idle(array: Array, shape: Shape, picked: Shape) -> bool:
    if not fits(array, array._node.nbytes):
        raise Unfused("the array that is written to at indices is too large for the device")
    if 0 not in picked and (array.size == 0 or 0 in shape):
        raise Unfused("an empty array is indexed by an array")
    return 0 in picked


def _offset_dtype(array: Array) -> DType:
    return graph.index_dtype(array._node.nbytes // array.itemsize)


def _distance(position: Node, extent: int, stride: int) -> Node:
    """How far a position lies from the lowest address of its axis."""
    if stride == 1:
        return position
    if stride < 0:
        position = graph.scalar(extent - 1, position.dtype) - position
    return position * graph.scalar(abs(stride), position.dtype)


def _write(
    array: Array, layout: Layout, axes: list[tuple[int, int]], value: Array, offsets: Node, combiner: Op | None = None
) -> None:
    """`axes` are the extents and strides of those that the offsets run along."""
    extents, strides = tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)
    lowest, highest = Layout(extents, strides).bounds()
    own = [(extent, stride) for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride]
    target = Layout((*extents, *(each[0] for each in own)), (*strides, *(each[1] for each in own)))
    scattering = Scattering(
        layout._replace(offset=layout.offset + lowest), combiner, highest + 1 - lowest, is_dense(target)
    )
    if (recorder := active.get()) is not None:
        recorder.count(layout.size * (_ELEMENTS_PER_WRITE if array.ndim > 1 else 1 if combiner is None else 2))
    values = converted(read(value, layout.shape), array.dtype)
    if array.dtype == array._node.dtype and (array.dtype.kind != "c" or combiner is None):
        array._storage.scatter(scattering, values, offsets)
    else:
        _through_copies(array, scattering, values, offsets)


def _through_copies(array: Array, scattering: Scattering, values: Node, offsets: Node) -> None:
    """For a view as another dtype, and for sums of complex numbers, each of whose parts has a copy of its own."""
    storage, is_complex = array._storage, array.dtype.kind == "c"
    is_all = array.size == storage.node.size or array.nbytes == storage.node.nbytes
    if not is_all or (is_complex and scattering.combiner not in (None, Op.ADD)):
        raise Unfused(f"this write at indices has no kernel for {array.dtype} in memory of {storage.node.dtype}")
    if placement_of([array]).home is None and array.size > scattering.layout.size * _ELEMENTS_PER_WRITE:
        raise Unfused("a few writes at indices would copy the whole array")
    old = storage.whole(array.dtype)
    apart = zip(graph.parts(old), graph.parts(values), strict=True) if is_complex else [(old, values)]
    new = [
        graph.scatter(graph.filled(base, (array._node.nbytes // array.itemsize,)), part, offsets, scattering)
        for base, part in apart
    ]
    storage.write(contiguous(new[0].shape), graph.pair(*new) if is_complex else new[0])
