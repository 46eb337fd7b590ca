"""Gives every stored node a buffer, keeps updates in place from destroying what is still to be read, and reuses
temporaries."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from fusion._plan.group import Group
from fusion._plan.lowering import UnfitEpilogue, copying, lower
from fusion._plan.program import Program
from fusion._plan.space import Map
from fusion.core.dtypes import DType, Shape
from fusion.core.kernel import Access, Launch
from fusion.core.layout import Layout, are_disjoint, contiguous
from fusion.core.operations import OVERWRITING, Op
from fusion.core.products import Operand
from fusion.core.sizes import spelling

FAULTS = -2  # stands for the buffer of faults until the buffers are counted


class Step(NamedTuple):
    """A launch, and why its results go to memory."""

    launch: Launch
    reason: str


class Buffers:
    """The buffers of one program: its inputs, then those that are allocated for it."""

    def __init__(self, program: Program) -> None:
        self.entries = program.entries
        self.inputs = sum(entry.op == Op.BUFFER for entry in self.entries)
        self.allocations: list[tuple[Shape, DType]] = []
        self.guards: dict[int, int] = {}  # the position of each among the faults
        self.owner: list[int] = []  # the node whose memory each node lies in
        for node, entry in enumerate(self.entries):
            self.owner.append(self.owner[entry.args[0]] if entry.op in OVERWRITING else node)
        self._homes: dict[int, int] = {
            node: entry.attribute for node, entry in enumerate(self.entries) if entry.op == Op.BUFFER
        }

    @property
    def kinds(self) -> list[tuple[Shape, DType]]:
        return [(entry.shape, entry.dtype) for entry in self.entries if entry.op == Op.BUFFER] + self.allocations

    def allocate(self, shape: Shape, dtype: DType) -> int:
        self.allocations.append((shape, dtype))
        return self.inputs + len(self.allocations) - 1

    def home(self, node: int) -> int:
        node = self.owner[node]
        if node not in self._homes:
            self._homes[node] = self.allocate(self.entries[node].shape, self.entries[node].dtype)
        return self._homes[node]


def lower_groups(groups: list[Group], buffers: Buffers, alone: dict[int, str]) -> list[Step]:
    """The launches of the groups, with the copies that updates in place call for.

    A product whose epilogue turns out not to fit is added to `alone`, and the steps are then incomplete.
    """
    addressing = _Addressing(buffers, groups)
    for group in groups:
        addressing.begin(group)
        try:
            launch = lower(group, buffers.entries, addressing)
        except UnfitEpilogue:
            assert group.product is not None and group.product not in alone
            alone[group.product] = "strides cannot express the operands of the next step along the product's axes"
        else:
            addressing.steps[group].insert(0, Step(launch, group.reason))
    return [step for group in groups for step in (*addressing.before[group], *addressing.steps[group])]


class _Addressing:
    def __init__(self, buffers: Buffers, groups: list[Group]) -> None:
        self.buffers = buffers
        self.entries = buffers.entries
        self.before: defaultdict[Group, list[Step]] = defaultdict(list)
        self.steps: defaultdict[Group, list[Step]] = defaultdict(list)
        self.snapshots: dict[int, int] = {}
        self.overwriter = {
            self.entries[node].args[0]: group
            for group in groups
            for node, _, _ in group.stores
            if self.entries[node].op == Op.UPDATE
        }
        # The value of a scatter is the first that its group was given.
        self.scattered = {self.entries[group.values[0].node].args[0]: group for group in groups if group.scatters}
        self.overwriter |= self.scattered

    def begin(self, group: Group) -> None:
        self.group = group
        self.reads: defaultdict[int, list[Map | None]] = defaultdict(list)

    def read(self, node: int, map: Map | None) -> int:
        home = self.buffers.home(node)
        overwriter = self.overwriter.get(node)
        if overwriter is None or overwriter.number + (node in self.scattered) <= self.group.number:
            self.reads[home].append(map and self.group.space.current(map))
            return home
        if node not in self.snapshots:
            entry = self.entries[node]
            self.snapshots[node] = self.buffers.allocate(entry.shape, entry.dtype)
            everything = contiguous((entry.size,))
            launch = copying(home, everything, self.snapshots[node], everything, entry.dtype)
            self.before[overwriter].append(Step(launch, "the value is overwritten next, but read later"))
        return self.snapshots[node]

    def write(self, node: int, address: Map) -> tuple[int, Map]:
        entry, home, space = self.entries[node], self.buffers.home(node), self.group.space
        if entry.op != Op.UPDATE:
            return home, address
        region: Layout = entry.attribute
        if all(map == address or (map and are_disjoint(space.layout(map), region)) for map in self.reads[home]):
            return home, address
        aside = self.buffers.allocate(region.shape, entry.dtype)
        launch = copying(aside, contiguous(region.shape), home, region, entry.dtype)
        self.steps[self.group].append(Step(launch, "the value replaces elements that it was computed from"))
        return aside, space.current(space.identity)

    def fault(self, node: int) -> tuple[int, Map]:
        return FAULTS, Map(self.buffers.guards.setdefault(node, len(self.buffers.guards)))


def reuse_temporaries(
    steps: list[Step], buffers: Buffers, results: list[int], keeps_shapes: bool
) -> tuple[list[Step], list[int]]:
    """Renumber the buffers, so that one that is no longer needed serves again. Faults come after them.

    If it `keeps_shapes`, as tiles need, a buffer serves only for values of one shape and dtype.
    """
    last_use = {buffer: n for n, step in enumerate(steps) for buffer in buffers_of(step.launch)}
    wanted, buffers.allocations = buffers.allocations, []
    numbers = {buffer: buffer for buffer in range(-1, buffers.inputs)}
    for buffer in results:
        if buffer not in numbers:
            numbers[buffer] = buffers.allocate(*wanted[buffer - buffers.inputs])
    free: defaultdict[Hashable, list[int]] = defaultdict(list)
    in_use: dict[int, Hashable] = {}
    for n, step in enumerate(steps):
        used = [buffer for buffer in buffers_of(step.launch) if buffer != FAULTS]
        for buffer in used:
            if buffer not in numbers:
                shape, dtype = wanted[buffer - buffers.inputs]
                size = in_use[buffer] = spelling((shape, dtype) if keeps_shapes else math.prod(shape) * dtype.itemsize)
                numbers[buffer] = free[size].pop() if free[size] else buffers.allocate(shape, dtype)
        for buffer in used:
            if last_use[buffer] == n and buffer in in_use:
                free[in_use.pop(buffer)].append(numbers[buffer])
    numbers[FAULTS] = buffers.inputs + len(buffers.allocations)
    renumbered = [step._replace(launch=renumber(step.launch, numbers)) for step in steps]
    return renumbered, [numbers[buffer] for buffer in results]


def buffers_of(launch: Launch) -> list[int]:
    """That of each access, then those of the product's operands, and then those of its scores."""
    operands: tuple[Access | Operand, ...] = () if launch.product is None else launch.product.operands
    own = [each.buffer for each in (*launch.accesses, *operands)]
    return own if launch.attention is None else own + buffers_of(launch.attention.scores)


def renumber(launch: Launch, numbers: dict[int, int]) -> Launch:
    accesses = tuple(access._replace(buffer=numbers[access.buffer]) for access in launch.accesses)
    if (product := launch.product) is not None:
        product = product.with_operands([each._replace(buffer=numbers[each.buffer]) for each in product.operands])
    attention = launch.attention and launch.attention._replace(scores=renumber(launch.attention.scores, numbers))
    return dataclasses.replace(launch, accesses=accesses, product=product, attention=attention)
