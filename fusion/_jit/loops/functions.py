"""NumPy's functions and the methods of arrays, within a nest."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusion._jit.loops import thresholds
from fusion._jit.loops.arithmetic import Arithmetic
from fusion._jit.loops.scalars import NUMPY_KINDS, Number, Scalar, is_python, loop_of
from fusion._jit.loops.sweeps import Sweeps
from fusion._jit.loops.views import ArrayValue, Formula, Index, View
from fusion.core.dtypes import BOOL, FLOAT64, INT64, DType
from fusion.core.nest import Value
from fusion.core.operations import Op

ARRAYS = (View, Formula)
_SHORT_CUTS = {0.5: np.sqrt, 2: np.square}  # that `**` takes on arrays
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # by NumPy's function, or by the name of a method


def provides(*originals: Any) -> Callable[[Any], Any]:
    def register(method: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(originals, method))
        return method

    return register


class Library:
    """`scalar` makes a `Scalar` of any number, and `fixed` gives the value of something that the nest cannot change."""

    def __init__(self, numbers: Arithmetic, sweeps: Sweeps, scalar: Callable[[Any], Scalar], fixed: Any) -> None:
        self.numbers, self.sweeps, self.scalar, self.fixed = numbers, sweeps, scalar, fixed
        self.builder, self.integers, self.refuse = numbers.builder, numbers.integers, numbers.builder.refuse

    def integer(self, value: Any) -> Value:
        return self.numbers.value(self.numbers.as_index, self.scalar(value), int)

    def _dtype(self, dtype: Any) -> DType:
        found: DType = np.dtype(self.fixed(dtype))
        return found if found.type in NUMPY_KINDS and found.isnative else self.refuse(f"{found} has no machine code")

    def _kinds(self, operand: Any) -> list[type]:
        return [operand.dtype.type] if isinstance(operand, ARRAYS) else [case.kind for case in operand.cases]

    def operand(self, value: Any) -> ArrayValue | Scalar:
        if isinstance(value, View) and value.kind is not None:
            self.refuse("a list is used as an array")
        return (
            value
            if isinstance(value, ARRAYS)
            else self.array(value)
            if type(value) in (list, tuple)
            else self.scalar(value)
        )

    def same_extent(self, first: Value, second: Value) -> Value:
        if not self.integers.are_equal(first, second):  # Python would broadcast them, or raise
            self.builder.check(self.integers.compare(Op.EQUAL, first, second), None)
        return first if second.known is None else second

    def _broadcast(self, operands: Sequence[Any]) -> list[Value]:
        shapes = [each.shape for each in operands if isinstance(each, ARRAYS)]
        shape = []
        for place in range(-max(map(len, shapes)), 0):
            extents = [each[place] for each in shapes if len(each) >= -place and each[place].known != 1]
            shape.append(functools.reduce(self.same_extent, extents) if extents else self.sweeps.one)
        return shape

    def _mapped(self, compute: Callable[..., Value], dtypes: Sequence[DType], operands: Sequence[Any]) -> Any:
        """`dtypes` are those of the operands, and then that of the result."""
        numbers = {
            n: self.numbers.value(functools.partial(self.numbers.as_operand, dtype=dtypes[n]), each, dtypes[n].type)
            for n, each in enumerate(operands)
            if isinstance(each, Scalar)
        }

        def element(index: Index) -> Value:
            values = (numbers.get(n) or self.sweeps.element(each, index) for n, each in enumerate(operands))
            return compute(*(self.builder.cast(value, dtype) for value, dtype in zip(values, dtypes, strict=False)))

        return self.sweeps.formula(dtypes[-1], self._broadcast(operands), element, *operands)

    def _only(self, choices: set[Any]) -> Any:
        return choices.pop() if len(choices) == 1 else self.refuse("the dtype of an array changes from round to round")

    def ufunc(self, ufunc: np.ufunc, *args: Any, out: Any = None) -> Any:
        operands = [self.operand(each) for each in args[: ufunc.nin]]
        out = args[ufunc.nin] if len(args) > ufunc.nin else out
        if not any(isinstance(each, ARRAYS) for each in operands) and out is None:
            return self.numbers.each(functools.partial(self.numbers.ufunc, ufunc), *operands, plain=ufunc)  # type: ignore[arg-type]
        dtypes = self._only({loop_of(ufunc, kinds) for kinds in itertools.product(*map(self._kinds, operands))})
        if ufunc.nout != 1 or not all(each.type in NUMPY_KINDS for each in dtypes):
            self.refuse(f"this use of {ufunc.__name__} has no machine code")
        last = operands[-1]
        exponent = last.cases[0] if isinstance(last, Scalar) and len(last.cases) == 1 else None
        definition = self.numbers.definition(ufunc, exponent, dtypes)
        if ufunc is np.power and exponent is not None and exponent.value.known in _SHORT_CUTS:
            short_cut = self.numbers.definition(_SHORT_CUTS[exponent.value.known], None, dtypes)
            definition = lambda x, _: short_cut(x)  # noqa: E731
        if dtypes[-1] == BOOL and dtypes[0].kind in "iu" and any(int in self._kinds(each) for each in operands):
            dtypes = (INT64, INT64, BOOL) if dtypes[0] != np.uint64 else dtypes  # the integer need not fit
        made = self._mapped(functools.partial(self.numbers.defined, definition), dtypes, operands)
        if out is None:
            return made
        if not isinstance(out, View) or not np.can_cast(made.dtype, out.dtype, "same_kind"):
            self.refuse("a result does not fit its output")
        self.assign(out, made)
        return out

    def assign(self, target: View, value: Any) -> None:
        """`target[...] = value`."""
        if not target.writeable or target.kind is not None:
            self.refuse("a list, or an array that is read-only, is written to")
        value = self.array(value, target.dtype) if type(value) in (list, tuple) else self.operand(value)
        if isinstance(value, Scalar):
            item = self.item_for(value, target.dtype).cases[0].value
            value = self.sweeps.formula(target.dtype, (), lambda _: item)
        if len(value.shape) > len(target.shape):
            self.refuse("a value has more axes than its place")
        for own, wanted in zip(reversed(value.shape), reversed(target.shape), strict=False):
            if own.known != 1:
                self.same_extent(wanted, own)
        self.sweeps.assign(target, value)

    def item_for(self, number: Scalar, dtype: DType) -> Scalar:
        """What storing it in an array gives."""
        return self._item(self.numbers.value(functools.partial(self.numbers.as_item, dtype=dtype), number, dtype.type))

    def _item(self, value: Value) -> Scalar:
        return Scalar([Number(value.dtype.type, value)])

    def _reduced(self, op: Op, a: Any, dtype: DType, axis: Any, keepdims: Any) -> Any:
        axis, keepdims = self.fixed(axis), self.fixed(keepdims)
        axes = range(len(a.shape)) if axis is None else sorted(normalize_axis_tuple(axis, len(a.shape)))
        if op in (Op.MINIMUM, Op.MAXIMUM):
            size = self.sweeps.size_of([a.shape[n] for n in axes])
            if not self.integers.is_at_most(self.sweeps.one, size):
                self.builder.check(self.integers.compare(Op.LESS, self.sweeps.zero, size), getattr(np.empty(0), op[:3]))
            op = {Op.MINIMUM: Op.BITWISE_AND, Op.MAXIMUM: Op.BITWISE_OR}[op] if dtype == BOOL else op
        if not axes:
            self.refuse("a reduction has no axis")
        if len(axes) == len(a.shape):
            value = self.sweeps.reduce(op, a, dtype)
            return (
                self.sweeps.formula(dtype, [self.sweeps.one] * len(axes), lambda _: value)
                if keepdims
                else self._item(value)
            )
        result = self.sweeps.reduce_along(op, a, dtype, axes)
        items = [None if axis in axes else slice(None) for axis in range(len(a.shape))]
        return self.sweeps.indexed(result, items) if keepdims else result

    def _array(self, a: Any) -> Any:
        return a if isinstance(a := self.operand(a), ARRAYS) else self.refuse("a number is used as an array")

    @provides(np.sum, "sum")
    def sum(self, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
        a = self._array(a)
        return self._reduced(
            Op.ADD, a, self._dtype(np.zeros(0, a.dtype).sum(dtype=self.fixed(dtype)).dtype), axis, keepdims
        )

    @provides(np.prod, "prod")
    def prod(self, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        return self._reduced(Op.MULTIPLY, a := self._array(a), np.zeros(0, a.dtype).prod().dtype, axis, keepdims)

    @provides(np.max, np.amax, "max")
    def max(self, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        return self._reduced(Op.MAXIMUM, a := self._array(a), a.dtype, axis, keepdims)

    @provides(np.min, np.amin, "min")
    def min(self, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        return self._reduced(Op.MINIMUM, a := self._array(a), a.dtype, axis, keepdims)

    @provides(np.any, "any")
    def any(self, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        return self._reduced(Op.BITWISE_OR, self._array(a), BOOL, axis, keepdims)

    @provides(np.all, "all")
    def all(self, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        return self._reduced(Op.BITWISE_AND, self._array(a), BOOL, axis, keepdims)

    @provides(np.count_nonzero)
    def count_nonzero(self, a: Any) -> Any:
        return self.sum(self.ufunc(np.not_equal, self._array(a), 0))

    def _with_axes(self, a: Any, *items: Any) -> View:
        return self.sweeps.indexed(self.sweeps.stored(a), list(items))

    @provides(np.dot, "dot")
    def dot(self, a: Any, b: Any) -> Any:
        return self.matmul(a, b) if len(self._array(b).shape) <= 2 else self.refuse("this product has no machine code")

    @provides(operator.matmul, np.matmul)
    def matmul(self, a: Any, b: Any) -> Any:
        a, b = self._array(a), self._array(b)
        if BOOL in (a.dtype, b.dtype):
            self.refuse("this product has no machine code")
        is_row, is_column = len(a.shape) == 1, len(b.shape) == 1
        self.same_extent(a.shape[-1], b.shape[-1 if is_column else -2])
        if not is_column:
            a, b = (
                self._with_axes(a, ..., None),
                b if is_row else self._with_axes(b, ..., None, slice(None), slice(None)),
            )
        elif not is_row:
            b = self.sweeps.stored(b)
        terms = self.ufunc(np.multiply, a, b)
        if not (is_row or is_column):
            self.require_small(terms.shape[-3:])
        return self._reduced(Op.ADD, terms, terms.dtype, -1 if is_column else -2, False)

    def require_small(self, shape: Sequence[Value]) -> None:
        """Of the terms of a product of matrices."""
        cost = math.prod(map(self.sweeps.most, shape), start=self.integers.polynomial(self.sweeps.one))
        if self.integers.prover.exceeds(cost, thresholds.MOST_IN_PRODUCT):
            self.refuse("a large product is quicker as a kernel")

    @provides(np.outer)
    def outer(self, a: Any, b: Any, /, ufunc: np.ufunc = np.multiply) -> Any:
        a, b = self._array(a), self._array(b)
        if len(a.shape) != 1 or len(b.shape) != 1:
            self.refuse("an outer product has machine code for vectors only")
        return self.ufunc(ufunc, self._with_axes(a, ..., None), self.sweeps.stored(b))

    @provides(np.where)
    def where(self, condition: Any, x: Any, y: Any) -> Any:
        operands = [self._array(condition), self.operand(x), self.operand(y)]
        pairs = itertools.product(*map(self._kinds, operands[1:]))
        dtype = self._only({np.result_type(*(kind(0) if is_python(kind) else kind for kind in pair)) for pair in pairs})
        return self._mapped(self.builder.choose, [BOOL, dtype, dtype, dtype], operands)

    @provides(np.clip, "clip")
    def clip(self, a: Any, low: Any, high: Any) -> Any:
        if any(
            kind is int for each in (low, high) if each is not None for kind in self._kinds(self.operand(each))
        ) and any(np.dtype(kind).itemsize < 8 and np.dtype(kind).kind in "iu" for kind in self._kinds(self.operand(a))):
            self.refuse("the bounds of clip may not fit a narrow integer")
        a = a if low is None else self.ufunc(np.maximum, a, low)
        return a if high is None else self.ufunc(np.minimum, a, high)

    @provides("astype")
    def astype(self, a: Any, dtype: Any) -> Any:
        return self._mapped(lambda value: value, [dtype := self._dtype(dtype), dtype], [self._array(a)])

    @provides("conj", "conjugate")
    def conjugate(self, a: Any) -> Any:
        return self.ufunc(np.conjugate, a) if a.dtype.kind == "c" else a

    def _part(self, name: str, value: Any) -> Any:
        """Of a single number: that of an array is a view."""
        number = self.operand(value)
        if not isinstance(number, Scalar):
            self.refuse(f"there is no machine code for numpy.{name} of an array")
        return self.numbers.each(functools.partial(self.numbers.part, name), number)

    @provides(np.real)
    def real(self, val: Any) -> Any:
        return self._part("real", val)

    @provides(np.imag)
    def imag(self, val: Any) -> Any:
        return self._part("imag", val)

    @provides(np.angle)
    def angle(self, z: Any) -> Any:
        return self.ufunc(np.arctan2, self.imag(z), self.real(z))

    @provides(np.copy, "copy")
    def copy(self, a: Any) -> Any:
        return self.astype(a := self._array(a), a.dtype)

    @provides("fill")
    def fill(self, a: Any, value: Any) -> None:
        self.assign(self.sweeps.stored(a), self.scalar(value))

    def _shape(self, shape: Any) -> list[Value]:
        given = [*map(self.scalar, shape if type(shape) in (tuple, list) else [shape])]
        if any(bool in self._kinds(each) for each in given):
            self.refuse("an extent is a bool")
        extents = [*map(self.integer, given)]
        for each in extents:
            self.builder.check(self.integers.compare(Op.LESS_EQUAL, self.sweeps.zero, each), np.empty, (int, each))
        largest = 2 ** (60 // max(len(extents), 1))  # so that the number of bytes cannot overflow
        for n, each in enumerate(extents):
            if not self.integers.is_at_most(each, self.integers.constant(largest)):
                self.builder.check(self.integers.within(each, 0, largest), None)
                extents[n] = self.integers.narrow(each, 0, 2**60)
        return extents or self.refuse("an array has no axes")

    @provides(np.full)
    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
        number = self.scalar(fill_value)
        dtype = self._dtype(self._only({*map(np.dtype, self._kinds(number))}) if dtype is None else dtype)
        value = self.numbers.value(functools.partial(self.numbers.as_operand, dtype=dtype), number, dtype.type)
        return self.sweeps.formula(dtype, self._shape(shape), lambda _: value)

    @provides(np.zeros)
    def zeros(self, shape: Any, dtype: Any = float) -> Any:
        return self.full(shape, 0, dtype)

    @provides(np.ones)
    def ones(self, shape: Any, dtype: Any = float) -> Any:
        return self.full(shape, 1, dtype)

    @provides(np.empty)
    def empty(self, shape: Any, dtype: Any = float) -> Any:
        return self.sweeps.new(self._dtype(dtype), self._shape(shape))

    @provides(np.arange)
    def arange(self, start: Any, stop: Any = None, step: Any = 1) -> Any:
        first, last = (self.sweeps.zero, self.integer(start)) if stop is None else map(self.integer, (start, stop))
        step, apply = operator.index(self.fixed(step)) or self.refuse("a step is 0"), self.builder.apply
        distance = self.integers.subtract(*((last, first) if step > 0 else (first, last)))
        count, stride = self.sweeps.steps(distance, self.integers.constant(abs(step))), self.builder.constant(step)
        return self.sweeps.formula(
            INT64, [count], lambda index: apply(Op.ADD, INT64, first, apply(Op.MULTIPLY, INT64, index[0], stride))
        )

    @provides(np.eye, np.identity)
    def eye(self, n: Any) -> Any:
        return self.sweeps.formula(
            FLOAT64, self._shape((n, n)), lambda x: self.builder.cast(self.builder.compare(Op.EQUAL, *x), FLOAT64)
        )

    @provides(np.array)
    def array(self, items: Any, dtype: Any = None) -> Any:
        if isinstance(items, ARRAYS):
            return self.astype(items, items.dtype if dtype is None else dtype)
        parts = [self.array(each, dtype) if type(each) in (list, tuple) else self.operand(each) for each in items]
        if (
            not 0 < len(parts) <= thresholds.MOST_UNROLLED
            or len({len(getattr(each, "shape", ())) for each in parts}) > 1
        ):
            self.refuse("this use of numpy.array has no machine code")
        choices = itertools.islice(itertools.product(*map(self._kinds, parts)), 4096)
        dtype = self._dtype(self._only({np.result_type(*kinds) for kinds in choices}) if dtype is None else dtype)
        made, stores = (
            self.sweeps.new(dtype, [self.integers.constant(len(parts)), *getattr(parts[0], "shape", ())]),
            self.builder.stores,
        )
        for n, each in enumerate(parts):
            self.assign(self.sweeps.indexed(made, [self.integers.constant(n)]), each)
            self.builder.stores = stores  # nothing else can have read it
        return made

    @provides(np.asarray)
    def asarray(self, a: Any) -> Any:
        return self._array(a)

    @provides(np.transpose, "transpose")
    def transpose(self, a: Any, axes: Any = None, *more: Any) -> Any:
        view, order = self.sweeps.stored(self._array(a)), self.fixed((axes, *more) if more else axes)
        order = range(len(view.shape))[::-1] if order is None else normalize_axis_tuple(order, len(view.shape))
        return self.sweeps.transposed(view, order) if len(order) == len(view.shape) else self.refuse("axes are missing")

    @provides(np.diagonal, "diagonal")
    def diagonal(self, a: Any) -> Any:
        view, integers = self.sweeps.stored(self._array(a)), self.integers
        (rows, columns), (down, along) = view.shape, view.strides
        shape, stride = integers.minimum(rows, columns), integers.offset(down, along, self.sweeps.one)
        return self.sweeps.part(view, shape=(shape,), strides=(stride,), writeable=False)

    @provides(np.swapaxes, "swapaxes")
    def swapaxes(self, a: Any, axis1: Any, axis2: Any) -> Any:
        view = self.sweeps.stored(self._array(a))
        axes = list(range(len(view.shape)))
        first, second = (normalize_axis_index(self.fixed(each), len(axes)) for each in (axis1, axis2))
        axes[first], axes[second] = second, first
        return self.sweeps.transposed(view, axes)

    @provides(np.concatenate)
    def concatenate(self, arrays: Any, /, axis: Any = 0) -> Any:
        parts = [*map(self._array, arrays)]
        if len({len(each.shape) for each in parts}) > 1:
            self.refuse("arrays with different numbers of axes are joined")
        sweeps, axis = self.sweeps, normalize_axis_index(self.fixed(axis), len(parts[0].shape))
        ends = [*itertools.accumulate((each.shape[axis] for each in parts), self.integers.add, initial=sweeps.zero)]
        extents = enumerate(zip(*(each.shape for each in parts), strict=True))
        shape = [ends[-1] if n == axis else functools.reduce(self.same_extent, each) for n, each in extents]
        made, stores = sweeps.new(np.result_type(*(x.dtype for x in parts)), shape), self.builder.stores
        for each, start in zip(parts, ends, strict=False):
            offset, shape[axis] = self.integers.offset(sweeps.zero, start, made.strides[axis]), each.shape[axis]
            sweeps.assign(sweeps.part(made, offset=offset, shape=tuple(shape)), each)
            self.builder.stores = stores
        return made

    @provides("reshape", np.reshape)
    def reshape(self, a: Any, *shape: Any) -> Any:
        view, integers = self.sweeps.stored(self._array(a)), self.integers
        wanted = list(shape[0] if type(shape[0]) in (tuple, list) else shape)
        size, *dense = self.sweeps.dense_strides(view.shape)
        axes = zip(view.shape, view.strides, dense, strict=True)
        if not all(extent.known == 1 or integers.are_equal(stride, packed) for extent, stride, packed in axes):
            self.refuse("an array with gaps is reshaped")
        rest = [n for n, each in enumerate(wanted) if type(each) is int and each == -1][:1]
        extents = self._shape([1 if n in rest else each for n, each in enumerate(wanted)])
        for n in rest:
            others = integers.maximum(self.sweeps.size_of(extents), self.sweeps.one)
            extents[n] = size if others.known == 1 else integers.floor_divide(size, others)
        self.same_extent(size, self.sweeps.size_of(extents))
        return self.sweeps.part(view, shape=tuple(extents), strides=self.sweeps.dense_strides(extents)[1:])

    @provides("ravel", np.ravel)
    def ravel(self, a: Any) -> Any:
        return self.reshape(a, -1)

    @provides("flatten")
    def flatten(self, a: Any) -> Any:
        return self.reshape(self.copy(a), -1)


def _like(maker: Callable[..., Any]) -> Callable[..., Any]:
    def like(library: Library, a: Any, *args: Any, dtype: Any = None) -> Any:
        shape = tuple(Scalar([Number(int, extent)]) for extent in library._array(a).shape)
        return maker(library, shape, *args, dtype=a.dtype if dtype is None else dtype)

    return like


FUNCTIONS |= {getattr(np, f"{name}_like"): _like(getattr(Library, name)) for name in ("zeros", "ones", "empty", "full")}
