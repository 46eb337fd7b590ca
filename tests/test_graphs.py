"""The table of operations, its verifier, and the rewrite that every pass uses."""

import numpy as np
import pytest

import fusion as fx
from fusion._plan import boxes
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8
from fusion.core.graph import Node
from fusion.core.interpreter import interpret
from fusion.core.kernel import Instruction, Kernel
from fusion.core.layout import Layout, contiguous
from fusion.core.operations import PRIMITIVES, Failure, LoopReduction, Op
from fusion.core.products import Operand, Product, ProductKind
from fusion.core.reducers import Reducer
from fusion.core.rewrite import rewrite
from fusion.core.verify import Malformed, verify, verify_kernel
from fusion.gpu_kernels.source import Source
from fusion.gpu_kernels.spellings import spell


def data(size=6, dtype=FLOAT32):
    return graph.known(np.arange(size).astype(dtype))


def node(op, *args, shape=(6,), dtype=FLOAT32, attribute=None):
    return Node(op, args, shape, dtype, attribute)


def matmul(left, right, *zero_points):
    operands = Operand(-1, left.dtype, contiguous((2, 3))), Operand(-1, right.dtype, contiguous((3, 2)))
    return graph.product(Product(ProductKind.MATMUL, (2, 2), *operands), left, right, zero_points)


def updated_twice():
    base, pair = data(), Layout((2,), (1,))
    return graph.update(base, data(2), pair) + graph.update(base, data(2), pair)


def out_of_order():
    user = -data()
    user.args = (data(),)
    return user


MALFORMED = {
    "'add' is not an Op": lambda: node("add", data(), data()),
    "no place in a graph": lambda: node(Op.LOAD, attribute=0),
    "takes 2 operands, not 1": lambda: node(Op.ADD, data()),
    "attribute must be Layout": lambda: node(Op.VIEW, data(), attribute=((6,), (1,), 0)),
    "attribute must be HoldsMemory": lambda: node(Op.BUFFER, attribute=np.ones(6)),
    "attribute must be .*Mark": lambda: node(Op.NEGATIVE, data(), attribute="relaxed"),
    "kernels have no datetime64": lambda: graph.empty((6,), np.dtype("datetime64")),
    "result must be bool, not float32": lambda: node(Op.LESS, data(), data()),
    "result must be float32, not float64": lambda: node(Op.EXP, data(), dtype=FLOAT64),
    "operands differ in dtype": lambda: node(Op.ADD, data(dtype=INT32), data()),
    "does not take int32": lambda: node(Op.SQRT, data(dtype=INT32), dtype=INT32),
    "condition must be bool": lambda: graph.where(data(), data(), 0),
    "bits of float32 make no int64": lambda: graph.bitcast(data(), INT64),
    "0x100 is no bit pattern of uint8": lambda: node(Op.CONSTANT, shape=(), dtype=UINT8, attribute=256),
    "number must have size 1": lambda: node(Op.SCALAR, attribute=bytes(8)),
    "must have size 6 or 1, not 5": lambda: data() + data(5),
    "layout must have size 6, not 2": lambda: node(Op.VIEW, data(), attribute=Layout((2,), (1,))),
    "from element 0 to 6 of 6": lambda: graph.view(data(), Layout((3,), (3,))),
    "from element -1 to 1 of 6": lambda: graph.update(data(), data(3), Layout((3,), (-1,), 1)),
    "value must be float32, not int32": lambda: graph.update(data(), data(2, INT32), Layout((2,), (1,))),
    "must have size 2 or 1, not 3": lambda: graph.update(data(), data(3), Layout((2,), (1,))),
    "base has another update": updated_twice,
    "younger than its user": out_of_order,
    "must have size 8 or 1, not 6": lambda: graph.reduce(Reducer.SUM, (data(),), (2,), (4,)),
    "'sum' is not a Reducer": lambda: graph.reduce("sum", (data(),), (2,), (3,)),
    "take a position": lambda: graph.reduce(Reducer.ARGMIN, (data(),), (2,), (3,)),
    "sum does not take bool": lambda: graph.reduce(Reducer.SUM, (data(dtype=BOOL),), (2,), (3,)),
    "position must be int32 or int64": lambda: graph.gather(data(), data(), Layout((6,), (0,))),
    "position must be uint8 or uint16": lambda: graph.lookup(data(256), data(dtype=INT32)),
    "table must have size 256": lambda: graph.lookup(data(), data(dtype=UINT8)),
    "fault must be int64": lambda: node(Op.GUARD, data(), data(), attribute=Failure(ValueError, "")),
    "from element 0 to 5 of 5": lambda: matmul(data(), data(5)),
    "sum must be float64": lambda: matmul(data(), data(dtype=FLOAT64)),
    "has zero points if": lambda: matmul(data(dtype=UINT8), data(dtype=UINT8)),
    "zero point must be int32": lambda: matmul(data(dtype=UINT8), data(dtype=UINT8), data(1), data(1)),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_graph_is_rejected(message):
    faulty = MALFORMED[message]()
    with pytest.raises(Malformed, match=message) as caught:
        verify([data(), graph.filled(faulty, faulty.shape)])
    assert not str(caught.value).startswith("<copy")


MALFORMED_INSTRUCTIONS = {
    "does not come before": Instruction(Op.NEGATIVE, FLOAT32, (1,)),
    "no place in a kernel": Instruction(Op.IOTA, INT32),
    "attribute must be int": Instruction(Op.STORE, FLOAT32, (0,)),
    "result must be float32": Instruction(Op.STORE, FLOAT64, (0,), 1),
    "no loop 2": Instruction(Op.NEGATIVE, FLOAT32, (0,), None, 2),
    "not directly inside": Instruction(Op.REDUCE, FLOAT32, (0,), LoopReduction(Reducer.SUM, 1), 1),
}


@pytest.mark.parametrize("message", MALFORMED_INSTRUCTIONS)
def test_a_malformed_kernel_is_rejected(message):
    load = Instruction(Op.LOAD, FLOAT32, (), 0)
    with pytest.raises(Malformed, match=f"instruction 1, .*{message}"):
        verify_kernel(Kernel((load, MALFORMED_INSTRUCTIONS[message]), (-1, 0)))


def test_the_suite_notices_a_faulty_pass(verified, monkeypatch):
    monkeypatch.setattr("fusion._plan.costs.BOXES_ON_HOST", 2)
    monkeypatch.setattr(boxes, "rewrite", lambda outputs, rule: [graph.filled(data(5), outputs[0].shape)])
    fx.jit(lambda x: np.roll(x, 1) + x, device="cpu").explain(np.ones(6, FLOAT32))
    assert verified[0].startswith("after in_boxes") and "size 6 or 1, not 5" in verified[0]
    verified.clear()


def test_opencl_spells_every_primitive():
    for op, primitive in PRIMITIVES.items():
        for dtype in (
            np.dtype({"b": "?", "c": "c8"}.get(kind, kind + "4")) for kind in primitive.kinds if op != Op.COPY
        ):
            assert "first" in spell(Source(False), op, ["first", "second", "third"][: primitive.arity], dtype, dtype)


def test_a_rewrite_keeps_the_order_of_reads_and_updates():
    base = data()
    read = -base
    written = graph.update(base, graph.constant(9, FLOAT32), Layout((2,), (1,)))
    new_read, new_written = rewrite([read, written], lambda each, _: base * 2 if each is read else None)
    verify([new_read, new_written])
    assert new_read.serial < new_written.serial
    assert interpret(new_read).tolist() == [0, 2, 4, 6, 8, 10] and interpret(new_written).tolist() == [9, 9, 2, 3, 4, 5]


def test_a_rewrite_stops_at_what_is_given():
    inner, seen = -data(), []
    outer = abs(inner)
    (result,) = rewrite([outer], lambda each, _: seen.append(each), {inner: data() - 7})
    assert seen == [outer] and interpret(result).tolist() == [7, 6, 5, 4, 3, 2]
