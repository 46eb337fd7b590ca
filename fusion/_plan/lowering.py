"""Turns a group into a launch."""

import math
from collections.abc import Container
from typing import Protocol

from fusion._plan.assembler import Assembler
from fusion._plan.group import Group, Use, Value
from fusion._plan.program import ProgramEntry
from fusion._plan.space import Map, Space
from fusion.core.dtypes import INT64, DType, Shape, in_kernels
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.layout import Layout, contiguous, merge_axes
from fusion.core.operations import PRIMITIVES, Op, Scattering
from fusion.core.products import Product


class Addressing(Protocol):
    """Says which buffer an access goes to."""

    def read(self, node: int, map: Map | None) -> int:
        """The buffer from which to read the node at `map`, or anywhere if that is None."""

    def write(self, node: int, address: Map) -> tuple[int, Map]:
        """The buffer to which to write the node, and where in it."""

    def fault(self, node: int) -> tuple[int, Map]:
        """Where a guard reports."""


class UnfitEpilogue(Exception):
    """Some operand of a product's epilogue does not step evenly along the product's axes."""


def lower(group: Group, entries: tuple[ProgramEntry, ...], addressing: Addressing) -> Launch:
    if group.apart is not None:
        return _apart(group.apart, entries, addressing)
    return _Lowering(group, entries, addressing).launch()


def _apart(node: int, entries: tuple[ProgramEntry, ...], addressing: Addressing) -> Launch:
    entry = entries[node]
    (source,), (run, option) = entry.args, entry.attribute
    lengths = run if entry.op == Op.FFT else (run,)
    length = math.prod(lengths)
    instructions = (
        Instruction(Op.LOAD, entries[source].dtype, (), 0, 1),
        Instruction(entry.op, entry.dtype, (0,), option, 1),
        Instruction(Op.STORE, entry.dtype, (1,), 1, 1),
    )
    buffers = addressing.read(source, None), addressing.write(node, Map())[0]
    accesses = tuple(Access(buffer, 0, ((length,), contiguous(lengths).strides)) for buffer in buffers)
    return Launch(Kernel(instructions, (-1, 0)), ((entry.size // length,), lengths), accesses)


def copying(source: int, origin: Layout, target: int, destination: Layout, dtype: DType) -> Launch:
    """A launch that copies between two buffers."""
    space, dtype = Space(origin.shape), in_kernels(dtype)
    load, store = space.through(origin, space.identity), space.through(destination, space.identity)
    assert load is not None and store is not None
    instructions = (Instruction(Op.LOAD, dtype, (), 0), Instruction(Op.STORE, dtype, (0,), 1))
    return Launch(Kernel(instructions), *_arrange(space, [(source, load), (target, store)], [store]))


class _Lowering:
    def __init__(self, group: Group, entries: tuple[ProgramEntry, ...], addressing: Addressing) -> None:
        self.group = group
        self.space = group.space
        self.entries = entries
        self.addressing = addressing
        self.assembler = Assembler()
        self.accesses: list[tuple[int, Map]] = []
        self.scalars: list[int] = []
        self.product: tuple[Product, Map] | None = None
        self.scattering: Scattering | None = None
        self.results: dict[Value | None, int] = {}

    def launch(self) -> Launch:
        for value in reversed(self.group.values):
            self.results[value] = self.emit(value)
        stored = []
        for node, use, address in reversed(self.group.stores):
            buffer, map = self.addressing.write(node, self.space.current(address))
            stored.append(map)
            self.access(Op.STORE, self.entries[node].dtype, (self.results[use.value],), buffer, map)
        kernel = Kernel(self.assembler.finish(), tuple(self.space.parents))
        if self.product is not None:
            description, map = self.product
            accesses = _along_product(self.space, self.accesses, description.shape, map)
            return Launch(kernel, (description.shape,), accesses, tuple(self.scalars), product=description)
        ordered = {0} if self.scattering else {1} if kernel.scans else kernel.ordered_loops
        arranged = _arrange(self.space, self.accesses, stored, ordered)
        return Launch(kernel, *arranged, tuple(self.scalars), scattering=self.scattering)

    def access(self, op: Op, dtype: DType, args: tuple[int, ...], buffer: int, map: Map) -> int:
        map = self.space.current(map)
        self.accesses.append((buffer, map))
        return self.assembler.add(op, dtype, args, len(self.accesses) - 1, self.space.loop_of(map))

    def operands(self, uses: list[Use]) -> tuple[int, ...]:
        return tuple(self.results[use.value] for use in uses if use.map is not None)

    def emit(self, value: Value) -> int:
        entry = self.entries[value.node]
        args = self.operands(value.operands)
        if value.loaded:
            return self.access(Op.LOAD, entry.dtype, (), self.addressing.read(value.node, value.map), value.map)
        if entry.op in PRIMITIVES:
            return self.assembler.primitive(entry.op, entry.dtype, args, entry.attribute)
        match entry.op:
            case Op.VIEW:
                return args[0]
            case Op.CONSTANT:
                return self.assembler.add(Op.CONSTANT, entry.dtype, (), entry.attribute)
            case Op.SCALAR:
                self.scalars.append(entry.attribute)
                return self.assembler.add(Op.SCALAR, entry.dtype, (), len(self.scalars) - 1)
            case Op.IOTA:
                return self.access(Op.INDEX, entry.dtype, (), -1, value.map)
            case Op.GATHER | Op.LOOKUP:
                source = self.addressing.read(entry.args[0], None)
                return self.access(entry.op, entry.dtype, args, source, value.address or Map())
            case Op.SCATTER:
                self.scattering = entry.attribute
                return self.access(
                    Op.SCATTER, entry.dtype, args, *self.addressing.write(value.node, value.address or Map())
                )
            case Op.PRODUCT:
                product: Product = entry.attribute
                memories = zip(product.operands, entry.args, strict=False)
                operands = [each._replace(buffer=self.addressing.read(arg, None)) for each, arg in memories]
                self.product = product.with_operands(operands), value.map
                return self.assembler.add(Op.PRODUCT, entry.dtype, args, product.kind)
            case Op.GUARD:
                self.access(Op.CHECK, INT64, args[1:], *self.addressing.fault(value.node))
                return args[0]
            case Op.SCAN:
                return self.assembler.scan(entry.attribute.reducer, args[0], value.loop)
            case Op.PLACE:
                assert value.address is not None
                return self.access(Op.PLACE, entry.dtype, args, *self.addressing.write(value.node, value.address))
            case Op.REDUCE:
                parent = self.space.parents[value.loop]
                return self.assembler.reduction(entry.attribute.reducer, entry.dtype, args, value.loop, parent)
        raise AssertionError(f"{entry.op} is never computed in a kernel")


def _along_product(space: Space, accesses: list[tuple[int, Map]], shape: Shape, map: Map) -> tuple[Access, ...]:
    """The accesses in terms of a product's own axes, given the map to its elements."""
    units = [Layout(shape, tuple(int(n == axis) for n in range(len(shape)))) for axis in range(len(shape))]
    for unit in units:
        space.through(unit, map)  # cuts any axis that spans two of the product's
    positions = [space.through(unit, map) for unit in units]
    if any(position is None or position.offset for position in positions):
        raise UnfitEpilogue
    along = [dict(position.terms) for position in positions if position]
    arranged = []
    for buffer, address in accesses:
        own = dict(space.current(address).terms)
        strides = tuple(own.get(min(steps, key=steps.__getitem__), 0) if steps else 0 for steps in along)
        for axis in space.loops[0]:
            if own.get(axis, 0) != sum(
                stride * steps.get(axis, 0) for stride, steps in zip(strides, along, strict=True)
            ):
                raise UnfitEpilogue
        arranged.append(Access(buffer, address.offset, (strides,)))
    return tuple(arranged)


def _arrange(
    space: Space, accesses: list[tuple[int, Map]], stored: list[Map], ordered: Container[int] = ()
) -> tuple[tuple[tuple[int, ...], ...], tuple[Access, ...]]:
    """Order each loop's axes as memory has them, and merge the neighbours that every access steps through evenly.

    The axes of an `ordered` loop stay in their order.
    """
    strides = [dict(map.terms) for _, map in accesses]
    extents, by_loop = [], []
    for loop, axes in enumerate(space.loops):
        guides = [dict(map.terms) for map in stored] if loop == 0 else strides
        guides = [guide for guide in guides if loop not in ordered and all(axis in guide for axis in axes)]
        order = sorted(axes, key=lambda axis: -sum(abs(guide[axis]) for guide in guides))
        rows = [tuple(each.get(axis, 0) for axis in order) for each in strides]
        shape, rows = merge_axes(tuple(space.extents[axis] for axis in order), rows)
        extents.append(shape)
        by_loop.append(rows)
    return tuple(extents), tuple(
        Access(buffer, map.offset, tuple(rows[n] for rows in by_loop)) for n, (buffer, map) in enumerate(accesses)
    )
