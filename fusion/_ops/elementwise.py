"""Calling a ufunc as NumPy does: promotion, weak scalars, `out=`, `where=` and `dtype=`."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import (
    as_array,
    broadcast_shapes,
    copy_of,
    elementwise,
    is_number,
    is_weak,
    storable,
)
from fusion._array.registry import IMPLEMENTATIONS, implements
from fusion._array.trace import Unfused, active
from fusion._array.varying import number_type, on_numbers, pin
from fusion._array.writing import assign, destination
from fusion._ops.complex_ufuncs import COMPLEX_UFUNCS, MULTIPLIED_POWERS, on_parts, power_by_logarithm, whole_power
from fusion._ops.masking import Selection, on_selections
from fusion._ops.special import FROM_SCIPY
from fusion._ops.ufuncs import UFUNCS, Definition, equal, in_float32
from fusion.core import graph
from fusion.core.dtypes import BOOL, FLOAT16, DType, is_bfloat16
from fusion.core.graph import Node
from fusion.core.operations import MOST_MULTIPLIED, PRIMITIVES, Mark, Op

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
REDUCE_METHODS: dict[np.ufunc, Callable[..., Any]] = {}
ACCUMULATE_METHODS: dict[np.ufunc, Callable[..., Any]] = {}
AT_METHODS: dict[np.ufunc, Callable[..., Any]] = {}


def operand(value: Any) -> Any:
    """An array, or a Python number, which stays weak."""
    return value if is_weak(value) else as_array(value)


def kind_of(value: Any) -> Any:
    """An operand as `ufunc.resolve_dtypes` takes it."""
    return value.dtype if isinstance(value, Array) else BOOL if type(value) is bool else number_type(value)


@functools.lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, kinds: tuple[Any, ...], dtype: DType | None, casting: Any) -> tuple[DType, ...]:
    if not any(isinstance(kind, np.dtype) for kind in kinds[: ufunc.nin]):
        kinds = tuple(kind if kind is None else np.dtype(kind) for kind in kinds)
    options: Any = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    return tuple(storable(each) for each in ufunc.resolve_dtypes(kinds, casting=casting, **options))


def _relaxed(definition: Definition) -> Definition:
    def relax(*operands: Node) -> Any:
        node = definition(*operands)
        if isinstance(node, Node) and node.op in PRIMITIVES and node.dtype.kind == "f" and node not in operands:
            return Node(node.op, node.args, node.shape, node.dtype, Mark.RELAXED)
        return node

    return relax


def _root_like_c(x: Node) -> Node:
    """Where NumPy keeps the answers of `pow(x, 0.5)` for -0.0 and -inf."""
    return graph.where(equal(x, -math.inf), math.inf, abs(graph.apply(Op.SQRT, x)))


def _scalar_power(exponent: Any, dtype: DType, like_c: bool = False) -> Definition | None:
    """The exponents for which NumPy does not call `pow`, and the two for which two multiplications do."""
    if dtype.kind != "f":
        if np.asarray(exponent, dtype) < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        return (lambda x: x * x) if exponent == 2 else None
    if exponent == 0.5 and (like_c or dtype == FLOAT16):
        return _root_like_c
    if number_type(exponent) is int and exponent in (3, 4):
        return lambda x: graph.apply(Op.POWER, x, exponent)
    if exponent == 0:
        return lambda x: graph.constant(1, dtype)
    exact = {-1: "reciprocal", 0.5: "sqrt", 1: "positive", 2: "square"}
    return next((UFUNCS[name] for known, name in exact.items() if exponent == known), None)


def _constant_power(base: Any, exponent: Any, dtype: DType) -> Definition | None:
    """The CPU multiplies for a small exponent that is whole or half so, if that is part of the kernel."""
    is_fixed = type(exponent) in (int, float) and isinstance(base, Array) and base._placement.home is None
    if not is_fixed or dtype.kind != "f" or not abs(exponent) <= MOST_MULTIPLIED or 2 * exponent % 1:
        return None
    return lambda x: graph.apply(Op.POWER, x, exponent)


def _power_of_one_exponent(x: Node, exponent: Node) -> Node:
    """NumPy takes the same short cuts for a 0-d exponent, whose value we do not know until the kernel runs."""
    value = graph.apply(Op.POWER, x, exponent)
    for known in (-1, 0.5, 1, 2):
        if short_cut := _scalar_power(known, x.dtype):
            value = graph.where(equal(exponent, known), short_cut(x), value)
    return value


def _on_complex(name: str, inputs: list[Any], dtype: DType) -> tuple[Definition, list[Any]]:
    """A definition and its operands. A power leaves out the cases that an exponent which is a number rules out."""
    if name not in COMPLEX_UFUNCS:
        raise Unfused(f"{name} has no kernel for {dtype} data")
    if name not in ("power", "float_power") or not is_weak(inputs[1]):
        return COMPLEX_UFUNCS[name], inputs
    if on_numbers(functools.partial(_is_multiplied, dtype), inputs[1]):
        return on_parts(functools.partial(whole_power, exponent=round(pin(inputs[1]).real))), inputs[:1]
    return on_parts(power_by_logarithm), inputs


def _is_multiplied(dtype: DType, exponent: complex) -> bool:
    if not abs(exponent) < MULTIPLIED_POWERS:
        return False
    rounded = dtype.type(exponent)
    return bool(rounded == np.rint(rounded.real))


def _beyond_range(inputs: list[Any], dtypes: tuple[DType, ...]) -> bool:
    return any(
        number_type(value) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        for value, dtype in zip(inputs, dtypes, strict=False)
    )


def apply_ufunc(
    ufunc: np.ufunc,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
) -> Any:
    if not ufunc.nin <= len(args) <= ufunc.nargs or order not in ("K", "C", "F", "A"):
        raise Unfused(f"numpy.{ufunc.__name__} has no kernel for these arguments")
    if len(args) > ufunc.nin and out is not None:
        raise TypeError("cannot specify 'out' as both a positional and keyword argument")
    outs = args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    outs += (None,) * (ufunc.nout - len(outs))
    if any(type(arg) is Selection for arg in args):
        plain = dtype is None and where is True and len(outs) == 1
        if plain and (selected := on_selections(ufunc, apply_ufunc, args[: ufunc.nin], outs[0])) is not None:
            return selected
    inputs = [operand(value) for value in args[: ufunc.nin]] if ufunc.nin > 1 else [as_array(args[0])]
    kinds = (*map(kind_of, inputs), *(None if each is None else destination(each).dtype for each in outs))
    dtypes = _loop(ufunc, kinds, None if dtype is None else np.dtype(dtype), casting)
    name = ufunc.__name__
    definition = UFUNCS[name]
    if is_bfloat16(dtypes[0]):
        if name in ("nextafter", "spacing"):
            raise Unfused(f"{name} has no kernel for bfloat16")
    elif dtypes[0].kind == "c":
        definition, inputs = _on_complex(name, inputs, dtypes[0])
    elif name in ("power", "float_power") and is_number(args[1]):
        special = _scalar_power(args[1], dtypes[0], like_c=name == "float_power")
        if special := special or _constant_power(inputs[0], args[1], dtypes[0]):
            definition, inputs = special, inputs[:1]
    elif name == "power" and dtypes[0].kind == "f" and not inputs[1].shape:
        definition = _power_of_one_exponent
    elif name in _COMPARISONS and _beyond_range(inputs, dtypes):
        answer = ufunc(*(np.zeros((), x.dtype) if isinstance(x, Array) else pin(x) for x in inputs))
        definition, inputs = lambda *_: graph.constant(answer, BOOL), [x for x in inputs if isinstance(x, Array)]
    if (trace := active.get()) is not None and trace.relaxed:
        definition = _relaxed(definition)
    if is_bfloat16(dtypes[0]):
        definition = in_float32(definition, dtypes[0])
    mask = None if where is True else as_mask(where)
    if mask is not None and name == "power" and dtypes[0].kind == "i" and isinstance(inputs[-1], Array):
        # A negative exponent is no error where it is masked out.
        inputs[-1] = elementwise(graph.where, [mask, inputs[-1], 0], [BOOL, dtypes[1], dtypes[1]])
    outcome = elementwise(definition, inputs, dtypes[: len(inputs)])
    if where is True and order == "K" and outs[0] is None and len(outs) == 1:
        return outcome
    results = outcome if type(outcome) is tuple else (outcome,)
    if order == "A":
        order = "F" if all(x.flags.f_contiguous for x in inputs if isinstance(x, Array)) else "C"
    # The mask may be one of the outputs, which is about to change.
    mask = copy_of(mask) if mask is not None and len(outs) > 1 else mask
    delivered = tuple(_deliver(value, target, mask, order) for value, target in zip(results, outs, strict=True))
    return delivered if len(delivered) > 1 else delivered[0]


def as_mask(where: Any) -> Array:
    mask = as_array(where)
    if mask.dtype != BOOL and isinstance(where, Array | np.ndarray):
        raise TypeError(f"Cannot cast array data from {mask.dtype!r} to dtype('bool') according to the rule 'safe'")
    return mask


def _deliver(value: Array, out: Any, mask: Array | None, order: str) -> Any:
    shape = value.shape if mask is None else broadcast_shapes(value.shape, mask.shape)
    if out is None:
        if shape == value.shape and order == "K":
            return value
        axes = tuple(reversed(range(len(shape)))) if order == "F" else None
        return copy_of(as_array(np.broadcast_to(value, shape)), order=axes, scalar=True)
    if broadcast_shapes(shape, out.shape) != out.shape:
        raise ValueError(f"non-broadcastable output operand with shape {out.shape} doesn't match the shape {shape}")
    assign(out, value, mask)
    return out


def _outer(ufunc: np.ufunc, a: Any, b: Any, /, **kwargs: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return apply_ufunc(ufunc, a[(..., *(None,) * b.ndim)], b, **kwargs)


def is_fused(ufunc: np.ufunc) -> bool:
    name = ufunc.__name__
    home = sys.modules.get("scipy.special._ufuncs") if name in FROM_SCIPY else np._core.umath  # type: ignore[attr-defined]
    return name in UFUNCS and getattr(home, name, None) is ufunc


def ufunc_implementation(ufunc: np.ufunc, method: str) -> Callable[..., Any] | None:
    """SciPy's ufuncs are recognised here, when they are first seen, so that we never import it."""
    if ufunc not in IMPLEMENTATIONS and is_fused(ufunc):
        IMPLEMENTATIONS[ufunc] = functools.partial(apply_ufunc, ufunc)
    if method == "outer":
        return functools.partial(_outer, ufunc) if is_fused(ufunc) and ufunc.nin == 2 else None
    methods = {"reduce": REDUCE_METHODS, "accumulate": ACCUMULATE_METHODS, "at": AT_METHODS}
    return (IMPLEMENTATIONS if method == "__call__" else methods.get(method, {})).get(ufunc)


@implements(operator.pow)
def _power_operator(base: Any, exponent: Any, out: Any = None) -> Any:
    """`**` on an array takes NumPy's short cuts, which can change the dtype and the answers for -0.0 and -inf."""
    if isinstance(base, Array) and not base._is_scalar:
        if number_type(exponent) is int and exponent == 2:
            return apply_ufunc(np.square, base, out=out)
        if number_type(exponent) is float and exponent == 0.5 and base.dtype.kind in "fc":
            return apply_ufunc(np.sqrt, base, out=out)
        if base.dtype.kind == "c" and number_type(exponent) is int and exponent == -1:
            return apply_ufunc(np.reciprocal, base, out=out)
    elif isinstance(base, Array) and number_type(exponent) is float and base.dtype.kind == "f" and exponent == 0.5:
        return elementwise(_root_like_c, [base], [base.dtype])
    return apply_ufunc(np.power, base, exponent, out=out)


for _name in UFUNCS.keys() - FROM_SCIPY:
    ufunc_implementation(getattr(np._core.umath, _name), "__call__")  # type: ignore[attr-defined]
