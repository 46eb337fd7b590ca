"""`numpy.einsum`, as views, matrix products and reductions.

Subscripts that do not fit their operands are left to NumPy, which says what is wrong with them.
"""

import collections
import functools
import math
import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import as_array, copy_of, supported
from fusion._array.registry import implements
from fusion._array.trace import Unfused
from fusion._ops.matmul import matmul
from fusion._ops.reductions import reduce, typed
from fusion._ops.views import outline, reshape
from fusion.core.dtypes import FLOAT16, FLOAT32
from fusion.core.layout import Layout
from fusion.core.reducers import Reducer

Label = str | int  # a letter, or the place of one of the axes of an ellipsis, counted from its end
Extents = dict[Label, int]

_SUBSCRIPT = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_MISFIT = "the subscripts of numpy.einsum do not fit its operands"


@dataclass(frozen=True, slots=True)
class _Term:
    """An array with a label for each axis. Axes with the same label move together."""

    array: Array
    labels: Sequence[Label]

    @property
    def varying(self) -> list[Label]:
        """The labels along which it is not broadcast, each once."""
        return list(dict.fromkeys(label for label, n in zip(self.labels, self.array.shape, strict=True) if n != 1))

    def over(self, labels: Sequence[Label], extents: Extents) -> Array:
        """A view with one axis for each of these labels, of extent 1 where it does not vary."""
        shape, strides, offset = self.array._layout
        steps: dict[Label, int] = collections.defaultdict(int)
        for label, extent, stride in zip(self.labels, shape, strides, strict=True):
            if extent != 1:
                steps[label] += stride
        new_shape = tuple(extents[label] if label in steps else 1 for label in labels)
        return self.array._view(Layout(new_shape, tuple(steps.get(label, 0) for label in labels), offset))


@implements(np.einsum)
def einsum(subscripts: Any, /, *operands: Any, dtype: Any = None, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        raise Unfused("numpy.einsum has a kernel only for subscripts in a string")
    arrays = [as_array(operand) for operand in operands]
    terms, output = _parsed(subscripts, arrays)
    extents = _extents(terms)
    final = np.result_type(*(array.dtype for array in arrays)) if dtype is None else supported(dtype)
    if not all(np.can_cast(array.dtype, final) for array in arrays):
        raise Unfused("numpy.einsum has no kernel for an unsafe cast")
    if len(terms) == 1 and len(output) == len(extents):
        if dtype is not None:
            raise Unfused("numpy.einsum has no kernel for a view with dtype=")
        view = terms[0].over(output, extents)
        return view if output else copy_of(view, scalar=True)

    terms = [_Term(typed(term.array, FLOAT32 if final == FLOAT16 else final), term.labels) for term in terms]
    for chosen in _steps(subscripts, arrays, optimize):
        taken = [terms[n] for n in chosen]
        terms = [term for n, term in enumerate(terms) if n not in chosen]
        needed = [*output, *(label for term in terms for label in term.labels)]
        terms.append(_contracted(taken, dict.fromkeys(needed), extents))
    return copy_of(terms[0].over(output, extents), final, scalar=True)


def _labels(subscript: str, rank: int) -> list[Label]:
    match = _SUBSCRIPT.fullmatch(subscript.strip())
    if match is None:
        raise Unfused(_MISFIT)
    before, ellipsis, after = match.groups()
    unnamed = rank - len(before) - len(after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise Unfused(_MISFIT)
    return [*before, *range(-unnamed, 0), *after]


def _parsed(subscripts: str, arrays: Sequence[Array]) -> tuple[list[_Term], list[Label]]:
    """The labelled operands, and the labels of the result."""
    inputs, arrow, written = re.sub(r"(?<=[a-zA-Z]) +| +(?=[a-zA-Z])", "", subscripts).partition("->")
    if inputs.count(",") + 1 != len(arrays):
        raise Unfused(_MISFIT)
    terms = [_Term(array, _labels(own, array.ndim)) for array, own in zip(arrays, inputs.split(","), strict=True)]
    counts = collections.Counter(label for term in terms for label in term.labels)
    if not arrow:
        written = "..." + "".join(sorted(label for label in counts if isinstance(label, str) and counts[label] == 1))
    output = _labels(written, sum(map(str.isalpha, written)) + sum(isinstance(label, int) for label in counts))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise Unfused(_MISFIT)
    return terms, output


def _extents(terms: Sequence[_Term]) -> Extents:
    """An extent of 1 broadcasts between operands, but not within one."""
    extents: Extents = {}
    for term in terms:
        own: Extents = {}
        for label, extent in zip(term.labels, term.array.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            if own.setdefault(label, extent) != extent or extent not in (1, extents[label]):
                raise Unfused(_MISFIT)
    return extents


def _steps(subscripts: str, arrays: Sequence[Array], optimize: Any) -> Sequence[Sequence[int]]:
    """The positions of the terms that each step replaces by one at the end, in the order that NumPy would take."""
    if optimize is False:
        return [range(len(arrays))]
    return np.einsum_path(subscripts, *map(outline, arrays), optimize=optimize)[0][1:]


def _contracted(terms: Sequence[_Term], needed: Collection[Label], extents: Extents) -> _Term:
    """The product of the terms, summed over the labels that are not needed."""
    varying = dict.fromkeys(label for term in terms for label in term.varying)
    kept = [label for label in needed if label in varying]
    summed = [label for label in varying if label not in needed]
    if len(terms) == 2 and summed and (product := _matrix_product(terms, kept, summed, extents)):
        return product
    products = functools.reduce(operator.mul, [term.over([*kept, *summed], extents) for term in terms])
    return _Term(reduce(Reducer.SUM, products, tuple(range(len(kept), products.ndim))), kept)


def _matrix_product(terms: Sequence[_Term], kept: list[Label], summed: list[Label], extents: Extents) -> _Term | None:
    """None unless the elements of both terms are used many times: else a reduction is faster, and fuses its input."""
    left, right = terms[::-1] if kept and kept[-1] not in terms[1].varying else terms
    rows = [label for label in kept if label not in right.varying]
    columns = [label for label in kept if label not in left.varying]
    if not rows or not columns or not all(label in term.varying for term in terms for label in summed):
        return None
    batch = [label for label in kept if label not in rows and label not in columns]

    def matrices(term: _Term, *groups: list[Label]) -> Array:
        view = term.over([label for group in (batch, *groups) for label in group], extents)
        return reshape(view, [*view.shape[: len(batch)], *(math.prod(map(extents.__getitem__, g)) for g in groups)])

    labels = [*batch, *rows, *columns]
    sums = matmul(matrices(left, rows, summed), matrices(right, summed, columns))
    return _Term(reshape(sums, [extents[label] for label in labels]), labels)
