"""The slow path for rare lanes: the C library, called out of line."""

from typing import Any

from llvmlite import ir

from fusion.core.dtypes import DType
from fusion.cpu_kernels.vector import Emitter, Vector, element_type

_MASK = ir.IntType(64)
_ALIGNMENT = 16  # a vector's own alignment would make every kernel realign its stack
_RARE_WEIGHTS = [1, 100_000]  # keeps the spills around the call out of the usual path


def _lane_loop(module: Any, name: str, dtype: DType, arity: int) -> Any:
    """A function (mask, results, *operands) that applies the library's float64 `name` to the lanes in the mask."""
    symbol = f"lanes.{name}.{dtype}"
    if symbol in module.globals:
        return module.globals[symbol]
    element, double = element_type(dtype), ir.DoubleType()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [_MASK] + [element.as_pointer()] * (arity + 1)), symbol
    )
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.attributes.add("cold")
    mask, results, *operands = function.args
    entry, body, done = (function.append_basic_block(label) for label in ("entry", "lane", "done"))
    ir.IRBuilder(entry).branch(body)

    builder = ir.IRBuilder(body)
    pending = builder.phi(_MASK)
    lane = builder.cttz(pending, ir.IntType(1)(1))
    args = [builder.fpext(builder.load(builder.gep(operand, [lane])), double) for operand in operands]
    callee = module.globals.get(name) or ir.Function(module, ir.FunctionType(double, [double] * arity), name)
    builder.store(builder.fptrunc(builder.call(callee, args), element), builder.gep(results, [lane]))
    remaining = builder.and_(pending, builder.sub(pending, _MASK(1)))
    pending.add_incoming(mask, entry)
    pending.add_incoming(remaining, body)
    builder.cbranch(builder.icmp_unsigned("!=", remaining, _MASK(0)), body, done)
    ir.IRBuilder(done).ret_void()
    return function


def _stack_slot(emitter: Emitter, vector_type: Any) -> Any:
    """The slot is in the entry block, since one made inside a loop would grow the stack on every round."""
    builder = emitter.builder
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    slot = builder.alloca(vector_type)
    slot.align = _ALIGNMENT
    builder.position_at_end(block)
    return slot


def replace_rare(result: Vector, is_rare: Vector, name: str, *args: Vector) -> Vector:
    """`result`, but with the C library's `name(*args)` in the lanes `is_rare`."""
    emitter, builder = result.emitter, result.emitter.builder
    usual = builder.block
    rare, after = builder.append_basic_block("rare"), builder.append_basic_block("usual")
    mask = builder.bitcast(is_rare.value, ir.IntType(result.lanes))
    builder.cbranch(builder.icmp_unsigned("!=", mask, mask.type(0)), rare, after).set_weights(_RARE_WEIGHTS)

    builder.position_at_end(rare)
    slots = [_stack_slot(emitter, result.value.type) for _ in (result, *args)]
    for slot, vector in zip(slots, (result, *args), strict=True):
        builder.store(vector.value, slot, align=_ALIGNMENT)
    pointers = [builder.bitcast(slot, element_type(result.dtype).as_pointer()) for slot in slots]
    builder.call(_lane_loop(builder.module, name, result.dtype, len(args)), [builder.zext(mask, _MASK), *pointers])
    replaced = builder.load(slots[0], align=_ALIGNMENT)
    builder.branch(after)

    builder.position_at_end(after)
    merged = builder.phi(result.value.type)
    merged.add_incoming(result.value, usual)
    merged.add_incoming(replaced, rare)
    return Vector(emitter, merged, result.dtype)
