"""A loop nest as structured code on single numbers, with sweeps for its small array work.

A `Value` is computed where it stands in its block. Beside the primitives:

origin     args                  attribute   value
constant   -                     a number
parameter  -                     position    a number that is passed at run time
address    -                     position    where the data of an array that is passed begins
read       -                     Slot        what the slot holds now
counter    -                     -           the round of a `Repeat`, from 0; it stands in no block
lane       -                     -           the position in a `Sweep`; it stands in no block
load       base, offset          roots       an element; offsets count elements
row        base, offset, stride  roots       in a sweep, the element at `offset + stride * lane`
reserve    bytes                 a name      the address of one of the nest's buffers, grown if need be, contents kept
draw       state, numbers        name, roots a call of NumPy's C API for random numbers, which is never left out

`roots` are the blocks of memory that an access may reach. Accesses without a root in common never overlap.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusion.core.dtypes import FLOAT64, INT64, UINT64, DType, HostArray
from fusion.core.operations import Op

WIDE_BITS = 256
WIDE: DType = np.dtype(f"V{WIDE_BITS // 8}")  # a signed integer, for Python's that may not fit a word
EXACT = "exact"  # the attribute of integer arithmetic that cannot wrap
MOST_OPERANDS = 8  # of a check
LOST = -1  # the fault of rounds that ran out of order, so that later ones may have been done
OUT_OF_MEMORY = -2

Roots = frozenset[int]

_serial = itertools.count()


def now() -> int:
    """More than the serial of any value so far, and less than that of any later one."""
    return next(_serial)


class Origin(enum.Enum):
    CONSTANT = enum.auto()
    PARAMETER = enum.auto()
    ADDRESS = enum.auto()
    READ = enum.auto()
    COUNTER = enum.auto()
    LANE = enum.auto()
    LOAD = enum.auto()
    ROW = enum.auto()
    RESERVE = enum.auto()
    DRAW = enum.auto()


class Value:
    """If it is `per_lane`, it has one for each position of a sweep. Constants and parameters stand in no block."""

    __slots__ = ("args", "attribute", "dtype", "op", "per_lane", "serial")

    def __init__(self, op: Op | Origin, dtype: DType, args: tuple["Value", ...] = (), attribute: Any = None) -> None:
        self.op, self.dtype, self.args, self.attribute = op, dtype, args, attribute
        self.per_lane: bool = op in (Origin.LANE, Origin.ROW) or any(arg.per_lane for arg in args)
        self.serial = next(_serial)

    @property
    def known(self) -> Any:
        """The number, if this is a constant."""
        return self.attribute if self.op is Origin.CONSTANT else None


@dataclass(eq=False, slots=True)
class Slot:
    """A variable. It starts as zero."""

    dtype: DType


class Assign(NamedTuple):
    slot: Slot
    value: Value


class Store(NamedTuple):
    """In a sweep it has a `stride`, as a row has. Or it puts the elements to `keep` side by side.

    The elements of a `second` value each follow that of the first, and then there are no gaps.
    """

    base: Value
    offset: Value
    value: Value
    roots: Roots
    stride: Value | None = None
    keep: Value | None = None
    second: Value | None = None


class Fold(NamedTuple):
    """In a sweep: combines the slot with all the value's elements, in any order, by a primitive that has `identity`."""

    slot: Slot
    op: Op
    identity: Value
    value: Value


class Check(NamedTuple):
    """Ends the whole nest with this `fault`, from 1 up, and these operands, unless the condition holds."""

    condition: Value
    fault: int
    operands: tuple[Value, ...]


class Branch(NamedTuple):
    condition: Value
    then: list["Statement"]
    otherwise: list["Statement"]
    is_rare: bool = False


@dataclass(eq=False, slots=True)
class Block:
    body: list["Statement"] = field(default_factory=list)


class Leave(NamedTuple):
    """Goes on after the block. Nothing follows it in its own list."""

    block: Block


@dataclass(eq=False, slots=True)
class Repeat:
    """Runs `count` times, or until it is left.

    If it has a `cost`, the cycles of one round, and that is not 0, its rounds may run in any order. They then assign no
    slot that is read outside them, and have the buffers that they reserve to themselves. The same holds, whatever
    the cost, of one that `has_lanes`, `unless` that condition holds. The counter starts at `first`, if there is one.
    """

    count: Value | None
    counter: Value
    body: list["Statement"] = field(default_factory=list)
    cost: Value | None = None
    has_lanes: bool = False
    unless: Value | None = None
    first: Value | None = None


@dataclass(eq=False, slots=True)
class Sweep:
    """A loop in vectors. Its body has only values that are per lane, stores and folds."""

    count: Value
    body: list["Statement"] = field(default_factory=list)
    first: Value | None = None  # as of a `Repeat`


Statement = Value | Assign | Store | Fold | Check | Branch | Block | Leave | Repeat | Sweep


class Nest(NamedTuple):
    """However it ends, the caller gets the `outputs`, and with `keeps_buffers` the memory that those point to.

    The `grid` of a kernel has the loops that work-items share, each with the parameter that bounds its count.
    """

    body: list[Statement]
    parameters: list[Value]
    outputs: list[Slot]
    keeps_buffers: bool
    grid: tuple[tuple[Repeat, Value], ...] = ()


class Ending(NamedTuple):
    """`fault` is 0, or that of the check which failed, or `LOST`; `error` is what a signal's handler raised.

    `operands` are the check's, as words. `spent` is roughly the operations done. `buffers` are copies, by address.
    """

    fault: int
    operands: bytes
    outputs: list[Any]
    spent: int
    error: BaseException | None
    buffers: dict[int, HostArray]


class NestRunner(Protocol):
    def __call__(self, parameters: tuple[Any, ...], arrays: tuple[Any, ...], /) -> Ending:
        """Run it to its end. Safe to call from several threads at once."""


def word_dtype(dtype: DType) -> DType:
    """As what a parameter, an output or an operand of this dtype is passed."""
    return FLOAT64 if dtype.kind == "f" else UINT64 if dtype == UINT64 else INT64


def word_format(dtypes: Iterable[DType]) -> str:
    """How `struct` packs those."""
    return "=" + "".join({"f": "d", "u": "Q", "i": "q"}[word_dtype(each).kind] for each in dtypes)


def inner_lists(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, Branch):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, Block | Repeat | Sweep) else []


def lists_in(body: list[Statement]) -> Iterator[list[Statement]]:
    """This one and all inside it."""
    yield body
    for statement in statements_in(body):
        yield from inner_lists(statement)


def statements_in(body: list[Statement]) -> Iterator[Statement]:
    """These and all inside them, in order."""
    for statement in body:
        yield statement
        if type(statement) is not Value:
            for inner in inner_lists(statement):
                yield from statements_in(inner)


def operands_of(statement: Statement) -> list[Value]:
    """The values that it uses itself."""
    match statement:
        case Value():
            found: Any = statement.args
        case Repeat():
            found = statement.count, statement.cost, statement.unless, statement.first
        case Sweep():
            found = statement.count, statement.first
        case Check():
            found = statement.condition, *statement.operands
        case Block():
            found = ()
        case _:
            found = statement
    return [each for each in found if isinstance(each, Value)]
