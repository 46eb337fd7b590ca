"""The graph of pending work.

A node's value is a flat run of elements; its shape only suggests how to iterate over them. The operands of a
primitive have the node's size, or size 1. Promotion and broadcasting are explicit. Beside the primitives:

op        args              attribute            value
buffer    -                 Buffer               memory that already holds values
empty     -                 -                    memory that holds none yet
scalar    -                 8 bytes              a number that is passed at run time; read it by `bytes(attribute)`
constant  -                 bit pattern          a number that is part of the kernel
iota      -                 -                    0, 1, 2, ...
view      source            Layout               those elements of the source
update    base, value       Layout               the base with those elements replaced, in the base's own memory
reduce    value[, position] Reduction            one result for each run of `shape` elements
scan      value             Scan                 each element combined with those before it in its line
place     offsets, keep, value  Layout           memory that holds each value that is kept, at the layout's address plus
                                                 its offset; no two share one, and the rest is unspecified
gather    source, offsets   Layout               the source, as the node's dtype, at the layout plus the offsets
scatter   base, value, offsets Scattering        the base with the value written at such addresses, in its own memory
sort      source            Sorting              its runs in order, or int32 positions; only an OpenCL device has it
fft       source            Transform            the Fourier transform of complex numbers
lookup    table, codes      -                    `table[codes]`
product   operands[, zeros] Product              a matmul or a convolution; the zero points have its size, or 1
guard     value, fault      Failure              the value; the run raises if any `fault` is not 0
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusion.core.backend import Backend, Memory
from fusion.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT16,
    UINT32,
    DType,
    HostArray,
    Shape,
    complex_of,
    is_bfloat16,
    part_of,
    to_bits,
)
from fusion.core.layout import Layout, covers
from fusion.core.operations import PRIMITIVES, Failure, Mark, Op, Reduction, Scan, Scattering, Sorting, Transform
from fusion.core.products import Product, sum_dtype
from fusion.core.reducers import Reducer
from fusion.core.sizes import Size, pinned, varies

# What lies beneath a node. Each flag is inherited from the operands.
VARIABLE = 1  # data that may differ from call to call
GUARDED = 2  # a check that has not run yet
NARROW = 4  # an 8- or 16-bit value, which the table pass looks for
UPDATED = 8  # an update, which may be part of a join

_serial = itertools.count()
_age = operator.attrgetter("serial")
# Every node is tested for these, and Python 3.11 takes 0.1 µs to find a member of an enum.
_UPDATE, _VIEW = Op.UPDATE, Op.VIEW


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory on `backend`, or a host array if that is None. While a call is traced, `slot` stands for it.

    `constant` contents never change, and are known when the work is recorded; `copies` are those on devices. A
    table that a kernel fills has no memory until `fill` has been called. `shared` memory may be changed by others,
    so no `packed` forms of it are kept.
    """

    memory: Memory
    backend: Backend | None = None
    slot: int | None = None
    constant: bool = False
    copies: dict[Backend, Memory] | None = None
    shared: bool = False
    packed: dict[Any, Memory] | None = None
    fill: Callable[[], Memory] | None = None


@dataclass(frozen=True, slots=True)
class SizeCell:
    """The attribute of a scalar node that holds a size. `bytes(cell)` is that of an ordinary one, and pins it."""

    serial: int
    dtype: DType
    number: Size = field(compare=False)

    def __bytes__(self) -> bytes:
        with np.errstate(over="ignore"):
            return bytes(scalar(pinned(self.number), self.dtype).attribute)


class Node:
    """A value. It never changes, though `become` swaps the recipe for the result.

    The operators build primitives, for writing definitions: operands share a dtype, and a Python number is a
    constant of that dtype. `==` is identity.
    """

    __slots__ = ("args", "attribute", "computed", "depth", "dtype", "flags", "op", "serial", "shape", "size")

    def __init__(self, op: Op, args: tuple["Node", ...], shape: Shape, dtype: DType, attribute: Any = None) -> None:
        self.op = op
        self.args = args
        self.shape = shape
        self.size: int = math.prod(shape)
        self.dtype = dtype
        self.attribute = attribute
        self.computed = False  # has been part of a run, without its value being kept
        self.serial = next(_serial)  # operands are older than their users
        flags, depth = (NARROW if dtype.itemsize <= 2 and dtype.kind != "b" else 0), 0
        for arg in args:
            flags |= arg.flags
            if arg.depth > depth:
                depth = arg.depth
        self.flags: int = flags | UPDATED if op is _UPDATE else flags
        self.depth: int = depth + 1 if args and op is not _VIEW else depth

    def become(self, held: Buffer) -> None:
        """Let go of the work that `held` now holds the result of."""
        self.op, self.args, self.attribute, self.depth = Op.BUFFER, (), held, 0
        self.computed = False
        self.flags = buffer(held, self.shape, self.dtype).flags

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: "Node | float") -> "Node":
        return apply(Op.ADD, self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return apply(Op.SUBTRACT, self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return apply(Op.MULTIPLY, self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return apply(Op.DIVIDE, self, other)

    def __and__(self, other: "Node | int") -> "Node":
        return apply(Op.BITWISE_AND, self, other)

    def __or__(self, other: "Node | int") -> "Node":
        return apply(Op.BITWISE_OR, self, other)

    def __xor__(self, other: "Node | int") -> "Node":
        return apply(Op.BITWISE_XOR, self, other)

    def __lshift__(self, other: "Node | int") -> "Node":
        return apply(Op.LEFT_SHIFT, self, other)

    def __rshift__(self, other: "Node | int") -> "Node":
        return apply(Op.RIGHT_SHIFT, self, other)

    def __lt__(self, other: "Node | float") -> "Node":
        return apply(Op.LESS, self, other)

    def __le__(self, other: "Node | float") -> "Node":
        return apply(Op.LESS_EQUAL, self, other)

    def __gt__(self, other: "Node | float") -> "Node":
        return apply(Op.LESS, other, self)

    def __ge__(self, other: "Node | float") -> "Node":
        return apply(Op.LESS_EQUAL, other, self)

    def __neg__(self) -> "Node":
        return apply(Op.NEGATIVE, self)

    def __invert__(self) -> "Node":
        return apply(Op.INVERT, self)

    def __abs__(self) -> "Node":
        return apply(Op.ABSOLUTE, self)


def buffer(held: Buffer, shape: Shape, dtype: DType) -> Node:
    node = Node(Op.BUFFER, (), shape, dtype, held)
    if not held.constant:
        node.flags |= VARIABLE
    return node


def known(values: HostArray) -> Node:
    """A C-contiguous host array that nobody will change."""
    return buffer(Buffer(values, constant=True), values.shape, values.dtype)


def empty(shape: Shape, dtype: DType) -> Node:
    return Node(Op.EMPTY, (), shape, dtype)


def scalar(value: Any, dtype: DType) -> Node:
    if dtype.kind == "c":
        return _complex_number(scalar, value, dtype)
    if type(value) is Size:
        return Node(Op.SCALAR, (), (), dtype, SizeCell(value.serial, dtype, value))
    return Node(Op.SCALAR, (), (), dtype, np.asarray(value, dtype).tobytes().ljust(8, b"\0"))


def constant(value: Any, dtype: DType) -> Node:
    if dtype.kind == "c":
        return _complex_number(constant, value, dtype)
    return Node(Op.CONSTANT, (), (), dtype, to_bits(value, dtype))


def _complex_number(make: Callable[[Any, DType], Node], value: Any, dtype: DType) -> Node:
    real, imag = (value, 0) if type(value) is Size else (np.real(value), np.imag(value))
    return pair(make(real, part_of(dtype)), make(imag, part_of(dtype)))


def iota(size: int, dtype: DType | None = None) -> Node:
    return Node(Op.IOTA, (), (size,), dtype or index_dtype(size))


def index_dtype(size: int) -> DType:
    """The narrowest type that kernels take for offsets into `size` elements."""
    return INT32 if size < 2**31 else INT64


def _widest(args: Iterable[Node]) -> Shape:
    shape: Shape = ()
    for arg in args:
        if arg.size != 1 and len(arg.shape) > len(shape):
            shape = arg.shape
    return shape


def apply(op: Op, *operands: Node | float) -> Node:
    """A primitive on operands of one dtype."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Node))
    args = tuple([operand if isinstance(operand, Node) else constant(operand, dtype) for operand in operands])
    primitive = PRIMITIVES[op]
    assert dtype.kind in primitive.kinds and args[-1].dtype == dtype, f"{op} of {args}"
    return Node(op, args, _widest(args), BOOL if primitive.compares else dtype)


def where(condition: Node, chosen: Node | float, other: Node | float, mark: Mark | None = None) -> Node:
    dtype = next(operand.dtype for operand in (chosen, other) if isinstance(operand, Node))
    args = (condition, *(each if isinstance(each, Node) else constant(each, dtype) for each in (chosen, other)))
    if dtype.kind == "c":
        return pair(*(where(condition, a, b, mark) for a, b in zip(parts(args[1]), parts(args[2]), strict=True)))
    if is_bfloat16(dtype):
        return bitcast(where(condition, bitcast(args[1], UINT16), bitcast(args[2], UINT16), mark), dtype)
    return Node(Op.WHERE, args, _widest(args), dtype, mark)


def masked(mask: Node, chosen: Node | float, other: Node | float) -> Node:
    """As `where`, for a mask that may select few elements."""
    return where(mask, chosen, other, Mark.SELDOM)


def pair(real: Node, imag: Node) -> Node:
    """A complex number."""
    return Node(Op.COMPLEX, (real, imag), _widest((real, imag)), complex_of(real.dtype))


def parts(node: Node) -> tuple[Node, Node]:
    """The real and the imaginary part of a complex number."""
    dtype = part_of(node.dtype)
    return Node(Op.REAL, (node,), node.shape, dtype), Node(Op.IMAG, (node,), node.shape, dtype)


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    if node.op == Op.VIEW and node.args[0].size < node.size:
        return view(cast(node.args[0], dtype), node.attribute)
    if node.dtype.kind == "c":
        real, imag = (cast(each, part_of(dtype)) for each in parts(node))
        return pair(real, imag) if dtype.kind == "c" else real | imag if dtype == BOOL else real
    if dtype.kind == "c":
        return pair(cast(node, part_of(dtype)), constant(0, part_of(dtype)))
    if is_bfloat16(node.dtype):
        return cast(bitcast(cast(bitcast(node, UINT16), UINT32) << 16, FLOAT32), dtype)
    if is_bfloat16(dtype):
        return bitcast(_upper_half(_rounded_to_odd(node)), dtype)
    return Node(Op.CAST, (node,), node.shape, dtype)


def bfloat16_under(node: Node) -> Node | None:
    """What `cast` made this float32 of, if that is bfloat16."""
    for op in (Op.BITCAST, Op.LEFT_SHIFT, Op.CAST, Op.BITCAST):
        if node.op != op or (op == Op.LEFT_SHIFT and (node.args[1].op, node.args[1].attribute) != (Op.CONSTANT, 16)):
            return None
        if op == Op.CAST and node.args[0].dtype != UINT16:
            return None
        node = node.args[0]
    return node if is_bfloat16(node.dtype) else None


def _upper_half(x: Node) -> Node:
    """The bits of a float32 that is rounded to bfloat16, with ties to even."""
    bits = bitcast(x, UINT32)
    rounded = where(apply(Op.EQUAL, x, x), bits + 0x7FFF + (bits >> 16 & 1), bits & 0x8000_0000 | 0x7FC0_0000)
    return cast(rounded >> 16, UINT16)


def _rounded_to_odd(x: Node) -> Node:
    """As float32, with a low bit set if any was lost, so that rounding on to bfloat16 rounds once."""
    if x.dtype == FLOAT64:
        back = cast(near := cast(x, FLOAT32), FLOAT64)
        bits = bitcast(near, UINT32) - cast(abs(x) < abs(back), UINT32)
        return bitcast(bits | cast(apply(Op.NOT_EQUAL, x, back), UINT32), FLOAT32)
    for exponent in range(24, 8 * x.dtype.itemsize if x.dtype.kind in "iu" else 0, 14):
        low = (1 << exponent - 9) - 1
        x = where(abs(cast(x, FLOAT32)) < 2.0**exponent, x, (x | (x & low) + low) & ~constant(low, x.dtype))
    return cast(x, FLOAT32)


def bitcast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else Node(Op.BITCAST, (node,), node.shape, dtype)


def filled(node: Node, shape: Shape) -> Node:
    """A new node of `shape` with the value of `node`, which has that size or size 1."""
    return Node(Op.COPY, (node,), shape, node.dtype)


def view(source: Node, layout: Layout) -> Node:
    """Those elements of `source`: the source itself if they are all of it in order, or its only one."""
    if source.size == 1 or covers(layout, source.size):
        return source
    return Node(Op.VIEW, (source,), layout.shape, source.dtype, layout)


def update(base: Node, value: Node, layout: Layout) -> Node:
    """Overwrites `base`, of which no other update may be made."""
    return Node(Op.UPDATE, (base, value), base.shape, base.dtype, layout)


def reduce(reducer: Reducer, operands: tuple[Node, ...], kept: Shape, reduced: Shape) -> Node:
    return Node(Op.REDUCE, operands, kept, operands[-1].dtype, Reduction(reducer, reduced))


def scan(reducer: Reducer, value: Node, shape: Shape, axes: range) -> Node:
    """Along these neighbouring axes of `shape`, in C order."""
    length, step = math.prod(shape[axes.start : axes.stop]), math.prod(shape[axes.stop :])
    if length <= 1 or 0 in shape:
        return filled(value, shape)
    return Node(Op.SCAN, (value,), shape, value.dtype, Scan(reducer, length, step))


def place(offsets: Node, keep: Node, value: Node, layout: Layout, shape: Shape) -> Node:
    """The operands have the layout's size, and the result has `shape`."""
    return Node(Op.PLACE, (offsets, keep, value), shape, value.dtype, layout)


def gather(source: Node, offsets: Node, layout: Layout) -> Node:
    return Node(Op.GATHER, (source, offsets), layout.shape, source.dtype, layout)


def scatter(base: Node, value: Node, offsets: Node, scattering: Scattering) -> Node:
    """Overwrites `base`, as an update does."""
    return Node(Op.SCATTER, (base, value, offsets), base.shape, base.dtype, scattering)


def reinterpreted(source: Node, layout: Layout, dtype: DType) -> Node:
    """The source's bytes as elements of another dtype, in which the layout counts."""
    return Node(Op.GATHER, (source, constant(0, INT32)), layout.shape, dtype, layout)


def sort(source: Node, shape: Shape, gives_positions: bool) -> Node:
    """Along the last axis of `shape`, which has the size of `source`."""
    dtype = INT32 if gives_positions else source.dtype
    return Node(Op.SORT, (source,), shape, dtype, Sorting(shape[-1], gives_positions))


def transform(source: Node, shape: Shape, axes: int, is_inverse: bool) -> Node:
    """Along so many of the last axes of `shape`, which has the size of `source`."""
    return Node(Op.FFT, (source,), shape, source.dtype, Transform(shape[-axes:], is_inverse))


def lookup(table: Node, codes: Node) -> Node:
    return Node(Op.LOOKUP, (table, codes), codes.shape, table.dtype)


def product(description: Product, left: Node, right: Node, more: tuple[Node, ...] = ()) -> Node:
    """The description's operands are whole memories, into which its layouts point. Zero points follow them."""
    return Node(Op.PRODUCT, (left, right, *more), description.shape, sum_dtype(left.dtype), description)


def guard(value: Node, fault: Node, error: type[Exception], message: str) -> Node:
    node = Node(Op.GUARD, (value, cast(fault, INT64)), _widest((value, fault)), value.dtype, Failure(error, message))
    node.flags |= GUARDED
    return node


def elements_written(node: Node) -> int:
    """How many elements a storage is given when this becomes its node."""
    region = node.attribute if node.op == Op.UPDATE else node.attribute.layout if node.op == Op.SCATTER else node
    return region.size


def is_known(node: Node) -> bool:
    """Whether it is made of constants alone. Its own flag cannot tell if one of them has since become a buffer."""
    return not node.flags & VARIABLE and not any(each.flags & VARIABLE for each in ancestors([node]))


def is_sized(node: Node) -> bool:
    """Whether a size that varies has a part in it."""
    beneath = ancestors([node])
    return any(type(each.attribute) is SizeCell or varies((each.shape, each.attribute)) for each in beneath)


def ancestors(nodes: Iterable[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """The nodes and all that they depend on, short of `stop`, operands first."""
    seen = set(stop)
    found = []
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            found.append(node)
            stack += node.args
    found.sort(key=_age)
    return found
