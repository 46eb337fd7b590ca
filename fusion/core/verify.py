"""Checks graphs and kernels against the table of operations. The tests call this; nothing else does."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fusion.core.dtypes import (
    BOOL,
    COMPLEX_DTYPES,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    SUPPORTED,
    UINT8,
    UINT16,
    DType,
    in_kernels,
    is_storable,
    part_of,
)
from fusion.core.graph import Node, ancestors
from fusion.core.kernel import Kernel
from fusion.core.layout import Layout
from fusion.core.operations import NUMBERS, Op, Primitive, Result, Scattering
from fusion.core.products import EXPANDED, UPPER_HALVES, Product, ProductKind, sum_dtype
from fusion.core.reducers import EXTREME_OF, ORDERED, Reducer
from fusion.core.scatters import COMBINERS

_OFFSETS, _CODES = (INT32, INT64), (UINT8, UINT16)
_ON_FLOATS = (*ORDERED, Reducer.SCALED_SUM, Reducer.SPARE_SUM)


class Malformed(AssertionError):
    """A graph or a kernel breaks a rule, which is a fault of whatever made it."""


def verify(outputs: Sequence[Node]) -> None:
    """Raise `Malformed` for the oldest node beneath the outputs that breaks a rule."""
    overwritten: set[Node] = set()
    for node in ancestors(outputs):
        for fault in _node_faults(node, overwritten):
            raise Malformed(f"{node} of {list(node.args)}: {fault}")


def verify_kernel(kernel: Kernel) -> None:
    """Raise `Malformed` for the first instruction that breaks a rule."""
    for n, step in enumerate(kernel.instructions):
        for fault in _instruction_faults(kernel, n):
            raise Malformed(f"instruction {n}, {step.op} {step.dtype} of {list(step.args)}: {fault}")


# Only the first fault is ever taken, so each check may rely on those before it.


def _node_faults(node: Node, overwritten: set[Node]) -> Iterator[str]:
    yield from _type_faults(node.op, node.dtype, [arg.dtype for arg in node.args], node.attribute, in_graph=True)
    if any(arg.serial >= node.serial for arg in node.args):
        yield "an operand is younger than its user"
    match node.op:
        case Op.SCALAR | Op.CONSTANT:
            yield from _size_faults("a number", node.size, 1)
        case Op.VIEW:
            yield from _size_faults("the layout", node.attribute.size, node.size)
            yield from _bounds_faults(node.attribute, node.args[0])
        case Op.UPDATE:
            yield from _update_faults(node, node.attribute, overwritten)
        case Op.SCATTER:
            yield from _scatter_faults(node, node.attribute, overwritten)
        case Op.FFT:
            yield from _size_faults("the source", node.args[0].size, node.size)
            yield from _size_faults("the last run", node.size % math.prod(node.attribute.lengths), 0)
            yield from _dtype_faults("the source", node.dtype, COMPLEX_DTYPES)
        case Op.SORT:
            (source,), (length, gives_positions) = node.args, node.attribute
            yield from _size_faults("the source", source.size, node.size)
            yield from _size_faults("the last run", node.size % length, 0)
            yield from _dtype_faults("the result", node.dtype, [INT32 if gives_positions else source.dtype])
        case Op.REDUCE:
            yield from _operand_faults(node.args, node.size * math.prod(node.attribute.shape))
        case Op.SCAN:
            yield from _operand_faults(node.args, node.size)
            if node.size % (node.attribute.length * node.attribute.step):
                yield "its elements make no whole number of lines"
        case Op.PLACE:
            yield from _operand_faults(node.args, node.attribute.size)
        case Op.GATHER:
            yield from _size_faults("the layout", node.attribute.size, node.size)
            yield from _operand_faults(node.args[1:], node.size)
        case Op.LOOKUP:
            table, codes = node.args
            yield from _size_faults("the table", table.size, 256**codes.dtype.itemsize)
            yield from _operand_faults([codes], node.size)
        case Op.PRODUCT:
            yield from _product_faults(node, node.attribute)
        case _:
            yield from _operand_faults(node.args, node.size)


def _update_faults(node: Node, layout: Layout, overwritten: set[Node]) -> Iterator[str]:
    base, value = node.args[:2]
    yield from _size_faults("the base", base.size, node.size)
    yield from _dtype_faults("the value", value.dtype, [base.dtype])
    yield from _operand_faults(node.args[1:], layout.size)
    yield from _bounds_faults(layout, base)
    if base in overwritten:
        yield "its base has another update"
    overwritten.add(base)


def _scatter_faults(node: Node, scattering: Scattering, overwritten: set[Node]) -> Iterator[str]:
    layout, combiner, span, _ = scattering
    yield from _update_faults(node, layout, overwritten)
    yield from _bounds_faults(layout._replace(offset=layout.offset + span - 1), node)
    if combiner is not None and node.dtype.kind not in COMBINERS.get(combiner, ""):
        yield f"{combiner} does not combine {node.dtype}"


def _product_faults(node: Node, product: Product) -> Iterator[str]:
    yield from _size_faults("the description", math.prod(product.shape), node.size)
    operands, zero_points = product.operands, node.args[len(product.operands) :]
    for operand, memory in zip(operands, node.args, strict=False):
        yield from _dtype_faults("an operand", in_kernels(memory.dtype), [operand.dtype])
        yield from _bounds_faults(operand.layout, memory)
    may_expand = product.kind == ProductKind.MATMUL and product.left.dtype == FLOAT32
    for operand in operands[: 1 if may_expand and product.right.dtype in (*EXPANDED, UPPER_HALVES) else 2]:
        yield from _dtype_faults("the sum", node.dtype, [sum_dtype(operand.dtype)])
    if product.blocks and not (may_expand and product.right.dtype.itemsize == 1):
        yield "only bytes that are expanded have blocks"
    if bool(zero_points) != (node.dtype == INT32):
        yield "a product has zero points if it is of codes, and only then"
    for zero_point in zero_points:
        yield from _dtype_faults("a zero point", zero_point.dtype, [INT32])
    yield from _operand_faults(zero_points, node.size)


def _instruction_faults(kernel: Kernel, n: int) -> Iterator[str]:
    op, dtype, args, attribute, loop = kernel.instructions[n]
    if not all(0 <= arg < n for arg in args):
        yield "an operand does not come before it"
    yield from _type_faults(op, dtype, [kernel.instructions[arg].dtype for arg in args], attribute, in_graph=False)
    if not 0 <= loop < len(kernel.parents):
        yield f"there is no loop {loop}"
    if op == Op.REDUCE and kernel.parents[attribute.loop : attribute.loop + 1] != (loop,):
        yield f"loop {attribute.loop} is not directly inside loop {loop}"
    if op == Op.SCAN and (kernel.parents, attribute.loop, loop) != ((-1, 0), 1, 1):
        yield "a scan must be in the only loop inside loop 0"


def _type_faults(op: Op, dtype: DType, operands: list[DType], attribute: Any, in_graph: bool) -> Iterator[str]:
    if not isinstance(op, Op):
        yield f"{op!r} is not an Op"
    signature = op.row.node if in_graph else op.row.instruction
    if signature is None:
        yield f"it has no place in a {'graph' if in_graph else 'kernel'}"
        return
    if len(operands) not in signature.arities:
        yield f"it takes {' or '.join(map(str, signature.arities))} operands, not {len(operands)}"
    if not isinstance(attribute, signature.attribute):
        yield f"its attribute must be {getattr(signature.attribute, '__name__', signature.attribute)}: {attribute!r}"
    if not (is_storable(dtype) if in_graph else dtype in SUPPORTED):
        yield f"kernels have no {dtype}"
    if signature.result is not Result.ANY:
        wanted = {Result.FIRST: operands[0], Result.LAST: operands[-1], Result.BOOL: BOOL}[signature.result]
        yield from _dtype_faults("the result", dtype, [wanted])
    if isinstance(op.row, Primitive):
        yield from _primitive_faults(op, op.row, dtype, operands)
    elif op == Op.REDUCE:
        yield from _reducer_faults(attribute.reducer, operands)
    elif op == Op.SCAN:
        yield from _reducer_faults(attribute.reducer, operands)
        if dtype in (BOOL, FLOAT16):
            yield f"a scan does not take {dtype}"
    elif op == Op.PLACE:
        yield from _dtype_faults("the position", operands[0], _OFFSETS)
        yield from _dtype_faults("the condition", operands[1], [BOOL])
    elif op in NUMBERS and dtype.kind == "c":
        yield "a complex number is given as its parts"
    elif op == Op.CONSTANT and not 0 <= attribute < 256**dtype.itemsize:
        yield f"{attribute:#x} is no bit pattern of {dtype}"
    elif op in (Op.GATHER, Op.SCATTER, Op.LOOKUP):
        yield from _dtype_faults("the position", operands[-1], _CODES if op == Op.LOOKUP else _OFFSETS)
    elif op in (Op.IOTA, Op.INDEX):
        yield from _dtype_faults("the position", dtype, _OFFSETS)
    elif op in (Op.GUARD, Op.CHECK):
        yield from _dtype_faults("the fault", operands[-1], [INT64])


def _primitive_faults(op: Op, primitive: Primitive, dtype: DType, operands: list[DType]) -> Iterator[str]:
    if op == Op.WHERE:
        yield from _dtype_faults("the condition", operands[0], [BOOL])
        operands = operands[1:]
    if len(set(operands)) > 1:
        yield "its operands differ in dtype"
    if operands[0].kind not in primitive.kinds:
        yield f"it does not take {operands[0]}"
    if op == Op.BITCAST and (dtype.itemsize != operands[0].itemsize or dtype == BOOL):
        yield f"the bits of {operands[0]} make no {dtype}"
    if op in (Op.COMPLEX, Op.REAL, Op.IMAG):
        whole, part = (dtype, operands[0]) if op == Op.COMPLEX else (operands[0], dtype)
        if whole.kind != "c" or part_of(whole) != part:
            yield f"{part} is no part of {whole}"
    elif dtype.kind == "c" and op != Op.COPY:
        yield f"it does not give {dtype}"


def _reducer_faults(reducer: Reducer, operands: list[DType]) -> Iterator[str]:
    if not isinstance(reducer, Reducer):
        yield f"{reducer!r} is not a Reducer"
    if len(operands) != (2 if reducer in EXTREME_OF else 1):
        yield "argmin and argmax take a position, and no other reducer does"
    kinds = "f" if reducer in _ON_FLOATS else "biuf" if reducer in (Reducer.MIN, Reducer.MAX) else "iuf"
    kinds += "c" if reducer.plain not in (Reducer.SUM, Reducer.SETTLED_PROD) else ""
    if operands[0].kind not in kinds:
        yield f"{reducer} does not take {operands[0]}"


def _dtype_faults(what: str, dtype: DType, allowed: Sequence[DType]) -> Iterator[str]:
    if dtype not in allowed:
        yield f"{what} must be {' or '.join(map(str, allowed))}, not {dtype}"


def _size_faults(what: str, size: int, wanted: int) -> Iterator[str]:
    if size != wanted:
        yield f"{what} must have size {wanted}, not {size}"


def _operand_faults(operands: Sequence[Node], size: int) -> Iterator[str]:
    for operand in operands:
        if operand.size not in (1, size):
            yield f"an operand must have size {size} or 1, not {operand.size}"


def _bounds_faults(layout: Layout, source: Node) -> Iterator[str]:
    low, high = layout.bounds()
    if layout.size and (low < 0 or high >= source.size):
        yield f"the layout reaches from element {low} to {high} of {source.size}"
