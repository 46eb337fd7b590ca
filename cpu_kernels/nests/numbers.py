"""Primitives on single numbers. They are LLVM's scalars, so that its own passes can work on the loops around them."""

from collections.abc import Sequence

from llvmlite import ir

from fusion.core.dtypes import BOOL, FLOAT64, INT64, DType
from fusion.core.nest import EXACT, WIDE, WIDE_BITS, Value
from fusion.core.operations import PRIMITIVES, Op
from fusion.cpu_kernels.code import INT
from fusion.cpu_kernels.maths.casts import cast
from fusion.cpu_kernels.primitives import emit
from fusion.cpu_kernels.vector import SCALAR, Emitter, Vector, element_type

_INSTRUCTIONS = {Op.ADD: "add", Op.SUBTRACT: "sub", Op.MULTIPLY: "mul"}
_OF_WIDE = {**_INSTRUCTIONS, Op.BITWISE_AND: "and_", Op.BITWISE_OR: "or_", Op.BITWISE_XOR: "xor", Op.LEFT_SHIFT: "shl"}
_COMPARISONS = {Op.LESS: "<", Op.LESS_EQUAL: "<=", Op.EQUAL: "==", Op.NOT_EQUAL: "!="}
_ONLY_IN_VECTORS = (Op.EXPIT, Op.NDTR, Op.GELU, Op.GCD, Op.POWER)
_WORD_BITS = 65  # of a signed integer that holds any word


def scalar_type(dtype: DType) -> ir.Type:
    return ir.IntType(WIDE_BITS) if dtype == WIDE else element_type(dtype)


def _of_library(op: Op, args: Sequence[Vector]) -> Vector:
    """The C library's, which is what Python's `math` calls."""
    emitter, name = args[0].emitter, "pow" if op is Op.POWER else op.replace("arc", "a")
    call = emitter.intrinsic(name, ir.DoubleType(), [cast(each, FLOAT64).value for each in args])
    call.callee.attributes.add("readnone")
    call.callee.attributes.add("nounwind")
    return cast(Vector(emitter, call, FLOAT64), args[0].dtype)


class Numbers:
    """A `WIDE` integer is computed in half its width where that is sure to hold it."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.builder = emitter, emitter.builder
        self._bits: dict[Value, int] = {}

    def constant(self, value: Value, lanes: int = SCALAR) -> Vector:
        if value.dtype == WIDE:
            return Vector(self.emitter, scalar_type(WIDE)(int(value.known)), WIDE)
        return self.emitter.constant(value.known, value.dtype, lanes)

    def compute(self, value: Value, args: Sequence[Vector], is_sure: bool) -> Vector:
        op, dtype = value.op, value.dtype
        assert isinstance(op, Op)
        if WIDE in (dtype, args[-1].dtype):
            return Vector(self.emitter, self._wide(value, args), dtype)
        if value.attribute == EXACT and is_sure:
            return args[0].binary(_INSTRUCTIONS[op], args[1], ["nsw" if dtype == INT64 else "nuw"])
        if dtype == BOOL and op in (Op.BITWISE_AND, Op.BITWISE_OR):  # the second may be poison where the first decides
            return args[0].select(args[1], 0) if op is Op.BITWISE_AND else args[0].select(1, args[1])
        is_own = op in _ONLY_IN_VECTORS and not (op is Op.POWER and dtype.kind == "f")
        if is_own:
            lanes = emit(op, dtype, [self.emitter.splat(each.value, each.dtype, 1) for each in args])
            return Vector(self.emitter, self.builder.extract_element(lanes.value, INT(0)), dtype)
        return _of_library(op, args) if PRIMITIVES[op].transcendental or op is Op.FMOD else emit(op, dtype, args)

    def _bits_of(self, value: Value) -> int:
        if value.known is not None:
            return int(value.known).bit_length() + 1
        return self._bits.get(value, WIDE_BITS) if value.dtype == WIDE else _WORD_BITS - (value.dtype == INT64)

    def _wide(self, value: Value, args: Sequence[Vector]) -> ir.Value:
        builder, op, bits = self.builder, value.op, [*map(self._bits_of, value.args)]
        assert isinstance(op, Op)
        if op is Op.CAST:
            self._bits[value] = bits[0]
            widen = builder.sext if args[0].dtype.kind == "i" else builder.zext
            return (builder.trunc if args[0].dtype == WIDE else widen)(args[0].value, scalar_type(value.dtype))
        needed = {Op.ADD: max(bits) + 1, Op.SUBTRACT: max(bits) + 1, Op.MULTIPLY: sum(bits), Op.LEFT_SHIFT: WIDE_BITS}
        self._bits[value] = needed.get(op, max(bits))
        kind = ir.IntType(WIDE_BITS // 2 if self._bits[value] <= WIDE_BITS // 2 else WIDE_BITS)
        left, right = (builder.trunc(each.value, kind) for each in args[-2:])
        if op in _COMPARISONS:
            return builder.icmp_signed(_COMPARISONS[op], left, right)
        if op is Op.WHERE:
            outcome = builder.select(args[0].value, left, right)
        elif op is Op.RIGHT_SHIFT:
            most = kind(kind.width - 1)
            outcome = builder.ashr(left, builder.select(builder.icmp_signed("<", right, most), right, most))
        else:
            outcome = getattr(builder, _OF_WIDE[op])(left, right)
        return builder.sext(outcome, scalar_type(WIDE))
