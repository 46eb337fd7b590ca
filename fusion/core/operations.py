"""The table of operations: what the nodes of a graph and the instructions of a kernel may be.

`verify` holds both to it. `graph` and `kernel` say what the operations that are not primitives mean there.

The primitives are elementwise, and alike in both. Each back end has one spelling of each; all else is built from them.
One that shares its name with a NumPy or SciPy ufunc means what that ufunc means on operands of one dtype: integers
wrap, division floors and gives 0 for a zero divisor, shifts by the width or more (or by a negative count) shift
everything out, `minimum` and `maximum` propagate NaN, and nothing traps. `power` on integers gives an unspecified value
for a negative exponent. The others are:

where     (bool, T, T) -> T
copy      T -> T; never reaches a kernel
gelu      `x * ndtr(x)`, without underflow on the way; -0.0 at -inf
multiply_add  `x * y + z`, rounded once wherever the hardware can
complex   a complex number from its parts. It is only moved, or taken apart again by `real` and `imag`
bitcast   the same bits in another dtype of that width; never to or from bool
cast      `astype`. A float that is out of an integer type's range gives an unspecified value, never a trap or
          poison; 8- and 16-bit integers are reached through int32, so that -1.0 wraps to 255 as NumPy's does.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from types import NoneType, UnionType
from typing import Any, NamedTuple, Protocol, Self, SupportsBytes, runtime_checkable

from fusion.core.dtypes import Shape
from fusion.core.layout import Layout
from fusion.core.products import Product, ProductKind
from fusion.core.reducers import Reducer


class Mark(StrEnum):
    """The attribute of a primitive, if it has one."""

    # A float add, subtract, multiply or divide that may be contracted, reassociated or turned into a reciprocal. NaN
    # and infinity must still work.
    RELAXED = "relaxed"
    # By these the passes know quantized data, and kernels ignore them: the casts from and to codes, and a copy of the
    # known scales, or zero points, of all channels.
    FROM_CODES = "from codes"
    TO_CODES = "to codes"
    PER_CHANNEL = "per channel"
    # A `where` whose condition may seldom hold, so that it may pay to skip the work on the value that is then chosen.
    SELDOM = "seldom"


class Reduction(NamedTuple):
    """In a graph: one result for each run of `shape` elements."""

    reducer: Reducer
    shape: Shape


class Scan(NamedTuple):
    """In a graph: a running result along each line of `length` elements, which lie `step` apart."""

    reducer: Reducer
    length: int
    step: int


class LoopReduction(NamedTuple):
    """In a kernel: one result for each sweep of `loop`, or for a scan, one for each of its iterations."""

    reducer: Reducer
    loop: int


class Scattering(NamedTuple):
    """Writes at the addresses of `layout` plus offsets, in C order. An offset is under `span`, or else -1, and then
    nothing is written.

    Two positions that differ along an axis with a stride never meet at one element. With a `combiner`, an element
    becomes that primitive of itself and the value. If it `is_dense`, all that lies within reach belongs to the target.
    """

    layout: Layout
    combiner: "Op | None"
    span: int
    is_dense: bool


class Transform(NamedTuple):
    """A Fourier transform, without scaling, of each run of `lengths` elements."""

    lengths: Shape
    is_inverse: bool


class Sorting(NamedTuple):
    """Each run of `length` elements in rising order, or where in the run each of those was. NaN comes last, and equal
    elements keep their order."""

    length: int
    gives_positions: bool


class Failure(NamedTuple):
    """What a guard raises. `message` may hold `{}`, for the faulty value."""

    error: type[Exception]
    message: str

    def about(self, fault: int) -> Exception:
        return self.error(self.message.format(fault))


@runtime_checkable
class HoldsMemory(Protocol):
    """A `graph.Buffer`, which cannot be named here: it knows back ends, and they know operations."""

    memory: Any


class Result(Enum):
    """The dtype of an operation's value."""

    FIRST = auto()  # that of its first operand
    LAST = auto()  # that of its last
    BOOL = auto()
    ANY = auto()


@dataclass(frozen=True, slots=True)
class Signature:
    """The numbers of operands that an operation may have, its dtype, and the type of its attribute."""

    arities: tuple[int, ...]
    result: Result
    attribute: type | UnionType = NoneType


@dataclass(frozen=True, slots=True)
class Primitive:
    """`kinds` are the `dtype.kind`s of the operands; `cost` is roughly the vector instructions of one use."""

    arity: int
    kinds: str
    cost: int = 1
    result: Result = Result.LAST
    transcendental: bool = False

    @property
    def compares(self) -> bool:
        return self.result is Result.BOOL

    @property
    def node(self) -> Signature:
        return Signature((self.arity,), self.result, Mark | None)

    instruction = node


@dataclass(frozen=True, slots=True)
class Structural:
    """Any other operation: its signature in a graph and in a kernel, or None where it has no place."""

    node: Signature | None = None
    instruction: Signature | None = None


def _leaf(attribute: type = NoneType) -> Signature:
    return Signature((0,), Result.ANY, attribute)


class Op(StrEnum):
    """An operation, with its `row` of the table."""

    row: Primitive | Structural

    def __new__(cls, name: str, row: Primitive | Structural) -> Self:
        op = str.__new__(cls, name)
        op._value_, op.row = name, row
        return op

    BUFFER = "buffer", Structural(node=_leaf(HoldsMemory))
    EMPTY = "empty", Structural(node=_leaf())
    IOTA = "iota", Structural(node=_leaf())
    VIEW = "view", Structural(node=Signature((1,), Result.FIRST, Layout))
    UPDATE = "update", Structural(node=Signature((2,), Result.FIRST, Layout))
    GUARD = "guard", Structural(node=Signature((2,), Result.FIRST, Failure))

    CONSTANT = "constant", Structural(_leaf(int), _leaf(int))
    SCALAR = "scalar", Structural(_leaf(SupportsBytes), _leaf(int))
    GATHER = "gather", Structural(Signature((2,), Result.ANY, Layout), Signature((1,), Result.ANY, int))
    LOOKUP = "lookup", Structural(Signature((2,), Result.FIRST), Signature((1,), Result.ANY, int))
    REDUCE = (
        "reduce",
        Structural(Signature((1, 2), Result.LAST, Reduction), Signature((1, 2), Result.LAST, LoopReduction)),
    )
    SCAN = "scan", Structural(Signature((1,), Result.FIRST, Scan), Signature((1,), Result.FIRST, LoopReduction))
    PLACE = "place", Structural(Signature((3,), Result.LAST, Layout), Signature((3,), Result.LAST, int))
    PRODUCT = "product", Structural(Signature((2, 4), Result.ANY, Product), Signature((0, 2), Result.ANY, ProductKind))

    SCATTER = "scatter", Structural(Signature((3,), Result.FIRST, Scattering), Signature((2,), Result.FIRST, int))
    FFT = "fft", Structural(Signature((1,), Result.FIRST, Transform), Signature((1,), Result.FIRST, bool))
    SORT = "sort", Structural(Signature((1,), Result.ANY, Sorting), Signature((1,), Result.ANY, bool))

    LOAD = "load", Structural(instruction=_leaf(int))
    INDEX = "index", Structural(instruction=_leaf(int))
    STORE = "store", Structural(instruction=Signature((1,), Result.FIRST, int))
    CHECK = "check", Structural(instruction=Signature((1,), Result.FIRST, int))

    ADD = "add", Primitive(2, "iuf")
    SUBTRACT = "subtract", Primitive(2, "iuf")
    MULTIPLY = "multiply", Primitive(2, "iuf")
    MULTIPLY_ADD = "multiply_add", Primitive(3, "f")
    MINIMUM = "minimum", Primitive(2, "iuf")
    MAXIMUM = "maximum", Primitive(2, "iuf")
    NEGATIVE = "negative", Primitive(1, "iuf")
    ABSOLUTE = "absolute", Primitive(1, "iuf")
    FLOOR = "floor", Primitive(1, "f")
    CEIL = "ceil", Primitive(1, "f")
    TRUNC = "trunc", Primitive(1, "f")
    RINT = "rint", Primitive(1, "f")
    EQUAL = "equal", Primitive(2, "iuf", result=Result.BOOL)
    NOT_EQUAL = "not_equal", Primitive(2, "iuf", result=Result.BOOL)
    LESS = "less", Primitive(2, "iuf", result=Result.BOOL)
    LESS_EQUAL = "less_equal", Primitive(2, "iuf", result=Result.BOOL)
    BITWISE_AND = "bitwise_and", Primitive(2, "biu")
    BITWISE_OR = "bitwise_or", Primitive(2, "biu")
    BITWISE_XOR = "bitwise_xor", Primitive(2, "biu")
    LEFT_SHIFT = "left_shift", Primitive(2, "iu")
    RIGHT_SHIFT = "right_shift", Primitive(2, "iu")
    FLOOR_DIVIDE = "floor_divide", Primitive(2, "iu", cost=20)
    REMAINDER = "remainder", Primitive(2, "iu", cost=20)
    INVERT = "invert", Primitive(1, "biu")
    BITWISE_COUNT = "bitwise_count", Primitive(1, "u", cost=4)
    COPYSIGN = "copysign", Primitive(2, "f")
    DIVIDE = "divide", Primitive(2, "f", cost=6)
    SQRT = "sqrt", Primitive(1, "f", cost=6)
    FMOD = "fmod", Primitive(2, "f", cost=30)
    GCD = "gcd", Primitive(2, "u", cost=100)
    WHERE = "where", Primitive(3, "biuf")
    COPY = "copy", Primitive(1, "biufcV", cost=0)
    COMPLEX = "complex", Primitive(2, "f", cost=0, result=Result.ANY)
    REAL = "real", Primitive(1, "c", cost=0, result=Result.ANY)
    IMAG = "imag", Primitive(1, "c", cost=0, result=Result.ANY)
    CAST = "cast", Primitive(1, "biuf", result=Result.ANY)
    BITCAST = "bitcast", Primitive(1, "iufV", cost=0, result=Result.ANY)
    EXP = "exp", Primitive(1, "f", cost=20, transcendental=True)
    EXP2 = "exp2", Primitive(1, "f", cost=20, transcendental=True)
    EXPM1 = "expm1", Primitive(1, "f", cost=20, transcendental=True)
    LOG = "log", Primitive(1, "f", cost=20, transcendental=True)
    LOG2 = "log2", Primitive(1, "f", cost=20, transcendental=True)
    LOG10 = "log10", Primitive(1, "f", cost=20, transcendental=True)
    LOG1P = "log1p", Primitive(1, "f", cost=20, transcendental=True)
    TANH = "tanh", Primitive(1, "f", cost=20, transcendental=True)
    EXPIT = "expit", Primitive(1, "f", cost=20, transcendental=True)
    SIN = "sin", Primitive(1, "f", cost=30, transcendental=True)
    COS = "cos", Primitive(1, "f", cost=30, transcendental=True)
    TAN = "tan", Primitive(1, "f", cost=30, transcendental=True)
    ARCSIN = "arcsin", Primitive(1, "f", cost=30, transcendental=True)
    ARCCOS = "arccos", Primitive(1, "f", cost=30, transcendental=True)
    ARCTAN = "arctan", Primitive(1, "f", cost=30, transcendental=True)
    SINH = "sinh", Primitive(1, "f", cost=30, transcendental=True)
    COSH = "cosh", Primitive(1, "f", cost=30, transcendental=True)
    CBRT = "cbrt", Primitive(1, "f", cost=30, transcendental=True)
    ERF = "erf", Primitive(1, "f", cost=30, transcendental=True)
    ARCSINH = "arcsinh", Primitive(1, "f", cost=40, transcendental=True)
    ARCCOSH = "arccosh", Primitive(1, "f", cost=40, transcendental=True)
    ARCTANH = "arctanh", Primitive(1, "f", cost=40, transcendental=True)
    ERFC = "erfc", Primitive(1, "f", cost=40, transcendental=True)
    NDTR = "ndtr", Primitive(1, "f", cost=40, transcendental=True)
    GELU = "gelu", Primitive(1, "f", cost=40, transcendental=True)
    ARCTAN2 = "arctan2", Primitive(2, "f", cost=40, transcendental=True)
    HYPOT = "hypot", Primitive(2, "f", cost=40, transcendental=True)
    POWER = "power", Primitive(2, "iuf", cost=60, transcendental=True)


PRIMITIVES: dict[Op, Primitive] = {op: op.row for op in Op if isinstance(op.row, Primitive)}
# Python 3.11 takes 0.1 µs to find a member of an enum, so groups that are tested often have names.
NUMBERS = (Op.SCALAR, Op.CONSTANT)
MOST_MULTIPLIED = 16  # the largest constant exponent for which a power is worth a kernel of its own
OVERWRITING = (Op.UPDATE, Op.SCATTER)
IN_MEMORY = (Op.BUFFER, Op.EMPTY, *OVERWRITING, Op.SORT, Op.FFT)

# The primitive by which each reducer combines two values. argmin and argmax have none.
COMBINED_BY = {
    Reducer.SUM: Op.ADD,
    Reducer.PROD: Op.MULTIPLY,
    Reducer.ORDERED_PROD: Op.MULTIPLY,
    Reducer.SETTLED_PROD: Op.MULTIPLY,
    Reducer.MIN: Op.MINIMUM,
    Reducer.MAX: Op.MAXIMUM,
    Reducer.AND: Op.BITWISE_AND,
    Reducer.OR: Op.BITWISE_OR,
    Reducer.XOR: Op.BITWISE_XOR,
}
