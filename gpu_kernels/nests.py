"""A nest whose outer loops are independent, as one kernel: each work-item runs one round of each of those."""

import dataclasses
import math
import struct
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from fusion.core import nest
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import FLOAT64, INT64, UINT8, DType, HostArray, Shape, to_bits
from fusion.core.nest import LOST, WIDE, Ending, Nest, Origin, Repeat, Slot, Statement, Value, statements_in
from fusion.core.nest_passes import buffers_in
from fusion.core.operations import Op
from fusion.gpu_kernels.memory import DeviceMemory
from fusion.gpu_kernels.source import Call, Source, c_type
from fusion.gpu_kernels.spellings import from_word, literal, spell

_MOST_ARGUMENTS = 120  # words, within the least that OpenCL promises
_MOST_SCRATCH = 1024  # bytes of temporary arrays for each work-item
_MOST_ITEMS = 1 << 30  # in one launch
_MOST_WITH_SCRATCH = 1 << 18
_NO_FAULT = Ending(0, b"", [], 0, None, {})


class NestDevice(Protocol):
    def allocate(self, shape: Shape, dtype: DType, /) -> DeviceMemory: ...

    def upload(self, host: HostArray, /) -> DeviceMemory: ...

    def download(self, memory: DeviceMemory, host: HostArray, /) -> None: ...

    def bind_skeletons(self, skeletons: list[Callable[[int], Call]]) -> Callable[..., None]: ...


def _values_in(whole: Nest) -> set[Value]:
    statements = list(statements_in(whole.body))
    used = {value for each in statements for value in nest.operands_of(each)}
    return used.union(each for each in statements if isinstance(each, Value))


def is_possible(whole: Nest, info: DeviceInfo) -> bool:
    values, sizes = _values_in(whole), buffers_in(whole.body).values()
    dtypes, arrays = {each.dtype for each in values}, sum(each.op is Origin.ADDRESS for each in values)
    has_types = WIDE not in dtypes and (FLOAT64 not in dtypes or "float64" not in info.lacks)
    has_room = None not in sizes and sum(filter(None, sizes)) <= _MOST_SCRATCH
    packs = any(isinstance(each, nest.Store) and each.keep is not None for each in statements_in(whole.body))
    return has_types and has_room and not packs and len(whole.parameters) + arrays <= _MOST_ARGUMENTS


class NestSource:
    """Its buffers are a word that is set on a fault, the work-items' scratch memory, and then the arrays."""

    def __init__(self, whole: Nest) -> None:
        self.source = source = Source(wide=True)
        self.names: dict[Any, str] = {}
        self.scratch = 0
        self._starts: dict[Hashable, int] = {}
        for name, size in buffers_in(whole.body).items():
            self._starts[name], self.scratch = self.scratch, self.scratch + -(-(size or 0) // 8) * 8
        self._cells = len(whole.parameters)
        used = _values_in(whole).union(extent for _, extent in whole.grid)
        for value in filter(used.__contains__, whole.parameters):
            kind = nest.word_dtype(value.dtype)
            word = source.let(c_type(kind), from_word(f"scalars.cell[{value.attribute}]", kind))
            self.names[value] = source.let(c_type(value.dtype), spell(source, Op.CAST, [word], kind, value.dtype))
        self.checks = any(isinstance(each, nest.Check) for each in statements_in(whole.body))
        rest = source.let("long", f"{source.size('first', 0)} + get_global_id(0)", "item")
        self._spread: dict[Repeat, str] = {}
        for loop, extent in reversed(whole.grid[1:]):
            outer = source.let("long", f"{rest} / {self.names[extent]}", "item")
            self._spread[loop], rest = source.let("long", f"{rest} - {outer} * {self.names[extent]}", "round"), outer
        self._spread[whole.grid[0][0]] = rest
        for slot in dict.fromkeys(_slot_of(each) for each in statements_in(whole.body)):
            if slot is not None:
                self.names[slot] = source.let(c_type(slot.dtype), "0", "slot")
        self.body(whole.body)

    def call(self, items: int, group_size: int) -> Call:
        return self.source.finish(range(self._cells), -(-items // group_size), group_size)

    def name(self, value: Value) -> str:
        if value.op is Origin.CONSTANT:
            return literal(to_bits(value.dtype.type(value.known), value.dtype), value.dtype)
        if value.op is Origin.ADDRESS:
            return f"(long){self.source.buffer(2 + value.attribute)}"
        return "lane" if value.op is Origin.LANE else self.names[value]

    def element(self, dtype: DType, base: Value, offset: Value, stride: Value | None = None) -> str:
        start = self.source.buffer(2 + base.attribute) if base.op is Origin.ADDRESS else self.name(base)
        along = "" if stride is None else f" + lane * {self.name(stride)}"
        return f"((__global {c_type(dtype)} *){start})[{self.name(offset)}{along}]"

    def expression(self, value: Value) -> str:
        if isinstance(value.op, Op):
            operands = [self.variable(each) for each in value.args]
            return spell(self.source, value.op, operands, value.args[-1].dtype, value.dtype)
        if value.op is Origin.READ:
            return self.names[value.attribute]
        if value.op is Origin.RESERVE:
            return (
                f"(long){self.source.buffer(1)} + get_global_id(0) * {self.scratch} + {self._starts[value.attribute]}"
            )
        return self.element(value.dtype, *value.args) + (" != 0" if value.dtype.kind == "b" else "")

    def variable(self, value: Value) -> str:
        name = self.name(value)
        return name if name.isidentifier() else self.source.let(c_type(value.dtype), name)

    def body(self, statements: list[Statement]) -> None:
        source, name = self.source, self.name
        for each in statements:
            match each:
                case Value():
                    self.names[each] = source.let(c_type(each.dtype), self.expression(each))
                case nest.Assign(slot, value):
                    source.line(f"{self.names[slot]} = {name(value)};")
                case nest.Fold(slot, op, _, value):
                    total = self.names[slot]
                    source.line(
                        f"{total} = {spell(source, op, [total, self.variable(value)], slot.dtype, slot.dtype)};"
                    )
                case nest.Store(base, offset, value, _, stride, _, second):
                    source.line(f"{(place := self.element(value.dtype, base, offset, stride))} = {name(value)};")
                    if second is not None:
                        source.line(f"(&{place})[1] = {name(second)};")
                case nest.Check(condition):
                    source.line(f"if (!{name(condition)}) {{ *{source.buffer(0)} = 1; return; }}")
                case nest.Branch(condition, then, otherwise):
                    for header, inner in ((f"if ({name(condition)})", then), ("else", otherwise)):
                        with source.block(header):
                            self.body(inner)
                case nest.Block(inner):
                    self.names[each] = label = f"end{len(self.names)}"
                    with source.block(""):
                        self.body(inner)
                    source.line(f"{label}:;")
                case nest.Leave(block):
                    source.line(f"goto {self.names[block]};")
                case nest.Sweep(count, inner):
                    with source.block(f"for (long lane = 0; lane < {name(count)}; lane++)"):
                        self.body(inner)
                case Repeat(count, counter, inner):
                    self.names[counter] = n = self._spread.get(each) or f"counter{len(self.names)}"
                    goes_on = "" if count is None else f"{n} < {name(count)}"
                    with source.block(
                        f"if ({goes_on})" if each in self._spread else f"for (long {n} = 0; {goes_on}; {n}++)"
                    ):
                        self.body(inner)


def _slot_of(statement: Statement) -> Slot | None:
    is_read = isinstance(statement, Value) and statement.op is Origin.READ
    return statement.attribute if is_read else getattr(statement, "slot", None)  # type: ignore[union-attr]


class DeviceNest:
    """Implements `NestRunner`. The arrays are the device's."""

    def __init__(self, device: NestDevice, whole: Nest) -> None:
        self._device, self._source = device, NestSource(whole)
        self._extents = [extent.attribute for _, extent in whole.grid]
        self._pack = struct.Struct(nest.word_format(each.dtype for each in whole.parameters)).pack
        self._most = _MOST_WITH_SCRATCH if self._source.scratch else _MOST_ITEMS
        self._bound: tuple[int, Callable[..., None]] | None = None

    def _bind(self, items: int) -> Callable[..., None]:
        def skeleton(first: int) -> Callable[[int], Call]:
            sizes, count = np.array([first], INT64).tobytes(), min(items - first, self._most)
            return lambda group_size: dataclasses.replace(self._source.call(count, group_size), sizes=sizes)

        return self._device.bind_skeletons([*map(skeleton, range(0, items, self._most))])

    def __call__(self, parameters: tuple[Any, ...], arrays: tuple[Any, ...], /) -> Ending:
        device, source = self._device, self._source
        items = math.prod(max(parameters[n], 0) for n in self._extents)
        if (bound := self._bound) is None or bound[0] != items:
            bound = self._bound = items, self._bind(items)
        fault = np.zeros(1, UINT8)
        flag = device.upload(fault) if source.checks else None
        scratch = device.allocate((self._most * source.scratch,), UINT8) if source.scratch else None
        bound[1](self._pack(*parameters), flag, scratch, *arrays)
        if flag is not None:
            device.download(flag, fault)
        return _NO_FAULT._replace(fault=LOST) if fault[0] else _NO_FAULT
