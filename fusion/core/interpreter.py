"""Evaluates a graph with NumPy. This defines the contents of 8-bit tables, and folds constants."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusion.core.dtypes import HostArray, complex_of, from_bits
from fusion.core.graph import Node, ancestors
from fusion.core.host import strided
from fusion.core.layout import Layout
from fusion.core.operations import COMBINED_BY, Op, Scattering
from fusion.core.reducers import HEADROOM, ORDERED, Reducer
from fusion.core.reference_products import sums

_WITHOUT_SCIPY: dict[Op, Callable[[float], float]] = {
    Op.ERF: math.erf,
    Op.ERFC: math.erfc,
    Op.NDTR: lambda x: 0.5 * math.erfc(-x * math.sqrt(0.5)),
    Op.EXPIT: lambda x: 1 / (1 + math.exp(-x)) if x >= 0 else math.exp(x) / (1 + math.exp(x)),
}


def interpret(node: Node, given: Mapping[Node, HostArray] | None = None) -> HostArray:
    """The flat value of `node`. `given` values stand in for their nodes, and every other buffer is a host array."""
    values = dict(given or {})
    with np.errstate(all="ignore"):
        for each in ancestors([node], stop=values):
            value = _evaluate(each, [values[arg] for arg in each.args])
            values[each] = np.asarray(value).astype(each.dtype, copy=False).reshape(-1)
    return values[node]


def _whole(values: HostArray, size: int) -> HostArray:
    return values if values.size == size else np.repeat(values, size)


def _evaluate(node: Node, args: list[HostArray]) -> Any:
    match node.op:
        case Op.BUFFER:
            return node.attribute.memory
        case Op.EMPTY:
            return np.zeros(node.size, node.dtype)
        case Op.SCALAR:
            return np.frombuffer(bytes(node.attribute), node.dtype, 1)
        case Op.CONSTANT:
            return from_bits(node.attribute, node.dtype)
        case Op.IOTA:
            return np.arange(node.size)
        case Op.VIEW:
            return strided(_whole(args[0], node.args[0].size), node.attribute).copy()
        case Op.UPDATE:
            result = _whole(args[0], node.size).copy()
            strided(result, node.attribute)[...] = args[1].reshape(node.attribute.shape if args[1].size > 1 else ())
            return result
        case Op.REDUCE:
            reducer, reduced = node.attribute
            rows = [_whole(arg, node.size * math.prod(reduced)).reshape(node.size, -1) for arg in args]
            terms = rows[0] / HEADROOM if reducer == Reducer.SCALED_SUM else rows[0]
            result = getattr(np, Reducer.PROD if reducer in ORDERED else reducer.plain)(terms, axis=1)
            return result if len(rows) == 1 else rows[1][np.arange(node.size), result]
        case Op.SCAN:
            reducer, length, step = node.attribute
            lines = _whole(args[0], node.size).reshape(-1, length, step)
            return getattr(np, COMBINED_BY[reducer]).accumulate(lines, 1, node.dtype)
        case Op.PLACE:
            offsets, keep, value = (_whole(arg, node.attribute.size) for arg in args)
            result = np.zeros(node.size, node.dtype)
            result[(_addresses(node.attribute) + offsets)[keep]] = value[keep]
            return result
        case Op.GATHER:
            memory = np.ascontiguousarray(_whole(args[0], node.args[0].size))
            return np.frombuffer(memory, node.dtype, memory.nbytes // node.dtype.itemsize)[
                _addresses(node.attribute) + args[1]
            ]
        case Op.SCATTER:
            return _scattered(_whole(args[0], node.size).copy(), args[1], args[2], node.attribute)
        case Op.FFT:
            lengths, is_inverse = node.attribute
            runs, axes = _whole(args[0], node.size).reshape(-1, *lengths), range(-len(lengths), 0)
            return np.fft.ifftn(runs, axes=axes, norm="forward") if is_inverse else np.fft.fftn(runs, axes=axes)
        case Op.SORT:
            runs = _whole(args[0], node.size).reshape(-1, node.attribute.length)
            return (np.argsort if node.attribute.gives_positions else np.sort)(runs, kind="stable")
        case Op.LOOKUP:
            return _whole(args[0], node.args[0].size)[args[1]]
        case Op.PRODUCT:
            count = len(node.attribute.operands)
            return sums(node.attribute, [_whole(args[n], node.args[n].size) for n in range(count)], args[count:])
        case Op.GUARD:
            if args[1].any():
                raise node.attribute.about(args[1][args[1] != 0][0])
            return args[0]
        case Op.COPY | Op.CAST:
            return args[0]
        case Op.BITCAST:
            return args[0].view(node.dtype)
        case Op.WHERE:
            return np.where(*args)
        case Op.COMPLEX:
            return _paired(*args)
        case Op.MULTIPLY_ADD:  # NumPy has it only inside its complex product
            x, y, addend = np.broadcast_arrays(*args)
            return (_paired(x, addend) * _paired(y, np.array(-1, y.dtype))).real
        case Op.GELU:
            return np.maximum(args[0], np.finfo(node.dtype).min) * np.asarray(_special(Op.NDTR, args[0]), node.dtype)
        case name if name in _WITHOUT_SCIPY:
            return _special(name, args[0])
    # NumPy's loops for one repeated operand may round otherwise than those for two arrays, so scalars stay scalars.
    return getattr(np, node.op)(*(arg[0] if arg.size == 1 else arg for arg in args))


def _paired(real: HostArray, imag: HostArray) -> HostArray:
    return np.stack(np.broadcast_arrays(real, imag), -1).view(complex_of(real.dtype)).reshape(-1)


def _addresses(layout: Layout) -> HostArray:
    return np.tensordot(np.array(layout.strides, np.intp), np.indices(layout.shape), 1).reshape(-1) + layout.offset


def _scattered(target: HostArray, values: HostArray, offsets: HostArray, scattering: Scattering) -> HostArray:
    layout = scattering.layout
    written = _whole(offsets, layout.size) >= 0
    addresses, values = (_addresses(layout) + offsets)[written], _whole(values, layout.size)[written]
    if scattering.combiner is None:
        target[addresses] = values
    else:
        getattr(np, scattering.combiner).at(target, addresses, values)
    return target


def _special(name: Op, x: HostArray) -> Any:
    try:
        from scipy import special
    except ImportError:
        return [_WITHOUT_SCIPY[name](value) for value in x.tolist()]
    return getattr(special, name)(x)
